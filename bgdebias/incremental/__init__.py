"""Class-incremental learning with exemplar replay under mmengine's runner (Nguyen et al., 2024)."""

from .evaluation_loops import IncrementalTestLoop, IncrementalValLoop
from .hooks import IncrementalHook, IncrementalLogProcessor, IncrementalTimerHook
from .memory import CondensedMemory, ExemplarMemory, ListedMemory
from .train_loop import ContinuedTrainLoop, IncrementalTrainLoop

__all__ = [
    "CondensedMemory",
    "ContinuedTrainLoop",
    "ExemplarMemory",
    "IncrementalHook",
    "IncrementalLogProcessor",
    "IncrementalTestLoop",
    "IncrementalTimerHook",
    "IncrementalTrainLoop",
    "IncrementalValLoop",
    "ListedMemory",
]
