"""Grouped, stratified splits: clips of one scene stay together, and each split gets its fraction of each class.

A view is a splitting protocol of Brookes et al. (CVPR 2025). In the disjoint view the splits share no site or camera;
in the overlapping view they share cameras, but no recording. scikit-learn's grouped splitters balance one label per
row, whereas a clip may have any number, so groups are assigned by a local search with random restarts.

Shapes: G groups; S splits, of which the first is training; K counters. Counter 0 counts all clips, the next ones the
clips of each class, and any others the clips of each camera.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from ..errors import InputError
from .clips import Clip, ClipTable, get_recording_name
from .names import SPLITS, normalize_site_name
from .validation import VIEWS, check_view, find_split_overlap, get_camera_key, make_split_overlap_error

# The target fractions of `ensure_split`.
TRAIN_TEST_FRACTIONS = dict(train=0.8, test=0.2)
# The cost of a class that is missing from a split, which exceeds any imbalance. It is doubled for training.
MISSING_CLASS_PENALTY = 100.0
# A split's size may miss its target by this fraction of all clips, in order to cover more classes.
SPLIT_SIZE_TOLERANCE = 0.05
# The number of random restarts of the local search.
RESTART_COUNT = 20
# From this many groups on, one start finds as good a split as `RESTART_COUNT` starts.
SINGLE_START_MIN_GROUP_COUNT = 500
# Smaller differences between costs or between fractions are treated as rounding errors.
ROUNDING_TOLERANCE = 1e-9


def ensure_split(
    table: ClipTable, seed: int = 0, inferred_sites: Mapping[str, str] | None = None
) -> tuple[ClipTable, list[str]]:
    """Return a table with a train and a test split, creating them unless the source has its own.

    A new split follows `TRAIN_TEST_FRACTIONS` as closely as the groups allow.

    Args:
        inferred_sites: A site for clips that have none, by path. It is used for the split, and not stored.

    Returns:
        The split table, and notes for the user on the limits of the split.

    Raises:
        InputError: A recording is in two splits, all clips come from one recording, or a class has no training clip.
    """
    notes = []
    if table.get_split_clips("train") and table.get_split_clips("val") and not table.get_split_clips("test"):
        notes.append("There is no test split, so the validation split is tested on.")
        table = table.replace_clips(
            clip._replace(split="test") if clip.split == "val" else clip for clip in table.clips
        )
    if table.get_split_clips("train") and table.get_split_clips("test"):
        notes += _check_existing_split(table)
    else:
        table, split_notes = _make_train_test_split(table, seed, inferred_sites or {})
        notes += split_notes
    if untrained_classes := _find_untrained_classes(table):
        raise InputError(
            f"The class {untrained_classes[0]!r} has no training video. Add clips of it from another camera, or "
            "give the source a split column that assigns some to train."
        )
    return table, notes


def _check_existing_split(table: ClipTable) -> list[str]:
    """Reject a source's split that shares a recording, and return notes on shared or unknown sites."""
    check_view(table, "overlap")
    if overlap := find_split_overlap(table, lambda clip: clip.recording):
        raise make_split_overlap_error(*overlap)
    notes = _format_unknown_camera_notes(table.clips)
    if overlap := find_split_overlap(table, lambda clip: normalize_site_name(clip.group_name)):
        notes.append(
            f"Your split has sites or cameras in both train and test, such as that of {overlap[0].path}. It is kept."
        )
    return notes


