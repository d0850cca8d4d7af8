"""The in-memory and the streaming temporal median equal NumPy's."""

import numpy as np
import pytest

from bgdebias import temporal_median
from bgdebias.vision.median import compute_streaming_median


def compute_numpy_median(frames):
    return np.median(frames, axis=0).astype(np.uint8)


def assert_medians_equal_numpy(frames):
    expected = compute_numpy_median(frames)
    np.testing.assert_array_equal(temporal_median(frames), expected, strict=True)
    np.testing.assert_array_equal(compute_streaming_median(lambda: iter(frames), len(frames)), expected, strict=True)


@pytest.mark.parametrize("frame_count", [1, 2, 3, 4, 17, 100, 254, 255, 256, 511, 600])
@pytest.mark.parametrize("levels", [range(256), [0, 255], [15, 16, 17], [254, 255], [7]], ids=str)
def test_medians_equal_numpy(frame_count, levels):
    assert_medians_equal_numpy(np.random.default_rng(frame_count).choice(np.uint8(levels), (frame_count, 27, 29, 3)))


def test_medians_count_beyond_uint16():
    rng = np.random.default_rng(0)
    assert_medians_equal_numpy(rng.choice(np.uint8([3, 4, 200]), (70_000, 2, 2, 3), p=[0.5, 0.49, 0.01]))


def test_temporal_median_accepts_strided_views_and_lists():
    frames = np.random.default_rng(0).integers(256, size=(10, 8, 8, 3), dtype=np.uint8)[::2, ::-1]
    np.testing.assert_array_equal(temporal_median(frames), compute_numpy_median(frames))
    np.testing.assert_array_equal(temporal_median(list(frames)), compute_numpy_median(frames))


@pytest.mark.parametrize("frames", [np.zeros((0, 2, 2, 3), np.uint8), np.zeros((3, 2, 2, 3), np.float32)])
def test_temporal_median_rejects_empty_and_float_input(frames):
    with pytest.raises(ValueError, match="uint8"):
        temporal_median(frames)


def test_compile_kernel_works_without_a_cache_location():
    from bgdebias.vision.median_kernels import compile_kernel

    assert compile_kernel(eval("lambda x: x + 1"))(1) == 2  # Numba cannot cache a function without a source file.
