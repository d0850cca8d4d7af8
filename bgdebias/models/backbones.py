"""Backbones: TSM (temporal shift module, Lin et al., ICCV 2019), and an adapter for mmaction2's clip backbones.

A *frame backbone* such as TSM takes `[N * T, 3, H, W]`, and its stages are `[N * T, C, H, W]`. A *clip backbone* such
as a 3D CNN, Video Swin or VideoMAE takes `[B, 3, T, H, W]`, and its stages are `[B, C, T, H, W]`. N counts clips, B
views of clips, T frames and C channels, and H x W is the spatial size. A clip backbone may reduce T between stages.
"""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from mmaction.datasets import SampleFrames, UniformSample
from mmaction.models import ResNet3d, ResNet3dSlowFast, ResNetTSM, SwinTransformer3D, VisionTransformer
from mmaction.models.backbones.resnet_tsm import TemporalShift
from mmaction.registry import MODELS
from torch import Tensor, nn

from ..errors import InputError
from .weights import check_state_dict_shapes, extract_backbone_weights, read_weights

RESNET_STAGE_COUNT = 4


# Buffers that are not learned. They derive from the backbone's settings, which may differ from the checkpoint's.
DERIVED_BUFFER_NAMES = ("relative_position_index", "num_batches_tracked")


def apply_temporal_shift(maps: Tensor, num_segments: int, shift_div: int) -> Tensor:
    """Apply TSM's temporal shift with a single copy that preserves the memory format.

    mmaction2's implementation makes several copies, and loses the memory format.

    Args:
        maps: Feature maps, `[N * T, C, H, W]`.
        num_segments: T.
        shift_div: `C // shift_div` channels are filled from the next frame, and as many from the previous frame.

    Returns:
        The shifted maps, `[N * T, C, H, W]`, zero-padded at both ends of each clip.

    Example:
        >>> maps = torch.tensor([1.0, 2.0, 3.0]).view(3, 1, 1, 1).expand(3, 4, 1, 1)  # three frames of four channels
        >>> apply_temporal_shift(maps, num_segments=3, shift_div=4).flatten(1).tolist()
        [[2.0, 0.0, 1.0, 1.0], [3.0, 1.0, 2.0, 2.0], [0.0, 2.0, 3.0, 3.0]]
    """
    shift_channel_count = int(maps.shape[1]) // shift_div  # A size is a tensor while get_flops.py traces the model.
    return _TemporalShiftFunction.apply(
        maps, num_segments, slice(0, shift_channel_count), slice(shift_channel_count, 2 * shift_channel_count)
    )


def _shift_channels(maps: Tensor, num_segments: int, from_next: slice, from_previous: slice) -> Tensor:
    shifted = maps.clone(memory_format=torch.preserve_format)
    source, target = maps.unflatten(0, (-1, num_segments)), shifted.unflatten(0, (-1, num_segments))
    target[:, :-1, from_next] = source[:, 1:, from_next]
    target[:, -1, from_next] = 0
    target[:, 1:, from_previous] = source[:, :-1, from_previous]
    target[:, 0, from_previous] = 0
    return shifted


class _TemporalShiftFunction(torch.autograd.Function):
    """The temporal shift for autograd. Its gradient is the shift in the opposite direction."""

    @staticmethod
    def forward(context: Any, maps: Tensor, num_segments: int, from_next: slice, from_previous: slice) -> Tensor:
        context.reverse = num_segments, from_previous, from_next
        return _shift_channels(maps, num_segments, from_next, from_previous)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None, None]:
        return _shift_channels(gradient, *context.reverse), None, None, None


