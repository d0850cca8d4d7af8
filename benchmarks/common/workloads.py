"""A small and a large input for every command, made from any labeled videos."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

from benchmarks.common.timing import write_enlarged_video
from bgdebias.data import ClipTable
from bgdebias.data.table_io import write_rows
from bgdebias.utils.distributed import count_usable_cores

CLASS_COUNT = 4  # The last is kept for `learn`.
FRAME_COUNT = 60  # of each clip, at 30 a second
SITE_COUNT = 4  # The last is the test split.


class WorkloadSize(NamedTuple):
    """The size of each input.

    Attributes:
        frame: The width and height in pixels.
        clips: The clip count of each class.
        seconds: The duration of the long recording.
        rows: The row count of the table for `split`, which decodes no video.
    """

    name: str
    frame: tuple[int, int]
    clips: int
    seconds: int
    rows: int

    def __str__(self) -> str:
        width, height = self.frame
        return (
            f"{self.name.capitalize()}: {(CLASS_COUNT - 1) * self.clips} clips of {FRAME_COUNT} frames at "
            f"{width}x{height}, "
            f"{self.clips} more to learn, a recording of {self.seconds} s, and a table of {self.rows:,} rows."
        )


SIZES = (WorkloadSize("small", (320, 240), 4, 6, 1_000), WorkloadSize("large", (1280, 720), 8, 20, 50_000))


class Workload(NamedTuple):
    size: WorkloadSize
    videos: Path  # a directory
    labels: Path  # a table of those videos, with sites and a split
    new_class_table: Path  # a table of another class
    recording: Path
    long_table: Path
    clips: list[Path]


def make_workload(source: ClipTable, size: WorkloadSize, directory: Path) -> Workload:
    """Encode the first clips of the first classes as H.264, at the requested size."""
    header = ["filepath", "label", "site", "split"]
    tables: dict[str, list[list[str]]] = {"videos": [header], "more": [header]}
    jobs = []
    for label, name in enumerate(source.classes[:CLASS_COUNT]):
        subset = "more" if label == CLASS_COUNT - 1 else "videos"
        members = [clip for clip in source.clips if clip.labels == (label,)]
        for index, clip in enumerate(members[: size.clips]):
            site = index % SITE_COUNT
            path = f"{subset}/site {site}/{label}_{index}.mp4"
            (directory / path).parent.mkdir(parents=True, exist_ok=True)
            tables[subset].append([path, name, f"site {site}", "test" if site == SITE_COUNT - 1 else "train"])
            jobs.append((Path(source.get_video_path(clip)), directory / path, size.frame, FRAME_COUNT))
    recording = (jobs[0][0], directory / "recording.mp4", size.frame, 30 * size.seconds)
    with ThreadPoolExecutor(count_usable_cores()) as pool:
        _, *clips = pool.map(lambda job: write_enlarged_video(*job), [recording, *jobs])

    for subset, rows in tables.items():
        write_rows(directory / f"{subset}.csv", rows)
    names = itertools.cycle(source.classes)
    long_rows = ([f"{index}.mp4", next(names), f"site {index // 50}"] for index in range(size.rows))
    write_rows(directory / "long.csv", [header[:3], *long_rows])
    return Workload(
        size,
        directory / "videos",
        directory / "videos.csv",
        directory / "more.csv",
        recording[1],
        directory / "long.csv",
        clips,
    )
