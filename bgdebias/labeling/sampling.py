"""Active learning: the selection of the clips to label next.

Without a model, clips with motion are sampled by site, spread over the season (stratified sampling). With a model,
they are selected by greedy k-center in feature space, weighted toward rare classes, or by similarity to a query.
Existing labels that the model's held-out predictions contradict are flagged as suspected label errors.

A clip is static if its motion score is below `MOTION_SCORE_THRESHOLD`. A feature block is a contiguous range of the D
features for which the head fits a separate discriminant.

Shapes: N clips, D features, K classes.
"""

import itertools
from collections import defaultdict, deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..checkpoint import Checkpoint
from ..classifier import Classifier
from ..closed_form.heads import HeldOutCameraHead
from ..closed_form.nested_validation import predict_held_out
from ..closed_form.training_set import CHUNK_SIZE
from ..data import Clip, Interval, normalize_class_name
from ..data.training_record import hash_to_int
from ..errors import InputError, VideoError
from ..inference import iter_predictions, log_time_estimate, remove_backgrounds
from ..utils.files import StrPath
from ..utils.formatting import format_truncated_list
from ..utils.parallel import map_in_threads, open_progress_bar, track_progress
from ..vision.frame_differencing import MOTION_SCORE_THRESHOLD, MotionScores, compute_motion_scores
from .clip_pool import ClipPool

# The fraction of a page that has static clips, since a model must learn blank clips too.
STATIC_CLIP_FRACTION = 0.1
# Motion is scored in at most this many candidates per requested clip, which bounds the cost of a site without actors.
MAX_CANDIDATES_PER_CLIP = 50
# The step of the low-discrepancy sequence in `_order_by_golden_ratio`.
GOLDEN_RATIO_CONJUGATE = (5**0.5 - 1) / 2
# The largest fraction of a page for suspected label errors, while unlabeled clips remain.
MAX_LABEL_ERROR_FRACTION = 0.2
# A label is flagged if `compute_label_error_score` reaches this.
LABEL_ERROR_THRESHOLD = 0.5
# The exponent of k-center distances. They concentrate in high dimensions, so that class rarity alone would decide.
DISTANCE_POWER = 4
# Added to the total variance of a feature block before it is inverted.
MIN_BLOCK_VARIANCE = 1e-3


class ReviewItem(NamedTuple):
    """A clip that is selected for the page.

    Attributes:
        key: Its key in the `ClipPool`.
        reason: Why it was selected, as shown to the user.
        predicted_classes: The class names that the model predicts.
        is_suspected_error: Whether the model contradicts its existing label.
    """

    key: str
    reason: str = ""
    predicted_classes: Sequence[str] = ()
    is_suspected_error: bool = False


class ClipPrediction(NamedTuple):
    """A model's output for one clip.

    Attributes:
        scores: `[K]`, in the order of the classifier's `label_names`.
        labels: The predicted indices into those names.
        features: `[D]`. None if the clip got a constant prediction, or the model stores no training set.
    """

    scores: Tensor
    labels: list[int]
    features: Tensor | None = None


