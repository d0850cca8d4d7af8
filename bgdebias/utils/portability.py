"""Command lines and relative paths that are valid on Windows as well as on POSIX systems."""

import os
import re
import shlex
import sys
from collections.abc import Iterable, Mapping
from pathlib import Path

from .files import StrPath


def format_command(arguments: Iterable[StrPath], environment: Mapping[str, str] | None = None) -> str:
    """Format a command line for the user's shell: cmd.exe on Windows, and a POSIX shell elsewhere.

    Args:
        arguments: The program and its arguments, or only some arguments.
        environment: Environment variables to set for the command.

    Returns:
        A line that the shell splits into exactly `arguments`.

    Example:
        >>> format_command(["bgdebias", "train", Path("classifier.py")])
        'bgdebias train classifier.py'
    """
    strings = [os.fspath(argument) for argument in arguments]
    assignments = [f"{name}={value}" for name, value in (environment or {}).items()]
    if sys.platform != "win32":
        return shlex.join(["env", *assignments, *strings] if assignments else strings)
    # `set` would include a space before `&&` in the value.
    statements = ["set " + re.sub(r'[\^&|<>()%"]', r"^\g<0>", assignment) for assignment in assignments]
    return "&& ".join([*statements, " ".join(map(_quote_cmd_argument, strings))])


def _quote_cmd_argument(argument: str) -> str:
    """Quote for cmd.exe and the C runtime. `subprocess.list2cmdline` leaves cmd.exe's `&`, `|`, `^` and `%` active."""
    if re.fullmatch(r"[\w+=:./\\-]+", argument):
        return argument
    # cmd.exe expands %NAME% inside quotes too, so each percent sign is escaped outside them.
    segments = [re.sub(r'(\\+)(?="|\Z)', r"\1\1", segment).replace('"', '""') for segment in argument.split("%")]
    return "^%".join(f'"{segment}"' for segment in segments)


def get_relative_path(path: StrPath, start: StrPath) -> Path:
    """Express `path` relative to the directory `start`, so that `start / result` is always `path`.

    Returns:
        The relative path, or the absolute path if there is none, as between two drives on Windows.

    Example:
        >>> get_relative_path("videos/a.mp4", "tables").as_posix()
        '../videos/a.mp4'
    """
    try:
        return Path(os.path.relpath(path, start))
    except ValueError:
        return Path(path).resolve()
