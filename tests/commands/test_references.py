"""Where `fit`, `learn`, `evaluate`, `predict` and the incremental loops take references and detections from."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

import bgdebias
from bgdebias import Classifier, InputError, inference
from bgdebias.data import Clip, ClipTable
from bgdebias.inference import ClipReader
from bgdebias.localization import ActorLocalizer
from bgdebias.testing import paint_scene, write_class_directories
from bgdebias.video import write_video
from helpers.csv_files import read_csv
from helpers.detections import make_box, make_entry, write_detections
from helpers.support import SimulatedCrash, inject_crash, load_saved_file, read_results, run_cli, run_training

CLASSES = ["walk", "climb"]
STORED_DIRECTORY = Path(__file__).parents[1] / "stored/2"


@pytest.fixture(scope="module")
def source(environment, tmp_path_factory):
    """A directory with six clips in `train` and six in `test`, all from one camera."""
    directory = tmp_path_factory.mktemp("one camera")
    for seed, split in enumerate(("train", "test")):
        write_class_directories(directory / split, [0], CLASSES, seed=seed, clip_count=3)
    return directory


@pytest.fixture(scope="module")
def fitted_model(source, encoder, tmp_path_factory):
    path = tmp_path_factory.mktemp("fitted") / "model.pth"
    bgdebias.fit(source, path, encoder=encoder)
    return path


@pytest.fixture
def references(monkeypatch):
    """The reference paths of each video that `ActorLocalizer` has located, by the video's path."""
    recorded, original_locate = {}, ActorLocalizer.locate

    def record_references(self, path, window=None):
        recorded.setdefault(str(path), set()).update(self.get_reference_paths(path))
        return original_locate(self, path, window)

    monkeypatch.setattr(ActorLocalizer, "locate", record_references)
    return recorded


def list_videos(directory):
    return sorted(map(str, directory.rglob("*.MP4")))


def get_mutual_references(*directories):
    """Map each video of each directory to all the other videos of that directory."""
    return {video: set(videos) - {video} for videos in map(list_videos, directories) for video in videos}


def write_video_table(path, videos):
    path.write_text("filepath,site\n" + "".join(f"{video},north\n" for video in videos))
    return path


def read_features(model_path):
    return load_saved_file(model_path)["observed"][0][0]


def test_fit_and_evaluate_take_references_from_own_split(source, encoder, references, tmp_path):
    bgdebias.fit(source, tmp_path / "model.pth", encoder=encoder)
    assert references == get_mutual_references(source / "train")
    references.clear()
    bgdebias.evaluate(tmp_path / "model.pth", source, tmp_path / "evaluation")
    assert references == get_mutual_references(source / "test")


def test_learn_takes_references_from_learned_and_new_training_clips(source, encoder, references, tmp_path):
    first_rows = [f"{video},{Path(video).parts[-3]},north\n" for video in list_videos(source / "train")[1:]]
    (tmp_path / "first.csv").write_text("filepath,label,site\n" + "".join(first_rows))
    bgdebias.fit(tmp_path / "first.csv", tmp_path / "first.pth", encoder=encoder)
    references.clear()
    bgdebias.learn(tmp_path / "first.pth", source, tmp_path / "second.pth")
    new_video, *learned_videos = list_videos(source / "train")
    assert references == {new_video: set(learned_videos), **get_mutual_references(source / "test")}


def test_incremental_loops_match_fit_and_evaluate(source, fitted_model, encoder, references, tmp_path):
    config = bgdebias.prepare(source, tmp_path / "prepared", encoder=encoder)
    references.clear()
    options = ["train_dataloader.num_workers=1", "val_dataloader.num_workers=1"]
    run_directory = run_training(config, tmp_path / "run", options=options)
    assert references == get_mutual_references(source / "train", source / "test")
    assert torch.equal(read_features(run_directory / "task_0.pth"), read_features(fitted_model))
    evaluation = bgdebias.evaluate(fitted_model, source, tmp_path / "evaluation")
    assert read_results(run_directory)["tasks"][0]["by_class"] == evaluation["by_class"]


