"""Basic image operations: grayscale conversion, resizing, morphology, connected components and compositing."""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

# Short side of the thumbnails on which whole videos are analyzed.
THUMBNAIL_SHORT_SIDE_PX = 96

# One image or mask per frame, as a list or stacked along the first axis.
ImageSequence = np.ndarray | Sequence[np.ndarray]
# The rows and the columns of a rectangle, for indexing an image.
Region = tuple[slice, slice]


class Components(NamedTuple):
    """The N connected components of a mask. Component 0 is the background.

    Attributes:
        labels: The component index of each pixel, `[H, W]`.
        boxes: Left, top, width and height in pixels, `[N, 4]`.
        areas: Pixel counts, `[N]`. The background's is set to 0.
    """

    labels: np.ndarray
    boxes: np.ndarray
    areas: np.ndarray


def convert_to_gray(frame: np.ndarray) -> np.ndarray:
    """Convert an RGB frame to its luma, float32 `[H, W]`."""
    return cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY).astype(np.float32)


def remove_color(frame: np.ndarray) -> np.ndarray:
    """Convert an RGB frame to uint8 `[H, W, 3]` with its luma in all three channels."""
    return cv2.cvtColor(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)


def compute_max_abs_channel(image: np.ndarray) -> np.ndarray:
    """Reduce `[H, W, 3]` to `[H, W]` like `np.abs(image).max(axis=2)`, which is many times slower."""
    red, green, blue = cv2.split(np.abs(image))
    return np.maximum(np.maximum(red, green), blue)


def compute_gradient_magnitude(frame: np.ndarray) -> np.ndarray:
    """Compute the morphological gradient of the blurred luma, in levels; float32 `[H, W]`."""
    return cv2.morphologyEx(cv2.blur(convert_to_gray(frame), (3, 3)), cv2.MORPH_GRADIENT, make_square_kernel(3))


def limit_short_side(image: np.ndarray, max_short_side: int) -> np.ndarray:
    """Shrink an image by area interpolation, keeping its aspect ratio, if its short side exceeds `max_short_side`."""
    height, width = image.shape[:2]
    scale = min(1, max_short_side / min(height, width))
    return cv2.resize(image, (round(width * scale), round(height * scale)), interpolation=cv2.INTER_AREA)


def resize_image(image: np.ndarray, size: tuple[int, int]) -> np.ndarray:
    """Resize to `(width, height)`, by area interpolation if the width shrinks and else by bicubic interpolation."""
    return cv2.resize(image, size, interpolation=cv2.INTER_AREA if image.shape[1] > size[0] else cv2.INTER_CUBIC)


def resize_mask(mask: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """Resize a mask to `(height, width)` by nearest-neighbor interpolation."""
    return cv2.resize(mask.astype(np.uint8), shape[::-1], interpolation=cv2.INTER_NEAREST) > 0


def downsample_by_halving(image: np.ndarray, short_side_limit: int) -> np.ndarray:
    """Average blocks of 2 x 2 pixels until the short side is below `short_side_limit`.

    OpenCV halves an image many times faster than it shrinks it by any other factor.
    """
    while min(image.shape[:2]) >= short_side_limit:
        height, width = image.shape[0] // 2, image.shape[1] // 2
        image = cv2.resize(image[: 2 * height, : 2 * width], (width, height), interpolation=cv2.INTER_AREA)
    return image


def make_square_kernel(size: float) -> np.ndarray:
    """Make a square structuring element. `size` in pixels is truncated and made odd, so that it has a center."""
    return np.ones((int(size) | 1,) * 2, np.uint8)


def dilate_mask(mask: np.ndarray, kernel_size: float) -> np.ndarray:
    return cv2.dilate(mask.astype(np.uint8), make_square_kernel(kernel_size)).view(bool)


def erode_mask(mask: np.ndarray, kernel_size: float) -> np.ndarray:
    return cv2.erode(mask.astype(np.uint8), make_square_kernel(kernel_size)).view(bool)


def close_mask(mask: np.ndarray, kernel_size: float) -> np.ndarray:
    """Fill the gaps of a mask that are narrower than `kernel_size` pixels, by morphological closing."""
    return cv2.morphologyEx(mask.astype(np.uint8), cv2.MORPH_CLOSE, make_square_kernel(kernel_size)).view(bool)


def threshold_by_local_maximum(image: np.ndarray, ratio: float, kernel_size: float) -> np.ndarray:
    """Mask the pixels of `image` `[H, W]` that reach `ratio` times the maximum in a square of side `kernel_size`.

    In a difference image this cuts off the halo that blur and compression leave around an object's edge.
    """
    return image >= ratio * cv2.dilate(image, make_square_kernel(kernel_size))


def find_components(mask: np.ndarray) -> Components:
    """Label the 8-connected components of a mask."""
    _, labels, statistics, _ = cv2.connectedComponentsWithStats(mask.astype(np.uint8))
    areas = statistics[:, cv2.CC_STAT_AREA]
    areas[0] = 0
    return Components(labels, statistics[:, :4], areas)


def get_bounding_region(mask: np.ndarray, margin_px: int) -> Region:
    """Return the bounding rectangle of a mask, with `margin_px` more on each side."""
    left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
    rows = slice(max(0, top - margin_px), top + height + margin_px)
    return rows, slice(max(0, left - margin_px), left + width + margin_px)


def composite(foreground: ImageSequence, mask: ImageSequence, background: np.ndarray | int) -> np.ndarray:
    """Take the pixels inside `mask` from `foreground`, and all others from `background`.

    Args:
        foreground: uint8 `[T, H, W, 3]`.
        mask: bool `[T, H, W]`.
        background: uint8 values that broadcast to `[T, H, W, 3]`, such as a clip, one image or one gray level.

    Returns:
        A new uint8 array `[T, H, W, 3]`.

    Example:
        >>> frames = np.full((1, 1, 2, 3), 9, np.uint8)
        >>> composite(frames, np.array([[[True, False]]]), np.zeros((1, 2, 3), np.uint8))[0, 0].tolist()
        [[9, 9, 9], [0, 0, 0]]
    """
    output = np.full((len(foreground), *foreground[0].shape), background, np.uint8)
    for output_frame, frame, frame_mask in zip(output, foreground, mask, strict=True):
        cv2.copyTo(frame, frame_mask.view(np.uint8), output_frame)
    return output
