# PODNet (Douillard et al., 2020).
_base_ = ["podnet_pixel.py"]

model = dict(
    cls_head=dict(num_proxies=10, imprints=True),
    distillation=[dict(type="PODDistillation", weight=3.0), dict(type="CosineDistillation", weight=1.0)],
)
train_cfg = dict(finetune=dict(freeze_backbone=True))
