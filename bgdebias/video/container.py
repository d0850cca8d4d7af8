"""Container access with PyAV: the main video stream, its packets, and header metadata such as the creation time."""

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from datetime import MAXYEAR, datetime, timedelta
from pathlib import Path
from typing import Any, NamedTuple

import av
from av.container import InputContainer
from av.video.stream import VideoStream
from PIL import Image

from ..errors import VideoError
from ..utils.files import StrPath
from .images import check_frame_size, list_frame_files

# Cameras write tags that are not UTF-8. PyAV 19 accepts them by default, and no longer has this option.
LENIENT_METADATA_OPTIONS: dict[str, Any] = (
    dict(metadata_errors="ignore") if int(av.__version__.split(".")[0]) < 19 else {}
)
# A pixel aspect ratio this close to 1 counts as square. Resizing a video to an even width causes such deviations.
SQUARE_PIXEL_TOLERANCE = 0.02
# A pixel aspect ratio above this, or below its reciprocal, is an invalid tag and is ignored.
MAX_PIXEL_ASPECT_RATIO = 4

# Apple's tag holds the local time with its UTC offset.
APPLE_CREATION_TAG = "com.apple.quicktime.creationdate"
# The tags that can hold the creation time, most reliable first.
CREATION_TIME_TAGS = (APPLE_CREATION_TAG, "DateTimeOriginal", "creation_time")
# The prefix of the tags written by Android or by a phone's manufacturer.
ANDROID_TAG_PATTERN = re.compile(r"com\.(\w+\.)?android\.")
EXIF_IFD_TAG = 0x8769
EXIF_DATE_TIME_ORIGINAL_TAG = 0x9003
# A date in year-month-day order that is followed by a time of day.
YEAR_FIRST_PATTERN = re.compile(r"^(\d{4})[-:/.](\d\d?)[-:/.](\d\d?)[ T_]+(?=\d\d?:\d\d)")
# The zone name in an offset such as UTC+2 or CET+1. dateutil would invert the sign of that offset, as POSIX does.
NAMED_OFFSET_PATTERN = re.compile(r"[A-Z]{3,5} ?(?=[-+]\d)")
# In a header, an earlier year comes from a camera clock that was never set.
MIN_CREATION_YEAR = 2001
# After a reset, a camera clock counts from 1 January of one of these years.
EPOCH_YEARS = (1904, 1970, 1980, 2000)
# File stems of the chapters of a split recording: newer GoPro, older GoPro, and DJI. Chapters are numbered from 1.
CHAPTER_NAME_PATTERNS = (
    re.compile(r"(?P<prefix>G[HXS])(?P<chapter>\d\d)(?P<suffix>\d{4})", re.IGNORECASE),
    re.compile(r"(?P<prefix>GP)(?P<chapter>\d\d)(?P<suffix>\d{4})", re.IGNORECASE),
    re.compile(r"(?P<prefix>DJI_\d{4}_)(?P<chapter>\d{3})(?P<suffix>)", re.IGNORECASE),
)


class _HeaderTimes(NamedTuple):
    creation_time: datetime | None
    duration_seconds: float


@contextmanager
def open_stream(path: StrPath, *, probe: bool = True) -> Iterator[VideoStream]:
    """Open the main video stream of a file. Any read error within the block is raised as `VideoError`.

    Args:
        probe: Let FFmpeg decode a trial frame, which takes nine tenths of the time to open a file. Without it, the
            stream has only the parameters that the container declares.

    Example:
        >>> with open_stream("clip.mp4") as stream:
        ...     print(get_container_format(stream), get_pixel_aspect_ratio(stream))
        mov 1
    """
    try:
        with _open_container(path, probe) as container:
            stream = container.streams.best("video")
            if not isinstance(stream, VideoStream) or stream.codec_context is None:
                raise VideoError(f"{path}: cannot be decoded; the file is truncated, or has no supported video stream")
            stream.codec_context.thread_count = 1  # Callers parallelize over videos, one per core.
            yield stream
    except av.FFmpegError as error:
        raise VideoError(
            f"{path}: cannot be decoded; the file is truncated, corrupt or not a video ({error.strerror})"
        ) from error
    except OSError as error:
        raise VideoError(f"{path}: {error.strerror}") from error


def _open_container(path: StrPath, probe: bool) -> InputContainer:
    # Restrict the protocol, so that a playlist with a video's suffix cannot access the network.
    options = {"protocol_whitelist": "file"}
    if not probe:
        options["codec_whitelist"] = "none"
    container = av.open(str(Path(path).absolute()), "r", container_options=options, **LENIENT_METADATA_OPTIONS)
    if probe or len(container.streams.video) == 1:
        return container
    container.close()  # Among several video streams, the choice of the main one can depend on probing.
    return _open_container(path, probe=True)


def get_container(stream: VideoStream) -> InputContainer:
    """Return `stream.container`, narrowed to the type that can demux and seek."""
    assert isinstance(stream.container, InputContainer)
    return stream.container


def get_container_format(stream: VideoStream) -> str:
    """Return FFmpeg's name for the container format, such as `avi`, `mov` (also for MP4) or `mpegts`."""
    return stream.container.format.name.split(",")[0]


def iter_packets(stream: VideoStream) -> Iterator[av.Packet]:
    """Demux the non-empty packets of `stream`, from its current position."""
    return (packet for packet in get_container(stream).demux(stream) if packet.size)


