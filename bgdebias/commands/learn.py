"""`bgdebias learn`: add classes, more videos of known classes, or corrected labels to a trained model."""

import logging
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmaction.registry import MODELS
from mmengine import Config

from ..checkpoint import Checkpoint
from ..classifier import Classifier, load_recognizer
from ..closed_form import ClosedFormHead, HeldOutCameraHead
from ..closed_form.nested_validation import validate_on_held_out_sites
from ..closed_form.training import (
    TrainingSetUpdate,
    apply_update,
    check_distinct_labels,
    fit_clips,
    format_update,
    plan_update,
    update_learned_clips,
)
from ..closed_form.training_set import TrainingSet
from ..data import ClipTable, normalize_class_name
from ..data.readers import SourceOptions
from ..data.readers.loading import read_clips
from ..data.training_record import TrainingRecord
from ..errors import InputError
from ..evaluation.classification import (
    PredictionSet,
    compute_classification_metrics,
    compute_site_overlap,
    format_site_overlap,
)
from ..evaluation.confidence_intervals import estimate_proportion, format_estimate
from ..evaluation.summaries import format_headlines, format_missing_actors
from ..incremental.continuation import find_exemplars, train_next_task
from ..localization import make_localizer
from ..utils.files import StrPath
from ..utils.formatting import Table, format_truncated_list
from ..utils.output_guard import guard_outputs
from ..video.timestamps import apply_frame_rate
from .model_io import (
    LEAKAGE_HINT,
    check_model_outputs,
    format_validation_report,
    get_evaluable_mask,
    make_checkpoint_contents,
    predict_table,
    write_model,
)

logger = logging.getLogger(__name__)


@guard_outputs
@apply_frame_rate
def learn(
    checkpoint: StrPath,
    source: StrPath,
    out: StrPath,
    *,
    test: StrPath | None = None,
    exemplars: StrPath | None = None,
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
) -> Classifier:
    """Update a model with the clips of `source`, and write it as a new checkpoint. `checkpoint` is not modified.

    Args:
        source: Any source that `fit` reads. Its test split, if it has one, is used for testing only. All its other
            clips supply references, including those that the model has learned.
        out: The path of the new checkpoint. Its config is written beside it.
        test: Another source, on which the old and the new model are compared.
        exemplars: For a method with an exemplar memory, the directory that its videos have moved to.
        detections: A MegaDetector file for `source` and `test`, whose boxes replace the camera's background model.
        format, camera, columns, root, classes: As for `read_source`. `format` and `root` do not apply to `test`.
        frame_rate: Frames per second of raw streams that declare none, and of directories of images.
        device: By default a CUDA GPU, or else the CPU.

    Returns:
        The updated model.

    Example:
        >>> bgdebias.learn("model.pth", "next_season", "model_2.pth").classes  # doctest: +SKIP
        ['blank', 'climb', 'walk', 'drop']
    """
    source_options = SourceOptions(source, format=format, camera=camera, columns=columns, root=root, classes=classes)
    out = Path(out)
    check_model_outputs(out, overwrite)
    previous = Checkpoint.read(checkpoint, allow_upstream=True)
    config, record = previous.get_config(), previous.record
    if "observed" not in previous.contents or previous.is_mid_task:
        raise InputError(f"{checkpoint} cannot learn more: that takes a task_N.pth, or what `fit` or `learn` wrote.")
    needs_runner = not _has_head_type(config, ClosedFormHead) or config.train_cfg.get("views", 0) > 0
    if detections is not None and needs_runner:
        raise InputError(
            f"--detections {detections}: {checkpoint} is trained further by mmengine's runner, which takes no "
            "detections file. Omit the option, or use a model from `bgdebias fit`."
        )
    can_update_clips = not needs_runner and _has_head_type(config, HeldOutCameraHead)
    exemplar_clips = find_exemplars(previous, Path(exemplars) if exemplars else None) if needs_runner else []

    source_table = read_clips(source_options, workers=workers, keep_classes=True)
    table = source_table.remap_classes(previous.classes)
    training_table = table.exclude_test_clips()
    # The record also lists the classes of the run that provided the initial weights.
    known_classes = record.classes & set(previous.classes)
    unlisted_classes = set()
    if config.model.cls_head.get("multi_class") or training_table.is_multi_label:
        # A multi-label source says nothing about the classes that it does not list.
        listed_keys = set(map(normalize_class_name, source_table.classes))
        unlisted_classes = {name for name in known_classes if normalize_class_name(name) not in listed_keys}

    training_set = TrainingSet(*previous.observed[0]) if can_update_clips else None
    update = plan_update(training_table, record, unlisted_classes, training_set)
    if not update.new.clips and not update.corrections:
        raise InputError(f"{source} has no training video that the model has not learned yet.")
    _adapt_config(config, update, known_classes, can_update_clips)
    update_summary = format_update(update, record)
    apply_update(update, record, training_set)
    check_distinct_labels(record)

    test_table = table.replace_clips(table.get_split_clips("test"))
    if test:
        test_options = SourceOptions(test, camera=camera, columns=columns, classes=classes)
        extra_table = read_clips(test_options, workers=workers, keep_classes=True)
        extra_table = extra_table.remap_classes(table.classes).select_test_clips()
        test_table = extra_table.replace_clips(test_table.clips + extra_table.clips)
    if test_table.clips:
        test_table = record.check_leakage(test_table, "drop", hint=LEAKAGE_HINT)
        if detections is not None:
            make_localizer(test_table, detections)  # Reject a file that does not fit before the model is written.

    print(update_summary)
    if needs_runner:
        contents = train_next_task(previous, config, update.new, exemplar_clips, device)
    else:
        contents = _refit_closed_form(previous, config, update, record, training_table, detections, device, workers)
        print(format_validation_report(contents["figures"]))
    write_model(out, "learn", config, table.classes, contents)

    classifier = Classifier(out, device)
    print(f"Wrote {out}, which knows {len(classifier.classes):,} classes.")
    if removed_classes := sorted(known_classes - set(classifier.classes)):
        print(f"It no longer knows {format_truncated_list(removed_classes)}, since no clip has that label any more.")
    if test_table.clips:
        print(_compare_models(Classifier(checkpoint, device), classifier, test_table, detections, workers))
    return classifier


