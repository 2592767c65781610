"""The only computation of area and litres. Status, cab, metrics, report and export all read its results."""

import math
from collections import deque
from collections.abc import Collection, Mapping, Sequence

import numpy as np

from sprayerd.core.coverage.outage import OutageMeter
from sprayerd.core.coverage.segment import Classification, Segment, SegmentClassifier
from sprayerd.core.coverage.totals import (
    INHIBITED_CLASSES,
    MISSED_CLASSES,
    CoverageClass,
    CoverageTotals,
    Reason,
    get_coverage_class,
)
from sprayerd.core.coverage.updates import CoverageUpdate, PulseKind
from sprayerd.core.coverage.wet_intervals import WetIntervals
from sprayerd.core.events import JobResumed, Position, ValveEdgesFired
from sprayerd.core.faults import Fault
from sprayerd.core.geofence.map_projection import is_valid_fix
from sprayerd.core.mapping.ground_map import RETENTION_BEHIND_M, GroundMap
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.odometry.track import Pose
from sprayerd.core.scheduling.interlock import InterlockResult, evaluate_interlocks
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Plan

MAX_SEGMENT_S = 0.1
MAX_SEGMENT_M = 0.6 * RETENTION_BEHIND_M  # the ground map must still contain the whole segment
EDGE_REPORT_DELAY_S = 0.06  # from a driver firing an edge to the core receiving it
LATE_EDGE_S = 0.05
# A boom that has reversed and is further than this from its old path is over new ground.
MAX_RETRACE_OFFSET_M = 0.25
MAX_INTERVAL_COUNT = 256  # each ends at a reversal, or where the whole boom is inhibited
_INTERLOCK_REASONS = {InterlockResult.STOPPED: Reason.STOPPED, InterlockResult.TOO_SLOW: Reason.TOO_SLOW}


