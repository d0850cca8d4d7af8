"""The pool of images and videos from which a transform draws backgrounds, excluding validation and test videos.

`BackgroundPool` expands the argument `backgrounds` into sources. `VideoSet` recognizes a video under another path: as a
link, a copy, a conversion, extracted frames or an exported median.
"""

import contextlib
import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from ..errors import InputError, VideoError
from ..utils.files import StrPath, find_files, read_lines
from ..video import IMAGE_SUFFIXES, VIDEO_SUFFIXES, read_image
from ..video.fingerprint import hash_sampled_bytes, make_thumbnail
from ..vision.background import load_background
from .utils import Results

MEDIA_SUFFIXES = IMAGE_SUFFIXES | VIDEO_SUFFIXES
# The size of the temporal medians from which thumbnails are made.
MEDIAN_SHORT_SIDE_PX = 256
# Mean absolute difference, in gray levels, below which two thumbnails count as the same background.
MAX_THUMBNAIL_DIFFERENCE = 6
# The number of a directory's images that are compared with videos. Each comparison can compute a temporal median.
COMPARED_IMAGE_COUNT = 8
# The offset, frame count and labels at the end of an annotation line.
TRAILING_NUMBERS_PATTERN = re.compile(r"([\s,]+-?[0-9]+)+$")

Backgrounds = StrPath | Sequence[StrPath] | None


def is_image(path: StrPath) -> bool:
    return Path(path).suffix.lower() in IMAGE_SUFFIXES


def get_video_name(path: StrPath) -> str:
    """Return the file name without media suffixes, which a video shares with its frames and its exported median.

    Example:
        >>> [get_video_name(path) for path in ("videos/a.1.avi", "rawframes/a.1", "medians/a.1.avi.png")]
        ['a.1', 'a.1', 'a.1']
    """
    path = Path(path)
    while path.suffix.lower() in MEDIA_SUFFIXES:
        path = path.with_suffix("")
    return path.name


class VideoSet:
    """A set of video files or frame directories, whose membership tests also recognize derived files.

    Unlike `data.duplicates`, it compares backgrounds and not frames, so that it can match an exported median too.

    Example:
        >>> videos = VideoSet(["videos/a.mp4"])
        >>> videos.contains_path("videos/../videos/a.mp4"), videos.contains_content("videos/b.mp4")
        (True, False)
    """

    def __init__(self, videos: Iterable[StrPath] = ()) -> None:
        self.real_paths: set[str] = set()
        self.videos_by_name: dict[str, list[StrPath]] = defaultdict(list)
        for video in videos:
            self.real_paths.add(os.path.realpath(video))
            self.videos_by_name[get_video_name(video)].append(video)

    def contains_path(self, source: StrPath) -> bool:
        """Return whether `source` is one of the videos, or a link to one."""
        return os.path.realpath(source) in self.real_paths

    def contains_content(self, source: StrPath) -> bool:
        """Return whether `source` is one of the videos, a copy of one, or was converted or extracted from one."""
        if self.contains_path(source):
            return True
        if not is_image(source) and self._content_hashes and _hash_content(source) in self._content_hashes:
            return True
        return self.contains_name_and_background(source)

    def contains_name_and_background(self, source: StrPath) -> bool:
        """Return whether one of the videos has both the name and the background of `source`.

        The name alone is not sufficient, because cameras reuse file names.
        """
        same_name_videos = self.videos_by_name.get(get_video_name(source), ())
        return any(_match_backgrounds(source, video) for video in same_name_videos)

    @functools.cached_property
    def _content_hashes(self) -> set[str]:
        return {content_hash for content_hash in map(_hash_content, self.real_paths) if content_hash}


def _hash_content(video: StrPath) -> str | None:
    """Hash a video, or return None if it is unreadable. The test videos can be absent from the training machine."""
    try:
        return hash_sampled_bytes(video)
    except VideoError:
        return None


def _match_backgrounds(source: StrPath, video: StrPath) -> bool:
    """Return whether both have the same background. An unreadable `video` cannot be ruled out, so it matches."""
    thumbnail = _compute_background_thumbnail(source)
    try:
        return bool(cv2.absdiff(thumbnail, _compute_background_thumbnail(video)).mean() < MAX_THUMBNAIL_DIFFERENCE)
    except VideoError:
        return True


def _compute_background_thumbnail(source: StrPath) -> np.ndarray:
    background = read_image(source) if is_image(source) else load_background(source, MEDIAN_SHORT_SIDE_PX)
    return make_thumbnail(background)


