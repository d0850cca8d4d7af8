"""Preloading: within `cache_decoded_frames`, all reads of a video share one decode."""

import gc
from concurrent.futures import ThreadPoolExecutor

import av
import numpy as np
import pytest

from bgdebias import VideoError, read_frames
from bgdebias.inference import ClipReader
from bgdebias.video import VideoReader, decoder, reader
from bgdebias.video.fingerprint import get_file_state
from bgdebias.video.reader import cache_decoded_frames
from bgdebias.vision import background_subtraction, camera_motion
from bgdebias.vision.frame_selection import select_active_frames
from helpers.support import REAL_DATA_DIRECTORY, make_clip, needs_real_data
from helpers.videos import ENCODINGS

FRAME_BYTES = 48 * 64 * 3 // 2


@pytest.fixture
def decoded_packets(monkeypatch):
    """The packet index of each frame that is decoded."""
    packet_indices, original_decode = [], decoder.Decoder.decode

    def decode_and_record(self, packets):
        for frame in original_decode(self, packets):
            packet_indices.append(frame.pts)
            yield frame

    monkeypatch.setattr(decoder.Decoder, "decode", decode_and_record)
    return packet_indices


def is_preloaded(clip):
    return get_file_state(clip) in (reader._preloaded_videos.get() or {})


def assert_preloaded_frames_are_exact(clip):
    indices = [VideoReader(clip).metadata.frame_count - 1, 1, 2, 1]
    frames, thumbnails = read_frames(clip, indices), VideoReader(clip).get_frames_at(indices, short_side=24)
    with cache_decoded_frames():
        VideoReader(clip).preload_frames()
        assert is_preloaded(clip)
        np.testing.assert_array_equal(VideoReader(clip).get_frames_at(indices, short_side=24), thumbnails, strict=True)
        read_frames(clip, indices)[:] = 0  # Modifying a result must not affect the next read.
        np.testing.assert_array_equal(read_frames(clip, indices), frames, strict=True)


@pytest.mark.parametrize("name", ENCODINGS)
def test_preloaded_frames_are_exact(tmp_path, name):
    assert_preloaded_frames_are_exact(make_clip(tmp_path / name, count=20, **ENCODINGS[name]))


@needs_real_data
@pytest.mark.parametrize("name", ["hmdb_seek.avi", "no_frame_count.ASF", "pixel_format_changes.avi", "rotated_90.mov"])
def test_preloaded_frames_are_exact_on_irregular_real_files(name):
    assert_preloaded_frames_are_exact(REAL_DATA_DIRECTORY / "clips/awkward" / name)


@pytest.mark.parametrize("count", [50, 250], ids=["short", "long"])
def test_clip_reader_decodes_clip_once(tmp_path, decoded_packets, count):
    clip = make_clip(tmp_path / "a.mp4", count=count, options={"g": "100"})
    steps = [
        dict(type="mmaction.VideoInit"),
        dict(type="mmaction.SampleActiveFrames", clip_len=1, num_clips=32, test_mode=True),
        dict(type="mmaction.VideoDecode", cache=False),
    ]
    sample = ClipReader(steps)(dict(filename=str(clip), start_index=0))
    assert sorted(decoded_packets) == [0, *range(count)]  # Reading the metadata decodes frame 0.
    np.testing.assert_array_equal(sample["imgs"], read_frames(clip, sample["frame_inds"]))


def test_frame_selection_does_not_preload_for_window(tmp_path):
    clip = make_clip(tmp_path / "a.mp4", count=100)
    with cache_decoded_frames():
        select_active_frames(clip, range(25))
        assert not is_preloaded(clip)


@pytest.mark.parametrize(
    "count, encoding",
    [(61, {}), (40, dict(pixel_format="yuv444p")), (40, dict(options={"g": "1"}))],
    ids=["too long", "larger pixel format", "cheap to seek in"],
)
def test_preload_skips_large_and_seekable_videos(tmp_path, monkeypatch, decoded_packets, count, encoding):
    monkeypatch.setattr(reader, "MAX_PRELOAD_BYTES", 60 * FRAME_BYTES)
    clip = make_clip(tmp_path / "a.mp4", count=count, **encoding)
    with cache_decoded_frames():
        VideoReader(clip).preload_frames()
        assert not is_preloaded(clip)
    assert len(decoded_packets) <= 1


def test_preload_holds_last_video_per_thread_and_block(tmp_path):
    first, second = make_clip(tmp_path / "a.mp4"), make_clip(tmp_path / "b.mp4")
    VideoReader(first).preload_frames()
    assert not is_preloaded(first)
    with cache_decoded_frames(), ThreadPoolExecutor(1) as pool:
        VideoReader(first).preload_frames()
        VideoReader(second).preload_frames()
        assert not is_preloaded(first)
        assert is_preloaded(second)
        assert not pool.submit(is_preloaded, second).result()
    assert not is_preloaded(second)


def test_preloaded_frames_are_freed_without_garbage_collection(tmp_path):
    def count_live_frames():
        return sum(type(instance) is av.VideoFrame for instance in gc.get_objects())

    clip = make_clip(tmp_path / "a.mp4")
    gc.disable()
    try:
        before = count_live_frames()
        with cache_decoded_frames():
            VideoReader(clip).preload_frames()
            read_frames(clip, [3])
            assert count_live_frames() == before + 12
        assert count_live_frames() == before
    finally:
        gc.enable()


def test_preload_is_invalidated_by_file_change(tmp_path):
    clip = make_clip(tmp_path / "a.mp4")
    with cache_decoded_frames():
        VideoReader(clip).preload_frames()
        make_clip(clip, count=14, seed=1)
        np.testing.assert_array_equal(read_frames(clip, [3]), read_frames(clip)[[3]])


def test_preloaded_video_rejects_index_out_of_range(tmp_path):
    clip = make_clip(tmp_path / "a.mp4")
    with cache_decoded_frames():
        VideoReader(clip).preload_frames()
        with pytest.raises(VideoError, match="there is no frame 12; the video has 12 frames"):
            read_frames(clip, [3, 12])


def test_foreground_masks_reuse_background_model_differences(tmp_path, monkeypatch):
    frames = read_frames(make_clip(tmp_path / "a.mp4"))
    background = background_subtraction.fit_background_model(frames)
    recomputed_masks = list(
        background_subtraction.iter_foreground_masks(frames, background._replace(frames=frames[:0]))
    )
    monkeypatch.setattr(background_subtraction, "compute_compensated_difference", None)
    assert np.any(recomputed_masks)
    np.testing.assert_array_equal(
        list(background_subtraction.iter_foreground_masks(frames, background)), recomputed_masks
    )


def test_camera_motion_skips_ransac_for_fixed_camera(monkeypatch):
    frames = np.random.default_rng(0).integers(0, 255, (1, 96, 128, 3), np.uint8).repeat(3, axis=0)
    monkeypatch.setattr("cv2.estimateAffinePartial2D", None)
    assert camera_motion.is_camera_fixed(camera_motion.estimate_camera_motion(frames))
