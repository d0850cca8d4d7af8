"""Saving a run's checkpoints, and loading them to resume, to initialize a new run or to test.

A run never overwrites the results of an earlier one, and resumes only if its settings are unchanged.
"""

import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout
from mmaction.registry import HOOKS
from mmengine import Config
from mmengine.dist import all_gather_object, is_main_process, master_only
from mmengine.hooks import Hook
from mmengine.model import is_model_wrapper
from mmengine.runner import BaseLoop, Runner

from ..checkpoint import FORMAT_VERSION, Checkpoint
from ..compat import get_config_dump_path
from ..data.datasets import SeededDataset
from ..data.validation import check_same_classes
from ..errors import InputError
from ..models.encoders import get_encoder_architectures
from ..models.weights import check_state_dict_shapes, convert_weights, extract_backbone_weights, load_state_dict_strict
from ..utils.files import StrPath, remove_partial_files, write_text
from ..utils.portability import format_command
from .config_checks import make_unsupported_error

MAX_LISTED_CHANGES = 10


@HOOKS.register_module()
class ResumableCheckpointHook(Hook):
    """Writes `epoch_N.pth` for a `StagedTrainLoop`. It deletes an old checkpoint only after the new one is complete.

    Args:
        interval: Epochs between checkpoints. The last epoch of each stage is always saved.
        max_keep_ckpts: The number of checkpoints to keep, or -1 for all.
    """

    priority = "VERY_LOW"  # Runs after the schedulers have stepped.

    def __init__(self, interval: int = 1, max_keep_ckpts: int = 2) -> None:
        if interval < 1 or max_keep_ckpts == 0:
            raise InputError(
                f"interval and max_keep_ckpts must be positive, got {interval=}, {max_keep_ckpts=}. "
                "To keep all checkpoints, set max_keep_ckpts=-1."
            )
        self.interval = interval
        self.max_keep_ckpts = max_keep_ckpts

    def before_run(self, runner: Runner) -> None:
        loop = runner._train_loop  # During a test, this is still a config.
        if isinstance(loop, BaseLoop) and not hasattr(loop, "stages"):
            raise make_unsupported_error(
                type(loop).__name__, "the hooks need IncrementalTrainLoop or PairedTrainLoop as train_cfg."
            )

    @master_only
    def after_train_epoch(self, runner: Runner) -> None:
        epoch = runner.epoch + 1
        is_due = epoch % self.interval == 0 or epoch == runner.train_loop.stage.end_epoch
        if not is_due:
            return
        name = f"epoch_{epoch}.pth"
        save_checkpoint(runner, name, epoch, within_stage=True)
        # mmengine's CheckpointHook writes this file too, and third-party scripts read it.
        write_text(Path(runner.work_dir, "last_checkpoint"), str(Path(runner.work_dir, name)))
        if self.max_keep_ckpts > 0:
            paths = list_checkpoints(runner.work_dir, "epoch")
            saved_paths = [path for saved_epoch, path in paths.items() if saved_epoch <= epoch]
            for path in saved_paths[: -self.max_keep_ckpts]:
                path.unlink()


def unwrap_model(runner: Runner) -> Any:
    """Return the runner's model without its distributed wrapper."""
    return runner.model.module if is_model_wrapper(runner.model) else runner.model


@master_only
def save_checkpoint(runner: Runner, file_name: str, epoch: int, *, within_stage: bool) -> None:
    """Write the model and the state of the `StagedTrainLoop` to `file_name` in the work directory.

    Args:
        epoch: The number of completed epochs.
        within_stage: Include the state that is needed to resume in the middle of a stage.
    """
    loop = runner.train_loop
    meta = dict(format_version=FORMAT_VERSION, epoch=epoch, iter=runner.iter, seed=loop.seed)
    meta.update(cfg=loop.config_text, config=runner.cfg.to_dict(), dataset_meta=loop.dataset.metainfo)
    # Storing each encoder's architecture lets the checkpoint load without the model hub.
    for component, architecture in get_encoder_architectures(unwrap_model(runner)).items():
        meta["config"]["model"][component]["architecture"] = architecture
    contents = dict(meta=meta, state_dict=unwrap_model(runner).state_dict(), **loop.state_dict(within_stage))
    runner.call_hook("before_save_checkpoint", checkpoint=contents)
    Checkpoint(Path(runner.work_dir, file_name), contents).write()


