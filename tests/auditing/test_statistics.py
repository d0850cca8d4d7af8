"""The reliance, verdict and swap plan of an audit on simulated predictions, and `read_audit`. No video is decoded."""

import functools
import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from bgdebias import InputError
from bgdebias.auditing.probes import ProbePredictions
from bgdebias.auditing.statistics import AuditResults, SwapComparison, estimate_reliance, get_threshold_failure_reason
from bgdebias.auditing.swap_plan import make_swap_plan
from bgdebias.data import Clip
from bgdebias.evaluation.audits import read_audit

STORED_DIRECTORY = Path(__file__).parents[1] / "stored"
SITE_COUNT = 13
CLIPS = {index: Clip(f"{index}.mp4", (index % 10,), site=f"site {index % SITE_COUNT}") for index in range(90)}
STUB_CLIP = SimpleNamespace(static_ratio=0, background=np.zeros((1, 1, 1, 3)))


@functools.cache
def get_plan(seed):
    return make_swap_plan(CLIPS, lambda index: STUB_CLIP, seed=seed)


def simulate_audit(model, seed=0):
    """Audit `model`, a function of the actor's class, the scene's class and a random generator."""
    rng = np.random.default_rng(seed)
    predictions = {}
    for index, clip in CLIPS.items():
        swaps = {scene: model(clip.label, scene % SITE_COUNT % 10, rng) for scene in get_plan(seed).swaps[index]}
        predictions[index] = ProbePredictions(clip, dict(clip=model(clip.label, index % SITE_COUNT % 10, rng)), swaps)
    return AuditResults(predictions)


def simulate_metrics(model, seed=0):
    return simulate_audit(model, seed).compute_metrics(CLIPS)


def predict_randomly(actor, scene, rng):
    return int(rng.integers(2))


def predict_scene_or_actor(actor, scene, rng):
    return scene if rng.random() < 0.5 else actor


def test_reliance_matches_manual_calculation():
    """Scene N has class N. Actors 0, 1 and 2 follow the scene, and actor 3 always gets label 0."""
    swaps = [{0: 0, 1: 1}] * 3 + [{0: 0, 1: 0}]
    predictions = {n: ProbePredictions(Clip(f"{n}.mp4", (0,)), dict(clip=0), swaps[n]) for n in range(4)}
    metrics = AuditResults(predictions).compute_metrics(predictions)
    assert metrics["probes"]["swap"]["follows_scene"]["percent"] == 100 * 7 / 8
    assert metrics["probes"]["control"]["follows_scene"]["percent"] == 100 * 1 / 8
    assert metrics["reliance"]["percent"] == 75


@pytest.mark.parametrize("class_count", [2, 10])
def test_random_classifier_is_inconclusive_and_fails_threshold(class_count):
    reliances = []
    for seed in range(10):
        metrics = simulate_metrics(lambda actor, scene, rng: int(rng.integers(class_count)), seed)
        assert metrics["verdict"] == "inconclusive"
        assert get_threshold_failure_reason(100, metrics) is not None
        reliances.append(metrics["reliance"]["percent"])
    assert abs(np.mean(reliances)) < 6


def test_random_classifier_has_no_false_positive_class():
    for entry in simulate_audit(predict_randomly).summarize_by_class(list("ABCDEFGHIJ")):
        assert entry["verdict"] in ("inconclusive", "too few to judge")


@pytest.mark.parametrize(
    "model, reliance, verdict",
    [
        (lambda actor, scene, rng: scene, 100, "follows the scene"),
        (lambda actor, scene, rng: actor, 0, "watches the actor"),
        (lambda actor, scene, rng: actor if rng.random() < 0.85 else int(rng.integers(10)), 0, "watches the actor"),
        (predict_scene_or_actor, 50, "leans on the scene"),
        (lambda actor, scene, rng: scene if actor < 5 else actor, 50, "leans on the scene"),
        (lambda actor, scene, rng: int(rng.random() < 0.1), 0, "inconclusive"),  # a class bias
    ],
)
def test_reliance_interval_covers_known_value(model, reliance, verdict):
    metrics = simulate_metrics(model)
    assert metrics["reliance"]["percent"] == pytest.approx(reliance, abs=6)
    assert metrics["reliance"]["low"] <= reliance <= metrics["reliance"]["high"]
    assert metrics["verdict"] == verdict


