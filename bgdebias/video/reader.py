"""`VideoReader`: metadata and frame access for a video file or a frame directory.

The interface follows TorchCodec's `VideoDecoder`. Every access returns the frames of a sequential decode, as uint8 RGB
in display orientation. The seek strategies are in `decoder`.
"""

import functools
import itertools
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np

from ..errors import VideoError
from ..utils.files import StrPath
from .container import get_pixel_aspect_ratio, open_stream
from .conversion import FrameConverter
from .decoder import Decoder, FramesByIndex, iter_packet_runs, read_frame_index, seek_frames, seek_frames_by_pts
from .disk_cache import Codec, disk_cached
from .fingerprint import FileState, ensure_file_unchanged, get_file_state
from .images import iter_images, list_frame_files
from .integrity import report_corrupt_frames
from .packet_index import read_packet_index
from .timestamps import FRAME_RATE_VARIABLE, compute_frame_boundaries, get_frame_rate, remove_gaps

# Part of the cache key. Increment it when a change can alter the frame times of any video.
FRAME_TIMES_VERSION = 2
# Memory limit for the preloaded frames of each thread.
MAX_PRELOAD_BYTES = 250e6
# With more seek points than this, two sparse passes cost less than one full decode, so the video is not preloaded.
MAX_PRELOAD_SEEK_POINTS = 32
YUV420_BYTES_PER_PIXEL = 1.5

Indices = Sequence[int] | np.ndarray
FrameTransform = Callable[[np.ndarray], np.ndarray]


class VideoMetadata(NamedTuple):
    """Properties of a video, measured from its packets because headers are often wrong.

    Attributes:
        frame_count: The number of frames that a sequential decode yields.
        average_fps: The mean frame rate, excluding recording gaps.
        has_frame_rate: Whether the video or the user specifies a frame rate. If not, `average_fps` is nominal and
            `frame_times` raises.
    """

    frame_count: int
    average_fps: float
    has_frame_rate: bool


class LumaFrame(NamedTuple):
    """The luma plane of a frame, in its stored size and orientation.

    Attributes:
        seconds: The presentation time, on the time axis of `PacketIndex.seconds`.
        image: uint8 `[H, W]`. It may be a view of the decoder's buffer.
        display_matrix: The orientation, for `conversion.rotate_upright`; `[2, 2]`.
    """

    seconds: float
    image: np.ndarray
    display_matrix: np.ndarray


