"""`review`: which clips it samples, and which labels it carries over. `test_review_page.py` tests the page itself."""

import io
import json
import re
import shutil
import threading

import av
import numpy as np
import pytest
import torch

import bgdebias
from bgdebias import InputError
from bgdebias.closed_form import HeldOutCameraHead
from bgdebias.closed_form.nested_validation import refit_head
from bgdebias.closed_form.training_set import TrainingSet
from bgdebias.data.duplicates import compute_content_fingerprint
from bgdebias.data.table_io import write_rows
from bgdebias.labeling import page, sampling
from bgdebias.video import decoder, write_video
from helpers.review import write_label_table
from helpers.support import run_cli

pytestmark = pytest.mark.usefixtures("small_previews")


def read_page_data(page_path):
    return json.loads(re.search(r'type="application/json">(.*?)</script>', page_path.read_text(encoding="utf-8"))[1])


def run_review(source, directory, **options):
    return read_page_data(bgdebias.review(source, directory / "page.html", overwrite=True, **options))


def list_paths(rows):
    return [row["cells"]["filepath"] for row in rows]


def get_existing_labels(data):
    return {row["cells"]["filepath"]: row["labels"] for row in data["labeledRows"]}


def test_review_without_model_samples_active_clips_from_all_sites(review_videos, tmp_path):
    directory, true_labels = review_videos
    assert run_cli("review", directory, "--out", tmp_path / "page.html", "--clips", 8) == 0
    clips = read_page_data(tmp_path / "page.html")["clips"]
    assert sorted(clip["cells"]["site"] for clip in clips) == sorted(2 * [f"site {site}" for site in range(4)])
    assert "blank" not in {true_labels[path] for path in list_paths(clips)}
    assert not any(clip["predictedClasses"] for clip in clips)
    assert run_cli("review", directory, "--out", tmp_path / "page.html") == 1


def test_review_scores_motion_concurrently_with_same_sample(review_videos, tmp_path, monkeypatch):
    sequential_paths = list_paths(run_review(review_videos[0], tmp_path, clips=8, workers=1)["clips"])
    compute_scores, scored_paths, barrier = sampling.compute_motion_scores, [], threading.Barrier(2, timeout=60)

    def score_at_barrier(path):
        scored_paths.append(path)
        if path in scored_paths[:2]:
            barrier.wait()
        return compute_scores(path)

    monkeypatch.setattr(sampling, "compute_motion_scores", score_at_barrier)
    assert list_paths(run_review(review_videos[0], tmp_path, clips=8, workers=2)["clips"]) == sequential_paths
    assert sorted(path for path in scored_paths if review_videos[1][path] != "blank") == sorted(sequential_paths)


def test_review_with_model_adds_predictions_and_flags_label_error(review_videos, review_model, tmp_path):
    (directory, true_labels), (model, labels) = review_videos, review_model
    data = run_review(directory, tmp_path, model=model)
    assert get_existing_labels(data) == {path: [name] for path, name in labels}
    flagged, *others = data["clips"]
    assert (flagged["isSuspectedError"], flagged["cells"]["filepath"], flagged["predictedClasses"]) == (
        True,
        labels[0][0],
        ["walk"],
    )
    assert {clip["cells"]["filepath"]: clip["predictedClasses"] for clip in others} == {
        path: [true_labels[path]] for path in list(true_labels)[15:]
    }


@pytest.mark.parametrize("like", ["Climb", "site 1/1.mp4"])
def test_review_like_ranks_by_class_or_video(review_videos, review_model, like, tmp_path, monkeypatch):
    directory, true_labels = review_videos
    monkeypatch.chdir(directory)
    clips = run_review(directory, tmp_path, model=review_model[0], like=like, clips=2)["clips"]
    assert [true_labels[path] for path in list_paths(clips)] == ["climb", "climb"]


