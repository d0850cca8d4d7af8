"""`bgdebias evaluate`: a model's metrics on labeled videos, overall, by class and by site, with its errors."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from ..classifier import Classifier
from ..data import Clip, ClipTable, is_blank
from ..data.clips import group_by_site
from ..data.readers import SourceOptions
from ..data.readers.loading import read_clips
from ..data.table_io import write_rows
from ..data.training_record import TrainingRecord
from ..evaluation.classification import (
    PredictionSet,
    WorstGroup,
    compute_classification_metrics,
    compute_site_overlap,
    evaluate_blank_thresholds,
    find_worst_group,
    format_site_overlap,
)
from ..evaluation.confidence_intervals import estimate_proportion
from ..evaluation.prediction_tables import make_prediction_rows
from ..evaluation.summaries import MAX_PRINTED_CLASS_COUNT, format_evaluation_details, format_metrics
from ..reporting.evaluation_page import write_evaluation_page
from ..utils.files import StrPath, atomic_write_group, check_output_paths, write_text
from ..utils.output_guard import guard_outputs
from ..video.timestamps import apply_frame_rate
from .model_io import LEAKAGE_HINT, get_evaluable_mask, get_non_blank_mask, predict_table

# The format of `evaluation.json`.
FORMAT_VERSION = 1


@guard_outputs
@apply_frame_rate
def evaluate(
    model: StrPath,
    source: StrPath,
    out: StrPath,
    *,
    detections: StrPath | None = None,
    format: str | None = None,
    camera: str | None = None,
    columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    root: StrPath | None = None,
    frame_rate: float | None = None,
    classes: str | None = None,
    device: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Evaluate a model on the source's test split or, if it has none, on all of it.

    Clips that the model was trained on are skipped, even if they have been renamed. The remaining test clips are one
    another's references.

    Args:
        model: The path of a checkpoint.
        out: The directory for `index.html`, `evaluation.json` and `predictions.csv`.
        detections: A MegaDetector file, whose boxes replace those of the camera's background model.
        format, camera, columns, root, classes: As for `read_source`.
        frame_rate: Frames per second of raw streams that declare none, and of directories of images.
        device: By default a CUDA GPU, or else the CPU.

    Returns:
        The contents of `evaluation.json`, which docs/reference.md describes.

    Example:
        >>> bgdebias.evaluate("model.pth", "labelled_videos", "evaluation")["accuracy"]  # doctest: +SKIP
        {'percent': 90.0, 'low': 74.4, 'high': 96.5, 'clips': 30}
    """
    source_options = SourceOptions(source, format=format, camera=camera, columns=columns, root=root, classes=classes)
    json_path, page_path, csv_path = (Path(out, name) for name in ("evaluation.json", "index.html", "predictions.csv"))
    check_output_paths([json_path, page_path, csv_path], overwrite)
    classifier = Classifier(model, device)
    table = read_clips(source_options, workers=workers, keep_classes=True)
    test_table = table.remap_classes(classifier.label_names).select_test_clips()
    unseen_table = classifier.record.check_leakage(test_table, "drop", hint=LEAKAGE_HINT)
    Path(out).mkdir(parents=True, exist_ok=True)

    all_predictions, is_unknown, missing_actor_count = predict_table(classifier, unseen_table, workers, detections)
    is_evaluable = get_evaluable_mask(all_predictions, unseen_table)
    predictions = all_predictions.select_rows(is_evaluable)
    clips = [unseen_table.clips[row] for row in np.flatnonzero(is_evaluable)]
    site_overlap = compute_site_overlap(clips, classifier.record)
    error_rows = _rank_errors(predictions)
    evaluation = dict(
        format_version=FORMAT_VERSION,
        **compute_classification_metrics(predictions),
        worst_group=find_worst_group(predictions, clips),
        without_rejection=_compute_top_score_metrics(predictions, clips),
        clips_without_actor=missing_actor_count,
        predicted_clips=len(unseen_table.clips),
        footing=site_overlap,
        not_counted=len(test_table.clips) - len(clips),
        by_camera=_compute_site_metrics(predictions, clips, classifier.record),
        blank_thresholds=_evaluate_blank_filtering(all_predictions, unseen_table),
        wrong=[_make_error_record(predictions, clips, row) for row in error_rows],
    )
    with atomic_write_group():
        write_evaluation_page(page_path, evaluation, [clips[row] for row in error_rows], str(classifier))
        write_text(json_path, json.dumps(evaluation, indent=2, ensure_ascii=False) + "\n")
        write_rows(csv_path, make_prediction_rows(csv_path, unseen_table, all_predictions, is_unknown))
    print(format_metrics(evaluation, MAX_PRINTED_CLASS_COUNT))
    for line in format_evaluation_details(evaluation, _format_camera_name):
        print(line)
    print(format_site_overlap(site_overlap))
    print(f"See {page_path}, and {csv_path} for each clip.")
    return evaluation


