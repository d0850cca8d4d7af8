"""Find and load the runs and audits below some directories, and group the runs that differ only in their seeds.

A run is read from the `results.json` of the incremental loop, from that of `ResultsHook` (an "ordinary" run, which
learns all classes at once), or else from mmengine's logs.
"""

import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from ..engine.run_settings import compute_upstream_method_digest
from ..errors import InputError
from ..evaluation.audits import read_audit
from ..evaluation.classification import SiteOverlap
from ..evaluation.confidence_intervals import Estimate
from ..evaluation.incremental_results import FORMAT_VERSION, get_stored_megabytes
from ..evaluation.metrics import select_table_metrics
from ..migrations import upgrade_task_from_1
from ..mmengine_logs import TIMESTAMP_PATTERN, RunLog, find_dumped_config, get_training_config, read_run_logs
from ..utils.files import hash_file, hash_value, read_text

# The subdirectory of a work directory into which `sweep --audit` writes.
AUDIT_DIRECTORY = "audit"
# The number of characters of a hash that a warning shows.
SHORT_HASH_LENGTH = 6
# The key of the evaluated split in `RunRecord.protocol`.
SPLIT_KEY = "the split that is scored"
# The keys of a dataset's config that select its videos.
VIDEO_SELECTION_KEYS = (
    *("ann_file", "data_root", "data_prefix", "name", "benchmark"),
    *("fold", "view", "holdout", "indices"),
)


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    """The results of one run, or of an audit that belongs to no run.

    Attributes:
        name: The name of the config, followed by that of the ablation.
        method_hash: Equal for the runs that differ only in their seeds.
        protocol: The known evaluation conditions, which must match for a fair comparison. Each key is the phrase that
            a warning uses for it.
        clip_count: The number of evaluated clips, if known.
        metrics: In percent, by column name. An `IncrementalRun` has its metrics in `results`.
        audit: The contents of its `audit.json`.
    """

    directory: Path
    name: str
    method_hash: str
    protocol: dict[str, object]
    finished: bool = True
    site_overlap: SiteOverlap | None = None
    clip_count: int | None = None
    metrics: dict[str, Estimate | float] = field(default_factory=dict)
    audit: dict[str, Any] | None = None


@dataclass(frozen=True, kw_only=True)
class IncrementalRun(RunRecord):
    """A run of the incremental loop, with one task or several, and the contents of its `results.json`."""

    results: dict[str, Any]

    @property
    def tasks(self) -> list[dict[str, Any]]:
        return self.results["tasks"]


RunGroups = Mapping[str, Sequence[RunRecord]]  # the output of `group_runs`


def find_runs(directories: Sequence[Path]) -> list[RunRecord]:
    """Find the runs and audits in `directories` recursively.

    Returns:
        Each run once, with its audit, followed by a record for each remaining audit.

    Raises:
        InputError: A directory contains neither a run nor an audit.
    """
    runs: dict[Path, RunRecord] = {}
    audits: dict[Path, dict[str, Any]] = {}
    for directory in directories:
        found = [run for path in _find_work_directories(directory.resolve()) if (run := _read_work_directory(path))]
        audit_paths = sorted(directory.resolve().rglob("audit.json"))
        if not found and not audit_paths:
            raise InputError(
                f"{directory} contains no results.json, no audit.json, and no log of a test or a validation. "
                "An incremental run has metrics after task 0, and any other run after `bgdebias test`."
            )
        runs |= {run.directory: run for run in found}
        audits |= {path.parent: read_audit(path) for path in audit_paths}
    return _attach_audits(list(runs.values()), audits)


def _find_work_directories(root: Path) -> list[Path]:
    with_results = {path.parent for path in root.rglob("results.json")}
    with_logs = {path.parent for path in root.rglob("*_*/") if TIMESTAMP_PATTERN.fullmatch(path.name)}
    return sorted(with_results | with_logs)


def _read_work_directory(directory: Path) -> RunRecord | None:
    return read_results(directory) if (directory / "results.json").is_file() else _read_logged_run(directory)


def read_results(directory: Path) -> RunRecord:
    """Read the `results.json` of a work directory, in the current format or an older one.

    Raises:
        InputError: The file is malformed, or has a newer format.
    """
    path = directory / "results.json"
    try:
        results = json.loads(read_text(path))
        if results["format_version"] > FORMAT_VERSION:
            raise InputError(f"{path} has format {results['format_version']}, which is newer. Upgrade bgdebias.")
        if results.get("kind") == "ordinary":
            return _parse_ordinary_results(directory, results)
        return _parse_incremental_results(directory, results)
    except (json.JSONDecodeError, LookupError, TypeError) as error:
        raise InputError(f"{path} is damaged, or not from bgdebias ({error!r}).") from error


