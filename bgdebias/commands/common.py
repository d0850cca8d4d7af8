"""Option checks and error messages that several commands share."""

import math
import traceback
from collections.abc import Collection
from pathlib import Path

import torch
from mmengine.dist import get_dist_info

from ..errors import InputError, VideoError
from ..utils.files import StrPath


def check_csv_path(output_path: Path) -> None:
    """Raise `InputError` unless `--out` can be a CSV file."""
    if output_path.is_dir() or output_path.suffix.lower() != ".csv":
        raise InputError(f"--out must name a .csv file, got {output_path}")


def check_window(window_seconds: float | None) -> None:
    """Raise `InputError` unless `--window` is absent, or positive and finite."""
    if window_seconds is not None and not 0 < window_seconds < math.inf:
        raise InputError(f"--window must be a positive number of seconds, got {window_seconds}")


def resolve_paths(*paths: StrPath | None) -> list[Path]:
    """Resolve the paths that are not None, so that a journal's command key is the same from any working directory."""
    return [Path(path).resolve() for path in paths if path]


def raise_for_failures(heading: str, error_messages: Collection[str]) -> None:
    """Raise one `VideoError` that lists the failed tasks of a resumable run under `heading`, if there are any."""
    if error_messages:
        lines = "".join(f"\n  {message}" for message in error_messages)
        raise VideoError(f"{heading}:{lines}\nThe same command tries them again, and only them.")


def format_user_error(error: Exception) -> str | None:
    """Format an error that the user can fix. An error is classified by its type, and never by its text.

    Returns:
        The message to print in place of a traceback, or None if the error may be a bug.
    """
    if isinstance(error, FileExistsError | NotADirectoryError) and error.filename:
        return f"{error.filename}: expected a directory, but this path or one of its parents is a file."
    if isinstance(error, InputError | OSError):
        return _strip_worker_traceback(error)
    if isinstance(error, MemoryError | torch.cuda.OutOfMemoryError):
        return "Memory has run out. Lower the batch_size or the number of workers."

    rank, world_size = get_dist_info()
    if isinstance(error, RuntimeError) and world_size > 1:
        # gloo reports a lost process as a plain RuntimeError, which a bug could raise too, so the traceback is kept.
        return (
            f"Process {rank} of this run has failed.\n{''.join(traceback.format_exception(error))}"
            "If another process stopped first, its own output says why. --resume continues from the last checkpoint."
        )
    return None


def _strip_worker_traceback(error: Exception) -> str:
    """Remove the traceback that a `DataLoader` worker prepends to the message of a re-raised error."""
    _, _, message = str(error).rpartition(f"{type(error).__name__}: ")
    return message.strip()
