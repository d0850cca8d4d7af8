"""Each speed optimization gives the same results as the upstream implementation. All tests run on the CPU."""

import os

import pytest
import torch
from mmaction.models import ResNetTSM
from mmaction.structures import ActionDataSample
from mmengine.dataset import pseudo_collate
from torch._dynamo.utils import counters
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from bgdebias import IncrementalRecognizer
from bgdebias.data.datasets import SeededDataset
from bgdebias.engine.dataloading import collate_samples
from bgdebias.models import TSMBackbone
from helpers.support import assert_same_run, run_training


@pytest.mark.parametrize("heights", [(5, 5, 5), (5, 6, 5)])
def test_worker_collation_matches_upstream(heights):
    clips = [torch.randint(255, (2, height, 4, 3), dtype=torch.uint8).permute(0, 3, 1, 2) for height in heights]
    samples = [
        dict(inputs=clip, data_samples=ActionDataSample().set_gt_label(label)) for label, clip in enumerate(clips)
    ]
    (batch,), upstream = DataLoader(samples, 3, num_workers=1, collate_fn=collate_samples), pseudo_collate(samples)
    torch.testing.assert_close(batch["inputs"], upstream["inputs"], rtol=0, atol=0, check_stride=True)
    assert [sample.gt_label.tolist() for sample in batch["data_samples"]] == [[0], [1], [2]]
    buffers = {clip.untyped_storage().data_ptr() for clip in batch["inputs"]}
    assert len(buffers) == (1 if len(set(heights)) == 1 else 3)


def test_dataloader_workers_persist_across_stages_and_herding(tiny_config, finished_run, tmp_path, monkeypatch):
    original_getitem = SeededDataset.__getitem__

    def record_worker_pid(dataset, index):
        if not dataset.test_mode:
            (tmp_path / f"{os.getpid()}.worker").touch()
        return original_getitem(dataset, index)

    monkeypatch.setattr(SeededDataset, "__getitem__", record_worker_pid)
    assert_same_run(
        run_training(tiny_config, tmp_path / "run", options=["train_dataloader.num_workers=2"]), finished_run
    )
    assert 1 <= len(list(tmp_path.glob("*.worker"))) <= 2


def test_train_step_does_not_synchronize_with_device(tiny_config, tmp_path, monkeypatch):
    """Covers the loss through the optimizer step. Before that, mmengine compares the clips' shapes on the host."""
    operations, operations_since_loss = set(), set()
    original_step, original_loss = IncrementalRecognizer.train_step, IncrementalRecognizer.loss

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            operations_since_loss.add(function.overloadpacket.__name__)
            return function(*args, **(kwargs or {}))

    def record_train_step(*args, **kwargs):
        with Recorder():
            log = original_step(*args, **kwargs)
        operations.update(operations_since_loss)
        return log

    monkeypatch.setattr(
        IncrementalRecognizer, "loss", lambda *args: operations_since_loss.clear() or original_loss(*args)
    )
    monkeypatch.setattr(IncrementalRecognizer, "train_step", record_train_step)
    options = [f"train_cfg.{stage}max_epochs=1" for stage in ("", "later_tasks.", "finetune.")]
    run_training(tiny_config, tmp_path, "--no-validate", options=[*options, "train_cfg.classes_per_task=2"])
    assert {"convolution_backward", "mse_loss"} <= operations
    assert not operations & {"_local_scalar_dense", "item", "is_nonzero", "nonzero", "_unique2", "masked_select"}
    assert "grad_norm" in next(tmp_path.glob("2*/2*.log")).read_text()


@pytest.mark.skipif(torch.__version__ < "2.5", reason="earlier versions compile each module apart")
def test_compiled_backbone_matches_upstream_and_compiles_once():
    backbone_config = dict(depth=18, num_segments=4, out_indices=(0, 1))
    upstream = ResNetTSM(**backbone_config, pretrained=None, pretrained2d=False)
    del upstream.layer3, upstream.layer4, upstream.res_layers[2:]  # ResNetTSM does not support `num_stages`.
    upstream.double()
    backbone_config.update(num_stages=2, strides=(1, 2), dilations=(1, 1))
    upstream.init_weights()
    frames = torch.randn(8, 3, 40, 40, dtype=torch.double)
    expected = upstream(frames)
    sum(stage.square().mean() for stage in expected).backward()

    torch.compiler.reset()  # Dynamo caches the traces of other tests' backbones.
    counters.clear()
    for _stage in range(2):
        compiled = TSMBackbone(**backbone_config, channels_last=True, compile_backend="aot_eager").double()
        compiled.load_state_dict(upstream.state_dict())
        stages = compiled(frames)
        sum(stage.square().mean() for stage in stages).backward()
        torch.testing.assert_close(stages, expected)
        torch.testing.assert_close(*([weight.grad for weight in model.parameters()] for model in (compiled, upstream)))
    compiled.eval()
    compiled(frames[:4])
    assert counters["stats"]["unique_graphs"] == 1
    assert not counters["graph_break"]
