"""`bgdebias events` on scripted recordings: bouts, time budgets, observations, the page and resuming."""

import html
import json
import re
import shutil
from datetime import timezone

import cv2
import numpy as np
import pytest

import bgdebias
from bgdebias import InputError, VideoError
from bgdebias.bouts import detection, export
from bgdebias.bouts.detection import Bout, Recording, Window, merge_windows
from bgdebias.bouts.time_budget import compute_time_budgets
from bgdebias.data import Clip, read_source
from bgdebias.data.table_io import write_rows
from bgdebias.reporting.evaluation_page import blur_overlay_bands
from helpers.csv_files import read_csv
from helpers.detections import make_box, make_entry, write_detections
from helpers.scenes import write_scripted_video, write_training_clip
from helpers.support import SimulatedCrash, inject_crash, run_cli

WALK_LABEL = '=<b>"walk'  # a class whose name a spreadsheet or a browser would run
SITE_NAME = "=Kibale<i>'s \"ridge"


def read_page_text(page):
    return html.unescape(re.sub(r'"data:image[^"]*"', "", page.read_text(encoding="utf-8")))


@pytest.fixture(scope="module")
def model_directory(environment, encoder, tmp_path_factory):
    """A directory with three models, named for the classes that they have beside walking and climbing."""
    directory = tmp_path_factory.mktemp("models")
    names = dict(walk=WALK_LABEL, climb="climb", rest="rest", fidget="fidget", blank="blank")
    clips = [
        (write_training_clip(tmp_path_factory, name, camera), label, camera)
        for name, label in names.items()
        for camera in range(4)
    ]
    for name, extra_classes in dict(moving=[], resting=["rest"], with_blank=["fidget", "blank"]).items():
        rows = [row for row in clips if row[1] in (WALK_LABEL, "climb", *extra_classes)]
        if name == "resting":  # A climb away from the foliage would be unlike all of the others, and so unknown.
            for camera in range(4):
                path = write_scripted_video(
                    directory / f"{camera}.mp4", [("climb", 2)], camera, start_position=(90, 72)
                )
                rows.append((path, "climb", camera))
        write_rows(directory / "labels.csv", [["filepath", "label", "site"], *rows])
        bgdebias.fit(directory / "labels.csv", directory / f"{name}.pth", encoder=encoder)
    return directory


@pytest.fixture(scope="module")
def project(model_directory, tmp_path_factory):
    """A directory with `videos.csv`, a model, and the outputs in `out`.

    One recording has two bouts across a full hour, and the other is empty. All names must stay off the page.
    """
    directory = tmp_path_factory.mktemp("Budongo")
    script = [("blank", 4), ("walk", 2), ("blank", 3), ("climb", 2), ("blank", 3)]
    write_scripted_video(directory / "gully/Sonso_1.mp4", script, camera=11)
    write_scripted_video(directory / "swamp/Sonso_2.mp4", [("blank", 9)], camera=12)
    rows = [["gully/Sonso_1.mp4", SITE_NAME, "2021-03-04 23:59:55"], ["swamp/Sonso_2.mp4", "Waibira", ""]]
    write_rows(directory / "videos.csv", [["filepath", "site", "recorded"], *rows])
    shutil.copy(model_directory / "moving.pth", directory / "Ngogo.pth")
    options = "--out", directory / "out", "--utc-offset", -5
    assert run_cli("events", directory / "Ngogo.pth", directory / "videos.csv", *options) == 0
    return directory


def test_events_finds_bouts_and_skips_empty_time_without_a_blank_class(project):
    rows = read_csv(project / "out/events.csv")
    assert list(rows[0]) == ["filepath", "start", "end", "label", "score", "site", "recorded", "fingerprint"]
    boundaries = [float(row[column]) for row in rows for column in ("start", "end")]
    assert boundaries == pytest.approx([4, 6, 9, 11], abs=0.2)
    assert [row["label"] for row in rows] == [f"'{WALK_LABEL}", "climb"]
    assert {(row["filepath"], row["site"], row["recorded"]) for row in rows} == {
        ("../gully/Sonso_1.mp4", f"'{SITE_NAME}", "2021-03-04T23:59:55")
    }
    assert read_source(project / "out/events.csv", columns=dict(labels="label")).table.classes == [WALK_LABEL, "climb"]


