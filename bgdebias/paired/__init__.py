"""Training and testing on foreground/background pairs (Brookes et al., "The PanAf-FGBG Dataset", CVPR 2025)."""

from .dataset import PairedVideoDataset
from .loops import PairedTestLoop, PairedTrainLoop, PairHook

__all__ = ["PairHook", "PairedTestLoop", "PairedTrainLoop", "PairedVideoDataset"]
