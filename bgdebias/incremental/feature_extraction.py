"""Distributed inference over training videos between stages, for herding, class means and distillation statistics.

The videos are sharded across the ranks, and every rank receives the complete result.

Shapes: N counts videos, C the backbone's channels, and D the features of a closed-form head.
"""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from mmengine.dataset import Compose
from mmengine.dist import all_gather_object, get_dist_info
from mmengine.logging import print_log
from torch import Tensor

from ..data import Clip, LabeledVideoDataset
from ..data.datasets import SeededIndex
from ..data.training_record import hash_to_int
from ..engine.dataloading import WorkerPool
from ..inference import Batch, describe_batch

LOG_INTERVAL_SECONDS = 20  # Minimum time between progress messages.


@dataclass
class FeatureExtractor:
    """Runs the model in eval mode on videos of `dataset`. An `ExemplarMemory` receives one as its `passes` argument.

    Attributes:
        pipeline: The default pipeline for loading the videos.
        reduced: As `ExemplarMemory.reduced`.
    """

    model: Any
    dataset: LabeledVideoDataset
    pipeline: Compose
    worker_pool: WorkerPool
    batch_size: int
    reduced: Mapping[str, Any] = field(default_factory=dict)

    def iter_batches(
        self,
        videos: Sequence[Clip],
        pipeline: Compose | None = None,
        batch_size: int | None = None,
        seed: object = 0,
        **selection: Any,
    ) -> Iterator[Batch]:
        """Yield this rank's shard of `videos` in batches, and log the progress.

        Args:
            seed: Together with a video's name, it determines that video's random augmentation.
            selection: Further arguments of `LabeledVideoDataset.select_clips`.
        """
        rank, world_size = get_dist_info()
        dataset = self.dataset.select_clips(
            videos, pipeline=pipeline or self.pipeline, reduced=self.reduced, **selection
        )
        all_indices = [
            SeededIndex(index, hash_to_int((seed, video.name)) % 2**32) for index, video in enumerate(videos)
        ]
        rank_indices = all_indices[rank::world_size]
        self.model.eval()
        start_time = last_log_time = time.monotonic()
        completed_count = 0
        for batch in self.worker_pool.iter_batches(dataset, rank_indices, batch_size or self.batch_size):
            completed_count += len(batch["data_samples"])
            yield batch
            if time.monotonic() - last_log_time > LOG_INTERVAL_SECONDS:
                last_log_time = time.monotonic()
                remaining_minutes = (last_log_time - start_time) * (len(rank_indices) / completed_count - 1) / 60
                progress = f"{completed_count * world_size:,} of {len(videos):,} videos"
                print_log(f"{progress}, {remaining_minutes:.1f} minutes to go", "current")

    @torch.no_grad()
    def map_batches(self, videos: Sequence[Clip], function: Callable[[Batch], Any], **options: Any) -> list[Tensor]:
        """Apply `function` to each batch of `videos` without gradients, and gather the results of all ranks.

        Args:
            function: Returns one tensor for each clip in a batch.
            options: Arguments of `iter_batches`.

        Returns:
            One CPU tensor for each video, in the order of `videos`.
        """
        local_results = []
        for batch in self.iter_batches(videos, **options):
            local_results += [result.cpu().numpy() for result in function(batch)]
        results_by_rank = all_gather_object(local_results)

        results = []
        for index in range(len(videos)):
            local_index, rank = divmod(index, len(results_by_rank))  # The ranks got the videos round-robin.
            results.append(torch.from_numpy(results_by_rank[rank][local_index]))
        return results

    def features(self, videos: Sequence[Clip]) -> Tensor:
        """Return the L2-normalized feature of each video, `[N, C]`."""
        return torch.stack(
            self.map_batches(videos, lambda batch: [sample.feature for sample in self.model.val_step(batch)])
        )

    def extract_closed_form_features(self, videos: Sequence[Clip], **options: Any) -> Tensor:
        """Return the features `[N, D]` that a `ClosedFormRecognizer` gives its head, loading each video once."""
        return torch.stack(self.map_batches(videos, lambda batch: describe_batch(self.model, batch), **options))

    def update_distillation_statistics(self, videos: Sequence[Clip]) -> None:
        """For each distillation term with `observes`, set `observed` to the sum of its `observe` over `videos`.

        The batch size is 1. The graph is in float32 and includes the frozen stages, so a whole batch could need
        several times the memory of a training step.
        """
        terms = [term for term in self.model.distillation if term.observes]
        if not terms:
            return
        totals: list[list[Tensor]] = []  # For each term, the running sums of its statistics.
        for batch in self.iter_batches(videos, batch_size=1):
            statistics = self._compute_clip_statistics(terms, batch)
            totals = _add_statistics(totals, statistics) if totals else statistics
        totals_by_rank = list(filter(None, all_gather_object(totals)))  # A rank may have had no video.
        device = self.model.class_means.device
        for term_index, term in enumerate(terms):
            term_totals = [rank_totals[term_index] for rank_totals in totals_by_rank]
            term.observed = [torch.stack(tensors).sum(dim=0).to(device) for tensors in zip(*term_totals, strict=True)]

    def _compute_clip_statistics(self, terms: Sequence[Any], batch: Batch) -> list[list[Tensor]]:
        """Return each term's statistics for a batch of one clip. Returning frees the graph before the next is built."""
        data = self.model.data_preprocessor(batch)
        inputs = data["inputs"].requires_grad_()  # This gives frozen stages gradients too.
        outputs = self.model.compute_outputs(inputs)
        loss = self.model.cls_head.loss_by_feat(outputs.scores, data["data_samples"])["loss_cls"]
        return [[tensor.detach().cpu() for tensor in term.observe(outputs, loss)] for term in terms]


def _add_statistics(first: list[list[Tensor]], second: list[list[Tensor]]) -> list[list[Tensor]]:
    return [list(map(torch.add, left, right)) for left, right in zip(first, second, strict=True)]
