"""Linear discriminant analysis (LDA) from sufficient statistics, which add up exactly over tasks.

This is Deep SLDA (Hayes and Kanan, "Lifelong Machine Learning with Deep Streaming Linear Discriminant Analysis", CVPR
Workshops 2020): class means under one shared covariance with shrinkage, on the features of a frozen network. It departs
from the paper in four ways:

- The statistics are exact, where the paper updates the covariance sample by sample.
- A clip may have several labels.
- The mean of a small class can be shrunk towards the global mean (James and Stein, 1961).
- The class means can be corrected for camera effects with a random-effects model.

scikit-learn's `LinearDiscriminantAnalysis` has neither incremental updates nor a multi-label mode.

Shapes: N clips, D features, K classes, G cameras.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .training_set import CHUNK_SIZE, count_by_group

# Lower bound on the James-Stein factor, so that a class whose mean looks like noise stays distinguishable.
MIN_RELIABILITY = 0.1
# Upper bound on the mean leverage, which keeps the generalized cross-validation factor finite.
MAX_LEVERAGE = 0.9
# A class offset with a smaller squared Mahalanobis norm is rounding error, and is not scaled to unit length.
MIN_SQUARED_NORM = 1e-6
# Fraction of a feature's within-class variance that is attributed to the camera (the intraclass correlation).
CAMERA_VARIANCE_FRACTION = 0.3
# Lower bound on the mean diagonal of the scatter matrix, as a fraction of the mean diagonal of the Gram matrix.
MIN_SCATTER_RATIO = 1e-3


class SufficientStatistics(NamedTuple):
    """The sufficient statistics of LDA for a set of clips. Checkpoints store the fields in this order."""

    sample_count: Tensor  # []
    feature_sum: Tensor  # [D]
    gram: Tensor  # [D, D]: the sum of the features' outer products
    class_counts: Tensor  # [K]
    class_sums: Tensor  # [K, D]

    @classmethod
    def from_samples(
        cls, features: Tensor, labels: Tensor, sample_weights: Tensor | None = None
    ) -> "SufficientStatistics":
        """Accumulate the statistics in double precision.

        Args:
            features: `[N, D]`.
            labels: Binary indicators, `[N, K]`.
            sample_weights: `[N]`. By default every clip has the weight 1.
        """
        features, labels = features.double(), labels.double()
        weights = features.new_ones(len(features)) if sample_weights is None else sample_weights
        weighted_features = features if sample_weights is None else weights[:, None] * features
        return cls(
            sample_count=weights.sum(),
            feature_sum=weighted_features.sum(dim=0),
            gram=weighted_features.T @ features,
            class_counts=weights @ labels,
            class_sums=labels.T @ weighted_features,
        )

    def merge(self, other: "SufficientStatistics") -> "SufficientStatistics":
        """Return the statistics of both sets of clips. `other` may have additional classes, after the shared ones."""
        new_class_count = len(other.class_counts) - len(self.class_counts)
        padded = self._replace(
            class_counts=F.pad(self.class_counts, (0, new_class_count)),
            class_sums=F.pad(self.class_sums, (0, 0, 0, new_class_count)),
        )
        return SufficientStatistics(*(left.to(right) + right for left, right in zip(padded, other, strict=True)))

    @property
    def class_means(self) -> Tensor:
        """The mean feature vector of each class, `[K, D]`, with zeros for a class without clips."""
        return self.class_sums / self.class_counts.where(self.class_counts > 0, 1)[:, None]


class LinearDiscriminant(NamedTuple):
    """One linear decision function for each class."""

    weight: Tensor  # [K, D]
    bias: Tensor  # [K]

    def score(self, features: Tensor) -> Tensor:
        """Compute the class scores `[N, K]` of `features` `[N, D]`."""
        return F.linear(features.to(self.weight), self.weight, self.bias)


class LDASolver:
    """Solves for linear discriminants, using the Cholesky factor of the shrunk scatter matrix.

    In single-label mode, each class is a Gaussian with the pooled within-class covariance, and is contrasted with the
    global mean. In multi-label mode, each class is contrasted with its negatives (one-vs-rest) under the total
    covariance. A class without clips gets zero weights.

    Args:
        shrinkage: The amount added to each feature's variance, in units of the mean variance.

    Attributes:
        reference_means: The mean that each class is contrasted with: `[K, D]` if `multi_label`, else `[D]`.
        ridge: The amount added to the diagonal of the scatter matrix.
    """

    def __init__(self, statistics: SufficientStatistics, shrinkage: float, multi_label: bool) -> None:
        self.statistics = statistics = SufficientStatistics(*(field.double() for field in statistics))
        sample_count, feature_sum, gram, class_counts, class_sums = statistics
        self.multi_label = multi_label
        self.is_present = class_counts > 0
        if multi_label:
            scatter = gram - feature_sum.outer(feature_sum) / sample_count
            self.reference_means = (feature_sum - class_sums) / (sample_count - class_counts).clamp(min=1)[:, None]
        else:
            scatter = gram - class_sums.T @ statistics.class_means
            self.reference_means = feature_sum / sample_count

        # With one clip per class the scatter is zero. This floor then reduces LDA to a nearest-mean classifier.
        min_scatter = MIN_SCATTER_RATIO * gram.diagonal().mean().item() + 1e-30
        self.ridge = shrinkage * scatter.diagonal().mean().clamp(min=min_scatter)
        scatter.diagonal().add_(self.ridge)
        self.cholesky_factor = torch.linalg.cholesky(scatter)

    def solve_by_distance(self, shrink_means: bool = False) -> LinearDiscriminant:
        """Solve standard LDA, which scores by Mahalanobis distance. The scores are log odds under uniform priors.

        Args:
            shrink_means: Apply James-Stein shrinkage, which removes the sampling noise from each class's offset. In
                high dimensions the mean of a few clips is far from every clip, even those of its own class, so that
                all its scores would be too low.
        """
        offsets = (self.statistics.class_means - self.reference_means) * self.is_present[:, None]
        weight = self._apply_precision(offsets)
        if shrink_means:
            squared_norms = (weight * offsets).sum(dim=1).clamp(min=1e-30)
            reliability = (1 - self._estimate_sampling_noise() / squared_norms).clamp(min=MIN_RELIABILITY)[:, None]
            weight, offsets = reliability * weight, reliability * offsets
        return LinearDiscriminant(weight, bias=-(weight * (self.reference_means + offsets / 2)).sum(dim=1))

    def solve_by_direction(self, class_means: Tensor) -> LinearDiscriminant:
        """Score by the projection on each class's unit direction from the center of the classes. Single-label only.

        The mean of a class from few cameras includes the appearance of those cameras. A clip from a new camera lacks
        that component, so scoring by distance would assign it to whichever class mean is closest to the center.

        Args:
            class_means: `[K, D]`. They may be better estimates than those of the sufficient statistics.
        """
        center = class_means[self.is_present].mean(dim=0)
        offsets = (class_means - center) * self.is_present[:, None]
        weight = self._apply_precision(offsets)
        squared_norms = (weight * offsets).sum(dim=1, keepdim=True)
        weight = weight / squared_norms.clamp(min=MIN_SQUARED_NORM).sqrt()
        return LinearDiscriminant(weight, bias=-weight @ center)

    def _apply_precision(self, offsets: Tensor) -> Tensor:
        """Multiply `offsets` `[K, D]` by the inverse covariance matrix."""
        return self.statistics.sample_count * torch.cholesky_solve(offsets.T, self.cholesky_factor).T

    def _estimate_sampling_noise(self) -> Tensor:
        """Estimate the squared Mahalanobis norm `[K]` that each class's offset would have from sampling error alone."""
        sample_count, class_counts = self.statistics.sample_count, self.statistics.class_counts
        inverse_trace = torch.cholesky_inverse(self.cholesky_factor).trace()
        effective_dimensions = len(self.cholesky_factor) - self.ridge * inverse_trace
        positive_counts = class_counts.clamp(min=1)
        if self.multi_label:
            return effective_dimensions * (1 / positive_counts + 1 / (sample_count - class_counts).clamp(min=1))
        # The scatter matrix was fitted to the clips but not to the error of their means, which it therefore inflates.
        # The factor is that of generalized cross-validation.
        degrees_of_freedom = (sample_count - class_counts.count_nonzero()).clamp(min=1)
        leverage = (effective_dimensions / degrees_of_freedom).clamp(max=MAX_LEVERAGE)
        return sample_count * leverage / (1 - leverage) * (1 / positive_counts - 1 / sample_count)


