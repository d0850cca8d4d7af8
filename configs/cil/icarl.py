# iCaRL (Rebuffi et al., 2017), as in Tables 1, 3 and 4. It is evaluated by the nearest class mean (NME).
_base_ = ["podnet_pixel.py"]

model = dict(
    cls_head=dict(
        _delete_=True,
        type="LinearHead",
        num_classes=_base_.model.cls_head.num_classes,
        in_channels=_base_.model.cls_head.in_channels,
        loss_cls=dict(type="SigmoidLoss"),
        learns="new_classes",
    ),
    distillation=[dict(type="SigmoidDistillation", adaptive=False)],
)
train_cfg = dict(finetune=None)
