"""Property tests on seeded random inputs."""

import csv
import io
from pathlib import Path

import numpy as np
import pytest

from bgdebias import InputError, read_frames, temporal_median
from bgdebias.data import Clip, ClipTable, ensure_split, read_table, split_clips, split_holdout, write_table
from bgdebias.data.readers.annotation_lists import read_single_label_list
from bgdebias.video import VideoReader, decoder, write_video
from bgdebias.vision.median import compute_streaming_median
from helpers.support import make_moving_frames

WORDS = ["walk", "é ü", "猿", "a,b", "x;y", "it's", "[1]", "=cmd", "-3 dB", "7", "cam 12", "v.2", "a&b", "@home"]


@pytest.fixture(params=range(25))
def rng(request):
    return np.random.default_rng(request.param)


def pick_random(rng, *choices):
    return choices[rng.integers(len(choices))]


def test_temporal_and_streaming_median_match_numpy(rng):
    count = pick_random(rng, rng.integers(1, 12), rng.integers(250, 262), rng.integers(1, 600))
    intensities = rng.choice(256, pick_random(rng, 1, 2, 5, 256), replace=False).astype(
        np.uint8
    )  # Few distinct values give many ties.
    frames = rng.choice(intensities, (count, *rng.integers(1, 45, 2), 3))
    expected = np.median(frames, axis=0).astype(np.uint8)
    np.testing.assert_array_equal(temporal_median(frames), expected)
    np.testing.assert_array_equal(compute_streaming_median(lambda: iter(frames), count + rng.integers(300)), expected)


def test_read_frames_matches_sequential_decode(rng, tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "MAX_DEMUX_GAP_PACKETS", pick_random(rng, 0, 8, 256))
    codec, suffix = pick_random(
        rng,
        *(("libx264", suffix) for suffix in (".mp4", ".mkv", ".avi")),
        *(("mpeg4", suffix) for suffix in (".mp4", ".avi")),
        ("libvpx-vp9", ".webm"),
        ("mpeg2video", ".mkv"),
    )
    options = dict(g=str(rng.integers(1, 40)), bf=str(rng.integers(4)))
    x264_parameters = f"open-gop={rng.integers(2)}:b-pyramid={pick_random(rng, 'none', 'normal')}"
    options |= {"libx264": {"x264-params": x264_parameters}, "libvpx-vp9": {"deadline": "realtime"}}.get(codec, {})
    count, video = int(rng.integers(1, 120)), tmp_path / f"clip{suffix}"
    write_video(video, make_moving_frames(count, seed=int(rng.integers(99))), codec=codec, options=options)
    original = np.stack(list(VideoReader(video).iter_frames()))
    assert VideoReader(video).metadata.frame_count == len(original) == count
    for size in (1, 3, 8):
        indices = rng.integers(-count, count, size)
        np.testing.assert_array_equal(read_frames(video, indices), original[indices])


@pytest.mark.parametrize("codec, suffix", [("libx264", ".mp4"), ("libx264", ".mkv"), ("libx265", ".mp4")])
def test_read_frames_does_not_seek_to_intra_refresh_frames(tmp_path, codec, suffix):
    """Low-latency encoders mark such frames as keyframes, although the image is complete only later."""
    scene = np.random.default_rng(0).integers(0, 255, (12, 60, 3), np.uint8).repeat(8, axis=0).repeat(8, axis=1)
    frames = np.stack([scene[:, 2 * time :][:, :160] for time in range(150)])
    options = {f"{codec[3:]}-params": "intra-refresh=1:keyint=20:bframes=0:log-level=none"}
    write_video(video := tmp_path / f"clip{suffix}", frames, codec=codec, options=options)
    original = np.stack(list(VideoReader(video).iter_frames()))
    assert [n for n in range(150) if not np.array_equal(read_frames(video, [n])[0], original[n])] == []


def make_random_table(rng):
    classes = list(rng.choice(WORDS, rng.integers(2, 6), replace=False).tolist())
    cameras, pairs = int(rng.integers(4, 15)), []
    for n in range(rng.integers(3 * cameras, 90)):
        camera = n % cameras if n < 3 * cameras else int(rng.zipf(1.5) % cameras)
        labels = {n % len(classes), *rng.choice(len(classes), rng.integers(2)).tolist()}
        background = pick_random(rng, "", f"site {camera}/empty.mp4")
        pairs.append(
            Clip(
                f"{pick_random(rng, *WORDS)}/{n}.MP4",
                tuple(sorted(labels)),
                camera=f"site {camera}",
                background=background,
            )
        )
    return ClipTable(Path(), classes, pairs)


