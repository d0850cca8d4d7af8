"""Incremental training and testing, through mmaction2's train.py and test.py."""

import functools
import itertools
import pickle
import re
import shutil
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from mmaction.apis import inference_recognizer, init_recognizer
from mmengine import Config
from mmengine.hooks import Hook
from mmengine.runner import Runner
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from bgdebias import IncrementalRecognizer, InputError
from bgdebias.data import Clip
from bgdebias.evaluation.incremental_results import summarize_tasks
from bgdebias.incremental import ExemplarMemory, hooks
from bgdebias.incremental.memory import select_by_herding
from bgdebias.transforms import background, loading
from helpers.one_stage import ONE_STAGE_MODEL, ONE_STAGE_OPTIONS
from helpers.support import (
    assert_same_run,
    load_saved_file,
    make_tiny_config,
    make_unique_name,
    read_results,
    run_test_script,
    run_training,
)


def train_with_hook(hook, config, directory, **options):
    config = Config.fromfile(config)
    config.merge_from_dict(dict(model=ONE_STAGE_MODEL))
    config.merge_from_dict(
        dict(work_dir=str(directory), randomness=dict(seed=0), experiment_name=make_unique_name(), **options)
    )
    runner = Runner.from_cfg(config)
    runner.register_hook(hook, priority="LOWEST")
    runner.train()
    return runner


@pytest.mark.parametrize("seed", range(5))
def test_herding_matches_brute_force_search(seed):
    features = np.random.default_rng(seed).random((20, 6))
    features /= np.linalg.norm(features, axis=1, keepdims=True)
    target, chosen = features.mean(0), []
    for _ in range(20):
        means = {n: features[[*chosen, n]].mean(0) for n in range(20) if n not in chosen}
        chosen.append(max(means, key=lambda n: means[n] @ target / np.linalg.norm(means[n]) / np.linalg.norm(target)))
    assert select_by_herding(torch.from_numpy(features), 20) == chosen


def test_memory_keeps_all_videos_of_class_below_quota():
    memory = ExemplarMemory(per_class=3)
    passes = SimpleNamespace(dataset=SimpleNamespace(split=None), features=lambda videos: torch.rand(len(videos), 4))
    memory.add_exemplars([Clip(str(n), (label,)) for n, label in enumerate([7, 2, 7, 7, 7, 2])], passes)
    assert [video.label for video in memory.videos] == [2, 2, 7, 7, 7]
    assert len(set(memory.videos)) == 5


def test_results_summary_matches_manual_calculation():
    rows = [[90], [70, 80], [60, 75, 99]]
    tasks = [
        dict(cnn=cnn, nme=None, by_task=dict(cnn=row, nme=None)) for cnn, row in zip([90, 74, 70], rows, strict=True)
    ]
    summary = summarize_tasks(tasks, dict(tasks=4))
    assert summary["average"] == dict(cnn=78, nme=None)
    assert not summary["finished"]
    assert [task["bwf"]["cnn"] for task in summary["tasks"]] == [None, 20, 17.5]
    assert summary["bwf"] == dict(cnn=17.5, nme=None)
    assert summary["slope"]["cnn"] == pytest.approx(-10)


def test_run_writes_results_checkpoints_and_log(finished_run):
    results = read_results(finished_run)
    assert [task["classes"] for task in results["tasks"]] == [["Sit", "Run"], ["Jump"], ["Wave"]]
    assert [task["videos"] for task in results["tasks"]] == [4, 7, 9]
    assert results["tasks"][2]["stored"] == dict(videos=8, frames=64, bytes=64 * 48 * 64 * 3, statistics=0)
    assert results["average"]["nme"] == pytest.approx(np.mean([task["nme"] for task in results["tasks"]]))
    last = results["tasks"][2]
    assert last["cnn"] == pytest.approx(np.average(last["by_task"]["cnn"], weights=[4, 3, 2]))

    checkpoint = load_saved_file(finished_run / "task_1.pth")
    assert checkpoint["meta"]["dataset_meta"]["classes"] == ["Jump", "Run", "Sit", "Wave"]
    assert checkpoint["state_dict"]["cls_head.class_order"][:3].tolist() == [2, 1, 0]
    assert "teacher" not in checkpoint
    assert "optimizer" not in checkpoint
    log = next(finished_run.glob("2*/2*.log")).read_text()
    assert re.search(r"Task 2/2 fine-tune  epoch 2/2 \[2/2\] .*eta: ", log)
    assert re.search(rf"Average +{results['average']['cnn']:.2f} ", log)


