"""Which file each row of a source refers to: the root directory, moved videos, and directories that are skipped."""

import json
import re
import shutil
import stat
from pathlib import Path
from types import SimpleNamespace

import pytest

import bgdebias
from bgdebias import InputError
from bgdebias.data import read_source, read_table
from bgdebias.data.duplicates import compute_content_fingerprint, format_video_path
from bgdebias.data.table_io import write_rows
from bgdebias.data.validation import check_files
from bgdebias.labeling import page
from bgdebias.utils.files import MAX_DIRECTORY_DEPTH
from helpers.annotation_files import (
    make_boris_observation,
    write_black_video,
    write_boris_project,
)
from helpers.support import make_clip

LABELS = {"north/0.mp4": "deer", "south/0.mp4": "fox"}


@pytest.fixture(autouse=True)
def change_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(page, "PREVIEW_HEIGHT_PX", 48)


def write_files(directory, paths=LABELS):
    """Write files of distinct content. Readers decode nothing."""
    for path in paths:
        file = Path(directory, path)
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(str(file))


def write_labels(file, prefix=""):
    write_rows(Path(file), [["filepath", "label"], *([prefix + path, name] for path, name in LABELS.items())])
    return file


def write_fingerprinted_labels(file, directory, format_path=format_video_path):
    videos = {Path(directory, path): name for path, name in LABELS.items()}
    rows = [[format_path(video, file), name, compute_content_fingerprint(video)] for video, name in videos.items()]
    write_rows(Path(file), [["filepath", "label", "fingerprint"], *rows])


def read_labels(source, **options):
    table = read_source(source, **options).table
    paths = [Path(table.get_video_path(clip)).resolve().relative_to(Path.cwd()).as_posix() for clip in table.clips]
    return {path: "|".join(table.get_class_names(clip)) for path, clip in zip(paths, table.clips, strict=True)}


def add_prefix(directory):
    return {f"{directory}/{path}": name for path, name in LABELS.items()}


def read_review_data(source, **options):
    html = bgdebias.review(source, "page.html", overwrite=True, workers=1, **options).read_text(encoding="utf-8")
    return json.loads(re.search(r'type="application/json">(.*?)</script>', html)[1])


@pytest.mark.parametrize("root", ["study/tables", "study/tables/videos", "study/tables/2024/videos", "study"])
def test_root_is_found_and_logged(root, tmp_path, capsys):
    write_files(root)
    assert read_labels(write_labels("study/tables/labels.csv")) == add_prefix(root)
    assert f"paths start from {tmp_path / root}\n" in capsys.readouterr().err


@pytest.mark.parametrize("labelled", [True, False])
@pytest.mark.parametrize("name", ["labels.csv", "list.txt"])
def test_sibling_directory_is_only_suggested(name, labelled):
    write_files("season_1")
    write_labels("season_2/labels.csv")
    Path("season_2/list.txt").write_text("north/0.mp4 0\nsouth/0.mp4 1\n")
    with pytest.raises(InputError, match=r"--root \S*season_1"):
        read_source(f"season_2/{name}", labelled=labelled)
    assert list(read_labels(f"season_2/{name}", root="season_1")) == list(add_prefix("season_1"))


def test_boris_uses_sibling_directory_only_if_named():
    write_black_video(Path("season_1/a.mp4"), 20)
    Path("coding").mkdir()
    events = [("", "walk", 1, 3)]
    with pytest.raises(InputError, match=r"--root \S*season_1"):
        read_source(write_boris_project(Path("coding"), make_boris_observation(events, ["D:/season_2/a.mp4"])))
    assert read_labels(write_boris_project(Path("coding"), make_boris_observation(events, ["D:/season_1/a.mp4"]))) == {
        "season_1/a.mp4": "walk"
    }


@pytest.mark.parametrize("other", ["study/tables/old", "study/tables/old/videos", "study", "study/tables"])
def test_two_fitting_directories_are_rejected(other):
    write_files("study/tables/videos")
    write_files(other, ["north/0.mp4"])
    with pytest.raises(InputError, match=r"Both .* --root"):
        read_source(write_labels("study/tables/labels.csv"))


@pytest.mark.parametrize("labelled", [True, False])
def test_replaced_video_is_rejected(labelled):
    write_files("card")
    write_fingerprinted_labels("labels.csv", "card")
    Path("card").rename("backup")
    write_files("next")
    Path("next").rename("card")
    with pytest.raises(InputError, match=r"labels\.csv:2: .* is not the video"):
        read_source("labels.csv", labelled=labelled)
    with pytest.raises(InputError, match="is not the video"):
        check_files(read_table(Path("labels.csv")))  # as a config's dataset does
    assert read_labels("labels.csv", root="backup") == add_prefix("backup")
    assert read_labels("labels.csv", columns=dict(fingerprint="")) == add_prefix("card")


@pytest.mark.parametrize(
    "format_path", [format_video_path, lambda video, _: video.absolute(), lambda video, _: f"D:\\{video}"]
)
def test_fingerprinted_table_moves_with_its_project(format_path):
    write_files("project/season")
    write_fingerprinted_labels("project/out/labels.csv", "project/season", format_path)
    Path("project").rename("moved")
    assert read_labels("moved/out/labels.csv") == add_prefix("moved/season")


