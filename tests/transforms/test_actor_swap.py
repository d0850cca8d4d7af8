"""`ActorSwap`: its masks, its position in a pipeline, and its cache."""

import json
import pickle

import cv2
import numpy as np
import pytest
from mmaction.registry import DATASETS, TASK_UTILS
from torch.utils.data import DataLoader

from bgdebias import InputError, find_actor, read_frames
from bgdebias.data import Clip, ClipTable, LabeledVideoDataset
from bgdebias.transforms import ActorSwap
from bgdebias.video import write_png, write_video
from bgdebias.vision import mask_refinement
from bgdebias.vision.detections import ClipDetections, Detection
from bgdebias.vision.segmentation import segment_actor
from helpers.detections import STILL_ACTOR_BOX, find_red_pixels, make_still_actor_frames, write_still_actor_video
from helpers.support import REAL_DATA_DIRECTORY, make_clip, needs_real_data
from helpers.videos import load_sample

GREEN = (0, 255, 0)


def make_crossing_clip(count=12):
    """Make frames of a white block that crosses a dark, textured scene, and their ground-truth masks."""
    scene = cv2.resize(np.random.default_rng(0).integers(10, 110, (24, 32, 3), np.uint8), (128, 96))
    frames = np.repeat(scene[None], count, axis=0)
    masks = np.zeros(frames.shape[:3], bool)
    for index, mask in enumerate(masks):
        mask[30:60, 4 + 8 * index : 16 + 8 * index] = True
    frames[masks] = 255
    return frames, masks


@pytest.fixture
def green_backgrounds(tmp_path):
    write_png(tmp_path / "backgrounds/green.png", np.full((30, 40, 3), GREEN, np.uint8))
    return str(tmp_path / "backgrounds")


@pytest.fixture
def video(tmp_path):
    write_video(tmp_path / "a.mp4", make_crossing_clip()[0])
    return tmp_path / "a.mp4"


def assert_masks_match_actor(masks, expected_masks):
    """Allow a few missing pixels, because compression can blur the block's corners."""
    assert not (masks & ~expected_masks).any()
    assert masks[expected_masks].mean() > 0.99


def compute_foreground_masks(sample):
    return (np.stack(sample["imgs"]) != GREEN).any(axis=3)


@pytest.mark.parametrize("decoder", ["Decord", "PyAV", "Video", "RawFrame"])
def test_swap_keeps_only_actor_after_every_decoder(video, green_backgrounds, decoder):
    sample = load_sample(video, decoder)
    original = np.stack(sample["imgs"])
    swapped = pickle.loads(pickle.dumps(ActorSwap(prob=1, backgrounds=green_backgrounds)))(dict(sample))
    expected_masks = make_crossing_clip()[1][sample["frame_inds"] - sample["start_index"]]
    assert_masks_match_actor(compute_foreground_masks(swapped), expected_masks)
    np.testing.assert_array_equal(
        np.stack(swapped["imgs"])[compute_foreground_masks(swapped)], original[compute_foreground_masks(swapped)]
    )
    np.testing.assert_array_equal(sample["imgs"], original)
    assert swapped["imgs"][0].dtype == np.uint8
    assert swapped["label"] == 3


@pytest.mark.parametrize(
    "preceding_transform",
    [dict(type="Resize", scale=(64, 48)), dict(type="Flip", flip_ratio=1), dict(type="CenterCrop", crop_size=80)],
    ids=lambda step: step["type"],
)
def test_swap_masks_follow_preceding_transforms(video, green_backgrounds, preceding_transform):
    sample = load_sample(video, "Video", preceding_transform)
    expected_masks = np.stack(sample["imgs"]).min(axis=3) > 180
    masks = compute_foreground_masks(ActorSwap(prob=1, backgrounds=green_backgrounds)(sample))
    assert (masks & expected_masks).sum() / (masks | expected_masks).sum() > 0.95


