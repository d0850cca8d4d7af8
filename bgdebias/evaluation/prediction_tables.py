"""The rows of CSV files with a prediction for each labeled clip: `predictions.csv`, and the held-out table of `fit`.

Shapes: N clips.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..data import ClipTable
from ..data.duplicates import format_video_path
from ..data.names import normalize_name
from .classification import PredictionSet


def make_prediction_rows(
    table_path: Path,
    table: ClipTable,
    predictions: PredictionSet,
    is_unknown: np.ndarray,
    extra_columns: Mapping[str, Sequence[object]] | None = None,
) -> list[list[object]]:
    """Build a header and one row for each clip of `table`.

    The column `prediction` has the top class, also for an unknown clip. For a multi-label model it has the predicted
    labels. A clip whose scores are NaN has not been predicted, and gets empty cells.

    Args:
        table_path: The file that will hold the rows, to which the videos' paths are relative.
        is_unknown: Whether each clip was rejected as matching no learned class, bool `[N]`.
        extra_columns: The N cells of further columns, by header. They precede the scores.
    """
    clips, classes = table.clips, predictions.classes
    columns: dict[str, Sequence[object]] = {
        "filepath": [format_video_path(table.get_video_path(clip), table_path) for clip in clips]
    }
    if any(clip.interval for clip in clips):
        columns["start"] = [clip.interval.start if clip.interval else None for clip in clips]
        columns["end"] = [clip.interval.end if clip.interval else None for clip in clips]
    columns["site"] = [clip.group_name for clip in clips]
    columns["label"] = ["|".join(table.get_class_names(clip)) for clip in clips]
    predicted = predictions.predicted if predictions.multi_label else predictions.select_top_classes().predicted
    columns["prediction"] = ["|".join(classes[label] for label in np.flatnonzero(row).tolist()) for row in predicted]
    has_scores = ~np.isnan(predictions.scores).any(axis=1)
    columns["unknown"] = [int(flag) if has_scores[row] else None for row, flag in enumerate(is_unknown)]
    columns.update(extra_columns or {})

    rows: list[list[object]] = [[*columns, *make_score_headers(classes, list(columns))]]
    for cells, scores in zip(zip(*columns.values(), strict=True), predictions.scores, strict=True):
        rows.append([*cells, *(None if np.isnan(score) else f"{score:.5f}" for score in scores)])
    return rows


def make_score_headers(classes: Sequence[str], other_columns: Sequence[str]) -> list[str]:
    """Return a header for each class: its name, or `score:NAME` if one of `other_columns` has that name."""
    reserved_keys, class_keys = set(map(normalize_name, other_columns)), set(map(normalize_name, classes))
    headers = []
    for header in classes:
        if normalize_name(header) in reserved_keys:
            while normalize_name(header) in class_keys:
                header = f"score:{header}"
        headers.append(header)
    return headers
