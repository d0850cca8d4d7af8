"""The training loops of class-incremental learning, after section 4.3 of Nguyen et al. (2024).

Each task has a main stage on its new videos and the exemplars. From task 1, an optional class-balanced fine-tuning
stage on the exemplars alone follows, as in PODNet (Douillard et al., ECCV 2020).
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal

from mmaction.registry import LOOPS, TASK_UTILS
from mmengine.dataset import Compose
from mmengine.runner import Runner
from torch import nn

from ..checkpoint import Checkpoint
from ..data import Clip, ClipTable, split_holdout
from ..data.names import normalize_path
from ..engine import Schedule, StagedTrainLoop
from ..engine.checkpointing import get_initial_weights_path, load_model_weights, unwrap_model
from ..engine.config_checks import make_unsupported_error
from ..engine.dataloading import seed_torch
from ..engine.run_settings import compute_method_digest
from ..errors import InputError
from ..evaluation.incremental_results import TaskResult
from ..utils.files import read_lines
from ..utils.portability import format_command
from .config_checks import build_dataset, check_backbone_outputs, check_input_format, check_runner
from .evaluation_loops import IncrementalValLoop
from .feature_extraction import FeatureExtractor
from .memory import ExemplarMemory, by_class
from .tasks import Task, TaskStage, plan_stages, plan_tasks, split_classes


@LOOPS.register_module()
class IncrementalTrainLoop(StagedTrainLoop):
    """Learns the classes of a dataset task by task. `IncrementalHook` does the work between stages.

    Args:
        base_classes, classes_per_task: The number of classes in task 0 and in each later task.
        max_epochs: Epochs per stage. The optimizer and the schedulers are rebuilt for each stage.
        global_batch_size: Clips per optimizer step, over all processes and micro-batches.
        feature_pipeline: The pipeline that loads clips for herding and for the class means.
        class_order_seed: The seed of the class order, independent of the training seed.
        memory: The config of an `ExemplarMemory`. None keeps no exemplars, which disables fine-tuning and the
            nearest-mean-of-exemplars (NME) classifier.
        later_tasks: Overrides of `max_epochs`, `optim_wrapper` and `param_scheduler` after task 0.
        finetune: Further overrides for fine-tuning, and `freeze_backbone`. None omits fine-tuning.
        holdout: The fraction of each class's training groups to hold out and evaluate on, for hyperparameter
            selection. The test split is then not read.
        start_from: The `task_0.pth` of another run, which replaces the training of task 0. A relative path is first
            looked up in the work directory.
        debias_from: The first task in which the pipeline's `BackgroundDebias` and `ActorSwap` are enabled. None
            disables them, 1 trains task 0 without them as the paper does, and "auto" leaves each as configured.
        pool_without: A file with one video path per line. These videos are excluded from the background pool.
        views: For a closed-form head, the number of augmented views of each video in addition to the one from
            `feature_pipeline`. They come from the training pipeline without RandAugment.
        view_blend: The probability that such a view is blended with a background.
    """

    stage: TaskStage
    stages: Sequence[TaskStage]

    def __init__(
        self,
        runner: Runner,
        dataloader: Mapping[str, Any],
        base_classes: int,
        classes_per_task: int,
        max_epochs: int,
        global_batch_size: int,
        feature_pipeline: Sequence[dict[str, Any]],
        class_order_seed: int = 1000,
        memory: dict[str, Any] | None = None,
        later_tasks: Mapping[str, Any] | None = None,
        finetune: Mapping[str, Any] | None = None,
        holdout: float | None = None,
        start_from: str | None = None,
        debias_from: int | Literal["auto"] | None = "auto",
        pool_without: str | None = None,
        views: int = 0,
        view_blend: float = 0.5,
    ) -> None:
        check_runner(runner)
        model = unwrap_model(runner)
        dataset = build_dataset(runner, dataloader["dataset"])
        self.holdout_clips: list[Clip] = []
        if holdout:
            training_clips, self.holdout_clips = split_holdout(dataset.split.clips, holdout)
            dataset = dataset.select_clips(training_clips)
        self.feature_pipeline_config = feature_pipeline
        self.feature_pipeline = Compose(feature_pipeline)
        self.augmented_view_count = views
        self.view_pipeline = _build_view_pipeline(dataloader["dataset"]["pipeline"], blend_probability=view_blend)
        check_input_format(model, self.feature_pipeline.transforms)
        check_backbone_outputs(model, dataset, self.feature_pipeline)

        self.class_order_seed, self.debias_from = class_order_seed, debias_from
        self.pool_exclusions = _read_pool_exclusions(pool_without, dataset.split) if pool_without else set()
        self.memory: ExemplarMemory = TASK_UTILS.build(memory) if memory else ExemplarMemory(per_class=0)
        self.results: list[TaskResult] = []
        # A resumed run takes the digest from its checkpoint instead, because the initial weights may have moved.
        self.method_digest = compute_method_digest(runner.cfg, get_initial_weights_path(runner))
        self.tasks = self.build_tasks(dataset.split, base_classes, classes_per_task)

        finetune_overrides = dict(finetune or {})
        self.freeze_backbone = finetune_overrides.pop("freeze_backbone", False)
        base_schedule = Schedule(max_epochs, runner.optim_wrapper, runner.param_schedulers)
        incremental_schedule = base_schedule.apply_overrides(later_tasks or {})
        model.check_training_plan(base_schedule.max_epochs, incremental_schedule.max_epochs, memory is not None)
        if start_from and not max_epochs:
            raise InputError(
                "start_from replaces the training of task 0, but with max_epochs=0 this run trains nothing."
            )
        finetune_schedule = None if finetune is None else incremental_schedule.apply_overrides(finetune_overrides)
        stages = plan_stages(self.tasks, base_schedule, incremental_schedule, finetune_schedule)
        super().__init__(runner, dataloader, dataset, stages, global_batch_size)
        self.start_from = start_from
        if start_from:
            if Path(runner.work_dir, start_from).is_file():
                self.start_from = str(Path(runner.work_dir, start_from))
            self.skip_backbone_initialization()

    def build_tasks(self, train_table: ClipTable, base_classes: int, classes_per_task: int) -> list[Task]:
        """Return all tasks of the run, in order."""
        task_labels = split_classes(len(train_table.classes), base_classes, classes_per_task, self.class_order_seed)
        return plan_tasks(train_table, task_labels, self.memory)

    def run(self) -> nn.Module:
        val_loop = self.runner.val_loop
        if val_loop is not None and not isinstance(val_loop, IncrementalValLoop):
            raise make_unsupported_error(
                type(val_loop).__name__, "it would test on classes not yet seen. Use IncrementalValLoop."
            )
        return super().run()

    def begin_run(self) -> None:
        if self.start_from:
            self._load_base_task(Checkpoint.read(self.start_from))
        else:
            super().begin_run()
            self.model.cls_head.reset_classes()

    def _load_base_task(self, checkpoint: Checkpoint) -> None:
        if len(checkpoint.results) != 1 or checkpoint.is_mid_task or not checkpoint.is_from_training_run:
            raise InputError(f"start_from must be a task_0.pth, which {self.start_from} is not.")
        if changes := self.tasks[0].list_changes_since(checkpoint.contents["tasks"][0]):
            raise InputError(f"Cannot start from {self.start_from}: its {changes[0]}.")
        load_model_weights(self.runner, checkpoint)
        self.merge_training_record(checkpoint)
        # Task 0 counts as trained but not finalized, so this run applies its own memory and evaluation.
        self._epoch, self._iter = self.stages[0].end_epoch, self.count_steps(self.stages[0])

    def begin_stage(self) -> Any:
        stage, task = self.stage, self.stage.task
        if self._epoch == stage.start_epoch and not stage.is_finetune:
            seed_torch(self.seed, task.index)
            self.model.begin_task(task.labels)
            if task.index > 0 and self.model.cls_head.imprints:
                for videos in by_class(task.videos):
                    self.model.cls_head.imprint_proxies(videos[0].label, self.make_feature_extractor().features(videos))
        self.model.freeze_backbone(stage.is_finetune and self.freeze_backbone)

        videos = self.memory.videos if stage.is_finetune else self.get_available_videos(task)
        self.runner.logger.info(f"{stage.name}: {len(videos)} videos, {self.count_steps(stage)} steps")
        return self.dataset.select_clips(
            videos, pool=self.get_pool_videos(task), reduced=self.memory.reduced, debias=self.get_debias_override(task)
        )

    def get_debias_override(self, task: Task) -> bool | None:
        """Return whether `debias_from` enables debiasing in `task`, or None if it leaves the pipeline as configured."""
        if self.debias_from == "auto":
            return None
        return self.debias_from is not None and task.index >= self.debias_from

    def get_available_videos(self, task: Task) -> list[Clip]:
        """Return the videos that `task` may train on: its own, and the exemplars of earlier tasks."""
        task_videos = set(task.videos)
        return task.videos + [video for video in self.memory.videos if video not in task_videos]

    def get_pool_videos(self, task: Task) -> list[Clip]:
        """Return the videos of the task's background pool. An exemplar that is not stored whole has no background."""
        reduced = self.memory.reduced.keys() - {video.name for video in task.videos}
        return [
            clip
            for clip in self.get_available_videos(task)
            if clip.name not in reduced and clip.path not in self.pool_exclusions
        ]

    def make_feature_extractor(self) -> FeatureExtractor:
        """Return a `FeatureExtractor` for the current model and exemplar memory."""
        return FeatureExtractor(
            self.model,
            self.dataset,
            self.feature_pipeline,
            self.worker_pool,
            self.micro_batch_size,
            self.memory.reduced,
        )

    def get_restart_options(self) -> list[str]:
        """Lower the learning rate of the current kind of stage. After task 0, also reuse its checkpoint."""
        (lr_option,) = super().get_restart_options()
        if self.stage.task.index == 0:
            return [lr_option]
        config_key = "finetune" if self.stage.is_finetune else "later_tasks"
        base_checkpoint_path = Path(self.runner.work_dir, "task_0.pth")
        options = [f"train_cfg.{config_key}.{lr_option}"]
        # --cfg-options strips spaces from a value, and parses commas and brackets as a list.
        if base_checkpoint_path.is_file() and not re.search(r"[\s,()\[\]]", str(base_checkpoint_path)):
            options.append(f"train_cfg.start_from={base_checkpoint_path}")
        return options

    def list_changes_since(self, checkpoint: Checkpoint) -> list[str]:
        """Also compare the tasks that have begun. A later task may change, for example to drop a corrupt video."""
        changes = super().list_changes_since(checkpoint)
        if changes:
            return changes
        for task, fingerprint in zip(self.tasks, checkpoint.contents.get("tasks", ()), strict=False):
            changes += task.list_changes_since(fingerprint)
        return changes

    def state_dict(self, within_stage: bool) -> dict[str, Any]:
        state = super().state_dict(within_stage)
        state["tasks"] = [task.compute_fingerprint() for task in self.tasks[: self.stage.task.index + 1]]
        state["exemplars"] = [(video.name, video.label) for video in self.memory.videos]
        state["exemplar_folder"] = str(self.dataset.split.root_directory.absolute()) if self.memory.videos else ""
        state["kept"] = self.memory.reduced
        state["results"] = self.results
        state["method"] = self.method_digest
        state["observed"] = [observer.observed for observer in self.model.observers]
        if within_stage and self.model.teacher is not None:
            state["teacher"] = self.model.teacher.state_dict()
        return state

    def load_state_dict(self, checkpoint: Checkpoint) -> None:
        super().load_state_dict(checkpoint)
        stored = checkpoint.contents
        videos_by_name = {video.name: video for video in self.dataset.split.clips}
        self.memory.videos = [videos_by_name[name] for name, _ in stored["exemplars"]]
        self.memory.reduced = stored["kept"]
        self.results = checkpoint.results
        self.method_digest = stored["method"]
        self.model.restore_observed(checkpoint.observed)
        if "teacher" in stored:
            self.model.make_teacher(stored["teacher"])


