"""Hashes that checkpoints store, and splits that resumed runs reproduce. The values come from release 0.1.0."""

from pathlib import Path

import pytest

from bgdebias.data import BENCHMARKS, Clip, ClipTable, Interval, split_clips, training_record
from bgdebias.data.splits import get_split_fractions
from bgdebias.utils.files import hash_value
from helpers.support import REAL_DATA_DIRECTORY, needs_real_data

CLIPS = [
    Clip("b/é 1.mp4", (2, 3), camera="Cam 1", background="e.mp4", split="train", time="noon", origin="x:1"),
    Clip("A/v_A_g08_c01.avi", (0,), mask="m.png", boxes="b.json", skip=True, split="train", origin="x:2"),
    Clip("it's.mp4"),
]


def test_clip_list_hashes_are_stable():
    assert training_record.hash_task_clips(CLIPS) == "b1d615a88d078a42"
    assert training_record.hash_clip_set(CLIPS) == "c990d49acdcb1ed8"
    assert training_record.hash_pairs([CLIPS[0], CLIPS[1]._replace(camera="7"), CLIPS[2]]) == "a337c7a5952bdc1c"


def test_site_ids_and_sample_seeds_are_stable():
    assert [training_record.compute_site_id_v1(clip) for clip in CLIPS] == [39502832326504636, 710065824125654408, 0]
    assert training_record.hash_to_int((0, "a.mp4")) == 79936076233864271


def test_clip_fingerprints_are_stable(tmp_path):
    video = tmp_path / "a.mp4"
    video.write_bytes(bytes(range(256)) * 100)
    assert training_record.compute_clip_fingerprint(video) == "7a590c989d7e314f"
    segment_fingerprint = training_record.compute_clip_fingerprint(video, Interval(1, 2.5))
    assert segment_fingerprint == "7a590c989d7e314f@1.0-2.5"
    assert training_record.get_video_fingerprint(segment_fingerprint) == "7a590c989d7e314f"


@pytest.mark.parametrize(
    "function", [training_record.hash_task_clips, training_record.hash_clip_set, training_record.hash_pairs]
)
def test_clip_list_hashes_depend_on_interval(function):
    intervals = [None, Interval(1, 2), Interval(1, 3)]
    assert len({function([Clip("a.mp4", (0,), interval)]) for interval in intervals}) == 3


@pytest.mark.parametrize("view, expected", [("disjoint", "b131c4f369f22b51"), ("overlap", "5e6999001e3e8212")])
def test_split_clips_is_stable(view, expected):
    clips = [
        Clip(f"{site}/{n}.mp4", ((site * n + n // 2) % 3,), camera=f"site {site}")
        for site in range(20)
        for n in range(4 + site % 3)
    ]
    split_table = split_clips(ClipTable(Path(), list("abc"), clips), view, dict(train=0.7, val=0.1, test=0.2))
    assert hash_value([clip.split for clip in split_table.clips]) == expected


@needs_real_data
def test_ucf9_training_rows_are_stable_in_each_view():
    table = BENCHMARKS["ucf101"](REAL_DATA_DIRECTORY / "ucf9").read_all_splits()
    overlap = split_clips(table, "overlap", get_split_fractions(table))
    held_out = split_clips(table.replace_clips(table.get_split_clips("train")), "disjoint", dict(train=0.8, val=0.2))
    hashes = [training_record.hash_pairs(view.get_split_clips("train")) for view in (table, overlap, held_out)]
    assert hashes == ["e9f9da8b5740c2b1", "6ddd873a584458d8", "33832ea6e7e18168"]
