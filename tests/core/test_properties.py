from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.config.rig import build_rig
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation, OperatorCommand, SpeedSample, ValveEdgesFired
from sprayerd.core.odometry.track import Pose, Track
from sprayerd.core.scheduling.motion import Motion
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.replay.virtual_run import VirtualRun
from sprayerd.simulation.drive import Drive
from tests.core.harness import draw_score_map
from tests.rigs import build_config

DURATION_S = 8
LAGS_MS = st.sampled_from([0, 5, 12, 40, 90])


class EdgeObserver(PulseObserver):
    def __init__(self):
        self.pulses, self.edges = [], []
        super().__init__(self.pulses.append)

    def on_step(self, event, controller):
        super().on_step(event, controller)
        self.edges += event.edges if isinstance(event, ValveEdgesFired) else ()


def run_pass(drive, weeds, nozzles, armed_s=((0, DURATION_S),)):
    """Weeds are boxes on the field."""
    observer = EdgeObserver()
    run = VirtualRun(build_rig(build_config(nozzles=nozzles)), [observer])
    events = [
        OperatorCommand(at_s, action) for span in armed_s for at_s, action in zip(span, ("arm", "disarm"), strict=True)
    ]
    for at_s in np.arange(0, DURATION_S, 0.1).tolist():
        travel_m = float(drive.to_field_frame(at_s, 0, 0)[0])
        scores = draw_score_map([(near_m - travel_m, far_m - travel_m, *sides) for near_m, far_m, *sides in weeds])
        events += [
            SpeedSample(at_s, at_s, drive.get_speed_mps(at_s), 0.5),
            Observation(at_s + 0.03, 0, at_s, (320, 240), DetectionResult(scores)),
        ]
    for event in sorted(events, key=lambda event: event.at_s):
        run.feed_event(event)
    run.finish(DURATION_S)
    return observer


def generate_weed_boxes(rng, weed_count, length_m):
    corners = rng.uniform((0.9, -0.58), (length_m, 0.5), (weed_count, 2))
    return [
        (near_m, near_m + depth_m, left_m, left_m + width_m)
        for (near_m, left_m), (depth_m, width_m) in zip(corners, rng.uniform(0.012, 0.08, (weed_count, 2)), strict=True)
    ]


@given(
    seed=st.integers(0, 2**32),
    speeds_mps=st.lists(st.sampled_from([-1.5, -0.5, 0, 0, 0.5, 1.5, 2.5]), min_size=5, max_size=5),
    lags_ms=st.fixed_dictionaries({"open_ms": LAGS_MS, "close_ms": LAGS_MS, "flight_ms": LAGS_MS}),
    switches_s=st.lists(st.floats(0, DURATION_S), min_size=4, max_size=4),
)
def test_valves_open_only_armed_and_moving_forward_and_always_close(seed, speeds_mps, lags_ms, switches_s):
    drive = Drive([(2 * index, speed_mps) for index, speed_mps in enumerate(speeds_mps)], DURATION_S)
    arm_s, disarm_s, rearm_s, end_s = sorted(switches_s)
    armed_s = ((arm_s, disarm_s), (rearm_s, end_s))
    observer = run_pass(
        drive, [*generate_weed_boxes(np.random.default_rng(seed), 60, 12), (-20, 20, 0.4, 0.6)], lags_ms, armed_s
    )
    for nozzle in range(12):
        edges = [edge for edge in observer.edges if edge.valve == nozzle]
        assert [edge.on for edge in edges] == [True, False] * (len(edges) // 2)
        assert all(earlier.at_s <= later.at_s for earlier, later in pairwise(edges))
        assert all(on.at_s - off.at_s > 0.0099 for off, on in zip(edges[1::2], edges[2::2], strict=False))
    for pulse in observer.pulses:
        assert any(start_s - 1e-5 <= pulse.on_s and pulse.off_s <= end_s + 1e-5 for start_s, end_s in armed_s)
        assert min(drive.get_speed_mps(at_s) for at_s in np.linspace(pulse.on_s, pulse.off_s, 50)) > 0


@given(
    seed=st.integers(0, 2**32),
    speeds_mps=st.lists(st.floats(0.5, 3.5), min_size=2, max_size=2),
    lags_ms=st.fixed_dictionaries({"open_ms": LAGS_MS, "close_ms": LAGS_MS, "flight_ms": LAGS_MS}),
)
def test_every_reachable_weed_cell_is_covered(seed, speeds_mps, lags_ms):
    drive = Drive([(0, speeds_mps[0]), (DURATION_S, speeds_mps[1])], DURATION_S)
    weeds = generate_weed_boxes(np.random.default_rng(seed), 80, float(drive.to_field_frame(DURATION_S, 0, 0)[0]) - 0.6)
    pulses = run_pass(drive, weeds, lags_ms).pulses
    on_lag_s, off_lag_s = ((lags_ms[key] + lags_ms["flight_ms"]) / 1000 for key in ("open_ms", "close_ms"))
    spans = [
        (pulse.nozzle, *drive.to_field_frame([pulse.on_s + on_lag_s, pulse.off_s + off_lag_s], 0, 0)[0])
        for pulse in pulses
    ]
    for near_m, far_m, left_m, right_m in weeds:
        for across_m in (left_m + 0.006, right_m - 0.006):
            nozzle = int((across_m + 0.6) / 0.1) + 1
            for ahead_m in np.linspace(near_m, far_m, 5):
                assert any(wet_nozzle == nozzle and start_m <= ahead_m <= end_m for wet_nozzle, start_m, end_m in spans)


@given(st.floats(0.1, 10), st.floats(-3, 3), st.floats(0, 2))
def test_time_and_travel_are_inverses(speed_mps, accel_mps2, at_s):
    motion = Motion(0, 5, speed_mps, accel_mps2)
    if motion.predict_speed_mps(at_s) > 0.01:
        assert motion.predict_arrival_s(motion.predict_travel_m(at_s)) == pytest.approx(at_s, abs=1e-6)
    assert motion.predict_speed_mps(at_s) >= -1e-12


@given(st.sampled_from([0, 0.001, -0.05, 0.15]), st.floats(-2, 3), st.floats(-3, 3), st.floats(-3, 3))
def test_track_coordinates_round_trip(curvature_per_m, behind_axle_m, travel_m, right_m):
    track, pose = Track(Pose(3 + 4j, 0.7, 0), curvature_per_m, behind_axle_m), Pose(2 + 4.5j, 0.5, -1)
    point = track.to_ground_points(pose, np.array([travel_m]), np.array([right_m]))[0]
    assert np.ravel(track.to_track_coordinates(pose, point)) == pytest.approx([travel_m, right_m], abs=1e-6)
