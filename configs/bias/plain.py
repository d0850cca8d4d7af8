# The TSM baseline on forest10_near, a dataset with scene bias, sized for a CPU: three of ResNet-18's four stages, on 8
# frames of 80 x 64 pixels. Each other config in this directory adds one debiasing method to it, or to BGDEBIAS_BASE.
_base_ = ["../_base_/runtime.py"]

train_pipeline = [
    dict(type="VideoInit"),
    dict(type="SampleFrames", clip_len=8, frame_interval=3, num_clips=1, out_of_bound_opt="repeat_last"),
    dict(type="VideoDecode", size=(120, 96)),
    dict(type="RandomResizedCrop", area_range=(0.6, 1.0), aspect_ratio_range=(1.1, 1.4)),
    dict(type="Resize", scale=(80, 64), keep_ratio=False),
    dict(type="Flip", flip_ratio=0.5),
    dict(type="FormatShape", input_format="NCHW"),
    dict(type="PackActionInputs"),
]
test_pipeline = [
    dict(type="VideoInit"),
    dict(train_pipeline[1], test_mode=True),
    dict(type="VideoDecode", size=(120, 96)),
    dict(type="Resize", scale=(90, 72), keep_ratio=False),  # The actor is as large as in a typical training crop.
    dict(type="FormatShape", input_format="NCHW"),
    dict(type="PackActionInputs"),
]

data_root = "{{$BGDEBIAS_DATA:data/forest10_near}}"
dataset = dict(
    type="PairedVideoDataset",
    data_root=data_root,
    ann_file=f"{data_root}/labels.csv",
    view="overlap",  # Most test clips are from training sites, but show other actions there.
    multi_class=False,
)
train_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(dataset, split="train", pipeline=train_pipeline),
)
test_dataloader = dict(
    batch_size=8,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(dataset, split="test", pipeline=test_pipeline, test_mode=True),
)
del dataset

model = dict(
    type="ForegroundRecognizer",
    data_preprocessor=dict(type="ActionDataPreprocessor", mean=[123.675, 116.28, 103.53], std=[58.395, 57.12, 57.375]),
    backbone=dict(
        type="TSMBackbone",
        depth=18,
        pretrained="timm/resnet18.tv_in1k",
        num_segments=8,
        shift_div=4,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(2,),
    ),
    cls_head=dict(type="TSMHead", num_classes=10, in_channels=256, num_segments=8, dropout_ratio=0.2),
)
train_cfg = dict(type="PairedTrainLoop", max_epochs=14, global_batch_size=8)
optim_wrapper = dict(
    optimizer=dict(type="AdamW", lr=1e-3, weight_decay=0.05),
    paramwise_cfg=dict(custom_keys=dict(cls_head=dict(lr_mult=10.0))),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, end=1, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", begin=1, convert_to_iter_based=True),
]
auto_scale_lr = dict(enable=False, base_batch_size=8)

test_cfg = dict(type="PairedTestLoop")
test_evaluator = dict(type="AccMetric")
default_hooks = dict(pairs=dict(type="PairHook"), results=dict(type="ResultsHook"), checkpoint=dict(interval=5))
