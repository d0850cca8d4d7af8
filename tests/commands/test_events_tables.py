"""The tables of `events` for pauses, time-lapse, duplicates and upgrades, and its Camtrap DP observations."""

import itertools
import json
import shutil
from datetime import timezone

import numpy as np
import pytest

import bgdebias
from bgdebias import InputError, VideoError
from bgdebias.bouts import detection, export
from bgdebias.bouts.detection import Bout, Recording
from bgdebias.data import Clip, read_source
from bgdebias.data.table_io import write_rows
from bgdebias.testing import FPS
from bgdebias.video import read_frames, write_video
from helpers.csv_files import read_csv
from helpers.scenes import write_scripted_video, write_training_clip
from helpers.support import REAL_DATA_DIRECTORY, SimulatedCrash, inject_crash
from helpers.videos import write_timed_video, write_untimed_stream

SCHEMA_DIRECTORY = REAL_DATA_DIRECTORY.parent / "schemas"
SCRIPT = [("blank", 2), ("walk", 2), ("blank", 2)]


@pytest.fixture(scope="module")
def model(environment, encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    rows = [
        [write_training_clip(tmp_path_factory, name, camera), name, camera]
        for name in ("walk", "climb", "blank")
        for camera in range(4)
    ]
    write_rows(directory / "labels.csv", [["filepath", "label", "site"], *rows])
    bgdebias.fit(directory / "labels.csv", directory / "model.pth", encoder=encoder)
    return directory / "model.pth"


@pytest.fixture(scope="module")
def video(tmp_path_factory):
    return write_scripted_video(tmp_path_factory.mktemp("video") / "a.mp4", SCRIPT, camera=11)


def list_observations(recordings, classes=()):
    taxa = export.select_taxa(classes, None)
    header, *rows = export.iter_observation_rows(recordings, {}, taxa, "model.pth")
    return [dict(zip(header, row, strict=True)) for row in rows]


def make_recording(labels, **fields):
    bouts = [Bout(0, 2, label, 0.9) for label in labels]
    return Recording(Clip("a.mp4", time="2021-03-04T05:06:07", **fields), "a.mp4", 4, bouts, time_zone=timezone.utc)


def test_pause_counts_as_neither_behavior_nor_effort(model, video, tmp_path):
    seconds = np.arange(6 * FPS) / FPS
    paused_seconds = seconds + 7200 * (seconds >= 3)
    write_timed_video(tmp_path / "a.mkv", paused_seconds, frames=read_frames(video), rate=FPS, options={"bf": "0"})
    write_rows(tmp_path / "videos.csv", [["filepath", "recorded"], ["a.mkv", "2021-03-04 05:06:07"]])
    (recording,) = bgdebias.events(model, tmp_path / "videos.csv", tmp_path / "out")
    np.testing.assert_allclose([bout[:2] for bout in recording.bouts], [(2, 3), (7203, 7204)], atol=0.3)
    assert recording.seconds == pytest.approx(6, abs=0.01)
    efforts = {(row["hour"], row["effort_seconds"]) for row in read_csv(tmp_path / "out/budget.csv")}
    assert efforts == {("5", "3.00"), ("7", "3.00")}


def test_time_lapse_has_its_bout_with_the_default_window(encoder, video, tmp_path, tmp_path_factory):
    """The model is fitted on time-lapse clips too, because its features include the speed in real time."""
    for name, camera in itertools.product(("walk", "climb", "blank"), range(4)):
        frames = read_frames(write_training_clip(tmp_path_factory, name, camera))
        write_video(tmp_path / f"videos/{name}/site {camera}/a.mp4", frames, 0.5)
    bgdebias.fit(tmp_path / "videos", tmp_path / "model.pth", encoder=encoder)
    write_video(tmp_path / "a.mp4", read_frames(video), 0.5)
    (recording,) = bgdebias.events(tmp_path / "model.pth", tmp_path / "a.mp4", tmp_path / "out")
    assert [bout[:3] for bout in recording.bouts] == [(48, 96, "walk")]


def test_untimed_stream_needs_a_frame_rate(model, tmp_path):
    stream = write_untimed_stream(tmp_path / "a.h264", 20)
    with pytest.raises(VideoError, match="--frame-rate"):
        bgdebias.events(model, stream, tmp_path / "out")
    (recording,) = bgdebias.events(model, stream, tmp_path / "out", frame_rate=8, overwrite=True)
    assert recording.seconds == 2.5


def test_duplicates_count_once_and_output_paths_are_relative(model, video, tmp_path):
    (tmp_path / "project/videos").mkdir(parents=True)
    for name in ("a.mp4", "a (1).mp4"):
        shutil.copy(video, tmp_path / "project/videos" / name)
    bgdebias.events(model, tmp_path / "project/videos", tmp_path / "project/out")
    assert {row["effort_seconds"] for row in read_csv(tmp_path / "project/out/budget.csv")} == {"6.00"}
    moved = (tmp_path / "project").rename(tmp_path / "moved")
    for name in ("events.csv", "recordings.csv"):
        table = read_source(moved / "out" / name, labelled=False).table
        (clip,) = table.clips
        assert (moved / "videos/a.mp4").samefile(table.get_video_path(clip))


@pytest.mark.parametrize(
    "directories, expected",
    [
        (["north/videos", "south/videos"], ["north", "south"]),
        (["north/PRIVATE/AVCHD/BDMV/STREAM", "south/PRIVATE/M4ROOT/CLIP"], ["north", "south"]),
        (["climb/north", "walk/north", "walk/south"], ["north", "north", "south"]),
        (["east/cam1", "east/cam2", "west/cam1"], None),
    ],
)
def test_sites_are_never_pooled(model, tmp_path, directories, expected):
    for camera, directory in enumerate(directories):
        write_scripted_video(tmp_path / "videos" / directory / "a.mp4", [("blank", 1)], camera)
    if expected is None:
        with pytest.raises(InputError, match="--camera"):
            bgdebias.events(model, tmp_path / "videos", tmp_path / "out")
    else:
        recordings = bgdebias.events(model, tmp_path / "videos", tmp_path / "out")
        assert [recording.clip.site for recording in recordings] == expected


def test_rerun_keeps_an_edited_budget(model, video, tmp_path):
    (tmp_path / "videos").mkdir()
    shutil.copy(video, tmp_path / "videos")
    (tmp_path / "videos/broken.mp4").write_bytes(bytes(100))
    with pytest.raises(VideoError):
        bgdebias.events(model, tmp_path / "videos", tmp_path / "out")
    (tmp_path / "out/budget.csv").write_text("edited")
    with pytest.raises(InputError, match=r"budget\.csv exists already"):
        bgdebias.events(model, tmp_path / "videos", tmp_path / "out")
    assert (tmp_path / "out/budget.csv").read_text() == "edited"


@pytest.mark.parametrize("module, name", [(bgdebias, "__version__"), (detection, "BOUT_DETECTION_VERSION")])
def test_resumed_events_recomputes_after_an_upgrade(model, video, tmp_path, monkeypatch, module, name):
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        patch.setattr(module, name, "older")
        patch.setattr(detection, "detect_bouts", lambda *arguments: [Bout(0, 1, "climb", 1)])
        inject_crash(patch, detection, "format_video_path", 1)
        bgdebias.events(model, video, tmp_path)
    assert [bout.label for bout in bgdebias.events(model, video, tmp_path)[0].bouts] == ["walk"]


def test_observations_separate_species_behavior_and_people():
    classes = ["Vulpes vulpes", "Meles meles", "walk", "human"]
    rows = list_observations([make_recording(["Vulpes vulpes", "walk", "human"]), make_recording(classes[:3])], classes)
    assert [(row["observationType"], row["scientificName"], row["behavior"]) for row in rows] == [
        ("animal", "Vulpes vulpes", "walk"),
        ("human", "", ""),
        ("animal", "Vulpes vulpes", ""),
        ("animal", "Meles meles", ""),
        ("animal", "", "walk"),
    ]


@pytest.mark.parametrize(
    "classes, label_column, expected",
    [
        (["Puma concolor", "Lynx rufus", "Rodentia", "Blank"], None, ["Puma concolor", "Lynx rufus", "Rodentia"]),
        (["Tool use", "Eating leaves", "Camera reaction"], None, []),
        (["Aves", "human"], "scientificName", ["Aves"]),
        (["Eat banana"], "behavior", []),
    ],
)
def test_select_taxa_uses_names_or_label_column(classes, label_column, expected):
    assert export.select_taxa(classes, label_column) == expected


def test_deployment_id_includes_the_site():
    recordings = [make_recording(["walk"], site=site, camera="1") for site in ("north", "south")]
    assert [row["deploymentID"] for row in list_observations(recordings)] == ["north/1", "south/1"]


def test_package_with_a_wrong_clock_has_observations_and_no_hour(model, video, tmp_path):
    shutil.copy(video, tmp_path)
    (tmp_path / "deployments.csv").write_text("deploymentID,locationID,timestampIssues\n-d,L,true\n")
    (tmp_path / "media.csv").write_text("mediaID,deploymentID,timestamp,filePath\n-m,-d,2017-01-01T00:03:00Z,a.mp4\n")
    bgdebias.events(model, tmp_path, tmp_path / "out", timezone="Europe/Berlin")
    assert {row["hour"] for row in read_csv(tmp_path / "out/budget.csv")} == {""}
    (row,) = read_csv(tmp_path / "out/observations.csv")
    assert (row["mediaID"], row["deploymentID"], row["eventStart"]) == ("-m", "-d", "2017-01-01T00:03:02+00:00")


@pytest.mark.skipif(not SCHEMA_DIRECTORY.is_dir(), reason="needs the published schemas of Camtrap DP")
def test_observations_are_valid_and_join_to_the_recordings(model, video, tmp_path):
    import frictionless

    write_scripted_video(tmp_path / "empty.mp4", [("blank", 2)], camera=12)
    rows = [[video, "-Forêt", "2021-07-04 05:06:07"], ["empty.mp4", "north", "2021-01-04T05:06:07Z"]]
    write_rows(tmp_path / "videos.csv", [["filepath", "site", "recorded"], *rows])
    bgdebias.events(model, tmp_path / "videos.csv", tmp_path / "out", timezone="Europe/Berlin")
    assert [(row["deploymentID"], row["eventStart"]) for row in read_csv(tmp_path / "out/observations.csv")] == [
        ("-Forêt", "2021-07-04T05:06:09+02:00"),
        ("north", "2021-01-04T06:06:07+01:00"),
    ]
    schema = json.loads((SCHEMA_DIRECTORY / "observations-table-schema.json").read_text(encoding="utf-8"))
    resources = [
        dict(name="observations", path="observations.csv", schema=schema),
        dict(name="media", path="recordings.csv"),
        dict(name="deployments", data=[["deploymentID"], ["-Forêt"], ["north"]]),
    ]
    report = frictionless.Package(dict(resources=resources), basepath=str(tmp_path / "out")).validate()
    assert report.flatten(["type", "note"]) == []
