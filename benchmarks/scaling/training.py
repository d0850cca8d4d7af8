"""Time and memory at ten times the clip length, the number of videos and the number of tasks."""

import json
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from mmengine import Config
from mmengine.runner import Runner

from benchmarks.common.command_baselines import make_cli_call
from benchmarks.common.timing import Inputs, Work, measure_milliseconds, measure_peak_megabytes, write_enlarged_video
from benchmarks.speed.data_loading import build_training_set, make_loading_task, write_copies
from bgdebias import extract_background, read_frames
from bgdebias.config import CONFIG_DIRECTORY
from bgdebias.video import write_video

HEADER = "| Work | Size | Seconds | MB | Ten times that, seconds | MB |\n| --- | --- |" + " ---: |" * 4


def measure_row(name: str, size: str, small: Work, large: Work) -> str:
    cells = [name, size, *measure_time_and_memory(small), *measure_time_and_memory(large)]
    return f"| {' | '.join(cells)} |"


def measure_time_and_memory(work: Work) -> tuple[str, str]:
    """Return the formatted seconds and peak megabytes of one call. A second call would hit the cache."""
    milliseconds: list[float] = []
    peak = measure_peak_megabytes(lambda: milliseconds.append(measure_milliseconds(work)))
    return f"{milliseconds[0] / 1000:.2f}", f"{peak:.0f}"


def iter_rows(inputs: Inputs) -> Iterator[str]:
    clips, directory = inputs.clips["240p"], inputs.make_directory()
    short, long = (
        write_enlarged_video(clips[0], directory / f"{count}.mp4", (1920, 1080), count) for count in (180, 1800)
    )
    yield measure_row(
        "`extract_background`", "6 s of 1080p", lambda: extract_background(short), lambda: extract_background(long)
    )
    yield measure_row(
        "`read_frames`, 8 frames",
        "6 s of 1080p",
        make_read_frames_workload(short, step=22),
        make_read_frames_workload(long, step=220),
    )

    directories = [inputs.make_directory(), inputs.make_directory()]
    clip_sets = [write_copies(clips, directory, count) for directory, count in zip(directories, (20, 200), strict=True)]
    epochs = [
        make_loading_task(build_training_set(clip_set, inputs.make_directory()), 2 * len(clip_set), ours=True)
        for clip_set in clip_sets
    ]
    yield measure_row("Two epochs that fill the cache", "20 videos", *epochs)
    commands = [make_cli_call("backgrounds", directory, "--out", inputs.make_directory()) for directory in directories]
    yield measure_row("`bgdebias backgrounds`", "20 videos", *commands)
    yield measure_row(
        "Start-up on SSv2's lists",
        "17,000 videos",
        *(make_startup_workload(inputs.make_directory(), n) for n in (17_000, 170_000)),
    )
    yield measure_row(
        "A run, testing all seen classes after each task",
        "3 tasks",
        *(make_training_workload(inputs.make_directory(), n) for n in (3, 30)),
    )


def make_read_frames_workload(clip: Path, step: int) -> Work:
    return lambda: read_frames(clip, np.arange(8) * step + 11)


def make_startup_workload(directory: Path, count: int) -> Work:
    """Return a workload that builds the model, the datasets and the tasks, and fingerprints the videos of task 0."""
    (directory / "labels.json").write_text(json.dumps({f"class {label}": str(label) for label in range(174)}))
    for name, video_ids in (("train", range(count)), ("validation", range(count, count + count // 7))):
        entries = [dict(id=str(video_id), template=f"class {video_id % 174}") for video_id in video_ids]
        (directory / f"{name}.json").write_text(json.dumps(entries))
        for video_id in video_ids:
            (directory / f"{video_id}.webm").touch()
    config = Config.fromfile(CONFIG_DIRECTORY / "cil/tsm_r50_ssv2.py")
    config.merge_from_dict({f"{split}_dataloader.dataset.data_root": str(directory) for split in ("train", "val")})
    config.update(work_dir=str(directory / "run"), log_level="WARNING")

    def start_run() -> object:
        runner = Runner.from_cfg(config)
        val_loop, train_loop = runner.val_loop, runner.train_loop
        return val_loop, train_loop.dataset.select_clips(train_loop.tasks[0].videos).compute_fingerprints()

    return start_run


def make_training_workload(directory: Path, task_count: int) -> Work:
    """Return a workload that trains the demo's model with one class per task."""
    frames = np.random.randint(256, size=(6, 32, 32, 3), dtype=np.uint8)
    for name, count in (("train", 4), ("familiar", 1)):
        videos = [(f"{name}_{label}_{n}.mp4", label) for label in range(task_count) for n in range(count)]
        (directory / f"{name}.txt").write_text("".join(f"{video} {label}\n" for video, label in videos))
        for video, _ in videos:
            write_video(directory / video, frames)
    config = Config.fromfile(CONFIG_DIRECTORY / "demo/debiased.py")
    for loader, name in ((config.train_dataloader, "train"), (config.val_dataloader, "familiar")):
        classes = list(map(str, range(task_count)))
        loader.dataset.update(data_root=str(directory), ann_file=str(directory / f"{name}.txt"), classes=classes)
    config.model.cls_head.num_classes = task_count
    config.train_cfg.update(base_classes=1, max_epochs=1, finetune=None, memory=dict(per_class=1))
    config.update(work_dir=str(directory / "run"), log_level="WARNING")
    return Runner.from_cfg(config).train


def measure_help_latency() -> str:
    command = [sys.executable, "-m", "bgdebias_cli", "--help"]
    return f"`bgdebias --help` takes {measure_milliseconds(lambda: subprocess.check_output(command)):.0f} ms."
