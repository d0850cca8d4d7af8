"""Several ranks write the same files as one process, despite failed ranks and a wrong world size."""

import json
import os
import signal
import sys
import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

import bgdebias
from bgdebias import InputError, VideoError
from bgdebias.inference import ClipReader
from bgdebias.testing import write_class_directories
from bgdebias.utils import parallel
from bgdebias.utils.distributed import LAUNCHER_VARIABLES, Rank, configure_rank, get_rank
from bgdebias.utils.files import check_output_paths, hash_value, write_text
from bgdebias.utils.journal import FollowerFinished, Journal, ResultStore
from bgdebias.utils.logs import PACKAGE_LOGGER
from helpers.processes import ForkedProcess
from helpers.support import SimulatedCrash, find_free_port, inject_crash, run_cli, start_process, wait_for_process

TORCHRUN, SLURM = LAUNCHER_VARIABLES
NUMBERS = range(12)
SQUARES = [number**2 for number in NUMBERS]


def make_rank_environment(launcher, number, world_size):
    return dict(zip(launcher, map(str, (number, world_size, number)), strict=True))


def set_rank(monkeypatch, launcher, number, world_size):
    for name, value in make_rank_environment(launcher, number, world_size).items():
        monkeypatch.setenv(name, value)


def wait_until(condition):
    deadline = time.monotonic() + 200
    while not condition():
        assert time.monotonic() < deadline, "the condition timed out"
        time.sleep(0.01)


def write_squares(output_path, before_each=lambda number: None):
    """Run a minimal resumable command, and return the tasks that this process computed."""
    computed_tasks = []

    def compute_square(number):
        before_each(number)
        computed_tasks.append(number)
        return number**2

    with Journal(output_path) as journal:
        check_output_paths([output_path], overwrite=False)
        PACKAGE_LOGGER.info("a note")
        squares = journal.run_resumable(
            NUMBERS, lambda tasks: map(compute_square, tasks), get_key=int, version=1, description="Squaring"
        )
        write_text(output_path, json.dumps(list(squares)))
        journal.mark_finished()
    return computed_tasks


def run_rank(output_path, number, world_size, launch_time, failure_mode="lives"):
    """Run one rank, which logs each task to `.worked`, and fails or pauses until `.go` exists before its third."""
    os.environ.update(make_rank_environment(SLURM, number, world_size))
    bgdebias.utils.journal.POLL_INTERVAL_SECONDS = 0
    started_tasks = []

    def before_each(task):
        started_tasks.append(task)
        if len(started_tasks) == 3:
            output_path.with_suffix(f".waits{number}").touch()
            if failure_mode == "dies":
                os.kill(os.getpid(), signal.SIGKILL)
            if failure_mode == "fails":
                raise InputError("its GPU is gone")
            wait_until(output_path.with_suffix(f".go{number}").exists)
        with output_path.with_suffix(".worked").open("a") as file:
            print(task, file=file)

    try:
        with configure_rank(launch_time=launch_time):
            write_squares(output_path, before_each)
    except FollowerFinished:
        return 0
    return None


class Job:
    """Ranks that are started one by one, and that each pause before their third task."""

    def __init__(self, directory, world_size=2):
        self.output_path, self.world_size, self.launch_time = directory / "squares.json", world_size, time.time()

    def start(self, number, failure_mode="lives"):
        self.output_path.with_suffix(f".waits{number}").unlink(missing_ok=True)
        child = ForkedProcess(run_rank, self.output_path, number, self.world_size, self.launch_time, failure_mode)
        wait_until(self.output_path.with_suffix(f".waits{number}").exists)
        return child

    def release(self, number):
        self.output_path.with_suffix(f".go{number}").touch()

    def list_computed_tasks(self):
        return sorted(map(int, self.output_path.with_suffix(".worked").read_text().split()))

    def assert_done(self):
        assert json.loads(self.output_path.read_text()) == SQUARES
        assert not list(self.output_path.parent.glob(".*"))


