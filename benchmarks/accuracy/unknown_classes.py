"""Measure how many test clips of unknown and of known classes are rejected, over random draws of the known classes.

python -m benchmarks.accuracy.unknown_classes data/ucf9 --preset small

Each draw fits a model on the training clips of its known classes. The features are extracted once, and then cached.
This scores a test split: do not tune hyperparameters on the output.
"""

import argparse
import random
from pathlib import Path

import numpy as np

from benchmarks.common.subsets import fit_table
from bgdebias.closed_form.presets import PRESETS
from bgdebias.data.readers import SourceOptions
from bgdebias.data.readers.loading import read_clips
from bgdebias.utils.formatting import Table


def format_rate(flags: np.ndarray) -> str:
    return f"{flags.sum()} of {len(flags)} ({flags.mean():.1%})"


def main(source: Path, preset: str, known_count: int, draw_count: int, output_directory: Path) -> None:
    table = read_clips(SourceOptions(source))
    train, test = table.exclude_test_clips(), table.select_test_clips()
    rows, known_flags, unknown_flags = [], [], []
    for seed in range(draw_count):
        known_labels = random.Random(seed).sample(range(len(table.classes)), known_count)
        known_clips = train.replace_clips(clip for clip in train.clips if clip.label in known_labels)
        classifier = fit_table(known_clips, preset, output_directory).bind_source(test)
        is_rejected = np.array([prediction.unknown for prediction in classifier.predict(test.clips)])
        is_known = np.array([clip.label in known_labels for clip in test.clips])
        unknown_flags.append(is_rejected[~is_known])
        known_flags.append(is_rejected[is_known])
        unknown_names = ", ".join(name for label, name in enumerate(table.classes) if label not in known_labels)
        rows.append([unknown_names, format_rate(unknown_flags[-1]), format_rate(known_flags[-1])])
    rows.append(["All draws", format_rate(np.concatenate(unknown_flags)), format_rate(np.concatenate(known_flags))])
    print(Table(["Unknown classes", "Unknown clips rejected", "Known clips rejected"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="labeled videos with a test split")
    parser.add_argument("--preset", choices=PRESETS, default="standard", help="default: %(default)s")
    parser.add_argument("--known", dest="known_count", type=int, default=6, help="classes; default: %(default)s")
    parser.add_argument("--draws", dest="draw_count", type=int, default=5, help="default: %(default)s")
    parser.add_argument(
        "--out", dest="output_directory", type=Path, default=Path("work_dirs/unknown"), help="default: %(default)s"
    )
    main(**vars(parser.parse_args()))
