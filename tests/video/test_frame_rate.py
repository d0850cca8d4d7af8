"""Unknown frame rates, pauses, time-lapse and bursts, in the functions that all commands share."""

import os

import av
import numpy as np
import pytest
from PIL import Image

import bgdebias
from bgdebias import InputError, VideoError
from bgdebias.data import Interval, convert_interval_to_frames, metadata
from bgdebias.data.clips import Clip, list_clip_windows, pad_interval
from bgdebias.video import frame_times, read_frames, write_png, write_video
from bgdebias.video.timestamps import FRAME_RATE_VARIABLE, find_gaps
from bgdebias.vision.activity import detect_active_segments
from bgdebias.vision.blank_detection import read_blank_flag
from bgdebias.vision.frame_differencing import MOTION_SCORE_THRESHOLD, compute_motion_scores, iter_denoised_frames
from bgdebias.vision.frame_selection import _compute_active_mask, select_active_frames
from helpers.csv_files import read_csv
from helpers.scenes import add_moving_square, make_static_frames, save_video
from helpers.support import run_cli
from helpers.videos import write_timed_video, write_untimed_stream


def run_scan(source, directory, **options):
    bgdebias.scan(source, directory / "scan.csv", overwrite=True, workers=1, **options)
    return read_csv(directory / "scan.csv")


def make_burst():
    return add_moving_square(make_static_frames(2), 0)[::5]


@pytest.mark.parametrize("name", ["a.h264", "a.hevc"])
def test_untimed_stream_has_times_only_with_a_frame_rate(tmp_path, name):
    video = write_untimed_stream(tmp_path / name, 120)
    (row,) = run_scan(video, tmp_path)
    assert (row["seconds"], row["start"], row["end"]) == ("", "", "")
    assert len(select_active_frames(video, range(120))) == len(read_frames(video)) == 120
    with pytest.raises(VideoError, match="--frame-rate"):
        convert_interval_to_frames(video, Interval(1, 2))
    assert run_scan(video, tmp_path, frame_rate=10)[0]["seconds"] == "12.00"
    assert run_cli("scan", video, "--out", tmp_path / "other.csv", "--frame-rate", 30) == 0
    assert ",4.00," in (tmp_path / "other.csv").read_text()
    assert FRAME_RATE_VARIABLE not in os.environ


def test_frame_rate_variable_does_not_override_stream_rate(tmp_path, monkeypatch):
    monkeypatch.setenv(FRAME_RATE_VARIABLE, "5")
    assert convert_interval_to_frames(write_untimed_stream(tmp_path / "a.h264", 20), Interval(1, 2)) == range(5, 10)
    assert frame_times(write_timed_video(tmp_path / "b.h264", np.arange(20) / 10, rate=10))[-1] == 2


@pytest.mark.parametrize("frame_rate", [0, -1, float("nan"), float("inf")])
def test_invalid_frame_rate_is_rejected(tmp_path, frame_rate):
    with pytest.raises(InputError, match="--frame-rate"):
        bgdebias.scan(tmp_path, tmp_path / "scan.csv", frame_rate=frame_rate)


@pytest.mark.parametrize(
    "steps, expected",
    [
        ([0.1] * 9 + [600] + [0.1] * 9, [10]),
        ([600] + [0.1] * 9 + [600, 600, 0.1], [1, 11, 12]),
        ([2] * 5 + [600] + [2] * 5, [6]),
        ([1, 1, 60] * 3 + [1, 1, 1], [3, 6, 9]),
        ([30] * 9, []),
        ([0.1] * 20 + [5] * 9 + [0.1] * 20, []),
        ([0.04] * 9 + [0.5] + [0.04] * 9, []),
    ],
    ids=["pause", "at both ends", "in a time-lapse", "between bursts", "time-lapse", "two rates", "dropped frames"],
)
def test_find_gaps_distinguishes_pauses_from_low_frame_rates(steps, expected):
    assert list(find_gaps(np.cumsum([0, *steps]))) == expected


def test_gap_is_excluded_from_windows_intervals_and_duration(tmp_path):
    seconds, frames = np.arange(72) / 12, add_moving_square(make_static_frames(6), 36)
    video = write_timed_video(
        tmp_path / "a.mp4", seconds + 600 * (seconds >= 3), frames=frames, rate=12, options={"bf": "0"}
    )
    windows = list_clip_windows(Clip(str(video)), 2)
    np.testing.assert_allclose(windows, [(0, 2), (2, 3), (603, 605), (605, 606)], atol=1e-6)
    with pytest.raises(VideoError, match="lies in a pause"):
        convert_interval_to_frames(video, Interval(100, 110))
    (row,) = run_scan(video, tmp_path)
    assert row["seconds"] == "6.00"
    assert (float(row["start"]), float(row["end"])) == pytest.approx((603, 605), abs=0.4)
    assert select_active_frames(video, range(72)).tolist() == list(range(72))  # as for any clip of 6 s