def _has_head_type(config: Config, head_type: type) -> bool:
    return issubclass(MODELS.get(config.model.cls_head.type) or object, head_type)


def _adapt_config(config: Config, update: TrainingSetUpdate, known_classes: set[str], can_update_clips: bool) -> None:
    """Set the head's class count and multi-label mode in place, or reject an update that its method cannot learn."""
    table, head = update.new, config.model.cls_head
    if update.corrections and not can_update_clips:
        clip = next(iter(update.corrections.values()))
        raise InputError(
            f"{clip.origin}: the model has learned this video under other labels than {table.get_class_names(clip)}, "
            "and its method cannot unlearn that. Train it again on all labels, or omit the old videos."
        )
    updated_clips = [*table.clips, *update.corrections.values()]
    multi_label_clip = next((clip for clip in updated_clips if len(clip.labels) != 1), None)
    if not _has_head_type(config, ClosedFormHead):
        known_clips = (clip for clip in table.clips if known_classes.issuperset(table.get_class_names(clip)))
        if invalid_clip := multi_label_clip or next(known_clips, None):
            raise InputError(
                f"{invalid_clip.origin}: {head.type} learns only new classes, with one label for each video, got "
                f"{table.get_class_names(invalid_clip)}. A model from `fit` takes any labels."
            )
    elif multi_label_clip and not head.get("multi_class"):
        logger.warning(
            f"{multi_label_clip.origin} does not have exactly one label, so the model may now give a clip none or "
            "several."
        )
        head.multi_class = True
    head.num_classes = len(table.classes)
    if blending := config.model.data_preprocessor.get("blending"):
        blending.num_classes = len(table.classes)


def _refit_closed_form(
    checkpoint: Checkpoint,
    config: Config,
    update: TrainingSetUpdate,
    record: TrainingRecord,
    reference_table: ClipTable,
    detections_path: StrPath | None,
    device: str | None,
    workers: int | None,
) -> dict[str, Any]:
    """Apply `update` to a closed-form model, refit and validate it, and return the new checkpoint's contents."""
    model = load_recognizer(config, checkpoint, device, allow_new_classes=True)
    model.restore_observed(checkpoint.observed)
    if update.corrections or update.replaced:
        update_learned_clips(model.cls_head, update)
    diagnostics = fit_clips(
        model, config, update.new, record, workers, reference_table=reference_table, detections_path=detections_path
    )
    metrics = validate_on_held_out_sites(model.cls_head, update.new.classes, diagnostics)
    return make_checkpoint_contents(model, record, metrics)


def _compare_models(
    old_model: Classifier, new_model: Classifier, table: ClipTable, detections_path: StrPath | None, workers: int | None
) -> str:
    """Test both models on `table`, and format their accuracy on the old and on the new classes."""
    after, _, missing_actor_count = predict_table(new_model, table, workers, detections_path)
    before = predict_table(old_model, table, workers, detections_path).predictions
    try:
        is_evaluable = get_evaluable_mask(after, table)
    except InputError as error:  # The new model has been written, so the command has not failed.
        return f"No accuracy can be given. {error}"
    is_old_class = is_evaluable & before.targets.any(axis=1)
    is_new_class = is_evaluable & ~is_old_class
    old_class_accuracies = [_format_accuracy(predictions, is_old_class) for predictions in (before, after)]
    rows = [
        ["All classes", f"{is_evaluable.sum():,}", "-", _format_accuracy(after, is_evaluable)],
        ["Old classes", f"{is_old_class.sum():,}", *old_class_accuracies],
        ["New classes", f"{is_new_class.sum():,}", "-", _format_accuracy(after, is_new_class)],
    ]
    clips = [table.clips[row] for row in np.flatnonzero(is_evaluable)]
    lines = [
        *format_headlines(compute_classification_metrics(after.select_rows(is_evaluable))),
        Table(["Accuracy", "Test clips", "Before", "After"], rows).to_text(),
        format_site_overlap(compute_site_overlap(clips, new_model.record)),
    ]
    if shared_sites := sorted({clip.group_name for clip in clips if new_model.record.get_site_status(clip)}):
        lines.append(f"The sites that are both learned and tested on are {format_truncated_list(shared_sites)}.")
    if missing_actor_count:
        lines.append(format_missing_actors(missing_actor_count, len(table.clips)))
    return "\n".join(lines)


def _format_accuracy(predictions: PredictionSet, mask: np.ndarray) -> str:
    return format_estimate(estimate_proportion(predictions.is_correct[mask], predictions.groups[mask]))
