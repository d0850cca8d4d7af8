"""Run every method, and every command that runs a model, under CUDA's rules on tensor placement."""

import csv
import json
import math
import os
import runpy
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from unittest import mock

import pytest
import torch
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from mmengine import Config
from mmengine.optim import OptimWrapper
from mmengine.registry import init_default_scope
from mmengine.runner import Runner

from bgdebias.commands import demo
from bgdebias.data.synthetic import write_planted_pairs
from bgdebias.models import HubEncoder
from bgdebias.models.encoders.architectures import ENCODER_FAMILIES
from bgdebias.testing import write_class_directories
from helpers import mock_cuda
from helpers.processes import FORKSERVER_CONTEXT
from helpers.runs import SMALL_REFERENCE, write_small_bias_config
from helpers.support import (
    CONFIGS,
    ROOT,
    load_saved_file,
    make_planted_config,
    make_ucf_like,
    make_unique_name,
    read_results,
    run_cli,
    run_test_script,
    run_training,
)
from helpers.tiny_encoders import TINY_MODELS, save_tiny_model

pytestmark = pytest.mark.skipif(not mock_cuda.IS_SUPPORTED, reason="this torch cannot add a device from Python")

GPU = mock_cuda.DEVICE_NAME
# A config with one of these in its name repeats another method at the full size of a dataset.
DATASET_NAMES = ("ucf", "hmdb", "ssv2", "panaf", "forest")
KEEP_ALL_CHECKPOINTS = ["default_hooks.checkpoint.interval=1", "default_hooks.checkpoint.max_keep_ckpts=-1"]


def list_methods(directory):
    return sorted(
        path.stem for path in CONFIGS.glob(f"{directory}/*.py") if not any(name in path.stem for name in DATASET_NAMES)
    )


def run_and_record_devices(environment, function, arguments, keywords):
    """Call `function` in the child. Return its result, and the type of each device on which a convolution ran."""
    devices = set()

    def record_device(module, inputs):
        if isinstance(module, torch.nn.Conv2d | torch.nn.Conv3d):
            devices.add(module.weight.device.type)

    torch.set_num_threads(1)
    init_default_scope("mmaction")
    with (
        mock.patch.dict(os.environ, environment, clear=True),
        torch.nn.modules.module.register_module_forward_pre_hook(record_device),
    ):
        return function(*arguments, **keywords), devices


@pytest.fixture(scope="module")
def gpu_process(environment):
    with ProcessPoolExecutor(1, FORKSERVER_CONTEXT, initializer=mock_cuda.install_device) as process:
        yield process


@pytest.fixture(scope="module")
def run_on_gpu(gpu_process, tmp_path_factory):
    """Calls a function in the process that has the device, and checks that a model ran there and nowhere else."""

    def call_in_process(function, *arguments, **keywords):
        # With features in the cache, no model would run.
        environment = dict(os.environ, BGDEBIAS_CACHE=str(tmp_path_factory.mktemp("cache")))
        future = gpu_process.submit(run_and_record_devices, environment, function, arguments, keywords)
        result, devices = future.result(timeout=400)
        assert devices == {GPU}
        return result

    return call_in_process


def evaluate_expression(expression):
    names = dict(torch=torch, gpu=torch.arange(3.0).to(GPU), cpu=torch.arange(3.0))
    return eval(expression, names).tolist()


@pytest.mark.parametrize(
    "expression, message",
    [
        ("gpu + cpu", "same device"),
        ("torch.cat([cpu, gpu])", "same device"),
        ("cpu[gpu.long()]", "same device"),
        ("gpu.index_add(0, cpu.long(), gpu)", "same device"),
        ("cpu.sum().add_(gpu.sum())", "same device"),
        ("torch.nn.Linear(3, 1)(gpu)", "same device"),
        ("torch.rand(3, device=gpu.device, generator=torch.Generator())", "generator"),
        ("gpu.numpy()", "to numpy"),
        ("gpu.__array__()", "to numpy"),
    ],
)
def test_mock_device_rejects_what_cuda_rejects(gpu_process, expression, message):
    with pytest.raises((RuntimeError, TypeError), match=message):
        gpu_process.submit(evaluate_expression, expression).result()


