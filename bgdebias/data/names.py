"""Normalization of class, site, column and file names, so that different spellings compare equal."""

import re
import unicodedata

# An integer written as a float. pandas writes 1 as 1.0 in a column that has an empty cell.
INTEGRAL_FLOAT_PATTERN = re.compile(r"^([0-9]+)\.0+$")
# The class of clips without an actor.
BLANK = "blank"
SPLITS = ("train", "val", "test")
# The split that each accepted spelling refers to.
SPLIT_ALIASES = {
    "train": "train",
    "training": "train",
    "val": "val",
    "valid": "val",
    "validation": "val",
    "test": "test",
    "testing": "test",
    "holdout": "test",
}


def normalize_name(name: str) -> str:
    """Normalize case, Unicode composition and separators.

    >>> normalize_name("Tool use") == normalize_name("tool-use")
    True
    """
    return re.sub(r"[\s_-]+", "_", unicodedata.normalize("NFC", name.strip().casefold()))


def normalize_class_name(name: str) -> str:
    """Apply `normalize_name`, and also map `empty` to `blank` and `1.0` to `1`."""
    key = INTEGRAL_FLOAT_PATTERN.sub(r"\1", normalize_name(name))
    return BLANK if key == "empty" else key


def normalize_class_name_for_matching(name: str) -> str:
    """Normalize a class name and also drop its separators, so that `ToolUse` matches `tool use`.

    Use it to match a source against a third party's model. Within one source the two stay separate classes.
    """
    return normalize_class_name(name).replace("_", "")


def is_blank(name: str) -> bool:
    """Return whether `name` is a spelling of the class `BLANK`."""
    return normalize_class_name(name) == BLANK


def normalize_site_name(name: str) -> str:
    """Normalize a site's name, for every comparison of sites within a source or between two.

    Case and the padding of numbers are ignored, and so are separators, except between two numbers. Zeros after a
    dot are not treated as padding, so `cam.07` and `cam.7` are two sites.

    >>> normalize_site_name("Site 07"), normalize_site_name("North Ridge")
    ('site7', 'northridge')
    """
    return re.sub(r"(?<=\D)_|_(?=\D)", "", INTEGRAL_FLOAT_PATTERN.sub(r"\1", normalize_site_name_format_2(name)))


# Format 2: stored site IDs are hashes of this result.
def normalize_site_name_format_2(name: str) -> str:
    """Normalize a site's name as in checkpoints of format 2 (release 0.2.0), keeping the separators between words.

    Its output must not change. To compare sites, use `normalize_site_name`, which builds on it.
    """
    joined = re.sub(r"(?<=\D)_(?=\d)", "", normalize_name(name))
    return re.sub(r"(?<![\d.])0+(?=\d)", "", joined)


def normalize_path(path: str) -> str:
    """Convert backslashes to forward slashes, and remove a leading `./`."""
    return path.replace("\\", "/").removeprefix("./")
