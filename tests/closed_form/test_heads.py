"""`HeldOutCameraHead` on imbalanced data: tiny classes, single-camera classes, and out-of-distribution clips."""

import copy
import math
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

from bgdebias.closed_form import HeldOutCameraHead
from bgdebias.closed_form.nested_validation import predict_held_out
from bgdebias.closed_form.open_set import DISABLED_THRESHOLD
from bgdebias.closed_form.presets import SMALL, make_model_settings
from bgdebias.closed_form.training import build_model, extract_features
from bgdebias.data import read_source
from bgdebias.data.training_record import compute_site_id_v1
from bgdebias.models.weights import load_state_dict_strict
from helpers.support import REAL_DATA_DIRECTORY, ROOT, make_training_set, needs_real_data, run_python

BLOCKS = dict(scene=100, actor=100, motion=12)
CAMERA_COUNT = 30


class LabeledFeatures(NamedTuple):
    features: torch.Tensor
    labels: torch.Tensor
    cameras: torch.Tensor

    def select_rows(self, rows):
        return LabeledFeatures(*(field[rows] for field in self))


class FeatureGenerator:
    """Noisy features in which the scene block encodes only the camera, and the other two blocks encode the class."""

    def __init__(self, seed, classes=4, separation=3.5):
        torch.manual_seed(seed)
        lengths = (0, separation, 1)
        self.means = torch.cat(
            [n * F.normalize(torch.randn(classes, width)) for n, width in zip(lengths, BLOCKS.values(), strict=True)], 1
        )

    def draw_clips(self, counts, one_camera=None):
        """Draw clips from new cameras. Only the first camera records the class `one_camera`."""
        labels = torch.repeat_interleave(torch.tensor(counts))
        cameras = torch.randint(CAMERA_COUNT, labels.shape)
        if one_camera is not None:
            cameras[labels == one_camera] = 0
        scenes = 0.3 * torch.randn(CAMERA_COUNT, self.means.shape[1])
        scenes[:, : BLOCKS["scene"]] *= 10
        noise = torch.randn(len(labels), self.means.shape[1])
        return LabeledFeatures(self.means[labels] + scenes[cameras] + noise, labels, cameras + 1)


OPTIONS = {}


@pytest.fixture(autouse=True, params=["presets", "by_distance"])
def options(request):
    OPTIONS.clear()
    if request.param == "presets":
        OPTIONS.update(trusted=["motion"], by_direction=True)


def fit_head(clips, blocks=BLOCKS, multi_label=False, **options):
    options = OPTIONS | options
    head = HeldOutCameraHead(int(clips.labels.max()) + 1, blocks, multi_label, **options).eval()
    head.add_samples(make_training_set(clips.features, F.one_hot(clips.labels), clips.cameras))
    head.diagnostics = head.fit()
    return head


def compute_scores(head, features):
    return head.compute_probabilities(head.score(features[:, None]))


def compute_recalls(head, clips):
    """Compute the recall of each class of the head. The rejection of unknown classes is off, and has its own tests."""
    head = copy.deepcopy(head)
    head.relative_limits.fill_(DISABLED_THRESHOLD)
    predicted = head.predict_labels(clips.features)
    return [predicted[clips.labels == label, label].float().mean().item() for label in range(head.num_classes)]


def compute_labeled_fraction(head, clips):
    return head.predict_labels(clips.features).any(dim=1).float().mean()


def assert_within_sampling_error(before, after, clip_count):
    """Assert that each pair of recalls, measured on `clip_count` clips, passes a two-proportion z-test at 1%."""
    for old, new in zip(before, after, strict=False):
        recall = (clip_count * (old + new) / 2 + 1) / (clip_count + 2)
        assert abs(new - old) <= 2.58 * math.sqrt(2 * recall * (1 - recall) / clip_count), (before, after)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("seed, tiny_sizes", [(0, (1, 4)), (1, (2, 5)), (2, (3,))])
def test_tiny_class_does_not_change_other_recalls(seed, tiny_sizes, multi_label):
    generator = FeatureGenerator(seed)
    clips, test_set = generator.draw_clips([900, 60, 40, 5]), generator.draw_clips([100] * 4)
    before = compute_recalls(fit_head(clips.select_rows(slice(1000)), multi_label=multi_label), test_set)
    assert min(before) > 0.6
    for tiny in tiny_sizes:
        after = compute_recalls(fit_head(clips.select_rows(slice(1000 + tiny)), multi_label=multi_label), test_set)
        assert_within_sampling_error(before, after, 100)


