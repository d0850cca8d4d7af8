# PODNet-Pixel with the debiasing of bias/recommended.py instead of the paper's.
_base_ = ["tsm_r18_forest10.py"]

steps = _base_.train_pipeline
swap = dict(type="ActorSwap", cut="difference", max_share=0.08, prob=0.9, recolour=0.3)
highlight = dict(type="HighlightMotion")
train_pipeline = [*steps[:3], swap, *steps[3].crop, highlight, *steps[-2:]]
test_pipeline = [*_base_.test_pipeline[:-2], highlight, *_base_.test_pipeline[-2:]]
del steps, swap, highlight

train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(pipeline=test_pipeline))
train_cfg = dict(feature_pipeline=test_pipeline)
