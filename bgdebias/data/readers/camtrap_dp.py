"""Reader for Camtrap DP, the TDWG standard for camera trap data.

A location becomes a site. A deployment becomes a camera, since each has its own field of view. Coordinates are never
read, and nothing is downloaded.

The standard's terms: a resource is one table of the package, a deployment is one placement of a camera for a period,
and an event is a time span that may cover several media files.
"""

import bisect
import contextlib
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import timezone
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from ...errors import InputError, VideoError
from ...utils.files import find_files
from ...utils.output_guard import protect_inputs
from ...video import VIDEO_SUFFIXES
from ..clips import UNKNOWN_TIME, Clip, ClipTable, Interval, read_duration
from ..names import BLANK, normalize_path
from ..table_io import MISSING_VALUE_MARKERS, check_row_width, read_rows
from .base import Reader, Source, SourceOptions, merge_clip_labels, read_json
from .directories import make_unlabeled_clips
from .file_discovery import is_video, resolve_path_spellings
from .labels import BOOLEAN_VALUES, choose_label_column_index

LABEL_COLUMNS = ("behavior", "scientificName")
TIMESTAMP_RESOLUTION_SECONDS = 1.0  # The standard's timestamps have whole seconds.
DESCRIPTOR_FILE = "datapackage.json"
RESOURCE_FILES = ("deployments.csv", "media.csv", "observations.csv")


@dataclass(frozen=True)
class Record:
    """A row of a resource. `record["mediaID"]` matches the column in any case, and is "" if there is no such column."""

    cells: dict[str, str]
    origin: str

    def __getitem__(self, column: str) -> str:
        return self.cells.get(column.casefold(), "")

    def parse_timestamp(self, column: str) -> float:
        """Parse the ISO 8601 time in `column` into Unix seconds. A time without a zone is UTC."""
        from dateutil.parser import isoparse

        try:
            time = isoparse(self[column])
        except ValueError as error:
            raise InputError(
                f"{self.origin}: {column} must be a time such as 2020-05-30T02:57:37Z, got {self[column]!r}."
            ) from error
        return time.replace(tzinfo=time.tzinfo or timezone.utc).timestamp()


def read_records(file: Path, *required: str) -> list[Record]:
    """Read the rows of a resource, and raise `InputError` if it lacks one of the `required` columns."""
    header, *rows = read_rows(file, lambda cells: required[0].casefold() in map(str.casefold, cells))
    keys = [cell.casefold() for cell in header.cells]
    for name in required:
        if name.casefold() not in keys:
            raise InputError(f"{file}: no column is called {name}; the header is {header.cells}.")
    records = []
    for row in rows:
        if row.cells == header.cells:
            continue
        check_row_width(row, header.cells)
        cells = {key: cell for key, cell in zip(keys, row.cells, strict=False) if cell not in MISSING_VALUE_MARKERS}
        records.append(Record(cells, row.origin))
    return records


def detect_package(options: SourceOptions) -> bool:
    """Check whether the source is a package directory, its descriptor, or one of its resources."""
    if options.source.is_file() and options.source.name not in (DESCRIPTOR_FILE, *RESOURCE_FILES):
        return False
    deployments, media, observations = _find_resources(options.directory)
    return media.is_file() and (deployments.is_file() or observations.is_file())


def read_package(options: SourceOptions) -> Source:
    """Read the videos of a package, with the labels of its human observations if `options.labelled`."""
    files = _find_resources(options.directory)
    protect_inputs(files)
    deployments_file, media_file, observations_file = files
    media = read_records(media_file, "mediaID", "deploymentID", "filePath")
    videos = [medium for medium in media if _is_video_record(medium)]
    if not videos:
        raise InputError(f"{media_file} names no videos.")
    directory = options.search_directory  # The standard's paths are relative to the package.
    table = resolve_path_spellings(ClipTable(directory, [], _make_video_clips(deployments_file, videos, directory)))
    if not options.labelled:
        unlabeled_clips = merge_clip_labels(table.clips) + _find_unlisted_videos(table, options)
        return Source(table.replace_clips(unlabeled_clips), [deployments_file, media_file])

    requested_column = options.columns.get("labels")
    records = read_records(observations_file, "observationType", *([requested_column] if requested_column else []))
    paths = {video["mediaID"]: table.get_video_path(clip) for video, clip in zip(videos, table.clips, strict=True)}
    observations_by_video = _group_observations_by_video(records, media, paths)
    column = requested_column or _choose_label_column(list(observations_by_video.values()))
    timestamps = {(medium["deploymentID"], medium["timestamp"]) for medium in media}
    labels_by_video = [
        _find_labels_by_interval(
            observations_by_video[video["mediaID"]], column, video, paths[video["mediaID"]], timestamps
        )
        for video in videos
    ]
    classes = sorted({name for labels in labels_by_video for names in labels.values() for name in names})
    if not classes:
        raise InputError(
            f"{observations_file}: no video has a {column} from a person. Name another column with "
            "--column labels=NAME. An observation whose classificationMethod is machine is a prediction; set it to "
            "human once it is checked."
        )

    clips, skipped = [], []
    for clip, labels_by_interval in zip(table.clips, labels_by_video, strict=True):
        for interval, interval_names in labels_by_interval.items():
            clips.append(clip._replace(interval=interval, labels=tuple(sorted(map(classes.index, interval_names)))))
        if not labels_by_interval:
            skipped.append(f"{clip.origin}: {clip.path} has no label from a person")
    notes = [f"The labels are in the column {column!r}."]
    return Source(replace(table, classes=classes, clips=merge_clip_labels(clips)), files, skipped, notes)


