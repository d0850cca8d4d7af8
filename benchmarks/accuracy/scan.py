"""Measure how well `scan` ranks clips with an actor above real camera-trap footage without an animal.

python -m benchmarks.accuracy.scan --data data

The actors are the composites of forest10. The empty footage is cut from the Taï clips, in segments as long as a
forest10 clip. Both are scanned as they are, and again with a startup effect, a running timestamp and rain.
"""

import argparse
import csv
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from bgdebias import read_frames
from bgdebias.utils.formatting import Table
from bgdebias.video import write_video
from bgdebias.vision.frame_differencing import MOTION_SCORE_THRESHOLD, compute_motion_scores

# The seconds of each Taï clip that show no animal but insects. They are model-labelled, from a frame for each second
# with its changes marked. The settings were chosen on the first four clips, and on forest10's training split.
EMPTY_INTERVALS = {
    "ACP000exq1": ("train", 10, 15),  # insects
    "ACP000f16e": ("train", 4.5, 15),  # a clock
    "ACP000fybv": ("train", 0, 11),  # a clock, and a change of exposure
    "ACP000gjxb": ("train", 3.5, 15),  # plants that swing
    "ACP000e3xs": ("test", 7, 15),  # a leaf that swings
    "ACP000fkyz": ("test", 3, 15),
    "ACP000g9ew": ("test", 4, 15),  # a clock, and leaves
    "ACP000gq03": ("test", 10.5, 15),
}
FPS = 24  # of the Taï clips
SEGMENT_FRAME_COUNT = 60
# Empty segments are few, so each gets this many random sets of distractors.
DRAW_COUNT = 3
WHITE = (255, 255, 255)


class LabeledClip(NamedTuple):
    path: Path
    split: str
    has_actor: bool


def apply_gains(frames: np.ndarray, gains: Iterable[float | np.ndarray]) -> None:
    for frame, gain in zip(frames, gains, strict=False):
        frame[:] = np.clip(frame * np.asarray(gain, np.float32), 0, 255)


