"""`bgdebias preview`: write a contact sheet of a model's inputs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from mmaction.registry import DATASETS
from mmengine.registry import init_default_scope

from ..config import CONFIG_SUFFIXES, read_config
from ..data.datasets import SeededDataset, uses_detections
from ..data.readers import SourceOptions, load_source
from ..data.readers.loading import log_skipped_clips
from ..errors import InputError
from ..inference import make_pipeline_input
from ..localization import make_localizer
from ..reporting.previews import (
    build_default_transforms,
    find_actor_transform,
    protect_frame_directory,
    render_actor_views,
    render_augmentations,
)
from ..utils.files import StrPath, check_output_paths
from ..utils.output_guard import guard_outputs
from ..video import write_png
from ..video.reader import sample_uniform_indices


@guard_outputs
def preview(
    config: StrPath,
    out: Path,
    clips: int = 6,
    draws: int = 4,
    seed: int = 0,
    options: Sequence[str] = (),
    overwrite: bool = False,
    detections: StrPath | None = None,
) -> None:
    """Write a PNG image with a row for each clip, and a column for each random draw of the training augmentations.

    Each cell shows a few frames. For a paired dataset, its last frame is the background. For the default model, which
    has no augmentations, a row shows the sampled frames, the actor's box and the crop.

    Args:
        config: A config with a training set or, for the default model, a video, a directory or a table.
        clips: The number of rows.
        draws: The number of columns.
        options: `KEY=VALUE` overrides of the config.
        detections: A MegaDetector file, whose boxes replace those of the camera's background model.

    Example:
        >>> preview("cil/tsm_r18_ucf9.py", Path("sheet.png"))  # doctest: +SKIP
        Wrote 6 clips, each in 4 draws, to sheet.png
    """
    if out.suffix.lower() != ".png":
        raise InputError(f"--out must name a .png file, got {out}")
    check_output_paths([out], overwrite)
    init_default_scope("mmaction")
    if not str(config).endswith(CONFIG_SUFFIXES):
        _preview_source(Path(config), clips, detections, out)
        return

    loaded_config = read_config(str(config), options)
    if not loaded_config.get("train_dataloader"):
        raise InputError(f"{config} has no training set (train_dataloader). For a model of `fit`, pass the videos.")
    dataset = DATASETS.build(loaded_config.train_dataloader.dataset)
    sample_indices = sorted(set(sample_uniform_indices(clips, len(dataset))))
    data_infos = [dataset.get_data_info(index) for index in sample_indices]
    for data_info in data_infos:
        protect_frame_directory(data_info.get("filename") or data_info["frame_dir"], out)
    transforms = getattr(getattr(dataset, "pipeline", None), "transforms", [])
    has_detections = isinstance(dataset, SeededDataset) and uses_detections(transforms)
    if has_detections:
        dataset.localizer = make_localizer(dataset.split, detections)
    elif detections is not None:
        raise InputError(
            f"--detections {detections}: the training set of {config} does not use detections. That takes a dataset "
            "of bgdebias, with TrackActors or ActorSwap(localize=True) in its pipeline."
        )
    if find_actor_transform(transforms):
        data_infos = list(map(dataset.add_detections, data_infos)) if has_detections else data_infos
        _write_actor_views(data_infos, transforms, out)
    else:
        write_png(out, render_augmentations(dataset, loaded_config, sample_indices, draws, seed))
        print(f"Wrote {len(sample_indices)} clips, each in {draws} draws, to {out}")


def _preview_source(source_path: Path, clip_count: int, detections_path: StrPath | None, output_path: Path) -> None:
    source = load_source(SourceOptions(source_path, labelled=False))
    log_skipped_clips(source.skipped)
    table = source.table.make_paths_absolute()
    clips, localizer = table.clips, make_localizer(table, detections_path)
    for clip in clips:
        protect_frame_directory(clip.path, output_path)
    clip_indices = sorted(set(sample_uniform_indices(clip_count, len(clips))))
    data_infos = [make_pipeline_input(clips[index]) for index in clip_indices]
    for data_info in data_infos:
        data_info["detections"] = localizer.locate(data_info["filename"], data_info["window"])
    _write_actor_views(data_infos, build_default_transforms(), output_path)


def _write_actor_views(data_infos: Sequence[dict[str, Any]], transforms: Sequence[Any], output_path: Path) -> None:
    write_png(output_path, render_actor_views(data_infos, transforms))
    print(f"Wrote what the model looks at in {len(data_infos)} clips to {output_path}")
