"""The pool of clips that `review` samples from: each clip of a source once, merged with the user's latest labels.

Labels come from the source, from label tables and from the model's training record. The page carries all of them into
the table that it saves.
"""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from ..closed_form.training import is_same_segment
from ..data import BLANK, Clip, ClipTable, fill_sites, normalize_class_name, readers
from ..data.clips import list_clip_windows
from ..data.duplicates import find_originals
from ..data.names import SPLIT_ALIASES
from ..data.readers import SourceOptions, load_source, read_source
from ..data.readers.columns import Sheet, find_flag_columns, find_reviewed_columns, has_predictions, read_from_header
from ..data.readers.file_discovery import list_subdirectories
from ..data.readers.loading import log_skipped_clips
from ..data.readers.tables import HELD_OUT_TABLE_SUFFIX, get_file_split
from ..data.readers.timelapse import pad_short_rows
from ..data.table_io import TABLE_SUFFIXES
from ..data.training_record import (
    TrainingRecord,
    append_interval,
    compute_clip_fingerprint,
    get_video_fingerprint,
    parse_fingerprint_interval,
)
from ..data.validation import drop_duplicates, find_clip_error
from ..errors import InputError, VideoError
from ..utils.files import StrPath
from ..utils.portability import format_command

logger = logging.getLogger(__name__)


class ClipPool(NamedTuple):
    """The clips available for review, with absolute paths, by their fingerprints in a `TrainingRecord`.

    Attributes:
        classes: The class names, which the clips' labels index.
        video_fingerprints: The fingerprint of every video in the pool.
        skipped: A message for each unusable clip. Sampling and rendering append to it.
    """

    classes: list[str]
    labeled: dict[str, Clip]
    unlabeled: dict[str, Clip]
    video_fingerprints: set[str]
    skipped: list[str]

    def get_clip(self, key: str) -> Clip:
        """Return the labeled or unlabeled clip of `key`."""
        return self.labeled.get(key) or self.unlabeled[key]

    def get_class_names(self, clip: Clip) -> list[str]:
        """Return the name of each label of `clip`."""
        return [self.classes[label] for label in clip.labels]


def build_clip_pool(
    source: ClipTable, tables: Sequence[ClipTable], classes: Sequence[str], record: TrainingRecord, window: float | None
) -> ClipPool:
    """Partition the clips of `source` into labeled and unlabeled ones. No video is decoded.

    Args:
        tables: Labeled clips. A later table overrides an earlier one, and any table overrides `record`.
        classes: The first classes of the pool, in this spelling. `blank` is added, so that it always has a hotkey.
        record: The training record of the model, whose labels apply to the videos of `source`.
        window: Split unlabeled clips into windows of this many seconds. None leaves them whole.
    """
    skipped: list[str] = []
    get_video_key = _make_key_function([source, *tables], record)
    source_clips = dict(_iter_keyed_clips(source.clips, source, get_video_key, window, skipped))
    clip_by_video = {get_video_fingerprint(key): clip for key, clip in reversed(source_clips.items())}

    recorded_labels = {
        key: names for key, names in record.labels.items() if get_video_fingerprint(key) in clip_by_video
    }
    spellings = [*classes, *(name for names in recorded_labels.values() for name in names)]
    spellings += [*(name for table in tables for name in table.classes), BLANK]
    pool_classes = ClipTable(source.root_directory, spellings, []).remap_classes([]).classes
    label_by_name = {normalize_class_name(name): label for label, name in enumerate(pool_classes)}

    labeled = {}
    for key, names in recorded_labels.items():
        labels = tuple(sorted(label_by_name[normalize_class_name(name)] for name in names))
        clip = clip_by_video[get_video_fingerprint(key)]
        labeled[key] = clip._replace(interval=parse_fingerprint_interval(key), labels=labels)
    for table in tables:
        unique_table, duplicate_reasons = drop_duplicates(table.remap_classes(pool_classes))
        skipped += duplicate_reasons
        table_clips = dict(_iter_keyed_clips(unique_table.clips, table, get_video_key, None, skipped))
        labeled = _exclude_overlapping(labeled, table_clips) | table_clips

    unlabeled = {key: clip._replace(labels=()) for key, clip in _exclude_overlapping(source_clips, labeled).items()}
    return ClipPool(pool_classes, labeled, unlabeled, {*clip_by_video, *map(get_video_fingerprint, labeled)}, skipped)


