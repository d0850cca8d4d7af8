"""Reading BORIS projects and exports: generated ones in each layout, and BORIS's own test files if present."""

import gzip
import shutil

import numpy as np
import openpyxl
import pytest

import bgdebias
from bgdebias.data import read_source
from bgdebias.data.readers.boris.parser import read_export, read_project
from bgdebias.errors import InputError
from bgdebias.testing import FPS, paint_scene, write_clip
from bgdebias.video import write_video
from helpers.annotation_files import (
    VIDEO_DURATIONS,
    list_event_edges,
    make_boris_observation,
    write_black_video,
    write_boris_project,
)
from helpers.support import REAL_DATA_DIRECTORY, run_cli

# One observation of a.mp4 and b.mp4, whose times include an offset of 100 s: subject, behaviour, start and stop.
EVENTS = [("", "walk", 102.5, 106), ("Ann", "call", 110, 110), ("Ann", "feed", 117, 124.25), ("", "walk", 140, 145)]
EXPECTED_SEGMENTS = [
    ("a.mp4", 2.5, 6, "walk"),
    ("a.mp4", 17, 20, "feed"),
    ("b.mp4", 0, 4.25, "feed"),
    ("b.mp4", 20, 25, "walk"),
]


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    video_directory = tmp_path_factory.mktemp("boris")
    for name, seconds in VIDEO_DURATIONS.items():
        write_black_video(video_directory / name, seconds)
    return video_directory


@pytest.fixture
def study_directory(videos, tmp_path):
    return shutil.copytree(videos, tmp_path / "study")


def make_export_rows(events=EVENTS, tabular=False, offset=100):
    header = ["Observation id", "Source", "Time offset (s)", "Media duration (s)", "Site", "Subject", "Behavior"]
    metadata = ["one", "player #1:a.mp4;b.mp4|player #2:c.mp4", offset, "20.000;30.000|10.000", "north"]
    if tabular:
        rows = [
            [*metadata, subject, behavior, kind, time, "Not found"]
            for time, subject, behavior, kind in list_event_edges(events)
        ]
        return [[*header, "Behavior type", "Time", "Media file name"], *rows]
    rows = []
    for subject, behavior, start, stop in events:
        kind = "POINT" if behavior == "call" else "STATE"
        rows.append([*metadata, subject or "No focal subject", behavior, kind, start, stop, "Not found"])
    return [[*header, "Behavior type", "Start (s)", "Stop (s)", "Media file name"], *rows]


def make_legacy_aggregated_rows(total=50, shift=100):
    header = ["Observation id", "Media file", "Total length", "Subject", "Behavior", "Start (s)", "Stop (s)"]
    rows = [
        ["one", "a.mp4" if start < 120 else "b.mp4", total, subject, behavior, start - shift, stop - shift]
        for subject, behavior, start, stop in reversed(EVENTS)
    ]
    return [header, *rows]


def make_legacy_tabular_rows():
    metadata = [["Observation id", "one"], [], ["Player #1", "a.mp4"], ["Player #1", "b.mp4"], ["Player #2", "c.mp4"]]
    metadata += [["Time offset (s)", 100], ["independent variables"], ["variable", "value"], ["site", "north"], []]
    header = ["Time", "Media file path", "Total length", "Subject", "Behavior", "Status"]
    rows = [[time, "a.mp4", 50, subject, behavior, kind] for time, subject, behavior, kind in list_event_edges(EVENTS)]
    return [row + [""] * (len(header) - len(row)) for row in (*metadata, header, *rows)]


def write_export(file, rows, separator=","):
    file.write_text("".join(separator.join(f'"{cell}"' for cell in row) + "\r\n" for row in rows))
    return file


def read_segments(source, **options):
    table = read_source(source, **options).table
    return [(clip.path, *clip.interval, "+".join(table.get_class_names(clip))) for clip in table.clips]


@pytest.mark.parametrize(
    "rows",
    [make_export_rows(), make_export_rows(tabular=True), make_legacy_aggregated_rows(), make_legacy_tabular_rows()],
)
@pytest.mark.parametrize("name, separator", [("events.csv", ","), ("events.tsv", "\t"), ("events.txt", ";")])
def test_export_times_are_relative_to_each_video(study_directory, rows, name, separator):
    assert read_segments(write_export(study_directory / name, rows, separator)) == EXPECTED_SEGMENTS
    assert read_source(study_directory).format == "boris"


