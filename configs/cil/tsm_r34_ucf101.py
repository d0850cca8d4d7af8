# The paper's main experiment: UCF-101, split 1, with 51 classes and then 5 tasks of 10.
_base_ = ["../_base_/podnet_tsm.py"]

data_root = "{{$BGDEBIAS_DATA:data/ucf101}}"
train_dataloader = dict(dataset=dict(name="ucf101", data_root=data_root))
val_dataloader = dict(dataset=dict(name="ucf101", data_root=data_root))
test_dataloader = val_dataloader

model = dict(
    cls_head=dict(num_classes=101),
    distillation=[dict(type="StageDistillation", weight=1.0), dict(type="EmbeddingDistillation", weight=0.01)],
)
train_cfg = dict(base_classes=51, classes_per_task=10, global_batch_size=96)
auto_scale_lr = dict(enable=False, base_batch_size=96)
