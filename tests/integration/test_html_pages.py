"""Train and audit models with and without a planted scene bias, and open the pages of `audit` and `report`."""

import re
import shutil
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import pytest

import bgdebias
from bgdebias.evaluation.audits import read_audit
from bgdebias.testing import paint_scene, write_clip
from bgdebias.video import read_image
from helpers.browser import Browser, requires_chromium
from helpers.support import run_cli, run_training

HTML_INJECTION = "=a&<img src=x onerror=document.title='run'>$_"
ACTION_BY_CLASS = {HTML_INJECTION: "walk", "up": "climb"}
TRAINING_CAMERAS = range(12)


class AuditedModel(NamedTuple):
    directory: Path  # with the subdirectories `run` and `audit`
    exit_status: int


def write_videos(directory, cameras, tint_is_class, action_is_class):
    rng = np.random.default_rng(cameras[0])
    for camera in cameras:
        class_name, action = list(ACTION_BY_CLASS.items())[camera % 2]
        scene = paint_scene(camera)
        scene[..., camera % 2 if tint_is_class else camera // 2 % 2] |= 128
        scene[:16, :36] = 90  # Hide the foliage, which would be segmented with the actor and leak the tint.
        path = directory / class_name / f"site {camera} 5.31N/clip.mp4"
        write_clip(path, scene, [action if action_is_class else "drop"], rng)


def train_and_audit(directory, encoder, is_biased, test_clip_count):
    """In a biased dataset all actors do the same, and only the tint of the scene gives the class."""
    write_videos(directory / "train", TRAINING_CAMERAS, tint_is_class=is_biased, action_is_class=not is_biased)
    test_cameras = range(100, 100 + test_clip_count)
    write_videos(directory / "test", test_cameras, tint_is_class=True, action_is_class=not is_biased)
    config = bgdebias.prepare(directory / "train", directory / "prepared", encoder=encoder)
    checkpoint = run_training(config, directory / "run") / "task_0.pth"
    options = ["--data", directory / "test", "--out", directory / "audit", "--swaps", 3, "--max-reliance", 20]
    return AuditedModel(directory, run_cli("audit", config, checkpoint, *options))


@pytest.fixture(scope="module")
def biased_model(encoder, tmp_path_factory):
    # A verdict needs 20 clips with a swap comparison, which a clip lacks if all its scenes have the same class.
    return train_and_audit(tmp_path_factory.mktemp("biased"), encoder, is_biased=True, test_clip_count=30)


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser"), size=(1200, 1200)) as browser:
        yield browser


def test_audit_detects_planted_scene_bias(biased_model):
    audit = read_audit(biased_model.directory / "audit/audit.json")
    assert audit["probes"]["clip"]["accuracy"]["percent"] > 85
    assert audit["verdict"] == "follows the scene"
    assert audit["reliance"]["percent"] >= 90
    assert biased_model.exit_status == 3


def test_audit_passes_unbiased_model(encoder, tmp_path):
    exit_status = train_and_audit(tmp_path, encoder, is_biased=False, test_clip_count=22).exit_status
    audit = read_audit(tmp_path / "audit/audit.json")
    assert audit["probes"]["clip"]["accuracy"]["percent"] > 85
    assert audit["verdict"] == "watches the actor"
    assert audit["probes"]["still"]["accuracy"]["percent"] < 75
    assert exit_status == 0


@requires_chromium
@pytest.mark.parametrize("command", ["audit", "report"])
def test_page_is_self_contained_and_escapes_names(biased_model, browser, command, tmp_path):
    output_directory = biased_model.directory / command
    if command == "report":
        assert run_cli("report", biased_model.directory / "run", "--out", output_directory) == 0
        assert f"'{HTML_INJECTION}" in (output_directory / "classes.csv").read_text()
    browser.open_file(shutil.copy(output_directory / "index.html", tmp_path / "copy.html"))
    html = browser.page.content()
    assert "=a&amp;&lt;img src=x" in html
    assert "<title>run" not in html
    assert "5.31N" not in html
    urls = re.findall(r'<(?:img|script|link)\b[^>]*?(?:src|href)="([^"]*)', html)
    assert urls
    assert all(url.startswith("data:image/") for url in urls)
    browser.page.screenshot(path=tmp_path / "page.png")
    saturation = cv2.cvtColor(read_image(tmp_path / "page.png"), cv2.COLOR_RGB2HSV)[..., 1]
    assert (saturation > 100).mean() > 0.01  # The images were rendered.
