"""Locate the videos of a BORIS observation, and align each with the observation's clock."""

import math
import os
from collections import defaultdict
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple

from ....errors import InputError
from ....utils.files import find_files
from ...clips import read_duration
from ...names import normalize_path
from ..base import SourceOptions
from ..file_discovery import (
    PathResolver,
    count_shared_tail_parts,
    is_absolute,
    list_subdirectories,
    make_sibling_directory_error,
    split_normalized_path,
)
from .parser import Observation, get_event_video

# BORIS measures a file's duration with its audio stream, which may be slightly longer than the video stream.
DURATION_TOLERANCE_SECONDS = 1.0
USE_PROJECT_HINT = "name the .boris project in place of the export"


class AlignmentError(Exception):
    """The times of an observation do not fit its videos."""


class AlignedVideo(NamedTuple):
    """A video on an observation's clock.

    Attributes:
        start: The clock's time at the first frame, in seconds.
        duration: In seconds.
    """

    path: str
    start: float
    duration: float


def locate_media_files(stated_paths: Iterable[str], options: SourceOptions) -> dict[str, Path]:
    """Map each of `stated_paths`, which are often those of another computer, to a local file.

    An unresolved path matches the file at or below the root directory that shares the most trailing components with it.
    Failing that, it matches a file whose whole path, relative to the source's parent, is a suffix of the stated path.
    A missing video keeps its path.

    Raises:
        InputError: The match is ambiguous, or two different paths match one file.
    """
    directory, resolver = options.search_directory, PathResolver()
    files_by_path, unresolved_paths = {}, []
    for path in dict.fromkeys(stated_paths):
        spelling = resolver.resolve(directory, normalize_path(path))
        files_by_path[path] = Path(os.path.normpath(directory / (spelling or normalize_path(path))))
        if not spelling or (options.root and not files_by_path[path].is_relative_to(directory)):
            unresolved_paths.append(path)
    if unresolved_paths:
        matches = _match_by_file_name(unresolved_paths, find_files(directory), files_by_path)
        if not matches and not options.root:
            nearby_files = [
                file
                for parent in (directory.parent, *list_subdirectories(directory.parent))
                for file in parent.glob("*")
            ]
            matches = _match_by_file_name(unresolved_paths, nearby_files, files_by_path)
            for path, file in matches.items():
                if count_shared_tail_parts(path, str(file)) < len(file.relative_to(directory.parent).parts):
                    raise make_sibling_directory_error(path, directory, file.parent)
        files_by_path.update(matches)
    _check_distinct_files(files_by_path, options)
    return files_by_path


def _match_by_file_name(
    unresolved_paths: Iterable[str], files: Iterable[Path], stated_files: Mapping[str, Path]
) -> dict[str, Path]:
    """Match each of `unresolved_paths` to the one of `files` that shares the most trailing components with it.

    Cameras reuse their file names. If the source names both directories, `north/1.mp4` never matches `south/1.mp4`.

    Args:
        stated_files: The file that each of the source's paths denotes as it is written.
    """
    stated_directories = {
        PathResolver.normalize_name(file.parent.name)
        for path, file in stated_files.items()
        if len(split_normalized_path(path)) > 1
    }
    assigned_files = {file for path, file in stated_files.items() if not is_absolute(path) and file.exists()}
    by_name = defaultdict(list)
    for file in files:
        by_name[PathResolver.normalize_name(file.name)].append(file)
    matches = {}
    for path in unresolved_paths:
        *directories, name = split_normalized_path(path)
        shared_counts = {file: count_shared_tail_parts(path, str(file)) for file in by_name[name]}
        for file, count in list(shared_counts.items()):
            is_in_other_directory = count == 1 and PathResolver.normalize_name(file.parent.name) in stated_directories
            if directories and (is_in_other_directory or (file in assigned_files and not is_absolute(path))):
                del shared_counts[file]
        best_files = [file for file, count in shared_counts.items() if count == max(shared_counts.values())]
        if len(best_files) > 1:
            raise InputError(
                f"Both {best_files[0]} and {best_files[1]} may be the video {path}. Name its directory with --root."
            )
        if best_files:
            matches[path] = best_files[0]
    return matches


def _check_distinct_files(files_by_path: Mapping[str, Path], options: SourceOptions) -> None:
    """Raise `InputError` if two paths resolve to one file, unless one is a suffix of the other."""
    longest_paths: dict[Path, str] = {}
    for path in sorted(files_by_path, key=len, reverse=True):
        other = longest_paths.setdefault(files_by_path[path], path)
        part_count = min(len(split_normalized_path(path)), len(split_normalized_path(other)))
        if count_shared_tail_parts(path, other) < part_count:
            raise InputError(
                f"{options.source} names both {other} and {path}, and only {files_by_path[path]} exists. If they are "
                "two videos, put each in a directory with its original name. If they are one, give it one path in "
                "BORIS."
            )


def align_videos(observation: Observation, files: Mapping[str, Path]) -> list[AlignedVideo]:
    """Compute the start of each video on the clock, which begins at the offset and runs on from one video to the next.

    Raises:
        AlignmentError: The videos are not those that were coded, or an event lies outside them.
        InputError: A video is missing, and the observation does not state its duration.
        VideoError: A video is unreadable.
    """
    aligned_videos, elapsed = [], 0.0
    for video, duration in zip(observation.videos, _get_video_durations(observation, files), strict=True):
        start = elapsed if video.creation_time is None else video.creation_time
        aligned_videos.append(AlignedVideo(video.path, start + (observation.offset or 0), duration))
        elapsed += duration
    for event in observation.events:
        time = event.end if event.start == -math.inf else event.start
        containing_paths = [
            video.path
            for video in aligned_videos
            if -DURATION_TOLERANCE_SECONDS <= time - video.start <= video.duration + DURATION_TOLERANCE_SECONDS
        ]
        is_in_stated_video = observation.lists_all_videos or get_event_video(event.cells) in containing_paths
        if not containing_paths or not is_in_stated_video:
            raise AlignmentError(
                f"its event at {time:.3f} s lies outside its video. Is its time offset right? Only a project is sure "
                "to state it"
            )
    return aligned_videos


def _get_video_durations(observation: Observation, files: Mapping[str, Path]) -> list[float]:
    """Return the durations in seconds by which BORIS advanced its clock. Those that it does not state are measured."""
    durations = []
    for video in observation.videos:
        file = files[video.path]
        if not file.exists() and video.duration is None:
            raise InputError(
                f"{observation.origin}: the video {file} is missing. If the videos are in another directory, name "
                "it with --root."
            )
        duration = video.duration or read_duration(file)
        if file.exists() and abs(read_duration(file) - duration) > DURATION_TOLERANCE_SECONDS:
            raise AlignmentError(
                f"it was coded on a video of {duration:.1f} s, and {file} lasts {read_duration(file):.1f} s"
            )
        durations.append(duration)

    if observation.total_duration is not None:
        difference = observation.total_duration - sum(durations)
        if abs(difference) <= DURATION_TOLERANCE_SECONDS * len(durations):
            return [duration + difference / len(durations) for duration in durations]
        if not observation.lists_all_videos:
            raise AlignmentError(
                f"it lasts {observation.total_duration:.1f} s, and the videos that the export names last "
                f"{sum(durations):.1f} s, so it is unknown when each begins; {USE_PROJECT_HINT}"
            )
    return durations
