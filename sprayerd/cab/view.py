"""Aggregates the sections' statuses into the page's view model."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import asdict
from typing import Any, NamedTuple

from sprayerd.cluster.section_status import SectionStatus
from sprayerd.core.coverage.totals import MISSED_CLASSES, CoverageClass, CoverageTotals
from sprayerd.core.faults import FAULT_TABLE, FaultEffect
from sprayerd.core.spray_settings import get_sensitivity_level
from sprayerd.core.status import DoseStatus, FaultStatus

M2_PER_HA = 10_000
SEVERITIES = ("stop", "alarm", "notice")
_SEVERITY = {FaultEffect.NOTICE: "notice", FaultEffect.ALARM: "alarm"}


class SectionSlot(NamedTuple):
    name: str
    section: SectionStatus | None  # last received status
    is_online: bool


def sum_boom_totals(slots: Sequence[SectionSlot], previous_totals: Mapping[str, float]) -> CoverageTotals:
    """At least one slot must be online. `previous_totals` are from daemons that have since started a new job."""
    online_sections = [slot.section for slot in slots if slot.section and slot.is_online]
    totals = CoverageTotals.from_sum(previous_totals, *(slot.section.totals for slot in slots if slot.section))
    for slot in slots:  # every other section counts the same outage
        totals.add_area(
            CoverageClass.FAULTED, max(section.outages_m2.get(slot.name, 0.0) for section in online_sections)
        )
    return totals


def build_view(slots: Sequence[SectionSlot], previous_totals: Mapping[str, float]) -> dict[str, Any]:
    known_sections = [slot.section for slot in slots if slot.section]
    online_sections = [slot.section for slot in slots if slot.section and slot.is_online]
    totals = sum_boom_totals(slots, previous_totals)
    armed_sections = [section for section in online_sections if section.armed]
    state = "disarmed" if not armed_sections else "armed" if len(armed_sections) == len(slots) else "partly armed"
    tank_section = min(
        (section for section in online_sections if section.tank_left_l is not None),
        key=lambda section: section.tank_left_l or 0,
        default=None,
    )
    return {
        "job": next((section.job for section in online_sections if section.job), ""),
        "state": "priming" if any(section.state == "priming" for section in online_sections) else state,
        "mode": _get_common_value(section.mode for section in online_sections),
        "may_broadcast": all(section.may_broadcast for section in online_sections),
        "sensitivity": _get_common_value(section.sensitivity for section in online_sections),
        "sensitivity_level": _get_common_value(
            get_sensitivity_level(section.sensitivity) for section in online_sections
        ),
        "min_weed_mm": _get_common_value(section.min_weed_mm for section in online_sections),
        **_merge_doses([section.dose for section in online_sections]),
        "overlap_shutoff": _get_common_value(section.overlap_shutoff for section in online_sections),
        "overlap_m2": totals.overlap_m2,
        "position": next((asdict(section.position) for section in online_sections if section.position), None),
        "boom_left_m": min(section.left_edge_m for section in known_sections),
        "boom_right_m": max(section.right_edge_m for section in known_sections),
        "speed_kmh": max(
            (section.speed_kmh for section in online_sections if section.speed_kmh is not None), default=None
        ),
        "top_speed_kmh": min(
            (section.top_speed_kmh for section in online_sections if section.top_speed_kmh is not None), default=None
        ),
        "boom_height_m": min(filter(None, (section.boom_height_m for section in online_sections)), default=None),
        "covered_ha": totals.covered_m2 / M2_PER_HA,
        "unseen_m2": totals.unseen_m2,
        "missed_m2": totals.missed_m2,
        "missed": [
            {"class": coverage_class, "text": text, "area_m2": totals.get_area_m2(coverage_class)}
            for coverage_class, text in MISSED_CLASSES.items()
        ],
        "unmeasured_s": totals.unmeasured_s,
        "commanded_l": totals.litres if all(section.knows_flow for section in known_sections) else None,
        "is_metered": all(section.is_metered for section in known_sections),
        "saved_pct": totals.saved_pct,
        "tank_l": tank_section.tank_l
        if tank_section
        else next((section.tank_l for section in online_sections if section.tank_l), None),
        "tank_left_l": tank_section and tank_section.tank_left_l,
        "faults": _merge_faults(online_sections, len(slots)),
        "sections": [_summarize_slot(slot) for slot in slots],
    }


def _get_common_value[Value](values: Iterable[Value]) -> Value | None:
    first, *others = set(values)
    return None if others else first


def _merge_doses(doses: Sequence[DoseStatus]) -> dict[str, Any]:
    """A range is the part that every section allows."""
    merged: dict[str, Any] = {}
    for name, refusal_name in (("rate", "rate_refusal"), ("blanket", "dual_refusal")):
        ranges = [getattr(dose, f"{name}_range_l_ha") for dose in doses]
        refusal = merged[refusal_name] = max(getattr(dose, refusal_name) for dose in doses)
        merged[f"{name}_l_ha"] = _get_common_value(getattr(dose, f"{name}_l_ha") for dose in doses)
        merged[f"{name}_range_l_ha"] = (
            None if refusal or None in ranges else [max(low for low, _ in ranges), min(high for _, high in ranges)]
        )
    return merged


def _merge_faults(online_sections: Sequence[SectionStatus], section_count: int) -> list[dict[str, Any]]:
    """Deduplicate faults and sort by severity. Each lists its sections, unless all online sections have it."""
    names_by_fault: dict[FaultStatus, list[str]] = {}
    for section in online_sections:
        for fault in section.faults:
            names_by_fault.setdefault(fault, []).append(section.name)
    rows = [
        asdict(fault)
        | {
            "severity": _SEVERITY.get(FAULT_TABLE[fault.code].effect, "stop"),
            "sections": names if section_count > 1 and (len(names) < len(online_sections) or fault.number) else [],
        }
        for fault, names in names_by_fault.items()
    ]
    return sorted(rows, key=lambda row: SEVERITIES.index(row["severity"]))


def _summarize_slot(slot: SectionSlot) -> dict[str, Any]:
    section = slot.section
    return {
        "name": slot.name,
        "state": section.state if section and slot.is_online else "lost",
        "nozzles": section.nozzles if section else "",
        "off_nozzles": section.off_nozzles if section else (),
        "cameras": section.cameras if section else 0,
    }
