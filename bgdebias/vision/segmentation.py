"""Actor segmentation by background subtraction with camera motion compensation. It needs no model.

The steps are: estimate the camera motion, score each pixel against the aligned temporal median, keep the connected
components that are strong and persistent, and refine their contours at the original resolution.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from os import PathLike
from typing import NamedTuple

import cv2
import numpy as np

from ..errors import InputError
from .background import MIN_MEDIAN_FRAMES, iter_median_backgrounds
from .background_subtraction import compute_median_differences, sample_background_indices
from .camera_motion import convert_poses, estimate_camera_motion, is_camera_fixed, make_identity_poses
from .illumination import (
    compute_compensated_difference,
    detect_low_contrast_frames,
    estimate_median_gains,
    estimate_white_level,
)
from .image_ops import (
    ImageSequence,
    close_mask,
    compute_gradient_magnitude,
    convert_to_gray,
    dilate_mask,
    erode_mask,
    find_components,
    get_bounding_region,
    limit_short_side,
    make_square_kernel,
    threshold_by_local_maximum,
)
from .median import temporal_median
from .overlays import detect_letterbox, detect_logos, detect_splash_screen, detect_timestamp


@dataclass(frozen=True)
class SegmentationParameters:
    """The thresholds of `segment_actor`. A component's strength is the sum of its pixels' scores, in levels."""

    # Frames are shrunk to this short side, which averages out noise and keeps 1080p fast.
    max_short_side_px: int = 180
    # Smaller frames are not segmented.
    min_short_side_px: int = 16
    # A darker clip is amplified until its highlights reach this level, by a gain of at most `max_gain`.
    target_white_level: float = 128
    max_gain: float = 8
    # Tone curves are fitted with this stride over rows and columns.
    tone_curve_stride: int = 3

    # Smallest foreground difference, in levels of the video before amplification.
    min_difference_levels: float = 2
    # Smallest foreground difference, as a fraction of the local white level.
    min_contrast_ratio: float = 0.03
    # In shadows, the local white level is at most this multiple of the local mean.
    shadow_white_factor: float = 4
    # Multiple of a frame's median difference that counts as noise.
    noise_factor: float = 4
    # Fractions of the gradient magnitude that are subtracted from the difference, to tolerate misalignment.
    edge_tolerance_fixed_camera: float = 0.1
    edge_tolerance_moving_camera: float = 0.25
    # A difference below this fraction of the local maximum is the halo around an actor.
    halo_ratio: float = 0.4
    # A pixel scores only above this multiple of its median difference over time.
    dynamic_background_factor: float = 3
    # That median is blurred over the first size, except in areas wider than the second, such as a bush.
    # The second exceeds a small actor that stays in one position.
    noise_blur_kernel_px: int = 11
    foliage_kernel_px: int = 21

    # Foreground pixels within this fraction of the short side form one component.
    closing_kernel_ratio: float = 0.035
    # Structures thinner than this fraction of the short side may be rain or twigs, and get `thin_structure_weight`.
    thin_structure_ratio: float = 0.025
    thin_structure_weight: float = 0.15
    # A component in which a smaller fraction of the pixels has a score is foliage in a gust.
    min_scored_area_ratio: float = 0.05
    # A component is matched in neighboring frames within this fraction of the short side, among their
    # `max_match_candidates` strongest components. Without a match it gets `transient_weight`.
    match_distance_ratio: float = 0.1
    max_match_candidates: int = 64
    transient_weight: float = 0.05
    # Smallest strength of an actor, absolute and as a fraction of the strongest actor's.
    min_actor_strength: float = 10
    min_actor_strength_ratio: float = 0.1
    # A weaker component is a limb from the first fraction of the strongest actor's strength on, if it lies within
    # the second fraction of the short side from an actor's path.
    min_limb_strength_ratio: float = 0.005
    max_limb_distance_ratio: float = 0.05
    # This many components of similar strength in most frames are clutter, such as rain or snow.
    clutter_component_count: int = 8


DEFAULT_PARAMETERS = SegmentationParameters()
# An actor or a limb must reach this multiple of the clutter's median strength.
CLUTTER_STRENGTH_FACTOR = 3
# A component belongs to an actor if more than this fraction of it lies on the union of the strong components.
MIN_PATH_OVERLAP_RATIO = 0.5


class SegmentationResult(NamedTuple):
    """The output of `segment_actor`.

    Attributes:
        masks: The actor, bool `[T, H, W]`. All are empty if none was found.
        poses: The camera poses in the pixels of the input frames, `[T, 3, 3]`.
    """

    masks: np.ndarray
    poses: np.ndarray


class _ScoredComponents(NamedTuple):
    """The N foreground components of one frame. Component 0 is the background.

    Attributes:
        labels: The component index of each pixel, `[H, W]`.
        boxes: Left, top, right and bottom, `[N, 4]`.
        strengths: The weighted sum of the foreground scores in each, `[N]`.
    """

    labels: np.ndarray
    boxes: np.ndarray
    strengths: np.ndarray


def find_actor(frames: ImageSequence) -> np.ndarray:
    """Segment whatever moves against the background, be it a person, an animal or several.

    Args:
        frames: uint8 RGB `[T, H, W, 3]`, in temporal order. They need not be consecutive: 16 frames spread over an
            action are enough.

    Returns:
        bool masks `[T, H, W]`. A frame that the actor has left has an empty mask. If no frame has any foreground,
        all masks cover the whole frame.

    Raises:
        InputError: `frames` is a path, is empty, or is not uint8 RGB of one size.

    Example:
        >>> frames = np.random.default_rng(0).integers(0, 120, (1, 96, 128, 3), np.uint8).repeat(8, axis=0)
        >>> for index, frame in enumerate(frames):
        ...     frame[40:60, 12 * index : 12 * index + 10] = 255
        >>> np.flatnonzero(find_actor(frames)[3, 50]).tolist()
        [36, 37, 38, 39, 40, 41, 42, 43, 44, 45]
    """
    masks = segment_actor(frames).masks
    if not masks.any():
        masks[:] = True
    return masks


def segment_actor(frames: ImageSequence, parameters: SegmentationParameters = DEFAULT_PARAMETERS) -> SegmentationResult:
    """Segment `frames` like `find_actor`, but return the camera poses too, and empty masks if there is no actor."""
    _validate_frames(frames)
    masks = np.zeros((len(frames), *frames[0].shape[:2]), bool)
    rows, columns = detect_letterbox(frames)  # Bars would stay in place while the camera moves.
    poses = _fill_actor_masks(masks[:, rows, columns], [frame[rows, columns] for frame in frames], parameters)
    letterbox_offset = np.array([[1, 0, columns.start or 0], [0, 1, rows.start or 0], [0, 0, 1]])
    return SegmentationResult(masks, convert_poses(poses, letterbox_offset))


def _validate_frames(frames: ImageSequence) -> None:
    if isinstance(frames, str | PathLike):
        raise InputError(f"find_actor takes frames and not a path: use find_actor(read_frames({str(frames)!r}))")
    if len(frames) == 0:
        raise InputError("find_actor takes at least one frame, got none")
    for frame in map(np.asarray, frames):
        if frame.dtype != np.uint8 or frame.ndim != 3 or frame.shape[2] != 3 or frame.size == 0:
            raise InputError(
                f"find_actor takes uint8 RGB frames [T, H, W, 3], got {frame.dtype} {[len(frames), *frame.shape]}"
            )
        if frame.shape != frames[0].shape:
            raise InputError(f"find_actor takes frames of one size, got {frames[0].shape} and {frame.shape}")


def _fill_actor_masks(masks: np.ndarray, frames: list[np.ndarray], parameters: SegmentationParameters) -> np.ndarray:
    """Set the actor's pixels in the empty `masks` `[T, H, W]` in place, and return the camera poses `[T, 3, 3]`."""
    height, width = masks.shape[1:]
    if min(height, width) < parameters.min_short_side_px:
        return make_identity_poses(len(frames))
    gain = float(np.clip(parameters.target_white_level / (estimate_white_level(frames) + 1), 1, parameters.max_gain))
    # Amplify before shrinking, so that the mean of several dark pixels is not rounded to a whole level.
    amplified_frames = (cv2.convertScaleAbs(frame, alpha=gain) if gain > 1 else frame for frame in frames)
    small_frames = np.stack([limit_short_side(frame, parameters.max_short_side_px) for frame in amplified_frames])
    valid_indices = np.flatnonzero(~detect_low_contrast_frames(small_frames))
    if len(valid_indices) < MIN_MEDIAN_FRAMES:
        return make_identity_poses(len(frames))
    small_frames = small_frames[valid_indices]

    poses = estimate_camera_motion(small_frames)
    foreground_masks, scores = _compute_foreground_scores(small_frames, poses, gain, parameters)
    for index, mask in zip(valid_indices, _select_actor_components(foreground_masks, scores, parameters), strict=True):
        masks[index] = cv2.resize(mask * np.uint8(255), (width, height)) > 127

    scale = max(1, min(height, width) / parameters.max_short_side_px)
    if not is_camera_fixed(poses):
        nearest_valid = np.abs(valid_indices - np.arange(len(frames))[:, None]).argmin(axis=1)
        return convert_poses(poses[nearest_valid], np.diag([scale, scale, 1]))
    if scale > 1:
        valid_masks = [masks[index] for index in valid_indices]
        _refine_contours(valid_masks, [frames[index] for index in valid_indices], scale, parameters)
    return make_identity_poses(len(frames))


