"""The package's logger, which carries progress and diagnostics. Results go to standard output.

Each module logs to `logging.getLogger(__name__)`. A Python caller silences the package, progress bars included, with
`logging.getLogger("bgdebias").setLevel(logging.ERROR)`.
"""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

PACKAGE_LOGGER = logging.getLogger("bgdebias")


class _StderrHandler(logging.StreamHandler):
    """A handler that looks up `sys.stderr` for each record, so that it follows a redirection or a live progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        self.stream = sys.stderr
        super().emit(record)

    def flush(self) -> None:
        sys.stderr.flush()


def configure_logging() -> None:
    """Send the package's records to standard error, from `INFO` up unless the caller has set a level."""
    PACKAGE_LOGGER.addHandler(_StderrHandler())
    PACKAGE_LOGGER.propagate = False  # A handler of the root logger would print each record again.
    if PACKAGE_LOGGER.level == logging.NOTSET:
        PACKAGE_LOGGER.setLevel(logging.INFO)


@contextmanager
def suppress_logs_below(logger: logging.Logger, min_level: int) -> Iterator[None]:
    """Drop the records of `logger` below `min_level` for the duration of the block."""
    original_level = logger.level
    logger.setLevel(max(min_level, original_level))
    try:
        yield
    finally:
        logger.setLevel(original_level)
