"""Text formatting: tables as plain text, Markdown and LaTeX, and counts, percentages, durations and lists of names."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from tabulate import tabulate

MAX_LISTED_NAME_COUNT = 8
SECONDS_PER_HOUR = 3600

MARKDOWN_SPECIAL_CHARACTERS = re.compile(r"[\\`*_<>|\[\]&$~]")
MISSING_VALUE = "-"
NUMERIC_CELL = re.compile(r"(-?[0-9.]+( ± [0-9.]+)?)?")  # empty, a number, or a mean with its standard deviation
# tabulate does not escape these. At the start of a row, LaTeX would parse `[` and `*` as options of the line break.
EXTRA_LATEX_ESCAPES = str.maketrans({"±": r"$\pm$", "|": r"\textbar{}", "[": "{[}", "*": "{*}"})

# Private-use code points that mark a bold cell while tabulate escapes its text.
BOLD_START, BOLD_END = "\ue000", "\ue001"
LATEX_BOLD = str.maketrans({BOLD_START: r"\textbf{", BOLD_END: "}"})


class Table(NamedTuple):
    """A table of formatted cells, whose first column holds names and whose other columns hold metrics.

    Every output format escapes the cells, so that a user's text is never interpreted as markup.

    Attributes:
        bold: The row and column index of each cell that is bold in Markdown, LaTeX and HTML.
    """

    header: Sequence[str]
    rows: Sequence[Sequence[str]]
    bold: frozenset[tuple[int, int]] = frozenset()

    def to_text(self) -> str:
        return self._format_table("simple")

    def to_markdown(self) -> str:
        header, *rows = (
            [MARKDOWN_SPECIAL_CHARACTERS.sub(r"\\\g<0>", cell) for cell in row] for row in (self.header, *self.rows)
        )
        return Table(header, rows, self.bold)._enclose_bold("**", "**")._format_table("pipe") + "\n"

    def to_latex(self) -> str:
        """Format the table for LaTeX with the package booktabs."""
        text = self._enclose_bold(BOLD_START, BOLD_END)._format_table("latex_booktabs")
        return text.translate(EXTRA_LATEX_ESCAPES | LATEX_BOLD) + "\n"

    def to_csv_rows(self, name_column_count: int = 1) -> tuple[list[list[str]], list[str]]:
        """Convert the table for a CSV file, in which a missing value is an empty cell.

        Args:
            name_column_count: The number of leading columns that hold names, which are kept as they are.

        Returns:
            The header and the rows; and the headers of the numeric columns, whose minus signs must not be escaped.
        """
        rows = [
            ["" if cell == MISSING_VALUE and index >= name_column_count else cell for index, cell in enumerate(row)]
            for row in self.rows
        ]
        numeric_columns = [
            self.header[index]
            for index in range(name_column_count, len(self.header))
            if all(NUMERIC_CELL.fullmatch(row[index]) for row in rows)
        ]
        return [list(self.header), *rows], numeric_columns

    def _enclose_bold(self, start: str, end: str) -> "Table":
        rows = [list(row) for row in self.rows]
        for row, column in self.bold:
            rows[row][column] = f"{start}{rows[row][column]}{end}"
        return Table(self.header, rows)

    def _format_table(self, table_format: str) -> str:
        header, *rows = ([" ".join(cell.split()) for cell in row] for row in (self.header, *self.rows))
        alignment = ["left", *["right"] * (len(header) - 1)] if rows else None
        return tabulate(rows, header, table_format, disable_numparse=True, colalign=alignment)


def format_count(count: int, noun: str) -> str:
    """Format a count with its noun, which takes an "s" in the plural.

    >>> format_count(1, "clip"), format_count(1200, "clip")
    ('1 clip', '1,200 clips')
    """
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def format_percentage(numerator: float, denominator: float) -> str:
    """Format a ratio as a percentage, so that a positive ratio never rounds to zero.

    >>> format_percentage(1, 8), format_percentage(1, 8000), format_percentage(0, 0)
    ('12.5%', '<0.1%', '0.0%')
    """
    fraction = numerator / denominator if denominator else 0
    return "<0.1%" if 0 < fraction < 0.0005 else f"{fraction:.1%}"


def format_duration(seconds: float) -> str:
    """Format a measured duration in seconds, minutes or hours, with one decimal.

    >>> format_duration(2.44), format_duration(150), format_duration(9000)
    ('2.4 s', '2.5 min', '2.5 h')
    """
    if seconds < 100:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.1f} min" if seconds < 100 * 60 else f"{seconds / SECONDS_PER_HOUR:,.1f} h"


def format_minutes(seconds: float) -> str:
    """Format an estimated duration in whole minutes, of which there is at least one.

    >>> format_minutes(10), format_minutes(170)
    ('1 min', '3 min')
    """
    return f"{max(1, round(seconds / 60)):,} min"


def format_timecode(seconds: float) -> str:
    """Format a position in a video as a player displays it.

    >>> format_timecode(75), format_timecode(3675)
    ('1:15', '1:01:15')
    """
    minutes, second = divmod(int(seconds), 60)
    return f"{minutes}:{second:02}" if seconds < SECONDS_PER_HOUR else f"{minutes // 60}:{minutes % 60:02}:{second:02}"


def format_truncated_list(names: Sequence[str]) -> str:
    """Quote the first `MAX_LISTED_NAME_COUNT` names, and count the rest.

    >>> format_truncated_list("abcdefghij")
    "'a', 'b', 'c', 'd', 'e', 'f', 'g', 'h' and 2 more"
    """
    text = ", ".join(map(repr, names[:MAX_LISTED_NAME_COUNT]))
    omitted_count = len(names) - MAX_LISTED_NAME_COUNT
    return f"{text} and {omitted_count:,} more" if omitted_count > 0 else text
