"""`ResultsHook`, which writes `results.json` for a non-incremental run."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmaction.registry import HOOKS
from mmaction.structures import ActionDataSample
from mmengine.dist import collect_results, master_only
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..checkpoint import convert_to_builtin_types
from ..data.datasets import SeededDataset
from ..evaluation.classification import compute_site_overlap, get_cluster_ids
from ..evaluation.confidence_intervals import estimate_proportion, format_estimate
from ..evaluation.incremental_results import FORMAT_VERSION
from ..evaluation.metrics import select_table_metrics
from ..utils.files import write_text
from .config_checks import make_unsupported_error
from .run_settings import compute_method_digest
from .train_loop import StagedTrainLoop


@HOOKS.register_module()
class ResultsHook(Hook):
    """Tests the final weights after training, and writes `results.json`. For mmengine's loops and `PairedTrainLoop`.

    It runs the config's test loop once, so the test set selects no checkpoint. docs/reference.md describes the keys.

    Example:
        >>> default_hooks = dict(results=dict(type="ResultsHook"))
    """

    def __init__(self) -> None:
        # Top-1 correctness of each clip that this rank has tested, or None for a multi-label clip.
        self.correct: list[bool | None] = []
        self.is_leakage_checked = False

    def before_train(self, runner: Runner) -> None:
        if hasattr(runner.train_loop, "tasks"):
            raise make_unsupported_error("ResultsHook", "an incremental run writes its own results.json.")
        if runner.cfg.get("test_dataloader") is None:
            raise make_unsupported_error("ResultsHook", "the config has no test_dataloader.")
        runner.test_loop  # noqa: B018  (The property builds the loop, so config errors appear before training.)

    def before_train_epoch(self, runner: Runner) -> None:
        """Check for leakage at the first point where the loop has recorded its training clips."""
        self._check_leakage(runner)

    def _check_leakage(self, runner: Runner) -> None:
        """Reject a test video that is also trained on. This reads from every test video, so it runs only once."""
        if self.is_leakage_checked or getattr(runner.test_loop, "allow_trained", False):
            return
        self.is_leakage_checked = True
        dataset = runner.test_dataloader.dataset
        if isinstance(runner.train_loop, StagedTrainLoop) and isinstance(dataset, SeededDataset):
            hint = "Remove it from one split, or set test_cfg.allow_trained=True to score it anyway."
            runner.train_loop.record.check_leakage(dataset.split, "raise", hint=hint)

    def before_test_epoch(self, runner: Runner) -> None:
        self.correct = []

    def after_test_iter(
        self, runner: Runner, batch_idx: int, data_batch: Any = None, outputs: Sequence[ActionDataSample] | None = None
    ) -> None:
        self.correct += map(_is_top1_correct, outputs or ())

    def after_train(self, runner: Runner) -> None:
        self._check_leakage(runner)  # A run that resumes after its last epoch has not been checked yet.
        dataset = runner.test_dataloader.dataset
        site_overlap = cluster_ids = None
        if isinstance(runner.train_loop, StagedTrainLoop) and isinstance(dataset, SeededDataset):
            site_overlap = compute_site_overlap(dataset.data_list, runner.train_loop.record)
            cluster_ids = get_cluster_ids(dataset.data_list)

        metrics = runner.test_loop.run()
        correct = collect_results(self.correct, len(dataset), device="gpu")  # "gpu" also works with gloo.
        self.write_results(runner, metrics, correct, cluster_ids, site_overlap)

    @master_only
    def write_results(
        self,
        runner: Runner,
        metrics: dict[str, Any],
        correct: list[Any],
        cluster_ids: list[str] | None,
        site_overlap: Any,
    ) -> None:
        """Write `results.json`, and log a one-line summary.

        Args:
            correct: Top-1 correctness of each test clip, or None for a multi-label clip. Stored as `right`.
            cluster_ids: From `get_cluster_ids`, for the confidence interval.
            site_overlap: From `compute_site_overlap`. Stored as `footing`.
        """
        dataset = runner.test_dataloader.dataset
        accuracy = None if None in correct else estimate_proportion(correct, cluster_ids)
        results = dict(
            format_version=FORMAT_VERSION,
            kind="ordinary",
            top1=accuracy["percent"] if accuracy else None,
            clips=len(dataset),
            accuracy=accuracy,
            footing=site_overlap,
            metrics=convert_to_builtin_types(metrics),
            protocol=dict(
                config=Path(runner.cfg.filename or "config").stem,
                method=compute_method_digest(runner.cfg, runner.cfg.get("load_from")),
                # A resumed StagedTrainLoop keeps its original seed.
                seed=getattr(runner.train_loop, "seed", runner.seed),
                evaluated_on=getattr(dataset, "split_name", "test"),
            ),
            right=correct if accuracy else None,
        )
        results_path = Path(runner.work_dir, "results.json")
        write_text(results_path, json.dumps(results, indent=2, ensure_ascii=False) + "\n")
        mean_average_precision = select_table_metrics(metrics).get("mAP")
        if accuracy:
            summary = f"Top-1 accuracy on {len(dataset):,} clips: {format_estimate(accuracy)}"
        elif mean_average_precision is not None:
            summary = f"mAP on {len(dataset):,} clips: {mean_average_precision:.1f}"
        else:
            summary = f"Tested {len(dataset):,} clips, with a test_evaluator that reports no mAP"
        runner.logger.info(f"{summary}. See {results_path}")


def _is_top1_correct(sample: ActionDataSample) -> bool | None:
    """Return whether the top-scoring class is the label, or None if the label is a multi-hot vector."""
    if sample.gt_label.is_floating_point() or sample.gt_label.numel() != 1:
        return None
    return int(sample.pred_score.argmax()) == int(sample.gt_label)
