"""Detection of truncated files and corrupt packets, without decoding.

FFmpeg decodes a truncated file up to its end without an error, and the frame count in a header is often wrong.
Truncation is therefore detected from the size in bytes that the container declares, which is reliable.
"""

import functools
import os
import re
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import av
from av.video.stream import VideoStream

from ..errors import VideoError
from ..utils.files import StrPath
from .fingerprint import FileState, get_file_state

# A file may be this much shorter than declared, because some cameras include the container's header in its size.
SIZE_TOLERANCE_BYTES = 16
# A file has a zero tail if this many final bytes are zero.
TAIL_BYTES = 1024
# Media data counts as overwritten if this many bytes on each side of its declared end are zero.
MEDIA_END_BYTES = 32
# The size field of an AVI file that was written to a pipe.
AVI_UNKNOWN_SIZE = 0xFFFFFFFF
# An MP4 box with this size field has its actual size in the 64 bits after its type.
MP4_EXTENDED_SIZE = 1
ASF_FILE_PROPERTIES_GUID = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")

JPEG_START_OF_SCAN = b"\xff\xda"
JPEG_END_OF_IMAGE = b"\xff\xd9"
# Any JPEG marker that cannot occur within entropy-coded data.
JPEG_MARKER_PATTERN = re.compile(rb"\xff[\xc0-\xcf\xd8-\xfe]")
# A JPEG is validated by decoding its headers and this much of its scan.
JPEG_SAMPLE_BYTES = 32
# The top two bits of the first byte of a VP9 frame.
VP9_FRAME_MARKER = 0b10
# The valid values of the top five bits of the first byte of an AV1 open bitstream unit.
AV1_OBU_TYPES = range(1, 16)


class PacketHeaderValidator:
    """Predicts whether each packet will yield a frame, by decoding only its headers.

    A decoder conceals errors in the pixel data, but outputs no frame for a packet with corrupt headers, which shifts
    the indices of all later frames. Rejecting a valid packet only selects a slower seek strategy.

    Args:
        stream: Its decoder is reconfigured, and cannot decode frames afterwards.
    """

    def __init__(self, stream: VideoStream) -> None:
        self.decoder = stream.codec_context
        self.codec = self.decoder.codec.canonical_name
        if self.codec != "mjpeg":
            self.decoder.skip_frame = "ALL"
            self.decoder.options = {"err_detect": "explode"}

    def is_valid(self, packet: av.Packet) -> bool:
        """Return whether the headers of `packet` are intact."""
        try:
            if self.codec == "mjpeg":
                return self._is_valid_jpeg(bytes(packet))
            # The VP9 and AV1 decoders cannot skip the pixel data, so only the first byte is checked.
            if self.codec == "vp9":
                return memoryview(packet)[0] >> 6 == VP9_FRAME_MARKER
            if self.codec == "av1":
                return memoryview(packet)[0] >> 3 in AV1_OBU_TYPES
            self.decoder.decode(packet)
        except av.FFmpegError:
            return False
        return True

    def _is_valid_jpeg(self, jpeg: bytes) -> bool:
        scan_start = jpeg.rfind(JPEG_START_OF_SCAN)
        next_marker = JPEG_MARKER_PATTERN.search(jpeg, scan_start + len(JPEG_START_OF_SCAN))
        if scan_start < 0 or (next_marker and next_marker[0] != JPEG_END_OF_IMAGE):
            return False
        return len(self.decoder.decode(av.Packet(jpeg[: scan_start + JPEG_SAMPLE_BYTES]))) == 1


def report_corrupt_frames(path: StrPath, corrupt_count: int, decoded_count: int) -> None:
    """Warn about skipped frames, once for each file.

    Raises:
        VideoError: No frame was decoded, or `corrupt_count` exceeds `decoded_count`.

    Example:
        >>> report_corrupt_frames("clip.mp4", corrupt_count=70, decoded_count=30)
        Traceback (most recent call last):
        bgdebias.errors.VideoError: clip.mp4: the file is damaged; 70 of its 100 frames cannot be decoded
    """
    if not decoded_count:
        raise VideoError(f"{path}: none of the video's frames can be decoded")
    message = f"{corrupt_count:,} of its {corrupt_count + decoded_count:,} frames cannot be decoded"
    if corrupt_count > decoded_count:
        raise VideoError(f"{path}: the file is damaged; {message}")
    if corrupt_count:
        _warn_once(get_file_state(path), message)


@functools.cache
def _warn_once(state: FileState, message: str) -> None:
    warnings.warn(f"{state.path}: {message}. The other frames are used.", stacklevel=1)


def count_missing_bytes(path: Path, container_format: str) -> int:
    """Compare the size of a file with the size that its container declares.

    Args:
        path: A video file.
        container_format: FFmpeg's name for its container.

    Returns:
        The number of missing bytes, or 0 if the file is complete or declares no size.

    Example:
        >>> count_missing_bytes(Path("clip.mp4"), "mov")
        0
    """
    read_declared_size = _SIZE_READERS.get(container_format)
    if read_declared_size is None:
        return 0
    with path.open("rb") as file:
        missing_bytes = read_declared_size(file) - file.seek(0, os.SEEK_END)
    return missing_bytes if missing_bytes > SIZE_TOLERANCE_BYTES else 0


