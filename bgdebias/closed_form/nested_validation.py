"""Nested cross-validation, which estimates the accuracy at new sites from the training clips alone.

The head fits its block weights on its own out-of-fold scores, so those are optimistic. Here the whole fit is repeated
without each outer fold, so that neither the discriminants nor the block weights have seen the scored clips.

Shapes: N clips, K classes.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..data.training_record import UNKNOWN_SITE_ID
from ..evaluation.classification import PredictionSet, SiteOverlap, compute_classification_metrics
from ..evaluation.confidence_intervals import Estimate
from ..vision.actor_views import get_still_flag
from .confounding import MIN_RETENTION, compute_retention, is_completely_confounded
from .cross_validation import choose_folds
from .heads import ClosedFormHead, HeldOutCameraHead
from .recognizers import fit_still_clip_prediction
from .training_set import TrainingSet


class HeldOutPredictions(NamedTuple):
    """The prediction for each training clip, by a head that was fitted without its site or its recording.

    The rows are those of the head's `training_set`, and the columns are indexed by label.
    """

    scores: Tensor  # [N, K]
    predicted: Tensor  # bool [N, K]
    is_unknown: Tensor  # bool [N]: True for a clip that was rejected as out of distribution
    is_scored: Tensor  # bool [N]: False for a clip of a class that the other folds lack
    groups: Tensor  # [N]: the ID of the clip's site or recording
    held_out_unit: str  # what `groups` identifies: "cameras" or "clips" (whole recordings)
    retention: float  # from `compute_retention`


def validate_on_held_out_sites(
    head: ClosedFormHead,
    classes: Sequence[str],
    diagnostics: dict[str, Any],
    held_out: HeldOutPredictions | None = None,
) -> dict[str, Any] | None:
    """Compute the metrics that a checkpoint stores under `figures`.

    Args:
        classes: The name of each label.
        diagnostics: The result of the head's `fit`, which is stored under `head`.
        held_out: The result of `predict_held_out`, if the caller has already computed it.

    Returns:
        The metrics, or None for a head that stores no per-clip features. Where the sites allow no estimate, `by_class`
        is empty and `estimate_obstacle` has the reason.
    """
    if not isinstance(head, HeldOutCameraHead):
        return None
    metrics = compute_held_out_metrics(head, classes, held_out)
    return dict(metrics or dict(by_class=[], estimate_obstacle=get_estimate_obstacle(head)), head=diagnostics)


def get_estimate_obstacle(head: HeldOutCameraHead) -> str | None:
    """Return why the head's training sites allow no estimate of its accuracy at new ones, or None if they allow one."""
    training_set = head.training_set.infer_unknown_cameras(head.scene_width)
    held_out_unit, fold_indices = choose_folds(training_set)
    if held_out_unit != "cameras":
        return "fewer than two classes were filmed at more than one site"
    if is_completely_confounded(training_set):
        return "nearly every site has only one class, so a held-out site cannot tell the action from the scenery"
    if compute_retention(training_set, fold_indices) < MIN_RETENTION:
        return "one site has too many of each class's clips, so too few remain to learn from when it is held out"
    return None


def compute_held_out_metrics(
    head: HeldOutCameraHead, classes: Sequence[str], held_out: HeldOutPredictions | None = None
) -> dict[str, Any] | None:
    """Compute the classification metrics of `held_out`, which defaults to the result of `predict_held_out`.

    Returns:
        The keys of `ClassificationMetrics`, and the `SiteOverlap` under `footing`. None if `get_estimate_obstacle`
        returns a reason.
    """
    held_out = None if get_estimate_obstacle(head) else held_out or predict_held_out(head, classes)
    if held_out is None:
        return None
    labels = head.seen.cpu().sort().values
    predictions = PredictionSet(
        classes=[classes[label] for label in labels],
        targets=head.training_set.labels[:, labels].numpy(),
        predicted=held_out.predicted[:, labels].numpy(),
        scores=held_out.scores[:, labels].numpy(),
        groups=held_out.groups.numpy(),
        multi_label=head.multi_class,
    )
    metrics = compute_classification_metrics(predictions.select_rows(held_out.is_scored.numpy()))
    assert metrics["chance"] is not None
    for estimate in filter(None, (metrics["accuracy"], metrics["balanced_accuracy"])):
        estimate["high"] = _extrapolate_upper_limit(estimate, metrics["chance"], held_out.retention)
    return dict(metrics, footing=_count_site_overlap(head.training_set.cameras, held_out.is_scored))


