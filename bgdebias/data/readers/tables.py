"""Reader for tables with a video path in each row, such as Zamba's: CSV, tab-separated text, or a workbook."""

import os
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from ...errors import InputError
from ...utils.files import find_files
from ...utils.portability import format_command
from ...video import IMAGE_SUFFIXES, VIDEO_SUFFIXES
from ..clips import Clip, ClipTable
from ..names import SPLIT_ALIASES, SPLITS, normalize_class_name, normalize_path
from ..table_io import TABLE_SUFFIXES, Row
from ..validation import check_classes
from .base import Reader, Source, SourceOptions, merge_clip_labels
from .columns import (
    FlagColumns,
    Sheet,
    find_confirmation_columns,
    find_flag_classes,
    find_unassigned_columns,
    is_header,
    read_from_header,
    unassign_class_columns,
)
from .file_discovery import PathResolver, is_video, list_subdirectories, list_visible_files, locate_videos, sample_paths
from .intervals import check_interval_columns, parse_interval
from .labels import (
    BOOLEAN_VALUES,
    check_inferred_classes,
    choose_label_column_index,
    infer_classes,
    parse_flag,
    parse_label_vector,
    parse_labels,
)

PADDED_NUMBER = re.compile(r"^0*([0-9]+)(\.0+)?$")  # A spreadsheet turns 017 into 17.0.
# If a table has all these columns, its `class` is the taxonomic rank and not the label.
TAXONOMIC_RANKS = {"class", "order", "family"}
# The table of held-out predictions that `fit` writes beside a model. It is a source only if the user names it.
HELD_OUT_TABLE_SUFFIX = ".held_out.csv"


def detect_table(options: SourceOptions) -> bool:
    """Check whether the source is a table, or a directory that contains tables of videos.

    Raises:
        InputError: A directory has both a table and subdirectories that may be classes.
    """
    if options.source.is_file():
        return options.source.suffix.lower() in TABLE_SUFFIXES or _is_text_table(options.source, options)
    tables = find_tables(options)
    if len(tables) == 1 and not get_file_split(tables[0]) and has_multiple_video_directories(options.source):
        raise InputError(
            f"Are the labels of {options.source} its directory names, or in {tables[0].name}? Pass that table as the "
            "source, or add --format folders."
        )
    return bool(tables)


def read_table_source(options: SourceOptions) -> Source:
    """Read the tables of a source, and locate their videos."""
    sheets = [Sheet(file, read_from_header(file, options.columns), options.columns) for file in require_tables(options)]
    skipped_images = [message for sheet in sheets for message in drop_image_rows(sheet)]
    select_label_column(sheets)
    source = convert_sheets_to_source(sheets, options)
    try:
        table = locate_videos(source.table, options)
    except InputError:
        for sheet in sheets:  # If a column names the directories that match, no single `--root` is right.
            _check_directory_columns(sheet, options.search_directory)
        raise
    for sheet in sheets:
        _check_file_name_columns(sheet, table.root_directory)
        _check_directory_columns(sheet, table.root_directory)
        if options.labelled and not any(map(os.path.exists, map(table.get_video_path, table.clips))):
            _check_unused_directory_column(sheet, options.search_directory)
    return replace(source, table=table, skipped=skipped_images + source.skipped)


def require_tables(options: SourceOptions) -> list[Path]:
    """Return the result of `find_tables`, or raise `InputError` if it is empty."""
    tables = find_tables(options)
    if not tables:
        raise InputError(f"{options.source} holds no table that names videos.")
    return tables


def find_tables(options: SourceOptions) -> list[Path]:
    """Find the tables of a source: the file itself, a directory's only table of videos, or one table per split.

    Raises:
        InputError: A directory has several tables that are not all named after splits.
    """
    if options.source.is_file():
        return [options.source]
    files = [file for file in list_visible_files(options.source) if not file.name.endswith(HELD_OUT_TABLE_SUFFIX)]
    tables = [file for file in files if is_video_table(file, options)]
    if all(map(get_file_split, tables)):
        return sort_by_split(tables)
    if len(tables) > 1:
        raise InputError(
            f"{options.source} holds {len(tables)} tables. Name the one with the labels, such as {tables[0]}; or, if "
            "its subdirectories are the classes, add --format folders."
        )
    return tables


def is_video_table(file: Path, options: SourceOptions) -> bool:
    """Check whether `file`, which was found in the source's directory, is a table that lists videos."""
    if file.suffix.lower() not in TABLE_SUFFIXES:
        return _is_text_table(file, options)
    try:
        rows = read_from_header(file, options.columns)
    except InputError as error:
        raise InputError(f"{error} If that file does not hold the labels, set --format.") from error
    return is_header(rows[0].cells, options.columns) or any(is_video(cell) for row in rows for cell in row.cells)


