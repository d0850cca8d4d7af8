"""The training loop, test loop and hook for foreground/background pairs (Brookes et al., CVPR 2025)."""

from collections import Counter
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from mmaction.registry import DATASETS, HOOKS, LOOPS
from mmengine.hooks import EMAHook, Hook
from mmengine.runner import Runner, TestLoop
from torch.utils.data import DataLoader

from ..checkpoint import Checkpoint
from ..data import Clip, format_split_summary, write_table
from ..data.training_record import hash_pairs
from ..data.validation import check_files
from ..engine import Schedule, Stage, StagedTrainLoop, checkpointing
from ..engine.checkpointing import disable_runner_loading, find_resume_checkpoint, load_test_checkpoint, unwrap_model
from ..engine.config_checks import check_evaluation_config, check_training_config
from ..engine.dataloading import make_test_loader
from ..engine.run_settings import get_run_settings
from ..errors import InputError
from ..models import ForegroundRecognizer
from ..models.backbones import check_num_segments
from .dataset import SPLIT_FILE_NAME, PairedVideoDataset, SavedSplit


@LOOPS.register_module()
class PairedTrainLoop(StagedTrainLoop):
    """Trains in one stage, and writes `final.pth`. The split table is saved next to it as `split.csv`.

    Args:
        global_batch_size: Pairs per optimizer step, over all processes and micro-batches.
        val_interval: Epochs between validations, if the config has a validation loop. They select no checkpoint.
    """

    prefetch_across_epochs = False  # `PairHook` enables or disables backgrounds at the start of each epoch.

    def __init__(
        self,
        runner: Runner,
        dataloader: Mapping[str, Any],
        max_epochs: int,
        global_batch_size: int,
        val_interval: int = 1,
    ) -> None:
        check_training_config(runner)
        if max_epochs == 0:
            raise InputError("max_epochs must be at least 1, got 0")
        if val_interval < 1:
            raise InputError(f"val_interval must be at least 1, got {val_interval}. Use --no-validate for none.")
        resume_checkpoint = find_resume_checkpoint(runner)
        saved_split = SavedSplit.from_checkpoint(resume_checkpoint) if resume_checkpoint else None
        dataset = _build_paired_dataset(runner, dataloader["dataset"], saved_split)
        val_config = runner._val_dataloader  # The runner builds the validation loader later, from this config.
        if saved_split and val_config and val_config["dataset"]["type"] == dataloader["dataset"]["type"]:
            runner._val_dataloader = dict(val_config, dataset=dict(val_config["dataset"], saved_split=saved_split))
        schedule = Schedule(max_epochs, runner.optim_wrapper, runner.param_schedulers)
        stage = Stage("train", start_epoch=0, sample_count=len(dataset), schedule=schedule)
        self.table_digest = hash_pairs(dataset.data_list)
        super().__init__(runner, dataloader, dataset, [stage], global_batch_size)
        self.val_interval = val_interval
        # The dataset has checked its own rows. Check the other splits too, before training starts.
        if dataset.background_source in ("auto", "paired"):
            check_files(dataset.table)
        test_dataset = (runner._test_dataloader or {}).get("dataset", {})
        if test_dataset.get("background") == "synthetic":
            DATASETS.build(dict(test_dataset, saved_split=saved_split))  # Rejects a row without a mask or boxes.
        if dataset.background_only and type(self.model) is not ForegroundRecognizer:
            raise InputError(f"background_only is for a ForegroundRecognizer, got {type(self.model).__name__}.")
        if self._initial_weights_path and hasattr(self.model, "streams"):
            raise InputError(
                f"A dual stream starts from model.streams, so load_from must be None. Got {self._initial_weights_path}."
            )

    def begin_run(self) -> None:
        super().begin_run()
        for checkpoint_path in getattr(self.model, "streams", ()):
            self.merge_training_record(Checkpoint.read(checkpoint_path, allow_upstream=True))
        self._save_split()

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        super().load_state_dict(checkpoint)
        if not Path(self.runner.work_dir, SPLIT_FILE_NAME).exists():  # The run resumes in another work directory.
            self._save_split()

    def _save_split(self) -> None:
        if self.runner.rank == 0:
            write_table(Path(self.runner.work_dir, SPLIT_FILE_NAME), self.dataset.table)

    def begin_stage(self) -> PairedVideoDataset:
        kind_counts = Counter(map(_get_background_kind, self.dataset.data_list))
        backgrounds = ", ".join(f"{count:,} {kind}" for kind, count in kind_counts.items())
        self.runner.logger.info(f"Classes: {', '.join(self.dataset.table.classes)}")
        self.runner.logger.info(
            f"The backgrounds in training: {backgrounds}\n{format_split_summary(self.dataset.table)}"
        )
        return self.dataset

    def list_changes_since(self, checkpoint: Checkpoint) -> list[str]:
        changes = super().list_changes_since(checkpoint)
        if checkpoint.contents.get("digest") != self.table_digest:
            changes.append(f"the training rows of the table differ from those in the run's {SPLIT_FILE_NAME}")
        return changes

    def state_dict(self, within_stage: bool) -> dict[str, Any]:
        return super().state_dict(within_stage) | dict(digest=self.table_digest)

    def end_run(self) -> None:
        if self.stages_done:
            checkpointing.save_checkpoint(self.runner, "final.pth", self._epoch, within_stage=False)
            self.runner.logger.info(f"The model is {Path(self.runner.work_dir, 'final.pth')}")

    def run_epoch(self) -> None:
        super().run_epoch()
        is_validation_due = self._epoch % self.val_interval == 0 or self._epoch == self._max_epochs
        if is_validation_due and self.runner.val_loop is not None:
            self.runner.val_loop.run()


