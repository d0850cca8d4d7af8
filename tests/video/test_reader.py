"""`VideoReader` and `read_frames` return exactly the frames of a sequential decode, and reject invalid files."""

import os
import struct

import av
import numpy as np
import pytest

from bgdebias import VideoError, read_frames
from bgdebias.video import VideoReader, decoder, packet_index, read_packet_index, write_png, write_video
from bgdebias.video.container import LENIENT_METADATA_OPTIONS
from bgdebias.video.conversion import rotate_upright
from helpers.support import (
    REAL_DATA_DIRECTORY,
    make_clip,
    make_moving_frames,
    needs_real_data,
    write_video_with_timestamps,
)
from helpers.videos import ENCODINGS


def decode_with_pyav(path):
    with av.open(str(path), **LENIENT_METADATA_OPTIONS) as container:
        frames = list(container.decode(video=0))
        return np.stack([np.rot90(frame.to_ndarray(format="rgb24"), frame.rotation // 90) for frame in frames])


def assert_reads_exactly(path):
    expected = decode_with_pyav(path)
    assert VideoReader(path).metadata.frame_count == len(expected)
    np.testing.assert_array_equal(read_frames(path), expected, strict=True)
    rng = np.random.default_rng(0)
    for indices in [[0], [-1], [2, 0, 2], *(rng.integers(len(expected), size=n) for n in (1, 1, 2, 3, 4, 8, 8, 30))]:
        np.testing.assert_array_equal(read_frames(path, indices), expected[indices], strict=True)
    return expected


@pytest.mark.parametrize("name", ENCODINGS)
def test_read_frames_matches_sequential_decode(tmp_path, name):
    assert assert_reads_exactly(make_clip(tmp_path / name, count=40, **ENCODINGS[name])).shape == (40, 48, 64, 3)


@needs_real_data
@pytest.mark.parametrize(
    "name, shape",
    {
        "hmdb_seek.avi": (48, 240, 432),
        "hmdb_metadata.avi": (83, 240, 320),
        "av1.mkv": (125, 360, 640),
        "no_frame_count.ASF": (61, 60, 80),
        "pixel_format_changes.avi": (12, 240, 320),
        "rotated_90.mov": (3, 568, 320),
    }.items(),
)
def test_read_frames_is_exact_on_irregular_real_files(name, shape):
    assert assert_reads_exactly(REAL_DATA_DIRECTORY / "clips/awkward" / name).shape == (*shape, 3)


@needs_real_data
def test_read_frames_is_exact_on_ucf101():
    clips = list((REAL_DATA_DIRECTORY / "clips/ucf101").iterdir())
    assert clips
    for clip in clips:
        assert_reads_exactly(clip)


def test_read_frames_returns_rgb(tmp_path):
    write_video(tmp_path / "red.mp4", np.full((2, 16, 16, 3), (250, 10, 10), np.uint8))
    assert read_frames(tmp_path / "red.mp4")[0, 8, 8] == pytest.approx((250, 10, 10), abs=4)


def test_read_frames_seeks_to_keyframe(tmp_path, monkeypatch):
    clip = make_clip(tmp_path / "a.mp4", count=40, options={"x264-params": "keyint=10:bframes=0:scenecut=0"})
    decoded, decode = [], decoder.Decoder.decode
    monkeypatch.setattr(decoder.Decoder, "decode", lambda *args: (decoded.append(f) or f for f in decode(*args)))
    read_frames(clip, [32])
    assert len(decoded) == 4  # frames 0, 30, 31 and 32


@pytest.mark.parametrize(
    "a, b, c, d, apply_matrix",
    [
        (0, 1, -1, 0, lambda frames: np.rot90(frames, -1, axes=(1, 2))),
        (0, -1, 1, 0, lambda frames: np.rot90(frames, 1, axes=(1, 2))),
        (-1, 0, 0, -1, lambda frames: np.rot90(frames, 2, axes=(1, 2))),
        (-1, 0, 0, 1, lambda frames: frames[:, :, ::-1]),
        (1, 0, 0, -1, lambda frames: frames[:, ::-1]),
    ],
    ids=["clockwise", "anticlockwise", "upside down", "mirrored", "flipped"],
)
def test_read_frames_applies_rotation_metadata(tmp_path, a, b, c, d, apply_matrix):
    clip = make_clip(tmp_path / "phone.mp4")
    stored, data = read_frames(clip), bytearray(clip.read_bytes())
    matrix = data.index(b"tkhd") + 44
    data[matrix : matrix + 20] = struct.pack(">5i", a << 16, b << 16, 0, c << 16, d << 16)
    clip.write_bytes(data)
    np.testing.assert_array_equal(read_frames(clip), apply_matrix(stored))
    np.testing.assert_array_equal(read_frames(clip, [7]), apply_matrix(stored[[7]]))


def test_read_frames_handles_start_at_recovery_point(tmp_path):
    source_path = make_clip(
        tmp_path / "whole.mkv", count=40, options={"x264-params": "keyint=8:intra-refresh=1:bframes=0"}
    )
    with av.open(str(source_path)) as source, av.open(str(tmp_path / "part.mkv"), "w") as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        packets = [packet for packet in source.demux(video=0) if packet.size]
        for packet in packets[[n for n, packet in enumerate(packets) if packet.is_keyframe][1] :]:
            packet.stream = stream
            target.mux(packet)
    assert len(assert_reads_exactly(tmp_path / "part.mkv")) < read_packet_index(tmp_path / "part.mkv").packet_count


def test_read_frames_rejects_zeroed_tail(tmp_path):
    clip = make_clip(tmp_path / "a.avi", count=60, codec="mpeg4")
    data = clip.read_bytes()
    clip.write_bytes(data + bytes(4000))  # Some cameras pad a complete file.
    assert VideoReader(clip).metadata.frame_count == 60
    clip.write_bytes(data[:-4000] + bytes(4000))
    with pytest.raises(VideoError, match="truncated"):
        read_frames(clip)


def test_read_frames_handles_variable_frame_rate(tmp_path):
    assert (
        len(
            assert_reads_exactly(
                write_video_with_timestamps(tmp_path / "a.mkv", [0, 0.04, 0.2, 1, 1.04, 3, 9, 9.08, 20])
            )
        )
        == 9
    )


@pytest.mark.parametrize("header_count", [0, 5, 1000])
def test_frame_count_ignores_header(tmp_path, header_count):
    clip = make_clip(tmp_path / "a.avi", codec="mpeg4")
    data = bytearray(clip.read_bytes())
    struct.pack_into("<I", data, data.index(b"strh") + 40, header_count)
    clip.write_bytes(data)
    assert len(assert_reads_exactly(clip)) == 12


@pytest.mark.parametrize("name", ["a.avi", "a.mp4", "a.mkv", "a.webm", "streamable.mp4", "a.wmv"])
@pytest.mark.parametrize("kept_fraction", [0.1, 0.7, 0.97])
def test_read_frames_rejects_truncated_file(tmp_path, name, kept_fraction):
    path = tmp_path / name
    with av.open(str(path), "w", options={"movflags": "faststart"} if "stream" in name else {}) as container:
        stream = container.add_stream({".webm": "libvpx-vp9", ".wmv": "wmv2"}.get(path.suffix, "mpeg4"), 25)
        stream.codec_context.width, stream.codec_context.height = 64, 48
        for frame in [*(av.VideoFrame.from_ndarray(pixels, format="rgb24") for pixels in make_moving_frames(60)), None]:
            container.mux(stream.encode(frame))
    assert VideoReader(path).metadata.frame_count == 60
    os.truncate(path, int(kept_fraction * path.stat().st_size))
    for indices in (None, [0]):
        with pytest.raises(VideoError, match=f"{name}.*truncated"):
            read_frames(path, indices)


@pytest.mark.parametrize(
    "content, message", [(None, "No such file"), (b"", "empty"), (b"not a video" * 99, "not a video")]
)
def test_read_frames_error_names_invalid_file(tmp_path, content, message):
    if content is not None:
        (tmp_path / "bad.mp4").write_bytes(content)
    with pytest.raises(VideoError, match=f"bad.mp4.*{message}"):
        read_frames(tmp_path / "bad.mp4")


@pytest.mark.parametrize("name", ["h264.mp4", "xvid_b.avi"])
def test_read_frames_rejects_invalid_indices(tmp_path, name):
    clip = make_clip(tmp_path / name, **ENCODINGS[name])
    for index in (12, -13):
        with pytest.raises(VideoError, match=f"no frame {index}; the video has 12"):
            read_frames(clip, [0, index])
    with pytest.raises(ValueError, match="integers"):
        read_frames(clip, [0.5])
    assert read_frames(clip, []).shape == (0, 48, 64, 3)


def test_packet_index_enforces_duration_and_size_limits(tmp_path, monkeypatch):
    with pytest.raises(VideoError, match="limit of 4 hours"):
        read_packet_index(write_video_with_timestamps(tmp_path / "long.mkv", [0, 4 * 3600 + 1]))
    monkeypatch.setattr(packet_index, "MAX_FRAME_PIXELS", 64 * 48 - 1)
    with pytest.raises(VideoError, match="64x48 pixels is past the limit"):
        read_packet_index(make_clip(tmp_path / "large.mp4"))


@pytest.fixture(params=["file", "directory"])
def lossless_video(request, tmp_path):
    """A video of each backend, and its frames."""
    frames = make_moving_frames(6)
    if request.param == "file":
        write_video(tmp_path / "a.avi", frames, fps=30, codec="rawvideo", pixel_format="bgr24")
        return tmp_path / "a.avi", frames
    for index, frame in enumerate(frames):
        write_png(tmp_path / f"a/{index}.png", frame)
    return tmp_path / "a", frames


def test_reader_backends_return_same_frames_and_metadata(lossless_video):
    path, frames = lossless_video
    reader = VideoReader(path)
    assert reader.is_directory == path.is_dir()
    assert reader.metadata == (6, 30, True)
    assert reader.verify_integrity() == 6
    np.testing.assert_array_equal(list(reader.iter_frames()), frames)
    np.testing.assert_array_equal(reader.get_frames_at(np.array([4, -1, 4])), frames[[4, 5, 4]])
    np.testing.assert_array_equal(reader.sample_frames(2, transform=lambda frame: frame[0]), frames[[1, 4], 0])
    assert reader.get_frames_at([0], short_side=24).shape == (1, 24, 32, 3)


def test_iter_gray_frames_decodes_only_selected_independent_frames(lossless_video):
    path, frames = lossless_video
    gray_frames = list(VideoReader(path).iter_gray_frames(np.arange(6) % 3 == 1))
    assert [frame.seconds for frame in gray_frames] == pytest.approx([1 / 30, 4 / 30])
    for gray_frame, frame in zip(gray_frames, frames[[1, 4]], strict=True):
        image = rotate_upright(gray_frame.image, gray_frame.display_matrix)
        np.testing.assert_allclose(image, frame @ [0.299, 0.587, 0.114], atol=2)


def test_iter_gray_frames_skips_nonreference_frames_on_request(tmp_path):
    options = {"x264-params": "bframes=2:b-adapt=0:b-pyramid=none:scenecut=0"}
    reader, packet_mask = VideoReader(make_clip(tmp_path / "a.mp4", count=10, options=options)), np.zeros(10, bool)
    assert len(list(reader.iter_gray_frames(packet_mask))) == 10
    assert len(list(reader.iter_gray_frames(packet_mask, skip_nonreference=True))) == 4  # One I-frame, three P-frames.
