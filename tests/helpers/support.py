"""Generated datasets and configs, and functions that run the commands and mmaction2's scripts."""

import json
import os
import re
import socket
import subprocess
import sys
import uuid
from fractions import Fraction
from pathlib import Path

import av
import cv2
import mmaction
import numpy as np
import pytest
import torch

from bgdebias.closed_form.training_set import TrainingSet
from bgdebias.commands.train_test import run_mmaction_script
from bgdebias.models.encoders.huggingface import get_published_names
from bgdebias.video import write_video
from bgdebias_cli import main

ROOT = Path(__file__).parents[2]
CONFIGS = ROOT / "configs"
MMACTION_DIRECTORY = Path(mmaction.__file__).parent / ".mim"
REAL_DATA_DIRECTORY = ROOT.parent / "shared/data"
needs_real_data = pytest.mark.skipif(
    not REAL_DATA_DIRECTORY.is_dir(), reason="the real clips are not beside this checkout"
)


def make_moving_frames(count=12, height=48, width=64, seed=0):
    """Generate `[count, height, width, 3]` frames of a white square on a smooth scene, all of which differ."""
    rng = np.random.default_rng(seed)
    scene = cv2.resize(rng.integers(20, 200, (4, 4, 3), np.uint8), (width, height), interpolation=cv2.INTER_LINEAR)
    frames = np.repeat(scene[None], count, axis=0)
    for frame_time, frame in enumerate(frames):
        top, left = (seed + frame_time * 3) % (height - 8), frame_time * 5 % (width - 8)
        frame[top : top + 8, left : left + 8] = 255
    return frames


def make_clip(path, count=12, height=48, width=64, seed=0, **encoding):
    if Path(path).suffix == ".webm":
        encoding.setdefault("codec", "libvpx-vp9")
    write_video(path, make_moving_frames(count, height, width, seed), **encoding)
    return path


