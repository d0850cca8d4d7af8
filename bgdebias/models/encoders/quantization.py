"""Reduced-precision encoders: float16 linear layers, and int8 transformer blocks that ONNX Runtime runs on a CPU.

The ONNX graph is written as text, because exporting it from torch would take many seconds in each run.

Naive int8 quantization destroys the differences between tokens, because a few outlier channels are up to a hundred
times as large as the others and take up the range. Two transformations come first, and neither changes the exact
product:

- Each group of 16 channels is rotated by a Hadamard matrix, which distributes an outlier over the group. The weights
  are rotated to match. QuaRot (Ashkboos et al., 2024) does this for language models.
- The mean of a sequence's tokens is subtracted, and is multiplied separately as one more token.

Quantization is then symmetric, with a scale for each token and for each output channel.

Shapes: N sequences have L tokens of C channels.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import scipy.linalg
import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...errors import InputError

# The number of channels that are rotated together. Twice as many cost more time and gain little.
HADAMARD_GROUP_SIZE = 16
# The number of weight rows that are quantized at a time, so that they fit in the CPU cache.
QUANTIZATION_CHUNK_ROWS = 128

ONNX_OPSET_IMPORTS = 'opset_import: ["": 17, "com.microsoft": 1, "bgdebias": 1]'

# The graph's functions, in ONNX's text format. Tokens are `[N, L, C]`, and are quantized to uint8 with zero point 128.
ONNX_FUNCTIONS = f"""
<domain: "bgdebias", {ONNX_OPSET_IMPORTS}>
QuantizeTokens (tokens) => (quantized, scale) {{
    max_level = Constant <value = float {{127}}> ()
    min_scale = Constant <value = float {{1e-20}}> ()
    one = Constant <value = float {{1}}> ()
    zero_point = Constant <value = uint8 {{128}}> ()

    magnitudes = Abs (tokens)
    max_magnitude = ReduceMax <axes = [2]> (magnitudes)
    exact_scale = Div (max_magnitude, max_level)
    scale = Max (exact_scale, min_scale)
    scaled = Div (tokens, scale)
    quantized = QuantizeLinear (scaled, one, zero_point)
}}

<domain: "bgdebias", {ONNX_OPSET_IMPORTS}>
Linear (tokens, mean_weights, hadamard, weight, weight_scale, bias) => (result) {{
    one = Constant <value = float {{1}}> ()
    zero_point = Constant <value = uint8 {{128}}> ()
    weight_zero_point = Constant <value = int8 {{0}}> ()
    start = Constant <value = int64[1] {{0}}> ()
    second = Constant <value = int64[1] {{1}}> ()
    end = Constant <value = int64[1] {{2147483647}}> ()
    token_axis = Constant <value = int64[1] {{1}}> ()
    inferred_size = Constant <value = int64[1] {{-1}}> ()

    shape = Shape (tokens)
    group_size = Shape <start = 1> (hadamard)
    grouped_shape = Concat <axis = 0> (inferred_size, group_size)
    groups = Reshape (tokens, grouped_shape)
    rotated_groups = MatMul (groups, hadamard)
    rotated = Reshape (rotated_groups, shape)

    # The dequantized mean is subtracted, so that its quantization adds no error.
    mean = MatMul (mean_weights, rotated)
    quantized_mean, mean_scale = bgdebias.QuantizeTokens (mean)
    scaled_mean = DequantizeLinear (quantized_mean, one, zero_point)
    dequantized_mean = Mul (scaled_mean, mean_scale)
    centered = Sub (rotated, dequantized_mean)
    quantized_centered, centered_scale = bgdebias.QuantizeTokens (centered)

    quantized = Concat <axis = 1> (quantized_mean, quantized_centered)
    product = com.microsoft.MatMulIntegerToFloat (quantized, weight, one, weight_scale, zero_point, weight_zero_point)
    mean_product = Slice (product, start, second, token_axis)
    centered_product = Slice (product, second, end, token_axis)
    mean_output = Mul (mean_product, mean_scale)
    centered_output = Mul (centered_product, centered_scale)
    offset = Add (mean_output, bias)
    result = Add (centered_output, offset)
}}

