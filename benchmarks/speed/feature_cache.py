"""Time `fit` and `predict` with a cold and a warm feature cache, and `predict` on 10,000 cached clips.

python -m benchmarks.speed.feature_cache data/ucf9

Each time includes loading the model, but not starting Python.
"""

import argparse
import os
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import bgdebias
from benchmarks.common.timing import write_distinct_copy
from bgdebias.data import Clip, read_source
from bgdebias.data.table_io import write_rows
from bgdebias.inference import ACTOR_FLAG_ENTRY_NAME, collate_samples, describe_batch, make_pipeline_input
from bgdebias.utils.formatting import Table

COPY_COUNT = 10_000


def measure_seconds(function: Callable[[], object]) -> float:
    start_time = time.perf_counter()
    function()
    return time.perf_counter() - start_time


def copy_with_features(model: Path, video: str, directory: Path) -> Path:
    """Fill `directory` with distinct copies of `video`, and cache the original's features for each of them.

    Returns:
        A table that gives each copy a site of its own, so that it has no references, like the original.
    """
    classifier = bgdebias.Classifier(model)
    features = (
        describe_batch(classifier.model, collate_samples([classifier.reader.read(Clip(video))])).numpy().tobytes()
    )
    directory.mkdir()
    reader, rows = classifier.reader, [["filepath", "site"]]
    for index in range(COPY_COUNT):
        copy = write_distinct_copy(Path(video), directory / f"{index}{Path(video).suffix}", index)
        info = reader._add_detections(make_pipeline_input(Clip(str(copy))))
        for name, content in (("features", features), (ACTOR_FLAG_ENTRY_NAME, bytes([False]))):
            entry = reader._make_cache_entry(info, name)
            assert entry is not None
            entry.store(content)
        rows.append([copy.name, f"site {index}"])
    write_rows(directory / "videos.csv", rows)
    return directory / "videos.csv"


def main(source: Path, directory: Path) -> None:
    os.environ["BGDEBIAS_CACHE"] = str(directory / "cache")
    table, model = read_source(source).table.make_paths_absolute(), directory / "model.pth"
    training_clips, test_clips = table.exclude_test_clips().clips, table.get_split_clips("test")
    (directory / "test.txt").write_text("".join(f"{clip.path}\n" for clip in test_clips), encoding="utf-8")

    def run_fit() -> None:
        bgdebias.fit(source, model, overwrite=True)

    def run_predict(videos: Path) -> None:
        bgdebias.predict(model, videos, directory / "scores.csv", overwrite=True)

    rows = []
    for name, clips, function in (
        ("fit", training_clips, run_fit),
        ("predict", test_clips, lambda: run_predict(directory / "test.txt")),
    ):
        cold_seconds, warm_seconds = measure_seconds(function), measure_seconds(function)
        rows.append(
            [
                name,
                f"{len(clips):,}",
                f"{cold_seconds:.1f}",
                f"{warm_seconds:.1f}",
                f"{cold_seconds / warm_seconds:.0f}",
            ]
        )
    copies = copy_with_features(model, test_clips[0].path, directory / "many")
    run_predict(copies)  # This warms the cache of the blank-video check.
    rows.append(["predict", f"{COPY_COUNT:,}", "", f"{measure_seconds(lambda: run_predict(copies)):.1f}", ""])
    print(Table(["Command", "Clips", "First time, s", "From the cache, s", "Times as fast"], rows).to_text())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="labeled videos with a test split")
    with tempfile.TemporaryDirectory() as scratch:
        main(parser.parse_args().source, Path(scratch))
