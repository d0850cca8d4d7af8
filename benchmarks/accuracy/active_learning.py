"""Label efficiency of `review`'s k-center sampling against random sampling, and its detection of label errors.

    python -m benchmarks.accuracy.active_learning data/ucf9

For each seed, four of the source's classes are rare, with six training clips each. All training clips of the other
classes form one common class. The true labels simulate the user. Both strategies start from the same random clips,
and label in rounds until the balanced accuracy on the test split reaches 90% of that with all labels.

For label errors, a head is fitted on the source's own classes with 5% of the labels changed at random.
"""

import argparse
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from bgdebias.closed_form import HeldOutCameraHead
from bgdebias.closed_form.nested_validation import predict_held_out, refit_head
from bgdebias.closed_form.presets import PRESETS, make_model_settings
from bgdebias.closed_form.training import build_model, extract_features
from bgdebias.closed_form.training_set import TrainingSet
from bgdebias.data import read_source
from bgdebias.data.training_record import TrainingRecord
from bgdebias.labeling import sampling

RARE_CLASS_COUNT, RARE_CLIP_COUNT = 4, 6
TARGET_ACCURACY_RATIO = 0.9
LABEL_NOISE_FRACTION = 0.05

SelectionStrategy = Callable[[HeldOutCameraHead, torch.Tensor, int], list[int]]


class Experiment(NamedTuple):
    """The candidate `pool` in random order, the `test` set, and a `head` whose settings are reused."""

    pool: TrainingSet
    test: TrainingSet
    head: HeldOutCameraHead


def build_experiment(source: str, preset: str) -> Experiment:
    table = read_source(source).table.make_paths_absolute()
    model, config = build_model(make_model_settings(PRESETS[preset], len(table.classes), multi_label=False), "cpu")
    all_clips = TrainingSet.from_table(extract_features(model, config, table.clips, None), table, TrainingRecord())
    is_test = torch.tensor([clip.split == "test" for clip in table.clips])
    return Experiment(all_clips.select_rows(~is_test), all_clips.select_rows(is_test), model.cls_head)


def make_imbalanced(full_experiment: Experiment, rng: np.random.Generator) -> Experiment:
    """Relabel the data as one common class, 0, and `RARE_CLASS_COUNT` rare classes."""
    new_label = torch.zeros(full_experiment.head.num_classes, dtype=torch.long)
    new_label[rng.permutation(len(new_label))[:RARE_CLASS_COUNT]] = torch.arange(1, RARE_CLASS_COUNT + 1)
    pool, test = (
        subset._replace(labels=F.one_hot(new_label[subset.labels.byte().argmax(dim=1)]).bool())
        for subset in (full_experiment.pool, full_experiment.test)
    )
    common, *rare = (np.flatnonzero(members) for members in pool.labels.T)
    rows = np.concatenate([common, *(rng.permutation(members)[:RARE_CLIP_COUNT] for members in rare)])
    head = HeldOutCameraHead(RARE_CLASS_COUNT + 1, full_experiment.head.blocks)
    head.settings = full_experiment.head.settings
    return Experiment(pool.select_rows(torch.from_numpy(rng.permutation(rows))), test, head)


def compute_balanced_accuracy(head: HeldOutCameraHead, test: TrainingSet) -> float:
    """Compute the mean recall over the classes, in percent. A clip without a predicted label counts as wrong."""
    predicted = torch.zeros_like(test.labels)
    predicted[:, head.seen] = head.predict_labels(test.features.float())
    return 100 * float(((predicted & test.labels).sum(dim=0) / test.labels.sum(dim=0)).mean())


def select_randomly(head: HeldOutCameraHead, features: torch.Tensor, count: int) -> list[int]:
    """Select the first rows, since the pool is in random order."""
    return list(range(min(count, len(features))))


def count_required_labels(experiment: Experiment, strategy: SelectionStrategy, target: float, round_size: int) -> int:
    """Label `round_size` clips per round until the accuracy reaches `target`, and return the label count."""
    is_labeled = torch.arange(len(experiment.pool.labels)) < round_size
    while experiment.pool.labels[is_labeled].any(dim=0).sum() < 2:  # `fit` needs two classes.
        is_labeled[: int(is_labeled.sum()) + round_size] = True
    while True:
        head = refit_head(experiment.head, experiment.pool.select_rows(is_labeled))
        if compute_balanced_accuracy(head, experiment.test) >= target:
            return int(is_labeled.sum())
        unlabeled_indices = (~is_labeled).nonzero()[:, 0]
        is_labeled[unlabeled_indices[strategy(head, experiment.pool.features[unlabeled_indices], round_size)]] = True


def count_flagged_labels(full_experiment: Experiment, rng: np.random.Generator) -> np.ndarray:
    """Return the counts of flagged wrong labels, wrong labels, flagged correct labels and correct labels."""
    true_labels = full_experiment.pool.labels.byte().argmax(dim=1).numpy()
    class_count = full_experiment.head.num_classes
    is_wrong = rng.permutation(len(true_labels)) < LABEL_NOISE_FRACTION * len(true_labels)
    noisy_labels = (true_labels + is_wrong * rng.integers(1, class_count, len(true_labels))) % class_count
    head = refit_head(
        full_experiment.head, full_experiment.pool._replace(labels=F.one_hot(torch.from_numpy(noisy_labels)).bool())
    )
    held_out = predict_held_out(head, [str(label) for label in range(class_count)])
    assert held_out is not None
    rows = zip(held_out.scores, held_out.predicted, noisy_labels.tolist(), strict=True)
    error_scores = [
        sampling.compute_label_error_score(scores, np.flatnonzero(predicted).tolist(), [label])
        for scores, predicted, label in rows
    ]
    flagged = (np.array(error_scores) >= sampling.LABEL_ERROR_THRESHOLD) & held_out.is_scored.numpy()
    return np.array([flagged[is_wrong].sum(), is_wrong.sum(), flagged[~is_wrong].sum(), (~is_wrong).sum()])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="labelled clips with a test split")
    parser.add_argument("--preset", default="small", choices=PRESETS)
    parser.add_argument("--pages", type=int, nargs="+", default=[10], help="the number of clips per round")
    parser.add_argument("--seeds", type=int, nargs="+", default=range(5))
    options = parser.parse_args()

    full_experiment = build_experiment(options.source, options.preset)
    for round_size in options.pages:
        print(f"Rounds of {round_size}\nseed  clips  target  review  random")
        label_counts = []
        for seed in options.seeds:
            experiment = make_imbalanced(full_experiment, np.random.default_rng(seed))
            full_head = refit_head(experiment.head, experiment.pool)
            target = TARGET_ACCURACY_RATIO * compute_balanced_accuracy(full_head, experiment.test)
            k_center_count = count_required_labels(experiment, sampling.select_k_center, target, round_size)
            random_count = count_required_labels(experiment, select_randomly, target, round_size)
            label_counts.append((k_center_count, random_count))
            pool_size = len(experiment.pool.labels)
            print(f"{seed:4} {pool_size:6} {target:6.1f}% {k_center_count:7} {random_count:7}", flush=True)
        k_center_mean, random_mean = np.mean(label_counts, axis=0)
        print(f"mean {k_center_mean:22.0f} {random_mean:7.0f}  ratio {k_center_mean / random_mean:.2f}")
    flag_counts = sum(count_flagged_labels(full_experiment, np.random.default_rng(seed)) for seed in options.seeds)
    print("Flagged {} of {} wrong labels, and {} of {} right ones.".format(*np.ravel(flag_counts)))


if __name__ == "__main__":
    main()
