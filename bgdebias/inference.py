"""Batched inference with a feature cache. Testing, `fit`, `predict`, `learn`, `review` and the audit all use it.

`ClipReader` turns a clip into a sample, in a thread or in a data loader's worker. `describe_batch` computes the
features of a batch of samples, and `predict_batch` its predictions. `iter_predictions` is the loop over all three.

Shapes: N counts clips, and D the features of a clip.
"""

import copy
import functools
import hashlib
import itertools
import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, NamedTuple, cast

import av
import cv2
import numpy as np
import torch
from mmaction.structures import ActionDataSample
from mmengine import Config
from mmengine.device import get_device
from torch import Tensor

import bgdebias

from .data import Clip, ClipTable, convert_interval_to_frames, is_blank
from .data.datasets import uses_detections
from .data.pipelines import WindowedPipeline, run_pipeline
from .errors import InputError, VideoError
from .localization import Localizer, make_localizer
from .utils.distributed import count_usable_cores, get_rank
from .utils.files import StrPath, hash_value
from .utils.formatting import format_minutes
from .utils.parallel import map_in_threads
from .video.disk_cache import CacheEntry, get_cache_versions
from .video.fingerprint import FileState, get_file_state
from .video.reader import cache_decoded_frames, sample_uniform_indices
from .video.timestamps import get_frame_rate
from .vision.actor_views import get_still_flag
from .vision.blank_detection import read_blank_flag

logger = logging.getLogger(__name__)

DEFAULT_BATCH_SIZE = 8
# Each reader thread holds a video's frames, so more threads would cost more memory than they save time.
MAX_READER_THREADS = 4

# Part of the feature cache's key. Increment it with any change to the code that computes features.
FEATURES_VERSION = 2
# Transforms whose output depends only on the video, its detections and their arguments. Others may be random, or read
# other files.
DETERMINISTIC_TRANSFORMS = {
    "VideoInit",
    "VideoDecode",
    "Resize",
    "CenterCrop",
    "ThreeCrop",
    "TenCrop",
    "Brighten",
    "DescribeMotion",
    "WatchActor",
    "TrackActors",
    "FormatShape",
    "PackActionInputs",
}
# Transforms that are deterministic only with `test_mode=True`.
TEST_MODE_DETERMINISTIC_TRANSFORMS = {"SampleFrames", "SampleActiveFrames"}
# The name of the cache entry that stores a clip's `is_actor_missing`.
ACTOR_FLAG_ENTRY_NAME = "is_actor_missing"
# The transforms that add the key `is_actor_missing`.
ACTOR_TRANSFORMS = {"WatchActor", "TrackActors"}
# The name of the cache entry that records that a clip has been localized, with any references.
LOCALIZED_ENTRY_NAME = "is_localized"

# Number of clips that the time estimate looks up in the cache, to estimate the miss rate.
CACHE_PROBE_CLIP_COUNT = 200
# Number of clips that the time estimate processes. The first is a warm-up, which initializes the encoder.
TRIAL_CLIP_COUNT = 3
# With fewer uncached clips, no time estimate is logged.
MIN_CLIPS_FOR_TIME_ESTIMATE = 20

Sample = dict[str, Any]
Batch = dict[str, list[Any]]  # The keys of a sample, each with one value for each clip.


