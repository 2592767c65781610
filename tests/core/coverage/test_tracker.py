"""Every square metre under the boom is in exactly one class, and only ground observed as clean counts as saved."""

from collections import Counter

import numpy as np
import pytest
import shapely
from hypothesis import given, settings
from hypothesis import strategies as st

from hil.bench.simulated_job import SimulatedJob, build_boom_tables, write_area
from sprayerd.core.coverage.totals import CoverageClass, get_coverage_class
from sprayerd.core.events import FaultChange, OperatorCommand, Sections
from sprayerd.core.faults import Fault
from sprayerd.core.status import Status
from sprayerd.pipeline.observer import Observer
from sprayerd.simulation.drive import Drive
from tests.core.harness import CoreHarness
from tests.rigs import build_lanes

METERED_TABLES = {
    "job": {"growing": "fallow", "target_l_ha": 100, "allowed_l_ha": [70, 130]},
    "valves": {"driver": "virtual"},
}


class CoverageAccumulator(Observer):
    def __init__(self):
        self.areas_m2, self.litres = Counter(), 0.0

    def on_step(self, event, controller):
        if update := controller.coverage.update:
            for area in update.unsprayed:
                self.areas_m2[get_coverage_class(area.reason)] += area.area_m2
            self.areas_m2[CoverageClass.SPRAYED] += sum(area.area_m2 for area in update.sprayed)
            self.litres += sum(area.litres for area in update.sprayed)


def drive_with_observations(harness, duration_s, **observation):
    """Drive at 2 m/s with an observation every half metre."""
    harness.drive(2)
    for _ in range(round(duration_s / 0.25)):
        harness.feed_observation(**observation).drive(2, 0.25)
    harness.run.finish(harness.now_s)
    return Status.from_controller(harness.core).to_dict()


@st.composite
def draw_simulated_jobs(draw):
    speeds_mps = [(index * 1.5, draw(st.sampled_from([0, 0.1, 1, 2, 4, -1])) if index else 0) for index in range(4)]
    yaw_rates_dps = [(index * 1.5, draw(st.floats(-5, 5)) * abs(speed)) for index, (_, speed) in enumerate(speeds_mps)]
    nozzles = {"width_m": draw(st.sampled_from([0.3, 0.5, 0.52, 1.1])), "flow_lpm": 0.9, "open_ms": 6, "close_ms": 5}
    camera = {"right_m": draw(st.sampled_from([0, 1.5]))}
    values = build_boom_tables(6, nozzles=nozzles, camera=camera, **draw(st.sampled_from([{}, METERED_TABLES])))
    event_factories = [
        lambda at_s: OperatorCommand(at_s, "disarm"),
        lambda at_s: OperatorCommand(at_s, "arm"),
        lambda at_s: OperatorCommand(at_s, "set", mode="broadcast"),
        lambda at_s: OperatorCommand(at_s, "set", mode="spot"),
        lambda at_s: Sections(at_s, frozenset({0, 3})),
        *(lambda at_s, on=on: FaultChange(at_s, Fault.CAMERA_LOST, on, 0) for on in (True, False)),
    ]
    schedule = sorted(
        draw(st.lists(st.tuples(st.floats(0, 5.5), st.integers(0, len(event_factories) - 1)), max_size=5))
    )
    events = [OperatorCommand(0, "start"), *(event_factories[index](at_s) for at_s, index in schedule)]
    drive = Drive([*speeds_mps, (5.7, 0)], 6.5, [*yaw_rates_dps, (5.7, 0)])
    return SimulatedJob(
        drive, values, events=events, measures_turn=True, weeds_per_observation=6, seed=draw(st.integers(0, 9))
    )


