"""Read and write the tables that configs name, in which each clip may be paired with a background.

`prepare` and `split` write such tables. The headerless lists of the PanAf-FGBG authors are read here too.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ..clips import ClipTable
from ..table_io import TABLE_SUFFIXES, Row, read_rows, write_rows
from ..validation import check_classes
from .base import Source, SourceOptions
from .columns import CLASS_PREFIX, Sheet, check_field_names, find_prefixed_columns, is_header, read_from_header
from .labels import parse_label_vector
from .segments import resolve_overlaps
from .tables import convert_sheets_to_source, get_file_split, sort_by_split

logger = logging.getLogger(__name__)

# The columns of the PanAf-FGBG authors' lists, which have no header.
PANAF_LIST_HEADER = ["fg", "bg", "labels", "skip", "camera_id"]
# A row above such a list is a header if it has this many nonempty cells, and otherwise a title.
MIN_HEADER_CELL_COUNT = 4


def read_table(
    source: Path,
    classes: Sequence[str] | None = None,
    columns: Mapping[str, str] | None = None,
    require_camera: bool = False,
) -> ClipTable:
    """Read a table without accessing any video. A row without labels is a negative for every class.

    Args:
        source: A table; or one of `train.csv`, `val.csv` and `test.csv`, or their directory, to read them together.
        classes: The class names in order. By default, those that the table uses.
        columns: Maps a field to the name of its column, where that is not detected.
        require_camera: Reject a table in which a row has no camera.

    Returns:
        A table whose root directory is that of the file.
    """
    return read_split_tables(source, classes, columns, require_camera).table


def read_split_tables(
    source: Path, classes: Sequence[str] | None, columns: Mapping[str, str] | None, require_camera: bool
) -> Source:
    """Read as `read_table` does, and return the whole `Source`."""
    result = read_pair_tables(list_split_files(source), classes, columns, require_camera)
    for message in result.skipped:
        logger.warning(f"Left out {message}")
    return result


def read_pair_tables(
    files: Sequence[Path], classes: Sequence[str] | None, columns: Mapping[str, str] | None, require_camera: bool
) -> Source:
    """Read exactly `files` into one `Source`. The other arguments are those of `read_table`."""
    columns = columns or {}
    check_field_names(columns)
    options = SourceOptions(files[0], columns=columns, classes=check_classes(classes, files[0]) if classes else None)
    sheets = [Sheet(file, _read_pair_rows(file, columns), columns) for file in files]
    source = convert_sheets_to_source(sheets, options, empty_is_negative=True)
    if require_camera:
        for sheet in sheets:
            if "camera" not in sheet.field_indices and "site" not in sheet.field_indices:
                raise sheet.make_missing_column_error("camera", ["camera_id", "camera", "site", "location"])
        for clip in source.table.clips:
            if not clip.camera:
                raise InputError(f"{clip.origin}: the cell for the camera is empty.")
    # `prepare` writes prefixed columns. Its configs and stored runs depend on its exact rows, so none is split.
    if any(map(find_prefixed_columns, sheets)):
        return source
    return replace(source, table=resolve_overlaps(source.table, open_videos=False))


def list_split_files(source: Path) -> list[Path]:
    """List the split tables of a directory in split order, if `source` is that directory or one of them."""
    directory = source if source.is_dir() else source.parent
    files = [
        file for file in sorted(directory.glob("*")) if file.suffix.lower() in TABLE_SUFFIXES and get_file_split(file)
    ]
    if files and source in (directory, *files):
        return sort_by_split(files)
    return [source]


def is_panaf_list_row(cells: list[str]) -> bool:
    """Check whether `cells` have the columns of `PANAF_LIST_HEADER`, with a 0/1 vector for the labels."""
    return len(cells) >= len(PANAF_LIST_HEADER) and parse_label_vector(cells[2]) is not None


def _read_pair_rows(file: Path, columns: Mapping[str, str]) -> list[Row]:
    """Read the header and the rows of `file`. A headerless PanAf-FGBG list gets `PANAF_LIST_HEADER`."""
    rows = read_from_header(file, columns)
    if is_header(rows[0].cells, columns):
        return rows
    data_rows = read_rows(file, is_panaf_list_row)
    leading_rows = rows[: len(rows) - len(data_rows)]
    has_only_titles = all(sum(map(bool, row.cells)) < MIN_HEADER_CELL_COUNT for row in leading_rows)
    if is_panaf_list_row(data_rows[0].cells) and has_only_titles:
        return [Row(PANAF_LIST_HEADER, ""), *data_rows]
    return rows


def write_table(file: Path, table: ClipTable) -> None:
    """Write a nonempty `table` as CSV, with a column for each field that some clip has and a 0/1 column per class."""
    rows = [
        dict(
            foreground=clip.path,
            start=clip.interval.start if clip.interval else "",
            end=clip.interval.end if clip.interval else "",
            background=clip.background,
            mask=clip.mask,
            boxes=clip.boxes,
            site=clip.site,
            camera=clip.camera,
            recorded=clip.time,
            skip=clip.skip or "",
            split=clip.split,
            fingerprint=clip.fingerprint,
        )
        for clip in table.clips
    ]
    fields = [field for field in rows[0] if any(row[field] != "" for row in rows)]
    lines: list[list[object]] = [[*fields, *(CLASS_PREFIX + name for name in table.classes)]]
    for clip, row in zip(table.clips, rows, strict=True):
        flags = [int(label in clip.labels) for label in range(len(table.classes))]
        lines.append([*(row[field] for field in fields), *flags])
    write_rows(file, lines)
