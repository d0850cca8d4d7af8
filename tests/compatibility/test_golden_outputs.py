"""Golden outputs of the image analysis, on which stored models were fitted.

The clips are built with integer arithmetic and stored losslessly, so they are the same on every machine. OpenCV's
floating-point results differ slightly between processors and versions, hence the tolerances.

After an intended change, raise the affected cache versions and run this file to record the outputs again.
"""

import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from bgdebias import read_frames
from bgdebias.video import write_video
from bgdebias.video.reader import VideoReader, sample_uniform_indices
from bgdebias.vision.activity import detect_active_segments
from bgdebias.vision.actor_views import SAMPLED_FRAME_COUNT, make_actor_views
from bgdebias.vision.frame_differencing import compute_motion_scores
from bgdebias.vision.frame_selection import select_active_frames
from bgdebias.vision.segmentation import segment_actor

GOLDEN_PATH = Path(__file__).with_name("golden_outputs.npz")
FRAME_RATE = 12
HEIGHT_PX, WIDTH_PX = 96, 128

MAX_MASK_MISMATCH_RATIO = 0.03  # of the pixels in the expected masks
ABSOLUTE_TOLERANCES = dict(
    frame_indices=0,
    active_segments=0,
    boxes=1,  # pixels
    view_thumbnails=2,  # intensity levels
    motion_features=0.06,  # OpenCV 4.10 and 5.1 differ by up to 0.04.
    activity_levels=0.005,
)
# The outputs were recorded with OpenCV 5. With OpenCV 4, the boxes for a moving camera lie up to 3 pixels elsewhere,
# so the crops and their motion features cannot be compared.
OPENCV_4_MOVING_CAMERA_TOLERANCES = dict(frame_indices=0, active_segments=0, boxes=4, activity_levels=0.005)


def make_texture(seed, height, width):
    """Sum random blocks of three sizes, which gives corners to track at every scale."""
    rng = np.random.RandomState(seed)  # NumPy guarantees the stream of this generator across versions.
    layers = (
        rng.randint(10, 60, (height // size + 1, width // size + 1, 3)).repeat(size, 0).repeat(size, 1)
        for size in (3, 8, 24)
    )
    return sum(layer[:height, :width] for layer in layers).astype(np.uint8)


def make_background(seconds=3, pan_px=0, scale=1):
    frame_count, height, width = seconds * FRAME_RATE, scale * HEIGHT_PX, scale * WIDTH_PX
    scene = make_texture(0, height, width + pan_px * frame_count)
    return np.stack([scene[:, pan_px * index :][:, :width] for index in range(frame_count)])


def add_actor(frames, start_seconds=0, origin=(40, 10), velocity=(0, 2), size_px=18):
    """Move a bright textured square for 3 s. `origin` and `velocity` are (y, x), in pixels and pixels per frame."""
    actor = make_texture(1, size_px, size_px) // 2 + 165
    for index, frame in enumerate(frames[start_seconds * FRAME_RATE :][: 3 * FRAME_RATE]):
        top, left = np.add(origin, np.multiply(velocity, index))
        frame[top : top + size_px, left : left + size_px] = actor
    return frames


def convert_to_night(frames):
    noise = np.random.RandomState(2).randint(0, 3, (*frames.shape[:3], 1))
    return (frames[..., 1:2] // 6 + noise).repeat(3, axis=3).astype(np.uint8)


def add_splash_screen(frames):
    frames[: FRAME_RATE // 2, 66:78, 30:100] = 255
    return frames


def add_clock(frames):
    for index, frame in enumerate(frames):
        digits = np.random.RandomState(index // FRAME_RATE).randint(0, 2, (4, 15, 1))
        frame[-10:-2, -34:-4] = 255 * digits.repeat(2, 0).repeat(2, 1)
    return frames


def apply_exposure_ramp(frames):
    for index in range(FRAME_RATE):
        frames[index] = frames[index].astype(int) * (FRAME_RATE + index) // (2 * FRAME_RATE)
    return frames


CLIP_FACTORIES = dict(
    fixed_camera=lambda: add_actor(make_background()),
    two_actors=lambda: add_actor(add_actor(make_background(), origin=(15, 10)), origin=(60, 100), velocity=(0, -2)),
    moving_camera=lambda: add_actor(make_background(pan_px=1), origin=(10, 50), velocity=(1, 0)),
    large_frames=lambda: add_actor(make_background(scale=3), origin=(120, 300), velocity=(1, -6), size_px=40),
    night=lambda: convert_to_night(add_actor(make_background())),
    splash_screen=lambda: add_splash_screen(add_actor(make_background())),
    clock=lambda: add_clock(add_actor(make_background())),
    exposure_ramp=lambda: apply_exposure_ramp(add_actor(make_background())),
    long=lambda: add_actor(make_background(seconds=14), start_seconds=6),
    empty=lambda: add_clock(make_background(seconds=10)),
)


def compute_outputs(clip_name, directory):
    path = directory / f"{clip_name}.mkv"
    write_video(path, CLIP_FACTORIES[clip_name](), FRAME_RATE, codec="ffv1", pixel_format="bgr0")
    frame_indices = select_active_frames(path, range(VideoReader(path).metadata.frame_count))
    frames = read_frames(path)[frame_indices[sample_uniform_indices(SAMPLED_FRAME_COUNT, len(frame_indices))]]
    views = make_actor_views(frames)
    return dict(
        frame_indices=frame_indices,
        masks=segment_actor(frames[::2]).masks,
        boxes=np.array(views.boxes),
        view_thumbnails=np.reshape(views.frames, (len(views.frames), 6, 21, 8, 21, 3)).mean((2, 4, 5), np.float32),
        motion_features=views.motion_features,
        activity_levels=compute_motion_scores(path).scores,
        active_segments=np.array([(segment.start, segment.stop) for segment in detect_active_segments(path)]),
    )


@pytest.mark.parametrize("clip_name", CLIP_FACTORIES)
def test_image_analysis_matches_golden_outputs(clip_name, tmp_path):
    actual = compute_outputs(clip_name, tmp_path)
    with np.load(GOLDEN_PATH) as golden:
        expected = {key: golden[f"{clip_name}.{key}"] for key in actual}
    assert {key: value.shape for key, value in actual.items()} == {key: value.shape for key, value in expected.items()}
    assert (actual["masks"] != expected["masks"]).sum() <= MAX_MASK_MISMATCH_RATIO * expected["masks"].sum()
    tolerances = ABSOLUTE_TOLERANCES
    if clip_name == "moving_camera" and cv2.__version__.startswith("4."):
        tolerances = OPENCV_4_MOVING_CAMERA_TOLERANCES
    for key, tolerance in tolerances.items():
        np.testing.assert_allclose(actual[key], expected[key], rtol=0, atol=tolerance, err_msg=key)


def record_outputs():
    with tempfile.TemporaryDirectory() as directory:
        outputs = {name: compute_outputs(name, Path(directory)) for name in CLIP_FACTORIES}
    arrays = {f"{name}.{key}": value for name, values in outputs.items() for key, value in values.items()}
    np.savez_compressed(GOLDEN_PATH, **arrays)


if __name__ == "__main__":
    record_outputs()
