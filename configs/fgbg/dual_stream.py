# Table 1, F + B: an MLP on the frozen backbones of the baseline and of background_only.py, which are trained first.
_base_ = ["{{$BGDEBIAS_BASE:slowonly_r50_panaf.py}}"]

head = _base_.model.cls_head
model = dict(
    type="DualStreamRecognizer",
    streams=["work_dirs/baseline/final.pth", "work_dirs/background_only/final.pth"],
    cls_head=dict(
        _delete_=True,
        type="MLPHead",
        in_channels=2 * head.in_channels,
        num_classes=head.num_classes,
        multi_class=head.multi_class,
        loss_cls=head.loss_cls,
    ),
)
del head
load_from = None
