"""`bgdebias predict`: score each video or window for each class, and write a CSV file."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ..classifier import Classifier
from ..data import Clip, ClipTable
from ..data.clips import list_clip_windows
from ..data.duplicates import find_originals
from ..data.readers import SourceOptions, load_source
from ..data.readers.loading import log_skipped_clips
from ..data.readers.timelapse import (
    check_field_name,
    combine_labels,
    combine_scores,
    format_file_cells,
    make_field_names,
)
from ..data.table_io import write_rows
from ..data.validation import drop_duplicates
from ..errors import VideoError
from ..evaluation.prediction_tables import make_score_headers
from ..evaluation.summaries import format_missing_actors
from ..inference import (
    DEFAULT_BATCH_SIZE,
    get_code_versions,
    get_model_state,
    log_time_estimate,
    make_video_key_function,
)
from ..utils.files import StrPath, check_output_paths
from ..utils.journal import Journal
from ..utils.output_guard import guard_outputs
from ..video.timestamps import apply_frame_rate
from .common import check_csv_path, check_window, raise_for_failures, resolve_paths

# Part of the journal's keys. Increment it when the same features may give another result.
PREDICTION_VERSION = 3
# The columns by which Timelapse identifies a video.
TIMELAPSE_FILE_COLUMNS = ("File", "RelativePath")


class ScoredClip(NamedTuple):
    """A video or a window of one, with the fields of its `Prediction`. `scores` follows `Classifier.classes`."""

    clip: Clip
    scores: list[float]
    labels: list[str]
    unknown: bool
    is_actor_missing: bool = False


@guard_outputs
@apply_frame_rate
def predict(
    checkpoint: StrPath,
    source: StrPath,
    out: StrPath,
    *,
    window: float | None = None,
    labels: bool = False,
    timelapse: bool = False,
    field: str | None = None,
    detections: StrPath | None = None,
    format: str | None = None,
    camera: str | None = None,
    columns: Mapping[str, str] | Sequence[tuple[str, str]] = (),
    root: StrPath | None = None,
    frame_rate: float | None = None,
    device: str | None = None,
    batch_size: int = DEFAULT_BATCH_SIZE,
    workers: int | None = None,
    overwrite: bool = False,
) -> None:
    """Score a video, a directory, a list or a table. A table's `start` and `end` select the segments to score.

    After an interruption, or if some videos could not be read, the same call scores only what is missing. Duplicates
    of a video get one row, except in a file for Timelapse. A video's references come from the whole source.

    Args:
        out: The path of the CSV file.
        window: Write one row for each window of this many seconds, and not one for each video.
        labels: Add the column `labels`, with the predicted classes, and the column `unknown`, which is 1 where
            `Prediction.unknown` is true.
        timelapse: Write a file that Timelapse imports, with one row for each video.
        field: The same, with only the labels, in this field of Timelapse's template.
        detections: A MegaDetector file, whose boxes replace those of the camera's background model.
        format, camera, columns, root: As for `read_source`.
        frame_rate: Frames per second of raw streams that declare none, and of directories of images.
        device: By default a CUDA GPU, or else the CPU.

    Raises:
        VideoError: Some videos cannot be read. The rows of all others have been written by then.

    Example:
        >>> predict("model.pth", "videos", "scores.csv", labels=True)  # doctest: +SKIP
        Wrote the scores of 2 of 2 videos to scores.csv
    """
    source_options = SourceOptions(source, labelled=False, format=format, camera=camera, columns=columns, root=root)
    out = Path(out)
    check_csv_path(out)
    check_window(window)
    if field is not None:
        check_field_name(field)
    is_for_timelapse = bool(timelapse or field)
    input_paths, model_state = resolve_paths(checkpoint, source, root, detections), get_model_state(checkpoint)
    output_options = (float(window or 0), labels, timelapse, field, format, camera, source_options.columns)
    with Journal(out, command_key=(model_state, input_paths, output_options)) as journal:
        check_output_paths([out], overwrite, may_replace=journal.is_partial_output)
        parsed_source = load_source(source_options)
        table, duplicate_messages = parsed_source.table, list[str]()
        if not is_for_timelapse:  # Timelapse has a record for each file, even for a duplicate.
            table = table.replace_clips(clip._replace(split="") for clip in table.clips)
            table, duplicate_messages = drop_duplicates(table)
        log_skipped_clips([*parsed_source.skipped, *duplicate_messages])
        has_intervals = any(clip.interval for clip in table.clips)
        file_cells = {}
        if is_for_timelapse:  # This rejects a path outside the root before the model is loaded.
            timelapse_root = Path(root or table.root_directory)
            file_cells = {clip.path: format_file_cells(table, clip, timelapse_root) for clip in table.clips}
        # A duplicate gets the scores of its original, for which it must not serve as a reference.
        scored_table = replace_duplicates(table) if is_for_timelapse else table
        scored_table = scored_table.make_paths_absolute()
        classifier = Classifier(checkpoint, device).bind_source(scored_table, detections)

        out.parent.mkdir(parents=True, exist_ok=True)
        clip_pairs = zip(table.clips, scored_table.clips, strict=True)
        results, failures = score_clips(classifier, clip_pairs, window, journal, model_state, batch_size, workers)
        if is_for_timelapse:
            rows = make_timelapse_rows(results, classifier.classes, file_cells, labels, field)
            field_names = rows[0][len(TIMELAPSE_FILE_COLUMNS) :]
            print(f"Timelapse imports it if its template has these fields: {', '.join(field_names)}")
            write_rows(out, rows, allow_bom=False, verbatim_columns=TIMELAPSE_FILE_COLUMNS)
        else:
            display_paths = {clip.path: format_clip_path(clip, table, Path(source)) for clip in table.clips}
            include_times = bool(window) or has_intervals
            write_rows(out, make_score_rows(results, classifier.classes, display_paths, include_times, labels))
        journal.mark_finished(partial=bool(failures))

    unit = "parts" if has_intervals else "videos"
    print(f"Wrote the scores of {len(table.clips) - len(failures):,} of {len(table.clips):,} {unit} to {out}")
    if unknown_count := sum(result.unknown for result in results):
        print(
            f"{unknown_count:,} of {len(results):,} clips are unknown: they match no learned class, and get no label."
        )
        if not is_for_timelapse:
            print("They have 1 in the column `unknown`" + ("." if labels else ", which --labels adds."))
    if missing_actor_count := sum(result.is_actor_missing for result in results):
        print(format_missing_actors(missing_actor_count, len(results)))
    raise_for_failures("These videos have no scores", dict.fromkeys(failures.values()))


def replace_duplicates(table: ClipTable) -> ClipTable:
    """Return a copy of `table` in which each clip has the path of its video's original."""
    originals = find_originals(table)
    return table.replace_clips(clip._replace(path=originals[clip.path]) for clip in table.clips)


