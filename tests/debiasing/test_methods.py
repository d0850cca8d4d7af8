"""StillMix, FAME and ALBAR against manual computations."""

import colorsys
import math
from types import SimpleNamespace

import cv2
import numpy as np
import pytest
import torch
from mmaction.models import ActionDataPreprocessor
from mmaction.registry import MODELS

from bgdebias import InputError
from bgdebias.debiasing.albar import compute_gradient_penalty, make_static_clips
from bgdebias.debiasing.fame import (
    FAME,
    apply_gaussian_blur,
    compute_fame_masks,
    compute_foreground_probabilities,
    quantize_colors,
)
from bgdebias.debiasing.stillmix import FrameBankBuilder, LabeledClip, Reference, StillMix, list_labeled_clips
from bgdebias.video import write_video
from helpers.support import make_clip
from helpers.tiny_models import make_samples

ONE_STAGE = dict(type="TSMBackbone", depth=18, num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,))


def apply_stillmix(clips, step=0, rank=0, world_size=1, format_shape="NCHW", **settings):
    """Mix `clips` with a bank of two uniform frames, of intensities 100 and 200."""
    hook = StillMix(**settings)
    hook.seed, hook.preprocessor = 0, ActionDataPreprocessor(format_shape=format_shape)
    hook.bank = torch.tensor([100, 200], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 3, 5, 5)
    batch = dict(inputs=list(clips))
    hook.before_train_iter(SimpleNamespace(iter=step, rank=rank, world_size=world_size), 0, batch)
    return torch.stack(batch["inputs"])


@pytest.mark.parametrize("format_shape, shape", [("NCHW", (4, 3, 2, 2)), ("NCTHW", (1, 3, 4, 2, 2))])
def test_stillmix_draws_one_weight_per_batch_and_one_frame_per_clip(format_shape, shape):
    clips = torch.full((400, *shape), 20, dtype=torch.uint8)
    mixed = apply_stillmix(clips, format_shape=format_shape, prob=0.25, beta=(20, 60)).flatten(1)
    weight = np.random.default_rng([0, 0]).beta(20, 60)
    torch.testing.assert_close(mixed.amin(dim=1), mixed.amax(dim=1))
    intensities, counts = mixed[:, 0].round(decimals=2).unique(return_counts=True)
    expected = [20, weight * 20 + (1 - weight) * 100, weight * 20 + (1 - weight) * 200]
    assert intensities.tolist() == pytest.approx(expected, abs=0.01)
    assert counts.tolist() == pytest.approx([300, 50, 50], abs=26)  # three standard deviations


def test_stillmix_varies_by_step_and_not_by_world_size():
    clips = torch.zeros(8, 4, 3, 2, 2)
    whole = apply_stillmix(clips)
    assert not torch.equal(apply_stillmix(clips, step=1), whole)
    assert torch.equal(apply_stillmix(clips[1::2], rank=1, world_size=2), whole[1::2])


def make_bank_builder(videos, **reference):
    return FrameBankBuilder(
        videos, Reference(size=16, **reference), np.random.default_rng(0), torch.device("cpu"), 0, print
    )


def write_solid_videos(directory, colors):
    """Write one solid-color video for each label."""
    for label, color in enumerate(colors):
        write_video(directory / f"{label}.mp4", np.full((4, 32, 48, 3), color, np.uint8))
    return [LabeledClip(str(directory / f"{label}.mp4"), range(4), label) for label in range(len(colors))]


def test_frame_bank_selects_most_confident_frames_regardless_of_label(tmp_path):
    def classify_brightness(frames):
        """Predict class 0 for dark and class 1 for bright frames, with the lowest confidence at 128."""
        intensities = (frames.float().mean(dim=(1, 2, 3)) - 128) / 50
        return torch.stack([-intensities, intensities], dim=1)

    builder = make_bank_builder(
        write_solid_videos(tmp_path, [250, 10, 120, 150])
    )  # The first two are misclassified with high confidence.
    bank = builder.select_frames(classify_brightness, keep=0.5, size=1024, frames_per_clip=2)
    assert bank.shape == (4, 3, 16, 16)
    assert sorted(bank[:, 0, 0, 0].tolist()) == pytest.approx([10, 10, 250, 250], abs=3)
    assert len(builder.select_frames(classify_brightness, keep=0.5, size=3, frames_per_clip=2)) == 3


def test_reference_network_learns_from_single_frames(tmp_path):
    colors = [(200, 0, 0), (0, 0, 200)]
    builder = make_bank_builder(
        write_solid_videos(tmp_path, colors), backbone=dict(ONE_STAGE, is_shift=False), epochs=20
    )
    frames = torch.tensor(colors).view(2, 3, 1, 1).expand(2, 3, 16, 16)
    assert builder.train_reference_network()(frames).softmax(dim=1).diagonal().min() > 0.9


