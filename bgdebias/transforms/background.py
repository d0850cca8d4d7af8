"""Background augmentation: blend a clip with the temporal median of another video.

From sections 3.5 and 3.6 of Nguyen et al., "Background debiased class incremental learning for video action
recognition", Image and Vision Computing, 2024.
"""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, get_args

import cv2
import numpy as np
from mmaction.registry import TRANSFORMS
from mmcv.transforms import BaseTransform

from ..errors import InputError
from ..video import VideoReader, read_image
from ..video.frame_cache import load_frames
from ..vision.background import load_background, load_jittered_background
from .background_pool import BackgroundPool, Backgrounds, is_image
from .randaugment import VideoRandAug
from .utils import Clip, Results, check_range, get_clip

BackgroundKind = Literal["median", "frame", "shaken"]
# The paper crops 224 pixels from a background whose short side is 256.
BACKGROUND_ZOOM = 256 / 224
# Below this scale, bilinear interpolation skips pixels, so area interpolation is used.
MIN_LINEAR_INTERPOLATION_SCALE = 0.5


def blend_background(clip: Clip, background: np.ndarray, alpha: float) -> Clip:
    """Alpha-blend each frame with a background: `(1 - alpha) * frame + alpha * background`, rounded (Eq. 10).

    Args:
        clip: T frames, each uint8 RGB `[H, W, 3]`.
        background: uint8 RGB `[H, W, 3]`.
        alpha: The weight of the background.

    Example:
        >>> frame, background = np.full((1, 1, 3), 100, np.uint8), np.full((1, 1, 3), 200, np.uint8)
        >>> blend_background([frame], background, alpha=0.25)[0].tolist()
        [[[125, 125, 125]]]
    """
    return [cv2.addWeighted(frame, 1 - alpha, background, alpha, 0) for frame in clip]


def crop_background(background: np.ndarray, height: int, width: int, position: np.ndarray) -> np.ndarray:
    """Scale a background to cover `BACKGROUND_ZOOM` times the output size, and crop it to `[height, width, 3]`.

    Args:
        position: The vertical and horizontal offset of the crop, each as a fraction in [0, 1) of its range.

    Example:
        >>> crop_background(np.zeros((240, 320, 3), np.uint8), 56, 56, position=np.array([0.5, 0.5])).shape
        (56, 56, 3)
    """
    scale = BACKGROUND_ZOOM * max(height / background.shape[0], width / background.shape[1])
    interpolation = cv2.INTER_AREA if scale < MIN_LINEAR_INTERPOLATION_SCALE else cv2.INTER_LINEAR
    scaled = cv2.resize(background, None, fx=scale, fy=scale, interpolation=interpolation)
    y_fraction, x_fraction = position
    top = int(y_fraction * (scaled.shape[0] - height + 1))
    left = int(x_fraction * (scaled.shape[1] - width + 1))
    return scaled[top : top + height, left : left + width]


@TRANSFORMS.register_module()
class TMFBackground(BaseTransform):
    """Add the video's own background: the temporal median filter (TMF) over all its frames, cached on disk.

    The background has the size of the decoded video, regardless of earlier transforms of `imgs`.

    Required Keys:
        - filename, or for a frame directory: frame_dir, filename_tmpl, start_index and total_frames

    Added Keys:
        - background: uint8 RGB `[H, W, 3]`.

    Example:
        >>> TMFBackground()(dict(filename="clip.mp4"))["background"].shape
        (48, 64, 3)
    """

    def transform(self, results: Results) -> Results:
        if "frame_dir" in results:
            first_index = results["start_index"] + results.get("offset", 0)
            frame_indices = range(first_index, first_index + results["total_frames"])
            names = [results["filename_tmpl"].format(index) for index in frame_indices]
            results["background"] = load_background([Path(results["frame_dir"], name) for name in names])
        else:
            results["background"] = load_background(results["filename"])
        return results


