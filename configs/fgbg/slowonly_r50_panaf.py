# The paper's 3D R50 baseline, on foregrounds alone.
_base_ = ["../_base_/panaf.py"]

model = dict(
    pretrained=(
        "https://download.openmmlab.com/mmaction/v1.0/recognition/slowonly/"
        "slowonly_r50_8xb16-8x8x1-256e_kinetics400-rgb/"
        "slowonly_r50_8xb16-8x8x1-256e_kinetics400-rgb_20220901-2132fc87.pth"
    ),
    backbone=dict(type="ResNet3dSlowOnly", depth=50, pretrained=None),
    cls_head=dict(type="I3DHead", in_channels=2048, dropout_ratio=0.5),
)
