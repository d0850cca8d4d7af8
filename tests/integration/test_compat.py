"""Each compatibility patch fixes its fault, and is inactive where the fault is absent."""

import ast
import os
import pickle
import re
import runpy
import sys
import types
import warnings
from pathlib import Path

import mmaction
import numpy as np
import pytest
import torch
from mmaction.utils import dependency
from mmengine.dist import utils
from mmengine.logging import HistoryBuffer

from bgdebias import compat
from helpers.processes import ForkedProcess
from helpers.runs import ONE_STAGE
from helpers.support import MMACTION_DIRECTORY, run_python, start_process, wait_for_process

weights_only_by_default = pytest.mark.skipif(torch.__version__ < "2.6", reason="this torch loads any pickle")


def test_import_succeeds_with_transformers_incompatible_with_vindlu(tmp_path):
    (tmp_path / "transformers").mkdir()
    (tmp_path / "transformers/__init__.py").write_text("raise ImportError('no such names')")
    (tmp_path / "transformers-99.0.dist-info").mkdir()
    (tmp_path / "transformers-99.0.dist-info/METADATA").write_text("Name: transformers\nVersion: 99.0\n")
    script = """
import sys, bgdebias
from mmaction.registry import MODELS
print(MODELS.get("VindLUVQA").__name__, MODELS.get("LSCHead").__name__)
print(sorted({"numba", "huggingface_hub", "sklearn"} & sys.modules.keys()))
"""
    assert run_python("-c", script, cwd=tmp_path, PYTHONPATH=str(tmp_path)).endswith("ask_install LSCHead\n[]\n")


def test_working_multimodal_models_stay_enabled(monkeypatch):
    names = ["apply_chunking_to_forward", "find_pruneable_heads_and_indices", "prune_linear_layer"]
    for module in ("timm.models", "transformers", "transformers.modeling_utils"):
        monkeypatch.setitem(sys.modules, module, types.SimpleNamespace(**dict.fromkeys(names)))
    monkeypatch.delitem(sys.modules, "mmaction.models")
    monkeypatch.setattr(dependency, "WITH_MULTIMODAL", True)
    compat.disable_broken_multimodal_models()
    assert dependency.WITH_MULTIMODAL


