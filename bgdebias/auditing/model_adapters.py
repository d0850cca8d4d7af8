"""One interface for the audited model: an mmaction2 checkpoint, a Hugging Face video classifier, or any callable."""

import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from mmengine import Config
from mmengine.registry import init_default_scope
from PIL import Image

from ..checkpoint import Checkpoint
from ..classifier import Classifier, load_recognizer
from ..closed_form import ActorRecognizer
from ..config import CONFIG_SUFFIXES, parse_config_text
from ..data import read_classes
from ..data.training_record import TrainingRecord
from ..errors import InputError
from ..inference import (
    Sample,
    collate_samples,
    get_learned_labels,
    get_localizer_encoder,
    get_test_pipeline,
    predict_batch,
    prepare_for_inference,
)
from ..models.encoders.huggingface import (
    add_processor_defaults,
    load_model,
    read_pixel_statistics,
    read_video_preprocessor_config,
)
from ..models.weights import HUB_NAME_PATTERN, WEIGHTS_SUFFIXES
from ..utils.files import StrPath, hash_file
from ..utils.portability import format_command

# The number of frames that a callable gets by default.
DEFAULT_FRAME_COUNT = 16
# For a Hugging Face model, larger frames are downscaled to this while decoding. It exceeds their input sizes.
HUB_SHORT_SIDE_PX = 480
# The prefixes of mmaction2's `*Init` and `*Decode` transforms.
UPSTREAM_DECODER_BACKENDS = ("Decord", "PyAV", "OpenCV", "PIMS")
# The keys of an upstream checkpoint's config that rebuild its model and its test pipeline.
REQUIRED_CONFIG_KEYS = ("model", "test_pipeline", "test_dataloader")

Scorer = Callable[[np.ndarray], Any]  # from uint8 RGB frames `[T, H, W, 3]` to a score for each class
Classes = StrPath | Sequence[str] | None  # class names, or a file with one on each line


class ModelAdapter(ABC):
    """The audit's view of a model.

    Attributes:
        name: The name in messages and on the page.
        classes: The name of each label.
        learned_labels: The labels that it was trained on.
        pipeline: The transforms that make its input from a video file or a frame directory.
        record: Its training data, as far as that is known.
        checkpoint_hash: The SHA-256 of its file, by which a report finds its run. None if it has no file.
        is_paired: Whether it takes each clip together with its background.
        supports_workers: Whether its samples are small enough to be passed from data loader workers.
        localizer_encoder: The localizer's encoder, if the model holds one.
    """

    name: str
    classes: list[str]
    learned_labels: list[int]
    pipeline: list[Any]
    record: TrainingRecord
    checkpoint_hash: str | None = None
    is_paired = False
    supports_workers = False
    localizer_encoder: Any = None

    @abstractmethod
    def compute_scores(self, samples: Sequence[Sample]) -> np.ndarray:
        """Compute the scores `[len(samples), len(classes)]` of outputs of `pipeline`."""

    def compute_valid_scores(self, samples: Sequence[Sample]) -> np.ndarray:
        """Compute the scores, and raise `InputError` if they have the wrong shape or contain NaN."""
        scores = self.compute_scores(samples)
        if scores.shape[1:] != (len(self.classes),):
            raise InputError(
                f"{self.name} must return one score for each of its {len(self.classes)} classes, got an array of "
                f"shape {list(scores.shape[1:])}. `classes` names them, in the order of the scores."
            )
        if np.isnan(scores).any():
            raise InputError(f"{self.name} returned a score of NaN.")
        return scores

    def predict_labels(self, samples: Sequence[Sample]) -> list[int]:
        """Return the top-1 label of each sample."""
        return self.compute_valid_scores(samples).argmax(axis=1).tolist()


