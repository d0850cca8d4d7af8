# StillMix (Li et al., ICCV 2023). Its reference network is the TSM of plain.py without the temporal shift, on a shorter
# schedule than the authors'.
_base_ = ["{{$BGDEBIAS_BASE:plain.py}}"]

reference = dict(
    backbone=dict(
        type="TSMBackbone",
        depth=18,
        pretrained="timm/resnet18.tv_in1k",
        is_shift=False,
        num_stages=3,
        strides=(1, 2, 2),
        dilations=(1, 1, 1),
        out_indices=(2,),
    ),
    size=80,
    epochs=10,
    batch_size=16,
    lr=0.1,
    milestones=(6, 8),
)
default_hooks = dict(stillmix=dict(type="StillMix", prob=0.5, keep=0.5, beta=(200, 200), reference=reference))
del reference
