import numpy as np
import pytest

from bgdebias.testing import paint_scene
from bgdebias.vision.actor_views import get_still_flag
from bgdebias.vision.detections import ClipDetections, Detection
from bgdebias.vision.detections_to_masks import segment_detected_actor
from bgdebias.vision.tracked_views import make_tracked_views

HEIGHT, WIDTH = 240, 480
FRAME_INDICES = np.arange(32)
STILL_ACTOR = np.s_[100:160, 380:420]
STILL_DETECTION = Detection(0, (370 / WIDTH, 90 / HEIGHT, 60 / WIDTH, 80 / HEIGHT), confidence=0.9)


def make_clip(still_frame_count=0, speed_px=0):
    """Make a scene with a red actor that stands for some frames, and a white one that walks if `speed_px` is not 0."""
    clip = np.repeat(paint_scene(0, HEIGHT, WIDTH)[None], 32, axis=0)
    for index, frame in enumerate(clip):
        if index < still_frame_count:
            frame[STILL_ACTOR] = (255, 0, 0)
        if speed_px:
            frame[100:160, 20 + speed_px * index :][:, :40] = 255
    return clip


def test_detected_still_actor_is_cropped_and_the_clip_is_not_still():
    clip = make_clip(still_frame_count=32)
    assert get_still_flag(make_tracked_views(clip, FRAME_INDICES, 25).motion_features)
    views = make_tracked_views(clip, FRAME_INDICES, 25, ClipDetections((STILL_DETECTION,)))
    left, top, right, bottom = views.boxes[16]
    assert (left <= 380, top <= 100, 420 <= right < left + WIDTH / 3, bottom >= 160) == (True,) * 4
    assert not get_still_flag(views.motion_features)
    assert views.frames[2][112, 112].tolist() == [255, 0, 0]  # The appearance view is centered on it.


def test_crop_holds_a_moving_and_a_still_actor_together():
    clip = make_clip(still_frame_count=32, speed_px=4)
    box = make_tracked_views(clip, FRAME_INDICES, 25, ClipDetections((STILL_DETECTION,))).boxes[16]
    assert box.left <= 84 < 420 <= box.right


def test_mask_ends_when_the_detected_actor_leaves():
    masks = segment_detected_actor(
        make_clip(still_frame_count=8), FRAME_INDICES, ClipDetections((STILL_DETECTION,))
    ).masks
    assert [bool(mask[STILL_ACTOR].mean() > 0.9) for mask in masks] == [True] * 8 + [False] * 24


@pytest.mark.parametrize(("is_external", "has_walker"), [(False, True), (True, False)])
def test_only_external_detections_suppress_other_motion(is_external, has_walker):
    detections = ClipDetections((STILL_DETECTION,), is_external=is_external)
    masks = segment_detected_actor(make_clip(still_frame_count=32, speed_px=4), FRAME_INDICES, detections).masks
    assert (masks[:, 130, 400].all(), masks[:, :, :300].any()) == (True, has_walker)


def test_repeated_frames_do_not_change_the_speed():
    clip, repeated_indices = make_clip(speed_px=2), FRAME_INDICES * 24 // 32
    expected = make_tracked_views(clip, FRAME_INDICES, 12).motion_features[-7:-4]
    actual = make_tracked_views(clip[repeated_indices], repeated_indices, 12).motion_features[-7:-4]
    np.testing.assert_allclose(actual, expected, atol=0.1)


def test_speed_is_measured_in_real_time():
    clip = make_clip(speed_px=4)
    slow, fast, subsampled = (
        make_tracked_views(clip, step * FRAME_INDICES, fps).motion_features for step, fps in ((1, 10), (1, 30), (3, 30))
    )
    assert fast[-7] > slow[-7] + 0.2
    np.testing.assert_array_equal(fast[:-7], slow[:-7])
    np.testing.assert_allclose(subsampled, slow, atol=1e-5)
