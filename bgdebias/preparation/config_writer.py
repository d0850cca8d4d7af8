"""Generate the training configs of a prepared dataset.

Their base configs are copied into the output directory, so that they do not depend on this installation.
"""

import logging
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmengine import Config

from ..config import CONFIG_DIRECTORY
from ..data import Clip, ClipTable
from ..data.readers.loading import SKIPPED_CLIPS_FILE
from ..errors import InputError
from ..models.weights import fetch_weights
from ..utils.files import check_output_paths, write_text
from ..utils.parallel import get_loader_worker_count
from ..utils.portability import get_relative_path

logger = logging.getLogger(__name__)

CONFIG_FILES = ("classifier.py", "incremental.py", "incremental_paper.py", "paired.py")
BASE_FILES = ("_base_/encoder.py", "_base_/paper.py", "_base_/pairs.py")
UNFINISHED_MARKER = ".unfinished"  # Exists in the output directory until `prepare` has succeeded.
MAX_INCREMENTAL_TASK_COUNT = 5  # The default limit on the number of tasks after the base task.

# Defines `here`, the config's own directory, and `data_root`, for the expressions in the rest of the config.
CONFIG_HEADER = """\
# {comment}
_base_ = ["_base_/{base}"]
import os
import sys

here = \"""{{{{ fileDirname }}}}/\"""
data_root = os.environ.get("BGDEBIAS_DATA") or {root!r}
env_cfg = dict(mp_cfg=dict(mp_start_method="fork" if sys.platform == "linux" else "spawn"))
"""
PANAF_BASELINE_BODY = """\
view = os.environ.get("BGDEBIAS_VIEW", "disjoint")
dataset = dict(
    data_root={video_directory},
    ann_file=here + view + ".csv",
    view=view,
    background={background!r},
)
train_dataloader = dict(dataset=dataset)
test_dataloader = dict(dataset=dataset)
"""
PANAF_LATENT_CONFIG = """\
# The paper's main experiment: latent subtraction with the linear schedule.
_base_ = ["baseline.py"]

model = dict(type="LatentSubtractionRecognizer")
"""


class PythonExpression(str):
    """Source code in a config. mmengine writes a string by its `repr`, which this class returns without quotes."""

    def __repr__(self) -> str:
        return str(self)


def make_config_relative_path(name: str) -> PythonExpression:
    """Make an expression for the file `name` in the config's own directory, which stays valid if that is moved."""
    return PythonExpression(f"here + {name!r}")


def make_root_relative_path(directory: Path, root: Path) -> PythonExpression:
    """Make an expression for `directory` relative to `root`, which is the config's variable `data_root`."""
    if directory == root:
        return PythonExpression("data_root")
    return PythonExpression(f"os.path.join(data_root, {get_relative_path(directory, root).as_posix()!r})")


class TaskSizes(NamedTuple):
    """The class counts of incremental learning, named as in `train_cfg`: in task 0, and in each later task."""

    base_classes: int
    classes_per_task: int


class BaseConfig(NamedTuple):
    """A config that generated ones inherit from, and its file name in `_base_/`."""

    name: str
    config: Config


