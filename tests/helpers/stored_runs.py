"""Write the small runs in `tests/stored`. Run this once for each new format, and never over an old one.

PYTHONPATH=tests python -m helpers.stored_runs tests/stored/3
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
from mmaction.registry import MODELS

import bgdebias
from bgdebias.closed_form import presets
from bgdebias.config import read_config
from bgdebias.testing import write_class_directories
from helpers.patches import make_localizer_config
from helpers.support import make_tiny_config, make_ucf_like, run_cli, run_training
from helpers.tiny_encoders import make_tiny_semantic_encoder, make_tiny_video_encoder, patch_standard_preset

CLASSES = ["Jump", "Run", "Sit", "Wave"]


@MODELS.register_module(force=True)
class Speck(torch.nn.Conv2d):
    """A backbone of a few hundred weights. The smallest ResNet would make each file a megabyte."""

    is_init = False

    def __init__(self):
        super().__init__(3, 8, 3, stride=4)


def make_inputs(directory):
    """What the runs are trained on. It is generated anew for each test, since a resume knows its videos by name."""
    make_ucf_like(directory / "ucf", CLASSES, train=5, test=2)
    write_class_directories(directory / "videos", range(6), ["walk", "climb", "blank"])


@mock.patch.object(presets, "LOCALIZER_ENCODER", make_localizer_config("encoder"))
def make_runs():
    from transformers import Dinov2Config, Dinov2Model

    make_inputs(Path())
    sizes = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, image_size=28)
    Dinov2Model(Dinov2Config(**sizes)).save_pretrained("encoder")
    run_training(bgdebias.prepare("videos", "prepared", encoder="encoder"), "classifier")
    run_cli("audit", "prepared/classifier.py", "classifier/task_0.pth", "--out", ".")
    bgdebias.fit("prepared/videos.csv", "fitted.pth", root="videos", encoder="encoder")
    video_encoder, semantic_encoder = make_tiny_video_encoder(Path("vjepa")), make_tiny_semantic_encoder(Path("xclip"))
    with patch_standard_preset(video_encoder, "encoder", semantic_encoder, scene_width=8):
        bgdebias.fit("videos", "standard.pth", preset="standard")
    bgdebias.evaluate("fitted.pth", "prepared/videos.csv", "evaluation", root="videos")

    for name, config, options in [
        ("incremental", make_tiny_config(Path("tiny.py"), "ucf"), ["default_hooks.checkpoint.max_keep_ckpts=-1"]),
        ("pairs", "prepared/paired.py", ["train_cfg.max_epochs=2", "model.cls_head.init_std=2.0"]),
    ]:
        settings = read_config(str(config), ["model.cls_head.in_channels=8", *options])
        settings.model.backbone = dict(type="Speck")
        settings.dump(f"{name}.py")
        run_training(f"{name}.py", name)

    shutil.copy(next(Path("videos/walk").rglob("*.MP4")), "clip.mp4")
    models = ["classifier/task_0.pth", "incremental/task_1.pth", "pairs/final.pth", "fitted.pth", "standard.pth"]
    scores = {model: next(bgdebias.Classifier(model).predict(["clip.mp4"])).scores for model in models}
    Path("scores.json").write_text(json.dumps(scores, indent=2) + "\n")
    runs = ["classifier/results.json", "incremental/results.json", "incremental/epoch_3.pth"]
    prepared = ["prepared/videos.csv", "prepared/classifier.py", "prepared/_base_/encoder.py"]
    return [*models, *runs, *prepared, "audit.json", "evaluation/evaluation.json", "scores.json", "clip.mp4"]


if __name__ == "__main__":
    target, scratch = Path(sys.argv[1]).absolute(), Path(tempfile.gettempdir(), "stored")
    target.mkdir()
    scratch.mkdir()
    os.chdir(scratch)
    for name in make_runs():
        (target / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(name, target / name)
    shutil.rmtree(scratch)