@TRANSFORMS.register_module()
class BackgroundBlend(BaseTransform):
    """Blend a clip with another video's background. All frames get the same crop of it, and the label is unchanged.

    Required Keys:
        - imgs
        - filename or frame_dir (optional): The clip's own video, for `exclude_own`.
        - background_pool (optional): The videos to draw from, which bgdebias's datasets supply.

    Modified Keys:
        - imgs

    Args:
        alpha: The weight of the background.
        prob: The probability that a clip is blended.
        backgrounds: None uses the videos of the training set. Otherwise an mmaction2 annotation file, a list of
            videos, frame directories and images, or a directory of those. From a directory that contains the training
            set, no other videos are used. Under a runner, validation and test videos are never drawn.
        exclude_own: Never draw the clip's own video, as the paper specifies. The authors' code can draw it.
        kind: The background of a video, as in the paper's Table 7: its temporal "median", a random "frame" (type I),
            or "shaken", the median after a random crop of each frame, which simulates camera motion (type III).

    Example:
        >>> black = np.zeros((8, 32, 32, 3), np.uint8)
        >>> results = BackgroundBlend(prob=1, backgrounds="videos")(dict(imgs=black))
        >>> bool(np.any(results["imgs"]))
        True
    """

    def __init__(
        self,
        alpha: float = 0.5,
        prob: float = 0.25,
        backgrounds: Backgrounds = None,
        exclude_own: bool = True,
        kind: BackgroundKind = "median",
    ) -> None:
        if kind not in get_args(BackgroundKind):
            raise InputError(f"kind must be one of {get_args(BackgroundKind)}, got {kind!r}")
        self.kind = kind
        self.alpha = check_range("alpha", alpha)
        self.prob = check_range("prob", prob)
        self.exclude_own = exclude_own
        self.pool = BackgroundPool(backgrounds)

    def transform(self, results: Results) -> Results:
        self.check_pool(results)
        if np.random.random() < self.prob:
            return self.apply_blend(results)
        return results

    def check_pool(self, results: Results) -> None:
        """Raise `InputError` if the sample has no background pool, so that a run fails before its first blend."""
        if self.prob > 0:
            self.pool.get_sources(results)

    def apply_blend(self, results: Results) -> Results:
        """Blend the clip unconditionally, ignoring `prob`."""
        clip = get_clip(results)
        results["imgs"] = blend_background(clip, self.draw_background(results, *clip[0].shape[:2]), self.alpha)
        return results

    def draw_background(self, results: Results, height: int, width: int) -> np.ndarray:
        """Draw a random background for the sample `results`, and return a random crop of it, `[height, width, 3]`."""
        source = self.pool.draw_source(results, self.exclude_own)
        size = None
        if results.get("compressed"):
            # Compressed frames get compressed backgrounds. A power of two keeps the number of cached sizes small.
            size = 2 ** math.ceil(math.log2(BACKGROUND_ZOOM * max(height, width)))
        return crop_background(self._read_background(source, size), height, width, position=np.random.random(2))

    def _read_background(self, source: str, size: int | None) -> np.ndarray:
        """Load the background of `source`. With `size`, a video's is downscaled to that short side and compressed."""
        if is_image(source):
            return read_image(source)
        compressed = size is not None
        if self.kind == "frame":
            frame_index = np.random.randint(VideoReader(source).metadata.frame_count)
            return load_frames(source, [frame_index], size, cache=compressed).frames[0]
        if self.kind == "shaken":
            return load_jittered_background(source, size, compressed)
        return load_background(source, size, compressed)


@TRANSFORMS.register_module()
class BackgroundDebias(BaseTransform):
    """The paper's full augmentation: each clip gets either `BackgroundBlend` or `VideoRandAug`, never both.

    Required Keys:
        - imgs
        - debias (optional): Overrides `enabled`.
        - The optional keys of `BackgroundBlend`.

    Modified Keys:
        - imgs

    Args:
        prob: The probability that a clip is blended. 0 is the paper's "RandAug only".
        alpha, backgrounds, exclude_own, kind: As for `BackgroundBlend`.
        randaug: Arguments for `VideoRandAug`. None leaves the other clips unchanged: the paper's "background only".
        crop: Transforms for every clip, which run after RandAugment and before the blend. The paper crops there, so
            that RandAugment sees the whole frame and the background is not cropped twice.
        enabled: False runs only `crop`, as in the incremental baselines. `train_cfg.debias_from` overrides it.

    Example:
        >>> augment = BackgroundDebias(prob=0.25, backgrounds="videos")
        >>> np.shape(augment(dict(imgs=np.zeros((8, 32, 32, 3), np.uint8)))["imgs"])
        (8, 32, 32, 3)
    """

    def __init__(
        self,
        prob: float = 0.25,
        alpha: float = 0.5,
        backgrounds: Backgrounds = None,
        exclude_own: bool = True,
        randaug: Mapping[str, Any] | None = MappingProxyType({}),
        crop: Sequence[dict[str, Any]] = (),
        kind: BackgroundKind = "median",
        enabled: bool = True,
    ) -> None:
        self.enabled = enabled
        self.blend = BackgroundBlend(alpha, prob, backgrounds, exclude_own, kind)
        self.randaug = None if randaug is None else TRANSFORMS.build(dict(randaug, type=VideoRandAug))
        self.crop = [TRANSFORMS.build(transform) for transform in crop]

    def transform(self, results: Results) -> Results:
        is_enabled = results.get("debias", self.enabled)  # The key is present only if `train_cfg.debias_from` is set.
        if is_enabled:
            self.blend.check_pool(results)
        random_value = np.random.random()  # Drawn even when disabled, so that later random draws do not shift.
        should_blend = is_enabled and random_value < self.blend.prob
        if is_enabled and not should_blend and self.randaug is not None:
            results = self.randaug(results)
        for transform in self.crop:
            results = transform(results)
        return self.blend.apply_blend(results) if should_blend else results
