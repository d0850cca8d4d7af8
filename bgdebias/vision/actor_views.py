"""Crops that track the actor, and the views of `WatchActor`: the scene, the actor and its background difference.

Stored models were fitted on these views and on their motion features, so their order and sizes must not change.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import cv2
import numpy as np

from ..video.reader import sample_uniform_indices
from .background import iter_median_backgrounds
from .camera_motion import convert_poses, is_camera_fixed
from .illumination import brighten_clip, has_color, is_grayscale
from .image_ops import ImageSequence, Region, resize_image
from .median import temporal_median
from .motion_descriptors import (
    BODY_MOTION_BLOCKS,
    GLOBAL_MOTION_BLOCKS,
    FramePair,
    compute_body_motion_features,
    compute_global_motion_features,
    compute_optical_flow,
    is_heading_left,
)
from .relighting import normalize_illumination
from .segmentation import SegmentationResult, segment_actor
from .tracking import MIN_TRACK_SIDE_PX, Box, track_actor

SAMPLED_FRAME_COUNT = 32
VIEW_FRAME_COUNTS = {"scene": 4, "actor": SAMPLED_FRAME_COUNT // 2, "difference": SAMPLED_FRAME_COUNT // 2}
# Width and height of every view, so that all of them stack into one tensor.
VIEW_SIZE_PX = (168, 126)
# The feature count of each block. The last feature is 1 if `ActorCrops.is_still`, and else 0.
MOTION_BLOCKS = GLOBAL_MOTION_BLOCKS | BODY_MOTION_BLOCKS | {"still": 1}

# Side of the square images on which optical flow is computed.
FLOW_INPUT_SIDE_PX = 96
# Smallest difference that is stretched to white. Stretching further would only amplify noise.
MIN_WHITE_DIFFERENCE_LEVELS = 8
# Gamma of the difference view. It brightens the parts of an actor whose color is close to the background's.
DIFFERENCE_GAMMA = 0.7
# In each frame of a still clip, less than this fraction of the pixels differs from the background by this much.
MAX_STILL_AREA_RATIO = 0.02
STILL_THRESHOLD_LEVELS = 24
# A mask below this fraction of the frame is an actor, and not the effect of a switch to infrared.
MIN_SWITCH_AREA_RATIO = 0.25


class ActorViews(NamedTuple):
    """The model inputs of one clip.

    Attributes:
        frames: The views in the order of `VIEW_FRAME_COUNTS`, each frame uint8 RGB of `VIEW_SIZE_PX`.
        motion_features: The concatenated `MOTION_BLOCKS`, float32 `[408]`.
        boxes: The crop box in each input frame.
    """

    frames: list[np.ndarray]
    motion_features: np.ndarray
    boxes: list[Box]


class ActorCrops(NamedTuple):
    """The tracked actor in a clip of T frames.

    Attributes:
        boxes: The crop box in each frame. It is the whole frame if no actor was found.
        crops: The brightened crop of every second frame, uint8 RGB.
        differences: The background difference of each of `crops`, stretched from black to white, uint8 RGB.
        frame_pairs: The T - 1 inputs for optical flow. Both frames of a pair are cropped by the same box, so that the
            box's motion adds no flow.
        is_still: Whether the camera is fixed, and either no actor was found and few pixels change, or the only
            change is a switch between color and infrared.
    """

    boxes: list[Box]
    crops: list[np.ndarray]
    differences: list[np.ndarray]
    frame_pairs: list[FramePair]
    is_still: bool


class _RegionOfInterest(NamedTuple):
    """The union of a clip's crop boxes, and the scale at which it is processed. The rest of the frame is skipped."""

    box: Box
    scale: float

    @classmethod
    def from_boxes(cls, boxes: Sequence[Box], max_side_px: int) -> "_RegionOfInterest":
        lefts, tops, rights, bottoms = zip(*boxes, strict=True)
        short_side = min(rights[0] - lefts[0], bottoms[0] - tops[0])
        return cls(Box(min(lefts), min(tops), max(rights), max(bottoms)), scale=min(1, max_side_px / short_side))

    def crop_frame(self, frame: np.ndarray) -> np.ndarray:
        left, top, right, bottom = self.box
        size = round((right - left) * self.scale), round((bottom - top) * self.scale)
        return cv2.resize(frame[top:bottom, left:right], size, interpolation=cv2.INTER_AREA)

    def locate_box(self, box: Box) -> Region:
        """Return the region of a cropped frame that shows `box`. Boxes of one size give regions of one size."""
        top, left = int((box.top - self.box.top) * self.scale), int((box.left - self.box.left) * self.scale)
        height, width = int((box.bottom - box.top) * self.scale), int((box.right - box.left) * self.scale)
        return slice(top, top + height), slice(left, left + width)

    def convert_poses(self, poses: np.ndarray) -> np.ndarray:
        """Convert camera `poses` `[T, 3, 3]` to the coordinates of the cropped frames."""
        transform = np.diag([self.scale, self.scale, 1]) @ [[1, 0, -self.box.left], [0, 1, -self.box.top], [0, 0, 1]]
        return convert_poses(poses, transform)


