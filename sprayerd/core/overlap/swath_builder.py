"""Converts the coverage tracker's results, which are intervals of time, to swaths on the map."""

import math
from collections import deque
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from sprayerd.core.coverage.strips import BoomStrips
from sprayerd.core.coverage.totals import MISSED_CLASSES, get_coverage_class
from sprayerd.core.coverage.updates import CoverageUpdate, SprayedArea, UnsprayedArea
from sprayerd.core.events import Anchor, Event, Position, RunEnded
from sprayerd.core.geofence.map_projection import MapProjection
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.odometry.track import Pose
from sprayerd.core.overlap.boom_locator import BoomLocator
from sprayerd.core.overlap.swath import GroundClass, Patch, Pixels, Swath, get_quality, to_pixels
from sprayerd.core.rig import Rig

MIN_DURATION_S = 0.19
MIN_LENGTH_M = 0.02
MAX_PENDING_COUNT = 100  # swaths that wait for a heading or a fix
MAX_LOCATED_PER_STEP = 3  # bounds the duration of a step
MIN_OUTAGE_M, MAX_OUTAGE_M = 0.2, 300.0  # a shorter one has no direction, and a longer one is seldom straight
OUTAGE_SWATH_M = 5.0
FRACTION_DECIMALS, PIXEL_DECIMALS = 4, 2


class _PendingSwath(NamedTuple):
    start: Pose
    end: Pose
    patches: tuple[Patch, ...]
    is_certain: bool  # if False, its quality is 0, so the overlap shut-off ignores it


