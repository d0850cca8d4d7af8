"""Each family of image encoders against transformers' output, and the rejection of unsupported models.

The video models are in test_video_encoders.py.
"""

import json

import numpy as np
import pytest
import torch
import transformers
from mmaction.models import ActionDataPreprocessor

import bgdebias
from bgdebias import InputError
from bgdebias.auditing import gradcam
from bgdebias.models import HubEncoder
from bgdebias.models.encoders import extract_tokens_v1
from bgdebias.models.encoders.architectures import ENCODER_FAMILIES
from bgdebias.models.encoders.huggingface import DEFAULT_ENCODER, read_pixel_statistics
from bgdebias.models.preprocessing import normalize_imagenet
from bgdebias.testing import write_class_directories
from helpers.support import load_saved_file, run_cli, run_training
from helpers.tiny_encoders import (
    CUSTOM_STATISTICS,
    TEXT_CONFIG,
    TINY_MODELS,
    TRANSFORMER_CONFIG,
    VIT_CONFIG,
    save_tiny_model,
)


def compute_reference_tokens(directory, model_type, frames):
    """Return the global features and the patch tokens, computed with transformers only."""
    from transformers.image_transforms import normalize, rescale

    images = [rescale(frame.numpy(), 1 / 255) for frame in frames]
    pixels = torch.tensor(
        np.stack(
            [normalize(image, CUSTOM_STATISTICS["image_mean"], CUSTOM_STATISTICS["image_std"]) for image in images]
        )
    )
    model = transformers.AutoModel.from_pretrained(
        directory, **(dict(mask_ratio=0.0) if model_type == "vit_mae" else {})
    )
    model = getattr(model, "vision_model", model).eval()
    if "conv" in model_type or model_type == "resnet":
        output = model(pixels)
        return output.pooler_output.flatten(1), output.last_hidden_state.permute(0, 2, 3, 1).flatten(1, 2)
    output = model(pixels) if "dino" in model_type else model(pixels, interpolate_pos_encoding=True)
    patches = output.last_hidden_state[:, TINY_MODELS[model_type][1] :]
    if model_type == "vit_mae":  # MAE shuffles the patches, and returns the inverse permutation.
        patches = torch.take_along_dim(patches, output.ids_restore[:, :, None], dim=1)
    if "clip" in model_type:
        patches = model.post_layernorm(patches)
    if model_type in ("vit", "deit", "vit_mae"):  # Their classifiers read the first token, and no pooler.
        return output.last_hidden_state[:, 0], patches
    return output.pooler_output, patches


