"""The audit's inputs: `--boxes`, the lists of the published benchmarks, and the scores of a function."""

import json
import unicodedata
from types import SimpleNamespace

import pytest

from bgdebias.auditing.benchmarks import PublishedBenchmarks
from bgdebias.auditing.clip_loader import ActorBoxes
from bgdebias.auditing.model_adapters import CallableAdapter
from bgdebias.data import Clip
from bgdebias.errors import InputError

BOX = [1, 2, 11, 12]


@pytest.mark.parametrize("key", ["walk\\café.mp4", "./walk/CAFÉ.MP4", unicodedata.normalize("NFD", "café.mp4")])
def test_actor_boxes_match_path_spellings_of_any_platform(tmp_path, key):
    (tmp_path / "boxes.json").write_text(json.dumps({key: [BOX, []]}))
    assert ActorBoxes(tmp_path / "boxes.json").get_boxes(Clip("/data/walk/café.mp4")) == [[BOX], []]


def test_actor_boxes_reject_ambiguous_entries(tmp_path):
    path = tmp_path / "boxes.json"
    path.write_text(json.dumps({"1.mp4": [BOX]}))
    with pytest.raises(InputError, match="one entry for both north"):
        ActorBoxes(path).check_coverage([Clip("north/1.mp4"), Clip("south/1.mp4")])
    path.write_text(f'{{"1.mp4": [{BOX}], "1.mp4": [[]]}}')
    with pytest.raises(InputError, match="twice, with different boxes"):
        ActorBoxes(path)


def read_list(directory, text):
    (directory / "Run/a__0").mkdir(parents=True)
    (directory / "list.txt").write_text(text)
    adapter = SimpleNamespace(is_paired=False, classes=[str(label) for label in range(101)])
    return PublishedBenchmarks(adapter, [(directory / "list.txt", directory, directory)], None).scuba[0].dynamic.clips


def test_benchmark_list_accepts_windows_paths_and_newlines(tmp_path):
    assert [(clip.path, clip.labels) for clip in read_list(tmp_path, "run\\A__0\t32\t7\r\n")] == [("Run/a__0", (7,))]


@pytest.mark.parametrize("text", ["Run/a__0 32", "Run/a__0 32 7 1", "Run/a__0 32 7 good\nRun/a__1 32 7 bad"])
def test_benchmark_list_rejects_wrong_column_count(tmp_path, text):
    with pytest.raises(InputError, match=r"list\.txt:\d: expected"):
        read_list(tmp_path, text)


@pytest.mark.parametrize("scores", [[0.5], [[0.5]], {"walk": 0.5}])
def test_callable_adapter_accepts_scores_of_single_class(scores):
    adapter = CallableAdapter("model", lambda frames: scores, ["walk"])
    assert adapter.compute_valid_scores([dict(inputs=None)]).tolist() == [[0.5]]