def _make_key_function(tables: Sequence[ClipTable], record: TrainingRecord) -> Callable[[str], str]:
    """Make a function from a video's path to its key, which is the same for all its duplicates in `tables`."""
    originals = find_originals(tables[0].replace_clips(clip for table in tables for clip in table.clips))
    duplicates = defaultdict(list)
    for path, original in originals.items():
        duplicates[original].append(path)
    recorded_keys = set(map(get_video_fingerprint, record.labels))

    def get_key(path: str) -> str:
        if not recorded_keys:
            return compute_clip_fingerprint(originals[path])
        keys = [record.resolve_fingerprint(duplicate, None) for duplicate in duplicates[originals[path]]]
        return next((key for key in keys if key in recorded_keys), compute_clip_fingerprint(originals[path]))

    return get_key


def _iter_keyed_clips(
    clips: Iterable[Clip],
    table: ClipTable,
    get_video_key: Callable[[str], str],
    window: float | None,
    skipped: list[str],
) -> Iterator[tuple[str, Clip]]:
    """Yield the key and the clip of each window of `clips`. Unusable clips are reported in `skipped`."""
    for clip in clips:
        if error_message := find_clip_error(table, clip._replace(interval=None)):
            skipped.append(error_message)
            continue
        try:
            video_key = get_video_key(clip.path)
            for interval in list_clip_windows(clip, window):
                yield append_interval(video_key, interval), clip._replace(interval=interval)
        except VideoError as error:
            skipped.append(str(error))


def _exclude_overlapping(clips: dict[str, Clip], other_keys: Iterable[str]) -> dict[str, Clip]:
    """Return the `clips` that overlap no clip of `other_keys` by more than half of the shorter of the two."""
    keys_by_video = defaultdict(list)
    for key in other_keys:
        keys_by_video[get_video_fingerprint(key)].append(key)
    return {
        key: clip
        for key, clip in clips.items()
        if not any(
            other_key == key or is_same_segment(key, other_key)
            for other_key in keys_by_video.get(get_video_fingerprint(key), ())
        )
    }


def read_clips_and_labels(
    options: SourceOptions, label_files: Sequence[StrPath], model_classes: Sequence[str]
) -> tuple[ClipTable, list[ClipTable]]:
    """Read all clips of a source, and the labels that exist for them.

    Args:
        label_files: The tables of `--labels`. If there are none, a directory of videos is searched for one.
        model_classes: Directories with these names are classes, and not sites.

    Returns:
        The table of all clips, without labels; and the labeled clips of the source and of each label file. All paths
        are absolute.
    """
    if options.format is None and _has_class_directories(options.source, model_classes):
        options = replace(options, format="folders")
    with _suppress_repeated_logs(readers.logger):  # The source is read twice: without labels, and with them.
        source = load_source(replace(options, labelled=False))
        log_skipped_clips(source.skipped)
        source_table, label_tables = source.table, []
        if source.format in ("table", "timelapse"):
            sheets = [_read_sheet(file, options.columns) for file in source.files]
            source_table = _fill_splits(source_table, sheets)
            if any(map(_has_user_labels, sheets)):
                label_tables.append(load_source(options).table)
        elif source.format != "videos":
            try:
                label_tables.append(load_source(options).table)
            except InputError as error:  # For example, a Camtrap DP package that has no observations yet.
                logger.warning(f"No labels are taken from it: {error}")
    if not label_tables:  # In a labeled source, the directories may be classes.
        source_table = fill_sites(source_table)

    if source.format == "videos" and options.source.is_dir():
        source_table = _clear_sites_named_as_classes(source_table, model_classes)
        label_files = label_files or _find_label_tables(options.source, options.columns)
    label_tables += [_read_label_table(Path(file), options.root, options.columns) for file in label_files]
    return source_table.make_paths_absolute(), [table.make_paths_absolute() for table in label_tables]


@contextmanager
def _suppress_repeated_logs(source_logger: logging.Logger) -> Iterator[None]:
    """Emit each distinct message of `source_logger` only once within the block."""
    message_counts = Counter[str]()

    def is_first_occurrence(record: logging.LogRecord) -> bool:
        message_counts[record.getMessage()] += 1
        return message_counts[record.getMessage()] == 1

    source_logger.addFilter(is_first_occurrence)
    try:
        yield
    finally:
        source_logger.removeFilter(is_first_occurrence)


