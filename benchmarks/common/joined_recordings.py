"""Long recordings with known bouts: the forest10 clips of one site, concatenated with empty gaps between them.

Each site of forest10 is a segment of 60 frames from a Taï clip, onto which the actors were composited. A gap is that
segment without an actor, played forward and backward. So it has the site's own noise, foliage, light and timestamp,
and any real animal that was in the scene. Such an animal is stationary, and the ground truth does not count it.
"""

import csv
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import av
import numpy as np

from bgdebias.data.table_io import write_rows
from bgdebias.utils.files import atomic_write
from bgdebias.video import VideoReader

FPS = 25
BACKGROUND_FRAME_COUNT = 60
GAP_RANGE_SECONDS = (2, 8)
MAX_CLIPS_PER_RECORDING = 6
# Short side of the thumbnails by which a clip is matched to its background segment.
THUMBNAIL_SHORT_SIDE_PX = 48


def write_joined_recordings(data_directory: Path, split: str, output_directory: Path) -> Path:
    """Write the recordings of a split, unless they exist, and return the path of the table of their true bouts."""
    truth_path = output_directory / "truth.csv"
    if truth_path.exists():
        return truth_path
    clips_by_site = defaultdict(list)
    with (data_directory / "forest10/labels.csv").open() as file:
        for row in csv.DictReader(file):
            if row["split"] == split:
                clips_by_site[row["site"]].append((data_directory / "forest10" / row["filepath"], row["label"]))
    scenes = {path: read_thumbnails(path) for path in data_directory.glob("clips/tai/*.mp4")}

    rng = np.random.default_rng(0)
    rows: list[list[object]] = [["filepath", "start", "end", "label", "site"]]
    for site, clips in sorted(clips_by_site.items()):
        background = find_background_segment(clips[0][0], scenes)
        groups = np.array_split(rng.permutation(len(clips)), math.ceil(len(clips) / MAX_CLIPS_PER_RECORDING))
        for group_index, clip_indices in enumerate(groups):
            name = f"{site}/{group_index}.mp4"
            frames = list(iter_gap_frames(background, 0, rng))
            for path, label in (clips[index] for index in clip_indices):
                clip = decode_frames(path)
                rows.append([name, len(frames) / FPS, (len(frames) + len(clip)) / FPS, label, site])
                frames += [*clip, *iter_gap_frames(background, len(clip), rng)]
            encode_frames(output_directory / name, frames)
    write_rows(truth_path, rows)
    return truth_path


def read_thumbnails(path: Path) -> np.ndarray:
    reader = VideoReader(path)
    return reader.get_frames_at(range(reader.metadata.frame_count), short_side=THUMBNAIL_SHORT_SIDE_PX)


def find_background_segment(clip_path: Path, scenes: dict[Path, np.ndarray]) -> list[av.VideoFrame]:
    """Find the frames of a Taï clip onto which the actor of `clip_path` was composited."""
    thumbnails = read_thumbnails(clip_path).astype(np.int16)
    offsets = np.arange(0, len(thumbnails), 8)
    errors = {
        (path, start): np.abs(frames[start + offsets] - thumbnails[offsets]).mean()
        for path, frames in scenes.items()
        for start in range(len(frames) - BACKGROUND_FRAME_COUNT + 1)
    }
    path, start = min(errors, key=errors.__getitem__)
    return decode_frames(path)[start : start + BACKGROUND_FRAME_COUNT]


def iter_gap_frames(
    background: Sequence[av.VideoFrame], start: int, rng: np.random.Generator
) -> Iterator[av.VideoFrame]:
    """Yield a gap of random length. It continues from frame `start` of `background`, where the previous clip ended."""
    forward_and_backward = itertools.cycle([*background, *reversed(background)])
    return itertools.islice(forward_and_backward, start, start + round(FPS * rng.uniform(*GAP_RANGE_SECONDS)))


def decode_frames(path: Path) -> list[av.VideoFrame]:
    with av.open(path) as container:
        return list(container.decode(video=0))


def encode_frames(path: Path, frames: Iterable[av.VideoFrame]) -> None:
    with atomic_write(path) as file, av.open(file, "w", "mp4") as container:
        stream = container.add_stream("libx264", FPS, dict(preset="superfast", g=str(2 * FPS), threads="1"))
        for index, frame in enumerate(frames):
            if index == 0:
                stream.codec_context.width, stream.codec_context.height = frame.width, frame.height
            frame.pts, frame.time_base, frame.pict_type = index, 1 / stream.codec_context.framerate, 0
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
