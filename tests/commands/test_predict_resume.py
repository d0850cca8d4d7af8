"""Resuming `predict` after a crash or a read error, and its windows in a variable-rate MTS file."""

import errno
import shutil
from pathlib import Path

import pytest

import bgdebias
from bgdebias import InputError, VideoError, inference
from bgdebias.inference import ClipReader
from bgdebias.video import packet_index
from helpers.csv_files import read_csv
from helpers.support import SimulatedCrash, inject_crash
from helpers.videos import VARIABLE_RATE_TIMES, write_timed_video


@pytest.fixture
def retry_predict(custom_dataset, model, tmp_path, monkeypatch):
    """A function that runs `predict` on four videos, after a first run that could not read one of them."""
    videos = tmp_path / "videos"
    videos.mkdir()
    for name, video in zip("abcd", sorted(custom_dataset.glob("videos/walk/*/*.MP4")), strict=False):
        shutil.copy(video, videos / f"{name}.mp4")

    def run_predict(output_name="scores.csv", source=videos, **options):
        bgdebias.predict(model, source, tmp_path / output_name, batch_size=1, workers=1, **options)

    def raise_for_second_video(path, container_format):
        if path.name == "b.mp4":
            raise OSError(errno.EIO, "Input/output error")
        return 0

    with monkeypatch.context() as patch, pytest.raises(VideoError, match=r"b\.mp4: Input/output error"):
        patch.setattr(packet_index, "count_missing_bytes", raise_for_second_video)
        run_predict()
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 1 + 3
    return run_predict


def test_predict_retry_scores_only_failed_video(retry_predict, tmp_path, monkeypatch):
    read_clips, original_read = [], ClipReader.read
    monkeypatch.setattr(
        ClipReader, "read", lambda self, clip: read_clips.append(Path(clip.path).name) or original_read(self, clip)
    )
    retry_predict()
    assert read_clips == ["b.mp4"]
    assert not list(tmp_path.glob(".*"))
    retry_predict("whole.csv")
    assert (tmp_path / "scores.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()
    with pytest.raises(InputError, match="exists already"):
        retry_predict()


def test_predict_retry_works_repeatedly_with_broken_video(retry_predict, tmp_path):
    (tmp_path / "videos/b.mp4").write_text("no video")
    for _ in range(2):
        with pytest.raises(VideoError, match=r"b\.mp4"):
            retry_predict()
    assert len((tmp_path / "scores.csv").read_text().splitlines()) == 1 + 3


def test_predict_keeps_partial_output_if_edited_or_options_differ(retry_predict, tmp_path):
    for other in (dict(source=tmp_path / "videos/a.mp4"), dict(window=1), dict(labels=True)):
        with pytest.raises(InputError, match="exists already"):
            retry_predict(**other)
    edited = (tmp_path / "scores.csv").read_text() + "checked by eye\n"
    (tmp_path / "scores.csv").write_text(edited)
    with pytest.raises(InputError, match="exists already"):
        retry_predict()
    assert (tmp_path / "scores.csv").read_text() == edited


def test_predict_windows_of_variable_rate_mts(model, tmp_path):
    bgdebias.predict(
        model, write_timed_video(tmp_path / "a.mts", VARIABLE_RATE_TIMES), tmp_path / "scores.csv", window=2.5
    )
    rows = read_csv(tmp_path / "scores.csv")
    assert [(row["start"], row["end"]) for row in rows] == [("0.00", "2.50"), ("2.50", "5.00")]


def test_predict_resumes_after_crash(custom_dataset, model, tmp_path, monkeypatch):
    source = custom_dataset / "prepared/videos.csv"
    options = dict(root=custom_dataset / "videos", batch_size=4, workers=1)
    bgdebias.predict(model, source, tmp_path / "whole.csv", **options)
    with monkeypatch.context() as patch, pytest.raises(SimulatedCrash):
        inject_crash(patch, inference, "predict_batch", 3)
        bgdebias.predict(model, source, tmp_path / "scores.csv", **options)
    (journal,) = tmp_path.glob(".*")
    with (journal / "0.results").open("ab") as results:
        results.write(b'\n["a cut li')
    read_clips, original_read = [], ClipReader.read
    monkeypatch.setattr(ClipReader, "read", lambda self, clip: read_clips.append(clip) or original_read(self, clip))
    bgdebias.predict(model, source, tmp_path / "scores.csv", **options)
    assert len(read_clips) == 30 - 2  # On a CPU each batch has one clip.
    assert not journal.exists()
    assert (tmp_path / "scores.csv").read_bytes() == (tmp_path / "whole.csv").read_bytes()