def test_budget_splits_at_the_hour_and_counts_empty_recordings(project):
    rows = read_csv(project / "out/budget.csv")
    seconds = {(row["hour"], row["label"]): float(row["seconds"]) for row in rows if float(row["seconds"])}
    walk = f"'{WALK_LABEL}"
    expected = {("23", walk): 1, ("23", "blank"): 4, ("0", walk): 1, ("0", "climb"): 2, ("0", "blank"): 6}
    assert seconds == pytest.approx(expected | {("", "blank"): 9}, abs=0.3)
    assert {(row["site"], row["hour"], row["effort_seconds"]) for row in rows} == {
        (f"'{SITE_NAME}", "23", "5.00"),
        (f"'{SITE_NAME}", "0", "9.00"),
        ("Waibira", "", "9.00"),
    }
    assert [(row["hour"], row["bouts"]) for row in rows if row["label"] == walk] == [("0", "0"), ("23", "1"), ("", "0")]
    assert sum(float(row["share"]) for row in rows) == pytest.approx(3, abs=1e-3)


def test_pages_omit_the_names_that_tables_contain(project, tmp_path):
    # The labels are swapped, so that the page of `evaluate` lists both clips as errors.
    rows = [["gully/Sonso_1.mp4", 4, 6, "climb", SITE_NAME], ["gully/Sonso_1.mp4", 9, 11, WALK_LABEL, SITE_NAME]]
    write_rows(project / "wrong.csv", [["filepath", "start", "end", "label", "site"], *rows])
    bgdebias.evaluate(project / "Ngogo.pth", project / "wrong.csv", tmp_path)
    for page in (project / "out/index.html", tmp_path / "index.html"):
        assert WALK_LABEL in read_page_text(page)
        assert "Site 1" in read_page_text(page)
        assert '<b>"' not in page.read_text(encoding="utf-8")
        for private_name in ("Budongo", "gully", "swamp", "Sonso", "Kibale", "Waibira", "Ngogo", "2021"):
            assert private_name not in read_page_text(page)
    assert "Wrong answer 2, " in read_page_text(tmp_path / "index.html")
    evaluation = json.loads((tmp_path / "evaluation.json").read_text(encoding="utf-8"))
    assert evaluation["by_camera"][0]["name"] == SITE_NAME
    assert "gully/Sonso_1.mp4" in evaluation["wrong"][0]["clip"]
    assert "Recording 1, Site 1, from 23:59" in read_page_text(project / "out/index.html")
    identifiers = [
        (row["filepath"], row["recording_number"], row["site"]) for row in read_csv(project / "out/recordings.csv")
    ]
    assert identifiers == [("../gully/Sonso_1.mp4", "1", f"'{SITE_NAME}"), ("../swamp/Sonso_2.mp4", "2", "Waibira")]


def test_blur_overlay_bands_makes_text_illegible():
    image = np.zeros((180, 320, 3), np.uint8)
    for row in (15, 95, 176):
        cv2.putText(image, "KIBALE 0.56N 30.36E", (5, row), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255, 255, 255))
    gradients = np.abs(np.diff(blur_overlay_bands(image).astype(int), axis=1))
    assert max(gradients[:20].max(), gradients[-20:].max()) < 10
    assert gradients[80:100].max() > 200


