"""The inputs of the default model: the tracking box, the views, the motion features and the still flag."""

import cv2
import numpy as np
import pytest

from bgdebias.testing import FPS, paint_scene, write_class_directories
from bgdebias.vision.actor_views import VIEW_FRAME_COUNTS, extract_actor_crops, get_still_flag, make_actor_views
from bgdebias.vision.motion_descriptors import OpticalFlow, compute_body_motion_features
from bgdebias.vision.relighting import normalize_illumination
from bgdebias.vision.tracking import track_actor
from helpers.scenes import add_moving_square, apply_gains, make_static_frames
from helpers.support import run_cli

ACTOR_CENTERS = [(60 + 16 * index, 120) for index in range(32)]


def make_crossing_clip(pan_px=0):
    """Make 32 wide frames in which a small, dark actor moves along `ACTOR_CENTERS`."""
    scene = paint_scene(0, 200, 640 + 32 * pan_px) + 60
    clip = [scene[:, pan_px * index : pan_px * index + 640].copy() for index in range(32)]
    for frame, (x, y) in zip(clip, ACTOR_CENTERS, strict=True):
        cv2.rectangle(frame, (x - 8, y - 16), (x + 8, y + 16), (5, 5, 5), -1)
    return clip


@pytest.fixture(scope="module")
def crossing_views():
    return make_actor_views(make_crossing_clip())


@pytest.mark.parametrize("pan_px", [0, 2])
def test_extract_actor_crops_tracks_and_isolates_a_small_actor(pan_px):
    actor = extract_actor_crops(make_crossing_clip(pan_px))
    for box, (x, y) in zip(actor.boxes, ACTOR_CENTERS, strict=True):
        assert box.left <= x - 8 <= x + 8 <= box.right
        assert box.top <= y - 16 <= y + 16 <= box.bottom
        assert box.right - box.left <= 110
    is_actor, differences = np.stack(actor.crops)[..., 0] < 30, np.stack(actor.differences)[..., 0]
    assert np.median(differences[is_actor]) > 150
    assert np.median(differences[~is_actor]) < 30


@pytest.mark.parametrize("color_frames", [slice(4), slice(10), slice(16), slice(28), slice(22, None)])
def test_extract_actor_crops_is_still_across_an_infrared_switch(color_frames):
    """The scene's infrared reflectance is not its luma, so no tone curve maps one mode to the other."""
    scene = np.random.default_rng(7).integers(30, 150, (12, 16, 3), np.uint8).repeat(8, 0).repeat(8, 1)
    frames = np.tile(scene.mean(axis=2, keepdims=True).astype(np.uint8), (32, 1, 1, 3))
    frames[color_frames] = scene
    assert extract_actor_crops(frames).is_still
    assert not extract_actor_crops(add_moving_square(frames, 4)).is_still


def test_normalize_illumination_changes_only_unsteady_exposure():
    frames = add_moving_square(make_static_frames(2), 0)
    assert np.array_equal(normalize_illumination(frames), frames)
    normalized = np.array(normalize_illumination(apply_gains(frames, np.linspace(0.4, 1, FPS))))
    assert np.abs(normalized.astype(int) - frames).mean(axis=(1, 2, 3)).max() < 3


def test_track_actor_ignores_hops_and_a_minor_actor():
    masks = np.zeros((16, 400, 700), bool)
    for index, mask in enumerate(masks):
        top = 200 - 15 * (index % 2)
        mask[top : top + 80, 100:130] = mask[50:60, 600:610] = True
    (box,) = set(track_actor(masks, 32))
    assert masks[:, box.top : box.bottom, box.left : box.right].sum() == 16 * 80 * 30
    assert box.right < 300


def test_track_actor_accepts_one_pixel_in_one_frame():
    masks = np.zeros((16, 400, 700), bool)
    masks[3, 399, 1] = True
    (box,) = set(track_actor(masks, 32))
    assert (box.left, box.bottom) == (0, 400)


def test_make_actor_views_mirrors_an_actor_that_heads_left(crossing_views):
    def locate_actor_columns(views):
        actor_masks = np.stack(views.frames[-VIEW_FRAME_COUNTS["difference"] :])[..., 0] > 128
        return np.array([np.nonzero(mask)[1].mean() for mask in actor_masks])

    leftward_columns = locate_actor_columns(make_actor_views([cv2.flip(frame, 1) for frame in make_crossing_clip()]))
    assert np.abs(locate_actor_columns(crossing_views) - leftward_columns).max() < 8
    assert leftward_columns[-1] > leftward_columns[0]


def test_body_motion_features_are_mirror_invariant_and_distinguish_arms_from_legs():
    weights = np.zeros((31, 32, 32))
    weights[:, 6:26, 12:20] = 1
    arm_vectors, leg_vectors = np.zeros((2, 31, 32, 32, 2))
    arm_vectors[:, 6:12] = leg_vectors[:, 20:26] = np.random.default_rng(0).normal(size=(31, 1, 32, 2))
    arm_vectors[..., 0] += 0.2
    leg_vectors[..., 0] += 0.2
    arm_features = compute_body_motion_features(OpticalFlow(arm_vectors, weights))
    leg_features = compute_body_motion_features(OpticalFlow(leg_vectors, weights))
    mirrored_flow = OpticalFlow(arm_vectors[:, :, ::-1] * [-1, 1], weights[:, :, ::-1])
    np.testing.assert_allclose(compute_body_motion_features(mirrored_flow), arm_features, atol=1e-5)
    assert np.linalg.norm(leg_features - arm_features) > 0.5 * np.linalg.norm(arm_features)


@pytest.mark.parametrize("shape", [(1, 1), (2, 300), (300, 2), (17, 33)])
def test_make_actor_views_gives_finite_features_for_any_frame_size(shape):
    views = make_actor_views(np.random.default_rng(0).integers(0, 255, (32, *shape, 3), np.uint8))
    assert np.shape(views.frames) == (36, 126, 168, 3)
    assert np.isfinite(views.motion_features).all()


def test_still_flag_is_set_only_if_nothing_changes(crossing_views):
    assert get_still_flag(make_actor_views([paint_scene(0)] * 32).motion_features)
    assert not get_still_flag(crossing_views.motion_features)
    unrelated_scenes = [paint_scene(camera) for camera in range(32)]  # No actor can be segmented in these.
    assert not get_still_flag(make_actor_views(unrelated_scenes).motion_features)


def test_preview_draws_the_tracking_box(tmp_path):
    videos = write_class_directories(tmp_path / "videos", [0], ["walk", "blank"])
    assert run_cli("preview", videos, "--out", tmp_path / "sheet.png") == 0
    blue, green, red = cv2.split(cv2.imread(str(tmp_path / "sheet.png")))
    is_yellow = (red > 200) & (green > 200) & (blue < 80)
    assert [half.sum() > 500 for half in np.array_split(is_yellow, 2)] == [True, True]
