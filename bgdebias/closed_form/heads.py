"""Linear heads that are solved in closed form. Their statistics accumulate over tasks, so they do not forget.

Shapes: N clips, D features, K classes.
"""

from abc import abstractmethod
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from mmaction.registry import MODELS
from torch import Tensor

from ..data.training_record import UNKNOWN_SITE_ID
from ..errors import InputError
from ..models import IncrementalHead
from . import ood_detection, open_set
from .cross_validation import HeadSettings, fit_head
from .lda import LDASolver, SufficientStatistics
from .training_set import TrainingSet

# `DiscriminantHead` sets its temperature so that the class means' logits for their own classes average at most this.
MAX_CLASS_MEAN_LOGIT = 5
# Lower bound on the weight of the scores against `prior`, so that out-of-distribution clips can still be ranked.
MIN_CONFIDENCE = 0.02


class ClosedFormHead(IncrementalHead):
    """Base class of the heads that classify one feature vector for each clip, and are fitted without gradients.

    Args:
        blocks: The feature count of each block of the feature vector, by name. `ClosedFormRecognizer` supplies them.
        multi_class: Multi-label mode, in which each score is a sigmoid.

    Attributes:
        weight, bias: Indexed by label, `[K, D]` and `[K]`.
        thresholds: The decision threshold of each label in multi-label mode, `[K]`.
    """

    weight: Tensor
    bias: Tensor
    thresholds: Tensor
    is_closed_form = True

    def __init__(self, num_classes: int, blocks: Mapping[str, int], multi_class: bool = False) -> None:
        super().__init__(num_classes, sum(blocks.values()), dict(type="mmaction.CrossEntropyLoss"), dropout_ratio=0)
        self.blocks, self.multi_class = dict(blocks), multi_class
        self.register_buffer("weight", torch.zeros(num_classes, self.in_channels))
        self.register_buffer("bias", torch.zeros(num_classes))
        self.register_buffer("thresholds", torch.full((num_classes,), 0.5))

    @abstractmethod
    def add_samples(self, samples: TrainingSet) -> None:
        """Accumulate training clips in `observed`. The weights change only in `fit`."""

    @abstractmethod
    def fit(self) -> dict[str, Any]:
        """Solve for the weights from all accumulated clips, and return the fit's diagnostics, which may be empty."""

    @abstractmethod
    def get_class_sums(self) -> Tensor:
        """Return the sum of each class's features, `[K, D]`."""

    def init_rows(self, rows: slice) -> None:
        """Do nothing, since `fit` sets all rows."""

    def score(self, embedding: Tensor) -> Tensor:
        return F.linear(embedding.mean(dim=1), self.weight[self.seen], self.bias[self.seen])

    def compute_probabilities(self, cls_scores: Tensor) -> Tensor:
        return cls_scores.sigmoid() if self.multi_class else super().compute_probabilities(cls_scores)

    def predict_labels(self, features: Tensor) -> Tensor:
        """Predict the labels of `features` `[N, D]`, as bool `[N, len(seen)]` in the order of `seen`."""
        return self._threshold_logits(self.compute_scores(features[:, None]))

    def _threshold_logits(self, logits: Tensor) -> Tensor:
        """Apply `thresholds` in multi-label mode, or else take the one-hot argmax."""
        if self.multi_class:
            return logits.sigmoid() >= self.thresholds[self.seen]
        return torch.zeros_like(logits, dtype=torch.bool).scatter(1, logits.argmax(dim=1, keepdim=True), True)


