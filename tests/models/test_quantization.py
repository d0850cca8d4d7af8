"""`HubEncoder(fast=True)`: int8 on a CPU, against the same weights in float32."""

import copy

import pytest
import torch
import torch.nn.functional as F
from mmengine.analysis import FlopAnalyzer
from torch.utils.flop_counter import FlopCounterMode

import bgdebias
from bgdebias.models import HubEncoder
from bgdebias.models.encoders.architectures import ENCODER_FAMILIES
from bgdebias.models.encoders.huggingface import DEFAULT_ENCODER
from bgdebias.models.encoders.quantization import _quantize_weight
from bgdebias.models.preprocessing import preprocess_frames
from helpers.support import REAL_DATA_DIRECTORY, needs_real_data
from helpers.tiny_encoders import (
    TINY_MODELS,
    VIT_CONFIG,
    WIDE_VJEPA_CONFIG,
    compute_relative_error,
    make_float_copy,
    save_tiny_model,
)

WIDE_DINO_CONFIG = dict(VIT_CONFIG, hidden_size=32, num_attention_heads=2, num_hidden_layers=2, initializer_range=0.2)
INT8_MODEL_CONFIGS = {
    "dinov2": WIDE_DINO_CONFIG,
    "dinov2_with_registers": WIDE_DINO_CONFIG,
    "vjepa2": WIDE_VJEPA_CONFIG,
}


@pytest.fixture(params=[name for name, family in ENCODER_FAMILIES.items() if family.int8])
def fast(request, tmp_path):
    return HubEncoder(
        save_tiny_model(tmp_path, request.param, INT8_MODEL_CONFIGS[request.param]), 4, fast=True
    ).requires_grad_(False)


@pytest.fixture
def frames():
    """Two clips."""
    return torch.randn(8, 3, 48, 80)


def test_int8_tokens_approximate_float(fast, frames):
    assert 1e-4 < compute_relative_error(fast(frames), make_float_copy(fast)(frames)) < 0.05


@pytest.mark.parametrize("settings", [dict(qkv_bias=False), dict(hidden_size=12, mlp_ratio=3)])
def test_int8_supports_missing_biases_and_odd_width(settings, frames, tmp_path):
    fast = HubEncoder(
        save_tiny_model(tmp_path, "dinov2", WIDE_DINO_CONFIG | settings), layers=1, fast=True
    ).requires_grad_(False)
    assert 1e-4 < compute_relative_error(fast(frames), make_float_copy(fast)(frames)) < 0.05


def test_int8_tokens_are_batch_independent_and_finite_for_black_clip(fast, frames):
    batch = fast(torch.cat([100 * frames[4:], frames[:4], torch.zeros_like(frames[:4])]))
    assert torch.equal(batch[fast.time_step_count : 2 * fast.time_step_count], fast(frames[:4]))
    assert batch.isfinite().all()


def test_float16_state_dict_reproduces_tokens(fast, frames):
    tokens = fast(frames)
    state = fast.state_dict()
    assert {tensor.dtype for name, tensor in state.items() if name.endswith("fc1.weight")} == {torch.float16}
    assert torch.equal(copy.deepcopy(fast)(frames), tokens)

    rebuilt = HubEncoder("absent", 4, fast.architecture, fast=True).requires_grad_(False)
    rebuilt.load_state_dict({name: 2 * tensor for name, tensor in state.items()})
    assert not torch.equal(rebuilt(frames), tokens)
    rebuilt.load_state_dict(state)  # The blocks that were quantized from the previous weights must be rebuilt.
    assert torch.equal(rebuilt(frames), tokens)


def test_fast_encoder_uses_float_for_gradients_and_tracing(fast, frames):
    float_encoder = make_float_copy(fast)
    assert (
        FlopAnalyzer(fast, frames).total() == FlopAnalyzer(float_encoder, frames).total()
    )  # FlopAnalyzer uses the JIT tracer.
    counts = []
    for encoder in (fast, float_encoder):
        with FlopCounterMode(display=False) as counter:
            encoder(frames)
        counts.append(counter.get_total_flops())
    assert counts[0] == counts[1]

    frames.requires_grad_()
    gradients = [torch.autograd.grad(encoder(frames)[:, :, 0].sum(), frames) for encoder in (fast, float_encoder)]
    torch.testing.assert_close(*gradients)


@pytest.mark.slow
def test_fast_encoder_exports_to_onnx_in_float(fast, frames, tmp_path):
    import onnxruntime

    torch.onnx.export(fast.eval(), (frames,), tmp_path / "model.onnx", input_names=["frames"], dynamo=True)
    (tokens,) = onnxruntime.InferenceSession(str(tmp_path / "model.onnx")).run(None, dict(frames=frames.numpy()))
    torch.testing.assert_close(torch.tensor(tokens), make_float_copy(fast)(frames), rtol=1e-3, atol=1e-3)


def test_int8_session_follows_torch_thread_count(fast, frames):
    tokens = fast(frames)
    torch.set_num_threads(2)
    try:
        assert compute_relative_error(fast(frames), tokens) < 0.05
        assert fast._int8_blocks[0].session.get_session_options().intra_op_num_threads == 2
    finally:
        torch.set_num_threads(1)


@pytest.mark.parametrize(
    "model_type, settings",
    [
        ("dinov2", dict(use_swiglu_ffn=True)),
        *((name, {}) for name, family in ENCODER_FAMILIES.items() if not family.int8),
    ],
)
@torch.no_grad()
def test_fast_encoder_without_int8_variant_runs_in_float(model_type, settings, frames, tmp_path):
    fast = HubEncoder(save_tiny_model(tmp_path, model_type, TINY_MODELS[model_type][0] | settings), fast=True)
    torch.testing.assert_close(fast(frames), make_float_copy(fast)(frames))


def test_quantized_weight_pairs_do_not_overflow_int16():
    """A processor without VNNI would saturate the sum of two products."""
    weight = torch.cat([torch.randn(300, 64), torch.ones(1, 64), torch.zeros(1, 64)])
    quantized, scale = _quantize_weight(weight, torch.eye(16))
    assert 255 * quantized.int().unflatten(0, (-1, 2)).sum(dim=1).abs().max() < 2**15
    assert ((quantized * scale - weight.T).abs() <= 0.501 * scale).all()


@needs_real_data
@pytest.mark.parametrize(
    "name, count, size, layers",
    [
        (DEFAULT_ENCODER, 4, 112, None),
        pytest.param("facebook/vjepa2-vitl-fpc64-256", 16, 96, 20, marks=pytest.mark.slow),
    ],
)
@torch.no_grad()
def test_int8_preserves_token_differences_with_real_weights(name, count, size, layers):
    frames = bgdebias.read_frames(REAL_DATA_DIRECTORY / "clips/camera_trap_chimp.mp4", range(0, 4 * count, 4))
    frames = preprocess_frames(frames, (size, size))
    fast = HubEncoder(name, count, layers=layers, fast=True)
    tokens, expected = fast(frames)[:, 1:], make_float_copy(fast)(frames)[:, 1:]
    assert F.cosine_similarity(tokens.mean(dim=(0, 1)), expected.mean(dim=(0, 1)), dim=0) > 0.995
    centered_tokens = [(each - each.mean(dim=0)).flatten() for each in (tokens, expected)]
    assert F.cosine_similarity(*centered_tokens, dim=0) > 0.93