def test_review_later_label_table_overrides_earlier_table_and_model(review_videos, review_model, tmp_path):
    (directory, true_labels), (model, labels) = review_videos, review_model
    first, last = labels[0][0], list(true_labels)[-1]
    tables = [
        write_label_table(tmp_path / "1.csv", [(first, "Walk"), (last, "fox")]),
        write_label_table(tmp_path / "2.csv", [(last, "=x")]),
    ]
    data = run_review(directory, tmp_path, model=model, labels=tables)
    assert get_existing_labels(data) == {path: [name] for path, name in labels} | {first: ["walk"], last: ["=x"]}
    assert sorted(list_paths(data["clips"])) == list(true_labels)[15:19]


def test_review_round_decodes_only_sampled_clips(review_videos, review_model, tmp_path, monkeypatch):
    (directory, true_labels), (model, labels) = review_videos, review_model
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "cache"))
    bgdebias.learn(model, write_label_table(tmp_path / "1.csv", [(labels[0][0], "walk")]), tmp_path / "1.pth")
    first = list_paths(run_review(directory, tmp_path, model=tmp_path / "1.pth", clips=2)["clips"])

    decoded, original_init = set(), decoder.Decoder.__init__

    def record_decoded_path(self, stream, *args, **kwargs):
        decoded.add(stream.container.name.removeprefix("file:"))
        original_init(self, stream, *args, **kwargs)

    monkeypatch.setattr(decoder.Decoder, "__init__", record_decoded_path)
    table = write_label_table(tmp_path / "2.csv", [(path, true_labels[path]) for path in [labels[0][0], *first]])
    bgdebias.learn(tmp_path / "1.pth", table, tmp_path / "2.pth")
    assert decoded <= set(first)
    decoded.clear()
    second = list_paths(run_review(directory, tmp_path, model=tmp_path / "2.pth", clips=2)["clips"])
    assert decoded == set(second)
    assert decoded.isdisjoint(first)


def test_review_ignores_predicted_labels(review_videos, review_model, tmp_path):
    bgdebias.predict(review_model[0], review_videos[0] / "site 3", tmp_path / "scores.csv", labels=True)
    assert run_review(tmp_path / "scores.csv", tmp_path, clips=1)["labeledRows"] == []
    with pytest.raises(InputError, match="has no user labels"):
        run_review(review_videos[0], tmp_path, labels=tmp_path / "scores.csv")


def test_review_keeps_intervals_and_splits_and_skips_unreadable_video(review_videos, tmp_path, capsys):
    one, two, three = list(review_videos[1])[:3]
    (tmp_path / "broken.mp4").write_text("no video")
    rows = [(one, "walk", 0, 1, "test"), (one, "", 1, 2, "test"), (two, "a|b", "", "", "val"), (three, "", "", "", "")]
    rows.append(("broken.mp4", "", "", "", ""))
    write_rows(tmp_path / "table.csv", [("filepath", "label", "start", "end", "split"), *rows])
    data = run_review(tmp_path / "table.csv", tmp_path)
    for row in data["labeledRows"] + data["clips"]:
        assert row["cells"].pop("fingerprint") == compute_content_fingerprint(row["cells"]["filepath"])
    assert [(row["cells"], row["labels"]) for row in data["labeledRows"]] == [
        (dict(filepath=one, start="0.0", end="1.0", split="test"), ["walk"]),
        (dict(filepath=two, split="val"), ["a", "b"]),
    ]
    assert sorted((clip["cells"] for clip in data["clips"]), key=len) == [
        dict(filepath=three),
        dict(filepath=one, start="1.0", end="2.0", split="test"),
    ]
    assert "broken.mp4" in capsys.readouterr().err


def test_review_finds_label_table_and_excludes_labeled_windows(review_videos, tmp_path):
    video = shutil.copy(next(iter(review_videos[1])), tmp_path)
    write_rows(tmp_path / "mine.csv", [("filepath", "label", "start", "end"), ("0.mp4", "walk", 0, 1)])
    data = run_review(tmp_path, tmp_path, window=1)
    assert get_existing_labels(data) == {video: ["walk"]}
    assert [clip["cells"]["start"] for clip in data["clips"]] == ["1.0"]


