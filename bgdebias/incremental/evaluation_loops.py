"""Validation and test loops that evaluate on the classes that the model has seen so far."""

from collections.abc import Mapping, Sequence
from typing import Any

from mmaction.datasets import TenCrop, ThreeCrop
from mmaction.engine import VisualizationHook
from mmaction.registry import LOOPS
from mmengine.dataset import Compose
from mmengine.dist import all_gather_object
from mmengine.runner import BaseLoop, Runner, TestLoop, ValLoop, autocast

from ..data import Clip, LabeledVideoDataset
from ..data.training_record import TrainingRecord
from ..data.validation import check_disjoint, check_same_classes
from ..engine.checkpointing import disable_runner_loading, load_test_checkpoint, unwrap_model
from ..engine.config_checks import check_evaluation_config, make_unsupported_error
from ..engine.dataloading import make_test_loader
from ..errors import InputError
from ..evaluation import IncrementalAccuracy, summaries
from ..evaluation.classification import compute_site_overlap, format_site_overlap, get_cluster_ids
from ..inference import Batch, predict_batch
from .config_checks import build_dataset, check_input_format
from .detections import make_loader_reader

# Crops per frame of the multi-crop transforms. Every other transform yields one.
CROP_COUNTS = {TenCrop: 10, ThreeCrop: 3}


class SeenClassesLoop(BaseLoop):
    """The base of both loops. `dataset` covers all classes, and each `run` selects the videos of the seen ones."""

    mode: str  # "val" or "test", as in the names of the hook methods.

    def __init__(
        self, runner: Runner, dataloader: Mapping[str, Any], dataset: LabeledVideoDataset, **kwargs: Any
    ) -> None:
        self.loader_config, self.dataset = dataloader, dataset
        super().__init__(runner, make_test_loader(dataloader, dataset), **kwargs)

    @property
    def crop_count(self) -> int:
        """The number of crops that the pipeline takes of each frame."""
        return max(CROP_COUNTS.get(type(transform), 1) for transform in self.dataset.pipeline.transforms)

    @property
    def needs_frames(self) -> bool:
        """Whether to bypass the feature cache: for a hook that draws frames, or for half-precision evaluation."""
        return self.fp16 or any(isinstance(hook, VisualizationHook) and hook.enable for hook in self.runner.hooks)

    @property
    def last_metrics(self) -> Mapping[str, Any]:
        """The metrics of the last evaluation, on every rank. Empty if the evaluator has no `IncrementalAccuracy`."""
        metrics = [
            metric.classification_metrics
            for metric in self.evaluator.metrics
            if isinstance(metric, IncrementalAccuracy)
        ]
        if not metrics:
            return {}
        metrics_by_rank = all_gather_object(metrics[0])
        return metrics_by_rank[0]  # Only rank 0 computes the metrics.

    def get_seen_videos(self, tasks: Sequence[list[int]]) -> list[Clip]:
        """Return the videos that have a label in `tasks`, and those without any label."""
        seen_labels = {label for labels in tasks for label in labels}
        return [
            video for video in self.dataset.split.clips if seen_labels.intersection(video.labels) or not video.labels
        ]

    def check_tasks(self, tasks: Sequence[list[int]]) -> None:
        """Reject a task that has no evaluation video. `tasks` holds the labels of each task."""
        present_labels = {label for video in self.dataset.split.clips for label in video.labels}
        for task_index, labels in enumerate(tasks):
            if present_labels.isdisjoint(labels):
                classes = [self.dataset.split.classes[label] for label in labels]
                raise InputError(f"Task {task_index} has no videos to evaluate on: none is of the classes {classes}.")

    def run(self) -> dict[str, float]:
        model = unwrap_model(self.runner)
        tasks = model.cls_head.tasks
        self.check_tasks(tasks)
        steps, videos = self.loader_config["dataset"]["pipeline"], self.get_seen_videos(tasks)
        # References come from the whole split, so that a video has the same features after every task.
        reader = make_loader_reader(steps, model, self.dataset.split, videos, caches_features=not self.needs_frames)
        selection = self.dataset.select_clips(videos, pipeline=reader)
        selection.compute_fingerprints()  # Raises if a video has changed, so all tasks are scored on the same files.
        self.dataloader = make_test_loader(self.loader_config, selection)
        self.evaluator.dataset_meta = {
            **self.dataset.metainfo,
            "tasks": tasks,
            "groups": get_cluster_ids(selection.data_list),
        }
        return super().run()

    def run_iter(self, idx: int, data_batch: Batch) -> None:
        """Evaluate one batch as mmengine does, but through the inference code that `predict` uses."""
        runner = self.runner
        runner.call_hook(f"before_{self.mode}_iter", batch_idx=idx, data_batch=data_batch)
        with autocast(enabled=self.fp16):
            outputs = predict_batch(unwrap_model(runner), data_batch, self.dataset.split.classes)
        self.evaluator.process(data_samples=outputs, data_batch=data_batch)
        runner.call_hook(f"after_{self.mode}_iter", batch_idx=idx, data_batch=data_batch, outputs=outputs)