def list_checkpoints(directory: StrPath, prefix: str) -> dict[int, Path]:
    """Return the paths `{prefix}_{N}.pth` in `directory`, keyed by N in increasing order.

    Example:
        >>> for name in ("task_10.pth", "task_2.pth", "epoch_1.pth"):
        ...     Path(name).touch()
        >>> list(list_checkpoints(".", "task"))
        [2, 10]
    """
    paths = []
    for path in Path(directory).glob("*.pth"):
        if match := re.fullmatch(rf"{prefix}_([0-9]+)\.pth", path.name):
            paths.append((int(match[1]), path))
    return dict(sorted(paths))


def disable_runner_loading(runner: Runner) -> str | None:
    """Stop the runner from loading its checkpoint, because it would only log mismatched weights and continue.

    Returns:
        The path of that checkpoint, which the caller must load, or None if there is none.
    """
    checkpoint_path = runner._load_from
    runner._load_from = None
    runner._has_loaded = True
    return checkpoint_path


def load_model_weights(runner: Runner, checkpoint: Checkpoint) -> None:
    """Load the checkpoint's weights into the runner's model strictly. Any mismatch raises an `InputError`."""
    runner.call_hook("after_load_checkpoint", checkpoint=checkpoint.contents)
    load_state_dict_strict(unwrap_model(runner), checkpoint.weights, checkpoint.path)
    runner.logger.info(f"Loaded {checkpoint.path}")


def get_initial_weights_path(runner: Runner) -> str | None:
    """Return the `load_from` of a new run.

    `--resume` clears that setting even if there is nothing to resume, so it is then read again from the config file.
    """
    if runner._resume and runner.cfg.filename:
        return Config.fromfile(runner.cfg.filename).get("load_from")
    return runner._load_from


def load_initial_weights(runner: Runner, checkpoint: Checkpoint) -> None:
    """Load the initial weights of a new run: the whole backbone, and any other tensor whose name and shape match."""
    model = unwrap_model(runner)
    checkpoint = checkpoint.replace_weights(convert_weights(model, checkpoint.weights))
    check_state_dict_shapes(model.backbone.state_dict(), extract_backbone_weights(checkpoint.weights), checkpoint.path)
    weights = dict(model.state_dict())
    for name, tensor in checkpoint.weights.items():
        if name in weights and weights[name].shape == tensor.shape:
            weights[name] = tensor
    load_model_weights(runner, checkpoint.replace_weights(weights))


def load_test_checkpoint(
    runner: Runner, checkpoint_path: str, dataset: SeededDataset, allow_trained: bool
) -> Checkpoint:
    """Load a checkpoint strictly, after checking that its classes match `dataset` and that no test clip has leaked.

    Args:
        allow_trained: Skip the check for test clips that the checkpoint was trained on.
    """
    checkpoint = Checkpoint.read(checkpoint_path, allow_upstream=True)
    if Path(checkpoint_path).resolve().parent == Path(runner.work_dir).resolve():
        _restore_config_dump(runner, checkpoint)
    check_same_classes(checkpoint.classes, dataset.metainfo["classes"], checkpoint_path)
    if not allow_trained:
        hint = (
            "It may have been in another split or in the other view. "
            "To score it anyway, set test_cfg.allow_trained=True."
        )
        checkpoint.record.check_leakage(dataset.split, "raise", model_name=checkpoint_path, hint=hint)
    load_model_weights(runner, checkpoint)
    return checkpoint


def find_resume_checkpoint(runner: Runner) -> Checkpoint | None:
    """Return the checkpoint to resume from, or None for a new run.

    Raises:
        InputError: The run would overwrite earlier results, the checkpoint is from `fit` or `learn`, or the ranks find
            different checkpoints.
    """
    directory = Path(runner.work_dir)
    latest_paths = _find_latest_checkpoints(directory)
    has_explicit_path = runner._resume and runner._load_from  # As in `--resume epoch_3.pth`.
    if has_explicit_path:
        candidates = [Path(runner._load_from)]
    elif runner._resume:
        candidates = latest_paths
    else:
        candidates = []
    if not any(path.resolve().parent == directory.resolve() for path in candidates):
        _check_work_directory_unused(runner, latest_paths)

    checkpoints = [Checkpoint.read(path) for path in candidates]
    for checkpoint in checkpoints:
        if not checkpoint.is_from_training_run:
            raise InputError(
                f"{checkpoint.path} belongs to no run that can be resumed. Use `bgdebias learn` to update its model."
            )
    resume_checkpoint = max(checkpoints, key=attrgetter("epoch", "stages_done"), default=None)
    if has_explicit_path and resume_checkpoint and latest_paths:
        _check_no_later_checkpoint(runner, resume_checkpoint, latest_paths)

    name = Path(resume_checkpoint.path).name if resume_checkpoint else None
    if len(set(all_gather_object(name))) > 1:
        raise InputError(f"The processes see different checkpoints in {directory}. To resume, all nodes must share it.")
    return resume_checkpoint


