# The baseline, sized for two CPU cores: a TSM ResNet-18 on 4 frames of 96 pixels. UCF-101's groups are the cameras, and
# each clip's temporal median is its background. The schedule was chosen with `holdout=0.2` on the datasets.
_base_ = ["../_base_/pairs.py"]

train_pipeline = [
    dict(type="VideoInit"),
    dict(type="SampleFrames", clip_len=1, num_clips=4),
    dict(type="VideoDecode", size=(96, 96)),
    dict(type="Flip", flip_ratio=0.5),
    dict(type="FormatShape", input_format="NCHW"),
    dict(type="PackActionInputs"),
]
test_pipeline = [train_pipeline[0], dict(train_pipeline[1], test_mode=True), train_pipeline[2], *train_pipeline[4:]]

data_root = "{{$BGDEBIAS_DATA:data/ucf9}}"
view = "{{$BGDEBIAS_VIEW:disjoint}}"  # UCF-101's own split is disjoint; the overlapping one is made from the same clips
dataset = dict(
    type="PairedVideoDataset", benchmark="ucf101", data_root=data_root, view=view, resplit=view != "disjoint"
)
train_dataloader = dict(
    batch_size=16,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(dataset, split="train", pipeline=train_pipeline),
)
test_dataloader = dict(
    batch_size=16,
    num_workers=0,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(dataset, split="test", pipeline=test_pipeline, test_mode=True),
)
del dataset

model = dict(
    backbone=dict(type="TSMBackbone", depth=18, pretrained="timm/resnet18.tv_in1k", num_segments=4, frozen_stages=1),
    cls_head=dict(type="TSMHead", num_classes=9, in_channels=512, num_segments=4, dropout_ratio=0.5),
)
train_cfg = dict(max_epochs=5, global_batch_size=16)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.03, momentum=0.9, weight_decay=1e-4))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, end=1, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", begin=1, convert_to_iter_based=True),
]
auto_scale_lr = dict(enable=False, base_batch_size=16)
