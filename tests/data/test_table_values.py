"""Columns, labels and times are identified by their values, and ambiguous ones are rejected."""

import datetime
import json
from pathlib import Path

import openpyxl
import pytest

from bgdebias import InputError
from bgdebias.data import Clip, read_source, read_table, table_io
from bgdebias.data.clips import UNKNOWN_TIME
from bgdebias.data.table_io import read_rows, write_rows
from bgdebias.data.training_record import TrainingRecord, hash_to_int
from helpers.annotation_files import (
    FOX,
    make_boris_observation,
    make_camtrap_observation,
    write_black_video,
    write_boris_project,
    write_camtrap_package,
)


@pytest.fixture(autouse=True)
def create_videos(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in "abcde":
        Path(f"{name}.mp4").touch()


def read_labels(source, **options):
    table = read_source(source, **options).table
    return {clip.name.replace(".mp4", ""): "|".join(table.get_class_names(clip)) for clip in table.clips}


def read_csv_labels(text, **options):
    Path("labels.csv").write_text(text, encoding="utf-8")
    return read_labels("labels.csv", **options)


def write_workbook(rows, number_formats):
    workbook = openpyxl.Workbook()
    for row in rows:
        workbook.active.append(row)
    for coordinate, number_format in number_formats.items():
        workbook.active[coordinate].number_format = number_format
    workbook.save("labels.xlsx")
    return "labels.xlsx"


@pytest.mark.parametrize(
    "header, first, second",
    [
        ("from,to", "1,3", "6,8"),
        ("t0,t1", "0,3", "6,8"),
        ("Begin Time (s),End Time (s)", "1.5,3", "6,8"),
        ("Anfang,Ende", "0:01,0:03", "0:06,0:08"),
        ("onset,offset", "0,3", "1,8"),
        ("time", "00:01-00:03", "00:06-00:08"),
        ("timestamp", "1.5", "6"),
    ],
)
def test_unread_time_columns_are_rejected(header, first, second):
    with pytest.raises(InputError, match="--column start=NAME"):
        read_csv_labels(f"file,label,{header}\na.mp4,feed,{first}\na.mp4,groom,{second}\n")


def test_unread_interval_of_a_single_row_is_rejected():
    text = "file,label,from,to\na.mp4,feed,1,3\nb.mp4,groom,6,8\n"
    with pytest.raises(InputError, match="'from' seems to mark intervals"):
        read_csv_labels(text)
    assert read_csv_labels(text, columns=dict(start="from", end="to")) == {
        "a#t=1.0,3.0": "feed",
        "b#t=6.0,8.0": "groom",
    }


def test_counts_and_confidences_are_no_times():
    text = ",file,label,id,count,p,date\n0,a.mp4,deer,7,2,0.9,2024-05-01\n1,a.mp4,fox,8,3,0.5,2024-05-02\n"
    assert read_csv_labels(text) == {"a": "deer|fox"}


def test_overlapping_intervals_share_their_labels():
    labels = read_csv_labels("file,start,end,label\na.mp4,0,10,walk\na.mp4,1,9,chew\na.mp4,9.9,18,rest\n")
    assert labels == {
        "a#t=0.0,1.0": "walk",
        "a#t=1.0,9.0": "chew|walk",
        "a#t=9.0,9.9": "walk",
        "a#t=10.0,18.0": "rest",
    }
    assert [clip.name.replace(".mp4", "") for clip in read_table(Path("labels.csv")).clips] == list(labels)


def test_row_without_times_overlaps_the_intervals_of_its_video():
    write_black_video(Path("a.mp4"), 10)
    labels = read_csv_labels("file,start,end,label\na.mp4,,,walk\na.mp4,0,4,chew\n")
    assert labels == {"a#t=0.0,4.0": "chew|walk", "a#t=4.0,10.0": "walk"}


@pytest.mark.parametrize("number_format, expected", [("h:mm", "a#t=5.0,70.0"), ("h:mm:ss", "a#t=300.0,4200.0")])
def test_workbook_time_means_what_it_shows(number_format, expected):
    rows = [["file", "start", "end", "label"], ["a.mp4", datetime.time(0, 5), datetime.time(1, 10), "feed"]]
    assert read_labels(write_workbook(rows, dict(B2=number_format, C2=number_format))) == {expected: "feed"}


def test_workbook_date_has_no_time():
    rows = [["file", "recorded"], ["a.mp4", datetime.date(2025, 5, 8)], ["b.mp4", datetime.datetime(2025, 5, 8)]]
    clips = read_source(write_workbook(rows, {}), labelled=False).table.clips
    assert [clip.time for clip in clips] == ["2025-05-08", "2025-05-08 00:00:00"]


def test_workbook_far_cell_is_not_expanded():
    workbook = write_workbook([["file", "label"], ["a.mp4", "deer"]], dict(XFD100000="0.00"))
    assert [row.cells for row in read_rows(Path(workbook), any)] == [["file", "label"], ["a.mp4", "deer"]]


@pytest.mark.parametrize("name", ["stop", "start", "background", "mask", "split", "skip", "folder", "recorded"])
def test_class_column_may_have_a_field_name(name):
    text = f"file,walk,{name}\na.mp4,1,0\nb.mp4,0,1\n"
    assert read_csv_labels(text) == {"a": "walk", "b": name}
    assert read_source("labels.csv", labelled=False).table.clips[1]._replace(origin="") == Clip("b.mp4")


def test_flag_column_beside_intervals_and_cameras():
    text = "file,start,end,camera,walk,stop\na.mp4,0,3,0,1,0\nb.mp4,0,4,1,0,1\n"
    assert read_csv_labels(text) == {"a#t=0.0,3.0": "walk", "b#t=0.0,4.0": "stop"}


@pytest.mark.parametrize(
    "name, cells",
    [
        ("deer", "032"),
        ("deer", ("", "x", "x")),
        ("deer_count", "032"),
        ("deer", ("0.0E+00", "1.0E+00", "1.0E+00")),
        ("camera", "011"),
        ("tail_flag", "011"),
    ],
)
def test_possible_class_column_is_rejected(name, cells):
    text = "file,walk,{}\na.mp4,1,{}\nb.mp4,0,{}\nc.mp4,0,{}\n".format(name, *cells)
    with pytest.raises(InputError, match=f"'{name}'.*--classes"):
        read_csv_labels(text)
    if cells == "011":
        assert read_csv_labels(text, classes=["walk", name]) == {"a": "walk", "b": name, "c": name}


def test_empty_cell_is_zero_only_in_a_column_without_zeros():
    assert read_csv_labels("file,feed,groom\na.mp4,1,\nb.mp4,,1\n") == {"a": "feed", "b": "groom"}
    with pytest.raises(InputError, match=r"csv:4: the cell for 'groom' is empty"):
        read_csv_labels("file,feed,groom\na.mp4,1,0\nb.mp4,0,1\nc.mp4,1,\n")


def test_wildlife_insights_export_needs_its_columns_named():
    text = "deployment_id,filename,location,class,order,family,species\n"
    text += "d1,a.mp4,gs://b/1,Mammalia,Carnivora,Canidae,vulpes\nd1,b.mp4,gs://b/2,Mammalia,Carnivora,Felidae,lynx\n"
    with pytest.raises(InputError, match="'class' is a taxonomic rank"):
        read_csv_labels(text)
    with pytest.raises(InputError, match="'location' holds the addresses"):
        read_csv_labels(text, columns=dict(labels="species"))
    assert read_csv_labels(text, columns=dict(labels="species", site="deployment_id")) == {"a": "vulpes", "b": "lynx"}


def test_label_spellings_give_a_clean_table():
    text = 'file,label\na.mp4,Deer\nb.mp4,Fox\nc.mp4,"deer, fox"\nd.mp4,1\ne.mp4,1.0\n'
    assert read_csv_labels(text) == {"a": "Deer", "b": "Fox", "c": "Deer|Fox", "d": "1", "e": "1"}


@pytest.mark.parametrize("cell", ["Falling[1.{0} to 5]; Standing[0 to 1.{0}]", "a deer passes tree {0}"])
def test_cells_that_describe_one_clip_are_rejected(cell):
    rows = "".join(f"{name}.mp4,{cell.format(index)}\n" for index, name in enumerate("abcde"))
    with pytest.raises(InputError, match="5 classes") as error:
        read_csv_labels(f"file,label\n{rows}")
    assert cell.format(0) in str(error.value)


@pytest.mark.parametrize(
    "text, column",
    [
        ("filepath,start,end,label,score\na.mp4,,,walk,0.9\nb.mp4,,,unknown,\n", "label"),
        ("filepath,walk,climb,labels\na.mp4,1.00000,0.00000,walk\nb.mp4,0.00000,1.00000,climb\n", "labels"),
    ],
)
def test_predictions_need_confirmation(text, column):
    with pytest.raises(InputError, match="a model's predictions"):
        read_csv_labels(text)
    assert read_csv_labels(text, columns=dict(labels=column))["a"] == "walk"
    confirmed = "{},reviewed\n{},1\n{},\n".format(*text.splitlines())
    assert read_csv_labels(confirmed) == {"a": "walk"}


def test_boris_subjects_are_exact_and_removed_behaviors_are_skipped():
    write_black_video(Path("a.mp4"), 20)
    events = [("AB", "walk", 1, 8), ("ab", "walk", 4, 12), ("AB", "removed", 14, 16)]
    file = write_boris_project(Path(), make_boris_observation(events))
    assert read_labels(file) == {"a#t=1.0,8.0": "walk", "a#t=4.0,12.0": "walk"}
    assert "'removed', which is not in the ethogram" in read_source(file).skipped[0]


def test_camtrap_follows_resource_paths():
    write_camtrap_package(Path(), dict(a=0), [make_camtrap_observation(media="a")])
    resources = [dict(name=name, path=f"data/{name}_v2.csv") for name in ("deployments", "media", "observations")]
    Path("data").mkdir()
    for resource in resources:
        Path(f"{resource['name']}.csv").rename(resource["path"])
    Path("datapackage.json").write_text(json.dumps(dict(resources=resources)))
    assert read_labels(".") == read_labels("datapackage.json") == {"a": FOX}


@pytest.mark.parametrize("media", ["a", ""])
def test_camtrap_times_within_a_video_are_intervals(media):
    observations = [
        make_camtrap_observation(media=media, start=10, end=13),
        make_camtrap_observation(media=media, start=16, end=18, name="Meles meles"),
    ]
    write_camtrap_package(
        Path(), dict(a=10, b=60), [*observations, make_camtrap_observation(media="b", start=60, end=70)]
    )
    for name in "ab":
        write_black_video(Path(f"{name}.mp4"), 10)
    assert read_labels(".") == {"a#t=0.0,3.0": FOX, "a#t=6.0,8.0": "Meles meles", "b": FOX}


def test_camtrap_machine_observation_is_no_label():
    write_camtrap_package(
        Path(),
        dict(a=0, b=60),
        [make_camtrap_observation(media="a"), make_camtrap_observation(media="b", method="machine")],
    )
    assert read_labels(".") == {"a": FOX}


def test_camtrap_timestamp_issues_give_no_time():
    write_camtrap_package(Path(), dict(a=0), [make_camtrap_observation(media="a")])
    write_rows(Path("deployments.csv"), [["deploymentID", "timestampIssues"], ["d", "true"]])
    assert read_source(".").table.clips[0].time == UNKNOWN_TIME


@pytest.mark.parametrize("name", ["labels.csv", "list.txt"])
def test_too_many_lines_are_rejected(name):
    Path(name).write_text("a.mp4,0\n" * (table_io.MAX_LINE_COUNT + 1))
    with pytest.raises(InputError, match="the limit is 2,000,000"):
        read_source(name)


@pytest.mark.parametrize("limit", ["MAX_WORKBOOK_BYTES", "MAX_WORKBOOK_CELL_COUNT"])
def test_oversized_workbook_is_rejected(limit, monkeypatch):
    monkeypatch.setattr(table_io, limit, 1000)
    with pytest.raises(InputError, match="exceeds the limit"):
        read_source(write_workbook([["file", "label"], ["a.mp4", "deer"]], dict(XFD2="0.00")))


@pytest.mark.parametrize("name", ["a.boris", "datapackage.json"])
def test_deeply_nested_json_is_rejected(name):
    Path(name).write_text("[" * 200_000 + "]" * 200_000)
    with pytest.raises(InputError, match="nested"):
        read_source(name)


def test_written_numbers_stay_numbers_and_text_stays_text():
    names = ["\tname", "=1+1", "'=x", "-7"]
    write_rows(Path("table.csv"), [names, [-1.2, "-1.2", None, -7]])
    assert Path("table.csv").read_bytes() == b"'\tname,'=1+1,''=x,'-7\r\n-1.2,-1.2,,-7\r\n"
    assert read_rows(Path("table.csv"), any)[0].cells == names


def test_byte_order_mark_and_verbatim_columns():
    rows = [["mediaID", "behavior"], ["-a", "=é"]]
    write_rows(Path("table.csv"), rows)
    assert Path("table.csv").read_bytes().decode() == "\ufeffmediaID,behavior\r\n'-a,'=é\r\n"
    write_rows(Path("table.csv"), rows, allow_bom=False, verbatim_columns=["mediaID"])
    assert Path("table.csv").read_bytes().decode() == "mediaID,behavior\r\n-a,'=é\r\n"


@pytest.mark.parametrize("trained, tested", [("North Ridge", "northridge"), ("Station_A", "StationA"), ("007", "7.0")])
def test_site_spellings_share_one_hash(trained, tested):
    record = TrainingRecord(site_ids={TrainingRecord().get_site_id(Clip("a.mp4", site=trained))})
    assert record.has_site(Clip("b.mp4", site=tested))
    assert not record.has_site(Clip("b.mp4", site=f"{tested}1"))


@pytest.mark.parametrize("hashed_name", ["north ridge 07", "north_ridge7"], ids=["0.1.0", "0.2.0"])
def test_stored_site_hashes_keep_matching(hashed_name):
    assert TrainingRecord(site_ids={hash_to_int(hashed_name)}).has_site(Clip("a.mp4", site="North Ridge 07"))


@pytest.mark.parametrize(
    "name, values",
    [("Adults", "1 4 1 2"), ("observer", "1.0 2.0 1.0 1.0"), ("X", "7 8 9 10"), ("observationID", "31 57 60 92")],
)
def test_counts_and_identifiers_may_vary_within_a_video(name, values):
    text = "file,species,{}\na.mp4,deer,{}\na.mp4,fox,{}\nb.mp4,fox,{}\nc.mp4,deer,{}\n".format(name, *values.split())
    assert read_csv_labels(text) == {"a": "deer|fox", "b": "fox", "c": "deer"}


def test_distance_from_a_landmark_is_no_start_time():
    text = "file,label,distance_from_road,elevation\na.mp4,deer,120,300\nb.mp4,fox,40,500\n"
    assert read_csv_labels(text) == {"a": "deer", "b": "fox"}


@pytest.mark.parametrize(
    "text",
    [
        "file,label,frame_number\na.mp4,deer,10\na.mp4,fox,60\nb.mp4,fox,33\n",
        "file,start_frame,label,end_frame\na.mp4,10,deer,20\nb.mp4,5,fox,30\n",
        "file,label,time_from_sec,time_to_sec\na.mp4,deer,10,20\nb.mp4,fox,5,30\n",
        "file,label,von,bis\na.mp4,deer,0,1\na.mp4,fox,1,2\na.mp4,deer,2,3\n",
    ],
)
def test_integer_time_columns_are_rejected(text):
    with pytest.raises(InputError, match="--column start=NAME"):
        read_csv_labels(text)


def test_numbered_label_column_is_rejected_unless_redundant():
    text = "file,Species,Species 2\na.mp4,deer,{}\nb.mp4,fox,\n"
    with pytest.raises(InputError, match=r"'Species 2' holds a further label, 'fox'.*--column labels=Species$"):
        read_csv_labels(text.format("fox"))
    assert read_csv_labels(text.format("fox"), columns={"labels": "Species"}) == {"a": "deer", "b": "fox"}
    assert read_csv_labels(text.format("Deer")) == {"a": "deer", "b": "fox"}


def test_scan_table_without_fractional_activity_has_no_intervals():
    text = "filepath,site,recorded,seconds,activity,start,end\na.mp4,,,9.00,1.0000,2.00,4.00\nb.mp4,,,9.00,0,,\n"
    assert read_csv_labels(text, labelled=False) == {"a": "", "b": ""}
