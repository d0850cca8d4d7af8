"""`predict`, `learn`, `Classifier` and the ONNX export, with models trained on a custom dataset."""

import os
import re
import shutil

import av
import numpy as np
import pytest
import torch
from mmaction.apis import inference_recognizer, init_recognizer

import bgdebias
from bgdebias import Classifier, InputError
from bgdebias.testing import FPS, paint_scene, write_class_directories, write_clip
from bgdebias.video import write_png, write_video
from helpers.csv_files import read_csv
from helpers.support import (
    REAL_DATA_DIRECTORY,
    ROOT,
    load_saved_file,
    make_clip,
    read_results,
    run_cli,
    run_training,
)


def test_predict_writes_one_row_per_video_and_skips_broken_video(model, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_class_directories(tmp_path / "=new", range(20, 23), ["walk", "climb", "blank"], seed=1)
    (tmp_path / "=new/climb/broken.mp4").write_text("no video")
    assert run_cli("predict", model, "=new", "--out", "scores.csv", "--labels", "--batch-size", 2) == 1
    assert "broken.mp4" in capsys.readouterr().err
    rows = read_csv(tmp_path / "scores.csv")
    assert list(rows[0]) == ["filepath", "blank", "climb", "walk", "labels", "unknown"]
    assert len(rows) == 9
    assert all(row["filepath"].startswith(f"'=new/{row['labels']}/") for row in rows)
    assert all(
        sum(float(row[name]) for name in ("blank", "climb", "walk")) == pytest.approx(1, abs=1e-4) for row in rows
    )
    assert run_cli("predict", model, "=new", "--out", "scores.csv") == 1
    assert "--overwrite" in capsys.readouterr().err
    assert run_cli("predict", model, "scores.csv", "--out", "scores.csv", "--overwrite") == 1
    assert "is an input" in capsys.readouterr().err

    (tmp_path / "list.txt").write_text("Videos\r\nwalk\\site 20 5.31N\\PICT0000.MP4 2\r\n")
    assert run_cli("predict", model, "list.txt", "--out", "timelapse.csv", "--timelapse") == 0
    (row,) = read_csv(tmp_path / "timelapse.csv")
    assert (row["File"], row["RelativePath"]) == ("PICT0000.MP4", "walk\\site 20 5.31N")
    assert float(row["walk"]) == pytest.approx(float(rows[6]["walk"]), abs=2e-5)


def test_predict_writes_one_row_per_window(model, tmp_path):
    start = write_clip(tmp_path / "long.mp4", paint_scene(30), ["climb"], np.random.default_rng(3), seconds=44) / FPS
    assert (
        run_cli("predict", model, tmp_path / "long.mp4", "--out", tmp_path / "scores.csv", "--window", 10, "--labels")
        == 0
    )
    rows = read_csv(tmp_path / "scores.csv")
    assert [(row["start"], row["end"]) for row in rows[2:]] == [("20.00", "30.00"), ("30.00", "44.00")]
    assert [row["labels"] for row in rows] == ["climb" if int(start // 10) == n else "blank" for n in range(4)]


def test_learn_needs_only_the_checkpoint(tmp_path, encoder, capsys):
    old = write_class_directories(tmp_path / "old", range(6), ["walk", "blank"])
    new = write_class_directories(tmp_path / "new", range(6), ["climb"], seed=1)
    write_class_directories(new, range(6, 8), ["Walk"], seed=2)
    test = write_class_directories(tmp_path / "test", range(20, 23), ["walk", "climb", "blank"], seed=3)
    shutil.copytree(encoder, tmp_path / "encoder")
    config = bgdebias.prepare(old, tmp_path / "prepared", encoder=str(tmp_path / "encoder"))
    first = shutil.copy(run_training(config, tmp_path / "run") / "task_0.pth", tmp_path / "first.pth")
    before = first.read_bytes()
    old = old.rename(tmp_path / "moved")
    for name in ("prepared", "run", "encoder"):
        shutil.rmtree(tmp_path / name)

    assert run_cli("learn", first, new, "--out", tmp_path / "second.pth", "--test", test) == 0
    predictions = Classifier(tmp_path / "second.pth").predict(test.rglob("*.MP4"))
    correct_count = sum(prediction.labels == [prediction.clip.path.parts[-3]] for prediction in predictions)
    assert re.search(rf"All classes +9 +- +{100 * correct_count / 9:.1f}%", capsys.readouterr().out)
    assert correct_count >= 5
    assert first.read_bytes() == before
    third = bgdebias.learn(tmp_path / "second.pth", old, tmp_path / "third.pth")
    assert "already learned 10 of these" in capsys.readouterr().err
    assert third.classes == ["blank", "walk", "climb"]
    assert len(load_saved_file(tmp_path / "third.pth")["trained_on"]) == 20

    bgdebias.learn(first, old, tmp_path / "fourth.pth")
    reverse_order = bgdebias.learn(tmp_path / "fourth.pth", new, tmp_path / "fifth.pth")
    torch.testing.assert_close(reverse_order.model.cls_head.weight, third.model.cls_head.weight, atol=0.02, rtol=0.02)
    for arguments, message in (
        ([new, "--out", first, "--overwrite"], "is an input"),
        ([new, "--out", tmp_path / "x.pth", "--test", new], "was trained on this video"),
    ):
        assert run_cli("learn", first, *arguments) == 1
        assert message in capsys.readouterr().err


def test_learn_replays_exemplars_and_reports_missing_ones(tiny_data, finished_run, tmp_path, capsys):
    checkpoint = load_saved_file(finished_run / "task_1.pth")
    assert checkpoint["exemplar_folder"] == str(tiny_data / "UCF-101")
    torch.save(dict(checkpoint, exemplar_folder=str(tmp_path / "before the move")), tmp_path / "first.pth")
    for index in range(3):
        make_clip(tmp_path / f"new/Swim/{index}.mp4", seed=900 + index)
    arguments = ["learn", tmp_path / "first.pth", tmp_path / "new", "--out", tmp_path / "next.pth"]
    assert run_cli(*arguments) == 1
    assert "6 of 6 are missing" in capsys.readouterr().err
    assert run_cli(*arguments, "--exemplars", tiny_data / "UCF-101") == 0
    learned = load_saved_file(tmp_path / "next.pth")
    assert len(learned["exemplars"]) == 8
    assert learned["results"][-1]["classes"] == ["Swim"]
    assert Classifier(tmp_path / "next.pth").classes == [*Classifier(tmp_path / "first.pth").classes, "Swim"]


@pytest.fixture(scope="module")
def multi_label_videos(tmp_path_factory):
    """Both label formats list these videos, so the second test finds their features in the cache."""
    directory = tmp_path_factory.mktemp("survey")
    write_class_directories(directory / "videos", range(15), ["walk", "climb", "walk+climb", "blank"])
    write_class_directories(directory / "later", range(30, 35), ["drop"])
    write_class_directories(directory / "fresh", range(40, 43), ["walk+climb", "blank", "drop"])
    return directory


@pytest.mark.parametrize("label_format", ["zamba", "camtrap"])
def test_multi_label_source_works_from_prepare_to_audit(label_format, multi_label_videos, tmp_path, encoder):
    videos = multi_label_videos / "videos"
    clips = [
        (clip.relative_to(videos).as_posix(), clip.parts[-3].split("+"), clip.parts[-2])
        for clip in videos.rglob("*.MP4")
    ]
    if label_format == "zamba":
        source = multi_label_videos / "labels.csv"
        source.write_text(
            "filepath,label,site\n" + "".join(f"{p},{n},{site}\n" for p, names, site in clips for n in names)
        )
    else:
        source = videos
        (videos / "deployments.csv").write_text(
            "deploymentID,locationID\n" + "".join(f"{s},at {s}\n" for s in {c[2] for c in clips})
        )
        (videos / "media.csv").write_text(
            "mediaID,deploymentID,filePath\n" + "".join(f"{p},{s},{p}\n" for p, _, s in clips)
        )
        kinds = (f"{p},blank,\n" if names == ["blank"] else f"{p},animal,{'|'.join(names)}\n" for p, names, _ in clips)
        (videos / "observations.csv").write_text("mediaID,observationType,behavior\n" + "".join(kinds))
    config = bgdebias.prepare(source, tmp_path / "out", encoder=encoder)
    model = run_training(config, tmp_path / "run") / "task_0.pth"
    results = read_results(tmp_path / "run")
    assert results["protocol"]["measure"] == "mAP"
    assert results["average"]["cnn"] > 90
    assert not (tmp_path / "out/incremental_paper.py").exists()

    test_videos = sorted(multi_label_videos.glob("fresh/*/*/*.MP4"))
    predictions = bgdebias.learn(model, multi_label_videos / "later", tmp_path / "next.pth").predict(test_videos)
    assert sum(set(p.labels) == set(p.clip.path.parts[-3].split("+")) for p in predictions) >= 7
    assert run_cli("audit", config, model, "--limit", 4, "--swaps", 2, "--out", tmp_path / "audit") == 0
    assert run_cli("report", tmp_path / "run", "--out", tmp_path / "report") == 0


@pytest.fixture(params=["encoder", "tsm"])
def trained(request, custom_dataset, model, tiny_config, finished_run):
    """A config and its checkpoint."""
    if request.param == "encoder":
        return custom_dataset / "prepared/classifier.py", model
    return tiny_config, finished_run / "task_1.pth"


def test_mmaction_inference_and_onnx_match_classifier(trained, custom_dataset, tmp_path, monkeypatch):
    config, checkpoint = trained
    video = str(shutil.copy(custom_dataset / "videos/walk/site 0 5.31N/PICT0000.MP4", tmp_path / "clip.mp4"))
    classifier = Classifier(checkpoint)
    (prediction,) = classifier.predict([video])
    expected = list(prediction.scores.values())
    upstream_result = inference_recognizer(init_recognizer(config, str(checkpoint), "cpu"), video)
    assert upstream_result.pred_score[classifier.learned_labels].tolist() == pytest.approx(expected, abs=1e-6)

    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    shutil.copy(checkpoint, "model.pth")
    documented_code = re.search(
        r"## Export.*?```python\n(.*?)```", (ROOT / "docs/reference.md").read_text(), re.DOTALL
    )[1]
    exec(documented_code, names := {})
    assert names["scores"][0].tolist() == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize(
    "neck_config", [dict(type="os.getcwd"), dict(type="LSCHead", loss_cls=dict(type="builtins.print"))]
)
def test_classifier_rejects_config_that_runs_code(model, tmp_path, neck_config):
    checkpoint = load_saved_file(model)
    checkpoint["meta"]["config"]["model"]["neck"] = neck_config
    torch.save(checkpoint, tmp_path / "bad.pth")
    with pytest.raises(InputError, match="would run code"):
        Classifier(tmp_path / "bad.pth")


def test_learn_adds_label_to_old_video_and_keeps_user_config(custom_dataset, model, tmp_path):
    old = next(row["foreground"] for row in read_csv(custom_dataset / "prepared/videos.csv") if row["split"] == "train")
    (tmp_path / "again.csv").write_text(f"filepath,label\n{old},walk|carry\n")
    learned = bgdebias.learn(model, tmp_path / "again.csv", tmp_path / "next.pth", root=custom_dataset / "videos")
    assert learned.classes == ["blank", "climb", "walk", "carry"]
    assert learned.model.cls_head.multi_class
    (tmp_path / "classifier.py").write_text("mine = True")
    with pytest.raises(InputError, match="did not write"):
        bgdebias.learn(model, custom_dataset / "videos", tmp_path / "classifier.pth", overwrite=True)


def test_predict_windows_follow_timestamps_for_non_utf8_name(model, tmp_path):
    with av.open(str(tmp_path / "slow.mkv"), "w") as container:
        stream = container.add_stream("libx264", 10, width=64, height=48)
        for tenths in [*range(40), *range(40, 80, 5)]:
            frame = av.VideoFrame.from_ndarray(np.full((48, 64, 3), tenths, np.uint8), format="rgb24")
            frame.pts = tenths
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    (tmp_path / "slow.mkv").rename(tmp_path / os.fsdecode(b"for\xeat.mkv"))
    bgdebias.predict(model, tmp_path, tmp_path / "scores.csv", window=4)
    assert [(row["start"], row["end"]) for row in read_csv(tmp_path / "scores.csv")] == [
        ("0.00", "4.00"),
        ("4.00", "8.00"),
    ]


def test_classifier_scores_do_not_depend_on_batch_size(model, tmp_path):
    frames = bgdebias.read_frames(make_clip(tmp_path / "wide.mp4", height=32, width=200))
    make_clip(tmp_path / "one frame.mp4", count=1)
    make_clip(tmp_path / "tiny.avi", height=16, width=16, codec="mpeg4")
    write_video(tmp_path / "grey.mkv", frames[..., :1].repeat(3, axis=3), codec="ffv1", pixel_format="gray")
    write_video(tmp_path / "black.mp4", np.zeros((300, 48, 64, 3), np.uint8))
    videos = sorted(tmp_path.iterdir()) + sorted(REAL_DATA_DIRECTORY.glob("clips/awkward/*"))
    classifier = Classifier(model)
    batched, unbatched = (list(classifier.predict(videos, batch_size)) for batch_size in (16, 1))
    for first, second in zip(batched, unbatched, strict=True):
        assert sum(first.scores.values()) == pytest.approx(1)
        assert first.scores == pytest.approx(second.scores, abs=1e-4)


def test_learn_rejects_corrected_label_for_gradient_trained_model(finished_run, tiny_data, tmp_path):
    (tmp_path / "again.csv").write_text(f"filepath,label\n{tiny_data}/UCF-101/Run/v_Run_g01_c01.avi,Swim\n")
    with pytest.raises(InputError, match="cannot unlearn"):
        bgdebias.learn(finished_run / "task_2.pth", tmp_path / "again.csv", tmp_path / "next.pth")


def test_learn_runs_amp_checkpoint_on_cpu(finished_run, tmp_path):
    checkpoint = load_saved_file(finished_run / "task_1.pth")
    checkpoint["meta"]["config"]["optim_wrapper"].update(type="AmpOptimWrapper", loss_scale="dynamic")
    torch.save(checkpoint, tmp_path / "amp.pth")
    make_clip(tmp_path / "new/Swim/a.mp4", seed=900)
    assert "Swim" in bgdebias.learn(tmp_path / "amp.pth", tmp_path / "new", tmp_path / "next.pth").classes


def test_predict_accepts_list_starting_with_frame_directory(model, tmp_path):
    for index, frame in enumerate(bgdebias.read_frames(make_clip(tmp_path / "c.mp4"))):
        write_png(tmp_path / f"frames/{index}.png", frame)
    (tmp_path / "list.txt").write_text("path\nframes\nc.mp4\n")
    bgdebias.predict(model, tmp_path / "list.txt", tmp_path / "scores.csv")
    assert [row["filepath"] for row in read_csv(tmp_path / "scores.csv")] == ["frames", "c.mp4"]
