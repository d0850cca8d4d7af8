"""Each kind of invalid input, through each command that reads it: one error message names it, and no file is lost."""

import os
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

from bgdebias.data import read_table
from bgdebias.video import write_video
from helpers.processes import ForkedProcess
from helpers.support import (
    CONFIGS,
    MaliciousPayload,
    SimulatedCrash,
    inject_crash,
    load_saved_file,
    make_clip,
    make_unique_name,
    run_cli,
    write_video_with_timestamps,
)

pytestmark = pytest.mark.filterwarnings("ignore:Videos are not cached")

OUTPUT_NAMES = dict(predict="out.csv", scan="out.csv", learn="out.pth", fit="out.pth", review="out.html")


@pytest.fixture
def run_failing_command(capsys, tmp_path, monkeypatch):
    """A function that runs a command in `tmp_path`, asserts that it fails with one message, and returns its stderr."""
    monkeypatch.chdir(tmp_path)

    def run_and_get_error(*arguments):
        name_option = (
            ["--cfg-options", f"experiment_name={make_unique_name()}"] if "--cfg-options" not in str(arguments) else []
        )
        assert run_cli(*arguments, *name_option * (arguments[0] in ("train", "test"))) == 1
        errors = capsys.readouterr().err
        assert errors.count("bgdebias: error: ") == 1
        assert "Traceback" not in errors
        return errors

    return run_and_get_error


@pytest.fixture
def list_dataset(tiny_config, tiny_data, tmp_path):
    """Eight training and four test videos with mmaction2 annotation lists, which the config `lists.py` reads."""
    classes = ["Jump", "Run", "Sit", "Wave"]
    for name in classes:
        (tmp_path / "data" / name).mkdir(parents=True)
    (tmp_path / "data/classes.txt").write_text("\n".join(classes))
    for split, groups in dict(train="12", test="6").items():
        labels = {f"{name}/v_{name}_g0{group}_c01.avi": label for label, name in enumerate(classes) for group in groups}
        for path in labels:
            shutil.copy2(tiny_data / "UCF-101" / path, tmp_path / "data" / path)
        (tmp_path / f"data/{split}.txt").write_text("".join(f"{path} {label}\n" for path, label in labels.items()))
    (tmp_path / "lists.py").write_text(f"""
_base_ = [{str(tiny_config)!r}]
shared = dict(_delete_=True, type="VideoListDataset", data_root="data", classes="data/classes.txt")
train_dataloader = dict(dataset=dict(shared, ann_file="data/train.txt", pipeline=_base_.train_pipeline))
val_dataloader = test_dataloader = dict(dataset=dict(shared, ann_file="data/test.txt", pipeline=_base_.test_pipeline))
""")
    return tmp_path / "data"


@pytest.fixture
def command_arguments(finished_run, model, encoder):
    """For each command: the split that it reads, and its arguments for `list_dataset`."""
    checkpoint = finished_run / "task_2.pth"
    return {
        "prepare": ("train", ["data", "--out", "out", "--encoder", encoder]),
        "train": ("train", ["lists.py", "--work-dir", "out"]),
        "test": ("test", ["lists.py", checkpoint, "--work-dir", "out"]),
        "learn": ("train", [model, "data", "--out", "out.pth"]),
        "audit": ("test", ["lists.py", checkpoint, "--out", "out"]),
        "preview": ("train", ["lists.py", "--out", "out.png", "--clips", 8]),
        "predict": ("test", [checkpoint, "data/test.txt", "--out", "out.csv"]),
        "scan": ("test", ["data/test.txt", "--out", "out.csv"]),
        "review": ("train", ["data", "--out", "out.html"]),
        "fit": ("train", ["data", "--out", "out.pth", "--encoder", encoder]),
        "events": ("test", [checkpoint, "data/test.txt", "--out", "out"]),
        "backgrounds": ("test", ["data", "--out", "out"]),
        "report": ("test", [finished_run, "--clip", "data/Jump/v_Jump_g06_c01.avi", "--out", "out"]),
    }


def make_labels_one_based(text):
    return b"".join(line[:-1] + b"%d\n" % (int(line[-1:]) + 1) for line in text.splitlines())


LIST_READERS = ["prepare", "train", "test", "learn", "audit", "preview"]
BAD_LISTS = {
    "a missing file": (lambda text: text.replace(b"_c01.avi", b"_gone.avi", 1), [".txt:1:", "gone.avi is missing"]),
    "a label out of range": (lambda text: text.replace(b" 0\n", b" 7\n", 1), [".txt:1:", "out of range"]),
    "labels from 1": (make_labels_one_based, [".txt:", "count from 1"]),
    "not UTF-8": (lambda text: text + b"for\xeat.avi 0\n", [".txt:", "not UTF-8"]),
}


