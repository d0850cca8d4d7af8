"""Classification heads for class-incremental learning: a linear head, and PODNet's local similarity classifier (LSC).

Shapes: N clips have T frames each, with C channels of H x W positions. A head has one row of weights for each of
`num_classes` classes, and `num_seen` rows are in use.
"""

from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Literal

import torch
import torch.nn.functional as F
from mmaction.models import BaseHead
from mmaction.registry import MODELS
from mmaction.structures import ActionDataSample
from torch import Tensor, nn

from ..errors import InputError

# Standard deviation of a linear head's initial weights, as in mmaction2's TSMHead.
LINEAR_INIT_STD = 0.001


def pool_frame_embeddings(maps: Tensor, num_segs: int) -> Tensor:
    """Average feature maps over space.

    Args:
        maps: Feature maps, `[N * T, C, H, W]`.
        num_segs: T.

    Returns:
        The embedding of each frame, float32 `[N, T, C]`.

    Example:
        >>> pool_frame_embeddings(torch.zeros(16, 512, 7, 7), num_segs=8).shape
        torch.Size([2, 8, 512])
    """
    return maps.mean(dim=(2, 3), dtype=torch.float32).unflatten(0, (-1, num_segs))


class IncrementalHead(BaseHead):
    """Base class of heads that allocate a row for every class, and score only the classes seen so far.

    Rows are in the order in which the classes were added. Labels and predictions use the dataset's class indices. A new
    head counts every class as seen, so that it also works in an upstream recognizer; `reset_classes` empties it.
    Subclasses implement `score` and `init_rows`.

    Args:
        learns: What `loss_cls` covers. "all" is every score of every clip, "new_classes" is only the scores of the
            current task's classes, and "new_videos" is only that task's clips. A distillation term covers the rest.

    Attributes:
        class_order: The dataset's label for each row, `[num_classes]`.
        class_tasks: The index of the task that added each row, `[num_classes]`.
        observed: Statistics of earlier tasks that are needed to learn later ones. Prediction does not use them.
        num_seen: The number of rows in use. It is saved in the state dict. It is not a buffer, because each step reads
            it, which would synchronize with the GPU.
        num_old: The number of rows that were in use before the current task.
    """

    class_order: Tensor
    class_tasks: Tensor
    imprints = False  # Whether a new class's weights are initialized from its clips' features.
    is_closed_form = False  # Whether the weights are solved from the features after each task, without SGD.

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        loss_cls: dict[str, Any],
        dropout_ratio: float = 0.5,
        learns: Literal["all", "new_classes", "new_videos"] = "all",
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, in_channels, loss_cls, **kwargs)
        if self.multi_class or self.label_smooth_eps:
            raise InputError(
                f"{type(self).__name__} takes one hard label, so multi_class and label_smooth_eps must be unset, "
                f"got multi_class={self.multi_class} and label_smooth_eps={self.label_smooth_eps}"
            )
        if learns not in ("all", "new_classes", "new_videos"):
            raise InputError(f"learns must be 'all', 'new_classes' or 'new_videos', got {learns!r}")
        self.dropout = nn.Dropout(dropout_ratio)
        self.learns = learns
        self.observed: list[Tensor] = []
        self.register_buffer("class_order", torch.arange(num_classes))
        self.register_buffer("class_tasks", torch.zeros(num_classes, dtype=torch.long))
        self.num_old, self.num_seen = 0, num_classes

    @abstractmethod
    def score(self, embedding: Tensor) -> Tensor:
        """Map frame embeddings `[N, T, C]` to class scores `[N, num_seen]`."""

    @abstractmethod
    def init_rows(self, rows: slice) -> None:
        """Initialize the weights in `rows`, which belong to new classes."""

    @property
    def seen(self) -> Tensor:
        """The dataset's labels of the rows in use, `[num_seen]`."""
        return self.class_order[: self.num_seen]

    @property
    def tasks(self) -> list[list[int]]:
        """The labels of each task so far."""
        task_indices = self.class_tasks[: len(self.seen)]
        return [self.seen[task_indices == task].tolist() for task in task_indices.unique()]

    def reset_classes(self) -> None:
        """Mark every class as unseen, before the first task."""
        self.num_old = self.num_seen = 0

    def add_task(self, labels: Sequence[int]) -> None:
        """Assign the next free rows to the classes with these dataset `labels`, and initialize them."""
        seen = self.seen.tolist()
        unseen = sorted(set(range(self.num_classes)) - {*seen, *labels})
        if len(seen) + len(labels) + len(unseen) != self.num_classes:
            raise ValueError(f"labels must be unseen, distinct and below {self.num_classes}, got {list(labels)}")
        rows = slice(len(seen), len(seen) + len(labels))
        self.class_tasks[rows] = len(self.tasks)
        self.class_order.copy_(torch.tensor([*seen, *labels, *unseen]))
        self.num_old, self.num_seen = rows.start, rows.stop
        self.init_rows(rows)

    def compute_scores(self, embedding: Tensor) -> Tensor:
        """Apply dropout and `score` in float32, from `embedding` `[N, T, C]` to `[N, num_seen]`."""
        with torch.autocast(embedding.device.type, enabled=False):
            return self.score(self.dropout(embedding.float()))

    def forward(self, maps: Tensor, num_segs: int, **kwargs: Any) -> Tensor:
        """Map feature maps `[N * num_segs, C, H, W]` to class scores `[N, num_seen]`."""
        return self.compute_scores(pool_frame_embeddings(maps, num_segs))

    def encode_labels(self, data_samples: Sequence[ActionDataSample]) -> Tensor:
        """Return the samples' one-hot or soft labels in row order, `[N, num_seen]`."""
        labels = torch.stack([sample.gt_label for sample in data_samples]).to(self.class_order.device)
        return labels[:, self.seen] if labels.is_floating_point() else (labels == self.seen).float()

    def loss_by_feat(self, cls_scores: Tensor, data_samples: Sequence[ActionDataSample]) -> dict[str, Tensor]:
        """Compute the loss of `cls_scores` `[N, num_seen]`, restricted by `learns`, and the top-1 accuracy."""
        labels = self.encode_labels(data_samples)
        accuracy = (cls_scores.argmax(1) == labels.argmax(1)).float().mean()
        if self.learns == "new_classes":
            cls_scores, labels = cls_scores[:, self.num_old :], labels[:, self.num_old :]
        elif self.learns == "new_videos":
            labels = F.pad(labels[:, self.num_old :], (self.num_old, 0))  # An old class's clip gets only zeros.
        elif not data_samples[0].gt_label.is_floating_point():  # The loss takes hard labels as row indices.
            labels = labels.argmax(1)
        return dict(loss_cls=self.loss_cls(cls_scores, labels), top1_acc=accuracy)

    def compute_probabilities(self, cls_scores: Tensor) -> Tensor:
        """Convert scores to probabilities in row order, `[N, num_seen]`. Cosines get the loss's scale first."""
        logits = self.loss_cls.compute_logits(cls_scores) if hasattr(self.loss_cls, "compute_logits") else cls_scores
        return logits.softmax(dim=1)

    def compute_label_probabilities(self, cls_scores: Tensor) -> Tensor:
        """Convert scores `[N, num_seen]` to probabilities in label order, `[N, num_classes]`. Unseen classes get 0."""
        row_probabilities = F.pad(self.compute_probabilities(cls_scores), (0, self.num_classes - self.num_seen))
        row_indices = self.class_order.argsort()
        return row_probabilities[:, row_indices]

    def predict_by_feat(self, cls_scores: Tensor, data_samples: list[ActionDataSample]) -> list[ActionDataSample]:
        """Set each sample's `pred_label` and `pred_score` `[num_classes]` from `cls_scores` `[N, num_seen]`."""
        scores = self.compute_label_probabilities(cls_scores)
        for sample, score, label in zip(data_samples, scores, self.seen[cls_scores.argmax(1)], strict=True):
            sample.set_pred_score(score)
            sample.set_pred_label(label[None])
        return data_samples

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination[f"{prefix}num_seen"] = torch.tensor(self.num_seen)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        self.num_seen = int(state_dict.pop(f"{prefix}num_seen", self.num_seen))
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)
        self.num_old = sum(len(labels) for labels in self.tasks[:-1])


