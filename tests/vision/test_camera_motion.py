"""Camera motion estimation in a scene without texture, where only the actor has points that can be tracked."""

import numpy as np

from bgdebias.data.synthetic import paint_ball_scene, render_ball_clip
from bgdebias.vision.camera_motion import estimate_camera_motion, is_camera_fixed


def test_estimate_camera_motion_ignores_an_actor_in_an_untextured_scene():
    rng = np.random.default_rng(0)
    for label in [0, 1, 2, 3] * 3:
        frames = render_ball_clip([label], paint_ball_scene(label, rng), rng, frame_count=16)
        assert is_camera_fixed(estimate_camera_motion(frames))