@pytest.mark.parametrize("task_index", range(3))
def test_test_script_reproduces_task_metrics(finished_run, tiny_config, tmp_path, task_index):
    dump = tmp_path / "predictions.pkl"
    metrics = run_test_script(tiny_config, finished_run / f"task_{task_index}.pth", tmp_path, "--dump", dump)
    task = read_results(finished_run)["tasks"][task_index]
    assert [metrics[key] for key in ("cnn", "nme", "videos")] == [task[key] for key in ("cnn", "nme", "videos")]
    predictions = pickle.loads(dump.read_bytes())
    assert task["cnn"] == pytest.approx(
        100 * np.mean([int(p["pred_score"].argmax() == p["gt_label"]) for p in predictions])
    )


def test_class_means_match_exemplar_features_from_upstream_inference(finished_run, tiny_config, tiny_data):
    model = init_recognizer(str(tiny_config), str(finished_run / "task_2.pth"), device="cpu")
    exemplars = [name for task in read_results(finished_run)["tasks"] for name in task["exemplars"]]
    for row, name in enumerate(["Sit", "Run", "Jump", "Wave"]):
        exemplar_paths = [str(tiny_data / "UCF-101" / video) for video in exemplars if video.startswith(name)]
        features = torch.stack([inference_recognizer(model, path).feature for path in exemplar_paths])
        torch.testing.assert_close(model.class_means[row], F.normalize(features.mean(0), dim=0))


@pytest.mark.parametrize("holdout", [None, 0.2])
def test_training_reads_no_test_future_or_discarded_video(tiny_config, tiny_data, tmp_path, monkeypatch, holdout):
    reads, epochs = {"clips": set(), "backgrounds": set()}, []

    def spy_on_reads(module, function, kind):
        original = getattr(module, function)

        def record_read(path, *arguments, **keywords):
            reads[kind].add(Path(path).relative_to(tiny_data / "UCF-101").as_posix())
            return original(path, *arguments, **keywords)

        monkeypatch.setattr(module, function, record_read)

    class RecorderHook(Hook):
        def before_train_epoch(self, runner):
            reads.update(clips=set(), backgrounds=set())

        def after_train_epoch(self, runner):
            pool = {"/".join(Path(path).parts[-2:]) for path in runner.train_dataloader.dataset.background_pool}
            epochs.append((runner.train_loop.stage, set(reads["clips"]), set(reads["backgrounds"]), pool))

    spy_on_reads(loading, "load_frames", "clips")
    spy_on_reads(background, "load_background", "backgrounds")
    train_with_hook(RecorderHook(), tiny_config, tmp_path, train_cfg=dict(holdout=holdout))

    tasks = read_results(tmp_path)["tasks"]
    groups = range(1, 5 if holdout else 6)
    task_videos = [
        {f"{name}/v_{name}_g{group:02}_c01.avi" for name in task["classes"] for group in groups} for task in tasks
    ]
    exemplars = [set(task["exemplars"]) for task in tasks]
    assert all(
        len(k) == 2 * len(task["classes"]) and k < n for k, n, task in zip(exemplars, task_videos, tasks, strict=True)
    )
    assert len(epochs) == 10
    assert any(backgrounds for _, _, backgrounds, _ in epochs)
    for stage, clips, backgrounds, pool in epochs:
        task_index = stage.task.index
        assert pool == task_videos[task_index].union(*exemplars[:task_index])
        assert backgrounds <= pool
        assert clips == (set().union(*exemplars[: task_index + 1]) if stage.is_finetune else pool)
    assert read_results(tmp_path)["protocol"]["evaluated_on"] == ("holdout" if holdout else "test")
    assert tasks[-1]["videos"] == (4 if holdout else 9)


def test_each_stage_builds_its_own_optimizer(tiny_config, tmp_path):
    observations = []

    class RecorderHook(Hook):
        def before_train_epoch(self, runner):
            wrapper, names = runner.optim_wrapper, {id(p): name for name, p in runner.model.named_parameters()}
            groups = {names[id(g["params"][0])]: (g["lr"], g["weight_decay"]) for g in wrapper.optimizer.param_groups}
            observations.append((groups, wrapper.clip_grad_kwargs, bool(wrapper.optimizer.state)))

    stages = dict(later_tasks=dict(optim_wrapper=dict(optimizer=dict(lr=0.02))))
    stages["finetune"] = dict(optim_wrapper=dict(optimizer=dict(lr=0.04)))
    options = dict(param_scheduler=[dict(type="MultiStepLR", milestones=[1], gamma=0.1)], train_cfg=stages)
    options.update(optim_wrapper=dict(optimizer=dict(lr=0.01)), auto_scale_lr=dict(enable=True, base_batch_size=8))
    train_with_hook(RecorderHook(), tiny_config, tmp_path, **options)

    learning_rates = [rate * 4 / 8 * decay for rate in (0.01, 0.02, 0.04, 0.02, 0.04) for decay in (1, 0.1)]
    for epoch, (rate, (groups, clipping, has_momentum)) in enumerate(zip(learning_rates, observations, strict=True)):
        assert groups["backbone.conv1.conv.weight"] == pytest.approx((rate, 1e-4))
        assert groups["backbone.conv1.bn.weight"] == pytest.approx((rate, 0))
        assert groups["cls_head.proxies"] == groups["cls_head.loss_cls.eta"] == pytest.approx((5 * rate, 1e-4))
        assert (clipping, has_momentum) == (dict(max_norm=1.0) if epoch >= 2 else None, epoch % 2 == 1)


