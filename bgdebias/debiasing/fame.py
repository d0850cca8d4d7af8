"""FAME: Ding et al., "Motion-aware contrastive video representation learning via foreground-background merging", CVPR
2022, in the supervised form of Li et al., ICCV 2023: a merged clip keeps the label of its foreground.

The frame difference seeds a color histogram of the foreground and one of the background. These give each pixel a
foreground probability `pF / (pF + pB)`, where `pF` and `pB` are the frequencies of its color in the two histograms. The
pixels with the highest values are pasted onto another clip. The method assumes that the foreground moves the most.

The authors' code multiplies the hue by 2 pi although it seems to be in radians already. Here the hue is used as the
angle, and `released_hue=True` reproduces the multiplication.

Shapes: N clips of T frames of H x W pixels. Colors are RGB from 0 to 1.
"""

import math
from typing import Any

import torch
from mmaction.models import ActionDataPreprocessor
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from torch import Tensor
from torch.nn import functional

from ..errors import InputError
from ..transforms.utils import check_range

# The number of histogram bins along each of the three color coordinates.
BINS_PER_AXIS = 10
# The fraction of pixels, those with the most motion, that form the foreground histogram.
FOREGROUND_FRACTION = 0.5
# The fraction of pixels, those with the least motion, that form the background histogram.
BACKGROUND_FRACTION = 0.1


def apply_gaussian_blur(maps: Tensor) -> Tensor:
    """Blur `maps` `[N, H, W]` with reflect padding. The kernel's size is about a tenth of the short side."""
    radius = min(maps.shape[1:]) // 20
    sigma = (2 * radius + 1) / 3
    offsets = torch.arange(-radius, radius + 1, device=maps.device)
    kernel = torch.softmax(-(offsets**2) / (2 * sigma**2), dim=0)
    padded = functional.pad(maps[:, None], [radius] * 4, mode="reflect")
    blurred_rows = functional.conv2d(padded, kernel.view(1, 1, 1, -1))
    return functional.conv2d(blurred_rows, kernel.view(1, 1, -1, 1))[:, 0]


def quantize_colors(images: Tensor, released_hue: bool = False) -> Tensor:
    """Map `images` `[N, 3, H, W]` to each pixel's index among 1,000 bins of the HSV cylinder, `[N, H, W]`.

    Example:
        >>> quantize_colors(torch.tensor([1.0, 0.0, 0.0]).view(1, 3, 1, 1)).item()  # red is at (9, 4, 9)
        949
    """
    red, green, blue = images.unbind(1)
    value, max_channel = images.max(dim=1)
    chroma = value - images.amin(dim=1)
    saturation = chroma / value.clamp(min=1e-8)
    offsets = torch.stack([green - blue, blue - red, red - green], dim=1).gather(1, max_channel[:, None])[:, 0]
    hue_sector = (2 * max_channel + offsets / chroma.clamp(min=1e-8)) % 6  # In units of 60 degrees.
    angle = hue_sector * math.pi / 3
    if released_hue:
        angle = 2 * math.pi * angle
    coordinates = (saturation * angle.cos() + 1) / 2, (saturation * angle.sin() + 1) / 2, value
    x_bin, y_bin, value_bin = ((coordinate * (BINS_PER_AXIS - 1)).round().long() for coordinate in coordinates)
    return x_bin + BINS_PER_AXIS * y_bin + BINS_PER_AXIS**2 * value_bin


def compute_foreground_probabilities(motion: Tensor, bins: Tensor) -> Tensor:
    """Compute `pF / (pF + pB)` for each pixel's color, from its `motion` and its bin. All are `[N, H * W]`."""

    def compute_histogram(fraction: float, largest: bool) -> Tensor:
        pixel_indices = motion.topk(int(fraction * motion.shape[1]), largest=largest).indices
        counts = motion.new_zeros(len(motion), BINS_PER_AXIS**3)
        return counts.scatter_add(1, bins.gather(1, pixel_indices), motion.new_ones(pixel_indices.shape))

    foreground = compute_histogram(FOREGROUND_FRACTION, largest=True)
    background = compute_histogram(BACKGROUND_FRACTION, largest=False) + 1  # Add-one smoothing avoids 0 / 0.
    foreground = foreground / foreground.sum(dim=1, keepdim=True)
    background = background / background.sum(dim=1, keepdim=True)
    return (foreground / (foreground + background)).gather(1, bins)


