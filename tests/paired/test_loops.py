"""Paired training and testing, through mmaction2's train.py and test.py."""

import pickle
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmaction.apis import inference_recognizer, init_recognizer
from sklearn.metrics import average_precision_score

from bgdebias import InputError, PairedVideoDataset
from bgdebias.data import ClipTable, read_table, write_table
from bgdebias.data.synthetic import write_planted_pairs
from bgdebias.engine import StagedTrainLoop
from helpers.distributed import run_cli_on_two_ranks
from helpers.one_stage import ONE_STAGE_OPTIONS
from helpers.support import (
    CONFIGS,
    SimulatedCrash,
    inject_crash,
    load_saved_file,
    make_planted_config,
    read_logged_metrics,
    run_test_script,
    run_training,
)


@pytest.fixture(scope="module")
def data_directory(tmp_path_factory):
    """12 training pairs, and 5 test pairs, which two ranks must pad and which have no positives of the last class."""
    directory = tmp_path_factory.mktemp("planted")
    write_planted_pairs(directory, cameras=6, clips_per_camera=2, seed=0)
    table = read_table(directory / "new.csv")
    test_pairs = [pair._replace(labels=tuple(set(pair.labels) - {3})) for pair in table.get_split_clips("test")[:5]]
    write_table(directory / "new.csv", ClipTable(Path(), table.classes, table.get_split_clips("train") + test_pairs))
    return directory


@pytest.fixture(scope="module")
def config(data_directory):
    settings = """
model = dict(type="LatentSubtractionRecognizer", cls_head=dict(dropout_ratio=0.5))
train_cfg = dict(max_epochs=3, global_batch_size=4)
default_hooks = dict(checkpoint=dict(interval=1, max_keep_ckpts=-1))
"""
    return make_planted_config(data_directory / "latent.py", settings)


@pytest.fixture(scope="module")
def paired_run(config, tmp_path_factory):
    return run_training(config, tmp_path_factory.mktemp("latent"))


def assert_same_weights(directory, reference, name="final.pth"):
    torch.testing.assert_close(
        *(load_saved_file(run / name)["state_dict"] for run in (directory, reference)), rtol=0, atol=0
    )


def read_alphas(directory):
    return [
        float(load_saved_file(directory / f"epoch_{epoch}.pth")["state_dict"].get("alpha", 1)) for epoch in (1, 2, 3)
    ]


def assert_equals_scikit_learn(metrics, dump):
    predictions = pickle.loads(dump.read_bytes())
    labels, scores = (np.stack([sample[key] for sample in predictions]) for key in ("gt_label", "pred_score"))
    assert metrics["videos"] == len(labels) == 5
    assert not labels[:, 3].any()
    for name, average in (("uAP", "micro"), ("mAP", "macro")):
        assert metrics[name] == pytest.approx(100 * average_precision_score(labels, scores, average=average))
    return scores


def test_run_writes_alpha_schedule_split_and_log(paired_run, data_directory):
    assert read_alphas(paired_run) == [0, 0.5, 1]
    assert (paired_run / "split.csv").read_text() == (data_directory / "new.csv").read_text()
    log = next(paired_run.glob("2*/2*.log")).read_text()
    assert "alpha: 0.5" in log
    assert log.count("uAP: ") == 3
    assert "count as 0 in mAP: down" in log


@pytest.mark.parametrize("iteration", [5, 8])
def test_resume_after_crash_restores_alpha_and_weights(paired_run, config, tmp_path, monkeypatch, iteration):
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, StagedTrainLoop, "run_iter", iteration)
        run_training(config, tmp_path, "--resume")
    assert read_alphas(run_training(config, tmp_path, "--resume")) == [0, 0.5, 1]
    assert_same_weights(tmp_path, paired_run)
    assert_same_weights(run_training(config, tmp_path, "--resume"), paired_run)


def test_persistent_workers_read_no_background_at_alpha_1(paired_run, config, tmp_path, monkeypatch):
    original = PairedVideoDataset.read_background

    def record_read(dataset, *arguments):
        with (tmp_path / "reads").open("a") as file:
            file.write(".")
        return original(dataset, *arguments)

    monkeypatch.setattr(PairedVideoDataset, "read_background", record_read)
    run_training(config, tmp_path, options=["train_dataloader.num_workers=2"])
    assert (tmp_path / "reads").read_text() == "." * 2 * 12  # Validation reads none.
    assert_same_weights(tmp_path, paired_run)


@pytest.mark.filterwarnings("ignore:No positive class")
@pytest.mark.parametrize("name, epoch", [("epoch_2.pth", 2), ("final.pth", 3)])
def test_test_script_scores_only_foreground_at_any_alpha(paired_run, config, data_directory, tmp_path, name, epoch):
    metrics = run_test_script(config, paired_run / name, tmp_path, "--dump", tmp_path / "dump.pkl")
    scores = assert_equals_scikit_learn(metrics, tmp_path / "dump.pkl")
    assert f"Epoch(val) [{epoch}][1/1]    uAP: {metrics['uAP']:.4f}" in next(paired_run.glob("2*/2*.log")).read_text()

    model = init_recognizer(str(config), str(paired_run / name), device="cpu")
    clip = str(data_directory / "camera_6/0.mp4")
    np.testing.assert_allclose(inference_recognizer(model, clip).pred_score, scores[0], atol=1e-5)


