"""The HTML page of `review`, and the preview videos that it embeds. Its scripts are `reporting/templates/review_*.js`.

A preview is a short H.264 loop with the whole frame beside a crop that tracks the actor. Active frames play in real
time and static frames fast-forward. No segment is cut out, so that a clip is not labeled blank by mistake.
Active frames are those that `select_active_frames` selects, and all others are static.

Shapes: T frames, H rows, W columns.
"""

import base64
import json
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np

from .. import reporting
from ..data import Clip, convert_interval_to_frames
from ..data.duplicates import compute_content_fingerprint, remove_parent_references
from ..data.table_io import FORMULA_PREFIXES, MISSING_VALUE_MARKERS
from ..data.training_record import get_video_fingerprint
from ..localization import Localizer
from ..utils.files import StrPath, hash_value
from ..utils.parallel import run_and_collect_errors
from ..video.disk_cache import Codec, disk_cached
from ..video.images import encode_jpeg
from ..video.reader import VideoReader, cache_decoded_frames, sample_uniform_indices
from ..video.writer import write_video
from ..vision.detections import ClipDetections
from ..vision.detections_to_masks import segment_detected_actor
from ..vision.frame_selection import read_span_times, select_active_frames
from ..vision.illumination import brighten_clip
from ..vision.tracking import Box, track_actor
from .clip_pool import ClipPool
from .sampling import ReviewItem

# The columns of the saved table other than the labels, in order. It has those that any clip fills.
TABLE_COLUMNS = (
    *("filepath", "start", "end", "site", "camera", "recorded", "split", "background", "mask", "boxes", "skip"),
    "fingerprint",
)
# The page mentions a playback speedup from this ratio on.
MIN_REPORTED_SPEEDUP = 1.15

# Increment this when a preview would look different.
PREVIEW_CACHE_VERSION = 5
PREVIEW_FPS = 10
# The frame limits of a preview. Longer footage is sped up.
MAX_ACTIVE_FRAMES = 50
MAX_STATIC_FRAMES = 15
# The actor is segmented in at most this many of the preview's active and static frames.
SEGMENTED_ACTIVE_FRAMES = 14
SEGMENTED_STATIC_FRAMES = 6
# The length of the moving average over the crop's trajectory.
SMOOTHING_WINDOW_FRAMES = 9
# Frames are downscaled to this while they are decoded.
DECODE_SHORT_SIDE_PX = 480
# The height of the whole frame, and the side of the square crop.
PREVIEW_HEIGHT_PX = 320
# The width limit of the whole frame.
MAX_FRAME_WIDTH_PX = 576
ICON_SIZE_PX = 72
# The bar along the bottom edge that shows the position within the clip. The color is RGB.
PROGRESS_BAR_HEIGHT_PX = 4
PROGRESS_BAR_COLOR = (140, 194, 255)
# Base64 takes 4/3 of this, so a page of 200 previews stays below 50 MB.
MAX_PREVIEW_BYTES = 170_000
# H.264 quality settings, tried in order until the preview fits `MAX_PREVIEW_BYTES`.
CONSTANT_RATE_FACTORS = (26, 31, 36, 42, 51)


class Preview(NamedTuple):
    """The preview of one clip.

    Attributes:
        video: The bytes of an MP4 file.
        icon: A JPEG image of the actor.
        seconds: The duration of the original clip.
        speedup: The playback speed of the active frames, relative to real time.
    """

    video: bytes
    icon: bytes
    seconds: float
    speedup: float


def write_review_page(
    output_path: Path,
    pool: ClipPool,
    items: Sequence[ReviewItem],
    previews: Mapping[str, Preview],
    is_multi_label: bool,
) -> None:
    """Write the self-contained HTML page for `items`.

    Args:
        previews: The preview of each item, by key.
        is_multi_label: Whether the model may give a clip several labels.
    """
    labeled_rows = [
        dict(id=key, cells=_format_row_cells(clip), labels=pool.get_class_names(clip))
        for key, clip in pool.labeled.items()
    ]
    clips = [_serialize_item(pool.get_clip(item.key), item, previews[item.key]) for item in items]
    filled_columns = {column for row in [*labeled_rows, *clips] for column in row["cells"]}
    data = dict(
        id=hash_value(str(output_path.resolve())),  # The page's localStorage namespace, stable if it is rewritten.
        tableName=get_table_name(output_path),
        videos=sorted(pool.video_fingerprints),
        classes=pool.classes,
        isMultiLabel=is_multi_label,
        columns=[column for column in TABLE_COLUMNS if column in filled_columns],
        formulaPrefixes=FORMULA_PREFIXES,
        missingValueMarkers=MISSING_VALUE_MARKERS,
        labeledRows=labeled_rows,
        clips=clips,
    )
    reporting.write_html_page(output_path, "review.html", title=output_path.stem, data=data)


def get_table_name(page_path: Path) -> str:
    """Return the file name under which the browser saves the page's table."""
    return f"{page_path.stem}.csv"


