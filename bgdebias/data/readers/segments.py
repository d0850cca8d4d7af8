"""Split overlapping annotations of a video into segments with a constant set of labels.

This serves BORIS events, and tables whose intervals overlap. It uses the terms that `boris.parser` defines. A negative
is a segment that is known to show none of the classes.
"""

import bisect
import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from ...errors import VideoError
from ..clips import Clip, ClipTable, Interval, read_duration
from ..names import is_blank

# An overlap or gap shorter than this is the delay between two key presses, and becomes no clip.
MIN_SEGMENT_SECONDS = 0.5


class Annotation(NamedTuple):
    """What one observation states about one subject during an interval of a video, in seconds.

    Attributes:
        kind: One of:
            "positive": The subject shows `label`.
            "coded": All of the subject's behavior was coded, so time without a positive annotation is a negative.
            "ignored": The time around a point event that is not learned. It is not a negative.
            "unknown": A state event that lacks a start, a stop or a label.
        point_time: The time of a point event. The annotation extends a margin to either side of it.
    """

    start: float
    end: float
    kind: Literal["positive", "coded", "ignored", "unknown"]
    observation_index: int
    subject: str
    label: str = ""
    point_time: float | None = None
    origin: str = ""


class Segment(NamedTuple):
    """An interval with constant labels.

    Attributes:
        labels: Empty for a negative.
        skip_reason: Why the segment cannot be labeled, or "" if it can: it is "not coded", an "unknown" annotation
            covers it, or it is "disputed" between two observations of one subject.
    """

    interval: Interval
    labels: frozenset[str] = frozenset()
    skip_reason: Literal["", "not coded", "unknown", "disputed"] = ""
    origin: str = ""


def split_into_segments(annotations: Sequence[Annotation], duration: float) -> list[Segment]:
    """Split a video of `duration` seconds wherever its labels change. The segments cover all of it, in order."""
    annotations_by_start = defaultdict(list)
    for annotation in annotations:
        annotations_by_start[annotation.start].append(annotation)
    boundaries = sorted({0.0, duration, *annotations_by_start, *(annotation.end for annotation in annotations)})
    segments: list[Segment] = []
    active: list[Annotation] = []
    for start, end in itertools.pairwise(boundaries):
        active = [annotation for annotation in active + annotations_by_start[start] if annotation.end > start]
        segment = _label_segment(Interval(start, end), active)
        if segments and (segments[-1].labels, segments[-1].skip_reason) == (segment.labels, segment.skip_reason):
            segments[-1] = segments[-1]._replace(interval=Interval(segments[-1].interval.start, end))
        else:
            segments.append(segment)
    return segments


def _label_segment(interval: Interval, active: Collection[Annotation]) -> Segment:
    """Label an interval with the union over all subjects. Two observations of one subject must agree."""
    origin_by_kind = {annotation.kind: annotation.origin for annotation in active}
    if "unknown" in origin_by_kind:
        return Segment(interval, skip_reason="unknown")
    labels_by_subject: dict[str, dict[int, frozenset[str]]] = defaultdict(lambda: defaultdict(frozenset))
    for annotation in active:
        if annotation.kind != "ignored":
            labels_by_subject[annotation.subject][annotation.observation_index] |= {annotation.label} - {""}
    if any(len(set(by_observation.values())) > 1 for by_observation in labels_by_subject.values()):
        return Segment(interval, skip_reason="disputed", origin=origin_by_kind["positive"])
    labels = frozenset(annotation.label for annotation in active if annotation.label)
    if labels:  # `blank` for one subject does not apply if another has a label.
        return Segment(interval, frozenset(name for name in labels if not is_blank(name)) or labels)
    if "coded" in origin_by_kind and "ignored" not in origin_by_kind:
        return Segment(interval, origin=origin_by_kind["coded"])
    return Segment(interval, skip_reason="not coded")