@pytest.mark.parametrize("view", ["disjoint", "overlap"])
def test_split_clips_keeps_view_invariants_in_any_row_order(rng, view):
    table, fractions = make_random_table(rng), dict(train=0.6, val=0.2, test=0.2)
    split_table = split_clips(table, view, fractions)
    assert [pair._replace(split="") for pair in split_table.clips] == table.clips
    cameras = [{pair.camera for pair in split_table.get_split_clips(split)} for split in fractions]
    assert all(cameras)
    assert {n for pair in split_table.get_split_clips("train") for n in pair.labels} == set(range(len(table.classes)))
    assert (
        sum(map(len, cameras)) == len(set.union(*cameras)) if view == "disjoint" else cameras[0] >= set.union(*cameras)
    )
    shuffled = ClipTable(Path(), table.classes, [table.clips[n] for n in rng.permutation(len(table.clips))])
    assert sorted(split_clips(shuffled, view, fractions).clips) == sorted(split_table.clips)


def test_ensure_split_and_holdout_keep_cameras_disjoint(rng):
    table, _ = ensure_split(make_random_table(rng), seed=int(rng.integers(99)))
    assert table.get_split_clips("test")
    assert {p.camera for p in table.get_split_clips("train")}.isdisjoint(
        p.camera for p in table.get_split_clips("test")
    )
    videos = [Clip(p.path, (0,), camera=p.camera) for p in table.clips]
    kept, held_out = split_holdout(videos, rng.uniform(0.05, 0.95))
    assert kept
    assert held_out
    assert sorted(kept + held_out) == sorted(videos)
    assert {video.camera for video in kept}.isdisjoint(video.camera for video in held_out)


def simulate_saved_file(rng, lines):
    """Encode `lines` with a random choice of the changes that editors and spreadsheets make to a file."""
    lines = [*pick_random(rng, [], ["Field notes"], ["Season 2024", ""], ["UCF101 split 1"]), *lines]
    lines = [piece for line in lines for piece in [line + pick_random(rng, "", "  ")] + [""] * (rng.random() < 0.1)]
    return (
        pick_random(rng, "", "\ufeff") + pick_random(rng, "\n", "\r\n").join(lines + pick_random(rng, [], [""]))
    ).encode()


def test_annotation_list_is_read_in_any_formatting(rng, tmp_path):
    videos = [
        (f"{pick_random(rng, *WORDS)}/{pick_random(rng, *WORDS)} {n}.AVI", int(rng.integers(400))) for n in range(20)
    ]
    separator, slash = pick_random(rng, " ", "\t", ",", ";"), pick_random(rng, "/", "\\")
    lines = [f"{name.replace('/', slash)}{separator}{label}" for name, label in videos]
    (tmp_path / "list.txt").write_bytes(
        simulate_saved_file(rng, pick_random(rng, [], [f"path{separator}label"]) + lines)
    )
    assert [(video.name, video.label) for video in read_single_label_list(tmp_path / "list.txt")] == videos


def summarize_table(table):
    return {p.path: ({table.classes[n] for n in p.labels}, p.camera, p.background) for p in table.clips}


def test_table_round_trips_and_is_read_in_any_formatting(rng, tmp_path):
    table = make_random_table(rng)
    write_table(tmp_path / "ours.csv", table)
    assert summarize_table(read_table(tmp_path / "ours.csv")) == summarize_table(table)

    table = ClipTable(Path(), [f"class {n}" for n in range(len(table.classes))], table.clips)
    label_format, slash = pick_random(rng, "rows", "list", "columns"), pick_random(rng, "/", "\\")
    rows = [
        [
            pick_random(rng, "filepath", "File", "FG"),
            "Site",
            "bg",
            *(table.classes if label_format == "columns" else ["Label"]),
        ]
    ]
    for pair in table.clips:
        names = [table.classes[label] for label in pair.labels]
        flags = [int(name in names) for name in table.classes]
        for labels in dict(rows=[[name] for name in names], list=[["|".join(names)]], columns=[flags])[label_format]:
            rows.append([pair.path.replace("/", slash), pair.camera, pair.background, *labels])
    order, text = rng.permutation(len(rows[0])), io.StringIO()
    csv.writer(text, delimiter=pick_random(rng, ",", ";", "\t")).writerows([row[n] for n in order] for row in rows)
    (tmp_path / "theirs.csv").write_bytes(simulate_saved_file(rng, text.getvalue().splitlines()))
    assert summarize_table(read_table(tmp_path / "theirs.csv")) == summarize_table(table)


@pytest.mark.parametrize("read", [read_table, read_single_label_list])
def test_corrupt_table_is_read_or_rejected_with_file_name(rng, tmp_path, read):
    file = tmp_path / "labels.csv"
    write_table(file, make_random_table(rng))
    original = file.read_bytes() if read is read_table else b"a/b.mp4 0\nc d.avi 12\n"
    for _ in range(40):
        content = bytearray(original)
        for position in rng.integers(len(content), size=3):
            content[position] = pick_random(rng, *b'",;\n\r\t\0 -[]|\xff9')
        file.write_bytes(content[: rng.integers(len(content)) if rng.random() < 0.3 else None])
        try:
            assert read(file)
        except InputError as error:
            assert "labels.csv" in str(error)
