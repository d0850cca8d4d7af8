# Table 5: iCaRL-CE with VideoMix. train_cfg.debias_from=0 gives half of the clips RandAug, without the blend.
_base_ = ["icarl_ce.py"]

train_pipeline = _base_.train_dataloader.dataset.pipeline
train_pipeline[3].prob = 0
train_pipeline[3].randaug = dict(train_pipeline[3].get("randaug") or {}, prob=0.5)
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
model = dict(data_preprocessor=dict(blending=dict(type="VideoMix", num_classes=_base_.model.cls_head.num_classes)))
