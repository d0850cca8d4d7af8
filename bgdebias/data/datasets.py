"""mmaction2 datasets over a `ClipTable`, and helpers that inspect any upstream dataset through its wrappers.

A sample's random augmentation depends only on its seed, and not on the worker that loads it. Training samples carry
the pool of videos from which `BackgroundBlend` draws backgrounds. If a transform uses detections, each sample carries
those too.
"""

import copy
import functools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from mmaction.datasets import BaseActionDataset
from mmaction.registry import DATASETS, TASK_UTILS
from mmcv.transforms import BaseTransform
from mmengine.dataset import Compose

from ..errors import InputError, VideoError
from ..transforms import BackgroundBlend
from ..transforms.background_pool import get_video_path, is_frame_directory
from ..video.fingerprint import compute_fingerprint
from .clips import Clip, ClipTable, convert_interval_to_frames
from .names import SPLITS
from .pipelines import WindowedPipeline, find_decoder_end, run_pipeline, seed_transforms
from .readers import open_benchmark
from .readers.annotation_lists import read_single_label_list
from .readers.labels import read_classes
from .readers.pair_tables import read_table
from .training_record import append_interval
from .validation import check_files, check_labels

# `compute_fingerprints` uses this many threads, and gives each this many files at a time.
FINGERPRINT_THREAD_COUNT = 8
FINGERPRINT_CHUNK_FILE_COUNT = 256

Self = TypeVar("Self", bound="LabeledVideoDataset")
Transform = TypeVar("Transform")


class SeededIndex(NamedTuple):
    """A dataset index with the seed for that sample's random transforms."""

    sample_index: int
    seed: int


