"""`bgdebias fit`: fit the default model on labeled videos, and estimate its accuracy at new sites."""

from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

from ..classifier import Classifier
from ..closed_form import HeldOutCameraHead
from ..closed_form.nested_validation import HeldOutPredictions, predict_held_out, validate_on_held_out_sites
from ..closed_form.presets import choose_encoder, make_model_settings
from ..closed_form.training import build_model, check_distinct_labels, fit_clips
from ..data import ClipTable
from ..data.readers import SourceOptions
from ..data.readers.loading import read_clips
from ..data.table_io import format_rows
from ..data.training_record import TrainingRecord
from ..evaluation.classification import PredictionSet, get_cluster_ids
from ..evaluation.prediction_tables import make_prediction_rows
from ..utils.files import StrPath
from ..utils.journal import Journal
from ..utils.output_guard import guard_outputs
from ..utils.portability import format_command
from ..video.timestamps import apply_frame_rate
from .model_io import (
    check_held_out_table_output,
    check_model_outputs,
    format_validation_report,
    get_held_out_table_path,
    make_checkpoint_contents,
    write_model,
)

# The cell of the held-out table's column `held_out`, for each `HeldOutPredictions.held_out_unit`.
HELD_OUT_UNIT_NAMES = {"cameras": "site", "clips": "recording"}


@guard_outputs
@apply_frame_rate
def fit(
    source: StrPath,
    out: StrPath,
    *,
    preset: str = "standard",
    encoder: str | None = None,
    detections: StrPath | None = None,
    format: str | None = None,
    camera: str | None = None,
    columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    root: StrPath | None = None,
    classes: str | None = None,
    frame_rate: float | None = None,
    device: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> Classifier:
    """Fit a model on every clip outside the source's test split, and print its cross-validated accuracy at new sites.

    After an interruption, the same call resumes with the clips whose features are missing. No test clip is a
    reference for a training clip.

    Args:
        out: The path of the checkpoint. Beside `NAME.pth` go `NAME.py`, a config for mmaction2's tools, and
            `NAME.held_out.csv`, with each clip's prediction by a head that was fitted without it.
        preset: "standard", or "small" for a smaller download and a slow computer.
        encoder: A Hugging Face model or its directory, which replaces the preset's encoder.
        detections: A MegaDetector file, whose boxes replace those of the camera's background model.
        format, camera, columns, root, classes: As for `read_source`.
        frame_rate: Frames per second of raw streams that declare none, and of directories of images.
        device: By default a CUDA GPU, or else the CPU.

    Returns:
        The fitted model.

    Example:
        >>> bgdebias.fit("videos", "model.pth", preset="small").classes  # doctest: +SKIP
        ['blank', 'climb', 'walk']
    """
    source_options = SourceOptions(source, format=format, camera=camera, columns=columns, root=root, classes=classes)
    out = Path(out)
    with Journal(out) as journal:
        check_model_outputs(out, overwrite)
        check_held_out_table_output(out, overwrite)
        encoder_spec = choose_encoder(preset, encoder, device)

        table = read_clips(source_options, workers=workers)
        training_table = table.exclude_test_clips()
        record = TrainingRecord()
        record.add_clips(training_table)
        check_distinct_labels(record)

        settings = make_model_settings(encoder_spec, len(training_table.classes), training_table.is_multi_label)
        model, config = build_model(settings, device)
        diagnostics = fit_clips(model, config, training_table, record, workers, journal, detections_path=detections)
        head, table_path = model.cls_head, get_held_out_table_path(out)
        assert isinstance(head, HeldOutCameraHead)
        held_out = predict_held_out(head, training_table.classes)
        metrics = validate_on_held_out_sites(head, training_table.classes, diagnostics, held_out)
        held_out_table = format_rows(_make_held_out_rows(table_path, training_table, head, held_out))
        contents = make_checkpoint_contents(model, record, metrics)
        checkpoint = write_model(out, "fit", config, training_table.classes, contents, held_out_table)
        journal.mark_finished()

    print(format_validation_report(metrics))
    class_count, clip_count = head.num_seen, len(training_table.clips)
    print(f"Wrote {out}, which has learned {class_count:,} classes from {clip_count:,} clips.")
    if held_out is not None:
        print(f"{table_path} has the prediction for each clip while it was held out.")
    if test_clip_count := len(table.get_split_clips("test")):
        options = dict(
            detections=detections, format=format, camera=camera, root=root, classes=classes, frame_rate=frame_rate
        )
        command = _format_evaluate_command(out, source, options, source_options.columns)
        print(f"To score the {test_clip_count:,} clips of the test split: {command}")
    return Classifier(checkpoint, model=model)


def _make_held_out_rows(
    table_path: Path, table: ClipTable, head: HeldOutCameraHead, held_out: HeldOutPredictions | None
) -> list[list[object]]:
    """Build the held-out table of a `head` that was fitted on `table`. Without `held_out`, it has no predictions."""
    labels, clip_count = head.seen.cpu().sort().values, len(table.clips)
    targets = head.training_set.labels[:, labels].numpy()
    predictions = PredictionSet(
        classes=[table.classes[label] for label in labels.tolist()],
        targets=targets,
        predicted=np.zeros_like(targets) if held_out is None else held_out.predicted[:, labels].numpy(),
        scores=np.full(targets.shape, np.nan) if held_out is None else held_out.scores[:, labels].numpy(),
        groups=np.array(get_cluster_ids(table.clips)),
        multi_label=head.multi_class,
    )
    if held_out is None:
        empty_columns = dict.fromkeys(("held_out", "class_learned"), [None] * clip_count)
        return make_prediction_rows(table_path, table, predictions, np.zeros(clip_count, bool), empty_columns)
    columns: dict[str, Sequence[object]] = dict(
        held_out=[HELD_OUT_UNIT_NAMES[held_out.held_out_unit]] * clip_count,
        class_learned=held_out.is_scored.int().tolist(),
    )
    return make_prediction_rows(table_path, table, predictions, held_out.is_unknown.numpy(), columns)


def _format_evaluate_command(
    model_path: Path, source: StrPath, options: Mapping[str, object], columns: Mapping[str, str]
) -> str:
    """Format the shell command that evaluates the model on `source`, with those `options` that are not None."""
    arguments = ["bgdebias", "evaluate", str(model_path), str(source), "--out", "evaluation"]
    for name, value in options.items():
        if value is not None:
            arguments += [f"--{name.replace('_', '-')}", str(value)]
    for field, header in columns.items():
        arguments += ["--column", f"{field}={header}"]
    return format_command(arguments)
