"""Detections for the data loaders of the incremental loops, which are computed before the workers read any clip.

The localizer's encoder belongs to the model and may be on a GPU, so it cannot run in a forked worker. Every worker
would also encode the same references.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from mmengine.dist import all_gather_object, get_dist_info

from ..data import Clip, ClipTable, convert_interval_to_frames
from ..errors import VideoError
from ..inference import ClipReader, get_localizer_encoder, get_reader_thread_count
from ..localization import Localizer, make_localizer
from ..utils.parallel import map_in_threads, track_progress
from ..vision.detections import ClipDetections

ClipKey = tuple[str, range | None]  # The arguments of `Localizer.locate`.


class PrecomputedLocalizer:
    """A `Localizer` that looks its results up in `detections`, and reads no file."""

    def __init__(self) -> None:
        self.detections: dict[ClipKey, ClipDetections] = {}

    def add_clips(self, localizer: Localizer, table: ClipTable) -> None:
        """Store the results of `localizer` for the clips of `table`. All ranks must call it, and share the work.

        Raises:
            VideoError: A clip cannot be read.
        """

        def locate_clip(clip: Clip) -> tuple[ClipKey, ClipDetections]:
            path = table.get_video_path(clip)
            window = convert_interval_to_frames(path, clip.interval)
            return (path, window), localizer.locate(path, window)

        rank, world_size = get_dist_info()
        # Consecutive clips tend to share their references, so each rank takes a contiguous slice.
        clips = table.clips[len(table.clips) * rank // world_size : len(table.clips) * (rank + 1) // world_size]
        results = map_in_threads(locate_clip, clips, get_reader_thread_count())
        for rank_results in all_gather_object(list(track_progress(results, "Finding actors", len(clips)))):
            for result in rank_results:
                if isinstance(result, VideoError):
                    raise result
                self.detections.update([result])

    def locate(self, path: str, window: range | None = None) -> ClipDetections:
        return self.detections[path, window]

    def get_reference_paths(self, path: str) -> list[str]:
        return []


def make_loader_reader(
    steps: Sequence[Mapping[str, Any]],
    model: Any,
    reference_table: ClipTable,
    clips: Sequence[Clip],
    caches_features: bool = True,
) -> ClipReader:
    """Build a `ClipReader` for a data loader over `clips`, which holds their detections if `steps` use any.

    Args:
        reference_table: The clips that supply references. It includes `clips`.
    """
    precomputed = PrecomputedLocalizer()
    reader = ClipReader(steps, model if caches_features else None, localizer=precomputed)
    if reader.uses_detections:
        localizer = make_localizer(reference_table, encoder=get_localizer_encoder(model))
        precomputed.add_clips(localizer, reference_table.replace_clips(clips))
    return reader
