"""`events`, `review`, `preview` and `audit` on an actor that keeps still, which only detections can locate."""

import base64
import io
import re

import av
import numpy as np
import pytest

import bgdebias
from bgdebias import InputError
from bgdebias.auditing.clip_loader import ClipLoader
from bgdebias.auditing.clip_selection import build_table_dataset, select_clips
from bgdebias.auditing.model_adapters import load_adapter
from bgdebias.auditing.probes import generate_variants
from bgdebias.auditing.swap_plan import make_swap_plan
from bgdebias.bouts.detection import UNKNOWN_LABEL, RecordingActivity, detect_bouts
from bgdebias.classifier import Prediction
from bgdebias.data import read_source
from bgdebias.data.table_io import write_rows
from bgdebias.labeling import page
from bgdebias.localization import DetectionFile
from bgdebias.reporting.previews import ACTOR_FRAME_COUNT, ACTOR_ROW_HEIGHT_PX
from bgdebias.testing import FPS
from bgdebias.video import read_image
from bgdebias.vision.detections import ClipDetections, Detection
from helpers.detections import (
    STILL_ACTOR_BOX,
    find_red_pixels,
    make_box,
    make_entry,
    make_still_actor_frames,
    write_detections,
    write_still_actor_video,
)
from helpers.scenes import save_video
from helpers.support import run_cli

CLASSES = ["rest", "sleep"]


@pytest.fixture(scope="module")
def season(tmp_path_factory):
    """A directory with `labels.csv` and `md.json`, for one video of 2 s at each of three sites. Read-only."""
    directory = tmp_path_factory.mktemp("still actors")
    entries = [write_still_actor_video(directory / f"{site}.mp4", camera=site) for site in range(3)]
    write_detections(directory / "md.json", entries)
    rows = [[f"{site}.mp4", CLASSES[site % 2], f"site {site}"] for site in range(3)]
    write_rows(directory / "labels.csv", [["filepath", "label", "site"], *rows])
    return directory


def test_events_books_a_detected_actor_as_not_blank(model, season, tmp_path):
    (recording,) = bgdebias.events(model, season / "0.mp4", tmp_path / "motion")
    assert recording.bouts == []
    (recording,) = bgdebias.events(model, season / "0.mp4", tmp_path / "boxes", detections=season / "md.json")
    assert [bout[:2] for bout in recording.bouts] == [(0, 2)]


class ConstantClassifier:
    is_multi_label = False

    def __init__(self, classes, labels):
        self.classes, self.labels = classes, labels

    def predict(self, clips, workers):
        scores = dict(zip(self.classes, [0.9, 0.1], strict=False))
        return (Prediction(clip, scores, self.labels, unknown=not self.labels) for clip in clips)


class SecondHalfLocalizer:
    """Finds an actor from 2 s on."""

    def __init__(self, is_external=False):
        self.is_external = is_external

    def locate(self, path, window):
        actors = (Detection(window.start, STILL_ACTOR_BOX, 1),) if window.start >= 2 * FPS else ()
        return ClipDetections(actors, is_conclusive=True, is_external=self.is_external)


@pytest.mark.parametrize(
    "classes, labels, active_segments, is_external, expected_bouts",
    [
        (["rest"], ["rest"], [], False, [(2, 6, "rest")]),
        (["rest"], [], [], False, [(2, 6, UNKNOWN_LABEL)]),
        (["rest", "blank"], ["blank"], [], False, [(2, 6, UNKNOWN_LABEL)]),
        (["rest", "blank"], ["blank"], [range(6 * FPS)], False, [(2, 6, UNKNOWN_LABEL)]),
        (["blank", "rest"], [], [], False, [(2, 6, UNKNOWN_LABEL)]),
        (["rest", "blank"], [], [], False, [(0, 6, UNKNOWN_LABEL)]),
        (["rest"], [], [range(6 * FPS)], False, [(0, 6, UNKNOWN_LABEL)]),
        (["rest"], [], [range(6 * FPS)], True, [(2, 6, UNKNOWN_LABEL)]),
    ],
)
def test_bouts_cover_the_windows_with_an_actor(tmp_path, classes, labels, active_segments, is_external, expected_bouts):
    path = str(save_video(tmp_path / "a.mp4", make_still_actor_frames(6 * FPS)[0]))
    activity, localizer = RecordingActivity(path, 6, [], active_segments, 0), SecondHalfLocalizer(is_external)
    bouts = detect_bouts(activity, ConstantClassifier(classes, labels), localizer, 2, workers=None)
    assert [bout[:3] for bout in bouts] == expected_bouts


