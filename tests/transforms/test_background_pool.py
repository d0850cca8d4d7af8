"""Background pools of upstream datasets, with and without a runner. Each video has its own gray level."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from mmaction.registry import DATASETS
from mmengine.model import BaseModel
from mmengine.runner import Runner

from bgdebias import ActorSwap, BackgroundBlend, InputError
from bgdebias.config import read_config
from bgdebias.data.datasets import find_dataset_transforms
from bgdebias.video import read_image, write_png, write_video
from helpers.support import make_unique_name, run_cli

SPLITS = dict(train=[1, 2, 3], val=[4], test=[5])
UNLISTED_INDEX = 6
LEVEL_STEP = 30
FRAME_COUNT = 5
BLEND = dict(type="BackgroundDebias", prob=1, alpha=1)
KINDS = ["videos", "rawframes"]


@pytest.fixture(scope="module")
def data_template(tmp_path_factory):
    """mmaction2's layout of UCF-101, with all splits in one directory. The actor is a white column that moves."""
    directory = tmp_path_factory.mktemp("data")
    for index in range(1, UNLISTED_INDEX + 1):
        frames = np.full((FRAME_COUNT, 32, 40, 3), LEVEL_STEP * index, np.uint8)
        for frame_index, frame in enumerate(frames):
            frame[:, 8 * frame_index : 8 * frame_index + 8] = 255
            write_png(directory / f"rawframes/walk/v_{index}/img_{frame_index + 1:05}.png", frame)
        write_video(directory / f"videos/walk/v_{index}.mp4", frames)
    return directory


