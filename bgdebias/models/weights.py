"""Pretrained weights: download them once, deserialize them without executing code, and load them strictly.

A *source* is a local path, a URL, or the name of a Hugging Face model.
"""

import copy
import hashlib
import json
import logging
import math
import pickle
import re
from collections.abc import Mapping, Sequence
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from urllib.parse import urlparse
from urllib.request import urlopen

import torch
from mmengine.runner import CheckpointLoader

from ..errors import InputError, get_first_line
from ..utils.files import StrPath, atomic_write
from ..utils.parallel import track_progress

logger = logging.getLogger(__name__)

HUB_NAME_PATTERN = re.compile(r"[\w-]+/[\w.-]+")
URL_PREFIXES = ("http://", "https://")
DOWNLOAD_CHUNK_BYTES = 2**20
DOWNLOAD_TIMEOUT_SECONDS = 60
# Upper limit of the request timeout. The hub's HTTP client raises OverflowError for a timeout of 25 days.
MAX_TIMEOUT_SECONDS = 86_400
WEIGHTS_FILE = "model.safetensors"
SHARD_INDEX_FILE = "model.safetensors.index.json"
WEIGHTS_SUFFIXES = (".pth", ".pt", ".safetensors", ".bin", ".ckpt")
# The commits of the presets' encoders, so that a push to their repositories cannot change a preset's features.
PINNED_REVISIONS = {
    "facebook/dinov2-small": "ed25f3a31f01632728cabb09d1542f84ab7b0056",
    "facebook/dinov2-base": "f9e44c814b77203eaa57a6bdbbd535f21ede1415",
    "facebook/vjepa2-vitl-fpc16-256-ssv2": "4aa02df83918538fc21cfaf576382fa20e489a80",
    "microsoft/xclip-base-patch32": "a2e27a78a2b5d802e894b8a1ef14f3a8ce490963",
}

# The messages by which each version of torch, and compat.py, reject a pickle that would execute code.
UNSAFE_PICKLE_PATTERN = re.compile(
    r"Unsupported (?:global|class)[^\n]*?(?P<dotted_name>\w+(?:\.\w+)+)|GLOBAL (?P<global_name>\S+)|asks for the"
)

# The only callables that `_RestrictedUnpickler` resolves.
ALLOWED_GLOBALS = {
    "collections.Counter",  # a scheduler's milestones
    "collections.OrderedDict",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_tensor_v2",
}
# The callables in mmengine's pickled log history, which `_RestrictedUnpickler` replaces with `_Placeholder`.
LOG_HISTORY_GLOBALS = {
    "mmengine.logging.history_buffer.HistoryBuffer",
    "__builtin__.getattr",
    "_codecs.encode",
    "numpy.dtype",
    "numpy.ndarray",
    *(f"numpy.{core}.multiarray.{name}" for core in ("core", "_core") for name in ("_reconstruct", "scalar")),
}


def read_weights(source: str) -> dict[str, torch.Tensor]:
    """Read the state dict of `source`: a Hugging Face model, a local file, or any URL that mmengine supports.

    Example:
        >>> torch.save(dict(state_dict={"bias": torch.zeros(2)}), "model.pth")
        >>> read_weights("model.pth")
        {'bias': tensor([0., 0.])}
    """
    is_mmengine_url = "://" in source and not source.startswith(URL_PREFIXES)
    path = source if is_mmengine_url else fetch_weights(source)
    if isinstance(path, Path) and path.suffix == ".safetensors":
        import safetensors.torch

        try:
            return safetensors.torch.load_file(path)
        except safetensors.SafetensorError as error:
            raise InputError(f"{path} cannot be read: it is truncated or corrupt ({error}).") from error
    checkpoint = read_checkpoint(path)
    return checkpoint.get("state_dict", checkpoint)