class VideoReader:
    """Random and sequential access to the frames of a video.

    The reader holds no open file, so it is cheap to construct and needs no closing. Its methods raise `VideoError` if
    the video is missing, empty, truncated, undecodable or past the size limits, or if it changes during the read.

    Args:
        path: A video file, or a directory of frame images.

    Example:
        >>> reader = VideoReader("clip.mp4")
        >>> reader.metadata
        VideoMetadata(frame_count=100, average_fps=25.0, has_frame_rate=True)
        >>> reader.get_frames_at([0, 10], short_side=24).shape
        (2, 24, 32, 3)
        >>> reader.sample_frames(4, transform=lambda frame: frame[..., 0]).shape
        (4, 48, 64)
        >>> sum(1 for frame in reader.iter_frames())
        100
    """

    def __init__(self, path: StrPath) -> None:
        self.path = path
        self.is_directory = os.path.isdir(path)  # noqa: PTH112 (`Path.is_dir` can raise PermissionError.)
        self._backend = _DirectoryBackend(path) if self.is_directory else _FileBackend(path)

    @property
    def metadata(self) -> VideoMetadata:
        """The frame count and frame rate, cached in memory and on disk."""
        return _read_metadata(Path(self.path), get_file_state(self.path), get_frame_rate())

    def get_frames_at(
        self, indices: Indices, *, short_side: int | None = None, transform: FrameTransform | None = None
    ) -> np.ndarray:
        """Decode the frames at `indices`, seeking wherever that is exact.

        Args:
            indices: Frame indices in any order, with repeats. Negative indices count from the end.
            short_side: Downscale larger frames to this short side, in pixels, as part of the color conversion.
            transform: Applied to each frame as it is decoded, so that only one is in memory at full size.

        Returns:
            uint8 RGB `[len(indices), H, W, 3]`, or the stacked results of `transform`.

        Raises:
            ValueError: `indices` is not a one-dimensional sequence of integers.
            VideoError: An index is out of range.
        """
        index_array = np.asarray(indices)
        if index_array.ndim != 1 or (index_array.size and index_array.dtype.kind not in "iu"):
            raise ValueError(f"indices must be a sequence of integers, got {indices!r}")
        if not index_array.size:
            return self.get_frames_at([0], short_side=short_side, transform=transform)[:0]
        frame_indices = self._resolve_negative_indices(index_array.tolist())

        with ensure_file_unchanged(self.path):
            read_packet_index(self.path)  # Validates the file.
            frames = self._backend.read_frames(set(frame_indices), FrameConverter(short_side, transform))
        if missing := set(frame_indices) - frames.keys():
            raise VideoError(
                f"{self.path}: there is no frame {min(missing)}; the video has {self.metadata.frame_count} frames"
            )
        return np.stack([frames[index] for index in frame_indices])

    def sample_frames(
        self, count: int, *, short_side: int | None = None, transform: FrameTransform | None = None
    ) -> np.ndarray:
        """Decode `count` uniformly spaced frames. The options and the result are those of `get_frames_at`."""
        indices = sample_uniform_indices(count, self.metadata.frame_count)
        return self.get_frames_at(indices, short_side=short_side, transform=transform)

    def iter_frames(self) -> Iterator[np.ndarray]:
        """Yield every frame as uint8 RGB `[H, W, 3]`, with one frame in memory at a time."""
        with ensure_file_unchanged(self.path):
            read_packet_index(self.path)  # Validates the file.
            yield from self._backend.iter_frames()

    def iter_gray_frames(self, packet_mask: np.ndarray, *, skip_nonreference: bool = False) -> Iterator[LumaFrame]:
        """Yield grayscale frames in one fast pass, without color conversion, scaling or rotation.

        Args:
            packet_mask: The frames that the caller needs, bool `[packet_count]`. It applies only where frames decode
                independently: in a frame directory, or with an intra-only codec. Otherwise all packets are decoded.
            skip_nonreference: Let the decoder drop the frames on which no other frame depends.
        """
        return self._backend.iter_gray_frames(packet_mask, skip_nonreference)

    def verify_integrity(self) -> int:
        """Decode the whole video, without color conversion, and return the number of decoded frames.

        Example:
            >>> VideoReader("clip.mp4").verify_integrity()
            100
        """
        with ensure_file_unchanged(self.path):
            read_packet_index(self.path)  # Validates the file.
            return self._backend.count_decodable_frames()

    def preload_frames(self) -> None:
        """Decode the whole video into memory, for the calls of `get_frames_at` that follow.

        This has no effect outside `cache_decoded_frames`, for a frame directory, or for a video that is too large or
        cheap to seek in.
        """
        self._backend.preload_frames()

    def _resolve_negative_indices(self, indices: list[int]) -> list[int]:
        if min(indices) >= 0:
            return indices
        frame_count = self.metadata.frame_count
        # An index before the first frame stays negative, so that the error message shows it as it was given.
        return [index + frame_count if -frame_count <= index < 0 else index for index in indices]


def read_frames(path: StrPath, indices: Indices | None = None) -> np.ndarray:
    """Read frames of a video, with its rotation and pixel aspect ratio applied.

    HDR is tone-mapped to SDR. A frame that cannot be decoded is skipped, with a warning.

    Args:
        path: A video file, or a directory of frame images.
        indices: Frame indices in any order, with repeats. Negative indices count from the end. All frames by default.

    Returns:
        uint8 RGB `[T, H, W, 3]`.

    Raises:
        VideoError: The file is missing, empty, truncated, undecodable or past the limits, or an index is out of range.

    Example:
        >>> read_frames("clip.mp4", [0, 10, -1]).shape
        (3, 48, 64, 3)
    """
    reader = VideoReader(path)
    if indices is None:
        return stack_frames(reader.iter_frames(), read_packet_index(path).packet_count)
    return reader.get_frames_at(indices)


def frame_times(path: StrPath) -> np.ndarray:
    """Read the presentation times of a video's frames from its timestamps, ignoring the header's frame rate.

    Returns:
        The start of each frame and then the end of the video, in seconds from 0; read-only `[frame_count + 1]`.

    Raises:
        VideoError: The video cannot be read, or neither it nor the user specifies a frame rate.

    Example:
        >>> times = frame_times("clip.mp4")
        >>> duration = times[-1]
        >>> frames = read_frames("clip.mp4", range(*np.searchsorted(times[:-1], [2.0, 3.5])))
    """
    times, has_frame_rate = _read_frame_times(path)
    if not has_frame_rate:
        raise VideoError(
            f"{path}: the video specifies no frame rate, so its frame times are unknown. Set the frames per second "
            f"with --frame-rate or the environment variable {FRAME_RATE_VARIABLE}."
        )
    return times


