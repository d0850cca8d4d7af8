"""Comparison tables with a row for each method: means over seeds, the best values in bold, and protocol warnings.

`evaluation.incremental_results` defines CNN, NME and BWF, `auditing.statistics` the reliance, and `auditing.probes`
SCUBA and SCUFO. "Contrasted" is the percentage of clips that are correct on SCUBA and wrong on SCUFO.
"""

import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from ..evaluation.classification import format_site_overlap_cell, get_class_estimate
from ..evaluation.confidence_intervals import Estimate, format_estimate
from ..evaluation.incremental_results import get_stored_megabytes
from ..utils.formatting import Table
from .runs import (
    SHORT_HASH_LENGTH,
    SPLIT_KEY,
    IncrementalRun,
    RunGroups,
    RunRecord,
    get_comparable_audits,
    has_multiple_tasks,
    select_incremental_runs,
)

# The columns in which the highest value is bold.
HIGHER_IS_BETTER = (
    *("CNN", "NME", "Last CNN", "Accuracy", "Top-5", "Balanced accuracy", "Mean class accuracy", "uAP", "mAP"),
    *("SCUBA", "Contrasted"),
)
# The columns in which the lowest value is bold.
LOWER_IS_BETTER = ("BWF CNN", "BWF NME", "Reliance", "SCUFO")
# The precision of a printed metric. Values that are equal at this precision tie.
DECIMAL_COUNT = 1


class Cell(NamedTuple):
    """The text of a table cell and, if it shows a metric, the value by which it is ranked."""

    text: str
    value: float | None = None


Cells = dict[str, Cell]  # by column name
Conditions = Mapping[str, object]  # what must match for the metrics of two rows to be comparable


def build_comparison_table(groups: RunGroups) -> Table:
    """Build the main table: the test metrics and the reliance of each group.

    The last column states whether the test sites were new, so that a pasted table keeps that caveat.
    """
    is_multi_task = has_multiple_tasks(groups)
    splits = [str(group[0].protocol.get(SPLIT_KEY, "")) for group in groups.values()]
    column_blocks: list[list[Cells]] = [
        [{"Method": Cell(name), "Runs": Cell(str(len(group)))} for name, group in groups.items()],
        [_get_test_cells(group, is_multi_task) for group in groups.values()],
        [_get_audit_cells(group) for group in groups.values()],
        [{"Scored on": Cell(split)} if set(splits) - {"test", ""} else {} for split in splits],
        [{"Test sites": Cell(format_site_overlap_cell(group[0].site_overlap))} for group in groups.values()],
    ]
    header = list(dict.fromkeys(column for block in column_blocks for cells in block for column in cells))
    rows = []
    for row_blocks in zip(*column_blocks, strict=True):
        cells = {column: cell for block in row_blocks for column, cell in block.items()}
        rows.append([cells.get(column, Cell("")) for column in header])

    # The reliance is comparable between audits of the same clips, and the other metrics between equal tests.
    best_by_test = find_best_cells(header, rows, [_get_test_conditions(group) for group in groups.values()])
    best_by_audit = find_best_cells(header, rows, [_get_audit_conditions(group) for group in groups.values()])
    bold = {(row, column) for row, column in best_by_test if header[column] != "Reliance"}
    bold |= {(row, column) for row, column in best_by_audit if header[column] == "Reliance"}
    return _make_table(header, rows, frozenset(bold))


def build_probe_table(groups: RunGroups) -> Table:
    """Build a table of each audited group's accuracy on the unaltered clips, on SCUBA and on SCUFO."""
    header = ["Method", "Audits", "Accuracy", "SCUBA", "SCUFO", "Contrasted"]
    rows, conditions = [], []
    for name, group in groups.items():
        if audits := get_comparable_audits(group):
            columns = [[audit["probes"][probe]["accuracy"] for audit in audits] for probe in ("clip", "scuba", "scufo")]
            columns.append([audit["contrasted_accuracy"] for audit in audits])
            rows.append([Cell(name), Cell(str(len(audits))), *map(_summarize_estimates, columns)])
            conditions.append(_get_audit_conditions(group))
    return _make_table(header, rows, find_best_cells(header, rows, conditions))


