"""The rows of the CSV files of `bgdebias events`: bouts, time budgets, recordings, and Camtrap DP 1.0 observations."""

import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from ..data import BLANK, Source, normalize_class_name
from ..data.readers.camtrap_dp import read_records
from ..data.table_io import MISSING_VALUE_MARKERS
from ..errors import InputError
from ..utils.files import hash_value
from ..video.container import parse_year_first_datetime
from .detection import UNKNOWN_LABEL, Bout, Recording
from .time_budget import SiteHour, TimeBudget

OBSERVATION_COLUMNS = """
observationID deploymentID mediaID eventID eventStart eventEnd observationLevel observationType cameraSetupType
scientificName count lifeStage sex behavior individualID individualPositionRadius individualPositionAngle
individualSpeed bboxX bboxY bboxWidth bboxHeight classificationMethod classifiedBy classificationTimestamp
classificationProbability observationTags observationComments
""".split()  # noqa: SIM905
ID_COLUMNS = [column for column in OBSERVATION_COLUMNS if column.endswith("ID")]
LABEL_COLUMNS = ("behavior", "scientificName")
# Labels that Camtrap DP has as an `observationType`, and that are neither a behavior nor a taxon.
OBSERVATION_TYPE_LABELS = (BLANK, UNKNOWN_LABEL, "human", "vehicle")
UNKNOWN_DEPLOYMENT_ID = "unknown"
TAXON_NAME_PATTERN = re.compile(r"[A-Z][a-z]+( [a-z]+\.?){0,2}")
LATIN_BINOMIAL_PATTERN = re.compile(r"[A-Z][a-z]+(?<!ing) [a-z]+(a|ae|i|o|um|us|is|es|ns|x)( [a-z]+)?")

Row = Sequence[object]


class MediaRecord(NamedTuple):
    """A video's identifiers in Camtrap DP, and the `timestamp` that its package gives it."""

    media_id: str
    deployment_id: str
    timestamp: datetime | None = None


def iter_event_rows(recordings: Sequence[Recording]) -> Iterator[Row]:
    """Yield the header of `events.csv`, and a row for each bout."""
    yield "filepath", "start", "end", "label", "score", "site", "recorded", "fingerprint"
    for recording in recordings:
        video_cells = recording.clip.site, recording.clip.time, recording.fingerprint
        for start, end, label, score in recording.bouts:
            yield recording.filepath, f"{start:.2f}", f"{end:.2f}", label, _format_score(score), *video_cells


def iter_budget_rows(budgets: Mapping[SiteHour, TimeBudget], labels: Sequence[str]) -> Iterator[Row]:
    """Yield the header of `budget.csv`, and a row for each site, hour and label, even if its time is zero."""
    yield "site", "hour", "label", "seconds", "bouts", "share", "effort_seconds", "effort_recordings"
    for key, budget in budgets.items():
        effort_cells = f"{budget.effort_seconds:.2f}", budget.recording_count
        label_totals = [(label, budget.label_seconds[label], budget.bout_counts[label]) for label in labels]
        blank_total = BLANK, max(0, budget.effort_seconds - budget.active_seconds), ""
        for label, seconds, bout_count in (*label_totals, blank_total):
            yield *key, label, f"{seconds:.2f}", bout_count, f"{seconds / budget.effort_seconds:.5f}", *effort_cells


def iter_recording_rows(recordings: Sequence[Recording], media_records: Mapping[str, MediaRecord]) -> Iterator[Row]:
    """Yield the header of `recordings.csv`, and a row for each recording, with the numbers that the HTML page shows."""
    duration_columns = "seconds", "active_seconds", "restless_seconds"
    yield "filepath", "site", "recorded", *duration_columns, "recording_number", "site_number", "mediaID", "fingerprint"
    site_numbers = assign_site_numbers(recordings)
    for recording_number, recording in enumerate(recordings, 1):
        site, media_id = recording.clip.site, get_media_record(recording, media_records).media_id
        durations = recording.seconds, recording.active_seconds, recording.restless_seconds
        identifiers = recording_number, site_numbers.get(site, ""), media_id, recording.fingerprint
        yield recording.filepath, site, recording.clip.time, *(f"{seconds:.2f}" for seconds in durations), *identifiers


def assign_site_numbers(recordings: Sequence[Recording]) -> dict[str, int]:
    """Number the sites from 1 in alphabetical order, so that the page need not name them."""
    sites = sorted({recording.clip.site for recording in recordings} - {""})
    return {site: site_number for site_number, site in enumerate(sites, 1)}


def read_media_records(source: Source) -> dict[str, MediaRecord]:
    """Read the media table of a Camtrap DP package, keyed by `Clip.origin`. Any other source has no records."""
    if source.format != "camtrap":
        return {}
    return {
        row.origin: MediaRecord(row["mediaID"], row["deploymentID"], parse_year_first_datetime(row["timestamp"]))
        for row in read_records(source.files[1], "mediaID")
    }


def get_media_record(recording: Recording, media_records: Mapping[str, MediaRecord]) -> MediaRecord:
    """Return a recording's identifiers in its package, or else its fingerprint and its site with its camera."""
    clip = recording.clip
    deployment_id = "/".join(filter(None, dict.fromkeys([clip.site, clip.camera]))) or UNKNOWN_DEPLOYMENT_ID
    if deployment_id in MISSING_VALUE_MARKERS:  # Camtrap DP reads these as missing values.
        deployment_id += "_"
    return media_records.get(clip.origin) or MediaRecord(recording.fingerprint, deployment_id)


