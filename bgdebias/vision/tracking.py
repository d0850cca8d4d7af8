"""Crop boxes from actor masks: one box for a whole clip, or a box of constant size that tracks the main actor."""

from typing import NamedTuple

import numpy as np

from ..errors import InputError
from .image_ops import dilate_mask, find_components

# Padding on each side of a fixed box and of a tracking box, as a fraction of the actor's extent.
DEFAULT_MARGIN_RATIO = 0.1
TRACK_MARGIN_RATIO = 0.15
# Smallest box, as a fraction of the frame's short side. The masks of a stationary actor may cover only an arm.
DEFAULT_MIN_SIDE_RATIO = 0.4
# Smallest box around an actor that travels, as a fraction of the frame's short side.
MIN_TRAVELING_SIDE_RATIO = 0.25
# Smallest tracking box. A smaller crop would only be enlarged again.
MIN_TRACK_SIDE_PX = 96
# Masks are subsampled to about this many grid points along the short side.
GRID_POINT_COUNT = 90
# A path is a connected area of the union of all masks. Paths within this many grid points belong to one actor.
PATH_MERGE_KERNEL_SIZE = 7
# An actor with less than this fraction of the largest actor's area is not tracked.
MIN_ACTOR_AREA_RATIO = 1 / 3
# Standard deviation of the temporal smoothing, as a fraction of the clip. It is long enough to ignore hops.
SMOOTHING_SIGMA_RATIO = 1 / 4
# The box stays in place while the actor moves by less than this fraction of its own size.
DEAD_ZONE_RATIO = 0.4
# A displacement below this fraction of the frame's short side is the swing of a limb, and not travel.
MIN_TRAVEL_RATIO = 0.08
# Percentiles over the frames: of the actor's size, for the dead zone, and of its extent, for the box size.
ACTOR_SIZE_PERCENTILE = 75
BOX_EXTENT_PERCENTILE = 80


class Box(NamedTuple):
    """A rectangle in pixels. `right` and `bottom` are exclusive, as in a slice."""

    left: int
    top: int
    right: int
    bottom: int


def actor_box(masks: np.ndarray, margin: float = DEFAULT_MARGIN_RATIO, min_side: float = DEFAULT_MIN_SIDE_RATIO) -> Box:
    """Compute one crop box around the union of all masks.

    Args:
        masks: bool `[T, H, W]`.
        margin: The padding on each side, as a fraction of the longer side of the union.
        min_side: The smallest side, as a fraction of the frame's short side.

    Returns:
        A square, unless that would be higher or wider than the frame. At a border it is shifted inward. Empty masks
        give the whole frame.

    Raises:
        InputError: `masks` has another type or rank, `margin` is negative, or `min_side` is outside `[0, 1]`.

    Example:
        >>> masks = np.zeros((2, 100, 200), bool)
        >>> masks[0, 40:60, 50:60] = masks[1, 40:60, 90:100] = True
        >>> actor_box(masks)
        Box(left=45, top=20, right=105, bottom=80)
    """
    masks = np.asarray(masks)
    if masks.dtype != bool or masks.ndim != 3:
        raise InputError(f"actor_box takes bool masks [T, H, W], got {masks.dtype} {list(masks.shape)}")
    if margin < 0 or not 0 <= min_side <= 1:
        raise InputError(f"margin must be 0 or more, and min_side between 0 and 1; got {margin!r} and {min_side!r}")
    height, width = masks.shape[1:]
    union_mask = np.logical_or.reduce(masks)
    if not union_mask.any():
        return Box(0, 0, width, height)
    rows, columns = np.flatnonzero(union_mask.any(axis=1)), np.flatnonzero(union_mask.any(axis=0))
    extent = max(np.ptp(rows), np.ptp(columns)) + 1
    side = round(max(extent * (1 + 2 * margin), min_side * min(height, width)))
    left, right = _center_interval(columns, side, width)
    top, bottom = _center_interval(rows, side, height)
    return Box(left, top, right, bottom)


