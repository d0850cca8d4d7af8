"""`bgdebias review`: a self-contained HTML page for labeling clips, or correcting labels, with the keyboard."""

from collections.abc import Mapping, Sequence
from pathlib import Path

from ..data.readers import SourceOptions
from ..data.readers.loading import log_skipped_clips
from ..data.training_record import TrainingRecord
from ..errors import InputError
from ..inference import get_localizer_encoder
from ..labeling.clip_pool import build_clip_pool, read_clips_and_labels
from ..labeling.page import get_table_name, render_previews, write_review_page
from ..labeling.sampling import load_classifier_with_training_set, sample_stratified, sample_with_model
from ..localization import make_localizer
from ..utils.files import StrPath, check_output_paths
from ..utils.output_guard import guard_outputs
from ..utils.portability import format_command
from ..video.timestamps import apply_frame_rate
from .common import check_window


@guard_outputs
@apply_frame_rate
def review(
    source: StrPath,
    out: StrPath,
    *,
    model: StrPath | None = None,
    labels: StrPath | Sequence[StrPath] = (),
    like: StrPath | None = None,
    clips: int = 50,
    window: float | None = None,
    detections: StrPath | None = None,
    format: str | None = None,
    camera: str | None = None,
    columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    root: StrPath | None = None,
    frame_rate: float | None = None,
    device: str | None = None,
    workers: int | None = None,
    overwrite: bool = False,
) -> Path:
    """Write a page with a sample of clips to label, and return its path. It saves a table for `fit` and `learn`.

    That table also has all existing labels: those in `source`, those in `labels`, and those with which `model` was
    trained on the source's videos.

    Args:
        model: Select the most informative clips for this model, with its predictions, and suspected label errors.
            Without a model, clips with motion are sampled evenly from all sites.
        labels: Tables that earlier pages have saved. A later table overrides an earlier one.
        like: A class of the model, or a video. Select the clips that are most similar to it.
        clips: The maximum number of clips on the page.
        window: Select windows of this many seconds, in place of whole videos.
        detections: A MegaDetector file, whose boxes replace those of the camera's background model.
        format, camera, columns, root: As for `read_source`.
        frame_rate: Frames per second of raw streams that state no rate, and of frame directories.

    Example:
        >>> review("videos", "round_2.html", model="model.pth", labels="round_1.csv").name  # doctest: +SKIP
        'round_2.html'
    """
    source_options = SourceOptions(source, format=format, camera=camera, columns=columns, root=root)
    out = Path(out)
    label_files = [labels] if isinstance(labels, str) or not isinstance(labels, Sequence) else list(labels)
    if out.is_dir() or out.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"--out must name an .html file, got {out}")
    if clips < 1:
        raise InputError(f"--clips must be 1 or more, got {clips}")
    check_window(window)
    if like is not None and model is None:
        raise InputError(
            "--like needs a --model, whose features measure similarity. Label a first page, and run `fit`."
        )
    check_output_paths([out], overwrite)

    classifier = load_classifier_with_training_set(model, device) if model else None
    model_classes, record = (classifier.classes, classifier.record) if classifier else ([], TrainingRecord())
    source_table, label_tables = read_clips_and_labels(source_options, label_files, model_classes)
    pool = build_clip_pool(source_table, label_tables, model_classes, record, window)
    localizer = make_localizer(source_table, detections, get_localizer_encoder(classifier and classifier.model))

    if classifier:
        items = sample_with_model(pool, classifier.bind_localizer(localizer), clips, like, workers)
    else:
        items = sample_stratified(pool, clips, workers)
    previews = render_previews(pool, items, localizer, workers)
    items = [item for item in items if item.key in previews]
    log_skipped_clips(list(dict.fromkeys(pool.skipped)))
    if not items:
        raise InputError(f"{source} has no clip that can be shown.")
    is_multi_label = bool(classifier and classifier.is_multi_label)
    write_review_page(out, pool, items, previews, is_multi_label)

    unlabeled_count = sum(item.key in pool.unlabeled for item in items)
    print(f"Wrote {out}, with {unlabeled_count:,} of the {len(pool.unlabeled):,} clips that have no label yet.")
    if labeled_count := len(items) - unlabeled_count:
        error_count = sum(item.is_suspected_error for item in items)
        error_note = f", of which the model doubts {error_count:,}" if classifier else ""
        print(f"It also shows {labeled_count:,} that have one{error_note}.")
    label_note = f", with your {len(pool.labeled):,} earlier labels" if pool.labeled else ""
    command = ["learn", str(model)] if model else ["fit"]
    print(f"Open it in a browser. It saves {get_table_name(out)} among your downloads{label_note}. Then:")
    print(" ", format_command(["bgdebias", *command, get_table_name(out), "--out", f"{out.stem}.pth"]))
    return out
