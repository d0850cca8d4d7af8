"""Read and write MegaDetector's JSON format, which AddaxAI also writes and Timelapse reads.

The specification is at https://lila.science/megadetector-output-format. A video has one of three layouts:

- One entry, with the boxes of all `frames_processed`, each with its `frame_number`.
- One entry, with only the best box of each category. Before format 1.4, that box may lack its `frame_number`.
- One entry for each image, such as the extracted frame `0001.AVI/frame000030.jpg`.
"""

import json
import math
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.names import normalize_path
from ..errors import InputError
from ..utils.files import read_text, write_text
from ..video import IMAGE_SUFFIXES
from ..vision.detections import PRESENCE_THRESHOLD, Detection

FORMAT_VERSION = "1.6"
CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}
# Categories are compared by name, because a species classifier may renumber them.
NON_ACTOR_CATEGORY_NAMES = {"vehicle", "empty", "blank"}
# MegaDetector's recommended thresholds, for a file that states none: from version 5 on, and for versions 2 to 4.
DEFAULT_THRESHOLD = 0.2
OLD_DETECTOR_THRESHOLD = 0.8
OLD_DETECTOR_PATTERN = re.compile(r"(md|megadetector)_?v[234](?!\d)", re.IGNORECASE)
# A box may extend this far past the frame, as a fraction of it. Larger values are pixels or percentages.
MAX_BOX_OVERSHOOT = 0.5
DECIMAL_DIGIT_COUNT = 4

# A frame's number in a video, the file name of an image, or None for a box that names no frame.
FrameKey = int | str | None


class VideoRecord(NamedTuple):
    """What a file states about one video.

    Attributes:
        file: The path of the video, or of the directory of its images, with forward slashes.
        actors_by_frame: The actors of each processed frame. Their own `frame_index` is not set.
        lists_all_boxes: False if the file keeps only the best box of each category.
        failure: Why the detector could not read the video. Empty if it could.
        fingerprint: The video's content fingerprint, which only `bgdebias detect` writes.
    """

    file: str
    actors_by_frame: Mapping[FrameKey, Sequence[Detection]]
    lists_all_boxes: bool = True
    failure: str = ""
    fingerprint: str = ""


def format_video_entry(
    file: str, detections: Iterable[Detection], frame_indices: Iterable[int], frame_rate: float, fingerprint: str
) -> dict[str, Any]:
    """Build the entry of a video whose frames `frame_indices` were processed.

    Example:
        >>> format_video_entry("a.mp4", [Detection(3, (0, 0.5, 0.25, 0.5), 1)], [0, 3], 25, "")["detections"]
        [{'category': '1', 'conf': 1.0, 'bbox': [0.0, 0.5, 0.25, 0.5], 'frame_number': 3}]
    """
    boxes = [
        dict(
            category=detection.category,
            conf=_round_number(detection.confidence),
            bbox=list(map(_round_number, detection.box)),
            frame_number=int(detection.frame_index),
        )
        for detection in detections
    ]
    return dict(
        file=file,
        frame_rate=_round_number(frame_rate),
        frames_processed=sorted(set(map(int, frame_indices))),
        detections=boxes,
        fingerprint=fingerprint,
    )


def format_failure_entry(file: str, error_message: str) -> dict[str, Any]:
    """Build the entry of an unreadable video, as MegaDetector does."""
    return dict(file=file, frame_rate=-1.0, frames_processed=[], detections=None, failure=error_message)


