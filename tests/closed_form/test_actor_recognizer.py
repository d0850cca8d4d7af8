"""The default model's handling of camera effects, and its shortcut for clips in which nothing happens."""

import numpy as np
import pytest
import torch

import bgdebias
from bgdebias.auditing.model_adapters import RecognizerAdapter
from bgdebias.checkpoint import Checkpoint
from bgdebias.closed_form import TrackedActorRecognizer
from bgdebias.closed_form.lda import (
    CAMERA_VARIANCE_FRACTION,
    LDASolver,
    SufficientStatistics,
    estimate_random_effects_means,
)
from bgdebias.closed_form.recognizers import fit_still_clip_prediction
from bgdebias.data import Clip
from bgdebias.data.table_io import write_rows
from bgdebias.inference import ClipReader
from bgdebias.testing import paint_scene, write_class_directories
from bgdebias.video import write_video


def write_static_dataset(root, cameras, static_class, seed=0):
    """Write clips of `walk`, and under the name `static_class` clips with nothing but noise."""
    rng = np.random.default_rng(seed)
    for camera in cameras:
        frames = np.minimum(paint_scene(camera), 250) + rng.integers(0, 5, (24, 96, 128, 1), np.uint8)
        write_video(root / static_class / f"site {camera} 5.31N/PICT0000.MP4", frames, 12)
    return write_class_directories(root, cameras, ["walk"], seed)


@pytest.fixture(scope="module")
def model_directory(environment, encoder, tmp_path_factory):
    """A directory with `videos`, and the models `blank.pth` and `rest.pth`, named for the label of the static clips."""
    directory = tmp_path_factory.mktemp("static")
    videos = write_static_dataset(directory / "videos", range(4), "blank")
    bgdebias.fit(videos, directory / "blank.pth", encoder=encoder)
    rows = [[path, path.parts[-3].replace("blank", "rest"), path.parent.name] for path in sorted(videos.rglob("*.MP4"))]
    write_rows(directory / "rest.csv", [["filepath", "label", "site"], *rows])
    bgdebias.fit(directory / "rest.csv", directory / "rest.pth", encoder=encoder)
    return directory


def test_solve_by_direction_classifies_a_clip_from_a_new_camera():
    """The third feature is the appearance of the camera of class 0, which a new camera lacks."""
    means = torch.tensor([[3.0, 0, 7], [0, 3, 0], [-3, -3, 0]])
    noise = torch.cat([torch.eye(3), -torch.eye(3)])
    labels = torch.eye(3).repeat_interleave(6, dim=0)
    statistics = SufficientStatistics.from_samples(labels @ means + noise.repeat(3, 1), labels)
    solver = LDASolver(statistics, shrinkage=1, multi_label=False)
    features = torch.tensor([[3.0, -1, 1.5]])
    assert solver.solve_by_distance().score(features).argmax() != 0
    assert solver.solve_by_direction(means.double()).score(features).argmax() == 0


def test_random_effects_means_equal_generalized_least_squares():
    features, cameras = torch.randn(30, 5).double(), torch.randint(4, [30]) - 2
    labels = torch.eye(4).double()[torch.arange(30) % 3]  # The last class has no clips.
    same_camera = (cameras[:, None] == cameras).double()
    covariance = CAMERA_VARIANCE_FRACTION * same_camera + (1 - CAMERA_VARIANCE_FRACTION) * torch.eye(30).double()
    weighted = labels[:, :3].T @ covariance.inverse()
    means = estimate_random_effects_means(features, labels.bool(), cameras)
    torch.testing.assert_close(means[:3], torch.linalg.solve(weighted @ labels[:, :3], weighted @ features))
    assert not means[3].any()


