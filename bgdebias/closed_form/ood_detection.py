"""Out-of-distribution (OOD) detection by the distance to the nearest class mean.

A linear classifier is overconfident far from its training data. The OOD score is the log of a weighted squared
distance, in which each feature block counts as much as it does in the class scores. So a new scene does not raise the
score of a model that ignores the scene. The thresholds are calibrated on the out-of-fold scores of the training clips.
They have wide margins, and detect far-OOD clips only. `open_set` detects the clips of unknown classes.

Shapes: N clips, D features, K classes.
"""

import math

import torch
from torch import Tensor

# Quantile of the held-out OOD scores up to which the class probabilities stay unchanged.
OOD_LOWER_QUANTILE = 0.95
# Quantile of the held-out OOD scores beyond which a clip gets no label.
OOD_UPPER_QUANTILE = 0.995
# Cap on a class's total sample weight in those quantiles, in clips.
MAX_CLASS_WEIGHT = 10
# With fewer held-out clips, OOD detection is disabled.
MIN_CALIBRATION_CLIPS = 5
# A small sample underestimates the tail, so the thresholds get a margin that is inversely proportional to its size. At
# this effective sample size, the margin equals the range from the median to the upper quantile.
MARGIN_CLIP_COUNT = 15
# Lower bound on that range, so that nearly identical training clips do not make every other clip an outlier.
MIN_SCORE_RANGE = 0.5
# Lower bound on the difference between the two thresholds, by which `compute_confidence` divides.
MIN_THRESHOLD_GAP = 0.01


def compute_squared_distances(
    features: Tensor, class_means: Tensor, variance_factors: Tensor, feature_weights: Tensor
) -> Tensor:
    """Compute the weighted squared distance of each clip to each class mean.

    Args:
        features: `[N, D]`.
        class_means: `[K, D]`.
        variance_factors: From `compute_variance_factors`, `[K]`. Each divides the squared distance to its class.
        feature_weights: The weight of each feature's squared difference, `[D]`.

    Returns:
        Positive distances `[N, K]`, which are infinite for a class without clips.
    """
    weighted = features * feature_weights
    squared_norms = (weighted * features).sum(dim=1, keepdim=True)
    squared_distances = squared_norms - 2 * weighted @ class_means.T + class_means.square() @ feature_weights
    squared_distances = torch.where(variance_factors > 0, squared_distances / variance_factors.clamp(min=1), torch.inf)
    return squared_distances.clamp(min=1e-6)


def compute_ood_score(squared_distances: Tensor) -> Tensor:
    """Compute the log of each clip's smallest distance in `squared_distances` `[N, K]`.

    Returns:
        Scores of shape `[N]`. Higher values are further out of distribution.
    """
    return squared_distances.amin(dim=1).log()


def compute_variance_factors(camera_counts: Tensor) -> Tensor:
    """Compute the factor by which the estimation error of each class mean inflates a squared distance.

    Args:
        camera_counts: The number of cameras that recorded each class, `[K]`.

    Returns:
        `1 + 1 / camera_counts`, with 0 for a class without clips.
    """
    return torch.where(camera_counts > 0, 1 + 1 / camera_counts.clamp(min=1), 0)


def compute_sample_weights(labels: Tensor) -> Tensor:
    """Compute weights `[N]` from `labels` `[N, K]`, such that no class exceeds `MAX_CLASS_WEIGHT`.

    Otherwise a thousand nearly identical blank clips would set the thresholds, and make the animals outliers.
    """
    class_counts = labels.sum(dim=0).double()
    class_weights = class_counts.clamp(max=MAX_CLASS_WEIGHT) / class_counts.clamp(min=1)
    return (labels * class_weights).amax(dim=1)


def compute_weighted_quantile(scores: Tensor, sample_weights: Tensor, level: float) -> float:
    """Return the lowest of `scores` `[N]` at which the cumulative fraction of `sample_weights` reaches `level`."""
    sorted_scores, order = scores.sort()
    cumulative_weights = sample_weights[order].cumsum(dim=0)
    return float(sorted_scores[cumulative_weights >= level * cumulative_weights[-1]][0])


def compute_class_separation(class_means: Tensor, feature_weights: Tensor) -> float:
    """Compute the median log squared distance from each of `class_means` `[K, D]` to its nearest neighbor.

    With fewer than two classes, return negative infinity.
    """
    if len(class_means) < 2:
        return -math.inf
    scaled_means = class_means * feature_weights.sqrt()
    distances = torch.cdist(scaled_means, scaled_means).fill_diagonal_(torch.inf)
    return float(distances.amin(dim=1).median().square().log())


def calibrate_ood_thresholds(
    ood_scores: Tensor, sample_weights: Tensor, class_separation: float, effective_sample_ratio: float = 1
) -> Tensor:
    """Set the two OOD thresholds from weighted quantiles of the held-out scores, plus a small-sample margin.

    Args:
        ood_scores: The out-of-fold score of each training clip, `[N]`.
        sample_weights: From `compute_sample_weights`, `[N]`.
        class_separation: From `compute_class_separation`. It bounds the thresholds from below: however similar the
            training clips are, a clip that is closer to a class than the neighboring class is must not be rejected.
        effective_sample_ratio: The effective sample size per clip, in (0, 1]. Many clips from few cameras say little
            about the scores at a new camera.

    Returns:
        The score at which the confidence starts to fall, and that at which it reaches 0, `[2]`. With fewer than
        `MIN_CALIBRATION_CLIPS` clips of nonzero weight, the result of `make_disabled_thresholds`.
    """
    clip_count = int(sample_weights.count_nonzero())
    if clip_count < MIN_CALIBRATION_CLIPS:
        return make_disabled_thresholds()
    median, lower_quantile, upper_quantile = (
        compute_weighted_quantile(ood_scores, sample_weights, level)
        for level in (0.5, OOD_LOWER_QUANTILE, OOD_UPPER_QUANTILE)
    )
    margin = max(upper_quantile - median, MIN_SCORE_RANGE) * MARGIN_CLIP_COUNT / (effective_sample_ratio * clip_count)
    lower_threshold = max(lower_quantile + margin, class_separation - math.log(2))  # half the squared distance
    upper_threshold = max(upper_quantile + margin, class_separation, lower_threshold + MIN_THRESHOLD_GAP)
    return torch.tensor([lower_threshold, upper_threshold])


def make_disabled_thresholds() -> Tensor:
    """Return thresholds `[2]` that no OOD score reaches."""
    return torch.tensor([1000.0, 2000.0])


def compute_confidence(ood_scores: Tensor, thresholds: Tensor) -> Tensor:
    """Map `ood_scores` `[N]` to confidences: 1 up to the lower threshold, falling linearly to 0 at the upper one."""
    return ((thresholds[1] - ood_scores) / (thresholds[1] - thresholds[0])).clamp(0, 1)
