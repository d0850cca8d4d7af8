"""Recognizers with a frozen backbone and a closed-form head, and the constant prediction for static clips.

A static clip is one without motion. Identifiers and stored keys call it `still`.

Shapes: N clips, D features, K classes. An encoder gives a clip T time steps of 1 + P tokens, of C channels each.
"""

import json
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from torch import Tensor, nn

from ..data import ClipTable, is_blank
from ..data.training_record import TrainingRecord
from ..errors import InputError
from ..models import HubEncoder, IncrementalRecognizer
from ..models.losses import SigmoidLoss
from ..video.reader import sample_uniform_indices
from ..vision.actor_views import VIEW_FRAME_COUNTS, get_still_flag
from ..vision.tracked_views import TRACKED_VIEW_FRAME_COUNTS
from .heads import ClosedFormHead, HeldOutCameraHead
from .necks import ActorFeatures, TrackedActorFeatures, ViewTensors
from .training_set import TrainingSet

# Added to each patch's mean squared change, so that the patch weights of a static clip do not sum to zero.
MIN_PATCH_CHANGE = 1e-4
# The height and the width at which the image encoder gets the whole frames, and the close crop of the main actor.
SCENE_SHAPE_PX = (126, 168)
APPEARANCE_SHAPE_PX = (168, 168)
# Static clips get no constant prediction if more than this fraction of a non-blank class's training clips are static.
MAX_STILL_FRACTION = 0.05