def _find_latest_checkpoints(directory: Path) -> list[Path]:
    """Return the paths of the last `task_N.pth`, the last `epoch_N.pth` and `final.pth`, omitting missing ones."""
    latest_paths = []
    for prefix in ("task", "epoch"):
        if paths := list_checkpoints(directory, prefix):
            latest_paths.append(paths[max(paths)])
    return latest_paths + list(directory.glob("final.pth"))


def _check_work_directory_unused(runner: Runner, latest_paths: Sequence[Path]) -> None:
    """Reject a work directory with results, for a run that does not resume from that directory's checkpoints."""
    directory = Path(runner.work_dir)
    if latest_paths:
        _restore_config_dump(runner, Checkpoint.read(latest_paths[0], allow_upstream=True))
        file_name, advice = latest_paths[0].name, "Add --resume without a path to continue it; to start a new run"
    elif (directory / "results.json").exists():
        file_name, advice = "results.json", "It has no checkpoint to resume"
    else:
        return
    raise InputError(
        f"{directory} holds the results of a run ({file_name}). {advice}, choose another --work-dir or delete this one."
    )


def _check_no_later_checkpoint(runner: Runner, resume_checkpoint: Checkpoint, latest_paths: Sequence[Path]) -> None:
    latest_checkpoint = max(map(Checkpoint.read, latest_paths), key=attrgetter("epoch"))
    if latest_checkpoint.epoch > resume_checkpoint.epoch:
        _restore_config_dump(runner, resume_checkpoint)
        raise InputError(
            f"Resuming from {resume_checkpoint.path} would write over the later {latest_checkpoint.path}. "
            "Choose another --work-dir."
        )


def reject_changed_settings(runner: Runner, resume_checkpoint: Checkpoint, changes: Sequence[str]) -> None:
    """Raise an `InputError` that lists `changes`, if there are any, with the command that resumes the original run."""
    if not changes:
        return
    _restore_config_dump(runner, resume_checkpoint)
    checkpoint_path = str(resume_checkpoint.path)
    change_list = "".join(f"\n  {change}" for change in changes[:MAX_LISTED_CHANGES])
    message = (
        f"Cannot resume from {checkpoint_path}, because the plan changed:{change_list}\nUndo that, or start a new run."
    )
    if dump_path := get_config_dump_path(runner):
        command = ["bgdebias", "train", str(dump_path), "--work-dir", runner.work_dir, "--resume", checkpoint_path]
        message += f" To resume with the run's own settings:\n  {format_command(command)}"
    raise InputError(message)


@contextmanager
def lock_work_directory(runner: Runner) -> Iterator[None]:
    """Lock the work directory against concurrent runs, and remove the partial files of interrupted writes.

    The operating system releases the lock however the process exits.
    """
    with ExitStack() as stack:
        if is_main_process():
            try:
                stack.enter_context(FileLock(Path(runner.work_dir, ".lock"), timeout=0))
            except Timeout as error:
                raise InputError(f"Another run is using {runner.work_dir}. Choose another --work-dir.") from error
            except (OSError, NotImplementedError):
                runner.logger.warning(f"{runner.work_dir} cannot be locked. Make sure that no other run uses it.")
            remove_partial_files(Path(runner.work_dir))
        yield


def _restore_config_dump(runner: Runner, checkpoint: Checkpoint) -> None:
    """Restore the work directory's config dump from `checkpoint`.

    The runner overwrites the dump as soon as it is constructed, even for a test or for a run that is then rejected.
    """
    text = checkpoint.meta.get("cfg")
    if text and (dump_path := get_config_dump_path(runner)):
        write_text(dump_path, text)