@LOOPS.register_module()
class ContinuedTrainLoop(IncrementalTrainLoop):
    """Trains one more task on top of a finished checkpoint. `bgdebias learn` runs it for gradient-trained methods.

    The dataset must list the checkpoint's classes first, and contain its exemplars and the new videos.

    Args:
        checkpoint: The path of the checkpoint to continue.
        exemplars: The name in the dataset of each of the checkpoint's exemplars, in the checkpoint's order.
    """

    def __init__(
        self, runner: Runner, dataloader: Mapping[str, Any], checkpoint: str, exemplars: list[str], **kwargs: Any
    ) -> None:
        self.source_checkpoint, self.exemplar_names = Checkpoint.read(checkpoint), exemplars
        super().__init__(runner, dataloader, **kwargs)
        self.skip_backbone_initialization()

    def build_tasks(self, train_table: ClipTable, base_classes: int, classes_per_task: int) -> list[Task]:
        """Return the checkpoint's tasks without their videos, then one task with all videos that are not exemplars."""
        exemplars = set(self.exemplar_names)
        tasks = []
        for index, result in enumerate(self.source_checkpoint.results):
            labels = [train_table.classes.index(name) for name in result["classes"]]
            tasks.append(Task(index, labels, result["classes"], videos=[], exemplar_count=len(exemplars)))

        videos = [video for video in train_table.clips if video.name not in exemplars]
        old_labels = {label for task in tasks for label in task.labels}
        new_labels = sorted({label for video in videos for label in video.labels} - old_labels)
        new_classes = [train_table.classes[label] for label in new_labels]
        new_exemplar_count = sum(self.memory.quota(train_table, class_videos) for class_videos in by_class(videos))
        return [*tasks, Task(len(tasks), new_labels, new_classes, videos, len(exemplars) + new_exemplar_count)]

    def format_divergence_advice(self) -> str:
        """Advise full retraining, because `learn` takes its settings from the checkpoint and cannot override them."""
        lr_option = format_command(self.get_restart_options()[:1])
        return f"The model is unchanged. Train on all classes with `bgdebias train`, and --cfg-options {lr_option}"

    def begin_run(self) -> None:
        """Load the source checkpoint as if this run had written it, and were resuming before the new task."""
        padded_weights = self.source_checkpoint.pad_weights(self.model)
        load_model_weights(self.runner, self.source_checkpoint.replace_weights(padded_weights))

        stored = dict(self.source_checkpoint.contents)
        stored.pop("loss_scaler", None)  # It may come from a GPU run, and this run may have no GPU.
        old_names = [name for name, _ in stored["exemplars"]]
        new_names = dict(zip(old_names, self.exemplar_names, strict=True))
        stages_done = next(index for index, stage in enumerate(self.stages) if stage.task is self.tasks[-1])
        stored.update(
            meta=dict(epoch=self.stages[stages_done].start_epoch, iter=0, seed=self.seed),
            stages_done=stages_done,
            exemplars=[(name, None) for name in self.exemplar_names],
            kept={new_names[name]: reduced_exemplar for name, reduced_exemplar in stored["kept"].items()},
        )
        self.load_state_dict(Checkpoint(self.source_checkpoint.path, stored))


def _build_view_pipeline(transform_configs: Sequence[dict[str, Any]], blend_probability: float) -> Compose:
    """Build the training pipeline with `BackgroundDebias` set to `blend_probability` and without its RandAugment."""
    modified_configs = []
    for config in transform_configs:
        if config["type"] == "BackgroundDebias":
            config = {**config, "prob": blend_probability, "randaug": None}
        modified_configs.append(config)
    return Compose(modified_configs)


def _read_pool_exclusions(list_path: str, train_table: ClipTable) -> set[str]:
    """Read the video paths in the `pool_without` file, which must be empty or name at least one training video."""
    paths = {normalize_path(line) for line, _ in read_lines(Path(list_path))}
    if paths and paths.isdisjoint(video.path for video in train_table.clips):
        raise InputError(f"{list_path} names no training video. They have names like {train_table.clips[0].path}.")
    return paths
