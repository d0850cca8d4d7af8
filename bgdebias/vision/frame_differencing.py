"""A streaming motion detector by frame differencing, which scores how much moves in a video, and when.

A few grayscale frames are sampled in each second, and cleared of rain and insects by a temporal minimum. Consecutive
samples are subtracted after histogram matching. A change counts as motion if it persists in one area over three
differences: a timestamp tick, a scene cut or the end of a splash screen causes one, and a flash or a raindrop two.

Unlike background subtraction, this misses an actor at rest. But it takes a tenth of the time, and holds two frames.
"""

import functools
import itertools
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from ..utils.files import StrPath
from ..video.conversion import rotate_upright
from ..video.disk_cache import JSON_CODEC, disk_cached
from ..video.fingerprint import ensure_file_unchanged
from ..video.packet_index import read_packet_index
from ..video.reader import LumaFrame, VideoReader
from ..video.timestamps import compute_frame_boundaries, compute_time_scale, list_gaps
from .illumination import compute_level_quantiles, match_histogram
from .image_ops import downsample_by_halving, make_square_kernel
from .overlays import get_text_bands

# Part of the cache and journal keys. Increment it when the scores of a video may change.
MOTION_SCORE_VERSION = 5
# The score from which something is taken to move. It is the midpoint of the scale, and not a tunable parameter:
# scores are normalized so that a change of `min_change` gets this value.
MOTION_SCORE_THRESHOLD = 0.5


@dataclass(frozen=True)
class FrameDifferencingParameters:
    """The thresholds of `compute_motion_scores`. A change map is a coarse grid of cells with values from 0 to 1."""

    sampling_interval_seconds: float = 0.25
    # A sample merges consecutive frames over at least the first time, in which a raindrop moves on, and at most the
    # second, in which an animal does not.
    min_merge_seconds: float = 0.11
    max_merge_seconds: float = 0.21
    max_merged_frames: int = 8
    # Largest width of a raindrop, as a fraction of the short side.
    max_raindrop_ratio: float = 0.05
    # Frames are halved until their short side is below this.
    short_side_limit_px: int = 288
    # From this frame rate on, the decoder skips non-reference frames. A slower video has none to spare.
    min_skipping_fps: float = 20

    # The tolerance of a difference is the sum of four terms: a constant, a fraction of the frame's contrast, a multiple
    # of the mean compensated difference, and a fraction of the mean raw difference for inexact histogram matching.
    noise_floor_levels: float = 2
    min_contrast_ratio: float = 0.03
    noise_factor: float = 4
    matching_error_ratio: float = 0.2
    # A pixel adds at most this to the mean compensated difference, so that a large actor does not mask itself.
    max_noise_levels: float = 24
    # If two frames differ in contrast by a larger factor, one is a flash or is not yet lit, and the pair is skipped.
    max_contrast_factor: float = 2
    # A pixel's change saturates at this multiple of the tolerance.
    saturation_factor: float = 4
    # Size of a timestamp's digit, as a fraction of the frame height.
    digit_size_ratio: float = 1 / 24
    # Cells of a change map along the short side.
    grid_cell_count: int = 32

    # Smallest persistent change of a cell that counts as motion.
    min_change: float = 0.005
    # Consecutive change maps over which a change must persist.
    persistence_count: int = 3
    # Changes in adjacent cells count in full, those within `max_distance_cells` get `distant_weight`, and all others
    # `unrelated_weight`. A running animal leaves its changes far apart, but so does rain.
    max_distance_cells: int = 2
    distant_weight: float = 0.4
    unrelated_weight: float = 0.05
    # Rows at the top and at the bottom of a change map in which a column is ignored if it changes for
    # `max_border_duty_ratio` of the time, like a running counter or foliage.
    border_row_count: int = 5
    max_border_duty_ratio: float = 0.3


DEFAULT_PARAMETERS = FrameDifferencingParameters()


class MotionScores(NamedTuple):
    """The amount of motion in a video over time. All times are seconds from its first frame.

    Attributes:
        duration: The length of the video without its gaps.
        times: Ascending times, about four in a second, `[N]`.
        scores: The motion score at each time, from 0 to 1, `[N]`.
        gaps: The start and the end of each pause of the recorder.
        is_rate_known: False if the video has no frame rate, so that all times are nominal.
    """

    duration: float
    times: np.ndarray
    scores: np.ndarray
    gaps: list[list[float]]
    is_rate_known: bool

    @property
    def max_score(self) -> float:
        return float(self.scores.max(initial=0))

    @property
    def motion_interval(self) -> tuple[float, float] | None:
        """The start of the first motion and the end of the last, or None if nothing moves."""
        moving_indices = np.flatnonzero(self.scores >= MOTION_SCORE_THRESHOLD)
        if not len(moving_indices):
            return None
        end_time = self.duration + sum(end - start for start, end in self.gaps)
        boundaries = [0, *(self.times[:-1] + self.times[1:]) / 2, end_time]
        start, end = float(boundaries[moving_indices[0]]), float(boundaries[moving_indices[-1] + 1])
        for gap_start, gap_end in self.gaps:
            start = gap_end if gap_start < start < gap_end else start
            end = gap_start if gap_start < end < gap_end else end
        return start, end


