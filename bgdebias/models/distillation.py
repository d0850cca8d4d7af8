"""Knowledge distillation terms, which penalize a student's drift from the previous task's model, the teacher.

PODNet-Pixel (Nguyen et al., 2024, Eqs. 1 to 3) is `StageDistillation` plus `EmbeddingDistillation`. The equations
show sums of norms. These terms are mean squared errors, as in the authors' code, to which the paper's weights apply.

The other terms belong to the paper's baselines: LwF-MC, iCaRL, LwM, UCIR and PODNet. configs/cil has their weights.
The teacher scores only the old classes, which are the first columns of the student's scores.

Shapes: N clips have T time steps, and a stage of the backbone has C channels of H x W positions.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, NamedTuple

import torch
import torch.nn.functional as F
from mmaction.registry import MODELS
from torch import Tensor, nn

from .backbones import to_frame_layout


class Outputs(NamedTuple):
    """The results of one forward pass over N clips.

    T is the number of frames, or of time steps after the backbone's temporal downsampling.

    Attributes:
        stages: The feature maps of each stage: `[N * T, C, H, W]` from a frame backbone, or `[N, C, T, H, W]` from a
            clip backbone. Empty if the backbone returns only a pooled vector.
        embedding: The last stage, averaged over space, `[N, T, C]`.
        scores: Class scores `[N, num_seen]`, in the order in which the classes were added.
        score: The head without dropout, which maps `embedding` to `scores`.
        labels: One-hot or soft labels `[N, num_seen]`. Set only in training.
    """

    stages: tuple[Tensor, ...]
    embedding: Tensor
    scores: Tensor
    score: Callable[[Tensor], Tensor]
    labels: Tensor = torch.empty(0)

    @property
    def num_classes(self) -> int:
        """The number of classes that the model has seen."""
        return self.scores.shape[1]


class Distillation(nn.Module, ABC):
    """Base class of distillation terms: a weighted distance between the student's and the teacher's `Outputs`.

    Subclasses set `name` and implement `distance`.

    Args:
        adaptive: Also multiply by `sqrt(seen classes / new classes)`, so that the term grows with the old classes.
            This assumes that the task adds at least one class.

    Attributes:
        name: The term is logged as `loss_<name>`.
        needs_feature_maps: Whether the term reads `Outputs.stages`.
        observes: Whether `observe` is called after each task, on that task's training clips.
        observed: The results of `observe`, summed over batches. They are checkpointed, and count as stored bytes.

    Example:
        >>> class ScoreDistillation(Distillation):
        ...     name = "scores"
        ...
        ...     def distance(self, student, teacher):
        ...         return F.mse_loss(student.scores[:, : teacher.num_classes], teacher.scores)
    """

    name: ClassVar[str]
    needs_feature_maps: ClassVar[bool] = False
    observes: ClassVar[bool] = False

    def __init__(self, weight: float = 1.0, adaptive: bool = True) -> None:
        super().__init__()
        self.weight = weight
        self.adaptive = adaptive
        self.observed: list[Tensor] = []

    def get_incompatibility_reason(self, outputs: Outputs) -> str | None:
        """Return why this term cannot be used with a backbone that produces `outputs`, or None if it can."""
        if self.needs_feature_maps and not outputs.stages:
            return "it compares feature maps, and the backbone returns one pooled vector per clip"
        return None

    def observe(self, outputs: Outputs, loss: Tensor) -> list[Tensor]:
        """Return one batch's statistics to add to `observed`. `loss` is the sum of its classification losses."""
        return []

    @abstractmethod
    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        """Compute the unweighted scalar distance between student and teacher on one batch."""

    def forward(self, student: Outputs, teacher: Outputs) -> Tensor:
        weight = self.weight
        if self.adaptive:
            new_class_count = student.num_classes - teacher.num_classes
            weight = weight * (student.num_classes / new_class_count) ** 0.5
        return weight * self.distance(student, teacher)


@MODELS.register_module()
class StageDistillation(Distillation):
    """The mean squared error between the unpooled feature maps, summed over the backbone's stages."""

    name = "stages"
    needs_feature_maps = True

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        stage_pairs = zip(student.stages, teacher.stages, strict=True)
        return torch.stack(
            [F.mse_loss(student_maps.float(), teacher_maps.float()) for student_maps, teacher_maps in stage_pairs]
        ).sum()


@MODELS.register_module()
class EmbeddingDistillation(Distillation):
    """The mean squared error between the pooled frame embeddings, which the paper calls logits.

    Example:
        >>> teacher = Outputs(stages=(), embedding=torch.zeros(1, 8, 16), scores=torch.zeros(1, 3), score=None)
        >>> student = Outputs(stages=(), embedding=torch.ones(1, 8, 16), scores=torch.zeros(1, 4), score=None)
        >>> EmbeddingDistillation()(student, teacher).item()  # a distance of 1, times sqrt(4 seen / 1 new)
        2.0
    """

    name = "embedding"

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        return F.mse_loss(student.embedding, teacher.embedding)


