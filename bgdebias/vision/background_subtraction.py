"""Background subtraction for a fixed camera, against a temporal median with a tolerance for each pixel.

The foreground masks ignore changes of illumination and the camera's timestamp. The default parameters suit thumbnails
of about 100 pixels in height.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import cv2
import numpy as np

from ..video.reader import sample_uniform_indices
from .illumination import compute_compensated_difference
from .image_ops import (
    ImageSequence,
    close_mask,
    compute_gradient_magnitude,
    compute_max_abs_channel,
    dilate_mask,
    erode_mask,
    find_components,
    make_square_kernel,
)
from .median import temporal_median
from .overlays import remove_timestamp


@dataclass(frozen=True)
class BackgroundParameters:
    """The thresholds of `fit_background_model`."""

    # A background is the median of at most this many uniformly spaced frames.
    max_frame_count: int = 32
    # Smallest tolerance of any pixel, in levels.
    min_difference_levels: float = 3
    # Smallest tolerance of any pixel, as a fraction of the background's white level.
    min_contrast_ratio: float = 0.06
    # Multiple of a pixel's typical difference that is added to its tolerance, for foliage and water.
    dynamic_background_factor: float = 3
    # Offset in sampled frames over which foliage sways, while an actor at rest does not move.
    motion_lag_frames: int = 3
    # Smallest resting actor that is removed from the background. A smaller component has no usable contour.
    min_actor_area_px: int = 30
    # A component belongs to the image in which the gradient along its contour is this many times as strong.
    min_contour_gradient_ratio: float = 2


DEFAULT_PARAMETERS = BackgroundParameters()


class BackgroundModel(NamedTuple):
    """The empty scene of a fixed camera.

    Attributes:
        image: The background, uint8 RGB `[H, W, 3]`.
        tolerance: The difference in levels up to which each pixel is background, `[H, W]`.
        frames: The frames whose `differences` are known from fitting, `[T, H, W, 3]`. T is 0 if the model was fitted
            with `reference_frames`.
        differences: Their `compute_compensated_difference` from `image`, `[T, H, W]`.
    """

    image: np.ndarray
    tolerance: np.ndarray
    frames: np.ndarray
    differences: np.ndarray


def fit_background_model(
    frames: np.ndarray,
    parameters: BackgroundParameters = DEFAULT_PARAMETERS,
    reference_frames: np.ndarray | None = None,
) -> BackgroundModel:
    """Fit a median background, and a tolerance that is higher where the scene itself moves.

    Args:
        frames: Thumbnails in temporal order, uint8 RGB `[T, H, W, 3]`.
        reference_frames: Thumbnails from the whole recording, `[N, H, W, 3]`. With them, a resting actor is kept out of
            the model. Without them, one that rests for a quarter of the time raises the tolerance like foliage, and
            one that rests for half of the time becomes background.
    """
    indices = sample_background_indices(len(frames), parameters)
    samples = frames[indices]
    image = temporal_median(samples)
    differences = np.stack([compute_compensated_difference(frame, image) for frame in samples])
    tolerance = _compute_tolerance(differences, image, parameters)
    if reference_frames is None:
        return BackgroundModel(image, tolerance, samples, differences)

    lagged_differences = [
        compute_compensated_difference(frames[index], frames[(index + parameters.motion_lag_frames) % len(frames)])
        for index in indices
    ]
    tolerance = np.minimum(tolerance, _compute_tolerance(lagged_differences, image, parameters))
    for reference_frame in reference_frames:
        image = _remove_resting_actors(image, reference_frame, tolerance, parameters)
    return BackgroundModel(image, tolerance, samples[:0], differences[:0])  # The differences are of the old image.


def iter_foreground_masks(
    frames: np.ndarray, model: BackgroundModel, ignored_masks: Sequence[np.ndarray] = ()
) -> Iterator[np.ndarray]:
    """Yield the foreground mask `[H, W]` of each frame.

    Args:
        frames: uint8 RGB `[T, H, W, 3]`, at most about half a second apart, since a timestamp is recognized by being
            unchanged in a neighboring frame.
        ignored_masks: For each of the leading frames, the pixels that are never foreground, such as a splash screen.

    Example:
        >>> frames = np.random.default_rng(0).integers(0, 120, (1, 96, 128, 3), np.uint8).repeat(9, axis=0)
        >>> frames[0] *= 2  # a change of exposure
        >>> frames[4, 40:50, 60:70] = 255  # an actor
        >>> masks = iter_foreground_masks(frames, fit_background_model(frames))
        >>> [index for index, mask in enumerate(masks) if mask.any()]
        [4]
    """
    has_differences = np.array_equal(frames, model.frames)
    for index, frame in enumerate(frames):
        difference = model.differences[index] if has_differences else compute_compensated_difference(frame, model.image)
        neighbor_frames = [frames[neighbor] for neighbor in (index - 1, index + 1) if 0 <= neighbor < len(frames)]
        mask = remove_timestamp(difference > model.tolerance, frame, neighbor_frames, model.image)
        yield mask & ~ignored_masks[index] if index < len(ignored_masks) else mask


def sample_background_indices(frame_count: int, parameters: BackgroundParameters = DEFAULT_PARAMETERS) -> list[int]:
    """Return the uniformly spaced indices, without repeats, of the frames from which a background is estimated."""
    return sample_uniform_indices(min(parameters.max_frame_count, frame_count), frame_count)


def compute_min_difference(background: np.ndarray, parameters: BackgroundParameters = DEFAULT_PARAMETERS) -> float:
    """Compute the tolerance, in levels, of a pixel of `background` at which the scene never moves."""
    return max(parameters.min_difference_levels, parameters.min_contrast_ratio * float(np.percentile(background, 99)))


def compute_median_differences(frames: ImageSequence, median_frames: ImageSequence | None = None) -> list[np.ndarray]:
    """Subtract the temporal median from each frame, without any compensation.

    Args:
        frames: uint8 RGB `[T, H, W, 3]`.
        median_frames: The frames whose median is subtracted. By default they are `frames`.

    Returns:
        For each frame, the largest absolute difference of any channel, uint8 `[H, W]`.
    """
    median = temporal_median(frames if median_frames is None else median_frames)
    return [compute_max_abs_channel(cv2.absdiff(frame, median)) for frame in frames]


def _compute_tolerance(differences: ImageSequence, image: np.ndarray, parameters: BackgroundParameters) -> np.ndarray:
    """Compute each pixel's tolerance `[H, W]` from the upper quartile of its `differences` `[T, H, W]`."""
    upper_quartile = np.sort(differences, axis=0)[3 * len(differences) // 4]
    local_maximum = cv2.dilate(upper_quartile, make_square_kernel(3))
    return parameters.dynamic_background_factor * local_maximum + compute_min_difference(image, parameters)


def _remove_resting_actors(
    image: np.ndarray, reference_frame: np.ndarray, tolerance: np.ndarray, parameters: BackgroundParameters
) -> np.ndarray:
    """Replace each actor in the background `image` by the scene that `reference_frame` shows there.

    Where the two differ, the actor is in the one that has an edge along the contour of the difference.
    """
    components = find_components(close_mask(compute_compensated_difference(reference_frame, image) > tolerance, 5))
    for label, area in enumerate(components.areas[1:], 1):
        if area < parameters.min_actor_area_px:
            continue
        mask = components.labels == label
        contour = dilate_mask(mask, 3) & ~erode_mask(mask, 3)
        image_gradient = compute_gradient_magnitude(image)[contour].mean()
        reference_gradient = compute_gradient_magnitude(reference_frame)[contour].mean()
        if image_gradient > parameters.min_contour_gradient_ratio * reference_gradient:
            image = np.where(dilate_mask(mask, 5)[..., None], reference_frame, image)
    return image
