"""Global motion estimation for a camera that shakes, pans or zooms: Lucas-Kanade tracking on a grid, then RANSAC.

The window sizes suit frames of up to about 200 pixels in height. A pose is the similarity transform `[3, 3]` from the
pixel coordinates of a frame to those of the first frame.
"""

import cv2
import numpy as np

from .image_ops import convert_to_gray

# Tracked points along the short side. A regular grid keeps a textured actor from attracting most of them.
GRID_POINT_COUNT = 14
TRACKING_WINDOW_PX = (15, 15)
# Largest mean difference between a point's window and its match, in the contrast-normalized image.
MAX_TRACKING_ERROR_LEVELS = 25
# Fewest tracked points, and fewest RANSAC inliers, from which a transform is estimated.
MIN_POINT_COUNT = 12
RANSAC_THRESHOLD_PX = 0.7
# Smallest fraction of the grid points that must be RANSAC inliers.
MIN_INLIER_RATIO = 0.1
# Mean level of a contrast-normalized image, and its nominal mean absolute deviation in levels.
NORMALIZED_MEAN_LEVEL = 128
NORMALIZED_CONTRAST_LEVELS = 40
# A point with a smaller displacement is stationary.
MAX_STATIONARY_SHIFT_PX = 0.25
# Stride over the grid in a first, coarse pass.
COARSE_GRID_STRIDE = 2
# If this fraction of the coarse grid is stationary, the camera is fixed and the full grid is skipped.
MIN_STATIONARY_POINT_RATIO = 0.6
# A frame becomes the new keyframe when it overlaps the current one by less than this fraction.
MIN_KEYFRAME_OVERLAP_RATIO = 0.6
# The poses are discarded if alignment worsens this many pixels for each one that it improves.
MAX_ALIGNMENT_ERROR_RATIO = 1.5


def estimate_camera_motion(frames: np.ndarray) -> np.ndarray:
    """Estimate the pose of each frame.

    Args:
        frames: uint8 RGB `[T, H, W, 3]`, in temporal order.

    Returns:
        Poses `[T, 3, 3]`. They are exactly the identity for a fixed camera, and if alignment worsens the match.

    Example:
        >>> scene = cv2.blur(np.random.default_rng(0).integers(0, 255, (96, 160, 3), np.uint8), (3, 3))
        >>> poses = estimate_camera_motion(np.stack([scene[:, left : left + 128] for left in (0, 5, 12)]))
        >>> poses[:, 0, 2].round().tolist()
        [0.0, 5.0, 12.0]
    """
    shape = frames.shape[1:3]
    textures = [_normalize_local_contrast(frame) for frame in frames]
    poses = [np.eye(3)]
    key_index = 0  # One keyframe is kept for as long as possible, since chained transforms accumulate error.
    for index, texture in enumerate(textures[1:], 1):
        transform = _estimate_transform(textures[key_index], texture, np.linalg.inv(poses[-1]) @ poses[key_index])
        if transform is None:
            key_index = index - 1
            translation = _estimate_translation(textures[key_index], texture)
            transform = _estimate_transform(textures[key_index], texture, translation)
        if transform is None:
            transform = np.eye(3)
        poses.append(poses[key_index] @ np.linalg.inv(transform))
        if compute_coverage_mask(transform, shape, shape).mean() < MIN_KEYFRAME_OVERLAP_RATIO:
            key_index = index
    if not is_camera_fixed(np.stack(poses)) and _is_alignment_worse(frames, poses):
        return make_identity_poses(len(frames))
    return np.stack(poses)


def make_identity_poses(frame_count: int) -> np.ndarray:
    """Make the poses `[frame_count, 3, 3]` of a fixed camera."""
    return np.stack([np.eye(3)] * frame_count)


def is_camera_fixed(poses: np.ndarray) -> bool:
    """Return whether all `poses` `[..., 3, 3]` are exactly the identity."""
    return bool((poses == np.eye(3)).all())


def convert_poses(poses: np.ndarray, transform: np.ndarray) -> np.ndarray:
    """Convert `poses` `[T, 3, 3]` to the coordinates of frames that were cropped or resized by `transform` `[3, 3]`."""
    if is_camera_fixed(poses):  # Rounding errors would make a fixed camera appear to move.
        return poses
    return transform @ poses @ np.linalg.inv(transform)


def compute_coverage_mask(transform: np.ndarray, shape: tuple[int, ...], target_shape: tuple[int, ...]) -> np.ndarray:
    """Mask the pixels of an image of `target_shape` onto which `transform` `[3, 3]` maps a frame of `shape`."""
    return cv2.warpAffine(np.ones(shape, np.uint8), transform[:2], target_shape[::-1], flags=cv2.INTER_NEAREST) > 0


