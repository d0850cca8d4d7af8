"""Distributed runs in forked processes, which communicate over gloo on the loopback interface."""

import os
from contextlib import contextmanager

from helpers.processes import ForkedProcess
from helpers.support import find_free_port, run_cli


@contextmanager
def start_ranks(world_size, function, *arguments, launcher="pytorch"):
    """Yield one `ForkedProcess` of `function(*arguments)` per rank, with the variables that `launcher` sets."""
    address = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=find_free_port())
    children = []
    try:
        for rank in range(world_size):
            if launcher == "slurm":
                variables = dict(SLURM_PROCID=rank, SLURM_LOCALID=rank, SLURM_NTASKS=world_size, SLURM_NODELIST="node")
            else:
                variables = dict(RANK=rank, LOCAL_RANK=rank, WORLD_SIZE=world_size)
            children.append(ForkedProcess(_run_with_environment, address | variables, function, *arguments))
        yield children
    finally:
        for child in children:
            child.process.kill()


def _run_with_environment(variables, function, *arguments):
    os.environ.update({name: str(value) for name, value in variables.items()})
    return function(*arguments)


def run_on_ranks(world_size, function, *arguments, launcher="pytorch"):
    """Run `function(*arguments)` on every rank, and assert that each returns a false exit status."""
    with start_ranks(world_size, function, *arguments, launcher=launcher) as children:
        for child in children:
            child.assert_succeeds()


def run_cli_on_two_ranks(*arguments):
    """Run `bgdebias train` or `bgdebias test` as tools/dist_train.sh and tools/dist_test.sh would."""
    run_on_ranks(2, run_cli, *arguments, "--launcher", "pytorch")
