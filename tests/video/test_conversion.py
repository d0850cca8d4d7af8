"""Decoding corrupt, anamorphic and HDR videos: skipped frames, pixel aspect ratio and tone mapping."""

import os
import struct
import warnings
from fractions import Fraction

import av
import numpy as np
import pytest

from bgdebias import VideoError, extract_background, read_frames
from bgdebias.video import (
    VideoReader,
    conversion,
    decoder,
    disk_cache,
    frame_times,
    read_packet_index,
)
from bgdebias.video.frame_cache import load_frames
from helpers.videos import corrupt_packets, write_timed_video

SECONDS = np.arange(20) / 10
CORRUPTIONS = {
    "zeros": lambda content: bytes(len(content)),
    "noise": lambda content: np.random.default_rng(0).bytes(len(content)),
    "header": lambda content: content[:2] + bytes(len(content) // 2) + content[2 + len(content) // 2 :],
}


@pytest.mark.parametrize("corruption", CORRUPTIONS)
@pytest.mark.parametrize("name, corrupt_index", [("a.avi", 10), ("a.avi", 0), ("a.avi", 19), ("a.mov", 10)])
def test_corrupt_mjpeg_frame_is_skipped_with_one_warning(tmp_path, monkeypatch, name, corrupt_index, corruption):
    monkeypatch.setattr(decoder, "MAX_DEMUX_GAP_PACKETS", 4)
    expected = np.delete(
        read_frames(write_timed_video(tmp_path / f"whole {name}", SECONDS, "mjpeg")), corrupt_index, axis=0
    )
    video = corrupt_packets(
        write_timed_video(tmp_path / name, SECONDS, "mjpeg"), [corrupt_index], CORRUPTIONS[corruption]
    )
    with warnings.catch_warnings(record=True) as messages:
        warnings.simplefilter("always")
        for index in (18, 12, 2, -1):
            np.testing.assert_array_equal(read_frames(video, [index])[0], expected[index])
        np.testing.assert_array_equal(read_frames(video), expected)
        assert VideoReader(video).metadata.frame_count == VideoReader(video).verify_integrity() == 19
        starts = np.delete(SECONDS, corrupt_index)
        np.testing.assert_allclose(frame_times(video)[:-1], starts - starts[0], atol=1e-6)
    (message,) = messages
    assert f"{name}: 1 of its 20 frames cannot be decoded" in str(message.message)


@pytest.mark.parametrize("name, codec", [("a.mp4", "libx264"), ("a.avi", "mpeg4"), ("a.webm", "libvpx-vp9")])
def test_corrupt_frame_is_skipped_in_inter_frame_codecs(tmp_path, monkeypatch, name, codec):
    monkeypatch.setattr(decoder, "MAX_DEMUX_GAP_PACKETS", 4)
    video = corrupt_packets(write_timed_video(tmp_path / name, SECONDS, codec), [9])
    with pytest.warns(UserWarning, match="1 of its 20 frames"):
        assert VideoReader(video).metadata.frame_count == 19
    all_frames = read_frames(video)
    assert len(all_frames) == len(frame_times(video)) - 1 == 19
    for index in range(19):
        np.testing.assert_array_equal(read_frames(video, [index])[0], all_frames[index])


def test_mostly_corrupt_video_is_rejected(tmp_path):
    video = corrupt_packets(write_timed_video(tmp_path / "a.avi", SECONDS, "mjpeg"), range(2, 18))
    for read in (read_frames, lambda path: VideoReader(path).metadata, lambda path: read_frames(path, [3])):
        with pytest.raises(VideoError, match="damaged; 16 of its 20 frames"):
            read(video)


def test_mp4_with_zeroed_tail_is_rejected(tmp_path):
    """The `moov` box is at the start, so all packets are still listed."""
    source = write_timed_video(tmp_path / "source.mp4", np.arange(100) / 10)
    with (
        av.open(str(source)) as input_container,
        av.open(str(tmp_path / "a.mp4"), "w", options={"movflags": "faststart"}) as output_container,
    ):
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        for packet in filter(lambda packet: packet.size, input_container.demux(video=0)):
            packet.stream = stream
            output_container.mux(packet)
    size = (tmp_path / "a.mp4").stat().st_size
    os.truncate(tmp_path / "a.mp4", size - 1100)
    os.truncate(tmp_path / "a.mp4", size)
    with pytest.raises(VideoError, match="truncated"):
        read_frames(tmp_path / "a.mp4")


def write_anamorphic_square(path, aspect):
    """Write a video of 64x48 stored pixels that displays a white 24x24 square."""
    frames = np.zeros((4, 48, 64, 3), np.uint8)
    frames[:, 8:32, 8 : 8 + round(24 / aspect)] = 255
    return write_timed_video(path, SECONDS[:4], frames=frames, sample_aspect_ratio=aspect)


@pytest.mark.parametrize("name", ["a.mp4", "a.mts", "a.mkv"])
@pytest.mark.parametrize("aspect, width", [(Fraction(4, 3), 85), (Fraction(2), 128), (Fraction(3, 4), 48)])
def test_anamorphic_video_has_display_shape(tmp_path, name, aspect, width):
    video = write_anamorphic_square(tmp_path / name, aspect)
    frames = read_frames(video)
    assert frames.shape == (4, 48, width, 3)
    white = frames[0, ..., 1] > 127
    assert (white.any(axis=0).sum(), white.any(axis=1).sum()) == pytest.approx((24, 24), abs=1)
    np.testing.assert_array_equal(read_frames(video, [2]), frames[[2]])
    assert extract_background(video).shape == (48, width, 3)
    assert load_frames(video, [1], None).original_shape == (48, width)
    assert VideoReader(video).get_frames_at([1], short_side=24).shape[1:3] == (24, round(width / 2))
    assert read_packet_index(video).pixel_count == 48 * width


def test_anamorphic_video_is_scaled_before_rotation(tmp_path):
    video = write_anamorphic_square(tmp_path / "a.mp4", Fraction(2))
    stretched, data = read_frames(video), bytearray(video.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", 0, 1 << 16, 0, -1 << 16, 0)
    video.write_bytes(data)
    np.testing.assert_array_equal(read_frames(video), np.rot90(stretched, -1, axes=(1, 2)))


@pytest.mark.parametrize("aspect", [Fraction(101, 100), Fraction(12)])
def test_pixel_aspect_ratio_is_ignored_if_negligible_or_invalid(tmp_path, aspect):
    assert read_frames(write_anamorphic_square(tmp_path / "a.mp4", aspect)).shape == (4, 48, 64, 3)


def compute_hdr_signal(color, transfer):
    """Convert an SDR color to BT.2020 R'G'B' in [0, 1], with white at 203 nits, following ITU-R BT.2100."""
    to_bt2020 = np.array([[0.6274, 0.3293, 0.0433], [0.0691, 0.9195, 0.0114], [0.0164, 0.0880, 0.8956]])
    nits = 203 * to_bt2020 @ (np.array(color) / 255) ** 2.4
    if transfer == conversion.PQ:
        power = (nits / 10000) ** (2610 / 16384)
        return ((3424 + 2413 * 32 * power) / (4096 + 2392 * 32 * power)) ** (2523 / 32)
    scene = nits / 1000 * (nits @ [0.2627, 0.6780, 0.0593] / 1000) ** (-1 / 6)
    bright = 0.17883277 * np.log(np.maximum(12 * scene, 1) - 0.28466892) + 0.55991073
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), bright)