def test_eta_is_exact_at_nominal_clip_costs(tiny_config, tmp_path, monkeypatch):
    clock, predicted_end_times = [0.0], []
    monkeypatch.setattr(hooks, "time", type("Clock", (), dict(monotonic=lambda: clock[0])))
    outputs = IncrementalRecognizer.compute_outputs

    def advance_clock(model, inputs):
        clock[0] += len(inputs) * (3 if model.training else 1)
        return outputs(model, inputs)

    class RecorderHook(Hook):
        def after_train_iter(self, runner, **_):
            predicted_end_times.append(clock[0] + runner.message_hub.get_info("eta"))

    monkeypatch.setattr(IncrementalRecognizer, "compute_outputs", advance_clock)
    train_with_hook(RecorderHook(), tiny_config, tmp_path)
    assert predicted_end_times == pytest.approx([clock[0]] * 26)


def test_worker_count_does_not_change_results(finished_run, tiny_config, tmp_path):
    options = ["train_dataloader.num_workers=2", "train_dataloader.drop_last=True", "val_dataloader.num_workers=1"]
    run_training(tiny_config, tmp_path, options=options)
    assert_same_run(tmp_path, finished_run)
    assert {file.name for file in tmp_path.glob("epoch_*")} == {"epoch_9.pth", "epoch_10.pth"}


def test_gradient_accumulation_matches_single_batch(tiny_config, tmp_path):
    """Batch norm and dropout are disabled, because they depend on the micro-batch."""
    options = ["model.backbone.norm_eval=True", "model.cls_head.dropout_ratio=0", "train_cfg.base_classes=4"]
    options += ["train_cfg.max_epochs=1", "train_cfg.global_batch_size=20"]
    gradients = []
    for size in (20, 7):
        directory = run_training(
            tiny_config, tmp_path / str(size), options=[*options, f"train_dataloader.batch_size={size}"]
        )
        checkpoint = load_saved_file(directory / "epoch_1.pth")
        assert checkpoint["meta"]["iter"] == 1
        gradients.append(
            torch.cat([state["momentum_buffer"].flatten() for state in checkpoint["optimizer"]["state"].values()])
        )
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


def test_training_seed_and_class_order_seed_are_independent(finished_run, tiny_config, tmp_path):
    run_training(tiny_config, tmp_path / "training", seed=1)
    run_training(tiny_config, tmp_path / "order", options=[*ONE_STAGE_OPTIONS, "train_cfg.class_order_seed=1993"])
    runs = (finished_run, tmp_path / "training", tmp_path / "order")
    orders = [[task["classes"] for task in read_results(run)["tasks"]] for run in runs]
    weights = [load_saved_file(run / "task_0.pth")["state_dict"]["cls_head.proxies"] for run in runs]
    assert orders[0] == orders[1] != orders[2]
    assert not torch.equal(weights[0], weights[1])


def test_start_from_reuses_task_0(finished_run, tiny_config, tmp_path):
    start_options = [f"train_cfg.start_from={finished_run / 'task_0.pth'}", "model.backbone.pretrained=not/needed.pth"]
    assert_same_run(run_training(tiny_config, tmp_path / "same", "--resume", options=start_options), finished_run)
    assert_same_run(run_training(tiny_config, tmp_path / "same", "--resume", options=start_options), finished_run)

    run_training(
        tiny_config, tmp_path / "plain", options=[*start_options, "train_cfg.memory=None", "model.distillation=[]"]
    )
    results = read_results(tmp_path / "plain")
    assert results["tasks"][0]["cnn"] == read_results(finished_run)["tasks"][0]["cnn"]
    assert [(task["nme"], task["stored"]["videos"]) for task in results["tasks"]] == [(None, 0)] * 3
    assert results["average"]["nme"] is None
    assert load_saved_file(tmp_path / "plain/task_2.pth")["meta"]["epoch"] == 6


