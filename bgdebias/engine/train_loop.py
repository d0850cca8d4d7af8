"""A multi-stage training loop with gradient accumulation, divergence detection and bit-exact resume.

One iteration is one optimizer step on a global batch, whatever the number of processes and the micro-batch size.
A *stage* is a range of epochs with its own dataset and optimizer, and is unrelated to the stages of a backbone.
"""

import functools
import gc
import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from mmengine.dist import all_gather_object, all_reduce_params, broadcast
from mmengine.hooks import SyncBuffersHook
from mmengine.optim import AmpOptimWrapper, OptimWrapper
from mmengine.runner import EpochBasedTrainLoop, Runner
from torch import Tensor

from ..checkpoint import Checkpoint
from ..data.training_record import TrainingRecord, get_video_fingerprint
from ..errors import InputError
from ..utils.portability import format_command
from . import checkpointing
from .activation_checkpointing import enable_activation_checkpointing, find_checkpointed_modules
from .checkpointing import unwrap_model
from .dataloading import Batch, EpochLoader, WorkerPool, plan_micro_batches, seed_torch
from .run_settings import get_run_settings, list_changed_settings
from .schedule import DeferredNormClipper, Schedule, check_all_optimized, compute_lr_factor, get_scheduler_state


@dataclass(frozen=True)
class Stage:
    """Consecutive epochs on one set of videos, with their own optimizer and schedulers.

    Attributes:
        start_epoch: The number of epochs in the run before this stage.
        sample_count: The number of clips in each epoch.
    """

    name: str
    start_epoch: int
    sample_count: int
    schedule: Schedule

    @property
    def end_epoch(self) -> int:
        return self.start_epoch + self.schedule.max_epochs


