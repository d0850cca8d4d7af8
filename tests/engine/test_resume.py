"""An interrupted and resumed run must equal an uninterrupted one, and must never destroy earlier results."""

import errno
import os
import shlex
import shutil
import signal
import sys

import pytest

from bgdebias import IncrementalHook, InputError, VideoError
from bgdebias.engine import StagedTrainLoop
from bgdebias.engine.checkpointing import list_checkpoints
from bgdebias.incremental import IncrementalValLoop
from bgdebias.incremental.feature_extraction import FeatureExtractor
from helpers.processes import ForkedProcess
from helpers.support import (
    ROOT,
    SimulatedCrash,
    assert_same_run,
    inject_action,
    inject_crash,
    load_saved_file,
    make_tiny_config,
    read_results,
    run_cli,
    run_training,
    start_process,
)

# One task of one epoch.
ONE_EPOCH_OPTIONS = ["train_cfg.base_classes=4", "train_cfg.max_epochs=1"]


def read_files(directory):
    return {file.name: file.read_bytes() for file in directory.iterdir() if file.is_file()}


@pytest.fixture
def run_copy(finished_run, tmp_path):
    return shutil.copytree(finished_run, tmp_path / "moved")


def test_resume_after_each_crash_is_bit_exact(finished_run, tiny_config, tmp_path, monkeypatch):
    """One run crashes at each of these points in turn, and resumes in a renamed work directory each time.

    A call count starts at the resume. The stages have 3, 3, 2, 3 and 2 steps per epoch, and two epochs each.
    """
    crashes = [
        ("before the first checkpoint", StagedTrainLoop, "run_iter", 2, None),
        ("in task 0", StagedTrainLoop, "run_iter", 5, 1),
        ("between two tasks", StagedTrainLoop, "run_iter", 4, 2),
        ("in task 1", StagedTrainLoop, "run_iter", 5, 3),
        ("in herding", FeatureExtractor, "features", 1, 4),
        ("before fine-tuning", StagedTrainLoop, "run_iter", 1, 4),
        ("in fine-tuning", StagedTrainLoop, "run_iter", 4, 5),
        ("in evaluation", IncrementalValLoop, "run", 1, 6),
        ("before the last results", IncrementalHook, "write_results", 3, 10),
    ]
    directory = tmp_path / "run"
    for description, owner, name, call, last_saved_epoch in crashes:
        with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
            inject_crash(patch, owner, name, call)
            run_training(tiny_config, directory, "--resume")
        assert max(list_checkpoints(directory, "epoch"), default=None) == last_saved_epoch, description
        directory = directory.rename(tmp_path / description)
    assert len(read_results(directory)["tasks"]) == 2
    assert_same_run(run_training(tiny_config, directory, "--resume"), finished_run)


def train_until_killed(arguments):
    inject_action(pytest.MonkeyPatch(), IncrementalValLoop, "run", 1, lambda: signal.raise_signal(signal.SIGKILL))
    run_cli("train", *arguments)


def test_resume_after_signals_uses_the_same_command(finished_run, tiny_config, tmp_path):
    """Simulates a cluster's requeue with real signals and without network access."""
    arguments = [tiny_config, "--work-dir", tmp_path, "--seed", "0", "--resume"]
    with start_process(sys.executable, ROOT / "tools/train.py", *arguments, HF_HUB_OFFLINE="1") as process:
        assert any("Task 1/2 train  epoch 2" in line for line in process.stdout)
        process.send_signal(signal.SIGTERM)
    assert process.returncode == -signal.SIGTERM

    child = ForkedProcess(train_until_killed, arguments)
    child.process.join()
    assert child.process.exitcode == -signal.SIGKILL
    assert_same_run(run_training(tiny_config, tmp_path, "--resume"), finished_run)
    assert not list(tmp_path.glob(".*.partial"))


