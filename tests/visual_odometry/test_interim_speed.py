"""A camera's speed between the samples of a 1 Hz source, from exact poses."""

import numpy as np
import pytest

from benchmarks.boom_scenes import build_boom_config
from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.core.events import CameraPose, SpeedSample

FPS = 30


@pytest.mark.parametrize("standstill_reading_mps", [0.0, 0.02])
def test_sway_after_a_stop_between_two_samples_is_not_a_start(standstill_reading_mps):
    """The machine stops at 2.3 s, sways by 15 mm at 3 Hz, and starts at 4.1 s."""
    times_s = np.arange(5 * FPS) / FPS
    machine_mps = np.interp(times_s, [2, 2.3, 4.1, 4.6], [1, 0, 0, 1])
    speeds_mps = machine_mps + 0.28 * np.sin(6 * np.pi * times_s) * ((times_s > 2.33) & (times_s < 4))
    controller, estimates_mps = Controller(build_rig(build_boom_config())), np.zeros(len(times_s))
    for index, (at_s, speed_mps) in enumerate(zip(times_s.tolist(), speeds_mps.tolist(), strict=True)):
        if index:
            previous_s = float(times_s[index - 1])
            controller.step(CameraPose(at_s, 0, at_s, previous_s, speed_mps / FPS, 0, 0, 1, speed_mps=speed_mps))
        if index % FPS == 0:
            reading_mps = float(machine_mps[index]) or standstill_reading_mps
            controller.step(SpeedSample(at_s, at_s, reading_mps, 2.5, 0.01, basis="ground"))
        estimates_mps[index] = controller.odometry.motion.speed_mps
    assert abs(estimates_mps[(times_s > 2.45) & (times_s < 4.1)]).max() < 0.1
    assert estimates_mps[round(4.7 * FPS)] == pytest.approx(1, abs=0.25)
