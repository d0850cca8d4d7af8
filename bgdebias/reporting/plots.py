"""Matplotlib figures and image grids. Figures are created without pyplot, so that no window opens."""

import math
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..evaluation.incremental_results import CLASSIFIERS
from ..utils.files import atomic_write
from .runs import IncrementalRun, RunGroups, get_comparable_audits

# Text properties that disable Matplotlib's math syntax, since a name may contain dollar signs.
LITERAL_TEXT = dict(parse_math=False)
# A larger matrix has no room for tick labels or cell values.
MAX_LABELED_CLASS_COUNT = 30
# A longer tick label is truncated. In characters.
MAX_LABEL_LENGTH = 24
# If no tick label is longer than this, the labels are task indices. In characters.
MAX_TASK_LABEL_LENGTH = 2
# A heatmap cell above this value is dark enough to need white text.
DARK_CELL_PERCENT = 60
# The number of captioned images in one row of a figure.
MAX_GRID_COLUMN_COUNT = 6
# The gap between the cells of an image grid.
GRID_GAP_PX = 12
# The intensity of the gaps and the padding of an image grid: white.
GRID_BACKGROUND = 255
# The resolution of a saved figure.
DOTS_PER_INCH = 200

COLORS = [f"C{index}" for index in range(10)]  # Matplotlib's default color cycle
MARKERS = ("o", "s", "^", "D", "v")
LINE_STYLES = ("-", "--")

Panel = tuple[np.ndarray, str]  # a uint8 RGB image `[H, W, 3]` and its caption


def create_figure(width: float, height: float) -> Any:
    """Create an empty figure with constrained layout. The size is in inches."""
    from matplotlib.figure import Figure

    return Figure((width, height), layout="constrained")


def save_figure(figure: Any, path: Path) -> None:
    """Write a figure in the format of the path's suffix. A PDF embeds TrueType fonts, which publishers require."""
    import matplotlib

    with matplotlib.rc_context({"pdf.fonttype": 42}), atomic_write(path) as file:  # Type 42 is TrueType.
        figure.savefig(file, format=path.suffix.lstrip("."), dpi=DOTS_PER_INCH)


def make_image_grid(rows: Sequence[Sequence[np.ndarray]]) -> np.ndarray:
    """Tile images into one, at their own resolution, with white gaps between them.

    Args:
        rows: uint8 RGB images `[H, W, 3]`, equally many in each row. The images of a row have the same height. Each is
            padded on the right to the width of its column.

    Example:
        >>> make_image_grid([[np.zeros((10, 20, 3), np.uint8)] * 3] * 2).shape
        (32, 84, 3)
    """
    columns = []
    for images in zip(*rows, strict=True):
        width = max(image.shape[1] for image in images) + GRID_GAP_PX
        padded = [
            np.pad(image, ((0, GRID_GAP_PX), (0, width - image.shape[1]), (0, 0)), constant_values=GRID_BACKGROUND)
            for image in images
        ]
        columns.append(np.concatenate(padded))
    return np.concatenate(columns, axis=1)[:-GRID_GAP_PX, :-GRID_GAP_PX]


def draw_image_panels(
    axes_list: Iterable[Any], panels: Sequence[Panel], fontsize: int, interpolation: str | None = None
) -> None:
    """Draw each image on its own axes, with the caption as the title."""
    for axes, (image, caption) in zip(axes_list, panels, strict=True):
        axes.imshow(image, interpolation=interpolation)
        axes.set_title(caption, fontsize=fontsize, **LITERAL_TEXT)
        axes.set_axis_off()


def plot_captioned_images(panels: Sequence[Panel]) -> Any:
    """Plot images in rows, with one line for each sentence of a caption."""
    column_count = min(len(panels), MAX_GRID_COLUMN_COUNT)
    row_count = math.ceil(len(panels) / column_count)
    figure = create_figure(2.2 * column_count, 2.4 * row_count)  # inches per panel, with its caption
    axes_list = [figure.add_subplot(row_count, column_count, index + 1) for index in range(len(panels))]
    draw_image_panels(axes_list, [(image, caption.replace(". ", ".\n")) for image, caption in panels], fontsize=8)
    return figure


def plot_accuracy_curves(groups: Mapping[str, Sequence[IncrementalRun]]) -> Any:
    """Plot each group's mean accuracy after each task, in a band from the minimum to the maximum of its runs."""
    figure = create_figure(10, 3.6 + 0.1 * len(groups))
    lines: dict[str, Any] = {}
    for axes, classifier in zip(figure.subplots(1, 2, sharex=True, sharey=True), CLASSIFIERS, strict=True):
        for group_index, (name, runs) in enumerate(groups.items()):
            class_counts = np.cumsum([len(task["classes"]) for task in runs[0].tasks])
            values = np.array([[task[classifier] for task in run.tasks] for run in runs], float)  # [runs, tasks]
            style = _get_curve_style(group_index)
            (lines[name],) = axes.plot(class_counts, values.mean(axis=0), **style)
            low, high = values.min(axis=0), values.max(axis=0)
            axes.fill_between(class_counts, low, high, color=style["color"], alpha=0.15, lw=0)
        axes.set(title=classifier.upper(), xlabel="Classes learned", ylim=(0, 103))
        axes.xaxis.get_major_locator().set_params(integer=True)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
    figure.axes[0].set_ylabel("Percent")
    _add_legend(figure.axes[1], lines)
    return figure


