"""Measure the time and memory of `bgdebias events` on synthetic recordings of up to an hour, with an empty cache.

python -m benchmarks.scaling.long_recording model.pth
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from bgdebias import events
from bgdebias.testing import paint_scene, write_clip
from bgdebias.utils.formatting import Table

# A recording repeats a segment of this length, which has one bout of 2 s.
SEGMENT_SECONDS = 300


def measure_recording(model: Path, video: Path) -> None:
    """Run `events`, and print its results and costs as JSON. Each recording needs a new process, for its own peak."""
    before = time.process_time()
    (recording,) = events(model, video, video.with_suffix(""))
    megabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(json.dumps([len(recording.bouts), recording.active_seconds, time.process_time() - before, megabytes]))


def main(model: Path, minutes: list[int], height: int) -> None:
    rows = []
    with tempfile.TemporaryDirectory() as directory:
        segment_path = Path(directory) / "piece.mp4"
        write_clip(
            segment_path, paint_scene(0, height, 4 * height // 3), ["walk"], np.random.default_rng(0), SEGMENT_SECONDS
        )
        for length in minutes:
            video, segment_count = Path(directory) / f"{length}.mp4", 60 * length // SEGMENT_SECONDS
            loop_command = ["ffmpeg", "-v", "error", "-stream_loop", str(segment_count - 1)]
            subprocess.run([*loop_command, "-i", segment_path, "-c", "copy", video], check=True)
            environment = dict(os.environ, BGDEBIAS_CACHE=f"{directory}/cache")
            output = subprocess.check_output(
                [sys.executable, "-m", __spec__.name, model, "--measure", video], env=environment
            )
            bouts, active, seconds, megabytes = json.loads(output.splitlines()[-1])
            result_cells = f"{bouts} for {segment_count}", f"{active:.1f} for {2 * segment_count}"
            rows.append([str(length), *result_cells, f"{seconds:.1f}", f"{megabytes:.0f}"])
    print(Table(["Minutes", "Bouts", "Active seconds", "CPU seconds", "Peak MB"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--minutes", type=int, nargs="+", default=[15, 60], help="multiples of 5 (default: 15 60)")
    parser.add_argument("--height", type=int, default=96, help="of the frames (default: 96)")
    parser.add_argument("--measure", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.measure:
        measure_recording(options.model, options.measure)
    else:
        main(options.model, options.minutes, options.height)
