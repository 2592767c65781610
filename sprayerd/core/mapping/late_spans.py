"""Counts spans that are first detected too late for the valve to open at their start."""

from collections.abc import Sequence

from sprayerd.core.events import Observation
from sprayerd.core.mapping.camera_tracks import CameraTracks
from sprayerd.core.mapping.footprint import Footprint
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Spans

TOLERANCE_M = 0.01
# Ground more than this far beyond the earliest reachable point cannot be late, margins included.
CHECKED_DISTANCE_M = 0.2


def count_late_spans(
    nozzles: Sequence[Nozzle],
    footprint: Footprint,
    observation: Observation,
    spans: tuple[Spans, Spans],
    tracks: CameraTracks,
) -> int:
    """`spans` are those before and after one observation."""
    old_spans, new_spans = spans
    odometer, now_s = tracks.odometers[observation.camera], observation.at_s
    motion, exposure_travel_m = odometer.motion, odometer.get_pose_at(observation.exposure_s).travel_m
    moved_m = motion.predict_travel_m(now_s) - exposure_travel_m + motion.predict_speed_mps(now_s) * footprint.lag_s
    late_count = 0
    for index in footprint.lanes[footprint.near_m < moved_m + CHECKED_DISTANCE_M].tolist():
        if new_spans[index] != old_spans[index]:
            nozzle, motion = nozzles[index], tracks.odometers[tracks.lane_cameras[index]].motion
            reachable_m = motion.get_point_motion(nozzle.right_m).predict_travel_m(now_s + nozzle.on_lag_s)
            late_count += sum(
                not any(start_m < old_end_m and old_start_m < end_m for old_start_m, old_end_m in old_spans[index])
                for start_m, end_m in new_spans[index]
                if start_m < reachable_m - TOLERANCE_M
            )
    return late_count
