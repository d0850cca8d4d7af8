"""Actor segmentation in synthetic clips with camera motion and distractors, and the crop box around the result."""

import functools

import cv2
import numpy as np
import pytest
from mmcv.transforms import Compose
from mmengine import DefaultScope

from bgdebias import ActorCrop, InputError, actor_box, find_actor, read_frames
from bgdebias.testing import paint_scene
from bgdebias.video import VideoReader
from bgdebias.video.reader import sample_uniform_indices
from bgdebias.vision.frame_selection import select_active_frames
from helpers.scenes import STARTUP_EFFECTS
from helpers.support import REAL_DATA_DIRECTORY, needs_real_data

FRAME_COUNT, HEIGHT, WIDTH = 16, 144, 256
ACTOR_COLOR = (235, 215, 190)


def make_background_frames(frame_count=FRAME_COUNT, height=HEIGHT, width=WIDTH):
    return np.repeat(paint_scene(3, height, width)[None], frame_count, axis=0)


def add_actor(frames, left=90, top=70, step=4, width=14, height=28, color=ACTOR_COLOR):
    """Paint an actor that moves to the right, in place, and return its ground-truth masks."""
    expected_masks = np.zeros(frames.shape[:3], bool)
    for index, mask in enumerate(expected_masks):
        mask[top : top + height, left + step * index : left + step * index + width] = True
    frames[expected_masks] = color
    return expected_masks


@functools.cache
def draw_standard_noise(shape):
    return np.random.default_rng(0).standard_normal(shape).astype(np.float32)


def add_noise(frames, std=2):
    return np.rint(frames + std * draw_standard_noise(frames.shape)).clip(0, 255).astype(np.uint8)


def compute_iou(masks, expected_masks):
    return (masks & expected_masks).sum() / (masks | expected_masks).sum()


def assert_actor_found(frames, expected_masks, min_iou=0.8):
    masks = find_actor(frames)
    assert masks.dtype == bool
    assert masks.shape == frames.shape[:3]
    assert compute_iou(masks, expected_masks) > min_iou
    np.testing.assert_allclose(actor_box(masks), actor_box(expected_masks), atol=0.05 * frames.shape[1])


def render_camera_motion(poses):
    """Render a view of a large scene for each pose (right, down, degrees, zoom)."""
    scene = paint_scene(3, 3 * HEIGHT, 8 * WIDTH)
    frames = []
    for right, down, degrees, zoom in poses:
        matrix = cv2.getRotationMatrix2D((WIDTH + right, 1.5 * HEIGHT + down), degrees, zoom)
        matrix[:, 2] -= (WIDTH / 2 + right, HEIGHT + down)
        frames.append(cv2.warpAffine(scene, matrix, (WIDTH, HEIGHT)))
    return np.stack(frames)


SHAKE_POSES = np.random.default_rng(0).uniform([-5, -5, -1, 1], [5, 5, 1, 1], (FRAME_COUNT, 4))
CAMERA_POSES = {
    "fixed": [(0, 0, 0, 1)] * FRAME_COUNT,
    "trembles": SHAKE_POSES * [0.1, 0.1, 0, 1],
    "shakes": SHAKE_POSES,
    "pans": [(6.3 * index, 0.7 * index, 0, 1) for index in range(FRAME_COUNT)],
    "pans far and fast": [(55 * index, 0, 0, 1) for index in range(FRAME_COUNT)],
    "zooms": [(0, 0, 0, 1 + 0.02 * index) for index in range(FRAME_COUNT)],
}


def add_leaves(frames):
    rng = np.random.default_rng(0)
    bush = cv2.resize(rng.integers(20, 200, (20, 25, 3), np.uint8), (75, 60))
    for frame in frames:
        frame[:60, :75] = np.roll(bush, rng.integers(-2, 3, 2), axis=(0, 1))


def add_rain(frames):
    rng = np.random.default_rng(0)
    for frame in frames:
        for left, top in rng.integers(0, [WIDTH, HEIGHT], (25, 2)).tolist():
            cv2.line(frame, (left, top), (left + 2, top + 12), (200, 200, 200))


def add_small_timestamp(frames):
    for index, frame in enumerate(frames):
        minutes, seconds = divmod(592 + index, 60)
        cv2.putText(frame, f"10:{minutes:02}:{seconds:02}", (180, 138), cv2.FONT_HERSHEY_SIMPLEX, 0.4, (255, 255, 255))


