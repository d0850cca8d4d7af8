"""Hashes of the training data that checkpoints store, and the train/test leakage check that uses them.

A record contains no file name and no site name, which may reveal a camera's coordinates. Users keep these hashes in
checkpoints and results, so no hash function may change its output. Each therefore lists the fields that it hashes,
and never hashes a whole `Clip`.
"""

import hashlib
import logging
import os
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from ..errors import InputError
from ..utils.files import StrPath, hash_value
from ..video.fingerprint import compute_fingerprint, get_file_state, hash_sampled_bytes
from ..video.images import list_frame_files
from ..video.reader import sample_uniform_indices
from .clips import Clip, ClipTable, Interval
from .names import normalize_site_name, normalize_site_name_format_2

logger = logging.getLogger(__name__)

# The site ID of a clip without a site. `hash_to_int` never returns it.
UNKNOWN_SITE_ID = 0
# `_hash_content` reads this many evenly spaced chunks of a video.
CONTENT_CHUNK_COUNT = 8
CONTENT_CHUNK_BYTES = 4096


@dataclass
class TrainingRecord:
    """The clips and sites that a model was trained on.

    Attributes:
        labels: The class names of each clip, by its fingerprint.
        fingerprint_by_content: The fingerprint of each video, by a hash of its content, to detect renamed copies.
        site_ids: The ID of each site, and `UNKNOWN_SITE_ID` if some clips have no site.
    """

    labels: dict[str, list[str]] = field(default_factory=dict)
    fingerprint_by_content: dict[str, str] = field(default_factory=dict)
    site_ids: set[int] = field(default_factory=set)

    @classmethod
    def from_stored(cls, stored: Mapping[str, Any]) -> "TrainingRecord":
        """Read the record from a checkpoint's contents. An upstream checkpoint gives an empty record."""
        if "trained_on" not in stored:
            return cls()
        return cls(dict(stored["trained_on"]), dict(stored["trained_contents"]), set(stored["trained_places"]))

    def to_stored(self) -> dict[str, Any]:
        """Return the entries that a checkpoint stores."""
        return dict(
            trained_on=self.labels, trained_contents=self.fingerprint_by_content, trained_places=sorted(self.site_ids)
        )

    def add_clips(self, table: ClipTable) -> None:
        """Record the fingerprint, labels and site of each clip of `table`."""
        for clip in table.clips:
            path = table.get_video_path(clip)
            video_fingerprint = compute_fingerprint(path)
            self.fingerprint_by_content.setdefault(_hash_content(path), video_fingerprint)
            self.labels[append_interval(video_fingerprint, clip.interval)] = table.get_class_names(clip)
            self.site_ids.add(self.get_site_id(clip))

    def merge_record(self, other: "TrainingRecord") -> None:
        """Add all entries of `other`. Its labels replace those of the same clips."""
        self.labels.update(other.labels)
        self.fingerprint_by_content.update(other.fingerprint_by_content)
        self.site_ids.update(other.site_ids)

    def resolve_fingerprint(self, path: StrPath, interval: Interval | None) -> str:
        """Return a clip's fingerprint or, for a renamed copy of a training video, that of the original."""
        clip_fingerprint = append_interval(compute_fingerprint(path), interval)
        if (
            clip_fingerprint in self.labels
            or (original := self.fingerprint_by_content.get(_hash_content(path))) is None
        ):
            return clip_fingerprint
        return append_interval(original, interval)

    def check_leakage(
        self,
        table: ClipTable,
        on_overlap: Literal["raise", "drop", "drop_copies"],
        *,
        model_name: str = "the model",
        hint: str = "",
    ) -> ClipTable:
        """Check that no clip of the test set `table` comes from a training video.

        Args:
            on_overlap: "raise" rejects any such clip, and "drop" removes it with a warning. "drop_copies" removes
                renamed copies, of which UCF-101 has one, and rejects a training video under its own name.
            model_name, hint: The subject and the last sentence of the error message.

        Returns:
            The table without the overlapping clips.

        Raises:
            InputError: A clip is rejected, or no clip would remain.
        """
        overlap = self.find_training_overlap(table)
        if not overlap:
            return table
        if on_overlap == "raise" or len(overlap) == len(table.clips):
            rejected = overlap
        else:
            rejected = self.find_same_name_overlap(table) if on_overlap == "drop_copies" else []
        if rejected:
            location = ": ".join(filter(None, (rejected[0].origin, rejected[0].path)))
            raise InputError(f"{location}: {model_name} was trained on this video or on a copy of it. {hint}".rstrip())
        logger.warning(
            f"The test leaves out {len(overlap):,} clips that the model is trained on, such as {overlap[0].path}."
        )
        dropped = set(overlap)
        return table.replace_clips(clip for clip in table.clips if clip not in dropped)

    def find_training_overlap(self, table: ClipTable) -> list[Clip]:
        """Find the clips of `table` whose video was used in training, in any segment and under any name.

        In a benchmark's official lists a renamed copy counts as another video, so that results stay comparable.
        """
        if table.is_official:
            return self.find_same_name_overlap(table)
        video_fingerprints = set(map(get_video_fingerprint, self.labels))
        return [
            clip
            for clip in table.clips
            if self.resolve_fingerprint(table.get_video_path(clip), None) in video_fingerprints
        ]

    def find_same_name_overlap(self, table: ClipTable) -> list[Clip]:
        """Find the clips of `table` whose video was used in training, ignoring renamed copies."""
        video_fingerprints = set(map(get_video_fingerprint, self.labels))
        return [clip for clip in table.clips if compute_fingerprint(table.get_video_path(clip)) in video_fingerprints]

    @property
    def classes(self) -> set[str]:
        """The names of the classes that have at least one clip."""
        return {name for names in self.labels.values() for name in names}

    @property
    def has_unknown_sites(self) -> bool:
        """Whether some training clips have no site, or no sites were recorded."""
        return UNKNOWN_SITE_ID in self.site_ids or not self.site_ids

    def has_site(self, clip: Clip) -> bool:
        """Return whether a training clip comes from the site of `clip`."""
        return bool(clip.group_name) and self.get_site_id(clip) in self.site_ids

    def get_site_status(self, clip: Clip) -> bool | None:
        """Return True if the model was trained at the site of `clip`, False if the site is new, and None if unknown.

        It is unknown if `clip` has no site, or if some training clips have none, since those may be from the same site.
        """
        if self.has_site(clip):
            return True
        return None if self.has_unknown_sites or not clip.group_name else False

    def get_site_id(self, clip: Clip) -> int:
        """Return the ID of the site of `clip`, which is the same for all its spellings, or `UNKNOWN_SITE_ID`.

        A site that an earlier release hashed differently keeps its stored ID.
        """
        if not clip.group_name:
            return UNKNOWN_SITE_ID
        # Format 1: IDs of `compute_site_id_v1`. Format 2: hashes of `normalize_site_name_format_2`.
        for stored_id in (compute_site_id_v1(clip), hash_to_int(normalize_site_name_format_2(clip.group_name))):
            if stored_id in self.site_ids:
                return stored_id
        return hash_to_int(normalize_site_name(clip.group_name))