def test_constant_classifier_is_inconclusive():
    assert simulate_metrics(lambda actor, scene, rng: 3)["verdict"] == "inconclusive"


def test_invariant_model_gets_verdict_with_scenes_of_one_class():
    swaps = {n: dict.fromkeys((0, 2, 4), n % 2) for n in range(40)}
    predictions = {n: ProbePredictions(Clip(f"{n}.mp4", (n % 2,)), dict(clip=n % 2), swaps[n]) for n in swaps}
    assert AuditResults(predictions).compute_metrics(predictions)["verdict"] == "watches the actor"


def test_threshold_applies_to_upper_bound():
    metrics = simulate_metrics(predict_scene_or_actor)
    assert "may be as high as" in get_threshold_failure_reason(metrics["reliance"]["percent"] + 1, metrics)
    assert get_threshold_failure_reason(metrics["reliance"]["high"], metrics) is None


def test_reliance_interval_widens_with_intra_cluster_correlation():
    comparisons = [SwapComparison(n, n % 7, (n + 1) % 7, in_swap=n < 50, in_control=False) for n in range(100)]
    uncorrelated = estimate_reliance(comparisons, {n: str(n % 10) for n in range(100)})
    correlated = estimate_reliance(comparisons, {n: str(n // 10) for n in range(100)})
    assert uncorrelated["high"] < 60
    assert correlated["high"] > 85


def test_swap_plan_uses_all_sites_and_excludes_own_site():
    plan = get_plan(0)
    assert len({CLIPS[scene].site for scene in plan.scenes}) == SITE_COUNT
    for index, scenes in plan.swaps.items():
        assert len(set(scenes)) == 6
        assert CLIPS[index].site not in {CLIPS[scene].site for scene in scenes}
    assert plan.swaps != get_plan(1).swaps


def test_read_audit_keeps_format_1_reliance_apart(tmp_path):
    old = json.loads((STORED_DIRECTORY / "1/audit.json").read_text())
    old.update(verdict="leans on the scene", reliance=dict(percent=54.0, low=40.0, high=68.0, clips=50))
    (tmp_path / "audit.json").write_text(json.dumps(old))
    audit = read_audit(tmp_path / "audit.json")
    assert (audit["verdict"], audit["reliance"]) == ("inconclusive", None)
    assert audit["format_1"]["reliance"] == old["reliance"]
    assert audit["format_1"]["probes"]["swap"] == old["probes"]["swap"]
    assert audit["probes"]["clip"] == old["probes"]["clip"]


def test_read_audit_upgrades_format_1_to_current_keys():
    old, current = read_audit(STORED_DIRECTORY / "1/audit.json"), read_audit(STORED_DIRECTORY / "2/audit.json")
    for metrics, current_metrics in ((old, current), (old["classes"][0], current["classes"][0])):
        assert metrics.keys() - {"format_1"} == current_metrics.keys()
        for name, probe in current_metrics["probes"].items():
            assert metrics["probes"][name].keys() == probe.keys()


def test_read_audit_rejects_newer_format_and_other_files(tmp_path):
    path = tmp_path / "audit.json"
    path.write_text('{"format_version": 99}')
    with pytest.raises(InputError, match="Upgrade bgdebias"):
        read_audit(path)
    shutil.copy(STORED_DIRECTORY / "1/scores.json", path)
    with pytest.raises(InputError, match="is not the audit"):
        read_audit(path)
