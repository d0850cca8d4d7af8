"""The statistics of an audit: scene reliance, a permutation test, and the verdict. docs/evaluation.md explains each.

A scene's class is the label that actors get more often in that scene than in their other scenes. The reliance is how
much more often an actor gets a scene's class in that scene (the swap) than in another of its scenes (the control).
Swap and control differ only in the scene, so noise, a class bias and segmentation artifacts all have a reliance of 0.

The verdict compares predictions with each other and uses no labels, so it also applies to an inaccurate model.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from ..data import Clip
from ..data.clips import group_by_site
from ..evaluation.audits import (
    VERDICT_FOLLOWS_SCENE,
    VERDICT_INCONCLUSIVE,
    VERDICT_LEANS_ON_SCENE,
    VERDICT_TOO_FEW,
    VERDICT_WATCHES_ACTOR,
)
from ..evaluation.classification import get_cluster_ids
from ..evaluation.confidence_intervals import Estimate, estimate_mean_difference, estimate_proportion
from .probes import ProbePredictions

# The minimum number of clips with a swap comparison for a verdict on the model.
MIN_CLIP_COUNT = 20
# The minimum number of clips with a swap comparison for a verdict on one class.
MIN_CLASS_CLIP_COUNT = 10
# The lower bound of the reliance must exceed this for the verdict "follows the scene".
FOLLOWS_SCENE_MIN_POINTS = 60
# The lower bound of the reliance must exceed this for the verdict "leans on the scene".
LEANS_ON_SCENE_MIN_POINTS = 5
# The upper bound of the reliance must be below this for the verdict "watches the actor".
WATCHES_ACTOR_MAX_POINTS = 10
# To pass `--max-reliance`, predictions must survive a swap more often than by chance, by this margin.
MIN_CONSISTENCY_MARGIN_POINTS = 10
# The significance level of the permutation test. By the interval alone, 1% of random classifiers would seem to lean.
MAX_P_VALUE = 0.0002
# The actor is unneeded if it adds no more accuracy than this to that of the background alone.
MIN_ACTOR_GAIN_POINTS = 5
# The actor is unneeded only if the background alone gets the clip's label more often than this.
MAJORITY_PERCENT = 50
# An event that did not occur in N trials has a 95% upper bound of 3 / N.
RULE_OF_THREE = 3
# The maximum number of permutations. The smallest possible p-value is 1 / (this + 1).
MAX_PERMUTATION_COUNT = 9999
# The permutation test stops once this many permutations reach the observed statistic, since the p-value is then large.
EARLY_STOP_COUNT = 20

Trials = Iterable[tuple[int, bool]]  # the dataset index of a clip, and one outcome
# Has the keys `reliance`, `p_value`, `stays` (the rate at which a swap gets the unaltered clip's predicted label) and
# `stays_by_chance` (that rate for a swap drawn at random from the whole audit, in percent).
VerdictStatistics = Mapping[str, Any]


class SwapComparison(NamedTuple):
    """One actor in two scenes.

    Attributes:
        clip: The dataset index of the actor's clip.
        scene, control: The dataset indices of the clips whose backgrounds are the two scenes.
        in_swap, in_control: Whether the actor gets the class of `scene` when in `scene`, and when in `control`.
    """

    clip: int
    scene: int
    control: int
    in_swap: bool
    in_control: bool


class AuditResults:
    """Computes the metrics of `audit.json` for any subset of the clips. The keys of the returned dicts are stored.

    The scene classes and the p-value always come from all clips. So a class can lean on the scene only if the whole
    model does, which prevents false positives from testing many classes.

    Args:
        predictions: By dataset index.
    """

    def __init__(self, predictions: Mapping[int, ProbePredictions]) -> None:
        self.predictions = predictions
        clips = [prediction.clip for prediction in predictions.values()]
        self.cluster_ids = dict(zip(predictions, get_cluster_ids(clips), strict=True))
        self.scene_classes = estimate_scene_classes(predictions)
        self.comparisons = _list_swap_comparisons(predictions, self.scene_classes)
        self.p_value = compute_permutation_p_value(predictions.values())

    def compute_metrics(self, indices: Collection[int], min_clip_count: int = MIN_CLIP_COUNT) -> dict[str, Any]:
        """Compute the verdict and its statistics for the clips with these dataset `indices`."""
        predictions = {index: self.predictions[index] for index in indices}
        comparisons = [comparison for comparison in self.comparisons if comparison.clip in predictions]
        probes = self._compute_probe_metrics(predictions, comparisons)
        statistics = dict(
            reliance=estimate_reliance(comparisons, self.cluster_ids),
            p_value=self.p_value,
            stays=probes["swap"]["same_answer"],
            stays_by_chance=self._compute_chance_consistency(predictions),
        )
        return dict(
            verdict=get_verdict(statistics, min_clip_count),
            **statistics,
            actor_unneeded=_is_actor_unneeded(probes),
            contrasted_accuracy=self._estimate_rate(
                (index, prediction.is_correct("scuba") and not prediction.is_correct("scufo"))
                for index, prediction in predictions.items()
                if prediction.has_actor_mask
            ),
            probes=probes,
        )

    def summarize_by_site(self, get_site_status: Callable[[Clip], bool | None]) -> dict[str, Any]:
        """Compute the accuracy at the `seen` and at the `unseen` sites, and the metrics of each site.

        Args:
            get_site_status: Returns whether the model was trained at a clip's site, or None if that is unknown.
        """
        clips = {index: prediction.clip for index, prediction in self.predictions.items()}
        rows = []
        trials_by_status: dict[bool | None, list[tuple[int, bool]]] = defaultdict(list)
        for site_index, indices in enumerate(group_by_site(clips).values(), 1):
            first_clip = clips[indices[0]]
            status = get_site_status(first_clip)
            trials = [(index, self.predictions[index].is_correct()) for index in indices]
            trials_by_status[status] += trials
            comparisons = [comparison for comparison in self.comparisons if comparison.clip in indices]
            rows.append(
                dict(
                    name=first_clip.group_name,
                    label=f"Site {site_index}",
                    trained_at=status,
                    accuracy=self._estimate_rate(trials),
                    reliance=estimate_reliance(comparisons, self.cluster_ids),
                )
            )
        seen, unseen = self._estimate_rate(trials_by_status[True]), self._estimate_rate(trials_by_status[False])
        return dict(seen=seen, unseen=unseen, cameras=rows)

    def summarize_by_class(self, classes: Sequence[str]) -> list[dict[str, Any]]:
        """Compute the metrics of each class that has clips, in descending order of reliance."""
        labels = sorted({label for prediction in self.predictions.values() for label in prediction.clip.labels})
        rows = []
        for label in labels:
            metrics = self.compute_metrics(self.list_class_clips(label), MIN_CLASS_CLIP_COUNT)
            rows.append(dict(name=classes[label], label=label, **metrics))
        return sorted(rows, key=_get_reliance_sort_key, reverse=True)

    def list_class_clips(self, label: int) -> list[int]:
        """List the dataset indices of the clips that have this label."""
        return [index for index, prediction in self.predictions.items() if label in prediction.clip.labels]

    def _estimate_rate(self, trials: Trials) -> Estimate | None:
        """Estimate the proportion of true outcomes. Its `clips` counts each clip once, however many trials it has."""
        trials = list(trials)
        indices = [index for index, _ in trials]
        cluster_ids = [self.cluster_ids[index] for index in indices]
        if len(set(cluster_ids)) <= 1:
            cluster_ids = list(map(str, indices))
        estimate = estimate_proportion([outcome for _, outcome in trials], cluster_ids)
        if estimate is not None:
            estimate["clips"] = len(set(indices))
        return estimate

    def _compute_probe_metrics(
        self, predictions: Mapping[int, ProbePredictions], comparisons: Sequence[SwapComparison]
    ) -> dict[str, Any]:
        labels_by_probe = defaultdict(list)  # the dataset index and the predicted label of each variant
        blend_trials = []
        for index, prediction in predictions.items():
            for name, label in prediction.by_variant.items():
                labels_by_probe[name].append((index, label))
            labels_by_probe["swap"] += [(index, label) for label in prediction.by_scene.values()]
            if "blend" in prediction.by_variant and prediction.blend_scene in prediction.by_scene:
                scene_class = self.scene_classes[index][prediction.blend_scene]
                blend_trials.append((index, prediction.by_variant["blend"] == scene_class))

        probes: dict[str, Any] = {}
        for name in ("clip", "still", "background", "blend", "swap", "scuba", "scufo"):
            labels = labels_by_probe[name]
            correct = ((index, label in predictions[index].clip.labels) for index, label in labels)
            probes[name] = dict(accuracy=self._estimate_rate(correct))
            if name != "clip":
                unchanged = ((index, label == predictions[index].by_variant["clip"]) for index, label in labels)
                probes[name]["same_answer"] = self._estimate_rate(unchanged)
        swap_trials = [(comparison.clip, comparison.in_swap) for comparison in comparisons]
        control_trials = [(comparison.clip, comparison.in_control) for comparison in comparisons]
        probes["blend"]["follows_scene"] = self._estimate_rate(blend_trials)
        probes["swap"]["follows_scene"] = self._estimate_rate(swap_trials)
        probes["control"] = dict(follows_scene=self._estimate_rate(control_trials))
        return probes

    def _compute_chance_consistency(self, predictions: Mapping[int, ProbePredictions]) -> float | None:
        """Compute how often, in percent, a random swap of the whole audit gets the label of one of these clips."""
        swap_counts = Counter(label for other in self.predictions.values() for label in other.by_scene.values())
        clip_labels = [prediction.by_variant["clip"] for prediction in predictions.values() if prediction.by_scene]
        if not clip_labels:
            return None
        return 100 * sum(swap_counts[label] for label in clip_labels) / (len(clip_labels) * swap_counts.total())


def _is_actor_unneeded(probes: dict[str, Any]) -> bool:
    """Return whether the background alone mostly gets the clip's label, and is about as accurate as the clip."""
    if probes["background"]["accuracy"] is None:
        return False
    gain = probes["clip"]["accuracy"]["percent"] - probes["background"]["accuracy"]["percent"]
    return probes["background"]["same_answer"]["low"] > MAJORITY_PERCENT and gain <= MIN_ACTOR_GAIN_POINTS