def read_incremental_run(directory: Path) -> IncrementalRun:
    """Read the `results.json` of a work directory, and raise `InputError` unless the incremental loop wrote it."""
    run = read_results(directory)
    if not isinstance(run, IncrementalRun):
        raise InputError(f"{directory} holds no incremental run.")
    return run


def _parse_incremental_results(directory: Path, results: dict[str, Any]) -> IncrementalRun:
    stored_protocol, tasks = results["protocol"], results["tasks"]
    if results["format_version"] == 1:  # Format 1: the results of release 0.1.0.
        for task in tasks:
            upgrade_task_from_1(task, multi_label=stored_protocol["measure"] == "mAP")
    last_task = tasks[-1]
    get_stored_megabytes(last_task)  # Fail on a missing key here, where the error can name the file.
    protocol = {
        "the way of learning": "in tasks" if stored_protocol["tasks"] > 1 else "all classes at once",
        "the classes in each task": [len(task["classes"]) for task in tasks],
        "the training videos": stored_protocol["training_videos"][:SHORT_HASH_LENGTH],
        SPLIT_KEY: stored_protocol["evaluated_on"],
        "the videos that are scored": f"{last_task['videos']} ({str(last_task['digest'])[:SHORT_HASH_LENGTH]})",
        "the test crops": last_task["crops"],
        "the measure": stored_protocol["measure"],
    }
    config = get_training_config(read_run_logs(directory))
    return IncrementalRun(
        directory=directory,
        name=_format_run_name(stored_protocol["config"], config),
        method_hash=hash_value((stored_protocol["method"], config.get("ablation"))),
        protocol=protocol,
        finished=results["finished"],
        site_overlap=last_task["footing"],
        results=results,
    )


def _parse_ordinary_results(directory: Path, results: Mapping[str, Any]) -> RunRecord:
    stored_protocol, config = results["protocol"], get_training_config(read_run_logs(directory))
    metrics = select_table_metrics(results["metrics"])
    if results["accuracy"]:
        metrics["Accuracy"] = results["accuracy"]
    method = stored_protocol["method"], compute_upstream_method_digest(config), config.get("ablation")
    return RunRecord(
        directory=directory,
        name=_format_run_name(stored_protocol["config"], config),
        method_hash=hash_value(method),
        protocol=_make_protocol(stored_protocol["evaluated_on"], config.get("test_dataloader"), results["clips"]),
        site_overlap=results["footing"],
        clip_count=results["clips"],
        metrics=metrics,
    )


def _read_logged_run(directory: Path) -> RunRecord | None:
    """Read the latest test from mmengine's logs, or the last validation if that is more recent. None without either.

    The best validation is never used, because selecting it would bias the result upward.
    """
    logs = read_run_logs(directory)
    evaluated_indices = [
        index
        for index, log in enumerate(logs)
        if select_table_metrics(log.test_metrics) or select_table_metrics(log.validation_metrics)
    ]
    if not evaluated_indices:
        return None
    latest, *later_logs = logs[evaluated_indices[-1] :]
    if select_table_metrics(latest.test_metrics):
        metrics, dataloader = latest.test_metrics, latest.config.get("test_dataloader")
        split = ((dataloader or {}).get("dataset") or {}).get("split", "test")
    else:
        metrics, dataloader, split = latest.validation_metrics, latest.config.get("val_dataloader"), "val"
    clip_count = int(metrics["videos"]) if "videos" in metrics else None
    config, config_path = get_training_config(logs), find_dumped_config(directory)
    name = _format_run_name(config_path.stem if config_path else directory.name, config)
    return RunRecord(
        directory=directory,
        name=name,
        method_hash=hash_value((name, compute_upstream_method_digest(config))),
        protocol=_make_protocol(split, dataloader, clip_count),
        finished=_has_final_metrics(latest) and not any(log.has_training_steps for log in later_logs),
        clip_count=clip_count,
        metrics=select_table_metrics(metrics),
    )


def _has_final_metrics(log: RunLog) -> bool:
    """Return whether the log has a test, or a validation at the last epoch or iteration."""
    train_cfg = log.config.get("train_cfg") or {}
    last_step = train_cfg.get("max_epochs") or train_cfg.get("max_iters") or 0
    return bool(log.test_metrics) or log.validation_metrics.get("step", 0) >= last_step


def _make_protocol(split: str, dataloader: Mapping[str, Any] | None, clip_count: int | None) -> dict[str, object]:
    protocol: dict[str, object] = {"the way of learning": "all classes at once", SPLIT_KEY: split}
    if dataloader:
        video_selection = _get_video_selection(dataloader["dataset"])
        protocol["the list of videos that is scored"] = hash_value(video_selection)[:SHORT_HASH_LENGTH]
    if clip_count:
        protocol["the number of clips that are scored"] = clip_count
    return protocol