def test_tight_masks_exclude_faint_halo():
    frames, expected_masks = make_crossing_clip()
    halo = (
        np.stack([cv2.dilate(mask.astype(np.uint8), np.ones((9, 9))) > 0 for mask in expected_masks]) & ~expected_masks
    )
    frames[halo] += 45
    assert (find_actor(frames) & halo).any()
    np.testing.assert_array_equal(mask_refinement.compute_tight_masks(frames), expected_masks)


def test_tight_masks_are_cached_per_segment(video, monkeypatch):
    segment_lengths = []
    monkeypatch.setattr(
        mask_refinement,
        "segment_detected_actor",
        lambda frames, *_: segment_lengths.append(len(frames)) or segment_actor(frames),
    )
    monkeypatch.setattr(mask_refinement, "MAX_SEGMENT_FRAMES", 8)
    miss = mask_refinement.load_tight_masks(video, [1, 2], size=96)
    assert segment_lengths == [6]
    hit = mask_refinement.load_tight_masks(video, [1, 2, 7, 12], size=96)
    assert segment_lengths == [6, 6]
    np.testing.assert_array_equal(hit[:2], miss)
    assert_masks_match_actor(np.stack(hit), make_crossing_clip()[1][[1, 2, 7, 11]])


def test_swap_skips_static_and_disabled_clips(green_backgrounds):
    frames, _ = make_crossing_clip()
    swap = ActorSwap(prob=1, backgrounds=green_backgrounds, recolour=1)
    np.testing.assert_array_equal(swap(dict(imgs=frames[[0] * 4]))["imgs"], frames[[0] * 4])
    np.testing.assert_array_equal(swap(dict(imgs=frames, debias=False))["imgs"], frames)


def test_swap_applies_prob_and_recoloring(video, green_backgrounds):
    sample, swap = load_sample(video, "Video"), ActorSwap(prob=0.25, backgrounds=green_backgrounds, recolour=1)
    np.random.seed(0)
    swapped = [
        result for result in (swap(dict(sample)) for _ in range(100)) if not compute_foreground_masks(result).all()
    ]
    assert len(swapped) == pytest.approx(25, abs=13)  # three standard deviations
    assert (
        np.stack(swapped[0]["imgs"])[compute_foreground_masks(swapped[0])].mean() < 20
    )  # The white actor's negative is black.


def test_swap_error_names_invalid_input(green_backgrounds):
    with pytest.raises(InputError, match="no pool of backgrounds"):
        ActorSwap(prob=0.01)(dict(imgs=make_crossing_clip()[0]))
    with pytest.raises(InputError, match="after the decoder"):
        ActorSwap(backgrounds=green_backgrounds)(dict(filename="a.mp4"))
    with pytest.raises(InputError, match="short side"):
        ActorSwap(size=(64, 48))


@needs_real_data
@pytest.mark.parametrize("name", ["clips/188.mp4", "clips/278.mp4"])  # running and skipping, in leaves that flicker
def test_tight_masks_stay_within_true_box_on_real_scenes(name):
    boxes = json.loads((REAL_DATA_DIRECTORY / "forest10_near/actor_boxes.json").read_text())[name]
    masks = mask_refinement.compute_tight_masks(read_frames(REAL_DATA_DIRECTORY / "forest10_near" / name))
    inside = 0
    for mask, box in zip(masks, boxes, strict=True):
        if box:
            left, top, right, bottom = np.clip(box, 0, None)
            inside += mask[top:bottom, left:right].sum()
    assert inside / masks.sum() > 0.98


def test_swap_transfers_median_difference(green_backgrounds):
    frames, masks = make_crossing_clip()
    scene = np.median(frames, axis=0)
    swapped = np.stack(
        ActorSwap(prob=1, backgrounds=green_backgrounds, cut="difference")(dict(imgs=list(frames)))["imgs"]
    )
    assert (swapped[~masks] == GREEN).all()
    np.testing.assert_array_equal(swapped, (GREEN + (frames - scene)).clip(0, 255))


