# UCIR (Hou et al., 2019).
_base_ = ["podnet_pixel.py"]

loss_cls = dict(_delete_=True, type="ScaledCrossEntropy", eta=_base_.model.cls_head.loss_cls.eta)
model = dict(
    cls_head=dict(imprints=True, loss_cls=loss_cls),
    distillation=[dict(type="CosineDistillation", weight=5.0), dict(type="MarginRanking", margin=0.5, rivals=2)],
)
train_cfg = dict(finetune=dict(freeze_backbone=True))
del loss_cls