def test_observations_use_package_ids_and_never_overwrite_the_package(project, tmp_path):
    package = tmp_path / "package"
    shutil.copytree(project, package, ignore=shutil.ignore_patterns("out", "*.csv", "*.pth"))
    write_rows(package / "deployments.csv", [["deploymentID", "locationID"], ["d1", "north"], ["D 01", "north"]])
    media = [["m1", "d1", "gully/Sonso_1.mp4"], ["m2", "D 01", "swamp/Sonso_2.mp4"]]
    rows = [[*record, "2020-05-30T02:57:37+02:00", "video/mp4"] for record in media]
    write_rows(package / "media.csv", [["mediaID", "deploymentID", "filePath", "timestamp", "fileMediatype"], *rows])
    bgdebias.events(project / "Ngogo.pth", package, tmp_path / "out", utc_offset=9)

    rows = read_csv(tmp_path / "out/observations.csv")
    assert len(rows[0]) == 28
    assert len({row["observationID"] for row in rows}) == 3
    assert {(row["classificationMethod"], row["observationLevel"]) for row in rows} == {("machine", "media")}
    columns = ("deploymentID", "mediaID", "eventStart", "eventEnd", "observationType", "behavior")
    assert [[row[column] for column in columns] for row in rows[1:]] == [
        ["d1", "m1", "2020-05-30T02:57:46+02:00", "2020-05-30T02:57:48+02:00", "animal", "climb"],
        ["D 01", "m2", "2020-05-30T02:57:37+02:00", "2020-05-30T02:57:46+02:00", "blank", ""],
    ]
    shutil.copy(tmp_path / "out/observations.csv", package)
    with pytest.raises(InputError, match=r"observations\.csv is an input"):
        bgdebias.events(project / "Ngogo.pth", package, package, overwrite=True)


def test_observations_require_a_time_zone(project, tmp_path, capsys):
    assert [row["eventEnd"] for row in read_csv(project / "out/observations.csv")] == [
        "2021-03-05T00:00:01-05:00",
        "2021-03-05T00:00:06-05:00",
    ]
    bgdebias.events(project / "Ngogo.pth", project / "videos.csv", tmp_path)
    assert read_csv(tmp_path / "observations.csv") == []
    assert "lacks 2 recordings with no time or no time zone" in capsys.readouterr().out


def test_budget_has_hours_for_utc_times_only_with_an_offset(project, tmp_path, capsys):
    rows = [["gully/Sonso_1.mp4", "2021-03-04T22:30:00Z"], ["swamp/Sonso_2.mp4", "2021-03-04T10:00:00+02:00"]]
    write_rows(project / "zones.csv", [["filepath", "recorded"], *rows])
    for offset, hours in {3: {"1", "10"}, None: {"", "10"}}.items():
        bgdebias.events(project / "Ngogo.pth", project / "zones.csv", tmp_path, utc_offset=offset, overwrite=True)
        assert {row["hour"] for row in read_csv(tmp_path / "budget.csv")} == hours
        assert ("1 of 2 videos are in UTC" in capsys.readouterr().err) == (offset is None)


def test_concurrent_labels_count_once_and_give_disjoint_observations():
    scores = dict(feed=0.6, call=0.9)
    bouts = merge_windows([Window(0, 2, ["feed"], scores), Window(2, 4, ["feed", "call"], scores)])
    assert bouts == [Bout(0, 4, "feed", 0.6), Bout(2, 4, "call", 0.9)]
    recording = Recording(Clip("a.mp4", time="2021-03-04T05:06:07"), "a.mp4", 10, bouts, time_zone=timezone.utc)
    (budget,) = compute_time_budgets([recording]).values()
    assert (budget.active_seconds, budget.label_seconds) == (4, dict(feed=4, call=2))
    header, *rows = export.iter_observation_rows([recording], {}, [], "model.pth")
    assert [row[header.index("behavior")] for row in rows] == ["feed", "call|feed"]


@pytest.mark.parametrize("model, wind, rest_label", [("resting", True, "rest"), ("moving", False, "unknown")])
def test_events_finds_a_mostly_resting_animal(model_directory, tmp_path, model, wind, rest_label):
    video = write_scripted_video(
        tmp_path / "a.mp4", [("blank", 2), ("walk", 2), ("rest", 10), ("climb", 2), ("blank", 2)], 13, wind
    )
    (recording,) = bgdebias.events(model_directory / f"{model}.pth", video, tmp_path / "out")
    assert [bout.label for bout in recording.bouts] == [WALK_LABEL, rest_label, "climb"]
    assert [boundary for bout in recording.bouts for boundary in bout[:2]] == pytest.approx(
        [2, 4, 4, 14, 14, 16], abs=0.3
    )