@MODELS.register_module()
class ClosedFormRecognizer(IncrementalRecognizer):
    """Learns a task in one pass over its videos, without exemplars. The backbone is trained in task 0 at most.

    Args:
        neck: Pools the backbone's outputs into one feature vector for each clip.
        cls_head: A `ClosedFormHead`.
        base_head: The head that trains the backbone in task 0, and is unused afterwards. None for a frozen encoder.
        pretrained_twin: Also extract features with a copy of a TSM backbone that has the pretrained weights and no
            temporal shift. It retains the features that task 0 had no use for. It doubles the computation, and counts
            as storage.
    """

    cls_head: ClosedFormHead

    def __init__(
        self,
        backbone: dict[str, Any],
        neck: dict[str, Any],
        cls_head: dict[str, Any],
        base_head: dict[str, Any] | None = None,
        pretrained_twin: bool = False,
        distillation: None = None,
        data_preprocessor: dict[str, Any] | None = None,
    ) -> None:
        if distillation:
            raise InputError(
                f"ClosedFormRecognizer trains only task 0, so model.distillation must be None. Got {distillation!r}."
            )
        neck_module = MODELS.build(neck)
        if not issubclass(MODELS.get(cls_head["type"]) or object, ClosedFormHead):
            raise InputError(f"cls_head must be a ClosedFormHead, such as DiscriminantHead; got {cls_head['type']}")
        blocks = dict(neck_module.blocks)
        if pretrained_twin:
            blocks |= {f"twin_{name}": width for name, width in neck_module.blocks.items()}
        super().__init__(backbone, dict(cls_head, blocks=blocks), data_preprocessor=data_preprocessor)
        if isinstance(self.backbone, HubEncoder):
            self.backbone.set_input_normalization(self.data_preprocessor)
        self.neck = neck_module
        # The feature cache identifies these keys by the weights and the parsed architecture instead.
        origin_keys = ("name", "pretrained", "architecture")
        self._settings = [{key: backbone[key] for key in backbone if key not in origin_keys}, neck, data_preprocessor]
        self.base_head: Any = base_head and MODELS.build(dict(base_head, num_classes=cls_head["num_classes"]))
        if pretrained_twin and not hasattr(self.backbone, "is_shift"):
            raise InputError(f"pretrained_twin is for TSM, got {backbone['type']}. Set model.pretrained_twin=False.")
        self.twin = MODELS.build(dict(backbone, is_shift=False, pretrained=None)) if pretrained_twin else None
        if self.twin is not None:
            self.twin.requires_grad_(False)

    def get_feature_modules(self) -> list[nn.Module]:
        """Return the modules that the features depend on, for the key of the feature cache."""
        modules = [self.data_preprocessor, self.backbone, self.neck]
        return modules if self.twin is None else [*modules, self.twin]

    def get_feature_settings(self) -> list[Any]:
        """Return the config values that the features depend on, for the key of the feature cache."""
        architecture = json.loads(getattr(self.backbone, "architecture", "{}"))
        for storage_key in ("_name_or_path", "architectures", "dtype", "torch_dtype"):
            architecture.pop(storage_key, None)
        return [*self._settings, architecture]

    def count_stored_bytes(self) -> int:
        twin_tensors = () if self.twin is None else self.twin.state_dict().values()
        return super().count_stored_bytes() + sum(tensor.nbytes for tensor in twin_tensors)

    def check_training_plan(self, first_epochs: int, later_epochs: int, has_memory: bool) -> None:
        """Reject a plan that changes the backbone after task 0, since the head accumulates features over tasks."""
        if later_epochs or has_memory:
            raise InputError(
                "ClosedFormRecognizer takes train_cfg.later_tasks.max_epochs=0 and train_cfg.memory=None. "
                f"Got max_epochs={later_epochs} and {'a' if has_memory else 'no'} memory."
            )
        if first_epochs and self.base_head is None:
            raise InputError("Without a base_head there is nothing to train: set train_cfg.max_epochs=0.")
        if first_epochs and self.cls_head.multi_class and not isinstance(self.base_head.loss_cls, SigmoidLoss):
            raise InputError("To train task 0 on several labels, base_head must be a LinearHead with SigmoidLoss.")

    def begin_task(self, labels: Sequence[int]) -> None:
        if self.twin is not None and not self.cls_head.num_seen:
            weights = self.backbone.state_dict()  # The temporal shift wraps each convolution as `.net`.
            self.twin.load_state_dict({name.replace(".net.", "."): tensor for name, tensor in weights.items()})
        if self.base_head is not None and not self.cls_head.num_seen:
            self.base_head.reset_classes()
            self.base_head.add_task(labels)
        super().begin_task(labels)

    def loss(self, inputs: Tensor, data_samples: list[ActionDataSample], **kwargs: Any) -> dict[str, Tensor]:
        stages, head_kwargs = self.extract_feat(inputs)
        return self.base_head.loss_by_feat(self.base_head(stages[-1], **head_kwargs), data_samples)

    def compute_features(self, inputs: Tensor, motion_features: Tensor | None = None) -> Tensor:
        """Compute the feature vectors `[N, D]` of normalized `inputs` `[N, frames, 3, H, W]`."""
        outputs = [self.extract_feat(inputs)[0]]
        if self.twin is not None:
            outputs.append(self.twin(inputs.flatten(0, 1)))
        with torch.autocast(inputs.device.type, enabled=False):
            return torch.cat([self.neck(stages, inputs.shape[0], motion_features) for stages in outputs], dim=1)

    def compute_batch_features(self, batch: dict[str, Any]) -> Tensor:
        """Preprocess a data loader's batch, and compute its feature vectors `[N, D]`."""
        data = self.data_preprocessor(batch)
        return self.compute_features(data["inputs"], stack_motion_features(data["data_samples"]))

    def add_samples(self, features: Tensor, table: ClipTable, record: TrainingRecord) -> None:
        """Add the clips of `table`, which have `features` `[N, D]`, to the head. `record` assigns the site IDs."""
        self.cls_head.add_samples(TrainingSet.from_table(features, table, record))

    def fit(self, classes: Sequence[str]) -> dict[str, Any]:
        """Solve the head and set `class_means`, from all added clips.

        Args:
            classes: The name of each label.

        Returns:
            The head's diagnostics, with class names in place of labels.
        """
        means = F.normalize(self.cls_head.get_class_sums()).to(self.class_means)
        self.class_means.copy_(means[self.cls_head.class_order])
        diagnostics = self.cls_head.fit()
        if diagnostics:
            diagnostics["at_one_camera"] = [classes[label] for label in diagnostics["at_one_camera"]]
        return diagnostics

    def compute_probabilities(self, inputs: Tensor, motion_features: Tensor | None = None) -> Tensor:
        features = self.compute_features(inputs, motion_features)
        return self.cls_head.compute_label_probabilities(self.cls_head.compute_scores(features[:, None]))

    def predict(self, inputs: Tensor, data_samples: list[ActionDataSample], **kwargs: Any) -> list[ActionDataSample]:
        features = self.compute_features(inputs, stack_motion_features(data_samples))
        return self.predict_from_features(features, data_samples)

    def predict_from_features(self, features: Tensor, data_samples: list[ActionDataSample]) -> list[ActionDataSample]:
        """Set `pred_score` and `pred_label` on `data_samples` from their `features` `[N, D]`, and return them."""
        head = self.cls_head
        if not head.weight.any() and not head.bias.any() and head.num_seen > 1:
            raise InputError("This model has no classifier yet: it gets one at the end of task 0. Use a task_N.pth.")
        features = features.to(head.weight.device)
        self.set_predictions(data_samples, F.normalize(features), head.compute_scores(features[:, None]))
        seen_labels = head.seen.cpu()
        for sample, is_predicted in zip(data_samples, head.predict_labels(features).cpu(), strict=True):
            sample.pred_label = seen_labels[is_predicted].sort().values
        return data_samples


