"""Fake mmengine logs and audits for `report`, and a function that runs it in the current directory."""

import hashlib
import json
from pathlib import Path

from helpers.csv_files import read_csv
from helpers.support import ROOT, run_cli

STORED_DIRECTORY = ROOT / "tests/stored"


def write_run_log(work_directory, validations=(), test=None, name="plain", learning_rate=0.1, **settings):
    """Add the log of one launch of a two-epoch config. `validations` and `test` are top-1 accuracies, as fractions."""
    log_directory = Path(work_directory, f"20270101_{len(list(Path(work_directory).glob('2*'))):06}")
    (log_directory / "vis_data").mkdir(parents=True)
    config = dict(train_cfg=dict(max_epochs=2), optim_wrapper=dict(lr=learning_rate), work_dir=str(work_directory))
    config.update(settings)
    for path in (log_directory / "vis_data/config.py", Path(work_directory, f"{name}.py")):
        path.write_text("\n".join(f"{key} = {value!r}" for key, value in config.items()))
    rows = []
    for epoch, accuracy in enumerate(validations, 1):
        rows += [dict(loss=1.0, top1_acc=1.0, step=9 * epoch), {"acc/top1": accuracy, "step": epoch}]
    (log_directory / "vis_data/scalars.json").write_text("".join(json.dumps(row) + "\n" for row in rows))
    if test is not None:
        (log_directory / f"{log_directory.name}.json").write_text(json.dumps({"acc/top1": test}))


def write_audit(directory, reliance, checkpoint=None, verdict="leans on the scene"):
    """Write a copy of the stored audit with other metrics."""

    def make_estimate(percent):
        return dict(percent=percent, low=percent - 5, high=percent + 5, clips=90)

    audit = json.loads((STORED_DIRECTORY / "2/audit.json").read_text("utf-8"))
    changes = dict(clips=90, verdict=verdict, reliance=make_estimate(reliance), contrasted_accuracy=make_estimate(20))
    changes.update(model=None, checkpoint=None)
    assert changes.keys() <= audit.keys()
    audit.update(changes)
    for probe, percent in dict(clip=60, scuba=40, scufo=30).items():
        audit["probes"][probe]["accuracy"] = make_estimate(percent)
    if checkpoint:
        audit.update(model=checkpoint.name, checkpoint=hashlib.sha256(checkpoint.read_bytes()).hexdigest())
    Path(directory).mkdir(parents=True)
    Path(directory, "audit.json").write_text(json.dumps(audit))


def run_report(*directories):
    """Write a report into `report/`, and return the rows of its main table by method name."""
    assert run_cli("report", *directories, "--out", "report", "--overwrite") == 0
    return {row["Method"]: row for row in read_csv("report/means.csv")}
