"""RandAugment (Cubuk et al., 2020) for video, with the operations and ranges of Nguyen et al., 2024, section 3.6.

Pillow defines each operation. For speed, each is computed here once per clip, as a lookup table for color or a pixel
map for geometry, and applied to the frames with OpenCV. An operation returns a new clip of the same size, and a
`factor` of 1 is the identity.

Three operations can differ from Pillow by rounding. Like Pillow up to 13.0, they truncate blends and stretch contrast
in floating point. Pillow 13.1 rounds blends and stretches in integers, which changes `apply_autocontrast`,
`adjust_saturation` and `adjust_sharpness` by up to one gray level. `adjust_saturation` can differ by one more, because
OpenCV rounds its grayscale conversion differently.

Example:
    >>> def print_red(clip):
    ...     print(clip[0][..., 0].tolist())
    >>> clip = [np.dstack([np.array([[50, 100], [150, 200]], np.uint8)] * 3)]
    >>> print_red(apply_autocontrast(clip))
    [[0, 85], [170, 255]]
    >>> print_red(apply_solarization(clip, threshold=128))
    [[50, 100], [105, 55]]
    >>> print_red(apply_posterization(clip, bits=2))
    [[0, 64], [128, 192]]
    >>> print_red(adjust_brightness(clip, factor=0.5))
    [[25, 50], [75, 100]]
    >>> print_red(adjust_contrast(clip, factor=0))
    [[125, 125], [125, 125]]
    >>> print_red(adjust_saturation(clip, factor=0))  # The clip is already gray.
    [[50, 100], [150, 200]]
    >>> print_red(rotate_clip(clip, degrees=90))
    [[100, 200], [50, 150]]
    >>> print_red(translate_x(clip, fraction=0.5))
    [[100, 124], [200, 124]]
    >>> print_red(translate_y(clip, fraction=0.5))
    [[150, 200], [124, 124]]
    >>> print_red(apply_cutout(clip, fraction=0.5, center=(0, 0)))
    [[124, 100], [150, 200]]
"""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Literal, NamedTuple

import cv2
import numpy as np
from mmaction.registry import TRANSFORMS
from mmcv.transforms import BaseTransform
from PIL import Image, ImageOps

from ..errors import InputError
from .utils import Clip, Results, check_range, get_clip

MAX_MAGNITUDE = 30
# ImageNet's mean color, for the pixels that an operation leaves empty.
FILL_COLOR = (124, 116, 104)
IDENTITY_TABLE = np.arange(256, dtype=np.uint8)
# Pillow's `ImageFilter.SMOOTH`.
SMOOTHING_KERNEL = np.array([[1, 1, 1], [1, 5, 1], [1, 1, 1]], np.float32) / 13
# With this offset, OpenCV's rounding truncates, as Pillow does up to 13.0.
TRUNCATION_OFFSET = -0.499


def apply_autocontrast(clip: Clip) -> Clip:
    """Stretch each channel's range over the clip to 0..255."""
    tables: list[np.ndarray] = []
    lows = np.min([frame.min(axis=0) for frame in clip], axis=0).min(axis=0)  # Reducing over rows first vectorizes.
    highs = np.max([frame.max(axis=0) for frame in clip], axis=0).max(axis=0)
    for low, high in zip(lows.tolist(), highs.tolist(), strict=True):
        if high > low:
            scale = 255 / (high - low)
            tables.append(IDENTITY_TABLE * scale - low * scale)
        else:
            tables.append(IDENTITY_TABLE)
    return _apply_lookup_tables(clip, tables)