def _has_user_labels(sheet: Sheet) -> bool:
    """Return whether a table holds a person's labels, as opposed to the predictions of `predict` or `events`."""
    if "labels" not in sheet.field_indices:
        return not sheet.is_scan_output() and bool(find_flag_columns(sheet))
    if has_predictions(sheet) and not find_reviewed_columns(sheet):
        name = sheet.header[sheet.field_indices["labels"]]
        logger.warning(f"The labels in {sheet.file} seem to be predictions. To use them, add --column labels={name}")
        return False
    return any(map(sheet.get_nonempty_cells, sheet.find_candidate_columns("labels")))


def _read_label_table(file: Path, root: StrPath | None, columns: Mapping[str, str]) -> ClipTable:
    """Read a file of `--labels`. The source's `root` is ignored if all its videos exist at absolute paths."""
    if _is_table(file):
        sheet = _read_sheet(file, {})
        if not _has_user_labels(sheet):
            raise InputError(f"{file} has no user labels. Pass --labels a table that a review page has saved.")
        paths = [Path(path) for path in sheet.get_nonempty_cells(sheet.field_indices["foreground"])]
        if "fingerprint" not in sheet.field_indices and all(path.is_absolute() and path.exists() for path in paths):
            root = None
    skips_fingerprints = columns.get("fingerprint") == ""
    return read_source(file, root=root, columns={"fingerprint": ""} if skips_fingerprints else {}).table


def _read_sheet(file: Path, columns: Mapping[str, str]) -> Sheet:
    return Sheet(file, pad_short_rows(read_from_header(file, columns)), columns)


def _fill_splits(table: ClipTable, sheets: Sequence[Sheet]) -> ClipTable:
    """Set the split of unlabeled clips too, which the readers omit, so that a test clip stays one once labeled."""
    split_by_origin = {
        row.origin: SPLIT_ALIASES.get(sheet.get_cell(row, "split").casefold(), get_file_split(sheet.file))
        for sheet in sheets
        for row in sheet.rows
    }
    return table.replace_clips(clip._replace(split=split_by_origin.get(clip.origin, "")) for clip in table.clips)


def _clear_sites_named_as_classes(table: ClipTable, classes: Sequence[str]) -> ClipTable:
    """Clear sites inferred from class directories. Holding out such a site would hold out its whole class."""
    class_keys = set(map(normalize_class_name, classes))
    return table.replace_clips(
        clip._replace(site="", camera="") if normalize_class_name(clip.site.rpartition("/")[2]) in class_keys else clip
        for clip in table.clips
    )


def _is_table(file: Path) -> bool:
    return file.is_file() and file.suffix.lower() in TABLE_SUFFIXES


def _find_label_tables(directory: Path, columns: Mapping[str, str]) -> list[Path]:
    """Find the label tables in the video directory, which `fit` would read too. Several must be one per split."""
    label_files = []
    for file in filter(_is_table, sorted(directory.glob("[!.~]*"))):
        if file.name.endswith(HELD_OUT_TABLE_SUFFIX):
            continue
        try:
            label_files += [file] if _has_user_labels(_read_sheet(file, columns)) else []
        except InputError as error:
            logger.warning(f"No labels are taken from {error}")
    if len(label_files) > 1 and not all(map(get_file_split, label_files)):
        option = format_command(["--labels", label_files[-1]])
        raise InputError(f"{directory} holds {len(label_files)} tables of labels. Name the latest: {option}")
    return label_files


def _has_class_directories(source: Path, classes: Sequence[str]) -> bool:
    """Return whether all subdirectories, below any split level, are named after `classes`. Otherwise they are sites."""
    if not source.is_dir():
        return False
    directories = list_subdirectories(source)
    if all(directory.name.casefold() in SPLIT_ALIASES for directory in directories):
        directories = [subdirectory for directory in directories for subdirectory in list_subdirectories(directory)]
    class_keys = set(map(normalize_class_name, classes))
    return bool(directories) and all(normalize_class_name(directory.name) in class_keys for directory in directories)
