"""The configs in the manual work as written, outside the checkout."""

import numpy as np
import pytest
from mmaction.registry import DATASETS
from mmengine import Config

from bgdebias.config import read_config
from bgdebias.transforms import BackgroundBlend, VideoRandAug
from helpers.support import CONFIGS, MMACTION_DIRECTORY, make_clip, read_code_blocks, run_cli

UPSTREAM_CONFIG = (
    MMACTION_DIRECTORY / "configs/recognition/tsn/tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb.py"
)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", ["README.md", "docs/debiasing.md"])
def test_documented_recipe_blends_a_quarter_and_augments_the_rest(page, tmp_path, monkeypatch):
    pytest.importorskip("decord")
    for seed in range(2):
        make_clip(tmp_path / f"data/videos_train/{seed}.mp4", seed=seed)
    (tmp_path / "train.txt").write_text("0.mp4 0\n1.mp4 0\n")
    (tmp_path / "my_model.py").write_text(f"""
_base_ = [{str(UPSTREAM_CONFIG)!r}]
train_dataloader = dict(dataset=dict(ann_file="train.txt", data_prefix=dict(video="data/videos_train")))
""")
    (recipe,) = [block for block in read_code_blocks(page, "python") if "BackgroundDebias" in block]
    (tmp_path / "debiased.py").write_text(recipe)
    dataset = DATASETS.build(Config.fromfile("debiased.py").train_dataloader.dataset)
    assert dataset[0]["inputs"].shape == (3, 3, 224, 224)

    calls = []
    monkeypatch.setattr(BackgroundBlend, "apply_blend", lambda self, results: calls.append("blend") or results)
    monkeypatch.setattr(VideoRandAug, "transform", lambda self, results: calls.append("randaug") or results)
    np.random.seed(0)
    for _ in range(100):
        dataset[0]
    assert len(calls) == 100
    assert calls.count("randaug") == pytest.approx(75, abs=13)  # three standard deviations


def test_documented_method_config_resolves_its_base(tmp_path):
    """incremental/test_baselines.py trains the method."""
    (tmp_path / "my_config.py").write_text(read_code_blocks("docs/architecture.md", "python")[1])
    config = Config.fromfile("my_config.py", import_custom_modules=False)
    assert config.model.backbone == Config.fromfile(CONFIGS / "cil/tsm_r18_ucf9.py").model.backbone
    assert config.train_cfg.memory == dict(type="RandomMemory", per_class=2)


def test_shipped_base_can_be_overridden(tmp_path):
    (tmp_path / "mine.py").write_text(
        '_base_ = ["bgdebias::cil/tcd.py"]\ntrain_cfg = dict(max_epochs=_base_.train_cfg.max_epochs // 2)'
    )
    assert read_config("mine.py").train_cfg.max_epochs == 25


def test_missing_shipped_base_is_named_in_error(tmp_path, capsys):
    (tmp_path / "mine.py").write_text('_base_ = ["bgdebias::cil/gone.py"]')
    assert run_cli("train", "mine.py") == 1
    assert "gone.py" in capsys.readouterr().err
