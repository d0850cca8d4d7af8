"""Fault injection: kills, full and read-only disks, concurrent jobs and changing videos must not corrupt any result."""

import csv
import errno
import hashlib
import json
import os
import re
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from filelock import FileLock
from mmengine import Config

import bgdebias
from bgdebias import InputError, VideoError
from bgdebias.engine import StagedTrainLoop
from bgdebias.testing import write_class_directories
from bgdebias.utils.files import atomic_write, atomic_write_group, write_text
from bgdebias.video import VideoReader, disk_cache, read_image
from bgdebias.video.frame_cache import load_frames
from bgdebias.vision.background import load_background
from helpers.processes import ForkedProcess
from helpers.support import (
    assert_same_run,
    inject_action,
    load_saved_file,
    make_clip,
    make_tiny_config,
    read_results,
    run_cli,
    run_training,
    start_process,
    wait_for_process,
)

JOB_NAMES = ["train", "learn", "predict", "backgrounds", "cache"]
JOB_NAMES += [pytest.param(name, marks=pytest.mark.slow) for name in ("scan", "fit", "review", "events", "audit")]
# The fields of a review page that vary: x264's bytes from run to run, and the id with the page's path.
VOLATILE_FIELD_PATTERN = re.compile(r'"(preview|id)": "[^"]*"')
# Shortens `tiny_config` to two tasks, of which the second has stages of one epoch.
SHORT_SCHEDULE = "train_cfg.update(classes_per_task=2, later_tasks=dict(max_epochs=1), finetune=dict(max_epochs=1))\n"


def read_through_cache(videos):
    """Hash the frames of three epochs and the backgrounds, all read through the disk cache."""
    pixels = []
    for epoch in range(3):
        for video in sorted(Path(videos).rglob("*.MP4")):
            pixels += [*load_frames(video, [epoch, epoch + 9], 48).frames, load_background(video, 48)]
    return hashlib.sha256(np.stack(pixels)).hexdigest()


def fill_cache(videos, output_directory):
    write_text(output_directory / "pixels.csv", read_through_cache(videos))


def make_short_config(path, data):
    path.write_text(make_tiny_config(path, data).read_text() + SHORT_SCHEDULE)
    return path


@pytest.fixture(scope="module")
def short_config(tiny_data, tmp_path_factory):
    return make_short_config(tmp_path_factory.mktemp("config") / "short.py", tiny_data)


@pytest.fixture(scope="module")
def short_run(environment, short_config, tmp_path_factory):
    """The work directory of an uninterrupted run of `short_config`."""
    return run_training(short_config, tmp_path_factory.mktemp("short_run"))


@pytest.fixture(scope="module")
def small_dataset(tmp_path_factory):
    """Four clips from cameras that `model` was not trained at."""
    return write_class_directories(tmp_path_factory.mktemp("small"), range(20, 22), ["walk", "climb"])


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """Twelve clips, which are more than one batch, and whose tables exceed the file size limits below."""
    return write_class_directories(tmp_path_factory.mktemp("videos"), range(4), ["walk", "climb", "blank"])


@pytest.fixture(scope="module")
def new_class_videos(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("new_class"), range(4), ["drop"], seed=5)


@pytest.fixture
def start_job(job_name, short_config, videos, small_dataset, new_class_videos, model, encoder, monkeypatch):
    """A function that starts the job with its own output directory and cache. Calling it again resumes the job."""

    def start_forked_job(out, **limits):
        monkeypatch.setenv("BGDEBIAS_CACHE", f"{out}_cache")
        calls = dict(
            train=[run_cli, "train", short_config, "--work-dir", out, "--seed", 0, "--resume"],
            scan=[run_cli, "scan", videos, "--out", out / "scan.csv", "--overwrite"],
            review=[run_cli, "review", small_dataset, "--out", out / "review.html", "--overwrite"],
            events=[run_cli, "events", model, small_dataset, "--out", out, "--overwrite"],
            audit=[run_cli, "audit", model, small_dataset, "--out", out, "--swaps", 2, "--overwrite"],
            fit=[run_cli, "fit", small_dataset, "--out", out / "model.pth", "--encoder", encoder, "--overwrite"],
            learn=[run_cli, "learn", model, new_class_videos, "--out", out / "next.pth", "--overwrite"],
            predict=[run_cli, "predict", model, videos, "--out", out / "scores.csv", "--batch-size", 1, "--overwrite"],
            backgrounds=[run_cli, "backgrounds", videos, "--out", out, "--resume"],
            cache=[fill_cache, videos, out],
        )
        return ForkedProcess(*calls[job_name], **limits)

    return start_forked_job


