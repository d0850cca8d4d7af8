"""Find the files of a source, and resolve a table's paths to them.

Resolution tolerates extra directory levels, differences in case and Unicode normalization, and videos that have moved.
It never chooses between two matching directories, because cameras reuse their file names.
"""

import functools
import itertools
import logging
import os
import posixpath
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path, PurePosixPath, PureWindowsPath

from ...errors import InputError, VideoError
from ...utils.files import find_files, is_user_directory
from ...utils.portability import format_command
from ...video import VIDEO_SUFFIXES
from ..clips import FILE_FIELDS, Clip, ClipTable
from ..duplicates import compute_content_fingerprint
from ..names import normalize_path
from ..validation import make_mismatch_error
from .base import SourceOptions, merge_clip_labels

logger = logging.getLogger(__name__)

# Glob prefixes for up to two extra directory levels, which unpacking an archive may add.
DEPTH_PATTERNS = ("", "*/", "*/*/")
# The number of paths that are probed in a candidate root. With only one, a missing video would hide the root.
MAX_SAMPLED_PATH_COUNT = 8
VideoReference = tuple[str, str]  # A video's path and fingerprint, as the table states them.


def iter_matching_files(root: Path, pattern: str) -> Iterator[Path]:
    """Yield the visible files that match the glob `pattern` up to two levels below `root`, the shallowest first."""
    for depth in DEPTH_PATTERNS:
        for file in sorted(root.glob(depth + pattern)):
            if not file.name.startswith(".") and all(map(is_user_directory, file.parents[: depth.count("/")])):
                yield file


def list_subdirectories(*directories: Path) -> list[Path]:
    """List the directories directly below each of `directories`, sorted, without hidden and system directories."""
    return sorted(entry for directory in directories for entry in directory.glob("*") if is_user_directory(entry))


def list_visible_files(directory: Path) -> list[Path]:
    """List the files directly in `directory`, sorted, without hidden files and a spreadsheet's `~` lock files."""
    return [file for file in sorted(directory.glob("[!.~]*")) if file.is_file()]


def find_videos(*directories: Path) -> list[Path]:
    """List the video files below `directories` recursively, and log a count of the other files, by suffix."""
    files = [file for directory in directories for file in find_files(directory)]
    suffix_counts = Counter(file.suffix.lower() or "without a suffix" for file in files if not is_video(file))
    if suffix_counts:
        counts = ", ".join(f"{count:,} {suffix}" for suffix, count in suffix_counts.most_common())
        logger.warning(f"Files without a video suffix are skipped: {counts}")
    return [file for file in files if is_video(file)]


def is_video(path: str | Path) -> bool:
    """Check whether `path` ends in one of `VIDEO_SUFFIXES`, in any case."""
    return os.path.splitext(path)[1].lower() in VIDEO_SUFFIXES  # noqa: PTH122  (it accepts any string)