def _get_reliance_sort_key(metrics: dict[str, Any]) -> tuple[float, ...]:
    """Order classes by their reliance. Those with too few clips for a verdict are lowest."""
    if not metrics["reliance"]:
        return (-1,)
    return metrics["verdict"] != VERDICT_TOO_FEW, metrics["reliance"]["percent"], -metrics["stays"]["percent"]


def estimate_scene_classes(predictions: Mapping[int, ProbePredictions]) -> dict[int, dict[int, int]]:
    """Estimate the class of each scene, leaving out one actor at a time.

    An actor's own predictions are left out because they would agree with the estimate by construction. A tie goes to
    the predicted label of the clip from which the scene was taken.

    Returns:
        For the dataset index of each clip, the class of each of its scenes.
    """
    excess_by_clip = {index: _count_excess_predictions(entry.by_scene) for index, entry in predictions.items()}
    total_excess: dict[int, Counter[int]] = defaultdict(Counter)
    for excess_by_scene in excess_by_clip.values():
        for scene, excess in excess_by_scene.items():
            total_excess[scene].update(excess)

    scene_classes: dict[int, dict[int, int]] = {}
    for index, excess_by_scene in excess_by_clip.items():
        scene_classes[index] = {}
        for scene, own_excess in excess_by_scene.items():
            other_excess = total_excess[scene].copy()
            other_excess.subtract(own_excess)
            candidates = [predictions[scene].by_variant["clip"], *sorted(other_excess)]
            scene_classes[index][scene] = max(candidates, key=other_excess.__getitem__)
    return scene_classes


