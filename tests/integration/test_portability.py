"""Behavior on systems other than Linux, as far as Linux can simulate them."""

import pkgutil
import sys

import av
import mmengine.device.utils
import numpy as np
import pytest
from mmengine import Config

from bgdebias import compat, read_frames
from helpers.support import CONFIGS, assert_same_run, make_clip, run_python


@pytest.mark.parametrize("platform, method", [("linux", "fork"), ("darwin", "spawn"), ("win32", "spawn")])
def test_runtime_config_forks_only_on_linux(monkeypatch, platform, method):
    monkeypatch.setattr(sys, "platform", platform)
    assert Config.fromfile(CONFIGS / "_base_/runtime.py").env_cfg.mp_cfg.mp_start_method == method


def test_spawned_workers_without_decord_give_same_results(tiny_config, finished_run, tmp_path):
    (tmp_path / "decord.py").write_text("raise ImportError('no wheel')")
    (tmp_path / "script.py").write_text("""
import sys
from bgdebias_cli import main

if __name__ == "__main__":
    import bgdebias.auditing.probes

    bgdebias.auditing.probes.get_loader_worker_count = lambda: 1
    options = ["env_cfg.mp_cfg.mp_start_method=spawn", "train_dataloader.num_workers=1"]
    assert not main(["train", sys.argv[1], "--work-dir", "run", "--seed", "0", "--cfg-options", *options])
    assert not main(["audit", sys.argv[1], "run/task_2.pth", "--out", "audit"])
""")
    assert "Verdict on 9 clips" in run_python("script.py", tiny_config, cwd=tmp_path)
    assert_same_run(tmp_path / "run", finished_run)


@pytest.mark.parametrize("detected, opt_in, expected", [("mps", "", "cpu"), ("mps", "1", "mps"), ("cuda", "", "cuda")])
def test_mps_device_is_opt_in(monkeypatch, detected, opt_in, expected):
    monkeypatch.setattr(mmengine.device.utils, "DEVICE", detected)
    monkeypatch.setenv("BGDEBIAS_MPS", opt_in)
    compat.disable_mps_by_default()
    assert mmengine.device.get_device() == expected


def test_find_loader_is_restored_on_new_python(monkeypatch):
    monkeypatch.delattr(pkgutil, "find_loader")
    compat.restore_pkgutil_find_loader()
    assert pkgutil.find_loader("json")
    assert pkgutil.find_loader("json.absent") is None


def test_read_frames_accepts_non_utf8_tags(tmp_path):
    plain, tagged = make_clip(tmp_path / "plain.avi", codec="mpeg4"), tmp_path / "tagged.avi"
    with av.open(str(plain)) as container:
        tag = container.metadata["software"].encode()
    tagged.write_bytes(plain.read_bytes().replace(tag, b"\xff" * len(tag)))
    np.testing.assert_array_equal(read_frames(tagged), read_frames(plain))
