"""Run identity: the config settings that determine a run's result, and their hashes.

A resumed run must keep these settings, and reports group runs by their hash. Checkpoints store the settings, and
checkpoints and `results.json` store `compute_method_digest`, so neither may change for an existing config.

A *method* is what runs have in common if they differ only in their seeds.
"""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from mmengine import Config
from mmengine.runner import Runner

from ..checkpoint import Checkpoint, convert_to_builtin_types
from ..utils.files import hash_value

DEBIAS_FROM_KEY = "train_cfg.debias_from"
# The config keys whose values, including all nested ones, determine a run's result.
RUN_SETTING_PREFIXES = (
    "model",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
    "auto_scale_lr",
    "train_dataloader.dataset",
    "val_dataloader.dataset.pipeline",
)
# Suffixes of the keys that are exempt, and so may change when a run resumes.
EXCLUDED_SETTING_SUFFIXES = (
    # File locations.
    "model.pretrained",
    "model.streams",
    "model.backbone.pretrained",
    "model.backbone.architecture",
    "_encoder.architecture",
    "train_cfg.start_from",
    ".backgrounds",
    ".boxes",
    # Speed optimizations.
    "model.backbone.channels_last",
    "model.backbone.compile_backend",
    # The selection of videos, which the loops compare directly.
    "train_dataloader.dataset.data_root",
    "train_dataloader.dataset.ann_file",
    "train_dataloader.dataset.classes",
    "train_dataloader.dataset.indices",
)
# The top-level keys that identify the method of a run under one of mmengine's own loops.
UPSTREAM_METHOD_KEYS = (
    "model",
    "load_from",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
    "auto_scale_lr",
    "custom_hooks",
)
# The keys of `optim_wrapper` that `--amp` sets after the config has been read.
AMP_KEYS = ("type", "loss_scale")


def get_run_settings(config: Config) -> dict[str, str]:
    """Return the settings that a resumed run must keep, as the `repr` of each value by its `--cfg-options` key.

    Example:
        >>> get_run_settings(Config(dict(train_cfg=dict(max_epochs=5), work_dir="run")))
        {'train_cfg.max_epochs': '5'}
    """
    settings = list(_flatten_config(convert_to_builtin_types(config.to_dict())))
    # StillMix is a hook that modifies the batches, so it counts wherever the config lists it.
    stillmix_keys = [
        name.removesuffix(".type") for name, value in settings if name.endswith(".type") and "StillMix" in value
    ]
    prefixes = tuple(f"{name}." for name in (*RUN_SETTING_PREFIXES, *stillmix_keys))
    run_settings = {name: value for name, value in settings if f"{name}.".startswith(prefixes)}
    return _normalize_debiasing(
        {name: value for name, value in run_settings.items() if not name.endswith(EXCLUDED_SETTING_SUFFIXES)}
    )


def _normalize_debiasing(settings: dict[str, str]) -> dict[str, str]:
    """Canonicalize equivalent combinations of `train_cfg.debias_from` and the transforms' `enabled` arguments."""
    if settings.get(DEBIAS_FROM_KEY) == "'auto'":
        del settings[DEBIAS_FROM_KEY]
    enabled_keys = [
        f"{name.removesuffix('type')}enabled"
        for name, value in settings.items()
        if name.endswith(".type") and value.endswith(("BackgroundDebias'", "ActorSwap'"))
    ]
    if enabled_keys and all(settings.get(name) == "False" for name in enabled_keys):
        settings.setdefault(DEBIAS_FROM_KEY, "None")
    overridden_keys = enabled_keys if DEBIAS_FROM_KEY in settings else []
    return {name: value for name, value in settings.items() if name not in overridden_keys}


def get_source_settings(config: Mapping[str, Any]) -> list[tuple[str, str]]:
    """Return the sorted pairs of key and `repr` that locate the initial weights and the backgrounds.

    These files may move when a run resumes, but two runs with different files count as different methods.

    Example:
        >>> get_source_settings(dict(load_from="first.pth"))
        [('load_from', "'first.pth'")]
    """
    settings = _flatten_config(
        convert_to_builtin_types({key: config.get(key) for key in ("model", "load_from", "train_dataloader")})
    )
    suffixes = ("pretrained", "load_from", ".backgrounds")
    return sorted((name, value) for name, value in settings if name.endswith(suffixes))


