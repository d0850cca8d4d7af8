"""Baselines built from the standard tools of an mmaction2 user: decord, NumPy, Pillow and the upstream transforms."""

import random
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import cv2
import decord
import numpy as np
import torch
from mmaction.datasets import RawframeDataset, VideoDataset
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

Results = dict[str, Any]
FILL_COLOR = (124, 116, 104)


def read_with_decord(clip: Path, indices: Any = None) -> np.ndarray:
    reader = decord.VideoReader(str(clip), num_threads=1)
    return reader.get_batch(range(len(reader)) if indices is None else indices).asnumpy()


def compute_numpy_median(frames: np.ndarray) -> np.ndarray:
    return np.median(frames, axis=0).astype(np.uint8)


def write_background(clip: Path, target: Path) -> None:
    """Write the temporal median of `clip` to the image file `target`."""
    cv2.imwrite(str(target), compute_numpy_median(read_with_decord(clip))[..., ::-1])


def apply_pillow_randaugment(results: Results) -> Results:
    """Apply two of the 15 operations of `VideoRandAug` at magnitude 10, frame by frame."""

    def make_affine(*matrix: float) -> Callable[[Image.Image], Image.Image]:
        return lambda image: image.transform(image.size, Image.Transform.AFFINE, matrix, fillcolor=FILL_COLOR)

    def make_enhancer(enhancer_class: type) -> Callable[[Image.Image], Image.Image]:
        return lambda image: enhancer_class(image).enhance(0.35)

    def apply_cutout(image: Image.Image) -> Image.Image:
        ImageDraw.Draw(image).rectangle((100, 100, 137, 137), FILL_COLOR)
        return image

    operations: list[Callable[[Image.Image], Image.Image]] = [
        *(lambda image: image, ImageOps.autocontrast, ImageOps.equalize, apply_cutout),
        lambda image: image.rotate(10, fillcolor=FILL_COLOR),
        lambda image: ImageOps.solarize(image, 85),
        lambda image: ImageOps.posterize(image, 5),
        *(
            make_affine(1, 0.1, 0, 0, 1, 0),
            make_affine(1, 0, 0, 0.1, 1, 0),
            make_affine(1, 0, 34, 0, 1, 0),
            make_affine(1, 0, 0, 0, 1, 26),
        ),
        *map(
            make_enhancer, (ImageEnhance.Color, ImageEnhance.Contrast, ImageEnhance.Brightness, ImageEnhance.Sharpness)
        ),
    ]
    first, second = random.choices(operations, k=2)
    return dict(results, imgs=[np.asarray(second(first(Image.fromarray(frame)))) for frame in results["imgs"]])


def write_frames(frames: np.ndarray, directory: Path) -> None:
    for index, frame in enumerate(frames, 1):
        image = Image.fromarray(frame)
        image.thumbnail((10_000, 256))
        image.save(directory / f"img_{index:05}.jpg", quality=90)


def build_upstream_training_set(clips: Sequence[Path], directory: Path, steps: Sequence[Any], extracted: bool) -> Any:
    """Build the paper's pipeline from upstream transforms, with backgrounds stored as JPEG files.

    Args:
        directory: Receives the annotation file, the backgrounds and the extracted frames.
        steps: bgdebias's pipeline, whose upstream steps are reused.
        extracted: Read extracted JPEG frames with a short side of at most 256, and not the videos.
    """
    lines = []
    for index, clip in enumerate(clips):
        frames = read_with_decord(clip)
        Image.fromarray(compute_numpy_median(frames[::8])).resize((341, 256)).save(
            directory / f"{index}.jpg", quality=90
        )
        lines.append(f"{directory / str(index)} {len(frames)} 0\n" if extracted else f"{clip} 0\n")
        (directory / str(index)).mkdir(exist_ok=True)
        if extracted:
            write_frames(frames, directory / str(index))
    (directory / "list.txt").write_text("".join(lines))

    def choose_augmentation(results: Results) -> Results:
        return dict(results, blend=True) if random.random() < 0.25 else apply_pillow_randaugment(results)

    def apply_blend(results: Results) -> Results:
        if results.get("blend"):
            background = np.asarray(Image.open(directory / f"{random.randrange(len(clips))}.jpg"))[:224, :224]
            results["imgs"] = [cv2.addWeighted(frame, 0.5, background, 0.5, 0) for frame in results["imgs"]]
        return results

    _, sampler, _, debias, *final_steps = steps
    augmentation_steps = [
        dict(type="Resize", scale=(-1, 256)),
        choose_augmentation,
        *debias["crop"],
        apply_blend,
        *final_steps,
    ]
    if extracted:
        return RawframeDataset(str(directory / "list.txt"), [sampler, dict(type="RawFrameDecode"), *augmentation_steps])
    return VideoDataset(
        str(directory / "list.txt"), [dict(type="DecordInit"), sampler, dict(type="DecordDecode"), *augmentation_steps]
    )


class UpstreamPairDataset(torch.utils.data.Dataset):
    """Runs the upstream pipeline twice per sample: on the clip, and on the next clip as its background."""

    def __init__(self, clips: Sequence[Path], directory: Path, steps: Sequence[Any]) -> None:
        (directory / "pairs.txt").write_text("".join(f"{clip} 0\n" for clip in clips))
        _, sampler, decoder, *final_steps = steps
        resize = dict(type="Resize", scale=decoder["size"], keep_ratio=False)
        pipeline = [dict(type="DecordInit"), sampler, dict(type="DecordDecode"), resize, *final_steps]
        self.clips = VideoDataset(str(directory / "pairs.txt"), pipeline)

    def __len__(self) -> int:
        return len(self.clips)

    def __getitem__(self, index: int) -> Results:
        sample, background = self.clips[index], self.clips[(index + 1) % len(self)]
        return dict(sample, inputs=torch.stack([sample["inputs"], background["inputs"]]))
