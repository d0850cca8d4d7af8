# bgdebias's method, with the settings of recommended_ucf9.py: task 0 is trained with ActorSwap and HighlightMotion.
# Then the backbone is frozen, and a closed-form head is fitted on each clip and on a copy with another background. No
# exemplars are stored.
_base_ = ["actorswap_forest10.py"]

model = dict(
    type="ClosedFormRecognizer",
    pretrained_twin=True,
    base_head=_base_.model.cls_head,
    neck=dict(type="StageStatistics", channels=(128, 256)),
    cls_head=dict(_delete_=True, type="DiscriminantHead", num_classes=10),
    distillation=None,
)
train_cfg = dict(later_tasks=dict(max_epochs=0), memory=None, finetune=None, views=1)
optim_wrapper = dict(paramwise_cfg=dict(custom_keys=dict(base_head=dict(lr_mult=10.0))))
