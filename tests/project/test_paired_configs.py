"""The shipped configs for PanAf-FGBG, on generated clips in its layout."""

import copy
import json
import shutil

import pytest
import torch
from mmaction.registry import DATASETS, MODELS
from mmengine import Config
from mmengine.runner import Runner

from bgdebias import InputError
from bgdebias.data import read_table
from bgdebias.data.readers import panaf
from bgdebias.engine import checkpointing
from bgdebias.models.weights import extract_backbone_weights
from bgdebias.preparation import config_writer
from bgdebias_cli import main
from helpers.support import (
    CONFIGS,
    MMACTION_DIRECTORY,
    REAL_DATA_DIRECTORY,
    make_clip,
    make_unique_name,
    needs_real_data,
    run_test_script,
    run_training,
)

BASES = ["tsn_r50_panaf.py", "slowonly_r50_panaf.py", "mvit_small_panaf.py"]
METHODS = sorted(path.name for path in CONFIGS.glob("fgbg/*.py") if not path.stem.endswith(("panaf", "ucf9")))


def iter_rows():
    for index, (camera, split) in enumerate([(1, "train"), (2, "train"), (3, "val"), (4, "test"), (4, "test")]):
        yield f"{index}.mp4", f"empty_{camera}.mp4", [int(n in (index, 12)) for n in range(14)], camera, split


@pytest.fixture(scope="module")
def panaf_directory(tmp_path_factory):
    root = tmp_path_factory.mktemp("panaf")
    (root / "annotations").mkdir()
    lines = ["fg,bg,label,camera_id,split,boxes"]
    (root / "videos").mkdir()
    (root / "videos/boxes.json").write_text(json.dumps([[[8, 8, 24, 24]]] * 20))
    for seed, (foreground, background, labels, camera, split) in enumerate(iter_rows()):
        for name in (foreground, background):
            make_clip(root / "videos" / name, count=20, seed=seed + len(name))
        lines.append(f'{foreground},{background},"{labels}",{camera},{split},boxes.json')
    for view in ("disjoint", "overlap"):
        (root / f"annotations/{view}.csv").write_text("\n".join(lines))
    return root


@pytest.fixture(scope="module")
def kinetics_checkpoint(request, tmp_path_factory):
    """A base config's name, a random checkpoint in the layout of mmaction2's Kinetics-400 one, and its backbone."""
    upstream_config = Config.fromfile(
        MMACTION_DIRECTORY / f"configs/_base_/models/{request.param.removesuffix('_panaf.py')}.py"
    )
    torch.manual_seed(0)
    weights = MODELS.build(upstream_config.model | {"_scope_": "mmaction"}).state_dict()
    path = tmp_path_factory.mktemp("kinetics") / "k400.pth"
    torch.save(dict(meta=dict(epoch=256), state_dict=weights), path)
    yield request.param, path, extract_backbone_weights(weights)
    path.unlink()


def iter_base_method_params():
    """By default, run each method on one base, and the methods that change the model on every base."""
    on_every_base = ("baseline", "latent.py", "dual_stream.py")
    for base_index, base in enumerate(BASES):
        for index, method in enumerate(["baseline", *METHODS]):
            by_default = method in on_every_base or index % len(BASES) == base_index
            yield pytest.param(base, method, marks=() if by_default else pytest.mark.slow)


@pytest.mark.parametrize(
    "kinetics_checkpoint, method", list(iter_base_method_params()), indirect=["kinetics_checkpoint"]
)
def test_each_backbone_trains_under_each_method(panaf_directory, kinetics_checkpoint, tmp_path, monkeypatch, method):
    """Only the frame size, the epochs, the weights and the batch are changed; the rate follows the batch."""
    base, path, pretrained = kinetics_checkpoint
    monkeypatch.setenv("BGDEBIAS_DATA", str(panaf_directory))
    monkeypatch.setenv("BGDEBIAS_BASE", base)
    # Each checkpoint would take 400 MB.
    monkeypatch.setattr(checkpointing, "save_checkpoint", lambda *arguments, **keywords: None)
    config = Config.fromfile(CONFIGS / "fgbg" / (base if method == "baseline" else method))
    config.update(work_dir=str(tmp_path), experiment_name=make_unique_name(), randomness=dict(seed=0))
    config.train_cfg.update(max_epochs=2, global_batch_size=2)
    config.auto_scale_lr.enable = True
    config.model.update(dict(streams=[str(path)] * 2) if "dual" in method else dict(pretrained=str(path)))
    # At 32 px, two static clips leave only two values for the 2D model's last batch norm.
    size = 64 if "tsn" in base else 32
    for loader in (config.train_dataloader, config.val_dataloader):
        loader.num_workers, loader.dataset.pipeline[2].size = 0, (size, size)
    runner, initial_weights = Runner.from_cfg(config), {}
    runner.hooks[0].before_train_epoch = lambda _: (
        initial_weights or initial_weights.update(copy.deepcopy(runner.model.state_dict()))
    )
    model = runner.train()

    torch.testing.assert_close(extract_backbone_weights(initial_weights), pretrained, rtol=0, atol=0)
    updated_modules = {
        name.split(".")[0] for name, p in model.named_parameters() if not torch.equal(p, initial_weights[name])
    }
    assert runner.iter == 2
    assert updated_modules == ({"cls_head"} if "dual" in method else {"backbone", "cls_head"})
    assert 0 < runner.message_hub.get_scalar("val/uAP").current() <= 100


