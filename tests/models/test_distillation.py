"""The losses, exemplar memories and augmentations of the incremental baselines, against manual computations."""

import json
import math
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample

from bgdebias import InputError, LSCHead, read_frames
from bgdebias.data import VideoListDataset
from bgdebias.data.datasets import SeededIndex
from bgdebias.incremental import CondensedMemory, ExemplarMemory
from bgdebias.incremental.memory import compute_condensing_loss, select_by_herding
from bgdebias.models import LinearHead, Outputs
from bgdebias.transforms import BackgroundBlend, VideoDecode, VideoMix
from bgdebias.vision.background import extract_background, load_jittered_background
from helpers.support import make_clip

LN2, LN3 = math.log(2), math.log(3)


def to_tensor(values):
    return torch.tensor(values, dtype=torch.float)


def make_outputs(scores=((0, 0),), stages=(), embedding=(((0,),),), labels=(), score=None):
    return Outputs(tuple(map(to_tensor, stages)), to_tensor(embedding), to_tensor(scores), score, to_tensor(labels))


def compute_distance(kind, student, teacher, **options):
    return MODELS.build(dict(type=kind, **options)).distance(student, teacher).item()


def compute_head_loss(scores, labels, **options):
    """Classes 0 and 1 are old, and 2 and 3 are new."""
    head = LinearHead(4, 1, **options)
    head.reset_classes()
    head.add_task([0, 1])
    head.add_task([2, 3])
    samples = [ActionDataSample().set_gt_label(label) for label in labels]
    return head.loss_by_feat(to_tensor(scores), samples)["loss_cls"].item()


def test_lwf_mc_losses_match_manual_computation():
    """Sigmoids 3/4, 1/2, 3/4, 1/4 against targets 1/2 and 3/4 from the teacher, and 1 and 0 from the label."""
    scores = [[LN3, 0, LN3, -LN3]]
    assert compute_head_loss(scores, [2], loss_cls=dict(type="SigmoidLoss"), learns="new_classes") == pytest.approx(
        -2 * math.log(0.75)
    )
    old = -(math.log(0.75) + math.log(0.25)) / 2 + LN2
    assert compute_distance("SigmoidDistillation", make_outputs(scores), make_outputs([[0, LN3]])) == pytest.approx(old)


def test_icarl_ce_losses_match_manual_computation():
    """Probabilities 1/8, 2/8, 4/8, 1/8. The new video has its label, and the exemplar the teacher's 1/4 and 3/4."""
    scores = [[0, LN2, 2 * LN2, 0]] * 2
    assert compute_head_loss(scores, [2, 0], learns="new_videos") == pytest.approx(LN2 / 2)
    student = make_outputs(scores, labels=[[0, 0, 1, 0], [1, 0, 0, 0]])
    assert compute_distance("SoftmaxDistillation", student, make_outputs([[0, LN3]] * 2)) == pytest.approx(
        (3 / 4 + 6 / 4) * LN2 / 2
    )


def test_lwm_losses_match_manual_computation():
    assert compute_head_loss([[9, 9, LN3, 0]], [2], learns="new_classes") == pytest.approx(-math.log(0.75))

    def make_gradcam_outputs(maps, scores):  # class k reads channel k
        return make_outputs(
            scores, [maps], to_tensor(maps).mean(dim=(2, 3))[None].tolist(), score=lambda e: e.mean(dim=1)
        )

    student = make_gradcam_outputs([[[[9, 9]], [[3, 4]], [[9, 9]]]], [[0, 1, 5]])  # its top old class is 1: (0.6, 0.8)
    teacher = make_gradcam_outputs([[[[9, 9]], [[2, -7]]]], [[5, 0]])  # (1, 0) after the ReLU
    assert compute_distance("AttentionDistillation", student, teacher) == pytest.approx(0.4 + 0.8)


def test_ucir_losses_match_manual_computation():
    assert compute_distance(
        "CosineDistillation", make_outputs(embedding=[[[3, 4]]]), make_outputs(embedding=[[[2, 0]]])
    ) == pytest.approx(0.4)
    student = make_outputs([[0.6, 0.9, 0.3, -0.5, 0.0], [0, 0, 1, 1, 1]], labels=[[1, 0, 0, 0, 0], [0, 0, 1, 0, 0]])
    assert compute_distance("MarginRanking", student, make_outputs([[0, 0]] * 2)) == pytest.approx((0.2 + 0) / 2)
    loss = MODELS.build(dict(type="ScaledCrossEntropy", eta=2 * LN3))
    assert loss(to_tensor([[0.5, 0]]), torch.tensor([0])).item() == pytest.approx(-math.log(0.75))


def test_pod_distillation_matches_manual_computation():
    """The squares (1, 4; 0, 0) sum to (1, 4) and (5, 0); the teacher's (0, 0; 0, 1) to (0, 1) and (0, 1)."""
    student, teacher = (
        make_outputs(stages=[[[[[1, 2], [0, 0]]]], [[[[1]]]]]),
        make_outputs(stages=[[[[[0, 0], [0, 1]]]], [[[[5]]]]]),
    )
    assert compute_distance("PODDistillation", student, teacher) == pytest.approx(
        math.sqrt(2 - 2 * 4 / math.sqrt(42 * 2)) / 2
    )