def test_project_is_read_with_and_without_gzip(study_directory):
    live = {"type": "LIVE", "file": [], "events": [[1, "", "walk", "", ""]]}
    file = write_boris_project(
        study_directory, make_boris_observation(EVENTS, ["a.mp4", "b.mp4"], offset=100, variables={"Site": "007"}), live
    )
    (study_directory / "copy.boris.gz").write_bytes(gzip.compress(file.read_bytes()))
    assert read_segments(file) == read_segments(study_directory / "copy.boris.gz") == EXPECTED_SEGMENTS
    source = read_source(file)
    assert {clip.site for clip in source.table.clips} == {"7"}
    assert source.skipped == [f"{file}, observation 'obs 1': the observation has no video"]
    with pytest.raises(InputError, match="2 BORIS projects"):
        read_source(study_directory)


def test_exports_are_read_from_all_sheets_and_files(study_directory):
    other = [["Time", "Media file path", "Subject", "Behavior", "Status"]]
    other += [[1, "c.mp4", "", "climb", "START"], [3, "c.mp4", "", "climb", "STOP"]]
    workbook = openpyxl.Workbook()
    for name, rows in dict(one=make_legacy_tabular_rows(), two=other).items():
        write_export(study_directory / f"{name}.csv", rows)
        sheet = workbook.create_sheet(name)
        for row in rows:
            sheet.append(row)
    workbook.save(study_directory.parent / "events.xlsx")
    assert (
        read_segments(study_directory)
        == read_segments(study_directory.parent / "events.xlsx", root=study_directory)
        == [*EXPECTED_SEGMENTS, ("c.mp4", 1, 3, "climb")]
    )


def test_export_accepts_decimal_commas_and_negative_offset(study_directory):
    events = [(subject, behavior, start - 110, stop - 110) for subject, behavior, start, stop in EVENTS]
    rows = [
        [f"{cell:.3f}".replace(".", ",") if isinstance(cell, float | int) else cell for cell in row]
        for row in make_export_rows(events, offset=-10)
    ]
    assert read_segments(write_export(study_directory / "events.csv", rows, ";")) == EXPECTED_SEGMENTS


def test_project_aligns_videos_by_creation_time(study_directory):
    entry = make_boris_observation(
        [("", "walk", 1.7e9 + 3, 1.7e9 + 6), ("", "feed", 1.8e9 + 2, 1.8e9 + 4)], ["a.mp4", "b.mp4"], 1
    )
    entry["media_info"]["media_creation_time"] = {"a.mp4": 1.7e9, "b.mp4": 1.8e9}
    entry["media_creation_date_as_offset"] = True
    assert read_segments(write_boris_project(study_directory, entry)) == [
        ("a.mp4", 2, 5, "walk"),
        ("b.mp4", 1, 3, "feed"),
    ]


@pytest.mark.parametrize(
    "rows, message",
    [
        (make_legacy_aggregated_rows(total=60), "unknown when each begins"),  # A video without events is not named.
        ([*make_export_rows(), make_export_rows(offset=99)[1]], "has '99' in the column"),
        (make_legacy_aggregated_rows(shift=94), "lies outside its video"),  # The offset is not stated.
    ],
)
def test_export_rejects_unalignable_times(study_directory, rows, message):
    with pytest.raises(InputError, match=message):
        read_source(write_export(study_directory / "events.csv", rows))


def test_project_rejects_video_of_different_duration(study_directory):
    write_black_video(study_directory / "a.mp4", 12)
    with pytest.raises(InputError, match=r"coded on a video of 20\.0 s"):
        read_source(write_boris_project(study_directory, make_boris_observation([("", "walk", 1, 3)])))


def test_states_are_split_at_label_changes(study_directory):
    events = [("Ann", "walk", 1, 8), ("Bo", "feed", 5, 12), ("Bo", "climb", 11.9, 15), ("Bo", "walk", 18, 18.2)]
    assert [
        segment[1:] for segment in read_segments(write_boris_project(study_directory, make_boris_observation(events)))
    ] == [
        (1, 5, "walk"),
        (5, 8, "feed+walk"),
        (8, 11.9, "feed"),  # The tenth of a second between two keys is no clip,
        (12, 15, "climb"),
        (18, 18.2, "walk"),  # but a short state is.
    ]


