"""Pipeline checks and background pool binding at the start of every training loop, including mmengine's own.

This patches `BaseLoop.__init__`. A hook would have to be listed in the config, and would run too late, because
`IterBasedTrainLoop` starts its workers in its constructor.
"""

import functools
from collections.abc import Collection, Iterator, Mapping
from typing import Any

from mmaction.registry import DATASETS, TRANSFORMS
from mmengine.runner import BaseLoop, EpochBasedTrainLoop, IterBasedTrainLoop, Runner

from ..data.datasets import (
    find_dataset_transforms,
    find_transforms,
    iter_data_infos,
    list_video_paths,
    unwrap_datasets,
    uses_frame_directories,
)
from ..errors import InputError
from ..transforms import ActorSwap, BackgroundBlend, HighlightMotion
from .train_loop import StagedTrainLoop


def install_startup_checks() -> None:
    """Patch mmengine's loops, so that a training loop checks its pipeline as soon as it has built its dataset."""
    upstream_init = BaseLoop.__init__

    @functools.wraps(upstream_init)
    def initialize_loop(loop: BaseLoop, *args: Any, **kwargs: Any) -> None:
        upstream_init(loop, *args, **kwargs)
        if isinstance(loop, EpochBasedTrainLoop | IterBasedTrainLoop):
            dataset = getattr(loop.dataloader, "dataset", None)
            _check_highlight_motion(loop, dataset)
            check_cameras(dataset, exemplar_names=set(getattr(loop, "exemplar_names", ())))
            _bind_background_pools(loop, dataset)

    BaseLoop.__init__ = initialize_loop


def _get_evaluation_datasets(runner: Runner) -> dict[str, Any]:
    """Return the validation and test datasets that the runner has, built or as configs, by their loader's name."""
    loaders = {name: getattr(runner, f"_{name}", None) for name in ("val_dataloader", "test_dataloader")}
    return {
        name: loader.get("dataset") if isinstance(loader, Mapping) else getattr(loader, "dataset", None)
        for name, loader in loaders.items()
        if loader is not None
    }


def _bind_background_pools(loop: BaseLoop, dataset: Any) -> None:
    """Bind each `BackgroundBlend` to the whole training set as its pool, excluding validation and test videos."""
    blends = []
    for inner_dataset in unwrap_datasets(dataset):
        pipelines = [getattr(inner_dataset, "pipeline", None), getattr(loop, "view_pipeline", None)]
        for blend in find_transforms(pipelines, BackgroundBlend):
            # A StagedTrainLoop selects each sample's pool itself, and rejects validation clips that it trains on.
            if blend.prob > 0 and (blend.pool.paths or not isinstance(loop, StagedTrainLoop)):
                blends.append((blend, uses_frame_directories(inner_dataset)))
    if not blends:
        return

    training_videos, held_out_videos = list_video_paths(dataset), _list_held_out_videos(loop.runner)
    if holdout_clips := getattr(loop, "holdout_clips", None):
        held_out_videos += map(dataset.split.get_video_path, holdout_clips)
    for blend, has_frame_directories in blends:
        blend.pool.bind(training_videos, held_out_videos, has_frame_directories)
        loop.runner.logger.info(f"The pool has {len(blend.pool.sources or ()):,} backgrounds.")


def _list_held_out_videos(runner: Runner) -> list[str]:
    """Return the paths of the validation and test videos. A config may name a test set that this machine lacks."""
    videos = []
    for name, dataset in _get_evaluation_datasets(runner).items():
        try:
            videos += list_video_paths(DATASETS.build(dataset) if isinstance(dataset, Mapping) else dataset)
        except (FileNotFoundError, InputError) as error:
            runner.logger.warning(f"The pool of backgrounds is not compared with {name}, which is unreadable: {error}")
    return videos


def check_cameras(dataset: Any, exemplar_names: Collection[str]) -> None:
    """Reject `ActorSwap(max_share=...)` if a training clip has no camera.

    Args:
        exemplar_names: Clips that are exempt, because a checkpoint stores no camera for its exemplars.
    """
    for inner_dataset in unwrap_datasets(dataset):
        swaps = [swap for swap in find_dataset_transforms(inner_dataset, ActorSwap) if swap.max_share is not None]
        for info in iter_data_infos(inner_dataset) if swaps else ():
            if info.get("camera_share") is None and info.get("name") not in exemplar_names:
                raise swaps[0].make_camera_error(info)


def _check_highlight_motion(loop: BaseLoop, dataset: Any) -> None:
    """Reject a run whose training and evaluation pipelines apply `HighlightMotion` with different weights."""
    training_weights = _collect_highlight_weights(dataset)
    evaluation_inputs = _get_evaluation_datasets(loop.runner)
    if hasattr(loop, "feature_pipeline_config"):
        evaluation_inputs["train_cfg.feature_pipeline"] = loop.feature_pipeline_config
    for name, evaluation_input in evaluation_inputs.items():
        weights = _collect_highlight_weights(evaluation_input)
        if weights != training_weights:
            raise InputError(
                f"HighlightMotion changes the model's input, so every pipeline needs it with the same weight. "
                f"Its weight is {training_weights or 'absent'} in train_dataloader, and {weights or 'absent'} in "
                f"{name}. Insert it before FormatShape in both."
            )


def _collect_highlight_weights(dataset: Any) -> list[float]:
    """Return the distinct nonzero weights of `HighlightMotion` in a dataset, or in a dataset's or pipeline's config."""
    return sorted({highlight.weight for highlight in _iter_highlights(dataset)} - {0})


def _iter_highlights(node: Any) -> Iterator[HighlightMotion]:
    if isinstance(node, Mapping) and "HighlightMotion" in str(node.get("type")):
        yield TRANSFORMS.build(dict(node))
    elif isinstance(node, Mapping | list | tuple):
        for child in node.values() if isinstance(node, Mapping) else node:
            yield from _iter_highlights(child)
    else:
        yield from find_transforms(node, HighlightMotion)
        yield from find_dataset_transforms(node, HighlightMotion)
