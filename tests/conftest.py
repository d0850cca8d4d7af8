"""Datasets and finished runs that many tests share. No test may modify them."""

import pytest

import bgdebias
from bgdebias.testing import write_class_directories
from helpers.review import review_model, review_videos, small_previews  # noqa: F401
from helpers.runs import make_small_runs
from helpers.support import make_tiny_config, make_tiny_encoder, make_ucf_like, run_training
from helpers.tiny_encoders import standard_model, two_encoders, video_encoder  # noqa: F401


@pytest.fixture(scope="session")
def tiny_data(tmp_path_factory):
    """Four classes in UCF-101's layout, each with five training clips and two test clips, or three for the first."""
    return make_ucf_like(tmp_path_factory.mktemp("tiny data"), ["Jump", "Run", "Sit", "Wave"], train=5, test=2)


@pytest.fixture(scope="session")
def tiny_config(tiny_data, tmp_path_factory):
    """Three tasks, in five stages of two epochs."""
    return make_tiny_config(tmp_path_factory.mktemp("config") / "tiny.py", tiny_data)


@pytest.fixture(scope="session")
def finished_run(environment, tiny_config, tmp_path_factory):
    """The work directory of an uninterrupted run of `tiny_config`, with all its checkpoints."""
    directory = tmp_path_factory.mktemp("finished")
    run_training(tiny_config, directory, options=["default_hooks.checkpoint.max_keep_ckpts=-1"])
    return directory


@pytest.fixture(scope="session")
def encoder(tmp_path_factory):
    return str(make_tiny_encoder(tmp_path_factory.mktemp("tiny")))


@pytest.fixture(scope="session")
def custom_dataset(environment, encoder, tmp_path_factory):
    """A directory with `videos` of three classes at ten cameras, `prepared`, and the run `prepared/classifier`."""
    directory = tmp_path_factory.mktemp("own videos")
    write_class_directories(directory / "videos", range(10), ["walk", "climb", "blank"])
    run_training(
        bgdebias.prepare(directory / "videos", directory / "prepared", encoder=encoder),
        directory / "prepared/classifier",
    )
    return directory


@pytest.fixture
def model(custom_dataset):
    return custom_dataset / "prepared/classifier/task_0.pth"


@pytest.fixture(scope="session")
def small_runs(environment, tiny_config, tmp_path_factory):
    """A `SmallRun` of each kind."""
    return make_small_runs(tiny_config, tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def plain_runs(small_runs, tmp_path_factory):
    """The work directory of an uninterrupted run of each of `small_runs`."""
    return {kind: run.train(tmp_path_factory.mktemp(kind)) for kind, run in small_runs.items()}