def test_conflicting_observations_are_skipped(study_directory):
    first = make_boris_observation([("Ann", "walk", 0, 10)])
    second = make_boris_observation([("Ann", "walk", 0, 6), ("Ann", "climb", 6, 10)])
    file = write_boris_project(study_directory, first, second, make_boris_observation([("Bo", "feed", 0, 3)]))
    assert read_segments(file) == [("a.mp4", 0, 3, "feed+walk"), ("a.mp4", 3, 6, "walk")]
    assert "6 to 10 s of a.mp4, where two observations disagree" in read_source(file).skipped[0]


def test_gaps_are_negatives_only_if_fully_coded(study_directory, capsys):
    events = [("", "walk", 2, 5), ("", "call", 10, 10)]
    file = write_boris_project(study_directory, make_boris_observation(events), make_boris_observation([], ["c.mp4"]))
    assert read_segments(file) == [("a.mp4", 2, 5, "walk")]
    assert "17 s have no state and are not used" in capsys.readouterr().err
    complete = [("a.mp4", 0, 2, ""), ("a.mp4", 2, 5, "walk"), ("a.mp4", 5, 9, ""), ("a.mp4", 11, 20, "")]
    assert read_segments(file, format="boris-complete") == complete

    yes, no = ({"Fully coded": value} for value in ("yes", "no"))
    file = write_boris_project(
        study_directory,
        make_boris_observation(events, variables=yes),
        make_boris_observation([], ["c.mp4"], variables=yes),
    )
    assert read_segments(file) == [*complete, ("c.mp4", 0, 10, "")]
    file = write_boris_project(
        study_directory,
        make_boris_observation(events, variables=yes),
        make_boris_observation([("Bo", "walk", 2, 5)], variables=no),
    )
    assert read_segments(file, format="boris-complete") == [("a.mp4", 2, 5, "walk")]


def test_negatives_are_limited_to_played_interval(study_directory):
    entry = make_boris_observation([("", "walk", 106, 108)], offset=100, **{"observation time interval": [4, 12]})
    segments = read_segments(write_boris_project(study_directory, entry), format="boris-complete")
    assert segments == [("a.mp4", 4, 6, ""), ("a.mp4", 6, 8, "walk"), ("a.mp4", 8, 12, "")]


def test_unpaired_state_leaves_interval_unlabeled(study_directory):
    events = [("", "walk", 2, 5), ("", "walk", 8, None), ("", "feed", 6, 12)]
    file = write_boris_project(study_directory, make_boris_observation(events, ["a.mp4", "b.mp4"]))
    assert [segment[1:] for segment in read_segments(file, format="boris-complete")] == [
        (0, 2, ""),
        (2, 5, "walk"),
        (5, 6, ""),
        (6, 8, "feed"),
    ]
    assert "all after 8.000 s, since 'walk' is never stopped" in read_source(file).skipped[0]
    header, _, *rest = make_export_rows(tabular=True)
    assert read_segments(write_export(study_directory / "late.csv", [header, *rest]), format="boris-complete")[0] == (
        "a.mp4",
        6,
        9,
        "",
    )


def test_classes_option_selects_states_and_points(study_directory):
    events = [("", "walk", 0, 5.25), ("", "call", 5, 5), ("", "feed", 10, 15)]
    segments = read_segments(
        write_boris_project(study_directory, make_boris_observation(events)), classes=["walk", "call"]
    )
    assert segments == [("a.mp4", 0, 4, "walk"), ("a.mp4", 4, 5.25, "walk+call")]


def test_modifiers_pair_states_and_serve_as_labels(study_directory):
    entry = make_boris_observation([])
    entry["events"] = [
        [time, "", "feed", food, ""] for time, food in [(1, "nut"), (3, "leaf"), (5, "nut"), (7, "leaf")]
    ]
    entry["events"] += [[10, "", "feed", "None", ""], [20, "", "feed", "None", ""]]
    segments = read_segments(write_boris_project(study_directory, entry), columns=dict(labels="Modifier #1"))
    assert [segment[1:] for segment in segments] == [(1, 3, "nut"), (3, 5, "leaf+nut"), (5, 7, "leaf")]


def test_media_paths_of_another_computer_are_resolved(videos, tmp_path):
    for site in ("north", "south"):
        shutil.copytree(videos, tmp_path / "videos" / site)
    entries = [
        make_boris_observation([("", "walk", 1, 3)], [f"D:\\Study\\{site}\\a.mp4"]) for site in ("North", "South")
    ]
    file = write_boris_project(tmp_path, *entries)
    assert [segment[0] for segment in read_segments(file)] == ["videos/north/a.mp4", "videos/south/a.mp4"]
    with pytest.raises(InputError, match=r"Both .* may be the video a\.mp4"):
        read_source(write_boris_project(tmp_path / "videos", make_boris_observation([("", "walk", 1, 3)])))
    shutil.rmtree(tmp_path / "videos/south")
    with pytest.raises(InputError, match=r"South/a\.mp4 is missing"):
        read_source(file)