def test_results_are_independent_of_cache_and_worker_count(source, fitted_model, encoder, tmp_path, monkeypatch):
    def run_commands(name, worker_count):
        bgdebias.fit(source, tmp_path / f"{name}.pth", encoder=encoder, workers=worker_count)
        bgdebias.predict(fitted_model, table_path, tmp_path / f"{name}.csv", labels=True, workers=worker_count)
        tables = [(tmp_path / f"{name}{suffix}").read_bytes() for suffix in (".held_out.csv", ".csv")]
        return read_features(tmp_path / f"{name}.pth").tolist(), tables

    table_path = write_video_table(tmp_path / "videos.csv", list_videos(source / "train"))
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "cache"))
    expected = run_commands("cold", 3)
    assert expected[0] == read_features(fitted_model).tolist()
    assert run_commands("warm", 1) == expected
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "disabled"))
    monkeypatch.setenv("BGDEBIAS_CACHE_GB", "0")
    assert run_commands("disabled", 1) == expected
    assert not list((tmp_path / "disabled").rglob("*.entry"))


def interrupt_predict(monkeypatch, *arguments):
    """Crash `predict` after it has scored two clips."""
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, inference, "predict_batch", 3)
        bgdebias.predict(*arguments, workers=1)


def test_resumed_predict_takes_references_from_whole_source(source, fitted_model, references, tmp_path, monkeypatch):
    table_path = write_video_table(tmp_path / "videos.csv", list_videos(source / "test"))
    bgdebias.predict(fitted_model, table_path, tmp_path / "whole.csv")
    interrupt_predict(monkeypatch, fitted_model, table_path, tmp_path / "scores.csv")
    references.clear()
    bgdebias.predict(fitted_model, table_path, tmp_path / "scores.csv")
    assert references == dict(list(get_mutual_references(source / "test").items())[2:])
    assert (tmp_path / "scores.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()


def test_resumed_predict_rescores_clips_whose_references_changed(
    source, fitted_model, references, tmp_path, monkeypatch
):
    videos = list_videos(source / "test")
    table_path = write_video_table(tmp_path / "videos.csv", videos[:-1])
    interrupt_predict(monkeypatch, fitted_model, table_path, tmp_path / "scores.csv")
    references.clear()
    bgdebias.predict(fitted_model, write_video_table(table_path, videos), tmp_path / "scores.csv")
    assert references == get_mutual_references(source / "test")


def test_duplicate_for_timelapse_is_no_reference(source, fitted_model, references, tmp_path):
    videos = shutil.copytree(source / "test/walk", tmp_path / "videos")
    expected_references, original = get_mutual_references(videos), Path(list_videos(videos)[0])
    shutil.copy(original, original.with_name("PICT0000 copy.MP4"))
    bgdebias.predict(fitted_model, videos, tmp_path / "scores.csv", timelapse=True)
    assert references == expected_references
    scores = {row["File"]: row["walk"] for row in read_csv(tmp_path / "scores.csv")}
    assert scores["PICT0000 copy.MP4"] == scores["PICT0000.MP4"]


def test_classifier_takes_references_from_its_videos_unless_bound(source, fitted_model, references, tmp_path):
    videos, classifier = list_videos(source / "test"), Classifier(fitted_model)
    predictions = list(classifier.predict(iter(videos)))
    assert references == get_mutual_references(source / "test")
    bound_classifier = classifier.bind_source(ClipTable(Path(), [], list(map(Clip, videos))))
    assert list(bound_classifier.predict(videos[0])) == predictions[:1]

    references.clear()
    (prediction,) = classifier.predict(videos[0])
    bgdebias.predict(fitted_model, videos[0], tmp_path / "scores.csv")
    assert references == {videos[0]: set()}
    assert read_csv(tmp_path / "scores.csv")[0]["walk"] == f"{prediction.scores['walk']:.5f}"


def test_cache_probe_localizes_no_uncached_clip(source, fitted_model, references, tmp_path, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_CACHE", str(tmp_path / "cache"))
    classifier, clip = Classifier(fitted_model), Clip(list_videos(source)[0])
    assert not classifier.reader.has_features(clip)
    assert references == {}
    list(classifier.predict(clip))
    assert classifier.reader.has_features(clip)


def write_source_detections(path, source, bbox=(0.6, 0.1, 0.3, 0.4)):
    return write_detections(path, [make_entry(video, [make_box(bbox=bbox)]) for video in list_videos(source)])


def test_detections_file_replaces_references(source, fitted_model, encoder, references, tmp_path, capsys):
    option = ["--detections", write_source_detections(tmp_path / "boxes.json", source)]
    model_path, new_videos = tmp_path / "model.pth", source / "test/walk"
    assert run_cli("fit", source, "--out", model_path, "--encoder", encoder, *option) == 0
    assert "--detections" in capsys.readouterr().out.splitlines()[-1]
    assert not torch.equal(read_features(model_path), read_features(fitted_model))
    assert run_cli("evaluate", model_path, source, "--out", tmp_path, *option) == 0
    assert run_cli("learn", model_path, source / "test", "--out", tmp_path / "next.pth", *option) == 0
    assert run_cli("predict", model_path, new_videos, "--out", tmp_path / "scores.csv", *option) == 0
    assert references == {}
    evaluated_scores = [row["walk"] for row in read_csv(tmp_path / "predictions.csv") if row["label"] == "walk"]
    assert [row["walk"] for row in read_csv(tmp_path / "scores.csv")] == evaluated_scores


def test_feature_cache_follows_boxes_and_not_their_file(source, fitted_model, tmp_path):
    classifier, clip = Classifier(fitted_model), Clip(list_videos(source)[0])

    def get_entry_path(name, **options):
        path = write_source_detections(tmp_path / name, source, **options)
        return classifier.bind_source(ClipTable(Path(), [], [clip]), path).reader.get_cache_entry(clip).path

    assert get_entry_path("a.json") == get_entry_path("b.json") != get_entry_path("a.json", bbox=(0, 0, 0.5, 0.5))


def test_learn_rejects_detections_without_test_videos_before_writing(source, fitted_model, tmp_path):
    new_videos = write_class_directories(tmp_path / "new", [0], ["drop"])
    path = write_source_detections(tmp_path / "boxes.json", new_videos)
    with pytest.raises(InputError, match="no entry for 6 videos"):
        bgdebias.learn(fitted_model, new_videos, tmp_path / "next.pth", test=source / "test", detections=path)
    assert not (tmp_path / "next.pth").exists()


@pytest.mark.parametrize("command, output_name", [("predict", "a.csv"), ("evaluate", "a"), ("learn", "a.pth")])
def test_stored_model_rejects_detections(command, output_name, source, tmp_path, capsys):
    path = write_source_detections(tmp_path / "boxes.json", source)
    arguments = [STORED_DIRECTORY / "fitted.pth", source, "--out", tmp_path / output_name, "--detections", path]
    assert run_cli(command, *arguments) == 1
    assert "this model cannot use detections" in capsys.readouterr().err
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and file != path]


def test_stored_model_takes_no_references(source, references, tmp_path):
    bgdebias.predict(STORED_DIRECTORY / "fitted.pth", source / "test/walk", tmp_path / "scores.csv")
    assert len(read_csv(tmp_path / "scores.csv")) == 3
    assert references == {}


def test_predict_and_evaluate_count_clips_without_actor(fitted_model, tmp_path, monkeypatch, capsys):
    videos = write_class_directories(tmp_path / "videos", [20], ["climb"])
    scene = paint_scene(10, width=256)
    panning_frames = np.stack([scene[:, 2 * step : 2 * step + 128] for step in range(32)])
    write_video(videos / "walk/site 21/pan.MP4", panning_frames, 16)
    bgdebias.predict(fitted_model, videos, tmp_path / "scores.csv")
    assert "No actor was found in 1 of 2 clips" in capsys.readouterr().out
    monkeypatch.setattr(ClipReader, "_run_pipeline", lambda self, info: pytest.fail("The flag was not cached."))
    assert bgdebias.evaluate(fitted_model, videos, tmp_path)["clips_without_actor"] == 1
    assert "No actor was found in 1 of 2 clips" in capsys.readouterr().out
