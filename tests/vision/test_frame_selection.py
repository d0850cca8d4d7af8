"""The selection of active frames ignores a camera's startup, its timestamp and flashes."""

import av
import numpy as np
import pytest

import bgdebias
from bgdebias.testing import FPS, paint_scene, write_clip
from bgdebias.video import VideoReader
from bgdebias.vision.background_subtraction import fit_background_model, iter_foreground_masks
from bgdebias.vision.blank_detection import is_blank_video
from bgdebias.vision.frame_selection import FrameSelectionParameters, select_active_frames
from helpers.scenes import STARTUP_EFFECTS, add_moving_square, apply_gains, make_static_frames, save_video
from helpers.support import REAL_DATA_DIRECTORY, needs_real_data

LONG_CLIP_SECONDS = 9  # just above the length up to which a clip counts as trimmed
ACTION_INDICES = list(range(5 * FPS, 7 * FPS))


def select_from_video(path, **keywords):
    return select_active_frames(path, range(VideoReader(path).metadata.frame_count), **keywords)


def make_long_clip(action_start=ACTION_INDICES[0]):
    return add_moving_square(make_static_frames(LONG_CLIP_SECONDS), action_start)


@pytest.fixture(scope="module")
def frames_by_class(tmp_path_factory):
    """The frames of a 2 s clip of each class, from a camera that no model has seen."""
    directory = tmp_path_factory.mktemp("classes")
    for name in ("walk", "climb", "blank"):
        write_clip(directory / f"{name}.mp4", paint_scene(20), [name], np.random.default_rng(1))
    return {path.stem: bgdebias.read_frames(path) for path in sorted(directory.iterdir())}


@pytest.mark.parametrize("effect", STARTUP_EFFECTS)
def test_select_active_frames_ignores_the_startup(tmp_path, effect):
    path = save_video(tmp_path / "clip.mp4", STARTUP_EFFECTS[effect](make_long_clip()))
    assert select_from_video(path).tolist() == ACTION_INDICES


@pytest.mark.parametrize("effect", STARTUP_EFFECTS)
def test_select_active_frames_finds_an_action_during_the_startup(tmp_path, effect):
    path = save_video(tmp_path / "clip.mp4", STARTUP_EFFECTS[effect](make_long_clip(action_start=0)))
    frame_indices = select_from_video(path)
    assert frame_indices.min() <= FPS // 2
    assert frame_indices.max() == 2 * FPS - 1


@pytest.mark.parametrize("effect", STARTUP_EFFECTS)
def test_predictions_ignore_the_startup(model, frames_by_class, tmp_path, effect):
    paths, expected_labels = [], []
    padding = np.concatenate([frames_by_class["blank"]] * 2)
    for name, action in frames_by_class.items():
        for length, frames in (("short", action), ("long", np.concatenate([padding, action, padding]))):
            paths.append(save_video(tmp_path / f"{length} {name}.mp4", STARTUP_EFFECTS[effect](frames)))
            expected_labels.append([name])
    assert [prediction.labels for prediction in bgdebias.Classifier(model).predict(paths)] == expected_labels


def test_select_active_frames_ignores_a_flash(tmp_path):
    frames = make_long_clip()
    frames[3 * FPS : 4 * FPS] = apply_gains(frames[3 * FPS : 4 * FPS], [50] * 6 + [2] * 6)
    assert select_from_video(save_video(tmp_path / "clip.mp4", frames)).tolist() == ACTION_INDICES


@pytest.mark.parametrize("actor_level", [25, 220])
def test_select_active_frames_finds_an_actor_that_fills_most_of_the_frame(tmp_path, actor_level):
    frames = make_static_frames(12)
    for step, frame in enumerate(frames[5 * FPS : 7 * FPS]):
        frame[:, step : 100 + step] = actor_level
    assert select_from_video(save_video(tmp_path / "clip.mp4", frames)).tolist() == ACTION_INDICES

    mask = next(iter_foreground_masks(frames[5 * FPS :], fit_background_model(frames[::6])))
    assert mask[:, :100].mean() > 0.8
    assert not mask[:, 104:].any()


