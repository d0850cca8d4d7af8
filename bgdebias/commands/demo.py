"""`bgdebias demo`: two incremental runs on synthetic clips, with and without debiasing, and a figure of the result."""

import json
import logging
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner

from ..config import CONFIG_DIRECTORY
from ..data.synthetic import (
    DIRECTIONS,
    FOREST_HEIGHT_PX,
    FOREST_WIDTH_PX,
    paint_forest_scene,
    render_forest_clip,
    write_motion_clips,
)
from ..errors import InputError
from ..reporting.plots import draw_image_panels
from ..transforms.background import blend_background
from ..utils.files import atomic_write, atomic_write_group, check_output_paths, write_text
from ..utils.formatting import Table
from ..utils.output_guard import guard_outputs
from ..utils.parallel import open_progress_bar
from ..video import read_frames
from ..vision.background import extract_background
from ..vision.median import temporal_median
from ..vision.segmentation import find_actor
from ..vision.tracking import actor_box

logger = logging.getLogger(__name__)

CLIPS_PER_CLASS = {"train": 80, "familiar": 48, "swapped": 48}
# The configs in `configs/demo` that are compared.
RUNS = ("plain", "debiased")
# Marks an output directory as the demo's. Without it, a directory such as `clips` is the user's, and is not deleted.
MARKER_FILE_NAME = ".bgdebias_demo"

# The temporal stride of the frames in which the actor is segmented.
FRAME_STRIDE = 4
# The frames of a ball clip that one panel overlays, and the opacity of the ball in each.
TRAIL_FRAME_INDICES = [0, 7, 14]
TRAIL_OPACITIES = np.array([0.2, 0.45, 1])
# The central rows or columns of a 32-pixel frame.
CENTER_SLICE = slice(10, 22)
# Only the ball exceeds this intensity in all three channels.
BALL_INTENSITY_THRESHOLD = 230
# The horizontal offset and the color of each run's bars.
BAR_OFFSETS = (-0.2, 0.2)
BAR_COLORS = ("#9aa0a6", "#1a73e8")

# Accuracy in percent, by run and then by "familiar" or "swapped".
Scores = dict[str, dict[str, float]]
# uint8 RGB images, by title.
Panels = dict[str, np.ndarray]


@guard_outputs
def demo(out: Path, seed: int = 0, overwrite: bool = False) -> Scores:
    """Generate clips, train on them with and without debiasing, and write `demo.json` and `demo.png`.

    The figure also shows how `find_actor` finds an animal in a generated camera-trap clip.

    Example:
        >>> scores = demo(Path("bgdebias_demo"))  # doctest: +SKIP
        >>> scores["debiased"]["swapped"] > scores["plain"]["swapped"]  # doctest: +SKIP
        True
    """
    directories = [out / name for name in ("clips", *RUNS)]
    existing_directories = [directory for directory in directories if directory.exists()]
    if existing_directories and not (out / MARKER_FILE_NAME).exists():
        raise InputError(f"{existing_directories[0]} exists, and the demo did not make it. Choose another --out.")
    check_output_paths([*directories, out / "demo.json", out / "demo.png"], overwrite)
    write_text(out / MARKER_FILE_NAME, "")
    for directory in existing_directories:
        shutil.rmtree(directory)

    logger.info("The class is a ball's direction. In training, the scene's colour gives it away.")
    write_motion_clips(out / "clips", CLIPS_PER_CLASS, seed)
    scores = {run: _train_and_test(run, out, seed) for run in RUNS}
    with atomic_write_group():
        write_text(out / "demo.json", json.dumps(scores, indent=2) + "\n")
        _write_figure(scores, out, seed)

    rows = [[run, f"{score['familiar']:.1f}%", f"{score['swapped']:.1f}%"] for run, score in scores.items()]
    print(f"Accuracy after the last task (chance is {100 // len(DIRECTIONS)}%)")
    print(Table(["Training", "Familiar backgrounds", "Swapped backgrounds"], rows).to_text())
    print(f"{out / 'demo.png'} shows this, and how an actor is found.")
    return scores


def _train_and_test(run: str, output_directory: Path, seed: int) -> dict[str, float]:
    """Train one of `RUNS`, and return its final accuracy on familiar and on swapped backgrounds."""
    config = Config.fromfile(CONFIG_DIRECTORY / "demo" / f"{run}.py")
    config.update(work_dir=str(output_directory / run), randomness=dict(seed=seed), log_level="WARNING")
    clip_directory = output_directory.absolute() / "clips"
    loaders = dict(train=config.train_dataloader, familiar=config.val_dataloader, swapped=config.test_dataloader)
    for split, loader in loaders.items():
        loader.dataset.update(
            data_root=str(clip_directory),
            classes=str(clip_directory / "classes.txt"),
            ann_file=str(clip_directory / f"{split}.txt"),
        )

    runner = Runner.from_cfg(config)
    with open_progress_bar(f"Training ({run})", runner.max_iters) as update_progress:
        runner.register_hook(_ProgressHook(update_progress))
        runner.train()
    return dict(familiar=runner.train_loop.results[-1]["cnn"], swapped=runner.test()["cnn"])


