"""A float16 overflow is recomputed in float32, and NaN or infinite features are never cached or scored."""

import math
import re
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import pytest
import torch

import bgdebias
from bgdebias import Classifier, InputError
from bgdebias.data import Clip
from bgdebias.models import HubEncoder
from bgdebias.models.encoders.quantization import HalfLinear
from bgdebias.testing import write_class_directories
from helpers import mock_cuda
from helpers.processes import FORKSERVER_CONTEXT
from helpers.tiny_encoders import VIT_CONFIG, save_tiny_model


@torch.no_grad()
def compute_tokens(name, frames, device, weight_scale):
    """Return the tokens of a fast encoder whose MLP weights are scaled, and whether it still uses float16."""
    torch.set_num_threads(1)
    encoder = HubEncoder(name, fast=True)
    for parameter_name, weight in encoder.named_parameters():
        if re.search(r"mlp\..*weight", parameter_name):
            weight *= weight_scale
    tokens = encoder.to(device)(frames.to(device)).cpu().numpy()
    return tokens, all(layer.uses_float16 for layer in encoder.modules() if isinstance(layer, HalfLinear))


@pytest.mark.skipif(not mock_cuda.IS_SUPPORTED, reason="this torch cannot add a device from Python")
def test_encoder_switches_to_float32_on_a_gpu_only_if_float16_overflows(tmp_path):
    name, frames = save_tiny_model(tmp_path, "dinov3_vit", VIT_CONFIG), torch.randn(2, 3, 32, 32)
    with ProcessPoolExecutor(1, FORKSERVER_CONTEXT, initializer=mock_cuda.install_device) as process:
        for weight_scale, expects_float16 in ((1, True), (20_000, False)):
            tokens, uses_float16 = process.submit(
                compute_tokens, name, frames, mock_cuda.DEVICE_NAME, weight_scale
            ).result()
            assert uses_float16 == expects_float16
            np.testing.assert_allclose(tokens, compute_tokens(name, frames, "cpu", weight_scale)[0], atol=0.01)


@pytest.fixture(scope="module")
def checkpoint_path(environment, encoder, tmp_path_factory):
    directory = tmp_path_factory.mktemp("non-finite")
    bgdebias.fit(
        write_class_directories(directory / "videos", range(2), ["walk", "climb"]),
        directory / "model.pth",
        encoder=encoder,
    )
    return directory / "model.pth"


@pytest.fixture
def video_path(tmp_path):
    return next(write_class_directories(tmp_path, [5], ["walk"]).rglob("*.MP4"))


@pytest.mark.parametrize("value", [math.nan, math.inf])
def test_non_finite_features_are_rejected_and_not_cached(checkpoint_path, video_path, value):
    classifier = Classifier(checkpoint_path)
    classifier.model.neck.register_forward_hook(
        lambda module, inputs, features: features.index_fill(1, torch.tensor(0), value)
    )
    with pytest.raises(InputError, match=re.escape(f"features for {video_path} contain NaN or infinite")):
        list(classifier.predict([video_path]))
    assert classifier.reader.get_cache_entry(Clip(str(video_path))).read() is None


def test_non_finite_cache_entry_is_recomputed(checkpoint_path, video_path):
    classifier = Classifier(checkpoint_path)
    (expected,) = classifier.predict([video_path])
    entry = classifier.reader.get_cache_entry(Clip(str(video_path)))
    features = entry.read()
    entry.store(np.full(len(features) // 4, np.nan, np.float32).tobytes())
    assert list(classifier.predict([video_path])) == [expected]
    assert entry.read() == features


def test_model_with_nan_weights_gives_no_prediction(checkpoint_path, video_path):
    classifier = Classifier(checkpoint_path)
    classifier.model.cls_head.weight.fill_(math.nan)
    with pytest.raises(InputError, match=r"scores for .* contain NaN"):
        list(classifier.predict([video_path]))
