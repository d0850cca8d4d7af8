"""Classification metrics of a test set, overall and per class, and the overlap of its sites with the training set.

All metrics are in percent. Shapes: N clips, K classes.
"""

import warnings
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict

import numpy as np

from ..data import Clip, normalize_site_name
from ..data.clips import group_by_site
from ..data.training_record import TrainingRecord
from ..data.validation import get_camera_key
from .confidence_intervals import Estimate, average_estimates, estimate_proportion

# The scores of the blank class at which `evaluate` reports the effect of discarding clips.
BLANK_THRESHOLDS = (0.5, 0.8, 0.9, 0.95, 0.99)


class PredictionSet(NamedTuple):
    """A model's predictions and the ground truth for N clips.

    Attributes:
        classes: The K class names.
        targets: The ground truth, bool `[N, K]`.
        predicted: The predicted labels, bool `[N, K]`. A row is all false if the model abstained.
        scores: The model's scores, `[N, K]`.
        groups: The cluster of each clip for the confidence intervals, `[N]`. See `get_cluster_ids`.
    """

    classes: Sequence[str]
    targets: np.ndarray
    predicted: np.ndarray
    scores: np.ndarray
    groups: np.ndarray
    multi_label: bool

    @property
    def is_correct(self) -> np.ndarray:
        """Whether the predicted labels of each clip match its targets exactly, bool `[N]`."""
        return (self.targets == self.predicted).all(axis=1)

    def select_rows(self, rows: np.ndarray) -> "PredictionSet":
        """Select clips by a bool mask or by their indices."""
        return self._replace(
            targets=self.targets[rows],
            predicted=self.predicted[rows],
            scores=self.scores[rows],
            groups=self.groups[rows],
        )

    def select_top_classes(self) -> "PredictionSet":
        """Predict the class with the highest score, without rejection. A clip without a positive score gets none."""
        is_top_class = np.arange(len(self.classes)) == self.scores.argmax(axis=1)[:, None]
        return self._replace(predicted=is_top_class & (self.scores > 0))


class ClassificationMetrics(TypedDict):
    """The metrics of a test set. The keys are stored, and docs/reference.md describes them.

    Attributes:
        accuracy: The exact-match accuracy.
        balanced_accuracy: None if all clips have the same labels.
        commonest: The accuracy of the majority-class baseline.
        chance: The balanced accuracy of a constant or random prediction.
        unanswered: The number of labeled clips on which the model abstained.
        by_class: The counts, recall, precision, average precision and confusion row of each class.
    """

    accuracy: Estimate | None
    balanced_accuracy: Estimate | None
    commonest: float | None
    chance: float | None
    unanswered: int | None
    multi_label: bool
    by_class: list[dict[str, Any]]


class SiteOverlap(TypedDict):
    """The number of test `sites`, and of the test clips by the status of their site. Stored under the key `footing`.

    If any training clip has no site, no test site can be shown to be new, and such sites count as unknown.
    """

    sites: int
    at_new_sites: int
    at_trained_sites: int
    at_unknown_sites: int


class WorstGroup(TypedDict):
    """The class `name`, the `site` and the `camera` of the clips with the lowest `accuracy`. The keys are stored."""

    name: str
    site: str
    camera: str
    accuracy: Estimate


def compute_classification_metrics(predictions: PredictionSet) -> ClassificationMetrics:
    """Compute the overall and per-class metrics of at least one clip, with their confidence intervals."""
    targets = predictions.targets
    accuracy = estimate_proportion(predictions.is_correct, predictions.groups)
    assert accuracy is not None
    tested_class_count = int(targets.any(axis=0).sum())
    _, label_set_counts = np.unique(np.packbits(targets, axis=1), axis=0, return_counts=True)
    _, class_aps = compute_average_precision(targets, predictions.scores)
    return ClassificationMetrics(
        accuracy=accuracy,
        balanced_accuracy=_compute_balanced_accuracy(predictions, accuracy) if len(label_set_counts) > 1 else None,
        commonest=100 * int(label_set_counts.max()) / len(targets),
        chance=50 if predictions.multi_label else 100 / tested_class_count,
        unanswered=int((targets.any(axis=1) & ~predictions.predicted.any(axis=1)).sum()),
        multi_label=predictions.multi_label,
        by_class=[_compute_class_metrics(predictions, label, ap) for label, ap in enumerate(class_aps.tolist())],
    )


