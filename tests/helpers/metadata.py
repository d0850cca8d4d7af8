"""Videos and tables with recording times."""

from pathlib import Path

import av

from bgdebias.data import Clip, ClipTable
from bgdebias.data.metadata import normalize_times
from helpers.videos import make_panning_frames

MP4_TIME = {"creation_time": "2021-03-04T05:06:07Z"}


def write_video_with_tags(path, tags=(), options=None):
    path.parent.mkdir(parents=True, exist_ok=True)
    with av.open(str(path), "w", options=options) as container:
        container.metadata.update(tags)
        stream = container.add_stream("mpeg4", 10, width=64, height=48)
        for frame in make_panning_frames(3):
            container.mux(stream.encode(av.VideoFrame.from_ndarray(frame, format="rgb24")))
        container.mux(stream.encode())
    return path


def normalize_time_cells(*times):
    clips = [Clip("a.mp4", time=time, origin=f"t.csv:{line}") for line, time in enumerate(times, 2)]
    return [clip.time for clip in normalize_times(ClipTable(Path(), [], clips)).clips]
