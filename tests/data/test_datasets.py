"""The mmaction2 datasets: annotation lists, benchmark layouts, seeding and background pools."""

import json

import numpy as np
import pytest
import torch
from mmaction.registry import DATASETS
from mmengine import Config

from bgdebias import InputError
from bgdebias.data import BENCHMARKS, BenchmarkDataset, Clip, VideoListDataset, read_source, split_holdout
from bgdebias.data.datasets import SeededIndex
from bgdebias.data.validation import check_disjoint
from helpers.support import REAL_DATA_DIRECTORY, make_clip, needs_real_data

VALID_LIST = "a/clip 1.mp4 0\nb/é, 2.MP4 1\n"


def write_files(root, files):
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(content if isinstance(content, bytes) else content.encode())


def build_list_dataset(root, content, name="list.txt"):
    write_files(root, {"a/clip 1.mp4": "", "b/é, 2.MP4": "", name: content})
    return VideoListDataset(str(root / name), str(root), ["x", "y"], pipeline=[])


def list_names_and_labels(split):
    return [(video.name, video.label) for video in split.clips]


@pytest.mark.parametrize(
    "content",
    [
        VALID_LIST,
        VALID_LIST.replace("\n", "\r\n"),
        VALID_LIST.replace("\n", "\r"),
        "\ufeff" + VALID_LIST,
        "\n" + VALID_LIST.replace("\n", "  \n\n"),
        VALID_LIST.replace("/", "\\"),
        "./a/clip 1.mp4\t0\nb/é, 2.MP4\t1",
        "a/clip 1.mp4;0\n;\nb/é, 2.MP4;1",
        'a/clip 1.mp4,0\n"b/é, 2.MP4",1',
        "My videos\nPath Label\n" + VALID_LIST,
    ],
)
def test_list_dataset_reads_formatting_variants(tmp_path, content):
    assert list_names_and_labels(build_list_dataset(tmp_path, content).split) == [
        ("a/clip 1.mp4", 0),
        ("b/é, 2.MP4", 1),
    ]