def _compute_foreground_scores(
    frames: np.ndarray, poses: np.ndarray, gain: float, parameters: SegmentationParameters
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract the background from `frames` `[T, H, W, 3]`, which were amplified by `gain`.

    Returns:
        The foreground masks, and the levels by which each foreground pixel exceeds its tolerance; both `[T, H, W]`.
    """
    is_fixed = is_camera_fixed(poses)
    logo_mask = np.zeros(frames.shape[1:3], bool) if is_fixed else detect_logos(frames)
    backgrounds = list(iter_median_backgrounds(_equalize_exposure(frames) if is_fixed else frames, poses, logo_mask))
    differences = np.stack(
        [
            compute_compensated_difference(frame, background.image, parameters.tone_curve_stride)
            for frame, background in zip(frames, backgrounds, strict=True)
        ]
    )
    rounded_differences = np.rint(differences).clip(max=255).astype(np.uint8)
    median_differences = list(iter_median_backgrounds(rounded_differences, poses, logo_mask))
    noise_levels, white_level = _estimate_noise_levels(differences), estimate_white_level(frames)
    edge_tolerance = parameters.edge_tolerance_fixed_camera if is_fixed else parameters.edge_tolerance_moving_camera

    masks, scores = np.zeros(differences.shape, bool), np.zeros_like(differences)
    for index, (background, difference) in enumerate(zip(backgrounds, differences, strict=True)):
        local_mean = cv2.blur(convert_to_gray(background.image), (parameters.foliage_kernel_px,) * 2)
        local_white = np.minimum(white_level, parameters.shadow_white_factor * local_mean)
        min_contrast = np.maximum(parameters.min_difference_levels * gain, parameters.min_contrast_ratio * local_white)
        threshold = np.hypot(min_contrast, parameters.noise_factor * noise_levels[index])
        is_above_halo = threshold_by_local_maximum(difference, parameters.halo_ratio, 5)
        corrected_difference = difference - edge_tolerance * compute_gradient_magnitude(background.image)
        masks[index] = (corrected_difference > threshold) & is_above_halo & background.valid_mask
        dynamic_levels = _estimate_dynamic_background(median_differences[index].image, parameters)
        tolerance = np.maximum(threshold, parameters.dynamic_background_factor * dynamic_levels)
        scores[index] = (corrected_difference - tolerance).clip(min=0) * masks[index]

    _suppress_overlays(masks, scores, frames, differences[0])
    return masks, scores


def _equalize_exposure(frames: np.ndarray) -> np.ndarray:
    """Scale frames to their median exposure, since a median of mixed exposures keeps a ghost of the actor."""
    samples = frames[:, ::6, ::6]
    gains = estimate_median_gains(samples, temporal_median(samples))
    return np.stack([cv2.transform(frame, np.diag(gain)) for frame, gain in zip(frames, gains, strict=True)])


def _estimate_noise_levels(differences: np.ndarray) -> np.ndarray:
    """Return each frame's median difference `[T]` in levels, clipped to between 1 and 2 times their median.

    The upper limit keeps an actor that fills a frame from counting as noise.
    """
    medians = np.median(differences[:, ::3, ::3], axis=(1, 2))
    return medians.clip(np.median(medians), 2 * np.median(medians))


def _estimate_dynamic_background(median_difference: np.ndarray, parameters: SegmentationParameters) -> np.ndarray:
    """Keep `median_difference` `[H, W]` in wide areas such as a bush, and blur it where it may be an actor."""
    dilated = cv2.dilate(median_difference, make_square_kernel(5))
    wide_areas = cv2.morphologyEx(dilated, cv2.MORPH_OPEN, make_square_kernel(parameters.foliage_kernel_px))
    blurred = cv2.blur(median_difference.astype(np.float32), (parameters.noise_blur_kernel_px,) * 2)
    return np.maximum(blurred, wide_areas)


def _suppress_overlays(masks: np.ndarray, scores: np.ndarray, frames: np.ndarray, first_difference: np.ndarray) -> None:
    """Clear the splash screen and the timestamp in `masks` and `scores` `[T, H, W]`, in place."""
    splash_masks = detect_splash_screen(frames, masks[0], first_difference)
    scores[splash_masks] = 0
    # Where motion continues later, the supposed splash screen was an actor that rested at first.
    has_score = np.asarray(scores.any(axis=0))
    masks[splash_masks & ~dilate_mask(has_score, 5)] = False
    timestamp_mask = detect_timestamp(frames, has_score)
    masks[:, timestamp_mask] = False
    scores[:, timestamp_mask] = 0


def _select_actor_components(masks: np.ndarray, scores: np.ndarray, parameters: SegmentationParameters) -> np.ndarray:
    """Keep the foreground components that are solid, persistent and stronger than the clutter; bool `[T, H, W]`."""
    short_side = min(masks.shape[1:])
    frame_components = [_score_components(*pair, parameters) for pair in zip(masks, scores, strict=True)]
    frame_strengths = [
        _compute_persistent_strengths(frame_components, index, parameters) for index in range(len(masks))
    ]

    # Average the top quarter of the frames: the actor may be in few of them, but one outlier must not set the scale.
    peak_strength = np.sort([strengths.max() for strengths in frame_strengths])[-max(1, len(masks) // 4) :].mean()
    clutter_strengths = [np.sort(strengths)[-parameters.clutter_component_count :][0] for strengths in frame_strengths]
    clutter_floor = CLUTTER_STRENGTH_FACTOR * np.median(clutter_strengths)
    min_strength = max(
        parameters.min_actor_strength_ratio * peak_strength, clutter_floor, parameters.min_actor_strength
    )
    min_limb_strength = max(parameters.min_limb_strength_ratio * peak_strength, clutter_floor)

    # The path is the union of the strong components over time. A weak one on or near it is a resting actor or a limb.
    strong_masks = [
        (strengths >= min_strength).take(components.labels)
        for components, strengths in zip(frame_components, frame_strengths, strict=True)
    ]
    path_mask = np.any(strong_masks, axis=0)
    near_path_mask = dilate_mask(path_mask, 2 * parameters.max_limb_distance_ratio * short_side)
    actor_masks = []
    for labels, _, strengths in frame_components:
        is_limb = (_compute_overlap_ratios(labels, near_path_mask) > 0) & (strengths > min_limb_strength)
        is_actor = is_limb | (_compute_overlap_ratios(labels, path_mask) > MIN_PATH_OVERLAP_RATIO)
        is_actor[0] = False
        actor_masks.append(is_actor.take(labels))
    return np.stack(actor_masks)


def _score_components(mask: np.ndarray, scores: np.ndarray, parameters: SegmentationParameters) -> _ScoredComponents:
    """Group one frame's foreground `mask` `[H, W]` into filled components, and sum the `scores` `[H, W]` in each."""
    short_side = min(mask.shape)
    filled_mask = close_mask(mask, parameters.closing_kernel_ratio * short_side).view(np.uint8)
    contours, _ = cv2.findContours(filled_mask, cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    cv2.drawContours(filled_mask, contours, -1, (1,), cv2.FILLED)  # An untextured actor may differ only at its edge.
    labels, boxes, _ = find_components(filled_mask)

    kernel = make_square_kernel(max(3, parameters.thin_structure_ratio * short_side))
    weights = parameters.thin_structure_weight * scores + cv2.morphologyEx(scores, cv2.MORPH_OPEN, kernel)
    strengths = np.bincount(labels[mask], weights[mask], len(boxes)).astype(float)
    scored_areas = np.bincount(labels[scores > 0], minlength=len(boxes))
    strengths[scored_areas < parameters.min_scored_area_ratio * np.bincount(labels[mask], minlength=len(boxes))] = 0
    return _ScoredComponents(labels, np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]]), strengths)


