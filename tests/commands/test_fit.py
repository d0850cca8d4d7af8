"""`fit`, `evaluate` and `learn` on synthetic footage, and the feature cache that they share."""

import json
import re
import shutil
import tempfile
import zipfile

import av
import numpy as np
import pytest
from mmaction.apis import inference_recognizer, init_recognizer

import bgdebias
from bgdebias import Classifier, InputError, inference
from bgdebias.data import Clip, ClipTable
from bgdebias.data.training_record import TrainingRecord
from bgdebias.inference import compute_feature_key
from bgdebias.testing import paint_scene, write_class_directories, write_clip
from bgdebias.video import write_video
from helpers.support import (
    ROOT,
    load_saved_file,
    make_clip,
    read_results,
    run_cli,
    run_test_script,
    run_training,
)

CLASSES = ["walk", "climb", "blank"]


@pytest.fixture(scope="module")
def fit_result(environment, custom_dataset, encoder, tmp_path_factory):
    """The checkpoint of a fit on all ten cameras, and the classifier that `fit` returned."""
    path = tmp_path_factory.mktemp("fitted") / "model.pth"
    return path, bgdebias.fit(custom_dataset / "videos", path, encoder=encoder)


@pytest.fixture
def fitted_model(fit_result):
    return fit_result[0]


@pytest.fixture(scope="module")
def new_site_videos(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("elsewhere"), range(20, 24), CLASSES, seed=5)


@pytest.fixture
def forbid_decoding(monkeypatch):
    def reject_open(path, *args, **kwargs):
        raise AssertionError(f"{path} was opened")

    return lambda: monkeypatch.setattr(av, "open", reject_open)


def write_labels(path, *directories, relabel=lambda video, label: label):
    """List the videos in place. Unlike copies, they keep their cached features."""
    videos = [video for directory in directories for video in sorted(directory.rglob("*.MP4"))]
    rows = [f"{video},{relabel(video, video.parts[-3])},{video.parts[-2]}\n" for video in videos]
    path.write_text("filepath,label,site\n" + "".join(rows))
    return path


def predict_scores(model, videos):
    predictions = Classifier(model).predict(sorted(videos.rglob("*.MP4")))
    return np.array([[score for _, score in sorted(prediction.scores.items())] for prediction in predictions])


def test_fit_prints_short_summary_that_classifier_repeats(custom_dataset, encoder, tmp_path, capsys):
    assert run_cli("fit", custom_dataset / "videos", "--out", tmp_path / "model.pth", "--encoder", encoder) == 0
    output = capsys.readouterr().out
    assert len(output.splitlines()) <= 24
    assert "CNN" not in output
    assert "come from 10 sites, each of which was new" in output
    balanced = re.search(r"counts equally: (([0-9.]+)% \(.*?\))", output)
    assert float(balanced[2]) > 80
    assert f"Its balanced accuracy was {balanced[1]} on 30 clips" in str(Classifier(tmp_path / "model.pth"))
    assert run_cli("fit", custom_dataset / "videos", "--out", tmp_path / "model.pth", "--encoder", encoder) == 1
    assert "--overwrite" in capsys.readouterr().err


def test_fit_matches_prepare_and_train_and_excludes_test_split(
    custom_dataset, model, encoder, new_site_videos, tmp_path
):
    source, out = custom_dataset / "prepared/videos.csv", tmp_path / "model.pth"
    bgdebias.fit(source, out, root=custom_dataset / "videos", encoder=encoder)
    np.testing.assert_allclose(predict_scores(out, new_site_videos), predict_scores(model, new_site_videos), atol=1e-4)
    (task_result,) = read_results(custom_dataset / "prepared/classifier")["tasks"]
    evaluation = bgdebias.evaluate(out, source, tmp_path / "evaluation", root=custom_dataset / "videos")
    assert evaluation["accuracy"] == task_result["accuracy"]
    assert evaluation["balanced_accuracy"] == task_result["balanced_accuracy"]
    assert (
        run_test_script(custom_dataset / "prepared/classifier.py", out, tmp_path / "test")["cnn"] == task_result["cnn"]
    )