def build_class_table(runs: Sequence[IncrementalRun]) -> Table:
    """Build a table of each class's metrics after the last task, averaged over the runs of one group."""
    entries_by_class = defaultdict(list)
    for run in runs:
        for entry in run.tasks[-1]["by_class"]:
            entries_by_class[entry["name"]].append(entry)
    rows = [
        [
            Cell(name),
            Cell(str(entries[0]["videos"])),
            _summarize_estimates([get_class_estimate(entry, "precision") for entry in entries]),
            _summarize_estimates([get_class_estimate(entry, "recall") for entry in entries]),
            _summarize_values([entry["ap"] for entry in entries]),
        ]
        for name, entries in entries_by_class.items()
    ]
    return _make_table(("Class", "Test videos", "Precision", "Recall", "AP"), rows)


def _make_table(
    header: Sequence[str], rows: Sequence[Sequence[Cell]], bold: frozenset[tuple[int, int]] = frozenset()
) -> Table:
    return Table(header, [[cell.text for cell in row] for row in rows], bold=bold)


def _get_test_cells(group: Sequence[RunRecord], is_multi_task: bool) -> Cells:
    if runs := select_incremental_runs(group):
        return _get_incremental_cells(runs) if is_multi_task else _get_single_task_cells(runs)
    cells = {"Test clips": Cell(str(group[0].clip_count))} if group[0].clip_count else {}
    for column in group[0].metrics:
        values: list[Any] = [run.metrics.get(column) for run in group]
        are_estimates = all(isinstance(value, dict) for value in values)
        cells[column] = _summarize_estimates(values) if are_estimates else _summarize_values(values)
    return cells


def _get_incremental_cells(runs: Sequence[IncrementalRun]) -> Cells:
    return {
        "CNN": _summarize_values([run.results["average"]["cnn"] for run in runs]),
        "NME": _summarize_values([run.results["average"]["nme"] for run in runs]),
        "Last CNN": _summarize_values([run.tasks[-1]["cnn"] for run in runs]),
        "BWF CNN": _summarize_values([run.results["bwf"]["cnn"] for run in runs]),
        "BWF NME": _summarize_values([run.results["bwf"]["nme"] for run in runs]),
        "MB stored": _summarize_values([statistics.fmean(get_stored_megabytes(run.tasks[-1]) for run in runs)]),
    }


def _get_single_task_cells(runs: Sequence[IncrementalRun]) -> Cells:
    tasks = [run.tasks[-1] for run in runs]
    return {
        "Test clips": Cell(str(tasks[0]["videos"] or "")),
        "Accuracy": _summarize_estimates([task["accuracy"] for task in tasks]),
        "Always the commonest": _summarize_values([tasks[0]["commonest"]]),
        "Balanced accuracy": _summarize_estimates([task["balanced_accuracy"] for task in tasks]),
        "mAP": _summarize_values([task["cnn"] if task["multi_label"] else None for task in tasks]),
    }


def _get_audit_cells(group: Sequence[RunRecord]) -> Cells:
    audits = get_comparable_audits(group)
    if not audits:
        return {}
    verdict_counts = Counter(audit["verdict"] for audit in audits)
    verdicts = ", ".join(f"{verdict} ({count})" for verdict, count in verdict_counts.most_common())
    return {
        "Reliance": _summarize_estimates([audit["reliance"] for audit in audits]),
        "Verdict": Cell(audits[0]["verdict"] if len(verdict_counts) == 1 else verdicts),
    }


def _summarize_estimates(estimates: Sequence[Estimate | None]) -> Cell:
    """Summarize one run by its confidence interval, and several by their mean and standard deviation."""
    cell = _summarize_values([estimate["percent"] if estimate else None for estimate in estimates])
    return cell._replace(text=format_estimate(estimates[0])) if len(estimates) == 1 else cell


def _summarize_values(values: Sequence[Any]) -> Cell:
    return Cell(format_mean_and_std(values), None if None in values else statistics.fmean(values))


