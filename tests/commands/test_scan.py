"""`bgdebias scan`: its table, its handling of broken videos, and resuming."""

import importlib
import shutil
from pathlib import Path

import numpy as np
import pytest

import bgdebias
from bgdebias.data import read_source
from bgdebias.data.duplicates import compute_content_fingerprint
from bgdebias.errors import InputError, VideoError
from bgdebias.testing import FPS, paint_scene, write_clip
from bgdebias.vision import frame_differencing
from helpers.csv_files import read_csv
from helpers.metadata import MP4_TIME, write_video_with_tags
from helpers.scenes import add_moving_square, make_static_frames, save_video
from helpers.support import SimulatedCrash, inject_crash, run_cli
from helpers.videos import corrupt_packets

scan_module = importlib.import_module("bgdebias.commands.scan")


@pytest.fixture(scope="module")
def source_videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    save_video(directory / "north/empty.mp4", make_static_frames(5))
    save_video(directory / "=south/DCIM/actor, 'é'.mp4", add_moving_square(make_static_frames(6), 2 * FPS))
    write_clip(directory / "north/leaves.mp4", paint_scene(1), [], np.random.default_rng(0), seconds=4)
    return directory


@pytest.fixture
def video_directory(source_videos, tmp_path):
    """A copy of `source_videos` that a test may modify."""
    return shutil.copytree(source_videos, tmp_path / "videos")


def test_scan_ranks_videos_without_modifying_them(video_directory, tmp_path):
    write_video_with_tags(video_directory / "north/tagged.mov", MP4_TIME)
    original_contents = {path: path.read_bytes() for path in video_directory.rglob("*.*")}
    assert run_cli("scan", video_directory, "--out", tmp_path / "scan.csv") == 0
    rows = {row["filepath"].rpartition("/")[2]: row for row in read_csv(tmp_path / "scan.csv")}
    scores = [float(row["activity"]) for row in rows.values()]
    assert scores == sorted(scores, reverse=True)
    assert len(rows) == 4
    assert list(rows["empty.mp4"].items()) == [
        ("filepath", "videos/north/empty.mp4"),
        ("site", "north"),
        ("recorded", ""),
        ("seconds", "5.00"),
        ("activity", "0.0000"),
        ("start", ""),
        ("end", ""),
        ("fingerprint", compute_content_fingerprint(video_directory / "north/empty.mp4")),
    ]
    actor_row = rows["actor, 'é'.mp4"]
    assert actor_row["site"] == "'=south"
    assert (float(actor_row["start"]), float(actor_row["end"])) == pytest.approx((2, 4), abs=0.4)
    assert rows["leaves.mp4"]["start"] == ""
    assert rows["tagged.mov"]["recorded"] == "2021-03-04T05:06:07"
    assert {path: path.read_bytes() for path in video_directory.rglob("*.*")} == original_contents


@pytest.mark.parametrize("output", ["scan.csv", "videos/scan.csv", "a/b/scan.csv", "videos/../other/scan.csv"])
def test_scan_output_is_a_source_of_whole_videos_from_any_directory(video_directory, tmp_path, monkeypatch, output):
    monkeypatch.chdir(tmp_path)
    bgdebias.scan("videos", output)
    monkeypatch.chdir(video_directory / "north")
    table = read_source(tmp_path / output, labelled=False).table
    assert {Path(table.get_video_path(clip)).resolve() for clip in table.clips} == set(video_directory.rglob("*.mp4"))
    assert [(clip.site, clip.interval) for clip in table.clips] == [("=south", None), ("north", None), ("north", None)]
    rescan_path = (tmp_path / output).with_name("rescan.csv")
    bgdebias.scan(tmp_path / output, rescan_path)
    assert rescan_path.read_bytes() == (tmp_path / output).read_bytes()


def test_scan_of_a_segment_table_has_one_row_per_video_with_site_and_time(video_directory):
    table_path, output_path = video_directory / "segments.csv", video_directory / "scan.csv"
    lines = [f"north/empty.mp4,{start},{start + 1},river,24.3.2021 05:06" for start in (0, 2)]
    table_path.write_text("\n".join(["file,start,end,site,recorded", *lines]))
    bgdebias.scan(table_path, output_path)
    (row,) = read_csv(output_path)
    assert (row["site"], row["recorded"], row["seconds"]) == ("river", "2021-03-24T05:06:00", "5.00")
    with pytest.raises(InputError, match="is an input"):
        bgdebias.scan(table_path, table_path, overwrite=True)
    with pytest.raises(InputError, match="exists already"):
        bgdebias.scan(table_path, output_path)


def test_scan_skips_broken_videos_and_retries_them(video_directory, tmp_path):
    site_directory = video_directory / "north"
    content = (site_directory / "empty.mp4").read_bytes()
    (site_directory / "missing.mp4").symlink_to("nowhere")
    (site_directory / "truncated.mp4").write_bytes(content[: len(content) // 2])
    corrupt_packets(shutil.copy(site_directory / "empty.mp4", site_directory / "zeros.mp4"), range(59))
    with pytest.raises(VideoError, match=r"(?s)missing\.mp4: No such.*truncated\.mp4.*zeros\.mp4"):
        bgdebias.scan(video_directory, tmp_path / "scan.csv")
    assert len(read_csv(tmp_path / "scan.csv")) == 3
    for seconds, name in enumerate(("missing", "truncated", "zeros"), 1):
        (site_directory / f"{name}.mp4").unlink()
        save_video(site_directory / f"{name}.mp4", make_static_frames(seconds))
    bgdebias.scan(video_directory, tmp_path / "scan.csv")
    assert len(read_csv(tmp_path / "scan.csv")) == 6
    assert {path.name for path in tmp_path.iterdir()} == {"scan.csv", "videos"}


def test_scan_resumes_after_a_crash_without_the_cache(video_directory, tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", "0")
    bgdebias.scan(video_directory, tmp_path / "expected.csv")
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, scan_module, "write_rows", 1)
        bgdebias.scan(video_directory, tmp_path / "scan.csv")
    monkeypatch.setattr(frame_differencing, "iter_denoised_frames", None)
    bgdebias.scan(video_directory, tmp_path / "scan.csv")
    assert (tmp_path / "scan.csv").read_bytes() == (tmp_path / "expected.csv").read_bytes()