class GrayFrame(NamedTuple):
    """A sampled frame, uint8 `[H, W]`, and its `time` in seconds on the clock of `PacketIndex.seconds`."""

    time: float
    image: np.ndarray


class FrameHistogram(NamedTuple):
    """A grayscale frame with the statistics that `compute_frame_difference` needs.

    Attributes:
        image: uint8 `[H, W]`.
        quantiles: Its cumulative histogram, `[256]`.
        contrast: The range from its 2nd to its 98th percentile, in levels.
    """

    image: np.ndarray
    quantiles: np.ndarray
    contrast: int

    @classmethod
    def from_image(cls, image: np.ndarray) -> "FrameHistogram":
        quantiles = compute_level_quantiles(image)
        shadow_level, highlight_level = np.searchsorted(quantiles, [0.02, 0.98])
        return cls(image, quantiles, int(highlight_level - shadow_level))


def compute_motion_scores(path: StrPath, parameters: FrameDifferencingParameters = DEFAULT_PARAMETERS) -> MotionScores:
    """Score the motion in a video over time. The result is cached on disk, so a second call decodes nothing.

    Raises:
        VideoError: The file is missing, empty, truncated, undecodable or beyond the size limits.

    Example:
        >>> motion = compute_motion_scores("lens cap on.mp4")
        >>> motion.max_score, motion.motion_interval
        (0.0, None)
    """
    duration, times, scores, gaps, is_rate_known = _score_video(path, parameters)
    return MotionScores(duration, np.array(times), np.array(scores), gaps, is_rate_known)


@disk_cached("motion scores", MOTION_SCORE_VERSION, JSON_CODEC)
def _score_video(
    path: StrPath, parameters: FrameDifferencingParameters
) -> tuple[float, list[float], list[float], list[list[float]], bool]:
    """Compute the fields of `MotionScores`, as JSON values."""
    with ensure_file_unchanged(path):
        packets = read_packet_index(path)
        sample_times, changes = compute_persistent_changes(iter_denoised_frames(path, parameters), parameters)
    displayed_times = packets.seconds[packets.seconds >= sample_times[0] - 1e-6]  # An edit list may hide some frames.
    frame_times = compute_frame_boundaries(displayed_times, default_step=1 / packets.fps)
    gaps = [list(gap) for gap in list_gaps(frame_times)]
    duration = float(frame_times[-1]) - sum(end - start for start, end in gaps)
    sample_times = sample_times - sample_times[0]
    # A change across a gap is a scene cut, and belongs to no recorded time.
    is_continuous = np.diff(np.searchsorted([start for start, _ in gaps], sample_times)) == 0
    times, changes = ((sample_times[:-1] + sample_times[1:]) / 2)[is_continuous], changes[is_continuous]
    if not len(changes):
        times, changes = np.array([duration / 2]), np.zeros(1)
    scores = (changes / (changes + parameters.min_change)).round(4)
    return round(duration, 6), times.round(3).tolist(), scores.tolist(), gaps, packets.is_rate_known


def iter_denoised_frames(
    path: StrPath, parameters: FrameDifferencingParameters = DEFAULT_PARAMETERS
) -> Iterator[GrayFrame]:
    """Yield a small, upright frame without rain for each sampling interval that has one. All are of one size.

    Example:
        >>> frames = list(iter_denoised_frames("clip.mp4"))
        >>> len(frames), frames[0].image.shape
        (16, (48, 64))
    """
    reader, packets = VideoReader(path), read_packet_index(path)
    time_scale = compute_time_scale(float(np.ptp(packets.seconds)) + 1 / packets.fps, packets.packet_count)
    if reader.is_directory and not packets.is_rate_known:  # Each photograph is a sample, however many there are.
        time_scale = parameters.sampling_interval_seconds * packets.fps
    frames = reader.iter_gray_frames(
        _select_intra_frames(packets.seconds * time_scale, parameters),
        skip_nonreference=packets.fps / time_scale >= parameters.min_skipping_fps,
    )
    size = None
    for group in _group_frames((frame._replace(seconds=frame.seconds * time_scale) for frame in frames), parameters):
        image = rotate_upright(remove_rain([frame.image for frame in group], parameters), group[0].display_matrix)
        size = size or image.shape[::-1]
        yield GrayFrame(group[0].seconds / time_scale, cv2.resize(image, size))


