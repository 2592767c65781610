"""The strip of an offline section counts as missed, unless that section has counted the ground itself."""

from types import SimpleNamespace

import pytest

from sprayerd.cab.view import SectionSlot
from sprayerd.cluster.section_outages import SectionOutageTracker


def build_section(name, covered_m2, left_edge_m, width_m):
    extent = {"left_edge_m": left_edge_m, "right_edge_m": left_edge_m + width_m, "width_m": width_m}
    return SimpleNamespace(name=name, job_id="j", totals={"covered_m2": covered_m2}, **extent)


@pytest.mark.parametrize("restart_s", [None, 10, 18], ids=["no restart", "restart in the outage", "restart after it"])
@pytest.mark.parametrize(("self_counted_m", "expected_m2"), [(0, 3 * 10), (10, 0)], ids=["no GNSS", "GNSS"])
def test_an_offline_sections_strip_is_counted_once(self_counted_m, expected_m2, restart_s):
    """The boom moves at 1 m/s, and the right section, 3 m wide, is offline from 5 to 15 s."""
    tracker, areas_m2 = SectionOutageTracker(), []
    for now_s in range(20):
        left, is_online = build_section("left", 2.0 * now_s, -2.0, 2.0), not 5 < now_s < 15
        if is_online:
            right = build_section("right", 3.0 * (now_s if now_s < 15 else now_s - 10 + self_counted_m), 0.0, 3.0)
        slots = [SectionSlot("left", left, True), SectionSlot("right", right, is_online)]
        tracker.update(slots, left, now_s)
        if now_s == restart_s:
            stored_areas_m2, tracker = tracker.split_areas_m2(), SectionOutageTracker()
            tracker.restore_areas(*stored_areas_m2, [right])
            tracker.update(slots, left, now_s)
        areas_m2.append(tracker.areas_m2.get("right", 0))
    assert (areas_m2[5], areas_m2[14], areas_m2[-1]) == pytest.approx((0, 3 * 9, expected_m2))
