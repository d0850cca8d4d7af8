# The main experiment as the authors' code runs it, in the three steps where that differs from their paper.
_base_ = ["tsm_r34_ucf101.py"]

train_cfg = dict(finetune=None)
train_pipeline = _base_.train_pipeline
train_pipeline[3].update(exclude_own=False, randaug=dict(n=2, m=10, statistics="frame"))
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
