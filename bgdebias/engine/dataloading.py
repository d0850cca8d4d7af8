"""Deterministic batch sampling, and persistent dataloader workers that are reused across stages.

Each optimizer step gets the same samples with the same augmentation seeds, whatever the number of processes and
workers.
"""

import itertools
import math
import pickle
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import torch
from mmengine.dataset import DefaultSampler, pseudo_collate
from mmengine.dist import get_dist_info
from torch import Tensor
from torch.utils.data import DataLoader, Dataset, default_collate, get_worker_info

from ..data.datasets import SeededIndex
from ..errors import InputError, get_first_line
from ..inference import Batch
from ..utils.distributed import count_usable_cores

# ID of the dataset that the workers receive at startup.
INITIAL_DATASET_ID = 0


def seed_torch(*keys: int) -> None:
    """Seed torch from integers that identify a point in the run, so that its draws are independent of earlier ones."""
    torch.manual_seed(int(np.random.SeedSequence(keys).generate_state(1)[0]))


def plan_micro_batches(
    global_batch_size: int, max_micro_batch_size: int, world_size: int, takes_steps: bool = True
) -> tuple[int, int]:
    """Split each process's portion of a global batch into as few equal micro-batches as possible.

    Args:
        takes_steps: False for a run without optimizer steps, whose global batch need not be divisible.

    Returns:
        The number of micro-batches per step, and their size.

    Example:
        >>> plan_micro_batches(global_batch_size=96, max_micro_batch_size=20, world_size=2)
        (3, 16)
    """
    is_positive = global_batch_size >= 1 and max_micro_batch_size >= 1
    if not takes_steps:
        if not is_positive:
            raise InputError(
                "batch_size and global_batch_size must be at least 1, "
                f"got {max_micro_batch_size} and {global_batch_size}."
            )
        return 1, max_micro_batch_size
    if not is_positive or global_batch_size % world_size != 0:
        raise InputError(
            f"global_batch_size={global_batch_size} cannot be divided evenly between {world_size} processes "
            f"with batch_size={max_micro_batch_size}."
        )
    rank_batch_size = global_batch_size // world_size
    micro_batch_size = max(
        size for size in range(1, min(rank_batch_size, max_micro_batch_size) + 1) if rank_batch_size % size == 0
    )
    return rank_batch_size // micro_batch_size, micro_batch_size


def sample_epoch_indices(sample_count: int, global_batch_size: int, seed: int, epoch: int) -> Iterator[SeededIndex]:
    """Shuffle one epoch, and return this rank's sample indices, each with an augmentation seed.

    The order and the seeds depend only on `seed` and `epoch`. The last global batch is padded from the start of the
    permutation, with new seeds, so no clip is dropped and even a few exemplars fill a whole step.

    Example:
        >>> [index for index, _ in sample_epoch_indices(sample_count=3, global_batch_size=4, seed=0, epoch=0)]
        [2, 0, 1, 2]
    """
    padded_count = math.ceil(sample_count / global_batch_size) * global_batch_size
    generator = np.random.default_rng([seed, epoch])
    order = np.resize(generator.permutation(sample_count), padded_count)
    seeds = generator.integers(2**32, size=padded_count)
    rank, world_size = get_dist_info()
    return map(SeededIndex, order[rank::world_size].tolist(), seeds[rank::world_size].tolist())


def collate_samples(samples: Sequence[dict[str, Any]]) -> Batch:
    """Collate samples like mmengine's `pseudo_collate`.

    In a worker, the inputs are packed into one shared-memory buffer and the labels into another, because the main
    process pays a fixed cost for each buffer that it receives.
    """
    batch = pseudo_collate(samples)
    if get_worker_info() is not None:
        batch["inputs"] = _pack_shared_buffer(batch["inputs"])
        labeled_samples = [sample for sample in batch["data_samples"] if "gt_label" in sample]
        labels = _pack_shared_buffer([sample.gt_label for sample in labeled_samples])
        for sample, label in zip(labeled_samples, labels, strict=True):
            sample.gt_label = label
    return batch


def _pack_shared_buffer(tensors: list[Tensor]) -> list[Tensor]:
    """Return the tensors as views of one shared-memory tensor, or unchanged if their shapes or strides differ.

    Each view keeps its tensor's memory layout, so that it takes one contiguous copy.
    """
    if not isinstance(tensors, list):
        return tensors
    layouts = {(tensor.shape, tensor.stride()) for tensor in tensors}
    if len(layouts) != 1:
        return tensors
    memory_order = np.argsort(tensors[0].stride(), kind="stable")[::-1]  # Axes by decreasing stride.
    try:
        # In a worker, `default_collate` allocates shared memory.
        stacked = default_collate([tensor.permute(*memory_order) for tensor in tensors])
    except RuntimeError as error:
        raise InputError(
            f"A dataloader worker could not put its batch in shared memory ({get_first_line(error)}). "
            "Enlarge /dev/shm, or set each loader's num_workers=0."
        ) from error
    original_order = np.argsort(memory_order)
    return [tensor.permute(*original_order) for tensor in stacked]


def initialize_worker(worker_id: int) -> None:
    """Disable OpenCV's thread pool. A spawned worker does not inherit this, and would start a thread per core."""
    cv2.setNumThreads(0)


