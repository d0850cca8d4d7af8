# HMDB-51, split 1, with 26 classes and then 5 tasks of 5.
_base_ = ["../_base_/podnet_tsm.py"]

data_root = "{{$BGDEBIAS_DATA:data/hmdb51}}"
train_dataloader = dict(dataset=dict(name="hmdb51", data_root=data_root))
val_dataloader = dict(dataset=dict(name="hmdb51", data_root=data_root))
test_dataloader = val_dataloader

model = dict(
    backbone=dict(depth=50, pretrained="timm/resnet50.tv_in1k"),
    cls_head=dict(num_classes=51, in_channels=2048),
    distillation=[dict(type="StageDistillation", weight=3.0), dict(type="EmbeddingDistillation", weight=0.1)],
)
train_cfg = dict(base_classes=26, classes_per_task=5, global_batch_size=48)
auto_scale_lr = dict(enable=False, base_batch_size=48)