def write_video_with_timestamps(path, seconds):
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", 25, {"g": "4"})
        stream.codec_context.width, stream.codec_context.height = 64, 48
        for frame_time, pixels in zip(seconds, make_moving_frames(len(seconds)), strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = round(frame_time * 25), Fraction(1, 25)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def make_ucf_like(root, classes, train, test):
    lists = root / "ucfTrainTestlist"
    lists.mkdir(parents=True)
    lines = {"trainlist01": [], "testlist01": [], "classInd": [f"{n} {name}" for n, name in enumerate(classes, 1)]}
    for label, name in enumerate(classes):
        for group in range(train + test + (label == 0)):  # an odd number to test on, which two processes must pad
            video = f"{name}/v_{name}_g{group + 1:02}_c01.avi"
            make_clip(root / "UCF-101" / video, count=8, seed=100 * label + group, codec="mpeg4")
            if group < train:
                lines["trainlist01"].append(f"{video} {label + 1}")
            else:
                lines["testlist01"].append(video)
    for name, content in lines.items():
        (lists / f"{name}.txt").write_bytes("".join(f"{line}\r\n" for line in content).encode())
    return root


def make_tiny_config(path, data):
    path.write_text(f"""
_base_ = [{str(CONFIGS / "cil/tsm_r18_ucf9.py")!r}]
train_pipeline, test_pipeline = _base_.train_pipeline, _base_.test_pipeline
train_pipeline[2].size = test_pipeline[2].size = 36
test_pipeline[3].scale = (-1, 36)
train_pipeline[3].crop[0].input_size = test_pipeline[4].crop_size = 32
train_pipeline[3].crop[1].scale = (32, 32)
train_pipeline[3].prob = 0.5
train_dataloader = dict(batch_size=4, dataset=dict(data_root={str(data)!r}, pipeline=train_pipeline))
val_dataloader = test_dataloader = dict(batch_size=2, dataset=dict(data_root={str(data)!r}, pipeline=test_pipeline))
model = dict(
    backbone=dict(pretrained=None, num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(0, 1)),
    cls_head=dict(num_classes=4, in_channels=128),
)
train_cfg = dict(
    base_classes=2, classes_per_task=1, global_batch_size=4, max_epochs=2, feature_pipeline=test_pipeline,
    later_tasks=dict(max_epochs=2), finetune=dict(max_epochs=2),
)
default_hooks = dict(checkpoint=dict(interval=1))
""")
    return path


def make_planted_config(path, settings):
    """Write a config for the synthetic pairs beside `path`, and append the text `settings`."""
    data = path.parent
    path.write_text(f"""
_base_ = [{str(CONFIGS / "demo/planted.py")!r}]
dataset = dict(data_root={str(data)!r}, ann_file={str(data / "new.csv")!r})
train_dataloader = test_dataloader = dict(batch_size=4, dataset=dataset)
val_dataloader = dict(_base_.test_dataloader, dataset=dict(_base_.test_dataloader.dataset, **dataset))
val_cfg, val_evaluator, test_evaluator = dict(type="ValLoop"), dict(type="AveragePrecision"), dict(resamples=5)
{settings}
""")
    return path


def make_tiny_encoder(directory):
    """Save a DINOv2 of hidden size 16 with random weights, and return its directory."""
    from transformers import Dinov2Config, Dinov2Model

    model = Dinov2Model(Dinov2Config(hidden_size=16, num_hidden_layers=1, num_attention_heads=1))
    names, rng = get_published_names(model, model), np.random.default_rng(3)
    for _, weight in sorted(model.named_parameters(), key=lambda pair: names[pair[0]]):
        if weight.ndim > 1:  # The initialization differs between versions of transformers.
            weight.data.copy_(torch.from_numpy(rng.normal(0, 0.02, weight.shape)))
    model.save_pretrained(directory / "encoder")
    return directory / "encoder"


def make_training_set(features, labels, cameras=None, clips=None):
    """Make a training set of whole videos, by default from unknown cameras."""
    clips = torch.arange(len(features)) if clips is None else clips
    return TrainingSet(features, labels.bool(), torch.zeros_like(clips) if cameras is None else cameras, clips, clips)


def run_cli(*arguments):
    """Run the `bgdebias` command in this process, and return its exit status."""
    return main(list(map(str, arguments)))


def make_unique_name():
    """Make an experiment name. mmengine shares a logger between runs that start in one second under one name."""
    return f"run_{uuid.uuid4().hex}"


def run_training(config, directory, *flags, options=(), seed=0):
    """Run mmaction2's train.py in this process, and return the work directory."""
    seeding = [] if seed is None else ["--seed", str(seed)]
    overrides = ["--cfg-options", *options, f"experiment_name={make_unique_name()}"]
    run_mmaction_script("train", [str(config), "--work-dir", str(directory), *seeding, *map(str, flags), *overrides])
    return directory


def run_test_script(config, checkpoint, directory, *flags, options=()):
    """Run mmaction2's test.py in this process, and return the metrics that it wrote."""
    overrides = ["--cfg-options", *options, f"experiment_name={make_unique_name()}"]
    run_mmaction_script(
        "test", [str(config), str(checkpoint), "--work-dir", str(directory), *map(str, flags), *overrides]
    )
    return read_logged_metrics(directory)


def read_logged_metrics(directory):
    return json.loads(max(Path(directory).glob("2*/2*.json")).read_text())


class MaliciousPayload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class SimulatedCrash(BaseException):
    pass


def inject_action(monkeypatch, owner, name, call, action):
    """Call `action` before the `call`-th call of the attribute `name` of `owner`."""
    original, calls = getattr(owner, name), []

    def count_call(*args, **kwargs):
        calls.append(None)
        if len(calls) == call:
            action()
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, count_call)


def inject_crash(monkeypatch, owner, name, call):
    def raise_crash():
        raise SimulatedCrash

    inject_action(monkeypatch, owner, name, call, raise_crash)


def start_process(*command, cwd=None, **environment):
    if "PYTHONPATH" in environment and "PYTHONPATH" in os.environ:  # The child must import the same bgdebias.
        environment["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    environment = {**os.environ, "PYTHON": sys.executable, **environment}
    pipes = dict(stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment, **pipes)


def wait_for_process(process):
    try:
        output, _ = process.communicate(timeout=400)
    finally:
        process.kill()
    assert process.returncode == 0, output[-4000:]
    return output


def run_python(*arguments, **keywords):
    return wait_for_process(start_process(sys.executable, *arguments, **keywords))


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return str(probe.getsockname()[1])


def read_code_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text(encoding="utf-8"), re.DOTALL)


def read_results(directory):
    return json.loads((Path(directory) / "results.json").read_text(encoding="utf-8"))


def load_saved_file(path):
    return torch.load(path, weights_only=True)


def assert_same_run(directory, reference):
    results = [read_results(run) for run in (directory, reference)]
    for protocol in (result["protocol"] for result in results):  # a test may reach the same run by another config
        del protocol["config"], protocol["method"]
    assert results[0] == results[1]
    last_checkpoint = f"task_{len(read_results(reference)['tasks']) - 1}.pth"
    weights, reference_weights = (
        load_saved_file(Path(run) / last_checkpoint)["state_dict"] for run in (directory, reference)
    )
    torch.testing.assert_close(weights, reference_weights, rtol=0, atol=0)