def equalize_histogram(clip: Clip) -> Clip:
    """Equalize each channel's histogram over the clip."""
    tables = []
    for histogram in _compute_histograms(clip):
        pixels_per_level = histogram[histogram > 0][:-1].sum() // 255  # Pillow does not count the brightest level.
        if pixels_per_level > 0:
            darker_pixels = histogram.cumsum() - histogram
            tables.append((darker_pixels + pixels_per_level // 2) // pixels_per_level)
        else:
            tables.append(IDENTITY_TABLE)
    return _apply_lookup_tables(clip, tables)


def apply_solarization(clip: Clip, threshold: float) -> Clip:
    """Invert the intensities at or above `threshold`."""
    return _apply_point_operation(clip, lambda ramp: ImageOps.solarize(ramp, int(np.ceil(threshold))))


def apply_posterization(clip: Clip, bits: float) -> Clip:
    """Keep only the highest `bits` of each value."""
    return _apply_point_operation(clip, lambda ramp: ImageOps.posterize(ramp, int(bits)))


def adjust_brightness(clip: Clip, factor: float) -> Clip:
    """Interpolate between black, at a `factor` of 0, and the clip."""
    return _blend_with_gray(clip, 0, factor)


def adjust_contrast(clip: Clip, factor: float) -> Clip:
    """Interpolate between the clip's mean gray level, at a `factor` of 0, and the clip."""
    red, green, blue, _ = np.mean([cv2.mean(frame) for frame in clip], axis=0)
    mean_luma = int(0.299 * red + 0.587 * green + 0.114 * blue + 0.5)  # ITU-R BT.601 weights, rounded
    return _blend_with_gray(clip, mean_luma, factor)


def adjust_saturation(clip: Clip, factor: float) -> Clip:
    """Interpolate between the grayscale clip, at a `factor` of 0, and the clip. This is Pillow's `Color`."""
    gray_frames = (cv2.cvtColor(cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB) for frame in clip)
    return [_interpolate_frames(gray_frame, frame, factor) for gray_frame, frame in zip(gray_frames, clip, strict=True)]


def adjust_sharpness(clip: Clip, factor: float) -> Clip:
    """Interpolate between the blurred clip, at a `factor` of 0, and the clip."""

    def blend_with_blurred(frame: np.ndarray) -> np.ndarray:
        blurred = frame.copy()  # Pillow leaves the border unfiltered.
        blurred[1:-1, 1:-1] = cv2.filter2D(frame, -1, SMOOTHING_KERNEL)[1:-1, 1:-1]
        return _interpolate_frames(blurred, frame, factor)

    return [blend_with_blurred(frame) for frame in clip]


def rotate_clip(clip: Clip, degrees: float) -> Clip:
    """Rotate the frames counterclockwise around their center."""
    return _warp_clip(clip, "rotate", degrees)


def shear_x(clip: Clip, slope: float) -> Clip:
    """Shift each row to the left by `slope` times its distance from the top."""
    return _warp_affine(clip, (1, slope, 0, 0, 1, 0))


def shear_y(clip: Clip, slope: float) -> Clip:
    """Shift each column up by `slope` times its distance from the left."""
    return _warp_affine(clip, (1, 0, 0, slope, 1, 0))


def translate_x(clip: Clip, fraction: float) -> Clip:
    """Shift the frames to the left by `fraction` of their width."""
    return _warp_affine(clip, (1, 0, fraction * clip[0].shape[1], 0, 1, 0))


def translate_y(clip: Clip, fraction: float) -> Clip:
    """Shift the frames up by `fraction` of their height."""
    return _warp_affine(clip, (1, 0, 0, 0, 1, fraction * clip[0].shape[0]))


def apply_cutout(clip: Clip, fraction: float, center: Sequence[float]) -> Clip:
    """Fill a square whose side is `fraction` of the short side. `center` is `(y, x)`, as fractions in [0, 1)."""
    height, width = clip[0].shape[:2]
    side = round(fraction * min(height, width))
    y_fraction, x_fraction = center
    top = max(0, int(y_fraction * height - side / 2))
    left = max(0, int(x_fraction * width - side / 2))
    clip = [frame.copy() for frame in clip]
    for frame in clip:
        frame[top : top + side, left : left + side] = FILL_COLOR
    return clip


def _compute_histograms(clip: Clip) -> np.ndarray:
    """Compute the histogram of each channel over the clip, `[3, 256]`."""
    counts = [[cv2.calcHist([frame], [channel], None, [256], [0, 256]) for channel in range(3)] for frame in clip]
    return np.array(counts, np.int64).sum(axis=0).reshape(3, 256)


def _apply_lookup_tables(clip: Clip, tables: Sequence[np.ndarray]) -> Clip:
    """Map intensities through one table of 256 entries, or through one table for each channel."""
    table = np.stack(tables, axis=-1).clip(0, 255).astype(np.uint8)[None]
    return [cv2.LUT(frame, table) for frame in clip]


def _apply_point_operation(clip: Clip, operation: Callable[[Image.Image], Image.Image]) -> Clip:
    """Apply a per-pixel Pillow operation, by running it on a ramp of all intensities to get its lookup table."""
    return _apply_lookup_tables(clip, [np.asarray(operation(Image.fromarray(IDENTITY_TABLE[None])))[0]])


def _blend_with_gray(clip: Clip, intensity: int, factor: float) -> Clip:
    """Blend the clip with a constant gray image. `factor` is the weight of the clip."""
    return _apply_point_operation(clip, lambda ramp: Image.blend(Image.new("L", ramp.size, intensity), ramp, factor))


def _interpolate_frames(start: np.ndarray, end: np.ndarray, factor: float) -> np.ndarray:
    return cv2.addWeighted(start, 1 - factor, end, factor, TRUNCATION_OFFSET)


def _warp_clip(clip: Clip, method: str, *arguments: Hashable) -> Clip:
    """Warp each frame as the Pillow image method named `method` would with `arguments`."""
    pixel_map = _compute_pixel_map(*clip[0].shape[:2], method, arguments)
    return [cv2.remap(frame, pixel_map, None, cv2.INTER_NEAREST, borderValue=FILL_COLOR) for frame in clip]


@functools.lru_cache(maxsize=16)  # One magnitude needs ten maps: five operations, with two signs each.
def _compute_pixel_map(height: int, width: int, method: str, arguments: tuple[Hashable, ...]) -> np.ndarray:
    """Compute the source column and row of each pixel under a Pillow method: int16 `[H, W, 2]`, or -1 for none.

    The method is run on an image in which each pixel holds its own row and column, in the two halves of 32 bits.
    """
    rows, columns = np.indices((height, width), np.int32)
    coordinates = Image.fromarray(rows << 16 | columns)
    warped = getattr(coordinates, method)(*arguments, fillcolor=-1)
    return np.array(warped).view(np.int16).reshape(height, width, 2)


def _warp_affine(clip: Clip, matrix: tuple[float, ...]) -> Clip:
    """Sample the pixel `(x, y)` from `(ax + by + c, dx + ey + f)`, where `matrix` is `(a, b, c, d, e, f)`."""
    height, width = clip[0].shape[:2]
    return _warp_clip(clip, "transform", (width, height), Image.Transform.AFFINE, matrix)


class Operation(NamedTuple):
    """One operation of RandAugment.

    Attributes:
        function: Takes a clip and, if there is a `strength_range`, a strength.
        strength_range: The strength at magnitude 0 and at `MAX_MAGNITUDE`.
        signed: Whether the strength is negated with probability 0.5.
    """

    function: Callable[..., Clip]
    strength_range: tuple[float, float] | None = None
    signed: bool = False


OPERATIONS = (
    Operation(list),  # the identity
    Operation(apply_autocontrast),
    Operation(equalize_histogram),
    Operation(rotate_clip, (0, 30), signed=True),
    Operation(shear_x, (0, 0.3), signed=True),
    Operation(shear_y, (0, 0.3), signed=True),
    Operation(translate_x, (0, 0.3), signed=True),
    Operation(translate_y, (0, 0.3), signed=True),
    Operation(apply_solarization, (0, 256)),
    Operation(apply_posterization, (4, 8)),
    Operation(adjust_saturation, (0.05, 0.95)),
    Operation(adjust_contrast, (0.05, 0.95)),
    Operation(adjust_brightness, (0.05, 0.95)),
    Operation(adjust_sharpness, (0.05, 0.95)),
    Operation(apply_cutout, (0, 112 / 256)),
)


@TRANSFORMS.register_module()
class VideoRandAug(BaseTransform):
    """Apply RandAugment to a clip. Operations, signs and positions are drawn once for all its frames.

    Boxes and keypoints are not transformed.

    Required Keys:
        - imgs

    Modified Keys:
        - imgs

    Args:
        n: The number of operations, drawn with replacement.
        m: Their magnitude, from 0 to 30.
        prob: The probability that a clip is augmented.
        statistics: Whether AutoContrast, Equalize and Contrast use the statistics of the whole "clip", or of each
            "frame". The authors' code does the latter, which causes flicker.

    Example:
        >>> results = VideoRandAug(n=2, m=10)(dict(imgs=np.zeros((8, 48, 64, 3), np.uint8)))
        >>> np.shape(results["imgs"])
        (8, 48, 64, 3)
    """

    def __init__(
        self, n: int = 2, m: float = 10, prob: float = 1.0, statistics: Literal["clip", "frame"] = "clip"
    ) -> None:
        if not isinstance(n, int) or n < 0:
            raise InputError(f"n must be a count of operations, got {n!r}")
        if statistics not in ("clip", "frame"):
            raise InputError(f"statistics must be 'clip' or 'frame', got {statistics!r}")
        self.n = n
        self.m = check_range("m", m, MAX_MAGNITUDE)
        self.prob = check_range("prob", prob)
        self.statistics = statistics

    def transform(self, results: Results) -> Results:
        clip = get_clip(results)
        if np.random.random() < self.prob:
            for _ in range(self.n):
                clip = self.apply_operation(self.draw_operation(), clip)
            results["imgs"] = clip
        return results

    def apply_operation(self, operation: Callable[[Clip], Clip], clip: Clip) -> Clip:
        """Apply `operation` to the whole clip or, if `statistics` is "frame", to each frame separately."""
        if self.statistics == "clip":
            return operation(clip)
        return [operation([frame])[0] for frame in clip]

    def draw_operation(self) -> Callable[[Clip], Clip]:
        """Draw an operation, and bind its random parameters."""
        function, strength_range, signed = OPERATIONS[np.random.randint(len(OPERATIONS))]
        if strength_range is None:
            return function
        low, high = strength_range
        strength = low + self.m / MAX_MAGNITUDE * (high - low)
        if signed and np.random.random() < 0.5:
            strength = -strength
        if function is apply_cutout:
            function = functools.partial(function, center=np.random.random(2))
        return lambda clip: function(clip, strength)
