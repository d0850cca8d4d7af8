# The paper's MViT-V2 baseline, on foregrounds alone.
_base_ = ["../_base_/panaf.py"]

model = dict(
    pretrained=(
        "https://download.openmmlab.com/mmaction/v1.0/recognition/mvit/"
        "converted/"
        "mvit-small-p244_16x4x1_kinetics400-rgb_20221021-9ebaaeed.pth"
    ),
    data_preprocessor=dict(mean=[114.75] * 3, std=[57.375] * 3),  # as these weights were trained
    # spatial_size must match the checkpoint's position embeddings. The paper averages the tokens.
    backbone=dict(type="MViT", arch="small", drop_path_rate=0.2, spatial_size=224, output_cls_token=False),
    cls_head=dict(type="MViTHead", in_channels=768, with_cls_token=False),
)
train_dataloader = dict(batch_size=6)
optim_wrapper = dict(
    optimizer=dict(_delete_=True, type="AdamW", lr=1e-4, weight_decay=0.05),
    paramwise_cfg=dict(norm_decay_mult=0.0, bias_decay_mult=0.0),  # as in mmaction2's own MViT configs
    clip_grad=dict(max_norm=1.0),
)
param_scheduler = [
    dict(type="LinearLR", start_factor=0.01, end=30, convert_to_iter_based=True),
    dict(type="CosineAnnealingLR", begin=30, convert_to_iter_based=True),
]
