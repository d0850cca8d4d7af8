"""Stacking of the feature blocks' discriminants, probability calibration, and multi-label decision thresholds.

Each block gets one non-negative weight, by how well it predicts the labels at held-out cameras. This is stacked
generalization (Wolpert, 1992), fitted by maximum a posteriori estimation. A trusted block is one that the config lists
in `HeldOutCameraHead`'s `trusted`, because it encodes motion and not appearance.

Shapes: B blocks, N clips, K classes.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from .training_set import CHUNK_SIZE

# Fraction of the labels that the scores need not explain, such as label errors and classes with one or two clips.
# Without it the loss of such a clip is unbounded, and a few of them would shrink all weights.
OUTLIER_FRACTION = 0.01
# Lower bound on a block's weight. It keeps the combined score defined where no block generalizes to a new camera.
MIN_BLOCK_WEIGHT = 1e-3
# Lower bound on the standard deviation of the calibrated logits. With few cameras, the held-out scores can look
# useless although the fit on all cameras is not. At 0 the class prior would then give every clip the same label.
MIN_LOGIT_STD = 0.4
# Starting points of the optimizer. The outlier mixture can give the loss two local minima.
INITIAL_WEIGHTS = (0.1, 1.0)
# Prior mean of a trusted block's weight.
TRUSTED_WEIGHT_MEAN = 0.3
# Prior variance of the trusted blocks' weights about their own mean.
TRUSTED_WEIGHT_VARIANCE = 1
# Lower bound on a trusted block's weight. Without any evidence for a block, the trusted ones then decide.
MIN_TRUSTED_WEIGHT = 0.02
# Log likelihood that an untrusted block must gain to get its full weight. With few cameras, a block that encodes the
# scene often looks useful by chance.
UNTRUSTED_BLOCK_PENALTY = 6
# Upper bound on that penalty per effective sample, so that a clearly useful block can overcome it in a small dataset.
MAX_PENALTY_PER_CLIP = 1 / 6
# Prior variance of each class's bias in multi-label mode.
BIAS_VARIANCE = 10
# A class gets a tuned threshold only if the Mann-Whitney U test of its scores is significant at this level.
THRESHOLD_SIGNIFICANCE_LEVEL = 0.001


class HeldOutScores(NamedTuple):
    """Out-of-fold scores: each training clip is scored by discriminants that were fitted without its fold."""

    scores: Tensor  # [B, N, K]
    labels: Tensor  # bool [N, K]
    is_valid: Tensor  # bool [N, K]: False where the score must be ignored, as for a class that the other folds lack
    sample_weights: Tensor  # [N]: the weight of each clip in the likelihood

    def split_into_chunks(self) -> list["HeldOutScores"]:
        """Split the clips into chunks of `CHUNK_SIZE`."""
        fields = self.scores.split(CHUNK_SIZE, dim=1), *(field.split(CHUNK_SIZE) for field in self[1:])
        return [HeldOutScores(*chunk) for chunk in zip(*fields, strict=True)]


class StackingPrior(NamedTuple):
    """The prior over the block weights, which favors the trusted blocks."""

    is_trusted: Tensor  # bool [B]: the blocks that encode motion, and not appearance
    effective_sample_ratio: float  # The effective sample size per clip, in (0, 1], which tempers the likelihood.
    penalizes_untrusted: bool = True

    def compute_penalty(self, weights: Tensor, clip_count: int) -> Tensor:
        """Compute the negative log prior of `weights` `[B]`, up to a constant."""
        trusted, untrusted = weights[self.is_trusted], weights[~self.is_trusted]
        block_penalty = min(UNTRUSTED_BLOCK_PENALTY, MAX_PENALTY_PER_CLIP * self.effective_sample_ratio * clip_count)
        block_penalty *= self.penalizes_untrusted
        mean_term = (trusted - TRUSTED_WEIGHT_MEAN).square().sum() + untrusted.square().sum()
        dispersion_term = (trusted - trusted.mean()).square().sum() / TRUSTED_WEIGHT_VARIANCE
        return (mean_term + dispersion_term) / 2 + block_penalty * untrusted.tanh().sum()


class StackingModel(NamedTuple):
    """A weighted sum of the blocks' scores, plus a bias for each class."""

    weights: Tensor  # [B]
    biases: Tensor  # [K]

    def compute_logits(self, held_out: HeldOutScores) -> Tensor:
        """Combine the blocks' scores into logits `[N, K]`. An invalid entry gets a logit that excludes its class."""
        logits = torch.einsum("b,bnk->nk", self.weights, held_out.scores.to(self.weights)) + self.biases
        return logits.masked_fill(~held_out.is_valid, -1e9)


def fit_calibrated_stack(
    held_out: HeldOutScores, class_prior: Tensor, multi_label: bool, weight_prior: StackingPrior | None
) -> StackingModel:
    """Fit the relative block weights under `weight_prior`, and then their common scale (temperature scaling).

    The arguments are those of `fit_stack`.
    """
    relative_weights = fit_stack(held_out, class_prior, multi_label, weight_prior).weights
    combined_scores = torch.einsum("b,bnk->nk", relative_weights.float(), held_out.scores)
    single_block = held_out._replace(scores=combined_scores[None])
    calibration = fit_stack(single_block, class_prior, multi_label, min_weight=MIN_LOGIT_STD)
    return StackingModel(calibration.weights * relative_weights, calibration.biases)


