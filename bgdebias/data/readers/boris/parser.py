"""Parse BORIS projects and exports into observations. All times are seconds on the observation's clock.

A project is JSON, optionally gzipped. An aggregated export has one row per event, and a tabular export has one row per
edge, that is, per start or stop.

BORIS's terms: to code is to annotate, a subject is the individual that acts, and the ethogram is the list of behaviors.
A state event has a duration, and a point event has none. Independent variables are an observation's metadata.
"""

import itertools
import math
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ....errors import InputError, get_first_line
from ...clips import Interval
from ...names import normalize_name
from ...table_io import MISSING_VALUE_MARKERS, TABLE_SUFFIXES, Row, check_row_width, has_header_word, read_tables
from ..base import read_json
from ..intervals import check_decimal_commas, parse_seconds

NO_SUBJECT = "no_focal_subject"
VIDEO_COLUMNS = ("media_file_name", "media_file", "media_file_path")
# What an export has in a video column for an event without a video.
NO_VIDEO_VALUES = ("LIVE", "Not found", *MISSING_VALUE_MARKERS)
PROJECT_SUFFIXES = (".boris", ".boris.gz")
TIME_COLUMNS = ("start_(s)", "stop_(s)", "time")
# The columns that define an observation's clock, and must be equal in all its rows.
CLOCK_COLUMNS = ("time_offset_(s)", "media_duration_(s)", "total_length")
EDGE_KINDS = ("start", "stop", "point")


class Event(NamedTuple):
    """A state event from `start` to `end`, or a point event, for which the two are equal.

    A state that is never stopped ends at infinity, and one that is never started begins at minus infinity.

    Attributes:
        cells: The subject, behavior, category and modifiers, by an export's normalized column names.
    """

    start: float
    end: float
    cells: Mapping[str, str]
    origin: str

    @property
    def subject(self) -> str:
        """The subject, or "" if there is none. BORIS compares names exactly, so `AB` and `ab` are two subjects."""
        subject = unicodedata.normalize("NFC", self.cells["subject"])
        return "" if normalize_name(subject) == NO_SUBJECT else subject

    @property
    def behavior(self) -> str:
        return self.cells["behavior"]

    @property
    def is_point(self) -> bool:
        return self.start == self.end

    @property
    def is_unpaired(self) -> bool:
        return math.isinf(self.start) or math.isinf(self.end)

    @property
    def state_key(self) -> tuple[str, ...]:
        """The subject, behavior and modifiers, which the start and the stop of one state share."""
        modifiers = [cell for name, cell in self.cells.items() if name.startswith("modifier") and cell]
        return (self.subject, self.behavior, *modifiers)


class MediaFile(NamedTuple):
    """A video of the first player.

    Attributes:
        duration: In seconds, as BORIS measured it. Old exports lack it.
        creation_time: In seconds, if the observation's clock jumps to this time when the video starts.
    """

    path: str
    duration: float | None = None
    creation_time: float | None = None


@dataclass
class Observation:
    """One coding session. A live observation, or one of images, has no videos.

    Attributes:
        offset: The seconds that BORIS added to every time. None if the export does not state it.
        variables: The independent variables, by their normalized names.
        total_duration: The duration of all videos in seconds, which an old export states.
        lists_all_videos: False for an old aggregated export, which names only the videos in which an event starts.
        played_interval: The interval that BORIS was set to play, before the offset is added.
        removed_behaviors: The behaviors that have events but are no longer in the ethogram. Their events are skipped.
    """

    origin: str
    videos: list[MediaFile] = field(default_factory=list)
    events: list[Event] = field(default_factory=list)
    offset: float | None = None
    variables: Mapping[str, str] = field(default_factory=dict)
    total_duration: float | None = None
    lists_all_videos: bool = True
    played_interval: Interval = Interval(-math.inf, math.inf)  # noqa: RUF009  (immutable)
    removed_behaviors: list[str] = field(default_factory=list)


def get_event_video(cells: Mapping[str, str]) -> str:
    """Return the video in which an exported event starts, or "" if its `cells` name none."""
    path = next((cells[name] for name in VIDEO_COLUMNS if name in cells), "")
    return "" if path in NO_VIDEO_VALUES else path


