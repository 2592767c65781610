"""Measures, from GNSS fixes, the distance driven while the odometer had no speed."""

from collections.abc import Sequence
from typing import NamedTuple

from sprayerd.core.coverage.totals import CoverageTotals
from sprayerd.core.events import Anchor, Position
from sprayerd.core.geofence.map_projection import MapProjection

MIN_DISTANCE_M = 1.0  # a shorter displacement may be the drift of a receiver at a standstill
MAX_DISTANCE_M = 2000.0  # a longer one is a false fix, or transport
MAX_ODOMETER_M = 30.0  # with more travel between the fixes, they do not measure the outage reliably


class Outage(NamedTuple):
    start_s: float
    end_s: float
    distance_m: float
    reasons: Sequence[str]  # for each nozzle


class OutageMeter:
    """Uses the straight line between two fixes, so its distance is a lower bound."""

    def __init__(self) -> None:
        self._fix: Position | None = None
        self._fix_travel_m = 0.0  # the odometer's travel at `_fix`
        self._reasons: Sequence[str] = ()  # empty unless there has been an outage since `_fix`
        self._start_s = self._end_s = self._unmeasured_s = 0.0

    def get_anchor(self, at_s: float, travel_m: float) -> Anchor | None:
        """Locate the odometer's `travel_m`, reached at `at_s`, from the last fix."""
        if (fix := self._fix) is None:
            return None
        return Anchor(fix.latitude_deg, fix.longitude_deg, travel_m - self._fix_travel_m, at_s - fix.measured_s)

    def restore_anchor(self, anchor: Anchor, at_s: float) -> None:
        """`anchor` was saved at `at_s`, and the odometer has since restarted from zero."""
        self._fix, self._fix_travel_m = anchor.to_position(at_s), -anchor.offset_m

    def add_outage(self, start_s: float, end_s: float, reasons: Sequence[str], unmeasured_s: float) -> None:
        if not self._reasons:
            self._start_s = start_s
        # If any ground of the outage was missed, all of it counts as missed.
        if unmeasured_s or not self._unmeasured_s:
            self._reasons = reasons
        self._end_s = end_s
        self._unmeasured_s += unmeasured_s

    def add_fix(self, fix: Position, travel_m: float, totals: CoverageTotals, *, has_speed: bool) -> Outage | None:
        """Return the outage that this fix measures. `travel_m` is the odometer's at the fix."""
        outage = None
        if self._fix and self._reasons:
            projection = MapProjection(self._fix.latitude_deg, self._fix.longitude_deg)
            distance_m = float(abs(projection.to_metres(fix.latitude_deg, fix.longitude_deg)))
            odometer_m = abs(travel_m - self._fix_travel_m)
            distance_m -= odometer_m
            if distance_m < MAX_DISTANCE_M and odometer_m < MAX_ODOMETER_M:
                totals.unmeasured_s = max(0.0, totals.unmeasured_s - self._unmeasured_s)
                self._unmeasured_s = 0.0
                if distance_m >= (0 if has_speed else MIN_DISTANCE_M):
                    end_s = max(min(fix.measured_s, self._end_s) if has_speed else fix.measured_s, self._start_s + 1e-3)
                    outage = Outage(self._start_s, end_s, distance_m, self._reasons)
                elif not has_speed:
                    return None
        self._fix, self._fix_travel_m, self._unmeasured_s = fix, travel_m, 0.0
        self._reasons, self._start_s = () if has_speed else self._reasons, fix.measured_s
        return outage
