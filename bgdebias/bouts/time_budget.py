"""Time budgets: the duration of each behavior, and the recording effort, by site and by hour of the day."""

from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ..utils.formatting import SECONDS_PER_HOUR
from .detection import Recording


class SiteHour(NamedTuple):
    """A site (a recording location), or "" if unknown; and an hour of the day in local time, or None if unknown."""

    site: str
    hour: int | None


@dataclass
class TimeBudget:
    """The totals of some recorded time.

    Attributes:
        effort_seconds: The recorded time.
        recording_count: The number of recordings that contribute to it.
        active_seconds: The time in any bout.
        label_seconds: The time in the bouts of each label.
        bout_counts: The number of bouts of each label that start in this time.
    """

    effort_seconds: float = 0
    recording_count: int = 0
    active_seconds: float = 0
    label_seconds: dict[str, float] = field(default_factory=lambda: defaultdict(float))
    bout_counts: dict[str, int] = field(default_factory=lambda: defaultdict(int))


def compute_time_budgets(recordings: Iterable[Recording]) -> dict[SiteHour, TimeBudget]:
    """Compute the budget of each site and hour that was recorded, sorted by site and then by hour.

    A bout that crosses into the next hour adds its seconds to each hour, and is counted in the first.

    Example:
        >>> from bgdebias.bouts.detection import Bout
        >>> from bgdebias.data import Clip
        >>> clip = Clip("a.mp4", site="north", time="2021-03-04T05:59:50")
        >>> budgets = compute_time_budgets([Recording(clip, "a.mp4", 60, [Bout(5, 30, "walk", 0.9)])])
        >>> [(key.hour, budget.label_seconds["walk"], budget.effort_seconds) for key, budget in budgets.items()]
        [(5, 5.0, 10.0), (6, 20.0, 50.0)]
    """
    budgets: dict[SiteHour, TimeBudget] = defaultdict(TimeBudget)
    for recording in recordings:
        counted_keys = set()
        for hour, start, end in _split_by_hour(recording):
            key = SiteHour(recording.clip.site, hour)
            budget = budgets[key]
            budget.effort_seconds += end - start
            budget.recording_count += key not in counted_keys  # A recording may last for days.
            counted_keys.add(key)
            clipped_bouts = []
            for bout in recording.bouts:
                if bout.start < end and bout.end > start:
                    clipped_bouts.append(bout._replace(start=max(bout.start, start), end=min(bout.end, end)))
                    budget.label_seconds[bout.label] += clipped_bouts[-1].seconds
                    budget.bout_counts[bout.label] += bout.start >= start
            budget.active_seconds += recording._replace(bouts=clipped_bouts).active_seconds
    return dict(sorted(budgets.items(), key=lambda item: (item[0].site, item[0].hour is None, item[0].hour)))


def sum_budgets(budgets: Iterable[TimeBudget]) -> TimeBudget:
    """Add up budgets. `recording_count` stays 0, since one recording may contribute to several of them."""
    total = TimeBudget()
    for budget in budgets:
        total.effort_seconds += budget.effort_seconds
        total.active_seconds += budget.active_seconds
        for label in budget.label_seconds:
            total.label_seconds[label] += budget.label_seconds[label]
            total.bout_counts[label] += budget.bout_counts[label]
    return total


def _split_by_hour(recording: Recording) -> Iterator[tuple[int | None, float, float]]:
    """Split the recorded segments at each full hour of local time.

    Yields:
        The hour of the day, or None if the local time is unknown, and the start and end in seconds of the video.
    """
    for start, segment_end in recording.segments:
        while start < segment_end:
            hour, end = None, segment_end
            # A recording starts at a whole second, so its hours do too.
            if local_time := recording.get_local_time(start // 1):
                next_hour_start = start // 1 + SECONDS_PER_HOUR - 60 * local_time.minute - local_time.second
                hour, end = local_time.hour, min(next_hour_start, segment_end)
            yield hour, start, end
            start = end
