"""Video loading: replacements for mmaction2's `DecordInit`, `SampleFrames` and `DecordDecode`."""

from collections.abc import Sequence
from typing import Any, cast

import numpy as np
from mmaction.datasets import SampleFrames
from mmaction.registry import TRANSFORMS
from mmcv.transforms import BaseTransform

from ..errors import InputError
from ..video.frame_cache import load_frames
from ..video.images import FrameSize, resize_frame
from ..video.reader import VideoReader, sample_uniform_indices
from ..vision.detections import MAX_BURST_FRAMES
from ..vision.frame_selection import select_active_frames
from .utils import Results


@TRANSFORMS.register_module()
class VideoInit(BaseTransform):
    """Read the frame count and frame rate of a video from its packets, ignoring its header.

    Required Keys:
        - filename
        - reduced (optional): A condensed exemplar, which is a clip stored for replay in incremental learning. It is
          either a list of frame indices, which then counts as the whole video, or a single image.

    Added Keys:
        - total_frames
        - avg_fps: Not added if `reduced` is an image.

    Example:
        >>> VideoInit()(dict(filename="clip.mp4"))["total_frames"]
        100
    """

    def transform(self, results: Results) -> Results:
        reduced = results.get("reduced")
        if isinstance(reduced, np.ndarray):
            results["total_frames"] = 1
            return results
        metadata = VideoReader(results["filename"]).metadata
        results["total_frames"] = metadata.frame_count if reduced is None else len(reduced)
        results["avg_fps"] = metadata.average_fps
        return results


@TRANSFORMS.register_module()
class SampleActiveFrames(SampleFrames):
    """Apply `SampleFrames` to those frames of a long clip that differ most from its background.

    In a short clip, all frames are candidates except the camera's start-up: dark frames or a splash screen.

    Required Keys:
        - filename
        - total_frames
        - empty_clip (optional): A video of the background.
        - window (optional): The `range` of frames to sample from.
        - detections (optional): In a burst of photographs, those with a detected actor are candidates too.

    Added Keys:
        - frame_inds, and the other keys of `SampleFrames`

    Args:
        active: False samples uniformly from the whole clip or window.
    """

    def __init__(self, *args: Any, active: bool = True, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.active = active

    def transform(self, results: Results) -> Results:
        frame_count = results["total_frames"]
        window = results.get("window") or range(frame_count)
        if self.active and "reduced" not in results:
            # Test clips must be sampled as in `predict`, which rarely has an empty clip.
            empty_clip = None if results.get("test_mode") else results.get("empty_clip")
            candidates = select_active_frames(results["filename"], window, empty_clip)
        else:
            candidates = np.array(window)
        if "detections" in results and len(window) <= MAX_BURST_FRAMES:  # The actor may be in no other photograph.
            detected_indices = [actor.frame_index for actor in results["detections"].actors]
            candidates = np.union1d(candidates, np.intersect1d(window, detected_indices)).astype(int)
        if self.test_mode and self.clip_len == 1:  # The upstream sampler would wrap around in a short clip.
            indices = np.array(sample_uniform_indices(self.num_clips, len(candidates)))
            sampled = dict(frame_inds=indices, num_clips=self.num_clips, clip_len=1)
        else:
            sampled = super().transform(dict(results, total_frames=len(candidates), start_index=0))
        # Convert the sampler's indices into `candidates` to frame indices of the video.
        return {**results, **sampled, "total_frames": frame_count, "frame_inds": candidates[sampled["frame_inds"]]}


@TRANSFORMS.register_module()
class VideoDecode(BaseTransform):
    """Decode the sampled frames, in display orientation.

    Required Keys:
        - filename
        - frame_inds
        - reduced (optional): As for `VideoInit`.

    Added Keys:
        - imgs
        - original_shape
        - img_shape
        - compressed: The value of `cache`.

    Args:
        size: An int downscales a larger video to that short side. `(width, height)` resizes every video to that size.
        cache: Store the resized frames on disk as JPEG, so that later epochs decode no video. The pixels are the same
            whether or not the cache has space. False gives the video's exact pixels.

    Example:
        >>> VideoDecode(size=24)(dict(filename="clip.mp4", frame_inds=np.array([0, 50])))["img_shape"]
        (24, 32)
    """

    def __init__(self, size: int | Sequence[int] | None = None, cache: bool = True) -> None:
        self.size = _validate_size(size)
        self.cache = cache

    def transform(self, results: Results) -> Results:
        reduced = results.get("reduced")
        indices = results["frame_inds"].ravel().tolist()
        frames: Sequence[np.ndarray]
        if isinstance(reduced, np.ndarray):  # The exemplar is one image, which is repeated.
            frames, original_shape = [resize_frame(reduced, self.size).copy() for _ in indices], reduced.shape[:2]
        else:
            if reduced:
                if len(reduced) < len(indices):  # The upstream sampler has wrapped around, which breaks the order.
                    indices = sample_uniform_indices(len(indices), len(reduced))
                indices = [reduced[index] for index in indices]
            frames, original_shape = load_frames(results["filename"], indices, self.size, cache=self.cache)
        results.update(imgs=frames, original_shape=original_shape, img_shape=frames[0].shape[:2], compressed=self.cache)
        return results


def _validate_size(size: int | Sequence[int] | None) -> FrameSize:
    def is_positive_int(value: object) -> bool:
        return isinstance(value, int) and value > 0

    if size is None or is_positive_int(size):
        return cast(FrameSize, size)
    if isinstance(size, list | tuple) and len(size) == 2 and all(map(is_positive_int, size)):
        width, height = size
        return width, height
    raise InputError(f"size must be a short side or (width, height), in pixels; got {size!r}")
