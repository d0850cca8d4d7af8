"""The checkpoint format, with safe loading and atomic writing.

mmengine's own checkpoints pickle objects and are not written atomically. These contain only tensors and built-in types,
so they load under `torch.load(weights_only=True)`, and mmengine and mmaction2 read them like their own.

The keys of format 3:

meta: `format_version`, `epoch`, `iter`, `seed`, the class names in `dataset_meta`, and the config, as text in `cfg`
    and as built-in types in `config`. The latter includes each encoder's architecture.
state_dict: The weights. In an incremental model, `cls_head.class_order` has the label of each row of the head and of
    `class_means`, `cls_head.class_tasks` has its task, and `cls_head.num_seen` counts the rows in use. Latent
    subtraction stores `alpha` and `subtract_at_test` while alpha is below 1; `alpha` alone means that a test subtracts.
    An encoder's tensors are `backbone.published.*`, under their names on the Hugging Face Hub.
    An encoder without `backbone.pixel_statistics` is from format 1, and computes the features of that format.
    Format 3 added `semantic_encoder.*`, `localizer_encoder.*` and `cls_head.relative_limits`. `HeldOutCameraHead`
    supplies the last for an earlier format while it loads its weights, since mmengine's loader must get it too.
settings, method, stages_done: For resuming: the run's settings, their hash, and the number of finished stages.
tasks, exemplars, results: An incremental run's tasks so far, each exemplar's name and label, and each task's metrics.
exemplar_folder, kept: The directory that the exemplars' names are relative to, and the frame indices or the image of
    each exemplar that is not a whole video.
observed: The statistics of earlier tasks that the head and the distillation terms store. Only training needs them.
trained_on: For each training video, a hash of its base name, its size and some of its bytes, and its class names.
trained_contents, trained_places: Hashes of those videos without their names, and of their sites. Format 1 has no
    content hashes, so it does not recognize a renamed copy.
figures: From `fit` and `learn`, the metrics at held-out sites, and the fit's diagnostics under `head`.
digest: For a paired dataset, a hash of the training rows.
loss_scaler: Only under `--amp`.
optimizer, param_schedulers, teacher: Only in `epoch_N.pth`. A model from `fit` or `learn` cannot be resumed.
"""

import re
import zipfile
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from torch import Tensor

from .data.training_record import TrainingRecord
from .errors import InputError
from .migrations import upgrade_checkpoint_from_1
from .models.weights import read_checkpoint
from .utils.files import StrPath, atomic_write

FORMAT_VERSION = 3
# A name that mmengine looks up in a registry. Any other dotted name would be imported.
REGISTERED_NAME_PATTERN = re.compile(r"(mmaction\.|mmengine\.)?\w+")
# The top-level config keys that are needed to rebuild a model, read its videos, and continue its training.
STORED_CONFIG_KEYS = (
    "model",
    "test_pipeline",
    "test_dataloader",
    "train_dataloader",
    "train_cfg",
    "optim_wrapper",
    "param_scheduler",
)


