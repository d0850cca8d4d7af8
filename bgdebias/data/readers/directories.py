"""Readers for directories of videos: one directory per class (`[split/]class/[camera/]video`), or unlabeled videos."""

import re
from pathlib import Path

from ...errors import InputError
from ...utils.files import find_files
from ...video import VIDEO_SUFFIXES
from ..clips import Clip, ClipTable
from ..names import SPLIT_ALIASES, is_blank, normalize_name
from ..table_io import TABLE_SUFFIXES
from .base import FORMATS_HELP, Reader, Source, SourceOptions
from .file_discovery import find_videos, is_video, list_subdirectories
from .sites import CAMCORDER_ROOT, NON_SITE_DIRECTORY, infer_cameras

# The normalized name of a site or camera, such as `cam1`, `site_a` or `ct07`.
SITE_NAME = re.compile(r"(cam(era)?|site|station|trap|location|loc|ct|card|deployment)(_?\d.*|_?[a-z]\d*)")
# A name that ends in a number or a capital letter, such as `N06`, `Plot B` or `RidgeC`.
ENUMERATED_NAME = re.compile(r".*(\d|[a-z_ -][A-Z])")


def detect_class_directories(options: SourceOptions) -> bool:
    """Check whether the source is a directory. This is the fallback for directories, so it is tried last.

    Raises:
        InputError: The subdirectories are named like cameras, memory cards or dates, and not like classes.
    """
    if not options.source.is_dir():
        return False
    candidates = _list_class_directories(options.source)
    cards = [path for path in candidates if any(map(_is_card_directory, (path, *list_subdirectories(path))))]
    sites = [path for path in candidates if SITE_NAME.fullmatch(normalize_name(path.name))]
    is_grouped_by_time = all(NON_SITE_DIRECTORY.fullmatch(normalize_name(path.name)) for path in candidates)
    if is_grouped_by_time or _has_classes_below_sites(candidates):
        sites = candidates
    if cards or 2 * len(sites) > len(candidates):  # Most of the names are those of sites.
        raise InputError(
            f"{options.source} seems to hold no labels: {(cards or sites)[0].name} looks like a camera's directory. "
            "Pass a table of labels as the source. If the directories are classes, add --format folders."
        )
    return True


def _is_card_directory(directory: Path) -> bool:
    """Check whether `directory` is the top directory of a memory card."""
    return directory.name == "DCIM" or CAMCORDER_ROOT.fullmatch(directory.name) is not None


def _has_classes_below_sites(directories: list[Path]) -> bool:
    """Check whether the level below `directories` looks more like classes than they do, as in `N06/deer/`.

    That holds if only the lower level has a blank class, or if `directories` are all enumerated and the lower level has
    several other names, at least one of which recurs.
    """
    if any(is_blank(directory.name) for directory in directories):
        return False
    names = [
        child.name
        for child in list_subdirectories(*directories)
        if not NON_SITE_DIRECTORY.fullmatch(normalize_name(child.name))
    ]
    words = [name for name in names if not ENUMERATED_NAME.fullmatch(name)]
    is_enumerated = all(ENUMERATED_NAME.fullmatch(directory.name) for directory in directories)
    return any(map(is_blank, names)) or (is_enumerated and 1 < len(set(words)) < len(words))


def _list_class_directories(directory: Path) -> list[Path]:
    """List the subdirectories of `directory`, replacing each split directory with its own subdirectories."""
    parents = [
        directory,
        *(child for child in list_subdirectories(directory) if child.name.casefold() in SPLIT_ALIASES),
    ]
    return [child for child in list_subdirectories(*parents) if child not in parents]


def read_class_directories(options: SourceOptions) -> Source:
    """Read the videos of a directory tree, with the split, class and camera of each taken from its path."""
    directory = options.source
    if options.root:
        raise InputError(f"{directory} has a directory for each class, so --root={options.root} does not apply.")
    paths = [video.relative_to(directory) for video in _find_class_videos(directory)]
    if not paths:
        raise InputError(f"{directory} holds no videos. {FORMATS_HELP}")
    has_splits = _has_split_directories(directory, paths)
    class_depth = 1 if has_splits else 0
    classes = sorted({path.parts[class_depth] for path in paths})
    cameras = infer_cameras([path.parts[class_depth + 1 : -1] for path in paths], options)
    clips = [
        Clip(
            path.as_posix(),
            labels=(classes.index(path.parts[class_depth]),),
            camera=camera,
            split=SPLIT_ALIASES[path.parts[0].casefold()] if has_splits else "",
            origin=str(directory / path),
        )
        for path, camera in zip(paths, cameras, strict=True)
    ]
    return Source(ClipTable(directory, classes, clips))


def _find_class_videos(directory: Path) -> list[Path]:
    """List the videos. Each class directory is searched separately, so a directory linked under two is in both."""
    class_directories = _list_class_directories(directory)
    parents = {directory, *(child for child in list_subdirectories(directory) if child not in class_directories)}
    loose_videos = [file for parent in parents for file in parent.glob("[!.]*") if file.is_file() and is_video(file)]
    return sorted([*find_videos(*class_directories), *loose_videos])


def _has_split_directories(directory: Path, paths: list[Path]) -> bool:
    """Check whether `train/`, `val/` and `test/` are above the classes. A class may also be named `train`.

    Raises:
        InputError: A video is in no class directory, or only some of the videos are below split directories.
    """
    split_paths = [path for path in paths if path.parts[0].casefold() in SPLIT_ALIASES and len(path.parts) > 2]
    if len(split_paths) == len(paths):
        return True
    for path in paths:
        if len(path.parts) == 1:
            raise InputError(
                f"{directory / path} is not in a class directory. Move it into one, or pass a table of labels."
            )
    if training_paths := [path for path in split_paths if SPLIT_ALIASES[path.parts[0].casefold()] == "train"]:
        stray_path = min(set(paths) - set(split_paths))
        raise InputError(
            f"{directory} has {training_paths[0].parts[0]}/, so {stray_path} must have the form split/class/video."
        )
    return False


def detect_unlabeled_videos(options: SourceOptions) -> bool:
    """Check whether no labels are needed, and the source is a video or a directory that contains videos."""
    if options.labelled:
        return False
    if options.source.is_dir():
        return bool(find_files(options.source, VIDEO_SUFFIXES))
    return options.source.suffix.lower() not in (*TABLE_SUFFIXES, ".txt")  # A video may have any other suffix.


def read_unlabeled_videos(options: SourceOptions) -> Source:
    """Read one video, or all videos below a directory."""
    if options.labelled:
        raise InputError("--format videos reads no labels, and this command needs them.")
    videos = find_videos(options.source) if options.source.is_dir() else [options.source]
    return Source(ClipTable(options.directory, [], make_unlabeled_clips(videos, options)))


def make_unlabeled_clips(videos: list[Path], options: SourceOptions) -> list[Clip]:
    """Make a clip for each of `videos`, with a path relative to the source's directory and an inferred camera."""
    paths = [video.relative_to(options.directory) for video in videos]
    cameras = infer_cameras([path.parts[:-1] for path in paths], options)
    return [
        Clip(path.as_posix(), camera=camera, origin=str(options.directory / path))
        for path, camera in zip(paths, cameras, strict=True)
    ]


CLASS_DIRECTORY_READER = Reader("folders", "a folder for each class", detect_class_directories, read_class_directories)

UNLABELED_VIDEO_READER = Reader("videos", "videos without labels", detect_unlabeled_videos, read_unlabeled_videos)
