"""Speed of a training step of TSM with its teacher, and the fraction of time that the GPU waits for data."""

import copy
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from mmengine import Config
from mmengine.optim import build_optim_wrapper

from benchmarks.common.timing import Case, Inputs, call_for_each
from benchmarks.speed.data_loading import build_training_set, warm_cache
from bgdebias.config import CONFIG_DIRECTORY
from bgdebias.engine.dataloading import WorkerPool

Batch = dict[str, Any]
ON_GPU = torch.cuda.is_available()
# The clips that the UCF-101 10x5 experiment trains on: 50 epochs of each task's videos and exemplars, and fine-tunes.
EXPERIMENT_CLIP_COUNT = 50 * (9537 + 5 * sum(range(51, 101, 10)) + 5 * sum(range(61, 111, 10)))


def build_train_step(name: str, upstream: bool) -> Callable[[Batch], object]:
    """Build a function that trains the config's model for one step of task 1, in mixed precision on a GPU."""
    config = Config.fromfile(CONFIG_DIRECTORY / "cil" / name)
    config.model.backbone.pretrained = None
    if upstream:
        config.model.backbone.update(type="ResNetTSM", pretrained2d=False)
    model = MODELS.build(config.model).to("cuda" if ON_GPU else "cpu")
    model.cls_head.reset_classes()
    model.begin_task([0])
    model.begin_task([1])
    model.data_preprocessor._non_blocking = not upstream
    settings = copy.deepcopy(config.optim_wrapper) | dict(type="AmpOptimWrapper" if ON_GPU else "OptimWrapper")
    optimizer = build_optim_wrapper(model, settings)
    model.train()

    def run_step(batch: Batch) -> object:
        torch.backends.cudnn.benchmark = True
        return float(model.train_step(batch, optimizer)["loss"].detach())  # the log reads it after each step too

    return run_step


def make_random_batch(clips: int, frames: int, size: int) -> Batch:
    inputs = [torch.randint(256, (frames, size, size, 3), dtype=torch.uint8).permute(0, 3, 1, 2) for _ in range(clips)]
    samples = [ActionDataSample().set_gt_label(0) for _ in inputs]
    return dict(inputs=[clip.pin_memory() if ON_GPU else clip for clip in inputs], data_samples=samples)


def iter_step_cases(inputs: Inputs) -> Iterator[Case]:
    if ON_GPU:
        name, repeats = "GPU step, R34", 20
        our_config, upstream_config = "tsm_r34_ucf101_fast.py", "tsm_r34_ucf101.py"
        batch = make_random_batch(clips=48, frames=8, size=224)
    else:
        name, repeats = "CPU step, R18 at 112 pixels", 1
        our_config = upstream_config = "tsm_r18_ucf9.py"
        batch = make_random_batch(clips=16, frames=4, size=112)
    ours = call_for_each(build_train_step(our_config, upstream=False), [batch] * repeats)
    upstream = call_for_each(build_train_step(upstream_config, upstream=True), [batch] * repeats)
    yield Case(f"{name}, with its teacher", "`ResNetTSM`", repeats * len(batch["inputs"]), ours, upstream)


def measure_idle_fraction(inputs: Inputs) -> str:
    """Compare steps on batches from the loader's workers with steps on one batch in memory."""
    run_step = build_train_step("tsm_r34_ucf101_fast.py", upstream=False)
    step_count, batch_size = (100, 48) if ON_GPU else (2, 1)  # the steps, and the clips in each
    dataset = warm_cache(build_training_set(inputs.clips["240p"], inputs.make_directory()))
    workers = WorkerPool(dict(num_workers=14, pin_memory=ON_GPU), dataset)
    batches = workers.iter_batches(
        dataset, (n % len(dataset) for n in range((step_count + 1) * batch_size)), batch_size
    )
    first = next(batches)
    run_step(first)
    seconds = []
    for source in (batches, [first] * step_count):
        start = time.perf_counter()
        for batch in source:
            run_step(batch)
        seconds.append(time.perf_counter() - start)
    with_loading, without_loading = seconds
    idle_fraction = max(0, 1 - without_loading / with_loading)
    minutes = EXPERIMENT_CLIP_COUNT * with_loading / (step_count * batch_size) / 60
    return (
        f"The model waits for data {idle_fraction:.0%} of the time. At that rate the training "
        f"steps of UCF-101 10x5 take {minutes:.0f} minutes."
    )
