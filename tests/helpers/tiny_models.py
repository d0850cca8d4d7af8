"""Labeled samples for recognizers, and a tiny version of the Video Swin config in docs/debiasing.md."""

from pathlib import Path

from mmaction.structures import ActionDataSample

from helpers.support import make_clip, read_code_blocks, run_training


def make_samples(*labels):
    return [ActionDataSample().set_gt_label(label) for label in labels]


def write_small_swin():
    """Write `my_model.py` and its clips into the current directory."""
    for split in ("train", "val", "test"):
        for label in range(2):
            make_clip(Path(f"data/videos_{split}/{label}.mp4"), seed=label)
        Path(f"{split}.txt").write_text("0.mp4 0\n1.mp4 1\n")
    Path("as_shown.py").write_text(read_code_blocks("docs/debiasing.md", "python")[0])
    Path("my_model.py").write_text("""
_base_ = ["as_shown.py"]
arch = dict(_delete_=True, embed_dims=8, depths=[1, 1, 1, 1], num_heads=[1, 1, 1, 1])
model = dict(backbone=dict(arch=arch, pretrained=None, pretrained2d=False), cls_head=dict(in_channels=64))
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[1].clip_len = test_pipeline[1].clip_len = 4
train_pipeline[5].scale = (32, 32)
test_pipeline[3].scale, test_pipeline[4].crop_size = (-1, 32), 32
loader = dict(batch_size=2, num_workers=0, persistent_workers=False)
train_dataloader = dict(loader, dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(loader, dataset=dict(pipeline=test_pipeline))
train_cfg = dict(max_epochs=2)
""")


def train_swin(config, work_directory):
    return run_training(config, Path(work_directory), options=["optim_wrapper.type=OptimWrapper"])
