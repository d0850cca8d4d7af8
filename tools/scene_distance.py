"""Select the exemplar sets of Figure 10 of Nguyen et al., 2024, ordered by their scenes' distance to the test set.

It reads the test videos, so it is an analysis and not a method.

python tools/scene_distance.py configs/cil/tsm_r34_ucf101.py --network resnet50_places365.pth --resnet 50 --out scenes
"""

import argparse
import sys
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from mmaction.registry import DATASETS
from mmengine.device import get_device
from mmengine.registry import init_default_scope

from bgdebias import InputError
from bgdebias.config import read_config
from bgdebias.data import ClipTable
from bgdebias.models import HubEncoder, TSMBackbone
from bgdebias.models.preprocessing import preprocess_frames
from bgdebias.utils.files import check_output_paths, write_text
from bgdebias.utils.parallel import track_progress
from bgdebias.video import VideoReader

BUCKET_COUNT = 8  # the number of exemplar sets
FRAMES_PER_VIDEO = 8
INPUT_SIZE_PX = 224
MAX_COSINE_DISTANCE = 2


@torch.no_grad()
def extract_scene_features(network: torch.nn.Module, split: ClipTable) -> torch.Tensor:
    """Return each video's L2-normalized mean feature, `[N, C]`."""
    device = next(network.parameters()).device
    features = []
    for path in track_progress(list(map(split.get_video_path, split.clips)), "Scenes"):
        frames = VideoReader(path).sample_frames(FRAMES_PER_VIDEO)
        output = network(preprocess_frames(frames, (INPUT_SIZE_PX, INPUT_SIZE_PX)).to(device))
        if output.ndim == 4:  # maps [T, C, h, w]
            features.append(output.mean(dim=(0, 2, 3)))
        else:  # tokens [T, 1 + P, C], of which the first is the global token
            features.append(output[:, 0].mean(dim=0))
    return F.normalize(torch.stack(features)).cpu()


def check_class_sizes(labels: np.ndarray, per_class: int) -> None:
    for label, video_count in zip(*np.unique(labels, return_counts=True), strict=True):
        if video_count < BUCKET_COUNT * per_class:
            raise InputError(f"Class {label} has {video_count} videos, too few for {BUCKET_COUNT} sets of {per_class}.")


def select_exemplar_sets(distances: np.ndarray, labels: np.ndarray, per_class: int) -> list[list[int]]:
    """Split each class into buckets by distance. Set i has the middle `per_class` indices of each class's bucket i."""
    sets: list[list[int]] = [[] for _ in range(BUCKET_COUNT)]
    for label in np.unique(labels):
        class_indices = np.flatnonzero(labels == label)
        sorted_indices = class_indices[np.argsort(distances[class_indices], kind="stable")]
        for exemplar_indices, bucket in zip(sets, np.array_split(sorted_indices, BUCKET_COUNT), strict=True):
            start = (len(bucket) - per_class) // 2
            exemplar_indices += bucket[start : start + per_class].tolist()
    return sets


def main(config: str, network: str, resnet: int | None, own_class: bool, out: Path) -> None:
    init_default_scope("mmaction")
    output_paths = [out / f"set_{index}.txt" for index in range(BUCKET_COUNT)]
    check_output_paths(output_paths, overwrite=False)
    settings = read_config(config)
    train = DATASETS.build(settings.train_dataloader.dataset).split
    test = DATASETS.build(settings.test_dataloader.dataset).split
    labels = np.array([video.label for video in train.clips])
    per_class = settings.train_cfg.memory.per_class
    check_class_sizes(labels, per_class)
    model = TSMBackbone(resnet, network, is_shift=False) if resnet else HubEncoder(network)
    model.init_weights()
    model.to(get_device()).eval()

    test_labels = np.array([video.label for video in test.clips])
    similarities = extract_scene_features(model, train) @ extract_scene_features(model, test).T  # [train, test]
    pairwise_distances = 1 - similarities.numpy()
    if own_class:
        pairwise_distances[labels[:, None] != test_labels] = MAX_COSINE_DISTANCE
    distances = pairwise_distances.min(axis=1)  # from each training video to its nearest test video
    for output_path, exemplar_indices in zip(
        output_paths, select_exemplar_sets(distances, labels, per_class), strict=True
    ):
        write_text(output_path, "".join(f"{train.clips[index].name} {labels[index]}\n" for index in exemplar_indices))
        print(f"{output_path}: mean distance {distances[exemplar_indices].mean():.4f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("config", help="an incremental config, for its videos and the size of its memory")
    parser.add_argument("--network", required=True, help="an image model of Hugging Face's, or weights for --resnet")
    parser.add_argument("--resnet", type=int, metavar="DEPTH", help="the network is a ResNet in torchvision's layout")
    parser.add_argument(
        "--own-class", action="store_true", help="compare only with the class's test videos, as the authors do"
    )
    parser.add_argument("--out", type=Path, required=True)
    try:
        main(**vars(parser.parse_args()))
    except InputError as error:
        sys.exit(f"error: {error}")
