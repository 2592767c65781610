"""Limits a camera's tracking while the computer is overloaded: a weed that is not detected cannot be placed."""

import math

MIN_OVERLOAD_S = 0.3
# The suspension grows by this factor if the overload recurs within the longest one.
MIN_SUSPENSION_S, MAX_SUSPENSION_S, SUSPENSION_FACTOR = 4.0, 120.0, 4.0
# The backlog is a frame's age beyond the camera's least, which may rise at this rate.
AGE_DRIFT_FRACTION = 0.003
MAX_DETECTOR_FRAME_BACKLOG_S = 0.12  # any other frame's limit is one frame interval


class LoadShedder:
    """Call each method once for each frame."""

    def __init__(self, interval_s: float) -> None:
        self._interval_s, self._min_age_s = interval_s, math.inf
        self._overloaded_since_s, self._resume_s, self._suspension_s = math.inf, -math.inf, MIN_SUSPENSION_S

    def has_backlog(self, age_s: float, *, is_for_detector: bool) -> bool:
        self._min_age_s = min(age_s, self._min_age_s + AGE_DRIFT_FRACTION * self._interval_s)
        return age_s - self._min_age_s >= (MAX_DETECTOR_FRAME_BACKLOG_S if is_for_detector else self._interval_s)

    def is_suspended(self, now_s: float, *, is_overloaded: bool) -> bool:
        if now_s < self._resume_s:
            return True
        self._overloaded_since_s = min(self._overloaded_since_s, now_s) if is_overloaded else math.inf
        if now_s - self._overloaded_since_s < MIN_OVERLOAD_S:
            return False
        is_recurring = now_s < self._resume_s + MAX_SUSPENSION_S
        self._suspension_s = (
            min(SUSPENSION_FACTOR * self._suspension_s, MAX_SUSPENSION_S) if is_recurring else MIN_SUSPENSION_S
        )
        self._overloaded_since_s, self._resume_s = math.inf, now_s + self._suspension_s
        return True
