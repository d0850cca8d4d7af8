"""Overwrite protection: which existing files a command may replace, checked before the work and at each rename."""

import filecmp
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from typing import ParamSpec, TypeVar

from ..errors import InputError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
PathPredicate = Callable[[Path], bool]

OVERWRITE_HINT = "Choose another --out, or add --overwrite to replace it."


class OutputGuard:
    """The inputs and outputs of one call of a command.

    Attributes:
        outputs: By absolute path, the predicate that says whether an existing file at that path may be replaced.
    """

    def __init__(self) -> None:
        self.outputs: dict[Path, PathPredicate] = {}
        self._input_ids: set[tuple[int, int]] = set()

    def add_inputs(self, paths: Iterable[str | os.PathLike[str]]) -> None:
        """Register inputs, ignoring missing ones. Raise `InputError` if one of them is a registered output."""
        self._input_ids.update(filter(None, map(_get_file_id, paths)))
        for path in self.outputs:
            self._check_not_input(path)

    def add_outputs(self, paths: Iterable[Path], may_replace: PathPredicate) -> None:
        """Register outputs. Raise `InputError` if one is an input, or exists and does not satisfy `may_replace`."""
        paths = list(paths)
        self.outputs.update((path.absolute(), may_replace) for path in paths)
        for path in paths:
            self._check_not_input(path)
        for path in filter(os.path.lexists, paths):
            if not may_replace(path):
                raise InputError(f"{path} exists already. {OVERWRITE_HINT}")
            check_not_locked(path)

    def check_rename(self, source: Path, target: Path) -> None:
        """Raise `InputError` if renaming `source` would destroy a protected file at the registered output `target`.

        A target with the same bytes loses nothing. Two ranks that both lead produce that case.
        """
        may_replace = self.outputs.get(target.absolute())
        if may_replace is None or not os.path.lexists(target):
            return
        self._check_not_input(target)
        if not (may_replace(target) or (target.is_file() and filecmp.cmp(source, target, shallow=False))):
            raise InputError(
                f"{target} exists already: it was created or modified during this run, and is kept. {OVERWRITE_HINT}"
            )

    def _check_not_input(self, path: Path) -> None:
        if _get_file_id(path) in self._input_ids:
            raise InputError(f"{path} is an input, and is never written over. Choose another --out.")


_active_guard: ContextVar[OutputGuard | None] = ContextVar("active_guard", default=None)


def get_guard() -> OutputGuard:
    """Return the guard of the running command. Outside `guard_outputs`, return a new, empty one."""
    return _active_guard.get() or OutputGuard()


def guard_outputs(command: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a command, so that the outputs it passes to `check_output_paths` are checked again at their rename.

    Every argument other than `out` that names a file is registered as an input. The guard is a context variable, so a
    worker thread needs `contextvars.copy_context` to see it.

    Args:
        command: A function whose output path is the parameter `out`.

    Returns:
        The function with the same signature.
    """

    @functools.wraps(command)
    def run_command(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        arguments = inspect.signature(command).bind(*args, **kwargs).arguments
        guard = OutputGuard()
        guard.add_inputs(_iter_paths([value for name, value in arguments.items() if name != "out"]))
        token = _active_guard.set(guard)
        try:
            return command(*args, **kwargs)
        finally:
            _active_guard.reset(token)

    return run_command


def protect_inputs(paths: Iterable[str | os.PathLike[str]]) -> None:
    """Register files that the running command reads and that no argument names, such as a directory's label table.

    Args:
        paths: The input files. Missing ones are ignored.

    Raises:
        InputError: One of them is an output of the command.
    """
    get_guard().add_inputs(paths)


def check_not_locked(path: Path) -> None:
    """Raise `InputError` if another program holds `path` open so that it cannot be replaced, as Excel does on Windows.

    Renaming a file to itself changes nothing, but Windows requires the same access for it as for a replacement.
    """
    try:
        with suppress(FileNotFoundError):
            path.replace(path)
    except PermissionError as error:
        raise InputError(
            f"{path} cannot be replaced ({error.strerror}). If it is open in another program, such as Excel, close it "
            "and run the command again. No output has been replaced."
        ) from error


def _get_file_id(path: str | os.PathLike[str]) -> tuple[int, int] | None:
    """Return the device and inode, which all links to a file share, or None if `path` names no file."""
    try:
        status = Path(os.path.expanduser(path)).stat()  # noqa: PTH111 (`Path.expanduser` raises for "~name")
    except (OSError, ValueError):
        return None
    return status.st_dev, status.st_ino


def _iter_paths(value: object) -> Iterator[str | os.PathLike[str]]:
    if isinstance(value, str | os.PathLike):
        yield value
    elif isinstance(value, list | tuple):
        for item in value:
            yield from _iter_paths(item)
