"""Each RandAugment operation against Pillow, which defines it.

Pillow 13.1 rounds a blend that earlier versions truncate, and computes AutoContrast in integers. The tolerances hold
for both behaviors. The last two tests pin bgdebias's own values, which do not depend on Pillow's version.
"""

import numpy as np
import pytest
from PIL import Image, ImageDraw, ImageEnhance, ImageOps

from bgdebias.transforms import randaugment as ops
from helpers.support import make_moving_frames

FILL = (124, 116, 104)


def make_pillow_affine(matrix):
    return lambda image, v: image.transform(image.size, Image.Transform.AFFINE, matrix(v, *image.size), fillcolor=FILL)


def make_pillow_enhancer(kind):
    return lambda image, v: kind(image).enhance(v)


@pytest.fixture(params=["smooth", "noise", "flat"])
def clip(request):
    if request.param == "smooth":
        return list(make_moving_frames(3, 61, 83) // np.array([1, 2, 3], np.uint8)[:, None, None, None])
    low, high = (0, 256) if request.param == "noise" else (90, 91)
    return list(np.random.default_rng(0).integers(low, high, (3, 61, 83, 3), np.uint8))


@pytest.mark.parametrize(
    "operation, pillow_operation, strengths, tolerance",
    [
        (ops.rotate_clip, lambda image, v: image.rotate(v, fillcolor=FILL), [0, 10, -10, 30], 0),
        (ops.shear_x, make_pillow_affine(lambda v, w, h: (1, v, 0, 0, 1, 0)), [0.1, -0.3], 0),
        (ops.shear_y, make_pillow_affine(lambda v, w, h: (1, 0, 0, v, 1, 0)), [0.1, -0.3], 0),
        (ops.translate_x, make_pillow_affine(lambda v, w, h: (1, 0, v * w, 0, 1, 0)), [0.1, -0.3], 0),
        (ops.translate_y, make_pillow_affine(lambda v, w, h: (1, 0, 0, 0, 1, v * h)), [0.1, -0.3], 0),
        (ops.apply_solarization, ImageOps.solarize, [0, 256 / 3, 128, 256], 0),
        (ops.apply_posterization, lambda image, v: ImageOps.posterize(image, int(v)), [4, 16 / 3, 8], 0),
        (ops.adjust_brightness, make_pillow_enhancer(ImageEnhance.Brightness), [0.05, 0.35, 0.95], 0),
        (
            ops.adjust_saturation,
            make_pillow_enhancer(ImageEnhance.Color),
            [0.05, 0.35, 0.95],
            2,
        ),  # 1 for the blend, 1 for gray
        (ops.adjust_sharpness, make_pillow_enhancer(ImageEnhance.Sharpness), [0.05, 0.35, 0.95], 1),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_operation_matches_pillow_per_frame(clip, operation, pillow_operation, strengths, tolerance):
    for strength in strengths:
        expected = np.stack([pillow_operation(Image.fromarray(frame), strength) for frame in clip])
        assert np.abs(np.stack(operation(clip, strength)).astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize(
    "operation, pillow_operation, tolerance",
    [
        (ops.apply_autocontrast, ImageOps.autocontrast, 1),
        (ops.equalize_histogram, ImageOps.equalize, 0),
        (lambda clip: ops.adjust_contrast(clip, 0.35), lambda image: ImageEnhance.Contrast(image).enhance(0.35), 0),
    ],
    ids=["autocontrast", "equalize", "contrast"],
)
def test_operation_uses_statistics_of_whole_clip(clip, operation, pillow_operation, tolerance):
    expected = np.asarray(pillow_operation(Image.fromarray(np.concatenate(clip))))
    assert np.abs(np.concatenate(operation(clip)).astype(int) - expected).max() <= tolerance


@pytest.mark.parametrize("center, box", [((0.5, 0.5), (31, 20, 50, 39)), ((0.99, 0), (0, 50, 19, 69))])
def test_cutout_fills_square(clip, center, box):
    for frame, result in zip(clip, ops.apply_cutout(clip, 1 / 3, center), strict=True):
        expected = Image.fromarray(frame)
        ImageDraw.Draw(expected).rectangle(box, FILL)
        np.testing.assert_array_equal(result, expected)


def test_adjust_saturation_truncates_blend():
    red = np.array([[[200, 0, 0]]], np.uint8)  # Its gray level is 60, so a factor of 0.25 gives 95 and 45.
    assert ops.adjust_saturation([red], 0.25)[0].tolist() == [[[95, 45, 45]]]
    assert ops.adjust_saturation([red], 0.27)[0].tolist() == [[[97, 43, 43]]]  # 97.8 and 43.8


def test_autocontrast_truncates_result():
    ramp = np.array([10, 11, 12, 13, 14], np.uint8).repeat(3).reshape(1, 5, 3)
    assert ops.apply_autocontrast([ramp])[0][0, :, 0].tolist() == [0, 63, 127, 191, 255]