def test_list_labeled_clips_deduplicates_and_keeps_frame_ranges(tmp_path):
    clip = str(make_clip(tmp_path / "a.mp4"))
    whole = dict(filename=clip, label=0)
    rows = [whole, whole, dict(whole, window=range(2, 5)), dict(frame_dir="b", offset=3, total_frames=4, label=1)]

    class Rows(list):
        get_data_info = list.__getitem__

    assert list_labeled_clips(Rows(rows)) == [(clip, range(12), 0), (clip, range(2, 5), 0), ("b", range(3, 7), 1)]
    with pytest.raises(InputError, match="one label per clip"):
        list_labeled_clips(Rows([dict(whole, label=[0, 1])]))


def test_fame_blur_matches_23_pixel_opencv_kernel():
    image = torch.rand(1, 224, 224)
    expected = cv2.GaussianBlur(image[0].numpy(), (23, 23), 23 / 3)
    np.testing.assert_allclose(apply_gaussian_blur(image)[0], expected, atol=1e-5)


@pytest.mark.parametrize("released_hue", [False, True])
def test_fame_color_bins_match_hsv_reference(released_hue):
    colors = torch.cat([torch.rand(200, 3), torch.tensor([[0.0, 0.0, 0.0], [1.0, 1.0, 1.0]])])
    expected = []
    for color in colors.tolist():
        hue, saturation, value = colorsys.rgb_to_hsv(*color)
        angle = 2 * math.pi * hue * (2 * math.pi if released_hue else 1)
        x, y = (saturation * math.cos(angle) + 1) / 2, (saturation * math.sin(angle) + 1) / 2
        expected.append(round(9 * x) + 10 * round(9 * y) + 100 * round(9 * value))
    assert quantize_colors(colors[:, :, None, None], released_hue).flatten().tolist() == expected


def test_fame_foreground_probabilities_match_manual_computation():
    """The five pixels with the most motion have the color bins 7, 7, 7, 7 and 3. The one with the least has 3."""
    motion = torch.arange(10.0)[None]
    bins = torch.tensor([[3, 5, 5, 5, 5, 3, 7, 7, 7, 7]])
    of_3, of_7 = (1 / 5) / (1 / 5 + 2 / 1001), (4 / 5) / (4 / 5 + 1 / 1001)
    assert compute_foreground_probabilities(motion, bins)[0].tolist() == pytest.approx(
        [of_3, 0, 0, 0, 0, of_3, *[of_7] * 4]
    )


def make_flickering_clip(red):
    """`[T, 3, H, W]`: the left half is red and flickers, and the right half is a still blue."""
    clip = torch.zeros(4, 3, 40, 40, dtype=torch.uint8)
    clip[:, 0, :, :20] = torch.tensor([red, red + 50, red, red + 50]).view(4, 1, 1)
    clip[:, 2, :, 20:] = red
    return clip


@pytest.mark.parametrize("format_shape", ["NCHW", "NCTHW"])
def test_fame_keeps_foreground_and_label_and_merges_only_in_training(format_shape, monkeypatch):
    clips = torch.stack([make_flickering_clip(100), make_flickering_clip(200)])
    assert compute_fame_masks(clips / 255)[:, :, :20].all()
    if format_shape == "NCTHW":
        clips = clips.transpose(1, 2)[:, None]
    monkeypatch.setattr(torch, "randperm", lambda count: torch.tensor([1, 0]))
    settings = dict(mean=[10, 10, 10], std=[2, 2, 2], format_shape=format_shape)

    def apply_fame(prob, training):
        return FAME(prob, **settings)(dict(inputs=list(clips), data_samples=make_samples(4, 5)), training)

    merged = apply_fame(prob=1, training=True)
    expected = torch.cat([clips[..., :20], clips.flip(0)[..., 20:]], dim=-1)
    assert torch.equal(merged["inputs"], (expected - 10.0) / 2)
    assert [int(sample.gt_label) for sample in merged["data_samples"]] == [4, 5]
    assert torch.equal(apply_fame(prob=1, training=False)["inputs"], (clips - 10.0) / 2)
    assert torch.equal(apply_fame(prob=0, training=True)["inputs"], (clips - 10.0) / 2)


def test_albar_static_clip_repeats_middle_frame():
    assert make_static_clips(torch.arange(32).view(1, 1, 1, 32, 1, 1)).flatten().tolist() == [16] * 32


