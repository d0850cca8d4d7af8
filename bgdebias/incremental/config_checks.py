"""Startup checks that the runner, the datasets, the backbone, the head and the distillation terms are compatible."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from mmaction.datasets import FormatShape, SampleFrames, UniformSample
from mmaction.registry import DATASETS
from mmengine.dataset import Compose, pseudo_collate
from mmengine.hooks import EMAHook
from mmengine.runner import Runner
from torch import nn

from ..data import LabeledVideoDataset
from ..engine.checkpointing import unwrap_model
from ..engine.config_checks import check_hooks, check_training_config, make_unsupported_error
from ..errors import InputError
from ..models import HubEncoder, IncrementalRecognizer
from ..models.backbones import check_num_segments


def check_runner(runner: Runner) -> None:
    """Reject components that incremental training does not support, and require an `IncrementalHook`."""
    check_training_config(runner)
    reason = (
        "the exemplars, the class means and the next teacher come from the trained weights, "
        "and would not fit their average."
    )
    check_hooks(runner, {EMAHook: reason})
    if not any(hasattr(hook, "finalize_task") for hook in runner.hooks):
        raise InputError("IncrementalTrainLoop needs an IncrementalHook among the config's hooks.")


def build_dataset(runner: Runner, config: Mapping[str, Any]) -> LabeledVideoDataset:
    """Build a dataset from `config`, and check that its classes and input format match the runner's model."""
    model = unwrap_model(runner)
    if not isinstance(model, IncrementalRecognizer):
        raise InputError(f"The incremental loops need an IncrementalRecognizer, got {type(model).__name__}.")
    dataset_class = DATASETS.get(config["type"])
    if dataset_class is None or not issubclass(dataset_class, LabeledVideoDataset):
        raise InputError(
            f"The incremental loops need BenchmarkDataset, or VideoListDataset for mmaction2's lists; "
            f"got {config['type']}."
        )
    dataset = DATASETS.build(config)
    split = dataset.split
    if len(split.classes) != model.cls_head.num_classes:
        raise InputError(
            f"The dataset in {split.root_directory} has {len(split.classes)} classes, "
            f"but model.cls_head.num_classes is {model.cls_head.num_classes}."
        )
    if dataset.multi_class != model.cls_head.multi_class:
        raise InputError(
            f"The dataset has multi_class={dataset.multi_class}, "
            f"but model.cls_head has multi_class={model.cls_head.multi_class}. "
            "Of the incremental methods, only ClosedFormRecognizer takes several labels for a video."
        )
    check_input_format(model, dataset.pipeline.transforms)
    return dataset


def check_input_format(model: IncrementalRecognizer, transforms: Iterable[Any]) -> None:
    """Reject a pipeline or preprocessor whose format, NCHW frames or NCTHW clips, does not match the backbone."""
    transforms = list(transforms)
    backbone_name, preprocessor_format = type(model.backbone).__name__, model.data_preprocessor.format_shape
    first_convolution = next(
        (module for module in model.backbone.modules() if isinstance(module, nn.Conv2d | nn.Conv3d)), None
    )
    required_format = preprocessor_format
    if hasattr(model.backbone, "num_segments"):
        required_format = "NCHW"
    elif isinstance(first_convolution, nn.Conv3d) and not isinstance(model.backbone, HubEncoder):
        required_format = "NCTHW"
    pipeline_formats = {transform.input_format for transform in transforms if isinstance(transform, FormatShape)}
    if pipeline_formats | {preprocessor_format} != {required_format}:
        raise InputError(
            f"For {backbone_name}, model.data_preprocessor.format_shape and the input_format of each pipeline's "
            f"FormatShape must all be {required_format!r}. "
            f"Got {preprocessor_format!r} and {', '.join(map(repr, pipeline_formats)) or 'none'}."
        )
    for transform in transforms:
        is_sampler = isinstance(transform, SampleFrames | UniformSample)
        if model.takes_clips and is_sampler and transform.clip_len == 1 and transform.num_clips > 1:
            raise InputError(
                f"{backbone_name} would see {transform.num_clips} clips of one frame each, and so no motion. "
                f"Sample with dict(type='UniformSample', clip_len={transform.num_clips})."
            )
    check_num_segments(model, transforms)


def check_backbone_outputs(model: Any, dataset: LabeledVideoDataset, pipeline: Compose) -> None:
    """Reject a head or a distillation term that is incompatible with the backbone's outputs.

    The output shapes of a 3D backbone are known only from a forward pass, so it is run on the first clip of `dataset`.
    """
    backbone_name = type(model.backbone).__name__
    if model.cls_head.is_closed_form:  # A closed-form head has a neck before it, and no distillation.
        return
    if isinstance(model.backbone, HubEncoder):
        raise make_unsupported_error(backbone_name, "it is frozen, and gives tokens. Use it in a ClosedFormRecognizer.")
    if not model.takes_clips:
        return

    sample = dataset.select_clips(dataset.split.clips[:1], pipeline=pipeline)[0]
    inputs = model.data_preprocessor(pseudo_collate([sample]))["inputs"][:, :1]  # Only the first view.
    model.eval()
    with torch.enable_grad():
        # An input that requires gradients gives frozen stages gradients too.
        outputs = model.compute_outputs(inputs.requires_grad_())
        for term in model.distillation:
            if reason := term.get_incompatibility_reason(outputs):
                raise InputError(
                    f"{type(term).__name__} does not suit {backbone_name}: {reason}. "
                    "EmbeddingDistillation, CosineDistillation and the terms on scores suit any backbone."
                )
    model.train()