@pytest.mark.slow
def test_review_does_not_treat_class_directory_as_site(review_videos, review_model, tmp_path):
    shutil.copytree(review_videos[0] / "site 1", tmp_path / "videos/walk")
    climb = shutil.copytree(review_videos[0] / "site 3", tmp_path / "videos/climb")
    data = run_review(tmp_path / "videos", tmp_path, model=review_model[0], clips=1)
    assert {row["labels"][0] for row in data["labeledRows"] if row["cells"]["filepath"].startswith(str(climb))} == {
        "climb"
    }
    climb.rename(tmp_path / "videos/new")
    data = run_review(tmp_path / "videos", tmp_path, model=review_model[0], clips=1)
    assert [row["cells"].get("site") for row in data["labeledRows"]] == 5 * [None]
    assert data["clips"][0]["cells"]["site"] == "new"


def test_preview_of_noise_stays_within_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "PREVIEW_HEIGHT_PX", 320)
    write_video(tmp_path / "noise.mp4", np.random.default_rng(0).integers(0, 256, (10, 90, 160, 3), np.uint8), fps=10)
    page_path = bgdebias.review(tmp_path / "noise.mp4", tmp_path / "page.html")
    assert 100e3 < len(json.dumps(read_page_data(page_path)["clips"][0])) < 49e6 / 200
    codec = av.open(io.BytesIO(page.render_preview_video(tmp_path / "noise.mp4").video)).streams.video[0].codec_context
    assert (codec.name, codec.profile, codec.pix_fmt) == ("h264", "Main", "yuv420p")


def test_preview_magnifies_actor_and_keeps_static_frames(tmp_path):
    frames = np.random.default_rng(0).integers(0, 100, (1, 240, 320, 3), np.uint8).repeat(100, axis=0)
    for step, frame in enumerate(frames[60:80]):
        frame[150:180, 30 + 8 * step : 50 + 8 * step] = 255, 0, 0
    write_video(tmp_path / "actor.mp4", frames, fps=10, options=dict(preset="ultrafast"))
    preview = page.render_preview_video(tmp_path / "actor.mp4")
    preview_frames = np.stack(
        [frame.to_ndarray(format="rgb24") for frame in av.open(io.BytesIO(preview.video)).decode()]
    )
    is_red = (preview_frames[..., 0] > 180) & (preview_frames[..., 1] < 80)
    frame_area, crop_area = is_red[..., :-48].sum(axis=(1, 2)), is_red[..., -48:].sum(axis=(1, 2))
    assert (crop_area[2:18] > 3 * frame_area[2:18]).all()
    assert (frame_area[2:18] > 0).all()
    assert (preview.seconds, round(preview.speedup, 1), (frame_area == 0).sum() >= page.MAX_STATIC_FRAMES) == (
        10,
        1,
        True,
    )


@pytest.mark.parametrize("multi_label", [False, True])
def test_select_k_center_finds_new_and_rare_classes(multi_label):
    labels = torch.tensor([0] * 12 + [1] * 2 + [0] * 200 + [1] * 3 + [2] * 3)
    features = 6 * torch.eye(16)[labels] + torch.randn(len(labels), 16) / 2
    clip_ids = torch.arange(1, 15)
    training_set = TrainingSet(features[:14], torch.eye(2, dtype=torch.bool)[labels[:14]], clip_ids, clip_ids, clip_ids)
    head = refit_head(HeldOutCameraHead(2, dict(actor=16), multi_label), training_set)
    selected = sampling.select_k_center(head, features[14:].half(), 6)
    assert {1, 2} <= set(labels[14:][selected[:3]].tolist())
    assert len(set(selected)) == 6


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(out="page.csv"), "must name an .html file"),
        (dict(like="walk"), "needs a --model"),
        (dict(window=0), "positive number of seconds"),
        (dict(like="fox", model=True), "none of the model's classes"),
    ],
)
def test_review_rejects_invalid_options(review_videos, review_model, options, message, tmp_path):
    options = options | dict(
        out=tmp_path / options.get("out", "page.html"), model=options.get("model") and review_model[0]
    )
    with pytest.raises(InputError, match=message):
        bgdebias.review(review_videos[0], **options)
