"""The encoder presets of the default model, and the config overrides that select an encoder."""

from pathlib import Path
from typing import Any, NamedTuple

import torch

from ..errors import InputError, get_first_line
from ..inference import prepare_for_inference
from ..localization.key_frames import LOCALIZER_ENCODER
from ..models import HubEncoder
from ..models.encoders.architectures import get_encoder_family
from ..models.encoders.huggingface import DEFAULT_ENCODER, get_hidden_size, read_model_config


class EncoderSpec(NamedTuple):
    """The encoder for the actor's views, and the shape of its input.

    Attributes:
        name: A model on the Hugging Face Hub, or a local directory.
        width: Its hidden size: the number of channels of a token.
        frames: The number of frames that it gets of each view.
        side: The width and the height of those frames, in pixels.
        scene: An image encoder for the whole frames, if this one does not take single frames.
        semantics: A video encoder that was trained on the names of actions, for the same crops at their full size.
        is_motion_trained: Whether its class token was trained to encode motion, so that the head can trust it.
    """

    name: str
    width: int
    frames: int
    side: int
    scene: "EncoderSpec | None" = None
    semantics: "EncoderSpec | None" = None
    is_motion_trained: bool = False


SMALL = EncoderSpec(DEFAULT_ENCODER, width=384, frames=4, side=112)
# X-CLIP was trained on Kinetics-400, and tells interactions apart that V-JEPA 2 confuses. It also responds strongly to
# the scene, so its block is not trusted.
SEMANTIC = EncoderSpec("microsoft/xclip-base-patch32", width=768, frames=8, side=224)
# V-JEPA 2 with the pooler that was trained on Something-Something, whose classes differ only in their motion.
STANDARD = EncoderSpec(
    "facebook/vjepa2-vitl-fpc16-256-ssv2",
    width=1024,
    frames=16,
    side=96,
    scene=SMALL,
    semantics=SEMANTIC,
    is_motion_trained=True,
)
PRESETS = {"standard": STANDARD, "small": SMALL}
# With less shrinkage, the discriminants of these wide blocks memorize the few clips that contradict a camera's bias.
VIDEO_BLOCK_SHRINKAGE = dict(action=50, semantics=20)


def choose_encoder(preset: str, name: str | None = None, device: str | None = None) -> EncoderSpec:
    """Resolve the options `--preset` and `--encoder`.

    A preset needs no access to the Hub. Any other encoder gets a trial forward pass on `device`, so that an unusable
    one is rejected before any video is read.

    Args:
        name: A model on the Hub or a local directory, which replaces the preset's encoder.

    Raises:
        InputError: `preset` is not in `PRESETS`, or the encoder cannot be loaded or run.

    Example:
        >>> choose_encoder("small").name
        'facebook/dinov2-small'
    """
    if preset not in PRESETS:
        raise InputError(f"--preset must be {' or '.join(PRESETS)}, got {preset!r}")
    if name is None:
        return PRESETS[preset]
    name = str(Path(name).absolute() if Path(name).is_dir() else name)  # The config must work from any directory.
    for encoder in PRESETS.values():
        if encoder.name == name:
            return encoder

    config = read_model_config(name)
    if get_encoder_family(name, config.model_type).is_video:
        encoder = EncoderSpec(name, get_hidden_size(config), STANDARD.frames, STANDARD.side, scene=SMALL)
    elif config.model_type == "xclip":
        encoder = EncoderSpec(name, get_hidden_size(config), config.vision_config.num_frames, SMALL.side, scene=SMALL)
    else:
        encoder = SMALL._replace(name=name, width=get_hidden_size(config))
    _validate_encoder(encoder, device)
    return encoder


@torch.no_grad()
def _validate_encoder(encoder: EncoderSpec, device: str | None) -> None:
    try:
        model = prepare_for_inference(HubEncoder(encoder.name, encoder.frames), device)
        model(torch.zeros(encoder.frames, 3, encoder.side, encoder.side, device=next(model.parameters()).device))
    except InputError:
        raise
    except Exception as error:  # transformers and torch raise many types for an unusual model of a known family.
        raise InputError(
            f"{encoder.name} cannot serve as an encoder of color frames ({get_first_line(error)})"
        ) from error


def make_model_settings(encoder: EncoderSpec, class_count: int, multi_label: bool) -> dict[str, Any]:
    """Build the overrides of the `model` in `_base_/encoder.py` for an encoder and a dataset."""
    settings: dict[str, Any] = dict(
        backbone=dict(name=encoder.name, frames=encoder.frames),
        side=encoder.side,
        localizer_encoder=dict(LOCALIZER_ENCODER),
        neck=dict(in_channels=encoder.width),
        cls_head=dict(num_classes=class_count, multi_class=multi_label),
    )
    if encoder.scene:
        settings["scene_encoder"] = dict(type="HubEncoder", name=encoder.scene.name, fast=True)
        settings["neck"]["scene_channels"] = encoder.scene.width
    if semantics := encoder.semantics:
        settings["semantic_encoder"] = dict(type="HubEncoder", name=semantics.name, frames=semantics.frames, fast=True)
        settings["neck"]["semantic_channels"] = semantics.width
        settings["cls_head"]["shrinkage"] = dict(VIDEO_BLOCK_SHRINKAGE)
    if encoder.is_motion_trained:
        settings["cls_head"]["trusted"] = ["action", "rhythm", "pattern", "parts", "limbs", "gait", "speed"]
    return settings
