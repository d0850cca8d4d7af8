"""Fitting and updating a closed-form model without mmengine's runner: extract the features, and solve the head.

`fit_clips` adds clips to a model. `plan_update` first compares a source with what the model has learned, so that
`learn` can skip known clips, correct labels, and replace clips whose site or times have changed.

Shapes: N clips, D features.
"""

import base64
import functools
import logging
import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmaction.registry import MODELS
from mmengine import Config
from mmengine.registry import init_default_scope
from torch import Tensor

from ..config import CONFIG_DIRECTORY
from ..data import Clip, ClipTable, Interval
from ..data.training_record import (
    UNKNOWN_SITE_ID,
    TrainingRecord,
    compute_clip_fingerprint,
    get_video_fingerprint,
    hash_to_int,
    parse_fingerprint_interval,
)
from ..errors import InputError, VideoError
from ..inference import (
    ClipReader,
    get_code_versions,
    iter_predictions,
    log_time_estimate,
    make_video_key_function,
    prepare_for_inference,
    remove_backgrounds,
)
from ..models.encoders import get_encoder_architectures
from ..utils.files import StrPath
from ..utils.formatting import format_truncated_list
from ..utils.journal import Journal
from ..utils.parallel import track_progress
from .heads import HeldOutCameraHead
from .recognizers import ClosedFormRecognizer
from .training_set import TrainingSet

logger = logging.getLogger(__name__)

# Part of the journal's keys. Increment it when `_iter_feature_rows` changes its encoding.
ROW_FORMAT_VERSION = 2
# The interval of a fingerprint that has none.
WHOLE_VIDEO = Interval(0, math.inf)


def build_model(settings: Mapping[str, Any], device: str | None = None) -> tuple[ClosedFormRecognizer, Config]:
    """Build the default model with pretrained encoders and an empty head.

    Args:
        settings: Overrides of the `model` in `_base_/encoder.py`, from `make_model_settings`.

    Returns:
        The model, and its config. That includes the encoders' architectures, so it can be built without the Hub.
    """
    config = Config.fromfile(CONFIG_DIRECTORY / "_base_/encoder.py")
    config.merge_from_dict(dict(model=settings))
    init_default_scope("mmaction")
    model = MODELS.build(config.model)
    model.cls_head.reset_classes()
    for encoder_key, architecture in get_encoder_architectures(model).items():
        config.model[encoder_key].architecture = architecture
    return prepare_for_inference(model, device), config


def check_distinct_labels(record: TrainingRecord) -> None:
    """Raise an `InputError` if all clips of `record` have the same labels."""
    label_sets = {tuple(sorted(names)) for names in record.labels.values()}
    if len(label_sets) < 2:
        labels = format_truncated_list([name for label_set in label_sets for name in label_set]) or "none"
        raise InputError(
            f"A model needs at least two classes, and all its clips would have the same label ({labels}). Add "
            "another class, such as `blank` clips, or pass the directory that contains the class directories."
        )


def fit_clips(
    model: ClosedFormRecognizer,
    config: Config,
    table: ClipTable,
    record: TrainingRecord,
    workers: int | None,
    journal: Journal | None = None,
    *,
    reference_table: ClipTable | None = None,
    detections_path: StrPath | None = None,
) -> dict[str, Any]:
    """Add the clips of `table` to `model`, and refit its head on everything that it has accumulated.

    Args:
        table: Clips with absolute paths. It may be empty.
        record: All clips of the model, already including those of `table`.
        journal: Shares the extraction among ranks, and makes it resumable even where the cache is full.
        reference_table: The training clips that supply references. It includes `table`, which is the default.
        detections_path: A MegaDetector file, whose boxes replace the references.

    Returns:
        The head's diagnostics. If it has any, they include `clip_count`, the number of clips in `table`, and
        `clips_without_actor`, the number of those with motion in which no actor was found.

    Raises:
        InputError: `detections_path` is invalid, or the model's pipeline cannot use it.
        VideoError: A clip cannot be read, or its file changed during the extraction.
    """
    reader = ClipReader(config.train_cfg.feature_pipeline, model, reports_actor=True)
    reader = reader.bind_source(reference_table or table, detections_path)
    missing_actor_count = 0
    if table.clips:
        features, missing_actor_count = _extract_features_and_flags(model, reader, table.clips, workers, journal)
        model.add_samples(features, table, record)

    # Rebuild the tasks from the classes that have clips, since label corrections may have emptied a class.
    head, recorded_classes = model.cls_head, record.classes
    seen_labels = head.seen.tolist()
    tasks = [*head.tasks, [label for label in range(head.num_classes) if label not in seen_labels]]
    head.reset_classes()
    for task in tasks:
        if labels := [label for label in task if table.classes[label] in recorded_classes]:
            head.add_task(labels)
    diagnostics = model.fit(table.classes)
    if diagnostics:
        diagnostics.update(clips_without_actor=missing_actor_count, clip_count=len(table.clips))

    for clip in table.clips:
        if compute_clip_fingerprint(clip.path, clip.interval) not in record.labels:
            raise VideoError(f"{clip.path} was cut or replaced during the run. Nothing has been saved; start again.")
    return diagnostics


