"""Reading, writing and validating pair tables, and splitting them into the disjoint and overlap views."""

import csv
from pathlib import Path

import numpy as np
import pytest

from bgdebias import InputError
from bgdebias.data import Clip, ClipTable, format_split_summary, read_table, split_clips, write_table
from bgdebias.data.validation import check_view
from bgdebias_cli import main

CLASSES = ["feeding", "tool_use", "travel"]
CLEAN = """\
fg,bg,labels,camera_id,split
a/é 1.mp4,empty.mp4,feeding|travel,7,train
b.mp4,empty.mp4,,7,train
c.mp4,,tool_use,8,test
"""
EXPECTED = [
    Clip("a/é 1.mp4", (0, 2), camera="7", background="empty.mp4", split="train"),
    Clip("b.mp4", camera="7", background="empty.mp4", split="train"),
    Clip("c.mp4", (1,), camera="8", split="test"),
]
VECTORS = (
    CLEAN.replace("feeding|travel", '"[1, 0, 1]"').replace(",,7", ',"[0, 0, 0]",7').replace("tool_use", "[0 1.0 0]")
)
FLAGS = """\
fg,bg,feeding,tool_use,travel,camera_id,split,note
a/é 1.mp4,empty.mp4,1,0,TRUE,7,train,dusk
b.mp4,empty.mp4,0,0,0,7,train,
c.mp4,,0,1,0,8,test,rain
"""


def read_content(tmp_path, content, classes=CLASSES, **options):
    (tmp_path / "table.csv").write_bytes(content if isinstance(content, bytes) else content.encode())
    return read_table(tmp_path / "table.csv", classes, require_camera=True, **options)


def get_clips_without_origin(table):
    return [clip._replace(origin="") for clip in table.clips]


@pytest.mark.parametrize(
    "content",
    [
        CLEAN,
        "\ufeff" + CLEAN.replace("\n", "\r\n"),
        CLEAN.replace(",", ";"),
        CLEAN.replace(",", "\t"),
        CLEAN.replace(",", " , ").replace("\n", " \n,,,,\n\n"),
        "Chimps, season 2\n\n" + CLEAN,
        CLEAN.replace("fg,bg,labels,camera_id,split", "Filepath,Background,Label,Camera ID,SPLIT"),
        CLEAN.replace("a/", "a\\").replace("test", "Holdout"),
        CLEAN.replace("feeding|travel", "\"['travel', 'feeding']\""),
        CLEAN.replace("feeding|travel", "travel") + "a/é 1.mp4,empty.mp4,feeding,7,train\n",
        CLEAN.replace(",7,", ",007,", 1).replace(",7,", ",7.0,"),
        FLAGS,
    ],
)
@pytest.mark.parametrize("classes", [CLASSES, None], ids=["named", "inferred"])
def test_read_table_accepts_formatting_variants(tmp_path, content, classes):
    table = read_content(tmp_path, content, classes)
    assert get_clips_without_origin(table) == EXPECTED
    assert table.classes == CLASSES


@pytest.mark.parametrize("content", [VECTORS, CLEAN.replace("feeding|travel", "0;2").replace("tool_use", "1")])
def test_read_table_parses_vectors_and_indices(tmp_path, content):
    assert get_clips_without_origin(read_content(tmp_path, content)) == EXPECTED


def test_read_table_rejects_invalid_flag_cell(tmp_path):
    with pytest.raises(InputError, match=r"table\.csv:2: expected 0 or 1 in the column 'travel', got 'n/a'"):
        read_content(tmp_path, FLAGS.replace("TRUE", "n/a"), classes=None)


def test_read_table_applies_column_overrides(tmp_path):
    content = CLEAN.replace("fg,", "Clip,").replace("camera_id", "Trap no")
    with pytest.raises(InputError, match=r"no column is called fg.*\['Clip', 'bg', .*--column foreground=NAME"):
        read_content(tmp_path, content)
    assert (
        get_clips_without_origin(read_content(tmp_path, content, columns=dict(foreground="clip", camera="Trap no")))
        == EXPECTED
    )