def test_unlabeled_project_lists_all_whole_videos(study_directory):
    file = write_boris_project(
        study_directory,
        make_boris_observation(EVENTS, ["a.mp4", "b.mp4"], offset=100),
        make_boris_observation([], ["c.mp4"]),
    )
    assert [clip.name for clip in read_source(file, labelled=False).table.clips] == list(VIDEO_DURATIONS)


@pytest.mark.parametrize(
    "old, new, message",
    [
        ('"behaviors_conf"', '"other"', "'behaviors_conf' is missing"),
        ("[1, ", '["soon", ', "obs 0': the BORIS project is malformed"),
        ("State event", "Zustand", "neither a state nor a point"),
        ("}}}", "", "the project is damaged"),
        ("feed", "Walk", "'Walk' and 'walk' would be one class"),
    ],
)
def test_malformed_project_is_rejected(study_directory, old, new, message):
    file = write_boris_project(study_directory, make_boris_observation([("", "walk", 1, 3), ("", "feed", 4, 6)]))
    file.write_text(file.read_text().replace(old, new))
    with pytest.raises(InputError, match=message):
        read_source(file)


def test_table_with_boris_time_columns_is_not_an_export(study_directory):
    rows = [["filepath", "Subject", "Behavior", "Start (s)", "Stop (s)"], ["b.mp4", "Ann", "walk", 1, 2]]
    assert read_source(write_export(study_directory / "mine.csv", rows)).format == "table"


def test_commands_accept_one_behavior_with_gaps(encoder, tmp_path):
    rng, entries = np.random.default_rng(0), []
    for index in range(6):
        actions = ["walk", "blank"] if index % 2 else ["blank", "walk"]
        frames = []
        for action in actions:
            write_clip(tmp_path / "part.mp4", paint_scene(index), [action], rng)
            frames.append(bgdebias.read_frames(tmp_path / "part.mp4"))
        write_video(tmp_path / f"videos/{index}.mp4", np.concatenate(frames), FPS)
        start, variables = 2 * actions.index("walk"), dict(site=index, split="test" if index > 3 else "train")
        entries.append(
            make_boris_observation([("", "walk", start, start + 2)], [f"videos/{index}.mp4"], variables=variables)
        )
    file, model = write_boris_project(tmp_path, *entries), tmp_path / "model.pth"

    assert not run_cli("fit", file, "--format", "boris-complete", "--encoder", encoder, "--out", model)
    accuracy = bgdebias.evaluate(model, file, tmp_path / "evaluation", format="boris-complete")["accuracy"]
    assert (accuracy["clips"], accuracy["percent"]) == (4, 100)
    bgdebias.predict(model, file, tmp_path / "scores.csv", window=2)
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 1 + 12
    bgdebias.prepare(file, tmp_path / "prepared", format="boris-complete", encoder=encoder)
    assert len(read_source(tmp_path / "prepared/videos.csv").table.clips) == 12


@pytest.mark.skipif(not (REAL_DATA_DIRECTORY / "annotations/boris").is_dir(), reason="needs BORIS's own test files")
def test_boris_sample_files_are_read(tmp_path):
    (aggregated,), (tabular,), (file,) = (
        REAL_DATA_DIRECTORY.glob(f"annotations/boris/*.{end}") for end in ("tsv", "csv", "boris")
    )
    short, long = "video_test_25fps_180s.mp4", "video_test_25fps_360s.mp4"
    write_black_video(tmp_path / short, 180)
    write_black_video(tmp_path / long, 360)

    segments = read_segments(aggregated, root=tmp_path)
    assert [segment[0] for segment in segments] == [short] * 3 + [long] * 7
    assert segments[3] == (long, 47.805, 73.53, "s")
    assert sum(event.is_point for event in read_export(aggregated)[0].events) == 8
    times = [segment[1:3] for segment in read_segments(tabular, root=tmp_path)]
    assert times == [(3.3, 7.75), (9.9, 16.2), (18.35, 24.475), (38.425, 46.1)]
    are_points = [event.is_point for observation in read_project(file) for event in observation.events]
    assert (are_points.count(False), are_points.count(True)) == (16, 17)
    assert set(segments[3:]) < set(read_segments(file, root=tmp_path))