def compute_clip_fingerprint(path: StrPath, interval: Interval | None = None) -> str:
    """Compute the key of a clip in `TrainingRecord.labels`. It is the same on any machine."""
    return append_interval(compute_fingerprint(path), interval)


def append_interval(video_fingerprint: str, interval: Interval | None) -> str:
    """Build a clip's fingerprint, `VIDEO@START-END`, or `VIDEO` if `interval` is None."""
    if interval is None:
        return video_fingerprint
    return f"{video_fingerprint}@{float(interval.start)}-{float(interval.end)}"


def get_video_fingerprint(clip_fingerprint: str) -> str:
    """Return the video's part of a clip's fingerprint, which all segments of that video share."""
    return clip_fingerprint.partition("@")[0]


def parse_fingerprint_interval(clip_fingerprint: str) -> Interval | None:
    """Return the interval in a clip's fingerprint, or None for a whole video."""
    interval_text = clip_fingerprint.partition("@")[2]
    # A hyphen after `e` is the sign of an exponent, as in `1e-05`.
    return Interval(*map(float, re.split(r"(?<!e)-", interval_text))) if interval_text else None


def hash_task_clips(clips: Iterable[Clip]) -> str:
    """Hash the names and labels of a task's training clips. The order matters."""
    return hash_value([(clip.name, *clip.labels) for clip in clips])


def hash_clip_set(clips: Iterable[Clip]) -> str:
    """Hash the names and labels of a run's training or test clips. The order does not matter."""
    return hash_value(sorted((clip.name, *clip.labels) for clip in clips))


def hash_pairs(clips: Iterable[Clip]) -> str:
    """Hash the training rows of a paired run. The order matters."""
    # Format 1: stored hashes cover this exact text, the `repr` of a former `Pair` class.
    rows = [
        _VerbatimRepr(
            f"Pair(foreground={clip.name!r}, labels={clip.labels!r}, camera={clip.camera!r}, "
            f"background={clip.background!r}, mask={clip.mask!r}, boxes={clip.boxes!r}, skip={clip.skip!r}, "
            f"split={clip.split!r}, origin='')"
        )
        for clip in clips
    ]
    return hash_value(rows)


def hash_to_int(value: object) -> int:
    """Hash `value` to an integer from 1 to 2**60 (15 hexadecimal digits) that is the same in every process."""
    return 1 + int(hash_value(value)[:15], 16)


# Format 1: closed-form heads store these IDs.
def compute_site_id_v1(clip: Clip) -> int:
    """Compute a clip's site ID as release 0.1.0 did, which normalized only the case."""
    return hash_to_int(clip.group_name.casefold()) if clip.group_name else UNKNOWN_SITE_ID


def _hash_content(path: StrPath) -> str:
    """Hash a video's size and evenly spaced chunks of it. Reading the whole file could take minutes."""
    hasher = hashlib.sha256()
    if Path(path).is_dir():
        frames = list_frame_files(Path(path))
        for index in sample_uniform_indices(CONTENT_CHUNK_COUNT, len(frames)):
            hasher.update(hash_sampled_bytes(frames[index]).encode())
    else:
        with Path(path).open("rb") as file:
            last_offset = max(0, file.seek(0, os.SEEK_END) - CONTENT_CHUNK_BYTES)
            for index in range(CONTENT_CHUNK_COUNT):
                file.seek(last_offset * index // (CONTENT_CHUNK_COUNT - 1))
                hasher.update(file.read(CONTENT_CHUNK_BYTES))
    return hash_value((get_file_state(path).size, hasher.hexdigest()))


class _VerbatimRepr(str):
    """A string that is its own `repr`, which is what gets hashed."""

    def __repr__(self) -> str:
        return str(self)