def extract_features(model: ClosedFormRecognizer, config: Config, clips: Sequence[Clip], workers: int | None) -> Tensor:
    """Extract float16 training features `[N, D]` for clips with absolute paths, which are one another's references."""
    reader = ClipReader(config.train_cfg.feature_pipeline, model).bind_source(ClipTable(Path(), [], list(clips)))
    return _extract_features_and_flags(model, reader, clips, workers, journal=None)[0]


def _extract_features_and_flags(
    model: ClosedFormRecognizer,
    reader: ClipReader,
    clips: Sequence[Clip],
    workers: int | None,
    journal: Journal | None,
) -> tuple[Tensor, int]:
    """Return the float16 features `[N, D]`, and the number of clips for which `is_actor_missing` is set."""
    clips = remove_backgrounds(clips)
    if journal is None or reader.feature_key is None:
        log_time_estimate(model, reader, clips)
        rows = track_progress(_iter_feature_rows(model, reader, clips, workers), "Describing clips", len(clips))
    else:
        rows = _iter_journaled_rows(journal, model, reader, clips, workers)

    features = torch.empty(len(clips), model.cls_head.in_channels, dtype=torch.half)
    missing_actor_count = 0
    for index, row in enumerate(rows):
        if isinstance(row, VideoError):
            raise row
        features.numpy()[index] = np.frombuffer(row[:-1], np.float16)
        missing_actor_count += row[-1]
    return features, missing_actor_count


def _iter_feature_rows(
    model: ClosedFormRecognizer, reader: ClipReader, clips: Iterable[Clip], workers: int | None
) -> Iterator[bytes | VideoError]:
    """Yield each clip's float16 features, followed by one byte for `is_actor_missing`."""
    for result in iter_predictions(
        model, reader, clips, workers=workers, return_predictions=False, return_features=True
    ):
        if result.features is None:
            yield VideoError(result.error_message)
        else:
            yield result.features.half().numpy().tobytes() + bytes([result.is_actor_missing])


def _iter_journaled_rows(
    journal: Journal, model: ClosedFormRecognizer, reader: ClipReader, clips: Sequence[Clip], workers: int | None
) -> Iterator[bytes | VideoError]:
    """Yield the rows of `_iter_feature_rows`, computing only those that `journal` lacks."""

    def encode_rows(pending_clips: Iterator[Clip]) -> Iterator[str | VideoError]:
        for row in _iter_feature_rows(model, reader, pending_clips, workers):
            yield row if isinstance(row, VideoError) else base64.b64encode(row).decode()

    get_video_key = make_video_key_function(reader.localizer)
    rows = journal.run_resumable(
        clips,
        encode_rows,
        get_key=lambda clip: (get_video_key(clip.path), clip.interval),
        version=(ROW_FORMAT_VERSION, get_code_versions(), reader.feature_key, reader.reports_actor),
        description="Describing clips",
        on_start=functools.partial(log_time_estimate, model, reader),
    )
    for row in rows:
        yield row if isinstance(row, VideoError) else base64.b64decode(row)


class TrainingSetUpdate(NamedTuple):
    """The difference between a source and a model's training set. Learned clips are identified by fingerprint.

    Attributes:
        new: The clips to add.
        corrections: Learned clips with their new labels.
        replaced: Learned clips that `new` supersedes, with the same clip plus a site or with an overlapping segment.
    """

    new: ClipTable
    corrections: dict[str, Clip]
    replaced: set[str]


