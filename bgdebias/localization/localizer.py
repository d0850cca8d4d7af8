"""`ActorLocalizer`: finds actors, moving or still, by comparing a clip with the other clips of its camera."""

import contextlib
import copy
import functools
import hashlib
import math
import os
import threading
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
from mmaction.registry import MODELS, TASK_UTILS

from ..data import ClipTable
from ..errors import VideoError
from ..models import HubEncoder
from ..video.disk_cache import JSON_CODEC, disk_cached
from ..video.reader import VideoReader, cache_decoded_frames, read_sampling_times, sample_uniform_indices
from ..vision.detections import PRESENCE_THRESHOLD, ClipDetections, Detection
from ..vision.detections_to_masks import detect_moving_actor
from ..vision.frame_differencing import MotionScores, compute_motion_scores
from .background_model import MAX_REFERENCE_COUNT, MIN_REFERENCE_COUNT, compute_distance_map, extract_detections
from .key_frames import LOCALIZER_ENCODER, encode_frame, select_key_frame
from .references import NEIGHBOR_COUNT, ReferenceIndex

# The number of frames whose tokens stay in memory, at 166 kB each.
MEMORY_CACHE_FRAME_COUNT = 8 * NEIGHBOR_COUNT
# A recording's own references lie at least this far from each other, and from the clip.
OWN_REFERENCE_GAP_SECONDS = 5
# The odds of an actor are those of the background model, times the square root of the odds of motion. Each is bounded
# from below, so that a clear result of either cue outweighs the absence of the other.
MIN_CUE_ODDS = 0.25
MAX_CUE_ODDS = 1000


class Localizer(Protocol):
    """A source of detections: `ActorLocalizer` or `DetectionFile`."""

    def locate(self, path: str, window: range | None = None) -> ClipDetections:
        """Find the actors in the frames `window` of a video, or in all of it."""

    def get_reference_paths(self, path: str) -> list[str]:
        """Return the other files that the result for `path` depends on."""


class VideoDetections(NamedTuple):
    """The result of `ActorLocalizer.detect`.

    Attributes:
        presence: From 0 to 1. From `PRESENCE_THRESHOLD` on, an actor is taken to be there.
        detections: The most confident first. Its confidence is `presence`.
        frame_indices: The frames that the detections can refer to.
        has_references: Whether there was a background model. If not, `presence` is the motion score.
    """

    presence: float
    detections: tuple[Detection, ...]
    frame_indices: tuple[int, ...]
    motion: MotionScores
    has_references: bool


@TASK_UTILS.register_module()
class ActorLocalizer:
    """Finds what is in a clip's key frame, and not in those of the camera's other clips. It needs no labels.

    If too few of those clips show the same view, other parts of the clip's own recording serve as references too. The
    work is done on demand, and cached on disk. It runs on the CPU, so that the boxes do not depend on the device.

    Args:
        table: The videos that may be references. In training, it must hold the training clips only.
        encoder: Built from `LOCALIZER_ENCODER`. By default it is downloaded when a clip first has references.

    Example:
        >>> from pathlib import Path
        >>> ActorLocalizer(ClipTable(Path(), [], [])).locate("clip.mp4")
        ClipDetections(actors=(), is_conclusive=False, is_external=False)
    """

    def __init__(self, table: ClipTable, encoder: HubEncoder | None = None) -> None:
        self.index = ReferenceIndex(table)
        is_on_cpu = encoder is None or encoder.input_statistics.device.type == "cpu"
        self.encoder = encoder if is_on_cpu else copy.deepcopy(encoder).cpu()  # type: ignore[union-attr]
        self._token_stores: dict[int, _TokenStore] = {}

    def __getstate__(self) -> dict[str, Any]:
        return dict(vars(self), _token_stores={})

    def get_reference_paths(self, path: str) -> list[str]:
        return self.index.get_neighbors(path)

    def locate(self, path: str, window: range | None = None) -> ClipDetections:
        detections = self._compare_with_references(path, window)
        if detections is None:
            return ClipDetections()
        return ClipDetections(tuple(d for d in detections if d.confidence >= PRESENCE_THRESHOLD), is_conclusive=True)

    def detect(self, path: str) -> VideoDetections:
        """Combine the background model with the motion in a whole video.

        Raises:
            VideoError: The video cannot be read.
        """
        motion = compute_motion_scores(path)
        candidates = self._compare_with_references(path, window=None)
        detections = list(candidates or ())
        confidence = detections[0].confidence if detections else 0
        presence = motion.max_score if candidates is None else combine_cues(confidence, motion.max_score)
        if confidence < PRESENCE_THRESHOLD <= presence:
            detections = detect_moving_actor(path) + detections
            detections = detections or [Detection(0, (0, 0, 1, 1), presence)]  # Something moves, but it has no outline.
        detections = [
            detection._replace(confidence=round(min(presence, detection.confidence) if rank else presence, 4))
            for rank, detection in enumerate(detections)
        ]
        frame_indices = tuple(sorted({detection.frame_index for detection in detections})) or (0,)
        return VideoDetections(presence, tuple(detections), frame_indices, motion, candidates is not None)

    def _compare_with_references(self, path: str, window: range | None) -> list[Detection] | None:
        """Return the detections in the clip's key frame, the most confident first, or None if it has no references."""
        window = window or range(VideoReader(path).metadata.frame_count)
        neighbors = [neighbor for neighbor in self.index.get_neighbors(path) if os.path.exists(neighbor)]  # noqa: PTH110
        own_indices = select_own_references(path, window)
        if len(neighbors) + len(own_indices) < MIN_REFERENCE_COUNT:
            return None
        # A forked worker gets a store of its own, because it cannot use its parent's locks and ONNX session.
        store = self._token_stores.setdefault(os.getpid(), _TokenStore(self.encoder))
        rows = _detect_actors(os.path.abspath(path), neighbors, window, own_indices, store, store.encoder_key)  # noqa: PTH100
        return None if rows is None else list(map(Detection.from_json, rows))