@pytest.mark.parametrize(
    "content, message",
    [
        (VALID_LIST + "gone.mp4 1", r"list.txt:3: .*gone.mp4 is missing"),
        (VALID_LIST.replace("4 1", "4 7"), "list.txt:2: label 7 is out of range for 2 classes"),
        (VALID_LIST.replace("4 0", "4 -1"), "list.txt:1: label -1"),
        (VALID_LIST.replace("4 1", "4 2").replace("4 0", "4 1"), "list.txt:2: .*count from 1"),
        (VALID_LIST.replace("4 0", "4"), "list.txt:1: expected a path and a label"),
        (VALID_LIST + "a/clip 1.mp4 0", "list.txt:3: .*twice; see .*list.txt:1"),
        (VALID_LIST + "a/clip 1.mp4 1", "list.txt:3: .*several labels"),
        (VALID_LIST.replace("4 1", "4 0 1"), "list.txt:2: .*several labels"),
        (VALID_LIST.encode("latin-1"), "list.txt:2: the text is not UTF-8"),
        (VALID_LIST.encode("utf-16"), "list.txt:1: the text is not UTF-8"),
        ("\n", "the list is empty"),
        ("clip1 0\n" + VALID_LIST, "list.txt:1: .*clip1 is missing"),
        ("clip one 0\nclip two 1\n", "list.txt:1: .*clip one is missing"),
        ("cam 1.qt 0\n" + VALID_LIST, r"list.txt:1: .*cam 1\.qt is missing"),
        ("a 120 0", "list.txt:1: this is a list of frame folders"),
    ],
)
def test_list_dataset_reports_line_of_invalid_row(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        build_list_dataset(tmp_path, content)


def test_check_disjoint_detects_linked_video(tmp_path):
    train = build_list_dataset(tmp_path, VALID_LIST).split
    (tmp_path / "link.mp4").symlink_to(tmp_path / "b/é, 2.MP4")
    with pytest.raises(InputError, match=r"list.txt:2: .*test.txt:1, a test video"):
        check_disjoint(train, build_list_dataset(tmp_path, "link.mp4 1", "test.txt").split)


UCF = {
    "ucfTrainTestlist/classInd.txt": "1 Hammering\r\n2 HammerThrow\r\n",  # `sorted` would swap them
    "ucfTrainTestlist/trainlist01.txt": "HammerThrow/v_a_g08_c01.avi 2\r\n",
    "ucfTrainTestlist/testlist01.txt": "Hammering/v_b_g01_c01.avi\r\n",
    "UCF-101/HammerThrow/v_a_g08_c01.avi": "",
    "UCF-101/Hammering/v_b_g01_c01.avi": "",
}
HMDB = {
    "testTrainMulti_7030_splits/wave_test_split1.txt": "a_[1]_(x)&;.avi 1 \nunused.avi 0 \n",
    "testTrainMulti_7030_splits/clap_test_split1.txt": "b.avi 2 \n",
    "testTrainMulti_7030_splits/._clap_test_split1.txt": b"\xff",
    "hmdb51_org/wave/a_[1]_(x)&;.avi": "",
    "hmdb51_org/clap/b.avi": "",
}
SSV2 = {
    "labels/labels.json": json.dumps({"Tearing something": "1", "Moving something up": "0"}),
    "labels/train.json": json.dumps([dict(id="7", template="Tearing [something]")]),
    "labels/validation.json": json.dumps([dict(id="9", template="Moving [something] up")]),
    "20bn-something-something-v2/7.webm": "",
    "20bn-something-something-v2/9.webm": "",
}


@pytest.mark.parametrize("subdirectory", ["", "unpacked [1]/"])
@pytest.mark.parametrize(
    "name, files, classes, train, test",
    [
        ("ucf101", UCF, ["Hammering", "HammerThrow"], "HammerThrow/v_a_g08_c01.avi", "Hammering/v_b_g01_c01.avi"),
        ("hmdb51", HMDB, ["clap", "wave"], "wave/a_[1]_(x)&;.avi", "clap/b.avi"),
        ("ssv2", SSV2, ["Moving something up", "Tearing something"], "7.webm", "9.webm"),
    ],
)
def test_benchmark_dataset_reads_published_layout(tmp_path, subdirectory, name, files, classes, train, test):
    write_files(tmp_path / subdirectory, files)
    assert read_source(tmp_path).format == name
    for split, expected in (("train", (train, 1)), ("test", (test, 0))):
        dataset = BenchmarkDataset(name, str(tmp_path), split, pipeline=[])
        assert dataset.metainfo["classes"] == classes
        assert list_names_and_labels(dataset.split) == [expected]


@pytest.mark.parametrize(
    "name, files, message",
    [
        ("ucf101", UCF | {"ucfTrainTestlist/trainlist01.txt": "HammerThrow/v.avi 1"}, "01.txt:1: the label is 1"),
        ("ucf101", UCF | {"ucfTrainTestlist/trainlist01.txt": "\nYoYo/v.avi 1"}, "01.txt:2: expected Class/"),
        ("ucf101", UCF | {"ucfTrainTestlist/classInd.txt": "0 A\n1 B"}, "must run from 1"),
        ("hmdb51", HMDB | {"testTrainMulti_7030_splits/clap_test_split1.txt": "b.avi 3"}, "split1.txt:1: expected 1"),
        ("ssv2", SSV2 | {"labels/train.json": '[{"id": 7, "template": "x"}]'}, "entry 1: .* no class 'x'"),
        ("ssv2", SSV2 | {"labels/train.json": "[\n{"}, "train.json:2: this is not JSON"),
        ("ssv2", SSV2 | {"labels/labels.json": "[]"}, "labels.json: expected a map"),
    ],
)
def test_benchmark_dataset_rejects_invalid_lists(tmp_path, name, files, message):
    write_files(tmp_path, files)
    with pytest.raises(InputError, match=message):
        BenchmarkDataset(name, str(tmp_path), "train", pipeline=[])


@pytest.mark.parametrize("name", BENCHMARKS)
def test_benchmark_dataset_reports_download_url_if_missing(tmp_path, name):
    with pytest.raises(InputError, match=r"(?s)is not in .*nowhere.*https://.*BGDEBIAS_DATA"):
        BenchmarkDataset(name, str(tmp_path / "nowhere"), "train", pipeline=[])


def test_background_pool_is_only_in_training_samples(tiny_config):
    config = Config.fromfile(tiny_config)
    train, test = (DATASETS.build(config[f"{split}_dataloader"].dataset) for split in ("train", "test"))
    assert set(train.get_data_info(0)["background_pool"]) == {train.get_data_info(n)["filename"] for n in range(20)}
    assert "background_pool" not in test.get_data_info(0)


def test_seeded_index_determines_sample(tiny_config):
    dataset = DATASETS.build(Config.fromfile(tiny_config).train_dataloader.dataset)
    first, other, _, again = (
        dataset[index]["inputs"] for index in (SeededIndex(3, 1), SeededIndex(3, 2), 5, SeededIndex(3, 1))
    )
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_dataset_repeats_frames_of_short_video(tmp_path, tiny_config):
    make_clip(tmp_path / "a.mp4", count=1)
    write_files(tmp_path, {"list.txt": "a.mp4 0"})
    pipeline = Config.fromfile(tiny_config).test_pipeline
    clip = VideoListDataset(str(tmp_path / "list.txt"), str(tmp_path), ["x"], pipeline)[0]["inputs"]
    assert clip.shape == (4, 3, 32, 32)
    assert clip.any()
    assert (clip == clip[0]).all()


def test_dataset_raises_if_pipeline_returns_none(tmp_path):
    dataset = build_list_dataset(tmp_path, VALID_LIST)
    dataset.pipeline = lambda results: None
    with pytest.raises(InputError, match=r"clip 1\.mp4.*None"):
        dataset[0]


@pytest.mark.parametrize("pattern", ["A/v_A_g{group:02}_c0{clip}.avi", "a/film{group:02}_a_u_cm_np1_fr_med_{clip}.avi"])
def test_split_holdout_keeps_source_videos_together(pattern):
    videos = [Clip(pattern.format(group=group, clip=clip), (0,)) for clip in (1, 2) for group in range(8, 26)]
    kept, held_out = split_holdout(videos, 0.2)
    assert {video.name for video in held_out} == {
        pattern.format(group=g, clip=c) for g in range(22, 26) for c in (1, 2)
    }
    assert sorted(kept + held_out) == sorted(videos)


@needs_real_data
def test_ucf9_has_expected_split_sizes():
    train, test = (
        BenchmarkDataset("ucf101", str(REAL_DATA_DIRECTORY / "ucf9"), split, []).split for split in ("train", "test")
    )
    assert (len(train.clips), len(test.clips)) == (486, 189)
    assert np.bincount([video.label for video in split_holdout(train.clips, 0.2)[1]]).tolist() == [12] * 9