def _pair_edges(edges: Iterable[tuple[Event, str]]) -> list[Event]:
    """Pair the start and the stop of each state into one event.

    Args:
        edges: Pairs of an instantaneous event and its kind: "start", "stop", "point", or "toggle", which starts a state
            that is not running and stops one that is.
    """
    events = []
    open_states: dict[tuple[str, ...], Event] = {}
    for edge, kind in sorted(edges, key=lambda item: item[0].start):
        if kind == "point":
            events.append(edge)
        elif kind == "start" or (kind == "toggle" and edge.state_key not in open_states):
            if edge.state_key in open_states:
                events.append(open_states[edge.state_key]._replace(end=math.inf))
            open_states[edge.state_key] = edge
        elif edge.state_key in open_states:
            events.append(open_states.pop(edge.state_key)._replace(end=edge.end))
        else:
            events.append(edge._replace(start=-math.inf))
    return events + [edge._replace(end=math.inf) for edge in open_states.values()]


def is_project(file: Path) -> bool:
    """Check whether `file` has the suffix of a BORIS project."""
    return file.name.lower().endswith(PROJECT_SUFFIXES)


def read_project(file: Path) -> list[Observation]:
    """Read the observations of a `.boris` or `.boris.gz` file, and raise `InputError` if it is malformed."""
    project = read_json(file, "the project is damaged")
    origin = str(file)
    try:
        ethogram = {behavior["code"]: behavior for behavior in project["behaviors_conf"].values()}
        observations = []
        for name, entry in project["observations"].items():
            origin = f"{file}, observation {name!r}"
            observations.append(_parse_project_observation(entry, ethogram, origin))
    except InputError:
        raise
    except KeyError as error:
        raise InputError(f"{origin}: {error} is missing, which BORIS writes in every project.") from error
    except (AttributeError, IndexError, TypeError, ValueError) as error:
        raise InputError(f"{origin}: the BORIS project is malformed ({get_first_line(error)}).") from error
    return observations


def _parse_project_observation(entry: Mapping[str, Any], ethogram: Mapping[str, Any], origin: str) -> Observation:
    if entry["type"] != "MEDIA":
        return Observation(origin)
    start, end = (_parse_project_time(limit or 0) for limit in entry.get("observation time interval") or (0, 0))
    variables = entry.get("independent_variables") or {}
    return Observation(
        origin,
        videos=_parse_project_videos(entry),
        events=_pair_edges(_parse_project_edge(row, ethogram, origin) for row in entry["events"] if row[2] in ethogram),
        removed_behaviors=sorted({row[2] for row in entry["events"]} - ethogram.keys()),
        offset=_parse_project_time(entry["time offset"] or 0),
        variables={normalize_name(label): str(value).strip() for label, value in variables.items()},
        played_interval=Interval(start or -math.inf, end or math.inf),
    )


def _parse_project_videos(entry: Mapping[str, Any]) -> list[MediaFile]:
    info = entry.get("media_info") or {}
    videos = []
    for path in entry["file"]["1"]:
        duration = info.get("length", {}).get(path)
        creation_time = (
            _parse_project_time(info["media_creation_time"][path])
            if entry.get("media_creation_date_as_offset")
            else None
        )
        videos.append(MediaFile(path.strip(), _parse_project_time(duration) if duration else None, creation_time))
    return videos


def _parse_project_edge(row: list[Any], ethogram: Mapping[str, Any], origin: str) -> tuple[Event, str]:
    """Parse an event row. A project does not mark starts and stops: the rows of a state alternate between them."""
    time, subject, code, modifiers, *_ = row
    cells = dict(
        subject=subject or "",
        behavior=code.strip(),
        behavioral_category=ethogram[code].get("category") or "",
    )
    for modifier_number, modifier in enumerate((modifiers or "").split("|"), 1):
        cells[f"modifier_#{modifier_number}"] = modifier.strip()
    kind = ethogram[code]["type"].strip()
    is_state = kind.casefold().startswith("state")
    if not is_state and not kind.casefold().startswith("point"):
        raise InputError(f"{origin}: the behaviour {code!r} is neither a state nor a point, but {kind!r}.")
    return Event(_parse_project_time(time), _parse_project_time(time), cells, origin), "toggle" if is_state else "point"


