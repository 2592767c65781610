import pytest

from sprayerd.core.events import FaultChange, Inputs, Sections, SpeedSample
from sprayerd.core.faults import FAULT_TABLE, Fault, FaultEffect
from sprayerd.core.scheduling.plan import LEASE_S
from sprayerd.core.scheduling.scheduler import Scheduler
from sprayerd.errors import SprayerError
from tests.core.harness import CoreHarness
from tests.rigs import build_lanes

ALL_NOZZLES = list(range(1, 13))
FULL_FRAME = [(0, 2, -1, 1)]
MASTER_SWITCH_VALVES = {"driver": "board", "port": "x", "board": "uno", "active_low": False, "master_switch": True}
TWO_CAMERAS = {"camera": [{"right_m": -0.6}, {"right_m": 0.6}], "nozzles": build_lanes(8, 0.3)}


def build_spraying_harness(**tables):
    harness = CoreHarness(**tables).drive(0.5)
    for camera in range(len(harness.core.rig.cameras)):
        harness.feed_observation(FULL_FRAME, camera=camera)
    return harness.drive(0.5, 1.5)


def test_controller_starts_disarmed():
    harness = build_spraying_harness(armed=False)
    assert harness.open_nozzles == []
    assert harness.send_command("arm").open_nozzles == ALL_NOZZLES
    assert harness.send_command("disarm").open_nozzles == []


def test_master_switch_arms_only_after_being_read_as_off():
    harness = build_spraying_harness(armed=False, valves=MASTER_SWITCH_VALVES)
    assert harness.feed_event(Inputs, master_switch=True).open_nozzles == []
    with pytest.raises(SprayerError, match="master switch is off"):
        harness.feed_event(Inputs, master_switch=False).send_command("arm")
    assert harness.feed_event(Inputs, master_switch=True).open_nozzles == ALL_NOZZLES
    assert harness.send_command("disarm").feed_event(Inputs, master_switch=True).drive(0.5, 0.1).open_nozzles == []


def test_starting_armed_still_waits_for_the_switch():
    harness = build_spraying_harness(armed=False, valves=MASTER_SWITCH_VALVES).send_command("start")
    assert harness.open_nozzles == []
    assert harness.feed_event(Inputs, master_switch=True).open_nozzles == ALL_NOZZLES
    assert harness.feed_event(Inputs, master_switch=False).open_nozzles == []


def test_lease_expiry_closes_every_valve_until_renewal():
    core = build_spraying_harness().core
    scheduler, now_s = Scheduler(core.rig.nozzles), core.now_s
    scheduler.renew_lease(now_s, now_s + LEASE_S, core.plan)
    assert [(edge.at_s, edge.on) for edge in scheduler.pop_due_edges(now_s + 0.2)] == (
        [(now_s, True)] * 12 + [(now_s + LEASE_S, False)] * 12
    )
    scheduler.renew_lease(now_s + 0.2, now_s + 0.2 + LEASE_S)
    assert [edge.on for edge in scheduler.pop_due_edges(now_s + 0.2)] == [True] * 12


def test_deferred_plan_is_applied_one_nozzle_at_a_time_and_before_any_edge():
    plan = CoreHarness().drive(1).feed_observation([(1.0, 1.1, -0.6, 0.6)]).core.plan
    scheduler = Scheduler(CoreHarness().core.rig.nozzles)
    scheduler.renew_lease(0, 10, plan, defer=True)
    assert scheduler.reschedule_stale_timer(0) == scheduler.get_next_due_s() == pytest.approx(0.948)
    assert len(scheduler.stale_timers) == 11
    scheduler.renew_lease(0, 10)
    scheduler.renew_lease(0.9, 10, plan._replace(permits=plan.permits._replace(armed=False)), defer=True)
    assert scheduler.pop_due_edges(1.0) == []


def test_edges_are_dispatched_one_lead_time_early():
    core = CoreHarness().drive(1).feed_observation([(1.0, 1.1, 0.02, 0.08)]).core
    scheduler = Scheduler(core.rig.nozzles, [0.015] * 12)
    scheduler.renew_lease(0, 10, core.plan)
    assert scheduler.get_next_due_s() == pytest.approx(0.948 - 0.015)
    assert scheduler.pop_due_edges(0.935)[0].at_s == pytest.approx(0.948)


