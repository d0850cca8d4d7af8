"""The disk cache and the JPEG frame cache: keys, pixels, capacity, eviction and concurrent processes."""

import itertools
import multiprocessing
import os
import shutil
import time

import numpy as np
import pytest
from mmaction.datasets import Resize

from bgdebias import InputError, read_frames
from bgdebias.transforms import VideoDecode, VideoInit
from bgdebias.video import VideoReader, disk_cache, frame_cache, reader
from bgdebias.video.disk_cache import ARRAY_CODEC, BYTES_CODEC, JSON_CODEC, MASK_CODEC, disk_cached
from bgdebias.video.frame_cache import load_frames
from bgdebias.vision.background import load_background
from helpers.support import assert_same_run, make_clip, run_training

pytestmark = pytest.mark.filterwarnings("ignore:The cache in")


@pytest.fixture(autouse=True)
def cache_directory(tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def clips(tmp_path_factory):
    """30 different videos, which tests must not modify."""
    directory = tmp_path_factory.mktemp("clips")
    return [make_clip(directory / f"{seed}.avi", seed=seed, codec="mpeg4") for seed in range(30)]


def list_entries(cache_directory):
    return {file: file.stat().st_ino for file in cache_directory.rglob("*.entry")}


def measure_disk_usage(cache_directory):
    return sum(
        -(-file.stat().st_size // disk_cache.DISK_BLOCK_BYTES) * disk_cache.DISK_BLOCK_BYTES
        for file in list_entries(cache_directory)
    )


def forbid_decoding(monkeypatch):
    reader._read_metadata.cache_clear()
    monkeypatch.setattr(frame_cache, "VideoReader", None)
    monkeypatch.setattr(reader, "read_packet_index", None)


def load_epoch(clips, epoch):
    return [np.stack(load_frames(clip, [epoch % 12, (epoch + 5) % 12], 32).frames) for clip in clips]


def test_frame_cache_stores_whole_video_on_second_miss(tmp_path, cache_directory, monkeypatch):
    clip = make_clip(tmp_path / "a.mp4")
    first = load_frames(clip, [7, 2, 2], 32)
    (entry,) = list_entries(cache_directory)
    sparse_size = entry.stat().st_size
    second = load_frames(clip, [3], 32)
    assert entry.stat().st_size > 5 * sparse_size
    VideoInit()(dict(filename=clip))

    forbid_decoding(monkeypatch)
    all_frames = load_frames(clip, range(VideoInit()(dict(filename=clip))["total_frames"]), 32)
    np.testing.assert_array_equal(np.stack(all_frames.frames)[[7, 2, 2, 3]], [*first.frames, *second.frames])
    assert all_frames.original_shape == first.original_shape == (48, 64)
    assert all_frames.frames[0].shape == (32, 43, 3)


def test_frame_cache_stores_only_first_sample_of_long_video(tmp_path, cache_directory, monkeypatch):
    monkeypatch.setattr(frame_cache, "MAX_CACHED_FRAMES", 11)
    clips = [make_clip(tmp_path / "a.mp4")]
    assert VideoReader(clips[0]).metadata.frame_count == 12
    load_epoch(clips, 0)
    before = list_entries(cache_directory)
    load_epoch(clips, 1)
    assert list_entries(cache_directory) == before


@pytest.mark.parametrize("size, scale", [(36, (-1, 36)), (100, (-1, 48)), ((20, 50), (20, 50)), (None, (-1, 48))])
def test_video_decode_matches_upstream_resize(tmp_path, size, scale):
    clip = make_clip(tmp_path / "a.mp4")
    sample = dict(filename=clip, frame_inds=np.array([1, 9]))
    upstream = Resize(scale, keep_ratio=-1 in scale)(dict(imgs=list(read_frames(clip, [1, 9])), img_shape=(48, 64)))
    exact, cached = (VideoDecode(size, cache=use_cache)(dict(sample)) for use_cache in (False, True))
    np.testing.assert_array_equal(exact["imgs"], upstream["imgs"])
    assert exact["img_shape"] == cached["img_shape"] == upstream["img_shape"]
    assert np.abs(np.int16(cached["imgs"]) - exact["imgs"]).mean() < 5


@pytest.mark.parametrize("size", [0, (-1, 256), (1, 2, 3), 2.5, "256"])
def test_video_decode_rejects_invalid_size(size):
    with pytest.raises(ValueError, match="size must be"):
        VideoDecode(size)


def test_cache_is_invalidated_by_file_change(tmp_path):
    clip, other = (make_clip(tmp_path / f"{seed}.avi", seed=seed, codec="rawvideo") for seed in range(2))
    load_epoch([clip], 0), load_epoch([clip], 1)
    stat = clip.stat()
    clip.write_bytes(other.read_bytes())
    os.utime(clip, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    np.testing.assert_array_equal(*load_epoch([clip, other], 1))
    make_clip(clip, count=5, codec="rawvideo")
    assert VideoInit()(dict(filename=clip))["total_frames"] == 5


def test_corrupt_entry_is_recomputed(tmp_path, cache_directory):
    clip = make_clip(tmp_path / "a.mp4")

    def load_images():
        return [*load_frames(clip, range(12), 32).frames, load_background(clip, 32, compressed=True)]

    expected, rng = load_images(), np.random.default_rng(0)
    for entry in list_entries(cache_directory):
        content = entry.read_bytes()
        for start in [*range(0, 48, 4), *rng.integers(len(content), size=20)]:
            for corrupted in (
                content[:start],
                content[:start] + bytes(len(content) - start),
                content[:start] + b"\7" + content[start + 1 :],
            ):
                entry.write_bytes(corrupted)
                np.testing.assert_array_equal(load_images(), expected)


def test_cache_does_not_thrash_at_ten_times_capacity(clips, cache_directory, monkeypatch):
    expected = [load_epoch(clips, epoch) for epoch in range(4)]
    capacity = measure_disk_usage(cache_directory) / 10
    shutil.rmtree(cache_directory)
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", str(capacity / 1e9))
    monkeypatch.setattr(disk_cache, "RECOUNT_INTERVAL_SECONDS", -1)
    entries_by_epoch = []
    for epoch in range(4):
        np.testing.assert_array_equal(load_epoch(clips, epoch), expected[epoch])
        entries_by_epoch.append(list_entries(cache_directory))
    assert entries_by_epoch[1] == entries_by_epoch[2] == entries_by_epoch[3]
    assert capacity / 2 < measure_disk_usage(cache_directory) <= frame_cache.MAX_CACHE_FRACTION * capacity
    load_background(clips[0])
    assert len(list_entries(cache_directory)) == len(entries_by_epoch[3]) + 1


def test_full_cache_is_not_locked(clips, cache_directory, monkeypatch):
    clips = clips[:4]
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", str(4.1 * disk_cache.DISK_BLOCK_BYTES / 1e9))
    expected = load_epoch(clips, 0)
    monkeypatch.setattr(disk_cache, "FileLock", None)
    np.testing.assert_array_equal(load_epoch(clips, 0), expected)


def test_default_capacity_fits_ucf101(monkeypatch):
    monkeypatch.delenv("BGDEBIAS_CACHE_GB", raising=False)
    frame_count, frame_bytes = 1600 * 60 * 25, 18e3  # 1,600 minutes at 25 frames a second
    assert frame_cache.MAX_CACHE_FRACTION * disk_cache.get_cache_capacity() > 1.25 * frame_count * frame_bytes


def test_eviction_removes_only_idle_entries(clips, cache_directory, monkeypatch):
    clips = clips[:4]
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", str(4.1 * disk_cache.DISK_BLOCK_BYTES / 1e9))
    load_epoch(clips[:3], 0)
    for entry in list_entries(cache_directory):
        os.utime(entry, (0, time.time() - 2 * disk_cache.MIN_IDLE_SECONDS))
    monkeypatch.setattr(disk_cache, "RECOUNT_INTERVAL_SECONDS", -1)
    load_epoch([clips[0], clips[3]], 0)
    assert len(list_entries(cache_directory)) == 2
    forbid_decoding(monkeypatch)
    load_epoch([clips[0], clips[3]], 0)


def test_cache_leaves_minimum_free_disk_space(tmp_path, cache_directory, monkeypatch):
    usage = shutil.disk_usage(tmp_path)._replace(total=int(1e12), free=int(disk_cache.MIN_FREE_DISK_BYTES))
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    load_epoch([make_clip(tmp_path / "a.mp4")], 0)
    assert not list_entries(cache_directory)


def test_capacity_holds_across_processes(clips, cache_directory, monkeypatch):
    clips = clips[:20]
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", "0")
    expected = [load_epoch(clips, epoch) for epoch in range(6)]
    assert not cache_directory.exists()
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", "0.0002")
    with multiprocessing.get_context("fork").Pool(6) as pool:
        np.testing.assert_array_equal(pool.starmap(load_epoch, [(clips, epoch) for epoch in range(6)]), expected)
    assert 0 < measure_disk_usage(cache_directory) <= 200_000


@pytest.mark.parametrize("text", ["20GB", "-1", "nan"])
def test_invalid_capacity_is_rejected(tmp_path, monkeypatch, text):
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", text)
    with pytest.raises(InputError, match=f"BGDEBIAS_CACHE_GB.*{text}"):
        load_epoch([make_clip(tmp_path / "a.mp4")], 0)


def test_training_is_identical_with_cold_warm_and_full_cache(
    tiny_config, finished_run, tmp_path, cache_directory, monkeypatch
):
    assert_same_run(run_training(tiny_config, tmp_path / "cold"), finished_run)
    assert_same_run(run_training(tiny_config, tmp_path / "warm"), finished_run)
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", str(measure_disk_usage(cache_directory) / 10 / 1e9))
    shutil.rmtree(cache_directory)
    assert_same_run(
        run_training(tiny_config, tmp_path / "full", options=["train_dataloader.num_workers=2"]), finished_run
    )


@pytest.mark.parametrize(
    "codec, value",
    [
        (BYTES_CODEC, b"content"),
        (JSON_CODEC, False),
        (ARRAY_CODEC, np.arange(6, dtype=np.int32).reshape(3, 2)),
        (MASK_CODEC, np.arange(30).reshape(2, 3, 5) % 4 == 0),
    ],
    ids=["bytes", "json", "array", "mask"],
)
def test_disk_cached_returns_same_value_on_miss_and_hit(clips, codec, value):
    values = [value]
    load_value = disk_cached("test value", 1, codec)(lambda path: values.pop())  # A second computation would raise.
    for _ in range(2):
        np.testing.assert_array_equal(load_value(clips[0]), value, strict=True)


def test_disk_cached_key_covers_files_arguments_and_version(tmp_path, clips):
    call_counter = itertools.count()

    @disk_cached("test key", 1, JSON_CODEC, file_parameters=("path", "other_paths"), ignore=("callback",))
    def get_call_index(path, other_paths=None, size=8, callback=None):
        return next(call_counter)

    path, other_path = clips[0], make_clip(tmp_path / "other.mp4")
    assert get_call_index(path) == get_call_index(str(path), None, size=8, callback=print) == 0
    assert get_call_index(path, size=9) == 1
    assert get_call_index(path, other_path) == get_call_index(path, [other_path]) == 2
    make_clip(other_path, count=5)
    assert get_call_index(path, other_path) == 3
    get_call_index.version += 1
    assert get_call_index(path) == 4
    with pytest.raises(TypeError, match="size cannot be part of a cache key"):
        get_call_index(path, size=np.arange(3))


def test_cache_versions_have_unique_names():
    versions = disk_cache.get_cache_versions()
    assert len(dict(versions)) == len(versions)
    assert dict(versions)["frame times"] == reader.FRAME_TIMES_VERSION
