"""File utilities: atomic writes, reading users' text files, recursive listing and hashing."""

import errno
import hashlib
import os
import stat
import uuid
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import BinaryIO

from ..errors import InputError
from .output_guard import PathPredicate, check_not_locked, get_guard

StrPath = str | os.PathLike[str]

MAX_DIRECTORY_DEPTH = 100
# Recycle bins, snapshots and thumbnails of Windows, macOS, Linux, Synology, QNAP and NetApp, in lower case.
SYSTEM_DIRECTORY_NAMES = {
    *("$recycle.bin", "recycler", "system volume information", "found.000", "__macosx", "network trash folder"),
    *("lost+found", "@eadir", "#recycle", "#snapshot", "@recycle", "@recently-snapshot", "~snapshot"),
}

# Within `atomic_write_group`, this maps each temporary file that has been written to its target path.
_pending_renames: ContextVar[dict[Path, Path] | None] = ContextVar("pending_renames", default=None)


@contextmanager
def add_path_to_os_error(path: StrPath) -> Iterator[None]:
    """Re-raise any `OSError` of the block with `path` as its filename, which a failed `write` does not report.

    Example:
        >>> with add_path_to_os_error("notes.txt"):
        ...     raise OSError(28, "No space left on device")
        Traceback (most recent call last):
        OSError: [Errno 28] No space left on device: 'notes.txt'
    """
    try:
        yield
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), str(path)) from error


@contextmanager
def atomic_write(path: StrPath, *, durable: bool = True) -> Iterator[BinaryIO]:
    """Yield a temporary binary file that is renamed to `path` if the block succeeds, and deleted if it fails.

    Args:
        path: The target. Missing parent directories are created.
        durable: Call `fsync` before the rename, so that a power failure cannot leave an empty file. A cache that
            validates its entries does not need this. Only durable files are deferred by `atomic_write_group`.

    Example:
        >>> with atomic_write("notes.txt") as file:
        ...     file.write(b"whole")
        5
    """
    path = Path(path)
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(f".{uuid.uuid4().hex}.partial")
    pending_renames = _pending_renames.get() if durable else None
    try:
        with add_path_to_os_error(path), temporary_path.open("wb") as file:
            yield file
            if durable:
                file.flush()
                os.fsync(file.fileno())
        if pending_renames is not None:
            pending_renames[temporary_path] = path
        elif durable or path.absolute() in get_guard().outputs:
            _rename_outputs({temporary_path: path})
        else:
            with add_path_to_os_error(path):
                temporary_path.replace(path)
    except BaseException:
        with suppress(OSError):  # On a read-only file system, a failure here would mask the original error.
            temporary_path.unlink()
        raise


@contextmanager
def atomic_write_group() -> Iterator[None]:
    """Defer the renames of all durable `atomic_write` calls in the block until the block has succeeded.

    A full disk or a crash then leaves no mix of old and new outputs, and no output that would block a retry.

    Example:
        >>> with atomic_write_group():
        ...     write_text("table.csv", "whole")
        ...     Path("table.csv").exists()
        False
    """
    pending_renames: dict[Path, Path] = {}
    token = _pending_renames.set(pending_renames)
    try:
        yield
        _rename_outputs(pending_renames)
    finally:
        _pending_renames.reset(token)
        for temporary_path in pending_renames:
            with suppress(OSError):
                temporary_path.unlink()


def _rename_outputs(targets: Mapping[Path, Path]) -> None:
    """Rename each temporary file to its target. All targets are checked first, so a rejection replaces none."""
    guard = get_guard()
    for temporary_path, path in targets.items():
        with add_path_to_os_error(path):
            guard.check_rename(temporary_path, path)
            if path.is_dir():
                raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
            if path.exists():
                check_not_locked(path)
    for temporary_path, path in targets.items():
        with add_path_to_os_error(path):
            temporary_path.replace(path)


def read_text(file: Path) -> str:
    """Read a user's UTF-8 file, and strip its byte-order mark.

    Raises:
        InputError: The file is unreadable or is not UTF-8. The message has the path and the line number.

    Example:
        >>> write_text("classes.txt", "walk")
        >>> read_text(Path("classes.txt"))
        'walk'
    """
    try:
        text = file.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise InputError(f"{file}: {error.strerror}") from error
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise InputError(f"{file}:{line}: the text is not UTF-8. Save the file as UTF-8.") from error
    if "\0" in text:  # UTF-16 without a byte-order mark decodes without an error.
        raise InputError(f"{file}:1: the text is not UTF-8. Save the file as UTF-8.")
    return text


def read_lines(file: Path) -> Iterator[tuple[str, str]]:
    """Yield each stripped line with its origin, `file:line`. Lines of only whitespace and delimiters are skipped.

    Example:
        >>> write_text("classes.txt", os.linesep.join(["walk", ",,", "climb "]))
        >>> list(read_lines(Path("classes.txt")))
        [('walk', 'classes.txt:1'), ('climb', 'classes.txt:3')]
    """
    for line_number, line in enumerate(read_text(file).split("\n"), 1):
        if line.strip(" \t,;"):
            yield line.strip(), f"{file}:{line_number}"


