# bgdebias's debiasing: ActorSwap composites the actor onto other cameras' backgrounds in training, and HighlightMotion
# highlights its motion in training and in testing.
_base_ = ["{{$BGDEBIAS_BASE:plain.py}}"]

swap = dict(type="ActorSwap", cut="difference", max_share=0.08, prob=0.9, recolour=0.3)
train_pipeline = _base_.train_dataloader.dataset.pipeline
train_pipeline.insert(3, swap)  # after the decoder
train_pipeline.insert(-2, dict(type="HighlightMotion"))
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
del swap

test_pipeline = _base_.test_dataloader.dataset.pipeline
test_pipeline.insert(-2, dict(type="HighlightMotion"))
test_dataloader = dict(dataset=dict(pipeline=test_pipeline))

if _base_.get("val_dataloader"):
    val_pipeline = _base_.val_dataloader.dataset.pipeline
    val_dataloader = dict(dataset=dict(pipeline=[*val_pipeline[:-2], dict(type="HighlightMotion"), *val_pipeline[-2:]]))
    del val_pipeline