def extract_backbone_weights(weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Select the `backbone.` entries of a recognizer's state dict, and strip that prefix.

    Example:
        >>> list(extract_backbone_weights({"backbone.conv1.weight": torch.zeros(1), "cls_head.bias": torch.zeros(1)}))
        ['conv1.weight']
    """
    return {name.removeprefix("backbone."): tensor for name, tensor in weights.items() if name.startswith("backbone.")}


def load_backbone_weights(backbone: torch.nn.Module, source: str) -> None:
    """Load `backbone` strictly from `source`, which is the checkpoint of a whole recognizer.

    Example:
        >>> torch.save({"backbone.weight": torch.ones(1, 1)}, "recognizer.pth")
        >>> load_backbone_weights(torch.nn.Linear(1, 1, bias=False), "recognizer.pth")
    """
    load_state_dict_strict(backbone, extract_backbone_weights(read_weights(source)), source)


def load_state_dict_strict(model: torch.nn.Module, weights: Mapping[str, torch.Tensor], source: object) -> None:
    """Load `weights` into `model`, and raise `InputError` for a missing, unexpected or mismatched tensor.

    The keys that a module lists in its `optional_state_keys` may be absent.

    Args:
        source: The name of the weights in error messages.

    Example:
        >>> load_state_dict_strict(torch.nn.Linear(4, 2), torch.nn.Linear(4, 2).state_dict(), "another layer")
    """
    weights = convert_weights(model, weights)
    optional_keys = set()
    for path, module in model.named_modules():
        for name in getattr(module, "optional_state_keys", ()):
            optional_keys.add(f"{path}.{name}" if path else name)
    expected = {name: tensor for name, tensor in model.state_dict().items() if name not in optional_keys}
    loaded = {name: tensor for name, tensor in weights.items() if name not in optional_keys}
    check_state_dict_shapes(expected, loaded, source)
    model.load_state_dict(weights, strict=False)  # Only optional keys and batch norm counters may still differ.


def convert_weights(model: torch.nn.Module, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Apply the `convert_weights` method of each module of `model` that has one.

    Returns:
        A copy of `weights` in the layout that `model` has under the installed libraries.
    """
    converted: Any = copy.copy(weights)  # This keeps a state dict's `_metadata`.
    for path, module in model.named_modules():
        if convert := getattr(module, "convert_weights", None):
            convert(converted, f"{path}." if path else "")
    return converted


def check_state_dict_shapes(
    expected: Mapping[str, torch.Tensor], loaded: Mapping[str, torch.Tensor], source: object
) -> None:
    """Raise `InputError` unless two state dicts have the same keys and shapes. mmengine only logs a mismatch.

    Args:
        expected: The model's state dict.
        loaded: The file's state dict.
        source: The name of the file in the error message.

    Example:
        >>> check_state_dict_shapes({"bias": torch.zeros(2)}, {"bias": torch.zeros(3)}, "model.pth")
        Traceback (most recent call last):
        bgdebias.errors.InputError: model.pth does not fit the model in 1 of 1 tensors. The first is bias: ...
    """
    names = [name for name in {**expected, **loaded} if not name.endswith("num_batches_tracked")]
    mismatched_names = [name for name in names if _format_shape(loaded, name) != _format_shape(expected, name)]
    if mismatched_names:
        name = mismatched_names[0]
        raise InputError(
            f"{source} does not fit the model in {len(mismatched_names)} of {len(names)} tensors. "
            f"The first is {name}: {_format_shape(loaded, name)} in the file and "
            f"{_format_shape(expected, name)} in the model. Does the file belong to another config?"
        )


def _format_shape(weights: Mapping[str, torch.Tensor], name: str) -> str:
    return str(list(weights[name].shape)) if name in weights else "absent"


def read_checkpoint(path: StrPath) -> dict[str, Any]:
    """Read a torch checkpoint onto the CPU.

    Args:
        path: A local file, an HTTP URL, or any other URL that mmengine supports.

    Raises:
        InputError: The file is missing or corrupt, or loading it would execute code.

    Example:
        >>> torch.save(dict(state_dict={}), "empty.pth")
        >>> read_checkpoint("empty.pth")
        {'state_dict': {}}
    """
    if str(path).startswith(URL_PREFIXES):
        path = download_url(str(path))
    elif "://" in str(path):  # mmengine's model zoo schemes and storage backends
        return CheckpointLoader.load_checkpoint(path, map_location="cpu")
    try:
        checkpoint = _load_weights_only(Path(path).expanduser())
    except (IsADirectoryError, PermissionError) as error:
        raise InputError(f"{path}: {error.strerror}. A checkpoint is a file such as task_0.pth.") from error
    except FileNotFoundError as error:
        raise InputError(f"The checkpoint {path} is missing.") from error
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, IndexError, KeyError, ValueError) as error:
        raise InputError(f"{path} {_format_load_error(error)}") from error
    if not isinstance(checkpoint, dict):
        raise InputError(f"{path} is not a checkpoint: expected a dict, got a {type(checkpoint).__name__}.")
    return checkpoint


