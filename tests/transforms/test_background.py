"""The background transforms and `VideoRandAug`, and the contract that transforms keep after every decoder."""

import pickle
from collections import Counter

import numpy as np
import pytest
from mmaction.registry import TRANSFORMS

from bgdebias import (
    BackgroundBlend,
    BackgroundDebias,
    InputError,
    TMFBackground,
    VideoRandAug,
    extract_background,
)
from bgdebias.transforms import randaugment
from bgdebias.video import write_png, write_video
from helpers.support import make_clip, make_moving_frames
from helpers.videos import load_sample


def make_constant_frames(intensity, *shape):
    return np.full((*shape, 3), intensity, np.uint8)


@pytest.fixture
def gray_background_directory(tmp_path):
    write_png(tmp_path / "backgrounds/deep/200.PNG", make_constant_frames(200, 30, 90))
    (tmp_path / "backgrounds/._hidden.png").write_bytes(b"junk")
    return tmp_path / "backgrounds"


@pytest.fixture(scope="module")
def video_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("videos")
    make_clip(directory / "a.mp4", width=128)
    make_clip(directory / "b.mp4", seed=1, height=90, width=30)
    return directory


@pytest.fixture(params=["Decord", "PyAV", "Video", "RawFrame"])
def sample(request, video_directory, tmp_path):
    """A decoded sample of a.mp4. It is loaded from a copy, so that extracted frames stay out of the pool."""
    (tmp_path / "a.mp4").write_bytes((video_directory / "a.mp4").read_bytes())
    return load_sample(tmp_path / "a.mp4", request.param)


@pytest.mark.parametrize("name", ["TMFBackground", "BackgroundBlend", "VideoRandAug", "BackgroundDebias", "ActorCrop"])
def test_transform_keeps_contract_after_every_decoder(video_directory, sample, name):
    clip = video_directory / "a.mp4"
    arguments = {"BackgroundBlend": dict(prob=1), "BackgroundDebias": dict(prob=0.5)}.get(name, {})
    if arguments:
        arguments["backgrounds"] = str(video_directory)
    original = np.stack(sample["imgs"])
    transform = TRANSFORMS.build(dict(type=name, **arguments))

    changed = []
    for seed in range(8):
        outputs = []
        for copy in (transform, pickle.loads(pickle.dumps(transform))):
            np.random.seed(seed)
            outputs.append(copy(dict(sample)))
        imgs = np.stack(outputs[0]["imgs"])
        left, top, right, bottom = outputs[0].get("crop_bbox", (0, 0, None, None))
        assert imgs.dtype == np.uint8
        assert imgs.shape == original[:, top:bottom, left:right].shape
        assert outputs[0]["label"] == 3
        assert outputs[0]["img_shape"] == imgs.shape[1:3]
        np.testing.assert_array_equal(outputs[1]["imgs"], imgs)
        np.testing.assert_array_equal(sample["imgs"], original)
        changed.append(not np.array_equal(imgs, original))
    if name == "TMFBackground":
        np.testing.assert_array_equal(outputs[0]["background"], extract_background(clip))
    assert any(changed) == (name != "TMFBackground")


@pytest.mark.parametrize("alpha, intensity", [(0, 100), (0.25, 125), (0.5, 150), (1, 200)])
def test_blend_matches_equation_10(gray_background_directory, alpha, intensity):
    blended = BackgroundBlend(alpha, prob=1, backgrounds=gray_background_directory)(
        dict(imgs=make_constant_frames(100, 3, 40, 20))
    )
    np.testing.assert_array_equal(blended["imgs"], make_constant_frames(intensity, 3, 40, 20))


def test_blend_draws_one_crop_per_clip(tmp_path):
    image = np.random.default_rng(0).integers(256, size=(256, 340, 3), dtype=np.uint8)
    write_png(tmp_path / "noise.png", image)
    transform = BackgroundBlend(alpha=1, prob=1, backgrounds=tmp_path)
    np.random.seed(0)
    corners = set()
    for _ in range(5):
        first, second = transform(dict(imgs=make_constant_frames(0, 2, 224, 224)))["imgs"]
        top, left = np.argwhere((image == first[0, 0]).all(axis=2))[0]
        np.testing.assert_array_equal([first, second], [image[top : top + 224, left : left + 224]] * 2)
        corners.add((top, left))
    assert len(corners) == 5


@pytest.mark.parametrize("exclude_own, expected", [(True, {1, 2}), (False, {0, 1, 2})])
def test_blend_respects_exclude_own(tmp_path, exclude_own, expected):
    pool = [str(tmp_path / f"{n}.mp4") for n in range(3)]
    for n, path in enumerate(pool):
        write_video(path, make_constant_frames(100 * n, 2, 16, 16))
    transform = BackgroundBlend(alpha=1, prob=1, exclude_own=exclude_own)
    sample = dict(imgs=make_constant_frames(0, 1, 8, 8), filename=f"{tmp_path}/./0.mp4", background_pool=pool)
    np.random.seed(0)
    assert {round(transform(dict(sample))["imgs"][0].mean() / 100) for _ in range(40)} == expected


