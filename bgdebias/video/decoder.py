"""Sequential decoding, and frame-accurate seeking that returns exactly the frames of a sequential decode.

`seek_frames` falls back through three strategies. The first two return None where they cannot guarantee exact frames.

1. `seek_frames_by_pts` decodes from the preceding keyframe. It is the fastest, and needs reliable timestamps.
2. `seek_frames_by_checksum` verifies each frame against a `FrameIndex`, which costs one earlier pass over the video.
3. `decode_frames_sequentially` decodes from the start, and always works.

The `pts` of each packet is replaced by the packet's index before decoding. The `pts` of a frame therefore identifies
its packet in any container, with or without timestamps.
"""

import functools
import io
import itertools
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import av
import numpy as np
from av.video.reformatter import VideoReformatter
from av.video.stream import VideoStream

from ..utils.files import StrPath
from .container import get_container, get_container_format, iter_packets, open_stream
from .conversion import FrameConverter
from .disk_cache import Codec, disk_cached
from .fingerprint import FileState, ensure_file_unchanged, get_file_state
from .integrity import report_corrupt_frames
from .packet_index import read_packet_index
from .timestamps import DISCONTINUOUS_FORMATS, StreamClock

# Part of the cache key. Increment it when a change can alter a `FrameIndex`.
FRAME_INDEX_VERSION = 1
# Up to this many unneeded packets are demuxed and discarded. A longer gap is crossed by a seek.
MAX_DEMUX_GAP_PACKETS = 256
# Building a `FrameIndex` pays off for a frame that lies this many times `MAX_DEMUX_GAP_PACKETS` after its seek point.
FRAME_INDEX_DISTANCE_RATIO = 4
# For each attempt of `seek_frames_by_checksum`, the number of additional keyframes to go back. With intra refresh, a
# frame can depend on data before its own keyframe.
KEYFRAME_BACKOFFS = (0, 2)
# Formats that are seeked by byte offset, because they have no index and their timestamps can be missing or repeated.
BYTE_SEEK_FORMATS = (*DISCONTINUOUS_FORMATS, "h264", "hevc")

FramesByIndex = dict[int, np.ndarray]
# Placeholder in `FramesByIndex` for a frame that had to be decoded, but was not requested.
NOT_CONVERTED = np.empty(0)


class Decoder:
    """The decoder of a stream. Like FFmpeg's command line, it skips corrupt packets.

    Attributes:
        corrupt_packet_count: The number of packets skipped so far.
    """

    def __init__(self, stream: VideoStream) -> None:
        self.stream = stream
        self.corrupt_packet_count = 0

    def decode(self, packets: Iterable[av.Packet]) -> Iterator[av.VideoFrame]:
        """Decode a run of consecutive packets, then drain and reset the decoder for the next run."""
        for packet in itertools.chain(packets, [None]):  # None drains the buffered frames.
            try:
                frames = self.stream.codec_context.decode(packet)
            except MemoryError:  # PyAV's is also an `FFmpegError`, but does not indicate a corrupt packet.
                raise
            except av.FFmpegError:
                self.corrupt_packet_count += 1
            else:
                yield from frames
        self.stream.codec_context.flush_buffers()

    def decode_all(self, path: StrPath) -> Iterator[av.VideoFrame]:
        """Decode the whole stream, which defines the video's frame indices. `path` is for error messages."""
        decoded_count = 0
        for frame in self.decode(_set_pts_to_index(iter_packets(self.stream), 0)):
            decoded_count += 1
            yield frame
        report_corrupt_frames(path, self.corrupt_packet_count, decoded_count)


class FrameIndex(NamedTuple):
    """The frames of a sequential decode, for videos whose packets do not map to frames one to one.

    Attributes:
        packet_indices: The index of each frame's packet, `[frame_count]`.
        checksums: The CRC-32 of each frame's pixels, `[frame_count]`. Empty if the video is too short for seeking.
        corrupt_packet_count: The number of packets that the decoder rejected.
    """

    packet_indices: np.ndarray
    checksums: np.ndarray
    corrupt_packet_count: int


