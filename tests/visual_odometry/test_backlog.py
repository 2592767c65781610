"""A computer that is too slow to track every frame must not delay the detector's."""

import pytest

from benchmarks.boom_scenes import build_boom_config
from sprayerd.config.rig import build_rig
from sprayerd.core.controller import Controller
from sprayerd.pipeline.frame_consumers import FrameConsumers
from sprayerd.pipeline.load_shedder import LoadShedder
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field

FRAME_COST_S, STREAM_DELAY_S = 0.05, 0.3


def test_the_backlog_stays_bounded_when_a_frame_costs_more_than_its_interval():
    config = build_boom_config()
    camera = FieldCamera(generate_disc_field(2, 1.4, []), Drive([(0, 0)], 10), config.camera[0])
    consumers = FrameConsumers(0, config, camera, Controller(build_rig(config)), ())
    now_s, backlogs_s, decoded_count = 0.0, [], 0
    for exposure_s in iter(camera.grab, None):
        now_s = max(now_s, exposure_s + STREAM_DELAY_S)
        backlogs_s.append(now_s - exposure_s - STREAM_DELAY_S)
        if consumers.should_decode_frame(exposure_s, 0.03, now_s - exposure_s):
            now_s, decoded_count = now_s + FRAME_COST_S, decoded_count + 1
    assert max(backlogs_s) < 0.15
    assert decoded_count > 150


def test_tracking_is_suspended_for_longer_each_time_that_it_overloads_the_detector():
    shedder, was_suspended, resumed_s = LoadShedder(1 / 30), False, []
    for step in range(3000):
        is_suspended = shedder.is_suspended(step / 30, is_overloaded=not was_suspended)
        resumed_s += [step / 30] * (was_suspended and not is_suspended)
        was_suspended = is_suspended
    assert resumed_s == pytest.approx([4.3, 20.7, 85.0], abs=0.3)


def test_a_brief_overload_does_not_suspend_tracking():
    shedder = LoadShedder(1 / 30)
    assert not any(shedder.is_suspended(step / 30, is_overloaded=step % 30 < 5) for step in range(300))
