"""The video encoders against transformers' output, and encoders that are truncated to their first blocks."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers

from bgdebias import InputError
from bgdebias.models import HubEncoder
from bgdebias.models.encoders.architectures import ENCODER_FAMILIES
from bgdebias.models.encoders.huggingface import get_hidden_size, read_model_config
from bgdebias.models.preprocessing import normalize_imagenet
from helpers.tiny_encoders import (
    CUSTOM_STATISTICS,
    TINY_MODELS,
    VIT_CONFIG,
    WIDE_VJEPA_CONFIG,
    normalize_custom,
    save_tiny_model,
)

VIDEO_TYPES = [name for name, family in ENCODER_FAMILIES.items() if family.is_video]


@pytest.fixture(autouse=True)
def no_grad():
    with torch.no_grad():
        yield


def assert_tokens_match_patches(tokens, patches):
    """Assert that `tokens` holds the mean of `patches` `[N * time_steps, P, C]`, followed by `patches`."""
    torch.testing.assert_close(tokens[:, 1:], patches, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(tokens[:, 0], patches.mean(dim=1), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("count, size", [(2, 64), (6, 48), (4, 96)])
def test_vjepa_matches_transformers_at_any_length_and_size(count, size, tmp_path):
    name = save_tiny_model(tmp_path, "vjepa2", WIDE_VJEPA_CONFIG, preprocessor=None)
    (tmp_path / "video_preprocessor_config.json").write_text(json.dumps(CUSTOM_STATISTICS))
    frames = torch.randint(256, (2 * count, 3, size, size)).float()
    model = transformers.AutoModel.from_pretrained(name, crop_size=size)
    expected = model(normalize_custom(frames, clip_count=2), skip_predictor=True).last_hidden_state
    assert_tokens_match_patches(HubEncoder(name, count)(normalize_imagenet(frames)), expected.reshape(count, -1, 32))


@pytest.mark.parametrize("rows, columns", [(2, 4), (4, 3)])
def test_vjepa_treats_non_square_frame_as_crop_of_square_grid(rows, columns, tmp_path):
    name = save_tiny_model(tmp_path, "vjepa2", WIDE_VJEPA_CONFIG)
    frames = torch.randint(256, (4, 3, 64, 64)).float()
    model = transformers.AutoModel.from_pretrained(name).encoder
    position_ids = torch.tensor(
        [[16 * step + 4 * row + column for step in range(2) for row in range(rows) for column in range(columns)]]
    )
    tokens = model.embeddings(normalize_custom(frames, clip_count=1))[:, position_ids[0]]
    for block in model.layer:
        tokens = block(tokens, position_mask=position_ids)[0]
    corner = normalize_imagenet(frames[:, :, : 16 * rows, : 16 * columns])
    assert_tokens_match_patches(HubEncoder(name, 4)(corner), model.layernorm(tokens).reshape(2, -1, 32))


@pytest.mark.parametrize(
    "model_type, settings, steps",
    [
        ("videomae", {}, 2),
        ("videomae", dict(use_mean_pooling=False), 2),
        ("timesformer", {}, 4),
        ("timesformer", dict(attention_type="joint_space_time"), 4),
        ("timesformer", dict(attention_type="space_only"), 4),
    ],
)
def test_fixed_size_encoder_matches_transformers_per_time_step(model_type, settings, steps, tmp_path):
    name = save_tiny_model(tmp_path, model_type, dict(VIT_CONFIG, num_frames=4, **settings))
    frames = torch.randint(256, (8, 3, 64, 64)).float()
    encoder = HubEncoder(name, 4)
    tokens = encoder(normalize_imagenet(frames))
    assert tokens.shape == (2 * steps, 1 + 16, 8)

    expected = transformers.AutoModel.from_pretrained(name)(normalize_custom(frames, clip_count=2)).last_hidden_state
    if model_type == "timesformer":
        expected = expected[:, 1:]
    assert tokens[:, 1:].flatten().sort().values == pytest.approx(expected.flatten().sort().values, abs=1e-4)

    # Changing one patch of the second clip's last frame changes that patch's token in the last time step most.
    frames[7, :, 16:32, 32:48] = 2000
    change = (encoder(normalize_imagenet(frames)) - tokens)[:, 1:].norm(dim=2)
    assert divmod(int(change.argmax()), 16) == (2 * steps - 1, 4 * 1 + 2)


@pytest.mark.parametrize("model_type", ["videomae", "timesformer"])
def test_fixed_size_encoder_resamples_and_resizes_input(model_type, tmp_path):
    name = save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0])
    frames = torch.randn(4, 3, 30, 50)
    resampled = F.interpolate(frames, (64, 64), mode="bicubic").repeat_interleave(2, dim=0)
    expected = HubEncoder(name, 8)(resampled).unflatten(0, (-1, 2)).mean(dim=1)
    encoder = HubEncoder(name, 4)
    torch.testing.assert_close(encoder(frames), expected, rtol=1e-4, atol=1e-4)
    assert encoder.get_patch_grid(30, 50) == (4, 4)

    longer = HubEncoder(name, 16)
    assert longer(torch.randn(16, 3, 30, 50)).shape == (longer.time_step_count, 1 + 16, 8)


@pytest.mark.parametrize("model_type", VIDEO_TYPES)
def test_video_encoder_rebuilds_from_state_dict_and_rejects_partial_clip(model_type, tmp_path):
    encoder = HubEncoder(save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0]))
    assert not [name for name in encoder.state_dict() if "predictor" in name]
    rebuilt = HubEncoder("absent", architecture=encoder.architecture)
    rebuilt.load_state_dict(encoder.state_dict())
    frames = torch.randn(8, 3, 30, 50)
    torch.testing.assert_close(rebuilt(frames), encoder(frames))
    with pytest.raises(InputError, match="set to clips of 8 frames, but got 6"):
        encoder(frames[:6])


@pytest.mark.parametrize("model_type", ["vjepa2", "videomae"])
def test_video_encoder_rejects_frame_count_not_multiple_of_tubelet(model_type, tmp_path):
    with pytest.raises(InputError, match=r"takes clips of 2, 4, 6, \.\.\. frames, and not of 7"):
        HubEncoder(save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0]), frames=7)


@pytest.mark.parametrize("model_type", ["clip", "dinov2", "resnet", "vjepa2"])
def test_hidden_size_is_read_without_weights(model_type, tmp_path):
    encoder = HubEncoder(save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0]))
    (tmp_path / "model.safetensors").unlink()
    hidden_size = get_hidden_size(read_model_config(str(tmp_path)))
    assert hidden_size == encoder.width == encoder(torch.zeros(8, 3, 32, 32)).shape[2]


@pytest.mark.parametrize("model_type", ["clip_vision_model", "dinov2", "vit", *VIDEO_TYPES])
def test_truncated_encoder_runs_and_stores_only_first_blocks(model_type, tmp_path):
    settings = TINY_MODELS[model_type][0]
    truncated = HubEncoder(
        save_tiny_model(tmp_path / "deep", model_type, dict(settings, num_hidden_layers=3)), layers=2
    )
    shallow = HubEncoder(save_tiny_model(tmp_path / "shallow", model_type, dict(settings, num_hidden_layers=2)))
    shallow.load_state_dict(truncated.state_dict())  # It is strict.
    frames = torch.randn(8, 3, 32, 32)
    torch.testing.assert_close(truncated(frames), shallow(frames))

    rebuilt = HubEncoder(truncated.name, architecture=truncated.architecture, layers=2)
    rebuilt.init_weights()
    torch.testing.assert_close(rebuilt(frames), truncated(frames))


@pytest.mark.parametrize(
    "model_type, layers, message",
    [("resnet", 1, "is not a transformer"), ("dinov2", 2, "from 1 to 1; got 2"), ("dinov2", 0, "from 1 to 1; got 0")],
)
def test_encoder_rejects_invalid_layers(model_type, layers, message, tmp_path):
    with pytest.raises(InputError, match=message):
        HubEncoder(save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0]), layers=layers)


def test_encoder_rejects_architecture_unknown_to_transformers():
    with pytest.raises(InputError, match="Upgrade transformers"):
        HubEncoder("absent", architecture=json.dumps(dict(model_type="of_the_future")))