def test_stationary_animal_is_classified_with_a_blank_class_and_else_reported(
    model_directory, project, tmp_path, capsys
):
    video = write_scripted_video(tmp_path / "videos/a.mp4", [("fidget", 9)], 14)
    shutil.copy(project / "swamp/Sonso_2.mp4", video.parent / "b.mp4")
    stationary, empty = bgdebias.events(model_directory / "with_blank.pth", video.parent, tmp_path / "judged")
    assert ([bout[:3] for bout in stationary.bouts], empty.bouts) == ([(0, 9, "fidget")], [])
    stationary, empty = bgdebias.events(model_directory / "moving.pth", video.parent, tmp_path / "reported")
    assert (stationary.bouts, stationary.restless_seconds, empty.restless_seconds) == ([], 9, 0)
    assert "Another 9.0 s count as empty" in capsys.readouterr().out

    frame_numbers = range(0, 108, 12)
    entry = make_entry(
        video, [make_box(number, bbox=(0.2, 0.6, 0.25, 0.25)) for number in frame_numbers], frame_numbers
    )
    detections = write_detections(tmp_path / "md.json", [entry])
    (stationary,) = bgdebias.events(model_directory / "moving.pth", video, tmp_path / "found", detections=detections)
    assert (stationary.active_seconds, stationary.restless_seconds) == (9, 0)


def test_broken_video_adds_no_effort_and_is_retried(project, tmp_path):
    shutil.copytree(project / "gully", tmp_path / "videos")
    (tmp_path / "videos/b.mp4").write_bytes(b"not a video")
    with pytest.raises(VideoError, match=r"b\.mp4"):
        bgdebias.events(project / "Ngogo.pth", tmp_path / "videos", tmp_path / "out")
    assert {row["effort_seconds"] for row in read_csv(tmp_path / "out/budget.csv")} == {"14.00"}
    shutil.copy(project / "swamp/Sonso_2.mp4", tmp_path / "videos/b.mp4")
    bgdebias.events(project / "Ngogo.pth", tmp_path / "videos", tmp_path / "out")
    assert {row["effort_seconds"] for row in read_csv(tmp_path / "out/budget.csv")} == {"23.00"}
    with pytest.raises(InputError, match="exists already"):
        bgdebias.events(project / "Ngogo.pth", tmp_path / "videos", tmp_path / "out")


def test_events_resumes_after_a_crash_with_identical_outputs(project, monkeypatch):
    out = project / "resumed"  # The cells of `filepath` start from the output directory.
    arguments = project / "Ngogo.pth", project / "videos.csv", out
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, detection, "detect_bouts", 2)
        bgdebias.events(*arguments, utc_offset=-5)
    inject_crash(monkeypatch, detection, "detect_bouts", 2)  # Only one recording is left.
    bgdebias.events(*arguments, utc_offset=-5)
    assert {path.name: path.read_bytes() for path in out.iterdir()} == {
        path.name: path.read_bytes() for path in (project / "out").iterdir()
    }


def test_segment_table_counts_each_recording_once_and_whole(project, tmp_path):
    (recording,) = bgdebias.events(project / "Ngogo.pth", project / "out/events.csv", tmp_path)
    assert (recording.seconds, len(recording.bouts)) == (14, 2)


@pytest.mark.parametrize("option", [dict(window=0), dict(window=float("nan")), dict(utc_offset=120)])
def test_events_rejects_invalid_options(option, tmp_path):
    with pytest.raises(InputError, match=next(iter(option)).replace("_", "-")):
        bgdebias.events("model.pth", "videos", tmp_path, **option)
