"""The dataset of foreground/background pairs, and its saved split.

From Brookes et al., "The PanAf-FGBG Dataset: Understanding the Impact of Backgrounds in Wildlife Behaviour
Recognition", CVPR 2025. A foreground clip shows the behavior, and its background clip shows the same camera's empty
scene. In the "overlap" view, training and evaluation share cameras, and in the "disjoint" view they do not.

Shapes: a clip has T frames of H x W pixels.
"""

import math
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, get_args

import cv2
import numpy as np
import torch
from mmaction.registry import DATASETS
from mmengine.dataset import Compose

from ..checkpoint import Checkpoint
from ..data import SPLITS, Clip, ClipTable, read_classes, read_table, split_clips
from ..data.datasets import SeededDataset
from ..data.pipelines import run_pipeline, seed_transforms, split_pipeline
from ..data.readers import open_benchmark
from ..data.readers.pair_tables import read_split_tables
from ..data.readers.panaf import check_table_exists
from ..data.splits import get_split_fractions
from ..data.validation import check_files, check_view
from ..errors import InputError
from ..video import IMAGE_SUFFIXES, read_image
from ..vision.annotations import read_box_masks, read_masks
from ..vision.background import erase_actor, load_background, load_background_frames

# The copy of the split table in a run's work directory.
SPLIT_FILE_NAME = "split.csv"

Frames = list[np.ndarray]
BackgroundSource = Literal["auto", "paired", "synthetic", "median"]


@dataclass(frozen=True)
class SavedSplit:
    """A run's `split.csv`, and the arguments of `PairedVideoDataset` that produced it.

    It lets a run keep its original split even if another release would parse or split the same table differently.
    """

    path: Path
    view: str
    resplit: bool
    holdout: float | None

    @classmethod
    def from_checkpoint(cls, checkpoint: Checkpoint) -> "SavedSplit | None":
        """Return the split saved next to `checkpoint`, or None if it is not of a paired run or the file is missing."""
        path = Path(checkpoint.path).with_name(SPLIT_FILE_NAME)
        if "digest" not in checkpoint.contents or not path.is_file():
            return None
        dataset = checkpoint.meta["config"]["train_dataloader"]["dataset"]
        return cls(path, dataset.get("view", "disjoint"), dataset.get("resplit", False), dataset.get("holdout"))

    def matches_options(self, view: str, resplit: bool, holdout: float | None) -> bool:
        return (view, resplit, holdout) == (self.view, self.resplit, self.holdout)

    def apply(self, table: ClipTable, unlabeled_names: Collection[str]) -> ClipTable | None:
        """Return `table` with the saved classes, labels and splits, or None if it is not the run's original table.

        Rows that the run did not train on may have been deleted since.

        Args:
            unlabeled_names: The clips in the table's file that were skipped because they have no label.
        """
        saved_table = read_table(self.path)
        saved_clips = {clip.name: clip for clip in saved_table.clips}
        for clip in table.clips:
            if clip.name in saved_clips:
                if self._get_row_signature(table, clip) != self._get_row_signature(saved_table, saved_clips[clip.name]):
                    return None
            elif not self._is_dropped_by_holdout(clip):
                return None

        current_clips = {clip.name: clip for clip in table.clips}
        clips = []
        for clip in saved_table.clips:
            if clip.name in current_clips:
                clips.append(current_clips[clip.name]._replace(labels=clip.labels, split=clip.split))
            elif clip.split == "train":
                if clip.labels or clip.name not in unlabeled_names:
                    return None
                clips.append(clip)  # Format 1: a row with empty label cells was trained on as a negative.
        restored_table = replace(table, classes=saved_table.classes, clips=clips)
        self._check_split_overlap(restored_table)
        return restored_table

    def _get_row_signature(self, table: ClipTable, clip: Clip) -> tuple[object, ...]:
        """Return the fields of a row that do not depend on how it was parsed or resplit."""
        # Format 1: a label such as `Deer, roe` was parsed as two classes.
        labels = {label.strip() for name in table.get_class_names(clip) for label in re.split("[,;]", name)}
        split = clip.split
        if self.resplit:
            split = ""
        elif self.holdout and split == "val":
            split = "train"
        return labels, split, clip.camera, clip.background, clip.mask, clip.boxes, clip.skip

    def _is_dropped_by_holdout(self, clip: Clip) -> bool:
        """Return whether the saved table may lack this row: `holdout` drops the val split, also one from `resplit`."""
        return bool(self.holdout) and (self.resplit or clip.split == "val")

    def _check_split_overlap(self, table: ClipTable) -> None:
        try:
            check_view(table, self.view)
        except InputError as error:
            raise InputError(
                f"{error} That is how the run in {self.path.parent} was split. To resume it or to test its model, "
                "delete the first of these two rows from your table, and any others like it."
            ) from error


