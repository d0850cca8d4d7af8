"""A V-JEPA 2 that is fine-tuned for action classification keeps its pooler and its classifier."""

import json

import pytest
import safetensors.torch
import torch
import transformers

from bgdebias import InputError
from bgdebias.models import HubEncoder
from bgdebias.models.encoders.huggingface import read_model_config
from bgdebias.models.preprocessing import normalize_imagenet
from helpers.tiny_encoders import (
    CUSTOM_STATISTICS,
    WIDE_VJEPA_CONFIG,
    compute_relative_error,
    make_float_copy,
    normalize_custom,
    perturb_weights,
    save_tiny_model,
)


@pytest.fixture
def name(tmp_path):
    model = transformers.VJEPA2ForVideoClassification(
        transformers.AutoConfig.for_model("vjepa2", **WIDE_VJEPA_CONFIG, num_labels=5)
    )
    perturb_weights(model)
    model.save_pretrained(tmp_path)
    (tmp_path / "video_preprocessor_config.json").write_text(json.dumps(CUSTOM_STATISTICS))
    with torch.no_grad():
        yield str(tmp_path)


@pytest.mark.parametrize("frame_count", [2, 6])
def test_pooled_tokens_give_transformers_logits(name, frame_count):
    frames = torch.randint(256, (2 * frame_count, 3, 64, 64)).float()
    logits = transformers.VJEPA2ForVideoClassification.from_pretrained(name)(
        normalize_custom(frames, clip_count=2)
    ).logits
    encoder = HubEncoder(name, frames=6)
    scores = encoder.classifier(encoder(normalize_imagenet(frames), frames=frame_count)[:, 0])
    torch.testing.assert_close(scores, logits.repeat_interleave(frame_count // 2, dim=0), rtol=1e-4, atol=1e-4)
    assert encoder.classifier.out_features == read_model_config(name).num_labels == 5


@pytest.mark.parametrize("frame_count", [2, 4])
def test_pooler_runs_in_int8_and_rebuilds_from_state_dict(name, frame_count, tmp_path):
    fast, frames = HubEncoder(name, 4, fast=True), torch.randn(16, 3, 48, 80)
    tokens, expected = fast(frames, frame_count), make_float_copy(fast)(frames, frame_count)
    assert len(fast._int8_blocks) == 2
    assert compute_relative_error(tokens, expected) < 0.05
    assert (tokens - expected)[:, 0].norm() < 0.05 * expected[:, 0].norm()
    assert fast.classifier.weight.dtype == torch.float32

    published = safetensors.torch.load_file(tmp_path / "model.safetensors")
    expected_keys = {f"published.{key}" for key in published if "predictor" not in key}
    assert set(fast.state_dict()) == {*expected_keys, "pixel_statistics"}
    rebuilt = HubEncoder("absent", 4, fast.architecture, fast=True)
    rebuilt.load_state_dict(fast.state_dict())
    assert torch.equal(rebuilt(frames, frame_count), tokens)


def test_truncated_encoder_drops_pooler(name):
    encoder = HubEncoder(name, 2, layers=1, fast=True)
    tokens = encoder(torch.randn(2, 3, 32, 32))
    torch.testing.assert_close(tokens[:, 0], tokens[:, 1:].mean(dim=1))
    assert encoder.classifier is None
    assert not [key for key in encoder.state_dict() if "pooler" in key]


def test_base_vjepa_has_no_classifier_and_validates_frame_count(tmp_path):
    encoder = HubEncoder(save_tiny_model(tmp_path, "vjepa2", WIDE_VJEPA_CONFIG))
    assert encoder.classifier is None
    with pytest.raises(InputError, match="and not of 3"):
        encoder(torch.zeros(3, 3, 32, 32), frames=3)


def test_encoder_rejects_missing_pooler_tensor(name, tmp_path):
    weights = safetensors.torch.load((tmp_path / "model.safetensors").read_bytes())
    del weights["pooler.query_tokens"]
    safetensors.torch.save_file(weights, tmp_path / "model.safetensors", metadata=dict(format="pt"))
    with pytest.raises(InputError, match=r"such as pooler\.query_tokens"):
        HubEncoder(name)
