"""Decode a clip through any mmaction2 test pipeline, and segment its actor.

The pipeline is split after its decoder, so that the frames can be altered before the remaining transforms run.
"""

import contextlib
import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch

from ..data import Clip
from ..data.clips import get_source_video_name
from ..data.datasets import SeededDataset, uses_detections
from ..data.names import normalize_path
from ..data.pipelines import find_decoder_end, is_decoder, preserve_random_state, run_pipeline, seed_transforms
from ..data.readers.file_discovery import PathResolver
from ..errors import InputError, VideoError
from ..inference import get_reader_thread_count
from ..localization import Localizer
from ..paired import PairedVideoDataset
from ..utils.files import read_text
from ..utils.parallel import map_in_threads, track_progress
from ..video import IMAGE_SUFFIXES, read_image
from ..video.reader import sample_uniform_indices
from ..vision.annotations import rasterize_boxes, read_box_masks, read_masks
from ..vision.background import load_background_frames
from ..vision.detections import ClipDetections
from ..vision.mask_refinement import list_detected_frames, separate_actor

# The number of frames, sampled uniformly from the whole video, that are segmented along with the model's own frames.
SEGMENTATION_FRAME_COUNT = 16


class SegmentedClip(NamedTuple):
    """A decoded clip with its actor masks and its background.

    Attributes:
        results: The pipeline's sample after the decoder, without the frames.
        frames: The frames that the pipeline sampled, uint8 `[T, H, W, 3]`.
        masks: The actor, bool `[T, H, W]`. None if it could not be segmented.
        static_ratio: From 0 for an actor that is elsewhere in each frame, to 1 for one that does not move and may
            therefore remain in the estimated background.
        background: The frames of `Clip.background` (the same scene without the actor), or else the estimated
            background, uint8 `[T, H, W, 3]`.
        detections: The localizer's result. None if it has not been run.
    """

    results: dict[str, Any]
    frames: np.ndarray
    masks: np.ndarray | None
    static_ratio: float
    background: np.ndarray
    detections: ClipDetections | None = None


class ClipVariant(NamedTuple):
    """An altered version of a clip.

    Attributes:
        frames, background: uint8 `[T, H, W, 3]`. Only a paired model gets `background`.
        detections: The actors that `frames` show, for a model that uses them.
    """

    frames: np.ndarray
    background: np.ndarray
    detections: ClipDetections | None = None


class ActorBoxes:
    """A JSON file that maps the path of each video to the actor's boxes in each of its frames.

    A path may omit leading directories. A frame has `[left, top, right, bottom]`, a list of such boxes, or `[]`.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            entries = json.loads(read_text(path), object_pairs_hook=tuple)  # A dict would hide a duplicate key.
        except json.JSONDecodeError as error:
            raise InputError(f"{path}:{error.lineno}: this is not JSON ({error.msg}).") from error
        if not isinstance(entries, tuple) or not all(isinstance(boxes, list) for _, boxes in entries):
            raise InputError(f'{path}: expected {{"video.mp4": [a box for each frame], ...}}.')
        self._boxes_by_video: dict[str, list[Any]] = {}
        for video_path, boxes in entries:
            if self._boxes_by_video.setdefault(_normalize_video_path(video_path), boxes) != boxes:
                raise InputError(f"{path} names {video_path} twice, with different boxes.")

    def check_coverage(self, clips: Iterable[Clip]) -> None:
        """Raise `InputError` unless each video has an entry of its own. Cameras reuse their file names."""
        path_by_key: dict[str, str] = {}
        for clip in clips:
            other_path = path_by_key.setdefault(self._find_key(clip), clip.path)
            if other_path != clip.path:
                raise InputError(
                    f"{self.path} has one entry for both {other_path} and {clip.path}. Add their directories."
                )

    def get_boxes(self, clip: Clip) -> list[Any]:
        """Return a list of boxes for each frame of the clip's video."""
        return [[entry] if _is_single_box(entry) else entry for entry in self._boxes_by_video[self._find_key(clip)]]

    def _find_key(self, clip: Clip) -> str:
        """Find the longest suffix of the clip's path that has an entry."""
        components = _normalize_video_path(clip.path).split("/")
        for start in range(len(components)):
            if (key := "/".join(components[start:])) in self._boxes_by_video:
                return key
        raise InputError(f"{self.path} has no boxes for {clip.path}.")


