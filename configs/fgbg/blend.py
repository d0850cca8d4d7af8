# Background blending (Nguyen et al., 2024) with the paper's settings. The pool has the other training cameras'
# backgrounds.
_base_ = ["{{$BGDEBIAS_BASE:slowonly_r50_panaf.py}}"]

train_pipeline = _base_.train_dataloader.dataset.pipeline
train_pipeline.insert(-2, dict(type="BackgroundBlend", prob=0.25, alpha=0.5))
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