@dataclass(frozen=True)
class PreparedDataset:
    """The properties of a dataset from which its configs are generated.

    Attributes:
        root: The default of `BGDEBIAS_DATA`.
        train, test: The dataset config of each split, without a pipeline.
        clips: The clips of both splits, with absolute paths.
        tasks: The task sizes, if a benchmark's protocol sets them.
    """

    root: Path
    train: dict[str, Any]
    test: dict[str, Any]
    num_classes: int
    multi_label: bool
    clips: list[Clip]
    tasks: TaskSizes | None = None

    @classmethod
    def from_table(cls, table: ClipTable, name: str, root: Path) -> "PreparedDataset":
        """Make the dataset for `table`, which is stored next to the configs in the file `name`."""
        dataset_config = dict(
            type="VideoTableDataset",
            ann_file=make_config_relative_path(name),
            data_root=make_root_relative_path(table.root_directory, root),
        )
        return cls(
            root,
            train=dict(dataset_config, split="train", multi_class=table.is_multi_label),
            test=dict(dataset_config, split="test", multi_class=table.is_multi_label),
            num_classes=len(table.classes),
            multi_label=table.is_multi_label,
            clips=[clip for clip in table.make_paths_absolute().clips if clip.split != "val"],
        )

    def get_task_sizes(self) -> dict[str, int]:
        """Return the task sizes for `train_cfg`. By default, task 0 has half of the classes."""
        if self.tasks:
            return self.tasks._asdict()
        base_class_count = math.ceil(self.num_classes / 2)
        classes_per_task = max(1, math.ceil((self.num_classes - base_class_count) / MAX_INCREMENTAL_TASK_COUNT))
        return TaskSizes(base_class_count, classes_per_task)._asdict()


def claim_output_directory(output_directory: Path, output_names: Sequence[str], overwrite: bool) -> None:
    """Check that no earlier result would be overwritten, and mark `output_directory` as unfinished.

    Args:
        output_names: The files that will be written in addition to the configs.
        overwrite: Allow existing files. The list of skipped clips from an unfinished call is replaced regardless.

    Raises:
        InputError: An output file exists, and `overwrite` is False.
    """
    check_output_paths([output_directory / name for name in (*output_names, *CONFIG_FILES, *BASE_FILES)], overwrite)
    check_output_paths(
        [output_directory / SKIPPED_CLIPS_FILE], overwrite or (output_directory / UNFINISHED_MARKER).exists()
    )
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / UNFINISHED_MARKER).touch()


def _write_config(
    output_directory: Path,
    name: str,
    comment: str,
    base: BaseConfig,
    dataset: PreparedDataset,
    settings: Mapping[str, Any],
    **loader_options: Any,
) -> None:
    """Write the config `name`, with `settings` and the dataloaders for `dataset`, and write its `base`."""
    loaders = {}
    for split, dataset_config in dict(train=dataset.train, val=dataset.test, test=dataset.test).items():
        if loader := base.config.get(f"{split}_dataloader"):
            # The base keeps its pipeline. The generated config supplies the rest of the dataset.
            loader.dataset = {key: loader.dataset[key] for key in ("pipeline", "test_mode") if key in loader.dataset}
            loaders[f"{split}_dataloader"] = dict(
                num_workers=get_loader_worker_count(), **loader_options, dataset=dataset_config
            )
    for variable in ("data_root", "view"):
        base.config.pop(variable, None)
    body = Config(dict(**loaders, **settings, work_dir=make_config_relative_path(Path(name).stem))).pretty_text
    _write_config_files(output_directory / name, comment, base, dataset.root, body)


def _write_config_files(path: Path, comment: str, base: BaseConfig, root: Path, body: str) -> None:
    """Write `CONFIG_HEADER` and `body` to `path`, and `base` to the `_base_` directory next to it."""
    write_text(path.parent / "_base_" / base.name, base.config.pretty_text)
    write_text(path, CONFIG_HEADER.format(comment=comment, base=base.name, root=str(root)) + body)


def write_closed_form_configs(dataset: PreparedDataset, output_directory: Path, model: Mapping[str, Any]) -> None:
    """Write `classifier.py` and, for more than two classes, `incremental.py`. `model` is their model config."""
    base = BaseConfig("encoder.py", Config.fromfile(CONFIG_DIRECTORY / "_base_/encoder.py"))
    batch_size = 24 if torch.cuda.is_available() else 4

    def write_variant(name: str, title: str, sizes: Mapping[str, int]) -> None:
        comment = f"{title}, by bgdebias's own method on a frozen encoder."
        _write_config(
            output_directory, name, comment, base, dataset, dict(model=model, train_cfg=sizes), batch_size=batch_size
        )

    write_variant("classifier.py", "All classes at once", dict(base_classes=dataset.num_classes, classes_per_task=1))
    if dataset.num_classes > 2:
        write_variant("incremental.py", "The classes in tasks", dataset.get_task_sizes())