class ClipReader(WindowedPipeline):
    """A test pipeline that skips decoding where the cache has a clip's features.

    In addition to mmaction2's `inputs` and `data_samples`, a sample has these keys:

    - `features`: The cached float32 features as bytes, or None. If they are present, `inputs` may be empty.
    - `entry`: The `CacheEntry` for the features, or None if they are not cacheable.
    - `filename`: The video's path, for error messages.
    - `is_actor_missing`: The flag of one of `ACTOR_TRANSFORMS`, or None if it is unknown.
    - `shows_nothing`: Whether the video is blank, such as a covered lens or a single frame.

    Args:
        steps: The config of each transform.
        model: The model that the samples are for. Without it, the cache is not used.
        still_placeholder: The features `[D]` to substitute for a clip without motion, which then needs no encoder.
            They are valid for prediction, but not for training.
        reports_actor: Also read `is_actor_missing` from the cache, and run the pipeline if only the features are there.
        localizer: Supplies the key `detections`. By default it takes each video alone; see `bind_source`.

    Attributes:
        localizer: None unless a transform has `uses_detections`.
    """

    def __init__(
        self,
        steps: Sequence[Mapping[str, Any]],
        model: Any = None,
        still_placeholder: Tensor | None = None,
        reports_actor: bool = False,
        localizer: Localizer | None = None,
    ) -> None:
        super().__init__(steps)
        self.reports_actor = reports_actor and any(step["type"] in ACTOR_TRANSFORMS for step in steps)
        self.feature_key = compute_feature_key(model, steps)
        self.still_placeholder = None if still_placeholder is None else still_placeholder.numpy().tobytes()
        # A reader that is given its localizer may be pickled for a worker process, and must not carry the encoder.
        self._localizer_encoder = get_localizer_encoder(model) if localizer is None else None
        self.localizer: Localizer | None = None
        if self.uses_detections:
            self.localizer = localizer or make_localizer(ClipTable(Path(), [], []), encoder=self._localizer_encoder)

    @property
    def uses_detections(self) -> bool:
        """Whether a transform reads the key `detections`."""
        return uses_detections(self.transforms)

    def bind_source(self, table: ClipTable, detections_path: StrPath | None = None) -> "ClipReader":
        """Return a copy that takes each video's references from `table`, or its boxes from a MegaDetector file.

        Args:
            table: The whole source, so that no result depends on which of its clips a run or a rank reads.

        Raises:
            InputError: `detections_path` is invalid, or no transform would use it.
        """
        if self.uses_detections:
            return self.bind_localizer(make_localizer(table, detections_path, encoder=self._localizer_encoder))
        if detections_path is not None:
            raise InputError(
                f"--detections {detections_path}: this model cannot use detections, because its pipeline has no "
                "TrackActors, and it must get the features that it was fitted on. Omit the option, or make a new "
                "model with `bgdebias fit`."
            )
        return self

    def bind_localizer(self, localizer: Localizer | None) -> "ClipReader":
        """Return a copy that uses `localizer`, or this reader if that is None or no transform would use it."""
        if localizer is None or not self.uses_detections:
            return self
        reader = copy.copy(self)
        reader.localizer = localizer
        return reader

    def read(self, clip: Clip) -> Sample:
        """Return the sample of `clip`, whose paths must be absolute or relative to the working directory."""
        return self(make_pipeline_input(clip))

    def get_cache_entry(self, clip: Clip) -> CacheEntry | None:
        """Return the cache entry for the features of `clip`, or None if they are not cacheable."""
        return self._make_cache_entry(self._add_detections(make_pipeline_input(clip)))

    def has_features(self, clip: Clip) -> bool:
        """Return whether the cache has the features of `clip`, or records that `still_placeholder` applies to it."""
        info = make_pipeline_input(clip)
        if (marker := self._make_localized_marker(info)) and not marker.path.exists():
            return False  # The key of the features needs the detections, which would encode all references of `clip`.
        info = self._add_detections(info)
        entry = self._make_cache_entry(info)
        return (entry is not None and entry.path.exists()) or self._is_cached_as_still(info)

    def __call__(self, info: dict[str, Any]) -> Sample:
        marker, info = self._make_localized_marker(info), self._add_detections(info)
        if marker:
            marker.get_or_compute(lambda: b"localized")
        path, window, entry = info["filename"], info.get("window"), self._make_cache_entry(info)
        features = entry.read() if entry else None
        if features and not np.isfinite(np.frombuffer(features, np.float32)).all():
            features = None  # Release 0.2.0 cached the results of a float16 overflow.
        if not features and self._is_cached_as_still(info):
            features = self.still_placeholder
        with cache_decoded_frames():
            sample = (self._read_cached_sample(info) if features else None) or self._run_pipeline(info)
            is_blank_video = read_blank_flag(path, window)
        if not features and self.still_placeholder and get_still_flag(sample["data_samples"].motion):
            features = self.still_placeholder
            if still_entry := self._make_cache_entry(info, "stillness"):
                still_entry.store(b"still")
        return dict(sample, features=features, entry=entry, filename=str(path), shows_nothing=is_blank_video)

    def _add_detections(self, info: dict[str, Any]) -> dict[str, Any]:
        if self.localizer is None:
            return info
        return dict(info, detections=self.localizer.locate(info["filename"], info.get("window")))

    def _make_localized_marker(self, info: Mapping[str, Any]) -> CacheEntry | None:
        return None if self.localizer is None else self._make_cache_entry(info, LOCALIZED_ENTRY_NAME)

    def _make_cache_entry(self, info: Mapping[str, Any], name: str = "features") -> CacheEntry | None:
        if self.feature_key is None:
            return None
        paths = [info["filename"]]
        if info.get("empty_clip") and not info.get("test_mode"):
            paths.append(info["empty_clip"])
        settings = f"{name} {self.feature_key} of {info.get('window')}"
        if "detections" in info:  # With the references in the key, adding a video would invalidate its neighbors.
            settings += f" with {info['detections']!r}"
        return CacheEntry(paths, settings)

    def _is_cached_as_still(self, info: Mapping[str, Any]) -> bool:
        entry = self._make_cache_entry(info, "stillness") if self.still_placeholder else None
        return entry is not None and entry.read() is not None

    def _read_cached_sample(self, info: Mapping[str, Any]) -> Sample | None:
        """Return a sample without frames, or None if `reports_actor` needs a flag that is not cached."""
        if not self.reports_actor:
            return dict(_make_frameless_sample(info), is_actor_missing=None)
        entry = self._make_cache_entry(info, ACTOR_FLAG_ENTRY_NAME)
        flag = entry.read() if entry else None
        return None if flag is None else dict(_make_frameless_sample(info), is_actor_missing=flag == bytes([True]))

    def _run_pipeline(self, info: dict[str, Any]) -> Sample:
        """Run the transforms, and cache `is_actor_missing`, which the last of them drops as it packs the sample."""
        path, entry = info["filename"], self._make_cache_entry(info, ACTOR_FLAG_ENTRY_NAME)
        results = run_pipeline(self.transforms[:-1], info)
        sample = results and run_pipeline(self.transforms[-1:], results)
        if sample is None:
            raise InputError(f"{path}: a transform of the pipeline returned None.")
        flag = results.get("is_actor_missing")
        if entry and flag is not None:
            entry.store(bytes([flag]))
        return dict(sample, is_actor_missing=flag)


