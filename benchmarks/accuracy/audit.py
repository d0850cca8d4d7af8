"""Audit models whose scene reliance is known by construction, over several seeds, for the table in docs/results.md.

python -m benchmarks.accuracy.audit data/forest10/labels.csv

Each model uses one cue only, and its accuracy does not matter. The steps are those of `bgdebias.audit`, but each clip
is segmented once for all seeds, and each swap is built once for all models.
"""

import argparse
import functools
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import cv2
import numpy as np
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis

from bgdebias import temporal_median
from bgdebias.auditing.clip_loader import ActorBoxes, ClipLoader
from bgdebias.auditing.clip_selection import build_table_dataset, select_clips
from bgdebias.auditing.model_adapters import DEFAULT_FRAME_COUNT, load_adapter
from bgdebias.auditing.probes import ProbePredictions, generate_variants
from bgdebias.auditing.statistics import AuditResults
from bgdebias.auditing.swap_plan import LoadClip, make_swap_plan
from bgdebias.data import Clip, ClipTable, read_source
from bgdebias.data.readers import SourceOptions
from bgdebias.data.readers.loading import read_clips
from bgdebias.evaluation.classification import get_cluster_ids
from bgdebias.localization import make_localizer
from bgdebias.utils.formatting import Table
from bgdebias.video.reader import VideoReader, sample_uniform_indices
from bgdebias.vision.image_ops import compute_max_abs_channel

# Frames are subsampled by the largest integer factor that keeps at least this height.
MIN_HEIGHT_PX = 200
# A pixel is moving if it differs from the temporal median by more than this intensity.
MOTION_THRESHOLD = 8
# Dilates the moving pixels by one pixel.
BORDER_KERNEL = np.ones((3, 3), np.uint8)
# Joins nearby moving pixels into one connected component.
MERGE_KERNEL = np.ones((9, 9), np.uint8)
# A pixel votes for each known scene from which it differs by at most this intensity.
MATCH_THRESHOLD = 3
# The number of pixels that vote.
SAMPLED_PIXEL_COUNT = 1000
# The maximum number of clips on which a model is trained.
TRAINING_CLIP_COUNT = 120