@pytest.fixture(scope="module")
def references_by_job():
    return {}


@pytest.fixture
def reference(job_name, start_job, references_by_job, tmp_path):
    """The outputs of an uninterrupted run of the job, and its duration in seconds. Each job is run once."""
    if job_name not in references_by_job:
        process, start_time = start_job(tmp_path / "reference"), time.monotonic()
        process.assert_succeeds()
        seconds = time.monotonic() - start_time
        references_by_job[job_name] = read_outputs(tmp_path / "reference"), seconds
    return references_by_job[job_name]


def read_outputs(directory):
    """Read every result in `directory` in a comparable form. A partly written file raises."""
    readers = {
        ".pth": lambda file: {
            name: tensor.numpy().tobytes() for name, tensor in load_saved_file(file)["state_dict"].items()
        },
        ".png": lambda file: read_image(file).tobytes(),
        ".csv": Path.read_bytes,
        ".html": lambda file: VOLATILE_FIELD_PATTERN.sub("", file.read_text(encoding="utf-8")),
        ".py": lambda file: Config.fromfile(file).model.to_dict(),
    }
    files = [
        file for file in directory.rglob("*") if file.suffix in readers and not re.search("epoch_|vis_data", str(file))
    ]
    outputs = {file.relative_to(directory): readers[file.suffix](file) for file in files}
    for file in directory.glob("epoch_*.pth"):
        load_saved_file(file)
    if (directory / "results.json").exists():
        outputs |= dict(enumerate(read_results(directory)["tasks"]))
    return outputs


def assert_recovers(start_job, directory, expected):
    """Assert that an interrupted job left only complete outputs, and that resuming it gives all of `expected`."""
    assert all(expected[name] == content for name, content in read_outputs(directory).items())
    start_job(directory).assert_succeeds()
    assert read_outputs(directory) == expected != {}


@pytest.mark.parametrize("kill_count", [2, pytest.param(20, marks=pytest.mark.slow)])
@pytest.mark.parametrize("job_name", JOB_NAMES)
def test_job_recovers_from_kill_at_random_time(start_job, reference, kill_count, tmp_path):
    (expected, seconds), rng = reference, np.random.default_rng(kill_count)
    for attempt in range(10 * kill_count):  # A job that has ended before its kill does not count.
        directory = tmp_path / str(attempt)
        if start_job(directory).kill_after(rng.uniform(0, seconds)):
            assert_recovers(start_job, directory, expected)
            kill_count -= 1
        shutil.rmtree(directory, ignore_errors=True)
        if not kill_count:
            return
    pytest.fail("the job always ended before its kill")


@pytest.mark.parametrize(
    "job_name, max_file_bytes",
    [
        ("train", 1000),
        ("train", 7_000_000),
        ("learn", 50_000),
        ("predict", 700),
        ("backgrounds", 3000),
    ],
)
def test_job_recovers_from_full_disk(start_job, reference, max_file_bytes, tmp_path):
    status, output = start_job(tmp_path / "out", FSIZE=max_file_bytes).wait_for_result()
    assert status == 1
    assert "Traceback" not in output
    assert "File too large" in output.splitlines()[-1]
    assert not list((tmp_path / "out").rglob("*.partial"))
    assert_recovers(start_job, tmp_path / "out", expected=reference[0])


@pytest.mark.parametrize(
    "job_name, max_file_bytes",
    [
        ("scan", 700),
        ("events", 3000),  # Its tables fit, and its page does not.
        *(pytest.param(name, 50_000, marks=pytest.mark.slow) for name in ("fit", "review", "audit")),
    ],
)
def test_full_disk_leaves_no_partial_output(start_job, max_file_bytes, tmp_path):
    status, output = start_job(tmp_path / "out", FSIZE=max_file_bytes).wait_for_result()
    assert status == 1
    assert "Traceback" not in output
    assert "File too large" in output.splitlines()[-1]
    assert all(file.suffix == ".journal" for file in (tmp_path / "out").glob("*"))
    start_job(tmp_path / "out").assert_succeeds()
    assert read_outputs(tmp_path / "out")
    assert not list((tmp_path / "out").glob(".*"))