class RecognizerAdapter(ModelAdapter):
    """An mmaction2 recognizer, upstream or of this package, with the `steps` of its test pipeline."""

    supports_workers = True

    def __init__(self, model: Any, checkpoint: Checkpoint, classes: Sequence[str], steps: Sequence[Any]) -> None:
        path = Path(checkpoint.path).expanduser()
        self.name = path.name
        if path.is_file():  # It may be a URL.
            self.checkpoint_hash = hash_file(path)
        self.model = model
        self.localizer_encoder = get_localizer_encoder(model)
        if isinstance(model, ActorRecognizer):
            # The constant prediction for static clips would give all static probes the same label.
            model.skips_still.fill_(False)
        self.classes = list(classes)
        self.learned_labels = get_learned_labels(model) if _get_class_count(model) else list(range(len(classes)))
        self.pipeline = _replace_upstream_decoder(steps)
        self.record = checkpoint.record
        self.is_paired = getattr(model, "needs_background", False)

    def compute_scores(self, samples: Sequence[Sample]) -> np.ndarray:
        results = predict_batch(self.model, collate_samples(samples))
        return np.stack([result.pred_score.float().cpu().numpy() for result in results])


class CallableAdapter(ModelAdapter):
    """A function from uint8 RGB frames `[T, H, W, 3]` to class scores, as a sequence or as a mapping by class name.

    Args:
        frame_count: T. The frames are sampled uniformly from the clip.
        short_side: Larger frames are downscaled to this, in pixels. With None, they keep their size.
    """

    def __init__(
        self,
        name: str,
        function: Scorer,
        classes: Sequence[str],
        frame_count: int = DEFAULT_FRAME_COUNT,
        short_side: int | None = None,
    ) -> None:
        self.name = name
        self.function = function
        self.classes = list(classes)
        self.learned_labels = list(range(len(classes)))
        self.record = TrainingRecord()
        self.pipeline = [
            dict(type="VideoInit"),
            dict(type="SampleActiveFrames", active=False, clip_len=1, num_clips=frame_count, test_mode=True),
            dict(type="VideoDecode", size=short_side, cache=False),
            PackFrames(),
        ]

    def compute_scores(self, samples: Sequence[Sample]) -> np.ndarray:
        return np.stack([self._convert_to_array(self.function(sample["inputs"])) for sample in samples])

    def _convert_to_array(self, scores: Any) -> np.ndarray:
        try:
            if isinstance(scores, Mapping):
                scores = [scores[name] for name in self.classes]
            if isinstance(scores, torch.Tensor):
                scores = scores.detach().float().cpu()
            return np.atleast_1d(np.asarray(scores, float).squeeze())  # A network may return a batch of one.
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"{self.name} must return a number for each of its classes ({error!r}).") from error


class PackFrames:
    """Stack the frames into one array. It is a class because a pipeline's packing step is found by its class name."""

    def __call__(self, results: dict[str, Any]) -> Sample:
        return dict(inputs=np.stack(results["imgs"]))


class HubClassifier:
    """A `Scorer` for a model of `AutoModelForVideoClassification`, such as VideoMAE, TimeSformer, ViViT or V-JEPA 2.

    It applies the published preprocessor config itself, because transformers' video processors need torchvision.

    Args:
        name: A repository on the Hugging Face Hub, or a directory.

    Attributes:
        classes: The name of each score.
        frame_count: The number of frames that the model takes.
    """

    def __init__(self, name: str, device: str | None = None) -> None:
        self.model = prepare_for_inference(load_model(name, "AutoModelForVideoClassification"), device)
        config = self.model.config
        self.classes = [config.id2label[label] for label in range(config.num_labels)]
        self.frame_count = getattr(config, "num_frames", None) or config.frames_per_clip

        self.settings = add_processor_defaults(read_video_preprocessor_config(name), config.model_type)
        self.mean, self.std = read_pixel_statistics(name, default=None, is_video=True, model_type=config.model_type)
        if self.settings.get("offset"):  # ViViT subtracts 1 from the rescaled pixels before it normalizes them.
            self.mean = self.mean + 1 / self.settings["rescale_factor"]
        if self.settings.get("do_resize", True) and not self.settings.get("size"):
            raise InputError(f"The preprocessor config of {name} has do_resize set, but no `size`.")

    @torch.no_grad()
    def __call__(self, frames: np.ndarray) -> torch.Tensor:
        """Compute the logits `[classes]` of uint8 RGB `frames` `[T, H, W, 3]`."""
        return self.model(self.preprocess_frames(frames)[None].to(self.model.device)).logits[0]

    def preprocess_frames(self, frames: np.ndarray) -> torch.Tensor:
        """Resize, crop and normalize uint8 RGB `frames` `[T, H, W, 3]` to the model's input `[T, 3, h, w]`."""
        cropped = torch.from_numpy(np.stack([self._resize_and_crop(Image.fromarray(frame)) for frame in frames]))
        return ((cropped - self.mean) / self.std).permute(0, 3, 1, 2)

    def _resize_and_crop(self, image: Image.Image) -> np.ndarray:
        if self.settings.get("do_resize", True):
            resample = self.settings.get("resample", Image.Resampling.BILINEAR)
            image = image.resize(self._compute_resized_size(*image.size), resample)
        crop = self.settings.get("crop_size")
        if crop and self.settings.get("do_center_crop", True):
            width, height = (crop, crop) if isinstance(crop, int) else (crop["width"], crop["height"])
            left, top = (image.width - width) // 2, (image.height - height) // 2
            image = image.crop((left, top, left + width, top + height))
        return np.asarray(image)

    def _compute_resized_size(self, width: int, height: int) -> tuple[int, int]:
        size = self.settings["size"]
        if isinstance(size, dict) and "width" in size:
            return size["width"], size["height"]
        short_side = size if isinstance(size, int) else size["shortest_edge"]
        return short_side * width // min(width, height), short_side * height // min(width, height)


