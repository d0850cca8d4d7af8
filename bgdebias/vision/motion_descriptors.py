"""Appearance-independent motion features from dense optical flow: 71 for the whole actor, and 336 for its body parts.

The features form six named blocks. The first three describe the whole actor, and the others a grid of body parts:

- `rhythm`: the amplitude spectrum of the velocity, the mean vertical velocity, and the amount of motion.
- `pattern`: direction histograms by vertical and temporal bin, and statistics of spectrum, trajectory, speed and shape.
- `heading`: the first DCT coefficients of the signed horizontal velocity.
- `parts`: a histogram of oriented flow for each body part.
- `limbs`: the same histograms, after subtracting the mean velocity of the body.
- `gait`: the cross-correlations between the motion of the grid's rows, at lags of 0 and 1 step.

A seventh block, `speed`, measures how fast the actor moves in real time.

No feature depends on the position in the frame, and only the block `heading` changes when a clip is mirrored. Stored
models were fitted on these features, so their order and their scales must not change.

Shapes: a clip of T frames has S = T - 1 steps between consecutive frames. The flow has a grid of h x w cells.
"""

from collections.abc import Sequence
from typing import NamedTuple

import cv2
import numpy as np

# Side of the square of pixels that is averaged into one cell.
CELL_SIZE_PX = 3
# A cell has changed if its frame difference exceeds this multiple of the median over all cells.
CHANGE_NOISE_FACTOR = 5
# Cells above this percentile of the frame difference get the full change weight.
FULL_CHANGE_PERCENTILE = 98
# Indices into the last axis of `_split_by_direction`.
RIGHT, DOWN, LEFT, UP = range(4)

# The feature count of each block of `compute_global_motion_features`.
GLOBAL_MOTION_BLOCKS = {"rhythm": 15, "pattern": 52, "heading": 4}
# The lowest frequency of each band of a spectrum, in cycles per clip.
FREQUENCY_BAND_STARTS = (0, 1, 2, 3, 5, 8)
# Fewer frames cannot resolve the last band.
MIN_DESCRIPTOR_FRAMES = 2 * FREQUENCY_BAND_STARTS[-1] + 1
# The actor is divided into top, middle and bottom, and the clip into start, middle and end.
BIN_COUNT = 3
DCT_COEFFICIENT_COUNT = 4
# Divisors that bring the logarithmic features to about the scale of the others.
LOG_AREA_SCALE = 20
LOG_RATIO_SCALE = 4
# Flow magnitude in cells, summed over the clip, at which the second feature of `motion_amount` saturates at 1.
SATURATING_DISPLACEMENT = 10

# The body is divided into a grid of parts, with rows from head to foot and columns from back to front.
BODY_ROW_COUNT, BODY_COLUMN_COUNT = 4, 3
# Rows and columns of that grid per vertical standard deviation of the moving cells.
BODY_ROWS_PER_STD, BODY_COLUMNS_PER_STD = 1.2, 1.5
# Added to that standard deviation, in cells, so that it is positive even if only one row moves.
BODY_STD_OFFSET_CELLS = 0.3
# Orientation bins run clockwise from the right. The list gives each bin's index in a mirrored clip.
ORIENTATION_COUNT = 8
MIRRORED_ORIENTATIONS = [4, 3, 2, 1, 0, 7, 6, 5]
# Each row has three time series: horizontal velocity, vertical velocity, and motion relative to the body.
GAIT_SERIES_COUNT = 3 * BODY_ROW_COUNT
# Weight of the lag-1 entries of the block `gait`, relative to its lag-0 entries.
LAG_1_WEIGHT = 2
# The feature count of each block of `compute_body_motion_features`.
BODY_MOTION_BLOCKS = {
    "parts": BODY_ROW_COUNT * BODY_COLUMN_COUNT * ORIENTATION_COUNT,
    "limbs": BODY_ROW_COUNT * BODY_COLUMN_COUNT * ORIENTATION_COUNT,
    "gait": GAIT_SERIES_COUNT**2,
}
SPEED_BLOCKS = {"speed": 6}
# The fastest cells of a step are those at this percentile. The mean over all cells is scaled to about their range.
PEAK_PERCENTILE = 99
MEAN_SPEED_SCALE = 10
# Added to a speed before its logarithm, in cells per second.
MIN_SPEED = 0.1
# Added to weights and magnitudes, so that a static clip causes no division by zero.
EPSILON = 1e-6

