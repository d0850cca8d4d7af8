# PanAf-FGBG as in Brookes et al., CVPR 2025. The hyperparameters are those of the authors' code; docs/pairs.md lists
# where paper and code differ. BGDEBIAS_VIEW is "disjoint" or "overlap".
_base_ = ["pairs.py"]

train_pipeline = [
    dict(type="VideoInit"),
    dict(type="UniformSample", clip_len=16),
    dict(type="VideoDecode", size=(256, 256)),
    dict(type="FormatShape", input_format="NCTHW"),
    dict(type="PackActionInputs"),
]
test_pipeline = [
    dict(type="VideoInit"),
    dict(type="UniformSample", clip_len=16, test_mode=True),
    dict(type="VideoDecode", size=(256, 256), cache=False),  # no JPEG compression of the clip or its background
    dict(type="FormatShape", input_format="NCTHW"),
    dict(type="PackActionInputs"),
]

data_root = "{{$BGDEBIAS_DATA:data/panaf}}"
view = "{{$BGDEBIAS_VIEW:disjoint}}"
dataset = dict(
    type="PairedVideoDataset",
    data_root=f"{data_root}/videos",
    ann_file=f"{data_root}/annotations/{view}.csv",
    view=view,
    background="paired",
    classes=[
        *("aggression", "bipedal", "camera_reaction", "climbing", "display", "feeding", "grooming", "object_carrying"),
        *("piloerection", "playing", "resting", "tool_use", "travel", "vocalisation"),
    ],
)
# batch_size is the maximum per process and forward pass; train_cfg has the global batch size.
loader = dict(batch_size=12, num_workers=8, sampler=dict(type="DefaultSampler", shuffle=False))
train_dataloader = dict(loader, dataset=dict(dataset, split="train", pipeline=train_pipeline))
train_dataloader["sampler"] = dict(type="DefaultSampler", shuffle=True)
val_dataloader = dict(loader, dataset=dict(dataset, split="val", pipeline=test_pipeline, test_mode=True))
test_dataloader = dict(loader, dataset=dict(dataset, split="test", pipeline=test_pipeline, test_mode=True))
del dataset, loader

model = dict(data_preprocessor=dict(format_shape="NCTHW"), cls_head=dict(num_classes=14))
train_cfg = dict(max_epochs=300, global_batch_size=336, val_interval=10)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.25, momentum=0.9, weight_decay=1e-4))
param_scheduler = [
    dict(type="LinearLR", start_factor=0.1, end=5, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", begin=5, convert_to_iter_based=True),
]
val_cfg = dict(type="ValLoop")
val_evaluator = dict(type="AveragePrecision")
auto_scale_lr = dict(enable=False, base_batch_size=336)
