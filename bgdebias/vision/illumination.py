"""Exposure compensation (gain, tone curve, histogram matching), infrared and flash detection, and brightening.

Exposure, white balance and infrared light change every intensity, but leave the scene's texture in place. So a tone
curve is fitted only where two frames correlate locally, and an actor of any size does not bias it. The window sizes
suit frames of about 100 pixels in height. A level is the unit of 8-bit intensity, from 0 to 255.
"""

import cv2
import numpy as np

from .image_ops import ImageSequence, compute_max_abs_channel, convert_to_gray, remove_color

LEVELS = np.arange(256, dtype=np.float32)

# Window over which local statistics are computed, and the correlation above which two windows have the same texture.
LOCAL_WINDOW_PX = (9, 9)
MIN_TEXTURE_CORRELATION = 0.7
# Added to each local variance, in squared levels, so that quantization noise does not count as texture.
VARIANCE_FLOOR = 0.25

# Smallest fraction of a frame on which a tone curve is fitted.
MIN_FIT_AREA_RATIO = 0.05
# A tone curve has a control point for each bin of this many levels that holds this many pixels.
TONE_CURVE_BIN_LEVELS = 8
MIN_PIXELS_PER_BIN = 8

# Relative change of brightness above which a fitted tone curve is treated as inexact.
LARGE_ILLUMINATION_CHANGE_RATIO = 0.1
# Limit on the rescaling of a difference. A larger gain would amplify the noise of a dim frame into foreground.
MAX_DIFFERENCE_GAIN = 2
# Under a large illumination change, this multiple of the local fitting error is subtracted from a difference.
FIT_ERROR_FACTOR = 2

# A frame is grayscale below the first median chroma, and clearly in color above the second.
MAX_GRAYSCALE_CHROMA_LEVELS = 2
MIN_COLOR_CHROMA_LEVELS = 6
# A frame has low contrast below this fraction of the clip's typical contrast and detail.
LOW_CONTRAST_RATIO = 0.15

# Brightening measures the histogram with this stride over frames, rows and columns.
HISTOGRAM_STRIDE = 4
# Quantile that is stretched to white. The few brighter pixels, such as a timestamp's digits, are clipped.
WHITE_POINT_QUANTILE = 0.995
# Lowest level that is stretched to white. Stretching further would only amplify noise.
MIN_WHITE_POINT_LEVEL = 16
# Gamma correction raises the mean to this fraction of white.
TARGET_MEAN_RATIO = 0.4
# These percentiles of an image are stretched to black and white, unless they lie closer than the minimum range.
STRETCH_PERCENTILES = (1, 99)
MIN_STRETCH_RANGE_LEVELS = 16


def estimate_white_level(frames: ImageSequence) -> float:
    """Estimate a clip's highlight level: the upper quartile of the frames' 99th percentiles, ignoring flashes."""
    samples = [frame[::8, ::8].ravel() for frame in frames]
    return float(np.percentile(np.percentile(samples, 99, axis=1), 75))


def compute_median_chroma(frame: np.ndarray) -> float:
    """Compute the median range of a pixel's three channels, in levels. A small colored logo does not affect it."""
    red, green, blue = cv2.split(frame[::4, ::4])  # This is many times faster than `np.ptp` along the channels.
    return float(np.median(np.maximum(np.maximum(red, green), blue) - np.minimum(np.minimum(red, green), blue)))


def is_grayscale(frame: np.ndarray) -> bool:
    """Return whether an RGB frame has no color, as under infrared light."""
    return compute_median_chroma(frame) < MAX_GRAYSCALE_CHROMA_LEVELS


def has_color(frame: np.ndarray) -> bool:
    """Return whether an RGB frame clearly has color. A nearly gray frame satisfies neither this nor `is_grayscale`."""
    return compute_median_chroma(frame) > MIN_COLOR_CHROMA_LEVELS


def detect_low_contrast_frames(frames: ImageSequence) -> np.ndarray:
    """Detect the frames that are far flatter than the rest of the clip, as in a flash or before the lamp is on.

    Both the contrast and the detail must be low. At night a pale animal may supply most of a clip's contrast, and a
    smooth animal may hide most of its detail.

    Returns:
        bool `[T]`.
    """
    intensities, details = zip(*map(_sample_intensity_and_detail, frames), strict=True)
    darkest, brightest = np.percentile(np.sort(intensities), [5, 95], axis=1)  # Sorting first is faster.
    statistics = np.stack([brightest - darkest, np.percentile(np.sort(details), 75, axis=1)], axis=1)
    return (statistics < LOW_CONTRAST_RATIO * np.percentile(statistics, 75, axis=0)).all(axis=1)


