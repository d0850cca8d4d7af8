"""Transforms that convert decoded frames to the views and the motion features of the model that `fit` makes."""

import numpy as np
import torch
from mmaction.registry import TRANSFORMS
from mmcv.transforms import BaseTransform

from ..errors import InputError
from ..video.images import FRAME_DIRECTORY_FPS
from ..vision.actor_views import SAMPLED_FRAME_COUNT, VIEW_FRAME_COUNTS, ActorViews, is_actor_missing, make_actor_views
from ..vision.tracked_views import TRACKED_VIEW_FRAME_COUNTS, make_tracked_views
from .utils import Clip, Results, get_clip


@TRANSFORMS.register_module()
class WatchActor(BaseTransform):
    """Convert 32 frames to the inputs of `ActorRecognizer`: scene, crop and difference views, and motion features.

    It finds the actor by motion alone. The models that release 0.2.0 fitted have it in their pipelines.

    Required Keys:
        - imgs

    Modified Keys:
        - imgs
        - img_shape
        - num_clips
        - clip_len

    Added Keys:
        - motion: The motion features, for `algorithm_keys` of `PackActionInputs`.
        - is_actor_missing: Whether the clip has motion, but its crop is the whole frame.

    Example:
        >>> results = WatchActor()(dict(imgs=np.zeros((32, 48, 64, 3), np.uint8)))
        >>> len(results["imgs"]), results["img_shape"]
        (36, (126, 168))
    """

    view_frame_counts = VIEW_FRAME_COUNTS

    def make_views(self, results: Results) -> ActorViews:
        """Make the views of the decoded frames, and leave `results` unchanged."""
        return make_actor_views(self.get_sampled_frames(results))

    def get_sampled_frames(self, results: Results) -> Clip:
        clip = get_clip(results)
        if len(clip) != SAMPLED_FRAME_COUNT:
            raise InputError(f"{type(self).__name__} takes {SAMPLED_FRAME_COUNT} frames, got {len(clip)}")
        return clip

    def transform(self, results: Results) -> Results:
        views = self.make_views(results)
        frames, (height, width) = views.frames, get_clip(results)[0].shape[:2]
        results.update(imgs=frames, img_shape=frames[0].shape[:2], num_clips=len(frames), clip_len=1)
        results["motion"] = torch.from_numpy(views.motion_features)
        results["is_actor_missing"] = is_actor_missing(views, width, height)
        return results


@TRANSFORMS.register_module()
class TrackActors(WatchActor):
    """Convert 32 frames to the inputs of `TrackedActorRecognizer`: three views, and motion features.

    The views are two whole frames, a close crop of the main actor, and 16 crops that follow all actors. Put it directly
    after the decoder, so that a small actor keeps its resolution.

    Required Keys:
        - imgs
        - frame_inds, avg_fps (optional): They give the speed in real time. The default is 30 frames a second.
        - detections (optional): A `ClipDetections`. Without it, an actor that keeps still is background.

    Modified Keys, Added Keys:
        As for `WatchActor`.

    Example:
        >>> results = TrackActors()(dict(imgs=np.zeros((32, 48, 64, 3), np.uint8)))
        >>> len(results["imgs"]), results["img_shape"]
        (19, (224, 224))
    """

    uses_detections = True
    view_frame_counts = TRACKED_VIEW_FRAME_COUNTS

    def make_views(self, results: Results) -> ActorViews:
        clip = self.get_sampled_frames(results)
        frame_indices = np.ravel(results.get("frame_inds", np.arange(len(clip))))
        return make_tracked_views(
            clip, frame_indices, results.get("avg_fps") or FRAME_DIRECTORY_FPS, results.get("detections")
        )
