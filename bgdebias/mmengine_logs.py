"""Parse mmengine's logs. Each launch of `train.py` or `test.py` adds a log directory to the work directory:

WORK_DIRECTORY/CONFIG_NAME.py                      the config of the latest launch
WORK_DIRECTORY/TIMESTAMP/TIMESTAMP.json            the test metrics
WORK_DIRECTORY/TIMESTAMP/vis_data/config.py        the config of this launch
WORK_DIRECTORY/TIMESTAMP/vis_data/scalars.json     one JSON line for each logged training step and validation
"""

import json
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from .config import parse_config_text
from .errors import InputError
from .utils.files import read_text

# The name of a log directory: the date and time of the launch, so that the names sort chronologically.
TIMESTAMP_PATTERN = re.compile(r"\d{8}_\d{6}")


class RunLog(NamedTuple):
    """The log of one launch of `train.py` or `test.py`.

    Attributes:
        test_metrics: Empty if no test ran.
        validation_metrics: Those of the last validation, with its epoch or iteration as `step`. Empty if none ran.
    """

    config: dict[str, Any]
    has_training_steps: bool
    test_metrics: dict[str, Any]
    validation_metrics: dict[str, Any]


def read_run_logs(work_directory: Path) -> list[RunLog]:
    """Read the log of each launch in a work directory, oldest first."""
    directories = sorted(work_directory.glob("*/"))
    return [_read_run_log(directory) for directory in directories if TIMESTAMP_PATTERN.fullmatch(directory.name)]


def _read_run_log(log_directory: Path) -> RunLog:
    own_config_path = log_directory / "vis_data/config.py"  # Only a run with a LocalVisBackend has one.
    config_path = own_config_path if own_config_path.is_file() else find_dumped_config(log_directory.parent)
    scalars_path, test_path = log_directory / "vis_data/scalars.json", log_directory / f"{log_directory.name}.json"
    # The text after the last newline is empty, or is a line that a running job is still writing.
    lines = read_text(scalars_path).split("\n")[:-1] if scalars_path.is_file() else []
    try:
        rows = [json.loads(line) for line in lines]
    except json.JSONDecodeError as error:
        raise InputError(f"{scalars_path}: the log is damaged ({error}).") from error
    validation_rows = [row for row in rows if "loss" not in row]
    return RunLog(
        config=read_dumped_config(config_path) if config_path else {},
        has_training_steps=len(validation_rows) < len(rows),
        test_metrics=read_test_metrics(test_path) if test_path.is_file() else {},
        validation_metrics=validation_rows[-1] if validation_rows else {},
    )


def read_test_metrics(path: Path) -> dict[str, Any]:
    """Read the metrics that `test.py` wrote.

    Args:
        path: The JSON file, or a work directory for its newest such file.

    Returns:
        The metrics by key. Empty for a work directory without a test.
    """
    json_path = max(path.glob("[0-9]*/[0-9]*.json"), default=None) if path.is_dir() else path
    try:
        return json.loads(json_path.read_text(encoding="utf-8")) if json_path else {}
    except (OSError, ValueError) as error:
        raise InputError(f"{json_path}: the test metrics cannot be read; missing or damaged file ({error}).") from error


def find_dumped_config(work_directory: Path) -> Path | None:
    """Find the newest copy of a config that the runner wrote. It has the file name of the original."""
    return max(work_directory.glob("*.py"), key=lambda path: path.stat().st_mtime, default=None)


def read_dumped_config(path: Path) -> dict[str, Any]:
    """Parse a config that the runner wrote, without executing it, since the work directory may be untrusted.

    Example:
        >>> _ = Path("dumped.py").write_text("model = dict(depth=18, strides=(1, 2))")
        >>> read_dumped_config(Path("dumped.py"))
        {'model': {'depth': 18, 'strides': [1, 2]}}
    """
    try:
        return parse_config_text(read_text(path), strict=False)
    except SyntaxError:  # The process was killed while it wrote the file, and therefore before it logged anything.
        return {}


def get_training_config(logs: Sequence[RunLog]) -> dict[str, Any]:
    """Return the config with which the latest training started or, if there was none, that of the last test."""
    training_logs = [log for log in logs if log.has_training_steps]
    if from_scratch := [log for log in training_logs if not log.config.get("resume")]:
        return from_scratch[-1].config
    # In a test or a resumed run, `load_from` is the run's own checkpoint, and not its initialization.
    return dict((training_logs or logs)[-1].config, load_from=None) if logs else {}
