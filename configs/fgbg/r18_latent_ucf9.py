# Latent subtraction, sized for two CPU cores.
_base_ = ["r18_ucf9.py"]

model = dict(type="LatentSubtractionRecognizer", schedule="linear")