# Rotary position embedding. A channel is paired with the one at the same offset in the other half of its head.
<domain: "bgdebias", {ONNX_OPSET_IMPORTS}>
ApplyRotaryEmbedding (tokens, halved_shape, cosines, sines) => (result) {{
    other_half = Constant <value = int64[2] {{1, 0}}> ()

    shape = Shape (tokens)
    halves = Reshape (tokens, halved_shape)
    swapped_halves = Gather <axis = 3> (halves, other_half)
    paired = Reshape (swapped_halves, shape)
    cosine_term = Mul (tokens, cosines)
    sine_term = Mul (paired, sines)
    result = Add (cosine_term, sine_term)
}}
"""


class HalfLinear(nn.Module):
    """A replacement for `nn.Linear` with float16 weights, which halves an encoder's memory and file size.

    It multiplies in float16 on a GPU, and in the input's dtype on a CPU.

    Attributes:
        uses_float16: If False, it multiplies in the input's dtype on a GPU too.
    """

    uses_float16 = True

    def __init__(self, linear: nn.Linear) -> None:
        super().__init__()
        self.weight = nn.Parameter(linear.weight.detach().half())
        self.bias = linear.bias

    def forward(self, inputs: Tensor) -> Tensor:
        if inputs.device.type == "cpu" or not self.uses_float16:
            return F.linear(inputs, self.weight.to(inputs.dtype), self.bias)
        bias = None if self.bias is None else self.bias.half()
        return F.linear(inputs.half(), self.weight.half(), bias).to(inputs.dtype)


def convert_linear_layers_to_half(model: nn.Module) -> None:
    """Replace each `nn.Linear` of `model`, except a `classifier`, with a `HalfLinear`. State dict keys do not change.

    Example:
        >>> model = nn.Sequential(nn.Linear(4, 2))
        >>> convert_linear_layers_to_half(model)
        >>> model.state_dict()["0.weight"].dtype
        torch.float16
    """
    for module in list(model.modules()):
        if hasattr(module, "q_bias"):  # VideoMAE's attention reads its layers' weights directly in transformers 4.
            continue
        for name, child in module.named_children():
            # Subclasses are skipped, because torch's MultiheadAttention reads the weight of one directly.
            if type(child) is nn.Linear and name != "classifier":
                setattr(module, name, HalfLinear(child))
    for parameter in model.parameters():
        if parameter.dtype != torch.float16:  # A view would keep the whole published file in memory.
            parameter.data = parameter.data.clone()


def disable_float16(model: nn.Module) -> None:
    """Make each `HalfLinear` of `model` multiply in its input's dtype. The weights stay float16."""
    for module in model.modules():
        if isinstance(module, HalfLinear):
            module.uses_float16 = False


@dataclass(frozen=True)
class BlockLayout:
    """The published tensor names of a list of transformer blocks.

    Attributes:
        blocks: The name of the list. The other names are relative to one block.
        is_rotary: Whether the attention uses rotary position embeddings.
    """

    blocks: str
    query: str
    key: str
    value: str
    projection: str
    norms: tuple[str, str] = ("norm1", "norm2")
    is_rotary: bool = False


class Int8Blocks:
    """An int8 replacement for a list of transformer blocks. It is not differentiable.

    Args:
        tensors: The model's state dict, under the published names.
        config: The model's transformers config.
    """

    def __init__(self, tensors: Mapping[str, Tensor], layout: BlockLayout, config: Any) -> None:
        head_count, depth = config.num_attention_heads, count_blocks(tensors, layout)
        mlp_width = len(tensors[f"{layout.blocks}.0.mlp.fc1.weight"])
        group_size = math.gcd(HADAMARD_GROUP_SIZE, config.hidden_size, mlp_width)
        hadamard = torch.tensor(scipy.linalg.hadamard(group_size) / math.sqrt(group_size), dtype=torch.float32)

        weights = {"hadamard": hadamard.numpy()}
        for index in range(depth):
            prefix = f"{layout.blocks}.{index}."
            block = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
            for name, tensor in _quantize_block(block, layout, head_count, hadamard).items():
                weights[f"{name}_{index}"] = tensor.contiguous().numpy()

        self.head_count = head_count
        self.thread_count = torch.get_num_threads()
        try:
            graph = _build_graph(weights, depth, head_count, config.layer_norm_eps, layout.is_rotary)
            self.session = _create_session(graph, weights, self.thread_count)
        except ImportError as error:
            raise InputError(f"A fast encoder needs the packages onnx and onnxruntime ({error}).") from error

    def __call__(self, tokens: Tensor, rotation: tuple[Tensor, Tensor] | None = None) -> Tensor:
        """Run the blocks.

        Args:
            tokens: float32 `[N, L, C]`.
            rotation: For rotary position embeddings, the factors of each channel and of its paired channel, each
                `[L, C / head_count]`.

        Returns:
            The output tokens, `[N, L, C]`.
        """
        token_count = tokens.shape[1]
        inputs = {
            "tokens_0": tokens.contiguous().numpy(),
            "mean_weights": np.full((1, token_count), 1 / token_count, np.float32),
        }
        if rotation is not None:
            for name, factors in zip(("cosines", "sines"), rotation, strict=True):
                inputs[name] = _deinterleave_channels(factors.T, head_count=1).T.repeat(1, self.head_count).numpy()
        (result,) = self.session.run(None, inputs)
        return torch.from_numpy(result)


