"""Frame timing: packet timestamps to seconds, recording gaps, and the `--frame-rate` fallback.

The frame rate in a header is used only where packets have no timestamps. Raw streams and frame directories can lack
both, and then take the rate from the user. A step is the time between two consecutive frames, in seconds.
"""

import contextlib
import functools
import itertools
import math
import os
from collections.abc import Callable
from typing import NamedTuple, ParamSpec, TypeVar

import av
import numpy as np
from av.video.stream import VideoStream

from ..errors import InputError
from .container import get_container_format

# `--frame-rate` is held in the environment, so that decoding threads, data loader workers and `train` inherit it.
FRAME_RATE_VARIABLE = "BGDEBIAS_FRAME_RATE"
# FFmpeg's frame rate for a stream that specifies none.
DEFAULT_FPS = 25
# Containers whose timestamps can restart at any packet, as where two recordings were concatenated.
DISCONTINUOUS_FORMATS = ("mpegts", "mpeg")
# In `DISCONTINUOUS_FORMATS`, a longer step is a timestamp discontinuity and not a gap. FFmpeg uses the same threshold.
MIN_DISCONTINUITY_SECONDS = 10
# The duration of the last frame is estimated from the steps between this many final frames.
LAST_STEP_FRAME_COUNT = 4
# A step between two frames is a recording gap only if it is longer than this.
MIN_GAP_SECONDS = 1
# A recording gap must also exceed this multiple of the median step on each side of it.
MIN_GAP_RATIO = 4
# The number of steps on each side of a gap from which the median step is computed.
NEIGHBOR_STEP_COUNT = 4
# In a window of fewer frames, the temporal median retains the actor. A single frame has no motion at all.
MIN_WINDOW_FRAMES = 8
# A shorter clip can be a burst of photographs, whose playback rate is unrelated to its capture rate.
MAX_BURST_SECONDS = 1
# Detectors stretch the frames of a burst to this step, which is their sampling step.
BURST_STEP_SECONDS = 0.25
# A burst is stretched to at most this duration.
MAX_STRETCHED_SECONDS = 2

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def get_frame_rate() -> float | None:
    """Return the frames per second from `--frame-rate` or BGDEBIAS_FRAME_RATE, or None if neither is set.

    Raises:
        InputError: The value is not a finite, positive number.
    """
    text = os.environ.get(FRAME_RATE_VARIABLE)
    if not text:
        return None
    with contextlib.suppress(ValueError):
        if 0 < float(text) < math.inf:
            return float(text)
    raise InputError(f"--frame-rate or {FRAME_RATE_VARIABLE} must be a positive number of frames a second, got {text}")


