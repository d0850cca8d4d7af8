"""The hooks of an incremental run: end-of-task processing, and progress logging with an ETA for the whole run.

End-of-task processing selects exemplars, updates the class means of the nearest-mean-of-exemplars (NME) classifier
(iCaRL, Rebuffi et al., CVPR 2017), evaluates, and writes `task_N.pth` and `results.json`.
"""

import copy
import json
import re
import time
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from mmaction.registry import HOOKS
from mmengine.dist import master_only
from mmengine.hooks import Hook, IterTimerHook
from mmengine.registry import LOG_PROCESSORS
from mmengine.runner import LogProcessor, Runner

from ..checkpoint import Checkpoint
from ..data.training_record import hash_clip_set
from ..engine.checkpointing import list_checkpoints, load_model_weights, save_checkpoint
from ..errors import InputError
from ..evaluation.classification import ClassificationMetrics, compute_site_overlap
from ..evaluation.incremental_results import CLASSIFIERS, format_run_summary, make_task_result, summarize_tasks
from ..inference import remove_backgrounds
from ..utils.files import write_text
from .detections import make_loader_reader
from .tasks import Task, TaskStage
from .train_loop import IncrementalTrainLoop

# Cost of one clip, in forward passes, for each kind of work: training, training with a teacher, and inference. The ETA
# uses it until that kind has been timed.
NOMINAL_CLIP_COSTS = {"train": 3, "distill": 4, "infer": 1}


@HOOKS.register_module()
class IncrementalHook(Hook):
    """Selects exemplars after a task's main stage, and finalizes the task after its last stage.

    All of this is determined by the stage's last checkpoint, so a run that is killed here repeats it on resume.
    """

    priority = "ABOVE_NORMAL"  # Runs before the timer hook, which measures this work.

    def before_train(self, runner: Runner) -> None:
        if runner.train_loop.results:
            self.check_evaluation_videos(runner)
            self.evaluate_skipped_tasks(runner)
            self.write_results(runner)

    def after_stage(self, runner: Runner) -> None:
        loop = runner.train_loop
        task = loop.stage.task
        if task.exemplar_count and not loop.stage.is_finetune:
            runner.logger.info(f"Task {task.index}: herding among {len(task.videos)} videos")
            loop.memory.add_exemplars(task.videos, loop.make_feature_extractor())
        if loop.stage.ends_task:
            self.finalize_task(runner, task)

    def after_train(self, runner: Runner) -> None:
        if runner.train_loop.results and runner.val_loop is not None:
            results_path = Path(runner.work_dir, "results.json")
            summary = format_run_summary(self.build_results(runner))
            runner.logger.info(f"The test's figures, which are also in {results_path}:\n{summary}")

    def finalize_task(self, runner: Runner, task: Task) -> None:
        """Consolidate the model, evaluate it, and write `task_N.pth` and `results.json`."""
        loop = runner.train_loop
        head_diagnostics = _consolidate_task(loop, task)
        exemplars = [video for video in loop.memory.videos if video.label in task.labels]
        storage = Counter(loop.memory.measure_storage(loop.dataset.split, exemplars))
        if loop.results:
            storage.update(loop.results[-1]["stored"])  # `Counter.update` adds the earlier tasks' totals.
        storage["statistics"] = loop.model.count_stored_bytes()
        result = dict(
            classes=task.classes,
            **self.evaluate_task(runner, task.index),
            steps=runner.iter,
            stored=dict(storage),
            exemplars=[video.name for video in exemplars],
            head=head_diagnostics,
        )
        loop.results.append(result)
        save_checkpoint(runner, f"task_{task.index}.pth", runner.epoch, within_stage=False)
        self.write_results(runner)
        self.log_task(runner, task.index)

    def log_task(self, runner: Runner, task_index: int) -> None:
        """Send a task's accuracy and backward forgetting to the visualizer's backends, such as TensorBoard."""
        result = self.build_results(runner)["tasks"][task_index]
        scalars = {f"task/{name}": result[name] for name in CLASSIFIERS}
        scalars |= {f"task/bwf_{name}": result["bwf"][name] for name in CLASSIFIERS}
        runner.visualizer.add_scalars({name: value for name, value in scalars.items() if value is not None}, task_index)

    def evaluate_task(self, runner: Runner, task_index: int) -> dict[str, Any]:
        """Run the validation loop, and return the task's metrics. Without a validation loop, all of them are None."""
        loop = runner.val_loop
        if loop is None:  # --no-validate
            metric_keys = [*ClassificationMetrics.__annotations__, "footing", "crops", "digest"]
            return make_task_result({}, task_index + 1) | dict.fromkeys(metric_keys)
        result = make_task_result(loop.run(), task_index + 1)
        site_overlap = compute_site_overlap(loop.get_videos_after_task(task_index), runner.train_loop.record)
        return dict(
            result,
            **loop.last_metrics,
            footing=site_overlap,
            crops=loop.crop_count,
            digest=_compute_evaluation_digest(runner, task_index),
        )

    def check_evaluation_videos(self, runner: Runner) -> None:
        """Reject a resume in which the evaluation videos of a finished task have changed."""
        if runner.val_loop is None:
            return
        for task_index, result in enumerate(runner.train_loop.results):
            if result["digest"] not in (None, _compute_evaluation_digest(runner, task_index)):
                raise InputError(
                    f"Cannot resume: task {task_index} was evaluated on other videos ({result['videos']} then, "
                    f"{len(runner.val_loop.get_videos_after_task(task_index))} now). Undo that, or start a new run."
                )

    def evaluate_skipped_tasks(self, runner: Runner) -> None:
        """Evaluate the tasks that were finalized under `--no-validate` before this resume."""
        loop = runner.train_loop
        checkpoint_paths = list_checkpoints(runner.work_dir, "task")
        skipped_tasks = [
            task_index
            for task_index, result in enumerate(loop.results)
            if result["cnn"] is None and task_index in checkpoint_paths
        ]
        if runner.val_loop is None or not skipped_tasks:
            return
        weights = copy.deepcopy(loop.model.state_dict())
        for task_index in skipped_tasks:
            load_model_weights(runner, Checkpoint.read(checkpoint_paths[task_index]))
            loop.results[task_index].update(self.evaluate_task(runner, task_index))
            self.log_task(runner, task_index)
        loop.model.load_state_dict(weights)
        if loop.stages_done == len(loop.stages):  # No later checkpoint would store these results.
            save_checkpoint(runner, f"task_{len(loop.results) - 1}.pth", runner.epoch, within_stage=False)

    def build_results(self, runner: Runner) -> dict[str, Any]:
        """Return the contents of `results.json`."""
        loop = runner.train_loop
        protocol = dict(
            tasks=len(loop.tasks),
            class_order_seed=loop.class_order_seed,
            seed=loop.seed,
            measure="mAP" if loop.dataset.multi_class else "top-1",
            config=Path(runner.cfg.filename or "config").stem,
            method=loop.method_digest,
            training_videos=hash_clip_set(loop.dataset.split.clips),
            evaluated_on="holdout" if loop.holdout_clips else "test",
        )
        return summarize_tasks(loop.results, protocol)

    @master_only
    def write_results(self, runner: Runner) -> None:
        text = json.dumps(self.build_results(runner), indent=2, ensure_ascii=False)
        write_text(Path(runner.work_dir, "results.json"), text + "\n")


