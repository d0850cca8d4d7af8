"""Times every command and every public function, on a small and a large input, and prints Markdown tables. Linux.

    python -m benchmarks.speed.commands LABELED_VIDEO_DIRECTORY

The source needs four classes of eight clips. Each command runs as a function in this process and, on the small input,
from the command line, start-up included. `--all` adds the large input there. The cache is empty unless a row says
otherwise. Models use `--preset small`. It takes about ten minutes on two cores.
"""

import argparse
import contextlib
import importlib
import inspect
import os
import resource
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Collection, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from mmengine.registry import init_default_scope

import bgdebias
import bgdebias_cli
from benchmarks.common.timing import Work, measure_milliseconds
from benchmarks.common.workloads import SIZES, Workload, make_workload
from benchmarks.speed import functions
from bgdebias.commands.train_test import run_mmaction_script
from bgdebias.data import read_source
from bgdebias.errors import get_first_line
from bgdebias.utils.formatting import Table

COLUMNS = [("small", "command line"), ("small", "Python"), ("large", "Python")]
REPEAT_SECONDS = 0.5  # A function that takes less than this is timed three times, and its median is shown.


class CommandCall(NamedTuple):
    """A command with its arguments and options. With `cached`, it runs on the cache of the previous call."""

    command: str
    arguments: list[Any]
    options: dict[str, Any]
    note: str = ""
    cached: bool = False

    @property
    def title(self) -> str:
        return f"{self.command}, {self.note}" if self.note else self.command

    def to_arguments(self) -> list[str]:
        arguments = [self.command, *self.arguments]
        for name, value in self.options.items():
            arguments += [f"--{name.replace('_', '-')}", value]
        return [str(item) for word in arguments for item in (word if isinstance(word, list) else [word])]


def list_calls(workload: Workload, output_directory: Path) -> list[CommandCall]:
    """List the calls in an order in which each finds its input files."""
    model, config, run = (
        output_directory / "model.pth",
        output_directory / "prepared/classifier.py",
        output_directory / "run",
    )
    labels, videos, small = workload.labels, workload.videos, dict(preset="small")
    return [
        CommandCall("scan", [videos], dict(out=output_directory / "scan.csv")),
        CommandCall("review", [videos], dict(out=output_directory / "review.html", clips=workload.size.clips)),
        CommandCall("preview", [str(videos)], dict(out=output_directory / "preview.png", clips=3)),
        CommandCall("fit", [labels], dict(small, out=model)),
        CommandCall("fit", [labels], dict(small, out=output_directory / "again.pth"), "again", cached=True),
        CommandCall("evaluate", [model, labels], dict(out=output_directory / "evaluation"), "new clips", cached=True),
        CommandCall(
            "review",
            [videos],
            dict(out=output_directory / "guided.html", model=model, clips=3),
            "with a model, cached",
            True,
        ),
        CommandCall("prepare", [labels], dict(small, out=config.parent), "cached", cached=True),
        CommandCall("train", [config], dict(work_dir=run), "cached", cached=True),
        CommandCall(
            "test", [config, run / "task_0.pth"], dict(work_dir=output_directory / "test"), "cached", cached=True
        ),
        CommandCall(
            "sweep",
            [[str(config)]],
            dict(out=output_directory / "sweep", orders=[1000]),
            "one run, cached",
            cached=True,
        ),
        CommandCall("report", [[run]], dict(out=output_directory / "report")),
        CommandCall("predict", [model, workload.new_class_table], dict(out=output_directory / "scores.csv")),
        CommandCall(
            "learn", [model, workload.new_class_table], dict(out=output_directory / "next.pth"), "cached", cached=True
        ),
        CommandCall("events", [model, workload.recording], dict(out=output_directory / "events")),
        CommandCall(
            "audit",
            [str(model), labels],
            dict(out=output_directory / "audit", limit=3, swaps=2),
            "3 clips with 2 swaps",
        ),
        CommandCall("split", [workload.long_table], dict(out=output_directory / "split")),
        CommandCall("backgrounds", [videos], dict(out=output_directory / "backgrounds")),
    ]


def list_calls_without_input(output_directory: Path) -> list[CommandCall]:
    return [
        CommandCall("practice", [], dict(out=output_directory / "practice")),
        CommandCall("demo", [], dict(out=output_directory / "demo")),
    ]


def run_from_shell(call: CommandCall, log: Path) -> None:
    with log.open("w") as file:
        if subprocess.run(
            [sys.executable, bgdebias_cli.__file__, *call.to_arguments()], stdout=file, stderr=file
        ).returncode:
            raise RuntimeError(log.read_text().strip().splitlines()[-1])


def run_from_python(call: CommandCall, log: Path) -> None:
    with redirect_output(log):
        if call.command in bgdebias_cli.MMACTION_SCRIPTS:
            run_mmaction_script(call.command, call.to_arguments()[1:])
        else:
            module = importlib.import_module(f"bgdebias.commands.{call.command}")
            getattr(module, call.command)(*call.arguments, **call.options)


INTERFACES = {"command line": run_from_shell, "Python": run_from_python}


@contextlib.contextmanager
def redirect_output(log: Path) -> Iterator[None]:
    """Send all output to `log`, also that of loggers and child processes."""
    originals = {stream: os.dup(stream.fileno()) for stream in (sys.stdout, sys.stderr)}
    with log.open("w") as file:
        for stream in originals:
            stream.flush()
            os.dup2(file.fileno(), stream.fileno())
    try:
        yield
    finally:
        for stream, original in originals.items():
            stream.flush()
            os.dup2(original, stream.fileno())
            os.close(original)


