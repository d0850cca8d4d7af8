"""The detections that the incremental loops compute before their data loaders start."""

from pathlib import Path
from types import SimpleNamespace

import pytest

from bgdebias import VideoError
from bgdebias.data import Clip, ClipTable
from bgdebias.incremental import detections
from bgdebias.incremental.detections import PrecomputedLocalizer

TABLE = ClipTable(Path("videos"), [], [Clip(f"{index}.mp4") for index in range(4)])


@pytest.mark.parametrize("world_size", [1, 3, 5])
def test_ranks_locate_each_clip_once_and_share_results(world_size, monkeypatch):
    """The ranks run in turn, so only the last one gathers all results."""
    located_paths, results_by_rank = [], []
    localizer = SimpleNamespace(locate=lambda path, window: located_paths.append(path) or f"boxes of {path}")
    monkeypatch.setattr(detections, "all_gather_object", lambda part: results_by_rank.append(part) or results_by_rank)
    monkeypatch.setattr(detections, "get_dist_info", lambda: (len(results_by_rank), world_size))
    for _ in range(world_size):
        precomputed = PrecomputedLocalizer()
        precomputed.add_clips(localizer, TABLE)
    paths = list(map(TABLE.get_video_path, TABLE.clips))
    assert sorted(located_paths) == paths
    assert [precomputed.locate(path) for path in paths] == [f"boxes of {path}" for path in paths]


def test_unreadable_clip_raises_video_error():
    def reject_video(path, window):
        raise VideoError(f"{path}: the file is empty")

    with pytest.raises(VideoError, match=r"0\.mp4: the file is empty"):
        PrecomputedLocalizer().add_clips(SimpleNamespace(locate=reject_video), TABLE)
