"""`Classifier`: a trained model and its test pipeline, rebuilt from a checkpoint alone."""

import copy
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from mmaction.registry import MODELS
from mmengine import Config
from mmengine.dataset import Compose
from mmengine.registry import init_default_scope
from torch import Tensor

from .checkpoint import Checkpoint
from .closed_form import ActorRecognizer, HeldOutCameraHead
from .data import Clip, ClipTable
from .errors import InputError
from .evaluation.summaries import format_model_summary
from .inference import (
    DEFAULT_BATCH_SIZE,
    ClipReader,
    InferenceResult,
    get_learned_labels,
    get_test_pipeline,
    iter_predictions,
    prepare_for_inference,
)
from .localization import Localizer
from .models.weights import load_state_dict_strict
from .utils.files import StrPath
from .vision.actor_views import get_still_flag


class Prediction(NamedTuple):
    """The result of `Classifier.predict` for one clip.

    The model of `fit` gives an out-of-distribution clip no label, and scores near the training class frequencies. A
    blank video, such as a covered lens or a single frame, gets the label `blank` with a score of 1 if the model has
    that class, and otherwise no label. Its other scores are 0.

    Attributes:
        scores: The probability of each learned class. Empty if the video cannot be read.
        labels: The top class or, for a multi-label model, each class that reaches its threshold. It may be empty.
        error: The error message if the video cannot be read.
        unknown: Whether the clip has no label because it matches no learned class, so that its highest score is not
            a prediction. A clip that a multi-label model finds negative for every class is not unknown.
        is_actor_missing: Whether something moves but no actor was found, so that the model saw whole frames.
    """

    clip: Clip
    scores: dict[str, float]
    labels: list[str]
    error: str | None = None
    unknown: bool = False
    is_actor_missing: bool = False