def test_full_cache_disk_does_not_change_frames(videos, tmp_path, monkeypatch):
    expected = read_through_cache(videos)
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path))
    pixels, output = ForkedProcess(read_through_cache, videos, FSIZE=3000).wait_for_result()
    assert pixels == expected
    assert "not cached" in output
    assert "File too large" in output


def test_commands_work_with_read_only_data_and_cache(
    tiny_data, short_run, videos, model, encoder, tmp_path, monkeypatch
):
    read_only_directory = tmp_path / "locked"
    data = shutil.copytree(tiny_data, read_only_directory / "data")
    videos = shutil.copytree(videos, read_only_directory / "videos")
    config = make_short_config(read_only_directory / "short.py", data)
    monkeypatch.setenv("BGDEBIAS_CACHE", str(read_only_directory / "cache"))
    load_background(next(data.rglob("*.avi")))
    for path in [read_only_directory, *read_only_directory.rglob("*")]:
        path.chmod(0o555)
    commands = [
        ["train", config, "--work-dir", tmp_path / "run", "--seed", 0],
        ["prepare", videos, "--out", tmp_path / "prepared", "--encoder", encoder],
        ["predict", model, videos, "--out", tmp_path / "scores.csv"],
        ["backgrounds", videos, "--out", tmp_path / "images"],
        ["learn", model, videos, "--out", tmp_path / "next.pth"],
        ["scan", videos, "--out", tmp_path / "scan.csv"],
        ["scan", videos, "--out", read_only_directory / "scan.csv"],
        ["predict", model, videos, "--out", read_only_directory / "scores.csv"],
        ["learn", model, videos, "--out", read_only_directory / "next.pth"],
    ]
    script = "import json, sys, bgdebias_cli; print([bgdebias_cli.main(argv) for argv in json.loads(sys.argv[1])])"
    as_user = ["setpriv", "--bounding-set=-dac_override"] * (os.geteuid() == 0)  # Root would ignore the permissions.
    commands_json = json.dumps([list(map(str, command)) for command in commands])
    output = wait_for_process(start_process(*as_user, sys.executable, "-c", script, commands_json))
    assert "[0, 0, 0, 0, 0, 0, 1, 1, 1]" in output
    assert "Traceback" not in output
    assert "Videos are not cached" in output
    assert output.count("error: [Errno 13] Permission denied") == 3
    assert_same_run(tmp_path / "run", short_run)


def test_concurrent_jobs_survive_cache_deletion(short_config, short_run, tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "cache"))
    jobs = [ForkedProcess(run_cli, "train", short_config, "--work-dir", tmp_path / name, "--seed", 0) for name in "ab"]
    while not (tmp_path / "a/task_0.pth").exists() and jobs[0].process.is_alive():
        time.sleep(0.02)
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)
    for name, job in zip("ab", jobs, strict=True):
        job.assert_succeeds()
        assert_same_run(tmp_path / name, short_run)


def test_cache_lock_timeout_falls_back_to_uncached_read(tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path))
    monkeypatch.setattr(disk_cache, "LOCK_TIMEOUT_SECONDS", 0.01)
    (tmp_path / "entries").mkdir()
    clip = make_clip(tmp_path / "a.mp4")
    with FileLock(tmp_path / "entries/lock"), pytest.warns(UserWarning, match="not cached"):
        np.testing.assert_array_equal(load_background(clip), bgdebias.extract_background(clip))


def test_train_rejects_locked_work_directory(tiny_config, tmp_path):
    (tmp_path / ".being written.partial").touch()
    with FileLock(tmp_path / ".lock"), pytest.raises(InputError, match="Another run is using"):
        run_training(tiny_config, tmp_path, "--resume")
    assert (tmp_path / ".being written.partial").exists()
    assert not list(tmp_path.glob("*.pth"))