def _load_weights_only(path: Path) -> Any:
    try:
        return torch.load(path, map_location="cpu", weights_only=True)
    except pickle.UnpicklingError as error:
        if "HistoryBuffer" not in str(error):
            raise
    return _load_without_log_history(path)


def _format_load_error(error: Exception) -> str:
    """Describe an `error` from `torch.load`, as the rest of a sentence that starts with the file's name."""
    match = UNSAFE_PICKLE_PATTERN.search(str(error))
    if match is None:
        return "cannot be read: it is truncated, corrupt or not a checkpoint."
    name = match["dotted_name"] or match["global_name"]
    if name:
        return f"is refused: loading it would run code ({name})."
    return "is refused: loading it would run code."


def _load_without_log_history(path: Path) -> Any:
    """Load an mmengine checkpoint on the CPU, with placeholders for its log history and for NumPy values.

    Before version 2.6, torch cannot be configured to allow the log history under `weights_only=True`.
    """
    pickle_module = SimpleNamespace(
        __name__=__name__,
        Unpickler=_RestrictedUnpickler,
        load=lambda file, **options: _RestrictedUnpickler(file, **options).load(),
    )
    return torch.load(path, map_location="cpu", pickle_module=pickle_module, weights_only=False)


class _RestrictedUnpickler(pickle.Unpickler):
    """An unpickler that can construct only tensors, dictionaries and placeholders."""

    def find_class(self, module: str, name: str) -> Any:
        dotted_name = f"{module}.{name}"
        if dotted_name in LOG_HISTORY_GLOBALS:
            return _Placeholder
        if dotted_name not in ALLOWED_GLOBALS:
            raise pickle.UnpicklingError(f"Unsupported global: {dotted_name}")  # The same message as torch's.
        return super().find_class(module, name)


class _Placeholder:
    """A stub that accepts and discards any constructor arguments and any pickled state."""

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        pass


def fetch_weights(source: str) -> Path:
    """Return the local file of the weights `source`. A URL or a Hugging Face model is downloaded unless it is cached.

    Example:
        >>> fetch_weights("timm/resnet18.tv_in1k").name  # doctest: +SKIP
        'model.safetensors'
    """
    if source.startswith(URL_PREFIXES):
        return download_url(source)
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if not HUB_NAME_PATTERN.fullmatch(source) or source.endswith(WEIGHTS_SUFFIXES):
        raise InputError(f"The weights {source} are missing.")

    try:
        return fetch_from_hub(source)[0]
    except Exception as error:  # huggingface_hub propagates the errors of its HTTP client, which varies by version.
        raise_if_unauthorized(source, error)
        raise InputError(
            f"Cannot download the weights {source} ({get_first_line(error)})\n"
            f"Get https://huggingface.co/{source}/resolve/{get_revision(source)}/model.safetensors on a machine that "
            "is online, and set model.backbone.pretrained to its path."
        ) from error


def download_url(url: str) -> Path:
    """Download `url` into torch's cache directory unless it is there, and return its path.

    mmengine's loader would execute any code in the file, and would confuse two URLs with the same file name.
    """
    key = hashlib.sha256(url.encode()).hexdigest()[:12]
    path = Path(torch.hub.get_dir(), "checkpoints", f"{key}-{Path(urlparse(url).path).name}")
    if not path.is_file():
        try:
            with urlopen(url, timeout=DOWNLOAD_TIMEOUT_SECONDS) as response, atomic_write(path) as file:
                _log_download(url, response.length)
                chunk_count = math.ceil(response.length / DOWNLOAD_CHUNK_BYTES) if response.length else None
                for chunk in track_progress(
                    iter(lambda: response.read(DOWNLOAD_CHUNK_BYTES), b""), "Downloading", chunk_count
                ):
                    file.write(chunk)
                if response.length:
                    raise HTTPException(f"its last {response.length:,} bytes did not arrive")
        except (OSError, HTTPException) as error:
            raise InputError(
                f"Cannot download {url} ({error}). Get it on another machine and save it as {path}."
            ) from error
    return path


def get_revision(name: str) -> str:
    """Return the pinned commit of the Hugging Face model `name`, or its default branch."""
    return PINNED_REVISIONS.get(name, "main")


