"""`Clip` and `ClipTable`, which every reader produces, and the conversion of intervals to frames and windows.

Shapes: N frames. Frame times `[N + 1]` are the start of each frame and then the end of the last, in seconds.
"""

import itertools
import math
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, TypeVar

import numpy as np

from ..errors import VideoError
from ..utils.files import StrPath
from ..video import VIDEO_SUFFIXES
from ..video.reader import frame_times
from ..video.timestamps import MIN_WINDOW_FRAMES, find_gaps, split_at_gaps
from .names import normalize_class_name, normalize_site_name

# File names of clips that were cut from a longer video. Group 1 is the name of that video.
SOURCE_VIDEO_PATTERNS = (
    re.compile(r"(.*v_\w+_g[0-9]+)_c[0-9]+\.\w+"),  # UCF-101
    re.compile(r"(.*)_[fuhl]_(?:cm|nm)_np[0-9]+_[a-z]+_[a-z]+_[0-9]+\.\w+"),  # HMDB-51
)
# `Clip.name` of a clip that has an interval.
SEGMENT_NAME_PATTERN = re.compile(r"(?P<path>.+)#t=(?P<start>[0-9.e-]+),(?P<end>[0-9.e-]+)")
# `Clip.time` if the source states that the camera's clock was wrong.
UNKNOWN_TIME = "unknown"
# The fields of `Clip` that hold file paths.
FILE_FIELDS = ("path", "background", "mask", "boxes")
# A frame that starts up to this much before a boundary counts as starting on it.
TIME_TOLERANCE_SECONDS = 1e-6
# `list_clip_windows` raises a shorter window length to this.
MIN_WINDOW_SECONDS = 0.01

Key = TypeVar("Key")
WindowOrigin = Literal["segment", "video"]


class Interval(NamedTuple):
    """A time range in seconds, measured from the first frame of a video."""

    start: float
    end: float


class Clip(NamedTuple):
    """A video or a segment of one, with the metadata that its source provides. Unknown fields are empty.

    Paths use forward slashes, and are absolute or relative to `ClipTable.root_directory`.

    A site is a location, and a camera is one field of view there. A site may have several cameras, and two sites may
    reuse a camera name. Splits and leakage checks group clips by site, and use the camera where the site is unknown.

    Attributes:
        labels: Sorted indices into `ClipTable.classes`.
        interval: The segment of the video, or None for the whole video.
        site: The name of the location.
        camera: The name of the field of view. It equals `site` if the source names only the site.
        time: The recording time, as the source writes it.
        background: The path of a blank clip or an image from the same camera.
        split: "train", "val" or "test", or "" if it is not assigned yet.
        mask, boxes: The paths of actor annotations, from which a background can be synthesized.
        skip: Disable background subtraction for this clip.
        origin: `file:line` of the clip's row, for error messages.
        fingerprint: The content fingerprint that its table states. `read_source` clears it once it is verified.

    >>> Clip("north/0001.mp4", labels=(2,), interval=Interval(4.5, 7.0)).name
    'north/0001.mp4#t=4.5,7.0'
    """

    path: str
    labels: tuple[int, ...] = ()
    interval: Interval | None = None
    site: str = ""
    camera: str = ""
    time: str = ""
    background: str = ""
    split: str = ""
    mask: str = ""
    boxes: str = ""
    skip: bool = False
    origin: str = ""
    fingerprint: str = ""

    @property
    def name(self) -> str:
        """The path and the interval: unique within a table, and the same on any machine."""
        if self.interval is None:
            return self.path
        return f"{self.path}#t={float(self.interval.start)},{float(self.interval.end)}"

    @classmethod
    def from_name(cls, name: str, **fields: Any) -> "Clip":
        """Parse a `Clip.name` into a clip, with `fields` as its other fields."""
        match = SEGMENT_NAME_PATTERN.fullmatch(name)
        if match is None:
            return cls(name, **fields)
        return cls(match["path"], interval=Interval(float(match["start"]), float(match["end"])), **fields)

    @property
    def label(self) -> int:
        """The first label, or -1 if the clip has none."""
        return self.labels[0] if self.labels else -1

    @property
    def group_name(self) -> str:
        """The name shared by clips of one scene: the site, else the camera, else the source video, else empty."""
        return self.site or self.camera or get_source_video_name(self.path)

    @property
    def recording(self) -> str:
        """The name shared by all segments of a video, and by `0001.AVI` and its conversion `0001.mp4`."""
        return get_recording_name(self.path)


