"""Encoders that were stored under transformers 4 load under version 5, and the reverse."""

import pytest
import safetensors.torch
import torch

from bgdebias import InputError
from bgdebias.models import HubEncoder
from bgdebias.models.encoders.huggingface import convert_tensor_layout
from bgdebias.models.weights import load_state_dict_strict
from helpers.tiny_encoders import VIT_CONFIG, save_tiny_model


def read_stored_tensors(directory, major_version):
    """Return the model's tensors under the names that `HubEncoder` stores with transformers 4.53 or 5.27."""
    tensors = {}
    for name, tensor in safetensors.torch.load_file(directory / "model.safetensors").items():
        name = name.removeprefix("vision_model.")
        if major_version == 4:
            tensors[f"vision_model.{name}" if directory.name.endswith("vision_model") else name] = tensor
        elif "weights_in" in name:
            tensors[name.replace("weights_in", "gate_proj")] = tensor[: len(tensor) // 2]
            tensors[name.replace("weights_in", "up_proj")] = tensor[len(tensor) // 2 :]
        else:
            tensors[name] = tensor
    return {f"backbone.published.{name}": tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("major_version", [4, 5])
@pytest.mark.parametrize(
    "model_type, settings",
    [
        ("clip_vision_model", VIT_CONFIG),
        ("siglip_vision_model", VIT_CONFIG),
        ("dinov2", dict(VIT_CONFIG, use_swiglu_ffn=True)),
        ("dinov2_with_registers", dict(VIT_CONFIG, use_swiglu_ffn=True)),
    ],
)
@torch.no_grad()
def test_stored_encoder_gives_the_same_tokens_under_either_version(model_type, settings, major_version, tmp_path):
    original = HubEncoder(save_tiny_model(tmp_path / model_type, model_type, settings))
    state = read_stored_tensors(tmp_path / model_type, major_version)
    state["backbone.pixel_statistics"] = original.pixel_statistics
    frames = torch.randn(2, 3, 32, 32)
    for load_state in (
        lambda model: load_state_dict_strict(model, state, "model.pth"),
        lambda model: model.load_state_dict(state),
    ):
        model = torch.nn.ModuleDict(dict(backbone=HubEncoder("absent", architecture=original.architecture)))
        load_state(model)
        assert torch.equal(model["backbone"](frames), original(frames))

    del state[next(name for name in state if ".mlp." in name)]
    with pytest.raises(InputError, match="does not fit"):
        load_state_dict_strict(model, state, "model.pth")


def test_layout_conversion_works_in_both_directions():
    version_4 = {"vision_model.head.bias": torch.ones(1), "layer.0.mlp.weights_in.bias": torch.arange(4)}
    version_5 = {
        "head.bias": torch.ones(1),
        "layer.0.mlp.gate_proj.bias": torch.tensor([0, 1]),
        "layer.0.mlp.up_proj.bias": torch.tensor([2, 3]),
    }
    torch.testing.assert_close(convert_tensor_layout(version_4, version_5.keys()), version_5)
    torch.testing.assert_close(convert_tensor_layout(version_5, version_4.keys()), version_4)