def write_detection_file(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    """Write the entries, sorted by file. The text is ASCII, since MegaDetector reads it in the locale's encoding."""
    info = dict(
        format_version=FORMAT_VERSION,
        detector="bgdebias",
        detector_metadata=dict(typical_detection_threshold=PRESENCE_THRESHOLD),
    )
    images = sorted(entries, key=lambda entry: entry["file"])
    write_text(path, json.dumps(dict(info=info, detection_categories=CATEGORIES, images=images), indent=1) + "\n")


def _round_number(value: float) -> float:
    return round(float(value), DECIMAL_DIGIT_COUNT)


def read_detection_file(path: Path) -> list[VideoRecord]:
    """Read a record for each video and each directory of images. Vehicles and boxes below the threshold are dropped.

    Raises:
        InputError: The file is unreadable or malformed.
    """
    try:
        content = json.loads(read_text(path))
    except json.JSONDecodeError as error:
        raise InputError(f"{path}:{error.lineno}: this is not JSON ({error.msg}).") from error
    if not isinstance(content, dict) or not isinstance(content.get("images"), list):
        raise InputError(f'{path} is not in MegaDetector\'s format: it has no list "images".')

    records = []
    images_by_directory: dict[str, list[VideoRecord]] = defaultdict(list)
    origin = str(path)
    try:
        threshold = _get_threshold(content.get("info") or {})
        names = {key: str(name) for key, name in (content.get("detection_categories") or CATEGORIES).items()}
        for index, entry in enumerate(content["images"]):
            origin = f"{path}, images[{index}]"
            record = _parse_entry(entry, threshold, names)
            if _is_image(record.file):
                images_by_directory[posixpath.dirname(record.file)].append(record)
            else:
                records.append(record)
    except KeyError as error:
        raise InputError(f"{origin}: the key {error} of MegaDetector's format is missing.") from error
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise InputError(f"{origin}: this is not in MegaDetector's format: {error}.") from error
    return records + [_merge_images(directory, images) for directory, images in images_by_directory.items()]


def _is_image(file: str) -> bool:
    return posixpath.splitext(file)[1].lower() in IMAGE_SUFFIXES


def _get_threshold(info: Mapping[str, Any]) -> float:
    threshold = (info.get("detector_metadata") or {}).get("typical_detection_threshold")
    if threshold is not None:
        return _parse_confidence("typical_detection_threshold", threshold)
    return OLD_DETECTOR_THRESHOLD if OLD_DETECTOR_PATTERN.search(str(info.get("detector"))) else DEFAULT_THRESHOLD


def _parse_entry(entry: Mapping[str, Any], threshold: float, category_names: Mapping[str, str]) -> VideoRecord:
    if not isinstance(entry, dict) or not isinstance(entry["file"], str):
        raise ValueError('expected an object with a path in "file"')
    file, fingerprint = normalize_path(entry["file"]), str(entry.get("fingerprint") or "")
    if entry.get("failure") or entry["detections"] is None:
        return VideoRecord(file, {}, failure=str(entry.get("failure") or "no detections"), fingerprint=fingerprint)

    boxes, frames_processed = entry["detections"], entry.get("frames_processed")
    actors: dict[FrameKey, list[Detection]] = {_parse_frame_number(number): [] for number in frames_processed or ()}
    for box in boxes:
        frame_number, category = box.get("frame_number"), str(box["category"])
        frame_actors = actors.setdefault(None if frame_number is None else _parse_frame_number(frame_number), [])
        if category not in category_names:
            raise ValueError(f'the category {category!r} is not in "detection_categories"')
        confidence, bounds = _parse_confidence("conf", box["conf"]), _parse_box(box["bbox"])
        is_actor = category_names[category].casefold() not in NON_ACTOR_CATEGORY_NAMES
        if is_actor and confidence >= threshold and all(bounds[2:]):
            frame_actors.append(Detection(0, bounds, confidence, category))
    if frames_processed == [] and not boxes:
        return VideoRecord(file, {}, failure="no frame was processed", fingerprint=fingerprint)
    lists_all_boxes = frames_processed is not None or len(boxes) > len({box["category"] for box in boxes})
    return VideoRecord(file, actors, lists_all_boxes, fingerprint=fingerprint)


def _parse_frame_number(value: Any) -> int:
    if not isinstance(value, int | float) or value < 0 or value != int(value):
        raise ValueError(f"a frame number must be an integer from 0, got {value!r}")
    return int(value)


def _parse_confidence(key: str, value: Any) -> float:
    # MegaDetector's repeat detection elimination negates the confidence of a false detection.
    if not isinstance(value, int | float) or not -1 <= value <= 1:
        raise ValueError(f'"{key}" must be a number up to 1, got {value!r}')
    return float(value)


def _parse_box(values: Any) -> tuple[float, float, float, float]:
    """Validate `[x, y, width, height]`, and clip it to the frame."""
    is_numeric = isinstance(values, list) and all(isinstance(value, int | float) for value in values)
    if (
        not is_numeric
        or len(values) != 4
        or not all(math.fabs(value - 0.5) <= 0.5 + MAX_BOX_OVERSHOOT for value in values)
    ):
        raise ValueError(f'"bbox" must be [x, y, width, height] as fractions of the frame, got {values!r}')
    x, y, width, height = values
    left, top, right, bottom = (min(max(value, 0), 1) for value in (x, y, x + width, y + height))
    return tuple(map(_round_number, (left, top, max(right - left, 0), max(bottom - top, 0))))  # type: ignore[return-value]


def _merge_images(directory: str, images: Sequence[VideoRecord]) -> VideoRecord:
    """Merge the entries of a directory's images into one record. An image that failed counts as not processed."""
    actors: dict[FrameKey, list[Detection]] = {
        posixpath.basename(image.file): [actor for actors in image.actors_by_frame.values() for actor in actors]
        for image in images
        if not image.failure
    }
    return VideoRecord(directory, actors, failure="" if actors else images[0].failure)
