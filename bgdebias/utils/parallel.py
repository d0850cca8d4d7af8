"""An ordered thread map in which an unreadable video fails only its own item, worker counts, and progress bars."""

import itertools
import logging
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence, Sized
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from typing import TypeVar

import torch

from ..errors import VideoError
from .distributed import count_usable_cores, partition_by_rank

Item = TypeVar("Item")
Result = TypeVar("Result")

logger = logging.getLogger(__name__)

# The time between progress lines when standard error is not a terminal.
LOG_INTERVAL_SECONDS = 30
# The prefetch depth for results that take no memory.
MAX_PREFETCH_COUNT = 1000
MAX_LOADER_WORKERS = 16
# Without a GPU, the model needs most of the cores.
CORES_PER_LOADER_WORKER = 4


def get_loader_worker_count() -> int:
    """Return the default `num_workers` of a `DataLoader` on this machine.

    Example:
        >>> train_dataloader = dict(batch_size=8, num_workers=get_loader_worker_count())
    """
    if torch.cuda.is_available():
        return min(count_usable_cores(), MAX_LOADER_WORKERS)
    return count_usable_cores() // CORES_PER_LOADER_WORKER


@contextmanager
def open_progress_bar(description: str, total: int | None, completed: int = 0) -> Iterator[Callable[[int], None]]:
    """Show progress on standard error: as a bar on a terminal, and as periodic log lines elsewhere.

    Args:
        description: The label.
        total: The item count, or None if it is unknown.
        completed: The number of items that were completed earlier, which do not enter the time estimate.

    Yields:
        A function to call with the number of completed items.

    Example:
        >>> with open_progress_bar("Reading", total=2) as update_progress:
        ...     update_progress(2)
    """
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    if total == 0 or not logger.isEnabledFor(logging.INFO):
        yield lambda count: None
    elif console.is_interactive or console.is_jupyter:
        with Progress(console=console) as bar:
            task = bar.add_task(description, total=total, completed=completed)
            yield lambda count: bar.update(task, completed=count)
    else:
        yield _ProgressLogger(description, total, completed).update_progress


class _ProgressLogger:
    def __init__(self, description: str, total: int | None, completed: int) -> None:
        self.description, self.total = description, total
        self.initial_count = self.last_logged_count = completed
        self.start_time = self.last_log_time = time.monotonic()

    def update_progress(self, completed: int) -> None:
        now = time.monotonic()
        is_due = completed == self.total or now - self.last_log_time >= LOG_INTERVAL_SECONDS
        if not is_due or completed == self.last_logged_count:
            return
        line = f"{self.description}: {completed:,}"
        if self.total is not None:
            line += f" of {self.total:,}"
            if completed < self.total:
                seconds = (now - self.start_time) / (completed - self.initial_count) * (self.total - completed)
                line += f", about {timedelta(seconds=round(seconds))} left"
        logger.info(line)
        self.last_log_time, self.last_logged_count = now, completed


def track_progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Yield `items` with a progress bar. `total` is needed only if `items` has no length.

    Example:
        >>> list(track_progress(["a.mp4", "b.mp4"], "Reading"))
        ['a.mp4', 'b.mp4']
    """
    if total is None and isinstance(items, Sized):
        total = len(items)
    with open_progress_bar(description, total) as update_progress:
        for count, item in enumerate(items, 1):
            yield item
            update_progress(count)


def map_in_threads(
    function: Callable[[Item], Result], items: Iterable[Item], workers: int | None, prefetch_count: int | None = None
) -> Generator[Result | VideoError, None, None]:
    """Apply `function` to `items` in a thread pool, with bounded prefetching.

    Threads suffice, because decoding, the median and OpenCV all release the global interpreter lock. `Executor.map`
    would consume all of `items` at once before Python 3.14.

    Args:
        workers: The thread count. None uses one thread for each usable core.
        prefetch_count: The number of items that are submitted ahead of the consumer. The default is twice `workers`.

    Yields:
        For each item in order, the result of `function`, or the `VideoError` that it raised.

    Example:
        >>> list(map_in_threads(len, ["walk", "climb"], workers=2))
        [4, 5]
    """

    def call_function(item: Item) -> Result | VideoError:
        try:
            return function(item)
        except VideoError as error:
            return VideoError(str(error))  # Its traceback would keep the video's frames in memory.

    remaining_items, thread_count = iter(items), workers or count_usable_cores()
    futures: deque[Future[Result | VideoError]] = deque()
    pool = ThreadPoolExecutor(thread_count)
    try:
        while True:
            free_slot_count = 1 + (prefetch_count or 2 * thread_count) - len(futures)
            futures.extend(
                pool.submit(call_function, item) for item in itertools.islice(remaining_items, free_slot_count)
            )
            if not futures:
                return
            yield futures.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def run_and_collect_errors(
    function: Callable[[Item], object], items: Sequence[Item], description: str, workers: int | None
) -> dict[Item, str]:
    """Call `function` on each item for its side effect, in threads and with a progress bar.

    Each rank starts with its own partition, so a result that `function` stores in a shared cache is computed once.

    Returns:
        The error message of each item for which `function` raised `VideoError`.

    Example:
        >>> from bgdebias import read_frames
        >>> list(run_and_collect_errors(read_frames, ["clip.mp4", "missing.mp4"], "Checking", workers=2))
        ['missing.mp4']
    """

    def discard_result(item: Item) -> None:
        function(item)

    own_items, other_items = partition_by_rank(items)
    order = own_items + other_items
    errors = track_progress(map_in_threads(discard_result, order, workers, MAX_PREFETCH_COUNT), description, len(items))
    error_messages = {item: str(error) for error, item in zip(errors, order, strict=True) if error}
    return {item: error_messages[item] for item in items if item in error_messages}
