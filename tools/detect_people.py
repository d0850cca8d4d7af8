"""Detect people with a pretrained detector, for ActorCutMix and for Table 7 of Nguyen et al., 2024. DETR needs `timm`.

python tools/detect_people.py data/ucf101/UCF-101 --out data/ucf101/boxes
python tools/detect_people.py data/ucf101/UCF-101 --out with_people.txt --medians
"""

import argparse
import json
import sys
from pathlib import Path

import numpy as np
import torch
from mmengine.device import get_device

from bgdebias import InputError, read_frames
from bgdebias.models.encoders.huggingface import load_model
from bgdebias.models.preprocessing import preprocess_frames
from bgdebias.utils.files import check_output_paths, find_files, write_text
from bgdebias.utils.parallel import track_progress
from bgdebias.video import VIDEO_SUFFIXES, VideoReader
from bgdebias.vision.background import load_background

# The confidence threshold for a detection in a video frame.
FRAME_THRESHOLD = 0.4
# The threshold for a temporal median, which is lower because a person appears there only faintly.
MEDIAN_THRESHOLD = 0.3


class PersonDetector:
    """A model of the DETR family, whose last class is "no object"."""

    def __init__(self, name: str, size: int) -> None:
        self.device = get_device()
        self.size = size
        self.model = load_model(name, "AutoModelForObjectDetection").to(self.device)
        class_names = self.model.config.id2label
        self.person_class_index = next((index for index, label in class_names.items() if label == "person"), None)
        if self.person_class_index is None:
            raise InputError(f"{name} has no class 'person'.")

    @torch.no_grad()
    def __call__(self, image: np.ndarray, threshold: float) -> list[list[int]]:
        """Return `[left, top, right, bottom]` in pixels for each person in `image`, uint8 RGB `[H, W, 3]`."""
        detections = self.model(pixel_values=preprocess_frames(image[None], self.size).to(self.device))
        is_person = detections.logits[0].softmax(dim=1)[:, self.person_class_index] > threshold
        centers, sizes = detections.pred_boxes[0, is_person].cpu().split(2, dim=1)
        corners = torch.cat([centers - sizes / 2, centers + sizes / 2], dim=1).clamp(0, 1)
        height, width = image.shape[:2]
        return (corners * torch.tensor([width, height, width, height])).round().long().tolist()


def write_boxes(detector: PersonDetector, video_path: Path, output_path: Path, stride: int) -> None:
    """Write each frame's boxes as JSON. Each segment of `stride` frames gets the boxes of its middle frame."""
    frame_count = VideoReader(video_path).metadata.frame_count
    segments = [range(start, min(start + stride, frame_count)) for start in range(0, frame_count, stride)]
    middle_frames = read_frames(video_path, [segment[len(segment) // 2] for segment in segments])
    boxes = []
    for segment, frame in zip(segments, middle_frames, strict=True):
        boxes += [detector(frame, FRAME_THRESHOLD)] * len(segment)
    write_text(output_path, json.dumps(boxes))


def main(source: Path, out: Path, medians: bool, model: str, size: int, every: int) -> None:
    names = {video: video.relative_to(source).as_posix() for video in find_files(source, VIDEO_SUFFIXES)}
    if not names:
        raise InputError(f"{source} holds no videos.")
    if size < 1 or every < 1:
        raise InputError(f"--size and --every must be positive, got {size} and {every}.")
    if medians:
        check_output_paths([out], overwrite=False)
    detector = PersonDetector(model, size)

    if medians:
        videos = track_progress(names, "Medians")
        videos_with_people = [video for video in videos if detector(load_background(video), MEDIAN_THRESHOLD)]
        write_text(out, "".join(f"{names[video]}\n" for video in videos_with_people))
        print(f"{len(videos_with_people)} of {len(names)} medians show a person. Set train_cfg.pool_without={out}")
    else:
        pending = [video for video, name in names.items() if not (out / f"{name}.json").exists()]
        for video in track_progress(pending, "Videos"):
            write_boxes(detector, video, out / f"{names[video]}.json", every)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="the directory that the dataset's list files are relative to")
    parser.add_argument("--out", type=Path, required=True, help="output directory; finished videos are skipped")
    parser.add_argument("--medians", action="store_true", help="list in --out the videos whose median shows a person")
    parser.add_argument("--model", default="facebook/detr-resnet-50", help="default: %(default)s")
    parser.add_argument("--size", type=int, default=480, help="short side of the model's input (default: %(default)s)")
    parser.add_argument(
        "--every", type=int, default=4, help="run the detector on every Nth frame (default: %(default)s)"
    )
    try:
        main(**vars(parser.parse_args()))
    except (InputError, ImportError) as error:
        sys.exit(f"error: {error}")
