"""Format detection, and the clips that each reader returns. Readers decode nothing, so the videos are empty files."""

import datetime
import unicodedata

import openpyxl
import pytest

from bgdebias import InputError
from bgdebias.data import Clip, Interval, read_source, read_table, write_table
from helpers.support import REAL_DATA_DIRECTORY, needs_real_data


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def write_source(tmp_path):
    """A function that writes a text file, and an empty file for each of `videos`."""

    def write_source(name, text="", videos=("a.mp4", "b.mp4", "c.mp4")):
        for path in (*videos, name):
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).touch()
        (tmp_path / name).write_text(text, encoding="utf-8")
        return name

    return write_source


def read_labels(source, **options):
    table = read_source(source, **options).table
    return {clip.name: table.get_class_names(clip) for clip in table.clips}


def read_cameras(source, **options):
    return [clip.camera for clip in read_source(source, **options).table.clips]


def write_workbook(name, *sheets):
    workbook = openpyxl.Workbook()
    for rows in sheets:
        sheet = workbook.create_sheet()
        for row in rows:
            sheet.append(row)
    workbook.save(name)
    return name


def test_table_label_keeps_comma_in_name(write_source):
    table = write_source("t.csv", 'filepath,label\na.mp4,"Deer, roe"\nb.mp4,"Deer, red|fox; young"\nc.mp4,Deer\n')
    assert read_labels(table) == {"a.mp4": ["Deer, roe"], "b.mp4": ["Deer, red", "fox; young"], "c.mp4": ["Deer"]}


def test_table_merges_empty_and_blank_classes(write_source):
    table = write_source("t.csv", "filepath,label\na.mp4,Empty\nb.mp4,blank\nc.mp4,fox\n")
    assert read_labels(table) == {"a.mp4": ["Empty"], "b.mp4": ["Empty"], "c.mp4": ["fox"]}


def test_flag_table_skips_unreviewed_rows_and_metadata_columns(write_source):
    text = "file,count,deer,fox,reviewed\na.mp4,1,1,0,yes\nb.mp4,0,0,0,yes\nc.mp4,,,,\nd.mp4,0,0,0,no\ne.mp4,0,,,yes\n"
    source = read_source(write_source("t.csv", text, ["a.mp4", "b.mp4", "e.mp4"]))
    assert source.table.classes == ["deer", "fox"]
    assert [(clip.path, clip.labels) for clip in source.table.clips] == [("a.mp4", (0,)), ("b.mp4", ()), ("e.mp4", ())]
    assert [message.partition(": ")[2] for message in source.skipped] == ["c.mp4 has no label", "d.mp4 has no label"]


@pytest.mark.parametrize("cells", ["111", "012"])
def test_flag_table_rejects_ambiguous_class_column(write_source, cells):
    table = write_source("t.csv", "file,deer,fox,adults\na.mp4,1,0,{}\nb.mp4,0,1,{}\nc.mp4,0,1,{}\n".format(*cells))
    with pytest.raises(InputError, match=r"'adults'.*--classes"):
        read_source(table)
    assert read_labels(table, classes=["deer", "fox"]) == {"a.mp4": ["deer"], "b.mp4": ["fox"], "c.mp4": ["fox"]}


@pytest.mark.parametrize(
    "header, first, second",
    [
        ("start;end", "1.5;3", "61;75.25"),
        ("Start (s);Stop (s)", "1,5;3", "61;75,250"),
        ("start_time;end_time", "0:01.5;0:03", "0:01:01;00:01:15.25"),
    ],
)
def test_table_intervals_become_clips(write_source, header, first, second):
    rows = f"a.mp4;{first};feed\na.mp4;{second};groom\na.mp4;{second};call\nb.mp4;;;rest\nc.mp4;4;4;call\n"
    source = read_source(write_source("t.csv", f"file;{header};label\n{rows}"))
    assert [(clip.path, clip.interval, source.table.get_class_names(clip)) for clip in source.table.clips] == [
        ("a.mp4", (1.5, 3), ["feed"]),
        ("a.mp4", (61, 75.25), ["call", "groom"]),
        ("b.mp4", None, ["rest"]),
    ]
    assert "ends where it starts" in source.skipped[0]


@pytest.mark.parametrize(
    "text, message",
    [
        ("start;end\na.mp4;x;5;2", r"t\.csv:2: the interval ends at 2 s, before"),
        ("start;end\na.mp4;x;5;", r"t\.csv:2: the end must be a time"),
        ("start;end\na.mp4;x;2024-05-01 10:00;2024-05-01 10:01", "--column start= --column end="),
        ("start;end\na.mp4;x;5;1,250", "is 1,250 s 1.250 s or 1250 s"),
        ("start;duration\na.mp4;x;1;2\na.mp4;y;5;2", "--column end=NAME"),
        ("start_frame;end_frame\na.mp4;x;1;20\na.mp4;y;50;70", "'start_frame' seems to mark intervals"),
    ],
)
def test_table_rejects_invalid_intervals(write_source, text, message):
    table = write_source("t.csv", f"file;label;{text}")
    with pytest.raises(InputError, match=message):
        read_source(table)
    assert list(read_labels(table, columns=dict(start="", end=""))) == ["a.mp4"]


