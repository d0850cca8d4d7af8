# bgdebias's closed-form method on DINOv2, on the tasks of tsm_r18_ucf9.py. It is not directly comparable with the TSM
# configs.
_base_ = ["../_base_/encoder.py"]

dataset = dict(type="BenchmarkDataset", name="ucf101", data_root="{{$BGDEBIAS_DATA:data/ucf9}}")
train_dataloader = dict(num_workers=0, dataset=dataset)
val_dataloader = test_dataloader = dict(num_workers=0, dataset=dataset)
del dataset

model = dict(cls_head=dict(num_classes=9))
train_cfg = dict(base_classes=3, classes_per_task=2)