@pytest.mark.parametrize("fps, expected_count", [(FPS, FPS), (1, 4)])
def test_select_active_frames_extends_a_single_active_frame(tmp_path, fps, expected_count):
    frames = make_static_frames(LONG_CLIP_SECONDS)[: LONG_CLIP_SECONDS * fps]
    active_index = 5 * fps + fps // 4
    frames[active_index, 40:60, 40:60] = 255
    frame_indices = select_from_video(save_video(tmp_path / "clip.mp4", frames, fps))
    assert active_index in frame_indices
    assert len(set(frame_indices)) == expected_count


def test_select_active_frames_drops_only_the_startup_of_a_trimmed_clip(tmp_path):
    frames = add_moving_square(make_static_frames(3), 0)
    first_indices = {"dark first frames": 4, "splash screen": FPS // 2, "timestamp": 0, "exposure rises": 0}
    for effect, first_index in first_indices.items():
        path = save_video(tmp_path / f"{effect}.mp4", STARTUP_EFFECTS[effect](frames))
        assert select_from_video(path).tolist() == list(range(first_index, 3 * FPS))
    handheld_frames = np.stack([np.roll(frame, index % 5, axis=1) for index, frame in enumerate(frames)])
    assert len(select_from_video(save_video(tmp_path / "handheld.mp4", handheld_frames))) == 3 * FPS


def test_select_active_frames_caches_each_set_of_parameters_separately(tmp_path):
    path = save_video(tmp_path / "clip.mp4", make_long_clip())
    assert select_from_video(path).tolist() == ACTION_INDICES
    parameters = FrameSelectionParameters(max_trimmed_seconds=LONG_CLIP_SECONDS)
    assert len(select_from_video(path, parameters=parameters)) == LONG_CLIP_SECONDS * FPS


def test_select_active_frames_uses_timestamps_and_not_the_header_rate(tmp_path):
    """The header states 1000 frames per second. The first 9 s have 2 per second, and the rest 12."""
    frames = add_moving_square(make_static_frames(14), 10 * FPS)
    written_indices = np.array([*range(0, 9 * FPS, 6), *range(9 * FPS, 14 * FPS)])
    with av.open(str(tmp_path / "variable rate.mkv"), "w") as container:
        stream = container.add_stream("libx264", 1000, width=128, height=96)
        for index in written_indices:
            frame = av.VideoFrame.from_ndarray(frames[index], format="rgb24")
            frame.pts = round(1000 * index / FPS)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    seconds = written_indices[select_from_video(tmp_path / "variable rate.mkv")] / FPS
    assert [seconds.min(), seconds.max()] == pytest.approx([10, 12], abs=0.2)


@needs_real_data
def test_real_trimmed_clips_keep_every_frame_and_are_not_blank():
    dark_clips = sorted(REAL_DATA_DIRECTORY.glob("arid6/*/*/*"))[::25]
    ucf_clips = sorted(REAL_DATA_DIRECTORY.glob("ucf9/UCF-101/*/*"))[::70]
    for path in [*dark_clips, REAL_DATA_DIRECTORY / "arid6/train/Turn/Turn_1_45.mp4", *ucf_clips]:
        assert len(select_from_video(path)) == VideoReader(path).metadata.frame_count, path
        assert not is_blank_video(path), path


@needs_real_data
@pytest.mark.parametrize("name, end_index", [("e3xs", 96), ("exq1", 96), ("g9ew", 84)])
def test_select_active_frames_finds_a_real_animal_that_leaves_early(name, end_index):
    frame_indices = select_from_video(REAL_DATA_DIRECTORY / f"clips/tai/ACP000{name}.mp4")
    assert len(frame_indices) >= 24
    assert frame_indices.max() < end_index