def _find_resources(directory: Path) -> list[Path]:
    """Find the deployments, media and observations tables: at the descriptor's paths, or else at `RESOURCE_FILES`."""
    descriptor = directory / DESCRIPTOR_FILE
    package = read_json(descriptor) if descriptor.is_file() else {}
    resources = package.get("resources") if isinstance(package, dict) else None
    paths = {}
    for resource in resources if isinstance(resources, list) else ():
        if isinstance(resource, dict) and f"{resource.get('name')}.csv" in RESOURCE_FILES:
            paths[f"{resource['name']}.csv"] = resource.get("path")
    if "media.csv" not in paths:  # It describes a data package of another kind.
        paths = {}
    files = []
    for name in RESOURCE_FILES:
        path = paths.get(name, name)
        path = path[0] if isinstance(path, list) and len(path) == 1 else path
        file = directory / (name if not isinstance(path, str) or "://" in path else normalize_path(path))
        if name in paths and name != "observations.csv" and not file.is_file():
            raise InputError(f"{descriptor}: the resource with the path {path!r} must be the local file {file}.")
        files.append(file)
    return files


def _is_video_record(medium: Record) -> bool:
    return medium["fileMediatype"].startswith("video/") or is_video(medium["filePath"]) or is_video(medium["fileName"])


def _make_video_clips(deployments: Path, videos: list[Record], directory: Path) -> list[Clip]:
    """Make an unlabeled clip for each of `videos`, with its site, camera and recording time."""
    records = read_records(deployments, "deploymentID")
    site_by_deployment = {
        row["deploymentID"]: row["locationID"] or row["locationName"] or row["deploymentID"] for row in records
    }
    wrong_clock_deployments = {
        row["deploymentID"] for row in records if BOOLEAN_VALUES.get(row["timestampIssues"].casefold())
    }
    downloads = defaultdict(list)  # The local files, by name.
    if any("://" in video["filePath"] for video in videos):
        for file in find_files(directory):
            downloads[file.name].append(file.relative_to(directory))
    clips = []
    for video in videos:
        deployment = video["deploymentID"]
        if deployment not in site_by_deployment:
            raise InputError(f"{video.origin}: {deployments.name} has no deployment {deployment!r}.")
        is_url = "://" in video["filePath"]
        path = _find_downloaded_file(video, downloads) if is_url else normalize_path(video["filePath"])
        time = UNKNOWN_TIME if deployment in wrong_clock_deployments else video["timestamp"]
        clips.append(Clip(path, site=site_by_deployment[deployment], camera=deployment, time=time, origin=video.origin))
    return clips


def _find_downloaded_file(video: Record, downloads: dict[str, list[Path]]) -> str:
    """Find the local file of a video whose `filePath` is a URL, by its `fileName`."""
    name = video["fileName"] or PurePosixPath(unquote(urlsplit(video["filePath"]).path)).name
    files = downloads[name]
    if len(files) > 1:  # Cameras reuse their file names.
        files = [file for file in files if video["deploymentID"] in file.parts]
        if len(files) != 1:
            raise InputError(
                f"{video.origin}: several files are called {name}. Put each in a directory named after its "
                "deploymentID, or write its path in filePath."
            )
    return files[0].as_posix() if files else name


def _find_unlisted_videos(table: ClipTable, options: SourceOptions) -> list[Clip]:
    """Make clips for the videos that the package omits, since a directory without labels stands for all videos."""
    if not options.source.is_dir() or table.root_directory != options.source:
        return []
    listed_files = {Path(table.get_video_path(clip)) for clip in table.clips}
    videos = [video for video in find_files(options.source, VIDEO_SUFFIXES) if video not in listed_files]
    return make_unlabeled_clips(videos, options)


def _group_observations_by_video(
    observations: Sequence[Record], media: Sequence[Record], paths: Mapping[str, str]
) -> dict[str, list[Record]]:
    """Map the `mediaID` of each video to the observations that label it.

    Machine observations are predictions, and are ignored. Observations of the video itself take precedence over
    those of an event that includes it.

    Args:
        paths: The file of each video, by `mediaID`.
    """
    media_ids = {medium["mediaID"] for medium in media}
    videos_by_deployment = defaultdict(list)
    for medium in media:
        if medium["mediaID"] in paths:
            videos_by_deployment[medium["deploymentID"]].append(medium)
    timelines: dict[str, DeploymentTimeline] = {}
    observations_by_video: dict[str, list[Record]] = {media_id: [] for media_id in paths}
    for observation in observations:
        media_id, deployment = observation["mediaID"], observation["deploymentID"]
        if media_id and media_id not in media_ids:
            raise InputError(f"{observation.origin}: media.csv has no media {media_id!r}.")
        if observation["observationType"].casefold() == "unclassified":  # Not reviewed yet.
            continue
        if observation["classificationMethod"].casefold() == "machine":
            continue
        if media_id in paths:
            observations_by_video[media_id].append(observation)
        elif not media_id:
            if deployment not in timelines:
                timelines[deployment] = DeploymentTimeline(videos_by_deployment[deployment], paths)
            for video in timelines[deployment].find_event_videos(observation):
                observations_by_video[video].append(observation)
    return {
        media_id: [record for record in records if record["mediaID"]] or records
        for media_id, records in observations_by_video.items()
    }


