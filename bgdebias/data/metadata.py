"""Inference of the metadata that a source omits: site, recording time, local time and background clip.

Values in the table take precedence. Otherwise the site comes from the directory names, the time from the container's
tags, and the background from a blank clip of the same camera.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from datetime import datetime, timedelta, timezone, tzinfo
from typing import NamedTuple
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from ..errors import InputError
from ..utils.parallel import run_and_collect_errors
from ..video import VideoReader
from ..video.container import is_reset_time, parse_year_first_datetime, read_creation_time
from ..video.disk_cache import JSON_CODEC, disk_cached
from ..vision.illumination import is_grayscale
from ..vision.image_ops import THUMBNAIL_SHORT_SIDE_PX
from .clips import UNKNOWN_TIME, Clip, ClipTable
from .names import is_blank, normalize_class_name
from .readers.base import SourceOptions
from .readers.sites import infer_cameras
from .validation import get_camera_key

MONTH_ABBREVIATIONS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
# A date that ends with its year, such as `4/3/2021 17:30`. Groups: day or month, separator, month or day, year, time.
YEAR_LAST_PATTERN = re.compile(r"(\d\d?)([-/. ])(\d\d?|[A-Za-z]{3})\2(\d{4}|\d\d),? +(.+)")
DATE_ONLY_PATTERN = re.compile(r"\d{1,4}([-/.: ])\w{1,3}\1\d{1,4}")
# Appended to every error about a time cell.
TIME_FORMAT_HINT = "Write the times like 2021-03-04 05:06:07, or add --column time= to take them from the videos."
# The largest offset from UTC that any time zone has.
MAX_OFFSET_HOURS = 14
UTC_OFFSET_PATTERN = re.compile(r"(?:UTC|GMT)?(?P<sign>[-+]?)(?P<hours>\d\d?(?:\.\d+)?)(?::(?P<minutes>[0-5]\d))?")
# Increment this when `is_infrared` may give a different result.
INFRARED_CACHE_VERSION = 1


def fill_sites_and_times(table: ClipTable) -> ClipTable:
    """Fill in `site` and `time` of each clip. They stay empty if neither the table nor the file provides them.

    A time is the start of the video in ISO 8601, also for a segment of it. It is the clock's value without conversion,
    and has a UTC offset only if the zone is known. `UNKNOWN_TIME`, which marks a wrong clock, is kept.

    Raises:
        InputError: A time in the table is invalid or ambiguous.

    >>> from pathlib import Path
    >>> clips = [Clip("north/a.mp4", time="2021:03:04 05:06:07"), Clip("south/a.mp4", time="4.3.2021 17:30")]
    >>> [(clip.site, clip.time) for clip in fill_sites_and_times(ClipTable(Path("videos"), [], clips)).clips]
    [('north', '2021-03-04T05:06:07'), ('south', '2021-03-04T17:30:00')]
    """
    table = normalize_times(fill_sites(table))
    file_times = {}

    def read_time(path: str) -> None:
        file_times[path] = _format_time(read_creation_time(table.resolve_path(path)))

    paths_without_time = sorted({clip.path for clip in table.clips if not clip.time})
    # Errors are ignored here, since decoding reports unreadable videos later.
    run_and_collect_errors(read_time, paths_without_time, "Reading times", workers=None)
    return table.replace_clips(clip._replace(time=clip.time or file_times.get(clip.path, "")) for clip in table.clips)


def fill_sites(table: ClipTable) -> ClipTable:
    """Fill in each clip's site from its camera, or else from its directory. No video is opened.

    Directories are used only if the table has no site or camera at all, and only the levels at which they differ.

    >>> from pathlib import Path
    >>> [clip.site for clip in fill_sites(ClipTable(Path(), [], [Clip("all/a.mp4"), Clip("all/b.mp4")])).clips]
    ['', '']
    """
    sites = [clip.site or clip.camera for clip in table.clips]
    if not any(sites):
        sites = _infer_sites(table, [clip.path.split("/")[:-1] for clip in table.clips], is_required=False)
    return table.replace_clips(clip._replace(site=site) for clip, site in zip(table.clips, sites, strict=True))


def require_sites(table: ClipTable, classes: Sequence[str]) -> ClipTable:
    """Fill in the sites that `fill_sites` left empty because the directory layout is ambiguous.

    Args:
        classes: Directories with these names are not sites.

    Raises:
        InputError: The layout is still ambiguous, so that per-site totals would mix locations.
    """
    if any(clip.site for clip in table.clips):
        return table
    class_keys = set(map(normalize_class_name, classes))
    paths = [
        [name for name in clip.path.split("/")[:-1] if normalize_class_name(name) not in class_keys]
        for clip in table.clips
    ]
    sites = _infer_sites(table, paths, is_required=True)
    return table.replace_clips(clip._replace(site=site) for clip, site in zip(table.clips, sites, strict=True))


def _infer_sites(table: ClipTable, directories: Sequence[list[str]], is_required: bool) -> list[str]:
    """Infer each clip's site from its directory names, without the prefix that all clips share."""
    prefix_length = len(os.path.commonprefix(directories))  # noqa: RUF071  (of lists, it compares whole names)
    return infer_cameras(
        [path[prefix_length:] for path in directories], SourceOptions(table.root_directory, labelled=is_required)
    )


