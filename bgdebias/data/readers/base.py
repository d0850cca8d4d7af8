"""The types that all readers share (`SourceOptions` in, `Source` out), and their common helpers."""

import gzip
import json
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ...errors import InputError, get_first_line
from ...utils.files import StrPath, read_text
from ..clips import Clip, ClipTable
from ..table_io import MAX_FILE_BYTES, check_byte_count
from .labels import read_classes

FORMATS_HELP = """\
A source is one of these:
  a directory with a subdirectory of videos for each class, with or without train/, val/ and test/ above them
  a table (.csv, .tsv, .txt or .xlsx) with a path and a label in each row, as Zamba and Timelapse write it
  a Camtrap DP directory, with deployments.csv, media.csv and observations.csv
  a BORIS project, or its aggregated or tabular export
  an mmaction2 list, or a directory with lists named like train.txt and val.txt
  UCF-101, HMDB-51, Something-Something v2 or PanAf-FGBG, as downloaded"""


@dataclass(init=False)
class SourceOptions:
    """A source and the options for reading it. Each command builds one from its keywords and passes it down.

    The arguments are those of `read_source`. `columns` is converted to a dict, and `classes` to a list of names, which
    reads the class file if there is one. `dataclasses.replace` makes a variant.
    """

    source: Path
    labelled: bool
    format: str | None
    columns: dict[str, str]
    camera: str | None
    root: Path | None
    classes: list[str] | None

    def __init__(
        self,
        source: StrPath,
        *,
        labelled: bool = True,
        format: str | None = None,
        columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
        camera: str | None = None,
        root: StrPath | None = None,
        classes: str | Sequence[str] | None = None,
    ) -> None:
        self.source = Path(source)
        self.labelled = labelled
        self.format = format
        self.columns = dict(columns)
        self.camera = camera
        self.root = Path(root) if root else None
        self.classes = read_classes(classes) if classes else None

    @property
    def directory(self) -> Path:
        """The source if it is a directory, and otherwise its parent."""
        return self.source if self.source.is_dir() else self.source.parent

    @property
    def search_directory(self) -> Path:
        """The directory in which the search for videos starts: `root` if it is set, and otherwise `directory`."""
        return self.root or self.directory


@dataclass(frozen=True)
class Source:
    """The clips that a reader has read, and its diagnostics.

    Attributes:
        files: The tables and lists that were read.
        skipped: A message for each row that gave no clip.
        notes: The reader's decisions, such as the label column, for the user to check.
        format: The name of the reader.
        unlabeled_names: The names of the clips that a table lists without a label. They are among those skipped.
    """

    table: ClipTable
    files: list[Path] = field(default_factory=list)
    skipped: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    format: str = ""
    unlabeled_names: list[str] = field(default_factory=list)


class Reader(NamedTuple):
    """The detector and the parser of one source format.

    Attributes:
        name: The value of `--format`.
        title: The name of the format in messages.
        detect: Checks whether a source has this format, and raises `InputError` if that is ambiguous.
    """

    name: str
    title: str
    detect: Callable[[SourceOptions], bool]
    read: Callable[[SourceOptions], Source]


def merge_clip_labels(rows: list[Clip]) -> list[Clip]:
    """Merge the rows of each clip into one with the union of their labels.

    Raises:
        InputError: Two rows of one clip differ in another field, such as the camera or the split.
    """
    clips: dict[tuple[str, str], Clip] = {}
    for row in rows:
        merged = clips.setdefault((row.name, row.fingerprint), row)
        if merged is row:
            continue
        for name in ("camera", "site", "background", "split", "mask", "boxes", "skip"):
            if getattr(row, name) != getattr(merged, name):
                raise InputError(
                    f"{row.origin}: {row.path} has the {name} {getattr(row, name)!r} here, and "
                    f"{getattr(merged, name)!r} at {merged.origin}."
                )
        clips[row.name, row.fingerprint] = merged._replace(labels=tuple(sorted({*merged.labels, *row.labels})))
    return list(clips.values())


def read_json(file: Path, syntax_error_message: str = "this is not JSON") -> Any:
    """Parse `file`, which is compressed if its name ends in `.gz`.

    Args:
        syntax_error_message: The text of the error for a file that does not parse.

    Raises:
        InputError: `file` is unreadable, damaged, larger than `MAX_FILE_BYTES`, or nested too deeply for the parser.
    """
    try:
        check_byte_count(file, file.stat().st_size, MAX_FILE_BYTES)
        if file.suffix.lower() != ".gz":
            return json.loads(read_text(file))
        with gzip.open(file) as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        check_byte_count(file, len(content), MAX_FILE_BYTES)
        return json.loads(content)
    except json.JSONDecodeError as error:
        raise InputError(f"{file}:{error.lineno}: {syntax_error_message} ({error.msg}).") from error
    except RecursionError as error:
        raise InputError(f"{file}: {syntax_error_message} (it is nested hundreds of levels deep).") from error
    except (OSError, EOFError, UnicodeDecodeError, zlib.error) as error:
        raise InputError(f"{file}: the file cannot be read ({get_first_line(error)}).") from error
