"""An interrupted audit scores only what is missing, and never mixes the predictions of two models."""

from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import bgdebias
from bgdebias.auditing import clip_loader, clip_selection
from bgdebias.auditing.model_adapters import RecognizerAdapter
from bgdebias.data import Clip, ClipTable, LabeledVideoDataset
from bgdebias.data.training_record import TrainingRecord
from helpers.support import SimulatedCrash, inject_crash, make_clip

CLASSES = ["walk", "climb"]
CLIP_COUNT = 6


class Scorer:
    """Scores by brightness, and records the calls. It is interrupted at the call `crash_at`."""

    def __init__(self, threshold=100, crash_at=None, hard_labels=False):
        self.threshold, self.crash_at, self.hard_labels, self.call_count = threshold, crash_at, hard_labels, 0

    def __call__(self, frames):
        self.call_count += 1
        if self.call_count == self.crash_at:
            raise SimulatedCrash
        scores = np.array([frames.mean(), self.threshold])
        return scores == scores.max() if self.hard_labels else scores


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("resumed")
    for index in range(CLIP_COUNT):
        make_clip(directory / CLASSES[index % 2] / f"site {index // 2}/{index}.mp4", count=8, seed=index)
    return directory


@pytest.fixture(scope="module", autouse=True)
def cached_segmentation():
    """Segment each clip once for all audits of this module. Segmentation is deterministic and slow."""
    separate_actor, separations = clip_loader.separate_actor, {}

    def separate_actor_once(frames, frame_indices, detections):
        if (key := (frames.tobytes(), detections)) not in separations:
            separations[key] = separate_actor(frames, frame_indices, detections)
        return separations[key]

    with mock.patch.object(clip_loader, "separate_actor", separate_actor_once):
        yield


def run_audit(scorer, videos, output_directory, **options):
    return bgdebias.audit(scorer, videos, output_directory, CLASSES, frames=4, swaps=2, **options)


def list_files(directory):
    return sorted(path.relative_to(directory) for path in directory.rglob("*"))


def test_audit_resumes_with_exported_probes(videos, tmp_path):
    expected = run_audit(uninterrupted := Scorer(), videos, tmp_path / "uninterrupted", export=True)
    calls_per_clip = uninterrupted.call_count // CLIP_COUNT
    with pytest.raises(SimulatedCrash):
        run_audit(Scorer(crash_at=4 * calls_per_clip + 1), videos, tmp_path / "resumed", export=True)
    assert [path.name for path in (tmp_path / "resumed").iterdir()] == [".audit.json.journal"]

    assert run_audit(resumed := Scorer(), videos, tmp_path / "resumed", export=True) == expected
    assert resumed.call_count == 3 * calls_per_clip  # the first clip, which identifies the model, and the last two
    assert list_files(tmp_path / "resumed") == list_files(tmp_path / "uninterrupted")


@pytest.mark.parametrize("change", ["model", "hard labels", "seed", "release"])
def test_audit_rescores_all_clips_after_change(videos, tmp_path, monkeypatch, change):
    hard_labels = change == "hard labels"
    with pytest.raises(SimulatedCrash):
        run_audit(Scorer(crash_at=30, hard_labels=hard_labels), videos, tmp_path, seed=int(change == "seed"))
    if change == "release":
        monkeypatch.setattr(bgdebias, "__version__", "99.0")
    scorer = Scorer(threshold=101 if change == "model" else 100, hard_labels=hard_labels)
    run_audit(scorer, videos, tmp_path)
    assert scorer.call_count == 8 * CLIP_COUNT  # six fixed probes and two swaps


def test_audit_of_checkpoint_resumes(model, videos, tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, RecognizerAdapter, "compute_scores", 3)
        bgdebias.audit(model, videos, tmp_path, swaps=2, limit=3)
    inject_crash(monkeypatch, RecognizerAdapter, "compute_scores", 3)
    assert bgdebias.audit(model, videos, tmp_path, swaps=2, limit=3)["clips"] == 3


@pytest.mark.parametrize("training_sites, expected_for_new_site", [(["Site 07"], False), (["Site 07", ""], None)])
def test_audit_matches_site_spellings_of_config(tmp_path, monkeypatch, training_sites, expected_for_new_site):
    clips = [Clip(make_clip(tmp_path / f"{site}a.mp4").name, (0,), site=site) for site in training_sites]
    pipeline = [dict(type="VideoDecode"), dict(type="PackActionInputs")]
    dataset = LabeledVideoDataset(ClipTable(tmp_path, CLASSES, clips), pipeline, test_mode=True)
    monkeypatch.setattr(clip_selection.DATASETS, "build", lambda dataset: dataset)
    config = SimpleNamespace(train_dataloader=SimpleNamespace(dataset=dataset))
    record = clip_selection.resolve_training_sites(TrainingRecord(), config)
    assert record.get_site_status(Clip("b.mp4", site="site_7")) is True
    assert record.get_site_status(Clip("b.mp4", site="site_8")) is expected_for_new_site
