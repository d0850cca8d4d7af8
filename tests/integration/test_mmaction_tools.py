"""mmaction2's inferencer, `get_flops.py` and `vis_scheduler.py` on the shipped configs."""

import re
import runpy
import sys

import numpy as np
import pytest
from mmaction.apis import ActionRecogInferencer, MMAction2Inferencer
from mmengine import Config

from bgdebias import Classifier, InputError, read_frames
from bgdebias.video.images import write_png
from helpers.support import CONFIGS, MMACTION_DIRECTORY, make_clip, run_training


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def paired_run(tiny_data, tmp_path_factory):
    """Its only resizing is inside `VideoDecode`."""
    directory = tmp_path_factory.mktemp("paired")
    (directory / "config.py").write_text(f"""
_base_ = ["bgdebias::fgbg/r18_latent_ucf9.py"]
train_dataloader = test_dataloader = dict(dataset=dict(data_root={str(tiny_data)!r}))
model = dict(
    backbone=dict(pretrained=None, frozen_stages=-1, num_stages=1, strides=(1,), dilations=(1,), out_indices=(0,)),
    cls_head=dict(num_classes=4, in_channels=64),
)
train_cfg = dict(max_epochs=1)
""")
    return directory / "config.py", run_training(directory / "config.py", directory / "run") / "final.pth"


@pytest.fixture(params=["incremental", "closed-form", "paired"])
def config_and_checkpoint(request):
    """A config and its checkpoint."""
    if request.param == "incremental":
        return request.getfixturevalue("tiny_config"), request.getfixturevalue("finished_run") / "task_1.pth"
    if request.param == "closed-form":
        return request.getfixturevalue("custom_dataset") / "prepared/classifier.py", request.getfixturevalue("model")
    return request.getfixturevalue("paired_run")


def test_inferencer_matches_classifier_scores(config_and_checkpoint, tmp_path):
    config, checkpoint = config_and_checkpoint
    # Frames without a video file count as 30 a second, and the default model measures speed in real time.
    clip = make_clip(tmp_path / "clip.mp4", count=30, height=120, width=200, fps=30)
    frames = read_frames(clip)
    for frame_index, frame in enumerate(frames, 1):
        write_png(tmp_path / f"frames/img_{frame_index:05}.png", frame)
    classifier = Classifier(checkpoint)
    (expected,) = classifier.predict([clip])

    for input_format, video in dict(video=str(clip), rawframes=str(tmp_path / "frames"), array=frames).items():
        inferencer = MMAction2Inferencer(str(config), str(checkpoint), input_format=input_format)
        scores = np.array(inferencer(video)["predictions"][0]["rec_scores"][0])
        assert scores[classifier.learned_labels] == pytest.approx(list(expected.scores.values()), abs=1e-6), (
            input_format
        )


def test_inferencer_rejects_non_uint8_frames(paired_run):
    inferencer = ActionRecogInferencer(*map(str, paired_run), input_format="array")
    with pytest.raises(InputError, match="uint8"):
        inferencer(np.zeros((4, 32, 32, 3)))


def test_inferencer_still_rewrites_upstream_pipeline(paired_run):
    config = Config.fromfile(paired_run[0])
    config.test_dataloader.dataset.pipeline[2] = dict(type="PyAVDecode")
    steps = ActionRecogInferencer(config, str(paired_run[1])).pipeline.transforms
    assert "DecordDecode" in [type(step).__name__ for step in steps]


@pytest.fixture
def count_flops(monkeypatch, capsys, tmp_path):
    """A function that returns the FLOPs that `get_flops.py` prints for a shipped config with overrides."""

    def run_get_flops(config, shape="4 3 32 32", overrides=""):
        (tmp_path / "counted.py").write_text(f"_base_ = [{str(CONFIGS / config)!r}]\n{overrides}")
        monkeypatch.setattr(sys, "argv", ["get_flops.py", "counted.py", "--shape", *shape.split()])
        runpy.run_path(str(MMACTION_DIRECTORY / "tools/analysis_tools/get_flops.py"), run_name="__main__")
        value, unit = re.search(r"Flops: ([0-9.]+)([KMG])", capsys.readouterr().out).groups()
        return float(value) * dict(K=1e3, M=1e6, G=1e9)[unit]

    return run_get_flops


RESNET_18_FLOPS = 4 * 1.82e9 * (32 / 224) ** 2  # For 4 frames of 32 px. One frame of 224 px takes 1.82 GFLOPs.


