"""Transforms that segment the moving actor: cropping to it, and swapping its background."""

import cv2
import numpy as np
from mmaction.datasets import RandomCrop
from mmaction.registry import TRANSFORMS
from mmcv.transforms import BaseTransform

from ..errors import InputError
from ..vision.detections import ClipDetections
from ..vision.image_ops import composite, remove_color
from ..vision.mask_refinement import compute_tight_masks, load_tight_masks, select_static_pixels
from ..vision.median import temporal_median
from ..vision.segmentation import segment_actor
from ..vision.tracking import DEFAULT_MARGIN_RATIO, DEFAULT_MIN_SIDE_RATIO, actor_box
from .background import BackgroundBlend
from .background_pool import Backgrounds, get_video_path
from .utils import Clip, Results, check_range, get_clip


@TRANSFORMS.register_module()
class ActorCrop(RandomCrop):
    """Crop all frames to one box around the moving actor. A clip without motion is not cropped.

    Put it directly after the decoder, so that a small actor keeps its resolution. The crop size varies between clips,
    so a `Resize` must follow. Like mmaction2's other crops it subclasses `RandomCrop`, but it is deterministic.

    Required Keys:
        - imgs

    Modified Keys:
        - imgs
        - img_shape
        - keypoint, gt_bboxes, proposals (optional)

    Added Keys:
        - crop_bbox
        - crop_quadruple

    Args:
        margin, min_side: As for `actor_box`.
    """

    def __init__(self, margin: float = DEFAULT_MARGIN_RATIO, min_side: float = DEFAULT_MIN_SIDE_RATIO) -> None:
        self.margin = check_range("margin", margin)
        self.min_side = check_range("min_side", min_side)

    def transform(self, results: Results) -> Results:
        if "lazy" in results:
            raise InputError("ActorCrop does not support lazy mode: put it before the lazy transforms, or after Fuse")
        clip = get_clip(results)
        height, width = clip[0].shape[:2]
        box = actor_box(segment_actor(clip).masks, self.margin, self.min_side)
        corners = np.array(box)
        crop_width, crop_height = box.right - box.left, box.bottom - box.top
        results.update(imgs=self._crop_imgs(clip, corners), img_shape=(crop_height, crop_width), crop_bbox=corners)

        # The crop's offset and size as fractions of the decoded frame, composed with any earlier crops.
        previous_quadruple = results.get("crop_quadruple", np.array([0, 0, 1, 1]))
        scale = previous_quadruple[2:] / [width, height]
        offset, size = previous_quadruple[:2] + corners[:2] * scale, [crop_width, crop_height] * scale
        results["crop_quadruple"] = np.concatenate([offset, size]).astype(np.float32)

        if "keypoint" in results:
            results["keypoint"] = self._crop_kps(results["keypoint"], corners)
        if "gt_bboxes" in results:
            results = self._all_box_crop(results, corners)
        return results

    def __repr__(self) -> str:
        return f"{type(self).__name__}(margin={self.margin}, min_side={self.min_side})"


def recolor_clip(clip: Clip, gray: bool, negative: bool) -> Clip:
    """Convert the frames to grayscale, invert them, or both.

    Example:
        >>> recolor_clip([np.array([[[255, 0, 0]]], np.uint8)], gray=True, negative=True)[0].tolist()
        [[[179, 179, 179]]]
    """
    if gray:
        clip = [remove_color(frame) for frame in clip]
    if negative:
        clip = [255 - frame for frame in clip]
    return clip


def transfer_median_difference(clip: Clip, background: np.ndarray) -> Clip:
    """Compute `background + frame - temporal_median(clip)` for each frame, saturated to uint8.

    Example:
        >>> clip = [np.full((1, 1, 3), value, np.uint8) for value in (100, 100, 70)]
        >>> [int(frame[0, 0, 0]) for frame in transfer_median_difference(clip, np.full((1, 1, 3), 200, np.uint8))]
        [200, 200, 170]
    """
    offset = background.astype(np.int16) - temporal_median(clip)
    return [cv2.add(frame, offset, dtype=cv2.CV_8U) for frame in clip]