def _make_train_test_split(
    table: ClipTable, seed: int, inferred_sites: Mapping[str, str]
) -> tuple[ClipTable, list[str]]:
    """Split by site; with only one site, by camera; and with only one camera, by recording."""
    if inferred_sites and _count_groups(table.clips, inferred_sites) > 1:
        split_table = split_clips(table, "disjoint", TRAIN_TEST_FRACTIONS, seed, inferred_sites)
        if not _find_untrained_classes(split_table):
            other_clips = [clip for clip in table.clips if clip.path not in inferred_sites]
            return split_table, _format_unknown_camera_notes(other_clips)

    clips, notes = table.clips, _format_unknown_camera_notes(table.clips)
    if _count_groups(clips) == 1:
        clips = [clip._replace(site="") for clip in clips]
        notes = ["There is only one site, so the test is on other cameras there, and says nothing about a new site."]
    if _count_groups(clips) == 1:
        clips = [clip._replace(camera=clip.recording, background="") for clip in clips]
        notes = ["There is only one camera, so the test says nothing about a new one."]
    if _count_groups(clips) == 1:
        raise InputError(f"All clips come from {clips[0].path}. A test needs another recording than training has.")
    split_table = split_clips(table.replace_clips(clips), "disjoint", TRAIN_TEST_FRACTIONS, seed)
    pairs = zip(table.clips, split_table.clips, strict=True)
    return table.replace_clips(clip._replace(split=split_clip.split) for clip, split_clip in pairs), notes


def _count_groups(clips: Sequence[Clip], inferred_sites: Mapping[str, str] | None = None) -> int:
    return len(set(find_groups(clips, inferred_sites)))


def _find_untrained_classes(table: ClipTable) -> list[str]:
    train_labels = {label for clip in table.get_split_clips("train") for label in clip.labels}
    return [name for label, name in enumerate(table.classes) if label not in train_labels]


def _format_unknown_camera_notes(clips: Sequence[Clip]) -> list[str]:
    siteless_clips = [clip for clip in clips if not clip.group_name]
    if not siteless_clips:
        return []
    return [
        f"Cameras are unknown for {len(siteless_clips):,} clips, such as {siteless_clips[0].path}, so scenes may be "
        "shared across the split and the test may flatter the model. Name them with --camera or in a column."
    ]


def split_holdout(clips: Sequence[Clip], fraction: float) -> tuple[list[Clip], list[Clip]]:
    """Hold out the last `fraction` of each class's groups, sorted by name. A clip counts under its first label.

    It is deterministic, so that others can reproduce it. On split 1 of UCF-101, 0.2 holds out groups 22 to 25.

    Returns:
        The remaining training clips, and the held-out clips.

    Raises:
        InputError: `fraction` is not strictly between 0 and 1, or a class has only one group.
    """
    if not 0 < fraction < 1:
        raise InputError(f"holdout must lie between 0 and 1, got {fraction!r}")
    groups = find_groups(clips)
    groups_by_class = defaultdict(set)
    for clip, group in zip(clips, groups, strict=True):
        groups_by_class[clip.label].add(group)
    held_out_groups = set()
    for label, names in groups_by_class.items():
        if len(names) < 2:
            raise InputError(f"holdout needs at least 2 groups in class {label}, but its only group is {min(names)}.")
        count = min(max(round(fraction * len(names)), 1), len(names) - 1)
        held_out_groups.update(sorted(names)[-count:])
    train_clips = [clip for clip, group in zip(clips, groups, strict=True) if group not in held_out_groups]
    held_out_clips = [clip for clip, group in zip(clips, groups, strict=True) if group in held_out_groups]
    return train_clips, held_out_clips


