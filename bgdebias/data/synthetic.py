"""Synthetic clips for `demo` and `practice`.

Forest clips show a drawn animal and resemble camera-trap footage. Ball clips have a planted scene bias: the ball's
direction defines the class, and the scene's color predicts it. Positions are `(x, y)` in pixels, and colors are RGB.

Shapes: T frames, H rows, W columns.
"""

import colorsys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from ..utils.files import write_text
from ..video import write_video
from .clips import Clip, ClipTable
from .readers.pair_tables import write_table

FOREST_WIDTH_PX, FOREST_HEIGHT_PX = 320, 180
FOREST_FPS = 10
# The duration of a forest clip, and of the animal's appearance in it.
CLIP_SECONDS, ACTION_SECONDS = 10, 4
BEHAVIORS = ("walk", "hop", "climb")
# The row at which the ground begins.
HORIZON_Y_PX = 105
# The column of the trunk that the animal climbs.
TREE_X_PX = 215
BODY_HALF_LENGTH_PX = 15
# The number of strides or hops within `ACTION_SECONDS`.
STRIDE_COUNT, HOP_COUNT = 7, 4
# The probability that the foliage sways in a clip.
WIND_PROBABILITY = 0.25
# The rows and columns that sway in the wind.
FOLIAGE_REGION = np.s_[:22, :70]
# The number of fractional bits in OpenCV's drawing coordinates.
SUBPIXEL_BITS = 4

# The direction of the ball in each class.
DIRECTIONS = {"left": (-1, 0), "right": (1, 0), "up": (0, -1), "down": (0, 1)}
# The color of each class's landmark, in the order of `DIRECTIONS`.
LANDMARK_COLORS = ((230, 40, 40), (40, 200, 40), (50, 80, 255), (230, 200, 0))
LANDMARK_SIZE_PX = 10
BALL_SCENE_SIZE_PX = 32
BALL_RADIUS_PX = 6
# The distance that the ball moves per frame.
BALL_SPEED_PX = 1.25
# The x264 options of ball clips.
ENCODER_OPTIONS = {"crf": "15", "preset": "ultrafast"}


class Pose(NamedTuple):
    """The animal's pose in one frame.

    Attributes:
        center: The position of its body.
        forward: The unit vector along which it faces.
        swing: The phase of its legs, from -1 to 1.
    """

    center: np.ndarray
    forward: np.ndarray
    swing: float


def paint_forest_scene(rng: np.random.Generator) -> np.ndarray:
    """Paint the background of one camera, uint8 `[FOREST_HEIGHT_PX, FOREST_WIDTH_PX, 3]`."""
    foliage = rng.uniform((45, 80, 35), (100, 135, 85))
    soil = rng.uniform((100, 78, 50), (125, 92, 65))
    scene = np.empty((FOREST_HEIGHT_PX, FOREST_WIDTH_PX, 3))
    scene[:HORIZON_Y_PX], scene[HORIZON_Y_PX:] = foliage, soil
    for x in rng.integers(FOREST_WIDTH_PX, size=6).tolist():
        base_y = HORIZON_Y_PX + int(rng.integers(25))
        lean, thickness = int(rng.integers(-12, 13)), int(rng.integers(5, 15))
        cv2.line(scene, (x, base_y), (x + lean, -10), (soil * rng.uniform(0.4, 0.8)).tolist(), thickness)
    cv2.line(scene, (TREE_X_PX, HORIZON_Y_PX + 40), (TREE_X_PX, -10), (soil * 0.6).tolist(), 16)
    for x, y in rng.integers((0, -10), (FOREST_WIDTH_PX, 35), (90, 2)).tolist():
        cv2.ellipse(scene, (x, y), (9, 4), rng.uniform(0, 180), 0, 360, (foliage * rng.uniform(0.6, 1.5)).tolist(), -1)
    shading = cv2.resize(
        rng.normal(1, 0.13, (9, 16)), (FOREST_WIDTH_PX, FOREST_HEIGHT_PX), interpolation=cv2.INTER_CUBIC
    )
    grain = cv2.blur(rng.normal(1, 0.18, (FOREST_HEIGHT_PX, FOREST_WIDTH_PX)), (2, 2))
    return (cv2.blur(scene, (2, 2)) * (shading * grain)[..., None]).clip(0, 240).astype(np.uint8)


