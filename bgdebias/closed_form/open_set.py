"""Open-set recognition: rejecting the clips of unknown classes by their relative distance to the nearest class mean.

A new camera moves a clip away from all class means, whereas a clip of an unknown class is about equally far from each.
So the distance to the nearest mean is divided by a power of the mean distance to all of them. The thresholds are
quantiles of the scores at held-out cameras, so they bound the rejection rate of the known classes at a new camera.

Shapes: N clips, K classes.
"""

import math

import torch
from torch import Tensor

from .ood_detection import MIN_CALIBRATION_CLIPS, compute_sample_weights, compute_weighted_quantile
from .training_set import count_by_group

# Exponent of the mean distance. At 1 the score is a pure ratio, which also rejects typical clips between two similar
# classes. At 0 it is the OOD score.
MEAN_DISTANCE_EXPONENT = 0.75
# A clip is never rejected if its nearest distance is below this fraction of its mean distance. Otherwise perfectly
# separated classes would lose `TARGET_REJECTION_RATE` of their clips too.
MIN_DISTANCE_RATIO = 0.25
# Fraction of the held-out clips that is rejected, if there are enough of them.
TARGET_REJECTION_RATE = 0.06
# With fewer clips the fraction is lower, so that the rate on new clips exceeds this value with a probability of at most
# `SIGNIFICANCE_LEVEL`.
MAX_REJECTION_RATE = 0.1
SIGNIFICANCE_LEVEL = 0.1
# Upper bound on the fraction of one class's held-out clips that exceeds the threshold of that class.
MAX_CLASS_REJECTION_RATE = 0.15
# A threshold that no score reaches.
DISABLED_THRESHOLD = 1000.0


def compute_relative_score(squared_distances: Tensor) -> Tensor:
    """Compute the log of the relative distance to the nearest class mean.

    Args:
        squared_distances: From `compute_squared_distances`, `[N, K]`.

    Returns:
        Scores of shape `[N]`. Higher values are more likely to be of an unknown class.
    """
    mean_distances = _compute_mean_distance(squared_distances)
    return squared_distances.amin(dim=1).log() - MEAN_DISTANCE_EXPONENT * mean_distances.log()


def detect_unknown_clips(squared_distances: Tensor, thresholds: Tensor) -> Tensor:
    """Return which clips exceed the threshold of their nearest class, as bool `[N]`.

    Args:
        squared_distances: From `compute_squared_distances`, `[N, K]`.
        thresholds: From `calibrate_relative_thresholds`, `[K]`.

    Example:
        >>> detect_unknown_clips(torch.tensor([[1.0, 3.0], [3.0, 3.0]]), thresholds=torch.zeros(2)).tolist()
        [False, True]
    """
    nearest_distances, nearest_classes = squared_distances.min(dim=1)
    is_clear = nearest_distances < MIN_DISTANCE_RATIO * _compute_mean_distance(squared_distances)
    return ~is_clear & (compute_relative_score(squared_distances) > thresholds[nearest_classes])


def calibrate_relative_thresholds(scores: Tensor, labels: Tensor, cameras: Tensor) -> Tensor:
    """Set one threshold from a class-balanced quantile, and raise it for the classes that would lose too many clips.

    Args:
        scores: The result of `compute_relative_score` for each clip while its camera is held out, `[N]`.
        labels: bool `[N, K]`, with at least one label for each clip.
        cameras: The camera ID of each clip, `[N]`.

    Returns:
        The threshold of each class, `[K]`. With fewer than `MIN_CALIBRATION_CLIPS` clips, `DISABLED_THRESHOLD`.
    """
    from scipy.stats import binom

    if len(scores) < MIN_CALIBRATION_CLIPS:
        return torch.full((labels.shape[1],), DISABLED_THRESHOLD)
    sample_weights = compute_sample_weights(labels)
    sample_size = _estimate_effective_sample_size(sample_weights, labels, cameras)
    # The distribution-free tolerance limit (Wilks, 1941) is the order statistic with this many scores above it.
    exceedance_count = float(binom.ppf(SIGNIFICANCE_LEVEL, round(sample_size), MAX_REJECTION_RATE)) - 1
    rejection_rate = min(TARGET_REJECTION_RATE, max(0, exceedance_count) / sample_size)
    threshold = compute_weighted_quantile(scores, sample_weights, 1 - rejection_rate)
    # Below this sample size not even the maximum is such a limit, so the tail is extrapolated.
    min_sample_size = math.log(SIGNIFICANCE_LEVEL) / math.log(1 - MAX_REJECTION_RATE)
    score_range = threshold - compute_weighted_quantile(scores, sample_weights, 0.5)
    threshold += score_range * max(0, min_sample_size / sample_size - 1)

    thresholds = torch.full((labels.shape[1],), threshold)
    for label in labels.any(dim=0).nonzero()[:, 0]:
        class_quantile = float(scores[labels[:, label]].quantile(1 - MAX_CLASS_REJECTION_RATE))
        thresholds[label] = max(threshold, class_quantile)
    return thresholds


def _compute_mean_distance(squared_distances: Tensor) -> Tensor:
    """Average `squared_distances` `[N, K]` over the classes that have clips."""
    return squared_distances.where(squared_distances.isfinite(), torch.nan).nanmean(dim=1)


def _estimate_effective_sample_size(sample_weights: Tensor, labels: Tensor, cameras: Tensor) -> float:
    """Apply Kish's formula, with the n correlated clips of one camera and class counted as sqrt(n) samples."""
    cell_sizes = count_by_group(labels, cameras)[cameras.unique(return_inverse=True)[1], labels.byte().argmax(dim=1)]
    return float(sample_weights.sum().square() / (sample_weights.square() * cell_sizes.sqrt()).sum())