def _make_dataloader_arguments(config: Mapping[str, Any]) -> dict[str, Any]:
    """Convert a `*_dataloader` config to `DataLoader` arguments. The runner's builder would deep-copy the dataset."""
    options = dict(config)
    options.pop("dataset", None)
    options.pop("drop_last", None)  # The last batch is padded, never dropped.
    for key, default_type in (("sampler", "DefaultSampler"), ("collate_fn", "pseudo_collate"), ("batch_sampler", None)):
        configured_type = (options.pop(key, None) or {}).get("type", default_type)
        if configured_type != default_type:
            raise InputError(f"bgdebias's loops build their own batches, and cannot use the {key} {configured_type}.")
    for key in ("num_batch_per_epoch", "worker_init_fn"):
        if options.pop(key, None) is not None:
            raise InputError(f"bgdebias's loops build their own batches, and cannot use {key}.")
    options["num_workers"] = min(options.get("num_workers", 0), count_usable_cores())
    if not options["num_workers"]:
        options.update(persistent_workers=False, prefetch_factor=None)
    return dict(options, collate_fn=collate_samples, worker_init_fn=initialize_worker)


def make_test_loader(config: Mapping[str, Any], dataset: Dataset) -> DataLoader:
    """Build an unshuffled loader from a `*_dataloader` config and a built dataset.

    The sampler pads all ranks to the same length, and the evaluator drops the padding.
    """
    sampler = DefaultSampler(dataset, shuffle=False, seed=0)
    return DataLoader(dataset, sampler=sampler, **_make_dataloader_arguments(config))


class WorkerPool:
    """Persistent dataloader workers that serve every dataset of a run.

    Args:
        config: A `*_dataloader` config.
        dataset: The dataset that the workers start with. Any other one is pickled and sent to them, which is faster
            than starting new workers.
    """

    def __init__(self, config: Mapping[str, Any], dataset: Any) -> None:
        if not (config.get("sampler") or {}).get("shuffle", True):
            raise InputError("bgdebias's loops always shuffle the training videos, and cannot use shuffle=False.")
        self.initial_dataset = dataset
        self.dataset_ids = itertools.count(INITIAL_DATASET_ID + 1)
        self.sampler = _RequestSampler()
        options = {"persistent_workers": True, **config, "batch_size": None}
        self.loader = DataLoader(_RequestDataset(dataset), sampler=self.sampler, **_make_dataloader_arguments(options))

    def iter_batches(self, dataset: Any, indices: Iterable[Any], batch_size: int) -> Iterator[Batch]:
        """Iterate over collated batches of `dataset` at `indices`. This invalidates any earlier iterator."""
        chunks = _iter_chunks(indices, batch_size)
        if not self.loader.num_workers:
            return (collate_samples([dataset[index] for index in chunk]) for chunk in chunks)
        if dataset is self.initial_dataset:
            dataset_id, pickled = INITIAL_DATASET_ID, None
        else:
            dataset_id = next(self.dataset_ids)
            pickled = torch.from_numpy(np.frombuffer(pickle.dumps(dataset), np.uint8).copy())
        self.sampler.pending = (_BatchRequest(chunk, dataset_id, pickled) for chunk in chunks)
        return iter(self.loader)


def _iter_chunks(items: Iterable[Any], size: int) -> Iterator[list[Any]]:
    iterator = iter(items)
    while chunk := list(itertools.islice(iterator, size)):
        yield chunk


class _BatchRequest(NamedTuple):
    """A request to a worker for one batch of one dataset."""

    indices: list[Any]
    dataset_id: int
    # A tensor is sent as a shared-memory handle, so the pickle is not copied for each request.
    pickled_dataset: Tensor | None


class _RequestSampler:
    """The loader's sampler. It yields the requests that were last assigned to `pending`."""

    pending: Iterator[_BatchRequest]

    def __iter__(self) -> Iterator[_BatchRequest]:
        return self.pending


class _RequestDataset(Dataset):
    """The loader's dataset. In each worker, it serves requests from the initial dataset or the one last received."""

    def __init__(self, dataset: Any) -> None:
        self.datasets = {INITIAL_DATASET_ID: dataset}

    def __getitem__(self, request: _BatchRequest) -> list[dict[str, Any]]:
        if request.pickled_dataset is not None and request.dataset_id not in self.datasets:
            dataset = pickle.loads(request.pickled_dataset.numpy().data)
            self.datasets = {INITIAL_DATASET_ID: self.datasets[INITIAL_DATASET_ID], request.dataset_id: dataset}
        return [self.datasets[request.dataset_id][index] for index in request.indices]


@dataclass
class EpochLoader:
    """Replaces mmengine's training dataloader. Each iteration over it yields the batches of the next of `epochs`.

    Attributes:
        prefetch_across_epochs: Let the workers load the next epoch before the current one ends, to avoid a stall.
    """

    worker_pool: WorkerPool
    dataset: Any
    global_batch_size: int
    seed: int
    epochs: range
    prefetch_across_epochs: bool

    def __post_init__(self) -> None:
        self._batches = self._iter_all_batches()

    def __len__(self) -> int:
        return math.ceil(len(self.dataset) / self.global_batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return itertools.islice(self._batches, len(self))

    def _iter_all_batches(self) -> Iterator[Batch]:
        _, world_size = get_dist_info()
        rank_batch_size = self.global_batch_size // world_size
        if self.prefetch_across_epochs:
            yield from self.worker_pool.iter_batches(self.dataset, self._iter_indices(self.epochs), rank_batch_size)
        else:
            for epoch in self.epochs:
                yield from self.worker_pool.iter_batches(self.dataset, self._iter_indices([epoch]), rank_batch_size)

    def _iter_indices(self, epochs: Sequence[int]) -> Iterator[SeededIndex]:
        for epoch in epochs:
            yield from sample_epoch_indices(len(self.dataset), self.global_batch_size, self.seed, epoch)
