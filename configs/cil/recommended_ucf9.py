# bgdebias's method, on the tasks, backbone and clips of its base: a debiased task 0, then a closed-form head on the
# frozen backbone. No exemplars are stored. The settings, in which task 0's head has the backbone's learning rate, were
# chosen with train_cfg.holdout=0.4.
_base_ = ["tsm_r18_ucf9.py"]

model = dict(
    type="ClosedFormRecognizer",
    pretrained_twin=True,
    base_head=_base_.model.cls_head,
    neck=dict(type="StageStatistics", channels=(256, 512)),
    cls_head=dict(_delete_=True, type="DiscriminantHead", num_classes=9),
    distillation=None,
)
train_cfg = dict(max_epochs=4, later_tasks=dict(max_epochs=0), memory=None, finetune=None, views=1)
