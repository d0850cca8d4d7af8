"""The summary metrics of class-incremental learning: average accuracy, backward forgetting (BWF) and slope.

This module builds the contents of `results.json`, and the text with which a run ends.
"""

from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

import numpy as np

from ..utils.formatting import Table
from .classification import format_site_overlap
from .summaries import format_fit_diagnostics, format_metrics

# The version of the format of `results.json`.
FORMAT_VERSION = 2
# The keys of the two classifiers: the model's head, and the nearest mean of exemplars.
CLASSIFIERS = ("cnn", "nme")

TaskResult = dict[str, Any]  # one entry of `tasks` in `results.json`


def make_task_result(metrics: Mapping[str, float], num_tasks: int) -> TaskResult:
    """Convert the output of `IncrementalAccuracy` to the accuracy keys of a task's result.

    Args:
        metrics: Empty if the task was not evaluated.
        num_tasks: The number of tasks learned so far.

    Returns:
        `cnn`, `nme`, `videos` and `by_task`. A value that was not measured is None.
    """
    result: TaskResult = {name: metrics.get(name) for name in CLASSIFIERS}
    result["videos"] = int(metrics["videos"]) if metrics else None
    result["by_task"] = {
        name: [metrics[f"{name}/task_{task}"] for task in range(num_tasks)] if name in metrics else None
        for name in CLASSIFIERS
    }
    return result


def compute_backward_forgetting(accuracy_matrix: Sequence[Sequence[float] | None]) -> float | None:
    """Compute the mean drop in accuracy of the old tasks, from just after each was learned to after the last task.

    Args:
        accuracy_matrix: Row i holds the accuracy on tasks 0 to i after learning task i, or None if not evaluated.

    Returns:
        The drop in percentage points. None if a row is None, or if there is only one task.

    Example:
        >>> compute_backward_forgetting([[90.0], [70.0, 80.0]])
        20.0
    """
    rows = [row for row in accuracy_matrix if row is not None]
    if len(rows) < len(accuracy_matrix) or len(rows) < 2:
        return None
    return fmean(row[task] - rows[-1][task] for task, row in enumerate(rows[:-1]))


def summarize_tasks(tasks: Sequence[TaskResult], protocol: Mapping[str, Any]) -> dict[str, Any]:
    """Build the contents of `results.json` from the results of the finished tasks.

    Args:
        protocol: The settings of the evaluation, which are stored as given. `protocol["tasks"]` is the planned count.
    """
    forgetting = [_compute_forgetting_by_classifier(tasks[: index + 1]) for index in range(len(tasks))]
    average: dict[str, float | None] = dict.fromkeys(CLASSIFIERS)
    slope: dict[str, float | None] = dict.fromkeys(CLASSIFIERS)  # in percentage points per task
    for name in CLASSIFIERS:
        curve = [task[name] for task in tasks]
        if None in curve:
            continue
        average[name] = fmean(curve)
        if len(curve) > 1:
            slope[name] = float(np.polyfit(range(len(curve)), curve, deg=1)[0])
    return {
        "format_version": FORMAT_VERSION,
        "finished": len(tasks) == protocol["tasks"],
        "protocol": dict(protocol),
        "average": average,
        "bwf": forgetting[-1],
        "slope": slope,
        "tasks": [{**task, "bwf": bwf} for task, bwf in zip(tasks, forgetting, strict=True)],
    }


def _compute_forgetting_by_classifier(tasks: Sequence[TaskResult]) -> dict[str, float | None]:
    return {name: compute_backward_forgetting([task["by_task"][name] for task in tasks]) for name in CLASSIFIERS}


def get_stored_megabytes(task: TaskResult) -> float:
    """Return the size of what a method stores after a task: its exemplars as RGB frames, and its statistics."""
    return (task["stored"]["bytes"] + task["stored"]["statistics"]) / 1e6


def format_run_summary(summary: Mapping[str, Any]) -> str:
    """Format the output of `summarize_tasks`: as sentences for a single task, and as a table for several."""
    last_task = summary["tasks"][-1]
    if summary["protocol"]["tasks"] == 1:
        metrics_text = format_metrics(last_task)
    else:
        measure = "mAP" if summary["protocol"]["measure"] == "mAP" else "Accuracy"
        legend = f"{measure} in percent, by the model's answers (CNN) and by the nearest class mean (NME):"
        metrics_text = f"{legend}\n{format_task_table(summary)}"
    notes = [*format_fit_diagnostics(last_task["head"]), format_site_overlap(last_task["footing"])]
    return "\n".join([metrics_text, *notes])


def format_task_table(summary: Mapping[str, Any]) -> str:
    """Format a table with a row for each task, and one for their average."""

    def format_cells(by_classifier: Mapping[str, float | None]) -> list[str]:
        return ["-" if by_classifier[name] is None else f"{by_classifier[name]:.2f}" for name in CLASSIFIERS]

    header = ("Task", "Classes", "CNN", "NME", "BWF CNN", "BWF NME", "Exemplars", "Frames", "MB stored")
    rows = []
    class_count = 0
    for task_index, task in enumerate(summary["tasks"]):
        class_count += len(task["classes"])
        stored = task["stored"]
        storage = f"{stored['videos']:,}", f"{stored['frames']:,}", f"{get_stored_megabytes(task):,.1f}"
        rows.append([str(task_index), str(class_count), *format_cells(task), *format_cells(task["bwf"]), *storage])
    return Table(header, [*rows, ["Average", "", *format_cells(summary["average"]), "", "", "", "", ""]]).to_text()