def compute_method_digest(config: Config, load_from: str | None = None) -> str:
    """Hash the run settings and the source settings. Runs that differ only in their seeds get the same hash.

    Args:
        load_from: The path of the initial weights. It overrides the config's, which `--resume` changes.
    """
    settings = get_run_settings(config)
    settings.pop("train_cfg.class_order_seed", None)
    return hash_value((sorted(settings.items()), get_source_settings({**config, "load_from": load_from})))


def compute_upstream_method_digest(config: Mapping[str, Any]) -> str:
    """Hash the config of a run under one of mmengine's own loops, ignoring its seed, logging, location and `--amp`.

    Args:
        config: Plain values, such as `parse_config_text` returns for the run's dumped config.
    """
    settings = {key: config.get(key) for key in UPSTREAM_METHOD_KEYS}
    dataloader = config.get("train_dataloader") or {}
    settings.update(dataset=dataloader.get("dataset"), batch_size=dataloader.get("batch_size"))
    settings["optim_wrapper"] = remove_amp_keys(config.get("optim_wrapper") or {})
    return hash_value(json.dumps(settings, sort_keys=True, default=str))


def remove_amp_keys(settings: Mapping[str, Any], prefix: str = "", *, remove_dtype: bool = False) -> dict[str, Any]:
    """Return a copy of an `optim_wrapper` config without the keys that `--amp` sets.

    Args:
        prefix: "optim_wrapper." if `settings` has the dotted keys of `get_run_settings`.
        remove_dtype: Also remove `dtype`, which the user sets and only `AmpOptimWrapper` accepts.

    Example:
        >>> remove_amp_keys(dict(type="AmpOptimWrapper", loss_scale="dynamic", clip_grad=None))
        {'clip_grad': None}
    """
    amp_keys = (*AMP_KEYS, "dtype") if remove_dtype else AMP_KEYS
    removed_keys = {prefix + key for key in amp_keys}
    return {key: value for key, value in settings.items() if key not in removed_keys}


def list_changed_settings(runner: Runner, checkpoint: Checkpoint) -> list[str]:
    """Return one message for each setting that differs between the runner's config and that of `checkpoint`."""
    saved, current = checkpoint.settings, get_run_settings(runner.cfg)
    both_validate = _has_validation(saved) and _has_validation(current)
    changes = []
    for name in {**saved, **current}:
        if name == "optim_wrapper.dtype":  # A run that diverged in float16 may resume in bfloat16.
            continue
        if name.startswith("val_") and not both_validate:  # --no-validate may be added or dropped.
            continue
        if name == "param_scheduler" and saved.get(name, "[]") == current.get(name, "[]"):  # Neither has a scheduler.
            continue
        if saved.get(name) != current.get(name):
            changes.append(f"{name} was {saved.get(name, 'not set')} and is now {current.get(name, 'not set')}")

    # With an EMAHook, a checkpoint holds the averaged weights, and only that hook can restore the raw ones.
    saved_ema, current_ema = _find_ema_hooks(checkpoint.meta["config"]), _find_ema_hooks(runner.cfg.to_dict())
    if saved_ema != current_ema:
        changes.append(f"EMAHook was {saved_ema or 'not set'} and is now {current_ema or 'not set'}")
    seed = runner._randomness_cfg.get("seed")
    if seed not in (None, checkpoint.meta["seed"]):
        changes.append(f"the seed was {checkpoint.meta['seed']} and is now {seed}")
    return changes


def _has_validation(settings: Mapping[str, str]) -> bool:
    return any(name.startswith("val_") for name in settings)


def _find_ema_hooks(config: Mapping[str, Any]) -> list[dict[str, Any]]:
    """Return the config of each hook that keeps an exponential moving average of the weights."""
    hooks = [*(config.get("default_hooks") or {}).values(), *(config.get("custom_hooks") or ())]
    return [hook for hook in hooks if isinstance(hook, dict) and "EMAHook" in str(hook.get("type"))]


def _flatten_config(value: Any, path: tuple[str, ...] = ()) -> Iterator[tuple[str, str]]:
    """Yield the dotted key and the `repr` of each leaf value of a nested config.

    None is a leaf too, because `debias_from=None` differs from omitting it.
    """
    if isinstance(value, list | tuple) and any(isinstance(item, dict) for item in value):
        value = dict(enumerate(value))
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from _flatten_config(item, (*path, str(key)))
    else:
        yield ".".join(path), repr(list(value) if isinstance(value, tuple) else value)
