"""Select the clips of an audit: load the test set, match its classes to the model's, and subsample it by class."""

import contextlib
import difflib
import logging
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from mmaction.registry import DATASETS
from mmengine import Config

from ..checkpoint import Checkpoint
from ..data import Clip, ClipTable, LabeledVideoDataset, assign_blank_backgrounds, is_blank
from ..data.names import normalize_class_name_for_matching
from ..data.training_record import UNKNOWN_SITE_ID, TrainingRecord
from ..data.validation import check_same_classes
from ..errors import InputError
from ..utils.formatting import format_truncated_list
from .clip_loader import ClipLoader
from .model_adapters import ModelAdapter

logger = logging.getLogger(__name__)


class AuditDataset(NamedTuple):
    """The test set of an audit.

    Attributes:
        dataset: It has the model's labels.
        unknown_classes: The `name` and number of `clips` of each class that the model lacks.
        table: The localizer's references: all test clips, including those of such classes.
    """

    dataset: Any
    unknown_classes: list[dict[str, Any]]
    table: ClipTable


def build_table_dataset(table: ClipTable, adapter: ModelAdapter, class_map: Mapping[str, str]) -> AuditDataset:
    """Build a dataset with the model's pipeline from the test split of `table` or, without one, from all its clips.

    Args:
        class_map: The model's name for some of the table's classes.
    """
    test_table = assign_blank_backgrounds(table).select_test_clips()
    mapped_table, unknown_classes = _map_to_model_classes(test_table, adapter, class_map)
    dataset = LabeledVideoDataset(mapped_table, adapter.pipeline, multi_class=True, test_mode=True)
    return AuditDataset(dataset, unknown_classes, test_table)


def build_config_dataset(config: Config, checkpoint: Checkpoint, adapter: ModelAdapter) -> AuditDataset:
    """Build the test set of `config`, whose classes must be those of `checkpoint`."""
    if not config.get("test_dataloader"):
        raise InputError("This config has no test set (test_dataloader). Pass labeled videos with --data.")
    dataset = DATASETS.build(config.test_dataloader.dataset)
    dataset_classes = dataset.metainfo.get("classes") or ()
    check_same_classes(checkpoint.classes, dataset_classes, checkpoint.path)

    loader = ClipLoader(dataset)
    clips = [loader.get_clip(index) for index in range(len(dataset))]
    clip_counts = Counter(label for clip in clips for label in clip.labels)
    names = dict(enumerate(dataset_classes or adapter.classes))
    unknown_labels = sorted(clip_counts.keys() - set(adapter.learned_labels))
    unknown = {names.get(label, str(label)): clip_counts[label] for label in unknown_labels}
    if unknown:
        logger.warning(
            f"The model has not learned {format_truncated_list(list(unknown))}. A clip with no other class is left out."
        )
    unknown_classes = [dict(name=name, clips=count) for name, count in unknown.items()]
    return AuditDataset(dataset, unknown_classes, ClipTable(Path(), list(names.values()), clips))


def match_classes(
    source_classes: Sequence[str], model_classes: Sequence[str], class_map: Mapping[str, str]
) -> dict[str, int]:
    """Match class names, ignoring case, spaces, `_` and `-`.

    If no name matches and the source's classes are only the indices from 0, those are taken as the model's labels.

    Args:
        class_map: The model's name for some of the source's classes. Several may map to the same name.

    Returns:
        The model's label for each source class that has a match.

    Example:
        >>> match_classes(["ToolUse", "Sit", "Run"], ["tool use", "resting"], {"sit": "resting"})
        {'ToolUse': 0, 'Sit': 1}
    """
    _check_mapped_names(list(class_map), source_classes, "source")
    _check_mapped_names(list(class_map.values()), model_classes, "model")
    normalize = normalize_class_name_for_matching
    mapped_names = {normalize(name): model_name for name, model_name in class_map.items()}
    label_by_key = {normalize(name): label for label, name in reversed(list(enumerate(model_classes)))}
    labels = {}
    for name in source_classes:
        model_name = mapped_names.get(normalize(name), name)
        if model_name in model_classes:
            labels[name] = model_classes.index(model_name)
        elif normalize(model_name) in label_by_key:
            labels[name] = label_by_key[normalize(model_name)]
    are_indices = list(source_classes) == [str(index) for index in range(len(source_classes))]
    if not labels and are_indices and len(source_classes) <= len(model_classes):
        logger.info("The source's classes have only numbers, which are taken as the model's.")
        return {name: int(name) for name in source_classes}
    return labels


