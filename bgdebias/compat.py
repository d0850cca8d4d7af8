"""Compatibility patches, with the complete list of what bgdebias changes in mmaction2 1.2.0 and mmengine 0.10.7.

Each entry gives the function that applies the patch, any upstream attributes that it replaces, and the fault.

`apply_patches` applies these, each only where its fault is present:

- `compat.check_opencv_import`: both packages require desktop builds of OpenCV, whose libraries servers often lack.
- `compat.restore_pkgutil_find_loader`: mmengine and mmcv call `pkgutil.find_loader`, which Python 3.14 has removed.
- `compat.install_drn_stub`: mmaction2's wheel and sdist omit `localizers/drn`, which `mmaction.models` imports.
- `compat.suppress_import_warnings`: mmcv-lite and mmaction2 print harmless warnings on import.
- `compat.disable_broken_multimodal_models` (`dependency.WITH_MULTIMODAL`): if any transformers is installed, mmaction2
  imports VindLU, which needs timm and functions that transformers has removed.
- `compat.register_checkpoint_safe_globals`: from torch 2.6, `torch.load` rejects the log history that mmengine pickles
  into its checkpoints.
- `compat.patch_config_dump` (`Runner.dump_config`): mmengine truncates the dump, even if it is the source config, and
  then takes half a second to fill it.
- `compat.disable_mps_by_default` (`utils.DEVICE`): mmengine selects Apple's GPU, which lacks float64 and some 3D
  operators.
- `compat.patch_distributed_for_cpu` (`utils._init_dist_pytorch`, `utils._init_dist_slurm`,
  `MMDistributedDataParallel.__init__`): the launchers select a CUDA device and pass it to DDP even if there is none,
  and never destroy the process group.
- `compat.disable_onnxruntime_telemetry`: on import, onnxruntime stores a device ID in the home directory and reports to
  Microsoft.

These need higher layers of the package, so they are defined there. `import bgdebias` applies them last:

- `config.patch_base_config_lookup` (`Config._get_cfg_path`): `_base_` cannot name `bgdebias::`, and `mmaction::` needs
  `pkg_resources`, which setuptools has removed.
- `data.datasets.patch_background_pool_binding` (`BaseActionDataset.__getitem__`): a transform cannot reach its dataset,
  which `BackgroundBlend` needs for its background pool.
- `engine.startup.install_startup_checks` (`BaseLoop.__init__`): no hook runs between building the training dataset and
  starting its workers.
- `mmaction_tools.patch_flop_analysis` (`JitModelAnalysis.__init__`): `get_flops.py` traces only `extract_feat`.
- `mmaction_tools.patch_inferencer_pipeline` (`ActionRecogInferencer._init_pipeline`): the inferencer replaces the
  decoder and the crops of the test pipeline.
- `mmaction_tools.patch_scheduler_visualization` (`Runner.build_train_loop`): `vis_scheduler.py` gives the training loop
  a toy model and no dataset.

The command line applies this one while a command runs:

- `config.validate_registry_builds` (`Registry.build`): a mistyped `type` or argument ends in a traceback.

The imports are inside the functions because their order matters: `mmaction.models` cannot be imported until the first
five patches have been applied.
"""

import atexit
import functools
import gc
import importlib.util
import os
import pickle
import pkgutil
import sys
import types
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .utils.files import write_text

INSTALL_HEADLESS_OPENCV_ARGUMENTS = "-m pip install --force-reinstall --no-deps opencv-contrib-python-headless"
# NumPy type codes of bool and of every integer and float type.
NUMERIC_DTYPE_CODES = "?bBhHiIlLqQefd"


def apply_patches() -> None:
    """Apply the patches that this module defines. `import bgdebias` calls this first."""
    check_opencv_import()
    restore_pkgutil_find_loader()
    install_drn_stub()
    suppress_import_warnings()
    disable_broken_multimodal_models()
    register_checkpoint_safe_globals()
    patch_config_dump()
    disable_mps_by_default()
    patch_distributed_for_cpu()
    disable_onnxruntime_telemetry()


def check_opencv_import() -> None:
    """Import OpenCV, and name the headless build in the error if a shared library such as libGL is missing."""
    try:
        importlib.import_module("cv2")
    except ImportError as error:
        if "cannot open shared object file" not in str(error):
            raise
        raise ImportError(
            f"OpenCV's desktop build needs a library that this machine lacks ({error}). Replace it with:\n"
            f"    {sys.executable} {INSTALL_HEADLESS_OPENCV_ARGUMENTS}"
        ) from None


def restore_pkgutil_find_loader() -> None:
    """Define `pkgutil.find_loader` where Python has removed it."""

    def find_loader(name: str) -> Any:
        spec = importlib.util.find_spec(name)
        return None if spec is None else spec.loader

    if not hasattr(pkgutil, "find_loader"):
        vars(pkgutil)["find_loader"] = find_loader


def install_drn_stub() -> None:
    """Install a stub module for `localizers.drn`, unless mmaction2 includes the real one."""
    import mmaction

    package = "mmaction.models.localizers.drn"
    if package in sys.modules or (Path(mmaction.__file__).parent / "models/localizers/drn").is_dir():
        return

    class DRN:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            raise ImportError("mmaction2's release on PyPI omits DRN. Install mmaction2 from its source to use it.")

    for name in (package, f"{package}.drn"):
        sys.modules[name] = types.ModuleType(name)
    vars(sys.modules[f"{package}.drn"])["DRN"] = DRN