def write_text(path: StrPath, text: str) -> None:
    """Write `text` as UTF-8 through `atomic_write`.

    Example:
        >>> write_text("out/notes.txt", "whole")
    """
    with atomic_write(path) as file:
        file.write(text.encode(errors="backslashreplace"))  # The text may hold file names that are not UTF-8.


def remove_partial_files(directory: Path) -> None:
    """Delete the temporary files of a killed `atomic_write`. No other process may be writing to `directory`.

    Example:
        >>> remove_partial_files(Path("videos"))
    """
    for temporary_path in directory.glob(".*.partial"):
        temporary_path.unlink()


def find_files(directory: Path, suffixes: Collection[str] | None = None) -> list[Path]:
    """List files recursively, following symbolic links and skipping hidden files and system directories.

    Args:
        directory: The root. If it is not a directory, the result is empty.
        suffixes: Lowercase suffixes, such as ".mp4", which are matched case-insensitively. None lists all files.

    Returns:
        The sorted paths.

    Example:
        >>> [file.name for file in find_files(Path("videos"), {".mp4"})]
        ['a.mp4', 'b.mp4']
    """

    def raise_input_error(error: OSError) -> None:
        raise InputError(f"{error.filename}: {error.strerror}") from error

    if not directory.is_dir():
        return []
    paths = []
    listed_directories = set()
    for parent, subdirectories, names in os.walk(directory, onerror=raise_input_error, followlinks=True):
        real_path = os.path.realpath(parent)
        if real_path in listed_directories:  # A symbolic link leads to a directory that has been listed.
            subdirectories.clear()
            continue
        listed_directories.add(real_path)
        if len(Path(parent).parts) - len(directory.parts) > MAX_DIRECTORY_DEPTH:
            raise InputError(
                f"{directory} has directories nested deeper than the limit of {MAX_DIRECTORY_DEPTH} levels."
            )
        # `os.walk` descends only into the directories that remain in this list.
        subdirectories[:] = sorted(name for name in subdirectories if is_user_directory(Path(parent, name)))
        paths += [Path(parent, name) for name in names if not name.startswith(".")]
    if suffixes is not None:
        paths = [file for file in paths if file.suffix.lower() in suffixes]
    return sorted(paths)


def is_user_directory(path: Path) -> bool:
    """Check that `path` is a directory, and is neither hidden nor kept by an operating system or a NAS for itself.

    Example:
        >>> is_user_directory(Path("videos")), is_user_directory(Path("$RECYCLE.BIN"))
        (True, False)
    """
    if path.name.startswith(".") or path.name.casefold() in SYSTEM_DIRECTORY_NAMES or not path.is_dir():
        return False
    attributes = getattr(path.stat(), "st_file_attributes", 0)  # only on Windows
    return not attributes & (stat.FILE_ATTRIBUTE_HIDDEN | stat.FILE_ATTRIBUTE_SYSTEM)


def check_output_paths(
    outputs: Iterable[Path],
    overwrite: bool,
    inputs: Iterable[StrPath] = (),
    may_replace: PathPredicate = lambda path: False,
) -> None:
    """Raise `InputError` if one of `outputs` exists and must be kept. Within `guard_outputs`, each rename repeats this.

    Args:
        outputs: Every file that the command may write.
        overwrite: Allow any existing output to be replaced, unless it is an input.
        inputs: Files that are never replaced, in addition to those that the command's arguments name.
        may_replace: Whether an existing output may be replaced without `overwrite`.

    Example:
        >>> check_output_paths([Path("clip.mp4")], overwrite=False)
        Traceback (most recent call last):
        bgdebias.errors.InputError: clip.mp4 exists already. Choose another --out, or add --overwrite to replace it.
    """
    guard = get_guard()
    guard.add_inputs(inputs)
    guard.add_outputs(outputs, lambda path: overwrite or may_replace(path))


def hash_value(value: object) -> str:
    """Hash the `repr` of built-in values to 16 hexadecimal digits. Unlike `hash`, it is stable across processes.

    Example:
        >>> hash_value(["walk", "climb"]) == hash_value(["climb", "walk"])
        False
    """
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def hash_file(path: StrPath) -> str:
    """Compute the SHA-256 of a file in chunks, since a checkpoint may take a gigabyte.

    Example:
        >>> hash_file("clip.mp4") == hashlib.sha256(Path("clip.mp4").read_bytes()).hexdigest()
        True
    """
    hasher = hashlib.sha256()
    with Path(path).open("rb") as file:
        while chunk := file.read(2**20):
            hasher.update(chunk)
    return hasher.hexdigest()
