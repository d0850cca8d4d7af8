"""Time `scan` against a plain FFmpeg decode and DVR-Scan, on the same files and with an empty cache. Linux only.

python -m benchmarks.speed.scan --data data --dvr-scan OTHER_VENV/bin/dvr-scan

Each program may use all cores. `scan` uses one core per video, so each group has several files, as real data has.
Startup time is excluded: a baseline's time on a clip of two frames is subtracted.
DVR-Scan runs with its defaults, except for `--scan-only`, which skips writing videos.
"""

import argparse
import contextlib
import io
import os
import subprocess
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np

import bgdebias
from benchmarks.common.timing import Work, measure_milliseconds, use_empty_cache
from bgdebias.data.table_io import write_rows
from bgdebias.utils.formatting import Table
from bgdebias.video import write_video

# The files of one group have one frame size, so that a baseline accepts them in one call.
VIDEO_GROUPS = {
    "Taï, 15 s, 720x404": ("clips/tai/*.mp4", slice(None, None, 2)),
    "forest10, 2 s, 720x404": ("forest10/clips/*.mp4", slice(None, None, 6)),
    "ceiling, 1 to 4 min, 320x240": ("ceiling/videos/*", slice(4)),
    "UCF-101, Xvid, 320x240": ("clips/ucf101/*", slice(None)),
}


def measure_cost(work: Work, rounds: int) -> np.ndarray:
    """Measure the median wall-clock seconds and the median CPU seconds, including child processes; `[2]`."""
    costs = []
    for _ in range(rounds):
        before = sum(os.times()[:4])
        seconds = measure_milliseconds(work) / 1000
        costs.append([seconds, sum(os.times()[:4]) - before])
    return np.median(costs, axis=0)


def run_scan(files: list[Path], temporary_directory: Path) -> None:
    write_rows(temporary_directory / "videos.csv", [["filepath"], *([file] for file in files)])
    with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()):
        bgdebias.scan(temporary_directory / "videos.csv", temporary_directory / "scan.csv", overwrite=True)


def run_ffmpeg(files: list[Path], temporary_directory: Path) -> None:
    (temporary_directory / "list.txt").write_text("".join(f"file '{file}'\n" for file in files), encoding="utf-8")
    input_options = ["-f", "concat", "-safe", "0", "-i", str(temporary_directory / "list.txt")]
    subprocess.run(["ffmpeg", "-v", "fatal", *input_options, "-an", "-f", "null", "-"], check=True)


def run_dvr_scan(program: Path, files: list[Path], temporary_directory: Path) -> None:
    subprocess.run(
        [program, "--scan-only", "--quiet", "-i", *files], check=True, capture_output=True, cwd=temporary_directory
    )


def encode_without_b_frames(clip: Path, temporary_directory: Path) -> Path:
    """Re-encode a clip at 1080p without B-frames, as many cameras record, so that `scan` can skip no frame."""
    encoding = "-an -t 3 -s 1920x1080 -c:v libx264 -preset superfast -bf 0 -g 30 -b:v 10M".split()  # noqa: SIM905
    subprocess.run(["ffmpeg", "-v", "fatal", "-i", clip, *encoding, temporary_directory / clip.name], check=True)
    return temporary_directory / clip.name


def main(data: Path, program: Path | None, rounds: int) -> None:
    baselines: dict[str, tuple[Callable[[list[Path], Path], None], int]] = {"FFmpeg": (run_ffmpeg, rounds)}
    if program:
        baselines["DVR-Scan"] = partial(run_dvr_scan, program.absolute()), 1
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        temporary_directory = Path(directory)
        write_video(temporary_directory / "short.mp4", np.zeros((2, 48, 64, 3), np.uint8))
        run_scan([temporary_directory / "short.mp4"], temporary_directory)
        startup_costs = {
            name: measure_cost(partial(run, [temporary_directory / "short.mp4"], temporary_directory), 3)
            for name, (run, _) in baselines.items()
        }
        groups = {
            group_name: sorted(data.absolute().glob(pattern))[selection]
            for group_name, (pattern, selection) in VIDEO_GROUPS.items()
        }
        originals = sorted(data.glob("clips/tai/*.mp4"))[::4]
        groups["Taï without B-frames, 3 s, 1920x1080"] = [
            encode_without_b_frames(clip, temporary_directory) for clip in originals
        ]
        for group_name, files in groups.items():
            scan_cost = measure_cost(
                use_empty_cache(partial(run_scan, files, temporary_directory), temporary_directory), rounds
            )
            rows.append([f"{len(files)} of {group_name}", "scan", *(f"{seconds:.2f}" for seconds in scan_cost), "", ""])
            for name, (run, count) in baselines.items():
                baseline_cost = measure_cost(partial(run, files, temporary_directory), count) - startup_costs[name]
                ratios = [f"{ratio:.2f}x" for ratio in baseline_cost / scan_cost]
                rows.append(["", name, *(f"{seconds:.2f}" for seconds in baseline_cost), *ratios])
    print(Table(["Files", "Program", "Seconds", "CPU seconds", "Against scan", "CPU against scan"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the directory with forest10/, ceiling/ and clips/")
    parser.add_argument(
        "--dvr-scan", type=Path, dest="program", help="from `pip install dvr-scan`, in a venv of its own"
    )
    parser.add_argument("--rounds", type=int, default=3, help="for scan and FFmpeg (default: 3)")
    main(**vars(parser.parse_args()))