def render_forest_clip(scene: np.ndarray, label: str, rng: np.random.Generator, is_night: bool = False) -> np.ndarray:
    """Render a clip of `scene`, with an animal if `label` is one of `BEHAVIORS`.

    Returns:
        uint8 `[T, FOREST_HEIGHT_PX, FOREST_WIDTH_PX, 3]`, in gray if `is_night`.

    Example:
        >>> rng = np.random.default_rng(0)
        >>> render_forest_clip(paint_forest_scene(rng), "hop", rng).shape
        (100, 180, 320, 3)
    """
    frames = np.repeat(scene[None], CLIP_SECONDS * FOREST_FPS, axis=0)
    if rng.random() < WIND_PROBABILITY:
        for frame_index, frame in enumerate(frames):
            frame[FOLIAGE_REGION] = np.roll(scene[FOLIAGE_REGION], round(1.4 * np.sin(frame_index)), axis=1)
    if label in BEHAVIORS:
        start_index = int(rng.integers(FOREST_FPS, (CLIP_SECONDS - ACTION_SECONDS - 1) * FOREST_FPS))
        fur_color = np.array([230, 185, 135]) * rng.uniform(0.85, 1.05)
        for frame, pose in zip(frames[start_index:], _iter_poses(label, rng), strict=False):
            _draw_animal(frame, pose, fur_color)
    if is_night:  # The green channel serves as the gray level.
        frames = np.repeat(frames[..., 1:2], 3, axis=3)
    noise = rng.integers(0, 4, (8, FOREST_HEIGHT_PX, FOREST_WIDTH_PX, 1), np.uint8).repeat(3, axis=3)
    frames += noise[rng.integers(len(noise), size=len(frames))]
    return frames


def _iter_poses(behavior: str, rng: np.random.Generator) -> Iterator[Pose]:
    """Yield the animal's pose in each frame of its action."""
    midpoint = rng.uniform((0.35 * FOREST_WIDTH_PX, HORIZON_Y_PX + 15), (0.65 * FOREST_WIDTH_PX, FOREST_HEIGHT_PX - 30))
    forward = np.array([rng.choice([-1, 1]), 0])
    distance = rng.uniform(120, 170)
    if behavior == "climb":
        midpoint = np.array([TREE_X_PX - BODY_HALF_LENGTH_PX - 4, FOREST_HEIGHT_PX / 2])
        forward, distance = np.array([0, -1]), distance / 2
    for progress in np.linspace(0, 1, ACTION_SECONDS * FOREST_FPS):
        center = midpoint + forward * distance * (progress - 0.5)
        if behavior == "hop":
            lift = abs(np.sin(np.pi * HOP_COUNT * progress))
            yield Pose(center - (0, 22 * lift), forward, lift)
        else:
            yield Pose(center, forward, np.sin(2 * np.pi * STRIDE_COUNT * progress))


def _draw_animal(frame: np.ndarray, pose: Pose, fur_color: np.ndarray) -> None:
    down = np.array([0, 1]) if pose.forward[0] else np.array([1, 0])  # From the back toward the feet.

    def draw_stroke(start: tuple[float, float], end: tuple[float, float], thickness: int, shade: float = 1) -> None:
        """Draw a line. Its ends are offsets forward and down from the body's center, in body half-lengths."""
        ends = [
            pose.center + BODY_HALF_LENGTH_PX * (along * pose.forward + across * down) for along, across in (start, end)
        ]
        first, last = np.rint(np.array(ends) * 2**SUBPIXEL_BITS).astype(int).tolist()
        cv2.line(frame, first, last, (fur_color * shade).tolist(), thickness, cv2.LINE_AA, SUBPIXEL_BITS)

    for hip in (-0.6, 0.6):
        draw_stroke((hip, 0), (hip - 0.35 * pose.swing, 1), 2, shade=0.75)  # the far leg
        draw_stroke((hip, 0), (hip + 0.35 * pose.swing, 1), 2)
    draw_stroke((-0.8, -0.1), (-1.4, -0.5), 2)  # tail
    draw_stroke((-0.55, 0), (0.55, 0), 11)  # body
    draw_stroke((0.6, -0.1), (1, -0.6), 5)  # neck
    draw_stroke((1, -0.65), (1.4, -0.5), 5)  # head
    draw_stroke((0.95, -0.7), (0.85, -1.1), 2, shade=0.75)  # ear
    draw_stroke((1.15, -0.68), (1.15, -0.68), 1, shade=0.1)  # eye


def paint_ball_scene(scene_class: int, rng: np.random.Generator) -> np.ndarray:
    """Paint a textured square scene, uint8 `[H, W, 3]`, whose hue lies in the range of class `scene_class`."""
    hue = (scene_class + 0.5 + rng.uniform(-0.4, 0.4)) / len(DIRECTIONS)
    color = np.array(colorsys.hsv_to_rgb(hue, rng.uniform(0.3, 0.9), rng.uniform(0.4, 0.7)))
    texture = cv2.resize(
        rng.normal(1, 0.12, (6, 6)), (BALL_SCENE_SIZE_PX, BALL_SCENE_SIZE_PX), interpolation=cv2.INTER_CUBIC
    )
    return (255 * color * texture[..., None]).clip(0, 255).astype(np.uint8)


