"""The environment of all tests and doctests. tests/conftest.py has the shared datasets and runs."""

import atexit
import gc
import itertools
import os
import shutil
import tempfile

os.environ["CUDA_VISIBLE_DEVICES"] = ""  # The tests compare runs bit for bit.

# This also removes the temporary files of libraries and of killed processes. --basetemp keeps those of the tests.
TEMPORARY_DIRECTORY = tempfile.TemporaryDirectory(prefix="tests", ignore_cleanup_errors=True)
atexit.register(TEMPORARY_DIRECTORY.cleanup)
tempfile.tempdir = os.environ["TMPDIR"] = TEMPORARY_DIRECTORY.name

# bgdebias patches mmaction2 before importing it, so it comes first.
from bgdebias.closed_form import presets
from bgdebias.localization.key_frames import LOCALIZER_ENCODER
from bgdebias.utils.distributed import LAUNCHER_VARIABLES
from bgdebias.video import write_png, write_video
from helpers.deprecations import pytest_runtest_protocol  # noqa: F401
from helpers.patches import TINY_LOCALIZER_VARIABLE, apply_suite_patches, original_cache_lookup
from helpers.support import ROOT, make_clip, make_moving_frames, make_tiny_encoder

# isort: split
import huggingface_hub
import mmengine.config.config
import numpy as np
import pytest
import torch
from mmaction.visualization import ActionVisualizer
from mmengine.registry import init_default_scope
from yapf.yapflib.yapf_api import FormatCode

LARGE_MODEL_MARKERS = ("slow", "accuracy")


@pytest.fixture(scope="session", autouse=True)
def environment(tmp_path_factory):
    """Use one thread, because the suite runs in parallel and compares weights with those of child processes."""
    os.environ.update(BGDEBIAS_CACHE=str(tmp_path_factory.mktemp("cache")), OMP_NUM_THREADS="1")
    for name in ("BGDEBIAS_DATA", "BGDEBIAS_CACHE_GB", *itertools.chain(*LAUNCHER_VARIABLES)):
        os.environ.pop(name, None)
    os.environ[TINY_LOCALIZER_VARIABLE] = str(make_tiny_encoder(tmp_path_factory.mktemp("localizer")))
    torch.set_num_threads(1)
    with pytest.MonkeyPatch.context() as monkeypatch:
        apply_suite_patches(monkeypatch)
        yield


@pytest.fixture(scope="session", autouse=True)
def clean_checkout():
    """Fail if the suite leaves a file in the repository's root."""

    def list_entries():
        return {path.name for path in ROOT.iterdir() if not path.name.startswith((".", "__pycache__"))}

    initial_entries = list_entries()
    yield
    assert list_entries() <= initial_entries


@pytest.fixture(scope="module", autouse=True)
def frozen_heap():
    """Exempt existing objects from garbage collection. mmengine calls `gc.collect` for every dataset that it builds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def global_state():
    """Reset the seed, the registry scope and the visualizer.

    mmengine reuses a visualizer if two runs of one config start within the same second. The second run would then
    write into the directory of an earlier test, which has been deleted.
    """
    torch.manual_seed(0)
    init_default_scope("mmaction")
    ActionVisualizer._instance_dict.clear()


@pytest.fixture(autouse=True)
def large_models_if_marked(request, monkeypatch):
    if any(request.node.get_closest_marker(marker) for marker in LARGE_MODEL_MARKERS):
        monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", original_cache_lookup)
        request.getfixturevalue("pretrained_localizer")


@pytest.fixture
def pretrained_localizer(monkeypatch):
    """Give new models DINOv2-small as their `localizer_encoder`, as outside the suite."""
    monkeypatch.delenv(TINY_LOCALIZER_VARIABLE)
    monkeypatch.setattr(presets, "LOCALIZER_ENCODER", LOCALIZER_ENCODER)


@pytest.fixture
def yapf_formatting(monkeypatch):
    """Let mmengine format configs, as it does outside the suite."""
    monkeypatch.setattr(mmengine.config.config, "FormatCode", FormatCode)


@pytest.fixture(scope="session")
def doctest_files(tmp_path_factory):
    directory = tmp_path_factory.mktemp("doctests")
    make_clip(directory / "clip.mp4", count=100)
    make_clip(directory / "videos/a.mp4", seed=1)
    make_clip(directory / "videos/b.mp4", seed=2)
    write_video(directory / "lens cap on.mp4", np.zeros((12, 48, 64, 3), np.uint8))
    for frame_index, frame in zip((1, 2, 10), make_moving_frames(3), strict=True):
        write_png(directory / f"frames/img_{frame_index}.png", frame)
    return directory


@pytest.fixture(autouse=True)
def doctest_environment(request, doctest_namespace, monkeypatch):
    """Run each doctest in its own copy of `doctest_files`, with `np` and `torch` defined."""
    if isinstance(request.node, pytest.DoctestItem):
        doctest_namespace.update(np=np, torch=torch)
        files, directory = map(request.getfixturevalue, ("doctest_files", "tmp_path"))
        monkeypatch.chdir(shutil.copytree(files, directory / "files"))
