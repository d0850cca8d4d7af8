"""Background estimation from video files, its disk cache, and its estimation around a known actor."""

import os

import numpy as np
import pytest

from bgdebias import extract_background, read_frames
from bgdebias.video.reader import stack_frames
from bgdebias.vision import background
from bgdebias.vision.background import estimate_background, load_background
from helpers.support import make_clip


def compute_video_median(path):
    return np.median(read_frames(path), axis=0).astype(np.uint8)


@pytest.fixture
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def test_extract_background_streams_a_large_video(tmp_path, monkeypatch):
    clip = make_clip(tmp_path / "a.mp4", count=30)
    expected = compute_video_median(clip)
    np.testing.assert_array_equal(extract_background(clip), expected)
    monkeypatch.setattr(background, "MAX_BYTES_IN_MEMORY", 0)
    monkeypatch.setattr(background, "temporal_median", None)
    np.testing.assert_array_equal(extract_background(clip), expected)


def test_load_background_hit_equals_miss_without_decoding(tmp_path, cache_directory, monkeypatch):
    clip = make_clip(tmp_path / "a.mp4")
    miss = load_background(clip)
    monkeypatch.setattr(background, "extract_background", None)
    np.testing.assert_array_equal(load_background(clip), miss)
    np.testing.assert_array_equal(miss, compute_video_median(clip))


def test_load_background_distinguishes_videos_with_one_base_name(tmp_path, cache_directory):
    for seed in range(2):
        clip = make_clip(tmp_path / f"camera {seed}/PICT0026.AVI", seed=seed, codec="mpeg4")
        np.testing.assert_array_equal(load_background(clip), extract_background(clip))


def test_load_background_detects_a_replaced_video_with_equal_size_and_mtime(tmp_path, cache_directory):
    clip, replacement = (make_clip(tmp_path / f"{seed}.avi", seed=seed, codec="rawvideo") for seed in range(2))
    original_background, stat = load_background(clip), clip.stat()
    assert replacement.stat().st_size == stat.st_size
    clip.write_bytes(replacement.read_bytes())
    os.utime(clip, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert not np.array_equal(load_background(clip), original_background)
    np.testing.assert_array_equal(load_background(clip), extract_background(replacement))


@pytest.mark.parametrize("kept_fraction", [0, 0.5])
def test_load_background_recomputes_a_truncated_entry(tmp_path, cache_directory, kept_fraction):
    clip = make_clip(tmp_path / "a.mp4")
    expected = load_background(clip)
    (entry,) = cache_directory.rglob("*.entry")
    content = entry.read_bytes()
    entry.write_bytes(content[: int(kept_fraction * len(content))])
    np.testing.assert_array_equal(load_background(clip), expected)
    assert entry.read_bytes() == content


def test_load_background_warns_if_the_cache_is_unwritable(tmp_path, cache_directory):
    cache_directory.write_text("a file in place of the directory")
    clip = make_clip(tmp_path / "a.mp4")
    with pytest.warns(UserWarning, match="not cached"):
        np.testing.assert_array_equal(load_background(clip), extract_background(clip))


@pytest.mark.parametrize("expected_count", [1, 4, 5, 9])
def test_stack_frames_accepts_a_wrong_expected_count(expected_count):
    frames = np.arange(5 * 6, dtype=np.uint8).reshape(5, 2, 3)
    np.testing.assert_array_equal(stack_frames(iter(frames), expected_count), frames)


def test_estimate_background_has_finite_errors_if_nearly_all_pixels_are_excluded():
    frames = np.random.default_rng(0).integers(0, 255, (4, 24, 24, 3), np.uint8)
    exclude_masks = np.ones((4, 24, 24), bool)
    exclude_masks[:, 0, 0] = False
    assert np.isfinite(estimate_background(frames, exclude_masks, min_visible_fraction=0.5).errors).all()
