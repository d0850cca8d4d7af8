"""Measure the accuracy of the bouts and time budgets of `bgdebias events`, on real recordings and on joined clips.

python -m benchmarks.accuracy.bouts ceiling --data data
python -m benchmarks.accuracy.bouts joined --data data
"""

import argparse
import csv
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np

import bgdebias
from benchmarks.common.joined_recordings import write_joined_recordings
from bgdebias.bouts.detection import Bout, Recording
from bgdebias.data import BLANK
from bgdebias.data.clips import split_into_windows
from bgdebias.data.table_io import write_rows
from bgdebias.evaluation.confidence_intervals import estimate_proportion, format_estimate
from bgdebias.utils.formatting import Table
from bgdebias.video import frame_times
from bgdebias.vision.activity import detect_active_segments

FOLD_COUNT = 4
# The default of `events`.
WINDOW_SECONDS = 2
# Allowed error at each end of a bout.
TOLERANCE_SECONDS = 1

# A label for each second of each recording, by its path.
Timelines = dict[str, list[str]]


def read_ground_truth(table_path: Path) -> tuple[dict[str, list[Bout]], dict[str, str]]:
    """Read the bouts and the site of each recording, by its absolute path."""
    bouts, sites = defaultdict(list), {}
    with table_path.open() as file:
        for row in csv.DictReader(file):
            path = str(table_path.parent.resolve() / row["filepath"])
            bouts[path].append(Bout(float(row["start"]), float(row["end"]), row["label"], None))
            sites[path] = row["site"]
    return dict(bouts), sites


def get_label_at(bouts: Sequence[Bout], seconds: float) -> str:
    return next((bout.label for bout in bouts if bout.start <= seconds < bout.end), BLANK)


def make_timeline(bouts: Sequence[Bout], path: str) -> list[str]:
    return [get_label_at(bouts, seconds) for seconds in np.arange(0.5, frame_times(path)[-1])]


def make_labeled_windows(bouts: Sequence[Bout], path: str) -> list[Bout]:
    """Make the windows that `events` would classify, each with the true label at its center."""
    windows = [
        Bout(start, end, get_label_at(bouts, (start + end) / 2), None)
        for segment in detect_active_segments(path)
        for start, end in split_into_windows(frame_times(path), segment, WINDOW_SECONDS, origin="video")
    ]
    return [window for window in windows if window.label != BLANK]


def run_events(model_path: Path, video_paths: Sequence[str], output_directory: Path) -> list[Recording]:
    source_path = output_directory / "videos.csv"
    write_rows(source_path, [["filepath"], *([path] for path in video_paths)])
    return bgdebias.events(model_path, source_path, output_directory, window=WINDOW_SECONDS, overwrite=True)


def compute_budget_error(predicted_labels: Sequence[str], true_labels: Sequence[str]) -> float:
    """Compute the fraction of the time that must move to another label for the time budget to be right."""
    return (Counter(predicted_labels) - Counter(true_labels)).total() / len(true_labels)


def format_timeline_metrics(predictions: Timelines, truth: Timelines) -> list[str]:
    predicted_labels = np.concatenate([predictions[path] for path in truth])
    true_labels = np.concatenate(list(truth.values()))
    is_correct = predicted_labels == true_labels
    return [
        format_estimate(estimate_proportion(is_correct, [path for path in truth for _ in truth[path]])),
        f"{is_correct[true_labels != BLANK].mean():.1%}",
        f"{np.mean([is_correct[true_labels == label].mean() for label in set(true_labels)]):.1%}",
        f"{np.mean([compute_budget_error(predictions[path], truth[path]) for path in truth]):.1%}",
        f"{compute_budget_error(predicted_labels.tolist(), true_labels.tolist()):.1%}",
    ]


