"""`HubEncoder`: a frozen foundation model from Hugging Face as a backbone.

`architectures.py` extracts the tokens of each model type, `huggingface.py` loads models and their preprocessor configs,
and `quantization.py` has the half-precision and int8 layers.

Shapes: N is the batch size, H x W the frame size in pixels, P the patch tokens per time step, and C the token channels.
"""

import inspect
from typing import Any

import torch
import torch.nn.functional as F
from mmaction.registry import MODELS
from mmengine.model import BaseModule
from torch import Tensor
from torch.utils._python_dispatch import _get_current_dispatch_mode

from ...errors import InputError
from ..preprocessing import IMAGENET_MEAN, IMAGENET_STD
from .architectures import (
    EncoderFamily,
    Int8Variant,
    count_time_steps,
    get_encoder_family,
    get_vision_encoder,
    truncate_blocks,
)
from .huggingface import (
    build_uninitialized_model,
    convert_tensor_layout,
    get_hidden_size,
    get_published_names,
    load_encoder,
    read_pixel_statistics,
)
from .quantization import Int8Blocks, convert_linear_layers_to_half, count_blocks, disable_float16


@MODELS.register_module()
class HubEncoder(BaseModule):
    """A frozen image model such as DINOv2, CLIP or a ResNet, or a frozen video model such as V-JEPA 2.

    It converts its input to the model's own normalization and to a whole number of patches, so a config needs only
    `name`.

    Args:
        name: A Hugging Face model or a local directory. `architectures.ENCODER_FAMILIES` lists the supported types.
        frames: The number of frames per clip. X-CLIP needs the number that it was trained on, and V-JEPA 2 and VideoMAE
            an even number. VideoMAE and TimeSformer repeat or drop frames to reach their own number.
        architecture: The model's config as JSON, to build it without the hub. A checkpoint stores this, and supplies
            the weights.
        layers: Keep only this many of a transformer's first blocks, followed by its final norm. V-JEPA 2 then loses its
            pooler and its classifier.
        fast: Keep and store the weights of the linear layers in float16, and multiply in float16 on a GPU. A model
            whose activations overflow float16, such as DINOv3, switches to float32 there. On a CPU, V-JEPA 2 and DINOv2
            run in int8, unless a gradient is required or the model is being traced.

    Attributes:
        time_step_count: The number of time steps in a clip's tokens. A token of V-JEPA 2 or VideoMAE spans two frames.
        input_statistics: The mean and std by which the input frames were normalized, `[2, 3]`. They are ImageNet's
            until `set_input_normalization` is called.
        pixel_statistics: The mean and std that the model was trained with, `[2, 3]`. They are stored in the state dict.
            None after loading weights of release 0.1.0, which selects `extract_tokens_v1`.
        load_error: The error message if the model cannot be used, or None. Loading a checkpoint clears it.

    Example:
        >>> HubEncoder("facebook/dinov2-small")(torch.zeros(8, 3, 126, 168)).shape  # doctest: +SKIP
        torch.Size([8, 109, 384])
    """

    input_statistics: Tensor
    pixel_statistics: Tensor | None
    optional_state_keys = ("pixel_statistics",)  # Format 1: release 0.1.0 did not store it.

    def __init__(
        self, name: str, frames: int = 8, architecture: str | None = None, layers: int | None = None, fast: bool = False
    ) -> None:
        super().__init__()
        model = load_encoder(name) if architecture is None else build_uninitialized_model(architecture)
        self.has_weights = architecture is None
        self.name = name
        self.architecture = model.config.to_json_string()
        self.model_type = model.config.model_type
        self.encoder = get_vision_encoder(model).float().eval()
        self.frames = frames
        self.time_step_count = count_time_steps(name, self.encoder.config, frames)
        self.layers = layers
        if layers is not None:
            truncate_blocks(name, self.encoder, layers)
        self.fast = fast
        if fast:
            convert_linear_layers_to_half(self.encoder)
        self._int8_blocks: list[Int8Blocks] | None = None  # Built on first use.
        self.stored_names = get_published_names(model, self.encoder)
        self._register_state_dict_hook(HubEncoder._rename_for_storage)

        self.register_buffer("input_statistics", torch.tensor([IMAGENET_MEAN, IMAGENET_STD]), persistent=False)
        self.register_buffer("pixel_statistics", None)
        self.load_error: str | None = None
        if self.has_weights:
            try:
                self._read_statistics()
            except InputError as error:  # Deferred, because a checkpoint with the statistics may still be loaded.
                self.load_error = str(error)
        else:  # A placeholder until the weights are loaded. `get_flops.py` runs the model without any.
            self.pixel_statistics = self.input_statistics.clone()

    @property
    def family(self) -> EncoderFamily:
        return get_encoder_family(self.name, self.model_type)

    @property
    def width(self) -> int:
        """The number of channels of a token."""
        return get_hidden_size(self.encoder.config)

    @property
    def classifier(self) -> torch.nn.Linear | None:
        """The layer from a time step's global token to action logits, if this is a fine-tuned V-JEPA 2."""
        return getattr(self.encoder, "classifier", None)

    def _read_statistics(self) -> None:
        statistics = read_pixel_statistics(self.name, self.family.statistics, self.family.is_video)
        self.pixel_statistics = statistics.to(self.input_statistics.device)

    def set_input_normalization(self, data_preprocessor: torch.nn.Module) -> None:
        """Record the mean and std that an `ActionDataPreprocessor` applies. One without a mean does not normalize."""
        self.input_statistics[0] = getattr(data_preprocessor, "mean", torch.zeros(3)).flatten()
        self.input_statistics[1] = getattr(data_preprocessor, "std", torch.ones(3)).flatten()

    def init_weights(self) -> None:
        """Load the published weights unless weights are loaded. mmengine's implementation would initialize randomly."""
        if self.is_init:
            return
        if self.load_error:
            raise InputError(self.load_error)
        if not self.has_weights:
            published = get_vision_encoder(load_encoder(self.name)).state_dict()
            self.encoder.load_state_dict({key: published[key] for key in self.encoder.state_dict()})
            self._int8_blocks = None
            self._read_statistics()

    def _rename_for_storage(self, state: dict[str, Tensor], prefix: str, metadata: Any) -> None:
        """Rename each key in `state` to the tensor's published name, which is stable across transformers versions."""
        for current_name, stored_name in self.stored_names.items():
            state[f"{prefix}published.{stored_name}"] = state.pop(f"{prefix}encoder.{current_name}")

    def convert_weights(self, state: dict[str, Tensor], prefix: str) -> None:
        """Convert this encoder's tensors in `state`, in place, if another version of transformers stored them.

        Args:
            prefix: The prefix of this module's keys in `state`.
        """
        prefix += "published."
        stored = {key.removeprefix(prefix): state.pop(key) for key in list(state) if key.startswith(prefix)}
        for name, tensor in convert_tensor_layout(stored, set(self.stored_names.values())).items():
            state[prefix + name] = tensor

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any, **kwargs: Any) -> None:
        if any(key.startswith(prefix) for key in state):  # The checkpoint determines the normalization.
            self.load_error, self.pixel_statistics = None, None
            self._int8_blocks = None
            if f"{prefix}pixel_statistics" in state:
                self.pixel_statistics = torch.empty_like(self.input_statistics)
        self.convert_weights(state, prefix)
        for current_name, stored_name in self.stored_names.items():
            if f"{prefix}published.{stored_name}" in state:
                state[f"{prefix}encoder.{current_name}"] = state.pop(f"{prefix}published.{stored_name}")
        super()._load_from_state_dict(state, prefix, *args, **kwargs)

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self), _int8_blocks=None)  # ONNX sessions cannot be pickled, so a copy rebuilds them.

    def train(self, mode: bool = True) -> "HubEncoder":
        return super().train(False)

    def get_patch_grid(self, height: int, width: int) -> tuple[int, int]:
        """Return the `(rows, columns)` of patches nearest to this frame size, or the model's fixed grid."""
        patch_size = self.family.get_patch_size(self.encoder.config)
        height, width = int(height), int(width)  # A size is a tensor while the model is traced.
        if self.family.has_fixed_size:
            size = self.encoder.config.image_size
            height, width = (size, size) if isinstance(size, int) else size
        return max(1, round(height / patch_size)), max(1, round(width / patch_size))

    def forward(self, images: Tensor, frames: int | None = None) -> Tensor:
        """Extract the tokens of N clips.

        Args:
            images: Normalized frames, `[N * frames, 3, H, W]`.
            frames: The number of frames per clip in this call. Defaults to `self.frames`.

        Returns:
            Tokens `[N * time_steps, 1 + P, C]`. Each time step has a global token, followed by P patch tokens in
            row-major order. If V-JEPA 2 has a pooler, every global token is the pooler's output for the whole clip.
        """
        if self.load_error:
            raise InputError(self.load_error)
        if self.pixel_statistics is None:
            return extract_tokens_v1(self.encoder, images)
        if frames is None:
            frames = self.frames
        count_time_steps(self.name, self.encoder.config, frames)
        if self.family.is_video and len(images) % frames:
            raise InputError(
                f"{self.name} is set to clips of {frames} frames, but got {len(images)} frames. "
                "model.backbone.frames must be the number of frames that the pipeline gives for a clip."
            )
        int8_variant = self._select_int8_variant(images)
        if int8_variant is None:
            tokens = self._extract_tokens(images, frames, None)
            if self.fast and images.device.type != "cpu" and not _is_traced() and not tokens.isfinite().all():
                disable_float16(self.encoder)  # An activation exceeded 65504, the largest float16 value.
                with torch.autocast(images.device.type, enabled=False):
                    tokens = self._extract_tokens(images.float(), frames, None)
            return tokens
        # Quantization amplifies float rounding differences, which depend on the batch, so each clip runs alone.
        with torch.autocast("cpu", enabled=False):
            clips = images.float().split(frames)
            return torch.cat([self._extract_tokens(clip, frames, int8_variant) for clip in clips])

    def _extract_tokens(self, images: Tensor, frames: int, int8_variant: Int8Variant | None) -> Tensor:
        assert self.pixel_statistics is not None
        input_mean, input_std = self.input_statistics[:, :, None, None]
        mean, std = self.pixel_statistics[:, :, None, None]
        pixels = images * (input_std / std) + (input_mean - mean) / std  # exact if the statistics are equal

        rows, columns = self.get_patch_grid(*images.shape[2:])
        patch_size = self.family.get_patch_size(self.encoder.config)
        if pixels.shape[2:] != (rows * patch_size, columns * patch_size):  # The model would crop partial patches.
            pixels = F.interpolate(pixels, (rows * patch_size, columns * patch_size), mode="bicubic")
        if self.family.is_video:
            pixels = pixels.unflatten(0, (-1, frames))
        if int8_variant is None:
            global_tokens, tokens = self.family.extract_tokens(self.encoder, pixels)
        else:
            int8_blocks = self._get_int8_blocks(int8_variant)
            global_tokens, tokens = int8_variant.extract_tokens(self.encoder, pixels, *int8_blocks)
        return torch.cat([global_tokens[:, None], tokens[:, -rows * columns :]], dim=1)

    @torch.enable_grad()
    def backpropagate_to_patches(self, images: Tensor, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Propagate the gradient of the global tokens back to the last patch tokens that they depend on, for Grad-CAM.

        Args:
            images: As for `forward`.
            gradient: That of the global tokens, `[N * time_steps, C]`.

        Returns:
            Tokens `[N * time_steps, L, C]` that end with the patch tokens, and their gradient up to a positive factor.
        """
        if self.family.last_norm is None or self.pixel_statistics is None:
            tokens = self(images)
            return tokens, gradient[:, None].expand_as(tokens)
        suffix, activations = f".{self.family.last_norm}.weight", []
        weight_names = [name for name, _ in self.encoder.named_parameters()]
        *_, weight_name = (name for name in weight_names if f".{self.stored_names[name]}".endswith(suffix))
        norm = self.encoder.get_submodule(weight_name.removesuffix(".weight"))
        with norm.register_forward_hook(lambda module, inputs, output: activations.append(output.requires_grad_())):
            global_tokens = self._extract_tokens(images, self.frames, None)[:, 0]
        scaled_gradient = gradient / gradient.norm().clamp(min=1e-30)  # A small gradient would underflow float16.
        (token_gradient,) = torch.autograd.grad(global_tokens, activations[0], scaled_gradient.to(global_tokens))
        shape = len(gradient), -1, self.width
        return activations[0].detach().reshape(shape), token_gradient.reshape(shape)

    def _select_int8_variant(self, images: Tensor) -> Int8Variant | None:
        """Return the family's int8 implementation, or None if `images` must be run in torch."""
        if not self.fast or images.device.type != "cpu":
            return None
        config = self.encoder.config
        if getattr(config, "hidden_act", None) != "gelu" or getattr(config, "use_swiglu_ffn", False):
            return None  # The ONNX graph implements only the GELU MLP.
        if torch.is_grad_enabled() and any(tensor.requires_grad for tensor in (images, *self.parameters())):
            return None
        if _is_traced():
            return None  # A tracer records only torch operations.
        return self.family.int8

    def _get_int8_blocks(self, int8_variant: Int8Variant) -> list[Int8Blocks]:
        """Return the cached int8 blocks, rebuilding them if torch's thread count has changed."""
        if self._int8_blocks is None or self._int8_blocks[0].thread_count != torch.get_num_threads():
            tensors = {
                self.stored_names[name].removeprefix("vjepa2."): tensor  # A file with a classifier has this prefix.
                for name, tensor in self.encoder.state_dict().items()
            }
            layouts = [layout for layout in int8_variant.layouts if count_blocks(tensors, layout)]
            self._int8_blocks = [Int8Blocks(tensors, layout, self.encoder.config) for layout in layouts]
        return self._int8_blocks


def _is_traced() -> bool:
    """Return whether an exporter or a FLOP counter is recording torch's operations."""
    return torch.jit.is_tracing() or _get_current_dispatch_mode() is not None


def get_encoder_architectures(recognizer: torch.nn.Module) -> dict[str, str]:
    """Return the `architecture` of each `HubEncoder` in `recognizer`, by its key in the recognizer's config.

    Example:
        >>> recognizer = torch.nn.ModuleDict(dict(backbone=HubEncoder("facebook/dinov2-small")))  # doctest: +SKIP
        >>> list(get_encoder_architectures(recognizer))  # doctest: +SKIP
        ['backbone']
    """
    return {key: child.architecture for key, child in recognizer.named_children() if isinstance(child, HubEncoder)}


# Format 1: the heads that release 0.1.0 stored were fitted on exactly these features.
def extract_tokens_v1(model: Any, frames: Tensor) -> Tensor:
    """Extract tokens `[N, 1 + P, C]` from `frames` `[N, 3, H, W]` as release 0.1.0 did, for every model type."""
    can_interpolate = "interpolate_pos_encoding" in inspect.signature(model.forward).parameters
    options = dict(interpolate_pos_encoding=True) if can_interpolate else {}
    tokens = model(pixel_values=frames, **options).last_hidden_state
    if tokens.ndim == 4:  # A convolutional model gives maps `[N, C, h, w]`.
        patches = tokens.flatten(2).transpose(1, 2)
    else:
        patch_size = model.config.patch_size
        patch_count = (frames.shape[2] // patch_size) * (frames.shape[3] // patch_size)
        patches = tokens[:, -min(patch_count, tokens.shape[1]) :]
    has_class_token = tokens.ndim == 3 and tokens.shape[1] > patches.shape[1]
    global_tokens = tokens[:, :1] if has_class_token else patches.mean(dim=1, keepdim=True)
    return torch.cat([global_tokens, patches], dim=1)