def count_blocks(tensors: Mapping[str, Tensor], layout: BlockLayout) -> int:
    """Count the blocks of `layout` in a state dict that has the published names."""
    return sum(name.startswith(f"{layout.blocks}.") and name.endswith(".mlp.fc1.weight") for name in tensors)


def _quantize_block(
    block: Mapping[str, Tensor], layout: BlockLayout, head_count: int, hadamard: Tensor
) -> dict[str, Tensor]:
    """Quantize one block's state dict, and return its tensors under the graph's names."""

    def get_weight_and_bias(name: str) -> tuple[Tensor, Tensor]:
        weight = block[f"{name}.weight"]
        return weight, block.get(f"{name}.bias", torch.zeros(len(weight)))

    query, key, value = map(get_weight_and_bias, (layout.query, layout.key, layout.value))
    if layout.is_rotary:  # Attention is invariant to permuting the query's and the key's channels alike.
        query = _deinterleave_channels(query[0], head_count), _deinterleave_channels(query[1], head_count)
        key = _deinterleave_channels(key[0], head_count), _deinterleave_channels(key[1], head_count)
    linears = {
        "qkv_layer": (torch.cat([query[0], key[0], value[0]]), torch.cat([query[1], key[1], value[1]])),
        "projection": get_weight_and_bias(layout.projection),
        "fc1": get_weight_and_bias("mlp.fc1"),
        "fc2": get_weight_and_bias("mlp.fc2"),
    }
    # DINOv2's LayerScale is folded into the output layers of the attention and the MLP.
    layer_scales = {"projection": block.get("layer_scale1.lambda1", 1), "fc2": block.get("layer_scale2.lambda1", 1)}

    weights = {}
    for name, (weight, bias) in linears.items():
        quantized, scale = _quantize_weight(weight, hadamard)
        weights[f"{name}_weight"] = quantized
        weights[f"{name}_scale"] = scale * layer_scales.get(name, 1)
        weights[f"{name}_bias"] = bias * layer_scales.get(name, 1)
    for name, published_name in zip(("norm1", "norm2"), layout.norms, strict=True):
        weights[f"{name}_weight"], weights[f"{name}_bias"] = get_weight_and_bias(published_name)
    return weights


def _quantize_weight(weight: Tensor, hadamard: Tensor) -> tuple[Tensor, Tensor]:
    """Rotate and quantize `weight` `[outputs, inputs]` to int8 `[inputs, outputs]`, with scales `[outputs]`.

    An x86 processor without VNNI (Vector Neural Network Instructions) adds the products of two adjacent inputs in
    saturating 16-bit arithmetic. The scale therefore also bounds the sum of two adjacent rounded weights by 128, so
    that every processor computes the exact product.
    """
    quantized, scales = [], []
    for rows in weight.split(QUANTIZATION_CHUNK_ROWS):
        rotated = (rows.float().reshape(-1, len(hadamard)) @ hadamard).view(rows.shape)
        pair_sums = rotated[:, :-1:2] + rotated[:, 1::2]
        max_magnitude = torch.maximum(rotated.abs().amax(dim=1), pair_sums.abs().amax(dim=1))
        scale = max_magnitude.clamp(min=1e-20) / 127  # 127 is the largest int8. The clamp guards all-zero rows.
        quantized.append(rotated.div_(scale[:, None]).round_().to(torch.int8).T)
        scales.append(scale)
    return torch.cat(quantized, dim=1), torch.cat(scales)