@DATASETS.register_module()
class PairedVideoDataset(SeededDataset):
    """Clips with their backgrounds. A sample's `inputs` are `[2, ...]`: the foreground half, then the background half.

    The pipeline is an ordinary mmaction2 pipeline. It runs once up to its decoder and any `Resize` directly after it,
    and from there once for each half, with the same random draws. While the model needs no backgrounds, `PairHook`
    disables them: none is read, and `inputs` has no pair axis.

    Args:
        data_root: The directory that the table's paths are relative to.
        split: "train", "val" or "test".
        ann_file, classes, columns: The table, as for `read_table`. `classes` may be a file with one name per line.
        benchmark: Instead of a table, the name of a dataset in `BENCHMARKS` under `data_root`. Its groups act as
            cameras.
        view: "disjoint" rejects a camera that is in both training and evaluation, and "overlap" allows it.
        resplit: Ignore the table's assignment, and split all rows for `view` in the table's own proportions.
        holdout: The fraction of the training cameras that become "val", for hyperparameter selection.
        multi_class: Whether labels are multi-hot vectors. If False, each clip must have exactly one label.
        background: "paired" uses the row's background, and rejects a row without one. "synthetic" fills the row's mask
            or boxes, and rejects a row with neither. "median" uses the clip's temporal median. "auto" uses the first
            of these that the row has.
        background_only: Feed the model the background instead of the foreground.
        background_duration: The paper's lambda. Append lambda * T background frames, then sample T consecutive frames.
        saved_split: Set by the loops when a run is resumed or tested, so that it keeps its original split.
    """

    pipeline: Compose

    def __init__(
        self,
        data_root: str,
        split: str,
        pipeline: Sequence[Any],
        ann_file: str | None = None,
        classes: str | Sequence[str] | None = None,
        columns: Mapping[str, str] | None = None,
        benchmark: str | None = None,
        view: Literal["disjoint", "overlap"] = "disjoint",
        resplit: bool = False,
        holdout: float | None = None,
        multi_class: bool = True,
        background: BackgroundSource = "auto",
        background_only: bool = False,
        background_duration: float = 0,
        saved_split: SavedSplit | None = None,
        **kwargs: Any,
    ) -> None:
        if split not in SPLITS or background not in get_args(BackgroundSource) or background_duration < 0:
            raise InputError(
                f"PairedVideoDataset needs a split in {tuple(SPLITS)}, a background in {get_args(BackgroundSource)} "
                f"and background_duration >= 0; got {split=}, {background=} and {background_duration=}."
            )
        table, unlabeled_names = _read_pair_table(Path(data_root).expanduser(), ann_file, classes, columns, benchmark)
        restored_table = None
        if saved_split and saved_split.matches_options(view, resplit, holdout):
            restored_table = saved_split.apply(table, unlabeled_names)
        self.table = restored_table or _apply_view(table, view, resplit, holdout)
        self.split_name = split
        self.background_source = background
        self.background_only = background_only
        self.background_duration = background_duration
        # In shared memory, so that workers that are already running see it change.
        self._backgrounds_enabled = torch.ones((), dtype=torch.bool).share_memory_()
        self._pool_by_camera: dict[tuple[str, str], tuple[str, ...]] = {}

        clips = self.table.get_split_clips(split)
        if background == "synthetic":
            clips = [clip._replace(background="") for clip in clips]
        elif background == "median":
            clips = [clip._replace(background="", mask="", boxes="") for clip in clips]
        super().__init__(self.table.replace_clips(clips), pipeline, multi_class=multi_class, **kwargs)
        self._metainfo["train_frequencies"] = _compute_training_frequencies(self.table)
        self._check_rows(ann_file or data_root)
        held_out_paths = {clip.path for clip in self.table.clips if clip.split in ("val", "test")}
        self._camera_by_background = {
            self.table.resolve_path(background_path): (pair.site, pair.camera)
            for pair in self.data_list
            if (background_path := pair.background or pair.path) not in held_out_paths
        }
        self.decoder, self.pipeline = split_pipeline(self.pipeline.transforms)

    def set_backgrounds_enabled(self, enabled: bool) -> None:
        """Set whether samples include the background half. This also takes effect in running workers."""
        self._backgrounds_enabled.fill_(enabled)

    def get_data_info(self, idx: int) -> dict[str, Any]:
        info = super().get_data_info(idx)
        if self.split_name == "train" and not self.test_mode:
            info["background_pool"] = self._get_background_pool(self.data_list[idx])
        return info

    def prepare_data(self, idx: int) -> dict[str, Any] | None:
        pair = self.data_list[idx]
        decoded = run_pipeline(self.decoder.transforms, self.add_detections(self.get_data_info(idx)))
        if decoded is None:
            return None
        halves = self._load_halves(pair, decoded)

        seed = int(np.random.randint(2**31))
        samples = []
        for frames in halves:
            seed_transforms(seed)  # Both halves get the same crop, flip and color jitter.
            copies = [frame.copy() for frame in frames]  # Flip works in place.
            samples.append(self.pipeline({**decoded, "imgs": copies}))
        if None in samples:
            return None

        sample = samples[0]
        if len(samples) == 2:
            # `np.stack` keeps the memory layout, whereas `torch.stack` would transpose every frame.
            sample["inputs"] = torch.from_numpy(np.stack([half["inputs"].numpy() for half in samples]))
        sample["data_samples"].set_metainfo(dict(camera=pair.camera, skip=pair.skip))
        return sample

    def _load_halves(self, pair: Clip, decoded: Mapping[str, Any]) -> list[Frames]:
        """Return `[input_frames]`, or `[input_frames, background_frames]` if backgrounds are enabled."""
        foreground = list(decoded["imgs"])
        with_background = bool(self._backgrounds_enabled)
        if not (with_background or self.background_only or self.background_duration):
            return [foreground]
        background = self.read_background(pair, decoded)
        if self.background_only:
            model_input = background
        else:
            model_input = append_background(foreground, background, self.background_duration)
        return [model_input, background] if with_background else [model_input]

    def read_background(self, pair: Clip, decoded: Mapping[str, Any]) -> Frames:
        """Read or synthesize the background of `pair`.

        Args:
            decoded: The pipeline's results after the decoder.

        Returns:
            uint8 RGB frames `[H, W, 3]`, of the same count and size as `decoded["imgs"]`.
        """
        frames = decoded["imgs"]
        height, width = frames[0].shape[:2]
        compressed = decoded.get("compressed", False)
        root_directory = self.table.root_directory
        if pair.background:
            path = root_directory / pair.background
            if path.suffix.lower() in IMAGE_SUFFIXES:
                return [cv2.resize(read_image(path), (width, height))] * len(frames)
            return list(load_background_frames(path, len(frames), (width, height), compressed))
        if not (pair.mask or pair.boxes):
            return [load_background(root_directory / pair.path, (width, height), compressed)] * len(frames)

        indices, total_frames = decoded["frame_inds"].ravel(), decoded["total_frames"]
        if pair.mask:
            masks = read_masks(root_directory / pair.mask, indices, total_frames, (height, width))
        else:
            masks = read_box_masks(
                root_directory / pair.boxes, indices, total_frames, (height, width), decoded["original_shape"]
            )
        return erase_actor(frames, masks)

    def _get_background_pool(self, pair: Clip) -> tuple[str, ...]:
        """Return the paths of the other training cameras' background clips, or foreground clips where unpaired."""
        camera = pair.site, pair.camera
        if camera not in self._pool_by_camera:
            self._pool_by_camera[camera] = tuple(
                path for path, source_camera in self._camera_by_background.items() if source_camera != camera
            )
        return self._pool_by_camera[camera]

    def _check_rows(self, source: str) -> None:
        if not self.data_list:
            message = f"{source} has no rows in the split {self.split_name!r}."
            if not any(clip.split for clip in self.table.clips):
                message += " It has no split column: `bgdebias split` makes one."
            raise InputError(message)
        for pair in self.data_list:
            if self.background_source == "paired" and not pair.background:
                raise InputError(f"{pair.origin}: the background is missing. background='auto' would take the median.")
            if self.background_source == "synthetic" and not (pair.mask or pair.boxes):
                raise InputError(
                    f"{pair.origin}: background='synthetic' needs a `mask` or `boxes`, and this row has neither. "
                    "For the temporal median, use background='median', as the configs fgbg/*_median.py do."
                )
            if not self.multi_class and len(pair.labels) != 1:
                raise InputError(f"{pair.origin}: the clip has {len(pair.labels)} labels, and multi_class is False.")
        check_files(self.split)


