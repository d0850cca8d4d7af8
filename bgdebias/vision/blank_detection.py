"""Detection of recordings without any image content: a black, white or covered lens, or a single frame."""

from itertools import pairwise

import cv2
import numpy as np

from ..utils.files import StrPath
from ..video.disk_cache import JSON_CODEC, disk_cached
from ..video.reader import VideoReader, sample_uniform_indices
from .frame_selection import read_span_times, sample_frames_by_time
from .image_ops import THUMBNAIL_SHORT_SIDE_PX, convert_to_gray
from .overlays import get_overlay_rows

# Part of the cache and journal keys. Increment it when the result of `is_blank_video` may change.
BLANK_DETECTION_VERSION = 1
# Smallest edge response that counts as content. The darkest ARID footage that was tried has 2.5.
MIN_EDGE_RESPONSE_LEVELS = 1.2
# Edge response that each level of noise can add.
NOISE_RESPONSE_RATIO = 0.6
# The difference of Gaussians responds to structures coarser than noise, and finer than the glow through a lens cover.
FINE_SIGMA_PX, COARSE_SIGMA_PX = 1.5, 3


@disk_cached("blank flag", BLANK_DETECTION_VERSION, JSON_CODEC)
def read_blank_flag(path: StrPath, span: range | None = None) -> bool:
    """Return `is_blank_video(path, span)` through the disk cache.

    Example:
        >>> read_blank_flag("lens cap on.mp4")
        True
    """
    return is_blank_video(path, span)


def is_blank_video(path: StrPath, span: range | None = None) -> bool:
    """Return whether a video, or its frames `span`, is a single frame or has no edges from start to end.

    Darkness alone is not enough: a scene of a few gray levels still has edges.

    Example:
        >>> is_blank_video("lens cap on.mp4")
        True
    """
    reader = VideoReader(path)
    span = span or range(reader.metadata.frame_count)
    if len(span) == 1:
        return True
    sample_indices = sample_frames_by_time(read_span_times(path, span))
    frame_indices = span.start + np.union1d(sample_indices, sample_uniform_indices(2, len(span)))
    # The first two frames decide nearly every video, and are cheap to decode.
    if has_edges(reader.get_frames_at(frame_indices[:2], short_side=THUMBNAIL_SHORT_SIDE_PX)):
        return False
    return not has_edges(reader.get_frames_at(frame_indices, short_side=THUMBNAIL_SHORT_SIDE_PX))


def has_edges(frames: np.ndarray) -> bool:
    """Return whether any of two or more thumbnails `[T, H, W, 3]` has an edge outside the overlay rows.

    Example:
        >>> has_edges(np.zeros((2, 48, 64, 3), np.uint8))
        False
    """
    frames = frames[:, ~get_overlay_rows(frames.shape[1])]
    # Noise varies both in space and in time. A fine texture or a moving camera raises only one of the estimates.
    spatial_noise = np.median([np.median(np.abs(np.diff(gray, axis=1))) for gray in map(convert_to_gray, frames)])
    gray_pairs = pairwise(map(convert_to_gray, frames))
    temporal_noise = np.median([np.median(np.abs(first - second)) for first, second in gray_pairs])
    threshold = MIN_EDGE_RESPONSE_LEVELS + NOISE_RESPONSE_RATIO * min(spatial_noise, temporal_noise)
    return any(_compute_max_edge_response(frame) > threshold for frame in frames)


def _compute_max_edge_response(frame: np.ndarray) -> float:
    """Compute the largest absolute difference of Gaussians, in levels."""
    gray = convert_to_gray(frame)
    response = np.abs(cv2.GaussianBlur(gray, (0, 0), FINE_SIGMA_PX) - cv2.GaussianBlur(gray, (0, 0), COARSE_SIGMA_PX))
    border = min(gray.shape) // 12  # There the blur is dominated by padding.
    return float(response[border : len(gray) - border, border : gray.shape[1] - border].max())
