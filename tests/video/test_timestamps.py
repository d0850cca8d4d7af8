"""Frame times come from the timestamps, and a long recording is read in about one pass, in any container."""

import numpy as np
import pytest

from bgdebias import VideoError, read_frames
from bgdebias.transforms import VideoInit
from bgdebias.video import decoder, frame_times, packet_index, read_packet_index, reader
from helpers.videos import H264_OPTIONS, VARIABLE_RATE_TIMES, remux_video, write_timed_video

CONSTANT_RATE_TIMES = np.arange(40) / 10


def assert_times(path, starts, end):
    np.testing.assert_allclose(frame_times(path), [*starts, end], atol=1e-3)
    assert len(read_frames(path)) == len(starts)


def clear_memory_caches():
    """Reset the in-memory caches, as in a new process."""
    for function in (packet_index._read_packet_index, reader._read_metadata, decoder._read_frame_index):
        function.cache_clear()


@pytest.fixture
def decoded_packets(monkeypatch):
    """The index of each packet that is sent to a decoder."""
    packet_indices, original_decode = [], decoder.Decoder.decode

    def record_packet(packet):
        packet_indices.append(packet.pts)
        return packet

    monkeypatch.setattr(
        decoder.Decoder, "decode", lambda self, packets: original_decode(self, map(record_packet, packets))
    )
    return packet_indices


@pytest.mark.parametrize(
    "name, codec",
    [
        *((f"a.{suffix}", "libx264") for suffix in ("mp4", "mkv", "mts", "flv", "avi")),
        ("a.asf", "wmv2"),
        ("a.flv", "flv"),
        ("a.webm", "libvpx"),
        ("a.avi", "mjpeg"),
    ],
)
def test_frame_times_follow_variable_frame_rate(tmp_path, name, codec):
    assert_times(write_timed_video(tmp_path / name, VARIABLE_RATE_TIMES, codec), VARIABLE_RATE_TIMES, 5)


def test_frame_times_ignore_header_frame_rate(tmp_path):
    video = write_timed_video(tmp_path / "a.avi", CONSTANT_RATE_TIMES, "mjpeg", rate=1000)
    assert_times(video, CONSTANT_RATE_TIMES, 4)
    assert VideoInit()(dict(filename=video))["avg_fps"] == 10
    assert read_packet_index(video).fps == pytest.approx(10)


def test_frame_times_start_at_first_visible_frame(tmp_path):
    trimmed = remux_video(
        write_timed_video(tmp_path / "a.mp4", VARIABLE_RATE_TIMES), tmp_path / "trimmed.mp4", shift=-0.35
    )
    assert_times(trimmed, VARIABLE_RATE_TIMES[7:] - 0.35, 4.65)


@pytest.mark.parametrize(
    "name, codec, options",
    [("a.h264", "libx264", H264_OPTIONS), ("a.hevc", "libx265", {"x265-params": "log-level=none"})],
)
def test_frame_times_use_encoder_rate_of_raw_stream(tmp_path, name, codec, options):
    assert_times(
        write_timed_video(tmp_path / name, CONSTANT_RATE_TIMES, codec, options, rate=10), CONSTANT_RATE_TIMES, 4
    )


def test_frame_times_handle_h264_remuxed_to_avi(tmp_path):
    assert_times(
        remux_video(write_timed_video(tmp_path / "a.mts", CONSTANT_RATE_TIMES, rate=10), tmp_path / "a.avi"),
        CONSTANT_RATE_TIMES,
        4,
    )


