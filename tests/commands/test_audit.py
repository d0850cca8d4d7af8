"""`audit` end to end on synthetic clips: each kind of model, actor segmentation, and the published benchmarks."""

import csv
import hashlib
import json

import cv2
import numpy as np
import pytest
import torch
from mmaction.registry import MODELS
from mmengine import Config
from mmengine.model import BaseModel

import bgdebias
from bgdebias import InputError
from bgdebias.auditing.gradcam import compute_gradcam
from bgdebias.auditing.model_adapters import HubClassifier
from bgdebias.auditing.probes import write_export_table
from bgdebias.auditing.swap_plan import SwapPlan
from bgdebias.data import Clip
from bgdebias.errors import ThresholdError
from bgdebias.evaluation.audits import read_audit
from bgdebias.inference import ClipReader, get_test_pipeline
from bgdebias.testing import paint_scene, write_class_directories
from bgdebias.video import read_frames, write_png, write_video
from bgdebias.vision.mask_refinement import separate_actor
from helpers.csv_files import read_csv
from helpers.support import MMACTION_DIRECTORY, run_cli
from helpers.tiny_models import train_swin, write_small_swin

CLASSES = ["walk", "climb"]
FRAME_COUNT = 8


def render_clip(scene, action, step=6):
    """Render a white actor with a gap between its legs, moving `step` pixels per frame. Return frames and masks."""
    masks = np.zeros((FRAME_COUNT, *scene.shape[:2]), bool)
    for index, mask in enumerate(masks):
        top, left = (25, 6 + step * index) if action == "walk" else (2 + step * index, 30)
        mask[top : top + 14, left : left + 9] = True
        mask[top + 6 : top + 14, left + 3 : left + 6] = False
    return np.where(masks[..., None], np.uint8(255), scene), masks


def compute_boxes(masks, margin=3):
    boxes = []
    for mask in masks:
        left, top, width, height = cv2.boundingRect(mask.astype(np.uint8))
        boxes.append([left - margin, top - margin, left + width + margin, top + height + margin])
    return boxes


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    """A table of 24 clips at 12 sites. Half of the sites are red and half green, independently of the class."""
    directory = tmp_path_factory.mktemp("audited")
    rows, boxes = ["filepath,label,site"], {}
    for site in range(12):
        scene = paint_scene(site, 64, 64) // 2
        scene[..., site % 2] += 100
        for action in CLASSES:
            frames, masks = render_clip(scene, action)
            write_video(directory / f"{action}{site}.mp4", frames, options=dict(preset="ultrafast", crf="18"))
            rows.append(f"{action}{site}.mp4,{action},site {site}")
            boxes[f"{action}{site}.mp4"] = compute_boxes(masks)
    (directory / "labels.csv").write_text("\n".join(rows))
    (directory / "boxes.json").write_text(json.dumps(boxes))
    return directory / "labels.csv"


def score_border_tint(frames):
    """Score the red and the green of the pixels that touch the white actor."""
    actor = frames[0].min(axis=2) > 200
    border = cv2.dilate(actor.astype(np.uint8), np.ones((3, 3), np.uint8)).astype(bool)
    return frames[0][border].sum(axis=0)[:2]


def score_motion_direction(frames):
    """Score horizontal motion as `walk`, and vertical motion or none as `climb`."""
    first, last = (np.argwhere(frame.min(axis=2) > 200) for frame in (frames[0], frames[-1]))
    if not (len(first) and len(last)):
        return dict(walk=0, climb=1)
    vertical, horizontal = np.abs(last.mean(axis=0) - first.mean(axis=0))
    return dict(walk=horizontal, climb=vertical + 1)


@pytest.mark.parametrize("with_boxes", [False, True])
def test_audit_detects_reliance_on_actor_border(source, tmp_path, with_boxes):
    boxes = source.with_name("boxes.json") if with_boxes else None
    with pytest.raises(ThresholdError, match="as high as 100"):
        bgdebias.audit(score_border_tint, source, tmp_path, CLASSES, frames=4, boxes=boxes, max_reliance=20)
    audit = json.loads((tmp_path / "audit.json").read_text())
    assert audit["verdict"] == "follows the scene"
    assert audit["reliance"]["percent"] == 100
    assert audit["cut_by"] == ["boxes" if with_boxes else "find_actor"]


