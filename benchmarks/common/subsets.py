"""Running the public commands on a subset of a source's clips."""

from collections.abc import Sequence
from pathlib import Path

from bgdebias import Classifier, fit
from bgdebias.classifier import Prediction
from bgdebias.data import Clip, ClipTable
from bgdebias.data.table_io import write_rows


def get_month(clip: Clip) -> str:
    """Return the month of the recording as YYYY-MM, or "" if its time is unknown."""
    return clip.time[:7]


def write_source(path: Path, table: ClipTable) -> Path:
    """Write the whole videos of `table`, which have absolute paths and one label each, as a CSV source at `path`."""
    rows = [[clip.path, table.classes[clip.label], clip.site, clip.camera, clip.time] for clip in table.clips]
    path.parent.mkdir(parents=True, exist_ok=True)
    write_rows(path, [["filepath", "label", "site", "camera", "recorded"], *rows])
    return path


def fit_table(table: ClipTable, preset: str, output_directory: Path) -> Classifier:
    """Fit a preset on all clips of `table`. This replaces the previous model in `output_directory`."""
    source = write_source(output_directory / "train.csv", table)
    return fit(source, output_directory / "model.pth", preset=preset, overwrite=True)


def get_top_classes(predictions: Sequence[Prediction]) -> list[str]:
    """Return the class with the highest score for each clip, even if it was rejected, or "" if it is unreadable."""
    return [max(prediction.scores, key=prediction.scores.__getitem__, default="") for prediction in predictions]
