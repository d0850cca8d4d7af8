"""A recording without image content is predicted as blank by every kind of model."""

import av
import numpy as np
import pytest

import bgdebias
from bgdebias.data import Clip, Interval
from bgdebias.testing import FPS, paint_scene, write_clip
from bgdebias.vision.blank_detection import is_blank_video
from helpers.scenes import add_moving_square, add_timestamp, make_static_frames, save_video
from helpers.support import ROOT


def write_audio_with_cover_image(path):
    with av.open(str(path), "w") as container:
        audio = container.add_stream("aac", 8000, layout="mono")
        cover = container.add_stream("mjpeg", width=128, height=96, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic.value
        container.mux(cover.encode(av.VideoFrame.from_ndarray(paint_scene(0), format="rgb24")) + cover.encode())
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 80000), np.float32), "fltp", "mono")
        silence.sample_rate = 8000
        container.mux(audio.encode(silence) + audio.encode())


@pytest.fixture(scope="module")
def blank_videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("blank")
    black = np.zeros_like(make_static_frames(9))
    glow = np.linspace(10, 70, 128)[:, None] * [1, 0.3, 0.2] + np.random.default_rng(0).normal(0, 3, black.shape)
    save_video(directory / "black.mp4", black)
    save_video(directory / "white.mp4", black + 255)
    save_video(directory / "covered.mp4", add_timestamp(glow.clip(0, 255).astype(np.uint8)))
    save_video(directory / "one frame.mp4", make_static_frames(1)[:1])
    write_audio_with_cover_image(directory / "song.mp4")
    return sorted(directory.iterdir())


def test_blank_video_gets_the_blank_class(model, blank_videos):
    for prediction in bgdebias.Classifier(model).predict(blank_videos):
        assert prediction.labels == ["blank"], prediction
        assert prediction.scores == {"blank": 1, "climb": 0, "walk": 0}


def test_blank_video_gets_the_blank_class_of_a_format_1_model(blank_videos, monkeypatch):
    monkeypatch.chdir(ROOT / "tests/stored/1")
    predictions = bgdebias.Classifier("classifier/task_0.pth").predict(blank_videos)
    assert [prediction.labels for prediction in predictions] == [["blank"]] * len(blank_videos)


def test_blank_video_gets_no_label_without_a_blank_class(finished_run, blank_videos):
    for prediction in bgdebias.Classifier(finished_run / "task_1.pth").predict(blank_videos):
        assert prediction.labels == [], prediction
        assert set(prediction.scores.values()) == {0}


def test_blank_detection_applies_to_each_window(model, tmp_path):
    write_clip(tmp_path / "walk.mp4", paint_scene(20), ["walk"], np.random.default_rng(1))
    frames = bgdebias.read_frames(tmp_path / "walk.mp4")
    path = save_video(tmp_path / "clip.mp4", np.concatenate([np.zeros_like(frames), frames]))
    clips = [Clip(str(path), interval=Interval(start, start + 2)) for start in (0, 2)]
    black_prediction, walk_prediction = bgdebias.Classifier(model).predict(clips)
    assert black_prediction.scores["blank"] == 1
    assert walk_prediction.labels == ["walk"]


def test_is_blank_video_is_false_for_dark_footage(tmp_path):
    dim_frames = add_moving_square(make_static_frames(2), 0) // 12
    night_frames = add_moving_square(np.zeros_like(make_static_frames(12)), 9 * FPS)
    assert not is_blank_video(save_video(tmp_path / "dim.mp4", dim_frames))
    assert not is_blank_video(save_video(tmp_path / "night.mp4", night_frames))
