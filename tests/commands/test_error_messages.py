"""A user error prints one message, and any other exception keeps its traceback, whatever its text."""

import pytest
import torch
from mmaction.registry import MODELS
from mmengine.runner import Runner

from bgdebias.commands.common import format_user_error
from bgdebias.config import validate_registry_builds
from bgdebias.errors import InputError
from bgdebias.models import LSCHead
from helpers.support import make_unique_name, run_cli

MISLEADING_ERRORS = [
    KeyError("marshmallow_shm"),
    RuntimeError("cannot open /dev/shm/weights"),
    ValueError("the bird flew out of memory"),
    RuntimeError("Connection reset by peer"),
    TypeError("helper() got an unexpected keyword argument 'x'"),
    KeyError("X is not in the mmaction::model registry"),
    KeyError("model"),
]


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("error", MISLEADING_ERRORS, ids=repr)
def test_cli_reraises_bug_in_component(error, tiny_config, monkeypatch):
    def raise_error(*args, **kwargs):
        raise error

    monkeypatch.setattr(LSCHead, "register_buffer", raise_error)
    with pytest.raises(type(error)) as raised:
        run_cli("train", tiny_config, "--cfg-options", f"experiment_name={make_unique_name()}")
    assert raised.value is error


def test_cli_reraises_bug_in_custom_module(tiny_config, tmp_path, monkeypatch):
    (tmp_path / "faulty_method.py").write_text("1 / 0")
    (tmp_path / "mine.py").write_text(
        f"_base_ = [{str(tiny_config)!r}]\ncustom_imports = dict(imports='faulty_method')"
    )
    monkeypatch.syspath_prepend(tmp_path)
    with pytest.raises(ZeroDivisionError):
        run_cli("train", "mine.py")


@pytest.mark.parametrize(
    "option, expected_message",
    [
        (
            "train_dataloader.dataset.pipeline.3.randaug.size=2",
            "VideoRandAug got an unexpected keyword argument 'size'",
        ),
        ("train_dataloader.dataset.pipeline.3.crop.0.type=Crop", "Crop is not in the transform registry"),
        ("train_dataloader.batchsize=2", "train_dataloader got an unexpected keyword argument 'batchsize'"),
        ("optim_wrapper.optimizer.rate=1", "SGD got an unexpected keyword argument 'rate'"),
        ("param_scheduler.0.tmax=3", "CosineAnnealingLR got an unexpected keyword argument 'tmax'"),
        ("default_hooks.mine.interval=3", "has no `type`"),
        ("default_hooks.mine.type=EarlyStoppingHook", "EarlyStoppingHook needs the argument 'monitor'"),
        ("val_dataloader=[1]", "val_dataloader must be a dict"),
        ("randomness.seed=-1", "The seed must lie between"),
        ("train_cfg=None", "names no videos"),
    ],
)
def test_cli_names_invalid_config_value(tiny_config, capsys, option, expected_message):
    assert run_cli("train", tiny_config, "--cfg-options", option, f"experiment_name={make_unique_name()}") == 1
    errors = capsys.readouterr().err
    assert expected_message in errors
    assert "Traceback" not in errors


def test_cli_restores_registries():
    with pytest.raises(InputError), validate_registry_builds():
        MODELS.build(dict(type="Unknown"))
    with pytest.raises(KeyError):
        MODELS.build(dict(type="Unknown"))


@pytest.mark.parametrize("error", [MemoryError(), torch.cuda.OutOfMemoryError("no words to go by")], ids=repr)
def test_format_user_error_detects_out_of_memory_by_type(error):
    assert format_user_error(error).startswith("Memory has run out")


def test_train_ignores_invalid_unused_dataloader(tiny_config, monkeypatch):
    """mmaction2's TSM config for SSv2 with 16 frames has such a key."""
    started = []
    monkeypatch.setattr(Runner, "train", lambda runner: started.append(runner))
    options = ["test_dataloader.pipeline=[]", f"experiment_name={make_unique_name()}"]
    assert run_cli("train", tiny_config, "--cfg-options", *options) == 0
    assert len(started) == 1
