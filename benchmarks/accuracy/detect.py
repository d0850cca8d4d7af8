"""Measure how well `detect` and `scan` separate camera-trap bursts with an animal from blank ones, and their CPU time.

python -m benchmarks.accuracy.detect data/bursts --months 2019-07 2019-08

Each command starts with an empty cache. Its time includes loading the encoder, but not importing bgdebias. The tables
and the boxes stay in `--out`.
"""

import argparse
import csv
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
from sklearn.metrics import roc_auc_score

import bgdebias
from benchmarks.common.subsets import get_month, write_source
from benchmarks.common.timing import set_environment
from bgdebias.data import is_blank
from bgdebias.data.readers import SourceOptions
from bgdebias.data.readers.loading import read_clips
from bgdebias.utils.formatting import Table
from bgdebias.vision.detections import PRESENCE_THRESHOLD
from bgdebias.vision.frame_differencing import MOTION_SCORE_THRESHOLD


def run_detect(source: Path, paths: list[str]) -> list[float]:
    results = bgdebias.detect(source, source.with_name("detect.csv"), overwrite=True)
    presence_by_path = {result.clip.path: result.presence for result in results}
    return [presence_by_path[path] for path in paths]


def run_scan(source: Path, paths: list[str]) -> list[float]:
    bgdebias.scan(source, source.with_name("scan.csv"), overwrite=True)
    with source.with_name("scan.csv").open(encoding="utf-8-sig") as file:
        rows = list(csv.DictReader(file))
    activity_by_path = {(source.parent / row["filepath"]).resolve(): float(row["activity"]) for row in rows}
    return [activity_by_path[Path(path).resolve()] for path in paths]


def measure_command(run_command: Callable[[], list[float]], threshold: float, has_animal: np.ndarray) -> list[str]:
    with tempfile.TemporaryDirectory() as cache_directory, set_environment(BGDEBIAS_CACHE=cache_directory):
        start_seconds = time.process_time()
        scores = np.array(run_command())
        cpu_seconds = time.process_time() - start_seconds
    counts = [f"{(scores[rows] < threshold).sum()} of {rows.sum()}" for rows in (has_animal, ~has_animal)]
    return [f"{roc_auc_score(has_animal, scores):.3f}", *counts, f"{cpu_seconds / len(scores):.2f}"]


def main(source: Path, months: list[str] | None, output_directory: Path) -> None:
    table = read_clips(SourceOptions(source))
    table = table.replace_clips(clip for clip in table.clips if months is None or get_month(clip) in months)
    subset_path = write_source(output_directory.resolve() / "source.csv", table)
    paths = [clip.path for clip in table.clips]
    has_animal = np.array([not is_blank(table.classes[clip.label]) for clip in table.clips])
    commands = (("scan", run_scan, MOTION_SCORE_THRESHOLD), ("detect", run_detect, PRESENCE_THRESHOLD))
    rows = [
        [name, *measure_command(partial(run_command, subset_path, paths), threshold, has_animal)]
        for name, run_command, threshold in commands
    ]
    print(Table(["Command", "AUROC", "Animals missed", "Blanks removed", "CPU seconds a clip"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="labeled videos, some of them `blank`")
    parser.add_argument("--months", nargs="+", metavar="YYYY-MM", help="use only these; default: all")
    parser.add_argument(
        "--out", dest="output_directory", type=Path, default=Path("work_dirs/detect"), help="default: %(default)s"
    )
    main(**vars(parser.parse_args()))
