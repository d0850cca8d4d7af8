"""The training schedule of a stage, and the construction of its optimizer and parameter schedulers."""

import copy
import logging
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from mmaction.registry import PARAM_SCHEDULERS
from mmengine import Config
from mmengine.optim import OptimWrapper
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.nn.utils import clip_grad_norm_
from torch.optim import Optimizer

from ..errors import InputError
from ..utils.logs import suppress_logs_below
from .config_checks import check_optim_wrapper, check_scheduler


@dataclass(frozen=True)
class Schedule:
    """The epoch count, optimizer config and scheduler configs of one stage. The fields are named as in a config.

    Example:
        >>> base = Schedule(50, dict(optimizer=dict(type="SGD", lr=0.1)), param_scheduler=None)
        >>> later = base.apply_overrides(dict(optim_wrapper=dict(optimizer=dict(lr=0.01))))
        >>> later.max_epochs, later.learning_rate
        (50, 0.01)
    """

    max_epochs: int
    optim_wrapper: Mapping[str, Any]
    param_scheduler: Any

    def __post_init__(self) -> None:
        if not isinstance(self.max_epochs, int) or self.max_epochs < 0:
            raise InputError(f"max_epochs must be a count of epochs, got {self.max_epochs!r}")
        if "accumulative_counts" in self.optim_wrapper:
            raise InputError(
                "accumulative_counts cannot be set: it follows from train_cfg.global_batch_size and from "
                "train_dataloader.batch_size, the maximum micro-batch size."
            )
        check_optim_wrapper(self.optim_wrapper)
        for config in self.scheduler_configs:
            check_scheduler(config)

    @property
    def learning_rate(self) -> float:
        return self.optim_wrapper["optimizer"]["lr"]

    @property
    def scheduler_configs(self) -> list[Mapping[str, Any]]:
        """`param_scheduler` as a list. A config may give one scheduler, a list, or None."""
        if isinstance(self.param_scheduler, Mapping):
            return [self.param_scheduler]
        return self.param_scheduler or []

    def apply_overrides(self, overrides: Mapping[str, Any]) -> "Schedule":
        """Return a copy with `overrides` merged in, as in config inheritance. `--amp` thus applies to every stage."""
        if unknown_keys := overrides.keys() - vars(self).keys():
            raise InputError(f"A stage has no setting {min(unknown_keys)!r}; it takes {', '.join(vars(self))}.")
        merged = Config(copy.deepcopy(vars(self)))
        merged.merge_from_dict(dict(overrides))
        if merged.optim_wrapper.get("type", "OptimWrapper") != self.optim_wrapper.get("type", "OptimWrapper"):
            raise InputError("All stages share one type of optim_wrapper. Set it at the top level, or by --amp.")
        return Schedule(**merged.to_dict())

    def build_optimizer(self, runner: Runner, micro_batch_count: int, lr_factor: float) -> OptimWrapper:
        """Build an optimizer that steps once per `micro_batch_count` updates, with its learning rate scaled."""
        config = {**copy.deepcopy(self.optim_wrapper), "accumulative_counts": micro_batch_count}
        config["optimizer"]["lr"] *= lr_factor
        # The runner has already logged the options of each parameter.
        with suppress_logs_below(runner.logger, logging.WARNING):
            wrapper = runner.build_optim_wrapper(config)
        if getattr(wrapper, "clip_func", None) is clip_grad_norm_:
            wrapper.clip_func = DeferredNormClipper()
        FirstStepOverflowGuard(wrapper.optimizer)  # Registers its own step hooks.
        return wrapper

    def build_schedulers(self, optimizer: OptimWrapper, steps_per_epoch: int) -> list[Any]:
        """Build the parameter schedulers for `optimizer`. One without an `end` ends with the stage."""
        schedulers = []
        for config in self.scheduler_configs:
            end = self.max_epochs if config.get("by_epoch", True) else self.max_epochs * steps_per_epoch
            if config.get("begin", 0) >= end:  # The stage ends before this scheduler begins.
                continue
            defaults = dict(optimizer=optimizer, epoch_length=steps_per_epoch, end=end)
            schedulers.append(PARAM_SCHEDULERS.build(dict(config), default_args=defaults))
        return schedulers


def compute_lr_factor(runner: Runner, global_batch_size: int) -> float:
    """Return the learning rate multiplier of `auto_scale_lr` (the linear scaling rule), or 1 if that is disabled."""
    scaling = runner.auto_scale_lr or {}
    if not scaling.get("enable"):
        return 1.0
    return global_batch_size / scaling["base_batch_size"]


def check_all_optimized(model: nn.Module, optimizer: OptimWrapper) -> None:
    """Reject an optimizer that omits a trainable parameter of `model`.

    Each of mmaction2's optimizer constructors is written for one model, and silently skips unknown layers.
    """
    optimized_ids = {id(parameter) for group in optimizer.optimizer.param_groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and id(parameter) not in optimized_ids:
            raise InputError(
                f"optim_wrapper.constructor leaves out {name}, which would never be trained. "
                "Use the default constructor, with paramwise_cfg."
            )


def get_scheduler_state(scheduler: Any) -> dict[str, Any]:
    """Return a scheduler's state without callables, such as the annealing function of `OneCycleLR`.

    A checkpoint contains no code, and the callables are rebuilt from the config.
    """
    return {name: value for name, value in scheduler.state_dict().items() if not callable(value)}


class DeferredNormClipper:
    """Clips gradients and keeps their norm as a tensor for logging.

    mmengine converts the norm to a float in the middle of the step, which forces a GPU synchronization.
    """

    norm: Tensor

    def __call__(self, *args: Any, **kwargs: Any) -> None:
        self.norm = clip_grad_norm_(*args, **kwargs)


class FirstStepOverflowGuard:
    """Clears the state of a fused optimizer whose first step overflowed, so that it matches an unfused one.

    Under `--amp`, a fused optimizer skips an overflowed step internally. By then SGD has allocated its momentum
    buffers, and would use their uninitialized memory in the next step.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self.had_state = False
        optimizer.register_step_pre_hook(self.before_step)
        optimizer.register_step_post_hook(self.after_step)

    def before_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        self.had_state = bool(optimizer.state)

    def after_step(self, optimizer: Optimizer, *arguments: Any) -> None:
        is_first_step = bool(optimizer.state) and not self.had_state
        # Reading `found_inf` synchronizes with the GPU, so it is read on the first step only.
        if is_first_step and getattr(optimizer, "found_inf", False):
            optimizer.state.clear()
