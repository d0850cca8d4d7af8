"""Confounding of class and camera: how to measure it, and the folds, weights and class prior that correct for it.

Everything is computed from the labels alone, without any feature. A cell is the set of clips of one class at one
camera.

Shapes: N clips, K classes, G cameras.
"""

import torch
from torch import Tensor

from .training_set import TrainingSet, assign_folds, count_by_group

# At or above this value of `compute_association`, the camera is taken to determine the class.
COMPLETE_ASSOCIATION = 0.8
# Up to this association among the cells, each counted once, the cameras are taken to share their classes.
MAX_CROSSED_ASSOCIATION = 0.2
# Below this value of `compute_retention`, the held-out fits are far worse than the final one. On generated features,
# the accuracy's interval covered the true value in about 9 of 10 draws above it, and in 5 to 7 of 10 below it.
MIN_RETENTION = 0.6
# A clip conflicts with its camera's bias if that camera has this many times as many clips of another class.
MAJORITY_RATIO = 3


def compute_association(labels: Tensor, cameras: Tensor) -> float:
    """Compute Goodman and Kruskal's tau: the fraction of the labels' variance that the camera explains.

    Args:
        labels: bool `[N, K]`.
        cameras: The camera ID of each clip, `[N]`.

    Returns:
        0 if all cameras have the same mix of classes, and 1 if each camera has one class.

    Example:
        >>> labels = torch.eye(2, dtype=torch.bool).repeat(2, 1)
        >>> [compute_association(labels, torch.tensor(cameras)) for cameras in ([1, 1, 2, 2], [1, 2, 1, 2])]
        [0.0, 1.0]
    """
    counts = count_by_group(labels, cameras).double()
    class_counts, camera_sizes = counts.sum(dim=0), cameras.unique(return_counts=True)[1]
    total_variance = (class_counts * (1 - class_counts / max(1, len(labels)))).sum()
    within_variance = (counts * (1 - counts / camera_sizes[:, None])).sum()
    return float(1 - within_variance / total_variance) if total_variance > 0 else 0.0


def is_completely_confounded(training_set: TrainingSet) -> bool:
    """Return whether nearly every camera has one class, so that no held-out camera can expose a scene shortcut.

    A class that most cameras have, such as `blank`, does not help to tell the other classes from their scenes, so the
    test is repeated without it.
    """
    labels, cameras = training_set.get_labels_with_negatives(), training_set.cameras
    if compute_association(labels, cameras) >= COMPLETE_ASSOCIATION:
        return True
    camera_counts = count_by_group(labels, cameras).count_nonzero(dim=0)
    is_less_common = camera_counts < camera_counts.max()
    # The second test needs a single most widespread class, and two other classes that each have several cameras.
    if (~is_less_common).sum() > 1 or (camera_counts[is_less_common] > 1).sum() < 2:
        return False
    rows = labels[:, is_less_common].any(dim=1)
    return compute_association(labels[rows][:, is_less_common], cameras[rows]) >= COMPLETE_ASSOCIATION


def compute_retention(training_set: TrainingSet, fold_indices: Tensor) -> float:
    """Compute the fraction of a clip's class that is left for training while its fold is held out.

    Returns:
        The mean over the clips whose class is in more than one fold, or 0 if there are none. It is 0.8 for five equal
        folds, and near 0 if each class has nearly all its clips in one fold.
    """
    counts = count_by_group(training_set.get_labels_with_negatives(), fold_indices)
    counts = counts[:, counts.count_nonzero(dim=0) > 1]
    return float((counts * (1 - counts / counts.sum(dim=0))).sum() / counts.sum().clamp(min=1))