def apply_frame_rate(command: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Decorate a command so that `get_frame_rate` returns its keyword argument `frame_rate` while it runs."""

    @functools.wraps(command)
    def run_command(*args: Parameters.args, **kwargs: Parameters.kwargs) -> Result:
        previous_value = os.environ.get(FRAME_RATE_VARIABLE)
        if kwargs.get("frame_rate") is not None:
            os.environ[FRAME_RATE_VARIABLE] = str(kwargs["frame_rate"])
        try:
            get_frame_rate()  # Reject an invalid value before any work.
            return command(*args, **kwargs)
        finally:
            if previous_value is None:
                os.environ.pop(FRAME_RATE_VARIABLE, None)
            else:
                os.environ[FRAME_RATE_VARIABLE] = previous_value

    return run_command


class StreamClock(NamedTuple):
    """The timing parameters in a stream's header, which convert its timestamps to seconds.

    Attributes:
        container_format: FFmpeg's name for the container.
        time_base: The unit of the timestamps, in seconds.
        nominal_step: The reciprocal of the header's frame rate, in seconds.
        reorder_depth: The number of frames that the decoder buffers to output them in display order.
        is_untimed: The stream has neither timestamps nor a frame rate, so FFmpeg's packet durations are arbitrary.
    """

    container_format: str
    time_base: float
    nominal_step: float
    reorder_depth: int
    is_untimed: bool

    @classmethod
    def from_stream(cls, stream: VideoStream) -> "StreamClock":
        container_format, codec_context = get_container_format(stream), stream.codec_context
        lacks_timestamps = stream.container.format.flags & av.format.Flags.no_timestamps.value
        is_untimed = bool(lacks_timestamps or container_format.endswith("_pipe")) and not codec_context.framerate
        fps = float((get_frame_rate() if is_untimed else stream.guessed_rate or stream.average_rate) or DEFAULT_FPS)
        return cls(container_format, float(stream.time_base or 0), 1 / fps, codec_context.reorder_depth, is_untimed)

    def get_timestamp(self, packet: av.Packet) -> int | None:
        """Return the PTS, or the DTS if there is none. AVI stores only the DTS, and FFmpeg's PTS can be wrong there."""
        return packet.dts if self.container_format == "avi" or packet.pts is None else packet.pts

    def compute_presentation_times(self, timestamps: np.ndarray, dts: np.ndarray, durations: np.ndarray) -> np.ndarray:
        """Compute the presentation time of each packet.

        Args:
            timestamps: From `get_timestamp`. Like `dts` and `durations`, it is `[packet_count]`, in units of
                `time_base`, with NaN for unknown values.

        Returns:
            Seconds from any origin, `[packet_count]`.
        """
        if self.is_untimed:
            return np.arange(len(timestamps)) * self.nominal_step
        duration_seconds = np.where(durations > 0, durations * self.time_base, self.nominal_step)
        seconds = _fill_missing_timestamps(timestamps * self.time_base, duration_seconds)
        if seconds.min() == seconds.max():  # All timestamps are equal, so only the durations are usable.
            return np.cumsum(duration_seconds) - duration_seconds
        if self.container_format == "avi":
            # A frame is presented when it leaves the decoder, `reorder_depth` packets after it entered.
            last_step = estimate_last_step(seconds, self.nominal_step)
            drain_seconds = seconds[-1] + last_step * np.arange(1, self.reorder_depth + 1)
            return np.append(seconds, drain_seconds)[self.reorder_depth :]
        if self.container_format in DISCONTINUOUS_FORMATS:
            dts_seconds = _fill_missing_timestamps(dts * self.time_base, duration_seconds)
            return _remove_discontinuities(seconds, dts_seconds, self.nominal_step)
        return seconds


def _fill_missing_timestamps(seconds: np.ndarray, duration_seconds: np.ndarray) -> np.ndarray:
    """Replace each NaN in `seconds` by the end of the previous packet. Raw H.264 has no timestamps at all."""
    is_known = ~np.isnan(seconds)
    elapsed = np.cumsum(duration_seconds) - duration_seconds
    if not is_known.any():
        return elapsed
    first_known = is_known.argmax()  # Earlier packets are extrapolated backward from this one.
    last_known = np.maximum.accumulate(np.where(is_known, np.arange(len(seconds)), first_known))
    return seconds[last_known] + (elapsed - elapsed[last_known])


def _remove_discontinuities(pts_seconds: np.ndarray, dts_seconds: np.ndarray, nominal_step: float) -> np.ndarray:
    """Split the stream where the DTS decreases or jumps forward, and shift each segment to follow the previous one."""
    steps = np.diff(dts_seconds)
    # The threshold scales with the median step, because all steps of a time-lapse are long.
    max_step = max(MIN_DISCONTINUITY_SECONDS, 2 * compute_median_step(dts_seconds, nominal_step))
    discontinuities = np.flatnonzero((steps < 0) | (steps > max_step)) + 1
    segments, end = [], 0.0
    for segment in np.split(pts_seconds, discontinuities):
        segments.append(segment - segment.min() + end)
        end = segments[-1].max() + estimate_last_step(segment, nominal_step)
    return np.concatenate(segments)


def compute_median_step(seconds: np.ndarray, default: float) -> float:
    """Compute the median difference between consecutive distinct times.

    Args:
        seconds: Times in any order, `[N]`.
        default: The result if there are fewer than two distinct times.

    Example:
        >>> compute_median_step(np.array([0.0, 1.0, 0.5, 9.0]), default=0.04)
        0.5
    """
    steps = np.diff(np.unique(seconds))
    if len(steps) == 0:
        return default
    return float(np.sort(steps)[(len(steps) - 1) // 2])  # The lower median is always a step that occurs.


def estimate_last_step(seconds: np.ndarray, default: float) -> float:
    """Estimate the duration of the last frame, which no timestamp gives, as the median step of the final frames.

    Example:
        >>> estimate_last_step(np.array([0.0, 5.0, 10.0, 10.5, 11.0, 11.5]), default=0.04)
        0.5
    """
    return compute_median_step(np.sort(seconds)[-LAST_STEP_FRAME_COUNT:], default)


def compute_frame_boundaries(seconds: np.ndarray, default_step: float) -> np.ndarray:
    """Convert presentation times to sorted frame boundaries.

    Args:
        seconds: The time of each frame, in any order and from any origin; `[N]`.
        default_step: The duration of a video's only frame.

    Returns:
        The start of each frame and then the end of the last, in seconds from 0; `[N + 1]`.

    Example:
        >>> compute_frame_boundaries(np.array([10.0, 11.0, 10.5]), default_step=0.04).tolist()
        [0.0, 0.5, 1.0, 1.5]
    """
    starts = np.sort(seconds) - seconds.min()
    return np.append(starts, starts[-1] + estimate_last_step(starts, default_step))


def find_gaps(times: np.ndarray) -> dict[int, float]:
    """Find the gaps where recording was paused. The steps of a time-lapse are not gaps: their neighbors are as long.

    Args:
        times: The start of each frame and then the end of the last, in seconds; `[N + 1]`.

    Returns:
        The start of each gap in seconds, keyed by the index of the first frame after it. The gap ends at that frame.

    Example:
        >>> find_gaps(np.array([0, 0.5, 1, 600, 600.5, 601]))
        {3: 1.5}
    """
    steps = np.diff(times)
    indices = np.flatnonzero(steps[:-1] > MIN_GAP_SECONDS)
    if not len(indices):
        return {}
    padded = np.pad(steps, NEIGHBOR_STEP_COUNT, constant_values=compute_median_step(times, default=0))
    neighbors = np.lib.stride_tricks.sliding_window_view(padded, NEIGHBOR_STEP_COUNT)
    before, after = np.quantile(neighbors[[indices, indices + NEIGHBOR_STEP_COUNT + 1]], 0.5, axis=2, method="lower")
    local_steps = np.maximum(before, after)
    is_gap = steps[indices] > MIN_GAP_RATIO * local_steps
    gap_starts = (times[indices] + local_steps).round(9)
    return dict(zip((indices[is_gap] + 1).tolist(), gap_starts[is_gap].tolist(), strict=True))


def list_gaps(times: np.ndarray) -> list[tuple[float, float]]:
    """List the start and end of each recording gap, in seconds, from the frame times `[N + 1]`.

    Example:
        >>> list_gaps(np.array([0, 0.5, 1, 600, 600.5, 601]))
        [(1.5, 600.0)]
    """
    return [(start, float(times[index])) for index, start in find_gaps(times).items()]


def remove_gaps(times: np.ndarray) -> np.ndarray:
    """Convert frame times `[N + 1]` to the recorded seconds up to each of them.

    Example:
        >>> remove_gaps(np.array([0, 0.5, 1, 600, 600.5, 601])).tolist()
        [0.0, 0.5, 1.0, 1.5, 2.0, 2.5]
    """
    gap_seconds = np.zeros(len(times))
    for index, gap_start in find_gaps(times).items():
        gap_seconds[index] = times[index] - gap_start
    return times - gap_seconds.cumsum()


def split_at_gaps(times: np.ndarray, frames: range) -> list[np.ndarray]:
    """Split a range of frames into continuously recorded segments.

    Args:
        times: The frame times of the whole video, `[N + 1]`.
        frames: The indices of the frames to split.

    Returns:
        For each segment, the start of each frame and then the end of the last, in seconds.

    Example:
        >>> [segment.tolist() for segment in split_at_gaps(np.array([0, 0.5, 1, 600, 600.5, 601]), range(1, 5))]
        [[0.5, 1.0, 1.5], [600.0, 600.5, 601.0]]
    """
    gaps = find_gaps(times)
    edges = [frames.start, *(index for index in gaps if frames.start < index < frames.stop), frames.stop]
    return [np.append(times[start:stop], gaps.get(stop, times[stop])) for start, stop in itertools.pairwise(edges)]


def compute_time_scale(seconds: float, frame_count: int) -> float:
    """Compute the factor by which detectors slow a clip down, so that their thresholds in seconds suit a burst too.

    Args:
        seconds: The duration of the clip.
        frame_count: The number of its frames.

    Returns:
        A factor of at least 1. It is 1 unless the clip is shorter than `MAX_BURST_SECONDS`.

    Example:
        >>> compute_time_scale(0.25, frame_count=5), compute_time_scale(10, frame_count=300)
        (5.0, 1.0)
    """
    if not 0 < seconds < MAX_BURST_SECONDS:
        return 1.0
    return max(1.0, min(BURST_STEP_SECONDS * frame_count, MAX_STRETCHED_SECONDS) / seconds)