def _format_row_cells(clip: Clip) -> dict[str, str]:
    """Format a clip's non-empty cells, without its labels. The path is absolute, since the table is saved elsewhere."""
    start, end = map(str, clip.interval) if clip.interval else ("", "")
    site = clip.site or clip.camera
    camera = "" if clip.camera == site else clip.camera
    other_cells = clip.time, clip.split, clip.background, clip.mask, clip.boxes, "1" if clip.skip else ""
    path, fingerprint = remove_parent_references(clip.path).as_posix(), compute_content_fingerprint(clip.path)
    cells = zip(TABLE_COLUMNS, (path, start, end, site, camera, *other_cells, fingerprint), strict=True)
    return {column: cell for column, cell in cells if cell}


def _serialize_item(clip: Clip, item: ReviewItem, preview: Preview) -> dict[str, Any]:
    """Build the JSON object from which the page's scripts display one clip."""
    duration_text = (
        f"{clip.interval.start:.1f} to {clip.interval.end:.1f} s" if clip.interval else f"{preview.seconds:.1f} s"
    )
    if preview.speedup >= MIN_REPORTED_SPEEDUP:
        duration_text += f", shown {preview.speedup:.1f} times as fast"
    if not VideoReader(clip.path).metadata.has_frame_rate:
        duration_text = ""
    media_fragment = f"#t={clip.interval.start:g},{clip.interval.end:g}" if clip.interval else ""
    return dict(
        id=item.key,
        video=get_video_fingerprint(item.key),
        cells=_format_row_cells(clip),
        name=Path(clip.path).name,
        link=Path(clip.path).as_uri() + media_fragment,
        details=[detail for detail in (clip.site or clip.camera, clip.time, duration_text, item.reason) if detail],
        predictedClasses=item.predicted_classes,
        isSuspectedError=item.is_suspected_error,
        preview=base64.b64encode(preview.video).decode(),
        icon=base64.b64encode(preview.icon).decode(),
    )


def render_previews(
    pool: ClipPool, items: Sequence[ReviewItem], localizer: Localizer, workers: int | None
) -> dict[str, Preview]:
    """Render the preview of each item, by key. Unreadable clips are reported in `pool.skipped`."""
    previews = {}

    def render_item(key: str) -> None:
        clip = pool.get_clip(key)
        window = convert_interval_to_frames(clip.path, clip.interval)
        previews[key] = render_preview_video(clip.path, window, localizer.locate(clip.path, window))

    failures = run_and_collect_errors(render_item, [item.key for item in items], "Rendering previews", workers)
    pool.skipped.extend(failures.values())
    return previews


def _serialize_preview(preview: Preview) -> bytes:
    header = json.dumps([len(preview.video), preview.seconds, preview.speedup])
    return header.encode() + b"\n" + preview.video + preview.icon


def _deserialize_preview(content: bytes) -> Preview:
    header, _, payload = content.partition(b"\n")
    video_size, seconds, speedup = json.loads(header)
    return Preview(payload[:video_size], payload[video_size:], seconds, speedup)


