# Latent subtraction (Brookes et al., CVPR 2025), with each clip's temporal median as its background.
_base_ = ["{{$BGDEBIAS_BASE:plain.py}}"]

model = dict(type="LatentSubtractionRecognizer", schedule="linear")
