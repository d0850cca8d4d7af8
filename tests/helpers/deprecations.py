"""Fail a test on a deprecation warning that the project's code caused, and hide those that a library caused.

A filter by module cannot distinguish the two. It sees only the frame that the library's `stacklevel` selects, and
compiled code such as PyAV's has no frame to count. This module therefore inspects the stack.
"""

import inspect
import linecache
import warnings
from contextlib import contextmanager
from pathlib import Path

import pytest

import bgdebias
import bgdebias_cli

ROOT = Path(__file__).parents[2]
PROJECT_PATHS = [
    Path(bgdebias.__file__).parent,
    Path(bgdebias_cli.__file__),
    ROOT / "tests",
    ROOT / "tools",
    ROOT / "benchmarks",
]
CATEGORIES = (DeprecationWarning, PendingDeprecationWarning, FutureWarning)
MESSAGE_PATTERN = "(?s).*deprecat"  # torch and NumPy also use UserWarning and its subclasses.


class ProjectDeprecation(BaseException):
    """Not an `Exception`, so that an error handler, such as the one for a corrupt video, cannot catch it."""


def is_project_file(filename):
    return any(Path(filename).is_relative_to(path) for path in PROJECT_PATHS)


def is_deprecation(message, category):
    return issubclass(category, CATEGORIES) or "deprecat" in f"{category.__name__} {message}".lower()


def is_caused_by_project(attributed_file, frame):
    """`frame` is the innermost one of Python code at the time of the warning."""
    if is_project_file(attributed_file):
        return True
    if is_project_file(frame.f_code.co_filename):  # Compiled code attributes the warning to our caller.
        return True
    warns_itself = "warn(" in linecache.getline(frame.f_code.co_filename, frame.f_lineno)
    return warns_itself and frame.f_back is not None and is_project_file(frame.f_back.f_code.co_filename)


@contextmanager
def raise_on_project_deprecations():
    original_show = warnings.showwarning

    def show_warning(message, category, filename, lineno, file=None, line=None):
        if not is_deprecation(message, category):
            original_show(message, category, filename, lineno, file, line)
            return
        frame = inspect.currentframe().f_back
        while frame.f_globals.get("__name__") in ("warnings", "_py_warnings"):
            frame = frame.f_back
        if is_caused_by_project(filename, frame):
            raise ProjectDeprecation(f"{filename}:{lineno}: {category.__name__}: {message}")

    for category in CATEGORIES:
        warnings.simplefilter("always", category)
    warnings.filterwarnings("always", MESSAGE_PATTERN)
    warnings.showwarning = show_warning
    try:
        yield
    finally:
        warnings.showwarning = original_show


@pytest.hookimpl(wrapper=True, trylast=True)
def pytest_runtest_protocol():
    """Wrap each test and its fixtures, inside pytest's capture of warnings, which restores the filters."""
    with raise_on_project_deprecations():
        return (yield)