# Two consecutive frames, each uint8 RGB `[H, W, 3]`.
FramePair = tuple[np.ndarray, np.ndarray]


class OpticalFlow(NamedTuple):
    """Dense optical flow on a coarse grid.

    Attributes:
        vectors: The displacement of each cell to the right and down, in cells, `[S, h, w, 2]`.
        change_weights: The frame difference of each cell, from 0 for noise to 1 for the clip's largest, `[S, h, w]`.
    """

    vectors: np.ndarray
    change_weights: np.ndarray


class _Extent(NamedTuple):
    """The spatial moments of the flow magnitude, in cells.

    Attributes:
        center_row: The mean row.
        height: The standard deviation of the row, plus half a cell.
        width: The standard deviation of the column, plus half a cell.
    """

    center_row: float
    height: float
    width: float


def compute_optical_flow(frame_pairs: Sequence[FramePair]) -> OpticalFlow:
    """Compute the DIS optical flow within each of S frame pairs, relative to the camera's own motion.

    Example:
        >>> frame = np.zeros((48, 60, 3), np.uint8)
        >>> flow = compute_optical_flow([(frame, frame)] * 4)
        >>> flow.vectors.shape, float(flow.change_weights.max())
        ((4, 16, 20, 2), 0.0)
    """
    estimator = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_FAST)
    estimator.setFinestScale(1)
    gray_pairs = ([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in pair] for pair in frame_pairs)
    fields = (estimator.calc(first, second, None) for first, second in gray_pairs)  # type: ignore[call-overload]
    vectors = np.stack([_pool_cells(field) for field in fields]) / CELL_SIZE_PX
    camera_motion = np.median(vectors, axis=(1, 2), keepdims=True)  # The median cell shows the background.
    return OpticalFlow(vectors - camera_motion, _compute_change_weights(frame_pairs))


def _compute_change_weights(frame_pairs: Sequence[FramePair]) -> np.ndarray:
    differences = np.abs([_pool_cells(second) - _pool_cells(first) for first, second in frame_pairs]).mean(axis=3)
    change = np.stack([cv2.blur(difference, (3, 3)) for difference in differences])
    change = (change - CHANGE_NOISE_FACTOR * np.median(change)).clip(min=0)
    full_change = max(
        np.percentile(change, FULL_CHANGE_PERCENTILE),
        change.max() / 10,  # A small actor covers too few cells to reach the percentile.
        1,  # Without an actor, residual noise must not get the full weight.
    )
    return (change / full_change).clip(max=1)


def _pool_cells(image: np.ndarray) -> np.ndarray:
    scale = 1 / CELL_SIZE_PX
    return cv2.resize(image, None, fx=scale, fy=scale, interpolation=cv2.INTER_AREA).astype(np.float32)


