"""The static-bias benchmarks SCUBA, SCUFO and ConflFG (Li, Liu, Zhang and Li, ICCV 2023), in their published layout.

A list file has rows `DIRECTORY FRAME_COUNT LABEL`, whose labels are indices into the model's classes.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from torch.utils.data import StackDataset

from ..data import Clip, ClipTable, LabeledVideoDataset
from ..data.readers.annotation_lists import read_labeled_lines
from ..data.readers.file_discovery import resolve_path_spellings
from ..data.validation import check_files, check_labels
from ..errors import InputError
from ..evaluation.confidence_intervals import Estimate, estimate_proportion
from ..localization import ActorLocalizer
from ..utils.files import StrPath
from ..utils.journal import Journal
from .clip_selection import subsample_clips
from .model_adapters import ModelAdapter
from .probes import get_clip_state, iter_predicted_labels


class TablePair(NamedTuple):
    """Two tables with aligned rows: SCUBA and SCUFO, or the labels of ConflFG's moving and motionless actors."""

    dynamic: ClipTable
    static: ClipTable


class PublishedBenchmarks:
    """Evaluates a model on the benchmarks. The lists are validated on construction, before any slow work.

    Args:
        scuba: For each kind of background: the list file, the frame directory of SCUBA, and that of SCUFO.
        conflfg: The list `dynamic_testlist01.txt`, which has `static_testlist01.txt` beside it, and the frame
            directory.
    """

    def __init__(
        self, adapter: ModelAdapter, scuba: Sequence[Sequence[StrPath]], conflfg: Sequence[StrPath] | None
    ) -> None:
        if adapter.is_paired and (scuba or conflfg):
            raise InputError("This model needs each clip's background, and the published benchmarks have none.")
        self.adapter = adapter
        self.scuba = [self._read_scuba(entry) for entry in scuba]
        self.conflfg = self._read_conflfg(Path(conflfg[0]), conflfg[1]) if conflfg else None

    def compute_metrics(
        self, limit: int, seed: int, journal: Journal, model_key: object
    ) -> dict[str, Estimate | None] | None:
        """Compute the accuracies on at most `limit` rows of each list, pooled over the kinds of background.

        Args:
            journal: Stores the predictions for a resumed audit, under keys that include `model_key`.

        Returns:
            The value of `published` in `audit.json`. None if no benchmark was given.
        """
        if not (self.scuba or self.conflfg):
            return None
        clips, scuba_labels, scufo_labels = [], [], []
        for dynamic, static in self.scuba:
            rows = list(subsample_clips(dict(enumerate(dynamic.clips)), limit, seed))
            clips += [dynamic.clips[row] for row in rows]
            scuba_labels += self._predict_rows(dynamic, rows, "SCUBA", journal, model_key)
            scufo_labels += self._predict_rows(static, rows, "SCUFO", journal, model_key)
        scuba_correct, scufo_correct = _get_correct_mask(scuba_labels, clips), _get_correct_mask(scufo_labels, clips)
        metrics = dict(
            scuba=_estimate_accuracy(scuba_correct, clips),
            scufo=_estimate_accuracy(scufo_correct, clips),
            contrasted_accuracy=_estimate_accuracy(scuba_correct & ~scufo_correct, clips),
            conflfg=None,
            conflfg_still=None,
        )
        if self.conflfg:
            dynamic, static = self.conflfg
            rows = list(subsample_clips(dict(enumerate(dynamic.clips)), limit, seed))
            labels = self._predict_rows(dynamic, rows, "ConflFG", journal, model_key)
            for key, table in (("conflfg", dynamic), ("conflfg_still", static)):
                clips = [table.clips[row] for row in rows]
                metrics[key] = _estimate_accuracy(_get_correct_mask(labels, clips), clips)
        return metrics

    def _read_scuba(self, entry: Sequence[StrPath]) -> TablePair:
        if isinstance(entry, str | Path) or len(entry) != 3:
            raise InputError(f"Each entry of `scuba` is (list file, SCUBA directory, SCUFO directory), got {entry!r}")
        list_path, scuba_directory, scufo_directory = entry
        return TablePair(self._read_table(list_path, scuba_directory), self._read_table(list_path, scufo_directory))

    def _read_conflfg(self, dynamic_path: Path, frame_directory: StrPath) -> TablePair:
        if "dynamic" not in dynamic_path.name:
            raise InputError(
                f"--conflfg takes the list of the moving actors, dynamic_testlist01.txt, got {dynamic_path}"
            )
        static_path = dynamic_path.with_name(dynamic_path.name.replace("dynamic", "static"))
        dynamic, static = (self._read_table(path, frame_directory) for path in (dynamic_path, static_path))
        if [clip.path for clip in dynamic.clips] != [clip.path for clip in static.clips]:
            raise InputError(f"{dynamic_path} and {static_path.name} must list the same directories in the same order.")
        return TablePair(dynamic, static)

    def _read_table(self, list_path: StrPath, frame_directory: StrPath) -> ClipTable:
        lines = read_labeled_lines(Path(list_path))
        for line in lines:  # In a row without a label, the frame count would be mistaken for one.
            if len(line.numbers) != (1 if line.has_file_suffix else 2):
                row = line.path + line.number_text
                raise InputError(f"{line.origin}: expected DIRECTORY FRAME_COUNT LABEL, got {row!r}.")
        clips = [Clip(line.path, (line.numbers[-1],), origin=line.origin) for line in lines]
        table = resolve_path_spellings(ClipTable(Path(frame_directory), self.adapter.classes, clips))
        check_labels(table)
        check_files(table)
        return table

    def _predict_rows(
        self, table: ClipTable, rows: Sequence[int], description: str, journal: Journal, model_key: object
    ) -> list[int]:
        videos = LabeledVideoDataset(table, self.adapter.pipeline, multi_class=True, test_mode=True)
        # Each video has a scene of its own, so none is a reference for another.
        videos.localizer = ActorLocalizer(table.replace_clips([]), self.adapter.localizer_encoder)
        clips = table.make_paths_absolute().clips
        clip_states = {row: get_clip_state(clips[row]) for row in rows}
        predictions = journal.run_resumable(
            rows,
            partial(iter_predicted_labels, self.adapter, StackDataset(clip=videos)),
            get_key=clip_states.__getitem__,
            version=model_key,
            description=description,
        )
        return [labels["clip"] for labels in predictions]


def _get_correct_mask(labels: Sequence[int], clips: Sequence[Clip]) -> np.ndarray:
    return np.array([label in clip.labels for label, clip in zip(labels, clips, strict=True)], bool)


def _estimate_accuracy(is_correct: np.ndarray, clips: Sequence[Clip]) -> Estimate | None:
    # The directories `VIDEO__0`, `VIDEO__1` and so on show the same actor, and therefore form one cluster.
    return estimate_proportion(is_correct, [Path(clip.path).name.rsplit("__", 1)[0] for clip in clips])