def split_clips(
    table: ClipTable,
    view: str,
    fractions: Mapping[str, float],
    seed: int = 0,
    inferred_sites: Mapping[str, str] | None = None,
) -> ClipTable:
    """Assign every clip to a split, so that each split gets its fraction of all clips and of each class.

    The result does not depend on the order of the rows.

    Args:
        view: "disjoint" assigns whole groups of `find_groups`. "overlap" assigns recordings, also balances each
            camera, and keeps in training a recording of every camera and every clip that is used as a background.
        fractions: The relative size of each split, such as `dict(train=0.8, test=0.2)`.
        inferred_sites: As for `find_groups`.

    Returns:
        The table in its original order, with `Clip.split` replaced.

    Raises:
        InputError: `view` or `fractions` is invalid, or there are too few groups to fill the splits.
    """
    fractions = {split: fractions[split] for split in SPLITS if fractions.get(split)}
    if view not in VIEWS or "train" not in fractions or min(fractions.values()) < 0:
        raise InputError(
            f"view must be one of {VIEWS}, and the fractions must be non-negative and include train; "
            f"got {view!r} and {fractions}."
        )
    clips = sorted(table.clips, key=lambda clip: clip.name)
    counts = np.zeros((len(clips), 1 + len(table.classes)))  # [clips, K]
    counts[:, 0] = 1
    for row, clip in enumerate(clips):
        counts[row, [1 + label for label in clip.labels]] = 1

    if view == "disjoint":
        groups = find_groups(clips, inferred_sites)
        group_indices = _map_to_indices(groups, sorted(set(groups), key=lambda name: (name.casefold(), name)))
    else:
        recordings = [clip.recording for clip in clips]
        group_indices = _map_to_indices(recordings, list(dict.fromkeys(recordings)))
        cameras = [get_camera_key(clip) for clip in clips]
        camera_indices = _map_to_indices(cameras, sorted(set(cameras)))
        counts = np.hstack([counts, np.eye(camera_indices.max() + 1)[camera_indices]])
    group_counts = np.zeros((group_indices.max() + 1, counts.shape[1]))
    np.add.at(group_counts, group_indices, counts)
    if len(group_counts) < len(fractions):
        group_kind = "cameras that share no site and no background" if view == "disjoint" else "recordings"
        raise InputError(
            f"The {view} view needs at least {len(fractions)} {group_kind}, and the table has {len(group_counts)}."
        )

    normalized_fractions = np.array(list(fractions.values())) / sum(fractions.values())
    assignment = assign_groups_to_splits(group_counts, normalized_fractions, len(table.classes), seed)
    if view == "overlap":
        _move_scenes_to_training(clips, group_indices, camera_indices, assignment)
        if len(fractions) > 1 and not assignment.any():
            raise InputError(
                f"The overlapping view needs cameras with more than one clip; got {len(clips):,} clips from "
                f"{camera_indices.max() + 1:,} cameras."
            )
    split_names = list(fractions)
    split_by_name = {
        clip.name: split_names[assignment[group_index]] for clip, group_index in zip(clips, group_indices, strict=True)
    }
    return table.replace_clips(clip._replace(split=split_by_name[clip.name]) for clip in table.clips)


def _map_to_indices(names: Sequence[str], order: Sequence[str]) -> np.ndarray:
    """Return the index in `order` of each of `names`."""
    indices = {name: index for index, name in enumerate(order)}
    return np.array([indices[name] for name in names])


def _move_scenes_to_training(
    clips: Sequence[Clip], group_indices: np.ndarray, camera_indices: np.ndarray, assignment: np.ndarray
) -> None:
    """Change `assignment` in place, so that training has every background clip and a recording of every camera."""
    backgrounds = {clip.background for clip in clips}
    assignment[group_indices[[clip.path in backgrounds for clip in clips]]] = 0
    for camera in set(camera_indices) - set(camera_indices[assignment[group_indices] == 0]):
        assignment[group_indices[camera_indices == camera][0]] = 0


def get_split_fractions(table: ClipTable) -> dict[str, float]:
    """Return the fraction of the clips in each split, or default fractions if the table is not split."""
    fractions = {split: len(table.get_split_clips(split)) / len(table.clips) for split in SPLITS}
    return fractions if 0 < fractions["train"] < 1 else dict(train=0.7, val=0.1, test=0.2)


def format_split_summary(table: ClipTable) -> str:
    """Format one line per split, with its clip count, its camera count and its missing classes."""
    lines = []
    for split in SPLITS:
        clips = table.get_split_clips(split)
        if not clips:
            continue
        camera_count = len({get_camera_key(clip) for clip in clips if clip.camera}) or "unknown"
        line = f"{split}: {len(clips):,} clips from {camera_count} cameras"
        present_labels = {label for clip in clips for label in clip.labels}
        if missing_classes := [name for label, name in enumerate(table.classes) if label not in present_labels]:
            line += f"; no positives of {', '.join(missing_classes)}"
        lines.append(line)
    return "\n".join(lines)


