"""The shipped incremental configs against the protocol of Nguyen et al. (2024)."""

import shutil

import numpy as np
import pytest
import torch
from mmaction.registry import DATASETS
from mmengine import Config

from bgdebias.data import BENCHMARKS, ClipTable
from bgdebias.data.synthetic import write_motion_clips
from bgdebias.engine.run_settings import compute_method_digest
from bgdebias.incremental import ExemplarMemory
from bgdebias.incremental.tasks import plan_tasks, split_classes
from helpers.one_stage import ONE_STAGE_OPTIONS
from helpers.support import (
    CONFIGS,
    REAL_DATA_DIRECTORY,
    load_saved_file,
    make_clip,
    make_ucf_like,
    needs_real_data,
    read_results,
    run_test_script,
    run_training,
)

ORDER_STARTS = {"ucf101": [37, 97, 56, 55, 33], "hmdb51": [9, 34, 8, 43, 29], "ssv2": [33, 28, 129, 145, 147]}
# Task sizes, depth, exemplars per class, global batch size, distillation weights and test crop.
PROTOCOL = {
    "tsm_r34_ucf101": ([51] + [10] * 5, 34, 5, 96, [1.0, 0.01], "TenCrop"),
    "tsm_r34_ucf101_released": ([51] + [10] * 5, 34, 5, 96, [1.0, 0.01], "TenCrop"),
    "tsm_r34_ucf101_5x10": ([51] + [5] * 10, 34, 5, 96, [0.01, 0.01], "TenCrop"),
    "tsm_r34_ucf101_2x25": ([51] + [2] * 25, 34, 5, 96, [0.01, 0.01], "TenCrop"),
    "tsm_r50_hmdb51": ([26] + [5] * 5, 50, 5, 48, [3.0, 0.1], "TenCrop"),
    "tsm_r50_ssv2": ([84] + [10] * 9, 50, 20, 48, [0.5, 1.0], "CenterCrop"),
    "tsm_r50_ssv2_5x18": ([84] + [5] * 18, 50, 20, 48, [0.5, 1.0], "CenterCrop"),
}


def read_cil_config(name):
    return Config.fromfile(CONFIGS / f"cil/{name}.py")


def get_task_labels(config):
    train_cfg = config.train_cfg
    classes = config.model.cls_head.num_classes
    return split_classes(classes, train_cfg.base_classes, train_cfg.classes_per_task, train_cfg.class_order_seed)


@pytest.mark.parametrize("name", PROTOCOL)
def test_paper_config_follows_protocol(name):
    sizes, depth, exemplars, batch, weights, crop = PROTOCOL[name]
    config = read_cil_config(name)
    model, train_cfg, task_labels = config.model, config.train_cfg, get_task_labels(config)
    assert list(map(len, task_labels)) == sizes
    assert task_labels[0][:5] == ORDER_STARTS[config.train_dataloader.dataset.name]
    assert (model.backbone.depth, model.backbone.pretrained) == (depth, f"timm/resnet{depth}.tv_in1k")
    assert (model.backbone.num_segments, tuple(model.backbone.out_indices)) == (8, (0, 1, 2, 3))
    assert model.distillation == [
        dict(type="StageDistillation", weight=weights[0]),
        dict(type="EmbeddingDistillation", weight=weights[1]),
    ]
    assert (train_cfg.memory.per_class, train_cfg.global_batch_size, train_cfg.max_epochs) == (exemplars, batch, 50)
    assert config.auto_scale_lr.base_batch_size == batch
    assert config.optim_wrapper.optimizer == dict(type="SGD", lr=0.01, momentum=0.9, weight_decay=1e-4)
    assert config.param_scheduler == [dict(type="MultiStepLR", milestones=[20, 30], gamma=0.1)]
    assert config.val_dataloader == config.test_dataloader
    assert config.val_dataloader.dataset.pipeline[4].type == crop
    assert train_cfg.feature_pipeline[4] == dict(type="CenterCrop", crop_size=224)
    debias = config.train_dataloader.dataset.pipeline[3]
    assert (debias.type, debias.prob, debias.alpha) == ("BackgroundDebias", 0.25, 0.5)
    released = name.endswith("released")
    assert (train_cfg.finetune is None, "exclude_own" in debias, "statistics" in debias.randaug) == (released,) * 3


@needs_real_data
@pytest.mark.parametrize("name", [name for name in PROTOCOL if "ssv2" not in name])
def test_tasks_partition_official_lists(name):
    config = read_cil_config(name)
    key = config.train_dataloader.dataset.name
    benchmark = BENCHMARKS[key](REAL_DATA_DIRECTORY / "annotations" / key)
    classes = benchmark.read_classes()
    train_videos, test_videos = (list(benchmark.read_clips(split, classes)) for split in ("train", "test"))
    tasks = plan_tasks(
        ClipTable(REAL_DATA_DIRECTORY, classes, train_videos), get_task_labels(config), ExemplarMemory(5)
    )

    first = {
        "ucf101": ["HandstandWalking", "WalkingWithDog", "ParallelBars"],
        "hmdb51": ["dribble", "shoot_ball", "draw_sword"],
    }
    assert tasks[0].classes[:3] == first[key]
    assert (len(train_videos), len(test_videos)) == {"ucf101": (9537, 3783), "hmdb51": (3570, 1530)}[key]
    assert sorted(video for task in tasks for video in task.videos) == sorted(train_videos)
    assert [task.exemplar_count for task in tasks] == list(5 * np.cumsum(PROTOCOL[name][0]))


