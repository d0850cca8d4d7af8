"""Reader for the projects and event exports of BORIS, the behavior coding program by O. Friard and M. Gamba.

`parser` reads the observations, and `media` aligns their videos with the observation's clock. This module converts the
events to annotations of each video, and those to labeled clips.
"""

import math
import os
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from ....errors import InputError, VideoError
from ...clips import Clip, ClipTable
from ...names import normalize_class_name, normalize_name
from ...table_io import MISSING_VALUE_MARKERS
from ..base import Reader, Source, SourceOptions, merge_clip_labels
from ..columns import get_column_names
from ..directories import detect_unlabeled_videos
from ..file_discovery import list_visible_files
from ..labels import parse_flag
from ..segments import Annotation, Segment, is_long_enough, select_clip_segments, split_into_segments
from ..tables import PADDED_NUMBER, has_multiple_video_directories, is_video_table, parse_split
from .media import USE_PROJECT_HINT, AlignedVideo, AlignmentError, align_videos, locate_media_files
from .parser import Event, Observation, is_export, is_project, read_export, read_project

# The clip fields that an observation's independent variables may set.
VARIABLE_FIELDS = ("site", "camera", "split", "time")
# The independent variable with which the user marks an observation as coded to its end.
FULLY_CODED_VARIABLE = "Fully coded"
# The margin on either side of a point event, to allow for the coder's reaction time.
POINT_MARGIN_SECONDS = 1.0
# What BORIS writes for an unset modifier, category or subject.
UNSET_LABELS = ("", "None", "Not defined", "No focal subject")


class EventLabeler:
    """Maps an event to its label: its behavior, or its value in the column that `--column labels=NAME` selects.

    A point event has no duration, so it is learned only if `--classes` names it.
    """

    def __init__(self, observations: Sequence[Observation], options: SourceOptions) -> None:
        self.column = normalize_name(options.columns.get("labels") or "behavior")
        self.selected_classes = {normalize_class_name(name): name for name in options.classes or ()}
        events = [event for observation in observations for event in observation.events]
        if events and not any(self.column in event.cells for event in events):
            raise InputError(
                f"{options.source}: the events have no {options.columns['labels']!r}. The labels can be the Behavior, "
                "the Behavioral category, the Subject, or a modifier such as 'Modifier #1'."
            )
        spellings: dict[str, str] = {}
        for event in events:
            name = self.get_cell(event)
            if (other := spellings.setdefault(normalize_class_name(name), name)) != name:
                raise InputError(
                    f"{event.origin}: {name!r} and {other!r} would be one class. If they are, spell them alike; if "
                    "not, give them names that differ in more than case."
                )

    def get_cell(self, event: Event) -> str:
        """Return the event's value in the label column, or "" if it is unset."""
        cell = event.cells.get(self.column, "")
        return "" if cell in UNSET_LABELS and self.column != "behavior" else cell

    def get_label(self, event: Event) -> str:
        """Return the event's class name, or "" if the event is not learned."""
        if self.selected_classes:
            return self.selected_classes.get(normalize_class_name(self.get_cell(event)), "")
        return "" if event.is_point else self.get_cell(event)

    def is_indeterminate(self, event: Event) -> bool:
        """Check whether a state event leaves its interval unlabeled, by lacking a label, a start or a stop."""
        if not self.get_cell(event):
            return not event.is_point
        return event.is_unpaired and bool(self.get_label(event))


def detect_boris(options: SourceOptions) -> bool:
    """Check whether the source is a BORIS project or export, or a directory that contains one.

    Raises:
        InputError: A directory also has a table of videos, or subdirectories that may be classes.
    """
    if options.source.is_file():
        return is_project(options.source) or is_export(options.source)
    files = _find_boris_files(options.source)
    if not files or detect_unlabeled_videos(options):
        return False
    other_files = [file for file in list_visible_files(options.source) if file not in files]
    if any(is_video_table(file, options) for file in other_files) or has_multiple_video_directories(options.source):
        raise InputError(
            f"Are the labels of {options.source} in {files[0].name}? If so, add --format boris. If not, name the table "
            "that has them, or add --format folders."
        )
    return True


