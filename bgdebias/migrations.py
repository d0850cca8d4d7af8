"""In-memory migration of checkpoints and results from format 1 to format 2. The files are never modified.

Stored accuracies, recalls and precisions are percentages. OOD means out-of-distribution.
"""

from collections.abc import Sequence
from typing import Any

import torch

from .data.training_record import UNKNOWN_SITE_ID
from .evaluation.classification import flatten_estimate, get_class_estimate
from .evaluation.confidence_intervals import Estimate, average_estimates, estimate_proportion


# Format 1: the checkpoints of release 0.1.0.
def upgrade_checkpoint_from_1(contents: dict[str, Any]) -> None:
    """Add what format 2 introduced, in place: content and site hashes, confidence intervals, and the OOD buffers."""
    head_config = contents["meta"]["config"]["model"].get("cls_head") or {}
    contents.update(trained_contents={}, trained_places=[UNKNOWN_SITE_ID])
    for task in contents.get("results", ()):
        upgrade_task_from_1(task, multi_label=head_config.get("multi_class", False))
    if head_config.get("type", "").endswith("HeldOutCameraHead"):
        _upgrade_held_out_camera_head(contents)


def _upgrade_held_out_camera_head(contents: dict[str, Any]) -> None:
    """Add buffers that disable out-of-distribution detection, so the scores stay the same until the next fit."""
    weights = contents["state_dict"]
    class_count, feature_count = weights["cls_head.weight"].shape
    weights["cls_head.prior"] = torch.full((class_count,), 1 / class_count)
    weights["cls_head.means"] = torch.zeros(class_count + 1, feature_count)
    weights["cls_head.uncertainty"] = torch.ones(class_count + 1)
    weights["cls_head.feature_weights"] = torch.zeros(feature_count)
    weights["cls_head.limits"] = torch.tensor([1000.0, 2000.0])  # The lower and the upper OOD threshold.
    if training_set_fields := contents["observed"][0]:
        _, _, site_ids, clip_ids = training_set_fields
        training_set_fields.append(clip_ids.clone())  # The field `recordings`: each clip was a whole recording.
        contents["trained_places"] = site_ids.unique().tolist()


# Format 1: the results of release 0.1.0, in checkpoints and in `results.json`.
def upgrade_task_from_1(task: dict[str, Any], multi_label: bool) -> None:
    """Add the keys of format 2 to one task's result, in place.

    The confidence intervals are recomputed from the stored counts. Whether the test sites were new stays unknown.
    """
    task.update(accuracy=None, balanced_accuracy=None, commonest=None, chance=None, unanswered=None, footing=None)
    task["multi_label"] = multi_label
    if task["head"]:
        task["head"]["at_one_camera"] = []
    by_class = task["by_class"] or []
    for class_metrics in by_class:
        _upgrade_class_metrics(class_metrics, by_class, multi_label)
    if not by_class or multi_label:  # Format 1 did not store which labels a clip got together.
        return

    accuracy = _estimate_from_counts(round(task["cnn"] * task["videos"] / 100), task["videos"])
    recalls = [recall for class_metrics in by_class if (recall := get_class_estimate(class_metrics, "recall"))]
    task.update(accuracy=accuracy, chance=100 / len(recalls), unanswered=0)
    # The accuracy of always predicting the majority class.
    task["commonest"] = 100 * max(class_metrics["videos"] for class_metrics in by_class) / task["videos"]
    if accuracy and len(recalls) > 1:
        task["balanced_accuracy"] = average_estimates(recalls, accuracy)


def _upgrade_class_metrics(metrics: dict[str, Any], by_class: Sequence[dict[str, Any]], multi_label: bool) -> None:
    """Add the intervals of one class's recall and precision, and its number of predictions, `answered`."""
    true_positive_count = metrics["answers"].get(metrics["name"], 0)
    metrics.update(flatten_estimate("recall", _estimate_from_counts(true_positive_count, metrics["videos"])))
    if not multi_label:
        metrics["answered"] = sum(other["answers"].get(metrics["name"], 0) for other in by_class)
    elif metrics["precision"] == 0:  # There were only false positives, and their number was not stored.
        metrics.update(answered=None, precision_low=0.0, precision_high=100.0)
        return
    else:
        metrics["answered"] = round(100 * true_positive_count / metrics["precision"]) if metrics["precision"] else 0
    metrics.update(flatten_estimate("precision", _estimate_from_counts(true_positive_count, metrics["answered"])))


def _estimate_from_counts(success_count: int, trial_count: int) -> Estimate | None:
    return estimate_proportion([True] * success_count + [False] * (trial_count - success_count))
