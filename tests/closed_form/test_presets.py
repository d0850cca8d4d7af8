"""The architecture of the preset `standard`, with tiny random V-JEPA 2, DINOv2 and X-CLIP models."""

import json
import re
import shutil

import numpy as np
import pytest
import torch
from mmaction.apis import MMAction2Inferencer, inference_recognizer, init_recognizer
from mmengine import Config
from mmengine.dataset import pseudo_collate

import bgdebias
from bgdebias import Classifier
from bgdebias.auditing.gradcam import compute_gradcam
from bgdebias.closed_form import ActorRecognizer, presets
from bgdebias.closed_form.training import build_model
from bgdebias.localization.key_frames import LOCALIZER_ENCODER
from bgdebias.testing import write_class_directories
from helpers.support import CONFIGS, ROOT, SimulatedCrash, assert_same_run, inject_crash, run_cli, run_training
from helpers.tiny_encoders import CLASSES, make_float_copy, patch_scene_encoder, perturb_weights


@pytest.fixture
def clip(two_encoders):
    return min(two_encoders.rglob("videos/walk/*/*.MP4"))


@pytest.fixture
def scores(two_encoders, clip):
    (prediction,) = Classifier(two_encoders / "model.pth").predict([clip])
    return list(prediction.scores.values())


def test_suite_rejects_loading_standard_preset():
    with pytest.raises(pytest.fail.Exception, match="would load facebook/vjepa2"):
        build_model(presets.make_model_settings(presets.STANDARD, class_count=2, multi_label=False))


def test_base_config_and_presets_have_the_encoder_of_the_localizer(pretrained_localizer):
    assert Config.fromfile(CONFIGS / "_base_/encoder.py").model.localizer_encoder == LOCALIZER_ENCODER
    for preset in presets.PRESETS.values():
        settings = presets.make_model_settings(preset, class_count=2, multi_label=False)
        assert settings["localizer_encoder"] == LOCALIZER_ENCODER


def test_standard_model_predicts_without_its_encoder_directories(standard_model, tmp_path):
    """Five clips of one camera are enough references, so the localizer's encoder runs too."""
    classifier = Classifier(standard_model)
    assert classifier.model.semantic_encoder.model_type == "xclip"
    assert classifier.model.neck.blocks["semantics"] == 8
    assert standard_model.parent.name not in standard_model.with_suffix(".py").read_text() + str(classifier.config)
    videos = sorted(write_class_directories(tmp_path, [20], ["walk"], seed=1, clip_count=5).rglob("*.MP4"))
    assert [prediction.labels for prediction in classifier.predict(videos)] == [["walk"]] * 5


def test_semantic_encoder_determines_only_its_feature_block(standard_model, clip):
    classifier = Classifier(standard_model)
    model, sample = classifier.model, classifier.pipeline(dict(filename=str(clip), start_index=0))

    @torch.no_grad()
    def compute_blocks():
        features = model.compute_batch_features(pseudo_collate([sample]))[0]
        return dict(zip(model.neck.blocks, features.split(list(model.neck.blocks.values())), strict=True))

    original_blocks = compute_blocks()
    model.semantic_encoder = make_float_copy(model.semantic_encoder)
    perturb_weights(model.semantic_encoder)
    assert [name for name, block in compute_blocks().items() if not block.equal(original_blocks[name])] == ["semantics"]


def test_gradcam_of_standard_model_shows_actor_crop(standard_model, clip):
    classifier = Classifier(standard_model)
    gradcam = compute_gradcam(classifier.model, classifier.pipeline(dict(filename=str(clip), start_index=0)))
    assert classifier.label_names[gradcam.predicted_label] == "walk"
    assert gradcam.heatmap.shape == gradcam.frame.shape == (96, 96, 3)
    assert np.ptp(gradcam.heatmap, axis=2).any()


def test_checkpoint_contains_both_encoders_without_their_paths(two_encoders, clip):
    classifier = Classifier(two_encoders / "model.pth")
    assert classifier.model.backbone.classifier.out_features == 5
    assert classifier.model.scene_encoder.model_type == "dinov2"
    assert next(classifier.predict([clip])).labels == ["walk"]
    assert two_encoders.name not in (two_encoders / "model.py").read_text()
    assert two_encoders.name not in str(classifier.config)


def test_mmaction_inference_matches_classifier(two_encoders, clip, scores):
    files = str(two_encoders / "model.py"), str(two_encoders / "model.pth")
    result = inference_recognizer(init_recognizer(*files, "cpu"), str(clip))
    assert result.pred_score.tolist() == pytest.approx(scores, rel=1e-3)
    assert MMAction2Inferencer(*files)(str(clip))["predictions"][0]["rec_scores"][0] == pytest.approx(scores, rel=1e-3)


def test_onnx_export_matches_classifier(two_encoders, clip, scores, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(two_encoders / "model.pth", "model.pth")
    shutil.copy(clip, "clip.mp4")
    documented_code = re.search(
        r"## Export.*?```python\n(.*?)```", (ROOT / "docs/reference.md").read_text(), re.DOTALL
    )[1]
    exec(documented_code, namespace := {})
    assert np.log(namespace["scores"][0]) == pytest.approx(np.log(scores), abs=0.1)  # The graph is in float, not int8.


@pytest.mark.parametrize("label", ["walk", "blank"])
def test_gradcam_shows_actor_crop(two_encoders, label):
    classifier = Classifier(two_encoders / "model.pth")
    video = min(two_encoders.rglob(f"videos/{label}/*/*.MP4"))
    gradcam = compute_gradcam(classifier.model, classifier.pipeline(dict(filename=str(video), start_index=0)))
    assert classifier.label_names[gradcam.predicted_label] == label
    assert gradcam.heatmap.shape == gradcam.frame.shape == (96, 96, 3)
    assert np.ptp(gradcam.heatmap, axis=2).any()  # Only the heatmap adds color to the gray frame.


def test_learn_and_audit_need_only_the_checkpoint(two_encoders, tmp_path):
    training_videos = write_class_directories(tmp_path / "season", range(3), ["drop"])
    learned = bgdebias.learn(two_encoders / "model.pth", training_videos, tmp_path / "next.pth")
    assert learned.classes == [*sorted(CLASSES), "drop"]
    test_videos = write_class_directories(tmp_path / "new", [20], ["drop", "walk"], seed=1)
    assert run_cli("audit", tmp_path / "next.pth", test_videos, "--out", tmp_path / "audit") == 0
    assert json.loads((tmp_path / "audit/audit.json").read_text())["probes"]["clip"]["accuracy"]["percent"] == 100


def test_incremental_run_resumes_after_crash(two_encoders, video_encoder, encoder, tmp_path, monkeypatch):
    with patch_scene_encoder(encoder):
        bgdebias.prepare(two_encoders / "videos", tmp_path, encoder=video_encoder)
    config = tmp_path / "incremental.py"
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, ActorRecognizer, "fit", 2)
        run_training(config, tmp_path / "resumed")
    assert_same_run(run_training(config, tmp_path / "resumed", "--resume"), run_training(config, tmp_path / "unbroken"))
    assert Classifier(tmp_path / "resumed/task_1.pth").classes == sorted(CLASSES)
