"""Progress goes to standard error through `logging`, so that a Python caller can silence or capture it."""

import logging

import bgdebias
from helpers.support import make_clip


def test_package_logger_level_silences_progress_but_not_results(tmp_path, capsys, caplog):
    make_clip(tmp_path / "videos/a.mp4")
    bgdebias.scan(tmp_path / "videos", tmp_path / "verbose.csv")
    assert "Scanning: 1 of 1" in capsys.readouterr().err

    caplog.set_level(logging.ERROR, logger="bgdebias")
    bgdebias.scan(tmp_path / "videos", tmp_path / "silent.csv")
    output = capsys.readouterr()
    assert output.err == ""
    assert output.out.startswith("Something moves in 1 of 1 videos.")