@pytest.mark.parametrize(
    "expression, expected",
    [
        ("gpu * cpu.sum()", [0, 3, 6]),
        ("gpu[cpu.long().flip(0)]", [2, 1, 0]),
        ("cpu.copy_(gpu + 1) + cpu", [2, 4, 6]),
        ("gpu.cpu().numpy()", [0, 1, 2]),
        ("gpu.unsqueeze_(0) + torch.tensor([1, 1, 1], device=gpu.device)", [[1, 2, 3]]),
    ],
)
def test_mock_device_allows_what_cuda_allows(gpu_process, expression, expected):
    assert gpu_process.submit(evaluate_expression, expression).result() == expected


def assert_same_weights(checkpoint, reference, tolerance=0.0):
    torch.testing.assert_close(
        load_saved_file(checkpoint)["state_dict"],
        load_saved_file(reference)["state_dict"],
        rtol=tolerance,
        atol=tolerance,
    )


def train_and_resume(run_on_gpu, config, directory, options, resume_from, last):
    """Train, and check that a run resumed from the checkpoint `resume_from` writes the same checkpoint `last`."""
    uninterrupted = run_on_gpu(
        run_training, config, directory / "uninterrupted", options=[*KEEP_ALL_CHECKPOINTS, *options]
    )
    (directory / "resumed").mkdir()
    shutil.copy(uninterrupted / resume_from, directory / "resumed")
    resumed = run_on_gpu(
        run_training, config, directory / "resumed", "--resume", options=[*KEEP_ALL_CHECKPOINTS, *options]
    )
    assert_same_weights(resumed / last, uninterrupted / last)
    return uninterrupted


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    return make_ucf_like(tmp_path_factory.mktemp("few"), ["Jump", "Run", "Sit", "Wave"], train=2, test=1)


@pytest.fixture
def two_task_options(tiny_config, small_dataset, monkeypatch):
    """The overrides for the shortest run with a teacher. Epoch 2 is the first of the two epochs of task 1."""
    monkeypatch.setenv("BGDEBIAS_BASE", str(tiny_config))
    options = ["train_cfg.base_classes=2", "train_cfg.classes_per_task=2", "train_cfg.max_epochs=1"]
    return options + [f"{split}_dataloader.dataset.data_root={small_dataset}" for split in ("train", "val", "test")]


@pytest.mark.parametrize("method", list_methods("cil"))
def test_incremental_method_trains_and_resumes(run_on_gpu, method, two_task_options, small_dataset, tmp_path):
    if method == "framemaker":
        two_task_options.append("train_cfg.memory.steps=2")
    if method == "actorcutmix":
        for video in small_dataset.glob("UCF-101/*/*.avi"):
            (tmp_path / video.parent.name).mkdir(exist_ok=True)
            (tmp_path / video.parent.name / f"{video.name}.json").write_text(json.dumps([[[8, 8, 40, 40]]] * 8))
        two_task_options.append(f"train_dataloader.dataset.pipeline.3.boxes={tmp_path}")
    resume_from = "task_0.pth" if method == "ranpac" else "epoch_2.pth"  # RanPAC has no epochs after task 0.
    run = train_and_resume(
        run_on_gpu, CONFIGS / f"cil/{method}.py", tmp_path, two_task_options, resume_from, "task_1.pth"
    )
    assert read_results(run)["finished"]


def test_fast_settings_train_and_resume(run_on_gpu, tiny_config, two_task_options, tmp_path):
    """Compilation and pinned memory are left out, since they need a real GPU."""
    options = [*two_task_options, "model.backbone.channels_last=True", "optim_wrapper.optimizer.fused=True"]
    run = train_and_resume(run_on_gpu, tiny_config, tmp_path, options, "epoch_2.pth", "task_1.pth")
    assert read_results(run)["finished"]