def test_fit_reports_single_site_class_as_untested(custom_dataset, encoder, tmp_path, capsys):
    new_videos = write_class_directories(tmp_path / "videos", [3], ["drop"], clip_count=5)
    source = write_labels(tmp_path / "labels.csv", custom_dataset / "videos", new_videos)
    classifier = bgdebias.fit(source, tmp_path / "model.pth", encoder=encoder)
    assert "Only one site has training clips of 'drop'" in capsys.readouterr().out
    assert "on 30 clips of only 3 of its 4 classes" in str(classifier)


def test_fit_returns_classifier_that_matches_its_checkpoint(fit_result, new_site_videos):
    path, returned = fit_result
    videos = sorted(new_site_videos.rglob("*.MP4"))[::4]
    assert list(returned.predict(videos)) == list(Classifier(path).predict(videos))


def test_classifier_gives_ood_clip_no_label(fitted_model, tmp_path):
    """The whole frame moves, whereas the training clips have one small actor in a static scene."""
    texture = np.random.default_rng(0).integers(0, 255, (96, 128, 3), np.uint8).repeat(4, 0).repeat(4, 1)
    frames = np.stack([texture[time * 2 :, :][:96, :128] for time in range(24)])
    frames[:, :, 64:] = frames[::-1, :, 64:]
    write_video(tmp_path / "turmoil.mp4", frames, 12)
    (prediction,) = Classifier(fitted_model).predict([tmp_path / "turmoil.mp4"])
    assert prediction.labels == []
    assert list(prediction.scores.values()) == pytest.approx([1 / 3] * 3, abs=0.03)


def test_checkpoint_contains_no_private_path(fitted_model, model, custom_dataset, new_site_videos, tmp_path):
    bgdebias.learn(model, new_site_videos, tmp_path / "learned.pth")
    for path in (fitted_model, tmp_path / "learned.pth"):
        with zipfile.ZipFile(path) as archive:
            stored = archive.read(next(name for name in archive.namelist() if name.endswith("data.pkl")))
        stored += path.with_suffix(".py").read_bytes()
        for private in (tempfile.gettempdir(), str(ROOT), custom_dataset.name, "5.31N", "PICT"):
            assert private.encode() not in stored


def test_mmaction_runs_fitted_model_with_generated_config(fitted_model, new_site_videos):
    video = min(new_site_videos.rglob("*.MP4"))
    result = inference_recognizer(
        init_recognizer(fitted_model.with_suffix(".py"), str(fitted_model), "cpu"), str(video)
    )
    np.testing.assert_allclose(result.pred_score, predict_scores(fitted_model, new_site_videos)[0], atol=1e-5)


def test_learn_matches_fit_on_all_clips(custom_dataset, fitted_model, encoder, new_site_videos, tmp_path):
    new_videos = write_class_directories(tmp_path / "later", range(5, 12), ["drop", "walk"], seed=9)
    joint_source = write_labels(tmp_path / "all.csv", custom_dataset / "videos", new_videos)
    bgdebias.fit(joint_source, tmp_path / "at once.pth", encoder=encoder)
    bgdebias.learn(fitted_model, new_videos, tmp_path / "in steps.pth")
    expected = predict_scores(tmp_path / "at once.pth", new_site_videos)
    np.testing.assert_allclose(predict_scores(tmp_path / "in steps.pth", new_site_videos), expected, atol=2e-3)


def test_learn_with_corrected_labels_matches_fit_on_correct_labels(
    custom_dataset, fitted_model, encoder, new_site_videos, tmp_path, forbid_decoding
):
    def corrupt_label(video, label):
        return {("walk", "site 1 5.31N"): "wlak", ("climb", "site 2 5.31N"): "blank"}.get(video.parts[-3:-1], label)

    expected = predict_scores(fitted_model, new_site_videos)
    forbid_decoding()
    bgdebias.fit(
        write_labels(tmp_path / "wrong.csv", custom_dataset / "videos", relabel=corrupt_label),
        tmp_path / "wrong.pth",
        encoder=encoder,
    )
    corrected = bgdebias.learn(tmp_path / "wrong.pth", custom_dataset / "videos", tmp_path / "corrected.pth")
    assert corrected.classes == ["blank", "climb", "walk"]
    np.testing.assert_allclose(predict_scores(tmp_path / "corrected.pth", new_site_videos), expected, atol=2e-3)


