"""Stopping on a weed, and reversing over sprayed ground."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprayerd.core.events import SpeedSample
from sprayerd.core.scheduling.motion import Motion
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Permits, Plan
from sprayerd.core.scheduling.scheduler import Scheduler
from sprayerd.core.scheduling.sprayed_intervals import SprayedIntervals
from sprayerd.simulation.drive import Drive
from tests.core.simulated_pass import (
    get_travel_m,
    get_wet_intervals_m,
    measure_overlap_m,
    observe_field,
    run_events,
    sample_speed,
)
from tests.rigs import build_config

LANE_M = (0.02, 0.08)
ONE_NOZZLE = build_config(nozzles={"right_m": [0.05]})
HALF_PATTERN_M = 0.05


def simulate_stop_on_weed(offset_m, accel_mps2, dwell_s, phase_s=0.0, half_length_m=0.02, **source):
    """Return the drive, the pulses and the centre of a weed `offset_m` past where the nozzle stops."""
    ramp_s = 0.6 / accel_mps2
    rest_s = 2.5 + phase_s + ramp_s
    knots = [(rest_s - ramp_s, 0.6), (rest_s, 0), (rest_s + dwell_s, 0), (rest_s + dwell_s + ramp_s, 0.6)]
    drive = Drive(knots, rest_s + dwell_s + 1.5)
    centre_m = float(get_travel_m(drive, rest_s)) + offset_m
    observations = observe_field(drive, [(centre_m - half_length_m, centre_m + half_length_m, *LANE_M)])
    return drive, run_events(ONE_NOZZLE, drive, sample_speed(drive, **source) + observations)[0], centre_m


@settings(max_examples=25)
@given(st.floats(-0.06, 0.06), st.floats(0.15, 1), st.floats(0, 3), st.floats(0, 0.1), st.sampled_from([0.02, 0.1]))
def test_a_weed_that_the_boom_stops_on_is_hit_with_no_valve_open_at_rest(
    offset_m, accel_mps2, dwell_s, phase_s, interval_s
):
    drive, pulses, centre_m = simulate_stop_on_weed(offset_m, accel_mps2, dwell_s, phase_s, interval_s=interval_s)
    assert measure_overlap_m(get_wet_intervals_m(drive, pulses), centre_m - 0.02, centre_m + 0.02) >= 0.02
    assert all(drive.get_speed_mps(at_s) > 0 for pulse in pulses for at_s in np.linspace(pulse.on_s, pulse.off_s, 50))


@pytest.mark.parametrize(
    ("offset_m", "source"), [(0.0, {"interval_s": 0.5}), (0.02, {"interval_s": 0.2, "lag_s": 0.2})]
)
def test_a_weed_passed_before_the_restart_is_measured_is_sprayed_under_the_fan(offset_m, source):
    drive, pulses, centre_m = simulate_stop_on_weed(offset_m, 0.3, 1.0, half_length_m=0.01, **source)
    wet_m = get_wet_intervals_m(drive, pulses)
    assert any(start_m - HALF_PATTERN_M < centre_m < end_m + HALF_PATTERN_M for start_m, end_m in wet_m)


def test_pulse_that_lands_short_after_unobserved_braking_is_repeated():
    drive = Drive([(2, 1), (3, 0), (4, 0), (5, 0.2), (6, 1)], 7)  # stops at 2.5 m, predicted to reach 3 m
    events = sample_speed(drive, 1.0) + observe_field(drive, [(2.8, 2.85, *LANE_M)])
    wet_m = get_wet_intervals_m(drive, run_events(ONE_NOZZLE, drive, events)[0])
    assert measure_overlap_m(wet_m, 2.45, 2.5) > 0  # the first pulse
    assert len(wet_m) == 2


def test_active_pulse_is_not_split_by_a_braking_sample():
    drive = Drive([(0, 1.5), (2, 3.5), (4, 1.5)], 3)
    events = sample_speed(drive) + observe_field(drive, [(5.5, 5.6, *LANE_M)])
    (pulse,) = run_events(ONE_NOZZLE, drive, events)[0]
    assert pulse.on_s < 2.1 < pulse.off_s


@given(st.integers(0, 2**32))
@settings(max_examples=10)
def test_jitter_below_the_min_speed_opens_no_valve_over_a_weed(seed):
    drive = Drive([(2, 0.6), (2.6, 0), (3, 0)], 6)
    speeds_mps = np.abs(np.random.default_rng(seed).normal(0, 0.02, 30)).tolist()
    jitter = [SpeedSample(3 + i / 10, 3 + i / 10, speed_mps, 0.5, 0.03) for i, speed_mps in enumerate(speeds_mps)]
    drive_samples = [sample for sample in sample_speed(drive) if sample.at_s < 2.95]
    pulses, _ = run_events(ONE_NOZZLE, drive, drive_samples + jitter + observe_field(drive, [(1.2, 1.6, *LANE_M)]))
    assert [pulse.off_s < 2.6 for pulse in pulses] == [True]


def count_openings(spans, segments, get_heading_rad=lambda _: 0.0):
    """Drive one nozzle through `segments` of (speed_mps, duration_s), and return the pulse count of each."""
    scheduler, now_s, travel_m, pulse_counts = Scheduler([Nozzle(0.0, 0.1)]), 0.0, 0.0, []
    for speed_mps, duration_s in segments:
        pulse_counts.append(0)
        for _ in range(round(duration_s / 0.1)):
            motion = Motion(now_s, travel_m, speed_mps, heading_rad=get_heading_rad(travel_m))
            nearby_spans = tuple(span for span in spans if abs(span[0] - travel_m) < 2)
            scheduler.renew_lease(now_s, now_s + 1, Plan(Permits(armed=True), motion, (nearby_spans,)))
            now_s, travel_m = now_s + 0.1, travel_m + speed_mps * 0.1
            pulse_counts[-1] += sum(edge.on for edge in scheduler.pop_due_edges(now_s))
    return pulse_counts


def test_reversing_past_1000_spots_repeats_no_pulse():
    spans = [(1.01 + 0.2 * i, 1.06 + 0.2 * i) for i in range(1010)]
    assert count_openings(spans, [(3, 67), (-3, 67), (3, 70)]) == [1000, 0, 10]


def test_reversing_along_a_curve_with_sparse_spots_repeats_no_pulse():
    spans = [(5.0 + 8 * i, 5.1 + 8 * i) for i in range(4)]
    assert count_openings(spans, [(2, 15), (-2, 15), (2, 15)], lambda travel_m: travel_m / 30) == [4, 0, 0]


@settings(max_examples=6)
@given(st.integers(0, 2**32), st.floats(0.8, 1.5))
def test_weeds_observed_again_after_reversing_get_no_second_pulse(seed, speed_mps):
    knots = [(3, speed_mps), (4, -speed_mps), (6.5, -speed_mps), (7.5, speed_mps)]
    drive = Drive(knots, 11)
    starts_m = np.linspace(1.0, 2.0, 6) + np.random.default_rng(seed).uniform(0, 0.05, 6)
    observations = observe_field(drive, [(start_m, start_m + 0.05, *LANE_M) for start_m in starts_m])
    pulses, _ = run_events(ONE_NOZZLE, drive, sample_speed(drive) + observations)
    assert [pulse.on_s < 3 for pulse in pulses] == [True] * 6


@given(st.lists(st.tuples(st.booleans(), st.integers(0, 30), st.integers(1, 8)), max_size=12), st.integers(0, 39))
def test_sprayed_intervals_agree_with_a_set_of_cells(changes, from_m):
    intervals, cells = SprayedIntervals(0.1), set()
    for sprayed, start_m, length_m in changes:
        (intervals.add if sprayed else intervals.remove)(start_m, start_m + length_m)
        (cells.update if sprayed else cells.difference_update)(range(start_m, start_m + length_m))
    first_m = min(set(range(from_m, 40)) - cells)
    assert intervals.find_first_unsprayed([(0, 40)], from_m) == (
        first_m,
        min({40} | {cell for cell in cells if cell > first_m}),
    )


def test_sprayed_intervals_are_retained_for_a_kilometre():
    intervals = SprayedIntervals(0.1)
    for travel_m in range(3000):
        intervals.track_motion(Motion(travel_m=travel_m))
        intervals.add(travel_m, travel_m + 0.5)
    assert intervals.find_first_unsprayed([(2000, 2000.5)], 0) is None
    assert intervals.find_first_unsprayed([(1800, 1800.5)], 0) == (1800, 1800.5)