def search_directory(directory: Path, dataset_videos: VideoSet, has_frame_directories: bool) -> list[str]:
    """List the sources below `directory`, at any depth.

    Each subdirectory of images is one video if the dataset reads frame directories, unless the images are named after
    the dataset's videos, as `bgdebias backgrounds` writes them. For a dataset of video files, each image is a source,
    unless the subdirectories hold the extracted frames of those videos.

    Args:
        dataset_videos: The videos of all splits.
        has_frame_directories: The dataset reads frame directories.

    Returns:
        The sorted paths.

    Raises:
        InputError: `directory` holds no images or videos.
    """
    files = find_files(directory, MEDIA_SUFFIXES)
    if not files:
        raise InputError(f"backgrounds={str(directory)!r} holds no images or videos.")
    nested_images = {file for file in files if is_image(file) and file.parent != directory}
    subdirectories = {image.parent for image in nested_images}
    video_names = dataset_videos.videos_by_name
    video_directory = min((path for path in subdirectories if get_video_name(path) in video_names), default=None)
    if has_frame_directories:
        has_frames = video_directory is not None or not any(
            get_video_name(image) in video_names for image in nested_images
        )
    else:
        has_frames = False
        with contextlib.suppress(VideoError):  # Images of different sizes are not the frames of one video.
            has_frames = video_directory is not None and dataset_videos.contains_name_and_background(video_directory)
    if has_frames:
        files = sorted(subdirectories.union(file for file in files if file not in nested_images))
    return list(map(str, files))


def contains_frames(directory: Path, dataset_videos: VideoSet) -> bool:
    """Return whether `directory` directly holds images, and they are not exported medians of `dataset_videos`."""
    images = list_images(directory)
    if get_video_name(directory) in dataset_videos.videos_by_name:
        return bool(images)
    return bool(images) and not any(map(dataset_videos.contains_name_and_background, images[:COMPARED_IMAGE_COUNT]))


def list_images(directory: Path) -> list[str]:
    """Return the sorted paths of the visible images directly in `directory`."""
    return [str(file) for file in sorted(directory.glob("[!.]*")) if is_image(file)]


def select_videos_below(directory: Path, videos: Sequence[str]) -> list[str]:
    """Return those of `videos` that are below `directory`, with or without resolving links."""
    absolute, real = (os.path.join(resolve(directory), "") for resolve in (os.path.abspath, os.path.realpath))  # noqa: PTH118
    return [
        video
        for video in videos
        if os.path.abspath(video).startswith(absolute) or os.path.realpath(video).startswith(real)  # noqa: PTH100
    ]


def read_annotation_file(file: Path, dataset_videos: Sequence[str]) -> list[str]:
    """Read the paths of an mmaction2 annotation file, whose lines are a path and any numbers.

    A transform does not know its dataset's `data_prefix`, so the root of relative paths is the one directory that
    holds all of them: an ancestor of `dataset_videos`, the file's directory, or the working directory.

    Returns:
        The paths, joined to that root.

    Raises:
        InputError: The file lists no paths, a path is missing, or several roots hold all of them.
    """
    origins = {TRAILING_NUMBERS_PATTERN.sub("", line): origin for line, origin in read_lines(file)}
    if not origins:
        raise InputError(f"backgrounds={str(file)!r} lists no videos.")
    candidates = {Path.cwd(), file.absolute().parent}
    for parent in {Path(video).parent for video in dataset_videos}:
        candidates.update([parent.absolute(), *parent.absolute().parents])

    relative_paths = [path for path in origins if not Path(path).is_absolute()]
    roots = sorted({root.resolve() for root in candidates if all((root / path).exists() for path in relative_paths)})
    if relative_paths and len(roots) > 1:
        raise InputError(
            f"backgrounds={str(file)!r} is ambiguous: both {roots[0]} and {roots[1]} hold its videos. "
            "Write absolute paths, or give backgrounds a list of paths."
        )
    first_path = next(iter(relative_paths), "")
    root = roots[0] if roots else max(sorted(candidates), key=lambda root: (root / first_path).exists())
    for path, origin in origins.items():
        if not (root / path).exists():
            raise InputError(
                f"{origin}: {path} is missing. The paths in a file given as backgrounds must be absolute, or relative "
                "to the dataset's data_prefix, the file's directory or the working directory."
            )
    return [str(root / path) for path in origins]


def get_video_path(results: Results) -> str | None:
    """Return the frame directory or the video file of a sample, or None if it names neither."""
    path = results.get("frame_dir", results.get("filename"))
    return None if path is None else os.fspath(path)


def is_frame_directory(results: Results) -> bool:
    """Return whether a sample is read from a frame directory. bgdebias's datasets give one as `filename`."""
    return "frame_dir" in results or ("filename" in results and Path(results["filename"]).is_dir())


