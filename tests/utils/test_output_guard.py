"""No command replaces a file that appeared or was edited during its run, an input, or half of a group of outputs."""

import errno
import os
from pathlib import Path

import pytest

import bgdebias
from bgdebias import InputError
from bgdebias.commands.model_io import check_model_outputs
from bgdebias.commands.preview import preview
from bgdebias.testing import write_class_directories
from bgdebias.utils import files
from bgdebias.utils.files import atomic_write_group, check_output_paths, write_text
from bgdebias.utils.journal import Journal
from bgdebias.utils.output_guard import guard_outputs, protect_inputs
from bgdebias.video import write_png
from helpers.support import make_clip, make_moving_frames, run_cli

OUTPUT_NAMES = ("events.csv", "budget.csv")


@guard_outputs
def write_tables(out, text, *, sources=(), overwrite=False, partial=False, during_run=lambda: None):
    """A minimal command with two outputs."""
    with Journal(out / OUTPUT_NAMES[0]) as journal:
        check_output_paths([out / name for name in OUTPUT_NAMES], overwrite, may_replace=journal.is_partial_output)
        during_run()
        with atomic_write_group():
            for name in OUTPUT_NAMES:
                write_text(out / name, f"{text} {name}")
        journal.mark_finished(partial)


def read_files(directory):
    return {path.name: path.read_text() for path in directory.iterdir() if path.is_file()}


def get_expected_files(text):
    return {name: f"{text} {name}" for name in OUTPUT_NAMES}


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_guard_keeps_output_created_during_run(tmp_path, name):
    with pytest.raises(InputError, match=f"{name} exists already: it was created or modified during this run"):
        write_tables(tmp_path, "new", during_run=lambda: (tmp_path / name).write_text("other"))
    assert read_files(tmp_path) == {name: "other"}


def test_guard_replaces_output_created_during_run_with_overwrite(tmp_path):
    write_tables(tmp_path, "new", overwrite=True, during_run=lambda: (tmp_path / "budget.csv").write_text("other"))
    assert read_files(tmp_path) == get_expected_files("new")


def test_guard_ends_with_its_command(tmp_path):
    write_tables(tmp_path, "new")
    write_text(tmp_path / "budget.csv", "later")
    assert (tmp_path / "budget.csv").read_text() == "later"


def test_guard_replaces_unedited_partial_outputs(tmp_path):
    write_tables(tmp_path, "partial", partial=True)
    write_tables(tmp_path, "whole")
    assert read_files(tmp_path) == get_expected_files("whole")


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_guard_keeps_partial_output_edited_before_or_during_rerun(tmp_path, name):
    write_tables(tmp_path, "partial", partial=True)
    with pytest.raises(InputError, match=f"{name} exists already: it was created or modified"):
        write_tables(tmp_path, "whole", during_run=lambda: (tmp_path / name).write_text("edited"))
    with pytest.raises(InputError, match=rf"{name} exists already\. "):
        write_tables(tmp_path, "whole")
    assert read_files(tmp_path) == get_expected_files("partial") | {name: "edited"}


@pytest.mark.parametrize("make_link", [os.symlink, os.link])
def test_guard_keeps_input_under_another_name(tmp_path, make_link):
    write_tables(tmp_path / "out", "old")
    make_link(tmp_path / "out/budget.csv", link := tmp_path / "labels.csv")
    for arguments in (dict(sources=[str(link)]), dict(during_run=lambda: protect_inputs([link]))):
        with pytest.raises(InputError, match=r"budget\.csv is an input"):
            write_tables(tmp_path / "out", "new", overwrite=True, **arguments)
    assert read_files(tmp_path / "out") == get_expected_files("old")


@pytest.mark.parametrize("name", OUTPUT_NAMES)
def test_guard_keeps_all_outputs_while_one_is_open_in_excel(tmp_path, monkeypatch, name):
    write_tables(tmp_path, "old")
    original_replace = Path.replace

    def replace_unless_open(source, target):
        if name in (source.name, target.name):
            raise PermissionError(errno.EACCES, "The file is being used by another process")
        return original_replace(source, target)

    def open_in_excel():
        monkeypatch.setattr(Path, "replace", replace_unless_open)

    for during_run in (open_in_excel, lambda: pytest.fail("a file that is open already must stop the work")):
        with pytest.raises(InputError, match=f"{name} cannot be replaced.*close it"):
            write_tables(tmp_path, "new", overwrite=True, during_run=during_run)
        assert read_files(tmp_path) == get_expected_files("old")


