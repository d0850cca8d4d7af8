"""The manual's links resolve, its reference is complete, and its samples run as written."""

import json
import os
import re
import runpy
import shlex
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from mmaction import registry
from mmengine import Config, Registry
from mmengine.dataset import Compose

import bgdebias
from bgdebias.closed_form import presets
from bgdebias.commands import practice
from bgdebias.commands.demo import _make_segmentation_panels
from bgdebias.config import find_config
from bgdebias.data import read_source
from bgdebias.testing import write_class_directories
from bgdebias_cli import build_parser
from helpers.csv_files import read_csv
from helpers.processes import ForkedProcess
from helpers.support import CONFIGS, ROOT, make_clip, make_ucf_like, read_code_blocks, run_cli, run_python

MANUAL = [*sorted(ROOT.glob("docs/*.md")), ROOT / "benchmarks/README.md"]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *MANUAL]


def get_sample(page, word):
    """Return the page's only Python block that contains `word`."""
    (block,) = [block for block in read_code_blocks(page, "python") if word in block]
    return block


def iter_commands(page):
    """Yield the arguments of each call of `bgdebias`, tools/train.py or tools/test.py on a page."""
    for line in "".join(read_code_blocks(page, "bash")).replace("\\\n", "").splitlines():
        if call := re.search(r"(?:^| )(?:bgdebias(?:_cli)? |python tools/(?=train|test))(\w+)(?:\.py)?([^>&]*)", line):
            yield [call[1], *shlex.split(call[2], comments=True)]


def run_commands(page, only=""):
    selected_commands = [arguments for arguments in iter_commands(page) if re.search(only, shlex.join(arguments))]
    assert selected_commands
    assert [run_cli(*arguments) for arguments in selected_commands] == [0] * len(selected_commands)


@pytest.fixture(autouse=True)
def empty_working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_resolve_and_commands_parse(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE) if anchor else []
        assert target.exists()
        assert anchor in [
            "",
            *(re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings),
        ]
    for arguments in iter_commands(page):
        build_parser().parse_args(arguments[:1] if arguments[0] in ("train", "test") else arguments)
        for config in (word for word in arguments if re.search(r"(cil|fgbg)/\w+\.py", word)):
            find_config(config)
    assert subprocess.run(["bash", "-n"], input="".join(read_code_blocks(page, "bash")).encode()).returncode == 0


def test_reference_and_readme_are_complete():
    reference, readme = (ROOT / "docs/reference.md").read_text(), (ROOT / "README.md").read_text()
    registries = [value for value in vars(registry).values() if isinstance(value, Registry)]
    components = {
        name
        for r in registries
        for name, component in r.module_dict.items()
        if component.__module__.startswith("bgdebias")
    }
    source = "".join(file.read_text() for directory in (ROOT / "bgdebias", CONFIGS) for file in directory.rglob("*.py"))
    names = {
        *components,
        *re.findall(r"BGDEBIAS_\w+", source),
        *re.findall(r"^    (\w+)", build_parser().format_help(), re.M),
    }
    assert len(components) > 50
    assert {name for name in names if f"`{name}" not in reference} == set()
    assert all(f"({page.relative_to(ROOT).as_posix()})" in readme for page in MANUAL)
    assert f"version: {bgdebias.__version__}\n" in (ROOT / "CITATION.cff").read_text()
    assert f"## {bgdebias.__version__}\n" in (ROOT / "CHANGELOG.md").read_text()


def test_code_refers_only_to_existing_pages():
    files = [
        file
        for directory in ("bgdebias", "benchmarks", "configs", "tools")
        for file in (ROOT / directory).rglob("*.py")
    ]
    named = {page for file in files for page in re.findall(r"docs/[\w-]+\.md", file.read_text(encoding="utf-8"))}
    assert named
    assert {page for page in named if not (ROOT / page).exists()} == set()


@pytest.fixture
def tiny_presets(encoder, monkeypatch):
    """Both presets take the tiny encoder."""
    tiny = presets.choose_encoder("small", encoder)
    for name in presets.PRESETS:
        monkeypatch.setitem(presets.PRESETS, name, tiny)


@pytest.fixture
def short_season(monkeypatch):
    monkeypatch.setattr(practice, "SITES", practice.SITES[:3])
    monkeypatch.setattr(practice, "TEST_SITES", practice.TEST_SITES[:2])
    monkeypatch.setattr(practice, "SEASON_LABELS", ("blank", "walk", "hop", "climb"))
    monkeypatch.setattr(practice, "TEST_SITE_LABELS", ("walk", "climb"))


def test_tutorial_runs(tiny_presets, short_season, yapf_formatting, monkeypatch):
    """The true labels replace the tables that a reader saves. test_review_page.py saves one in a browser."""
    first, *others = iter_commands("docs/tutorial.md")
    assert run_cli(*first) == 0
    monkeypatch.chdir("practice")
    label_rows = Path("answers.csv").read_text(encoding="utf-8").splitlines(keepends=True)
    Path("round_1.csv").write_text("".join(label_rows[:-4]), encoding="utf-8")  # without the last site
    Path("round_2.csv").write_text("".join(label_rows), encoding="utf-8")
    for arguments in others:
        assert run_cli(*arguments) == 0

    assert json.loads(Path("evaluation/evaluation.json").read_text())["accuracy"]["percent"] == 100
    expected_bouts = {(row["filepath"], row["label"]) for row in read_csv("answers.csv") if row["label"] != "blank"}
    assert {row["filepath"] for row in read_csv("scan.csv") if row["start"]} == {path for path, _ in expected_bouts}
    bouts = {(row["filepath"], row["label"]) for row in read_csv("behaviour/events.csv")}
    assert bouts >= {(f"../{path}", label) for path, label in expected_bouts}
    page = (ROOT / "docs/tutorial.md").read_text(encoding="utf-8")
    for table in ("scan.csv", "behaviour/events.csv"):
        *shown_columns, last_column = read_csv(table)[0]
        assert last_column == "fingerprint"
        assert f"| {' | '.join(shown_columns)} |" in page