@pytest.mark.parametrize("present", [False, True])
def test_drn_stub_is_installed_only_if_missing(tmp_path, monkeypatch, present):
    package = "mmaction.models.localizers.drn"
    for name in (package, f"{package}.drn"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(mmaction, "__file__", str(tmp_path / "__init__.py"))
    if present:
        (tmp_path / "models/localizers/drn").mkdir(parents=True)
    compat.install_drn_stub()
    assert (package in sys.modules) != present
    if not present:
        with pytest.raises(ImportError, match="omits DRN"):
            sys.modules[f"{package}.drn"].DRN()


def test_missing_libgl_error_names_install_command(tmp_path):
    (tmp_path / "cv2.py").write_text('raise ImportError("libGL.so.1: cannot open shared object file")')
    with pytest.raises(AssertionError, match=r"pip install --force-reinstall --no-deps opencv-contrib-python-headless"):
        wait_for_process(start_process(sys.executable, "-c", "import bgdebias", PYTHONPATH=str(tmp_path)))


def test_mmcv_lite_warning_is_suppressed(recwarn):
    compat.suppress_import_warnings()
    for text in ("Fail to import ``MultiScaleDeformableAttention`` from mmcv.ops", "another"):
        warnings.warn_explicit(text, UserWarning, "transformer.py", 1, module="mmcv.cnn.bricks.transformer")
    assert [str(warning.message) for warning in recwarn] == ["another"]


@weights_only_by_default
def test_log_history_loads_with_weights_only(tmp_path):
    torch.save(dict(history=HistoryBuffer([1.0, 3.0], [1, 1]), best=np.float64(0.5)), tmp_path / "a.pth")
    checkpoint = torch.load(tmp_path / "a.pth", weights_only=True)
    assert checkpoint["history"].statistics("mean") == 2
    assert checkpoint["best"] == 0.5


@weights_only_by_default
def test_checkpoint_getattr_is_restricted(tmp_path):
    class GetattrPayload:
        def __reduce__(self):
            return getattr, (HistoryBuffer, "__init__")

    torch.save(GetattrPayload(), tmp_path / "a.pth")
    with pytest.raises(pickle.UnpicklingError, match="asks for the attribute"):
        torch.load(tmp_path / "a.pth", weights_only=True)


def test_distributed_patch_is_skipped_on_gpu(monkeypatch):
    monkeypatch.setattr("mmengine.device.get_device", lambda: "cuda")
    monkeypatch.setattr(utils, "_init_dist_pytorch", "upstream")
    compat.patch_distributed_for_cpu()
    assert utils._init_dist_pytorch == "upstream"


def execute_script(directory, name, *arguments):
    os.chdir(directory)
    sys.argv = [name, *arguments]
    runpy.run_path(str(MMACTION_DIRECTORY / "tools" / name), run_name="__main__")


def run_forked_script(directory, name, *arguments):
    """Run one of mmaction2's scripts in a forked process, and return its output."""
    status, output = ForkedProcess(execute_script, directory, name, *arguments).wait_for_result()
    assert not status, output[-3000:]
    return output


def test_transforms_run_in_upstream_config_and_scripts(tiny_data, tmp_path):
    """Only `custom_imports` loads bgdebias in the first run. The resume and the test read mmengine's checkpoints."""
    pytest.importorskip("decord")
    lines = (tiny_data / "ucfTrainTestlist/trainlist01.txt").read_text().splitlines()[::3]
    (tmp_path / "list.txt").write_text("".join(f"{line}\n" for line in lines))
    base_name = "tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb.py"
    base_config = MMACTION_DIRECTORY / "configs/recognition/tsn" / base_name
    (tmp_path / "tsn.py").write_text(f"""
_base_ = [{str(base_config)!r}]
custom_imports = dict(imports=["bgdebias"])
videos = {str(tiny_data / "UCF-101")!r}
pipeline = [
    dict(type="DecordInit"),
    dict(type="SampleFrames", clip_len=1, num_clips=3),
    dict(type="DecordDecode"),
    dict(type="TMFBackground"),
    dict(type="VideoRandAug"),
    dict(type="BackgroundBlend", prob=1, backgrounds=videos),
    dict(type="BackgroundDebias", backgrounds=videos),
    dict(type="FormatShape", input_format="NCHW"),
    dict(type="PackActionInputs"),
]
train_dataloader = val_dataloader = test_dataloader = dict(
    batch_size=4, num_workers=1, dataset=dict(ann_file="list.txt", data_prefix=dict(video=videos), pipeline=pipeline)
)
model = dict(backbone={dict(ONE_STAGE, depth=18)!r}, cls_head=dict(in_channels=64))
train_cfg = dict(max_epochs=1)
""")
    run_python(MMACTION_DIRECTORY / "tools/train.py", "tsn.py", cwd=tmp_path)
    arguments = ["tsn.py", "--resume", "--cfg-options", "train_cfg.max_epochs=2"]
    assert "resumed epoch: 1" in run_forked_script(tmp_path, "train.py", *arguments)
    assert "acc/top1" in run_forked_script(tmp_path, "test.py", "tsn.py", "work_dirs/tsn/epoch_2.pth")


def test_onnxruntime_telemetry_is_disabled():
    assert os.environ["ORT_DISABLE_TELEMETRY"] == "1"


def iter_upstream_assignments():
    """Yield each top-level function of the package with an attribute of mmengine, mmaction2 or mmcv that it assigns."""
    package_directory = Path(compat.__file__).parent
    for path in package_directory.rglob("*.py"):
        module_name = ".".join(path.relative_to(package_directory).with_suffix("").parts)
        tree = ast.parse(path.read_text(encoding="utf-8"))
        upstream_names = {
            (alias.asname or alias.name).partition(".")[0]
            for node in ast.walk(tree)
            if isinstance(node, ast.Import | ast.ImportFrom)
            for alias in node.names
            if re.match(r"(mmengine|mmaction|mmcv)\b", getattr(node, "module", None) or alias.name)
        }
        for statement in tree.body:
            for node in ast.walk(statement):
                is_assigned = isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)
                if is_assigned and ast.unparse(node).partition(".")[0] in upstream_names:
                    yield f"{module_name}.{getattr(statement, 'name', '<module>')}", ast.unparse(node)


def test_module_docstring_lists_every_upstream_patch():
    entries = re.findall(r"^\s*- `([\w.]+)`(?: \((.*?)\))?:", compat.__doc__, re.MULTILINE | re.DOTALL)
    listed = {(function, target) for function, targets in entries for target in re.findall("`(.+?)`", targets)}
    assert listed == set(iter_upstream_assignments())
    listed_functions = {function for function, _ in entries}
    assert {f"compat.{name}" for name in compat.apply_patches.__code__.co_names} <= listed_functions
