"""`info` on fitted models, on trained networks and on the checkpoints of earlier releases."""

import json
from pathlib import Path

import pytest
import torch
from mmaction.registry import MODELS

import bgdebias
from helpers.support import read_results, run_cli

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
STORED_CHECKPOINTS = sorted(path.relative_to(STORED_DIRECTORY) for path in STORED_DIRECTORY.rglob("*.pth"))


@pytest.fixture
def forbid_model_building(monkeypatch):
    monkeypatch.setattr(MODELS, "build", lambda config, **options: pytest.fail(f"{config['type']} was built"))


@pytest.mark.parametrize("path", STORED_CHECKPOINTS, ids=str)
def test_info_reads_stored_checkpoint_without_building_it(path, forbid_model_building, capsys):
    summary = bgdebias.info(STORED_DIRECTORY / path)
    release_format, *name = path.parts
    assert summary["format_version"] == int(release_format)
    assert summary["uses_detections"] == (release_format == "3" and name[0] not in ("incremental", "pairs"))
    assert summary["clips"] >= sum(summary["clips_by_class"].values()) > 0
    assert json.loads(json.dumps(summary)) == summary
    scores = json.loads((STORED_DIRECTORY / release_format / "scores.json").read_text()).get("/".join(name))
    assert scores is None or summary["classes"] == list(scores)
    output = capsys.readouterr().out
    assert f"Format version: {release_format}" in output
    assert all(name in output for name in (*summary["classes"], *summary["encoders"].values()))
    assert ("Accuracy: " in output) == (summary["metrics"] is not None)


def test_info_names_both_encoders_and_counts_clips():
    summary = bgdebias.info(STORED_DIRECTORY / "2/two_encoders.pth")
    assert summary["encoders"] == dict(backbone="video_encoder", scene_encoder="encoder")
    assert (summary["clips_by_class"], summary["sites"]) == (dict(blank=6, climb=6, walk=6), 6)
    assert summary["metrics"]["accuracy"]["clips"] == 18


def test_info_lists_only_classes_of_finished_tasks():
    run_directory = STORED_DIRECTORY / "2/incremental"
    first_task, second_task, _ = read_results(run_directory)["tasks"]
    summary = bgdebias.info(run_directory / "task_1.pth")
    assert summary["classes"] == sorted(first_task["classes"] + second_task["classes"])
    assert summary["encoders"] == dict(backbone="Speck")
    assert summary["metrics"]["accuracy"] == second_task["accuracy"]


def test_info_rejects_other_files(tmp_path, capsys):
    torch.save(dict(weight=torch.zeros(1)), tmp_path / "weights.pth")
    (tmp_path / "notes.pth").write_text("no checkpoint")
    for name in ("weights.pth", "notes.pth", "missing.pth"):
        assert run_cli("info", tmp_path / name) == 1
        assert name in capsys.readouterr().err
