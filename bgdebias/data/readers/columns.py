"""Identify the columns of a table by their names and values: clip fields, 0/1 class columns, and model scores.

A field is a key of `COLUMN_NAMES`; "foreground" is the path of the video. A flag is a cell with a spelling of 0 or 1.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from ...errors import InputError
from ..duplicates import FINGERPRINT_PATTERN
from ..names import normalize_name, normalize_path
from ..table_io import MISSING_VALUE_MARKERS, Row, check_row_width, read_rows
from .labels import BOOLEAN_VALUES, parse_flag, parse_label_names

# What may follow the name of a start or end column.
TIME_UNIT_SUFFIXES = ("", "_s", "_sec", "_secs", "_seconds", "_(s)", "(s)", "_[s]", "_(sec)", "_(seconds)")
START_NAMES = ("start", "start_time", "starttime", "begin", "onset")
END_NAMES = ("end", "stop", "end_time", "stop_time", "endtime", "stoptime")
# The normalized column names that may hold each field, in order of preference.
COLUMN_NAMES = {
    "foreground": ("fg", "foreground", "filepath", "path", "video", "file", "filename", "file_path", "file_name"),
    "labels": ("labels", "label", "class", "behaviours", "behaviour", "behaviors", "behavior", "species"),
    "start": tuple(name + unit for name in START_NAMES for unit in TIME_UNIT_SUFFIXES),
    "end": tuple(name + unit for name in END_NAMES for unit in TIME_UNIT_SUFFIXES),
    "site": ("site", "site_id", "location", "location_id", "station"),
    "camera": ("camera_id", "camera"),
    "time": ("recorded", "datetime", "date_time", "timestamp"),
    "background": ("bg", "background"),
    "split": ("split",),
    "folder": ("relativepath", "relative_path", "folder", "directory"),
    "mask": ("mask",),
    "boxes": ("boxes",),
    "skip": ("skip",),
    "fingerprint": ("fingerprint",),
}
# The two spellings of Timelapse's `RelativePath`.
TIMELAPSE_DIRECTORY_COLUMNS = COLUMN_NAMES["folder"][:2]
CLASS_PREFIX = "label:"  # Marks a 0/1 column as a class column, whatever the class is named.
BACKGROUND_FIELDS = ("background", "mask", "boxes")
UNIT_INTERVAL_NUMBER = re.compile(r"0([.,]\d+)?|1([.,]0+)?|\d([.,]\d+)?[eE]-\d+")  # From 0 to 1.
FRACTION = re.compile(r"0?[.,]\d+")  # A decimal below 1, such as `0.25` or `,5`.
# The normalized name of a column that flags a row as reviewed.
REVIEWED_COLUMN = re.compile(r"(is_)?(reviewed|checked|verified|validated|annotated|labell?ed|done)")
# The normalized name of a column of identifiers, counts or notes, which is no class even if it holds 0 and 1.
METADATA_COLUMN = re.compile(
    r"(.*_)?(id|count|number|total|individuals|flag|confidence|certain|uncertain|quality|notes?|comments?)"
    r"|(n|no|num|number|count)(_.*)?|index|unnamed:_\d+|deleteflag|favou?rite|day|night|month|year|duration"
)
# A lowercase cell with an integer, in any notation and with any unit, or with a check mark.
COUNT_OR_CHECK_MARK = re.compile(r"[0-9]+([.,]0+)?(e\+?[0-9]+)?( \D+)?|[xyn\N{CHECK MARK}]")
# A lowercase cell that is empty, zero or false.
ABSENT_VALUE = re.compile(r"|0+([.,]0*)?(e\+?0+)?( \D+)?|n|no|false")
CLASS_COLUMNS_HINT = "Name the classes in a file with --classes, or call their columns label:NAME."
# The columns of the `events.csv` that `bgdebias events` writes.
EVENTS_OUTPUT_COLUMNS = {"filepath", "start", "end", "label", "score"}


def check_field_names(columns: Mapping[str, str]) -> None:
    """Raise `InputError` if a key of `columns` is not a field of `COLUMN_NAMES`."""
    if unknown := sorted(columns.keys() - COLUMN_NAMES.keys()):
        raise InputError(f"--column cannot set the field {unknown[0]!r}; the fields are {', '.join(COLUMN_NAMES)}.")


def get_column_names(field: str, columns: Mapping[str, str]) -> tuple[str, ...]:
    """Return the normalized column names that may hold `field`, in order of preference.

    Args:
        columns: The user's column overrides. A name that they assign to another field is excluded.
    """
    if field in columns:
        return (normalize_name(columns[field]),) if columns[field] else ()
    assigned_names = {normalize_name(name) for name in columns.values()}
    return tuple(name for name in COLUMN_NAMES[field] if name not in assigned_names)


def is_header(cells: Sequence[str], columns: Mapping[str, str]) -> bool:
    """Check whether one of `cells` names the column of video paths."""
    names = get_column_names("foreground", columns)
    return any(normalize_name(cell) in names for cell in cells)


def read_from_header(file: Path, columns: Mapping[str, str]) -> list[Row]:
    """Read the header and the rows below it, or all rows if none names the column of video paths."""
    return read_rows(file, lambda cells: is_header(cells, columns))


class Sheet:
    """One table, with the column that holds each field.

    Args:
        rows: The header, and the rows below it.
        columns: Maps a field to the name of its column. An empty name means that the table lacks the field.

    Attributes:
        keys: The normalized column names.
        field_indices: The column index of each field that the table has.
        rows: The data rows, padded to the header's width. Missing values such as `NA` are empty.
    """

    def __init__(self, file: Path, rows: Sequence[Row], columns: Mapping[str, str]) -> None:
        self.file, self.column_overrides, self.header = file, columns, rows[0].cells
        self.keys = [normalize_name(name) for name in self.header]
        self.field_indices = {
            field: indices[0] for field in COLUMN_NAMES if (indices := self.find_candidate_columns(field))
        }
        for field in ("foreground", *(field for field, name in columns.items() if name)):
            if field not in self.field_indices:
                raise self.make_missing_column_error(field)
        for field, index in self.field_indices.items():
            if self.keys.count(self.keys[index]) > 1:
                raise InputError(f"{file}: two columns are called {self.header[index]!r}; which is the {field}?")

        self.rows = []
        for row in rows[1:]:
            if row.cells == self.header:  # Concatenated tables repeat the header.
                continue
            check_row_width(row, self.header)
            cells = ["" if cell in MISSING_VALUE_MARKERS else cell for cell in row.cells]
            self.rows.append(Row(cells + [""] * (len(self.header) - len(cells)), row.origin))
        if not self.rows:
            raise InputError(f"{file}: the table has no rows.")
        if self.is_scan_output() and not columns.keys() & {"start", "end"}:
            self.column_overrides = {**columns, "start": "", "end": ""}
        self._validate_field_columns()

    def _validate_field_columns(self) -> None:
        """Unassign each column that matches a field by name but not by its values. It may then be a class column."""
        for field in COLUMN_NAMES.keys() - {"foreground", "labels"}:
            indices = [
                index
                for index in self.find_candidate_columns(field)
                if field in self.column_overrides or self._is_field_column(field, index)
            ]
            if indices:
                self.field_indices[field] = indices[0]
            else:
                self.field_indices.pop(field, None)
        for field, other in (("start", "end"), ("end", "start")):
            if field in self.field_indices and other not in self.field_indices:
                if field in self.column_overrides and other not in self.column_overrides:
                    raise self.make_missing_column_error(other)
                del self.field_indices[field]
        has_background = not self.field_indices.keys().isdisjoint(BACKGROUND_FIELDS)
        if not has_background and "skip" not in self.column_overrides and not self.has_named_labels():
            self.field_indices.pop("skip", None)

    def _is_field_column(self, field: str, index: int) -> bool:
        """Check whether the values in column `index` are plausible for `field`."""
        cells = self.get_nonempty_cells(index)
        if field == "fingerprint":
            return any(map(FINGERPRINT_PATTERN.fullmatch, cells))
        if field in BACKGROUND_FIELDS and cells and all(map(UNIT_INTERVAL_NUMBER.fullmatch, cells)):
            return False
        if field == "folder" and self.keys[index] not in TIMELAPSE_DIRECTORY_COLUMNS:
            paths = self.get_field_cells("foreground")
            if any("/" in normalize_path(path) for path in paths):  # The paths already include their directories.
                return False
        if field in ("site", "camera", "skip") or self.has_named_labels() or not self.has_only_flags(index):
            return True
        if field in ("start", "end") and len(self.find_candidate_columns(field)) == 1:
            # Every interval may start at 0 s or 1 s, so the other time column decides.
            other_indices = self.find_candidate_columns("end" if field == "start" else "start")
            return not all(map(self.has_only_flags, other_indices))
        return False

    def has_named_labels(self) -> bool:
        """Check whether the header says where the labels are, so that no other column can be a class."""
        return "labels" in self.field_indices or any(key.startswith(CLASS_PREFIX) for key in self.keys)

    def has_only_flags(self, index: int) -> bool:
        """Check whether column `index` has values, all of which are 0 or 1 in some spelling."""
        values = {cell.casefold() for cell in self.get_nonempty_cells(index)}
        return bool(values) and values <= BOOLEAN_VALUES.keys()

    def is_scan_output(self) -> bool:
        """Check whether `bgdebias scan` wrote the table, whose `start` and `end` only delimit the motion in a video.

        If they were read as intervals, a time budget would lose all the time without motion.
        """
        if "activity" not in self.keys or self.field_indices.get("labels") == self.keys.index("activity"):
            return False
        scores = self.get_nonempty_cells(self.keys.index("activity"))
        # If every score is 0 or 1, only the header distinguishes the table from one with a class `activity`.
        has_only_scores = all(map(UNIT_INTERVAL_NUMBER.fullmatch, scores))
        has_scan_header = {"recorded", "seconds"}.issubset(self.keys) and has_only_scores
        return has_scan_header or any(map(FRACTION.fullmatch, scores))

    def find_candidate_columns(self, field: str) -> list[int]:
        """Find the indices of the columns whose names match `field`, in order of preference."""
        return [self.keys.index(name) for name in get_column_names(field, self.column_overrides) if name in self.keys]

    def get_cell(self, row: Row, field: str) -> str:
        """Return the cell of `row` for `field`, or "" if the table lacks that field."""
        return row.cells[self.field_indices[field]] if field in self.field_indices else ""

    def get_nonempty_cells(self, index: int) -> list[str]:
        """Return the nonempty cells of column `index`."""
        return [row.cells[index] for row in self.rows if row.cells[index]]

    def get_field_cells(self, field: str) -> list[str]:
        """Return the nonempty cells of the column for `field`, or none if the table lacks that field."""
        return self.get_nonempty_cells(self.field_indices[field]) if field in self.field_indices else []

    def get_field_header(self, field: str) -> str:
        """Return the name of the column for `field`, as the table spells it."""
        return self.header[self.field_indices[field]]

    def make_missing_column_error(self, field: str, names: Sequence[str] = ()) -> InputError:
        """Make the error for a missing `field`. `names` replaces the column names that the message lists."""
        names = names or get_column_names(field, self.column_overrides)
        return InputError(
            f"{self.file}: no column is called {' or '.join(names)}; the header is "
            f"{self.header}. Name the column with --column {field}=NAME, or with columns=dict({field}=...) in a config."
        )


def find_unassigned_columns(sheet: Sheet) -> dict[str, int]:
    """Map the name of each column that holds no field to its index."""
    return {
        name: index for index, name in enumerate(sheet.header) if name and index not in sheet.field_indices.values()
    }


def find_prefixed_columns(sheet: Sheet) -> dict[str, int]:
    """Map each class that has a column named `label:CLASS` to the index of that column."""
    prefixed_columns = [index for index, key in enumerate(sheet.keys) if key.startswith(CLASS_PREFIX)]
    return {sheet.header[index][len(CLASS_PREFIX) :]: index for index in prefixed_columns}


def find_reviewed_columns(sheet: Sheet) -> list[int]:
    """Find the indices of the columns that flag a row as reviewed by a person."""
    return [index for index, key in enumerate(sheet.keys) if REVIEWED_COLUMN.fullmatch(key)]


def is_metadata_column(name: str) -> bool:
    """Check whether a column's `name` is that of an identifier, a count, a note or a review flag."""
    return bool(METADATA_COLUMN.fullmatch(normalize_name(name)) or REVIEWED_COLUMN.fullmatch(normalize_name(name)))


