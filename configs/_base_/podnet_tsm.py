# PODNet-Pixel on TSM, as in Nguyen et al., 2024. The hyperparameters are those of the authors' code;
# docs/incremental.md lists where paper and code differ. A derived config adds the data, the tasks and the distillation
# weights.
_base_ = ["runtime.py", "clips_224.py"]

model = dict(
    type="IncrementalRecognizer",
    data_preprocessor=dict(
        type="ActionDataPreprocessor", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], format_shape="NCHW"
    ),
    backbone=dict(
        type="TSMBackbone", depth=34, pretrained="timm/resnet34.tv_in1k", num_segments=8, out_indices=(0, 1, 2, 3)
    ),
    cls_head=dict(
        type="LSCHead",
        in_channels=512,
        num_proxies=1,
        dropout_ratio=0.5,
        loss_cls=dict(type="NCALoss", form="released", eta=1.0, margin=0.6),
    ),
)

train_cfg = dict(
    type="IncrementalTrainLoop",
    class_order_seed=1000,  # The benchmark averages over 1000, 1993 and 2021.
    max_epochs=50,  # of each stage
    memory=dict(type="ExemplarMemory", per_class=5),
    later_tasks=dict(optim_wrapper=dict(clip_grad=dict(max_norm=1.0))),
    finetune=dict(freeze_backbone=False),
    feature_pipeline=_base_.centre_pipeline,
    holdout=None,
    start_from=None,
)
optim_wrapper = dict(
    optimizer=dict(type="SGD", lr=0.01, momentum=0.9, weight_decay=1e-4),
    paramwise_cfg=dict(norm_decay_mult=0.0, custom_keys=dict(cls_head=dict(lr_mult=5.0))),
)
param_scheduler = [dict(type="MultiStepLR", milestones=[20, 30], gamma=0.1)]

val_cfg = dict(type="IncrementalValLoop")
test_cfg = dict(type="IncrementalTestLoop")
val_evaluator = dict(type="IncrementalAccuracy")
test_evaluator = dict(type="IncrementalAccuracy")

default_hooks = dict(
    incremental=dict(type="IncrementalHook"),
    timer=dict(type="IncrementalTimerHook"),
    checkpoint=dict(interval=10),  # After task 0 an epoch is a few steps.
)
log_processor = dict(type="IncrementalLogProcessor")
