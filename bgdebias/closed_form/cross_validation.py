"""Fitting `HeldOutCameraHead` by cross-validation grouped by camera.

Each feature block gets its own LDA. The out-of-fold scores then determine the stacking weights, the calibration, the
multi-label thresholds, and the thresholds for OOD clips and for unknown classes.

Shapes: B blocks, N clips, D features, K classes.
"""

import functools
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from . import confounding, ood_detection, open_set, stacking
from .camera_offsets import fit_camera_offsets
from .lda import LDASolver, LinearDiscriminant, SufficientStatistics, estimate_random_effects_means
from .stacking import HeldOutScores, StackingModel, StackingPrior
from .training_set import CHUNK_SIZE, TrainingSet, assign_folds, count_by_group

# A class with at most this many clips is too small to validate the block weights on.
MAX_TINY_CLASS_SIZE = 5
# The block that is excluded where class and camera are completely confounded.
SCENE_BLOCK = "scene"
# The block that is excluded from the OOD distance. It varies with a camera's distance and frame rate, so it would
# reject known behavior at new cameras.
SPEED_BLOCK = "speed"
# Added to a block's variance in the OOD distance, as a fraction of the largest squared norm of its class means.
VARIANCE_FLOOR_RATIO = 1e-4


@dataclass(frozen=True)
class HeadSettings:
    """The hyperparameters of `HeldOutCameraHead`, which documents them.

    `widths` (the feature counts) and `shrinkage` have an entry for each block, in the order of the feature vector.
    """

    widths: Mapping[str, int]
    shrinkage: Mapping[str, float]
    multi_label: bool
    trusted: Collection[str] = ()
    by_direction: bool = False

    def split_blocks(self, features: Tensor) -> tuple[Tensor, ...]:
        """Split `features` `[..., D]` into one tensor for each block."""
        return features.split(list(self.widths.values()), dim=-1)

    def solve_discriminants(
        self, block_statistics: list[SufficientStatistics], training_set: TrainingSet
    ) -> list[LinearDiscriminant]:
        """Solve each block's LDA from its sufficient statistics over `training_set`."""
        solvers = (
            LDASolver(statistics, self.shrinkage[name], self.multi_label)
            for name, statistics in zip(self.widths, block_statistics, strict=True)
        )
        if self.by_direction and not self.multi_label:
            means = estimate_random_effects_means(training_set.features, training_set.labels, training_set.cameras)
            pairs = zip(solvers, self.split_blocks(means), strict=True)
            return [solver.solve_by_direction(block_means) for solver, block_means in pairs]
        return [solver.solve_by_distance(shrink_means=True) for solver in solvers]


class ClassCentroids(NamedTuple):
    """The class means for OOD detection. The last row is for the clips without any label."""

    means: Tensor  # [K + 1, D]
    variance_factors: Tensor  # [K + 1]

    @classmethod
    def from_rows(cls, training_set: TrainingSet, rows: Tensor) -> "ClassCentroids":
        """Compute the centroids of the clips with the indices `rows`."""
        labels = training_set.get_labels_with_negatives()[rows]
        sums = [training_set.features[rows[is_member]].sum(dim=0, dtype=torch.float32) for is_member in labels.T]
        means = torch.stack(sums).double() / labels.sum(dim=0).clamp(min=1)[:, None]
        camera_counts = count_by_group(labels, training_set.cameras[rows]).count_nonzero(dim=0)
        return cls(means, ood_detection.compute_variance_factors(camera_counts).double())


class Fold(NamedTuple):
    """The indices of the held-out clips, and the centroids of the remaining clips."""

    rows: Tensor
    centroids: ClassCentroids


class HeadParameters(NamedTuple):
    """The fitted tensors. Each is copied into the buffer of `HeldOutCameraHead` that has its field's name."""

    weight: Tensor  # [K, D]
    bias: Tensor  # [K]
    thresholds: Tensor  # [K]
    prior: Tensor  # [K]
    means: Tensor  # [K + 1, D]
    uncertainty: Tensor  # [K + 1]
    feature_weights: Tensor  # [D]
    limits: Tensor  # [2]
    relative_limits: Tensor  # [K + 1]


