"""`bgdebias scan`: rank videos by their motion score, in a CSV file."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..data.metadata import parse_time_zones
from ..data.readers import SourceOptions, load_source
from ..data.readers.loading import list_recordings
from ..data.table_io import write_rows
from ..utils.files import StrPath, check_output_paths
from ..utils.output_guard import guard_outputs
from ..video.fingerprint import get_file_state
from ..video.timestamps import apply_frame_rate
from ..vision.frame_differencing import compute_motion_scores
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


@guard_outputs
@apply_frame_rate
def scan(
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
) -> None:
    """Write a row for each video, the most active first. This needs no labels and no model, and modifies no video.

    The column `activity` runs from 0 to 1. From 0.5 on something is taken to move, and `start` and `end` say when. The
    file is a valid source for the other commands, which take its videos whole. After an interruption, or if some
    videos could not be read, the same call scans only the missing videos.

    Args:
        format, columns, camera, root: As for `read_source`.
        timezone, utc_offset, clock_timezone, frame_rate: As for `events`.

    Raises:
        VideoError: Some videos cannot be read. The rows of all others have been written.

    Example:
        >>> scan("videos", "scan.csv")
        Something moves in 2 of 2 videos. Wrote them all to scan.csv, the most active first.
    """
    options = SourceOptions(source, labelled=False, format=format, columns=columns, camera=camera, root=root)
    out = Path(out)
    zones = parse_time_zones(timezone, utc_offset, clock_timezone)

    with make_journal("scan", options, out, zones, frame_rate) as journal:
        check_output_paths([out], overwrite, may_replace=journal.is_partial_output)
        table = list_recordings(load_source(options), zones)
        outcomes, error_messages = analyze_videos(journal, table, _scan_video, get_file_state, "Scanning", workers)
        results = sorted(((clip, ScanResult(*fields)) for clip, fields in outcomes), key=lambda pair: -pair[1].score)
        write_rows(out, [SCAN_COLUMNS, *(format_scan_row(table, clip, result, out) for clip, result in results)])
        journal.mark_finished(partial=bool(error_messages))

    moving_count = sum(result.motion_interval is not None for _, result in results)
    print(
        f"Something moves in {moving_count:,} of {len(results):,} videos. "
        f"Wrote them all to {out}, the most active first."
    )
    print_missing_metadata(table, (result for _, result in results))
    raise_for_failures(FAILURE_HEADING, error_messages.values())


def _scan_video(path: str) -> ScanResult:
    return ScanResult.from_motion(path, compute_motion_scores(path))
