"""Two processes on the CPU, over gloo and the loopback interface."""

import json
import os
import re
import signal
import sys

import pytest
import torch

from bgdebias.engine import StagedTrainLoop
from helpers.distributed import run_cli_on_two_ranks, run_on_ranks, start_ranks
from helpers.support import (
    ROOT,
    assert_same_run,
    find_free_port,
    inject_action,
    load_saved_file,
    read_logged_metrics,
    read_results,
    run_cli,
    start_process,
    wait_for_process,
)

# A module with a hook that makes every rank write its state. It also lists the threads that remain at exit.
RANK_PROBE_SOURCE = """
import atexit, json, pathlib
from mmengine.hooks import Hook
from mmengine.registry import HOOKS

@atexit.register  # Registered before the process group starts, so it runs after the group is destroyed.
def print_thread_names():
    print("Threads at exit:", *(file.read_text().strip() for file in pathlib.Path("/proc/self/task").glob("*/comm")))

@HOOKS.register_module()
class RankProbeHook(Hook):
    def after_train(self, runner):
        weights = sum(tensor.double().abs().sum().item() for tensor in runner.model.state_dict().values())
        state = dict(exemplars=[video.name for video in runner.train_loop.memory.videos], weights=weights)
        pathlib.Path(runner.work_dir, f"rank_{runner.rank}.json").write_text(json.dumps(state))
"""


@pytest.fixture(scope="module")
def config(tiny_config, tmp_path_factory):
    directory = tmp_path_factory.mktemp("rank_probe")
    (directory / "rank_probe.py").write_text(RANK_PROBE_SOURCE)
    (directory / "config.py").write_text(f"""
_base_ = [{str(tiny_config)!r}]
custom_imports = dict(imports=["bgdebias", "rank_probe"])
custom_hooks = [dict(type="RankProbeHook")]
default_hooks = dict(checkpoint=dict(max_keep_ckpts=-1))
train_cfg = dict(finetune=dict(freeze_backbone=True))
""")
    return directory / "config.py"


def launch_script(script, config, *arguments, **environment):
    environment = {"PORT": find_free_port(), "PYTHONPATH": str(config.parent), **environment}
    return start_process(ROOT / "tools" / script, config, *arguments, **environment)


@pytest.fixture(scope="module")
def two_rank_run(config, tmp_path_factory):
    """The work directory of a run on two nodes with one rank each, started by tools/dist_train.sh."""
    directory = tmp_path_factory.mktemp("two ranks")
    arguments = ["dist_train.sh", config, 1, "--work-dir", directory, "--seed", 0]
    environment = dict(NNODES="2", PORT=find_free_port(), MASTER_ADDR="127.0.0.1")
    nodes = [launch_script(*arguments, NODE_RANK=str(rank), **environment) for rank in range(2)]
    (directory / "output").write_text("".join(map(wait_for_process, nodes)))
    return directory


def test_gloo_threads_exit_before_interpreter_shutdown(two_rank_run):
    """A surviving thread can abort the process during interpreter shutdown."""
    threads = re.findall("Threads at exit:.*", (two_rank_run / "output").read_text())
    assert threads
    assert "gloo" not in "".join(threads)


def test_two_ranks_match_step_and_video_counts_of_one(two_rank_run, finished_run):
    one, two = (read_results(run)["tasks"] for run in (finished_run, two_rank_run))
    assert [task["steps"] for task in two] == [task["steps"] for task in one] == [6, 16, 26]
    assert [task["videos"] for task in two] == [4, 7, 9]


def test_all_ranks_hold_same_exemplars_and_weights(two_rank_run):
    first, second = (json.loads((two_rank_run / f"rank_{rank}.json").read_text()) for rank in range(2))
    assert first == second
    assert len(set(first["exemplars"])) == 8


def train_on_rank(config, directory, launcher, kill_at_step=None):
    """Run `bgdebias train --resume`. Rank 1 sends itself SIGKILL before the optimizer step `kill_at_step`."""
    sys.path.insert(0, str(config.parent))
    if kill_at_step and os.environ["RANK"] == "1":
        inject_action(pytest.MonkeyPatch(), StagedTrainLoop, "run_iter", kill_at_step, kill_own_process)
    return run_cli("train", config, "--work-dir", directory, "--seed", 0, "--resume", "--launcher", launcher)


def kill_own_process():
    signal.raise_signal(signal.SIGKILL)


def test_killed_rank_stops_the_other_and_slurm_resume_is_bit_exact(two_rank_run, config, tmp_path):
    with start_ranks(2, train_on_rank, config, tmp_path, "pytorch", 10) as (survivor, victim):
        status, output = survivor.wait_for_result()
        victim.process.join()
    assert status
    assert victim.process.exitcode == -signal.SIGKILL
    assert "If another process stopped first, its own output says why" in output

    run_on_ranks(2, train_on_rank, config, tmp_path, "slurm", launcher="slurm")
    assert_same_run(tmp_path, two_rank_run)


def test_dist_test_reproduces_task_metrics(two_rank_run, config, tmp_path):
    wait_for_process(launch_script("dist_test.sh", config, two_rank_run / "task_1.pth", 2, "--work-dir", tmp_path))
    metrics, task = read_logged_metrics(tmp_path), read_results(two_rank_run)["tasks"][1]
    assert [metrics[key] for key in ("cnn", "nme", "videos")] == [task["cnn"], task["nme"], 7]


def test_two_ranks_fit_same_closed_form_head_as_one(custom_dataset, tmp_path):
    run_cli_on_two_ranks("train", custom_dataset / "prepared/classifier.py", "--work-dir", tmp_path)
    two, one = (load_saved_file(run / "task_0.pth") for run in (tmp_path, custom_dataset / "prepared/classifier"))
    torch.testing.assert_close(two["observed"], one["observed"], atol=2e-3, rtol=0)
    assert read_results(tmp_path)["average"] == read_results(custom_dataset / "prepared/classifier")["average"]
