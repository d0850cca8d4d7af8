"""Test videos with unusual encodings, timestamps and corruption, and a loader for upstream decoders."""

import re
from fractions import Fraction

import av
import numpy as np
import pytest
from mmaction.registry import DATASETS

from bgdebias.video import read_frames, write_png

# Frame times in seconds: 20 fps, and then 4 fps.
VARIABLE_RATE_TIMES = np.concatenate([np.arange(0, 2, 0.05), np.arange(2, 5, 0.25)])
H264_OPTIONS = {"x264-params": "keyint=10:bframes=2:b-adapt=0:scenecut=0"}
# Arguments of `write_video` for each file name, covering the codecs and GOP structures that affect seeking.
ENCODINGS = {
    "h264.mp4": dict(options={"g": "7", "bf": "2"}),
    "open_gop.mp4": dict(options={"x264-params": "keyint=8:open-gop=1:bframes=3:b-adapt=0:scenecut=0"}),
    "refresh.mkv": dict(options={"x264-params": "keyint=8:intra-refresh=1"}),
    "interlaced.mp4": dict(options={"x264-params": "keyint=8:interlaced=1"}),
    "h264.avi": dict(options={"g": "7", "bf": "0"}),
    "reordered.avi": dict(options={"g": "7", "bf": "2"}),
    "hevc.mkv": dict(codec="libx265", options={"x265-params": "keyint=8:min-keyint=8:log-level=none"}),
    "xvid.avi": dict(codec="mpeg4", options={"g": "6"}),
    "xvid_b.avi": dict(codec="mpeg4", options={"g": "6", "bf": "2"}),
    "vp9.webm": dict(options={"g": "9"}),
    "mjpeg.AVI": dict(codec="mjpeg", pixel_format="yuvj422p"),
    "gray é.mkv": dict(codec="ffv1", pixel_format="gray"),
}


def make_panning_frames(count, height=48, width=64):
    """Make the frames of a horizontal pan. All differ, and an encoder predicts each from the previous ones."""
    blocks = np.random.default_rng(0).integers(0, 255, (height // 8, (width + count) // 8 + 1, 3), np.uint8)
    scene = blocks.repeat(8, axis=0).repeat(8, axis=1)
    return np.stack([scene[:, time : time + width] for time in range(count)])


def write_timed_video(path, seconds, codec="libx264", options=None, rate=20, frames=None, **settings):
    """Write one frame at each of `seconds`, with `rate` in the header. `settings` are attributes of the encoder."""
    if frames is None:
        frames = make_panning_frames(len(seconds))
    if options is None:
        options = H264_OPTIONS if codec == "libx264" else {"g": "10"}
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate, dict(options))
        encoder = stream.codec_context
        encoder.height, encoder.width = frames.shape[1:3]
        encoder.pix_fmt = "yuvj420p" if codec == "mjpeg" else "yuv420p"
        encoder.thread_count = 1
        for name, value in settings.items():
            setattr(encoder, name, value)
        for time, pixels in zip(seconds, frames, strict=True):
            frame = av.VideoFrame.from_ndarray(pixels, format="rgb24")
            frame.pts, frame.time_base = round(time * rate), Fraction(1, rate)
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def remux_video(source, target, shift=0):
    """Copy the packets, like `ffmpeg -c copy`, adding `shift` seconds. MP4 hides frames with negative times."""
    with av.open(str(source)) as input_container, av.open(str(target), "w") as output_container:
        stream = output_container.add_stream_from_template(input_container.streams.video[0])
        if target.suffix == ".avi":
            stream.time_base = Fraction(1, 40)
        for packet in input_container.demux(video=0):
            if packet.size:
                packet.pts += round(shift / packet.time_base)
                packet.dts += round(shift / packet.time_base)
                packet.stream = stream
                output_container.mux(packet)
    return target


def corrupt_packets(path, packet_indices, change=lambda content: bytes(len(content))):
    """Replace the bytes of the packets at `packet_indices` in place. By default they become zeros."""
    with av.open(str(path)) as container:
        packets = [(packet.pos, bytes(packet)) for packet in container.demux(video=0) if packet.size]
    data = bytearray(path.read_bytes())
    for index in packet_indices:
        position, content = packets[index]
        start = data.index(content, position)
        data[start : start + len(content)] = change(content)
    path.write_bytes(data)
    return path


def write_untimed_stream(path, frame_count):
    """Write raw H.264 or H.265 whose parameter sets state no frame rate."""
    seconds = np.arange(frame_count) / 10
    if path.suffix == ".hevc":
        return write_timed_video(path, seconds, "libx265", {"x265-params": "log-level=none:vui-timing-info=0"}, rate=10)
    write_timed_video(path, seconds, options={"preset": "ultrafast", "profile": "baseline"}, rate=10)
    units = re.split(b"\0?\0\0\1", path.read_bytes())[1:]
    for index, unit in enumerate(units):
        if unit[0] & 31 == 7:  # a sequence parameter set
            bits, offset = "".join(f"{byte:08b}" for byte in unit), 32
            for field in "eeee1ee111":  # Exp-Golomb codes and single bits, up to vui_parameters_present_flag
                offset += 1 if field == "1" else 2 * (bits.index("1", offset) - offset) + 1
            bits = bits[:offset] + "01"
            bits += "0" * (-len(bits) % 8)
            units[index] = int(bits, 2).to_bytes(len(bits) // 8, "big")
    path.write_bytes(b"".join(b"\0\0\0\1" + unit for unit in units))
    return path


def load_sample(video, decoder, *transforms):
    """Load 4 frames of `video`, with label 3, through an upstream dataset and the transform `{decoder}Decode`."""
    if decoder == "Decord":
        pytest.importorskip("decord")
    steps = [dict(type="SampleFrames", clip_len=1, num_clips=4, test_mode=True), dict(type=f"{decoder}Decode")]
    annotation_path, frame_directory = video.with_name("list.txt"), video.with_suffix("")
    if decoder == "RawFrame":
        frames = read_frames(video)
        for index, frame in enumerate(frames, 1):
            write_png(frame_directory / f"img_{index:05}.png", frame)
        annotation_path.write_text(f"{frame_directory} {len(frames)} 3")
        config = dict(type="RawframeDataset", filename_tmpl="img_{:05}.png", pipeline=[*steps, *transforms])
    else:
        annotation_path.write_text(f"{video} 3")
        config = dict(type="VideoDataset", pipeline=[dict(type=f"{decoder}Init"), *steps, *transforms])
    return DATASETS.build(dict(config, ann_file=str(annotation_path)))[0]
