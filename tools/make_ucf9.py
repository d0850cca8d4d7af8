"""Create ucf9, the small dataset of the documented results, from your copy of UCF-101.

It has the first 9 classes, and clips c01 to c03 of all 25 groups, each truncated to 100 frames and encoded as H.264.
Other builds of x264 give slightly different pixels, so expect metrics close to the documented ones and not equal.
"""

import argparse
import itertools
import re
from pathlib import Path

from bgdebias import InputError, VideoError
from bgdebias.data import Clip, ClipTable
from bgdebias.data.readers.benchmarks import UCF101
from bgdebias.utils.files import check_output_paths, write_text
from bgdebias.utils.parallel import run_and_collect_errors
from bgdebias.video import VideoReader, read_packet_index, write_video
from bgdebias.video.reader import stack_frames

CLASS_COUNT = 9
MAX_FRAME_COUNT = 100
CLIP_NAME_PATTERN = re.compile(r"_c0[123]\.avi$")
ENCODER_OPTIONS = {"crf": "31", "g": "50", "bf": "0"}


def select_clips(split: ClipTable) -> list[Clip]:
    return [clip for clip in split.clips if clip.label < CLASS_COUNT and CLIP_NAME_PATTERN.search(clip.name)]


def make_ucf9(source: Path, out: Path, overwrite: bool = False) -> None:
    """Write ucf9 to the directory `out`, in the layout of the UCF-101 in `source`."""
    video_directory, list_directory = out / "UCF-101", out / "ucfTrainTestlist"
    check_output_paths([list_directory], overwrite)
    benchmark = UCF101(source)
    train, test = benchmark.read_split("train"), benchmark.read_split("test")
    overwrites_videos = video_directory.resolve() == train.root_directory.resolve()
    if overwrites_videos or list_directory.resolve() == benchmark.list_directory.resolve():
        raise InputError(f"{out} holds the original UCF-101. Choose another --out.")
    train_clips, test_clips = select_clips(train), select_clips(test)

    def transcode_clip(name: str) -> None:
        source_path = train.root_directory / name
        first_frames = itertools.islice(VideoReader(source_path).iter_frames(), MAX_FRAME_COUNT)
        frames = stack_frames(first_frames, MAX_FRAME_COUNT)
        write_video(video_directory / name, frames, read_packet_index(source_path).fps, options=ENCODER_OPTIONS)

    names = [clip.name for clip in train_clips + test_clips]
    if failures := run_and_collect_errors(transcode_clip, names, "Transcoding", workers=None):
        raise VideoError("\n".join(failures.values()))
    # UCF-101's class indices start at 1.
    class_lines = [f"{index} {name}\n" for index, name in enumerate(train.classes[:CLASS_COUNT], 1)]
    write_text(list_directory / "trainlist01.txt", "".join(f"{clip.name} {clip.label + 1}\n" for clip in train_clips))
    write_text(list_directory / "testlist01.txt", "".join(f"{clip.name}\n" for clip in test_clips))
    write_text(list_directory / "classInd.txt", "".join(class_lines))
    print(f"Wrote {len(train_clips)} training and {len(test_clips)} test clips to {out}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="the directory with UCF-101/ and ucfTrainTestlist/")
    parser.add_argument("--out", type=Path, default=Path("data/ucf9"), help="default: data/ucf9")
    parser.add_argument("--overwrite", action="store_true", help="replace an earlier ucf9 there")
    try:
        make_ucf9(**vars(parser.parse_args()))
    except (InputError, OSError) as error:
        parser.exit(1, f"error: {error}\n")
