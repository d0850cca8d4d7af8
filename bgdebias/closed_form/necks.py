"""Necks that pool a backbone's outputs into one feature vector for each clip, for a `ClosedFormHead`.

They have no weights. Each lists the named blocks of its output, with their feature counts, in `blocks`.

Shapes: N clips of T frames or time steps. A frame has a class token and P patch tokens, or H x W positions, of C
channels. A clip gets D features.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from mmaction.registry import MODELS
from torch import Tensor, nn

from ..errors import InputError
from ..models.heads import pool_frame_embeddings
from ..vision.actor_views import MOTION_BLOCKS
from ..vision.motion_descriptors import GLOBAL_MOTION_BLOCKS
from ..vision.tracked_views import TRACKED_MOTION_BLOCKS

# A patch contrast with a smaller norm is the rounding error of a static clip, and is not scaled to unit length.
MIN_CONTRAST_NORM = 0.01
# A temporal trend with a smaller norm is the rounding error of a static clip, and is not scaled to unit length.
MIN_TREND_NORM = 0.01
# Added to each patch's squared distance from its background, so that a static clip weights all patches equally.
MIN_BACKGROUND_DISTANCE = 1e-3


class ViewTensors(NamedTuple):
    """One tensor for each view of `WatchActor`: the whole frames, the actor's crop, and that crop minus background."""

    scene: Tensor
    actor: Tensor
    difference: Tensor


@MODELS.register_module()
class TrackedActorFeatures(nn.Module):
    """The neck of the default model, which pools the tokens of each view and appends the motion features.

    Each of these blocks is a mean class token of unit length, and `TRACKED_MOTION_BLOCKS` follow them:

    - `scene`: the whole frames.
    - `appearance`: the close crop of the main actor.
    - `action`: the crops that follow all actors, through the backbone.
    - `semantics`: the same crops through the semantic encoder, if there is one.

    Args:
        in_channels: The hidden size of the backbone.
        scene_channels: That of the image encoder, if it is a separate one.
        semantic_channels: That of the semantic encoder.
    """

    def __init__(
        self, in_channels: int, scene_channels: int | None = None, semantic_channels: int | None = None
    ) -> None:
        super().__init__()
        self.blocks = dict.fromkeys(("scene", "appearance"), scene_channels or in_channels) | dict(action=in_channels)
        if semantic_channels:
            self.blocks["semantics"] = semantic_channels
        self.blocks |= TRACKED_MOTION_BLOCKS

    def forward(self, tokens: Mapping[str, Tensor], motion_features: Tensor) -> Tensor:
        """Compute the features `[N, D]` from the `tokens` `[N, T, 1 + P, C]` of each block, by its name."""
        parameter_names = dict(action="in_channels", scene="scene_channels", semantics="semantic_channels")
        for block_name, parameter_name in parameter_names.items():
            expected, actual = (
                self.blocks.get(block_name),
                tokens[block_name].shape[3] if block_name in tokens else None,
            )
            if actual != expected:
                raise InputError(f"model.neck.{parameter_name} is {expected}, and the encoder has {actual}.")
        blocks = [_pool_class_token(tokens[name]) for name in self.blocks if name in tokens]
        return torch.cat([*blocks, motion_features], dim=1)


# Format 2: the models and the prepared configs of release 0.2.0 name this neck.
@MODELS.register_module()
class ActorFeatures(nn.Module):
    """Pools the tokens of the three views of `WatchActor`, and appends the motion features.

    The blocks are:

    - `scene`: the mean class token of the whole frames.
    - `action`: the mean class token of the actor's crop.
    - `actor`: the contrast between the patches that show the actor and all patches of the crop.
    - `outline_action`, `outline`: the same two for the crop minus its background.
    - `MOTION_BLOCKS`: the optical-flow descriptors, followed by `still`, which is 1 for a clip without motion.

    Args:
        in_channels: The hidden size of the actor's encoder.
        scene_channels: The hidden size of the scene's encoder, if that is a separate one.
    """

    def __init__(self, in_channels: int, scene_channels: int | None = None) -> None:
        super().__init__()
        actor_blocks = dict.fromkeys(("action", "actor", "outline_action", "outline"), in_channels)
        self.blocks = dict(scene=scene_channels or in_channels) | actor_blocks | MOTION_BLOCKS

    def forward(self, tokens: ViewTensors, patch_change: Tensor, motion_features: Tensor) -> Tensor:
        """Compute the features `[N, D]`.

        Args:
            tokens: `[N, T, 1 + P, C]` for each view.
            patch_change: How much each patch differs from the background, `[N, T, P]`.
            motion_features: The concatenated `MOTION_BLOCKS` of each clip.
        """
        for parameter_name, block_name in (("in_channels", "actor"), ("scene_channels", "scene")):
            expected, actual = self.blocks[block_name], getattr(tokens, block_name).shape[3]
            if actual != expected:
                raise InputError(f"model.neck.{parameter_name} is {expected}, and the encoder has {actual}.")
        patch_weights = patch_change / patch_change.sum(dim=(1, 2), keepdim=True)
        blocks = [_pool_class_token(tokens.scene)]
        for view in (tokens.actor, tokens.difference):
            blocks += [_pool_class_token(view), _compute_patch_contrast(view, patch_weights)]
        return torch.cat([*blocks, motion_features], dim=1)


def _pool_class_token(tokens: Tensor) -> Tensor:
    return F.normalize(tokens[:, :, 0].mean(dim=1))


def _compute_patch_contrast(tokens: Tensor, patch_weights: Tensor) -> Tensor:
    """Subtract the plain mean of the patches from their weighted mean, which cancels what the whole crop shares."""
    patches = tokens[:, :, 1:]
    contrast = (patch_weights[..., None] * patches).sum(dim=(1, 2)) - patches.mean(dim=(1, 2))
    return F.normalize(contrast, eps=MIN_CONTRAST_NORM)


