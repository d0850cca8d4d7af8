"""`bgdebias report`: compare runs and audits, as an HTML page and as tables."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from ..auditing.gradcam import compute_gradcam_by_task
from ..reporting.comparison import build_comparison_table, list_comparison_warnings
from ..reporting.page import REPORT_FILE_NAMES, write_report
from ..reporting.runs import find_runs, group_runs
from ..utils.files import check_output_paths
from ..utils.output_guard import guard_outputs
from ..video import read_packet_index


@guard_outputs
def report(folders: Sequence[Path], out: Path, clip: Path | None = None, overwrite: bool = False) -> None:
    """Write `index.html`, the tables and the figures into `out`, and print the main table.

    Args:
        folders: Work directories and audit directories, or directories that contain some at any depth.
        clip: The video for Grad-CAM. The default is a test video of task 0.

    Example:
        >>> report([Path("work_dirs/plain"), Path("work_dirs/debiased")], Path("report"))  # doctest: +SKIP
    """
    check_output_paths([out / name for name in REPORT_FILE_NAMES], overwrite)
    if clip:
        read_packet_index(clip)  # Reject an unreadable video before the slow work.
    groups = group_runs(find_runs(folders))
    write_report(groups, out, partial(compute_gradcam_by_task, video_path=clip), overwrite)
    table = build_comparison_table(groups)
    print(table.to_text(), *list_comparison_warnings(groups), f"See {out / 'index.html'}", sep="\n")
