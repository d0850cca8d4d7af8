"""ImageNet normalization, for networks that are run without an `ActionDataPreprocessor`."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# Of red, green and blue, for values from 0 to 255.
IMAGENET_MEAN = (123.675, 116.28, 103.53)
IMAGENET_STD = (58.395, 57.12, 57.375)


def normalize_imagenet(images: Tensor) -> Tensor:
    """Normalize RGB `images` `[N, 3, H, W]` of 0 to 255 by ImageNet's mean and std, in float32."""
    images = images.float()
    return (images - images.new_tensor(IMAGENET_MEAN).view(3, 1, 1)) / images.new_tensor(IMAGENET_STD).view(3, 1, 1)


def preprocess_frames(frames: np.ndarray, size: int | tuple[int, int]) -> Tensor:
    """Resize decoded frames with antialiasing, and normalize them by ImageNet's mean and std.

    Args:
        frames: RGB frames, uint8 `[N, h, w, 3]`.
        size: The short side in pixels, or `(H, W)`.

    Returns:
        Images, float32 `[N, 3, H, W]`.

    Example:
        >>> preprocess_frames(np.zeros((8, 48, 64, 3), np.uint8), size=24).shape
        torch.Size([8, 3, 24, 32])
    """
    if not isinstance(size, tuple):
        height, width = frames.shape[1:3]
        short_side = min(height, width)
        size = round(height * size / short_side), round(width * size / short_side)
    images = torch.from_numpy(frames.copy()).permute(0, 3, 1, 2).float()
    return normalize_imagenet(F.interpolate(images, size, mode="bilinear", antialias=True))
