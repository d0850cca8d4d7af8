"""Files in MegaDetector's format, and videos of an actor that keeps still."""

import json

import numpy as np

from bgdebias.testing import FPS, paint_scene
from helpers.scenes import save_video

CATEGORIES = {"1": "animal", "2": "person", "3": "vehicle"}
# The box of the actor of `make_still_actor_frames`, as fractions of the frame.
STILL_ACTOR_BOX = (0.25, 0.5, 0.125, 0.25)
STILL_ACTOR_RGB = (255, 0, 0)


def make_box(frame_number=0, conf=0.9, category="1", bbox=STILL_ACTOR_BOX):
    box = dict(category=category, conf=conf, bbox=list(bbox))
    return box if frame_number is None else dict(box, frame_number=frame_number)


def make_entry(file, boxes=(), frames_processed=(0,)):
    entry = dict(file=str(file), frame_rate=FPS, detections=list(boxes))
    return entry if frames_processed is None else dict(entry, frames_processed=list(frames_processed))


def write_detections(path, entries, info=None, categories=CATEGORIES):
    content = dict(info=info or dict(format_version="1.6"), detection_categories=categories, images=list(entries))
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(content, indent=1), encoding="utf-8")
    return path


def make_still_actor_frames(frame_count, camera=0):
    """Return frames with a motionless red actor in `STILL_ACTOR_BOX`, and its mask `[H, W]`."""
    scene = paint_scene(camera) // 2
    x, y, width, height = np.multiply(STILL_ACTOR_BOX, 2 * scene.shape[1::-1]).round().astype(int)
    mask = np.zeros(scene.shape[:2], bool)
    mask[y : y + height, x : x + width] = True
    scene[mask] = STILL_ACTOR_RGB
    return np.repeat(scene[None], frame_count, axis=0), mask


def write_still_actor_video(path, frame_count=2 * FPS, camera=0):
    """Write `make_still_actor_frames`, and return an entry that has its box in every tenth frame."""
    save_video(path, make_still_actor_frames(frame_count, camera)[0])
    frame_numbers = range(0, frame_count, 10)
    return make_entry(path, map(make_box, frame_numbers), frame_numbers)


def find_red_pixels(images):
    return (images[..., 0] > 180) & (images[..., 1] < 80) & (images[..., 2] < 80)