class CoverageTracker:
    """Ground is split into segments where liquid commanded now would land, and classified once its edges are known."""

    def __init__(self, nozzles: Sequence[Nozzle], odometry: Odometry, ground_map: GroundMap) -> None:
        self.totals = CoverageTotals()
        self.update: CoverageUpdate | None = None  # the current step's result; the core clears it
        self.alarms: set[Fault] = set()  # raised by the current step; the core clears it
        self.placement_sigma_m = 0.0  # the core sets it
        self.classifier = SegmentClassifier(nozzles)
        self._nozzles, self._odometry, self._ground_map = nozzles, odometry, ground_map
        self._lag_s = max(nozzle.on_lag_s for nozzle in nozzles)
        self._min_lag_s = min(min(nozzle.on_lag_s, nozzle.off_lag_s) for nozzle in nozzles)
        self._pattern_m = max(nozzle.metering.pattern_m if nozzle.metering else 0.0 for nozzle in nozzles)
        self._wet_intervals, self._outages = WetIntervals(nozzles), OutageMeter()
        self._pending: deque[tuple[Segment, float]] = deque()  # each with the odometer's travel at its end
        self._boundary_s: float | None = None
        self._origin_s, self._boundary_pose = math.nan, Pose()
        self._classified_m = 0.0
        self._classified_s = -math.inf
        self._furthest_pose: Pose | None = None  # where reversing began, until the boom has passed it again
        self._covered_intervals_m: deque[tuple[float, float]] = deque(maxlen=MAX_INTERVAL_COUNT)  # of travel

    @property
    def open_nozzles(self) -> Collection[int]:
        return self._wet_intervals.open_pulses.keys()

    def record_edges(self, event: ValveEdgesFired, plan: Plan) -> None:
        for edge, planned_s in zip(event.edges, event.planned_s, strict=True):
            if edge.on:
                self.totals.pulses += 1
                self.totals.late_sprays += edge.at_s - planned_s > LATE_EDGE_S
            self._wet_intervals.add_edge(edge, plan)

    def set_flow(self, flow_scale: float, dry_nozzles: Mapping[int, str]) -> None:
        self._wet_intervals.flow_scale, self._wet_intervals.dry_nozzles = flow_scale, dry_nozzles

    def record_position(self, fix: Position) -> None:
        if is_valid_fix(fix.latitude_deg, fix.longitude_deg):
            travel_m, has_speed = (
                self._odometry.get_pose_at(fix.measured_s).travel_m,
                self._odometry.has_pose_at(fix.at_s),
            )
            if outage := self._outages.add_fix(fix, travel_m, self.totals, has_speed=has_speed):
                areas_m2 = self.classifier.strips.compute_areas_m2(outage.distance_m, 0.0)
                segment = self.classifier.build_uniform_segment(outage.start_s, outage.end_s, areas_m2, outage.reasons)
                self._publish_update([self.classifier.classify_segment(segment, ())])

    def resume_job(self, event: JobResumed) -> None:
        """Continue from an earlier run's totals. The first fix measures the ground driven since."""
        self.totals = CoverageTotals.from_sum(self.totals.to_dict(), event.totals)
        if event.anchor:
            self._outages.restore_anchor(event.anchor, event.stopped_s)
        reason = Fault.RESTARTED if event.was_armed else Reason.DISARMED
        self._add_outage(event.stopped_s, event.at_s, [reason] * len(self._nozzles))
        self._classified_s = event.at_s
        self._publish_update([])

    def is_segment_due(self, now_s: float) -> bool:
        if self._boundary_s is None:
            return True
        elapsed_s = now_s + self._lag_s - self._boundary_s
        return elapsed_s >= MAX_SEGMENT_S - 1e-6 or elapsed_s * self._odometry.motion.speed_mps >= MAX_SEGMENT_M

    def end_segment(self, now_s: float, plan: Plan, closed_reasons: Sequence[str | None]) -> None:
        """End a segment. Call it before `closed_reasons` changes or observations are dropped.

        `closed_reasons` gives, for each nozzle, which switch, zone or fault has kept it closed during the segment.
        """
        self._end_segment_at(now_s, now_s + self._lag_s, plan, closed_reasons)

    def classify_due_segments(self, now_s: float) -> None:
        """Classify the segments on which no edge that is still unreported can land."""
        if self._pending:
            speed_mps = max(self._odometry.motion.predict_speed_mps(now_s), self._nozzles[0].standstill_mps)
            self._classify_until(now_s + self._min_lag_s - EDGE_REPORT_DELAY_S - self._pattern_m / speed_mps)

    def finish(self, now_s: float, plan: Plan, closed_reasons: Sequence[str | None]) -> None:
        """Classify all segments, up to where the last liquid lands."""
        last_end_s = self._wet_intervals.last_end_s
        self._end_segment_at(now_s, last_end_s if math.isfinite(last_end_s) else now_s, plan, closed_reasons)
        self._classify_until(math.inf)
        self._publish_update([])

    def _end_segment_at(self, now_s: float, end_s: float, plan: Plan, closed_reasons: Sequence[str | None]) -> None:
        if self._boundary_s is None or end_s == self._origin_s:
            # No liquid could land on the ground that the boom crosses before this.
            self._boundary_s, self._origin_s, self._boundary_pose = end_s, end_s, self._odometry.get_pose_at(end_s)
        start_s, self._boundary_s = self._boundary_s, max(self._boundary_s, end_s)
        if end_s <= start_s:
            return
        dry_nozzles = self._wet_intervals.dry_nozzles
        reasons = [
            reason or dry_nozzles.get(index) or self._get_motion_reason(plan, index, now_s)
            for index, reason in enumerate(closed_reasons)
        ]
        start, end = self._boundary_pose, self._odometry.get_pose_at(end_s)
        if end.travel_m > start.travel_m:
            segment = self.classifier.build_observed_segment(
                (start_s, end_s), (start, end), reasons, plan.spans, self._ground_map
            )
            self._boundary_pose = end
            for fractions in self._find_repeated_fractions(start, end):
                self.classifier.mark_repeated_rows(segment, *fractions)
            if any(get_coverage_class(reason) not in INHIBITED_CLASSES for reason in reasons):
                self._add_covered_interval(start.travel_m, end.travel_m)
            if segment.is_blind:
                self.alarms.add(Fault.GROUND_UNSEEN)
            if Reason.TOO_SLOW in reasons:
                self.alarms.add(Fault.TOO_SLOW)
        else:
            # Unless it is reversing, the odometer has only corrected a prediction, and no ground is crossed.
            if plan.motion.predict_speed_mps(now_s) < 0:
                self._furthest_pose, self._boundary_pose = self._furthest_pose or start, end
                if plan.permits.armed and start.travel_m > end.travel_m:
                    self.alarms.add(Fault.REVERSING)
            areas_m2 = self.classifier.strips.compute_areas_m2(
                start.travel_m - self._boundary_pose.travel_m, start.heading_rad - self._boundary_pose.heading_rad
            )
            segment = self.classifier.build_uniform_segment(start_s, end_s, areas_m2, [Reason.REVERSED] * len(reasons))
        self._pending.append((segment, self._boundary_pose.travel_m))
        if not self._odometry.has_pose_at(now_s):
            self._add_outage(start_s, end_s, reasons)

    def _get_motion_reason(self, plan: Plan, index: int, now_s: float) -> Reason:
        nozzle = self._nozzles[index]
        interlock = evaluate_interlocks(
            plan.permits,
            index,
            nozzle,
            nozzle.get_speed_envelope(plan.motion).predict_speed_mps(now_s),
            leased=True,
            now_s=now_s,
        )
        return _INTERLOCK_REASONS.get(interlock, Reason.UNSEEN)

    def _find_repeated_fractions(self, start: Pose, end: Pose) -> list[tuple[float, float]]:
        """Return the parts of a segment that the boom had covered before it reversed."""
        if not (furthest := self._furthest_pose):
            return []
        remaining_m = furthest.travel_m - start.travel_m
        arrival = start.move_along_arc(remaining_m, furthest.heading_rad - start.heading_rad)
        if remaining_m <= 0:
            self._furthest_pose = None
        elif abs(arrival.position - furthest.position) > MAX_RETRACE_OFFSET_M:
            self._furthest_pose = None
            self._covered_intervals_m.clear()
        fractions = (np.reshape(self._covered_intervals_m, (-1, 2)) - start.travel_m) / (end.travel_m - start.travel_m)
        return [(lower, upper) for lower, upper in fractions.clip(0, 1).tolist() if upper > lower]

    def _add_covered_interval(self, start_m: float, end_m: float) -> None:
        intervals_m = self._covered_intervals_m
        intervals_m.append((intervals_m.pop()[0] if intervals_m and intervals_m[-1][1] == start_m else start_m, end_m))

    def _add_outage(self, start_s: float, end_s: float, reasons: Sequence[str]) -> None:
        is_missed = any(get_coverage_class(reason) in MISSED_CLASSES for reason in reasons)
        unmeasured_s = (end_s - start_s) * is_missed
        self.totals.unmeasured_s += unmeasured_s
        self._outages.add_outage(start_s, end_s, reasons, unmeasured_s)

    def _classify_until(self, until_s: float) -> None:
        results = []
        while self._pending and self._pending[0][0].end_s <= until_s:
            segment, self._classified_m = self._pending.popleft()
            self._classified_s = segment.end_s
            results.append(
                self.classifier.classify_segment(segment, self._wet_intervals.pop_intervals_until(segment.end_s))
            )
        if results:
            self._publish_update(results)

    def _publish_update(self, results: Sequence[Classification]) -> None:
        totals = self.totals
        unsprayed, sprayed = (self.update.unsprayed, self.update.sprayed) if self.update else ([], [])
        covered_m2 = totals.covered_m2
        for result in results:
            totals.add_area(CoverageClass.CLEAN, result.clean_m2)
            totals.add_area(CoverageClass.SPRAYED, sum(area.area_m2 for area in result.sprayed))
            totals.litres += sum(area.litres for area in result.sprayed)
            for spot in result.sprayed:
                if spot.kind == PulseKind.BLANKET:
                    totals.blanket_m2 += spot.area_m2
                    totals.blanket_litres += spot.litres
                elif spot.kind == PulseKind.PRIMING:
                    totals.primed_litres += spot.litres
            for area in result.unsprayed:
                totals.add_area(get_coverage_class(area.reason), area.area_m2)
            unsprayed += result.unsprayed
            sprayed += result.sprayed
        totals.uncertainty_m3 += self.placement_sigma_m * (totals.covered_m2 - covered_m2)
        anchor = self._outages.get_anchor(self._classified_s, self._classified_m)
        self.update = CoverageUpdate(self._classified_s, unsprayed, sprayed, totals.to_dict(), anchor)
