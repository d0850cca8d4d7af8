"""Deterministic, resumable training under mmengine's runner: staged loops, global batches and exact checkpoints."""

from .checkpointing import ResumableCheckpointHook
from .results_hook import ResultsHook
from .schedule import Schedule
from .train_loop import Stage, StagedTrainLoop

__all__ = ["ResultsHook", "ResumableCheckpointHook", "Schedule", "Stage", "StagedTrainLoop"]
