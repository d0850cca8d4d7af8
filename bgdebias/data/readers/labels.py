"""Parse label cells: class names, class indices, boolean flags and multi-hot vectors."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from pathlib import Path

from ...errors import InputError
from ...utils.files import read_lines
from ..names import INTEGRAL_FLOAT_PATTERN, normalize_class_name
from ..validation import check_classes

BOOLEAN_VALUES = {"1": True, "1.0": True, "1.": True, "true": True, "yes": True}
BOOLEAN_VALUES |= {"0": False, "0.0": False, "0.": False, "false": False, "no": False}
# A time range within a label, such as `1.9 to 5`.
TIME_RANGE = re.compile(r"[0-9]\s*s?\s*(to|-|\N{EN DASH})\s*[0-9]")
# A label column may be rejected as free text from this many class names that have three or more words and occur once.
MIN_FREE_TEXT_CLASS_COUNT = 5


def read_classes(classes: str | Sequence[str]) -> list[str]:
    """Return validated class names. A string is the path of a file with one name per line."""
    if isinstance(classes, str):
        return check_classes([line for line, _ in read_lines(Path(classes).expanduser())], classes)
    return check_classes(classes, "classes")


def parse_flag(cell: str, origin: str, column: str) -> bool:
    """Parse a boolean cell. An empty one is False. `origin` and `column` are for the error message."""
    if cell and cell.casefold() not in BOOLEAN_VALUES:
        raise InputError(f"{origin}: expected 0 or 1 in the column {column!r}, got {cell!r}.")
    return BOOLEAN_VALUES.get(cell.casefold(), False)


def parse_label_vector(cell: str) -> list[bool] | None:
    """Parse a multi-hot cell such as `[0, 1, 0]`, or return None if it has another form."""
    if not (cell.startswith("[") and cell.endswith("]")):
        return None
    items = re.findall(r"[^\s,;]+", cell[1:-1].casefold())
    return [BOOLEAN_VALUES[item] for item in items] if items and all(item in BOOLEAN_VALUES for item in items) else None


def parse_label_names(cell: str, known: Collection[str]) -> list[str]:
    """Split a cell such as `feeding|travel`, or a Python list literal, into class names.

    A comma or a semicolon is part of a name, unless everything that it separates is a class index or a `known` class.

    >>> parse_label_names("Deer, roe|fox", known=["fox"])
    ['Deer, roe', 'fox']
    """
    if cell in known:
        return [cell]
    if cell.startswith("[") and cell.endswith("]"):
        items = re.findall(r"""'([^']*)'|"([^"]*)"|([^,;|\s][^,;|]*)""", cell[1:-1])
        return ["".join(groups).strip() for groups in items]
    names = []
    for name in (part.strip() for part in cell.split("|")):
        pieces = [piece.strip() for piece in re.split("[,;]", name) if piece.strip()]
        name_key = normalize_class_name(name)
        known_keys = set(map(normalize_class_name, known)) if pieces != [name] else {name_key}
        are_classes = (key in known_keys or key.isdecimal() for key in map(normalize_class_name, pieces))
        if name_key not in known_keys and all(are_classes):
            names += pieces
        else:
            names.append(name)
    return [name for name in names if name]


def infer_classes(cells: Sequence[str]) -> list[str]:
    """Infer the sorted class names from label `cells`. For multi-hot vectors, the names are the indices."""
    lengths = Counter(len(vector) for vector in map(parse_label_vector, cells) if vector)
    if lengths:
        return [str(index) for index in range(lengths.most_common(1)[0][0])]
    distinct_cells = set(cells)
    simple_names = {
        name for cell in distinct_cells for name in parse_label_names(cell, ()) if not re.search("[,;]", name)
    }
    names = {
        INTEGRAL_FLOAT_PATTERN.sub(r"\1", name)
        for cell in distinct_cells
        for name in parse_label_names(cell, simple_names)
    }
    numbers = sorted((name for name in names if name.isdecimal()), key=lambda name: (int(name), name))
    spellings: dict[str, str] = {}
    for name in numbers + sorted(names.difference(numbers)):
        spellings.setdefault(normalize_class_name(name), name)
    return list(spellings.values())


def check_inferred_classes(classes: Sequence[str], cells: Sequence[str], origin: object) -> None:
    """Reject `classes` that describe single clips, as `Falling[1.9 to 5]; Standing[0 to 1.8]` or a sentence does.

    Args:
        cells: The label cells from which `classes` were inferred.
        origin: The table, for the message.
    """
    counts = Counter(name for cell in cells for name in parse_label_names(cell, classes))
    unique_names = [name for name in classes if counts[name] == 1]
    phrase_count = sum(len(re.findall(r"[^\W_]+", name)) > 2 for name in unique_names)
    is_free_text = phrase_count >= MIN_FREE_TEXT_CLASS_COUNT and 2 * phrase_count > len(cells)
    has_times = 2 * sum(bool(TIME_RANGE.search(name)) for name in unique_names) > len(classes)
    if is_free_text or has_times:
        raise InputError(
            f"{origin}: {len(cells):,} rows would give {len(classes):,} classes, most with one clip: "
            f"{', '.join(map(repr, unique_names[:5]))}. Write only class names in the column of labels, and give each "
            "interval a row with its start and end. If these are the classes, name them in a file with --classes."
        )


def parse_labels(cell: str, classes: Sequence[str], origin: str) -> tuple[int, ...]:
    """Parse a label cell into sorted indices into `classes`. `origin` is for error messages.

    Raises:
        InputError: `cell` names an unknown class, or is a vector that has the wrong length or lacks its brackets.
    """
    if vector := parse_label_vector(cell):
        if len(vector) != len(classes):
            raise InputError(f"{origin}: the label vector has {len(vector)} entries, for {len(classes)} classes.")
        return tuple(label for label, present in enumerate(vector) if present)
    names = parse_label_names(cell, classes)
    if len(set(names)) < len(names) and set(names) <= BOOLEAN_VALUES.keys():
        raise InputError(f"{origin}: {cell!r} repeats a class number. Write a 0/1 vector in brackets: [{cell}].")
    labels = set()
    for name in names:
        if name in classes:
            labels.add(classes.index(name))
        elif (key := normalize_class_name(name)) in (keys := [normalize_class_name(known) for known in classes]):
            labels.add(keys.index(key))
        elif key.isdecimal() and int(key) < len(classes) and not any(map(str.isdecimal, classes)):
            labels.add(int(key))
        else:
            raise InputError(
                f"{origin}: {name!r} is none of the {len(classes)} classes ({', '.join(classes[:20])}), "
                "nor the number of one, counted from 0."
            )
    return tuple(sorted(labels))


def choose_label_column_index(is_filled: Sequence[Sequence[bool]]) -> int:
    """Choose among several label columns: the first that is filled in most labeled rows, or else the fullest.

    Args:
        is_filled: Whether each cell is nonempty, `[rows, columns]`.
    """
    filled_counts = [sum(column) for column in zip(*is_filled, strict=True)]
    labeled_row_count = sum(map(any, is_filled))
    for index, count in enumerate(filled_counts):
        if 2 * count > labeled_row_count:
            return index
    return filled_counts.index(max(filled_counts))
