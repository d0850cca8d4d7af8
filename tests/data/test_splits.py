"""Grouped splits: no site and no recording occurs in two splits."""

from pathlib import Path

import numpy as np
import pytest

from bgdebias import InputError
from bgdebias.data import Clip, ClipTable, Interval, ensure_split, find_groups, split_clips, split_holdout


def make_table(clips):
    return ClipTable(Path(), [str(label) for label in range(1 + max(clip.label for clip in clips))], clips)


def count_splits_per_key(table, key):
    """Return the set of the numbers of splits in which each value of `key` occurs."""
    splits_by_key = {}
    for clip in table.clips:
        splits_by_key.setdefault(key(clip), set()).add(clip.split)
    return {len(splits) for splits in splits_by_key.values()}


@pytest.mark.parametrize("seed", range(3))
def test_ensure_split_keeps_cameras_of_a_site_together(seed):
    clips = [Clip(f"{n}.mp4", (n % 2,), site=f"site {n // 10}", camera=f"cam {n // 2}") for n in range(30)]
    table, _ = ensure_split(make_table(clips), seed)
    assert count_splits_per_key(table, lambda clip: clip.site) == {1}
    assert len(table.get_split_clips("test")) == 10


@pytest.mark.parametrize(
    "one, other",
    [
        (Clip("a.mp4", camera="Site 0"), Clip("b.mp4", camera="site_0")),
        (Clip("a.mp4", camera="Cam1"), Clip("b.mp4", camera="cam 01")),
        (Clip("a.mp4", site="north", camera="7"), Clip("b.mp4", camera="7")),
        (Clip("x/a.AVI"), Clip("x/a.mp4")),
        (Clip("a.mp4", interval=Interval(0, 1)), Clip("a.mp4", interval=Interval(1, 2))),
        (Clip("a.mp4", background="b.mp4"), Clip("b.mp4")),
    ],
)
def test_find_groups_links_clips_of_one_scene(one, other):
    first, second, third = find_groups([one, other, Clip("y/a.mp4", camera="Site 10")])
    assert first == second != third


def test_find_groups_separates_equal_camera_names_at_two_sites():
    assert find_groups([Clip("a.mp4", site="n", camera="A"), Clip("b.mp4", site="s", camera="A")]) == ["n", "s"]


def test_split_holdout_normalizes_camera_names():
    clips = [Clip(f"{camera}.mp4", (0,), camera=camera) for camera in ("Cam0", "Cam1", "cam1")]
    kept, held_out = split_holdout(clips, 0.3)
    assert (kept, held_out) == (clips[:1], clips[1:])


def make_long_tailed_table(seed):
    """Make 2,000 clips of 50 classes at 30 cameras. Each rare class occurs at only a few cameras."""
    rng = np.random.default_rng(seed)
    weights = 1 / np.arange(1, 51) ** 1.5
    camera_weights = rng.lognormal(0, 0.7, 30)
    cameras_by_class = [rng.choice(30, max(1, 30 // (1 + label // 2)), replace=False) for label in range(50)]
    clips = []
    for n, label in enumerate([*range(50), *rng.choice(50, 1950, p=weights / weights.sum()).tolist()]):
        camera = rng.choice(
            cameras_by_class[label],
            p=camera_weights[cameras_by_class[label]] / camera_weights[cameras_by_class[label]].sum(),
        )
        clips.append(Clip(f"{n}.mp4", (label,), camera=f"cam{camera}"))
    return make_table(clips)


@pytest.mark.parametrize("seed", range(5))
def test_ensure_split_covers_long_tailed_classes_at_target_size(seed):
    table, _ = ensure_split(make_long_tailed_table(seed))
    assert {clip.label for clip in table.get_split_clips("train")} == set(range(50))
    assert len(table.get_split_clips("test")) / 2000 == pytest.approx(0.2, abs=0.06)
    assert count_splits_per_key(table, lambda clip: clip.camera) == {1}


def test_ensure_split_keeps_single_site_classes_in_training():
    sites = dict(a=[0, 1, 2, 3, 4], b=[0, 1, 2, 3, 5], c=[0, 1])
    clips = [Clip(f"{site}{label}.mp4", (label,), camera=site) for site, labels in sites.items() for label in labels]
    table, _ = ensure_split(make_table(clips))
    assert {clip.camera for clip in table.get_split_clips("test")} == {"c"}


def make_segments(**fields):
    return [Clip(f"{n // 4}.mp4", (n % 2,), Interval(n, n + 1), **fields) for n in range(20)]


@pytest.mark.parametrize("fields", [{}, dict(site="room", camera="ceiling")])
def test_splits_keep_segments_of_a_recording_together(fields):
    table, _ = ensure_split(make_table(make_segments(**fields)))
    assert len(table.get_split_clips("test")) == 4
    assert count_splits_per_key(table, lambda clip: clip.path) == {1}
    overlap = split_clips(make_table(make_segments(**fields)), "overlap", dict(train=0.6, test=0.4))
    assert count_splits_per_key(overlap, lambda clip: clip.path) == {1}


@pytest.mark.parametrize("test_clip", [Clip("a.mp4", (0,), Interval(5, 6)), Clip("a.avi", (0,))])
def test_ensure_split_rejects_recording_in_two_splits(test_clip):
    clips = [Clip("a.mp4", (0,), Interval(0, 1), split="train"), test_clip._replace(split="test")]
    with pytest.raises(InputError, match="Assign each recording to one split"):
        ensure_split(make_table(clips))


def test_ensure_split_falls_back_to_cameras_for_single_site():
    table, notes = ensure_split(make_table([Clip(f"{n}.mp4", (0,), site="park", camera=str(n % 5)) for n in range(20)]))
    assert count_splits_per_key(table, lambda clip: clip.camera) == {1}
    assert "only one site" in notes[0]


def test_ensure_split_uses_inferred_sites_without_storing_them():
    clips = [Clip(f"{n}.mp4", (n % 2,)) for n in range(20)]
    inferred_sites = {clip.path: str(n // 4) for n, clip in enumerate(clips)}
    table, _ = ensure_split(make_table(clips), inferred_sites=inferred_sites)
    assert count_splits_per_key(table, lambda clip: inferred_sites[clip.path]) == {1}
    assert [clip._replace(split="") for clip in table.clips] == clips


def test_ensure_split_ignores_inferred_sites_that_leave_a_class_untrained():
    clips = [Clip(f"{n}.mp4", (n % 2,)) for n in range(20)]
    table, notes = ensure_split(make_table(clips), inferred_sites={clip.path: str(clip.label) for clip in clips})
    assert {clip.label for clip in table.get_split_clips("test")} == {0, 1}
    assert "scenes may be shared" in notes[0]