@pytest.mark.parametrize("fault", BAD_LISTS)
@pytest.mark.parametrize("name", [*LIST_READERS, "fit"])
def test_command_rejects_invalid_list(list_dataset, command_arguments, run_failing_command, name, fault):
    (corrupt, expected), (_, arguments) = BAD_LISTS[fault], command_arguments[name]
    for file in (list_dataset / "train.txt", list_dataset / "test.txt"):
        file.write_bytes(corrupt(file.read_bytes()))
    message = run_failing_command(name, *arguments)
    assert all(word in message for word in expected)
    assert not list(list_dataset.parent.rglob("*.pth"))


@pytest.mark.parametrize("name", ["prepare", "train", "test", "learn", "audit"])
def test_command_rejects_video_in_both_splits(list_dataset, command_arguments, run_failing_command, name):
    with (list_dataset / "test.txt").open("a") as file:
        file.write("Run/v_Run_g01_c01.avi 1\n")
    message = run_failing_command(name, *command_arguments[name][1])
    assert "test.txt:5" in message or "trained on" in message


@pytest.mark.parametrize("content", [b"fg,label,camera\nfor\xeat.mp4,a,1\n", "fg,label\na.mp4,a\n".encode("utf-16")])
@pytest.mark.parametrize("name", ["split", "predict", "prepare", "learn", "scan", "review", "events"])
def test_command_rejects_non_utf8_table(run_failing_command, model, tmp_path, name, content):
    (tmp_path / "table.csv").write_bytes(content)
    models = [model] if name in ("predict", "learn", "events") else []
    assert "not UTF-8" in run_failing_command(name, *models, "table.csv", "--out", OUTPUT_NAMES.get(name, "out"))


