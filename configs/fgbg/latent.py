# Table 2: latent subtraction. The schedule is "linear", "exponential" or "constant", the paper's "None".
_base_ = ["{{$BGDEBIAS_BASE:slowonly_r50_panaf.py}}"]

model = dict(type="LatentSubtractionRecognizer", schedule="linear")
