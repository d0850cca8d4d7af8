"""Reader for mmaction2's annotation lists: `path label`, `path label label ...`, or `directory frame_count label`."""

import logging
import re
from pathlib import Path
from typing import NamedTuple

from ...errors import InputError
from ...utils.files import read_lines
from ...utils.portability import get_relative_path
from ...video import VIDEO_SUFFIXES
from ..clips import Clip, ClipTable
from ..names import normalize_path
from ..table_io import check_text_size
from ..validation import check_labels
from .base import Reader, Source, SourceOptions
from .file_discovery import PathResolver, find_root_directory, reject_sibling_directory
from .labels import read_classes

logger = logging.getLogger(__name__)

# A path followed by integers. They come last, so the path may contain spaces and separators.
LINE_PATTERN = re.compile(r'"?(?P<path>.+?)"?(?P<numbers>([\s,;]+"?-?[0-9]+"?)*)[\s,;]*')
INTEGER_PATTERN = re.compile("-?[0-9]+")
FILE_SUFFIX_PATTERN = re.compile(rf"({'|'.join(map(re.escape, VIDEO_SUFFIXES))})\b|[/\\].*\.\w", re.IGNORECASE)
# A split's name within the name of a list file, such as `trainlist01`.
SPLIT_IN_NAME = re.compile(r"(?<![a-z])(train|val|test)(ing|idation)?(list)?(?![a-z])", re.IGNORECASE)
CLASS_FILE_PATTERNS = ("classes.txt", "label_map*.txt")
# From this value on, the number at the end of a list's first line may be a year in a title.
MIN_TITLE_YEAR = 1900


class AnnotationLine(NamedTuple):
    """One line of an annotation list.

    Attributes:
        number_text: The integers after the path, with their separators.
        origin: `file:line`, for messages.
    """

    path: str
    number_text: str
    origin: str

    @property
    def numbers(self) -> list[int]:
        """The labels, preceded by the frame count if the path is a frame directory."""
        return [int(number) for number in INTEGER_PATTERN.findall(self.number_text)]

    @property
    def has_file_suffix(self) -> bool:
        return FILE_SUFFIX_PATTERN.search(self.path) is not None

    def list_interpretations(self) -> list["AnnotationLine"]:
        """List the ways to split the line into a path and numbers, the longest path first.

        The path of `trial 4 120 0` may be `trial 4` or `trial`.
        """
        if self.has_file_suffix:
            return [self]
        offsets = [0, *(number.end() for number in INTEGER_PATTERN.finditer(self.number_text))]
        return [
            AnnotationLine(self.path + self.number_text[:offset], self.number_text[offset:], self.origin)
            for offset in reversed(offsets)
        ]


def detect_annotation_lists(options: SourceOptions) -> bool:
    """Check whether the source is a `.txt` file, or a directory with lists that are named after splits."""
    if options.source.is_file():
        return options.source.suffix.lower() == ".txt"
    return bool(_find_list_files(options.source))


def read_annotation_lists(options: SourceOptions) -> Source:
    """Read one list, or the train, validation and test lists of a directory."""
    list_files = _find_list_files(options.source)
    if not list_files:
        raise InputError(f"{options.source} holds no list that is named like train.txt, val.txt or test.txt.")
    root = options.search_directory
    clips = []
    for split, file in list_files.items():
        lines = read_labeled_lines(file) if options.labelled else _parse_lines(file)
        directory, lines = _locate_lines(lines, options)
        if len(list_files) == 1 and not options.labelled:
            root = directory
        for line in lines:  # Each list may have its own video directory.
            path = line.path if directory == root else get_relative_path(directory / line.path, root).as_posix()
            labels = _get_line_labels(line, directory) if options.labelled else ()
            clips.append(Clip(path, labels, split=split if len(list_files) > 1 else "", origin=line.origin))
    files = list(list_files.values())
    if not options.labelled:
        return Source(ClipTable(root, [], list({clip.path: clip for clip in clips}.values())), files)
    check_unique_paths(clips)
    table = ClipTable(root, options.classes or _find_class_names(options.directory, clips), clips)
    check_labels(table)
    return Source(table, files)


def _parse_lines(file: Path) -> list[AnnotationLine]:
    """Parse every line of `file`, with or without labels, including any title or header."""
    check_text_size(file)
    lines = []
    for text, origin in read_lines(file):
        if match := LINE_PATTERN.fullmatch(text):
            lines.append(AnnotationLine(normalize_path(match["path"]), match["numbers"], origin))
    return lines


def read_labeled_lines(file: Path) -> list[AnnotationLine]:
    """Read the lines of `file` below any title or header.

    Raises:
        InputError: The list is empty, or a line has no label.
    """
    lines = _parse_lines(file)
    # A title may end in a number. It is recognizable only above lines that all have a file suffix.
    has_only_files = all(line.has_file_suffix for line in lines[1:] if line.numbers)
    if len(lines) > 1 and _is_possible_title(lines[0]) and has_only_files:
        title = lines.pop(0)
        logger.warning(f"{title.origin} is skipped as a title.")
    if len(lines) > 1 and not any(line.numbers for line in lines):
        raise InputError(f"{lines[-1].origin}: expected a path and then a label number, got {lines[-1].path!r}.")
    while lines and not lines[0].numbers and not lines[0].has_file_suffix:
        del lines[0]
    if not lines:
        raise InputError(f"{file}: the list is empty; expected lines such as `clips/a.mp4 0`.")
    for line in lines:
        if not line.numbers:
            raise InputError(f"{line.origin}: expected a path and a label number, got {line.path!r}.")
    return lines


