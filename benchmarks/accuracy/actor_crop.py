"""Measure how much of the true box the actor's crop contains, and how much of the frame it covers, on forest10.

python -m benchmarks.accuracy.actor_crop data/forest10 --split test

The directory has `labels.csv`, with `filepath` and `split`, and `actor_boxes.json`, with the actor's
`[left, top, right, bottom]` in each frame of each file. The fixed box of `ActorCrop` is compared with the union of the
true boxes. The tracking box of `WatchActor` is compared frame by frame.
"""

import argparse
import csv
import json
from pathlib import Path

import numpy as np

from bgdebias import actor_box, find_actor, read_frames
from bgdebias.utils.formatting import Table
from bgdebias.video.reader import VideoReader, sample_uniform_indices
from bgdebias.vision.actor_views import SAMPLED_FRAME_COUNT, extract_actor_crops

# Frames that ActorCrop is given.
FIXED_BOX_FRAME_COUNT = 16
# A crop succeeds if it contains this fraction of the true box.
MIN_RECALL = 0.9


def compute_coverage(crops: np.ndarray, true_boxes: np.ndarray, frame_area: int) -> tuple[float, float]:
    """Compute the fraction of `true_boxes` `[T, 4]` within `crops` `[T, 4]`, and the crop's fraction of the frame."""
    intersections = np.minimum(crops[:, 2:], true_boxes[:, 2:]) - np.maximum(crops[:, :2], true_boxes[:, :2])
    true_area = (true_boxes[:, 2:] - true_boxes[:, :2]).prod(axis=1).sum()
    return intersections.clip(min=0).prod(axis=1).sum() / true_area, (crops[0, 2:] - crops[0, :2]).prod() / frame_area


def measure_fixed_box(path: Path, true_boxes: np.ndarray) -> tuple[float, float]:
    masks = find_actor(VideoReader(path).sample_frames(FIXED_BOX_FRAME_COUNT))
    union_box = np.concatenate([true_boxes[:, :2].min(axis=0), true_boxes[:, 2:].max(axis=0)])
    return compute_coverage(np.array([actor_box(masks)]), union_box[None], masks[0].size)


def measure_tracking_box(path: Path, true_boxes: np.ndarray) -> tuple[float, float]:
    frame_indices = sample_uniform_indices(SAMPLED_FRAME_COUNT, VideoReader(path).metadata.frame_count)
    frames = read_frames(path, frame_indices)
    return compute_coverage(
        np.array(extract_actor_crops(list(frames)).boxes), true_boxes[frame_indices], frames[0, ..., 0].size
    )


def main(directory: Path, split: str) -> None:
    true_boxes = json.loads((directory / "actor_boxes.json").read_text(encoding="utf-8"))
    with (directory / "labels.csv").open(encoding="utf-8", newline="") as file:
        names = [row["filepath"] for row in csv.DictReader(file) if row["split"] == split]
    rows = []
    for transform_name, measure in (("ActorCrop", measure_fixed_box), ("WatchActor", measure_tracking_box)):
        recalls, area_fractions = np.transpose(
            [measure(directory / name, np.array(true_boxes[name])) for name in names]
        )
        rows.append(
            [transform_name, f"{(recalls >= MIN_RECALL).sum()} of {len(names)}", f"{np.median(area_fractions):.1%}"]
        )
    header = [
        "Crop",
        f"Clips in which it holds {MIN_RECALL:.0%} of the true box",
        "Share of the frame in the median clip",
    ]
    print(Table(header, rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--split", choices=["train", "test"], default="train", help="default: %(default)s")
    main(**vars(parser.parse_args()))
