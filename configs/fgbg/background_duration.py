# Figure 5: background frames are appended to each training clip. The paper sweeps lambda over 0, 0.5, 1, 2, 4, ...,
# 128.
_base_ = ["{{$BGDEBIAS_BASE:slowonly_r50_panaf.py}}"]

train_dataloader = dict(dataset=dict(background_duration=1))
