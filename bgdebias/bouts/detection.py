"""Bout detection: classify short windows in a recording's active segments, and merge the windows that share a label.

A bout is an unbroken interval of one behavior. Time without an actor has no window, and so no bout. An active segment
is a range of frames in which `vision.activity` detects an actor. A blank class is a model's class for an empty scene.
The localizer adds the windows of an actor that keeps still.
"""

import logging
import time
from collections.abc import Iterator, Mapping, Sequence
from datetime import datetime, tzinfo
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..classifier import Classifier, Prediction
from ..data import Clip, ClipTable, Interval, is_blank
from ..data.clips import UNKNOWN_TIME, convert_interval_to_frames, pad_interval, split_into_windows, split_segment
from ..data.duplicates import compute_content_fingerprint, format_video_path
from ..data.metadata import compute_local_time
from ..errors import VideoError
from ..inference import get_code_versions, get_reader_thread_count, make_video_key_function
from ..localization import Localizer
from ..utils.journal import Journal
from ..utils.parallel import map_in_threads
from ..video.decoder import find_true_runs
from ..video.reader import frame_times
from ..video.timestamps import MIN_WINDOW_FRAMES, list_gaps, remove_gaps, split_at_gaps
from ..vision.activity import detect_active_segments, get_inactive_segments, measure_background_motion
from ..vision.detections import ClipDetections

logger = logging.getLogger(__name__)

# Part of the journal's keys. Increment it when the active segments, the windows or the bouts may change.
BOUT_DETECTION_VERSION = 3
# The label of a window in which an actor is present, but to which the model gives no label.
UNKNOWN_LABEL = "unknown"
# In an inactive segment, one window in each group of this many decides whether the group is classified.
INACTIVE_GROUP_WINDOW_COUNT = 15
# An inactive window that the model rejects as unknown shows an actor if a behavior scores above this.
MIN_BEHAVIOR_SCORE = 0.5
# A window is partial if it has at most this fraction of the duration of its neighbor.
MAX_PARTIAL_WINDOW_RATIO = 0.75
# Below this frame rate, a window is extended to the frame count that the model of `fit` samples.
MAX_TIME_LAPSE_FPS = 4
TIME_LAPSE_CONTEXT_FRAMES = 32
# Time between progress messages within one recording.
PROGRESS_INTERVAL_SECONDS = 60


class Window(NamedTuple):
    """An interval of a recording in seconds, with its predicted labels and each class's score."""

    start: float
    end: float
    labels: list[str]
    scores: dict[str, float]


class Bout(NamedTuple):
    """An interval in seconds from the first frame, its label, and its mean score (None if not a model class)."""

    start: float
    end: float
    label: str
    score: float | None

    @property
    def seconds(self) -> float:
        """The duration."""
        return self.end - self.start


class RecordingActivity(NamedTuple):
    """The analysis of a recording that needs no model. The fields that `Recording` shares are described there."""

    path: str
    seconds: float
    gaps: list[Interval]
    active_segments: list[range]
    background_motion_seconds: float


class Recording(NamedTuple):
    """A video and its bouts.

    Attributes:
        clip: Its source row, with the site and the start time.
        filepath, fingerprint: Its cells in the output tables. A relative path starts from the output directory.
        seconds: The recorded time, without `gaps`.
        restless_seconds: The inactive time outside the bouts that has continuous motion in one position. It is 0 for
            a model with a blank class, which classifies that time itself.
        gaps: The pauses of the recorder, in order.
        time_zone: The local time zone, if the user gave one.
    """

    clip: Clip
    filepath: str
    seconds: float
    bouts: list[Bout]
    restless_seconds: float = 0
    gaps: Sequence[Interval] = ()
    fingerprint: str = ""
    time_zone: tzinfo | None = None

    def get_local_time(self, offset_seconds: float) -> datetime | None:
        """Return the local time at a position in the video, or None if it is unknown."""
        if self.clip.time in ("", UNKNOWN_TIME):
            return None
        return compute_local_time(datetime.fromisoformat(self.clip.time), self.time_zone, offset_seconds)

    @property
    def segments(self) -> list[Interval]:
        """The recorded intervals between the gaps."""
        end = round(float(self.seconds + sum(gap.end - gap.start for gap in self.gaps)), 9)
        boundaries = [0.0, *(boundary for gap in self.gaps for boundary in gap), end]
        return list(map(Interval, boundaries[::2], boundaries[1::2]))

    @property
    def active_seconds(self) -> float:
        """The length of the union of all bouts, which overlap where a model gives several labels at once."""
        total_seconds = latest_end = 0.0
        for bout in self.bouts:
            total_seconds += max(0, bout.end - max(bout.start, latest_end))
            latest_end = max(latest_end, bout.end)
        return total_seconds