def test_swap_probability_is_highest_at_dominant_camera(tmp_path):
    cameras = ["usual"] * 4 + ["rare", ""]
    for index in range(len(cameras)):
        make_clip(tmp_path / f"{index}.mp4", seed=index)
    rows = [f"{index}.mp4,walk,{camera},train" for index, camera in enumerate(cameras)]
    (tmp_path / "clips.csv").write_text("\n".join(["path,label,camera,split", *rows]))
    source_options = dict(data_root=str(tmp_path), ann_file=str(tmp_path / "clips.csv"))
    dataset = DATASETS.build(dict(source_options, type="VideoTableDataset", split="train", pipeline=[]))
    swap = ActorSwap(prob=0.9, max_share=0.25)
    assert [swap.get_swap_probability(dataset.get_data_info(index)) for index in range(6)] == [0.625] * 4 + [0, 0.9]


@pytest.mark.parametrize("argument", [dict(cut="box"), dict(max_share=-1)])
def test_swap_rejects_invalid_cut_and_max_share(argument):
    with pytest.raises(InputError, match=f"{next(iter(argument))} must"):
        ActorSwap(**argument)


class ReferenceRecorder:
    """Replaces `ActorLocalizer`. It finds the still actor, and states the number of its table's clips as confidence."""

    def __init__(self, table):
        self.clip_count = len(table.clips)

    def locate(self, path, window=None):
        return ClipDetections((Detection(0, STILL_ACTOR_BOX, self.clip_count),), is_conclusive=True)


def build_still_actor_dataset(directory, *transforms):
    clips = [Clip(f"{camera}.mp4", (0,)) for camera in range(3)]
    for camera, clip in enumerate(clips):
        write_still_actor_video(directory / clip.path, camera=camera)
    steps = [dict(type="VideoInit"), dict(type="SampleFrames", clip_len=1, num_clips=4), dict(type="VideoDecode")]
    return LabeledVideoDataset(ClipTable(directory, ["rest"], clips), [*steps, *transforms])


@pytest.fixture
def recorded_references(monkeypatch):
    monkeypatch.setitem(TASK_UTILS.module_dict, "ActorLocalizer", ReferenceRecorder)


@pytest.mark.parametrize("cut", ["mask", "difference"])
def test_swap_keeps_a_localized_still_actor(tmp_path, green_backgrounds, recorded_references, monkeypatch, cut):
    monkeypatch.setattr(mask_refinement, "MAX_SEGMENT_FRAMES", 10)  # The second segment has no detected frame.
    swap = dict(type="ActorSwap", prob=1, backgrounds=green_backgrounds, cut=cut, localize=True)
    dataset = build_still_actor_dataset(tmp_path, swap)
    loader = DataLoader(dataset, num_workers=1, collate_fn=lambda samples: np.stack(samples[0]["imgs"]))
    frames, true_mask = next(iter(loader)), make_still_actor_frames(1)[1]
    assert find_red_pixels(frames)[:, true_mask].mean() > 0.9
    assert (np.abs(frames.astype(int) - GREEN).max(axis=3) < 20)[:, ~true_mask].mean() > 0.99


def test_dataset_locates_only_on_request_and_among_its_own_clips(tmp_path, recorded_references):
    assert "detections" not in build_still_actor_dataset(tmp_path, dict(type="ActorSwap"))[0]
    nested_swap = dict(type="RandomApply", transforms=[dict(type="ActorSwap", prob=0, localize=True)])
    dataset = build_still_actor_dataset(tmp_path, nested_swap)
    assert dataset[0]["detections"].actors[0].confidence == 3
    assert dataset.select_clips(dataset.split.clips[:2])[0]["detections"].actors[0].confidence == 2


def test_localizing_swap_uses_motion_with_an_upstream_dataset(video, green_backgrounds):
    swap = dict(type="ActorSwap", prob=1, backgrounds=green_backgrounds, localize=True)
    sample = load_sample(video, "PyAV", swap)
    assert_masks_match_actor(compute_foreground_masks(sample), make_crossing_clip()[1][sample["frame_inds"]])
    with pytest.raises(InputError, match="before any crop or flip"):
        load_sample(video, "PyAV", dict(type="Flip"), swap)
