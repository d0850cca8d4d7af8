"""Every incremental method through mmaction2's train.py with a resume, `sweep`, and the paper's analysis tools."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys

import numpy as np
import pytest
import torch

from bgdebias.incremental import IncrementalTrainLoop
from bgdebias_cli import main
from helpers.one_stage import ONE_STAGE_MODEL, ONE_STAGE_OPTIONS
from helpers.support import CONFIGS, ROOT, assert_same_run, make_ucf_like, read_results, run_training

FRAME_BYTES = 48 * 64 * 3
# For each method: the losses that it logs besides the head's, and the frames that it stores of 20 eight-frame videos.
METHODS = {
    "finetuning": ([], 0),
    "oracle": ([], 160),
    "lwf_mc": (["sigmoids"], 0),
    "lwm": (["attention", "sigmoids"], 0),
    "icarl": (["sigmoids"], 64),
    "icarl_ce": (["softmax"], 64),
    "videomix": (["softmax"], 64),
    "actorcutmix": (["softmax"], 64),
    "ucir": (["cosine", "ranking"], 64),
    "podnet": (["cosine", "pod"], 64),
    "podnet_pixel": (["embedding", "stages"], 64),
    "tcd": (["orthogonality", "tcd_embedding", "tcd_stages"], 32),
    "framemaker": (["cosine", "pod"], 20),
}
# The methods that distill the feature maps of each backbone stage. The others run on a one-stage backbone.
MULTI_STAGE_METHODS = ("podnet", "podnet_pixel", "tcd")


def set_base_config(monkeypatch, path, base, **settings):
    """Write `base` with `settings` to `path`, and make it the base of the shipped method configs."""
    lines = [f"_base_ = [{str(base)!r}]", *(f"{name} = {value!r}" for name, value in settings.items())]
    path.write_text("\n".join(lines))
    monkeypatch.setenv("BGDEBIAS_BASE", str(path))


def run_tool(name, *arguments, monkeypatch):
    monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
    return runpy.run_path(str(ROOT / "tools" / name), run_name="__main__")


@pytest.mark.parametrize("method", METHODS)
def test_method_trains_with_debiasing_and_resumes_bit_exactly(method, tiny_config, tiny_data, tmp_path, monkeypatch):
    """Task 0 has one epoch and task 1 has two, so epoch_2.pth is from the middle of a stage with a teacher."""
    model = {} if method in MULTI_STAGE_METHODS else ONE_STAGE_MODEL
    train_cfg = dict(max_epochs=1, finetune=dict(max_epochs=1))
    set_base_config(monkeypatch, tmp_path / "base.py", tiny_config, model=model, train_cfg=train_cfg)
    options = ["default_hooks.checkpoint.max_keep_ckpts=-1", "train_cfg.debias_from=1", "train_cfg.base_classes=3"]
    options += ["train_cfg.memory.steps=2"] * (method == "framemaker")
    if method == "actorcutmix":
        for video in (tiny_data / "UCF-101").glob("*/*.avi"):
            (tmp_path / video.parent.name).mkdir(exist_ok=True)
            (tmp_path / video.parent.name / f"{video.name}.json").write_text(json.dumps([[[8, 8, 40, 40]]] * 8))
        options.append(f"train_dataloader.dataset.pipeline.3.boxes={tmp_path}")
    uninterrupted = run_training(CONFIGS / f"cil/{method}.py", tmp_path / "uninterrupted", options=options)
    (tmp_path / "resumed").mkdir()
    shutil.copy(uninterrupted / "epoch_2.pth", tmp_path / "resumed")
    assert_same_run(
        run_training(CONFIGS / f"cil/{method}.py", tmp_path / "resumed", "--resume", options=options), uninterrupted
    )

    losses, frames = METHODS[method]
    logged = set(re.findall(r" loss_(\w+): [0-9]", next(uninterrupted.glob("2*/2*.log")).read_text()))
    stored = read_results(uninterrupted)["tasks"][-1]["stored"]
    assert sorted(logged - {"cls"}) == losses
    assert stored["frames"] == frames
    assert stored["bytes"] == frames * FRAME_BYTES
    assert stored["statistics"] == (4 * 4 * (64 + 128 + 128) if method == "tcd" else 0)


def test_debias_from_and_pool_without_apply_per_stage(tiny_config, tmp_path, monkeypatch):
    stages, original = [], IncrementalTrainLoop.begin_stage
    monkeypatch.setattr(IncrementalTrainLoop, "begin_stage", lambda loop: stages.append(original(loop)) or stages[-1])
    (tmp_path / "people.txt").write_text(
        "".join(f"{name}\\v_{name}_g01_c01.avi\r\n" for name in ("Jump", "Run", "Sit", "Wave"))
    )
    options = ["train_cfg.debias_from=1", f"train_cfg.pool_without={tmp_path}/people.txt", "train_cfg.memory.frames=2"]
    run_training(tiny_config, tmp_path, "--no-validate", options=[*ONE_STAGE_OPTIONS, *options])
    assert [stage.debias for stage in stages] == [False, True, True, True, True]
    assert [len(stage.background_pool) for stage in stages] == [8, 4, 4, 4, 4]


def test_documented_custom_method_trains(tiny_config, tmp_path, monkeypatch):
    module, config = re.findall(r"```python\n(.*?)```", (ROOT / "docs/architecture.md").read_text(), re.DOTALL)
    (tmp_path / "my_method.py").write_text(module)
    (tmp_path / "my_config.py").write_text(config.replace("bgdebias::cil/tsm_r18_ucf9.py", str(tiny_config)))
    monkeypatch.syspath_prepend(tmp_path)
    run = run_training(tmp_path / "my_config.py", tmp_path / "run", options=ONE_STAGE_OPTIONS)
    assert "loss_soft" in next(run.glob("2*/2*.log")).read_text()
    assert read_results(run)["tasks"][-1]["stored"]["videos"] == 8
    assert len((module + config).splitlines()) <= 32


def test_sweep_shares_task_0_skips_finished_runs_and_prints_means(tiny_config, tmp_path, monkeypatch, capsys):
    set_base_config(monkeypatch, tmp_path / "base.py", tiny_config, model=ONE_STAGE_MODEL)
    calls = []

    def run_in_process(command):
        calls.append(command)
        return main([*command[3:], f"experiment_name=sweep_{len(calls)}"])

    monkeypatch.setattr(subprocess, "call", run_in_process)
    output_directory, options = (
        tmp_path / "a sweep, with 1 comma",
        ["train_cfg.base_classes=3", "train_cfg.finetune=None"],
    )
    command = [
        "sweep",
        "cil/podnet_pixel.py",
        "cil/finetuning.py",
        "cil/lwf_mc.py",
        "--out",
        str(output_directory),
        "--cfg-options",
        *options,
    ]
    assert main([*command, "--orders", "1", "--print"]) == 0
    assert not output_directory.exists()
    printed = [shlex.split(line) for line in capsys.readouterr().out.splitlines()]
    assert main([*command, "--orders", "1"]) == 0
    assert len(printed) == 3
    assert printed[0][printed[0].index("bgdebias") + 1 :] == calls[0][3:]
    assert ["start_from" in call[-1] for call in calls] == [False, True, False]
    standalone_run = run_training(
        CONFIGS / "cil/finetuning.py", tmp_path / "alone", options=[*options, "train_cfg.class_order_seed=1"]
    )
    assert_same_run(output_directory / "finetuning/order_1_seed_0", standalone_run)

    assert main([*command[:1], *command[2:3], *command[4:], "--orders", "1", "2"]) == 0
    assert len(calls) == 4
    accuracies = [read_results(run)["average"]["cnn"] for run in output_directory.glob("finetuning/*")]
    assert re.search(
        rf"finetuning +2 +{np.mean(accuracies):.1f} ± {np.std(accuracies, ddof=1):.1f}", capsys.readouterr().out
    )
    assert main([*command[:2], *command[4:], "train_cfg.max_epochs=3", "--orders", "1"]) == 1
    assert "max_epochs was 2 and is now 3" in capsys.readouterr().err
    assert main([*command[:2], *command[4:], "model.backbone.pretrained=other.pth", "--orders", "1"]) == 1
    assert "was run with another model.backbone.pretrained" in capsys.readouterr().err


def test_detect_people_writes_boxes_in_pixels(tiny_data, tmp_path, monkeypatch):
    from transformers import YolosConfig, YolosForObjectDetection

    shape = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=[32, 32])
    model = YolosForObjectDetection(YolosConfig(**shape, num_detection_tokens=1, id2label={0: "cat", 1: "person"}))
    for last, bias in ((model.class_labels_classifier, [0, 1, 0]), (model.bbox_predictor, [0, 0, 0, -1.0986])):
        last.layers[-1].weight.data.zero_()
        last.layers[-1].bias.data = torch.tensor(bias, dtype=torch.float)
    model.save_pretrained(tmp_path / "model")
    arguments = [tiny_data / "UCF-101/Run", "--model", tmp_path / "model", "--size", 32]
    run_tool("detect_people.py", *arguments, "--out", tmp_path / "boxes", "--every", 3, monkeypatch=monkeypatch)
    assert json.loads((tmp_path / "boxes/v_Run_g01_c01.avi.json").read_text()) == [[[16, 18, 48, 30]]] * 8
    run_tool("detect_people.py", *arguments, "--out", tmp_path / "people.txt", "--medians", monkeypatch=monkeypatch)
    assert len((tmp_path / "people.txt").read_text().splitlines()) == 7


def test_scene_distance_writes_exemplar_sets_for_listed_memory(tiny_config, tmp_path, monkeypatch, capsys):
    from transformers import ResNetConfig, ResNetModel

    ResNetModel(ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1])).save_pretrained(tmp_path / "model")
    data = make_ucf_like(tmp_path / "data", ["Jump", "Run"], train=8, test=1)
    (tmp_path / "config.py").write_text(f"""
_base_ = [{str(tiny_config)!r}]
train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(data_root={str(data)!r}))
model = dict(cls_head=dict(num_classes=2))
train_cfg = dict(memory=dict(per_class=1))
""")
    script = run_tool(
        "scene_distance.py",
        tmp_path / "config.py",
        "--network",
        tmp_path / "model",
        "--out",
        tmp_path,
        monkeypatch=monkeypatch,
    )
    distances = [float(text) for text in re.findall(r"mean distance (\S+)", capsys.readouterr().out)]
    assert len(distances) == 8
    assert distances == sorted(distances)
    assert distances[0] < distances[-1]
    assert script["select_exemplar_sets"](-np.arange(24), np.zeros(24), 1)[:2] == [[22], [19]]

    memory = [
        "train_cfg.memory._delete_=True",
        "train_cfg.memory.type=ListedMemory",
        f"train_cfg.memory.ann_file={tmp_path}/set_3.txt",
    ]
    run = run_training(tmp_path / "config.py", tmp_path / "run", options=memory)
    assert read_results(run)["tasks"][0]["exemplars"] == (tmp_path / "set_3.txt").read_text().split()[::2]
