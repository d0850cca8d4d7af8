# bgdebias's method on Something-Something v2; not yet run. The pretrained twin is disabled, because without the
# temporal shift it cannot represent motion.
_base_ = ["tsm_r50_ssv2.py"]

model = dict(
    type="ClosedFormRecognizer",
    pretrained_twin=False,
    base_head=_base_.model.cls_head,
    neck=dict(type="StageStatistics", channels=(2048,)),
    cls_head=dict(_delete_=True, type="DiscriminantHead", num_classes=174),
    distillation=None,
)
train_cfg = dict(later_tasks=dict(max_epochs=0), memory=None, finetune=None, views=1)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(base_head=dict(lr_mult=5.0))))
