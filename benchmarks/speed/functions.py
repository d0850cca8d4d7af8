"""A benchmark task for each public name of `bgdebias` that is not a command."""

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from mmaction.structures import ActionDataSample
from mmengine import Config

import bgdebias
from benchmarks.common.timing import Work
from benchmarks.common.workloads import Workload
from bgdebias.config import CONFIG_DIRECTORY
from bgdebias.data.table_io import write_rows
from bgdebias.debiasing.stillmix import mix_still_frame
from bgdebias.video.reader import VideoReader, sample_uniform_indices

# These classes run only within `train`.
TRAINING_ONLY_NAMES = ("IncrementalHook", "IncrementalTrainLoop")
# For each workload size, the batch size and the side in pixels of each clip's 8 frames.
BATCH_SHAPES = dict(small=(2, 112), large=(4, 224))

# Prepares the inputs, untimed, and returns the task to time.
Setup = Callable[[], Work]


def make_video_setups(workload: Workload) -> dict[str, Setup]:
    """Return the setups for the video functions, the transforms and the dataset, by row name."""
    clip, recording = workload.clips[0], workload.recording

    reader = VideoReader(clip)

    def make_transform_task(transform_class: Callable[..., Any], count: int = 8, **settings: object) -> Work:
        step, images = transform_class(**settings), reader.sample_frames(count)
        return lambda: step(dict(filename=str(clip), imgs=list(images), img_shape=images.shape[1:3]))

    pool: dict[str, Any] = dict(backgrounds=str(workload.new_class_table.with_suffix("")))
    return {
        "read_frames, a whole clip": lambda: partial(bgdebias.read_frames, clip),
        "read_frames, 8 of the recording": lambda: partial(
            bgdebias.read_frames, recording, sample_uniform_indices(8, 30 * workload.size.seconds)
        ),
        "temporal_median, a whole clip": lambda: partial(bgdebias.temporal_median, bgdebias.read_frames(clip)),
        "extract_background, a clip": lambda: partial(bgdebias.extract_background, clip),
        "extract_background, the recording": lambda: partial(bgdebias.extract_background, recording),
        "find_actor, 16 frames": lambda: partial(bgdebias.find_actor, reader.sample_frames(16)),
        "actor_box, 16 frames": lambda: partial(bgdebias.actor_box, bgdebias.find_actor(reader.sample_frames(16))),
        "TMFBackground, a clip": lambda: make_transform_task(bgdebias.TMFBackground),
        "BackgroundBlend, 8 frames": lambda: make_transform_task(bgdebias.BackgroundBlend, prob=1, **pool),
        "BackgroundDebias, 8 frames": lambda: make_transform_task(bgdebias.BackgroundDebias, **pool),
        "VideoRandAug, 8 frames": lambda: make_transform_task(bgdebias.VideoRandAug),
        "HighlightMotion, 8 frames": lambda: make_transform_task(bgdebias.HighlightMotion),
        "ActorCrop, 8 frames": lambda: make_transform_task(bgdebias.ActorCrop),
        "ActorSwap, 8 frames": lambda: make_transform_task(bgdebias.ActorSwap, prob=1, **pool),
        "WatchActor, 32 frames": lambda: make_transform_task(bgdebias.WatchActor, 32),
        "PairedVideoDataset, a sample": lambda: make_paired_sample_task(workload),
    }


def make_paired_sample_task(workload: Workload) -> Work:
    table = workload.recording.with_name("pairs.csv")
    write_rows(table, [["fg", "bg", "labels", "camera", "split"], [*workload.clips[:2], "any", "one", "train"]])
    steps = Config.fromfile(CONFIG_DIRECTORY / "_base_/panaf.py").train_pipeline
    dataset = bgdebias.PairedVideoDataset("", "train", steps, str(table))
    return lambda: dataset[0]


def make_model_setups(workload: Workload, model: Path) -> dict[str, Setup]:
    """Return the setups for the networks and losses, by row name. `model` is a checkpoint written by `fit`."""
    count, side = BATCH_SHAPES[workload.size.name]
    batch = torch.randint(0, 256, (count, 8, 3, side, side), dtype=torch.uint8)
    labels = torch.zeros(count, dtype=torch.long)
    backbone = dict(type="TSMBackbone", depth=18, pretrained=None)

    def make_data_samples() -> list[ActionDataSample]:
        return [ActionDataSample().set_gt_label(0) for _ in range(count)]

    def make_step_task(recognizer: Any, inputs: torch.Tensor) -> Work:
        return lambda: recognizer.parse_losses(recognizer(inputs, make_data_samples(), mode="loss"))[0].backward()

    def make_incremental_task() -> Work:
        head, terms = dict(type="LSCHead", num_classes=9, in_channels=512), [dict(type="EmbeddingDistillation")]
        recognizer = bgdebias.IncrementalRecognizer(backbone=backbone, cls_head=head, distillation=terms)
        recognizer.cls_head.reset_classes()
        recognizer.begin_task([0, 1, 2])
        recognizer.begin_task([3, 4])
        return make_step_task(recognizer, batch.float())

    def make_subtraction_task() -> Work:
        head = dict(type="TSMHead", num_classes=14, in_channels=512)
        frames = dict(type="ActionDataPreprocessor", format_shape="NCHW")
        recognizer = bgdebias.LatentSubtractionRecognizer(backbone=backbone, cls_head=head, data_preprocessor=frames)
        recognizer.begin_epoch(1, max_epochs=5)
        return make_step_task(recognizer, torch.stack([batch, batch], dim=1).float())

    def make_fame_task() -> Work:
        mixer = bgdebias.FAME(prob=1, mean=[128] * 3, std=[64] * 3, format_shape="NCHW")
        return lambda: mixer(dict(inputs=list(batch), data_samples=make_data_samples()), training=True)

    def make_lsc_task() -> Work:
        head, maps = bgdebias.LSCHead(num_classes=101, in_channels=512), torch.rand(8 * count, 512, 7, 7)
        return lambda: head(maps, num_segs=8).sum().backward()

    def make_nca_task() -> Work:
        loss, cosines = bgdebias.NCALoss(), torch.rand(count, 101, requires_grad=True)
        return lambda: loss(cosines, labels).backward()

    def make_prediction_task() -> Work:
        classifier = bgdebias.Classifier(model)
        return lambda: list(classifier.predict(workload.clips[:2]))

    return {
        "Classifier, loading": lambda: lambda: bgdebias.Classifier(model),
        "Classifier, predicting 2 clips": make_prediction_task,
        "IncrementalRecognizer, a step of R18": make_incremental_task,
        "LatentSubtractionRecognizer, a step of R18": make_subtraction_task,
        "LSCHead, a step": make_lsc_task,
        "NCALoss, a step": make_nca_task,
        "FAME, a batch": make_fame_task,
        "StillMix, mixing a batch": lambda: (
            lambda: [mix_still_frame(clip, batch[0, 0], 0.75, "NCHW") for clip in batch]
        ),
    }
