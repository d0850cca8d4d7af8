"""Registered mmengine metrics, all in percent.

`IncrementalAccuracy` is the top-1 accuracy of class-incremental learning. `AveragePrecision` and
`BackgroundToForegroundRatio` are the metrics and baselines of Brookes et al., CVPR 2025.

Shapes: N videos, K classes.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
from mmaction.registry import METRICS
from mmengine.evaluator import BaseMetric
from mmengine.logging import print_log

from ..errors import InputError
from ..mmengine_logs import read_test_metrics
from .classification import (
    ClassificationMetrics,
    PredictionSet,
    compute_average_precision,
    compute_classification_metrics,
)
from .confidence_intervals import Estimate, bootstrap_estimates

# "gpu" gathers the results through the process group, also with gloo. "cpu" would need a directory shared by all nodes.
COLLECT_DEVICE = "gpu"
# The number of trials over which the AP of the random baseline is averaged.
RANDOM_BASELINE_TRIAL_COUNT = 20
# The keys of the micro and the macro average in the output of `AveragePrecision`.
AP_KEYS = ("uAP", "mAP")
# The table column for each key of mmaction2's `AccMetric`, which reports fractions under a prefix such as "acc/".
UPSTREAM_METRIC_COLUMNS = dict(top1="Accuracy", top5="Top-5", mean1="Mean class accuracy", mean_average_precision="mAP")


class AccuracySample(NamedTuple):
    """The result of one video for `IncrementalAccuracy`."""

    targets: np.ndarray  # bool [K]
    predicted: np.ndarray  # bool [K]
    scores: np.ndarray  # [K]
    nme_label: int | None
    multi_label: bool


@METRICS.register_module()
class IncrementalAccuracy(BaseMetric):
    """Top-1 accuracy of the classification head (CNN) and of the nearest mean of exemplars (NME).

    It reports `videos`, `cnn` and `nme` over all videos, and `cnn/task_N` and `nme/task_N` over those of each task.
    A model without an exemplar memory has no NME. A video without a predicted label counts as wrong. For multi-label
    data, `cnn` is the mean average precision over the seen classes that have positives.

    The evaluation loops set `dataset_meta["tasks"]` to the labels of each task, and `dataset_meta["groups"]` to the
    cluster of each video.

    Attributes:
        classification_metrics: The detailed metrics of the last evaluation, for `results.json`. Only rank 0 has them.
    """

    default_prefix = ""

    def __init__(self, prefix: str | None = None) -> None:
        super().__init__(collect_device=COLLECT_DEVICE, prefix=prefix)
        self.classification_metrics: ClassificationMetrics | None = None

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            label, scores = sample["gt_label"].cpu().numpy(), sample["pred_score"].float().cpu().numpy()
            all_labels, multi_label = np.arange(len(scores)), label.dtype.kind == "f"
            targets = label > 0 if multi_label else all_labels == label
            predicted = np.isin(all_labels, sample["pred_label"].cpu())
            nme_label = int(sample["nme_label"]) if "nme_label" in sample else None
            self.results.append(AccuracySample(targets, predicted, scores, nme_label, multi_label))

    def compute_metrics(self, results: list[AccuracySample]) -> dict[str, float]:
        targets, predicted, scores, nme_labels, multi_label = map(np.array, zip(*results, strict=True))
        meta = self.dataset_meta or {}
        tasks, names = meta.get("tasks", ()), meta.get("classes") or list(map(str, range(targets.shape[1])))
        seen_labels = sorted(label for task in tasks for label in task) or list(range(len(names)))
        predictions = PredictionSet(
            classes=[names[label] for label in seen_labels],
            targets=targets[:, seen_labels],
            predicted=predicted[:, seen_labels],
            scores=scores[:, seen_labels],
            groups=np.array(meta.get("groups", range(len(results)))),
            multi_label=bool(multi_label[0]),
        )
        self.classification_metrics = compute_classification_metrics(predictions)

        metrics = {"videos": float(len(results))}
        labels_by_suffix = {"": seen_labels} | {f"/task_{index}": task for index, task in enumerate(tasks)}
        if predictions.multi_label:
            by_class = self.classification_metrics["by_class"]
            ap = {label: entry["ap"] for label, entry in zip(seen_labels, by_class, strict=True)}
            for suffix, labels in labels_by_suffix.items():
                metrics[f"cnn{suffix}"] = fmean(ap[label] for label in labels if ap[label] is not None)
            return metrics

        true_labels = targets.argmax(axis=1)
        hits_by_classifier = {"cnn": predictions.is_correct}
        if nme_labels[0] is not None:
            hits_by_classifier["nme"] = nme_labels == true_labels
        for suffix, labels in labels_by_suffix.items():
            for classifier, hits in hits_by_classifier.items():
                metrics[classifier + suffix] = 100 * float(hits[np.isin(true_labels, labels)].mean())
        return metrics


class ScoredSample(NamedTuple):
    """The result of one video for `AveragePrecision`."""

    targets: np.ndarray  # bool [K]
    scores: np.ndarray  # [K]
    camera: str


@METRICS.register_module()
class AveragePrecision(BaseMetric):
    """Micro, macro and per-class average precision, reported as `uAP`, `mAP` and `AP/<class>`.

    A class without positives counts as 0 in `mAP`, and is logged.

    Args:
        resamples: The number of bootstrap resamples of the cameras. If positive, also report the 95% intervals as
            `uAP/low`, `uAP/high`, `mAP/low` and `mAP/high`. They are omitted with one camera, or without positives.
        with_dummies: Also report the baselines `dummy_draws/*` and `dummy_prior/*`, which use only the class
            frequencies of the training split.
    """

    default_prefix = ""

    def __init__(self, resamples: int = 0, with_dummies: bool = False, prefix: str | None = None) -> None:
        super().__init__(collect_device=COLLECT_DEVICE, prefix=prefix)
        self.resamples = resamples
        self.with_dummies = with_dummies

    def process(self, data_batch: Any, data_samples: Sequence[dict[str, Any]]) -> None:
        for sample in data_samples:
            scores, label = sample["pred_score"].cpu().numpy(), sample["gt_label"].cpu().numpy()
            is_multi_hot = np.issubdtype(label.dtype, np.floating)  # Otherwise it holds class indices.
            targets = label > 0.5 if is_multi_hot else np.isin(np.arange(len(scores)), label)
            self.results.append(ScoredSample(targets, scores, sample.get("camera", "")))

    def compute_metrics(self, results: list[ScoredSample]) -> dict[str, float]:
        targets, scores, cameras = map(np.array, zip(*results, strict=True))
        if not np.isfinite(scores).all():
            raise InputError("The model's scores are not all finite: it has diverged. Lower the learning rate.")
        meta = self.dataset_meta or {}
        classes = meta.get("classes") or list(map(str, range(targets.shape[1])))
        micro_ap, class_aps = compute_average_precision(targets, scores)
        macro_ap = float(class_aps.mean())
        metrics = {"uAP": micro_ap, "mAP": macro_ap, "videos": float(len(targets))}
        if absent := [name for name, column in zip(classes, targets.T, strict=True) if not column.any()]:
            print_log(f"These classes have no positives, and count as 0 in mAP: {', '.join(absent)}", "current")
        if self.resamples and len(set(cameras)) > 1 and targets.any():
            estimates = bootstrap_estimates(
                (micro_ap, macro_ap), lambda rows: _compute_resampled_ap(targets, scores, rows), cameras, self.resamples
            )
            for key, estimate in zip(AP_KEYS, estimates, strict=True):
                metrics |= {f"{key}/low": estimate["low"], f"{key}/high": estimate["high"]}
        if self.with_dummies:
            metrics |= _compute_baseline_ap(targets, meta["train_frequencies"])
        return metrics | {f"AP/{name}": ap for name, ap in zip(classes, class_aps.tolist(), strict=True)}


def _compute_resampled_ap(targets: np.ndarray, scores: np.ndarray, rows: np.ndarray) -> tuple[float, float] | None:
    """Compute the micro and macro AP of the bootstrap resample `rows`, or None if it has no positives.

    The AP of a class that is absent only from the resample is imputed with the mean of the other classes. A class that
    is absent from the whole test set counts as 0, as it does in the point estimate.
    """
    is_present = targets[rows].any(axis=0)
    if not is_present.any():
        return None
    micro_ap, class_aps = compute_average_precision(targets[rows], scores[rows])
    tested_fraction = targets.any(axis=0).mean()
    return micro_ap, class_aps[is_present].mean() * tested_fraction


def _compute_baseline_ap(targets: np.ndarray, frequencies: Sequence[float]) -> dict[str, float]:
    """Compute the uAP and mAP of two baselines that use only the `frequencies` `[K]` of the classes in training.

    `draws` predicts each label at random with its frequency, as in the paper. `prior` uses the frequencies as scores.
    """
    trials_by_baseline = dict(  # [trials, N, K]
        draws=np.random.default_rng(0).random((RANDOM_BASELINE_TRIAL_COUNT, *targets.shape)) < frequencies,
        prior=np.broadcast_to(frequencies, (1, *targets.shape)),
    )
    metrics = {}
    for name, trials in trials_by_baseline.items():
        results = [compute_average_precision(targets, scores.astype(float)) for scores in trials]
        metrics[f"dummy_{name}/uAP"] = float(np.mean([micro_ap for micro_ap, _ in results]))
        metrics[f"dummy_{name}/mAP"] = float(np.mean([class_aps for _, class_aps in results]))
    return metrics


@METRICS.register_module()
class BackgroundToForegroundRatio(AveragePrecision):
    """The AP of a model trained on backgrounds, as a percentage of the AP of the foreground baseline.

    It adds `ratio/uAP` and `ratio/mAP` to the metrics of `AveragePrecision`. The ratio measures the shortcut that the
    dataset offers, and not how much a model relies on it.

    Args:
        foreground: The baseline's metrics on the same videos: a mapping, the JSON file that `test.py` wrote, or the
            baseline's work directory, for the newest such file.
    """

    def __init__(self, foreground: str | Mapping[str, float], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if isinstance(foreground, str):
            path, foreground = foreground, read_test_metrics(Path(foreground))
            if not set(AP_KEYS) <= set(foreground):
                raise InputError(f"foreground={path} holds no uAP and mAP. Run test.py on that model first.")
        if zero_keys := [key for key in AP_KEYS if foreground.get(key) == 0]:
            raise InputError(f"foreground has {zero_keys[0]}=0, so the ratio to it is undefined.")
        self.foreground = foreground

    def compute_metrics(self, results: list[ScoredSample]) -> dict[str, float]:
        if self.foreground.get("videos", len(results)) != len(results):
            raise InputError(f"The baseline was tested on {self.foreground['videos']:.0f} videos, not {len(results)}.")
        metrics = super().compute_metrics(results)
        return metrics | {f"ratio/{key}": 100 * metrics[key] / self.foreground[key] for key in AP_KEYS}


def select_table_metrics(metrics: Mapping[str, Any]) -> dict[str, Estimate | float]:
    """Select the metrics that a table shows from the output of an evaluator.

    Returns:
        The metrics of `AveragePrecision` and of mmaction2's `AccMetric` in percent, by column name.

    Example:
        >>> select_table_metrics({"acc/top1": 0.75, "time": 0.1})
        {'Accuracy': 75.0}
    """
    selected: dict[str, Estimate | float] = {}
    for key, value in metrics.items():
        prefix, _, name = key.rpartition("/")
        if key in AP_KEYS:
            selected[key] = value
        elif name in UPSTREAM_METRIC_COLUMNS and prefix != "AP":  # "AP/" is followed by an arbitrary class name.
            selected[UPSTREAM_METRIC_COLUMNS[name]] = 100 * value
    return selected