class PathResolver:
    """Resolves paths regardless of case and Unicode normalization, and caches the directory listings.

    macOS stores names in decomposed form (NFD), and Windows ignores case. A path that is valid on those systems may
    therefore differ from the file's name on this one.

    Args:
        infer_suffix: Also resolve the path of a video that is given without its suffix.
    """

    def __init__(self, infer_suffix: bool = False) -> None:
        self.infer_suffix = infer_suffix
        self.listings: dict[str, dict[str, list[str]]] = {}

    def resolve(self, directory: Path, path: str) -> str | None:
        """Return `path` as it is spelled on disk, or None if `directory` has no such file.

        Raises:
            InputError: `path` has no suffix, and matches videos with different suffixes.
        """
        if os.path.exists(os.path.join(directory, path)):  # noqa: PTH110, PTH118  (fast, and accept any string)
            return path
        resolved_path = ""
        for part in PurePosixPath(path).parts:
            parent = os.path.join(directory, resolved_path)  # noqa: PTH118
            if not os.path.exists(os.path.join(parent, part)):  # noqa: PTH110, PTH118
                spellings = self.list_directory(parent).get(self.normalize_name(part), [])
                if len(set(map(self.normalize_name, spellings))) > 1:
                    raise InputError(
                        f"{directory / path} may be {' or '.join(sorted(spellings))}. Write each name with its suffix."
                    )
                if len(spellings) != 1:
                    return None
                part = spellings[0]
            resolved_path = posixpath.join(resolved_path, part)
        return resolved_path or "."

    def list_directory(self, directory: str) -> dict[str, list[str]]:
        """Map each normalized name in `directory` to its spellings on disk."""
        if directory not in self.listings:
            names, stems = defaultdict(list), defaultdict(list)
            for entry in Path(directory).glob("*"):
                names[self.normalize_name(entry.name)].append(entry.name)
                if self.infer_suffix and is_video(entry):
                    stems[self.normalize_name(entry.stem)].append(entry.name)
            self.listings[directory] = stems | names
        return self.listings[directory]

    @staticmethod
    def normalize_name(name: str) -> str:
        """Case-fold `name` and convert it to NFC."""
        return unicodedata.normalize("NFC", name.casefold())


def is_absolute(path: str) -> bool:
    """Check whether `path` is absolute on POSIX or on Windows, whichever system this is."""
    return bool(PureWindowsPath(path).anchor)


def split_normalized_path(path: str) -> list[str]:
    """Split `path` into its normalized components, without `..`."""
    parts = PurePosixPath(normalize_path(path)).parts
    return [PathResolver.normalize_name(part) for part in parts if part != ".."] or [""]


def count_shared_tail_parts(first: str, second: str) -> int:
    """Count the trailing components that two paths have in common, after normalization."""
    pairs = zip(reversed(split_normalized_path(first)), reversed(split_normalized_path(second)), strict=False)
    return len(list(itertools.takewhile(lambda pair: pair[0] == pair[1], pairs)))