def check_label_column(label_column: str | None) -> None:
    if label_column not in (None, *LABEL_COLUMNS):
        raise InputError(f"--label-column must be {' or '.join(LABEL_COLUMNS)}, got {label_column!r}")


def select_taxa(classes: Sequence[str], label_column: str | None) -> list[str]:
    """Select the classes that belong in `scientificName`. A model does not record whether its classes are species.

    Args:
        label_column: The column for all classes. By default, the names that have a taxon's form are taxa if at least
            half of those with several words are Latin binomials.

    Example:
        >>> select_taxa(["Vulpes vulpes", "Aves", "walk", "blank"], None), select_taxa(["Tool use", "Feeding"], None)
        (['Vulpes vulpes', 'Aves'], [])
    """
    names = [name for name in classes if normalize_class_name(name) not in OBSERVATION_TYPE_LABELS]
    if label_column:
        return names if label_column == "scientificName" else []
    names = list(filter(TAXON_NAME_PATTERN.fullmatch, names))
    is_binomial = [bool(LATIN_BINOMIAL_PATTERN.fullmatch(name)) for name in names if " " in name]
    return names if any(is_binomial) and 2 * sum(is_binomial) >= len(is_binomial) else []


def has_time_zone(recording: Recording, media_records: Mapping[str, MediaRecord]) -> bool:
    """Return whether a recording has a start time with a time zone, which Camtrap DP requires."""
    return _format_event_time(recording, get_media_record(recording, media_records), 0) is not None


def iter_observation_rows(
    recordings: Sequence[Recording], media_records: Mapping[str, MediaRecord], taxa: Collection[str], model_name: str
) -> Iterator[Sequence[str]]:
    """Yield the header of `observations.csv`, and machine-classified rows for each interval with constant labels.

    Args:
        recordings: Each must satisfy `has_time_zone`. One without any bout is observed as `blank`.
        taxa: The labels that go into `scientificName`. The other labels of animals go into `behavior`.
    """
    yield OBSERVATION_COLUMNS
    for recording in recordings:
        record = get_media_record(recording, media_records)
        bouts = recording.bouts or [Bout(*segment, BLANK, None) for segment in recording.segments]
        for start, end, concurrent_bouts in _split_overlapping_bouts(bouts):
            for index, observation in enumerate(_iter_observations(concurrent_bouts, taxa)):
                cells = dict(
                    observationID=hash_value((model_name, record.deployment_id, record.media_id, start, index)),
                    deploymentID=record.deployment_id,
                    mediaID=record.media_id,
                    eventStart=_format_event_time(recording, record, start),
                    eventEnd=_format_event_time(recording, record, end),
                    observationLevel="media",
                    classificationMethod="machine",
                    classifiedBy=f"bgdebias, {model_name}",
                    **observation,
                )
                yield [cells.get(column) or "" for column in OBSERVATION_COLUMNS]


def _split_overlapping_bouts(bouts: Sequence[Bout]) -> Iterator[tuple[float, float, list[Bout]]]:
    """Split time wherever a bout starts or ends, and yield each interval with its bouts, by descending score."""
    bouts_by_start = {start: list(group) for start, group in itertools.groupby(bouts, key=lambda bout: bout.start)}
    concurrent_bouts: list[Bout] = []
    for start, end in itertools.pairwise(sorted({*bouts_by_start, *(bout.end for bout in bouts)})):
        concurrent_bouts = [bout for bout in concurrent_bouts if bout.end > start] + bouts_by_start.get(start, [])
        if concurrent_bouts:
            yield start, end, sorted(concurrent_bouts, key=lambda bout: -(bout.score or 0))


def _iter_observations(bouts: Sequence[Bout], taxa: Collection[str]) -> Iterator[dict[str, str]]:
    """Yield the cells for each taxon, person or vehicle among concurrent `bouts`, which are sorted by score.

    Behaviors get a row of their own unless there is exactly one taxon, since they cannot be attributed otherwise.
    """
    taxon_bouts = [bout for bout in bouts if bout.label in taxa]
    type_bouts = [bout for bout in bouts if normalize_class_name(bout.label) in OBSERVATION_TYPE_LABELS]
    behavior_bouts = [bout for bout in bouts if bout not in (*taxon_bouts, *type_bouts)]
    behavior, has_one_taxon = "|".join(bout.label for bout in behavior_bouts), len(taxon_bouts) == 1

    def make_cells(bout: Bout, observation_type: str, **cells: str) -> dict[str, str]:
        return dict(cells, observationType=observation_type, classificationProbability=_format_score(bout.score))

    for bout in taxon_bouts:
        yield make_cells(bout, "animal", scientificName=bout.label, behavior=behavior if has_one_taxon else "")
    if behavior_bouts and not has_one_taxon:
        yield make_cells(behavior_bouts[0], "animal", behavior=behavior)
    for bout in type_bouts:
        yield make_cells(bout, normalize_class_name(bout.label))


def _format_event_time(recording: Recording, record: MediaRecord, offset_seconds: float) -> str | None:
    """Format a position in a recording as an ISO time with its zone, or return None if either is unknown.

    Without a local time, the stated start time is used. A package's own timestamp is used even if its clock was wrong,
    since only the offset from it locates an observation in its video.
    """
    event_time = recording.get_local_time(round(offset_seconds))
    if event_time is None and (start_time := record.timestamp or parse_year_first_datetime(recording.clip.time)):
        event_time = start_time + timedelta(seconds=round(offset_seconds))
    return event_time.isoformat(timespec="seconds") if event_time and event_time.tzinfo else None


def _format_score(score: float | None) -> str:
    return "" if score is None else f"{score:.5f}"
