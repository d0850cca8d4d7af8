# FAME (Ding et al., CVPR 2022) in its supervised form.
_base_ = ["{{$BGDEBIAS_BASE:plain.py}}"]

model = dict(data_preprocessor=dict(type="FAME", prob=0.5))