def test_resume_reuses_the_randomly_drawn_seed(small_runs, tmp_path, monkeypatch):
    config, interrupted = small_runs["incremental"].config, tmp_path / "interrupted"
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, StagedTrainLoop, "run_iter", 9)
        run_training(config, interrupted, seed=None)
    run_training(config, interrupted, "--resume", seed=None)
    seed = load_saved_file(interrupted / "task_0.pth")["meta"]["seed"]
    assert_same_run(interrupted, run_training(config, tmp_path / "uninterrupted", seed=seed))


def test_resume_of_finished_run_keeps_files_and_needs_no_pretrained_weights(run_copy, tiny_config):
    before = read_files(run_copy)
    run_training(tiny_config, run_copy, "--resume", options=["model.backbone.pretrained=not/needed.pth"])
    after = read_files(run_copy)
    assert b"resume=False" in after.pop("tiny.py").replace(b" ", b"")
    assert after == {name: content for name, content in before.items() if name != "tiny.py"}


def test_resume_from_explicit_checkpoint(finished_run, tiny_config, tmp_path):
    assert_same_run(run_training(tiny_config, tmp_path, "--resume", finished_run / "epoch_7.pth"), finished_run)


@pytest.mark.parametrize(
    "flags, options, message",
    [
        ([], ["train_cfg.max_epochs=3"], "holds the results of a run.*--resume"),
        (["--resume"], ["train_cfg.max_epochs=3"], "train_cfg.max_epochs was 2 and is now 3"),
        (["--resume"], ["train_cfg.class_order_seed=1"], "class_order_seed was 1000"),
        (["--resume"], ["train_cfg.debias_from=None"], "debias_from was not set and is now None"),
        (["--resume"], ["optim_wrapper.optimizer.lr=1"], "optimizer.lr was"),
        (["--resume"], ["train_dataloader.dataset.pipeline.3.prob=0"], "pipeline.3.prob was 0.5"),
        (["--resume"], ["val_dataloader.dataset.pipeline.4.type=TenCrop"], "was 'CenterCrop'"),
        (["--resume"], ["train_dataloader.dataset.indices=19"], "task 2 had other training videos"),
        (["--resume", "--seed", "1"], [], "the seed was 0 and is now 1"),
    ],
)
def test_rejected_run_leaves_work_directory_unchanged(run_copy, tiny_config, flags, options, message):
    before = read_files(run_copy)
    with pytest.raises(InputError, match=message):
        run_training(tiny_config, run_copy, *flags, options=options)
    assert read_files(run_copy) == before


def test_resume_rejects_foreign_checkpoint_and_results_without_checkpoints(run_copy, finished_run, tiny_config):
    with pytest.raises(InputError, match="holds the results"):
        run_training(tiny_config, run_copy, "--resume", finished_run / "epoch_1.pth")
    for checkpoint in run_copy.glob("*.pth"):
        checkpoint.unlink()
    with pytest.raises(InputError, match="no checkpoint to resume"):
        run_training(tiny_config, run_copy, "--resume")
    assert read_results(run_copy) == read_results(finished_run)


def test_resume_rejects_checkpoint_older_than_the_latest(run_copy, tiny_config):
    before = read_files(run_copy)
    with pytest.raises(InputError, match="would write over the later"):
        run_training(tiny_config, run_copy, "--resume", run_copy / "task_0.pth")
    assert read_files(run_copy) == before


def test_resume_rejects_changed_evaluation_videos(run_copy, finished_run, tiny_config):
    with pytest.raises(InputError, match=r"task 2 was evaluated on other videos \(9 then, 8 now\)"):
        run_training(tiny_config, run_copy, "--resume", options=["val_dataloader.dataset.indices=8"])
    assert read_results(run_copy) == read_results(finished_run)


def test_rejected_run_keeps_config_edited_in_work_directory(run_copy):
    (run_copy / "mine.py").write_text((run_copy / "tiny.py").read_text() + "my_note = 'keep'\n")
    with pytest.raises(InputError, match="holds the results"):
        run_training(run_copy / "mine.py", run_copy)
    assert "my_note" in (run_copy / "mine.py").read_text()


