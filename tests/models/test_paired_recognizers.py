"""The recognizers of Brookes et al., CVPR 2025: the baseline, dual stream, and latent and input subtraction."""

import math

import pytest
import torch
import torch.nn.functional as F
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from mmengine import Config

from bgdebias import InputError
from helpers.support import MMACTION_DIRECTORY

ONE_STAGE = dict(depth=18, num_stages=1, dilations=(1,), out_indices=(0,))
ARCHITECTURES = {
    "2D": (dict(type="ResNet", strides=(1,), **ONE_STAGE), dict(type="TSNHead", in_channels=64), (4, 3, 16, 16)),
    "3D": (
        dict(type="ResNet3d", spatial_strides=(1,), temporal_strides=(1,), inflate=(1,), non_local=(0,), **ONE_STAGE),
        dict(type="I3DHead", in_channels=64),
        (1, 3, 4, 16, 16),
    ),
    "transformer": (
        dict(
            type="MViT",
            arch=dict(embed_dims=8, num_layers=2, num_heads=1, downscale_indices=[1]),
            spatial_size=32,
            temporal_size=4,
        ),
        dict(type="MViTHead", in_channels=16),
        (1, 3, 4, 32, 32),
    ),
}
SINGLE_LABEL_HEAD = dict(multi_class=False, loss_cls=dict(type="CrossEntropyLoss"))
LABELS = torch.tensor([[1.0, 0.0, 1.0], [0.0, 0.0, 0.0]])


def build_recognizer(kind="2D", recognizer="LatentSubtractionRecognizer", head=(), **options):
    backbone, cls_head, _ = ARCHITECTURES[kind]
    cls_head = dict(cls_head, num_classes=3, multi_class=True, dropout_ratio=0, loss_cls=dict(type="BCELossWithLogits"))
    preprocessor = dict(type="ActionDataPreprocessor", format_shape="NCHW" if kind == "2D" else "NCTHW")
    config = dict(type=recognizer, backbone=backbone, cls_head=cls_head | dict(head), data_preprocessor=preprocessor)
    return MODELS.build(config | options)


def make_pairs(kind="2D"):
    return torch.randn(2, 2, *ARCHITECTURES[kind][2])


def make_pair_samples(skips=(False, False)):
    return [ActionDataSample(metainfo=dict(skip=s)).set_gt_label(y) for y, s in zip(LABELS, skips, strict=True)]


def extract_head_input(model, kind, clips):
    """Return the pooled features `[N, C]` that the upstream head classifies."""
    output = model.backbone(clips.flatten(0, 1))
    if kind == "transformer":
        return output[-1][1]
    return output.flatten(2).mean(2).unflatten(0, (len(clips), -1)).mean(1)


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_latent_subtraction_matches_manual_loss_and_gradients(kind):
    model, inputs = build_recognizer(kind).double().train(), make_pairs(kind).double().requires_grad_()
    model.begin_epoch(1, 5)
    loss = model(
        inputs, [sample.set_gt_label(sample.gt_label.double()) for sample in make_pair_samples()], mode="loss"
    )["loss_cls"]
    leaf_tensors = [inputs, *(p for p in model.backbone.parameters())]
    gradients = torch.autograd.grad(loss, leaf_tensors)

    foreground, background = (
        extract_head_input(model, kind, inputs[:, 0]),
        extract_head_input(model, kind, inputs[:, 1]),
    )
    weight, bias = model.cls_head.fc_cls.weight, model.cls_head.fc_cls.bias
    scores = ((foreground - 0.75 * background) @ weight.T + bias).sigmoid()
    torch.testing.assert_close(loss, -(LABELS * scores.log() + (1 - LABELS) * (1 - scores).log()).mean())
    feature_gradient = ((scores - LABELS) / LABELS.numel()) @ weight
    torch.testing.assert_close(
        gradients,
        torch.autograd.grad([foreground, background], leaf_tensors, [feature_gradient, -0.75 * feature_gradient]),
        rtol=1e-4,
        atol=1e-6,
    )
    assert gradients[0][:, 0].any()
    assert gradients[0][:, 1].any()