def select_clip_segments(annotations: Sequence[Annotation], segments: Sequence[Segment]) -> list[Segment]:
    """Select the segments that become clips: each negative, and each positive annotation split at label changes.

    Args:
        segments: The result of `split_into_segments` for `annotations`.

    Returns:
        The segments sorted by interval. Those of different annotations may overlap.
    """
    selected = {}
    for segment in segments:
        if not segment.labels and not segment.skip_reason and is_long_enough(*segment.interval):
            selected[segment.interval] = segment
    point_times = defaultdict(list)
    for annotation in annotations:
        if annotation.point_time is not None:
            point_times[annotation.label].append(annotation.point_time)

    ends = [segment.interval.end for segment in segments]
    for annotation in annotations:
        if annotation.kind != "positive":
            continue
        first, last = bisect.bisect_right(ends, annotation.start), bisect.bisect_left(ends, annotation.end)
        for segment in segments[first : last + 1]:
            start, end = max(annotation.start, segment.interval.start), min(annotation.end, segment.interval.end)
            # The margin of a point event may be split off, and must not carry the label without the point itself.
            point_labels = segment.labels & point_times.keys()
            contains_points = all(any(start <= time <= end for time in point_times[label]) for label in point_labels)
            is_whole_annotation = (start, end) == (annotation.start, annotation.end)
            if segment.labels and contains_points and (is_long_enough(start, end) or is_whole_annotation):
                interval = Interval(start, end)
                selected.setdefault(interval, Segment(interval, segment.labels, origin=annotation.origin))
    return [selected[interval] for interval in sorted(selected)]


def is_long_enough(start: float, end: float) -> bool:
    """Check whether an interval lasts at least `MIN_SEGMENT_SECONDS`."""
    return end - start >= MIN_SEGMENT_SECONDS


def resolve_overlaps(table: ClipTable, open_videos: bool = True) -> ClipTable:
    """Split overlapping clips into segments, so that neither clip is a negative for the other's label.

    Args:
        open_videos: Read the duration of a video that has rows both with and without times, so that the latter are
            treated as intervals too. If False, such a row stays a clip of the whole video.

    Returns:
        The table. Videos in which no differently labeled clips overlap keep their clips.
    """
    segmented_paths = {clip.path for clip in table.clips if clip.interval}
    clips_by_path = defaultdict(list)
    for clip in table.clips:
        if clip.path in segmented_paths:
            clips_by_path[clip.path].append(clip)
    segments = {}
    for path, clips in clips_by_path.items():
        if open_videos and not all(clip.interval for clip in clips):
            with suppress(VideoError):  # Validation reports an unreadable video later.
                whole_video = Interval(0.0, round(read_duration(table.resolve_path(path)), 3))
                clips = [clip._replace(interval=clip.interval or whole_video) for clip in clips]
        if _has_conflicting_overlap(clips):
            segments[path] = [*(clip for clip in clips if not clip.interval), *_split_overlapping_clips(clips, table)]
    unchanged = [clip for clip in table.clips if clip.path not in segments]
    return table.replace_clips([*unchanged, *(clip for clips in segments.values() for clip in clips)])


def _has_conflicting_overlap(clips: Sequence[Clip]) -> bool:
    """Check whether two of `clips` overlap and have different labels."""
    last_end: dict[tuple[int, ...], float] = defaultdict(lambda: -math.inf)
    for (start, end), labels in sorted((clip.interval, clip.labels) for clip in clips if clip.interval):
        if any(other_end > start for other, other_end in last_end.items() if other != labels):
            return True
        last_end[labels] = max(last_end[labels], end)
    return False


def _split_overlapping_clips(clips: Sequence[Clip], table: ClipTable) -> list[Clip]:
    """Split the clips of one video that have an interval. One without labels is a negative where no other overlaps."""
    annotations = [
        Annotation(*clip.interval, "positive" if name else "coded", 0, "", name, origin=clip.origin)
        for clip in clips
        if clip.interval
        for name in table.get_class_names(clip) or [""]
    ]
    segments = split_into_segments(annotations, max(annotation.end for annotation in annotations))
    clip_by_origin = {clip.origin: clip for clip in clips}
    return [
        clip_by_origin[segment.origin]._replace(
            interval=segment.interval, labels=tuple(sorted(map(table.classes.index, segment.labels)))
        )
        for segment in select_clip_segments(annotations, segments)
    ]