def get_recording_name(path: str) -> str:
    """Return `path` without its suffix, if that is a video suffix."""
    stem, suffix = os.path.splitext(path)  # noqa: PTH122  (several times as fast as pathlib, on long lists)
    has_video_suffix = suffix.lower() in VIDEO_SUFFIXES  # The name of a frame directory may contain a dot.
    return stem if has_video_suffix else path


def get_source_video_name(path: str) -> str:
    """Return the name of the video that a UCF-101 or HMDB-51 clip was cut from, or "" for any other `path`.

    >>> get_source_video_name("v_Archery_g08_c01.avi")
    'v_Archery_g08'
    """
    for pattern in SOURCE_VIDEO_PATTERNS:
        if match := pattern.fullmatch(path):
            return match[1]
    return ""


@dataclass(frozen=True)
class ClipTable:
    """The clips of a source, with their class names.

    Attributes:
        root_directory: The directory that relative clip paths start from.
        classes: The class names, which `Clip.labels` index.
        is_official: The table is a benchmark's published list. Its duplicates are kept, so that results are comparable.

    >>> table = ClipTable(Path("videos"), ["deer", "fox"], [Clip("a.mp4", labels=(1,))])
    >>> table.get_class_names(table.clips[0])
    ['fox']
    """

    root_directory: Path
    classes: list[str]
    clips: list[Clip]
    is_official: bool = False

    def get_video_path(self, clip: Clip) -> str:
        """Return the resolved path of the video of `clip`."""
        return self.resolve_path(clip.path)

    def get_background_path(self, clip: Clip) -> str:
        """Return the resolved path of the background of `clip`, or "" if it has none."""
        return self.resolve_path(clip.background)

    def resolve_path(self, path: str) -> str:
        """Join `path` to `root_directory`. An empty path stays empty."""
        if not path:
            return ""
        return os.path.join(self.root_directory, path)  # noqa: PTH118  (five times as fast as pathlib, on long lists)

    def get_class_names(self, clip: Clip) -> list[str]:
        """Return the name of each label of `clip`."""
        return [self.classes[label] for label in clip.labels]

    def make_label_matrix(self, clips: Sequence[Clip]) -> np.ndarray:
        """Encode the labels of `clips` as a multi-hot matrix, bool `[len(clips), len(classes)]`."""
        matrix = np.zeros((len(clips), len(self.classes)), bool)
        for row, clip in zip(matrix, clips, strict=True):
            row[list(clip.labels)] = True
        return matrix

    @property
    def is_multi_label(self) -> bool:
        """Whether any clip has no label or several."""
        return any(len(clip.labels) != 1 for clip in self.clips)

    def get_split_clips(self, split: str) -> list[Clip]:
        """Return the clips of `split`: "train", "val" or "test"."""
        return [clip for clip in self.clips if clip.split == split]

    def select_test_clips(self) -> "ClipTable":
        """Return the table of the test split, or the whole table if it has no test clips."""
        return self.replace_clips(self.get_split_clips("test") or self.clips)

    def exclude_test_clips(self) -> "ClipTable":
        """Return the table without its test split."""
        return self.replace_clips(clip for clip in self.clips if clip.split != "test")

    def replace_clips(self, clips: Iterable[Clip]) -> "ClipTable":
        """Return a copy of the table that holds `clips`."""
        return replace(self, clips=list(clips))

    def remap_classes(self, known_classes: Sequence[str]) -> "ClipTable":
        """Return a copy whose classes are `known_classes` followed by the table's other classes, with remapped labels.

        Class names that are equal after `normalize_class_name` are merged.
        """
        classes = list(known_classes)
        label_by_name: dict[str, int] = {}
        for label, name in enumerate(classes):
            label_by_name.setdefault(normalize_class_name(name), label)
        for name in self.classes:
            if normalize_class_name(name) not in label_by_name:
                label_by_name[normalize_class_name(name)] = len(classes)
                classes.append(name)
        new_labels = [
            known_classes.index(name) if name in known_classes else label_by_name[normalize_class_name(name)]
            for name in self.classes
        ]
        clips = [
            clip._replace(labels=tuple(sorted({new_labels[old_label] for old_label in clip.labels})))
            for clip in self.clips
        ]
        return replace(self, classes=classes, clips=clips)

    def make_paths_absolute(self) -> "ClipTable":
        """Return a copy with absolute paths, so that its clips can be combined with those of another table."""
        absolute_table = replace(self, root_directory=self.root_directory.absolute())
        clips = []
        for clip in self.clips:
            paths = {
                field: absolute_table.resolve_path(getattr(clip, field)).replace(os.sep, "/") for field in FILE_FIELDS
            }
            clips.append(clip._replace(**paths))  # type: ignore[arg-type]
        return absolute_table.replace_clips(clips)