@pytest.mark.parametrize("method", ["paper", "recommended"])
def test_tsm_run_matches_cpu_and_supports_test_and_learn(run_on_gpu, method, tiny_config, two_task_options, tmp_path):
    config = tiny_config
    if method == "recommended":
        text = (CONFIGS / "cil/recommended_ucf9.py").read_text().replace("tsm_r18_ucf9.py", str(tiny_config))
        config = tmp_path / "recommended.py"
        config.write_text(text.replace("(256, 512)", "(64, 128)").replace("num_classes=9", "num_classes=4"))
    run = train_and_resume(run_on_gpu, config, tmp_path, two_task_options, "task_0.pth", "task_1.pth")
    assert_same_weights(
        run / "task_1.pth", run_training(config, tmp_path / "cpu", options=two_task_options) / "task_1.pth", 1e-3
    )

    metrics = run_on_gpu(run_test_script, config, run / "task_1.pth", tmp_path / "test", options=two_task_options)
    assert metrics["cnn"] == read_results(run)["tasks"][1]["cnn"]
    new_videos = write_class_directories(tmp_path / "new videos", range(2), ["drop"])
    assert run_on_gpu(run_cli, "learn", run / "task_1.pth", new_videos, "--out", tmp_path / "next.pth") == 0


@pytest.fixture(scope="module")
def paired_config(tmp_path_factory):
    """A base config for the paired methods."""
    directory = tmp_path_factory.mktemp("pairs")
    write_planted_pairs(directory, cameras=3, clips_per_camera=2, seed=0)
    (directory / "boxes.json").write_text(json.dumps([[[8, 8, 24, 24]]] * 16))  # for the synthetic backgrounds
    header, *rows = (directory / "new.csv").read_text().splitlines()
    (directory / "new.csv").write_text("\n".join([f"{header},boxes", *(f"{row},boxes.json" for row in rows)]))
    return make_planted_config(directory / "base.py", "train_cfg = dict(max_epochs=2, global_batch_size=4)")


@pytest.mark.parametrize("method", ["albar", "fame", "stillmix"])
def test_debiasing_method_trains(run_on_gpu, method, tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_BASE", str(write_small_bias_config(tmp_path)))
    config = Config.fromfile(CONFIGS / f"bias/{method}.py")
    config.merge_from_dict(SMALL_REFERENCE if method == "stillmix" else {})
    config.dump(tmp_path / "method.py")
    assert read_results(run_on_gpu(run_training, tmp_path / "method.py", tmp_path / "run"))["clips"] == 3


@pytest.mark.parametrize("method", list_methods("fgbg"))
def test_paired_method_trains_resumes_and_matches_cpu(run_on_gpu, method, paired_config, tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_BASE", str(paired_config))
    config, options = CONFIGS / f"fgbg/{method}.py", []
    if method == "dual_stream":
        stream = run_on_gpu(run_training, paired_config, tmp_path / "stream") / "final.pth"
        options.append(f"model.streams={stream},{stream}")
    model = train_and_resume(run_on_gpu, config, tmp_path, options, "epoch_1.pth", "final.pth") / "final.pth"
    metrics = run_on_gpu(run_test_script, config, model, tmp_path / "test", options=options)
    assert metrics["uAP"] == pytest.approx(run_test_script(config, model, tmp_path / "cpu", options=options)["uAP"])


def run_latent_subtraction_step(name):
    """The loss of one step of latent subtraction, on the backbone of a config for PanAf."""
    config = Config.fromfile(CONFIGS / "fgbg" / name)
    model = MODELS.build(dict(config.model, type="LatentSubtractionRecognizer", pretrained=None)).to(GPU)
    clip = (4, 3, 32, 32) if "tsn" in name else (1, 3, 16, 32, 32)
    inputs = list(torch.randint(256, (2, 2, *clip), dtype=torch.uint8))  # two samples, each a pair
    samples = [ActionDataSample(gt_label=label) for label in torch.eye(14)[:2]]
    optimizer = OptimWrapper(torch.optim.SGD(model.cls_head.parameters(), lr=0.1))
    return model.train_step(dict(inputs=inputs, data_samples=samples), optimizer)["loss"].item()


@pytest.mark.parametrize("name", ["tsn_r50_panaf.py", "slowonly_r50_panaf.py", "mvit_small_panaf.py"])
def test_panaf_backbone_runs_training_step(run_on_gpu, name):
    assert 0 < run_on_gpu(run_latent_subtraction_step, name) < math.inf


@torch.no_grad()
def extract_tokens(name, frames, device, fast=False):
    return HubEncoder(name, fast=fast).to(device)(frames.to(device)).cpu().numpy()


@pytest.mark.parametrize("model_type", ENCODER_FAMILIES)
def test_encoder_tokens_match_cpu(run_on_gpu, model_type, tmp_path):
    name, frames = save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0]), torch.randn(8, 3, 30, 50)
    torch.testing.assert_close(
        run_on_gpu(extract_tokens, name, frames, GPU), extract_tokens(name, frames, "cpu"), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("model_type", ["dinov2", "vjepa2"])
def test_fast_encoder_in_half_precision_approximates_int8(run_on_gpu, model_type, tmp_path):
    name, frames = save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0]), torch.randn(8, 3, 30, 50)
    half_tokens = run_on_gpu(extract_tokens, name, frames, GPU, True)
    torch.testing.assert_close(half_tokens, extract_tokens(name, frames, "cpu", True), rtol=0, atol=0.02)