def test_still_clip_prediction_has_smoothed_class_frequencies():
    labels = torch.eye(2, dtype=torch.bool).repeat_interleave(40, dim=0)
    is_still = torch.arange(80) < 41  # all blank clips, and one with an animal that was missed
    prediction = fit_still_clip_prediction(is_still, labels, ["blank", "walk"])
    assert prediction.scores.tolist() == pytest.approx([41.5 / 43, 1.5 / 43])
    assert fit_still_clip_prediction(is_still, labels, ["rest", "walk"]) is None
    assert fit_still_clip_prediction(torch.arange(80) < 44, labels, ["blank", "walk"]) is None


def test_still_clip_prediction_is_disabled_if_most_still_clips_show_an_animal():
    labels = torch.eye(2, dtype=torch.bool).repeat_interleave(torch.tensor([40, 600]), dim=0)
    is_still = (torch.arange(640) >= 35) & (torch.arange(640) < 68)  # 5 blank clips, and under 5% of the others
    assert fit_still_clip_prediction(is_still, labels, ["blank", "feed"]) is None


@pytest.mark.parametrize("static_class, expected_count", [("blank", 1), ("rest", 2)])
def test_predict_skips_the_encoder_for_a_still_clip_unless_a_class_is_static(
    static_class, expected_count, model_directory, tmp_path, monkeypatch
):
    classifier = bgdebias.Classifier(model_directory / f"{static_class}.pth")
    paths = sorted(write_static_dataset(tmp_path, [7], static_class, seed=1).rglob("*.MP4"))
    batch_sizes, compute_features = [], TrackedActorRecognizer.compute_features

    def record_batch_size(model, inputs, motion_features):
        batch_sizes.append(len(inputs))
        return compute_features(model, inputs, motion_features)

    monkeypatch.setattr(TrackedActorRecognizer, "compute_features", record_batch_size)
    predictions = list(classifier.predict(paths))
    assert [prediction.labels for prediction in predictions] == [[static_class], ["walk"]]
    assert sum(batch_sizes) == expected_count

    monkeypatch.setattr(bgdebias.transforms.watching, "make_tracked_views", None)  # Both clips are cached now.
    assert list(classifier.predict(paths)) == predictions


def test_learn_encodes_a_still_clip_that_predict_skipped(model_directory, tmp_path):
    new_videos = write_static_dataset(tmp_path / "new", [7, 8], "rest", seed=2)
    predictions = bgdebias.Classifier(model_directory / "blank.pth").predict(new_videos.glob("rest/*/*"))
    assert [prediction.labels for prediction in predictions] == [["blank"]] * 2
    bgdebias.learn(model_directory / "blank.pth", new_videos, tmp_path / "updated.pth")
    stored = torch.load(tmp_path / "updated.pth", weights_only=True)
    assert stored["observed"][0][0][:, :16].float().norm(dim=1).tolist() == pytest.approx([1] * 12, abs=0.01)
    assert not stored["state_dict"]["skips_still"]


def test_audit_runs_the_encoder_on_a_still_clip(model_directory):
    model_path, video_path = model_directory / "blank.pth", next(model_directory.glob("videos/blank/*/*"))
    classifier = bgdebias.Classifier(model_path)
    assert classifier.model.skips_still
    pipeline = classifier.config.test_pipeline
    adapter = RecognizerAdapter(classifier.model, Checkpoint.read(model_path), classifier.label_names, pipeline)
    scores = adapter.compute_scores([ClipReader(pipeline).read(Clip(str(video_path)))])
    assert not np.allclose(scores[0], classifier.model.still_scores)


def test_predict_logs_a_time_estimate_only_for_uncached_clips(model_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("bgdebias.inference.MIN_CLIPS_FOR_TIME_ESTIMATE", 3)
    videos = write_class_directories(tmp_path / "new", range(3), ["walk"], seed=5)
    for expected_count in (1, 0):
        bgdebias.predict(model_directory / "blank.pth", videos, tmp_path / "scores.csv", overwrite=True)
        assert capsys.readouterr().err.count("Looking at 3 clips should take about 1 min") == expected_count
