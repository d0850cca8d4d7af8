"""The fixtures that the tests of `review` and of its page share. `conftest.py` imports them."""

import numpy as np
import pytest

import bgdebias
from bgdebias.data.table_io import write_rows
from bgdebias.labeling import page
from bgdebias.testing import paint_scene, write_clip

# The true class of each clip at one site.
SITE_CLASSES = ("walk", "climb", "walk", "climb", "blank")


def write_label_table(file, labels):
    write_rows(file, [("filepath", "label", "site"), *((path, name, path.split("/")[-2]) for path, name in labels)])
    return file


@pytest.fixture(scope="session")
def review_videos(environment, tmp_path_factory):
    """A directory with five clips at each of four sites, and the true class of each clip by path. Read-only."""
    directory, rng, true_labels = tmp_path_factory.mktemp("review_videos"), np.random.default_rng(0), {}
    for site in range(4):
        for index, class_name in enumerate(SITE_CLASSES):
            path = directory / f"site {site}/{index}.mp4"
            write_clip(path, paint_scene(site), [class_name], rng)
            true_labels[path.as_posix()] = class_name
    return directory, true_labels


@pytest.fixture(scope="session")
def review_model(review_videos, encoder, tmp_path_factory):
    """The path of a model fitted on the first three sites, and its `(path, class)` labels. The first label is wrong."""
    directory, labels = tmp_path_factory.mktemp("review_model"), list(review_videos[1].items())[:15]
    labels[0] = labels[0][0], "climb"
    bgdebias.fit(write_label_table(directory / "labels.csv", labels), directory / "model.pth", encoder=encoder)
    return directory / "model.pth", labels


@pytest.fixture
def small_previews(monkeypatch):
    monkeypatch.setattr(page, "PREVIEW_HEIGHT_PX", 48)
