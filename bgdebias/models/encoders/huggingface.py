"""Load Hugging Face models and their preprocessor configs, from the hub or from a local directory.

`weights.py` downloads every file, and transformers only reads the cache. Online, transformers would ask Hugging Face's
bot to convert a repository that has no safetensors weights.
"""

import contextlib
import importlib
import json
import re
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from PIL.Image import Resampling
from torch import Tensor

from ...errors import InputError, get_first_line
from ..weights import (
    SHARD_INDEX_FILE,
    WEIGHTS_FILE,
    fetch_optional_file,
    fetch_safetensors,
    find_cached_file,
    get_revision,
    raise_if_unauthorized,
)
from .architectures import (
    IMAGENET_STATISTICS,
    INCEPTION_STATISTICS,
    OPENAI_CLIP_STATISTICS,
    PixelStatistics,
)

DEFAULT_ENCODER = "facebook/dinov2-small"
PREPROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
VIDEO_PREPROCESSOR_FILE = "video_preprocessor_config.json"
# These models use their family's statistics, so an offline machine needs only their weights.
MODELS_WITH_DEFAULT_STATISTICS = ("facebook/dinov2-small",)
# The prefix of the tensor names of vision-only CLIP and SigLIP models in transformers 4.
VISION_PREFIX = "vision_model."

# The keys under which a preprocessor config may name its processor class.
PROCESSOR_CLASS_KEYS = ("video_processor_type", "image_processor_type", "feature_extractor_type")
PROCESSOR_CLASS_SUFFIX = re.compile(r"(VideoProcessor|ImageProcessor|FeatureExtractor).*")


def _make_defaults(statistics: PixelStatistics, **settings: Any) -> dict[str, Any]:
    return dict(image_mean=statistics[0], image_std=statistics[1], **settings)


# The defaults of transformers' processor classes, many of which cannot be imported without torchvision. The key is
# the lowercase class name without its suffix. Sizes are listed only for video classifiers: an encoder ignores them.
PROCESSOR_DEFAULTS: dict[str, dict[str, Any]] = {
    "bit": _make_defaults(OPENAI_CLIP_STATISTICS),
    "clip": _make_defaults(OPENAI_CLIP_STATISTICS),
    "convnext": _make_defaults(INCEPTION_STATISTICS),
    "deit": _make_defaults(INCEPTION_STATISTICS),
    "dinov3vit": _make_defaults(IMAGENET_STATISTICS),
    "llavaonevision": _make_defaults(
        OPENAI_CLIP_STATISTICS, size=dict(height=384, width=384), resample=Resampling.BICUBIC
    ),
    "siglip": _make_defaults(INCEPTION_STATISTICS),
    "timesformer": dict(size=224, crop_size=224),  # Its image and video processors disagree on the statistics.
    "videomae": _make_defaults(INCEPTION_STATISTICS, size=224, crop_size=224),
    "vit": _make_defaults(INCEPTION_STATISTICS),
    "vivit": _make_defaults(INCEPTION_STATISTICS, size=256, crop_size=224, rescale_factor=1 / 127.5, offset=True),
    "vjepa2": _make_defaults(IMAGENET_STATISTICS, crop_size=256),
}


def import_transformers() -> Any:
    """Import transformers, or raise `InputError`. It is optional, because it breaks some mmaction2 environments."""
    try:
        import transformers
    except ImportError as error:
        raise InputError(f"An encoder needs the package transformers ({error}). See docs/install.md.") from error
    if not transformers.is_torch_available():
        raise InputError(
            f"transformers {transformers.__version__} cannot use torch {torch.__version__}. See docs/install.md."
        )
    transformers.logging.disable_progress_bar()
    return transformers