def write_flags(path, videos, columns):
    """Write a 0/1 column for each key of `columns`, with a 1 for the clips in the class directory that it maps to."""
    rows = [["filepath", *columns, "site"]]
    for video in sorted(videos.rglob("*.MP4")):
        rows.append([str(video), *(str(int(video.parts[-3] == name)) for name in columns.values()), video.parts[-2]])
    path.write_text("".join(",".join(row) + "\n" for row in rows))
    return path


def test_learn_keeps_labels_of_unlisted_classes(custom_dataset, encoder, new_site_videos, tmp_path, capsys):
    first = write_flags(tmp_path / "first.csv", custom_dataset / "videos", dict(walk="walk"))
    bgdebias.fit(first, tmp_path / "1.pth", encoder=encoder)
    second = write_flags(tmp_path / "second.csv", custom_dataset / "videos", dict(climb="climb", moves="walk"))
    assert bgdebias.learn(tmp_path / "1.pth", second, tmp_path / "2.pth").classes == ["walk", "climb", "moves"]
    third = write_flags(tmp_path / "third.csv", custom_dataset / "videos", dict(moves="nowhere"))
    assert bgdebias.learn(tmp_path / "2.pth", third, tmp_path / "3.pth").classes == ["walk", "climb"]
    output = capsys.readouterr().out
    assert "10 lose 'moves'" in output
    assert "no longer knows 'moves'" in output

    evaluation = bgdebias.evaluate(tmp_path / "3.pth", new_site_videos, tmp_path / "evaluation")
    assert evaluation["accuracy"]["clips"] == 12  # A blank clip is correct without any label.
    assert evaluation["accuracy"]["percent"] > 80


def test_learn_rejects_corrections_that_leave_one_class(custom_dataset, fitted_model, tmp_path):
    with pytest.raises(InputError, match="two classes"):
        bgdebias.learn(
            fitted_model,
            write_labels(tmp_path / "a.csv", custom_dataset / "videos", relabel=lambda *_: "walk"),
            tmp_path / "a.pth",
        )


def test_learn_replaces_clips_with_corrected_times_or_added_sites(custom_dataset, encoder, tmp_path):
    def write_segments(name, end, with_sites):
        videos = sorted(custom_dataset.glob("videos/*/*/*"))
        rows = [f"{video},{video.parts[-3]},0,{end},{video.parts[-2] * with_sites}\n" for video in videos]
        (tmp_path / name).write_text("filepath,label,start,end,site\n" + "".join(rows))
        return tmp_path / name

    first = bgdebias.fit(write_segments("1.csv", 1.5, False), tmp_path / "1.pth", encoder=encoder)
    assert first.metrics["footing"]["at_new_sites"] == 0
    second = bgdebias.learn(tmp_path / "1.pth", write_segments("2.csv", 1.5, True), tmp_path / "2.pth")
    assert second.metrics["footing"]["at_new_sites"] == 30
    assert not second.record.has_unknown_sites
    third = bgdebias.learn(tmp_path / "2.pth", write_segments("3.csv", 1.9, True), tmp_path / "3.pth")
    assert third.metrics["accuracy"]["clips"] == len(third.record.labels) == 30


def test_feature_cache_avoids_decoding_across_splits_and_commands(encoder, tmp_path, forbid_decoding):
    """The clips are long, so that a blank clip of the same split could affect their frame selection."""
    videos = write_class_directories(tmp_path / "videos", range(4), ["walk", "blank"], seconds=9, clip_count=1)
    run_training(bgdebias.prepare(videos, tmp_path / "first", encoder=encoder), tmp_path / "first run")
    forbid_decoding()
    run_training(bgdebias.prepare(videos, tmp_path / "second", encoder=encoder, seed=1), tmp_path / "second run")
    bgdebias.fit(videos, tmp_path / "model.pth", encoder=encoder)
    bgdebias.predict(tmp_path / "model.pth", videos, tmp_path / "scores.csv", camera=r"site \d+")
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 9


