# Something-Something v2 with 84 classes and then 9 tasks of 10.
_base_ = ["../_base_/podnet_tsm.py"]

data_root = "{{$BGDEBIAS_DATA:data/ssv2}}"
test_pipeline = _base_.centre_pipeline  # TenCrop would mirror five crops, but direction determines the class.
train_dataloader = dict(dataset=dict(name="ssv2", data_root=data_root))
val_dataloader = dict(batch_size=32, dataset=dict(name="ssv2", data_root=data_root, pipeline=test_pipeline))
test_dataloader = val_dataloader

model = dict(
    backbone=dict(depth=50, pretrained="timm/resnet50.tv_in1k"),
    cls_head=dict(num_classes=174, in_channels=2048),
    distillation=[dict(type="StageDistillation", weight=0.5), dict(type="EmbeddingDistillation", weight=1.0)],
)
train_cfg = dict(base_classes=84, classes_per_task=10, global_batch_size=48, memory=dict(per_class=20))
auto_scale_lr = dict(enable=False, base_batch_size=48)
