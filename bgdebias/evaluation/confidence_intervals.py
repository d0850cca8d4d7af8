"""95% confidence intervals for clustered samples: the clips of one camera are correlated.

Each method estimates another kind of statistic, and all return an `Estimate`:

- A proportion: the Wilson score interval, with the effective sample size of Korn and Graubard (1998).
- A mean of proportions: the method of variance estimates recovery (MOVER) of Zou and Donner (2008).
- Any statistic, such as average precision: the percentile interval of a cluster bootstrap.
- A mean of paired differences that are clustered in several ways: the delete-one-group jackknife.

They are written out because no library function takes both clusters and a fractional sample size.

Shapes: N observations, usually one for each clip.
"""

import math
from collections.abc import Callable, Sequence
from typing import TypedDict

import numpy as np

# The quantile of the standard normal distribution for a two-sided 95% interval.
Z_95 = 1.96
# The probability of each tail outside a two-sided 95% interval.
TAIL_PROBABILITY = 0.025
# The percentiles that enclose 95% of a bootstrap distribution.
INTERVAL_PERCENTILES = (2.5, 97.5)

ClusterIds = Sequence[str] | np.ndarray


class Estimate(TypedDict):
    """A point estimate and the bounds of its 95% interval, in percent, with the clip count. The keys are stored."""

    percent: float
    low: float
    high: float
    clips: int


def format_estimate(estimate: Estimate | None) -> str:
    """Format an estimate as `90.0% (60 to 98)`, and None as `-`."""
    if estimate is None:
        return "-"
    return f"{estimate['percent']:.1f}% ({estimate['low']:.0f} to {estimate['high']:.0f})"


def estimate_proportion(hits: Sequence[bool] | np.ndarray, groups: ClusterIds | None = None) -> Estimate | None:
    """Estimate the proportion of true values, with the Wilson score interval.

    Args:
        hits: One bool for each clip, `[N]`.
        groups: The cluster of each clip, such as its camera, `[N]`. With None, the clips are independent.

    Returns:
        The estimate, or None if `hits` is empty.

    Example:
        >>> format_estimate(estimate_proportion([True] * 9 + [False]))
        '90.0% (60 to 98)'
    """
    hits = np.asarray(hits, bool)
    if not len(hits):
        return None
    proportion = float(hits.mean())
    size = len(hits) if groups is None else _compute_effective_sample_size(hits, np.asarray(groups))
    center = proportion + Z_95**2 / (2 * size)
    half_width = Z_95 * math.sqrt(proportion * (1 - proportion) / size + Z_95**2 / (4 * size**2))
    low, high = (np.array([center - half_width, center + half_width]) / (1 + Z_95**2 / size)).clip(0, 1).tolist()
    return Estimate(
        percent=100 * proportion, low=100 * min(low, proportion), high=100 * max(high, proportion), clips=len(hits)
    )


def _compute_effective_sample_size(hits: np.ndarray, groups: np.ndarray) -> float:
    """Compute the Korn-Graubard effective sample size, which lies between the cluster count and the clip count."""
    from scipy.stats import t

    clusters, cluster_indices = np.unique(groups, return_inverse=True)
    clip_count, cluster_count, proportion = len(hits), len(clusters), hits.mean()
    if cluster_count in (1, clip_count):
        return clip_count
    if proportion in (0, 1):  # The intra-cluster correlation is undefined, so take the geometric mean of the bounds.
        return math.sqrt(clip_count * cluster_count)
    residuals = np.bincount(cluster_indices, weights=hits - proportion)
    variance = np.square(residuals).sum() / clip_count**2 * cluster_count / (cluster_count - 1)
    size = min(clip_count, proportion * (1 - proportion) / max(variance, 1e-12))
    # With few clusters, the variance itself is uncertain: adjust for its degrees of freedom.
    adjustment = (t.isf(TAIL_PROBABILITY, clip_count - 1) / t.isf(TAIL_PROBABILITY, cluster_count - 1)) ** 2
    return max(cluster_count, float(size * adjustment))