@pytest.mark.parametrize(
    "config, overrides, forward_count",
    [
        ("cil/tsm_r18_ucf9.py", "", 1),
        ("cil/recommended_ucf9.py", "", 2),  # The twin backbone doubles it.
        ("fgbg/r18_latent_ucf9.py", "", 1),  # Once it is trained, it needs no background.
        ("fgbg/r18_latent_ucf9.py", "model = dict(schedule='constant')", 1),
        ("fgbg/r18_latent_ucf9.py", "model = dict(schedule='constant', subtract_at_test=True)", 2),
        ("fgbg/input_subtraction.py", "", 1),
        ("fgbg/dual_stream.py", "", 2),
    ],
)
def test_get_flops_counts_each_forward_pass_of_trained_model(
    count_flops, monkeypatch, config, overrides, forward_count
):
    monkeypatch.setenv("BGDEBIAS_BASE", "r18_ucf9.py")
    assert count_flops(config, overrides=overrides) == pytest.approx(forward_count * RESNET_18_FLOPS, rel=0.02)


def test_get_flops_matches_upstream_recognizer_for_3d_backbone(count_flops):
    upstream_flops = count_flops(MMACTION_DIRECTORY / "configs/_base_/models/slowonly_r50.py", "1 3 2 32 32")
    assert count_flops("fgbg/slowonly_r50_latent_panaf.py", "1 3 2 32 32") == pytest.approx(upstream_flops, rel=0.01)


def test_get_flops_scales_with_encoder_frame_count(count_flops, custom_dataset):
    """The encoder gets three images of fixed sizes, and `frames` frames of the tracked actors."""
    config, overrides = custom_dataset / "prepared/classifier.py", "model = dict(backbone=dict(frames={}))"
    flops_2, flops_4, flops_8 = (count_flops(config, "19 3 28 28", overrides.format(frames)) for frames in (2, 4, 8))
    assert flops_8 - flops_4 == pytest.approx(2 * (flops_4 - flops_2), rel=0.02)
    assert flops_4 > 1.1 * flops_2


def test_get_flops_counts_both_encoders(count_flops, two_encoders, monkeypatch):
    """Larger whole frames add FLOPs only in the scene encoder, and a larger `side` only in the actor encoder."""
    config = two_encoders / "model.py"
    base_flops = count_flops(config, "19 3 28 28", "model = dict(side=32)")
    assert count_flops(config, "19 3 28 28", "model = dict(side=96)") > 1.05 * base_flops
    monkeypatch.setattr("bgdebias.closed_form.recognizers.SCENE_SHAPE_PX", (252, 336))
    assert count_flops(config, "19 3 28 28", "model = dict(side=32)") > 1.05 * base_flops


@pytest.fixture
def plot_learning_rates(monkeypatch, tmp_path):
    """A function that returns the learning rates that `vis_scheduler.py` plots for a shipped config."""
    import matplotlib.pyplot as plt

    plt.switch_backend("Agg")

    def run_vis_scheduler(config, *flags):
        arguments = [str(CONFIGS / config), "--not-show", "--save-path", "rates.png", *flags]
        monkeypatch.setattr(sys, "argv", ["vis_scheduler.py", *arguments])
        runpy.run_path(str(MMACTION_DIRECTORY / "tools/visualizations/vis_scheduler.py"), run_name="__main__")
        assert (tmp_path / "rates.png").is_file()
        plotted = plt.gcf().axes[0].lines[0].get_ydata().tolist()
        plt.close()
        return plotted

    return run_vis_scheduler


def test_vis_scheduler_plots_each_kind_of_stage(plot_learning_rates):
    stage = [0.01] * 20 + [0.001] * 10 + [0.0001] * 20
    assert plot_learning_rates("cil/tsm_r34_ucf101.py") == pytest.approx(stage * 3)
    assert plot_learning_rates("cil/tsm_r34_ucf101_released.py") == pytest.approx(stage * 2)  # No fine-tuning stage.
    assert plot_learning_rates("cil/recommended_ucf101.py") == pytest.approx(stage)  # Only task 0 is trained.
    assert plot_learning_rates("cil/encoder_ucf9.py") == []  # No task is trained.


def test_vis_scheduler_uses_each_stage_learning_rate_and_length(plot_learning_rates):
    plotted = plot_learning_rates("cil/tsm_r18_ucf9.py", "--dataset-size", "32")  # Two steps per epoch.
    assert len(plotted) == 2 * (8 + 3 + 40)
    assert [plotted[0], plotted[2 * 8], plotted[2 * (8 + 3)]] == pytest.approx([0.002, 0.02, 0.1])


def test_vis_scheduler_counts_global_batch_steps(plot_learning_rates):
    plotted = plot_learning_rates("fgbg/slowonly_r50_latent_panaf.py", "--dataset-size", str(2 * 336))
    assert len(plotted) == 2 * 300
    assert [plotted[0], plotted[2 * 5 - 1], plotted[-1]] == pytest.approx([0.025, 0.25, 0], abs=1e-4)