@contextlib.contextmanager
def _wrap_load_errors(name: str) -> Iterator[None]:
    """Convert a failure to load the model `name` to an `InputError` that explains the manual download."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:  # from the hub, its HTTP client, safetensors or transformers
        raise_if_unauthorized(name, error)
        raise InputError(
            f"Cannot load the model {name} ({get_first_line(error)})\nOn a machine that is online, get "
            f"model.safetensors and the .json files from https://huggingface.co/{name}/tree/{get_revision(name)}, "
            "and pass their directory as the model's name."
        ) from error


def read_model_config(name: str) -> Any:
    """Return the transformers config of a hub model or a directory, without downloading or reading the weights."""
    with _wrap_load_errors(name):
        if not Path(name).is_dir() and not fetch_optional_file(name, "config.json"):
            raise InputError(f"{name} has no config.json, so it is not a model that transformers can load.")
        options = dict(revision=get_revision(name), local_files_only=True, trust_remote_code=False)
        return import_transformers().AutoConfig.from_pretrained(name, **options)


def get_hidden_size(config: Any) -> int:
    """Return the number of channels of a token, from a model's transformers `config`."""
    config = getattr(config, "vision_config", config)
    return config.hidden_sizes[-1] if hasattr(config, "hidden_sizes") else config.hidden_size


def load_encoder(name: str) -> Any:
    """Load the model `name` for use as an encoder, including V-JEPA 2's pooler and classifier if it has them."""
    return load_model(name, _get_auto_class_name(read_model_config(name)))