def fit_stack(
    held_out: HeldOutScores,
    class_prior: Tensor,
    multi_label: bool,
    weight_prior: StackingPrior | None = None,
    min_weight: float = MIN_BLOCK_WEIGHT,
) -> StackingModel:
    """Find the block weights that maximize the posterior of the held-out labels, with L-BFGS-B.

    Args:
        class_prior: The frequency of each class among the training clips, `[K]`.
        multi_label: Also fit the biases. Otherwise they are the log of `class_prior`.
        weight_prior: By default a standard normal prior, which matters only for a handful of clips.
        min_weight: The lower bound on each block's weight, for scores that are scaled to unit standard deviation.
    """
    from scipy.optimize import minimize

    block_count, score_stds = len(held_out.scores), compute_score_stds(held_out, class_prior, multi_label)
    bias_count = len(class_prior) if multi_label else 0
    effective_sample_ratio = weight_prior.effective_sample_ratio if weight_prior else 1
    clip_count = int(held_out.is_valid.any(dim=1).sum())

    def make_model(parameters: Tensor) -> StackingModel:
        biases = class_prior.logit() + parameters[block_count:] if multi_label else class_prior.log()
        return StackingModel(parameters[:block_count] / score_stds, biases)

    @torch.enable_grad()
    def compute_loss_and_gradient(point: np.ndarray) -> tuple[float, np.ndarray]:
        parameters = torch.tensor(point, requires_grad=True)
        weights, biases = parameters[:block_count], parameters[block_count:]
        penalty = weight_prior.compute_penalty(weights, clip_count) if weight_prior else weights.square().sum() / 2
        penalty = penalty + biases.square().sum() / (2 * BIAS_VARIANCE)
        penalty.backward()
        total_loss = penalty.item()
        for chunk in held_out.split_into_chunks():
            logits = make_model(parameters).compute_logits(chunk)
            loss = -effective_sample_ratio * _compute_log_likelihood(logits, chunk, class_prior, multi_label)
            loss.backward()
            total_loss += loss.item()
        assert parameters.grad is not None
        return total_loss, parameters.grad.numpy()

    is_trusted = weight_prior.is_trusted.tolist() if weight_prior else [False] * block_count
    lower_bounds = [MIN_TRUSTED_WEIGHT if trusted else min_weight for trusted in is_trusted] + [None] * bias_count
    bounds = [(lower_bound, None) for lower_bound in lower_bounds]
    starts = (np.array([weight] * block_count + [0.0] * bias_count) for weight in INITIAL_WEIGHTS)
    solutions = [minimize(compute_loss_and_gradient, start, jac=True, bounds=bounds) for start in starts]
    return make_model(torch.from_numpy(min(solutions, key=lambda solution: solution.fun).x))


def compute_score_stds(held_out: HeldOutScores, class_prior: Tensor, multi_label: bool) -> Tensor:
    """Compute the scale of each block's scores: their standard deviation over the classes, or their RMS if multi-label.

    Args:
        class_prior: The weight of each class, `[K]`, so that a tiny class cannot inflate the result.

    Returns:
        Positive values, `[B]`.
    """
    squared_sums = class_prior.new_zeros(len(held_out.scores))
    for chunk in held_out.split_into_chunks():
        scores, class_weights = chunk.scores.double(), F.normalize(chunk.is_valid * class_prior, p=1, dim=1)
        if not multi_label:  # The softmax depends only on the differences between the classes.
            scores = scores - (scores * class_weights).sum(dim=2, keepdim=True)
        squared_sums += (scores.square() * class_weights).sum(dim=(1, 2))
    return (squared_sums / held_out.is_valid.any(dim=1).sum().clamp(min=1)).sqrt().clamp(min=1e-9)


def find_f1_threshold(probabilities: Tensor, is_positive: Tensor) -> float:
    """Find the decision threshold that maximizes the F1 score of one class.

    For calibrated probabilities, that threshold is half of the maximum F1 (Lipton, Elkan and Narayanaswamy, 2014),
    which has far less variance than the position of the empirical maximum. For weak scores it would be near the base
    rate and label most clips, so it is kept at twice the base rate or more.

    Args:
        probabilities: Calibrated, `[N]`.
        is_positive: The ground truth, bool `[N]`.

    Returns:
        A threshold of at most 0.5. It is 0.5 unless the probabilities rank the clips significantly better than chance.
    """
    from scipy.stats import mannwhitneyu
    from sklearn.metrics import precision_recall_curve

    if is_positive.all() or not is_positive.any():
        return 0.5
    rank_test = mannwhitneyu(probabilities[is_positive], probabilities[~is_positive], alternative="greater")
    if rank_test.pvalue > THRESHOLD_SIGNIFICANCE_LEVEL:
        return 0.5
    precision, recall, _ = precision_recall_curve(is_positive.numpy(), probabilities.numpy())
    f1 = 2 * precision * recall / (precision + recall).clip(min=1e-30)
    return min(0.5, max(float(f1.max()) / 2, 2 * float(is_positive.double().mean())))


def _compute_log_likelihood(logits: Tensor, held_out: HeldOutScores, class_prior: Tensor, multi_label: bool) -> Tensor:
    """Sum the weighted log likelihood under a mixture of the model and, with `OUTLIER_FRACTION`, the class prior."""
    labels = held_out.labels
    if multi_label:
        mask = held_out.is_valid
        model_term = F.logsigmoid(torch.where(labels, logits, -logits))
        outlier_term = torch.where(labels, class_prior, 1 - class_prior).log()
    else:
        mask = labels & held_out.is_valid
        model_term, outlier_term = logits.log_softmax(dim=1), class_prior.log().expand_as(logits)
    mixture = torch.logaddexp(
        math.log(1 - OUTLIER_FRACTION) + model_term[mask], math.log(OUTLIER_FRACTION) + outlier_term[mask]
    )
    return mixture @ held_out.sample_weights[:, None].expand_as(logits)[mask]