def get_localizer_encoder(model: Any) -> Any:
    """Return the encoder that `model` stores for the localizer, or None if it has none."""
    return getattr(model, "localizer_encoder", None)


def get_test_pipeline(config: Config) -> list[Any]:
    """Return the transform configs of the test dataset or, if `config` has none, its `test_pipeline`."""
    return config.test_dataloader.dataset.pipeline if config.get("test_dataloader") else config.test_pipeline


def make_pipeline_input(clip: Clip) -> dict[str, Any]:
    """Build the dictionary that the first transform of a pipeline takes."""
    window, empty_clip = convert_interval_to_frames(clip.path, clip.interval), clip.background or None
    return dict(filename=str(clip.path), start_index=0, modality="RGB", window=window, empty_clip=empty_clip)


def _make_frameless_sample(info: Mapping[str, Any]) -> Sample:
    data_sample = ActionDataSample()
    if "label" in info:
        data_sample.set_gt_label(info["label"])
    return dict(inputs=torch.empty(0), data_samples=data_sample)


def remove_backgrounds(clips: Iterable[Clip]) -> list[Clip]:
    """Clear each clip's `background`, as in most predictions, so that its features do not depend on other clips."""
    return [clip._replace(background="") for clip in clips]


def compute_feature_key(model: Any, steps: Sequence[Mapping[str, Any]]) -> str | None:
    """Hash everything but the video that a clip's features depend on: weights, settings, pipeline and libraries.

    Returns:
        The hash, or None if the features are not cacheable.
    """
    if not hasattr(model, "get_feature_modules") or not all(map(_is_deterministic, steps)):
        return None
    modules = model.get_feature_modules()
    if not all(type(module).__module__.startswith(("bgdebias.", "mmaction.")) for module in modules):
        return None  # A user's own code has no version, and may change at any time.
    weights_hash = hashlib.sha256()
    for module in modules:
        for name, tensor in sorted(module.state_dict().items()):
            weights_hash.update(name.encode())
            weights_hash.update(tensor.cpu().contiguous().numpy().data)
    library_versions = av.__version__, cv2.__version__, torch.__version__.partition("+")[0]
    device_type = next(model.parameters()).device.type
    settings = _normalize_config([model.get_feature_settings(), steps])
    return hash_value((FEATURES_VERSION, library_versions, device_type, settings, weights_hash.hexdigest()))


