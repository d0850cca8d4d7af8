# The paper's main experiment: latent subtraction on the 3D R50, with the linear schedule, in the disjoint view.
_base_ = ["slowonly_r50_panaf.py"]

model = dict(type="LatentSubtractionRecognizer", schedule="linear")