def seek_frames(path: StrPath, indices: set[int], converter: FrameConverter) -> FramesByIndex:
    """Decode the frames at `indices` with the fastest strategy that is exact for this video.

    Returns:
        The output of `converter` for each of `indices` that is in range. Other keys map to `NOT_CONVERTED`.

    Example:
        >>> seek_frames("clip.mp4", {10, 50}, FrameConverter())[50].shape
        (48, 64, 3)
    """
    frames = None
    if not _is_far_from_seek_point(path, min(indices)):
        frames = seek_frames_by_pts(path, indices, converter)
    if frames is None and MAX_DEMUX_GAP_PACKETS < max(indices) < read_packet_index(path).packet_count:
        frames = seek_frames_by_checksum(path, indices, converter)
    if frames is None:
        frames = decode_frames_sequentially(path, indices, converter)
    return frames


def seek_frames_by_pts(path: StrPath, indices: set[int], converter: FrameConverter) -> FramesByIndex | None:
    """Locate each frame by its timestamp, and decode from the preceding seek point. Return None if that is inexact."""
    packets = read_packet_index(path)
    if packets.seek_points is None or min(indices) < 0 or max(indices) >= packets.packet_count:
        return None
    packet_indices = np.argsort(packets.seconds)
    # The frames that the decoder must output, as a map from packet index to frame index.
    expected_frames = {int(packet_indices[index]): index for index in indices}
    packet_mask = np.zeros(packets.packet_count, bool)
    packet_mask[0] = True  # It can carry the parameter sets of the whole stream, and it determines the frame size.
    for last in expected_frames:
        first = packets.seek_points[np.searchsorted(packets.seek_points, last, side="right") - 1]
        packet_mask[first : last + 1] = True

    frames = {}
    decoded_count = 0
    with open_stream(path) as stream:
        # In H.264, the decoder can skip unrequested non-reference frames. The number of decoded frames then proves
        # nothing, so each keyframe must be output instead. A keyframe that only starts an intra refresh yields no
        # frame, and the frames after it are incomplete.
        skips_frames = stream.codec_context.codec.canonical_name == "h264"
        if skips_frames:
            for seek_point in packets.seek_points[packet_mask[packets.seek_points]].tolist():
                expected_frames[seek_point] = seek_point  # No frame is reordered across a seek point.

        def set_skip_mode(packet: av.Packet) -> av.Packet:
            can_skip = skips_frames and packet.pts not in expected_frames
            stream.codec_context.skip_frame = "NONREF" if can_skip else "DEFAULT"
            return packet

        decoder = Decoder(stream)
        for run in iter_packet_runs(stream, packets.rows, packet_mask):
            for frame in decoder.decode(map(set_skip_mode, run)):
                if frame.interlaced_frame:  # Each field can be a separate packet.
                    return None
                decoded_count += 1
                converter.init_geometry(frame, stream)
                if frame.pts in expected_frames:
                    index = expected_frames[frame.pts]
                    frames[index] = converter(frame, stream) if index in indices else NOT_CONVERTED

    if decoder.corrupt_packet_count or len(frames) != len(expected_frames):
        return None
    if not skips_frames and decoded_count != packet_mask.sum():
        return None
    return frames


def seek_frames_by_checksum(path: StrPath, indices: set[int], converter: FrameConverter) -> FramesByIndex | None:
    """Decode from keyframes, and accept only frames whose checksums match the `FrameIndex`. Return None otherwise."""
    rows, frame_index = read_packet_index(path).rows, read_frame_index(path)
    if min(indices) < 0 or max(indices) >= len(frame_index.checksums):
        return None
    frames: FramesByIndex = {}
    for backoff in KEYFRAME_BACKOFFS:
        missing_indices = (indices - frames.keys()) | {0}  # Frame 0 determines the frame size.
        packet_mask = _select_required_packets(missing_indices, rows, frame_index, backoff)
        indices_by_packet: dict[int | None, list[int]] = defaultdict(list)
        for index in missing_indices:
            indices_by_packet[int(frame_index.packet_indices[index])].append(index)

        reformatter = VideoReformatter()
        with open_stream(path) as stream:
            decoder = Decoder(stream)
            for run in iter_packet_runs(stream, rows, packet_mask):
                for frame in decoder.decode(run):
                    for index in indices_by_packet.get(frame.pts, []):
                        if _compute_frame_checksum(frame, reformatter) == frame_index.checksums[index]:
                            converter.init_geometry(frame, stream)
                            frames[index] = converter(frame, stream) if index in indices else NOT_CONVERTED
        if indices <= frames.keys():
            return frames
    return None