def _get_video_selection(dataset: Mapping[str, Any]) -> list[Any]:
    """Return the values of `VIDEO_SELECTION_KEYS` in a dataset's config, and in each dataset that it wraps."""
    wrapped = [dataset["dataset"]] if "dataset" in dataset else dataset.get("datasets", [])
    return [*map(dataset.get, VIDEO_SELECTION_KEYS), *map(_get_video_selection, wrapped)]


def _format_run_name(config_name: str, config: Mapping[str, Any]) -> str:
    """Append the name of the config's ablation, if it has one.

    Example:
        >>> _format_run_name("podnet", dict(ablation="no_memory"))
        'podnet (no_memory)'
    """
    return config_name if config.get("ablation") is None else f"{config_name} ({config['ablation']})"


def _attach_audits(runs: Sequence[RunRecord], audits: Mapping[Path, dict[str, Any]]) -> list[RunRecord]:
    """Attach each audit to its run, and append a record for each remaining audit.

    A run with several audits gets the one in its `AUDIT_DIRECTORY`, or none if that has no audit.
    """
    audit_directories_by_run = defaultdict(list)
    for audit_directory, audit in audits.items():
        if run := _find_audited_run(audit_directory, audit, runs):
            audit_directories_by_run[run.directory].append(audit_directory)

    records, unattached = [], dict(audits)
    for run in runs:
        candidates = audit_directories_by_run[run.directory]
        if run.directory / AUDIT_DIRECTORY in candidates:
            candidates = [run.directory / AUDIT_DIRECTORY]
        records.append(replace(run, audit=unattached.pop(candidates[0])) if len(candidates) == 1 else run)
    return records + [_make_audit_record(audit_directory, audit) for audit_directory, audit in unattached.items()]


def _find_audited_run(audit_directory: Path, audit: Mapping[str, Any], runs: Sequence[RunRecord]) -> RunRecord | None:
    """Find the run that has the audited checkpoint or, if the audit has no hash, the innermost enclosing run."""
    enclosing_runs = [run for run in reversed(runs) if audit_directory.is_relative_to(run.directory)]
    if not audit.get("checkpoint"):
        return enclosing_runs[0] if enclosing_runs else None
    for run in [*enclosing_runs, *runs]:  # An enclosing run usually matches, which avoids hashing other checkpoints.
        checkpoint_path = run.directory / Path(audit["model"]).name
        if not checkpoint_path.is_file() and audit_directory.is_relative_to(run.directory):
            return run  # Its checkpoints were deleted to save space.
        if checkpoint_path.is_file() and hash_file(checkpoint_path) == audit["checkpoint"]:
            return run
    return None


def _make_audit_record(directory: Path, audit: dict[str, Any]) -> RunRecord:
    accuracy = audit["probes"]["clip"]["accuracy"]
    return RunRecord(
        directory=directory,
        name=directory.parent.name if directory.name == AUDIT_DIRECTORY else directory.name,
        method_hash=str(directory),
        protocol={},
        clip_count=audit["clips"],
        metrics={"Accuracy": accuracy} if accuracy else {},
        audit=audit,
    )


def group_runs(runs: Sequence[RunRecord]) -> dict[str, list[RunRecord]]:
    """Group the runs that differ only in their seeds, under a unique name for each group."""
    groups = defaultdict(list)
    for run in runs:
        groups[run.method_hash, repr(run.protocol), run.finished].append(run)
    representatives = [group[0] for group in groups.values()]
    return {_format_group_name(group[0], representatives): group for group in groups.values()}


def _format_group_name(run: RunRecord, representatives: Sequence[RunRecord]) -> str:
    """Return the run's name. If other groups have the same, append the path components that distinguish it."""
    same_named = [other for other in representatives if other is not run and other.name == run.name]
    if not same_named:
        return run.name
    components = {_find_differing_component(run.directory, other.directory) for other in same_named}
    return f"{run.name} ({'/'.join(sorted(components, key=run.directory.parts.index))})"


def _find_differing_component(path: Path, other_path: Path) -> str:
    """Return the first component of `path` that differs from that of `other_path`, or else its last."""
    for component, other_component in zip(path.parts, other_path.parts, strict=False):
        if component != other_component:
            return component
    return path.parts[-1]


def select_incremental_runs(group: Sequence[RunRecord]) -> list[IncrementalRun]:
    """Return the incremental runs of a group: all of its runs or none, since a group has one kind."""
    return [run for run in group if isinstance(run, IncrementalRun)]


def has_multiple_tasks(groups: RunGroups) -> bool:
    """Return whether any run learns its classes in more than one task."""
    runs = (run for group in groups.values() for run in select_incremental_runs(group))
    return any(run.results["protocol"]["tasks"] > 1 for run in runs)


def get_comparable_audits(group: Sequence[RunRecord]) -> list[Mapping[str, Any]]:
    """Return the audits of a group that have the current definition of reliance."""
    return [run.audit for run in group if run.audit and "format_1" not in run.audit]  # Format 1: another statistic.