class _ProcessLocalDict(dict[str, str]):
    """A dict that is pickled as empty, since data loader workers do not need its contents."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class SeededDataset(BaseActionDataset):
    """A dataset of the clips of a table, which accepts a `SeededIndex` as well as an integer index."""

    data_list: list[Clip]

    def __init__(self, table: ClipTable, pipeline: Any, **kwargs: Any) -> None:
        self._table = table
        fixed_options = dict(num_classes=len(table.classes), serialize_data=False, lazy_init=False)
        super().__init__("", pipeline, **{**kwargs, **fixed_options})
        self._metainfo["classes"] = table.classes  # `metainfo=` would try to open each name as a file.
        self._initial_fingerprints = _ProcessLocalDict()
        self._clip_counts_by_labels = Counter(clip.labels for clip in table.clips)
        self._has_cameras = any(clip.camera for clip in table.clips)
        self._clip_counts_by_camera = Counter((clip.labels, clip.site, clip.camera) for clip in table.clips)

    @property
    def split(self) -> ClipTable:
        """The table of this dataset's clips."""
        return self._table.replace_clips(self.data_list)

    @functools.cached_property
    def localizer(self) -> Any:
        """The `Localizer` of the samples. By default its references are this dataset's clips, and no other split's."""
        return TASK_UTILS.build(dict(type="ActorLocalizer", table=self.split))  # Its module is in a higher layer.

    def load_data_list(self) -> list[Clip]:
        return self._table.clips

    def get_data_info(self, idx: int) -> dict[str, Any]:
        """Build the pipeline's input for one clip.

        Returns:
            mmaction2's keys and, where they apply: `window`, the frame range of a segment; `empty_clip`, the path of
            the background; and `camera_share`, this camera's fraction of all clips with the same labels, which is None
            if only other clips have a camera.
        """
        clip = self.data_list[idx]
        info: dict[str, Any] = dict(
            filename=self._table.get_video_path(clip),
            label=self.make_label_vectors([clip])[0] if self.multi_class else clip.label,
            sample_idx=idx % len(self),
            modality=self.modality,
            start_index=self.start_index,
            test_mode=self.test_mode,
        )
        if clip.camera:
            clip_count = self._clip_counts_by_camera[clip.labels, clip.site, clip.camera]  # Sites reuse camera names.
            info["camera_share"] = clip_count / self._clip_counts_by_labels[clip.labels]
        elif self._has_cameras:
            info["camera_share"] = None
        if clip.interval:
            info["window"] = convert_interval_to_frames(info["filename"], clip.interval)
        if clip.background:
            info["empty_clip"] = self._table.get_background_path(clip)
        return info

    def prepare_data(self, idx: int) -> dict[str, Any] | None:
        info = self.get_data_info(idx)
        if not hasattr(self.pipeline, "localizer"):  # A `ClipReader` locates the actor itself.
            info = self.add_detections(info)
        if "window" in info and not isinstance(self.pipeline, WindowedPipeline):
            return run_pipeline(self.pipeline.transforms, info)
        return self.pipeline(info)

    def add_detections(self, info: dict[str, Any]) -> dict[str, Any]:
        """Add `detections` to a pipeline's input, if a transform uses them. A reduced exemplar gets none."""
        if "reduced" in info or not uses_detections(self.pipeline):
            return info
        return dict(info, detections=self.localizer.locate(info["filename"], info.get("window")))

    def make_label_vectors(self, clips: Sequence[Clip]) -> torch.Tensor:
        """Encode the labels of `clips` as multi-hot vectors, float32 `[len(clips), classes]`."""
        return torch.from_numpy(self._table.make_label_matrix(clips)).float()

    def compute_fingerprints(self) -> list[str]:
        """Compute the fingerprint of each clip.

        Raises:
            VideoError: A video has changed since this dataset, or a selection of it, first computed its fingerprint.
        """
        files = [self._table.get_video_path(clip) for clip in self.data_list]
        with ThreadPoolExecutor(FINGERPRINT_THREAD_COUNT) as pool:  # Threads hide the latency of a network file system.
            chunks = pool.map(
                lambda start: list(map(compute_fingerprint, files[start : start + FINGERPRINT_CHUNK_FILE_COUNT])),
                range(0, len(files), FINGERPRINT_CHUNK_FILE_COUNT),
            )
            fingerprints = [item for chunk in chunks for item in chunk]
        for file, current_fingerprint in zip(files, fingerprints, strict=True):
            if self._initial_fingerprints.setdefault(file, current_fingerprint) != current_fingerprint:
                raise VideoError(
                    f"{file} was truncated or replaced during the run. No result from it has been saved, and a "
                    "resumed or repeated run uses the file's new content."
                )
        return [
            append_interval(video_fingerprint, clip.interval)
            for video_fingerprint, clip in zip(fingerprints, self.data_list, strict=True)
        ]

    def __getitem__(self, index: int | SeededIndex) -> dict[str, Any]:
        if isinstance(index, SeededIndex):
            seed_transforms(index.seed)
            index = index.sample_index
        sample = self.prepare_data(index)
        if sample is None:  # mmengine would silently substitute another sample.
            raise InputError(f"{self.get_data_info(index)['filename']}: a transform of the pipeline returned None.")
        return sample