def read_scores(table):
    with table.open() as file:
        _, *rows = csv.reader(file)
    return torch.tensor([[float(cell) for cell in row[1:]] for row in rows])


def test_prepare_train_and_predict_match_cpu(run_on_gpu, custom_dataset, model, encoder, tmp_path):
    assert run_on_gpu(run_cli, "prepare", custom_dataset / "videos", "--out", tmp_path, "--encoder", encoder) == 0
    run = run_on_gpu(run_training, tmp_path / "classifier.py", tmp_path / "run")
    assert (
        run_on_gpu(
            run_cli, "predict", run / "task_0.pth", custom_dataset / "videos/walk", "--out", tmp_path / "gpu.csv"
        )
        == 0
    )
    assert run_cli("predict", model, custom_dataset / "videos/walk", "--out", tmp_path / "cpu.csv") == 0
    torch.testing.assert_close(read_scores(tmp_path / "gpu.csv"), read_scores(tmp_path / "cpu.csv"), rtol=0, atol=0.01)


def test_fit_and_evaluate_match_cpu(run_on_gpu, custom_dataset, encoder, tmp_path):
    source = [custom_dataset / "prepared/videos.csv", "--root", custom_dataset / "videos"]
    assert run_on_gpu(run_cli, "fit", *source, "--out", tmp_path / "model.pth", "--encoder", encoder) == 0
    assert run_on_gpu(run_cli, "evaluate", tmp_path / "model.pth", *source, "--out", tmp_path) == 0
    evaluation = json.loads((tmp_path / "evaluation.json").read_text())
    assert evaluation["accuracy"] == read_results(custom_dataset / "prepared/classifier")["tasks"][0]["accuracy"]


def test_learn_with_standard_model_matches_cpu(run_on_gpu, standard_model, tmp_path):
    new_videos, model = write_class_directories(tmp_path / "new videos", range(3), ["drop"]), tmp_path / "next.pth"
    assert run_on_gpu(run_cli, "learn", standard_model, new_videos, "--out", model) == 0
    videos = write_class_directories(tmp_path / "videos", [20], ["walk", "blank"])
    assert run_on_gpu(run_cli, "predict", model, videos, "--out", tmp_path / "gpu.csv") == 0
    assert run_cli("predict", model, videos, "--out", tmp_path / "cpu.csv") == 0
    torch.testing.assert_close(read_scores(tmp_path / "gpu.csv"), read_scores(tmp_path / "cpu.csv"), rtol=0, atol=0.01)