@pytest.mark.parametrize("first", [0, 1])
def test_first_rank_leads_and_tasks_are_computed_once(tmp_path, first):
    job = Job(tmp_path)
    leader, follower = job.start(first), job.start(1 - first)
    job.release(1 - first)
    assert follower.wait_for_result() == (0, "")
    assert not job.output_path.exists()
    job.release(first)
    assert leader.wait_for_result() == (None, "a note\nSquaring: 12 of 12\n")
    job.assert_done()
    assert job.list_computed_tasks() == sorted(
        [*NUMBERS, 4 + first]
    )  # Only the leader's paused task is computed twice.


def test_slow_rank_blocks_no_other_and_exits_silently(tmp_path):
    job = Job(tmp_path, world_size=3)
    leader, slow = job.start(0), job.start(1)
    job.release(0)
    leader.assert_succeeds()
    job.assert_done()
    job.release(1)
    assert slow.wait_for_result() == (0, "")
    late_rank = ForkedProcess(run_rank, job.output_path, 2, 3, job.launch_time)  # It was still importing.
    assert late_rank.wait_for_result() == (0, "")
    job.assert_done()


def test_follower_that_outlives_leader_leaves_no_files(tmp_path, monkeypatch):
    output_path, start_time = tmp_path / "squares.json", time.time()
    set_rank(monkeypatch, SLURM, 1, 2)
    with configure_rank(launch_time=start_time):
        leader = Journal(output_path).__enter__()

    def finish_job(number):
        output_path.touch()
        leader.mark_finished()
        leader.__exit__(None, None, None)

    with configure_rank(launch_time=start_time), pytest.raises(FollowerFinished):
        write_squares(output_path, finish_job)
    assert list(tmp_path.iterdir()) == [output_path]


def test_rank_does_not_prefetch_other_partitions(tmp_path, monkeypatch):
    """Otherwise two ranks would each process both of two long recordings."""
    set_rank(monkeypatch, SLURM, 0, 2)
    processed = []
    with Journal(tmp_path / "bouts.csv") as journal, closing(ResultStore(journal.directory, rank=1)) as other_rank:

        def process_recording(name):
            processed.append(name)
            other_rank.add_result(hash_value((1, "b")), "from rank 1")

        def run_in_threads(names):
            return parallel.map_in_threads(process_recording, names, workers=4)

        _, result = journal.run_resumable("ab", run_in_threads, get_key=str, version=1, description="Processing")
        assert (processed, result) == (["a"], "from rank 1")


@pytest.mark.parametrize("failure_mode", ["dies", "fails"])
def test_leader_takes_over_partition_of_failed_follower(tmp_path, failure_mode):
    job = Job(tmp_path)
    leader, follower = job.start(0), job.start(1, failure_mode)
    if failure_mode == "fails":
        assert "its GPU is gone" in follower.wait_for_result()[1]
    job.release(0)
    leader.assert_succeeds()
    job.assert_done()
    assert job.list_computed_tasks() == list(NUMBERS)


@pytest.mark.parametrize("world_size", [1, 3])
def test_killed_job_resumes_with_another_world_size(tmp_path, world_size):
    killed = Job(tmp_path)
    for child in [killed.start(0), killed.start(1)]:
        assert child.kill_after(0)
    job = Job(tmp_path, world_size)
    leader = job.start(world_size - 1)
    job.release(world_size - 1)
    leader.assert_succeeds()
    job.assert_done()
    assert job.list_computed_tasks() == list(NUMBERS)


@pytest.mark.parametrize("launcher, number", [(SLURM, 0), (SLURM, 5), (TORCHRUN, 1)])
def test_single_process_computes_all_tasks_despite_world_size(tmp_path, monkeypatch, launcher, number):
    """As in an sbatch script without srun, or where each task has an output of its own."""
    set_rank(monkeypatch, launcher, number, 8)
    output_path = tmp_path / "squares.json"
    with configure_rank(launch_time=time.time()):
        assert sorted(write_squares(output_path)) == list(NUMBERS)
    assert json.loads(output_path.read_text()) == SQUARES
    with configure_rank(launch_time=time.time()), pytest.raises(InputError, match="exists already"):
        write_squares(output_path)
    assert list(tmp_path.iterdir()) == [output_path]