def test_imprint_proxies_uses_centroids_at_old_norm():
    head = LSCHead(2, 2, num_proxies=2, imprints=True)
    head.reset_classes()
    head.add_task([1])
    head.proxies.data[0] = to_tensor([[0, 2], [4, 0]])
    head.add_task([0])
    head.imprint_proxies(0, to_tensor([[0.8, 0.6], [0.8, -0.6], [-1, 0]]))
    torch.testing.assert_close(to_tensor(sorted(head.proxies[1].tolist())), to_tensor([[-3, 0], [3, 0]]))


def test_tcd_losses_match_manual_computation():
    term = MODELS.build(dict(type="TCDStageDistillation"))
    student = make_outputs(stages=[[[[[1, 0]], [[2, 2]]]]], embedding=[[[0, 0]]])
    student.stages[0].requires_grad_()
    term.observed = term.observe(student, (student.stages[0] * to_tensor([[[1, 0]], [[1, 2**0.5]]])).sum())
    torch.testing.assert_close(term.observed, [to_tensor([[1, 3]])])  # importances 1/2 and 3/2
    teacher = make_outputs(stages=[[[[[0, 3]], [[1, 1]]]]], embedding=[[[0, 0]]])
    assert term.distance(student, teacher).item() == pytest.approx((0.5 * 2**0.5 + 1.5 * 0) / 2)

    term = MODELS.build(dict(type="TCDEmbeddingDistillation"))
    term.observed = [to_tensor([[1, 3]])]
    embedding_distance = term.distance(make_outputs(embedding=[[[3, 4]]]), make_outputs(embedding=[[[1, 0]]]))
    assert embedding_distance.item() == pytest.approx((0.5 * 0.4 + 1.5 * 0.8) / 2)
    two_frames = make_outputs(stages=[[[[[3, 4]]], [[[1, 0]]]]], embedding=[[[0], [0]]])
    assert compute_distance("FrameOrthogonality", two_frames, None) == pytest.approx(0.6 * 2**0.5)


class MeanColorModel:
    """A model whose embedding is each frame's mean color, with a constant label loss of 1/4."""

    cls_head = SimpleNamespace(loss_by_feat=lambda scores, samples: dict(loss_cls=0.25))
    takes_clips = False

    def __init__(self):
        self.data_preprocessor = MODELS.build(dict(type="ActionDataPreprocessor", mean=[100] * 3, std=[50] * 3))

    def compute_outputs(self, inputs):
        return Outputs((), inputs.mean(dim=(3, 4)).square(), None, None)


def test_framemaker_condenses_clip_to_matching_feature():
    image = to_tensor([1, 2, 0])[:, None, None]
    assert compute_condensing_loss(MeanColorModel(), image, to_tensor([1, 1, 0]), None, 4).item() == pytest.approx(
        9 / 3 + 0.25
    )
    clip = torch.tensor([100, 200], dtype=torch.uint8)[:, None, None, None].expand(2, 3, 2, 2)
    batch = dict(inputs=[clip], data_samples=[ActionDataSample()])
    assert CondensedMemory(steps=0).condense_clip(MeanColorModel(), batch).unique().tolist() == [150]
    # The clip's feature is (0 + 4) / 2, which equals that of an image sqrt(2) std above the mean.
    assert CondensedMemory(steps=200).condense_clip(MeanColorModel(), batch).unique().tolist() == [
        round(100 + 50 * 2**0.5)
    ]


def test_videomix_shares_box_across_frames_and_mixes_labels_by_area():
    is_mixed = []
    for _ in range(200):
        clips = torch.arange(2.0)[:, None, None, None, None].repeat(1, 3, 3, 16, 16)
        mixed, samples = VideoMix(2)(clips, [ActionDataSample().set_gt_label(n) for n in range(2)])
        assert (mixed == mixed[:, :1, :1]).all()
        is_mixed.append(samples[0].gt_label.is_floating_point())
        assert samples[0].gt_label[-1].item() == pytest.approx(mixed[0].mean().item(), abs=1e-6)
    assert 0.4 < np.mean(is_mixed) < 0.6


def make_two_clip_dataset(directory, *extra_steps):
    for seed, name in enumerate("ab"):
        make_clip(directory / f"{name}.mp4", seed=seed)
    (directory / "list.txt").write_text("a.mp4 0\nb.mp4 1\n")
    sampling = dict(type="SampleFrames", clip_len=1, num_clips=2, test_mode=True)
    steps = [dict(type="VideoInit"), sampling, dict(type="VideoDecode", cache=False), *extra_steps]
    steps += [dict(type="FormatShape", input_format="NCHW"), dict(type="PackActionInputs")]
    return VideoListDataset(str(directory / "list.txt"), str(directory), ["x", "y"], steps)