def test_full_disk_leaves_previous_checkpoints_intact(finished_run, tiny_config, tmp_path, monkeypatch):
    def raise_no_space(descriptor):
        if (tmp_path / "epoch_3.pth").exists() and os.fstat(descriptor).st_size > 1000:
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    with monkeypatch.context() as patch, pytest.raises(OSError, match=r"No space left.*epoch_4\.pth"):
        patch.setattr(os, "fsync", raise_no_space)
        run_training(tiny_config, tmp_path)
    assert {file.name for file in tmp_path.glob("*.p*") if file.suffix != ".py"} == {
        "epoch_2.pth",
        "epoch_3.pth",
        "task_0.pth",
    }
    assert_same_run(run_training(tiny_config, tmp_path, "--resume"), finished_run)


def test_corrupt_video_stops_training_and_run_resumes_once_removed_or_repaired(finished_run, tiny_data, tmp_path):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    config, directory = make_tiny_config(tmp_path / "config.py", data), tmp_path / "run"
    name = "Wave/v_Wave_g02_c01.avi"
    os.truncate(data / "UCF-101" / name, 6000)
    with pytest.raises(VideoError, match=name):
        run_training(config, directory)
    assert len(read_results(directory)["tasks"]) == 2

    list_path = data / "ucfTrainTestlist/trainlist01.txt"
    full_list = list_path.read_text()
    list_path.write_text(full_list.replace(f"{name} 4", ""))
    without_video = shutil.copytree(directory, tmp_path / "without video")
    assert read_results(run_training(config, without_video, "--resume"))["finished"]

    list_path.write_text(full_list)
    shutil.copy(tiny_data / "UCF-101" / name, data / "UCF-101" / name)
    assert_same_run(run_training(config, directory, "--resume"), finished_run)


def test_initial_weights_trained_on_validation_videos_are_rejected(finished_run, tiny_data, tmp_path):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    list_paths = [data / f"ucfTrainTestlist/{split}list01.txt" for split in ("train", "test")]
    for file, text in zip(list_paths, [file.read_text() for file in reversed(list_paths)], strict=True):
        file.write_text(text)
    config = make_tiny_config(tmp_path / "swapped.py", data)
    load_from_option = f"load_from={finished_run / 'task_0.pth'}"
    with pytest.raises(InputError, match=r"testlist01.txt:\d+: this video is evaluated on, but it is trained on"):
        run_training(config, tmp_path / "run", options=[load_from_option])
    unvalidated_run = run_training(
        config, tmp_path / "unvalidated", "--no-validate", options=[load_from_option, *ONE_EPOCH_OPTIONS]
    )
    with pytest.raises(InputError, match="it is trained on"):
        run_training(config, unvalidated_run, "--resume", options=ONE_EPOCH_OPTIONS)
    with pytest.raises(InputError, match="--resume cannot be combined with --cfg-options load_from"):
        run_training(config, tmp_path / "run", "--resume", options=[load_from_option])


def test_resume_keeps_load_from_in_dumped_config(finished_run, tiny_data, tmp_path):
    config = make_tiny_config(tmp_path / "tuned.py", tiny_data)
    config.write_text(config.read_text() + f"load_from = {str(finished_run / 'task_0.pth')!r}")
    for _ in range(2):
        run_training(config, tmp_path / "run", "--resume", options=ONE_EPOCH_OPTIONS)
    assert "task_0.pth" in (tmp_path / "run/tuned.py").read_text()
    fresh = run_training(config, tmp_path / "fresh", options=ONE_EPOCH_OPTIONS)
    assert read_results(fresh)["protocol"]["method"] == read_results(tmp_path / "run")["protocol"]["method"]


def test_rejected_resume_prints_a_working_command(finished_run, tiny_config, tmp_path):
    with pytest.raises(InputError, match="the plan changed") as exception_info:
        run_training(
            tiny_config, tmp_path, "--resume", finished_run / "epoch_9.pth", options=["train_cfg.max_epochs=3"]
        )
    assert run_cli(*shlex.split(str(exception_info.value).splitlines()[-1])[1:]) == 0
    assert_same_run(tmp_path, finished_run)
