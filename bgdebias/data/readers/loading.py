"""Load the usable clips of a source for a command, and log those that are skipped."""

import logging
from collections.abc import Sequence
from pathlib import Path

from ...utils.files import atomic_write
from ..clips import Clip, ClipTable
from ..metadata import TimeZones, convert_to_local_times, fill_sites_and_times
from ..validation import drop_duplicates, drop_invalid_clips
from . import load_source
from .base import Source, SourceOptions

logger = logging.getLogger(__name__)

# Skipped clips beyond this count are logged only as a total.
MAX_LOGGED_SKIP_COUNT = 20
# The file in an output directory that lists every skipped clip with its reason.
SKIPPED_CLIPS_FILE = "left_out.txt"


def read_clips(options: SourceOptions, *, workers: int | None = None, keep_classes: bool = False) -> ClipTable:
    """Read a labeled source, and drop its unreadable and duplicate clips.

    Args:
        workers: The number of threads that check the videos.
        keep_classes: As for `drop_invalid_clips`.

    Returns:
        The valid clips, with absolute paths.
    """
    source = load_source(options)
    table, error_messages = drop_invalid_clips(source.table, workers, keep_classes)
    log_skipped_clips(error_messages + source.skipped)
    return table.make_paths_absolute()


def list_recordings(source: Source, zones: TimeZones) -> ClipTable:
    """List each video once and whole, and log the skipped clips and how the recording times were interpreted.

    Args:
        source: Its clips with the same path are merged into one whole video, and duplicate videos are dropped.
        zones: The time zones for the conversion to local time.

    Returns:
        A table without intervals or labels, in which each clip has its site and its start in local time, if known.
    """
    videos: dict[str, Clip] = {}
    for clip in fill_sites_and_times(source.table).clips:
        videos.setdefault(clip.path, clip._replace(interval=None, labels=(), split=""))
    table, duplicate_messages = drop_duplicates(source.table.replace_clips(videos.values()))
    log_skipped_clips([*source.skipped, *duplicate_messages])
    table, notes = convert_to_local_times(table, zones)
    for note in notes:
        logger.info(note)
    return table


def log_skipped_clips(error_messages: Sequence[str], output_directory: Path | None = None) -> None:
    """Log a warning for each skipped clip, up to `MAX_LOGGED_SKIP_COUNT`.

    Args:
        error_messages: Which clip was skipped and why, one for each.
        output_directory: If given, all messages are also written to `SKIPPED_CLIPS_FILE` in it.
    """
    path = output_directory and output_directory / SKIPPED_CLIPS_FILE
    for message in error_messages[:MAX_LOGGED_SKIP_COUNT]:
        logger.warning(f"Left out {message}")
    if len(error_messages) > MAX_LOGGED_SKIP_COUNT:
        hint = f"{path} lists" if path else "`bgdebias prepare` would list"
        logger.warning(f"... and {len(error_messages) - MAX_LOGGED_SKIP_COUNT:,} more, which {hint}.")
    if path:
        # A durable write would be discarded with its `atomic_write_group` if the command fails.
        with atomic_write(path, durable=False) as file:
            file.write("".join(f"{message}\n" for message in error_messages).encode(errors="backslashreplace"))
