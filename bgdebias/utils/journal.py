"""Resumable runs: an append-only journal of task results, which survives a crash and is shared by all ranks.

Each rank computes its own partition of the tasks, and then steals those that are still pending. A rank that is slow,
dead or was never started therefore blocks no other. Only the leader logs, and writes the command's output.

The journal is separate from the disk cache, because the cache may be full or evict an entry during the run.
"""

import json
import logging
import os
import shutil
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeVar

from ..errors import InputError, VideoError
from .distributed import LeaderElection, get_rank, partition_by_rank, set_local_mtime
from .files import add_path_to_os_error, hash_file, hash_value
from .logs import PACKAGE_LOGGER, suppress_logs_below
from .output_guard import get_guard
from .parallel import open_progress_bar

Task = TypeVar("Task")
TaskRunner = Callable[[Iterator[Task]], Iterable[Any]]

# How often a rank reads the results of the other ranks.
POLL_INTERVAL_SECONDS = 1


class FollowerFinished(Exception):
    """A rank that is not the leader has no work left. The command line turns this into exit status 0."""


class Journal:
    """The results of a command's tasks, kept in a hidden directory beside its output until that has been written.

    Args:
        output_path: The command's main output file.
        command_key: Built-in values that distinguish this call from any that would write a different output.

    Example:
        >>> with Journal(Path("lengths.txt")) as journal:
        ...     lengths = journal.run_resumable(
        ...         ["walk", "climb"], lambda words: map(len, words), get_key=str, version=1, description="Counting"
        ...     )
        ...     _ = Path("lengths.txt").write_text(str(sum(lengths)))
        ...     journal.mark_finished()
    """

    def __init__(self, output_path: Path, command_key: object = None) -> None:
        self.output_path = output_path
        self.command_key = command_key
        self.directory = output_path.parent / f".{output_path.name}.journal"
        self._election = LeaderElection(self.directory, output_path)
        self._results = ResultStore(self.directory, get_rank().global_rank)
        self._log_suppression = ExitStack()
        self._is_finished = False

    def __enter__(self) -> "Journal":
        with add_path_to_os_error(self.output_path):
            self._is_leader = self._election.acquire_leadership()
        if self._is_orphaned():
            raise FollowerFinished
        if not self._is_leader:
            self._log_suppression.enter_context(suppress_logs_below(PACKAGE_LOGGER, logging.ERROR))
        self._results.read_new_keys()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        self._log_suppression.close()
        self._results.close()
        if self._is_leader:
            self._election.release_leadership()
        if self._is_finished:
            shutil.rmtree(self.directory, ignore_errors=True)
        with suppress(OSError):  # This removes only an empty directory.
            self.directory.rmdir()
        if isinstance(error, InputError | OSError) and self._is_orphaned():
            raise FollowerFinished  # The error came from the leader's new output, or from its removal of the journal.

    def run_resumable(
        self,
        tasks: Iterable[Task],
        runner: TaskRunner[Task],
        *,
        get_key: Callable[[Task], object],
        version: object,
        description: str,
        on_start: Callable[[list[Task]], object] | None = None,
    ) -> Iterator[Any]:
        """Compute the result of each task that the journal lacks, with a progress bar.

        Args:
            tasks: The same on all ranks. Tasks with equal keys are computed once.
            runner: Yields, in order, a JSON-serializable result or a `VideoError` for each task that it takes. It may
                prefetch, and may be called twice. A result must not depend on the other tasks.
            get_key: Returns built-in values that identify a task's input, such as the state of its file. If it raises
                `VideoError`, that is the task's result.
            version: Built-in values that identify everything else that the results depend on: code, model and options.
            description: The label of the progress bar.
            on_start: Called with the pending tasks, before any is computed.

        Returns:
            For each task in order, its result as JSON decodes it, or its `VideoError`. Failures are not journaled, so
            the next run retries them. Results are read from the disk, so consume them before the journal is closed.

        Raises:
            FollowerFinished: This rank is not the leader. Write no output before this call.
        """
        keys: list[str | VideoError] = []
        tasks_by_key: dict[str, Task] = {}
        for task in tasks:
            try:
                key = hash_value((version, get_key(task)))
            except VideoError as error:
                keys.append(VideoError(str(error)))
            else:
                keys.append(key)
                tasks_by_key.setdefault(key, task)
        if on_start is not None:
            on_start([task for key, task in tasks_by_key.items() if key not in self._results])
        error_messages = self._run_tasks(tasks_by_key, runner, description)

        def get_result(key: str | VideoError) -> Any:
            if isinstance(key, VideoError):
                return key
            return VideoError(error_messages[key]) if key in error_messages else self._results[key]

        return map(get_result, keys)

    def mark_finished(self, partial: bool = False) -> None:
        """Record that the outputs are written.

        Args:
            partial: Some tasks have failed. The journal is then kept, together with the hash of each output.
        """
        set_local_mtime(self.output_path)
        if partial:
            for path in filter(Path.is_file, {self.output_path.absolute(), *get_guard().outputs}):
                self._add_result(self._get_output_key(path), "partial")
        self._is_finished = not partial

    def is_partial_output(self, path: Path) -> bool:
        """Check whether `path` is an unedited partial output of the same call, which a retry may replace."""
        return self.directory.is_dir() and path.is_file() and self._get_output_key(path) in self._results

    def _run_tasks(self, tasks: Mapping[str, Task], runner: TaskRunner[Task], description: str) -> dict[str, str]:
        """Journal the result of each pending task, and return the error message of each that failed, by its key."""
        error_messages = {}
        pending_keys = {key for key in tasks if key not in self._results}
        with open_progress_bar(description, len(tasks), completed=len(tasks) - len(pending_keys)) as update_progress:
            # The two partitions are run separately, or `runner` would prefetch the tasks of other ranks.
            for keys in partition_by_rank(tasks):
                for key, result in self._iter_results(keys, tasks, runner, pending_keys):
                    if isinstance(result, VideoError):
                        error_messages[key] = str(result)
                    else:
                        self._add_result(key, result)
                    pending_keys.discard(key)
                    update_progress(len(tasks) - len(pending_keys))
            update_progress(len(tasks))
        if not self._is_leader:
            raise FollowerFinished
        return {key: error_messages[key] for key in tasks if key not in self._results}

    def _iter_results(
        self, keys: list[str], tasks: Mapping[str, Task], runner: TaskRunner[Task], pending_keys: set[str]
    ) -> Iterator[tuple[str, Any]]:
        """Yield the key and the result of each of `keys` that is still pending when `runner` requests a task."""
        started_keys: deque[str] = deque()

        def iter_pending_tasks() -> Iterator[Task]:
            for key in keys:
                if key in pending_keys:
                    started_keys.append(key)
                    yield tasks[key]

        pending_keys.difference_update(self._results.read_new_keys())
        if pending_keys.isdisjoint(keys):
            return
        last_poll_time = time.monotonic()
        for result in runner(iter_pending_tasks()):
            if self._is_orphaned():
                raise FollowerFinished
            yield started_keys.popleft(), result
            if time.monotonic() - last_poll_time >= POLL_INTERVAL_SECONDS:
                pending_keys.difference_update(self._results.read_new_keys())
                last_poll_time = time.monotonic()
            if not pending_keys:  # Other ranks have computed the tasks that `runner` prefetched.
                return

    def _add_result(self, key: str, result: Any) -> None:
        with add_path_to_os_error(self.output_path):
            self._results.add_result(key, result)

    def _is_orphaned(self) -> bool:
        """Check whether this rank is a follower whose leader has exited."""
        return not self._is_leader and not self._election.has_leader()

    def _get_output_key(self, path: Path) -> str:
        return hash_value((self.command_key, hash_file(path)))


