"""Each debiasing method trains on an upstream Video Swin config, as in docs/debiasing.md, and in configs/bias."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmaction.registry import DATASETS
from mmengine import Config

from bgdebias import InputError
from bgdebias.debiasing.stillmix import FrameBankBuilder
from bgdebias.transforms import HighlightMotion
from helpers.runs import SMALL_REFERENCE, write_small_bias_config
from helpers.support import CONFIGS, load_saved_file, read_code_blocks, read_results, run_test_script, run_training
from helpers.tiny_models import train_swin, write_small_swin

METHODS = sorted(path.stem for path in CONFIGS.glob("bias/*.py") if path.stem != "plain")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_modified_config(config, overrides):
    """Write a copy of `config` with `overrides` into the current directory, and return its path."""
    settings = Config.fromfile(config)
    settings.merge_from_dict(overrides)
    settings.dump("changed.py")
    return Path("changed.py").absolute()


@pytest.fixture(scope="module")
def baseline_weights(environment, tmp_path_factory):
    """The state dict after a run without debiasing."""
    pytest.importorskip("decord")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(tmp_path_factory.mktemp("swin"))
        write_small_swin()
        return load_saved_file(train_swin("my_model.py", "run") / "epoch_2.pth")["state_dict"]


@pytest.mark.parametrize("method", ["ActorSwap", "HighlightMotion", "StillMix", "FAME", "ALBARRecognizer3D"])
def test_upstream_video_swin_trains_with_each_method(baseline_weights, method):
    write_small_swin()
    recipe = next(block for block in read_code_blocks("docs/debiasing.md", "python") if f'type="{method}"' in block)
    Path("method.py").write_text(recipe)
    run = train_swin(
        write_modified_config("method.py", SMALL_REFERENCE) if method == "StillMix" else "method.py", "run"
    )

    weights = load_saved_file(run / "epoch_2.pth")["state_dict"]
    assert weights.keys() == baseline_weights.keys()
    assert all(tensor.isfinite().all() for tensor in weights.values())
    assert not torch.equal(weights["cls_head.fc_cls.weight"], baseline_weights["cls_head.fc_cls.weight"])
    results = read_results(run)
    assert results["top1"] == 100 * results["metrics"]["acc/top1"]
    assert results["clips"] == 2


@pytest.fixture(scope="module")
def small_base(tmp_path_factory):
    return write_small_bias_config(tmp_path_factory.mktemp("bias"))


@pytest.mark.parametrize("method", METHODS)
def test_shipped_config_trains_and_writes_test_accuracy(small_base, method, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_BASE", str(small_base))
    config = write_modified_config(CONFIGS / f"bias/{method}.py", SMALL_REFERENCE if method == "stillmix" else {})
    assert DATASETS.build(Config.fromfile(config).train_dataloader.dataset)[0]["inputs"].dtype == torch.uint8
    results = read_results(run_training(config, Path("run")))
    assert results["top1"] == pytest.approx(100 * sum(results["right"]) / 3)
    assert results["top1"] == pytest.approx(100 * results["metrics"]["acc/top1"])
    assert results["footing"]["at_new_sites"] == 3
    assert results["protocol"]["evaluated_on"] == "test"


def test_stillmix_resume_reuses_bank_and_rejects_changed_settings(small_base, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_BASE", str(small_base))
    config = write_modified_config(CONFIGS / "bias/stillmix.py", SMALL_REFERENCE)
    uninterrupted, resumed = run_training(config, Path("whole")), Path("resumed")
    resumed.mkdir()
    for name in ("epoch_1.pth", "stillmix_bank.pth"):
        shutil.copy(uninterrupted / name, resumed)
    monkeypatch.delattr(FrameBankBuilder, "train_reference_network")
    with pytest.raises(InputError, match=r"stillmix\.prob was 0\.5"):
        run_training(config, resumed, "--resume", options=["default_hooks.stillmix.prob=1.0"])
    run_training(config, resumed, "--resume", seed=None)
    weights = [load_saved_file(run / "final.pth")["state_dict"] for run in (uninterrupted, resumed)]
    torch.testing.assert_close(*weights, rtol=0, atol=0)
    assert read_results(resumed) == read_results(uninterrupted)
    assert (
        run_test_script(config, uninterrupted / "final.pth", Path("test"))["acc/top1"]
        == read_results(uninterrupted)["metrics"]["acc/top1"]
    )


def test_renamed_training_clip_in_test_split_is_rejected(tmp_path):
    base = write_small_bias_config(tmp_path)
    shutil.copy("0.mp4", "6.mp4")
    with pytest.raises(InputError, match="was trained on this video"):
        run_training(base, Path("run"))
    assert not list(Path("run").glob("*.pth"))


@pytest.mark.parametrize("hook", ["ResultsHook", "StillMix"])
def test_incremental_run_rejects_unsupported_hooks(tiny_config, hook):
    with pytest.raises(InputError, match=f"{hook} cannot be used in this run"):
        run_training(tiny_config, Path("run"), options=[f"default_hooks.added.type={hook}"])


@pytest.mark.parametrize("sampling", [dict(clip_len=4, num_clips=3), dict(clip_len=1, num_clips=4)])
def test_highlight_motion_scales_each_view_separately(sampling):
    """Differences of 10 and -50 both saturate. A difference of 2 is a third of the smallest one that saturates."""
    intensities = [100, 100, 100, 110, 50, 50, 50, 52, 60, 60, 60, 10]
    frames = [np.full((2, 2, 3), intensity, np.uint8) for intensity in intensities]
    highlighted = HighlightMotion(weight=1)(dict(sampling, imgs=frames))["imgs"]
    assert [int(frame[0, 0, 0]) for frame in highlighted] == [0, 0, 0, 255, 0, 0, 0, 85, 0, 0, 0, 255]
