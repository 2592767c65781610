"""The ground that one nozzle has already sprayed, so that reversing never doses it twice."""

import bisect
import math
from array import array
from collections.abc import Sequence

from sprayerd.core.scheduling.motion import Motion
from sprayerd.core.scheduling.plan import Span

MERGE_GAP_M = 0.002  # a shorter gap between two sprayed intervals is closed
# A second observation moves a span's ends by 1 to 2 cells. A remainder this short beside sprayed ground is skipped.
MIN_REMAINDER_M = 0.011
# After reversing, the travel and the margins differ from the first time, so the limit grows with the distance reversed.
MIN_REVERSE_M, RETRACED_REMAINDER_M, RETRACED_REMAINDER_PER_M = 0.1, 0.06, 0.005
MAX_REVERSE_M = 1000.0  # sprayed intervals are retained this far behind the furthest travel
# After reversing, a nozzle further than this, or its width, from its earlier path is over new ground.
MAX_PATH_OFFSET_M = 0.25
HEADING_STEP_M = 0.25  # spacing of the samples of the old path


class SprayedIntervals:
    """Stores plain arrays, which add nothing to the valve process's garbage collection pauses."""

    def __init__(self, width_m: float) -> None:
        self._max_offset_m = max(MAX_PATH_OFFSET_M, width_m)
        self._bounds_m = array("d")  # sorted; even indices start a sprayed interval, odd indices end one
        self._path_travel_m, self._path_heading_rad = array("d"), array("d")
        self._travel_m = self._reversed_m = 0.0
        self._furthest_m = -math.inf
        self._lateral_offset_m = 0.0

    def add(self, start_m: float, end_m: float, join_m: float = 0.0) -> Span:
        """Mark an interval sprayed, from the previous one if that ends within `join_m`. Return the marked span."""
        index = bisect.bisect(self._bounds_m, start_m)
        if index and index % 2 == 0 and start_m - self._bounds_m[index - 1] < join_m:
            start_m = self._bounds_m[index - 1]
        self._assign_interval(start_m, end_m, sprayed=True)
        return start_m, end_m

    def remove(self, start_m: float, end_m: float) -> None:
        self._assign_interval(start_m, end_m, sprayed=False)

    def _assign_interval(self, start_m: float, end_m: float, *, sprayed: bool) -> None:
        if end_m > start_m:
            start, stop = bisect.bisect_left(self._bounds_m, start_m), bisect.bisect(self._bounds_m, end_m)
            ends = ((start, start_m), (stop, end_m))
            self._bounds_m[start:stop] = array("d", [bound_m for index, bound_m in ends if index % 2 != sprayed])

    def track_motion(self, motion: Motion) -> None:
        """Record the path, and discard the intervals if the nozzle has reversed and left that path."""
        travel_m, path_m = motion.travel_m, self._path_travel_m
        step_m, self._travel_m = travel_m - self._travel_m, travel_m
        self._furthest_m = max(self._furthest_m, travel_m)
        self._reversed_m = max(self._reversed_m, self._furthest_m - travel_m) * (travel_m < self._furthest_m)
        if not path_m or travel_m >= path_m[-1] + HEADING_STEP_M:
            path_m.append(travel_m)
            self._path_heading_rad.append(motion.heading_rad)
            self._lateral_offset_m = 0.0
            if path_m[0] < travel_m - 1.1 * MAX_REVERSE_M:  # in batches, as each deletion copies the arrays
                self._discard_before(travel_m - MAX_REVERSE_M)
        elif path_m[0] <= travel_m < path_m[-1]:
            self._lateral_offset_m += (motion.heading_rad - self._interpolate_heading_rad(travel_m)) * step_m
            if abs(self._lateral_offset_m) > self._max_offset_m:
                del self._bounds_m[:], path_m[:], self._path_heading_rad[:]
                self._furthest_m = travel_m

    def _interpolate_heading_rad(self, travel_m: float) -> float:
        index = bisect.bisect(self._path_travel_m, travel_m)
        start_m, end_m = self._path_travel_m[index - 1 : index + 1]
        start_rad, end_rad = self._path_heading_rad[index - 1 : index + 1]
        return start_rad + (end_rad - start_rad) * (travel_m - start_m) / (end_m - start_m)

    def _discard_before(self, travel_m: float) -> None:
        path_count = bisect.bisect_left(self._path_travel_m, travel_m)
        del self._path_travel_m[:path_count], self._path_heading_rad[:path_count]
        del self._bounds_m[: bisect.bisect(self._bounds_m, travel_m) // 2 * 2]

    def find_first_unsprayed(self, spans: Sequence[Span], from_m: float, pause_m: float = 0.0) -> Span | None:
        """Return the first unsprayed part of `spans` past `from_m`. It starts `pause_m` after a sprayed interval."""
        bounds_m, remainder_m = self._bounds_m, MIN_REMAINDER_M
        if self._reversed_m > MIN_REVERSE_M:
            remainder_m = RETRACED_REMAINDER_M + RETRACED_REMAINDER_PER_M * self._reversed_m
        for span_start_m, span_end_m in spans:
            if span_end_m <= from_m:
                continue
            start_m, delay_m = max(span_start_m, from_m), 0.0
            index = bisect.bisect(bounds_m, start_m)
            while start_m < span_end_m:
                if index % 2:
                    start_m, delay_m, index = bounds_m[index], pause_m, index + 1
                end_m = min(span_end_m, bounds_m[index]) if index < len(bounds_m) else span_end_m
                unsprayed_start_m = max(span_start_m, bounds_m[index - 1]) if index else span_start_m
                is_remainder = end_m < span_end_m or (unsprayed_start_m > span_start_m and not pause_m)
                is_negligible = is_remainder and end_m - unsprayed_start_m <= remainder_m
                if not is_negligible and end_m - start_m > (MERGE_GAP_M if start_m > from_m else 0):
                    return start_m + delay_m, end_m
                start_m, index = end_m, index + 1
        return None