class FileOffset(NamedTuple):
    file: BinaryIO
    offset: int


class ResultStore:
    """A journal's storage: one JSON Lines file for each rank. It reads all of them, and appends to its own.

    It needs no file locks, which some cluster file systems lack. A line that a crash or a full disk has truncated is
    ignored. Only keys and offsets are held in memory. The files stay open, so they outlive the directory's removal.

    Example:
        >>> reader, writer = ResultStore(Path("results"), rank=0), ResultStore(Path("results"), rank=1)
        >>> writer.add_result("a.mp4", [0.25, 0.75])
        >>> reader.read_new_keys(), reader["a.mp4"]
        (['a.mp4'], [0.25, 0.75])
        >>> reader.close(), writer.close()
        (None, None)
    """

    def __init__(self, directory: Path, rank: int) -> None:
        self.directory = directory
        self.own_path = directory / f"{rank}.results"
        self._own_file: BinaryIO | None = None
        self._read_offsets: dict[Path, FileOffset] = {}
        self._result_offsets: dict[str, FileOffset] = {}

    def __contains__(self, key: str) -> bool:
        return key in self._result_offsets

    def __getitem__(self, key: str) -> Any:
        file, offset = self._result_offsets[key]
        file.seek(offset)
        return json.loads(file.readline())[1]

    def add_result(self, key: str, result: Any) -> None:
        """Append a JSON-serializable result to this rank's file."""
        if self._own_file is None:
            self.directory.mkdir(parents=True, exist_ok=True)
            self._own_file = self.own_path.open("a+b")
        line = f"{json.dumps([key, result])}\n".encode()
        self._own_file.seek(0, os.SEEK_END)
        self._own_file.write(b"\n" + line)  # The previous line may be truncated.
        self._own_file.flush()
        end = os.lseek(self._own_file.fileno(), 0, os.SEEK_CUR)  # `tell` would miss what a concurrent run appended.
        self._result_offsets[key] = FileOffset(self._own_file, end - len(line))

    def read_new_keys(self) -> list[str]:
        """Index the results that any rank has appended since the last call, and return their keys."""
        keys = []
        with suppress(OSError):  # The directory does not exist yet, or has been removed.
            for path in self.directory.glob("*.results"):
                if path not in self._read_offsets:
                    self._read_offsets[path] = FileOffset(path.open("rb"), 0)
                keys += self._read_new_lines(path)
        return keys

    def close(self) -> None:
        for file, _ in self._read_offsets.values():
            file.close()
        if self._own_file is not None:
            with suppress(OSError):  # On a full disk, `add_result` has raised this error already.
                self._own_file.close()

    def _read_new_lines(self, path: Path) -> list[str]:
        keys = []
        file, offset = self._read_offsets[path]
        file.seek(offset)
        while (line := file.readline()).endswith(b"\n"):  # A line without a newline may still be being written.
            with suppress(ValueError, TypeError):
                key, _ = json.loads(line)
                self._result_offsets.setdefault(key, FileOffset(file, offset))
                keys.append(key)
            offset += len(line)
        self._read_offsets[path] = FileOffset(file, offset)
        return keys