def format_mean_and_std(values: Sequence[Any]) -> str:
    """Format the mean and, for several values, their sample standard deviation. Empty if any value is None.

    Example:
        >>> format_mean_and_std([70.0, 72.0, 74.0])
        '72.0 ± 2.0'
    """
    if None in values:
        return ""
    mean = f"{statistics.fmean(values):.{DECIMAL_COUNT}f}"
    return mean if len(values) == 1 else f"{mean} ± {statistics.stdev(values):.{DECIMAL_COUNT}f}"


def find_best_cells(
    header: Sequence[str], rows: Sequence[Sequence[Cell]], conditions: Sequence[Conditions] | None = None
) -> frozenset[tuple[int, int]]:
    """Find the cells with the best value of their column among comparable rows, unless all of those rows tie.

    Args:
        conditions: The evaluation conditions of each row. With None, all rows are comparable.

    Returns:
        Pairs of a row index and a column index.

    Example:
        >>> rows = [[Cell("80.0", 80.0), Cell("45.0", 45.0)], [Cell("75.0", 75.0), Cell("9.0", 9.0)]]
        >>> sorted(find_best_cells(["Accuracy", "Reliance"], rows))
        [(0, 0), (1, 1)]
    """
    row_conditions = conditions or [{}] * len(rows)
    best_cells = set()
    for column_index, name in enumerate(header):
        if name not in (*HIGHER_IS_BETTER, *LOWER_IS_BETTER):
            continue
        column = [row[column_index].value for row in rows]
        values = {index: round(value, DECIMAL_COUNT) for index, value in enumerate(column) if value is not None}
        select_best = max if name in HIGHER_IS_BETTER else min
        for row_index, value in values.items():
            own_conditions = row_conditions[row_index]
            comparable = {values[index] for index in values if _is_comparable(own_conditions, row_conditions[index])}
            if len(comparable) > 1 and value == select_best(comparable):
                best_cells.add((row_index, column_index))
    return frozenset(best_cells)


def _is_comparable(first: Conditions, second: Conditions) -> bool:
    """Return whether one is a subset of the other, since a log states fewer conditions than a `results.json`."""
    return first.items() <= second.items() or second.items() <= first.items()


def _get_test_conditions(group: Sequence[RunRecord]) -> Conditions:
    return {**group[0].protocol, **_get_class_orders(group), "finished": group[0].finished}


def _get_class_orders(group: Sequence[RunRecord]) -> Conditions:
    seeds = {run.results["protocol"]["class_order_seed"] for run in select_incremental_runs(group)}
    return {"the class orders": sorted(seeds)} if seeds else {}


def _get_audit_conditions(group: Sequence[RunRecord]) -> Conditions:
    clip_sets = {f"{audit['clips']} ({audit['digest'][:SHORT_HASH_LENGTH]})" for audit in get_comparable_audits(group)}
    return {"the audited clips": " and ".join(sorted(clip_sets))} if clip_sets else {}


def list_comparison_warnings(groups: RunGroups) -> list[str]:
    """Return a sentence for each unfinished group, differing condition, and missing or outdated audit."""
    warnings = [f"{name} has not finished." for name, group in groups.items() if not group[0].finished]
    warnings += _list_protocol_differences(groups)
    for name, group in groups.items():
        audits = get_comparable_audits(group)
        if 0 < len(audits) < len(group):
            warnings.append(f"Only {len(audits)} of the {len(group)} runs of {name} have an audit.")
        if any(run.audit and "format_1" in run.audit for run in group):  # Format 1: `reliance` was another statistic.
            warnings.append(f"{name} was audited by release 0.1.0, whose reliance is another figure. Audit it again.")
    return warnings


def _list_protocol_differences(groups: RunGroups) -> list[str]:
    names_by_condition: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, group in groups.items():
        conditions = {**group[0].protocol, **_get_class_orders(group), **_get_audit_conditions(group)}
        for key, value in conditions.items():
            names_by_condition[key][str(value)].append(name)
    differences = []
    for key, names_by_value in names_by_condition.items():
        if len(names_by_value) > 1:
            listed = "; ".join(f"{value} in {', '.join(names)}" for value, names in names_by_value.items())
            differences.append(f"The runs differ in {key}: {listed}.")
    return differences
