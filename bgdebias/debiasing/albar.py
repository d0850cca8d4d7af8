"""ALBAR: Fioresi, Dave and Shah, "Adversarial learning approach to mitigate biases in action recognition", ICLR 2025.

The network also classifies a static clip, which is the middle frame repeated, and is penalized for any class
information that it finds there. With `p` its class probabilities and `x` its pixels, the added loss is

    -adversarial * cross_entropy(p, label) + entropy * sum(p * log(p)) + penalty * ||d sum(logits) / dx||

The weights and the form of the gradient penalty are those of the authors' code. Their backbone has no batch norm. In
one that has, static clips are excluded from the running statistics, which are used for testing on real clips.

Shapes: N clips have T frames of C channels and H x W pixels.
"""

import math
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

import numpy as np
import torch
from mmaction.models import BaseRecognizer, Recognizer2D, Recognizer3D
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.modules.batchnorm import _BatchNorm

from ..errors import InputError
from ..models.paired_recognizers import ForegroundRecognizer

PenaltyForm = Literal["released", "paper"]
# The number of recent training steps whose losses are averaged for the divergence check.
DIVERGENCE_WINDOW_STEPS = 50
# Limit on the static clips' mean cross-entropy, in nats. Chance is log(num_classes), which is 6 for 400 classes.
MAX_STATIC_LOSS = 1000
# The limit that applies while the real clips' loss is no better than chance.
MAX_STATIC_LOSS_AT_CHANCE = 100


def make_static_clips(inputs: Tensor) -> Tensor:
    """Replace every frame by the clip's middle frame. `inputs` is `[N, T, C, H, W]` or `[N, views, C, T, H, W]`.

    Example:
        >>> make_static_clips(torch.arange(4).view(1, 4, 1, 1, 1)).flatten().tolist()
        [2, 2, 2, 2]
    """
    time_axis = 1 if inputs.ndim == 5 else 3
    middle_frame = inputs.narrow(time_axis, inputs.shape[time_axis] // 2, 1)
    return middle_frame.expand_as(inputs).clone()


def compute_gradient_penalty(gradients: Tensor, form: PenaltyForm) -> Tensor:
    """Compute the mean L2 norm of the input gradients.

    Args:
        gradients: `[N, ..., W]`.
        form: "released" takes the norm of each pixel column, as the authors' code does. "paper" takes each clip's.

    Example:
        >>> gradients = torch.ones(2, 3, 3, 1, 4)
        >>> compute_gradient_penalty(gradients, "released").item(), compute_gradient_penalty(gradients, "paper").item()
        (3.0, 6.0)
    """
    squares = gradients.float().square().flatten(1, -2).sum(dim=1)  # [N, W]
    if form == "paper":
        squares = squares.sum(dim=1)
    return (squares + 1e-12).sqrt().mean()  # The epsilon keeps the square root's gradient finite at 0.


@contextmanager
def freeze_running_statistics(model: nn.Module) -> Iterator[None]:
    """Stop the batch norm layers of `model` from updating their running statistics. They normalize as usual."""
    layers = [layer for layer in model.modules() if isinstance(layer, _BatchNorm) and layer.track_running_stats]
    for layer in layers:
        layer.track_running_stats = False
    try:
        yield
    finally:
        for layer in layers:
            layer.track_running_stats = True


class ALBAR(BaseRecognizer):
    """A mixin that adds ALBAR's three terms to a recognizer's loss. The state dict stays that of the recognizer.

    The adversarial term has no lower bound. If it diverges, `loss` raises `InputError`.

    Args:
        adversarial: The weight of the static clip's negative cross-entropy.
        entropy: The weight of its negative entropy, `sum(p log p)`. The paper has 4.
        penalty: The weight of the gradient penalty. 0 saves the time of its second derivatives.
        form: The norm in the gradient penalty; see `compute_gradient_penalty`.
    """

    def __init__(
        self,
        *args: Any,
        adversarial: float = 1,
        entropy: float = 4.25,
        penalty: float = 10,
        form: PenaltyForm = "released",
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if min(adversarial, entropy, penalty) < 0:
            raise InputError(f"ALBAR's weights cannot be negative, got {adversarial=}, {entropy=} and {penalty=}")
        if form not in ("released", "paper"):
            raise InputError(f"form must be 'released' or 'paper', got {form!r}")
        if self.cls_head.multi_class:
            raise InputError("ALBAR is defined for one label per clip, and cls_head has multi_class=True.")
        self.adversarial = adversarial
        self.entropy = entropy
        self.penalty = penalty
        self.form = form
        self._recent_losses: deque[list[float]] = deque(maxlen=DIVERGENCE_WINDOW_STEPS)

    def loss(self, inputs: Tensor, data_samples: list[ActionDataSample], **kwargs: Any) -> dict[str, Tensor]:
        losses = super().loss(inputs, data_samples, **kwargs)

        static_clips = make_static_clips(inputs).requires_grad_(self.penalty > 0)
        with freeze_running_statistics(self):
            features, head_kwargs = self.extract_feat(static_clips, data_samples=data_samples)
            logits = self.cls_head(features, **head_kwargs).float()
        labels = torch.stack([sample.gt_label for sample in data_samples]).squeeze(1)  # soft labels if blended

        log_probabilities = logits.log_softmax(dim=1)
        static_loss = functional.cross_entropy(logits, labels)
        self._check_divergence(static_loss, losses["loss_cls"], class_count=logits.shape[1])
        losses["loss_adversarial"] = -self.adversarial * static_loss
        losses["loss_entropy"] = self.entropy * (log_probabilities.exp() * log_probabilities).sum(dim=1).mean()
        if self.penalty > 0:
            (gradients,) = torch.autograd.grad(logits.sum(), static_clips, create_graph=True)
            losses["loss_gradient"] = self.penalty * compute_gradient_penalty(gradients, self.form)
        return losses

    def _check_divergence(self, static_loss: Tensor, clip_loss: Tensor, class_count: int) -> None:
        """Raise `InputError` if the recent mean of `static_loss` exceeds its limit. The weights may still be finite."""
        self._recent_losses.append([static_loss.item(), clip_loss.item()])
        mean_static_loss, mean_clip_loss = np.mean(self._recent_losses, axis=0)
        limit = MAX_STATIC_LOSS if mean_clip_loss < math.log(class_count) else MAX_STATIC_LOSS_AT_CHANCE
        if not mean_static_loss <= limit:  # This is true for NaN too.
            raise InputError(
                f"ALBAR diverged: the mean cross-entropy is {mean_static_loss:.4g} on static clips (limit {limit}), "
                f"and {mean_clip_loss:.4g} on real clips. Start again with a lower optim_wrapper.optimizer.lr, or with "
                f"model.adversarial below {self.adversarial}."
            )


@MODELS.register_module()
class ALBARRecognizer2D(ALBAR, Recognizer2D):
    """`Recognizer2D`, trained with `ALBAR`."""


@MODELS.register_module()
class ALBARRecognizer3D(ALBAR, Recognizer3D):
    """`Recognizer3D`, trained with `ALBAR`.

    Example:
        >>> model = dict(type="ALBARRecognizer3D", penalty=10)  # over a config with a Recognizer3D
    """


@MODELS.register_module()
class ALBARForegroundRecognizer(ALBAR, ForegroundRecognizer):
    """`ForegroundRecognizer`, trained with `ALBAR`."""