def test_audit_passes_motion_model_and_exports_probes(source, tmp_path):
    audit = bgdebias.audit(
        score_motion_direction, source, tmp_path, CLASSES, frames=4, swaps=3, max_reliance=10, export=True
    )
    assert (audit["verdict"], audit["reliance"]["percent"]) == ("watches the actor", 0)
    assert audit["probes"]["scuba"]["accuracy"]["percent"] > 90
    assert audit["probes"]["scufo"]["accuracy"]["percent"] == 50
    assert 40 < audit["contrasted_accuracy"]["percent"] <= 50
    assert [row["accuracy"]["clips"] for row in audit["by_camera"]["cameras"]] == [2] * 12

    with (tmp_path / "probes/probes.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert len(rows) == len(list(tmp_path.rglob("*.mp4"))) == 24 * 9
    swap = next(row for row in rows if row["probe"] == "swap")
    frames = read_frames(tmp_path / "probes" / swap["filepath"])
    scene_frames = read_frames(source.parent / swap["scene_from"])
    assert np.median(cv2.absdiff(frames[0], scene_frames[0])) < 5
    scores = score_motion_direction(frames)
    assert max(scores, key=scores.get) == swap["label"]


def test_audit_preserves_random_state_of_callable(source, tmp_path):
    draws = []

    def score_randomly(frames):
        draws.append(np.random.random())
        return [draws[-1], 0.5]

    bgdebias.audit(score_randomly, source, tmp_path, CLASSES, limit=3)
    assert len(set(draws)) == len(draws)


@pytest.mark.parametrize("step", [6, 0])
@pytest.mark.parametrize("with_boxes", [False, True])
def test_separate_actor_excludes_all_background_pixels(with_boxes, step):
    frames, true_masks = render_clip(paint_scene(0, 64, 64) // 2, "walk", step)
    boxes = np.zeros_like(true_masks)
    for mask, (left, top, right, bottom) in zip(boxes, compute_boxes(true_masks), strict=True):
        mask[top:bottom, left:right] = True
    masks = separate_actor(frames, boxes=boxes if with_boxes else None).masks
    if step or with_boxes:
        assert not masks[~true_masks].any()
        assert masks[true_masks].mean() > 0.9
    else:
        assert masks is None  # Without motion, only a box can locate the actor.


def test_audit_uses_table_masks_unchanged(source, tmp_path):
    write_png(tmp_path / "mask.png", np.pad(np.full((10, 10, 3), 255, np.uint8), ((0, 54), (0, 54), (0, 0))))
    rows = [f"{source.parent}/walk{site}.mp4,walk,site {site},mask.png" for site in range(3)]
    (tmp_path / "masked.csv").write_text("\n".join(["filepath,label,site,mask", *rows]))
    audit = bgdebias.audit(score_motion_direction, tmp_path / "masked.csv", tmp_path / "out", CLASSES)
    assert audit["cut_by"] == ["masks"]
    assert audit["probes"]["clip"]["accuracy"]["percent"] == 100
    assert audit["probes"]["swap"]["accuracy"]["percent"] == 0  # The mask misses the actor.


def test_audit_reports_and_maps_unknown_classes(source, tmp_path, capsys):
    def run_audit(classes, **options):
        return bgdebias.audit(lambda frames: [0, 1], source, tmp_path, classes, limit=2, overwrite=True, **options)

    assert run_audit(["Walk", "climbing"])["unknown_classes"] == [dict(name="climb", clips=12)]
    assert '--map "climb=climbing"' in capsys.readouterr().err
    mapped = run_audit(["Walk", "climbing"], class_map=dict(climb="climbing"))
    assert {entry["name"] for entry in mapped["classes"]} == {"Walk", "climbing"}
    with pytest.raises(InputError, match="none of the model's classes"):
        run_audit(["a", "b"])
    with pytest.raises(InputError, match="'c', which is not a class of the model"):
        run_audit(["a", "b"], class_map=dict(walk="c"))


@pytest.mark.parametrize(
    "scores, options, message",
    [
        ([0, 1], dict(classes=None), "needs `classes`"),
        ([0, 1, 2], {}, "one score for each of its 2 classes"),
        ([0, np.nan], {}, "NaN"),
        ("walk", {}, "a number for each"),
        ([0, 1], dict(swaps=1), "at least 2"),
        ([0, 1], dict(boxes="few.json"), "few.json has no boxes for"),
        ([0, 1], dict(boxes="short.json"), r"short.json, \w+.mp4: .* each of 8 frames"),
    ],
)
def test_audit_rejects_invalid_input(source, tmp_path, monkeypatch, scores, options, message):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "few.json").write_text("{}")
    (tmp_path / "short.json").write_text(json.dumps({file.name: [[1, 2, 3, 4]] for file in source.parent.iterdir()}))
    with pytest.raises(InputError, match=message):
        bgdebias.audit(lambda frames: scores, source, "out", **{"classes": CLASSES, "limit": 1, **options})


def test_audit_scores_published_benchmarks(source, tmp_path):
    names = {"v_Walk__0": "walk", "v_Walk__1": "walk", "v_Climb__0": "climb", "v_Climb__1": "climb"}
    for name, action in names.items():
        frames, _ = render_clip(paint_scene(0, 64, 64) // 2, action)
        for root, variant_frames in (("scuba", frames), ("scufo", [frames[0]] * FRAME_COUNT)):
            (tmp_path / root / name).mkdir(parents=True)
            for index, frame in enumerate(variant_frames, 1):
                cv2.imwrite(str(tmp_path / root / name / f"frame{index:06}.jpg"), frame)
    for file, labels in (("testlist01", "0011"), ("dynamic_testlist01", "0011"), ("static_testlist01", "1101")):
        rows = [f"{name} {FRAME_COUNT} {label}\n" for name, label in zip(names, labels, strict=True)]
        (tmp_path / f"{file}.txt").write_text("".join(rows))

    def audit_benchmarks(scufo):
        scuba = [(tmp_path / "testlist01.txt", tmp_path / "scuba", tmp_path / scufo)]
        conflfg = (tmp_path / "dynamic_testlist01.txt", tmp_path / "scuba")
        audit = bgdebias.audit(
            score_motion_direction, source, tmp_path / f"on {scufo}", CLASSES, limit=4, scuba=scuba, conflfg=conflfg
        )
        return {key: estimate["percent"] for key, estimate in audit["published"].items()}

    assert audit_benchmarks("scufo") == dict(scuba=100, scufo=50, contrasted_accuracy=50, conflfg=100, conflfg_still=25)
    (tmp_path / "empty").mkdir()
    with pytest.raises(InputError, match="empty"):
        audit_benchmarks("empty")


@pytest.mark.parametrize("family", ["VideoMAE", "Vivit"])
def test_hub_classifier_matches_its_processor_and_is_audited(source, tmp_path, family):
    transformers = pytest.importorskip("transformers")
    sizes = dict(hidden_size=8, intermediate_size=8, num_hidden_layers=1, num_attention_heads=1)
    config = getattr(transformers, f"{family}Config")(
        image_size=32, num_frames=4, id2label=dict(enumerate(["Climbing", "Walk"])), **sizes
    )
    getattr(transformers, f"{family}ForVideoClassification")(config).save_pretrained(tmp_path / "model")
    # Where transformers has a processor that needs no torchvision, its name ends in Pil.
    processor_class = getattr(transformers, f"{family}ImageProcessorPil", None) or getattr(
        transformers, f"{family}ImageProcessor"
    )
    processor = processor_class(
        size=dict(shortest_edge=37), crop_size=dict(height=32, width=32), image_mean=[0.3, 0.4, 0.5]
    )
    processor.save_pretrained(tmp_path / "model")

    frames = np.stack([paint_scene(index) for index in range(4)])
    expected = processor(list(frames), return_tensors="pt")["pixel_values"][0]
    torch.testing.assert_close(HubClassifier(str(tmp_path / "model")).preprocess_frames(frames), expected)

    arguments = ["--map", "climb=climbing", "--limit", 4, "--out", tmp_path / "out"]
    assert run_cli("audit", tmp_path / "model", source, *arguments) == 0
    classes = json.loads((tmp_path / "out/audit.json").read_text())["classes"]
    assert {entry["name"]: entry["label"] for entry in classes} == dict(Climbing=0, Walk=1)


@pytest.mark.parametrize(
    "family, file, family_sizes",
    [
        ("Timesformer", "preprocessor_config.json", dict(image_size=32, num_frames=2, intermediate_size=12)),
        ("VJEPA2", "video_preprocessor_config.json", dict(crop_size=32, frames_per_clip=2, pred_num_hidden_layers=1)),
    ],
)
def test_hub_classifier_scores_other_families(tmp_path, family, file, family_sizes):
    transformers = pytest.importorskip("transformers")
    if not hasattr(transformers, f"{family}Config"):
        pytest.skip(f"This transformers has no {family}")
    sizes = dict(hidden_size=12, num_hidden_layers=1, num_attention_heads=1, num_labels=3, **family_sizes)
    config = getattr(transformers, f"{family}Config")(**sizes)
    getattr(transformers, f"{family}ForVideoClassification")(config).save_pretrained(tmp_path)
    (tmp_path / file).write_text(json.dumps(dict(size=36, crop_size=32, image_mean=[0.4] * 3, image_std=[0.2] * 3)))
    classifier = HubClassifier(str(tmp_path))
    assert classifier(np.stack([paint_scene(0)] * classifier.frame_count)).shape == (3,)


def test_audit_is_equal_with_and_without_config(custom_dataset, model, tmp_path):
    without_config = bgdebias.audit(
        model, custom_dataset / "prepared/videos.csv", tmp_path / "alone", root=custom_dataset / "videos", swaps=2
    )
    with_config = bgdebias.audit(custom_dataset / "prepared/classifier.py", model, tmp_path / "config", swaps=2)
    assert without_config == with_config
    assert without_config["checkpoint"] == hashlib.sha256(model.read_bytes()).hexdigest()
    assert [row["trained_at"] for row in without_config["by_camera"]["cameras"]] == [False, False]


@MODELS.register_module(force=True)
class Headless(BaseModel):
    """A recognizer with neither `backbone` nor `cls_head`. Its scores are the clip's red and green."""

    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.ones(1))

    def forward(self, inputs, data_samples, mode):
        for clip, sample in zip(inputs, data_samples, strict=True):
            sample.set_pred_score(self.gain * clip.float().mean(dim=(0, 2, 3))[:2])
        return data_samples


@pytest.mark.parametrize("key", ["cfg", "config"])
def test_audit_of_upstream_checkpoint_needs_no_backbone_and_runs_no_code(source, tmp_path, capsys, key):
    steps = [
        dict(type="DecordInit"),
        dict(type="SampleFrames", clip_len=1, num_clips=2, test_mode=True),
        dict(type="DecordDecode"),
        dict(type="FormatShape", input_format="NCHW"),
        dict(type="PackActionInputs"),
    ]
    text = Config(dict(model=dict(type="Headless"), test_pipeline=steps)).pretty_text

    def run_audit(config_text):
        meta = {key: config_text, "dataset_meta": dict(classes=CLASSES)}
        torch.save(dict(state_dict=Headless().state_dict(), meta=meta), tmp_path / "upstream.pth")
        return run_cli(
            "audit", tmp_path / "upstream.pth", source, "--limit", 4, "--out", tmp_path / "out", "--overwrite"
        )

    assert run_audit(text) == 0
    assert "Grad-CAM" not in (tmp_path / "out/index.html").read_text()
    assert run_audit(text.replace("'Headless'", "str('Headless')")) == 1
    assert "more than plain values" in capsys.readouterr().err


def test_audit_supports_upstream_video_swin(tmp_path, monkeypatch):
    pytest.importorskip("decord")
    monkeypatch.chdir(tmp_path)
    write_small_swin()
    checkpoint = train_swin("my_model.py", "run") / "epoch_2.pth"
    with_config = bgdebias.audit("my_model.py", checkpoint, "with config", swaps=2)
    without_config = bgdebias.audit(checkpoint, "test.txt", "alone", root="data/videos_test", swaps=2)
    assert with_config["clips"] == 2
    assert without_config["probes"]["clip"] == with_config["probes"]["clip"]
    assert "Grad-CAM" in (tmp_path / "alone/index.html").read_text()


def test_write_export_table_escapes_formulas(tmp_path):
    plan = SwapPlan(clips={0: Clip("=clip.mp4", labels=(0,))}, scenes={}, swaps={0: []}, seed=0)
    write_export_table(tmp_path, plan, variant_names={0: ["clip"]}, classes=["=1+1"])
    (row,) = read_csv(tmp_path / "probes.csv")
    assert (row["label"], row["actor_from"]) == ("'=1+1", "'=clip.mp4")


def test_audit_of_few_clips_gives_no_verdict_and_uses_empty_clips(custom_dataset, tmp_path, capsys):
    arguments = [
        "audit",
        custom_dataset / "prepared/classifier.py",
        custom_dataset / "prepared/classifier/task_0.pth",
        "--out",
        tmp_path,
    ]
    assert run_cli(*arguments, "--max-reliance", 100) == 3
    audit = read_audit(tmp_path / "audit.json")
    assert (audit["verdict"], audit["clips"], audit["empty_clips"]) == ("too few to judge", 4, 4)
    assert audit["by_camera"]["seen"] is None
    assert audit["by_camera"]["unseen"]["clips"] == 4
    assert run_cli(*arguments, "--overwrite", "--data", custom_dataset / "videos") == 1
    assert "was trained on" in capsys.readouterr().err


@pytest.mark.parametrize(
    "name",
    [
        "tsn/tsn_imagenet-pretrained-r50_8xb32-1x1x3-100e_kinetics400-rgb.py",
        "slowonly/slowonly_r50_8xb16-4x16x1-256e_kinetics400-rgb.py",
    ],
)
def test_audit_supports_upstream_config(name, tmp_path):
    pytest.importorskip("decord")
    videos = write_class_directories(tmp_path / "videos", range(2), ["walk", "climb"])
    names = [clip.rename(videos / f"{index}.mp4").name for index, clip in enumerate(sorted(videos.rglob("*.MP4")))]
    (tmp_path / "list.txt").write_text("".join(f"{clip} {index // 2}\n" for index, clip in enumerate(names)))
    config = Config.fromfile(MMACTION_DIRECTORY / "configs/recognition" / name)
    one_stage = dict(num_stages=1, out_indices=(0,), dilations=(1,))
    if config.model.type == "Recognizer3D":
        one_stage.update(spatial_strides=(1,), temporal_strides=(1,), inflate=(0,), non_local=(0,))
    else:
        one_stage.update(strides=(1,))
    config.model.backbone.update(depth=18, pretrained=None, **one_stage)
    config.model.cls_head.update(num_classes=2, in_channels=64)
    config.test_dataloader.dataset.update(ann_file=str(tmp_path / "list.txt"), data_prefix=dict(video=str(videos)))
    steps = config.test_dataloader.dataset.pipeline
    steps[1].num_clips, steps[3].scale, steps[4].crop_size = 2, (-1, 48), 48
    config.dump(tmp_path / "config.py")
    torch.save(dict(state_dict=MODELS.build(config.model).state_dict()), tmp_path / "upstream.pth")
    assert run_cli("audit", tmp_path / "config.py", tmp_path / "upstream.pth", "--out", tmp_path / "out") == 0
    assert read_audit(tmp_path / "out/audit.json")["probes"]["background"]["accuracy"]["clips"] == 4
    assert "Grad-CAM" in (tmp_path / "out/index.html").read_text()
    assert "upper bound" in (tmp_path / "out/index.html").read_text()


def test_gradcam_works_for_saturated_probabilities(custom_dataset):
    classifier = bgdebias.Classifier(custom_dataset / "prepared/classifier/task_0.pth")
    classifier.model.cls_head.weight *= 1e4
    classifier.model.cls_head.bias *= 1e4
    clip = Clip(f"{custom_dataset}/videos/walk/site 0 5.31N/PICT0000.MP4")
    heatmap = compute_gradcam(classifier.model, ClipReader(get_test_pipeline(classifier.config)).read(clip)).heatmap
    assert np.ptp(heatmap, axis=2).max() > 50  # The frame under it is gray.
