"""Exemplar memories for replay: which videos to keep, and in what form.

- Herding is from Rebuffi et al., "iCaRL: Incremental Classifier and Representation Learning", CVPR 2017.
- `CondensedMemory` is FrameMaker, from Pei et al., "Learning a Condensed Frame for Memory-Efficient Video
  Class-Incremental Learning", NeurIPS 2022. Its code is not public, so the optimizer, its step count and learning
  rates, and the equal loss weights are our choices.

Shapes: N counts videos, T frames and C feature channels, and H x W is the frame size in pixels.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from mmaction.datasets import CenterCrop
from mmaction.registry import TASK_UTILS
from mmengine.dataset import Compose
from torch import Tensor

from ..data import Clip, ClipTable, convert_interval_to_frames
from ..data.readers.annotation_lists import read_single_label_list
from ..errors import InputError
from ..models import IncrementalRecognizer
from ..video import VideoReader, read_packet_index
from ..video.reader import sample_uniform_indices
from .feature_extraction import FeatureExtractor

BYTES_PER_MEGABYTE = 1e6


def select_by_herding(
    features: Tensor, count: int, costs: Sequence[int] | None = None, budget: float = math.inf
) -> list[int]:
    """Select exemplars of one class by herding.

    Each step greedily adds the sample that maximizes the cosine similarity between the mean of the selected features
    and the class mean.

    Args:
        features: L2-normalized features, `[N, C]`.
        count: The number of samples to select.
        costs, budget: The cost of each sample, and the limit on their sum. A sample is skipped if it would leave too
            little budget to fill the remaining slots with the cheapest candidates.

    Returns:
        Row indices into `features`, in the order of selection.

    Example:
        >>> select_by_herding(torch.tensor([[1.0, 0.0], [0.6, 0.8], [0.0, 1.0]]), count=2)
        [1, 0]
    """
    features = features.double()
    class_mean = features.mean(dim=0)
    selected_sum = features.new_zeros(features.shape[1])
    cost_tensor = torch.tensor(costs or [0] * len(features), dtype=torch.double)
    is_candidate = torch.ones(len(features), dtype=torch.bool)
    ranking: list[int] = []
    while len(ranking) < count:
        remaining_count = count - len(ranking) - 1
        reserved_budget = cost_tensor[is_candidate].sort().values[:remaining_count].sum()
        similarity = F.normalize(selected_sum + features, dim=1) @ class_mean
        similarity[~is_candidate | (cost_tensor > budget - reserved_budget)] = -torch.inf
        best_index = int(similarity.argmax())
        ranking.append(best_index)
        is_candidate[best_index] = False
        selected_sum += features[best_index]
        budget -= float(cost_tensor[best_index])
    return ranking


def by_class(videos: Iterable[Clip]) -> list[list[Clip]]:
    """Group `videos` by class, in increasing order of label.

    Example:
        >>> groups = by_class([Clip("a.mp4", (1,)), Clip("b.mp4", (0,)), Clip("c.mp4", (1,))])
        >>> [[video.path for video in videos] for videos in groups]
        [['b.mp4'], ['a.mp4', 'c.mp4']]
    """
    videos_by_label = defaultdict(list)
    for video in videos:
        videos_by_label[video.label].append(video)
    return [videos_by_label[label] for label in sorted(videos_by_label)]


def _get_frame_range(split: ClipTable, video: Clip) -> range:
    """Return the frame indices of a clip's interval, or of its whole video if it has none."""
    path = split.get_video_path(video)
    return convert_interval_to_frames(path, video.interval) or range(VideoReader(path).metadata.frame_count)


class ExemplarSize(NamedTuple):
    """The storage of one exemplar: its frame count, and its bytes as RGB at the video's resolution."""

    frames: int
    bytes: int