def get_frames(sample):
    return sample["inputs"].permute(0, 2, 3, 1).numpy()


def test_actorcutmix_pastes_actor_and_mixes_labels(tmp_path):
    (tmp_path / "a.mp4.json").write_text(json.dumps([[[0, 0, 32, 24]]] * 12))
    (tmp_path / "b.mp4.json").write_text(json.dumps([[[16, 0, 64, 8]]] * 12))
    dataset = make_two_clip_dataset(tmp_path, dict(type="ActorCutMix", boxes=tmp_path, prob=1))
    a, b = (read_frames(tmp_path / f"{name}.mp4", [3, 9]) for name in "ab")
    expected = b.copy()
    expected[:, :8, 16:] = 127
    expected[:, :24, :32] = a[:, :24, :32]
    np.testing.assert_array_equal(get_frames(dataset[0]), expected)
    assert dataset[0]["data_samples"].gt_label.tolist() == pytest.approx([1 - 0.75**4, 0.75**4])

    (tmp_path / "a.mp4.json").write_text(json.dumps([[]] * 12))
    np.testing.assert_array_equal(get_frames(dataset[0]), a)
    assert dataset[0]["data_samples"].gt_label.tolist() == [1, 0]
    (tmp_path / "a.mp4.json").unlink()
    with pytest.raises(InputError, match=r"a\.mp4\.json: No such file"):
        dataset[0]


def test_reduced_exemplar_yields_only_stored_frames(tmp_path):
    dataset, image = make_two_clip_dataset(tmp_path), torch.randint(255, (5, 6, 3), dtype=torch.uint8)
    memory = ExemplarMemory(1, frames=2)
    reduced_frames = memory.reduce(dataset.data_list[:1], SimpleNamespace(dataset=dataset))
    assert reduced_frames == {"a.mp4": [3, 9]}
    assert memory.measure_storage(dataset.split, dataset.data_list[:1]) == dict(
        videos=1, frames=2, bytes=2 * 48 * 64 * 3
    )
    reduced = dataset.select_clips(dataset.data_list, reduced={"a.mp4": [1, 2], "b.mp4": image})
    np.testing.assert_array_equal(get_frames(reduced[0]), read_frames(tmp_path / "a.mp4", [1, 2]))
    np.testing.assert_array_equal(get_frames(reduced[1]), [image] * 2)
    frame_indices = np.array([0, 0, 1, 0])  # The sampler wraps around a short clip.
    sample = dict(filename=tmp_path / "a.mp4", reduced=[1, 7], frame_inds=frame_indices)
    np.testing.assert_array_equal(
        VideoDecode(cache=False)(sample)["imgs"], read_frames(sample["filename"], [1, 1, 7, 7])
    )


def test_exemplar_memory_respects_byte_budget(tmp_path):
    split = make_two_clip_dataset(tmp_path).split
    frame = 48 * 64 * 3 / 1e6
    assert ExemplarMemory(megabytes=23 * frame).quota(split, split.clips) == 1
    assert ExemplarMemory(megabytes=4.1 * frame, frames=2).quota(split, split.clips) == 2
    with pytest.raises(InputError, match="holds no exemplar of x"):
        ExemplarMemory(megabytes=11 * frame).quota(split, split.clips)
    features = torch.nn.functional.normalize(to_tensor([[1, 0], [1, 0.1], [1, 1], [1, -1]]))
    assert select_by_herding(features, 2) == [0, 1]
    assert select_by_herding(features, 2, [9, 5, 2, 1], budget=6) == [1, 3]


def test_background_blend_supports_each_background_kind(tmp_path):
    clip = make_clip(tmp_path / "a.mp4", count=40)
    shaken = load_jittered_background(clip)
    assert shaken.shape == (48, 64, 3)
    assert shaken.std(axis=(0, 1)).mean() < extract_background(clip).std(axis=(0, 1)).mean()
    for kind, contains_actor in (("median", False), ("shaken", False), ("frame", True)):
        blend = BackgroundBlend(alpha=1, prob=1, backgrounds=tmp_path, kind=kind)
        brightest = max(
            blend(dict(imgs=[np.zeros((48, 64, 3), np.uint8)]))["imgs"][0].min(axis=2).max() for _ in range(9)
        )
        assert (brightest > 230) == contains_actor


def test_dataset_select_can_disable_debiasing(tmp_path):
    plain, dataset = (
        make_two_clip_dataset(tmp_path),
        make_two_clip_dataset(tmp_path, dict(type="BackgroundDebias", prob=0.5)),
    )
    enabled, disabled = (
        dataset.select_clips(dataset.data_list, pool=dataset.data_list, debias=debias) for debias in (True, False)
    )
    is_unchanged = [
        [torch.equal(variant[SeededIndex(0, seed)]["inputs"], plain[0]["inputs"]) for seed in range(8)]
        for variant in (enabled, disabled)
    ]
    assert not any(is_unchanged[0])
    assert all(is_unchanged[1])
