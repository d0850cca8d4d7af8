"""Segments of recordings through every command, and predictions for Timelapse."""

import re

import numpy as np
import pytest
from mmaction.registry import DATASETS

import bgdebias
from bgdebias.data import Clip, ClipTable, Interval
from bgdebias.data.readers.timelapse import make_field_names
from bgdebias.data.table_io import write_rows
from bgdebias.incremental.memory import ExemplarMemory
from bgdebias.testing import FPS, paint_scene, write_class_directories, write_clip
from bgdebias.video import write_video
from helpers.csv_files import read_csv
from helpers.support import load_saved_file, make_clip, read_results, run_cli, run_training

ACTIONS = ["walk", "climb", "blank"]


@pytest.fixture(scope="module")
def recordings(environment, encoder, tmp_path_factory):
    """Ten recordings of three actions in a random order, 2 s each; `labels.csv`; and a model in `run`."""
    directory, rng = tmp_path_factory.mktemp("recordings"), np.random.default_rng(0)
    rows = [["filepath", "start", "end", "label"]]
    for camera in range(10):
        segments = []
        for position, action in enumerate(rng.permutation(ACTIONS)):
            write_clip(directory / "part.mp4", paint_scene(camera), [action], rng)
            segments.append(bgdebias.read_frames(directory / "part.mp4"))
            rows.append([f"{camera}.mp4", 2 * position, 2 * position + 2, action])
        write_video(directory / f"videos/{camera}.mp4", np.concatenate(segments), FPS)
    write_rows(directory / "labels.csv", rows)
    run_training(bgdebias.prepare(directory / "labels.csv", directory / "prepared", encoder=encoder), directory / "run")
    return directory


def test_training_on_segments_keeps_each_recording_in_one_split(recordings):
    rows = read_csv(recordings / "prepared/videos.csv")
    assert len(rows) == 30
    assert len({(row["foreground"], row["split"]) for row in rows}) == 10
    (task,) = read_results(recordings / "run")["tasks"]
    assert task["videos"] == 6
    assert task["cnn"] > 80  # Whole recordings could not score above a third.
    assert len(load_saved_file(recordings / "run/task_0.pth")["trained_on"]) == 24


def test_predict_scores_segments_of_table(recordings, tmp_path):
    bgdebias.predict(recordings / "run/task_0.pth", recordings / "labels.csv", tmp_path / "parts.csv", labels=True)
    expected_rows, predicted_rows = read_csv(recordings / "labels.csv"), read_csv(tmp_path / "parts.csv")
    assert [(row["filepath"], float(row["start"])) for row in predicted_rows] == [
        (row["filepath"], float(row["start"])) for row in expected_rows
    ]
    assert (
        sum(
            predicted["labels"] == expected["label"]
            for predicted, expected in zip(predicted_rows, expected_rows, strict=True)
        )
        >= 27
    )


def test_predict_windows_stay_within_segment(recordings, tmp_path):
    write_rows(tmp_path / "part.csv", [["filepath", "start", "end"], [recordings / "videos/0.mp4", 1, 5]])
    bgdebias.predict(recordings / "run/task_0.pth", tmp_path / "part.csv", tmp_path / "windows.csv", window=2)
    windows = [(row["start"], row["end"]) for row in read_csv(tmp_path / "windows.csv")]
    assert windows == [("1.00", "3.00"), ("3.00", "5.00")]


def test_learn_accepts_other_segment_of_learned_video_only_for_training(recordings, tmp_path):
    learned = next(row for row in read_csv(recordings / "prepared/videos.csv") if row["split"] == "train")
    segment = [recordings / "videos" / learned["foreground"], 0.5, 1.5, "rest"]
    write_rows(tmp_path / "part.csv", [["filepath", "start", "end", "label"], segment])
    model, new_videos = recordings / "run/task_0.pth", write_class_directories(tmp_path / "season", [20], ["drop"])
    with pytest.raises(bgdebias.InputError, match="trained on this video"):
        bgdebias.learn(model, new_videos, tmp_path / "new.pth", test=tmp_path / "part.csv")
    assert bgdebias.learn(model, tmp_path / "part.csv", tmp_path / "new.pth").classes[-1] == "rest"


