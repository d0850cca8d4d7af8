"""Detection of what a camera or an editor adds to the image: letterbox bars, logos, timestamps and splash screens.

`frames` are uint8 RGB `[T, H, W, 3]` throughout.
"""

from collections.abc import Callable
from typing import NamedTuple

import cv2
import numpy as np

from .illumination import (
    compute_compensated_difference,
    detect_low_contrast_frames,
    estimate_median_gains,
    estimate_white_level,
)
from .image_ops import (
    ImageSequence,
    Region,
    compute_gradient_magnitude,
    convert_to_gray,
    dilate_mask,
    find_components,
    make_square_kernel,
)
from .median import temporal_median

# Fraction of the frame height, at the top and at the bottom, in which cameras draw their logo and timestamp.
OVERLAY_MARGIN_RATIO = 0.2
# Largest height of overlay text, as a fraction of the frame height.
MAX_TEXT_HEIGHT_RATIO = 0.12
# Largest mean intensity of a row or column of a letterbox bar, from 0 to 255.
MAX_LETTERBOX_LEVEL = 8
# Smallest gradient on a logo's edge, relative to the temporal standard deviation there.
MIN_LOGO_GRADIENT_RATIO = 8
# Added to that standard deviation, in levels, so that a constant area needs a nonzero gradient too.
LOGO_STD_OFFSET_LEVELS = 2
# Smallest gradient on a timestamp's digits, as a fraction of the clip's white level.
MIN_TEXT_GRADIENT_RATIO = 0.2
# Smallest fraction of a timestamp's columns that contain such a gradient.
MIN_TEXT_EDGE_COLUMN_RATIO = 0.5
# Side of the square kernel that dilates the mask of a logo or of a splash screen.
OVERLAY_DILATION_KERNEL_PX = 7
# Pixels are static if they differ from another frame by less than this fraction of their background difference.
MAX_STATIC_DIFFERENCE_RATIO = 0.25
# Fraction of a splash screen that must disappear between the same two frames.
MIN_SIMULTANEOUS_END_RATIO = 0.8

# The startup is searched for within this time and this many frames.
MAX_STARTUP_SECONDS = 2.5
MAX_STARTUP_FRAMES = 120
# A smaller change between consecutive frames is noise.
MIN_CHANGE_LEVELS = 16
# Smallest splash screen outside the overlay margins, in pixels of a thumbnail.
MIN_SPLASH_AREA_PX = 12
# Smallest splash screen anywhere, as a fraction of the frame. It exceeds what a timestamp changes.
MIN_SPLASH_AREA_RATIO = 0.02
# The end of a splash screen changes this many times as many pixels as the neighboring frames do.
MIN_SPLASH_CHANGE_RATIO = 3
# Smallest area of a splash screen, as a fraction of the changed area in excess of the neighboring frames'.
MIN_SPLASH_EXCESS_RATIO = 0.75
# Frames on each side that count as neighboring.
NEIGHBOR_FRAME_COUNT = 4


class Startup(NamedTuple):
    """The artifacts at the start of a recording.

    Attributes:
        blank_frame_count: The number of leading frames without an image.
        end_index: The index of the first frame that is neither blank nor has a splash screen.
        splash_mask: The pixels of the splash screen, `[H, W]`.
    """

    blank_frame_count: int
    end_index: int
    splash_mask: np.ndarray

    def get_splash_masks(self, frame_indices: np.ndarray) -> list[np.ndarray]:
        """Return `splash_mask` once for each of the ascending `frame_indices` that lies within the startup."""
        return [self.splash_mask for index in frame_indices if index < self.end_index]


def get_overlay_rows(height: int) -> np.ndarray:
    """Return which rows of a frame may hold a logo or a timestamp, as bool `[height]`."""
    rows = np.arange(height)
    return np.minimum(rows, rows[::-1]) < int(OVERLAY_MARGIN_RATIO * height)


def get_text_bands(height: int) -> tuple[slice, slice]:
    """Return the rows of one line of overlay text at the very top of a frame, and of one at the very bottom."""
    row_count = max(1, round(MAX_TEXT_HEIGHT_RATIO * height))
    return slice(row_count), slice(-row_count, None)


