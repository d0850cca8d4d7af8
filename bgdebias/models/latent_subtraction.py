"""Background subtraction in latent space or in input space (Brookes et al., "The PanAf-FGBG Dataset", CVPR 2025).

`paired_recognizers.py` has the base class and the shapes of the inputs.
"""

import math
from collections.abc import Callable
from typing import Any, Literal

import torch
from mmaction.registry import MODELS
from torch import Tensor

from ..errors import InputError
from .paired_recognizers import ForegroundRecognizer

# Each maps the training progress, from 0 to 1, to alpha. The background features are subtracted with weight 1 - alpha.
ALPHA_SCHEDULES: dict[str, Callable[[float], float]] = {
    "linear": lambda progress: progress,
    "exponential": lambda progress: math.exp(-10 * (1 - progress)),
    "constant": lambda progress: 0.0,  # the paper's "None"
}


@MODELS.register_module()
class LatentSubtractionRecognizer(ForegroundRecognizer):
    """Latent subtraction (section 5.4): `z = zF - (1 - alpha) * zB`.

    `zF` and `zB` are the features of the foreground and the background clip, from two passes through one backbone.

    The paper subtracts pooled features. Pooling is linear, so this subtracts the backbone's outputs, and the head needs
    no change. Alpha is saved in the state dict while it is below 1. At 1, the model and its state dict equal the
    upstream recognizer's.

    Args:
        schedule: Alpha at `p = epoch / (epochs - 1)`: "linear" is `p`, "exponential" is `exp(-10 * (1 - p))`, and
            "constant" is 0.
        subtract_at_test: Whether evaluation subtracts too while alpha is below 1. The authors subtract in training
            only. None means False for a new model, and otherwise the value in the loaded state dict.

    Example:
        >>> model = LatentSubtractionRecognizer(
        ...     backbone=dict(type="TSMBackbone", depth=18),
        ...     cls_head=dict(type="TSMHead", num_classes=14, in_channels=512),
        ... )
        >>> model.begin_epoch(1, max_epochs=5)
        >>> model.alpha
        0.25
    """

    optional_state_keys = ("alpha", "subtract_at_test")  # `load_state_dict_strict` accepts their absence.

    def __init__(
        self,
        *args: Any,
        schedule: Literal["linear", "exponential", "constant"] = "linear",
        subtract_at_test: bool | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if schedule not in ALPHA_SCHEDULES:
            raise InputError(f"schedule must be one of {', '.join(ALPHA_SCHEDULES)}, got {schedule!r}")
        self.schedule = schedule
        self.alpha = ALPHA_SCHEDULES[schedule](0)
        self.subtract_at_test = bool(subtract_at_test)
        self._follows_checkpoint = subtract_at_test is None

    @property
    def needs_background(self) -> bool:
        return self.alpha < 1 and (self.training or self.subtract_at_test)

    def begin_epoch(self, epoch: int, max_epochs: int) -> None:
        progress = epoch / (max_epochs - 1) if max_epochs > 1 else 1.0
        self.alpha = ALPHA_SCHEDULES[self.schedule](progress)

    def extract_pair_features(self, foreground: Tensor, background: Tensor, use_background: Tensor) -> Any:
        features = self.backbone(foreground.flatten(0, 1))
        if not self.needs_background:
            return features
        background_features = self.backbone(background.flatten(0, 1))
        return subtract_background(features, background_features, weights=(1 - self.alpha) * use_background)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.alpha < 1:
            destination[f"{prefix}alpha"] = torch.tensor(self.alpha, dtype=torch.float64)
            destination[f"{prefix}subtract_at_test"] = torch.tensor(self.subtract_at_test)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.alpha = float(state_dict.pop(f"{prefix}alpha", 1))
        # Format 1: releases 0.1.0 and 0.2.0 saved only alpha, and always subtracted at test time.
        saved_subtract_at_test = bool(state_dict.pop(f"{prefix}subtract_at_test", self.alpha < 1))
        if self._follows_checkpoint:
            self.subtract_at_test = saved_subtract_at_test
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)


@MODELS.register_module()
class InputSubtractionRecognizer(ForegroundRecognizer):
    """Input subtraction: the backbone takes `foreground - background`, after normalization, in training and testing.

    Args:
        absolute: Take the absolute difference. The paper does not say whether it keeps the sign.
    """

    def __init__(self, *args: Any, absolute: bool = False, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.absolute = absolute

    @property
    def needs_background(self) -> bool:
        return True

    def extract_pair_features(self, foreground: Tensor, background: Tensor, use_background: Tensor) -> Any:
        difference = subtract_background(foreground, background, use_background)
        if self.absolute:
            difference = torch.where(
                broadcast_over_views(use_background, difference).bool(), difference.abs(), difference
            )
        return self.backbone(difference.flatten(0, 1))


def subtract_background(foreground: Any, background: Any, weights: Tensor) -> Any:
    """Compute `foreground - weights * background` for `weights` `[N]` and (nested) tensors `[N * views, ...]`.

    Example:
        >>> foreground, background = torch.tensor([5.0, 5.0]), torch.tensor([2.0, 2.0])
        >>> subtract_background(foreground, background, weights=torch.tensor([1.0, 0.0])).tolist()
        [3.0, 5.0]
    """
    if isinstance(foreground, Tensor):
        return foreground - broadcast_over_views(weights, foreground) * background
    differences = [
        subtract_background(foreground_item, background_item, weights)
        for foreground_item, background_item in zip(foreground, background, strict=True)
    ]
    return type(foreground)(differences)  # A list stays a list, and a tuple a tuple.


def broadcast_over_views(values: Tensor, like: Tensor) -> Tensor:
    """Reshape per-clip `values` `[N]` to `[N * views, 1, ...]`, so that they broadcast against `like`.

    Example:
        >>> broadcast_over_views(torch.tensor([1, 0]), like=torch.zeros(4, 512)).tolist()  # two views of each video
        [[1], [1], [0], [0]]
    """
    view_count = len(like) // len(values)
    singleton_axes = [1] * (like.ndim - 1)
    return values.repeat_interleave(view_count).view(-1, *singleton_axes)