def is_config_and_checkpoint(model: object, source: StrPath) -> bool:
    """Return whether the arguments of `audit` have the form `CONFIG CHECKPOINT`, and not `MODEL SOURCE`.

    It is also true for `CHECKPOINT CONFIG.py`. That order is not supported, and fails when `model` is read as a config.
    """
    if callable(model):
        return False
    return str(model).endswith(CONFIG_SUFFIXES) or str(source).endswith((".py", *WEIGHTS_SUFFIXES))


def load_adapter(
    model: StrPath | Scorer, classes: Classes, frame_count: int | None, device: str | None
) -> ModelAdapter:
    """Load a model that needs no separate config.

    Args:
        model: A callable, a Hugging Face repository or directory, or a checkpoint that contains its config.
        classes: Replace the model's own class names. A callable requires them.
        frame_count: The number of frames for a callable. It must be None for any other model.

    Raises:
        InputError: `classes` or `frame_count` does not fit the model, or the checkpoint has no usable config.
    """
    init_default_scope("mmaction")
    class_names = _read_class_names(classes)
    if callable(model):
        if not class_names:
            raise InputError("A function needs `classes`: the name of each of its scores, in their order.")
        name = getattr(model, "__name__", type(model).__name__)
        return CallableAdapter(name, model, class_names, frame_count or DEFAULT_FRAME_COUNT)
    reject_frame_count(frame_count)

    name, path = str(model), Path(model).expanduser()
    is_on_hub = HUB_NAME_PATTERN.fullmatch(name) and not path.exists() and not name.endswith(WEIGHTS_SUFFIXES)
    if is_on_hub or (path / "config.json").is_file():
        scorer = HubClassifier(name if is_on_hub else str(path), device)
        name = name if is_on_hub else path.absolute().name
        return CallableAdapter(name, scorer, class_names or scorer.classes, scorer.frame_count, HUB_SHORT_SIDE_PX)

    checkpoint = Checkpoint.read(model, allow_upstream=True)
    if "format_version" in checkpoint.meta:
        classifier = Classifier(model, device)
        return _make_recognizer_adapter(classifier.model, classifier.config, checkpoint, class_names)
    config = _read_upstream_config(checkpoint)
    return _make_recognizer_adapter(load_recognizer(config, checkpoint, device), config, checkpoint, class_names)


def load_adapter_from_config(
    config: Config, checkpoint: Checkpoint, classes: Classes, device: str | None
) -> RecognizerAdapter:
    """Build the recognizer of `config` with the weights of `checkpoint`, whose encoders are written into `config`."""
    for key, encoder in checkpoint.encoders.items():
        if config.model.get(key, {}).get("type") != "HubEncoder":
            raise InputError(
                f"{checkpoint.path} has an encoder, but the config's model.{key} is not a HubEncoder. "
                "Does the file belong to another config?"
            )
        config.model[key].architecture = encoder["architecture"]
    model = load_recognizer(config, checkpoint, device)
    return _make_recognizer_adapter(model, config, checkpoint, _read_class_names(classes))


