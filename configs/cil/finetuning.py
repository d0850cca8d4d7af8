# The lower bound: no memory and no distillation.
_base_ = ["podnet_pixel.py"]

model = dict(distillation=[])
train_cfg = dict(memory=None)