@pytest.mark.filterwarnings("ignore:No positive class")
def test_two_ranks_resume_and_match_single_process_metrics(paired_run, config, tmp_path):
    shutil.copy(paired_run / "epoch_1.pth", tmp_path)
    run_cli_on_two_ranks("train", config, "--work-dir", tmp_path, "--resume")
    assert read_alphas(tmp_path) == [0, 0.5, 1]
    assert load_saved_file(tmp_path / "final.pth")["meta"]["iter"] == 9

    checkpoint, flags = tmp_path / "epoch_2.pth", ["--work-dir", tmp_path / "two", "--dump", tmp_path / "dump.pkl"]
    run_cli_on_two_ranks("test", config, checkpoint, *flags)
    two, one = read_logged_metrics(tmp_path / "two"), run_test_script(config, checkpoint, tmp_path / "one")
    assert_equals_scikit_learn(two, tmp_path / "dump.pkl")
    assert {key: two[key] for key in two if "AP" in key} == pytest.approx({key: one[key] for key in one if "AP" in key})


def test_ratio_metric_reads_baseline_results(paired_run, config, tmp_path):
    run_test_script(config, paired_run / "final.pth", tmp_path / "baseline")
    options = ["test_evaluator.type=BackgroundToForegroundRatio", f"test_evaluator.foreground={tmp_path / 'baseline'}"]
    metrics = run_test_script(config, paired_run / "final.pth", tmp_path, options=options)
    assert metrics["ratio/mAP"] == pytest.approx(100)


def test_single_label_pairs_train_from_benchmark(tiny_data, tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_DATA", str(tiny_data))
    config = CONFIGS / "fgbg/r18_latent_ucf9.py"
    options = [*ONE_STAGE_OPTIONS, "model.backbone.frozen_stages=-1"]
    options += ["model.cls_head.num_classes=4", "train_cfg.max_epochs=2"]
    options += ["model.cls_head.multi_class=False", "model.cls_head.loss_cls.type=CrossEntropyLoss"]
    options += ["test_evaluator.resamples=0"]
    for split in ("train", "test"):
        options += [f"{split}_dataloader.dataset.{item}" for item in ("multi_class=False", "pipeline.2.size=(32,32)")]
    run_training(config, tmp_path, options=options)
    assert run_test_script(config, tmp_path / "final.pth", tmp_path, options=options)["videos"] == 9

    options += ["test_dataloader.dataset.resplit=True"]
    with pytest.raises(InputError, match=r"trainlist01.txt:\d+: .* was trained on .*other view"):
        run_test_script(config, tmp_path / "final.pth", tmp_path, options=options)


@pytest.mark.parametrize(
    "option, message",
    [
        ("model.cls_head.num_classes=5", "num_classes=4, but model.cls_head has 5"),
        ("model.cls_head.multi_class=False", "CrossEntropyLoss without"),
        ("model.cls_head.loss_cls.type=CrossEntropyLoss", "BCELossWithLogits with multi_class=True"),
        ("train_dataloader.dataset.background_only=True", "background_only is for a ForegroundRecognizer"),
        ("val_dataloader.dataset.split=train", "is evaluated on, but it is trained on"),
        ("model.cls_head.num_segments=2", "model.cls_head has num_segments=2"),
        ("model.schedule=cosine", "got 'cosine'"),
        ("model.type=Recognizer2D", "ForegroundRecognizer"),
    ],
)
def test_invalid_config_is_rejected_before_training(config, tmp_path, option, message):
    with pytest.raises(InputError, match=message):
        run_training(config, tmp_path, options=[option])


@pytest.mark.parametrize(
    "flags, option, message",
    [
        ([], "train_cfg.max_epochs=3", "holds the results"),
        (["--resume"], "train_cfg.max_epochs=4", "max_epochs was 3"),
        (["--resume"], "train_dataloader.dataset.background_duration=1", "background_duration was not set"),
        (["--resume"], "train_dataloader.dataset.indices=8", "training rows"),
    ],
)
def test_resume_rejects_changed_settings(paired_run, config, tmp_path, flags, option, message):
    with pytest.raises(InputError, match=message):
        run_training(config, shutil.copytree(paired_run, tmp_path / "copy"), *flags, options=[option])


def test_missing_test_background_is_rejected_before_training(config, data_directory, tmp_path):
    (tmp_path / "table.csv").write_text((data_directory / "new.csv").read_text().replace("camera_6/empty", "gone"))
    with pytest.raises(InputError, match=r"table\.csv:14: the background .*gone\.mp4 is missing"):
        run_training(
            config, tmp_path, "--no-validate", options=[f"train_dataloader.dataset.ann_file={tmp_path / 'table.csv'}"]
        )


def test_test_loop_rejects_checkpoint_trained_on_other_inputs(paired_run, config, tmp_path):
    with pytest.raises(InputError, match="trained on plain clips, and this config would show it signed differences"):
        run_test_script(config, paired_run / "final.pth", tmp_path, options=["model.type=InputSubtractionRecognizer"])
    with pytest.raises(InputError, match="alpha"):
        run_test_script(config, paired_run / "epoch_1.pth", tmp_path, options=["model.type=ForegroundRecognizer"])


def test_paired_loop_rejects_zero_val_interval(small_runs, tmp_path):
    with pytest.raises(InputError, match="val_interval must be at least 1, got 0"):
        small_runs["paired"].train(tmp_path, options=["train_cfg.val_interval=0"])
