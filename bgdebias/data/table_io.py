"""Reading CSV and XLSX files with delimiter and header detection, and writing CSV files safe from formula injection.

pandas is not used, because every error must name its `file:line`.
"""

import csv
import io
import itertools
import math
import re
import warnings
import zipfile
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from datetime import datetime, time, timedelta
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import InputError, get_first_line
from ..utils.files import read_text, write_text

WORKBOOK_SUFFIXES = (".xlsx", ".xlsm")
# Spreadsheet formats that are recognized only in order to report that they are unsupported.
UNSUPPORTED_SUFFIXES = (".xls", ".ods", ".numbers")
TABLE_SUFFIXES = (".csv", ".tsv", *WORKBOOK_SUFFIXES, *UNSUPPORTED_SUFFIXES)
# How R, pandas and Excel write a missing value.
MISSING_VALUE_MARKERS = ("NA", "NaN", "nan", "#N/A")
# A spreadsheet evaluates a cell that starts with one of these.
FORMULA_PREFIXES = ("=", "+", "-", "@", "\t", "\r")
NEGATIVE_DECIMAL_PATTERN = re.compile(r"-[0-9]+\.[0-9]+(e[+-]?[0-9]+)?")
# How `write_text` escapes a byte of a file name that is not UTF-8.
ESCAPED_SURROGATE_PATTERN = re.compile(r"\\u(dc[89a-f][0-9a-f])")
# A header is assumed to lie within this many bytes from the start of the file.
MAX_HEADER_BYTES = 2**16
# The delimiter is detected on this many non-blank rows.
DELIMITER_SAMPLE_ROW_COUNT = 200
# This exceeds a spreadsheet's 1,048,576 rows, all of which it may export as empty lines.
MAX_LINE_COUNT = 2_000_000
# The size limit of a text file.
MAX_FILE_BYTES = 512 * 2**20
# The size limit of a workbook after decompression, which is about three million cells.
MAX_WORKBOOK_BYTES = 128 * 2**20
# The cell limit of a sheet, counting the empty cells to the left of a value or a format.
MAX_WORKBOOK_CELL_COUNT = 50_000_000

# Given the cells of a row, returns whether the table starts there.
FirstRowPredicate = Callable[[list[str]], bool]


class Row(NamedTuple):
    """The cells of one row, and its `file:line` for error messages."""

    cells: list[str]
    origin: str


def read_rows(file: Path, is_first_row: FirstRowPredicate) -> list[Row]:
    """Read the non-blank rows of a CSV file, or of one sheet of a workbook.

    Args:
        is_first_row: Finds the start of the table. Earlier rows are titles, and are dropped. If it accepts no row, all
            are returned. In a workbook, the only sheet with an accepted row is read, or else the first sheet.

    Raises:
        InputError: The file is empty, malformed or too large, or several sheets have an accepted row.
    """
    sheets = _read_sheets(file, is_first_row)
    accepted = [title for title, rows in sheets.items() if is_first_row(rows[0].cells)]
    if len(accepted) > 1:
        raise InputError(
            f"{file}: the sheets {accepted[0]!r} and {accepted[1]!r} both list videos. Save the right one as a file "
            "of its own."
        )
    return sheets[accepted[0]] if accepted else next(iter(sheets.values()))


def read_tables(file: Path, is_first_row: FirstRowPredicate) -> list[list[Row]]:
    """Read the rows of every non-empty sheet, each as `read_rows` does."""
    return list(_read_sheets(file, is_first_row).values())


def has_header_word(file: Path, word: str) -> bool:
    """Return whether the header may contain the lowercase `word`, in any case, without parsing the file."""
    if file.suffix.lower() in WORKBOOK_SUFFIXES:
        return True
    with suppress(OSError), file.open("rb") as stream:
        return word.encode() in stream.read(MAX_HEADER_BYTES).lower()
    return False


def write_rows(
    file: Path, rows: Iterable[Sequence[object]], *, allow_bom: bool = True, verbatim_columns: Collection[str] = ()
) -> None:
    """Write the text of `format_rows` to a CSV file."""
    write_text(file, format_rows(rows, allow_bom=allow_bom, verbatim_columns=verbatim_columns))