class Classifier:
    """Classifies videos with a checkpoint that bgdebias wrote.

    Args:
        device: By default a CUDA GPU, or else the CPU.
        model: The checkpoint's model, if it is already in memory. Building a large one takes seconds.

    Attributes:
        classes: The names of the learned classes.
        learned_labels: The label of each of `classes`.
        label_names: The class name of every label, including those that an incremental model has not learned yet.
        pipeline: Builds the model's input from `dict(filename=..., start_index=0)`. It takes no references.
        reader: The same pipeline with the localizer and the feature cache.
        record: The hashes of the training clips and sites.
        metrics: The validation or test metrics that the checkpoint stores, if any.

    Example:
        >>> classifier = Classifier("model.pth")  # doctest: +SKIP
        >>> print(classifier)  # doctest: +SKIP
        >>> [prediction.labels for prediction in classifier.predict(["clip.mp4"])]  # doctest: +SKIP
        [['walk']]
    """

    def __init__(self, checkpoint: StrPath | Checkpoint, device: str | None = None, *, model: Any = None) -> None:
        if not isinstance(checkpoint, Checkpoint):
            checkpoint = Checkpoint.read(checkpoint, allow_upstream=True)
        self.config = checkpoint.get_config()
        if checkpoint.is_mid_task:
            raise InputError(f"{checkpoint.path} was written in the middle of a task. Use a task_N.pth.")
        self.model = load_recognizer(self.config, checkpoint, device) if model is None else model
        self.pipeline = Compose(get_test_pipeline(self.config))
        still_placeholder = self.model.get_still_placeholder() if isinstance(self.model, ActorRecognizer) else None
        self.reader = ClipReader(get_test_pipeline(self.config), self.model, still_placeholder, reports_actor=True)
        self._is_bound = False
        self.label_names, self.learned_labels = checkpoint.classes, get_learned_labels(self.model)
        self.classes = [self.label_names[label] for label in self.learned_labels]
        self.record, self.metrics = checkpoint.record, checkpoint.metrics

    def __str__(self) -> str:
        return format_model_summary(self.classes, len(self.record.labels), self.metrics)

    @property
    def is_multi_label(self) -> bool:
        """Whether a clip can get any number of labels."""
        return getattr(self.model.cls_head, "multi_class", False)

    def bind_source(self, table: ClipTable, detections: StrPath | None = None) -> "Classifier":
        """Return a copy that takes each video's references from `table`, whichever of its clips it is to predict.

        Args:
            detections: A MegaDetector file, whose boxes replace the references.

        Raises:
            InputError: `detections` is invalid, or the model's pipeline cannot use it.
        """
        return self.bind_localizer(self.reader.bind_source(table, detections).localizer)

    def bind_localizer(self, localizer: Localizer | None) -> "Classifier":
        """Return a copy that uses `localizer`, if the model's pipeline uses detections. It shares the model."""
        classifier = copy.copy(self)
        classifier.reader, classifier._is_bound = self.reader.bind_localizer(localizer), True
        return classifier

    def predict(
        self,
        videos: StrPath | Clip | Iterable[StrPath | Clip],
        batch_size: int = DEFAULT_BATCH_SIZE,
        workers: int | None = None,
    ) -> Iterator[Prediction]:
        """Yield one prediction for each video, in order.

        Unless this classifier comes from `bind_source`, the references of a video are the others in `videos`.

        Args:
            videos: One or several paths or clips.
            batch_size: The number of clips in each forward pass on a GPU.
            workers: The number of threads that read ahead.
        """
        if isinstance(videos, str | os.PathLike | Clip):
            videos = [videos]
        # A prediction's `clip.path` is the caller's own object, even if that is a `Path`.
        clips: Iterable[Clip]
        clips = (video if isinstance(video, Clip) else Clip(video) for video in videos)  # type: ignore[arg-type]
        reader = self.reader
        if reader.uses_detections and not self._is_bound:
            clips = list(clips)
            reader = reader.bind_source(ClipTable(Path(), [], [clip._replace(path=str(clip.path)) for clip in clips]))
        results = iter_predictions(
            self.model,
            reader,
            clips,
            self.label_names,
            batch_size=batch_size,
            workers=workers,
            return_features=self.is_multi_label and isinstance(self.model.cls_head, HeldOutCameraHead),
        )
        for result in results:
            yield self._make_prediction(result)

    def scorer(self) -> torch.nn.Module:
        """Return a module for export, which maps the pipeline's output for N clips to the scores of `classes`.

        It takes the uint8 `inputs` `[N, ...]` and, if the pipeline computes it, `motion`. It returns `[N, classes]`.
        """
        return _Scorer(self.model, self.learned_labels).eval()

    def _make_prediction(self, result: InferenceResult) -> Prediction:
        if result.prediction is None:
            return Prediction(result.clip, {}, [], result.error_message)
        label_scores = result.prediction.pred_score.tolist()
        scores = {self.label_names[label]: label_scores[label] for label in self.learned_labels}
        labels = [self.label_names[label] for label in result.prediction.pred_label.tolist()]
        is_unknown = not labels and self._is_unknown(result)
        return Prediction(result.clip, scores, labels, unknown=is_unknown, is_actor_missing=result.is_actor_missing)

    def _is_unknown(self, result: InferenceResult) -> bool:
        """Distinguish an out-of-distribution clip from a multi-label negative, given that it got no label."""
        if not self.is_multi_label:
            return True
        if result.features is None or result.is_bypassed:
            return False
        # A clip without motion is not marked `is_bypassed` if the cache had its real features.
        if self.reader.still_placeholder and get_still_flag(result.features):
            return False
        head = self.model.cls_head
        return bool(head.compute_confidence(result.features[None].to(head.weight.device)) == 0)


class _Scorer(torch.nn.Module):
    """Normalization and the model as one traceable module."""

    def __init__(self, model: Any, labels: list[int]) -> None:
        super().__init__()
        self.model, self.labels = model, labels

    def forward(self, inputs: Tensor, motion: Tensor | None = None) -> Tensor:
        normalized = (inputs.float() - self.model.data_preprocessor.mean) / self.model.data_preprocessor.std
        return self.model.compute_probabilities(normalized, motion)[:, self.labels]


def load_recognizer(config: Config, checkpoint: Checkpoint, device: str | None, allow_new_classes: bool = False) -> Any:
    """Build `config.model` for inference, and strictly load the weights of `checkpoint`.

    Args:
        allow_new_classes: The head may have more classes than the checkpoint. Their rows keep their initial values.
    """
    init_default_scope("mmaction")
    model_config = dict(config.model)
    if "distillation" in model_config:
        model_config["distillation"] = None
    if model_config.get("backbone", {}).get("pretrained"):  # Some backbones would download them in their constructor.
        model_config["backbone"] = {**model_config["backbone"], "pretrained": None}
    try:
        model = MODELS.build(model_config)
    except KeyError as error:
        raise InputError(
            f"{checkpoint.path} needs a component that is not registered; import its module first. {error}"
        ) from error
    weights = checkpoint.pad_weights(model) if allow_new_classes else checkpoint.weights
    load_state_dict_strict(model, weights, checkpoint.path)
    return prepare_for_inference(model, device)