BAD_VIDEOS = {
    "is empty": lambda video: video.write_bytes(b""),
    "truncated": lambda video: os.truncate(video, video.stat().st_size // 2),
    "cannot be decoded": lambda video: video.write_text("<html>not found</html>"),
    "limit of 8K": lambda video: write_video(
        video, np.zeros((1, 4336, 8192, 3), np.uint8), codec="mjpeg", pixel_format="yuvj420p"
    ),
    "limit of 4 hours": lambda video: write_video_with_timestamps(video.with_suffix(".mkv"), [0, 4 * 3600 + 1]).replace(
        video
    ),
}


@pytest.fixture(scope="module", params=BAD_VIDEOS)
def bad_video(request, tmp_path_factory):
    video = make_clip(tmp_path_factory.mktemp("bad") / "bad.avi", codec="mpeg4")
    BAD_VIDEOS[request.param](video)
    return video, request.param


@pytest.mark.parametrize("name", [*LIST_READERS, "predict", "backgrounds", "report"])
def test_command_reports_invalid_video(list_dataset, command_arguments, run_failing_command, capsys, bad_video, name):
    (split, arguments), (video, expected) = command_arguments[name], bad_video
    corrupt_path = list_dataset / f"Jump/v_Jump_g0{dict(train=2, test=6)[split]}_c01.avi"
    shutil.copy(video, corrupt_path)
    if name in ("prepare", "learn"):
        assert run_cli(name, *arguments) == 0
        message = capsys.readouterr().err.partition("Left out")[2]
    else:
        message = run_failing_command(name, *arguments)
    assert corrupt_path.name in message
    assert expected in message
    if name == "predict":
        assert len((list_dataset.parent / "out.csv").read_text().splitlines()) == 1 + 3
    if name == "backgrounds":
        assert len(list(list_dataset.parent.glob("out/*/*.png"))) == 11


def run_on_directory(name, model, capsys):
    """Run a command on `season`, and return its exit status, its stderr, and its output that lists the videos."""
    status = run_cli(name, *([model] if name == "events" else []), "season", "--out", OUTPUT_NAMES.get(name, "out"))
    return (
        status,
        capsys.readouterr().err,
        Path(OUTPUT_NAMES.get(name, "out/recordings.csv")).read_text(encoding="utf-8"),
    )


@pytest.mark.parametrize("name", ["scan", "review", "events"])
def test_directory_command_skips_only_the_invalid_video(model, bad_video, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    video, expected = bad_video
    shutil.copy(video, make_clip(tmp_path / "season/good.mp4", count=3).parent)
    status, message, listing = run_on_directory(name, model, capsys)
    assert status == (0 if name == "review" else 1)
    assert "bad.avi" in message
    assert expected in message
    assert "good.mp4" in listing
    assert "bad.avi" not in listing


@pytest.mark.parametrize("name", ["scan", "review", "events"])
def test_directory_command_handles_unusual_files(model, name, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    rng = np.random.default_rng(0)
    for stem, shape in dict(still=(1, 48, 64), dot=(30, 2, 2), line=(30, 2, 600)).items():
        write_video(tmp_path / f"season/{stem}.mp4", rng.integers(0, 255, (*shape, 3), np.uint8))
    (tmp_path / "season/loop.mp4").symlink_to("loop.mp4")
    _, message, listing = run_on_directory(name, model, capsys)
    assert "loop.mp4: Too many levels" in message
    assert all(f"{stem}.mp4" in listing for stem in ("still", "dot", "line"))


@pytest.fixture(scope="module")
def largest_videos(tmp_path_factory):
    """A 4K video with a moving object, whose frames take 2.4 GB, and 4- and 5-hour videos with one frame per minute."""
    directory = tmp_path_factory.mktemp("limits")
    strip = np.full((2160, 2 * 3840, 3), 90, np.uint8)
    strip[800:1400, 3400:3800] = 200
    frames = np.lib.stride_tricks.sliding_window_view(strip, 3840, axis=1).transpose(1, 0, 3, 2)[: 96 * 32 : 32]
    write_video(directory / "walk/large.mp4", frames, options=dict(preset="ultrafast"))
    write_video_with_timestamps(make_clip(directory / "climb/long.mkv"), range(0, 4 * 3600, 60))
    write_video_with_timestamps(directory / "climb/too long.mkv", range(0, 5 * 3600, 60))
    return directory


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
@pytest.mark.parametrize("name", ["scan", "review", "events", "fit", "audit"])
def test_command_stays_within_resource_limits_on_largest_videos(largest_videos, model, encoder, name, tmp_path):
    arguments = dict(
        scan=[largest_videos, "--workers", 1],
        review=[largest_videos, "--workers", 1],
        events=[model, largest_videos, "--workers", 1],
        fit=[largest_videos, "--workers", 1, "--encoder", encoder],
        audit=[model, largest_videos, "--swaps", 2],
    )[name]
    out = tmp_path / OUTPUT_NAMES.get(name, "out")
    status, output = ForkedProcess(run_cli, name, *arguments, "--out", out, DATA=2 * 10**9, CPU=120).wait_for_result()
    assert status == (1 if name in ("scan", "events") else 0), output
    assert "too long.mkv: the video is past the limit" in output
    assert "large.mp4" not in output
    assert "climb/long.mkv" not in output


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces these limits")
def test_backgrounds_and_predict_stay_within_resource_limits(model, tmp_path):
    """The frames of `large.mp4` take 2.4 GB, and those that `predict` samples take 600 MB."""
    frames = np.broadcast_to(np.full((2160, 3840, 3), 90, np.uint8), (96, 2160, 3840, 3))
    write_video(tmp_path / "videos/large.mp4", frames, options=dict(preset="ultrafast"))
    write_video_with_timestamps(tmp_path / "videos/long.mkv", range(0, 4 * 3600, 4))
    write_video_with_timestamps(tmp_path / "videos/too long.mkv", range(0, 5 * 3600, 4))
    for command, out in ((["backgrounds"], "images"), (["predict", model], "scores.csv")):
        arguments = [*command, tmp_path / "videos", "--out", tmp_path / out, "--workers", 1]
        status, output = ForkedProcess(run_cli, *arguments, DATA=2 * 10**9, CPU=120).wait_for_result()
        assert status == 1
        assert "2 of 3 videos" in output
        assert "too long.mkv: the video is past the limit" in output


def flip_one_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


BAD_CHECKPOINTS = {
    "would run code": lambda file: torch.save(dict(state_dict=MaliciousPayload(file.with_name("ran"))), file),
    "Upgrade bgdebias": lambda file: torch.save(load_saved_file(file) | dict(meta=dict(format_version=99)), file),
    "it is truncated": lambda file: os.truncate(file, 100_000),
    "is damaged": flip_one_bit,
    "is missing": os.unlink,
}


@pytest.mark.parametrize("fault", BAD_CHECKPOINTS)
@pytest.mark.parametrize("name", ["train", "test", "learn", "predict", "audit", "review", "events"])
def test_command_rejects_invalid_checkpoint(
    finished_run, tiny_config, tiny_data, run_failing_command, tmp_path, name, fault
):
    BAD_CHECKPOINTS[fault](shutil.copy(finished_run / "task_1.pth", tmp_path / "bad.pth"))
    arguments = dict(
        train=[tiny_config, "--resume", "bad.pth"],
        test=[tiny_config, "bad.pth"],
        audit=[tiny_config, "bad.pth", "--out", "out"],
        review=[tiny_data, "--model", "bad.pth", "--out", "out.html"],
    ).get(name, ["bad.pth", tiny_data, "--out", OUTPUT_NAMES.get(name, "out")])
    message = run_failing_command(name, *arguments)
    assert "bad.pth" in message
    assert fault in message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "name, existing",
    [
        ("prepare", "out/videos.csv"),
        ("train", "out/results.json"),
        ("learn", "out.pth"),
        ("audit", "out/audit.json"),
        ("preview", "out.png"),
        ("predict", "out.csv"),
        ("scan", "out.csv"),
        ("review", "out.html"),
        ("fit", "out.pth"),
        ("events", "out/budget.csv"),
        ("backgrounds", "out/Run/v_Run_g01_c01.png"),
        ("report", "out/means.csv"),
        ("split", "out/overlap.csv"),
        ("demo", "out/demo.json"),
    ],
)
def test_command_does_not_overwrite_results(
    list_dataset, command_arguments, run_failing_command, custom_dataset, name, existing
):
    (file := list_dataset.parent / existing).parent.mkdir(parents=True, exist_ok=True)
    file.write_text("mine")
    other_arguments = dict(split=[custom_dataset / "prepared/videos.csv", "--out", "out"], demo=["--out", "out"])
    message = run_failing_command(name, *other_arguments.get(name) or command_arguments[name][1])
    assert "--overwrite" in message or "--work-dir" in message
    assert file.read_text() == "mine"


def test_prepare_reruns_without_overwrite_after_failure(run_failing_command, encoder, tmp_path):
    for name, seed in (("a", 0), ("a", 1), ("b", 2), ("b", 3)):
        make_clip(tmp_path / f"videos/{name}/{seed}.mp4", seed=seed)
    (tmp_path / "videos/b").rename(tmp_path / "b")
    assert "only the class" in run_failing_command("prepare", "videos", "--out", "out", "--encoder", encoder)
    (tmp_path / "b").rename(tmp_path / "videos/b")
    assert run_cli("prepare", "videos", "--out", "out", "--encoder", encoder) == 0


@pytest.mark.parametrize(
    "text, expected",
    [
        ("\nx = = 1", "cannot be read, at line 2"),
        ("\nmodel = dikt()", "at line 2: name 'dikt' is not defined"),
        ("_base_ = ['gone.py']", "gone.py"),
        ("custom_imports = dict(imports=['my_typo'])", "my_typo"),
        ("lr = 1", "has no model"),
    ],
)
@pytest.mark.parametrize("name", ["train", "test", "audit", "preview", "sweep"])
def test_command_rejects_unreadable_config(run_failing_command, model, tmp_path, name, text, expected):
    (tmp_path / "bad.py").write_text(text)
    out = ["--out", "out.png"] * (name not in ("train", "test"))
    assert expected in run_failing_command(name, "bad.py", *[model] * (name in ("test", "audit")), *out)


@pytest.mark.parametrize(
    "flags, expected",
    [
        ("--amp", "needs a CUDA GPU"),
        ("--cfg-options model.cls_head.type=LCSHead", "LCSHead is not in the"),
        ("--cfg-options train_cfg.max_epoch=3", "unexpected keyword argument 'max_epoch'"),
        ("--cfg-options model.cls_head.proxies=3", "unexpected keyword argument 'proxies'"),
        ("--cfg-options train_dataloader.dataset.pipeline.3.prob=25", "prob must lie between 0 and 1, got 25"),
        ("--cfg-options train_dataloader.dataset.pipeline.30.prob=1", "--cfg-options does not fit"),
        ("--cfg-options max_epochs=3", "nothing reads max_epochs"),
        ("--cfg-options data_root=elsewhere", "BGDEBIAS_DATA sets"),
        ("--cfg-options train_dataloader.batch_size=two", "takes a number, got 'two'"),
        ("--cfg-options randomness.sed=1", "unexpected keyword argument 'sed'"),
        ("--cfg-options=seed=1", "nothing reads seed"),
        ("--seed -1", "seed must lie between"),
        ("--cfg-options max_epochs", "KEY=VALUE"),
        ("--cfg-options model.backbone.num_segments=8", "num_segments=8, but SampleFrames takes 4"),
        ("--cfg-options train_dataloader.dataset.indices=15", "has no training videos"),
        ("--cfg-options train_dataloader.dataset.multi_class=True", "takes several labels"),
    ],
)
def test_train_rejects_invalid_setting(run_failing_command, tiny_config, flags, expected):
    assert expected in run_failing_command("train", tiny_config, *flags.split())


def test_unsupported_upstream_flags_are_rejected(run_failing_command, tiny_config, finished_run):
    assert "bgdebias audit" in run_failing_command(
        "test", tiny_config, finished_run / "task_0.pth", "--show-dir", "shown"
    )
    assert "base_batch_size" in run_failing_command("train", CONFIGS / "cil/encoder_ucf9.py", "--auto-scale-lr")


@pytest.mark.parametrize(
    "line, expected",
    [
        ("predict {model} videos --out clip.mp4 --overwrite", "must name a .csv"),
        ("predict {model} labels.xlsx --out scores.csv", "the workbook cannot be read"),
        ("scan videos --out clip.mp4 --overwrite", "must name a .csv"),
        ("scan videos --out clip.mp4/scan.csv", "expected a directory"),
        ("review videos --out clip.mp4 --overwrite", "must name an .html"),
        ("fit videos --out .", "must name a .pth"),
        ("events videos {model} --out out", "A checkpoint is a file"),
        ("events {model} videos --out clip.mp4 --overwrite", "expected a directory"),
        ("predict videos videos --out scores.csv", "A checkpoint is a file"),
        ("test {model} {config}", "Expected a config"),
        ("audit {model} {config} --out out", "Expected a config"),
        ("audit {tiny} {model} --out out", "another config"),
        ("prepare videos --out clip.mp4", "expected a directory"),
        ("prepare videos --out videos", "must differ from the source directory"),
        ("prepare videos --out out --root videos", "videos does not apply"),
        ("prepare videos --out out --encoder videos", "Cannot load the model"),
        ("backgrounds clip.mp4 --out clip.png", "must name a directory"),
    ],
)
def test_command_rejects_misplaced_arguments(
    run_failing_command, custom_dataset, model, tiny_config, tmp_path, line, expected
):
    clip = make_clip(tmp_path / "clip.mp4").read_bytes()
    make_clip(tmp_path / "videos/walk/a.mp4")
    (tmp_path / "labels.xlsx").touch()
    paths = dict(model=model, config=custom_dataset / "prepared/classifier.py", tiny=tiny_config)
    assert expected in run_failing_command(*(word.format(**paths) for word in line.split()))
    assert (tmp_path / "clip.mp4").read_bytes() == clip


def test_prepare_merges_unicode_forms_and_reports_skipped_files(encoder, tmp_path, capsys):
    for seed, name in enumerate(["c\u00e9/0.mp4", "ce\u0301/1.mp4", "b/2.mp4", "b/3.mp4", "b/4.mp4"]):
        make_clip(tmp_path / "videos" / name, seed=seed)
    (tmp_path / "videos/b/3.mp4").rename(tmp_path / "videos/b/3.DAV")
    (tmp_path / "videos/b/4.mp4").rename(tmp_path / "videos/b/4.cam")
    assert run_cli("prepare", tmp_path / "videos", "--out", tmp_path / "out", "--encoder", encoder) == 0
    table = read_table(tmp_path / "out/videos.csv")
    assert (len(table.classes), len(table.clips)) == (2, 4)
    assert "are skipped: 1 .cam" in capsys.readouterr().err


def test_prepare_reruns_without_overwrite_after_crash(custom_dataset, encoder, tmp_path, monkeypatch):
    arguments = ["prepare", custom_dataset / "videos", "--out", tmp_path, "--encoder", encoder]
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, sys.modules["bgdebias.preparation.datasets"], "write_closed_form_configs", 1)
        run_cli(*arguments)
    assert [run_cli(*arguments), run_cli(*arguments)] == [0, 1]
    make_clip(tmp_path / "one/walk/a.mp4")
    assert [run_cli("prepare", tmp_path / "one", *arguments[2:], "--overwrite"), run_cli(*arguments)] == [1, 1]


def test_unexpected_error_keeps_its_traceback(monkeypatch, tmp_path):
    monkeypatch.setattr("bgdebias.commands.backgrounds.load_source", None)
    with pytest.raises(TypeError):
        run_cli("backgrounds", tmp_path, "--out", tmp_path)