@pytest.mark.parametrize("camera", CAMERA_POSES)
def test_find_actor_compensates_camera_motion(camera):
    frames = render_camera_motion(CAMERA_POSES[camera])
    expected_masks = add_actor(frames)
    assert_actor_found(add_noise(frames), expected_masks, min_iou=0.7)


def test_find_actor_handles_a_tracking_shot_with_letterbox():
    frames = render_camera_motion(CAMERA_POSES["pans"])
    expected_masks = add_actor(frames, step=0)
    bars = [(0, 0), (20, 20), (0, 0)]
    assert_actor_found(np.pad(add_noise(frames), [*bars, (0, 0)]), np.pad(expected_masks, bars))


def test_find_actor_ignores_the_timestamp_of_a_shaking_camera():
    frames = render_camera_motion(SHAKE_POSES)
    expected_masks = add_actor(frames)
    add_small_timestamp(frames)
    assert_actor_found(add_noise(frames), expected_masks)


@pytest.mark.parametrize("add_distractor", [add_leaves, add_rain, add_small_timestamp])
def test_find_actor_ignores_distractors(add_distractor):
    frames = make_background_frames()
    expected_masks = add_actor(frames)
    add_distractor(frames)
    assert_actor_found(add_noise(frames), expected_masks, min_iou=0.7)


@pytest.mark.parametrize("effect", STARTUP_EFFECTS)
def test_find_actor_ignores_the_startup(effect):
    frames = make_background_frames(24, 96, 128)
    expected_masks = add_actor(frames, left=10, top=25, step=3, width=10, height=20)
    masks = find_actor(STARTUP_EFFECTS[effect](add_noise(frames)))
    assert compute_iou(masks[6:], expected_masks[6:]) > 0.8
    assert (masks & ~expected_masks).sum() < 0.1 * expected_masks.sum()


def test_find_actor_handles_dark_footage():
    frames = make_background_frames()
    expected_masks = add_actor(frames)
    assert_actor_found(add_noise(frames / 16, std=1), expected_masks)


def test_find_actor_finds_several_actors():
    frames = make_background_frames()
    large_masks = add_actor(frames, left=20, top=30, width=20, height=40)
    small_masks = add_actor(frames, left=220, top=95, step=-3, width=10, height=14, color=(10, 10, 10))
    masks = find_actor(add_noise(frames))
    assert masks[small_masks].mean() > 0.8
    assert compute_iou(masks, large_masks | small_masks) > 0.8


def test_find_actor_keeps_an_actor_that_crosses_the_timestamp():
    frames = make_background_frames()
    expected_masks = add_actor(frames, left=130, top=116, step=6)
    add_small_timestamp(frames)
    assert_actor_found(add_noise(frames), expected_masks, min_iou=0.7)


def test_find_actor_finds_a_large_actor():
    frames = make_background_frames()
    expected_masks = add_actor(frames, left=0, top=10, step=14, width=90, height=130)
    assert_actor_found(add_noise(frames), expected_masks)


@pytest.mark.parametrize("action", ["waves", "hops"])
def test_actor_box_contains_a_stationary_actor(action):
    frames = make_background_frames()
    for index, frame in enumerate(frames):
        top = 72 - (round(6 * abs(np.sin(index))) if action == "hops" else 0)
        frame[top : top + 26, 150:158] = ACTOR_COLOR
        if action == "waves":
            cv2.line(frame, (157, 76), (round(162 + 6 * np.sin(index)), 64), ACTOR_COLOR, 2)
    add_leaves(frames)
    left, top, right, bottom = actor_box(find_actor(add_noise(frames)))
    assert left <= 150 < 158 <= right
    assert top <= 64 < 98 <= bottom
    assert (right - left) * (bottom - top) < HEIGHT * WIDTH / 8


def test_find_actor_gives_empty_masks_where_the_actor_is_absent():
    frames = make_background_frames()
    add_actor(frames[5:10])
    assert np.flatnonzero(find_actor(add_noise(frames)).any(axis=(1, 2))).tolist() == [5, 6, 7, 8, 9]


def test_find_actor_refines_a_small_actor_in_1080p():
    frames = make_background_frames(6, 1080, 1920)
    assert_actor_found(frames, add_actor(frames, left=1500, top=700, step=20, width=12, height=12))


def make_frames_with(add_distractor):
    frames = make_background_frames()
    add_distractor(frames)
    return add_noise(frames)


