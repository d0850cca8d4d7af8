"""The metrics `AveragePrecision` and `BackgroundToForegroundRatio`."""

import numpy as np
import pytest
import torch
from sklearn.metrics import average_precision_score

from bgdebias import InputError
from bgdebias.evaluation import AveragePrecision, BackgroundToForegroundRatio


def evaluate_metric(metric, labels, scores, cameras=None, frequencies=None):
    metric.dataset_meta = dict(classes=list("abcd")[: scores.shape[1]], train_frequencies=frequencies)
    rows = zip(labels, scores, cameras or [""] * len(labels), strict=True)
    metric.process(None, [dict(gt_label=torch.tensor(y), pred_score=torch.tensor(s), camera=c) for y, s, c in rows])
    return metric.evaluate(len(labels))


@pytest.fixture
def labels_and_scores():
    rng = np.random.default_rng(7)
    labels = (rng.random((200, 4)) < [0.6, 0.2, 0.05, 0]).astype(np.float32)
    return labels, (0.3 * labels + rng.random((200, 4))).round(1)


@pytest.mark.filterwarnings("ignore:No positive class")
def test_average_precision_matches_sklearn_with_empty_class(labels_and_scores, monkeypatch):
    logged = []
    monkeypatch.setattr("bgdebias.evaluation.metrics.print_log", lambda text, _: logged.append(text))
    metrics = evaluate_metric(AveragePrecision(), *labels_and_scores)
    assert metrics["uAP"] == pytest.approx(100 * average_precision_score(*labels_and_scores, average="micro"))
    assert metrics["mAP"] == pytest.approx(100 * average_precision_score(*labels_and_scores, average="macro"))
    assert [metrics[f"AP/{name}"] for name in "abcd"] == pytest.approx(
        100 * average_precision_score(*labels_and_scores, average=None)
    )
    assert logged[0].endswith("count as 0 in mAP: d")


@pytest.mark.parametrize("classes", [1, 2])
def test_average_precision_supports_single_labels_and_one_class(classes):
    labels = np.array([[0], [1], [0], [1]])
    scores = np.array([[0.9, 0.1], [0.8, 0.2], [0.7, 0.3], [0.1, 0.9]])[:, :classes]
    metrics = evaluate_metric(AveragePrecision(), labels if classes == 2 else (labels == 0).astype(float), scores)
    assert metrics["AP/a"] == metrics["mAP"] == pytest.approx(100 * (1 + 2 / 3) / 2)


def test_average_precision_bootstrap_resamples_cameras(labels_and_scores):
    """Four copies of each clip narrow the interval only if they count as different cameras."""
    labels, scores = (np.tile(part[:50], (4, 1)) for part in labels_and_scores)
    by_camera, by_clip = (
        evaluate_metric(AveragePrecision(resamples=60), labels, scores, [str(n % count) for n in range(200)])
        for count in (50, 200)
    )
    for name in ("uAP", "mAP"):
        assert by_camera[f"{name}/low"] < by_clip[f"{name}/low"] < by_clip[name] < by_camera[f"{name}/high"]


def test_average_precision_rejects_non_finite_scores(labels_and_scores):
    with pytest.raises(InputError, match="diverged"):
        evaluate_metric(AveragePrecision(), labels_and_scores[0], labels_and_scores[1] * np.nan)


def test_average_precision_reports_dummy_baselines(labels_and_scores):
    labels, rates = labels_and_scores[0], labels_and_scores[0].mean(0)
    metrics = evaluate_metric(AveragePrecision(with_dummies=True), *labels_and_scores, frequencies=rates.tolist())
    assert metrics["dummy_prior/mAP"] == pytest.approx(100 * labels.mean())
    assert metrics["dummy_prior/uAP"] == pytest.approx(100 * (rates / rates.sum()) @ (rates.cumsum() / [1, 2, 3, 4]))
    recall = rates @ rates / rates.sum()  # also the precision of draws at those rates
    assert metrics["dummy_draws/uAP"] == pytest.approx(100 * (recall**2 + (1 - recall) * labels.mean()), abs=2)


def test_background_to_foreground_ratio_divides_by_baseline(labels_and_scores):
    metrics = evaluate_metric(BackgroundToForegroundRatio(dict(uAP=80, mAP=50, videos=200)), *labels_and_scores)
    assert (metrics["ratio/uAP"], metrics["ratio/mAP"]) == pytest.approx((metrics["uAP"] / 0.8, metrics["mAP"] / 0.5))
    with pytest.raises(InputError, match="tested on 9 videos"):
        evaluate_metric(BackgroundToForegroundRatio(dict(uAP=80, mAP=50, videos=9)), *labels_and_scores)


def test_ratio_rejects_baseline_with_zero_ap():
    with pytest.raises(InputError, match="foreground has mAP=0"):
        BackgroundToForegroundRatio(foreground=dict(uAP=10.0, mAP=0.0))
