"""A paired run keeps its split, although 0.1.0 parsed and split some tables differently from this release."""

import csv
import shutil

import pytest
import torch

from bgdebias import InputError
from bgdebias.data import read_table, split_clips
from bgdebias.data.synthetic import write_planted_pairs
from helpers.support import load_saved_file, make_planted_config, run_test_script, run_training

HEADER = ["foreground", "camera", "split"]
SETTINGS = """
train_cfg = dict(max_epochs=2, global_batch_size=4, val_interval=2)
default_hooks = dict(checkpoint=dict(interval=1, max_keep_ckpts=-1))
"""


@pytest.fixture(scope="module")
def clip_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("planted")
    write_planted_pairs(directory, cameras=4, clips_per_camera=2, seed=0)
    return directory


@pytest.fixture
def config(clip_directory, tmp_path):
    """A config for the adjacent table `new.csv`, which has 8 training rows and then 4 test rows."""
    shutil.copytree(clip_directory, tmp_path, dirs_exist_ok=True)
    return make_planted_config(tmp_path / "config.py", SETTINGS)


def write_labels(config, header, cells):
    """Rewrite the config's table, with `cells` as the label columns of each row."""
    file = config.with_name("new.csv")
    rows = [[clip.path, clip.camera, clip.split] for clip in read_table(config.with_name("landmarks.csv")).clips]
    with file.open("w", newline="") as stream:
        csv.writer(stream).writerows(
            [HEADER + header, *(row + label_cells for row, label_cells in zip(rows, cells, strict=True))]
        )


def replace_in_table(config, old, new):
    file = config.with_name("new.csv")
    file.write_text(file.read_text().replace(old, new))


def delete_rows(config, name):
    file = config.with_name("new.csv")
    file.write_text("".join(line for line in file.read_text().splitlines(keepends=True) if name not in line))


def make_dataset_options(setting):
    return [f"{split}_dataloader.dataset.{setting}" for split in ("train", "val", "test")]


def assert_resumes(config, uninterrupted, options=()):
    """Resume from the first epoch in another directory, check that the final weights match, and return it."""
    directory = run_training(
        config, uninterrupted.with_name("resumed"), "--resume", uninterrupted / "epoch_1.pth", options=options
    )
    weights = [load_saved_file(run / "final.pth")["state_dict"] for run in (directory, uninterrupted)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    return directory


def test_resume_keeps_unlabeled_rows_trained_as_negatives(config, tmp_path):
    flags = [["1", "0", "0", "0"], ["0", "1", "1", "1"]] * 6
    write_labels(config, list("abcd"), [["0"] * 4, *flags[1:]])
    uninterrupted = run_training(config, tmp_path / "uninterrupted")
    replace_in_table(config, "0,0,0,0", ",,,")
    assert_resumes(config, uninterrupted)

    delete_rows(config, ",,,")
    with pytest.raises(InputError, match="training rows"):
        run_training(config, uninterrupted, "--resume")


def test_resume_keeps_comma_label_parsed_as_two_classes(config, tmp_path):
    write_labels(config, ["labels"], [["Deer|roe"], ["fox"], ["hare"]] * 4)
    uninterrupted = run_training(config, tmp_path / "uninterrupted")
    replace_in_table(config, "Deer|roe", '"Deer, roe"')
    directory = assert_resumes(config, uninterrupted)
    assert "AP/roe" in run_test_script(config, directory / "final.pth", tmp_path / "test")


@pytest.mark.parametrize("setting, split", [("resplit=True", "test"), ("holdout=0.25", "val")])
def test_resume_keeps_split_that_current_splitter_would_change(config, tmp_path, monkeypatch, setting, split):
    def split_differently(table, view, fractions):
        cameras = sorted({clip.camera for clip in table.clips})
        trained = {clip.camera for clip in split_clips(table, view, fractions).get_split_clips("train")}
        held_out_camera = min(trained, key=cameras.index)  # The current splitter trains on this camera.
        return table.replace_clips(
            clip._replace(split=split if clip.camera == held_out_camera else "train") for clip in table.clips
        )

    options = [
        *make_dataset_options(setting),
        f"val_dataloader.dataset.split={split}",
        f"test_dataloader.dataset.split={split}",
    ]
    with monkeypatch.context() as patch:
        patch.setattr("bgdebias.paired.dataset.split_clips", split_differently)
        uninterrupted = run_training(config, tmp_path / "uninterrupted", options=options)
    directory = assert_resumes(config, uninterrupted, options)
    metrics = run_test_script(config, directory / "final.pth", tmp_path / "test", options=options)
    assert metrics["videos"] == len(read_table(uninterrupted / "split.csv").get_split_clips(split))


def test_resume_rejects_site_overlap_until_test_rows_are_deleted(config, tmp_path, monkeypatch):
    replace_in_table(config, ",camera_0,", ",Site 0,")
    replace_in_table(config, ",camera_7,", ",Site_0,")
    with monkeypatch.context() as patch:
        patch.setattr("bgdebias.data.validation.normalize_site_name", str.casefold)
        uninterrupted = run_training(config, tmp_path / "uninterrupted")
    with pytest.raises(InputError, match=r"new\.csv:13: the camera 'Site_0'.*delete the first of these two rows"):
        run_training(config, uninterrupted, "--resume")

    delete_rows(config, "Site_0")
    directory = assert_resumes(config, uninterrupted)
    assert run_test_script(config, directory / "final.pth", tmp_path / "test")["videos"] == 3


def test_resume_rejects_edited_table(config, tmp_path):
    labels = [["deer"], ["roe"], ["fox"], ["hare"]] * 3
    write_labels(config, ["labels"], labels)
    uninterrupted = run_training(config, tmp_path / "uninterrupted")
    for old, new in [("train,deer", "train,fox"), ("camera_4,test", "camera_4,train"), (",camera_1,", ",camera_2,")]:
        write_labels(config, ["labels"], labels)
        replace_in_table(config, old, new)
        with pytest.raises(InputError, match="training rows"):
            run_training(config, uninterrupted, "--resume")
