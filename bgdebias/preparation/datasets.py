"""Validate, split and write a dataset for training: custom videos, a benchmark, or PanAf-FGBG."""

import logging
import math
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from mmengine import Config

from ..closed_form.presets import EncoderSpec, make_model_settings
from ..closed_form.training import build_model, extract_features
from ..closed_form.training_set import TrainingSet
from ..config import CONFIG_DIRECTORY
from ..data import (
    BENCHMARKS,
    SPLITS,
    ClipTable,
    Source,
    assign_blank_backgrounds,
    drop_invalid_clips,
    ensure_split,
    format_split_summary,
    split_clips,
    write_table,
)
from ..data.readers import SourceOptions, load_source, panaf
from ..data.readers.loading import log_skipped_clips
from ..data.splits import get_split_fractions
from ..data.training_record import TrainingRecord
from ..data.validation import (
    VIEWS,
    check_disjoint,
    check_files,
    check_view,
    find_split_overlap,
    find_unreadable_files,
    get_camera_key,
)
from ..errors import InputError
from ..inference import ClipReader, estimate_extraction_seconds, remove_backgrounds
from ..utils.files import atomic_write_group, check_output_paths, write_text
from ..utils.formatting import Table, format_minutes
from .config_writer import (
    CONFIG_FILES,
    UNFINISHED_MARKER,
    PreparedDataset,
    TaskSizes,
    claim_output_directory,
    make_config_relative_path,
    make_root_relative_path,
    use_active_frame_sampling,
    write_closed_form_configs,
    write_incremental_paper_config,
    write_paired_config,
    write_panaf_configs,
)

logger = logging.getLogger(__name__)

# The config in `configs/cil` that reproduces the paper on each benchmark.
PAPER_CONFIGS = {"ucf101": "tsm_r34_ucf101.py", "hmdb51": "tsm_r50_hmdb51.py", "ssv2": "tsm_r50_ssv2.py"}


class PreparationResult(NamedTuple):
    """A prepared dataset, its summary for the user, and the name of the config to train first."""

    dataset: PreparedDataset
    summary: str
    next_config: str


def prepare_dataset(
    options: SourceOptions,
    output_directory: Path,
    encoder: EncoderSpec,
    seed: int,
    workers: int | None,
    overwrite: bool,
) -> PreparationResult:
    """Read a source, and write its annotation files and configs. Either all of them appear or none.

    Args:
        options: Its `source` must be absolute, since the configs store it.
        encoder: The frozen encoder of the closed-form configs.
        seed: Seeds the split of a custom dataset that has none.
        workers: The number of threads that read videos.
    """
    source = load_source(options)
    with atomic_write_group():
        if source.format in BENCHMARKS:
            result = _prepare_benchmark(source, options.source, output_directory, workers, overwrite)
        elif source.format == "panaf":
            result = _prepare_panaf(source, options, output_directory, workers, overwrite)
        else:
            result = _prepare_custom_dataset(source, output_directory, encoder, seed, workers, overwrite)
        model = make_model_settings(encoder, result.dataset.num_classes, result.dataset.multi_label)
        write_closed_form_configs(result.dataset, output_directory, model)
    (output_directory / UNFINISHED_MARKER).unlink(missing_ok=True)
    return result


def format_training_estimate(dataset: PreparedDataset, encoder: EncoderSpec) -> str:
    """Estimate the time and disk space that training `classifier.py` takes, by timing a few clips.

    This downloads the encoder, and raises `InputError` if that fails.
    """
    model, config = build_model(make_model_settings(encoder, dataset.num_classes, dataset.multi_label))
    reader = ClipReader(config.test_pipeline, model).bind_source(ClipTable(dataset.root, [], dataset.clips))
    seconds = estimate_extraction_seconds(model, reader, remove_backgrounds(dataset.clips))
    weight_bytes = sum(tensor.nbytes for tensor in model.state_dict().values())
    feature_bytes = torch.half.itemsize * model.cls_head.in_channels * len(dataset.clips)
    megabytes = math.ceil((weight_bytes + feature_bytes) / 1e6)
    return f"classifier.py should take about {format_minutes(seconds)} here, and {megabytes:,} MB of disk."