def _select_intra_frames(times: np.ndarray, parameters: FrameDifferencingParameters) -> np.ndarray:
    """Select the frames `[N]` to decode where each is coded on its own: the first in each third of an interval."""
    third_indices = (3 * (times - times.min()) / parameters.sampling_interval_seconds + 1e-6).astype(int)
    return np.diff(third_indices, prepend=-1) != 0


def _group_frames(frames: Iterator[LumaFrame], parameters: FrameDifferencingParameters) -> Iterator[list[LumaFrame]]:
    """Yield the first few frames of each sampling interval."""
    first_frame = next(frames)
    group, group_interval_index = [first_frame], 0
    for previous_frame, frame in itertools.pairwise(itertools.chain([first_frame], frames)):
        if group:
            elapsed_seconds = frame.seconds - group[0].seconds
            if elapsed_seconds <= parameters.max_merge_seconds and frame.image.shape == group[0].image.shape:
                group.append(frame)
            if elapsed_seconds < parameters.min_merge_seconds and len(group) < parameters.max_merged_frames:
                continue
            yield group
            group = []
        interval_index = int((frame.seconds - first_frame.seconds) / parameters.sampling_interval_seconds + 1e-6)
        if interval_index > group_interval_index:
            group, group_interval_index = [frame], interval_index
            if frame.seconds - previous_frame.seconds > parameters.max_merge_seconds:  # too slow a video for merging
                yield group
                group = []
    if group and group_interval_index == 0:  # Any later incomplete group is dropped, since it would show the rain.
        yield group


def remove_rain(
    images: Sequence[np.ndarray], parameters: FrameDifferencingParameters = DEFAULT_PARAMETERS
) -> np.ndarray:
    """Merge a few consecutive uint8 frames `[H, W]` into one small frame, without what is bright, brief and thin.

    The temporal minimum removes all that is bright and brief. Morphological opening then restores its wide parts.

    Example:
        >>> frames = np.zeros((3, 96, 128), np.uint8)
        >>> for index, frame in enumerate(frames):  # A drop falls, and an animal runs.
        ...     frame[16 * index :][:16, 20:22] = frame[50:70, 30 * index :][:, :20] = 255
        >>> int(np.count_nonzero(remove_rain(list(frames))))
        400
    """
    minimum = downsample_by_halving(functools.reduce(cv2.min, images), parameters.short_side_limit_px)
    darkest_image = min(images, key=lambda image: cv2.mean(image[::16])[0])  # This avoids a frame with a flash.
    transient = cv2.subtract(downsample_by_halving(darkest_image, parameters.short_side_limit_px), minimum)
    kernel = make_square_kernel(max(3, parameters.max_raindrop_ratio * min(transient.shape)))
    return cv2.add(minimum, cv2.morphologyEx(transient, cv2.MORPH_OPEN, kernel))


def compute_frame_difference(
    first: FrameHistogram, second: FrameHistogram, parameters: FrameDifferencingParameters = DEFAULT_PARAMETERS
) -> np.ndarray:
    """Compute the change between two frames that illumination, noise and trembling foliage do not explain.

    Returns:
        A change map, float32 `[rows, columns]`.

    Example:
        >>> scene = np.tile(np.arange(40, 168, dtype=np.uint8), (96, 1))
        >>> with_actor = scene.copy()
        >>> with_actor[30:50, 90:110] = 50
        >>> first, *others = map(FrameHistogram.from_image, (scene, scene + 30, with_actor))
        >>> [bool(compute_frame_difference(first, other).any()) for other in others]
        [False, True]
    """
    # Match the frame with more contrast to the other, since clipping cannot be undone.
    target, source = sorted((first, second), key=lambda frame: frame.contrast)
    matched = match_histogram(source.image, source.quantiles, target.quantiles)
    raw_difference = cv2.absdiff(source.image, target.image)
    # An overlay keeps its level under any illumination, so the raw difference is an upper bound.
    difference = cv2.min(raw_difference, cv2.absdiff(matched, target.image))
    noise_level = cv2.mean(cv2.threshold(difference, parameters.max_noise_levels, 0, cv2.THRESH_TRUNC)[1])[0]
    tolerance = (
        parameters.noise_floor_levels
        + parameters.min_contrast_ratio * target.contrast
        + parameters.noise_factor * noise_level
        + parameters.matching_error_ratio * cv2.mean(raw_difference)[0]
    )
    grid_scale = parameters.grid_cell_count / min(difference.shape)
    row_count, column_count = (round(grid_scale * side) for side in difference.shape)
    is_comparable = source.contrast <= parameters.max_contrast_factor * target.contrast + parameters.noise_floor_levels
    if not is_comparable or difference.max() <= tolerance:
        return np.zeros((row_count, column_count), np.float32)

    range_excess = cv2.max(
        _compute_range_excess(matched, target.image, parameters),
        _compute_range_excess(target.image, matched, parameters),
    )
    excess = cv2.subtract(cv2.min(difference, range_excess), np.full_like(difference, min(255, round(tolerance))))
    excess = cv2.convertScaleAbs(excess, alpha=255 / (parameters.saturation_factor * tolerance))
    excess = downsample_by_halving(excess, 2 * parameters.grid_cell_count)
    change_map = cv2.resize(excess, (column_count, row_count), interpolation=cv2.INTER_AREA).astype(np.float32) / 255
    return cv2.GaussianBlur(change_map, (3, 3), 0)


