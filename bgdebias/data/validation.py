"""Validation of clip tables before any work starts.

The `check_*` functions reject a table with an `InputError` that names the row. The `drop_*` functions remove unusable
clips and return the reason for each.
"""

import os
from collections import Counter, defaultdict
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from pathlib import Path

from ..errors import InputError, VideoError
from ..utils.parallel import run_and_collect_errors
from ..video import IMAGE_SUFFIXES, VideoReader, read_image
from ..video.disk_cache import JSON_CODEC, disk_cached
from .clips import FILE_FIELDS, Clip, ClipTable, convert_interval_to_frames
from .duplicates import compute_content_fingerprint, find_originals
from .names import normalize_site_name

# The two ways to split a table (Brookes et al., CVPR 2025): cameras disjoint between the splits, or shared by them.
VIEWS = ("disjoint", "overlap")
# Increment this when `_check_readable` may reject a file that it accepted before.
READABLE_CACHE_VERSION = 1


def check_classes(classes: Sequence[str], origin: object) -> list[str]:
    """Return `classes` as a list, or reject an empty list or a repeated name. `origin` prefixes the error."""
    if not classes:
        raise InputError(f"{origin}: no classes.")
    name, count = Counter(classes).most_common(1)[0]
    if count > 1:
        raise InputError(f"{origin}: the class {name!r} is named twice.")
    return list(classes)


def check_same_classes(model_classes: Sequence[str], dataset_classes: Sequence[str], owner: object) -> None:
    """Reject class lists that differ at a shared index. `owner` names the model in the error."""
    for label, (model_class, dataset_class) in enumerate(zip(model_classes, dataset_classes, strict=False)):
        if model_class != dataset_class:
            raise InputError(
                f"{owner} has {model_class!r} as class {label}, but the videos to evaluate on have {dataset_class!r}."
            )


def check_labels(table: ClipTable) -> None:
    """Reject a label that is not an index into `table.classes`."""
    used_labels = {label for clip in table.clips for label in clip.labels}
    for clip in table.clips:
        for label in clip.labels:
            if not 0 <= label < len(table.classes):
                message = f"{clip.origin}: label {label} is out of range for {len(table.classes)} classes."
                if min(used_labels) >= 1 and max(used_labels) == len(table.classes):
                    message += " The labels seem to count from 1; they must count from 0."
                raise InputError(message)


def check_files(table: ClipTable, hint: str = "") -> None:
    """Reject a missing video, background, mask or box file, and a video that does not match its fingerprint.

    Args:
        hint: Appended to the error message if all files of one kind are missing.
    """
    for field in FILE_FIELDS:
        clips = [clip for clip in table.clips if getattr(clip, field)]
        missing = [clip for clip in clips if not os.path.exists(table.resolve_path(getattr(clip, field)))]  # noqa: PTH110
        if not missing:
            continue
        kind = "video" if field == "path" else field
        message = f"{missing[0].origin}: the {kind} {table.resolve_path(getattr(missing[0], field))} is missing."
        if len(missing) > 1:
            message += f" So are those of {len(missing) - 1:,} more of the {len(clips):,} clips."
        if len(missing) == len(clips) and hint:
            message += f" {hint}"
        raise InputError(message)
    for clip in table.clips:
        if clip.fingerprint and compute_content_fingerprint(table.get_video_path(clip)) != clip.fingerprint:
            raise make_mismatch_error(clip, table.get_video_path(clip))


def make_mismatch_error(clip: Clip, file: object) -> InputError:
    """Make the error for a `file` that does not have the fingerprint which the row of `clip` states."""
    return InputError(
        f"{clip.origin}: {file} is not the video that this row describes: it does not match the fingerprint "
        f"{clip.fingerprint}, so it has changed or is another video of the same name. Give the directory of the "
        "original videos with --root. If you edited or converted them, add --column fingerprint="
    )


