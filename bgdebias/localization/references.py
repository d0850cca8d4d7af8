"""Choosing the videos that may serve as a video's references: its neighbors in time at the same camera."""

import os
from collections import defaultdict
from pathlib import PurePath

from ..data import Clip, ClipTable
from ..data.names import normalize_class_name, normalize_site_name

# The number of candidates of a video. A fixed number keeps the work linear in the number of videos, and a new memory
# card then changes the results of only the last few videos before it.
NEIGHBOR_COUNT = 48


class ReferenceIndex:
    """The videos of each camera, in the order of recording. Videos without a camera count as one camera.

    The order of the table's rows, its labels and its intervals have no effect.

    Example:
        >>> from pathlib import Path
        >>> clips = [Clip("/a.mp4", site="north"), Clip("/b.mp4", site="south"), Clip("/c.mp4", site="North")]
        >>> [Path(path).name for path in ReferenceIndex(ClipTable(Path(), [], clips)).get_neighbors("/a.mp4")]
        ['c.mp4']
    """

    def __init__(self, table: ClipTable) -> None:
        clips_by_path = {os.path.abspath(table.get_video_path(clip)): clip for clip in table.clips}  # noqa: PTH100
        class_names = set(map(normalize_class_name, table.classes))
        paths_by_camera = defaultdict(list)
        for path, clip in sorted(clips_by_path.items(), key=lambda item: _get_sort_key(item[0], item[1], class_names)):
            camera = normalize_site_name(clip.group_name), normalize_site_name(clip.camera or clip.group_name)
            paths_by_camera[camera].append(path)
        self._positions = {
            path: (paths, index) for paths in paths_by_camera.values() for index, path in enumerate(paths)
        }

    def get_neighbors(self, path: str) -> list[str]:
        """Return the absolute paths of up to `NEIGHBOR_COUNT` videos around `path`, or none if it is not indexed."""
        paths, index = self._positions.get(os.path.abspath(path), ([], 0))  # noqa: PTH100  (It must not follow links.)
        start = max(0, min(index - NEIGHBOR_COUNT // 2, len(paths) - NEIGHBOR_COUNT - 1))
        return paths[start:index] + paths[index + 1 : start + NEIGHBOR_COUNT + 1]


def _get_sort_key(path: str, clip: Clip, class_names: set[str]) -> tuple[str, list[str], str]:
    """Sort by time and then by path. Class directories are skipped, since they would group the videos by label."""
    return clip.time, [part for part in PurePath(path).parts if normalize_class_name(part) not in class_names], path
