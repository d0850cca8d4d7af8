"""Conversion of recording times to local time, and the cases in which the local hour is unknown."""

import doctest
from pathlib import Path

import av
import numpy as np
import pytest

from bgdebias import InputError
from bgdebias.bouts.detection import Recording
from bgdebias.bouts.time_budget import compute_time_budgets
from bgdebias.data import Clip, ClipTable, fill_sites_and_times, metadata
from bgdebias.data.clips import UNKNOWN_TIME
from bgdebias.video.container import read_creation_time
from helpers.metadata import normalize_time_cells


def write_tagged_video(path, creation_time, *other_tags):
    """Write 4 s of video."""
    with av.open(str(path), "w", options={"movflags": "use_metadata_tags"}) as container:
        container.metadata.update(dict.fromkeys(other_tags, "1"), creation_time=creation_time)
        stream = container.add_stream("mpeg4", 1, width=16, height=16)
        for _ in range(4):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(np.zeros((16, 16, 3), np.uint8), format="rgb24")))
        container.mux(stream.encode())
    return path


def compute_effort_by_hour(time, seconds=1, timezone=None, utc_offset=None, clock_timezone=None):
    zones = metadata.parse_time_zones(timezone, utc_offset, clock_timezone)
    table, (note,) = metadata.convert_to_local_times(ClipTable(Path(), [], [Clip("a.mp4", time=time)]), zones)
    budgets = compute_time_budgets([Recording(table.clips[0], "a.mp4", seconds, [], time_zone=zones.local)])
    return {cell.hour: budget.effort_seconds for cell, budget in budgets.items()}, note


@pytest.mark.parametrize("tag", ["com.android.version", "com.android.capture.fps", "com.samsung.android.utc_offset"])
def test_file_time_treats_android_tag_as_end_in_utc(tmp_path, tag):
    video = write_tagged_video(tmp_path / "a.mp4", "2025-06-01T23:00:02Z", tag)
    assert read_creation_time(video).isoformat() == "2025-06-01T22:59:58+00:00"


@pytest.mark.parametrize(
    "stems",
    [("GX010042", "GX020042", "GX030042"), ("GOPR0042", "GP010042", "GP020042"), [f"DJI_0042_00{n}" for n in "123"]],
)
def test_file_time_offsets_consecutive_chapters(tmp_path, stems):
    videos = [write_tagged_video(tmp_path / f"{stem}.MP4", "2025-06-01T09:59:56Z") for stem in stems]
    assert [f"{read_creation_time(video):%X}" for video in videos] == ["09:59:56", "10:00:00", "10:00:04"]
    videos[1].unlink()
    assert read_creation_time(videos[2]) is None
    write_tagged_video(videos[2], "2025-06-01T10:17:00Z")
    assert f"{read_creation_time(videos[2]):%X}" == "10:17:00"


@pytest.mark.parametrize("time", ["2000-01-01T00:03:00", "2000-01-20T14:03:00", "2017-01-01T00:00:00"])
def test_time_of_reset_clock_is_cleared(tmp_path, time):
    assert read_creation_time(write_tagged_video(tmp_path / "a.mp4", f"{time}Z")) is None
    assert normalize_time_cells(time, "2025-01-01 00:03") == ["", "2025-01-01T00:03:00"]


def test_normalize_times_clears_dates_padded_with_midnight():
    assert normalize_time_cells("2025-05-08 00:00:00", "2025-05-09 00:00:00") == ["", ""]
    assert normalize_time_cells("2025-05-08 00:00:00", "2025-05-09 00:01:00")[0] == "2025-05-08T00:00:00"


def test_fill_sites_and_times_keeps_unknown_time(tmp_path):
    write_tagged_video(tmp_path / "a.mp4", "2025-06-01T09:59:56Z")
    (clip,) = fill_sites_and_times(ClipTable(tmp_path, [], [Clip("a.mp4", time=UNKNOWN_TIME)])).clips
    assert Recording(clip, "a.mp4", 4, []).get_local_time(0) is None


@pytest.mark.parametrize(
    "time, options, expected_hour, expected_note",
    [
        ("2025-07-01T12:30:00+00:00", dict(timezone="Europe/Berlin"), 14, "given in Europe/Berlin"),
        ("2025-01-15T12:30:00+00:00", dict(timezone="Europe/Berlin"), 13, "given in Europe/Berlin"),
        ("2025-07-01T12:30:00+01:00", dict(timezone="Europe/Berlin"), 13, "given in Europe/Berlin"),
        ("2025-07-01T12:30:00+00:00", dict(utc_offset=5.5), 18, "given in UTC+05:30"),
        ("2025-07-01T12:30:00+00:00", dict(utc_offset=0), 12, "given in UTC"),
        ("2025-07-01T12:30:00+02:00", dict(utc_offset=9), 12, "given in UTC+02:00"),
        ("2025-07-01T12:30:00+00:00", {}, None, "local hour is unknown"),
        ("2025-07-01T12:30:00", {}, 12, "read as local time"),
        ("2025-07-01T12:30:00", dict(timezone="America/Denver"), 12, "read as local time in America/Denver"),
        ("2025-07-01T12:30:00", dict(timezone="America/Denver", clock_timezone="UTC"), 6, "read as UTC,"),
        ("2025-07-01T12:30:00", dict(timezone="America/Denver", clock_timezone="UTC-7"), 13, "read as UTC-07:00"),
    ],
)
def test_convert_to_local_times_gives_local_hour_and_note(time, options, expected_hour, expected_note):
    effort, note = compute_effort_by_hour(time, **options)
    assert effort == {expected_hour: 1}
    assert expected_note in note


def test_budget_follows_daylight_saving_transition():
    assert compute_effort_by_hour("2025-03-30T01:59:00", 180, "Europe/Berlin")[0] == {1: 60, 3: 120}
    assert doctest.testmod(metadata).failed == 0


@pytest.mark.parametrize(
    "arguments, message",
    [
        (("Mars/Olympus", None, None), "IANA name"),
        (("Europe", None, None), "IANA name"),
        (("UTC+30", None, None), "hours from"),
        (("UTC", 1, None), "not both"),
        ((None, None, "UTC"), "needs --timezone"),
    ],
)
def test_parse_time_zones_rejects_invalid_options(arguments, message):
    with pytest.raises(InputError, match=message):
        metadata.parse_time_zones(*arguments)