def _prepare_custom_dataset(
    source: Source, output_directory: Path, encoder: EncoderSpec, seed: int, workers: int | None, overwrite: bool
) -> PreparationResult:
    """Validate and split the clips, write them to `videos.csv`, and write those of the papers' configs that apply."""
    if source.format == "folders" and output_directory.resolve() == source.table.root_directory.resolve():
        raise InputError(
            f"--out must differ from the source directory {output_directory}, where videos.csv would be read as labels."
        )
    claim_output_directory(output_directory, ["videos.csv"], overwrite)
    table, skipped = drop_invalid_clips(source.table, workers)
    skipped += source.skipped
    log_skipped_clips(skipped, output_directory)
    if len(table.classes) < 2 and all(clip.labels for clip in table.clips):
        raise InputError(
            f"There is only the class {table.classes[0]!r}. Add another, such as `blank` clips, or name "
            "the parent of the class directories."
        )
    table, split_notes = ensure_split(table, seed, _infer_sites(table, encoder, workers))
    table = assign_blank_backgrounds(table, workers)
    write_table(output_directory / "videos.csv", table)

    dataset = PreparedDataset.from_table(table, "videos.csv", table.root_directory)
    check_output_paths([output_directory / name for name in CONFIG_FILES], overwrite)
    for name in CONFIG_FILES:  # An earlier config may no longer apply to the data.
        (output_directory / name).unlink(missing_ok=True)
    if not table.is_multi_label and len(table.classes) > 2:
        base_name = "tsm_r34_ucf101.py" if torch.cuda.is_available() else "tsm_r18_ucf9.py"
        base = use_active_frame_sampling(Config.fromfile(CONFIG_DIRECTORY / "cil" / base_name))
        write_incremental_paper_config(dataset, output_directory, base_name, base)
    if all(clip.camera for clip in table.clips):
        write_paired_config(dataset, output_directory, _infer_view(table))
    return PreparationResult(dataset, _format_custom_summary(table, len(skipped), split_notes), "classifier.py")


def _infer_sites(table: ClipTable, encoder: EncoderSpec, workers: int | None) -> dict[str, str]:
    """Cluster the videos that have no site by their scene features, so that the split keeps each cluster together.

    The features are those of `classifier.py`, whose training then finds them in the cache.

    Returns:
        The cluster of each such video, by path. Empty if the source has its own split, or the encoder is unavailable.
    """
    ungrouped = table.replace_clips(clip for clip in table.clips if not clip.group_name)
    splits = {clip.split for clip in table.clips}
    has_split = "train" in splits and ("test" in splits or "val" in splits)
    if not ungrouped.clips or has_split:
        return {}
    try:
        model, config = build_model(make_model_settings(encoder, len(table.classes), table.is_multi_label))
    except InputError as error:
        logger.warning(f"Some clips have no camera, and inferring it requires the encoder. {error}")
        return {}
    absolute_table = ungrouped.make_paths_absolute()
    features = extract_features(model, config, absolute_table.clips, workers)
    training_set = TrainingSet.from_table(features, absolute_table, TrainingRecord())
    cluster_ids = training_set.infer_unknown_cameras(model.cls_head.scene_width).cameras.tolist()
    logger.info(
        f"No camera is named for {len(cluster_ids):,} clips, so those that look alike are kept on one side of the "
        f"split. They seem to come from {len(set(cluster_ids)):,} cameras. "
        "If you know the cameras, name them with --camera."
    )
    return {clip.path: str(cluster_id) for clip, cluster_id in zip(ungrouped.clips, cluster_ids, strict=True)}


def _infer_view(table: ClipTable) -> str:
    """Return "overlap" if a training camera is also in another split, and otherwise "disjoint"."""
    return "overlap" if find_split_overlap(table, get_camera_key) else "disjoint"


def _format_custom_summary(table: ClipTable, skipped_count: int, split_notes: Sequence[str]) -> str:
    label_kind = "multi-label" if table.is_multi_label else "one label each"
    lines = [
        f"{len(table.clips):,} clips, {label_kind}; {skipped_count:,} left out",
        _make_class_count_table(table).to_text(),
        format_split_summary(table),
        *split_notes,
    ]
    if cameras := sorted({clip.camera for clip in table.clips} - {""}):
        examples = ", ".join(map(repr, cameras[:3]))
        lines.append(f"The cameras are such as {examples}. If those are no cameras, use --camera.")
    if paired_count := sum(bool(clip.background) for clip in table.clips):
        lines.append(f"{paired_count:,} clips have an empty clip as their background.")
    return "\n".join(lines)


def _make_class_count_table(table: ClipTable) -> Table:
    """Tabulate, for each class, its clip count in each split and its camera count."""
    splits = [split for split in SPLITS if table.get_split_clips(split)]
    rows = []
    for label, name in enumerate(table.classes):
        class_clips = [clip for clip in table.clips if label in clip.labels]
        clip_counts = Counter(clip.split for clip in class_clips)
        cameras = {get_camera_key(clip) for clip in class_clips if clip.camera}
        rows.append([name, *(f"{clip_counts[split]:,}" for split in splits), str(len(cameras)) if cameras else "?"])
    return Table(["Class", *map(str.capitalize, splits), "Cameras"], rows)


