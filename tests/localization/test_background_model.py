import numpy as np
import pytest

from bgdebias.localization.background_model import MIN_REFERENCE_COUNT, compute_distance_map, extract_detections
from bgdebias.vision.detections import PRESENCE_THRESHOLD

ROWS, COLUMNS, CHANNELS = 18, 24, 64
ACTOR_TOKEN = np.random.default_rng(99).normal(size=CHANNELS)


def make_tokens(seed, scene_seed=0, actor=None, shift=(0, 0)):
    """Make the noisy tokens of a scene that extends past the frame, with a 3 x 3 actor at `(row, column)`."""
    scene = np.random.default_rng([1, scene_seed]).normal(size=(ROWS + 8, COLUMNS + 8, CHANNELS))
    tokens = scene[4 + shift[0] :, 4 + shift[1] :][:ROWS, :COLUMNS].copy()
    if actor:
        tokens[actor[0] : actor[0] + 3, actor[1] : actor[1] + 3] = ACTOR_TOKEN
    return tokens + np.random.default_rng([2, seed]).normal(0, 0.2, tokens.shape)


def find_actor_centers(tokens, references):
    detections = extract_detections(compute_distance_map(tokens, references), frame_index=0)
    boxes = [detection.box for detection in detections if detection.confidence >= PRESENCE_THRESHOLD]
    return sorted((int((y + height / 2) * ROWS), int((x + width / 2) * COLUMNS)) for x, y, width, height in boxes)


def test_empty_scene_has_no_actor():
    assert find_actor_centers(make_tokens(0), [make_tokens(seed) for seed in range(1, 9)]) == []


def test_actor_is_found_although_every_reference_has_one():
    references = [make_tokens(seed, actor=(1 + 6 * (seed % 3), 2 * seed)) for seed in range(1, 9)]
    assert find_actor_centers(make_tokens(0, actor=(4, 20)), references) == [(5, 21)]
    assert find_actor_centers(make_tokens(0), references) == []


def test_each_of_two_actors_gets_a_detection():
    tokens = make_tokens(0, actor=(2, 2))
    tokens[12:15, 16:19] = ACTOR_TOKEN
    assert find_actor_centers(tokens, [make_tokens(seed) for seed in range(1, 9)]) == [(3, 3), (13, 17)]


@pytest.mark.parametrize("shift", [(3, 0), (0, -4), (-2, 3)])
def test_moved_camera_is_aligned(shift):
    references = [make_tokens(seed, shift=shift) for seed in range(1, 9)]
    assert find_actor_centers(make_tokens(0, actor=(8, 10)), references) == [(9, 11)]
    assert find_actor_centers(make_tokens(0), references) == []


def test_references_of_other_views_are_ignored():
    other_views = [make_tokens(seed, scene_seed=1) for seed in range(30)] + [make_tokens(0)[:10]]
    same_view = [make_tokens(seed) for seed in range(1, 1 + MIN_REFERENCE_COUNT)]
    tokens = make_tokens(0, actor=(8, 10))
    assert compute_distance_map(tokens, other_views + same_view[1:]) is None
    assert find_actor_centers(tokens, other_views + same_view) == [(9, 11)]


def test_identical_frames_give_no_confidence():
    detections = extract_detections(compute_distance_map(make_tokens(0), [make_tokens(0)] * 5), frame_index=0)
    assert max((detection.confidence for detection in detections), default=0) == 0
