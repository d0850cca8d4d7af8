"""Time and memory of `predict` and `events` on a directory of 10,000 files, and on one of 100,000.

    python -m benchmarks.scaling.many_files MODEL.pth

The files are variants of one tiny clip. The work on each video, which would take hours, is replaced by a fixed
answer. So this measures all that grows with the directory: finding the files, the journal, the tables and the page.
"""

import argparse
import contextlib
import io
import multiprocessing
import sys
import tempfile
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any
from unittest import mock

import numpy as np
import torch

import bgdebias
from benchmarks.common.timing import measure_peak_megabytes, write_distinct_copy
from bgdebias.bouts import detection
from bgdebias.bouts.detection import Bout
from bgdebias.classifier import Classifier, Prediction
from bgdebias.data import Clip
from bgdebias.video import write_video

FILES_PER_SITE = 1000


def write_videos(directory: Path, count: int) -> None:
    template = directory.with_name("template.mp4")
    write_video(template, np.zeros((4, 16, 16, 3), np.uint8), metadata=dict(creation_time="2021-03-04T05:06:07"))
    for index in range(count):
        write_distinct_copy(template, directory / f"site {index // FILES_PER_SITE}/{index}.mp4", index)


def generate_mock_predictions(classifier: Classifier, clips: Iterable[Clip], *options: Any) -> Iterator[Prediction]:
    for clip in clips:
        yield Prediction(clip, {name: np.random.random() for name in classifier.classes}, classifier.classes[:1])


def make_mock_bouts(survey: detection.RecordingActivity, classifier: Classifier, *options: Any) -> list[Bout]:
    return [Bout(2.0, 9.0, classifier.classes[-1], 0.9)]


@contextlib.contextmanager
def mock_video_processing() -> Iterator[None]:
    with (
        mock.patch.object(Classifier, "predict", generate_mock_predictions),
        mock.patch.object(sys.modules[bgdebias.predict.__module__], "log_time_estimate", lambda *given: None),
        mock.patch.object(
            detection, "analyze_activity", lambda path, _: detection.RecordingActivity(path, 15.0, [], [], 0)
        ),
        mock.patch.object(detection, "detect_bouts", make_mock_bouts),
        contextlib.redirect_stdout(io.StringIO()),
        contextlib.redirect_stderr(io.StringIO()),
    ):
        yield


def measure_command(command: str, model: Path, directory: Path) -> tuple[float, float]:
    """The core-seconds and the megabytes of one command."""
    work = dict(
        predict=lambda: bgdebias.predict(model, directory / "season", directory / "scores.csv"),
        events=lambda: bgdebias.events(model, directory / "season", directory / "events", utc_offset=0),
    )[command]
    start = time.process_time()
    with mock_video_processing():
        megabytes = measure_peak_megabytes(work)
    return time.process_time() - start, megabytes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--files", type=int, nargs="+", default=(10_000, 100_000))
    options = parser.parse_args()
    torch.set_num_threads(1)  # A forked process deadlocks in OpenMP if its parent has used several threads.
    Classifier(options.model)  # This imports the encoder's library, which is not to be counted.
    print("| Command | Files | Core-seconds | MB added |\n| --- | ---: | ---: | ---: |")
    for count in options.files:
        with tempfile.TemporaryDirectory() as directory:
            write_videos(Path(directory, "season"), count)
            for command in ("predict", "events"):
                with multiprocessing.get_context("fork").Pool(1) as process:  # or it would reuse another's memory
                    seconds, megabytes = process.apply(measure_command, (command, options.model, Path(directory)))
                print(f"| `{command}` | {count:,} | {seconds:.1f} | {megabytes:.0f} |", flush=True)


if __name__ == "__main__":
    main()
