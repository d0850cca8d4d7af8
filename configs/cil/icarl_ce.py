# iCaRL with cross-entropy, as in Tables 5 and 8. It is evaluated by the nearest class mean (NME).
_base_ = ["icarl.py"]

model = dict(
    cls_head=dict(loss_cls=dict(type="CrossEntropyLoss"), learns="new_videos"),
    distillation=[dict(type="SoftmaxDistillation", adaptive=False)],
)
