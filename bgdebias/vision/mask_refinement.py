"""Tight actor masks for compositing. Those of `segment_actor` suit a crop, but include a border of the old scene.

There are two refinements. `compute_tight_masks` compares with the plain median, and is cheap enough for the training
transform `ActorSwap`. `separate_actor` serves the audit, and also handles exposure changes and a moving camera.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

from ..utils.files import StrPath
from ..video.disk_cache import MASK_CODEC, disk_cached
from ..video.frame_cache import load_frames
from ..video.reader import VideoReader
from .background import BackgroundEstimate, estimate_background
from .background_subtraction import compute_median_differences
from .detections import ClipDetections
from .detections_to_masks import segment_detected_actor
from .illumination import estimate_gain, estimate_white_level
from .image_ops import (
    ImageSequence,
    close_mask,
    compute_max_abs_channel,
    erode_mask,
    find_components,
    get_bounding_region,
    threshold_by_local_maximum,
)

# Part of the cache key. Increment it when `compute_tight_masks` or `segment_detected_actor` may give other masks.
TIGHT_MASK_VERSION = 1
# A longer video is processed in segments, each with its own median.
MAX_SEGMENT_FRAMES = 300
# Masks that cover a larger fraction of the frame are mostly background, and are discarded.
MAX_MASK_AREA_RATIO = 0.5
# A difference below this fraction of the actor's typical difference is noise or a shadow.
MIN_ACTOR_CONTRAST_RATIO = 0.3
# The camera moves if more than this fraction of the pixels outside the masks differs that much from the median.
MAX_CHANGED_BACKGROUND_RATIO = 0.05
# A difference below this fraction of the local maximum is more background than actor.
TIGHT_MASK_HALO_RATIO = 0.4
# A component below this fraction of the area of the frame's largest is noise.
TIGHT_MASK_MIN_COMPONENT_RATIO = 0.05
# The temporal median shows the actor at a pixel that it covers in at least this fraction of the frames.
MIN_STATIC_FRAME_FRACTION = 0.5

# Fraction of the frames in which a pixel must be outside the actor to count as observed background. It is higher for
# segmented masks than for the user's annotations, since segmentation misses a motionless actor.
MIN_VISIBLE_FRACTION_SEGMENTED = 0.5
MIN_VISIBLE_FRACTION_ANNOTATED = 0.1
# With an actor above this fraction of the frame, a background swap would replace too little.
MAX_SEPARATED_AREA_RATIO = 0.4
# A pixel is background if its difference is below this fraction of the clip's white level.
SEPARATION_MIN_CONTRAST_RATIO = 0.05
# A pixel is background if its difference is below this multiple of the background's median difference.
SEPARATION_NOISE_FACTOR = 3
# On the contour, a difference below this fraction of the local maximum is more background than actor.
SEPARATION_HALO_RATIO = 0.5
# A component below this fraction of the area of the frame's largest is a compression artifact.
SEPARATION_MIN_COMPONENT_RATIO = 0.02
# A ghost is background that is segmented as foreground, because the median contains the actor there.
# A pixel is a ghost if it differs from the inpainted background by less than this fraction of what the median does.
GHOST_RATIO = 0.4
# Gain and noise are measured with this stride over rows and columns.
EXPOSURE_STRIDE = 4


class ActorSeparation(NamedTuple):
    """A clip, separated into its actor and its background.

    Attributes:
        masks: The actor, bool `[T, H, W]`, or None if it could not be separated.
        background: The background of the middle frame, uint8 RGB `[H, W, 3]`.
        static_ratio: The mean mask area divided by the area of the union of all masks. It is 1 for a stationary
            actor, some of which may remain in `background`. It is also 1 if `masks` is None.
    """

    masks: np.ndarray | None
    background: np.ndarray
    static_ratio: float


def compute_tight_masks(
    frames: ImageSequence, frame_indices: Sequence[int] = (), detections: ClipDetections | None = None
) -> np.ndarray:
    """Segment the actor, and remove from its masks the pixels that match the temporal median.

    Args:
        frames: uint8 RGB `[T, H, W, 3]`, in temporal order.
        frame_indices, detections: As for `segment_detected_actor`. A motionless actor that is detected stays whole.

    Returns:
        bool `[T, H, W]`. All masks are empty if no actor is found.

    Example:
        >>> frames = np.random.default_rng(0).integers(0, 120, (1, 96, 128, 3), np.uint8).repeat(8, axis=0)
        >>> bool(compute_tight_masks(frames).any())
        False
        >>> for index, frame in enumerate(frames):
        ...     frame[40:60, 12 * index : 12 * index + 10] = 255
        >>> int(compute_tight_masks(frames)[3].sum())
        200
    """
    masks = segment_detected_actor(frames, frame_indices, detections).masks
    if not 0 < masks.mean() <= MAX_MASK_AREA_RATIO:
        return np.zeros_like(masks)

    differences = np.stack(compute_median_differences(frames))
    threshold = MIN_ACTOR_CONTRAST_RATIO * np.percentile(differences[masks], 75)
    is_camera_moving = np.mean(differences[~masks] > threshold) > MAX_CHANGED_BACKGROUND_RATIO
    if is_camera_moving:  # The median is then blurred, and cannot refine the contour.
        return masks
    tight_masks = np.stack([_tighten_mask(*pair, threshold) for pair in zip(masks, differences, strict=True)])
    return tight_masks | select_static_pixels(masks) if detections and detections.actors else tight_masks


def select_static_pixels(masks: np.ndarray) -> np.ndarray:
    """Return the part of the bool `masks` `[T, H, W]` at which the temporal median shows the actor too."""
    return masks & (masks.mean(axis=0) >= MIN_STATIC_FRAME_FRACTION)


def _tighten_mask(mask: np.ndarray, difference: np.ndarray, threshold: float) -> np.ndarray:
    is_foreground = (difference > threshold) & threshold_by_local_maximum(difference, TIGHT_MASK_HALO_RATIO, 3)
    # Closing fills the holes where the actor has the background's color.
    labels, _, areas = find_components(close_mask(mask & is_foreground, 3))
    return (areas > TIGHT_MASK_MIN_COMPONENT_RATIO * areas.max())[labels]


def load_tight_masks(
    path: StrPath, frame_indices: Sequence[int], size: int, detections: ClipDetections | None = None
) -> list[np.ndarray]:
    """Load some frames' `compute_tight_masks`, computed on the whole video, through the disk cache.

    Args:
        size: The largest short side of the masks, in pixels.

    Returns:
        A bool mask `[H, W]` for each of `frame_indices`. An index past the end gives the mask of the last frame.

    Example:
        >>> np.shape(load_tight_masks("clip.mp4", [0, 50], size=24))
        (2, 24, 32)
    """
    frame_count = VideoReader(path).metadata.frame_count
    segment_length = math.ceil(frame_count / math.ceil(frame_count / MAX_SEGMENT_FRAMES))  # equal for all segments
    segment_masks: dict[int, np.ndarray] = {}
    masks = []
    for frame_index in frame_indices:
        # An upstream decoder may count one frame more than the video has.
        segment_index, offset = divmod(min(frame_index, frame_count - 1), segment_length)
        if segment_index not in segment_masks:
            segment = range(frame_count)[segment_index * segment_length :][:segment_length]
            segment_masks[segment_index] = _compute_segment_masks(path, segment, size, detections)
        masks.append(segment_masks[segment_index][offset])
    return masks


@disk_cached("tight masks", TIGHT_MASK_VERSION, MASK_CODEC)
def _compute_segment_masks(path: StrPath, segment: range, size: int, detections: ClipDetections | None) -> np.ndarray:
    # A detected frame of another segment is read too, to see whether the actor is in the same position in this one.
    indices = sorted({*segment, *list_detected_frames(detections)})
    masks = compute_tight_masks(load_frames(path, indices, size, cache=False).frames, indices, detections)
    return masks[np.isin(indices, segment)]


def list_detected_frames(detections: ClipDetections | None) -> list[int]:
    """List the index of each frame that has an actor, in ascending order."""
    return sorted({actor.frame_index for actor in detections.actors}) if detections else []


def separate_actor(
    frames: np.ndarray,
    frame_indices: Sequence[int] = (),
    detections: ClipDetections | None = None,
    *,
    masks: np.ndarray | None = None,
    boxes: np.ndarray | None = None,
) -> ActorSeparation:
    """Separate a clip into its background and actor masks that contain none of that background.

    A model can recognize a scene from a few pixels beside the actor or between its legs. So every pixel that matches
    the background is removed, even at the cost of parts of the actor that have the background's color.

    Args:
        frames: uint8 RGB `[T, H, W, 3]`, in temporal order and spread over the whole clip.
        frame_indices, detections: As for `segment_detected_actor`.
        masks: The user's masks, bool `[T, H, W]`. They are used without refinement.
        boxes: The user's boxes, rasterized to such masks. They are refined. Without either, the masks of
            `segment_detected_actor` are refined.

    Example:
        >>> frames = np.random.default_rng(0).integers(0, 120, (1, 96, 128, 3), np.uint8).repeat(8, axis=0)
        >>> boxes = np.zeros((8, 96, 128), bool)
        >>> for index in range(8):
        ...     frames[index, 40:60, 14 * index + 5 : 14 * index + 15] = 255
        ...     boxes[index, 30:70, 14 * index : 14 * index + 20] = True
        >>> separate_actor(frames, boxes=boxes).masks[3].sum().item()
        200
    """
    annotations = masks if masks is not None else boxes
    is_segmented = annotations is None
    coarse_masks = (
        segment_detected_actor(frames, frame_indices, detections).masks if annotations is None else annotations
    )
    min_visible_fraction = MIN_VISIBLE_FRACTION_SEGMENTED if is_segmented else MIN_VISIBLE_FRACTION_ANNOTATED
    estimate = estimate_background(frames, coarse_masks, min_visible_fraction)
    background = estimate.images[len(frames) // 2]

    if masks is None:
        masks = _remove_background_pixels(frames, coarse_masks, estimate, remove_ghosts=is_segmented)
    area_ratio = np.count_nonzero(masks) / masks.size
    if not 0 < area_ratio <= MAX_SEPARATED_AREA_RATIO:
        return ActorSeparation(None, background, static_ratio=1.0)
    return ActorSeparation(masks, background, static_ratio=area_ratio / float(masks.any(axis=0).mean()))


def _remove_background_pixels(
    frames: np.ndarray, coarse_masks: np.ndarray, estimate: BackgroundEstimate, remove_ghosts: bool
) -> np.ndarray:
    """Return `coarse_masks` `[T, H, W]` without the pixels at which a frame matches its background.

    Args:
        remove_ghosts: Whether to remove ghosts too. A mostly stationary actor is part of the median, so the scene that
            it uncovers by stepping aside is segmented as foreground.
    """
    min_contrast = SEPARATION_MIN_CONTRAST_RATIO * estimate_white_level(frames)
    masks = np.zeros(coarse_masks.shape, bool)
    for index, (frame, coarse_mask) in enumerate(zip(frames, coarse_masks, strict=True)):
        if not coarse_mask.any():
            continue
        gain, noise_level = _estimate_gain_and_noise(frame, estimate.images[index], coarse_mask)
        region = get_bounding_region(coarse_mask, margin_px=2)  # The filters below need the margin.
        actual, expected = frame[region].astype(np.float32), gain * estimate.images[index][region]
        difference = compute_max_abs_channel(actual - expected)
        tolerance = max(min_contrast, SEPARATION_NOISE_FACTOR * noise_level) + estimate.errors[index][region]
        # A single pixel may match the background by chance, so the median filter decides unless it clearly differs.
        mask = coarse_mask[region] & ((cv2.medianBlur(difference, 3) > tolerance) | (difference > 2 * tolerance))
        if remove_ghosts and estimate.inpainted_image is not None:
            inpainted = gain * estimate.inpainted_image[region]
            frame_error = cv2.blur(compute_max_abs_channel(actual - inpainted), (3, 3))
            median_error = cv2.blur(compute_max_abs_channel(expected - inpainted), (3, 3))
            mask &= frame_error >= GHOST_RATIO * median_error
        mask &= erode_mask(mask, 3) | threshold_by_local_maximum(difference, SEPARATION_HALO_RATIO, 3)
        labels, _, areas = find_components(mask)
        masks[index][region] = mask & (areas >= SEPARATION_MIN_COMPONENT_RATIO * areas.max())[labels]
    return masks


def _estimate_gain_and_noise(
    frame: np.ndarray, background: np.ndarray, actor_mask: np.ndarray
) -> tuple[np.float32, float]:
    """Estimate, outside `actor_mask`, the gain from `background` to `frame` and the median difference that remains."""
    grid = np.s_[::EXPOSURE_STRIDE, ::EXPOSURE_STRIDE]
    is_background = ~actor_mask[grid]
    if not is_background.any():
        return np.float32(1), 0.0
    actual, expected = frame[grid].astype(np.float32), background[grid].astype(np.float32)
    gain = np.float32(estimate_gain(expected[is_background], actual[is_background]))
    return gain, float(np.median(compute_max_abs_channel(actual - gain * expected)[is_background]))
