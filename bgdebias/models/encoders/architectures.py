"""Token extraction for each supported type of Hugging Face model.

Each `extract_*_tokens` function returns global features, and tokens that end with the patch tokens in row-major order:

- An image model takes `pixels` `[N, 3, H, W]`, and returns `[N, C]` and `[N, L, C]`. Class and register tokens may
  precede the P patch tokens.
- A video model takes `clips` `[N, T, 3, H, W]`, and returns `[N * S, C]` and `[N * S, P, C]` for S time steps. A time
  step is the frames that one token spans, and its global feature is the mean of its patch tokens, or the output of
  V-JEPA 2's pooler.

Shapes: N is the batch size, T the frames per clip, H x W the frame size in pixels, C the channels per token, L the
tokens per sequence, and P the patch tokens per frame or time step.

To support another type, add it to `ENCODER_FAMILIES`, and to `TINY_MODELS` in tests/helpers/tiny_encoders.py.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ...errors import InputError
from ...video.reader import sample_uniform_indices
from .quantization import BlockLayout, Int8Blocks

# The mean and std of red, green and blue, for values from 0 to 1.
PixelStatistics = tuple[tuple[float, float, float], tuple[float, float, float]]
IMAGENET_STATISTICS: PixelStatistics = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
OPENAI_CLIP_STATISTICS: PixelStatistics = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)
INCEPTION_STATISTICS: PixelStatistics = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


DINOV2_BLOCKS = BlockLayout(
    blocks="encoder.layer",
    query="attention.attention.query",
    key="attention.attention.key",
    value="attention.attention.value",
    projection="attention.output.dense",
)
VJEPA_BLOCKS = BlockLayout(
    blocks="encoder.layer",
    query="attention.query",
    key="attention.key",
    value="attention.value",
    projection="attention.proj",
    is_rotary=True,
)
VJEPA_POOLER_BLOCKS = BlockLayout(
    blocks="pooler.self_attention_layers",
    query="self_attn.q_proj",
    key="self_attn.k_proj",
    value="self_attn.v_proj",
    projection="self_attn.out_proj",
    norms=("layer_norm1", "layer_norm2"),
)


@dataclass(frozen=True)
class Int8Variant:
    """The int8 implementation of an encoder family.

    Attributes:
        extract_tokens: Like the family's, with one more `Int8Blocks` argument for each of `layouts` that the model has.
        layouts: The lists of transformer blocks that are quantized.
    """

    extract_tokens: Callable[..., tuple[Tensor, Tensor]]
    layouts: tuple[BlockLayout, ...]


def get_vit_patch_size(config: Any) -> int:
    return config.patch_size


def get_convnext_patch_size(config: Any) -> int:
    return config.patch_size * 2 ** (config.num_stages - 1)


def get_resnet_patch_size(config: Any) -> int:
    # The stem downsamples by 2 twice, and each stage after the first does so once.
    downsampling_count = 2 + (len(config.depths) - 1)
    if config.downsample_in_first_stage:
        downsampling_count += 1
    return 2**downsampling_count


@dataclass(frozen=True)
class EncoderFamily:
    """How to run the models of one `model_type`.

    Attributes:
        extract_tokens: One of this module's `extract_*_tokens` functions.
        statistics: The normalization of a model without a preprocessor config. None if the published models differ.
        get_patch_size: Returns, from the model's config, the side in pixels of the square that one token covers.
        is_video: Whether `extract_tokens` takes clips, as opposed to frames.
        has_fixed_size: Whether the model accepts only frames of its config's `image_size`.
        int8: None if the family runs in float on a CPU even with `fast=True`.
        last_norm: The published name of the last norm through which the patch tokens reach the global feature, without
            its block's prefix. None if the global feature is the mean of the output's patch tokens.
    """

    extract_tokens: Callable[[Any, Tensor], tuple[Tensor, Tensor]]
    statistics: PixelStatistics | None
    get_patch_size: Callable[[Any], int] = get_vit_patch_size
    is_video: bool = False
    has_fixed_size: bool = False
    int8: Int8Variant | None = None
    last_norm: str | None = None


def extract_dino_tokens(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Run DINOv2 or DINOv3, which accept any frame size. The global feature is the class token."""
    tokens = model(pixel_values=pixels).last_hidden_state
    return tokens[:, 0], tokens


