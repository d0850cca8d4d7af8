"""The page of `review`, operated by keyboard in Chromium."""

import csv

import numpy as np
import pytest

import bgdebias
from bgdebias.data import read_source
from bgdebias.data.table_io import FORMULA_PREFIXES, write_rows
from bgdebias.testing import paint_scene, write_clip
from helpers.browser import Browser, requires_chromium
from helpers.review import write_label_table

pytestmark = [requires_chromium, pytest.mark.usefixtures("small_previews")]

MARKUP_NAME = """=a&<img src=x onerror="document.title='run'">, {{b}};"""


@pytest.fixture(scope="module")
def browser(tmp_path_factory):
    with Browser(tmp_path_factory.mktemp("browser")) as module_browser:
        yield module_browser


def open_review_page(browser, source, page_path, **options):
    """Run `review`, open its page, and return the paths of the page's clips."""
    browser.open_file(bgdebias.review(source, page_path, overwrite=True, **options))
    return browser.page.evaluate("page.clips.map((clip) => clip.cells.filepath)")


def add_classes(browser, *names):
    for name in names:
        browser.press_keys("+")
        browser.page.keyboard.insert_text(name)
        browser.press_keys("Enter")


def download_labels(browser):
    """Save the page's table, and return the class names of each of its clips."""
    table_path = browser.download_file("Control+s")
    assert table_path.name == "page.csv"
    table = read_source(table_path).table
    return {clip.name: sorted(table.get_class_names(clip)) for clip in table.clips}


def test_page_labels_survive_reload_and_restart_and_train_a_model(browser, review_videos, encoder, tmp_path):
    directory, true_labels = review_videos
    paths = open_review_page(browser, directory, tmp_path / "page.html", clips=12)
    browser.wait_until("document.querySelector('video').currentTime > 0")
    add_classes(browser, "walk", "climb", "WALK")
    assert browser.get_text("#classes") == "bblank0wwalk0cclimb0"
    browser.press_keys("b", "Backspace", true_labels[paths[0]][0])  # undone
    browser.press_keys("+", "Control+z", "Escape")  # Within the class form, this undoes no label.
    browser.press_keys("b", "ArrowLeft", true_labels[paths[1]][0])  # corrected
    browser.press_keys(" ", "b", "Backspace", " ")  # The third and the fourth are skipped.
    browser.open_file(tmp_path / "page.html")
    assert browser.get_text("#progress") == "4 of 12 clips done"
    browser.press_keys(*(true_labels[path][0] for path in paths[4:6]))

    browser.restart_chromium()
    browser.open_file(tmp_path / "page.html")
    browser.press_keys(*(true_labels[path][0] for path in paths[6:]))
    assert browser.get_text("#unsaved") == "10 clips labelled in all, 10 not saved yet"
    expected = {path: [true_labels[path]] for path in paths[:2] + paths[4:]}
    assert download_labels(browser) == expected
    assert browser.get_text("#unsaved") == "10 clips labelled in all"
    model = bgdebias.fit(browser.download_directory / "page.csv", tmp_path / "model.pth", encoder=encoder)
    assert {path: model.record.labels[model.record.resolve_fingerprint(path, None)] for path in expected} == expected


def test_page_saves_predictions_only_once_confirmed(browser, review_videos, review_model, tmp_path):
    (directory, true_labels), (model, labels) = review_videos, review_model
    flagged, *unlabeled = open_review_page(browser, directory, tmp_path / "page.html", model=model)
    expected = {path: [name] for path, name in labels}
    assert browser.get_text("#status").startswith("You said climb, but the model would say walk.")
    browser.page.keyboard.down("Enter")
    browser.page.keyboard.down("Enter")  # An auto-repeat, which must not confirm the next clip.
    browser.page.keyboard.up("Enter")
    browser.press_keys("ArrowRight", " ")
    assert download_labels(browser) == expected

    browser.press_keys("Enter", "Shift+B", "Shift+C", "Shift+W", "Shift+B", *4 * ["ArrowUp"], "w")
    expected |= {flagged: ["walk"], unlabeled[2]: [true_labels[unlabeled[2]]], unlabeled[3]: ["climb", "walk"]}
    assert download_labels(browser) == expected
    record = bgdebias.learn(model, browser.download_directory / "page.csv", tmp_path / "next.pth").record
    assert {path: sorted(record.labels[record.resolve_fingerprint(path, None)]) for path in expected} == expected
    assert len(record.labels) == 17


