"""GPU checks of training: each paper's method trains on generated clips in several modes, which must agree."""

import json
import os
import re
import shlex
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch

from bgdebias.commands.demo import CLIPS_PER_CLASS
from bgdebias.data.synthetic import write_motion_clips, write_planted_pairs

# The relative tolerance of the first step's loss, for which all runs have the same weights and clips.
LOSS_TOLERANCE = 0.01
# The tolerance of the final score in percentage points. Rounding makes two runs diverge as another seed would.
SCORE_TOLERANCE = 10
MAX_PROCESS_COUNT = 2
OPTIONS = ["default_hooks.logger.interval=1", "default_hooks.checkpoint.max_keep_ckpts=-1"]


class Check(NamedTuple):
    name: str
    summary: str
    passed: bool


class Method(NamedTuple):
    """A config, the directory of its clips, and the name of its last checkpoint."""

    name: str
    config: str
    clips: Path
    last_checkpoint: str


class Run(NamedTuple):
    """The result of one training run. `score` is the accuracy or the mAP of its last checkpoint, tested on the CPU."""

    work_directory: Path
    first_loss: float
    score: float
    weights: dict[str, torch.Tensor]


def run_cli(method: Method, *arguments: object, on_cpu: bool = False, processes: int | None = None) -> str:
    """Run a command and return its output. With `processes`, torchrun starts that many ranks over NCCL."""
    variables = dict(os.environ, BGDEBIAS_DATA=str(method.clips), BGDEBIAS_BASE="../demo/planted.py")
    variables["OMP_NUM_THREADS"] = "2"  # The runs share the machine.
    if on_cpu:
        variables["CUDA_VISIBLE_DEVICES"] = ""
    command = [sys.executable]
    if processes is not None:
        command += ["-m", "torch.distributed.run", "--standalone", f"--nproc_per_node={processes}"]
        arguments = (*arguments, "--launcher", "pytorch")
    command += ["-m", "bgdebias_cli", *map(str, arguments)]
    process = subprocess.run(command, env=variables, capture_output=True, text=True)
    if process.returncode != 0:
        raise RuntimeError(f"{shlex.join(command)} has failed:\n{process.stderr[-3000:]}")
    return process.stdout


def train_and_test(
    method: Method, name: str, *flags: object, on_cpu: bool = False, processes: int | None = None
) -> Run:
    work_directory = method.clips.with_name(f"{method.name}_{name}")
    arguments = ["train", method.config, "--work-dir", work_directory, "--seed", 0, *flags, "--cfg-options", *OPTIONS]
    run_cli(method, *arguments, on_cpu=on_cpu, processes=processes)
    (log,) = work_directory.glob("*/vis_data/scalars.json")
    first_step = json.loads(log.read_text().splitlines()[0])

    checkpoint = work_directory / method.last_checkpoint
    output = run_cli(method, "test", method.config, checkpoint, "--work-dir", work_directory / "test", on_cpu=True)
    score = float(re.findall(r"\s(?:cnn|mAP): ([0-9.]+)", output)[-1])  # not `dummy_prior/mAP`, which never changes
    return Run(
        work_directory, first_step["loss"], score, torch.load(checkpoint, "cpu", weights_only=True)["state_dict"]
    )


def write_methods(scratch: Path) -> list[Method]:
    write_motion_clips(scratch / "balls", CLIPS_PER_CLASS, seed=0)
    write_planted_pairs(scratch / "pairs", cameras=60, clips_per_camera=6, seed=0)
    return [
        Method("Incremental", "demo/debiased.py", scratch / "balls", "task_1.pth"),
        Method("Paired", "fgbg/latent.py", scratch / "pairs", "final.pth"),
    ]


def compare_with_cpu(name: str, run: Run, on_cpu: Run, same_loss: bool = True) -> Check:
    passed = abs(run.score - on_cpu.score) <= SCORE_TOLERANCE
    summary = f"score {run.score:.1f} against {on_cpu.score:.1f}"
    if same_loss:
        passed = passed and abs(run.first_loss / on_cpu.first_loss - 1) <= LOSS_TOLERANCE
        summary += f", first loss {run.first_loss:.4f} against {on_cpu.first_loss:.4f}"
    return Check(f"{name}, against the CPU", summary, passed)


def compare_resumed(name: str, resumed: Run, uninterrupted: Run) -> Check:
    different_count = sum(
        not torch.equal(tensor, uninterrupted.weights[key]) for key, tensor in resumed.weights.items()
    )
    summary = f"{different_count} of {len(resumed.weights)} tensors differ"
    return Check(f"{name}, against the unbroken run", summary, different_count == 0)


def check_method(method: Method) -> list[Check]:
    processes = min(torch.cuda.device_count(), MAX_PROCESS_COUNT)
    with ThreadPoolExecutor() as pool:
        on_cpu = pool.submit(train_and_test, method, "cpu", on_cpu=True)
        on_gpu = pool.submit(train_and_test, method, "gpu")
        over_nccl = pool.submit(train_and_test, method, "nccl", processes=processes)
        mixed = train_and_test(method, "amp", "--amp", "--deterministic")
        resumed = train_and_test(
            method, "resumed", "--amp", "--deterministic", "--resume", mixed.work_directory / "epoch_10.pth"
        )
    same_loss = processes == 1  # With several, the log has the loss of the first one's clips alone.
    return [
        compare_with_cpu(f"{method.name}, float32", on_gpu.result(), on_cpu.result()),
        compare_with_cpu(f"{method.name}, `--amp`", mixed, on_cpu.result()),
        compare_with_cpu(f"{method.name}, NCCL with {processes} GPU", over_nccl.result(), on_cpu.result(), same_loss),
        compare_resumed(f"{method.name}, resumed under `--amp --deterministic`", resumed, mixed),
    ]


def check_training(scratch: Path) -> Iterator[Check]:
    with ThreadPoolExecutor() as pool:
        for checks in pool.map(check_method, write_methods(scratch)):
            yield from checks