def _count_excess_predictions(label_by_scene: Mapping[int, int]) -> dict[int, Counter[int]]:
    """For each of an actor's S scenes, count each label S times there, minus its count over all S scenes."""
    excess_by_scene = {}
    for scene, label in label_by_scene.items():
        excess = Counter({label: len(label_by_scene)})
        excess.subtract(label_by_scene.values())
        excess_by_scene[scene] = excess
    return excess_by_scene


def _list_swap_comparisons(
    predictions: Mapping[int, ProbePredictions], scene_classes: Mapping[int, Mapping[int, int]]
) -> list[SwapComparison]:
    """List the ordered pairs of each actor's scenes.

    A scene cannot be the control for another of the same class, unless neither ever changed a prediction.
    """
    influential_scenes = {
        scene
        for prediction in predictions.values()
        if len(set(prediction.by_scene.values())) > 1
        for scene in prediction.by_scene
    }
    comparisons = []
    for index, class_by_scene in scene_classes.items():
        labels = predictions[index].by_scene
        for scene, scene_class in class_by_scene.items():
            for control, control_class in class_by_scene.items():
                are_neutral = control != scene and influential_scenes.isdisjoint((scene, control))
                if control_class != scene_class or are_neutral:
                    in_swap, in_control = labels[scene] == scene_class, labels[control] == scene_class
                    comparisons.append(SwapComparison(index, scene, control, in_swap, in_control))
    return comparisons


def estimate_reliance(comparisons: Sequence[SwapComparison], cluster_ids: Mapping[int, str]) -> Estimate | None:
    """Estimate the reliance in percentage points. Return None without comparisons.

    Both the actors and the scenes are samples, so the interval combines a jackknife over cameras with one over scenes.

    Args:
        cluster_ids: The cluster of each clip by dataset index, as from `get_cluster_ids`.
    """
    if not comparisons:
        return None
    clips, scenes, controls, in_swap, in_control = np.array(comparisons, int).T
    clusters = np.array([cluster_ids[index] for index in clips.tolist()])
    if len(set(clusters)) == 1:
        clusters = clips
    cluster_masks = [clusters == cluster for cluster in np.unique(clusters)]
    scene_masks = [(scenes == scene) | (controls == scene) for scene in np.unique(scenes)]
    # If all comparisons agree, both jackknife variances are 0. The N swaps of a clip count as sqrt(N) trials.
    clip_count, swap_count = len(set(clips)), len(set(zip(clips, scenes, strict=True)))
    min_half_width = RULE_OF_THREE / math.sqrt(clip_count * swap_count)
    return estimate_mean_difference(in_swap - in_control, [cluster_masks, scene_masks], min_half_width, clip_count)