def test_latent_subtraction_runs_foreground_first_and_alone_at_alpha_1():
    model, inputs, passes = build_recognizer(), make_pairs(), []
    model.backbone.register_forward_pre_hook(lambda module, arguments: passes.append((module.training, arguments[0])))
    for epoch in (0, 1):
        model.begin_epoch(epoch, 2)
        model.loss(inputs, make_pair_samples())
    assert all(training for training, _ in passes)
    assert not model.needs_background
    torch.testing.assert_close([frames for _, frames in passes], [inputs[:, half].flatten(0, 1) for half in (0, 1, 0)])


@pytest.mark.parametrize(
    "schedule, epochs, alphas",
    [
        ("linear", 5, [0, 0.25, 0.5, 0.75, 1]),
        ("exponential", 3, [math.exp(-10), math.exp(-5), 1]),
        ("constant", 2, [0, 0]),
        ("linear", 1, [1]),
    ],
)
def test_alpha_follows_schedule(schedule, epochs, alphas):
    model = build_recognizer(schedule=schedule)
    assert [model.begin_epoch(epoch, epochs) or model.alpha for epoch in range(epochs)] == alphas


def test_latent_subtraction_ignores_skipped_pair():
    model, inputs = build_recognizer(subtract_at_test=True).eval(), make_pairs()
    skipped, subtracted = (sample.pred_score for sample in model.predict(inputs, make_pair_samples((True, False))))
    model.alpha = 1
    plain = [sample.pred_score for sample in model.predict(inputs, make_pair_samples())]
    assert torch.equal(skipped, plain[0])
    assert not torch.allclose(subtracted, plain[1])


def test_alpha_is_saved_in_state_dict():
    trained, loaded = build_recognizer(subtract_at_test=True), build_recognizer().eval()
    trained.begin_epoch(1, 4)
    loaded.load_state_dict(trained.state_dict())
    assert loaded.alpha == 1 / 3
    assert "alpha" in trained.state_dict()
    with pytest.raises(InputError, match="needs a background"):
        loaded.predict(make_pairs()[:, 0], make_pair_samples())


@pytest.mark.parametrize("kind", ARCHITECTURES)
def test_latent_subtraction_equals_upstream_recognizer_at_alpha_1(kind):
    latent_model, clips = build_recognizer(kind).eval(), make_pairs(kind)[:, 0].contiguous()
    upstream = build_recognizer(
        kind, "Recognizer2D" if kind == "2D" else "Recognizer3D", head=dict(average_clips="score")
    ).eval()
    latent_model.begin_epoch(2, 3)
    upstream.load_state_dict(latent_model.state_dict(), strict=True)
    scores, logits = (
        torch.stack([s.pred_score for s in model.predict(clips, make_pair_samples())])
        for model in (latent_model, upstream)
    )
    torch.testing.assert_close(scores, logits.sigmoid())
    fresh = build_recognizer(kind)
    fresh.load_state_dict(upstream.state_dict(), strict=True)
    assert fresh.alpha == 1


@pytest.mark.parametrize("multi_class", [True, False])
def test_foreground_recognizer_uses_sigmoid_only_if_multi_label(multi_class):
    model = build_recognizer(
        "3D", "ForegroundRecognizer", head=dict(average_clips="prob") | ({} if multi_class else SINGLE_LABEL_HEAD)
    ).eval()
    logits = torch.tensor([3.0, 2.0, -1.0])
    model.cls_head.fc_cls.load_state_dict(dict(weight=torch.zeros(3, 64), bias=logits))
    sample = model.predict(torch.randn(2, 3, 3, 4, 16, 16), make_pair_samples())[0]
    torch.testing.assert_close(sample.pred_score, logits.sigmoid() if multi_class else logits.softmax(0))
    assert sample.pred_label.tolist() == ([0, 1] if multi_class else [0])