def _sample_intensity_and_detail(frame: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the luma of every third row and column, and its absolute deviation from the local mean; both `[N]`."""
    gray = convert_to_gray(frame)
    sample = gray[::3, ::3]
    return sample.flatten(), np.abs(sample - cv2.blur(gray, LOCAL_WINDOW_PX)[::3, ::3]).ravel()


def estimate_gain(source: np.ndarray, target: np.ndarray) -> np.floating:
    """Estimate the factor that brings the pixels `source` to the exposure of `target`, as the ratio of their means."""
    return (target.mean() + 1) / (source.mean() + 1)


def estimate_median_gains(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Estimate a gain for each frame as the median of the pixels' ratios, which is robust to a moving actor.

    Args:
        source: `[T, H, W]` or `[T, H, W, 3]`.
        target: Broadcasts to the shape of `source`.

    Returns:
        The factors that bring `source` to the exposure of `target`, `[T]` or `[T, 3]`.
    """
    return np.median((target + 1.0) / (source + 1.0), axis=(1, 2))


def compute_level_quantiles(image: np.ndarray) -> np.ndarray:
    """Compute the cumulative histogram `[256]` of a uint8 image `[H, W]`, at the center of each level, from 0 to 1."""
    counts = cv2.calcHist([image[::3]], [0], None, [256], [0, 256]).ravel()
    return (counts.cumsum() - counts / 2) / counts.sum()


def match_histogram(image: np.ndarray, source_quantiles: np.ndarray, target_quantiles: np.ndarray) -> np.ndarray:
    """Remap a uint8 image `[H, W]` to the histogram of another, given the `compute_level_quantiles` of both."""
    return cv2.LUT(image, np.rint(np.interp(source_quantiles, target_quantiles, LEVELS)).astype(np.uint8))


def compute_local_correlation_mask(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Mask the pixels at which two frames have the same texture, by local normalized cross-correlation.

    The result does not depend on the illumination. It is false in an area without texture.
    """
    a, b = convert_to_gray(first), convert_to_gray(second)
    mean_a, mean_b = cv2.blur(a, LOCAL_WINDOW_PX), cv2.blur(b, LOCAL_WINDOW_PX)
    variance_a = cv2.blur(a * a, LOCAL_WINDOW_PX) - mean_a**2
    variance_b = cv2.blur(b * b, LOCAL_WINDOW_PX) - mean_b**2
    covariance = cv2.blur(a * b, LOCAL_WINDOW_PX) - mean_a * mean_b
    return covariance > MIN_TEXTURE_CORRELATION * np.sqrt((variance_a + VARIANCE_FLOOR) * (variance_b + VARIANCE_FLOOR))


def match_tone_curve(source: np.ndarray, target: np.ndarray, fit_mask: np.ndarray, stride: int = 1) -> np.ndarray:
    """Map the frame `source` to the illumination of the frame `target`, by a tone curve for each channel.

    Args:
        fit_mask: The pixels that show the same scene in both frames, `[H, W]`.
        stride: The curves are fitted on every `stride`-th row and column.

    Returns:
        uint8 `[H, W, 3]`. It is `source` itself if `fit_mask` covers less than `MIN_FIT_AREA_RATIO`.
    """
    fit_mask = fit_mask[::stride, ::stride]
    indices = np.flatnonzero(fit_mask)
    if len(indices) / fit_mask.size < MIN_FIT_AREA_RATIO:
        return source
    channel_pairs = zip(cv2.split(source[::stride, ::stride]), cv2.split(target[::stride, ::stride]), strict=True)
    curves = [_fit_tone_curve(first.take(indices), second.take(indices)) for first, second in channel_pairs]
    return cv2.LUT(source, np.stack(curves, axis=1)[None])


def _fit_tone_curve(source: np.ndarray, target: np.ndarray) -> np.ndarray:
    """Fit a lookup table `[256]` from the pixels `source` `[N]` to the same pixels in `target` `[N]`.

    The curve is a line through the origin, plus the interpolated median residual of each bin of levels.
    """
    slope = (target.std() + 1) / (source.std() + 1)
    residuals, bins = target - slope * source, source // TONE_CURVE_BIN_LEVELS
    counts = np.bincount(bins)
    filled_bins = np.flatnonzero(counts >= min(MIN_PIXELS_PER_BIN, counts.max()))
    median_ranks = (counts.cumsum() - (counts + 1) // 2)[filled_bins]
    order = np.argsort(bins * 1e6 + residuals)  # by bin, then by residual
    correction = np.interp(LEVELS, (filled_bins + 0.5) * TONE_CURVE_BIN_LEVELS, residuals[order[median_ranks]])
    return np.rint(slope * LEVELS + correction).clip(0, 255).astype(np.uint8)


def compute_compensated_difference(frame: np.ndarray, reference: np.ndarray, stride: int = 1) -> np.ndarray:
    """Compute the difference between two frames that a change of illumination does not explain.

    Args:
        reference: The frame to compare with, usually the background.
        stride: Passed to `match_tone_curve`. A stride above 1 saves time on frames larger than thumbnails.

    Returns:
        The absolute difference in levels at the exposure of `reference`, float32 `[H, W]`.
    """
    if is_grayscale(frame) != is_grayscale(reference):
        frame, reference = remove_color(frame), remove_color(reference)
    scene_mask = compute_local_correlation_mask(frame, reference)
    # Map the reference to the frame and not the reverse, since clipping in the frame cannot be undone.
    expected = match_tone_curve(reference, frame, scene_mask, stride).astype(np.float32)
    frame_levels, reference_levels = frame.astype(np.float32), reference.astype(np.float32)
    signed_difference = cv2.blur(frame_levels - expected, (3, 3))
    local_offset = _compute_masked_local_mean(signed_difference, scene_mask)  # from uneven illumination
    residual = compute_max_abs_channel(signed_difference - local_offset)
    illumination_change = cv2.norm(expected + local_offset, reference_levels, cv2.NORM_L1)
    if illumination_change > LARGE_ILLUMINATION_CHANGE_RATIO * cv2.norm(reference, cv2.NORM_L1):
        # The curve is then inexact, so a pixel must also differ in texture, and exceed the local fitting error.
        fit_error = _compute_masked_local_mean(residual, scene_mask)
        residual = np.where(scene_mask, 0, residual - FIT_ERROR_FACTOR * fit_error)

    # An overlay keeps its level under any illumination, so the raw difference is an upper bound.
    raw_difference = compute_max_abs_channel(cv2.blur(frame_levels - reference_levels, (3, 3)))
    # Dividing by the gain gives an actor the same difference in a dim frame as in a bright one.
    gain = np.clip(estimate_gain(reference[::4, ::4], expected[::4, ::4]), 1 / MAX_DIFFERENCE_GAIN, MAX_DIFFERENCE_GAIN)
    return np.minimum(residual, raw_difference).clip(min=0) / np.float32(gain)


def _compute_masked_local_mean(image: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Box-filter `image` `[H, W]` or `[H, W, 3]` over the pixels of `mask`. Where those are few, it tends to 0."""
    window = (len(mask) // 4 | 1,) * 2  # a quarter of the height, made odd
    masked_mean = cv2.blur(cv2.copyTo(image, mask.view(np.uint8)), window)
    coverage = cv2.blur(mask.astype(np.float32), window).clip(min=0.1)
    if image.ndim == 3:
        coverage = cv2.merge([coverage] * 3)  # Broadcasting along so short an axis is slow.
    return masked_mean / coverage


def stretch_contrast(image: np.ndarray) -> np.ndarray:
    """Map the `STRETCH_PERCENTILES` of a uint8 image to black and white, which also corrects overexposure.

    Example:
        >>> np.unique(stretch_contrast(np.array([[200] * 8 + [250] * 8], np.uint8))).tolist()
        [0, 255]
    """
    black, white = np.percentile(image[::HISTOGRAM_STRIDE, ::HISTOGRAM_STRIDE], STRETCH_PERCENTILES)
    levels = 255 * (np.arange(256) - black) / max(white - black, MIN_STRETCH_RANGE_LEVELS)
    return cv2.LUT(image, np.rint(levels.clip(0, 255)).astype(np.uint8))


def brighten_clip(clip: ImageSequence) -> list[np.ndarray]:
    """Brighten a dark clip by contrast stretching and gamma correction, with one lookup table for all frames.

    Encoders and optical flow need this on night footage. The result has the shape and type of `clip`.

    Example:
        >>> night = np.random.default_rng(0).integers(0, 30, (8, 48, 64, 3), np.uint8)
        >>> int(np.max(brighten_clip(night)))
        255
    """
    stride = HISTOGRAM_STRIDE
    max_channels = np.stack([frame[::stride, ::stride].max(axis=2) for frame in clip[::stride]])
    histogram = np.bincount(max_channels.ravel(), minlength=256) / max_channels.size
    white_point = max(int(np.searchsorted(histogram.cumsum(), WHITE_POINT_QUANTILE)), MIN_WHITE_POINT_LEVEL)
    stretched_levels = np.minimum(np.arange(256) / white_point, 1)

    mean = np.clip(histogram @ stretched_levels, 0.01, 0.99)  # This keeps its logarithm finite and nonzero.
    gamma = min(1, np.log(TARGET_MEAN_RATIO) / np.log(mean))  # A gamma above 1 would darken a bright clip.
    lookup_table = np.rint(255 * stretched_levels**gamma).astype(np.uint8)
    return [cv2.LUT(frame, lookup_table) for frame in clip]