def compute_permutation_p_value(predictions: Iterable[ProbePredictions]) -> float | None:
    """Test the null hypothesis that the scene has no effect, by permuting each actor's labels among its scenes.

    The test is valid for any model and any number of clips, whereas the interval of the reliance is approximate. Its
    statistic is the sum of squared differences between the observed and the expected count of each label in each scene.

    Returns:
        The p-value, or None without swaps.

    Example:
        >>> compute_permutation_p_value([ProbePredictions(Clip("a.mp4"), by_scene={0: 0, 1: 1})] * 30)
        0.0001
    """
    swaps = [(actor, *swap) for actor, prediction in enumerate(predictions) for swap in prediction.by_scene.items()]
    if not swaps:
        return None
    actors, scenes, labels = (np.unique(column, return_inverse=True)[1] for column in np.transpose(swaps))
    scene_count, label_count = scenes.max() + 1, labels.max() + 1

    counts_by_actor = np.zeros((actors.max() + 1, label_count))
    np.add.at(counts_by_actor, (actors, labels), 1)
    expected_counts = np.zeros((scene_count, label_count))
    np.add.at(expected_counts, scenes, (counts_by_actor / counts_by_actor.sum(axis=1, keepdims=True))[actors])

    def compute_statistic(swap_labels: np.ndarray) -> float:
        counts = np.bincount(scenes * label_count + swap_labels, minlength=expected_counts.size)
        return float(np.square(counts - expected_counts.ravel()).sum())

    rng = np.random.default_rng(0)
    observed, extreme_count = compute_statistic(labels), 0
    for permutation_count in range(1, MAX_PERMUTATION_COUNT + 1):
        permutation = np.argsort(actors + rng.random(len(actors)))  # within each actor
        extreme_count += compute_statistic(labels[permutation]) >= observed - 1e-9  # tolerance for rounding error
        if extreme_count == EARLY_STOP_COUNT:
            return extreme_count / permutation_count
    return (extreme_count + 1) / (MAX_PERMUTATION_COUNT + 1)


def get_verdict(statistics: VerdictStatistics, min_clip_count: int = MIN_CLIP_COUNT) -> str:
    """Return one of the five verdicts. The whole interval of the reliance must lie beyond a verdict's threshold.

    Example:
        >>> reliance = dict(percent=1.0, low=-4.0, high=6.0, clips=60)
        >>> stays = dict(percent=85.0, low=80.0, high=90.0, clips=60)
        >>> get_verdict(dict(reliance=reliance, p_value=0.4, stays=stays, stays_by_chance=10.0))
        'watches the actor'
    """
    reliance = statistics["reliance"]
    if reliance is None or reliance["clips"] < min_clip_count:
        return VERDICT_TOO_FEW
    if statistics["p_value"] <= MAX_P_VALUE and reliance["low"] > LEANS_ON_SCENE_MIN_POINTS:
        return VERDICT_FOLLOWS_SCENE if reliance["low"] > FOLLOWS_SCENE_MIN_POINTS else VERDICT_LEANS_ON_SCENE
    if reliance["high"] < WATCHES_ACTOR_MAX_POINTS and _is_consistent_under_swaps(statistics):
        return VERDICT_WATCHES_ACTOR
    return VERDICT_INCONCLUSIVE


def _is_consistent_under_swaps(statistics: VerdictStatistics) -> bool:
    """Return whether the lower bound of the rate at which a label survives a swap is over halfway from chance to 100%.

    This excludes a random classifier, and one that cannot recognize a composited actor. Both have a reliance of 0.
    """
    return statistics["stays"]["low"] > (statistics["stays_by_chance"] + 100) / 2


def get_threshold_failure_reason(max_reliance: float, statistics: VerdictStatistics) -> str | None:
    """Return why the audit does not show a reliance of at most `max_reliance` points, or None if it does."""
    verdict = get_verdict(statistics)
    if verdict == VERDICT_TOO_FEW:
        return "there are too few clips to judge"
    if statistics["reliance"]["high"] > max_reliance:
        return f"its reliance may be as high as {statistics['reliance']['high']:.1f}%"
    min_consistency = statistics["stays_by_chance"] + MIN_CONSISTENCY_MARGIN_POINTS
    if verdict == VERDICT_INCONCLUSIVE and statistics["stays"]["low"] < min_consistency:
        return "its predictions survive a swap hardly more often than by chance, so its low reliance proves nothing"
    return None