@pytest.mark.parametrize("fault", [fault for fault in Fault if not fault.value.startswith("speed_")])
def test_each_fault_effect_matches_the_fault_table(fault):
    drivers = [{"driver": "virtual", "nozzles": [1, 2]}, {"driver": "virtual", "nozzles": [3, 4, 5, 6, 7, 8]}]
    harness = build_spraying_harness(valves=drivers, **TWO_CAMERAS).feed_event(FaultChange, fault, True, 0)
    effect = FAULT_TABLE[fault].effect
    first_nozzle = {FaultEffect.CLOSE_ALL: 9, FaultEffect.CLOSE_CAMERA: 5, FaultEffect.CLOSE_DRIVER: 3}.get(effect, 1)
    assert harness.open_nozzles == list(range(first_nozzle, 9))
    assert harness.core.plan.permits.alarm == (effect is not FaultEffect.NOTICE)


def test_camera_loss_discards_its_observations():
    harness = build_spraying_harness(**TWO_CAMERAS).feed_event(FaultChange, Fault.CAMERA_LOST, True, 1)
    harness.feed_event(FaultChange, Fault.CAMERA_LOST, False, 1).drive(0.5, 0.1)
    assert harness.open_nozzles == [1, 2, 3, 4, 5]  # the left camera covers the edge of nozzle 5


def test_nozzle_covered_by_another_camera_stays_open():
    assert (
        build_spraying_harness(camera=[{}, {"ahead_m": 1.2}])
        .feed_event(FaultChange, Fault.CAMERA_LOST, True, 1)
        .open_nozzles
        == ALL_NOZZLES
    )


def test_lost_camera_triggers_the_broadcast_fallback():
    harness = CoreHarness(spray={"when_blind": "broadcast"}, **TWO_CAMERAS).drive(1, 0.1)
    assert harness.feed_event(FaultChange, Fault.CAMERA_LOST, True, 1).open_nozzles == [5, 6, 7, 8]
    assert harness.core.plan.permits.alarm


@pytest.mark.parametrize("image_quality", ["dark", "glare"])
def test_second_unusable_observation_closes_the_nozzles(image_quality):
    harness = build_spraying_harness().feed_observation(image_quality=image_quality)
    assert harness.open_nozzles == ALL_NOZZLES
    assert harness.core.image_quality_monitors[0].needs_frame
    assert harness.feed_observation(image_quality=image_quality).open_nozzles == []
    assert f"camera_{image_quality}" in harness.faults
    assert f"camera_{image_quality}" not in harness.feed_observation().faults


def test_identical_frames_are_a_fault_only_after_travel():
    harness = CoreHarness().drive(0).feed_observation(fingerprint=7).drive(0, 1).feed_observation(fingerprint=7)
    assert harness.faults == set()
    assert "camera_frozen" in harness.drive(1, 0.2).feed_observation(FULL_FRAME, fingerprint=7).faults
    assert harness.drive(1, 2).pulses == []


def test_featureless_image_raises_an_alarm():
    harness = (
        CoreHarness()
        .drive(1)
        .feed_observation(image_quality="featureless")
        .feed_observation(image_quality="featureless")
    )
    assert harness.faults == {"camera_featureless"}


def test_sustained_all_target_images_raise_an_alarm_and_keep_spraying():
    harness = CoreHarness().drive(5)
    for observation_count in range(1, 51):
        harness.feed_observation(FULL_FRAME).drive(5, 0.1)
        assert ("all_target" in harness.faults) == (observation_count > 41) or observation_count == 41
    assert (harness.open_nozzles, harness.pulses) == (ALL_NOZZLES, [])


def test_speed_timeout_closes_valves_and_drops_the_plan():
    harness = build_spraying_harness().drive(None, 0.55)
    assert {round(pulse.off_s, 1) for pulse in harness.pulses} == {2.0}
    assert "speed_lost" in harness.faults
    assert harness.drive(0.5, 0.2).open_nozzles == []
    assert "speed_lost" not in harness.faults


@pytest.mark.parametrize("speed_mps", [float("nan"), float("inf"), 90.0, 12.0])
def test_implausible_speed_closes_valves_immediately(speed_mps):
    harness = build_spraying_harness()
    assert harness.feed_event(SpeedSample, harness.now_s + 0.01, speed_mps, 0.5).open_nozzles == []
    assert "speed_absurd" in harness.faults


