"""Checks the velocity that a receiver reports against the one derived from its positions."""

import math

from sprayerd.speed.nmea.headings import MAX_ALIGNED_DEG, MIN_OPPOSED_DEG, compute_angle_deg
from sprayerd.speed.nmea.position_velocity import Velocity
from sprayerd.speed.nmea.standstill import MATCH_FRACTION, MAX_DRIFT_MPS

MAX_ZERO_MPS = 0.02
ZERO_SPEED_TIMEOUT_S = 0.95  # positions that advance on one course for this long override a reported zero
MAX_DERIVED_AGE_S = 1.05  # the speed sentence may precede the position sentence of its fix


class VelocityChecker:
    def __init__(self) -> None:
        self._derived: Velocity | None = None
        self._derived_s = -math.inf
        self._moving_since_s = self._zero_since_s = math.inf

    def add_derived_velocity(self, fix_s: float, velocity: Velocity | None) -> None:
        if not velocity or velocity.speed_mps < MAX_DRIFT_MPS:
            self._moving_since_s = math.inf
        elif self._moving_since_s == math.inf or _compute_course_error_deg(velocity, self._derived) > MAX_ALIGNED_DEG:
            self._moving_since_s = fix_s
        self._derived, self._derived_s = velocity, fix_s

    def correct_velocity(self, fix_s: float, reported: Velocity, *, lacks_course: bool) -> Velocity:
        """`lacks_course` is whether the sentence has no course field; an empty field means a standstill."""
        self._zero_since_s = min(self._zero_since_s, fix_s) if reported.speed_mps < MAX_ZERO_MPS else math.inf
        if not (derived := self._derived) or fix_s - self._derived_s > MAX_DERIVED_AGE_S:
            return reported
        if self._derived_s - max(self._zero_since_s, self._moving_since_s) > ZERO_SPEED_TIMEOUT_S:
            return derived
        is_speed_confirmed = derived.speed_mps > MATCH_FRACTION * reported.speed_mps
        is_course_contradicted = (
            self._derived_s > self._moving_since_s
            and reported.speed_mps > MATCH_FRACTION * derived.speed_mps
            and _compute_course_error_deg(reported, derived) > MIN_OPPOSED_DEG
        )
        if is_speed_confirmed and (lacks_course or is_course_contradicted):
            return reported._replace(course_deg=derived.course_deg)
        return reported


def _compute_course_error_deg(first: Velocity, second: Velocity | None) -> float:
    if second is None or first.course_deg is None or second.course_deg is None:
        return 0.0
    return abs(compute_angle_deg(first.course_deg, second.course_deg))
