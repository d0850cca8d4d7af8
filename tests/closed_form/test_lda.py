"""LDA against a hand calculation and scikit-learn, and the stacking of feature blocks by held-out cameras."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from bgdebias.closed_form import DiscriminantHead, HeldOutCameraHead, stacking
from bgdebias.closed_form.lda import LDASolver, SufficientStatistics
from helpers.support import (
    make_training_set,
)


def test_lda_matches_hand_calculation():
    """Means 1 and 5 with variance 1, which the shrinkage doubles: the log odds are 2 * (x - 3)."""
    features, labels = torch.tensor([[0.0], [2], [4], [6]]), torch.tensor([[1, 0], [1, 0], [0, 1], [0, 1]])
    statistics = SufficientStatistics.from_samples(features, labels)
    weight, bias = LDASolver(statistics, 1, multi_label=False).solve_by_distance()
    assert [(weight[1] - weight[0]).item(), (bias[1] - bias[0]).item()] == pytest.approx([2, -6])
    # The total variance of the four samples is 5.
    weight, bias = LDASolver(statistics, 1, multi_label=True).solve_by_distance()
    assert [weight[1].item(), bias[1].item()] == pytest.approx([0.4, -1.2])


def test_discriminant_head_matches_scikit_learn_after_two_tasks():
    labels = torch.arange(300) // 100
    features = torch.randn(300, 6) @ torch.randn(6, 6) + 0.3 * torch.randn(3, 6)[labels]
    head = DiscriminantHead(3, dict(all=6), shrinkage=1e-9)
    for rows in (slice(0, 150), slice(150, 300)):
        head.add_samples(make_training_set(features[rows], F.one_hot(labels[rows], 3)))
    head.fit()
    expected = LinearDiscriminantAnalysis(solver="lsqr").fit(features.double(), labels).predict_proba(features.double())
    np.testing.assert_allclose(head.score(features[:, None]).softmax(dim=1), expected, atol=0.01)


def test_discriminant_head_does_not_saturate_on_separated_classes():
    labels = torch.arange(60) % 3
    features = 100 * F.one_hot(labels, 8) + torch.randn(60, 8)
    head = DiscriminantHead(4, dict(all=8))
    head.add_samples(make_training_set(features, F.one_hot(labels, 4)))
    head.fit()
    assert len(head.score(features[:, None]).softmax(dim=1)[labels == 0, 0].unique()) == 20


def generate_features(camera_count, scene_helps):
    """Generate ten clips for each camera, with a noisy actor block.

    With `scene_helps`, each camera has all classes and the scene block encodes the class. Otherwise each has one class.
    """
    cameras = torch.arange(10 * camera_count) // 10
    labels = (torch.arange(len(cameras)) if scene_helps else cameras) % 3
    scene = (
        torch.randn(camera_count, 40)[cameras]
        + 3 * scene_helps * F.one_hot(labels, 40)
        + 0.1 * torch.randn(len(labels), 40)
    )
    actor = 2 * F.one_hot(labels, 4) + torch.randn(len(labels), 4)
    return torch.cat([scene, actor], dim=1), labels, cameras + 1


@pytest.mark.parametrize("multi_class", [False, True])
@pytest.mark.parametrize("cameras_known", [True, False])
def test_head_weights_scene_only_if_it_generalizes_to_new_cameras(cameras_known, multi_class):
    """A dozen cameras calibrate the scores only roughly, so the calibration error is averaged over three datasets."""
    errors = {0: [], 3: []}
    for scene_helps, camera_count in [(0, 12), (3, 30)] * 3:
        features, labels, cameras = generate_features(camera_count, scene_helps)
        head = HeldOutCameraHead(3, dict(scene=40, actor=4), multi_class)
        head.add_samples(make_training_set(features, F.one_hot(labels), cameras * cameras_known))
        diagnostics = head.fit()
        features, labels, _ = generate_features(300, scene_helps)
        scores = head.compute_probabilities(head.score(features[:, None]))
        accuracy = (scores.argmax(dim=1) == labels).float().mean()
        # Without camera names, the scenes of one class are clustered as one camera, which then has only that class.
        uses_scene = bool(scene_helps) and cameras_known
        assert accuracy > (0.95 if uses_scene else 0.78)
        assert (diagnostics["trust"]["scene"] > 50) == uses_scene
        assert scores.amax(dim=1).mean() - accuracy < 0.12  # No single fit may be very overconfident.
        errors[scene_helps].append(abs(scores.amax(dim=1).mean() - accuracy).item())
        if cameras_known or not scene_helps:
            assert diagnostics["held_out"] == "cameras"
    assert max(map(np.mean, errors.values())) < 0.12


@pytest.mark.parametrize("clips_per_class, held_out", [(1, "nothing"), (4, "clips")])
def test_head_fits_few_clips_from_one_camera(clips_per_class, held_out):
    labels = torch.arange(3).repeat(clips_per_class)
    features = F.one_hot(labels) + 0.01 * torch.randn(len(labels), 3)
    head = HeldOutCameraHead(4, dict(scene=3))
    head.add_samples(make_training_set(features, F.one_hot(labels, 4), torch.ones_like(labels)))
    assert head.fit()["held_out"] == held_out
    assert torch.equal(head.score(features[:, None]).argmax(dim=1), labels)


def test_find_f1_threshold_returns_half_of_best_f1():
    scores, is_positive = torch.arange(100) / 100, torch.zeros(100, dtype=torch.bool)
    is_positive[[70, 95, 96, 97, 98, 99]] = True
    assert stacking.find_f1_threshold(scores, is_positive) == pytest.approx(10 / 11 / 2)  # recall 5/6, precision 1
    assert stacking.find_f1_threshold(scores, is_positive.roll(50)) == 0.5