class DecomposedClip:
    """The temporal `median` of uint8 frames `[T, H, W, 3]`, and the mask `moving` of the pixels that differ from it."""

    def __init__(self, frames: np.ndarray) -> None:
        step = max(1, frames.shape[1] // MIN_HEIGHT_PX)
        size = (frames.shape[2] // step, frames.shape[1] // step)
        self.frames = np.stack([cv2.resize(frame, size, interpolation=cv2.INTER_NEAREST) for frame in frames])
        self.median = temporal_median(self.frames)
        distances = (compute_max_abs_channel(cv2.absdiff(frame, self.median)) for frame in self.frames)
        self.moving = np.stack([cv2.medianBlur(distance, 3) > MOTION_THRESHOLD for distance in distances])


class SceneClassifier:
    """A nearest-neighbor classifier on a thumbnail of the temporal median."""

    def __init__(self, clips: Sequence[DecomposedClip], labels: Sequence[int]) -> None:
        self.thumbnails = np.stack([self.make_thumbnail(clip) for clip in clips])
        self.labels = labels

    @staticmethod
    def make_thumbnail(clip: DecomposedClip) -> np.ndarray:
        return cv2.resize(clip.median, (16, 12), interpolation=cv2.INTER_AREA).ravel().astype(float)

    def __call__(self, clip: DecomposedClip) -> int:
        return self.labels[np.abs(self.thumbnails - self.make_thumbnail(clip)).sum(axis=1).argmin()]


class ActorBorderClassifier:
    """Identifies a known scene from only the moving pixels and their one-pixel border, by majority vote.

    Background pixels that leak into an actor's mask move with the actor, and therefore vote for the original scene.
    """

    def __init__(self, clips: Sequence[DecomposedClip], labels: Sequence[int]) -> None:
        scene_images = [clip.median for clip in clips] + [clip.frames[len(clip.frames) // 2] for clip in clips]
        self.scene_images = np.stack(scene_images, axis=2)  # [H, W, scenes, 3]
        self.labels = [*labels, *labels]

    def __call__(self, clip: DecomposedClip) -> int:
        border = np.stack([cv2.dilate(moving.astype(np.uint8), BORDER_KERNEL) for moving in clip.moving])
        pixel_indices = np.flatnonzero(border) if border.any() else np.arange(border.size)
        sampled_indices = pixel_indices[np.linspace(0, len(pixel_indices) - 1, SAMPLED_PIXEL_COUNT).astype(int)]
        frame_indices, rows, columns = np.unravel_index(sampled_indices, border.shape)
        differences = (
            self.scene_images[rows, columns].astype(np.int16) - clip.frames[frame_indices, rows, columns][:, None]
        )
        return self.labels[(compute_max_abs_channel(differences) <= MATCH_THRESHOLD).sum(axis=0).argmax()]


def select_largest_component(moving: np.ndarray) -> np.ndarray:
    """Return the largest connected component of a mask `[H, W]` as uint8, which excludes moving foliage."""
    _, components = cv2.connectedComponents(cv2.dilate(moving.astype(np.uint8), MERGE_KERNEL))
    largest = np.bincount(components[moving], minlength=1).argmax()
    return (moving & (components == largest)).astype(np.uint8)


class MotionClassifier:
    """LDA on the trajectory and the shape of the moving pixels. It uses no color."""

    def __init__(self, clips: Sequence[DecomposedClip], labels: Sequence[int]) -> None:
        self.discriminant = LinearDiscriminantAnalysis().fit([self.extract_features(clip) for clip in clips], labels)

    @staticmethod
    def extract_features(clip: DecomposedClip) -> np.ndarray:
        """Compute the median step in x, y and width, and the median width, as logarithms of ratios to the height."""
        shapes = []
        for moving in clip.moving:
            moments = cv2.moments(select_largest_component(moving))
            if area := moments["m00"]:
                x, y = moments["m10"] / area, moments["m01"] / area
                shapes.append([x, y, (moments["mu20"] / area) ** 0.5, (moments["mu02"] / area) ** 0.5])
        if len(shapes) < 2:
            return np.zeros(4)
        x, y, width, height = np.array(shapes).T
        steps = [np.median(np.abs(np.diff(values))) for values in (x, y, width)]
        return np.log(0.05 + np.array([*steps, np.median(width)]) / (np.median(height) + 1))

    def __call__(self, clip: DecomposedClip) -> int:
        return int(self.discriminant.predict([self.extract_features(clip)])[0])


Model = Callable[[DecomposedClip], int]


def build_models(table: ClipTable, clips: Mapping[int, Clip], load_clip: LoadClip) -> dict[str, Model]:
    """Fit two models on the training split. The third memorizes the audited scenes, with one class for each site."""
    training = table.get_split_clips("train")
    training = [
        training[index] for index in sample_uniform_indices(min(TRAINING_CLIP_COUNT, len(training)), len(training))
    ]
    decomposed = [DecomposedClip(VideoReader(clip.path).sample_frames(DEFAULT_FRAME_COUNT)) for clip in training]
    labels = [clip.label for clip in training]

    _, sites = np.unique(get_cluster_ids(list(clips.values())), return_inverse=True)
    audited = [DecomposedClip(load_clip(index).frames) for index in clips]
    return {
        "The whole scene": SceneClassifier(decomposed, labels),
        "The scene beside the actor": ActorBorderClassifier(audited, (sites % len(table.classes)).tolist()),
        "Motion": MotionClassifier(decomposed, labels),
    }


def predict_with_all_models(
    models: Mapping[str, Model], frames: np.ndarray, rng: np.random.Generator
) -> dict[str, int]:
    """Return each model's label, and those of a random mixture and two random classifiers, which draw on each call."""
    decomposed = DecomposedClip(frames)
    labels = {name: model(decomposed) for name, model in models.items()}
    labels["Scene or motion, half and half"] = labels["The whole scene" if rng.random() < 0.5 else "Motion"]
    labels["A coin of 2 classes"] = int(rng.integers(2))
    labels["A coin of 10 classes"] = int(rng.integers(10))
    return labels


def audit_models(
    models: Mapping[str, Model], clips: Mapping[int, Clip], load_clip: LoadClip, seed: int
) -> dict[str, AuditResults]:
    plan, rng = make_swap_plan(clips, load_clip, seed=seed), np.random.default_rng(seed)
    predictions: dict[str, dict[int, ProbePredictions]] = defaultdict(dict)
    for index in clips:
        by_model: dict[str, dict[str, int]] = defaultdict(dict)
        for name, variant in generate_variants(index, load_clip(index), plan):
            if name == "scuba":  # The verdict needs none of the remaining variants.
                break
            if name == "clip" or name.startswith("swap"):
                for model, label in predict_with_all_models(models, variant.frames, rng).items():
                    by_model[model][name] = label
        for model, by_variant in by_model.items():
            predictions[model][index] = ProbePredictions.from_variants(index, plan, by_variant)
    return {model: AuditResults(by_clip) for model, by_clip in predictions.items()}


def format_row(name: str, audits: list[dict[str, Any]]) -> list[str]:
    reliances = [audit["reliance"]["percent"] for audit in audits]
    half_widths = [(audit["reliance"]["high"] - audit["reliance"]["low"]) / 2 for audit in audits]
    verdicts = Counter(audit["verdict"] for audit in audits)
    return [
        name,
        f"{np.mean(reliances):.1f} ({min(reliances):.1f} to {max(reliances):.1f})",
        f"± {np.mean(half_widths):.0f}",
        f"{np.mean([audit['stays']['percent'] for audit in audits]):.0f}",
        ", ".join(f"{verdict} ({count})" for verdict, count in verdicts.most_common()),
    ]


def main(source: Path, seeds: int, boxes: Path | None) -> None:
    table = read_source(source).table.make_paths_absolute()
    adapter = load_adapter(lambda frames: None, table.classes, frame_count=None, device=None)  # for its pipeline
    test_set = build_table_dataset(read_clips(SourceOptions(source)), adapter, class_map={})
    loader = ClipLoader(test_set.dataset, boxes=ActorBoxes(boxes) if boxes else None)
    clips = select_clips(loader, adapter, limit=500, seed=0)
    loader.locate_actors(make_localizer(test_set.table), clips)
    load_clip = functools.cache(loader.load_clip)
    models = build_models(table, clips, load_clip)

    audits = defaultdict(list)
    for seed in range(seeds):
        for name, results in audit_models(models, clips, load_clip, seed).items():
            audits[name].append(results.compute_metrics(clips))
    print(f"{len(clips)} clips, of which {sum(load_clip(index).masks is None for index in clips)} could not be cut.")
    header = ["The model reads", "Reliance: mean (range)", "Interval", "Stays", "Verdicts"]
    print(Table(header, [format_row(name, model_audits) for name, model_audits in audits.items()]).to_markdown())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path, help="labeled videos of one size, with a training and a test split")
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--boxes", type=Path, help="segment within these boxes instead of with find_actor")
    main(**vars(parser.parse_args()))