class FitDiagnostics(NamedTuple):
    """The diagnostics of a fit. Checkpoints and results store them under these field names.

    Attributes:
        trust: Each block's contribution to the scores, in percent.
        held_out: The unit of cross-validation: "cameras", "clips" (whole recordings) or "nothing" (in-sample scores).
        held_out_top1: The out-of-fold top-1 accuracy in percent. It is optimistic, because the block weights were
            fitted on the same scores.
        cameras: The number of cameras.
        at_one_camera: The labels of the classes that only one camera recorded.
        confounded: Whether nearly every camera has one class, so that the block `scene` gets no weight.
    """

    trust: dict[str, float]
    held_out: str
    held_out_top1: float
    cameras: int
    at_one_camera: list[int]
    confounded: bool


def fit_head(training_set: TrainingSet, settings: HeadSettings) -> tuple[HeadParameters, FitDiagnostics]:
    """Cross-validate the blocks, stack them, calibrate the thresholds, and refit the discriminants on all clips.

    Args:
        training_set: Its cameras must all be known or inferred.
    """
    labels = training_set.labels
    class_prior = (labels.sum(dim=0).double() + 0.5) / (len(labels) + 1)  # Beta(0.5, 0.5) smoothing
    held_out_unit, fold_indices = choose_folds(training_set)
    held_out, folds, block_statistics = cross_validate(training_set, fold_indices, settings)
    are_cameras_held_out = held_out_unit == "cameras"
    ood_sample_ratio = stacking_sample_ratio = 1.0
    if settings.trusted and are_cameras_held_out:
        ood_sample_ratio = stacking_sample_ratio = estimate_effective_sample_ratio(training_set)

    # Holding out one of two or three cameras may leave too little of each class to evaluate the blocks.
    has_low_retention = confounding.compute_retention(training_set, fold_indices) < confounding.MIN_RETENTION
    stratified_folds = confounding.assign_stratified_folds(training_set) if has_low_retention else None
    if stratified_folds is not None:
        held_out, _, block_statistics = cross_validate(training_set, stratified_folds, settings, balance_cells=True)
        stacking_sample_ratio = 1 / float(held_out.sample_weights.square().mean())  # Kish's formula
        held_out_unit = "clips"

    stacking_scores = held_out
    if held_out_unit == "cameras" and not settings.multi_label:
        stacking_scores = add_conflict_scores(held_out, training_set, settings)
    is_confounded = confounding.is_completely_confounded(training_set)
    stack = fit_block_weights(
        stacking_scores,
        class_prior,
        settings,
        stacking_sample_ratio,
        exclude_scene=is_confounded,
        are_cells_balanced=stratified_folds is not None,
    )
    if not settings.multi_label:
        stack = stack._replace(biases=confounding.estimate_class_prior(training_set).log())
    contributions = stack.weights * stacking.compute_score_stds(held_out, class_prior, settings.multi_label)
    contributions = contributions / contributions.sum()

    logits = torch.cat([stack.compute_logits(chunk).float() for chunk in held_out.split_into_chunks()])
    is_scored = (held_out.is_valid & labels).any(dim=1)
    is_correct = is_scored & labels.gather(1, logits.argmax(dim=1, keepdim=True))[:, 0]
    thresholds = torch.full_like(class_prior, 0.5)
    if settings.multi_label:
        for label, is_valid in enumerate(held_out.is_valid.T):
            probabilities = logits[is_valid, label].double().sigmoid()
            thresholds[label] = stacking.find_f1_threshold(probabilities, labels[is_valid, label])

    # Misclassified clips are excluded from the OOD calibration: they would raise the thresholds, and rejecting similar
    # clips costs no accuracy.
    is_inlier = is_correct | ~labels.any(dim=1)
    ood_weights = ood_detection.compute_sample_weights(training_set.get_labels_with_negatives() & is_inlier[:, None])
    feature_weights = compute_feature_weights(training_set, folds, ood_weights, contributions, settings)
    means, variance_factors = ClassCentroids.from_rows(training_set, torch.arange(len(labels)))
    ood_scores, relative_scores = compute_held_out_ood_scores(training_set, folds, feature_weights)
    if held_out_unit == "nothing":
        ood_thresholds = ood_detection.make_disabled_thresholds()
    else:
        separation = ood_detection.compute_class_separation(means[variance_factors > 0], feature_weights)
        ood_thresholds = ood_detection.calibrate_ood_thresholds(ood_scores, ood_weights, separation, ood_sample_ratio)
    # Thresholds from held-out clips of the training cameras would reject the known classes at a new camera.
    rows = relative_scores.isfinite() & are_cameras_held_out
    relative_thresholds = open_set.calibrate_relative_thresholds(
        relative_scores[rows], training_set.get_labels_with_negatives()[rows], training_set.cameras[rows]
    )

    weight, bias = combine_discriminants(settings.solve_discriminants(block_statistics, training_set), stack)
    if stratified_folds is not None and not settings.multi_label:
        scene_features = settings.split_blocks(training_set.features)[0]
        rows = is_scored.nonzero()[:, 0]
        valid_logits = logits[rows] * held_out.is_valid[rows].all(dim=0)  # A class that some fold lacks gets no offset.
        correction = fit_camera_offsets(scene_features[rows], valid_logits, training_set.select_rows(rows))
        weight[:, : scene_features.shape[1]] -= correction.weight
        bias -= correction.bias
    parameters = HeadParameters(
        weight=weight,
        bias=bias,
        thresholds=thresholds,
        prior=make_uninformative_scores(class_prior, labels.any(dim=0), settings.multi_label),
        means=means,
        uncertainty=variance_factors,
        feature_weights=feature_weights,
        limits=ood_thresholds,
        relative_limits=relative_thresholds,
    )
    camera_counts = count_by_group(labels, training_set.cameras).count_nonzero(dim=0)
    diagnostics = FitDiagnostics(
        trust=dict(zip(settings.widths, (100 * contributions).tolist(), strict=True)),
        held_out=held_out_unit,
        held_out_top1=100 * int(is_correct.sum()) / max(1, int(is_scored.sum())),
        cameras=len(training_set.cameras.unique()),
        at_one_camera=(camera_counts == 1).nonzero()[:, 0].tolist(),
        confounded=is_confounded,
    )
    return parameters, diagnostics


