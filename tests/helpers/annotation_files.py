"""Writers of BORIS projects and Camtrap DP packages, and of the videos that they annotate."""

import json

import numpy as np

from bgdebias.data.table_io import write_rows
from bgdebias.video import write_video

VIDEO_DURATIONS = {"a.mp4": 20.0, "b.mp4": 30.0, "c.mp4": 10.0}
ETHOGRAM = dict(walk="State event", feed="State event with coding map", climb="State event", call="Point event")
FOX = "Vulpes vulpes"


def write_black_video(path, seconds):
    """Write a tiny black video that lasts `seconds`."""
    write_video(path, np.zeros((round(2 * seconds), 16, 16, 3), np.uint8), fps=2)


def list_event_edges(events):
    """Convert `(subject, behavior, start, stop)` events to sorted `(time, subject, behavior, kind)` edges."""
    edges = []
    for subject, behavior, start, stop in events:
        if behavior == "call":
            edges.append((start, subject, behavior, "POINT"))
        else:
            edges.append((start, subject, behavior, "START"))
            edges += [(stop, subject, behavior, "STOP")] if stop is not None else []
    return sorted(edges)


def make_boris_observation(events, files=("a.mp4",), offset=0, variables=None, **extra_fields):
    return {
        "type": "MEDIA",
        "file": {"1": list(files), "2": []},
        "time offset": offset,
        "media_info": {"length": {file: VIDEO_DURATIONS.get(file[-5:]) for file in files}},
        "independent_variables": variables or {},
        "events": [[time, subject, behavior, "", "", 0] for time, subject, behavior, _ in list_event_edges(events)],
        **extra_fields,
    }


def write_boris_project(directory, *observations):
    behaviors = {str(index): dict(code=code, type=kind) for index, (code, kind) in enumerate(ETHOGRAM.items())}
    by_name = {f"obs {index}": entry for index, entry in enumerate(observations)}
    (directory / "study.boris").write_text(json.dumps(dict(behaviors_conf=behaviors, observations=by_name)))
    return directory / "study.boris"


def format_timestamp(second):
    return f"2024-05-01T10:{second // 60:02}:{second % 60:02}Z"


def make_camtrap_observation(kind="animal", name=FOX, media="", start=0, end=0, behavior="", method="human"):
    """Make a row for `write_camtrap_package`. `start` and `end` are seconds, as for `format_timestamp`."""
    return [
        "d",
        media,
        format_timestamp(start),
        format_timestamp(end),
        kind,
        name if kind == "animal" else "",
        behavior,
        method,
    ]


def write_camtrap_package(directory, starts, observations, path="{}.mp4"):
    """Write a package with one deployment, and an empty video for each name in `starts`, which gives its start time."""
    write_rows(directory / "deployments.csv", [["deploymentID", "locationID"], ["d", "ridge"]])
    header = ["mediaID", "deploymentID", "timestamp", "filePath", "fileName", "fileMediatype"]
    media = [
        [name, "d", format_timestamp(start), path.format(name), f"{name}.mp4", "video/mp4"]
        for name, start in starts.items()
    ]
    write_rows(directory / "media.csv", [header, *media])
    header = ["deploymentID", "mediaID", "eventStart", "eventEnd", "observationType", "scientificName", "behavior"]
    write_rows(directory / "observations.csv", [[*header, "classificationMethod"], *observations])
    for name in starts:
        (directory / f"{name}.mp4").touch()
    return directory