@MODELS.register_module()
class TSMBackbone(ResNetTSM):
    """mmaction2's `ResNetTSM`, with strict loading of pretrained weights and no dependency on torchvision.

    Checkpoints are interchangeable between the two classes.

    Args:
        pretrained: ResNet weights in torchvision's or mmaction2's layout: a Hugging Face model such as
            "timm/resnet34.tv_in1k", a file or a URL. None initializes randomly.
        channels_last: Use the channels-last memory format on a GPU too. A CPU always uses it.
        compile_backend: Train through `torch.compile` with this backend, such as "inductor", which fuses the shift
            into the adjacent operations.
        **kwargs: Passed to `ResNetTSM`.

    Example:
        >>> backbone = TSMBackbone(depth=18, num_segments=8)
        >>> backbone(torch.zeros(8, 3, 64, 64)).shape  # one clip of eight frames
        torch.Size([8, 512, 2, 2])
    """

    def __init__(
        self,
        depth: int,
        pretrained: str | None = None,
        channels_last: bool = False,
        compile_backend: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(depth, pretrained=pretrained, pretrained2d=False, **kwargs)
        self.channels_last = channels_last
        self.compile_backend = compile_backend
        self._compiled_shape: torch.Size | None = None
        if channels_last:
            self.to(memory_format=torch.channels_last)

    def make_temporal_shift(self) -> None:
        # mmaction2 accesses all four stages regardless of `num_stages`, so the omitted ones are added as empty.
        for stage_number in range(self.num_stages + 1, RESNET_STAGE_COUNT + 1):
            self.add_module(f"layer{stage_number}", torch.nn.Sequential())
        super().make_temporal_shift()
        for module in self.modules():
            if isinstance(module, TemporalShift):
                module.shift = apply_temporal_shift

    def forward(self, frames: torch.Tensor) -> torch.Tensor | tuple[torch.Tensor, ...]:
        """Map `frames` `[N * T, 3, H, W]` to the stages in `out_indices`, each `[N * T, C, H, W]`."""
        if self.channels_last or frames.is_cpu:
            frames = frames.contiguous(memory_format=torch.channels_last)
        if self.training:
            self._compiled_shape = frames.shape
        # Only the training shape is compiled, which the teacher's forward pass shares. Evaluation is too short to
        # amortize the compilation of a second shape.
        is_training_step = frames.shape == self._compiled_shape and (self.training or not torch.is_grad_enabled())
        if self.compile_backend and is_training_step:
            return _compile_forward(self.compile_backend)(self, frames)
        return super().forward(frames)

    def init_weights(self) -> None:
        if self.pretrained is None:
            super().init_weights()
            return
        weights = read_weights(self.pretrained)
        if extract_backbone_weights(weights):  # The file is a recognizer's checkpoint.
            weights = extract_backbone_weights(weights)
        # Skip the ImageNet classifier, and the stages beyond `num_stages`.
        unused_prefixes = (
            "fc.",
            *(f"layer{stage_number}." for stage_number in range(self.num_stages + 1, RESNET_STAGE_COUNT + 1)),
        )
        renamed = {to_torchvision_name(name): tensor for name, tensor in weights.items()}
        loaded = {name: tensor for name, tensor in renamed.items() if not name.startswith(unused_prefixes)}
        expected = {to_torchvision_name(name): tensor for name, tensor in self.state_dict().items()}
        check_state_dict_shapes(expected, loaded, self.pretrained)
        for name in expected.keys() & loaded.keys():
            expected[name].copy_(loaded[name])


@functools.cache
def _compile_forward(backend: str) -> Callable[..., Any]:
    """Compile `ResNetTSM.forward` once for all instances, so that a new teacher or stage does not recompile."""
    return torch.compile(ResNetTSM.forward, backend=backend, dynamic=False)


def check_num_segments(model: torch.nn.Module, transforms: Iterable[object]) -> None:
    """Check that each frame sampler yields `num_segments` frames. Otherwise TSM silently mixes different clips.

    Args:
        model: A recognizer. Each of its children that has `num_segments` is checked.
        transforms: The steps of a data pipeline.

    Example:
        >>> model = torch.nn.ModuleDict(dict(backbone=TSMBackbone(depth=18, num_segments=8)))
        >>> check_num_segments(model, [SampleFrames(clip_len=1, num_clips=4)])
        Traceback (most recent call last):
        bgdebias.errors.InputError: model.backbone has num_segments=8, but SampleFrames takes 4.
    """
    samplers = [transform for transform in transforms if isinstance(transform, SampleFrames | UniformSample)]
    for sampler in samplers:
        frame_count = sampler.num_clips if sampler.clip_len == 1 else sampler.clip_len
        for name, child in model.named_children():
            if hasattr(child, "num_segments") and child.num_segments != frame_count:
                raise InputError(
                    f"model.{name} has num_segments={child.num_segments}, "
                    f"but {type(sampler).__name__} takes {frame_count}."
                )


def to_torchvision_name(name: str) -> str:
    """Convert a state dict key of mmaction2's ResNet or ResNetTSM to torchvision's, which passes unchanged.

    Example:
        >>> to_torchvision_name("layer1.0.conv1.conv.net.weight"), to_torchvision_name("layer1.0.conv2.bn.bias")
        ('layer1.0.conv1.weight', 'layer1.0.bn2.bias')
    """
    name = name.removeprefix("module.").replace(".net.", ".")
    name = name.replace("downsample.conv.", "downsample.0.").replace("downsample.bn.", "downsample.1.")
    return re.sub(r"conv(\d)\.(conv|bn)\.", r"\2\1.", name)


def run_clip_backbone(backbone: nn.Module, clips: Tensor) -> tuple[Tensor, ...]:
    """Run a clip backbone, and return its outputs in one format.

    Args:
        clips: Normalized clips, `[B, 3, T, H, W]`.

    Returns:
        The feature maps of each stage, `[B, C, T, H, W]`, or a single pooled vector `[B, C]`.
    """
    output = backbone(clips)
    if isinstance(output, Tensor):
        return (output,)
    if isinstance(backbone, ResNet3dSlowFast):  # Its two pathways are concatenated to form the last stage.
        slow, fast = output
        fast_at_slow_rate = fast.unflatten(2, (slow.shape[2], -1)).mean(dim=3)
        return (torch.cat([slow, fast_at_slow_rate], dim=1),)
    # MViT returns each stage as `(maps, class_token)`.
    return tuple(stage if isinstance(stage, Tensor) else stage[0] for stage in output)


def to_frame_layout(stage: Tensor) -> Tensor:
    """Convert any backbone's stage to the layout of a frame backbone.

    Args:
        stage: `[B, C, T, H, W]`, `[B * T, C, H, W]`, or a pooled vector `[B, C]`, for which T = H = W = 1.

    Returns:
        Feature maps, `[B * T, C, H, W]`.

    Example:
        >>> to_frame_layout(torch.zeros(2, 512, 4, 7, 7)).shape, to_frame_layout(torch.zeros(2, 768)).shape
        (torch.Size([8, 512, 7, 7]), torch.Size([2, 768, 1, 1]))
    """
    if stage.ndim == 5:
        return stage.transpose(1, 2).flatten(0, 1)
    if stage.ndim == 2:
        return stage[:, :, None, None]
    return stage


def remove_intermediate_norm_weights(backbone: nn.Module) -> None:
    """Remove the affine parameters of the LayerNorms that Video Swin adds for intermediate stages in `out_indices`.

    No prediction depends on them, and no published checkpoint has them. A student would use them to lower the
    distillation loss while its features drift.
    """
    if isinstance(backbone, SwinTransformer3D):
        for index in sorted(backbone.out_indices)[:-1]:
            norm = getattr(backbone, f"norm{index}")
            if isinstance(norm, nn.LayerNorm):
                (channel_count,) = norm.normalized_shape
                setattr(backbone, f"norm{index}", nn.LayerNorm(channel_count, elementwise_affine=False))


def pop_pretrained_source(backbone: nn.Module, config: Mapping[str, Any]) -> str | None:
    """Disable a clip backbone's own loading of `pretrained`, so that `load_clip_backbone_weights` can replace it.

    Given a recognizer's checkpoint, mmaction2's ResNet3d and Video Swin load nothing and only log a message. Its
    VideoMAE ignores the setting.

    Args:
        config: The config from which `backbone` was built.

    Returns:
        The value of `pretrained`. None for other backbones and for a Swin that inflates a 2D model, which load their
        own weights.
    """
    source = config.get("pretrained")
    inflates_itself = isinstance(backbone, SwinTransformer3D) and backbone.pretrained2d and source
    if inflates_itself or not isinstance(backbone, ResNet3d | SwinTransformer3D | VisionTransformer):
        return None
    backbone.pretrained = None
    if isinstance(backbone, SwinTransformer3D):
        backbone.pretrained2d = False
    return source


def load_clip_backbone_weights(backbone: nn.Module, source: str) -> None:
    """Load every tensor of a clip backbone, or raise `InputError`.

    The weights of a 2D ResNet are inflated as in I3D (Carreira and Zisserman, CVPR 2017): each kernel is repeated
    along time, and divided by its temporal size.

    Args:
        source: A file, a URL or a Hugging Face model.
    """
    weights = read_weights(source)
    weights = extract_backbone_weights(weights) or weights
    expected = {
        name: tensor for name, tensor in backbone.state_dict().items() if not name.endswith(DERIVED_BUFFER_NAMES)
    }
    if isinstance(backbone, VisionTransformer) and not backbone.pos_embed.requires_grad:
        del expected["pos_embed"]  # Sinusoidal, and computed for this backbone's clip size.
    if isinstance(backbone, ResNet3d) and backbone.pretrained2d:
        expected = {to_torchvision_name(name): tensor for name, tensor in expected.items() if "non_local" not in name}
        weights = {to_torchvision_name(name): tensor for name, tensor in weights.items()}
        for name in expected.keys() & weights.keys():
            if expected[name].ndim == 5 and weights[name].ndim == 4:
                temporal_size = expected[name].shape[2]
                weights[name] = weights[name][:, :, None].repeat(1, 1, temporal_size, 1, 1) / temporal_size

    # A deeper network's checkpoint has every tensor of this one, so only a classifier's tensors may be unused.
    unused_prefixes = ("fc.", "head.", "cls_head.", "pos_embed")
    ignored_names = [
        name
        for name in weights
        if name not in expected and (name.startswith(unused_prefixes) or name.endswith(DERIVED_BUFFER_NAMES))
    ]
    check_state_dict_shapes(
        expected, {name: tensor for name, tensor in weights.items() if name not in ignored_names}, source
    )
    for name, tensor in expected.items():
        tensor.copy_(weights[name])
