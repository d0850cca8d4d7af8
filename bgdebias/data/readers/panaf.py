"""Reader for PanAf-FGBG (Brookes et al., CVPR 2025), as far as its layout is known.

A view is one split of the clips: in the disjoint view no camera is in two splits, and in the overlap view they share
cameras.
"""

from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ..names import normalize_name
from ..table_io import read_rows
from .base import Reader, Source, SourceOptions
from .columns import read_from_header
from .file_discovery import find_root_directory, iter_matching_files
from .pair_tables import is_panaf_list_row, list_split_files, read_pair_tables

TITLE = "PanAf-FGBG"
CLASSES = (
    *("aggression", "bipedal", "camera_reaction", "climbing", "display", "feeding", "grooming", "object_carrying"),
    *("piloerection", "playing", "resting", "tool_use", "travel", "vocalisation"),
)
LAYOUT_HELP = (
    "Its authors publish it with their paper (Brookes et al., CVPR 2025). It unpacks to\n"
    "  videos/*.mp4\n  annotations/disjoint.csv, or the authors' lists train.csv, val.csv and test.csv"
)


def detect_panaf(options: SourceOptions) -> bool:
    """Check whether the source is a directory with the annotations of at least one view."""
    return options.source.is_dir() and bool(_find_view_files(options))


def read_panaf(options: SourceOptions) -> Source:
    """Read the first view of the download, which is the disjoint one if it is present."""
    return read_views(options)[0]


def read_views(options: SourceOptions) -> list[Source]:
    """Read each view of the download, and raise `InputError` if it has none."""
    views = []
    for files in _find_view_files(options):
        view = read_pair_tables(files, CLASSES, options.columns, require_camera=True)
        paths = [clip.path for clip in view.table.clips]
        directory = options.root or find_root_directory(options.source, paths) or options.source / "videos"
        views.append(replace(view, table=replace(view.table, root_directory=directory)))
    if not views:
        raise InputError(f"{TITLE} is not in {options.source}. {LAYOUT_HELP}")
    return views


def _find_view_files(options: SourceOptions) -> list[list[Path]]:
    """Find the files of each view: one table of the release, or else the authors' headerless lists."""
    views = []
    for pattern in ("disjoint.csv", "overlap*.csv"):
        tables = [file for file in iter_matching_files(options.source, pattern) if _is_release_table(file, options)]
        if tables:
            views.append(tables[:1])
    lists = [file for file in iter_matching_files(options.source, "train.csv") if _is_authors_list(file)]
    return views or [list_split_files(file) for file in lists]


def _is_release_table(file: Path, options: SourceOptions) -> bool:
    header = read_from_header(file, options.columns)[0].cells
    return normalize_name(options.columns.get("foreground", "fg")) in map(normalize_name, header)


def _is_authors_list(file: Path) -> bool:
    return is_panaf_list_row(read_rows(file, is_panaf_list_row)[0].cells)


def check_table_exists(file: Path) -> None:
    """Raise `InputError`, with the download instructions, if a config's table `file` is missing."""
    if not file.exists():
        raise InputError(
            f"The table {file.absolute()} is missing.\nIf it is {TITLE}'s: {LAYOUT_HELP}\n"
            "Unpack it in data/panaf, or set BGDEBIAS_DATA to its directory. If the download lacks this view, run "
            "`bgdebias prepare` on it and train the generated config."
        )


PANAF_READER = Reader("panaf", TITLE, detect_panaf, read_panaf)
