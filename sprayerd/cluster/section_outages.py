"""Estimates the area that an offline section misses, from the local section's coverage during the outage."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace

from sprayerd.cab.view import SectionSlot
from sprayerd.cluster.section_status import SectionStatus
from sprayerd.ipc.service_messages import SectionOutage

# A section that reconnects with this fraction of its strip in its totals is assumed to have counted all of it.
SELF_COUNTED_FRACTION = 0.8
FIRST_FIX_TIMEOUT_S = 2.0  # a restarted section needs a fix to measure the ground that it missed


class SectionOutageTracker:
    def __init__(self) -> None:
        self.outages: dict[tuple[str, float], SectionOutage] = {}  # by name and start
        self.areas_m2: dict[str, float] = {}  # by name; replaced atomically, as another thread reads it
        # By name, at that section's last report: the time, the local covered area, and its status.
        self._last_reports: dict[str, tuple[float, float, SectionStatus | None]] = {}
        self._last_offline_s: dict[str, float] = {}
        # By name, from before the local section's restart. They are not in `outages`: they are already recorded.
        self._restored_ended_m2: dict[str, float] = {}
        self._restored_ongoing_m2: dict[str, float] = {}
        self._restored_sections: dict[str, SectionStatus] = {}  # last status before each of those ongoing outages

    def restore_areas(
        self, ended_m2: Mapping[str, float], ongoing_m2: Mapping[str, float], sections: Sequence[SectionStatus]
    ) -> None:
        self._restored_sections = {section.name: section for section in sections if section.name in ongoing_m2}
        self._restored_ended_m2, self._restored_ongoing_m2 = dict(ended_m2), dict(ongoing_m2)

    def split_areas_m2(self) -> tuple[dict[str, float], dict[str, float]]:
        """Return the areas of the ended and of the ongoing outages, by section name."""
        ended_m2, ongoing_m2 = (
            defaultdict(float, self._restored_ended_m2),
            defaultdict(float, self._restored_ongoing_m2),
        )
        for (name, start_s), outage in self.outages.items():
            (ongoing_m2 if start_s == self._last_reports[name][0] else ended_m2)[name] += outage.area_m2 or 0.0
        return dict(ended_m2), dict(ongoing_m2)

    def update(self, slots: Sequence[SectionSlot], local_section: SectionStatus, now_s: float) -> None:
        covered_m2 = local_section.totals["covered_m2"]
        for slot in (slot for slot in slots if slot.name != local_section.name):
            start_s, start_m2, previous = self._last_reports.setdefault(slot.name, (now_s, covered_m2, slot.section))
            distance_m, outage = (covered_m2 - start_m2) / local_section.width_m, self.outages.get((slot.name, start_s))
            if not (slot.is_online and slot.section):
                previous = previous or slot.section  # a restored status
                self._last_reports[slot.name], self._last_offline_s[slot.name] = (start_s, start_m2, previous), now_s
                if distance_m > (outage.distance_m if outage else 0.0):
                    extent = (
                        (previous.left_edge_m, previous.right_edge_m, distance_m * previous.width_m) if previous else ()
                    )
                    self.outages[slot.name, start_s] = SectionOutage(now_s, slot.name, start_s, distance_m, *extent)
            elif outage is None and slot.name not in self._restored_ongoing_m2:
                if slot.section != previous:
                    self._last_reports[slot.name] = now_s, covered_m2, slot.section
            elif now_s >= self._last_offline_s.setdefault(slot.name, now_s) + FIRST_FIX_TIMEOUT_S:
                self._end_outage(SectionOutage(now_s, slot.name, start_s, distance_m), previous, slot.section)
                self._last_reports[slot.name] = now_s, covered_m2, slot.section
        ended_m2, ongoing_m2 = self.split_areas_m2()
        self.areas_m2 = {name: ended_m2.get(name, 0.0) + ongoing_m2.get(name, 0.0) for name in ended_m2 | ongoing_m2}

    def _end_outage(self, outage: SectionOutage, previous: SectionStatus | None, current: SectionStatus) -> None:
        """The section has counted the ground itself if only its link failed, or if GNSS measured its restart."""
        name, previous = outage.section, self._restored_sections.pop(outage.section, previous)
        is_same_job = previous is not None and previous.job_id == current.job_id
        counted_m2 = current.totals["covered_m2"] - (previous.totals["covered_m2"] if previous and is_same_job else 0.0)
        strip_m2 = outage.distance_m * current.width_m
        area_m2 = _subtract_self_counted(strip_m2, counted_m2)
        if (name, outage.start_s) in self.outages:
            self.outages[name, outage.start_s] = replace(
                outage, left_m=current.left_edge_m, right_m=current.right_edge_m, area_m2=area_m2
            )
        if restored_m2 := self._restored_ongoing_m2.pop(name, 0.0):
            restored_m2 = _subtract_self_counted(strip_m2 + restored_m2, counted_m2) - area_m2
            self._restored_ended_m2[name] = self._restored_ended_m2.get(name, 0.0) + restored_m2


def _subtract_self_counted(area_m2: float, counted_m2: float) -> float:
    return 0.0 if counted_m2 >= SELF_COUNTED_FRACTION * area_m2 else area_m2 - max(0.0, counted_m2)
