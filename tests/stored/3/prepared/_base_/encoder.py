custom_imports = dict(imports=[
    'bgdebias',
])
default_hooks = dict(
    checkpoint=dict(
        interval=1, max_keep_ckpts=2, type='ResumableCheckpointHook'),
    incremental=dict(type='IncrementalHook'),
    logger=dict(ignore_last=False, interval=20, type='LoggerHook'),
    param_scheduler=dict(type='ParamSchedulerHook'))
default_scope = 'mmaction'
env_cfg = dict(
    cudnn_benchmark=False,
    dist_cfg=dict(backend='nccl', timeout=1800),
    mp_cfg=dict(mp_start_method='fork', opencv_num_threads=0))
load_from = None
log_level = 'INFO'
log_processor = dict(type='LogProcessor', window_size=20)
model = dict(
    backbone=dict(
        fast=True, frames=4, name='facebook/dinov2-small', type='HubEncoder'),
    cls_head=dict(
        by_direction=True,
        shrinkage=dict(
            gait=0.5, limbs=0.5, parts=0.5, pattern=0.3, rhythm=0.1, speed=10),
        trusted=[
            'rhythm',
            'pattern',
            'parts',
            'limbs',
            'gait',
            'speed',
        ],
        type='HeldOutCameraHead'),
    data_preprocessor=dict(
        format_shape='NCHW',
        mean=[
            123.675,
            116.28,
            103.53,
        ],
        std=[
            58.395,
            57.12,
            57.375,
        ],
        type='ActionDataPreprocessor'),
    localizer_encoder=dict(
        fast=True,
        frames=1,
        layers=9,
        name='facebook/dinov2-small',
        type='HubEncoder'),
    neck=dict(in_channels=384, type='TrackedActorFeatures'),
    side=112,
    type='TrackedActorRecognizer')
optim_wrapper = dict(optimizer=dict(lr=0, type='SGD'))
param_scheduler = []
resume = False
test_cfg = dict(type='IncrementalTestLoop')
test_dataloader = dict(
    batch_size=4,
    dataset=dict(
        pipeline=[
            dict(type='VideoInit'),
            dict(
                clip_len=1,
                num_clips=32,
                test_mode=True,
                type='SampleActiveFrames'),
            dict(cache=False, size=480, type='VideoDecode'),
            dict(type='TrackActors'),
            dict(input_format='NCHW', type='FormatShape'),
            dict(algorithm_keys=[
                'motion',
            ], type='PackActionInputs'),
        ],
        test_mode=True),
    num_workers=8)
test_evaluator = dict(type='IncrementalAccuracy')
test_pipeline = [
    dict(type='VideoInit'),
    dict(clip_len=1, num_clips=32, test_mode=True, type='SampleActiveFrames'),
    dict(cache=False, size=480, type='VideoDecode'),
    dict(type='TrackActors'),
    dict(input_format='NCHW', type='FormatShape'),
    dict(algorithm_keys=[
        'motion',
    ], type='PackActionInputs'),
]
train_cfg = dict(
    class_order_seed=1000,
    feature_pipeline=[
        dict(type='VideoInit'),
        dict(
            clip_len=1,
            num_clips=32,
            test_mode=True,
            type='SampleActiveFrames'),
        dict(cache=False, size=480, type='VideoDecode'),
        dict(type='TrackActors'),
        dict(input_format='NCHW', type='FormatShape'),
        dict(algorithm_keys=[
            'motion',
        ], type='PackActionInputs'),
    ],
    global_batch_size=840,
    max_epochs=0,
    type='IncrementalTrainLoop')
train_dataloader = dict(
    batch_size=4,
    dataset=dict(pipeline=[
        dict(type='VideoInit'),
        dict(
            clip_len=1,
            num_clips=32,
            test_mode=True,
            type='SampleActiveFrames'),
        dict(cache=False, size=480, type='VideoDecode'),
        dict(type='TrackActors'),
        dict(input_format='NCHW', type='FormatShape'),
        dict(algorithm_keys=[
            'motion',
        ], type='PackActionInputs'),
    ]),
    num_workers=8)
val_cfg = dict(type='IncrementalValLoop')
val_dataloader = dict(
    batch_size=4,
    dataset=dict(
        pipeline=[
            dict(type='VideoInit'),
            dict(
                clip_len=1,
                num_clips=32,
                test_mode=True,
                type='SampleActiveFrames'),
            dict(cache=False, size=480, type='VideoDecode'),
            dict(type='TrackActors'),
            dict(input_format='NCHW', type='FormatShape'),
            dict(algorithm_keys=[
                'motion',
            ], type='PackActionInputs'),
        ],
        test_mode=True),
    num_workers=8)
val_evaluator = dict(type='IncrementalAccuracy')
visualizer = dict(
    type='ActionVisualizer', vis_backends=[
        dict(type='LocalVisBackend'),
    ])
