"""Classification losses for the incremental heads: sigmoid, scaled cross-entropy and NCA.

The NCA (neighborhood component analysis) loss is PODNet's (Douillard et al., ECCV 2020). Nguyen et al., 2024, state
it in Eq. 8 and implement it differently, and `NCALoss` has both forms.

Shapes: N clips have scores for K classes.
"""

from typing import Literal

import torch
import torch.nn.functional as F
from mmaction.registry import MODELS
from torch import Tensor, nn

from ..errors import InputError

# Lower bound of the learnable scale eta. Under Eq. 8 the gradient initially drives eta toward zero, and a negative
# eta would invert the ranking of the classes.
MIN_ETA = 0.01


@MODELS.register_module()
class SigmoidLoss(nn.Module):
    """Binary cross-entropy, summed over classes. mmaction2's averages them, so it shrinks as classes are added.

    Example:
        >>> round(SigmoidLoss()(torch.zeros(1, 3), torch.tensor([0])).item(), 2)  # log 2 for each of three classes
        2.08
    """

    def forward(self, scores: Tensor, labels: Tensor) -> Tensor:
        """Compute the batch mean for logits `scores` `[N, K]`, and `labels` as targets `[N, K]` or indices `[N]`."""
        if labels.ndim == 1:
            labels = F.one_hot(labels, scores.shape[1]).float()
        return F.binary_cross_entropy_with_logits(scores, labels, reduction="sum") / len(scores)


@MODELS.register_module()
class ScaledCrossEntropy(nn.Module):
    """Cross-entropy on cosine similarities, multiplied by a learnable scale.

    Args:
        eta: The initial scale.

    Example:
        >>> ScaledCrossEntropy(eta=10).compute_logits(torch.tensor([[0.5, -0.5]])).tolist()
        [[5.0, -5.0]]
    """

    def __init__(self, eta: float = 1.0, loss_weight: float = 1.0) -> None:
        super().__init__()
        if eta < MIN_ETA:
            raise InputError(f"eta must be at least {MIN_ETA}, got {eta!r}")
        self.eta = nn.Parameter(torch.tensor([float(eta)]))
        self.loss_weight = loss_weight

    def compute_logits(self, cosines: Tensor) -> Tensor:
        """Multiply `cosines` `[N, K]` by the scale, for prediction."""
        return self.eta.clamp(min=MIN_ETA) * cosines.float()

    def forward(self, cosines: Tensor, labels: Tensor) -> Tensor:
        """Compute the batch mean for `cosines` `[N, K]` and `labels` `[N]`."""
        self.eta.data.clamp_(min=MIN_ETA)  # Clamping the data, and not the graph, preserves eta's gradient.
        return self.loss_weight * self.compute_sample_losses(self.eta * cosines.float(), labels).mean()

    def compute_sample_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        """Compute each clip's loss, `[N]`, from the scaled cosines `logits` `[N, K]`."""
        return F.cross_entropy(logits, labels, reduction="none")


@MODELS.register_module()
class NCALoss(ScaledCrossEntropy):
    """The NCA loss on cosine similarities `s`, with a learnable scale eta. Below, `z = eta * s` and `y` is the label.

    Args:
        eta: The initial scale.
        margin: The margin of the form "paper". It cancels out in the authors' code.
        form: "released" is what the authors' code reduces to: `log(exp(max z) + sum_{i != y} exp(z_i)) - z_y`.
            "paper" is Eq. 8: `max(0, log(sum_{i != y} exp(z_i)) - eta * (s_y - margin))`.

    Example:
        >>> cosines = torch.tensor([[0.9, 0.1, -0.2]])
        >>> bool(NCALoss()(cosines, torch.tensor([0])) < NCALoss()(cosines, torch.tensor([1])))
        True
    """

    def __init__(
        self,
        eta: float = 1.0,
        margin: float = 0.6,
        form: Literal["released", "paper"] = "released",
        loss_weight: float = 1.0,
    ) -> None:
        super().__init__(eta, loss_weight)
        if form not in ("released", "paper"):
            raise InputError(f"form must be 'released' or 'paper', got {form!r}")
        self.margin = margin
        self.form = form

    def compute_sample_losses(self, logits: Tensor, labels: Tensor) -> Tensor:
        if labels.ndim != 1:
            raise InputError(
                "NCALoss takes one hard label for each video. For mixed clips, use ScaledCrossEntropy. "
                f"Got labels of shape {list(labels.shape)}."
            )
        is_target = labels[:, None] == torch.arange(logits.shape[1], device=labels.device)
        target_logits = logits.gather(1, labels[:, None]).squeeze(1)  # z_y
        if self.form == "released":
            max_logits = logits.amax(dim=1, keepdim=True)
            return torch.where(is_target, max_logits, logits).logsumexp(dim=1) - target_logits
        negative_logits = logits.masked_fill(is_target, torch.finfo(logits.dtype).min)
        return F.relu(negative_logits.logsumexp(dim=1) - target_logits + self.eta * self.margin)