def _is_text_table(file: Path, options: SourceOptions) -> bool:
    """Check whether a `.txt` file is a table. One with only class indices after each path is an annotation list."""
    if file.suffix.lower() != ".txt":
        return False
    try:
        header, *rows = read_from_header(file, options.columns)
    except InputError:  # The list reader reports the error.
        return False
    if len(header.cells) < 2 or not is_header(header.cells, options.columns):
        return False
    has_only_numbers = all(cell.isdecimal() for row in rows for cell in row.cells[1:] if cell)
    return len(header.cells) > 2 or not has_only_numbers


def has_multiple_video_directories(directory: Path) -> bool:
    """Check whether at least two subdirectories contain videos, so that they may be classes."""
    paths = [video.relative_to(directory) for video in find_files(directory, VIDEO_SUFFIXES)]
    return len({path.parts[0] for path in paths if len(path.parts) > 1}) > 1


def get_file_split(file: Path) -> str:
    """Return the split that `file` is named after, or ""."""
    return SPLIT_ALIASES.get(file.stem.casefold(), "")


def sort_by_split(files: Iterable[Path]) -> list[Path]:
    """Sort files that are named after splits into the order of `SPLITS`."""
    return sorted(files, key=lambda file: SPLITS.index(get_file_split(file)))


def convert_sheets_to_source(
    sheets: Sequence[Sheet], options: SourceOptions, empty_is_negative: bool = False
) -> Source:
    """Convert the rows of all `sheets` to one table of clips, without accessing any video.

    Args:
        empty_is_negative: Treat a row with an empty label cell as a negative for every class. By default it counts as
            unlabeled, and is skipped.

    Returns:
        A source whose root directory is `options.directory`.
    """
    classes = _find_table_classes(sheets, options) if options.labelled else []
    row_clips, unlabeled_clips, skipped = [], [], []
    for sheet in sheets:
        unassign_class_columns(sheet, classes)
        check_interval_columns(sheet, options.labelled)
        _check_site_columns(sheet)
        if options.labelled:
            _check_numbered_label_columns(sheet)
        parse_row_labels = _make_label_parser(sheet, classes, empty_is_negative) if options.labelled else lambda row: ()
        has_split, file_split = bool(sheet.get_field_cells("split")), get_file_split(sheet.file)
        for row in sheet.rows:
            clip, labels = _parse_clip_row(sheet, row), parse_row_labels(row)
            if labels is None:
                unlabeled_clips.append(clip)
            elif clip.interval and clip.interval.start == clip.interval.end:
                skipped.append(f"{row.origin}: the interval of {clip.path} ends where it starts")
            elif options.labelled:
                split = parse_split(sheet.get_cell(row, "split"), row.origin) if has_split else file_split
                skip = parse_flag(sheet.get_cell(row, "skip"), row.origin, "skip")
                row_clips.append(clip._replace(labels=labels, split=split, skip=skip))
            else:
                row_clips.append(clip)
    clips = merge_clip_labels(row_clips)
    names = {clip.name for clip in clips}
    unlabeled_clips = [clip for clip in unlabeled_clips if clip.name not in names]
    skipped += [f"{clip.origin}: {clip.name} has no label" for clip in unlabeled_clips]
    notes = _format_column_notes(sheets[0], classes) if options.labelled else []
    table, files = ClipTable(options.directory, classes, clips), [sheet.file for sheet in sheets]
    return Source(table, files, skipped, notes, unlabeled_names=[clip.name for clip in unlabeled_clips])


def _parse_clip_row(sheet: Sheet, row: Row) -> Clip:
    """Parse a row into a clip, without the fields that only a labeled row has: `labels`, `split` and `skip`."""
    if not sheet.get_cell(row, "foreground"):
        raise InputError(f"{row.origin}: the cell for the foreground is empty.")
    site, camera = (PADDED_NUMBER.sub(r"\1", sheet.get_cell(row, field)) for field in ("site", "camera"))
    return Clip(
        _get_row_path(sheet, row),
        interval=parse_interval(sheet, row),
        site=site,
        camera=camera or site,
        time=sheet.get_cell(row, "time"),
        background=normalize_path(sheet.get_cell(row, "background")),
        mask=normalize_path(sheet.get_cell(row, "mask")),
        boxes=normalize_path(sheet.get_cell(row, "boxes")),
        origin=row.origin,
        fingerprint=sheet.get_cell(row, "fingerprint"),
    )


