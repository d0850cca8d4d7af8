"""Transforms that expose motion to a model: median-difference highlighting, and optical flow features."""

from itertools import pairwise

import cv2
import numpy as np
import torch
from mmaction.registry import TRANSFORMS
from mmcv.transforms import BaseTransform

from ..errors import InputError
from ..video.reader import sample_uniform_indices
from ..vision.background_subtraction import compute_median_differences
from ..vision.illumination import brighten_clip
from ..vision.motion_descriptors import MIN_DESCRIPTOR_FRAMES, compute_global_motion_features, compute_optical_flow
from ..vision.relighting import normalize_illumination
from .utils import Clip, Results, check_range, get_clip

# Differences above this percentile of the clip's differences saturate to white.
SATURATION_PERCENTILE = 98
# Lower bound on the saturation point, in gray levels, so that the noise of an empty clip is not amplified to white.
MIN_SATURATION_DIFFERENCE = 6
# The smallest frame side that the optical flow supports.
MIN_FLOW_SIDE_PX = 32


def highlight_motion(clip: Clip, weight: float) -> Clip:
    """Blend each frame with its normalized absolute difference from the clip's temporal median.

    The difference image is the same for a dark actor on a light scene and the reverse, and nearly the same at low
    contrast.

    Args:
        clip: T frames, each uint8 RGB `[H, W, 3]`.
        weight: The weight of the difference image, from 0 to 1.

    Example:
        >>> clip = [np.full((1, 1, 3), value, np.uint8) for value in (100, 100, 100, 90)]
        >>> [int(frame[0, 0, 0]) for frame in highlight_motion(clip, weight=0.4)]
        [60, 60, 60, 156]
    """
    differences = compute_median_differences(clip)
    saturation_point = max(float(np.percentile(differences, SATURATION_PERCENTILE)), MIN_SATURATION_DIFFERENCE)
    highlighted = []
    for frame, difference in zip(clip, differences, strict=True):
        motion = cv2.cvtColor(cv2.convertScaleAbs(difference, alpha=255 / saturation_point), cv2.COLOR_GRAY2RGB)
        highlighted.append(cv2.addWeighted(frame, 1 - weight, motion, weight, 0))
    return highlighted


@TRANSFORMS.register_module()
class HighlightMotion(BaseTransform):
    """Brighten the pixels that differ from the temporal median, so that the action is as easy to learn as the scene.

    It changes the model's input distribution, so it belongs in both the training and the test pipeline, before
    `FormatShape`. A run whose pipelines differ in it is rejected. Each test view is processed separately.

    Required Keys:
        - imgs
        - clip_len, num_clips (optional)

    Modified Keys:
        - imgs

    Args:
        weight: The weight of the difference image. 0 leaves the frames unchanged, and 1 leaves only the motion.

    Example:
        >>> np.shape(HighlightMotion()(dict(imgs=np.zeros((8, 32, 32, 3), np.uint8)))["imgs"])
        (8, 32, 32, 3)
    """

    def __init__(self, weight: float = 0.5) -> None:
        self.weight = check_range("weight", weight)

    def transform(self, results: Results) -> Results:
        frames = get_clip(results)
        view_length = results.get("clip_len", 1)
        if view_length == 1:  # Segment-based sampling: one frame from each segment forms a view.
            view_length = results.get("num_clips", len(frames))
        results["imgs"] = []
        for start in range(0, len(frames), view_length):
            results["imgs"] += highlight_motion(frames[start : start + view_length], self.weight)
        return results


# Format 1: no shipped config uses `Brighten` or `DescribeMotion`, but the pipelines of stored 0.1.0 models name them.
@TRANSFORMS.register_module()
class Brighten(BaseTransform):
    """Stretch dark footage to the full intensity range, with one tone curve for the whole clip.

    Frames from a camera's start-up or a flash are first matched to the exposure of the others, because they would
    otherwise register as motion.

    Required Keys:
        - imgs

    Modified Keys:
        - imgs

    Example:
        >>> night = np.random.default_rng(0).integers(0, 30, (8, 48, 64, 3), np.uint8)
        >>> int(np.max(Brighten()(dict(imgs=night))["imgs"]))
        255
    """

    def transform(self, results: Results) -> Results:
        results["imgs"] = brighten_clip(normalize_illumination(get_clip(results)))
        return results


@TRANSFORMS.register_module()
class DescribeMotion(BaseTransform):
    """Compute optical flow features from all sampled frames, and then subsample the frames for an image encoder.

    Required Keys:
        - imgs

    Modified Keys:
        - imgs
        - num_clips
        - clip_len

    Added Keys:
        - motion: The motion features, for `algorithm_keys` of `PackActionInputs`.

    Args:
        keep: The number of frames that are passed to the encoder.

    Example:
        >>> results = DescribeMotion(keep=8)(dict(imgs=np.zeros((32, 48, 64, 3), np.uint8)))
        >>> len(results["imgs"]), results["motion"].shape
        (8, torch.Size([71]))
    """

    def __init__(self, keep: int = 8) -> None:
        if keep < 2:
            raise InputError(f"keep must be at least 2 frames, got {keep!r}")
        self.keep = keep

    def transform(self, results: Results) -> Results:
        clip = get_clip(results)
        if len(clip) < MIN_DESCRIPTOR_FRAMES or min(clip[0].shape[:2]) < MIN_FLOW_SIDE_PX:
            raise InputError(
                f"DescribeMotion takes {MIN_DESCRIPTOR_FRAMES} frames of {MIN_FLOW_SIDE_PX} pixels or more, "
                f"got imgs of shape {np.shape(clip)}"
            )
        results["motion"] = torch.from_numpy(compute_global_motion_features(compute_optical_flow(list(pairwise(clip)))))
        results["imgs"] = [clip[index] for index in sample_uniform_indices(self.keep, len(clip))]
        results.update(num_clips=self.keep, clip_len=1)
        return results