def _compute_persistent_strengths(
    frame_components: list[_ScoredComponents], index: int, parameters: SegmentationParameters
) -> np.ndarray:
    """Cap the strengths `[N]` of frame `index` at twice the nearby strength that two of its four neighbors reach."""
    components = frame_components[index]
    max_distance = parameters.match_distance_ratio * min(components.labels.shape)
    matched_strengths = []
    for neighbor in frame_components[max(0, index - 2) : index] + frame_components[index + 1 : index + 3]:
        candidates = np.argsort(neighbor.strengths)[-parameters.max_match_candidates :]
        boxes, other_boxes = components.boxes[:, None], neighbor.boxes[None, candidates]
        distances = np.maximum(boxes[..., :2] - other_boxes[..., 2:], other_boxes[..., :2] - boxes[..., 2:]).max(axis=2)
        matched_strengths.append(np.where(distances <= max_distance, neighbor.strengths[candidates], 0).max(axis=1))
    second_best = np.sort(matched_strengths, axis=0)[-2]
    return np.clip(2 * second_best, parameters.transient_weight * components.strengths, components.strengths)


def _compute_overlap_ratios(labels: np.ndarray, mask: np.ndarray) -> np.ndarray:
    """Compute the fraction `[N]` of each component of `labels` `[H, W]` that lies within `mask`."""
    areas = np.bincount(labels.ravel())
    return np.bincount(labels[mask], minlength=len(areas)) / areas.clip(min=1)


def _refine_contours(
    masks: Sequence[np.ndarray], frames: Sequence[np.ndarray], scale: float, parameters: SegmentationParameters
) -> None:
    """Remove the background pixels from the border of each mask of a fixed camera, in place.

    Args:
        scale: The factor by which `masks` were enlarged to the size of `frames`. The border is 1.5 times as wide.
    """
    union_mask = functools.reduce(np.logical_or, masks)
    if not union_mask.any():
        return
    region = get_bounding_region(union_mask, margin_px=1)
    crops = [frame[region] for frame in frames]
    differences = compute_median_differences(crops, [crops[index] for index in sample_background_indices(len(crops))])
    for mask, difference in zip(masks, differences, strict=True):
        is_above_halo = threshold_by_local_maximum(cv2.blur(difference, (3, 3)), parameters.halo_ratio, 3 * scale)
        mask[region] &= erode_mask(mask[region], 3 * scale) | is_above_halo