def average_estimates(estimates: Sequence[Estimate], overall: Estimate) -> Estimate:
    """Average the proportions of several classes, and combine their intervals by MOVER.

    Args:
        overall: The proportion over the clips of all classes. MOVER assumes independent classes, but a difficult
            camera lowers all of them, so the returned interval is never narrower than this one.
    """
    percent = float(np.mean([estimate["percent"] for estimate in estimates]))
    lower_margin = math.hypot(*(estimate["percent"] - estimate["low"] for estimate in estimates)) / len(estimates)
    upper_margin = math.hypot(*(estimate["high"] - estimate["percent"] for estimate in estimates)) / len(estimates)
    low = percent - max(lower_margin, overall["percent"] - overall["low"])
    high = percent + max(upper_margin, overall["high"] - overall["percent"])
    return Estimate(percent=percent, low=max(low, 0), high=min(high, 100), clips=overall["clips"])


def bootstrap_estimates(
    point_estimates: Sequence[float],
    compute_statistics: Callable[[np.ndarray], Sequence[float] | None],
    groups: ClusterIds,
    resample_count: int,
) -> list[Estimate]:
    """Compute percentile intervals by resampling whole clusters with replacement, with a fixed seed.

    Args:
        point_estimates: The value of each statistic on all clips, in percent.
        compute_statistics: Maps the clip indices of a resample to the same statistics, or to None to skip it.
        groups: The cluster of each clip, `[N]`.

    Returns:
        One estimate for each of `point_estimates`.
    """
    clusters, cluster_indices = np.unique(groups, return_inverse=True)
    probabilities = [1 / len(clusters)] * len(clusters)
    replicates = []
    for draw_counts in np.random.default_rng(0).multinomial(len(clusters), probabilities, resample_count):
        clip_indices = np.repeat(np.arange(len(groups)), draw_counts[cluster_indices])
        if (statistics := compute_statistics(clip_indices)) is not None:
            replicates.append(statistics)
    lows, highs = np.percentile(replicates, INTERVAL_PERCENTILES, axis=0).tolist()
    return [
        Estimate(percent=percent, low=low, high=high, clips=len(groups))
        for percent, low, high in zip(point_estimates, lows, highs, strict=True)
    ]


def estimate_mean_difference(
    differences: np.ndarray, groupings: Sequence[Sequence[np.ndarray]], extra_half_width: float, clip_count: int
) -> Estimate:
    """Estimate a mean difference of proportions, with one delete-one-group jackknife for each way of grouping.

    The half-widths of the jackknives are added in quadrature.

    Args:
        differences: Values in [-1, 1], `[N]`.
        groupings: For each source of variance, a bool mask `[N]` for each of its groups. Groups may overlap.
        extra_half_width: A further term, as a fraction, for uncertainty that no jackknife measures.
        clip_count: Stored as the estimate's `clips`. It does not affect the interval.

    Returns:
        The estimate in percentage points.
    """
    mean = float(differences.mean())
    half_widths = [_compute_jackknife_half_width(differences, group_masks) for group_masks in groupings]
    half_width = math.hypot(*half_widths, extra_half_width)
    low, high = max(-1.0, mean - half_width), min(1.0, mean + half_width)
    return Estimate(percent=100 * mean, low=100 * low, high=100 * high, clips=clip_count)


def _compute_jackknife_half_width(values: np.ndarray, group_masks: Sequence[np.ndarray]) -> float:
    """Compute the half-width of the t interval for the mean of `values`. It is infinite with fewer than two groups."""
    from scipy.stats import t

    means = [values[~mask].mean() for mask in group_masks if not mask.all()]
    if len(means) < 2:
        return math.inf
    return float(t.isf(TAIL_PROBABILITY, len(means) - 1) * math.sqrt((len(means) - 1) * np.var(means)))
