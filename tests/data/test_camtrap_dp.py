"""Matching the observations of a Camtrap DP package to its videos."""

import pytest

from bgdebias import InputError
from bgdebias.data import read_source
from bgdebias.data.readers import camtrap_dp
from helpers.annotation_files import (
    FOX,
    format_timestamp,
    make_camtrap_observation,
    write_camtrap_package,
)
from helpers.support import make_clip


def read_labels(directory, **options):
    table = read_source(directory, **options).table
    return {clip.path.removesuffix(".mp4"): table.get_class_names(clip) for clip in table.clips}


@pytest.mark.parametrize(
    "observations, expected",
    [
        ([make_camtrap_observation(end=40), make_camtrap_observation("blank", media="b")], ["blank"]),
        (
            [
                make_camtrap_observation(media="b", method="machine"),
                make_camtrap_observation(media="b", name="Meles meles"),
            ],
            ["Meles meles"],
        ),
        ([make_camtrap_observation("blank", media="b", method="machine"), make_camtrap_observation(end=40)], [FOX]),
        (
            [make_camtrap_observation("unclassified", media="b"), make_camtrap_observation("blank", start=30, end=30)],
            ["blank"],
        ),
        ([make_camtrap_observation("unclassified", media="b")], None),
        ([make_camtrap_observation("unknown", media="b"), make_camtrap_observation("blank", media="b")], None),
        ([make_camtrap_observation(media="b"), make_camtrap_observation("blank", media="b")], [FOX]),
        ([make_camtrap_observation("vehicle", media="b")], ["vehicle"]),
    ],
)
def test_labels_prefer_human_and_media_level_observations(tmp_path, observations, expected):
    write_camtrap_package(tmp_path, dict(a=0, b=30), [make_camtrap_observation(media="a"), *observations])
    assert read_labels(tmp_path).get("b") == expected


@pytest.mark.parametrize("start, expected", [(5, [FOX]), (25, None)])
def test_event_includes_video_that_is_recording_at_its_start(tmp_path, start, expected):
    write_camtrap_package(
        tmp_path,
        dict(a=0, b=60),
        [make_camtrap_observation(start=start, end=start + 4), make_camtrap_observation("blank", media="b")],
    )
    make_clip(tmp_path / "a.mp4", count=20, fps=1)
    assert read_labels(tmp_path).get("a") == expected


def test_label_column_is_chosen_by_majority(tmp_path):
    starts = dict(a=0, b=60, c=120)
    write_camtrap_package(
        tmp_path,
        starts,
        [
            make_camtrap_observation(media="a", behavior="grazing"),
            make_camtrap_observation(media="b"),
            make_camtrap_observation(media="c"),
        ],
    )
    assert read_labels(tmp_path) == dict(a=[FOX], b=[FOX], c=[FOX])
    assert read_labels(tmp_path, columns=dict(labels="behavior")) == dict(a=["grazing"])
    write_camtrap_package(
        tmp_path,
        starts,
        [
            make_camtrap_observation(media="a", behavior="grazing"),
            make_camtrap_observation(media="b", behavior="run|call"),
        ],
    )
    assert read_labels(tmp_path) == dict(a=["grazing"], b=["call", "run"])


def test_url_video_is_found_by_file_name(tmp_path):
    write_camtrap_package(
        tmp_path, dict(a=0), [make_camtrap_observation(media="a")], path="https://media.invalid/{}/file"
    )
    (tmp_path / "media").mkdir()
    (tmp_path / "a.mp4").rename(tmp_path / "media/a.mp4")
    assert read_labels(tmp_path) == {"media/a": [FOX]}
    (tmp_path / "media/a.mp4").unlink()
    with pytest.raises(InputError, match=r"media\.csv:2: .*a\.mp4 is missing"):
        read_source(tmp_path)


def test_unlabeled_package_keeps_sites_and_times(tmp_path):
    write_camtrap_package(tmp_path, dict(a=0), [])
    (tmp_path / "unlisted.mp4").touch()
    clips = read_source(tmp_path, labelled=False).table.clips
    assert [(clip.path, clip.site, clip.time) for clip in clips] == [
        ("a.mp4", "ridge", format_timestamp(0)),
        ("unlisted.mp4", "", ""),
    ]


def test_event_matching_parses_each_timestamp_once(tmp_path, monkeypatch):
    starts = {f"v{n}": 10 * n for n in range(200)}
    write_camtrap_package(
        tmp_path, starts, [make_camtrap_observation(start=start, end=start + 5) for start in starts.values()]
    )
    parsed, seconds = [], camtrap_dp.Record.parse_timestamp
    monkeypatch.setattr(camtrap_dp.Record, "parse_timestamp", lambda *call: parsed.append(1) or seconds(*call))
    assert len(read_labels(tmp_path)) == 200
    assert len(parsed) == 3 * 200
