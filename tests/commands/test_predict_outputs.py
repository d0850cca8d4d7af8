"""What `predict` and `Classifier` report: unknown clips, distinct columns, duplicates, and results after an upgrade."""

import shutil
from pathlib import Path

import pytest
import torch

import bgdebias
from bgdebias import Classifier, InputError, inference
from bgdebias.closed_form import HeldOutCameraHead
from bgdebias.commands.predict import ScoredClip, make_score_rows
from bgdebias.data import Clip, Interval
from bgdebias.incremental.continuation import select_runner_device
from bgdebias.inference import ClipReader
from bgdebias.testing import paint_scene, write_class_directories
from bgdebias.video import write_png, write_video
from helpers.csv_files import read_csv
from helpers.support import SimulatedCrash, inject_crash, make_moving_frames


@pytest.fixture(scope="module")
def videos(tmp_path_factory):
    """One clip of each class. The blank one is still, so the head does not score it."""
    directory = write_class_directories(tmp_path_factory.mktemp("predicted"), [40], ["climb", "walk"])
    write_video(directory / "blank/site 40/a.mp4", paint_scene(40)[None].repeat(24, axis=0), 12)
    return directory


@pytest.fixture(scope="module")
def multi_label_model(custom_dataset, encoder, tmp_path_factory):
    """A model of the classes `climb` and `walk`. A blank clip has neither label."""
    directory = tmp_path_factory.mktemp("multi label")
    rows = [
        f"{path},{path.parts[-2]},{int(path.parts[-3] == 'climb')},{int(path.parts[-3] == 'walk')}\n"
        for path in sorted(custom_dataset.glob("videos/*/*/*.MP4"))
    ]
    (directory / "labels.csv").write_text("filepath,site,climb,walk\n" + "".join(rows))
    bgdebias.fit(directory / "labels.csv", directory / "model.pth", encoder=encoder)
    return directory / "model.pth"


@pytest.mark.parametrize("model_fixture, blank_labels", [("model", "blank"), ("multi_label_model", "")])
def test_predict_marks_only_unfamiliar_clips_as_unknown(
    request, model_fixture, blank_labels, videos, tmp_path, monkeypatch, capsys
):
    model = request.getfixturevalue(model_fixture)

    def predict_cells():
        bgdebias.predict(model, videos, tmp_path / "scores.csv", labels=True, overwrite=True)
        return [(row["labels"], row["unknown"]) for row in read_csv(tmp_path / "scores.csv")]

    assert [unknown for _, unknown in predict_cells()] == ["0", "0", "0"]
    assert "are unknown" not in capsys.readouterr().out
    monkeypatch.setattr(HeldOutCameraHead, "compute_confidence", lambda self, features: torch.zeros(len(features)))
    assert predict_cells() == [(blank_labels, "0"), ("", "1"), ("", "1")]
    assert "2 of 3 clips are unknown" in capsys.readouterr().out

    bgdebias.predict(model, videos, tmp_path / "plain.csv")
    assert list(read_csv(tmp_path / "plain.csv")[0]) == ["filepath", *Classifier(model).classes]
    assert "2 of 3 clips are unknown" in capsys.readouterr().out


def test_evaluate_without_positive_clips_gives_no_average_precision(multi_label_model, videos, tmp_path):
    (blank_video,) = videos.glob("blank/*/*")
    (tmp_path / "labels.csv").write_text(f"filepath,climb,walk\n{blank_video},0,0\n")
    evaluation = bgdebias.evaluate(multi_label_model, tmp_path / "labels.csv", tmp_path / "evaluation")
    assert evaluation["accuracy"]["percent"] == 100
    assert [entry["ap"] for entry in evaluation["by_class"]] == [None, None]


@pytest.mark.parametrize("convert", [str, Path, lambda path: Clip(str(path))])
def test_classifier_takes_single_video(model, videos, convert):
    (prediction,) = Classifier(model).predict(convert(next(videos.glob("walk/*/*"))))
    assert (prediction.labels, prediction.unknown) == (["walk"], False)


@pytest.mark.parametrize(
    "has_options, expected_header",
    [
        (False, "filepath,score:filepath,start,End,labels,unknown,score:start"),
        (
            True,
            "filepath,start,end,score:filepath,score:score:start,score:End,score:labels,score:unknown,score:start,"
            "labels,unknown",
        ),
    ],
)
def test_score_columns_differ_from_other_columns(has_options, expected_header):
    classes = ["filepath", "start", "End", "labels", "unknown", "score:start"]
    result = ScoredClip(Clip("a.mp4", interval=Interval(0, 1)), [0.5] * 6, ["start"], False)
    header, row = make_score_rows([result], classes, {"a.mp4": "a.mp4"}, has_options, has_options)
    assert ",".join(header) == expected_header
    assert len(row) == len(header)


def test_predict_counts_copies_once_except_for_timelapse(model, videos, tmp_path):
    (tmp_path / "videos").mkdir()
    for name in ("-é.mp4", "-é (1).mp4"):
        shutil.copy(next(videos.glob("walk/*/*")), tmp_path / "videos" / name)
    bgdebias.predict(model, tmp_path / "videos", tmp_path / "scores.csv")
    assert [Path(row["filepath"]).name for row in read_csv(tmp_path / "scores.csv")] == ["-é.mp4"]
    bgdebias.predict(model, tmp_path / "videos", tmp_path / "import.csv", field="Behaviour")
    lines = (tmp_path / "import.csv").read_text(encoding="utf-8").splitlines()
    assert lines == ["File,RelativePath,Behaviour", "-é (1).mp4,,walk", "-é.mp4,,walk"]


def test_predict_windows_follow_frame_rate(model, tmp_path):
    for index, frame in enumerate(make_moving_frames(20)):
        write_png(tmp_path / f"frames/{index}.png", frame)
    (tmp_path / "list.csv").write_text("filepath\nframes\n")
    bgdebias.predict(model, tmp_path / "list.csv", tmp_path / "scores.csv", window=2, frame_rate=5)
    assert [row["end"] for row in read_csv(tmp_path / "scores.csv")] == ["2.00", "4.00"]


@pytest.mark.parametrize(
    "module, name, expected_read_count",
    [(None, None, 1), (inference, "FEATURES_VERSION", 3), (bgdebias, "__version__", 3)],
)
def test_predict_reuses_no_result_of_another_version(
    model, videos, tmp_path, monkeypatch, module, name, expected_read_count
):
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        if module:
            patch.setattr(module, name, "earlier")
        inject_crash(patch, Classifier, "_make_prediction", 3)
        bgdebias.predict(model, videos, tmp_path / "scores.csv")
    read_clips, original_read = [], ClipReader.read
    monkeypatch.setattr(ClipReader, "read", lambda self, clip: read_clips.append(clip) or original_read(self, clip))
    bgdebias.predict(model, videos, tmp_path / "scores.csv")
    assert len(read_clips) == expected_read_count


def test_learn_uses_device(model, videos, tmp_path):
    with pytest.raises(InputError, match="The device 'cuda:7' cannot be used"):
        bgdebias.learn(model, videos, tmp_path / "next.pth", device="cuda:7")
    assert bgdebias.learn(model, videos, tmp_path / "next.pth", device="cpu").classes == ["blank", "climb", "walk"]


def test_learn_rejects_device_that_runner_would_ignore(monkeypatch):
    monkeypatch.setattr("mmengine.device.utils.DEVICE", "cuda")
    with pytest.raises(InputError, match="CUDA_VISIBLE_DEVICES"):
        select_runner_device("cpu")