def find_flag_columns(sheet: Sheet) -> dict[str, int]:
    """Map each class to the index of its flag column: those prefixed with `label:`, or else those of mostly 0 and 1."""
    if prefixed_columns := find_prefixed_columns(sheet):
        return prefixed_columns
    columns = {}
    for name, index in find_unassigned_columns(sheet).items():
        cells = [cell.casefold() for cell in sheet.get_nonempty_cells(index)]
        if 2 * sum(cell in BOOLEAN_VALUES for cell in cells) >= max(len(cells), 1) and not is_metadata_column(name):
            columns[name] = index
    return columns


def find_flag_classes(sheet: Sheet) -> list[str]:
    """Return the classes of a table that has flag columns and no label column.

    Raises:
        InputError: There is no flag column, or it is ambiguous whether some column is a class.
    """
    if prefixed_columns := find_prefixed_columns(sheet):
        return list(prefixed_columns)
    columns = find_flag_columns(sheet)
    if not columns:
        raise sheet.make_missing_column_error("labels")

    labeled_rows = [row for row in sheet.rows if any(row.cells[index] for index in columns.values())]
    for name, index in columns.items():
        try:
            flags = [parse_flag(row.cells[index], row.origin, name) for row in labeled_rows]
        except InputError as error:
            raise InputError(f"{error} That column may not be a class. {CLASS_COLUMNS_HINT}") from error
        if all(flags) and len(columns) > 1 and len(labeled_rows) > 1:
            raise InputError(
                f"{sheet.file}: every row has a 1 in the column {name!r}. Is that a class? {CLASS_COLUMNS_HINT}"
            )
    _check_remaining_columns(sheet, list(columns.values()))
    return list(columns)


