"""Build the variants of each clip, score them resumably, and export them as videos.

| Variant      | Frames                                                          |
| ------------ | --------------------------------------------------------------- |
| `clip`       | The unaltered clip                                              |
| `still`      | Its middle frame, repeated                                      |
| `background` | Its background alone                                            |
| `blend`      | The clip, alpha-blended with its first assigned scene           |
| `swap_N`     | Its actor, composited into scene N                              |
| `scuba`      | Its actor, composited onto random stripes                       |
| `scufo`      | One frame of `scuba` that contains the actor, repeated          |

`scuba` and `scufo` follow Li, Liu, Zhang and Li, "Mitigating and Evaluating Static Bias of Action Representations in
the Background and the Foreground" (ICCV 2023). Of their three kinds of background, only the stripes need no download.
The stripes here come from our own generator, and not from theirs.
"""

import hashlib
import inspect
import uuid
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

import cv2
import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

from ..data import Clip
from ..data.table_io import write_rows
from ..evaluation.classification import get_cluster_ids
from ..transforms.background import blend_background
from ..utils.files import atomic_write, check_output_paths, hash_value
from ..utils.journal import Journal
from ..utils.parallel import get_loader_worker_count
from ..video import write_video
from ..video.fingerprint import get_file_state
from ..vision.detections import ClipDetections
from ..vision.detections_to_masks import rasterize_detection
from ..vision.image_ops import composite
from .clip_loader import ClipLoader, ClipVariant, SegmentedClip
from .model_adapters import CallableAdapter, ModelAdapter
from .swap_plan import SwapPlan

# The weight of the scene in the `blend` variant.
BLEND_ALPHA = 0.5
# The minimum and maximum number of stripe periods along the short side of a `scuba` background.
STRIPE_COUNT_RANGE = (3, 20)
# The frame rate of an exported variant.
EXPORT_FPS = 8
# The libx264 options of an exported variant: visually lossless.
EXPORT_CODEC_OPTIONS = {"crf": "12", "preset": "veryfast"}
# The file that lists the exported variants.
EXPORT_TABLE_NAME = "probes.csv"


def format_swap_name(scene: int) -> str:
    return f"swap_{scene}"


