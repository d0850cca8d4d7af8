"""The inputs of the default model: views of the scene, of one actor's appearance, and of all actors over time.

Stored models were fitted on these views and on their motion features, so their order and sizes must not change.
"""

import cv2
import numpy as np

from ..video.reader import sample_uniform_indices
from .actor_views import SAMPLED_FRAME_COUNT, ActorViews, extract_actor_crops
from .detections import ClipDetections
from .detections_to_masks import get_largest_component, rasterize_detection, segment_detected_actor
from .illumination import brighten_clip, stretch_contrast
from .image_ops import ImageSequence, resize_image
from .motion_descriptors import (
    BODY_MOTION_BLOCKS,
    GLOBAL_MOTION_BLOCKS,
    SPEED_BLOCKS,
    OpticalFlow,
    compute_body_motion_features,
    compute_global_motion_features,
    compute_optical_flow,
    compute_speed_features,
    is_heading_left,
)
from .tracking import actor_box

TRACKED_VIEW_FRAME_COUNTS = {"scene": 2, "appearance": 1, "actor": SAMPLED_FRAME_COUNT // 2}
# Every view is a square, so that all of them stack into one tensor.
TRACKED_VIEW_SIDE_PX = 224
# The feature count of each block. The last feature is 1 if `ActorCrops.is_still`, and else 0.
TRACKED_MOTION_BLOCKS = GLOBAL_MOTION_BLOCKS | BODY_MOTION_BLOCKS | SPEED_BLOCKS | {"still": 1}
# The smallest side of the appearance view, as a fraction of the frame's short side.
MIN_APPEARANCE_SIDE_RATIO = 0.2


def make_tracked_views(
    clip: ImageSequence, frame_indices: np.ndarray, fps: float, detections: ClipDetections | None = None
) -> ActorViews:
    """Make the views of `TRACKED_VIEW_FRAME_COUNTS`, and the features of `TRACKED_MOTION_BLOCKS`.

    Actors that head left are mirrored, so that a class need not be learned in both directions. The feature block
    `heading` still distinguishes them.

    Args:
        clip: `SAMPLED_FRAME_COUNT` uint8 RGB frames in temporal order.
        frame_indices: The index of each frame in its video.
        fps: The video's frame rate.
        detections: The actors that motion alone may miss.

    Example:
        >>> views = make_tracked_views(np.zeros((32, 48, 64, 3), np.uint8), np.arange(32), fps=25)
        >>> np.shape(views.frames), views.motion_features.shape
        ((19, 224, 224, 3), (414,))
    """
    segmentation = segment_detected_actor(clip[::2], frame_indices[::2], detections)
    actor = extract_actor_crops(clip, segmentation, TRACKED_VIEW_SIDE_PX, return_differences=False)
    flow = compute_optical_flow(actor.frame_pairs)

    size = TRACKED_VIEW_SIDE_PX, TRACKED_VIEW_SIDE_PX
    scene_indices = sample_uniform_indices(TRACKED_VIEW_FRAME_COUNTS["scene"], len(clip))
    scene_frames = brighten_clip([resize_image(clip[index], size) for index in scene_indices])
    appearance = resize_image(crop_main_actor(clip[::2], frame_indices[::2], segmentation.masks, detections), size)
    actor_frames = [resize_image(crop, size) for crop in actor.crops]
    if is_heading_left(flow):
        actor_frames = [cv2.flip(frame, 1) for frame in actor_frames]

    is_new_frame = np.diff(frame_indices) != 0  # A short clip repeats frames, and such a step is no pause.
    distinct_flow = OpticalFlow(*(field[is_new_frame] for field in flow)) if is_new_frame.sum() > 1 else flow
    blocks = [
        compute_global_motion_features(flow),
        compute_body_motion_features(flow),
        compute_speed_features(distinct_flow, step_seconds=estimate_frame_step(frame_indices) / fps),
        np.array([actor.is_still]),
    ]
    frames = [*scene_frames, stretch_contrast(appearance), *actor_frames]
    return ActorViews(frames, np.concatenate(blocks).astype(np.float32), actor.boxes)


def estimate_frame_step(frame_indices: np.ndarray) -> float:
    """Estimate the mean distance between distinct samples, in frames, without the jumps over inactive segments.

    Example:
        >>> estimate_frame_step(np.array([0, 2, 4, 500, 502])), estimate_frame_step(np.array([0, 0, 1, 1, 2]))
        (2.0, 1.0)
    """
    steps = np.abs(np.diff(frame_indices))
    steps = steps[steps > 0]
    return float(steps[steps <= np.median(steps) + 1].mean()) if len(steps) else 1


def crop_main_actor(
    frames: ImageSequence, frame_indices: np.ndarray, masks: np.ndarray, detections: ClipDetections | None
) -> np.ndarray:
    """Crop the most confident detection, or else the largest moving actor, or else return the whole first frame.

    An animal may be in only one photograph of a burst, where a box that follows it shows mostly background.
    """
    index = int(masks.sum(axis=(1, 2)).argmax())
    if detections and detections.actors:
        detection = max(detections.actors, key=lambda actor: actor.confidence)
        index = int(np.abs(frame_indices - detection.frame_index).argmin())
        mask = rasterize_detection(detection, masks.shape[1:])
    else:
        mask = get_largest_component(masks[index])
    left, top, right, bottom = actor_box(mask[None], min_side=MIN_APPEARANCE_SIDE_RATIO)
    return frames[index][top:bottom, left:right]
