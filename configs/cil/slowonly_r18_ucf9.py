# The paper's method on a 3D CNN: SlowOnly with a ResNet-18, inflated from ImageNet weights. The tasks, the clip size
# and the schedule are those of its base. For Video Swin and VideoMAE, see docs/incremental.md.
_base_ = ["tsm_r18_ucf9.py"]

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[1] = dict(type="UniformSample", clip_len=4)
test_pipeline[1] = dict(type="UniformSample", clip_len=4, test_mode=True)
train_pipeline[-2].input_format = test_pipeline[-2].input_format = "NCTHW"
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
train_cfg = dict(feature_pipeline=test_pipeline)

model = dict(
    data_preprocessor=dict(format_shape="NCTHW"),
    backbone=dict(
        _delete_=True, type="ResNet3dSlowOnly", depth=18, pretrained="timm/resnet18.tv_in1k", out_indices=(0, 1, 2, 3)
    ),
)
