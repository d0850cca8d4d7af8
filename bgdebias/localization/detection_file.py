"""`DetectionFile`: the localizer of `--detections`, which takes its boxes from a file in MegaDetector's format.

Such a file names its videos relative to a directory that it does not state, or by the paths of another machine. Cameras
reuse their file names, so a video gets a record only if no other record or video fits as well.
"""

import logging
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path

from ..data import ClipTable
from ..data.duplicates import compute_content_fingerprint
from ..data.readers.file_discovery import PathResolver, is_absolute, is_video, split_normalized_path
from ..errors import InputError, VideoError
from ..utils.files import StrPath
from ..utils.formatting import format_count, format_truncated_list
from ..video.images import list_frame_files
from ..video.reader import VideoReader, sample_uniform_indices
from ..vision.detections import ClipDetections, Detection
from .megadetector import VideoRecord, read_detection_file

logger = logging.getLogger(__name__)

# A clip gets the boxes of at most this many frames, evenly spaced.
MAX_DETECTED_FRAME_COUNT = 32
# Decoders count frames differently, but a record with frame numbers past this multiple of the count is another video's.
MAX_FRAME_COUNT_RATIO = 1.1
# The name under which MegaDetector extracts a frame. Group 1 is its number.
EXTRACTED_FRAME_PATTERN = re.compile(r"frame([0-9]+)\.\w+", re.IGNORECASE)

# The normalized trailing components of a path.
PathSuffix = tuple[str, ...]