@MODELS.register_module()
class DiscriminantHead(ClosedFormHead):
    """Deep SLDA (Hayes and Kanan, 2020). It stores only sufficient statistics, whose size is independent of N.

    Args:
        shrinkage: The amount added to each feature's variance, in units of the mean variance.
    """

    def __init__(self, *args: Any, shrinkage: float = 1.0, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        if shrinkage <= 0:
            raise InputError(f"shrinkage must be positive, got {shrinkage!r}")
        self.shrinkage = shrinkage

    def add_samples(self, samples: TrainingSet) -> None:
        statistics = SufficientStatistics.from_samples(samples.features, samples.labels)
        if self.observed:
            statistics = SufficientStatistics(*self.observed).merge(statistics)
        self.observed = [field.float() for field in statistics]

    def fit(self) -> dict[str, Any]:
        statistics = SufficientStatistics(*self.observed)
        weight, bias = LDASolver(statistics, self.shrinkage, self.multi_class).solve_by_distance()
        # In high dimensions LDA is overconfident. Without a temperature, all probabilities would round to 0 or 1.
        class_mean_logits = (statistics.class_means * weight).sum(dim=1) + bias
        temperature = (class_mean_logits[statistics.class_counts > 0].mean() / MAX_CLASS_MEAN_LOGIT).clamp(min=1)
        self.weight.copy_(weight / temperature)
        self.bias.copy_(bias / temperature)
        return {}

    def get_class_sums(self) -> Tensor:
        return SufficientStatistics(*self.observed).class_sums


@MODELS.register_module()
class HeldOutCameraHead(ClosedFormHead):
    """One LDA for each feature block, stacked by how well each generalizes to held-out cameras.

    The scene thus gets weight where it predicts the class at a new camera, and not where it only identifies the
    training cameras. The same cross-validation calibrates the scores and the out-of-distribution (OOD) thresholds, so
    the head stores every clip's features, in float16. Unknown cameras are inferred by clustering the first block.

    Args:
        shrinkage: The covariance shrinkage of each block, by its name. The default is 1.
        trusted: The blocks that encode motion. The stacking prior gives them a positive weight, and penalizes the rest.
        by_direction: In single-label mode, use `LDASolver.solve_by_direction` and not `solve_by_distance`.

    Attributes:
        prior: The probabilities that those of a far-OOD clip approach, `[K]`. They are equal, except in a head that
            release 0.2.0 fitted, which has the class frequencies.
        means: The class means for the OOD score, `[K + 1, D]`. The last row is for the clips without any label.
        uncertainty: The variance factor of each of `means`, `[K + 1]`.
        feature_weights: The weight of each feature in the OOD distance, `[D]`.
        limits: The lower and the upper OOD threshold, `[2]`.
        relative_limits: The threshold for unknown classes at each of `means`, `[K + 1]`. A head that release 0.1.0 or
            0.2.0 fitted has none until its next fit.
    """

    prior: Tensor
    means: Tensor
    uncertainty: Tensor
    feature_weights: Tensor
    limits: Tensor
    relative_limits: Tensor

    def __init__(
        self,
        *args: Any,
        shrinkage: Mapping[str, float] | None = None,
        trusted: Sequence[str] = (),
        by_direction: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        block_shrinkage = dict.fromkeys(self.blocks, 1.0) | dict(shrinkage or {})
        if block_shrinkage.keys() != self.blocks.keys() or min(block_shrinkage.values()) <= 0:
            raise InputError(f"shrinkage takes positive numbers for {', '.join(self.blocks)}; got {shrinkage!r}")
        if not set(trusted) <= set(self.blocks):
            raise InputError(f"trusted must be a subset of {', '.join(self.blocks)}; got {trusted!r}")
        self.settings = HeadSettings(self.blocks, block_shrinkage, self.multi_class, tuple(trusted), by_direction)
        self.register_buffer("prior", torch.full((self.num_classes,), 1 / self.num_classes))
        self.register_buffer("means", torch.zeros(self.num_classes + 1, self.in_channels))
        self.register_buffer("uncertainty", torch.ones(self.num_classes + 1))
        self.register_buffer("feature_weights", torch.zeros(self.in_channels))
        self.register_buffer("limits", ood_detection.make_disabled_thresholds())
        self.register_buffer("relative_limits", torch.full_like(self.uncertainty, open_set.DISABLED_THRESHOLD))

    def convert_weights(self, state: dict[str, Tensor], prefix: str) -> None:
        """Format 2: add disabled `relative_limits` to `state` in place, so that its predictions stay the same."""
        if f"{prefix}limits" in state:
            disabled_thresholds = torch.full_like(self.relative_limits, open_set.DISABLED_THRESHOLD)
            state.setdefault(f"{prefix}relative_limits", disabled_thresholds)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.convert_weights(state_dict, prefix)  # mmengine's loader does not call it.
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    @property
    def training_set(self) -> TrainingSet:
        """All accumulated clips, on the CPU."""
        return TrainingSet(*(field.cpu() for field in self.observed)).pad_classes(self.num_classes)

    @property
    def scene_width(self) -> int:
        """The feature count of the first block, from which unknown cameras are inferred."""
        return next(iter(self.blocks.values()))

    def add_samples(self, samples: TrainingSet) -> None:
        samples = samples._replace(features=samples.features.half())
        self.observed = list(self.training_set.concatenate(samples) if self.observed else samples)

    def relabel_clips(self, labels_by_clip_id: Mapping[int, Sequence[int]]) -> None:
        """Replace the labels of accumulated clips. The IDs are those of `TrainingSet.clips`."""
        training_set = self.training_set
        for row, clip_id in enumerate(training_set.clips.tolist()):
            if clip_id in labels_by_clip_id:
                training_set.labels[row] = False
                training_set.labels[row, list(labels_by_clip_id[clip_id])] = True
        self.observed = list(training_set)

    def drop_clips(self, clip_ids: Collection[int]) -> None:
        """Remove accumulated clips. The IDs are those of `TrainingSet.clips`."""
        training_set = self.training_set
        is_dropped = torch.isin(training_set.clips, torch.tensor(list(clip_ids), dtype=torch.long))
        self.observed = list(training_set.select_rows(~is_dropped))

    def get_class_sums(self) -> Tensor:
        features, labels = self.training_set.features, self.training_set.labels
        return torch.stack([features[is_member].sum(dim=0, dtype=torch.float32) for is_member in labels.T])

    def fit(self) -> dict[str, Any]:
        training_set = self.training_set
        parameters, diagnostics = fit_head(training_set.infer_unknown_cameras(self.scene_width), self.settings)
        for name, tensor in parameters._asdict().items():
            self.get_buffer(name).copy_(tensor)
        return dict(diagnostics._asdict(), cameras_guessed=bool((training_set.cameras == UNKNOWN_SITE_ID).any()))

    def compute_confidence(self, features: Tensor) -> Tensor:
        """Map `features` `[N, D]` to confidences `[N]`, from 1 in distribution to 0 for a rejected clip."""
        distances = self._compute_distances(features)
        is_unknown = open_set.detect_unknown_clips(distances, self.relative_limits)
        if self.multi_class:  # A combination of known labels is about equally far from their means too.
            is_unknown &= self._threshold_logits(super().score(features[:, None])).sum(dim=1) < 2
        return self._compute_ood_confidence(distances).masked_fill(is_unknown, 0)

    def _compute_distances(self, features: Tensor) -> Tensor:
        return ood_detection.compute_squared_distances(features, self.means, self.uncertainty, self.feature_weights)

    def _compute_ood_confidence(self, squared_distances: Tensor) -> Tensor:
        return ood_detection.compute_confidence(ood_detection.compute_ood_score(squared_distances), self.limits)

    def score(self, embedding: Tensor) -> Tensor:
        """Compute logits `[N, len(seen)]`, whose probabilities approach `prior` for a far-OOD clip."""
        logits = super().score(embedding)
        distances = self._compute_distances(embedding.detach().mean(dim=1))
        confidence = self._compute_ood_confidence(distances).clamp(min=MIN_CONFIDENCE)[:, None]
        mixture = confidence * self.compute_probabilities(logits) + (1 - confidence) * self.prior[self.seen]
        mixture = mixture.clamp(1e-7, 1 - 1e-7)  # Saturated probabilities would give Grad-CAM non-finite gradients.
        return torch.where(confidence == 1, logits, mixture.logit() if self.multi_class else mixture.log())

    def predict_labels(self, features: Tensor) -> Tensor:
        """Predict labels as the base class does, except that a low confidence can remove them.

        It never adds one, or class frequencies in `prior` would label an OOD animal as the majority class, `blank`.
        """
        with torch.autocast(features.device.type, enabled=False):
            raw_labels = self._threshold_logits(super().score(features[:, None]))
            return super().predict_labels(features) & raw_labels & (self.compute_confidence(features) > 0)[:, None]