def _compute_range_excess(
    image: np.ndarray, reference: np.ndarray, parameters: FrameDifferencingParameters
) -> np.ndarray:
    """Compute the levels by which each pixel of `image` lies outside the local range of `reference`.

    This ignores a trembling leaf, which only shifts its levels by a pixel. In the text bands the neighborhood is
    larger, so that the range includes both the digits of a timestamp and their background.
    """
    kernel, digit_kernel = make_square_kernel(3), make_square_kernel(parameters.digit_size_ratio * len(reference))
    minimum, maximum = cv2.erode(reference, kernel), cv2.dilate(reference, kernel)
    for rows in get_text_bands(len(reference)):
        minimum[rows], maximum[rows] = cv2.erode(minimum[rows], digit_kernel), cv2.dilate(maximum[rows], digit_kernel)
    return cv2.max(cv2.subtract(image, maximum), cv2.subtract(minimum, image))


def compute_persistent_changes(
    frames: Iterable[GrayFrame], parameters: FrameDifferencingParameters = DEFAULT_PARAMETERS
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract consecutive frames, and keep the changes that persist over several differences.

    Returns:
        The time of each frame `[N]`, and the strongest persistent change to the next frame, from 0 to 1, `[N - 1]`.

    Example:
        >>> times, changes = compute_persistent_changes(iter_denoised_frames("clip.mp4"))
        >>> len(times), len(changes)
        (16, 15)
    """

    def reduce_to_bands(change_map: np.ndarray) -> np.ndarray:
        """Take the maximum of each column in the top border, the center and the bottom border; `[3, columns]`."""
        border = parameters.border_row_count
        return np.maximum.reduceat(change_map, [0, border, len(change_map) - border])

    times, changed_bands, persistent_bands = [], [], []  # Only bands are kept, since a video may be long.
    histograms: deque[FrameHistogram] = deque(maxlen=2)
    change_maps: deque[np.ndarray] = deque(maxlen=parameters.persistence_count)
    for frame in frames:
        times.append(frame.time)
        histograms.append(FrameHistogram.from_image(frame.image))
        if len(histograms) == 2:
            change_maps.append(compute_frame_difference(histograms[0], histograms[1], parameters))
            changed_bands.append(reduce_to_bands(_dilate_map(change_maps[-1], parameters.max_distance_cells)) > 0)
        if len(change_maps) == parameters.persistence_count:
            persistent_bands.append(reduce_to_bands(_intersect_maps(change_maps, parameters)))
    if not change_maps:
        return np.array(times), np.empty(0)
    if not persistent_bands:  # A video that is too short for a full window must not count as empty.
        persistent_bands.append(reduce_to_bands(_intersect_maps(change_maps, parameters)))

    is_included = np.mean(changed_bands, axis=0) < parameters.max_border_duty_ratio
    is_included[1] = True  # In the center, an animal may move throughout the video.
    window_changes = np.array([bands[is_included].max() for bands in persistent_bands])
    # Each difference gets the maximum over the windows that contain it.
    window_size = len(change_maps)
    windows = np.lib.stride_tricks.sliding_window_view(np.pad(window_changes, window_size - 1), window_size)
    return np.array(times), windows.max(axis=1).astype(float)


def _intersect_maps(change_maps: Sequence[np.ndarray], parameters: FrameDifferencingParameters) -> np.ndarray:
    """Keep as much of the middle map's change as all other maps have too, weighted by their distance."""
    middle_map, border = change_maps[len(change_maps) // 2], parameters.border_row_count
    unrelated_change = min(change_map[border:-border].max() for change_map in change_maps)
    intersection = np.full_like(middle_map, parameters.unrelated_weight * unrelated_change)
    if all(change_map.any() for change_map in change_maps):  # a shortcut, since most maps are empty
        for distance, weight in ((1, 1), (parameters.max_distance_cells, parameters.distant_weight)):
            dilated_maps = [_dilate_map(change_map, distance) for change_map in change_maps]
            intersection = np.maximum(intersection, weight * np.minimum.reduce([middle_map, *dilated_maps]))
    return intersection


def _dilate_map(change_map: np.ndarray, radius_cells: int) -> np.ndarray:
    return cv2.dilate(change_map, make_square_kernel(2 * radius_cells + 1))
