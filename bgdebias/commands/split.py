"""`bgdebias split`: split a table into a camera-disjoint view and a camera-overlapping view."""

from collections.abc import Sequence
from pathlib import Path

from ..data import SPLITS, format_split_summary, read_classes, split_clips, write_table
from ..data.readers.loading import log_skipped_clips
from ..data.readers.pair_tables import read_pair_tables
from ..data.validation import VIEWS
from ..utils.files import atomic_write_group, check_output_paths
from ..utils.output_guard import guard_outputs


@guard_outputs
def split(
    table: Path,
    out: Path,
    shares: Sequence[float] = (0.7, 0.1, 0.2),
    seed: int = 0,
    classes: str | None = None,
    columns: Sequence[tuple[str, str]] = (),
    overwrite: bool = False,
) -> None:
    """Write `disjoint.csv`, in which no camera is in two splits, and `overlap.csv`, in which the splits share cameras.

    The table is read as `PairedVideoDataset` reads it, and no video is accessed.

    Args:
        shares: The relative sizes of the training, validation and test splits.
        classes, columns: As for `read_source`.

    Example:
        >>> split(Path("table.csv"), Path("splits"), shares=(0.8, 0.0, 0.2))  # doctest: +SKIP
    """
    check_output_paths([out / f"{view}.csv" for view in VIEWS], overwrite)
    source = read_pair_tables([table], read_classes(classes) if classes else None, dict(columns), require_camera=True)
    log_skipped_clips(source.skipped)
    print(f"Classes: {', '.join(source.table.classes)}", *source.notes, sep="\n")
    with atomic_write_group():
        for view in VIEWS:
            view_table = split_clips(source.table, view, dict(zip(SPLITS, shares, strict=True)), seed)
            file = out / f"{view}.csv"
            write_table(file, view_table)
            print(f"{file}\n{format_split_summary(view_table)}")
