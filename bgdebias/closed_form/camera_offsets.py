"""Subtracting each camera's effect on the class scores, where cameras share their classes in unequal numbers.

A discriminant fits the few clips that contradict a camera's bias too well, so new clips are biased towards the camera's
majority class. The held-out scores show by how much. The offset is then predicted from the scene, so that a single clip
needs no camera label. Subtracting a camera's mean features instead would remove its majority class with them.

Shapes: N clips, C scene features, K classes, G cameras.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from .confounding import compute_cell_weights
from .lda import LinearDiscriminant
from .training_set import TrainingSet

# The ridge penalty of the regression from the scene to the offsets, as a fraction of the scene's total variance.
RIDGE_RATIO = 0.05


def fit_camera_offsets(scene_features: Tensor, logits: Tensor, training_set: TrainingSet) -> LinearDiscriminant:
    """Fit a linear function from `scene_features` `[N, C]` to the offset of the camera's logits. Single-label only.

    Args:
        logits: Out-of-fold, `[N, K]`, from folds that each have every camera.
    """
    labels, weights = training_set.labels.double(), compute_cell_weights(training_set)
    cameras = F.one_hot(training_set.cameras.unique(return_inverse=True)[1]).double()  # [N, G]
    logits = logits.double()
    residuals = logits - labels @ _compute_group_means(logits, labels, weights)
    offsets = cameras @ _compute_group_means(residuals, cameras, weights)  # [N, K]

    weights = weights / weights.sum()
    center = weights @ scene_features.double()
    centered = scene_features - center
    covariance = centered.T @ (weights[:, None] * centered)
    covariance.diagonal().add_(RIDGE_RATIO * covariance.trace() + 1e-12)
    weight = torch.linalg.solve(covariance, centered.T @ (weights[:, None] * offsets)).T
    return LinearDiscriminant(weight, bias=-weight @ center)


def _compute_group_means(values: Tensor, memberships: Tensor, weights: Tensor) -> Tensor:
    """Compute the weighted mean of `values` `[N, K]` for each column of the one-hot `memberships` `[N, G]`."""
    return F.normalize(memberships.T * weights, p=1, dim=1) @ values
