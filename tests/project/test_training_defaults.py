"""The defaults of the baselines, the debiasing methods and the reports, against the papers' and authors' settings."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pytest
from mmaction.registry import DATASETS
from mmengine import Config
from mmengine.runner import Runner

from bgdebias import ActorSwap, InputError, VideoRandAug, extract_background
from bgdebias.config import read_config
from bgdebias.data.datasets import VideoTableDataset
from bgdebias.engine.run_settings import get_run_settings
from bgdebias.engine.startup import check_cameras
from bgdebias.transforms import ActorCutMix, BackgroundBlend
from helpers.reports import run_report, write_audit, write_run_log
from helpers.runs import write_small_bias_config
from helpers.support import CONFIGS, make_clip, make_unique_name, read_results, run_training


@pytest.fixture(autouse=True)
def working_directory(tmp_path, tiny_config, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("BGDEBIAS_BASE", str(tiny_config))


def build_loop(config_path, *options):
    config = read_config(str(config_path), options)
    config.update(work_dir="run", experiment_name=make_unique_name())
    return Runner.from_cfg(config).train_loop


def build_first_task(config_path, *options):
    loop = build_loop(config_path, *options)
    loop.begin_run()
    return loop.begin_stage()


def count_augmentations(dataset, monkeypatch, sample_count):
    """Return how many of `sample_count` samples got each combination of augmentations."""
    calls = set()

    def record_calls(owner, method_name, label):
        method = getattr(owner, method_name)
        monkeypatch.setattr(owner, method_name, lambda *args: calls.add(label) or method(*args))

    record_calls(BackgroundBlend, "draw_background", "background")
    record_calls(VideoRandAug, "draw_operation", "randaug")
    record_calls(ActorCutMix, "remove_people", "cutmix")
    np.random.seed(0)
    counts = Counter()
    for index in range(sample_count):
        calls.clear()
        dataset[index % len(dataset)]
        counts["+".join(sorted(calls))] += 1
    return counts


@pytest.mark.parametrize(
    "transform", [dict(type="ActorSwap", prob=1, cut="difference"), dict(type="BackgroundDebias", prob=1)], ids=str
)
@pytest.mark.parametrize("options, expected", [([], "background"), (["train_cfg.debias_from=None"], "")])
def test_added_transform_acts_on_a_baseline_unless_switched_off(transform, options, expected, monkeypatch):
    Path("added.py").write_text(f"""