def format_rows(
    rows: Iterable[Sequence[object]], *, allow_bom: bool = True, verbatim_columns: Collection[str] = ()
) -> str:
    """Format a table as CSV. Text that a spreadsheet would evaluate gets an apostrophe, which `read_rows` removes.

    Args:
        rows: The header and the data. Numbers, also decimals formatted as text, are written as they are. None and
            NaN give an empty cell.
        allow_bom: Start with a byte-order mark if the table is not ASCII, which Excel needs in order to read UTF-8.
            Pass False for a format that another program imports.
        verbatim_columns: The headers of the columns that are never escaped, because another program joins on them.
    """
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    verbatim_indices: set[int] = set()
    for row_index, row in enumerate(rows):
        writer.writerow(cell if index in verbatim_indices else _format_cell(cell) for index, cell in enumerate(row))
        if row_index == 0:
            verbatim_indices = {index for index, name in enumerate(row) if name in verbatim_columns}
    text = buffer.getvalue()
    return f"\N{BYTE ORDER MARK}{text}" if allow_bom and not text.isascii() else text


def _format_cell(cell: object) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    text = str(cell)
    is_number = isinstance(cell, Real) or NEGATIVE_DECIMAL_PATTERN.fullmatch(text)
    return f"'{text}" if _is_formula(text) and not is_number else text


def _is_formula(text: str) -> bool:
    """Leading apostrophes are ignored, so that text which looks escaped is escaped too, and is read back exactly."""
    return text.lstrip("'").startswith(FORMULA_PREFIXES)


def check_text_size(file: Path) -> None:
    """Raise `InputError` if the text file `file` exceeds `MAX_FILE_BYTES` or `MAX_LINE_COUNT`."""
    if not file.is_file():  # The reader reports that error.
        return
    byte_count = file.stat().st_size
    check_byte_count(file, byte_count, MAX_FILE_BYTES)
    if byte_count <= MAX_LINE_COUNT:  # A file cannot have more lines than bytes.
        return
    with suppress(OSError):
        if (line_count := file.read_bytes().count(b"\n")) > MAX_LINE_COUNT:
            raise InputError(f"{file} has {line_count:,} lines; the limit is {MAX_LINE_COUNT:,}. Split it up.")


def check_byte_count(file: Path, byte_count: int, max_byte_count: int) -> None:
    """Raise `InputError` if the content of `file`, which has `byte_count` bytes, exceeds `max_byte_count`."""
    if byte_count > max_byte_count:
        raise InputError(f"{file} exceeds the limit of {max_byte_count >> 20} MiB of content. Split it up.")


def check_row_width(row: Row, header: Sequence[str]) -> None:
    """Reject a row with too many or too few cells, as an unquoted delimiter causes."""
    required_width = max((index + 1 for index, name in enumerate(header) if name), default=0)
    if len(row.cells) < required_width or any(row.cells[len(header) :]):
        raise InputError(f"{row.origin}: the row has {len(row.cells)} cells, for {len(header)} columns.")


def _read_sheets(file: Path, is_first_row: FirstRowPredicate) -> dict[str, list[Row]]:
    """Read the non-empty sheets, by title. A CSV file has one, with an empty title."""
    if file.suffix.lower() in UNSUPPORTED_SUFFIXES:
        raise InputError(f"{file}: the format {file.suffix} is not supported. Save it as .xlsx or as CSV.")
    is_workbook = file.suffix.lower() in WORKBOOK_SUFFIXES
    sheets = _read_workbook(file, is_first_row) if is_workbook else {"": _read_csv(file, is_first_row)}
    if not any(sheets.values()):
        raise InputError(f"{file}: the table is empty.")
    return sheets


def _read_csv(file: Path, is_first_row: FirstRowPredicate) -> list[Row]:
    """Read a CSV file with the delimiter that gives an accepted first row with the most cells."""
    check_text_size(file)
    text = read_text(file)
    leading_rows = {
        delimiter: _drop_title_rows(
            list(itertools.islice(_iter_csv_rows(text, delimiter, file), DELIMITER_SAMPLE_ROW_COUNT)), is_first_row
        )
        for delimiter in ",;\t|"
    }
    if not all(leading_rows.values()):
        return []

    def score_delimiter(delimiter: str) -> tuple[bool, int]:
        cells = leading_rows[delimiter][0].cells
        return is_first_row(cells), len(cells)

    delimiter = max(leading_rows, key=score_delimiter)
    rows = _drop_title_rows(list(_iter_csv_rows(text, delimiter, file)), is_first_row)
    width = len(rows[0].cells)
    for row in rows:  # A cell may span lines, but whole rows within a cell indicate an unclosed quote.
        for cell in row.cells:
            if "\n" in cell and any(0 < width - 1 <= line.count(delimiter) for line in cell.split("\n")[1:]):
                raise InputError(f"{row.origin}: the quote before {cell.splitlines()[0]!r} is left open up to here.")
    return rows