class LabeledVideoDataset(SeededDataset):
    """The clips of a table, each with one label or, with `multi_class`, a multi-hot vector.

    Beside mmaction2's keys, each training sample has `background_pool`: the paths of the videos whose backgrounds
    may be blended into it. A test set supplies none, so that its scenes cannot leak into training. A reduced
    exemplar is a clip that incremental learning stores for replay as a few frames or as one condensed image. Its sample
    has `reduced`: the indices of those frames, or that image.
    """

    reduced: Mapping[str, Any] = {}
    debias: bool | None = None

    def __init__(self, table: ClipTable, pipeline: Sequence[Any], **kwargs: Any) -> None:
        check_labels(table)
        videos = table.replace_clips(Clip(clip.path, origin=clip.origin) for clip in table.clips)
        check_files(videos, "BGDEBIAS_DATA, if set, says where they are.")
        super().__init__(table, pipeline, **kwargs)
        self.background_pool = self._list_unique_paths(self.data_list)

    def _list_unique_paths(self, clips: Sequence[Clip]) -> tuple[str, ...]:
        """List the resolved path of each video once, however many segments it has."""
        return tuple(dict.fromkeys(map(self._table.get_video_path, clips)))

    def select_clips(
        self: Self,
        videos: Sequence[Clip],
        *,
        pool: Sequence[Clip] = (),
        pipeline: Compose | None = None,
        reduced: Mapping[str, Any] | None = None,
        debias: bool | None = None,
    ) -> Self:
        """Return a shallow copy of the dataset that holds only `videos`.

        Args:
            pool: The clips whose backgrounds may be blended in.
            pipeline: Replaces this dataset's pipeline.
            reduced: The retained frame indices or the condensed image of reduced exemplars, by clip name.
            debias: Enables or disables `BackgroundDebias` and `ActorSwap`. None leaves each as configured.
        """
        selection = copy.copy(self)
        selection.reduced = {
            name: np.asarray(exemplar) if torch.is_tensor(exemplar) else exemplar
            for name, exemplar in (reduced or {}).items()
        }
        selection.debias = debias
        selection.data_list = list(videos)
        selection._table = selection.split
        selection.__dict__.pop("localizer", None)  # The clips that are left out must not serve as references.
        selection.background_pool = self._list_unique_paths(pool)
        selection.pipeline = pipeline or self.pipeline
        return selection

    def get_data_info(self, idx: int) -> dict[str, Any]:
        name = self.data_list[idx].name
        info = super().get_data_info(idx)
        info.update(name=name, dataset=self)
        if self.debias is not None:
            info["debias"] = self.debias
        if name in self.reduced:
            info["reduced"] = self.reduced[name]
            info.pop("window", None)  # The retained frames already lie within the window.
        if not self.test_mode:
            info["background_pool"] = self.background_pool
        return info

    def decode_sample(self, idx: int) -> dict[str, Any]:
        """Run the pipeline up to and including its decoder, for a transform that mixes clips."""
        transforms = self.pipeline.transforms
        return run_pipeline(transforms[: find_decoder_end(transforms)], self.get_data_info(idx))


@DATASETS.register_module()
class BenchmarkDataset(LabeledVideoDataset):
    """UCF-101, HMDB-51 or Something-Something v2, as downloaded.

    Args:
        name: "ucf101", "hmdb51" or "ssv2".
        split: "train" or "test".
        fold: Which of the official splits of UCF-101 or HMDB-51.

    Example:
        >>> dataset = dict(type="BenchmarkDataset", name="ucf101", data_root="data/ucf101", split="train", pipeline=[])
    """

    def __init__(
        self, name: str, data_root: str, split: str, pipeline: Sequence[Any], fold: int = 1, **kwargs: Any
    ) -> None:
        super().__init__(open_benchmark(name, Path(data_root).expanduser(), fold).read_split(split), pipeline, **kwargs)


@DATASETS.register_module()
class VideoListDataset(LabeledVideoDataset):
    """The videos in an mmaction2 list, whose lines are `path label` with labels from 0.

    Args:
        ann_file: The list. It is not looked for below `data_root`.
        data_root: The directory that the list's paths are relative to.
        classes: The class names, or a file with one on each line.

    Example:
        >>> _ = Path("train.txt").write_text("a.mp4 0\\nb.mp4 1\\n")
        >>> len(VideoListDataset("train.txt", "videos", classes=["walk", "climb"], pipeline=[]))
        2
    """

    def __init__(
        self, ann_file: str, data_root: str, classes: str | Sequence[str], pipeline: Sequence[Any], **kwargs: Any
    ) -> None:
        clips = read_single_label_list(Path(ann_file).expanduser())
        # The list counts as official, since benchmarks are published, and written by `prepare`, in this format.
        table = ClipTable(Path(data_root).expanduser(), read_classes(classes), clips, is_official=True)
        super().__init__(table, pipeline, **kwargs)


