"""The core on a virtual clock, fed with observations drawn in ground coordinates."""

import numpy as np

from sprayerd.config.rig import build_rig
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation, OperatorCommand, SpeedSample
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.replay.virtual_run import VirtualRun
from tests.rigs import build_config

# The default camera covers 0.72 to 1.68 m ahead, and 0.64 m to each side: 5 mm per pixel.
AHEAD_M = (1.68 - (np.arange(192) + 0.5) * 0.005)[:, None]
RIGHT_M = -0.64 + (np.arange(256) + 0.5) * 0.005


def draw_score_map(boxes, score=255):
    """Boxes are (near, far, left, right) in metres from the nozzles."""
    scores = np.zeros((192, 256), np.uint8)
    for near_m, far_m, left_m, right_m in boxes:
        scores[(near_m < AHEAD_M) & (far_m > AHEAD_M) & (left_m < RIGHT_M) & (right_m > RIGHT_M)] = score
    return scores


class CoreHarness:
    def __init__(self, armed=True, observers=(), **tables):
        self.pulses, self.now_s = [], 0.0
        self.run = VirtualRun(build_rig(build_config(**tables)), [PulseObserver(self.pulses.append), *observers])
        self.core = self.run.core
        if armed:
            self.send_command("arm")

    def feed_event(self, event_type, *fields, **keyword_fields):
        self.run.feed_event(event_type(self.now_s, *fields, **keyword_fields))
        return self

    def send_command(self, action, **fields):
        return self.feed_event(OperatorCommand, action, **fields)

    def drive(self, speed_mps, duration_s=0.0, yaw_rate_rps=None):
        """A speed of None sends no samples."""
        for step in range(round(duration_s / 0.05) + 1):
            self.now_s += 0.05 * bool(step)
            if speed_mps is not None:
                self.feed_event(SpeedSample, self.now_s, speed_mps, 0.5, yaw_rate_rps=yaw_rate_rps)
        self.run.advance_clock(self.now_s)
        return self

    def feed_observation(
        self, weeds=(), crop=None, score=255, camera=0, valid_mask=None, contacts=(), **observation_fields
    ):
        detection = DetectionResult(
            draw_score_map(weeds, score), None if crop is None else draw_score_map(crop), valid_mask, contacts
        )
        return self.feed_event(Observation, camera, self.now_s, (320, 240), detection, **observation_fields)

    def get_wet_intervals_m(self, speed_mps):
        """Return (nozzle, start_m, end_m) for each pulse, at a constant `speed_mps` and the default lags."""
        return [
            (pulse.nozzle, round((pulse.on_s + 0.042) * speed_mps, 3), round((pulse.off_s + 0.038) * speed_mps, 3))
            for pulse in self.pulses
        ]

    @property
    def open_nozzles(self):
        self.run.advance_clock(self.now_s + 1e-6)
        self.now_s += 1e-6
        return sorted(index + 1 for index in self.core.coverage.open_nozzles)

    @property
    def faults(self):
        return {active.fault.value for active in self.core.faults.active}