def check_disjoint(train: ClipTable, test: ClipTable) -> None:
    """Reject a file that is in both `train` and `test`, under any name or link and with any interval."""

    def get_file_identity(path: str) -> object:
        stat = os.stat(path)  # noqa: PTH116
        return (stat.st_dev, stat.st_ino) if stat.st_ino else path  # Some network drives have no inodes.

    test_clips = {get_file_identity(test.get_video_path(clip)): clip for clip in test.clips}
    for clip in train.clips:
        test_clip = test_clips.get(get_file_identity(train.get_video_path(clip)))
        if test_clip is not None:
            raise InputError(
                f"{clip.origin}: {clip.path} is a training video and, at {test_clip.origin}, a test video."
            )


def find_split_overlap(table: ClipTable, key: Callable[[Clip], Hashable]) -> tuple[Clip, Clip] | None:
    """Find a validation or test clip that has the same non-empty `key` as a training clip.

    Returns:
        The first such clip and its training clip, or None.
    """
    train_clips = {key(clip): clip for clip in reversed(table.get_split_clips("train"))}
    for clip in table.clips:
        if clip.split != "train" and key(clip) and key(clip) in train_clips:
            return clip, train_clips[key(clip)]
    return None


def get_camera_key(clip: Clip) -> str:
    """Return the normalized `site/camera`, or "" without a camera. Two sites may reuse a camera name."""
    return f"{normalize_site_name(clip.site)}/{normalize_site_name(clip.camera)}" if clip.camera else ""


def check_view(table: ClipTable, view: str) -> None:
    """Reject a split that leaks into training.

    Args:
        view: In both views, no evaluated video may be a training clip or a training background. In "disjoint", the
            splits may also share no camera and no background.
    """
    if view not in VIEWS:
        raise InputError(f"view must be 'disjoint' or 'overlap', got {view!r}")
    if view == "disjoint":
        keys = dict(camera=get_camera_key, background=lambda clip: clip.background.casefold())
        for field, key in keys.items():
            if overlap := find_split_overlap(table, key):
                test_clip, train_clip = overlap
                raise InputError(
                    f"{test_clip.origin}: the {field} {getattr(test_clip, field)!r} is in the {test_clip.split} "
                    f"split and, at {train_clip.origin}, in the train split. The disjoint view keeps them apart."
                )
    if overlap := find_split_overlap(table, lambda clip: clip.path):
        raise make_split_overlap_error(*overlap)
    backgrounds = {clip.background: clip for clip in table.get_split_clips("train")}
    for clip in table.clips:
        if clip.split != "train" and clip.path in backgrounds:
            raise InputError(
                f"{clip.origin}: {clip.path} is in the {clip.split} split and, at {backgrounds[clip.path].origin}, "
                "a background in training."
            )


def make_split_overlap_error(test_clip: Clip, train_clip: Clip) -> InputError:
    """Make the error for a recording that is in both an evaluated split and the training split."""
    return InputError(
        f"{test_clip.origin}: the recording {test_clip.path} is in the {test_clip.split} split and, at "
        f"{train_clip.origin}, in the train split. Assign each recording to one split."
    )


def drop_invalid_clips(
    table: ClipTable, workers: int | None = None, keep_classes: bool = False
) -> tuple[ClipTable, list[str]]:
    """Drop unreadable videos, intervals outside their video, duplicates, and classes that are left without a clip.

    A clip with an unreadable background or mask is kept, with that field cleared. A file that passed before and has
    not changed is not decoded again.

    Args:
        keep_classes: Keep classes without a clip. A model that knows them learns from an all-zero label column.

    Returns:
        The remaining table, and a message for each dropped clip or class.

    Raises:
        InputError: No labeled clip remains, or duplicates are in different splits.
    """
    unreadable = find_unreadable_files(table, workers)
    skip_reasons = list(unreadable.values())
    valid_clips = []
    for clip in sorted(table.clips, key=lambda clip: (clip.path, clip.interval or ())):
        if clip.path in unreadable:
            continue
        if reason := find_clip_error(table, clip):
            skip_reasons.append(reason)
            continue
        background, mask = ("" if path in unreadable else path for path in (clip.background, clip.mask))
        valid_clips.append(clip._replace(background=background, mask=mask))

    table, duplicate_reasons = drop_duplicates(table.replace_clips(valid_clips))
    skip_reasons += duplicate_reasons
    if keep_classes and table.clips:
        return table, skip_reasons
    if not any(clip.labels for clip in table.clips):
        raise InputError("No labelled video can be used:" + "".join(f"\n  {reason}" for reason in skip_reasons[:10]))
    table, unused_classes = drop_unused_classes(table)
    return table, skip_reasons + [f"the class {name!r}, which has no clip" for name in unused_classes]