def test_demo_mask_overlaps_actor():
    frame, background, moving, _ = _make_segmentation_panels(seed=0).values()
    animal = np.abs(frame.astype(int) - background).max(axis=2) > 40
    detected = moving.any(axis=2)
    assert (animal & detected).sum() > 0.6 * (animal | detected).sum()


def test_practice_keeps_existing_files(tmp_path, capsys):
    video = make_clip(tmp_path / "season/river/PICT0001.MP4")
    before = video.read_bytes()
    assert run_cli("practice", "--out", tmp_path) == 1
    assert "is not empty" in capsys.readouterr().err
    assert video.read_bytes() == before


@pytest.fixture
def footage(tmp_path):
    write_class_directories(tmp_path / "videos", range(4), ["walk", "blank"])
    write_class_directories(tmp_path / "next_season", range(2), ["climb"], seed=1)
    write_class_directories(tmp_path / "labelled_videos", [20, 21], ["walk", "blank", "climb"], seed=3)
    shutil.copy(next(write_class_directories(tmp_path / "new_videos", [9], ["walk"]).rglob("*.MP4")), "clip.mp4")


def run_script(script):
    os.chdir(script.parent)
    runpy.run_path(str(script), run_name="__main__")


def test_python_api_sample_runs(footage, pretrained_localizer, tmp_path):
    """The sample that exports to ONNX is run by test_predict_and_learn.py."""
    (tmp_path / "sample.py").write_text(get_sample("docs/reference.md", "bgdebias.fit"))
    status, output = ForkedProcess(run_script, tmp_path / "sample.py").wait_for_result()
    assert status is None, output
    assert re.search(r"\['\w+'\] \{'blank': .*\} False None$", output.strip())


def test_function_audit_sample_runs(footage, capsys):
    exec(get_sample("docs/evaluation.md", "by_brightness"), {})
    assert capsys.readouterr().out.splitlines()[-1].startswith("too few to judge")


def test_inferencer_sample_runs(footage, tiny_presets):
    run_commands("docs/training.md", only="prepared")
    exec(get_sample("docs/training.md", "MMAction2Inferencer"), names := {})
    assert sum(names["scores"]) == pytest.approx(1)


def test_video_function_samples_run(tmp_path):
    """The page's configs are run by test_documented_configs.py and debiasing/test_training.py."""
    shutil.copy(next(write_class_directories(tmp_path / "videos", [0], ["walk"]).rglob("*.MP4")), "clip.mp4")
    names = {}
    for word in ("actor_box", "temporal_median", "ActorCrop"):
        exec(get_sample("docs/debiasing.md", word), names)
    assert 0 < names["crop"].size < names["frames"].size
    assert (names["some"] == names["frames"][[0, 8, -1]]).all()
    assert (names["median"] == names["background"]).all()
    assert Compose(names["pipeline"])(dict(filename="clip.mp4", start_index=0))["inputs"].shape == (16, 3, 224, 224)


def test_sample_tables_are_read_as_documented(tmp_path):
    for name in ("north/0001.mp4", "north/0002.mp4", "south/0001.mp4"):
        make_clip(tmp_path / name)
    tables = []
    for block in read_code_blocks("docs/formats.md", "csv"):
        (tmp_path / "labels.csv").write_text(block)
        tables.append(read_source(tmp_path / "labels.csv").table)
    whole, components = tables
    assert whole.classes == ["blank", "feeding", "grooming"]
    assert [len(clip.labels) for clip in whole.clips] == [1, 2, 1]
    assert [tuple(clip.interval) for clip in components.clips] == [(4.5, 7.7), (7.7, 70)]


def test_custom_list_config_sample_builds(tmp_path):
    make_clip(tmp_path / "videos/a.mp4")
    (tmp_path / "lists").mkdir()
    for name, text in dict(train="a.mp4 0\n", test="a.mp4 0\n", classes="walk\n").items():
        (tmp_path / f"lists/{name}.txt").write_text(text)
    (tmp_path / "mine.py").write_text(get_sample("docs/training.md", "VideoListDataset"))
    config = Config.fromfile("mine.py")
    for loader in (config.train_dataloader, config.val_dataloader, config.test_dataloader):
        assert len(registry.DATASETS.build(loader.dataset)) == 1


def test_ucf9_samples_run(tmp_path, monkeypatch):
    make_ucf_like(tmp_path / "data/ucf101", list("ABCDEFGHI"), train=2, test=1)
    (tmp_path / "configs").symlink_to(CONFIGS)
    (script,) = re.findall(r"python (tools/make_ucf9.*)", "".join(read_code_blocks("docs/incremental.md", "bash")))
    run_python(ROOT / script.split()[0], *script.split()[1:])
    run_commands("docs/debiasing.md", only="^preview")
    run_commands("docs/pairs.md", only="r18_latent_ucf9")

    rows = [f"{n}.mp4,,{('feeding', 'travel')[n % 2]},{n // 2},train\n" for n in range(12)]
    (tmp_path / "table.csv").write_text(read_code_blocks("docs/pairs.md", "csv")[0] + "".join(rows))
    run_commands("docs/pairs.md", only="^split")

    monkeypatch.setenv("BGDEBIAS_DATA", "data/ucf101")
    jobs = run_python(
        "-m",
        "bgdebias_cli",
        *next(arguments for arguments in iter_commands("docs/training.md") if "--print" in arguments),
    )
    assert [line.split()[0] for line in jobs.splitlines()] == ["env"] * 6
