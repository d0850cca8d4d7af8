"""The packet index of a video: timestamps, keyframes and seek points, read by demuxing without decoding.

Building the index also validates the video. It rejects a file that is empty, truncated or past the size limits.
"""

import functools
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import av
import numpy as np
from av.video.stream import VideoStream

from ..errors import VideoError
from ..utils.files import StrPath
from .container import (
    get_container,
    get_container_format,
    get_pixel_aspect_ratio,
    iter_packets,
    open_stream,
    read_exif_time,
)
from .fingerprint import FileState, get_file_state
from .images import FRAME_DIRECTORY_FPS, MAX_FRAME_PIXELS, iter_images, list_frame_files
from .integrity import TAIL_BYTES, PacketHeaderValidator, count_missing_bytes, has_zero_tail, has_zeroed_media_end
from .timestamps import DISCONTINUOUS_FORMATS, StreamClock, compute_median_step, get_frame_rate

VIDEO_SUFFIXES = frozenset(
    ".264 .3gp .asf .avi .dav .dv .flv .h264 .h265 .hevc .m2ts .m4v .mkv .mod .mov .mp4 .mpeg .mpg .mts .mxf .ogv "  # noqa: SIM905
    ".ts .vob .webm .wmv".split()
)
MAX_DURATION_HOURS = 4
# A smaller MPEG-4 packet is a stub, which yields a frame in some files and none in others.
MIN_MPEG4_FRAME_BYTES = 16
# Containers and codecs in which each packet holds one frame.
FRAME_PER_PACKET_FORMATS = ("mov", "matroska", "avi", "mpegts")
FRAME_PER_PACKET_CODECS = ("h264", "hevc", "vp9", "av1", "mpeg4", "mjpeg")
# One row of the index. An unknown timestamp or position is NaN.
PACKET_DTYPE = np.dtype(
    [
        ("timestamp", np.float64),  # From `StreamClock.get_timestamp`, in units of the time base.
        ("dts", np.float64),
        ("duration", np.float64),
        ("position", np.float64),  # The byte offset in the file.
        ("size", np.int32),
        ("keyframe", bool),
        ("corrupt", bool),
        ("regular", bool),  # This packet and all earlier ones are expected to yield exactly one frame each.
    ]
)


@dataclass(frozen=True)
class PacketIndex:
    """The packets of a video stream, in storage order. In a frame directory, each image counts as one packet.

    Attributes:
        pixel_count: The number of pixels in a frame, after applying the pixel aspect ratio.
        seconds: The presentation time of each packet, from any origin; `[packet_count]`.
        fps: The median frame rate, from the timestamps.
        rows: A `PACKET_DTYPE` record for each packet. Empty for a frame directory.
        is_rate_known: False if neither the video nor the user specifies a frame rate. `seconds` and `fps` are then
            nominal: they can be used to sample frames, but must not be reported.
        seek_points: The indices of the keyframes across which no frame is reordered, so that decoding can start there.
            None unless each packet holds exactly one frame and the timestamps give the display order. Only then can a
            frame be located without a prior sequential decode.
    """

    pixel_count: int
    seconds: np.ndarray
    fps: float
    rows: np.ndarray
    is_rate_known: bool
    seek_points: np.ndarray | None = None

    @property
    def packet_count(self) -> int:
        """The number of packets. In some streams it exceeds `VideoMetadata.frame_count`."""
        return len(self.seconds)


def read_packet_index(path: StrPath) -> PacketIndex:
    """Index and validate a video file or a frame directory. Recent results are cached in memory.

    Raises:
        VideoError: The video is missing, empty, truncated, or past the limits on duration and frame size.

    Example:
        >>> packets = read_packet_index("clip.mp4")
        >>> packets.packet_count, round(packets.fps)
        (100, 25)
    """
    return _read_packet_index(Path(path), get_file_state(path), get_frame_rate())


@functools.lru_cache(maxsize=64)
def _read_packet_index(path: Path, state: FileState, frame_rate: float | None) -> PacketIndex:
    if path.is_dir():
        return _index_frame_directory(path, frame_rate)
    if state.size == 0:
        raise VideoError(f"{path}: the file is empty")
    with open_stream(path) as stream:
        _check_header(path, stream)
        clock = StreamClock.from_stream(stream)
        pixel_count = round(stream.codec_context.width * get_pixel_aspect_ratio(stream)) * stream.codec_context.height
        rows = _read_packet_rows(path, stream, clock)

    seconds = clock.compute_presentation_times(rows["timestamp"], rows["dts"], rows["duration"])
    if np.ptp(seconds) > MAX_DURATION_HOURS * 3600:
        raise _make_duration_error(path)
    fps = 1 / compute_median_step(seconds, clock.nominal_step)
    is_rate_known = not clock.is_untimed or frame_rate is not None
    return PacketIndex(pixel_count, seconds, fps, rows, is_rate_known, _find_seek_points(rows, seconds, clock))