def test_feature_cache_follows_file_changes(fitted_model, tmp_path, monkeypatch):
    def predict_clip():
        (prediction,) = Classifier(fitted_model).predict([tmp_path / "clip.mp4"])
        return prediction

    for label in ("walk", "climb"):
        write_clip(tmp_path / "clip.mp4", paint_scene(2), [label], np.random.default_rng(0))
        miss, hit = predict_clip(), predict_clip()
        assert miss.labels == [label]
        assert hit == miss
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "no cache"))
    assert predict_clip() == hit


def test_feature_key_depends_on_weights_settings_and_pipeline(fitted_model):
    classifier = Classifier(fitted_model)
    model, steps = classifier.model, classifier.config.test_pipeline
    keys = [
        compute_feature_key(model, steps),
        compute_feature_key(model, [step for step in steps if step.type not in inference.ACTOR_TRANSFORMS]),
    ]
    model.cls_head.weight += 1
    assert compute_feature_key(model, steps) == keys[0]
    next(model.backbone.parameters()).data += 1
    keys.append(compute_feature_key(model, steps))
    model.backbone.pixel_statistics += 1
    keys.append(compute_feature_key(model, steps))
    model.side += 14
    keys.append(compute_feature_key(model, steps))
    assert len(set(keys) - {None}) == 5
    assert compute_feature_key(model, [*steps, dict(type="Flip")]) is None
    assert compute_feature_key(model, [dict(type="SampleFrames", clip_len=1)]) is None


def test_evaluate_reports_classes_sites_and_errors(fitted_model, new_site_videos, tmp_path):
    def swap_one_label(video, label):
        return "walk" if video.parts[-3:-1] == ("blank", "site 21 5.31N") else label

    source = write_labels(tmp_path / "labels.csv", new_site_videos, relabel=swap_one_label)
    assert run_cli("evaluate", fitted_model, source, "--out", tmp_path / "out") == 0
    evaluation = json.loads((tmp_path / "out/evaluation.json").read_text())
    videos = sorted(new_site_videos.rglob("*.MP4"))
    is_correct = [
        labels == [swap_one_label(clip.path, clip.path.parts[-3])]
        for clip, _, labels, *_ in Classifier(fitted_model).predict(videos)
    ]
    assert (
        evaluation["accuracy"].keys() == evaluation["balanced_accuracy"].keys() == {"percent", "low", "high", "clips"}
    )
    assert evaluation["accuracy"]["percent"] == pytest.approx(100 * np.mean(is_correct))
    assert [(entry["name"], entry["videos"]) for entry in evaluation["by_class"]] == [
        ("blank", 3),
        ("climb", 4),
        ("walk", 5),
    ]
    assert [site["name"] for site in evaluation["by_camera"]] == [f"site {n} 5.31N" for n in range(20, 24)]
    assert [site["accuracy"]["percent"] for site in evaluation["by_camera"]] == pytest.approx(
        100 * np.reshape(is_correct, (3, 4)).mean(axis=0)
    )
    assert evaluation["footing"] == dict(sites=4, at_new_sites=12, at_trained_sites=0, at_unknown_sites=0)
    assert evaluation["blank_thresholds"][0]["animals_lost"] == 1
    assert evaluation["wrong"][0]["labels"] == ["walk"]

    page = (tmp_path / "out/index.html").read_text()
    assert page.count("data:image/jpeg") == 5 * is_correct.count(False)
    for private in ("5.31N", new_site_videos.name, tempfile.gettempdir()):
        assert private not in re.sub(r'"data:image[^"]*"', "", page)


def test_evaluate_logs_time_estimate_only_for_uncached_clips(
    fitted_model, new_site_videos, tmp_path, monkeypatch, capsys
):
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(inference, "MIN_CLIPS_FOR_TIME_ESTIMATE", 4)
    source = write_labels(tmp_path / "labels.csv", new_site_videos / "walk")
    bgdebias.evaluate(fitted_model, source, tmp_path / "first")
    assert "Looking at 4 clips should take about" in capsys.readouterr().err
    bgdebias.evaluate(fitted_model, source, tmp_path / "from the cache")
    assert "should take" not in capsys.readouterr().err


