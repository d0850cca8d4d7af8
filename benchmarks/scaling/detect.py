"""Measure the time and memory of `detect` as one camera gets more clips, and after a new memory card. Linux only.

python -m benchmarks.scaling.detect --clips 200 2000

The clips are small and synthetic, and every second one has an actor. Each size starts with an empty cache, which the
run with the added card then reuses.
"""

import argparse
import contextlib
import io
import tempfile
import time
from pathlib import Path

import numpy as np

import bgdebias
from benchmarks.common.timing import measure_peak_megabytes, set_environment
from bgdebias.testing import paint_scene, write_clip
from bgdebias.utils.formatting import Table

WARM_UP_CLIP_COUNT = 8
# About the smallest height and width that get a background model.
FRAME_SHAPE_PX = (112, 140)


def write_clips(directory: Path, indices: range) -> None:
    scene = paint_scene(0, *FRAME_SHAPE_PX)
    for index in indices:
        labels = ["walk"] if index % 2 else []
        write_clip(directory / f"season/north/{index:06}.mp4", scene, labels, np.random.default_rng(index))


def measure_detect(directory: Path, clip_count: int) -> list[str]:
    """Return the CPU seconds, the milliseconds for each of `clip_count` new clips, and the added peak memory."""
    start_seconds = time.process_time()
    with set_environment(BGDEBIAS_CACHE=str(directory / "cache")), contextlib.redirect_stdout(io.StringIO()):
        peak_megabytes = measure_peak_megabytes(
            lambda: bgdebias.detect(directory / "season", directory / "season.csv", overwrite=True)
        )
    cpu_seconds = time.process_time() - start_seconds
    return [f"{cpu_seconds:.1f}", f"{1000 * cpu_seconds / clip_count:.0f}", f"{peak_megabytes:.0f}"]


def main(clip_counts: list[int], card_clip_count: int) -> None:
    with tempfile.TemporaryDirectory() as directory:  # The first run imports the encoder's libraries.
        write_clips(Path(directory), range(WARM_UP_CLIP_COUNT))
        measure_detect(Path(directory), WARM_UP_CLIP_COUNT)
    rows = []
    for count in clip_counts:
        with tempfile.TemporaryDirectory() as directory:
            write_clips(Path(directory), range(count))
            rows.append([f"{count:,}", *measure_detect(Path(directory), count)])
            write_clips(Path(directory), range(count, count + card_clip_count))
            rows.append([f"{count:,} and {card_clip_count:,} new", *measure_detect(Path(directory), card_clip_count)])
    print(Table(["Clips", "CPU seconds", "ms for each new clip", "Added MB at the peak"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument(
        "--clips", dest="clip_counts", type=int, nargs="+", default=[200, 2000], help="default: %(default)s"
    )
    parser.add_argument("--card", dest="card_clip_count", type=int, default=100, help="clips; default: %(default)s")
    main(**vars(parser.parse_args()))
