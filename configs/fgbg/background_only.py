# Table 1, B: train on the backgrounds, under the foregrounds' labels, and test on foregrounds.
_base_ = ["{{$BGDEBIAS_BASE:slowonly_r50_panaf.py}}"]

train_dataloader = dict(dataset=dict(background_only=True))