def test_frame_times_handle_timestamp_wraparound(tmp_path):
    assert_times(
        write_timed_video(tmp_path / "a.mts", 2**33 // 90000 - 2 + CONSTANT_RATE_TIMES), CONSTANT_RATE_TIMES, 4
    )


@pytest.mark.parametrize("second_start", [1, 60, 30000])
def test_frame_times_remove_discontinuity_of_concatenated_mts(tmp_path, second_start):
    segment_paths = [
        write_timed_video(tmp_path / f"{n}.mts", start + CONSTANT_RATE_TIMES)
        for n, start in enumerate([1, second_start])
    ]
    (tmp_path / "a.mts").write_bytes(b"".join(segment_path.read_bytes() for segment_path in segment_paths))
    assert_times(tmp_path / "a.mts", np.arange(80) / 10, 8)


@pytest.mark.parametrize("seconds, end", [([0, 1, 2, 8, 9, 10], 11), ([0, 30, 60, 90], 120)], ids=["pause", "lapse"])
def test_frame_times_keep_gap_in_mts(tmp_path, seconds, end):
    assert_times(write_timed_video(tmp_path / "a.mts", seconds, options={"bf": "0"}), seconds, end)


def test_frame_times_give_single_frame_nominal_duration(tmp_path):
    assert_times(write_timed_video(tmp_path / "a.mp4", [0], rate=10), [0], 0.1)


@pytest.mark.parametrize("name", ["a.h264", "a.mts"])
def test_duration_limit_applies_without_header_duration(tmp_path, monkeypatch, name):
    monkeypatch.setattr(packet_index, "MAX_DURATION_HOURS", 3 / 3600)
    with pytest.raises(VideoError, match="past the limit"):
        read_packet_index(write_timed_video(tmp_path / name, CONSTANT_RATE_TIMES, rate=10))


def test_frame_times_are_cached_on_disk(tmp_path, monkeypatch):
    video = write_timed_video(tmp_path / "a.asf", VARIABLE_RATE_TIMES, "wmv2")
    times = frame_times(video)
    clear_memory_caches()
    monkeypatch.setattr("av.open", None)
    np.testing.assert_array_equal(frame_times(video), times)


OPEN_GOP = {"x264-params": H264_OPTIONS["x264-params"] + ":open-gop=1"}
# The codec, its options, and the number of full decodes that precede the first window.
LONG_VIDEO_ENCODINGS = {
    "plain.mts": ("libx264", H264_OPTIONS, 0),
    "interlaced.m2ts": ("libx264", {"x264-params": OPEN_GOP["x264-params"] + ":interlaced=1"}, 1),
    "open_gop.mts": ("libx264", OPEN_GOP, 1),
    "open_gop.mp4": ("libx264", OPEN_GOP, 1),
    "raw.h264": ("libx264", H264_OPTIONS, 1),
    "reordered.avi": ("libx264", H264_OPTIONS, 1),
    "a.flv": ("libx264", H264_OPTIONS, 1),
    "a.mpg": ("mpeg2video", {"g": "10", "bf": "2"}, 1),
    "a.asf": ("wmv2", None, 1),
    "vp8.webm": ("libvpx", None, 1),
}


@pytest.mark.parametrize("name", LONG_VIDEO_ENCODINGS)
def test_seek_reads_all_windows_in_about_one_pass(tmp_path, monkeypatch, decoded_packets, name):
    monkeypatch.setattr(decoder, "MAX_DEMUX_GAP_PACKETS", 8)
    codec, options, index_pass_count = LONG_VIDEO_ENCODINGS[name]
    video = write_timed_video(tmp_path / name, np.arange(600) / 25, codec, options, rate=25)
    all_frames = read_frames(video)
    decoded_packets.clear()
    for start in np.random.default_rng(0).permutation(range(0, 600, 50)):
        indices = start + np.array([3, 9, 20, 29, 38, 49])
        np.testing.assert_array_equal(read_frames(video, indices), all_frames[indices])
    assert (
        len(decoded_packets) < (index_pass_count + 1.2) * 600
    )  # Decoding each window from the start takes 6.5 passes.

    clear_memory_caches()
    decoded_packets.clear()
    np.testing.assert_array_equal(read_frames(video, [590]), all_frames[[590]])
    assert len(decoded_packets) < 40


def test_seek_is_exact_with_intra_refresh(tmp_path, monkeypatch):
    """With intra refresh, a frame is complete only several frames after its keyframe."""
    monkeypatch.setattr(decoder, "MAX_DEMUX_GAP_PACKETS", 8)
    options = {"x265-params": "intra-refresh=1:keyint=10:bframes=0:log-level=none"}
    for video in (
        write_timed_video(tmp_path / "a.hevc", np.arange(60) / 20, "libx265", options),
        write_timed_video(
            tmp_path / "a.mts", np.arange(60) / 20, options={"x264-params": "intra-refresh=1:keyint=10:bframes=0"}
        ),
    ):
        all_frames = read_frames(video)
        for index in range(9, 60, 4):
            np.testing.assert_array_equal(read_frames(video, [index])[0], all_frames[index])


def test_seek_is_exact_with_false_keyframe_flags(tmp_path, monkeypatch):
    monkeypatch.setattr(decoder, "MAX_DEMUX_GAP_PACKETS", 8)
    video = write_timed_video(
        tmp_path / "a.avi", np.arange(60) / 20, "msmpeg4", {"g": "60", "sc_threshold": "1000000000"}
    )
    all_frames = read_frames(video)
    read_packet_index(video).rows["keyframe"][::10] = True
    np.testing.assert_array_equal(read_frames(video, [15, 55]), all_frames[[15, 55]])