def _check_remaining_columns(sheet: Sheet, class_indices: Sequence[int]) -> None:
    """Reject a column whose values suggest a class. If it were ignored, its clips would become negatives."""
    has_class = [any(BOOLEAN_VALUES.get(row.cells[index].casefold()) for index in class_indices) for row in sheet.rows]
    site_indices = [
        sheet.field_indices[field]
        for field in {"site", "camera"} & sheet.field_indices.keys() - sheet.column_overrides.keys()
    ]
    site_indices = [index for index in site_indices if not sheet.keys[index].endswith("_id")]
    for index in sorted({*find_unassigned_columns(sheet).values(), *site_indices} - set(class_indices)):
        name, cells = sheet.header[index], [row.cells[index].casefold() for row in sheet.rows]
        values = set(cells) - {""}
        # For each row in which the column is set: whether a class is set too.
        class_cooccurrences = [
            flag for cell, flag in zip(cells, has_class, strict=True) if not ABSENT_VALUE.fullmatch(cell)
        ]
        if index in site_indices:
            is_possible_class = sheet.has_only_flags(index) and len(values) > 1 and not all(class_cooccurrences)
        elif not class_cooccurrences or not all(map(_is_flag_or_count, values)):
            is_possible_class = False
        elif is_metadata_column(name):
            is_possible_class = not any(class_cooccurrences)
        else:
            is_possible_class = len(class_cooccurrences) < len(cells)
        if is_possible_class:
            raise InputError(
                f"{sheet.file}: the column {name!r} has the values {', '.join(sorted(values)[:5])}. Is that a class? "
                f"{CLASS_COLUMNS_HINT} A class's column holds only 0 and 1."
            )


