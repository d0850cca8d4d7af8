# Something-Something v2 with 84 classes and then 18 tasks of 5.
_base_ = ["tsm_r50_ssv2.py"]

train_cfg = dict(classes_per_task=5)
