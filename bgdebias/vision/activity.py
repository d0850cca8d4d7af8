"""Temporal activity detection: the segments of a recording in which an actor is present, moving or at rest.

Background subtraction gives the foreground area of a few frames in each second, and thresholds on that series give
the segments. A recording is processed in blocks, so memory use does not grow with its length.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import cv2
import numpy as np

from ..utils.files import StrPath
from ..video.decoder import find_true_runs
from ..video.disk_cache import ARRAY_CODEC, disk_cached
from ..video.reader import VideoReader, frame_times, read_sampling_times, sample_uniform_indices
from ..video.timestamps import compute_time_scale, split_at_gaps
from .background_subtraction import (
    BackgroundParameters,
    fit_background_model,
    iter_foreground_masks,
    sample_background_indices,
)
from .camera_motion import estimate_camera_motion
from .frame_differencing import MOTION_SCORE_THRESHOLD, compute_motion_scores
from .frame_selection import find_frames_at
from .illumination import detect_low_contrast_frames
from .image_ops import THUMBNAIL_SHORT_SIDE_PX, compute_max_abs_channel
from .overlays import detect_startup, get_startup_indices

# Part of the cache and journal keys. Increment it when the foreground areas of a video may change.
FOREGROUND_AREA_VERSION = 2


@dataclass(frozen=True)
class ActivityParameters:
    """The thresholds of `detect_active_segments`. Pixels are those of a thumbnail, and a sample is a sampled frame."""

    background: BackgroundParameters = field(default_factory=BackgroundParameters)
    sampling_interval_seconds: float = 0.25
    # Largest number of samples that share one background model.
    block_sample_count: int = 512
    # Frame pairs in each block on which camera motion is estimated.
    camera_check_count: int = 7
    # The camera moves if its median shift over `background.motion_lag_frames` samples is larger.
    max_camera_shift_px: float = 1

    # Smallest foreground area, and smallest moving area, that indicates an actor.
    min_area_px: int = 4
    # A static foreground is a resting actor from this fraction of the area that moves before and after it, within
    # `neighbor_sample_count` samples. A smaller one is a trace, such as trampled grass.
    min_resting_area_ratio: float = 0.25
    neighbor_sample_count: int = 8
    # A shorter absence, as behind a tree, does not end a segment.
    max_absence_seconds: float = 1
    # A segment with less visible time is an insect or a flash.
    min_visible_seconds: float = 0.7
    # A clip up to this length may be trimmed to its action, so any motion in it counts as an actor.
    max_trimmed_seconds: float = 8


DEFAULT_PARAMETERS = ActivityParameters()


class ForegroundAreas(NamedTuple):
    """The foreground of N sampled frames.

    Attributes:
        frame_indices: The sampled frames, `[N]`.
        total: The count of foreground pixels in each, `[N]`.
        moving: The count of those that also differ from a nearby sample, `[N]`.
    """

    frame_indices: np.ndarray
    total: np.ndarray
    moving: np.ndarray


def detect_active_segments(path: StrPath, parameters: ActivityParameters = DEFAULT_PARAMETERS) -> list[range]:
    """Detect the segments in which an actor is present, as ascending ranges of frame indices.

    An actor that stays in one position throughout is part of the background, like a bush in the wind. The exception
    is a trimmed clip, in which frame differencing is consulted too.

    Example:
        >>> detect_active_segments("lens cap on.mp4")
        []
    """
    times, areas = _read_detection_times(path), measure_foreground_areas(path, parameters)
    sample_indices = areas.frame_indices
    # Sample i stands for the frames from boundaries[i] to boundaries[i + 1].
    boundaries = np.array([0, *(sample_indices[:-1] + sample_indices[1:] + 1) // 2, len(times) - 1])
    boundary_times = times[boundaries]
    is_present = _detect_presence(areas, parameters)
    if times[-1] <= parameters.max_trimmed_seconds:
        motion = compute_motion_scores(path)
        is_present |= (
            np.interp(frame_times(path)[sample_indices], motion.times, motion.scores) >= MOTION_SCORE_THRESHOLD
        )

    is_active = is_present.copy()
    for absence in find_true_runs(~is_present):
        is_interior = absence.start > 0 and absence.stop < len(is_present)
        if (
            is_interior
            and boundary_times[absence.stop] - boundary_times[absence.start] <= parameters.max_absence_seconds
        ):
            is_active[absence] = True
    visible_seconds = np.diff(boundary_times) * is_present
    runs = [run for run in find_true_runs(is_active) if visible_seconds[run].sum() >= parameters.min_visible_seconds]
    return [range(boundaries[run.start], boundaries[run.stop]) for run in runs]


def get_inactive_segments(active_segments: Sequence[range], frame_count: int) -> list[range]:
    """Return the complement of `active_segments` in a video of `frame_count` frames.

    Example:
        >>> get_inactive_segments([range(0, 10), range(30, 40)], 50)
        [range(10, 30), range(40, 50)]
    """
    starts = [0, *(segment.stop for segment in active_segments)]
    stops = [*(segment.start for segment in active_segments), frame_count]
    return [range(start, stop) for start, stop in zip(starts, stops, strict=True) if start < stop]


def measure_background_motion(
    path: StrPath, active_segments: Sequence[range], parameters: ActivityParameters = DEFAULT_PARAMETERS
) -> float:
    """Sum the seconds of the inactive segments that have continuous motion, from wind or from a stationary animal.

    Example:
        >>> measure_background_motion("lens cap on.mp4", [])
        0.0
    """
    times, motion = frame_times(path), compute_motion_scores(path)
    total_seconds = 0.0
    for segment in get_inactive_segments(active_segments, len(times) - 1):
        for segment_times in split_at_gaps(times, segment):
            start, end = segment_times[0], segment_times[-1]
            scores = motion.scores[slice(*np.searchsorted(motion.times, [start, end]))]
            is_moving = len(scores) > 0 and np.median(scores) >= MOTION_SCORE_THRESHOLD
            if is_moving and end - start > parameters.max_absence_seconds:
                total_seconds += float(end - start)
    return total_seconds


def _read_detection_times(path: StrPath) -> np.ndarray:
    """Read the frame times `[T + 1]` to which thresholds in seconds apply: without gaps, and with a burst slowed.

    A burst is a very short sequence of photographs; see `compute_time_scale`.
    """
    times = read_sampling_times(path)
    return times * compute_time_scale(float(times[-1]), len(times) - 1)


def _detect_presence(areas: ForegroundAreas, parameters: ActivityParameters) -> np.ndarray:
    """Return whether each sample shows an actor, as bool `[N]`.

    A static foreground counts only if it arrived or left by moving, which a patch of sunlight does not.
    """
    is_moving = areas.moving >= parameters.min_area_px
    areas_in_motion = areas.total * is_moving
    is_present = is_moving.copy()
    for run in find_true_runs((areas.total >= parameters.min_area_px) & ~is_moving):
        before = areas_in_motion[max(run.start - parameters.neighbor_sample_count, 0) : run.start]
        after = areas_in_motion[run.stop : run.stop + parameters.neighbor_sample_count]
        actor_area = min((neighbors.max() for neighbors in (before, after) if neighbors.any()), default=np.inf)
        is_present[run] = np.median(areas.total[run]) >= parameters.min_resting_area_ratio * actor_area
    return is_present


def measure_foreground_areas(path: StrPath, parameters: ActivityParameters = DEFAULT_PARAMETERS) -> ForegroundAreas:
    """Measure the foreground of a few frames in each second. Each block's result is cached on disk.

    Example:
        >>> measure_foreground_areas("lens cap on.mp4").total.max().item()
        0
    """
    times, interval = _read_detection_times(path), parameters.sampling_interval_seconds
    sample_indices = find_frames_at(times, np.arange(min(interval, times[-1]) / 2, times[-1], interval))
    blocks = np.array_split(sample_indices, math.ceil(len(sample_indices) / parameters.block_sample_count))
    reference_positions = sample_background_indices(len(sample_indices), parameters.background)
    read_reference_frames = functools.cache(lambda: _read_thumbnails(path, sample_indices[reference_positions]))

    def get_reference_frames(block_frames: np.ndarray) -> np.ndarray:
        return block_frames[reference_positions] if len(blocks) == 1 else read_reference_frames()

    block_areas = [
        _measure_block(path, block_index, parameters, frame_indices, get_reference_frames)
        for block_index, frame_indices in enumerate(blocks)
    ]
    return ForegroundAreas(sample_indices, *np.concatenate(block_areas).T)


@disk_cached("foreground areas", FOREGROUND_AREA_VERSION, ARRAY_CODEC, ignore=("frame_indices", "get_reference_frames"))
def _measure_block(
    path: StrPath,
    block_index: int,
    parameters: ActivityParameters,
    frame_indices: np.ndarray,
    get_reference_frames: Callable[[np.ndarray], np.ndarray],
) -> np.ndarray:
    """Decode one block for `count_foreground_pixels`. The last two arguments follow from the others."""
    frames = _read_thumbnails(path, frame_indices)
    splash_masks = []
    if block_index == 0:
        startup = detect_startup(_read_thumbnails(path, get_startup_indices(_read_detection_times(path))))
        splash_masks = startup.get_splash_masks(frame_indices)
    return count_foreground_pixels(frames, get_reference_frames(frames), splash_masks, parameters)


def _read_thumbnails(path: StrPath, frame_indices: np.ndarray) -> np.ndarray:
    return VideoReader(path).get_frames_at(frame_indices, short_side=THUMBNAIL_SHORT_SIDE_PX)


def count_foreground_pixels(
    frames: np.ndarray,
    reference_frames: np.ndarray,
    ignored_masks: Sequence[np.ndarray] = (),
    parameters: ActivityParameters = DEFAULT_PARAMETERS,
) -> np.ndarray:
    """Count the foreground pixels of each frame, and those of them that move.

    A moving camera has no background. It is taken to follow an actor, and all its pixels count.

    Args:
        frames: Thumbnails in temporal order, `[T, H, W, 3]`.
        reference_frames: Thumbnails from the whole recording, which may show the scene behind a resting actor.
        ignored_masks: For each of the leading frames, the pixels `[H, W]` that do not count.

    Returns:
        The foreground count and the moving count, int32 `[T, 2]`. Both are 0 for a low-contrast frame.

    Example:
        >>> frames = np.full((20, 96, 128, 3), 90, np.uint8)
        >>> frames[:, :, :20] = 200
        >>> frames[3:, 40:60, 60:80] = 10  # An animal rests there for most of the time.
        >>> total, moving = count_foreground_pixels(frames, frames).T
        >>> np.flatnonzero(total == 0).tolist(), np.flatnonzero(moving).tolist()
        ([0, 1, 2], [3, 4, 5])
    """
    counts = np.zeros((len(frames), 2), np.int32)
    valid_indices = np.flatnonzero(~detect_low_contrast_frames(frames))
    frames = frames[valid_indices]
    if _is_camera_moving(frames, parameters):
        counts[valid_indices] = frames.shape[1] * frames.shape[2]
        return counts

    model = fit_background_model(frames, parameters.background, reference_frames)
    lag = parameters.background.motion_lag_frames
    valid_ignored_masks = [ignored_masks[index] for index in valid_indices.tolist() if index < len(ignored_masks)]
    for index, mask in enumerate(iter_foreground_masks(frames, model, valid_ignored_masks)):
        if mask.any():
            neighbors = frames[[max(index - lag, 0), min(index + lag, len(frames) - 1)]].astype(np.float32)
            differences = [
                compute_max_abs_channel(cv2.blur(frames[index] - neighbor, (3, 3))) for neighbor in neighbors
            ]
            moving_mask = mask & (np.maximum(*differences) > model.tolerance)
            counts[valid_indices[index]] = mask.sum(), moving_mask.sum()
    return counts


def _is_camera_moving(frames: np.ndarray, parameters: ActivityParameters) -> bool:
    lag = parameters.background.motion_lag_frames
    if len(frames) <= lag:
        return False
    start_indices = sample_uniform_indices(parameters.camera_check_count, len(frames) - lag)
    shifts = [np.hypot(*estimate_camera_motion(frames[[index, index + lag]])[1, :2, 2]) for index in start_indices]
    return bool(np.median(shifts) > parameters.max_camera_shift_px)