def _deinterleave_channels(channels: Tensor, head_count: int) -> Tensor:
    """Reorder `channels` `[C, ...]` so that each head has its even channels first, and then its odd ones."""
    return channels.unflatten(0, (head_count, -1, 2)).transpose(1, 2).flatten(0, 2)


def _build_graph(
    weights: Mapping[str, np.ndarray], depth: int, head_count: int, epsilon: float, is_rotary: bool
) -> bytes:
    """Serialize the graph of `depth` blocks. It has only the names and shapes of `weights`, to avoid copying them.

    Its inputs are `tokens_0` `[N, L, C]` and `mean_weights` `[1, L]`. The latter are all 1 / L: a MatMul with them is
    much faster than ReduceMean. If `is_rotary`, it also takes `cosines` and `sines`, each `[L, C]`.
    """
    import onnx.parser

    inputs = "float[N, L, C] tokens_0, float[1, L] mean_weights"
    if is_rotary:
        inputs += ", float[L, C] cosines, float[L, C] sines"
    nodes = "".join(_format_block_nodes(index, head_count, epsilon, is_rotary) for index in range(depth))
    if is_rotary:
        nodes = f"halved_shape = Constant <value = int64[5] {{0, 0, {head_count}, 2, -1}}> () {nodes}"
    graph = f"blocks ({inputs}) => (float[N, L, C] tokens_{depth}) {{ {nodes} }}"
    model = onnx.parser.parse_model(f"<ir_version: 8, {ONNX_OPSET_IMPORTS}> {graph} {ONNX_FUNCTIONS}")
    for name, array in weights.items():
        data_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        tensor = model.graph.initializer.add(name=name, dims=array.shape, data_type=data_type)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="in memory")
    return model.SerializeToString()


def _format_block_nodes(index: int, head_count: int, epsilon: float, is_rotary: bool) -> str:
    """Return the ONNX nodes that compute `tokens_{index + 1}` from `tokens_{index}`. Each name ends in `index`."""

    def format_linear(name: str, source: str) -> str:
        return f"bgdebias.Linear ({source}_#, mean_weights, hadamard, {name}_weight_#, {name}_scale_#, {name}_bias_#)"

    def format_layer_norm(name: str, source: str) -> str:
        return f"LayerNormalization <epsilon = {epsilon:e}> ({source}_#, {name}_weight_#, {name}_bias_#)"

    def format_rotary_embedding(source: str) -> str:
        if is_rotary:
            return f"bgdebias.ApplyRotaryEmbedding ({source}_#, halved_shape, cosines, sines)"
        return f"Identity ({source}_#)"

    text = f"""
        normed_# = {format_layer_norm("norm1", "tokens")}
        qkv_# = {format_linear("qkv_layer", "normed")}
        unrotated_query_#, unrotated_key_#, value_# = Split <axis = 2> (qkv_#)
        query_# = {format_rotary_embedding("unrotated_query")}
        key_# = {format_rotary_embedding("unrotated_key")}
        attended_# = com.microsoft.MultiHeadAttention <num_heads = {head_count}> (query_#, key_#, value_#)
        attention_output_# = {format_linear("projection", "attended")}
        residual_# = Add (tokens_#, attention_output_#)

        mlp_input_# = {format_layer_norm("norm2", "residual")}
        hidden_# = {format_linear("fc1", "mlp_input")}
        activated_# = com.microsoft.Gelu (hidden_#)
        mlp_output_# = {format_linear("fc2", "activated")}
        tokens_{index + 1} = Add (residual_#, mlp_output_#)
    """
    return text.replace("#", str(index))


def _create_session(graph: bytes, weights: Mapping[str, np.ndarray], thread_count: int) -> Any:
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = thread_count
    # Idle threads yield their cores to the video decoders.
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")
    values = [onnxruntime.OrtValue.ortvalue_from_numpy(array) for array in weights.values()]
    options.add_external_initializers(list(weights), values)  # The session copies them.
    return onnxruntime.InferenceSession(graph, options, providers=["CPUExecutionProvider"])