def _is_flag_or_count(cell: str) -> bool:
    return cell in BOOLEAN_VALUES or COUNT_OR_CHECK_MARK.fullmatch(cell) is not None


def unassign_class_columns(sheet: Sheet, classes: Sequence[str]) -> None:
    """Unassign from its field each 0/1 column that is named after one of `classes`, such as `camera`."""
    if not sheet.has_named_labels():
        keys = set(map(normalize_name, classes))
        for field, index in list(sheet.field_indices.items()):
            if sheet.keys[index] in keys and sheet.has_only_flags(index):
                del sheet.field_indices[field]


class FlagColumns:
    """The 0/1 column of each of `classes` in one table."""

    def __init__(self, sheet: Sheet, classes: Sequence[str]) -> None:
        index_by_name = find_prefixed_columns(sheet) or find_unassigned_columns(sheet)
        index_by_key = {normalize_name(name): index for name, index in index_by_name.items()}
        for name in classes:
            if normalize_name(name) not in index_by_key:
                raise sheet.make_missing_column_error("labels", [*COLUMN_NAMES["labels"][:2], repr(name)])
        self.classes = classes
        self.class_indices = [index_by_name.get(name, index_by_key[normalize_name(name)]) for name in classes]
        self.reviewed_indices = [index for index in find_reviewed_columns(sheet) if index not in self.class_indices]
        # In a column with explicit zeros, an empty cell is a missing value and not a zero.
        self.has_zeros = [
            any(BOOLEAN_VALUES.get(cell.casefold()) is False for cell in sheet.get_nonempty_cells(index))
            for index in self.class_indices
        ]

    def parse_labels(self, row: Row) -> tuple[int, ...] | None:
        """Return the class indices that are set in `row`, or None if it is unlabeled.

        A row is a negative only if it has an explicit 0, or is flagged as reviewed.

        Raises:
            InputError: A cell is not a flag, or is empty in a labeled, unreviewed row while its column has zeros.
        """
        cells = [row.cells[index] for index in self.class_indices]
        flags = [parse_flag(cell, row.origin, name) for cell, name in zip(cells, self.classes, strict=True)]
        review_cells = [row.cells[index].casefold() for index in self.reviewed_indices]
        if any(BOOLEAN_VALUES.get(review_cell) is False for review_cell in review_cells):
            return None
        if not any(cells) and not any(review_cells):
            return None
        for name, cell, has_zeros in zip(self.classes, cells, self.has_zeros, strict=True):
            if has_zeros and not cell and not any(review_cells):
                raise InputError(
                    f"{row.origin}: the cell for {name!r} is empty, while other rows have 0 or 1 there. Write 0 if "
                    "the clip does not show it. If it is not coded yet, empty the row's other classes too, or omit "
                    "that class from --classes."
                )
        return tuple(label for label, flag in enumerate(flags) if flag)