def test_page_keeps_annotations_when_regenerated(browser, review_videos, tmp_path):
    directory, page_path = review_videos[0], tmp_path / "page.html"
    first, second, _ = open_review_page(browser, directory / "site 0", page_path, clips=3)
    add_classes(browser, "fox")
    browser.press_keys("f", "f")

    for source, other in ((directory / "site 0", tmp_path / "other/page.html"), (directory / "site 1", page_path)):
        open_review_page(browser, source, other, clips=3)
        assert (browser.get_text("#unsaved"), browser.get_text("#classes")) == ("0 clips labelled in all", "bblank0")

    assert second not in open_review_page(browser, directory, page_path, clips=1)
    assert download_labels(browser) == {first: ["fox"], second: ["fox"]}

    open_review_page(browser, directory / "site 0", page_path, clips=3)
    browser.press_keys("ArrowLeft", "b")  # Relabel the second clip after saving.
    edited_table = write_label_table(tmp_path / "edited.csv", [(first, "deer"), (second, "fox")])
    open_review_page(browser, directory, page_path, clips=1, labels=edited_table)
    assert download_labels(browser) == {first: ["deer"], second: ["blank"]}


def test_page_escapes_markup_and_formulas_in_names(browser, tmp_path):
    rng = np.random.default_rng(0)
    for site in (MARKUP_NAME, "@north"):
        for name in (MARKUP_NAME, "-2", "é"):
            write_clip(tmp_path / "videos" / site / f"{name}.mp4", paint_scene(0), ["walk"], rng)
    paths = open_review_page(browser, tmp_path / "videos", tmp_path / f"{MARKUP_NAME[:6]}.html")
    browser.page.evaluate("page.tableName = 'page.csv'")  # Chromium would sanitize the original name.
    names = [MARKUP_NAME, "</script><!--", "+1", "Deer, roe", "007"]
    add_classes(browser, *names)
    browser.press_keys(
        *browser.page.evaluate("[...document.querySelectorAll('#classes kbd')].slice(1).map((key) => key.textContent)")
    )
    assert download_labels(browser) == {path: [name] for path, name in zip(paths, names, strict=False)}
    table = browser.download_directory / "page.csv"
    assert {clip.site for clip in read_source(table).table.clips} == {MARKUP_NAME, "@north"}
    with table.open(encoding="utf-8-sig", newline="") as file:
        assert not any(cell.startswith(FORMULA_PREFIXES) for row in csv.reader(file) for cell in row)

    open_review_page(browser, table, tmp_path / "page.html")
    assert all(name in browser.get_text("#classes") for name in names)
    assert f"{MARKUP_NAME}.mp4" in browser.get_text("#clips")
    assert browser.page.evaluate("[document.title, document.images.length]") == ["page: label clips", 5]


@pytest.mark.parametrize("name", ["a|b", "NA", "[1]", "'=x", "blank, 2"])
def test_page_exports_ambiguous_class_name_as_own_column(browser, review_videos, name, tmp_path):
    first, second = open_review_page(browser, review_videos[0], tmp_path / "page.html", clips=2)
    add_classes(browser, name)
    browser.press_keys(browser.get_text("#classes button:last-child kbd"), "b")
    assert download_labels(browser) == {first: [name], second: ["blank"]}


def test_page_keeps_empty_label_sets_and_unused_classes(browser, review_videos, tmp_path):
    one, two = list(review_videos[1])[:2]
    write_rows(tmp_path / "flags.csv", [("filepath", "label:fox", "label:deer"), (one, 0, 0), (two, 1, 1)])
    paths = open_review_page(browser, tmp_path / "flags.csv", tmp_path / "page.html")
    assert download_labels(browser) == {one: [], two: ["deer", "fox"]}
    browser.press_keys(*paths.index(two) * ["ArrowRight"], "Shift+F")
    assert download_labels(browser) == {one: [], two: ["deer"]}
    assert "fox" in read_source(browser.download_directory / "page.csv").table.classes


def test_page_counts_undo_after_saving_as_unsaved(browser, review_videos, tmp_path):
    first, _, _ = open_review_page(browser, review_videos[0], tmp_path / "page.html", clips=3)
    browser.press_keys("b", "b", "b")
    assert len(download_labels(browser)) == 3
    browser.press_keys("Backspace", "ArrowLeft", "Shift+B")
    browser.open_file(tmp_path / "page.html")
    assert browser.get_text("#unsaved") == "1 clip labelled in all, 2 not saved yet"
    assert browser.get_text("#progress") == "2 of 3 clips done"
    browser.press_keys("b")
    assert browser.get_text("#unsaved") == "2 clips labelled in all, 1 not saved yet"
    browser.press_keys("Backspace")
    assert download_labels(browser) == {first: ["blank"]}
    assert browser.get_text("#unsaved") == "1 clip labelled in all"


@pytest.mark.parametrize(("other", "expected_labels"), [("deer|fox", []), ("deer", ["fox"])])
def test_page_removes_last_label_only_in_multi_label_mode(browser, review_videos, other, expected_labels, tmp_path):
    one, two = list(review_videos[1])[:2]
    paths = open_review_page(
        browser, write_label_table(tmp_path / "labels.csv", [(one, "fox"), (two, other)]), tmp_path / "page.html"
    )
    browser.press_keys(*paths.index(one) * ["ArrowRight"], "Shift+F")
    assert ("keeps one label" in browser.get_text("#message")) == bool(expected_labels)
    assert download_labels(browser)[one] == expected_labels