def make_uninformative_scores(class_prior: Tensor, is_present: Tensor, multi_label: bool) -> Tensor:
    """Make the probabilities `[K]` of a far-OOD clip. They are equal, so that mixing them in keeps the class ranking.

    Args:
        class_prior: The frequency of each class, `[K]`. In multi-label mode, the result is that of the rarest class.
        is_present: The classes that have clips, bool `[K]`.
    """
    frequencies = class_prior[is_present] if is_present.any() else class_prior
    return torch.full_like(class_prior, float(frequencies.min()) if multi_label else 1 / len(frequencies))


def choose_folds(training_set: TrainingSet) -> tuple[str, Tensor]:
    """Group the folds by camera if that validates at least two classes, or else by recording, or else use one fold.

    A tiny class does not count as one of the two while larger ones exist, since the weights would depend on it alone.

    Returns:
        The held-out unit ("cameras", "clips" or "nothing"), and the fold index of each clip, `[N]`.
    """
    labels = training_set.get_labels_with_negatives()
    class_sizes = labels.sum(dim=0)
    min_class_size = min(MAX_TINY_CLASS_SIZE + 1, max(1, int(class_sizes.topk(2).values[1])))
    for unit, groups in (("cameras", training_set.cameras), ("clips", training_set.recordings)):
        fold_indices = assign_folds(training_set, groups)
        is_validated = count_by_group(labels, fold_indices).count_nonzero(dim=0) > 1
        if (is_validated & (class_sizes >= min_class_size)).sum() >= min(2, int(class_sizes.count_nonzero())):
            return unit, fold_indices
    return "nothing", torch.zeros_like(training_set.clips)