def test_evaluate_page_escapes_class_names(custom_dataset, encoder, new_site_videos, tmp_path):
    def add_markup(video, label):
        return f"<script>{label}"

    def swap_labels_with_markup(video, label):
        return add_markup(video, "climb" if label == "walk" else "walk")

    bgdebias.fit(
        write_labels(tmp_path / "a.csv", custom_dataset / "videos", relabel=add_markup),
        tmp_path / "m.pth",
        encoder=encoder,
    )
    bgdebias.evaluate(
        tmp_path / "m.pth",
        write_labels(tmp_path / "b.csv", new_site_videos / "climb", relabel=swap_labels_with_markup),
        tmp_path / "out",
    )
    page = (tmp_path / "out/index.html").read_text()
    assert "<script>" not in page
    assert "&lt;script&gt;walk" in page


def test_leakage_check_finds_renamed_copies_and_shared_sites(
    custom_dataset, fitted_model, new_site_videos, tmp_path, capsys
):
    copies = shutil.copytree(custom_dataset / "videos", tmp_path / "copies")
    for video in list(copies.rglob("*.MP4")):
        video.rename(video.with_name("renamed.MP4"))
    with pytest.raises(InputError, match="trained on this video or on a copy"):
        bgdebias.evaluate(fitted_model, copies, tmp_path / "out")
    with pytest.raises(InputError, match="trained on this video or on a copy"):
        bgdebias.learn(fitted_model, new_site_videos, tmp_path / "next.pth", test=copies)
    with pytest.raises(InputError, match="has not learned yet"):
        bgdebias.learn(fitted_model, copies, tmp_path / "next.pth")

    write_clip(copies / "walk/Site_3_5.31N/new.MP4", paint_scene(3), ["walk"], np.random.default_rng(77))
    bgdebias.learn(fitted_model, new_site_videos, tmp_path / "next.pth", test=copies)
    output, log = capsys.readouterr()
    assert "leaves out 30 clips" in log
    assert "1 test clips come from sites that the model was trained at" in output
    assert re.search(r"both learned and tested on are '.ite.3.5\.31N'", output)


def test_training_record_distinguishes_videos_that_differ_at_their_end(tmp_path):
    for name, end in (("a.mp4", b"a"), ("b.mp4", b"b"), ("copy of a.mp4", b"a")):
        (tmp_path / name).write_bytes(bytes(100_000) + end)
    table, record = ClipTable(tmp_path, [], [Clip("b.mp4"), Clip("copy of a.mp4")]), TrainingRecord()
    record.add_clips(table.replace_clips([Clip("a.mp4")]))
    assert record.find_training_overlap(table) == [Clip("copy of a.mp4")]


def test_evaluate_reports_clips_of_unknown_classes(fitted_model, new_site_videos, tmp_path, capsys):
    new_videos = write_class_directories(tmp_path / "videos", [20], ["drop"])
    source = write_labels(tmp_path / "labels.csv", new_site_videos, new_videos)
    evaluation = bgdebias.evaluate(fitted_model, source, tmp_path / "out")
    assert "1 test clips are of classes that the model does not know ('drop')" in capsys.readouterr().err
    assert (evaluation["accuracy"]["clips"], evaluation["not_counted"]) == (12, 1)
    assert evaluation["blank_thresholds"][0]["share_of_animals_lost"]["clips"] == 9


def test_official_split_keeps_video_that_is_in_both_splits(tiny_data, encoder, tmp_path):
    """UCF-101 has such a video."""
    data = shutil.copytree(tiny_data, tmp_path / "data")
    shutil.copy(data / "UCF-101/Run/v_Run_g01_c01.avi", data / "UCF-101/Run/v_Run_g07_c01.avi")
    config = bgdebias.prepare(data, tmp_path / "prepared", encoder=encoder)
    bgdebias.fit(data, tmp_path / "model.pth", encoder=encoder)
    accuracy = bgdebias.evaluate(tmp_path / "model.pth", data, tmp_path / "evaluation")["accuracy"]
    assert accuracy["clips"] == 9
    assert run_test_script(config, tmp_path / "model.pth", tmp_path / "test")["cnn"] == pytest.approx(
        accuracy["percent"]
    )
    assert run_cli("audit", config, tmp_path / "model.pth", "--swaps", 2, "--out", tmp_path / "audit") == 0
    assert json.loads((tmp_path / "audit/audit.json").read_text())["clips"] == 8


