"""Continuing a checkpoint with one more task under mmengine's runner.

`learn` takes this path for a method that trains with gradients, replays exemplars or augments its clips.
"""

import tempfile
import uuid
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

import torch
from mmengine import Config
from mmengine.device import get_device
from mmengine.runner import Runner

from ..checkpoint import Checkpoint
from ..config import CONFIG_DIRECTORY
from ..data import Clip, ClipTable, assign_blank_backgrounds, write_table
from ..engine.checkpointing import list_checkpoints
from ..engine.run_settings import remove_amp_keys
from ..errors import InputError
from ..inference import get_test_pipeline, prepare_for_inference
from ..utils.parallel import get_loader_worker_count


def find_exemplars(checkpoint: Checkpoint, directory: Path | None) -> list[Clip]:
    """Return the exemplars of `checkpoint`, with absolute paths.

    Args:
        directory: The directory that they were moved to. By default, the one that the checkpoint stores.

    Raises:
        InputError: A video is missing.
    """
    root = directory.absolute() if directory else Path(checkpoint.contents["exemplar_folder"])
    clips = [Clip.from_name(name, labels=(label,), split="train") for name, label in checkpoint.contents["exemplars"]]
    exemplars = ClipTable(root, [], clips).make_paths_absolute().clips
    if missing_paths := [clip.path for clip in exemplars if not Path(clip.path).exists()]:
        raise InputError(
            f"This method replays its exemplars, and {len(missing_paths)} of {len(exemplars)} are missing, such as "
            f"{missing_paths[0]}. Pass their new directory as --exemplars. A model from `fit` needs no old video."
        )
    return exemplars


def train_next_task(
    checkpoint: Checkpoint, config: Config, table: ClipTable, exemplars: list[Clip], device: str | None
) -> dict[str, Any]:
    """Train one more task in a temporary work directory.

    Args:
        config: The checkpoint's config, with a head that has all classes of `table`.
        table: The new task's clips, with absolute paths.
        exemplars: From `find_exemplars`.

    Returns:
        The contents of the resulting checkpoint.
    """
    with select_runner_device(device), tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory_name:
        work_directory = Path(directory_name)
        new_clips = [clip._replace(split="train") for clip in assign_blank_backgrounds(table).clips]
        write_table(work_directory / "videos.csv", ClipTable(Path(), table.classes, exemplars + new_clips))
        run_config = _make_run_config(config, work_directory)
        run_config["train_cfg"].update(
            checkpoint=str(Path(checkpoint.path).absolute()), exemplars=[clip.name for clip in exemplars]
        )
        runner = Runner.from_cfg(Config(run_config))
        for log_target in (runner.logger, *runner.logger.handlers):  # The WARNING level only hid the config dump.
            log_target.setLevel("INFO")
        runner.train()
        contents = Checkpoint.read(list(list_checkpoints(work_directory, "task").values())[-1]).contents
    del contents["settings"]  # The temporary run cannot be resumed.
    return contents


def select_runner_device(device: str | None) -> AbstractContextManager[Any]:
    """Return a context in which mmengine's runner trains on `device`. The runner always takes a GPU if there is one."""
    if device is None:
        return nullcontext()
    selected = prepare_for_inference(torch.nn.Linear(1, 1), device).weight.device
    if selected.type != get_device():
        raise InputError(
            f"--device {device}: this method is trained by mmengine's runner, which uses {get_device()} here. Omit "
            "--device or, to train on the CPU, set CUDA_VISIBLE_DEVICES=-1."
        )
    return torch.cuda.device(selected) if selected.type == "cuda" else nullcontext()


def _make_run_config(config: Config, work_directory: Path) -> dict[str, Any]:
    """Complete a checkpoint's `config` to that of a training run on `videos.csv` in `work_directory`."""
    dataset = dict(
        type="VideoTableDataset",
        ann_file=str(work_directory / "videos.csv"),
        data_root="",
        split="train",
        pipeline=config.train_dataloader.dataset.pipeline,
        multi_class=config.model.cls_head.get("multi_class", False),
    )
    run_config = Config.fromfile(CONFIG_DIRECTORY / "_base_/runtime.py").to_dict() | config.to_dict()
    run_config.update(
        train_dataloader=dict(
            batch_size=config.train_dataloader.batch_size, num_workers=get_loader_worker_count(), dataset=dataset
        ),
        test_dataloader=None,
        test_pipeline=get_test_pipeline(config),
        work_dir=str(work_directory),
        randomness=dict(seed=0),
        log_level="WARNING",
        experiment_name=uuid.uuid4().hex,
    )
    run_config["train_cfg"].update(type="ContinuedTrainLoop", holdout=None, start_from=None, pool_without=None)
    run_config["default_hooks"].update(incremental=dict(type="IncrementalHook"), checkpoint=None)
    optim_wrapper = run_config["optim_wrapper"]
    if optim_wrapper.get("type") == "AmpOptimWrapper" and not torch.cuda.is_available():
        run_config["optim_wrapper"] = remove_amp_keys(optim_wrapper, remove_dtype=True)
    return run_config
