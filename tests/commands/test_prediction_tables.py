"""The held-out table of `fit`, and `predictions.csv`, the worst group and the top-score accuracy of `evaluate`."""

import shutil

import numpy as np
import pytest
import torch

import bgdebias
from bgdebias import InputError
from bgdebias.closed_form import HeldOutCameraHead
from bgdebias.data import read_source
from bgdebias.testing import write_class_directories
from helpers.csv_files import read_csv

CLASSES = ["blank", "climb", "walk"]
COLUMNS = ["filepath", "site", "label", "prediction", "unknown"]


@pytest.fixture(scope="module")
def fitted_directory(environment, encoder, tmp_path_factory):
    """A directory with `videos` at five sites, `model.pth` that was fitted on them, and `new` at two other sites."""
    directory = tmp_path_factory.mktemp("fitted")
    write_class_directories(directory / "new", [20, 21], CLASSES, seed=5)
    videos = write_class_directories(directory / "videos", range(5), CLASSES)
    bgdebias.fit(videos, directory / "model.pth", encoder=encoder)
    return directory


def write_labels(path, videos, relabel=lambda label, site: label, interval=""):
    rows = [f"{video},{relabel(*video.parts[-3:-1])},{video.parts[-2]}{interval}\n" for video in sorted(videos)]
    path.write_text(f"filepath,label,site{',start,end' * bool(interval)}\n" + "".join(rows))
    return path


def get_top_class(row):
    return max(CLASSES, key=lambda name: float(row[name]))


def compute_accuracy(rows, with_rejection):
    hits = [row["prediction"] == row["label"] and not (with_rejection and row["unknown"] == "1") for row in rows]
    return pytest.approx(100 * np.mean(hits))


def test_held_out_table_reproduces_validation_accuracy(fitted_directory):
    rows = read_csv(fitted_directory / "model.held_out.csv")
    assert list(rows[0]) == [*COLUMNS, "held_out", "class_learned", *CLASSES]
    assert len(rows) == 15
    for row in rows:
        assert row["filepath"] == f"videos/{row['label']}/{row['site']}/PICT0000.MP4"
        assert (row["prediction"], row["held_out"], row["class_learned"]) == (get_top_class(row), "site", "1")
    summary = bgdebias.info(fitted_directory / "model.pth")
    assert summary["metrics"]["accuracy"]["percent"] == compute_accuracy(rows, with_rejection=True)
    assert summary["clips_by_class"] == dict.fromkeys(CLASSES, 5)


def test_held_out_prediction_does_not_use_own_label(fitted_directory, encoder, tmp_path):
    def relabel(label, site):
        return "=rare" if (label, site) == ("walk", "site 2 5.31N") else label

    source = write_labels(tmp_path / "labels.csv", fitted_directory.glob("videos/*/*/*"), relabel)
    bgdebias.fit(source, tmp_path / "model.pth", encoder=encoder)
    (row,) = [row for row in read_csv(tmp_path / "model.held_out.csv") if row["class_learned"] == "0"]
    assert (row["label"], row["prediction"], float(row["'=rare"])) == ("'=rare", "walk", 0)


def test_held_out_table_has_no_predictions_for_too_few_clips(fitted_directory, encoder, tmp_path):
    source = write_labels(tmp_path / "labels.csv", fitted_directory.glob("videos/[cw]*/site 0*/*"))
    bgdebias.fit(source, tmp_path / "model.pth", encoder=encoder)
    rows = read_csv(tmp_path / "model.held_out.csv")
    assert [row["label"] for row in rows] == ["climb", "walk"]
    assert {row[column] for row in rows for column in ("prediction", "unknown", "held_out", "walk")} == {""}


def test_fit_into_source_directory_repeats_unless_table_is_edited(fitted_directory, encoder, tmp_path):
    videos = shutil.copytree(fitted_directory / "new", tmp_path / "videos")
    model_path, table_path = videos / "model.pth", videos / "model.held_out.csv"
    for _ in range(2):
        assert bgdebias.fit(videos, model_path, encoder=encoder).classes == CLASSES
        model_path.unlink()
    table_path.write_text(edited_text := table_path.read_text() + "checked\n")
    with pytest.raises(InputError, match=r"held_out\.csv exists already"):
        bgdebias.fit(videos, model_path, encoder=encoder)
    assert table_path.read_text() == edited_text