def load_model(name: str, auto_class_name: str = "AutoModel") -> Any:
    """Load a model in float32 and eval mode. A missing tensor raises `InputError`.

    Args:
        name: A Hugging Face model, which is downloaded unless it is cached, or a local directory.
        auto_class_name: The transformers class that builds it.

    Example:
        >>> load_model("facebook/dinov2-small").config.hidden_size  # doctest: +SKIP
        384
    """
    with _wrap_load_errors(name):
        _download_weights(name)
        model, loading_info = getattr(import_transformers(), auto_class_name).from_pretrained(
            name,
            revision=get_revision(name),
            local_files_only=True,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    missing_keys = list(loading_info["missing_keys"])
    if not _has_action_head(model.config):  # Many models are published without their pooler, which is unused.
        missing_keys = [key for key in missing_keys if "pooler" not in key]
    if missing_keys:
        raise InputError(f"{name} lacks {len(missing_keys)} of its tensors, such as {missing_keys[0]}.")
    return model.float().eval()


def build_uninitialized_model(architecture: str) -> Any:
    """Build a model from its JSON config `architecture`. Random initialization is skipped, since it takes seconds."""
    transformers = import_transformers()
    module_name = "modeling_utils" if transformers.__version__.startswith("4.") else "initialization"
    settings = json.loads(architecture)
    if settings["model_type"] not in transformers.CONFIG_MAPPING:
        raise InputError(
            f"This model's encoder is of the type {settings['model_type']!r}, which transformers "
            f"{transformers.__version__} does not have. Upgrade transformers."
        )
    config = transformers.AutoConfig.for_model(**settings)
    with importlib.import_module(f"transformers.{module_name}").no_init_weights():
        return getattr(transformers, _get_auto_class_name(config)).from_config(config, trust_remote_code=False)


def _has_action_head(config: Any) -> bool:
    return "VJEPA2ForVideoClassification" in (config.architectures or ())


def _get_auto_class_name(config: Any) -> str:
    """Return the transformers class that builds an encoder. `AutoModel` would omit V-JEPA 2's pooler."""
    return "AutoModelForVideoClassification" if _has_action_head(config) else "AutoModel"


def _download_weights(name: str) -> None:
    """Download a model's config and safetensors weights unless they are cached. Reject a model without safetensors."""
    read_model_config(name)
    if Path(name).is_dir():
        has_safetensors = any(Path(name, file).is_file() for file in (WEIGHTS_FILE, SHARD_INDEX_FILE))
    else:
        has_safetensors = fetch_safetensors(name)
        read_model_config(name)  # The download may have moved the cached branch to a commit whose config is not cached.
    if not has_safetensors:
        raise InputError(
            f"{name} has neither {WEIGHTS_FILE} nor {SHARD_INDEX_FILE}. A pytorch_model.bin is not read, because "
            "loading a pickle can run code. If you trust it, convert it with transformers' from_pretrained and "
            "save_pretrained, and name the output directory instead."
        )


def get_published_names(model: Any, submodule: torch.nn.Module) -> dict[str, str]:
    """Map each state dict key of `submodule` to that tensor's name in the file that `model` is published as.

    transformers renames tensors between versions, so a checkpoint with the current names would not load after an
    upgrade. The published names are stable. Before version 5, they equal the current names.

    Example:
        >>> from transformers import ResNetConfig, ResNetModel
        >>> model = ResNetModel(ResNetConfig(depths=[1], hidden_sizes=[8]))
        >>> get_published_names(model, model.embedder)["embedder.convolution.weight"]
        'embedder.embedder.convolution.weight'
    """
    from transformers import modeling_utils

    model._weight_conversions = None  # Selects the model type's default names, whichever file was loaded.
    state = model.state_dict(keep_vars=True)
    if hasattr(modeling_utils, "revert_weight_conversion"):
        state = modeling_utils.revert_weight_conversion(model, state)
    published = {id(tensor): name for name, tensor in state.items()}
    return {name: published.get(id(tensor), name) for name, tensor in submodule.state_dict(keep_vars=True).items()}


def convert_tensor_layout(tensors: Mapping[str, Tensor], expected_names: Collection[str]) -> dict[str, Tensor]:
    """Convert stored tensors between the layouts of transformers 4 and 5, in either direction.

    `get_published_names` undoes one-to-one renames. This handles the two changes that it cannot undo, for which
    transformers 4 has no converter: version 5 drops the prefix `vision_model.` from vision-only CLIP and SigLIP models,
    and splits the input layer `weights_in` of DINOv2's SwiGLU into `gate_proj` and `up_proj`.

    Args:
        tensors: The stored tensors, by name.
        expected_names: The names under which the installed version would store them.

    Returns:
        The converted tensors. Those that no conversion applies to are unchanged.

    Example:
        >>> list(convert_tensor_layout({"vision_model.head.bias": torch.zeros(2)}, {"head.bias"}))
        ['head.bias']
    """
    converted = dict(tensors)
    for name in tensors.keys() - expected_names:
        parent, _, parameter = name.rpartition(".")
        mlp = parent.rpartition(".")[0]
        fused, gate, up = (f"{mlp}.{layer}.{parameter}" for layer in ("weights_in", "gate_proj", "up_proj"))
        alias = name.removeprefix(VISION_PREFIX) if name.startswith(VISION_PREFIX) else VISION_PREFIX + name
        if alias in expected_names:
            converted[alias] = converted.pop(name)
        elif name == fused and gate in expected_names:
            converted[gate], converted[up] = converted.pop(fused).tensor_split(2)
        elif name == gate and fused in expected_names and up in tensors:
            converted[fused] = torch.cat([converted.pop(gate), converted.pop(up)])
    return converted


def read_pixel_statistics(
    name: str, default: PixelStatistics | None, is_video: bool = False, model_type: str = ""
) -> Tensor:
    """Read the normalization that a model was trained with.

    Args:
        default: The statistics to use if the preprocessor config has none, for pixel values from 0 to 1.
        is_video: Whether to read the video processor's config.
        model_type: Selects the processor class whose defaults apply, if the preprocessor config names none.

    Returns:
        The mean and std of red, green and blue, `[2, 3]`, for pixel values from 0 to 255.

    Example:
        >>> read_pixel_statistics("facebook/dinov2-small", default=((0.2, 0.4, 0.6), (1, 1, 1))).tolist()
        [[51.0, 102.0, 153.0], [255.0, 255.0, 255.0]]
    """
    settings = add_processor_defaults(
        read_video_preprocessor_config(name) if is_video else read_preprocessor_config(name), model_type
    )
    mean: Any  # a scalar, or one value per channel
    std: Any
    if not settings.get("do_normalize", True):
        mean, std = 0.0, 1.0
    elif settings.get("image_mean") is not None and settings.get("image_std") is not None:
        mean, std = settings["image_mean"], settings["image_std"]
    elif default is not None:
        mean, std = default
    else:
        raise InputError(
            f"{name} does not specify its pixel normalization. It needs the preprocessor_config.json that it was "
            "published with, which has image_mean and image_std."
        )
    factor = settings.get("rescale_factor", 1 / 255) if settings.get("do_rescale", True) else 1.0
    try:
        means = torch.tensor(mean, dtype=torch.float64).expand(3) / factor
        stds = torch.tensor(std, dtype=torch.float64).expand(3) / factor
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{name} needs 3 numbers each as image_mean and image_std, got {mean}, {std}.") from error
    if not (stds > 0).all():
        raise InputError(f"{name} needs an image_std above 0, got {std}.")
    return torch.stack([means, stds]).float()


def add_processor_defaults(settings: Mapping[str, Any], model_type: str = "") -> dict[str, Any]:
    """Complete a preprocessor config as its processor class would.

    Args:
        settings: The contents of the config file. Empty if the model has none, and then nothing is added.
        model_type: Selects the class if `settings` names none.

    Returns:
        `settings`, with the class's default for each absent or null key.

    Example:
        >>> add_processor_defaults(dict(feature_extractor_type="VideoMAEFeatureExtractor", size=224))["crop_size"]
        224
    """
    if not settings:
        return {}
    explicit = {key: value for key, value in settings.items() if value is not None}
    class_name = next((str(explicit[key]) for key in PROCESSOR_CLASS_KEYS if key in explicit), model_type)
    processor = PROCESSOR_CLASS_SUFFIX.sub("", class_name).lower()
    completed = PROCESSOR_DEFAULTS.get(processor, {}) | explicit
    if processor == "vjepa2":  # VJEPA2VideoProcessor overrides `size` with 256 / 224 times `crop_size`.
        crop_size = completed["crop_size"]
        completed["size"] = int((crop_size["height"] if isinstance(crop_size, dict) else crop_size) * 256 / 224)
    return completed


def read_preprocessor_config(name: str) -> dict[str, Any]:
    """Read the settings of a model's image processor. The processor is not built, because that may need torchvision.

    Returns:
        The settings. Empty for `MODELS_WITH_DEFAULT_STATISTICS`, and for a directory without a preprocessor config.

    Raises:
        InputError: The preprocessor config cannot be downloaded or read.
    """
    if name in MODELS_WITH_DEFAULT_STATISTICS:
        return {}
    is_local = Path(name).is_dir()
    if is_local and not any(Path(name, file).exists() for file in PREPROCESSOR_FILES):
        return {}
    reader = import_transformers().ImageProcessingMixin
    try:
        if not is_local and not _has_cached_preprocessor(name):
            for file in PREPROCESSOR_FILES:
                fetch_optional_file(name, file)
        settings, _ = reader.get_image_processor_dict(name, revision=get_revision(name), local_files_only=True)
    except Exception as error:  # from the hub, its HTTP client or transformers
        raise_if_unauthorized(name, error)
        raise InputError(
            f"Cannot read the preprocessor_config.json of {name} ({get_first_line(error)})\n"
            "Put that file in a directory with the model's config.json and model.safetensors, and pass the directory "
            "as the model's name."
        ) from error
    return settings


def read_video_preprocessor_config(name: str) -> dict[str, Any]:
    """Read the settings of a model's video processor, or of the image processor that older video models have."""
    with _wrap_load_errors(name):
        path: Path | None = None
        if Path(name).is_dir():
            path = Path(name, VIDEO_PREPROCESSOR_FILE)
        elif find_cached_file(name, VIDEO_PREPROCESSOR_FILE) or not _has_cached_preprocessor(name):
            path = fetch_optional_file(name, VIDEO_PREPROCESSOR_FILE)
        if path and path.exists():
            return json.loads(path.read_bytes())
    return read_preprocessor_config(name)


def _has_cached_preprocessor(name: str) -> bool:
    return any(find_cached_file(name, file) for file in PREPROCESSOR_FILES)
