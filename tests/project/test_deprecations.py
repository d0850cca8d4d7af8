"""The suite's deprecation guard fails the project's deprecated calls at any `stacklevel`, and hides a library's."""

import ctypes
import runpy
import warnings

import pytest

from helpers.deprecations import ProjectDeprecation

LIBRARY = """
import warnings

def old(category, message, stacklevel):
    warnings.warn(message, category, stacklevel=stacklevel)

def careless(category, message, stacklevel):
    old(category, message, stacklevel)

def call(function):
    function()
"""


class LibraryDeprecationWarning(UserWarning):
    pass


KINDS = [
    (DeprecationWarning, "gone soon"),
    (PendingDeprecationWarning, "gone soon"),
    (FutureWarning, "gone soon"),
    (LibraryDeprecationWarning, "gone soon"),
    (UserWarning, "This is deprecated"),
]


@pytest.fixture
def library(tmp_path):
    (tmp_path / "library.py").write_text(LIBRARY)
    return runpy.run_path(str(tmp_path / "library.py"))


@pytest.mark.parametrize("stacklevel", [1, 2, 3])
@pytest.mark.parametrize("category, message", KINDS)
def test_guard_fails_project_call(library, category, message, stacklevel):
    with pytest.raises(ProjectDeprecation, match=message):
        library["old"](category, message, stacklevel)


@pytest.mark.parametrize("stacklevel", [1, 2])
def test_guard_fails_project_call_of_compiled_code(library, stacklevel):
    def call_compiled_code():
        warn = ctypes.pythonapi.PyErr_WarnEx
        warn(ctypes.py_object(DeprecationWarning), b"gone soon", ctypes.c_ssize_t(stacklevel))

    with pytest.raises(ProjectDeprecation):
        library["call"](call_compiled_code)


@pytest.mark.parametrize("stacklevel", [1, 2])
@pytest.mark.parametrize("category, message", KINDS)
def test_guard_hides_library_call(library, monkeypatch, category, message, stacklevel):
    shown = []
    monkeypatch.setattr(warnings, "_showwarnmsg_impl", shown.append)
    library["careless"](category, message, stacklevel)
    assert shown == []


def test_guard_shows_other_warnings(library, monkeypatch):
    shown = []
    monkeypatch.setattr(warnings, "_showwarnmsg_impl", shown.append)
    library["old"](UserWarning, "The disk is slow", 2)
    assert [str(warning.message) for warning in shown] == ["The disk is slow"]