def test_root_finds_renamed_videos_by_content():
    write_files("season")
    write_fingerprinted_labels("labels.csv", "season")
    Path("sorted").mkdir()
    Path("season/north/0.mp4").rename("sorted/b.mp4")
    Path("season/south/0.mp4").rename("sorted/a.mp4")
    assert read_labels("labels.csv", root="sorted") == {"sorted/b.mp4": "deer", "sorted/a.mp4": "fox"}
    write_files("other")
    with pytest.raises(InputError, match="is not the video"):
        read_source("labels.csv", root="other")


@pytest.mark.parametrize("old_root", ["/gone/project/season/", "C:\\Users\\me\\season\\"])
@pytest.mark.parametrize("root", ["moved", "moved/season"])
def test_absolute_paths_without_fingerprints_move_with_root(old_root, root):
    write_files("moved/season", [*LABELS, "north/empty.mp4"])
    rows = [[old_root + path, name, f"{old_root}north/empty.mp4"] for path, name in LABELS.items()]
    write_rows(Path("labels.csv"), [["filepath", "label", "background"], *rows])
    with pytest.raises(InputError, match="--root"):
        read_source("labels.csv")
    assert read_labels("labels.csv", root=root) == add_prefix("moved/season")
    with pytest.raises(InputError, match="is missing"):
        read_source("labels.csv", root="moved/season/north")


def test_root_does_not_replace_an_existing_video_with_another(tmp_path):
    write_files("first")
    write_files("second")
    with pytest.raises(InputError, match="a different video at"):
        read_source(write_labels("labels.csv", f"{tmp_path}/first/"), root="second")


def test_review_table_identifies_its_videos():
    for seed, path in enumerate(LABELS):
        make_clip(Path("card", path), seed=seed)
    rows = [dict(clip["cells"], label=clip["cells"]["site"]) for clip in read_review_data("card")["clips"]]
    write_rows(Path("round.csv"), [list(rows[0]), *(row.values() for row in rows)])
    assert read_labels("round.csv") == {"card/north/0.mp4": "north", "card/south/0.mp4": "south"}
    make_clip(Path("card/north/0.mp4"), seed=9)
    with pytest.raises(InputError, match="is not the video"):
        read_review_data("card", labels="round.csv")


def test_review_names_copies_with_conflicting_labels(capsys):
    for seed, name in enumerate("ab"):
        shutil.copy(make_clip(Path(f"videos/{name}.mp4"), seed=seed), f"videos/{name} copy.mp4")
    rows = [["videos/a.mp4", "deer"], ["videos/a copy.mp4", "fox"], ["videos/b copy.mp4", "boar"]]
    write_rows(Path("labels.csv"), [["filepath", "label"], *rows])
    data = read_review_data("videos", labels="labels.csv")
    assert re.search(r"a\.mp4 \(deer\) and .*a copy\.mp4 \(fox\)", capsys.readouterr().err)
    assert [row["labels"] for row in data["labeledRows"]] == [["boar"]]
    assert [clip["name"][0] for clip in data["clips"]] == ["a"]


def test_review_takes_no_labels_from_events():
    make_clip(Path("a.mp4"))
    Path("events.csv").write_text("filepath,start,end,label,score\na.mp4,0.00,0.30,walk,0.91000\n")
    assert read_review_data("events.csv")["labeledRows"] == []


@pytest.mark.parametrize("header", ["Folder", "Plot"])
def test_directory_column_keeps_equal_names_apart(header):
    write_files(".")
    Path("north/labels.csv").write_text(f"File,{header},Species\n0.mp4,north,deer\n0.mp4,south,fox\n")
    if header == "Plot":
        with pytest.raises(InputError, match="--column folder=Plot"):
            read_source("north/labels.csv")
    assert read_labels("north/labels.csv", columns=dict(folder="Plot") if header == "Plot" else {}) == LABELS


def test_directory_column_beside_full_paths_is_not_joined():
    write_files(".")
    Path("labels.csv").write_text("File,Folder,Species\nnorth/0.mp4,north,deer\nsouth/0.mp4,south,fox\n")
    assert read_labels("labels.csv") == LABELS


def test_missing_suffix_is_inferred_unless_ambiguous():
    write_files("videos")
    Path("labels.csv").write_text("video,label\nnorth/0,deer\nsouth/0,fox\n")
    assert read_labels("labels.csv") == add_prefix("videos")
    write_files("videos", ["north/0.avi"])
    with pytest.raises(InputError, match=r"0\.avi or 0\.mp4.*suffix"):
        read_source("labels.csv")


