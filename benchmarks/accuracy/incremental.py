"""Trains every class-incremental method on ucf9, audits it, and prints the table of docs/results.md.

BGDEBIAS_DATA=data/ucf9 python -m benchmarks.accuracy.incremental --out work_dirs/methods

Finished runs are skipped. ActorCutMix needs the boxes of tools/detect_people.py in data/ucf9/boxes.
"""

import argparse
import json
import os
from pathlib import Path
from typing import NamedTuple

from bgdebias.commands.audit import audit
from bgdebias.commands.sweep import sweep
from bgdebias.engine.checkpointing import list_checkpoints
from bgdebias.evaluation.incremental_results import get_stored_megabytes
from bgdebias.reporting.comparison import format_mean_and_std
from bgdebias.reporting.runs import read_incremental_run
from bgdebias.utils.formatting import Table

ALL_ORDERS = (1000, 1993, 2021)
ONE_ORDER = (1000,)


class Method(NamedTuple):
    """A method's config name, whether debiasing is enabled, and the class order seeds to run."""

    config: str
    debiased: bool = False
    orders: tuple[int, ...] = ONE_ORDER


METHODS = {
    "Fine-tuning": Method("finetuning"),
    "LwF-MC": Method("lwf_mc"),
    "LwM": Method("lwm"),
    "iCaRL": Method("icarl"),
    "iCaRL-CE": Method("icarl_ce"),
    "iCaRL-CE, VideoMix": Method("videomix"),
    "iCaRL-CE, VideoMix and RandAug": Method("videomix", debiased=True),
    "iCaRL-CE, ActorCutMix": Method("actorcutmix"),
    "iCaRL-CE, debiased": Method("icarl_ce", debiased=True),
    "UCIR": Method("ucir"),
    "PODNet": Method("podnet"),
    "TCD": Method("tcd"),
    "FrameMaker": Method("framemaker"),
    "Oracle": Method("oracle"),
    "PODNet-Pixel": Method("podnet_pixel", orders=ALL_ORDERS),
    "PODNet-Pixel, debiased: the paper": Method("tsm_r18_ucf9", orders=ALL_ORDERS),
    "Ours": Method("recommended_ucf9", orders=ALL_ORDERS),
}
HEADER = ("Method", "CNN", "NME", "BWF CNN", "MB", "Seconds", "Clips", "Blend", "Swap", "Background")


def collect_metrics(config: str, directory: Path) -> list[float | None]:
    """Return the metrics of one run in the order of `HEADER`, and audit its last checkpoint if that is not done yet."""
    checkpoint_paths = list(list_checkpoints(directory, "task").values())
    if not (directory / "audit/audit.json").exists():
        audit(f"cil/{config}.py", checkpoint_paths[-1], directory / "audit", overwrite=True)
    run, probes = read_incremental_run(directory), json.loads((directory / "audit/audit.json").read_text())["probes"]
    # Per task. Valid only for an uninterrupted run.
    seconds = (checkpoint_paths[-1].stat().st_mtime - checkpoint_paths[0].stat().st_mtime) / (len(checkpoint_paths) - 1)
    accuracies = [
        (probes[variant]["accuracy"] or {}).get("percent") for variant in ("clip", "blend", "swap", "background")
    ]
    average = run.results["average"]
    return [
        average["cnn"],
        average["nme"],
        run.results["bwf"]["cnn"],
        get_stored_megabytes(run.tasks[-1]),
        seconds,
        *accuracies,
    ]


def get_sweep_directory(output_directory: Path, debiased: bool) -> Path:
    return output_directory / ("debiased" if debiased else "plain")


def train_methods(output_directory: Path, debiased: bool) -> None:
    """Train the methods in as few sweeps as possible, because the configs of one sweep share task 0."""
    options = ["train_cfg.debias_from=0"] if debiased else []
    methods = [method for method in METHODS.values() if method.debiased == debiased]
    for orders in (ONE_ORDER, ALL_ORDERS):
        configs = [f"cil/{method.config}.py" for method in methods if set(orders) <= set(method.orders)]
        if configs:
            sweep(configs, get_sweep_directory(output_directory, debiased), orders, options=options)


def main(output_directory: Path) -> None:
    os.environ["BGDEBIAS_BASE"] = "tsm_r18_ucf9.py"
    train_methods(output_directory, debiased=False)
    train_methods(output_directory, debiased=True)
    rows = []
    for name, method in METHODS.items():
        directories = [
            get_sweep_directory(output_directory, method.debiased) / method.config / f"order_{order}_seed_0"
            for order in method.orders
        ]
        columns = zip(*(collect_metrics(method.config, directory) for directory in directories), strict=True)
        rows.append([name, *(format_mean_and_std(column) or "-" for column in columns)])
    print(Table(HEADER, rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("work_dirs/methods"), help="default: %(default)s")
    main(parser.parse_args().out)