def find_groups(clips: Sequence[Clip], inferred_sites: Mapping[str, str] | None = None) -> list[str]:
    """Group the clips that are linked by a site, camera, recording or background, directly or transitively.

    Args:
        inferred_sites: A site for clips that have none, by path.

    Returns:
        The group name of each clip.

    >>> find_groups([Clip("a.mp4", camera="Cam 1"), Clip("b.mp4", camera="cam1"), Clip("c.avi"), Clip("c.mp4")])
    ['Cam 1', 'Cam 1', 'c.avi', 'c.avi']
    """
    inferred_sites = inferred_sites or {}
    siteless_cameras = {normalize_site_name(clip.camera) for clip in clips if clip.camera and not clip.site}
    edges = []
    for clip in clips:
        node = f"recording {clip.recording}"
        if clip.group_name:
            edges.append((node, f"site {normalize_site_name(clip.group_name)}"))
        elif clip.path in inferred_sites:
            edges.append((node, f"inferred {inferred_sites[clip.path]}"))
        # Other rows of this camera may omit the site.
        if clip.site and normalize_site_name(clip.camera) in siteless_cameras:
            edges.append((node, f"site {normalize_site_name(clip.camera)}"))
        if clip.background:
            edges.append((node, f"recording {get_recording_name(clip.background)}"))
    return _get_component_names(
        clips, _label_connected_components([f"recording {clip.recording}" for clip in clips], edges)
    )


def _label_connected_components(nodes: Sequence[str], edges: Sequence[tuple[str, str]]) -> list[int]:
    """Return the component index of each of `nodes` in the undirected graph of `edges`."""
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import connected_components

    node_indices: dict[str, int] = {}
    for node in (*nodes, *(end for edge in edges for end in edge)):
        node_indices.setdefault(node, len(node_indices))
    starts = np.array([node_indices[start] for start, _ in edges], np.int32)
    ends = np.array([node_indices[end] for _, end in edges], np.int32)
    graph = coo_array((np.ones(len(edges)), (starts, ends)), shape=(len(node_indices), len(node_indices)))
    _, components = connected_components(graph, directed=False)
    return [int(components[node_indices[node]]) for node in nodes]


def _get_component_names(clips: Sequence[Clip], components: Sequence[int]) -> list[str]:
    """Name each component after the smallest `group_name` of its clips, using the path where that is empty."""
    names: dict[int, str] = {}
    for clip, component in zip(clips, components, strict=True):
        name = clip.group_name or clip.path
        names[component] = min(name, names.get(component, name))
    return [names[component] for component in components]


@dataclass(frozen=True)
class _SplitObjective:
    """The cost functions of the search. Each maps the counts of all splits, `[S, K]`, to a cost per split, `[S]`.

    Attributes:
        fractions: The target fraction of each split, `[S]`.
        totals: The sum of each counter over all groups, `[K]`.
        weights: The weight of each counter's imbalance, `[K]`.
        penalties: The cost of a counter that is zero in a split, `[S, K]`.
    """

    fractions: np.ndarray
    totals: np.ndarray
    weights: np.ndarray
    penalties: np.ndarray
    class_count: int

    def compute_imbalance(self, counts: np.ndarray) -> np.ndarray:
        """Compute the weighted chi-squared distance from the target fractions, plus the penalties."""
        deviations = (counts / self.totals.clip(min=1) - self.fractions[:, None]) ** 2 / self.fractions[:, None]
        return deviations @ self.weights + (self.penalties * (counts == 0)).sum(axis=1)

    def compute_violations(self, counts: np.ndarray) -> np.ndarray:
        """Score the violated constraints: each split is near its target size, and training has every class.

        A size that is off by its whole target counts 1, an empty split 10 more, and a class missing from training 100.
        """
        size_errors = np.abs(counts[:, 0] / self.totals[0] - self.fractions)
        violations = (size_errors - SPLIT_SIZE_TOLERANCE - ROUNDING_TOLERANCE).clip(min=0) / self.fractions
        violations += 10 * (counts[:, 0] == 0)
        class_columns = slice(1, 1 + self.class_count)
        violations[0] += 100 * np.count_nonzero((counts[0, class_columns] == 0) & (self.totals[class_columns] > 0))
        return violations

    def compute_constrained_cost(self, counts: np.ndarray) -> np.ndarray:
        """Add the violations to the imbalance. A violation of 1 costs as much as a split that lacks every class."""
        violation_weight = MISSING_CLASS_PENALTY * self.class_count
        return self.compute_imbalance(counts) + violation_weight * self.compute_violations(counts)


