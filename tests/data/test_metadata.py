"""Inference of a clip's site and recording time."""

import doctest
import os
from pathlib import Path

import pytest

from bgdebias.data import Clip, ClipTable, fill_sites, fill_sites_and_times, metadata, read_source
from bgdebias.errors import InputError
from helpers.metadata import MP4_TIME, normalize_time_cells, write_video_with_tags


def read_sites_and_times(source, **options):
    table = fill_sites_and_times(read_source(source, labelled=False, **options).table)
    return [(clip.site, clip.time) for clip in table.clips]


def test_metadata_doctests_pass():
    assert doctest.testmod(metadata).failed == 0


@pytest.mark.parametrize(
    "tags, expected",
    [
        (MP4_TIME, "2021-03-04T05:06:07"),
        ({**MP4_TIME, "com.android.version": "13"}, "2021-03-04T05:06:07+00:00"),
        ({**MP4_TIME, "com.apple.quicktime.creationdate": "2021-03-04T07:06:07+0200"}, "2021-03-04T07:06:07+02:00"),
        ({"creation_time": "1970-01-01T00:00:05Z"}, ""),
        ({}, ""),
    ],
)
def test_file_time_has_zone_only_if_certain_and_ignores_mtime(tmp_path, tags, expected):
    video = write_video_with_tags(tmp_path / "a.mp4", tags, {"movflags": "use_metadata_tags"})
    os.utime(video, (1.6e9, 1.6e9))
    assert read_sites_and_times(video) == [("", expected)]


def test_file_time_is_read_from_avi_idit_chunk(tmp_path):
    content = write_video_with_tags(tmp_path / "a.avi").read_bytes()
    start = content.rindex(b"JUNK", 0, content.index(b"movi"))
    date = b"THU MAR 04 05:06:07 2021\n\0"
    padding_size = int.from_bytes(content[start + 4 : start + 8], "little") - len(date) - 8
    chunks = b"IDIT" + len(date).to_bytes(4, "little") + date + b"JUNK" + padding_size.to_bytes(4, "little")
    (tmp_path / "a.avi").write_bytes(content[:start] + chunks + content[start + len(chunks) :])
    assert read_sites_and_times(tmp_path / "a.avi") == [("", "2021-03-04T05:06:07")]


def test_fill_sites_and_times_prefers_table_values(tmp_path):
    for name in ("2021/north/DCIM/a.mp4", "2021/south/DCIM/a.mp4"):
        write_video_with_tags(tmp_path / "videos" / name, MP4_TIME)
    from_files = [("2021/north", "2021-03-04T05:06:07"), ("2021/south", "2021-03-04T05:06:07")]
    assert [(f"2021/{site}", time) for site, time in read_sites_and_times(tmp_path / "videos")] == from_files
    table = tmp_path / "table.csv"
    table.write_text(
        "filepath,site,recorded\n2021/north/DCIM/a.mp4,river,2020-01-02 03:04\n2021/south/DCIM/a.mp4,hill,\ngone.mp4,,"
    )
    assert read_sites_and_times(table) == [("river", "2020-01-02T03:04:00"), ("hill", "2021-03-04T05:06:07"), ("", "")]


def test_fill_sites_strips_common_path_prefix():
    clips = [Clip("/home/me/survey/north/a.mp4"), Clip("/home/me/survey/south/2021/a.mp4")]
    assert [clip.site for clip in fill_sites(ClipTable(Path(), [], clips)).clips] == ["north", "south"]


@pytest.mark.parametrize(
    "text, expected",
    [
        ("2021-03-04T17:06:07Z", "2021-03-04T17:06:07+00:00"),
        ("2021-03-04T17:06:07.5-05:00", "2021-03-04T17:06:07-05:00"),
        ("2021-03-04 17:06:07 CST", "2021-03-04T17:06:07"),
        ("2021-03-04 17:06:07 UTC+2", "2021-03-04T17:06:07+02:00"),
        ("2021-03-04 17:06:07 EST-05:00", "2021-03-04T17:06:07-05:00"),
        ("2021/3/4 17:06", "2021-03-04T17:06:00"),
        ("04.03.2021 17:06:07", "2021-03-04T17:06:07"),
        ("04-Mar-2021 17:06:07", "2021-03-04T17:06:07"),
        ("2021-03-04", ""),
    ],
)
def test_normalize_times_parses_common_formats(text, expected):
    assert normalize_time_cells(text) == [expected]


def test_normalize_times_rejects_ambiguous_and_invalid_dates():
    assert normalize_time_cells("3/4/2021 5:06", "13/4/2021 5:06")[0] == "2021-04-03T05:06:00"
    assert normalize_time_cells("3/4/2021 5:06", "3/14/2021 5:06")[0] == "2021-03-04T05:06:00"
    with pytest.raises(InputError, match=r"t.csv:2: does '3/4/2021 5:06' begin with the day or the month"):
        normalize_time_cells("3/4/2021 5:06")
    with pytest.raises(InputError, match="begin or end with the year"):
        normalize_time_cells("21-03-04 05:06")
    for invalid_time in (
        "dusk",
        "44259.2",
        "2021-13-04 05:06",
        "2021-03-04 05:06+99:00",
        "9999-12-31 23:59",
        "4/14/2021 5:06",
    ):
        with pytest.raises(InputError, match=r"t.csv:3: .* is not a date with a time of day"):
            normalize_time_cells("13/4/2021 5:06", invalid_time)


def test_read_source_treats_scan_rows_as_whole_videos(tmp_path):
    table = tmp_path / "scan.csv"
    (tmp_path / "a.mp4").touch()

    def read_intervals(text, **options):
        table.write_text(text)
        return [clip.interval for clip in read_source(table, labelled=False, **options).table.clips]

    scan_table = "filepath,site,recorded,seconds,activity,start,end\na.mp4,,,15,0.9,2,4\nb.mp4,,,15,0,,\n"
    assert read_intervals(scan_table) == [None, None]
    assert read_intervals(scan_table, columns=dict(start="start", end="end")) == [(2, 4), None]
    assert read_intervals(scan_table + "Total,,,30,1.8,2,4\n")[0] is None
    assert read_intervals("filepath;activity;start;end\na.mp4;0,9;2;4\n") == [None]
    assert read_intervals("filepath,seconds,activity,start,end\na.mp4,2,walking,2,4\n") == [(2, 4)]