def test_evaluate_reports_accuracy_with_and_without_rejection(fitted_directory, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(HeldOutCameraHead, "compute_confidence", lambda self, features: torch.zeros(len(features)))
    evaluation = bgdebias.evaluate(fitted_directory / "model.pth", fitted_directory / "new", tmp_path)
    rows = read_csv(tmp_path / "predictions.csv")
    assert list(rows[0]) == [*COLUMNS, *CLASSES]
    assert all((tmp_path / row["filepath"]).is_file() and row["prediction"] == get_top_class(row) for row in rows)
    assert {row["unknown"] for row in rows if row["label"] != "blank"} == {"1"}
    top_accuracy = evaluation["without_rejection"]["accuracy"]["percent"]
    assert top_accuracy == compute_accuracy(rows, with_rejection=False)
    assert top_accuracy > evaluation["accuracy"]["percent"] == compute_accuracy(rows, with_rejection=True)
    assert f"rejected as unknown: {top_accuracy:.1f}%" in capsys.readouterr().out


def test_evaluate_finds_worst_group_and_lists_unlearned_classes(fitted_directory, tmp_path, capsys):
    def relabel(label, site):
        return {("blank", "site 21 5.31N"): "climb", ("climb", "site 21 5.31N"): "drop"}.get((label, site), label)

    source = write_labels(tmp_path / "labels.csv", fitted_directory.glob("new/*/*/*"), relabel)
    evaluation = bgdebias.evaluate(fitted_directory / "model.pth", source, tmp_path / "out")
    group = evaluation["without_rejection"]["worst_group"]
    assert (group["name"], group["camera"], group["accuracy"]["percent"]) == ("climb", "site 21 5.31N", 0)
    assert evaluation["worst_group"]["accuracy"]["percent"] == 0
    assert "'climb' at 'site 21 5.31N', 0.0%" in capsys.readouterr().out
    assert "'drop'" not in str(evaluation["by_class"])
    assert [row["label"] for row in read_csv(tmp_path / "out/predictions.csv")].count("drop") == 1
    page = (tmp_path / "out/index.html").read_text()
    assert "Worst pair" in page
    assert "site 21" not in page


def test_evaluate_writes_intervals_and_keeps_existing_table(fitted_directory, tmp_path):
    source = write_labels(tmp_path / "labels.csv", fitted_directory.glob("new/walk/*/*"), interval=",0.5,2")
    (tmp_path / "predictions.csv").write_text("mine")
    with pytest.raises(InputError, match=r"predictions\.csv exists already"):
        bgdebias.evaluate(fitted_directory / "model.pth", source, tmp_path)
    bgdebias.evaluate(fitted_directory / "model.pth", source, tmp_path, overwrite=True)
    assert [(row["start"], row["end"]) for row in read_csv(tmp_path / "predictions.csv")] == [("0.5", "2.0")] * 2


def test_readers_take_no_score_or_flag_column_for_a_class(fitted_directory, tmp_path):
    model_path, videos = fitted_directory / "model.pth", fitted_directory / "new"
    bgdebias.predict(model_path, videos, tmp_path / "scores.csv", labels=True)
    bgdebias.evaluate(model_path, videos, tmp_path)
    for table_path in (tmp_path / "scores.csv", tmp_path / "predictions.csv", fitted_directory / "model.held_out.csv"):
        rows = read_csv(table_path)
        assert len(read_source(table_path, labelled=False).table.clips) == len(rows)
        with pytest.raises(InputError, match="next to scores"):
            read_source(table_path)
        column = "labels" if "labels" in rows[0] else "label"
        table = read_source(table_path, columns=dict(labels=column)).table
        assert [table.get_class_names(clip) for clip in table.clips] == [[row[column]] for row in rows if row[column]]


def test_unknown_clip_of_predict_is_unlabeled_and_not_negative(fitted_directory, tmp_path):
    first_video, second_video, third_video, *_ = sorted(fitted_directory.glob("new/*/*/*"))
    (tmp_path / "scores.csv").write_text(
        "filepath,climb,walk,labels,unknown\n"
        f"{first_video},0.9,0.1,climb,0\n{second_video},0.4,0.6,,1\n{third_video},0.2,0.8,walk,0\n"
    )
    table = read_source(tmp_path / "scores.csv", columns=dict(labels="labels")).table
    assert (table.classes, [clip.labels for clip in table.clips]) == (["climb", "walk"], [(0,), (1,)])
