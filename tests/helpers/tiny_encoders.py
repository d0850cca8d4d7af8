"""Tiny Hugging Face models with random weights, and fixtures that substitute them for the presets' encoders."""

import json
import shutil
from unittest import mock

import pytest
import torch
import transformers

import bgdebias
from bgdebias.closed_form import presets
from bgdebias.models import HubEncoder
from bgdebias.testing import write_class_directories
from helpers.patches import make_localizer_config

CLASSES = ["walk", "climb", "blank"]

TRANSFORMER_CONFIG = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
VIT_CONFIG = dict(TRANSFORMER_CONFIG, image_size=64, patch_size=16)
TEXT_CONFIG = dict(TRANSFORMER_CONFIG, vocab_size=4, bos_token_id=0, eos_token_id=1, pad_token_id=2)
XCLIP_MIT_CONFIG = dict(mit_hidden_size=8, mit_intermediate_size=8, mit_num_attention_heads=1)
CNN_CONFIG = dict(hidden_sizes=[8, 8, 8], depths=[1, 1, 1])
VJEPA_PREDICTOR_CONFIG = dict(pred_hidden_size=12, pred_num_hidden_layers=1, pred_num_attention_heads=1)
VJEPA_CONFIG = dict(VJEPA_PREDICTOR_CONFIG, hidden_size=12, num_hidden_layers=1, num_attention_heads=1, crop_size=64)
# Two heads of 16 channels. Each has 4 rotary channels for each of time, row and column, and 4 without rotation.
WIDE_VJEPA_CONFIG = dict(
    VJEPA_CONFIG, hidden_size=32, num_attention_heads=2, num_hidden_layers=2, initializer_range=0.2
)
# For each model type: a config with 16-pixel patches, and the number of tokens that precede the patch tokens.
TINY_MODELS = {
    "clip": (dict(text_config=TEXT_CONFIG, vision_config=VIT_CONFIG), 1),
    "clip_vision_model": (VIT_CONFIG, 1),
    "convnext": (dict(CNN_CONFIG, num_stages=3), 0),
    "convnextv2": (dict(CNN_CONFIG, num_stages=3), 0),
    "deit": (VIT_CONFIG, 2),
    "dinov2": (VIT_CONFIG, 1),
    "dinov2_with_registers": (dict(VIT_CONFIG, num_register_tokens=4), 5),
    "dinov3_vit": (dict(VIT_CONFIG, num_register_tokens=4), 5),
    "resnet": (dict(CNN_CONFIG, embedding_size=8), 0),
    "siglip": (dict(text_config=TEXT_CONFIG, vision_config=VIT_CONFIG), 0),
    "siglip_vision_model": (VIT_CONFIG, 0),
    "timesformer": (dict(VIT_CONFIG, num_frames=8), 1),
    "videomae": (dict(VIT_CONFIG, num_frames=8), 0),
    "vit": (VIT_CONFIG, 1),
    "vit_mae": (VIT_CONFIG, 1),
    "vjepa2": (VJEPA_CONFIG, 0),
    "xclip": (
        dict(
            text_config=TEXT_CONFIG,
            vision_config=VIT_CONFIG | XCLIP_MIT_CONFIG,
            projection_dim=8,
            prompt_num_attention_heads=1,
        ),
        1,
    ),
}
CUSTOM_STATISTICS = dict(image_mean=[0.3, 0.5, 0.6], image_std=[0.4, 0.2, 0.3])


def perturb_weights(model):
    """Add noise to every parameter, including the norms', so that a skipped norm changes the output."""
    for weight in model.parameters():
        weight.data += torch.randn_like(weight) * (0.3 if weight.ndim == 1 else 0.02)


def save_tiny_model(directory, model_type, settings, preprocessor=CUSTOM_STATISTICS):
    """Save a random model with its `preprocessor` config, and return its name for `HubEncoder`."""
    if model_type not in transformers.CONFIG_MAPPING:
        pytest.skip(f"this transformers has no {model_type}")
    model = transformers.AutoModel.from_config(transformers.AutoConfig.for_model(model_type, **settings))
    perturb_weights(model)
    model.save_pretrained(directory)
    if preprocessor:
        (directory / "preprocessor_config.json").write_text(json.dumps(preprocessor))
    return str(directory)