def read_boris(options: SourceOptions, all_fully_coded: bool = False) -> Source:
    """Read the observations of a source as labeled segments, or as whole videos if no labels are needed.

    Args:
        all_fully_coded: The default for `_is_fully_coded`. In a fully coded observation, gaps become negatives.
    """
    files = [options.source] if options.source.is_file() else _select_boris_files(options.source)
    all_observations = [
        observation for file in files for observation in (read_project(file) if is_project(file) else read_export(file))
    ]
    observations = [observation for observation in all_observations if observation.videos]
    _check_variables(observations, options)
    if options.labelled:
        source = _make_labeled_source(observations, options, all_fully_coded)
    else:
        source = _make_unlabeled_source(observations, options)
    skipped = source.skipped + [
        f"{observation.origin}: the observation has no video"
        for observation in all_observations
        if not observation.videos
    ]
    if options.labelled:
        skipped += [
            f"{observation.origin}: the events of {name!r}, which is not in the ethogram"
            for observation in observations
            for name in observation.removed_behaviors
        ]
    return replace(source, files=files, skipped=skipped)


def _find_boris_files(directory: Path) -> list[Path]:
    """List the projects and exports directly in `directory`."""
    return [file for file in list_visible_files(directory) if is_project(file) or is_export(file)]


def _select_boris_files(directory: Path) -> list[Path]:
    """Select a directory's project, which holds more than its exports do, or else all exports.

    A tabular export has only one observation, so there may be several.
    """
    files = _find_boris_files(directory)
    projects = [file for file in files if is_project(file)]
    if len(projects) > 1:
        raise InputError(f"{directory} holds {len(projects)} BORIS projects. Name one, such as {projects[0]}.")
    if not files:
        raise InputError(f"{directory} holds no project of BORIS, and no export of its events.")
    return projects or files


def _make_unlabeled_source(observations: Sequence[Observation], options: SourceOptions) -> Source:
    """Make one clip for each whole video, whether or not it has been coded."""
    files = locate_media_files((video.path for observation in observations for video in observation.videos), options)
    clips: dict[Path, Clip] = {}
    for observation in observations:
        for video in observation.videos:
            clips.setdefault(files[video.path], _make_video_clip(observation, video.path, files, options))
    return Source(ClipTable(options.search_directory, [], list(clips.values())))


def _make_labeled_source(observations: Sequence[Observation], options: SourceOptions, all_fully_coded: bool) -> Source:
    """Make a clip for each labeled segment, with a message for every observation, event or interval that is skipped."""
    labeler = EventLabeler(observations, options)
    coded_observations, skipped = [], []
    for observation in observations:
        if observation.events or _is_fully_coded(observation, all_fully_coded):
            coded_observations.append(observation)
        else:
            skipped.append(f"{observation.origin}: it has no events")
    _check_split_variable(coded_observations, options)
    files = locate_media_files(
        (video.path for observation in coded_observations for video in observation.videos), options
    )

    annotations: dict[str, list[Annotation]] = defaultdict(list)  # By the video's path, as is `durations`.
    durations: dict[str, float] = {}
    partly_coded_paths = set()
    video_clips = []
    for observation_index, observation in enumerate(coded_observations):
        try:
            aligned_videos = align_videos(observation, files)
        except (AlignmentError, VideoError) as error:
            skipped.append(f"{observation.origin}: the whole observation, since {error}")
            continue
        skipped += _format_skipped_events(observation, labeler)
        for video in aligned_videos:
            clip = _make_video_clip(observation, video.path, files, options)
            video_clips.append(clip)
            durations[clip.path] = max(durations.get(clip.path, 0), round(video.duration, 3))
            annotations[clip.path] += _iter_event_annotations(observation, observation_index, video, labeler)
            if _is_fully_coded(observation, all_fully_coded):
                annotations[clip.path] += _iter_coverage_annotations(observation, observation_index, video)
            else:
                partly_coded_paths.add(clip.path)

    clip_segments: list[tuple[Clip, Segment]] = []
    uncoded_seconds = 0.0
    for clip in merge_clip_labels(video_clips):
        segments = split_into_segments(annotations[clip.path], durations[clip.path])
        selected_segments = select_clip_segments(annotations[clip.path], segments)
        clip_segments += [
            (clip, segment) for segment in selected_segments if segment.labels or clip.path not in partly_coded_paths
        ]
        for (start, end), _, skip_reason, origin in segments:
            if skip_reason == "disputed":
                skipped.append(f"{origin}: {start:g} to {end:g} s of {clip.path}, where two observations disagree")
            elif skip_reason == "not coded" and clip.path in partly_coded_paths:
                uncoded_seconds += end - start

    classes = options.classes or sorted({name for _, segment in clip_segments for name in segment.labels})
    clips = []
    for clip, segment in clip_segments:
        labels = tuple(sorted(map(classes.index, segment.labels)))
        clips.append(clip._replace(interval=segment.interval, labels=labels, origin=segment.origin))
    notes = _format_event_notes(coded_observations, labeler, clips, uncoded_seconds)
    return Source(ClipTable(options.search_directory, classes, clips), skipped=skipped, notes=notes)


