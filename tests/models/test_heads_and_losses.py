"""The NCA loss, the LSC head, and the incremental recognizer with PODNet-Pixel's distillation."""

import math

import pytest
import torch
import torch.nn.functional as F
from mmaction.registry import MODELS

from bgdebias import LSCHead, NCALoss
from helpers.tiny_models import make_samples

SMALL_TSM_CONFIG = dict(depth=18, num_segments=2, num_stages=2, strides=(1, 2), dilations=(1, 1), out_indices=(0, 1))


def build_recognizer(**overrides):
    terms = [dict(type="StageDistillation", weight=3.0), dict(type="EmbeddingDistillation", weight=0.1)]
    parts = dict(
        backbone=dict(type="TSMBackbone", **SMALL_TSM_CONFIG),
        cls_head=dict(type="LSCHead", num_classes=6, in_channels=128),
    )
    model = MODELS.build(dict(type="IncrementalRecognizer", distillation=terms, **parts) | overrides)
    model.cls_head.reset_classes()
    return model


@pytest.mark.parametrize(
    "label, eta, released, paper",
    [(0, 1, 0.699676, 0.613015), (0, 10, 0.006838, 1.018150), (1, 1, 1.378202, 1.441154), (1, 10, 5.693209, 11.000123)],
)
def test_nca_loss_matches_reference_values(label, eta, released, paper):
    cosines, labels = torch.tensor([[0.8, 0.3, -0.1]]), torch.tensor([label])
    assert NCALoss(eta)(cosines, labels).item() == pytest.approx(released, abs=2e-6)
    assert NCALoss(eta, form="paper")(cosines, labels).item() == pytest.approx(paper, abs=2e-6)


def test_nca_loss_paper_form_is_hinged_at_zero():
    assert NCALoss(10, form="paper")(torch.tensor([[1.0, -1.0]]), torch.tensor([0])).item() == 0


def test_nca_loss_eta_stays_positive_and_keeps_gradient():
    loss = NCALoss(form="paper")
    optimizer = torch.optim.SGD(loss.parameters(), lr=5)
    loss(torch.tensor([[0.0, 0.5, 0.0]]), torch.tensor([0])).backward()
    optimizer.step()
    optimizer.zero_grad()
    assert loss.compute_logits(torch.tensor([1.0])) > 0
    loss(torch.tensor([[1.0, -1.0, -1.0]]), torch.tensor([0])).backward()
    assert loss.eta > 0
    assert loss.eta.grad < 0


@pytest.mark.parametrize("proxies", [1, 3])
def test_lsc_head_matches_manual_computation(proxies):
    head = LSCHead(4, 5, num_proxies=proxies).eval()
    maps = torch.randn(2 * 3, 5, 4, 4)
    scores = head(maps, num_segs=3)
    for clip in range(2):
        for row in range(4):
            frame_scores = []
            for frame in maps[3 * clip : 3 * clip + 3]:
                cosines = [F.cosine_similarity(frame.mean((1, 2)), proxy, dim=0).item() for proxy in head.proxies[row]]
                frame_scores.append(sum(math.exp(c) * c for c in cosines) / sum(map(math.exp, cosines)))
            assert scores[clip, row].item() == pytest.approx(sum(frame_scores) / 3, abs=1e-6)


def test_lsc_head_adds_tasks_and_predicts_dataset_labels():
    head = LSCHead(6, 512, num_proxies=2).eval()
    head.reset_classes()
    head.add_task([4, 1])
    old = head.proxies[:2].clone()
    head.add_task([3])
    assert head.tasks == [[4, 1], [3]]
    assert torch.equal(head.proxies[:2], old)
    assert head.proxies[2].std().item() == pytest.approx(1024**-0.5, rel=0.15)

    maps = head.proxies[[2, 0], 0, :, None, None].detach()
    assert head.loss(maps, make_samples(3, 4), num_segs=1)["top1_acc"] == 1
    predictions = head.predict(maps, make_samples(0, 0), num_segs=1)
    assert [int(sample.pred_label) for sample in predictions] == [3, 4]
    score = predictions[0].pred_score
    assert score.argmax() == 3
    assert score[[0, 2, 5]].sum() == 0
    assert score.sum().item() == pytest.approx(1)
    with pytest.raises(ValueError, match="unseen"):
        head.add_task([1])


def test_lsc_head_works_in_upstream_recognizer():
    head = dict(type="LSCHead", num_classes=3, in_channels=512)
    model = MODELS.build(dict(type="Recognizer2D", backbone=dict(type="ResNet", depth=18), cls_head=head))
    model(torch.randn(2, 2, 3, 32, 32), make_samples(0, 2), mode="loss")["loss_cls"].backward()
    assert model.cls_head.loss_cls.eta.grad != 0
    assert model.eval()(torch.randn(1, 6, 3, 32, 32), make_samples(0), mode="predict")[0].pred_score.shape == (3,)


def test_podnet_pixel_losses_match_manual_computation():
    model, clips = build_recognizer(), torch.randn(2, 2, 3, 32, 32)
    model.begin_task([0, 1, 2, 3])
    assert model.teacher is None
    assert "loss_stages" not in model.loss(clips, make_samples(0, 1))
    model.begin_task([4, 5])
    previous_backbone = build_recognizer().eval().backbone
    previous_backbone.load_state_dict(model.backbone.state_dict())

    losses = model.train().loss(clips, make_samples(0, 5))
    student_stages, teacher_stages = model.backbone(clips.flatten(0, 1)), previous_backbone(clips.flatten(0, 1))
    stages = sum(((a - b) ** 2).mean() for a, b in zip(student_stages, teacher_stages, strict=True))
    embedding = ((student_stages[-1].mean((2, 3)) - teacher_stages[-1].mean((2, 3))) ** 2).mean()
    assert losses["loss_stages"].item() == pytest.approx(3.0 * math.sqrt(6 / 2) * stages.item(), rel=1e-5)
    assert losses["loss_embedding"].item() == pytest.approx(0.1 * math.sqrt(6 / 2) * embedding.item(), rel=1e-5)

    losses["loss_stages"].backward()
    assert model.backbone.conv1.conv.weight.grad.any()
    assert model.teacher.backbone.conv1.conv.weight.grad is None
    assert not model.teacher.training
    assert not any("teacher" in name for name in model.state_dict())


def test_recognizer_losses_stay_float32_under_autocast():
    model = build_recognizer()
    model.begin_task([0, 1])
    model.begin_task([2])
    with torch.autocast("cpu", dtype=torch.bfloat16):
        losses = model.loss(torch.randn(2, 2, 3, 32, 32), make_samples(0, 2))
    assert len(losses) == 4
    assert all(loss.dtype == torch.float32 and loss.isfinite() for loss in losses.values())


def test_recognizer_nme_predicts_nearest_class_mean():
    model, clips = (
        build_recognizer().eval(),
        torch.randn(2, 2, 3, 32, 32) * torch.tensor([1, 9])[:, None, None, None, None],
    )
    model.begin_task([5, 2])
    first, second = model.predict(clips, make_samples(0, 0))
    assert "nme_label" not in first
    assert first.feature.norm().item() == pytest.approx(1)
    model.class_means[:2] = torch.stack([second.feature, first.feature])
    assert [int(sample.nme_label) for sample in model.predict(clips, make_samples(0, 0))] == [2, 5]