def normalize_times(table: ClipTable) -> ClipTable:
    """Rewrite the table's times in ISO 8601. No video is opened.

    A time is cleared if it is only a date or comes from a reset clock. If all times are midnight, they are taken for
    padded dates, and cleared too.

    >>> from pathlib import Path
    >>> normalize_times(ClipTable(Path(), [], [Clip("a.mp4", time="3/24/21 5:06 PM")])).clips[0].time
    '2021-03-24T17:06:00'
    """
    is_day_first = _is_day_first(table.clips)
    times = [_parse_clip_time(clip, is_day_first) for clip in table.clips]
    has_only_dates = all(time.time() == datetime.min.time() for time in times if time)
    clips = []
    for clip, time in zip(table.clips, times, strict=True):
        is_usable = time is not None and not has_only_dates and not is_reset_time(time)
        clips.append(clip if clip.time == UNKNOWN_TIME else clip._replace(time=_format_time(time) if is_usable else ""))
    return table.replace_clips(clips)


def _format_time(time: datetime | None) -> str:
    return time.isoformat() if time else ""


def _parse_clip_time(clip: Clip, is_day_first: bool) -> datetime | None:
    """Parse `clip.time`. Returns None if it is empty, unknown or only a date. A two-digit year means 20YY."""
    text = clip.time
    if text in ("", UNKNOWN_TIME) or DATE_ONLY_PATTERN.fullmatch(text):
        return None
    if match := YEAR_LAST_PATTERN.fullmatch(text):
        day, separator, month, year, time_of_day = match.groups()
        if separator == "-" and month.isdecimal() and len(year) == 2:
            raise InputError(f"{clip.origin}: does {clip.time!r} begin or end with the year? {TIME_FORMAT_HINT}")
        if month.lower() in MONTH_ABBREVIATIONS:
            month = str(MONTH_ABBREVIATIONS.index(month.lower()) + 1)
        elif separator != "." and not is_day_first:
            day, month = month, day
        text = f"{year if len(year) == 4 else '20' + year}-{month}-{day} {time_of_day}"
    time = parse_year_first_datetime(text)
    if time is None:
        raise InputError(f"{clip.origin}: {clip.time!r} is not a date with a time of day. {TIME_FORMAT_HINT}")
    return time


