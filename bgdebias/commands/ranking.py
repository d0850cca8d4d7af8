"""What `scan` and `detect` share: a resumable pass over whole videos, and the columns of `scan`."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data import Clip, ClipTable
from ..data.duplicates import compute_content_fingerprint, format_video_path
from ..data.metadata import TimeZones
from ..data.readers import SourceOptions
from ..errors import VideoError
from ..inference import get_code_versions
from ..utils.journal import Journal
from ..utils.parallel import map_in_threads
from ..vision.frame_differencing import MotionScores
from .common import check_csv_path, resolve_paths

SCAN_COLUMNS = ("filepath", "site", "recorded", "seconds", "activity", "start", "end", "fingerprint")
FAILURE_HEADING = "These videos have no row"


class ScanResult(NamedTuple):
    """The motion in one video.

    Attributes:
        duration: In seconds. None if the frame rate is unknown.
        score: The maximum motion score, from 0 to 1.
        motion_interval: The start and the end of the motion in seconds, or None without motion. It is nominal if the
            frame rate is unknown.
    """

    duration: float | None
    score: float
    motion_interval: Sequence[float] | None
    fingerprint: str

    @classmethod
    def from_motion(cls, path: str, motion: MotionScores) -> "ScanResult":
        """Summarize the `motion` of the video `path`."""
        duration = motion.duration if motion.is_rate_known else None
        return cls(duration, motion.max_score, motion.motion_interval, compute_content_fingerprint(path))


def make_journal(
    command: str, options: SourceOptions, output_path: Path, zones: TimeZones, frame_rate: float | None
) -> Journal:
    """Make the journal of one call of `command`. Raise `InputError` unless `output_path` can be a CSV file."""
    check_csv_path(output_path)
    paths = resolve_paths(options.source, options.root)
    return Journal(output_path, (command, paths, options.format, options.columns, options.camera, zones, frame_rate))


def analyze_videos(
    journal: Journal,
    table: ClipTable,
    analyze_video: Callable[[str], object],
    get_key: Callable[[str], object],
    description: str,
    workers: int | None,
) -> tuple[list[tuple[Clip, Any]], dict[str, str]]:
    """Call `analyze_video` in threads on the path of each video whose result `journal` lacks.

    Args:
        get_key, description: As for `Journal.run_resumable`.

    Returns:
        Each readable clip with its result as JSON decodes it, and the error message of each other video by its path.
    """
    paths = [table.get_video_path(clip) for clip in table.clips]
    outcomes = journal.run_resumable(
        paths,
        lambda pending_paths: map_in_threads(analyze_video, pending_paths, workers),
        get_key=get_key,
        version=(description, get_code_versions()),
        description=description,
    )
    results, error_messages = [], {}
    for clip, path, outcome in zip(table.clips, paths, outcomes, strict=True):
        if isinstance(outcome, VideoError):
            error_messages[path] = str(outcome)
        else:
            results.append((clip, outcome))
    return results, error_messages


def format_scan_row(table: ClipTable, clip: Clip, result: ScanResult, output_path: Path) -> list[str]:
    """Format the `SCAN_COLUMNS` of `clip`, for the CSV file `output_path`."""
    duration = start = end = ""
    if result.duration is not None:
        duration = f"{result.duration:.2f}"
        if result.motion_interval:
            start, end = (f"{seconds:.2f}" for seconds in result.motion_interval)
    filepath = format_video_path(table.get_video_path(clip), output_path)
    return [filepath, clip.site, clip.time, duration, f"{result.score:.4f}", start, end, result.fingerprint]


def print_missing_metadata(table: ClipTable, results: Iterable[ScanResult]) -> None:
    """Print the options that would fill the empty columns."""
    if not any(clip.site for clip in table.clips) and any("/" in clip.path for clip in table.clips):
        print("The folders do not tell the sites apart. --camera finds them in the paths.")
    if untimed_count := sum(result.duration is None for result in results):
        print(f"{untimed_count:,} videos state no frame rate, so they have no seconds, start or end. Add --frame-rate.")