class BackgroundPool:
    """The sources of a transform's backgrounds. A source is an image, a video or a frame directory.

    Upstream datasets and the runner call `bind`. bgdebias's datasets put their pool into each sample instead, as
    `background_pool`, because it depends on the task or on the camera.

    Args:
        backgrounds: As for `BackgroundBlend`.

    Attributes:
        sources: None until `bind` is called or, with `backgrounds`, until the first sample.

    Example:
        >>> pool = BackgroundPool(None)
        >>> pool.bind(["videos/a.mp4", "videos/b.mp4", "clip.mp4"], held_out_videos=["clip.mp4"])
        >>> pool.draw_source(dict(filename="videos/a.mp4"), exclude_own=True)
        'videos/b.mp4'
    """

    def __init__(self, backgrounds: Backgrounds) -> None:
        self.is_list = not isinstance(backgrounds, str | os.PathLike)
        paths = [backgrounds] if isinstance(backgrounds, str | os.PathLike) else backgrounds
        if paths is not None and not paths:
            raise InputError(f"backgrounds={backgrounds!r} is empty. Omit it to use the training set.")
        self.paths = [Path(path).expanduser() for path in paths or ()]
        for path in self.paths:
            if not path.exists():
                raise InputError(f"backgrounds: {str(path)!r} is not a directory or a file.")
        self.sources: Sequence[str] | None = None
        self.held_out = VideoSet()

    def bind(
        self, training_videos: Sequence[str], held_out_videos: Sequence[str] = (), has_frame_directories: bool = False
    ) -> None:
        """Set `sources` for a training set.

        Args:
            training_videos: The path of each video or frame directory of the training set, once.
            held_out_videos: Those of the validation and test sets. They are dropped from the training set's pool and
                from a directory's. A list or an annotation file that names one raises `InputError`.
            has_frame_directories: The dataset reads frame directories.
        """
        self.held_out = VideoSet(held_out_videos)
        allowed_videos = [video for video in training_videos if not self.held_out.contains_path(video)]
        sources = [] if self.paths else allowed_videos
        allowed = VideoSet(allowed_videos if self.paths else ())

        def is_held_out(source: str) -> bool:
            # A duplicate within the training set is trained on regardless, and benchmarks have such duplicates.
            return not allowed.contains_path(source) and self.held_out.contains_content(source)

        dataset_videos = VideoSet([*training_videos, *held_out_videos] if self.paths else ())
        for path in self.paths:
            if path.is_dir() and not (self.is_list and contains_frames(path, dataset_videos)):
                # Other videos in the training set's directory may belong to a split that the config does not name.
                directory_sources = select_videos_below(path, allowed_videos)
                if len(directory_sources) > 1:
                    directory_sources += list_images(path)
                else:  # Blending needs at least one video besides the sample's own.
                    directory_sources = search_directory(path, dataset_videos, has_frame_directories)
                sources += [source for source in directory_sources if not is_held_out(source)]
                continue
            is_source = path.is_dir() or path.suffix.lower() in MEDIA_SUFFIXES
            listed_sources = [str(path)] if is_source else read_annotation_file(path, training_videos)
            if leaked := next(filter(is_held_out, listed_sources), None):
                raise InputError(
                    f"backgrounds names {leaked}, which is a validation or test video, or was made from one. "
                    "Remove it, or omit backgrounds to use the training set."
                )
            sources += listed_sources
        if held_out_videos and not sources:
            raise InputError(
                "The pool of backgrounds holds only validation or test videos. Use separate splits, or set "
                "backgrounds to other videos or images."
            )
        self.sources = tuple(dict.fromkeys(sources))

    def get_sources(self, results: Results) -> Sequence[str]:
        """Return the sources for the sample `results`, or raise `InputError` if there are none."""
        if self.paths and self.sources is None:
            video = get_video_path(results)
            self.bind([video] if video else [], has_frame_directories=is_frame_directory(results))
        sources = self.sources if self.paths else results.get("background_pool", self.sources)
        if not sources:
            raise InputError(
                "This dataset supplies no pool of backgrounds to blend with. Give the transform `backgrounds=`: "
                "an annotation file, a list of paths, or a directory of training videos or of images."
            )
        return sources

    def draw_source(self, results: Results, exclude_own: bool) -> str:
        """Draw a source uniformly for the sample `results`. With `exclude_own`, it is never the sample's own video."""
        video = get_video_path(results)
        own_video = VideoSet([video] if exclude_own and video else [])
        # Only `backgrounds` can hold the sample's video in another form.
        is_own = own_video.contains_content if self.paths else own_video.contains_path
        candidates = self.get_sources(results)
        while candidates:
            index = np.random.randint(len(candidates))
            source = candidates[index]
            if not is_own(source) and not self.held_out.contains_path(source):
                return source
            candidates = [*candidates[:index], *candidates[index + 1 :]]
        raise InputError(f"{video} is the only video in the pool of backgrounds, but blending needs a different video.")