def score_clips(
    classifier: Classifier,
    clip_pairs: Iterable[tuple[Clip, Clip]],
    window_seconds: float | None,
    journal: Journal,
    model_state: object,
    batch_size: int,
    workers: int | None,
) -> tuple[list[ScoredClip], dict[Clip, str]]:
    """Score each clip, or each of its windows, reusing the results in `journal`.

    Args:
        classifier: From `Classifier.bind_source`.
        clip_pairs: Each clip as the source lists it, and the clip with absolute paths that is scored for it.

    Returns:
        The results in the order of `clip_pairs`, and the error message of each clip that failed.
    """
    failures: dict[Clip, str] = {}
    windows: list[tuple[Clip, Clip]] = []  # Each clip of the table, with one of its windows under an absolute path.
    for clip, absolute_clip in clip_pairs:
        try:
            intervals = list_clip_windows(absolute_clip, window_seconds)
            windows += [(clip, absolute_clip._replace(interval=interval)) for interval in intervals]
        except VideoError as error:
            failures[clip] = str(error)

    def predict_windows(pending_windows: Iterator[Clip]) -> Iterator[object]:
        for _, scores, labels, error_message, *flags in classifier.predict(pending_windows, batch_size, workers):
            yield VideoError(error_message) if error_message else [list(scores.values()), labels, *flags]

    get_video_key = make_video_key_function(classifier.reader.localizer)
    outcomes = journal.run_resumable(
        [window for _, window in windows],
        predict_windows,
        get_key=lambda window: (get_video_key(window.path), window.interval, window.background),
        version=(PREDICTION_VERSION, get_code_versions(), model_state),
        description="Predicting",
        on_start=functools.partial(log_time_estimate, classifier.model, classifier.reader),
    )
    results = []
    for (clip, window), outcome in zip(windows, outcomes, strict=True):
        if isinstance(outcome, VideoError):
            failures[clip] = str(outcome)
        else:
            results.append(ScoredClip(clip._replace(interval=window.interval), *outcome))
    return results, failures


def format_clip_path(clip: Clip, table: ClipTable, source: Path) -> str:
    """Format a clip's path as the user wrote it: as in a list or a table, or else starting with `source`."""
    if source.is_dir():
        return str(source / clip.path) if table.root_directory == source.absolute() else table.get_video_path(clip)
    return str(source) if Path(table.get_video_path(clip)) == source.absolute() else clip.path


def make_score_rows(
    results: Sequence[ScoredClip],
    classes: Sequence[str],
    display_paths: Mapping[str, str],
    include_times: bool,
    include_labels: bool,
) -> list[list[str]]:
    """Build a header and one row for each result, in Zamba's CSV format.

    Args:
        display_paths: The text of the column `filepath`, by each clip's path.
        include_times: Add the columns `start` and `end`, in seconds.
        include_labels: Add the columns `labels` and `unknown`.
    """
    clip_columns = ["filepath", "start", "end"] if include_times else ["filepath"]
    label_columns = ["labels", "unknown"] if include_labels else []
    rows = [[*clip_columns, *make_score_headers(classes, [*clip_columns, *label_columns]), *label_columns]]
    for clip, scores, labels, is_unknown, _ in results:
        row = [display_paths[clip.path]]
        if include_times:
            row += [f"{seconds:.2f}" for seconds in clip.interval] if clip.interval else ["", ""]
        row += [f"{score:.5f}" for score in scores]
        if include_labels:
            row += ["|".join(labels), str(int(is_unknown))]
        rows.append(row)
    return rows


def make_timelapse_rows(
    results: Sequence[ScoredClip],
    classes: Sequence[str],
    file_cells: Mapping[str, tuple[str, str]],
    include_labels: bool,
    field: str | None,
) -> list[list[str]]:
    """Build a header and one row for each video, which combines the results of its windows.

    Args:
        file_cells: The cells of `TIMELAPSE_FILE_COLUMNS`, by each video's path.
        field: Write only the labels, under this header.
    """
    field_names = [field] if field else make_field_names([*classes, "labels"] if include_labels else classes)
    results_by_file = defaultdict(list)
    for result in results:
        results_by_file[file_cells[result.clip.path]].append(result)
    rows = [[*TIMELAPSE_FILE_COLUMNS, *field_names]]
    for cells, file_results in results_by_file.items():
        row = list(cells)
        if not field:
            row += [f"{score:.5f}" for score in combine_scores(classes, [result.scores for result in file_results])]
        if field or include_labels:
            row.append(combine_labels([result.labels for result in file_results]))
        rows.append(row)
    return rows