class DetectionFile:
    """A `Localizer` that returns the animals and people of a MegaDetector file, from its recommended threshold on.

    A video on which the detector failed is located by its motion alone, with a warning.

    Args:
        json_path: A file of MegaDetector, AddaxAI or `bgdebias detect`.
        table: The videos that the file must cover. Any other is matched when it is located.

    Raises:
        InputError: The file is malformed, lacks a video of `table`, or matches one ambiguously.
    """

    def __init__(self, json_path: StrPath, table: ClipTable) -> None:
        self.json_path = Path(json_path).expanduser()
        self._index = RecordIndex(self.json_path, read_detection_file(self.json_path))
        # A missing video is reported when it is read.
        paths = list(filter(os.path.exists, dict.fromkeys(map(table.get_video_path, table.clips))))
        self._records = self._index.match_videos(paths)
        if missing_paths := [path for path in paths if path not in self._records]:
            raise InputError(self._index.format_missing_error(missing_paths))
        if failures := [f"{path}: {record.failure}" for path, record in self._records.items() if record.failure]:
            logger.warning(
                f"The detector of {self.json_path} failed on {format_count(len(failures), 'video')}, in which only "
                f"motion locates the actor: {format_truncated_list(failures)}"
            )
        if unnumbered_count := sum(bool(record.actors_by_frame.get(None)) for record in self._records.values()):
            logger.warning(
                f"{self.json_path} has boxes without a frame_number for {format_count(unnumbered_count, 'video')}. "
                "They apply only to a whole video. A current MegaDetector writes the boxes of each frame."
            )

    def get_reference_paths(self, path: str) -> list[str]:
        """Return the files other than the video `path` on which its detections depend."""
        return [str(self.json_path)]

    def locate(self, path: str, window: range | None = None) -> ClipDetections:
        """Return the actors in the frames `window` of a video, or in all its frames.

        The result is `is_external` only if the file has all boxes of a frame in the window. Otherwise it does not say
        where else an actor is, and motion counts too.

        Raises:
            VideoError: The video is unreadable or shorter than its record, or it is outside the table and has none.
        """
        path = os.fspath(path)
        frame_count = VideoReader(path).metadata.frame_count
        record = self._records.get(path) or self._index.match_videos([path]).get(path)
        if record is None:
            raise VideoError(self._index.format_missing_error([path]))
        if record.failure:
            return ClipDetections()
        actors_by_index = self._resolve_frame_indices(path, record, frame_count)
        if not any(record.actors_by_frame.values()):
            return ClipDetections(is_conclusive=True, is_external=True)

        frames = window or range(frame_count)
        selected = {index: actors for index, actors in actors_by_index.items() if index in frames}
        if record.lists_all_boxes and None not in record.actors_by_frame:
            if selected:
                return ClipDetections(_sample_actors(selected), is_conclusive=True, is_external=True)
            # The window lies between two processed frames. A motionless actor is where the nearer one shows it.
            middle_index = frames[len(frames) // 2]
            nearest_index = min(actors_by_index, key=lambda index: abs(index - middle_index))
            return ClipDetections(_sample_actors({middle_index: actors_by_index[nearest_index]}), is_conclusive=True)
        if len(frames) >= frame_count:
            middle_index = frame_count // 2
            selected[middle_index] = [*selected.get(middle_index, ()), *record.actors_by_frame.get(None, ())]
        return ClipDetections(_sample_actors(selected))

    def _resolve_frame_indices(self, path: str, record: VideoRecord, frame_count: int) -> dict[int, list[Detection]]:
        """Key the actors of `record` by their frame's index in the video `path`. Boxes without a frame are omitted."""
        files = list_frame_files(Path(path)) if Path(path).is_dir() else []
        index_by_name = {PathResolver.normalize_name(file.name): index for index, file in enumerate(files)}
        actors_by_index: dict[int, list[Detection]] = {}
        for key, actors in record.actors_by_frame.items():
            if key is None:
                continue
            if isinstance(key, int):
                index: int | None = key
            elif files:
                index = index_by_name.get(PathResolver.normalize_name(key))
            else:
                index = int(match[1]) if (match := EXTRACTED_FRAME_PATTERN.fullmatch(key)) else None
            if index is None or index > MAX_FRAME_COUNT_RATIO * frame_count:
                raise VideoError(
                    f"{path}: {self.json_path} has the frame {key!r} of {record.file}, which is not among the video's "
                    f"{frame_count} frames. Run the detector on this video."
                )
            actors_by_index.setdefault(min(index, frame_count - 1), []).extend(actors)
        return actors_by_index


def _sample_actors(actors_by_index: Mapping[int, Sequence[Detection]]) -> tuple[Detection, ...]:
    """Return the actors of up to `MAX_DETECTED_FRAME_COUNT` frames, in an order that is independent of the file's."""
    indices = sorted(index for index, actors in actors_by_index.items() if actors)
    positions = sample_uniform_indices(min(MAX_DETECTED_FRAME_COUNT, len(indices)), len(indices))
    return tuple(
        actor._replace(frame_index=indices[position])
        for position in positions
        for actor in sorted(actors_by_index[indices[position]])
    )


class RecordIndex:
    """Finds the record of a video. The first of these rules that fits decides:

    1. The record's path, taken from the directory of `json_path`, leads to the video.
    2. The record's path is the longest suffix of the video's. An absolute path may lose the directories that all
       records share, if one directory remains. A record that leads to another video on this machine does not fit.
    3. The record has the video's fingerprint. A record with another fingerprint fits under no rule.
    """

    def __init__(self, json_path: Path, records: Sequence[VideoRecord]) -> None:
        self.json_path = json_path
        self._directory = json_path.absolute().parent
        self._example_file = records[0].file if records else None
        self._by_real_path: dict[str, list[VideoRecord]] = defaultdict(list)
        self._by_suffix: dict[PathSuffix, list[VideoRecord]] = defaultdict(list)
        self._by_fingerprint: dict[str, list[VideoRecord]] = defaultdict(list)
        directories = [split_normalized_path(record.file)[:-1] for record in records if is_absolute(record.file)]
        shared_count = len(os.path.commonprefix(directories))  # noqa: RUF071  (of lists, it compares whole names)
        for record in records:
            if local_path := self._find_local_path(record):
                self._by_real_path[local_path].append(record)
            if record.fingerprint:
                self._by_fingerprint[record.fingerprint].append(record)
            parts = split_normalized_path(record.file)
            max_start = min(shared_count, len(parts) - 2) if is_absolute(record.file) else 0
            for start in range(max_start + 1):
                self._by_suffix[tuple(parts[start:])].append(record)

    def match_videos(self, paths: Iterable[str]) -> dict[str, VideoRecord]:
        """Return the record of each of `paths` that has one.

        Raises:
            InputError: A video fits two different records, or a record fits videos in two directories.
        """
        records, suffixes = {}, {}
        for path in paths:
            candidates = self._by_real_path.get(os.path.realpath(path), [])
            if not candidates:
                suffix, candidates = self._match_suffix(path)
                if candidates and not candidates[0].fingerprint:
                    suffixes[path] = suffix
            if self._by_fingerprint and (fingerprint := _read_fingerprint(path)):
                candidates = [record for record in candidates if record.fingerprint in ("", fingerprint)]
                candidates = candidates or self._by_fingerprint.get(fingerprint, [])
            for other in candidates[1:]:
                if other._replace(file="") != candidates[0]._replace(file=""):
                    raise InputError(
                        f"{self.json_path} has different entries for {path}: {candidates[0].file} and {other.file}. "
                        "Remove one."
                    )
            if candidates:
                records[path] = candidates[0]
        self._check_unique_roots(suffixes, records)
        return records

    def format_missing_error(self, paths: Sequence[str]) -> str:
        """Format the message for videos that have no record."""
        content = f"It names videos such as {self._example_file!r}" if self._example_file else "It names no video"
        return (
            f"{self.json_path} has no entry for {format_count(len(paths), 'video')}: {format_truncated_list(paths)}. "
            f"{content}. Run the detector on every video of the source, and save its file in the directory from which "
            "its paths start."
        )

    def _find_local_path(self, record: VideoRecord) -> str | None:
        """Return the real path of the video on this machine that the record's path leads to, if there is one."""
        path = os.path.join(self._directory, record.file)  # noqa: PTH118  (it accepts any string)
        # A directory that is named like a video holds its extracted frames.
        is_present = os.path.isfile(path) or (os.path.isdir(path) and not is_video(path))  # noqa: PTH112, PTH113
        return os.path.realpath(path) if is_present else None

    def _match_suffix(self, path: str) -> tuple[PathSuffix, list[VideoRecord]]:
        parts = tuple(split_normalized_path(_make_absolute(path).as_posix()))
        for start in range(len(parts)):
            if records := self._by_suffix.get(parts[start:]):
                return parts[start:], [record for record in records if not self._is_of_other_video(record, path)]
        return (), []

    def _is_of_other_video(self, record: VideoRecord, path: str) -> bool:
        local_path = self._find_local_path(record)
        return local_path is not None and _read_fingerprint(local_path) != _read_fingerprint(path)

    def _check_unique_roots(self, suffixes: Mapping[str, PathSuffix], records: Mapping[str, VideoRecord]) -> None:
        """Reject a record that also fits a file below the root from which another video's record starts."""
        roots = {path: _make_absolute(path).parents[len(suffix) - 1] for path, suffix in suffixes.items()}
        resolver = PathResolver()
        roots_by_name = defaultdict(list)
        for root in dict.fromkeys(roots.values()):
            for name in resolver.list_directory(str(root)):
                roots_by_name[name].append(root)
        for path, suffix in suffixes.items():
            for root in roots_by_name[suffix[0]]:
                other_path = resolver.resolve(root, "/".join(suffix)) if root != roots[path] else None
                if other_path and _read_fingerprint(root / other_path) != _read_fingerprint(path):
                    raise InputError(
                        f"{self.json_path} has one entry, {records[path].file}, for both {path} and "
                        f"{root / other_path}. Run the detector on a directory that contains both."
                    )


def _make_absolute(path: str) -> Path:
    return Path(os.path.abspath(path))  # noqa: PTH100  (it removes `..`, and keeps the names of links)


def _read_fingerprint(path: StrPath) -> str:
    try:
        return compute_content_fingerprint(path)
    except VideoError:
        return ""
