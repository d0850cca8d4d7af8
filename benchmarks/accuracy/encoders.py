"""Measure an encoder's speedup in int8 over float32, and the cosine similarity of their tokens.

python -m benchmarks.accuracy.encoders data/clips/tai/*.mp4 --encoder facebook/dinov2-small --frames 8 --size 112

The times are CPU times on one thread. The first int8 clip is timed separately, since it quantizes the weights.
"""

import argparse
import time
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor

from bgdebias.models import HubEncoder
from bgdebias.models.preprocessing import preprocess_frames
from bgdebias.utils.formatting import Table
from bgdebias.video import VideoReader


def time_encoder(encoder: HubEncoder, clips: list[Tensor]) -> tuple[Tensor, float]:
    """Return the patch tokens `[N, T, P, C]`, and the mean CPU seconds for each clip."""
    start_time = time.process_time()
    patches = torch.stack([encoder(clip)[:, 1:] for clip in clips])
    return patches, (time.process_time() - start_time) / len(clips)


def format_min_cosine(first: Tensor, second: Tensor) -> str:
    """Format the lowest cosine similarity between the corresponding clips of two tensors `[N, ...]`."""
    return f"{F.cosine_similarity(first.flatten(1), second.flatten(1)).min():.4f}"


@torch.no_grad()
def main(videos: list[Path], encoder: str, frames: int, size: int, layers: int | None) -> None:
    torch.set_num_threads(1)
    clips = [preprocess_frames(VideoReader(video).sample_frames(frames), (size, size)) for video in videos]
    float_tokens, float_seconds = time_encoder(HubEncoder(encoder, frames, layers=layers), clips)
    int8_encoder = HubEncoder(encoder, frames, layers=layers, fast=True)
    _, first_seconds = time_encoder(int8_encoder, clips[:1])
    int8_tokens, int8_seconds = time_encoder(int8_encoder, clips)
    columns = {
        "Float, s a clip": f"{float_seconds:.2f}",
        "int8, s a clip": f"{int8_seconds:.2f}",
        "Start, s": f"{first_seconds - int8_seconds:.1f}",
        "Mean of the tokens": format_min_cosine(float_tokens.mean(dim=(1, 2)), int8_tokens.mean(dim=(1, 2))),
        "Tokens": format_min_cosine(float_tokens, int8_tokens),
        "Changes over time": format_min_cosine(
            float_tokens - float_tokens.mean(dim=1, keepdim=True), int8_tokens - int8_tokens.mean(dim=1, keepdim=True)
        ),
    }
    print(Table(list(columns), [list(columns.values())]).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("videos", type=Path, nargs="+")
    parser.add_argument("--encoder", default="facebook/vjepa2-vitl-fpc64-256")
    parser.add_argument("--frames", type=int, default=16)
    parser.add_argument("--size", type=int, default=96, help="width and height of the frames, in pixels")
    parser.add_argument("--layers", type=int, help="all by default")
    main(**vars(parser.parse_args()))