def normalize_custom(frames, clip_count):
    """Normalize `frames` `[N * T, 3, H, W]` of 0 to 255 by `CUSTOM_STATISTICS`, and return `[N, T, 3, H, W]`."""
    mean, std = torch.tensor([CUSTOM_STATISTICS["image_mean"], CUSTOM_STATISTICS["image_std"]])[:, :, None, None]
    return ((frames / 255 - mean) / std).unflatten(0, (clip_count, -1))


def make_float_copy(encoder):
    """Return a `HubEncoder` with the weights of `encoder` and `fast=False`."""
    float_encoder = HubEncoder("absent", encoder.frames, encoder.architecture, encoder.layers)
    float_encoder.load_state_dict(encoder.state_dict())
    return float_encoder.requires_grad_(False)


def compute_relative_error(tokens, expected):
    """Return the norm of the error, relative to the norm of the mean-centered `expected` tokens."""
    return float((tokens - expected).norm() / (expected - expected.mean(dim=(0, 1))).norm())


def patch_scene_encoder(encoder, width=16):
    """Return a context manager in which the model `encoder` replaces DINOv2-small."""
    return mock.patch.object(presets, "SMALL", presets.SMALL._replace(name=str(encoder), width=width))


def make_tiny_video_encoder(directory):
    """Save a random V-JEPA 2 with 12 channels, a pooler and 5 classes, and return its name."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model("vjepa2", **VJEPA_CONFIG, num_labels=5)
    transformers.VJEPA2ForVideoClassification(config).save_pretrained(directory)
    (directory / "video_preprocessor_config.json").write_text(json.dumps(CUSTOM_STATISTICS))
    return str(directory)


def patch_standard_preset(video_encoder, scene_encoder, semantic_encoder, scene_width=16):
    """Return a context manager in which tiny models replace the three encoders of the preset `standard`."""
    tiny_preset = presets.STANDARD._replace(
        name=str(video_encoder),
        width=VJEPA_CONFIG["hidden_size"],
        scene=presets.SMALL._replace(name=str(scene_encoder), width=scene_width),
        semantics=presets.SEMANTIC._replace(name=str(semantic_encoder), width=VIT_CONFIG["hidden_size"]),
    )
    return mock.patch.dict(presets.PRESETS, standard=tiny_preset)


def make_tiny_semantic_encoder(directory):
    """Save a random X-CLIP with 8 channels, and return its name."""
    torch.manual_seed(0)
    return save_tiny_model(directory, "xclip", TINY_MODELS["xclip"][0])


@pytest.fixture(scope="session")
def video_encoder(tmp_path_factory):
    return make_tiny_video_encoder(tmp_path_factory.mktemp("video encoder"))


@pytest.fixture(scope="session")
def two_encoders(environment, video_encoder, encoder, tmp_path_factory):
    """A directory with `videos` from four cameras, and the `model.pth` fitted on them. Its encoders are deleted."""
    directory = tmp_path_factory.mktemp("two encoders")
    write_class_directories(directory / "videos", range(4), CLASSES)
    actor_encoder = shutil.copytree(video_encoder, directory / "encoders/actor")
    with patch_scene_encoder(shutil.copytree(encoder, directory / "encoders/scene")):
        bgdebias.fit(directory / "videos", directory / "model.pth", encoder=str(actor_encoder))
    shutil.rmtree(directory / "encoders")
    return directory


@pytest.fixture(scope="session")
def standard_model(two_encoders, video_encoder, encoder, tmp_path_factory):
    """The path of a tiny model of the preset `standard`, fitted on the same videos. All its encoders are deleted."""
    directory = tmp_path_factory.mktemp("standard model")
    actor_encoder = shutil.copytree(video_encoder, directory / "encoders/actor")
    scene_encoder = shutil.copytree(encoder, directory / "encoders/scene")
    with (
        patch_standard_preset(actor_encoder, scene_encoder, make_tiny_semantic_encoder(directory / "encoders/xclip")),
        mock.patch.object(presets, "LOCALIZER_ENCODER", make_localizer_config(scene_encoder)),
    ):
        bgdebias.fit(two_encoders / "videos", directory / "model.pth", preset="standard")
    shutil.rmtree(directory / "encoders")
    return directory / "model.pth"