@pytest.mark.parametrize("model_type", [name for name, family in ENCODER_FAMILIES.items() if not family.is_video])
@torch.no_grad()
def test_image_encoder_matches_transformers_and_rebuilds_from_state_dict(model_type, tmp_path):
    encoder = HubEncoder(save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0]))
    frames = torch.randint(256, (8, 3, 32, 80)).float()
    global_features, patches = compute_reference_tokens(tmp_path, model_type, frames)
    tokens = encoder(normalize_imagenet(frames))
    assert tokens.shape == (8, 1 + 2 * 5, 8)
    torch.testing.assert_close(tokens[:, 0], global_features, rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(tokens[:, 1:], patches, rtol=1e-4, atol=1e-4)

    rebuilt = HubEncoder("absent", architecture=encoder.architecture)
    rebuilt.load_state_dict(encoder.state_dict())
    torch.testing.assert_close(rebuilt(normalize_imagenet(frames)), tokens)
    assert encoder(torch.zeros(8, 3, 126, 168)).shape == (8, 1 + 8 * 10, 8)


@pytest.mark.parametrize(
    "model_type, settings, grid",
    [
        ("clip_vision_model", dict(VIT_CONFIG, patch_size=32), (4, 5)),
        ("vit", VIT_CONFIG, (8, 10)),
        ("convnext", dict(hidden_sizes=[8] * 4, depths=[1] * 4), (4, 5)),
    ],
)
@torch.no_grad()
def test_edge_patches_cover_frame_borders(model_type, settings, grid, tmp_path):
    encoder = HubEncoder(save_tiny_model(tmp_path, model_type, settings))
    frames = torch.randn(1, 3, 126, 168).repeat(3, 1, 1, 1)
    frames[1, :, -2:] += 5
    frames[2, :, :, -2:] += 5
    tokens = encoder(frames)
    unchanged, bottom, right = tokens[:, 1:].unflatten(1, grid)
    assert (bottom - unchanged).norm(dim=2).sum(dim=1).argmax() == grid[0] - 1
    assert (right - unchanged).norm(dim=2).sum(dim=0).argmax() == grid[1] - 1
    assert (
        gradcam._get_patch_grid(encoder, tokens.shape[1], 126, 168) == grid
    )  # The audit's Grad-CAM uses the same grid.


@torch.no_grad()
def test_default_encoder_matches_format_1_tokens_exactly():
    encoder, frames = HubEncoder(DEFAULT_ENCODER), torch.randn(1, 3, 126, 168)
    assert encoder.pixel_statistics is not None
    assert torch.equal(encoder(frames), extract_tokens_v1(encoder.encoder, frames))


@pytest.mark.parametrize("normalization", [dict(mean=[10, 20, 30], std=[70, 80, 90]), {}])
@torch.no_grad()
def test_encoder_output_is_independent_of_input_normalization(normalization, tmp_path):
    encoder, frames = (
        HubEncoder(save_tiny_model(tmp_path, "vit", VIT_CONFIG)),
        torch.randint(256, (2, 3, 32, 32)).float(),
    )
    expected = encoder(normalize_imagenet(frames))
    preprocessor = ActionDataPreprocessor(**normalization)
    encoder.set_input_normalization(preprocessor)
    (clip,), _ = preprocessor.preprocess([frames], None)
    torch.testing.assert_close(encoder(clip), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(
    "settings, mean, std",
    [
        (None, 51, 102),
        (dict(image_mean=0.5, image_std=0.2), 127.5, 51),
        (dict(CUSTOM_STATISTICS, do_normalize=False), 0, 255),
        (dict(image_mean=[100] * 3, image_std=[50] * 3, do_rescale=False), 100, 50),
        (dict(image_mean=1, image_std=1, rescale_factor=1 / 127.5), 127.5, 127.5),
    ],
)
def test_read_pixel_statistics_supports_each_config_form(settings, mean, std, tmp_path):
    if settings:
        (tmp_path / "preprocessor_config.json").write_text(json.dumps(settings))
    statistics = read_pixel_statistics(str(tmp_path), ((0.2,) * 3, (0.4,) * 3))
    assert statistics.tolist() == [[mean] * 3, [std] * 3]


@pytest.mark.parametrize(
    "model_type, settings, preprocessor, message",
    [
        ("vivit", dict(VIT_CONFIG, num_frames=4), CUSTOM_STATISTICS, "type 'vivit', which bgdebias cannot use"),
        ("swin", dict(embed_dim=8, depths=[1], num_heads=[1]), CUSTOM_STATISTICS, "type 'swin'"),
        (
            "siglip2",
            dict(text_config=TEXT_CONFIG, vision_config=TRANSFORMER_CONFIG),
            CUSTOM_STATISTICS,
            "type 'siglip2'",
        ),
        ("bert", TEXT_CONFIG, None, "type 'bert'"),
        ("vit", dict(VIT_CONFIG, num_channels=1), CUSTOM_STATISTICS, "cannot serve as an encoder of color frames"),
        ("vit", VIT_CONFIG, None, "needs the preprocessor_config.json"),
        ("vit", VIT_CONFIG, dict(CUSTOM_STATISTICS, image_mean=[0.5, 0.5]), "needs 3 numbers each"),
        ("vit", VIT_CONFIG, dict(CUSTOM_STATISTICS, image_std=0), "image_std above 0"),
    ],
)
def test_prepare_rejects_invalid_encoder_before_writing(model_type, settings, preprocessor, message, tmp_path, capsys):
    name = save_tiny_model(tmp_path / "model", model_type, settings, preprocessor)
    assert run_cli("prepare", tmp_path, "--out", tmp_path / "out", "--encoder", name) == 1
    assert message in capsys.readouterr().err
    assert not (tmp_path / "out").exists()


def test_config_name_override_loads_statistics_or_is_rejected(encoder, tmp_path):
    video_directory = write_class_directories(tmp_path / "videos", range(3), ["walk", "climb"])
    config = bgdebias.prepare(video_directory, tmp_path / "prepared", encoder=encoder)
    name = save_tiny_model(tmp_path / "mae", "vit_mae", VIT_CONFIG)
    run = run_training(config, tmp_path / "run", options=[f"model.backbone.name={name}", "model.neck.in_channels=8"])
    stored = load_saved_file(run / "task_0.pth")["state_dict"]["backbone.pixel_statistics"]
    torch.testing.assert_close(stored, 255 * torch.tensor(list(CUSTOM_STATISTICS.values())))
    frames = torch.randn(2, 3, 126, 168)
    expected = HubEncoder(name, fast=True)(frames)
    (tmp_path / "mae").rename(tmp_path / "gone")
    classifier = bgdebias.Classifier(run / "task_0.pth")
    torch.testing.assert_close(classifier.model.backbone(frames), expected)

    name = save_tiny_model(tmp_path / "swin", "swin", dict(embed_dim=8, depths=[1], num_heads=[1]))
    with pytest.raises(InputError, match="type 'swin'"):
        run_training(config, tmp_path / "rejected", options=[f"model.backbone.name={name}"])


@pytest.mark.parametrize("model_type", ["clip", "vit_mae"])
@torch.no_grad()
def test_resizing_encoder_exports_to_onnx(model_type, tmp_path):
    onnxruntime = pytest.importorskip("onnxruntime")
    encoder = HubEncoder(save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0])).eval()
    frames = torch.randn(2, 3, 126, 168)
    torch.onnx.export(encoder, (frames,), tmp_path / "model.onnx", input_names=["frames"], dynamo=True)
    (tokens,) = onnxruntime.InferenceSession(str(tmp_path / "model.onnx")).run(None, dict(frames=frames.numpy()))
    torch.testing.assert_close(torch.tensor(tokens), encoder(frames), rtol=1e-3, atol=1e-3)


@pytest.mark.parametrize("model_type", ENCODER_FAMILIES)
def test_gradient_of_global_tokens_reaches_the_patches(model_type, tmp_path):
    """A neck that reads only the global tokens gives the output's patch tokens no gradient."""
    encoder = HubEncoder(save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0]), fast=True)
    images = torch.randn(8, 3, 64, 64)
    step_count, token_count, width = encoder.requires_grad_(False)(images).shape
    tokens, gradient = encoder.backpropagate_to_patches(images, 1e-9 * torch.randn(step_count, width))
    patch_relevance = (tokens * gradient).sum(dim=2)[:, 1 - token_count :]
    assert patch_relevance.shape == (step_count, token_count - 1)
    assert patch_relevance.isfinite().all()
    assert patch_relevance.std(dim=1).all()
