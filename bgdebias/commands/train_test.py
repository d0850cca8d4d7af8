"""`bgdebias train` and `bgdebias test`: validate the arguments, then run mmaction2's own script in this process."""

import argparse
import importlib.util
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import mmaction
import torch
from mmengine import Config
from mmengine.optim import AmpOptimWrapper

from ..config import CFG_OPTIONS_SYNTAX_MESSAGE, apply_overrides, check_dataloader_config, find_config, load_config
from ..errors import InputError


def run_mmaction_script(script: str, arguments: Sequence[str]) -> None:
    """Run mmaction2's `train.py` or `test.py` in this process.

    Args:
        script: "train" or "test".
        arguments: The script's command-line arguments. The config may be named as for `find_config`.

    Example:
        >>> run_mmaction_script("train", ["cil/tsm_r18_ucf9.py", "--work-dir", "run"])  # doctest: +SKIP
    """
    script_module = _import_mmaction_script(script)
    with _override_argv([script, *arguments]):
        try:
            flags = script_module.parse_args()
        except ValueError as error:  # argparse reports all errors itself, except this one from mmengine's DictAction.
            raise InputError(CFG_OPTIONS_SYNTAX_MESSAGE) from error

        flags.config = str(find_config(flags.config))
        config = apply_overrides(load_config(flags.config), flags.cfg_options or {})
        if script == "train":
            _check_train_arguments(flags, config)
        else:
            _check_test_arguments(flags, config)

        script_module.parse_args = lambda: flags  # The script must get the resolved config path.
        script_module.main()


@contextmanager
def _override_argv(argv: Sequence[str]) -> Iterator[None]:
    """Temporarily replace `sys.argv`."""
    original_argv = sys.argv
    sys.argv = list(argv)
    try:
        yield
    finally:
        sys.argv = original_argv


def _import_mmaction_script(script: str) -> Any:
    package_directory = Path(mmaction.__file__).parent
    # The tools are inside the package in a wheel, and next to it in a source checkout.
    wheel_directory = package_directory / ".mim"
    root_directory = wheel_directory if (wheel_directory / "tools").is_dir() else package_directory.parent
    spec: Any = importlib.util.spec_from_file_location(f"mmaction_{script}", root_directory / "tools" / f"{script}.py")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _check_loop_config(config_path: str, config: Config, mode: str) -> None:
    """Require the loop and a valid dataloader for `mode`, which is "train" or "test"."""
    if missing_keys := [key for key in (f"{mode}_cfg", f"{mode}_dataloader") if config.get(key) is None]:
        raise InputError(
            f"{config_path} names no videos to {mode} on: it lacks {' and '.join(missing_keys)}. "
            "For a model from `learn`, use `learn --test` or `audit --data`."
        )
    check_dataloader_config(config, f"{mode}_dataloader")


def _check_train_arguments(flags: argparse.Namespace, config: Config) -> None:
    """Reject arguments that `train.py` would silently ignore, or fail on with a traceback."""
    _check_loop_config(flags.config, config, "train")
    if not flags.no_validate:
        check_dataloader_config(config, "val_dataloader")
    if flags.resume and "load_from" in (flags.cfg_options or {}):
        raise InputError(
            "--resume cannot be combined with --cfg-options load_from=, which would name the checkpoint to resume. "
            "Set load_from in the config to give initial weights."
        )
    if flags.auto_scale_lr and "base_batch_size" not in (config.get("auto_scale_lr") or {}):
        raise InputError("--auto-scale-lr needs auto_scale_lr.base_batch_size in the config.")
    for seed in (flags.seed, (config.get("randomness") or {}).get("seed")):
        if seed is not None and not (isinstance(seed, int) and 0 <= seed < 2**32):
            raise InputError(f"The seed must lie between 0 and 2**32 - 1, got {seed!r}.")
    if flags.amp or (config.get("optim_wrapper") or {}).get("type") == "AmpOptimWrapper":
        _check_amp_support()


def _check_amp_support() -> None:
    """Reject AMP on an unsupported device, which mmengine detects when it constructs `AmpOptimWrapper`."""
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=0)
    try:
        AmpOptimWrapper(optimizer=optimizer)
    except AssertionError as error:
        raise InputError("--amp needs a CUDA GPU.") from error


def _check_test_arguments(flags: argparse.Namespace, config: Config) -> None:
    """Reject arguments that `test.py` would fail on with a traceback."""
    _check_loop_config(flags.config, config, "test")
    if (flags.show or flags.show_dir is not None) and "visualization" not in config.get("default_hooks", {}):
        raise InputError("--show and --show-dir need default_hooks.visualization. Try `bgdebias audit`.")
    if flags.dump is not None and not flags.dump.endswith((".pkl", ".pickle")):
        raise InputError(f"--dump must name a .pkl file, got {flags.dump}.")