def test_review_selects_clips_with_model(run_on_gpu, custom_dataset, model, tmp_path):
    for name, options in dict(
        instructive=[], alike=["--like", next((custom_dataset / "videos/walk").rglob("*.MP4"))]
    ).items():
        arguments = ["--model", model, "--format", "videos", "--clips", 2, "--out", tmp_path / f"{name}.html", *options]
        assert run_on_gpu(run_cli, "review", custom_dataset / "videos/walk", *arguments) == 0
        assert '"predictedClasses": ["walk"]' in (tmp_path / f"{name}.html").read_text()


def test_events_matches_cpu(run_on_gpu, model, tmp_path):
    videos = write_class_directories(tmp_path / "videos", [20], ["walk", "blank"])
    assert run_on_gpu(run_cli, "events", model, videos, "--out", tmp_path / "gpu") == 0
    assert run_cli("events", model, videos, "--out", tmp_path / "cpu") == 0
    assert ",walk," in (tmp_path / "gpu/events.csv").read_text()
    assert (tmp_path / "gpu/budget.csv").read_text() == (tmp_path / "cpu/budget.csv").read_text()


def test_detect_and_predict_with_references_match_cpu(gpu_process, model, tmp_path):
    """The localizer runs on the CPU, even if its encoder comes from a model on the device."""
    videos = write_class_directories(tmp_path / "videos", [20], ["walk"], clip_count=5)
    environment, devices = dict(os.environ, BGDEBIAS_CACHE=str(tmp_path / "cache")), {}
    for command, *inputs in (["predict", model, videos], ["detect", videos]):
        arguments = [command, *inputs, "--out", tmp_path / f"{command}_gpu.csv"]
        future = gpu_process.submit(run_and_record_devices, environment, run_cli, arguments, {})
        status, devices[command] = future.result(timeout=400)
        assert status == run_cli(command, *inputs, "--out", tmp_path / f"{command}_cpu.csv") == 0
    assert GPU in devices["predict"] - devices["detect"]
    assert (tmp_path / "detect_gpu.json").read_text() == (tmp_path / "detect_cpu.json").read_text()
    scores = [read_scores(tmp_path / f"predict_{device}.csv") for device in ("gpu", "cpu")]
    torch.testing.assert_close(*scores, rtol=0, atol=0.01)


def test_predict_respects_device_cpu(gpu_process, custom_dataset, model, tmp_path):
    arguments = ["predict", model, custom_dataset / "videos/walk", "--device", "cpu", "--out", tmp_path / "scores.csv"]
    environment = dict(os.environ, BGDEBIAS_CACHE=str(tmp_path / "cache"))
    assert gpu_process.submit(run_and_record_devices, environment, run_cli, arguments, {}).result() == (0, {"cpu"})


@pytest.mark.parametrize("labels", [["drop"], ["drop", "walk"]], ids=["one label", "several labels"])
def test_learn_adds_class(run_on_gpu, model, labels, tmp_path):
    new_videos = write_class_directories(tmp_path / "new videos", range(20, 23), ["drop"])
    rows = [f"{video},{'|'.join(labels)}\n" for video in sorted(new_videos.rglob("*.MP4"))]
    (tmp_path / "labels.csv").write_text("filepath,label\n" + "".join(rows))
    assert run_on_gpu(run_cli, "learn", model, tmp_path / "labels.csv", "--out", tmp_path / "next.pth") == 0
    assert run_on_gpu(run_cli, "predict", tmp_path / "next.pth", new_videos, "--out", tmp_path / "scores.csv") == 0
    assert read_scores(tmp_path / "scores.csv").shape == (len(rows), 4)


