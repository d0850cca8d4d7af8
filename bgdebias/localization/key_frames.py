"""Choosing the one frame that represents a clip, and encoding it as patch tokens."""

import math

import numpy as np
import torch

from ..models import HubEncoder
from ..video.disk_cache import ARRAY_CODEC, disk_cached
from ..video.reader import VideoReader
from ..vision.detections import MAX_BURST_FRAMES
from ..vision.frame_selection import select_active_frames
from ..vision.illumination import stretch_contrast
from ..vision.image_ops import resize_image

# The config of the localizer's encoder, for which the thresholds of `background_model` were chosen. The tokens of the
# last three blocks describe objects more than textures, and separate actors from the background less well.
LOCALIZER_ENCODER = dict(type="HubEncoder", name="facebook/dinov2-small", frames=1, layers=9, fast=True)
PATCH_SIZE_PX = 14
# A larger frame is shrunk to about this many patches, which is 336 x 252 pixels at an aspect ratio of 4:3.
MAX_PATCH_COUNT = 432
# A frame with fewer rows or columns of patches has no background model.
MIN_GRID_SIDE = 8


def select_key_frame(path: str, window: range) -> int:
    """Return the index of the first frame of a burst, or of the middle one of a video's active frames in `window`."""
    if len(window) <= MAX_BURST_FRAMES:
        return window.start
    active_indices = select_active_frames(path, window)
    return int(active_indices[len(active_indices) // 2])


@disk_cached("patch tokens", version=2, codec=ARRAY_CODEC, ignore=["encoder"])
def encode_frame(path: str, frame_index: int, encoder: HubEncoder, encoder_key: str) -> np.ndarray:
    """Compute the patch tokens of one frame, after stretching its contrast.

    Args:
        encoder_key: Identifies `encoder` in the cache's key.

    Returns:
        int8 `[rows, columns, C]`, with each token scaled to the full range. It is empty for a frame that is too small.
    """
    (frame,) = VideoReader(path).get_frames_at([frame_index])
    height, width = frame.shape[:2]
    scale = min(1 / PATCH_SIZE_PX, math.sqrt(MAX_PATCH_COUNT / (height * width)))
    rows, columns = round(height * scale), round(width * scale)
    if min(rows, columns) < MIN_GRID_SIDE:
        return np.zeros((0, 0, 0), np.int8)
    image = stretch_contrast(resize_image(frame, (columns * PATCH_SIZE_PX, rows * PATCH_SIZE_PX)))

    mean, std = encoder.input_statistics
    with torch.no_grad():
        pixels = (torch.from_numpy(image).to(mean) - mean) / std
        tokens = encoder(pixels.permute(2, 0, 1)[None])[0, 1:].float().cpu()
    quantized = (127 * tokens / tokens.abs().amax(dim=1, keepdim=True)).round().to(torch.int8)
    return quantized.view(rows, columns, -1).numpy()
