"""Image files, PNG and JPEG coding, and frame directories. All images are uint8 RGB `[H, W, 3]`.

A frame directory holds one image for each frame, as mmaction2 extracts them. It is accepted wherever a video file is.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import cv2
import numpy as np
import simplejpeg
from PIL import Image

from ..errors import VideoError
from ..utils.files import StrPath, atomic_write

IMAGE_SUFFIXES = frozenset({".bmp", ".jpeg", ".jpg", ".png", ".tif", ".tiff", ".webp"})
# The 8K limit on the frames of images and videos.
MAX_FRAME_PIXELS = 8192 * 4320
# The frame rate assumed for a frame directory, which specifies none.
FRAME_DIRECTORY_FPS = 30.0
JPEG_QUALITY = 90

# A maximum short side, an exact (width, height), or None for the original size. In pixels.
FrameSize = int | tuple[int, int] | None


def read_image(path: StrPath) -> np.ndarray:
    """Read an image file, or raise `VideoError`.

    Example:
        >>> read_image("frames/img_1.png").shape
        (48, 64, 3)
    """
    try:
        return decode_image(Path(path).read_bytes())
    except OSError as error:
        raise VideoError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise VideoError(f"{path}: cannot be decoded; the file is empty, truncated, corrupt or not an image") from error


def write_png(path: StrPath, image: np.ndarray) -> None:
    """Write a PNG file atomically.

    Example:
        >>> write_png("black.png", np.zeros((48, 64, 3), np.uint8))
    """
    with atomic_write(path) as file:
        file.write(encode_png(image))


def check_frame_size(path: StrPath) -> None:
    """Raise `VideoError` if an image exceeds `MAX_FRAME_PIXELS`. Pillow reads only the header, which OpenCV cannot.

    Args:
        path: An image file. If it is unreadable, `read_image` reports the error.

    Example:
        >>> check_frame_size("frames/img_1.png")
    """
    try:
        with suppress(OSError), Image.open(path) as image:
            if image.width * image.height > MAX_FRAME_PIXELS:
                raise VideoError(f"{path}: {image.width}x{image.height} pixels is past the limit of 8K")
    except Image.DecompressionBombError as error:
        raise VideoError(f"{path}: the image is past the limit of 8K, which is {MAX_FRAME_PIXELS:,} pixels") from error


def decode_image(content: bytes) -> np.ndarray:
    """Decode the bytes of an image file in any format that OpenCV reads, or raise `ValueError`."""
    image = cv2.imdecode(np.frombuffer(content, np.uint8), cv2.IMREAD_COLOR) if content else None
    if image is None:
        raise ValueError(f"content ({len(content):,} bytes) is not a complete image")
    return cv2.cvtColor(image, cv2.COLOR_BGR2RGB)


def encode_png(image: np.ndarray) -> bytes:
    """Encode an image losslessly, for `decode_image`.

    Example:
        >>> decode_image(encode_png(np.array([[[255, 128, 0]]], np.uint8))).tolist()
        [[[255, 128, 0]]]
    """
    _, content = cv2.imencode(".png", cv2.cvtColor(image, cv2.COLOR_RGB2BGR))
    return content.tobytes()


def encode_jpeg(image: np.ndarray) -> bytes:
    """Encode an image at `JPEG_QUALITY`, with 4:2:0 chroma subsampling."""
    return simplejpeg.encode_jpeg(np.ascontiguousarray(image), JPEG_QUALITY, colorsubsampling="420", fastdct=False)


def decode_jpeg(content: bytes) -> np.ndarray:
    """Decode a JPEG, or raise `ValueError` if it is corrupt. Chroma is not interpolated, as in FFmpeg's conversion.

    Example:
        >>> decode_jpeg(encode_jpeg(np.zeros((48, 64, 3), np.uint8))).shape
        (48, 64, 3)
    """
    return simplejpeg.decode_jpeg(content, fastupsample=True)


def resize_frame(frame: np.ndarray, size: FrameSize) -> np.ndarray:
    """Resize a frame with the rounding and the bilinear interpolation of mmaction2's `Resize`.

    Args:
        frame: `[H, W, ...]`.
        size: An int downscales a larger frame to that short side, a pair is `(width, height)`, and None keeps the size.

    Returns:
        The resized frame, or `frame` itself if its size does not change.

    Example:
        >>> resize_frame(np.zeros((48, 64, 3), np.uint8), 24).shape
        (24, 32, 3)
    """
    height, width = frame.shape[:2]
    if isinstance(size, int):
        scale = min(size / min(height, width), 1)
        size = int(width * scale + 0.5), int(height * scale + 0.5)
    if size is None or size == (width, height):
        return frame
    return cv2.resize(frame, size)


def list_frame_files(directory: Path) -> list[Path]:
    """List the images of a frame directory in natural order, without hidden files and optical flow images.

    Raises:
        VideoError: `directory` contains no such image.

    Example:
        >>> [file.name for file in list_frame_files(Path("frames"))]
        ['img_1.png', 'img_2.png', 'img_10.png']
    """
    images = (file for file in directory.iterdir() if file.suffix.lower() in IMAGE_SUFFIXES)
    frame_files = [file for file in images if not file.name.startswith((".", "flow_"))]
    if not frame_files:
        raise VideoError(f"{directory}: the directory contains no frame images")
    return sorted(frame_files, key=_get_natural_sort_key)


def list_video_files(path: Path) -> list[Path]:
    """List the files that a video consists of: the images of a frame directory, or else `path` itself."""
    return list_frame_files(path) if path.is_dir() else [path]


def iter_images(files: Iterable[Path]) -> Iterator[np.ndarray]:
    """Read the frames of one video. Raise `VideoError` if they differ in size or exceed `MAX_FRAME_PIXELS`.

    Example:
        >>> [frame.shape for frame in iter_images(list_frame_files(Path("frames")))]
        [(48, 64, 3), (48, 64, 3), (48, 64, 3)]
    """
    first_shape = None
    for file in files:
        check_frame_size(file)
        frame = read_image(file)
        if first_shape is None:
            first_shape = frame.shape
        if frame.shape != first_shape:
            raise VideoError(f"{file}: its shape is {frame.shape}, but the first frame's is {first_shape}")
        yield frame


def _get_natural_sort_key(file: Path) -> tuple[list[int], str]:
    """Return a key that sorts img_2 before img_10."""
    return [int(digits) for digits in re.findall("[0-9]+", file.stem)], file.name