def reject_frame_count(frame_count: int | None) -> None:
    """Raise `InputError` if `frames` was passed for a model that sets its own frame count."""
    if frame_count is not None:
        raise InputError(
            f"`frames` applies only if `model` is a function, got frames={frame_count}. "
            "Any other model sets its own frame count."
        )


def _read_class_names(classes: Classes) -> list[str]:
    if classes is None:
        return []
    if isinstance(classes, str | os.PathLike):
        return read_classes(os.fspath(classes))
    return read_classes([str(name) for name in classes])


def _make_recognizer_adapter(
    model: Any, config: Config, checkpoint: Checkpoint, class_names: list[str]
) -> RecognizerAdapter:
    """Name the classes by `class_names`, or else as in the checkpoint, or else by their indices."""
    names, class_count = class_names or checkpoint.classes, _get_class_count(model)
    if not names and class_count is None:
        raise InputError(f"{checkpoint.path} has no `cls_head` with num_classes. Name its classes with --classes.")
    if class_count is not None and names and len(names) != class_count:
        origin = "--classes" if class_names else checkpoint.path
        raise InputError(f"{origin} names {len(names)} classes, and the model has {class_count}.")
    names = names or [str(label) for label in range(class_count or 0)]
    return RecognizerAdapter(model, checkpoint, names, get_test_pipeline(config))


def _get_class_count(model: Any) -> int | None:
    return getattr(getattr(model, "cls_head", None), "num_classes", None)


def _read_upstream_config(checkpoint: Checkpoint) -> Config:
    """Parse the config text in a checkpoint of upstream mmaction2, without executing it."""
    command = format_command(["bgdebias", "audit", "CONFIG", checkpoint.path, "--data", "SOURCE"])
    hint = f"Name its config too: {command}"
    text = checkpoint.meta.get("cfg") or checkpoint.meta.get("config")
    if not isinstance(text, str):
        raise InputError(f"{checkpoint.path} holds no config. {hint}")
    try:
        values = parse_config_text(text, strict=True, keys=REQUIRED_CONFIG_KEYS)
    except (SyntaxError, ValueError) as error:
        raise InputError(
            f"The config in {checkpoint.path} holds more than plain values: only literals and dict(...) calls are "
            f"accepted in {', '.join(REQUIRED_CONFIG_KEYS)}, because it is parsed without being executed. {hint}"
        ) from error
    if "model" not in values or len(values) < 2:
        raise InputError(f"The config in {checkpoint.path} lacks its model or its test pipeline. {hint}")
    # `get_config` rejects every component that would import and execute code.
    return Checkpoint(checkpoint.path, dict(meta=dict(config=values))).get_config()


def _replace_upstream_decoder(steps: Sequence[Any]) -> list[Any]:
    """Replace an upstream decoder, which reads either videos or frame directories, by `VideoDecode`, which reads both.

    Example:
        >>> steps = [dict(type="SampleFrames"), dict(type="RawFrameDecode"), dict(type="PackActionInputs")]
        >>> [step["type"] for step in _replace_upstream_decoder(steps)]
        ['VideoInit', 'SampleFrames', 'VideoDecode', 'PackActionInputs']
    """
    init_types = {f"{backend}Init" for backend in UPSTREAM_DECODER_BACKENDS}
    decode_types = {f"{backend}Decode" for backend in (*UPSTREAM_DECODER_BACKENDS, "RawFrame")}
    step_types = [str(step["type"]).removeprefix("mmaction.") for step in steps]
    if decode_types.isdisjoint(step_types):
        return list(steps)
    new_steps: list[Any] = [dict(type="VideoInit")]
    for step, step_type in zip(steps, step_types, strict=True):
        if step_type in decode_types:
            new_steps.append(dict(type="VideoDecode", cache=False))
        elif step_type not in init_types:
            new_steps.append(step)
    return new_steps