@MODELS.register_module()
class ActorRecognizer(ClosedFormRecognizer):
    """Frozen encoders on the three views of `WatchActor`, with `ActorFeatures` as the neck.

    It is the model of release 0.2.0, and the base class of `TrackedActorRecognizer`.

    Args:
        backbone: A `HubEncoder` for the two views of the actor. Its `frames` sets how many frames it gets of each.
        side: The width and the height of those frames, in pixels.
        scene_encoder: A `HubEncoder` of images for the whole frames. Without one, the backbone encodes those too.

    Attributes:
        skips_still: Whether a static clip gets a constant prediction without any encoder.
        still_scores, still_labels: That prediction, `[K]` each.
    """

    neck_type: type[nn.Module] = ActorFeatures
    backbone: HubEncoder
    skips_still: Tensor
    still_scores: Tensor
    still_labels: Tensor

    def __init__(self, side: int, scene_encoder: dict[str, Any] | None = None, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        if not isinstance(self.backbone, HubEncoder) or not isinstance(self.neck, self.neck_type):
            raise InputError(
                f"{type(self).__name__} takes a HubEncoder as its backbone, and {self.neck_type.__name__} as its neck; "
                f"got {type(self.backbone).__name__} and {type(self.neck).__name__}."
            )
        self.side = side
        self.scene_encoder = MODELS.build(scene_encoder) if scene_encoder else None
        if self.scene_encoder:
            self.scene_encoder.set_input_normalization(self.data_preprocessor)
        self.register_buffer("skips_still", torch.tensor(False))
        self.register_buffer("still_scores", torch.zeros(self.cls_head.num_classes))
        self.register_buffer("still_labels", torch.zeros(self.cls_head.num_classes, dtype=torch.bool))

    def get_feature_modules(self) -> list[nn.Module]:
        modules = super().get_feature_modules()
        return [*modules, self.scene_encoder] if self.scene_encoder else modules

    def get_feature_settings(self) -> list[Any]:
        is_scene_encoder_fast = self.scene_encoder.fast if self.scene_encoder else None
        return [*super().get_feature_settings(), self.side, is_scene_encoder_fast]

    def split_views(self, inputs: Tensor) -> ViewTensors:
        """Split `inputs` into the input of each view's encoder, `[N, frames, 3, height, width]`.

        Args:
            inputs: `[N, 36, 3, H, W]`: the views of H x W pixels, concatenated as in `VIEW_FRAME_COUNTS`.
        """
        if inputs.shape[1] != sum(VIEW_FRAME_COUNTS.values()):
            raise InputError(f"ActorRecognizer takes the frames of WatchActor, got {list(inputs.shape[1:])} a clip.")
        scene, actor, difference = inputs.split(list(VIEW_FRAME_COUNTS.values()), dim=1)
        return ViewTensors(scene, self._resample_view(actor), self._resample_view(difference))

    def get_actor_view(self, inputs: Tensor) -> Tensor:
        """Return the input of the backbone's first forward pass, `[N, frames, 3, side, side]`."""
        return self.split_views(inputs).actor

    def _resample_view(self, view: Tensor) -> Tensor:
        """Resample a view to the backbone's frame count and resolution."""
        frames = view[:, sample_uniform_indices(self.backbone.frames, view.shape[1])]
        resized = F.interpolate(frames.flatten(0, 1), (self.side, self.side), mode="bilinear")
        return resized.unflatten(0, (-1, self.backbone.frames))

    def extract_feat(self, inputs: Tensor, **kwargs: Any) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """Return the tokens of each view, `[N, T, 1 + P, C]`, and no arguments for the head."""
        return self._encode_views(self.split_views(inputs)), {}

    def _encode_views(self, views: ViewTensors) -> ViewTensors:
        actor = encode_view(self.backbone, views.actor)  # Grad-CAM visualizes the backbone's first forward pass.
        difference = encode_view(self.backbone, views.difference)
        return ViewTensors(encode_view(self.scene_encoder or self.backbone, views.scene), actor, difference)

    def compute_features(self, inputs: Tensor, motion_features: Tensor | None = None) -> Tensor:
        if motion_features is None:
            raise InputError("ActorRecognizer needs WatchActor, and PackActionInputs(algorithm_keys=['motion']).")
        views = self.split_views(inputs)
        tokens = self._encode_views(views)
        with torch.autocast(inputs.device.type, enabled=False):
            return self.neck(tokens, self._compute_patch_change(views.difference.float()), motion_features)

    def _compute_patch_change(self, difference: Tensor) -> Tensor:
        """Compute the root mean square of the difference view within each of the backbone's patches, `[N, T, P]`."""
        mean, std = self.backbone.input_statistics[:, 0]
        intensities = (difference[:, :, 0] * std + mean) / 255  # The view is gray, so one channel suffices.
        row_count, column_count = self.backbone.get_patch_grid(self.side, self.side)
        frame_change = F.adaptive_avg_pool2d(intensities.square(), (row_count, column_count)).flatten(2)
        step_change = frame_change.unflatten(1, (self.backbone.time_step_count, -1)).mean(dim=2)
        return (step_change + MIN_PATCH_CHANGE).sqrt()

    def fit(self, classes: Sequence[str]) -> dict[str, Any]:
        if isinstance(self.cls_head, HeldOutCameraHead):  # Other heads store no per-clip features.
            training_set = self.cls_head.training_set
            prediction = fit_still_clip_prediction(get_still_flag(training_set.features), training_set.labels, classes)
            self.skips_still.fill_(prediction is not None)
            if prediction is not None:
                self.still_scores.copy_(prediction.scores)
                self.still_labels.copy_(prediction.labels)
        return super().fit(classes)

    def get_still_placeholder(self) -> Tensor | None:
        """Return a feature vector `[D]` that can replace that of any static clip, or None unless `skips_still`."""
        if not self.skips_still:
            return None
        features = torch.zeros(self.cls_head.in_channels)
        features[-1] = 1  # The last feature is the block `still`. The constant prediction depends on no other.
        return features

    def compute_probabilities(self, inputs: Tensor, motion_features: Tensor | None = None) -> Tensor:
        scores = super().compute_probabilities(inputs, motion_features)
        assert motion_features is not None
        return torch.where((self.skips_still & get_still_flag(motion_features))[:, None], self.still_scores, scores)

    def predict_from_features(self, features: Tensor, data_samples: list[ActionDataSample]) -> list[ActionDataSample]:
        results = super().predict_from_features(features, data_samples)
        for result, is_still in zip(results, get_still_flag(features).tolist(), strict=True):
            if is_still and self.skips_still:
                result.pred_score = self.still_scores.clone()
                result.pred_label = self.still_labels.cpu().nonzero()[:, 0]
        return results


@MODELS.register_module()
class TrackedActorRecognizer(ActorRecognizer):
    """The default model: frozen encoders on the views of `TrackActors`, with `TrackedActorFeatures` as the neck.

    Args:
        backbone, side: The encoder of the crops that follow the actors, and their width and height in pixels.
        scene_encoder: A `HubEncoder` of images, for the whole frames and the main actor. The default is the backbone.
        semantic_encoder: A second `HubEncoder` for the crops, which gets them at their full size.
        localizer_encoder: The encoder of `ActorLocalizer`, which a checkpoint thus contains. The features depend on it
            only through the detections.
    """

    neck_type = TrackedActorFeatures

    def __init__(
        self,
        semantic_encoder: dict[str, Any] | None = None,
        localizer_encoder: dict[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(**kwargs)
        self.semantic_encoder = MODELS.build(semantic_encoder) if semantic_encoder else None
        if self.semantic_encoder:
            self.semantic_encoder.set_input_normalization(self.data_preprocessor)
        self.localizer_encoder = MODELS.build(localizer_encoder) if localizer_encoder else None

    def get_feature_modules(self) -> list[nn.Module]:
        modules = super().get_feature_modules()
        return [*modules, self.semantic_encoder] if self.semantic_encoder else modules

    def get_feature_settings(self) -> list[Any]:
        encoder = self.semantic_encoder
        return [*super().get_feature_settings(), encoder and (encoder.fast, encoder.frames)]

    def get_actor_view(self, inputs: Tensor) -> Tensor:
        return resample_view(self._split_inputs(inputs)[2], self.backbone.frames, (self.side, self.side))

    def _split_inputs(self, inputs: Tensor) -> tuple[Tensor, ...]:
        if inputs.shape[1] != sum(TRACKED_VIEW_FRAME_COUNTS.values()):
            raise InputError(
                f"TrackedActorRecognizer takes the frames of TrackActors, got {list(inputs.shape[1:])} a clip."
            )
        return inputs.split(list(TRACKED_VIEW_FRAME_COUNTS.values()), dim=1)

    def _encode_blocks(self, inputs: Tensor) -> dict[str, Tensor]:
        scene, appearance, actor = self._split_inputs(inputs)
        tokens = dict(action=encode_view(self.backbone, self.get_actor_view(inputs)))  # Grad-CAM takes the first pass.
        image_encoder = self.scene_encoder or self.backbone
        tokens["scene"] = encode_view(image_encoder, resample_view(scene, scene.shape[1], SCENE_SHAPE_PX))
        tokens["appearance"] = encode_view(image_encoder, resample_view(appearance, 1, APPEARANCE_SHAPE_PX))
        if encoder := self.semantic_encoder:
            tokens["semantics"] = encode_view(encoder, actor[:, sample_uniform_indices(encoder.frames, actor.shape[1])])
        return tokens

    def extract_feat(self, inputs: Tensor, **kwargs: Any) -> tuple[tuple[Tensor, ...], dict[str, Any]]:
        """Return the tokens of each block, `[N, T, 1 + P, C]`, and no arguments for the head."""
        return tuple(self._encode_blocks(inputs).values()), {}

    def compute_features(self, inputs: Tensor, motion_features: Tensor | None = None) -> Tensor:
        if motion_features is None:
            raise InputError(
                "TrackedActorRecognizer needs TrackActors, and PackActionInputs(algorithm_keys=['motion'])."
            )
        tokens = self._encode_blocks(inputs)
        with torch.autocast(inputs.device.type, enabled=False):
            return self.neck(tokens, motion_features)


def encode_view(encoder: HubEncoder, view: Tensor) -> Tensor:
    """Compute the tokens `[N, T, 1 + P, C]` of `view` `[N, frames, 3, H, W]`."""
    tokens = encoder(view.flatten(0, 1), frames=view.shape[1])
    return tokens.float().reshape(view.shape[0], -1, *tokens.shape[1:])


def resample_view(view: Tensor, frame_count: int, shape: tuple[int, int]) -> Tensor:
    """Sample `frame_count` frames of `view` `[N, frames, 3, H, W]`, and resize them to `(height, width)`."""
    frames = view[:, sample_uniform_indices(frame_count, view.shape[1])].flatten(0, 1)
    return F.interpolate(frames, shape, mode="bilinear", antialias=True).unflatten(0, (-1, frame_count))


def stack_motion_features(samples: Sequence[ActionDataSample]) -> Tensor | None:
    """Stack the samples' `motion` vectors, or return None if the pipeline computes none."""
    return torch.stack([sample.motion for sample in samples]) if "motion" in samples[0] else None


class StillClipPrediction(NamedTuple):
    """The constant prediction for clips in which nothing moves, which are the majority of camera-trap clips."""

    scores: Tensor  # [K]
    labels: Tensor  # bool [K]


def fit_still_clip_prediction(is_still: Tensor, labels: Tensor, classes: Sequence[str]) -> StillClipPrediction | None:
    """Estimate the class probabilities of a static clip as the class frequencies among the static training clips.

    Two pseudo-observations smooth the frequencies. One follows the overall class frequencies, and the other is blank
    if there is such a class.

    Args:
        is_still: bool `[N]`.
        labels: bool `[N, K]`.
        classes: The name of each label.

    Returns:
        The prediction, or None if static clips need the encoder: a non-blank class exceeds `MAX_STILL_FRACTION`, or
        blank classes exist and none has a probability above 0.5.

    Example:
        >>> labels = torch.tensor([[True, False], [False, True]])
        >>> fit_still_clip_prediction(torch.tensor([False, False]), labels, ["blank", "walk"]).scores.tolist()
        [0.75, 0.25]
    """
    class_counts, still_counts = labels.sum(dim=0), labels[is_still].sum(dim=0)
    is_blank_class = torch.tensor([is_blank(name) for name in classes]) & (class_counts > 0)
    if (still_counts > MAX_STILL_FRACTION * class_counts)[~is_blank_class].any():
        return None
    frequencies = class_counts / len(labels)
    blank_pseudocounts = is_blank_class / is_blank_class.sum() if is_blank_class.any() else frequencies
    scores = (still_counts + frequencies + blank_pseudocounts) / (is_still.sum() + 2)
    if is_blank_class.any() and scores[is_blank_class].max() <= 0.5:
        return None
    return StillClipPrediction(scores, is_blank_class & (scores > 0.5))