def sample_paths(paths: Sequence[str]) -> list[str]:
    """Select at most `MAX_SAMPLED_PATH_COUNT` distinct paths, evenly spaced."""
    distinct_paths = list(dict.fromkeys(paths))
    return distinct_paths[:: len(distinct_paths) // MAX_SAMPLED_PATH_COUNT + 1]


def find_root_directory(
    start: Path, paths: Sequence[str], include_parent: bool = False, infer_suffix: bool = False
) -> Path | None:
    """Find the directory that relative `paths` start from: `start`, or else one up to two levels below it.

    Args:
        include_parent: Also try the parent of `start`, and compare both levels below. Otherwise the higher level wins.
        infer_suffix: As for `PathResolver`.

    Returns:
        The directory, or None if none contains any of the sampled paths.

    Raises:
        InputError: Two directories match. Cameras reuse their file names, so the better match may be the wrong one.
    """
    relative_paths = [path for path in paths if not path.startswith("/")]
    sampled_paths = [path for path in sample_paths(relative_paths) if not is_absolute(path)]
    resolver = PathResolver(infer_suffix)

    def count_matches(directory: Path) -> int:
        return sum(resolver.resolve(directory, path) is not None for path in sampled_paths)

    start_count = count_matches(start)
    if start_count == len(sampled_paths):
        return start if sampled_paths else None
    children = list_subdirectories(start)
    matches = [path for path in children + [start.parent] * include_parent if count_matches(path) > start_count]
    unmatched_children = [child for child in children if child not in matches]
    for directory in list_subdirectories(*unmatched_children) if include_parent or not matches else ():
        # Once there is a match, only exact spellings are probed, since there may be a frame directory per video.
        if not matches or any(os.path.exists(directory / path) for path in sampled_paths):  # noqa: PTH110
            matches += [directory] * (count_matches(directory) > start_count)
    matches = [start] * bool(start_count) + matches
    for other in matches[1:]:
        if not other.samefile(matches[0]):
            hint = "Name one with --root." if include_parent else "Move one elsewhere."
            raise InputError(f"Both {matches[0]} and {other} hold videos such as {sampled_paths[0]}. {hint}")
    return matches[0] if matches else None


def reject_sibling_directory(directory: Path, paths: Sequence[str]) -> None:
    """Raise `InputError` if relative `paths`, which are missing from `directory`, exist in a sibling directory."""
    sampled_paths, resolver = [path for path in sample_paths(paths) if not is_absolute(path)], PathResolver()
    for sibling in list_subdirectories(directory.parent) if sampled_paths else ():
        if path := next((path for path in sampled_paths if resolver.resolve(sibling, path)), None):
            raise make_sibling_directory_error(path, directory, sibling)


def make_sibling_directory_error(path: str, directory: Path, sibling: Path) -> InputError:
    """Make the error for a video `path` that is missing from `directory`, and whose name occurs in `sibling`."""
    return InputError(
        f"The video {path} is missing from {directory}. The neighboring directory {sibling} has a file of that name, "
        f"but cameras reuse their file names. If it holds the right videos, add {format_command(['--root', sibling])}"
    )


def resolve_path_spellings(table: ClipTable, infer_suffix: bool = False) -> ClipTable:
    """Replace each path in `table` with its spelling on disk. The path of a missing file is kept."""
    resolver = PathResolver(infer_suffix)
    clips = []
    for clip in table.clips:
        for field in FILE_FIELDS:
            if path := getattr(clip, field):
                clip = clip._replace(**{field: resolver.resolve(table.root_directory, path) or path})  # type: ignore[arg-type]
        clips.append(clip)
    return table.replace_clips(clips)


def locate_videos(table: ClipTable, options: SourceOptions) -> ClipTable:
    """Find the root directory of a table that was read from a file, and the file of each clip.

    Returns:
        The table with each path as it is spelled on disk. A missing video keeps its path.

    Raises:
        InputError: Several directories match, only a sibling directory does, or a fingerprint differs.
    """
    paths = [clip.path for clip in table.clips if not clip.fingerprint]
    root = options.root or find_root_directory(options.directory, paths, include_parent=True, infer_suffix=True)
    if root is None:
        reject_sibling_directory(options.directory, paths)
    table = replace(table, root_directory=root or options.directory)

    moved_files = _find_by_fingerprint(table, options)
    if options.root:
        moved_files |= _rebase_absolute_paths(list(dict.fromkeys(paths)), options.root)
    clips = []
    for clip in table.clips:
        if file := moved_files.get((clip.path, clip.fingerprint)):
            clip = _relocate_clip(clip, file, table.root_directory)
        clips.append(clip._replace(fingerprint=""))
    table = resolve_path_spellings(table.replace_clips(clips), infer_suffix=True)
    return table.replace_clips(merge_clip_labels(table.clips))


def _find_by_fingerprint(table: ClipTable, options: SourceOptions) -> dict[VideoReference, Path]:
    """Verify each fingerprint, and return the file of each video that is no longer at its path."""
    clips = {(clip.path, clip.fingerprint): clip for clip in table.clips if clip.fingerprint}
    resolver, read_fingerprint = PathResolver(), functools.cache(_read_fingerprint)

    @functools.cache
    def index_root_by_fingerprint() -> dict[str, list[Path]]:
        files = defaultdict(list)
        for file in find_files(options.root, VIDEO_SUFFIXES) if options.root else ():
            files[read_fingerprint(file)].append(file)
        return files

    def iter_candidates(path: str, fingerprint: str) -> Iterator[Path]:
        parts = [part for part in PurePosixPath(path).parts if part not in ("/", "..")]
        for index in range(len(parts)):
            for directory in [options.root] if options.root else [options.directory, options.directory.parent]:
                if spelling := resolver.resolve(directory, "/".join(parts[index:])):
                    yield directory / spelling
        yield from sorted(
            index_root_by_fingerprint()[fingerprint], key=lambda file: -count_shared_tail_parts(path, str(file))
        )

    stated_files = {
        (path, value): table.root_directory / (resolver.resolve(table.root_directory, path) or path)
        for path, value in clips
    }
    unverified = [reference for reference, file in stated_files.items() if read_fingerprint(file) != reference[1]]
    # A file belongs to one reference, so that a deleted copy does not pass its labels to the remaining one.
    assigned = {os.path.normpath(stated_files[reference]) for reference in stated_files.keys() - set(unverified)}
    moved_files = {}
    mismatched_files: dict[VideoReference, Path] = {}
    for reference in unverified:
        for file in iter_candidates(*reference):
            if read_fingerprint(file) != reference[1]:
                mismatched_files.setdefault(reference, file)
            elif os.path.normpath(file) not in assigned:
                moved_files[reference] = file
                assigned.add(os.path.normpath(file))
                break
        else:
            if read_fingerprint(stated_files[reference]):
                raise make_mismatch_error(clips[reference], stated_files[reference])
    if mismatched_files and not assigned:
        reference, file = next(iter(mismatched_files.items()))
        raise make_mismatch_error(clips[reference], file)
    return moved_files


def _read_fingerprint(file: Path) -> str:
    """Return the fingerprint of `file`, or "" if it is missing or unreadable, which is reported when it is opened."""
    with suppress(VideoError):
        return compute_content_fingerprint(file)
    return ""


def _rebase_absolute_paths(paths: list[str], root: Path) -> dict[VideoReference, Path]:
    """Replace one prefix of the absolute paths with `root`, for rows without a fingerprint.

    All paths lose the same prefix, so that `north/1.mp4` and `south/1.mp4` never become one file.
    """
    external_paths = [path for path in paths if is_absolute(path) and not Path(path).is_relative_to(root)]
    if len(external_paths) < len(paths):  # Then `root` is meant for the other paths.
        external_paths = [path for path in external_paths if not Path(path).exists()]
    parts = {path: path.split("/") for path in external_paths}
    common_directories = os.path.commonprefix([names[:-1] for names in parts.values()])  # noqa: RUF071  (of lists)
    resolver, sampled_paths = PathResolver(), sample_paths(external_paths)
    for prefix_length in range(1, len(common_directories) + 1):
        if any(resolver.resolve(root, "/".join(parts[path][prefix_length:])) for path in sampled_paths):
            break
    else:
        return {}

    assigned = {root / path for path in set(paths) - set(external_paths)}
    moved_files = {}
    for path in external_paths:
        suffix = "/".join(parts[path][prefix_length:])
        file = root / (resolver.resolve(root, suffix) or suffix)
        if not file.exists() or file in assigned:
            continue
        if _read_fingerprint(Path(path)) not in ("", _read_fingerprint(file)):
            raise InputError(
                f"The table names {path}, and --root has a different video at {file}. Omit --root to use the "
                "first, or correct the table's paths to use the second."
            )
        moved_files[path, ""] = file
    return moved_files


def _relocate_clip(clip: Clip, file: Path, root: Path) -> Clip:
    """Point `clip` at `file`. Its background, mask and boxes follow, if they have moved along with it."""
    old_parts = clip.path.split("/")
    shared_count = min(count_shared_tail_parts(clip.path, str(file)), len(file.parents))
    old_prefix = "".join(f"{part}/" for part in old_parts[: len(old_parts) - shared_count])
    files = {"path": file}
    for field in FILE_FIELDS[1:]:
        path = getattr(clip, field)
        if shared_count and path and path.startswith(old_prefix):
            moved = file.parents[shared_count - 1] / path.removeprefix(old_prefix)
            files |= {field: moved} if moved.exists() else {}
    paths = {field: (new.relative_to(root) if new.is_relative_to(root) else new) for field, new in files.items()}
    return clip._replace(**{field: path.as_posix() for field, path in paths.items()})  # type: ignore[arg-type]