def compute_global_motion_features(flow: OpticalFlow) -> np.ndarray:
    """Compute spectral and directional statistics of the whole actor's motion.

    Args:
        flow: The flow of a clip of at least `MIN_DESCRIPTOR_FRAMES` frames.

    Returns:
        The concatenated `GLOBAL_MOTION_BLOCKS`, float32 `[71]`.

    Example:
        >>> clip = np.zeros((20, 48, 64, 3), np.uint8)
        >>> for index, frame in enumerate(clip):
        ...     frame[20:30, 2 * index : 2 * index + 10] = 255  # A square moves to the right.
        >>> features = compute_global_motion_features(compute_optical_flow(list(zip(clip, clip[1:]))))
        >>> features.shape
        (71,)
        >>> bool(features[-GLOBAL_MOTION_BLOCKS["heading"]] > 0)
        True
    """
    weights = flow.change_weights
    step_count, row_count, _ = weights.shape
    vectors = flow.vectors * weights[..., None]
    magnitudes = np.linalg.norm(vectors, axis=3) + 1e-7  # A static clip must cause no division by zero.
    center_row, row_std, column_std = _compute_extent(magnitudes)

    # Histograms `[S, BIN_COUNT, 4]` by vertical bin and direction. Those of an average step sum to about 1.
    # The top bin is centered one standard deviation above the actor's center, and the bottom bin one below it.
    row_histograms = _split_by_direction(vectors).sum(axis=2) * step_count / (magnitudes.sum() + 1)
    row_bins = _compute_bin_weights((np.arange(row_count) - center_row) / row_std + 1, BIN_COUNT)
    histograms = np.einsum("shd,hb->sbd", row_histograms, row_bins)  # step, cell row, direction, bin
    right, down, left, up = histograms.transpose(2, 0, 1)
    mirror_invariant_histograms = np.stack([down, up, right + left], axis=2)
    time_bins = _compute_bin_weights(np.linspace(0, BIN_COUNT - 1, step_count), BIN_COUNT)

    velocity = (histograms[..., RIGHT : DOWN + 1] - histograms[..., LEFT : UP + 1]).sum(axis=1)  # [S, 2]
    spectrum = _compute_band_amplitudes(velocity)
    horizontal_dct, vertical_dct = _compute_dct(velocity).T
    step_magnitudes = magnitudes.sum(axis=(1, 2))
    speed = magnitudes.sum() / (weights.sum() + 1e-3)  # in cells per step
    # The logarithm of the mean change weight, and the total flow magnitude. Both show whether anything moves.
    motion_amount = [
        np.log(weights.mean() + 1e-4) / LOG_AREA_SCALE,
        min(magnitudes.sum(), SATURATING_DISPLACEMENT) / SATURATING_DISPLACEMENT,
    ]

    rhythm = [spectrum, vertical_dct[:1], motion_amount]
    pattern = [
        np.sqrt(spectrum),
        np.sqrt(mirror_invariant_histograms.mean(axis=0)),  # directions by vertical bin
        np.sqrt(time_bins.T @ mirror_invariant_histograms.sum(axis=1) / step_count),  # directions by temporal bin
        vertical_dct,
        (down - up).mean(axis=0),  # net downward motion by vertical bin
        np.ptp(np.cumsum([[0, 0], *velocity], axis=0), axis=0) / step_count,  # width and height of the trajectory
        np.abs(velocity).mean(axis=0),  # horizontal and vertical speed
        np.abs(horizontal_dct[:2]),
        _compute_band_amplitudes(step_magnitudes / step_magnitudes.mean())[1:],  # burstiness; band 0 is always 1
        np.log([speed / row_std + 0.01, column_std / row_std]) / LOG_RATIO_SCALE,  # relative speed, aspect ratio
        motion_amount,
    ]
    heading = [horizontal_dct]
    return np.concatenate([np.ravel(group) for group in (*rhythm, *pattern, *heading)]).astype(np.float32)


def compute_speed_features(flow: OpticalFlow, step_seconds: float) -> np.ndarray:
    """Compute the logarithms of the speed and the acceleration of the fastest cells, and of the mean speed.

    The other blocks are normalized by the amount of motion, and so are nearly invariant to its magnitude.

    Args:
        step_seconds: The time between the two frames of a step.

    Returns:
        `SPEED_BLOCKS`, float32 `[6]`.
    """
    velocities = flow.vectors * flow.change_weights[..., None] / step_seconds
    speeds, accelerations = (np.linalg.norm(vectors, axis=3) for vectors in (velocities, np.diff(velocities, axis=0)))
    peak_speeds, peak_accelerations = (np.percentile(x, PEAK_PERCENTILE, axis=(1, 2)) for x in (speeds, accelerations))
    features = [
        peak_speeds.mean(),
        *np.percentile(peak_speeds, [20, 90]),
        peak_accelerations.mean(),
        np.percentile(peak_accelerations, 90),
        MEAN_SPEED_SCALE * speeds.mean(),
    ]
    return (np.log(MIN_SPEED + np.array(features)) / LOG_RATIO_SCALE).astype(np.float32)


