# The main experiment with every setting that makes it faster on a GPU. Run it with --amp. benchmarks/README.md has its
# timing.
_base_ = ["tsm_r34_ucf101.py"]

model = dict(backbone=dict(channels_last=True, compile_backend="inductor"))
optim_wrapper = dict(optimizer=dict(fused=True))  # torch 2.3 or later; under --amp it avoids a GPU synchronization
train_dataloader = dict(num_workers=14, pin_memory=True)
val_dataloader = test_dataloader = dict(batch_size=16, num_workers=14, pin_memory=True)
env_cfg = dict(cudnn_benchmark=True)