def generate_variants(index: int, clip: SegmentedClip, plan: SwapPlan) -> Iterator[tuple[str, ClipVariant]]:
    """Yield each variant of the clip with dataset `index`, with its name. Without masks, it ends after `blend`."""
    unaltered = ClipVariant(clip.frames, clip.background, clip.detections)
    yield "clip", unaltered
    yield "still", _freeze_variant(unaltered, clip, len(clip.frames) // 2)
    empty_detections = clip.detections and clip.detections._replace(actors=())
    yield "background", ClipVariant(clip.background, clip.background, empty_detections)

    height, width = clip.frames.shape[1:3]
    scene_images = {scene: cv2.resize(plan.scenes[scene], (width, height)) for scene in plan.swaps[index]}
    if scene_images:
        first_image = scene_images[plan.swaps[index][0]]
        frames = np.stack(blend_background(list(clip.frames), first_image, BLEND_ALPHA))
        background = np.stack(blend_background(list(clip.background), first_image, BLEND_ALPHA))
        yield "blend", ClipVariant(frames, background, clip.detections)
    if clip.masks is None:
        return
    detections = clip.detections and _select_masked_actors(clip.detections, clip.masks)
    for scene, image in scene_images.items():
        yield format_swap_name(scene), _composite_variant(clip.frames, clip.masks, image, detections)

    rng = np.random.default_rng([plan.seed, index])
    scuba = _composite_variant(clip.frames, clip.masks, draw_stripes(height, width, rng), detections)
    yield "scuba", scuba
    actor_frame_indices = np.flatnonzero(clip.masks.any(axis=(1, 2)))
    yield "scufo", _freeze_variant(scuba, clip, int(rng.choice(actor_frame_indices)))


def draw_stripes(height: int, width: int, rng: np.random.Generator) -> np.ndarray:
    """Draw a sinusoidal grating with two random colors and a random period and angle, as uint8 `[H, W, 3]`.

    Example:
        >>> draw_stripes(48, 64, np.random.default_rng(0)).shape
        (48, 64, 3)
    """
    angle, phase = rng.uniform(0, 2 * np.pi, 2)
    period = min(height, width) / rng.uniform(*STRIPE_COUNT_RANGE)
    rows, columns = np.mgrid[:height, :width]
    positions = columns * np.cos(angle) + rows * np.sin(angle)
    weights = (1 + np.sin(2 * np.pi * positions / period + phase))[..., None] / 2
    first_color, second_color = rng.integers(0, 256, (2, 3))
    return np.rint(first_color * weights + second_color * (1 - weights)).astype(np.uint8)


def _composite_variant(
    frames: np.ndarray, masks: np.ndarray, background: np.ndarray, detections: ClipDetections | None
) -> ClipVariant:
    return ClipVariant(composite(frames, masks, background), np.broadcast_to(background, frames.shape), detections)


def _select_masked_actors(detections: ClipDetections, masks: np.ndarray) -> ClipDetections:
    """Drop the actors that `masks` `[T, H, W]` do not touch, and that a composite therefore lacks."""
    union_mask = np.logical_or.reduce(masks)
    actors = (actor for actor in detections.actors if union_mask[rasterize_detection(actor, masks.shape[1:])].any())
    return detections._replace(actors=tuple(actors))


def _freeze_variant(variant: ClipVariant, clip: SegmentedClip, position: int) -> ClipVariant:
    """Repeat frame `position` of a variant of `clip`. A detected actor gets the box of its mask in that frame."""
    detections = variant.detections
    if detections and detections.actors and clip.masks is not None:
        mask = clip.masks[position]
        x, y, width, height = np.divide(cv2.boundingRect(mask.view(np.uint8)), 2 * mask.shape[::-1]).tolist()
        actor = detections.actors[0]._replace(box=(x, y, width, height), contour=())
        detections = detections._replace(actors=(actor,) if mask.any() else ())
    return ClipVariant(np.broadcast_to(variant.frames[position], variant.frames.shape), variant.background, detections)


@dataclass
class ProbePredictions:
    """A model's top-1 labels for the variants of one clip.

    Attributes:
        by_variant: The label of each variant other than the swaps, by variant name.
        by_scene: The label of each swap, by scene.
        blend_scene: The scene of the `blend` variant.
    """

    clip: Clip
    by_variant: dict[str, int] = field(default_factory=dict)
    by_scene: dict[int, int] = field(default_factory=dict)
    blend_scene: int | None = None

    @classmethod
    def from_variants(cls, index: int, plan: SwapPlan, labels: Mapping[str, int]) -> "ProbePredictions":
        """Build it from the `labels` of all variants of the clip with dataset `index`, by variant name."""
        scenes = plan.swaps[index]
        by_variant = dict(labels)
        by_scene = {scene: by_variant.pop(name) for scene in scenes if (name := format_swap_name(scene)) in by_variant}
        return cls(plan.clips[index], by_variant, by_scene, blend_scene=scenes[0] if scenes else None)

    @property
    def variant_names(self) -> list[str]:
        return [*self.by_variant, *map(format_swap_name, self.by_scene)]

    @property
    def has_actor_mask(self) -> bool:
        return "scuba" in self.by_variant

    def is_correct(self, variant_name: str = "clip") -> bool:
        return self.by_variant[variant_name] in self.clip.labels


class ProbeDataset(Dataset):
    """Builds the variants in data loader workers. An item maps each variant name of a clip to its packed sample.

    Args:
        staging_directories: The directory into which the variants of each clip are exported, by dataset index. Empty
            for no export.
    """

    def __init__(self, loader: ClipLoader, plan: SwapPlan, staging_directories: Mapping[int, Path]) -> None:
        self.loader = loader
        self.plan = plan
        self.staging_directories = staging_directories

    def __getitem__(self, index: int) -> dict[str, Any]:
        clip = self.loader.load_clip(index)
        samples = {}
        for name, variant in generate_variants(index, clip, self.plan):
            samples[name] = self.loader.pack_variant(clip, variant)
            if self.staging_directories:
                _export_variant(self.staging_directories[index] / _get_export_path(index, name), variant.frames)
        return samples


def iter_predicted_labels(adapter: ModelAdapter, dataset: Dataset, indices: Iterator[int]) -> Iterator[dict[str, int]]:
    """Run the model on the items `indices` of `dataset`, in order.

    Args:
        dataset: Each item maps names to samples, which are scored as one batch.

    Yields:
        For each item, the top-1 label of each sample by its name.
    """
    loader = DataLoader(
        dataset,
        batch_size=None,
        sampler=indices,
        collate_fn=dict,
        num_workers=get_loader_worker_count() if adapter.supports_workers else 0,
        generator=torch.Generator(),  # Without its own, the loader would advance the caller's random state.
    )
    for samples in loader:
        yield dict(zip(samples, adapter.predict_labels(list(samples.values())), strict=True))


def score_probes(
    adapter: ModelAdapter, dataset: ProbeDataset, clip_keys: Mapping[int, str], journal: Journal
) -> tuple[dict[int, ProbePredictions], str]:
    """Score all variants of each clip, except the clips whose predictions `journal` has from an interrupted run.

    The first clip is always scored, because its scores identify the model.

    Args:
        clip_keys: From `compute_clip_keys`.

    Returns:
        The predictions by dataset index, and the model's journal key.
    """
    plan = dataset.plan
    first_index, *other_indices = plan.clips
    first_samples = dataset[first_index]
    first_scores = adapter.compute_valid_scores(list(first_samples.values()))
    model_key = _compute_model_key(adapter, first_scores)
    labels = {first_index: dict(zip(first_samples, first_scores.argmax(axis=1).tolist(), strict=True))}
    del first_samples

    other_labels = journal.run_resumable(
        other_indices,
        partial(iter_predicted_labels, adapter, dataset),
        get_key=clip_keys.__getitem__,
        version=model_key,
        description="Probing the remaining clips",
    )
    labels.update(zip(other_indices, other_labels, strict=True))
    return {index: ProbePredictions.from_variants(index, plan, labels[index]) for index in labels}, model_key


def compute_clip_keys(plan: SwapPlan, loader: ClipLoader, settings: object) -> dict[int, str]:
    """Compute a journal key for each clip that changes with its files, detections and scenes.

    Args:
        settings: Plain values that identify the code, the model's file and its pipeline.

    Returns:
        The keys by dataset index.
    """
    scene_hashes = {scene: hashlib.sha256(image.tobytes()).hexdigest() for scene, image in plan.scenes.items()}
    boxes_state = loader.boxes and get_file_state(loader.boxes.path)
    keys = {}
    for index, clip in plan.clips.items():
        scenes = [(scene, scene_hashes[scene]) for scene in plan.swaps[index]]
        actor_state = boxes_state, loader.detections.get(index)
        keys[index] = hash_value((settings, plan.seed, index, get_clip_state(clip), scenes, actor_state))
    return keys


def get_clip_state(clip: Clip) -> object:
    """Return the clip's interval and the state of each file that its frames depend on."""
    paths = (clip.path, clip.background, clip.mask, clip.boxes)
    return clip.interval, [path and get_file_state(path) for path in paths]


def _compute_model_key(adapter: ModelAdapter, reference_scores: np.ndarray) -> str:
    """Compute a journal key for a model, which may have no file to hash.

    A function is identified by its source and its exact scores. Two different functions that return hard labels easily
    agree on one clip, so such a function gets a random key, and no earlier result is reused.

    Args:
        reference_scores: The model's scores for the variants of the first clip, `[variants, classes]`.
    """
    source = ""
    if isinstance(adapter, CallableAdapter):
        if len(np.unique(reference_scores)) <= 2:
            return uuid.uuid4().hex
        with suppress(OSError, TypeError):  # A callable object, or a function defined in the interpreter
            source = inspect.getsource(adapter.function)
    return hash_value((source, reference_scores.tolist()))


def _export_variant(path: Path, frames: np.ndarray) -> None:
    height, width = frames.shape[1:3]
    # Every player supports yuv420p, but it requires an even width and height.
    pixel_format = "yuv420p" if height % 2 == 0 and width % 2 == 0 else "yuv444p"
    write_video(path, np.ascontiguousarray(frames), EXPORT_FPS, "libx264", EXPORT_CODEC_OPTIONS, pixel_format)


def copy_exported_videos(
    staging_directories: Mapping[int, Path],
    output_directory: Path,
    variant_names: Mapping[int, Iterable[str]],
    overwrite: bool,
) -> None:
    """Copy the videos that `ProbeDataset` staged to `output_directory`. Their names are known only after scoring.

    Args:
        staging_directories, variant_names: Those of each clip, by dataset index.
        overwrite: Allow existing videos to be replaced.
    """
    sources = {
        output_directory / _get_export_path(index, name): staging_directories[index] / _get_export_path(index, name)
        for index, names in variant_names.items()
        for name in names
    }
    check_output_paths(sources, overwrite)
    for target, source in sources.items():
        content = source.read_bytes()
        with atomic_write(target) as file:
            file.write(content)


def write_export_table(
    output_directory: Path, plan: SwapPlan, variant_names: Mapping[int, Iterable[str]], classes: Sequence[str]
) -> None:
    """Write a row for each exported video: its labels, its anonymized site, and the sources of its actor and scene."""
    sites = dict(zip(plan.clips, get_cluster_ids(list(plan.clips.values())), strict=True))
    site_aliases = {site: f"Site {index}" for index, site in enumerate(sorted(set(sites.values())), 1)}
    rows = [["filepath", "label", "site", "probe", "actor_from", "scene_from"]]
    for index, clip in plan.clips.items():
        scene_by_variant = {format_swap_name(scene): scene for scene in plan.swaps[index]}
        if plan.swaps[index]:
            scene_by_variant["blend"] = plan.swaps[index][0]
        labels = "|".join(classes[label] for label in clip.labels)
        site, actor_from = site_aliases[sites[index]], Path(clip.name).name
        for name in variant_names[index]:
            scene_from = Path(plan.clips[scene_by_variant[name]].name).name if name in scene_by_variant else ""
            rows.append([_get_export_path(index, name), labels, site, _get_probe_name(name), actor_from, scene_from])
    write_rows(output_directory / EXPORT_TABLE_NAME, rows)


def _get_probe_name(variant_name: str) -> str:
    """Return `swap` for any `swap_N`, and otherwise the variant's name."""
    return variant_name.partition("_")[0]


def _get_export_path(index: int, variant_name: str) -> str:
    return f"{_get_probe_name(variant_name)}/{index:05}_{variant_name}.mp4"
