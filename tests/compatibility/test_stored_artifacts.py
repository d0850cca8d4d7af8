"""The artifacts of every release still load. `stored/N` has small runs in format N, which must never change."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from mmengine import Config

import bgdebias
from bgdebias.checkpoint import FORMAT_VERSION, Checkpoint
from bgdebias.engine.run_settings import list_changed_settings
from bgdebias.evaluation import audits, incremental_results
from bgdebias.reporting.runs import read_incremental_run
from bgdebias.testing import write_class_directories
from helpers.stored_runs import make_inputs
from helpers.support import load_saved_file, read_results, run_cli, run_training

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"


@pytest.fixture(params=sorted(directory.name for directory in STORED_DIRECTORY.iterdir()))
def stored_directory(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED_DIRECTORY / request.param, tmp_path / "stored"))
    return tmp_path / "stored"


def get_key_structure(value):
    if isinstance(value, dict):
        return {
            key: get_key_structure(item) for key, item in value.items() if key not in ("answers", "classes", "by_class")
        }
    return [get_key_structure(item) for item in value[:1]] if isinstance(value, list) else None


def test_newest_stored_run_has_current_formats(finished_run):
    newest = max(STORED_DIRECTORY.iterdir(), key=lambda directory: int(directory.name))
    for name in ("task_1.pth", "epoch_3.pth"):
        old, new = load_saved_file(newest / "incremental" / name), load_saved_file(finished_run / name)
        assert old.keys() == new.keys()
        assert old["meta"]["format_version"] == FORMAT_VERSION
    old = read_results(newest / "incremental")
    assert get_key_structure(old) == get_key_structure(read_results(finished_run))
    assert old["format_version"] == incremental_results.FORMAT_VERSION
    assert json.loads((newest / "audit.json").read_text())["format_version"] == audits.FORMAT_VERSION


def test_stored_models_reproduce_their_scores(stored_directory):
    for model, scores in json.loads((stored_directory / "scores.json").read_text()).items():
        (prediction,) = bgdebias.Classifier(model).predict(["clip.mp4"])
        assert prediction.scores == pytest.approx(scores, abs=0.01)


def test_stored_formats_migrate_to_current_keys(stored_directory):
    newest = max(STORED_DIRECTORY.iterdir(), key=lambda directory: int(directory.name))
    for name in ("classifier/task_0.pth", "incremental/task_1.pth", "incremental/epoch_3.pth", "pairs/final.pth"):
        assert Checkpoint.read(name).contents.keys() == load_saved_file(newest / name).keys()
    for run in ("classifier", "incremental"):
        task, current_task = (
            read_incremental_run(stored_directory / run).tasks[-1],
            read_results(newest / run)["tasks"][-1],
        )
        assert task.keys() == current_task.keys()
        assert task["by_class"][0].keys() == current_task["by_class"][0].keys()
        assert task["accuracy"]["percent"] == pytest.approx(task["cnn"])
        for entry, stored_entry in zip(task["by_class"], read_results(run)["tasks"][-1]["by_class"], strict=True):
            assert {key: entry[key] for key in ("precision", "recall")} == pytest.approx(
                {key: stored_entry[key] for key in ("precision", "recall")}
            )


def test_stored_classifier_keeps_sites_and_accepts_corrected_labels(stored_directory):
    make_inputs(stored_directory)
    (stored_directory / "videos/drop").mkdir()
    for site_index in range(6):
        shutil.move(stored_directory / f"videos/climb/site {site_index} 5.31N", stored_directory / "videos/drop")
    learned = bgdebias.learn("classifier/task_0.pth", "videos", "next.pth")
    assert learned.classes == ["blank", "walk", "drop"]
    assert learned.metrics["footing"] == dict(sites=6, at_new_sites=18, at_trained_sites=0, at_unknown_sites=0)


def test_stored_classifier_learns_new_class(stored_directory):
    new_videos = write_class_directories(stored_directory / "season", range(3), ["drop"])
    assert bgdebias.learn("classifier/task_0.pth", new_videos, "next.pth").classes == ["blank", "climb", "walk", "drop"]


def test_stored_run_resumes_mid_task(stored_directory):
    make_inputs(stored_directory)
    (stored_directory / "config.py").write_text(load_saved_file("incremental/epoch_3.pth")["meta"]["cfg"])
    resumed = read_results(run_training("config.py", "resumed", "--resume", "incremental/epoch_3.pth"))
    assert resumed["finished"]
    assert resumed["tasks"][0] == read_incremental_run(stored_directory / "incremental").tasks[0]


def test_report_reads_stored_results(stored_directory):
    assert run_cli("report", "classifier", "incremental", "--clip", "clip.mp4", "--out", "report") == 0
    means = (stored_directory / "report/means.csv").read_text()
    assert all(f"{read_results(run)['average']['cnn']:.1f}" in means for run in ("classifier", "incremental"))


def test_stored_prepared_directory_trains_after_move(stored_directory, encoder, monkeypatch):
    make_inputs(stored_directory)
    monkeypatch.setenv("BGDEBIAS_DATA", str(stored_directory / "videos"))
    options = [f"model.backbone.name={encoder}", "model.neck.in_channels=16"]
    if "localizer_encoder" in Config.fromfile("prepared/classifier.py").model:
        options.append(f"model.localizer_encoder.name={encoder}")
    (task,) = read_results(run_training("prepared/classifier.py", "run", options=options))["tasks"]
    assert task["digest"] == read_results("classifier")["tasks"][0]["digest"]


def test_learn_succeeds_if_test_has_only_unknown_classes(stored_directory, capsys):
    write_class_directories(stored_directory / "season", range(2), ["drop"])
    write_class_directories(stored_directory / "other", [9], ["walk+drop"], seed=1)
    assert run_cli("learn", "classifier/task_0.pth", "season", "--out", "next.pth", "--test", "other") == 0
    assert "No accuracy can be given. All 1 test clips are of classes" in capsys.readouterr().out


def test_empty_scheduler_list_is_not_a_changed_setting(stored_directory):
    checkpoint = Checkpoint.read("classifier/task_0.pth")
    config = Config.fromstring(checkpoint.meta["cfg"], ".py")
    runner = SimpleNamespace(cfg=config, _randomness_cfg={})
    config.param_scheduler = []
    assert list_changed_settings(runner, checkpoint) == []
    config.param_scheduler = [dict(type="ConstantLR")]
    assert "param_scheduler.0.type was not set and is now 'ConstantLR'" in list_changed_settings(runner, checkpoint)