def _prepare_benchmark(
    source: Source, root: Path, output_directory: Path, workers: int | None, overwrite: bool
) -> PreparationResult:
    """Write the official split as annotation lists. Duplicates are kept, so that the metrics match the papers'."""
    claim_output_directory(output_directory, ["classes.txt", "train.txt", "test.txt"], overwrite)
    table = source.table
    check_disjoint(*(table.replace_clips(table.get_split_clips(split)) for split in ("train", "test")))
    unreadable = find_unreadable_files(table, workers)
    log_skipped_clips(list(unreadable.values()), output_directory)
    table = table.replace_clips(clip for clip in table.clips if clip.path not in unreadable)
    train_clips, test_clips = table.get_split_clips("train"), table.get_split_clips("test")
    if missing_labels := set(range(len(table.classes))) - {clip.label for clip in train_clips}:
        raise InputError(f"The class {table.classes[min(missing_labels)]!r} has no training video that can be used.")

    write_text(output_directory / "classes.txt", "".join(f"{name}\n" for name in table.classes))
    for name, clips in (("train.txt", train_clips), ("test.txt", test_clips)):
        write_text(output_directory / name, "".join(f"{clip.path} {clip.label}\n" for clip in clips))
    base_name = PAPER_CONFIGS[source.format]
    base = Config.fromfile(CONFIG_DIRECTORY / "cil" / base_name)
    tasks = None
    if len(table.classes) == base.model.cls_head.num_classes:  # The paper's task sizes fit only the whole benchmark.
        tasks = TaskSizes(base.train_cfg.base_classes, base.train_cfg.classes_per_task)

    def make_dataset_config(list_name: str) -> dict[str, str]:
        return dict(
            ann_file=make_config_relative_path(list_name),
            classes=make_config_relative_path("classes.txt"),
            type="VideoListDataset",
            data_root=make_root_relative_path(table.root_directory, root),
        )

    dataset = PreparedDataset(
        root,
        make_dataset_config("train.txt"),
        make_dataset_config("test.txt"),
        num_classes=len(table.classes),
        multi_label=False,
        clips=table.make_paths_absolute().clips,
        tasks=tasks,
    )
    write_incremental_paper_config(dataset, output_directory, base_name, base)
    summary = (
        f"{BENCHMARKS[source.format].title}: {len(table.classes)} classes, {len(train_clips):,} training videos and "
        f"{len(test_clips):,} test videos; {len(unreadable)} left out."
    )
    return PreparationResult(dataset, summary, "incremental_paper.py")


def _prepare_panaf(
    source: Source, options: SourceOptions, output_directory: Path, workers: int | None, overwrite: bool
) -> PreparationResult:
    """Write a table for each view of PanAf-FGBG, and the configs of its baseline and of latent subtraction."""
    claim_output_directory(output_directory, ["disjoint.csv", "overlap.csv", "baseline.py"], overwrite)
    root, video_directory = options.source, source.table.root_directory
    view_sources = panaf.read_views(SourceOptions(root, columns=options.columns, root=video_directory))
    combined_table = source.table.replace_clips(clip for view in view_sources for clip in view.table.clips)
    check_files(combined_table)
    views, summary_lines = _complete_views(view_sources)

    unreadable = find_unreadable_files(combined_table, workers)
    log_skipped_clips([*unreadable.values(), *source.skipped], output_directory)
    for view, table in views.items():
        clips = [clip for clip in table.clips if unreadable.keys().isdisjoint((clip.path, clip.background, clip.mask))]
        views[view] = table.replace_clips(clips)
        write_table(output_directory / f"{view}.csv", views[view])
        summary_lines.append(f"{panaf.TITLE}, {view} view; {len(table.clips) - len(clips)} left out")
        summary_lines.append(format_split_summary(views[view]))

    unpaired_count = sum(not clip.background for clip in views["disjoint"].clips)
    if unpaired_count:
        summary_lines.append(
            f"{unpaired_count:,} clips have no background, and get their medians. --column background=NAME names its "
            "column."
        )
    write_panaf_configs(
        output_directory,
        root,
        video_directory,
        background="auto" if unpaired_count else "paired",
        has_validation=all(table.get_split_clips("val") for table in views.values()),
    )
    dataset = PreparedDataset.from_table(views["disjoint"], "disjoint.csv", root)
    return PreparationResult(dataset, "\n".join(summary_lines), "paired.py")


def _complete_views(view_sources: Sequence[Source]) -> tuple[dict[str, ClipTable], list[str]]:
    """Keep the download's split of each view, and generate the split of a view that it lacks.

    Returns:
        The table of each view, and notes for the user on those that were generated.
    """
    views, notes = {}, []
    for source in view_sources:
        if not source.table.get_split_clips("train"):
            continue
        view = _identify_view(source)
        if view in views:
            raise InputError(f"{source.files[0]} is a second {view} view. Name a directory that holds only one.")
        check_view(source.table, view)
        views[view] = source.table
    first_table = view_sources[0].table
    for view in VIEWS:
        if view not in views:
            notes.append(f"The download has no {view} split, so one is made here. It is not the paper's.")
            if not first_table.get_split_clips("train"):
                notes.append("If a column that was not read holds the split, name it with --column split=NAME.")
            views[view] = split_clips(first_table, view, get_split_fractions(first_table))
    return views, notes


def _identify_view(source: Source) -> str:
    """Identify a view by the name of its table or of its lists' directory, or else by its cameras."""
    file = source.files[0]
    name = file.parent.name if file.stem.casefold() == "train" else file.name
    return next((view for view in VIEWS if view in name), None) or _infer_view(source.table)
