"""Selects every Nth frame, or an earlier one where ground coverage requires it."""

import math
from dataclasses import dataclass

from sprayerd.core.mapping.footprint import Footprint
from sprayerd.core.scheduling.motion import Motion

MIN_USABLE_FRACTION = 0.6
DEPTH_TOLERANCE = 0.05  # the overlap absorbs this fraction of the footprint's depth


@dataclass(frozen=True)
class Stride:
    every_nth_frame: int = 10
    is_fixed: bool = False
    overlap: float = 0.25  # minimum fraction of an observation that the next one covers again


class FrameSelector:
    def __init__(self, footprint: Footprint, stride: Stride) -> None:
        self._stride = stride
        self.set_footprint(footprint)
        self._skipped_count = math.inf
        self._previous_exposure_s = math.nan
        self._selected_at_m = [math.inf, math.inf]
        self._selected_depth_fraction = 1.0

    def set_footprint(self, footprint: Footprint) -> None:
        self._footprint, lane_offsets_m = footprint, footprint.right_m.tolist()
        self._ends_m = (min(lane_offsets_m, default=0.0), max(lane_offsets_m, default=0.0))

    def is_delay_excessive(self, speed_mps: float, delay_s: float) -> bool:
        """Return whether `delay_s` leaves too little of each observation to spray."""
        usable_m, prompt_m = (
            self._footprint.compute_usable_depth_m(speed_mps, latency_s) for latency_s in (delay_s, 0.0)
        )
        return usable_m < MIN_USABLE_FRACTION * prompt_m

    def should_process_frame(
        self,
        exposure_s: float,
        motion: Motion,
        delay_s: float,
        *,
        is_uncertain: bool = False,
        depth_fraction: float = 1.0,
    ) -> bool:
        """Call once per frame. `delay_s` is the latency from exposure to plan; `is_uncertain` requests a frame now.

        `depth_fraction` is the footprint's present depth at the top of the plants, over its nominal depth.
        """
        depth_fraction = min(1.0, depth_fraction + DEPTH_TOLERANCE)
        interval_s = exposure_s - self._previous_exposure_s
        self._previous_exposure_s = exposure_s
        end_motions = [motion.get_point_motion(right_m) for right_m in self._ends_m]
        self._skipped_count += 1
        is_selected = self._skipped_count >= self._stride.every_nth_frame
        if not (is_selected or self._stride.is_fixed):
            next_s = exposure_s + interval_s
            distance_m = max(
                abs(end.predict_travel_m(next_s) - at_m)
                for end, at_m in zip(end_motions, self._selected_at_m, strict=True)
            )
            usable_m = self._footprint.compute_usable_depth_m(
                max(end.predict_speed_mps(next_s) for end in end_motions), delay_s
            )
            usable_m *= min(depth_fraction, self._selected_depth_fraction)
            is_selected = is_uncertain or distance_m > max(0.0, usable_m * (1 - self._stride.overlap))
        if is_selected:
            self._selected_depth_fraction = depth_fraction
            self._skipped_count, self._selected_at_m = 0, [end.predict_travel_m(exposure_s) for end in end_motions]
        return is_selected
