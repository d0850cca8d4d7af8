"""Classification metrics against manual and scikit-learn values, their confidence intervals, and their summaries."""

import numpy as np
import pytest
from scipy.stats import binomtest
from sklearn.metrics import balanced_accuracy_score

from bgdebias.data import Clip, Interval
from bgdebias.evaluation import summaries
from bgdebias.evaluation.classification import (
    PredictionSet,
    compute_classification_metrics,
    evaluate_blank_thresholds,
    find_worst_group,
    get_cluster_ids,
)
from bgdebias.evaluation.confidence_intervals import estimate_proportion

CLASSES = ["blank", "deer", "fox"]


def make_predictions(targets, predicted_labels, groups=None):
    """Build a single-label `PredictionSet`. A predicted label of -1 means that the model abstained."""
    targets, predicted = (np.array(labels)[:, None] == np.arange(3) for labels in (targets, predicted_labels))
    groups = np.arange(len(targets)) if groups is None else groups
    return PredictionSet(CLASSES, targets, predicted, predicted.astype(float), groups, multi_label=False)


@pytest.mark.parametrize("hit_count, clip_count", [(9, 10), (0, 5), (1, 1), (44, 96)])
def test_estimate_proportion_matches_wilson_for_independent_clips(hit_count, clip_count):
    estimate = estimate_proportion([True] * hit_count + [False] * (clip_count - hit_count))
    expected = binomtest(hit_count, clip_count).proportion_ci(method="wilson")
    assert [estimate["low"], estimate["high"]] == pytest.approx([100 * expected.low, 100 * expected.high], abs=0.01)


@pytest.mark.parametrize("camera_count", [3, 20])
def test_intervals_keep_coverage_with_camera_effects(camera_count):
    """Each camera has an accuracy of its own, of which the mean is 50%."""
    rng, covered = np.random.default_rng(0), []
    groups, targets = np.arange(camera_count).repeat(30), np.arange(30 * camera_count) % 3
    for _ in range(100):
        is_correct = rng.random(len(groups)) < rng.beta(2, 2, camera_count)[groups]
        metrics = compute_classification_metrics(
            make_predictions(targets, np.where(is_correct, targets, (targets + 1) % 3), groups)
        )
        covered.append(
            [metrics[name]["low"] <= 50 <= metrics[name]["high"] for name in ("accuracy", "balanced_accuracy")]
        )
    assert np.mean(covered, axis=0).min() >= 0.9


def test_balanced_accuracy_matches_scikit_learn():
    targets, predicted_labels = np.random.default_rng(0).choice(3, (2, 200), p=[0.7, 0.2, 0.1])
    expected = 100 * balanced_accuracy_score(targets, predicted_labels)
    metrics = compute_classification_metrics(make_predictions(targets, predicted_labels))
    assert metrics["balanced_accuracy"]["percent"] == pytest.approx(expected)


def test_balanced_accuracy_of_majority_class_is_at_chance():
    metrics = compute_classification_metrics(make_predictions([0] * 90 + [1] * 6 + [2] * 4, [0] * 100))
    assert metrics["accuracy"]["percent"] == metrics["commonest"] == 90
    assert metrics["balanced_accuracy"]["percent"] == pytest.approx(metrics["chance"]) == pytest.approx(100 / 3)
    assert "Always giving the commonest answer scores 90.0%" in summaries.format_metrics(metrics)


def test_balanced_accuracy_is_none_for_one_class():
    metrics = compute_classification_metrics(make_predictions([0] * 20, [0] * 20))
    assert metrics["balanced_accuracy"] is None
    summary = summaries.format_metrics(metrics)
    assert "do not show that the model tells classes apart" in summary
    assert "say nothing about 'deer', 'fox'" in summary


def test_class_table_shows_count_and_interval_of_precision():
    metrics = compute_classification_metrics(make_predictions([0] * 10 + [1] * 5, [0] * 14 + [1]))
    table = summaries.build_recall_precision_table(metrics["by_class"])
    assert table.rows[1] == ["deer", "5", "20.0% (4 to 62)", "1", "100.0% (21 to 100)"]


def test_accuracy_counts_abstention_as_wrong():
    metrics = compute_classification_metrics(make_predictions([0, 0, 1, 1], [-1, 0, -1, 1]))
    assert metrics["accuracy"]["percent"] == 50
    assert metrics["unanswered"] == 2


@pytest.mark.parametrize("constant", [False, True])
def test_multi_label_balanced_accuracy_of_constant_is_at_chance(constant):
    targets = np.random.default_rng(0).random((50, 3)) < 0.2
    predicted = np.full_like(targets, constant)
    metrics = compute_classification_metrics(
        PredictionSet(CLASSES, targets, predicted, predicted.astype(float), np.arange(50), multi_label=True)
    )
    assert metrics["balanced_accuracy"]["percent"] == metrics["chance"] == 50


def test_balanced_accuracy_counts_false_positives_of_untested_class():
    targets = np.array([[1, 0, 0], [0, 1, 0]] * 5, bool)
    predicted = targets | np.array([False, False, True])
    metrics = compute_classification_metrics(
        PredictionSet(CLASSES, targets, predicted, predicted.astype(float), np.arange(10), multi_label=True)
    )
    assert metrics["balanced_accuracy"]["percent"] == pytest.approx((100 + 200 / 3) / 2)


def test_cluster_ids_fall_back_to_recordings_for_one_site():
    clips = [Clip(f"{n // 10}.mp4", interval=Interval(n, n + 1), site="room") for n in range(40)]
    assert estimate_proportion(np.arange(40) < 20, get_cluster_ids(clips))["low"] < 20


def test_blank_thresholds_count_discarded_clips():
    scores, has_animal = np.array([0.1, 0.85, 0.97, 0.6, 0.92, 0.999]), np.arange(6) < 3
    rows = evaluate_blank_thresholds(scores, has_animal, np.arange(6))
    assert [row["animals_lost"] for row in rows] == [2, 2, 1, 1, 0]
    assert [row["blanks_removed"] for row in rows] == [3, 2, 2, 1, 1]


def test_worst_group_separates_cameras_and_ignores_clips_without_one():
    cameras = [("north", "a"), ("north", "a"), ("south", "a"), ("south", "a"), ("south", "a"), ("", "")]
    clips = [Clip(f"{index}.mp4", site=site, camera=camera) for index, (site, camera) in enumerate(cameras)]
    targets, predicted = np.eye(2, dtype=bool)[[[0, 0, 0, 0, 1, 1], [0, 0, 0, 1, 1, 0]]]
    predictions = PredictionSet(["walk", "climb"], targets, predicted, predicted * 1.0, np.arange(6), False)
    group = find_worst_group(predictions, clips)
    assert (group["name"], group["site"], group["camera"]) == ("walk", "south", "a")
    assert (group["accuracy"]["percent"], group["accuracy"]["clips"]) == (50, 2)
    assert find_worst_group(predictions, [Clip(clip.path) for clip in clips]) is None


def test_top_class_ignores_rejection_and_needs_a_positive_score():
    no_labels, scores = np.zeros((3, 2), bool), np.array([[0.4, 0.6], [0.5, 0.5], [0, 0]])
    predictions = PredictionSet(["walk", "climb"], no_labels, no_labels, scores, np.arange(3), False)
    assert predictions.select_top_classes().predicted.tolist() == [[False, True], [True, False], [False, False]]
