"""`bgdebias detect`: rank videos by the presence of an actor, and write its boxes in MegaDetector's format."""

from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from ..data import Clip
from ..data.duplicates import format_video_path
from ..data.metadata import parse_time_zones
from ..data.readers import SourceOptions, load_source
from ..data.readers.loading import list_recordings
from ..data.table_io import write_rows
from ..inference import make_video_key_function
from ..localization import ActorLocalizer
from ..localization.megadetector import format_failure_entry, format_video_entry, write_detection_file
from ..utils.files import StrPath, atomic_write_group, check_output_paths
from ..utils.formatting import format_count
from ..utils.output_guard import guard_outputs
from ..video.reader import VideoReader
from ..video.timestamps import apply_frame_rate
from ..vision.detections import PRESENCE_THRESHOLD, Detection
from .common import raise_for_failures
from .ranking import (
    FAILURE_HEADING,
    SCAN_COLUMNS,
    ScanResult,
    analyze_videos,
    format_scan_row,
    make_journal,
    print_missing_metadata,
)


class DetectResult(NamedTuple):
    """The result for one video.

    Attributes:
        clip: Its source row, with the site and the start time, and with an absolute path.
        presence: From 0 to 1. From 0.5 on, an actor is taken to be there.
        detections: The boxes, including those with a confidence below 0.5.
        frame_indices: The frames that were searched.
        has_references: Whether the camera's background was known. If not, only a moving actor is found.
        frame_rate: In frames per second. It is nominal if the video states none.
        motion: What `scan` reports.
    """

    clip: Clip
    presence: float
    detections: list[Detection]
    frame_indices: list[int]
    has_references: bool
    frame_rate: float
    motion: ScanResult


@guard_outputs
@apply_frame_rate
def detect(
    source: StrPath,
    out: StrPath,
    *,
    format: str | None = None,
    columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    camera: str | None = None,
    root: StrPath | None = None,
    timezone: str | None = None,
    utc_offset: float | None = None,
    clock_timezone: str | None = None,
    frame_rate: float | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> list[DetectResult]:
    """Find actors, moving or still, by comparing each video with the others of its camera. This needs no labels.

    The CSV file `out` has the columns of `scan` and `presence`, by which it is sorted. It is a valid source for the
    other commands. The JSON file of the same name has the boxes in MegaDetector's format. After an interruption, or if
    some videos could not be read, the same call processes only the missing videos and those whose references changed.

    Args:
        format, columns, camera, root: As for `read_source`.
        timezone, utc_offset, clock_timezone, frame_rate: As for `events`.

    Returns:
        The result for each video, in descending order of presence.

    Raises:
        VideoError: Some videos cannot be read. Both files have been written, and the JSON file lists the failures.

    Example:
        >>> detect("season", "season.csv")[0].presence  # doctest: +SKIP
        0.98
    """
    options = SourceOptions(source, labelled=False, format=format, columns=columns, camera=camera, root=root)
    out = Path(out)
    zones = parse_time_zones(timezone, utc_offset, clock_timezone)

    with make_journal("detect", options, out, zones, frame_rate) as journal:
        json_path = out.with_suffix(".json")
        check_output_paths([out, json_path], overwrite, may_replace=journal.is_partial_output)
        source_table = list_recordings(load_source(options), zones)
        table = source_table.make_paths_absolute()
        localizer = ActorLocalizer(table)
        outcomes, error_messages = analyze_videos(
            journal, table, partial(_detect_actors, localizer), make_video_key_function(localizer), "Detecting", workers
        )
        results = [_parse_result(clip, *fields) for clip, fields in outcomes]
        results.sort(key=lambda result: (-result.presence, result.clip.path))
        rows = [
            [*format_scan_row(table, result.clip, result.motion, out), _format_presence(result.presence)]
            for result in results
        ]
        entries = [_format_entry(result, json_path) for result in results]
        entries += [
            format_failure_entry(format_video_path(path, json_path), message)
            for path, message in error_messages.items()
        ]
        with atomic_write_group():
            write_detection_file(json_path, entries)
            write_rows(out, [[*SCAN_COLUMNS, "presence"], *rows])
        journal.mark_finished(partial=bool(error_messages))

    present_count = sum(result.presence >= PRESENCE_THRESHOLD for result in results)
    print(
        f"An actor is in {present_count:,} of {format_count(len(results), 'video')}. "
        f"Wrote them all to {out}, the highest presence first, and the boxes to {json_path}."
    )
    if unreferenced_count := sum(not result.has_references for result in results):
        print(
            f"{format_count(unreferenced_count, 'video')} had no references, which are other videos of the same "
            "camera, so an actor that keeps still is missed there."
        )
    print_missing_metadata(source_table, (result.motion for result in results))
    raise_for_failures(FAILURE_HEADING, error_messages.values())
    return results


def _detect_actors(localizer: ActorLocalizer, path: str) -> tuple[object, ...]:
    """Return the fields of `DetectResult` after `clip`, for the journal."""
    video = localizer.detect(path)
    frame_rate, motion = VideoReader(path).metadata.average_fps, ScanResult.from_motion(path, video.motion)
    return video.presence, video.detections, video.frame_indices, video.has_references, frame_rate, motion


def _parse_result(clip: Clip, presence: float, detection_rows: list[Any], *fields: Any) -> DetectResult:
    """Restore the tuples that the journal's JSON has turned into lists."""
    frame_indices, has_references, frame_rate, motion_fields = fields
    detections = list(map(Detection.from_json, detection_rows))
    return DetectResult(
        clip, presence, detections, frame_indices, has_references, frame_rate, ScanResult(*motion_fields)
    )


def _format_presence(presence: float) -> str:
    """Round to four digits, but never up to `PRESENCE_THRESHOLD`."""
    return f"{presence if presence >= PRESENCE_THRESHOLD else min(presence, PRESENCE_THRESHOLD - 1e-4):.4f}"


def _format_entry(result: DetectResult, json_path: Path) -> dict[str, Any]:
    file = format_video_path(result.clip.path, json_path)
    return format_video_entry(
        file, result.detections, result.frame_indices, result.frame_rate, result.motion.fingerprint
    )
