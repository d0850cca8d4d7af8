"""Read Timelapse's CSV export, and format predictions for its CSV import.

Both split a path into `RelativePath` and `File`. The import takes one row per file, and fails entirely if a column is
not a field of the Timelapse template.
"""

import re
import unicodedata
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path, PurePosixPath

from ...errors import InputError
from ...utils.portability import get_relative_path
from ..clips import Clip, ClipTable
from ..names import BLANK, is_blank, normalize_name
from ..table_io import Row
from .base import Reader, Source, SourceOptions
from .columns import TIMELAPSE_DIRECTORY_COLUMNS, Sheet, get_column_names, is_header, read_from_header
from .file_discovery import locate_videos
from .labels import BOOLEAN_VALUES
from .sites import infer_cameras
from .tables import (
    convert_sheets_to_source,
    detect_table,
    drop_image_rows,
    find_tables,
    require_tables,
    select_label_column,
)

# The first of these columns ends the columns for the directory levels.
FIRST_FILE_COLUMNS = ("rootfolder", "file", "relativepath")
# Timelapse joins multiple choices with a comma and no space.
CHOICE_SEPARATOR = re.compile(r",(?=\S)")
FIELD_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]*")
# Timelapse's built-in fields.
RESERVED_FIELDS = (
    *("File", "RelativePath", "RootFolder", "Folder", "Id"),
    *("DateTime", "Date", "Time", "DeleteFlag", "ImageQuality"),
)


def detect_timelapse_export(options: SourceOptions) -> bool:
    """Check whether the source is a table with a `RelativePath` column."""
    if not detect_table(options):
        return False
    header = read_from_header(find_tables(options)[0], options.columns)[0].cells
    directory_names = set(get_column_names("folder", options.columns)).intersection(TIMELAPSE_DIRECTORY_COLUMNS)
    has_directory = any(normalize_name(name) in directory_names for name in header)
    return has_directory and is_header(header, options.columns)


def read_timelapse_export(options: SourceOptions) -> Source:
    """Read the video rows of an export. Without a site or camera column, cameras are inferred from the paths."""
    sheets = []
    for file in require_tables(options):
        sheets.append(Sheet(file, pad_short_rows(read_from_header(file, options.columns)), options.columns))
    skipped_images = [message for sheet in sheets for message in drop_image_rows(sheet)]
    if options.labelled:
        select_label_column(sheets)
        for sheet in sheets:
            _normalize_label_cells(sheet, options)
    source = convert_sheets_to_source(sheets, options)

    clips = source.table.clips
    if not any(clip.camera for clip in clips):
        cameras = infer_cameras([PurePosixPath(clip.path).parts[:-1] for clip in clips], options)
        clips = [clip._replace(camera=camera) for clip, camera in zip(clips, cameras, strict=True)]
    table = locate_videos(source.table.replace_clips(clips), options)
    return replace(source, table=table, skipped=skipped_images + source.skipped)


def pad_short_rows(rows: list[Row]) -> list[Row]:
    """Insert the cells that Timelapse omits from the row of a file in a shallow directory.

    An export starts with one column per directory level, and such a row lacks the last of those.
    """
    keys = [normalize_name(name) for name in rows[0].cells]
    level_count = next((index for index, key in enumerate(keys) if key in FIRST_FILE_COLUMNS), 0)
    padded_rows = []
    for cells, origin in rows:
        missing_count = len(keys) - len(cells)
        if 0 < missing_count <= level_count:
            cells = cells[: level_count - missing_count] + [""] * missing_count + cells[level_count - missing_count :]
        padded_rows.append(Row(cells, origin))
    return padded_rows


def _normalize_label_cells(sheet: Sheet, options: SourceOptions) -> None:
    """Rewrite the label cells in place: join multiple choices with `|`, and write `blank` where `Empty` is set."""
    if "labels" not in sheet.field_indices:
        if options.classes:  # `--classes` says which of the flag columns are classes.
            return
        raise sheet.make_missing_column_error("labels")
    label_index = sheet.field_indices["labels"]
    blank_indices = [index for index, name in enumerate(sheet.header) if is_blank(name) and index != label_index]
    for row in sheet.rows:
        if row.cells[label_index]:
            row.cells[label_index] = CHOICE_SEPARATOR.sub("|", row.cells[label_index])
        elif any(BOOLEAN_VALUES.get(row.cells[index].casefold()) for index in blank_indices):
            row.cells[label_index] = BLANK
    if blank_indices:
        sheet.field_indices["empty"] = blank_indices[0]  # Keeps it out of the note on ignored columns.


def check_field_name(name: str) -> None:
    """Raise `InputError` unless `name`, the value of `--field`, is valid for a custom Timelapse field."""
    if not FIELD_NAME.fullmatch(name) or name.casefold() in map(str.casefold, RESERVED_FIELDS):
        raise InputError(f"--field must be the data label of a field that you added to Timelapse's template: {name!r}")


def make_field_names(names: Sequence[str]) -> list[str]:
    """Convert `names` to valid Timelapse field names that are unique and not reserved.

    >>> make_field_names(["Deer, roe", "deer roe", "7"])
    ['Deer_roe', 'deer_roe_2', 'class_7']
    """
    used_names = {name.casefold() for name in RESERVED_FIELDS}
    fields = []
    for name in names:
        ascii_name = unicodedata.normalize("NFKD", name).encode("ascii", "ignore").decode()
        stem = "_".join(re.findall("[A-Za-z0-9]+", ascii_name))
        if not FIELD_NAME.fullmatch(stem):
            stem = f"class_{stem}".rstrip("_")
        field, suffix = stem, 1
        while field.casefold() in used_names:
            suffix += 1
            field = f"{stem}_{suffix}"
        used_names.add(field.casefold())
        fields.append(field)
    return fields


def format_file_cells(table: ClipTable, clip: Clip, root: Path) -> tuple[str, str]:
    """Return the `File` and `RelativePath` cells of `clip`, relative to Timelapse's root directory `root`.

    Raises:
        InputError: The video of `clip` is not below `root`.
    """
    relative_path = get_relative_path(table.get_video_path(clip), root)
    if relative_path.is_absolute() or relative_path.parts[0] == "..":
        raise InputError(
            f"{table.get_video_path(clip)} does not lie below {root}. Name Timelapse's root folder with --root."
        )
    return relative_path.name, "\\".join(relative_path.parent.parts)


def combine_scores(classes: Sequence[str], segment_scores: Sequence[Sequence[float]]) -> list[float]:
    """Combine the scores of a file's segments: the maximum for each class, and the minimum for the blank class.

    Args:
        segment_scores: Scores of shape `[segments, classes]`.
    """
    by_class = zip(*segment_scores, strict=True)
    return [min(scores) if is_blank(name) else max(scores) for name, scores in zip(classes, by_class, strict=True)]


def combine_labels(segment_labels: Sequence[Sequence[str]]) -> str:
    """Join the labels of a file's segments with commas, as Timelapse does. `blank` is kept only if it is alone."""
    names = list(dict.fromkeys(name for labels in segment_labels for name in labels))
    return ",".join([name for name in names if not is_blank(name)] or names)


TIMELAPSE_READER = Reader("timelapse", "a Timelapse export", detect_timelapse_export, read_timelapse_export)
