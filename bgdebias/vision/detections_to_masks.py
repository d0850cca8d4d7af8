"""Combining detections with motion: masks of whole bodies in every frame, and boxes from motion alone."""

from collections.abc import Sequence

import cv2
import numpy as np

from ..utils.files import StrPath
from ..video.reader import VideoReader, sample_uniform_indices
from .detections import ClipDetections, Detection
from .frame_selection import select_active_frames
from .illumination import brighten_clip, estimate_gain
from .image_ops import (
    ImageSequence,
    Region,
    compute_max_abs_channel,
    erode_mask,
    find_components,
    get_bounding_region,
    limit_short_side,
    resize_mask,
)
from .segmentation import SegmentationResult, segment_actor

# GrabCut sees a detection and this margin, as a fraction of its longer side, at no more than this short side.
GRABCUT_MARGIN_RATIO = 0.25
GRABCUT_SHORT_SIDE_PX = 64
GRABCUT_ITERATION_COUNT = 2
# If GrabCut keeps less than this fraction of a detection, the actor is camouflaged, and the detection is used whole.
MIN_GRABCUT_AREA_RATIO = 0.1
# A detected actor is in another frame too if less than this fraction of its mask differs there by this much.
MAX_CHANGED_AREA_RATIO = 0.5
CHANGE_THRESHOLD_LEVELS = 16
# `detect_moving_actor` segments this many frames, at no more than this short side.
MOTION_FRAME_COUNT = 12
MOTION_SHORT_SIDE_PX = 180


def segment_detected_actor(
    frames: ImageSequence, frame_indices: Sequence[int] | np.ndarray, detections: ClipDetections | None
) -> SegmentationResult:
    """Segment what moves, and add each detected actor to the frames in which it has not moved away.

    Args:
        frames: uint8 RGB `[T, H, W, 3]`, in temporal order, uncropped.
        frame_indices: The index of each of `frames` in its video.
        detections: Without any actors, the result is that of `segment_actor`, or empty if they are external.

    Example:
        >>> frames = np.zeros((4, 96, 128, 3), np.uint8)
        >>> frames[:, 40:60, 50:70] = 200
        >>> detections = ClipDetections((Detection(0, (0.35, 0.35, 0.25, 0.35), 0.9),))
        >>> segment_detected_actor(frames, range(4), detections).masks.sum(axis=(1, 2)).tolist()
        [400, 400, 400, 400]
    """
    masks, poses = segment_actor(frames)
    if detections is None:
        return SegmentationResult(masks, poses)
    regions = [rasterize_detection(actor, masks.shape[1:]) for actor in detections.actors]
    if detections.is_external:
        _remove_undetected_motion(masks, regions)

    # A detector may have run on every frame. Each of `frames` takes the boxes of the nearest such frame only.
    distances = np.abs(np.subtract.outer([actor.frame_index for actor in detections.actors], np.asarray(frame_indices)))
    for actor_distances, region in zip(distances, regions, strict=True):
        is_nearest = actor_distances == distances.min(axis=0)
        if is_nearest.any() and region.any():
            key_index = int(np.where(is_nearest, actor_distances, np.inf).argmin())
            _add_still_actor(masks, frames, np.flatnonzero(is_nearest), key_index, region)
    return SegmentationResult(masks, poses)


def rasterize_detection(detection: Detection, shape: tuple[int, ...]) -> np.ndarray:
    """Fill the contour of `detection`, or else its box, in a bool mask of `shape` `(height, width)`."""
    x, y, width, height = detection.box
    corners = (x, y), (x + width, y), (x + width, y + height), (x, y + height)
    points = np.array(detection.contour if len(detection.contour) > 2 else corners) * shape[::-1]
    return cv2.fillPoly(np.zeros(shape, np.uint8), [points.astype(np.int32)], (1,)).view(bool)


def _remove_undetected_motion(masks: np.ndarray, regions: Sequence[np.ndarray]) -> None:
    """Clear from `masks` `[T, H, W]` the paths of motion that touch none of `regions`."""
    labels = find_components(np.asarray(masks.any(axis=0))).labels
    masks &= np.isin(labels, [label for region in regions for label in np.unique(labels[region])])


def _add_still_actor(
    masks: np.ndarray, frames: ImageSequence, indices: np.ndarray, key_index: int, region: np.ndarray
) -> None:
    """Segment the actor within `region` of frame `key_index`, and add it to `masks[indices]` where it remains."""
    _, _, width, height = cv2.boundingRect(region.view(np.uint8))
    window: Region = get_bounding_region(region, margin_px=round(GRABCUT_MARGIN_RATIO * max(width, height)))
    crops = brighten_clip(
        [limit_short_side(frames[index][window], GRABCUT_SHORT_SIDE_PX) for index in (key_index, *indices)]
    )
    key_crop = crops.pop(0)
    small_mask = _run_grabcut(key_crop, resize_mask(region[window], key_crop.shape[:2]))
    mask = resize_mask(small_mask, region[window].shape) & region[window]
    key_levels = key_crop.astype(np.float32)
    for index, crop in zip(indices, crops, strict=True):
        levels = crop.astype(np.float32)
        is_changed = (
            compute_max_abs_channel(estimate_gain(levels, key_levels) * levels - key_levels) > CHANGE_THRESHOLD_LEVELS
        )
        if index == key_index or np.count_nonzero(is_changed & small_mask) < MAX_CHANGED_AREA_RATIO * small_mask.sum():
            masks[index][window] |= mask


def _run_grabcut(image: np.ndarray, region: np.ndarray) -> np.ndarray:
    """Separate the actor from the background within the bool `region` of `image` (Rother et al., 2004)."""
    if not erode_mask(region, 3).any() or not erode_mask(~region, 3).any():  # Each color model needs some pixels.
        return region
    labels = np.where(region, cv2.GC_PR_FGD, cv2.GC_BGD).astype(np.uint8)
    cv2.setRNGSeed(0)  # GrabCut starts with k-means. The generator belongs to the thread.
    cv2.grabCut(image, labels, None, None, None, GRABCUT_ITERATION_COUNT, cv2.GC_INIT_WITH_MASK)  # type: ignore[call-overload]
    mask = labels == cv2.GC_PR_FGD
    return mask if mask.sum() >= MIN_GRABCUT_AREA_RATIO * region.sum() else region


def get_largest_component(mask: np.ndarray) -> np.ndarray:
    """Return the largest connected component of a bool mask. It is empty if the mask is."""
    labels, _, areas = find_components(mask)
    return mask & (labels == areas.argmax())


def detect_moving_actor(path: StrPath) -> list[Detection]:
    """Return a box around the largest moving actor of a video, in the frame where it is largest, or no box."""
    reader = VideoReader(path)
    candidates = select_active_frames(path, range(reader.metadata.frame_count))
    indices = candidates[sample_uniform_indices(min(MOTION_FRAME_COUNT, len(candidates)), len(candidates))]
    masks = segment_actor(reader.get_frames_at(indices, short_side=MOTION_SHORT_SIDE_PX)).masks
    if not masks.any():
        return []
    index = masks.sum(axis=(1, 2)).argmax()
    mask = get_largest_component(masks[index])
    x, y, width, height = (
        (np.array(cv2.boundingRect(mask.view(np.uint8))) / np.tile(mask.shape[::-1], 2)).round(4).tolist()
    )
    return [Detection(int(indices[index]), (x, y, width, height), confidence=1)]