def has_predictions(sheet: Sheet) -> bool:
    """Check whether the table has scores next to its labels: a column `score`, or columns named after the classes.

    A label column that the user names with `--column` counts as confirmed, and is never treated as predictions.
    """
    if "labels" not in sheet.field_indices or "labels" in sheet.column_overrides:
        return False
    cells = set(sheet.get_field_cells("labels"))
    names = {"score", *(_strip_punctuation(name) for cell in cells for name in (cell, *parse_label_names(cell, ())))}
    for index, key in enumerate(sheet.keys):
        if key and _strip_punctuation(key.removeprefix("score:")) in names and index != sheet.field_indices["labels"]:
            scores = sheet.get_nonempty_cells(index)
            is_event_score = key == "score" and EVENTS_OUTPUT_COLUMNS.issubset(sheet.keys)
            has_only_flags = BOOLEAN_VALUES.keys() >= set(scores)
            if all(map(UNIT_INTERVAL_NUMBER.fullmatch, scores)) and (is_event_score or not has_only_flags):
                return True
    return False


def find_confirmation_columns(sheet: Sheet) -> list[int]:
    """Find the columns in which a person confirms each row's prediction.

    Returns:
        Their indices, or an empty list if the table holds no predictions.

    Raises:
        InputError: The table holds predictions, and has no such column.
    """
    if not has_predictions(sheet):
        return []
    if indices := find_reviewed_columns(sheet):
        return indices
    name = sheet.get_field_header("labels")
    raise InputError(
        f"{sheet.file}: the column {name!r} is next to scores, so it holds a model's predictions and not labels. "
        "Confirm them with `bgdebias review`, or in a column `reviewed` of 0 and 1. If a person has checked every "
        f"row, add --column labels={name}"
    )


def _strip_punctuation(name: str) -> str:
    """Reduce `name` to its letters and digits, since the table for Timelapse respells class names in its header."""
    return re.sub(r"[\W_]", "", name.casefold()) or name