def _compute_balanced_accuracy(predictions: PredictionSet, accuracy: Estimate) -> Estimate:
    """Compute the mean recall. For multi-label data, average it with the mean specificity."""

    def average_over_classes(positive: bool) -> Estimate:
        recalls = (_estimate_recall(predictions, label, positive) for label in range(len(predictions.classes)))
        return average_estimates([recall for recall in recalls if recall is not None], accuracy)

    if not predictions.multi_label:
        return average_over_classes(positive=True)
    return average_estimates([average_over_classes(positive=True), average_over_classes(positive=False)], accuracy)


def _estimate_recall(predictions: PredictionSet, label: int, positive: bool) -> Estimate | None:
    """Estimate the recall of a class's positives or, with `positive=False`, of its negatives (the specificity)."""
    rows = predictions.targets[:, label] == positive
    return estimate_proportion(predictions.predicted[rows, label] == positive, predictions.groups[rows])


def _compute_class_metrics(predictions: PredictionSet, label: int, average_precision: float) -> dict[str, Any]:
    is_target, is_predicted = predictions.targets[:, label], predictions.predicted[:, label]
    precision = estimate_proportion(is_target[is_predicted], predictions.groups[is_predicted])
    _, predicted_labels = predictions.predicted[is_target].nonzero()
    return dict(
        name=predictions.classes[label],
        videos=int(is_target.sum()),
        **flatten_estimate("recall", _estimate_recall(predictions, label, positive=True)),
        answered=int(is_predicted.sum()),
        **flatten_estimate("precision", precision),
        ap=average_precision if is_target.any() else None,
        answers=dict(Counter(predictions.classes[predicted_label] for predicted_label in predicted_labels)),
    )


def flatten_estimate(name: str, estimate: Estimate | None) -> dict[str, float | None]:
    """Convert an estimate to the keys `NAME`, `NAME_low` and `NAME_high` of an entry of `by_class`."""
    if estimate is None:
        return {name: None, f"{name}_low": None, f"{name}_high": None}
    return {name: estimate["percent"], f"{name}_low": estimate["low"], f"{name}_high": estimate["high"]}


def get_class_estimate(class_metrics: dict[str, Any], name: str) -> Estimate | None:
    """Return the "recall" or the "precision" of an entry of `by_class`. This inverts `flatten_estimate`."""
    if class_metrics[name] is None:
        return None
    return Estimate(
        percent=class_metrics[name],
        low=class_metrics[f"{name}_low"],
        high=class_metrics[f"{name}_high"],
        clips=class_metrics["videos" if name == "recall" else "answered"],
    )


def compute_average_precision(targets: np.ndarray, scores: np.ndarray) -> tuple[float, np.ndarray]:
    """Compute the average precision (AP) with scikit-learn.

    Args:
        targets: The ground truth, bool `[N, K]`.
        scores: The model's scores, `[N, K]`.

    Returns:
        The micro-averaged AP, and the AP of each class, `[K]`. A class without positives has an AP of 0.

    Example:
        >>> micro, by_class = compute_average_precision(np.array([[1, 0], [0, 1]]), np.array([[0.9, 0.2], [0.1, 0.8]]))
        >>> micro, by_class.tolist()
        (100.0, [100.0, 100.0])
    """
    from sklearn.metrics import average_precision_score

    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "No positive class found")
        micro = average_precision_score(targets, scores, average="micro")
        by_class = average_precision_score(targets, scores, average=None)
    return 100 * float(micro), 100 * np.abs(np.atleast_1d(by_class))  # scikit-learn can return -0.


