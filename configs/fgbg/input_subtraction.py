# Table 2, F - B: the model's input is the signed or the absolute difference of each pair.
_base_ = ["{{$BGDEBIAS_BASE:slowonly_r50_panaf.py}}"]

model = dict(type="InputSubtractionRecognizer", absolute=False)
