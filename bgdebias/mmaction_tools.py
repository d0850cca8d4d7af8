"""Adapters for three of mmaction2's tools. On a config without bgdebias components, each tool behaves as upstream.

- `get_flops.py` traces only `extract_feat` on one random clip, which undercounts paired and twin-backbone models.
- The inferencer replaces the pipeline's decoder with its own, and multiple crops with one. That would drop the resize
  inside `VideoDecode`, so the model would get other frames than from `Classifier`.
- `vis_scheduler.py` runs the config's training loop with a toy model and a loader over a `range`, whereas a
  `StagedTrainLoop` needs the real ones.
"""

import math
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmaction.apis import ActionRecogInferencer
from mmaction.registry import LOOPS
from mmengine import Config
from mmengine.analysis.jit_analysis import JitModelAnalysis
from mmengine.dataset import Compose
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, Runner
from torch import Tensor, nn
from torch.utils.data import DataLoader

from .closed_form import ClosedFormRecognizer
from .engine import Schedule, StagedTrainLoop
from .engine.schedule import compute_lr_factor
from .errors import InputError
from .inference import get_test_pipeline
from .models import ForegroundRecognizer
from .utils.files import StrPath
from .video.images import write_png


def patch_mmaction_tools() -> None:
    """Apply the patches of this module. `import bgdebias` calls this."""
    patch_flop_analysis()
    patch_inferencer_pipeline()
    patch_scheduler_visualization()


def patch_flop_analysis() -> None:
    """Make mmengine's FLOP analysis trace everything that the trained model computes for one clip."""
    upstream_init = JitModelAnalysis.__init__

    def initialize_analysis(analysis: JitModelAnalysis, model: nn.Module, inputs: Any) -> None:
        is_get_flops_model = "forward" in vars(model)  # The tool assigns `extract_feat` to the instance's `forward`.
        if is_get_flops_model and isinstance(model, ForegroundRecognizer):
            inputs = _prepare_final_epoch_inputs(model, inputs)
        if is_get_flops_model and isinstance(model, ClosedFormRecognizer) and model.twin is not None:
            model.forward = model.compute_features  # `extract_feat` would skip the twin backbone.
        upstream_init(analysis, model, inputs)

    JitModelAnalysis.__init__ = initialize_analysis


def _prepare_final_epoch_inputs(model: ForegroundRecognizer, inputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
    """Put `model` in its final epoch. If it still needs a background then, stack the clip into a pair `[1, 2, ...]`."""
    model.begin_epoch(epoch=0, max_epochs=1)
    if not model.needs_background:
        return inputs
    (clip,) = inputs
    return (torch.stack([clip, clip], dim=1),)


class UnmodifiedPipeline:
    """Runs a test pipeline as configured, on a video file, a frame directory or uint8 RGB frames `[T, H, W, 3]`."""

    def __init__(self, transform_configs: Sequence[dict[str, Any]]) -> None:
        self.pipeline = Compose(transform_configs)

    def __call__(self, video: StrPath | np.ndarray) -> dict[str, Any]:
        if not isinstance(video, np.ndarray):
            return self.pipeline(dict(filename=str(video), label=-1, start_index=0, modality="RGB"))

        if video.dtype != np.uint8 or video.ndim != 4 or video.shape[3] != 3:
            raise InputError(
                f"video must be a path or uint8 frames [T, H, W, 3], got {video.dtype} {list(video.shape)}."
            )
        # The transforms that sample and decode frames need a path.
        with tempfile.TemporaryDirectory() as directory:
            for frame_index, frame in enumerate(video):
                write_png(Path(directory, f"{frame_index}.png"), frame)
            return self(directory)


def patch_inferencer_pipeline() -> None:
    """Make the inferencer leave a pipeline unmodified if it contains `VideoDecode`."""
    upstream_pipeline = ActionRecogInferencer._init_pipeline

    def make_pipeline(inferencer: ActionRecogInferencer, config: Config) -> Any:
        transform_configs = get_test_pipeline(config)
        if any(step["type"] == "VideoDecode" for step in transform_configs):
            return UnmodifiedPipeline(transform_configs)
        return upstream_pipeline(inferencer, config)

    ActionRecogInferencer._init_pipeline = make_pipeline


class SchedulePreviewLoop(EpochBasedTrainLoop):
    """Steps the schedulers without training, once for each kind of stage: base task, later task and fine-tuning.

    Every stage is assumed to have as many samples as the loader, in batches of `global_batch_size`.
    """

    def __init__(self, runner: Runner, dataloader: DataLoader, train_cfg: Mapping[str, Any]) -> None:
        base_schedule = Schedule(train_cfg["max_epochs"], runner.optim_wrapper, runner.param_schedulers)
        self.schedules = [base_schedule]
        if "base_classes" in train_cfg:
            incremental_schedule = base_schedule.apply_overrides(train_cfg.get("later_tasks") or {})
            self.schedules.append(incremental_schedule)
            if train_cfg.get("memory") and train_cfg.get("finetune") is not None:
                overrides = {name: value for name, value in train_cfg["finetune"].items() if name != "freeze_backbone"}
                self.schedules.append(incremental_schedule.apply_overrides(overrides))

        global_batch_size = train_cfg["global_batch_size"]
        self.steps_per_epoch = math.ceil(len(dataloader.dataset) / global_batch_size)  # type: ignore[arg-type]
        self.lr_factor = compute_lr_factor(runner, global_batch_size)
        runner.auto_scale_lr = runner.param_schedulers = None  # Each stage builds its own schedulers.

        super().__init__(runner, dataloader, max_epochs=sum(schedule.max_epochs for schedule in self.schedules))
        self._max_iters = self._max_epochs * self.steps_per_epoch

    def run(self) -> None:
        runner = self.runner
        runner.call_hook("before_train")
        for schedule in self.schedules:
            runner.optim_wrapper = schedule.build_optimizer(runner, micro_batch_count=1, lr_factor=self.lr_factor)
            runner.param_schedulers = schedule.build_schedulers(runner.optim_wrapper, self.steps_per_epoch)
            for _ in range(schedule.max_epochs):
                self.run_epoch()
        runner.call_hook("after_train")

    def run_epoch(self) -> None:
        for step in range(self.steps_per_epoch):
            self.runner.optim_wrapper.step()  # There are no gradients, but a scheduler expects this call.
            self.runner.call_hook("after_train_iter", batch_idx=step, data_batch=None, outputs=None)
            self._iter += 1
        self.runner.call_hook("after_train_epoch")
        self._epoch += 1


def patch_scheduler_visualization() -> None:
    """Make the runner build a `SchedulePreviewLoop` if a `StagedTrainLoop` would get `vis_scheduler.py`'s loader."""
    upstream_build = Runner.build_train_loop

    def build_train_loop(runner: Runner, loop: Any) -> BaseLoop:
        loader = runner._train_dataloader
        is_dummy_loader = isinstance(loader, DataLoader) and isinstance(loader.dataset, range)
        if is_dummy_loader and _is_staged_loop_config(loop):
            return SchedulePreviewLoop(runner, loader, loop)
        return upstream_build(runner, loop)

    Runner.build_train_loop = build_train_loop


def _is_staged_loop_config(loop: Any) -> bool:
    """Return whether `loop` is a `train_cfg` whose type is a `StagedTrainLoop`."""
    if not isinstance(loop, Mapping) or not isinstance(loop.get("type"), str):
        return False
    loop_class = LOOPS.get(loop["type"])
    return loop_class is not None and issubclass(loop_class, StagedTrainLoop)
