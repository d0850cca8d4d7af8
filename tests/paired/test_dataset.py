"""`PairedVideoDataset`: background sources, identical augmentation of both halves, and table validation."""

import json

import numpy as np
import pytest
import torch
from PIL import Image

from bgdebias import InputError, PairedVideoDataset, extract_background, read_frames
from bgdebias.data.datasets import SeededIndex
from bgdebias.paired.dataset import append_background
from bgdebias.video import VideoReader, write_png, write_video
from helpers.support import make_clip

CENTER_INDICES = [1, 4, 7, 10]
LOSSLESS = dict(codec="ffv1", pixel_format="bgr0")


def make_pipeline(*middle, decoder="Video", input_format="NCHW", cache=False):
    sampling = dict(type="SampleFrames", clip_len=1, num_clips=4, test_mode=True)
    packing = [dict(type="FormatShape", input_format=input_format), dict(type="PackActionInputs")]
    decode = dict(type="VideoDecode", cache=cache) if decoder == "Video" else dict(type=f"{decoder}Decode")
    return [dict(type=f"{decoder}Init"), sampling, decode, *middle, *packing]


@pytest.fixture
def video_directory(tmp_path):
    for seed, name in enumerate(["a.mp4", "b.mp4", "c.mp4", "empty.mp4"]):
        make_clip(tmp_path / name, seed=seed)
    return tmp_path


def build_dataset(video_directory, *rows, header="fg,bg", transforms=None, **options):
    lines = [f"{header},labels,camera,split", *(row if row.count(",") > 3 else f"{row},x,1,train" for row in rows)]
    (video_directory / "table.csv").write_text("\n".join(lines))
    options = dict(split="train", classes=["x", "y"], ann_file=str(video_directory / "table.csv")) | options
    return PairedVideoDataset(str(video_directory), pipeline=transforms or make_pipeline(), **options)


def get_halves(sample):
    return sample["inputs"].permute(0, 1, 3, 4, 2).numpy()


def test_background_comes_from_video_image_or_median(video_directory):
    write_png(video_directory / "still.png", np.full((10, 10, 3), (1, 2, 3), np.uint8))
    video, image, median = map(
        get_halves, build_dataset(video_directory, "a.mp4,empty.mp4", "b.mp4,still.png", "c.mp4,")
    )
    np.testing.assert_array_equal(
        video, [read_frames(video_directory / name, CENTER_INDICES) for name in ("a.mp4", "empty.mp4")]
    )
    np.testing.assert_array_equal(image[1], np.full((4, 48, 64, 3), (1, 2, 3)))
    np.testing.assert_array_equal(median[1], [extract_background(video_directory / "c.mp4")] * 4)


