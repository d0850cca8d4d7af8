"""Time both presets and the V-JEPA 2 baseline on the same clips, with an empty cache. Linux only.

python -m benchmarks.speed.default_model data/forest10 data/tai --models runs

`--models` is the output directory of `benchmarks.accuracy.default_model`. The methods alternate, each in a new process
on all cores. The first clip is a warm-up, and is timed separately.
"""

import argparse
import json
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

# Stands for the baseline in place of a checkpoint's path.
BASELINE = "baseline"


def measure_model(model: str, video_paths: list[str]) -> None:
    """Print, as JSON, the seconds to the first prediction, the seconds for each later clip, and the peak RSS in GB."""
    start_time = time.perf_counter()
    if model == BASELINE:
        from benchmarks.common.vjepa_baseline import VJEPABaseline

        baseline = VJEPABaseline()

        def process_videos(paths: list[str]) -> list[object]:
            return [baseline.extract_features(Path(path)) for path in paths]
    else:
        from bgdebias import Classifier

        classifier = Classifier(model)

        def process_videos(paths: list[str]) -> list[object]:
            return list(classifier.predict(paths))

    process_videos(video_paths[:1])
    warm_time = time.perf_counter()
    process_videos(video_paths[1:])
    clip_seconds = (time.perf_counter() - warm_time) / (len(video_paths) - 1)
    peak_gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e9
    print(json.dumps([warm_time - start_time, clip_seconds, peak_gigabytes]))


def measure_in_subprocess(model: str, video_paths: list[str]) -> list[float]:
    """Run `measure_model` in a new interpreter with an empty cache, so that imports count and memory is isolated."""
    code = f"from benchmarks.speed.default_model import measure_model; measure_model({model!r}, {video_paths!r})"
    with tempfile.TemporaryDirectory() as cache_directory:
        environment = dict(os.environ, BGDEBIAS_CACHE=cache_directory)
        output = subprocess.check_output(
            [sys.executable, "-c", code], env=environment, cwd=Path(__file__).parents[2], text=True
        )
    return json.loads(output.splitlines()[-1])


def main(directories: list[Path], models: Path, name: str, clips: int, rounds: int) -> None:
    # The child processes import this module, and must not pay for bgdebias before their timer starts.
    from bgdebias.utils.formatting import Table
    from bgdebias.video.reader import sample_uniform_indices

    methods = {"The peer": BASELINE}
    for preset in ("standard", "small"):
        methods[f"--preset {preset}"] = str(models.resolve() / preset / f"{name}.pth")
    rows = []
    for directory in directories:
        paths = sorted(path for path in directory.resolve().rglob("*") if path.suffix in (".mp4", ".avi"))
        video_paths = [str(paths[index]) for index in sample_uniform_indices(min(clips, len(paths)), len(paths))]
        measurements: dict[str, list[list[float]]] = {method: [] for method in methods}
        for _ in range(rounds):
            for method, model in methods.items():
                measurements[method].append(measure_in_subprocess(model, video_paths))
        for method, samples in measurements.items():
            startup_seconds, clip_seconds, gigabytes = map(statistics.median, zip(*samples, strict=True))
            rows.append([directory.name, method, f"{clip_seconds:.2f}", f"{startup_seconds:.1f}", f"{gigabytes:.1f}"])
    print(Table(["Clips", "Method", "Seconds a clip", "Seconds to the first answer", "GB"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directories", type=Path, nargs="+")
    parser.add_argument("--models", type=Path, default=Path("work_dirs/footage"), help="default: %(default)s")
    parser.add_argument("--name", default="forest10", help="the models' training dataset (default: %(default)s)")
    parser.add_argument("--clips", type=int, default=16, help="clips for each directory (default: %(default)s)")
    parser.add_argument("--rounds", type=int, default=3, help="default: %(default)s")
    main(**vars(parser.parse_args()))