def _compute_top_score_metrics(predictions: PredictionSet, clips: Sequence[Clip]) -> dict[str, Any] | None:
    """Compute the accuracies of each clip's top class. None for a multi-label model, which decides by thresholds."""
    if predictions.multi_label:
        return None
    top_predictions = predictions.select_top_classes()
    metrics = compute_classification_metrics(top_predictions)
    return dict(
        accuracy=metrics["accuracy"],
        balanced_accuracy=metrics["balanced_accuracy"],
        worst_group=find_worst_group(top_predictions, clips),
    )


def _format_camera_name(group: WorstGroup) -> str:
    return repr(group["camera"] if group["camera"] == group["site"] else f"{group['site']}/{group['camera']}")


def _compute_site_metrics(
    predictions: PredictionSet, clips: Sequence[Clip], record: TrainingRecord
) -> list[dict[str, Any]]:
    """Compute each site's accuracy. Its anonymous `label` is for the page, since its `name` may contain coordinates."""
    return [
        dict(
            name=clips[rows[0]].group_name,
            label=f"Site {site_number}",
            trained_at=record.get_site_status(clips[rows[0]]),
            accuracy=estimate_proportion(predictions.is_correct[rows], [clips[row].recording for row in rows]),
        )
        for site_number, rows in enumerate(group_by_site(dict(enumerate(clips))).values(), 1)
    ]


def _evaluate_blank_filtering(predictions: PredictionSet, table: ClipTable) -> list[dict[str, Any]]:
    """Evaluate discarding clips by their `blank` score, or return an empty list if the model has no such class.

    It takes all clips, because one of a class that the model does not know can be discarded by mistake too.
    """
    blank_column = next((column for column, name in enumerate(predictions.classes) if is_blank(name)), None)
    if blank_column is None:
        return []
    return evaluate_blank_thresholds(predictions.scores[:, blank_column], get_non_blank_mask(table), predictions.groups)


def _rank_errors(predictions: PredictionSet) -> list[int]:
    """Return the rows of the misclassified clips, by the descending score of their highest false positive."""
    false_positive_scores = (predictions.scores * (predictions.predicted & ~predictions.targets)).max(axis=1)
    rows = np.argsort(-false_positive_scores, kind="stable")
    return rows[~predictions.is_correct[rows]].tolist()


def _make_error_record(predictions: PredictionSet, clips: Sequence[Clip], row: int) -> dict[str, Any]:
    """Build one entry of the JSON key `wrong`: the clip, its true classes, and the predicted ones with their scores."""
    classes, scores = predictions.classes, predictions.scores[row].tolist()
    return dict(
        clip=clips[row].name,
        labels=[classes[label] for label in np.flatnonzero(predictions.targets[row]).tolist()],
        answers={classes[label]: scores[label] for label in np.flatnonzero(predictions.predicted[row]).tolist()},
    )
