"""File identity: change detection by `stat`, content hashes, and the primitives for finding duplicate videos."""

import filecmp
import hashlib
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..errors import VideoError
from ..utils.files import StrPath, hash_value
from .images import list_video_files

# `hash_sampled_bytes` reads this much at the start of a file, and again in its middle. Stored hashes depend on it.
SAMPLE_BYTES = 8192
THUMBNAIL_SIZE_PX = (16, 16)


class FileState(NamedTuple):
    """The real path of a file, and the `stat` fields that change with its content.

    Attributes:
        changed_ns: The ctime, which changes even when a copy preserves the size and the modification time.
    """

    path: Path
    size: int
    modified_ns: int
    changed_ns: int


def get_file_state(path: StrPath) -> FileState:
    """Return the state of a file on this machine. For a frame directory, sizes and times are summed over its images.

    Raises:
        VideoError: `path` is missing or inaccessible.

    Example:
        >>> get_file_state("clip.mp4") == get_file_state("videos/../clip.mp4")
        True
    """
    real_path = Path(os.path.realpath(path))  # `Path.resolve` raises RuntimeError for a symlink loop.
    with _convert_os_error(path):
        stats = [file.stat() for file in list_video_files(real_path)]
    return FileState(
        real_path,
        size=sum(stat.st_size for stat in stats),
        modified_ns=sum(stat.st_mtime_ns for stat in stats),
        changed_ns=sum(stat.st_ctime_ns for stat in stats),
    )


@contextmanager
def ensure_file_unchanged(path: StrPath) -> Iterator[None]:
    """Raise `VideoError` if the file is modified within the block. FFmpeg would treat a truncation as the video's end.

    Example:
        >>> with ensure_file_unchanged("clip.mp4"):
        ...     content = Path("clip.mp4").read_bytes()
    """
    before = get_file_state(path)
    yield
    after = get_file_state(path)
    if (before.size, before.modified_ns) != (after.size, after.modified_ns):
        raise VideoError(f"{path}: the file changed while it was being read")


def compute_fingerprint(path: StrPath) -> str:
    """Hash the file name and sampled content of a video.

    The result is the same in any directory and on any machine, and does not reveal the name. Checkpoints store it, so
    it must not change.

    Example:
        >>> compute_fingerprint("videos/a.mp4") == compute_fingerprint("videos/b.mp4")
        False
    """
    return hash_value((Path(path).name, hash_sampled_bytes(path)))


def hash_sampled_bytes(path: StrPath) -> str:
    """Hash the size, start and middle of a video file, or of the middle image of a frame directory.

    Raises:
        VideoError: `path` cannot be read.

    Example:
        >>> len(hash_sampled_bytes("clip.mp4"))
        16
    """
    with _convert_os_error(path):
        files = list_video_files(Path(path))
        with files[len(files) // 2].open("rb") as file:
            start = file.read(SAMPLE_BYTES)
            size = file.seek(0, os.SEEK_END)
            file.seek(size // 2)
            middle = file.read(SAMPLE_BYTES)
    return hash_value((size, hashlib.sha256(start + middle).digest()))


def has_same_bytes(video: Path, other: Path) -> bool:
    """Compare two video files or frame directories byte by byte. Raise `OSError` if either cannot be read."""
    if video.samefile(other):
        return True
    files, other_files = list_video_files(video), list_video_files(other)
    return len(files) == len(other_files) and all(
        filecmp.cmp(*pair, shallow=False) for pair in zip(files, other_files, strict=True)
    )


def make_thumbnail(image: np.ndarray) -> np.ndarray:
    """Average an image `[H, W, ...]` down to `THUMBNAIL_SIZE_PX`, for comparisons across resolutions and codecs."""
    return cv2.resize(image, THUMBNAIL_SIZE_PX, interpolation=cv2.INTER_AREA)


@contextmanager
def _convert_os_error(path: StrPath) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise VideoError(f"{path}: {error.strerror}") from error
