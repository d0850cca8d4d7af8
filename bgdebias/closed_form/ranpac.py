"""RanPAC (McDonnell et al., "Random Projections and Pre-trained Models for Continual Learning", NeurIPS 2023).

Features f are projected to h = ReLU(f W) with a fixed random W. With the Gram matrix G = sum(h' h), and C = sum(h' y)
for one-hot labels y, ridge regression gives the scores h (G + ridge I)^-1 C.

Unlike the authors' code, this stores the triangular QR factor of the rows [h, y], and not G and C. The scores are the
same, but they stay accurate at the smallest ridges, and the factor is smaller than G while N < M.

Shapes: N clips, D features, M columns of W, K classes.
"""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmaction.registry import MODELS
from torch import Tensor

from ..errors import InputError
from .heads import ClosedFormHead
from .training_set import TrainingSet

# The candidates for the ridge parameter.
RIDGES = [10.0**power for power in range(-8, 9)]
# Fraction of a task's recordings that is held out to select the ridge.
VALIDATION_FRACTION = 0.2
# Inverse softmax temperature. The regression outputs are near 0 and 1, so their plain softmax is almost uniform.
LOGIT_SCALE = 10


def compress_rows(rows: Tensor) -> Tensor:
    """Reduce `rows` `[N, M + K]` by QR decomposition to at most `M + K` rows with the same G and C."""
    return torch.linalg.qr(rows, mode="r").R


def solve_ridges(rows: Tensor, width: int, ridges: Sequence[float]) -> list[Tensor]:
    """Solve the ridge regression for each of `ridges`, with one eigendecomposition.

    Args:
        rows: `[h, y]`, of shape `[N, M + K]`.
        width: M.

    Returns:
        `(G + ridge I)^-1 C`, of shape `[M, K]`, for each ridge.

    Example:
        >>> solve_ridges(torch.tensor([[2.0, 1.0]]), width=1, ridges=[4.0])  # G is 4, and C is 2
        [tensor([[0.2500]])]
    """
    hidden, targets = rows[:, :width], rows[:, width:]
    eigenvalues, eigenvectors = torch.linalg.eigh(hidden @ hidden.T)  # G has the same nonzero eigenvalues.
    is_nonzero = eigenvalues > eigenvalues[-1] * len(eigenvalues) * torch.finfo(eigenvalues.dtype).eps
    eigenvalues, eigenvectors = eigenvalues[is_nonzero], eigenvectors[:, is_nonzero]
    rotated_targets = eigenvectors.T @ targets
    return [hidden.T @ (eigenvectors @ (rotated_targets / (eigenvalues[:, None] + ridge))) for ridge in ridges]


def choose_ridge(training_rows: Tensor, validation_rows: Tensor, width: int) -> float:
    """Select the one of `RIDGES` with the lowest mean squared validation error. The rows are as in `solve_ridges`."""
    solutions = solve_ridges(compress_rows(training_rows), width, RIDGES)
    errors = [F.mse_loss(validation_rows[:, :width] @ solution, validation_rows[:, width:]) for solution in solutions]
    return RIDGES[int(torch.stack(errors).argmin())]


@MODELS.register_module()
class RanPACHead(ClosedFormHead):
    """Ridge regression on a wide random projection. The ridge is selected after each task, on that task's clips.

    Args:
        width: The number of columns of the projection, M.
        seed: Determines the projection and the validation split.

    Attributes:
        projection: W, `[D, M]`.
        weight: Indexed by label, `[K, M]`.
        ridge: The most recently selected value, `[]`.
        observed: The compressed rows, and the sum of each class's features `[K, D]`.
        task_samples: The clips that were added since the last `fit`.
    """

    projection: Tensor
    ridge: Tensor

    def __init__(self, *args: Any, width: int = 10000, seed: int = 0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if self.multi_class:
            raise InputError(
                "RanPACHead takes one label for each video, got multi_class=True. The model of `fit` is multi-label."
            )
        if width < 1:
            raise InputError(f"width must be at least 1, got {width!r}")
        self.width, self.seed = width, seed
        self.weight = torch.zeros(self.num_classes, width)
        generator = torch.Generator().manual_seed(seed)
        self.register_buffer("projection", torch.randn(self.in_channels, width, generator=generator))
        self.register_buffer("ridge", torch.tensor(1.0, dtype=torch.double))
        self.task_samples: TrainingSet | None = None

    def project_samples(self, samples: TrainingSet) -> Tensor:
        """Return the row `[h, y]` of each clip, `[N, M + K]`."""
        hidden = F.relu(samples.features.double() @ self.projection.cpu().double())
        return torch.cat([hidden, samples.labels.double()], dim=1)

    def add_samples(self, samples: TrainingSet) -> None:
        self.task_samples = samples if self.task_samples is None else self.task_samples.concatenate(samples)
        rows = self.project_samples(samples)
        class_sums = samples.labels.float().T @ samples.features.float()
        if self.observed:
            previous_rows, previous_sums = (tensor.cpu() for tensor in self.observed)
            new_class_count = self.num_classes - len(previous_sums)  # `learn` can increase `num_classes`.
            rows = torch.cat([F.pad(previous_rows.double(), (0, new_class_count)), rows])
            class_sums += F.pad(previous_sums, (0, 0, 0, new_class_count))
        self.observed = [compress_rows(rows).float(), class_sums]

    def fit(self) -> dict[str, Any]:
        if self.task_samples is not None:
            self._choose_ridge(self.task_samples)
            self.task_samples = None
        (solution,) = solve_ridges(self.observed[0].cpu().double(), self.width, [self.ridge.item()])
        self.weight.copy_(solution.T)
        return {}

    def _choose_ridge(self, samples: TrainingSet) -> None:
        """Select the ridge on a split by recording, which keeps augmented copies and segments of a video together.

        With a single recording, the ridge stays unchanged.
        """
        recordings, recording_indices = samples.recordings.unique(return_inverse=True)
        if len(recordings) < 2:
            return
        permutation = torch.randperm(len(recordings), generator=torch.Generator().manual_seed(self.seed))
        is_held_out = permutation[recording_indices] < VALIDATION_FRACTION * len(recordings)
        rows = self.project_samples(samples)
        self.ridge.fill_(choose_ridge(rows[~is_held_out], rows[is_held_out], self.width))

    def get_class_sums(self) -> Tensor:
        return self.observed[1]

    def score(self, embedding: Tensor) -> Tensor:
        return F.linear(F.relu(embedding.mean(dim=1) @ self.projection), self.weight[self.seen])

    def compute_probabilities(self, cls_scores: Tensor) -> Tensor:
        return super().compute_probabilities(LOGIT_SCALE * cls_scores)
