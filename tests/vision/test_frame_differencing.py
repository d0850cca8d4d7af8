"""Motion scores by frame differencing: distractors, codecs, timestamps, caching and memory."""

import tracemalloc

import cv2
import numpy as np
import pytest

from bgdebias.data import read_duration
from bgdebias.testing import FPS
from bgdebias.video import write_png, write_video
from bgdebias.vision.frame_differencing import MOTION_SCORE_THRESHOLD, compute_motion_scores
from helpers.scenes import STARTUP_EFFECTS, add_moving_square, make_static_frames, save_video
from helpers.support import REAL_DATA_DIRECTORY, needs_real_data
from helpers.videos import remux_video, write_timed_video


def add_rain(frames):
    frames, rng = frames.copy(), np.random.default_rng(0)
    for frame in frames:
        for x, y in rng.integers(0, (128, 96), (10, 2)).tolist():
            cv2.line(frame, (x, y), (x + 1, y + 12), (230, 230, 230))
    return frames


def add_scene_cut(frames):
    return np.concatenate([frames[:5], frames[5:, ::-1]])


DISTRACTORS = {**STARTUP_EFFECTS, "rain": add_rain, "scene cut": add_scene_cut}


@pytest.mark.parametrize("distractor", DISTRACTORS)
def test_distractor_neither_causes_nor_hides_motion(tmp_path, distractor):
    empty_frames, actor_frames = make_static_frames(6), add_moving_square(make_static_frames(6), 3 * FPS)
    without_actor = compute_motion_scores(save_video(tmp_path / "empty.mp4", DISTRACTORS[distractor](empty_frames)))
    with_actor = compute_motion_scores(save_video(tmp_path / "actor.mp4", DISTRACTORS[distractor](actor_frames)))
    assert without_actor.motion_interval is None
    assert without_actor.max_score < MOTION_SCORE_THRESHOLD < 0.8 < with_actor.max_score <= 1
    assert with_actor.motion_interval == pytest.approx((3, 5), abs=0.5)


@pytest.mark.parametrize(
    "name, codec, pixel_format",
    [
        ("a.mp4", "libx264", "yuv420p"),
        ("a.mkv", "libx264", "yuv420p10le"),
        ("a.avi", "libx264", "yuv420p"),
        ("a.avi", "mjpeg", "yuvj422p"),
        ("a.avi", "mpeg4", "yuv420p"),
        ("a.avi", "rawvideo", "bgr24"),
    ],
)
def test_motion_interval_is_independent_of_the_codec(tmp_path, name, codec, pixel_format):
    write_video(tmp_path / name, add_moving_square(make_static_frames(6), 36), 24, codec, {"b": "2M"}, pixel_format)
    motion = compute_motion_scores(tmp_path / name)
    assert motion.duration == pytest.approx(read_duration(tmp_path / name)) == 3
    assert motion.motion_interval == pytest.approx((1.5, 2.5), abs=0.35)
    assert np.diff(motion.times).max() < 0.4


def test_motion_times_follow_the_timestamps_of_slow_paused_and_trimmed_videos(tmp_path):
    frames = add_moving_square(make_static_frames(6), 3 * FPS)
    slow_motion = compute_motion_scores(save_video(tmp_path / "slow.mp4", frames[::3], fps=0.5))
    assert slow_motion.duration == 48
    assert slow_motion.motion_interval == pytest.approx((24, 40), abs=2)

    seconds = np.arange(len(frames)) / 20
    paused_video = write_timed_video(tmp_path / "paused.mp4", seconds + 10 * (seconds > 1), frames=frames)
    assert compute_motion_scores(paused_video).motion_interval == pytest.approx((11.8, 13), abs=0.35)

    whole_video = write_timed_video(tmp_path / "whole.mp4", seconds, frames=frames)
    trimmed_video = remux_video(whole_video, tmp_path / "trimmed.mp4", shift=-0.75)
    trimmed_motion = compute_motion_scores(trimmed_video)
    assert trimmed_motion.duration == pytest.approx(read_duration(trimmed_video), abs=0.1)
    assert trimmed_motion.motion_interval == pytest.approx((1.05, 2.25), abs=0.35)


def test_motion_scores_accept_frame_directories_and_minimal_videos(tmp_path):
    frames = add_moving_square(make_static_frames(2), 0)
    for index, frame in enumerate(frames):
        write_png(tmp_path / f"frames/img_{index}.png", frame)
    assert compute_motion_scores(tmp_path / "frames").max_score > MOTION_SCORE_THRESHOLD
    assert compute_motion_scores(save_video(tmp_path / "short.mp4", frames[:6])).max_score > MOTION_SCORE_THRESHOLD
    assert compute_motion_scores(save_video(tmp_path / "one frame.mp4", frames[:1])).motion_interval is None
    assert compute_motion_scores(save_video(tmp_path / "tiny.mp4", frames[:, :2, :2])).motion_interval is None


@pytest.mark.parametrize("size_px, speed_px", [(16, 10), (90, 4)], ids=["fast", "large"])
def test_motion_scores_detect_fast_and_large_actors(tmp_path, size_px, speed_px):
    frames = make_static_frames(4)
    for step, frame in enumerate(frames[FPS:]):
        frame[3 : 3 + size_px, max(0, speed_px * step - size_px) : speed_px * step] = 15
    assert compute_motion_scores(save_video(tmp_path / "a.mp4", frames)).max_score > MOTION_SCORE_THRESHOLD


def test_motion_scores_are_cached_until_the_file_changes(tmp_path, monkeypatch):
    video = save_video(tmp_path / "a.mp4", make_static_frames(2))
    miss = compute_motion_scores(video)
    with monkeypatch.context() as patch:
        patch.setattr("av.open", None)
        np.testing.assert_equal(tuple(compute_motion_scores(video)), tuple(miss))
    save_video(video, add_moving_square(make_static_frames(2), 0))
    assert compute_motion_scores(video).max_score > MOTION_SCORE_THRESHOLD


def test_motion_scores_do_not_keep_frames_in_memory(tmp_path):
    video = save_video(tmp_path / "long.mp4", make_static_frames(25), fps=1)
    tracemalloc.start()
    motion = compute_motion_scores(video)
    peak_bytes = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert len(motion.scores) == 299
    assert peak_bytes < 100 * 96 * 128


@needs_real_data
def test_motion_interval_covers_a_real_duiker_and_not_the_timestamp():
    motion = compute_motion_scores(REAL_DATA_DIRECTORY / "clips/tai/ACP000f16e.mp4")
    assert motion.motion_interval == pytest.approx((0, 2), abs=1.5)


@needs_real_data
@pytest.mark.parametrize("name", ["hmdb_seek.avi", "no_frame_count.ASF", "pixel_format_changes.avi", "rotated_90.mov"])
def test_motion_scores_have_the_duration_of_irregular_files(name):
    video = REAL_DATA_DIRECTORY / "clips/awkward" / name
    assert compute_motion_scores(video).duration == pytest.approx(read_duration(video), abs=0.1)