def _iter_event_annotations(
    observation: Observation, observation_index: int, video: AlignedVideo, labeler: EventLabeler
) -> Iterator[Annotation]:
    """Yield an annotation for each event of `observation` that overlaps `video`."""
    for event in observation.events:
        label = labeler.get_label(event)
        annotation = Annotation(
            event.start, event.end, "positive", observation_index, event.subject, label, origin=event.origin
        )
        if labeler.is_indeterminate(event):
            annotation = annotation._replace(kind="unknown", label="")
        elif event.is_point:
            start, end = event.start - POINT_MARGIN_SECONDS, event.end + POINT_MARGIN_SECONDS
            if label:
                annotation = annotation._replace(start=start, end=end, point_time=event.start - video.start)
            else:
                annotation = annotation._replace(start=start, end=end, kind="ignored")
        elif not label:
            continue
        if clamped := _clamp_to_video(annotation, video):
            yield clamped


def _iter_coverage_annotations(
    observation: Observation, observation_index: int, video: AlignedVideo
) -> Iterator[Annotation]:
    """Yield, for each subject of a fully coded observation, a "coded" annotation of the interval that was played."""
    start, end = (limit + (observation.offset or 0) for limit in observation.played_interval)
    for subject in {event.subject for event in observation.events} or {""}:
        annotation = Annotation(start, end, "coded", observation_index, subject, origin=observation.origin)
        if clamped := _clamp_to_video(annotation, video):
            yield clamped


def _clamp_to_video(annotation: Annotation, video: AlignedVideo) -> Annotation | None:
    """Convert `annotation` to the video's own time and clamp it, or return None if it lies outside the video.

    Times are rounded to milliseconds, which is the resolution of BORIS.
    """
    start, end = (
        round(min(max(time - video.start, 0.0), video.duration), 3) for time in (annotation.start, annotation.end)
    )
    is_clamped = annotation.start < video.start or annotation.end > video.start + video.duration
    if start == end:
        return None
    if is_clamped and annotation.kind == "positive" and not is_long_enough(start, end):
        # This is a short remainder of a state that belongs to the adjacent video.
        return annotation._replace(start=start, end=end, kind="ignored", label="", point_time=None)
    return annotation._replace(start=start, end=end)


def _make_video_clip(
    observation: Observation, stated_path: str, files: Mapping[str, Path], options: SourceOptions
) -> Clip:
    """Make a clip of a whole video, with the site, camera, split and time from the observation's independent variables.

    Args:
        stated_path: The video's path as BORIS states it.
        files: The local file for each stated path.
    """
    site, camera, split, time = (_get_variable(observation, field, options) for field in VARIABLE_FIELDS)
    site, camera = (PADDED_NUMBER.sub(r"\1", name) for name in (site, camera))
    file, directory = files[stated_path], Path(os.path.normpath(options.search_directory))
    return Clip(
        (file.relative_to(directory) if file.is_relative_to(directory) else file).as_posix(),
        site=site,
        camera=camera or site,
        time=time if stated_path == observation.videos[0].path else "",
        split=parse_split(split, observation.origin) if split and options.labelled else "",
        origin=observation.origin,
    )