@pytest.mark.parametrize("dataset", ["VideoTableDataset", "PairedVideoDataset"])
@pytest.mark.parametrize(
    "sampler",
    [
        dict(type="SampleFrames", clip_len=1, num_clips=4),
        dict(type="SampleActiveFrames", clip_len=1, num_clips=4),
        dict(type="UniformSample", clip_len=4),
    ],
)
def test_sampler_stays_within_segment(tmp_path, dataset, sampler):
    make_clip(tmp_path / "a.mp4", count=40, fps=10)
    (tmp_path / "t.csv").write_text("file,start,end,label,site,split\na.mp4,2,3,x,north,train\n")
    pack = dict(type="PackActionInputs", meta_keys=["frame_inds"])
    pipeline = [
        dict(type="VideoInit"),
        sampler,
        dict(type="VideoDecode"),
        dict(type="FormatShape", input_format="NCHW"),
    ]
    settings = dict(ann_file=str(tmp_path / "t.csv"), data_root=str(tmp_path), split="train")
    frames = DATASETS.build(dict(type=dataset, pipeline=[*pipeline, pack], **settings))[0]["data_samples"].frame_inds
    assert len(set(frames)) > 2
    assert set(frames) <= set(range(20, 30))


def test_exemplar_size_counts_only_its_segment(tmp_path):
    make_clip(tmp_path / "a.mp4", count=40, fps=10)
    segment = Clip("a.mp4", (0,), Interval(2, 3))
    assert ExemplarMemory().compute_size(ClipTable(tmp_path, ["x"], [segment]), segment) == (10, 10 * 48 * 64 * 3)


def test_learn_reads_custom_columns_and_tests_on_directory(model, tmp_path, capsys):
    videos = sorted(write_class_directories(tmp_path / "season", range(20, 23), ["drop"]).rglob("*.MP4"))
    write_rows(tmp_path / "season.csv", [["Clip", "Animal"], *([video, "drop"] for video in videos)])
    test = write_class_directories(tmp_path / "test", [30], ["drop", "walk"], seed=1)
    columns = ["--column", "foreground=Clip", "--column", "labels=Animal"]
    assert run_cli("learn", model, tmp_path / "season.csv", *columns, "--test", test, "--out", tmp_path / "a.pth") == 0
    assert "New classes" in capsys.readouterr().out


def test_predict_writes_one_timelapse_row_per_file(recordings, tmp_path):
    model, options = recordings / "run/task_0.pth", dict(window=2, root=recordings)
    bgdebias.predict(model, recordings / "videos", tmp_path / "scores.csv", timelapse=True, labels=True, **options)
    rows = read_csv(tmp_path / "scores.csv")
    assert list(rows[0]) == ["File", "RelativePath", "blank", "climb", "walk", "labels"]
    assert [(row["File"], row["RelativePath"]) for row in rows] == [(f"{n}.mp4", "videos") for n in range(10)]
    assert sorted(rows[0]["labels"].split(",")) == ["climb", "walk"]
    assert float(rows[0]["blank"]) < 0.5 < float(rows[0]["walk"])

    bgdebias.predict(model, recordings / "videos/0.mp4", tmp_path / "field.csv", field="Behaviour", **options)
    assert read_csv(tmp_path / "field.csv") == [dict(File="0.mp4", RelativePath="videos", Behaviour=rows[0]["labels"])]


def test_make_field_names_gives_valid_timelapse_fields():
    fields = make_field_names(["Deer, roe", "deer roe", "7", "猿", "鹿", "Date", "forêt"])
    assert fields == ["Deer_roe", "deer_roe_2", "class_7", "class", "class_2", "Date_2", "foret"]
    assert all(re.fullmatch("[A-Za-z][A-Za-z0-9_]*", field) for field in fields)