def group_by_site(clips: Mapping[Key, Clip]) -> dict[str, list[Key]]:
    """Group the keys of `clips` by their normalized `Clip.group_name`, omitting clips that have none.

    Returns:
        The keys of each site, with the sites sorted by name. Pages number the sites in this order.

    >>> group_by_site({0: Clip("a.mp4", site="South"), 1: Clip("b.mp4", site="north"), 2: Clip("c.mp4", site="south")})
    {'north': [1], 'south': [0, 2]}
    """
    keys_by_site = defaultdict(list)
    for key, clip in clips.items():
        if clip.group_name:
            keys_by_site[normalize_site_name(clip.group_name)].append(key)
    return dict(sorted(keys_by_site.items()))


def read_duration(path: StrPath) -> float:
    """Read the duration of a video in seconds."""
    return float(frame_times(path)[-1])


def convert_interval_to_frames(path: StrPath, interval: Interval | None) -> range | None:
    """Find the frames that start within `interval`, for a pipeline's `window`.

    An interval between two frames gets the frame that is displayed then. One that runs past the end is truncated.
    At 10 frames per second, `Interval(1.0, 1.5)` gives `range(10, 15)`.

    Returns:
        The frame indices, or None if `interval` is None, which means the whole video.

    Raises:
        VideoError: The video is unreadable or has no frame rate, or `interval` lies past its end or within a gap.
    """
    if interval is None:
        return None
    times = frame_times(path)
    if interval.start >= times[-1] - TIME_TOLERANCE_SECONDS:
        raise VideoError(f"{path}: the interval from {interval.start:g} s lies past the video's end at {times[-1]:g} s")
    start, stop = np.searchsorted(times[:-1], np.subtract(interval, TIME_TOLERANCE_SECONDS)).tolist()
    if start == stop:
        if interval.start >= find_gaps(times).get(start, np.inf) - TIME_TOLERANCE_SECONDS:
            raise VideoError(
                f"{path}: the interval from {interval.start:g} s lies in a pause, up to {times[start]:g} s"
            )
        start = max(start - 1, 0)
        stop = start + 1
    return range(start, stop)


def list_clip_windows(clip: Clip, window_seconds: float | None) -> list[Interval | None]:
    """Split a clip into windows counted from its start, or return `[clip.interval]` if `window_seconds` is None.

    Args:
        clip: Its `path` must be resolved.

    Raises:
        VideoError: As for `convert_interval_to_frames`.
    """
    if window_seconds is None:
        return [clip.interval]
    times = frame_times(clip.path)
    frames = convert_interval_to_frames(clip.path, clip.interval) or range(len(times) - 1)
    return [*split_into_windows(times, frames, max(window_seconds, MIN_WINDOW_SECONDS), origin="segment")]