def render_ball_clip(
    labels: Sequence[int], scene: np.ndarray, rng: np.random.Generator, frame_count: int
) -> np.ndarray:
    """Render one moving ball per label, uint8 `[frame_count, H, W, 3]`.

    A ball wraps around the edges, so that no single frame reveals its direction.
    """
    ball = cv2.circle(
        np.zeros((BALL_SCENE_SIZE_PX, BALL_SCENE_SIZE_PX), np.uint8),
        (BALL_RADIUS_PX, BALL_RADIUS_PX),
        BALL_RADIUS_PX,
        1,
        cv2.FILLED,
    ).astype(bool)
    frames = np.repeat(scene[None], frame_count, axis=0)
    for label in labels:
        start, step = (
            rng.integers(BALL_SCENE_SIZE_PX, size=2),
            BALL_SPEED_PX * np.array(list(DIRECTIONS.values())[label]),
        )
        for frame_index, frame in enumerate(frames):
            frame[np.roll(ball, (start + frame_index * step).astype(int), axis=(1, 0))] = 255
    return frames


def write_motion_clips(output_directory: Path, clips_per_class: Mapping[str, int], seed: int) -> None:
    """Write `classes.txt`, and the ball clips and the annotation list `SPLIT.txt` of each split.

    Each class has its own scene hue, except in the split "swapped", where it gets those of the other classes.

    Args:
        clips_per_class: The clip count of each class, by split name.
    """
    rng = np.random.default_rng(seed)
    write_text(output_directory / "classes.txt", "".join(f"{name}\n" for name in DIRECTIONS))
    for split, count in clips_per_class.items():
        lines = []
        for label, direction in enumerate(DIRECTIONS):
            for index in range(count):
                scene_class = (
                    (label + 1 + index % (len(DIRECTIONS) - 1)) % len(DIRECTIONS) if split == "swapped" else label
                )
                name = f"{split}/{direction}_{index:03}.mp4"
                # With 24 frames, the temporal median does not contain the ball.
                frames = render_ball_clip([label], paint_ball_scene(scene_class, rng), rng, frame_count=24)
                write_video(output_directory / name, frames, options=ENCODER_OPTIONS)
                lines.append(f"{name} {label}\n")
        write_text(output_directory / f"{split}.txt", "".join(lines))


def write_planted_pairs(output_directory: Path, cameras: int, clips_per_camera: int, seed: int) -> None:
    """Write multi-label foreground/background pairs with a planted shortcut.

    A landmark is a static square in the color of one class. Each camera has a blank clip and one or two landmarks in
    view; the illumination varies by clip. At a familiar camera, which occurs in training, the labels equal the
    landmarks' classes. At a new camera, which occurs only in the test, they are random.

    `familiar.csv` and `new.csv` share their training rows and test on those two kinds of camera. `landmarks.csv` is
    `new.csv` with the landmarks as labels, which measures whether a model follows the shortcut.

    Args:
        cameras: The number of familiar cameras, and also of new ones.
        clips_per_camera: The training clips of each familiar camera. Every camera has half as many test clips.
    """
    rng = np.random.default_rng(seed)

    def sample_labels() -> tuple[int, ...]:
        return tuple(sorted(rng.choice(len(DIRECTIONS), rng.integers(1, 3), replace=False).tolist()))

    def write_ball_clip(name: str, labels: Sequence[int], scene: np.ndarray) -> str:
        lit_scene = (scene * rng.uniform(0.85, 1.15) + rng.normal(0, 4, scene.shape)).clip(0, 255).astype(np.uint8)
        frames = render_ball_clip(labels, lit_scene, rng, frame_count=16)
        write_video(output_directory / name, frames, options=ENCODER_OPTIONS)
        return name

    tables: dict[str, list[Clip]] = {"familiar": [], "new": [], "landmarks": []}
    for camera_index in range(2 * cameras):
        camera, is_familiar, landmarks = f"camera_{camera_index}", camera_index < cameras, sample_labels()
        scene = paint_ball_scene(int(rng.integers(len(DIRECTIONS))), rng) // 2 + 40
        for label, quadrant in zip(landmarks, rng.permutation(4), strict=False):
            offset = rng.integers(BALL_SCENE_SIZE_PX // 2 - LANDMARK_SIZE_PX, size=2)
            top, left = np.array(divmod(quadrant, 2)) * BALL_SCENE_SIZE_PX // 2 + offset
            scene[top : top + LANDMARK_SIZE_PX, left : left + LANDMARK_SIZE_PX] = LANDMARK_COLORS[label]
        background_path = write_ball_clip(f"{camera}/empty.mp4", (), scene)
        splits = ["train"] * clips_per_camera * is_familiar + ["test"] * max(clips_per_camera // 2, 1)
        test_table_names = ["familiar"] if is_familiar else ["new", "landmarks"]
        for index, split in enumerate(splits):
            labels = landmarks if is_familiar else sample_labels()
            path = write_ball_clip(f"{camera}/{index}.mp4", labels, scene)
            pair = Clip(path, labels, camera=camera, background=background_path, split=split)
            for name in tables if split == "train" else test_table_names:
                tables[name].append(pair._replace(labels=landmarks) if name == "landmarks" else pair)
    for name, pairs in tables.items():
        write_table(output_directory / f"{name}.csv", ClipTable(output_directory, list(DIRECTIONS), pairs))