def _check_site_columns(sheet: Sheet) -> None:
    """Reject a site or camera column that holds each file's URL or path, as `location` does in Wildlife Insights."""
    for field in ("site", "camera"):
        if field in sheet.field_indices and field not in sheet.column_overrides:
            cells = sheet.get_field_cells(field)
            if 2 * sum("://" in cell or is_video(cell) for cell in cells) > len(cells):
                raise InputError(
                    f"{sheet.file}: the column {sheet.get_field_header(field)!r} holds the addresses of files, "
                    f"such as {cells[0]!r}, so each clip would be a {field} of its own. Name the right column with "
                    f"--column {field}=NAME, or add --column {field}= if there is none."
                )


def _check_numbered_label_columns(sheet: Sheet) -> None:
    """Reject further labels in a column such as `Species2`. If it were ignored, its clips would become negatives."""
    if "labels" not in sheet.field_indices or "labels" in sheet.column_overrides:
        return
    label_index = sheet.field_indices["labels"]
    for name, index in find_unassigned_columns(sheet).items():
        if not re.fullmatch(rf"{re.escape(sheet.keys[label_index])}_?[0-9]", sheet.keys[index]):
            continue
        for row in sheet.rows:
            cell = row.cells[index]
            if cell and normalize_class_name(cell) != normalize_class_name(row.cells[label_index]):
                raise InputError(
                    f"{row.origin}: the column {name!r} holds a further label, {cell!r}. Join a clip's "
                    f"labels with | in one column. To ignore {name!r}, add --column labels={sheet.header[label_index]}"
                )


def _get_row_path(sheet: Sheet, row: Row) -> str:
    """Return the video path of `row`, joined to its directory cell if the table has one."""
    directory = normalize_path(sheet.get_cell(row, "folder")).rstrip("/")
    name = normalize_path(sheet.get_cell(row, "foreground"))
    return normalize_path(f"{directory}/{name}") if directory else name


def parse_split(cell: str, origin: str) -> str:
    """Parse a split name, such as `Holdout`, into "train", "val" or "test"."""
    if cell.casefold() not in SPLIT_ALIASES:
        raise InputError(
            f"{origin}: the split must be train, val or test, got {cell!r}. To have a split made, add --column split="
        )
    return SPLIT_ALIASES[cell.casefold()]


def drop_image_rows(sheet: Sheet) -> list[str]:
    """Remove the rows of still images from `sheet` in place, and return a message for each."""
    video_rows, skipped = [], []
    for row in sheet.rows:
        if sheet.get_cell(row, "foreground").lower().endswith(tuple(IMAGE_SUFFIXES)):
            skipped.append(f"{row.origin}: {_get_row_path(sheet, row)} is a photo")
        else:
            video_rows.append(row)
    if not video_rows:
        raise InputError(f"{sheet.file} names photos only, and no video.")
    sheet.rows = video_rows
    return skipped


def select_label_column(sheets: Sequence[Sheet]) -> None:
    """Select the same label column in all `sheets`, if they have several, such as `behavior` and `species`."""
    names = [sheets[0].keys[index] for index in sheets[0].find_candidate_columns("labels")]
    names = [name for name in names if all(name in sheet.keys for sheet in sheets)]
    if len(names) < 2:
        return
    is_filled = [[bool(row.cells[sheet.keys.index(name)]) for name in names] for sheet in sheets for row in sheet.rows]
    selected_name = names[choose_label_column_index(is_filled)]
    for sheet in sheets:
        sheet.field_indices["labels"] = sheet.keys.index(selected_name)


def _find_table_classes(sheets: Sequence[Sheet], options: SourceOptions) -> list[str]:
    """Return `options.classes`, or else infer the class names from the label column or the 0/1 columns."""
    if options.classes:
        return options.classes
    if not all("labels" in sheet.field_indices for sheet in sheets):
        return check_classes(find_flag_classes(sheets[0]), options.source)
    cells = [cell for sheet in sheets for cell in sheet.get_field_cells("labels")]
    classes, file, name = infer_classes(cells), sheets[0].file, sheets[0].get_field_header("labels")
    if not classes:
        raise InputError(f"{file}: the column {name!r} is empty. Name another with --column labels=NAME.")
    if name.casefold() == "class" and TAXONOMIC_RANKS.issubset(sheets[0].keys) and "labels" not in options.columns:
        raise InputError(
            f"{file}: the column {name!r} is a taxonomic rank, with values such as {classes[0]!r}. Name the column of "
            "labels, such as that of the species, with --column labels=NAME."
        )
    if "fingerprint" not in sheets[0].field_indices:  # Only `review` writes it, and its user chose each class.
        check_inferred_classes(classes, cells, file)
    return classes