def _is_day_first(clips: Sequence[Clip]) -> bool:
    """Return whether year-last dates start with the day. `3/4/2021` is ambiguous, so a field above 12 must decide.

    Raises:
        InputError: No date decides the order, and the order matters.
    """
    matches = [(clip, YEAR_LAST_PATTERN.fullmatch(clip.time)) for clip in clips]
    dates = [
        (clip, int(match[1]), int(match[3]))
        for clip, match in matches
        if match and match[2] != "." and match[3].isdecimal()
    ]
    if any(first > len(MONTH_ABBREVIATIONS) for _, first, _ in dates):
        return True
    if not any(second > len(MONTH_ABBREVIATIONS) for _, _, second in dates):
        for clip, first, second in dates:
            if first != second:
                raise InputError(
                    f"{clip.origin}: does {clip.time!r} begin with the day or the month? {TIME_FORMAT_HINT}"
                )
    return False


class TimeZones(NamedTuple):
    """The time zone options. None means that the option was not given.

    Attributes:
        local: The zone of local time at the cameras.
        clock: The zone of the camera clocks, for times that state none.
    """

    local: tzinfo | None = None
    clock: tzinfo | None = None


def parse_time_zones(local_name: str | None, utc_offset: float | None, clock_name: str | None) -> TimeZones:
    """Validate the options `--timezone`, `--utc-offset` and `--clock-timezone`.

    Args:
        local_name, clock_name: An IANA name, or an offset such as `UTC+5:30`.
        utc_offset: Hours, in place of `local_name`.

    Returns:
        The zones that they name.

    Raises:
        InputError: A zone is invalid, both `local_name` and `utc_offset` are given, or only `clock_name` is.
    """
    local_zone = _parse_zone(local_name, "--timezone")
    if utc_offset is not None:
        if local_zone:
            raise InputError(f"Give --timezone or --utc-offset, not both; got {local_name} and {utc_offset}")
        local_zone = _make_fixed_zone(utc_offset, "--utc-offset")
    if clock_name is not None and local_zone is None:
        raise InputError(f"--clock-timezone {clock_name} needs --timezone, the zone to which its times are converted.")
    return TimeZones(local_zone, _parse_zone(clock_name, "--clock-timezone"))


def _parse_zone(name: str | None, option: str) -> tzinfo | None:
    if name is None:
        return None
    if match := UTC_OFFSET_PATTERN.fullmatch(name):
        hours = float(match["hours"]) + int(match["minutes"] or 0) / 60
        return _make_fixed_zone(-hours if match["sign"] == "-" else hours, option)
    try:
        return ZoneInfo(name)
    except (ZoneInfoNotFoundError, ValueError, OSError) as error:
        raise InputError(
            f"{option} must be an IANA name such as Europe/Berlin, UTC, or an offset such as UTC+1, got {name!r}"
        ) from error


def _make_fixed_zone(hours: float, option: str) -> timezone:
    if not abs(hours) <= MAX_OFFSET_HOURS:
        raise InputError(f"{option} must be hours from -{MAX_OFFSET_HOURS} to {MAX_OFFSET_HOURS}, got {hours}")
    return timezone(timedelta(minutes=round(60 * hours)))


def compute_local_time(start: datetime, zone: tzinfo | None, elapsed_seconds: float = 0) -> datetime | None:
    """Compute the local time at some point of a recording.

    Args:
        start: The recording's start. Without a zone it is local time. An offset other than UTC's is local time too,
            unless `zone` is an IANA zone, which also accounts for daylight saving time.
        zone: The local zone, if it is known.

    Returns:
        The local time `elapsed_seconds` after `start`.
        None for a time in UTC while `zone` is unknown, since its hour says nothing about day and night.

    >>> compute_local_time(datetime(2025, 3, 30, 1, 59), ZoneInfo("Europe/Berlin"), 120).isoformat()
    '2025-03-30T03:01:00+02:00'
    """
    elapsed = timedelta(seconds=elapsed_seconds)
    if start.tzinfo is None:
        if zone is None:
            return start + elapsed
        start = start.replace(tzinfo=zone)
    elif start.utcoffset() and not isinstance(zone, ZoneInfo):
        zone = start.tzinfo
    return (start.astimezone(timezone.utc) + elapsed).astimezone(zone) if zone else None


