"""The smallest incremental, paired and debiasing runs, for tests that need many of them."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch

from bgdebias.data.synthetic import write_planted_pairs
from helpers.support import CONFIGS, load_saved_file, make_clip, run_training

KINDS = ["incremental", "paired"]


@dataclass
class SmallRun:
    """A config, and the names of its last checkpoint and of one from the middle of a stage."""

    config: Path
    last_checkpoint: str
    midway_checkpoint: str

    def override_settings(self, directory, **settings):
        lines = [f"_base_ = [{str(self.config)!r}]", *(f"{name} = {value!r}" for name, value in settings.items())]
        directory.mkdir(parents=True, exist_ok=True)
        (directory / "changed.py").write_text("\n".join(lines))
        return SmallRun(directory / "changed.py", self.last_checkpoint, self.midway_checkpoint)

    def train(self, directory, *flags, options=()):
        return run_training(self.config, directory, *flags, options=options)

    def load_weights(self, directory):
        return load_saved_file(directory / self.last_checkpoint)["state_dict"]

    def assert_same_weights(self, directory, reference):
        torch.testing.assert_close(self.load_weights(directory), self.load_weights(reference), rtol=0, atol=0)

    def assert_resumes(self, complete_run, directory, *flags):
        self.assert_same_weights(
            self.train(directory, *flags, "--resume", complete_run / self.midway_checkpoint), complete_run
        )


def make_small_runs(tiny_config, directory):
    """Two tasks in three stages of two epochs; and three epochs of latent subtraction. Each step is logged."""
    write_planted_pairs(directory, cameras=4, clips_per_camera=2, seed=0)
    hooks = "default_hooks = dict(checkpoint=dict(interval=1, max_keep_ckpts=-1), logger=dict(interval=1))"
    (directory / "incremental.py").write_text(f"""
_base_ = [{str(tiny_config)!r}]
model = dict(
    backbone=dict(num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,)), cls_head=dict(in_channels=64)
)
train_cfg = dict(classes_per_task=2, holdout=0.2)
{hooks}
""")
    (directory / "paired.py").write_text(f"""
_base_ = [{str(CONFIGS / "demo/planted.py")!r}]
dataset = dict(data_root={str(directory)!r}, ann_file={str(directory / "new.csv")!r})
train_dataloader = test_dataloader = dict(batch_size=4, dataset=dataset)
val_dataloader = dict(_base_.test_dataloader, dataset=dict(_base_.test_dataloader.dataset, **dataset))
val_cfg, val_evaluator, test_evaluator = dict(type="ValLoop"), dict(type="AveragePrecision"), dict(resamples=0)
model = dict(type="LatentSubtractionRecognizer", cls_head=dict(dropout_ratio=0.5))
train_cfg = dict(max_epochs=3, global_batch_size=4, val_interval=3)
{hooks}
""")
    return dict(
        incremental=SmallRun(directory / "incremental.py", "task_1.pth", "epoch_3.pth"),
        paired=SmallRun(directory / "paired.py", "final.pth", "epoch_1.pth"),
    )


def read_logged_scalars(directory, name):
    """Return the values of the scalar `name` from the run's log."""
    lines = next(directory.glob("2*/vis_data/scalars.json")).read_text().splitlines()
    return [row[name] for row in map(json.loads, lines) if name in row]


ONE_STAGE = dict(num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,), pretrained=None)
SMALL_REFERENCE = {
    "default_hooks.stillmix.reference.backbone": dict(ONE_STAGE, type="TSMBackbone", depth=18, is_shift=False),
    "default_hooks.stillmix.reference.size": 16,
    "default_hooks.stillmix.reference.epochs": 1,
}


def write_small_bias_config(directory):
    """A base for configs/bias, on two cameras with two classes each."""
    rows = ["filepath,label,site,split"]
    for index in range(7):
        make_clip(directory / f"{index}.mp4", seed=index)
        rows.append(f"{index}.mp4,{'ab'[index % 2]},site{index // 2},{'train' if index < 4 else 'test'}")
    (directory / "labels.csv").write_text("\n".join(rows))
    (directory / "base.py").write_text(f"""
_base_ = [{str(CONFIGS / "bias/plain.py")!r}]
dataset = dict(data_root={str(directory)!r}, ann_file={str(directory / "labels.csv")!r})
train_pipeline = _base_.train_pipeline
train_pipeline[4].scale = (32, 24)
train_dataloader = dict(batch_size=4, dataset=dict(dataset, pipeline=train_pipeline))
test_dataloader = dict(dataset=dataset)
model = dict(backbone={ONE_STAGE!r}, cls_head=dict(num_classes=2, in_channels=64))
train_cfg = dict(max_epochs=2, global_batch_size=4)
default_hooks = dict(checkpoint=dict(interval=1))
""")
    return directory / "base.py"
