"""The exact temporal median of uint8 frames, without sorting (Eq. 11 of Nguyen et al., 2024).

It is many times faster than `np.median`, which partitions the values of each pixel.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np

# Size of one block of values from all frames, chosen to fit in the CPU cache.
BLOCK_BYTES = 2**18
# A block's width is a multiple of this many values, which suits the vectorized loops.
BLOCK_WIDTH_ALIGNMENT = 256
MAX_BLOCK_WIDTH = 8 * BLOCK_WIDTH_ALIGNMENT


def temporal_median(frames: np.ndarray | Sequence[np.ndarray]) -> np.ndarray:
    """Compute the median over time. It equals `np.median(frames, axis=0).astype(np.uint8)`, bit for bit.

    Args:
        frames: uint8 `[T, ...]`, with T of at least 1.

    Returns:
        A uint8 array with the shape of one frame.

    Raises:
        ValueError: `frames` is empty or not uint8.

    Example:
        >>> temporal_median(np.array([[10, 0], [200, 0], [12, 255]], np.uint8)).tolist()
        [12, 0]
    """
    from . import median_kernels  # Importing Numba takes a third of a second.

    frames = np.ascontiguousarray(frames)
    if frames.dtype != np.uint8 or len(frames) == 0:
        raise ValueError(f"expected at least one uint8 frame, got {frames.dtype} of shape {frames.shape}")
    median = np.empty(frames.shape[1:], np.uint8)
    aligned_width = BLOCK_BYTES // len(frames) // BLOCK_WIDTH_ALIGNMENT * BLOCK_WIDTH_ALIGNMENT
    block_width = int(np.clip(aligned_width, BLOCK_WIDTH_ALIGNMENT, MAX_BLOCK_WIDTH))
    median_kernels.compute_bitwise_median(frames.reshape(len(frames), median.size), median.reshape(-1), block_width)
    return median


def compute_streaming_median(iter_frames: Callable[[], Iterator[np.ndarray]], max_count: int) -> np.ndarray:
    """Compute `temporal_median` by radix selection, in two passes and in the memory of about 40 frames.

    The first pass builds a histogram of each value's high four bits, which gives the high four bits of the median.
    The second builds one of the low four bits, over the values that share those high bits.

    Args:
        iter_frames: Returns a new iterator over the same uint8 frames on each call.
        max_count: An upper bound on the frame count. It sets the integer type of the histograms.

    Example:
        >>> frames = np.array([[10, 0], [200, 0], [12, 255]], np.uint8)
        >>> compute_streaming_median(lambda: iter(frames), max_count=3).tolist()
        [12, 0]
    """
    from . import median_kernels

    shape = next(iter_frames()).shape
    value_count = int(np.prod(shape))
    histograms = np.zeros((value_count, median_kernels.BIN_COUNT), np.min_scalar_type(max_count))
    frame_count = 0
    for frame in iter_frames():
        median_kernels.count_high_bits(np.ravel(frame), histograms)
        frame_count += 1

    lower_median_ranks = np.full(value_count, (frame_count - 1) // 2, histograms.dtype)
    high_bits = median_kernels.select_bins(histograms, lower_median_ranks)
    histograms[:] = 0
    min_above_bin = np.full(value_count, 255, np.uint8)
    for frame in iter_frames():
        median_kernels.count_low_bits(np.ravel(frame), high_bits, histograms, min_above_bin)
    is_even = frame_count % 2 == 0
    median = median_kernels.finish_median(histograms, lower_median_ranks, high_bits, min_above_bin, is_even)
    return median.reshape(shape)
