"""The Numba kernels of `median.py`. They are a module of their own so that Numba is imported lazily.

The loops are explicit, and multiply by a comparison in place of a branch, because Numba vectorizes only that form.

Shapes: there are T frames, each flattened to P values. The rank of a value is its index among the T sorted values at
its position. For an even T, the median is the mean of the lower and the upper median.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
import platformdirs

# Frames that are compared in registers before a count is written back to memory.
UNROLL_COUNT = 8
# The largest multiple of UNROLL_COUNT that a uint8 counter can hold.
MAX_FRAMES_PER_BATCH = 248
INT8_MAX = 127
# Bins of a histogram over four bits.
BIN_COUNT = 16


def compile_kernel(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function with Numba, and cache the machine code in the user's cache directory.

    Numba's default is beside the source, where the files would outlive `pip uninstall`, and their directory would
    shadow an editable install.
    """
    config: Any = numba.config
    configured_directory = config.CACHE_DIR
    config.CACHE_DIR = configured_directory or str(platformdirs.user_cache_path("bgdebias") / "numba")
    try:
        return numba.njit(function, nogil=True, cache=True)
    except RuntimeError:  # No cache directory is writable, as in a read-only container.
        return numba.njit(function, nogil=True)
    finally:
        config.CACHE_DIR = configured_directory


@compile_kernel
def compute_bitwise_median(frames: np.ndarray, median: np.ndarray, block_width: int) -> None:
    """Fill `median` `[P]` from `frames` `[T, P]` by binary search, one bit at a time from the most significant.

    A bit is set if the count of values below the resulting candidate does not exceed the rank of the lower median.
    Values are processed in blocks of `block_width`, offset by -128, since CPUs compare signed bytes in one instruction.
    """
    frame_count, value_count = frames.shape
    rank = np.int32((frame_count - 1) // 2)
    padded_count = frame_count + -frame_count % UNROLL_COUNT
    block = np.full((padded_count, block_width), INT8_MAX, np.int8)  # The padding rows are below no candidate.
    lower, candidate = np.empty(block_width, np.int8), np.empty(block_width, np.int8)
    counts = np.empty(block_width, np.int32)
    for start in range(0, value_count, block_width):
        for t in range(frame_count):
            source, target = frames[t, start : start + block_width], block[t]
            for i in range(len(source)):
                target[i] = np.int8(source[i] - 128)
        lower[:] = -128
        for shift in range(7, -1, -1):
            bit = np.uint8(1 << shift)
            for i in range(block_width):
                candidate[i] = lower[i] + bit
            _count_below(block, candidate, counts)
            for i in range(block_width):
                lower[i] += bit * np.uint8(counts[i] <= rank)
        upper = _find_upper_median(block, frame_count, lower, counts) if frame_count % 2 == 0 else lower
        output = median[start : start + block_width]
        for i in range(len(output)):
            output[i] = ((lower[i] + upper[i]) >> 1) + 128


@compile_kernel
def _count_below(block: np.ndarray, limits: np.ndarray, counts: np.ndarray) -> None:
    """Set `counts` `[width]` to the number of frames in `block` `[T, width]` whose value is below `limits` `[width]`.

    Counting in uint8 fits the most lanes into a vector. Each batch is added to `counts` before it can overflow.
    """
    counts[:] = 0
    for batch_start in range(0, len(block), MAX_FRAMES_PER_BATCH):
        batch_counts = np.zeros(len(limits), np.uint8)
        for start in range(batch_start, min(batch_start + MAX_FRAMES_PER_BATCH, len(block)), UNROLL_COUNT):
            rows = block[start : start + UNROLL_COUNT]
            for i in range(len(limits)):
                count = batch_counts[i]
                for t in range(UNROLL_COUNT):
                    count = np.uint8(count + np.uint8(rows[t, i] < limits[i]))
                batch_counts[i] = count
        for i in range(len(limits)):
            counts[i] += batch_counts[i]


@compile_kernel
def _find_upper_median(block: np.ndarray, frame_count: int, lower: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """Find the upper median `[width]`, which is `lower` or the next larger value. `counts` is a scratch buffer."""
    upper = np.full(len(lower), INT8_MAX, np.int8)
    for start in range(0, len(block), UNROLL_COUNT):
        rows = block[start : start + UNROLL_COUNT]
        for i in range(len(lower)):
            next_larger = upper[i]
            for t in range(UNROLL_COUNT):
                next_larger = min(next_larger, rows[t, i] if rows[t, i] > lower[i] else np.int8(INT8_MAX))
            upper[i] = next_larger
    _count_below(block, upper, counts)
    half_count = np.int32(frame_count // 2)
    for i in range(len(lower)):  # If more than half of the values are below the next larger one, the medians are equal.
        upper[i] -= np.uint8(upper[i] - lower[i]) * np.uint8(counts[i] > half_count)
    return upper


@compile_kernel
def count_high_bits(frame: np.ndarray, histograms: np.ndarray) -> None:
    """Add the high four bits of each value of `frame` `[P]` to `histograms` `[P, BIN_COUNT]`."""
    for i in range(len(frame)):
        histograms[i, frame[i] >> 4] += 1


@compile_kernel
def select_bins(histograms: np.ndarray, ranks: np.ndarray) -> np.ndarray:
    """Return the bin `[P]` of `histograms` `[P, BIN_COUNT]` that holds the value of each of `ranks` `[P]`.

    `ranks` is updated in place to the rank within that bin.
    """
    bins = np.zeros(len(ranks), np.uint8)
    for i in range(len(ranks)):
        while bins[i] < BIN_COUNT - 1 and ranks[i] >= histograms[i, bins[i]]:
            ranks[i] -= histograms[i, bins[i]]
            bins[i] += 1
    return bins


@compile_kernel
def count_low_bits(frame: np.ndarray, high_bits: np.ndarray, histograms: np.ndarray, min_above_bin: np.ndarray) -> None:
    """Add the low four bits of the values of `frame` `[P]` that have `high_bits` `[P]` to `histograms`.

    `min_above_bin` `[P]` is updated in place to the smallest value with larger high bits.
    """
    for i in range(len(frame)):
        if frame[i] >> 4 == high_bits[i]:
            histograms[i, frame[i] & 15] += 1
        elif frame[i] >> 4 > high_bits[i]:
            min_above_bin[i] = min(min_above_bin[i], frame[i])


@compile_kernel
def finish_median(
    histograms: np.ndarray, ranks: np.ndarray, high_bits: np.ndarray, min_above_bin: np.ndarray, is_even: bool
) -> np.ndarray:
    """Compute the median `[P]` from the outputs of `count_low_bits`, and the lower median's `ranks` within its bin."""
    upper_ranks = ranks.copy()
    if is_even:
        upper_ranks += histograms.dtype.type(1)
    lower_low_bits = select_bins(histograms, ranks)
    upper_low_bits = select_bins(histograms, upper_ranks)
    median = np.empty(len(ranks), np.uint8)
    for i in range(len(median)):
        lower = high_bits[i] * BIN_COUNT + lower_low_bits[i]
        is_upper_in_bin = upper_ranks[i] < histograms[i, upper_low_bits[i]]
        upper = high_bits[i] * BIN_COUNT + upper_low_bits[i] if is_upper_in_bin else min_above_bin[i]
        median[i] = (lower + upper) // 2
    return median
