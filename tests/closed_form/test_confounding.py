"""The head and its accuracy estimate on generated features in which class and camera are confounded."""

from typing import NamedTuple

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from bgdebias.closed_form import HeldOutCameraHead, confounding
from bgdebias.closed_form.nested_validation import compute_held_out_metrics, get_estimate_obstacle
from bgdebias.commands.model_io import format_validation_report
from helpers.support import make_training_set

BLOCKS = dict(scene=16, actor=16, motion=8)
CAMERA_STDS = (2, 0.5, 0.25)  # of a camera's offset in each block, in units of the noise
SEPARATIONS = [(0, 3, 3), (0, 4, 0), (0, 0, 3.5), (0, 1.5, 2)]  # the distances between the classes in each block


class Dataset(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor
    cameras: torch.Tensor


class FeatureGenerator:
    """A clip's features are the sum of its class's mean, its camera's offset and noise."""

    def __init__(self, seed, class_count=2, separations=SEPARATIONS[0], blocks=BLOCKS, camera_stds=CAMERA_STDS):
        self.rng, self.class_count = np.random.default_rng(seed), class_count
        directions = [np.linalg.qr(self.rng.normal(size=(width, class_count)))[0].T for width in blocks.values()]
        self.means = np.hstack([size * block / 2**0.5 for size, block in zip(separations, directions, strict=True)])
        self.camera_stds = np.repeat(camera_stds, list(blocks.values()))

    def draw_clips(self, labels, cameras):
        """Each call has cameras of its own."""
        offsets = self.rng.normal(size=(cameras.max() + 1, len(self.camera_stds))) * self.camera_stds
        features = self.means[labels] + offsets[cameras] + self.rng.normal(size=(len(labels), len(self.camera_stds)))
        return Dataset(torch.tensor(features).float(), torch.tensor(labels), torch.tensor(cameras + 1))

    def draw_training_set(self, camera_count, confound):
        """With the probability `confound`, a clip has its camera's own class."""
        cameras = np.arange(camera_count).repeat(self.rng.integers(60, 180, camera_count) // camera_count + 4)
        random_labels = self.rng.integers(self.class_count, size=len(cameras))
        is_confounded = self.rng.random(len(cameras)) < confound
        return self.draw_clips(np.where(is_confounded, cameras % self.class_count, random_labels), cameras)

    def draw_cells(self, counts):
        """`counts` has a row for each camera, with the number of clips of each class."""
        cameras, labels = np.indices(np.shape(counts)).reshape(2, -1).repeat(np.ravel(counts), axis=1)
        return self.draw_clips(labels, cameras)

    def draw_test_set(self):
        return self.draw_cells(np.full((100, self.class_count), 4))


def convert_to_training_set(dataset):
    return make_training_set(
        dataset.features, F.one_hot(dataset.labels), dataset.cameras, torch.arange(len(dataset.labels))
    )


def fit_head(dataset, blocks=BLOCKS, trusted=("motion",)):
    head = HeldOutCameraHead(int(dataset.labels.max()) + 1, blocks, trusted=trusted, by_direction=True).eval()
    head.add_samples(convert_to_training_set(dataset))
    return head, head.fit()


def compute_recalls(head, dataset):
    predicted = head.predict_labels(dataset.features)
    return np.array([predicted[dataset.labels == label, label].float().mean() for label in range(head.num_classes)])


def estimate_balanced_accuracy(head):
    metrics = compute_held_out_metrics(head, [str(label) for label in range(head.num_classes)])
    return metrics and metrics["balanced_accuracy"]


@pytest.mark.parametrize("confound", [0, 0.5, 0.8, 0.9, 1])
def test_head_finds_every_class_at_any_camera_count(confound):
    for camera_count in range(2, 13):
        class_count = min(camera_count, 2 + camera_count % 2)
        generator = FeatureGenerator([camera_count, int(10 * confound)], class_count, SEPARATIONS[camera_count % 4])
        head, _ = fit_head(generator.draw_training_set(camera_count, confound))
        recalls = compute_recalls(head, generator.draw_test_set())
        assert recalls.min() > 0.25, camera_count
        assert recalls.mean() > 1 / class_count + 0.1, camera_count


@pytest.mark.parametrize("trusted", [("motion",), ()])
@pytest.mark.parametrize("seed", range(4))
def test_head_does_not_collapse_when_the_prior_flips_between_two_cameras(seed, trusted):
    """In many dimensions, a discriminant from one camera gives nearly all clips of the other its majority class."""
    blocks = dict(scene=100, actor=100, motion=60)
    generator = FeatureGenerator(seed, separations=(0, 2, 2), blocks=blocks, camera_stds=(2, 0.2, 0.1))
    head, _ = fit_head(generator.draw_cells([[45, 4], [5, 30]]), blocks, trusted)
    test_set = generator.draw_test_set()
    predictions = head.score(test_set.features[:, None]).argmax(dim=1)
    assert 0.25 < predictions.float().mean() < 0.75
    assert (predictions == test_set.labels).float().mean() > 0.6


@pytest.mark.parametrize("draw_count", [33, pytest.param(220, marks=pytest.mark.slow)])
def test_interval_covers_the_accuracy_at_new_cameras(draw_count):
    covered = []
    for seed in range(draw_count):
        camera_count, confound = 2 + seed % 11, (0, 0.3, 0.6, 0.8, 1)[seed % 5]
        generator = FeatureGenerator(seed, min(camera_count, 2 + seed % 3), SEPARATIONS[seed % 4])
        head, _ = fit_head(generator.draw_training_set(camera_count, confound))
        estimate = estimate_balanced_accuracy(head)
        if camera_count >= 6 and confound == 0:
            assert estimate["high"] - estimate["low"] <= 40, seed
        if estimate:
            accuracy = 100 * compute_recalls(head, generator.draw_test_set()).mean()
            covered.append(estimate["low"] <= accuracy <= estimate["high"])
    print(f"The interval covers the accuracy in {sum(covered)} of {len(covered)} draws.")
    assert len(covered) > draw_count / 3
    assert np.mean(covered) >= 0.9


@pytest.mark.parametrize(
    "counts, reason",
    [
        ([[20, 20]], "fewer than two classes"),
        ([[20, 0], [0, 20]], "fewer than two classes"),
        ([[45, 4], [5, 30]], "too few remain"),
        ([[20, 20], [20, 20]], "too few remain"),
        (9 * np.eye(3, dtype=int) + 1, "too few remain"),
        ([[4, 0], [0, 4]] * 4, "only one class"),
        ([[4, 1], *[[4, 0], [0, 4]] * 4], "only one class"),
        ([[4, 0, 9], [0, 4, 9]] * 4, "only one class"),  # The third class stands for `blank`.
    ],
)
def test_estimate_is_withheld_with_its_reason(counts, reason):
    head, diagnostics = fit_head(FeatureGenerator(0, len(counts[0])).draw_cells(counts))
    assert estimate_balanced_accuracy(head) is None
    diagnostics["at_one_camera"] = []
    message = format_validation_report(
        dict(by_class=[], estimate_obstacle=get_estimate_obstacle(head), head=diagnostics)
    )
    assert reason in message
    assert not any(character.isdigit() for character in message)


@pytest.mark.parametrize("clips_per_site", [1, 2, 7])
def test_scene_gets_no_weight_from_single_class_sites(clips_per_site):
    """One class was filmed in barns and the other on pastures, which predicts the class at every held-out site."""
    generator = FeatureGenerator(0, separations=(30, 0, 3))
    head, diagnostics = fit_head(
        generator.draw_cells([[clips_per_site, 0], [0, clips_per_site]] * (14 // clips_per_site))
    )
    assert diagnostics["trust"]["scene"] == 0
    generator.means[:, : BLOCKS["scene"]] = generator.means[::-1, : BLOCKS["scene"]].copy()
    assert compute_recalls(head, generator.draw_test_set()).mean() > 0.8


def test_scene_gets_weight_where_it_separates_the_classes_within_sites():
    generator = FeatureGenerator(0, separations=(15, 0, 0))
    head, diagnostics = fit_head(generator.draw_cells([[6, 6]] * 10))
    assert diagnostics["trust"]["scene"] > 50
    assert compute_recalls(head, generator.draw_test_set()).mean() > 0.9


def test_frequent_class_at_every_site_is_no_confound():
    assert not confounding.is_completely_confounded(
        convert_to_training_set(FeatureGenerator(0, 3).draw_cells([[90, 2, 1], [80, 1, 3], [95, 0, 2], [70, 3, 0]]))
    )


def test_cell_weights_balance_the_cameras_of_each_class():
    weights = confounding.compute_cell_weights(
        convert_to_training_set(FeatureGenerator(0).draw_cells([[3, 1], [1, 1]]))
    )
    assert weights.tolist() == pytest.approx([2 / 3, 2 / 3, 2 / 3, 1, 2, 1])


@pytest.mark.parametrize("counts, expected", [([[36, 4], [36, 4]], 73 / 82), ([[72, 0], [0, 8]], 0.5)])
def test_class_prior_is_smoothed_by_the_design_effect(counts, expected):
    prior = confounding.estimate_class_prior(convert_to_training_set(FeatureGenerator(0).draw_cells(counts)))
    assert prior[0].item() == pytest.approx(expected)


@pytest.mark.parametrize(
    "counts, expected",
    [([[45, 4], [5, 30]], "clips"), ([[30, 0], [0, 30], [15, 15]], "cameras"), ([[10, 10]] * 5, "cameras")],
)
def test_head_holds_out_clips_only_where_few_cameras_share_their_classes(counts, expected):
    _, diagnostics = fit_head(FeatureGenerator(0).draw_cells(counts))
    assert diagnostics["held_out"] == expected
    assert diagnostics["trust"]["scene"] < 5


def test_nested_validation_removes_optimism_of_block_weights():
    """Among many noise blocks, some fit the held-out labels by chance, which inflates the head's inner accuracy."""
    inner, nested = [], []
    for _ in range(5):
        head = HeldOutCameraHead(2, {f"noise {n}": 1 for n in range(40)}).eval()
        head.add_samples(make_training_set(torch.randn(60, 40), torch.eye(2).repeat(30, 1), 1 + torch.arange(60) // 6))
        inner.append(head.fit()["held_out_top1"])
        nested.append(compute_held_out_metrics(head, ["heads", "tails"])["accuracy"]["percent"])
    assert np.mean(inner) > 65
    assert 40 < np.mean(nested) < 60


@pytest.mark.parametrize(
    ("counts", "expected_cells"),
    [
        ([[12, 2], [1, 12], [6, 6]], {(1, 1), (2, 0)}),
        ([[30, 3], [30, 3], [30, 3]], set()),  # One class is common everywhere, like `blank`.
        ([[12, 0], [0, 12]], set()),
    ],
)
def test_conflict_folds_hold_out_whole_minority_cells(counts, expected_cells):
    dataset = FeatureGenerator(0).draw_cells(counts)
    fold_indices = confounding.assign_conflict_folds(convert_to_training_set(dataset))
    rows = [] if fold_indices is None else torch.stack([dataset.cameras, dataset.labels, fold_indices], dim=1).tolist()
    assert sorted(row[:2] for row in set(map(tuple, rows)) if row[2] >= 0) == sorted(expected_cells)