def test_time_lapse_windows_have_eight_frames(tmp_path):
    video = save_video(tmp_path / "a.mp4", make_static_frames(2), fps=0.5)
    assert list_clip_windows(Clip(str(video)), 2) == [(0, 16), (16, 32), (32, 48)]
    times = np.array([0, 2, 4, 6, 600, 602, 604, 606, 608, 610, 612, 614, 616, 618.0])
    assert pad_interval(times, Interval(600, 602), 8, range(13)) == (600, 616)
    assert pad_interval(times, Interval(6, 8), 8, range(1, 13)) == (2, 8)


@pytest.mark.parametrize("has_actor", [True, False])
@pytest.mark.parametrize("name", ["burst", "burst.mp4"])
def test_burst_detection_is_independent_of_playback_rate(tmp_path, name, has_actor):
    frames = make_burst() if has_actor else make_static_frames(2)[::5]
    if name == "burst":
        for index, frame in enumerate(frames):
            write_png(tmp_path / name / f"{index}.png", frame)
    else:
        save_video(tmp_path / name, frames, fps=25)
    assert (compute_motion_scores(tmp_path / name).max_score >= MOTION_SCORE_THRESHOLD) == has_actor
    assert detect_active_segments(tmp_path / name) == ([range(5)] if has_actor else [])


def test_photographs_have_exif_time_and_no_default_rate(tmp_path):
    (tmp_path / "burst").mkdir()
    exif = Image.Exif()
    exif.get_ifd(0x8769)[0x9003] = "2025:05:08 17:11:21"
    for index, frame in enumerate(make_burst()):
        Image.fromarray(frame).save(tmp_path / f"burst/{index}.jpg", exif=exif, quality=95)
    (tmp_path / "bursts.csv").write_text("filepath\nburst\n")
    (row,) = run_scan(tmp_path / "bursts.csv", tmp_path)
    assert (row["recorded"], row["seconds"]) == ("2025-05-08T17:11:21", "")
    assert float(row["activity"]) >= MOTION_SCORE_THRESHOLD
    assert run_scan(tmp_path / "bursts.csv", tmp_path, frame_rate=2)[0]["seconds"] == "2.50"


def test_denoised_frames_apply_rotation_metadata(tmp_path):
    with av.open(str(tmp_path / "a.mp4"), "w") as container:
        stream = container.add_stream("libx264", 12, width=96, height=128)
        stream.set_display_rotation(90)
        for frame in np.rot90(make_static_frames(2), -1, axes=(1, 2)):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.ascontiguousarray(frame), format="rgb24")))
        container.mux(stream.encode())
    image, upright = next(iter_denoised_frames(tmp_path / "a.mp4")).image, read_frames(tmp_path / "a.mp4", [0])[0]
    assert image.shape == (96, 128)
    assert np.corrcoef(image.ravel(), upright.mean(axis=2).ravel())[0, 1] > 0.9


def test_is_infrared_ignores_a_colored_logo(tmp_path):
    frames = np.full((4, 96, 128, 3), 90, np.uint8)
    frames[:, -20:, :30] = (255, 120, 0)
    write_video(tmp_path / "night.mp4", frames)
    frames[:, :-20] = (60, 110, 50)
    write_video(tmp_path / "day.mp4", frames)
    assert [metadata.is_infrared(str(tmp_path / name)) for name in ("night.mp4", "day.mp4")] == [True, False]


@pytest.mark.parametrize(
    "cached_function, new_result, read_flag",
    [
        (_compute_active_mask, np.zeros(12, bool), lambda video: select_active_frames(video, range(12)).any()),
        (read_blank_flag, False, read_blank_flag),
        (metadata.is_infrared, False, metadata.is_infrared),
    ],
    ids=["active frames", "blank", "infrared"],
)
def test_cached_flag_is_recomputed_under_new_version(tmp_path, monkeypatch, cached_function, new_result, read_flag):
    video = tmp_path / "a.mp4"
    write_video(video, np.zeros((12, 48, 64, 3), np.uint8))
    assert read_flag(video)
    monkeypatch.setattr(cached_function, "__wrapped__", lambda *arguments: new_result)
    assert read_flag(video)
    monkeypatch.setattr(cached_function, "version", cached_function.version + 1)
    assert not read_flag(video)