def _is_alignment_worse(frames: np.ndarray, poses: list[np.ndarray]) -> bool:
    """Return whether the frames match the first one better unaligned.

    This happens in a scene without texture, where the only points that can be tracked lie on the actor.
    """
    first = convert_to_gray(frames[0])
    improved_count = worsened_count = 0
    for gray, pose in zip(map(convert_to_gray, frames[1:]), poses[1:], strict=True):
        aligned = cv2.warpAffine(gray, pose[:2], first.shape[::-1])
        overlap_mask = compute_coverage_mask(pose, first.shape, first.shape)
        improvement = (np.abs(gray - first) - np.abs(aligned - first))[overlap_mask]
        improved_count += int(np.count_nonzero(improvement > 0))
        worsened_count += int(np.count_nonzero(improvement < 0))
    return worsened_count > MAX_ALIGNMENT_ERROR_RATIO * improved_count


def _normalize_local_contrast(frame: np.ndarray) -> np.ndarray:
    """Extract a frame's texture, at uniform contrast and independent of the illumination; uint8 `[H, W]`."""
    gray = cv2.blur(convert_to_gray(frame), (2, 2))
    detail = gray - cv2.blur(gray, TRACKING_WINDOW_PX)
    contrast = cv2.blur(np.abs(detail), TRACKING_WINDOW_PX) + 1
    return (NORMALIZED_MEAN_LEVEL + NORMALIZED_CONTRAST_LEVELS * detail / contrast).clip(0, 255).astype(np.uint8)


def _estimate_translation(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Estimate a translation `[3, 3]` by phase correlation. It is coarse, but reaches further than point tracking."""
    (x, y), _ = cv2.phaseCorrelate(
        first.astype(np.float32) - NORMALIZED_MEAN_LEVEL, second.astype(np.float32) - NORMALIZED_MEAN_LEVEL
    )
    return np.array([[1, 0, x], [0, 1, y], [0, 0, 1]])


def _estimate_transform(first: np.ndarray, second: np.ndarray, initial_transform: np.ndarray) -> np.ndarray | None:
    """Estimate the similarity transform `[3, 3]` between two textures, or return None if too few points agree."""
    height, width = first.shape
    spacing = max(4, min(height, width) // GRID_POINT_COUNT)
    rows, columns = np.mgrid[spacing // 2 : height : spacing, spacing // 2 : width : spacing]
    grid = np.stack([columns, rows], axis=2).astype(np.float32)
    if rows.size < MIN_POINT_COUNT:
        return None
    if is_camera_fixed(initial_transform):
        coarse_points = grid[::COARSE_GRID_STRIDE, ::COARSE_GRID_STRIDE].reshape(-1, 2)
        stationary_count = _count_stationary_points(*_track_points(first, second, coarse_points, initial_transform))
        if stationary_count >= max(MIN_POINT_COUNT, MIN_STATIONARY_POINT_RATIO * len(coarse_points)):
            return np.eye(3)

    starts, ends = _track_points(first, second, grid.reshape(-1, 2), initial_transform)
    if len(starts) < MIN_POINT_COUNT:
        return None
    transform, inliers = cv2.estimateAffinePartial2D(starts, ends, ransacReprojThreshold=RANSAC_THRESHOLD_PX)
    if transform is None or inliers.sum() < max(MIN_POINT_COUNT, MIN_INLIER_RATIO * rows.size):
        return None
    # A large actor can supply the most inliers, so the camera is fixed unless they are twice the stationary points.
    if _count_stationary_points(starts, ends) >= 0.5 * inliers.sum():
        return np.eye(3)
    return np.vstack([transform, [0, 0, 1]])


def _track_points(
    first: np.ndarray, second: np.ndarray, starts: np.ndarray, initial_transform: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Track `starts` `[N, 2]` by pyramidal Lucas-Kanade. Return the positions in both textures of those found."""
    ends, status, errors = cv2.calcOpticalFlowPyrLK(
        first,
        second,
        starts,
        cv2.transform(starts[None], initial_transform[:2])[0],
        winSize=TRACKING_WINDOW_PX,
        criteria=(cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 10, 0.03),  # iterations, and step in pixels
        flags=cv2.OPTFLOW_USE_INITIAL_FLOW,
        minEigThreshold=1e-3,
    )
    is_tracked = (status.ravel() == 1) & (errors.ravel() < MAX_TRACKING_ERROR_LEVELS)
    return starts[is_tracked], ends[is_tracked]


def _count_stationary_points(starts: np.ndarray, ends: np.ndarray) -> int:
    return int((np.linalg.norm(ends - starts, axis=1) < MAX_STATIONARY_SHIFT_PX).sum())