def evaluate_blank_thresholds(
    blank_scores: np.ndarray, has_animal: np.ndarray, groups: np.ndarray
) -> list[dict[str, Any]]:
    """Measure the effect of discarding each clip whose score for the blank class reaches a threshold.

    Args:
        blank_scores: The score of the blank class, `[N]`.
        has_animal: The ground truth, bool `[N]`.
        groups: The cluster of each clip, `[N]`.

    Returns:
        For each of `BLANK_THRESHOLDS`, the count and the proportion of the animal clips and of the blank clips that
        would be discarded.
    """
    rows = []
    for threshold in BLANK_THRESHOLDS:
        is_discarded = blank_scores >= threshold
        rows.append(
            dict(
                threshold=threshold,
                animals_lost=int(is_discarded[has_animal].sum()),
                share_of_animals_lost=estimate_proportion(is_discarded[has_animal], groups[has_animal]),
                blanks_removed=int(is_discarded[~has_animal].sum()),
                share_of_blanks_removed=estimate_proportion(is_discarded[~has_animal], groups[~has_animal]),
            )
        )
    return rows


def get_cluster_ids(clips: Sequence[Clip]) -> list[str]:
    """Return the cluster of each clip for confidence intervals.

    The cluster is the clip's site. It is the recording if the site is unknown, or if all clips have the same site.
    """
    cluster_ids = [normalize_site_name(clip.group_name) or clip.recording for clip in clips]
    return cluster_ids if len(set(cluster_ids)) > 1 else [clip.recording for clip in clips]


def find_worst_group(predictions: PredictionSet, clips: Sequence[Clip]) -> WorstGroup | None:
    """Find the pair of class and camera with the lowest accuracy and, among those, with the most clips.

    Args:
        clips: The clip of each row. Those without a camera belong to no pair.

    Returns:
        The pair, or None if no clip has both a label and a camera.
    """
    rows_by_group = defaultdict(list)
    for row, label in np.argwhere(predictions.targets).tolist():
        if camera_key := get_camera_key(clips[row]):
            rows_by_group[label, camera_key].append(row)
    if not rows_by_group:
        return None
    is_correct = predictions.is_correct
    (label, _), rows = min(rows_by_group.items(), key=lambda item: (is_correct[item[1]].mean(), -len(item[1]), item[0]))
    accuracy = estimate_proportion(is_correct[rows], [clips[row].recording for row in rows])
    assert accuracy is not None
    clip = clips[rows[0]]
    return WorstGroup(name=predictions.classes[label], site=clip.group_name, camera=clip.camera, accuracy=accuracy)


def compute_site_overlap(clips: Sequence[Clip], record: TrainingRecord) -> SiteOverlap:
    """Count the test `clips` by whether the model with this training `record` was trained at their site."""
    status_counts = Counter(map(record.get_site_status, clips))
    return SiteOverlap(
        sites=len(group_by_site(dict(enumerate(clips)))),
        at_new_sites=status_counts[False],
        at_trained_sites=status_counts[True],
        at_unknown_sites=status_counts[None],
    )


def format_site_overlap(overlap: SiteOverlap | None) -> str:
    """Format a sentence on whether the test sites were new. None means that the overlap was not recorded."""
    if overlap is None:
        return "It was not recorded whether the test clips come from new sites, so the figures may flatter the model."
    reasons = []
    if overlap["at_trained_sites"]:
        reasons.append(f"{overlap['at_trained_sites']:,} test clips come from sites that the model was trained at")
    if overlap["at_unknown_sites"]:
        reasons.append(f"it is not known whether {overlap['at_unknown_sites']:,} test clips come from new sites")
    if reasons:
        return f"The figures may flatter the model, because {', and '.join(reasons)}."
    if overlap["sites"] == 1:
        return "All test clips come from one site that the model has not seen. It may do far worse at another."
    return f"The test clips come from {overlap['sites']:,} sites, each of which was new to the model that scored them."


def format_site_overlap_cell(overlap: SiteOverlap | None) -> str:
    """Format the short form of `format_site_overlap`, for a table."""
    if overlap is not None and overlap["at_trained_sites"]:
        return "seen in training, so it may flatter"
    if overlap is None or overlap["at_unknown_sites"]:
        return "unknown, so it may flatter"
    return "new"