def _center_interval(positions: np.ndarray, length: int, limit: int) -> tuple[int, int]:
    """Return the start and end of an interval of `length` around the sorted `positions`, within `[0, limit]`."""
    length = min(length, limit)
    start = int(np.clip((positions[0] + positions[-1] + 1 - length) // 2, 0, limit - length))
    return start, start + length


def track_actor(masks: np.ndarray, box_count: int) -> list[Box]:
    """Compute boxes of one size that follow the main actor along a smoothed trajectory.

    Args:
        masks: bool `[T, H, W]`, not all empty.
        box_count: The number of boxes, uniformly spaced in time. Mask `t` corresponds to box `t * box_count / T`.

    Returns:
        `box_count` boxes within the frame. They are square, unless the frame's width or height limits them.

    Example:
        >>> masks = np.zeros((8, 200, 800), bool)
        >>> for index, mask in enumerate(masks):
        ...     mask[80:120, 100 + 80 * index : 120 + 80 * index] = True
        >>> boxes = track_actor(masks, box_count=8)
        >>> boxes[0].right < 200, boxes[-1].left > 600
        (True, True)
    """
    frame_count, height, width = masks.shape
    short_side = min(height, width)
    stride = max(1, short_side // GRID_POINT_COUNT)
    if not masks[:, ::stride, ::stride].any():
        stride = 1
    grid_masks = _remove_minor_actors(masks[:, ::stride, ::stride])
    frame_indices = np.flatnonzero(grid_masks.any(axis=(1, 2)))
    corners = stride * np.stack([_compute_robust_corners(grid_masks[index]) for index in frame_indices])  # [N, 2, 2]

    areas = grid_masks[frame_indices].sum(axis=(1, 2))
    trajectory = _smooth_trajectory(frame_indices, corners.mean(axis=1), areas, frame_count)
    dead_zone = DEAD_ZONE_RATIO * np.percentile(np.ptp(corners, axis=1).max(axis=1), ACTOR_SIZE_PERCENTILE)
    is_traveling = np.ptp(trajectory, axis=0).max() > max(dead_zone, MIN_TRAVEL_RATIO * short_side)
    min_side = (MIN_TRAVELING_SIDE_RATIO if is_traveling else DEFAULT_MIN_SIDE_RATIO) * short_side
    trajectory = _apply_dead_zone(trajectory, dead_zone)
    half_extents = np.abs(corners - trajectory[frame_indices, None]).max(axis=(1, 2))
    extent = 2 * np.percentile(half_extents, BOX_EXTENT_PERCENTILE)
    side = max(extent * (1 + 2 * TRACK_MARGIN_RATIO), min_side, MIN_TRACK_SIDE_PX)
    size = np.minimum(round(side), [width, height])

    box_times = np.arange(box_count) * frame_count / box_count
    centers = np.stack([np.interp(box_times, np.arange(frame_count), axis) for axis in trajectory.T], axis=1)
    origins = np.clip(centers - size / 2, 0, [width, height] - size).round().astype(int)
    return [Box(*origin.tolist(), *(origin + size).tolist()) for origin in origins]


def _remove_minor_actors(masks: np.ndarray) -> np.ndarray:
    """Clear from `masks` `[T, H, W]` the paths whose total area is much smaller than that of the largest."""
    frame_counts = masks.sum(axis=0)
    path_labels = find_components(dilate_mask(frame_counts > 0, PATH_MERGE_KERNEL_SIZE)).labels
    areas = np.bincount(path_labels.ravel(), frame_counts.ravel())
    return masks & (areas >= MIN_ACTOR_AREA_RATIO * areas.max())[path_labels]


def _compute_robust_corners(mask: np.ndarray) -> np.ndarray:
    """Compute `[[left, top], [right, bottom]]` of a mask by percentiles, which ignore a few stray pixels."""
    rows, columns = np.nonzero(mask)
    top_left, bottom_right = np.percentile(np.stack([columns, rows], axis=1), [2, 98], axis=0)
    return np.stack([top_left, bottom_right + 1])


def _smooth_trajectory(
    frame_indices: np.ndarray, centers: np.ndarray, areas: np.ndarray, frame_count: int
) -> np.ndarray:
    """Estimate the actor's position in every frame by local linear regression, which does not lag like a moving mean.

    Args:
        frame_indices: The N frames in which the actor is visible.
        centers: Its x and y in those frames, `[N, 2]`.
        areas: The weights of the observations, `[N]`.

    Returns:
        The x and y in pixels, `[frame_count, 2]`.
    """
    trajectory = []
    for index in range(frame_count):
        offsets = (frame_indices - index) / frame_count
        weights = areas * np.exp(-((offsets / SMOOTHING_SIGMA_RATIO) ** 2) / 2)
        weights /= weights.sum()
        mean_offset, mean_center = weights @ offsets, weights @ centers
        variance = weights @ (offsets - mean_offset) ** 2 + 1e-3  # A single observation then gives zero velocity.
        velocity = (weights * (offsets - mean_offset)) @ centers / variance
        trajectory.append(mean_center - velocity * mean_offset)
    return np.array(trajectory)


def _apply_dead_zone(trajectory: np.ndarray, dead_zone_px: float) -> np.ndarray:
    """Shrink the range of `trajectory` `[T, 2]` by `dead_zone_px` along each axis, so that small motion vanishes."""
    center = (trajectory.min(axis=0) + trajectory.max(axis=0)) / 2
    scale = 1 - dead_zone_px / np.ptp(trajectory, axis=0).clip(min=dead_zone_px)
    return center + scale * (trajectory - center)
