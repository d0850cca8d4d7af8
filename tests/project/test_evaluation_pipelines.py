"""The paper configs evaluate on uncompressed frames, and MViT's weight decay follows mmaction2's recipe."""

import cv2
import numpy as np
import pytest
from mmaction.datasets import UniformSample
from mmaction.registry import DATASETS, MODELS
from mmengine import Config
from mmengine.dataset import Compose
from mmengine.optim import build_optim_wrapper

from bgdebias import extract_background, read_frames
from bgdebias.data.readers import panaf
from bgdebias.video.reader import sample_uniform_indices
from helpers.support import CONFIGS, MMACTION_DIRECTORY, make_clip

# Suffixes of the configs that evaluate on cached frames, to save CPU time.
SMALL_CONFIG_SUFFIXES = ("ucf9", "forest10")
PAPER_CONFIGS = [path for path in sorted(CONFIGS.glob("[cf]*/*.py")) if not path.stem.endswith(SMALL_CONFIG_SUFFIXES)]


def get_evaluation_pipelines(config):
    pipelines = [config.val_dataloader.dataset.pipeline, config.test_dataloader.dataset.pipeline, config.test_pipeline]
    if "feature_pipeline" in config.train_cfg:
        pipelines.append(config.train_cfg.feature_pipeline)
    return pipelines


@pytest.mark.parametrize("path", PAPER_CONFIGS, ids=lambda path: path.stem)
def test_paper_config_evaluates_without_frame_cache(path):
    for pipeline in get_evaluation_pipelines(Config.fromfile(path)):
        (decoder,) = [step for step in pipeline if step.type == "VideoDecode"]
        assert decoder.cache is False


def test_small_config_keeps_decoder_settings_needed_for_resume():
    for pipeline in get_evaluation_pipelines(Config.fromfile(CONFIGS / "cil/tsm_r18_ucf9.py")):
        assert pipeline[2] == dict(type="VideoDecode", size=128)


@pytest.mark.parametrize("height, width", [(240, 320), (360, 480)])
def test_ten_crop_matches_upstream_pipeline(tmp_path, height, width):
    clip = make_clip(tmp_path / "clip.mp4", 16, height, width)
    steps = Config.fromfile(CONFIGS / "cil/tsm_r34_ucf101.py").test_dataloader.dataset.pipeline
    actual = Compose(steps)(dict(filename=str(clip), start_index=0, modality="RGB"))
    upstream_steps = [steps[1], dict(type="ArrayDecode"), *steps[3:]]
    upstream = Compose(upstream_steps)(dict(array=read_frames(clip), total_frames=16, start_index=0, modality="RGB"))
    np.testing.assert_array_equal(actual["inputs"], upstream["inputs"])


@pytest.mark.parametrize("background", ["paired", "median"])
@pytest.mark.parametrize("split", ["val", "test"])
def test_both_halves_of_pair_have_uncompressed_pixels(tmp_path, monkeypatch, split, background):
    clip = make_clip(tmp_path / "videos/clip.mp4", count=16)
    empty = make_clip(tmp_path / "videos/empty.mp4", count=20, seed=1)
    (tmp_path / "annotations").mkdir()
    (tmp_path / "annotations/disjoint.csv").write_text(
        f"fg,bg,labels,camera_id,split\nclip.mp4,empty.mp4,{panaf.CLASSES[0]},1,{split}\n"
    )
    monkeypatch.setenv("BGDEBIAS_DATA", str(tmp_path))
    settings = Config.fromfile(CONFIGS / "fgbg/slowonly_r50_latent_panaf.py")[f"{split}_dataloader"].dataset
    pair = DATASETS.build(dict(settings, background=background))[0]["inputs"]  # [2, 1, 3, T, H, W]

    frame_indices = UniformSample(16, test_mode=True)(dict(total_frames=16, start_index=0))["frame_inds"].tolist()
    background_frames = (
        read_frames(empty, sample_uniform_indices(16, 20))
        if background == "paired"
        else [extract_background(clip)] * 16
    )
    for half, frames in zip(pair, (read_frames(clip, frame_indices), background_frames), strict=True):
        expected = [cv2.resize(frame, (256, 256)) for frame in frames]
        np.testing.assert_array_equal(half[0].permute(1, 2, 3, 0), expected)


def test_mvit_weight_decay_matches_upstream():
    config = Config.fromfile(CONFIGS / "fgbg/mvit_small_panaf.py")
    upstream = Config.fromfile(
        MMACTION_DIRECTORY / "configs/recognition/mvit/mvit-small-p244_32xb16-16x4x1-200e_kinetics400-rgb.py"
    )
    assert config.optim_wrapper.paramwise_cfg == upstream.optim_wrapper.paramwise_cfg

    model = MODELS.build(config.model)
    groups = build_optim_wrapper(model, config.optim_wrapper).optimizer.param_groups
    decay = {id(parameter): group["weight_decay"] for group in groups for parameter in group["params"]}
    for name, parameter in model.named_parameters():
        exempt = name.endswith(".bias") or "norm" in name
        assert decay[id(parameter)] == (0 if exempt else 0.05), name