_base_ = ["bgdebias::cil/icarl.py"]
train_pipeline = _base_.train_pipeline
train_pipeline.insert(3, {transform!r})
train_dataloader = dict(dataset=dict(pipeline=train_pipeline))
""")
    assert count_augmentations(build_first_task("added.py", *options), monkeypatch, 12) == {expected: 12}


@pytest.mark.parametrize("options, expected", [([], {""}), (["train_cfg.debias_from=0"], {"background", "randaug"})])
def test_baseline_is_debiased_only_on_request(options, expected, monkeypatch):
    dataset = build_first_task("cil/podnet_pixel.py", *options)
    assert count_augmentations(dataset, monkeypatch, 12).keys() == expected


@pytest.mark.parametrize("options, debias_from", [([], "None"), (["train_cfg.debias_from=1"], "1")])
def test_baseline_has_the_settings_of_its_base_with_debias_from(tiny_config, options, debias_from):
    """Checkpoints store these settings, and a resume compares them."""
    expected = get_run_settings(read_config(str(tiny_config), [f"train_cfg.debias_from={debias_from}"]))
    assert get_run_settings(read_config("cil/podnet_pixel.py", options)) == expected


def test_actorcutmix_gives_randaug_to_the_unmixed_half(tiny_data, monkeypatch):
    for video in (tiny_data / "UCF-101").glob("*/*.avi"):
        Path("boxes", video.parent.name).mkdir(parents=True, exist_ok=True)
        Path("boxes", video.parent.name, f"{video.name}.json").write_text(json.dumps([[[8, 8, 40, 40]]] * 8))
    dataset = build_first_task("cil/actorcutmix.py", "train_dataloader.dataset.pipeline.3.boxes=boxes")
    counts = count_augmentations(dataset, monkeypatch, 100)
    assert counts.keys() == {"cutmix", "randaug"}
    assert counts["randaug"] == pytest.approx(50, abs=15)  # three standard deviations


def test_videomix_with_augmentation_gives_randaug_to_half_of_the_clips(monkeypatch):
    counts = count_augmentations(build_first_task("cil/videomix.py", "train_cfg.debias_from=0"), monkeypatch, 100)
    assert counts.keys() == {"", "randaug"}
    assert counts["randaug"] == pytest.approx(50, abs=15)


@pytest.mark.parametrize("dataset_type", ["VideoTableDataset", "PairedVideoDataset"])
def test_equal_camera_names_at_different_sites_are_different_cameras(dataset_type):
    rows = [f"{make_clip(Path(f'{index}.mp4'), seed=index)},walk,site{index},cam1,train" for index in range(4)]
    Path("clips.csv").write_text("\n".join(["path,label,site,camera,split", *rows]))
    pipeline = [dict(type="VideoDecode"), dict(type="PackActionInputs")]
    dataset = DATASETS.build(
        dict(type=dataset_type, data_root=".", ann_file="clips.csv", split="train", pipeline=pipeline)
    )
    info = dataset.get_data_info(0)
    assert info["camera_share"] == 0.25
    assert ActorSwap(max_share=0.25).get_swap_probability(info) == 0
    assert {Path(path).name for path in info["background_pool"]} >= {"1.mp4", "2.mp4", "3.mp4"}


def test_max_share_needs_a_camera_for_each_clip_except_replayed_exemplars():
    rows = [f"{make_clip(Path(f'{index}.mp4'))},walk,{camera},train" for index, camera in enumerate(["cam1", ""])]
    Path("clips.csv").write_text("\n".join(["path,label,camera,split", *rows]))
    pipeline = [dict(type="ActorSwap", max_share=0.1)]
    dataset = VideoTableDataset("clips.csv", data_root=".", split="train", pipeline=pipeline)
    check_cameras(dataset, exemplar_names={"1.mp4"})
    with pytest.raises(InputError, match=r"1\.mp4 has no camera"):
        check_cameras(dataset, exemplar_names=())


def test_recommended_config_highlights_validation_clips_too(monkeypatch):
    Path("validated.py").write_text(
        f"_base_ = [{str(write_small_bias_config(Path.cwd()))!r}]\nval_dataloader = _base_.test_dataloader"
    )
    monkeypatch.setenv("BGDEBIAS_BASE", str(Path("validated.py").absolute()))
    config = Config.fromfile(CONFIGS / "bias/recommended.py")
    assert config.val_dataloader.dataset.pipeline == config.test_dataloader.dataset.pipeline
    assert [step.type for step in config.val_dataloader.dataset.pipeline].count("HighlightMotion") == 1


@pytest.mark.parametrize("method", ["background_only", "input_subtraction"])
def test_synthetic_config_needs_masks_and_median_config_does_not(method, monkeypatch):
    monkeypatch.setenv("BGDEBIAS_BASE", str(write_small_bias_config(Path.cwd())))
    with pytest.raises(InputError, match=r"labels\.csv:2: background='synthetic' needs a `mask` or `boxes`"):
        build_loop(f"fgbg/{method}_synthetic.py")
    dataset = build_loop(f"fgbg/{method}_median.py").dataset
    (background,) = dataset.read_background(dataset.data_list[0], dict(imgs=[np.zeros((48, 64, 3), np.uint8)]))
    np.testing.assert_array_equal(background, extract_background("0.mp4"))


def test_test_row_without_boxes_is_refused_before_training(monkeypatch):
    monkeypatch.setenv("BGDEBIAS_BASE", str(write_small_bias_config(Path.cwd())))
    Path("boxes.json").write_text(json.dumps([[[8, 8, 40, 40]]] * 12))
    header, *rows = Path("labels.csv").read_text().splitlines()
    rows = [f"{row},{'boxes.json' if row.endswith('train') else ''}" for row in rows]
    Path("labels.csv").write_text("\n".join([f"{header},boxes", *rows]))
    with pytest.raises(InputError, match=r"labels\.csv:6: background='synthetic' needs"):
        build_loop("fgbg/input_subtraction_synthetic.py")


def test_results_hook_logs_the_map_of_a_multi_label_run(small_runs):
    run = run_training(small_runs["paired"].config, Path("run"), options=["default_hooks.results.type=ResultsHook"])
    results, log = read_results(run), next(run.glob("2*/2*.log")).read_text()
    assert f"mAP on {results['clips']} clips: {results['metrics']['mAP']:.1f}" in log
    assert "Top-1 accuracy" not in log


@pytest.mark.parametrize("wrap", [dict, lambda dataset: dict(type="ConcatDataset", datasets=[dataset])])
def test_report_marks_the_best_only_among_runs_on_the_same_data(wrap):
    for name, prefix, accuracy in [("a", "easy", 0.9), ("b", "hard", 0.5), ("c", "hard", 0.4)]:
        dataset = wrap(dict(ann_file="test.txt", data_prefix=dict(video=prefix)))
        write_run_log(f"runs/{name}", [0.1, 0.2], test=accuracy, name=name, test_dataloader=dict(dataset=dataset))
    for name, reliance in dict(a=10, b=20).items():
        write_audit(f"runs/{name}/audit", reliance)
    audit_path = Path("runs/b/audit/audit.json")
    audit_path.write_text(json.dumps(dict(json.loads(audit_path.read_text()), digest="other clips")))
    run_report("runs")
    text = Path("report/means.tex").read_text("utf-8")
    assert text.count(r"\textbf{") == 1
    assert r"\textbf{50.0}" in text