@MODELS.register_module()
class LinearHead(IncrementalHead):
    """A linear classifier on the temporal mean of the frame embeddings.

    Args:
        loss_cls: The config of the loss. Defaults to cross-entropy.

    Example:
        >>> head = LinearHead(num_classes=5, in_channels=16)
        >>> head.reset_classes()
        >>> head.add_task([3, 1])
        >>> scores = head(torch.zeros(8, 16, 7, 7), num_segs=8)
        >>> head.compute_label_probabilities(scores).tolist()
        [[0.0, 0.5, 0.0, 0.5, 0.0]]
    """

    def __init__(
        self, num_classes: int, in_channels: int, loss_cls: dict[str, Any] | None = None, **kwargs: Any
    ) -> None:
        super().__init__(num_classes, in_channels, loss_cls or dict(type="mmaction.CrossEntropyLoss"), **kwargs)
        self.weight = nn.Parameter(torch.empty(num_classes, in_channels))
        self.bias = nn.Parameter(torch.empty(num_classes))
        self.init_rows(slice(None))

    @torch.no_grad()
    def init_rows(self, rows: slice) -> None:
        self.weight[rows] = LINEAR_INIT_STD * torch.randn(self.weight[rows].shape).to(self.weight)
        self.bias[rows] = 0

    def score(self, embedding: Tensor) -> Tensor:
        return F.linear(embedding.mean(dim=1), self.weight[: self.num_seen], self.bias[: self.num_seen])


