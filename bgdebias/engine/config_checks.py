"""Startup checks that reject the mmengine components that a `StagedTrainLoop` does not support, each with its reason.

docs/training.md lists the supported and the unsupported components.
"""

from collections.abc import Mapping
from typing import Any

from mmaction.engine import VisualizationHook
from mmaction.registry import PARAM_SCHEDULERS
from mmengine.hooks import CheckpointHook, EarlyStoppingHook, NaiveVisualizationHook, PrepareTTAHook
from mmengine.runner import Runner

from ..errors import InputError

# Each table maps an unsupported component to the reason that its error message gives.
UNSUPPORTED_TRAINING_HOOKS: dict[type, str] = {
    CheckpointHook: "its files lack what a resume needs. Set default_hooks.checkpoint.type=ResumableCheckpointHook.",
    EarlyStoppingHook: "the schedulers assume all epochs, and a resume would lose its counter. Lower max_epochs.",
}
UNSUPPORTED_EVALUATION_HOOKS: dict[type, str] = {
    NaiveVisualizationHook: "it draws single images. `bgdebias audit` shows predictions on videos.",
    PrepareTTAHook: "it needs another batch format. For several views, put ThreeCrop or TenCrop in the pipeline.",
}
UNSUPPORTED_MODEL_WRAPPERS = {
    "DataParallel": "it has no training step.",
    "DistributedDataParallel": "it has no training step.",
    "MMSeparateDistributedDataParallel": "it hides the backbone and the head, which the loops work on.",
    "MMFullyShardedDataParallel": "each process needs the whole model.",
    "FullyShardedDataParallel": "each process needs the whole model.",
    "MMDeepSpeedEngineWrapper": "it needs mmengine's FlexibleRunner.",
    "ColossalAIModelWrapper": "it needs mmengine's FlexibleRunner.",
    "CollosalAIModelWrapper": "it needs mmengine's FlexibleRunner.",  # mmengine registers both spellings.
}
UNSUPPORTED_OPTIM_WRAPPERS = {
    "ApexOptimWrapper": "Apex can be set up only once, and each stage has a new optimizer. Use --amp.",
    "DeepSpeedOptimWrapper": "it needs mmengine's FlexibleRunner.",
    "ColossalAIOptimWrapper": "it needs mmengine's FlexibleRunner.",
}
UNSUPPORTED_OPTIMIZERS = {
    "ZeroRedundancyOptimizer": "it shards its state across the processes, but only rank 0 writes checkpoints.",
}


def make_unsupported_error(name: str, reason: str) -> InputError:
    """Return the error to raise for the unsupported component `name`."""
    return InputError(f"{name} cannot be used in this run: {reason}")


def check_hooks(runner: Runner, reasons: Mapping[type, str]) -> None:
    """Reject any of the runner's hooks that is an instance of a class in `reasons`."""
    for hook in runner.hooks:
        for hook_class, reason in reasons.items():
            if isinstance(hook, hook_class):
                raise make_unsupported_error(type(hook).__name__, reason)


def _check_component_type(config: Mapping[str, Any] | None, reasons: Mapping[str, str]) -> None:
    """Reject a config whose `type` is in `reasons`. The type may be a class, or a name with or without a scope."""
    component_type = (config or {}).get("type", "")
    name = getattr(component_type, "__name__", component_type).rpartition(".")[2]
    if name in reasons:
        raise make_unsupported_error(name, reasons[name])


def check_evaluation_config(runner: Runner) -> None:
    """Reject components that the test loops do not support. Call this before any other use of the runner."""
    if not isinstance(runner, Runner):
        raise make_unsupported_error(
            type(runner).__name__, "the loops are written for mmengine's Runner. Remove runner_type."
        )
    advice = "Remove model_wrapper_cfg, or use MMDistributedDataParallel."
    _check_component_type(
        runner.cfg.get("model_wrapper_cfg"),
        {name: f"{reason} {advice}" for name, reason in UNSUPPORTED_MODEL_WRAPPERS.items()},
    )
    check_hooks(runner, UNSUPPORTED_EVALUATION_HOOKS)
    if any(isinstance(hook, VisualizationHook) and hook.enable for hook in runner.hooks):
        raise make_unsupported_error(
            "VisualizationHook", "it cannot read these clips. `bgdebias audit` visualizes predictions."
        )


def check_training_config(runner: Runner) -> None:
    """Reject components that the training loops or the test loops do not support, since one config serves both."""
    check_evaluation_config(runner)
    check_hooks(runner, UNSUPPORTED_TRAINING_HOOKS)
    if runner.cfg.get("compile") not in (None, False):
        raise make_unsupported_error(
            "compile",
            "it also traces the optimizer's step, and can fail there in mid-run. Use model.backbone.compile_backend.",
        )
    if runner.cfg.get("efficient_conv_bn_eval"):
        raise make_unsupported_error(
            "efficient_conv_bn_eval",
            "it replaces a module by one fixed trace, which cannot follow training, evaluation and a teacher. "
            "To save memory, lower train_dataloader.batch_size or use activation_checkpointing.",
        )


def check_optim_wrapper(config: Mapping[str, Any]) -> None:
    """Reject multiple optimizers, and unsupported types of wrapper or optimizer."""
    if "optimizer" not in config:
        raise make_unsupported_error(
            "OptimWrapperDict", "a stage has one optimizer. Give it as optim_wrapper.optimizer."
        )
    _check_component_type(config, UNSUPPORTED_OPTIM_WRAPPERS)
    _check_component_type(config["optimizer"], UNSUPPORTED_OPTIMIZERS)


def check_scheduler(config: Mapping[str, Any]) -> None:
    """Reject a scheduler that depends on validation metrics, such as `ReduceOnPlateauLR`."""
    scheduler_class = PARAM_SCHEDULERS.get(config["type"]) if isinstance(config["type"], str) else config["type"]
    if getattr(scheduler_class, "need_val_args", False):
        raise make_unsupported_error(
            scheduler_class.__name__,
            "it needs validation metrics, which come only after a checkpoint or a whole task. Use a fixed schedule.",
        )
