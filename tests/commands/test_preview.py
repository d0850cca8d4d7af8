"""`preview`: the contact sheets of augmented samples, and of the default model's actor views."""

import numpy as np
from mmengine import Config

from bgdebias.video import read_image
from helpers.support import run_cli


def test_preview_shows_a_column_per_draw(tiny_config, custom_dataset, tmp_path):
    def render_two_draws(config, name, *options):
        assert run_cli("preview", config, "--out", tmp_path / name, "--clips", 2, "--draws", 2, *options) == 0
        sheet = read_image(tmp_path / name)
        assert sheet.shape[0] == 2 * 112 + 12
        return sheet[:, : sheet.shape[1] // 2 - 6], sheet[:, sheet.shape[1] // 2 + 6 :]

    assert not np.array_equal(*render_two_draws(tiny_config, "random.png"))
    (tmp_path / "fixed.py").write_text(f"""
_base_ = [{str(tiny_config)!r}]
train_dataloader = dict(dataset=dict(pipeline=_base_.test_pipeline))
""")
    np.testing.assert_array_equal(*render_two_draws(tmp_path / "fixed.py", "fixed.png"))
    assert render_two_draws(custom_dataset / "prepared/paired.py", "pairs.png")[0].shape[1] == 3 * 112


def test_preview_of_default_model_ignores_draws_and_seed(custom_dataset, tmp_path, capsys):
    for draw_count in (1, 3):
        arguments = ["--out", tmp_path / f"{draw_count}.png", "--clips", 2, "--draws", draw_count, "--seed", draw_count]
        assert run_cli("preview", custom_dataset / "prepared/classifier.py", *arguments) == 0
    assert "what the model looks at in 2 clips" in capsys.readouterr().out
    np.testing.assert_array_equal(read_image(tmp_path / "1.png"), read_image(tmp_path / "3.png"))


def test_preview_accepts_json_config(tiny_config, tmp_path):
    config = Config.fromfile(tiny_config)
    config.train_dataloader.dataset.pipeline = [  # without the crops, which need tuples where JSON has lists
        dict(type="VideoInit"),
        dict(type="SampleFrames", clip_len=1, num_clips=4),
        dict(type="VideoDecode"),
        dict(type="FormatShape", input_format="NCHW"),
        dict(type="PackActionInputs"),
    ]
    config.dump(tmp_path / "tiny.json")
    assert run_cli("preview", tmp_path / "tiny.json", "--out", tmp_path / "sheet.png", "--clips", 1, "--draws", 1) == 0