class StagedTrainLoop(EpochBasedTrainLoop):
    """Runs a sequence of stages under one epoch counter, and calls the `after_stage` hooks at the end of each.

    The loop loads checkpoints itself, because the runner would resume into the optimizer of the first stage.
    Subclasses override `begin_run`, `begin_stage` and `end_run`, and extend `state_dict` and `load_state_dict`.

    Args:
        dataloader: The dataloader config. Its `batch_size` is the maximum micro-batch size.
        dataset: The whole training set, from which `begin_stage` may select.
        global_batch_size: Samples per optimizer step, over all processes and micro-batches.

    Attributes:
        stage: The current stage.
        stages_done: The number of completed stages.
        record: The clips that the weights have been trained on, including those of the initial weights.
    """

    # A subclass sets this to False if a hook changes the dataset between epochs.
    prefetch_across_epochs = True

    def __init__(
        self,
        runner: Runner,
        dataloader: Mapping[str, Any],
        dataset: Any,
        stages: Sequence[Stage],
        global_batch_size: int,
    ) -> None:
        self.dataset = dataset
        self.worker_pool = WorkerPool(dataloader, dataset)
        self.global_batch_size = global_batch_size
        self.micro_batch_count, self.micro_batch_size = plan_micro_batches(
            global_batch_size, dataloader["batch_size"], runner.world_size, takes_steps=stages[-1].end_epoch > 0
        )
        self.stages = stages
        self.stage = stages[0]
        self.stages_done = 0
        self.seed: int = all_gather_object(runner.seed)[0]  # Every rank uses the seed of rank 0.
        self.record = TrainingRecord()
        self._stage_dataset: Any = None
        # Maps each validation clip's fingerprint to the `file:line` that lists it.
        self._validation_origins: dict[str, str] = {}
        # Held from loading a checkpoint until the stage has built its optimizer.
        self._resumed_optimizer_state: dict[str, Any] = {}
        super().__init__(runner, self._make_loader(dataset, first_epoch=0), max_epochs=stages[-1].end_epoch)
        self._max_iters = sum(map(self.count_steps, stages))

        self.lr_factor = compute_lr_factor(runner, global_batch_size)
        self._resume_checkpoint = checkpointing.find_resume_checkpoint(runner)
        self._initial_weights_path = None if self._resume_checkpoint else checkpointing.get_initial_weights_path(runner)
        checkpointing.disable_runner_loading(runner)
        self._checkpointed_modules = find_checkpointed_modules(self.model, runner.cfg.get("activation_checkpointing"))
        # The preprocessor has no constructor argument for non-blocking transfers.
        self.model.data_preprocessor._non_blocking = bool(dataloader.get("pin_memory"))
        runner.auto_scale_lr = runner.param_schedulers = None  # Each stage scales and schedules its own learning rate.
        if self._resume_checkpoint:
            changes = self.list_changes_since(self._resume_checkpoint)
            checkpointing.reject_changed_settings(runner, self._resume_checkpoint, changes)
        if self._resume_checkpoint or self._initial_weights_path:
            self.skip_backbone_initialization()

    @property
    def model(self) -> Any:
        return unwrap_model(self.runner)

    @functools.cached_property
    def config_text(self) -> str:
        """The config as Python source. It is cached, because mmengine takes half a second to format it."""
        return self.runner.cfg.pretty_text

    def count_steps(self, stage: Stage) -> int:
        """Return the number of optimizer steps in `stage`."""
        return stage.schedule.max_epochs * math.ceil(stage.sample_count / self.global_batch_size)

    def skip_backbone_initialization(self) -> None:
        """Skip loading pretrained weights, which a checkpoint will overwrite and which may be unavailable."""
        self.model.backbone.is_init = True

    def merge_training_record(self, checkpoint: Checkpoint) -> None:
        """Add the training clips of a checkpoint whose weights this run uses, and check them for leakage."""
        self.record.merge_record(checkpoint.record)
        self._check_validation_leakage()

    def _check_validation_leakage(self) -> None:
        trained_recordings = set(map(get_video_fingerprint, self.record.labels))
        for fingerprint, origin in self._validation_origins.items():
            if get_video_fingerprint(fingerprint) in trained_recordings:
                raise InputError(
                    f"{origin}: this video is evaluated on, but it is trained on, in this run or in the one that "
                    "produced the initial weights. Give both datasets the same split, or add --no-validate."
                )

    def begin_run(self) -> None:
        """Initialize a run that does not resume, by loading the weights of `load_from` if it is set."""
        if self._initial_weights_path:
            checkpoint = Checkpoint.read(self._initial_weights_path, allow_upstream=True)
            self.merge_training_record(checkpoint)
            checkpointing.load_initial_weights(self.runner, checkpoint)

    def begin_stage(self) -> Any:
        """Prepare the model for `self.stage`, and return the stage's dataset. A resume may enter a stage midway."""
        return self.dataset

    def end_run(self) -> None:
        """Write any final outputs, after the `after_train` hooks."""

    def get_restart_options(self) -> list[str]:
        """Return the `--cfg-options` for a new run in which the current stage has a tenth of its learning rate."""
        return [f"optim_wrapper.optimizer.lr={self.stage.schedule.learning_rate / 10:g}"]

    def format_divergence_advice(self) -> str:
        return _format_divergence_advice(self.runner.optim_wrapper, self.get_restart_options())

    def list_changes_since(self, checkpoint: Checkpoint) -> list[str]:
        """Return one message for each difference between this run and the one that wrote `checkpoint`."""
        return list_changed_settings(self.runner, checkpoint)

    def state_dict(self, within_stage: bool) -> dict[str, Any]:
        """Return the loop's checkpoint entries, which exclude the model weights.

        Args:
            within_stage: Include the optimizer and scheduler state, which only a mid-stage resume needs.
        """
        if self._stage_dataset is not None:
            self._stage_dataset.compute_fingerprints()  # Raises if a video has changed since it was recorded.
        state = dict(stages_done=self.stages_done, settings=get_run_settings(self.runner.cfg))
        state.update(self.record.to_stored())
        if scaler := getattr(self.runner.optim_wrapper, "loss_scaler", None):
            state["loss_scaler"] = scaler.state_dict()
        if within_stage:
            state.update(_get_optimizer_state(self.runner))
        return state

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        self._epoch = checkpoint.epoch
        self._iter = checkpoint.meta["iter"]
        self.seed = checkpoint.meta["seed"]
        self.stages_done = checkpoint.stages_done
        self.merge_training_record(checkpoint)
        self.stage = self.stages[min(self.stages_done, len(self.stages) - 1)]
        if "loss_scaler" in checkpoint.contents:
            self.runner.optim_wrapper.loss_scaler.load_state_dict(checkpoint.contents["loss_scaler"])
        self._resumed_optimizer_state = {key: checkpoint.contents.get(key) for key in ("optimizer", "param_schedulers")}

    def run(self) -> torch.nn.Module:
        enable_activation_checkpointing(self.model, self._checkpointed_modules)  # Replaces the runner's own.
        if self.runner.val_loop is not None:
            validation_dataset = self.runner.val_dataloader.dataset
            origins = [clip.origin for clip in validation_dataset.data_list]
            self._validation_origins = dict(zip(validation_dataset.compute_fingerprints(), origins, strict=True))
        with checkpointing.lock_work_directory(self.runner):
            self._begin_or_resume()
            self.runner.call_hook("before_train")
            self._run_stages()
            self.runner.call_hook("after_train")
            self.end_run()
        return self.runner.model

    def _run_stages(self) -> None:
        while self.stages_done < len(self.stages):
            self.stage = self.stages[self.stages_done]
            if self._epoch < self.stage.end_epoch:
                self._enter_stage()
                self._set_up_training()
            elif self.stage.schedule.max_epochs == 0:  # The hooks do all the work of a stage without epochs.
                self._enter_stage()
            while self._epoch < self.stage.end_epoch and not self.stop_training:
                self.run_epoch()
            if self.stop_training:
                break
            self.stages_done += 1
            self.runner.call_hook("after_stage")

    def run_iter(self, idx: int, data_batch: dict[str, Any]) -> None:
        runner = self.runner
        runner.call_hook("before_train_iter", batch_idx=idx, data_batch=data_batch)
        seed_torch(self.seed, self._iter, runner.rank)  # Makes dropout reproducible.
        outputs = _run_accumulated_step(runner, data_batch, self.micro_batch_count)
        runner.call_hook("after_train_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs)
        self._iter += 1
        if idx + 1 == len(self.dataloader):
            self._end_epoch()

    def _end_epoch(self) -> None:
        """Synchronize the buffers and check for divergence, before any hook writes the epoch's checkpoint."""
        _synchronize_buffers(self.runner)
        if not _has_finite_weights(self.model):
            raise InputError(
                f"Training diverged in epoch {self._epoch + 1}: some weights are no longer finite.\n"
                + self.format_divergence_advice()
            )

    def _begin_or_resume(self) -> None:
        if self._resume_checkpoint is None:
            self.begin_run()
        else:
            checkpointing.load_model_weights(self.runner, self._resume_checkpoint)
            self.load_state_dict(self._resume_checkpoint)
            self._initial_weights_path = self._resume_checkpoint.meta["config"].get("load_from")
            self._resume_checkpoint = None  # Frees the checkpoint's tensors.
            self.runner.logger.info(f"Resumed after epoch {self._epoch} of {self._max_epochs}, with seed {self.seed}")
        if self.runner.cfg.get("resume"):  # The dumped config describes the whole run, not this resume.
            self.runner.cfg.update(resume=False, load_from=self._initial_weights_path)
            self.runner.dump_config()

    def _enter_stage(self) -> None:
        """Select the stage's dataset, and add its clips to the training record."""
        self._stage_dataset = self.begin_stage()
        self._stage_dataset.compute_fingerprints()  # Records the file states, so that later changes are detected.
        self.record.add_clips(self._stage_dataset.split)
        self._check_validation_leakage()

    def _set_up_training(self) -> None:
        runner = self.runner
        self.dataloader = self._make_loader(self._stage_dataset, self._epoch)
        if runner.distributed:
            _rewrap_model(runner)
        _reset_optimizer(runner, self.stage.schedule, self.micro_batch_count, self.lr_factor, len(self.dataloader))
        if self._epoch > self.stage.start_epoch:  # The run resumes within this stage.
            _load_optimizer_state(runner, self._resumed_optimizer_state)
        self._resumed_optimizer_state = {}
        runner.message_hub.log_scalars.clear()  # Drops the previous stage's losses from the log.

    def _make_loader(self, dataset: Any, first_epoch: int) -> EpochLoader:
        epochs = range(first_epoch, self.stage.end_epoch)
        return EpochLoader(
            self.worker_pool, dataset, self.global_batch_size, self.seed, epochs, self.prefetch_across_epochs
        )


def _run_accumulated_step(runner: Runner, batch: Batch, micro_batch_count: int) -> dict[str, Tensor]:
    """Take one optimizer step, accumulating gradients over equal micro-batches. Return the mean losses for logging."""
    all_losses = []
    for offset in range(micro_batch_count):
        micro_batch = {key: items[offset::micro_batch_count] for key, items in batch.items()}
        all_losses.append(runner.model.train_step(micro_batch, optim_wrapper=runner.optim_wrapper))
    mean_losses = {key: torch.stack([losses[key].detach() for losses in all_losses]).mean() for key in all_losses[0]}
    clipper = getattr(runner.optim_wrapper, "clip_func", None)
    if isinstance(clipper, DeferredNormClipper):
        mean_losses["grad_norm"] = clipper.norm
    return mean_losses


def _synchronize_buffers(runner: Runner) -> None:
    """Broadcast buffers such as batch norm statistics from rank 0, or average them if there is a `SyncBuffersHook`."""
    model = unwrap_model(runner)
    if any(isinstance(hook, SyncBuffersHook) for hook in runner.hooks):
        all_reduce_params(model.buffers(), op="mean")
    else:
        for buffer in model.buffers():
            broadcast(buffer)


def _rewrap_model(runner: Runner) -> None:
    """Rebuild the DDP wrapper, which fixes its trainable parameters at construction. A stage may train others."""
    runner.model = unwrap_model(runner).train()
    gc.collect()  # Collecting the old wrapper removes its hooks from the parameters.
    runner.model = runner.wrap_model(runner.cfg.get("model_wrapper_cfg"), runner.model)


def _reset_optimizer(
    runner: Runner, schedule: Schedule, micro_batch_count: int, lr_factor: float, steps_per_epoch: int
) -> None:
    """Replace the runner's optimizer and schedulers with new ones built from `schedule`."""
    scaler = getattr(runner.optim_wrapper, "loss_scaler", None)
    runner.optim_wrapper = schedule.build_optimizer(runner, micro_batch_count, lr_factor)
    check_all_optimized(unwrap_model(runner).train(), runner.optim_wrapper)
    if scaler:  # Under --amp, a new scaler would skip the stage's first steps to recalibrate its scale.
        runner.optim_wrapper.loss_scaler = scaler
    runner.param_schedulers = schedule.build_schedulers(runner.optim_wrapper, steps_per_epoch)


def _get_optimizer_state(runner: Runner) -> dict[str, Any]:
    """Return the optimizer and scheduler state that is needed to resume within a stage."""
    return dict(
        optimizer=runner.optim_wrapper.state_dict(),
        param_schedulers=[get_scheduler_state(scheduler) for scheduler in runner.param_schedulers],
    )


def _load_optimizer_state(runner: Runner, state: Mapping[str, Any]) -> None:
    """Restore the state from `_get_optimizer_state`."""
    runner.optim_wrapper.load_state_dict(state["optimizer"])
    for scheduler, scheduler_state in zip(runner.param_schedulers, state["param_schedulers"], strict=True):
        scheduler.load_state_dict(scheduler_state)


def _has_finite_weights(model: torch.nn.Module) -> bool:
    """Return whether all parameters and buffers of `model` are finite.

    Example:
        >>> _has_finite_weights(torch.nn.Linear(2, 2))
        True
    """
    tensors = itertools.chain(model.parameters(), model.buffers())
    return bool(torch.stack([tensor.isfinite().all() for tensor in tensors]).all())


def _format_divergence_advice(optimizer: OptimWrapper, restart_options: Sequence[str]) -> str:
    """Format the instructions for recovering from a diverged run.

    A resume may change the precision. A lower learning rate needs a new run, because the saved optimizer state contains
    the old one.

    Args:
        restart_options: The `KEY=VALUE` overrides for a new run with a lower learning rate.
    """
    restart_advice = f"in a new --work-dir, and add to --cfg-options: {format_command(restart_options)}"
    if isinstance(optimizer, AmpOptimWrapper) and optimizer.cast_dtype in (None, torch.float16):
        return (
            "The range of float16 may be too small. Continue with --resume, and add to --cfg-options: "
            "optim_wrapper.dtype=bfloat16\n"
            f"If that diverges too, start again with a lower learning rate {restart_advice}"
        )
    return f"Start again with a lower learning rate {restart_advice}"
