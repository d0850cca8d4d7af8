"""Timing in alternating rounds against a baseline, peak memory, and the clips that all cases share. Linux only."""

import ctypes
import os
import random
import re
import statistics
import struct
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import av
import cv2
import numpy as np
import torch

from bgdebias import read_frames
from bgdebias.video import decoder, packet_index, reader

Work = Callable[[], object]
HEADER = (
    "| Work | Peer | Ours, ms | Peer's, ms | Ratio | Range | Ours, MB | Peer's, MB |\n| --- | --- |" + " ---: |" * 6
)


class Case(NamedTuple):
    """Our implementation and a peer's, each of which processes the same `items` items."""

    name: str
    peer_name: str
    items: int
    ours: Work
    peer: Work


@dataclass
class Inputs:
    """Clips by the name of their kind, and a scratch directory."""

    clips: dict[str, list[Path]]
    scratch: Path

    def make_directory(self) -> Path:
        """Create a new, empty directory in `scratch`."""
        path = self.scratch / str(len(list(self.scratch.iterdir())))
        path.mkdir()
        return path


def call_for_each(work: Callable[..., object], *columns: Sequence[object]) -> Work:
    """Return a function that calls `work` on each row of `columns`, and discards the results to save memory."""

    def run() -> None:
        for arguments in zip(*columns, strict=True):
            work(*arguments)

    return run


@contextmanager
def set_environment(**variables: str) -> Iterator[None]:
    """Set environment variables for the duration of the block."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        os.environ.clear()
        os.environ.update(before)


def use_empty_cache(work: Work, scratch: Path) -> Work:
    """Wrap `work` so that each call has an empty disk cache. Otherwise it would find features and decode nothing."""

    def run() -> object:
        with set_environment(BGDEBIAS_CACHE=tempfile.mkdtemp(dir=scratch)):
            return work()

    return run


def measure_milliseconds(work: Work, seed: int = 0) -> float:
    """Time one call of `work`, after clearing this process's in-memory caches of video metadata."""
    packet_index._read_packet_index.cache_clear()  # decord keeps nothing between calls either
    reader._read_metadata.cache_clear()
    decoder._read_frame_index.cache_clear()
    random.seed(seed)
    np.random.seed(seed)
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def measure_peak_megabytes(work: Work) -> float:
    """Measure how far `work` raises this process's peak resident memory."""

    def read_status_field(field: str) -> int:
        return int(re.split(rf"{field}:\s*", Path("/proc/self/status").read_text())[1].split()[0])

    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")  # This resets the peak, VmHWM.
    before = read_status_field("VmRSS")
    work()
    return (read_status_field("VmHWM") - before) / 1024


def compare_case(case: Case, rounds: int) -> str:
    """Measure a case, and return its row for the table below `HEADER`."""
    case.ours()  # The first call compiles kernels and starts workers.
    our_peak, peer_peak = measure_peak_megabytes(case.ours), measure_peak_megabytes(case.peer)
    our_times, peer_times = [], []
    for seed in range(rounds):
        our_times.append(measure_milliseconds(case.ours, seed) / case.items)
        peer_times.append(measure_milliseconds(case.peer, seed) / case.items)
    ratios = [peer_time / ours for ours, peer_time in zip(our_times, peer_times, strict=True)]
    cells = [
        case.name,
        case.peer_name,
        f"{statistics.median(our_times):.1f}",
        f"{statistics.median(peer_times):.1f}",
        f"{statistics.median(ratios):.1f}x",
        f"{min(ratios):.1f}-{max(ratios):.1f}",
        f"{our_peak:.0f}",
        f"{peer_peak:.0f}",
    ]
    return f"| {' | '.join(cells)} |"


@contextmanager
def use_one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, [min(cores)])
    torch.set_num_threads(1)
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)
        torch.set_num_threads(len(cores))


def write_distinct_copy(video: Path, target: Path, index: int) -> Path:
    """Copy a video and append `index` as an MP4 `free` box, so that the copies do not count as duplicates."""
    target.parent.mkdir(parents=True, exist_ok=True)
    target.write_bytes(video.read_bytes() + struct.pack(">I4sQ", 16, b"free", index))
    return target


def write_enlarged_video(clip: Path, target: Path, size: tuple[int, int], count: int) -> Path:
    """Loop `clip` into `count` frames of H.264 at `size`, with a keyframe every 30 frames."""
    frames = read_frames(clip)
    with av.open(str(target), "w") as container:
        stream = container.add_stream("libx264", 30, {"preset": "veryfast", "g": "30"})
        stream.codec_context.width, stream.codec_context.height = size
        for index in range(count):
            frame = av.VideoFrame.from_ndarray(cv2.resize(frames[index % len(frames)], size), format="rgb24")
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return target