class SwathBuilder:
    def __init__(self, rig: Rig, odometry: Odometry, locator: BoomLocator) -> None:
        strips = BoomStrips(rig.nozzles)
        self._odometry, self._locator, self._bands_m = odometry, locator, strips.bands_m.tolist()
        self._left_m, self._right_m = float(strips.edges_m[0]), float(strips.edges_m[-1])
        ahead_m = float(np.mean([nozzle.ahead_m for nozzle in rig.nozzles]))
        self._boom_ends = ahead_m + 1j * np.array([self._left_m, self._right_m])
        self._gaps_m = [strips.edges_m[index : index + 2].tolist() for index in np.flatnonzero(strips.widths_m == 0)]
        self._start_s, self._start_pose, self._start_covered_m2 = -math.inf, Pose(), 0.0
        self._unsprayed: list[UnsprayedArea] = []
        self._sprayed: list[SprayedArea] = []
        self._pending: deque[_PendingSwath] = deque(maxlen=MAX_PENDING_COUNT)
        self._last_edge: tuple[Pose, Pixels] | None = None
        self._antenna = complex(rig.antenna.ahead_m, rig.antenna.right_m)
        self._anchor: Anchor | None = None
        self._outage_swaths: list[Swath] = []

    def add_update(self, update: CoverageUpdate, event: Event, *, is_dose_certain: bool) -> None:
        anchor, self._anchor, is_last = self._anchor, update.anchor, isinstance(event, RunEnded)
        if isinstance(event, Position):  # a fix classifies ground only when it measures an outage
            if anchor and any(get_coverage_class(area.reason) in MISSED_CLASSES for area in update.unsprayed):
                self._add_outage(anchor, event)
            return
        if not self._odometry.has_pose_at(event.at_s):
            self._pending.clear()  # their poses predate a reset of the odometry
        self._unsprayed += update.unsprayed
        self._sprayed += update.sprayed
        if not (update.end_s - self._start_s >= MIN_DURATION_S or (is_last and update.end_s > self._start_s)):
            return
        end_pose, covered_m2 = self._odometry.get_pose_at(update.end_s), update.totals["covered_m2"]
        length_m = end_pose.travel_m - self._start_pose.travel_m
        has_path = self._odometry.has_pose_at(self._start_s)
        if has_path and length_m >= MIN_LENGTH_M and covered_m2 > self._start_covered_m2:
            patches = self._build_patches(update.end_s, length_m, end_pose.heading_rad - self._start_pose.heading_rad)
            # With no fix, the odometry may have missed a turn.
            is_certain = is_dose_certain and self._locator.has_fix
            self._pending.append(_PendingSwath(self._start_pose, end_pose, patches, is_certain))
        self._start_s, self._start_pose, self._start_covered_m2 = update.end_s, end_pose, covered_m2
        self._unsprayed, self._sprayed = [], []

    def pop_swaths(self) -> list[Swath]:
        swaths, self._outage_swaths = self._outage_swaths, []
        while self._pending and self._locator.heading_uncertainty_rad < math.inf and len(swaths) < MAX_LOCATED_PER_STEP:
            start, end, patches, is_certain = self._pending.popleft()
            # Consecutive swaths share an edge, so that a new fix leaves no gap between them.
            if self._last_edge and self._last_edge[0] == start:
                start_edge = self._last_edge[1]
            else:
                start_edge = self._locator.to_pixels(start, self._boom_ends)
            self._last_edge = end, self._locator.to_pixels(end, self._boom_ends)
            quality = get_quality(self._locator.estimate_margin_m(start)) if is_certain else 0
            swaths.append(_build_swath(start_edge, self._last_edge[1], quality, patches))
        return swaths

    def _build_patches(self, end_s: float, length_m: float, yaw_rad: float) -> tuple[Patch, ...]:
        start_s, width_m = self._start_s, self._right_m - self._left_m
        areas = [(GroundClass.HELD_OFF, *gap_m, start_s, end_s) for gap_m in self._gaps_m]
        for area in self._unsprayed:
            is_missed = get_coverage_class(area.reason) in MISSED_CLASSES
            areas.append((GroundClass.MISSED if is_missed else GroundClass.HELD_OFF, *area[1:5]))
        if yaw_rad:  # beyond the centre of a turn, the boom moves backwards
            centre_m = length_m / yaw_rad
            areas.append((GroundClass.HELD_OFF, *sorted([centre_m, centre_m * math.inf]), start_s, end_s))
        areas += [(GroundClass.SPRAYED, *self._bands_m[spot.nozzle], *spot[1:3]) for spot in self._sprayed]
        patches = (
            Patch(
                int(ground_class),
                *(_to_fraction((edge_m - self._left_m) / width_m) for edge_m in (left_m, right_m)),
                *(_to_fraction((at_s - start_s) / (end_s - start_s)) for at_s in (from_s, to_s)),
            )
            for ground_class, left_m, right_m, from_s, to_s in areas
        )
        return tuple(patch for patch in patches if patch.right > patch.left and patch.end > patch.start)

    def _add_outage(self, anchor: Anchor, fix: Position) -> None:
        """Draw the ground missed with no speed as the totals count it: along the straight line between two fixes."""
        projection = MapProjection(anchor.latitude_deg, anchor.longitude_deg)
        end = complex(projection.to_metres(fix.latitude_deg, fix.longitude_deg))
        if not MIN_OUTAGE_M <= abs(end) <= MAX_OUTAGE_M:
            return
        # Ground that was dosed keeps its class, so the strip may start early.
        distances_m = np.linspace(min(0.0, anchor.offset_m), abs(end), math.ceil(abs(end) / OUTAGE_SWATH_M) + 1)
        points = (distances_m[:, None] + self._boom_ends - self._antenna) * end / abs(end)
        edges, patches = to_pixels(*projection.to_degrees(points)), (Patch(int(GroundClass.MISSED), 0, 1, 0, 1),)
        self._outage_swaths += [_build_swath(start, stop, 0, patches) for start, stop in pairwise(edges)]


def _build_swath(start_edge: Pixels, end_edge: Pixels, quality: int, patches: tuple[Patch, ...]) -> Swath:
    start_left, start_right, end_left, end_right = (
        (round(corner.real, PIXEL_DECIMALS), round(corner.imag, PIXEL_DECIMALS))
        for corner in [*start_edge.tolist(), *end_edge.tolist()]
    )
    return Swath((start_left, start_right, end_left, end_right), quality, patches)


def _to_fraction(value: float) -> float:
    return round(min(max(0.0, float(value)), 1.0), FRACTION_DECIMALS)