def process_recordings(
    classifier: Classifier,
    localizer: Localizer,
    table: ClipTable,
    table_path: Path,
    window_seconds: float,
    journal: Journal,
    model_state: object,
    workers: int | None,
) -> tuple[list[Recording], list[str]]:
    """Detect the bouts of each video in `table`, or read them from `journal` if an earlier run found them.

    Args:
        classifier: It is bound to `localizer`.
        table_path: An output table, from whose directory each recording's `filepath` starts.
        model_state: Identifies the model file in the journal's keys.
        workers: The number of threads that decode ahead of the model.

    Returns:
        The recordings that could be read, and an error message for each of the others.
    """

    def iter_results(paths: Iterator[str]) -> Iterator[object]:
        thread_count, can_classify_blank = workers or get_reader_thread_count(), has_blank_class(classifier)
        for activity in map_in_threads(lambda path: analyze_activity(path, can_classify_blank), paths, thread_count):
            yield activity if isinstance(activity, VideoError) else compute_result(activity)

    def compute_result(activity: RecordingActivity) -> object:
        try:
            bouts = detect_bouts(activity, classifier, localizer, window_seconds, workers)
            motion_seconds = _measure_unexplained_motion(activity, bouts)
            fingerprint = compute_content_fingerprint(activity.path)
        except VideoError as error:
            return error
        return activity.seconds, bouts, motion_seconds, activity.gaps, fingerprint

    video_paths = [table.get_video_path(clip) for clip in table.clips]
    version = get_code_versions(), BOUT_DETECTION_VERSION, model_state, float(window_seconds)
    results = journal.run_resumable(
        video_paths,
        iter_results,
        get_key=make_video_key_function(localizer),
        version=version,
        description="Finding bouts",
    )
    recordings, error_messages = [], []
    for clip, path, result in zip(table.clips, video_paths, results, strict=True):
        if isinstance(result, VideoError):
            error_messages.append(str(result))
            continue
        seconds, bout_rows, motion_seconds, gap_rows, fingerprint = result
        bouts, gaps = [Bout(*row) for row in bout_rows], [Interval(*row) for row in gap_rows]
        filepath = format_video_path(path, table_path)
        recordings.append(Recording(clip, filepath, seconds, bouts, motion_seconds, gaps, fingerprint))
    return recordings, error_messages


def has_blank_class(classifier: Classifier) -> bool:
    return any(map(is_blank, classifier.classes))


def analyze_activity(path: str, can_classify_blank: bool) -> RecordingActivity:
    """Find a recording's gaps and active segments. Raise `VideoError` if it is unreadable or has no frame rate."""
    times = frame_times(path)
    gaps = [Interval(*gap) for gap in list_gaps(times)]
    active_segments = detect_active_segments(path)
    motion_seconds = 0 if can_classify_blank else measure_background_motion(path, active_segments)
    return RecordingActivity(path, float(remove_gaps(times)[-1]), gaps, active_segments, motion_seconds)


def _measure_unexplained_motion(activity: RecordingActivity, bouts: Sequence[Bout]) -> float:
    """Return `activity.background_motion_seconds` without the time of `bouts`, which the localizer may have added."""
    if not (activity.background_motion_seconds and bouts):
        return activity.background_motion_seconds
    has_actor = np.zeros(len(frame_times(activity.path)) - 1, bool)
    bout_segments = [convert_interval_to_frames(activity.path, Interval(bout.start, bout.end)) for bout in bouts]
    for segment in [*activity.active_segments, *bout_segments]:
        has_actor[segment] = True
    return measure_background_motion(activity.path, [range(run.start, run.stop) for run in find_true_runs(has_actor)])


