"""RanPAC against a hand calculation, and against its formula as the authors evaluate it."""

import numpy as np
import pytest
import torch

import bgdebias
from bgdebias import InputError
from bgdebias.closed_form import RanPACHead
from bgdebias.closed_form.ranpac import RIDGES, choose_ridge
from bgdebias.testing import write_class_directories
from helpers.support import CONFIGS, load_saved_file, make_training_set, read_results, run_training


def generate_noisy_classes(count, noise):
    labels = torch.eye(4)[torch.arange(count) % 4]
    return labels @ torch.randn(4, 6) + noise * torch.randn(count, 6), labels


def test_ranpac_matches_hand_calculation():
    """h is (1, 0) for class 0 and (2, 1) for class 1. So G + I is [[6, 2], [2, 2]], and C is [[1, 2], [0, 1]].

    The weights are [[2, -2], [-2, 6]] C / 8 = [[2, 2], [-2, 2]] / 8, and f = (1, 2) has h = (3, 1).
    """
    head = RanPACHead(2, dict(embedding=2), width=2)
    head.projection.copy_(torch.tensor([[1.0, -1.0], [1.0, 1.0]]))
    for clip, features in enumerate([[1.0, 0.0], [0.5, 1.5]]):  # A task of one video leaves the ridge at 1.
        head.add_samples(make_training_set(torch.tensor([features]), torch.eye(2)[[clip]], clips=torch.tensor([clip])))
        head.fit()
    assert head.compute_scores(torch.tensor([[[1.0, 2.0]]]))[0].tolist() == pytest.approx([0.5, 1.0])


@pytest.mark.parametrize("width", [20, 200], ids=["more clips than columns", "fewer"])
def test_ranpac_matches_joint_ridge_regression_after_two_tasks(width):
    features, labels = generate_noisy_classes(60, noise=1)
    head = RanPACHead(4, dict(embedding=6), width=width)
    for task in (labels[:, :2].any(dim=1), labels[:, 2:].any(dim=1)):
        head.add_samples(make_training_set(features[task], labels[task]))
        head.fit()
    hidden = np.maximum(features.double().numpy() @ head.projection.double().numpy(), 0)
    weights = np.linalg.solve(hidden.T @ hidden + head.ridge.item() * np.eye(width), hidden.T @ labels.numpy())
    np.testing.assert_allclose(head.compute_scores(features[:, None]), hidden @ weights, atol=1e-3)
    torch.testing.assert_close(head.get_class_sums(), labels.T @ features)


def test_choose_ridge_minimizes_validation_error():
    """Fitted on h = 1 and y = 1, the weight is 1 / (1 + ridge). That is exactly right for h = 11 at a ridge of 10."""
    training_rows, validation_rows = torch.tensor([[1.0, 1.0]]).double(), torch.tensor([[11.0, 1.0]]).double()
    assert choose_ridge(training_rows, validation_rows, width=1) == 10
    assert (RIDGES[0], RIDGES[-1], len(RIDGES)) == (1e-8, 1e8, 17)


def test_ranpac_holds_out_copies_of_a_clip_together():
    """The labels are noise. With copies in both splits, the smallest ridge would look perfect."""
    samples = make_training_set(torch.randn(40, 6), torch.eye(4)[torch.arange(40) % 4])
    head = RanPACHead(4, dict(embedding=6), width=200)
    for _ in range(4):
        head.add_samples(samples)
    head.fit()
    assert head.ridge >= 100


def test_ranpac_rejects_multi_label():
    with pytest.raises(InputError, match="one label"):
        RanPACHead(2, dict(embedding=2), multi_class=True)


def test_ranpac_config_trains_only_task_0_and_supports_learn(tiny_config, tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_BASE", str(tiny_config))
    run = run_training(CONFIGS / "cil/ranpac.py", tmp_path / "run", options=["train_cfg.max_epochs=1"])
    tasks = read_results(run)["tasks"]
    assert len({task["steps"] for task in tasks}) == 1
    assert tasks[-1]["stored"]["videos"] == 0
    assert load_saved_file(run / "task_2.pth")["state_dict"]["cls_head.projection"].shape == (128, 10000)
    new_videos = write_class_directories(tmp_path / "season", range(2), ["drop"])
    model = bgdebias.learn(run / "task_2.pth", new_videos, tmp_path / "next.pth")
    assert [prediction.labels for prediction in model.predict(new_videos.rglob("*.MP4"))] == [["drop"]] * 2