@LOOPS.register_module()
class IncrementalValLoop(SeenClassesLoop, ValLoop):
    """Evaluates after each task, on the videos of `val_dataloader`, or with its pipeline on `train_cfg.holdout`."""

    mode = "val"

    def __init__(self, runner: Runner, dataloader: Mapping[str, Any], **kwargs: Any) -> None:
        train_loop = runner.train_loop
        if not hasattr(train_loop, "tasks"):
            raise make_unsupported_error(
                type(train_loop).__name__, "IncrementalValLoop needs IncrementalTrainLoop as train_cfg."
            )
        if train_loop.holdout_clips:
            dataset = train_loop.dataset.select_clips(
                train_loop.holdout_clips, pipeline=Compose(dataloader["dataset"]["pipeline"])
            )
            check_input_format(train_loop.model, dataset.pipeline.transforms)
        else:
            dataset = build_dataset(runner, dataloader["dataset"])
            check_same_classes(train_loop.dataset.split.classes, dataset.split.classes, "The training set")
            check_disjoint(train_loop.dataset.split, dataset.split)
        super().__init__(runner, dataloader, dataset, **kwargs)
        self.check_tasks([task.labels for task in train_loop.tasks])
        if not any(isinstance(metric, IncrementalAccuracy) and not metric.prefix for metric in self.evaluator.metrics):
            raise InputError("val_evaluator must include IncrementalAccuracy, without a prefix: it fills results.json.")

    def get_videos_after_task(self, task_index: int) -> list[Clip]:
        """Return the evaluation videos of the classes in tasks 0 to `task_index`."""
        return self.get_seen_videos([task.labels for task in self.runner.train_loop.tasks[: task_index + 1]])


@LOOPS.register_module()
class IncrementalTestLoop(SeenClassesLoop, TestLoop):
    """Tests the checkpoint of any task, on the classes that it has seen.

    Args:
        allow_trained: Allow test videos that the checkpoint was trained on.
    """

    mode = "test"

    def __init__(
        self, runner: Runner, dataloader: Mapping[str, Any], allow_trained: bool = False, **kwargs: Any
    ) -> None:
        check_evaluation_config(runner)
        super().__init__(runner, dataloader, build_dataset(runner, dataloader["dataset"]), **kwargs)
        self.checkpoint_path, self.allow_trained = disable_runner_loading(runner), allow_trained

    def run(self) -> dict[str, float]:
        model, record = unwrap_model(self.runner), TrainingRecord()
        if self.checkpoint_path:
            checkpoint = load_test_checkpoint(self.runner, self.checkpoint_path, self.dataset, self.allow_trained)
            record = checkpoint.record
            if checkpoint.is_mid_task:
                model.class_means.zero_()  # They still belong to the previous task.
        metrics = super().run()
        if accuracy_metrics := self.last_metrics:
            site_overlap = format_site_overlap(compute_site_overlap(self.get_seen_videos(model.cls_head.tasks), record))
            self.runner.logger.info(
                f"The test's figures:\n{summaries.format_metrics(accuracy_metrics)}\n{site_overlap}"
            )
        return metrics