def test_pretrained_weights_of_other_backbone_are_rejected(tmp_path):
    torch.save(dict(state_dict={"backbone.conv1.conv.weight": torch.ones(1)}), tmp_path / "other.pth")
    config = Config.fromfile(CONFIGS / "fgbg/tsn_r50_panaf.py").model
    with pytest.raises(InputError, match="does not fit the model"):
        MODELS.build(config | dict(pretrained=str(tmp_path / "other.pth"))).init_weights()


@pytest.mark.parametrize("view", ["disjoint", "overlap"])
@pytest.mark.parametrize("name", [*BASES, "slowonly_r50_latent_panaf.py"])
def test_paper_config_follows_protocol(panaf_directory, monkeypatch, name, view):
    monkeypatch.setenv("BGDEBIAS_DATA", str(panaf_directory))
    monkeypatch.setenv("BGDEBIAS_VIEW", view)
    config = Config.fromfile(CONFIGS / "fgbg" / name)
    assert (config.train_cfg.max_epochs, config.train_cfg.global_batch_size) == (300, 336)
    optimizer, warm_up = config.optim_wrapper.optimizer, config.param_scheduler[0]
    expected = ("AdamW", 1e-6, 1e-4, 30, 0.05) if "mvit" in name else ("SGD", 0.025, 0.25, 5, 1e-4)
    schedule = optimizer.type, optimizer.lr * warm_up.start_factor, optimizer.lr, warm_up.end, optimizer.weight_decay
    assert schedule == pytest.approx(expected)
    metafile = MMACTION_DIRECTORY / "configs/recognition" / name.split("_")[0] / "metafile.yml"
    assert f"Weights: {config.model.pretrained}\n" in metafile.read_text(encoding="utf-8")

    for split in ("train", "val", "test"):
        settings = config[f"{split}_dataloader"].dataset
        assert (settings.split, settings.view, tuple(settings.classes)) == (split, view, panaf.CLASSES)
        clip = (16, 3, 256, 256) if "tsn" in name else (1, 3, 16, 256, 256)
        assert DATASETS.build(settings)[0]["inputs"].shape == (2, *clip)


@pytest.mark.parametrize("method", [method for method in METHODS if "synthetic" not in method])
def test_each_method_builds_on_small_base(tiny_data, monkeypatch, method):
    """The small base has no masks, which the synthetic backgrounds need."""
    monkeypatch.setenv("BGDEBIAS_DATA", str(tiny_data))
    monkeypatch.setenv("BGDEBIAS_BASE", "r18_ucf9.py")
    config = Config.fromfile(CONFIGS / "fgbg" / method)
    assert not config.get("val_dataloader")
    assert DATASETS.build(config.train_dataloader.dataset)[0]["inputs"].shape == (2, 4, 3, 96, 96)


@pytest.mark.parametrize("layout", ["table", "lists"])
def test_prepare_detects_panaf_layout(panaf_directory, encoder, tmp_path, monkeypatch, capsys, layout):
    fetched = []
    monkeypatch.setattr(config_writer, "fetch_weights", fetched.append)
    root, output_directory = tmp_path / "download", tmp_path / "out"
    shutil.copytree(panaf_directory / "videos", root / "videos")
    if layout == "table":
        shutil.copy(panaf_directory / "annotations/disjoint.csv", root)
    for foreground, background, labels, camera, split in iter_rows() if layout == "lists" else ():
        with (root / f"{split}.csv").open("a") as file:
            file.write(f'{foreground},{background},"{labels}",False,{camera}\n')
    (root / "videos/4.mp4").write_bytes(b"")

    assert main(["prepare", str(root), "--out", str(output_directory), "--encoder", encoder]) == 0
    assert "no overlap split, so one is made here" in capsys.readouterr().out
    assert "slowonly" in fetched[0]
    assert "4.mp4: the file is empty" in (output_directory / "left_out.txt").read_text()
    assert [pair.split for pair in read_table(output_directory / "disjoint.csv").clips] == [
        "train",
        "train",
        "val",
        "test",
    ]
    config = Config.fromfile(output_directory / "paired.py")
    assert config.model.type == "LatentSubtractionRecognizer"
    monkeypatch.setenv("BGDEBIAS_BASE", str(output_directory / "baseline.py"))
    assert Config.fromfile(CONFIGS / "fgbg/background_only.py").model.type == "ForegroundRecognizer"
    sample = DATASETS.build(config.test_dataloader.dataset)[0]
    assert sample["inputs"].shape[0] == 2
    assert sample["data_samples"].gt_label.nonzero().flatten().tolist() == [3, 12]


@pytest.mark.accuracy
@needs_real_data
def test_latent_subtraction_accuracy_on_ucf9(tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_DATA", str(REAL_DATA_DIRECTORY / "ucf9"))
    config = CONFIGS / "fgbg/r18_latent_ucf9.py"
    assert run_test_script(config, run_training(config, tmp_path) / "final.pth", tmp_path)["mAP"] >= 75
