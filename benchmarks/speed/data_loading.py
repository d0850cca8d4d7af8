"""Benchmark cases for data loading: the video functions, and training pipelines in a `DataLoader`."""

import copy
import os
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from mmengine import Config
from mmengine.dataset import pseudo_collate
from torch.utils.data import DataLoader

from benchmarks.common import baselines
from benchmarks.common.timing import Case, Inputs, Work, call_for_each, set_environment
from bgdebias import PairedVideoDataset, extract_background, read_frames, temporal_median
from bgdebias.config import CONFIG_DIRECTORY
from bgdebias.data import VideoListDataset
from bgdebias.engine.dataloading import collate_samples
from bgdebias.video import VideoReader
from bgdebias.video.frame_cache import MAX_CACHE_FRACTION
from bgdebias.video.images import encode_jpeg
from bgdebias.video.reader import sample_uniform_indices
from bgdebias.vision.background import load_background


def iter_function_cases(inputs: Inputs) -> Iterator[Case]:
    """Yield the cases for `read_frames`, `temporal_median` and `extract_background`."""
    for resolution, clips in inputs.clips.items():
        frame_indices = [sample_uniform_indices(8, VideoReader(clip).metadata.frame_count) for clip in clips]
        reads = (
            call_for_each(read_frames, clips, frame_indices),
            call_for_each(baselines.read_with_decord, clips, frame_indices),
        )
        yield Case(f"`read_frames`, 8 frames of {resolution}", "decord", len(clips), *reads)
    for resolution, clips in (("240p", inputs.clips["240p"]), ("720p", inputs.clips["720p"][:1])):
        decoded_clips = list(map(read_frames, clips))
        for name, frames in (
            (resolution, decoded_clips),
            (f"9 frames of {resolution}", [clip[:9] for clip in decoded_clips]),
        ):
            medians = call_for_each(temporal_median, frames), call_for_each(baselines.compute_numpy_median, frames)
            yield Case(f"`temporal_median`, {name}", "`np.median`", len(clips), *medians)
        backgrounds = (
            call_for_each(extract_background, clips),
            call_for_each(lambda clip: baselines.compute_numpy_median(baselines.read_with_decord(clip)), clips),
        )
        yield Case(f"`extract_background`, {resolution}", "decord, `np.median`", len(clips), *backgrounds)
        for peer_name, peer in (("Decoding alone", decode_without_conversion), ("Decoding to RGB", decode_to_rgb)):
            yield Case(
                f"`extract_background`, {resolution}", peer_name, len(clips), backgrounds[0], call_for_each(peer, clips)
            )


def decode_without_conversion(clip: Path) -> None:
    VideoReader(clip).verify_integrity()


def decode_to_rgb(clip: Path) -> None:
    deque(VideoReader(clip).iter_frames(), maxlen=0)


def make_paper_pipeline(cache: bool = True) -> list[Any]:
    """Return the training pipeline of Nguyen et al., with the frame cache on or off."""
    steps = copy.deepcopy(Config.fromfile(CONFIG_DIRECTORY / "_base_/clips_224.py").train_pipeline)
    decoder = next(step for step in steps if step.type == "VideoDecode")
    decoder.cache = cache
    return steps


def build_training_set(clips: Sequence[Path], directory: Path, cache: bool = True) -> VideoListDataset:
    """Build a single-class dataset of `clips`, writing its annotation file into `directory`."""
    (directory / "ours.txt").write_text("".join(f"{clip} 0\n" for clip in clips))
    return VideoListDataset(str(directory / "ours.txt"), "", ["any"], make_paper_pipeline(cache))


def make_loading_task(dataset: Any, count: int, *, ours: bool, workers: int = 0) -> Work:
    """Return a task that loads `count` samples in batches of 8. Its first call starts the workers.

    Args:
        ours: Collate with bgdebias's function, and not with mmengine's.
    """
    indices = [index % len(dataset) for index in range(count)]
    collate_fn = collate_samples if ours else pseudo_collate
    loader = DataLoader(
        dataset, 8, sampler=indices, collate_fn=collate_fn, num_workers=workers, persistent_workers=workers > 0
    )
    return lambda: sum(1 for _ in loader)


def warm_cache(dataset: Any) -> Any:
    """Read `dataset` until its frames are in the cache, and return it."""
    make_loading_task(dataset, 24 * len(dataset), ours=True)()
    return dataset