def test_write_table_preserves_every_field(write_source, tmp_path):
    text = "file,start,end,label,site,camera,recorded,split\na.mp4,0,2.5,x,north,A,2024-05-01 10:00,test\n"
    table = read_source(write_source("t.csv", text)).table
    write_table(tmp_path / "ours.csv", table)
    (clip,) = read_table(tmp_path / "ours.csv").clips
    expected = Clip("a.mp4", (0,), Interval(0, 2.5), "north", "A", "2024-05-01 10:00", split="test")
    assert clip._replace(origin="") == expected
    assert Clip.from_name(clip.name) == Clip("a.mp4", interval=Interval(0, 2.5))


@needs_real_data
def test_read_source_reads_ceiling_intervals():
    table = read_source(REAL_DATA_DIRECTORY / "ceiling/intervals.csv").table
    assert (len(table.clips), len({clip.path for clip in table.clips})) == (233, 17)
    assert not table.is_multi_label


def test_table_ignores_empty_split_column(write_source):
    source = read_source(write_source("t.csv", "file,label,split\na.mp4,x,\nb.mp4,y,\n"))
    assert [clip.split for clip in source.table.clips] == ["", ""]


def test_table_mixes_absolute_and_relative_paths(write_source, tmp_path):
    text = f"file,label\n{tmp_path}/videos/a.mp4,x\nb.mp4,y\n"
    table = read_source(write_source("t.csv", text, ["videos/a.mp4", "videos/b.mp4"])).table
    assert [table.get_video_path(clip) for clip in table.clips] == [
        str(tmp_path / "videos" / n) for n in ("a.mp4", "b.mp4")
    ]


@pytest.mark.parametrize("name, text", [("t.csv", "file,label\n{},0\n"), ("t.txt", "{} 0\n")])
def test_path_resolution_ignores_case_and_unicode_form(write_source, tmp_path, name, text):
    on_disk = "videos/" + unicodedata.normalize("NFD", "forêt") + "/été.MP4"
    table = read_source(write_source(name, text.format("forêt/été.mp4"), [on_disk])).table
    assert (tmp_path / on_disk).samefile(table.get_video_path(table.clips[0]))


def test_list_reads_frame_directories_ending_in_numbers(write_source):
    source = write_source("list.txt", "trial 4 30 0\ntrial 5 30 1\n", ["frames/trial 4/1.jpg", "frames/trial 5/1.jpg"])
    assert read_labels(source) == {"frames/trial 4": ["0"], "frames/trial 5": ["1"]}
    assert list(read_labels(write_source("bare.txt", "My trials\ntrial 4\ntrial 5\n"), labelled=False)) == [
        "trial 4",
        "trial 5",
    ]


def test_tab_separated_text_is_read_as_table(write_source):
    table = write_source("t.txt", "\ufefffilepath\tlabel\tsite\na.mp4\tdeer\t1\nb.mp4\tfox\t2\n")
    assert read_labels(table) == {"a.mp4": ["deer"], "b.mp4": ["fox"]}


def test_workbook_is_read_from_its_only_video_sheet(write_source):
    write_source("a.mp4")
    rows = [["Survey"], [], ["File", "Start", "End", "Species", "Site"]]
    rows += [["a.mp4", 1.5, datetime.time(0, 1, 5), "deer", 7], ["b.mp4", None, None, "fox", 7.0]]
    workbook = write_workbook("t.xlsx", [["Read me"]], rows)
    assert read_labels(workbook) == {"a.mp4#t=1.5,65.0": ["deer"], "b.mp4": ["fox"]}
    assert read_cameras(workbook) == ["7", "7"]
    with pytest.raises(InputError, match="both list videos"):
        read_source(write_workbook("two.xlsx", rows, rows))


TIMELAPSE = """\
Project,Station,RootFolder,File,RelativePath,DeleteFlag,Species,Behaviour,Empty
P,North,r,a.MP4,Videos\\N,false,"deer,fox",,false
P,North,r,b.MP4,Videos\\N,false,,,true
P,South,r,a.MP4,Videos\\S,false,"Deer, roe",grazing,false
P,South,r,b.MP4,Videos\\S,false,,,false
P,r,c.MP4,Videos,false,boar,,false
P,r,gone.JPG,Photos,false,otter,,false
"""
TIMELAPSE_VIDEOS = ["Videos/N/a.MP4", "Videos/N/b.MP4", "Videos/S/a.MP4", "Videos/c.MP4"]


def test_timelapse_export_gives_labels_and_cameras(write_source):
    export = write_source("t.csv", TIMELAPSE, TIMELAPSE_VIDEOS)
    expected = [["deer", "fox"], ["blank"], ["Deer, roe"], ["boar"]]
    assert read_labels(export) == dict(zip(TIMELAPSE_VIDEOS, expected, strict=True))
    assert read_cameras(export) == ["North", "North", "South", ""]


