# Learning without Memorizing (Dhar et al., 2019).
_base_ = ["lwf_mc.py"]

model = dict(
    cls_head=dict(loss_cls=dict(type="CrossEntropyLoss")),
    distillation=[dict(type="SigmoidDistillation", adaptive=False), dict(type="AttentionDistillation", adaptive=False)],
)