FILE_MODIFICATIONS = {
    "truncated": lambda video: os.truncate(video, video.stat().st_size // 2),
    "emptied": lambda video: video.write_bytes(b""),
    "deleted": Path.unlink,
    "replaced": lambda video: make_clip(video, count=8, seed=999, codec="mpeg4"),
}


@pytest.mark.parametrize("change", FILE_MODIFICATIONS)
@pytest.mark.parametrize("split, step", [("train", 4), ("test", 8)])
def test_train_detects_changed_video_and_resumes(tiny_data, short_run, tmp_path, monkeypatch, change, split, step):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    config = make_short_config(tmp_path / "short.py", data)
    class_name = read_results(short_run)["tasks"][0]["classes"][0]
    name = f"UCF-101/{class_name}/v_{class_name}_g0{dict(train=1, test=7)[split]}_c01.avi"
    with monkeypatch.context() as patch, pytest.raises(VideoError, match=name):
        inject_action(patch, StagedTrainLoop, "run_iter", step, lambda: FILE_MODIFICATIONS[change](data / name))
        run_training(config, tmp_path / "run")
    shutil.copy(tiny_data / name, data / name)
    assert_same_run(run_training(config, tmp_path / "run", "--resume"), short_run)


@pytest.mark.parametrize("change", FILE_MODIFICATIONS)
def test_iter_frames_raises_if_video_changes(tmp_path, change):
    video = make_clip(tmp_path / "a.avi", count=400, codec="mjpeg", pixel_format="yuvj420p")
    frames = VideoReader(video).iter_frames()
    next(frames)
    FILE_MODIFICATIONS[change](video)
    with pytest.raises(VideoError, match=r"a\.avi"):
        list(frames)


def test_predict_omits_only_video_that_is_emptied_mid_run(videos, model, tmp_path, monkeypatch):
    videos = shutil.copytree(videos, tmp_path / "videos")
    last = max(videos.rglob("*.MP4"))
    inject_action(monkeypatch, bgdebias.inference, "predict_batch", 1, lambda: last.write_bytes(b""))
    with pytest.raises(VideoError, match="is empty"):
        bgdebias.predict(model, videos, tmp_path / "scores.csv", workers=1)
    rows = list(csv.DictReader((tmp_path / "scores.csv").open()))
    assert len(rows) == 11
    assert str(last) not in {row["filepath"] for row in rows}


def test_learn_writes_no_model_if_video_is_replaced(model, tmp_path, monkeypatch):
    new_videos = write_class_directories(tmp_path / "videos", range(4), ["drop"])
    inject_action(
        monkeypatch,
        bgdebias.closed_form.ClosedFormRecognizer,
        "fit",
        1,
        lambda: make_clip(min(new_videos.rglob("*.MP4"))),
    )
    with pytest.raises(VideoError, match="replaced during the run"):
        bgdebias.learn(model, new_videos, tmp_path / "next.pth")
    assert not list(tmp_path.glob("next.*"))


def test_train_keeps_config_in_work_directory(tiny_data, tmp_path):
    config = make_tiny_config(tmp_path / "mine.py", tiny_data)
    text = config.read_text()
    run_training(config, tmp_path, options=["train_cfg.base_classes=4"])
    assert config.read_text() == text
    assert read_results(tmp_path)["finished"]


def test_demo_does_not_delete_user_directory(tmp_path, capsys):
    video = make_clip(tmp_path / "clips/mine.mp4")
    assert run_cli("demo", "--out", tmp_path, "--overwrite") == 1
    assert video.exists()
    assert "did not make it" in capsys.readouterr().err


def test_atomic_write_group_replaces_all_files_or_none(tmp_path):
    def write_both_files(text, fail=False):
        with atomic_write_group():
            write_text(tmp_path / "table.csv", text)
            with atomic_write(tmp_path / "index.html") as file:
                if fail:
                    raise OSError(errno.ENOSPC, "No space left on device")
                file.write(text.encode())

    write_both_files("old")
    with pytest.raises(OSError, match=r"No space.*index\.html"):
        write_both_files("new", fail=True)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["old", "old"]
    write_both_files("new")
    assert [file.read_text() for file in tmp_path.iterdir()] == ["new", "new"]
