"""The inputs of the closed-form recognizers (motion features, encoder tokens, necks), and their training runs."""

import shutil
from itertools import pairwise

import numpy as np
import pytest
import safetensors.torch
import torch

from bgdebias import InputError
from bgdebias.closed_form.necks import SceneAndActor
from bgdebias.models import HubEncoder
from bgdebias.vision import illumination, motion_descriptors
from bgdebias.vision.motion_descriptors import compute_optical_flow
from helpers.support import (
    CONFIGS,
    assert_same_run,
    load_saved_file,
    read_results,
    run_test_script,
    run_training,
)


def render_moving_actor(right, down, seed=0, brightness=1.0):
    rng = np.random.default_rng(seed)
    scene, actor = (rng.integers(40, 220, (n, n, 3)).repeat(4, 0).repeat(4, 1) for n in (24, 5))
    frames = np.repeat(scene[None], 24, axis=0)
    for frame_offset, frame in enumerate(frames, -12):
        frame[38 + down * frame_offset :, 38 + right * frame_offset :][:20, :20] = actor
    return list((frames * brightness).astype(np.uint8))


def test_motion_features_encode_direction_and_ignore_scene_and_brightness():
    def compute_features(*arguments, **options):
        frames = illumination.brighten_clip(render_moving_actor(*arguments, **options))
        return motion_descriptors.compute_global_motion_features(compute_optical_flow(list(pairwise(frames))))

    down, up, right, left = (
        compute_features(0, 2),
        compute_features(0, -2),
        compute_features(2, 0),
        compute_features(-2, 0),
    )
    assert len(down) == sum(motion_descriptors.GLOBAL_MOTION_BLOCKS.values())
    assert np.isfinite(compute_features(0, 0, brightness=0)).all()
    opposite_distance, unsigned = np.linalg.norm(down - up), slice(-motion_descriptors.GLOBAL_MOTION_BLOCKS["heading"])
    assert np.linalg.norm(down - compute_features(0, 2, seed=1, brightness=0.08)) < opposite_distance / 4
    assert np.linalg.norm((right - left)[unsigned]) < opposite_distance / 4
    assert right[-4] > 0.5 > -0.5 > left[-4]


def test_scene_and_actor_neck_removes_background_and_encodes_order():
    neck, motion_features = SceneAndActor(3), torch.zeros(1, sum(motion_descriptors.GLOBAL_MOTION_BLOCKS.values()))
    tokens = torch.tensor([1.0, 0, 0]).repeat(8, 10, 1)
    tokens[1, 4], tokens[6, 5] = torch.tensor([0.0, 1, 0]), torch.tensor([0.0, 0, 1])
    forward, backward = (
        neck([clip], 1, motion_features)[0].split(list(neck.blocks.values())) for clip in (tokens, tokens.flip(0))
    )
    torch.testing.assert_close(forward[0], torch.tensor([1.0, 0, 0]))
    torch.testing.assert_close(forward[1], torch.tensor([0, 0.5**0.5, 0.5**0.5]), atol=1e-3, rtol=0)
    torch.testing.assert_close(forward[2], -backward[2], atol=1e-3, rtol=0)
    assert forward[2][4] < -0.5 < 0.5 < forward[2][5]


def test_hub_encoder_returns_class_and_patch_tokens_and_rebuilds_offline(tmp_path):
    import transformers

    tiny = dict(hidden_size=8, num_hidden_layers=1, num_attention_heads=1, intermediate_size=8)
    vision = dict(
        tiny, image_size=32, patch_size=8, mit_hidden_size=8, mit_intermediate_size=8, mit_num_attention_heads=1
    )
    configs = [
        getattr(transformers, "Dinov2WithRegistersConfig", transformers.Dinov2Config)(
            **tiny, image_size=32, patch_size=8
        ),
        transformers.ResNetConfig(embedding_size=8, hidden_sizes=[8, 8], depths=[1, 1]),
        transformers.XCLIPConfig(
            text_config=tiny, vision_config=vision, projection_dim=8, prompt_num_attention_heads=1
        ),
    ]
    frames = torch.randn(8, 3, 32, 32)
    for config in configs:
        transformers.AutoModel.from_config(config).save_pretrained(tmp_path / config.model_type)
        encoder = HubEncoder(str(tmp_path / config.model_type)).train()
        tokens = encoder(frames)
        encoder.init_weights()
        rebuilt = HubEncoder("gone", architecture=encoder.architecture)
        rebuilt.load_state_dict(encoder.state_dict())
        published = safetensors.torch.load_file(tmp_path / config.model_type / "model.safetensors")
        assert {name.removeprefix("published.") for name in rebuilt.state_dict()} <= {*published, "pixel_statistics"}
        assert tokens.shape == (8, 17, 8)
        assert torch.allclose(rebuilt(frames), tokens, atol=1e-5)
    with pytest.raises(InputError, match="takes clips of 8 frames"):
        HubEncoder(str(tmp_path / "xclip"), frames=4)
    with pytest.raises(InputError, match="Cannot load the model"):
        HubEncoder(str(tmp_path))


@pytest.fixture(params=["tsm", "encoder"])
def config(request, tiny_config, tiny_data, encoder, tmp_path):
    if request.param == "tsm":
        text = (CONFIGS / "cil/recommended_ucf9.py").read_text().replace("tsm_r18_ucf9.py", str(tiny_config))
        text = text.replace("(256, 512)", "(64, 128)").replace("num_classes=9", "num_classes=4")
    else:
        text = f"""
_base_ = [{str(CONFIGS / "cil/encoder_ucf9.py")!r}]
train_dataloader = val_dataloader = test_dataloader = dict(dataset=dict(data_root={str(tiny_data)!r}))
model = dict(backbone=dict(name={encoder!r}), neck=dict(in_channels=16))
model["cls_head"] = dict(num_classes=4)
train_cfg = dict(base_classes=2, classes_per_task=1)
"""
    (tmp_path / "config.py").write_text(text)
    return tmp_path / "config.py"


def test_training_run_freezes_backbone_stores_no_video_and_resumes(config, tmp_path):
    uninterrupted = run_training(config, tmp_path / "whole")
    first, last = (load_saved_file(uninterrupted / f"task_{task}.pth") for task in (0, 2))
    frozen = [name for name in first["state_dict"] if name.startswith(("backbone.", "twin."))]
    assert all(torch.equal(first["state_dict"][name], last["state_dict"][name]) for name in frozen)
    tasks = read_results(uninterrupted)["tasks"]
    assert tasks[2]["stored"]["videos"] == 0 < tasks[2]["stored"]["statistics"]
    assert len(last["trained_on"]) == 20
    metrics = run_test_script(config, uninterrupted / "task_1.pth", tmp_path / "test")
    assert [metrics["cnn"], metrics["nme"]] == [tasks[1]["cnn"], tasks[1]["nme"]]

    (tmp_path / "resumed").mkdir()
    shutil.copy(max(uninterrupted.glob("epoch_*.pth"), default=uninterrupted / "task_0.pth"), tmp_path / "resumed")
    assert_same_run(run_training(config, tmp_path / "resumed", "--resume"), uninterrupted)
    with pytest.raises(InputError, match=r"later_tasks\.max_epochs=0"):
        run_training(config, tmp_path / "bad", options=["train_cfg.later_tasks.max_epochs=1"])