def _parse_project_time(value: Any) -> float:
    if not math.isfinite(float(value)):
        raise ValueError(f"expected a finite time, got {value}")
    return float(value)


class ExportRecord(NamedTuple):
    """One event row of an export.

    Attributes:
        cells: By normalized column name, including the metadata that an old export has above its header.
        playlist: The first player's videos, if they are listed above the header.
    """

    cells: dict[str, str]
    playlist: Sequence[str]
    origin: str

    @property
    def observation_key(self) -> tuple[str, ...]:
        """The ID and the media of the row's observation. The ID alone may recur in the exports of two projects."""
        shared = (self.cells.get("observation_id", ""), self.cells.get("source", ""), *self.playlist)
        return (shared[0], *map(normalize_name, shared[1:]))

    @property
    def video(self) -> str:
        return get_event_video(self.cells)

    @property
    def is_aggregated(self) -> bool:
        return "start_(s)" in self.cells


def is_export(file: Path) -> bool:
    """Check whether `file` is a table with the header of an aggregated or tabular export."""
    if file.suffix.lower() not in (*TABLE_SUFFIXES, ".txt") or not has_header_word(file, "media"):
        return False
    try:
        return any(_is_export_header(row.cells) for rows in read_tables(file, _is_export_start) for row in rows)
    except InputError:  # The table reader reports the error.
        return False


def _is_export_header(cells: Sequence[str]) -> bool:
    if "subject" not in map(str.casefold, cells):  # A fast rejection, since every row is tested.
        return False
    keys = set(map(normalize_name, cells))
    has_times = {"start_(s)", "stop_(s)"} <= keys or (
        "time" in keys and not keys.isdisjoint(("status", "behavior_type"))
    )
    is_from_boris = not keys.isdisjoint(("observation_id", "behavior_type", "media_file_path"))
    return is_from_boris and has_times and "behavior" in keys and not keys.isdisjoint(VIDEO_COLUMNS)


def _is_export_start(cells: list[str]) -> bool:
    """Check whether a row starts an export. An old tabular export has metadata rows above its header."""
    return _is_export_header(cells) or normalize_name(cells[0]) == "observation_id"


def read_export(file: Path) -> list[Observation]:
    """Read the observations of an aggregated or tabular export, from every sheet of a workbook."""
    tables = [rows for rows in read_tables(file, _is_export_start) if any(_is_export_header(row.cells) for row in rows)]
    if not tables:
        raise InputError(
            f"{file}: not an export of BORIS events. An aggregated one has the columns Observation id, Subject, "
            "Behavior, Start (s), Stop (s) and Media file name. A tabular one has Time and Behavior type for the times."
        )
    observations: list[Observation] = []
    for rows in tables:
        by_observation = defaultdict(list)
        for record in _iter_export_records(rows):
            by_observation[record.observation_key].append(record)
        _check_decimal_separator([record for group in by_observation.values() for record in group])
        observations += map(_parse_export_observation, by_observation.values())
    return observations


def _iter_export_records(rows: Sequence[Row]) -> Iterator[ExportRecord]:
    """Yield the event rows. Concatenated exports each have their own header, and old ones their own metadata."""
    header: list[str] = []
    metadata: dict[str, str] = {}
    playlist: list[str] = []
    for row in rows:
        if _is_export_header(row.cells):
            header = [normalize_name(name) for name in row.cells]
            continue
        if _is_export_start(row.cells):
            header, metadata, playlist = [], {}, []
        if header:
            check_row_width(row, header)
            cells = {**metadata, **dict(zip(header, row.cells, strict=False))}
            if "source" in header:  # BORIS's column precedes any independent variable of that name.
                cells["source"] = row.cells[header.index("source")]
            yield ExportRecord(cells, playlist, row.origin)
        elif len(row.cells) > 1 and normalize_name(row.cells[0]) == "player_#1":
            playlist.append(row.cells[1])
        elif len(row.cells) > 1:
            metadata[normalize_name(row.cells[0])] = row.cells[1]


