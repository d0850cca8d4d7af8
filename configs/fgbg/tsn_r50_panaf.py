# The paper's 2D R50 baseline, on foregrounds alone.
_base_ = ["../_base_/panaf.py"]

model = dict(
    pretrained=(
        "https://download.openmmlab.com/mmaction/v1.0/recognition/tsn/"
        "tsn_imagenet-pretrained-r50_8xb32-1x1x8-100e_kinetics400-rgb/"
        "tsn_imagenet-pretrained-r50_8xb32-1x1x8-100e_kinetics400-rgb_20220906-2692d16c.pth"
    ),
    data_preprocessor=dict(format_shape="NCHW"),
    backbone=dict(type="ResNet", depth=50),
    cls_head=dict(type="TSNHead", in_channels=2048, dropout_ratio=0.4),
)

train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[-2].input_format = test_pipeline[-2].input_format = "NCHW"
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
