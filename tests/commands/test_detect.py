"""`bgdebias detect`: its two files, its references, broken videos, and resuming."""

import importlib
import json
import shutil

import numpy as np
import pytest

import bgdebias
from bgdebias import InputError, VideoError
from bgdebias.data import read_source
from bgdebias.localization import DetectionFile
from bgdebias.testing import paint_scene
from helpers.csv_files import read_csv
from helpers.detections import STILL_ACTOR_BOX, make_still_actor_frames
from helpers.scenes import add_moving_square, make_static_frames, save_video
from helpers.support import SimulatedCrash, inject_crash, run_cli

detect_module = importlib.import_module("bgdebias.commands.detect")
EMPTY_VIDEO_COUNT = 5


def enlarge_frames(frames):
    return frames.repeat(2, axis=1).repeat(2, axis=2)


@pytest.fixture(scope="module")
def season(tmp_path_factory):
    """One camera with a motionless actor and empty bursts, and another with one video of a moving actor. Read-only."""
    directory = tmp_path_factory.mktemp("season")
    save_video(directory / "north/still.mp4", enlarge_frames(make_still_actor_frames(4)[0]))
    for index in range(EMPTY_VIDEO_COUNT):
        frames = np.repeat(paint_scene(0)[None] // 2 + np.uint8(index), 4, axis=0)
        save_video(directory / f"north/empty{index}.mp4", enlarge_frames(frames))
    save_video(directory / "=south/é.mp4", add_moving_square(make_static_frames(2), 0))
    return directory


@pytest.fixture
def lone_videos(season, tmp_path):
    """Two videos that have no references, and so need no encoder."""
    shutil.copytree(season / "=south", tmp_path / "videos/south")
    shutil.copy(season / "north/still.mp4", tmp_path / "videos/south")
    return tmp_path / "videos"


def test_detect_finds_still_and_moving_actors(season, tmp_path, capsys):
    results = bgdebias.detect(season, tmp_path / "detect.csv")
    output = capsys.readouterr().out
    assert "An actor is in 2 of 7 videos" in output
    assert "1 video had no references" in output
    assert {result.clip.site: result.has_references for result in results[:2]} == {"north": True, "=south": False}

    bgdebias.scan(season, tmp_path / "scan.csv")
    rows, scan_rows = read_csv(tmp_path / "detect.csv"), read_csv(tmp_path / "scan.csv")
    presences = [float(row.pop("presence")) for row in rows]
    assert presences == pytest.approx([result.presence for result in results], abs=1e-4)
    assert presences == sorted(presences, reverse=True)
    assert presences[1] >= 0.5 > presences[2]
    assert {row["filepath"]: row for row in rows} == {row["filepath"]: row for row in scan_rows}

    table = read_source(tmp_path / "detect.csv", labelled=False).table
    assert [(clip.site, clip.interval) for clip in table.clips] == [(result.clip.site, None) for result in results]
    localizer = DetectionFile(tmp_path / "detect.json", table)
    assert [bool(localizer.locate(result.clip.path).actors) for result in results] == [True] * 2 + [False] * 5
    (actor,) = localizer.locate(str(season / "north/still.mp4")).actors
    centers = [np.add(box[:2], np.divide(box[2:], 2)) for box in (actor.box, STILL_ACTOR_BOX)]
    np.testing.assert_allclose(*centers, atol=0.1)
    assert max(actor.box[2:]) < 0.5

    assert run_cli("detect", tmp_path / "detect.csv", "--out", tmp_path / "again.csv", "--workers", 1) == 0
    for suffix in (".csv", ".json"):
        assert (tmp_path / f"again{suffix}").read_bytes() == (tmp_path / f"detect{suffix}").read_bytes()


def test_detect_lists_broken_videos_as_failures_and_retries_them(lone_videos, tmp_path):
    def read_entries():
        return {entry["file"]: entry for entry in json.loads((tmp_path / "out.json").read_text())["images"]}

    (lone_videos / "south/broken.mp4").write_bytes(b"not a video")
    with pytest.raises(VideoError, match=r"broken\.mp4"):
        bgdebias.detect(lone_videos, tmp_path / "out.csv")
    assert len(read_csv(tmp_path / "out.csv")) == 2
    entry = read_entries()["videos/south/broken.mp4"]
    assert entry["detections"] is None
    assert "broken.mp4" in entry["failure"]

    save_video(lone_videos / "south/broken.mp4", make_static_frames(1))
    assert len(bgdebias.detect(lone_videos, tmp_path / "out.csv")) == 3
    assert read_entries()["videos/south/broken.mp4"]["detections"] == []
    assert {path.name for path in tmp_path.iterdir()} == {"out.csv", "out.json", "videos"}


def test_detect_keeps_an_existing_json_file(lone_videos, tmp_path):
    (tmp_path / "out.json").write_text("MegaDetector's")
    with pytest.raises(InputError, match=r"out\.json exists already"):
        bgdebias.detect(lone_videos, tmp_path / "out.csv")
    assert not (tmp_path / "out.csv").exists()


@pytest.mark.parametrize("changes_reference", [False, True])
def test_detect_resumes_unless_a_reference_has_changed(lone_videos, tmp_path, monkeypatch, changes_reference):
    expected = bgdebias.detect(lone_videos, tmp_path / "expected.csv")
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, detect_module, "write_rows", 1)
        bgdebias.detect(lone_videos, tmp_path / "out.csv")
    assert not (tmp_path / "out.json").exists()

    detected_paths, detect_actors = [], detect_module._detect_actors

    def record_call(localizer, path):
        detected_paths.append(path)
        return detect_actors(localizer, path)

    monkeypatch.setattr(detect_module, "_detect_actors", record_call)
    if changes_reference:
        (lone_videos / "south/still.mp4").touch()
    assert bgdebias.detect(lone_videos, tmp_path / "out.csv") == expected
    assert len(detected_paths) == 2 * changes_reference