def _compute_evaluation_digest(runner: Runner, task_index: int) -> str:
    """Hash the list of videos that are evaluated after a task."""
    return hash_clip_set(runner.val_loop.get_videos_after_task(task_index))


def _consolidate_task(loop: IncrementalTrainLoop, task: Task) -> dict[str, Any]:
    """Update the class means, the distillation statistics and any closed-form head after a task's training.

    Returns:
        The fit diagnostics of a closed-form head, or an empty dict for any other head.
    """
    _update_class_means(loop)
    loop.make_feature_extractor().update_distillation_statistics(loop.get_available_videos(task))
    return _fit_closed_form_head(loop, task) if loop.model.cls_head.is_closed_form else {}


def _update_class_means(loop: IncrementalTrainLoop) -> None:
    """Set each NME class mean to the normalized mean of its exemplars' current features, or to zero without any."""
    means = loop.model.class_means
    means.zero_()
    exemplars = loop.memory.videos
    if exemplars:
        labels = torch.tensor([video.label for video in exemplars])
        sums = torch.zeros(means.shape).index_add(0, labels, loop.make_feature_extractor().features(exemplars))
        means_by_label = F.normalize(sums, dim=1)
        # Reorder from label order to the order of the head's rows.
        means.copy_(means_by_label[loop.model.cls_head.class_order.cpu()])


def _fit_closed_form_head(loop: IncrementalTrainLoop, task: Task) -> dict[str, Any]:
    """Add the features of the task's videos and of their augmented views to the head, and refit it."""
    model, extractor = loop.model, loop.make_feature_extractor()
    table = loop.dataset.split.replace_clips(task.videos)
    if task.videos:  # With multi-label data, all its videos may belong to earlier tasks.
        # The references are the task's own videos, since the protocol withholds those of the other tasks.
        reader = make_loader_reader(loop.feature_pipeline_config, model, table, table.clips)
        features = extractor.extract_closed_form_features(remove_backgrounds(task.videos), pipeline=reader)
        model.add_samples(features, table, loop.record)
        selection = dict(pool=loop.get_pool_videos(task), debias=loop.get_debias_override(task))
        for view_index in range(loop.augmented_view_count):
            features = extractor.extract_closed_form_features(
                task.videos, pipeline=loop.view_pipeline, seed=(loop.seed, view_index), **selection
            )
            model.add_samples(features, table, loop.record)
    return model.fit(table.classes)


