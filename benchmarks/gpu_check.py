"""Checks a GPU against the CPU's results, and times training on it. Please send us what it prints.

It needs Linux and no data. The presets' encoders are downloaded, 2.4 GB in all. It exits with 1 if a check fails.

python benchmarks/gpu_check.py
"""

import argparse
import os
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))  # This file runs as a script, and imports `benchmarks`.

import numpy as np
import torch
from mmengine.logging import MMLogger
from mmengine.registry import init_default_scope

from benchmarks.common import timing
from benchmarks.gpu.encoders import check_preset
from benchmarks.gpu.training import Check, check_training
from benchmarks.speed import training_step
from bgdebias.closed_form.presets import PRESETS
from bgdebias.testing import paint_scene, write_clip
from bgdebias.utils.distributed import count_usable_cores

CHECK_NAMES = ["training", *PRESETS, "speed"]
ROUND_COUNT = 3


def print_check(check: Check) -> bool:
    print(f"| {check.name} | {check.summary} | {'passed' if check.passed else 'FAILED'} |", flush=True)
    return check.passed


def print_speed(scratch: Path) -> None:
    """Time the training step and the data loader on generated clips of UCF-101's size."""
    clips = [scratch / f"clips/{index}.mp4" for index in range(12)]
    for index, clip in enumerate(clips):
        write_clip(clip, paint_scene(index, 240, 320), ["walk"], np.random.default_rng(index), seconds=12)
    inputs = timing.Inputs({"240p": clips}, scratch)
    print(f"\n{timing.HEADER}")
    for case in training_step.iter_step_cases(inputs):
        print(timing.compare_case(case, ROUND_COUNT), flush=True)
    print(f"\n{training_step.measure_idle_fraction(inputs)}")


def main(scratch: Path, only: Sequence[str], source: Path | None) -> bool:
    """Run the checks that `only` names, and return whether all have passed."""
    start = time.perf_counter()
    os.environ["BGDEBIAS_CACHE"] = str(scratch / "cache")
    init_default_scope("mmaction")
    MMLogger.get_current_instance().setLevel("ERROR")
    print(
        f"{torch.cuda.device_count()} x {torch.cuda.get_device_name()}, {count_usable_cores()} cores, "
        f"torch {torch.__version__}, Python {sys.version.split()[0]}\n"
    )
    print("| Check | Found | Result |\n| --- | --- | --- |")
    passed = []
    if "training" in only:
        passed += [print_check(check) for check in check_training(scratch)]
    for preset in PRESETS:
        if preset in only:
            passed.append(print_check(check_preset(preset, scratch, source)))
    if "speed" in only:
        print_speed(scratch)
    print(f"\n{sum(passed)} of {len(passed)} checks have passed, in {time.perf_counter() - start:.0f} s.")
    return all(passed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--only", nargs="+", choices=CHECK_NAMES, default=CHECK_NAMES, help="default: all")
    parser.add_argument("--source", type=Path, help="labelled videos with a test split, for the presets' checks")
    arguments = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("torch finds no CUDA GPU")
    with tempfile.TemporaryDirectory() as directory:
        sys.exit(0 if main(Path(directory), arguments.only, arguments.source) else 1)
