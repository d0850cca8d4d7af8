"""`bgdebias events`: detect bouts of behavior in whole recordings, and write time budgets and an ethogram page."""

import logging
import math
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..bouts.detection import UNKNOWN_LABEL, Recording, process_recordings
from ..bouts.export import (
    ID_COLUMNS,
    check_label_column,
    has_time_zone,
    iter_budget_rows,
    iter_event_rows,
    iter_observation_rows,
    iter_recording_rows,
    read_media_records,
    select_taxa,
)
from ..bouts.page import format_summary, write_page
from ..bouts.time_budget import compute_time_budgets
from ..classifier import Classifier
from ..data import is_blank
from ..data.metadata import parse_time_zones, require_sites
from ..data.readers import SourceOptions, load_source
from ..data.readers.loading import list_recordings
from ..data.table_io import write_rows
from ..errors import InputError
from ..inference import get_localizer_encoder, get_model_state
from ..localization import make_localizer
from ..utils.files import StrPath, atomic_write_group, check_output_paths
from ..utils.formatting import format_count
from ..utils.journal import Journal
from ..utils.output_guard import guard_outputs
from ..video.timestamps import apply_frame_rate
from .common import raise_for_failures, resolve_paths

logger = logging.getLogger(__name__)

OUTPUT_FILES = ("events.csv", "budget.csv", "recordings.csv", "observations.csv", "index.html")
MIN_WINDOW_SECONDS = 0.5


@guard_outputs
@apply_frame_rate
def events(
    model: StrPath,
    source: StrPath,
    out: StrPath,
    *,
    window: float = 2,
    timezone: str | None = None,
    utc_offset: float | None = None,
    clock_timezone: str | None = None,
    frame_rate: float | None = None,
    label_column: str | None = None,
    detections: StrPath | None = None,
    format: str | None = None,
    camera: str | None = None,
    columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    root: StrPath | None = None,
    device: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> list[Recording]:
    """Detect the bouts in whole recordings, and write the `OUTPUT_FILES` into `out`. Empty time gets no behavior.

    After an interruption, or if some videos could not be read, the same call processes only the missing videos.

    Args:
        window: The seconds that the model classifies at a time. It should hold a few cycles of the slowest movement.
        timezone: The IANA name of local time at the cameras. Times that state their zone are converted to it.
        utc_offset: In place of `timezone`, the hours by which local time is ahead of UTC. It converts only UTC times.
        clock_timezone: The zone of the times that state none, such as `UTC` or `UTC+1`. By default they are local.
        frame_rate: The frames per second of raw streams that state none, and of image directories.
        label_column: `behavior` or `scientificName`, for the labels in `observations.csv`. By default, Latin names
            go into `scientificName`.
        detections: A MegaDetector file, whose boxes replace those of the camera's background model.
        format, camera, columns, root: As for `read_source`.

    Returns:
        Each recording with its bouts.

    Raises:
        VideoError: Some videos cannot be read. The files have been written without them.

    Example:
        >>> bgdebias.events("model.pth", "season", "behavior")[0].bouts  # doctest: +SKIP
        [Bout(start=4.0, end=9.5, label='walk', score=0.93)]
    """
    options = SourceOptions(source, labelled=False, format=format, camera=camera, columns=columns, root=root)
    out = Path(out)
    events_path = out / "events.csv"
    if not MIN_WINDOW_SECONDS <= window < math.inf:
        raise InputError(f"--window must be at least {MIN_WINDOW_SECONDS} seconds, got {window}")
    zones = parse_time_zones(timezone, utc_offset, clock_timezone)
    check_label_column(label_column)
    model_state = get_model_state(model)
    settings = float(window), zones, frame_rate, label_column, format, camera, options.columns
    command_key = model_state, resolve_paths(model, source, root, detections), settings

    with Journal(events_path, command_key) as journal:
        loaded_source = load_source(options)
        check_output_paths([out / name for name in OUTPUT_FILES], overwrite, may_replace=journal.is_partial_output)
        if any(clip.interval for clip in loaded_source.table.clips):  # A budget of those would lack the empty time.
            logger.info("The source marks parts of its videos. The budget is of the whole videos.")
        table, media_records = list_recordings(loaded_source, zones), read_media_records(loaded_source)
        classifier = Classifier(model, device)
        table = require_sites(table, classifier.classes)
        localizer = make_localizer(table, detections, get_localizer_encoder(classifier.model))
        classifier = classifier.bind_localizer(localizer)
        out.mkdir(parents=True, exist_ok=True)

        recordings, errors = process_recordings(
            classifier, localizer, table, events_path, window, journal, model_state, workers
        )
        recordings = [recording._replace(time_zone=zones.local) for recording in recordings]
        labels = list(dict.fromkeys([*(name for name in classifier.classes if not is_blank(name)), UNKNOWN_LABEL]))
        budgets = compute_time_budgets(recordings)
        zoned_recordings = [recording for recording in recordings if has_time_zone(recording, media_records)]
        taxa = select_taxa(classifier.classes, label_column)
        recording_rows = iter_recording_rows(recordings, media_records)
        observation_rows = iter_observation_rows(zoned_recordings, media_records, taxa, Path(model).name)
        with atomic_write_group():
            write_rows(out / "budget.csv", iter_budget_rows(budgets, labels))
            write_rows(out / "recordings.csv", recording_rows, verbatim_columns=ID_COLUMNS)
            write_rows(out / "observations.csv", observation_rows, allow_bom=False, verbatim_columns=ID_COLUMNS)
            write_page(out / "index.html", recordings, budgets, labels, classifier, failure_count=len(errors))
            write_rows(events_path, iter_event_rows(recordings))
        journal.mark_finished(partial=bool(errors))

    print(*format_summary(recordings), sep="\n")
    if untimed_count := sum(recording.get_local_time(0) is None for recording in recordings):
        print(f"No local time is known for {format_count(untimed_count, 'recording')}, so budget.csv gives no hour.")
    if unzoned_count := len(recordings) - len(zoned_recordings):
        print(
            f"observations.csv lacks {format_count(unzoned_count, 'recording')} with no time or no time zone. "
            "Give the zone with --timezone or --utc-offset."
        )
    if zoned_recordings and not label_column:
        column = "scientificName" if taxa else "behavior"
        print(f"observations.csv has the labels in {column}. --label-column chooses the column.")
    print(f"See {out / 'index.html'}")
    raise_for_failures("These videos are not counted", errors)
    return recordings
