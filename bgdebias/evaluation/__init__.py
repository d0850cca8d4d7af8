"""Classification metrics, their confidence intervals, and their summaries as text."""

from .metrics import AveragePrecision, BackgroundToForegroundRatio, IncrementalAccuracy

__all__ = ["AveragePrecision", "BackgroundToForegroundRatio", "IncrementalAccuracy"]
