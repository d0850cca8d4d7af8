"""Actor masks from user annotations: mask images, mask videos and JSON files of bounding boxes."""

import json
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from ..errors import InputError
from ..video.images import IMAGE_SUFFIXES
from ..video.reader import VideoReader, read_frames
from .image_ops import resize_mask

# Lossy compression blurs a mask, so in a lossy file the actor is what is brighter than this level.
LOSSY_MASK_THRESHOLD = 127


def read_masks(path: Path, frame_indices: np.ndarray, frame_count: int, size: tuple[int, int]) -> list[np.ndarray]:
    """Read the actor masks of some frames from a mask image or a mask video.

    Args:
        path: One image for all frames, in which the actor is not black; or a video, in which the actor is bright.
        frame_count: The length of the annotated video.
        size: The height and width of the returned masks.

    Returns:
        A bool mask for each of `frame_indices`.

    Raises:
        InputError: A mask image is all actor or all background, or a mask video does not have `frame_count` frames.

    Example:
        >>> np.shape(read_masks(Path("clip.mp4"), np.array([0, 10]), frame_count=100, size=(24, 32)))
        (2, 24, 32)
    """
    if path.suffix.lower() in IMAGE_SUFFIXES:
        masks = [_read_mask_image(path)] * len(frame_indices)
    elif (mask_count := VideoReader(path).metadata.frame_count) != frame_count:
        raise InputError(f"{path}: the mask has {mask_count} frames, and its video has {frame_count}.")
    else:
        masks = list(read_frames(path, frame_indices).max(axis=3) > LOSSY_MASK_THRESHOLD)
    return [resize_mask(mask, size) for mask in masks]


def read_box_masks(
    path: Path, frame_indices: np.ndarray, frame_count: int, size: tuple[int, int], original_size: tuple[int, int]
) -> list[np.ndarray]:
    """Read a JSON file of boxes, and convert them to masks with `rasterize_boxes`.

    Example:
        >>> _ = Path("boxes.json").write_text("[[], [[0, 0, 20, 10]]]")
        >>> masks = read_box_masks(Path("boxes.json"), np.array([0, 1]), 2, size=(24, 32), original_size=(48, 64))
        >>> [int(mask.sum()) for mask in masks]
        [0, 50]
    """
    try:
        boxes = json.loads(path.read_text("utf-8-sig"))
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValueError as error:
        raise _make_format_error(str(path), frame_count, error) from error
    return rasterize_boxes(boxes, frame_indices, frame_count, size, original_size, source_name=str(path))


def rasterize_boxes(
    boxes: Any,
    frame_indices: np.ndarray,
    frame_count: int,
    size: tuple[int, int],
    original_size: tuple[int, int],
    source_name: str,
) -> list[np.ndarray]:
    """Validate the bounding boxes of a video, and draw those of some frames as filled masks.

    Args:
        boxes: Parsed JSON with a list of `[left, top, right, bottom]` for each frame.
        frame_count: The length of the annotated video.
        size: The height and width of the returned masks.
        original_size: The height and width of the video, in whose pixels the boxes are given.
        source_name: The origin of `boxes`, with which each error message starts.

    Returns:
        A bool mask for each of `frame_indices`.

    Raises:
        InputError: `boxes` has another structure or length, or non-finite, normalized or inverted coordinates.
    """
    boxes_by_frame = _parse_boxes(boxes, frame_count, source_name)
    _validate_coordinates(np.concatenate(boxes_by_frame), source_name)
    y_scale, x_scale = np.divide(size, original_size)
    scale = np.array([x_scale, y_scale, x_scale, y_scale])
    masks = np.zeros((len(frame_indices), *size), bool)
    for mask, index in zip(masks, frame_indices, strict=True):
        for left, top, right, bottom in np.rint(boxes_by_frame[index] * scale).clip(min=0).astype(int):
            mask[top:bottom, left:right] = True
    return list(masks)


def _read_mask_image(path: Path) -> np.ndarray:
    with Image.open(path) as image:  # Unlike OpenCV, Pillow keeps 16-bit values and palette indices as they are.
        values = np.atleast_3d(np.asarray(image))[..., :3].max(axis=2)
        is_lossy = image.format in ("JPEG", "WEBP")
    mask = values > (LOSSY_MASK_THRESHOLD if is_lossy else 0)
    if mask.all() or not mask.any():
        coverage = "everything" if mask.any() else "nothing"
        raise InputError(f"{path}: the mask covers {coverage}; the actor must be nonzero and the background black.")
    return mask


def _parse_boxes(entries: Any, frame_count: int, source_name: str) -> list[np.ndarray]:
    """Convert parsed JSON to an array `[N, 4]` for each frame."""
    try:
        boxes_by_frame = [np.array(boxes, float) if boxes else np.empty((0, 4)) for boxes in entries]
        if len(boxes_by_frame) != frame_count or any(boxes.shape[1:] != (4,) for boxes in boxes_by_frame):
            raise ValueError(f"it has {len(boxes_by_frame)} entries")
    except (ValueError, TypeError) as error:
        raise _make_format_error(source_name, frame_count, error) from error
    return boxes_by_frame


def _make_format_error(source_name: str, frame_count: int, error: Exception) -> InputError:
    expected_format = f"a JSON list of boxes [left, top, right, bottom] for each of {frame_count} frames"
    return InputError(f"{source_name}: expected {expected_format} ({error}).")


def _validate_coordinates(boxes: np.ndarray, source_name: str) -> None:
    """Reject `boxes` `[N, 4]` in other common conventions, which would silently give wrong masks."""
    if not np.isfinite(boxes).all():
        raise InputError(f"{source_name}: a box has a coordinate that is no number. A frame without a box is [].")
    if 0 < boxes.max(initial=0) <= 1:
        raise InputError(f"{source_name}: the boxes lie between 0 and 1, and must be in pixels.")
    inverted_boxes = boxes[(boxes[:, 2:] < boxes[:, :2]).any(axis=1)]
    if len(inverted_boxes):
        raise InputError(
            f"{source_name}: the box {inverted_boxes[0].tolist()} ends before it starts. "
            "Boxes are [left, top, right, bottom], not [left, top, width, height]."
        )
