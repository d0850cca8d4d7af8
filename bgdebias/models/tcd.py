"""Time-channel distillation (Park et al., "Class-Incremental Learning for Action Recognition in Videos", ICCV 2021).

Shapes: N clips have T time steps, and a layer has C channels of H x W positions.
"""

from abc import abstractmethod

import torch
import torch.nn.functional as F
from mmaction.registry import MODELS
from torch import Tensor

from .backbones import to_frame_layout
from .distillation import Distillation, Outputs


def to_time_channel_layout(maps: Tensor, outputs: Outputs) -> Tensor:
    """Reshape a stage of `outputs`, or an embedding `[N, T, C]`, to float32 `[N, T, C, H * W]`."""
    if maps.ndim == 3:
        return maps.float().reshape(*maps.shape, 1)
    frames = to_frame_layout(maps)
    channels, height, width = frames.shape[1:]
    return frames.float().reshape(len(outputs.embedding), -1, channels, height * width)


class ImportanceDistillation(Distillation):
    """Base class of TCD's terms: the L2 distance for each time step and channel, weighted by its importance.

    The importance is the squared gradient of the previous task's classification loss, scaled to a mean of 1.
    """

    observes = True

    @abstractmethod
    def select_layers(self, outputs: Outputs) -> tuple[Tensor, ...]:
        """Return the tensors of `outputs` that are distilled."""

    @abstractmethod
    def normalize_layer(self, layer: Tensor) -> Tensor:
        """Normalize a `layer` `[N, T, C, H * W]` before it is compared."""

    def observe(self, outputs: Outputs, loss: Tensor) -> list[Tensor]:
        """Return each layer's squared gradient of `loss`, summed over clips and positions, `[T, C]`."""
        gradients = torch.autograd.grad(loss, self.select_layers(outputs), retain_graph=True)
        return [to_time_channel_layout(gradient, outputs).square().sum(dim=(0, 3)) for gradient in gradients]

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        distances = []
        layers = zip(self.select_layers(student), self.select_layers(teacher), self.observed, strict=True)
        for student_layer, teacher_layer, squared_gradients in layers:
            tiny = torch.finfo(squared_gradients.dtype).tiny
            importance = squared_gradients / squared_gradients.mean().clamp(min=tiny)  # [T, C], with a mean of 1
            student_features = self.normalize_layer(to_time_channel_layout(student_layer, student))
            teacher_features = self.normalize_layer(to_time_channel_layout(teacher_layer, teacher))
            distances.append((importance * (student_features - teacher_features).norm(dim=3)).mean())
        return torch.stack(distances).mean()


@MODELS.register_module()
class TCDStageDistillation(ImportanceDistillation):
    """TCD on the squared feature maps of each stage, L2-normalized over space."""

    name = "tcd_stages"
    needs_feature_maps = True

    def get_incompatibility_reason(self, outputs: Outputs) -> str | None:
        if reason := super().get_incompatibility_reason(outputs):
            return reason
        gradients = torch.autograd.grad(outputs.embedding.sum(), outputs.stages, retain_graph=True, allow_unused=True)
        if any(gradient is None for gradient in gradients):
            return (
                "it weights each stage by the gradient of the loss, which the backbone's earlier outputs do not have. "
                "Leave only the last stage in model.backbone.out_indices"
            )
        return None

    def select_layers(self, outputs: Outputs) -> tuple[Tensor, ...]:
        return outputs.stages

    def normalize_layer(self, layer: Tensor) -> Tensor:
        return F.normalize(layer.square(), dim=3)


@MODELS.register_module()
class TCDEmbeddingDistillation(ImportanceDistillation):
    """TCD on the L2-normalized frame embeddings."""

    name = "tcd_embedding"

    def select_layers(self, outputs: Outputs) -> tuple[Tensor, ...]:
        return (outputs.embedding,)

    def normalize_layer(self, layer: Tensor) -> Tensor:
        return F.normalize(layer, dim=2)


@MODELS.register_module()
class FrameOrthogonality(Distillation):
    """TCD's regularizer, which decorrelates the time steps of a clip. It applies from task 1.

    For each channel, it is the Frobenius distance between the identity and the `[T, T]` matrix of cosine similarities.
    """

    name = "orthogonality"
    needs_feature_maps = True

    def get_incompatibility_reason(self, outputs: Outputs) -> str | None:
        if outputs.stages and all(to_time_channel_layout(maps, outputs).shape[1] == 1 for maps in outputs.stages):
            return "it compares time steps, and the backbone reduces a clip to a single one"
        return super().get_incompatibility_reason(outputs)

    def distance(self, student: Outputs, teacher: Outputs) -> Tensor:
        distances = []
        for maps in student.stages:
            frames = F.normalize(to_time_channel_layout(maps, student), dim=3).transpose(1, 2)  # [N, C, T, H * W]
            with torch.autocast(maps.device.type, enabled=False):
                cosines = frames @ frames.transpose(2, 3)  # [N, C, T, T]
            identity = torch.eye(cosines.shape[-1], device=maps.device)
            distances.append((cosines - identity).norm(dim=(2, 3)).mean())
        return torch.stack(distances).mean()
