"""Contact sheets of a model's inputs: augmented training samples, or the actor views of the default model."""

import itertools
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from mmaction.registry import MODELS
from mmengine import Config
from mmengine.dataset import Compose

from ..config import CONFIG_DIRECTORY
from ..data import LabeledVideoDataset
from ..data.pipelines import find_decoder_end, run_pipeline, seed_transforms
from ..paired import PairedVideoDataset
from ..transforms.utils import unpack_frames
from ..utils.output_guard import protect_inputs
from ..video.reader import VideoReader, cache_decoded_frames, frame_times, sample_uniform_indices
from ..vision.actor_views import get_still_flag
from ..vision.illumination import brighten_clip
from .plots import GRID_BACKGROUND, make_image_grid

# The number of frames that show one augmented sample.
STRIP_FRAME_COUNT = 3
# The height of the frames of an augmented sample.
STRIP_HEIGHT_PX = 112
# The number of frames that show each actor view.
ACTOR_FRAME_COUNT = 4
# The height of the images of the actor views.
ACTOR_ROW_HEIGHT_PX = 160
# The height of the line of text above the actor views.
CAPTION_HEIGHT_PX = 22
BOX_RGB = (255, 255, 0)
CAPTION_RGB = (0, 0, 0)


def protect_frame_directory(video_path: str, output_path: Path) -> None:
    """Register the output image as an input if it lies in the frame directory `video_path`, where it is a frame."""
    if output_path.exists() and os.path.realpath(video_path) == os.path.realpath(output_path.parent):
        protect_inputs([output_path])


def render_augmentations(
    dataset: Any, config: Config, sample_indices: Sequence[int], draw_count: int, seed: int
) -> np.ndarray:
    """Render a grid with a row for each training sample, and a column for each random draw of its augmentations.

    Args:
        dataset: The training set of `config`. Its `debias` flag is set as the training loop would set it.

    Returns:
        A uint8 RGB image `[H, W, 3]`.
    """
    debias_from = (config.get("train_cfg") or {}).get("debias_from", "auto")
    if isinstance(dataset, LabeledVideoDataset) and debias_from != "auto":
        dataset.debias = debias_from is not None
    blending = config.model.get("data_preprocessor", {}).get("blending")  # a batch augmentation, such as VideoMix

    seed_transforms(seed)
    columns = []
    for _ in range(draw_count):
        samples = [dataset[index] for index in sample_indices]
        inputs = [sample["inputs"] for sample in samples]
        if blending:
            mix_batch = MODELS.build(blending)
            inputs, _ = mix_batch(torch.stack(inputs).float(), [sample["data_samples"] for sample in samples])
        columns.append([_render_frame_strip(clip, isinstance(dataset, PairedVideoDataset)) for clip in inputs])
    return make_image_grid(list(zip(*columns, strict=True)))


def _render_frame_strip(inputs: torch.Tensor, is_paired: bool) -> np.ndarray:
    """Concatenate a few frames of `[T, 3, H, W]` or `[crops, 3, T, H, W]`. For a pair, the last is the background."""
    if is_paired:
        foreground, background = map(unpack_frames, inputs)
        selected = [foreground[index] for index in sample_uniform_indices(STRIP_FRAME_COUNT - 1, len(foreground))]
        selected.append(background[0])
    else:
        frames = unpack_frames(inputs)
        selected = [frames[index] for index in sample_uniform_indices(STRIP_FRAME_COUNT, len(frames))]
    return _resize_to_height(torch.cat(selected, dim=1).clamp(0, 255).byte().numpy(), STRIP_HEIGHT_PX)


def find_actor_transform(transforms: Sequence[Any]) -> Any:
    """Return the `TrackActors` or `WatchActor` of a pipeline, or None if it has neither."""
    return next((transform for transform in transforms if hasattr(transform, "make_views")), None)


def build_default_transforms() -> list[Any]:
    """Build the test pipeline that `fit` and `predict` use."""
    return Compose(Config.fromfile(CONFIG_DIRECTORY / "_base_/encoder.py").test_pipeline).transforms


def render_actor_views(data_infos: Sequence[dict[str, Any]], transforms: Sequence[Any]) -> np.ndarray:
    """Render a row for each clip: its sampled frames with the actor's box, and each of the model's views of the actor.

    Args:
        data_infos: The pipeline input of each clip, with its `detections` if the pipeline uses any.
        transforms: A pipeline for which `find_actor_transform` finds a step. Only that step and those up to the decoder
            are run.

    Returns:
        A uint8 RGB image `[H, W, 3]`.
    """
    return make_image_grid([[_render_actor_row(data_info, transforms)] for data_info in data_infos])


def _render_actor_row(data_info: dict[str, Any], transforms: Sequence[Any]) -> np.ndarray:
    with cache_decoded_frames():
        results = run_pipeline(transforms[: find_decoder_end(transforms)], data_info)
    frames, actor_transform = results["imgs"], find_actor_transform(transforms)
    views, counts = actor_transform.make_views(results), actor_transform.view_frame_counts
    view_frames = iter(views.frames)
    frames_by_view = {name: list(itertools.islice(view_frames, count)) for name, count in counts.items()}
    crop_indices = sample_uniform_indices(ACTOR_FRAME_COUNT, counts["actor"])
    frame_indices = [index * len(frames) // counts["actor"] for index in crop_indices]

    images = []
    for index, frame in zip(frame_indices, brighten_clip([frames[index] for index in frame_indices]), strict=True):
        left, top, right, bottom = views.boxes[index]
        thickness = 1 + len(frame) // ACTOR_ROW_HEIGHT_PX
        cv2.rectangle(frame, (left, top), (right - 1, bottom - 1), BOX_RGB, thickness=thickness)
        images.append(_resize_to_height(frame, ACTOR_ROW_HEIGHT_PX))
    crop_size = (ACTOR_ROW_HEIGHT_PX, ACTOR_ROW_HEIGHT_PX)
    for view in (view for name, view in frames_by_view.items() if name != "scene"):
        images += [cv2.resize(view[index], crop_size) for index in sample_uniform_indices(ACTOR_FRAME_COUNT, len(view))]

    caption = _format_caption(Path(data_info["filename"]), results["frame_inds"][frame_indices])
    if get_still_flag(views.motion_features):
        caption += ": nothing happens"
    return _add_caption(np.concatenate(images, axis=1), caption)


def _format_caption(path: Path, frame_indices: np.ndarray) -> str:
    if VideoReader(path).metadata.has_frame_rate:
        return f"{path.name} at {', '.join(f'{seconds:.1f}' for seconds in frame_times(path)[frame_indices])} s"
    return f"{path.name} at frames {', '.join(map(str, frame_indices))}"


def _add_caption(image: np.ndarray, caption: str) -> np.ndarray:
    padded = np.pad(image, ((CAPTION_HEIGHT_PX, 0), (0, 0), (0, 0)), constant_values=GRID_BACKGROUND)
    text = caption.encode(errors="replace").decode()  # A file name may contain surrogate escapes.
    origin = (2, CAPTION_HEIGHT_PX - 6)
    cv2.putText(padded, text, origin, cv2.FONT_HERSHEY_SIMPLEX, 0.5, CAPTION_RGB, lineType=cv2.LINE_AA)
    return padded


def _resize_to_height(image: np.ndarray, height: int) -> np.ndarray:
    width = round(image.shape[1] * height / image.shape[0])
    return cv2.resize(image, (width, height), interpolation=cv2.INTER_AREA)
