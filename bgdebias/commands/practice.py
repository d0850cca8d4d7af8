"""`bgdebias practice`: synthetic camera-trap footage for the tutorial."""

from collections.abc import Iterator, Sequence
from datetime import datetime, timedelta
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..data.synthetic import FOREST_FPS, paint_forest_scene, render_forest_clip
from ..data.table_io import write_rows
from ..errors import InputError
from ..utils.files import StrPath, check_output_paths
from ..utils.output_guard import guard_outputs
from ..utils.parallel import track_progress
from ..video import write_video

# The sites of the unlabeled season, and the true label of each clip at one of them.
SITES = ("clearing", "hollow", "marsh", "ridge", "river", "thicket")
SEASON_LABELS = ("blank",) * 9 + ("walk",) * 3 + ("hop",) * 2 + ("climb",) * 2
# The sites of the labeled test set, and the label of each clip at one of them.
TEST_SITES = ("gorge", "grove", "spring")
TEST_SITE_LABELS = ("blank", "walk", "hop", "climb") * 3

FIRST_DAY = datetime(2025, 5, 1)
# The range of hours in which each class is recorded.
ACTIVE_HOURS = {"walk": (5, 10), "hop": (16, 21), "climb": (10, 16), "blank": (0, 24)}
# Clips outside these hours are rendered as infrared.
DAYLIGHT_HOURS = range(6, 19)


class _PlannedClip(NamedTuple):
    """The metadata and the background of a clip that is yet to be rendered."""

    site: str
    name: str
    label: str
    time: datetime
    scene: np.ndarray


@guard_outputs
def practice(out: StrPath, seed: int = 0) -> None:
    """Write generated clips of a drawn animal into `out`.

    `season` has one directory per site and no labels; `answers.csv` has the true ones. `other_sites` has labeled
    clips from further sites, in one directory per class.

    Example:
        >>> practice("practice")  # doctest: +SKIP
    """
    out, rng = Path(out), np.random.default_rng(seed)
    if out.exists() and any(out.iterdir()):  # There is no --overwrite, since real footage has the same names.
        raise InputError(f"{out} is not empty. Choose another --out.")
    season_clips = {f"season/{clip.site}/{clip.name}": clip for clip in _plan_clips(SITES, SEASON_LABELS, rng)}
    test_clips = {
        f"other_sites/{clip.label}/{clip.site}/{clip.name}": clip
        for clip in _plan_clips(TEST_SITES, TEST_SITE_LABELS, rng)
    }
    check_output_paths([out / path for path in ("answers.csv", *season_clips, *test_clips)], overwrite=False)

    write_rows(
        out / "answers.csv",
        [("filepath", "label", "site"), *((path, clip.label, clip.site) for path, clip in season_clips.items())],
    )
    for path, clip in track_progress((season_clips | test_clips).items(), "Rendering clips"):
        frames = render_forest_clip(clip.scene, clip.label, rng, is_night=clip.time.hour not in DAYLIGHT_HOURS)
        tags = {"creation_time": f"{clip.time.isoformat()}Z"}
        write_video(out / path, frames, FOREST_FPS, options={"preset": "ultrafast"}, metadata=tags)
    print(f"{out / 'season'} has {len(season_clips)} clips from {len(SITES)} sites, without labels.")
    print(f"{out / 'answers.csv'} has their true labels.")
    print(f"{out / 'other_sites'} has {len(test_clips)} labelled clips from {len(TEST_SITES)} more sites, for testing.")


def _plan_clips(sites: Sequence[str], labels: Sequence[str], rng: np.random.Generator) -> Iterator[_PlannedClip]:
    """Plan one clip per day at each site, with `labels` in random order."""
    for site in sites:
        scene = paint_forest_scene(rng)
        for day, label in enumerate(rng.permutation(labels).tolist()):
            time = FIRST_DAY + timedelta(days=day, seconds=round(3600 * rng.uniform(*ACTIVE_HOURS[label])))
            yield _PlannedClip(site, f"PICT{day + 1:04}.MP4", label, time, scene)