def predict_held_out(head: HeldOutCameraHead, classes: Sequence[str]) -> HeldOutPredictions | None:
    """Predict each fold of the head's training set with a head that is refitted on the other folds.

    Args:
        classes: The name of each label.

    Returns:
        The out-of-fold predictions, or None if there are too few clips to hold any out.
    """
    training_set = head.training_set.infer_unknown_cameras(head.scene_width)
    held_out_unit, fold_indices = choose_folds(training_set)
    if held_out_unit == "nothing":
        return None

    labels = training_set.labels
    scores, predicted = torch.zeros(labels.shape), torch.zeros_like(labels)
    is_unknown, is_scored = torch.zeros(2, len(labels), dtype=torch.bool)
    for fold_index in fold_indices.unique():
        is_held_out = fold_indices == fold_index
        fold_head = refit_head(head, training_set.select_rows(~is_held_out))
        features = training_set.features[is_held_out].float()
        scores[is_held_out] = fold_head.compute_label_probabilities(fold_head.compute_scores(features[:, None]))
        predicted[is_held_out.nonzero(), fold_head.seen] = fold_head.predict_labels(features)
        is_unknown[is_held_out] = fold_head.compute_confidence(features) == 0
        if "still" in head.blocks:  # Apply the constant prediction for static clips, as `ActorRecognizer` does.
            is_still = get_still_flag(training_set.features)
            if still_prediction := fit_still_clip_prediction(is_still[~is_held_out], labels[~is_held_out], classes):
                scores[is_held_out & is_still], predicted[is_held_out & is_still] = still_prediction
                is_unknown[is_held_out & is_still] = False
        is_unseen = torch.ones(head.num_classes, dtype=torch.bool).index_fill(0, fold_head.seen, False)
        is_scored[is_held_out] = ~labels[is_held_out][:, is_unseen].any(dim=1)

    groups = training_set.cameras if held_out_unit == "cameras" else training_set.recordings
    retention = compute_retention(training_set, fold_indices)
    return HeldOutPredictions(scores, predicted, is_unknown, is_scored, groups, held_out_unit, retention)


def refit_head(head: HeldOutCameraHead, training_set: TrainingSet) -> HeldOutCameraHead:
    """Fit a new head with the hyperparameters of `head` on `training_set` alone."""
    new_head = HeldOutCameraHead(head.num_classes, head.blocks, head.multi_class).eval()
    new_head.settings = head.settings
    new_head.reset_classes()
    new_head.add_task(training_set.labels.any(dim=0).nonzero()[:, 0].tolist())
    new_head.add_samples(training_set)
    new_head.fit()
    return new_head


def _extrapolate_upper_limit(estimate: Estimate, chance: float, retention: float) -> float:
    """Raise an interval's upper limit by what the final fit may gain from the clips that each held-out fit lacked.

    The error is assumed to fall at most with 1 / n, and the margin over chance to grow at most with sqrt(n).
    """
    high = estimate["high"]
    return max(high, min(100 - (100 - high) * retention, chance + (high - chance) / retention**0.5))


def _count_site_overlap(cameras: Tensor, is_scored: Tensor) -> SiteOverlap:
    """Count the scored clips as being from new sites, unless the site of any training clip is unknown."""
    named_cameras = cameras[is_scored & (cameras != UNKNOWN_SITE_ID)]
    new_site_clip_count = len(named_cameras) if (cameras != UNKNOWN_SITE_ID).all() else 0
    return SiteOverlap(
        sites=len(named_cameras.unique()),
        at_new_sites=new_site_clip_count,
        at_trained_sites=0,
        at_unknown_sites=int(is_scored.sum()) - new_site_clip_count,
    )
