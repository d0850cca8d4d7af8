# A small TSM, trained from scratch on the synthetic pairs from bgdebias/data/synthetic.py. It is a base for the methods
# in configs/fgbg, and is tested on new cameras.
_base_ = ["../fgbg/r18_ucf9.py"]

train_pipeline = [step for step in _base_.train_pipeline if step["type"] != "Flip"]
test_pipeline = _base_.test_pipeline
train_pipeline[2] = test_pipeline[2] = dict(type="VideoDecode", cache=False)  # The clips need no downscaling.

data_root = "{{$BGDEBIAS_DATA:data/planted}}"
dataset = dict(benchmark=None, data_root=data_root, ann_file=f"{data_root}/new.csv", view="disjoint", resplit=False)
train_dataloader = dict(dataset=dict(dataset, pipeline=train_pipeline))
test_dataloader = dict(dataset=dict(dataset, pipeline=test_pipeline))
del dataset

model = dict(
    backbone=dict(
        pretrained=None, frozen_stages=-1, shift_div=4, num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,)
    ),
    cls_head=dict(num_classes=4, in_channels=64, dropout_ratio=0.0),
)
train_cfg = dict(max_epochs=20)
optim_wrapper = dict(optimizer=dict(lr=0.1))
default_hooks = dict(checkpoint=dict(interval=10))