@DATASETS.register_module()
class VideoTableDataset(LabeledVideoDataset):
    """One split of a table as `bgdebias prepare` writes it, with cameras, intervals and any number of labels.

    Args:
        ann_file, classes: As for `read_table`.
        data_root: The directory that the table's paths are relative to.
        split: "train", "val" or "test".
    """

    def __init__(
        self,
        ann_file: str,
        data_root: str,
        split: str,
        pipeline: Sequence[Any],
        classes: str | Sequence[str] | None = None,
        **kwargs: Any,
    ) -> None:
        table = read_table(Path(ann_file).expanduser(), read_classes(classes) if classes else None)
        clips = table.get_split_clips(split)
        if not clips:
            raise InputError(f"{ann_file} has no rows in the split {split!r}; the splits are {', '.join(SPLITS)}.")
        for clip in clips:
            if len(clip.labels) != 1 and not kwargs.get("multi_class"):
                raise InputError(f"{clip.origin}: the clip has {len(clip.labels)} labels, and the method takes one.")
        super().__init__(ClipTable(Path(data_root).expanduser(), table.classes, clips), pipeline, **kwargs)


def unwrap_datasets(dataset: Any) -> list[Any]:
    """Return the datasets inside wrappers such as `RepeatDataset` and `ConcatDataset`, or else `[dataset]`."""
    attributes = getattr(dataset, "__dict__", {})
    if "pipeline" in attributes:
        return [dataset]
    if "datasets" in attributes:
        return [inner for child in attributes["datasets"] for inner in unwrap_datasets(child)]
    # `_dataset` belongs to the wrapper that mmengine adds for `num_batch_per_epoch`.
    child = attributes.get("dataset", attributes.get("_dataset"))
    return [dataset] if child is None else unwrap_datasets(child)


def iter_data_infos(dataset: Any) -> Iterator[dict[str, Any]]:
    """Yield the pipeline's input for each sample of the unwrapped datasets that follow mmengine's interface."""
    for inner in unwrap_datasets(dataset):
        if hasattr(inner, "get_data_info"):
            yield from map(inner.get_data_info, range(len(inner)))


def list_video_paths(dataset: Any) -> list[str]:
    """Return the path of each video file or frame directory of `dataset`, once, in the order of the samples."""
    return list(dict.fromkeys(filter(None, map(get_video_path, iter_data_infos(dataset)))))


def find_transforms(pipeline: Any, transform_type: type[Transform]) -> Iterator[Transform]:
    """Yield each instance of `transform_type` in a built pipeline, including those nested in other transforms.

    Example:
        >>> from bgdebias import BackgroundDebias
        >>> [blend.prob for blend in find_transforms(Compose([BackgroundDebias()]), BackgroundBlend)]
        [0.25]
    """
    if isinstance(pipeline, transform_type):
        yield pipeline
    if isinstance(pipeline, list | tuple):
        for child in pipeline:
            yield from find_transforms(child, transform_type)
    elif isinstance(pipeline, Compose | BaseTransform):
        yield from find_transforms(list(vars(pipeline).values()), transform_type)


def uses_detections(pipeline: Any) -> bool:
    """Return whether a transform of a built pipeline reads `results["detections"]`."""
    return any(getattr(step, "uses_detections", False) for step in find_transforms(pipeline, BaseTransform))


def find_dataset_transforms(dataset: Any, transform_type: type[Transform]) -> list[Transform]:
    """Return each instance of `transform_type` in the pipelines of `dataset`, which may be wrapped."""
    pipelines = [getattr(inner, "pipeline", None) for inner in unwrap_datasets(dataset)]
    return list(find_transforms(pipelines, transform_type))


def uses_frame_directories(dataset: Any) -> bool:
    """Return whether the first sample of `dataset` is a frame directory."""
    return is_frame_directory(next(iter_data_infos(dataset), {}))


def patch_background_pool_binding() -> None:
    """Patch mmaction2's datasets to bind their transforms' pools at the first sample, unless a runner has done so.

    A transform cannot reach its dataset, and an upstream dataset passes it only the one sample.
    """
    upstream_getitem = BaseActionDataset.__getitem__

    def get_sample(dataset: BaseActionDataset, index: int) -> Any:
        if not dataset.test_mode and not getattr(dataset, "_has_background_pools", False):
            for blend in find_dataset_transforms(dataset, BackgroundBlend):
                if blend.prob > 0 and blend.pool.sources is None:
                    blend.pool.bind(list_video_paths(dataset), has_frame_directories=uses_frame_directories(dataset))
            dataset._has_background_pools = True
        return upstream_getitem(dataset, index)

    BaseActionDataset.__getitem__ = get_sample