def assign_groups_to_splits(group_counts: np.ndarray, fractions: np.ndarray, class_count: int, seed: int) -> np.ndarray:
    """Assign each group to a split, minimizing the imbalance of all counters.

    The first search maximizes the class coverage of every split. With many rare classes, its result may have too large
    a test split or leave a class out of training. A second search then also penalizes those violations.

    Args:
        group_counts: The counters of each group, `[G, K]`. Cameras, if counted, are balanced like classes, and each
            should occur in training.
        fractions: The target fraction of each split, `[S]`, summing to 1.

    Returns:
        The split index of each group, `[G]`.
    """
    camera_count = group_counts.shape[1] - 1 - class_count
    weights = np.concatenate([np.ones(1 + class_count), np.full(camera_count, 1 / max(camera_count, 1))])
    penalties = np.zeros((len(fractions), group_counts.shape[1]))
    penalties[:, 0] = MISSING_CLASS_PENALTY * (1 + class_count)  # An empty split is worse than missing classes.
    penalties[:, 1 : 1 + class_count] = MISSING_CLASS_PENALTY
    penalties[0] *= 2  # Split 0 is training.
    penalties[0, 1 + class_count :] = MISSING_CLASS_PENALTY / 2  # A camera that is missing from training.
    objective = _SplitObjective(fractions, group_counts.sum(axis=0), weights, penalties, class_count)
    rng = np.random.default_rng(seed)

    def sum_split_counts(assignment: np.ndarray) -> np.ndarray:
        return np.stack([group_counts[assignment == split_index].sum(axis=0) for split_index in range(len(fractions))])

    def search_with_restarts(cost: Callable[[np.ndarray], np.ndarray]) -> np.ndarray:
        restart_count = RESTART_COUNT if len(group_counts) < SINGLE_START_MIN_GROUP_COUNT else 1
        attempts = [_run_local_search(group_counts, len(fractions), cost, rng) for _ in range(restart_count)]
        return min(attempts, key=lambda assignment: cost(sum_split_counts(assignment)).sum())

    balanced = search_with_restarts(objective.compute_imbalance)
    violations = objective.compute_violations(sum_split_counts(balanced)).sum()
    if not violations:
        return balanced
    constrained = search_with_restarts(objective.compute_constrained_cost)
    counts = sum_split_counts(constrained)
    is_improved = counts[:, 0].all() and objective.compute_violations(counts).sum() < violations - ROUNDING_TOLERANCE
    return constrained if is_improved else balanced


def _run_local_search(
    group_counts: np.ndarray, split_count: int, cost: Callable[[np.ndarray], np.ndarray], rng: np.random.Generator
) -> np.ndarray:
    """Move each group, in random order, to its cheapest split, until no move lowers the cost. Returns `[G]`."""
    counts = np.zeros((split_count, group_counts.shape[1]))
    assignment = np.full(len(group_counts), -1)
    order = rng.permutation(len(group_counts))
    has_moved = True
    while has_moved:
        has_moved = False
        for group in order:
            old_split = assignment[group]
            if old_split >= 0:
                counts[old_split] -= group_counts[group]
            cost_increase = cost(counts + group_counts[group]) - cost(counts)
            if old_split < 0 or cost_increase.min() < cost_increase[old_split] - ROUNDING_TOLERANCE:
                assignment[group] = cost_increase.argmin()
                has_moved = True
            counts[assignment[group]] += group_counts[group]
    return assignment