@pytest.fixture(autouse=True)
def data_directory(data_template, tmp_path, monkeypatch):
    """A copy of `data_template` with annotation files, as `data` in the working directory."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(data_template, "data")
    for split, indices in SPLITS.items():
        write_annotations(split, indices)


def write_annotations(split, indices):
    Path(f"data/{split}_videos.txt").write_text("".join(f"walk/v_{index}.mp4 0\n" for index in indices))
    Path(f"data/{split}_rawframes.txt").write_text("".join(f"walk/v_{index} {FRAME_COUNT} 0\n" for index in indices))


def make_dataset_config(kind, split, *transforms):
    sampler = dict(type="SampleFrames", clip_len=1, num_clips=FRAME_COUNT, test_mode=True)
    if kind == "videos":
        config = dict(type="VideoDataset", data_prefix=dict(video="data/videos"))
        loading = [dict(type="PyAVInit"), sampler, dict(type="PyAVDecode")]
    else:
        config = dict(type="RawframeDataset", data_prefix=dict(img="data/rawframes"), filename_tmpl="img_{:05}.png")
        loading = [sampler, dict(type="RawFrameDecode")]
    pipeline = [*loading, *transforms, dict(type="FormatShape", input_format="NCHW"), dict(type="PackActionInputs")]
    return dict(config, ann_file=f"data/{split}_{kind}.txt", pipeline=pipeline, test_mode=split in ("val", "test"))


def get_scene_index(frame):
    """Return the index of the video whose median `frame` is. A single frame, with its white actor, fails."""
    frame = np.asarray(frame, float)
    assert np.ptp(frame) < LEVEL_STEP
    return round(frame.mean() / LEVEL_STEP)


def draw_scene_indices(dataset, sample_index=0):
    np.random.seed(0)
    return {get_scene_index(dataset[sample_index]["inputs"][0]) for _ in range(30)}


class RecordingModel(BaseModel):
    def __init__(self):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.zeros(()))
        self.scene_indices = set()

    def forward(self, inputs, data_samples, mode):
        self.scene_indices.update(get_scene_index(clip[0]) for clip in inputs)
        return dict(loss=self.weight**2)


def make_runner(training_set, kind, evaluation_transforms=(), train_cfg=None, **loader_options):
    def make_loader(dataset, **options):
        return dict(dataset=dataset, batch_size=3, sampler=dict(type="DefaultSampler"), **options)

    evaluation = {}
    for split in ("val", "test"):
        evaluation[f"{split}_dataloader"] = make_loader(make_dataset_config(kind, split, *evaluation_transforms))
        evaluation.update({f"{split}_cfg": {}, f"{split}_evaluator": dict(type="AccMetric")})
    return Runner(
        RecordingModel(),
        "run",
        train_dataloader=make_loader(training_set, **loader_options),
        train_cfg=train_cfg or dict(by_epoch=True, max_epochs=1),
        optim_wrapper=dict(optimizer=dict(type="SGD", lr=0.1)),
        default_hooks=dict(checkpoint=None, logger=None),
        default_scope="mmaction",
        randomness=dict(seed=0),
        experiment_name=make_unique_name(),
        log_level="WARNING",
        **evaluation,
    )


@pytest.fixture(autouse=True)
def skip_environment_log(monkeypatch):
    """mmengine starts compilers to describe the environment, which takes longer than these tests."""
    monkeypatch.setattr(Runner, "_log_env", lambda runner, env_cfg: None)


def build_under_runner(kind, **blend_options):
    return make_runner(make_dataset_config(kind, "train", dict(BLEND, **blend_options)), kind).train_dataloader.dataset


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("transform", [BLEND, dict(type="RandomApply", transforms=[BLEND], prob=1)])
def test_default_pool_without_runner_has_other_training_medians(kind, transform):
    assert draw_scene_indices(DATASETS.build(make_dataset_config(kind, "train", transform))) == {2, 3}


def test_default_pool_spans_wrapped_datasets_of_both_kinds():
    write_annotations("first", [1])
    write_annotations("second", [2, 3, 4])  # Video 4 is a validation video too.
    datasets = [make_dataset_config("videos", "first", BLEND), make_dataset_config("videos", "second", BLEND)]
    write_annotations("third", [UNLISTED_INDEX])
    datasets.append(make_dataset_config("rawframes", "third", BLEND))
    wrapped = dict(type="RepeatDataset", times=2, dataset=dict(type="ConcatDataset", datasets=datasets))
    dataset = make_runner(wrapped, "videos", num_batch_per_epoch=1).train_dataloader.dataset
    assert draw_scene_indices(dataset) == {2, 3, UNLISTED_INDEX}


def test_iteration_based_loop_binds_pool_before_workers_start():
    training_set = make_dataset_config("rawframes", "train", dict(BLEND, backgrounds="data/rawframes"))
    runner = make_runner(training_set, "rawframes", train_cfg=dict(by_epoch=False, max_iters=1), num_workers=1)
    batch = next(runner.train_loop.dataloader_iterator)
    assert len(batch["inputs"]) == 3
    assert {get_scene_index(clip[0]) for clip in batch["inputs"]} <= {1, 2, 3}


def test_training_sees_every_training_scene_and_no_other():
    training_set = make_dataset_config("rawframes", "train", BLEND)
    runner = make_runner(training_set, "rawframes", train_cfg=dict(by_epoch=True, max_epochs=8, val_begin=9))
    assert runner.train().scene_indices == {1, 2, 3}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("backgrounds", ["data/{kind}", "data", "data/train_{kind}.txt"])
def test_directory_and_annotation_file_give_training_videos(kind, backgrounds):
    assert draw_scene_indices(build_under_runner(kind, backgrounds=backgrounds.format(kind=kind))) == {2, 3}


@pytest.mark.parametrize("kind", KINDS)
def test_list_mixes_videos_frame_directories_and_images(kind):
    write_png("ready.png", np.full((32, 40, 3), 7 * LEVEL_STEP, np.uint8))
    sources = ["data/videos/walk/v_1.mp4", "data/videos/walk/v_2.mp4", "data/rawframes/walk/v_6", "ready.png"]
    assert draw_scene_indices(build_under_runner(kind, backgrounds=sources)) == {2, 6, 7}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("form", ["videos", "rawframes", "medians"])
def test_directory_of_derived_files_excludes_own_and_held_out_videos(kind, form):
    if form == "medians":
        assert run_cli("backgrounds", "data/videos", "--out", "pool") == 0
    else:
        shutil.copytree(f"data/{form}", "pool")
    assert draw_scene_indices(build_under_runner(kind, backgrounds="pool")) == {2, 3, UNLISTED_INDEX}


def test_ready_image_beside_frame_directories_is_a_background():
    write_png("data/rawframes/ready.png", np.full((32, 40, 3), 7 * LEVEL_STEP, np.uint8))
    assert draw_scene_indices(build_under_runner("rawframes", backgrounds="data/rawframes")) == {2, 3, 7}


def test_pool_excludes_renamed_copy_and_keeps_unrelated_same_name():
    write_png("pool/v_5.png", np.full((32, 40, 3), 7 * LEVEL_STEP, np.uint8))
    shutil.copy("data/videos/walk/v_5.mp4", "pool/renamed.mp4")
    assert draw_scene_indices(build_under_runner("videos", backgrounds="pool")) == {7}


@pytest.mark.parametrize("backgrounds", ["data/test_videos.txt", ["data/rawframes/walk/v_4"]])
def test_listed_held_out_video_is_rejected(backgrounds):
    with pytest.raises(InputError, match=r"v_[45].*is a validation or test video"):
        build_under_runner("videos", backgrounds=backgrounds)


def test_pool_of_only_held_out_videos_is_rejected():
    write_annotations("train", [4, 5])
    with pytest.raises(InputError, match="holds only validation or test videos"):
        build_under_runner("videos")


def test_missing_test_annotations_neither_stop_training_nor_leak():
    Path("data/test_videos.txt").unlink()
    assert draw_scene_indices(build_under_runner("videos", backgrounds="data/videos")) == {2, 3}


def test_standalone_transform_takes_one_median_for_each_frame_directory():
    sample = DATASETS.build(make_dataset_config("rawframes", "train")).get_data_info(0)
    sample["imgs"] = [np.zeros((32, 40, 3), np.uint8)]
    np.random.seed(0)
    for transform in (
        BackgroundBlend(alpha=1, prob=1, backgrounds="data/rawframes"),
        ActorSwap(prob=1, cut="difference", backgrounds="data/rawframes"),
    ):
        assert {get_scene_index(transform(dict(sample))["imgs"][0]) for _ in range(40)} == {2, 3, 4, 5, 6}


def test_annotation_file_with_missing_or_ambiguous_paths_is_rejected():
    Path("missing.txt").write_text("walk/v_2.mp4 0\nwalk/gone.mp4 0\n")
    with pytest.raises(InputError, match=r"missing\.txt:2: walk/gone\.mp4 is missing"):
        build_under_runner("videos", backgrounds="missing.txt")
    shutil.copytree("data/videos/walk", "data/walk")
    with pytest.raises(InputError, match="is ambiguous"):
        build_under_runner("videos", backgrounds="data/train_videos.txt")


def test_incremental_holdout_stays_out_of_a_directory_pool(tiny_config, tiny_data):
    option = f"train_dataloader.dataset.pipeline.3.backgrounds={tiny_data.name}"
    Path(tiny_data.name.replace(" ", "")).symlink_to(tiny_data)  # --cfg-options drops spaces.
    config = read_config(str(tiny_config), [option, "train_cfg.holdout=0.2"])
    config.update(work_dir="run", experiment_name=make_unique_name())
    loop = Runner.from_cfg(config).train_loop
    (blend,) = find_dataset_transforms(loop.dataset, BackgroundBlend)
    assert set(blend.pool.sources) == set(map(loop.dataset.split.get_video_path, loop.dataset.data_list))
    assert len(blend.pool.sources) == 16


@pytest.mark.parametrize("kind", KINDS)
def test_backgrounds_command_writes_one_median_for_each_listed_video(kind):

    assert run_cli("backgrounds", f"data/train_{kind}.txt", "--out", "out") == 0
    images = {file.as_posix(): get_scene_index(read_image(file)) for file in Path("out").rglob("*.png")}
    assert images == {f"out/walk/v_{index}.png": index for index in SPLITS["train"]}


@pytest.mark.parametrize(
    "training_weights, evaluation_weights, message",
    [([0.5], [], r"\[0.5\] in train_dataloader, and absent"), ([], [0.5], "absent in train"), ([0.5], [0.7], "0.7")],
)
def test_highlight_motion_must_match_in_all_pipelines(training_weights, evaluation_weights, message):
    training, evaluation = (
        [dict(type="HighlightMotion", weight=weight) for weight in weights]
        for weights in (training_weights, evaluation_weights)
    )
    training_set = dict(type="RepeatDataset", times=2, dataset=make_dataset_config("videos", "train", *training))
    with pytest.raises(InputError, match=message):
        make_runner(training_set, "videos", evaluation).train()
    assert len(make_runner(training_set, "videos", training).train_dataloader.dataset) == 6


def test_max_share_without_cameras_is_rejected_at_startup_and_without_runner():
    training_set = make_dataset_config("videos", "train", dict(type="ActorSwap", max_share=0.1))
    with pytest.raises(InputError, match=r"v_1\.mp4 has no camera"):
        make_runner(training_set, "videos").build_train_loop(dict(by_epoch=True, max_epochs=1))
    with pytest.raises(InputError, match="max_share=None"):
        DATASETS.build(training_set)[0]


@pytest.mark.parametrize("kind", KINDS)
def test_listed_directory_of_exported_medians_is_not_read_as_frames(kind):
    for index in range(1, UNLISTED_INDEX):
        write_png(f"medians/v_{index}.png", np.full((32, 40, 3), LEVEL_STEP * index, np.uint8))
    assert draw_scene_indices(build_under_runner(kind, backgrounds=["medians"])) == {2, 3}