def find_unreadable_files(table: ClipTable, workers: int | None = None) -> dict[str, str]:
    """Return the error message for each unreadable video, background and mask, by its path in `table`."""
    paths = {path for clip in table.clips for path in (clip.path, clip.background, clip.mask) if path}
    return run_and_collect_errors(
        lambda path: _check_readable(Path(table.resolve_path(path))), sorted(paths), "Checking videos", workers
    )


@disk_cached("readable flag", READABLE_CACHE_VERSION, JSON_CODEC)
def _check_readable(path: Path) -> bool:
    """Decode a whole video or image, and return True or raise `VideoError`. Only success is cached."""
    if path.suffix.lower() in IMAGE_SUFFIXES:
        read_image(path)
    else:
        VideoReader(path).verify_integrity()
    return True


def find_clip_error(table: ClipTable, clip: Clip) -> str | None:
    """Return why `clip` is unusable even if its file decodes, or None.

    The reasons are a path that is not UTF-8, an image in place of a video, and an interval without frames.
    """
    if clip.path != clip.path.encode(errors="replace").decode():
        return f"{clip.path!r}: its name is not UTF-8, so no table can hold it"
    if clip.path.lower().endswith(tuple(IMAGE_SUFFIXES)):
        return f"{clip.origin}: {clip.path} is an image, and not a video"
    try:
        convert_interval_to_frames(table.get_video_path(clip), clip.interval)
    except VideoError as error:
        return f"{clip.origin}: {error}"
    return None


def drop_duplicates(table: ClipTable) -> tuple[ClipTable, list[str]]:
    """Keep one clip of each set of duplicates, so that none is counted twice or leaks from training into a test.

    Duplicates with different labels are all dropped, since either label may be wrong. Official lists are not changed.

    Args:
        table: With or without labels. `find_originals` defines its duplicates.

    Returns:
        The table without duplicates, and a message for each dropped clip.

    Raises:
        InputError: Two duplicates are in different splits.
    """
    if table.is_official:
        return table, []
    originals = find_originals(table)
    first_clips: dict[str, Clip] = {}
    duplicates = defaultdict(list)
    for clip in table.clips:
        first = first_clips.setdefault(originals[clip.path], clip)
        if first.path != clip.path and first.split != clip.split:
            raise InputError(
                f"{clip.origin}: this {clip.split} video is a copy of the {first.split} video {first.path}."
            )
        duplicates[originals[clip.path], clip.interval].append(clip)

    kept_clips, skip_reasons = [], []
    for (original, _), clips in duplicates.items():
        first, *others = sorted(clips, key=lambda clip: clip.path != original)
        if any(other.labels != first.labels for other in others):
            clip_names = " and ".join(
                f"{clip.name} ({', '.join(table.get_class_names(clip))})" for clip in (first, *others)
            )
            skip_reasons.append(
                f"{clip_names}: they are one video with different labels. Remove the wrong one or, if it shows both, "
                "label it in a table as a|b"
            )
        else:
            kept_clips.append(first._replace(path=original))  # A shared path keeps all segments in one split.
            skip_reasons += [f"{other.name}: it is a copy of {first.name}" for other in others]
    return table.replace_clips(kept_clips), skip_reasons


def drop_unused_classes(table: ClipTable) -> tuple[ClipTable, list[str]]:
    """Return the table without the classes that no clip has, and the names of those classes."""
    used_labels = sorted({label for clip in table.clips for label in clip.labels})
    new_labels = {old: new for new, old in enumerate(used_labels)}
    clips = [clip._replace(labels=tuple(new_labels[label] for label in clip.labels)) for clip in table.clips]
    unused_classes = [name for label, name in enumerate(table.classes) if label not in new_labels]
    return replace(table, classes=[table.classes[label] for label in used_labels], clips=clips), unused_classes
