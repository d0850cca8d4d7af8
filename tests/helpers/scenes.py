"""Synthetic frames of a fixed camera, the artifacts of its startup, and videos that follow a script of behaviors."""

import cv2
import numpy as np

from bgdebias.testing import FPS, MOTION_DIRECTIONS, paint_scene
from bgdebias.video import write_video


def make_static_frames(seconds):
    return np.repeat(paint_scene(3)[None], seconds * FPS, axis=0)


def add_moving_square(frames, start):
    """Move a bright square to the right for 2 s from frame `start`, in place."""
    for step, frame in enumerate(frames[start : start + 2 * FPS]):
        frame[40:50, 20 + 3 * step : 30 + 3 * step] = 240
    return frames


def save_video(path, frames, fps=FPS):
    write_video(path, frames, fps, options={"preset": "ultrafast", "crf": "15"})
    return path


def apply_gains(frames, gains):
    """Multiply each of the first frames by its gain, which is a scalar or has a value for each channel."""
    frames = frames.copy()
    for index, gain in enumerate(gains):
        frames[index] = np.clip(frames[index].astype(float) * gain, 0, 255)
    return frames


def add_infrared_switch(frames):
    illumination = np.linspace(0.7, 1.2, frames.shape[2])[:, None]
    infrared = np.clip(frames @ [[0.6], [0.3], [0.1]] * illumination, 0, 255).astype(np.uint8).repeat(3, axis=3)
    return np.concatenate([frames[: FPS // 2], infrared[FPS // 2 :]])


def add_splash_screen(frames):
    frames = frames.copy()
    for frame in frames[: FPS // 2]:
        cv2.putText(frame, "01-05-2024", (20, 68), cv2.FONT_HERSHEY_SIMPLEX, 0.45, (255, 255, 255))
    return frames


def add_timestamp(frames):
    frames = frames.copy()
    for index, frame in enumerate(frames):
        minutes, seconds = divmod(598 + index // FPS, 60)
        frame[-11:, 70:] = 0
        cv2.putText(frame, f"{minutes:02}:{seconds:02}", (80, 94), cv2.FONT_HERSHEY_SIMPLEX, 0.35, (255, 255, 255))
    return frames


STARTUP_EFFECTS = {
    "exposure rises": lambda frames: apply_gains(frames, np.linspace(0.3, 1, FPS)),
    "exposure falls from clipping": lambda frames: apply_gains(frames, np.linspace(2.5, 1, FPS)),
    "white balance settles": lambda frames: apply_gains(frames, np.linspace([1.5, 1, 0.5], 1, FPS)),
    "infrared switch": add_infrared_switch,
    "splash screen": add_splash_screen,
    "dark first frames": lambda frames: apply_gains(frames, [0, 0, 0, 0.03]),
    "flash": lambda frames: apply_gains(frames, [1, 1, 3, 50, 3]),
    "timestamp": add_timestamp,
}


def write_scripted_video(path, script, camera=0, wind=True, start_position=(40, 68)):
    """Write a video of a disc that performs `script`, a list of (behavior, seconds).

    The behaviors are those of `MOTION_DIRECTIONS`, "fidget", "rest", "blank" (no disc) and "trace" (a small mark in
    place of the disc). Each starts where the previous one ended.
    """
    scene, rng = paint_scene(camera), np.random.default_rng(camera)
    position, frames = np.array(start_position, float), []
    for behavior, seconds in script:
        for step in range(round(seconds * FPS)):
            frame = scene + rng.integers(0, 4, (*scene.shape[:2], 1), np.uint8)
            if wind:
                frame[:12, :32] = np.roll(frame[:12, :32], len(frames) * 7 % 5, axis=1)
            if behavior in MOTION_DIRECTIONS:
                position += np.multiply(MOTION_DIRECTIONS[behavior], 1.6)
            if behavior == "fidget":
                position[0] += 3 if step % 6 < 3 else -3
            if behavior == "trace":
                frame[70:73, 30:36] = 255
            elif behavior != "blank":
                cv2.circle(frame, position.round().astype(int).tolist(), 8, (250, 240, 230), -1)
                cv2.circle(frame, position.round().astype(int).tolist(), 3, (20, 20, 20), -1)
            frames.append(frame)
    write_video(path, np.stack(frames), FPS, options={"preset": "ultrafast", "g": str(FPS)})
    return path


def write_training_clip(tmp_path_factory, behavior, camera):
    """Write a 2 s clip once per test run, so that all models that are fitted on it share its cached features."""
    path = tmp_path_factory.getbasetemp() / "training clips" / f"{behavior}{camera}.mp4"
    return path if path.exists() else write_scripted_video(path, [(behavior, 2)], camera)