def cross_validate(
    training_set: TrainingSet, fold_indices: Tensor, settings: HeadSettings, balance_cells: bool = False
) -> tuple[HeldOutScores, list[Fold], list[SufficientStatistics]]:
    """Score each fold with discriminants fitted on the other folds. A single fold is scored in-sample.

    Args:
        fold_indices: The fold of each clip, `[N]`.
        balance_cells: Weight the statistics as the held-out scores are, by `compute_cell_weights`. The within-class
            covariance then contains the full difference between the cameras, so the discriminants discount it.

    Returns:
        The out-of-fold scores, the folds, and each block's sufficient statistics over all clips.
    """
    features, labels = training_set.features, training_set.labels
    cell_weights = confounding.compute_cell_weights(training_set)
    fold_rows = [(fold_indices == index).nonzero()[:, 0] for index in fold_indices.unique()]
    fold_statistics = [
        [
            SufficientStatistics.from_samples(block, labels[rows], cell_weights[rows] if balance_cells else None)
            for block in settings.split_blocks(features[rows])
        ]
        for rows in fold_rows
    ]
    scores = torch.zeros(len(settings.widths), *labels.shape)
    is_valid = torch.zeros_like(labels)
    folds = []
    for fold_index, rows in enumerate(fold_rows):
        training_folds = [index for index in range(len(fold_rows)) if index != fold_index] or [fold_index]
        training_rows = torch.cat([fold_rows[index] for index in training_folds])
        block_statistics = _merge_folds([fold_statistics[index] for index in training_folds])
        discriminants = settings.solve_discriminants(block_statistics, training_set.select_rows(training_rows))
        for block_index, block in enumerate(settings.split_blocks(features[rows])):
            scores[block_index, rows] = discriminants[block_index].score(block).float()
        is_valid[rows] = block_statistics[0].class_counts > 0
        folds.append(Fold(rows, ClassCentroids.from_rows(training_set, training_rows)))
    # A clip whose class the training folds lack says nothing about the final fit, which has that class.
    is_valid &= ~(labels & ~is_valid).any(dim=1, keepdim=True)
    if settings.multi_label:  # A class without any valid positive would appear never to occur.
        is_valid &= (labels & is_valid).any(dim=0)
    return HeldOutScores(scores, labels, is_valid, cell_weights), folds, _merge_folds(fold_statistics)


def add_conflict_scores(held_out: HeldOutScores, training_set: TrainingSet, settings: HeadSettings) -> HeldOutScores:
    """Append the scores that the bias-conflicting clips get while their camera's other classes stay in training."""
    fold_indices = confounding.assign_conflict_folds(training_set)
    if fold_indices is None:
        return held_out
    scores, *fields = cross_validate(training_set, fold_indices, settings)[0]
    rows = fold_indices >= 0
    return HeldOutScores(
        torch.cat([held_out.scores, scores[:, rows]], dim=1),
        *(torch.cat([field, new_field[rows]]) for field, new_field in zip(held_out[1:], fields, strict=True)),
    )


def _merge_folds(fold_statistics: list[list[SufficientStatistics]]) -> list[SufficientStatistics]:
    """Sum statistics that are indexed by fold and block over the folds."""
    return [functools.reduce(SufficientStatistics.merge, block) for block in zip(*fold_statistics, strict=True)]


def estimate_effective_sample_ratio(training_set: TrainingSet) -> float:
    """Estimate the effective sample size divided by the clip count, in (0, 1].

    The n clips of one camera and class are correlated, and count as sqrt(n) independent samples.
    """
    counts = count_by_group(training_set.get_labels_with_negatives(), training_set.cameras)
    return float(counts.sqrt().sum() / counts.sum())


