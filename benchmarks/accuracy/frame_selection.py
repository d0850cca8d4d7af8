"""Compare active frame selection with uniform sampling, on synthetic 60 s clips in which an actor appears for 2 s.

python -m benchmarks.accuracy.frame_selection --out work_dirs/camera_trap
"""

import argparse
from pathlib import Path

from bgdebias import prepare
from bgdebias.commands.train_test import run_mmaction_script
from bgdebias.reporting.runs import read_incremental_run
from bgdebias.testing import MOTION_DIRECTIONS, write_class_directories
from bgdebias.utils.formatting import Table

# The config keys of the pipeline steps that select frames.
SAMPLER_KEYS = ("train_cfg.feature_pipeline.1", "val_dataloader.dataset.pipeline.1")


def main(out: Path, seed: int) -> None:
    for split, cameras in dict(train=range(16), test=range(100, 112)).items():
        cameras = range(cameras.start + 1000 * seed, cameras.stop + 1000 * seed)
        write_class_directories(out / "videos" / split, cameras, list(MOTION_DIRECTIONS), 4 * cameras.start, seconds=60)
        write_class_directories(
            out / "videos" / split, cameras, ["blank"], 4 * cameras.start + 1, seconds=60, clip_count=2
        )
    config = prepare(out / "videos", out / "prepared", preset="small")
    rows = []
    for name, active in (("The frames that differ most", True), ("Even sampling", False)):
        work_directory = out / f"active_{active}"
        options = [f"{sampler}.active={active}" for sampler in SAMPLER_KEYS]
        run_mmaction_script("train", [str(config), "--work-dir", str(work_directory), "--cfg-options", *options])
        task = read_incremental_run(work_directory).tasks[0]
        (blank,) = (entry for entry in task["by_class"] if entry["name"] == "blank")
        actor_classes = [entry for entry in task["by_class"] if entry is not blank]
        miss_count = sum(entry["answers"].get("blank", 0) for entry in actor_classes)
        false_alarm_count = blank["videos"] - blank["answers"].get("blank", 0)
        counts = f"{miss_count} of {task['videos'] - blank['videos']}", f"{false_alarm_count} of {blank['videos']}"
        rows.append([name, f"{task['cnn']:.1f}%", *counts])
    print(Table(["Frames", "Classed right", "Visits missed", "False alarms"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, default=Path("work_dirs/camera_trap"), help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0, help="for the clips (default: 0)")
    main(**vars(parser.parse_args()))