def get_cpu_seconds() -> float:
    """Return the CPU time of this process and of its terminated children."""
    return sum(sum(resource.getrusage(who)[:2]) for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))


class CommandTimer:
    """Fills the cells of the tables. A failure affects only its own cell, and no call starts after the deadline."""

    def __init__(self, scratch: Path, minutes: float) -> None:
        self.cache, self.log = scratch / "cache", scratch / "log.txt"
        self.deadline = time.monotonic() + 60 * minutes
        self.failures: list[str] = []
        os.environ["BGDEBIAS_CACHE"] = str(self.cache)

    def fill_cell(self, title: str, fill: Callable[[], str]) -> str:
        if time.monotonic() > self.deadline:
            return "out of time"
        try:
            cell = fill()
        except Exception as error:
            self.failures.append(f"{title}: {type(error).__name__}: {get_first_line(error)}")
            cell = "failed"
        print(f"{title}: {cell}", file=sys.stderr, flush=True)
        return cell

    def time_once(self, work: Work, cached: bool = False) -> tuple[float, float]:
        """Return the wall-clock seconds and the CPU seconds of one call."""
        if not cached:
            shutil.rmtree(self.cache, ignore_errors=True)
        before = get_cpu_seconds()
        return measure_milliseconds(work) / 1000, get_cpu_seconds() - before

    def time_call(self, call: CommandCall, interface: str) -> str:
        wall, cpu = self.time_once(partial(INTERFACES[interface], call, self.log), call.cached)
        return f"{wall:.1f} ({cpu:.1f})"

    def time_function(self, setup: functions.Setup) -> str:
        init_default_scope("mmaction")
        work = setup()
        times = [self.time_once(work)]
        if times[0][0] < REPEAT_SECONDS:
            times += [self.time_once(work) for _ in range(2)]
        wall, cpu = sorted(times)[len(times) // 2]
        return f"{1000 * wall:,.1f} ({1000 * cpu:,.0f})"


def format_columns(first: str, columns: dict[str, dict[str, str]]) -> str:
    titles = dict.fromkeys(title for column in columns.values() for title in column)
    rows = [[title, *(column.get(title, "") for column in columns.values())] for title in titles]
    return Table([first, *columns], rows).to_markdown()


def list_untimed_names(titles: Collection[str]) -> list[str]:
    """List the commands and public names that have no row, so that a new one is noticed."""
    parser = argparse.ArgumentParser()
    commands = parser.add_subparsers()
    for group in bgdebias_cli.COMMAND_GROUPS.values():
        for add in group:
            add(commands)
    public = {name: getattr(bgdebias, name) for name in bgdebias.__all__}
    names = {name for name, value in public.items() if callable(value) and name not in functions.TRAINING_ONLY_NAMES}
    names -= {name for name in names if inspect.isclass(public[name]) and issubclass(public[name], Exception)}
    return sorted((names | set(commands.choices)) - {title.split(",")[0] for title in titles})


def main(source: Path, scratch: Path, columns: Collection[tuple[str, str]], minutes: float) -> None:
    timer = CommandTimer(scratch, minutes)
    with redirect_output(timer.log):
        table = read_source(source).table
    workloads = [make_workload(table, size, scratch / size.name) for size in SIZES if size.name in dict(columns)]
    print(*(workload.size for workload in workloads), sep="\n")

    by_command: dict[str, dict[str, str]] = {}
    by_function: dict[str, dict[str, str]] = {}
    for workload in workloads:
        size = workload.size.name.capitalize()
        for interface in (interface for name, interface in columns if name == workload.size.name):
            output_directory, column = scratch / f"{size} {interface}", f"{size}, {interface}"
            by_command[column] = {
                call.title: timer.fill_cell(f"{call.title}, {column}", partial(timer.time_call, call, interface))
                for call in list_calls(workload, output_directory)
            }
        setups = functions.make_video_setups(workload) | functions.make_model_setups(
            workload, output_directory / "model.pth"
        )
        by_function[size] = {
            title: timer.fill_cell(f"{title}, {size}", partial(timer.time_function, setup))
            for title, setup in setups.items()
        }
    first_column = next(iter(by_command.values()))
    for call in list_calls_without_input(scratch):
        first_column[call.title] = timer.fill_cell(call.title, partial(timer.time_call, call, "command line"))

    print("\nSeconds, and in brackets those of all cores together:\n", format_columns("Command", by_command), sep="\n")
    print("\nMilliseconds, likewise:\n", format_columns("Function", by_function), sep="\n")
    print(f"\n{' and '.join(functions.TRAINING_ONLY_NAMES)} are timed by `train` and `demo`.")
    if missing := list_untimed_names([*first_column, *setups]):
        print(f"Not timed: {', '.join(missing)}")
    for failure in timer.failures:
        print(f"Failed: {failure}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", type=Path, help="labelled videos that no setting was chosen on")
    parser.add_argument("--all", action="store_true", help="also run the large input from the command line")
    parser.add_argument("--minutes", type=float, default=15, help="start no row after so many (default: 15)")
    arguments = parser.parse_args()
    chosen = [*COLUMNS, ("large", "command line")] if arguments.all else COLUMNS
    with tempfile.TemporaryDirectory() as directory:
        main(arguments.source, Path(directory), chosen, arguments.minutes)