def get_pixel_aspect_ratio(stream: VideoStream) -> float:
    """Return the displayed width of a pixel divided by its height, or 1 if that is nearly 1, missing or invalid."""
    ratio = float(stream.sample_aspect_ratio or 1)
    if abs(ratio - 1) < SQUARE_PIXEL_TOLERANCE or not 1 / MAX_PIXEL_ASPECT_RATIO <= ratio <= MAX_PIXEL_ASPECT_RATIO:
        return 1
    return ratio


def read_creation_time(path: StrPath) -> datetime | None:
    """Read the start time of a recording from its header, or from the EXIF data of a frame directory's first image.

    The file's modification time is never used, because copying changes it. If a chapter repeats the time of its
    recording's first chapter, the durations of the earlier chapters are added.

    Returns:
        The time in whole seconds, with a time zone only if that is certain. None if there is no valid time, or if a
        required earlier chapter is missing.

    Example:
        >>> read_creation_time("clip.mp4") is None
        True
    """
    path = Path(path)
    if path.is_dir():
        time = read_exif_time(list_frame_files(path)[0])
        return None if time is None or is_reset_time(time) else time
    time, offset_seconds = _read_header_times(path).creation_time, 0.0
    for chapter_path in _list_earlier_chapters(path) if time else []:
        if not chapter_path.is_file():
            return None
        chapter = _read_header_times(chapter_path)
        if chapter.creation_time != time:  # This camera writes a separate time for each chapter.
            return time
        offset_seconds += chapter.duration_seconds
    return time and time + timedelta(seconds=round(offset_seconds))


def read_exif_time(image_path: Path) -> datetime | None:
    """Read the capture time of a photograph. Return None for an extracted frame or an unreadable file."""
    check_frame_size(image_path)
    with suppress(OSError), Image.open(image_path) as image:
        return parse_year_first_datetime(str(image.getexif().get_ifd(EXIF_IFD_TAG).get(EXIF_DATE_TIME_ORIGINAL_TAG)))
    return None


def is_reset_time(time: datetime) -> bool:
    """Return whether `time` indicates a reset clock: midnight on 1 January, or the first month of an epoch year.

    Example:
        >>> is_reset_time(datetime(2000, 1, 3, 5, 6)), is_reset_time(datetime(2021, 1, 1, 5, 6))
        (True, False)
    """
    return time.month == 1 and (time.year in EPOCH_YEARS or time.replace(tzinfo=None) == datetime(time.year, 1, 1))


def parse_year_first_datetime(text: str) -> datetime | None:
    """Parse a date with a time of day in ISO 8601 or EXIF format, to whole seconds. Return None for any other text.

    Example:
        >>> parse_year_first_datetime("2021:03:04 05:06:07").isoformat()
        '2021-03-04T05:06:07'
    """
    from dateutil.parser import parse

    if YEAR_FIRST_PATTERN.match(text):
        with suppress(ValueError, OverflowError):
            normalized = NAMED_OFFSET_PATTERN.sub("", YEAR_FIRST_PATTERN.sub(r"\1-\2-\3 ", text))
            time = parse(normalized, yearfirst=True, tzinfos=_get_utc_offset)
            time.utcoffset()  # Raises ValueError for an offset of a day or more.
            if time.year < MAXYEAR:  # Databases use the year 9999 for an unknown date.
                return time.replace(microsecond=0)
    return None


def _get_utc_offset(name: str | None, offset: int | None) -> int | None:
    """Ignore zone names. A name such as CST is ambiguous, and dateutil would resolve it by the local time zone."""
    return offset


def _read_header_times(path: Path) -> _HeaderTimes:
    with open_stream(path, probe=False) as stream:
        return _HeaderTimes(_get_header_creation_time(stream), _get_duration(stream))


def _get_header_creation_time(stream: VideoStream) -> datetime | None:
    """Return the start time in the tags of an open video.

    FFmpeg labels the time of every MP4 as UTC. That is correct for phones, but trail cameras write local time, so the
    zone is dropped. Android writes the end of the recording.
    """
    tags = {**stream.metadata, **stream.container.metadata}
    for tag in CREATION_TIME_TAGS:
        time = _parse_camera_time(tags.get(tag, "").partition(";")[0])  # FFmpeg joins repeated tags with ";".
        if time is None:
            continue
        if tag == "creation_time" and any(map(ANDROID_TAG_PATTERN.match, tags)):
            return time - timedelta(seconds=round(_get_duration(stream)))
        return time if tag == APPLE_CREATION_TAG else time.replace(tzinfo=None)
    return None


def _parse_camera_time(text: str) -> datetime | None:
    time = parse_year_first_datetime(text)
    return time if time and time.year >= MIN_CREATION_YEAR and not is_reset_time(time) else None


def _get_duration(stream: VideoStream) -> float:
    """Return the duration that the header declares, in seconds."""
    if stream.duration and stream.time_base:
        return float(stream.duration * stream.time_base)
    return (get_container(stream).duration or 0) / av.time_base


def _list_earlier_chapters(path: Path) -> list[Path]:
    """List the paths that the earlier chapters of the same recording would have, in order."""
    match = next(filter(None, (pattern.fullmatch(path.stem) for pattern in CHAPTER_NAME_PATTERNS)), None)
    if match is None:
        return []
    prefix, chapter, suffix = match.groups()
    stems = [f"{prefix}{index:0{len(chapter)}}{suffix}" for index in range(1, int(chapter))]
    if prefix.upper() == "GP":  # These follow a first chapter that has no index.
        stems.insert(0, ("GOPR" if prefix.isupper() else "gopr") + suffix)
    return [path.with_stem(stem) for stem in stems]
