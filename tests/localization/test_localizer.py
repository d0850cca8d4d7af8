import pickle

import cv2
import numpy as np
import pytest
from mmaction.registry import MODELS

from bgdebias.data import Clip, ClipTable
from bgdebias.localization import ActorLocalizer
from bgdebias.localization.key_frames import LOCALIZER_ENCODER
from bgdebias.testing import paint_scene
from bgdebias.video import write_video
from bgdebias.vision.detections import PRESENCE_THRESHOLD, ClipDetections

HEIGHT, WIDTH = 168, 224
ACTOR_CENTER = (150, 100)


def make_frame(center=None):
    frame = paint_scene(0, HEIGHT, WIDTH)
    if center:
        cv2.ellipse(frame, center, (24, 14), 0, 0, 360, (230, 200, 150), -1)
        cv2.circle(frame, (center[0] + 10, center[1] - 3), 5, (10, 10, 10), -1)
    return frame


def contains_actor(detection, center=ACTOR_CENTER):
    x, y, width, height = np.array(detection.box) * [WIDTH, HEIGHT, WIDTH, HEIGHT]
    return x < center[0] < x + width and y < center[1] < y + height and width < WIDTH / 2


@pytest.fixture(scope="module")
def localizer_encoder():
    return MODELS.build(LOCALIZER_ENCODER)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Bursts of one camera: a still actor, five empty ones, a corrupt file and a missing one."""
    directory = tmp_path_factory.mktemp("bursts")
    for index in range(6):
        frame = make_frame(ACTOR_CENTER if index == 0 else None) * (1 - index / 20)
        write_video(directory / f"{index}.mp4", np.stack([frame.astype(np.uint8)] * 3), 1)
    (directory / "6.mp4").write_bytes(b"not a video")
    return ClipTable(directory, [], [Clip(f"{index}.mp4") for index in range(8)])


def test_still_actor_is_found_and_unreadable_references_are_skipped(table, localizer_encoder):
    localizer = ActorLocalizer(table, localizer_encoder)
    (actor,) = localizer.locate(table.resolve_path("0.mp4")).actors
    assert contains_actor(actor)
    assert localizer.locate(table.resolve_path("1.mp4")) == ClipDetections(is_conclusive=True)

    with_actor, empty = (localizer.detect(table.resolve_path(name)) for name in ("0.mp4", "1.mp4"))
    assert with_actor.motion.max_score == 0
    assert empty.presence < PRESENCE_THRESHOLD < with_actor.presence


def test_pickled_localizer_without_cache_gives_the_same_result(table, localizer_encoder, monkeypatch):
    localizer, path = ActorLocalizer(table, localizer_encoder), table.resolve_path("0.mp4")
    expected = localizer.locate(path)
    monkeypatch.setenv("BGDEBIAS_CACHE", str(table.root_directory / "empty cache"))
    assert pickle.loads(pickle.dumps(localizer)).locate(path) == expected


def test_long_recording_is_its_own_reference(tmp_path, localizer_encoder):
    frames = [make_frame(ACTOR_CENTER if 30 <= second < 40 else None) for second in range(60)]
    write_video(tmp_path / "long.mp4", np.stack(frames), 1)
    localizer = ActorLocalizer(ClipTable(tmp_path, [], []), localizer_encoder)
    (actor,) = localizer.locate(str(tmp_path / "long.mp4"), range(34, 38)).actors
    assert (actor.frame_index, contains_actor(actor)) == (34, True)
    assert localizer.locate(str(tmp_path / "long.mp4"), range(4, 8)) == ClipDetections(is_conclusive=True)


def test_video_without_references_gets_its_motion_score_and_box(tmp_path):
    centers = [(40 + 5 * index, 100) for index in range(30)]
    write_video(tmp_path / "walk.mp4", np.stack([make_frame(center) for center in centers]), 10)
    localizer = ActorLocalizer(ClipTable(tmp_path, [], []))
    result = localizer.detect(str(tmp_path / "walk.mp4"))
    assert (result.has_references, result.presence) == (False, result.motion.max_score)
    (detection,) = result.detections
    assert contains_actor(detection, centers[detection.frame_index])