def _is_deterministic(step: Mapping[str, Any]) -> bool:
    if step["type"] in TEST_MODE_DETERMINISTIC_TRANSFORMS:
        return step.get("test_mode", False)
    return step["type"] in DETERMINISTIC_TRANSFORMS


def _normalize_config(value: Any) -> Any:
    """Sort mappings and convert tuples to lists, so that a config hashes the same after a round trip to disk."""
    if isinstance(value, Mapping):
        return sorted((key, _normalize_config(item)) for key, item in value.items())
    if isinstance(value, list | tuple):
        return list(map(_normalize_config, value))
    return value


def get_code_versions() -> tuple[object, ...]:
    """Return the versions and the `--frame-rate` that a result depends on, for the task keys of `utils.journal`."""
    library_versions = av.__version__, cv2.__version__, str(torch.__version__)
    return bgdebias.__version__, get_cache_versions(), FEATURES_VERSION, get_frame_rate(), library_versions


def get_model_state(model_path: StrPath) -> FileState | None:
    """Identify a checkpoint file for the task keys of `utils.journal`. None if it is missing."""
    return get_file_state(model_path) if Path(model_path).is_file() else None


def make_video_key_function(localizer: Localizer | None) -> Callable[[str], object]:
    """Return a function that identifies a video and the other files that `localizer` reads for it, for task keys.

    The function raises `VideoError` only for the video itself. It memoizes file states, so make one for each run.
    """

    @functools.cache
    def get_reference_state(path: str) -> str | None:
        try:
            return hash_value(get_file_state(path))
        except VideoError:
            return None

    @functools.lru_cache(maxsize=1)  # A video's windows are consecutive.
    def get_video_key(path: str) -> object:
        reference_paths = [] if localizer is None else localizer.get_reference_paths(path)
        return get_file_state(path), [get_reference_state(reference_path) for reference_path in reference_paths]

    return get_video_key


class InferenceResult(NamedTuple):
    """The output of `iter_predictions` for one clip.

    Attributes:
        error_message: Why the clip could not be read. The other fields then keep their defaults.
        prediction: The clip's data sample, with `pred_score` and `pred_label`. None without `return_predictions`.
        features: float32 `[D]`, on the CPU. None without `return_features`.
        is_bypassed: Whether the clip gets a constant prediction, as a blank video or a clip without motion.
            Its `features` are then not meaningful.
        is_actor_missing: Whether something moves but no actor was found. See `ClipReader.reports_actor`.
    """

    clip: Clip
    error_message: str | None = None
    prediction: ActionDataSample | None = None
    features: Tensor | None = None
    is_bypassed: bool = False
    is_actor_missing: bool = False


def iter_predictions(
    model: Any,
    reader: ClipReader,
    clips: Iterable[Clip],
    classes: Sequence[str] = (),
    *,
    batch_size: int = DEFAULT_BATCH_SIZE,
    workers: int | None = None,
    return_predictions: bool = True,
    return_features: bool = False,
) -> Iterator[InferenceResult]:
    """Run `model` on `clips` in batches, while threads read ahead.

    Args:
        classes: As for `predict_batch`.
        batch_size: Applies to a GPU. See `get_batch_size`.
        workers: The number of reader threads. By default `get_reader_thread_count()`.
        return_predictions: Set it to False to extract features for a head that is not fitted yet.
        return_features: Also return each clip's features. `model` must be a `ClosedFormRecognizer`.

    Yields:
        One result for each clip, in order. An unreadable clip gets an `error_message`, and raises nothing.
    """
    for read_results in _prefetch_batches(reader, clips, get_batch_size(model, batch_size), workers):
        samples = [sample for _, sample, _ in read_results if sample is not None]
        features: Iterator[Tensor | None] = itertools.repeat(None)
        predictions: Iterator[ActionDataSample | None] = itertools.repeat(None)
        if samples:
            batch = collate_samples(samples)
            if return_features:
                batch_features = describe_batch(model, batch)
                batch["features"] = [row.numpy().tobytes() for row in batch_features]  # `predict_batch` reuses them.
                features = iter(batch_features)
            if return_predictions:
                predictions = iter(predict_batch(model, batch, classes))
        for clip, sample, error_message in read_results:
            if sample is None:
                yield InferenceResult(clip, error_message)
                continue
            has_placeholder = reader.still_placeholder is not None and sample["features"] == reader.still_placeholder
            yield InferenceResult(
                clip,
                prediction=next(predictions),
                features=next(features),
                is_bypassed=has_placeholder or sample["shows_nothing"],
                is_actor_missing=bool(sample["is_actor_missing"]),
            )