def suppress_import_warnings() -> None:
    """Suppress two harmless import-time warnings.

    mmcv-lite warns that it lacks a compiled operator, which mmaction2 never uses. From Python 3.12, two of mmaction2's
    regular expressions cause a `SyntaxWarning` wherever their bytecode is not cached yet.
    """
    warnings.filterwarnings("ignore", ".*invalid escape sequence", SyntaxWarning, module=".*mmaction")
    warnings.filterwarnings("ignore", "Fail to import ``MultiScaleDeformableAttention``", module="mmcv")


def disable_broken_multimodal_models() -> None:
    """Turn off mmaction2's multimodal models (VindLU) if their imports from timm or transformers would fail."""
    from mmaction.utils import dependency

    if not dependency.WITH_MULTIMODAL or "mmaction.models" in sys.modules:
        return
    try:
        importlib.import_module("timm.models")
        from transformers.modeling_utils import (  # type: ignore[attr-defined]  # noqa: F401
            apply_chunking_to_forward,
            find_pruneable_heads_and_indices,
            prune_linear_layer,
        )
    except (ImportError, RuntimeError):  # timm raises RuntimeError if torchvision does not match torch.
        dependency.WITH_MULTIMODAL = False  # mmaction2 then registers its own placeholders.


def register_checkpoint_safe_globals() -> None:
    """Allowlist the types of mmengine's log history for `torch.load(weights_only=True)`, from torch 2.6.

    `HistoryBuffer` also pickles its statistics methods, as calls of `getattr`. Allowing the real `getattr` would let a
    checkpoint reach arbitrary code, so a restricted replacement returns only those methods.
    """
    import numpy as np
    import torch
    from mmengine.logging import HistoryBuffer
    from mmengine.utils import digit_version

    if digit_version(torch.__version__)[:2] < (2, 6):
        return

    def get_statistics_method(owner: object, name: str) -> Any:
        if owner is not HistoryBuffer or name not in ("min", "max", "mean", "current"):
            raise pickle.UnpicklingError(f"the checkpoint asks for the attribute {name!r} of {owner!r}")
        return getattr(HistoryBuffer, name)

    # NumPy's unpickling functions for arrays and scalars are private, but `__reduce__` returns them.
    reconstructors = {"_reconstruct": np.empty(0).__reduce__()[0], "scalar": np.float64(0).__reduce__()[0]}
    safe_globals: list[Any] = [HistoryBuffer, (get_statistics_method, "builtins.getattr"), np.ndarray, np.dtype]
    safe_globals += [type(np.dtype(code)) for code in NUMERIC_DTYPE_CODES]
    # NumPy 2 renamed `core` to `_core`, and a checkpoint may have been written under either.
    for name, function in reconstructors.items():
        safe_globals += [(function, f"numpy.core.multiarray.{name}"), (function, f"numpy._core.multiarray.{name}")]
    torch.serialization.add_safe_globals(safe_globals)


def get_config_dump_path(runner: Any) -> Path | None:
    """Return the path in the work directory to which this process dumps the runner's config.

    Returns:
        None if the rank is not 0, if the config has no source file, or if the dump would overwrite that file.
    """
    if runner.rank != 0 or not runner.cfg.filename:
        return None
    source_path = Path(runner.cfg.filename)
    dump_path = Path(runner.work_dir, source_path.name)
    return None if dump_path.resolve() == source_path.resolve() else dump_path


def patch_config_dump() -> None:
    """Make `Runner.dump_config` write atomically, and never over the source config."""
    from mmengine.runner import Runner

    upstream_dump = Runner.dump_config

    def dump_config(runner: Runner) -> None:
        if Path(runner.cfg.filename or "").suffix != ".py":
            upstream_dump(runner)
        elif dump_path := get_config_dump_path(runner):
            write_text(dump_path, runner.cfg.pretty_text)

    Runner.dump_config = dump_config


def disable_mps_by_default() -> None:
    """Make mmengine select the CPU instead of Apple's MPS device, unless `BGDEBIAS_MPS=1`."""
    from mmengine.device import utils

    is_mps_requested = os.environ.get("BGDEBIAS_MPS") == "1"
    if utils.DEVICE == "mps" and not is_mps_requested:
        utils.DEVICE = "cpu"


def patch_distributed_for_cpu() -> None:
    """Make mmengine's launchers use gloo without a CUDA device, and destroy the process group at exit.

    Without the latter, a gloo thread that frees a tensor during interpreter shutdown occasionally aborts a finished
    run.
    """
    import torch.distributed
    from mmengine.device import get_device
    from mmengine.dist import utils
    from mmengine.model import MMDistributedDataParallel

    if get_device() != "cpu":
        return

    def init_gloo_group(upstream_start: Callable[..., None], backend: str, **kwargs: Any) -> None:
        set_device = torch.cuda.set_device
        torch.cuda.set_device = lambda device: None
        try:
            upstream_start("gloo", **kwargs)
        finally:
            torch.cuda.set_device = set_device
        atexit.register(destroy_gloo_group)

    def destroy_gloo_group() -> None:
        # Gloo's threads exit with the last reference to the group, and the runner's DDP wrapper holds one.
        gc.collect()
        if torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()

    upstream_init = MMDistributedDataParallel.__init__

    @functools.wraps(upstream_init)
    def init_without_device(self: MMDistributedDataParallel, *args: Any, **kwargs: Any) -> None:
        upstream_init(self, *args, **{**kwargs, "device_ids": None})

    utils._init_dist_pytorch = functools.partial(init_gloo_group, utils._init_dist_pytorch)
    utils._init_dist_slurm = functools.partial(init_gloo_group, utils._init_dist_slurm)
    MMDistributedDataParallel.__init__ = init_without_device


def disable_onnxruntime_telemetry() -> None:
    """Set `ORT_DISABLE_TELEMETRY` before onnxruntime is imported. Its `disable_telemetry_events` acts too late."""
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
