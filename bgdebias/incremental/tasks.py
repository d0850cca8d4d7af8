"""The class-incremental protocol: the class order, the videos of each task, and the training stages.

All of it is fixed before training starts.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..data import Clip, ClipTable
from ..data.training_record import hash_task_clips
from ..engine import Schedule, Stage
from ..errors import InputError
from .memory import ExemplarMemory, by_class


@dataclass(frozen=True)
class Task:
    """One incremental step: a set of new classes and their training videos.

    Attributes:
        labels, classes: The label indices and the names of the new classes.
        exemplar_count: The size of the exemplar memory after this task, including earlier tasks' exemplars.
    """

    index: int
    labels: list[int]
    classes: list[str]
    videos: list[Clip]
    exemplar_count: int

    def compute_fingerprint(self) -> dict[str, Any]:
        """Return the summary that a checkpoint stores, by which a later run verifies that it has the same task."""
        return dict(
            classes=self.classes, labels=self.labels, videos=len(self.videos), digest=hash_task_clips(self.videos)
        )

    def list_changes_since(self, fingerprint: dict[str, Any]) -> list[str]:
        """Return a message that describes how this task differs from `fingerprint`, or an empty list if it matches."""
        current = self.compute_fingerprint()
        if current["classes"] != fingerprint["classes"]:
            return [f"task {self.index} had the classes {fingerprint['classes']} and now has {current['classes']}"]
        if current != fingerprint:
            counts = f"{fingerprint['videos']} then, {current['videos']} now"
            return [f"task {self.index} had other training videos or labels ({counts})"]
        return []


@dataclass(frozen=True)
class TaskStage(Stage):
    """A task's main stage, on its videos and the earlier exemplars, or its class-balanced fine-tuning on exemplars."""

    task: Task
    is_finetune: bool
    ends_task: bool


def split_classes(num_classes: int, base_classes: int, classes_per_task: int, seed: int) -> list[list[int]]:
    """Split the classes into tasks, in the class order of the TCD benchmark (Park et al., ICCV 2021).

    Returns:
        The labels of each task. The last task may have fewer than `classes_per_task`.

    Example:
        >>> [len(labels) for labels in split_classes(9, base_classes=4, classes_per_task=2, seed=1000)]
        [4, 2, 2, 1]
    """
    if not 1 <= base_classes <= num_classes or classes_per_task < 1:
        raise InputError(
            f"{num_classes} classes cannot be split into base_classes={base_classes} and tasks of "
            f"classes_per_task={classes_per_task}."
        )
    order = np.random.RandomState(seed).permutation(num_classes)
    return [labels.tolist() for labels in np.split(order, range(base_classes, num_classes, classes_per_task))]


def plan_tasks(train_table: ClipTable, task_labels: Sequence[list[int]], memory: ExemplarMemory) -> list[Task]:
    """Assign the training videos to tasks, and compute the memory size after each.

    A multi-label video goes to the first task that has one of its labels, and a video without labels to task 0.

    Args:
        task_labels: The labels of each task, as from `split_classes`.
    """
    task_by_label = {label: task_index for task_index, labels in enumerate(task_labels) for label in labels}
    videos_by_task = defaultdict(list)
    for video in train_table.clips:
        task_index = min((task_by_label[label] for label in video.labels), default=0)
        videos_by_task[task_index].append(video)
    present_labels = {label for video in train_table.clips for label in video.labels}
    videos_by_label = {videos[0].label: videos for videos in by_class(train_table.clips)}

    tasks = []
    exemplar_count = 0
    for task_index, labels in enumerate(task_labels):
        for label in labels:
            if label not in present_labels:
                raise InputError(
                    f"Task {task_index} has no training videos of the class {train_table.classes[label]!r}."
                )
        for label in labels:
            if label in videos_by_label:
                exemplar_count += memory.quota(train_table, videos_by_label[label])
        classes = [train_table.classes[label] for label in labels]
        tasks.append(Task(task_index, labels, classes, videos_by_task[task_index], exemplar_count))
    return tasks


def plan_stages(
    tasks: Sequence[Task], base_schedule: Schedule, incremental_schedule: Schedule, finetune_schedule: Schedule | None
) -> list[TaskStage]:
    """Return each task's main stage, followed by a fine-tuning stage if earlier tasks left exemplars.

    Args:
        base_schedule: For task 0.
        incremental_schedule: For the main stage of each later task.
        finetune_schedule: None omits all fine-tuning stages.
    """
    stages = []
    start_epoch = 0
    previous_exemplar_count = 0
    for task in tasks:
        title = f"Task {task.index}/{len(tasks) - 1}"
        schedule = base_schedule if task.index == 0 else incremental_schedule
        task_finetune = finetune_schedule if previous_exemplar_count else None
        main_stage = TaskStage(
            name=f"{title} train",
            start_epoch=start_epoch,
            sample_count=len(task.videos) + previous_exemplar_count,
            schedule=schedule,
            task=task,
            is_finetune=False,
            ends_task=task_finetune is None,
        )
        stages.append(main_stage)
        if task_finetune is not None:
            finetune_stage = TaskStage(
                name=f"{title} fine-tune",
                start_epoch=main_stage.end_epoch,
                sample_count=task.exemplar_count,
                schedule=task_finetune,
                task=task,
                is_finetune=True,
                ends_task=True,
            )
            stages.append(finetune_stage)
        start_epoch = stages[-1].end_epoch
        previous_exemplar_count = task.exemplar_count
    return stages
