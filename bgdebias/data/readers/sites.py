"""Infer the site and the camera of a clip from its path."""

import itertools
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import PurePosixPath

from ...errors import InputError
from ..clips import Clip, get_source_video_name
from ..names import normalize_name, normalize_site_name
from .base import SourceOptions

_YEAR = r"(19|20)\d\d"
_MONTH_OR_SEASON = (
    "(jan(uary)?|feb(ruary)?|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?"
    "|dec(ember)?|spring|summer|autumn|fall|winter)"
)
# The normalized names of directories that group videos by time, or that a camera creates on its memory card.
NON_SITE_DIRECTORY = re.compile(
    rf"{_YEAR}([_.]?\d\d){{0,2}}|(\d\d?[_.]){{1,2}}{_YEAR}"
    rf"|(\d+_?)?{_MONTH_OR_SEASON}(_?\d+)?"
    r"|(visit|check|season|year|month|week|day)_?\d+"
    r"|dcim|[1-9]\d\d[a-z_][a-z0-9_]{4}"  # Such as `100media`.
)
# The top directory of a camcorder's memory card. No directory at or below it is a site.
CAMCORDER_ROOT = re.compile(r"PRIVATE|(?i:avchd|bdmv|m4root|xdroot|mp_root|sd_video)")
# Generic names that may recur below several sites.
MEDIA_DIRECTORY = re.compile(r"videos?|clips?|footage")


def infer_cameras(directories: Sequence[Sequence[str]], options: SourceOptions) -> list[str]:
    """Infer each clip's camera as the first directory level that differs between clips.

    Date and memory-card directories are ignored: in `2020/north/DCIM` and `2021/south/DCIM`, the cameras are `north`
    and `south`.

    Args:
        directories: For each clip, the names of the directories above it, from the top down.

    Returns:
        The camera of each clip. All are empty if `options.camera` is set, since `normalize_sites` then assigns them,
        or if the layout of an unlabeled source is ambiguous.

    Raises:
        InputError: The layout of a labeled source is ambiguous: `east/cam1` and `west/cam1` may be one camera or two.
    """
    if options.camera:
        return [""] * len(directories)
    directories = [
        list(itertools.takewhile(lambda name: not CAMCORDER_ROOT.fullmatch(name), path)) for path in directories
    ]
    site_paths = [
        [name for name in path if not NON_SITE_DIRECTORY.fullmatch(normalize_name(name))] or list(path[:1])
        for path in directories
    ]
    shared_depth = 0  # The number of leading directories that all clips share.
    distinct_paths = {tuple(map(normalize_site_name, path)) for path in site_paths if path}
    while len({path[: shared_depth + 1] for path in distinct_paths}) == 1:
        if any(len(path) == shared_depth + 1 for path in distinct_paths):
            break
        shared_depth += 1
    cameras = ["/".join(path[: shared_depth + 1]) for path in site_paths]

    # For each directory name below the camera level: an example path from each camera that has it.
    cameras_by_subdirectory: dict[str, dict[str, str]] = defaultdict(dict)
    for camera, path, full_path in zip(cameras, site_paths, directories, strict=True):
        # Cameras of one model create the same directories below `DCIM`, such as `Movie`.
        card_directories = full_path[full_path.index("DCIM") :] if "DCIM" in full_path else ()
        for name in (name for name in path[shared_depth + 1 :] if name not in card_directories):
            cameras_by_subdirectory[normalize_site_name(name)][normalize_site_name(camera)] = f"{camera}/{name}"
    for name, examples in cameras_by_subdirectory.items():
        # `north/videos` and `south/videos` are two sites, whatever the one directory that they share is called.
        is_only_subdirectory = len(cameras_by_subdirectory) == 1 and name.isalpha() and not options.labelled
        if len(examples) > 1 and not is_only_subdirectory and not MEDIA_DIRECTORY.fullmatch(name):
            if not options.labelled:  # Nothing is split, so the cameras may stay unknown.
                return [""] * len(directories)
            first, second, *_ = examples.values()
            raise InputError(
                f"{options.source}: are {first} and {second} one camera or two? Select the camera's directory with "
                "--camera: '([^/]+)/[^/]+$' takes a video's own directory, and '([^/]+)/[^/]+/[^/]+$' its parent."
            )
    return cameras


def normalize_sites(clips: Sequence[Clip], pattern: str | None) -> list[Clip]:
    """Assign missing cameras, and give all variants of a site's or camera's name their first spelling.

    Args:
        pattern: The `--camera` regular expression, which overrides the site and camera of every clip. Without it, a
            clip that has no camera and is named as in UCF-101 or HMDB-51 gets its source video as its camera.
    """
    spellings: dict[str, str] = {}
    normalized_clips = []
    for clip in clips:
        if pattern is not None:
            site, camera = "", _match_camera(clip, pattern)
        else:
            site, camera = clip.site, clip.camera or get_source_video_name(PurePosixPath(clip.path).name)
        site, camera = (spellings.setdefault(normalize_site_name(name), name) for name in (site, camera))
        normalized_clips.append(clip._replace(site=site, camera=camera))
    return normalized_clips


def _match_camera(clip: Clip, pattern: str) -> str:
    try:
        match = re.search(pattern, clip.path)
    except re.error as error:
        raise InputError(f"--camera {pattern!r} is not a valid regular expression: {error}.") from error
    camera = match and match[1 if match.re.groups else 0]
    if not camera:
        raise InputError(f"{clip.origin}: --camera {pattern!r} finds no camera in {clip.path}.")
    return camera