def add_splash_screen(frames: np.ndarray) -> None:
    for frame in frames[: FPS // 2]:
        cv2.putText(frame, "01-05-2024 21:14", (130, 220), cv2.FONT_HERSHEY_SIMPLEX, 1.5, WHITE, 3)


def add_lamp_delay(frames: np.ndarray) -> None:
    apply_gains(frames, [np.linspace(0.7, 0.3, frames.shape[2])[:, None]] * (FPS // 2))


STARTUP_EFFECTS: list[Callable[[np.ndarray], None]] = [
    lambda frames: apply_gains(frames, np.linspace(0.3, 1, FPS)),
    lambda frames: apply_gains(frames, np.linspace(2.5, 1, FPS)),
    lambda frames: apply_gains(frames, np.linspace([1.5, 1, 0.5], 1, FPS)),
    lambda frames: apply_gains(frames, [0, 0, 0, 0.03]),
    lambda frames: apply_gains(frames, [1, 1, 1, 1, 1, 3, 50, 50, 3]),
    add_splash_screen,
    add_lamp_delay,
]


def add_rain(frames: np.ndarray, rng: np.random.Generator) -> None:
    """Add 150 thin streaks, and 4 wide ones near the lens. A streak is longer than its drop's fall between frames."""
    height, width = frames.shape[1:3]
    widths = np.concatenate([rng.integers(1, 3, 150), rng.integers(6, 14, 4)])
    speeds = rng.uniform(25, 60, len(widths)) * np.where(widths > 3, 2.5, 1)
    intensities = rng.uniform(20, 70, len(widths))
    xs, ys = rng.uniform(0, width, len(widths)), rng.uniform(0, height, len(widths))
    for frame in frames:
        layer = np.zeros((height, width), np.uint8)
        for x, y, speed, level, thickness in zip(xs, ys, speeds, intensities, widths, strict=True):
            cv2.line(layer, (int(x), int(y)), (int(x - 0.1 * speed), int(y - 1.2 * speed)), level, thickness)
        cv2.add(frame, cv2.cvtColor(cv2.blur(layer, (3, 3)), cv2.COLOR_GRAY2RGB), frame)
        xs, ys = xs + speeds / 12, ys + speeds
        has_landed = ys > height + speeds
        xs[has_landed], ys[has_landed] = rng.uniform(0, width, has_landed.sum()), rng.uniform(0, 30, has_landed.sum())


def add_timestamp(frames: np.ndarray, rng: np.random.Generator) -> None:
    """Add a timestamp that passes midnight, so that all its digits change."""
    row, offset = rng.choice([30, len(frames[0]) - 12]), int(rng.integers(FPS))
    for index, frame in enumerate(frames, offset):
        text = ("2024-04-30 23:59:59", "2024-05-01 00:00:00", "2024-05-01 00:00:01", "2024-05-01 00:00:02")
        cv2.putText(frame, text[index // FPS], (200, int(row)), cv2.FONT_HERSHEY_SIMPLEX, 0.9, WHITE, 2)


def write_with_distractors(case: LabeledClip, directory: Path, seed: int) -> LabeledClip:
    path = directory / f"{case.path.stem}_{seed}.mp4"
    if not path.exists():
        frames, rng = read_frames(case.path), np.random.default_rng(seed)
        add_rain(frames, rng)
        STARTUP_EFFECTS[seed % len(STARTUP_EFFECTS)](frames)
        add_timestamp(frames, rng)
        write_video(path, frames, FPS, options={"preset": "ultrafast", "deblock": "0:0", "crf": "23"})
    return case._replace(path=path)


def iter_empty_segments(data: Path, directory: Path) -> Iterator[LabeledClip]:
    for name, (split, start, end) in EMPTY_INTERVALS.items():
        for start_index in range(int(start * FPS), end * FPS - SEGMENT_FRAME_COUNT + 1, SEGMENT_FRAME_COUNT):
            path = directory / f"{name}_{start_index}.mp4"
            if not path.exists():
                frames = read_frames(
                    data / f"clips/tai/{name}.mp4", range(start_index, start_index + SEGMENT_FRAME_COUNT)
                )
                write_video(path, frames, FPS, options={"preset": "veryfast", "crf": "18"})
            yield LabeledClip(path, split, has_actor=False)


def make_cases(data: Path, out: Path) -> dict[str, list[LabeledClip]]:
    with (data / "forest10/labels.csv").open(encoding="utf-8") as file:
        actors = [LabeledClip(data / "forest10" / row["filepath"], row["split"], True) for row in csv.DictReader(file)]
    empty = list(iter_empty_segments(data, out / "empty"))
    distorted = [
        write_with_distractors(case, out / "spoiled", seed) for seed, case in enumerate(actors + DRAW_COUNT * empty)
    ]
    return {"As they are": actors + empty, "With start-ups, clocks and rain": distorted}


def format_ranking_metrics(cases: list[LabeledClip]) -> list[str]:
    scores = np.array([compute_motion_scores(case.path).max_score for case in cases])
    has_actor = np.array([case.has_actor for case in cases])
    actors, empty = scores[has_actor], scores[~has_actor]
    ranked_above = (actors[:, None] > empty).mean(axis=1) >= 0.95
    counts = (ranked_above, actors >= MOTION_SCORE_THRESHOLD, empty >= MOTION_SCORE_THRESHOLD)
    return [f"{flags.sum()} of {len(flags)} ({flags.mean():.1%})" for flags in counts]


def main(data: Path, out: Path, splits: list[str]) -> None:
    rows = []
    for name, cases in make_cases(data, out).items():
        for split in splits:
            rows.append(
                [name, split, *format_ranking_metrics([case for case in cases if split in (case.split, "all")])]
            )
    header = ["Clips", "Split", "Actors above 95% of the empty", "Actors said to move", "Empty said to move"]
    print(Table(header, rows).to_markdown())
    print("\nThe whole Taï clips, in each of which the expert or the volunteers saw an animal:")
    for path in sorted(data.glob("clips/tai/*.mp4")):
        activity = compute_motion_scores(path)
        print(
            path.stem,
            activity.max_score,
            "{:.1f} to {:.1f} s".format(*activity.motion_interval) if activity.motion_interval else "",
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--data", type=Path, required=True, help="the directory with forest10/ and clips/tai/")
    parser.add_argument("--out", type=Path, default=Path("work_dirs/scan_ranking"), help="default: %(default)s")
    parser.add_argument("--splits", nargs="+", default=["train", "test", "all"], help="default: %(default)s")
    main(**vars(parser.parse_args()))