def plan_update(
    table: ClipTable, record: TrainingRecord, unlisted_classes: set[str], training_set: TrainingSet | None
) -> TrainingSetUpdate:
    """Compare `table`, which uses the model's labels, with the clips in `record`.

    Args:
        unlisted_classes: The classes that the source says nothing about. A learned clip keeps those labels.
        training_set: The head's stored clips, or None if the head cannot remove a clip.
    """
    fingerprints = [record.resolve_fingerprint(clip.path, clip.interval) for clip in table.clips]
    siteless_clip_ids = set()
    stale_segments = defaultdict(list)  # By video: the learned segments that the source no longer lists.
    if training_set is not None:
        siteless_clip_ids = set(training_set.clips[training_set.cameras == UNKNOWN_SITE_ID].tolist())
        for fingerprint in record.labels.keys() - set(fingerprints):
            stale_segments[get_video_fingerprint(fingerprint)].append(fingerprint)

    new_clips, corrections = [], {}
    replaced: set[str] = set()
    for clip, fingerprint in zip(table.clips, fingerprints, strict=True):
        if fingerprint not in record.labels:
            new_clips.append(clip)
            replaced.update(
                segment
                for segment in stale_segments[get_video_fingerprint(fingerprint)]
                if is_same_segment(segment, fingerprint) and unlisted_classes.isdisjoint(record.labels[segment])
            )
            continue
        class_names = {*table.get_class_names(clip), *unlisted_classes.intersection(record.labels[fingerprint])}
        relabeled = clip._replace(labels=tuple(sorted(map(table.classes.index, class_names))))
        if clip.group_name and hash_to_int(fingerprint) in siteless_clip_ids:
            new_clips.append(relabeled)
            replaced.add(fingerprint)
        elif class_names != set(record.labels[fingerprint]):
            corrections[fingerprint] = relabeled
    if unchanged_count := len(table.clips) - len(new_clips) - len(corrections):
        logger.info(f"The model has already learned {unchanged_count:,} of these videos, which are passed over.")
    return TrainingSetUpdate(table.replace_clips(new_clips), corrections, replaced)


def is_same_segment(first_fingerprint: str, second_fingerprint: str) -> bool:
    """Return whether two segments of one video overlap by more than half of the shorter one, as after a correction."""
    first = parse_fingerprint_interval(first_fingerprint) or WHOLE_VIDEO
    second = parse_fingerprint_interval(second_fingerprint) or WHOLE_VIDEO
    overlap_seconds = min(first.end, second.end) - max(first.start, second.start)
    return overlap_seconds > min(first.end - first.start, second.end - second.start) / 2


def format_update(update: TrainingSetUpdate, record: TrainingRecord) -> str:
    """Summarize `update` for the console. Call it before `apply_update` changes `record`."""
    table, known_classes, lines = update.new, record.classes, []
    if table.clips:
        counts = Counter(name for clip in table.clips for name in table.get_class_names(clip))
        items = [f"{count:,} of {name!r}{'' if name in known_classes else ' (new)'}" for name, count in counts.items()]
        lines.append(f"Clips to learn: {', '.join(items) or 'none with a label'}.")
    changes: Counter[str] = Counter()
    for fingerprint, clip in update.corrections.items():
        old_names, new_names = set(record.labels[fingerprint]), set(table.get_class_names(clip))
        changes.update(f"lose {name!r}" for name in sorted(old_names - new_names))
        changes.update(f"gain {name!r}" for name in sorted(new_names - old_names))
    if changes:
        lines.append(f"Corrected labels: {', '.join(f'{count:,} {change}' for change, count in changes.items())}.")
    if update.replaced:
        lines.append(
            f"They replace {len(update.replaced):,} clips that were learned without a site, or at other times."
        )
    return "\n".join(lines)


def apply_update(update: TrainingSetUpdate, record: TrainingRecord, training_set: TrainingSet | None) -> None:
    """Change `record` in place to list the model's clips after `update`. `training_set` is as for `plan_update`."""
    for fingerprint in update.replaced:
        del record.labels[fingerprint]
    if training_set is not None and update.replaced:
        remaining_videos = set(map(get_video_fingerprint, record.labels))
        record.fingerprint_by_content = {
            content_hash: video
            for content_hash, video in record.fingerprint_by_content.items()
            if video in remaining_videos
        }
        replaced_ids = set(map(hash_to_int, update.replaced))
        rows = zip(training_set.cameras.tolist(), training_set.clips.tolist(), strict=True)
        record.site_ids = {site_id for site_id, clip_id in rows if clip_id not in replaced_ids}
    record.add_clips(update.new)
    for fingerprint, clip in update.corrections.items():
        record.labels[fingerprint] = update.new.get_class_names(clip)


def update_learned_clips(head: HeldOutCameraHead, update: TrainingSetUpdate) -> None:
    """Apply the corrections and the removals of `update` to the clips that `head` stores."""
    head.relabel_clips({hash_to_int(fingerprint): clip.labels for fingerprint, clip in update.corrections.items()})
    head.drop_clips([hash_to_int(fingerprint) for fingerprint in update.replaced])