def detect_letterbox(frames: ImageSequence) -> Region:
    """Return the rows and the columns between black bars, or those of the whole frame."""
    max_frame = frames[0].copy()
    for frame in frames[1:]:
        np.maximum(max_frame, frame, out=max_frame)
    gray = convert_to_gray(max_frame)
    threshold = min(MAX_LETTERBOX_LEVEL, gray.mean() / 4)
    return _exclude_bars(gray.mean(axis=1) <= threshold), _exclude_bars(gray.mean(axis=0) <= threshold)


def _exclude_bars(is_black: np.ndarray) -> slice:
    """Slice off the bars. They are symmetric and leave at least half of the frame, unlike a dark area at night."""
    bar_size = int(min(is_black.argmin(), is_black[::-1].argmin()))
    if bar_size > len(is_black) // 4:
        return slice(None)
    return slice(bar_size, len(is_black) - bar_size)


def detect_logos(frames: np.ndarray) -> np.ndarray:
    """Mask the strong edges in the overlay rows that stay in place while the camera moves; `[H, W]`."""
    grays = np.stack([convert_to_gray(frame) for frame in frames])
    gradient = cv2.morphologyEx(grays.mean(axis=0), cv2.MORPH_GRADIENT, make_square_kernel(3))
    temporal_std = cv2.blur(grays.std(axis=0), (3, 3)) + LOGO_STD_OFFSET_LEVELS
    is_logo = (gradient > MIN_LOGO_GRADIENT_RATIO * temporal_std) & get_overlay_rows(len(gradient))[:, None]
    return dilate_mask(is_logo, OVERLAY_DILATION_KERNEL_PX)


def detect_timestamp(frames: np.ndarray, foreground_mask: np.ndarray) -> np.ndarray:
    """Mask the text-sized components in the overlay rows that have strong edges in the temporal median.

    Args:
        foreground_mask: The pixels that are foreground in any frame, `[H, W]`.

    Returns:
        bool `[H, W]`.
    """
    gradient = compute_gradient_magnitude(temporal_median(frames))
    is_edge = gradient > MIN_TEXT_GRADIENT_RATIO * estimate_white_level(frames)
    return _select_text_components(
        dilate_mask(foreground_mask, 3), lambda box: is_edge[box].any(axis=0).mean() >= MIN_TEXT_EDGE_COLUMN_RATIO
    )


def remove_timestamp(
    mask: np.ndarray, frame: np.ndarray, neighbor_frames: list[np.ndarray], background: np.ndarray
) -> np.ndarray:
    """Remove from one frame's foreground `mask` the text-sized components that a neighboring frame has unchanged."""
    if not mask[get_overlay_rows(len(mask))].any():
        return mask
    gray = convert_to_gray(frame)
    background_difference = np.abs(gray - convert_to_gray(background))
    neighbor_differences = [np.abs(gray - convert_to_gray(neighbor)) for neighbor in neighbor_frames]

    def is_static(box: Region) -> bool:
        threshold = MAX_STATIC_DIFFERENCE_RATIO * background_difference[box].sum()
        return any(difference[box].sum() < threshold for difference in neighbor_differences)

    return mask & ~_select_text_components(mask, is_static)


def _select_text_components(mask: np.ndarray, predicate: Callable[[Region], bool]) -> np.ndarray:
    """Keep the components of `mask` that are of text height, lie in the overlay rows, and satisfy `predicate`."""
    overlay_rows = get_overlay_rows(len(mask))
    labels, boxes, _ = find_components(mask)
    is_text = np.zeros(len(boxes), bool)
    for label, (left, top, width, height) in enumerate(boxes[1:], 1):
        if height <= MAX_TEXT_HEIGHT_RATIO * len(mask) and overlay_rows[top : top + height].all():
            is_text[label] = predicate(np.s_[top : top + height, left : left + width])
    return is_text[labels]


def detect_splash_screen(frames: np.ndarray, first_mask: np.ndarray, first_difference: np.ndarray) -> np.ndarray:
    """Mask the components that are static from the first frame on, and then disappear at once.

    Unlike `detect_startup`, this does not need consecutive frames.

    Args:
        first_mask: The foreground of the first frame, `[H, W]`.
        first_difference: The background difference of the first frame in levels, `[H, W]`.

    Returns:
        bool `[T, H, W]`.
    """
    first_gray = cv2.blur(convert_to_gray(frames[0]), (3, 3))
    is_static = first_mask.copy()
    lifetimes = np.ones(first_gray.shape, int)  # in frames
    max_lifetime = len(frames) // 2  # What is static for longer is an actor that the camera follows.
    for frame in frames[1 : max_lifetime + 1]:
        difference = np.abs(cv2.blur(convert_to_gray(frame), (3, 3)) - first_gray)
        is_static &= difference < MAX_STATIC_DIFFERENCE_RATIO * first_difference
        lifetimes += is_static

    splash_masks = np.zeros(frames.shape[:3], bool)
    components = find_components(lifetimes > 1)
    for label in range(1, len(components.areas)):
        component_mask = components.labels == label
        lifetime_counts = np.bincount(lifetimes[component_mask])
        lifetime = lifetime_counts.argmax()
        if lifetime <= max_lifetime and lifetime_counts[lifetime] >= MIN_SIMULTANEOUS_END_RATIO * lifetime_counts.sum():
            splash_masks[:lifetime] |= component_mask
    return splash_masks