def plot_accuracy_against_reliance(groups: RunGroups) -> Any:
    """Plot a point for each audit, with the interval of its reliance as an error bar. Return None without audits."""
    figure = create_figure(7.5, 3.6 + 0.1 * len(groups))
    axes = figure.subplots()
    points = {}
    for group_index, (name, group) in enumerate(groups.items()):
        style = dict(_get_curve_style(group_index), linestyle="none", elinewidth=0.7, clip_on=False)
        for audit in get_comparable_audits(group):
            reliance, accuracy = audit["reliance"], audit["probes"]["clip"]["accuracy"]
            if reliance and accuracy:
                margins = [[reliance["percent"] - reliance["low"]], [reliance["high"] - reliance["percent"]]]
                points[name] = axes.errorbar(reliance["percent"], accuracy["percent"], xerr=margins, **style)
    if not points:
        return None
    axes.set(xlabel="Reliance on the scene, in points", ylabel="Accuracy on the audited clips, in percent")
    axes.set(xlim=(min(axes.get_xlim()[0], 0), 100), ylim=(0, 103))
    axes.spines[["top", "right"]].set_visible(False)
    axes.grid(alpha=0.3)
    _add_legend(axes, points)
    return figure


def _get_curve_style(index: int) -> dict[str, str]:
    """Cycle through the colors and markers, and change the line style whenever the colors repeat."""
    cycle, color_index = divmod(index, len(COLORS))
    return dict(
        color=COLORS[color_index], marker=MARKERS[index % len(MARKERS)], linestyle=LINE_STYLES[cycle % len(LINE_STYLES)]
    )


def _add_legend(axes: Any, artists: Mapping[str, Any]) -> None:
    # Matplotlib omits a label that starts with an underscore, so prefix each with a space.
    labels = [f" {name}" for name in artists]
    legend = axes.legend(artists.values(), labels, loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    for text in legend.get_texts():
        text.set(**LITERAL_TEXT)


def plot_forgetting_matrix(runs: Sequence[IncrementalRun]) -> Any:
    """Plot the accuracy on each task after each later task, averaged over the runs."""
    task_count = len(runs[0].tasks)
    matrices = np.full((len(runs), task_count, task_count), np.nan)  # A cell that was not measured stays blank.
    for matrix, run in zip(matrices, runs, strict=True):
        for task_index, task in enumerate(run.tasks):
            accuracies = task["by_task"]["cnn"] or []
            matrix[task_index, : len(accuracies)] = accuracies
    labels = [str(task_index) for task_index in range(task_count)]
    return _plot_heatmap(matrices.mean(axis=0), labels, "Forgetting, CNN", xlabel="Tested on task", ylabel="After task")


def plot_confusion_matrix(by_class: Sequence[Mapping[str, Any]]) -> Any:
    """Plot the confusion matrix, normalized by row. A clip without a predicted label is in no column.

    Args:
        by_class: The entries of `ClassificationMetrics["by_class"]`. Those of several runs are summed by class name.
    """
    names = list(dict.fromkeys(entry["name"] for entry in by_class))
    counts = np.zeros((len(names), len(names)))
    clip_counts = np.zeros(len(names))
    for entry in by_class:
        row = names.index(entry["name"])
        clip_counts[row] += entry["videos"]
        for predicted_name, count in entry["answers"].items():
            counts[row, names.index(predicted_name)] += count
    percent = 100 * counts / clip_counts.clip(min=1)[:, None]
    return _plot_heatmap(percent, names, "Confusion, in percent of each class", xlabel="Answer", ylabel="True class")


def _plot_heatmap(percent: np.ndarray, labels: Sequence[str], title: str, xlabel: str, ylabel: str) -> Any:
    """Plot a square matrix: a small one with tick labels and cell values, and a large one with a color bar."""
    labels = [label if len(label) <= MAX_LABEL_LENGTH else f"{label[: MAX_LABEL_LENGTH - 1]}…" for label in labels]
    is_labeled = len(labels) <= MAX_LABELED_CLASS_COUNT
    size_inches = 6.0
    if is_labeled:
        required_inches = 1.2 + 0.33 * len(labels) + 0.06 * max(map(len, labels))  # margins, cells and tick labels
        size_inches = min(9.5, max(3, required_inches))
    axes = create_figure(size_inches, size_inches).subplots()
    image = axes.imshow(percent, cmap="Blues", vmin=0, vmax=100)
    axes.set(xlabel=xlabel, ylabel=ylabel)
    axes.set_title(title, fontsize=10)
    axes.spines[:].set_visible(False)
    if is_labeled:
        _label_cells(axes, percent, labels)
    else:
        axes.figure.colorbar(image, shrink=0.6)
    return axes.figure


def _label_cells(axes: Any, percent: np.ndarray, labels: Sequence[str]) -> None:
    is_task_matrix = max(map(len, labels)) <= MAX_TASK_LABEL_LENGTH
    rotation = {} if is_task_matrix else dict(rotation=45, ha="right", rotation_mode="anchor")
    axes.set_xticks(range(len(labels)), labels, fontsize=9, **LITERAL_TEXT, **rotation)
    axes.set_yticks(range(len(labels)), labels, fontsize=9, **LITERAL_TEXT)
    for (row, column), value in np.ndenumerate(percent):
        # For a task, 0 means complete forgetting. In a confusion matrix, zeros would only be clutter.
        if value >= 0.5 or (value == 0 and is_task_matrix):
            color = "white" if value > DARK_CELL_PERCENT else "black"
            axes.text(column, row, f"{value:.0f}", ha="center", va="center", fontsize=8, color=color)
