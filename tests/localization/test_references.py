from pathlib import Path

from bgdebias.data import Clip, ClipTable, Interval
from bgdebias.localization.references import NEIGHBOR_COUNT, ReferenceIndex


def get_neighbors(clips, root, classes=()):
    table = ClipTable(root, list(classes), clips)
    index = ReferenceIndex(table)
    return {clip.path: index.get_neighbors(table.get_video_path(clip)) for clip in clips}


def test_neighbors_share_site_and_camera(tmp_path):
    keys = [("north", "a"), ("north", "a"), ("north", "b"), ("south", "a")]
    clips = [Clip(f"{index}.mp4", site=site, camera=camera) for index, (site, camera) in enumerate(keys)]
    expected = {"0.mp4": [str(tmp_path / "1.mp4")], "1.mp4": [str(tmp_path / "0.mp4")], "2.mp4": [], "3.mp4": []}
    assert get_neighbors(clips, tmp_path) == expected


def test_intervals_of_a_video_are_not_its_neighbors(tmp_path):
    clips = [Clip("a.mp4", interval=Interval(start, start + 1)) for start in range(9)]
    assert get_neighbors(clips, tmp_path) == {"a.mp4": []}


def test_row_order_has_no_effect_and_time_precedes_name(tmp_path):
    clips = [Clip(f"{999 - index}.mp4", time=f"2020-01-01T{index // 60:02}:{index % 60:02}:00") for index in range(200)]
    neighbors = get_neighbors(clips, tmp_path)
    assert neighbors == get_neighbors(clips[::-1], tmp_path)
    assert [Path(path).name for path in neighbors["999.mp4"]] == [clip.path for clip in clips[1 : NEIGHBOR_COUNT + 1]]


def test_class_directories_do_not_group_the_neighbors(tmp_path):
    classes = ["deer", "fox"]
    clips = [Clip(f"{classes[index % 2]}/{index:03}.mp4", labels=(index % 2,)) for index in range(200)]
    neighbors = get_neighbors(clips, tmp_path, classes)["deer/100.mp4"]
    assert sum(Path(path).parent.name == "fox" for path in neighbors) == NEIGHBOR_COUNT // 2


def test_new_card_changes_only_the_last_videos(tmp_path):
    clips = [Clip(f"{index:04}.mp4") for index in range(600)]
    before, after = get_neighbors(clips[:500], tmp_path), get_neighbors(clips, tmp_path)
    assert sum(before[name] != after[name] for name in before) == NEIGHBOR_COUNT // 2