@disk_cached("review preview", PREVIEW_CACHE_VERSION, Codec(_serialize_preview, _deserialize_preview))
def render_preview_video(
    path: StrPath, window: range | None = None, detections: ClipDetections | None = None
) -> Preview:
    """Render the preview of a video, starting at its first active frame.

    Args:
        window: The frame range to show. None is the whole video.
        detections: The actors in `window`. Without them, the crop follows only what moves.

    Example:
        >>> preview = render_preview_video("clip.mp4", range(50))
        >>> preview.video[4:8], preview.seconds, round(preview.speedup)
        (b'ftyp', 2.0, 1)
    """
    reader = VideoReader(path)
    frame_range = window or range(reader.metadata.frame_count)
    times = read_span_times(path, frame_range)
    with cache_decoded_frames():
        is_active = np.isin(frame_range, select_active_frames(path, frame_range))
        active_indices, speedup = _subsample_frames(is_active, times, MAX_ACTIVE_FRAMES)
        static_indices, _ = _subsample_frames(~is_active, times, MAX_STATIC_FRAMES)
        indices = np.sort([*active_indices, *static_indices])
        frames = reader.get_frames_at(frame_range.start + indices, short_side=DECODE_SHORT_SIDE_PX)

    crops = _crop_tracked_actor(frames, frame_range.start + indices, is_active[indices], detections)
    crop_panels = brighten_clip([_resize_with_letterbox(crop, PREVIEW_HEIGHT_PX, PREVIEW_HEIGHT_PX) for crop in crops])
    height, width = frames.shape[1:3]
    # H.264 needs an even width.
    panel_width = min(2 * max(1, round(width * PREVIEW_HEIGHT_PX / height / 2)), MAX_FRAME_WIDTH_PX)
    frame_panels = [_resize_with_letterbox(frame, panel_width, PREVIEW_HEIGHT_PX) for frame in frames]
    for panel, end_time in zip(frame_panels, times[indices + 1], strict=True):
        panel[-PROGRESS_BAR_HEIGHT_PX:, : round(panel_width * end_time / times[-1])] = PROGRESS_BAR_COLOR

    start_index, icon_index = np.searchsorted(indices, [active_indices[0], active_indices[len(active_indices) // 2]])
    video = _encode_h264(np.roll(np.concatenate([frame_panels, crop_panels], axis=2), -start_index, axis=0))
    icon = encode_jpeg(_resize_with_letterbox(crop_panels[icon_index], ICON_SIZE_PX, ICON_SIZE_PX))
    return Preview(video, icon, float(times[-1]), speedup)


def _subsample_frames(is_selected: np.ndarray, times: np.ndarray, max_count: int) -> tuple[list[int], float]:
    """Subsample the selected frames to `PREVIEW_FPS`, keeping at most `max_count`.

    Args:
        is_selected: Bool `[T]`.
        times: The start of each frame and the end of the last, in seconds; `[T + 1]`.

    Returns:
        The indices of the kept frames, and their playback speed relative to real time.
    """
    indices = np.flatnonzero(is_selected)
    if not len(indices):
        return [], 1
    seconds = float(np.diff(times)[indices].sum())
    count = int(np.clip(round(seconds * PREVIEW_FPS), 2, max_count))
    return indices[sample_uniform_indices(count, len(indices))].tolist(), seconds * PREVIEW_FPS / count


def _crop_tracked_actor(
    frames: np.ndarray, frame_indices: np.ndarray, is_active: np.ndarray, detections: ClipDetections | None
) -> list[np.ndarray]:
    """Crop a square that tracks the actor from each of `frames` `[T, H, W, 3]`, or return them whole if there is none.

    Static frames reveal the background behind a resting animal. During them the crop holds its last position.
    """
    active_indices, static_indices = np.flatnonzero(is_active), np.flatnonzero(~is_active)
    segmented_indices = np.union1d(
        _subsample_indices(active_indices, SEGMENTED_ACTIVE_FRAMES),
        _subsample_indices(static_indices, SEGMENTED_STATIC_FRAMES),
    )
    segmentation = segment_detected_actor(frames[segmented_indices], frame_indices[segmented_indices], detections)
    masks = segmentation.masks[is_active[segmented_indices]]
    if not masks.any():
        return list(frames)
    boxes = track_actor(masks, len(active_indices))
    has_actor = masks.any(axis=(1, 2))
    centers = [np.median(np.argwhere(mask), axis=0) for mask in masks[has_actor]]
    center_indices = segmented_indices[is_active[segmented_indices]][has_actor]
    raw_trajectory = np.stack(
        [np.interp(active_indices, center_indices, axis) for axis in np.transpose(centers)], axis=1
    )
    trajectory = cv2.blur(raw_trajectory, (1, SMOOTHING_WINDOW_FRAMES), borderType=cv2.BORDER_REPLICATE)
    # For each frame, the index among the active frames of the latest one.
    last_active = (is_active.cumsum() - 1).clip(min=0)
    return [
        _crop_square(frame, boxes[index], trajectory[index]) for frame, index in zip(frames, last_active, strict=True)
    ]


def _subsample_indices(indices: np.ndarray, max_count: int) -> np.ndarray:
    return indices[sample_uniform_indices(min(max_count, len(indices)), len(indices))]


def _crop_square(frame: np.ndarray, box: Box, center: np.ndarray) -> np.ndarray:
    """Crop the square within `box` that is nearest to `center` `[y, x]`. A large actor's box is not square."""
    size = min(box.right - box.left, box.bottom - box.top)
    top, left = np.clip(center - size / 2, [box.top, box.left], [box.bottom - size, box.right - size]).astype(int)
    return frame[top : top + size, left : left + size]


def _resize_with_letterbox(image: np.ndarray, width: int, height: int) -> np.ndarray:
    """Resize `image` to fit, keeping its aspect ratio, and center it on a black frame."""
    scale = min(width / image.shape[1], height / image.shape[0])
    resized_width, resized_height = (max(1, round(size * scale)) for size in image.shape[1::-1])
    interpolation = cv2.INTER_AREA if scale < 1 else cv2.INTER_CUBIC
    resized = cv2.resize(image, (resized_width, resized_height), interpolation=interpolation)
    frame = np.zeros((height, width, 3), np.uint8)
    top, left = (height - resized_height) // 2, (width - resized_width) // 2
    frame[top : top + resized_height, left : left + resized_width] = resized
    return frame


def _encode_h264(frames: np.ndarray) -> bytes:
    """Encode an MP4 file in H.264's main profile with 4:2:0 chroma, which Chrome, Firefox and Safari all play.

    `frames` is RGB, uint8 `[T, H, W, 3]`. The result exceeds `MAX_PREVIEW_BYTES` if even the lowest quality does.
    """
    with tempfile.TemporaryDirectory() as directory:
        file = Path(directory, "preview.mp4")
        for rate_factor in CONSTANT_RATE_FACTORS:
            encoder_options = dict(crf=str(rate_factor), preset="veryfast", profile="main")
            write_video(file, frames, PREVIEW_FPS, options=encoder_options)
            if file.stat().st_size <= MAX_PREVIEW_BYTES:
                break
        return file.read_bytes()
