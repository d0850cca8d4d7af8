"""Time bgdebias against the standard tools of an mmaction2 user, and print the tables of benchmarks/README.md.

python -m benchmarks.speed.suite UCF101_CLIP_DIRECTORY
"""

import argparse
import contextlib
import os
import tempfile
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import cv2
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope

from benchmarks.common import command_baselines, timing
from benchmarks.scaling import training
from benchmarks.speed import data_loading, training_step
from bgdebias.utils.files import find_files
from bgdebias.video import VIDEO_SUFFIXES

# For each section, the generator of its cases and whether they run on one core.
SECTIONS: dict[str, tuple[Callable[[timing.Inputs], Iterator[timing.Case]], bool]] = {
    "functions": (data_loading.iter_function_cases, True),
    "samples": (data_loading.iter_sample_cases, True),
    "workers": (data_loading.iter_worker_cases, False),
    "commands": (command_baselines.iter_background_cases, False),
    "predict": (command_baselines.iter_prediction_cases, False),
    "steps": (training_step.iter_step_cases, False),
}


def main(source: Path, scratch_directory: Path, only: Collection[str], rounds: int) -> None:
    os.environ["BGDEBIAS_CACHE"] = str(scratch_directory / "cache")
    cv2.setNumThreads(0)
    init_default_scope("mmaction")
    MMLogger.get_current_instance().setLevel("ERROR")
    clips_240p = find_files(source.absolute(), VIDEO_SUFFIXES)[:12]
    inputs = timing.Inputs({"240p": clips_240p}, scratch_directory)
    for resolution, size, originals in (
        ("720p", (1280, 720), clips_240p[:2]),
        ("1080p", (1920, 1080), clips_240p[-2:]),
    ):
        inputs.clips[resolution] = [
            timing.write_enlarged_video(clip, inputs.make_directory() / "clip.mp4", size, 100) for clip in originals
        ]

    print(timing.HEADER)
    for name, (iter_cases, on_one_core) in SECTIONS.items():
        if name not in only:
            continue
        with timing.use_one_core() if on_one_core else contextlib.nullcontext():
            for case in iter_cases(inputs):
                print(timing.compare_case(case, rounds), flush=True)
    if "steps" in only and training_step.ON_GPU:
        print(f"\n{training_step.measure_idle_fraction(inputs)}")
    if "scaling" in only:
        print(f"\n{training.HEADER}")
        for row in training.iter_rows(inputs):
            print(row, flush=True)
        print(f"\n{training.measure_help_latency()}")


if __name__ == "__main__":
    names = [*SECTIONS, "scaling"]
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("clips", type=Path, help="a directory with a few of UCF-101's original clips")
    parser.add_argument("--only", nargs="+", choices=names, default=names, help="default: all")
    parser.add_argument("--rounds", type=int, default=3, help="default: 3")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        main(arguments.clips, Path(directory), arguments.only, arguments.rounds)