@pytest.mark.parametrize(
    "file, option, message",
    [
        ("task_1.pth", "train_cfg.max_epochs=1", "must be a task_0.pth"),
        ("task_0.pth", "train_cfg.class_order_seed=1993", "task 0 had the classes"),
        ("task_0.pth", "train_cfg.holdout=0.2", "other training videos"),
        ("task_0.pth", "model.cls_head.num_proxies=2", "cls_head.proxies"),
    ],
)
def test_start_from_rejects_mismatched_checkpoint(finished_run, tiny_config, tmp_path, file, option, message):
    with pytest.raises(InputError, match=message):
        run_training(tiny_config, tmp_path, options=[f"train_cfg.start_from={finished_run / file}", option])


@pytest.mark.parametrize("flags", [[], ["--resume"]], ids=str)
def test_load_from_initializes_new_run(finished_run, tiny_config, tmp_path_factory, tmp_path, flags):
    config = tmp_path_factory.mktemp("load_from") / "config.py"
    config.write_text(f"_base_ = [{str(tiny_config)!r}]\nload_from = {str(finished_run / 'task_2.pth')!r}")
    options = ["model.backbone.frozen_stages=1", "model.backbone.pretrained=not/needed.pth"]
    options += ["train_cfg.base_classes=4", "train_cfg.max_epochs=1"]
    run_training(config, tmp_path, *flags, options=options)
    key = "backbone.conv1.conv.weight"
    assert torch.equal(
        load_saved_file(tmp_path / "task_0.pth")["state_dict"][key],
        load_saved_file(finished_run / "task_2.pth")["state_dict"][key],
    )


def test_freeze_backbone_applies_only_to_fine_tuning(tiny_config, tmp_path):
    options = [
        *ONE_STAGE_OPTIONS,
        "train_cfg.finetune.freeze_backbone=True",
        "default_hooks.checkpoint.max_keep_ckpts=-1",
    ]
    run_training(tiny_config, tmp_path, options=options)
    weights = [load_saved_file(tmp_path / f"epoch_{epoch}.pth")["state_dict"] for epoch in (4, 6, 8)]
    in_finetune, in_next_task = ({k for k in a if not torch.equal(a[k], b[k])} for a, b in itertools.pairwise(weights))
    assert "cls_head.proxies" in in_finetune
    assert not any(name.startswith("backbone") for name in in_finetune)
    assert {"backbone.conv1.conv.weight", "backbone.conv1.bn.running_mean"} <= in_next_task


def test_no_validate_trains_identically_and_resume_evaluates(finished_run, tiny_config, tmp_path):
    results = read_results(run_training(tiny_config, tmp_path, "--no-validate"))
    assert results["finished"]
    assert [task["cnn"] for task in results["tasks"]] == [None] * 3
    assert_same_run(run_training(tiny_config, tmp_path, "--resume"), finished_run)
    assert_same_run(run_training(tiny_config, tmp_path, "--resume", "--no-validate"), finished_run)


def test_tensorboard_receives_task_metrics(tiny_config, tmp_path):
    run_training(
        tiny_config, tmp_path, options=[*ONE_STAGE_OPTIONS, "visualizer.vis_backends.0.type=TensorboardVisBackend"]
    )
    events = EventAccumulator(str(next(tmp_path.glob("2*/vis_data")))).Reload()
    for name in ("cnn", "nme"):
        logged = {event.step: event.value for event in events.Scalars(f"task/{name}")}
        assert logged == pytest.approx({n: task[name] for n, task in enumerate(read_results(tmp_path)["tasks"])})


@pytest.mark.skipif(not hasattr(torch.amp, "GradScaler"), reason="this torch has GradScaler only on a GPU")
def test_amp_applies_to_every_stage(tiny_config, tmp_path, monkeypatch):
    """mmengine rejects AMP without a GPU, so that check is patched and the CPU computes in bfloat16."""
    monkeypatch.setattr("mmengine.optim.optimizer.amp_optimizer_wrapper.is_cuda_available", lambda: True)
    scaler = functools.partial(torch.amp.GradScaler, "cpu", growth_interval=1, init_scale=1.0)
    monkeypatch.setattr("mmengine.optim.optimizer.amp_optimizer_wrapper.GradScaler", scaler)
    options = [*ONE_STAGE_OPTIONS, "optim_wrapper.dtype=bfloat16"]
    uninterrupted = run_training(tiny_config, tmp_path / "uninterrupted", "--amp", options=options)
    flags = ["--amp", "--resume", uninterrupted / "task_1.pth"]
    resumed = run_training(tiny_config, tmp_path / "resumed", *flags, options=options)
    for run in (uninterrupted, resumed):
        # The scale doubles in each of the 26 steps of all stages.
        assert load_saved_file(run / "task_2.pth")["loss_scaler"]["scale"] == 2**26


