"""Runs the core over a simulated drive with an imperfect speed source. Ground truth comes only from the drive."""

import numpy as np

from sprayerd.config.rig import build_rig
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation, OperatorCommand, SpeedSample
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.replay.virtual_run import VirtualRun
from sprayerd.speed.source import compute_timeout_s
from tests.core.harness import draw_score_map

OBSERVATION_INTERVAL_S = 0.2


def sample_speed(drive, interval_s=0.1, lag_s=0.0, noise_mps=0.0, seed=0):
    """A standstill reads exactly zero, as it does from a receiver's rest filter or a wheel."""
    rng = np.random.default_rng(seed)
    samples = []
    for measured_s in np.arange(0, drive.duration_s - lag_s, interval_s).tolist():
        speed_mps = drive.get_speed_mps(measured_s)
        speed_mps = speed_mps + rng.normal(0, noise_mps) if abs(speed_mps) > max(2 * noise_mps, 1e-9) else 0.0
        timeout_s, yaw_rate_rps = compute_timeout_s(interval_s), drive.get_yaw_rate_rps(measured_s)
        samples.append(SpeedSample(measured_s + lag_s, measured_s, speed_mps, timeout_s, noise_mps, yaw_rate_rps))
    return samples


def get_travel_m(drive, at_s):
    return drive.to_field_frame(at_s, 0, 0)[0]


def observe_field(drive, weeds, crop=None):
    """Return the observations of a straight drive. Plants are (near, far, left, right) boxes on the field."""

    def draw_at_travel(boxes, travel_m):
        return draw_score_map([(near_m - travel_m, far_m - travel_m, *sides) for near_m, far_m, *sides in boxes])

    observations = []
    for exposure_s in np.arange(0, drive.duration_s - 0.03, OBSERVATION_INTERVAL_S).tolist():
        travel_m = float(get_travel_m(drive, exposure_s))
        detection = DetectionResult(
            draw_at_travel(weeds, travel_m), None if crop is None else draw_at_travel(crop, travel_m)
        )
        observations.append(Observation(exposure_s + 0.03, 0, exposure_s, (320, 240), detection))
    return observations


def run_events(config, drive, events):
    """Return the commanded pulses and the core."""
    pulses = []
    run = VirtualRun(build_rig(config), [PulseObserver(pulses.append)])
    for event in sorted([OperatorCommand(0, "arm"), *events], key=lambda event: event.at_s):
        run.feed_event(event)
    run.finish(drive.duration_s)
    return pulses, run.core


def get_wet_intervals_m(drive, pulses):
    """Return where each pulse landed on a straight drive, for the default lags of `tests.rigs`."""
    return [tuple(get_travel_m(drive, [pulse.on_s + 0.042, pulse.off_s + 0.038]).tolist()) for pulse in pulses]


def measure_overlap_m(intervals_m, start_m, end_m):
    return sum(max(0.0, min(end_m, last_m) - max(start_m, first_m)) for first_m, last_m in intervals_m)