def test_review_crops_a_detected_actor(tmp_path):
    def measure_crop_fraction(name, **options):
        text = bgdebias.review(tmp_path / "a.mp4", tmp_path / name, **options).read_text(encoding="utf-8")
        video = base64.b64decode(re.search(r'"preview": ?"([^"]+)"', text)[1].encode().decode("unicode_escape"))
        frame = next(av.open(io.BytesIO(video)).decode()).to_ndarray(format="rgb24")
        return find_red_pixels(frame[:, -page.PREVIEW_HEIGHT_PX :]).mean()

    save_video(tmp_path / "a.mp4", make_still_actor_frames(4)[0].repeat(3, axis=1).repeat(3, axis=2))
    detections = write_detections(tmp_path / "md.json", [make_entry("a.mp4", [make_box()])])
    assert measure_crop_fraction("boxes.html", detections=detections) > 3 * measure_crop_fraction("motion.html") > 0


def test_preview_crops_a_detected_actor(tmp_path):
    def measure_crop_fraction(name, *options):
        assert run_cli("preview", tmp_path / "a.mp4", "--out", tmp_path / name, *options) == 0
        left = ACTOR_FRAME_COUNT * round(ACTOR_ROW_HEIGHT_PX * frames.shape[2] / frames.shape[1])
        return find_red_pixels(read_image(tmp_path / name)[:, left : left + ACTOR_ROW_HEIGHT_PX]).mean()

    frames = make_still_actor_frames(4)[0].repeat(3, axis=1).repeat(3, axis=2)
    save_video(tmp_path / "a.mp4", frames)
    detections = write_detections(tmp_path / "md.json", [make_entry("a.mp4", [make_box()])])
    assert measure_crop_fraction("boxes.png", "--detections", detections) > 3 * measure_crop_fraction("motion.png") > 0


def test_preview_rejects_detections_that_a_config_does_not_use(tiny_config, season, tmp_path, capsys):
    assert run_cli("preview", tiny_config, "--out", tmp_path / "a.png", "--detections", season / "md.json") != 0
    assert "does not use detections" in capsys.readouterr().err


def test_audit_cuts_out_a_detected_actor(season, tmp_path):
    def run_audit(name, **options):
        return bgdebias.audit(lambda frames: [0, 1], season / "labels.csv", tmp_path / name, CLASSES, **options)

    summary = run_audit("motion")
    assert (summary["uncut"], summary["cut_by"]) == (3, ["find_actor"])
    summary = run_audit("boxes", detections=season / "md.json")
    assert (summary["uncut"], summary["cut_by"]) == (0, ["detections"])
    with pytest.raises(InputError, match="no entry for 3 videos"):
        run_audit("lacking", detections=write_detections(tmp_path / "empty.json", []))


def test_each_probe_gets_the_detections_of_its_frames(season):
    adapter = load_adapter(lambda frames: [0, 1], CLASSES, frame_count=4, device=None)
    test_set = build_table_dataset(read_source(season / "labels.csv").table, adapter, class_map={})
    test_set.dataset.pipeline.transforms[-1] = type("PackResults", (), dict(__call__=lambda _, results: results))()
    loader = ClipLoader(test_set.dataset)
    clips = select_clips(loader, adapter, limit=3, seed=0)
    loader.locate_actors(DetectionFile(season / "md.json", test_set.table), clips)

    clip, true_mask = loader.load_clip(0), make_still_actor_frames(1)[1]
    assert clip.masks[:, true_mask].mean() > 0.9
    assert clip.masks[:, ~true_mask].mean() < 0.005
    variants = dict(generate_variants(0, clip, make_swap_plan(clips, loader.load_clip, swap_count=2)))
    assert len(variants) == 8
    for name, variant in variants.items():
        boxes = [actor.box for actor in loader.pack_variant(clip, variant)["detections"].actors]
        if name == "background":
            assert boxes == []
            assert find_red_pixels(variant.frames).sum() == 0
        else:
            np.testing.assert_allclose(boxes, [STILL_ACTOR_BOX] * max(1, len(boxes)), atol=0.03)