def test_albar_released_penalty_is_smaller_by_sqrt_width():
    gradients = torch.ones(1, 1, 3, 2, 224, 224)
    assert compute_gradient_penalty(gradients, "paper") / compute_gradient_penalty(
        gradients, "released"
    ) == pytest.approx(224**0.5)


def test_albar_losses_match_manual_computation():
    """The backbone is the identity on one pixel. The logits are `(3 m, -m)`, where m is that pixel's mean over time."""
    head = dict(type="I3DHead", num_classes=2, in_channels=1, dropout_ratio=0, topk=(1,))
    model = MODELS.build(dict(type="ALBARRecognizer3D", backbone=ONE_STAGE, cls_head=head))
    model.backbone = torch.nn.Identity()
    model.cls_head.fc_cls.load_state_dict(dict(weight=torch.tensor([[3.0], [-1.0]]), bias=torch.zeros(2)))
    clip = torch.tensor([0.0, 1.0, 0.25, 2.75]).view(1, 1, 1, 4, 1, 1)
    losses = model.loss(clip, make_samples(0))

    target_probability = 1 / (1 + math.exp(-1))  # The static clip has m = 0.25, so its logits differ by 1.
    assert losses["loss_cls"].item() == pytest.approx(math.log(1 + math.exp(-4)), rel=1e-4)
    assert losses["loss_adversarial"].item() == pytest.approx(math.log(target_probability))
    negative_entropy = target_probability * math.log(target_probability) + (1 - target_probability) * math.log(
        1 - target_probability
    )
    assert losses["loss_entropy"].item() == pytest.approx(4.25 * negative_entropy)
    # Each of the four frames has the gradient (3 - 1) / 4, so the penalty is 10 * (w0 + w1) / 2.
    assert losses["loss_gradient"].item() == pytest.approx(10)
    losses["loss_gradient"].backward()
    assert model.cls_head.fc_cls.weight.grad.flatten().tolist() == pytest.approx([5, 5])


def test_albar_preserves_state_dict_and_running_statistics():
    parts = dict(
        backbone=dict(ONE_STAGE, num_segments=4),
        cls_head=dict(type="TSMHead", num_classes=5, in_channels=64, num_segments=4),
    )
    albar, upstream = (MODELS.build(dict(parts, type=kind)) for kind in ("ALBARRecognizer2D", "Recognizer2D"))
    upstream.load_state_dict(albar.state_dict())
    clips = torch.randn(2, 4, 3, 16, 16)
    upstream.loss(clips, make_samples(0, 1))
    albar.loss(clips, make_samples(0, 1))["loss_gradient"].backward()  # through the shift, twice
    torch.testing.assert_close(albar.state_dict(), upstream.state_dict())
    assert albar.backbone.conv1.conv.weight.grad.abs().sum() > 0


def build_albar(multi_class=False, **settings):
    head = dict(type="TSMHead", num_classes=5, in_channels=64, multi_class=multi_class)
    return MODELS.build(dict(type="ALBARRecognizer2D", backbone=ONE_STAGE, cls_head=head, **settings))


@pytest.mark.parametrize(
    "invalid_call, message",
    [
        (lambda: StillMix(beta=200), "two positive numbers"),
        (lambda: StillMix(keep=0), "would be empty"),
        (lambda: StillMix(reference=dict(epoch=3)), "no setting 'epoch'"),
        (lambda: FAME(beta=2), "beta must lie between"),
        (lambda: FAME().merge_clips(torch.zeros(1, 4, 3, 8, 8)), "batch_size must be at least 2"),
        (lambda: FAME().merge_clips(torch.zeros(2, 1, 3, 8, 8)), "two frames or more"),
        (lambda: build_albar(penalty=-1), "cannot be negative"),
        (lambda: build_albar(form="code"), "'released' or 'paper'"),
        (lambda: build_albar(multi_class=True), "one label per clip"),
    ],
)
def test_invalid_arguments_are_rejected(invalid_call, message):
    with pytest.raises(InputError, match=message):
        invalid_call()


@pytest.mark.parametrize("wrong_logit, diverges", [(20, False), (200, True), (math.nan, True)])
def test_albar_raises_when_adversarial_term_diverges(wrong_logit, diverges):
    model, clips = build_albar(penalty=0), torch.randn(2, 8, 3, 16, 16)
    model.cls_head.fc_cls.weight.data.zero_()
    model.cls_head.fc_cls.bias.data.zero_()[1] = wrong_logit
    if diverges:
        with pytest.raises(InputError, match=r"ALBAR diverged.*model\.adversarial below 1"):
            model.loss(clips, make_samples(0, 0))
    else:
        assert model.loss(clips, make_samples(0, 0))["loss_adversarial"].item() == pytest.approx(-wrong_logit)