def _compute_extent(magnitudes: np.ndarray) -> _Extent:
    """Compute the moments of `magnitudes` `[S, h, w]`.

    Columns are measured from each step's own centroid, so horizontal translation does not increase their deviation.
    """
    rows, columns = np.arange(magnitudes.shape[1])[:, None], np.arange(magnitudes.shape[2])
    total = magnitudes.sum()
    center_row = (magnitudes * rows).sum() / total
    center_columns = (magnitudes * columns).sum(axis=(1, 2)) / magnitudes.sum(axis=(1, 2))  # [S]
    row_std = np.sqrt((magnitudes * (rows - center_row) ** 2).sum() / total)
    column_std = np.sqrt((magnitudes * (columns - center_columns[:, None, None]) ** 2).sum() / total)
    return _Extent(center_row, row_std + 0.5, column_std + 0.5)  # A single cell extends half a cell from its center.


def _compute_dct(velocity: np.ndarray) -> np.ndarray:
    """Compute the first coefficients of the DCT-II of `velocity` `[S, 2]` over time; `[DCT_COEFFICIENT_COUNT, 2]`."""
    step_count = len(velocity)
    basis = np.cos(np.pi * np.outer(np.arange(DCT_COEFFICIENT_COUNT), np.arange(step_count) + 0.5) / step_count)
    return basis @ velocity / step_count


def _compute_band_amplitudes(series: np.ndarray) -> np.ndarray:
    """Compute the root of the spectral power of `series` `[S, ...]` in each frequency band; `[bands, ...]`."""
    power = np.abs(np.fft.rfft(series, axis=0) / len(series)) ** 2
    return np.sqrt(np.add.reduceat(power, FREQUENCY_BAND_STARTS))


def is_heading_left(flow: OpticalFlow) -> bool:
    """Return whether the net horizontal motion of the changed cells is to the left."""
    return bool((flow.vectors[..., 0] * flow.change_weights).sum() < 0)


def compute_body_motion_features(flow: OpticalFlow) -> np.ndarray:
    """Compute histograms of oriented flow for a grid of body parts, and their temporal correlations.

    The grid assumes an upright actor. The module docstring describes the blocks `parts`, `limbs` and `gait`.

    Args:
        flow: The flow in a crop around the actor. It is mirrored first if the actor heads left.

    Returns:
        The concatenated `BODY_MOTION_BLOCKS`, float32 `[336]`.

    Example:
        >>> flow = OpticalFlow(vectors=np.ones((31, 32, 32, 2)), change_weights=np.ones((31, 32, 32)))
        >>> compute_body_motion_features(flow).shape
        (336,)
    """
    vectors, weights = flow.vectors, flow.change_weights + EPSILON
    if is_heading_left(flow):
        vectors, weights = vectors[:, :, ::-1] * [-1, 1], weights[:, :, ::-1]
    body_velocity = np.einsum("shw,shwv->sv", weights, vectors) / weights.sum(axis=(1, 2))[:, None]
    limb_vectors = vectors - body_velocity[:, None, None]
    part_weights = _assign_cells_to_parts(weights * np.sqrt(np.linalg.norm(vectors, axis=3) + EPSILON))
    part_weights *= weights.reshape(len(vectors), 1, -1)

    row_histograms = _pool_by_part(part_weights, _split_by_direction(vectors)).sum(axis=2)
    right, down, left, up = row_histograms.transpose(2, 0, 1)  # each [S, BODY_ROW_COUNT]
    limb_magnitudes = _pool_by_part(part_weights, _split_by_direction(limb_vectors)).sum(axis=(2, 3))
    blocks = [
        _average_with_mirror_image(_pool_by_part(part_weights, _split_by_orientation(vectors))),
        _average_with_mirror_image(_pool_by_part(part_weights, _split_by_orientation(limb_vectors))),
        _compute_cross_correlations(np.concatenate([right - left, down - up, limb_magnitudes], axis=1)),
    ]
    return np.concatenate([np.ravel(block) for block in blocks]).astype(np.float32)