def fit_block_weights(
    held_out: HeldOutScores,
    class_prior: Tensor,
    settings: HeadSettings,
    effective_sample_ratio: float,
    exclude_scene: bool,
    are_cells_balanced: bool,
) -> StackingModel:
    """Stack the blocks.

    Args:
        exclude_scene: Give the block `scene` the weight 0, unless it is the only one.
        are_cells_balanced: Whether `held_out` is from stratified folds. A block gains nothing there by recognizing the
            camera, so the untrusted blocks need no penalty.
    """
    names = [name for name in settings.widths if not (exclude_scene and name == SCENE_BLOCK)] or [SCENE_BLOCK]
    is_used = torch.tensor([name in names for name in settings.widths])
    is_trusted = torch.tensor([name in settings.trusted for name in names])
    weight_prior = None
    if is_trusted.any():
        weight_prior = StackingPrior(is_trusted, effective_sample_ratio, penalizes_untrusted=not are_cells_balanced)
    if not is_used.all():  # Indexing copies the scores, which are the largest tensor of a fit.
        held_out = held_out._replace(scores=held_out.scores[is_used])
    weights, biases = stacking.fit_calibrated_stack(held_out, class_prior, settings.multi_label, weight_prior)
    return StackingModel(weights.new_zeros(len(is_used)).masked_scatter(is_used, weights), biases)


def combine_discriminants(discriminants: list[LinearDiscriminant], stack: StackingModel) -> LinearDiscriminant:
    """Combine the blocks' discriminants and their stacking weights into one linear layer on all D features."""
    weights = [weight * block.weight for weight, block in zip(stack.weights, discriminants, strict=True)]
    bias = stack.weights @ torch.stack([block.bias for block in discriminants]) + stack.biases
    return LinearDiscriminant(torch.cat(weights, dim=1), bias)


def compute_feature_weights(
    training_set: TrainingSet, folds: list[Fold], sample_weights: Tensor, contributions: Tensor, settings: HeadSettings
) -> Tensor:
    """Compute the feature weights of the OOD distance.

    Args:
        sample_weights: `[N]`.
        contributions: Each block's fraction of the class scores, `[B]`.

    Returns:
        Weights `[D]`. Within a block they equal its contribution, divided by the mean squared distance in that block
        from a held-out clip to its class mean.
    """
    squared_errors = sample_weights.new_zeros(training_set.features.shape[1])
    for rows, centroids in folds:
        class_means = centroids.means[training_set.get_labels_with_negatives()[rows].byte().argmax(dim=1)]
        squared_errors += sample_weights[rows] @ class_means.sub_(training_set.features[rows]).square_()
    variances = squared_errors / sample_weights.sum().clamp(min=1)
    block_variances = torch.stack([block.sum() for block in settings.split_blocks(variances)])
    # A floor relative to the magnitude of the means keeps rounding errors from dominating a nearly constant block.
    mean_blocks = settings.split_blocks(folds[0].centroids.means)
    squared_norms = torch.stack([block.square().sum(dim=1).amax() for block in mean_blocks])
    block_weights = contributions / (block_variances + VARIANCE_FLOOR_RATIO * squared_norms + 1e-12)
    block_weights *= torch.tensor([name != SPEED_BLOCK for name in settings.widths])
    return block_weights.repeat_interleave(torch.tensor(list(settings.widths.values())))


def compute_held_out_ood_scores(
    training_set: TrainingSet, folds: list[Fold], feature_weights: Tensor
) -> tuple[Tensor, Tensor]:
    """Score each clip against the centroids of the other folds.

    Returns:
        The OOD scores and the relative scores, `[N]` each. The latter is NaN if the other folds lack one of the clip's
        classes, which is then an unknown class to them.
    """
    labels = training_set.get_labels_with_negatives()
    ood_scores, relative_scores = feature_weights.new_zeros(2, len(labels))
    for fold in folds:
        for rows in fold.rows.split(CHUNK_SIZE):
            features = training_set.features[rows].double()
            distances = ood_detection.compute_squared_distances(features, *fold.centroids, feature_weights)
            ood_scores[rows] = ood_detection.compute_ood_score(distances)
            has_absent_class = (labels[rows] & distances.isinf()).any(dim=1)
            relative_scores[rows] = open_set.compute_relative_score(distances).masked_fill(has_absent_class, torch.nan)
    return ood_scores, relative_scores