@TASK_UTILS.register_module()
class ExemplarMemory:
    """Keeps a quota of videos per class, selected by herding. A class with fewer videos keeps them all.

    Subclasses override `quota`, `select` and `reduce`.

    Args:
        per_class: The number of exemplars per class, or "all".
        megabytes: A budget per class for decoded RGB frames, which replaces `per_class` and is never exceeded. The
            quota is the budget divided by the class's mean video size.
        frames: Keep only this many uniformly spaced frames of each exemplar, which excludes it from the background
            pool.

    Attributes:
        videos: The exemplars.
        reduced: For each exemplar that is not stored whole, by name: the indices of its kept frames, or one image
            `[H, W, 3]`.
    """

    def __init__(
        self, per_class: int | Literal["all"] = 0, megabytes: float | None = None, frames: int | None = None
    ) -> None:
        if per_class != "all" and (not isinstance(per_class, int) or per_class < 0):
            raise InputError(f"per_class must be a count of videos or 'all', got {per_class!r}")
        if (megabytes is not None and megabytes <= 0) or (frames is not None and frames < 1):
            raise InputError(f"The memory's megabytes and frames must be positive, got {megabytes=}, {frames=}")
        self.per_class, self.megabytes, self.frames = per_class, megabytes, frames
        self.videos: list[Clip] = []
        self.reduced: dict[str, Any] = {}

    def quota(self, split: ClipTable, videos: Sequence[Clip]) -> int:
        """Return how many of `videos`, which are all of one class, become exemplars.

        Raises:
            InputError: `megabytes` is less than the mean size of `videos`.
        """
        if self.megabytes is None:
            return len(videos) if self.per_class == "all" else min(self.per_class, len(videos))
        mean_bytes = np.mean([self.compute_size(split, video).bytes for video in videos])
        if mean_bytes > BYTES_PER_MEGABYTE * self.megabytes:
            raise InputError(
                f"megabytes={self.megabytes} holds no exemplar of {split.classes[videos[0].label]}, whose videos take "
                f"{mean_bytes / BYTES_PER_MEGABYTE:.3g} MB each. Raise it, or keep fewer `frames` of each."
            )
        return min(int(BYTES_PER_MEGABYTE * self.megabytes / mean_bytes), len(videos))

    def add_exemplars(self, videos: Sequence[Clip], passes: FeatureExtractor) -> None:
        """Select and store exemplars from `videos`, the training videos of a task's new classes."""
        selected = self.select(videos, passes)
        self.reduced |= self.reduce(selected, passes)
        self.videos += selected

    def select(self, videos: Sequence[Clip], passes: FeatureExtractor) -> list[Clip]:
        """Return those of `videos` that become exemplars. `passes.features` runs the current model."""
        if self.per_class == "all" and self.megabytes is None:
            return list(videos)
        split = passes.dataset.split
        features_by_video = dict(zip(videos, passes.features(videos), strict=True))
        selected = []
        for class_videos in by_class(videos):
            features = torch.stack([features_by_video[video] for video in class_videos])
            count = self.quota(split, class_videos)
            if self.megabytes is None:
                ranking = select_by_herding(features, count)
            else:
                costs = [self.compute_size(split, video).bytes for video in class_videos]
                ranking = select_by_herding(features, count, costs, budget=BYTES_PER_MEGABYTE * self.megabytes)
            selected += [class_videos[index] for index in ranking]
        return selected

    def reduce(self, videos: Sequence[Clip], passes: FeatureExtractor) -> dict[str, Any]:
        """Return the entries of `reduced` for the new exemplars `videos`."""
        if self.frames is None:
            return {}
        reduced = {}
        for video in videos:
            frames = _get_frame_range(passes.dataset.split, video)
            reduced[video.name] = sorted({frames[index] for index in sample_uniform_indices(self.frames, len(frames))})
        return reduced

    def compute_size(self, split: ClipTable, video: Clip) -> ExemplarSize:
        """Return the storage that `video` would take as an exemplar, at 3 bytes per RGB pixel."""
        total_frames = len(_get_frame_range(split, video))
        frames = total_frames if self.frames is None else min(self.frames, total_frames)
        return ExemplarSize(frames, bytes=3 * frames * read_packet_index(split.get_video_path(video)).pixel_count)

    def measure_storage(self, split: ClipTable, videos: Sequence[Clip]) -> dict[str, int]:
        """Return the total videos, frames and bytes of the exemplars `videos`, for `results.json`."""
        sizes = [self.compute_size(split, video) for video in videos]
        return dict(
            videos=len(sizes), frames=sum(size.frames for size in sizes), bytes=sum(size.bytes for size in sizes)
        )


