"""Measure the time and memory of `scan` as a video gets longer, and as a directory gets more files. Linux only.

python -m benchmarks.scaling.scan --files 1000 10000 100000

The videos are small and synthetic, so that the overhead per file and per frame is visible beside the decoding.
"""

import argparse
import contextlib
import io
import subprocess
import tempfile
import time
from functools import partial
from pathlib import Path

import numpy as np

import bgdebias
from benchmarks.common.timing import measure_peak_megabytes, use_empty_cache
from bgdebias.testing import paint_scene, write_clip
from bgdebias.utils.formatting import Table
from bgdebias.video import write_video


def measure_scan(name: str, source: Path, count: int, temporary_directory: Path) -> list[str]:
    start = time.process_time()
    run_scan = partial(bgdebias.scan, source, temporary_directory / "scan.csv", overwrite=True)
    with contextlib.redirect_stdout(io.StringIO()):
        peak_megabytes = measure_peak_megabytes(use_empty_cache(run_scan, temporary_directory))
    seconds = time.process_time() - start
    return [f"{count:,} {name}", f"{seconds:.1f}", f"{1000 * seconds / count:.2f}", f"{peak_megabytes:.0f}"]


def main(minutes: list[int], files: list[int]) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        temporary_directory = Path(directory)
        write_clip(temporary_directory / "minute.mp4", paint_scene(0), ["walk"], np.random.default_rng(0), seconds=60)
        measure_scan("to warm up", temporary_directory / "minute.mp4", 1, temporary_directory)
        for count in minutes:
            loop_options = ["-stream_loop", str(count - 1), "-i", str(temporary_directory / "minute.mp4"), "-c", "copy"]
            subprocess.run(["ffmpeg", "-v", "fatal", *loop_options, temporary_directory / f"{count}.mp4"], check=True)
            rows.append(measure_scan("minutes", temporary_directory / f"{count}.mp4", count, temporary_directory))
        write_video(temporary_directory / "short.mp4", paint_scene(0, 32, 32)[None].repeat(2, axis=0), fps=4)
        content = (temporary_directory / "short.mp4").read_bytes()
        for count in files:
            for index in range(count):
                file = temporary_directory / f"{count}/site {index % 100}/{index}.mp4"
                file.parent.mkdir(parents=True, exist_ok=True)
                file.write_bytes(content)
            rows.append(measure_scan("files", temporary_directory / str(count), count, temporary_directory))
    print(Table(["Source", "CPU seconds", "ms for each", "Added MB at the peak"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--minutes", type=int, nargs="*", default=[6, 60], help="default: %(default)s")
    parser.add_argument("--files", type=int, nargs="*", default=[1000, 10000], help="default: %(default)s")
    main(**vars(parser.parse_args()))