def has_zero_tail(path: Path) -> bool:
    """Return whether the last `TAIL_BYTES` are zero, as after an interrupted download into a preallocated file.

    Example:
        >>> has_zero_tail(Path("clip.mp4"))
        False
    """
    with path.open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(max(size - TAIL_BYTES, 0))
        return not any(file.read())


def has_zeroed_media_end(path: Path, container_format: str) -> bool:
    """Return whether a file has a zero tail that starts within its declared media data. Later zeros are padding.

    Args:
        path: A video file.
        container_format: FFmpeg's name for its container. Except in AVI and MP4, all bytes count as media data.

    Example:
        >>> has_zeroed_media_end(Path("clip.mp4"), "mov")
        False
    """
    if not has_zero_tail(path):
        return False
    if container_format not in _MEDIA_END_FINDERS:
        return True
    with path.open("rb") as file:
        media_end = _MEDIA_END_FINDERS[container_format](file) or path.stat().st_size
        file.seek(max(media_end - MEDIA_END_BYTES, 0))
        return not any(file.read(2 * MEDIA_END_BYTES))


def _read_avi_size(file: BinaryIO) -> int:
    return max((end for _, end in _iter_riff_chunks(file)), default=0)


def _find_avi_media_end(file: BinaryIO) -> int:
    """Return the end offset of the last `movi` list, or 0. An index or a `JUNK` padding chunk can follow it."""
    for riff_start, riff_end in list(_iter_riff_chunks(file))[-1:]:
        offset = file.seek(riff_start + 12)  # Skip "RIFF", the size and the form type, 4 bytes each.
        while offset < riff_end and any(header := file.read(12)):
            size = int.from_bytes(header[4:8], "little")
            if header[:4] == b"LIST" and header[8:] == b"movi":
                return offset + 8 + size
            offset = file.seek(
                offset + 8 + size + size % 2
            )  # A chunk has an 8-byte header, and is padded to even size.
    return 0


def _iter_riff_chunks(file: BinaryIO) -> Iterator[tuple[int, int]]:
    """Yield the start and end offset of each top-level AVI chunk. Its header is "RIFF" and a size, 4 bytes each."""
    start = 0
    while (header := file.read(8)).startswith(b"RIFF"):
        size = int.from_bytes(header[4:], "little")
        if size == AVI_UNKNOWN_SIZE:
            return
        yield start, start + 8 + size
        start = file.seek(start + 8 + size)


def _read_mp4_size(file: BinaryIO) -> int:
    """Return the end offset of the last media or index box. Phones append other data that is not a valid box."""
    return max((end for box_type, end in _iter_mp4_boxes(file) if box_type in (b"mdat", b"moov", b"moof")), default=0)


def _find_mp4_media_end(file: BinaryIO) -> int:
    return max((end for box_type, end in _iter_mp4_boxes(file) if box_type == b"mdat"), default=0)


def _iter_mp4_boxes(file: BinaryIO) -> Iterator[tuple[bytes, int]]:
    """Yield the type and end offset of each top-level MP4 box. Its header is a size and a type, 4 bytes each."""
    offset = 0
    while len(header := file.read(16)) == 16:
        size, box_type = int.from_bytes(header[:4], "big"), header[4:8]
        if size == MP4_EXTENDED_SIZE:
            size = int.from_bytes(header[8:], "big")
        if not 8 <= size < 2**48:  # Not a valid box.
            break
        offset = file.seek(offset + size)
        yield box_type, offset


def _read_matroska_size(file: BinaryIO) -> int:
    """Return the end offset of the two top-level elements, each of which starts with a 4-byte ID and a size.

    The size is a variable-length integer. Its length in bytes is one more than the number of leading zero bits, and
    each byte contributes 7 bits.
    """
    for _element in ("EBML header", "segment"):
        first_byte = file.read(5)[4]
        length = 9 - first_byte.bit_length()
        all_ones = (1 << 7 * length) - 1
        size = int.from_bytes(bytes([first_byte]) + file.read(length - 1), "big") & all_ones
        if size == all_ones:  # The size of a live recording is unknown.
            return 0
        file.seek(size, os.SEEK_CUR)
    return file.tell()


def _read_asf_size(file: BinaryIO) -> int:
    """Return the size in the File Properties object, or 0 for a broadcast, whose size is unknown."""
    _, _, properties = file.read(2**16).partition(ASF_FILE_PROPERTIES_GUID)
    # The byte offsets of the fields File Size and Flags count from the end of the GUID.
    size = int.from_bytes(properties[24:32], "little")
    flags = int.from_bytes(properties[72:76], "little")
    is_broadcast = flags & 1
    return 0 if is_broadcast else size


_SIZE_READERS = {"avi": _read_avi_size, "mov": _read_mp4_size, "matroska": _read_matroska_size, "asf": _read_asf_size}
_MEDIA_END_FINDERS = {"avi": _find_avi_media_end, "mov": _find_mp4_media_end}
