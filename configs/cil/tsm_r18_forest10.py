# The paper's method on a dataset with scene bias: forest10_near as 4 classes and then 3 tasks of 2. The backbone, the
# clips and the optimizer are those of its base, and a run takes about as many steps. No setting here has been tuned.
_base_ = ["../bias/plain.py"]

steps = _base_.train_pipeline
train_pipeline = [*steps[:3], dict(type="BackgroundDebias", prob=0.25, alpha=0.5, crop=steps[3:-2]), *steps[-2:]]
dataset = dict(type="VideoTableDataset", data_root=_base_.data_root, ann_file=f"{_base_.data_root}/labels.csv")
test_dataset = dict(dataset, split="test", pipeline=_base_.test_pipeline, test_mode=True)
train_dataloader = dict(dataset=dict(dataset, _delete_=True, split="train", pipeline=train_pipeline))
val_dataloader = dict(_base_.test_dataloader, dataset=test_dataset)
test_dataloader = dict(dataset=dict(test_dataset, _delete_=True))
del steps, dataset, test_dataset

model = dict(
    type="IncrementalRecognizer",
    backbone=dict(out_indices=(0, 1, 2)),
    cls_head=dict(
        _delete_=True,
        type="LSCHead",
        num_classes=10,
        in_channels=256,
        dropout_ratio=0.2,
        loss_cls=dict(type="NCALoss", eta=20.0),
    ),
    distillation=[dict(type="StageDistillation", weight=1.0), dict(type="EmbeddingDistillation", weight=0.01)],
)
train_cfg = dict(
    type="IncrementalTrainLoop",
    class_order_seed=1000,
    base_classes=4,
    classes_per_task=2,
    memory=dict(type="ExemplarMemory", per_class=5),
    later_tasks=dict(max_epochs=7, optim_wrapper=dict(clip_grad=dict(max_norm=1.0))),
    finetune=dict(max_epochs=5),
    feature_pipeline=_base_.test_pipeline,
)

val_cfg = dict(type="IncrementalValLoop")
test_cfg = dict(type="IncrementalTestLoop")
val_evaluator = dict(type="IncrementalAccuracy")
test_evaluator = dict(type="IncrementalAccuracy")
default_hooks = dict(
    _delete_=True,  # The base has the hooks of a non-incremental run.
    logger=_base_.default_hooks.logger,
    param_scheduler=_base_.default_hooks.param_scheduler,
    checkpoint=_base_.default_hooks.checkpoint,
    incremental=dict(type="IncrementalHook"),
    timer=dict(type="IncrementalTimerHook"),
)
log_processor = dict(type="IncrementalLogProcessor")
