"""Edge cases of input files: symlink loops, tiny frames, non-UTF-8 names, zero padding and oversized images."""

import os
import struct
import sys
import zlib

import av
import numpy as np
import pytest

from bgdebias import VideoError, WatchActor, find_actor, read_frames, scan
from bgdebias.data.table_io import read_rows, write_rows
from bgdebias.video import write_png
from helpers.support import make_clip, make_moving_frames


@pytest.mark.skipif(sys.platform == "win32", reason="needs links")
def test_read_frames_rejects_symlink_loop(tmp_path):
    (tmp_path / "a.mp4").symlink_to("a.mp4")
    with pytest.raises(VideoError, match=r"a\.mp4"):
        read_frames(tmp_path / "a.mp4")


@pytest.mark.parametrize("size", [(2, 2), (2, 2000), (2000, 2)])
def test_actor_views_accept_two_pixel_frames(size):
    frames = np.random.default_rng(0).integers(0, 256, (32, *size, 3), np.uint8)
    assert find_actor(frames).shape == (32, *size)
    assert len(WatchActor()(dict(imgs=frames))["imgs"]) > 0


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has such names")
def test_table_round_trips_non_utf8_file_name(tmp_path):
    name = os.fsdecode(b"for\xeat.mp4")
    write_rows(tmp_path / "scan.csv", [["filepath"], [name]])
    assert read_rows(tmp_path / "scan.csv", lambda cells: True)[1].cells == [name]


FRAME_COUNT = 40
PADDING = bytes(4096)


def make_incomplete_video(path, options=None):
    """An AVI with a dropped frame, or an MP4 whose edit list ends early: each declares more packets than it yields."""
    source_path = make_clip(path.with_stem("source"), FRAME_COUNT, codec="mpeg4", options={"g": "5"})
    with av.open(str(source_path)) as source, av.open(str(path), "w", options=options) as target:
        stream = target.add_stream_from_template(source.streams.video[0])
        stream.time_base = source.streams.video[0].time_base
        for index, packet in enumerate(packet for packet in source.demux(video=0) if packet.size):
            if index != 9 or path.suffix != ".avi":
                packet.stream = stream
                target.mux(packet)
    if path.suffix == ".mp4":
        content = bytearray(path.read_bytes())
        struct.pack_into(">I", content, content.index(b"elst") + 12, 400)  # the duration in ms
        path.write_bytes(content)
    with av.open(str(path)) as container:
        assert sum(packet.size > 0 for packet in container.demux(video=0)) < container.streams.video[0].frames
    return path


@pytest.mark.parametrize("name, options", [("a.avi", None), ("a.mp4", None), ("a.mp4", {"movflags": "faststart"})])
def test_zero_padding_after_media_data_is_read(tmp_path, name, options):
    path = make_incomplete_video(tmp_path / name, options)
    expected = read_frames(path)
    path.write_bytes(path.read_bytes() + PADDING)
    assert (read_frames(path) == expected).all()


def test_zero_padding_in_avi_junk_chunk_is_read(tmp_path):
    path = make_incomplete_video(tmp_path / "a.avi")
    content = path.read_bytes()[8:] + b"JUNK" + struct.pack("<I", len(PADDING)) + PADDING
    path.write_bytes(b"RIFF" + struct.pack("<I", len(content)) + content)
    assert len(read_frames(path)) == FRAME_COUNT - 1


@pytest.mark.parametrize("name, options", [("a.avi", None), ("a.mp4", {"movflags": "faststart"})])
def test_zeros_within_media_data_are_rejected(tmp_path, name, options):
    path = make_incomplete_video(tmp_path / name, options)
    path.write_bytes(path.read_bytes()[: -len(PADDING)] + 2 * PADDING)
    with pytest.raises(VideoError, match="zeros"):
        read_frames(path)


@pytest.mark.parametrize("frame_index", [0, 2])
@pytest.mark.parametrize("width, height", [(8400, 4400), (30_000, 30_000)])
def test_frame_past_8k_is_rejected_from_its_header(tmp_path, frame_index, width, height):
    for index, frame in enumerate(make_moving_frames(3)):
        write_png(tmp_path / f"{index}.png", frame)
    path = tmp_path / f"{frame_index}.png"
    content = path.read_bytes()
    header = b"IHDR" + struct.pack(">II", width, height) + content[24:29]
    path.write_bytes(content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:])
    with pytest.raises(VideoError, match=rf"{frame_index}\.png: .*past the limit of 8K"):
        read_frames(tmp_path)
    (tmp_path / "list.csv").write_text("filepath\n.\n")
    with pytest.raises(VideoError, match="past the limit of 8K"):
        scan(tmp_path / "list.csv", tmp_path / "scan.csv", workers=1)
