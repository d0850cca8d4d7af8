"""Video encoding with PyAV."""

from collections.abc import Mapping
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
from av.video.stream import VideoStream

from ..utils.files import StrPath, atomic_write

# FFmpeg's container format for each file suffix.
CONTAINER_FORMATS = {".avi": "avi", ".mkv": "matroska", ".mp4": "mp4", ".webm": "webm"}
# The denominator of the NTSC frame rates, such as 30000/1001.
MAX_FPS_DENOMINATOR = 1001


def write_video(
    path: StrPath,
    frames: np.ndarray,
    fps: float = 25,
    codec: str = "libx264",
    options: Mapping[str, str] | None = None,
    pixel_format: str = "yuv420p",
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Encode frames at a constant frame rate, and write the file atomically.

    Args:
        path: Its suffix selects the container, from `CONTAINER_FORMATS`.
        frames: uint8 RGB `[T, H, W, 3]`.
        codec, options, pixel_format: FFmpeg's encoder, its options, and the pixel format that it encodes.
        metadata: Container tags, such as `creation_time`.

    Raises:
        KeyError: The suffix of `path` is not in `CONTAINER_FORMATS`.

    Example:
        >>> write_video("black.mp4", np.zeros((10, 48, 64, 3), np.uint8), fps=5)
    """
    container_format = CONTAINER_FORMATS[Path(path).suffix.lower()]
    with atomic_write(path, durable=False) as file, av.open(file, "w", container_format) as container:
        container.metadata.update(metadata or {})
        stream = container.add_stream(codec, Fraction(fps).limit_denominator(MAX_FPS_DENOMINATOR), dict(options or {}))
        assert isinstance(stream, VideoStream)
        encoder = stream.codec_context
        encoder.height, encoder.width = frames.shape[1:3]
        encoder.pix_fmt = pixel_format
        encoder.thread_count = 1  # The output bytes would otherwise depend on the number of cores.
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