@pytest.mark.parametrize("inputs", [{"pressure_ok": False}, {"boom_raised": True}])
def test_wired_inputs_close_the_valves(inputs):
    assert build_spraying_harness().feed_event(Inputs, **inputs).open_nozzles == []


def test_section_switches_close_their_nozzles():
    assert build_spraying_harness().feed_event(Sections, frozenset(range(10))).open_nozzles == [11, 12]


def test_a_stop_over_a_weed_closes_and_the_plan_resumes():
    harness = build_spraying_harness()
    assert harness.drive(0, 5).open_nozzles == []
    assert harness.drive(0.5, 0.1).open_nozzles == ALL_NOZZLES


def test_min_speed_is_configurable():
    assert build_spraying_harness(spray={"slowest_kmh": 2}).open_nozzles == []


def test_reversing_stays_closed_and_doses_nothing_twice():
    harness = CoreHarness().drive(1).feed_observation([(0.8, 0.9, 0.02, 0.08), (1.2, 1.6, 0.02, 0.08)]).drive(1, 1.35)
    assert harness.drive(0, 0.1).drive(-1, 0.05).open_nozzles == []
    harness.drive(-1, 1.2).feed_observation([(0.7, 0.8, 0.02, 0.08), (1.1, 1.5, 0.02, 0.08)]).drive(1, 2)
    first_pulse, second_pulse, last_pulse = harness.pulses
    assert first_pulse.off_s - first_pulse.on_s == pytest.approx(0.124, abs=0.001)
    assert second_pulse.off_s == pytest.approx(1.35)
    # The boom reverses from 1.35 to 0.1 m by 2.7 s, and then wets only the rest of the second weed.
    assert (0.1 + last_pulse.on_s + 0.042 - 2.7, 0.1 + last_pulse.off_s + 0.038 - 2.7) == pytest.approx(
        (1.35, 1.61), abs=0.003
    )


def test_inner_nozzles_stay_closed_while_moving_backwards_in_a_turn():
    harness = CoreHarness(spray={"mode": "broadcast"}, nozzles=build_lanes(12, 0.5))
    assert harness.drive(1, 0.5, yaw_rate_rps=0.5).open_nozzles == list(range(1, 10))  # about a point 2 m to the right


def test_broadcast_requires_motion_but_no_observation():
    harness = CoreHarness().drive(0, 0.2).send_command("set", mode="broadcast")
    assert harness.open_nozzles == []
    assert harness.drive(1, 0.1).open_nozzles == ALL_NOZZLES
    assert harness.send_command("set", mode="spot").drive(1, 0.05).open_nozzles == []


def test_broadcast_of_a_non_selective_product_is_rejected_in_a_crop():
    with pytest.raises(SprayerError, match="not selective"):
        CoreHarness(job={"growing": "crop"}, detector={"model": "soy"}).send_command("set", mode="broadcast")


def test_priming_is_timed_and_needs_no_camera():
    harness = (
        CoreHarness().drive(0).feed_event(FaultChange, Fault.CAMERA_LOST, True, 0).feed_event(Inputs, pressure_ok=False)
    )
    harness.send_command("prime", nozzles=(2,), seconds=3).drive(0, 5)
    assert harness.pulses == [(3, 0, 3)]


def test_priming_ends_on_motion_and_does_not_resume():
    harness = CoreHarness().drive(0).send_command("prime", seconds=30).drive(0, 1)
    assert harness.open_nozzles == ALL_NOZZLES
    assert harness.drive(1, 0.1).open_nozzles == harness.drive(0, 1).open_nozzles == []


@pytest.mark.parametrize(
    ("armed", "speed_mps", "command", "message"),
    [
        (False, 0, {"action": "prime", "seconds": 1}, "arm it first"),
        (True, 1, {"action": "prime", "seconds": 1}, "standstill"),
        (True, None, {"action": "prime", "seconds": 1}, "standstill"),
        (True, 0, {"action": "prime", "seconds": 61}, "at most 60"),
        (True, 0, {"action": "prime", "seconds": float("nan")}, "at most 60"),
        (True, 1, {"action": "pulse", "seconds": 2}, "at most 1"),
        (True, 0, {"action": "pulse", "seconds": 1, "nozzles": (12,)}, "from 1 to 12"),
        (True, 0, {"action": "refill"}, "job.tank_l"),
    ],
)
def test_rejected_commands_open_no_valve(armed, speed_mps, command, message):
    harness = CoreHarness(armed).drive(speed_mps)
    with pytest.raises(SprayerError, match=message):
        harness.send_command(**command)
    assert harness.open_nozzles == []


