"""The HTML page of `bgdebias events`. It is meant to be shared, so it names no file, directory, site or date."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ..classifier import Classifier
from ..reporting import write_html_page
from ..utils.formatting import (
    SECONDS_PER_HOUR,
    Table,
    format_count,
    format_duration,
    format_percentage,
    format_timecode,
)
from .detection import UNKNOWN_LABEL, Bout, Recording
from .export import assign_site_numbers
from .time_budget import SiteHour, TimeBudget, sum_budgets

MAX_ETHOGRAM_COUNT = 30
# Okabe and Ito's palette, which color-blind readers can tell apart. Colors repeat, so each lane is labeled too.
LABEL_COLORS = ("#0072b2", "#e69f00", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#332288", "#999933")
UNKNOWN_COLOR = "#8c959f"
# An ethogram's axis takes the smallest of these steps that needs at most `MAX_TICK_COUNT` ticks.
TICK_STEP_SECONDS = (1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, *(hours * SECONDS_PER_HOUR for hours in (1, 2, 6, 24)))
MAX_TICK_COUNT = 8
# Ticks end at this fraction of the axis, since a later one would have no space for its label.
MAX_TICK_POSITION_RATIO = 0.95


class Ethogram(NamedTuple):
    """The timeline of one recording: its length, a lane of bouts for each of its labels, and its ticks in seconds."""

    title: str
    seconds: float
    lanes: dict[str, list[Bout]]
    ticks: range


def write_page(
    path: Path,
    recordings: Sequence[Recording],
    budgets: Mapping[SiteHour, TimeBudget],
    labels: Sequence[str],
    classifier: Classifier,
    failure_count: int,
) -> None:
    """Write the tables by behavior and by site, the chart by hour, and the ethograms of the most active recordings.

    Args:
        labels: All labels that a bout can have. Their order determines their colors.
        failure_count: The number of videos that could not be read.
    """
    total, site_numbers = sum_budgets(budgets.values()), assign_site_numbers(recordings)
    observed_labels = [label for label in labels if total.label_seconds[label]]
    observed_labels.sort(key=lambda label: -total.label_seconds[label])
    budgets_by_site, budgets_by_hour = defaultdict(list), defaultdict(list)
    for key, budget in budgets.items():
        budgets_by_site[key.site].append(budget)
        budgets_by_hour[key.hour].append(budget)
    untimed_budget = sum_budgets(budgets_by_hour.pop(None, []))
    site_budgets = {site: sum_budgets(group) for site, group in budgets_by_site.items()}
    hour_budgets = {hour: sum_budgets(budgets_by_hour.get(hour, [])) for hour in range(24)} if budgets_by_hour else {}
    active_indices = [index for index, recording in enumerate(recordings) if recording.bouts]
    shown_indices = sorted(active_indices, key=lambda index: -recordings[index].active_seconds)[:MAX_ETHOGRAM_COUNT]
    colors = {label: LABEL_COLORS[index % len(LABEL_COLORS)] for index, label in enumerate(labels)}
    write_html_page(
        path,
        "events.html",
        summary_lines=format_summary(recordings),
        failure_count=failure_count,
        model_description=str(classifier),
        recording_count=len(recordings),
        trained_site_recording_count=sum(classifier.record.has_site(recording.clip) for recording in recordings),
        observed_labels=observed_labels,
        unobserved_labels=[label for label in labels if label not in observed_labels and label != UNKNOWN_LABEL],
        colors=colors | {UNKNOWN_LABEL: UNKNOWN_COLOR},
        behavior_table=_make_behavior_table(recordings, total, observed_labels),
        site_table=_make_site_table(site_budgets, site_numbers, observed_labels),
        has_sites=bool(site_numbers),
        hour_budgets=hour_budgets,
        hour_fractions={label: _compute_hour_fractions(hour_budgets, label) for label in observed_labels},
        untimed_seconds=untimed_budget.effort_seconds,
        active_recording_count=len(active_indices),
        ethograms=[
            _make_ethogram(recordings[index], index + 1, site_numbers, observed_labels)
            for index in sorted(shown_indices)
        ],
        format_duration=format_duration,
        format_timecode=format_timecode,
        format_percentage=format_percentage,
    )


def format_summary(recordings: Sequence[Recording]) -> list[str]:
    """Format the totals as one or two paragraphs, for the page and for the console."""
    effort_seconds = sum(recording.seconds for recording in recordings)
    active_seconds = sum(recording.active_seconds for recording in recordings)
    bout_count = sum(len(recording.bouts) for recording in recordings)
    lines = [
        f"Found {format_count(bout_count, 'bout')} in {format_count(len(recordings), 'recording')} with "
        f"{format_duration(effort_seconds)} of video. Something is there for {format_duration(active_seconds)}, "
        f"or {format_percentage(active_seconds, effort_seconds)} of the time."
    ]
    if motion_seconds := sum(recording.restless_seconds for recording in recordings):
        lines.append(
            f"Another {format_duration(motion_seconds)} count as empty, though something keeps moving in one place: "
            "wind, or an animal that never leaves. recordings.csv says where. A model with a class 'blank' would judge "
            "that time."
        )
    return lines


def _make_behavior_table(recordings: Sequence[Recording], total: TimeBudget, labels: Sequence[str]) -> Table:
    durations = defaultdict(list)
    for recording in recordings:
        for bout in recording.bouts:
            durations[bout.label].append(bout.seconds)
    rows = [
        [
            label,
            format_duration(total.label_seconds[label]),
            format_percentage(total.label_seconds[label], total.effort_seconds),
            format_percentage(total.label_seconds[label], total.active_seconds),
            f"{len(durations[label]):,}",
            format_duration(float(np.median(durations[label]))),
        ]
        for label in labels
    ]
    return Table(["Behaviour", "Time", "Of all video", "Of the active time", "Bouts", "Median bout"], rows)


def _make_site_table(
    budgets: Mapping[str, TimeBudget], site_numbers: Mapping[str, int], labels: Sequence[str]
) -> Table:
    rows = []
    for site, budget in budgets.items():
        name, effort_seconds = f"Site {site_numbers[site]}" if site else "No site", budget.effort_seconds
        row = [name, format_duration(effort_seconds), format_percentage(budget.active_seconds, effort_seconds)]
        for seconds in (budget.label_seconds[label] for label in labels):
            row.append(format_percentage(seconds, effort_seconds) if seconds else "")
        rows.append(row)
    return Table(["Site", "Video", "Active", *labels], rows)


def _compute_hour_fractions(hour_budgets: Mapping[int, TimeBudget], label: str) -> dict[int, float]:
    """Compute the fraction of the recorded time that has `label`, for each hour that was recorded."""
    return {
        hour: budget.label_seconds[label] / budget.effort_seconds
        for hour, budget in hour_budgets.items()
        if budget.effort_seconds
    }


def _make_ethogram(
    recording: Recording, recording_number: int, site_numbers: Mapping[str, int], labels: Sequence[str]
) -> Ethogram:
    title = f"Recording {recording_number}"
    if recording.clip.site:
        title += f", Site {site_numbers[recording.clip.site]}"
    if start_time := recording.get_local_time(0):
        title += f", from {start_time:%H:%M}"
    lanes = {label: [bout for bout in recording.bouts if bout.label == label] for label in labels}
    end = recording.segments[-1].end
    step = next((step for step in TICK_STEP_SECONDS if end <= MAX_TICK_COUNT * step), TICK_STEP_SECONDS[-1])
    ticks = range(0, int(MAX_TICK_POSITION_RATIO * end) + 1, step)
    return Ethogram(title, end, {label: bouts for label, bouts in lanes.items() if bouts}, ticks)