def test_timelapse_camera_inference_ignores_images(write_source):
    text = "File,RelativePath,Species\na.MP4,Videos\\N,deer\na.MP4,Videos\\S,fox\na.JPG,Photos,fox\n"
    assert read_cameras(write_source("t.csv", text, TIMELAPSE_VIDEOS)) == ["Videos/N", "Videos/S"]


CLASS_DIRECTORY_VIDEOS = ["deer/cam0/a.mp4", "fox/cam1/a.mp4"]


@pytest.mark.parametrize(
    "unrelated_name",
    ["labels.json", "overlap_times.csv", "disjoint.csv", "labels.xlsx", "test_notes.txt", "classInd.txt"],
)
def test_format_detection_ignores_unrelated_files(write_source, capsys, unrelated_name):
    write_source(
        unrelated_name,
        '{"deer": 0}' if unrelated_name.endswith("json") else "camera,hours\ncam0,3\ncam1,unknown\n",
        CLASS_DIRECTORY_VIDEOS,
    )
    if unrelated_name.endswith("xlsx"):
        write_workbook(unrelated_name, [["camera", "hours"], ["cam0", 3]])
    assert read_labels(".") == {"deer/cam0/a.mp4": ["deer"], "fox/cam1/a.mp4": ["fox"]}
    assert "as a folder for each class" in capsys.readouterr().err


@pytest.mark.parametrize("content", ["whole", "unknown header", "damaged"])
def test_format_detection_rejects_workbook_next_to_directories(write_source, content):
    write_source("labels.xlsx", "PK", ["north/a.mp4", "south/a.mp4"])
    if content != "damaged":
        write_workbook("labels.xlsx", [["file" if content == "whole" else "Clip", "label"], ["north/a.mp4", "fox"]])
    with pytest.raises(InputError, match=r"labels\.xlsx.*--format"):
        read_source(".")
    assert read_source(".", format="folders").table.classes == ["north", "south"]


@pytest.mark.parametrize("layout", ["Site {}/a.mp4", "CT0{}/a.mp4", "ridge{}/DCIM/100MEDIA/a.AVI"])
def test_class_directories_reject_camera_names(write_source, layout):
    write_source(layout.format(1), videos=[layout.format(2)])
    with pytest.raises(InputError, match=r"seems to hold no labels.*--format folders"):
        read_source(".")
    assert read_cameras(".", labelled=False) == [layout.format(n).partition("/")[0] for n in (1, 2)]


@pytest.mark.parametrize("layout", ["{year}/{camera}", "{camera}/{year}-05-01", "{camera}/DCIM/100MEDIA"])
def test_camera_inference_ignores_date_and_card_directories(write_source, layout):
    directories = [layout.format(year=year, camera=camera) for camera in ("a", "b") for year in (2020, 2021)]
    write_source("notes.md", videos=[f"deer/{directory}/{n}.mp4" for n, directory in enumerate(directories)])
    table = read_source(".").table
    assert {clip.path[-5]: clip.camera for clip in table.clips} == {"0": "a", "1": "a", "2": "b", "3": "b"}


def test_camera_inference_rejects_ambiguous_layout(write_source):
    write_source("deer/wet/cam0/a.mp4", videos=["deer/dry/cam0/a.mp4"])
    with pytest.raises(InputError, match=r"dry/cam0 and wet/cam0 one camera or two.*--camera"):
        read_source(".")
    assert read_cameras(".", camera="([^/]+)/[^/]+$") == ["cam0", "cam0"]
    assert read_cameras(".", labelled=False) == ["", ""]


def test_site_names_get_one_spelling(write_source):
    table = write_source("t.csv", "file,label,site\na.mp4,x,Site 0\nb.mp4,x,site_00\nc.mp4,x,Site 10\n")
    assert read_cameras(table) == ["Site 0", "Site 0", "Site 10"]


def test_read_source_detects_panaf(write_source):
    vector = [0] * 12 + [1, 0]
    write_source("annotations/disjoint.csv", f'fg,label,camera_id\na.mp4,"{vector}",3\n', ["videos/a.mp4"])
    assert read_labels(".") == {"a.mp4": ["travel"]}


def test_unlabeled_directory_includes_all_videos(write_source):
    write_source("scores.csv", "filepath,deer\ndeer/cam0/a.mp4,0.5\n", CLASS_DIRECTORY_VIDEOS)
    assert list(read_labels(".", labelled=False)) == CLASS_DIRECTORY_VIDEOS
    assert list(read_labels("scores.csv", labelled=False)) == CLASS_DIRECTORY_VIDEOS[:1]
    assert list(read_labels(CLASS_DIRECTORY_VIDEOS[0], labelled=False)) == ["a.mp4"]


def test_format_option_overrides_detection(write_source):
    table = write_source("list.csv", "a.mp4,0\nb.mp4,1\n")
    assert read_labels(table, format="list") == {"a.mp4": ["0"], "b.mp4": ["1"]}
    with pytest.raises(InputError, match="--format must be one of camtrap, "):
        read_source(table, format="zip")