@TASK_UTILS.register_module()
class ListedMemory(ExemplarMemory):
    """Keeps the videos named in `ann_file`, which has lines `path label` as written by tools/scene_distance.py."""

    def __init__(self, ann_file: str, frames: int | None = None) -> None:
        super().__init__(frames=frames)
        self.list_path = Path(ann_file).expanduser()
        self.names = {video.name for video in read_single_label_list(self.list_path)}

    def quota(self, split: ClipTable, videos: Sequence[Clip]) -> int:
        count = sum(video.name in self.names for video in videos)
        if not count:
            raise InputError(f"{self.list_path} names no training video of the class {split.classes[videos[0].label]}.")
        return count

    def select(self, videos: Sequence[Clip], passes: FeatureExtractor) -> list[Clip]:
        return [video for video in videos if video.name in self.names]


@TASK_UTILS.register_module()
class CondensedMemory(ExemplarMemory):
    """FrameMaker: keeps one condensed frame per exemplar, a softmax-weighted mean of its frames plus a learned prompt.

    Args:
        steps: Adam steps per exemplar.
        rates: The learning rates of the frame weights, and of the prompt (an additive image in normalized units).
    """

    def __init__(
        self, per_class: int = 0, megabytes: float | None = None, steps: int = 30, rates: Sequence[float] = (0.1, 0.01)
    ) -> None:
        super().__init__(per_class, megabytes, frames=1)
        self.steps, self.rates = steps, rates

    def reduce(self, videos: Sequence[Clip], passes: FeatureExtractor) -> dict[str, Any]:
        # The frame is fitted uncropped, so that the pipelines can process it like any other frame.
        uncropped_pipeline = Compose([step for step in passes.pipeline.transforms if not isinstance(step, CenterCrop)])
        images = passes.map_batches(
            videos, lambda batch: [self.condense_clip(passes.model, batch)], pipeline=uncropped_pipeline, batch_size=1
        )
        return {video.name: image for video, image in zip(videos, images, strict=True)}

    @torch.enable_grad()
    def condense_clip(self, model: IncrementalRecognizer, batch: dict[str, Any]) -> Tensor:
        """Optimize the condensed frame for a batch of one clip, and return it as uint8 `[H, W, 3]`."""
        data = model.data_preprocessor(batch)
        (clip,) = data["inputs"]
        if model.takes_clips:
            clip = clip[0].transpose(0, 1)  # The first view, as [T, 3, H, W] like the input of a 2D backbone.
        (sample,) = data["data_samples"]
        with torch.no_grad():
            feature = model.compute_outputs(data["inputs"]).embedding.mean(dim=1)[0]
        weights = clip.new_zeros(len(clip), requires_grad=True)  # [T]
        prompt = clip.new_zeros(clip.shape[1:], requires_grad=True)  # [3, H, W]
        weights_lr, prompt_lr = self.rates
        optimizer = torch.optim.Adam([dict(params=[weights], lr=weights_lr), dict(params=[prompt], lr=prompt_lr)])

        def compose_image() -> Tensor:
            return torch.einsum("t,tchw->chw", weights.softmax(dim=0), clip) + prompt

        for _ in range(self.steps):
            optimizer.zero_grad()
            loss = compute_condensing_loss(model, compose_image(), feature, sample, len(clip))
            loss.backward(inputs=[weights, prompt])
            optimizer.step()
        mean, std = model.data_preprocessor.mean.view(3, 1, 1), model.data_preprocessor.std.view(3, 1, 1)
        pixels = compose_image().detach() * std + mean
        return pixels.round().clamp(0, 255).byte().permute(1, 2, 0).contiguous()


def compute_condensing_loss(
    model: IncrementalRecognizer, image: Tensor, feature: Tensor, sample: Any, frame_count: int
) -> Tensor:
    """Compute FrameMaker's loss: the feature-matching MSE plus the classification loss of a condensed frame.

    Args:
        image: The condensed frame, `[3, H, W]`. It is repeated `frame_count` times to form a clip.
        feature: The original clip's embedding, averaged over time, `[C]`.
        sample: The data sample with the clip's label.
    """
    clip = image.expand(1, frame_count, *image.shape)
    outputs = model.compute_outputs(clip.transpose(1, 2)[None] if model.takes_clips else clip)
    label_loss = model.cls_head.loss_by_feat(outputs.scores, [sample])["loss_cls"]
    return F.mse_loss(outputs.embedding.mean(dim=1)[0], feature) + label_loss
