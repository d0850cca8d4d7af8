"""Parse the `start` and `end` columns of a table, which restrict a row to an interval of its video."""

import re
from collections import defaultdict
from collections.abc import Sequence

from ...errors import InputError
from ..clips import Interval
from ..names import INTEGRAL_FLOAT_PATTERN
from ..table_io import Row
from .columns import UNIT_INTERVAL_NUMBER, Sheet, find_unassigned_columns, is_metadata_column

DECIMAL_NUMBER = r"(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d\d?)?"
TIME_OFFSET = re.compile(rf"(((?P<hours>\d+):)?(?P<minutes>\d+):)?(?P<seconds>{DECIMAL_NUMBER})( ?s)?")
INTEGER = re.compile(r"[0-9]{1,18}")
# A number such as `1,250`, whose comma may be a decimal or a thousands separator.
AMBIGUOUS_COMMA_NUMBER = re.compile(r"[1-9]\d{0,2},\d{3}")
# The letters that may occur in a time cell: units, an exponent, ISO 8601 separators, and the "to" of a range.
TIME_WORDS = {"h", "m", "min", "s", "sec", "ms", "e", "t", "z", "am", "pm", "to"}
DATE = re.compile(r"\d{1,4}([-/.])\d\d?\1\d{1,4}")
# In `distance_from_road`, "from" is a preposition; in `time_from_sec` only a unit follows it.
START_WORD = re.compile(r"start|begin|onset|^from|(?<![a-z])from(?!_(?!sec|min|frame)[a-z]{3})")
END_WORD = re.compile(r"(?<![a-z])(end|stop)")
TIME_UNIT_WORD = re.compile(r"time|frame|(?<![a-z])sec")
CAMEL_CASE_BOUNDARY = re.compile(r"(?<=[a-z])(?=[A-Z])")
IGNORE_INTERVALS_HINT = "If the rows describe whole videos, add --column start= --column end="


def check_interval_columns(sheet: Sheet, labeled: bool) -> None:
    """Reject a table whose rows describe intervals, if its time columns are unrecognized or ambiguous.

    Each video would otherwise get the labels of all its intervals.

    Args:
        labeled: Whether labels are read. If not, a table with unrecognized time columns stands for its whole videos.
    """
    if "start" in sheet.field_indices:
        check_decimal_commas(
            [(sheet.get_cell(row, field), row.origin) for row in sheet.rows for field in ("start", "end")]
        )
        return
    is_disabled = any(sheet.column_overrides.get(field) == "" for field in ("start", "end"))
    if labeled and not is_disabled and (names := _find_unread_time_columns(sheet)):
        raise InputError(
            f"{sheet.file}: the column {names[0]!r} seems to mark intervals of the videos. An interval needs a start "
            f"and an end in seconds; name them with --column start=NAME --column end=NAME. {IGNORE_INTERVALS_HINT}"
        )


def _find_unread_time_columns(sheet: Sheet) -> list[str]:
    """Find columns of times that differ between the rows of one video, or a start beside another time or an end."""
    indices = list(find_unassigned_columns(sheet).values())
    if "time" in sheet.field_indices:
        indices.append(sheet.field_indices["time"])
    time_indices = sorted(index for index in indices if _is_time_column(sheet, index))
    videos = [
        tuple(sheet.get_cell(row, field) for field in ("folder", "foreground", "fingerprint")) for row in sheet.rows
    ]
    end_indices = {index for index in time_indices if END_WORD.search(sheet.keys[index])}
    names = []
    for index in time_indices:
        values = defaultdict(set)
        for video, row in zip(videos, sheet.rows, strict=True):
            values[video].add(row.cells[index])
        varies = any(len(video_values - {""}) > 1 for video_values in values.values())
        cells = sheet.get_nonempty_cells(index)
        is_start = START_WORD.search(sheet.keys[index]) and all(map(TIME_OFFSET.fullmatch, cells))
        has_end = index + 1 in time_indices or bool(end_indices - {index})
        if (varies and not _is_count_or_id_column(sheet, index, len(values))) or (is_start and has_end):
            names.append(sheet.header[index])
    return names