def assign_stratified_folds(training_set: TrainingSet) -> Tensor | None:
    """Assign recordings to folds so that every cell is spread over them.

    Under `compute_cell_weights`, such folds give no credit for recognizing the camera, and they keep most of each class
    for training. That holds only if the cameras are named and share their classes.

    Returns:
        The fold of each clip, `[N]`. None if the cameras do not meet that condition, or if the retention of the folds
        is below `MIN_RETENTION`.
    """
    if (training_set.cameras <= 0).any():  # Unknown and inferred cameras have no positive ID.
        return None
    labels = training_set.get_labels_with_negatives()
    camera_indices = training_set.cameras.unique(return_inverse=True)[1]
    cell_cameras, cell_classes = count_by_group(labels, training_set.cameras).nonzero().T
    cell_labels = cell_classes[:, None] == torch.arange(labels.shape[1])
    if compute_association(cell_labels, cell_cameras) > MAX_CROSSED_ASSOCIATION:
        return None
    is_in_cell = labels[:, cell_classes] & (camera_indices[:, None] == cell_cameras)
    fold_indices = assign_folds(training_set._replace(labels=is_in_cell), training_set.recordings)
    return fold_indices if compute_retention(training_set, fold_indices) >= MIN_RETENTION else None


def assign_conflict_folds(training_set: TrainingSet) -> Tensor | None:
    """Assign the bias-conflicting cells to folds, and leave all others in training. Single-label only.

    A held-out camera shows whether a block carries over to a new scene, but not how far a known scene misleads it. The
    clips that show this are those whose camera has `MAJORITY_RATIO` times as many clips of another class.

    Returns:
        The fold of each clip, `[N]`, or -1 for a clip that is never held out. None if no named camera has such clips.
    """
    counts = count_by_group(training_set.labels, training_set.cameras)
    camera_indices = training_set.cameras.unique(return_inverse=True)[1]
    class_indices = training_set.labels.byte().argmax(dim=1)
    # The classes count by their frequencies too, or else a common `blank` would make every other clip a conflict.
    fractions = counts / counts.sum(dim=0).clamp(min=1)
    is_conflict = training_set.cameras > 0
    for table in (counts, fractions):
        is_conflict &= MAJORITY_RATIO * table[camera_indices, class_indices] <= table.amax(dim=1)[camera_indices]
    if not is_conflict.any():
        return None
    cells = camera_indices * counts.shape[1] + class_indices
    fold_indices = assign_folds(training_set.select_rows(is_conflict), cells[is_conflict])
    return torch.full_like(cells, -1).masked_scatter(is_conflict, fold_indices)


def compute_cell_weights(training_set: TrainingSet) -> Tensor:
    """Compute sample weights under which every camera of a class counts equally, and each class keeps its total.

    A feature that only identifies the camera then predicts the class no better than chance, wherever the cameras
    share their classes. This is the group-balanced validation of Sagawa et al. (ICLR 2020).

    Returns:
        Weights of shape `[N]`, with a mean of 1.
    """
    labels = training_set.get_labels_with_negatives()
    counts = count_by_group(labels, training_set.cameras).double()
    cell_weights = counts.sum(dim=0) / (counts.count_nonzero(dim=0) * counts).clamp(min=1)
    camera_indices = training_set.cameras.unique(return_inverse=True)[1]
    weights = (cell_weights[camera_indices] * labels).sum(dim=1) / labels.sum(dim=1)
    return weights / weights.mean()


def estimate_class_prior(training_set: TrainingSet) -> Tensor:
    """Estimate the class frequencies `[K]` at a new camera, for clips with one label.

    Where the mix of classes differs between cameras, a camera's clips are fewer independent observations of it, by
    Kish's design effect. Cameras then count about equally, and Laplace smoothing moves the result towards uniform.
    """
    cell_counts = count_by_group(training_set.labels, training_set.cameras).double()
    association = compute_association(training_set.labels, training_set.cameras)
    design_effects = 1 + (cell_counts.sum(dim=1, keepdim=True) - 1).clamp(min=0) * association
    counts = (cell_counts / design_effects).sum(dim=0)
    smoothed = counts + torch.where(counts > 0, 1, 0.5)  # A class without clips gets half a pseudocount.
    return smoothed / smoothed.sum()