def convert_to_local_times(table: ClipTable, zones: TimeZones) -> tuple[ClipTable, list[str]]:
    """Convert the times of `fill_sites_and_times` to local time, where `zones` allow it.

    Returns:
        The converted table, and a note for each way in which times were interpreted.
    """
    clips, interpretation_counts = [], Counter[str]()
    for clip in table.clips:
        if clip.time not in ("", UNKNOWN_TIME):
            time, interpretation = _convert_time(datetime.fromisoformat(clip.time), zones)
            interpretation_counts[interpretation] += 1
            clip = clip._replace(time=time.isoformat())
        clips.append(clip)
    notes = [
        f"The times of {count:,} of {len(clips):,} videos {interpretation}"
        for interpretation, count in interpretation_counts.items()
    ]
    return table.replace_clips(clips), notes


def _convert_time(time: datetime, zones: TimeZones) -> tuple[datetime, str]:
    """Return the time to report, and the end of a sentence that says how it was interpreted."""
    if time.tzinfo is None:
        if zones.clock is None:
            zone_name = f" in {zones.local}" if zones.local else ""
            return time, f"state no zone, and are read as local time{zone_name}. If not, add --clock-timezone."
        local_time = time.replace(tzinfo=zones.clock).astimezone(zones.local)
        return local_time, f"state no zone, are read as {zones.clock}, and are converted to {zones.local}."
    converted_time = compute_local_time(time, zones.local)
    if converted_time is None:
        return time, "are in UTC, so their local hour is unknown. Add --timezone."
    return converted_time, f"state their zone, and are given in {converted_time.tzinfo}."


def assign_blank_backgrounds(table: ClipTable, workers: int | None = None) -> ClipTable:
    """Assign a blank clip as the background of each clip that has none.

    The blank clip has the same camera, split and lighting (infrared or color), and is never the clip itself. A clip
    without such a candidate keeps an empty `background`.
    """
    blank_labels = {label for label, name in enumerate(table.classes) if is_blank(name)}

    def is_blank_video(clip: Clip) -> bool:  # A blank segment does not make the whole video a background.
        return bool(clip.labels) and blank_labels.issuperset(clip.labels) and clip.interval is None

    keys = [(get_camera_key(clip), clip.split) for clip in table.clips]
    keys_with_blanks = {
        key for key, clip in zip(keys, table.clips, strict=True) if clip.camera and is_blank_video(clip)
    }
    paths = {clip.path for key, clip in zip(keys, table.clips, strict=True) if key in keys_with_blanks}
    infrared_flags: dict[str, bool] = {}

    def detect_infrared(path: str) -> None:
        infrared_flags[path] = is_infrared(table.resolve_path(path))

    run_and_collect_errors(detect_infrared, sorted(paths), "Pairing with empty clips", workers)
    blank_paths = defaultdict(list)
    for key, clip in zip(keys, table.clips, strict=True):
        if is_blank_video(clip) and clip.path in infrared_flags:
            blank_paths[key, infrared_flags[clip.path]].append(clip.path)

    clips = []
    for index, (key, clip) in enumerate(zip(keys, table.clips, strict=True)):
        if not clip.background and clip.path in infrared_flags:
            candidates = blank_paths[key, infrared_flags[clip.path]]
            clip = clip._replace(background=_pick_round_robin(candidates, index, clip.path))
        clips.append(clip)
    return table.replace_clips(clips)


def _pick_round_robin(candidates: list[str], index: int, excluded_path: str) -> str:
    """Return the candidate at `index`, cyclically, or the next one if that is `excluded_path`; else ""."""
    for candidate_index in (index, index + 1):
        if candidates and candidates[candidate_index % len(candidates)] != excluded_path:
            return candidates[candidate_index % len(candidates)]
    return ""


@disk_cached("infrared flag", INFRARED_CACHE_VERSION, JSON_CODEC)
def is_infrared(path: str) -> bool:
    """Return whether the middle frame of a video is grayscale, as under infrared light."""
    reader = VideoReader(path)
    (frame,) = reader.get_frames_at([reader.metadata.frame_count // 2], short_side=THUMBNAIL_SHORT_SIDE_PX)
    return bool(is_grayscale(frame))