@TRANSFORMS.register_module()
class ActorSwap(BaseTransform):
    """Segment the actor, and composite it on another video's background. The label is unchanged.

    Put it directly after the decoder, or after the `Resize` that follows. There the masks are computed once for the
    whole video, and cached. After a crop or a flip they are computed from the sampled frames, in every epoch. A clip
    with empty masks is unchanged. This augmentation is from bgdebias, and not from either paper.

    Required Keys:
        - imgs
        - camera_share (with `max_share`): The fraction of the class's clips that come from this clip's camera.
        - debias (optional): False disables the transform.
        - detections (optional): With `localize`, bgdebias's datasets supply them.
        - The optional keys of `BackgroundBlend`.

    Modified Keys:
        - imgs

    Args:
        prob: The probability that a clip is swapped.
        backgrounds: As for `BackgroundBlend`. `PairedVideoDataset` supplies those of the other cameras.
        recolour: The probability that a swapped actor is converted to grayscale and, independently, that it is
            inverted. The actor would otherwise retain its scene's illumination, such as the gray of infrared.
        size: The short side, in pixels, to which a larger video is downscaled for segmentation.
        max_share: Replaces `prob`, and needs a bgdebias dataset with a camera for each clip. Each camera keeps at most
            this fraction of a class's clips, and its remaining clips are swapped. A class recorded mostly by one camera
            is thus swapped often, and a class spread over many cameras is not swapped.
        cut: "mask" composites the pixels within the actor's mask. "difference" adds each frame's difference from the
            clip's temporal median to the new background. That needs no masks, and so leaves no mask edges to learn.
        localize: Also keep an actor that does not move, which the dataset finds by the camera's other training clips.
            That downloads DINOv2-small, and no crop or flip may precede this transform. An upstream dataset knows no
            cameras, and gets the moving actor alone.

    Example:
        >>> pipeline = [dict(type="VideoDecode"), dict(type="ActorSwap", backgrounds="videos")]
        >>> TRANSFORMS.build(pipeline[-1]).prob
        0.5
    """

    def __init__(
        self,
        prob: float = 0.5,
        backgrounds: Backgrounds = None,
        recolour: float = 0,
        size: int = 256,
        max_share: float | None = None,
        cut: str = "mask",
        localize: bool = False,
    ) -> None:
        if not isinstance(size, int) or size < 1:
            raise InputError(f"size must be a short side in pixels, got {size!r}")
        if cut not in ("mask", "difference"):
            raise InputError(f'cut must be "mask" or "difference", got {cut!r}')
        self.prob = check_range("prob", prob)
        self.recolour = check_range("recolour", recolour)
        self.size = size
        self.max_share = None if max_share is None else check_range("max_share", max_share)
        self.cut = cut
        self.uses_detections = localize
        self.background_sampler = BackgroundBlend(prob=prob if max_share is None else 1, backgrounds=backgrounds)

    def transform(self, results: Results) -> Results:
        if "lazy" in results:
            raise InputError("ActorSwap does not support lazy mode: put it before the lazy transforms, or after Fuse")
        clip = get_clip(results)
        if not results.get("debias", True):  # `train_cfg.debias_from` can turn it off.
            return results
        if self.max_share is not None and "camera_share" not in results:
            raise self.make_camera_error(results)
        if self.uses_detections and ("crop_bbox" in results or "flip" in results):
            raise InputError("ActorSwap(localize=True) takes boxes in the whole frame: put it before any crop or flip.")
        self.background_sampler.check_pool(results)
        if np.random.random() >= self.get_swap_probability(results):
            return results

        gray, negative = np.random.random(2) < self.recolour
        actor = recolor_clip(clip, gray, negative)
        background = self.background_sampler.draw_background(results, *clip[0].shape[:2])
        if self.cut == "difference":
            frames = transfer_median_difference(actor, background)
            if self.get_detections(results):  # What keeps still is part of the median, and has no difference.
                static_masks = select_static_pixels(np.stack(self.find_masks(results, clip)))
                frames = list(composite(actor, static_masks, np.stack(frames)))
            results["imgs"] = frames
            return results
        masks = self.find_masks(results, clip)
        if any(mask.any() for mask in masks):
            results["imgs"] = list(composite(actor, masks, background))
        return results

    def make_camera_error(self, results: Results) -> InputError:
        """Return the error for a sample that lacks the camera that `max_share` needs."""
        return InputError(
            f"ActorSwap has max_share={self.max_share}, but {get_video_path(results) or 'the sample'} has no "
            "camera. Use VideoTableDataset or PairedVideoDataset with a site or a camera in every row, or set "
            "max_share=None to swap the fraction `prob` of the clips."
        )

    def get_swap_probability(self, results: Results) -> float:
        """Return the swap probability of this clip. Exemplars replayed by `learn` have no camera, and use `prob`."""
        if self.max_share is None or results["camera_share"] is None:
            return self.prob
        return max(0, 1 - self.max_share / results["camera_share"])

    def get_detections(self, results: Results) -> ClipDetections | None:
        """Return the sample's detections, or None if `localize` is off or they have no actor."""
        detections = results.get("detections") if self.uses_detections else None
        return detections if detections and detections.actors else None

    def find_masks(self, results: Results, clip: Clip) -> list[np.ndarray]:
        """Return the actor's mask for each frame of `clip`, bool `[H, W]`, from the cache where possible."""
        if not has_original_geometry(results):
            return list(compute_tight_masks(clip))
        indices = results["frame_inds"].ravel()
        if "frame_dir" in results:
            video = results["frame_dir"]
            indices = indices - results["start_index"] + results.get("offset", 0)
        else:
            video = results["filename"]
        masks = load_tight_masks(video, indices.tolist(), self.size, self.get_detections(results))

        decoded_height, decoded_width = results["original_shape"]
        mask_height, mask_width = masks[0].shape
        if (decoded_height > decoded_width) != (mask_height > mask_width):  # The decoder has ignored a rotation.
            return list(compute_tight_masks(clip))
        height, width = clip[0].shape[:2]
        soft_masks = [cv2.resize(mask.astype(np.float32), (width, height)) for mask in masks]
        return [soft_mask > 0.5 for soft_mask in soft_masks]


def has_original_geometry(results: Results) -> bool:
    """Return whether `imgs` are the video's frames `frame_inds`, without any crop or flip. A resize is allowed."""
    if "frame_inds" not in results or "reduced" in results:
        return False
    return "crop_bbox" not in results and not results.get("flip")
