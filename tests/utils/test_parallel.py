"""Each rank of a launcher uses its share of the node's cores."""

import os
import sys
import time

import pytest
import torch

from bgdebias.utils.distributed import configure_rank, count_usable_cores

TORCHRUN = dict(RANK="1", WORLD_SIZE="8", LOCAL_RANK="1", LOCAL_WORLD_SIZE="4")
SRUN = dict(SLURM_PROCID="1", SLURM_NTASKS="8", SLURM_STEP_ID="0", SLURM_CPUS_PER_TASK="2")


@pytest.mark.skipif(sys.platform != "linux", reason="mocks Linux's CPU affinity")
@pytest.mark.parametrize(
    "variables, default_thread_count, expected_core_count, expected_thread_count",
    [
        (dict(OMP_NUM_THREADS="1"), 1, 12, 1),
        (dict(TORCHRUN, OMP_NUM_THREADS="1"), 1, 3, 3),
        (dict(TORCHRUN, OMP_NUM_THREADS="2"), 2, 3, 2),
        (dict(TORCHRUN, OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE="16"), 1, 1, 1),
        (dict(TORCHRUN, OMP_NUM_THREADS="1", LOCAL_WORLD_SIZE="1"), 1, 12, 1),
        (SRUN, 4, 2, 2),
        (dict(SRUN, OMP_NUM_THREADS="1"), 1, 2, 1),
    ],
)
def test_rank_uses_its_share_of_twelve_cores(
    monkeypatch, variables, default_thread_count, expected_core_count, expected_thread_count
):
    monkeypatch.setattr(os, "sched_getaffinity", lambda process_id: set(range(12)))
    monkeypatch.delenv("OMP_NUM_THREADS")
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    torch.set_num_threads(default_thread_count)
    try:
        with configure_rank(launch_time=time.time()):
            assert (count_usable_cores(), torch.get_num_threads()) == (expected_core_count, expected_thread_count)
        assert torch.get_num_threads() == default_thread_count
    finally:
        torch.set_num_threads(1)
