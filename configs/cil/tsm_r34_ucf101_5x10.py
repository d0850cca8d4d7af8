# UCF-101 with 51 classes and then 10 tasks of 5.
_base_ = ["tsm_r34_ucf101.py"]

model = dict(
    distillation=[dict(type="StageDistillation", weight=0.01), dict(type="EmbeddingDistillation", weight=0.01)],
)
train_cfg = dict(classes_per_task=5)
