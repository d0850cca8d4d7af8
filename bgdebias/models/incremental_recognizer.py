"""The recognizer for class-incremental learning: a student, distilled from a frozen copy of its previous state."""

import copy
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmaction.models import BaseRecognizer
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from torch import Tensor, nn

from ..errors import InputError
from .backbones import (
    load_clip_backbone_weights,
    pop_pretrained_source,
    remove_intermediate_norm_weights,
    run_clip_backbone,
    to_frame_layout,
)
from .distillation import Outputs
from .heads import IncrementalHead, pool_frame_embeddings


@MODELS.register_module()
class IncrementalRecognizer(BaseRecognizer):
    """A backbone, an `IncrementalHead` and a list of distillation terms.

    The preprocessor's `format_shape` gives the shape of `inputs`. With "NCHW" the backbone takes frames, and `inputs`
    is `[N, T, 3, H, W]`, where crops count as frames. With "NCTHW" it takes clips: `[N, views, 3, T, H, W]`.
    N counts clips, T frames and C feature channels, and H x W is the size of a frame or of a feature map.

    One forward pass gives two predictions: `pred_label` from the head (CNN), and `nme_label` from the nearest class
    mean (NME).

    Attributes:
        class_means: The L2-normalized mean feature for each row of the head, `[num_classes, C]`. Zero without replay.
        teacher: The model at the end of the previous task. It is not a submodule, so the optimizer, DDP, `train()` and
            `state_dict()` all ignore it.

    Example:
        >>> model = IncrementalRecognizer(
        ...     backbone=dict(type="TSMBackbone", depth=18),
        ...     cls_head=dict(type="LSCHead", num_classes=9, in_channels=512),
        ...     distillation=[dict(type="EmbeddingDistillation")],
        ... )
        >>> model.cls_head.reset_classes()
        >>> model.begin_task([0, 1, 2])
        >>> model.begin_task([3, 4])
        >>> model.cls_head.tasks, model.teacher.cls_head.tasks
        ([[0, 1, 2], [3, 4]], [[0, 1, 2]])
    """

    cls_head: IncrementalHead
    class_means: Tensor
    teacher: "IncrementalRecognizer | None" = None
    backbone_frozen = False

    def __init__(
        self,
        backbone: dict[str, Any],
        cls_head: dict[str, Any],
        distillation: Sequence[dict[str, Any]] | None = None,
        data_preprocessor: dict[str, Any] | None = None,
    ) -> None:
        super().__init__(backbone, cls_head, data_preprocessor=data_preprocessor)
        if not isinstance(self.cls_head, IncrementalHead):
            raise InputError(f"cls_head must be an IncrementalHead, such as LSCHead; got {cls_head['type']}")
        remove_intermediate_norm_weights(self.backbone)
        self._pretrained = pop_pretrained_source(self.backbone, backbone)
        self._trainable = {name for name, parameter in self.backbone.named_parameters() if parameter.requires_grad}
        self.distillation = nn.ModuleList(MODELS.build(term) for term in distillation or ())
        self.register_buffer("class_means", torch.zeros(self.cls_head.num_classes, self.cls_head.in_channels))

    @property
    def takes_clips(self) -> bool:
        """Whether the backbone takes clips, as opposed to frames."""
        return self.data_preprocessor.format_shape == "NCTHW"

    def init_weights(self) -> None:
        has_weights = getattr(self.backbone, "is_init", False)
        super().init_weights()
        if self._pretrained and not has_weights:
            load_clip_backbone_weights(self.backbone, self._pretrained)

    def check_training_plan(self, first_epochs: int, later_epochs: int, has_memory: bool) -> None:
        """Raise `InputError` if this model cannot be trained with these settings.

        Args:
            first_epochs: The epoch count of task 0.
            later_epochs: The epoch count of each later task.
            has_memory: Whether exemplars are replayed.
        """
        if not first_epochs or not later_epochs:
            raise InputError("max_epochs must be at least 1, got 0")

    def begin_task(self, labels: Sequence[int]) -> None:
        """Snapshot the current model as the teacher, and add the classes `labels` to the head."""
        self.make_teacher()
        self.cls_head.add_task(labels)

    def make_teacher(self, weights: dict[str, Tensor] | None = None) -> None:
        """Set `teacher` to a frozen copy of this model, or to None if there are no distillation terms or seen classes.

        Args:
            weights: A state dict to load into the copy, when a run is resumed.
        """
        self.teacher = None
        if len(self.distillation) > 0 and self.cls_head.num_seen > 0:
            teacher = copy.deepcopy(self).eval().requires_grad_(False)
            if weights is not None:
                teacher.load_state_dict(weights)
            object.__setattr__(self, "teacher", teacher)  # A normal assignment would register a submodule.

    @property
    def observers(self) -> list[Any]:
        """The head and the distillation terms, each of which keeps statistics of earlier tasks in `observed`."""
        return [self.cls_head, *self.distillation]

    def restore_observed(self, observed: Sequence[Sequence[Tensor]]) -> None:
        """Restore the statistics of each of `observers` from a checkpoint's `observed`."""
        for observer, tensors in zip(self.observers, observed, strict=True):
            observer.observed = [tensor.to(self.class_means.device) for tensor in tensors]

    def count_stored_bytes(self) -> int:
        """Return the bytes that the method stores in addition to one network and the exemplars."""
        return sum(tensor.nbytes for observer in self.observers for tensor in observer.observed)

    def train(self, mode: bool = True) -> "IncrementalRecognizer":
        super().train(mode)
        if self.backbone_frozen:
            self.backbone.eval()
        return self

    def freeze_backbone(self, frozen: bool) -> None:
        """Freeze the backbone and its batch norm statistics, or unfreeze the parameters that the config trains."""
        self.backbone_frozen = frozen
        for name, parameter in self.backbone.named_parameters():
            parameter.requires_grad_(not frozen and name in self._trainable)

    def run_backbone(self, inputs: Tensor) -> tuple[Tensor, ...]:
        """Return each stage's maps `[N * T, C, H, W]` or, if `takes_clips`, the output of `run_clip_backbone`."""
        if self.takes_clips:
            if inputs.ndim != 6:
                raise InputError(f"Expected clips [N, views, 3, T, H, W], got {list(inputs.shape)}.")
            return run_clip_backbone(self.backbone, inputs.flatten(0, 1))
        segment_count = getattr(self.backbone, "num_segments", 1)
        if inputs.ndim != 5 or inputs.shape[1] % segment_count:
            raise InputError(f"Expected clips [N, {segment_count} x views, 3, H, W], got {list(inputs.shape)}.")
        stages = self.backbone(inputs.flatten(0, 1))
        return stages if isinstance(stages, tuple) else (stages,)

    def extract_feat(self, inputs: Tensor, **kwargs: Any) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """Return the feature maps of each stage, `[N * T, C, H, W]`, and the last stage's T as `num_segs`."""
        stages = tuple(map(to_frame_layout, self.run_backbone(inputs)))
        return stages, dict(num_segs=stages[-1].shape[0] // inputs.shape[0])

    def compute_outputs(self, inputs: Tensor) -> Outputs:
        """Run the backbone and the head once, and return all that the losses and the predictions need."""
        stages = self.run_backbone(inputs)
        maps = to_frame_layout(stages[-1])
        if maps.shape[1] != self.cls_head.in_channels:
            raise InputError(
                f"model.cls_head.in_channels is {self.cls_head.in_channels}, and the backbone gives {maps.shape[1]}."
            )
        embedding = pool_frame_embeddings(maps, num_segs=maps.shape[0] // inputs.shape[0])
        if stages[-1].ndim == 2:  # The backbone returns a pooled vector, so there are no feature maps.
            stages = ()
        return Outputs(stages, embedding, self.cls_head.compute_scores(embedding), self.cls_head.score)

    def loss(self, inputs: Tensor, data_samples: list[ActionDataSample], **kwargs: Any) -> dict[str, Tensor]:
        student = self.compute_outputs(inputs)
        losses = self.cls_head.loss_by_feat(student.scores, data_samples)
        if self.teacher is not None:
            student = student._replace(labels=self.cls_head.encode_labels(data_samples))
            with torch.no_grad():
                teacher = self.teacher.compute_outputs(inputs)
            for term in self.distillation:
                key = f"loss_{term.name}"
                losses[key] = losses.get(key, 0) + term(student, teacher)
        return losses

    def compute_probabilities(self, inputs: Tensor, motion_features: Tensor | None = None) -> Tensor:
        """Return `pred_score` as one tensor `[N, num_classes]`, for export."""
        return self.cls_head.compute_label_probabilities(self.compute_outputs(inputs).scores)

    def predict(self, inputs: Tensor, data_samples: list[ActionDataSample], **kwargs: Any) -> list[ActionDataSample]:
        """Set each sample's predictions, and its `feature` `[C]` for herding and the class means."""
        outputs = self.compute_outputs(inputs)
        features = F.normalize(outputs.embedding.mean(dim=1), dim=1)
        return self.set_predictions(data_samples, features, outputs.scores)

    def set_predictions(
        self, data_samples: list[ActionDataSample], features: Tensor, scores: Tensor
    ) -> list[ActionDataSample]:
        """Write the head's and the nearest-mean predictions into `data_samples`.

        Args:
            features: The L2-normalized temporal mean of the frame embeddings, `[N, C]`.
            scores: The head's scores, `[N, num_seen]`.
        """
        for sample, feature, row_scores in zip(data_samples, features, scores, strict=True):
            sample.feature, sample.row_scores = feature, row_scores
        means = self.class_means[: len(self.cls_head.seen)]
        if means.any() and not self.cls_head.multi_class:
            cosines = (features[:, None] * means).sum(dim=2)  # Autocast would lower the precision of `@`.
            nearest_rows = cosines.argmax(dim=1)
            for sample, label in zip(data_samples, self.cls_head.seen[nearest_rows], strict=True):
                sample.nme_label = label[None]
        return self.cls_head.predict_by_feat(scores, data_samples)
