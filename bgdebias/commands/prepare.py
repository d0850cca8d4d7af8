"""`bgdebias prepare`: detect a dataset's format, validate its videos, and write its annotation files and configs."""

import logging
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..closed_form.presets import choose_encoder
from ..data.readers import SourceOptions
from ..errors import InputError
from ..preparation.config_writer import CONFIG_FILES, fetch_config_weights
from ..preparation.datasets import format_training_estimate, prepare_dataset
from ..utils.files import StrPath
from ..utils.output_guard import guard_outputs
from ..utils.portability import format_command
from ..video.timestamps import apply_frame_rate

logger = logging.getLogger(__name__)


@guard_outputs
@apply_frame_rate
def prepare(
    source: StrPath,
    out: StrPath,
    *,
    format: str | None = None,
    camera: str | None = None,
    columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    root: StrPath | None = None,
    classes: str | None = None,
    frame_rate: float | None = None,
    preset: str = "standard",
    encoder: str | None = None,
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Write the annotation files and configs for `source` into the directory `out`, and download their weights.

    Args:
        format, camera, columns, root, classes: As for `read_source`.
        frame_rate: Frames per second of raw streams that state none, and of frame directories.
        preset, encoder: The frozen encoder of `classifier.py`, as for `fit`.
        seed: Seeds the split, if the source has none.

    Returns:
        The path of `classifier.py`.

    Example:
        >>> config = prepare("videos", "prepared", preset="small")  # doctest: +SKIP
        >>> config.name  # doctest: +SKIP
        'classifier.py'
    """
    options = SourceOptions(
        Path(source).absolute(), format=format, camera=camera, columns=columns, root=root, classes=classes
    )
    out, encoder_spec = Path(out), choose_encoder(preset, encoder)
    dataset, summary, next_config = prepare_dataset(options, out, encoder_spec, seed, workers, overwrite)
    print(summary)

    config_names = [name for name in CONFIG_FILES if (out / name).exists()]
    for name in config_names:
        fetch_config_weights(out / name)
    print(f"Wrote {', '.join(config_names)} to {out}")
    if next_config == "classifier.py" or encoder or preset != "standard":
        try:
            print(format_training_estimate(dataset, encoder_spec))
        except InputError as error:
            logger.warning(f"classifier.py also needs its encoder. {error}")
    else:  # The papers' methods need no encoder, and the standard encoders are a 2.4 GB download.
        print(
            "classifier.py fetches its encoders when it is trained. To fetch them now, add "
            f"--encoder {encoder_spec.name}"
        )

    for name in config_names:
        work_directory = out / Path(name).stem
        if any(work_directory.glob("*.pth")):
            print(f"{work_directory} holds a run on what was prepared before. Move it away before you train again.")
    if data_root := os.environ.get("BGDEBIAS_DATA"):
        print(f"BGDEBIAS_DATA is set, so they will look for the videos in {data_root}. Unset it for {dataset.root}.")
    print("Next:", format_command(["bgdebias", "train", out / next_config]))
    return out / "classifier.py"