def detect_bouts(
    activity: RecordingActivity,
    classifier: Classifier,
    localizer: Localizer,
    window_seconds: float,
    workers: int | None,
) -> list[Bout]:
    """Classify the windows of one recording, and merge them into bouts in order of their start."""
    windows, last_log_time = [], time.monotonic()
    for window in classify_windows(activity, classifier, localizer, window_seconds, workers):
        windows.append(window)
        if time.monotonic() - last_log_time >= PROGRESS_INTERVAL_SECONDS:
            logger.info(f"{activity.path}: at minute {window.end / 60:.0f} of {activity.seconds / 60:.0f}")
            last_log_time = time.monotonic()
    windows.sort(key=lambda window: window.start)
    if not classifier.is_multi_label:
        windows = smooth_window_labels(label_partial_windows(windows))
    return merge_windows(windows)


def classify_windows(
    activity: RecordingActivity,
    classifier: Classifier,
    localizer: Localizer,
    window_seconds: float,
    workers: int | None,
) -> Iterator[Window]:
    """Yield the windows that show an actor, in no particular order.

    An animal that never leaves its position causes no active segment. So an inactive window is classified too, if the
    localizer finds an actor in it, or if the model has a blank class and can thus tell an actor from the scenery. A
    window in which the localizer finds an actor is never blank.

    Raises:
        VideoError: The recording cannot be read.
    """
    path, active_segments, times = activity.path, activity.active_segments, frame_times(activity.path)
    padded_intervals = _make_active_windows(times, active_segments, window_seconds)

    def locate_actors(interval: Interval) -> ClipDetections:
        return localizer.locate(path, convert_interval_to_frames(path, padded_intervals.get(interval, interval)))

    def predict_windows(intervals: Sequence[Interval], is_active: bool) -> Iterator[Window]:
        if not (is_active or has_blank_class(classifier)):
            intervals = [interval for interval in intervals if locate_actors(interval).actors]
        clips = (Clip(path, interval=padded_intervals.get(interval, interval)) for interval in intervals)
        for interval, prediction in zip(intervals, classifier.predict(clips, workers=workers), strict=True):
            if prediction.error:
                raise VideoError(prediction.error)
            if labels := [name for name in prediction.labels if not is_blank(name)]:
                yield Window(*interval, labels, prediction.scores)
                continue
            detections = locate_actors(interval)
            is_unlabeled_actor = not prediction.labels and (is_active or _is_rejected_behavior(prediction))
            if detections.actors or (is_unlabeled_actor and not detections.is_external):
                yield Window(*interval, [UNKNOWN_LABEL], prediction.scores)

    yield from predict_windows(list(padded_intervals), is_active=True)
    groups = _group_inactive_windows(times, active_segments, window_seconds)
    groups_by_sample = {group[len(group) // 2]: group for group in groups}
    samples = predict_windows(list(groups_by_sample), is_active=False)
    intervals = [interval for sample in samples for interval in groups_by_sample[Interval(sample.start, sample.end)]]
    yield from predict_windows(intervals, is_active=False)


def _is_rejected_behavior(prediction: Prediction) -> bool:
    """Return whether a window is rejected as unknown, though its scores favor a behavior over an empty scene."""
    scores = [score for name, score in prediction.scores.items() if not is_blank(name)]
    return prediction.unknown and max(scores, default=0) > MIN_BEHAVIOR_SCORE


def _make_active_windows(
    times: np.ndarray, active_segments: Sequence[range], window_seconds: float
) -> Mapping[Interval, Interval]:
    """Split the active segments into windows, and map each window to the interval on which it is classified.

    That interval is longer where frames are few, but never reaches into another active segment.
    """
    padded_intervals = {}
    for index, segment in enumerate(active_segments):
        start = active_segments[index - 1].stop if index > 0 else 0
        stop = active_segments[index + 1].start if index + 1 < len(active_segments) else len(times) - 1
        for window in split_into_windows(times, segment, window_seconds, origin="video"):
            frame_count = np.ptp(np.searchsorted(times, window))
            is_time_lapse = frame_count < MAX_TIME_LAPSE_FPS * (window.end - window.start) - 1
            min_frame_count = TIME_LAPSE_CONTEXT_FRAMES if is_time_lapse else MIN_WINDOW_FRAMES
            padded_intervals[window] = pad_interval(times, window, min_frame_count, range(start, stop))
    return padded_intervals


def _group_inactive_windows(
    times: np.ndarray, active_segments: Sequence[range], window_seconds: float
) -> list[list[Interval]]:
    """Split the inactive segments into groups of consecutive windows. One that is shorter than a window is skipped."""
    groups = []
    for segment in get_inactive_segments(active_segments, len(times) - 1):
        for segment_times in split_at_gaps(times, segment):
            duration = segment_times[-1] - segment_times[0]
            if not active_segments or (duration >= window_seconds and len(segment_times) > MIN_WINDOW_FRAMES):
                windows = split_segment(segment_times, window_seconds, origin="video")
                starts = range(0, len(windows), INACTIVE_GROUP_WINDOW_COUNT)
                groups += [windows[start : start + INACTIVE_GROUP_WINDOW_COUNT] for start in starts]
    return groups


def label_partial_windows(windows: Sequence[Window]) -> list[Window]:
    """Give an unknown window the label of a much longer neighbor, if its own scores favor that label.

    The first and the last window of a segment may be half as long as the others. The model rejects them for that alone.

    Args:
        windows: In order of their start, each with one label.

    Example:
        >>> full, partial = Window(0, 2, ["walk"], dict(walk=1.0)), Window(2, 3, ["unknown"], dict(walk=0.8))
        >>> label_partial_windows([full, partial])[1].labels
        ['walk']
        >>> label_partial_windows([full, partial._replace(end=4)])[1].labels
        ['unknown']
    """
    labeled = list(windows)
    for index, window in enumerate(windows):
        for neighbor in windows[max(0, index - 1) : index + 2] if window.labels == [UNKNOWN_LABEL] else ():
            is_adjacent = neighbor.end == window.start or neighbor.start == window.end
            is_partial = window.end - window.start <= MAX_PARTIAL_WINDOW_RATIO * (neighbor.end - neighbor.start)
            if is_adjacent and is_partial and window.scores.get(neighbor.labels[0], 0) > MIN_BEHAVIOR_SCORE:
                labeled[index] = window._replace(labels=neighbor.labels)
    return labeled


def smooth_window_labels(windows: Sequence[Window]) -> list[Window]:
    """Give a window the common label of both its neighbors, if that has the higher mean score over all three.

    Args:
        windows: In order of their start, each with one label.

    Example:
        >>> walk, run = (["walk"], dict(walk=0.9, run=0.1)), (["run"], dict(walk=0.4, run=0.6))
        >>> smooth_window_labels([Window(0, 2, *walk), Window(2, 4, *run), Window(4, 6, *walk)])[1].labels
        ['walk']
    """
    smoothed = list(windows)
    for index in range(1, len(smoothed) - 1):
        before, window, after = neighborhood = smoothed[index - 1 : index + 2]
        if before.end == window.start and window.end == after.start and before.labels == after.labels:
            neighbor_score = _compute_mean_score(neighborhood, before.labels[0]) or 0
            if neighbor_score > (_compute_mean_score(neighborhood, window.labels[0]) or 0):
                smoothed[index] = window._replace(labels=before.labels)
    return smoothed


def merge_windows(windows: Sequence[Window]) -> list[Bout]:
    """Merge adjacent windows that share a label into bouts. Both are in order of their start.

    Example:
        >>> merge_windows([Window(0, 2, ["walk"], dict(walk=0.5)), Window(2, 4, ["walk"], dict(walk=1.0))])
        [Bout(start=0, end=4, label='walk', score=0.75)]
    """
    runs: list[tuple[str, list[Window]]] = []
    latest_runs: dict[str, list[Window]] = {}
    for window in windows:
        for label in window.labels:
            if label not in latest_runs or latest_runs[label][-1].end != window.start:
                latest_runs[label] = []
                runs.append((label, latest_runs[label]))
            latest_runs[label].append(window)
    return [Bout(run[0].start, run[-1].end, label, _compute_mean_score(run, label)) for label, run in runs]


def _compute_mean_score(windows: Sequence[Window], label: str) -> float | None:
    """Average a label's score, weighted by duration. Return None for a label that is not a class of the model."""
    if label not in windows[0].scores:
        return None
    durations = [window.end - window.start for window in windows]
    return float(np.average([window.scores[label] for window in windows], weights=durations))