def compute_fame_masks(clips: Tensor, beta: float = 0.5, released_hue: bool = False) -> Tensor:
    """Estimate one foreground mask for each clip.

    Args:
        clips: `[N, T, 3, H, W]`.
        beta: The fraction of the frame that each mask covers.

    Returns:
        Masks, bool `[N, H, W]`.

    Example:
        >>> compute_fame_masks(torch.rand(2, 8, 3, 20, 20), beta=0.25).sum(dim=(1, 2)).tolist()
        [100, 100]
    """
    motion = apply_gaussian_blur(clips.diff(dim=1).abs().sum(dim=2).mean(dim=1))
    bins = quantize_colors(clips.mean(dim=1), released_hue)
    scores = compute_foreground_probabilities(motion.flatten(1), bins.flatten(1))
    scores = apply_gaussian_blur(scores.view_as(motion)).flatten(1)
    top_indices = scores.topk(int(beta * scores.shape[1])).indices
    return torch.zeros_like(scores).scatter(1, top_indices, 1).bool().view_as(motion)


@MODELS.register_module()
class FAME(ActionDataPreprocessor):
    """In training, paste each clip's foreground onto a random clip of the same batch, which may be itself.

    It replaces `ActionDataPreprocessor`, and takes the same arguments.

    Args:
        prob: The probability that a clip is merged.
        beta: The fraction of the frame that counts as foreground.
        released_hue: Multiply the hue by 2 pi, as the authors' code does.

    Example:
        >>> model = dict(data_preprocessor=dict(type="FAME", prob=0.25))
        >>> MODELS.build(model["data_preprocessor"]).prob
        0.25
    """

    def __init__(self, prob: float = 0.5, beta: float = 0.5, released_hue: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.prob = check_range("prob", prob)
        self.beta = check_range("beta", beta)
        self.released_hue = released_hue

    def preprocess(self, inputs: list[Tensor], data_samples: list[ActionDataSample], training: bool = False) -> Any:
        if training:
            with torch.autocast(inputs[0].device.type, enabled=False):  # Half precision would tie many scores.
                inputs = list(self.merge_clips(torch.stack(list(inputs))))
        return super().preprocess(inputs, data_samples, training)

    def merge_clips(self, batch: Tensor) -> Tensor:
        """Merge the clips of `batch`, which is `[N, T, 3, H, W]` or `[N, views, 3, T, H, W]`, from 0 to 255."""
        clips = self.to_rgb_clips(batch)
        masks = compute_fame_masks(clips / 255, self.beta, self.released_hue)
        background_indices = torch.randperm(len(batch)).to(batch.device)
        is_merged = (torch.rand(len(batch)) < self.prob).to(batch.device)
        keep_mask = masks | ~is_merged[:, None, None]
        singleton_axes = [1] * (batch.ndim - 3)
        keep_mask = keep_mask.view(len(batch), *singleton_axes, *masks.shape[1:])
        return torch.where(keep_mask, batch, batch[background_indices])

    def to_rgb_clips(self, batch: Tensor) -> Tensor:
        """Convert `batch` to RGB `[N, T, 3, H, W]`. The views of a video are concatenated in time."""
        if len(batch) < 2:
            raise InputError(
                "FAME merges the clips of one pass, so train_dataloader.batch_size must be at least 2. "
                f"Got a micro-batch of size {len(batch)}."
            )
        clips = batch
        if self.format_shape == "NCTHW" and batch.ndim == 6:
            clips = batch.transpose(2, 3).flatten(1, 2)
        if clips.ndim != 5 or clips.shape[1] < 2 or clips.shape[2] != 3:
            raise InputError(f"FAME takes single RGB clips of two frames or more, got inputs {list(batch.shape)}.")
        return clips.flip(2) if self.to_rgb else clips