@pytest.mark.parametrize("absolute", [False, True])
def test_input_subtraction_feeds_difference_to_backbone(absolute):
    model, inputs, backbone_inputs = (
        build_recognizer(recognizer="InputSubtractionRecognizer", absolute=absolute),
        make_pairs(),
        [],
    )
    model.backbone.register_forward_pre_hook(lambda _, arguments: backbone_inputs.append(arguments[0]))
    model.loss(inputs, make_pair_samples((False, True)))
    difference = inputs[0, 0] - inputs[0, 1]
    torch.testing.assert_close(
        backbone_inputs[0], torch.cat([difference.abs() if absolute else difference, inputs[1, 0]])
    )


def test_latent_subtraction_wraps_upstream_config_in_bfloat16():
    upstream = Config.fromfile(MMACTION_DIRECTORY / "configs/_base_/models/tsn_r50.py").model
    model = MODELS.build(upstream | dict(type="LatentSubtractionRecognizer"))
    with torch.autocast("cpu", dtype=torch.bfloat16):
        losses = model.loss(make_pairs(), [ActionDataSample().set_gt_label(label) for label in (3, 399)])
    assert losses["loss_cls"].isfinite()
    assert "top1_acc" in losses


def test_loss_supports_single_binary_class():
    model = build_recognizer(head=dict(num_classes=1))
    model.cls_head.fc_cls.load_state_dict(dict(weight=torch.zeros(1, 64), bias=torch.zeros(1)))
    losses = model.loss(make_pairs(), [ActionDataSample().set_gt_label(label[:1]) for label in LABELS])
    assert losses["loss_cls"].item() == pytest.approx(math.log(2))


def test_dual_stream_trains_only_its_mlp(tmp_path):
    streams = [build_recognizer(recognizer="ForegroundRecognizer").eval() for _ in range(2)]
    for n, stream in enumerate(streams):
        torch.save(dict(state_dict=stream.state_dict()), tmp_path / f"{n}.pth")
    head = dict(
        type="MLPHead", in_channels=128, num_classes=3, multi_class=True, loss_cls=dict(type="BCELossWithLogits")
    )
    model = build_recognizer(
        recognizer="DualStreamRecognizer", cls_head=head, streams=[str(tmp_path / f"{n}.pth") for n in range(2)]
    )
    model.init_weights()
    inputs = make_pairs()
    loss = model.train().loss(inputs, make_pair_samples())["loss_cls"]
    loss.backward()

    features = torch.cat([extract_head_input(stream, "2D", inputs[:, n]) for n, stream in enumerate(streams)], dim=1)
    torch.testing.assert_close(loss, F.binary_cross_entropy_with_logits(model.cls_head.layers(features), LABELS))
    trained_shapes = [tuple(p.shape) for p in model.parameters() if p.grad is not None and p.ndim > 1]
    assert trained_shapes == [(2048, 128), (1024, 2048), (512, 1024), (3, 512)]
    for backbone, stream in zip((model.backbone, model.background_backbone), streams, strict=True):
        torch.testing.assert_close(backbone.state_dict(), stream.backbone.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "trained_with, tested_with, subtracts",
    [(None, None, False), (True, None, True), (None, True, True), ("0.2.0", None, True), ("0.2.0", False, False)],
)
def test_latent_subtraction_follows_subtract_at_test(trained_with, tested_with, subtracts):
    weights = build_recognizer(schedule="constant", subtract_at_test=trained_with is True or None).state_dict()
    if trained_with == "0.2.0":
        del weights["subtract_at_test"]
    model, inputs = build_recognizer(schedule="constant", subtract_at_test=tested_with).eval(), make_pairs()
    model.load_state_dict(weights)
    foreground, background = (model.backbone(half.flatten(0, 1)) for half in inputs.unbind(1))
    expected = model.cls_head(foreground - subtracts * background, num_segs=4).sigmoid()
    torch.testing.assert_close(model.compute_probabilities(inputs, make_pair_samples()), expected)
    assert model.needs_background == subtracts
    assert model.train().needs_background