def _is_count_or_id_column(sheet: Sheet, index: int, video_count: int) -> bool:
    """Check whether column `index` counts animals or numbers the rows, so that it may vary within a whole video.

    Unless the name decides, counts and codes are integers of which at least half are 0 or 1, and row numbers are
    consecutive integers that run on across the `video_count` videos.
    """
    if START_WORD.search(sheet.keys[index]) or TIME_UNIT_WORD.search(sheet.keys[index]):
        return False
    if is_metadata_column(CAMEL_CASE_BOUNDARY.sub("_", sheet.header[index])):
        return True
    cells = [INTEGRAL_FLOAT_PATTERN.sub(r"\1", cell) for cell in sheet.get_nonempty_cells(index)]
    if not all(map(INTEGER.fullmatch, cells)):
        return False
    numbers = sorted(map(int, cells))
    is_consecutive = numbers == list(range(numbers[0], numbers[0] + len(numbers)))
    lower_median = numbers[(len(numbers) - 1) // 2]
    return lower_median <= 1 or (is_consecutive and video_count > 1)


def _is_time_column(sheet: Sheet, index: int) -> bool:
    """Check whether most cells are numbers, clock times or ranges of them, and not flags, scores or dates."""
    cells = [cell.casefold() for cell in sheet.get_nonempty_cells(index)]
    if all(map(UNIT_INTERVAL_NUMBER.fullmatch, cells)) and not START_WORD.search(sheet.keys[index]):
        return False
    time_count = sum(
        bool(re.search(r"\d", cell)) and TIME_WORDS.issuperset(re.findall(r"[^\W\d]+", cell))
        for cell in cells
        if not DATE.fullmatch(cell)
    )
    return 2 * time_count > len(cells) and not (sheet.has_only_flags(index) and not sheet.has_named_labels())


def check_decimal_commas(cells: Sequence[tuple[str, str]]) -> None:
    """Reject times in which every comma could be a thousands separator.

    `4,48` has a decimal comma. `1,250` is ambiguous, unless another cell shows which notation the table uses.

    Args:
        cells: Pairs of a cell and its origin.
    """
    comma_cells = [(cell, origin) for cell, origin in cells if "," in cell]
    if comma_cells and all(AMBIGUOUS_COMMA_NUMBER.fullmatch(cell) for cell, _ in comma_cells):
        cell, origin = comma_cells[0]
        raise InputError(
            f"{origin}: is {cell} s {cell.replace(',', '.')} s or {cell.replace(',', '')} s? Write the times with "
            "a decimal point, and without a thousands separator."
        )


def parse_interval(sheet: Sheet, row: Row) -> Interval | None:
    """Parse the interval of `row`, in seconds. Return None, for the whole video, if both cells are empty or absent.

    Raises:
        InputError: A cell is not a time, or the end precedes the start.
    """
    if "start" not in sheet.field_indices or "end" not in sheet.field_indices:
        return None
    if not sheet.get_cell(row, "start") and not sheet.get_cell(row, "end"):
        return None
    start, end = (_parse_time_cell(sheet.get_cell(row, field), field, row) for field in ("start", "end"))
    if end < start:
        raise InputError(f"{row.origin}: the interval ends at {end:g} s, before its start at {start:g} s.")
    return Interval(start, end)


def _parse_time_cell(cell: str, field: str, row: Row) -> float:
    seconds = parse_seconds(cell)
    if seconds is None:
        raise InputError(
            f"{row.origin}: the {field} must be a time within the video, such as 75.5 or 0:01:15.5, got {cell!r}. "
            f"{IGNORE_INTERVALS_HINT}"
        )
    return seconds


def parse_seconds(cell: str) -> float | None:
    """Parse `[[h:]m:]s` into seconds, rounded to microseconds, or return None if `cell` has another form.

    >>> parse_seconds("75,5"), parse_seconds("0:01:15.5"), parse_seconds("NA")
    (75.5, 75.5, None)
    """
    match = TIME_OFFSET.fullmatch(cell)
    if match is None:
        return None
    minutes = 60 * int(match["hours"] or 0) + int(match["minutes"] or 0)
    return round(60 * minutes + float(match["seconds"].replace(",", ".")), 6)