def iter_sample_cases(inputs: Inputs) -> Iterator[Case]:
    """Yield the cases for loading training samples in the main process, with and without the frame cache."""
    for resolution, clips in inputs.clips.items():
        count = 120 if resolution == "240p" else 8
        directory = inputs.make_directory()
        upstream = make_loading_task(
            baselines.build_upstream_training_set(clips, directory, make_paper_pipeline(), extracted=False),
            count,
            ours=False,
        )
        call_for_each(load_background, clips)()
        uncached = make_loading_task(build_training_set(clips, directory, cache=False), count, ours=True)
        yield Case(f"A training sample, {resolution}, from the video", "decord, Pillow", count, uncached, upstream)
        cached = make_loading_task(warm_cache(build_training_set(clips, directory)), count, ours=True)
        yield Case(f"A training sample, {resolution}, warm cache", "decord, Pillow", count, cached, upstream)
        if resolution == "240p":
            extracted = make_loading_task(
                baselines.build_upstream_training_set(
                    clips, inputs.make_directory(), make_paper_pipeline(), extracted=True
                ),
                count,
                ours=False,
            )
            yield Case(f"A training sample, {resolution}, warm cache", "JPEG frames, Pillow", count, cached, extracted)
            for size_ratio in (2, 10):
                yield make_full_cache_case(clips, inputs.make_directory(), size_ratio)

    clips, directory = inputs.clips["720p"], inputs.make_directory()
    rows = (f"{clip},{other},x,1,train\n" for clip, other in zip(clips, clips[1:] + clips[:1], strict=True))
    (directory / "pairs.csv").write_text("fg,bg,labels,camera,split\n" + "".join(rows))
    steps = Config.fromfile(CONFIG_DIRECTORY / "_base_/panaf.py").train_pipeline
    ours = warm_cache(PairedVideoDataset("", "train", steps, str(directory / "pairs.csv")))
    yield Case(
        "A 720p pair, warm cache",
        "decord, twice",
        8,
        make_loading_task(ours, 8, ours=True),
        make_loading_task(baselines.UpstreamPairDataset(clips, directory, steps), 8, ours=False),
    )


def make_full_cache_case(clips: Sequence[Path], directory: Path, size_ratio: int) -> Case:
    """Compare no frame cache with one whose capacity the frames exceed by a factor of `size_ratio`."""
    copies = write_copies(clips, directory, 30)
    jpeg_sizes = [
        VideoReader(clip).metadata.frame_count * len(encode_jpeg(read_frames(clip, [0])[0])) for clip in copies
    ]

    def make_epoch_task(cache: bool, gigabytes: float) -> Work:
        load_samples = make_loading_task(build_training_set(copies, directory, cache), len(copies), ours=True)

        def run_epoch() -> object:
            with set_environment(BGDEBIAS_CACHE=str(directory / f"cache {cache}"), BGDEBIAS_CACHE_GB=str(gigabytes)):
                return load_samples()

        for _ in range(4):  # This fills the cache.
            run_epoch()
        return run_epoch

    ours = make_epoch_task(True, sum(jpeg_sizes) / size_ratio / MAX_CACHE_FRACTION / 1e9)
    name = f"A training sample, 240p, frames {size_ratio} times the cache's room"
    return Case(name, "Ours with `cache=False`", len(copies), ours, make_epoch_task(False, 1))


def write_copies(clips: Sequence[Path], directory: Path, count: int) -> list[Path]:
    """Write `count` files that cycle through `clips`, each with different trailing bytes."""
    targets = [directory / f"copy_{n}{clips[n % len(clips)].suffix}" for n in range(count)]
    for index, target in enumerate(targets):
        target.write_bytes(clips[index % len(clips)].read_bytes() + os.urandom(4))  # `prepare` merges equal files.
    return targets


def iter_worker_cases(inputs: Inputs) -> Iterator[Case]:
    """Yield the case for loading training samples with one worker per core."""
    clips, directory, cores = inputs.clips["240p"], inputs.make_directory(), len(os.sched_getaffinity(0))
    ours = make_loading_task(warm_cache(build_training_set(clips, directory)), 160, ours=True, workers=cores)
    upstream = make_loading_task(
        baselines.build_upstream_training_set(clips, directory, make_paper_pipeline(), extracted=False),
        160,
        ours=False,
        workers=cores,
    )
    yield Case(f"A training sample, 240p, warm cache, {cores} workers", "decord, Pillow", 160, ours, upstream)