def estimate_random_effects_means(features: Tensor, labels: Tensor, cameras: Tensor) -> Tensor:
    """Estimate the class means with the camera as a random effect, by generalized least squares.

    A clip's features are modeled as its class mean, plus an offset that all clips of its camera share, plus noise. A
    camera that recorded several classes separates its offset from their means.

    Args:
        features: `[N, D]`.
        labels: One-hot, bool `[N, K]`.
        cameras: The camera ID of each clip, `[N]`.

    Returns:
        The class means `[K, D]`, with zeros for a class without clips.

    Example:
        >>> features, labels = torch.tensor([[1.0]] * 9 + [[0.0]]), torch.ones(10, 1, dtype=torch.bool)
        >>> cameras = torch.tensor([1] * 9 + [2])
        >>> round(estimate_random_effects_means(features, labels, cameras).item(), 2)  # The plain mean is 0.9.
        0.73
    """
    counts = count_by_group(labels, cameras).double()  # [G, K]
    class_sums = torch.zeros(labels.shape[1], features.shape[1], dtype=torch.double)
    camera_sums = torch.zeros(len(counts), features.shape[1], dtype=torch.double)
    class_indices, camera_indices = labels.byte().argmax(dim=1), cameras.unique(return_inverse=True)[1]
    for rows in torch.arange(len(features)).split(CHUNK_SIZE):
        chunk = features[rows].double()
        class_sums.index_add_(0, class_indices[rows], chunk)
        camera_sums.index_add_(0, camera_indices[rows], chunk)

    # For each camera and class, the fraction of the camera's sum that is attributed to the camera's offset.
    correlation, camera_sizes = CAMERA_VARIANCE_FRACTION, counts.sum(dim=1, keepdim=True)
    offset_fractions = counts * correlation / (1 - correlation + correlation * camera_sizes)
    normal_matrix = counts.sum(dim=0).clamp(min=1).diag() - offset_fractions.T @ counts
    return torch.linalg.solve(normal_matrix, class_sums - offset_fractions.T @ camera_sums)