def extract_dinov2_int8_tokens(model: Any, pixels: Tensor, blocks: Int8Blocks) -> tuple[Tensor, Tensor]:
    """Run DINOv2 as `extract_dino_tokens` does, with its blocks in int8."""
    tokens = model.layernorm(blocks(model.embeddings(pixels)))
    return tokens[:, 0], tokens


def extract_vit_tokens(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Run ViT or DeiT with interpolated position embeddings. The global feature is the class token."""
    tokens = model(pixel_values=pixels, interpolate_pos_encoding=True).last_hidden_state
    return tokens[:, 0], tokens


def extract_mae_tokens(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Run a masked autoencoder with masking and shuffling disabled. It would mask most patches even in eval mode."""
    model.config.mask_ratio = 0.0
    patch_count = (pixels.shape[2] // model.config.patch_size) * (pixels.shape[3] // model.config.patch_size)
    sorted_noise = torch.arange(patch_count, device=pixels.device).expand(len(pixels), -1)
    tokens = model(pixel_values=pixels, noise=sorted_noise, interpolate_pos_encoding=True).last_hidden_state
    return tokens[:, 0], tokens


def extract_clip_tokens(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Run CLIP or X-CLIP, and apply the final norm, which transformers applies only to the class token."""
    output = model(pixel_values=pixels, interpolate_pos_encoding=True)
    return output.pooler_output, model.post_layernorm(output.last_hidden_state)


def extract_siglip_tokens(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Run SigLIP, which has no class token. The global feature is its attention pooling of the patches."""
    output = model(pixel_values=pixels, interpolate_pos_encoding=True)
    return output.pooler_output, output.last_hidden_state


def extract_cnn_tokens(model: Any, pixels: Tensor) -> tuple[Tensor, Tensor]:
    """Run a convolutional network. Each position of its last feature map counts as a patch."""
    output = model(pixel_values=pixels)
    return output.pooler_output.flatten(1), output.last_hidden_state.flatten(2).transpose(1, 2)


class VJEPAEncoder(torch.nn.Module):
    """V-JEPA 2 without its predictor. `pooler` and `classifier` are None unless it is fine-tuned for classification."""

    def __init__(self, model: Any) -> None:
        super().__init__()
        encoder = getattr(model, "vjepa2", model).encoder
        self.config = model.config
        self.embeddings, self.layer, self.layernorm = encoder.embeddings, encoder.layer, encoder.layernorm
        self.pooler = getattr(model, "pooler", None)
        self.classifier = getattr(model, "classifier", None)


def extract_vjepa_tokens(model: Any, clips: Tensor) -> tuple[Tensor, Tensor]:
    """Run V-JEPA 2 at any clip length and frame size. If it has a pooler, that gives the global features."""
    position_ids = _prepare_vjepa_positions(model, clips)
    tokens = model.embeddings(clips)
    for block in model.layer:
        tokens = block(tokens, position_ids)[0]
    tokens = model.layernorm(tokens)
    pooled = None if model.pooler is None else model.pooler(tokens)
    return _split_time_steps(tokens, clips.shape[1] // model.config.tubelet_size, pooled)


def extract_vjepa_int8_tokens(
    model: Any, clips: Tensor, blocks: Int8Blocks, pooler_blocks: Int8Blocks | None = None
) -> tuple[Tensor, Tensor]:
    """Run V-JEPA 2 as `extract_vjepa_tokens` does, with its encoder's and its pooler's blocks in int8."""
    position_ids = _prepare_vjepa_positions(model, clips)
    tokens = model.layernorm(
        blocks(model.embeddings(clips), _compute_vjepa_rotary_factors(model.layer[0].attention, position_ids))
    )
    pooled = None
    if model.pooler is not None:
        attended = tokens if pooler_blocks is None else pooler_blocks(tokens)
        query = model.pooler.query_tokens.expand(len(tokens), -1, -1)
        pooled = model.pooler.cross_attention_layer(query, attended)[0][:, 0]
    return _split_time_steps(tokens, clips.shape[1] // model.config.tubelet_size, pooled)


def _prepare_vjepa_positions(model: Any, clips: Tensor) -> Tensor:
    """Return each token's index `[1, L]` in a square grid that encloses the frame, and set the blocks' `grid_size`.

    transformers derives a token's time step, row and column from that index, and supports only square frames.
    """
    step_count = int(clips.shape[1]) // model.config.tubelet_size
    rows, columns = (int(side) // model.config.patch_size for side in clips.shape[3:])
    side = max(rows, columns)
    for block in model.layer:
        block.attention.grid_size = side
    square_ids = torch.arange(step_count * side * side, device=clips.device).view(step_count, side, side)
    return square_ids[:, :rows, :columns].reshape(1, -1)


def _compute_vjepa_rotary_factors(attention: Any, position_ids: Tensor) -> tuple[Tensor, Tensor]:
    """Compute the `rotation` of `Int8Blocks` by applying the rotary embedding to the even and the odd channels.

    Args:
        position_ids: From `_prepare_vjepa_positions`, `[1, L]`.

    Returns:
        The cosines, which multiply each channel, and the signed sines, which multiply its paired channel. Each is
        `[L, C / head_count]`.
    """
    is_even = torch.arange(attention.attention_head_size) % 2 == 0
    probes = torch.stack([is_even, ~is_even]).float()[:, None, None].expand(-1, 1, position_ids.shape[1], -1)
    # The positions are equal in all attention heads, so only the first head's are kept.
    positions = [position[:, :1] for position in attention.get_position_ids(probes, position_ids)]
    from_even, from_odd = attention.apply_rotary_embeddings(probes, positions)[:, 0]
    return torch.where(is_even, from_even, from_odd), torch.where(is_even, from_odd, from_even)


def extract_videomae_tokens(model: Any, clips: Tensor) -> tuple[Tensor, Tensor]:
    """Run VideoMAE, after resampling the clips to the frame count that it was trained on."""
    config = model.config
    tokens = model(pixel_values=_resample_frames(clips, config.num_frames)).last_hidden_state
    patches = tokens.unflatten(1, (config.num_frames // config.tubelet_size, -1))
    return _pool_time_steps(patches, clips.shape[1] // config.tubelet_size)


def extract_timesformer_tokens(model: Any, clips: Tensor) -> tuple[Tensor, Tensor]:
    """Run TimeSformer on resampled clips. Its class token is dropped, because it belongs to no time step."""
    config = model.config
    tokens = model(pixel_values=_resample_frames(clips, config.num_frames)).last_hidden_state[:, 1:]
    if config.attention_type == "space_only":  # Each frame is a separate sequence.
        patches = tokens.unflatten(0, (-1, config.num_frames))
    else:  # The tokens are ordered by position, and then by frame.
        patches = tokens.unflatten(1, (-1, config.num_frames)).transpose(1, 2)
    return _pool_time_steps(patches, clips.shape[1])


def _resample_frames(clips: Tensor, frame_count: int) -> Tensor:
    """Resample `clips` uniformly to `[N, frame_count, 3, H, W]`, repeating or dropping frames as needed."""
    return clips[:, sample_uniform_indices(frame_count, int(clips.shape[1]))]


def _pool_time_steps(patches: Tensor, step_count: int) -> tuple[Tensor, Tensor]:
    """Average `patches` `[N, S, P, C]` from the model's S time steps to `step_count`, then `_split_time_steps`."""
    pooled = F.adaptive_avg_pool1d(patches.flatten(2).transpose(1, 2), int(step_count)).transpose(1, 2)
    return _split_time_steps(pooled.reshape(len(patches), -1, patches.shape[3]), step_count)


def _split_time_steps(tokens: Tensor, step_count: int, pooled: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Split `tokens` `[N, step_count * P, C]` by time step.

    Args:
        pooled: One feature per clip, `[N, C]`, which replaces the mean patch token of each of its time steps.

    Returns:
        Global features `[N * step_count, C]`, and patch tokens `[N * step_count, P, C]`.
    """
    patches = tokens.unflatten(1, (int(step_count), -1)).flatten(0, 1)
    if pooled is None:
        return patches.mean(dim=1), patches
    return pooled[:, None].expand(-1, int(step_count), -1).flatten(0, 1), patches


DINOV2_INT8 = Int8Variant(extract_dinov2_int8_tokens, (DINOV2_BLOCKS,))
VJEPA_INT8 = Int8Variant(extract_vjepa_int8_tokens, (VJEPA_BLOCKS, VJEPA_POOLER_BLOCKS))


# Keyed by the `model_type` in a model's config.json.
ENCODER_FAMILIES = {
    "clip": EncoderFamily(extract_clip_tokens, OPENAI_CLIP_STATISTICS, last_norm="layer_norm1"),
    "clip_vision_model": EncoderFamily(extract_clip_tokens, OPENAI_CLIP_STATISTICS, last_norm="layer_norm1"),
    "convnext": EncoderFamily(extract_cnn_tokens, IMAGENET_STATISTICS, get_convnext_patch_size),
    "convnextv2": EncoderFamily(extract_cnn_tokens, IMAGENET_STATISTICS, get_convnext_patch_size),
    "deit": EncoderFamily(extract_vit_tokens, None, last_norm="layernorm_before"),
    "dinov2": EncoderFamily(extract_dino_tokens, IMAGENET_STATISTICS, int8=DINOV2_INT8, last_norm="norm1"),
    "dinov2_with_registers": EncoderFamily(
        extract_dino_tokens, IMAGENET_STATISTICS, int8=DINOV2_INT8, last_norm="norm1"
    ),
    "dinov3_vit": EncoderFamily(extract_dino_tokens, None, last_norm="norm1"),
    "resnet": EncoderFamily(extract_cnn_tokens, IMAGENET_STATISTICS, get_resnet_patch_size),
    "siglip": EncoderFamily(extract_siglip_tokens, INCEPTION_STATISTICS, last_norm="post_layernorm"),
    "siglip_vision_model": EncoderFamily(extract_siglip_tokens, INCEPTION_STATISTICS, last_norm="post_layernorm"),
    "timesformer": EncoderFamily(extract_timesformer_tokens, None, is_video=True, has_fixed_size=True),
    "videomae": EncoderFamily(extract_videomae_tokens, IMAGENET_STATISTICS, is_video=True, has_fixed_size=True),
    "vit": EncoderFamily(extract_vit_tokens, None, last_norm="layernorm_before"),
    "vit_mae": EncoderFamily(extract_mae_tokens, IMAGENET_STATISTICS, last_norm="layernorm_before"),
    "vjepa2": EncoderFamily(
        extract_vjepa_tokens, IMAGENET_STATISTICS, is_video=True, int8=VJEPA_INT8, last_norm="layernorm"
    ),
    "xclip": EncoderFamily(extract_clip_tokens, IMAGENET_STATISTICS, last_norm="layer_norm1"),
}


def get_encoder_family(name: str, model_type: str) -> EncoderFamily:
    """Return the family of `model_type`, or raise an `InputError` that names the model and lists the supported types.

    Example:
        >>> get_encoder_family("facebook/dinov2-small", "dinov2").statistics == IMAGENET_STATISTICS
        True
    """
    if model_type not in ENCODER_FAMILIES:
        raise InputError(
            f"{name} is a model of the type {model_type!r}, which bgdebias cannot use as an encoder. "
            f"It can use {', '.join(ENCODER_FAMILIES)}."
        )
    return ENCODER_FAMILIES[model_type]


def get_vision_encoder(model: Any) -> Any:
    """Return the vision tower of a vision-language model such as CLIP, V-JEPA 2 without its predictor, or `model`."""
    if model.config.model_type == "vjepa2":
        return VJEPAEncoder(model)
    return getattr(model, "vision_model", model)


def count_time_steps(name: str, config: Any, frame_count: int) -> int:
    """Return the number of time steps in a clip of `frame_count` frames, or raise if the model rejects that length."""
    if config.model_type == "xclip_vision_model" and config.num_frames != frame_count:
        raise InputError(f"{name} takes clips of {config.num_frames} frames, and not of {frame_count}.")
    tubelet_size = config.tubelet_size if config.model_type in ("videomae", "vjepa2") else 1
    if frame_count < 1 or frame_count % tubelet_size:
        valid_counts = f"{tubelet_size}, {2 * tubelet_size}, {3 * tubelet_size}, ..."
        raise InputError(f"{name} takes clips of {valid_counts} frames, and not of {frame_count}.")
    return frame_count // tubelet_size


def truncate_blocks(name: str, model: Any, block_count: int) -> None:
    """Keep only the first `block_count` blocks of a transformer, in place. Its config is not changed."""
    depth = getattr(model.config, "num_hidden_layers", None)
    block_lists = [
        module for module in model.modules() if isinstance(module, torch.nn.ModuleList) and len(module) == depth
    ]
    if not block_lists:
        raise InputError(
            f"{name} is not a transformer with a single list of blocks, so layers={block_count} is invalid."
        )
    if not isinstance(block_count, int) or not 1 <= block_count <= len(block_lists[0]):
        raise InputError(f"{name} has {depth} blocks, so layers must be from 1 to {depth}; got {block_count!r}.")
    del block_lists[0][block_count:]
    if isinstance(model, VJEPAEncoder):  # The pooler and the classifier were trained on the last block's output.
        model.pooler, model.classifier = None, None
