"""Printed commands and relative paths under Windows' rules."""

import ntpath
import re
import shlex
import sys
from types import SimpleNamespace

import pytest

from bgdebias.commands.sweep import format_shell_command
from bgdebias.utils import portability
from bgdebias.utils.portability import format_command, get_relative_path
from helpers.support import ROOT

CMD_QUOTING = {
    r"D:\videos\a.mp4": r"D:\videos\a.mp4",
    r"D:\my videos\a.mp4": r'"D:\my videos\a.mp4"',
    "D:\\my videos\\": r'"D:\my videos\\"',
    "cats&dogs": '"cats&dogs"',
    "it's": '"it\'s"',
    r"(cam\d+)|^x": r'"(cam\d+)|^x"',
    'name="a & b"': '"name=""a & b"""',
    "a%PATH%b": '"a"^%"PATH"^%"b"',
    "": '""',
}


@pytest.fixture
def windows_platform(monkeypatch):
    monkeypatch.setattr(portability, "sys", SimpleNamespace(platform="win32"))


@pytest.mark.parametrize("argument, expected", CMD_QUOTING.items())
def test_format_command_quotes_for_cmd(windows_platform, argument, expected):
    assert format_command(["bgdebias", argument]) == f"bgdebias {expected}"


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX quoting")
def test_format_command_round_trips_through_a_posix_shell():
    assert shlex.split(format_command(CMD_QUOTING, dict(NAME="a b"))) == ["env", "NAME=a b", *CMD_QUOTING]


def test_sweep_sets_environment_variables_in_cmd_syntax(windows_platform, monkeypatch):
    monkeypatch.delenv("BGDEBIAS_CACHE")
    monkeypatch.setenv("BGDEBIAS_DATA", r"D:\R&D (old)")
    assert format_shell_command(["train", "a b.py"]) == r'set BGDEBIAS_DATA=D:\R^&D ^(old^)&& bgdebias train "a b.py"'


def test_get_relative_path_is_absolute_across_drives(monkeypatch, tmp_path):
    monkeypatch.setattr(portability, "os", SimpleNamespace(path=ntpath))
    assert str(get_relative_path(r"C:\videos\a.mp4", r"C:\tables")) == r"..\videos\a.mp4"
    assert get_relative_path(tmp_path / "a.mp4", r"Z:\tables") == (tmp_path / "a.mp4").resolve()


def test_only_the_portability_module_uses_shlex_or_relpath():
    files = [*(ROOT / "bgdebias").rglob("*.py"), ROOT / "bgdebias_cli.py"]
    users = [file.name for file in files if re.search(r"\bshlex\.|\brelpath\(", file.read_text(encoding="utf-8"))]
    assert users == ["portability.py"]