@dataclass(frozen=True)
class Checkpoint:
    """The `contents` of the checkpoint file at `path`, migrated to the current format.

    Example:
        >>> Checkpoint.read("model.pth").classes  # doctest: +SKIP
        ['blank', 'climb', 'walk']
    """

    path: StrPath
    contents: dict[str, Any]

    @classmethod
    def read(cls, path: StrPath, *, allow_upstream: bool = False) -> "Checkpoint":
        """Load a checkpoint without unpickling objects, verify its checksums, and migrate it.

        Args:
            allow_upstream: Also accept a checkpoint of mmaction2, or a bare state dict.

        Raises:
            InputError: The file is corrupt, is not a bgdebias checkpoint, or has a newer format.
        """
        contents = read_checkpoint(path)
        meta = contents.get("meta")
        meta = meta if isinstance(meta, dict) else {}
        version = meta.get("format_version")
        if version is None and allow_upstream:
            has_state_dict = "state_dict" in contents
            return cls(path, dict(contents, meta=meta) if has_state_dict else dict(state_dict=contents, meta={}))
        if version is None:
            raise InputError(f"{path} is not a checkpoint of a bgdebias run. To train from its weights, use load_from.")
        if version > FORMAT_VERSION:
            raise InputError(
                f"{path} has format {version}, newer than the {FORMAT_VERSION} known here. Upgrade bgdebias."
            )
        _verify_checksums(path)
        if version == 1:  # Format 1: release 0.1.0.
            upgrade_checkpoint_from_1(contents)
        return cls(path, contents)

    def write(self) -> None:
        """Write `contents` to `path` atomically."""
        with atomic_write(self.path) as file:
            try:
                torch.save(convert_to_builtin_types(self.contents), file)
            except RuntimeError as error:
                if isinstance(error.__context__, OSError):  # torch wraps the cause, such as a full disk.
                    raise error.__context__ from None
                raise

    @property
    def meta(self) -> dict[str, Any]:
        return self.contents["meta"]

    @property
    def weights(self) -> dict[str, Tensor]:
        """The state dict, without the prefix that `DistributedDataParallel` adds."""
        return {name.removeprefix("module."): tensor for name, tensor in self.contents["state_dict"].items()}

    @property
    def classes(self) -> list[str]:
        """The name of each label, including those not learned yet. Empty if the checkpoint stores no names."""
        return list((self.meta.get("dataset_meta") or {}).get("classes") or ())

    @property
    def epoch(self) -> int:
        """The number of finished epochs, over all stages."""
        return self.meta["epoch"]

    @property
    def stages_done(self) -> int:
        return self.contents["stages_done"]

    @property
    def settings(self) -> dict[str, str]:
        """The settings that must not change when its run resumes."""
        return self.contents.get("settings", {})

    @property
    def is_from_training_run(self) -> bool:
        """False for the output of `fit` or `learn`, from which no run can resume."""
        return "settings" in self.contents

    @property
    def is_mid_task(self) -> bool:
        """Whether it was written in the middle of a task of an incremental run."""
        return "optimizer" in self.contents and "results" in self.contents

    @property
    def results(self) -> list[dict[str, Any]]:
        """The metrics of each finished task of an incremental run."""
        return self.contents.get("results", [])

    @property
    def metrics(self) -> dict[str, Any] | None:
        """The latest `ClassificationMetrics`, or None if the model was never evaluated.

        It also has the keys `footing`, from `compute_site_overlap`, and `head`, the diagnostics of a closed-form fit.
        """
        metrics = self.contents.get("figures") or (self.results[-1] if self.results else None)
        return metrics if metrics and metrics["by_class"] else None

    @property
    def record(self) -> TrainingRecord:
        return TrainingRecord.from_stored(self.contents)

    @property
    def observed(self) -> list[list[Tensor]]:
        """The statistics that the head, and then each distillation term, needs to learn further tasks."""
        return self.contents["observed"]

    @property
    def encoders(self) -> dict[str, Any]:
        """The config of each encoder, as from `get_encoder_configs`."""
        config = self.meta.get("config")
        return get_encoder_configs(config["model"]) if isinstance(config, dict) else {}

    def get_config(self) -> Config:
        """Build a config from the `STORED_CONFIG_KEYS`, sanitized so that it cannot run arbitrary code."""
        config = self.meta.get("config")
        if not isinstance(config, dict):
            raise InputError(
                f"{self.path} is not a bgdebias checkpoint: it has no meta.config. "
                "For a checkpoint of mmaction2, use mmaction2's inference_recognizer."
            )
        keys = [key for key in STORED_CONFIG_KEYS if config.get(key) is not None]
        return Config({key: self._sanitize_config(config[key]) for key in keys})

    def replace_weights(self, weights: Mapping[str, Tensor]) -> "Checkpoint":
        """Return a checkpoint with the same path that contains only `weights`."""
        return Checkpoint(self.path, dict(meta={}, state_dict=dict(weights)))

    def pad_weights(self, model: torch.nn.Module) -> dict[str, Tensor]:
        """Return the weights for a `model` with more classes, padded with that model's own rows for the new classes."""
        model_weights, weights = model.state_dict(), self.weights
        for name, tensor in weights.items():
            if name in model_weights and model_weights[name].shape != tensor.shape:
                weights[name] = torch.cat([tensor, model_weights[name][len(tensor) :].cpu()])
        return weights

    def _sanitize_config(self, value: Any) -> Any:
        """Reject dotted type names, which mmengine would import and call, and drop `init_cfg`, which it unpickles."""
        if isinstance(value, list | tuple):
            return type(value)(map(self._sanitize_config, value))
        if not isinstance(value, dict):
            return value
        for key in value.keys() & {"type", "constructor", "_scope_"}:
            if not isinstance(value[key], str) or not REGISTERED_NAME_PATTERN.fullmatch(value[key]):
                raise InputError(f"{self.path} is rejected: loading it would run code ({key}={value[key]}).")
        return {key: self._sanitize_config(item) for key, item in value.items() if key != "init_cfg"}


def get_encoder_configs(model_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the components of a model's config that store an encoder's `architecture`, by their keys."""
    return {
        key: component
        for key, component in model_config.items()
        if isinstance(component, Mapping) and component.get("architecture")
    }


def convert_to_builtin_types(value: Any) -> Any:
    """Recursively convert `value` to the types that `weights_only=True` loads, with its tensors on the CPU."""
    if isinstance(value, torch.Tensor):
        return value.detach().cpu()
    if isinstance(value, Mapping):
        return {key: convert_to_builtin_types(item) for key, item in value.items()}
    if isinstance(value, tuple):
        return tuple(map(convert_to_builtin_types, value))
    if isinstance(value, list):
        return list(map(convert_to_builtin_types, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def _verify_checksums(path: StrPath) -> None:
    """Verify the CRCs of the zip archive, which torch writes but never checks."""
    expanded_path = Path(path).expanduser()
    if zipfile.is_zipfile(expanded_path):
        with zipfile.ZipFile(expanded_path) as archive:
            if archive.testzip():
                raise InputError(f"{path} is damaged: its contents do not match their checksums.")
