"""`sweep` on upstream, paired and incremental configs: which commands it runs, and which it skips."""

import shlex
import subprocess
import time
from pathlib import Path

import pytest
import torch

from bgdebias.reporting.runs import find_runs
from bgdebias_cli import main
from helpers.reports import run_report
from helpers.support import load_saved_file, make_unique_name, read_logged_metrics, run_cli


@pytest.fixture(autouse=True)
def temporary_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def launched_commands(monkeypatch):
    """The arguments of each command that a sweep launches. The commands run in this process."""
    commands = []

    def run_in_process(arguments):
        time.sleep(1)  # mmengine names a log directory by the second. A real process takes longer than that to start.
        commands.append(arguments[3:])
        options = [] if "--cfg-options" in arguments else ["--cfg-options"]
        return main([*arguments[3:], *options, f"experiment_name={make_unique_name()}"])

    monkeypatch.setattr(subprocess, "call", run_in_process)
    return commands


@pytest.fixture
def upstream_config(tiny_data):
    """A config with mmaction2's own dataset, recognizer, loops and hooks, a fixed seed, and `load_from`."""
    Path("train.txt").write_text("Jump/v_Jump_g01_c01.avi 0\nRun/v_Run_g01_c01.avi 1\n")
    Path("test.txt").write_text("Jump/v_Jump_g06_c01.avi 0\nRun/v_Run_g06_c01.avi 1\n")
    Path("upstream.py").write_text(f"""
default_scope = "mmaction"
pipeline = [dict(type="VideoInit"), dict(type="SampleFrames", clip_len=1, num_clips=2), dict(type="VideoDecode")]
pipeline += [dict(type="FormatShape", input_format="NCHW"), dict(type="PackActionInputs")]
dataset = dict(type="VideoDataset", data_prefix=dict(video={str(tiny_data / "UCF-101")!r}), pipeline=pipeline)
train_dataloader = dict(batch_size=2, sampler=dict(type="DefaultSampler"), dataset=dict(dataset, ann_file="train.txt"))
test_dataloader = dict(train_dataloader, dataset=dict(dataset, ann_file="test.txt", test_mode=True))
model = dict(
    type="Recognizer2D",
    backbone=dict(type="ResNet", depth=18, num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,)),
    cls_head=dict(type="TSNHead", num_classes=2, in_channels=64, average_clips="prob"),
)
train_cfg = dict(type="EpochBasedTrainLoop", max_epochs=1)
optim_wrapper = dict(optimizer=dict(type="SGD", lr=0.01))
test_cfg, test_evaluator = dict(type="TestLoop"), dict(type="AccMetric")
visualizer = dict(type="ActionVisualizer", vis_backends=[dict(type="LocalVisBackend")])
randomness = dict(seed=5)
load_from = "first.pth"
""")
    torch.save(dict(state_dict={"cls_head.fc_cls.bias": torch.tensor([7.0, 7.0])}), "first.pth")
    return "upstream.py"


def test_sweep_trains_and_tests_upstream_config_once_per_seed(upstream_config, launched_commands, capsys):
    arguments = ["sweep", upstream_config, "--out", "sweep", "--seeds", 0, 1]
    assert run_cli(*arguments) == 0
    assert [call[0] for call in launched_commands] == ["train", "test"] * 2
    for seed in (0, 1):
        checkpoint = load_saved_file(f"sweep/upstream/seed_{seed}/epoch_1.pth")
        assert checkpoint["meta"]["seed"] == seed
        assert checkpoint["state_dict"]["cls_head.fc_cls.bias"].mean().item() == pytest.approx(7)
    runs = find_runs([Path("sweep")])
    assert [run.metrics["Accuracy"] for run in runs] == [
        100 * read_logged_metrics(run.directory)["acc/top1"] for run in runs
    ]
    assert run_report("sweep")["upstream"]["Runs"] == "2"

    assert run_cli(*arguments) == 0
    assert len(launched_commands) == 4
    capsys.readouterr()
    assert run_cli(*arguments, "--audit", "--print") == 0
    assert [line.count("bgdebias audit") + line.count("&&") for line in capsys.readouterr().out.splitlines()] == [1, 1]
    assert run_cli(*arguments, "--cfg-options", "optim_wrapper.optimizer.lr=0.5") == 1
    assert "was run with other settings" in capsys.readouterr().err


def test_sweep_audits_paired_run_and_names_ablation(small_runs, launched_commands):
    arguments = ["sweep", small_runs["paired"].config, "--out", "sweep", "--cfg-options", "train_cfg.max_epochs=1"]
    arguments += ["--ablation", "no_dropout", "model.cls_head.dropout_ratio=0", "--audit"]
    assert run_cli(*arguments) == 0
    assert run_cli(*arguments) == 0
    assert [call[0] for call in launched_commands] == ["train", "test", "audit"] * 2
    rows = run_report("sweep")
    assert list(rows) == ["paired", "paired (no_dropout)"]
    ablation_directory = Path("sweep/paired.no_dropout/seed_0")
    assert (
        load_saved_file(ablation_directory / "final.pth")["meta"]["config"]["model"]["cls_head"]["dropout_ratio"] == 0
    )
    assert rows["paired (no_dropout)"]["uAP"] == f"{read_logged_metrics(ablation_directory)['uAP']:.1f}"
    assert all(run.audit for run in find_runs([Path("sweep")]))


@pytest.mark.slow
def test_sweep_shares_task_0_with_ablation_of_later_tasks(small_runs, launched_commands):
    arguments = ["sweep", small_runs["incremental"].config, "--out", "sweep", "--orders", 1]
    arguments += [
        "--cfg-options",
        "train_cfg.max_epochs=1",
        "train_cfg.later_tasks.max_epochs=1",
        "train_cfg.finetune=None",
    ]
    assert run_cli(*arguments, "--ablation", "no_teacher", "model.distillation=[]") == 0
    assert ["start_from" in shlex.join(call) for call in launched_commands] == [False, True]
    assert [run.name for run in find_runs([Path("sweep")])] == ["incremental", "incremental (no_teacher)"]


@pytest.mark.parametrize(
    "arguments, message",
    [
        ("--ablation model.distillation=[]", "--ablation takes a name"),
        ("--ablation ../up model.distillation=[]", "--ablation takes a name"),
        ("--ablation a train_cfg.max_epochs=1 --ablation a train_cfg.max_epochs=2", "would share a work directory"),
        ("--ablation a max_epochs=1", "nothing reads max_epochs"),
    ],
)
def test_sweep_rejects_invalid_ablation_before_any_run(arguments, message, upstream_config, launched_commands, capsys):
    assert run_cli("sweep", upstream_config, "--out", "sweep", *arguments.split()) == 1
    assert message in capsys.readouterr().err
    assert not launched_commands
