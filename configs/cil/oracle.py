# The upper bound: every earlier video is kept.
_base_ = ["podnet_pixel.py"]

model = dict(distillation=[])
train_cfg = dict(memory=dict(per_class="all"), finetune=None)