def _is_possible_title(line: AnnotationLine) -> bool:
    """Check whether `line` could be a title that ends in a number, such as `UCF101 split 1` or `Survey 2026`."""
    if re.search(r"/|\.[a-zA-Z]", line.path) or len(line.numbers) != 1:
        return False
    is_year = line.numbers[0] >= MIN_TITLE_YEAR
    return " " in line.path or is_year


def read_single_label_list(file: Path) -> list[Clip]:
    """Read a list of the form `path label`, without accessing any video.

    Raises:
        InputError: A line has several numbers, or a path is listed twice.
    """
    clips = []
    for line in read_labeled_lines(file):
        if len(line.numbers) > 1 and line.has_file_suffix:
            raise InputError(
                f"{line.origin}: this line has several labels, {line.numbers}, and the method takes one for each video."
            )
        if len(line.numbers) > 1:
            raise InputError(f"{line.origin}: this is a list of frame folders, which `bgdebias prepare` reads.")
        clips.append(Clip(line.path, tuple(line.numbers), origin=line.origin))
    check_unique_paths(clips)
    return clips


def check_unique_paths(clips: list[Clip]) -> None:
    """Raise `InputError` if two clips have the same path, since that video would be counted twice."""
    first_clips: dict[str, Clip] = {}
    for clip in clips:
        first = first_clips.setdefault(clip.path, clip)
        if first is not clip:
            problem = "twice" if first.labels == clip.labels else "with several labels, which belong on one line"
            raise InputError(f"{clip.origin}: {clip.path} is listed {problem}; see {first.origin}.")


def _find_list_files(source: Path) -> dict[str, Path]:
    """Map each split to its list file in the directory `source`. A single file has the split ""."""
    if source.is_file():
        return {"": source}
    list_files: dict[str, Path] = {}
    for file in sorted(source.glob("[!.]*")):
        match = SPLIT_IN_NAME.search(file.stem)
        if match and file.suffix.lower() == ".txt" and not _is_prose(file):
            split = match[1].lower()
            if split in list_files:
                raise InputError(
                    f"{list_files[split]} and {file.name} are both {split} lists. Move one to another directory."
                )
            list_files[split] = file
    return list_files


def _is_prose(file: Path) -> bool:
    """Check whether a file such as `test_notes.txt` names no video, and has labels on fewer than half its lines."""
    lines = _parse_lines(file)
    labeled_count = sum(bool(line.numbers) for line in lines)
    return 2 * labeled_count < len(lines) and not any(line.has_file_suffix for line in lines)


def _locate_lines(lines: list[AnnotationLine], options: SourceOptions) -> tuple[Path, list[AnnotationLine]]:
    """Find the root directory of a list, and choose for each line the interpretation whose path exists there.

    Returns:
        The root directory, and the lines without any title. A line whose video is missing is unchanged.
    """
    start, labelled = options.search_directory, options.labelled
    interpretations = [
        [interpretation for interpretation in line.list_interpretations() if interpretation.numbers or not labelled]
        for line in lines
    ]
    # One list of paths for each interpretation, from the longest paths to the shortest.
    path_lists = [
        [choices[min(index, len(choices) - 1)].path for choices in interpretations]
        for index in range(max(map(len, interpretations), default=0))
    ]
    matches = (find_root_directory(start, paths, include_parent=not options.root) for paths in path_lists)
    directory = next(filter(None, matches), None)
    if directory is None and not options.root:
        for paths in path_lists:
            reject_sibling_directory(start, paths)
    directory = directory or start
    resolver = PathResolver()
    located_lines: list[AnnotationLine] = []
    for line, choices in zip(lines, interpretations, strict=True):
        existing = [
            choice._replace(path=path) for choice in choices if (path := resolver.resolve(directory, choice.path))
        ]
        is_title = not (labelled or located_lines or existing or line.has_file_suffix)
        if not is_title:
            located_lines.append(existing[0] if existing else line)
    return directory, located_lines


def _get_line_labels(line: AnnotationLine, directory: Path) -> tuple[int, ...]:
    """Return the sorted labels of `line`, without the frame count of a frame directory."""
    has_frame_count = len(line.numbers) > 1 and (directory / line.path).is_dir()
    return tuple(sorted(set(line.numbers[1:] if has_frame_count else line.numbers)))


def _find_class_names(directory: Path, clips: list[Clip]) -> list[str]:
    """Read the class names from a class file in `directory`, or else name each class by its index."""
    for pattern in CLASS_FILE_PATTERNS:
        if files := sorted(directory.glob(pattern)):
            return read_classes(str(files[0]))
    used_labels = {label for clip in clips for label in clip.labels}
    if min(used_labels) == 1:
        raise InputError(f"{clips[0].origin}: the labels seem to count from 1; they must count from 0.")
    # The cap makes a label far above the others fail `check_labels`, instead of creating many empty classes.
    class_count = min(max(used_labels), len(used_labels)) + 1
    return [str(label) for label in range(class_count)]


LIST_READER = Reader("list", "mmaction2's lists", detect_annotation_lists, read_annotation_lists)