def test_late_detection_counts_as_a_late_spray():
    harness = CoreHarness(nozzles={"open_ms": 300}).drive(4, 0.1).feed_observation([(0.8, 0.9, 0.02, 0.08)])
    assert harness.core.coverage.totals.late_sprays == 1
    assert "late_spray" in harness.faults
    assert "late_spray" not in harness.drive(0, 2.1).faults


def test_ground_between_observations_counts_as_unseen():
    harness = CoreHarness().drive(2).feed_observation().drive(2, 0.75).feed_observation().drive(2, 0.6)
    assert harness.core.coverage.totals.unseen_m2 == pytest.approx((1.5 - 0.96) * 1.2, abs=0.02)
    assert "ground_unseen" in harness.faults


def test_restart_with_the_switch_on_raises_the_alarm():
    harness = build_spraying_harness(armed=False, valves=MASTER_SWITCH_VALVES).feed_event(Inputs, master_switch=True)
    assert harness.core.plan.permits.alarm
    assert "switch_left_on" in harness.faults
    assert not harness.feed_event(Inputs, master_switch=False).core.plan.permits.alarm
    assert "switch_left_on" not in harness.feed_event(Inputs, master_switch=True).send_command("disarm").faults


def test_ground_without_a_usable_observation_counts_as_unseen():
    assert CoreHarness().drive(2, 2).core.coverage.totals.unseen_m2 == pytest.approx((4 - 1.68) * 1.2, abs=0.3)


def test_uncovered_nozzles_are_a_notice():
    assert CoreHarness(nozzles=build_lanes(8, 0.25)).drive(0).feed_observation().faults == {"nozzles_uncovered"}


def test_switch_arms_on_first_toggle_after_a_disarm_while_off():
    harness = (
        build_spraying_harness(armed=False, valves=MASTER_SWITCH_VALVES)
        .feed_event(Inputs, master_switch=False)
        .send_command("disarm")
    )
    assert harness.feed_event(Inputs, master_switch=True).open_nozzles == ALL_NOZZLES


def test_featureless_image_triggers_the_broadcast_fallback():
    harness = (
        CoreHarness(spray={"when_blind": "broadcast"})
        .drive(1, 0.1)
        .feed_observation(image_quality="featureless")
        .feed_observation(image_quality="featureless")
    )
    assert harness.open_nozzles == ALL_NOZZLES


def test_a_band_between_two_cameras_belongs_to_both():
    harness = CoreHarness(camera=[{"right_m": -0.55}, {"right_m": 0.55}], nozzles=build_lanes(5, 0.4))
    assert [footprint.lanes.tolist() for footprint in harness.core.planner.footprints] == [[0, 1, 2], [2, 3, 4]]


@pytest.mark.parametrize(("reverse_rps", "forward_rps", "dry_m"), [(0, 0, 5), (0.13, 0, 0)])
def test_ground_is_dosed_again_only_off_the_old_path(reverse_rps, forward_rps, dry_m):
    harness = CoreHarness(spray={"mode": "broadcast"}).drive(2, 5, 0.0).drive(0, 0.2, 0.0).drive(-1, 5, reverse_rps)
    resumed_s = harness.drive(0, 0.2, 0.0).now_s
    harness.drive(1, 7, forward_rps).send_command("disarm").drive(1, 0.1)
    assert [pulse.on_s - resumed_s for pulse in harness.pulses[12:]] == pytest.approx([dry_m] * 12, abs=0.1)


def test_reversing_along_a_curve_doses_nothing_twice():
    harness = (
        CoreHarness(spray={"mode": "broadcast"})
        .drive(1, 8, 0.1)
        .drive(0, 0.2, 0.0)
        .drive(-1, 5, -0.1)
        .drive(0, 0.2, 0.0)
    )
    assert harness.drive(1, 4, 0.1).open_nozzles == []
