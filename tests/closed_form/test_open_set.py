"""The thresholds for unknown classes, on scores whose distribution is known."""

import pytest
import torch
import torch.nn.functional as F

from bgdebias.closed_form import open_set


def calibrate_thresholds(scores, labels, cameras=None):
    cameras = torch.arange(len(scores)) if cameras is None else cameras
    return open_set.calibrate_relative_thresholds(scores.double(), F.one_hot(labels).bool(), cameras)


@pytest.mark.parametrize("clip_count", [8, 30, 100, 1000])
def test_rejection_rate_rarely_exceeds_its_maximum(clip_count):
    torch.manual_seed(0)
    labels = torch.arange(clip_count) % 2
    thresholds = torch.stack([calibrate_thresholds(torch.randn(clip_count), labels) for _ in range(200)])
    rates = torch.special.ndtr(-thresholds).mean(dim=1)
    assert (rates > open_set.MAX_REJECTION_RATE).float().mean() < 1.5 * open_set.SIGNIFICANCE_LEVEL
    if clip_count == 1000:
        assert float(rates.mean()) == pytest.approx(open_set.TARGET_REJECTION_RATE, abs=0.005)


def test_few_cameras_raise_the_thresholds():
    scores, labels = torch.linspace(0, 1, 400), torch.arange(400) % 2
    assert (calibrate_thresholds(scores, labels, torch.arange(400) % 3) > calibrate_thresholds(scores, labels)).all()


def test_diffuse_class_gets_its_own_threshold():
    labels = torch.arange(1000) % 10
    scores = torch.linspace(0, 1, 1000) + 5 * (labels == 3)
    thresholds = calibrate_thresholds(scores, labels)
    assert thresholds.argmax() == 3
    assert (scores[labels == 3] > thresholds[3]).sum() == round(100 * open_set.MAX_CLASS_REJECTION_RATE)


def test_clip_far_closer_to_one_class_is_never_rejected():
    distances = torch.tensor([[1.0, 20.0, torch.inf], [1.0, 2.0, torch.inf]])
    assert open_set.detect_unknown_clips(distances, torch.full((3,), -10.0)).tolist() == [False, True]
