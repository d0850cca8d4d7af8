"""`bgdebias sweep`: run configs and ablations over class orders and seeds, and print the table of their means."""

import os
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path

from ..errors import InputError
from ..reporting.comparison import build_comparison_table, list_comparison_warnings
from ..reporting.runs import find_runs, group_runs
from ..sweep_jobs import plan_sweep
from ..utils.portability import format_command


def sweep(
    configs: Sequence[str],
    out: Path,
    orders: Sequence[int] = (1000, 1993, 2021),
    seeds: Sequence[int] = (0,),
    options: Sequence[str] = (),
    amp: bool = False,
    print_only: bool = False,
    ablations: Sequence[Sequence[str]] = (),
    audit: bool = False,
) -> None:
    """Train and test each config with each seed, and print the means. Finished steps are not run again.

    Args:
        orders: The seeds of the class orders, for the incremental configs.
        options: `KEY=VALUE` overrides for every run, as for `--cfg-options`.
        print_only: Print a shell line with the pending commands of each run, and run nothing.
        ablations: Each is a name followed by overrides. Every config runs unchanged, and then with each ablation.
        audit: Also audit each run's final checkpoint on its test set.

    Raises:
        InputError: The sweep cannot be planned, a work directory has other settings, or some runs failed. A failed run
            does not stop the others.

    Example:
        >>> ablations = [["no_teacher", "model.distillation=[]"]]
        >>> sweep(["cil/tsm_r18_ucf9.py"], Path("sweep"), ablations=ablations)  # doctest: +SKIP
    """
    jobs = plan_sweep(configs, out, orders, seeds, options, ablations)
    succeeded, failed = [], []
    for job in jobs:
        commands = job.list_pending_commands(job.find_shared_task_0(jobs), amp, audit)
        if print_only:
            if commands:
                print(" && ".join(map(format_shell_command, commands)))
        elif _run_commands(commands):
            succeeded.append(job.work_directory)
        else:
            failed.append(job.work_directory)
    if succeeded:
        groups = group_runs(find_runs(succeeded))
        print(build_comparison_table(groups).to_text(), *list_comparison_warnings(groups), sep="\n")
    if failed:
        raise InputError("These runs failed; see their logs:" + "".join(f"\n  {directory}" for directory in failed))


def _run_commands(commands: Sequence[Sequence[str]]) -> bool:
    """Run each `bgdebias` command in a subprocess, and stop at the first failure. Return whether all succeeded."""
    return all(subprocess.call([sys.executable, "-m", "bgdebias_cli", *arguments]) == 0 for arguments in commands)


def format_shell_command(arguments: Sequence[str]) -> str:
    """Format a `bgdebias` command for a shell, with the current `BGDEBIAS_*` environment variables."""
    environment = {name: value for name, value in os.environ.items() if name.startswith("BGDEBIAS_")}
    return format_command(["bgdebias", *arguments], environment)