def test_debias_applies_either_blend_or_randaugment(gray_background_directory):
    transform = BackgroundDebias(backgrounds=gray_background_directory, crop=[dict(type="CenterCrop", crop_size=4)])
    transform.randaug = lambda results: dict(results, imgs=[frame + 1 for frame in results["imgs"]])
    np.random.seed(0)
    clips = [transform(dict(imgs=make_constant_frames(100, 1, 8, 8), img_shape=(8, 8)))["imgs"][0] for _ in range(1000)]
    intensity_counts = Counter(int(frame[0, 0, 0]) for frame in clips)
    assert intensity_counts.keys() == {150, 101}
    assert intensity_counts[150] == pytest.approx(250, abs=40)
    assert {frame.shape for frame in clips} == {(4, 4, 3)}


def test_debias_without_randaugment_keeps_other_clips(gray_background_directory):
    transform = BackgroundDebias(prob=0.5, backgrounds=gray_background_directory, randaug=None)
    np.random.seed(0)
    assert {np.mean(transform(dict(imgs=make_constant_frames(100, 1, 8, 8)))["imgs"]) for _ in range(40)} == {100, 150}


def test_randaugment_is_consistent_across_frames():
    np.random.seed(0)
    for _ in range(100):
        first, second = VideoRandAug()(dict(imgs=[make_moving_frames(1)[0]] * 2))["imgs"]
        np.testing.assert_array_equal(first, second)


def test_randaugment_strengths_match_paper_at_magnitude_10(monkeypatch):
    strengths = {}

    def wrap_operation(operation):
        def record_strength(clip, strength=0):
            strengths.setdefault(operation.function.__name__, set()).add(round(strength, 3))
            return clip

        return operation._replace(function=record_strength)

    monkeypatch.setattr(randaugment, "OPERATIONS", list(map(wrap_operation, randaugment.OPERATIONS)))
    np.random.seed(0)
    VideoRandAug(n=500)(dict(imgs=make_constant_frames(0, 1, 4, 4)))
    assert strengths == {
        **dict.fromkeys(["list", "apply_autocontrast", "equalize_histogram"], frozenset({0})),
        **dict.fromkeys(["shear_x", "shear_y", "translate_x", "translate_y"], frozenset({-0.1, 0.1})),
        **dict.fromkeys(
            ["adjust_saturation", "adjust_contrast", "adjust_brightness", "adjust_sharpness"], frozenset({0.35})
        ),
        **dict(rotate_clip={-10, 10}, apply_solarization={85.333}, apply_posterization={5.333}, apply_cutout={0.146}),
    }


@pytest.mark.parametrize("statistics, dim_frame_peak", [("clip", 127), ("frame", 255)])
def test_randaugment_uses_clip_or_frame_statistics(monkeypatch, statistics, dim_frame_peak):
    monkeypatch.setattr(randaugment, "OPERATIONS", randaugment.OPERATIONS[1:2])
    ramp = np.repeat(np.array([[0, 51]], np.uint8)[..., None], 3, axis=2)
    assert VideoRandAug(n=1, statistics=statistics)(dict(imgs=[ramp, ramp * 2]))["imgs"][0].max() == dim_frame_peak


@pytest.mark.parametrize("transform", [BackgroundBlend(prob=1e-9), BackgroundDebias(prob=1e-9)], ids=type)
def test_missing_pool_fails_on_first_sample(transform):
    with pytest.raises(InputError, match="backgrounds="):
        transform(dict(imgs=make_constant_frames(0, 1, 8, 8)))


@pytest.mark.parametrize(
    "invalid_call, message",
    [
        (lambda: BackgroundBlend(alpha=1.5), "alpha.*1.5"),
        (lambda: BackgroundDebias(prob=25), "prob.*25"),
        (lambda: VideoRandAug(m=31), "m .*31"),
        (lambda: VideoRandAug(n=-1), "n .*-1"),
        (lambda: VideoRandAug(statistics="video"), "'video'"),
        (lambda: BackgroundBlend(backgrounds="no/such/folder"), "not a directory"),
        (lambda: VideoRandAug()(dict(imgs=np.zeros((1, 8, 8, 3), np.float32))), "float32"),
        (lambda: VideoRandAug()(dict(filename="a.mp4")), "after the decoder"),
        (lambda: TMFBackground()(dict(filename="gone.mp4")), "gone.mp4"),
        (
            lambda: BackgroundBlend(prob=1)(
                dict(imgs=make_constant_frames(0, 1, 8, 8), filename="a", background_pool=["a"])
            ),
            "only video",
        ),
    ],
)
def test_transform_error_names_invalid_input(invalid_call, message):
    with pytest.raises(ValueError, match=message):
        invalid_call()
