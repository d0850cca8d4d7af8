"""Backbones, encoders, heads, losses, distillation terms and recognizers. Importing this package registers them."""

from . import tcd
from .backbones import TSMBackbone
from .distillation import Distillation, EmbeddingDistillation, Outputs, StageDistillation
from .encoders import HubEncoder
from .heads import IncrementalHead, LinearHead, LSCHead
from .incremental_recognizer import IncrementalRecognizer
from .latent_subtraction import InputSubtractionRecognizer, LatentSubtractionRecognizer
from .losses import NCALoss
from .paired_recognizers import DualStreamRecognizer, ForegroundRecognizer, MLPHead

__all__ = [
    "Distillation",
    "DualStreamRecognizer",
    "EmbeddingDistillation",
    "ForegroundRecognizer",
    "HubEncoder",
    "IncrementalHead",
    "IncrementalRecognizer",
    "InputSubtractionRecognizer",
    "LSCHead",
    "LatentSubtractionRecognizer",
    "LinearHead",
    "MLPHead",
    "NCALoss",
    "Outputs",
    "StageDistillation",
    "TSMBackbone",
    "tcd",
]
