"""Choose the scenes of an audit, and assign several to each actor. The plan does not depend on any prediction."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from ..data import Clip
from ..evaluation.classification import get_cluster_ids
from ..utils.parallel import track_progress
from .clip_loader import SegmentedClip

# The number of scenes into which each actor is composited by default.
DEFAULT_SWAP_COUNT = 6
# The target number of actors in each scene, from whose predictions the scene's class is estimated.
ACTORS_PER_SCENE = 24
# The minimum number of scenes. In a small audit it takes precedence over `ACTORS_PER_SCENE`.
MIN_SCENE_COUNT = 8
# The number of a site's clips that are decoded to find the background with the least residue of its actor.
SCENE_CANDIDATE_COUNT = 3
# With fewer sites, an actor would not have two other sites to compare, so scenes of its own site are allowed.
MIN_SITE_COUNT = 3

LoadClip = Callable[[int], SegmentedClip]


@dataclass(frozen=True)
class SwapPlan:
    """A clip is identified by its dataset index, and a scene by the index of the clip whose background it is.

    Attributes:
        scenes: The background image of each scene, uint8 `[H, W, 3]`.
        swaps: For each clip, the scenes into which its actor is composited.
    """

    clips: dict[int, Clip]
    scenes: dict[int, np.ndarray]
    swaps: dict[int, list[int]]
    seed: int


def make_swap_plan(
    clips: Mapping[int, Clip], load_clip: LoadClip, swap_count: int = DEFAULT_SWAP_COUNT, seed: int = 0
) -> SwapPlan:
    """Choose the scenes from the backgrounds of `clips`, and assign up to `swap_count` of them to each clip.

    Args:
        clips: By dataset index.
        load_clip: Decodes and segments the clip with a dataset index.
    """
    rng = np.random.default_rng(seed)
    sites = dict(zip(clips, get_cluster_ids(list(clips.values())), strict=True))
    scene_count = min(len(clips), max(MIN_SCENE_COUNT, 2 * swap_count, len(clips) * swap_count // ACTORS_PER_SCENE))
    scenes: dict[int, np.ndarray] = {}
    unused_indices = rng.permutation(list(clips)).tolist()
    for _ in track_progress(range(scene_count), "Choosing scenes"):
        candidates = _select_scene_candidates(unused_indices, list(scenes), clips, sites)
        index, background = _select_cleanest_scene(candidates, load_clip)
        scenes[index] = background
        unused_indices.remove(index)
    return SwapPlan(dict(clips), scenes, _assign_scenes(clips, sites, list(scenes), swap_count, rng), seed)


def _select_scene_candidates(
    unused_indices: list[int], scenes: list[int], clips: Mapping[int, Clip], sites: Mapping[int, str]
) -> list[int]:
    """Select clips of the site with the fewest scenes so far. Ties go by class, since scenes correlate with classes."""
    site_counts = Counter(sites[index] for index in scenes)
    class_counts = Counter(clips[index].labels for index in scenes)
    ranked = sorted(unused_indices, key=lambda index: (site_counts[sites[index]], class_counts[clips[index].labels]))
    same_site = [index for index in ranked if sites[index] == sites[ranked[0]]]
    with_empty_clip = [index for index in same_site if clips[index].background]
    return with_empty_clip[:1] or same_site[:SCENE_CANDIDATE_COUNT]


def _select_cleanest_scene(candidates: list[int], load_clip: LoadClip) -> tuple[int, np.ndarray]:
    """Return the index and the background of the candidate whose actor is the least static."""
    segmented_clips = {index: load_clip(index) for index in candidates}
    best_index = min(segmented_clips, key=lambda index: segmented_clips[index].static_ratio)
    background = segmented_clips[best_index].background
    return best_index, background[len(background) // 2].copy()


def _assign_scenes(
    clips: Mapping[int, Clip], sites: Mapping[int, str], scenes: list[int], swap_count: int, rng: np.random.Generator
) -> dict[int, list[int]]:
    """Draw each clip's scenes from other sites, so that all scenes are used about equally often."""
    has_enough_sites = len(set(sites.values())) >= MIN_SITE_COUNT
    use_counts: dict[int, int] = defaultdict(int)
    swaps = {}
    for index in rng.permutation(list(clips)).tolist():
        eligible = [scene for scene in scenes if clips[scene].recording != clips[index].recording]
        if has_enough_sites:
            eligible = [scene for scene in eligible if sites[scene] != sites[index]]
        # Add noise of up to two uses, or the same few scenes would always be assigned together.
        swaps[index] = sorted(eligible, key=lambda scene: use_counts[scene] + 2 * rng.random())[:swap_count]
        for scene in swaps[index]:
            use_counts[scene] += 1
    return swaps