def decode_frames_sequentially(path: StrPath, indices: set[int], converter: FrameConverter) -> FramesByIndex:
    """Decode from the start of the video up to the largest of `indices`."""
    frames = {}
    with open_stream(path) as stream:
        decoder = Decoder(stream)
        for index, frame in enumerate(itertools.islice(decoder.decode_all(path), max(0, *indices) + 1)):
            converter.init_geometry(frame, stream)
            if index in indices:
                frames[index] = converter(frame, stream)
    if decoder.corrupt_packet_count:
        read_frame_index(path)  # Counts and reports the corrupt packets of the whole video.
    return frames


def _is_far_from_seek_point(path: StrPath, index: int) -> bool:
    """Return whether frame `index` lies far after its seek point, with keyframes in between, as with open GOPs."""
    packets = read_packet_index(path)
    if packets.seek_points is None or index < 0:
        return False
    seek_point = packets.seek_points[packets.seek_points <= index][-1]
    is_far = index - seek_point > FRAME_INDEX_DISTANCE_RATIO * MAX_DEMUX_GAP_PACKETS
    return bool(is_far and packets.rows["keyframe"][seek_point + 1 : index].any())


def _select_required_packets(indices: set[int], rows: np.ndarray, frame_index: FrameIndex, backoff: int) -> np.ndarray:
    """Return a mask over `rows` of the packets up to each frame, from `backoff` keyframes before its own keyframe."""
    keyframe_indices = np.flatnonzero(rows["keyframe"][frame_index.packet_indices])
    packet_mask = np.zeros(len(rows), bool)
    for index in indices:
        keyframe = np.searchsorted(keyframe_indices, index, side="right") - 1 - backoff
        first = frame_index.packet_indices[keyframe_indices[keyframe]] if keyframe > 0 else 0
        last = int(frame_index.packet_indices[index]) + 1  # The next packet can hold the frame's second field.
        packet_mask[first : last + 1] = True
    return packet_mask


def iter_packet_runs(stream: VideoStream, rows: np.ndarray, packet_mask: np.ndarray) -> Iterator[Iterator[av.Packet]]:
    """Demux the selected packets, seeking across long gaps.

    Args:
        stream: A stream from which nothing has been read.
        rows: `PacketIndex.rows` of the stream.
        packet_mask: The packets to demux, bool `[packet_count]`.

    Yields:
        Each run of consecutive selected packets. A run is empty if the seek to it fails.
    """
    packets = iter_packets(stream)
    next_index = 0  # The index of the packet that `packets` yields next.
    for run in find_true_runs(packet_mask):
        if run.start - next_index > MAX_DEMUX_GAP_PACKETS:
            packets = _seek_packet(stream, rows, run.start)
            next_index = run.start
        yield _set_pts_to_index(itertools.islice(packets, run.start - next_index, run.stop - next_index), run.start)
        next_index = run.stop


def find_true_runs(flags: np.ndarray) -> list[slice]:
    """Return a slice for each maximal run of True in the bool array `flags` `[N]`.

    Example:
        >>> find_true_runs(np.array([True, True, False, True]))
        [slice(0, 2, None), slice(3, 4, None)]
    """
    edges = np.flatnonzero(np.diff(flags, prepend=False, append=False)).tolist()
    return [slice(start, stop) for start, stop in zip(edges[::2], edges[1::2], strict=True)]


