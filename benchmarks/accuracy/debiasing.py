"""Tune, train and audit the debiasing methods of configs/bias, and print the tables of docs/results.md.

DATA is a directory with forest10_near, arid6 and ucf9. Finished runs are reused, and interrupted ones resume.
There are over a hundred runs, so use a GPU, and set --jobs to the number of cores.

Cross-validate each method's candidate settings on forest10_near's training split:
    python -m benchmarks.accuracy.debiasing tune DATA
Do that, and then evaluate each method's best candidate on the test splits:
    python -m benchmarks.accuracy.debiasing table DATA
"""

import argparse
import json
import os
import re
import subprocess
import sys
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from bgdebias.config import CONFIG_DIRECTORY
from bgdebias.data import Clip, ClipTable, read_table, write_table
from bgdebias.data.readers import open_benchmark
from bgdebias.evaluation.audits import read_audit
from bgdebias.reporting.comparison import format_mean_and_std
from bgdebias.utils.files import write_text
from bgdebias.utils.formatting import Table

MAIN_DATASET = "forest10_near"
DATASETS = (MAIN_DATASET, "ucf9", "arid6")
LEAKED_TEST_CLIP = "v_Basketball_g23_c01.avi"  # It is in UCF-101's official training split.
SEEDS = (0, 1, 2)
FOLDS = (0, 1, 2)  # Each holds out two of the six people who are in forest10_near's training clips.
CLIPS_PER_CLASS, CLIPS_PER_FOLD = 36, 12  # Each person has six consecutive clips of each class.

PIPELINE = "train_dataloader.dataset.pipeline"
LOWER_LR = "optim_wrapper.optimizer.lr=3e-4"
HIGHER_LR = "optim_wrapper.optimizer.lr=2e-3"
CONSTANT_SUBTRACTION = "model.schedule=constant model.subtract_at_test=True"


def format_highlight_options(weight: float) -> str:
    return f"{PIPELINE}.7.weight={weight} test_dataloader.dataset.pipeline.4.weight={weight}"


# The --cfg-options of each method's five candidates. The first is the shipped config.
CANDIDATES = {
    "plain": ["", "model.cls_head.dropout_ratio=0.5", "model.cls_head.dropout_ratio=0.8", LOWER_LR, HIGHER_LR],
    "blend": [
        "",
        f"{PIPELINE}.6.prob=0.75",
        f"{PIPELINE}.6.prob=1.0",
        f"{PIPELINE}.6.prob=1.0 {PIPELINE}.6.alpha=0.7",
        f"{PIPELINE}.6.prob=1.0 {PIPELINE}.6.alpha=0.85",
    ],
    "latent": [
        "",
        "model.schedule=exponential",
        CONSTANT_SUBTRACTION,
        f"{CONSTANT_SUBTRACTION} {LOWER_LR}",
        f"{CONSTANT_SUBTRACTION} {HIGHER_LR}",
    ],
    "stillmix": [
        "",
        "default_hooks.stillmix.prob=0.75 default_hooks.stillmix.keep=0.9",
        "default_hooks.stillmix.prob=0.75 default_hooks.stillmix.keep=0.9 default_hooks.stillmix.beta=(20,60)",
        "default_hooks.stillmix.prob=1.0 default_hooks.stillmix.keep=0.9 default_hooks.stillmix.beta=(2,2)",
        "default_hooks.stillmix.prob=1.0 default_hooks.stillmix.keep=0.9 default_hooks.stillmix.beta=(20,60)",
    ],
    "fame": [
        "",
        "model.data_preprocessor.prob=1.0",
        "model.data_preprocessor.prob=1.0 model.data_preprocessor.beta=0.3",
        "model.data_preprocessor.prob=1.0 model.data_preprocessor.beta=0.15",
        "model.data_preprocessor.prob=1.0 model.data_preprocessor.beta=0.08",
    ],
    "albar": [
        "",
        LOWER_LR,
        "model.adversarial=0.25 model.entropy=1 model.penalty=0",
        "model.adversarial=0 model.entropy=1 model.penalty=0",  # The adversarial term has no lower bound.
        "model.adversarial=0 model.entropy=4.25 model.penalty=0",
    ],
    "recommended": [
        "",
        format_highlight_options(0.7),
        f"{PIPELINE}.3.cut=mask",
        f"{PIPELINE}.3.max_share=0.04",
        format_highlight_options(0.35),
    ],
}
PUBLISHED_METHODS = [name for name in CANDIDATES if name not in ("plain", "recommended")]


def read_dataset(directory: Path) -> ClipTable:
    """Read a dataset's official training and test splits, with a camera for each clip."""
    if directory.name == MAIN_DATASET:
        return read_table(directory / "labels.csv")
    if directory.name == "ucf9":
        table = open_benchmark("ucf101", directory).read_all_splits()
        return table.replace_clips(clip for clip in table.clips if Path(clip.path).name != LEAKED_TEST_CLIP)
    return read_arid6(directory)