@settings(max_examples=25)
@given(draw_simulated_jobs())
def test_the_classes_sum_to_the_area_driven(job):
    accumulator = CoverageAccumulator()
    totals = job.run_with_observers([accumulator]).coverage.totals
    bands = shapely.union_all(
        [
            shapely.box(0, nozzle.right_m - nozzle.width_m / 2, 1, nozzle.right_m + nozzle.width_m / 2)
            for nozzle in job.rig.nozzles
        ]
    )
    distance_m = sum(abs(job.drive.get_speed_mps(at_s)) for at_s in np.arange(0, 6.5, 0.001)) * 0.001
    areas_m2 = {coverage_class: totals.get_area_m2(coverage_class) for coverage_class in CoverageClass}
    assert min(areas_m2.values()) >= 0
    assert sum(areas_m2.values()) == pytest.approx(totals.driven_m2, abs=1e-9)
    assert totals.driven_m2 == pytest.approx(distance_m * bands.area, rel=0.005, abs=0.02 * bands.area)
    assert totals.covered_m2 == pytest.approx(totals.sprayed_m2 + totals.clean_m2 + totals.missed_m2, abs=1e-9)
    del areas_m2[CoverageClass.CLEAN]
    assert {key: accumulator.areas_m2[key] for key in areas_m2} == pytest.approx(areas_m2, abs=1e-9)
    assert accumulator.litres == pytest.approx(totals.litres)


@pytest.mark.parametrize("tables", [{}, METERED_TABLES], ids=["on and off", "metered"])
def test_litres_match_the_fired_edges(tables):
    values = build_boom_tables(nozzles={"flow_lpm": 0.9, "open_ms": 6, "close_ms": 5}, **tables)
    job = SimulatedJob(Drive([(0, 0.5), (8, 3)], 8), values, weeds_per_observation=8)
    totals = job.run().coverage.totals
    assert totals.litres == pytest.approx(
        sum(pulse.off_s - pulse.on_s - 0.001 for pulse in job.pulses) * 0.9 / 60, rel=1e-4
    )
    assert totals.late_m2 < 0.02 * totals.sprayed_m2


def test_overlapping_bands_are_counted_once():
    harness = CoreHarness(nozzles={"right_m": [-0.25, 0, 0.25], "width_m": 0.5}, spray={"mode": "broadcast"})
    totals = drive_with_observations(harness, 5)["totals"]
    assert (totals["covered_m2"], totals["sprayed_m2"]) == pytest.approx((10, 10), rel=0.002)


def test_overlapping_spots_cover_their_union():
    job = SimulatedJob(Drive([(0, 2)], 10), build_boom_tables(nozzles={"width_m": 1.0}), weeds_per_observation=12)
    totals = job.run().coverage.totals
    corners = [job.compute_wetted_band(pulse).ravel()[[0, 1, 3, 2]] for pulse in job.pulses]
    union = shapely.union_all([shapely.Polygon(np.column_stack([polygon.real, polygon.imag])) for polygon in corners])
    assert totals.sprayed_m2 == pytest.approx(union.area, rel=1e-3)


def test_lead_in_is_not_a_saving():
    status = drive_with_observations(CoreHarness(), 1)
    assert status["totals"]["lead_in_m2"] == pytest.approx((0.72 - 0.084) * 1.2, abs=0.02)
    assert status["saved_pct"] == pytest.approx(100 * (2 - 0.72 + 0.084) / 2, abs=1)


def test_ground_that_no_camera_covers_is_not_a_saving():
    status = drive_with_observations(CoreHarness(nozzles=build_lanes(24, 0.1)), 20)
    assert status["totals"]["unseen_m2"] == pytest.approx(40 * (2.4 - 1.28), rel=0.02)
    assert status["saved_pct"] == pytest.approx(100 * 1.28 / 2.4 * (40 - 0.64) / 40, abs=1)


def test_weeds_withheld_for_the_crop_are_missed():
    harness = CoreHarness(spray={"crop_protection": "strict"})
    status = drive_with_observations(harness, 5, weeds=[(0, 2, 0.01, 0.04)], crop=[(0, 2, 0.05, 0.09)])
    totals = status["totals"]
    assert (harness.pulses, totals["withheld_m2"]) == ([], pytest.approx(0.1 * (10 - 0.64), rel=0.02))
    assert status["saved_pct"] == pytest.approx(100 * 1.1 * (10 - 0.64) / 12, abs=0.5)


