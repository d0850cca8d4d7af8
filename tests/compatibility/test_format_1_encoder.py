"""A head that release 0.1.0 fitted on CLIP gets the same features as then, through every entry point.

That release wrote `clip_run/`, by running `prepare` on `videos` with a tiny random CLIP of 32-pixel patches, and then
the first of the two tasks of its `incremental.py`. `tokens.pth` is its encoder's output for `FRAMES`.
"""

import shutil
from pathlib import Path

import pytest
import torch
import transformers
from mmaction.apis import init_recognizer

import bgdebias
from bgdebias.models import HubEncoder
from bgdebias.testing import write_class_directories
from helpers.support import load_saved_file, read_results, run_cli, run_test_script, run_training

FRAMES = torch.arange(3.0 * 126 * 168).remainder(251).div(64).sub(2).reshape(1, 3, 126, 168)


@pytest.fixture(scope="module")
def run_directory(environment, tmp_path_factory):
    """A copy of the stored run, with its config, its videos and an encoder whose weights the checkpoints replace."""
    directory = shutil.copytree(Path(__file__).parent / "clip_run", tmp_path_factory.mktemp("clip") / "run")
    write_class_directories(directory / "videos", range(4), ["walk", "climb", "blank"])
    meta = load_saved_file(directory / "task_0.pth")["meta"]
    (directory / "config.py").write_text(meta["cfg"])
    model = HubEncoder("gone", architecture=meta["config"]["model"]["backbone"]["architecture"])
    transformers.CLIPVisionModel(model.encoder.config).save_pretrained(directory / "clip")
    return directory


@pytest.fixture(autouse=True)
def forward_shapes(run_directory, monkeypatch):
    """Check at each forward pass that the encoder reproduces the stored tokens. Return the passes' input shapes."""
    monkeypatch.chdir(run_directory)
    forward, expected, input_shapes = HubEncoder.forward, load_saved_file("tokens.pth"), []

    def check_forward(encoder, frames):
        torch.testing.assert_close(forward(encoder, FRAMES), expected, rtol=1e-4, atol=1e-4)
        input_shapes.append(frames.shape)
        return forward(encoder, frames)

    monkeypatch.setattr(HubEncoder, "forward", check_forward)
    return input_shapes


def test_new_encoder_tokens_differ_from_format_1():
    encoder = HubEncoder("clip")
    encoder.encoder.load_state_dict(bgdebias.Classifier("task_0.pth").model.backbone.encoder.state_dict())
    with pytest.raises(AssertionError, match="shape"):  # 4 x 5 patches; format 1 cropped the frame to 3 x 5
        encoder(FRAMES)


def test_format_1_model_predicts_before_and_after_learn(forward_shapes, tmp_path, monkeypatch):
    video_directory = write_class_directories(tmp_path / "season", range(2), ["drop"])
    assert run_cli("predict", "task_0.pth", video_directory, "--out", tmp_path / "scores.csv") == 0
    assert "drop" in bgdebias.learn("task_0.pth", video_directory, tmp_path / "next.pth").classes
    forward_shapes.clear()
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "empty cache"))
    assert run_cli("predict", tmp_path / "next.pth", video_directory, "--out", tmp_path / "next.csv") == 0
    init_recognizer(tmp_path / "next.py", str(tmp_path / "next.pth"), "cpu").backbone(FRAMES)
    assert [shape[0] for shape in forward_shapes] == [8, 8, 1]  # the frames of each video, and then FRAMES


def test_format_1_model_is_tested_and_audited(forward_shapes, tmp_path):
    run_test_script("config.py", "task_0.pth", tmp_path / "test")
    assert forward_shapes
    assert run_cli("audit", "config.py", "task_0.pth", "--limit", 2, "--out", tmp_path / "audit") == 0


def test_format_1_run_resumes(forward_shapes, tmp_path):
    assert read_results(run_training("config.py", tmp_path, "--resume", "task_0.pth"))["finished"]
    forward_shapes.clear()
    bgdebias.Classifier(tmp_path / "task_1.pth").model.backbone(FRAMES)
    assert forward_shapes
