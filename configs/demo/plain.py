# The demo's baseline: the same model, tasks and schedule, without debiasing.
_base_ = ["debiased.py"]

train_pipeline = [step for step in _base_.train_pipeline if step["type"] != "BackgroundDebias"]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
