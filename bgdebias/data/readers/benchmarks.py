"""Readers for the action recognition benchmarks UCF-101, HMDB-51 and Something-Something v2, as downloaded."""

import re
from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import ClassVar

from ...errors import InputError
from ...utils.files import read_lines
from ...utils.portability import get_relative_path
from ..clips import Clip, ClipTable, get_source_video_name
from ..names import normalize_path
from ..validation import check_classes, find_split_overlap
from .annotation_lists import check_unique_paths, read_single_label_list
from .base import Reader, Source, SourceOptions, read_json
from .file_discovery import find_root_directory, iter_matching_files

UCF101_CLASS_LINE = re.compile(r"(?P<number>[0-9]+)[\s,;]+(?P<name>.+)")
UCF101_VIDEO_LINE = re.compile(r"(?P<path>(?P<class_name>[^/]+)/.+?)([\s,;]+(?P<number>[0-9]+))?")
HMDB51_SPLITS = {0: "unused", 1: "train", 2: "test"}  # By the number at the end of a line.


class Benchmark(ABC):
    """Base class for a public dataset with official splits.

    Args:
        root: A directory that contains the videos and the split lists, up to two levels below it.
        fold: The number of the official split, from 1.

    Attributes:
        name: The value of `--format`.
        title: The name in messages.
        marker_pattern: A glob pattern for an annotation file that identifies the dataset.
        layout_help: Where to download the dataset, and its directory layout, for error messages.
    """

    name: ClassVar[str]
    title: ClassVar[str]
    marker_pattern: ClassVar[str]
    layout_help: ClassVar[str]

    def __init__(self, root: Path, fold: int = 1) -> None:
        self.root, self.fold = root, fold
        marker_file = self.find_marker(root)
        if marker_file is None:
            raise self.make_missing_error(self.marker_pattern)
        self.marker_file, self.list_directory = marker_file, marker_file.parent

    @classmethod
    def find_marker(cls, root: Path) -> Path | None:
        """Find the annotation file that identifies the dataset below `root`."""
        return next(iter_matching_files(root, cls.marker_pattern), None)

    @classmethod
    def is_present(cls, root: Path) -> bool:
        """Check whether `root` contains the dataset's annotations."""
        return root.is_dir() and cls.find_marker(root) is not None

    @abstractmethod
    def read_classes(self) -> list[str]:
        """Read the class names, in label order."""
        ...

    @abstractmethod
    def read_clips(self, split: str, classes: list[str]) -> Iterator[Clip]:
        """Yield the clips of `split`, "train" or "test", with labels that index `classes`."""
        ...

    def read_split(self, split: str) -> ClipTable:
        """Read "train" or "test". The source video that a clip was cut from serves as its camera."""
        if split not in ("train", "test"):
            raise InputError(f"split must be 'train' or 'test', got {split!r}")
        classes = check_classes(self.read_classes(), self.marker_file)
        clips = [
            clip._replace(split=split, camera=get_source_video_name(clip.path))
            for clip in self.read_clips(split, classes)
        ]
        if not clips:
            raise InputError(f"{self.list_directory}: the lists name no {split} videos.")
        check_unique_paths(clips)
        directory = find_root_directory(self.root, [clip.path for clip in clips])
        if directory is None:
            raise self.make_missing_error(f"videos such as {clips[0].path}")
        return ClipTable(directory, classes, clips, is_official=True)

    def read_all_splits(self) -> ClipTable:
        """Read both splits into one table, and raise `InputError` if a video is in both."""
        train, test = self.read_split("train"), self.read_split("test")
        if test.root_directory != train.root_directory:
            relative_directory = get_relative_path(test.root_directory, train.root_directory)
            test = test.replace_clips(
                clip._replace(path=(relative_directory / clip.path).as_posix()) for clip in test.clips
            )
        table = train.replace_clips(train.clips + test.clips)
        if overlap := find_split_overlap(table, lambda clip: clip.path):
            raise InputError(f"{overlap[0].origin}: this test video is, at {overlap[1].origin}, a training video.")
        return table

    def make_missing_error(self, missing: str) -> InputError:
        return InputError(
            f"{self.title} is not in {self.root.absolute()}: found no {missing}.\n{self.layout_help}\n"
            "Unpack it in that directory, or set BGDEBIAS_DATA to the directory that holds it."
        )

    @classmethod
    def make_reader(cls) -> Reader:
        """Make the `Reader` of this dataset. Its detection rejects a directory that also contains another benchmark."""

        def detect_benchmark(options: SourceOptions) -> bool:
            if not cls.is_present(options.source):
                return False
            for other in Benchmark.__subclasses__():
                if other is not cls and other.is_present(options.source):
                    raise InputError(
                        f"{options.source} holds {cls.title} and {other.title}. Name the directory of one of them, or "
                        f"add --format {cls.name}."
                    )
            return True

        return Reader(
            cls.name, cls.title, detect_benchmark, lambda options: Source(cls(options.source).read_all_splits())
        )


