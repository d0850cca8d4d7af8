"""Published debiasing methods that are not pipeline transforms. Importing this package registers them."""

from .albar import ALBARForegroundRecognizer, ALBARRecognizer2D, ALBARRecognizer3D
from .fame import FAME
from .stillmix import StillMix

__all__ = ["FAME", "ALBARForegroundRecognizer", "ALBARRecognizer2D", "ALBARRecognizer3D", "StillMix"]