@LOOPS.register_module()
class PairedTestLoop(TestLoop):
    """Tests a strictly loaded checkpoint on the split that its run saved.

    Args:
        allow_trained: Allow test videos that the checkpoint was trained on, as happens with the other view.
    """

    def __init__(
        self, runner: Runner, dataloader: Mapping[str, Any], allow_trained: bool = False, **kwargs: Any
    ) -> None:
        check_evaluation_config(runner)
        self.checkpoint_path, self.allow_trained = disable_runner_loading(runner), allow_trained
        saved_split = None
        if self.checkpoint_path:
            saved_split = SavedSplit.from_checkpoint(Checkpoint.read(self.checkpoint_path, allow_upstream=True))
        dataset = _build_paired_dataset(runner, dataloader["dataset"], saved_split)
        super().__init__(runner, make_test_loader(dataloader, dataset), **kwargs)

    def run(self) -> dict[str, float]:
        if self.checkpoint_path:
            checkpoint = load_test_checkpoint(
                self.runner, self.checkpoint_path, self.dataloader.dataset, self.allow_trained
            )
            # The weights do not reveal whether the inputs were differences, so compare the settings.
            current_settings = get_run_settings(self.runner.cfg)
            trained_input = _format_input_kind(checkpoint.settings or current_settings)
            test_input = _format_input_kind(current_settings)
            if trained_input != test_input:
                raise InputError(
                    f"{self.checkpoint_path} was trained on {trained_input}, "
                    f"and this config would show it {test_input}."
                )
        return super().run()


@HOOKS.register_module()
class PairHook(Hook):
    """Sets alpha of `LatentSubtractionRecognizer` each epoch, and enables backgrounds only while the model uses them.

    Alpha depends only on the epoch, so it is the same on every rank and after a resume.
    """

    def before_train_epoch(self, runner: Runner) -> None:
        model = unwrap_model(runner)
        model.begin_epoch(runner.epoch, runner.max_epochs)
        for hook in runner.hooks:
            # The EMA copy of the model is the one that is saved. Alpha is set, not averaged.
            if isinstance(hook, EMAHook):
                hook.ema_model.module.begin_epoch(runner.epoch, runner.max_epochs)
                for name in getattr(model, "optional_state_keys", ()):
                    hook.ema_model.avg_parameters.pop(name, None)
        if hasattr(model, "alpha"):
            runner.message_hub.update_scalar("train/alpha", model.alpha)
        self._update_dataset(runner, runner.train_dataloader, training=True)

    def before_val(self, runner: Runner) -> None:
        self._update_dataset(runner, runner.val_dataloader, training=False)

    def before_test(self, runner: Runner) -> None:
        self._update_dataset(runner, runner.test_dataloader, training=False)

    def _update_dataset(self, runner: Runner, loader: DataLoader, training: bool) -> None:
        """Enable the dataset's backgrounds if the model needs them in the mode that the loop is about to set."""
        runner.model.train(training)
        if isinstance(loader.dataset, PairedVideoDataset):
            loader.dataset.set_backgrounds_enabled(unwrap_model(runner).needs_background)


def _build_paired_dataset(
    runner: Runner, config: Mapping[str, Any], saved_split: SavedSplit | None
) -> PairedVideoDataset:
    """Build a `PairedVideoDataset`, and check that it matches the runner's model and hooks."""
    if saved_split:
        config = dict(config, saved_split=saved_split)
    model, dataset = unwrap_model(runner), DATASETS.build(config)
    if not isinstance(model, ForegroundRecognizer) or not isinstance(dataset, PairedVideoDataset):
        raise InputError(
            "The paired loops need a PairedVideoDataset, and a ForegroundRecognizer or a subclass; got "
            f"{type(dataset).__name__} and {type(model).__name__}."
        )
    if not any(isinstance(hook, PairHook) for hook in runner.hooks):
        raise InputError("The paired loops need a PairHook among the config's hooks.")
    for name in ("num_classes", "multi_class"):
        if getattr(dataset, name) != getattr(model.cls_head, name):
            raise InputError(
                f"The dataset has {name}={getattr(dataset, name)}, "
                f"but model.cls_head has {getattr(model.cls_head, name)}."
            )
    check_num_segments(model, dataset.decoder.transforms)
    return dataset


def _get_background_kind(pair: Clip) -> str:
    """Return the source of a row's background, for the log."""
    if pair.background:
        return "paired"
    if pair.mask:
        return "masks"
    if pair.boxes:
        return "boxes"
    return "medians"


def _format_input_kind(settings: Mapping[str, str]) -> str:
    """Name the input of a model with these run settings, for an error message."""
    if "InputSubtraction" not in settings.get("model.type", ""):
        return "plain clips"
    return "absolute differences" if settings.get("model.absolute") == "True" else "signed differences"
