import pytest

from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import Observation
from tests.core.harness import CoreHarness, draw_score_map

SPEED_MPS, FRAME_INTERVAL_S = 2.5, 0.1


def drive_over_field(harness, distance_m, novelties, weeds=()):
    """Cycle through `novelties`, one for each frame, and return whether the fault is then active."""
    for index in range(round(distance_m / SPEED_MPS / FRAME_INTERVAL_S)):
        detection = DetectionResult(draw_score_map(weeds), novelty=novelties[index % len(novelties)])
        harness.feed_event(Observation, 0, harness.now_s, (320, 240), detection).drive(SPEED_MPS, FRAME_INTERVAL_S)
    return "unfamiliar_field" in harness.faults


@pytest.mark.parametrize(
    ("novelties", "is_expected"), [([1.1], True), ([3, 3, 3, 3, 0.5], True), ([9, 0.9], False), ([None], False)]
)
def test_fault_is_raised_within_10_m_if_most_frames_are_unfamiliar(novelties, is_expected):
    assert drive_over_field(CoreHarness().drive(SPEED_MPS), 10, novelties) == is_expected


def test_short_unfamiliar_patch_is_ignored_and_familiar_ground_clears_the_fault():
    harness = CoreHarness().drive(SPEED_MPS)
    states = [drive_over_field(harness, *stage) for stage in ((4, [2]), (4, [0.5]), (30, [2]), (4, [0.5]), (2, [0.5]))]
    assert states == [False, False, True, True, False]


def test_only_familiar_ground_counts_as_clean_before_the_fault_is_raised():
    harness = CoreHarness().drive(SPEED_MPS)
    drive_over_field(harness, 10, [0.5])
    totals = harness.core.coverage.totals
    before = totals.to_dict()
    assert drive_over_field(harness, 10, [2])
    width_m = (totals.driven_m2 - before["driven_m2"]) / 10
    # The familiar ground between the nozzles and the camera's view, to within one frame's travel.
    expected_m = harness.core.planner.footprints[0].near_m.min()
    assert (totals.clean_m2 - before["clean_m2"]) / width_m == pytest.approx(expected_m, abs=0.25)


def test_isolated_unfamiliar_frames_leave_the_ground_clean():
    harness = CoreHarness().drive(SPEED_MPS)
    drive_over_field(harness, 10, [0.5, 0.5, 2])
    assert harness.core.coverage.totals.faulted_m2 == 0 < harness.core.coverage.totals.clean_m2


def test_ground_crossed_while_disarmed_does_not_count():
    assert not drive_over_field(CoreHarness(armed=False).drive(SPEED_MPS), 10, [2])


def test_unsprayed_ground_in_an_unfamiliar_field_is_missed_and_weeds_are_still_sprayed():
    harness = CoreHarness().drive(SPEED_MPS)
    drive_over_field(harness, 8, [2])
    totals = harness.core.coverage.totals
    before = totals.to_dict()
    drive_over_field(harness, 5, [2])
    assert totals.clean_m2 == before["clean_m2"]
    driven_m2 = totals.driven_m2 - before["driven_m2"]
    assert totals.faulted_m2 - before["faulted_m2"] == pytest.approx(driven_m2) and driven_m2 > 1
    assert harness.core.plan.permits.alarm
    drive_over_field(harness, 3, [2], [(0, 2, -1, 1)])
    assert harness.open_nozzles