@pytest.mark.parametrize("seed", range(3))
def test_tiny_class_at_two_cameras_does_not_affect_single_camera_classes(seed):
    """The tiny and the common class could be validated across cameras, but the weights must not depend on that."""
    generator = FeatureGenerator(seed, separation=5)
    clips, test_set = generator.draw_clips([300, 60, 40, 2]), generator.draw_clips([100] * 4)
    clips.cameras[300:] = torch.tensor([101] * 60 + [102] * 40 + [103, 104])
    before, after = fit_head(clips.select_rows(slice(400))), fit_head(clips)
    assert before.diagnostics["held_out"] == after.diagnostics["held_out"]
    assert_within_sampling_error(compute_recalls(before, test_set), compute_recalls(after, test_set), 100)


@pytest.mark.parametrize("positives", [5, 10, 30])
def test_unlearnable_label_is_rarely_predicted(positives):
    generator = FeatureGenerator(0, separation=7)
    clips, test_set = generator.draw_clips([300, 100, 100]), generator.draw_clips([100] * 3)
    labels = F.one_hot(clips.labels, 4)[:, 1:]  # The first class stands for clips without a label.
    labels[torch.randperm(500)[:positives], 2] = 1
    head = HeldOutCameraHead(3, BLOCKS, multi_class=True, **OPTIONS).eval()
    head.add_samples(make_training_set(clips.features, labels, clips.cameras))
    head.fit()
    assert head.predict_labels(test_set.features)[:, 2].float().mean() < 0.02
    assert (head.compute_confidence(test_set.features[:100]) == 1).float().mean() > 0.85


@pytest.mark.parametrize("seed", range(3))
def test_well_separated_tiny_class_is_recalled(seed):
    generator = FeatureGenerator(seed, separation=8)
    tiny = 4 if OPTIONS else 3  # The presets' penalty on untrusted blocks costs about one clip here.
    assert (
        min(compute_recalls(fit_head(generator.draw_clips([300, 60, 40, tiny])), generator.draw_clips([100] * 4))) > 0.6
    )


@pytest.mark.parametrize("seed, multi_label", [(0, False), (1, True), (2, False)])
def test_single_camera_class_keeps_its_recall_and_other_recalls(seed, multi_label):
    generator = FeatureGenerator(seed)
    clips, test_set = generator.draw_clips([200, 100, 100, 100]), generator.draw_clips([100] * 4)
    before = compute_recalls(fit_head(clips, multi_label=multi_label), test_set)
    head = fit_head(clips._replace(cameras=clips.cameras.masked_fill(clips.labels == 3, 99)), multi_label=multi_label)
    assert head.diagnostics["at_one_camera"] == [3]
    after = compute_recalls(head, test_set)
    assert_within_sampling_error(before[:3], after, 100)
    assert after[3] > before[3] - 0.2

    single_camera_recalls = compute_recalls(
        fit_head(generator.draw_clips([200, 100, 100, 100], one_camera=3), multi_label=multi_label), test_set
    )
    assert_within_sampling_error(before[:3], single_camera_recalls, 100)


@pytest.mark.parametrize("multi_label", [False, True])
def test_ood_clips_get_equal_scores_and_no_label(multi_label):
    generator = FeatureGenerator(0)
    head, test_set = (
        fit_head(generator.draw_clips([300, 100, 50, 50]), multi_label=multi_label),
        generator.draw_clips([100] * 4),
    )
    assert (head.compute_confidence(test_set.features) > 0).float().mean() > 0.9

    ood_features = test_set.features.clone()
    ood_features[:, BLOCKS["scene"] :] += 2 * torch.randn(BLOCKS["actor"] + BLOCKS["motion"])
    assert not head.predict_labels(ood_features).any()
    scores = compute_scores(head, ood_features)
    torch.testing.assert_close(scores, torch.full((400, 4), 0.1 if multi_label else 0.25), atol=0.025, rtol=0)
    assert torch.equal(scores.argmax(dim=1), F.linear(ood_features, head.weight, head.bias).argmax(dim=1))


def test_ood_scene_is_ignored_if_scene_has_no_weight():
    generator = FeatureGenerator(0)
    head, test_set = fit_head(generator.draw_clips([100] * 4)), generator.draw_clips([100] * 4)
    test_set.features[:, : BLOCKS["scene"]] *= 2
    assert compute_labeled_fraction(head, test_set) > 0.9


def test_many_similar_blank_clips_do_not_make_animals_ood():
    generator = FeatureGenerator(0, separation=6)
    clips, test_set = generator.draw_clips([4000, 20, 20, 20]), generator.draw_clips([0, 100, 100, 100])
    clips.features[:4000] = generator.means[0] + 0.2 * (clips.features[:4000] - generator.means[0])
    assert compute_labeled_fraction(fit_head(clips), test_set) > 0.85