def append_background(foreground: Frames, background: Frames, duration: float) -> Frames:
    """Append `floor(duration * T)` random background frames to the T foreground frames, and sample T consecutive ones.

    This is the background duration experiment in section 5.3 of the paper.

    Example:
        >>> foreground, background = [np.ones((2, 2, 3))] * 8, [np.zeros((2, 2, 3))] * 8
        >>> len(append_background(foreground, background, duration=0.5))
        8
    """
    frame_count = len(foreground)
    appended_count = math.floor(duration * frame_count)
    if not appended_count:
        return foreground
    sequence = foreground + [background[index] for index in np.random.randint(frame_count, size=appended_count)]
    start = np.random.randint(appended_count + 1)
    return sequence[start : start + frame_count]


def _read_pair_table(
    root_directory: Path,
    ann_file: str | None,
    classes: str | Sequence[str] | None,
    columns: Mapping[str, str] | None,
    benchmark: str | None,
) -> tuple[ClipTable, set[str]]:
    """Read the rows of all splits from a file or a benchmark. The arguments are those of `PairedVideoDataset`.

    Returns:
        The table, and the names of the clips that were skipped because they have no label yet.
    """
    if benchmark and not ann_file:
        table = open_benchmark(benchmark, root_directory).read_all_splits()
        # A video without a group counts as its own camera.
        return table.replace_clips(clip._replace(camera=clip.camera or clip.path) for clip in table.clips), set()
    if ann_file and not benchmark:
        path = Path(ann_file).expanduser()
        check_table_exists(path)
        source = read_split_tables(path, read_classes(classes) if classes else None, columns, require_camera=True)
        return replace(source.table, root_directory=root_directory), set(source.unlabeled_names)
    raise InputError(f"PairedVideoDataset takes either ann_file or benchmark. Got {ann_file=} and {benchmark=}.")


def _apply_view(table: ClipTable, view: str, resplit: bool, holdout: float | None) -> ClipTable:
    """Split `table` as these arguments of `PairedVideoDataset` request, and validate the split against `view`."""
    if resplit:
        table = split_clips(table, view, get_split_fractions(table))
    if holdout:
        train_table = table.replace_clips(table.get_split_clips("train"))
        holdout_table = split_clips(train_table, "disjoint", dict(train=1 - holdout, val=holdout))
        table = table.replace_clips(holdout_table.clips + table.get_split_clips("test"))
    if table.get_split_clips("train"):
        check_view(table, view)
    return table


def _compute_training_frequencies(table: ClipTable) -> list[float]:
    """Return the fraction of the training clips that have each class."""
    clips = table.get_split_clips("train")
    counts = np.bincount([label for clip in clips for label in clip.labels], minlength=len(table.classes))
    return (counts / max(len(clips), 1)).tolist()
