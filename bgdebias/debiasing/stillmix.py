"""StillMix: Li, Liu, Zhang and Li, "Mitigating and evaluating static bias of action representations in the background
and the foreground", ICCV 2023. The settings are those of the authors' code.

A 2D reference network is trained to classify single frames. The frames on which it is most confident carry static
bias, and form a bank. Each training clip may then be mixed with one of them, and keeps its label:

    mixed = weight * clip + (1 - weight) * frame,    weight ~ Beta(beta)

The authors rank every frame of every training video. Here, uniformly sampled frames represent each video.

Shapes: N is the batch size, T the frames per clip and C the feature channels. H x W and h x w are spatial sizes.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from mmaction.datasets import Flip, RandomResizedCrop
from mmaction.registry import HOOKS, MODELS
from mmengine.hooks import Hook
from mmengine.runner import Runner
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.data import DataLoader, Dataset

from ..data.pipelines import preserve_random_state, seed_transforms
from ..engine.checkpointing import unwrap_model
from ..engine.config_checks import make_unsupported_error
from ..engine.dataloading import initialize_worker
from ..errors import InputError
from ..models.preprocessing import normalize_imagenet
from ..transforms.utils import check_range
from ..utils.distributed import count_usable_cores
from ..utils.files import atomic_write, hash_value
from ..video.fingerprint import compute_fingerprint
from ..video.frame_cache import load_frames
from ..video.images import resize_frame
from ..video.reader import VideoReader, sample_uniform_indices

BANK_FILE = "stillmix_bank.pth"

# The short side at which frames are decoded for cropping, relative to the reference network's input size.
CROP_MARGIN_RATIO = 256 / 224


def make_resnet50_config() -> dict[str, Any]:
    return dict(type="TSMBackbone", depth=50, pretrained="timm/resnet50.tv_in1k", is_shift=False)


@dataclass(frozen=True)
class Reference:
    """The training settings of the reference network. The defaults are the authors' for HMDB-51.

    The `repr`, which includes the class name, is hashed into the key of a stored bank.

    Attributes:
        backbone: The config of a 2D backbone, from `[N, 3, H, W]` to `[N, C, h, w]`.
        size: The side in pixels of its square input, and of the bank's frames.
        epochs: Each epoch has one random frame of every clip.
        milestones: The epochs after which the learning rate `lr` is divided by 10.
    """

    backbone: Mapping[str, Any] = field(default_factory=make_resnet50_config)
    size: int = 224
    epochs: int = 50
    batch_size: int = 256
    lr: float = 0.04
    milestones: Sequence[int] = (20, 40)


class LabeledClip(NamedTuple):
    """A training clip: the frames `frame_indices` of the video file or frame directory `path`."""

    path: str
    frame_indices: range
    label: int


@HOOKS.register_module()
class StillMix(Hook):
    """A hook that mixes training clips with frames from the bank.

    Before training, it trains the reference network on the run's training clips, and saves the bank in the work
    directory, from which a resumed run loads it.

    Args:
        prob: The probability that a clip is mixed.
        beta: The parameters of the Beta distribution from which the clips' weight is drawn, once per batch.
        keep: The fraction of the frames, by the reference network's confidence, from which the bank is sampled.
        bank_size: The number of frames in the bank.
        frames_per_clip: The number of frames that are ranked for each clip.
        reference: The fields of `Reference` that differ from its defaults.

    Example:
        >>> default_hooks = dict(stillmix=dict(type="StillMix", prob=0.75, keep=0.9))
        >>> HOOKS.build(default_hooks["stillmix"]).reference.epochs
        50
    """

    def __init__(
        self,
        prob: float = 0.5,
        beta: Sequence[float] = (200, 200),
        keep: float = 0.5,
        bank_size: int = 1024,
        frames_per_clip: int = 16,
        reference: Mapping[str, Any] | None = None,
    ) -> None:
        self.prob = check_range("prob", prob)
        self.keep = check_range("keep", keep)
        if np.shape(beta) != (2,) or min(beta) <= 0:
            raise InputError(f"beta must be two positive numbers, got {beta!r}")
        if min(keep, bank_size, frames_per_clip) <= 0:
            raise InputError(f"The bank would be empty with {keep=}, {bank_size=} and {frames_per_clip=}.")
        names = [setting.name for setting in fields(Reference)]
        if unknown := set(reference or {}) - set(names):
            raise InputError(f"StillMix's reference has no setting {min(unknown)!r}; it takes {', '.join(names)}.")
        self.beta = beta
        self.bank_size = bank_size
        self.frames_per_clip = frames_per_clip
        self.reference = Reference(**(reference or {}))

    def before_train(self, runner: Runner) -> None:
        if hasattr(runner.train_loop, "tasks"):
            raise make_unsupported_error("StillMix", "its bank would leak other tasks' videos into an incremental run.")
        self.seed = getattr(runner.train_loop, "seed", runner.seed)  # A resumed staged loop keeps its original seed.
        self.preprocessor = unwrap_model(runner).data_preprocessor
        self.bank = self.load_or_build_bank(runner)
        if self.preprocessor.to_rgb:  # The clips are still BGR when they are mixed.
            self.bank = self.bank.flip(1)

    def load_or_build_bank(self, runner: Runner) -> Tensor:
        """Load the saved bank if its key matches, or build and save it. It is uint8 RGB `[frame_count, 3, h, w]`.

        Each rank builds its own copy, because a long wait for another rank would time out.
        """
        clips = list_labeled_clips(runner.train_dataloader.dataset)
        contents = [(compute_fingerprint(clip.path), clip.frame_indices, clip.label) for clip in clips]
        key = hash_value((contents, self.reference, self.keep, self.bank_size, self.frames_per_clip, self.seed))
        bank_path = Path(runner.work_dir, BANK_FILE)
        if bank_path.is_file():
            stored = torch.load(bank_path, weights_only=True)
            if stored["key"] == key:
                return stored["frames"]

        worker_count = min(runner.cfg.get("train_dataloader", {}).get("num_workers", 0), count_usable_cores())
        generator = np.random.default_rng(self.seed)
        builder = FrameBankBuilder(
            clips, self.reference, generator, self.preprocessor.device, worker_count, runner.logger.info
        )
        with preserve_random_state():  # Training draws the same numbers whether the bank is built or loaded.
            network = builder.train_reference_network()
            frames = builder.select_frames(network, self.keep, self.bank_size, self.frames_per_clip)
        if runner.rank == 0:
            with atomic_write(bank_path) as stream:
                torch.save(dict(key=key, frames=frames), stream)
        return frames

    def before_train_iter(self, runner: Runner, batch_idx: int, data_batch: Any = None) -> None:
        clips = list(self.preprocessor.cast_data(data_batch["inputs"]))
        # Each rank samples for the global batch and takes its slice, so the result is independent of the world size.
        generator = np.random.default_rng([self.seed, runner.iter])
        global_batch_size, rank_slice = len(clips) * runner.world_size, slice(runner.rank, None, runner.world_size)
        weight = float(generator.beta(self.beta[0], self.beta[1]))
        is_mixed = generator.random(global_batch_size)[rank_slice] < self.prob
        still_indices = generator.integers(len(self.bank), size=global_batch_size)[rank_slice]

        for clip_index in np.flatnonzero(is_mixed):
            still = self.bank[still_indices[clip_index]].to(clips[clip_index].device)
            clips[clip_index] = mix_still_frame(clips[clip_index], still, weight, self.preprocessor.format_shape)
        data_batch["inputs"] = [clip.float() for clip in clips]


def mix_still_frame(clip: Tensor, still: Tensor, weight: float, format_shape: str) -> Tensor:
    """Compute `weight * frame + (1 - weight) * still` for each frame of `clip`.

    Args:
        clip: `[T, 3, H, W]` if `format_shape` is "NCHW", or `[views, 3, T, H, W]` if it is "NCTHW".
        still: One frame, `[3, h, w]`, which is resized to `(H, W)`.

    Returns:
        The mixed clip, as floats in the shape of `clip`.

    Example:
        >>> mix_still_frame(torch.full((2, 3, 1, 1), 100), torch.full((3, 4, 4), 200), 0.75, "NCHW").unique().tolist()
        [125.0]
    """
    still = functional.interpolate(still[None].float(), clip.shape[-2:], mode="bilinear")[0]
    if format_shape == "NCTHW":
        still = still[:, None]
    return weight * clip + (1 - weight) * still


def list_labeled_clips(dataset: Any) -> list[LabeledClip]:
    """List the distinct clips of an upstream or a bgdebias dataset."""
    clips = []
    for index in range(len(dataset)):
        info = dataset.get_data_info(index)
        if np.ndim(info["label"]) != 0:
            raise InputError("StillMix is defined for one label per clip, and this dataset is multi-label.")
        if "frame_dir" in info:
            offset = info.get("offset", 0)
            path, frame_indices = info["frame_dir"], range(offset, offset + info["total_frames"])
        else:
            path = info["filename"]
            frame_indices = info.get("window") or range(VideoReader(path).metadata.frame_count)
        clips.append(LabeledClip(path, frame_indices, int(info["label"])))
    return list(dict.fromkeys(clips))


@dataclass
class FrameBankBuilder:
    """Trains the reference network, and selects the bank's frames by its confidence.

    Attributes:
        log: Called with one line for each epoch.
    """

    clips: Sequence[LabeledClip]
    reference: Reference
    generator: np.random.Generator
    device: torch.device
    worker_count: int
    log: Callable[[str], None]

    def make_dataloader(self, batches: Sequence[list[Any]]) -> DataLoader:
        dataset = FrameDataset(self.reference.size)
        return DataLoader(
            dataset, batch_sampler=batches, num_workers=self.worker_count, worker_init_fn=initialize_worker
        )

    def train_reference_network(self) -> nn.Module:
        """Train the reference network with SGD, and return it in eval mode."""
        settings = self.reference
        seed_transforms(int(self.generator.integers(2**32)))
        class_count = max(clip.label for clip in self.clips) + 1
        network = ReferenceNetwork(settings.backbone, settings.size, class_count, self.device).train()
        optimizer = torch.optim.SGD(network.parameters(), settings.lr, momentum=0.9, weight_decay=1e-4)
        scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, list(settings.milestones))
        for epoch in range(1, settings.epochs + 1):
            losses = []
            for frames, labels in self.make_dataloader(self.sample_epoch_batches()):
                loss = functional.cross_entropy(network(frames.to(self.device)), labels.to(self.device))
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
                losses.append(loss.item())
            if not np.isfinite(losses).all():
                raise InputError(f"StillMix's reference network diverged in epoch {epoch}. Lower its reference.lr.")
            scheduler.step()
            self.log(f"StillMix's reference network, epoch {epoch} of {settings.epochs}: loss {np.mean(losses):.3f}")
        return network.eval()

    def sample_epoch_batches(self) -> list[list[tuple[LabeledClip, int, int]]]:
        """Sample one frame of each clip, and return the `FrameDataset` indices in batches of nearly equal size."""
        order = self.generator.permutation(len(self.clips))
        batches = []
        for indices in np.array_split(order, math.ceil(len(order) / self.reference.batch_size)):
            batch = []
            for clip in (self.clips[index] for index in indices):
                frame_index = clip.frame_indices[self.generator.integers(len(clip.frame_indices))]
                batch.append((clip, frame_index, int(self.generator.integers(2**32))))
            batches.append(batch)
        return batches

    @torch.no_grad()
    def select_frames(self, network: nn.Module, keep: float, size: int, frames_per_clip: int) -> Tensor:
        """Select the bank. A frame's confidence is its highest class probability, whether or not that class is correct.

        Args:
            keep: The fraction of the frames, by confidence, from which the bank is sampled.
            size: The maximum number of frames in the bank.
            frames_per_clip: The number of frames that are ranked for each clip.

        Returns:
            Frames, uint8 `[frame_count, 3, reference.size, reference.size]`.
        """
        batches = []
        for clip in self.clips:
            indices = sample_uniform_indices(min(frames_per_clip, len(clip.frame_indices)), len(clip.frame_indices))
            batches.append([(clip, clip.frame_indices[index], None) for index in indices])
        confidences = []
        for frames, _ in self.make_dataloader(batches):
            # float32 would round many high confidences to 1.
            confidences.append(network(frames.to(self.device)).cpu().double().softmax(dim=1).amax(dim=1))
        candidates = [frame for frames in batches for frame in frames]
        bank_indices = sample_bank_indices(torch.cat(confidences).numpy(), keep, size, self.generator)
        bank_loader = self.make_dataloader([[candidates[index]] for index in bank_indices])
        return torch.cat([frames for frames, _ in bank_loader])


def sample_bank_indices(confidences: np.ndarray, keep: float, size: int, generator: np.random.Generator) -> np.ndarray:
    """Sample up to `size` indices without replacement from the fraction `keep` with the highest `confidences`.

    Example:
        >>> sorted(sample_bank_indices(np.array([0.3, 0.9, 0.5, 0.8]), 0.5, 1024, np.random.default_rng()).tolist())
        [1, 3]
    """
    top_indices = np.argsort(-confidences, kind="stable")[: math.ceil(keep * len(confidences))]
    return generator.permutation(top_indices)[:size]


class FrameDataset(Dataset):
    """Single frames, uint8 `[3, size, size]`, with their labels. An index is `(clip, frame_index, seed)`.

    With a seed, the frame is randomly cropped and flipped. With None, the whole frame is resized.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self.crop, self.flip = RandomResizedCrop(), Flip()

    def __getitem__(self, index: tuple[LabeledClip, int, int | None]) -> tuple[Tensor, int]:
        clip, frame_index, seed = index
        frames = load_frames(clip.path, [frame_index], round(CROP_MARGIN_RATIO * self.size)).frames
        if seed is not None:
            seed_transforms(seed)
            frames = self.flip(self.crop(dict(imgs=frames, img_shape=frames[0].shape[:2], modality="RGB")))["imgs"]
        square = resize_frame(np.ascontiguousarray(frames[0]), (self.size, self.size))
        return torch.from_numpy(square).permute(2, 0, 1), clip.label


class ReferenceNetwork(nn.Module):
    """A 2D backbone and a linear layer, from uint8 frames `[N, 3, size, size]` to logits `[N, class_count]`."""

    def __init__(self, backbone: Mapping[str, Any], size: int, class_count: int, device: torch.device) -> None:
        super().__init__()
        self.backbone = MODELS.build(dict(backbone))
        self.backbone.init_weights()
        self.backbone.to(device).eval()
        channel_count = self.backbone(torch.zeros(1, 3, size, size, device=device)).shape[1]
        self.head = nn.Linear(channel_count, class_count).to(device)

    def forward(self, frames: Tensor) -> Tensor:
        return self.head(self.backbone(normalize_imagenet(frames)).mean(dim=(2, 3)))