@pytest.mark.parametrize("kind", ["encoder", "tsm"])
def test_audit_matches_cpu_and_report_runs(run_on_gpu, kind, custom_dataset, tiny_config, finished_run, tmp_path):
    config, checkpoint = tiny_config, finished_run / "task_2.pth"
    if kind == "encoder":
        config, checkpoint = (
            custom_dataset / "prepared/classifier.py",
            custom_dataset / "prepared/classifier/task_0.pth",
        )
    assert run_on_gpu(run_cli, "audit", config, checkpoint, "--limit", 4, "--out", tmp_path / "gpu") == 0
    assert run_cli("audit", config, checkpoint, "--limit", 4, "--out", tmp_path / "cpu") == 0
    assert (tmp_path / "gpu/audit.json").read_text() == (tmp_path / "cpu/audit.json").read_text()
    assert run_on_gpu(run_cli, "report", checkpoint.parent, "--out", tmp_path / "report") == 0


def run_sweep_in_process(*arguments):
    """Run the sweep's commands in this process, since a subprocess would not have the device."""
    with mock.patch(
        "subprocess.call", lambda arguments: run_cli(*arguments[3:], f"experiment_name={make_unique_name()}")
    ):
        return run_cli("sweep", *arguments)


def test_sweep_with_shared_task_0_finishes(run_on_gpu, two_task_options, tmp_path):
    arguments = [
        "cil/podnet_pixel.py",
        "cil/finetuning.py",
        "--orders",
        1,
        "--out",
        tmp_path,
        "--cfg-options",
        *two_task_options,
    ]
    assert run_on_gpu(run_sweep_in_process, *arguments) == 0
    assert [read_results(run)["finished"] for run in tmp_path.glob("*/order_1_seed_0")] == [True, True]


def run_short_demo(output_directory):
    """Run the demo with one clip per class and one epoch per stage."""
    build = Runner.from_cfg

    def build_short_runner(config):
        for stage in (config.train_cfg, config.train_cfg.later_tasks, config.train_cfg.finetune):
            stage.max_epochs = 1
        return build(config)

    with (
        mock.patch.object(demo, "CLIPS_PER_CLASS", {"train": 1, "familiar": 1, "swapped": 1}),
        mock.patch.object(Runner, "from_cfg", build_short_runner),
    ):
        return run_cli("demo", "--out", output_directory)


def test_demo_finishes(run_on_gpu, tmp_path):
    assert run_on_gpu(run_short_demo, tmp_path) == 0


def run_tool(name, *arguments):
    with mock.patch.object(sys, "argv", [name, *map(str, arguments)]):
        runpy.run_path(str(ROOT / "tools" / name), run_name="__main__")


def test_detect_people_writes_boxes(run_on_gpu, small_dataset, tmp_path):
    from transformers import YolosConfig, YolosForObjectDetection

    shape = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8, image_size=[32, 32])
    YolosForObjectDetection(YolosConfig(**shape, id2label={0: "cat", 1: "person"})).save_pretrained(tmp_path / "model")
    arguments = [
        small_dataset / "UCF-101/Run",
        "--model",
        tmp_path / "model",
        "--size",
        32,
        "--out",
        tmp_path / "boxes",
    ]
    run_on_gpu(run_tool, "detect_people.py", *arguments)
    assert len(list(tmp_path.glob("boxes/*.json"))) == 3


def test_scene_distance_writes_subsets(run_on_gpu, tiny_config, encoder, tmp_path):
    data = make_ucf_like(tmp_path / "data", ["Jump"], train=8, test=1)
    (tmp_path / "config.py").write_text(f"""
_base_ = [{str(tiny_config)!r}]
train_dataloader = test_dataloader = dict(dataset=dict(data_root={str(data)!r}))
train_cfg = dict(memory=dict(per_class=1))
""")
    run_on_gpu(run_tool, "scene_distance.py", tmp_path / "config.py", "--network", encoder, "--out", tmp_path)
    assert len(list(tmp_path.glob("set_*.txt"))) == 8
