"""Selection of the active frames of a long, mostly empty clip: those with the largest foreground area."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from ..utils.files import StrPath
from ..video.disk_cache import MASK_CODEC, disk_cached
from ..video.images import IMAGE_SUFFIXES
from ..video.reader import VideoReader, read_sampling_times
from .background_subtraction import BackgroundParameters, fit_background_model, iter_foreground_masks
from .illumination import detect_low_contrast_frames
from .image_ops import THUMBNAIL_SHORT_SIDE_PX
from .overlays import detect_startup, get_startup_indices

# Part of the cache and journal keys. Increment it when the active frames of a clip may change.
FRAME_SELECTION_VERSION = 1
# Tolerances for rounding errors, in comparisons of timestamps and of summed frame durations.
TIME_EPSILON_SECONDS = 1e-6
DURATION_EPSILON_SECONDS = 1e-3
# A frame matches `empty_clip` if its foreground area is at most this fraction of the clip's largest.
MAX_EMPTY_AREA_RATIO = 1 / 8
# The startup is excluded if this fraction of the selected frames remains, even if the remainder is short.
MIN_REMAINING_FRAME_RATIO = 0.75


@dataclass(frozen=True)
class FrameSelectionParameters:
    """The thresholds of `select_active_frames`. Areas are in pixels of a thumbnail."""

    background: BackgroundParameters = field(default_factory=BackgroundParameters)
    # A clip up to this length is taken to be trimmed to its action.
    max_trimmed_seconds: float = 8
    sampling_interval_seconds: float = 0.5
    max_sampled_frames: int = 2400
    # Smallest foreground area of an active frame, absolute and as a fraction of the clip's peak.
    min_area_px: int = 4
    min_peak_ratio: float = 1 / 4
    # A selection is extended to this duration, and to this frame count however low the frame rate is.
    min_seconds: float = 1
    min_frame_count: int = 4
    # Duration of the selection from a clip in which no frame is active.
    empty_clip_seconds: float = 2


DEFAULT_PARAMETERS = FrameSelectionParameters()


def select_active_frames(
    path: StrPath,
    span: range,
    empty_clip: StrPath | None = None,
    parameters: FrameSelectionParameters = DEFAULT_PARAMETERS,
) -> np.ndarray:
    """Select the frames that show an actor. The result is cached on disk.

    If no frame is active, a short segment is selected anyway, so that an empty clip is sampled at the same pace as an
    action. A clip of at most `max_trimmed_seconds` keeps all its frames, except for the camera's startup: the leading
    blank frames and splash screen.

    Args:
        span: The frame indices to select from.
        empty_clip: A clip of the same scene without an actor, from which to estimate the background.

    Returns:
        Ascending frame indices, `[N]`.
    """
    if len(span) <= parameters.min_frame_count:
        return np.array(span)
    return span.start + np.flatnonzero(_compute_active_mask(path, span, empty_clip or None, parameters))


def read_span_times(path: StrPath, span: range) -> np.ndarray:
    """Read the start of each frame of `span` and the end of the last, in seconds from the first, without gaps."""
    times = read_sampling_times(path)[span.start : span.stop + 1]
    return times - times[0]


def sample_frames_by_time(times: np.ndarray, parameters: FrameSelectionParameters = DEFAULT_PARAMETERS) -> np.ndarray:
    """Return the indices of frames that are uniformly spaced in time, given the frame `times` `[T + 1]` from 0."""
    count = int(np.clip(round(times[-1] / parameters.sampling_interval_seconds), 1, parameters.max_sampled_frames))
    return find_frames_at(times, (np.arange(count) + 0.5) * times[-1] / count + TIME_EPSILON_SECONDS)


def find_frames_at(times: np.ndarray, query_times: np.ndarray) -> np.ndarray:
    """Return the distinct indices of the frames on display at `query_times`, given the frame `times` `[T + 1]`."""
    return np.unique(np.searchsorted(times[:-1], query_times, side="right") - 1)


@disk_cached("active frames", FRAME_SELECTION_VERSION, MASK_CODEC, file_parameters=("path", "empty_clip"))
def _compute_active_mask(
    path: StrPath, span: range, empty_clip: StrPath | None, parameters: FrameSelectionParameters
) -> np.ndarray:
    """Compute whether each frame of `span` is active, as bool `[T]`."""
    reader, times, indices = VideoReader(path), read_span_times(path, span), np.arange(len(span))
    is_trimmed = times[-1] <= parameters.max_trimmed_seconds + DURATION_EPSILON_SECONDS
    sample_indices = indices[:0] if is_trimmed else sample_frames_by_time(times, parameters)
    startup_indices = get_startup_indices(times) if span.start == 0 else indices[:0]
    if is_trimmed and not len(startup_indices):
        return np.ones(len(span), bool)
    if len(span) == reader.metadata.frame_count:
        reader.preload_frames()  # The caller reads the selected frames next.
    requested_indices = span.start + np.concatenate([startup_indices, sample_indices])
    thumbnails = reader.get_frames_at(requested_indices, short_side=THUMBNAIL_SHORT_SIDE_PX)
    startup = detect_startup(thumbnails[: max(1, len(startup_indices))])  # A single frame has no startup.
    if is_trimmed:
        return _exclude_startup(indices >= startup.blank_frame_count, startup.end_index, times, parameters)

    samples = thumbnails[len(startup_indices) :]
    is_valid_sample = ~detect_low_contrast_frames(samples) & (sample_indices >= startup.blank_frame_count)
    if not is_valid_sample.any():
        return np.ones(len(span), bool)
    areas = np.zeros(len(samples), int)
    splash_masks = startup.get_splash_masks(sample_indices[is_valid_sample])
    areas[is_valid_sample] = _measure_areas(samples[is_valid_sample], splash_masks, empty_clip, parameters.background)

    # Cap the peak at twice the second-largest area, so that one outlier frame cannot raise the threshold.
    peak_area = min(areas.max(), 2 * np.sort(areas)[-2:][0])
    is_active_sample = areas >= max(parameters.min_peak_ratio * peak_area, parameters.min_area_px)
    sample_boundaries = (times[sample_indices[:-1]] + times[sample_indices[1:]]) / 2
    nearest_sample = np.searchsorted(sample_boundaries, times[:-1] + TIME_EPSILON_SECONDS)
    is_valid = is_valid_sample[nearest_sample] & (indices >= startup.blank_frame_count)
    is_valid[0] &= span.start > 0  # Many cameras draw text on their first frame, and a long clip can spare it.
    is_active = _exclude_startup(is_active_sample[nearest_sample] & is_valid, startup.end_index, times, parameters)
    if _is_long_enough(is_active, times, parameters):
        return is_active

    peak_time = times[sample_indices[np.where(is_valid_sample, areas, -1).argmax()]]
    duration = parameters.min_seconds if is_active.any() else parameters.empty_clip_seconds
    is_candidate = _exclude_startup(is_valid, startup.end_index, times, parameters)
    return is_active | _select_nearest_frames(is_candidate, times, peak_time, duration, parameters.min_frame_count)


def _measure_areas(
    thumbnails: np.ndarray,
    ignored_masks: list[np.ndarray],
    empty_clip: StrPath | None,
    parameters: BackgroundParameters,
) -> np.ndarray:
    """Count the foreground pixels `[T]` of `thumbnails` `[T, H, W, 3]`.

    `empty_clip` gives the better background, since a clip's own median keeps an actor that stays for half of it. But
    if no frame matches it, the scene has changed or the camera has shifted, and the clip's own median is used.
    """

    def count_foreground_pixels(background_frames: np.ndarray) -> np.ndarray:
        model = fit_background_model(background_frames, parameters)
        return np.array([np.count_nonzero(mask) for mask in iter_foreground_masks(thumbnails, model, ignored_masks)])

    if empty_clip is not None and Path(empty_clip).suffix.lower() not in IMAGE_SUFFIXES:
        empty_frames = VideoReader(empty_clip).sample_frames(
            parameters.max_frame_count, short_side=THUMBNAIL_SHORT_SIDE_PX
        )
        if empty_frames.shape[1:] == thumbnails.shape[1:]:
            areas = count_foreground_pixels(empty_frames)
            if areas.min() <= MAX_EMPTY_AREA_RATIO * areas.max():
                return areas
    return count_foreground_pixels(thumbnails)


def _is_long_enough(is_selected: np.ndarray, times: np.ndarray, parameters: FrameSelectionParameters) -> bool:
    has_duration = np.diff(times)[is_selected].sum() >= parameters.min_seconds - DURATION_EPSILON_SECONDS
    return bool(has_duration and is_selected.sum() >= parameters.min_frame_count)


def _exclude_startup(
    is_selected: np.ndarray, end_index: int, times: np.ndarray, parameters: FrameSelectionParameters
) -> np.ndarray:
    """Deselect the frames before `end_index`, unless they hold the action, which matters more than a splash screen."""
    remaining = is_selected & (np.arange(len(is_selected)) >= end_index)
    keeps_action = (
        _is_long_enough(remaining, times, parameters)
        or remaining.sum() >= MIN_REMAINING_FRAME_RATIO * is_selected.sum()
    )
    return remaining if keeps_action else is_selected


def _select_nearest_frames(
    is_candidate: np.ndarray, times: np.ndarray, center_time: float, duration: float, min_count: int
) -> np.ndarray:
    """Select the candidate frames nearest to `center_time` that together last `duration` seconds; bool `[T]`."""
    candidates = np.flatnonzero(is_candidate)
    by_distance = candidates[np.argsort(np.abs(times[candidates] - center_time), kind="stable")]
    count = np.searchsorted(np.diff(times)[by_distance].cumsum(), duration - DURATION_EPSILON_SECONDS) + 1
    return np.isin(np.arange(len(is_candidate)), by_distance[: max(count, min_count)])
