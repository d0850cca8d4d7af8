"""Finding the actor in a clip, moving or still: by the camera's other clips, or from a MegaDetector file."""

from ..data import ClipTable
from ..models import HubEncoder
from ..utils.files import StrPath
from .detection_file import DetectionFile
from .localizer import ActorLocalizer, Localizer, VideoDetections

__all__ = ["ActorLocalizer", "DetectionFile", "Localizer", "VideoDetections", "make_localizer"]


def make_localizer(
    table: ClipTable, detections_path: StrPath | None = None, encoder: HubEncoder | None = None
) -> Localizer:
    """Return the localizer for the videos of `table`.

    Args:
        detections_path: A file in MegaDetector's format, whose boxes replace the background model.
        encoder: As for `ActorLocalizer`.
    """
    return ActorLocalizer(table, encoder) if detections_path is None else DetectionFile(detections_path, table)
