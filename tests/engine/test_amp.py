"""`--amp` with real float16 and a real loss scaler that skips steps, and recovery from divergence."""

import functools
import shlex

import pytest
import torch

from bgdebias import InputError
from bgdebias.engine import StagedTrainLoop
from helpers.runs import KINDS, read_logged_scalars
from helpers.support import load_saved_file, read_results

needs_cpu_amp = pytest.mark.skipif(
    torch.__version__ < "2.4", reason="torch before 2.4 has GradScaler and fused SGD only on a GPU"
)


@pytest.fixture
def amp_on_cpu(monkeypatch):
    """Enable AMP on the CPU, which mmengine rejects. Returns the set of dtypes that convolutions output in training."""
    dtypes = set()
    upstream_forward = torch.nn.Conv2d.forward

    def record_dtype(module, maps):
        result = upstream_forward(module, maps)
        if module.training:
            dtypes.add(result.dtype)
        return result

    wrapper = "mmengine.optim.optimizer.amp_optimizer_wrapper"
    monkeypatch.setattr(f"{wrapper}.is_cuda_available", lambda: True)
    monkeypatch.setattr(f"{wrapper}.GradScaler", functools.partial(torch.amp.GradScaler, "cpu", init_scale=8.0))
    monkeypatch.setattr("mmengine.runner.amp.autocast", lambda dtype: torch.autocast("cpu", dtype or torch.float16))
    monkeypatch.setattr(torch.nn.Conv2d, "forward", record_dtype)
    return dtypes


def patch_before_step(monkeypatch, action):
    run_iter = StagedTrainLoop.run_iter

    def run_patched_iter(loop, index, batch):
        action(loop, index)
        run_iter(loop, index, batch)

    monkeypatch.setattr(StagedTrainLoop, "run_iter", run_patched_iter)


@needs_cpu_amp
@pytest.mark.parametrize("kind", KINDS)
def test_fused_sgd_matches_unfused_when_first_step_overflows(small_runs, amp_on_cpu, tmp_path, monkeypatch, kind):
    momentum_counts = {}

    def force_first_step_overflow(loop, index):
        """The scale 2**43 overflows float16 in the backward pass, and the scaler then backs off to 8."""
        wrapper = loop.runner.optim_wrapper
        if loop.epoch == loop.stage.start_epoch and index == 0:
            wrapper.loss_scaler.load_state_dict(wrapper.loss_scaler.state_dict() | dict(scale=2.0**43))
        momentum_counts[loop.iter] = len(wrapper.optimizer.state)

    patch_before_step(monkeypatch, force_first_step_overflow)
    # Uninitialized memory is often zero, which would hide the fault.
    monkeypatch.setattr(torch, "empty_like", lambda tensor, **options: torch.full_like(tensor, 1000, **options))
    wrapper = dict(loss_scale=dict(backoff_factor=2.0**-40), optimizer=dict(lr=0.01))
    run = small_runs[kind].override_settings(tmp_path, optim_wrapper=wrapper)
    unfused = run.train(tmp_path / "unfused", "--amp")
    assert amp_on_cpu == {torch.float16}
    assert load_saved_file(unfused / run.last_checkpoint)["loss_scaler"]["scale"] == 8
    assert momentum_counts[1] == 0  # The first step was skipped.
    assert momentum_counts[2] > 0

    expected = dict(momentum_counts)
    run = run.override_settings(tmp_path / "config", optim_wrapper=dict(optimizer=dict(fused=True)))
    fused = run.train(tmp_path / "fused", "--amp")
    torch.testing.assert_close(run.load_weights(fused), run.load_weights(unfused), rtol=0.01, atol=0.002)
    assert read_logged_scalars(fused, "loss") == pytest.approx(read_logged_scalars(unfused, "loss"), rel=0.01)
    assert momentum_counts == expected
    run.assert_resumes(fused, tmp_path / "resumed", "--amp")


def parse_advice(error):
    """Return the `--cfg-options` of the first advice in a divergence error, and whether it advises `--resume`."""
    advice = str(error).splitlines()[1]
    return shlex.split(advice.partition("--cfg-options: ")[2]), "--resume" in advice


@pytest.mark.parametrize(
    "kind, prefix",
    [
        ("paired", ""),
        ("incremental", ""),
        ("incremental", "train_cfg.later_tasks."),
        ("incremental", "train_cfg.finetune."),
    ],
)
def test_divergence_advice_lowers_learning_rate_of_diverged_stage(small_runs, tmp_path, monkeypatch, kind, prefix):
    def diverge_at_high_learning_rate(loop, index):
        if loop.stage.schedule.learning_rate > 0.2:
            next(loop.model.parameters()).data.fill_(torch.inf)

    patch_before_step(monkeypatch, diverge_at_high_learning_rate)
    run, options = small_runs[kind], [f"{prefix}optim_wrapper.optimizer.lr=0.5"]
    with pytest.raises(InputError, match="diverged") as exception_info:
        run.train(tmp_path / "first", options=options)
    advised_options, advises_resume = parse_advice(exception_info.value)
    assert not advises_resume
    assert advised_options[0] == f"{prefix}optim_wrapper.optimizer.lr=0.05"
    second = run.train(tmp_path / "second", options=options + advised_options)
    assert all(tensor.isfinite().all() for tensor in run.load_weights(second).values())
    if prefix:  # Task 0 was loaded, not trained again.
        assert not (second / "epoch_1.pth").exists()
        assert read_results(second)["tasks"][0] == read_results(tmp_path / "first")["tasks"][0]


@needs_cpu_amp
@pytest.mark.parametrize("kind", KINDS)
def test_run_that_overflows_float16_resumes_in_bfloat16(small_runs, amp_on_cpu, tmp_path, monkeypatch, kind):
    def force_float16_overflow(loop, index):
        if loop.epoch == 1 and index == 0:
            # Batch norm cancels this scale, provided that the dtype can represent it.
            loop.model.backbone.conv1.conv.weight.data *= 1e6

    patch_before_step(monkeypatch, force_float16_overflow)
    run = small_runs[kind]
    with pytest.raises(InputError, match="diverged in epoch 2") as exception_info:
        run.train(tmp_path, "--amp")
    advised_options, advises_resume = parse_advice(exception_info.value)
    assert advises_resume
    first_epoch = (tmp_path / "epoch_1.pth").read_bytes()
    amp_on_cpu.clear()
    run.train(tmp_path, "--amp", "--resume", options=advised_options)
    assert amp_on_cpu == {torch.bfloat16}
    assert (tmp_path / "epoch_1.pth").read_bytes() == first_epoch
    assert all(tensor.isfinite().all() for tensor in run.load_weights(tmp_path).values())
