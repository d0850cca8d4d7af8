"""The HTML page of `bgdebias evaluate`.

The page is meant to be shared, so it contains no directory and no site name. It also omits the file names of the
videos and of the model, because these are often named after sites.
"""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from ..data import Clip, convert_interval_to_frames, normalize_site_name
from ..evaluation.classification import WorstGroup, format_site_overlap
from ..evaluation.confidence_intervals import Estimate, format_estimate
from ..evaluation.summaries import build_recall_precision_table, format_evaluation_details, format_headlines
from ..utils.formatting import Table
from ..video.reader import VideoReader, sample_uniform_indices
from ..vision.frame_selection import select_active_frames
from ..vision.illumination import brighten_clip
from ..vision.overlays import MAX_TEXT_HEIGHT_RATIO
from . import write_html_page
from .plots import plot_confusion_matrix

# Number of misclassified clips that the page shows.
MAX_SHOWN_ERRORS = 24
# Number of frames that are shown of each misclassified clip.
THUMBNAIL_COUNT = 5
THUMBNAIL_SHORT_SIDE_PX = 180
# Standard deviation of the Gaussian blur over the text overlays, as a fraction of the image height.
OVERLAY_BLUR_SIGMA_RATIO = 0.03
# The text for each value of a site's `trained_at`.
SITE_STATUS_TEXTS = {True: "yes", False: "no", None: "not known"}


def write_evaluation_page(
    output_path: Path, evaluation: Mapping[str, Any], misclassified_clips: Sequence[Clip], model_summary: str
) -> None:
    """Render the metrics and the most confident errors as one self-contained page.

    Args:
        evaluation: The contents of `evaluation.json`.
        misclassified_clips: The clip of each entry of `evaluation["wrong"]`, with an absolute path.
    """
    class_metrics, site_overlap = evaluation["by_class"], evaluation["footing"]
    site_labels = {normalize_site_name(site["name"]): site["label"] for site in evaluation["by_camera"]}

    def format_camera(group: WorstGroup) -> str:
        return f"a camera of {site_labels[normalize_site_name(group['site'])]}"

    shown_errors = zip(misclassified_clips[:MAX_SHOWN_ERRORS], evaluation["wrong"], strict=False)
    errors = [
        dict(error, title=_format_error_title(rank, clip, site_labels), thumbnails=read_active_thumbnails(clip))
        for rank, (clip, error) in enumerate(shown_errors, 1)
    ]
    write_html_page(
        output_path,
        "evaluation.html",
        model_summary=model_summary,
        headlines=[*format_headlines(evaluation), *format_evaluation_details(evaluation, format_camera)],
        site_overlap=format_site_overlap(site_overlap),
        may_be_optimistic=site_overlap["at_new_sites"] < evaluation["accuracy"]["clips"],
        skipped_count=evaluation["not_counted"],
        class_table=build_recall_precision_table(class_metrics),
        confusion_matrix=None if evaluation["multi_label"] else plot_confusion_matrix(class_metrics),
        site_table=_make_site_table(evaluation["by_camera"]),
        threshold_table=_make_threshold_table(evaluation["blank_thresholds"]),
        error_count=len(misclassified_clips),
        errors=errors,
    )


def _make_site_table(sites: Sequence[Mapping[str, Any]]) -> Table:
    """Tabulate the sites by ascending accuracy."""
    rows = [
        [
            site["label"],
            f"{site['accuracy']['clips']:,}",
            format_estimate(site["accuracy"]),
            SITE_STATUS_TEXTS[site["trained_at"]],
        ]
        for site in sorted(sites, key=lambda site: site["accuracy"]["percent"])
    ]
    return Table(["Site", "Clips", "Accuracy", "Seen in training"], rows)


def _make_threshold_table(thresholds: Sequence[Mapping[str, Any]]) -> Table:
    """Tabulate the false and the true positives of discarding clips by their `blank` score."""

    def format_rate(count: int, rate: Estimate | None) -> str:
        return f"{count:,} of {rate['clips']:,}: {format_estimate(rate)}" if rate else ""

    rows = [
        [
            f"{row['threshold']:g}",
            format_rate(row["animals_lost"], row["share_of_animals_lost"]),
            format_rate(row["blanks_removed"], row["share_of_blanks_removed"]),
        ]
        for row in thresholds
    ]
    return Table(["Threshold", "Clips with an animal that you lose", "Empty clips that you are rid of"], rows)


def _format_error_title(rank: int, clip: Clip, site_labels: Mapping[str, str]) -> str:
    fields = [f"Wrong answer {rank}"]
    if clip.interval:
        fields.append(f"{clip.interval.start:g} to {clip.interval.end:g} s")
    if clip.group_name:
        fields.append(site_labels[normalize_site_name(clip.group_name)])
    return ", ".join(fields)


def read_active_thumbnails(clip: Clip) -> list[np.ndarray]:
    """Read `THUMBNAIL_COUNT` brightened and anonymized frames, evenly spaced over the frames with motion."""
    reader = VideoReader(clip.path)
    frame_range = convert_interval_to_frames(clip.path, clip.interval) or range(reader.metadata.frame_count)
    active_indices = select_active_frames(clip.path, frame_range)
    frame_indices = active_indices[sample_uniform_indices(THUMBNAIL_COUNT, len(active_indices))]
    thumbnails = reader.get_frames_at(frame_indices, short_side=THUMBNAIL_SHORT_SIDE_PX)
    return [blur_overlay_bands(thumbnail) for thumbnail in brighten_clip(list(thumbnails))]


def blur_overlay_bands(image: np.ndarray) -> np.ndarray:
    """Blur the top and the bottom of `image` `[H, W, 3]`, where cameras overlay their name and their coordinates."""
    height = len(image)
    band_height = int(MAX_TEXT_HEIGHT_RATIO * height)
    blurred = cv2.GaussianBlur(image, (0, 0), OVERLAY_BLUR_SIGMA_RATIO * height)
    blurred[band_height : height - band_height] = image[band_height : height - band_height]
    return blurred
