# The clips of Nguyen et al., 2024: one frame from each of 8 segments, at 224 pixels. A derived config sets the dataset.
train_pipeline = [
    dict(type="VideoInit"),
    dict(type="SampleFrames", clip_len=1, num_clips=8),
    dict(type="VideoDecode", size=256),  # A smaller video is upscaled only once, after the crop.
    dict(
        type="BackgroundDebias",
        prob=0.25,
        alpha=0.5,
        randaug=dict(n=2, m=10),
        crop=[
            dict(type="MultiScaleCrop", input_size=224, scales=(1, 0.875, 0.75, 0.66), num_fixed_crops=13),
            dict(type="Resize", scale=(224, 224), keep_ratio=False),
        ],
    ),
    dict(type="FormatShape", input_format="NCHW"),
    dict(type="PackActionInputs"),
]
_test_steps = [
    dict(type="VideoInit"),
    dict(type="SampleFrames", clip_len=1, num_clips=8, test_mode=True),
    dict(type="VideoDecode", size=256, cache=False),  # exact pixels, without the cache's JPEG compression
    dict(type="Resize", scale=(-1, 256)),
]
centre_pipeline = [*_test_steps, dict(type="CenterCrop", crop_size=224), *train_pipeline[-2:]]
test_pipeline = [*_test_steps, dict(type="TenCrop", crop_size=256), *train_pipeline[-2:]]
del _test_steps

train_dataloader = dict(
    batch_size=48,  # the maximum per process and forward pass; train_cfg has the global batch size
    num_workers=8,
    sampler=dict(type="DefaultSampler", shuffle=True),
    dataset=dict(type="BenchmarkDataset", split="train", pipeline=train_pipeline),
)
val_dataloader = dict(
    batch_size=4,
    num_workers=8,
    sampler=dict(type="DefaultSampler", shuffle=False),
    dataset=dict(type="BenchmarkDataset", split="test", pipeline=test_pipeline, test_mode=True),
)
test_dataloader = val_dataloader
