"""The command line: help, error output, `backgrounds`, `prepare` on benchmarks, and `demo`."""

import json
import os
import runpy
import shutil

import numpy as np
import pytest
from mmaction.registry import DATASETS
from mmengine import Config

from bgdebias import extract_background
from bgdebias.commands import demo
from bgdebias.config import find_config
from bgdebias.data import BenchmarkDataset
from bgdebias.preparation import config_writer
from bgdebias.video import VideoReader, read_image
from helpers.support import (
    CONFIGS,
    REAL_DATA_DIRECTORY,
    ROOT,
    make_clip,
    make_ucf_like,
    needs_real_data,
    read_results,
    run_cli,
    run_python,
    run_training,
)


@pytest.fixture
def fetched_weights(monkeypatch):
    names = []
    monkeypatch.setattr(config_writer, "fetch_weights", names.append)
    return names


def test_help_does_not_import_torch():
    script = "import sys, bgdebias_cli; print(bgdebias_cli.build_parser().format_help(), 'torch' in sys.modules)"
    output = run_python("-c", script)
    assert "backgrounds" in output
    assert output.endswith("False\n")


def test_shipped_config_is_found_from_any_directory(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in ("cil/tsm_r18_ucf9.py", "configs/cil/tsm_r18_ucf9.py"):
        assert find_config(name).read_text() == (CONFIGS / "cil/tsm_r18_ucf9.py").read_text()
    assert run_cli("train", "cil/tsm_r19.py") == 1
    assert "cil/tsm_r34_ucf101.py" in capsys.readouterr().err
    assert run_cli("train", "cil/tsm_r18_ucf9.py") == 1
    assert "bgdebias: error: UCF-101 is not in" in capsys.readouterr().err


def test_train_reports_worker_error_in_one_line(tiny_config, tiny_data, tmp_path, capsys):
    data = shutil.copytree(tiny_data, tmp_path / "data")
    (data / "UCF-101/Run/v_Run_g01_c01.avi").write_bytes(b"")
    options = [f"train_dataloader.dataset.data_root={data}", "train_dataloader.num_workers=1"]
    assert run_cli("train", tiny_config, "--work-dir", tmp_path / "run", "--cfg-options", *options) == 1
    assert capsys.readouterr().err.endswith(
        f"bgdebias: error: {data}/UCF-101/Run/v_Run_g01_c01.avi: the file is empty\n"
    )


def test_backgrounds_writes_median_images_and_reports_failures(tmp_path, capsys):
    source, output_directory = tmp_path / "videos", tmp_path / "out"
    names = {"a/PICT.AVI": "a/PICT.png", "b é/PICT.AVI": "b é/PICT.png", "x.mp4": "x.mp4.png", "x.mkv": "x.mkv.png"}
    for seed, name in enumerate(names):
        make_clip(source / name, seed=seed)
    (source / "._x.mp4").write_bytes(b"junk")
    (source / "empty.mp4").touch()

    assert run_cli("backgrounds", source, "--out", output_directory) == 1
    errors = capsys.readouterr().err
    assert "empty.mp4: the file is empty" in errors
    assert "._x" not in errors
    assert len(list(output_directory.rglob("*.png"))) == 4
    for video, image in names.items():
        np.testing.assert_array_equal(read_image(output_directory / image), extract_background(source / video))

    (source / "empty.mp4").unlink()
    assert run_cli("backgrounds", source, "--out", output_directory) == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run_cli("backgrounds", source, "--out", output_directory, "--overwrite") == 0
    assert run_cli("backgrounds", source / "x.mp4", "--out", output_directory) == 0
    assert (output_directory / "x.png").exists()


def test_prepare_skips_corrupt_video_and_writes_trainable_config(tiny_data, encoder, tmp_path, fetched_weights, capsys):
    data, output_directory = shutil.copytree(tiny_data, tmp_path / 'it\'s "my" data'), tmp_path / "out é"
    os.truncate(data / "UCF-101/Sit/v_Sit_g01_c01.avi", 6000)
    assert run_cli("prepare", data, "--out", output_directory, "--encoder", encoder) == 0
    assert "4 classes, 19 training videos and 9 test videos; 1 left out" in capsys.readouterr().out
    assert "v_Sit_g01_c01.avi: truncated file" in (output_directory / "left_out.txt").read_text()
    assert fetched_weights == ["timm/resnet34.tv_in1k"]
    assert run_cli("prepare", data, "--out", output_directory) == 1

    options = ["train_cfg.max_epochs=1", "train_cfg.global_batch_size=8", "train_cfg.finetune=None"]
    options += ["model.backbone.depth=18", "model.backbone.pretrained=None", "train_dataloader.num_workers=0"]
    options += ["train_dataloader.dataset.pipeline.3.crop.1.scale=(32,32)", "train_cfg.feature_pipeline.4.crop_size=32"]
    options += ["val_dataloader.dataset.pipeline.4.crop_size=32", "val_dataloader.num_workers=0"]
    tasks = read_results(run_training(output_directory / "incremental_paper.py", tmp_path / "run", options=options))[
        "tasks"
    ]
    assert [(len(task["classes"]), task["crops"]) for task in tasks] == [(2, 10), (1, 10), (1, 10)]


@pytest.mark.parametrize("name", ["hmdb51", "ssv2"])
def test_prepare_supports_hmdb51_and_ssv2(encoder, tmp_path, fetched_weights, monkeypatch, name):
    data = tmp_path / "data"
    if name == "hmdb51":
        videos = [make_clip(data / "videos/wave" / video, codec="mpeg4") for video in ("[a];.avi", "b.avi")]
        (data / "wave_test_split1.txt").write_text("[a];.avi 1 \nb.avi 2 \n")
    else:
        videos = [make_clip(data / "videos" / video) for video in ("1.webm", "2.webm")]
        (data / "labels.json").write_text('{"Moving something": "0"}')
        for file, video_id in (("train", "1"), ("validation", "2")):
            (data / f"{file}.json").write_text(json.dumps([dict(id=video_id, template="Moving [something]")]))
    assert run_cli("prepare", data, "--out", tmp_path / "out", "--encoder", encoder) == 0

    monkeypatch.setenv("BGDEBIAS_DATA", str(data.rename(tmp_path / "moved")))
    config = Config.fromfile(tmp_path / "out/incremental_paper.py")
    assert config.model.backbone.depth == 50
    assert fetched_weights == ["timm/resnet50.tv_in1k"]
    for split, video in zip(("train", "test"), videos, strict=True):
        dataset = DATASETS.build(config[f"{split}_dataloader"].dataset)
        assert len(dataset) == 1
        assert (tmp_path / "moved" / video.relative_to(data)).samefile(dataset.get_data_info(0)["filename"])


def test_prepare_lists_supported_formats_for_unknown_source(tmp_path, capsys):
    assert run_cli("prepare", tmp_path, "--out", tmp_path / "out") == 1
    assert "HMDB-51" in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_make_ucf9_subsets_classes_and_frames(tmp_path):
    source = make_ucf_like(tmp_path / "ucf", list("ABCDEFGHIJ"), train=1, test=1)
    make_clip(source / "UCF-101/A/v_A_g01_c01.avi", count=120, codec="mpeg4")
    with (source / "ucfTrainTestlist/trainlist01.txt").open("a") as listing:
        listing.write("A/v_A_g01_c04.avi 1\n")
    runpy.run_path(ROOT / "tools/make_ucf9.py")["make_ucf9"](source, tmp_path / "ucf9")
    table = BenchmarkDataset("ucf101", str(tmp_path / "ucf9"), "train", []).split
    frame_counts = [VideoReader(table.get_video_path(clip)).metadata.frame_count for clip in table.clips]
    assert table.classes == list("ABCDEFGHI")
    assert frame_counts == [100] + [8] * 8


def test_demo_writes_scores_and_figure(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "CLIPS_PER_CLASS", {"train": 2, "familiar": 1, "swapped": 3})
    assert run_cli("demo", "--out", tmp_path) == 0
    scores, output = json.loads((tmp_path / "demo.json").read_text()), capsys.readouterr().out
    for run in ("plain", "debiased"):
        assert scores[run]["familiar"] == read_results(tmp_path / run)["tasks"][-1]["cnn"]
        assert f"{scores[run]['swapped']:.1f}%" in output
    assert read_image(tmp_path / "demo.png").std() > 0
    assert run_cli("demo", "--out", tmp_path) == 1


@pytest.mark.accuracy
@pytest.mark.parametrize("seed", range(3))
def test_demo_debiasing_improves_swapped_accuracy(tmp_path, seed):
    scores = demo.demo(tmp_path, seed)
    assert scores["debiased"]["swapped"] > scores["plain"]["swapped"] + 40
    assert min(score["familiar"] for score in scores.values()) > 90


@pytest.mark.accuracy
@needs_real_data
def test_incremental_configs_reach_accuracy_on_ucf9(tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_DATA", str(REAL_DATA_DIRECTORY / "ucf9"))
    monkeypatch.setenv("BGDEBIAS_BASE", "tsm_r18_ucf9.py")
    paper, lower_bound, recommended = (
        read_results(run_training(CONFIGS / f"cil/{name}.py", tmp_path / name))["average"]
        for name in ("tsm_r18_ucf9", "finetuning", "recommended_ucf9")
    )
    assert paper["cnn"] >= max(70, lower_bound["cnn"] + 15)
    assert paper["nme"] >= 75
    assert 100 - recommended["cnn"] <= (100 - max(paper.values())) / 2


def test_backgrounds_reports_unreadable_directory(tmp_path, monkeypatch, capsys):
    for name in ("a.mp4", "locked/b.mp4"):
        make_clip(tmp_path / name)
    scandir = os.scandir

    def scan_unless_locked(path):
        if str(path).endswith("locked"):
            raise PermissionError(13, "Permission denied", str(path))
        return scandir(path)

    monkeypatch.setattr(os, "scandir", scan_unless_locked)
    assert run_cli("backgrounds", tmp_path, "--out", tmp_path / "out") == 1
    assert "locked: Permission denied" in capsys.readouterr().err


@pytest.mark.parametrize("value, expected_directory", [("", "data/ucf9"), ("my\\Data", "my/Data")])
def test_data_variable_accepts_empty_value_and_backslashes(tmp_path, monkeypatch, capsys, value, expected_directory):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BGDEBIAS_DATA", value)
    assert run_cli("train", "cil/tsm_r18_ucf9.py") == 1
    assert f"UCF-101 is not in {tmp_path / expected_directory}:" in capsys.readouterr().err
