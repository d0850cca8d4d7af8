# bgdebias's closed-form method on a frozen foundation encoder, as in `--preset small`. There is no SGD: each task is
# one pass over its videos. A derived config adds the data and the tasks.
_base_ = ["runtime.py"]

test_pipeline = [
    dict(type="VideoInit"),
    dict(type="SampleActiveFrames", clip_len=1, num_clips=32, test_mode=True),
    dict(type="VideoDecode", size=480, cache=False),
    dict(type="TrackActors"),
    dict(type="FormatShape", input_format="NCHW"),
    dict(type="PackActionInputs", algorithm_keys=["motion"]),
]
train_dataloader = dict(batch_size=4, num_workers=8, dataset=dict(split="train", pipeline=test_pipeline))
val_dataloader = dict(batch_size=4, num_workers=8, dataset=dict(split="test", pipeline=test_pipeline, test_mode=True))
test_dataloader = val_dataloader

model = dict(
    type="TrackedActorRecognizer",
    data_preprocessor=dict(
        type="ActionDataPreprocessor", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375], format_shape="NCHW"
    ),
    # For another encoder, set its name and neck.in_channels. HubEncoder adapts the normalization and the frame size.
    backbone=dict(type="HubEncoder", name="facebook/dinov2-small", frames=4, fast=True),
    side=112,
    localizer_encoder=dict(type="HubEncoder", name="facebook/dinov2-small", frames=1, layers=9, fast=True),
    neck=dict(type="TrackedActorFeatures", in_channels=384),
    cls_head=dict(
        type="HeldOutCameraHead",
        shrinkage=dict(rhythm=0.1, pattern=0.3, parts=0.5, limbs=0.5, gait=0.5, speed=10),
        trusted=["rhythm", "pattern", "parts", "limbs", "gait", "speed"],
        by_direction=True,
    ),
)
train_cfg = dict(
    type="IncrementalTrainLoop",
    class_order_seed=1000,
    max_epochs=0,
    global_batch_size=840,
    feature_pipeline=test_pipeline,
)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0))  # unused, but required by mmengine
param_scheduler = []  # required by mmaction2's vis_scheduler.py

val_cfg = dict(type="IncrementalValLoop")
test_cfg = dict(type="IncrementalTestLoop")
val_evaluator = dict(type="IncrementalAccuracy")
test_evaluator = dict(type="IncrementalAccuracy")
default_hooks = dict(incremental=dict(type="IncrementalHook"))
