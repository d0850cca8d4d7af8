"""Sharded, pickled, pinned and gated repositories, on a mock of the hub's client."""

import json
import re
import shutil
from types import SimpleNamespace
from unittest import mock

import huggingface_hub
import pytest
import torch
import transformers
from huggingface_hub import constants, utils

from bgdebias import InputError
from bgdebias.closed_form.presets import PRESETS
from bgdebias.models import HubEncoder, weights
from bgdebias.models.encoders import huggingface
from helpers.tiny_encoders import CUSTOM_STATISTICS, VIT_CONFIG

NAME = "someone/image"
MAIN_COMMIT, PINNED_COMMIT = "0" * 40, "1" * 40


class MockHub:
    """Serves one directory for each commit, and records each request as `(commit, file)`."""

    def __init__(self, directory):
        self.directory = directory
        self.cache_directory = directory / "cache/models--someone--image"
        self.requests = []
        (self.cache_directory / "refs").mkdir(parents=True)
        (self.cache_directory / "refs/main").write_text(MAIN_COMMIT)

    def publish_model(self, commit=MAIN_COMMIT, statistics=CUSTOM_STATISTICS, **save_options):
        model = transformers.ViTModel(transformers.ViTConfig(**VIT_CONFIG))
        model.save_pretrained(self.directory / commit, **save_options)
        (self.directory / commit / "preprocessor_config.json").write_text(json.dumps(statistics))
        return model

    def request_file(self, revision, file):
        commit = MAIN_COMMIT if revision == "main" else revision
        self.requests.append((commit, file))
        if not (self.directory / commit / file).is_file():
            raise utils.EntryNotFoundError(file)
        return self.directory / commit / file

    def download_file(self, name, file, revision):
        source = self.request_file(revision, file)
        snapshot = self.cache_directory / "snapshots" / source.parent.name
        snapshot.mkdir(parents=True, exist_ok=True)
        return shutil.copy(source, snapshot)

    def get_metadata(self, url, timeout):
        return SimpleNamespace(size=self.request_file(*url.split("/")[-2:]).stat().st_size)


@pytest.fixture
def mock_hub(tmp_path, monkeypatch):
    server = MockHub(tmp_path)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(transformers.utils.hub, "TRANSFORMERS_CACHE", str(tmp_path / "cache"), raising=False)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", server.download_file)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", server.get_metadata)
    return server


def test_sharded_model_is_announced_once_and_then_loads_without_requests(mock_hub, capsys):
    expected = mock_hub.publish_model(max_shard_size="2KB")
    assert len(list((mock_hub.directory / MAIN_COMMIT).glob("model-*.safetensors"))) > 1
    huggingface.load_model(NAME)
    assert capsys.readouterr().err.count("Downloading the model") == 1

    mock_hub.requests.clear()
    torch.testing.assert_close(huggingface.load_model(NAME).state_dict(), expected.state_dict())
    assert mock_hub.requests == []


def test_interrupted_sharded_download_fetches_only_the_missing_shard(mock_hub):
    mock_hub.publish_model(max_shard_size="2KB")
    huggingface.load_model(NAME)
    shard = min(mock_hub.cache_directory.glob("snapshots/*/model-*.safetensors"))
    shard.unlink()
    mock_hub.requests.clear()
    huggingface.load_model(NAME)
    assert set(mock_hub.requests) == {(MAIN_COMMIT, shard.name)}


@pytest.mark.parametrize("is_local", [False, True])
def test_pickled_weights_are_rejected_before_transformers_can_request_a_conversion(mock_hub, monkeypatch, is_local):
    model, directory = mock_hub.publish_model(), mock_hub.directory / MAIN_COMMIT
    (directory / "model.safetensors").unlink()
    torch.save(model.state_dict(), directory / "pytorch_model.bin")
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", from_pretrained := mock.Mock())
    with pytest.raises(InputError, match=r"neither model\.safetensors nor .* pytorch_model\.bin is not read"):
        huggingface.load_model(str(directory) if is_local else NAME)
    from_pretrained.assert_not_called()
    assert (MAIN_COMMIT, "pytorch_model.bin") not in mock_hub.requests


def test_pinned_model_ignores_a_newer_main_branch(mock_hub, monkeypatch):
    expected = mock_hub.publish_model(PINNED_COMMIT)
    mock_hub.publish_model(MAIN_COMMIT, dict(image_mean=0.9, image_std=0.9))
    huggingface.load_model(NAME)
    monkeypatch.setitem(weights.PINNED_REVISIONS, NAME, PINNED_COMMIT)
    encoder = HubEncoder(NAME)
    assert torch.equal(encoder.encoder.embeddings.cls_token, expected.embeddings.cls_token)
    torch.testing.assert_close(encoder.pixel_statistics, 255 * torch.tensor(list(CUSTOM_STATISTICS.values())))


def test_every_preset_encoder_is_pinned_to_a_commit():
    for preset in PRESETS.values():
        for encoder in filter(None, (preset, preset.scene)):
            assert re.fullmatch(r"[0-9a-f]{40}", weights.get_revision(encoder.name))


@pytest.mark.parametrize("failing_step", ["config", "weights", "backbone"])
def test_gated_model_error_names_the_login_command(mock_hub, monkeypatch, failing_step):
    mock_hub.publish_model()
    if failing_step == "weights":
        huggingface.read_model_config(NAME)
    error = utils.GatedRepoError("401 Client Error", response=mock.MagicMock(headers={}))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", mock.Mock(side_effect=error))
    with pytest.raises(InputError, match=f"huggingface.co/{NAME}, then run `hf auth login`"):
        (weights.fetch_weights if failing_step == "backbone" else HubEncoder)(NAME)


def test_unknown_repository_error_names_the_login_command(mock_hub, monkeypatch):
    error = utils.RepositoryNotFoundError("404 Client Error", response=mock.MagicMock(headers={}, status_code=404))
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", mock.Mock(side_effect=error))
    with pytest.raises(InputError, match=r"nor a public model .* `hf auth login`"):
        HubEncoder(NAME)