class ClipLoader:
    """Loads the clips of a dataset in two steps: `load_clip` decodes, and `pack_variant` finishes the pipeline.

    Args:
        is_paired: Pack each clip together with its background.
        boxes: The actor's boxes, for the clips that have no mask and no box file of their own.

    Attributes:
        detections: The results of `locate_actors`, by dataset index. Any other clip is segmented by its motion.
    """

    def __init__(self, dataset: Any, is_paired: bool = False, boxes: ActorBoxes | None = None) -> None:
        self.dataset = dataset
        self.is_paired = is_paired
        self.boxes = boxes
        self.detections: dict[int, ClipDetections] = {}
        self._table = dataset.split if isinstance(dataset, SeededDataset) else None
        steps = list(dataset.pipeline.transforms)
        if isinstance(dataset, PairedVideoDataset):  # It keeps the steps up to the decoder apart.
            steps = [*dataset.decoder.transforms, *steps]
        decoder_end = find_decoder_end(steps)
        self._decoding_steps, self._remaining_steps = steps[:decoder_end], steps[decoder_end:]

    def get_clip(self, index: int) -> Clip:
        """Return the metadata of a sample of any dataset as a `Clip`, with full paths."""
        data_info = self.dataset.get_data_info(index)
        path = data_info.get("filename") or data_info["frame_dir"]
        label = torch.as_tensor(data_info["label"])  # a multi-hot float vector, or class indices
        labels = label.nonzero()[:, 0] if label.is_floating_point() else label.ravel()
        clip = Clip(path)
        if self._table is not None:
            (clip,) = self._table.replace_clips([self._table.clips[index]]).make_paths_absolute().clips
        camera = clip.camera or get_source_video_name(Path(path).name)
        return clip._replace(path=path, labels=tuple(labels.tolist()), camera=camera)

    def locate_actors(self, localizer: Localizer, clips: Mapping[int, Clip]) -> None:
        """Fill `detections` for those of `clips` whose masks or whose model need them, before any worker starts.

        Raises:
            VideoError: A clip cannot be read.
        """
        is_model_input = uses_detections(self._remaining_steps)
        indices = [index for index, clip in clips.items() if is_model_input or not self._has_annotations(clip)]

        def locate_in_clip(index: int) -> ClipDetections:
            data_info = self.dataset.get_data_info(index)
            if "offset" in data_info:  # The frame indices of such a `RawframeDataset` are not those of its directory.
                return ClipDetections()
            return localizer.locate(clips[index].path, data_info.get("window"))

        results = map_in_threads(locate_in_clip, indices, get_reader_thread_count())
        for result, index in zip(track_progress(results, "Finding actors", len(indices)), indices, strict=True):
            if isinstance(result, VideoError):
                raise result
            self.detections[index] = result

    def get_mask_source(self, index: int, clip: Clip) -> str:
        """Return how the actor of a clip is cut out, for `cut_by` in `audit.json`."""
        if self._has_annotations(clip):
            return "masks" if clip.mask else "boxes"
        detections = self.detections.get(index, ClipDetections())
        if detections.is_external:
            return "detections"
        return "localizer" if detections.actors or detections.is_conclusive else "find_actor"

    def load_clip(self, index: int) -> SegmentedClip:
        """Decode the model's frames and the additional frames for segmentation in one pass, and segment the actor."""
        results = dict(self.dataset.get_data_info(index))
        start_index, detections = results.get("start_index", 0), self.detections.get(index)
        with _use_fixed_seed():
            results = run_pipeline([step for step in self._decoding_steps if not is_decoder(step)], results)
            sampled_indices = np.ravel(results["frame_inds"])
            uniform_indices = sample_uniform_indices(SEGMENTATION_FRAME_COUNT, results["total_frames"])
            detected_indices = [min(frame, results["total_frames"] - 1) for frame in list_detected_frames(detections)]
            decoded_indices = np.union1d(sampled_indices, np.add(uniform_indices + detected_indices, start_index))
            results = run_pipeline(self._decoding_steps[-1:], dict(results, frame_inds=decoded_indices))

        clip, decoded_frames = self.get_clip(index), np.stack(results["imgs"])
        annotations = self._load_annotations(clip, decoded_indices - start_index, results)
        separation = separate_actor(decoded_frames, (decoded_indices - start_index).tolist(), detections, **annotations)
        rows = np.searchsorted(decoded_indices, sampled_indices)
        frames = decoded_frames[rows]
        masks = separation.masks[rows] if separation.masks is not None and separation.masks[rows].any() else None
        if clip.background:
            background = _read_background_frames(clip.background, frames.shape)
        else:
            background = np.broadcast_to(separation.background, frames.shape)
        results = dict(results, frame_inds=sampled_indices, imgs=None)
        return SegmentedClip(results, frames, masks, separation.static_ratio, background, detections)

    def pack_variant(self, clip: SegmentedClip, variant: ClipVariant) -> dict[str, Any]:
        """Run the steps after the decoder on a variant of `clip`, and return the model's input sample."""
        sample = self._run_remaining_steps(clip, variant.frames, variant.detections)
        if self.is_paired:
            background_sample = self._run_remaining_steps(clip, variant.background, detections=None)
            sample["inputs"] = torch.stack([sample["inputs"], background_sample["inputs"]])
        return sample

    def _run_remaining_steps(
        self, clip: SegmentedClip, frames: np.ndarray, detections: ClipDetections | None
    ) -> dict[str, Any]:
        results = dict(clip.results, imgs=[frame.copy() for frame in frames], detections=detections)
        with _use_fixed_seed():
            return run_pipeline(self._remaining_steps, results)

    def _has_annotations(self, clip: Clip) -> bool:
        return bool(clip.mask or clip.boxes or self.boxes)

    def _load_annotations(
        self, clip: Clip, frame_indices: np.ndarray, results: Mapping[str, Any]
    ) -> dict[str, np.ndarray]:
        """Load the user's `masks` or `boxes`, as keyword arguments for `separate_actor`. Empty if there are none."""
        frame_count, size = results["total_frames"], results["imgs"][0].shape[:2]
        if clip.mask:
            return dict(masks=np.stack(read_masks(Path(clip.mask), frame_indices, frame_count, size)))
        geometry = frame_indices, frame_count, size, results.get("original_shape", size)
        if clip.boxes:
            return dict(boxes=np.stack(read_box_masks(Path(clip.boxes), *geometry)))
        if self.boxes is not None:
            source_name = f"{self.boxes.path}, {Path(clip.path).name}"
            return dict(boxes=np.stack(rasterize_boxes(self.boxes.get_boxes(clip), *geometry, source_name=source_name)))
        return {}


def _read_background_frames(path: str, shape: tuple[int, ...]) -> np.ndarray:
    """Read an empty clip or an image as frames of `shape` `[T, H, W, 3]`."""
    frame_count, height, width = shape[:3]
    if Path(path).suffix.lower() in IMAGE_SUFFIXES:
        return np.broadcast_to(cv2.resize(read_image(path), (width, height)), shape)
    return np.stack(load_background_frames(path, frame_count, (width, height), compressed=False))


@contextlib.contextmanager
def _use_fixed_seed() -> Iterator[None]:
    """Give every variant the same crops and flips. Restore the random state afterward, since the model may use it."""
    with preserve_random_state():
        seed_transforms(0)
        yield


def _normalize_video_path(path: str) -> str:
    """Normalize the separators, case and Unicode form, which differ between Windows, macOS and Linux."""
    return PathResolver.normalize_name(normalize_path(path.strip()))


def _is_single_box(entry: object) -> bool:
    return isinstance(entry, list) and bool(entry) and not isinstance(entry[0], list)