def write_incremental_paper_config(
    dataset: PreparedDataset, output_directory: Path, base_name: str, config: Config
) -> None:
    """Write `incremental_paper.py`. Its base is `config`, which was read from the shipped file `base_name`."""
    settings = dict(model=dict(cls_head=dict(num_classes=dataset.num_classes)), train_cfg=dataset.get_task_sizes())
    comment = f"The classes in tasks, by the method of Nguyen et al., 2024, at the size of {base_name}."
    _write_config(output_directory, "incremental_paper.py", comment, BaseConfig("paper.py", config), dataset, settings)


def write_paired_config(dataset: PreparedDataset, output_directory: Path, view: str) -> None:
    """Write `paired.py`. It uses the small TSM on any machine, since the paper's schedule does not suit small data."""
    config = use_active_frame_sampling(Config.fromfile(CONFIG_DIRECTORY / "fgbg/r18_ucf9.py"))
    overrides = dict(type="PairedVideoDataset", view=view, multi_class=True)
    paired_dataset = replace(dataset, train=dataset.train | overrides, test=dataset.test | overrides)
    model = dict(type="LatentSubtractionRecognizer", cls_head=dict(num_classes=dataset.num_classes))
    settings = dict(model=model, train_cfg=dict(max_epochs=30 if torch.cuda.is_available() else 10))
    comment = "Latent background subtraction (Brookes et al., 2025) on a small TSM."
    _write_config(output_directory, "paired.py", comment, BaseConfig("pairs.py", config), paired_dataset, settings)


def write_panaf_configs(
    output_directory: Path, root: Path, video_directory: Path, *, background: str, has_validation: bool
) -> None:
    """Write `baseline.py` and `paired.py` for PanAf-FGBG. `BGDEBIAS_VIEW` selects their table.

    Args:
        root: The directory of the download, which is the default of `BGDEBIAS_DATA`.
        background: As for `PairedVideoDataset`.
        has_validation: Whether every view has a validation split.
    """
    body = PANAF_BASELINE_BODY.format(
        video_directory=make_root_relative_path(video_directory, root), background=background
    )
    if has_validation:
        body += "val_dataloader = dict(dataset=dataset)\n"
    else:
        body += "val_dataloader = val_cfg = val_evaluator = None\n"
    comment = (
        "The 3D R50 baseline on PanAf-FGBG as `bgdebias prepare` found it. It is also the BGDEBIAS_BASE for the other "
        "methods."
    )
    base = BaseConfig("paper.py", Config.fromfile(CONFIG_DIRECTORY / "fgbg/slowonly_r50_panaf.py"))
    _write_config_files(output_directory / "baseline.py", comment, base, root, body)
    write_text(output_directory / "paired.py", PANAF_LATENT_CONFIG)


def fetch_config_weights(config_path: Path) -> None:
    """Download a config's pretrained weights, so that it can be trained offline. A failure is only logged."""
    model = Config.fromfile(config_path).model
    try:
        if weights := model.get("pretrained") or model.backbone.get("pretrained"):
            fetch_weights(weights)
    except InputError as error:
        logger.warning(f"{config_path.name} also needs its pretrained weights. {error}")


def use_active_frame_sampling(config: Config) -> Config:
    """Return a copy of `config` in which `SampleActiveFrames` replaces each `SampleFrames`."""

    def replace_sampler(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: replace_sampler(item) for key, item in value.items()}
        if isinstance(value, list):
            return [replace_sampler(item) for item in value]
        if isinstance(value, tuple):
            return tuple(replace_sampler(item) for item in value)
        return "SampleActiveFrames" if value == "SampleFrames" else value

    return Config(replace_sampler(config.to_dict()))