def test_guard_keeps_all_outputs_if_one_is_a_directory(tmp_path):
    (tmp_path / "events.csv").write_text("old")
    (tmp_path / "budget.csv").mkdir()
    with pytest.raises(IsADirectoryError, match=r"budget\.csv"):
        write_tables(tmp_path, "new", overwrite=True)
    assert read_files(tmp_path) == {"events.csv": "old"}


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("guarded"), range(20, 22), ["walk", "climb"])


@pytest.mark.parametrize(
    "arguments, output_name",
    [
        ("scan VIDEOS --out scan.csv", "scan.csv"),
        ("review VIDEOS --clips 1 --out page.html", "page.html"),
        ("preview VIDEOS --clips 1 --out sheet.png", "sheet.png"),
        ("fit VIDEOS --encoder ENCODER --out model.pth", "model.pth"),
        ("learn MODEL VIDEOS --device cpu --out model.pth", "model.py"),
        ("evaluate MODEL VIDEOS --out .", "index.html"),
        ("audit MODEL VIDEOS --limit 1 --export --out .", "probes/probes.csv"),
        ("predict MODEL VIDEOS --out scores.csv", "scores.csv"),
        ("events MODEL VIDEOS --out .", "budget.csv"),
        ("prepare VIDEOS --encoder ENCODER --out .", "_base_/encoder.py"),
        ("report RUN --out .", "means.tex"),
        ("split TABLE --out .", "overlap.csv"),
        ("backgrounds clip.mp4 --out .", "clip.png"),
    ],
)
def test_command_keeps_output_created_during_run(
    arguments, output_name, videos, custom_dataset, model, encoder, tmp_path, monkeypatch, capsys
):
    monkeypatch.chdir(tmp_path)
    make_clip("clip.mp4")
    output_path, original_rename = tmp_path / output_name, files._rename_outputs

    def create_output_and_rename(targets):
        if output_path in [path.absolute() for path in targets.values()]:
            output_path.write_text("another run's result")
        original_rename(targets)

    monkeypatch.setattr(files, "_rename_outputs", create_output_and_rename)
    paths = dict(
        VIDEOS=videos, MODEL=model, ENCODER=encoder, RUN=model.parent, TABLE=custom_dataset / "prepared/videos.csv"
    )
    assert run_cli(*(paths.get(word, word) for word in arguments.split())) == 1
    assert f"{output_path.name} exists already: it was created" in capsys.readouterr().err
    assert output_path.read_text() == "another run's result"


def test_predict_keeps_label_table_of_source_directory(model, tmp_path):
    make_clip(tmp_path / "a.mp4")
    (tmp_path / "deployments.csv").write_text("deploymentID,locationID\nd,L\n")
    (tmp_path / "media.csv").write_text(text := "mediaID,deploymentID,timestamp,filePath\nm,d,,a.mp4\n")
    with pytest.raises(InputError, match=r"media\.csv is an input"):
        bgdebias.predict(model, tmp_path, tmp_path / "media.csv", overwrite=True)
    assert (tmp_path / "media.csv").read_text() == text


def test_fit_replaces_config_of_deleted_model_unless_edited(videos, encoder, tmp_path):
    model_path, config_path = tmp_path / "model.pth", tmp_path / "model.py"
    bgdebias.fit(videos, model_path, encoder=encoder)
    model_path.unlink()
    check_model_outputs(model_path, overwrite=False)
    config_path.write_text(config_path.read_text() + "batch_size = 2\n")
    with pytest.raises(InputError, match=r"model\.py exists already"):
        check_model_outputs(model_path, overwrite=False)
    check_model_outputs(model_path, overwrite=True)


def test_preview_keeps_frame_of_source(tmp_path):
    for index, frame in enumerate(make_moving_frames(4)):
        write_png(tmp_path / f"frames/{index}.png", frame)
    (tmp_path / "videos.csv").write_text("filepath\nframes\n")
    with pytest.raises(InputError, match=r"2\.png is an input"):
        preview(tmp_path / "videos.csv", tmp_path / "frames/2.png", overwrite=True)
