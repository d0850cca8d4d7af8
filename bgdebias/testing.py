"""Synthetic camera-trap clips for tests and benchmarks: a small disk moves through a noisy scene with foliage."""

from collections.abc import Iterable, Sequence
from pathlib import Path

import cv2
import numpy as np

from .video import write_video

# The direction `(x, y)` of the actor in each class. "walk" is mirrored at random.
MOTION_DIRECTIONS = {"walk": (1, 0), "climb": (0, -1), "drop": (0, 1)}
FPS = 12


def paint_scene(camera: int, height: int = 96, width: int = 128) -> np.ndarray:
    """Paint the background of `camera`, which is also its random seed: uint8 RGB `[height, width, 3]`."""
    rng = np.random.default_rng([7, camera])
    coarse = cv2.resize(rng.integers(30, 170, (4, 5, 3), np.uint8), (width, height), interpolation=cv2.INTER_CUBIC)
    return np.clip(coarse + cv2.blur(rng.normal(0, 25, (height, width)), (3, 3))[..., None], 0, 255).astype(np.uint8)


def write_clip(
    path: Path, scene: np.ndarray, labels: Iterable[str], rng: np.random.Generator, seconds: int = 2, gray: bool = False
) -> int:
    """Write a clip in which actors move for 2 s, starting at a random frame.

    Args:
        scene: The background, uint8 RGB `[H, W, 3]`.
        labels: One actor is drawn for each label that is in `MOTION_DIRECTIONS`.
        gray: Simulate infrared footage.

    Returns:
        The index of the first frame with an actor.
    """
    height, width = scene.shape[:2]
    frames = np.repeat(scene[None], seconds * FPS, axis=0)
    foliage_region = np.s_[: height // 8, : width // 4]
    for frame_index, frame in enumerate(frames):
        frame[foliage_region] = np.roll(scene[foliage_region], frame_index * 7 % 5, axis=1)
    start_index = int(rng.integers(len(frames) - 2 * FPS + 1))
    for label in (label for label in labels if label in MOTION_DIRECTIONS):
        center = np.array([width, height]) * rng.uniform(0.35, 0.65, 2)
        displacement = np.multiply(MOTION_DIRECTIONS[label], (rng.choice([-1, 1]), 1)) * height * rng.uniform(0.3, 0.5)
        color, radius = rng.integers(190, 256, 3).tolist(), max(4, height // 18)
        for step, frame in enumerate(frames[start_index : start_index + 2 * FPS]):
            x, y = np.rint(center + displacement * (step / (2 * FPS) - 0.5)).astype(int).tolist()
            cv2.circle(frame, (x, y), radius, color, -1)
            cv2.circle(frame, (x + 1, y - 1), radius // 2, (20, 20, 20), -1)
    noise = rng.integers(0, 5, (8, height, width, 1), np.uint8)
    frames = np.minimum(frames, 251) + noise[rng.integers(8, size=len(frames))]
    frames = np.repeat(frames[..., 1:2], 3, axis=3) if gray else frames
    write_video(path, frames, FPS, options={"preset": "ultrafast", "g": str(FPS)})
    return start_index


def write_class_directories(
    root: Path, cameras: Iterable[int], classes: Sequence[str], seed: int = 0, seconds: int = 2, clip_count: int = 1
) -> Path:
    """Write clips as `root/CLASS/SITE/PICT0000.MP4`, and return `root`.

    Args:
        classes: A name such as `walk+climb` gives two actors, and one such as `blank` none.
        clip_count: The number of clips per class and camera.
    """
    rng = np.random.default_rng(seed)
    for camera in cameras:
        for name, index in ((name, index) for name in classes for index in range(clip_count)):
            path = root / name / f"site {camera} 5.31N/PICT{index:04}.MP4"
            write_clip(path, paint_scene(camera), name.split("+"), rng, seconds)
    return root
