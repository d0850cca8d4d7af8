"""GPU checks of the presets: a model is fitted on the GPU, and scores new clips there and on the CPU."""

import contextlib
import io
import time
from pathlib import Path
from typing import NamedTuple

import torch

import bgdebias
from benchmarks.common.timing import set_environment
from benchmarks.gpu.training import Check
from bgdebias.data import read_source
from bgdebias.testing import MOTION_DIRECTIONS, write_class_directories

SCORE_TOLERANCE = 0.1  # The CPU rounds to int8, and the GPU to half precision.
MAX_CLIP_COUNT = 24


class TimedScores(NamedTuple):
    scores: torch.Tensor  # [clips, classes]
    seconds_per_clip: float


def score_videos(model: Path, videos: list[str], device: str) -> TimedScores:
    """Score `videos[1:]` with an empty cache, after the first video has warmed up the model."""
    with set_environment(BGDEBIAS_CACHE=str(model.parent / f"cache_{device}")):
        classifier = bgdebias.Classifier(model, device)
        list(classifier.predict(videos[:1]))
        start = time.perf_counter()
        scores = [list(prediction.scores.values()) for prediction in classifier.predict(videos[1:])]
        return TimedScores(torch.tensor(scores), (time.perf_counter() - start) / len(scores))


def check_preset(preset: str, scratch: Path, source: Path | None) -> Check:
    """`source` has labelled videos with a test split. Without it, clips are generated."""
    directory = scratch / preset
    with contextlib.redirect_stdout(io.StringIO()):
        if source is None:
            source = write_class_directories(directory / "train", range(6), list(MOTION_DIRECTIONS))
            unseen = read_source(
                write_class_directories(directory / "test", range(6, 15), list(MOTION_DIRECTIONS), seed=1)
            ).table
        else:
            table = read_source(source).table
            unseen = table.replace_clips(table.get_split_clips("test"))
        bgdebias.fit(source, directory / "model.pth", preset=preset, device="cuda")
    clips = unseen.make_paths_absolute().clips
    videos = [clip.path for clip in clips[:: max(1, len(clips) // MAX_CLIP_COUNT)]][: MAX_CLIP_COUNT + 1]

    on_gpu, on_cpu = (score_videos(directory / "model.pth", videos, device) for device in ("cuda", "cpu"))
    agreement_count = int((on_gpu.scores.argmax(dim=1) == on_cpu.scores.argmax(dim=1)).sum())
    difference = float((on_gpu.scores - on_cpu.scores).abs().max())
    summary = (
        f"the same top class in {agreement_count} of {len(on_gpu.scores)} clips, scores within {difference:.3f}; "
        f"{on_gpu.seconds_per_clip:.3f} s a clip against {on_cpu.seconds_per_clip:.3f} s"
    )
    return Check(f"The {preset} preset, against the CPU", summary, difference <= SCORE_TOLERANCE)
