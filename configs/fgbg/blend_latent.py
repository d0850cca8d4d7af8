# Background blending plus latent subtraction. Both clips of a pair are blended with the same background from the pool.
_base_ = ["blend.py"]

model = dict(type="LatentSubtractionRecognizer", schedule="linear")