def _get_variable(observation: Observation, field: str, options: SourceOptions) -> str:
    """Return the independent variable for `field`, or "". Variables are matched by name, as table columns are."""
    values = (observation.variables.get(name, "") for name in get_column_names(field, options.columns))
    return next((value for value in values if value and value not in MISSING_VALUE_MARKERS), "")


def _check_variables(observations: Sequence[Observation], options: SourceOptions) -> None:
    """Raise `InputError` if `--column` names an independent variable that no observation has."""
    for field in VARIABLE_FIELDS:
        values = (_get_variable(observation, field, options) for observation in observations)
        if options.columns.get(field) and not any(values):
            raise InputError(f"{options.source}: no observation has the variable {options.columns[field]!r}.")


def _check_split_variable(observations: Sequence[Observation], options: SourceOptions) -> None:
    """Raise `InputError` unless either all observations or none have a valid split variable."""
    if any(_get_variable(observation, "split", options) for observation in observations):
        for observation in observations:
            parse_split(_get_variable(observation, "split", options), observation.origin)


def _is_fully_coded(observation: Observation, by_default: bool) -> bool:
    """Check whether `observation` was coded to its end. BORIS does not record this, so the user must state it.

    Args:
        by_default: The result if the observation lacks `FULLY_CODED_VARIABLE`. It does not apply to an observation
            without events, whose coding has probably not begun.
    """
    value = observation.variables.get(normalize_name(FULLY_CODED_VARIABLE))
    if value and value not in MISSING_VALUE_MARKERS:
        return parse_flag(value, observation.origin, FULLY_CODED_VARIABLE)
    return by_default and bool(observation.events)


def _format_skipped_events(observation: Observation, labeler: EventLabeler) -> list[str]:
    """Format a message for each state event that lacks a label, a start or a stop."""
    messages = []
    for event in filter(labeler.is_indeterminate, observation.events):
        if not event.is_unpaired:
            messages.append(f"{event.origin}: {event.behavior!r} at {event.start:.3f} s, which has no label")
        elif event.end == math.inf:
            messages.append(f"{event.origin}: all after {event.start:.3f} s, since {event.behavior!r} is never stopped")
        else:
            messages.append(f"{event.origin}: all before {event.end:.3f} s, since {event.behavior!r} is never started")
    return messages


def _format_event_notes(
    coded_observations: Sequence[Observation], labeler: EventLabeler, clips: Sequence[Clip], uncoded_seconds: float
) -> list[str]:
    """Summarize the events, the clips, and the time that is not used."""
    events = [event for observation in coded_observations for event in observation.events]
    points = [event for event in events if event.is_point]
    notes = [
        f"States: {len(events) - len(points):,}. Points: {len(points):,}. They give {len(clips):,} clips, of which "
        f"{sum(not clip.labels for clip in clips):,} are gaps that show none of the behaviours."
    ]
    if unused_counts := Counter(event.behavior for event in points if not labeler.get_label(event)):
        names = ", ".join(name for name, _ in unused_counts.most_common(10))
        notes.append(f"Points ({names}) are learned only if a file of --classes names them.")
    if uncoded_seconds >= 1:
        notes.append(
            f"{uncoded_seconds:,.0f} s have no state and are not used, since they may not have been coded yet. If they "
            "show none of the behaviours, add --format boris-complete, or give an observation the variable "
            f"{FULLY_CODED_VARIABLE} = yes."
        )
    if any(observation.offset is None for observation in coded_observations):
        notes.append(f"The export states no time offset, so 0 is taken. If you set one, {USE_PROJECT_HINT}.")
    return notes


BORIS_READER = Reader("boris", "annotations from BORIS", detect_boris, read_boris)

# Never detected, because no file records that its observations were coded to their ends.
BORIS_COMPLETE_READER = Reader(
    "boris-complete",
    "fully coded recordings from BORIS",
    lambda options: False,
    partial(read_boris, all_fully_coded=True),
)
