"""Types and input validation shared by the transforms."""

from typing import Any

import numpy as np
from torch import Tensor

from ..errors import InputError

Results = dict[str, Any]
Clip = list[np.ndarray]  # T frames, each uint8 RGB [H, W, 3]


def get_clip(results: Results) -> Clip:
    """Validate `results["imgs"]`, and return its frames as contiguous arrays.

    Returns:
        T frames, each uint8 RGB `[H, W, 3]`. They can share memory, so they must not be modified in place.

    Raises:
        InputError: `imgs` is missing, or its first frame is not uint8 `[H, W, 3]`.

    Example:
        >>> len(get_clip(dict(imgs=np.zeros((8, 48, 64, 3), np.uint8))))
        8
    """
    if "imgs" not in results:
        raise InputError("the sample has no key `imgs`: put this transform after the decoder")
    clip = [np.ascontiguousarray(frame) for frame in results["imgs"]]
    if clip[0].dtype != np.uint8 or clip[0].ndim != 3 or clip[0].shape[2] != 3:
        raise InputError(
            f"expected uint8 frames [H, W, 3], got {clip[0].dtype} {list(clip[0].shape)}: "
            "put this transform before normalization and FormatShape"
        )
    return clip


def unpack_frames(inputs: Tensor) -> Tensor:
    """Convert the `inputs` of a packed sample back to channels-last frames.

    Args:
        inputs: `[T, 3, H, W]`, or `[views, 3, T, H, W]`, of which the first view is used.

    Returns:
        `[T, H, W, 3]`.

    Example:
        >>> unpack_frames(torch.zeros(2, 3, 8, 48, 64)).shape
        torch.Size([8, 48, 64, 3])
    """
    if inputs.ndim == 5:
        return inputs[0].permute(1, 2, 3, 0)
    return inputs.permute(0, 2, 3, 1)


def check_range(name: str, value: float, high: float = 1) -> float:
    """Return `value` if it is in `[0, high]`. Otherwise raise an `InputError` that names the parameter `name`.

    Example:
        >>> check_range("prob", 0.25)
        0.25
    """
    if not 0 <= value <= high:
        raise InputError(f"{name} must lie between 0 and {high}, got {value!r}")
    return value
