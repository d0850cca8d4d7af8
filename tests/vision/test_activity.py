"""The detection of active segments in scripted videos."""

import numpy as np
import pytest

from bgdebias.testing import FPS, paint_scene
from bgdebias.video import VideoReader, write_video
from bgdebias.vision.activity import ActivityParameters, detect_active_segments, measure_background_motion
from helpers.scenes import write_scripted_video


def get_boundary_seconds(segments):
    return [index / FPS for segment in segments for index in (segment.start, segment.stop)]


SCRIPTS_AND_BOUNDARIES = {
    "a trace counts only while it is new": ([("blank", 6), ("walk", 2), ("trace", 3)], [6, 8.75]),
    "an insect": ([("blank", 4), ("walk", 0.25), ("blank", 5)], []),
    "a short occlusion": ([("blank", 4), ("walk", 1), ("blank", 0.5), ("walk", 1), ("blank", 4)], [4, 6.5]),
    "a splash screen": ([("rest", 1), ("blank", 9)], []),
    "a trimmed clip": ([("fidget", 3)], [0, 3]),
    "a short empty clip": ([("blank", 3)], []),
}


@pytest.mark.parametrize("script, expected", SCRIPTS_AND_BOUNDARIES.values(), ids=SCRIPTS_AND_BOUNDARIES)
def test_detect_active_segments_finds_scripted_boundaries(tmp_path, script, expected):
    segments = detect_active_segments(write_scripted_video(tmp_path / "a.mp4", script))
    assert get_boundary_seconds(segments) == pytest.approx(expected, abs=0.3)


def test_detect_active_segments_spans_a_rest_across_blocks_and_holds_one_block(tmp_path, monkeypatch):
    script = [("blank", 3), ("walk", 2), ("rest", 20), ("climb", 2), ("blank", 3)]
    video = write_scripted_video(tmp_path / "a.mp4", script)
    frame_counts, get_frames_at = [], VideoReader.get_frames_at

    def record_frame_count(reader, indices, **options):
        frame_counts.append(len(indices))
        return get_frames_at(reader, indices, **options)

    monkeypatch.setattr(VideoReader, "get_frames_at", record_frame_count)
    segments = detect_active_segments(video, ActivityParameters(block_sample_count=32))
    assert get_boundary_seconds(segments) == pytest.approx([3, 27], abs=0.3)
    assert measure_background_motion(video, segments) == 0
    assert max(frame_counts) <= 32


def test_detect_active_segments_treats_a_panning_camera_as_active(tmp_path):
    scene = paint_scene(0, width=240)
    write_video(tmp_path / "a.mp4", np.stack([scene[:, left : left + 128] for left in range(9 * FPS)]), FPS)
    assert detect_active_segments(tmp_path / "a.mp4") == [range(9 * FPS)]
