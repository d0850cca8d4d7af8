"""Format classification metrics as the sentences and tables that the commands print.

`metrics` is a `ClassificationMetrics`, possibly read from a checkpoint or a `results.json`.
"""

from collections.abc import Callable, Mapping, Sequence
from statistics import fmean
from typing import Any

from ..utils.formatting import Table, format_truncated_list
from .classification import WorstGroup, format_site_overlap, get_class_estimate
from .confidence_intervals import format_estimate

# The most rows in the class table of `fit` and `evaluate`, so that their output fits on one screen.
MAX_PRINTED_CLASS_COUNT = 9
# A longer class name is truncated in a printed table. In characters.
MAX_CLASS_NAME_LENGTH = 32


def format_model_summary(classes: Sequence[str], clip_count: int, metrics: Mapping[str, Any] | None) -> str:
    """Format a model's classes, its training clip count, and its stored balanced accuracy, if it has `metrics`."""
    training = f"The model has learned {format_truncated_list(classes)} from {clip_count:,} clips."
    if metrics is None:
        return f"{training} It has no estimate of its accuracy at new sites."
    balanced = metrics["balanced_accuracy"]
    if balanced is None:
        return f"{training} Its test gave no balanced accuracy."
    accuracy = f"Its balanced accuracy was {format_estimate(balanced)} on {balanced['clips']:,} clips"
    tested_class_count = sum(entry["videos"] > 0 for entry in metrics["by_class"])
    if tested_class_count < len(classes):
        accuracy += f" of only {tested_class_count:,} of its {len(classes):,} classes"
    return f"{training} {accuracy}, where chance is {metrics['chance']:.1f}%. {format_site_overlap(metrics['footing'])}"


def format_metrics(metrics: Mapping[str, Any], max_class_count: int | None = None) -> str:
    """Format the overall metrics as sentences, followed by the table of classes.

    Args:
        max_class_count: With more classes than this, the table lists only those with the lowest recall.
    """
    by_class, lines = metrics["by_class"], format_headlines(metrics)
    if max_class_count is not None and len(by_class) > max_class_count:
        lines.append(f"These are the {max_class_count} of {len(by_class):,} classes that are found least often.")
        by_class = sorted(by_class, key=lambda entry: (entry["recall"] is None, entry["recall"]))[:max_class_count]
    by_class = [dict(entry, name=_truncate_name(entry["name"])) for entry in by_class]
    return "\n".join([*lines, build_recall_precision_table(by_class).to_text()])


def _truncate_name(name: str) -> str:
    return name if len(name) <= MAX_CLASS_NAME_LENGTH else f"{name[: MAX_CLASS_NAME_LENGTH - 3]}..."


def format_headlines(metrics: Mapping[str, Any]) -> list[str]:
    """Format a line for each overall metric with its baseline, and for each limitation of the test set."""
    accuracy, balanced, by_class = metrics["accuracy"], metrics["balanced_accuracy"], metrics["by_class"]
    lines = []
    if accuracy:
        lines.append(
            f"Accuracy: {format_estimate(accuracy)} on {accuracy['clips']:,} clips; the range is its 95% interval. "
            f"Always giving the commonest answer scores {metrics['commonest']:.1f}%."
        )
    if balanced:
        lines.append(
            f"Balanced accuracy, where each class counts equally: {format_estimate(balanced)}. "
            f"Chance is {metrics['chance']:.1f}%."
        )
    elif accuracy:
        lines.append("All these clips have the same label, so they do not show that the model tells classes apart.")
    if metrics["multi_label"]:
        mean_ap = "No test clip has a label, so there is no mean average precision."
        if class_aps := [entry["ap"] for entry in by_class if entry["ap"] is not None]:
            mean_ap = f"The mean average precision is {fmean(class_aps):.1f}%."
        lines.append(f"A clip counts as right only if all its labels are. {mean_ap}")
    if metrics["unanswered"]:
        lines.append(f"The model gave no label to {metrics['unanswered']:,} of the clips, which count as wrong.")
    if untested := [entry["name"] for entry in by_class if not entry["videos"]]:
        names = format_truncated_list(untested)
        lines.append(f"These figures say nothing about {names}, of which no clip could be tested.")
    return lines


def format_evaluation_details(evaluation: Mapping[str, Any], format_camera: Callable[[WorstGroup], str]) -> list[str]:
    """Format a line for the accuracy without rejection, for each worst group, and for the clips without an actor.

    Args:
        evaluation: The contents of `evaluation.json`.
        format_camera: Names the camera of a group.
    """

    def format_group(group: WorstGroup) -> str:
        accuracy = f"{format_estimate(group['accuracy'])} on {group['accuracy']['clips']:,} clips"
        return f"{group['name']!r} at {format_camera(group)}, {accuracy}"

    lines, worst_group, top_metrics = [], evaluation["worst_group"], evaluation["without_rejection"]
    if top_metrics:
        line = f"By the top score, where no clip is rejected as unknown: {format_estimate(top_metrics['accuracy'])}"
        if top_metrics["balanced_accuracy"]:
            line += f", and balanced {format_estimate(top_metrics['balanced_accuracy'])}"
        lines.append(f"{line}.")
    if worst_group:
        lines.append(f"Worst pair of class and camera: {format_group(worst_group)}.")
        if top_metrics and top_metrics["worst_group"] != worst_group:
            lines.append(f"Worst pair by the top score: {format_group(top_metrics['worst_group'])}.")
    if evaluation["clips_without_actor"]:
        lines.append(format_missing_actors(evaluation["clips_without_actor"], evaluation["predicted_clips"]))
    return lines


def build_recall_precision_table(by_class: Sequence[dict[str, Any]]) -> Table:
    """Build a table with a row for each entry of `metrics["by_class"]`. Each estimate follows its clip count."""
    rows = [
        [
            entry["name"],
            f"{entry['videos']:,}",
            format_estimate(get_class_estimate(entry, "recall")),
            "-" if entry["answered"] is None else f"{entry['answered']:,}",
            format_estimate(get_class_estimate(entry, "precision")),
        ]
        for entry in by_class
    ]
    return Table(["Class", "Tested", "Found (recall)", "Given this label", "Right (precision)"], rows)


def format_missing_actors(missing_count: int, clip_count: int) -> str:
    """Format the sentence on the `missing_count` of `clip_count` clips that have `is_actor_missing`."""
    return (
        f"No actor was found in {missing_count:,} of {clip_count:,} clips, not counting still ones, so the model sees "
        "their whole frames in place of a crop."
    )


def format_fit_diagnostics(diagnostics: Mapping[str, Any]) -> list[str]:
    """Format a line for each warning in the `FitDiagnostics` of a `HeldOutCameraHead`. Other heads have none."""
    if not diagnostics:
        return []
    lines = []
    if diagnostics.get("clips_without_actor"):
        lines.append(format_missing_actors(diagnostics["clips_without_actor"], diagnostics["clip_count"]))
    if diagnostics.get("confounded"):
        lines.append(
            "Nearly every site has only one class, so the features of the whole scene get no weight. The crop around "
            "the actor still shows some scenery."
        )
    if diagnostics["held_out"] != "cameras":
        lines.append("No site could be held out, so nothing shows whether a new scene misleads the model.")
    elif diagnostics["at_one_camera"]:
        names = format_truncated_list(diagnostics["at_one_camera"])
        lines.append(f"Only one site has training clips of {names}, so those could not be tested at another.")
    return lines
