"""Dropping invalid clips, assigning blank backgrounds, and converting intervals to frames."""

import shutil

import pytest

from bgdebias import InputError
from bgdebias.data import (
    Clip,
    ClipTable,
    Interval,
    assign_blank_backgrounds,
    convert_interval_to_frames,
    drop_invalid_clips,
    metadata,
    read_source,
    validation,
)
from helpers.support import make_clip


@pytest.fixture
def class_directories(tmp_path):
    for seed, name in enumerate(["deer/cam0/a.mp4", "deer/cam0/b.mp4", "empty/cam0/a.mp4", "empty/cam0/b.mp4"]):
        make_clip(tmp_path / name, seed=seed)
    return tmp_path


def validate_source(source):
    table, skip_reasons = drop_invalid_clips(read_source(source).table)
    return [clip.path for clip in table.clips], skip_reasons


def test_drop_invalid_clips_drops_both_copies_with_conflicting_labels(class_directories):
    shutil.copy(class_directories / "deer/cam0/a.mp4", class_directories / "empty/cam0/c.mp4")
    paths, (reason,) = validate_source(class_directories)
    assert paths == ["deer/cam0/b.mp4", "empty/cam0/a.mp4", "empty/cam0/b.mp4"]
    assert reason.startswith("deer/cam0/a.mp4 (deer) and empty/cam0/c.mp4 (empty): they are one video")


def test_drop_invalid_clips_keeps_one_copy_with_equal_labels(class_directories):
    shutil.copy(class_directories / "deer/cam0/a.mp4", class_directories / "deer/cam0/c.mp4")
    paths, skip_reasons = validate_source(class_directories)
    assert len(paths) == 4
    assert skip_reasons == ["deer/cam0/c.mp4: it is a copy of deer/cam0/a.mp4"]


def test_drop_invalid_clips_reports_directory_linked_under_two_classes(class_directories):
    make_clip(class_directories / "deer/cam1/a.mp4", seed=9)
    (class_directories / "empty/cam1").symlink_to(class_directories / "deer/cam1")
    _, (reason,) = validate_source(class_directories)
    assert reason.startswith("deer/cam1/a.mp4 (deer) and empty/cam1/a.mp4 (empty)")


def test_drop_invalid_clips_rejects_copy_across_splits(tmp_path):
    for name in ("training/run/1.mp4", "testing/run/2.mp4"):
        make_clip(tmp_path / name)
    with pytest.raises(InputError, match="this train video is a copy of the test video"):
        validate_source(tmp_path)


def test_validation_decodes_only_changed_videos_again(class_directories, monkeypatch):
    table = assign_blank_backgrounds(drop_invalid_clips(read_source(class_directories).table)[0])
    with monkeypatch.context() as patch:
        patch.setattr(validation, "VideoReader", None)
        patch.setattr(metadata, "VideoReader", None)
        assert assign_blank_backgrounds(drop_invalid_clips(read_source(class_directories).table)[0]) == table
    (class_directories / "deer/cam0/a.mp4").write_bytes(b"")
    _, (reason,) = validate_source(class_directories)
    assert "a.mp4: the file is empty" in reason


def test_assign_blank_backgrounds_never_assigns_clip_to_itself(class_directories):
    table = assign_blank_backgrounds(read_source(class_directories).table)
    expected = ["empty/cam0/a.mp4", "empty/cam0/b.mp4", "empty/cam0/b.mp4", "empty/cam0/a.mp4"]
    assert [clip.background for clip in table.clips] == expected


def test_assign_blank_backgrounds_ignores_blank_segments(class_directories):
    clips = [Clip("deer/cam0/a.mp4", (0,), Interval(0, 0.1), camera="x"), Clip("deer/cam0/b.mp4", (1,), camera="x")]
    assert assign_blank_backgrounds(ClipTable(class_directories, ["blank", "deer"], clips)).clips == clips


@pytest.mark.parametrize(
    "interval, frames",
    [(None, None), ((0.3, 0.7), range(3, 7)), ((1.5, 9), range(15, 20)), ((0.42, 0.47), range(4, 5))],
)
def test_convert_interval_to_frames_returns_frame_range(tmp_path, interval, frames):
    video = make_clip(tmp_path / "a.mp4", count=20, fps=10)
    assert convert_interval_to_frames(video, interval and Interval(*interval)) == frames


def test_drop_invalid_clips_drops_segment_past_video_end(tmp_path):
    make_clip(tmp_path / "a.mp4", count=20, fps=10)
    clips = [Clip("a.mp4", (0,), Interval(start, start + 1), origin=f"t.csv:{start}") for start in range(3)]
    table, (reason,) = drop_invalid_clips(ClipTable(tmp_path, ["x"], clips))
    assert table.clips == clips[:2]
    assert reason.startswith("t.csv:2: ")
    assert "past the video's end at 2 s" in reason
