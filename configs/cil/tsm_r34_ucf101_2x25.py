# UCF-101 with 51 classes and then 25 tasks of 2.
_base_ = ["tsm_r34_ucf101_5x10.py"]

train_cfg = dict(classes_per_task=2)
