# bgdebias's method on HMDB-51; not yet run. One stage of a ResNet-50 already has more channels than two of a ResNet-18.
_base_ = ["tsm_r50_hmdb51.py"]

model = dict(
    type="ClosedFormRecognizer",
    pretrained_twin=True,
    base_head=_base_.model.cls_head,
    neck=dict(type="StageStatistics", channels=(2048,)),
    cls_head=dict(_delete_=True, type="DiscriminantHead", num_classes=51),
    distillation=None,
)
train_cfg = dict(later_tasks=dict(max_epochs=0), memory=None, finetune=None, views=1)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(base_head=dict(lr_mult=5.0))))