def make_actor_views(clip: ImageSequence) -> ActorViews:
    """Make the three views of a clip, and its motion features.

    An actor that heads left is mirrored, so that a class need not be learned in both directions. The feature block
    `heading` still distinguishes them.

    Args:
        clip: `SAMPLED_FRAME_COUNT` uint8 RGB frames in temporal order.

    Example:
        >>> views = make_actor_views(np.zeros((32, 48, 64, 3), np.uint8))
        >>> np.shape(views.frames), views.motion_features.shape
        ((36, 126, 168, 3), (408,))
    """
    actor = extract_actor_crops(clip)
    flow = compute_optical_flow(actor.frame_pairs)
    scene_indices = sample_uniform_indices(VIEW_FRAME_COUNTS["scene"], len(clip))
    scene_frames = brighten_clip([resize_image(clip[index], VIEW_SIZE_PX) for index in scene_indices])
    actor_frames = [resize_image(image, VIEW_SIZE_PX) for image in (*actor.crops, *actor.differences)]
    if is_heading_left(flow):
        actor_frames = [cv2.flip(frame, 1) for frame in actor_frames]
    blocks = [compute_global_motion_features(flow), compute_body_motion_features(flow), np.array([actor.is_still])]
    return ActorViews([*scene_frames, *actor_frames], np.concatenate(blocks).astype(np.float32), actor.boxes)


def get_still_flag(features: Any) -> Any:
    """Return `ActorCrops.is_still` as bool `[...]`, from an array or tensor `[..., D]` ending in `MOTION_BLOCKS`."""
    return features[..., -1] > 0.5


def is_actor_missing(views: ActorViews, width: int, height: int) -> bool:
    """Return whether a clip is not still and yet its crop is the whole frame, as with a handheld camera.

    Args:
        width, height: The frame size in pixels. A frame within the minimum box size is never cropped, and gives False.
    """
    is_uncropped = all(box == Box(0, 0, width, height) for box in views.boxes)
    return is_uncropped and max(width, height) > MIN_TRACK_SIDE_PX and not get_still_flag(views.motion_features)