def sample_stratified(pool: ClipPool, count: int, workers: int | None) -> list[ReviewItem]:
    """Sample clips without a model: round-robin over the sites, starting with those that have the fewest labels.

    Returns:
        Up to `count` items: clips with motion, then some static ones. If all clips are labeled, it samples those.
    """
    labeled_by_site = _group_keys_by_site(pool.labeled)
    if not pool.unlabeled:
        return [ReviewItem(key) for key in itertools.islice(_iter_round_robin(labeled_by_site.values()), count)]

    unlabeled_by_site = _group_keys_by_site(pool.unlabeled)
    sites = _order_by_golden_ratio(sorted(unlabeled_by_site))
    sites.sort(key=lambda site: len(labeled_by_site.get(site, ())))
    candidate_count = max(MAX_CANDIDATES_PER_CLIP, MAX_CANDIDATES_PER_CLIP * count // len(sites))
    candidates = [unlabeled_by_site[site][:candidate_count] for site in sites]
    active_keys, static_scores = _find_active_clips(pool, candidates, count, workers)

    # Within a site, the static clips with the highest scores come first, since they may contain a small animal.
    ranked_static_keys = _iter_round_robin(
        sorted((key for key in keys if key in static_scores), key=lambda key: -static_scores[key])
        for keys in candidates
    )
    static_count = max(int(STATIC_CLIP_FRACTION * count), count - len(active_keys))
    static_items = [ReviewItem(key, "little moves") for key in itertools.islice(ranked_static_keys, static_count)]
    return [ReviewItem(key) for key in active_keys[: count - len(static_items)]] + static_items


def _find_active_clips(
    pool: ClipPool, candidates: Sequence[Sequence[str]], count: int, workers: int | None
) -> tuple[list[str], dict[str, float]]:
    """Find up to `count` clips with motion, round-robin over the candidate keys of each site.

    Each round scores only the clips that would be selected if all had motion, so that no thread does wasted work.

    Returns:
        The keys of those clips, and the motion score of each static clip that was examined, by key.
    """
    active_keys: set[str] = set()
    static_scores: dict[str, float] = {}
    failed_keys: set[str] = set()
    with open_progress_bar("Scoring motion", min(count, len(pool.unlabeled))) as update_progress:
        while True:
            remaining = [
                [key for key in keys if key not in static_scores and key not in failed_keys] for keys in candidates
            ]
            selected_keys = list(itertools.islice(_iter_round_robin(remaining), count))
            if active_keys.issuperset(selected_keys):
                return selected_keys, static_scores
            unscored_clips = {key: pool.unlabeled[key] for key in selected_keys if key not in active_keys}
            for key, score in _iter_motion_scores(unscored_clips, workers):
                if isinstance(score, VideoError):
                    pool.skipped.append(str(score))
                    failed_keys.add(key)
                elif score >= MOTION_SCORE_THRESHOLD:
                    active_keys.add(key)
                    update_progress(len(active_keys))
                else:
                    static_scores[key] = score


def _iter_motion_scores(clips: dict[str, Clip], workers: int | None) -> Iterator[tuple[str, float | VideoError]]:
    """Yield each clip's key and motion score. All segments of a video are scored from one decoding."""
    keys_by_video = defaultdict(list)
    for key, clip in clips.items():
        keys_by_video[clip.path].append(key)
    results = map_in_threads(compute_motion_scores, keys_by_video, workers)
    for motion, keys in zip(results, keys_by_video.values(), strict=True):
        for key in keys:
            yield key, motion if isinstance(motion, VideoError) else _get_interval_score(motion, clips[key].interval)


def _get_interval_score(motion: MotionScores, interval: Interval | None) -> float:
    if interval is None:
        return motion.max_score
    is_within = (motion.times >= interval.start) & (motion.times <= interval.end)
    return float(motion.scores[is_within].max(initial=0))


def _group_keys_by_site(clips: dict[str, Clip]) -> dict[str, list[str]]:
    """Group keys by site, each group spread over time. Cameras number their files, so paths sort by time."""
    keys = defaultdict(list)
    for key, clip in sorted(clips.items(), key=lambda item: (item[1].path, item[1].interval or ())):
        keys[clip.group_name].append(key)
    return {site: _order_by_golden_ratio(site_keys) for site, site_keys in keys.items()}


def _order_by_golden_ratio(items: Sequence[str]) -> list[str]:
    """Reorder `items` so that every prefix is spread evenly. Adjacent clips often show the same event."""
    steps = (0.5 + GOLDEN_RATIO_CONJUGATE * np.arange(len(items))) % 1
    return [items[rank] for rank in steps.argsort().argsort()]


def _iter_round_robin(groups: Iterable[Iterable[str]]) -> Iterator[str]:
    iterators = deque(map(iter, groups))
    while iterators:
        iterator = iterators.popleft()
        if (item := next(iterator, None)) is not None:
            yield item
            iterators.append(iterator)


def load_classifier_with_training_set(model: StrPath, device: str | None) -> Classifier:
    """Load a model together with its head's stored training set, which plain prediction omits."""
    observed = Checkpoint.read(model, allow_upstream=True).contents.get("observed")
    classifier = Classifier(model, device)
    if observed and isinstance(classifier.model.cls_head, HeldOutCameraHead):
        classifier.model.restore_observed(observed)
    return classifier


def sample_with_model(
    pool: ClipPool, classifier: Classifier, count: int, like: StrPath | None, workers: int | None
) -> list[ReviewItem]:
    """Sample suspected label errors and the most informative clips, or the clips most similar to `like`.

    Args:
        like: A class name or the path of a video.

    Returns:
        Up to `count` items. If all clips are labeled, it samples those.
    """
    query = None if like is None else _resolve_query(like, classifier, workers)
    predictions = predict_clips(classifier, pool.unlabeled or pool.labeled, pool.skipped, workers)

    items = [] if query else _find_label_errors(pool, classifier, workers)
    if pool.unlabeled:
        items = items[: max(int(MAX_LABEL_ERROR_FRACTION * count), count - len(predictions))]
    if isinstance(query, ClipPrediction):
        ranked_keys, reason = _rank_keys_by_similarity(query, predictions, classifier), f"like {Path(str(like)).name}"
    elif query:
        label = classifier.label_names.index(query)
        ranked_keys = sorted(predictions, key=lambda key: -float(predictions[key].scores[label]))
        reason = f"like {query}"
    else:
        ranked_keys, reason = _rank_keys_by_informativeness(predictions, classifier, count - len(items)), ""
    flagged_keys = {item.key for item in items}
    for key in (key for key in ranked_keys[:count] if key not in flagged_keys):
        predicted_classes = [classifier.label_names[label] for label in predictions[key].labels]
        items.append(ReviewItem(key, reason, predicted_classes if pool.unlabeled else []))
    return items[:count]


def predict_clips(
    classifier: Classifier, clips: Mapping[str, Clip], skipped: list[str], workers: int | None
) -> dict[str, ClipPrediction]:
    """Predict each of `clips`, with its features if the model has a stored training set to compare them to.

    Args:
        skipped: Receives the error message of each unreadable clip.

    Returns:
        The prediction of each readable clip, by its key.
    """
    model, input_clips = classifier.model, remove_backgrounds(clips.values())
    log_time_estimate(model, classifier.reader, input_clips)
    results = iter_predictions(
        model,
        classifier.reader,
        track_progress(input_clips, "Predicting"),
        classifier.label_names,
        workers=workers,
        return_features=isinstance(model.cls_head, HeldOutCameraHead),
    )
    predictions = {}
    for key, result in zip(clips, results, strict=True):
        if result.prediction is None:
            skipped.append(str(result.error_message))
            continue
        features = None if result.features is None or result.is_bypassed else result.features.half()
        scores, labels = result.prediction.pred_score.cpu(), result.prediction.pred_label.tolist()
        predictions[key] = ClipPrediction(scores, labels, features)
    return predictions


def _resolve_query(like: StrPath, classifier: Classifier, workers: int | None) -> str | ClipPrediction:
    """Resolve `--like` to a class name, or else to the prediction for that video."""
    for name in classifier.classes:
        if isinstance(like, str) and normalize_class_name(name) == normalize_class_name(like):
            return name
    if not Path(like).exists():
        class_list = format_truncated_list(classifier.classes)
        raise InputError(f"--like {like} is not a video, and none of the model's classes ({class_list}).")
    if not isinstance(classifier.model.cls_head, HeldOutCameraHead):
        raise InputError(
            f"--like takes a video only with a model that `fit` or `learn` wrote, got {like}. Name a class."
        )
    error_messages: list[str] = []
    predictions = predict_clips(classifier, {"query": Clip(str(Path(like).absolute()))}, error_messages, workers)
    if error_messages:
        raise InputError(error_messages[0])
    if predictions["query"].features is None:
        raise InputError(f"--like {like} is a static or blank video, so it has no features. Name another video.")
    return predictions["query"]


def _stack_features(predictions: Mapping[str, ClipPrediction]) -> tuple[list[str], Tensor]:
    """Return the keys of the clips that have features, and those features, `[N, D]`."""
    features = {key: prediction.features for key, prediction in predictions.items() if prediction.features is not None}
    return list(features), torch.stack(list(features.values())) if features else torch.empty(0, 0)


def _rank_keys_by_similarity(
    query: ClipPrediction, predictions: Mapping[str, ClipPrediction], classifier: Classifier
) -> list[str]:
    keys, features = _stack_features(predictions)
    assert query.features is not None
    rows = rank_by_similarity(classifier.model.cls_head, features, query.features) if keys else []
    return [keys[row] for row in rows]


def rank_by_similarity(head: HeldOutCameraHead, features: Tensor, query: Tensor) -> list[int]:
    """Rank clips by their squared distance to a query, with the head's feature weights.

    Args:
        features: The candidates, `[N, D]`.
        query: `[D]`.

    Returns:
        All row indices, the nearest first.
    """
    weights = head.feature_weights.cpu()
    distances = torch.cat([(chunk.float() - query).square() @ weights for chunk in features.split(CHUNK_SIZE)])
    return distances.argsort().tolist()


def _rank_keys_by_informativeness(
    predictions: Mapping[str, ClipPrediction], classifier: Classifier, count: int
) -> list[str]:
    """Rank by k-center, followed by the clips without features in ascending order of confidence."""
    keys, features = _stack_features(predictions)
    rows = select_k_center(classifier.model.cls_head, features, count) if keys else []
    featureless_keys = [key for key, prediction in predictions.items() if prediction.features is None]
    return [keys[row] for row in rows] + sorted(featureless_keys, key=lambda key: float(predictions[key].scores.max()))


def select_k_center(head: HeldOutCameraHead, features: Tensor, count: int) -> list[int]:
    """Select the most informative clips by greedy k-center, weighted toward classes with few labels.

    Each selected clip is far from all labeled and previously selected clips. That discovers unseen classes, and takes
    only one of many near-duplicates.

    Args:
        head: A head with its training set loaded.
        features: The candidates, `[N, D]`.

    Returns:
        Up to `count` row indices, in the order of selection.
    """
    scale = _compute_block_scales(head)
    labeled_features = head.training_set.features.float() * scale
    chunks = features.split(CHUNK_SIZE)
    distances = torch.cat([torch.cdist(chunk * scale, labeled_features).amin(dim=1) for chunk in chunks])
    rarity = torch.cat([_estimate_class_rarity(head, chunk) for chunk in chunks])

    selected: list[int] = []
    for _ in range(min(count, len(features))):
        priority = rarity * distances**DISTANCE_POWER
        priority[selected] = -1
        selected.append(int(priority.argmax()))
        center = features[selected[-1]] * scale
        center_distances = [(chunk * scale - center).norm(dim=1) for chunk in chunks]
        distances = torch.minimum(distances, torch.cat(center_distances))
    return selected


def _compute_block_scales(head: HeldOutCameraHead) -> Tensor:
    """Compute factors `[D]` that give all feature blocks equal total variance.

    The head's own block weights are not used, since they are fitted only to the classes that it knows.
    """
    blocks = head.settings.split_blocks(head.training_set.features.float())
    return torch.cat([(block.var(dim=0).sum() + MIN_BLOCK_VARIANCE).rsqrt().expand(block.shape[1]) for block in blocks])


def _estimate_class_rarity(head: HeldOutCameraHead, features: Tensor) -> Tensor:
    """Estimate the expected inverse label count of each clip's class, `[N]`."""
    scores = head.compute_label_probabilities(head.compute_scores(features.to(head.weight.device)[:, None])).cpu()
    no_label_probability = (1 - scores).prod(dim=1, keepdim=True)
    label_counts = head.training_set.get_labels_with_negatives().sum(dim=0)
    inverse_counts = torch.where(label_counts > 0, 1 / label_counts, 0)
    # Divide out the class priors, under which a rare class would never be probable.
    probabilities = F.normalize(torch.cat([scores, no_label_probability], dim=1) * inverse_counts, p=1, dim=1)
    return probabilities @ inverse_counts


def _find_label_errors(pool: ClipPool, classifier: Classifier, workers: int | None) -> list[ReviewItem]:
    """Find the labels that the model contradicts, in descending order of `compute_label_error_score`.

    A model reproduces its training labels, so training clips are scored by cross-validation. Test clips are skipped,
    since correcting only those that the model gets wrong would inflate its accuracy.
    """
    head, known_classes = classifier.model.cls_head, set(classifier.classes)
    labeled = {
        key: clip
        for key, clip in pool.labeled.items()
        if clip.split != "test" and known_classes.issuperset(pool.get_class_names(clip))
    }
    untrained = {key: clip for key, clip in labeled.items() if key not in classifier.record.labels}
    predictions = predict_clips(classifier, untrained, pool.skipped, workers)
    if len(untrained) < len(labeled) and isinstance(head, HeldOutCameraHead) and head.observed:
        key_by_id = {hash_to_int(key): key for key in labeled}
        held_out = predict_held_out(head, classifier.label_names)
        for row, clip_id in enumerate(head.training_set.clips.tolist()):
            if held_out and held_out.is_scored[row] and clip_id in key_by_id:
                predicted_labels = held_out.predicted[row].nonzero()[:, 0].tolist()
                predictions[key_by_id[clip_id]] = ClipPrediction(held_out.scores[row], predicted_labels)

    error_scores = {}
    for key, prediction in predictions.items():
        labels = [classifier.label_names.index(name) for name in pool.get_class_names(labeled[key])]
        error_scores[key] = compute_label_error_score(prediction.scores, prediction.labels, labels)
    flagged_keys = sorted(
        (key for key in error_scores if error_scores[key] >= LABEL_ERROR_THRESHOLD), key=lambda key: -error_scores[key]
    )
    return [
        ReviewItem(
            key, "", [classifier.label_names[label] for label in predictions[key].labels], is_suspected_error=True
        )
        for key in flagged_keys
    ]


def compute_label_error_score(scores: Tensor, predicted_labels: Sequence[int], labels: Sequence[int]) -> float:
    """Compute the margin by which the scores favor the predicted labels over the given ones.

    Args:
        scores: The class scores of one clip, `[K]`.
        predicted_labels, labels: Class indices.

    Returns:
        The highest score of a label that is only predicted (1 if there is none), minus the lowest score of a label that
        is only given (0 if there is none). It is 0 if the two agree or nothing is predicted.
    """
    missing_scores = [float(scores[label]) for label in predicted_labels if label not in labels]
    surplus_scores = [float(scores[label]) for label in labels if label not in predicted_labels]
    if not predicted_labels or not (missing_scores or surplus_scores):  # No prediction is no evidence.
        return 0
    return max(missing_scores, default=1) - min(surplus_scores, default=0)