def read_arid6(directory: Path) -> ClipTable:
    """Read arid6. A training clip is `Class_SHOOT_N.mp4`, and a shoot is a camera. Each test clip is its own camera."""
    classes = sorted(path.name for path in (directory / "train").iterdir())
    clips = [
        Clip(file.relative_to(directory).as_posix(), (label,), camera=re.sub(r"_[0-9]+$", "", file.stem), split=split)
        for split in ("train", "test")
        for label, name in enumerate(classes)
        for file in sorted((directory / split / name).glob("*.mp4"))
    ]
    return ClipTable(directory, classes, clips)


def split_validation_fold(table: ClipTable, fold: int) -> ClipTable:
    """Return only the main dataset's training clips, with those of the fold's two people relabeled as "val"."""
    train_clips = table.get_split_clips("train")
    val_clips = [clip for index, clip in enumerate(train_clips) if index % CLIPS_PER_CLASS // CLIPS_PER_FOLD == fold]
    return table.replace_clips(clip._replace(split="val") if clip in val_clips else clip for clip in train_clips)


def run_command(*cli_arguments: object, base: Path) -> bool:
    """Run a bgdebias command on the config `base`. Return False if training diverged, and raise for other failures."""
    sys.stderr.write(
        f"bgdebias {' '.join(map(str, cli_arguments))}\n"
    )  # a single write, because threads share the stream
    command = [sys.executable, "-m", "bgdebias_cli", *map(str, cli_arguments)]
    process = subprocess.run(
        command, env=dict(os.environ, BGDEBIAS_BASE=base.as_posix()), capture_output=True, text=True
    )
    if process.returncode != 0:
        print(process.stderr, file=sys.stderr)
        if "diverged" in process.stderr:
            return False
    process.check_returncode()
    return True


@dataclass
class Experiment:
    """The runs on one dataset that are evaluated on `split`: "test", or "val" of one `fold`."""

    data_directory: Path
    output_directory: Path
    dataset_name: str
    split: str
    fold: int = 0

    def __post_init__(self) -> None:
        """Write the clip table, and a base config `plain.py` that reads it."""
        name = f"val_{self.fold}" if self.split == "val" else self.split
        self.directory = (self.output_directory / self.dataset_name / name).absolute()
        self.base = self.directory / "plain.py"
        self.table = read_dataset((self.data_directory / self.dataset_name).absolute())
        if self.split == "val":
            self.table = split_validation_fold(self.table, self.fold)
        write_table(self.directory / "clips.csv", self.table)
        data_root, ann_file = self.table.root_directory.as_posix(), (self.directory / "clips.csv").as_posix()
        dataset_options = f"{data_root=}, {ann_file=}"
        lines = [
            f"_base_ = [{(CONFIG_DIRECTORY / 'bias/plain.py').as_posix()!r}]",
            f"train_dataloader = dict(dataset=dict({dataset_options}))",
            f"test_dataloader = dict(dataset=dict({dataset_options}, split={self.split!r}))",
            f"model = dict(cls_head=dict(num_classes={len(self.table.classes)}))",
        ]
        write_text(self.base, "\n".join(lines) + "\n")

    def train(self, method: str, candidate: int, seed: int) -> Path | None:
        """Train this run unless it has finished. Return its work directory, or None if it diverges."""
        work_directory = self.directory / f"{method}_{candidate}" / f"seed_{seed}"
        if (work_directory / "results.json").exists():
            return work_directory
        config = self.base if method == "plain" else CONFIG_DIRECTORY / f"bias/{method}.py"
        options = CANDIDATES[method][candidate].split()
        flags = ["--cfg-options", *options] if options else []
        finished = run_command(
            "train", config, "--work-dir", work_directory, "--seed", seed, "--resume", *flags, base=self.base
        )
        return work_directory if finished else None

    def measure_reliance(self, method: str, work_directory: Path) -> float | None:
        """Audit a run unless that is done, and return its scene reliance in percent."""
        if not (work_directory / "audit/audit.json").exists():
            config = work_directory / f"{method}.py"  # the run's dumped config, which includes its options
            run_command(
                "audit",
                config,
                work_directory / "final.pth",
                "--out",
                work_directory / "audit",
                "--overwrite",
                base=self.base,
            )
        reliance = read_audit(work_directory / "audit/audit.json")["reliance"]
        return reliance["percent"] if reliance else None

    def split_correctness_by_site(self, work_directory: Path) -> tuple[list[bool], list[bool]]:
        """Return the correctness of each prediction: for clips at their class's majority site, and for the rest."""
        counts = Counter((clip.label, clip.camera) for clip in self.table.get_split_clips("train"))
        majority_pairs = {pair for pair, _ in counts.most_common(len(self.table.classes))}
        majority: list[bool] = []
        minority: list[bool] = []
        for clip, is_correct in zip(
            self.table.get_split_clips(self.split), read_results(work_directory)["right"], strict=True
        ):
            (majority if (clip.label, clip.camera) in majority_pairs else minority).append(is_correct)
        return majority, minority


class Job(NamedTuple):
    """One training run."""

    experiment: Experiment
    method: str
    candidate: int
    seed: int

    def train(self) -> Path | None:
        return self.experiment.train(self.method, self.candidate, self.seed)


def read_results(work_directory: Path) -> dict[str, Any]:
    return json.loads((work_directory / "results.json").read_text(encoding="utf-8"))


def compute_validation_accuracies(jobs: Sequence[Job], work_directories: Sequence[Path | None]) -> tuple[float, float]:
    """Return the accuracy at majority and at minority sites, averaged over folds. A diverged run scores 0."""
    majority: list[float] = []
    minority: list[float] = []
    for job, work_directory in zip(jobs, work_directories, strict=True):
        majority_correct, minority_correct = (
            job.experiment.split_correctness_by_site(work_directory) if work_directory else ([False], [False])
        )
        majority.append(fmean(majority_correct))
        minority.append(fmean(minority_correct))
    return 100 * fmean(majority), 100 * fmean(minority)


def tune_methods(experiments: Sequence[Experiment], methods: Sequence[str], pool: Executor) -> dict[str, list[float]]:
    """Cross-validate each method's candidates, print their accuracies, and return their scores.

    Five of six validation clips are at their class's majority site, where the scene predicts the class. The score is
    therefore the worst-group accuracy: the lower of the accuracies at majority and at minority sites.
    """
    jobs = {
        (method, candidate): [Job(experiment, method, candidate, SEEDS[0]) for experiment in experiments]
        for method in methods
        for candidate in range(len(CANDIDATES[method]))
    }
    # The slowest methods are last in `CANDIDATES`. They start first, so that no core idles at the end.
    work_directories = {key: pool.map(Job.train, folds) for key, folds in reversed(jobs.items())}
    scores: dict[str, list[float]] = {method: [] for method in methods}
    rows = []
    for (method, candidate), folds in jobs.items():
        accuracies = compute_validation_accuracies(folds, list(work_directories[method, candidate]))
        scores[method].append(min(accuracies))
        rows.append([method, CANDIDATES[method][candidate] or "as shipped", *(f"{value:.1f}" for value in accuracies)])
    print(Table(["Remedy", "Options", "At the usual site", "Elsewhere"], rows).to_markdown())
    return scores


def evaluate_job(job: Job) -> tuple[float | None, float | None]:
    """Return a run's accuracy and, on the main dataset, its scene reliance. Both are None if it diverged."""
    work_directory = job.train()
    if work_directory is None:
        return None, None
    reliance = (
        job.experiment.measure_reliance(job.method, work_directory)
        if job.experiment.dataset_name == MAIN_DATASET
        else None
    )
    return read_results(work_directory)["top1"], reliance


def print_test_table(
    data_directory: Path, output_directory: Path, scores: dict[str, list[float]], pool: Executor
) -> None:
    """Test each method's best candidate, and print the table. Only the validation `scores` select the candidates."""
    best_candidates = {method: values.index(max(values)) for method, values in scores.items()}
    best_methods = ["plain", max(PUBLISHED_METHODS, key=lambda method: max(scores[method])), "recommended"]
    results = {}
    for dataset_name in DATASETS:
        experiment = Experiment(data_directory, output_directory, dataset_name, "test")
        methods = list(CANDIDATES) if dataset_name == MAIN_DATASET else best_methods
        for method in reversed(methods):  # The slowest start first, as in `tune_methods`.
            results[dataset_name, method] = pool.map(
                evaluate_job, [Job(experiment, method, best_candidates[method], seed) for seed in SEEDS]
            )
    rows = []
    for (dataset_name, method), seed_results in results.items():
        accuracies, reliances = zip(*seed_results, strict=True)
        rows.append(
            [f"{dataset_name}, {method}", format_mean_and_std(accuracies) or "-", format_mean_and_std(reliances) or "-"]
        )
    print(Table(["Test split and remedy", "Accuracy", "Reliance"], rows).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("step", choices=["tune", "table"])
    parser.add_argument("data", type=Path)
    parser.add_argument("--out", type=Path, default=Path("work_dirs/remedies"), help="default: work_dirs/remedies")
    parser.add_argument("--jobs", type=int, default=1, help="runs at a time, each on one core if several; default: 1")
    parser.add_argument("--remedies", nargs="+", choices=CANDIDATES, default=list(CANDIDATES), help="to tune")
    parser.add_argument("--folds", nargs="+", type=int, choices=FOLDS, default=FOLDS, help="to tune on; default: all")
    arguments = parser.parse_args()
    if arguments.step == "table" and set(arguments.remedies) != set(CANDIDATES):
        parser.error("the step `table` needs all methods, so omit --remedies")
    if arguments.jobs > 1:
        os.environ["OMP_NUM_THREADS"] = "1"
    validation = [Experiment(arguments.data, arguments.out, MAIN_DATASET, "val", fold) for fold in arguments.folds]
    with ThreadPoolExecutor(arguments.jobs) as threads:
        tuned = tune_methods(validation, arguments.remedies, threads)
        if arguments.step == "table":
            print_test_table(arguments.data, arguments.out, tuned, threads)