@MODELS.register_module()
class LSCHead(IncrementalHead):
    """PODNet's local similarity classifier (Douillard et al., ECCV 2020).

    With `s_p` the cosine similarity between a frame's embedding and proxy p of a class, the frame's score for that
    class is `sum_p softmax(s)_p * s_p`. The clip's score is the mean over its frames and crops.

    Args:
        num_proxies: The number of proxies (weight vectors) for each class.
        loss_cls: The config of the loss. Defaults to `NCALoss`.
        imprints: After task 0, initialize a new class's proxies with the k-means centroids of its clips' features.

    Example:
        >>> head = LSCHead(num_classes=5, in_channels=16, num_proxies=3)
        >>> head(torch.rand(16, 16, 7, 7), num_segs=8).shape  # two clips of eight frames
        torch.Size([2, 5])
    """

    def __init__(
        self,
        num_classes: int,
        in_channels: int,
        num_proxies: int = 1,
        dropout_ratio: float = 0.5,
        loss_cls: dict[str, Any] | None = None,
        imprints: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_classes, in_channels, loss_cls or dict(type="mmaction.NCALoss"), dropout_ratio, **kwargs)
        if num_proxies < 1:
            raise InputError(f"num_proxies must be at least 1, got {num_proxies!r}")
        self.imprints = imprints
        self.proxies = nn.Parameter(torch.empty(num_classes, num_proxies, in_channels))
        self.init_rows(slice(None))

    @torch.no_grad()
    def init_rows(self, rows: slice) -> None:
        # Sampled on the CPU, so that a seed gives the same rows on any device.
        fan_in = self.proxies[0].numel()
        self.proxies[rows] = torch.randn(self.proxies[rows].shape).to(self.proxies) / fan_in**0.5

    @torch.no_grad()
    def imprint_proxies(self, label: int, features: Tensor) -> None:
        """Set a class's proxies to the k-means centroids of its features, scaled to the old proxies' mean norm.

        Args:
            label: The class's index in the dataset.
            features: L2-normalized features of its clips, `[N, C]`, on the CPU.
        """
        from sklearn.cluster import KMeans

        num_proxies = self.proxies.shape[1]
        clusters = KMeans(min(num_proxies, len(features)), n_init=10, random_state=0).fit(features.numpy())
        centroids = torch.from_numpy(clusters.cluster_centers_)
        # With fewer clips than proxies, the centroids are repeated.
        centroids = centroids[torch.arange(num_proxies) % len(centroids)]
        mean_norm = self.proxies[: self.num_old].norm(dim=2).mean()
        row = self.seen.tolist().index(label)
        self.proxies[row] = mean_norm * F.normalize(centroids, dim=1).to(self.proxies)

    def score(self, embedding: Tensor) -> Tensor:
        proxies = F.normalize(self.proxies[: self.num_seen], dim=-1)
        cosines = torch.einsum("ntc,kpc->ntkp", F.normalize(embedding, dim=-1), proxies)  # [N, T, num_seen, proxies]
        return (cosines.softmax(dim=-1) * cosines).sum(dim=-1).mean(dim=1)