class _ProgressHook(Hook):
    """A hook that reports the number of completed iterations after each epoch."""

    def __init__(self, update_progress: Callable[[int], None]) -> None:
        self.update_progress = update_progress

    def after_train_epoch(self, runner: Runner) -> None:
        self.update_progress(runner.iter)


def _write_figure(scores: Scores, output_directory: Path, seed: int) -> None:
    """Write `demo.png` into `output_directory`, which holds the demo's clips."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.9), layout="constrained")
    rows = figure.add_gridspec(2, 1, height_ratios=[1, 1.15])
    segmentation_figure, training_figure = figure.add_subfigure(rows[0]), figure.add_subfigure(rows[1])

    segmentation_figure.suptitle("Finding the actor, without labels or a model", fontweight="bold")
    segmentation_axes = segmentation_figure.subplots(1, 4, width_ratios=[FOREST_WIDTH_PX] * 3 + [FOREST_HEIGHT_PX])
    _draw_panels(segmentation_axes, _make_segmentation_panels(seed))

    training_figure.suptitle("Training against the scene", fontweight="bold")
    *image_axes, chart_axes = training_figure.subplots(1, 5, width_ratios=[1, 1, 1, 1, 1.5])
    _draw_panels(image_axes, _make_blending_panels(output_directory / "clips"))
    _draw_bar_chart(chart_axes, scores)
    with atomic_write(output_directory / "demo.png") as file:
        figure.savefig(file, format="png", dpi=100)


def _draw_panels(axes_list: Sequence[Any], panels: Panels) -> None:
    draw_image_panels(
        axes_list, [(image, title) for title, image in panels.items()], fontsize=10, interpolation="bicubic"
    )


def _make_segmentation_panels(seed: int) -> Panels:
    """Show the steps from a synthetic camera-trap clip to a crop of its animal, in the middle of the action."""
    rng = np.random.default_rng(seed)
    frames = render_forest_clip(paint_forest_scene(rng), "walk", rng)[::FRAME_STRIDE]
    masks = find_actor(frames)
    actor_indices = np.flatnonzero(masks.any(axis=(1, 2)))
    frame_index = actor_indices[len(actor_indices) // 2]
    frame, mask = frames[frame_index], masks[frame_index]
    left, top, right, bottom = actor_box(mask[None])
    return {
        "A frame": frame,
        "The clip's median background": temporal_median(frames),
        "What moves against it": np.where(mask[..., None], frame, 0),
        "The crop": frame[top:bottom, left:right],
    }


def _make_blending_panels(clip_directory: Path) -> Panels:
    """Show how a training clip is blended with another clip's background, and a swapped test clip."""
    clip = _read_centered_clip(clip_directory / "train")
    swapped_clip = _read_centered_clip(clip_directory / "swapped")
    background = extract_background(clip_directory / "train/down_000.mp4")
    return {
        "A training clip": _render_motion_trail(clip),
        "Another clip's\nmedian background": background,
        "Their blend": _render_motion_trail(np.stack(blend_background(list(clip), background, alpha=0.5))),
        "A test clip on a\nswapped background": _render_motion_trail(swapped_clip),
    }


def _read_centered_clip(directory: Path) -> np.ndarray:
    """Read the trail frames `[3, H, W, 3]` of the clip whose ball is most central, and so does not wrap around."""

    def count_central_ball_pixels(frames: np.ndarray) -> int:
        _, middle_frame, _ = frames
        return (middle_frame[CENTER_SLICE, CENTER_SLICE].min(axis=2) > BALL_INTENSITY_THRESHOLD).sum()

    clips = [read_frames(path, TRAIL_FRAME_INDICES) for path in sorted(directory.glob("right_*.mp4"))]
    return max(clips, key=count_central_ball_pixels)


def _render_motion_trail(frames: np.ndarray) -> np.ndarray:
    """Overlay three frames `[3, H, W, 3]`, with the ball's earlier positions faded."""
    scene = frames.min(axis=0)  # The ball is brighter than the scene.
    balls = (frames - scene) * TRAIL_OPACITIES[:, None, None, None]
    return scene + balls.max(axis=0).astype(np.uint8)


def _draw_bar_chart(axes: Any, scores: Scores) -> None:
    for offset, color, (run, score) in zip(BAR_OFFSETS, BAR_COLORS, scores.items(), strict=True):
        bars = axes.bar(np.arange(2) + offset, list(score.values()), width=0.38, color=color, label=run)
        axes.bar_label(bars, fmt="%.0f")
    axes.set(xticks=[0, 1], xticklabels=["familiar", "swapped"], yticks=[], ylim=(0, 115))
    axes.set_title("Accuracy by background, %", fontsize=10)
    axes.spines[["top", "left", "right"]].set_visible(False)
    axes.legend(frameon=False, fontsize=9, loc="center left", bbox_to_anchor=(1, 0.5))