@MODELS.register_module()
class SigmoidDistillation(Distillation):
    """LwF-MC, multi-class learning without forgetting (Rebuffi et al., CVPR 2017).

    The term is the binary cross-entropy to the teacher's sigmoids, summed over the old classes.
    """

    name = "sigmoids"

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        old_scores = student.scores[:, : teacher.num_classes]
        total = F.binary_cross_entropy_with_logits(old_scores, teacher.scores.sigmoid(), reduction="sum")
        return total / len(old_scores)


@MODELS.register_module()
class SoftmaxDistillation(Distillation):
    """iCaRL-CE: cross-entropy to the teacher's softmax, weighted by each clip's label mass on the old classes."""

    name = "softmax"

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        old_class_count = teacher.num_classes
        old_label_mass = student.labels[:, :old_class_count].sum(dim=1, keepdim=True)  # [N, 1]
        targets = old_label_mass * teacher.scores.softmax(dim=1)
        return -(targets * student.scores.log_softmax(dim=1)[:, :old_class_count]).sum(dim=1).mean()


@MODELS.register_module()
class AttentionDistillation(Distillation):
    """LwM, learning without memorizing (Dhar et al., CVPR 2019): the L1 distance between L2-normalized Grad-CAM maps.

    Both maps are computed for the old class that the student scores highest.
    """

    name = "attention"
    needs_feature_maps = True

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        top_old_class = student.scores[:, : teacher.num_classes].argmax(dim=1)
        student_map = F.normalize(compute_attention_maps(student, top_old_class).flatten(1), dim=1)
        teacher_map = F.normalize(compute_attention_maps(teacher, top_old_class).flatten(1), dim=1)
        return (student_map - teacher_map).abs().sum(dim=1).mean()


def compute_attention_maps(outputs: Outputs, rows: Tensor) -> Tensor:
    """Compute Grad-CAM (Selvaraju et al., ICCV 2017) maps that are differentiable through the last stage only.

    The head takes the spatial mean, so the gradient with respect to the embedding is the weight of each channel.

    Args:
        rows: For each clip, the head's row of the class to explain, `[N]`.

    Returns:
        Non-negative maps, `[N, T, H, W]`.

    Example:
        >>> maps = torch.rand(8, 16, 7, 7)  # one clip of eight frames
        >>> embedding = maps.mean(dim=(2, 3))[None]
        >>> head = lambda embedding: embedding.mean(dim=1)
        >>> compute_attention_maps(Outputs((maps,), embedding, head(embedding), head), rows=torch.tensor([3])).shape
        torch.Size([1, 8, 7, 7])
    """
    with torch.enable_grad():
        embedding = outputs.embedding.detach().requires_grad_()
        class_scores = outputs.score(embedding).gather(1, rows[:, None])
        (weights,) = torch.autograd.grad(class_scores.sum(), embedding)  # [N, T, C]
    maps = to_frame_layout(outputs.stages[-1]).float().unflatten(0, weights.shape[:2])  # [N, T, C, H, W]
    return (weights[..., None, None] * maps).sum(dim=2).relu()


@MODELS.register_module()
class CosineDistillation(Distillation):
    """UCIR (Hou et al., CVPR 2019) and PODNet: `1 - cos(student, teacher)` between frame embeddings."""

    name = "cosine"

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        return 1 - F.cosine_similarity(student.embedding, teacher.embedding, dim=2).mean()


@MODELS.register_module()
class MarginRanking(Distillation):
    """UCIR's margin ranking loss (Hou et al., CVPR 2019) on exemplars: `max(0, margin - s_y + s_k)`.

    `s_y` is the cosine score of the exemplar's class, and `s_k` that of a new class.

    Args:
        rivals: The number of hard negatives k, which are the new classes with the highest scores.
    """

    name = "ranking"

    def __init__(self, margin: float = 0.5, rivals: int = 2, weight: float = 1.0, adaptive: bool = False) -> None:
        super().__init__(weight, adaptive)
        self.margin = margin
        self.rivals = rivals

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        old_class_count = teacher.num_classes
        old_labels = student.labels[:, :old_class_count]  # All zeros for a clip of a new class.
        new_scores = student.scores[:, old_class_count:]
        negative_scores = new_scores.topk(min(self.rivals, new_scores.shape[1]), dim=1).values  # [N, rivals]
        # [N, old_class_count, rivals]
        hinges = F.relu(self.margin - student.scores[:, :old_class_count, None] + negative_scores[:, None])
        return (old_labels * hinges.mean(dim=2)).sum() / old_labels.sum().clamp(min=1)


@MODELS.register_module()
class PODDistillation(Distillation):
    """PODNet's pooled outputs distillation (Douillard et al., ECCV 2020), averaged over the stages.

    Each frame's squared feature maps are summed over height and, separately, over width. The term is the L2 distance
    between the student's and the teacher's concatenated, L2-normalized sums.
    """

    name = "pod"
    needs_feature_maps = True

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        def pool_spatially(maps: Tensor) -> Tensor:
            energy = to_frame_layout(maps).float().square()
            return F.normalize(torch.cat([energy.sum(dim=2), energy.sum(dim=3)], dim=2).flatten(1), dim=1)

        stage_pairs = zip(student.stages, teacher.stages, strict=True)
        return torch.stack(
            [
                (pool_spatially(student_maps) - pool_spatially(teacher_maps)).norm(dim=1).mean()
                for student_maps, teacher_maps in stage_pairs
            ]
        ).mean()
