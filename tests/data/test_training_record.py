"""The leakage check and the site status of a `TrainingRecord`."""

import shutil

import pytest

from bgdebias import InputError
from bgdebias.data import Clip, ClipTable, Interval
from bgdebias.data.training_record import TrainingRecord

TRAINED, COPY, NEW = Clip("trained.mp4", origin="test.csv:2"), Clip("copy.mp4"), Clip("new.mp4")


@pytest.fixture
def record(tmp_path):
    """The record of a model that was trained on one segment of `TRAINED`, at the site `North 1`."""
    for clip in (TRAINED, NEW):
        (tmp_path / clip.path).write_text(clip.path)
    shutil.copy(tmp_path / TRAINED.path, tmp_path / COPY.path)
    record = TrainingRecord()
    record.add_clips(ClipTable(tmp_path, [], [TRAINED._replace(interval=Interval(0, 1), site="North 1")]))
    return record


@pytest.mark.parametrize(
    "on_overlap, clips", [("raise", [NEW]), ("drop", [TRAINED, COPY, NEW]), ("drop_copies", [COPY, NEW])]
)
def test_check_leakage_keeps_only_new_clips(record, tmp_path, capsys, on_overlap, clips):
    assert record.check_leakage(ClipTable(tmp_path, [], clips), on_overlap).clips == [NEW]
    assert (f"leaves out {len(clips) - 1} clips" in capsys.readouterr().err) == (len(clips) > 1)


@pytest.mark.parametrize(
    "on_overlap, clips, location",
    [
        ("raise", [NEW, COPY], "copy.mp4"),
        ("drop", [COPY, TRAINED], "copy.mp4"),
        ("drop_copies", [COPY], "copy.mp4"),
        ("drop_copies", [NEW, COPY, TRAINED], "test.csv:2: trained.mp4"),
    ],
)
def test_check_leakage_names_rejected_clip(record, tmp_path, on_overlap, clips, location):
    with pytest.raises(InputError, match=f"^{location}: model.pth was trained on this video.* Retry.$"):
        record.check_leakage(ClipTable(tmp_path, [], clips), on_overlap, model_name="model.pth", hint="Retry.")


def test_get_site_status_is_unknown_if_either_site_is_missing(record, tmp_path):
    clips = [NEW._replace(site=site) for site in ("north_01", "south", "")]
    assert list(map(record.get_site_status, clips)) == [True, False, None]
    record.add_clips(ClipTable(tmp_path, [], [NEW]))
    assert list(map(record.get_site_status, clips)) == [True, None, None]