class _ReadResult(NamedTuple):
    clip: Clip
    sample: Sample | None
    error_message: str | None


def _prefetch_batches(
    reader: ClipReader, clips: Iterable[Clip], batch_size: int, workers: int | None
) -> Iterator[list[_ReadResult]]:
    """Yield the clips in order, `batch_size` at a time, while threads read the following ones."""

    def read_clip(clip: Clip) -> _ReadResult:
        try:
            return _ReadResult(clip, reader.read(clip), None)
        except VideoError as error:
            return _ReadResult(clip, None, str(error))

    thread_count = workers or get_reader_thread_count()
    prefetch_count = max(batch_size, thread_count)
    with closing(map_in_threads(read_clip, clips, thread_count, prefetch_count=prefetch_count)) as read_results:
        while batch := list(itertools.islice(read_results, batch_size)):
            yield cast(list[_ReadResult], batch)  # `read_clip` raises no `VideoError`.


def get_reader_thread_count() -> int:
    """Return the default number of threads that read videos."""
    return min(count_usable_cores(), MAX_READER_THREADS)


def get_batch_size(model: Any, gpu_batch_size: int) -> int:
    """Return 1 on a CPU, where batching saves no time but would make the last bits of a result depend on the batch."""
    return 1 if next(model.parameters()).device.type == "cpu" else gpu_batch_size


def collate_samples(samples: Sequence[Sample]) -> Batch:
    """Convert a list of samples to a dictionary of lists."""
    return {key: [sample[key] for sample in samples] for key in samples[0]}


@torch.no_grad()
def predict_batch(model: Any, batch: Batch, classes: Sequence[str] = ()) -> list[ActionDataSample]:
    """Predict a batch of samples.

    Args:
        classes: The name of each label. A blank video gets the learned class that `is_blank`, or else no label.

    Returns:
        The data samples of `batch`, each with its `pred_score` `[num_classes]` and `pred_label`.

    Raises:
        InputError: A score is NaN, or a feature is not finite.
    """
    if hasattr(model, "predict_from_features"):
        results = model.predict_from_features(describe_batch(model, batch), batch["data_samples"])
    else:
        sub_batches = _group_by_shape(batch, range(len(batch["inputs"])))
        results = [result for sub_batch in sub_batches for result in model.test_step(sub_batch)]
    for row, result in enumerate(results):
        if result.pred_score.isnan().any():
            raise _make_non_finite_error("scores", batch, row)
    for result, is_blank_video in zip(results, batch.get("shows_nothing", ()), strict=False):
        if is_blank_video:
            blank_labels = [label for label in get_learned_labels(model) if classes and is_blank(classes[label])]
            result.pred_label = torch.tensor(blank_labels[:1], dtype=torch.long)
            result.pred_score = torch.zeros(len(result.pred_score)).index_fill(0, result.pred_label, 1)
    return results


@torch.no_grad()
def describe_batch(model: Any, batch: Batch) -> Tensor:
    """Extract the features of a batch with a `ClosedFormRecognizer`, and cache those that were not cached.

    Returns:
        float32 features `[N, D]`, on the CPU.

    Raises:
        InputError: A computed feature is not finite.
    """
    defaults = [None] * len(batch["inputs"])
    cached, entries = batch.get("features", defaults), batch.get("entry", defaults)
    features_by_row = {row: np.frombuffer(content, np.float32) for row, content in enumerate(cached) if content}
    missing_rows = [row for row in range(len(cached)) if row not in features_by_row]
    computed = (model.compute_batch_features(group).cpu().numpy() for group in _group_by_shape(batch, missing_rows))
    for row, features in zip(missing_rows, itertools.chain.from_iterable(computed), strict=True):
        if not np.isfinite(features).all():
            raise _make_non_finite_error("features", batch, row)
        features_by_row[row] = features
        if entries[row]:
            entries[row].store(features.tobytes())
    return torch.from_numpy(np.stack([features_by_row[row] for row in sorted(features_by_row)]))