def _iter_csv_rows(text: str, delimiter: str, file: Path) -> Iterator[Row]:
    """Parse `text`, and yield its non-blank rows."""
    reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
    try:
        for cells in filter(any, reader):
            if any(cleaned_cells := [_clean_cell(cell) for cell in cells]):
                yield Row(cleaned_cells, f"{file}:{reader.line_num}")
    except csv.Error as error:
        raise InputError(f"{file}:{reader.line_num}: {error}. Is a quote left open?") from error


def _read_workbook(file: Path, is_first_row: FirstRowPredicate) -> dict[str, list[Row]]:
    import openpyxl

    try:
        with zipfile.ZipFile(file) as archive:
            byte_count = sum(member.file_size for member in archive.infolist() if member.filename.endswith(".xml"))
        check_byte_count(file, byte_count, MAX_WORKBOOK_BYTES)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # openpyxl warns about styles and data validation.
            with closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as workbook:
                sheets = {sheet.title: _read_worksheet(sheet, file) for sheet in workbook.worksheets}
    except InputError:
        raise
    except Exception as error:  # A damaged file can fail in any of its layers: zip, XML, or the workbook's own.
        raise InputError(f"{file}: the workbook cannot be read ({get_first_line(error)}).") from error
    return {title: _drop_title_rows(rows, is_first_row) for title, rows in sheets.items() if rows}


def _read_worksheet(sheet: Any, file: Path) -> list[Row]:
    """Read the rows that are not blank, padded to one width."""
    sheet.reset_dimensions()  # The declared range includes empty cells that only have a format.
    filled_rows, cell_count, width = {}, 0, 0
    for line_number, cells in enumerate(sheet.iter_rows(), 1):
        if not cells and line_number <= MAX_LINE_COUNT:
            continue
        cell_count += len(cells)
        texts = {cell.column: _clean_cell(_format_workbook_cell(cell)) for cell in cells if cell.value is not None}
        if any(texts.values()):
            filled_rows[line_number], width = texts, max(width, *texts)
        if line_number > MAX_LINE_COUNT or max(cell_count, width * len(filled_rows)) > MAX_WORKBOOK_CELL_COUNT:
            raise InputError(
                f"{file}:{line_number}: the sheet {sheet.title!r} exceeds the limit of {MAX_LINE_COUNT:,} rows or "
                f"{MAX_WORKBOOK_CELL_COUNT:,} cells. Delete its unused rows and columns."
            )
    return [
        Row([texts.get(column, "") for column in range(1, width + 1)], f"{file}:{line_number}")
        for line_number, texts in filled_rows.items()
    ]


def _format_workbook_cell(cell: Any) -> str:
    """Format dates and times with the fields that the cell shows, so that they mean the same as in a CSV file.

    A spreadsheet stores a typed `0:05` as five minutes, and a date alone as midnight.
    """
    value = cell.value
    if isinstance(value, datetime):
        is_date_only = value.time() == time() and "h" not in cell.number_format.lower()
        return str(value.date() if is_date_only else value)
    if isinstance(value, time):
        value = datetime.combine(datetime.min, value) - datetime.min
    if isinstance(value, timedelta) and value >= timedelta(0):
        minutes, seconds = divmod(value.total_seconds(), 60)
        hours_and_minutes = f"{minutes // 60:.0f}:{minutes % 60:02.0f}"
        if not seconds and "s" not in cell.number_format.lower():
            return hours_and_minutes
        return f"{hours_and_minutes}:{seconds:09.6f}".removesuffix(".000000")
    return str(value)


def _drop_title_rows(rows: list[Row], is_first_row: FirstRowPredicate) -> list[Row]:
    first_index = next((index for index, row in enumerate(rows) if is_first_row(row.cells)), 0)
    return rows[first_index:]


def _clean_cell(cell: str) -> str:
    """Strip whitespace, and undo the escaping of surrogates and formulas by `write_rows`."""
    cell = cell.strip()
    if "\\u" in cell:
        cell = ESCAPED_SURROGATE_PATTERN.sub(lambda match: chr(int(match[1], 16)), cell)
    return cell[1:] if cell.startswith("'") and _is_formula(cell) else cell
