"""Train and test the methods of configs/fgbg, and print the tables of docs/results.md. Finished runs are reused.

python -m benchmarks.accuracy.paired ucf9 data/ucf9
python -m benchmarks.accuracy.paired arid6 data/arid6
python -m benchmarks.accuracy.paired planted data/planted
"""

import argparse
import json
import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.runner import Runner

from benchmarks.accuracy.debiasing import read_arid6
from bgdebias.config import CONFIG_DIRECTORY
from bgdebias.data import write_table
from bgdebias.data.synthetic import write_planted_pairs
from bgdebias.reporting.comparison import format_mean_and_std
from bgdebias.utils.files import write_text
from bgdebias.utils.formatting import Table

Metrics = dict[str, float]
METRIC_NAMES = ("uAP", "mAP")

# For each table row: its config in configs/fgbg (None for the base config), and its config overrides.
METHODS: dict[str, tuple[str | None, dict[str, Any]]] = {
    "Baseline": (None, {}),
    "Background only": ("background_only", {}),
    "Dual stream": ("dual_stream", {}),
    "Input, signed": ("input_subtraction", {}),
    "Input, absolute": ("input_subtraction", {"model.absolute": True}),
    "Latent, constant, also in the test": ("latent", {"model.schedule": "constant", "model.subtract_at_test": True}),
    "Latent, linear": ("latent", {}),
    "Latent, exponential": ("latent", {"model.schedule": "exponential"}),
    "Blend": ("blend", {}),
    "Blend and latent, linear": ("blend_latent", {}),
}
DEBIASING_METHODS = [name for name in METHODS if name not in ("Background only", "Dual stream")]


def make_dataset_options(splits: Iterable[str] = ("train", "test"), **options: Any) -> dict[str, Any]:
    return {f"{split}_dataloader.dataset.{key}": value for split in splits for key, value in options.items()}


def train_and_test(
    method: str,
    base: str,
    output_directory: Path,
    seed: int,
    options: Mapping[str, Any],
    tests: Mapping[str, Mapping[str, Any]],
) -> dict[str, Metrics]:
    """Train one method unless its metrics are saved, and return the metrics of each test.

    Args:
        base: The base config, relative to configs/fgbg.
        options: Config overrides for training and testing.
        tests: Additional config overrides for each test, by name.
    """

    def get_work_directory(name: str) -> Path:
        return output_directory / name.lower().replace(",", "").replace(" ", "_")

    work_directory = get_work_directory(method)
    if not (work_directory / "figures.json").exists():
        config_name, method_options = METHODS[method]
        os.environ["BGDEBIAS_BASE"] = base
        config = Config.fromfile(CONFIG_DIRECTORY / "fgbg" / (f"{config_name}.py" if config_name else base))
        uncompressed = {f"{split}_dataloader.dataset.pipeline.2.cache": False for split in ("train", "test")}
        config.merge_from_dict({**method_options, **uncompressed, **options})
        config.update(work_dir=str(work_directory), randomness=dict(seed=seed), resume=True, log_level="WARNING")
        if config_name == "dual_stream":
            config.model.streams = [
                str(get_work_directory(name) / "final.pth") for name in ("Baseline", "Background only")
            ]
        Runner.from_cfg(config).train()
        metrics = {}
        for name, test_options in tests.items():
            config.merge_from_dict({**test_options, "load_from": str(work_directory / "final.pth"), "resume": False})
            metrics[name] = Runner.from_cfg(
                Config({**config, "experiment_name": f"{work_directory.name}_{name}"})
            ).test()
        write_text(work_directory / "figures.json", json.dumps(metrics, indent=2))
    return json.loads((work_directory / "figures.json").read_text())


def print_table(header: Sequence[str], rows: Mapping[str, Sequence[str]]) -> None:
    print(Table(header, [[name, *cells] for name, cells in rows.items()]).to_markdown())


def format_with_intervals(metrics: Metrics) -> list[str]:
    return [f"{metrics[key]:.1f} ({metrics[f'{key}/low']:.0f}-{metrics[f'{key}/high']:.0f})" for key in METRIC_NAMES]


