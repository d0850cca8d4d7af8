# bgdebias's method on UCF-101, with the settings of recommended_ucf9.py. It has not been run at this size.
_base_ = ["tsm_r34_ucf101.py"]

model = dict(
    type="ClosedFormRecognizer",
    pretrained_twin=True,
    base_head=_base_.model.cls_head,
    neck=dict(type="StageStatistics", channels=(256, 512)),
    cls_head=dict(_delete_=True, type="DiscriminantHead", num_classes=101),
    distillation=None,
)
train_cfg = dict(later_tasks=dict(max_epochs=0), memory=None, finetune=None, views=1)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(base_head=dict(lr_mult=5.0))))