@MODELS.register_module()
class StageStatistics(nn.Module):
    """Statistics pooling of a ResNet's last stages: each channel's spatial standard deviation and mean.

    Each statistic is averaged over time, square-rooted and L2-normalized. Several stages are used, because the last
    one alone is too specialized to the classes of task 0.

    Args:
        channels: The channel count of each pooled stage.

    Example:
        >>> stages = [torch.rand(16, 256, 14, 14), torch.rand(16, 512, 7, 7)]
        >>> StageStatistics([256, 512])(stages, clip_count=2).shape
        torch.Size([2, 1536])
    """

    def __init__(self, channels: Sequence[int]) -> None:
        super().__init__()
        self.channels = list(channels)
        self.blocks = {"stages": 2 * sum(channels)}

    def forward(self, stages: Sequence[Tensor], clip_count: int, motion_features: Tensor | None = None) -> Tensor:
        """Compute the features `[N, D]` from `stages`, each `[N * T, C, H, W]`."""
        stages = stages[-len(self.channels) :]
        channels = [maps.shape[1] for maps in stages]
        if channels != self.channels:
            raise InputError(f"model.neck.channels is {self.channels}, and the backbone has {channels}.")
        features = []
        for maps in stages:
            for frame_statistic in torch.std_mean(maps.float(), dim=(2, 3), correction=0):
                clip_statistic = frame_statistic.unflatten(0, (clip_count, -1)).mean(dim=1)
                features.append(F.normalize(clip_statistic.clamp(min=1e-12).sqrt()))
        return torch.cat(features, dim=1)


@MODELS.register_module()
class MeanEmbedding(nn.Module):
    """Global average pooling of the last stage over space and time, as RanPAC uses.

    Example:
        >>> MeanEmbedding(512)([torch.rand(16, 512, 7, 7)], clip_count=2).shape
        torch.Size([2, 512])
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.blocks = {"embedding": in_channels}

    def forward(self, stages: Sequence[Tensor], clip_count: int, motion_features: Tensor | None = None) -> Tensor:
        """Compute the features `[N, C]` from `stages`, each `[N * T, C, H, W]`."""
        maps, expected = stages[-1], self.blocks["embedding"]
        if maps.shape[1] != expected:
            raise InputError(f"model.neck.in_channels is {expected}, and the backbone has {maps.shape[1]}.")
        return pool_frame_embeddings(maps, num_segs=maps.shape[0] // clip_count).mean(dim=1)


# Format 1: the models and the prepared configs of release 0.1.0 name this neck.
@MODELS.register_module()
class SceneAndActor(nn.Module):
    """Pools a frozen image encoder's tokens by background subtraction in latent space, and appends motion features.

    The background is each patch's temporal median. The blocks are:

    - `scene`: the mean class token.
    - `actor`: the mean of the patches, weighted by their distance from the background.
    - `trend`: the linear trend over time of the class token and of the most active patches. It distinguishes sitting
      down from standing up.
    - `GLOBAL_MOTION_BLOCKS`: the output of `DescribeMotion`.

    Args:
        in_channels: The encoder's hidden size.

    Example:
        >>> tokens = torch.rand(16, 1 + 108, 384)  # two clips of eight frames
        >>> SceneAndActor(384)([tokens], clip_count=2, motion_features=torch.zeros(2, 71)).shape
        torch.Size([2, 1607])
    """

    def __init__(self, in_channels: int) -> None:
        super().__init__()
        self.blocks = dict(scene=in_channels, actor=in_channels, trend=2 * in_channels) | GLOBAL_MOTION_BLOCKS

    def forward(self, stages: Sequence[Tensor], clip_count: int, motion_features: Tensor | None = None) -> Tensor:
        """Compute the features `[N, D]` from the last stage's tokens, `[N * T, 1 + P, C]`."""
        tokens, expected = stages[-1].float().unflatten(0, (clip_count, -1)), self.blocks["scene"]
        if tokens.shape[3] != expected:
            raise InputError(f"model.neck.in_channels is {expected}, and the encoder has {tokens.shape[3]}.")
        if motion_features is None:
            raise InputError("SceneAndActor needs DescribeMotion, and PackActionInputs(algorithm_keys=['motion']).")
        class_tokens = tokens[:, :, 0]  # [N, T, C]
        patches = tokens[:, :, 1:]  # [N, T, P, C]
        distances = _compute_background_distance(patches)

        scene = F.normalize(class_tokens.mean(dim=1))
        actor = F.normalize((distances.square() * patches).sum(dim=(1, 2)))
        active_patches = (distances.mean(dim=1, keepdim=True).square() * patches).sum(dim=2)  # [N, T, C]
        trends = _compute_trend(class_tokens), _compute_trend(active_patches)
        return torch.cat([scene, actor, *trends, motion_features], dim=1)


def _compute_background_distance(patches: Tensor) -> Tensor:
    """Compute the squared distance `[N, T, P, 1]` of each of `patches` `[N, T, P, C]` from its temporal median."""
    median_index = (patches.shape[1] - 1) // 2
    background = patches.sort(dim=1).values[:, median_index, None]  # ONNX has no median operator.
    return (patches - background).square().sum(dim=3, keepdim=True) + MIN_BACKGROUND_DISTANCE


def _compute_trend(series: Tensor) -> Tensor:
    """Compute the unit direction `[N, C]` of the linear trend of `series` `[N, T, C]` over time."""
    ramp = torch.linspace(-1, 1, series.shape[1], device=series.device)[:, None]
    return F.normalize((ramp * F.normalize(series, dim=2)).sum(dim=1), eps=MIN_TREND_NORM)
