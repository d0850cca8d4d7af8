"""Each source format through `read_source` and `prepare`, and frame selection in long, mostly empty clips."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from bgdebias import InputError, prepare, read_frames
from bgdebias.data import drop_invalid_clips, ensure_split, read_source, read_table
from bgdebias.data.validation import check_view
from bgdebias.testing import FPS, paint_scene, write_class_directories, write_clip
from bgdebias.transforms import SampleActiveFrames, VideoInit
from bgdebias.video import decoder, write_png, write_video
from bgdebias.vision.frame_selection import select_active_frames
from helpers.support import make_clip, read_results, run_cli, run_training

ROWS = [("cam 1/PICT0026.AVI", {"drum", "feed"}, "north"), ("caméra 2/PICT0026.AVI", {"blank"}, "south")]
ZAMBA = "filepath,label,site\n" + "".join(f"{path},{n},{site}\n" for path, names, site in ROWS for n in sorted(names))
CAMTRAP = {
    "deployments.csv": "deploymentID,locationID,latitude,cameraID\nd1,north,5.31,same\nd2,south,5.32,same\n",
    "media.csv": "mediaID,deploymentID,timestamp,filePath\nm1,d1,2020-01-01T10:00:05Z,cam 1/PICT0026.AVI\n"
    "m2,d2,2020-01-01T10:00:05Z,caméra 2/PICT0026.AVI\nm3,d2,2020-01-01T10:00:09Z,photo.jpg\n",
    "observations.csv": "deploymentID,mediaID,eventStart,eventEnd,observationType,behavior\nd1,m1,,,animal,drum|feed\n"
    "d1,m1,,,blank,NA\nd2,,2020-01-01T12:00:00+02:00,2020-01-01T12:00:06+02:00,blank,\n",
}
VARIATIONS = {
    "clean": lambda text: text,
    "CRLF and a mark": lambda text: "\ufeff" + text.replace("\n", "\r\n"),
    "blank lines and spaces": lambda text: text.replace("\n", " \n\n"),
    "tabs": lambda text: text.replace(",", "\t"),
    "semicolons": lambda text: text.replace(",", ";"),
    "a title": lambda text: f"Survey 2026\n{text}",
    "header case": lambda text: text.partition("\n")[0].upper() + "\n" + text.partition("\n")[2],
    "backslashes": lambda text: text.replace("/", "\\"),
}


@pytest.fixture
def source_directory(tmp_path):
    for seed, (name, _, _) in enumerate(ROWS):
        make_clip(tmp_path / "videos" / name, seed=seed, codec="mpeg4")
    (tmp_path / "videos/cam 1/._PICT0026.AVI").write_text("a resource fork")
    return tmp_path


def read_clip_rows(source, **options):
    table = read_source(source, **options).table
    assert all(Path(table.get_video_path(clip)).exists() for clip in table.clips)
    return [
        (clip.path.removeprefix("videos/"), set(table.get_class_names(clip)), clip.group_name) for clip in table.clips
    ]


@pytest.mark.parametrize("apply_variation", VARIATIONS.values(), ids=VARIATIONS)
def test_read_source_accepts_formatting_variants(source_directory, apply_variation):
    def write_variant(name, text):
        (source_directory / name).parent.mkdir(exist_ok=True)
        (source_directory / name).write_bytes(apply_variation(text).encode())
        return source_directory / name

    assert read_clip_rows(write_variant("zamba.csv", ZAMBA)) == ROWS
    timelapse = "File,RelativePath,Species\nPICT0026.AVI,cam 1,drum|feed\nPICT0026.AVI,caméra 2,blank\n"
    assert read_clip_rows(write_variant("timelapse.csv", timelapse)) == [
        (*row[:2], row[0].split("/")[0]) for row in ROWS
    ]
    (source_directory / "classes.txt").write_text("blank\ndrum\nfeed\n")
    list_text = "path,label\ncam 1/PICT0026.AVI,1,2\ncaméra 2/PICT0026.AVI,0\n"
    assert [row[1] for row in read_clip_rows(write_variant("all.txt", list_text))] == [row[1] for row in ROWS]
    for name, text in CAMTRAP.items():
        write_variant(f"videos/{name}", text)
    assert read_clip_rows(source_directory / "videos") == ROWS


def test_class_directories_give_splits_and_cameras(tmp_path):
    for name in ("Train/run/a/1.mp4", "Train/sit/v_sit_g01_c02.mp4", "val/run/cam7_3.MP4"):
        make_clip(tmp_path / name)
    assert [row[1:] for row in read_clip_rows(tmp_path)] == [({"run"}, "a"), ({"sit"}, "v_sit_g01"), ({"run"}, "")]
    assert [row[2] for row in read_clip_rows(tmp_path, camera=r"([^/_]+)[^/]*$")] == ["1.mp4", "v", "cam7"]
    table, notes = ensure_split(read_source(tmp_path).table, 0)
    assert [clip.split for clip in table.clips] == ["train", "train", "test"]
    assert "scenes may be shared" in notes[1]
    with pytest.raises(InputError, match=r"1\.mp4: --camera 'cam\.' finds no camera"):
        read_source(tmp_path, camera="cam.")
    make_clip(tmp_path / "stray.mp4")
    with pytest.raises(InputError, match=r"stray\.mp4"):
        read_source(tmp_path)


@pytest.mark.parametrize(
    "name, text, message",
    [
        ("a.csv", ZAMBA.replace("2/PICT0026", "2/gone"), r"a\.csv:4: the video .*gone\.AVI is missing"),
        (
            "a.csv",
            "filepath,label,split\ncam 1/PICT0026.AVI,x,train\ncam 1/PICT0026.AVI,x,holdout\n",
            r"a\.csv:3: .* split",
        ),
        ("a.txt", "cam 1/PICT0026.AVI 1\ncaméra 2/PICT0026.AVI 2\n", "count from 1"),
        ("a.txt", "cam 1/PICT0026.AVI 0\ncaméra 2/PICT0026.AVI 700\n", r"a\.txt:2: label 700 is out of range"),
        ("a.txt", "cam 1/PICT0026.AVI\n", r"a\.txt:1: expected a path and a label"),
        ("a.csv", ZAMBA.encode("latin-1"), r"a\.csv:4: the text is not UTF-8"),
        ("a.xlsx", "", "the workbook cannot be read"),
        ("a.xls", "", "Save it as .xlsx or as CSV"),
        ("a.pdf", "", "not a table or list"),
    ],
)
def test_read_source_error_names_the_line(source_directory, name, text, message):
    (source_directory / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    with pytest.raises(InputError, match=message):
        read_source(source_directory / name)


def test_prepare_splits_by_camera_pairs_backgrounds_and_skips_corrupt_video(tmp_path, encoder, capsys):
    videos, rng = (
        write_class_directories(tmp_path / "videos", range(5), ["walk", "=climb", "blank"]),
        np.random.default_rng(1),
    )
    for name in ("walk", "blank"):
        write_clip(videos / name / "site 0 5.31N/night.mp4", paint_scene(0), [name], rng, gray=True)
    (videos / "walk/site 1 5.31N/cut.mp4").write_bytes((videos / "walk/site 0 5.31N/night.mp4").read_bytes()[:2000])
    assert run_cli("prepare", videos, "--out", tmp_path / "out", "--encoder", encoder) == 0
    captured = capsys.readouterr()
    assert "cut.mp4" in captured.err
    assert "cut.mp4" in (tmp_path / "out/left_out.txt").read_text()
    assert "17 clips" in captured.out
    assert "min here" in captured.out
    assert captured.out.strip().endswith("classifier.py")

    table = read_table(tmp_path / "out/videos.csv")
    assert table.classes == ["=climb", "blank", "walk"]
    assert len(table.get_split_clips("test")) == 3
    check_view(table, "disjoint")
    for clip in table.clips:
        assert clip.background == ("blank/" + clip.path.partition("/")[2]) * (clip.labels != (1,))
    assert run_cli("prepare", videos, "--out", tmp_path / "out") == 1
    assert "--overwrite" in capsys.readouterr().err


@pytest.mark.parametrize("name", ["incremental", "incremental_paper", "paired"])
def test_prepared_config_trains(custom_dataset, name, tmp_path):
    overrides = ["model.backbone.pretrained=None", "train_cfg.max_epochs=1"] * (name != "incremental")
    overrides += ["train_cfg.later_tasks.max_epochs=1", "train_cfg.finetune=None"] * (name == "incremental_paper")
    run = run_training(custom_dataset / f"prepared/{name}.py", tmp_path, options=overrides)
    assert (run / ("final.pth" if name == "paired" else "task_1.pth")).is_file()


def test_prepare_accepts_mmaction_frame_directories(tmp_path, encoder):
    videos = write_class_directories(tmp_path / "videos", range(4), ["walk", "climb"])
    for index, video in enumerate(sorted(videos.rglob("*.MP4"))):
        split = "val" if index % 4 == 3 else "train"
        for time, frame in enumerate(read_frames(video), 1):
            write_png(tmp_path / f"data/rawframes_{split}/clip{index}/img_{time}.png", frame)
        with (tmp_path / f"data/own_{split}_list_rawframes.txt").open("a") as file:
            file.write(f"clip{index} 24 {index // 4}\n")
    np.testing.assert_array_equal(
        read_frames(tmp_path / "data/rawframes_val/clip7", [10, 1]), read_frames(video, [10, 1])
    )
    shutil.rmtree(videos)
    run = run_training(prepare(tmp_path / "data", tmp_path / "out", encoder=encoder), tmp_path / "run")
    assert read_results(run)["tasks"][0]["videos"] == 2
    assert read_results(run)["average"]["cnn"] == 100


@pytest.mark.parametrize("seed", range(3))
def test_active_frame_sampler_selects_the_active_segment(tmp_path, seed):
    rng, scene = np.random.default_rng(seed), paint_scene(seed)
    start = write_clip(tmp_path / "visit.mp4", scene, ["walk"], rng, seconds=30)
    write_clip(tmp_path / "empty.mp4", scene, [], rng, seconds=10)
    write_clip(tmp_path / "knocked.mp4", np.roll(scene, 9, axis=1), [], rng)
    for test_mode, empty in ((True, None), (False, "empty.mp4"), (True, "knocked.mp4")):
        sample = VideoInit()(
            dict(filename=tmp_path / "visit.mp4", start_index=0, empty_clip=empty and tmp_path / empty)
        )
        frame_indices = SampleActiveFrames(clip_len=1, num_clips=8, test_mode=test_mode)(sample)["frame_inds"] - start
        assert -FPS / 2 <= frame_indices[0] < FPS / 2
        assert 1.5 * FPS <= frame_indices[-1] < 2.5 * FPS
        assert (np.diff(frame_indices) > 0).all()
    assert len(select_active_frames(tmp_path / "empty.mp4", range(10 * FPS))) == 2 * FPS


def test_active_frames_use_empty_clip_to_find_static_actor(tmp_path):
    frames = np.repeat(paint_scene(0)[None], 400, axis=0)
    write_video(tmp_path / "empty.mp4", frames[:5])
    frames[75:, 40:60, 40:60] = 255
    write_video(tmp_path / "long stay.mp4", frames)
    assert select_active_frames(tmp_path / "long stay.mp4", range(400)).max() < 85
    assert select_active_frames(tmp_path / "long stay.mp4", range(400), tmp_path / "empty.mp4").min() > 65


@pytest.mark.parametrize("name, codec", [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.avi", "mjpeg")])
def test_read_frames_seeks_exactly(tmp_path, monkeypatch, name, codec):
    monkeypatch.setattr(decoder, "MAX_DEMUX_GAP_PACKETS", 3)
    pixel_format = "yuvj420p" if codec == "mjpeg" else "yuv420p"
    clip = make_clip(tmp_path / name, count=90, codec=codec, options={"g": "10"}, pixel_format=pixel_format)
    all_frames = read_frames(clip)
    monkeypatch.setattr(decoder, "decode_frames_sequentially", None)
    for indices in ([89], [33, 71, 34], [11, 58]):
        np.testing.assert_array_equal(read_frames(clip, indices), all_frames[indices])


def read_valid_labels(source):
    loaded_source = read_source(source)
    table, skipped = drop_invalid_clips(loaded_source.table)
    return {clip.path: table.get_class_names(clip) for clip in table.clips}, skipped + loaded_source.skipped


def test_table_merges_class_spellings_and_skips_na_label(source_directory):
    make_clip(source_directory / "videos/c.mp4", seed=5)
    (source_directory / "a.csv").write_text(
        f"filepath,label,site\n{ROWS[0][0]},Tool use,NA\n{ROWS[1][0]},tool_use,1\nc.mp4,NA,1\n"
    )
    labels, skipped = read_valid_labels(source_directory / "a.csv")
    assert list(labels.values()) == [["Tool use"]] * 2
    assert "c.mp4 has no label" in skipped[0]
    assert read_clip_rows(source_directory / "a.csv")[0][2] == ""


def test_read_source_reads_all_split_tables(source_directory):
    for name, row in zip(("train.tsv", "Holdout.csv"), ROWS, strict=True):
        (source_directory / name).write_text(f"filepath\tlabel\n{row[0]}\tx\n")
    assert [clip.split for clip in read_source(source_directory).table.clips] == ["train", "test"]


def test_timelapse_camera_ignores_date_directories(tmp_path):
    directories = ["2026/St1/May", "2026/St1/June", "2026/St2/May"]
    for directory in directories:
        make_clip(tmp_path / directory / "1.mp4")
    (tmp_path / "a.csv").write_text(
        "File,Relative Path,DeleteFlag,Animal\n" + "".join(f"1.mp4,{p},false,x\n" for p in directories)
    )
    assert [row[2] for row in read_clip_rows(tmp_path / "a.csv", columns=dict(labels="Animal"))] == [
        "St1",
        "St1",
        "St2",
    ]
    with pytest.raises(InputError, match="--column labels=NAME"):
        read_source(tmp_path / "a.csv")


def test_ambiguous_source_and_input_overwrite_are_rejected(source_directory):
    (source_directory / "videos/videos.csv").write_text(ZAMBA)
    with pytest.raises(InputError, match="its directory names, or in videos"):
        read_source(source_directory / "videos")
    with pytest.raises(InputError, match="is an input"):
        prepare(source_directory / "videos/videos.csv", source_directory / "videos", overwrite=True)
    (source_directory / "site.csv").write_text("filepath,label\nPICT0026.AVI,x\n")
    with pytest.raises(InputError, match="Name one with --root"):
        read_source(source_directory / "site.csv")