def format_dummy_rows(baselines: Sequence[Metrics]) -> dict[str, list[str]]:
    rows: dict[str, list[str]] = {}
    for kind in ("draws", "prior"):
        cells = []
        for metrics in baselines:
            cells += [f"{metrics[f'dummy_{kind}/{key}']:.1f}" for key in METRIC_NAMES]
        rows[f"Dummy, {kind}"] = cells
    return rows


def benchmark_ucf9(data_directory: Path, output_directory: Path) -> None:
    results: dict[str, list[Metrics]] = {method: [] for method in METHODS}
    for view in ("overlap", "disjoint"):
        os.environ["BGDEBIAS_VIEW"] = view
        for method, metrics in results.items():
            metrics.append(train_and_test(method, "r18_ucf9.py", output_directory / view, 0, {}, {"test": {}})["test"])
    rows = format_dummy_rows(results["Baseline"])
    for method, (overlap, disjoint) in results.items():
        rows[method] = format_with_intervals(overlap) + format_with_intervals(disjoint)
    ratios = []
    for background, baseline in zip(results["Background only"], results["Baseline"], strict=True):
        ratios += [f"{100 * background[key] / baseline[key]:.1f}" for key in METRIC_NAMES]
    rows["Background only / baseline"] = ratios
    print_table(["Method", "Overlap uAP", "Overlap mAP", "Disjoint uAP", "Disjoint mAP"], rows)


def benchmark_arid6(data_directory: Path, output_directory: Path) -> None:
    table = read_arid6(data_directory)
    write_table(output_directory / "arid6.csv", table)
    options = make_dataset_options(benchmark=None, ann_file=str(output_directory / "arid6.csv"))
    options |= {"model.cls_head.num_classes": len(table.classes), "train_cfg.max_epochs": 10}
    results = {
        method: train_and_test(method, "r18_ucf9.py", output_directory, 0, options, {"test": {}})["test"]
        for method in DEBIASING_METHODS
    }
    rows = format_dummy_rows([results["Baseline"]])
    rows |= {method: format_with_intervals(metrics) for method, metrics in results.items()}
    print_table(["Method", "uAP", "mAP"], rows)


def benchmark_planted(data_directory: Path, output_directory: Path, seeds: Sequence[int] = (1, 2, 3)) -> None:
    """Generate a synthetic dataset for each seed, and compare the debiasing methods on its three test sets."""
    # For each method and seed, the mAP of each test.
    results: dict[str, list[Metrics]] = {method: [] for method in DEBIASING_METHODS}
    for seed in seeds:
        seed_directory = data_directory / f"seed_{seed}"
        os.environ["BGDEBIAS_DATA"] = seed_directory.as_posix()
        if not (seed_directory / "landmarks.csv").exists():
            write_planted_pairs(seed_directory, cameras=60, clips_per_camera=6, seed=seed)
        tests = {
            name: make_dataset_options(["test"], ann_file=str(seed_directory / f"{name}.csv"), view="overlap")
            for name in ("familiar", "new", "landmarks")
        }
        for method, metrics in results.items():
            test_metrics = train_and_test(
                method,
                "../demo/planted.py",
                output_directory / seed_directory.name,
                seed,
                {"test_evaluator.resamples": 0},
                tests,
            )
            metrics.append({name: test_metrics[name]["mAP"] for name in tests})
    rows = {}
    for method, metrics in results.items():
        columns = [[seed_metrics[name] for seed_metrics in metrics] for name in tests]
        gaps_closed = [
            100 * (method_metrics["new"] - baseline["new"]) / (baseline["familiar"] - baseline["new"])
            for method_metrics, baseline in zip(metrics, results["Baseline"], strict=True)
        ]
        rows[method] = [format_mean_and_std(column) for column in (*columns, gaps_closed)]
    print_table(["Method", "Familiar cameras", "New cameras", "New cameras, against landmarks", "Gap closed, %"], rows)


if __name__ == "__main__":
    tables = {"ucf9": benchmark_ucf9, "arid6": benchmark_arid6, "planted": benchmark_planted}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=tables)
    parser.add_argument("data", type=Path, help="the dataset's directory")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/pairs"), help="default: work_dirs/pairs")
    arguments = parser.parse_args()
    os.environ.update(BGDEBIAS_DATA=arguments.data.as_posix(), BGDEBIAS_VIEW="disjoint")
    tables[arguments.table](arguments.data, arguments.out / arguments.table)
