"""`DetectionFile`: the layouts of MegaDetector's files, and the matching of their paths to videos."""

import json
import pickle
import shutil

import pytest

from bgdebias import InputError, VideoError
from bgdebias.data import Clip, ClipTable
from bgdebias.data.duplicates import compute_content_fingerprint
from bgdebias.localization.detection_file import MAX_DETECTED_FRAME_COUNT, DetectionFile
from bgdebias.localization.megadetector import format_failure_entry, format_video_entry, write_detection_file
from bgdebias.video import write_png
from bgdebias.vision.detections import ClipDetections, Detection
from helpers.detections import STILL_ACTOR_BOX, make_box, make_entry, write_detections
from helpers.support import make_clip, make_moving_frames

FRAME_COUNT = 60
VIDEO_NAMES = ("north/0001.mp4", "south/0001.mp4", "south/é.mp4")
EMPTY = ClipDetections(is_conclusive=True, is_external=True)


@pytest.fixture(scope="module")
def source_videos(tmp_path_factory):
    directory = tmp_path_factory.mktemp("season")
    for seed, name in enumerate(VIDEO_NAMES):
        make_clip(directory / name, count=FRAME_COUNT, seed=seed)
    return directory


@pytest.fixture
def season(source_videos, tmp_path):
    return shutil.copytree(source_videos, tmp_path / "season")


def open_file(json_path, directory, names=VIDEO_NAMES[:1]):
    return DetectionFile(json_path, ClipTable(directory, [], [Clip(name) for name in names]))


def locate_in_first_video(season, entries, window=None, **options):
    localizer = open_file(write_detections(season / "md.json", entries, **options), season)
    return localizer.locate(str(season / VIDEO_NAMES[0]), window)


def list_frame_indices(detections):
    return [actor.frame_index for actor in detections.actors]


def test_locate_keeps_animals_and_people_from_the_threshold(season):
    boxes = [
        dict(make_box(30, 0.2), classifications=[["7", 0.9]]),
        make_box(0, 1, "2", [-0.01, 0.5, 0.26, 0.6]),
        make_box(10, 0.19),
        make_box(10, -0.9),  # removed as a repeat detection
        make_box(20, 0.99, "3"),
        make_box(20, 0.99, bbox=[0.5, 0.5, 0, 0.1]),
    ]
    entry = dict(make_entry(VIDEO_NAMES[0], boxes, range(0, 60, 10)), failure=None, max_detection_conf=1)
    expected_actors = Detection(0, (0, 0.5, 0.25, 0.5), 1, "2"), Detection(30, STILL_ACTOR_BOX, 0.2)
    assert locate_in_first_video(season, [entry]) == EMPTY._replace(actors=expected_actors)
    assert locate_in_first_video(season, [entry], range(5, 25)) == EMPTY


@pytest.mark.parametrize(
    "info, expected_indices",
    [
        (dict(detector="md_v5a.0.0.pt"), [0, 1, 2]),
        (dict(detector="md_v4.1.0.pb"), [2]),
        (dict(detector="md_v1000.0.0-redwood.pt", detector_metadata=dict(typical_detection_threshold=0.3)), [1, 2]),
    ],
)
def test_threshold_follows_the_detector(season, info, expected_indices):
    boxes = [make_box(index, conf) for index, conf in enumerate([0.25, 0.5, 0.85])]
    detections = locate_in_first_video(season, [make_entry(VIDEO_NAMES[0], boxes, range(3))], info=info)
    assert list_frame_indices(detections) == expected_indices


def test_vehicles_are_recognized_by_name(season):
    entry = make_entry(VIDEO_NAMES[0], [make_box(0, category="3"), make_box(1, category="1")], range(2))
    assert list_frame_indices(locate_in_first_video(season, [entry], categories={"1": "Vehicle", "3": "fox"})) == [0]


def test_window_between_processed_frames_takes_the_nearest_and_allows_motion(season):
    entries = [make_entry(VIDEO_NAMES[0], [make_box(0)], [0, 50])]
    expected = ClipDetections((Detection(15, STILL_ACTOR_BOX, 0.9),), is_conclusive=True)
    assert locate_in_first_video(season, entries, range(10, 20)) == expected
    assert locate_in_first_video(season, entries, range(30, 40)) == ClipDetections(is_conclusive=True)