def compute_rejection_rate(head, features):
    return float((head.compute_confidence(features) == 0).float().mean())


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("counts", [[100, 100], [60] * 4, [2000, 40, 40]], ids=["two", "four", "dominant"])
def test_unknown_class_is_rejected_and_known_classes_are_kept(counts, multi_label):
    generator = FeatureGenerator(0, classes=5, separation=7)
    head = fit_head(generator.draw_clips(counts), multi_label=multi_label)
    known, unknown = generator.draw_clips([200] * len(counts)), generator.draw_clips([0, 0, 0, 0, 200])
    assert compute_rejection_rate(head, known.features) < 0.12  # 10%, and two standard errors for 800 clips
    assert compute_rejection_rate(head, unknown.features) > 0.7
    assert compute_labeled_fraction(head, unknown) < 0.3


def test_combination_of_known_labels_is_not_unknown():
    generator = FeatureGenerator(0, separation=7)

    def draw_multi_label_clips(counts):
        """The first class stands for clips without a label, and the last for those with both labels."""
        clips = generator.draw_clips(counts)
        labels = torch.tensor([[0, 0], [1, 0], [0, 1], [1, 1]])[clips.labels]
        features = clips.features - generator.means[clips.labels] + labels.float() @ generator.means[:2]
        return LabeledFeatures(features, labels, clips.cameras)

    head = HeldOutCameraHead(2, BLOCKS, multi_class=True, **OPTIONS).eval()
    head.add_samples(make_training_set(*draw_multi_label_clips([150, 150, 150, 10])))
    head.fit()
    assert compute_rejection_rate(head, draw_multi_label_clips([0, 0, 0, 200]).features) < 0.15
    assert compute_rejection_rate(head, draw_multi_label_clips([200, 0, 0, 0]).features) < 0.15


@pytest.mark.parametrize("class_size", [1, 2, 4, 10])
def test_tiny_training_set_keeps_known_classes(class_size):
    rates = []
    for seed in range(3):
        generator = FeatureGenerator(seed, separation=7)
        head = fit_head(generator.draw_clips([class_size] * 3))
        rates.append(compute_rejection_rate(head, generator.draw_clips([100] * 3).features))
    assert sum(rates) / len(rates) < 0.1


def test_model_of_one_camera_keeps_known_classes_at_new_cameras():
    generator = FeatureGenerator(0, separation=7)
    labels = torch.arange(4).repeat(50)
    features = generator.means[labels] + torch.randn(len(labels), generator.means.shape[1])
    head = fit_head(LabeledFeatures(features, labels, torch.ones_like(labels)))
    assert (head.relative_limits == DISABLED_THRESHOLD).all()
    assert compute_rejection_rate(head, generator.draw_clips([100] * 4).features) < 0.1


@pytest.mark.parametrize("class_size, one_camera", [(1, None), (3, None), (30, 3)])
def test_tiny_or_single_camera_class_is_not_unknown_at_new_cameras(class_size, one_camera):
    rates = []
    for seed in range(3):
        generator = FeatureGenerator(seed, separation=7)
        head = fit_head(generator.draw_clips([60, 60, 60, class_size], one_camera))
        rates.append(compute_rejection_rate(head, generator.draw_clips([0, 0, 0, 100]).features))
    assert sum(rates) / len(rates) < 0.15


def test_state_of_format_2_rejects_no_unknown_class_until_the_next_fit():
    generator = FeatureGenerator(0, classes=5, separation=5)
    head, unknown = fit_head(generator.draw_clips([60] * 4)), generator.draw_clips([0, 0, 0, 0, 200])
    rejection_rate, scores = compute_rejection_rate(head, unknown.features), compute_scores(head, unknown.features)
    assert rejection_rate > 0.5

    state = {name: tensor for name, tensor in head.state_dict().items() if name != "relative_limits"}
    load_state_dict_strict(head, state, "format 2")
    assert (head.relative_limits == DISABLED_THRESHOLD).all()
    assert compute_rejection_rate(head, unknown.features) < rejection_rate
    assert torch.equal(compute_scores(head, unknown.features), scores)
    head.fit()
    assert compute_rejection_rate(head, unknown.features) == rejection_rate