def evaluate_ceiling_recordings(data_directory: Path, output_directory: Path, preset: str) -> None:
    """Cross-validate by recording on the ceiling-camera dataset. Unlabeled time counts as empty."""
    bouts, sites = read_ground_truth(data_directory / "ceiling/intervals.csv")
    truth = {path: make_timeline(bouts[path], path) for path in bouts}
    training_sets = {"intervals": bouts, "windows": {path: make_labeled_windows(bouts[path], path) for path in bouts}}
    predictions: dict[str, Timelines] = defaultdict(dict)
    for fold in range(FOLD_COUNT):
        test_paths = sorted(bouts)[fold::FOLD_COUNT]
        training_paths = [path for path in bouts if path not in test_paths]
        ((majority_label, _),) = Counter(label for path in training_paths for label in truth[path]).most_common(1)
        predictions["Always the commonest class"] |= {path: [majority_label] * len(truth[path]) for path in test_paths}
        for name, training_set in training_sets.items():
            directory = output_directory / f"{name}_{fold}"
            rows = [[path, *bout[:3], sites[path]] for path in training_paths for bout in training_set[path]]
            write_rows(directory / "labels.csv", [["filepath", "start", "end", "label", "site"], *rows])
            bgdebias.fit(directory / "labels.csv", directory / "model.pth", preset=preset, overwrite=True)
            recordings = run_events(directory / "model.pth", test_paths, directory)
            for path, recording in zip(test_paths, recordings, strict=True):
                predictions[f"Fitted on the {name}"][path] = make_timeline(recording.bouts, path)
    accuracy_columns = ["Seconds right", "Labelled seconds right", "Balanced"]
    header = ["", *accuracy_columns, "Budget error, a recording", "Budget error, all"]
    table = Table(
        header, [[name, *format_timeline_metrics(timelines, truth)] for name, timelines in predictions.items()]
    )
    print(f"{len(truth)} recordings, {sum(map(len, truth.values())):,} seconds")
    print(table.to_markdown())


def format_bout_metrics(split: str, recordings: Sequence[Recording], truth: Mapping[str, list[Bout]]) -> list[str]:
    localized_count = correct_count = false_positive_count = 0
    for recording, true_bouts in zip(recordings, truth.values(), strict=True):
        for true_bout in true_bouts:
            matches = [
                bout
                for bout in recording.bouts
                if max(abs(bout.start - true_bout.start), abs(bout.end - true_bout.end)) <= TOLERANCE_SECONDS
            ]
            localized_count += bool(matches)
            correct_count += any(bout.label == true_bout.label for bout in matches)
        for bout in recording.bouts:
            false_positive_count += all(bout.end <= other.start or other.end <= bout.start for other in true_bouts)
    durations = [bout.seconds for bouts in truth.values() for bout in bouts]
    true_seconds, predicted_seconds = sum(durations), sum(recording.active_seconds for recording in recordings)
    empty_fraction = 1 - true_seconds / sum(recording.seconds for recording in recordings)
    return [
        f"{split}: {len(recordings)} recordings, {empty_fraction:.0%} empty",
        *(f"{count} of {len(durations)} ({count / len(durations):.1%})" for count in (localized_count, correct_count)),
        str(false_positive_count),
        f"{predicted_seconds:.1f} s for {true_seconds:.1f} s ({predicted_seconds / true_seconds - 1:+.1%})",
    ]


def evaluate_joined_recordings(data_directory: Path, output_directory: Path, preset: str, split: str) -> None:
    """Fit on forest10's training clips, which have no `blank` class, and detect the bouts in the joined `split`."""
    model_path = output_directory / "forest10.pth"
    bgdebias.fit(data_directory / "forest10/labels.csv", model_path, preset=preset, overwrite=True)
    truth, _ = read_ground_truth(write_joined_recordings(data_directory, split, output_directory / split))
    recordings = run_events(model_path, list(truth), output_directory / f"{split}_events")
    header = ["Clips", "Both ends within 1 s", "And the right label", "Bouts in empty time", "Active time"]
    print(Table(header, [format_bout_metrics(split, recordings, truth)]).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("recordings", choices=["ceiling", "joined"])
    parser.add_argument("--data", type=Path, required=True, help="the directory with ceiling, forest10 and clips/tai")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/events"), help="default: %(default)s")
    parser.add_argument("--preset", default="small", help="default: %(default)s")
    parser.add_argument("--split", choices=["train", "test"], default="test", help="to join (default: %(default)s)")
    options = parser.parse_args()
    if options.recordings == "ceiling":
        evaluate_ceiling_recordings(options.data, options.out, options.preset)
    else:
        evaluate_joined_recordings(options.data, options.out, options.preset, options.split)
