"""Illumination normalization across a clip, so that a camera's exposure ramp at startup is not read as motion.

A level is the unit of 8-bit intensity, from 0 to 255. The reference is the temporal median of the clip's second half.
"""

import numpy as np

from .background_subtraction import compute_min_difference
from .illumination import (
    compute_compensated_difference,
    compute_local_correlation_mask,
    detect_low_contrast_frames,
    has_color,
    is_grayscale,
    match_tone_curve,
)
from .image_ops import ImageSequence, composite, dilate_mask, remove_color
from .median import temporal_median

# A clip is relit if the brightness of any frame deviates from the reference by this fraction.
MIN_CLIP_DEVIATION_RATIO = 0.2
# Within such a clip, each frame that deviates by this fraction is relit.
MIN_FRAME_DEVIATION_RATIO = 0.03
# Deviations are relative to at least this level, so that noise in a dark clip does not count.
MIN_REFERENCE_LEVEL = 40
# From this level on, a pixel counts as saturated and has no texture.
SATURATION_LEVEL = 250
# Low-contrast frames are replaced only if at least this fraction of the frames has normal contrast.
MIN_VALID_FRAME_RATIO = 0.75
# A frame shows the same view as the reference if this fraction of it has the same texture.
MIN_SAME_VIEW_AREA_RATIO = 0.6
# Side of the square kernel that dilates the foreground mask before compositing.
FOREGROUND_DILATION_KERNEL_PX = 5


def normalize_illumination(clip: ImageSequence) -> list[np.ndarray]:
    """Relight the frames of a fixed camera to match the median of the clip's second half.

    A few low-contrast frames are each replaced by the nearest normal one. A clip in steady light is unchanged.

    Args:
        clip: uint8 RGB `[T, H, W, 3]`.

    Returns:
        T frames of the same shape and type.

    Example:
        >>> scene = np.random.default_rng(0).integers(0, 100, (48, 64, 3), np.uint8) * 2
        >>> first, *_ = normalize_illumination([scene // 2, scene, scene])
        >>> bool(np.abs(first.astype(int) - scene).max() <= 2)
        True
    """
    frames = list(clip)
    valid_indices = np.flatnonzero(~detect_low_contrast_frames(frames))
    if len(valid_indices) >= MIN_VALID_FRAME_RATIO * len(frames):
        frames = [frames[valid_indices[np.abs(valid_indices - index).argmin()]] for index in range(len(frames))]

    reference = temporal_median(frames[len(frames) // 2 :])
    deviations = [_compute_brightness_deviation(frame, reference) for frame in frames]
    deviating_indices = [
        index
        for index, deviation in enumerate(deviations)
        if deviation > MIN_FRAME_DEVIATION_RATIO and _is_same_view(frames[index], reference)
    ]
    if any(deviations[index] > MIN_CLIP_DEVIATION_RATIO for index in deviating_indices):
        for index in deviating_indices:
            frames[index] = _relight_frame(frames[index], reference)
    return frames


def _compute_brightness_deviation(frame: np.ndarray, reference: np.ndarray) -> float:
    """Compute the largest median offset of any channel from `reference`, as a fraction of its mean intensity.

    A color frame gets a deviation of 1 from a grayscale `reference`, regardless of its brightness.
    """
    if is_grayscale(reference) and has_color(frame):  # The camera has not yet switched to infrared.
        return 1
    offsets = np.median(frame[::4, ::4].astype(np.int16) - reference[::4, ::4], axis=(0, 1))
    return float(np.abs(offsets).max() / max(reference[::4, ::4].mean(), MIN_REFERENCE_LEVEL))


def _is_same_view(frame: np.ndarray, reference: np.ndarray) -> bool:
    """Return False if the camera has moved, or an actor fills the frame."""
    newly_saturated = (frame >= SATURATION_LEVEL).any(axis=2) & (reference < SATURATION_LEVEL).all(axis=2)
    matching_mask = compute_local_correlation_mask(frame, reference) | newly_saturated
    return bool(matching_mask.mean() >= MIN_SAME_VIEW_AREA_RATIO)


def _relight_frame(frame: np.ndarray, reference: np.ndarray) -> np.ndarray:
    """Composite the tone-matched foreground of `frame` onto `reference`.

    The background comes from `reference`, since no tone curve can restore what is saturated in `frame`.
    """
    source = remove_color(frame) if is_grayscale(reference) else frame
    matched = match_tone_curve(source, reference, compute_local_correlation_mask(frame, reference))
    foreground_mask = compute_compensated_difference(frame, reference) > compute_min_difference(reference)
    return composite([matched], [dilate_mask(foreground_mask, FOREGROUND_DILATION_KERNEL_PX)], reference)[0]
