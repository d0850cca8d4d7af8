"""Rank detection, work partitioning and leader election for commands that `torchrun` or Slurm's `srun` launch.

Ranks never wait for each other and open no connection, unlike those of `torch.distributed`. They coordinate through
marker files in a directory beside the command's output. The launcher's world size is therefore only a hint: it may be
wrong, as in an sbatch script without `srun`, and each rank may have its own output.
"""

import os
import random
import sys
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import NamedTuple, TypeVar

import torch

# Each launcher's environment variables for the fields of `Rank`. torchrun comes first, since it may run under Slurm.
LAUNCHER_VARIABLES = (("RANK", "WORLD_SIZE", "LOCAL_RANK"), ("SLURM_PROCID", "SLURM_NTASKS", "SLURM_LOCALID"))
# The largest tolerated difference between the clocks of two nodes.
MAX_CLOCK_SKEW_SECONDS = 1

Item = TypeVar("Item")
_launch_time: ContextVar[float | None] = ContextVar("launch_time", default=None)


class Rank(NamedTuple):
    """The index of a process among `world_size` processes, and its index on its node."""

    global_rank: int = 0
    world_size: int = 1
    local_rank: int = 0


def get_rank() -> Rank:
    """Read this process's rank from the launcher's environment variables. Invalid values mean a single process.

    Example:
        >>> get_rank()
        Rank(global_rank=0, world_size=1, local_rank=0)
    """
    for rank_variable, size_variable, local_variable in LAUNCHER_VARIABLES:
        with suppress(KeyError, ValueError):
            rank = Rank(
                int(os.environ[rank_variable]), int(os.environ[size_variable]), int(os.environ.get(local_variable, 0))
            )
            if 0 <= rank.global_rank < rank.world_size:
                return rank
    return Rank()


def count_usable_cores() -> int:
    """Count the cores in this process's CPU affinity, divided among the ranks on its node.

    Example:
        >>> count_usable_cores() >= 1
        True
    """
    core_count = len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1
    if "SLURM_STEP_ID" in os.environ:  # Not every cluster binds the tasks of srun to their cores.
        core_count = min(core_count, _read_count("SLURM_CPUS_PER_TASK", default=core_count))
    return max(1, core_count // _read_count("LOCAL_WORLD_SIZE", default=1))


def _read_count(variable: str, default: int) -> int:
    value = os.environ.get(variable, "")
    return int(value) if value.isdecimal() and int(value) > 0 else default


def _choose_thread_count() -> int:
    """Return the intra-op thread count of one of several ranks, for torch and hence for ONNX Runtime."""
    requested = os.environ.get("OMP_NUM_THREADS")
    if requested is None:
        return min(torch.get_num_threads(), count_usable_cores())
    if requested == "1" and _read_count("LOCAL_WORLD_SIZE", default=1) > 1:  # torchrun's default
        return count_usable_cores()
    return torch.get_num_threads()


def partition_by_rank(items: Iterable[Item]) -> tuple[list[Item], list[Item]]:
    """Partition `items` round-robin among the ranks.

    Returns:
        This rank's items, and all others. The others are shuffled by rank, so that two ranks that steal work seldom
        take the same item.

    Example:
        >>> partition_by_rank("abc")
        (['a', 'b', 'c'], [])
    """
    rank, other_items = get_rank(), list(items)
    own_slice = slice(rank.global_rank, None, rank.world_size)
    own_items = other_items[own_slice]
    del other_items[own_slice]
    random.Random(rank.global_rank).shuffle(other_items)
    return own_items, other_items


@contextmanager
def configure_rank(launch_time: float) -> Iterator[None]:
    """Select this rank's GPU and thread count, and allow it to become a follower, for the duration of the block.

    Only the command line uses this. A Python caller chooses its own GPU and thread count, and never follows, because
    it needs the output when the call returns.

    Args:
        launch_time: When the process started, in seconds since the epoch.

    Example:
        >>> with configure_rank(launch_time=time.time()):
        ...     LeaderElection(Path("markers"), Path("scores.csv")).acquire_leadership()
        True
    """
    rank = get_rank()
    if rank.world_size > 1 and torch.cuda.is_available():
        torch.cuda.set_device(rank.local_rank % torch.cuda.device_count())  # Slurm may show each task only its own.
    thread_count = torch.get_num_threads()
    if rank.world_size > 1:
        torch.set_num_threads(_choose_thread_count())
    token = _launch_time.set(launch_time if rank.world_size > 1 else None)
    try:
        yield
    finally:
        _launch_time.reset(token)
        if rank.world_size > 1:
            torch.set_num_threads(thread_count)


class LeaderElection:
    """Elects, among the processes that write `output_path`, the first that creates a marker file in `directory`.

    A marker that is older than this process belongs to a killed run, and is ignored. A process that starts very late
    therefore becomes a leader too, which costs only time, because both leaders write the same bytes.

    Example:
        >>> LeaderElection(Path("markers"), Path("scores.csv")).acquire_leadership()
        True
    """

    def __init__(self, directory: Path, output_path: Path) -> None:
        self.directory = directory
        self.output_path = output_path
        self.launch_time = _launch_time.get()

    def acquire_leadership(self) -> bool:
        """Try to become the leader, and return whether this process is the leader."""
        if self.launch_time is None:
            return True
        markers = self._list_markers()
        if any(map(self._is_from_this_launch, [*markers, self.output_path])):  # A leader exists, or has finished.
            return False
        self.directory.mkdir(parents=True, exist_ok=True)
        marker = self.directory / f"{len(markers)}.leader"
        try:
            marker.touch(exist_ok=False)
        except FileExistsError:
            return False
        set_local_mtime(marker)
        return True

    def has_leader(self) -> bool:
        return any(map(self._is_from_this_launch, self._list_markers()))

    def release_leadership(self) -> None:
        """Remove the markers, which tells the followers to stop."""
        for marker in self._list_markers():
            marker.unlink(missing_ok=True)

    def _list_markers(self) -> list[Path]:
        with suppress(OSError):
            return [file for file in self.directory.iterdir() if file.suffix == ".leader"]
        return []

    def _is_from_this_launch(self, file: Path) -> bool:
        with suppress(OSError):
            return (
                self.launch_time is not None
                and self.launch_time <= file.stat().st_mtime <= time.time() + MAX_CLOCK_SKEW_SECONDS
            )
        return False


def set_local_mtime(file: Path) -> None:
    """Set a file's modification time from this machine's clock, since a file server's clock may differ.

    Example:
        >>> set_local_mtime(Path("clip.mp4"))
    """
    now = time.time()
    with suppress(OSError):
        os.utime(file, (now, now))
