"""`Detection`: a box around an actor in one frame, from the camera's background model or from MegaDetector."""

from typing import Any, NamedTuple

# A detection with at least this confidence is an actor.
PRESENCE_THRESHOLD = 0.5
# MegaDetector's ID of the category "animal".
ANIMAL_CATEGORY = "1"
# A clip with at most this many frames is a burst of photographs, of which the first shows what triggered the camera.
MAX_BURST_FRAMES = 15


class Detection(NamedTuple):
    """A box around an actor in one frame.

    Attributes:
        frame_index: Counted from the first frame of the video.
        box: `(x, y, width, height)`, as fractions of the frame in display orientation.
        confidence: From 0 to 1.
        category: MegaDetector's category ID.
        contour: A coarse polygon around the actor, as `(x, y)` fractions of the frame. It is empty for a plain box.
    """

    frame_index: int
    box: tuple[float, float, float, float]
    confidence: float
    category: str = ANIMAL_CATEGORY
    contour: tuple[tuple[float, float], ...] = ()

    @classmethod
    def from_json(cls, fields: list[Any]) -> "Detection":
        """Restore a detection whose tuples JSON has turned into lists."""
        frame_index, box, confidence, category, contour = fields
        return cls(frame_index, tuple(box), confidence, category, tuple(map(tuple, contour)))


class ClipDetections(NamedTuple):
    """The actors of one clip, apart from what its own motion shows. Its `repr` is part of cache keys.

    Attributes:
        actors: The detections that count as actors, in a few frames of the clip.
        is_conclusive: Whether empty `actors` mean that no motionless actor is there. False for a clip without
            references.
        is_external: Whether the boxes come from a detector's file. Motion outside them is then not an actor.
    """

    actors: tuple[Detection, ...] = ()
    is_conclusive: bool = False
    is_external: bool = False