def split_into_windows(times: np.ndarray, frames: range, window_seconds: float, origin: WindowOrigin) -> list[Interval]:
    """Split a frame range into windows that each start at a frame and contain no gap in the recording.

    A remainder of less than half a window joins its neighbor, and no cut leaves fewer than `MIN_WINDOW_FRAMES`.

    Args:
        times: The frame times of the whole video in seconds, `[N + 1]`.
        origin: Cuts lie at multiples of `window_seconds` from the start of each gap-free "segment", or of the "video".

    >>> split_into_windows(np.arange(101) / 10, range(15, 75), 2, origin="segment")
    [Interval(start=1.5, end=3.5), Interval(start=3.5, end=5.5), Interval(start=5.5, end=7.5)]
    >>> split_into_windows(np.arange(101) / 10, range(15, 75), 2, origin="video")
    [Interval(start=1.5, end=4.0), Interval(start=4.0, end=6.0), Interval(start=6.0, end=7.5)]
    """
    segments = split_at_gaps(times, frames)
    return [window for segment in segments for window in split_segment(segment, window_seconds, origin)]


def split_segment(segment_times: np.ndarray, window_seconds: float, origin: WindowOrigin) -> list[Interval]:
    """Split one gap-free segment, given by its frame times `[N + 1]`, as `split_into_windows` does."""
    start, end = float(segment_times[0]), float(segment_times[-1])
    if origin == "video" and end - start < 1.5 * window_seconds:  # Less than half a window would remain.
        return [Interval(start, end)]
    offset = start if origin == "segment" else 0
    # The first and last cuts, counted in windows from `offset`, lie at least half a window inside the segment.
    first_cut = math.ceil((start - offset) / window_seconds + 0.5)
    last_cut = math.floor((end - offset) / window_seconds - 0.5)
    return split_at_times(segment_times, offset + window_seconds * np.arange(first_cut, last_cut + 1))


def split_at_times(times: np.ndarray, cut_times: np.ndarray) -> list[Interval]:
    """Split a segment at the first frame from each of `cut_times`, where `MIN_WINDOW_FRAMES` remain on both sides.

    Args:
        times: The start of each frame of the segment, and then its end, in seconds; `[N + 1]`.
        cut_times: Seconds in ascending order.

    >>> split_at_times(np.arange(21.0), np.arange(2, 20, 2))
    [Interval(start=0.0, end=8.0), Interval(start=8.0, end=20.0)]
    """
    frame_count, boundaries = len(times) - 1, [0]
    for index in np.searchsorted(times, cut_times - TIME_TOLERANCE_SECONDS).tolist():
        if boundaries[-1] + MIN_WINDOW_FRAMES <= index <= frame_count - MIN_WINDOW_FRAMES:
            boundaries.append(index)
    return [Interval(*pair) for pair in itertools.pairwise(times[[*boundaries, frame_count]].tolist())]


def pad_interval(times: np.ndarray, interval: Interval, frame_count: int, bounds: range) -> Interval:
    """Extend a window on both sides until it holds `frame_count` frames, without crossing `bounds` or a gap.

    Args:
        times: The frame times of the whole video, `[N + 1]`.
        interval: A window within the frames `bounds`, which starts at a frame and contains no gap.

    >>> pad_interval(np.arange(21.0), Interval(10, 12), 8, range(20))
    Interval(start=7.0, end=15.0)
    """
    start, stop = np.searchsorted(times, np.subtract(interval, TIME_TOLERANCE_SECONDS)).tolist()
    missing_count = frame_count - (stop - start)
    if missing_count <= 0:
        return interval
    segment = next(segment for segment in split_at_gaps(times, bounds) if segment[-1] > interval.start)
    centered_index = int(np.searchsorted(segment, times[start])) - missing_count // 2
    start_index = max(0, min(centered_index, len(segment) - 1 - frame_count))
    padded_times = segment[start_index : start_index + frame_count + 1]
    return Interval(float(padded_times[0]), float(padded_times[-1]))