@pytest.mark.parametrize("name", ["$RECYCLE.BIN", "System Volume Information", "@eaDir", "#recycle", "lost+found"])
def test_system_directories_are_skipped(name):
    write_files("disk", ["deer/a.mp4", "fox/a.mp4", f"{name}/a.mp4", f"fox/{name}/a.mp4"])
    assert read_labels("disk") == {"disk/deer/a.mp4": "deer", "disk/fox/a.mp4": "fox"}
    assert list(read_labels("disk", labelled=False)) == ["disk/deer/a.mp4", "disk/fox/a.mp4"]


@pytest.mark.parametrize("attribute", [stat.FILE_ATTRIBUTE_HIDDEN, stat.FILE_ATTRIBUTE_SYSTEM])
def test_directories_with_windows_attributes_are_skipped(attribute, monkeypatch):
    write_files("disk")
    read_status = Path.stat

    def read_windows_status(path, **options):
        status = read_status(path, **options)
        return SimpleNamespace(st_mode=status.st_mode, st_file_attributes=attribute) if path.name == "south" else status

    monkeypatch.setattr(Path, "stat", read_windows_status)
    assert list(read_labels("disk", labelled=False)) == ["disk/north/0.mp4"]


def test_deep_directories_are_rejected():
    write_files("disk", ["d/" * (MAX_DIRECTORY_DEPTH + 1) + "a.mp4"])
    with pytest.raises(InputError, match=f"limit of {MAX_DIRECTORY_DEPTH} levels"):
        read_source("disk", labelled=False)


@pytest.mark.parametrize("inner", ["PRIVATE/M4ROOT/CLIP", "AVCHD/BDMV/STREAM", "videos", "DCIM/100MEDIA"])
def test_sites_lie_above_card_and_media_directories(inner):
    write_files("deer", [f"{site}/{inner}/a.mp4" for site in ("north", "south")])
    assert [clip.camera for clip in read_source("deer", labelled=False).table.clips] == ["north", "south"]
    assert [clip.camera for clip in read_source(".").table.clips] == ["north", "south"]


@pytest.mark.parametrize(
    "sites, classes",
    [
        (["StationA", "StationB"], ["deer", "fox"]),
        (["N06", "N07"], ["deer", "fox"]),
        (["train/Site 1", "train/Site 2"], ["deer", "fox"]),
        (["north", "south"], ["deer", "blank"]),
    ],
)
def test_sites_above_classes_are_rejected(sites, classes):
    write_files(".", [f"{site}/{name}/a.mp4" for site in sites for name in classes])
    with pytest.raises(InputError, match="looks like a camera's directory"):
        read_source(".")


@pytest.mark.parametrize("root", [None, "study/north"])
def test_site_column_of_directory_names_is_suggested(root):
    write_files("study", ["north/0.mp4", "north/1.mp4", "south/1.mp4"])
    Path("study/labels.csv").write_text("file,site,label\n0.mp4,north,deer\n1.mp4,south,fox\n")
    with pytest.raises(InputError, match="--column folder=site --column site=site"):
        read_source("study/labels.csv", root=root)
    actual = read_labels("study/labels.csv", columns={"folder": "site", "site": "site"})
    assert actual == {"study/north/0.mp4": "deer", "study/south/1.mp4": "fox"}


def test_selected_videos_may_lie_beside_site_directories():
    write_files("study", ["selected/0.mp4", "selected/1.mp4", "north/0.mp4", "south/1.mp4"])
    Path("study/selected/labels.csv").write_text("file,site,label\n0.mp4,north,deer\n1.mp4,south,fox\n")
    assert read_labels("study/selected/labels.csv") == {"study/selected/0.mp4": "deer", "study/selected/1.mp4": "fox"}


def test_path_column_of_directories_is_rejected():
    write_files("study")
    Path("study/labels.csv").write_text("path,filename,label\nnorth,0.mp4,deer\nsouth,0.mp4,fox\n")
    with pytest.raises(InputError, match="--column folder=path --column foreground=filename"):
        read_source("study/labels.csv")
    assert read_labels("study/labels.csv", columns={"folder": "path", "foreground": "filename"}) == add_prefix("study")


def test_directory_column_outside_the_paths_can_be_ignored():
    write_files("study", ["0.mp4", "1.mp4"])
    Path("study/labels.csv").write_text("file,folder,label\n0.mp4,card1,deer\n1.mp4,card2,fox\n")
    with pytest.raises(InputError, match="--column folder=\n"):
        read_source("study/labels.csv")
    assert read_labels("study/labels.csv", columns={"folder": ""}) == {"study/0.mp4": "deer", "study/1.mp4": "fox"}


@pytest.mark.parametrize("names", [("100MEDIA", "101MEDIA"), ("2024-05-01", "2024-05-02"), ("May", "June")])
def test_date_and_card_directories_are_no_classes(names):
    write_files("study", [f"{name}/0.mp4" for name in names])
    with pytest.raises(InputError, match="--format folders"):
        read_source("study")
    assert read_source("study", format="folders").table.classes == sorted(names)


def test_directories_below_dcim_do_not_hide_the_sites():
    write_files("study", ["north/DCIM/Camera01/0.mp4", "south/DCIM/Camera01/0.mp4"])
    assert [clip.camera for clip in read_source("study", labelled=False).table.clips] == ["north", "south"]
