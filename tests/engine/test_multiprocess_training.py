"""Training in several forked processes that communicate over gloo on the loopback interface."""

import pytest
import torch
from mmengine.model import MMDistributedDataParallel

import bgdebias
from bgdebias.engine import StagedTrainLoop, dataloading
from bgdebias.testing import write_class_directories
from helpers.distributed import run_on_ranks
from helpers.runs import KINDS
from helpers.support import load_saved_file, read_results, run_training


def fit_classifier(config, directory, options):
    run_training(config, directory, "--launcher", "pytorch", options=options)


def test_run_without_steps_accepts_any_world_size(encoder, tmp_path):
    """9 is the smallest world size that does not divide 840, the global batch size in previously prepared configs."""
    write_class_directories(tmp_path / "videos", range(4), ["walk", "blank"])
    config = bgdebias.prepare(tmp_path / "videos", tmp_path / "prepared", encoder=encoder)
    options = ["train_cfg.global_batch_size=840", "train_dataloader.num_workers=0", "val_dataloader.num_workers=0"]
    one = run_training(config, tmp_path / "one", options=options)
    run_on_ranks(9, fit_classifier, config, tmp_path / "nine", options)
    expected, actual = load_saved_file(one / "task_0.pth"), load_saved_file(tmp_path / "nine/task_0.pth")
    assert len(actual["trained_on"]) < 9
    torch.testing.assert_close(actual["observed"], expected["observed"], atol=2e-3, rtol=0)
    assert actual["results"][0]["videos"] == expected["results"][0]["videos"]
    assert read_results(tmp_path / "nine")["average"] == read_results(one)["average"]


def train_and_resume(run, directory):
    """Each rank also saves its own batch norm statistics, before their synchronization at the end of epoch 1."""
    end_epoch = StagedTrainLoop._end_epoch

    def save_statistics_and_end_epoch(loop):
        assert isinstance(loop.runner.model, MMDistributedDataParallel)
        if loop.epoch == 0:
            torch.save(loop.model.backbone.conv1.bn.running_mean, directory / f"rank_{loop.runner.rank}.pth")
        end_epoch(loop)

    StagedTrainLoop._end_epoch = save_statistics_and_end_epoch
    uninterrupted = run.train(directory / "uninterrupted", "--launcher", "pytorch")
    torch.distributed.barrier()
    run.train(directory / "resumed", "--launcher", "pytorch", "--resume", uninterrupted / run.midway_checkpoint)


@pytest.mark.parametrize("kind", KINDS)
def test_sync_buffers_hook_averages_statistics_and_resumes(small_runs, tmp_path, kind):
    run = small_runs[kind].override_settings(
        tmp_path,
        custom_hooks=[dict(type="SyncBuffersHook")],
        model_wrapper_cfg=dict(type="MMDistributedDataParallel", broadcast_buffers=False, find_unused_parameters=True),
        activation_checkpointing=["backbone"],
    )
    run_on_ranks(2, train_and_resume, run, tmp_path)
    first, second = load_saved_file(tmp_path / "rank_0.pth"), load_saved_file(tmp_path / "rank_1.pth")
    assert not first.equal(second)
    saved = load_saved_file(tmp_path / "uninterrupted/epoch_1.pth")["state_dict"]["backbone.conv1.bn.running_mean"]
    torch.testing.assert_close(saved, (first + second) / 2)
    run.assert_same_weights(tmp_path / "resumed", tmp_path / "uninterrupted")


def test_collate_samples_reports_full_shared_memory(monkeypatch):
    def raise_no_space(tensors):
        raise RuntimeError("No space left on device")

    monkeypatch.setattr(dataloading, "get_worker_info", object)
    monkeypatch.setattr(dataloading, "default_collate", raise_no_space)
    with pytest.raises(bgdebias.InputError, match=r"No space left on device.*Enlarge /dev/shm"):
        dataloading.collate_samples([dict(inputs=torch.zeros(2), data_samples={})])