@pytest.mark.parametrize("kind", ["image", "video", "boxes"])
def test_synthetic_background_fills_actor_with_mean_color(video_directory, kind):
    lefts = [8] * 12 if kind == "image" else [2 * frame_index for frame_index in range(12)]
    masks = np.zeros((12, 48, 64, 3), np.uint8)
    for mask, left in zip(masks, lefts, strict=True):
        mask[10:30, left : left + 16] = 255
    Image.fromarray((masks[0, ..., 0] // 255).astype(np.uint16)).save(video_directory / "image.png")
    write_video(video_directory / "video.mkv", masks, **LOSSLESS)
    (video_directory / "boxes.json").write_text(json.dumps([[[left, 10, left + 16, 30]] for left in lefts]))
    row = dict(image="image.png,", video="video.mkv,", boxes=",boxes.json")[kind]
    transforms = make_pipeline(dict(type="Resize", scale=(32, 24), keep_ratio=False))
    dataset = build_dataset(
        video_directory,
        f"a.mp4,empty.mp4,{row},x,1,train",
        header="fg,bg,mask,boxes",
        transforms=transforms,
        background="synthetic",
    )

    for frame, filled, frame_index in zip(*get_halves(dataset[0]), CENTER_INDICES, strict=True):
        expected = frame.copy()
        expected[5:15, lefts[frame_index] // 2 : lefts[frame_index] // 2 + 8] = frame.mean(axis=(0, 1)).round()
        np.testing.assert_array_equal(filled, expected)


@pytest.mark.parametrize(
    "boxes, message",
    [
        ("[[]]", "each of 12 frames"),
        ("{", "JSON"),
        (json.dumps([[[30, 30, 10, 10]]] * 12), "ends before it starts"),
        (json.dumps([[[0, 0, 0.5, 1]]] * 12), "in pixels"),
        (json.dumps([[[None, 0, 5, 9]]] * 12), "no number"),
    ],
)
def test_invalid_boxes_are_rejected(video_directory, boxes, message):
    (video_directory / "boxes.json").write_text(boxes)
    with pytest.raises(InputError, match=f"boxes.json.*{message}"):
        build_dataset(video_directory, "a.mp4,boxes.json", header="fg,boxes")[0]


@pytest.mark.parametrize("decoder", ["Video", "Decord"])
@pytest.mark.parametrize(
    "last", [dict(type="Flip"), dict(type="TenCrop", crop_size=16), dict(type="VideoRandAug")], ids=str
)
def test_both_halves_get_same_geometric_augmentation(video_directory, decoder, last):
    """The background is the clip itself here, so the halves must be equal."""
    if decoder == "Decord":
        pytest.importorskip("decord")
    write_video(video_directory / "exact.mkv", read_frames(video_directory / "a.mp4"), **LOSSLESS)
    resize = dict(type="Resize", scale=(24, 24), keep_ratio=False)
    transforms = make_pipeline(
        dict(type="Resize", scale=(-1, 40)), dict(type="RandomResizedCrop"), resize, last, decoder=decoder
    )
    dataset = build_dataset(video_directory, "exact.mkv,exact.mkv", transforms=transforms)
    samples = [dataset[SeededIndex(0, seed)]["inputs"] for seed in range(6)]
    assert all(torch.equal(*pair) for pair in samples)
    assert not torch.equal(samples[0], samples[1])


def test_both_halves_get_same_torch_random_state(video_directory):
    draws = []
    build_dataset(
        video_directory, "a.mp4,", transforms=make_pipeline(lambda results: draws.append(torch.rand(1)) or results)
    )[0]
    assert draws[0] == draws[1]


def test_empty_mask_is_rejected(video_directory):
    write_png(video_directory / "mask.png", np.zeros((8, 8, 3), np.uint8))
    with pytest.raises(InputError, match=r"mask\.png: the mask covers nothing"):
        build_dataset(video_directory, "a.mp4,mask.png", header="fg,mask")[0]


def test_static_background_is_flipped_once(video_directory):
    sample = build_dataset(video_directory, "a.mp4,", transforms=make_pipeline(dict(type="Flip", flip_ratio=1)))[0]
    np.testing.assert_array_equal(get_halves(sample)[1], [extract_background(video_directory / "a.mp4")[:, ::-1]] * 4)


def test_both_halves_get_same_jpeg_compression(video_directory):
    """Otherwise the difference of a pair would contain compression artifacts."""
    write_video(video_directory / "still.mkv", read_frames(video_directory / "a.mp4", [0] * 5), **LOSSLESS)
    dataset = build_dataset(video_directory, "a.mp4,a.mp4", "still.mkv,", transforms=make_pipeline(cache=True))
    assert all(torch.equal(*sample["inputs"]) for sample in dataset)


@pytest.mark.parametrize("cache", [False, True])
def test_shared_background_is_decoded_once_and_only_when_enabled(video_directory, monkeypatch, cache):
    decoded, get_frames_at = [], VideoReader.get_frames_at

    def record_decode(reader, *arguments, **keywords):
        if str(reader.path).endswith("empty.mp4"):
            decoded.append(reader.path)
        return get_frames_at(reader, *arguments, **keywords)

    monkeypatch.setattr(VideoReader, "get_frames_at", record_decode)
    dataset = build_dataset(
        video_directory, "a.mp4,empty.mp4", "b.mp4,empty.mp4", "c.mp4,empty.mp4", transforms=make_pipeline(cache=cache)
    )
    dataset.set_backgrounds_enabled(False)
    assert dataset[0]["inputs"].shape == (4, 3, 48, 64)
    assert not decoded
    dataset.set_backgrounds_enabled(True)
    assert {dataset[n]["inputs"].shape for n in (0, 1, 2, 0)} == {(2, 4, 3, 48, 64)}
    assert len(decoded) == 1


def test_sample_has_labels_camera_and_skip(video_directory):
    rows = "a.mp4,True,x|y,north,train", "b.mp4,,,south,train"
    first, second = (sample["data_samples"] for sample in build_dataset(video_directory, *rows, header="fg,skip"))
    assert (first.gt_label.tolist(), first.camera, first.skip) == ([1.0, 1.0], "north", True)
    assert (second.gt_label.tolist(), second.skip) == ([0.0, 0.0], False)
    assert second.gt_label.is_floating_point()
    assert build_dataset(video_directory, "a.mp4,,y,1,train", multi_class=False)[0][
        "data_samples"
    ].gt_label.tolist() == [1]


def test_background_only_keeps_foreground_label(video_directory):
    dataset = build_dataset(video_directory, "a.mp4,empty.mp4,y,1,train", background_only=True)
    dataset.set_backgrounds_enabled(False)
    np.testing.assert_array_equal(
        dataset[0]["inputs"].permute(0, 2, 3, 1), read_frames(video_directory / "empty.mp4", CENTER_INDICES)
    )
    assert dataset[0]["data_samples"].gt_label.tolist() == [0, 1]


@pytest.mark.parametrize("duration, appended", [(0, 0), (0.6, 2), (1, 4), (3, 12)])
def test_append_background_samples_window_uniformly(duration, appended):
    np.random.seed(0)
    clips = [append_background([0, 1, 2, 3], list("abcd"), duration) for _ in range(2000)]
    foreground_counts = np.array([sum(isinstance(frame, int) for frame in clip) for clip in clips])
    assert all(
        len(clip) == 4 and clip[:n] == [0, 1, 2, 3][4 - n :] for clip, n in zip(clips, foreground_counts, strict=True)
    )
    expected = np.bincount([max(4 - start, 0) for start in range(appended + 1)], minlength=5) / (appended + 1)
    assert np.bincount(foreground_counts, minlength=5) / 2000 == pytest.approx(expected, abs=0.04)


def test_background_pool_has_only_other_training_cameras(video_directory):
    make_clip(video_directory / "d.mp4")
    rows = "a.mp4,empty.mp4,x,1,train", "b.mp4,,x,2,train", "d.mp4,empty.mp4,x,1,train", "c.mp4,,x,3,test"
    dataset = build_dataset(video_directory, *rows)
    pools = [dataset.get_data_info(n)["background_pool"] for n in range(2)]
    assert pools == [(str(video_directory / "b.mp4"),), (str(video_directory / "empty.mp4"),)]
    assert "background_pool" not in build_dataset(video_directory, *rows, split="test").get_data_info(0)


def test_holdout_takes_whole_training_cameras(video_directory):
    rows = "a.mp4,,x,1,train", "b.mp4,,x,2,train", "c.mp4,,x,3,test"
    train, val = (
        build_dataset(video_directory, *rows, holdout=0.5, split=split).data_list for split in ("train", "val")
    )
    assert sorted(pair.camera for pair in train + val) == ["1", "2"]
    assert len(val) == 1


@pytest.mark.parametrize(
    "rows, options, message",
    [
        (["a.mp4,empty.mp4", "b.mp4,gone.mp4"], {}, r"table.csv:3: the background .*gone.mp4 is missing"),
        (["a.mp4,empty.mp4", "b.mp4,"], dict(background="paired"), "table.csv:3: the background is missing"),
        (["a.mp4,", "b.mp4,,x,1,test"], {}, "table.csv:3: the camera '1' is in the test split"),
        (["a.mp4,,x|y,1,train"], dict(multi_class=False), "table.csv:2: the clip has 2 labels"),
        (["a.mp4,"], dict(split="val"), "no rows in the split 'val'"),
        (["a.mp4,"], dict(ann_file="gone.csv"), "gone.csv is missing"),
        (["a.mp4,"], dict(transforms=make_pipeline()[:2]), "needs a decoder"),
    ],
)
def test_invalid_table_is_rejected_at_construction(video_directory, rows, options, message):
    with pytest.raises(InputError, match=message):
        build_dataset(video_directory, *rows, **options)
