"""Maps the host's clock to the valve board's, in rate as well as offset."""

from collections import deque
from itertools import pairwise

from sprayerd.valves.board_protocol import TICKS_PER_S

BUCKET_S = 0.1
BUCKET_COUNT = 40  # few enough to track a ceramic resonator's thermal drift
MIN_SYNC_DURATION_S = 0.08
MAX_RATE_ERROR = 0.02
MAX_RESIDUAL_S = 0.1  # a larger residual means that the board has restarted

Sample = tuple[float, float]  # (host time, board clock offset)


class BoardClock:
    """A frame can only arrive late, so the board's timestamps lie on or above the true line: fit their lower bound.

    Response times are not used, as USB adapters buffer responses for milliseconds.
    """

    def __init__(self) -> None:
        self._min_delay_samples: deque[Sample] = deque(maxlen=BUCKET_COUNT)  # one per bucket
        self._first_sample_s = self._bucket_s = self._last_sample_s = 0.0
        self._anchor: Sample = (0.0, 0.0)
        self._drift = 0.0

    @property
    def is_synchronized(self) -> bool:
        return len(self._min_delay_samples) > 1 and self._last_sample_s - self._first_sample_s >= MIN_SYNC_DURATION_S

    def to_ticks(self, host_s: float) -> int:
        """The result is unwrapped: it can exceed 32 bits."""
        return round((host_s + self._get_offset_s(host_s)) * TICKS_PER_S)

    def add_sample(self, sent_s: float, timestamp_ticks: int) -> None:
        """Add the 32-bit `timestamp_ticks` of a frame whose arrival time without delay is `sent_s`."""
        residual_s = ((timestamp_ticks - self.to_ticks(sent_s) + 2**31) % 2**32 - 2**31) / TICKS_PER_S
        sample = (sent_s, self._get_offset_s(sent_s) + residual_s)
        self._last_sample_s = sent_s
        if not self._min_delay_samples or abs(residual_s) > MAX_RESIDUAL_S:
            self._min_delay_samples.clear()
            self._first_sample_s = sent_s
        # Buckets start small, so that a rate estimate is available early.
        if not self._min_delay_samples or sent_s - self._bucket_s >= min(BUCKET_S, (sent_s - self._first_sample_s) / 4):
            self._bucket_s = sent_s
            self._min_delay_samples.append(sample)
        elif residual_s < self._min_delay_samples[-1][1] - self._get_offset_s(self._min_delay_samples[-1][0]):
            self._min_delay_samples[-1] = sample
        else:
            return
        self._fit_line()

    def _get_offset_s(self, host_s: float) -> float:
        return self._anchor[1] + self._drift * (host_s - self._anchor[0])

    def _fit_line(self) -> None:
        """Fit the tightest lower bound: the segment of the samples' lower convex hull at the middle time."""
        hull: list[Sample] = []
        for sample in self._min_delay_samples:
            while len(hull) >= 2 and _compute_slope(hull[-2], hull[-1]) >= _compute_slope(hull[-1], sample):
                hull.pop()
            hull.append(sample)
        middle_s = (hull[0][0] + hull[-1][0]) / 2
        drift = next((_compute_slope(left, right) for left, right in pairwise(hull) if right[0] >= middle_s), 0.0)
        self._drift = max(-MAX_RATE_ERROR, min(MAX_RATE_ERROR, drift))
        self._anchor = min(hull, key=lambda sample: sample[1] - self._drift * sample[0])


def _compute_slope(left: Sample, right: Sample) -> float:
    return (right[1] - left[1]) / max(right[0] - left[0], 1e-9)