def _group_by_shape(batch: Batch, rows: Iterable[int]) -> Iterator[Batch]:
    """Split `rows` into consecutive groups of one input shape, since padding would change the scores."""
    for _, group in itertools.groupby(rows, key=lambda row: batch["inputs"][row].shape):
        group_rows = list(group)
        yield {key: [batch[key][row] for row in group_rows] for key in ("inputs", "data_samples")}


def _make_non_finite_error(quantity: str, batch: Batch, row: int) -> InputError:
    clip_name = batch["filename"][row] if "filename" in batch else "a clip"
    return InputError(
        f"The model's {quantity} for {clip_name} contain NaN or infinite values. Either its weights are not finite, "
        "or it overflows in half precision: turn off --amp and fp16, or use --device cpu."
    )


def prepare_for_inference(model: Any, device: str | None) -> Any:
    """Move `model` to `device`, in eval mode and without gradients. The default is a CUDA GPU, or else the CPU."""
    try:
        return model.to(device or get_device()).eval().requires_grad_(False)
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"The device {device!r} cannot be used: {error}") from error


def get_learned_labels(model: Any) -> list[int]:
    """Return, in ascending order, the labels that an incremental head has seen, or all labels of any other head."""
    return sorted(getattr(model.cls_head, "seen", torch.arange(model.cls_head.num_classes)).tolist())


def estimate_extraction_seconds(
    model: Any, reader: ClipReader, clips: Sequence[Clip], min_clip_count: int = TRIAL_CLIP_COUNT
) -> float:
    """Estimate the time to extract the uncached features of `clips`, by timing a few. Their features stay cached.

    Args:
        min_clip_count: The minimum number of uncached clips for which an estimate is made.

    Returns:
        Seconds. 0 if the features are not cacheable, too few clips are uncached, or a probed video is unreadable.
    """
    if reader.feature_key is None or len(clips) < min_clip_count:
        return 0
    probed = [clips[index] for index in sample_uniform_indices(min(CACHE_PROBE_CLIP_COUNT, len(clips)), len(clips))]
    try:
        uncached = [clip for clip in probed if not reader.has_features(clip)]
        uncached_count = len(uncached) / len(probed) * len(clips)
        if uncached_count < min_clip_count or len(uncached) < TRIAL_CLIP_COUNT:
            return 0
        trial_clips = [uncached[index] for index in sample_uniform_indices(TRIAL_CLIP_COUNT, len(uncached))]
        localization_seconds = _measure_localization_seconds(reader.localizer, trial_clips)
        _, *durations = [_measure_clip_seconds(model, reader, clip) for clip in trial_clips]
    except VideoError:  # The extraction itself will report it.
        return 0
    return uncached_count * (localization_seconds + sum(durations) / len(durations))


def _measure_localization_seconds(localizer: Localizer | None, clips: Sequence[Clip]) -> float:
    """Localize `clips`, and return the seconds for each clip of a whole run, which encodes each reference only once."""
    if localizer is None:
        return 0
    start_time = time.perf_counter()
    for clip in clips:
        localizer.locate(str(clip.path), convert_interval_to_frames(clip.path, clip.interval))
    paths = {str(clip.path) for clip in clips}
    reference_paths = {reference for path in paths for reference in localizer.get_reference_paths(path)}
    return (time.perf_counter() - start_time) / (len(clips) + len(reference_paths - paths))


def _measure_clip_seconds(model: Any, reader: ClipReader, clip: Clip) -> float:
    start_time = time.perf_counter()
    batch = collate_samples([reader.read(clip)])
    read_end_time = time.perf_counter()
    describe_batch(model, batch)
    read_seconds, encode_seconds = read_end_time - start_time, time.perf_counter() - read_end_time
    return read_seconds / get_reader_thread_count() + encode_seconds  # `iter_predictions` reads in parallel.


def log_time_estimate(model: Any, reader: ClipReader, clips: Sequence[Clip]) -> None:
    """Log the expected extraction time, unless few clips are uncached or other ranks share the work."""
    if get_rank().world_size > 1:
        return
    if seconds := estimate_extraction_seconds(model, reader, clips, MIN_CLIPS_FOR_TIME_ESTIMATE):
        logger.info(f"Looking at {len(clips):,} clips should take about {format_minutes(seconds)} on this computer.")
