"""Downloading weights from a mock hub or a local HTTP server, and reading checkpoints without executing code."""

import functools
import http.server
import json
import pickle
import shutil
import threading
from collections import Counter
from types import SimpleNamespace

import huggingface_hub
import numpy as np
import pytest
import torch
import transformers
from huggingface_hub import constants, utils
from mmengine.logging import HistoryBuffer

from bgdebias import InputError, prepare
from bgdebias.models import HubEncoder
from bgdebias.models.encoders import huggingface
from bgdebias.models.weights import fetch_weights, read_checkpoint
from helpers.support import MaliciousPayload
from helpers.tiny_encoders import CUSTOM_STATISTICS, VJEPA_CONFIG, save_tiny_model

NAME = "someone/video"


@pytest.fixture
def downloads(tmp_path, monkeypatch, capsys):
    """Serve a tiny V-JEPA 2 as `NAME`. Return a dict of what was logged just before each file's download."""
    published = tmp_path / "published"
    save_tiny_model(published, "vjepa2", VJEPA_CONFIG, preprocessor=None)
    (published / "video_preprocessor_config.json").write_text(json.dumps(CUSTOM_STATISTICS))
    (published / "original.pth").write_bytes(b"not needed")
    cache = tmp_path / "cache/models--someone--video"
    snapshot = cache / "snapshots" / ("0" * 40)
    snapshot.mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(snapshot.name)
    shutil.copy(published / "config.json", snapshot)
    logged = {}

    def download_file(name, file, revision):
        logged[file] = capsys.readouterr().err
        if file == "model.safetensors":
            assert not utils.are_progress_bars_disabled()
        return shutil.copy(published / file, snapshot)

    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_PROGRESS_BARS", None)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache.parent))
    monkeypatch.setattr(transformers.utils.hub, "TRANSFORMERS_CACHE", str(cache.parent), raising=False)  # version 4
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download_file)
    monkeypatch.setattr(
        huggingface_hub, "get_hf_file_metadata", lambda url, timeout: SimpleNamespace(size=1_303_947_864)
    )
    capsys.readouterr()
    return logged


def test_encoder_download_is_logged_and_fetches_needed_files_once(downloads, capsys):
    assert huggingface.get_hidden_size(huggingface.read_model_config(NAME)) == 12
    assert not downloads

    encoder = HubEncoder(NAME)
    assert downloads == {
        "model.safetensors": "Downloading the model someone/video (1.3 GB), which is needed only once.\n",
        "video_preprocessor_config.json": "",
    }
    torch.testing.assert_close(encoder.pixel_statistics, 255 * torch.tensor(list(CUSTOM_STATISTICS.values())))

    downloads.clear()
    assert HubEncoder(NAME).load_error is None
    assert not downloads
    assert not capsys.readouterr().err


def test_fetch_weights_logs_download(downloads):
    assert fetch_weights(NAME).name == "model.safetensors"
    assert "someone/video (1.3 GB)" in downloads["model.safetensors"]


def test_offline_error_names_required_files(monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(InputError, match=r"get model\.safetensors and the \.json files"):
        HubEncoder("someone/uncached")


def test_prepare_benchmark_skips_encoder_download(tiny_data, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("bgdebias.preparation.config_writer.fetch_weights", lambda weights: None)
    monkeypatch.setattr("bgdebias.preparation.datasets.build_model", None)
    assert prepare(tiny_data, tmp_path).is_file()
    assert "To fetch them now, add --encoder facebook/vjepa2" in capsys.readouterr().out


@pytest.fixture
def no_safe_globals():
    """Simulate a torch before 2.6, which cannot be configured to allow mmengine's log history."""
    if not hasattr(torch.serialization, "get_safe_globals"):
        yield
        return
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    yield
    torch.serialization.add_safe_globals(allowed)


def make_log_history():
    return dict(log_scalars={"train/loss": HistoryBuffer([0.5], [1])}, runtime_info=dict(top1=np.float64(0.5)))


def test_read_checkpoint_skips_log_history(no_safe_globals, tmp_path):
    weights = torch.nn.BatchNorm1d(2).state_dict()
    schedulers = [dict(milestones=Counter([20]))]
    contents = dict(
        meta=dict(cfg="model = 1"), state_dict=weights, message_hub=make_log_history(), param_schedulers=schedulers
    )
    torch.save(contents, tmp_path / "epoch_1.pth")
    checkpoint = read_checkpoint(tmp_path / "epoch_1.pth")
    assert checkpoint["meta"] == dict(cfg="model = 1")
    assert not isinstance(checkpoint["message_hub"]["log_scalars"]["train/loss"], HistoryBuffer)
    torch.testing.assert_close(checkpoint["state_dict"], weights)


@pytest.mark.parametrize("zipped", [True, False])
def test_read_checkpoint_rejects_code_after_log_history(no_safe_globals, tmp_path, zipped):
    contents = dict(message_hub=make_log_history(), state_dict=MaliciousPayload(tmp_path / "ran"))
    torch.save(contents, tmp_path / "bad.pth", _use_new_zipfile_serialization=zipped)
    with pytest.raises(InputError, match=r"would run code \(_?io\.open\)"):
        read_checkpoint(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


def test_read_checkpoint_rejects_code_execution(tmp_path):
    torch.save({"state_dict": MaliciousPayload(tmp_path / "ran")}, tmp_path / "bad.pth")
    with pytest.raises(InputError, match="would run code"):
        read_checkpoint(tmp_path / "bad.pth")
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("content", [b"", b"<html>not found</html>", b"PK\x03\x04 cut", pickle.dumps(1, protocol=2)])
def test_read_checkpoint_rejects_corrupt_file(tmp_path, content):
    (tmp_path / "a.pth").write_bytes(content)
    with pytest.raises(InputError, match=r"a\.pth cannot be read"):
        read_checkpoint(tmp_path / "a.pth")


def test_read_checkpoint_downloads_url_once(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path / "torch"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    torch.save(dict(state_dict=dict(w=torch.ones(1))), tmp_path / "k400.pth")
    (tmp_path / "other").mkdir()
    torch.save(dict(state_dict=dict(w=torch.zeros(1))), tmp_path / "other/k400.pth")
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        address = f"http://127.0.0.1:{server.server_port}"
        with pytest.raises(InputError, match=r"Cannot download .*404.* save it as .*gone\.pth"):
            read_checkpoint(f"{address}/gone.pth")
        read_checkpoint(f"{address}/k400.pth")
        assert read_checkpoint(f"{address}/other/k400.pth")["state_dict"]["w"] == 0
        server.shutdown()
    assert read_checkpoint(f"{address}/k400.pth")["state_dict"]["w"] == 1