def get_startup_indices(times: np.ndarray) -> np.ndarray:
    """Return the indices of the frames that `detect_startup` needs, given the frame times `[T + 1]` in seconds."""
    return np.flatnonzero(times[:-1] < MAX_STARTUP_SECONDS)[:MAX_STARTUP_FRAMES]


def detect_startup(frames: np.ndarray) -> Startup:
    """Detect the blank frames and the splash screen, such as the date, with which a camera starts a recording.

    An animal is often present from the first frame too, since it triggered the camera. But it leaves gradually,
    whereas a splash screen is static and then disappears between two frames.

    Args:
        frames: The first frames of a video, consecutive, as thumbnails.

    Example:
        >>> frames = np.random.default_rng(0).integers(0, 120, (1, 96, 128, 3), np.uint8).repeat(20, axis=0)
        >>> frames[:5, 44:52, 40:90] = 255
        >>> detect_startup(frames).end_index
        5
    """
    blank_count = int(detect_low_contrast_frames(frames).argmin())
    without_splash = Startup(blank_count, blank_count, np.zeros(frames.shape[1:3], bool))
    frames = frames[blank_count:]
    if len(frames) < NEIGHBOR_FRAME_COUNT + 2:
        return without_splash

    # The candidate is the transition with the most pixels that change there and nowhere else.
    changes = _detect_frame_changes(frames)
    changes_per_pixel = changes.sum(axis=0)
    unique_changes = changes & (changes_per_pixel == 1)
    last_index = int(unique_changes[:-NEIGHBOR_FRAME_COUNT].sum(axis=(1, 2)).argmax())
    difference = compute_compensated_difference(frames[last_index], frames[last_index + 1])
    splash_mask = unique_changes[last_index] & (difference > MIN_CHANGE_LEVELS / 2)

    central_area = splash_mask[~get_overlay_rows(len(splash_mask))].sum()
    is_large = central_area >= MIN_SPLASH_AREA_PX or splash_mask.mean() >= MIN_SPLASH_AREA_RATIO
    rarely_changes = changes_per_pixel <= max(2, len(changes) // 4)  # This excludes foliage in the wind.
    changed_areas = (changes & rarely_changes).sum(axis=(1, 2))
    neighborhood = slice(max(0, last_index - NEIGHBOR_FRAME_COUNT), last_index + NEIGHBOR_FRAME_COUNT)
    # The baseline is the second-largest area, since the largest may be a tick of the timestamp.
    baseline_area = np.sort(np.delete(changed_areas, last_index)[neighborhood])[-2]
    is_abrupt = splash_mask.sum() > MIN_SPLASH_CHANGE_RATIO * baseline_area
    # At a scene cut or a camera jolt, most of the changed pixels change again in other frames.
    is_isolated = splash_mask.sum() >= MIN_SPLASH_EXCESS_RATIO * (changed_areas[last_index] - baseline_area)
    if not (is_large and is_abrupt and is_isolated):
        return without_splash
    return Startup(blank_count, blank_count + last_index + 1, dilate_mask(splash_mask, OVERLAY_DILATION_KERNEL_PX))


def _detect_frame_changes(frames: np.ndarray) -> np.ndarray:
    """Mask where each frame differs from the previous one, with and without gain compensation; `[T - 1, H, W]`."""
    grays = np.stack([convert_to_gray(frame) for frame in frames])
    before, after = grays[:-1], grays[1:]
    gains = estimate_median_gains(before[:, ::4, ::4], after[:, ::4, ::4])[:, None, None]
    return (np.abs(after - gains * before) > MIN_CHANGE_LEVELS) & (np.abs(after - before) > MIN_CHANGE_LEVELS)