def test_ground_passed_too_slowly_for_the_dose_is_not_a_saving():
    job = {"growing": "fallow", "target_l_ha": 100, "allowed_l_ha": [70, 130]}
    status = drive_with_observations(CoreHarness(job=job, nozzles={"flow_lpm": 0.3, "shortest_pulse_ms": 200}), 2)
    assert (status["saved_pct"], status["totals"]["too_slow_m2"]) == (0, pytest.approx(4 * 1.2))


def test_a_weed_that_the_valve_cannot_reach_in_time_is_missed():
    harness = (
        CoreHarness(nozzles={"open_ms": 300, "close_ms": 300, "shortest_pulse_ms": 10})
        .drive(4, 1)
        .feed_observation([(0, 2, -1, 1)])
        .drive(4, 1)
    )
    totals = harness.core.coverage.totals
    # A pulse commanded immediately lands at 1.32 m, and the weeds end at 1.68 m.
    assert (totals.sprayed_m2, totals.clean_m2) == pytest.approx(((1.68 - 1.32) * 1.2, 0), abs=0.02)
    assert totals.missed_m2 == pytest.approx(totals.covered_m2 - totals.sprayed_m2, abs=0.02)


def test_ground_outside_the_boundary_is_not_covered(tmp_path):
    zones = {"boundary": write_area(tmp_path / "field.json", [(-9, -9), (20, -9), (20, 9), (-9, 9)]), "margin_m": 0.05}
    fault = [FaultChange(at_s, Fault.PRESSURE_LOW, on) for at_s, on in ((14, True), (16, False))]
    values = build_boom_tables(zones=zones, gnss={"ahead_m": 0, "right_m": 0})
    job = SimulatedJob(Drive([(0, 2)], 20), values, events=[OperatorCommand(0, "start"), *fault], measures_turn=True)
    totals = job.run().coverage.totals
    assert (totals.covered_m2, totals.zoned_m2) == pytest.approx((6 * 20, 6 * 20), rel=0.03)
    assert totals.faulted_m2 < 1


def test_ground_driven_again_after_reversing_is_covered_once():
    harness = (
        CoreHarness(spray={"mode": "broadcast"})
        .drive(2, 3)
        .drive(0, 0.5)
        .drive(-1, 2)
        .drive(0, 0.5)
        .drive(2, 3)
        .drive(0, 1)
    )
    totals = harness.core.coverage.totals
    assert (totals.covered_m2, totals.repeated_m2) == pytest.approx((10 * 1.2, 2 * 1.2), abs=0.25)


def test_new_ground_is_counted_after_reversing_over_it():
    harness = CoreHarness().drive(-2, 3)
    assert "reversing" in harness.faults
    totals = (
        harness.drive(0, 0.5)
        .feed_event(FaultChange, Fault.CAMERA_LOST, True, 0)
        .drive(2, 3)
        .drive(0, 1)
        .core.coverage.totals
    )
    assert (totals.reversed_m2, totals.faulted_m2, totals.repeated_m2) == pytest.approx((7.2, 7.2, 0), abs=0.25)


def test_ground_after_a_three_point_turn_is_new():
    harness = (
        CoreHarness()
        .drive(2, 2)
        .drive(0, 0.5)
        .drive(-1, 4, yaw_rate_rps=0.35)
        .drive(0, 0.5)
        .drive(1, 6, yaw_rate_rps=0.25)
    )
    assert harness.core.coverage.totals.repeated_m2 < 0.3 * 1.2


@pytest.mark.parametrize("has_fixes", [True, False])
def test_ground_driven_with_no_speed_is_measured_by_gnss_or_declared_unmeasured(has_fixes):
    job = SimulatedJob(
        Drive([(0, 2)], 12), build_boom_tables(), no_speed_s=(3, 8), no_fix_s=(0, 0) if has_fixes else (0, 99)
    )
    totals = job.run().coverage.totals
    expected = (6 * 24, 6 * 9.2, 0) if has_fixes else (6 * (24 - 9.2), 0, 4.6)
    assert (totals.covered_m2, totals.faulted_m2, totals.unmeasured_s) == pytest.approx(expected, rel=0.02, abs=0.6)