@pytest.fixture(scope="module")
def dataset_roots(tiny_data, tmp_path_factory):
    roots = {name: tmp_path_factory.mktemp(name) for name in ("hmdb51", "ssv2", "demo", "forest")}
    for name in ("a/1.avi", "a/2.avi"):
        make_clip(roots["hmdb51"] / name, codec="mpeg4")
    (roots["hmdb51"] / "a_test_split1.txt").write_text("1.avi 1\n2.avi 1")
    for name in ("1.webm", "2.webm"):
        make_clip(roots["ssv2"] / name)
    (roots["ssv2"] / "labels.json").write_text('{"a": "0"}')
    (roots["ssv2"] / "train.json").write_text('[{"id": "1", "template": "a"}, {"id": "2", "template": "a"}]')
    write_motion_clips(roots["demo"], {"train": 1}, seed=0)
    for seed in range(2):
        make_clip(roots["forest"] / f"{seed}.mp4", seed=seed)
    (roots["forest"] / "labels.csv").write_text("filepath,label,site,split\n0.mp4,a,x,train\n1.mp4,a,y,train\n")
    return roots | {"ucf": tiny_data}


@pytest.mark.parametrize(
    "path",
    [*sorted(CONFIGS.glob("cil/[!ae]*.py")), CONFIGS / "demo/debiased.py", CONFIGS / "demo/plain.py"],
    ids=lambda p: p.stem,
)
def test_training_dataset_yields_samples_without_runner(dataset_roots, monkeypatch, path):
    """ActorCutMix needs boxes and the encoder's config has no augmentation; both have tests of their own."""
    root = next(
        (root for key, root in dataset_roots.items() if key in f"{path.parent.name}/{path.name}"), dataset_roots["ucf"]
    )
    monkeypatch.setenv("BGDEBIAS_DATA", str(root))
    config = Config.fromfile(path)
    dataset = DATASETS.build(config.train_dataloader.dataset)
    clips = torch.stack([dataset[0]["inputs"] for _ in range(12)])
    assert clips.dtype == torch.uint8
    if config.model.data_preprocessor.get("format_shape") == "NCTHW":
        assert clips.shape[1:4] == (1, 3, config.train_pipeline[1].clip_len)
    else:
        assert clips.shape[1:3] == (config.model.backbone.num_segments, 3)
    assert not (clips == clips[0]).all()


@pytest.mark.parametrize(
    "network", [ONE_STAGE_OPTIONS, pytest.param([], marks=pytest.mark.slow)], ids=["one stage", "full"]
)
def test_main_experiment_runs_end_to_end_on_101_classes(network, tmp_path, monkeypatch):
    """Epochs, batch, frame size and test crops are changed. The whole network downloads the ImageNet weights once."""
    official = REAL_DATA_DIRECTORY / "annotations/ucf101/classInd.txt"
    classes = official.read_text().split()[1::2] if official.exists() else [f"Class{n}" for n in range(101)]
    monkeypatch.setenv("BGDEBIAS_DATA", str(make_ucf_like(tmp_path / "data", classes, train=1, test=1)))
    options = [*network, "train_cfg.max_epochs=1", "train_cfg.global_batch_size=12", "train_dataloader.batch_size=6"]
    options += ["train_dataloader.dataset.pipeline.3.crop.0.input_size=32"]
    options += ["train_dataloader.dataset.pipeline.3.crop.1.scale=(32,32)"]
    options += ["train_dataloader.dataset.pipeline.2.size=36"]
    for pipeline in (
        "train_cfg.feature_pipeline",
        "val_dataloader.dataset.pipeline",
        "test_dataloader.dataset.pipeline",
    ):
        options += [f"{pipeline}.3.scale=(-1,36)", f"{pipeline}.4.type=CenterCrop", f"{pipeline}.4.crop_size=32"]
    config, directory = CONFIGS / "cil/tsm_r34_ucf101.py", tmp_path / "run"

    tasks = read_results(run_training(config, directory, options=options))["tasks"]
    order = [classes[label] for label in np.random.RandomState(1000).permutation(101)]
    assert [task["classes"] for task in tasks] == [order[:51]] + [order[n : n + 10] for n in range(51, 101, 10)]
    assert tasks[-1]["videos"] == 102
    assert tasks[-1]["stored"]["videos"] == 101
    assert load_saved_file(directory / "task_5.pth")["state_dict"]["cls_head.num_seen"] == 101
    test_metrics = run_test_script(config, directory / "task_0.pth", tmp_path / "test", options=options)
    assert (test_metrics["cnn"], test_metrics["nme"]) == (tasks[0]["cnn"], tasks[0]["nme"])
    shutil.rmtree(directory)  # Frees a gigabyte of checkpoints.


@pytest.mark.parametrize(
    "name, method",
    [("tsm_r18_forest10", "plain"), ("actorswap_forest10", "recommended"), ("recommended_forest10", "recommended")],
)
def test_forest10_incremental_config_matches_non_incremental_pipelines(name, method):
    config, joint_config = read_cil_config(name), Config.fromfile(CONFIGS / f"bias/{method}.py")
    assert list(map(len, get_task_labels(config))) == [4, 2, 2, 2]
    steps = [transform for step in config.train_dataloader.dataset.pipeline for transform in step.get("crop", [step])]
    assert steps == joint_config.train_dataloader.dataset.pipeline
    assert config.val_dataloader == config.test_dataloader
    assert config.val_dataloader.dataset.pipeline == joint_config.test_dataloader.dataset.pipeline
    assert config.train_cfg.feature_pipeline == joint_config.test_dataloader.dataset.pipeline


def test_shipped_methods_have_distinct_digests():
    """`report` and `sweep` average the runs whose settings have one hash."""
    files = sorted(CONFIGS.glob("cil/*.py"))
    hashes = {compute_method_digest(Config.fromfile(file)): file.name for file in files}
    assert sorted(hashes.values()) == [file.name for file in files]