@pytest.mark.parametrize("name", ["", "test.csv"])
def test_read_table_reads_headerless_panaf_lists(tmp_path, name):
    (tmp_path / "train.csv").write_text(
        '0001.mp4,0002.mp4,"[0, 1, 1]",False,17\n0003.mp4,0002.mp4,"[0, 0, 0]",True,17\n'
    )
    (tmp_path / "test.csv").write_text('Test pairs, v2\n0004.mp4,0005.mp4,"[1, 0, 0]",False,18\n')
    assert get_clips_without_origin(read_table(tmp_path / name, CLASSES)) == [
        Clip("0001.mp4", (1, 2), camera="17", background="0002.mp4", split="train"),
        Clip("0003.mp4", (), camera="17", background="0002.mp4", skip=True, split="train"),
        Clip("0004.mp4", (0,), camera="18", background="0005.mp4", split="test"),
    ]


@pytest.mark.parametrize(
    "content, message",
    [
        (VECTORS.replace("[0, 0, 0]", "[0, 0]"), "table.csv:3: the label vector has 2 entries, for 3 classes"),
        (VECTORS.replace('"', ""), "table.csv:2: the row has 7 cells, for 5 columns"),
        (CLEAN.replace("tool_use", "flying"), "table.csv:4: 'flying' is none of the 3 classes"),
        (CLEAN.replace("tool_use", "3"), "table.csv:4: '3' .* counted from 0"),
        (CLEAN.replace(",8,", ",,"), "table.csv:4: the cell for the camera is empty"),
        (VECTORS.replace('"[0, 0, 0]"', ""), "table.csv:3: the cell for the labels is empty"),
        (CLEAN.replace(",8,test", ""), "table.csv:4: the row has 3 cells"),
        (CLEAN.replace("test", "tset"), "table.csv:4: the split must be"),
        (CLEAN + "b.mp4,empty.mp4,,7,test", "table.csv:5: b.mp4 has the split 'test' here, and 'train' at .*:3"),
        (CLEAN.replace("bg", "fg"), "two columns are called 'fg'"),
        (FLAGS.replace("TRUE", "2"), "table.csv:2: expected 0 or 1 in the column 'travel'"),
        (FLAGS.replace("travel", "walk"), "no column is called .*'travel'"),
        (CLEAN.encode("cp1252"), "table.csv:2: the text is not UTF-8"),
        (FLAGS.replace("dusk", '"dusk'), "the quote before 'dusk' is left open"),
        (CLEAN.replace("tool_use", '"0,1,0"'), "table.csv:4: .*vector in brackets"),
        (CLEAN.splitlines()[0], "no rows"),
        ("", "empty"),
    ],
)
def test_read_table_error_names_the_row(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read_content(tmp_path, content)


@pytest.mark.parametrize(
    "old, new, message",
    [
        (",8,", ",7,", r"table.csv:4: the camera '7' is in the test split and, at .*table.csv:2"),
        ("c.mp4,,", "c.mp4,empty.mp4,", r"table.csv:4: the background 'empty.mp4' is in the test split"),
    ],
)
def test_disjoint_view_rejects_split_overlap(tmp_path, old, new, message):
    table = read_content(tmp_path, CLEAN.replace(old, new))
    check_view(table, "overlap")
    with pytest.raises(InputError, match=message):
        check_view(table, "disjoint")


def test_check_view_rejects_test_clip_as_training_background(tmp_path):
    with pytest.raises(InputError, match=r"table\.csv:4: c\.mp4 .* a background in training"):
        check_view(read_content(tmp_path, CLEAN.replace("b.mp4,empty", "b.mp4,c")), "overlap")


def test_write_table_escapes_formulas(tmp_path):
    table = ClipTable(
        Path(),
        ["=A1", "path", "a, b|c"],
        [Clip("=cmd.mp4", (0, 2), camera="-7", background="@x.png", skip=True, split="val")],
    )
    write_table(tmp_path / "table.csv", table)
    cells = [cell for row in csv.reader((tmp_path / "table.csv").read_text().splitlines()) for cell in row]
    assert not any(cell.startswith(("=", "+", "-", "@")) for cell in cells)
    restored = read_table(tmp_path / "table.csv")
    assert restored.classes == table.classes
    assert get_clips_without_origin(restored) == table.clips


def make_long_tailed_table(seed, size=600, cameras=40):
    rng = np.random.default_rng(seed)
    rates = rng.gamma(1, 1, (cameras, 5)) * [0.6, 0.3, 0.1, 0.03, 0.02]
    clips = [
        Clip(
            f"{n}.mp4",
            tuple(np.flatnonzero(rng.random(5) < rates[camera]).tolist()),
            camera=str(camera),
            background=f"{camera}.png",
        )
        for n, camera in enumerate(rng.integers(cameras, size=size))
    ]
    return ClipTable(Path(), list("abcde"), clips)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("view", ["disjoint", "overlap"])
def test_split_clips_preserves_class_balance(view, seed):
    table, fractions = make_long_tailed_table(seed), dict(train=0.6, val=0.15, test=0.25)
    view_table = split_clips(table, view, fractions)
    assert [clip._replace(split="") for clip in view_table.clips] == table.clips

    def count_labels(clips):
        return np.bincount([label for clip in clips for label in clip.labels], minlength=5)

    cameras = {split: {clip.camera for clip in view_table.get_split_clips(split)} for split in fractions}
    for split, fraction in fractions.items():
        assert len(view_table.get_split_clips(split)) == pytest.approx(600 * fraction, abs=25)
        assert count_labels(view_table.get_split_clips(split)) == pytest.approx(
            fraction * count_labels(table.clips), rel=0.2, abs=2
        )
        assert count_labels(view_table.get_split_clips(split)).all()
    if view == "disjoint":
        assert sum(map(len, cameras.values())) == 40
    else:
        assert len(cameras["train"]) == 40
        assert len(cameras["test"]) > 35
    shuffled = split_clips(ClipTable(Path(), table.classes, table.clips[::-1]), view, fractions)
    assert shuffled.clips[::-1] == view_table.clips


def test_split_clips_keeps_single_camera_class_in_training():
    clips = [
        Clip(f"{camera}{n}.mp4", (0, 1) if camera == "a" else (0,), camera=camera)
        for camera in "abcd"
        for n in range(3)
    ]
    view_table = split_clips(ClipTable(Path(), ["common", "rare"], clips), "disjoint", dict(train=0.5, test=0.5))
    assert (
        format_split_summary(view_table)
        == "train: 6 clips from 2 cameras\ntest: 6 clips from 2 cameras; no positives of rare"
    )


def test_split_clips_groups_cameras_with_shared_background():
    clips = [
        Clip(f"{camera}.mp4", (0,), camera=camera, background="one.png" if camera in "abc" else "") for camera in "abcd"
    ]
    check_view(split_clips(ClipTable(Path(), ["x"], clips), "disjoint", dict(train=0.5, test=0.5)), "disjoint")
    with pytest.raises(InputError, match="needs at least 3 cameras"):
        split_clips(ClipTable(Path(), ["x"], clips), "disjoint", dict(train=1, val=1, test=1))


def test_overlap_view_trains_on_every_camera_and_background():
    clips = [Clip(f"rare{n}.mp4", (1,), camera=f"lone {n}") for n in range(4)]
    for camera in "abcdef":
        clips += [
            Clip(f"{camera}{n}.mp4", (0,) * bool(n), camera=camera, background=f"{camera}0.mp4") for n in range(4)
        ]
    view_table = split_clips(
        ClipTable(Path(), ["common", "rare"], clips), "overlap", dict(train=0.5, val=0.25, test=0.25)
    )
    check_view(view_table, "overlap")
    assert len({clip.camera for clip in view_table.get_split_clips("train")}) == 10
    assert view_table.get_split_clips("val")
    assert view_table.get_split_clips("test")


def test_split_command_reads_only_the_given_table(tmp_path, capsys):
    (tmp_path / "train.csv").write_text("fg,x,count,camera\na.mp4,1,5,1\nb.mp4,1,7,2\nd.mp4,1,7,2")
    (tmp_path / "test.csv").write_text("fg,x,count,camera\nc.mp4,1,5,3")
    assert main(["split", str(tmp_path / "train.csv"), "--out", str(tmp_path), "--shares", "1", "1", "0"]) == 0
    assert (
        "Classes: x\nEach class has a column of 0 and 1.\nColumns that are not read: count" in capsys.readouterr().out
    )
    assert "c.mp4" not in (tmp_path / "disjoint.csv").read_text()


def test_split_command_writes_both_views(tmp_path, capsys):
    write_table(tmp_path / "table.csv", make_long_tailed_table(0))
    (tmp_path / "table.csv").write_text((tmp_path / "table.csv").read_text().replace("camera", "trap", 1))
    command = ["split", str(tmp_path / "table.csv"), "--out", str(tmp_path), "--column", "camera=trap"]
    assert main([*command, "--shares", "3", "0", "1"]) == 0
    assert "train: 450 clips from 40 cameras" in capsys.readouterr().out
    check_view(read_table(tmp_path / "disjoint.csv"), "disjoint")
    assert len(read_table(tmp_path / "overlap.csv").get_split_clips("test")) == 150
    assert main(command) == 1
