"""Detect the format of a source of videos and labels, and read it into a `ClipTable`. Each format has a `Reader`."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ...utils.files import StrPath
from ...utils.output_guard import protect_inputs
from ..validation import check_files
from . import annotation_lists, boris, camtrap_dp, directories, panaf, tables, timelapse
from .base import FORMATS_HELP, Reader, Source, SourceOptions
from .benchmarks import HMDB51, UCF101, Benchmark, SSv2
from .columns import check_field_names
from .file_discovery import is_absolute
from .segments import resolve_overlaps
from .sites import normalize_sites

logger = logging.getLogger(__name__)

BENCHMARKS: dict[str, type[Benchmark]] = {"ucf101": UCF101, "hmdb51": HMDB51, "ssv2": SSv2}

# The first reader that detects a source reads it, so the more specific formats come first.
READERS = (
    camtrap_dp.CAMTRAP_READER,
    boris.BORIS_READER,
    boris.BORIS_COMPLETE_READER,
    directories.UNLABELED_VIDEO_READER,
    *(benchmark.make_reader() for benchmark in BENCHMARKS.values()),
    panaf.PANAF_READER,
    timelapse.TIMELAPSE_READER,
    tables.TABLE_READER,
    annotation_lists.LIST_READER,
    directories.CLASS_DIRECTORY_READER,
)


def read_source(
    source: StrPath,
    *,
    labelled: bool = True,
    format: str | None = None,
    columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    camera: str | None = None,
    root: StrPath | None = None,
    classes: str | Sequence[str] | None = None,
) -> Source:
    """Read a source in any supported format, and log the format that was detected.

    For example, `read_source("survey.xlsx", columns=dict(labels="Animal")).table.clips`.

    Args:
        labelled: If False, labels are ignored, and a directory stands for all the videos below it. A missing video is
            then not an error yet, so that the others can be used.
        format: The name of one of `READERS`, which overrides the detection.
        columns: Maps a field to the name of its column in a table. An empty name means that no column holds the field.
        camera: A regular expression that extracts the camera from a video's path: its first group, or the whole match.
        root: The directory that the paths of a table or list are relative to, which is also searched for videos that
            have moved. By default it is the source's directory, one below it, or its parent.
        classes: The class names in the order of the source's class indices, or a file with one name per line.

    Raises:
        InputError: The source is missing, malformed, ambiguous, or has no usable video.
    """
    return load_source(
        SourceOptions(
            source, labelled=labelled, format=format, columns=columns, camera=camera, root=root, classes=classes
        )
    )


def load_source(options: SourceOptions) -> Source:
    """Read the source that `options` describes. `read_source` is the form of this function that takes keywords."""
    source_path = options.source
    if not source_path.exists():
        raise InputError(f"{source_path} is missing.")
    options = replace(options, source=source_path.absolute(), root=options.root and options.root.absolute())
    check_field_names(options.columns)
    reader = _select_reader(options)
    hint = "" if options.format else " If it is something else, use --format."
    logger.info(f"Reading {source_path} as {reader.title}.{hint}")

    source = reader.read(options)
    table = source.table
    protect_inputs(source.files)
    if source.files and not all(is_absolute(clip.path) for clip in table.clips):
        logger.info(f"Its paths start from {table.root_directory}")
    for note in source.notes:
        logger.info(note)
    if not table.clips:
        details = "".join(f"\n  {message}" for message in source.skipped[:10])
        raise InputError(f"{source_path} holds no videos to use.{details}")

    if options.labelled:
        check_files(table, "If the videos are in another directory, name it with --root.")
    table = table.replace_clips(normalize_sites(table.clips, options.camera))
    if options.labelled:
        classes = [name.replace("\N{NO-BREAK SPACE}", " ") for name in table.classes]
        table = resolve_overlaps(replace(table, classes=classes).remap_classes([]))
    return replace(source, table=table, format=reader.name)


def open_benchmark(name: str, root: Path, fold: int = 1) -> Benchmark:
    """Open the benchmark `name`, a key of `BENCHMARKS`, below `root`. `fold` selects its official split."""
    if name not in BENCHMARKS:
        raise InputError(f"The benchmark must be one of {', '.join(BENCHMARKS)}, got {name!r}")
    return BENCHMARKS[name](root, fold)


def _select_reader(options: SourceOptions) -> Reader:
    """Return the reader that `options.format` names, or else the first that detects the source."""
    if options.format is not None:
        readers_by_name = {reader.name: reader for reader in READERS}
        if options.format not in readers_by_name:
            raise InputError(f"--format must be one of {', '.join(readers_by_name)}, got {options.format!r}")
        return readers_by_name[options.format]
    for reader in READERS:
        if reader.detect(options):
            return reader
    raise InputError(f"{options.source} is not a table or list. {FORMATS_HELP}")