def _make_label_parser(
    sheet: Sheet, classes: Sequence[str], empty_is_negative: bool
) -> Callable[[Row], tuple[int, ...] | None]:
    """Make a function that returns the labels of a row of `sheet`, or None for an unlabeled row."""
    if "labels" not in sheet.field_indices:
        return FlagColumns(sheet, classes).parse_labels
    has_vectors = any(map(parse_label_vector, sheet.get_field_cells("labels")))
    confirmation_indices = find_confirmation_columns(sheet)

    def parse_row_labels(row: Row) -> tuple[int, ...] | None:
        if not all(BOOLEAN_VALUES.get(row.cells[index].casefold()) for index in confirmation_indices):
            return None
        if cell := sheet.get_cell(row, "labels"):
            return parse_labels(cell, classes, row.origin)
        if not empty_is_negative:
            return None
        if has_vectors:  # With vectors, a negative must be all zeros.
            raise InputError(f"{row.origin}: the cell for the labels is empty.")
        return ()

    return parse_row_labels


def _format_column_notes(sheet: Sheet, classes: Sequence[str]) -> list[str]:
    """Report which columns hold the labels, and which are ignored."""
    if "labels" in sheet.field_indices:
        notes, class_indices = [f"The labels are in the column {sheet.get_field_header('labels')!r}."], []
    else:
        notes, class_indices = ["Each class has a column of 0 and 1."], FlagColumns(sheet, classes).class_indices
    if ignored_names := [name for name, index in find_unassigned_columns(sheet).items() if index not in class_indices]:
        notes.append(
            f"Columns that are not read: {', '.join(ignored_names)}. --column FIELD=NAME names the one for a field."
        )
    return notes


def _check_file_name_columns(sheet: Sheet, root: Path) -> None:
    """Reject a table whose column of videos, such as `path`, holds the directories of another, such as `filename`."""
    path_name = sheet.get_field_header("foreground")
    for index in sheet.find_candidate_columns("foreground")[1:]:
        for row in sheet.rows:
            if is_video(row.cells[index]) and os.path.isfile(root / _get_row_path(sheet, row) / row.cells[index]):  # noqa: PTH113
                arguments = ["--column", f"folder={path_name}", "--column", f"foreground={sheet.header[index]}"]
                raise InputError(
                    f"{row.origin}: the column {path_name!r} holds the directory of the video {row.cells[index]}, and "
                    f"not its path. Add {format_command(arguments)}"
                )


def _check_unused_directory_column(sheet: Sheet, root: Path) -> None:
    """Suggest ignoring the directory column of a table whose videos are missing, if their names exist in `root`."""
    if "folder" not in sheet.field_indices:
        return
    resolver, row = PathResolver(), sheet.rows[0]
    names = sample_paths([normalize_path(sheet.get_cell(row, "foreground")) for row in sheet.rows])
    if all(resolver.resolve(root, name) for name in names):
        raise InputError(
            f"{row.origin}: the video {_get_row_path(sheet, row)} is missing, but {root} has a file {names[0]}. If the "
            f"column {sheet.get_field_header('folder')!r} is not part of the paths, add --column folder=\n"
            "Otherwise name the directory that the paths start from with --root."
        )


def _check_directory_columns(sheet: Sheet, root: Path) -> None:
    """Reject a column that names directories in or beside `root`, which hold other files of the same names.

    The column of sites or cameras counts only if `root` lacks the video or is itself named after one of them, because
    a directory of selected videos may lie beside those of the sites.
    """
    site_fields = {sheet.field_indices[field]: field for field in ("site", "camera") if field in sheet.field_indices}
    indices = [*find_unassigned_columns(sheet).values(), *site_fields]
    if "folder" in sheet.field_indices or "folder" in sheet.column_overrides or not indices:
        return
    resolver = PathResolver()
    root_name = resolver.normalize_name(root.name)
    names = {resolver.normalize_name(directory.name) for directory in list_subdirectories(root, root.parent)}
    for index in indices:
        name = sheet.header[index]
        is_root_in_column = root_name in map(resolver.normalize_name, sheet.get_nonempty_cells(index))
        for row in sheet.rows:
            directory, path = normalize_path(row.cells[index]), normalize_path(sheet.get_cell(row, "foreground"))
            if "/" not in directory and resolver.normalize_name(directory) not in names:
                continue
            root_path = resolver.resolve(root, path)
            if root_path and index in site_fields and not is_root_in_column:
                continue
            for parent in (root, root.parent):
                other_path = resolver.resolve(parent, f"{directory}/{path}")
                if other_path and not (root_path and (root / root_path).samefile(parent / other_path)):
                    fields = ["folder", site_fields[index]] if index in site_fields else ["folder"]
                    arguments = [word for field in fields for word in ("--column", f"{field}={name}")]
                    raise InputError(
                        f"{row.origin}: is the video {root / path} or {parent / other_path}? If the column "
                        f"{name!r} holds each video's directory, add {format_command(arguments)}. If not, add "
                        "--column folder="
                    )


TABLE_READER = Reader("table", "a table", detect_table, read_table_source)