def combine_cues(confidence: float, motion_score: float) -> float:
    """Compute the presence from the background model's `confidence` and the motion score, each from 0 to 1.

    Example:
        >>> [round(combine_cues(*cues), 2) for cues in [(0.9, 0), (0, 0.98), (0.4, 0.2)]]
        [0.82, 0.64, 0.25]
    """
    cues = np.array([confidence, motion_score])
    background_odds, motion_odds = (cues / (1 - cues).clip(min=1 / MAX_CUE_ODDS)).clip(min=MIN_CUE_ODDS).tolist()
    odds = background_odds * math.sqrt(motion_odds)
    return odds / (1 + odds)


def select_own_references(path: str, window: range) -> list[int]:
    """Return the indices of frames that are spread over the recording, without those in or near `window`."""
    times = read_sampling_times(path)
    count = min(MAX_REFERENCE_COUNT, int(times[-1] / OWN_REFERENCE_GAP_SECONDS))
    start, end = (
        times[window.start] - OWN_REFERENCE_GAP_SECONDS,
        times[min(window.stop, len(times) - 1)] + OWN_REFERENCE_GAP_SECONDS,
    )
    indices = sample_uniform_indices(count, len(times) - 1) if count else []
    return [index for index in indices if not start < times[index] < end]


class _TokenStore:
    """The tokens of recently used frames, and the encoder that computes them. The threads of a process share one."""

    def __init__(self, encoder: HubEncoder | None) -> None:
        self._encoder = encoder
        self._key: str | None = None
        self._lock = threading.Lock()
        self._locks_by_path: dict[str, threading.Lock] = {}
        self._load_tokens = functools.lru_cache(MEMORY_CACHE_FRAME_COUNT)(self._compute_tokens)

    @property
    def encoder_key(self) -> str:
        """A hash of the encoder's weights. The first access loads the encoder."""
        with self._lock:
            if self._key is None:
                self._encoder = copy.copy(self._encoder) if self._encoder else MODELS.build(LOCALIZER_ENCODER)
                digest = hashlib.sha256()
                for _, tensor in sorted(self._encoder.state_dict().items()):
                    digest.update(tensor.contiguous().numpy().data)
                self._key = digest.hexdigest()
            return self._key

    def get_tokens(self, path: str, frames: range | int | None = None) -> tuple[int, np.ndarray]:
        """Return the index and the tokens of one frame, or of the key frame of a window or of the whole video."""
        with self._locks_by_path.setdefault(path, threading.Lock()):  # Neighboring clips need the same references.
            return self._load_tokens(path, frames)

    def _compute_tokens(self, path: str, frames: range | int | None) -> tuple[int, np.ndarray]:
        with cache_decoded_frames():
            if not isinstance(frames, int):
                frames = select_key_frame(path, frames or range(VideoReader(path).metadata.frame_count))
            key = self.encoder_key
            assert self._encoder is not None
            return frames, encode_frame(path, frames, self._encoder, key)

    def iter_key_frame_tokens(self, paths: Iterable[str]) -> Iterator[np.ndarray]:
        """Yield the tokens of each video's key frame. An unreadable video is skipped, and raises only as a query."""
        for path in paths:
            with contextlib.suppress(VideoError):
                yield self.get_tokens(path)[1]


@disk_cached("detections", version=4, codec=JSON_CODEC, file_parameters=("path", "neighbors"), ignore=["store"])
def _detect_actors(
    path: str, neighbors: list[str], window: range, own_indices: list[int], store: _TokenStore, encoder_key: str
) -> list[Any] | None:
    is_whole_video = len(window) == VideoReader(path).metadata.frame_count
    frame_index, tokens = store.get_tokens(path, None if is_whole_video else window)
    if not tokens.size:
        return None
    references = list(store.iter_key_frame_tokens(neighbors))
    distances = compute_distance_map(tokens, references)
    if distances is None and own_indices:  # They are the second choice, since a resting actor may be in most of them.
        distances = compute_distance_map(
            tokens, references + [store.get_tokens(path, index)[1] for index in own_indices]
        )
    return None if distances is None else extract_detections(distances, frame_index)