def test_held_out_predictions_mark_rejected_clips_as_unknown():
    clips = FeatureGenerator(0, separation=7).draw_clips([40] * 3)
    clips.features[0] *= 5
    held_out = predict_held_out(fit_head(clips), ["walk", "climb", "drop"])
    assert held_out.held_out_unit == "cameras"
    assert held_out.is_unknown[0]
    assert torch.equal(held_out.is_unknown, ~held_out.predicted.any(dim=1))
    assert (held_out.scores.argmax(dim=1) == clips.labels).float().mean() > 0.9


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("labels, cameras", [([0, 0, 1, 1], [1, 2, 1, 2]), ([0, 0, 1, 1, 2], [1, 1, 2, 2, 2])])
def test_held_out_predictions_of_tiny_training_set_are_finite(labels, cameras, multi_label):
    features = FeatureGenerator(0).draw_clips([len(labels)]).features
    head = fit_head(LabeledFeatures(features, torch.tensor(labels), torch.tensor(cameras)), multi_label=multi_label)
    assert predict_held_out(head, ["walk", "climb", "drop"]).scores.isfinite().all()


@pytest.mark.parametrize("cameras_known", [True, False])
def test_fit_is_invariant_to_order_and_numbering(cameras_known):
    generator = FeatureGenerator(0)
    clips, test_set = generator.draw_clips([40] * 4), generator.draw_clips([10] * 4)
    clips = clips._replace(cameras=cameras_known * clips.cameras)
    rows, new_label = torch.randperm(160), torch.tensor([2, 0, 3, 1])
    other = HeldOutCameraHead(4, BLOCKS, **OPTIONS).eval()
    for batch_rows in rows.split(100):
        cameras = cameras_known * (100 - clips.cameras[batch_rows])
        other.add_samples(
            make_training_set(
                clips.features[batch_rows], F.one_hot(new_label[clips.labels[batch_rows]], 4), cameras, batch_rows
            )
        )
    other.fit()
    expected = compute_scores(fit_head(clips), test_set.features)
    torch.testing.assert_close(compute_scores(other, test_set.features)[:, new_label], expected, atol=1e-3, rtol=0)


@needs_real_data
@pytest.mark.accuracy
def test_tiny_and_single_camera_classes_keep_other_recalls_on_real_features():
    """Four classes of ucf9's training split take each role in turn. Six of each class's 18 groups are the test set."""
    table = read_source(REAL_DATA_DIRECTORY / "ucf9").table.make_paths_absolute()
    videos = [clip for clip in table.get_split_clips("train") if clip.label in (0, 2, 4, 7)]
    model, config = build_model(make_model_settings(SMALL, 4, False))
    features = extract_features(model, config, videos, None).float()
    labels = torch.tensor([clip.label for clip in videos]).unique(return_inverse=True)[1]
    cameras = torch.tensor([compute_site_id_v1(clip) for clip in videos])
    options = dict(blocks=model.cls_head.blocks, shrinkage=config.model.cls_head.shrinkage)
    options.update(trusted=config.model.cls_head.trusted if OPTIONS else [])

    for rotation in range(4):
        clips = LabeledFeatures(features, (labels + rotation) % 4, cameras)
        common, second, third, tiny = ((clips.labels == label).nonzero()[:, 0] for label in range(4))
        test_set = clips.select_rows(torch.cat([rows[-18:] for rows in (common, second, third, tiny)]))
        base = clips.select_rows(known := torch.cat([common[:36], second[:12], third[:12]]))
        before = compute_recalls(fit_head(base, **options), test_set)
        for count in range(1, 6):
            with_tiny = clips.select_rows(torch.cat([known, tiny[::2][:count]]))
            assert_within_sampling_error(before, compute_recalls(fit_head(with_tiny, **options), test_set), 18)
        one_camera = base._replace(cameras=base.cameras.masked_fill(base.labels == 0, 1))
        assert_within_sampling_error(before, compute_recalls(fit_head(one_camera, **options), test_set), 18)


LARGE_FIT_SCRIPT = """
import resource, sys, torch
from bgdebias.closed_form import HeldOutCameraHead
from helpers.support import make_training_set
clips, classes = int(sys.argv[1]), 400
head = HeldOutCameraHead(classes, dict(scene=384, actor=384, trend=768, rhythm=15, pattern=52, heading=4))
labels, means = torch.arange(clips) % classes, 0.2 * torch.randn(classes, head.in_channels)
features = torch.cat([(means[part] + torch.randn(len(part), head.in_channels)).half() for part in labels.split(1000)])
head.add_samples(make_training_set(features, labels[:, None] == torch.arange(classes), 1 + torch.randint(500, [clips])))
print(head.fit()["held_out_top1"], resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6)
"""


@pytest.mark.slow
def test_fit_of_100_000_clips_in_400_classes_takes_under_4_gb():
    accuracy, gigabytes = map(float, run_python("-c", LARGE_FIT_SCRIPT, 100_000, cwd=ROOT / "tests").split()[-2:])
    assert accuracy > 90
    assert gigabytes < 4