ACTORLESS_CLIPS = {
    "a still scene": make_background_frames,
    "noise": lambda: add_noise(make_background_frames(), std=8),
    "black": lambda: make_background_frames() * 0,
    "a shaking camera": lambda: add_noise(render_camera_motion(SHAKE_POSES)),
    "a clock": lambda: make_frames_with(add_small_timestamp),
    "rain": lambda: make_frames_with(add_rain),
    "leaves": lambda: make_frames_with(add_leaves),
    "one frame": lambda: make_background_frames(1),
    "two frames": lambda: make_frames_with(add_actor)[:2],
    "a few pixels": lambda: add_noise(make_background_frames(4, 3, 5)),
}


@pytest.mark.parametrize("clip_name", ACTORLESS_CLIPS)
def test_find_actor_returns_full_masks_without_an_actor(clip_name):
    frames = ACTORLESS_CLIPS[clip_name]()
    masks = find_actor(frames)
    assert masks.all()
    assert actor_box(masks) == (0, 0, frames.shape[2], frames.shape[1])


@pytest.mark.parametrize(
    "rows, columns, box",
    [
        (np.s_[0:2], np.s_[198:200], (160, 0, 200, 40)),
        (np.s_[50:52], np.s_[50:150], (40, 0, 160, 100)),
        (np.s_[0:0], np.s_[0:0], (0, 0, 200, 100)),
    ],
    ids=["small, in a corner", "wider than the frame is high", "none"],
)
def test_actor_box_stays_within_the_frame(rows, columns, box):
    masks = np.zeros((2, 100, 200), bool)
    masks[1, rows, columns] = True
    assert actor_box(masks) == box


def test_actor_crop_updates_mmaction_keys():
    frames = make_background_frames()
    add_actor(frames)
    sample = dict(
        imgs=list(frames),
        img_shape=(HEIGHT, WIDTH),
        keypoint=np.array([[[[100.0, 80.0]]]]),
        gt_bboxes=np.array([[90.0, 70, 104, 98]]),
        proposals=np.array([[0.0, 0, 104, 98]]),
    )
    with DefaultScope.overwrite_default_scope("mmaction"):
        results = Compose([dict(type="CenterCrop", crop_size=(200, 120)), dict(type="ActorCrop")])(sample)
    left, top, width, height = np.rint(results["crop_quadruple"] * [WIDTH, HEIGHT, WIDTH, HEIGHT]).astype(int)
    np.testing.assert_array_equal(results["imgs"], frames[:, top : top + height, left : left + width])
    assert results["img_shape"] == (height, width) == (89, 89)
    assert results["keypoint"].ravel().tolist() == [100 - left, 80 - top]
    assert results["gt_bboxes"].tolist() == [[90 - left, 70 - top, 104 - left, 98 - top]]
    assert results["proposals"].tolist() == [[0, 0, 104 - left, 98 - top]]


@pytest.mark.parametrize(
    "invalid_call, message",
    [
        (lambda: find_actor(make_background_frames() / 255), "float64"),
        (lambda: find_actor(make_background_frames()[0]), r"got uint8 \[144, 256, 3\]"),
        (lambda: find_actor(make_background_frames().transpose(0, 3, 1, 2)), r"\[16, 3, 144, 256\]"),
        (lambda: find_actor([]), "at least one frame"),
        (lambda: find_actor("clip.mp4"), "read_frames"),
        (lambda: find_actor([paint_scene(0), paint_scene(0, 50, 50)]), "one size"),
        (lambda: actor_box(make_background_frames()), "bool masks"),
        (lambda: actor_box(np.ones((1, 9, 9), bool), margin=-1), "margin.*-1"),
        (lambda: ActorCrop(min_side=224), "min_side.*224"),
        (lambda: ActorCrop()(dict(filename="a.mp4")), "after the decoder"),
        (lambda: ActorCrop()(dict(imgs=make_background_frames(), lazy={})), "Fuse"),
    ],
)
def test_invalid_input_raises_input_error(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()


@needs_real_data
@pytest.mark.parametrize("name, column, row", [("ewzn", 170, 345), ("ecxb", 260, 280)])
def test_actor_box_is_tight_around_a_real_porcupine(name, column, row):
    path = REAL_DATA_DIRECTORY / f"clips/tai/ACP000{name}.mp4"
    active_indices = select_active_frames(path, range(VideoReader(path).metadata.frame_count))
    left, top, right, bottom = actor_box(
        find_actor(read_frames(path, active_indices[sample_uniform_indices(16, len(active_indices))]))
    )
    assert left < column < right < left + 200
    assert top < row < bottom < top + 200
