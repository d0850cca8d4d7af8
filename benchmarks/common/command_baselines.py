"""Whole commands against their baselines. Both run in this process, so that neither time includes importing torch."""

import contextlib
import io
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from mmaction.apis import inference_recognizer, init_recognizer
from mmengine.dataset import pseudo_collate

from benchmarks.common import baselines
from benchmarks.common.timing import Case, Inputs, Work, call_for_each, use_empty_cache
from benchmarks.speed.data_loading import write_copies
from bgdebias import Classifier
from bgdebias_cli import main


def make_cli_call(*command_line: object) -> Work:
    """Return a function that runs a `bgdebias` command silently, and that can be called repeatedly."""
    arguments = [str(word) for word in command_line]
    if arguments[0] != "train":
        arguments.append("--overwrite")

    def run() -> None:
        with contextlib.redirect_stdout(io.StringIO()), contextlib.redirect_stderr(io.StringIO()) as errors:
            status = main(arguments)
        if status:
            raise RuntimeError(errors.getvalue())

    return run


def iter_background_cases(inputs: Inputs) -> Iterator[Case]:
    source, output_directory = inputs.make_directory(), inputs.make_directory()
    clips = write_copies(inputs.clips["240p"], source, 12)

    def run_baseline() -> None:
        def save_background(clip: Path) -> None:
            baselines.write_background(clip, output_directory / f"{clip.stem}.png")

        with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
            list(pool.map(save_background, clips))

    ours = make_cli_call("backgrounds", source, "--out", inputs.make_directory())
    yield Case("`bgdebias backgrounds`, 240p", "decord and `np.median`, in threads", len(clips), ours, run_baseline)


def make_class_directories(inputs: Inputs, kind: str, classes: str, count: int) -> Path:
    """Create a source with a directory of `count` clips for each letter of `classes`."""
    root = inputs.make_directory()
    for name in classes:
        (root / name).mkdir()
        for index, clip in enumerate(write_copies(inputs.clips[kind], root / name, count)):
            clip.rename(clip.with_stem(f"{name}{index}"))
    return root


def iter_prediction_cases(inputs: Inputs) -> Iterator[Case]:
    """Compare `predict` with a loaded model and no cached features. The last case isolates the model's time."""
    output_directory = inputs.make_directory()
    make_cli_call("prepare", make_class_directories(inputs, "240p", "ab", 4), "--out", output_directory)()
    make_cli_call("train", output_directory / "classifier.py", "--cfg-options", "log_level=WARNING")()
    classifier = Classifier(output_directory / "classifier/task_0.pth")
    upstream_model = init_recognizer(
        output_directory / "classifier.py",
        str(output_directory / "classifier/task_0.pth"),
        str(classifier.model.class_means.device),
    )
    clips = list(map(str, write_copies(inputs.clips["720p"], inputs.make_directory(), 16)))

    ours = use_empty_cache(lambda: list(classifier.predict(clips)), inputs.make_directory())
    loop = call_for_each(lambda clip: inference_recognizer(upstream_model, clip), clips)
    yield Case("`predict`, 720p", "`inference_recognizer` in a loop", len(clips), ours, loop)
    samples = [classifier.pipeline(dict(filename=clip, start_index=0)) for clip in clips[:8]]
    alone = call_for_each(
        torch.no_grad()(lambda batch: classifier.model.test_step(pseudo_collate(batch))), [samples] * 2
    )
    yield Case("`predict`, 720p", "Its model alone, without any decoding", len(clips), ours, alone)
