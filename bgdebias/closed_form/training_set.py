"""The features, labels and group IDs that a closed-form head is fitted on, and stratified group k-fold assignment.

Shapes: N clips, D features of which the first C describe the scene, K classes, G groups.
"""

from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..data import ClipTable
from ..data.training_record import (
    UNKNOWN_SITE_ID,
    TrainingRecord,
    compute_clip_fingerprint,
    get_video_fingerprint,
    hash_to_int,
)

# Number of cross-validation folds.
FOLD_COUNT = 5
# Number of clips that are processed at once, which bounds the memory of a fit.
CHUNK_SIZE = 4096
# Hierarchical clustering takes quadratic memory, so larger sets are subsampled to this size.
MAX_CLUSTERED_RECORDINGS = 8000
# Clusters merge below this fraction of the median squared distance between recordings. The threshold errs towards
# merging, because merging two cameras costs little, while splitting one leaks its scene across folds.
SAME_SCENE_DISTANCE_RATIO = 0.7
# Number of recordings whose distances to the clustered subsample are computed at once.
NEIGHBOR_CHUNK_SIZE = 1024


class TrainingSet(NamedTuple):
    """One row for each training clip, or augmented copy of one. Checkpoints store the fields in this order.

    `cameras`, `clips` and `recordings` hold one int64 ID for each row.
    """

    features: Tensor  # [N, D]
    labels: Tensor  # bool [N, K]
    cameras: Tensor  # [N]: a positive site ID, `UNKNOWN_SITE_ID`, or a negative ID for an inferred camera
    clips: Tensor  # [N]: the hash of the clip's fingerprint
    recordings: Tensor  # [N]: the hash of the fingerprint of the video file that contains the clip

    @classmethod
    def from_table(cls, features: Tensor, table: ClipTable, record: TrainingRecord) -> "TrainingSet":
        """Pair `features` `[N, D]` with the labels and IDs of the clips of `table`. `record` assigns the site IDs."""
        fingerprints = [compute_clip_fingerprint(table.get_video_path(clip), clip.interval) for clip in table.clips]
        return cls(
            features,
            labels=torch.from_numpy(table.make_label_matrix(table.clips)),
            cameras=torch.tensor([record.get_site_id(clip) for clip in table.clips]),
            clips=torch.tensor([hash_to_int(fingerprint) for fingerprint in fingerprints]),
            recordings=torch.tensor([hash_to_int(get_video_fingerprint(fingerprint)) for fingerprint in fingerprints]),
        )

    def select_rows(self, rows: Tensor) -> "TrainingSet":
        """Return the subset that `rows` selects, as indices or as a boolean mask."""
        return TrainingSet(*(field[rows] for field in self))

    def concatenate(self, other: "TrainingSet") -> "TrainingSet":
        """Return these rows, followed by those of `other`."""
        return TrainingSet(*(torch.cat(fields) for fields in zip(self, other, strict=True)))

    def pad_classes(self, class_count: int) -> "TrainingSet":
        """Pad `labels` with empty columns up to `class_count`."""
        return self._replace(labels=F.pad(self.labels, (0, class_count - self.labels.shape[1])))

    def get_labels_with_negatives(self) -> Tensor:
        """Return the labels as bool `[N, K + 1]`, where the last column marks the clips without any label."""
        return torch.cat([self.labels, ~self.labels.any(dim=1, keepdim=True)], dim=1)

    def infer_unknown_cameras(self, scene_width: int) -> "TrainingSet":
        """Replace each `UNKNOWN_SITE_ID` in `cameras` with the negated cluster ID from `infer_cameras`.

        Args:
            scene_width: C, the number of leading features that are clustered.
        """
        is_unknown = self.cameras == UNKNOWN_SITE_ID
        cameras = self.cameras.clone()
        cameras[is_unknown] = -infer_cameras(self.features[is_unknown, :scene_width], self.recordings[is_unknown])
        return self._replace(cameras=cameras)