def raise_if_unauthorized(name: str, error: Exception) -> None:
    """Raise an `InputError` that says how to log in, if `error` means that the model `name` is gated or private."""
    from huggingface_hub.utils import GatedRepoError, RepositoryNotFoundError

    if isinstance(error, GatedRepoError):
        raise InputError(
            f"{name} is a gated model. Request access at https://huggingface.co/{name}, then run `hf auth login`."
        ) from error
    if isinstance(error, RepositoryNotFoundError):
        raise InputError(
            f"{name} is neither a local path nor a public model on Hugging Face. If it is private, run `hf auth login`."
        ) from error


def find_cached_file(name: str, file: str) -> Path | None:
    """Return the cached path of a `file` of the Hugging Face model `name`, or None. No request is made."""
    import huggingface_hub

    cached = huggingface_hub.try_to_load_from_cache(name, file, revision=get_revision(name))
    return Path(cached) if isinstance(cached, str) else None


def fetch_optional_file(name: str, file: str) -> Path | None:
    """Return the local path of a `file` of the Hugging Face model `name`, or None if the repository has no such file.

    It is downloaded unless it is cached.
    """
    return _fetch_file(name, file) if find_cached_file(name, file) or _has_remote_file(name, file) else None


def fetch_from_hub(name: str, files: Sequence[str] = (WEIGHTS_FILE,)) -> list[Path]:
    """Return the paths of a Hugging Face model's weight `files`. The total size of any download is logged first."""
    from huggingface_hub import constants, utils

    if missing_files := [file for file in files if not find_cached_file(name, file)]:
        _log_download(name, sum(_request_file_size(name, file) for file in missing_files))
        # `import_transformers` disables progress bars globally. Restore them, unless the user disabled them too.
        if not constants.HF_HUB_DISABLE_PROGRESS_BARS:
            utils.enable_progress_bars()
    return [_fetch_file(name, file) for file in files]


def fetch_safetensors(name: str) -> bool:
    """Download the weights of the Hugging Face model `name`, in one file or in shards, unless they are cached.

    Returns:
        False if the repository has no safetensors weights.
    """
    candidates = (WEIGHTS_FILE, SHARD_INDEX_FILE)
    cached = (file for file in candidates if find_cached_file(name, file))
    file = next(cached, None) or next((file for file in candidates if _has_remote_file(name, file)), None)
    if file == SHARD_INDEX_FILE:
        weight_map = json.loads(_fetch_file(name, file).read_bytes())["weight_map"]
        fetch_from_hub(name, sorted(set(weight_map.values())))
    elif file:
        fetch_from_hub(name)
    return file is not None


def _fetch_file(name: str, file: str) -> Path:
    import huggingface_hub

    return find_cached_file(name, file) or Path(
        huggingface_hub.hf_hub_download(name, file, revision=get_revision(name))
    )


def _has_remote_file(name: str, file: str) -> bool:
    """Return whether the model has `file`. Unlike `huggingface_hub.file_exists`, a missing repository raises."""
    from huggingface_hub.utils import EntryNotFoundError, HfHubHTTPError, RepositoryNotFoundError

    try:
        _request_file_size(name, file)
    except EntryNotFoundError:
        return False
    except HfHubHTTPError as error:  # A mirror's 404 lacks the header from which EntryNotFoundError is raised.
        if isinstance(error, RepositoryNotFoundError) or error.response.status_code != HTTPStatus.NOT_FOUND:
            raise
        return False
    return True


def _request_file_size(name: str, file: str) -> int:
    """Return the size in bytes, or 0 if the server does not state it."""
    import huggingface_hub

    url = huggingface_hub.hf_hub_url(name, file, revision=get_revision(name))
    timeout = min(huggingface_hub.constants.HF_HUB_ETAG_TIMEOUT, MAX_TIMEOUT_SECONDS)
    return huggingface_hub.get_hf_file_metadata(url, timeout=timeout).size or 0


def _log_download(name: str, size_bytes: int | None) -> None:
    """Log that `name` is about to be downloaded. `size_bytes` is None or 0 if the server does not state it."""
    from rich.filesize import decimal

    size_text = f" ({decimal(size_bytes)})" if size_bytes else ""
    logger.info(f"Downloading the model {name}{size_text}, which is needed only once.")