class DeploymentTimeline:
    """The videos of one deployment, sorted by start time."""

    def __init__(self, videos: Sequence[Record], paths: Mapping[str, str]) -> None:
        ordered = sorted((video.parse_timestamp("timestamp"), video["mediaID"]) for video in videos)
        self.starts = [start for start, _ in ordered]
        self.media_ids = [media_id for _, media_id in ordered]
        self.paths = paths

    def find_event_videos(self, event: Record) -> list[str]:
        """Find the `mediaID` of each video that starts within `event`, or was recording when it began."""
        start, end = event.parse_timestamp("eventStart"), event.parse_timestamp("eventEnd")
        first, stop = bisect.bisect_left(self.starts, start), bisect.bisect_right(self.starts, end)
        starts_with_video = first < len(self.starts) and self.starts[first] == start
        if first > 0 and not starts_with_video:
            with contextlib.suppress(VideoError):  # Validation reports an unreadable video later.
                if self.starts[first - 1] + read_duration(self.paths[self.media_ids[first - 1]]) > start:
                    first -= 1
        return self.media_ids[first:stop]


def _choose_label_column(observations_by_video: Sequence[Sequence[Record]]) -> str:
    """Return `behavior` if most videos of animals have one, and otherwise `scientificName`."""
    is_filled = [
        [any(record[column] for record in records) for column in LABEL_COLUMNS] for records in observations_by_video
    ]
    return LABEL_COLUMNS[choose_label_column_index(is_filled)]


def _find_labels_by_interval(
    observations: Sequence[Record], column: str, video: Record, path: str, timestamps: Collection[tuple[str, str]]
) -> dict[Interval | None, set[str]]:
    """Group a video's labels by the interval that each observation covers.

    Args:
        column: The column of labels.
        video: The video's row of the media table.
        path: The video's file.
        timestamps: The `deploymentID` and `timestamp` of all media.

    Returns:
        The labels of each interval that has any. None stands for the whole video.
    """
    groups = defaultdict(list)
    for observation in observations:
        groups[_find_interval(observation, video, path, timestamps)].append(observation)
    labels = {interval: _collect_labels(group, column) for interval, group in groups.items()}
    if labels.get(None) == {BLANK} and _collect_labels(observations, column) != {BLANK}:
        del labels[None]
    return {interval: names for interval, names in labels.items() if names}


def _find_interval(
    observation: Record, video: Record, path: str, timestamps: Collection[tuple[str, str]]
) -> Interval | None:
    """Return the interval of `video` that `observation` covers, or None for the whole video.

    The times are rounded to milliseconds. The result is also None if the video is unreadable or ends before the event.
    Many tools give an event the timestamps of its first and last media. Those delimit no interval within a video.
    """
    times = [observation["eventStart"], observation["eventEnd"]]
    if not all([*times, video["timestamp"]]) or all((video["deploymentID"], time) in timestamps for time in times):
        return None
    try:
        duration = round(read_duration(path), 3)
    except VideoError:  # Validation reports an unreadable video later.
        return None
    video_start = video.parse_timestamp("timestamp")
    start, end = (observation.parse_timestamp(column) - video_start for column in ("eventStart", "eventEnd"))
    covers_video = start <= 0 and (end <= 0 or end > duration - TIMESTAMP_RESOLUTION_SECONDS)
    if covers_video or start >= duration:
        return None
    return Interval(round(max(start, 0.0), 3), round(min(max(end, start + TIMESTAMP_RESOLUTION_SECONDS), duration), 3))


def _collect_labels(observations: Sequence[Record], column: str) -> set[str]:
    """Collect the labels of `observations`.

    The result is `blank` only if every observation is blank, since one observer may have missed the animal. It is empty
    if an animal was observed but has no value in `column`.
    """
    observation_types = [observation["observationType"].casefold() for observation in observations]
    if set(observation_types) == {BLANK}:
        return {BLANK}
    labels = set()
    for observation, observation_type in zip(observations, observation_types, strict=True):
        names = {name.strip() for name in observation[column].split("|")} - {""}
        if not names and observation_type in ("human", "vehicle"):
            names = {observation_type}
        if observation_type != BLANK:
            labels |= names
    return labels


CAMTRAP_READER = Reader("camtrap", "a Camtrap DP package", detect_package, read_package)