def infer_cameras(scene_features: Tensor, recordings: Tensor) -> Tensor:
    """Infer cameras by clustering the recordings' mean scene features.

    The threshold is relative to the median pairwise distance, so it assumes that most pairs of recordings come from
    different cameras. Otherwise the median is a within-camera distance, and one camera can split into several clusters.

    Args:
        scene_features: `[N, C]`.
        recordings: The ID of each row's video file, `[N]`.

    Returns:
        A cluster ID from 1 upwards for each row, `[N]`.
    """
    recording_ids, recording_indices, row_counts = recordings.unique(return_inverse=True, return_counts=True)
    sums = torch.zeros(len(recording_ids), scene_features.shape[1])
    sums = sums.index_add(0, recording_indices, scene_features.float())
    return _cluster_scenes(sums / row_counts[:, None])[recording_indices]


def _cluster_scenes(scene_features: Tensor) -> Tensor:
    """Cluster a subsample by average linkage, and give every row the cluster ID of its nearest neighbor in it."""
    from scipy.cluster.hierarchy import fcluster, linkage
    from scipy.spatial.distance import pdist

    if len(scene_features) < 2:
        return torch.ones(len(scene_features), dtype=torch.long)
    subsample = scene_features[:: len(scene_features) // MAX_CLUSTERED_RECORDINGS + 1]
    distances = pdist(subsample.numpy(), "sqeuclidean")
    cluster_ids = fcluster(linkage(distances, "average"), SAME_SCENE_DISTANCE_RATIO * np.median(distances), "distance")
    chunks = scene_features.split(NEIGHBOR_CHUNK_SIZE)
    nearest_indices = [torch.cdist(chunk, subsample).argmin(dim=1) for chunk in chunks]
    return torch.from_numpy(cluster_ids).long()[torch.cat(nearest_indices)]


def count_by_group(labels: Tensor, groups: Tensor) -> Tensor:
    """Build the contingency table of groups and classes.

    Args:
        labels: bool `[N, K]`.
        groups: The group ID of each clip, `[N]`.

    Returns:
        Clip counts `[G, K]`, with the groups in ascending order of their IDs.
    """
    group_ids, group_indices = groups.unique(return_inverse=True)
    return torch.zeros(len(group_ids), labels.shape[1]).index_add(0, group_indices, labels.float())


def assign_folds(training_set: TrainingSet, groups: Tensor) -> Tensor:
    """Assign whole groups to `FOLD_COUNT` folds, greedily stratified by class, starting with the rarest class.

    Ties are broken by the clip IDs. So the folds depend neither on the numbering of groups and classes, nor on the
    order in which the clips were added.

    Args:
        groups: The group ID of each clip, such as its camera, `[N]`.

    Returns:
        The fold index of each clip, `[N]`.
    """
    group_ids, group_indices = groups.unique(return_inverse=True)
    min_clip_ids = torch.zeros_like(group_ids).scatter_reduce(
        0, group_indices, training_set.clips, "amin", include_self=False
    )
    group_indices = min_clip_ids.argsort(stable=True).argsort()[group_indices]
    counts = count_by_group(training_set.labels, group_indices).numpy()  # [G, K]

    def get_rarity_key(label: int) -> tuple[int, list[int]]:
        class_groups = np.flatnonzero(counts[:, label]).tolist()
        return len(class_groups), [*class_groups, *counts[class_groups, label]]

    fold_counts = np.zeros((FOLD_COUNT, counts.shape[1]))
    group_folds = np.arange(len(group_ids)) % FOLD_COUNT  # Groups without any label keep this round-robin assignment.
    is_assigned = np.zeros(len(group_ids), bool)
    for label in sorted(range(counts.shape[1]), key=get_rarity_key):
        unassigned = np.flatnonzero((counts[:, label] > 0) & ~is_assigned)
        for group in unassigned[np.argsort(-counts[unassigned, label], kind="stable")]:
            # Take the fold with the fewest clips of this class and, among those, with the fewest clips in total.
            fold = np.lexsort([fold_counts.sum(axis=1), fold_counts[:, label]])[0]
            group_folds[group], is_assigned[group] = fold, True
            fold_counts[fold] += counts[group]
    return torch.from_numpy(group_folds)[group_indices]
