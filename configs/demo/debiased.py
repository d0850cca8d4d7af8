# The model of `bgdebias demo`: a small TSM, trained from scratch on synthetic clips. The class is a ball's direction,
# and the scene's color is a shortcut to it. That shortcut is so strong that more clips are blended than the paper's
# 25%.
_base_ = ["../_base_/podnet_tsm.py"]

train_pipeline = [
    dict(type="VideoInit"),
    dict(type="SampleFrames", clip_len=1, num_clips=6),
    dict(type="VideoDecode", cache=False),
    dict(type="BackgroundDebias", prob=0.9, alpha=0.5),
    dict(type="FormatShape", input_format="NCHW"),
    dict(type="PackActionInputs"),
]
test_pipeline = centre_pipeline = [
    dict(type="VideoInit"),
    dict(type="SampleFrames", clip_len=1, num_clips=6, test_mode=True),
    dict(type="VideoDecode", cache=False),
    *train_pipeline[-2:],
]

data_root = "{{$BGDEBIAS_DATA:bgdebias_demo/clips}}"
dataset = dict(_delete_=True, type="VideoListDataset", data_root=data_root, classes=f"{data_root}/classes.txt")
train_dataloader = dict(
    num_workers=0, dataset=dict(dataset, ann_file=f"{data_root}/train.txt", pipeline=train_pipeline)
)
val_dataloader = dict(
    batch_size=32,
    num_workers=0,
    dataset=dict(dataset, ann_file=f"{data_root}/familiar.txt", pipeline=test_pipeline, test_mode=True),
)
test_dataloader = dict(val_dataloader, dataset=dict(val_dataloader["dataset"], ann_file=f"{data_root}/swapped.txt"))
del dataset

model = dict(
    backbone=dict(
        depth=18,
        pretrained=None,
        num_segments=6,
        shift_div=4,
        num_stages=1,
        strides=(1,),
        dilations=(1,),
        out_indices=(0,),
    ),
    cls_head=dict(num_classes=4, in_channels=64, dropout_ratio=0.0, loss_cls=dict(eta=8.0)),
    distillation=[dict(type="StageDistillation", weight=0.1), dict(type="EmbeddingDistillation", weight=0.01)],
)
train_cfg = dict(
    base_classes=3,
    classes_per_task=1,
    global_batch_size=16,
    max_epochs=20,
    memory=dict(per_class=20),
    later_tasks=dict(max_epochs=12),
    finetune=dict(max_epochs=12),
    feature_pipeline=test_pipeline,
)
optim_wrapper = dict(optimizer=dict(lr=0.03))
param_scheduler = [dict(type="CosineAnnealingLR", convert_to_iter_based=True)]
auto_scale_lr = dict(enable=False, base_batch_size=16)
default_hooks = dict(checkpoint=dict(interval=10))