def test_dense_boxes_are_subsampled_in_a_fixed_order(season):
    boxes = [make_box(index, conf) for index in range(FRAME_COUNT) for conf in (0.5, 0.9)]
    forward, backward = (
        locate_in_first_video(season, [make_entry(VIDEO_NAMES[0], order, range(FRAME_COUNT))])
        for order in (boxes, boxes[::-1])
    )
    assert forward == backward
    assert len(forward.actors) == 2 * MAX_DETECTED_FRAME_COUNT


@pytest.mark.parametrize("frame_number, expected_index", [(7, 7), (None, FRAME_COUNT // 2)])
def test_single_representative_box_does_not_exclude_motion(season, capsys, frame_number, expected_index):
    entries = [make_entry(VIDEO_NAMES[0], [make_box(frame_number)], frames_processed=None)]
    assert locate_in_first_video(season, entries) == ClipDetections((Detection(expected_index, STILL_ACTOR_BOX, 0.9),))
    assert ("without a frame_number" in capsys.readouterr().err) == (frame_number is None)
    assert locate_in_first_video(season, entries, range(20, 40)) == ClipDetections()
    assert locate_in_first_video(season, [make_entry(VIDEO_NAMES[0], frames_processed=None)]) == EMPTY


def test_entries_of_extracted_frames_are_merged(season):
    entries = [
        dict(file=r"north\0001.mp4\frame000000.jpg", detections=[]),
        dict(file=r"north\0001.mp4\frame000030.jpg", detections=[make_box(None)]),
        dict(file=r"north\0001.mp4\frame000045.jpg", failure="Failure image access"),
        dict(file=r"north\IMG_0002.JPG", detections=[make_box(None)]),
    ]
    assert locate_in_first_video(season, entries) == EMPTY._replace(actors=(Detection(30, STILL_ACTOR_BOX, 0.9),))


def test_images_of_a_frame_directory_are_indexed_in_natural_order(tmp_path):
    for number, frame in zip((1, 2, 10), make_moving_frames(3), strict=True):
        write_png(tmp_path / f"burst/img_{number}.png", frame)
    entries = [dict(file="burst/img_10.png", detections=[make_box(None)]), dict(file="burst/img_1.png", detections=[])]
    localizer = open_file(write_detections(tmp_path / "md.json", entries), tmp_path, ["burst"])
    assert list_frame_indices(localizer.locate(str(tmp_path / "burst"))) == [2]


@pytest.mark.parametrize("fields", [dict(failure="Failure", detections=None), dict(detections=[], frames_processed=[])])
def test_failed_video_is_inconclusive_and_reported(season, capsys, fields):
    assert locate_in_first_video(season, [dict(file=VIDEO_NAMES[0], **fields)]) == ClipDetections()
    assert "failed on 1 video" in capsys.readouterr().err


def test_record_of_a_longer_video_is_rejected(season):
    assert list_frame_indices(locate_in_first_video(season, [make_entry(VIDEO_NAMES[0], [make_box(60)])])) == [59]
    with pytest.raises(VideoError, match=r"frame 300 .* video's 60 frames"):
        locate_in_first_video(season, [make_entry(VIDEO_NAMES[0], [], [0, 300])])


@pytest.mark.parametrize("json_name", ["season/md.json", "results/md.json"])
@pytest.mark.parametrize(
    "format_path",
    [
        lambda season, name: name,
        lambda season, name: f"./{name}",
        lambda season, name: f"../season/{name}",
        lambda season, name: str(season / name),
        lambda season, name: f"/mnt/other machine/{name}",
        lambda season, name: "D:\\Traps\\2024\\" + name.upper().replace("/", "\\"),
        lambda season, name: name.replace("é", "e\N{COMBINING ACUTE ACCENT}").replace("/", "\\"),
    ],
)
def test_each_video_gets_its_own_entry(season, tmp_path, json_name, format_path):
    entries = [make_entry(format_path(season, name), [make_box(index)]) for index, name in enumerate(VIDEO_NAMES)]
    json_path = write_detections(tmp_path / json_name, entries)
    json_path.write_text(json_path.read_text(), encoding="utf-8-sig")
    localizer = pickle.loads(pickle.dumps(open_file(json_path, season, VIDEO_NAMES)))
    assert [list_frame_indices(localizer.locate(str(season / name))) for name in VIDEO_NAMES] == [[0], [1], [2]]
    assert localizer.get_reference_paths(str(season / VIDEO_NAMES[0])) == [str(json_path)]


@pytest.mark.parametrize(
    "json_name, files, names, message",
    [
        ("md.json", [], VIDEO_NAMES[:1], "no entry for 1 video.*names no video"),
        ("md.json", ["south/0001.mp4"], VIDEO_NAMES[:1], r"no entry for 1 video: .*north/0001\.mp4"),
        ("md.json", ["D:/traps/south/0001.mp4"], VIDEO_NAMES[:1], "no entry"),
        ("season/south/md.json", ["0001.mp4"], VIDEO_NAMES[:1], "no entry"),
        ("md.json", ["0001.mp4"], VIDEO_NAMES[:2], r"one entry, 0001\.mp4, for both"),
        ("md.json", ["0001.mp4", "é.mp4"], VIDEO_NAMES[::2], r"one entry, 0001\.mp4, for both"),
        ("md.json", ["north/0001.mp4", "North/0001.MP4"], VIDEO_NAMES[:1], "different entries"),
    ],
)
def test_missing_or_ambiguous_entry_is_rejected(season, tmp_path, json_name, files, names, message):
    entries = [make_entry(file, [make_box(index)]) for index, file in enumerate(files)]
    with pytest.raises(InputError, match=message):
        open_file(write_detections(tmp_path / json_name, entries), season, names)


def test_video_outside_the_table_is_matched_on_demand(season):
    localizer = open_file(write_detections(season / "md.json", map(make_entry, VIDEO_NAMES[:2])), season)
    assert localizer.locate(str(season / VIDEO_NAMES[1])) == EMPTY
    with pytest.raises(VideoError, match="no entry"):
        localizer.locate(str(season / VIDEO_NAMES[2]))


@pytest.mark.parametrize(
    "content, message",
    [
        ('{"images": [', r"md\.json:1: this is not JSON"),
        ({"a.mp4": [[1, 2, 3, 4]]}, 'no list "images"'),
        (dict(images=["a.mp4"]), r"images\[0\]: .*expected an object"),
        (dict(images=[dict(file="a.mp4")]), "the key 'detections'"),
        (dict(images=[make_entry("a.mp4", [make_box(bbox=[10, 20, 30, 40])])]), "fractions of the frame"),
        (dict(images=[make_entry("a.mp4", [make_box(bbox=[0, 0, 1, float("nan")])])]), "fractions of the frame"),
        (dict(images=[make_entry("a.mp4", [make_box(conf=90)])]), '"conf" must be a number up to 1, got 90'),
        (dict(images=[make_entry("a.mp4", [make_box(-1)])]), "frame number .* got -1"),
        (dict(images=[make_entry("a.mp4", [make_box(category="9")])]), "category '9'"),
    ],
)
def test_malformed_file_is_rejected(tmp_path, content, message):
    (tmp_path / "md.json").write_text(content if isinstance(content, str) else json.dumps(content))
    with pytest.raises(InputError, match=message):
        open_file(tmp_path / "md.json", tmp_path, [])


def test_written_file_follows_renamed_videos_and_rejects_replaced_ones(season):
    actor, weak = Detection(3, STILL_ACTOR_BOX, 0.5), Detection(9, STILL_ACTOR_BOX, 0.49)
    fingerprint = compute_content_fingerprint(season / VIDEO_NAMES[0])
    entry = format_video_entry(VIDEO_NAMES[0], [actor, weak], [9, 3], 25, fingerprint)
    write_detection_file(season / "md.json", [format_failure_entry(VIDEO_NAMES[2], "truncated"), entry])
    assert (season / "md.json").read_bytes().isascii()

    (season / VIDEO_NAMES[0]).rename(season / "renamed.mp4")
    assert open_file(season / "md.json", season, ["renamed.mp4"]).locate(str(season / "renamed.mp4")).actors == (actor,)
    shutil.copy(season / VIDEO_NAMES[1], season / VIDEO_NAMES[0])
    with pytest.raises(InputError, match="no entry"):
        open_file(season / "md.json", season)
