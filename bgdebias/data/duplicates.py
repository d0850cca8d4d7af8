"""Detection of duplicate videos (links, copies and conversions), and the table cells that identify a video.

The tables of `review`, `scan` and `events` refer to a video by a `filepath` cell and a `fingerprint` cell.
"""

import contextlib
import os
import re
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from pathlib import Path

import numpy as np

from ..errors import VideoError
from ..utils.files import StrPath
from ..utils.portability import get_relative_path
from ..video.container import read_creation_time
from ..video.fingerprint import has_same_bytes, hash_sampled_bytes, make_thumbnail
from ..video.reader import VideoReader, read_sampling_times
from ..vision.image_ops import convert_to_gray
from .clips import Clip, ClipTable

# A video and its conversion may differ in duration by this much.
MAX_DURATION_DIFFERENCE_SECONDS = 0.5
# Two videos are compared at this many evenly spaced times.
COMPARED_FRAME_COUNT = 16
# Offsets tried around each of those times, since a change of frame rate shifts frames by up to 0.1 s.
TIME_SHIFTS_SECONDS = (-0.1, 0, 0.1)
# Two thumbnails show the same frame if no pixel differs by more than this, on a scale of 0 to 255.
MAX_INTENSITY_DIFFERENCE = 32
# The format of the results of `compute_content_fingerprint`.
FINGERPRINT_PATTERN = re.compile(r"v[0-9a-f]{16}")


def find_originals(table: ClipTable) -> dict[str, str]:
    """Map the path of each clip to the path of the video that stands for it and its duplicates.

    Duplicates are links, files with equal bytes, and conversions. A conversion is a transcoded copy: it has the
    directory and the stem of its original, and does not differ in site, camera, time, duration or frames. A file that
    cannot be read is its own original, so that the caller reports it.

    Returns:
        For each path, that of the preferred duplicate: one with a recording time, then no link, then the shortest file
        name, then the first in the table.
    """
    clips: dict[str, Clip] = {}
    for clip in table.clips:
        clips.setdefault(clip.path, clip)
    files = {path: Path(table.resolve_path(path)) for path in clips}

    def read_time(path: str) -> str:
        time = None
        with contextlib.suppress(VideoError):
            time = None if clips[path].time else read_creation_time(files[path])
        return time.isoformat() if time else clips[path].time

    def is_conversion(path: str, other_path: str) -> bool:
        clip, other = clips[path], clips[other_path]
        fields = (clip.site, other.site), (clip.camera, other.camera), (read_time(path), read_time(other_path))
        return all(len(set(pair) - {""}) < 2 for pair in fields) and _has_same_frames(files[path], files[other_path])

    def get_rank(path: str) -> tuple[bool, bool, int]:
        return not read_time(path), files[path].is_symlink(), len(files[path].name)

    copy_pairs = _find_matches(
        clips,
        lambda path: hash_sampled_bytes(files[path]),
        lambda path, other: has_same_bytes(files[path], files[other]),
    )
    groups = {path: [path] for path in clips}
    for path, match in [*copy_pairs, *_find_matches(clips, lambda path: clips[path].recording, is_conversion)]:
        if (group := groups[match]) is not groups[path]:
            group += groups[path]
            groups.update(dict.fromkeys(groups[path], group))

    originals: dict[str, str] = {}
    for path, group in groups.items():
        if path not in originals:
            originals.update(dict.fromkeys(group, min(group, key=get_rank) if len(group) > 1 else path))
    return originals


def _find_matches(
    paths: Iterable[str], get_key: Callable[[str], Hashable], is_match: Callable[[str, str], bool]
) -> list[tuple[str, str]]:
    """Pair each path with the first earlier one that has its key and matches it. Unreadable files are skipped."""
    matches = []
    unmatched: dict[Hashable, list[str]] = defaultdict(list)
    for path in paths:
        with contextlib.suppress(OSError, VideoError):
            candidates = unmatched[get_key(path)]
            if match := next((other for other in candidates if is_match(path, other)), None):
                matches.append((path, match))
            else:
                candidates.append(path)
    return matches


def _has_same_frames(video: Path, other: Path) -> bool:
    """Compare the durations, and thumbnails at evenly spaced times. One mismatch is allowed, for a flash or a cut."""
    duration, other_duration = read_sampling_times(video)[-1], read_sampling_times(other)[-1]
    if abs(duration - other_duration) > MAX_DURATION_DIFFERENCE_SECONDS:
        return False
    seconds = (np.arange(COMPARED_FRAME_COUNT)[:, None] + 0.5) * min(duration, other_duration) / COMPARED_FRAME_COUNT
    thumbnails, other_thumbnails = (_read_thumbnails(path, seconds + TIME_SHIFTS_SECONDS) for path in (video, other))
    differences = np.abs(thumbnails[:, :, None] - other_thumbnails[:, None]).max(axis=3)  # [times, shifts, shifts]
    return int(np.count_nonzero(differences.min(axis=(1, 2)) > MAX_INTENSITY_DIFFERENCE)) <= 1


def _read_thumbnails(video: Path, seconds: np.ndarray) -> np.ndarray:
    """Read the gray frames that are shown at `seconds` `[...]`, flattened: float32 `[..., pixels]`."""
    indices = np.searchsorted(read_sampling_times(video)[1:-1], seconds.ravel(), side="right")
    thumbnails = VideoReader(video).get_frames_at(
        indices, transform=lambda frame: convert_to_gray(make_thumbnail(frame))
    )
    return thumbnails.reshape(*seconds.shape, -1)


def compute_content_fingerprint(video_path: StrPath) -> str:
    """Hash a video's size and a sample of its bytes. The name is not hashed, since file systems respell names.

    Returns:
        The cell for the column `fingerprint`. It starts with a letter, so that no spreadsheet rounds it as a number.

    Raises:
        VideoError: `video_path` cannot be read.
    """
    return f"v{hash_sampled_bytes(video_path)}"


def remove_parent_references(path: StrPath) -> Path:
    """Resolve any `..` in an absolute `path`, so that it stays valid without the directory that it was relative to."""
    path = Path(path)
    return Path(os.path.realpath(path.parent), path.name) if ".." in path.parts else path


def format_video_path(video_path: StrPath, table_path: StrPath) -> str:
    """Format the cell for the column `filepath`, so that the table and the videos can be moved together.

    Args:
        video_path: Absolute, or relative to the working directory.
        table_path: The file that will hold the cell.

    Returns:
        A path with forward slashes, relative to the table's directory. It is absolute if the two paths share only
        the root of the file system, or lie on different drives.

    >>> format_video_path("season/north/a.mp4", "out/events.csv")
    '../season/north/a.mp4'
    """
    video, directory = remove_parent_references(Path(video_path).absolute()), Path(table_path).absolute().parent
    if video.is_relative_to(directory):
        return video.relative_to(directory).as_posix()
    # The system resolves `..` after symbolic links, so it must be counted between real directories.
    video, directory = Path(os.path.realpath(video.parent), video.name), Path(os.path.realpath(directory))
    if video.parts[:2] != directory.parts[:2]:
        return video.as_posix()
    return get_relative_path(video, directory).as_posix()
