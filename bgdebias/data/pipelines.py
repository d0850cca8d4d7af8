"""Utilities for mmaction2 pipelines: seeding, restricting the sampler to a window, and splitting at the decoder.

Upstream transforms share no base class by role, so samplers, decoders and packers are recognized by class name.
"""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from mmaction.datasets import Resize
from mmengine.dataset import Compose

from ..errors import InputError
from ..transforms import SampleActiveFrames


def seed_transforms(seed: int) -> None:
    """Seed Python's and NumPy's generators, which mmaction2's transforms use, and torch's, for wrapped ones."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextmanager
def preserve_random_state() -> Iterator[None]:
    """Restore the three generators of `seed_transforms` when the block exits."""
    python_state, numpy_state, torch_state = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
        torch.set_rng_state(torch_state)


def run_pipeline(transforms: Sequence[Any], results: dict[str, Any]) -> Any:
    """Apply `transforms` as `Compose` does, restricting any sampler to the frame range `results["window"]`.

    Returns:
        The output of the last transform, or None if any transform returns None.
    """
    for transform in transforms:
        window = results.get("window")
        if window and "Sample" in type(transform).__name__ and not isinstance(transform, SampleActiveFrames):
            total_frames = results["total_frames"]
            results = transform({**results, "total_frames": len(window)})
            results.update(total_frames=total_frames, frame_inds=results["frame_inds"] + window.start)
        else:
            results = transform(results)
        if results is None:
            break
    return results


class WindowedPipeline(Compose):
    """A `Compose` that restricts its samplers to the frame range `results["window"]`."""

    def __call__(self, results: dict[str, Any]) -> Any:
        return run_pipeline(self.transforms, results)


def is_decoder(transform: object) -> bool:
    return type(transform).__name__.endswith("Decode")


def find_decoder_end(transforms: Sequence[Any]) -> int:
    """Return the index of the first transform after the decoder.

    Raises:
        InputError: `transforms` has no decoder, or does not end with a packer such as `PackActionInputs`.
    """
    end_index = next((index for index, transform in enumerate(transforms, 1) if is_decoder(transform)), None)
    if end_index is None or "Pack" not in type(transforms[-1]).__name__:
        names = [type(transform).__name__ for transform in transforms]
        raise InputError(
            f"The pipeline needs a decoder, such as VideoDecode, and must end with PackActionInputs; got {names}."
        )
    return end_index


def split_pipeline(transforms: list[Any]) -> tuple[Compose, Compose]:
    """Split after the decoder and any `Resize` that follows it, so that backgrounds are read at that size."""
    split_index = find_decoder_end(transforms)
    while type(transforms[split_index]) is Resize and not transforms[split_index].lazy:
        split_index += 1
    return Compose(transforms[:split_index]), Compose(transforms[split_index:])
