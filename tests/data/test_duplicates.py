"""Duplicate detection: copies, links and conversions count once."""

import csv
import shutil

import pytest

from bgdebias.data import Clip, ClipTable
from bgdebias.data.validation import drop_duplicates
from bgdebias.video import write_png, write_video
from helpers.scenes import add_moving_square, make_static_frames, save_video
from helpers.support import run_cli


def list_kept_paths(directory, *clips):
    return [clip.path for clip in drop_duplicates(ClipTable(directory, ["deer", "fox"], list(clips)))[0].clips]


def write_conversion(path, frames):
    """Write `frames` at half the size and half the frame rate, in another codec."""
    write_video(path, frames[::2, ::2, ::2], 6, "mjpeg", {"b": "2M"}, "yuvj420p")


def test_scan_keeps_original_of_copies_and_links(tmp_path, capsys):
    video = save_video(tmp_path / "videos/north/b.mp4", make_static_frames(1))
    save_video(tmp_path / "videos/south/b.mp4", add_moving_square(make_static_frames(2), 0))
    shutil.copy(video, video.with_name("b (1).mp4"))
    video.with_name("a.mp4").symlink_to(video)
    assert run_cli("scan", tmp_path / "videos", "--out", tmp_path / "scan.csv") == 0
    rows = csv.DictReader((tmp_path / "scan.csv").read_text().splitlines())
    assert sorted(row["filepath"] for row in rows) == ["videos/north/b.mp4", "videos/south/b.mp4"]
    assert capsys.readouterr().err.count("it is a copy of north/b.mp4") == 2


@pytest.mark.parametrize(
    "frames, fields, expected",
    [
        (lambda: add_moving_square(make_static_frames(4), 12), {}, ["a.mp4"]),
        (lambda: make_static_frames(4), {}, ["a.avi", "a.mp4"]),
        (lambda: add_moving_square(make_static_frames(6), 12), {}, ["a.avi", "a.mp4"]),
        (lambda: add_moving_square(make_static_frames(4), 12), dict(time="2021-03-05T05:06:07"), ["a.avi", "a.mp4"]),
        (lambda: add_moving_square(make_static_frames(4), 12), dict(site="south"), ["a.avi", "a.mp4"]),
    ],
    ids=["conversion", "no actor", "longer", "another time", "another site"],
)
def test_drop_duplicates_drops_conversion_only_if_content_and_metadata_match(tmp_path, frames, fields, expected):
    save_video(tmp_path / "a.mp4", add_moving_square(make_static_frames(4), 12))
    write_conversion(tmp_path / "a.avi", frames())
    original = Clip("a.mp4", site="north", time="2021-03-04T05:06:07")
    assert list_kept_paths(tmp_path, Clip("a.avi", **fields), original) == expected


def test_drop_duplicates_reports_conversion_with_conflicting_label(tmp_path):
    save_video(tmp_path / "a.mp4", make_static_frames(2))
    write_conversion(tmp_path / "a.avi", make_static_frames(2))
    table, (reason,) = drop_duplicates(ClipTable(tmp_path, ["deer", "fox"], [Clip("a.avi", (0,)), Clip("a.mp4", (1,))]))
    assert table.clips == []
    assert reason.startswith("a.avi (deer) and a.mp4 (fox)")


def test_drop_duplicates_compares_all_frames_of_directories(tmp_path):
    frames = add_moving_square(make_static_frames(2), 0)[::8]
    for index, frame in enumerate(frames):
        for name in "abc":
            write_png(tmp_path / name / f"{index}.png", frame)
    write_png(tmp_path / "c/0.png", frames[-1])
    assert list_kept_paths(tmp_path, *map(Clip, ["a", "b", "c", "missing"])) == ["a", "c", "missing"]