@LOG_PROCESSORS.register_module()
class IncrementalLogProcessor(LogProcessor):
    """Starts each training log line with `Task 1/5 fine-tune  epoch 3/50`, instead of the global epoch number."""

    def get_log_after_iter(self, runner: Runner, batch_idx: int, mode: str) -> tuple[dict[str, Any], str]:
        tag, line = super().get_log_after_iter(runner, batch_idx, mode)
        if mode == "train":
            stage = runner.train_loop.stage
            position = f"{stage.name}  epoch {runner.epoch - stage.start_epoch + 1}/{stage.schedule.max_epochs} "
            line = re.sub(r"^Epoch\(train\) *\[\d+\]", position, line)
        return tag, line


@HOOKS.register_module()
class IncrementalTimerHook(IterTimerHook):
    """mmengine's timer, with an ETA that includes the remaining stages, the teacher and the end-of-task inference."""

    def before_train(self, runner: Runner) -> None:
        super().before_train(runner)
        loop = runner.train_loop
        # All three are keyed by the kind of work, as in `NOMINAL_CLIP_COSTS`.
        self.elapsed_seconds = dict.fromkeys(NOMINAL_CLIP_COSTS, 0.0)
        self.completed_clips: Counter[str] = Counter()
        self.remaining_clips: Counter[str] = Counter()
        # A resumed run may have completed some steps of its current stage.
        finished_steps = runner.iter - sum(map(loop.count_steps, loop.stages[: loop.stages_done]))
        for stage in loop.stages[loop.stages_done :]:
            remaining_steps = loop.count_steps(stage) - finished_steps
            self.remaining_clips[_get_work_kind(runner, stage)] += remaining_steps * loop.global_batch_size
            self.remaining_clips["infer"] += _count_inference_clips(runner, stage)
            finished_steps = 0
        self.last_timestamp = time.monotonic()

    def after_train_iter(self, runner: Runner, *args: Any, **kwargs: Any) -> None:
        super().after_train_iter(runner, *args, **kwargs)
        self._record_work(_get_work_kind(runner, runner.train_loop.stage), runner.train_loop.global_batch_size)
        runner.message_hub.update_info("eta", self._estimate_remaining_seconds())

    def after_stage(self, runner: Runner) -> None:
        self._record_work("infer", _count_inference_clips(runner, runner.train_loop.stage))

    def _record_work(self, kind: str, clip_count: int) -> None:
        """Attribute the time since the previous call to `clip_count` clips of one kind of work."""
        now = time.monotonic()
        self.elapsed_seconds[kind] += now - self.last_timestamp
        self.last_timestamp = now
        self.completed_clips[kind] += clip_count
        self.remaining_clips[kind] -= clip_count

    def _estimate_remaining_seconds(self) -> float:
        completed_cost = sum(NOMINAL_CLIP_COSTS[kind] * clip_count for kind, clip_count in self.completed_clips.items())
        seconds_per_forward = sum(self.elapsed_seconds.values()) / completed_cost
        remaining_seconds = 0.0
        for kind, clip_count in self.remaining_clips.items():
            if self.completed_clips[kind]:
                remaining_seconds += clip_count * (self.elapsed_seconds[kind] / self.completed_clips[kind])
            else:
                remaining_seconds += clip_count * (NOMINAL_CLIP_COSTS[kind] * seconds_per_forward)
        return remaining_seconds


def _get_work_kind(runner: Runner, stage: TaskStage) -> str:
    """Return the key in `NOMINAL_CLIP_COSTS` for the training steps of `stage`."""
    has_teacher = stage.task.index > 0 and len(runner.train_loop.model.distillation) > 0
    return "distill" if has_teacher else "train"


def _count_inference_clips(runner: Runner, stage: TaskStage) -> int:
    """Count the forward passes that follow `stage`, for herding, the class means and evaluation."""
    task = stage.task
    clip_count = len(task.videos) if task.exemplar_count and not stage.is_finetune else 0
    if stage.ends_task:
        clip_count += task.exemplar_count
    if stage.ends_task and runner.val_loop is not None:
        clip_count += runner.val_loop.crop_count * len(runner.val_loop.get_videos_after_task(task.index))
    return clip_count