def _set_pts_to_index(packets: Iterable[av.Packet], first_index: int) -> Iterator[av.Packet]:
    for index, packet in enumerate(packets, first_index):
        packet.pts = index
        yield packet


def _seek_packet(stream: VideoStream, rows: np.ndarray, packet_index: int) -> Iterator[av.Packet]:
    """Return the packets from `packet_index` on. A seek can land earlier, so the target is matched with its row."""
    row, clock = rows[packet_index], StreamClock.from_stream(stream)
    try:
        if get_container_format(stream) in BYTE_SEEK_FORMATS:
            # In an MPEG program stream, a packet can start within the block of an earlier one.
            byte_offset = np.nan_to_num(rows["position"][:packet_index]).max()
            get_container(stream).seek(int(byte_offset), unsupported_byte_offset=True)
        else:
            get_container(stream).seek(int(np.nan_to_num(row["timestamp"])), stream=stream)
    except av.FFmpegError:
        return iter(())

    def is_before_target(packet: av.Packet) -> bool:
        if packet.size != row["size"]:
            return True
        if np.isnan(row["position"]):  # The timestamp is then a guess too. Such streams are verified by checksum.
            return False
        return packet.pos != row["position"] and clock.get_timestamp(packet) != row["timestamp"]

    return itertools.dropwhile(is_before_target, iter_packets(stream))


def read_frame_index(path: StrPath) -> FrameIndex:
    """Index a video by one sequential decode. The result is cached in memory, and for a long video also on disk.

    Example:
        >>> len(read_frame_index("clip.mp4").packet_indices)
        100
    """
    return _read_frame_index(Path(path), get_file_state(path))


@functools.lru_cache(maxsize=64)
def _read_frame_index(path: Path, _state: FileState) -> FrameIndex:
    if read_packet_index(path).packet_count <= MAX_DEMUX_GAP_PACKETS:
        return _build_frame_index(path, with_checksums=False)
    frame_index = _load_checksummed_index(path)
    report_corrupt_frames(path, frame_index.corrupt_packet_count, len(frame_index.packet_indices))  # Also on a hit.
    return frame_index


def _serialize_frame_index(frame_index: FrameIndex) -> bytes:
    buffer = io.BytesIO()
    np.savez(buffer, *frame_index)
    return buffer.getvalue()


def _deserialize_frame_index(content: bytes) -> FrameIndex:
    packet_indices, checksums, corrupt_packet_count = np.load(io.BytesIO(content)).values()
    return FrameIndex(packet_indices, checksums, int(corrupt_packet_count))


@disk_cached(
    f"frame index by PyAV {av.__version__}",
    FRAME_INDEX_VERSION,
    Codec(_serialize_frame_index, _deserialize_frame_index),
)
def _load_checksummed_index(path: Path) -> FrameIndex:
    return _build_frame_index(path, with_checksums=True)


def _build_frame_index(path: Path, with_checksums: bool) -> FrameIndex:
    packet_indices: list[int] = []
    checksums = []
    reformatter = VideoReformatter()
    with ensure_file_unchanged(path), open_stream(path) as stream:
        decoder = Decoder(stream)
        for frame in decoder.decode_all(path):
            if frame.pts is None:  # A frame that the decoder synthesized or delayed can lack a packet index.
                packet_indices.append(max(packet_indices, default=0))
            else:
                packet_indices.append(frame.pts)
            if with_checksums:
                checksums.append(_compute_frame_checksum(frame, reformatter))
    return FrameIndex(np.array(packet_indices, np.int32), np.array(checksums, np.uint32), decoder.corrupt_packet_count)


def _compute_frame_checksum(frame: av.VideoFrame, reformatter: VideoReformatter) -> int:
    """Compute the CRC-32 of a frame's pixels, excluding the uninitialized padding at the end of each row."""
    checksum = 0
    for plane in reformatter.reformat(frame, format="yuv420p", threads=1).planes:
        padded = np.frombuffer(memoryview(plane), np.uint8).reshape(plane.height, -1)
        checksum = zlib.crc32(padded[:, : plane.width].tobytes(), checksum)
    return checksum
