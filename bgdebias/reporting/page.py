"""Write a report: the HTML page, each table as CSV, Markdown and LaTeX, and each figure as PDF and PNG."""

import re
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.table_io import write_rows
from ..evaluation.classification import format_site_overlap
from ..evaluation.summaries import format_fit_diagnostics
from ..utils.files import atomic_write_group, check_output_paths, write_text
from ..utils.formatting import Table
from . import plots, write_html_page
from .comparison import build_class_table, build_comparison_table, build_probe_table, list_comparison_warnings
from .runs import IncrementalRun, RunGroups, has_multiple_tasks, select_incremental_runs

# The files that every report has. The names of its figures depend on the runs.
REPORT_FILE_NAMES = (
    "index.html",
    *(f"{name}.{suffix}" for name in ("means", "classes", "probes") for suffix in ("csv", "md", "tex")),
)
# A longer method name is truncated in the file name of a figure. In characters.
MAX_FILE_STEM_LENGTH = 50


class GradCAMSeries(NamedTuple):
    """A frame and its Grad-CAM heatmap after each task. Without `panels`, the `note` gives the reason."""

    note: str
    panels: Sequence[plots.Panel] = ()


class _Section(NamedTuple):
    """The part of the page for one group of incremental runs. A field is None if the runs lack its data."""

    name: str
    notes: list[str]
    forgetting_figure: Any
    confusion_figure: Any
    class_table: Table | None
    gradcam: GradCAMSeries | None


def write_report(
    groups: RunGroups,
    output_directory: Path,
    compute_gradcam_series: Callable[[Path], GradCAMSeries | None],
    overwrite: bool,
) -> None:
    """Write all files of a report as one atomic group.

    Args:
        compute_gradcam_series: Called with the work directory of the first run of each incremental group.
        overwrite: Allow existing figures to be replaced. The caller checks `REPORT_FILE_NAMES` before it reads runs.
    """
    incremental_groups = {name: runs for name, group in groups.items() if (runs := select_incremental_runs(group))}
    is_multi_task = has_multiple_tasks(groups)
    comparison_table, probe_table = build_comparison_table(groups), build_probe_table(groups)
    sections = [
        _build_section(name, runs, compute_gradcam_series(runs[0].directory))
        for name, runs in incremental_groups.items()
    ]
    figures = dict(
        accuracy=plots.plot_accuracy_curves(incremental_groups) if is_multi_task else None,
        reliance=plots.plot_accuracy_against_reliance(groups),
    )
    figures_by_path = _map_figures_to_paths(figures | _collect_section_figures(sections), output_directory / "figures")
    check_output_paths(figures_by_path, overwrite)

    with atomic_write_group(), warnings.catch_warnings():
        write_table_files(comparison_table, output_directory, "means")
        write_table_files(_merge_class_tables(sections), output_directory, "classes", name_column_count=2)
        write_table_files(probe_table, output_directory, "probes")
        warnings.filterwarnings("ignore", "Glyph .* missing")  # The browser renders the text with its own fonts.
        write_html_page(
            output_directory / "index.html",
            "report.html",
            names=list(groups),
            comparison_table=comparison_table,
            probe_table=probe_table,
            sections=sections,
            measures=sorted({runs[0].results["protocol"]["measure"] for runs in incremental_groups.values()}),
            warnings=list_comparison_warnings(groups),
            is_multi_task=is_multi_task,
            figures=figures,
        )
        for path, figure in figures_by_path.items():
            plots.save_figure(figure, path)


def write_table_files(table: Table, output_directory: Path, stem: str, name_column_count: int = 1) -> None:
    """Write a table as `STEM.csv`, `STEM.md` and `STEM.tex`. Its first `name_column_count` columns hold names."""
    rows, numeric_columns = table.to_csv_rows(name_column_count)
    write_rows(output_directory / f"{stem}.csv", rows, verbatim_columns=numeric_columns)
    write_text(output_directory / f"{stem}.md", table.to_markdown())
    write_text(output_directory / f"{stem}.tex", table.to_latex())


def _build_section(name: str, runs: Sequence[IncrementalRun], gradcam: GradCAMSeries | None) -> _Section:
    first_run = runs[0]
    forgetting_figure = confusion_figure = class_table = None
    if evaluated_runs := [run for run in runs if run.tasks[-1]["by_class"]]:
        class_table = build_class_table(evaluated_runs)
        if len(first_run.tasks) > 1:
            forgetting_figure = plots.plot_forgetting_matrix(evaluated_runs)
        if first_run.results["protocol"]["measure"] == "top-1":
            by_class = [entry for run in evaluated_runs for entry in run.tasks[-1]["by_class"]]
            confusion_figure = plots.plot_confusion_matrix(by_class)
    notes = [*format_fit_diagnostics(first_run.tasks[-1]["head"]), format_site_overlap(first_run.site_overlap)]
    return _Section(name, notes, forgetting_figure, confusion_figure, class_table, gradcam)


def _collect_section_figures(sections: Sequence[_Section]) -> dict[str, Any]:
    """Return the figures by file stem. It starts with an index, since two names may differ only in punctuation."""
    figures = {}
    for index, section in enumerate(sections, 1):
        name = re.sub(r"\W+", "_", section.name)[:MAX_FILE_STEM_LENGTH].strip("_")
        figures[f"{index}_{name}_forgetting"] = section.forgetting_figure
        figures[f"{index}_{name}_confusion"] = section.confusion_figure
        if section.gradcam and section.gradcam.panels:  # The suffix `_attention` denotes the Grad-CAM figure.
            figures[f"{index}_{name}_attention"] = plots.plot_captioned_images(section.gradcam.panels)
    return figures


def _map_figures_to_paths(figures: Mapping[str, Any], directory: Path) -> dict[Path, Any]:
    return {
        directory / f"{stem}.{suffix}": figure
        for stem, figure in figures.items()
        if figure is not None
        for suffix in ("pdf", "png")
    }


def _merge_class_tables(sections: Sequence[_Section]) -> Table:
    """Concatenate the class tables, with a leading column for the method."""
    rows = [[section.name, *row] for section in sections if section.class_table for row in section.class_table.rows]
    return Table(["Method", *build_class_table([]).header], rows)