def write_hdr_video(path, color, transfer):
    red, _, blue = signal = compute_hdr_signal(color, transfer)
    luma = signal @ [0.2627, 0.6780, 0.0593]
    values = 64 + 876 * luma, 512 + 896 * (blue - luma) / 1.8814, 512 + 896 * (red - luma) / 1.4746
    frame = av.VideoFrame(70, 48, "yuv420p10le")
    for plane, value in zip(frame.planes, values, strict=True):
        plane.update(np.full(plane.buffer_size // 2, round(value), "<u2").tobytes())
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx265", 25, {"x265-params": "lossless=1:bframes=0:log-level=none"})
        encoder = stream.codec_context
        encoder.width, encoder.height, encoder.pix_fmt = 70, 48, "yuv420p10le"
        for tagged in (encoder, frame):
            tagged.color_trc, tagged.color_primaries, tagged.colorspace, tagged.color_range = transfer, 9, 9, 1
        container.mux(stream.encode(frame) + stream.encode())
    return path


@pytest.mark.parametrize("transfer", [conversion.HLG, conversion.PQ], ids=["HLG", "PQ"])
def test_hdr_video_is_tone_mapped_to_sdr(tmp_path, transfer):
    def decode_color(color):
        video = write_hdr_video(tmp_path / f"{color}.mp4", color, transfer)
        np.testing.assert_array_equal(read_frames(video, [0]), read_frames(video))
        return read_frames(video)[0, -1, -1].astype(int)

    for color in [(20, 20, 20), (128, 128, 128), (190, 70, 60), (70, 160, 60), (60, 90, 190)]:
        assert decode_color(color) == pytest.approx(color, abs=5)
    white, highlight = decode_color((255, 255, 255)), decode_color((450, 450, 450))
    assert 225 < white.min() <= white.max() < highlight.min()


def test_cache_entry_is_invalidated_by_decoding_version(tmp_path, monkeypatch):
    video = write_timed_video(tmp_path / "a.mp4", SECONDS)
    with monkeypatch.context() as patch:
        patch.setattr(disk_cache, "DECODING_VERSION", disk_cache.DECODING_VERSION - 1)
        disk_cache.CacheEntry([video], "median").get_or_compute(lambda: b"squeezed")
    assert disk_cache.CacheEntry([video], "median").get_or_compute(lambda: b"stretched") == b"stretched"