def test_evaluate_accepts_gradient_trained_model(finished_run, tiny_data, tmp_path):
    evaluation = bgdebias.evaluate(finished_run / "task_2.pth", tiny_data, tmp_path)
    assert evaluation["accuracy"]["percent"] == pytest.approx(read_results(finished_run)["tasks"][2]["cnn"])


def test_inferred_cameras_group_the_split_and_keep_the_caveat(tmp_path, capsys):
    """This needs a real encoder, since the scene features of a tiny random one encode little more than brightness."""
    for camera in range(10):
        for index in range(2):
            label = ["walk", "climb"][camera % 2]
            write_clip(
                tmp_path / f"videos/{label}/{camera}_{index}.mp4",
                paint_scene(camera),
                [label],
                np.random.default_rng([camera, index]),
            )
    config = bgdebias.prepare(tmp_path / "videos", tmp_path / "prepared", preset="small")
    rows = (tmp_path / "prepared/videos.csv").read_text().splitlines()[1:]
    camera_splits = {(re.search(r"/([0-9])_", row)[1], ",test" in row) for row in rows}
    assert len(camera_splits) == 10

    capsys.readouterr()
    run_training(config, tmp_path / "run")
    summary = capsys.readouterr().out.rpartition("The test's figures")[2]
    assert "Balanced accuracy" in summary
    assert "may flatter" in summary
    assert not re.search("CNN|NME|BWF", summary)
    assert run_cli("report", tmp_path / "run", "--out", tmp_path / "report") == 0
    assert "may flatter" in capsys.readouterr().out
    for name in ("index.html", "means.csv", "means.md", "means.tex"):
        assert "may flatter" in (tmp_path / "report" / name).read_text()


def test_test_script_labels_blank_videos_as_predict_does(custom_dataset, model, tmp_path):
    write_video(tmp_path / "black.mp4", np.zeros((24, 96, 128, 3), np.uint8), 12)
    make_clip(tmp_path / "still.mp4", count=1)
    (tmp_path / "list.txt").write_text("black.mp4 0\nstill.mp4 0\n")
    dataset = dict(_delete_=True, type="VideoListDataset", ann_file=str(tmp_path / "list.txt"), data_root=str(tmp_path))
    dataset.update(classes=load_saved_file(model)["meta"]["dataset_meta"]["classes"], test_mode=True)
    (tmp_path / "config.py").write_text(
        f"_base_ = [{str(custom_dataset / 'prepared/classifier.py')!r}]\n"
        f"test_dataloader = dict(dataset=dict({dataset!r}, pipeline=_base_.test_pipeline))\n"
    )
    assert run_test_script(tmp_path / "config.py", model, tmp_path / "test")["cnn"] == 100


def test_missing_actor_count_is_the_same_for_cache_hits_and_misses(encoder, tmp_path, monkeypatch, capsys):
    videos = write_class_directories(tmp_path / "videos", range(2), ["walk", "blank"])
    for index, directory in enumerate(sorted((videos / "walk").iterdir())):
        scene = paint_scene(10 + index, width=256)
        write_video(directory / "pan.MP4", np.stack([scene[:, 2 * step : 2 * step + 128] for step in range(32)]), 16)

    def fit_and_count(name):
        bgdebias.fit(videos, tmp_path / name, encoder=encoder)
        return tuple(map(int, re.findall(r"No actor was found in (\d+) of (\d+) clips", capsys.readouterr().out)[0]))

    assert fit_and_count("miss.pth") == (2, 6)

    opened_files, open_container = [], av.open
    monkeypatch.setattr(
        av, "open", lambda path, *args, **kwargs: opened_files.append(path) or open_container(path, *args, **kwargs)
    )
    assert fit_and_count("hit.pth") == (2, 6)
    assert opened_files == []

    monkeypatch.setattr(inference, "ACTOR_FLAG_ENTRY_NAME", "a flag that is not cached")
    assert fit_and_count("features only.pth") == (2, 6)