def extract_actor_crops(
    clip: ImageSequence,
    segmentation: SegmentationResult | None = None,
    max_side_px: int = VIEW_SIZE_PX[1],
    return_differences: bool = True,
) -> ActorCrops:
    """Segment and track the actor, and crop the frames and their background differences around it.

    Args:
        clip: uint8 RGB `[T, H, W, 3]`, in temporal order.
        segmentation: That of every second frame. By default it is computed from motion alone.
        max_side_px: Frames are shrunk until the crop box has at most this short side.
        return_differences: False leaves `differences` empty, which saves time.

    Example:
        >>> clip = np.random.default_rng(0).integers(0, 120, (1, 200, 400, 3), np.uint8).repeat(32, axis=0)
        >>> extract_actor_crops(clip).is_still
        True
        >>> for index, frame in enumerate(clip):
        ...     frame[80:120, 10 * index : 10 * index + 20] = 255
        >>> extract_actor_crops(clip).crops[0].shape
        (96, 96, 3)
    """
    height, width = clip[0].shape[:2]
    masks, poses = segmentation or segment_actor(clip[::2])
    has_actor = bool(masks.any())
    boxes = track_actor(masks, len(clip)) if has_actor else [Box(0, 0, width, height)] * len(clip)

    roi = _RegionOfInterest.from_boxes(boxes, max_side_px)
    frames = brighten_clip(normalize_illumination([roi.crop_frame(frame) for frame in clip]))
    regions = [roi.locate_box(box) for box in boxes]
    view_frames = np.stack(frames[::2])
    crops = [frame[region] for frame, region in zip(view_frames, regions[::2], strict=True)]
    differences = []
    if return_differences or not has_actor:
        backgrounds = iter_median_backgrounds(view_frames, roi.convert_poses(poses))
        for crop, background, region in zip(crops, backgrounds, regions[::2], strict=True):
            differences.append(_subtract_background(crop, background.image[region]))
    frame_pairs = [
        (_resize_for_flow(first[region]), _resize_for_flow(second[region]))
        for first, second, region in zip(frames, frames[1:], regions, strict=False)
    ]
    is_unchanged = not has_actor and _is_unchanged(differences)
    is_still = is_camera_fixed(poses) and (is_unchanged or _is_infrared_switch_only(clip, masks))
    return ActorCrops(
        boxes, crops, _render_differences(differences) if return_differences else [], frame_pairs, is_still
    )


def _subtract_background(crop: np.ndarray, background: np.ndarray) -> np.ndarray:
    """Compute the mean absolute difference of the channels, less an exposure offset, in levels; float32 `[H, W]`."""
    signed_difference = cv2.subtract(crop, background, dtype=cv2.CV_32F)
    exposure_offset = np.median(signed_difference[::4, ::4], axis=(0, 1))
    return np.abs(signed_difference - exposure_offset) @ np.full(3, 1 / 3, np.float32)


def _is_unchanged(differences: Sequence[np.ndarray]) -> bool:
    return all((difference > STILL_THRESHOLD_LEVELS).mean() < MAX_STILL_AREA_RATIO for difference in differences)


def _is_infrared_switch_only(clip: ImageSequence, masks: np.ndarray) -> bool:
    """Return whether the camera switches between color and infrared, and nothing changes within either mode.

    Surfaces reflect infrared and visible light differently, so each mode is compared with a median of its own.
    """
    if any(0 < np.count_nonzero(mask) < MIN_SWITCH_AREA_RATIO * mask.size for mask in masks):
        return False
    infrared_frames: list[np.ndarray] = []
    color_frames: list[np.ndarray] = []
    for frame in map(_resize_for_flow, clip):
        (infrared_frames if is_grayscale(frame) else color_frames).append(frame)
    if not infrared_frames or not any(map(has_color, color_frames)):
        return False
    for mode_frames in (infrared_frames, color_frames):
        normalized_frames = brighten_clip(normalize_illumination(mode_frames))
        background = temporal_median(normalized_frames)
        if not _is_unchanged([_subtract_background(frame, background) for frame in normalized_frames]):
            return False
    return True


def _render_differences(differences: Sequence[np.ndarray]) -> list[np.ndarray]:
    """Convert differences to uint8 RGB images, in which the clip's largest differences are white."""
    samples = [difference[::2, ::2] for difference in differences]
    white_point = max(float(np.percentile(samples, 99)), MIN_WHITE_DIFFERENCE_LEVELS)
    grays = (255 * (difference / white_point).clip(max=1) ** DIFFERENCE_GAMMA for difference in differences)
    return [cv2.cvtColor(gray.astype(np.uint8), cv2.COLOR_GRAY2RGB) for gray in grays]


def _resize_for_flow(image: np.ndarray) -> np.ndarray:
    return cv2.resize(image, (FLOW_INPUT_SIDE_PX, FLOW_INPUT_SIDE_PX), interpolation=cv2.INTER_AREA)
