"""Measure the accuracy on camera-trap bursts from held-out months, beside the whole-frame baselines.

python -m benchmarks.accuracy.species data/bursts --test-months 2019-09 2019-10

The references of a held-out burst are the other held-out ones. `blank` is one of the classes, and a burst whose species
is in no training month counts as wrong.
"""

import argparse
from collections import Counter
from pathlib import Path

import numpy as np

from benchmarks.common.subsets import fit_table, get_month, get_top_classes
from benchmarks.common.whole_frame_baseline import predict_with_baselines
from bgdebias.closed_form.presets import PRESETS
from bgdebias.data import ClipTable
from bgdebias.data.readers import SourceOptions
from bgdebias.data.readers.loading import read_clips
from bgdebias.evaluation.confidence_intervals import estimate_proportion, format_estimate
from bgdebias.utils.formatting import Table


def predict_test_clips(train: ClipTable, test: ClipTable, preset: str, output_directory: Path) -> dict[str, list[str]]:
    """Return each method's class name for each test clip, or "" for none."""
    predictions = list(fit_table(train, preset, output_directory).bind_source(test).predict(test.clips))
    ((majority_label, _),) = Counter(clip.label for clip in train.clips).most_common(1)
    return {
        "The most common class": [train.classes[majority_label]] * len(test.clips),
        **predict_with_baselines(train, test, preset),
        f"--preset {preset}": get_top_classes(predictions),
        f"--preset {preset}, with rejection": ["".join(prediction.labels) for prediction in predictions],
    }


def main(source: Path, preset: str, test_months: list[str], output_directory: Path) -> None:
    table = read_clips(SourceOptions(source))
    train = table.replace_clips(clip for clip in table.clips if get_month(clip) not in test_months)
    clips = [clip for clip in table.clips if get_month(clip) in test_months]
    predictions = predict_test_clips(train, table.replace_clips(clips), preset, output_directory)
    learned_labels = {clip.label for clip in train.clips}
    unlearned_count = sum(clip.label not in learned_labels for clip in clips)

    targets, rows = np.array([table.classes[clip.label] for clip in clips]), []
    for method, names in predictions.items():
        is_correct = targets == names
        mean_recall = np.mean([is_correct[targets == name].mean() for name in set(targets)])
        rows.append([method, format_estimate(estimate_proportion(is_correct)), f"{mean_recall:.1%}"])
    print(f"{len(clips)} clips of {len(set(targets))} classes. The class of {unlearned_count} is in no training month.")
    print(Table(["Model", "Accuracy", "Balanced accuracy"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="labeled videos with their recording times")
    parser.add_argument("--preset", choices=PRESETS, default="standard", help="default: %(default)s")
    parser.add_argument("--test-months", nargs="+", metavar="YYYY-MM", required=True, help="the months to hold out")
    parser.add_argument(
        "--out", dest="output_directory", type=Path, default=Path("work_dirs/species"), help="default: %(default)s"
    )
    main(**vars(parser.parse_args()))
