"""`bgdebias audit`: measure how much any video classifier relies on the background."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ..auditing.benchmarks import PublishedBenchmarks
from ..auditing.clip_loader import ActorBoxes, ClipLoader
from ..auditing.clip_selection import build_config_dataset, build_table_dataset, resolve_training_sites, select_clips
from ..auditing.model_adapters import (
    Classes,
    ModelAdapter,
    Scorer,
    is_config_and_checkpoint,
    load_adapter,
    load_adapter_from_config,
    reject_frame_count,
)
from ..auditing.page import summarize_audit, write_audit_page
from ..auditing.probes import (
    EXPORT_TABLE_NAME,
    ProbeDataset,
    compute_clip_keys,
    copy_exported_videos,
    score_probes,
    write_export_table,
)
from ..auditing.statistics import AuditResults, get_threshold_failure_reason
from ..auditing.swap_plan import DEFAULT_SWAP_COUNT, make_swap_plan
from ..checkpoint import Checkpoint
from ..config import read_config
from ..data.readers import SourceOptions
from ..data.readers.loading import read_clips
from ..errors import InputError, ThresholdError
from ..evaluation.confidence_intervals import format_estimate
from ..inference import get_code_versions
from ..localization import make_localizer
from ..utils.files import StrPath, atomic_write_group, check_output_paths, hash_value, write_text
from ..utils.journal import Journal
from ..utils.output_guard import guard_outputs, protect_inputs
from ..video.timestamps import apply_frame_rate

NameMapping = Mapping[str, str] | Sequence[tuple[str, str]]


@guard_outputs
@apply_frame_rate
def audit(
    model: StrPath | Scorer,
    source: StrPath,
    out: StrPath,
    classes: Classes = None,
    *,
    class_map: NameMapping = (),
    frames: int | None = None,
    boxes: StrPath | None = None,
    detections: StrPath | None = None,
    swaps: int = DEFAULT_SWAP_COUNT,
    limit: int = 500,
    seed: int = 0,
    max_reliance: float | None = None,
    export: bool = False,
    scuba: Sequence[Sequence[StrPath]] = (),
    conflfg: Sequence[StrPath] | None = None,
    data: StrPath | None = None,
    options: Sequence[str] = (),
    format: str | None = None,
    camera: str | None = None,
    columns: NameMapping = (),
    root: StrPath | None = None,
    frame_rate: float | None = None,
    device: str | None = None,
    overwrite: bool = False,
) -> dict[str, Any]:
    """Composite the actors of labeled clips into other scenes, and measure whether the predictions follow the scene.

    It writes `audit.json` and `index.html` into `out`. After an interruption, the same call scores only the missing
    clips. For example, `bgdebias.audit("model.pth", "labelled_videos", "audit")["verdict"]`.

    Args:
        model: A checkpoint, a Hugging Face video classifier by name or directory, or a function from uint8 RGB frames
            `[T, H, W, 3]` to a score for each of `classes`. Or a config, in which case `source` is its checkpoint.
        source: Labeled videos. The audit uses their test split or, if they have none, all of them.
        classes: The model's class names in the order of its scores, or a file with one on each line.
        class_map: The model's name for each class that has another name in the source.
        frames: T, for a function. The default is 16.
        boxes: A JSON file with the actor's box in each frame of each video.
        detections: A MegaDetector file, whose boxes replace those of the camera's background model.
        swaps: The number of scenes into which each actor is composited.
        limit: The maximum number of clips.
        seed: The seed for choosing the clips and the scenes.
        max_reliance: Raise `ThresholdError` unless the reliance is shown to be at most this percentage.
        export: Also write the variants of each clip as videos into `out/probes`.
        scuba, conflfg: The published benchmarks, as for `PublishedBenchmarks`.
        data, options: Only with a config: a source that replaces its test set, and `KEY=VALUE` overrides.
        frame_rate: Frames per second, for raw streams that state none and for frame directories.
        format, camera, columns, root: As for `read_source`.

    Returns:
        The contents of `audit.json`, which docs/evaluation.md explains.

    Raises:
        ThresholdError: The reliance is not shown to be at most `max_reliance`. The files have been written.
    """
    output_directory = Path(out)
    json_path, page_path, export_directory = (
        output_directory / name for name in ("audit.json", "index.html", "probes")
    )
    with Journal(json_path) as journal:
        export_paths = [export_directory / EXPORT_TABLE_NAME] if export else []
        check_output_paths([json_path, page_path, *export_paths], overwrite)
        _validate_options(max_reliance, swaps, limit, frames)
        actor_boxes = ActorBoxes(Path(boxes)) if boxes else None

        config = None
        if is_config_and_checkpoint(model, source):
            reject_frame_count(frames)
            config = read_config(str(model), options)
            checkpoint = Checkpoint.read(source, allow_upstream=True)
            adapter: ModelAdapter = load_adapter_from_config(config, checkpoint, classes, device)
        elif data or options:
            raise InputError("--data and --cfg-options belong to the form `audit CONFIG CHECKPOINT`.")
        else:
            adapter, data = load_adapter(model, classes, frames, device), source

        if data:
            source_options = SourceOptions(data, format=format, camera=camera, columns=columns, root=root)
            test_set = build_table_dataset(read_clips(source_options), adapter, dict(class_map))
        elif class_map:
            raise InputError("--map is for the classes of a source. Name one with --data.")
        else:
            test_set = build_config_dataset(config, checkpoint, adapter)
        benchmarks = PublishedBenchmarks(adapter, scuba, conflfg)
        loader = ClipLoader(test_set.dataset, adapter.is_paired, actor_boxes)
        clips = select_clips(loader, adapter, limit, seed)
        if actor_boxes:
            actor_boxes.check_coverage(clip for clip in clips.values() if not (clip.mask or clip.boxes))
        protect_inputs(clip.path for clip in clips.values())
        loader.locate_actors(make_localizer(test_set.table, detections, adapter.localizer_encoder), clips)
        output_directory.mkdir(parents=True, exist_ok=True)

        plan = make_swap_plan(clips, loader.load_clip, swaps, seed)
        model_settings = adapter.name, adapter.checkpoint_hash, adapter.classes, frames, config and config.to_dict()
        settings_key = hash_value((get_code_versions(), model_settings, export))
        clip_keys = compute_clip_keys(plan, loader, settings_key)
        staging_directories = {index: journal.directory / key for index, key in clip_keys.items() if export}
        dataset = ProbeDataset(loader, plan, staging_directories)
        predictions, model_key = score_probes(adapter, dataset, clip_keys, journal)

        results = AuditResults(predictions)
        training_record = resolve_training_sites(adapter.record, None if data else config)
        summary = dict(
            summarize_audit(adapter, plan, results, loader),
            unknown_classes=test_set.unknown_classes,
            published=benchmarks.compute_metrics(limit, seed, journal, (settings_key, model_key)),
            by_camera=results.summarize_by_site(training_record.get_site_status),
            classes=results.summarize_by_class(adapter.classes),
        )
        with atomic_write_group():
            if export:
                variant_names = {index: prediction.variant_names for index, prediction in predictions.items()}
                copy_exported_videos(staging_directories, export_directory, variant_names, overwrite)
                write_export_table(export_directory, plan, variant_names, adapter.classes)
            write_text(json_path, json.dumps(summary, indent=2, ensure_ascii=False) + "\n")
            write_audit_page(page_path, summary, adapter, loader, plan, results)
        journal.mark_finished()
    _print_summary(summary, page_path)

    if max_reliance is not None and (reason := get_threshold_failure_reason(max_reliance, summary)):
        raise ThresholdError(f"The model is not shown to keep within --max-reliance {max_reliance:g}: {reason}.")
    return summary


def _validate_options(max_reliance: float | None, swaps: int, limit: int, frames: int | None) -> None:
    if max_reliance is not None and not 0 <= max_reliance <= 100:
        raise InputError(f"--max-reliance is a percentage, got {max_reliance}")
    if swaps < 2:
        raise InputError(f"--swaps must be at least 2, since one swap is the control of another; got {swaps}")
    if limit < 1:
        raise InputError(f"--limit must be at least 1, got {limit}")
    if frames is not None and frames < 1:
        raise InputError(f"`frames` must be at least 1, got {frames}")


def _print_summary(summary: Mapping[str, Any], page_path: Path) -> None:
    if summary["uncut"]:
        print(f"No actor could be cut out of {summary['uncut']:,} of the clips, which therefore have no swaps.")
    if published := summary["published"]:
        accuracies = [f"{name} {format_estimate(estimate)}" for name, estimate in published.items() if estimate]
        print("Published benchmarks:", ", ".join(accuracies))
    verdict = f"Verdict on {summary['clips']:,} clips: {summary['verdict']}"
    if summary["reliance"]:
        verdict += f"; its reliance on the scene is {format_estimate(summary['reliance'])}"
    print(f"{verdict}. See {page_path}")
