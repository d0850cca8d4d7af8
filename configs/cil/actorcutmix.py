# Table 5: iCaRL-CE with ActorCutMix on half of the clips, and RandAug on the others, as in the authors' code.
# tools/detect_people.py makes the boxes.
_base_ = ["icarl_ce.py"]

train_pipeline = _base_.train_dataloader.dataset.pipeline
boxes = f"{_base_.train_dataloader.dataset.data_root}/boxes"
train_pipeline.insert(3, dict(type="ActorCutMix", boxes=boxes, prob=0.5, randaug=dict(n=2, m=10)))
del boxes
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