def _check_decimal_separator(records: Sequence[ExportRecord]) -> None:
    """Reject ambiguous commas. BORIS writes three decimals, so if every time has a comma, it is a decimal comma."""
    times = [(record.cells[name], record.origin) for record in records for name in record.cells.keys() & TIME_COLUMNS]
    if any("," not in cell for cell, _ in times if parse_seconds(cell) is not None):
        check_decimal_commas(times)


def _check_clock_columns(records: Sequence[ExportRecord]) -> None:
    """Raise `InputError` if the rows of one observation differ in one of `CLOCK_COLUMNS`."""
    first = records[0]
    for record, name in itertools.product(records, CLOCK_COLUMNS):
        value, first_value = record.cells.get(name, ""), first.cells.get(name, "")
        if value != first_value and (
            parse_seconds(value) is None or parse_seconds(value) != parse_seconds(first_value)
        ):
            raise InputError(
                f"{record.origin}: the observation has {value!r} in the column {name!r} here, and {first_value!r} at "
                f"{first.origin}."
            )


def _parse_export_observation(records: Sequence[ExportRecord]) -> Observation:
    first = records[0]
    observation = Observation(first.origin, variables=first.cells)
    if first.cells.get("source", "").casefold().startswith("player #"):
        observation.videos = _parse_playlist(first)
    elif first.playlist:
        observation.videos = [MediaFile(path) for path in first.playlist]
    else:
        video_records = [record for record in records if record.video]
        video_records.sort(
            key=lambda record: _parse_export_time(record, "start_(s)" if record.is_aggregated else "time")
        )
        observation.videos = [MediaFile(path) for path in dict.fromkeys(record.video for record in video_records)]
        observation.lists_all_videos = False
    if not observation.videos:
        return observation

    _check_clock_columns(records)
    if first.cells.get("time_offset_(s)"):
        observation.offset = _parse_export_time(first, "time_offset_(s)")
    observation.total_duration = parse_seconds(first.cells.get("total_length", ""))
    states = [_parse_aggregated_event(record) for record in records if record.is_aggregated]
    observation.events = states + _pair_edges(
        _parse_export_edge(record) for record in records if not record.is_aggregated
    )
    return observation


def _parse_playlist(record: ExportRecord) -> list[MediaFile]:
    """Parse the first player's videos from a `Source` such as `player #1:a.mp4;b.mp4|player #2:c.mp4`.

    The durations column has the same structure.
    """
    paths = record.cells["source"].split("|")[0].partition(":")[2].split(";")
    durations = record.cells.get("media_duration_(s)", "").split("|")[0].split(";")
    if len(durations) != len(paths):
        durations = [""] * len(paths)
    return [
        MediaFile(path.strip(), parse_seconds(duration.strip()))
        for path, duration in zip(paths, durations, strict=True)
    ]


def _parse_aggregated_event(record: ExportRecord) -> Event:
    start = _parse_export_time(record, "start_(s)")
    if record.cells.get("behavior_type", "").casefold() == "point":
        end = start
    elif record.cells["stop_(s)"] in ("", "UNPAIRED", *MISSING_VALUE_MARKERS):
        end = math.inf
    else:
        end = _parse_export_time(record, "stop_(s)")
    if end < start:
        raise InputError(f"{record.origin}: the state stops at {end:g} s, before its start at {start:g} s.")
    return Event(start, end, record.cells, record.origin)


def _parse_export_edge(record: ExportRecord) -> tuple[Event, str]:
    kind = record.cells["behavior_type" if "behavior_type" in record.cells else "status"]
    if kind.casefold() not in EDGE_KINDS:
        raise InputError(f"{record.origin}: expected START, STOP or POINT, got {kind!r}.")
    time = _parse_export_time(record, "time")
    return Event(time, time, record.cells, record.origin), kind.casefold()


def _parse_export_time(record: ExportRecord, column: str) -> float:
    """Parse the seconds in `column`. They may be negative, if the offset is."""
    cell = record.cells[column]
    value = parse_seconds(cell.removeprefix("-"))
    if value is None:
        raise InputError(f"{record.origin}: expected seconds, such as 75.5, in the column {column!r}, got {cell!r}.")
    return -value if cell.startswith("-") else value