def _assign_cells_to_parts(weights: np.ndarray) -> np.ndarray:
    """Fit the grid of body parts to `weights` `[S, h, w]`, and soft-assign each cell; `[S, parts, h * w]`."""
    step_count, height, width = weights.shape
    rows, columns = np.arange(height), np.arange(width)
    row_weights, column_weights = weights.sum(axis=(0, 2)), weights.sum(axis=1)
    center_row = np.average(rows, weights=row_weights)
    std = np.sqrt(np.average((rows - center_row) ** 2, weights=row_weights)) + BODY_STD_OFFSET_CELLS
    center_columns = column_weights @ columns / column_weights.sum(axis=1)  # [S]

    y = (rows - center_row) / std * BODY_ROWS_PER_STD + (BODY_ROW_COUNT - 1) / 2
    x = (columns - center_columns[:, None]) / std * BODY_COLUMNS_PER_STD + (BODY_COLUMN_COUNT - 1) / 2
    row_bins = _compute_bin_weights(y, BODY_ROW_COUNT)
    column_bins = _compute_bin_weights(x.ravel(), BODY_COLUMN_COUNT).reshape(step_count, width, BODY_COLUMN_COUNT)
    assignments = np.einsum("hr,swc->srchw", row_bins, column_bins)  # r and c are the row and column of a part.
    return assignments.reshape(step_count, BODY_ROW_COUNT * BODY_COLUMN_COUNT, -1)


def _pool_by_part(part_weights: np.ndarray, values: np.ndarray) -> np.ndarray:
    """Sum `values` `[S, h, w, C]` by body part, to `[S, rows, columns, C]`. An average step sums to about 1."""
    step_count, _, _, channel_count = values.shape
    sums = part_weights @ values.reshape(step_count, -1, channel_count)
    sums = sums.reshape(step_count, BODY_ROW_COUNT, BODY_COLUMN_COUNT, channel_count)
    return sums * step_count / (sums.sum() + 1)  # The 1 keeps noise from being amplified.


def _average_with_mirror_image(histograms: np.ndarray) -> np.ndarray:
    """Average `histograms` `[S, rows, columns, bins]` over time and with their mirror image, and take the square root.

    The mirror image is included because a stationary actor has no reliable heading.
    """
    mean = histograms.mean(axis=0)
    return np.sqrt((mean + mean[:, ::-1, MIRRORED_ORIENTATIONS]) / 2)


def _compute_cross_correlations(series: np.ndarray) -> np.ndarray:
    """Compute the uncentered, unnormalized cross-correlations of the N columns of `series` `[S, N]`.

    Returns:
        Signed square roots `[N, N]`. The upper triangle and the diagonal have the mean products at lag 0. The lower
        triangle has the weighted difference between lags 1 and -1, whose sign tells which series leads.
    """
    lag_0 = series.T @ series / len(series)
    lag_1 = series[1:].T @ series[:-1] / len(series)
    correlations = np.triu(lag_0) + np.tril(LAG_1_WEIGHT * (lag_1 - lag_1.T))
    return np.sign(correlations) * np.sqrt(np.abs(correlations))


def _split_by_direction(vectors: np.ndarray) -> np.ndarray:
    """Split `vectors` `[S, h, w, 2]` into their nonnegative components to the right, down, left and up."""
    return np.concatenate([vectors, -vectors], axis=3).clip(min=0)


def _split_by_orientation(vectors: np.ndarray) -> np.ndarray:
    """Distribute each vector's magnitude over the orientation bins by cosine to the fourth; `[S, h, w, bins]`."""
    angles = np.linspace(0, 2 * np.pi, ORIENTATION_COUNT, endpoint=False)
    magnitudes = np.linalg.norm(vectors, axis=3, keepdims=True) + EPSILON
    cosines = (vectors @ np.stack([np.cos(angles), np.sin(angles)]) / magnitudes).clip(min=0)
    return magnitudes * np.square(np.square(cosines))


def _compute_bin_weights(positions: np.ndarray, bin_count: int) -> np.ndarray:
    """Assign `positions` `[N]` to bins at 0, 1, 2 and so on by linear interpolation; `[N, bin_count]`."""
    return (1 - np.abs(positions.clip(0, bin_count - 1)[:, None] - np.arange(bin_count))).clip(min=0)