class UCF101(Benchmark):
    """UCF-101 (Soomro, Zamir and Shah, 2012)."""

    name = "ucf101"
    title = "UCF-101"
    marker_pattern = "classInd.txt"
    layout_help = (
        "Get the videos and the recognition splits from https://www.crcv.ucf.edu/data/UCF101.php. They unpack to\n"
        "  UCF-101/Archery/v_Archery_g01_c01.avi\n  ucfTrainTestlist/classInd.txt"
    )

    @classmethod
    def is_present(cls, root: Path) -> bool:
        """Require the video lists next to `classInd.txt`, since users copy that file for their own datasets."""
        return any(any(file.parent.glob("*list0[1-3].txt")) for file in iter_matching_files(root, cls.marker_pattern))

    def read_classes(self) -> list[str]:
        """Read the class names in the order of their numbers, which is not that of `sorted`."""
        names = {}
        for line, origin in read_lines(self.marker_file):
            match = UCF101_CLASS_LINE.fullmatch(line)
            if match is None or int(match["number"]) in names:
                raise InputError(f"{origin}: expected a new class number and a name, got {line!r}.")
            names[int(match["number"])] = match["name"]
        if sorted(names) != list(range(1, len(names) + 1)):
            raise InputError(
                f"{self.marker_file}: the class numbers must run from 1 without a gap, got {len(names)} numbers from "
                f"{min(names)} to {max(names)}."
            )
        return [names[number] for number in sorted(names)]

    def read_clips(self, split: str, classes: list[str]) -> Iterator[Clip]:
        """Take each label from the video's directory, because the test list has no labels."""
        labels = {name: label for label, name in enumerate(classes)}
        for line, origin in read_lines(self.list_directory / f"{split}list{self.fold:02}.txt"):
            match = UCF101_VIDEO_LINE.fullmatch(normalize_path(line))
            if match is None or match["class_name"] not in labels:
                raise InputError(
                    f"{origin}: expected Class/video.avi with a class of {self.marker_pattern}, got {line!r}."
                )
            label = labels[match["class_name"]]
            if match["number"] and int(match["number"]) != label + 1:
                raise InputError(
                    f"{origin}: the label is {match['number']}, but {self.marker_pattern} gives "
                    f"{match['class_name']} {label + 1}."
                )
            yield Clip(match["path"], (label,), origin=origin)


class HMDB51(Benchmark):
    """HMDB-51 (Kuehne et al., 2011)."""

    name = "hmdb51"
    title = "HMDB-51"
    marker_pattern = "*_test_split[123].txt"
    layout_help = (
        "Get the videos and the three splits from\n"
        "https://serre-lab.clps.brown.edu/resource/hmdb-a-large-human-motion-database/. Unpack each class too:\n"
        "  hmdb51_org/brush_hair/*.avi\n  testTrainMulti_7030_splits/brush_hair_test_split1.txt"
    )

    def read_classes(self) -> list[str]:
        suffix = f"_test_split{self.fold}.txt"
        return sorted(file.name.removesuffix(suffix) for file in self.list_directory.glob(f"[!.]*{suffix}"))

    def read_clips(self, split: str, classes: list[str]) -> Iterator[Clip]:
        for label, name in enumerate(classes):
            for line in read_single_label_list(self.list_directory / f"{name}_test_split{self.fold}.txt"):
                if line.label not in HMDB51_SPLITS:
                    raise InputError(f"{line.origin}: expected 1 (train), 2 (test) or 0 (unused), got {line.label}.")
                if HMDB51_SPLITS[line.label] == split:
                    yield Clip(f"{name}/{line.path}", (label,), origin=line.origin)


class SSv2(Benchmark):
    """Something-Something v2 (Goyal et al., 2017). Its validation set serves as the test split."""

    name = "ssv2"
    title = "Something-Something v2"
    marker_pattern = "*labels.json"
    layout_help = (
        "Get the videos and the labels from\n"
        "https://www.qualcomm.com/developer/software/something-something-v-2-dataset. They unpack to\n"
        "  20bn-something-something-v2/1.webm\n  labels/labels.json, train.json and validation.json"
    )

    @classmethod
    def find_marker(cls, root: Path) -> Path | None:
        """Require the video lists next to `labels.json`, since many projects have a file of that name."""
        for file in iter_matching_files(root, cls.marker_pattern):
            if _get_ssv2_list_path(file, "train").is_file() or _get_ssv2_list_path(file, "validation").is_file():
                return file
        return None

    def read_classes(self) -> list[str]:
        ids = read_json(self.marker_file)
        names = {str(class_id): name for name, class_id in ids.items()} if isinstance(ids, dict) else {}
        if not names or set(names) != {str(class_id) for class_id in range(len(ids))}:
            raise InputError(
                f"{self.marker_file}: expected a map from each class name to its id, with ids from 0 and no gap."
            )
        return [names[str(class_id)] for class_id in range(len(ids))]

    def read_clips(self, split: str, classes: list[str]) -> Iterator[Clip]:
        labels = {name: label for label, name in enumerate(classes)}
        file = _get_ssv2_list_path(self.marker_file, "train" if split == "train" else "validation")
        for entry_number, entry in enumerate(read_json(file), 1):
            origin = f"{file}, entry {entry_number}"
            if not isinstance(entry, dict) or "id" not in entry or "template" not in entry:
                raise InputError(f"{origin}: expected an `id` and a `template`, got {entry!r}.")
            name = str(entry["template"]).replace("[", "").replace("]", "")
            if name not in labels:
                raise InputError(f"{origin}: the labels file has no class {name!r}.")
            yield Clip(f"{entry['id']}.webm", (labels[name],), origin=origin)


def _get_ssv2_list_path(labels_file: Path, name: str) -> Path:
    """Return the path of the list `name` next to `labels_file`. Older downloads prefix every file name."""
    return labels_file.with_name(labels_file.name.removesuffix("labels.json") + f"{name}.json")