def test_python_caller_never_follows(tmp_path, monkeypatch):
    job = Job(tmp_path)
    other = job.start(0)
    set_rank(monkeypatch, TORCHRUN, 1, 2)
    assert len(write_squares(job.output_path)) == 10
    job.assert_done()
    job.release(0)
    other.assert_succeeds()
    job.assert_done()


def test_journal_recomputes_only_corrupt_results(tmp_path):
    output_path = tmp_path / "squares.json"

    def crash_at_six(number):
        if number == 6:
            raise SimulatedCrash

    with pytest.raises(SimulatedCrash):
        write_squares(output_path, crash_at_six)
    (file,) = tmp_path.glob(".*/*")
    file.write_bytes(file.read_bytes().replace(b"9]", b"\0\0")[:-3])
    assert write_squares(output_path) == [3, *range(5, 12)]
    assert json.loads(output_path.read_text()) == SQUARES


@pytest.mark.parametrize(
    "environment, rank",
    [
        ({**make_rank_environment(SLURM, 1, 2), "RANK": "6", "WORLD_SIZE": "8", "LOCAL_RANK": "2"}, Rank(6, 8, 2)),
        (dict(SLURM_NTASKS="4"), Rank()),
        (dict(RANK="first", WORLD_SIZE="2"), Rank()),
        (dict(RANK="2", WORLD_SIZE="2"), Rank()),
    ],
)
def test_get_rank_reads_launcher_environment(monkeypatch, environment, rank):
    monkeypatch.setattr(os, "environ", environment)
    assert get_rank() == rank


@pytest.mark.parametrize("visible_count, expected_device", [(4, 3), (1, 0)])
def test_configure_rank_selects_gpu_by_local_rank(monkeypatch, visible_count, expected_device):
    selected_devices = []
    monkeypatch.setattr(os, "environ", {**os.environ, **make_rank_environment(SLURM, 3, 4)})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: visible_count)
    monkeypatch.setattr(torch.cuda, "set_device", selected_devices.append)
    with configure_rank(launch_time=time.time()):
        assert selected_devices == [expected_device]


def test_journal_reports_failed_keys_and_tasks_in_order_and_retries_them(tmp_path):
    def get_key(name):
        if name == "missing":
            raise VideoError("no key")
        return name

    def run_job(failing_name):
        computed = []

        def iter_lengths(names):
            for name in names:
                computed.append(name)
                yield VideoError("no result") if name == failing_name else len(name)

        with Journal(tmp_path / "lengths.txt") as journal:
            names = ["walk", "missing", "climb", "walk"]
            results = journal.run_resumable(names, iter_lengths, get_key=get_key, version=1, description="Counting")
            return list(map(str, results)), computed

    assert run_job(failing_name="climb") == (["4", "no key", "no result", "4"], ["walk", "climb"])
    assert run_job(failing_name=None) == (["4", "no key", "5", "4"], ["climb"])


def test_track_progress_logs_lines_without_terminal(monkeypatch, capsys):
    monkeypatch.setattr(parallel, "LOG_INTERVAL_SECONDS", 0)
    for number in parallel.track_progress(range(3), "Counting"):
        if number == 1:
            assert capsys.readouterr().err.startswith("Counting: 1 of 3, about 0:")
    assert capsys.readouterr().err.endswith("Counting: 3 of 3\n")


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("season") / "videos", range(3), ["walk", "blank"])


@pytest.fixture
def cli_arguments(request, video_directory, model, encoder):
    """The command line of the command that `request.param` names."""
    return {
        "scan": ["scan", video_directory, "--out", "scan.csv"],
        "events": ["events", model, video_directory, "--out", "behaviour"],
        "fit": ["fit", video_directory, "--encoder", encoder, "--out", "model.pth"],
        "predict": ["predict", model, video_directory, "--labels", "--out", "scores.csv"],
    }[request.param]


COMMANDS = ["scan", "fit", "predict", "events"]


def read_files(directory):
    return {path.relative_to(directory): path.is_dir() or path.read_bytes() for path in directory.rglob("*")}