def read_sampling_times(path: StrPath) -> np.ndarray:
    """Read the time axis for frame sampling: `frame_times` without gaps, at a nominal rate if none is specified.

    Returns:
        Seconds, `[frame_count + 1]`. They are not positions in the video, and must not be reported as such.

    Example:
        >>> np.array_equal(read_sampling_times("clip.mp4"), frame_times("clip.mp4"))
        True
    """
    return remove_gaps(_read_frame_times(path)[0])


def sample_uniform_indices(count: int, total: int) -> list[int]:
    """Divide `range(total)` into `count` equal segments, and return the center index of each.

    Example:
        >>> sample_uniform_indices(4, 100)
        [12, 37, 62, 87]
    """
    return [(2 * segment + 1) * total // (2 * count) for segment in range(count)]


def stack_frames(frames: Iterator[np.ndarray], expected_count: int) -> np.ndarray:
    """Stack uint8 frames from an iterator into one preallocated array, so that they are not held twice.

    A growing array would get its memory in small pages, which costs more than decoding does.

    Args:
        frames: At least one frame. All have the same shape.
        expected_count: An estimate of their number. Any other number is handled too.

    Example:
        >>> stack_frames(VideoReader("clip.mp4").iter_frames(), expected_count=120).shape
        (100, 48, 64, 3)
    """
    first = next(frames)
    stacked = np.empty((expected_count, *first.shape), np.uint8)
    count = 0
    for frame in itertools.chain([first], itertools.islice(frames, expected_count - 1)):
        stacked[count] = frame
        count += 1
        del frame  # The next frame reuses this memory, which the allocator would otherwise return to the system.
    if remaining := list(frames):  # In rare streams, a packet holds two frames.
        return np.concatenate([stacked, remaining])
    return stacked[:count]


class _PreloadedVideo(NamedTuple):
    """All frames of a video in the decoder's pixel format, which typically takes half the memory of RGB."""

    frames: list[av.VideoFrame]
    pixel_aspect_ratio: float


# Holds at most one video, and is None outside `cache_decoded_frames`. It is a context variable because the steps of a
# pipeline pass only a path to each other, and each constructs its own reader.
_preloaded_videos: ContextVar[dict[FileState, _PreloadedVideo] | None] = ContextVar("preloaded_videos", default=None)


@contextmanager
def cache_decoded_frames() -> Iterator[None]:
    """Enable `VideoReader.preload_frames` within this block and thread.

    All readers of the most recently preloaded video then share one decode. Without it, selecting the active frames of
    a clip and reading them would take two passes.

    Example:
        >>> with cache_decoded_frames():
        ...     VideoReader("clip.mp4").preload_frames()
        ...     read_frames("clip.mp4", [10, 50]).shape
        (2, 48, 64, 3)
    """
    token = _preloaded_videos.set({})
    try:
        yield
    finally:
        _preloaded_videos.reset(token)


class _FileBackend:
    """Reads a video file with PyAV."""

    def __init__(self, path: StrPath) -> None:
        self.path = path

    def read_frames(self, indices: set[int], converter: FrameConverter) -> FramesByIndex:
        """Return those frames at `indices` that exist."""
        preloaded = _preloaded_videos.get()
        video = preloaded.get(get_file_state(self.path)) if preloaded else None
        if video is None:
            return seek_frames(self.path, indices, converter)
        converter.set_geometry(video.frames[0], video.pixel_aspect_ratio)
        return {index: converter.convert_frame(frame) for index, frame in enumerate(video.frames) if index in indices}

    def iter_frames(self) -> Iterator[np.ndarray]:
        with open_stream(self.path) as stream:
            converter = FrameConverter()
            for frame in Decoder(stream).decode_all(self.path):
                yield converter(frame, stream)

    def iter_gray_frames(self, packet_mask: np.ndarray, skip_nonreference: bool) -> Iterator[LumaFrame]:
        # The deblocking filter stays on: without it, errors of up to 30 gray levels accumulate between keyframes.
        packets, converter, decoded_count = read_packet_index(self.path), FrameConverter(), 0
        with open_stream(self.path, probe=packets.seek_points is None) as stream:
            if skip_nonreference:
                stream.codec_context.skip_frame = "NONREF"
            if not stream.codec_context.codec.intra_only:
                packet_mask = np.ones(packets.packet_count, bool)
            decoder, runs = Decoder(stream), iter_packet_runs(stream, packets.rows, packet_mask)
            for frame in decoder.decode(itertools.chain.from_iterable(runs)):
                decoded_count += 1
                converter.init_geometry(frame, stream)
                seconds = float(packets.seconds[frame.pts or 0])
                yield LumaFrame(seconds, converter.extract_luma(frame), converter.display_matrix)
        report_corrupt_frames(self.path, decoder.corrupt_packet_count, decoded_count)

    def count_decodable_frames(self) -> int:
        with open_stream(self.path) as stream:
            return sum(1 for _ in Decoder(stream).decode_all(self.path))

    def read_presentation_times(self) -> np.ndarray:
        """Return the time of each frame in seconds, `[frame_count]`, in any order and from any origin."""
        seconds = read_packet_index(self.path).seconds
        # A stream that starts at a recovery point, and not at a true keyframe, yields no frames for its first packets.
        if seek_frames_by_pts(self.path, {0}, FrameConverter(short_side=16)):
            return seconds
        return seconds[read_frame_index(self.path).packet_indices]

    def preload_frames(self) -> None:
        preloaded = _preloaded_videos.get()
        if preloaded is None or get_file_state(self.path) in preloaded:
            return
        packets = read_packet_index(self.path)
        if packets.packet_count * packets.pixel_count * YUV420_BYTES_PER_PIXEL > MAX_PRELOAD_BYTES:
            return
        if packets.seek_points is not None and len(packets.seek_points) > MAX_PRELOAD_SEEK_POINTS:
            return

        preloaded.clear()
        frames = []
        with ensure_file_unchanged(self.path), open_stream(self.path) as stream:
            for frame in Decoder(stream).decode_all(self.path):
                if packets.packet_count * sum(plane.buffer_size for plane in frame.planes) > MAX_PRELOAD_BYTES:
                    return  # The pixel format is larger than YUV 4:2:0, or the frame size has increased.
                frames.append(frame)
            preloaded[get_file_state(self.path)] = _PreloadedVideo(frames, get_pixel_aspect_ratio(stream))


class _DirectoryBackend:
    """Reads a directory with one image for each frame. It has the methods of `_FileBackend`."""

    def __init__(self, path: StrPath) -> None:
        self.path = Path(path)

    def read_frames(self, indices: set[int], converter: FrameConverter) -> FramesByIndex:
        files = {index: file for index, file in enumerate(list_frame_files(self.path)) if index in indices}
        return dict(zip(files, map(converter.convert_image, iter_images(files.values())), strict=True))

    def iter_frames(self) -> Iterator[np.ndarray]:
        return iter_images(list_frame_files(self.path))

    def iter_gray_frames(self, packet_mask: np.ndarray, skip_nonreference: bool) -> Iterator[LumaFrame]:
        images = iter_images(itertools.compress(list_frame_files(self.path), packet_mask))
        for seconds, image in zip(self.read_presentation_times()[packet_mask], images, strict=True):
            yield LumaFrame(float(seconds), cv2.cvtColor(image, cv2.COLOR_RGB2GRAY), display_matrix=np.eye(2))

    def count_decodable_frames(self) -> int:
        return sum(1 for _ in self.iter_frames())

    def read_presentation_times(self) -> np.ndarray:
        return read_packet_index(self.path).seconds

    def preload_frames(self) -> None:
        """Do nothing, since each image decodes independently."""


@functools.lru_cache(maxsize=1 << 15)
def _read_metadata(path: Path, _state: FileState, _frame_rate: float | None) -> VideoMetadata:
    """Derive the metadata from the frame times. `_state` and `_frame_rate` only extend the `lru_cache` key."""
    times, has_frame_rate = _read_frame_times(path)
    frame_count, recorded_seconds = len(times) - 1, float(remove_gaps(times)[-1])
    return VideoMetadata(frame_count, round(frame_count / recorded_seconds, 6), has_frame_rate)


def _encode_frame_times(value: tuple[np.ndarray, bool]) -> bytes:
    return np.append(*value).astype("<f8").tobytes()


def _decode_frame_times(content: bytes) -> tuple[np.ndarray, bool]:
    values = np.frombuffer(content, "<f8")
    return values[:-1], bool(values[-1])


@disk_cached("frame times", FRAME_TIMES_VERSION, Codec(_encode_frame_times, _decode_frame_times))
def _read_frame_times(path: StrPath) -> tuple[np.ndarray, bool]:
    """Return the frame boundaries in seconds, `[frame_count + 1]`, and whether the frame rate is known."""
    packets = read_packet_index(path)
    seconds = VideoReader(path)._backend.read_presentation_times()
    return compute_frame_boundaries(seconds, default_step=1 / packets.fps).round(9), packets.is_rate_known