def _map_to_model_classes(
    table: ClipTable, adapter: ModelAdapter, class_map: Mapping[str, str]
) -> tuple[ClipTable, list[dict[str, Any]]]:
    """Relabel the clips with the model's labels, and drop those without a learned class. Count the other classes."""
    matches = match_classes(table.classes, adapter.classes, class_map)
    label_by_name = {name: label for name, label in matches.items() if label in adapter.learned_labels}
    clips = []
    unknown: Counter[str] = Counter()
    for clip in table.clips:
        names = table.get_class_names(clip)
        unknown.update(name for name in names if name not in label_by_name and not is_blank(name))
        if labels := {label_by_name[name] for name in names if name in label_by_name}:
            clips.append(clip._replace(labels=tuple(sorted(labels))))

    if unknown:
        learned_names = [adapter.classes[label] for label in adapter.learned_labels]
        unknown_list, hint = format_truncated_list(list(unknown)), _suggest_mapping(list(unknown), learned_names)
        if not clips:
            raise InputError(
                f"The source has none of the model's classes. It has {unknown_list}, and the model has "
                f"{format_truncated_list(learned_names)}. --classes can name the model's classes, and {hint}"
            )
        logger.warning(
            f"The model lacks the classes {unknown_list}, of {unknown.total():,} clips. "
            f"A clip with no other class is left out; {hint}"
        )
    unknown_classes = [dict(name=name, clips=count) for name, count in unknown.items()]
    return ClipTable(table.root_directory, list(adapter.classes), clips, table.is_official), unknown_classes


def _check_mapped_names(names: Sequence[str], classes: Sequence[str], owner: str) -> None:
    keys = set(map(normalize_class_name_for_matching, classes))
    for name in names:
        if normalize_class_name_for_matching(name) not in keys:
            raise InputError(
                f"--map names {name!r}, which is not a class of the {owner}. It has {format_truncated_list(classes)}."
            )


def _suggest_mapping(unknown_names: Sequence[str], learned_names: Sequence[str]) -> str:
    name_by_key = {normalize_class_name_for_matching(name): name for name in learned_names}
    for name in unknown_names:
        for key in difflib.get_close_matches(normalize_class_name_for_matching(name), name_by_key, n=1):
            return f'--map "{name}={name_by_key[key]}" would match one.'
    return '--map "ITS NAME=THE MODEL\'S NAME" matches a class of the source with one of the model.'


def select_clips(loader: ClipLoader, adapter: ModelAdapter, limit: int, seed: int) -> dict[int, Clip]:
    """Select at most `limit` clips of the learned classes, other than the blank one.

    A renamed copy of a training video is dropped, because UCF-101's official test list has one.

    Returns:
        The clips by dataset index, with only their learned labels.

    Raises:
        InputError: No clip qualifies, or a selected video is in the training set under its own name.
    """
    action_labels = {label for label in adapter.learned_labels if not is_blank(adapter.classes[label])}
    clips = {}
    for index in range(len(loader.dataset)):
        clip = loader.get_clip(index)
        if not action_labels.isdisjoint(clip.labels):
            labels = tuple(label for label in clip.labels if label in adapter.learned_labels)
            clips[index] = clip._replace(labels=labels)
    if not clips:
        raise InputError("None of the test clips is of a class that the model knows.")

    clips = subsample_clips(clips, limit, seed)
    table = ClipTable(Path(), [], list(clips.values()))
    hint = "An audit needs clips that the model has not seen."
    unseen = set(adapter.record.check_leakage(table, "drop_copies", model_name=adapter.name, hint=hint).clips)
    return {index: clip for index, clip in clips.items() if clip in unseen}


def subsample_clips(clips: Mapping[int, Clip], limit: int, seed: int) -> dict[int, Clip]:
    """Select at most `limit` clips at random, round robin over the classes, so that a rare class keeps its clips.

    Example:
        >>> clips = dict(enumerate(Clip(f"{n}.mp4", labels=(n // 9,)) for n in range(10)))
        >>> [clip.label for clip in subsample_clips(clips, 2, seed=0).values()]
        [0, 1]
    """
    rng = np.random.default_rng(seed)
    indices = np.array(list(clips))
    labels = np.array([clip.label for clip in clips.values()])
    ranks = np.zeros(len(indices))  # the position of each clip in a random permutation of its class
    for label in np.unique(labels):
        in_class = labels == label
        ranks[in_class] = rng.permutation(np.count_nonzero(in_class))
    selected_indices = indices[np.argsort(ranks, kind="stable")[:limit]]
    return {index: clips[index] for index in sorted(selected_indices.tolist())}


def resolve_training_sites(record: TrainingRecord, config: Config | None) -> TrainingRecord:
    """Return a record for `get_site_status`. If `record` has unknown sites, read them from the config's training set.

    Without a config, or if its training set is no longer available, `record` is returned as it is.
    """
    if config is not None and record.has_unknown_sites:
        with contextlib.suppress(InputError, OSError, AttributeError):
            loader = ClipLoader(DATASETS.build(config.train_dataloader.dataset))
            if site_ids := {record.get_site_id(loader.get_clip(index)) for index in range(len(loader.dataset))}:
                return TrainingRecord(site_ids=record.site_ids - {UNKNOWN_SITE_ID} | site_ids)
    return record
