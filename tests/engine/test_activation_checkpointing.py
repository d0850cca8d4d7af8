"""Activation checkpointing must change no result, and end-of-task work must fit in the memory of a training step."""

import copy
import weakref

import pytest
import torch
from mmaction.registry import MODELS

from bgdebias.engine import StagedTrainLoop
from bgdebias.engine.activation_checkpointing import enable_activation_checkpointing
from bgdebias.incremental.feature_extraction import FeatureExtractor
from helpers.runs import KINDS, read_logged_scalars

TCD_DISTILLATION = [dict(type="TCDStageDistillation"), dict(type="TCDEmbeddingDistillation")]


class SavedTensorMeter:
    """Measures the peak number of bytes that autograd saves for backward passes."""

    def __init__(self):
        self.current = self.peak = 0

    @torch.compiler.disable
    def pack_tensor(self, tensor):
        detached = tensor.detach()
        self.current += detached.nbytes
        self.peak = max(self.peak, self.current)
        weakref.finalize(detached, self.release_bytes, detached.nbytes)
        return detached

    @torch.compiler.disable
    def release_bytes(self, size):
        self.current -= size

    def wrap_function(self, function):
        def run_measured(*args, **kwargs):
            with torch.autograd.graph.saved_tensors_hooks(self.pack_tensor, lambda detached: detached):
                return function(*args, **kwargs)

        return run_measured


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("modules", [["backbone"], ["backbone.layer1", "backbone.layer1.0", "cls_head"]])
def test_activation_checkpointing_changes_no_loss_or_weight(small_runs, plain_runs, tmp_path, kind, modules):
    """The weights include batch norm's statistics and its count of batches."""
    run = small_runs[kind].override_settings(tmp_path, activation_checkpointing=modules)
    uninterrupted = run.train(tmp_path / "uninterrupted")
    assert read_logged_scalars(uninterrupted, "loss") == read_logged_scalars(plain_runs[kind], "loss")
    if kind == "incremental":
        assert min(read_logged_scalars(uninterrupted, "loss_stages")) > 0
    run.assert_same_weights(uninterrupted, plain_runs[kind])
    run.assert_resumes(uninterrupted, tmp_path / "resumed")


def build_backbone(**settings):
    torch.manual_seed(0)
    shape = dict(depth=50, num_segments=2, num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,))
    return MODELS.build(dict(type="TSMBackbone", **shape, **settings)).double()


@pytest.mark.parametrize(
    "settings", [{}, dict(with_cp=True), dict(compile_backend="eager"), dict(compile_backend="eager", with_cp=True)]
)
def test_checkpointed_backbone_saves_less_and_deep_copies_correctly(settings):
    frames = torch.rand(4, 3, 32, 32, dtype=torch.double)
    reference, checkpointed = build_backbone(), build_backbone(**settings)
    enable_activation_checkpointing(checkpointed, [] if "with_cp" in settings else [checkpointed])
    peaks = []
    for model in (reference, checkpointed):
        meter = SavedTensorMeter()
        loss = meter.wrap_function(model)(frames).square().mean()
        loss.backward(retain_graph=True)
        loss.backward()  # TCD backpropagates through one graph several times.
        peaks.append(meter.peak)
    assert peaks[1] < peaks[0] / 2
    torch.testing.assert_close(checkpointed.state_dict(), reference.state_dict())
    torch.testing.assert_close([p.grad for p in checkpointed.parameters()], [p.grad for p in reference.parameters()])

    teacher = copy.deepcopy(checkpointed)
    teacher.eval()
    reference.eval()
    checkpointed.conv1.conv.weight.data.zero_()
    torch.testing.assert_close(teacher(frames), reference(frames))


@pytest.mark.parametrize("batch_size, frozen_stages", [(1, -1), (4, 0)])
def test_tcd_statistics_need_no_more_memory_than_a_training_step(
    small_runs, tmp_path, monkeypatch, batch_size, frozen_stages
):
    step_meter, statistics_meter = SavedTensorMeter(), SavedTensorMeter()
    monkeypatch.setattr(StagedTrainLoop, "run_iter", step_meter.wrap_function(StagedTrainLoop.run_iter))
    monkeypatch.setattr(
        FeatureExtractor,
        "update_distillation_statistics",
        statistics_meter.wrap_function(FeatureExtractor.update_distillation_statistics),
    )
    run = small_runs["incremental"].override_settings(
        tmp_path,
        model=dict(distillation=TCD_DISTILLATION, backbone=dict(frozen_stages=frozen_stages)),
        train_dataloader=dict(batch_size=batch_size),
        # Task 0 has no teacher, so its steps need the least memory.
        train_cfg=dict(base_classes=4, max_epochs=1),
    )
    run.train(tmp_path / "run")
    assert 0 < statistics_meter.peak <= step_meter.peak