@pytest.mark.parametrize(
    "option, message",
    [
        ("model.backbone.num_segments=2", "num_segments=2, but SampleFrames takes 4"),
        ("val_dataloader.dataset.pipeline.1.num_clips=8", "num_segments=4, but SampleFrames takes 8"),
        ("train_cfg.feature_pipeline.1.num_clips=8", "num_segments=4, but SampleFrames takes 8"),
        ("model.cls_head.num_classes=9", "has 4 classes, but model.cls_head.num_classes is 9"),
        ("train_cfg.base_classes=5", "base_classes=5"),
        ("train_dataloader.dataset.indices=10", "Task 0 has no training videos of the class 'Sit'"),
        ("val_dataloader.dataset.indices=7", "Task 2 has no videos to evaluate on"),
        ("val_dataloader.dataset.split=train", "trainlist01.txt:1: .* a test video"),
        ("train_dataloader.dataset.multi_class=True", "only ClosedFormRecognizer takes several labels"),
        ("train_dataloader.dataset.type=VideoDataset", "VideoListDataset"),
        ("optim_wrapper.accumulative_counts=2", "global_batch_size"),
        ("train_cfg.finetune.epochs=3", "no setting 'epochs'"),
        ("val_evaluator.type=AccMetric", "must include IncrementalAccuracy"),
        ("train_dataloader.collate_fn.type=default_collate", "cannot use the collate_fn"),
        ("train_cfg.max_epochs=0", "at least 1"),
    ],
)
def test_invalid_config_is_rejected_before_training(tiny_config, tmp_path, option, message):
    with pytest.raises(InputError, match=message):
        run_training(tiny_config, tmp_path, options=[option])
    assert not list(tmp_path.glob("*.pth"))


def test_diverged_run_saves_no_non_finite_weights(tiny_config, tmp_path):
    with pytest.raises(InputError, match="diverged"):
        run_training(tiny_config, tmp_path, options=["optim_wrapper.optimizer.lr=1e30"])
    assert all(
        w.isfinite().all() for file in tmp_path.glob("*.pth") for w in load_saved_file(file)["state_dict"].values()
    )


def test_non_finite_batch_norm_statistics_are_not_saved(tiny_config, tmp_path):
    """One overflow under --amp corrupts the statistics, while the loss and the parameters stay finite."""

    class OverflowHook(Hook):
        def before_train_iter(self, runner, **_):
            runner.model.backbone.conv1.bn.running_var[0] = torch.inf

    with pytest.raises(InputError, match="diverged in epoch 1"):
        train_with_hook(OverflowHook(), tiny_config, tmp_path)
    assert not list(tmp_path.glob("*.pth"))


def test_test_script_rejects_training_videos_and_keeps_dumped_config(finished_run, tiny_config, tmp_path):
    for name in ("task_0.pth", "tiny.py"):
        shutil.copy(finished_run / name, tmp_path)
    arguments, options = (tiny_config, tmp_path / "task_0.pth", tmp_path), ["test_dataloader.dataset.split=train"]
    with pytest.raises(InputError, match=r"trainlist01\.txt:6: .* was trained on this video"):
        run_test_script(*arguments, options=options)
    assert run_test_script(*arguments, options=[*options, "test_cfg.allow_trained=True"])["videos"] == 10
    assert (tmp_path / "tiny.py").read_text() == (finished_run / "tiny.py").read_text()


def test_test_script_rejects_mismatched_checkpoint(finished_run, tiny_config, tiny_data, tmp_path):
    checkpoint = finished_run / "task_0.pth"
    with pytest.raises(InputError, match="does not fit the model"):
        run_test_script(tiny_config, checkpoint, tmp_path, options=["model.cls_head.num_proxies=2"])

    data = shutil.copytree(tiny_data, tmp_path / "data")
    (data / "ucfTrainTestlist/classInd.txt").write_text("1 Run\n2 Jump\n3 Sit\n4 Wave")
    with pytest.raises(InputError, match="has 'Jump' as class 0"):
        run_test_script(make_tiny_config(tmp_path / "other.py", data), checkpoint, tmp_path)

    newer = load_saved_file(checkpoint)
    newer["meta"]["format_version"] += 1
    torch.save(newer, tmp_path / "newer.pth")
    with pytest.raises(InputError, match="Upgrade bgdebias"):
        run_test_script(tiny_config, tmp_path / "newer.pth", tmp_path)