def _index_frame_directory(directory: Path, frame_rate: float | None) -> PacketIndex:
    """Index a directory. Extracted frames default to `FRAME_DIRECTORY_FPS`; photographs (with EXIF times) do not."""
    files = list_frame_files(directory)
    height, width = next(iter_images(files)).shape[:2]
    fps = frame_rate or FRAME_DIRECTORY_FPS
    is_rate_known = frame_rate is not None or read_exif_time(files[0]) is None
    return PacketIndex(height * width, np.arange(len(files)) / fps, fps, np.empty(0, PACKET_DTYPE), is_rate_known)


def _check_header(path: Path, stream: VideoStream) -> None:
    """Raise `VideoError` if the header shows that the video is too large, truncated or too long."""
    width, height = stream.codec_context.width, stream.codec_context.height
    if width * height > MAX_FRAME_PIXELS:
        raise VideoError(f"{path}: {width}x{height} pixels is past the limit of 8K")
    container_format = get_container_format(stream)
    if missing_bytes := count_missing_bytes(path, container_format):
        raise VideoError(f"{path}: truncated file: the last {missing_bytes:,} bytes are missing")
    is_declared_long = (get_container(stream).duration or 0) > MAX_DURATION_HOURS * 3600 * av.time_base
    if is_declared_long and container_format not in DISCONTINUOUS_FORMATS and _has_packet_past_duration_limit(path):
        raise _make_duration_error(path)


def _read_packet_rows(path: Path, stream: VideoStream, clock: StreamClock) -> np.ndarray:
    """Demux all packets into `PACKET_DTYPE` records. Raise `VideoError` if there are none, or the end is missing."""
    codec = stream.codec_context.codec.canonical_name
    # One irregular packet rules out seeking by timestamp, so the later ones are not validated.
    is_regular = clock.container_format in FRAME_PER_PACKET_FORMATS and codec in FRAME_PER_PACKET_CODECS
    header_validator = PacketHeaderValidator(stream)
    records = []
    for packet in iter_packets(stream):
        timestamp = clock.get_timestamp(packet)
        if is_regular:
            is_regular = not _is_irregular_packet(packet, timestamp, codec) and header_validator.is_valid(packet)
        flags = packet.is_keyframe, packet.is_corrupt, is_regular
        records.append((timestamp, packet.dts, packet.duration, packet.pos, packet.size, *flags))
    if not records:
        raise VideoError(f"{path}: the video has no frames")

    rows = np.array(records, PACKET_DTYPE)
    if rows["corrupt"][-2:].any():  # A parser can set the flag on the packet before the truncated one.
        raise VideoError(f"{path}: the file is truncated or corrupt at packet {len(rows) - 1}")
    has_zeroed_packets = len(rows) < stream.frames and has_zeroed_media_end(path, clock.container_format)
    is_last_packet_zeroed = codec in FRAME_PER_PACKET_CODECS and not any(bytes(packet))
    if has_zeroed_packets or (is_last_packet_zeroed and has_zero_tail(path)):
        raise VideoError(
            f"{path}: truncated file: the last {TAIL_BYTES} bytes are zeros, as after an interrupted download. "
            "Copy or download it again."
        )
    return rows


def _is_irregular_packet(packet: av.Packet, timestamp: int | None, codec: str) -> bool:
    """Return whether a packet might yield no frame, or might be confused with another after a seek."""
    is_unlocatable = timestamp is None or (packet.is_keyframe and packet.pos is None)
    is_stub = codec == "mpeg4" and packet.size < MIN_MPEG4_FRAME_BYTES
    return is_unlocatable or is_stub or packet.is_discard or packet.is_corrupt


def _find_seek_points(rows: np.ndarray, seconds: np.ndarray, clock: StreamClock) -> np.ndarray | None:
    """Compute `PacketIndex.seek_points`."""
    has_duplicate_timestamps = len(np.unique(seconds)) < len(seconds)
    if has_duplicate_timestamps or not rows["regular"].all():
        return None
    is_after_all_earlier = seconds == np.maximum.accumulate(seconds)
    is_before_all_later = seconds == np.minimum.accumulate(seconds[::-1])[::-1]
    if clock.reorder_depth and is_after_all_earlier.all() and clock.container_format in ("avi", "mpegts"):
        return None  # The decoder reorders frames, but the timestamps do not give the display order.
    seek_points = np.flatnonzero(is_after_all_earlier & is_before_all_later & rows["keyframe"])
    if seek_points.size == 0 or seek_points[0] != 0:
        return None
    return seek_points


def _has_packet_past_duration_limit(path: Path) -> bool:
    """Confirm the header's duration with a seek, to reject a long video without demuxing hours of packets."""
    with suppress(VideoError), open_stream(path) as stream:
        max_pts = (stream.start_time or 0) + int(MAX_DURATION_HOURS * 3600 / (stream.time_base or 1))
        get_container(stream).seek(max_pts, stream=stream)
        return any((packet.pts or 0) > max_pts for packet in iter_packets(stream))
    return False


def _make_duration_error(path: Path) -> VideoError:
    return VideoError(f"{path}: the video is past the limit of {MAX_DURATION_HOURS} hours")
