"""A disk cache of JPEG frames at training size. Hits and misses give identical pixels.

The first read of a video stores only the requested frames, which suffices for a test or a single epoch. A later read of
other frames indicates random sampling, and stores the whole video.

An entry consists of a header, a table with one row for each frame, and the JPEG images. One frame can thus be read
without the others, which is why this module uses `CacheEntry` and not `@disk_cached`.
"""

import contextlib
import struct
import zlib
from collections.abc import Iterable, Sequence
from typing import BinaryIO, NamedTuple

import numpy as np

from ..utils.files import StrPath
from .disk_cache import CacheEntry
from .images import JPEG_QUALITY, FrameSize, decode_jpeg, encode_jpeg, resize_frame
from .reader import VideoReader

# Part of the cache key. Increment it when the layout of an entry, the resizing or the compression changes.
FRAME_CACHE_VERSION = 1
# Frames may fill this fraction of the cache. The remainder is for backgrounds, which save more time per byte.
MAX_CACHE_FRACTION = 0.75
# A longer video is never stored whole, because few of its frames are sampled twice.
MAX_CACHED_FRAMES = 2048
# A whole video is decoded for the cache only if this multiple of its estimated size fits.
SIZE_SAFETY_FACTOR = 2

# The header of an entry: the number of stored frames, the video's height and width, and the table's checksum.
PACK_HEADER = struct.Struct("<4I")
PACK_ROW_DTYPE = np.dtype([("frame_index", "<i8"), ("offset", "<i8"), ("length", "<i8"), ("checksum", "<i8")])
# Limits the size of the table that a corrupt header can cause to be read.
MAX_PACK_ROWS = 2**16


class FrameBatch(NamedTuple):
    """Resized frames of a video.

    Attributes:
        frames: Each uint8 RGB `[H, W, 3]`.
        original_shape: The video's height and width before resizing.
    """

    frames: Sequence[np.ndarray]
    original_shape: tuple[int, int]


class _UnpackedFrames(NamedTuple):
    jpegs: dict[int, bytes]  # The requested frames that the entry holds, by frame index.
    stored_count: int  # The number of frames in the entry.
    original_shape: tuple[int, int]


def load_frames(path: StrPath, indices: Sequence[int], size: FrameSize, *, cache: bool = True) -> FrameBatch:
    """Load frames of a video at training size.

    Args:
        path: A video file or a frame directory.
        indices: Frame indices in any order, with repeats.
        size: As for `resize_frame`.
        cache: Read through the JPEG cache. The frames are then JPEG-compressed even if the cache is full. False always
            decodes the video, and gives its exact pixels.

    Example:
        >>> miss = load_frames("clip.mp4", [0, 10], size=24)
        >>> hit = load_frames("clip.mp4", [0, 10], size=24)
        >>> np.array_equal(miss.frames, hit.frames), hit.frames[0].shape, hit.original_shape
        (True, (24, 32, 3), (48, 64))
    """
    if not cache:
        return _decode_resized_frames(VideoReader(path), indices, size)

    entry = CacheEntry([path], f"frames {FRAME_CACHE_VERSION} as JPEG {JPEG_QUALITY} at {size}", MAX_CACHE_FRACTION)
    jpegs: dict[int, bytes] = {}
    stored_count = 0
    with contextlib.suppress(OSError, ValueError, struct.error), entry.open() as file:  # A corrupt entry is a miss.
        jpegs, stored_count, original_shape = _unpack_frames(file, indices)

    if len(jpegs) < len(set(indices)):
        reader = VideoReader(path)
        frames, original_shape = _decode_resized_frames(reader, indices, size)
        jpegs = {index: encode_jpeg(frame) for index, frame in zip(indices, frames, strict=True)}
        if stored_count == 0:
            entry.write(_pack_frames(jpegs, original_shape))
        elif _can_cache_all_frames(entry, reader.metadata.frame_count, jpegs.values()):
            all_jpegs = (encode_jpeg(resize_frame(frame, size)) for frame in reader.iter_frames())
            entry.write(_pack_frames(dict(enumerate(all_jpegs)), original_shape))
    return FrameBatch([decode_jpeg(jpegs[index]) for index in indices], original_shape)


def _decode_resized_frames(reader: VideoReader, indices: Sequence[int], size: FrameSize) -> FrameBatch:
    original_shapes = []

    def record_and_resize(frame: np.ndarray) -> np.ndarray:
        original_shapes.append(frame.shape[:2])
        return resize_frame(frame, size)

    return FrameBatch(list(reader.get_frames_at(indices, transform=record_and_resize)), original_shapes[0])


def _can_cache_all_frames(entry: CacheEntry, frame_count: int, sampled_jpegs: Iterable[bytes]) -> bool:
    mean_bytes = float(np.mean([len(jpeg) for jpeg in sampled_jpegs]))
    return frame_count <= MAX_CACHED_FRAMES and entry.has_space(SIZE_SAFETY_FACTOR * frame_count * mean_bytes)


def _pack_frames(jpegs: dict[int, bytes], original_shape: tuple[int, int]) -> bytes:
    """Serialize JPEG images, keyed by frame index, as the content of an entry."""
    rows = []
    offset = PACK_HEADER.size + PACK_ROW_DTYPE.itemsize * len(jpegs)
    for index, jpeg in jpegs.items():
        rows.append((index, offset, len(jpeg), zlib.crc32(jpeg)))
        offset += len(jpeg)
    table = np.array(rows, PACK_ROW_DTYPE).tobytes()
    header = PACK_HEADER.pack(len(rows), *original_shape, _compute_table_checksum(table, *original_shape))
    return b"".join([header, table, *jpegs.values()])


def _unpack_frames(file: BinaryIO, indices: Iterable[int]) -> _UnpackedFrames:
    """Read the frames at `indices` from an entry. Raise `ValueError` or `struct.error` if it is corrupt.

    Example:
        >>> from io import BytesIO
        >>> _unpack_frames(BytesIO(_pack_frames({3: b"one", 7: b"another"}, (48, 64))), indices=[7, 8])
        _UnpackedFrames(jpegs={7: b'another'}, stored_count=2, original_shape=(48, 64))
    """
    stored_count, height, width, checksum = PACK_HEADER.unpack(file.read(PACK_HEADER.size))
    table = file.read(PACK_ROW_DTYPE.itemsize * min(stored_count, MAX_PACK_ROWS))
    if _compute_table_checksum(table, height, width) != checksum:
        raise ValueError("checksum mismatch in the frame table")
    rows = np.frombuffer(table, PACK_ROW_DTYPE, stored_count)
    row_indices = {index: row_index for row_index, index in enumerate(rows["frame_index"].tolist())}

    jpegs = {}
    for index in row_indices.keys() & indices:
        row = rows[row_indices[index]]
        file.seek(row["offset"])
        jpegs[index] = file.read(row["length"])
        if zlib.crc32(jpegs[index]) != row["checksum"]:
            raise ValueError(f"checksum mismatch in frame {index}")
    return _UnpackedFrames(jpegs, stored_count, (height, width))


def _compute_table_checksum(table: bytes, height: int, width: int) -> int:
    """Compute the table's CRC-32, seeded with the frame size so that it covers the header too."""
    return zlib.crc32(table, height + width)
