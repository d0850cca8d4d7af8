# PODNet-Pixel: the paper's method without debiasing, and the base of the other methods. BGDEBIAS_BASE names the
# dataset's config, and train_cfg.debias_from=0 enables debiasing in any of them.
_base_ = ["{{$BGDEBIAS_BASE:tsm_r34_ucf101.py}}"]

# Only the base's own BackgroundDebias is disabled, so a transform that a derived config adds stays active.
train_pipeline = [
    dict(step, enabled=False) if step["type"] == "BackgroundDebias" else step
    for step in _base_.train_dataloader.dataset.pipeline
]
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