@pytest.fixture
def single_process_output(cli_arguments, tmp_path, monkeypatch, capsys):
    """The standard output of a single process, whose files are in the directory `one`."""
    (tmp_path / "one").mkdir()
    monkeypatch.chdir(tmp_path / "one")
    assert run_cli(*cli_arguments) == 0
    return capsys.readouterr().out


def run_cli_rank(directory, cli_arguments, number, world_size):
    """Run one rank with its own cache, as on its own node. It starts its tasks once all ranks are ready."""
    directory.mkdir(exist_ok=True)
    os.chdir(directory)
    os.environ.update(make_rank_environment(TORCHRUN, number, world_size), BGDEBIAS_CACHE=f"{directory} cache {number}")
    run_resumable = Journal.run_resumable

    def wait_at_barrier(name):
        Path(f"{directory} {name} {number}").touch()
        wait_until(lambda: len(list(directory.parent.glob(f"{directory.name} {name} *"))) == world_size)

    def run_after_barrier(*args, **kwargs):
        wait_at_barrier("ready")
        return run_resumable(*args, **kwargs)

    Journal.run_resumable = run_after_barrier
    bgdebias.utils.journal.POLL_INTERVAL_SECONDS = 0
    launch = bgdebias.utils.distributed.configure_rank
    # In a real launch, the imports take long enough for all ranks to start first.
    bgdebias.utils.distributed.configure_rank = lambda launch_time: wait_at_barrier("started") or launch(launch_time)
    return run_cli(*cli_arguments)


@pytest.mark.parametrize("cli_arguments", COMMANDS, indirect=True)
def test_two_ranks_without_shared_cache_match_one_process(cli_arguments, single_process_output, tmp_path):
    ranks = [ForkedProcess(run_cli_rank, tmp_path / "two", cli_arguments, number, 2) for number in range(2)]
    (first, follower_output), (second, output) = sorted(rank.wait_for_result() for rank in ranks)
    assert (first, second, follower_output) == (0, 0, "")
    assert output.splitlines()[-1] == single_process_output.splitlines()[-1]
    assert read_files(tmp_path / "two") == read_files(tmp_path / "one") != {}


@pytest.mark.slow
@pytest.mark.parametrize("cli_arguments", COMMANDS, indirect=True)
def test_two_ranks_under_torchrun_match_one_process(cli_arguments, tmp_path):
    (tmp_path / "one").mkdir()
    (tmp_path / "two").mkdir()
    threads = dict(OMP_NUM_THREADS=str(max(1, parallel.count_usable_cores() // 2)))  # The share of one of two ranks.
    single_process_output = wait_for_process(
        start_process(sys.executable, "-m", "bgdebias_cli", *cli_arguments, cwd=tmp_path / "one", **threads)
    )
    options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    torchrun = [sys.executable, "-m", "torch.distributed.run", *options, "-m", "bgdebias_cli"]
    output = wait_for_process(
        start_process(*torchrun, *cli_arguments, cwd=tmp_path / "two", BGDEBIAS_CACHE=str(tmp_path / "cache"))
    )
    assert output.count(single_process_output.splitlines()[-1]) == 1
    assert read_files(tmp_path / "two") == read_files(tmp_path / "one")


def test_fit_resumes_after_crash_without_cache(video_directory, encoder, tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", "0")
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, bgdebias.inference, "describe_batch", 5)
        bgdebias.fit(video_directory, tmp_path / "model.pth", encoder=encoder)
    reads, original_read = [], ClipReader.read

    def read_or_fail(reader, clip):
        reads.append(clip.path)
        if len(reads) == 1:
            raise VideoError(f"{clip.path}: Input/output error")
        return original_read(reader, clip)

    monkeypatch.setattr(ClipReader, "read", read_or_fail)
    with pytest.raises(VideoError, match="Input/output error"):
        bgdebias.fit(video_directory, tmp_path / "model.pth", encoder=encoder, workers=1)
    assert bgdebias.fit(video_directory, tmp_path / "model.pth", encoder=encoder).classes == ["blank", "walk"]
    assert len(reads) == 6 - 4 + 1
    assert sorted(file.name for file in tmp_path.iterdir()) == ["model.held_out.csv", "model.pth", "model.py"]
