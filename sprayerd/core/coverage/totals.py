"""The coverage classes, and a job's totals."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from enum import StrEnum
from typing import Self

MIN_AREA_FOR_SAVING_M2 = 0.01
MIN_UNMEASURED_S = 1.0  # shorter durations are not reported: speed sources have startup latency


class CoverageClass(StrEnum):
    """Each has the total `<value>_m2`."""

    SPRAYED = "sprayed"
    CLEAN = "clean"
    UNSEEN = "unseen"
    LEAD_IN = "lead_in"
    LATE = "late"
    WITHHELD = "withheld"
    TOO_SLOW = "too_slow"
    FAULTED = "faulted"
    ZONED = "zoned"
    SWITCHED_OFF = "switched_off"
    DISARMED = "disarmed"
    REVERSED = "reversed"
    REPEATED = "repeated"
    OVERLAP = "overlap"


class Reason(StrEnum):
    """Why ground has its class, in ascending priority: where bands overlap, the later one applies.

    Recordings and maps store the values. Faulted ground has its fault's code in place of FAULT.
    """

    DISARMED = "disarmed"
    SECTION_OFF = "section off"
    NO_SPRAY_ZONE = "no-spray zone"
    OVERLAP = "already dosed"
    FAULT = "fault"
    STOPPED = "stopped or reversing"
    TOO_SLOW = "too slow for the dose"
    NO_CAMERA = "no camera"
    UNSEEN = "unseen"
    LEAD_IN = "lead-in"
    CLEAN = "clean"
    WITHHELD = "crop protection"
    LATE = "seen too late"
    REVERSED = "reversing"
    REPEATED = "driven again"
    SPRAYED = "sprayed"


_CLASSES: dict[str, CoverageClass] = {
    Reason.DISARMED: CoverageClass.DISARMED,
    Reason.SECTION_OFF: CoverageClass.SWITCHED_OFF,
    Reason.NO_SPRAY_ZONE: CoverageClass.ZONED,
    Reason.OVERLAP: CoverageClass.OVERLAP,
    Reason.STOPPED: CoverageClass.TOO_SLOW,
    Reason.TOO_SLOW: CoverageClass.TOO_SLOW,
    Reason.NO_CAMERA: CoverageClass.UNSEEN,
    Reason.UNSEEN: CoverageClass.UNSEEN,
    Reason.LEAD_IN: CoverageClass.LEAD_IN,
    Reason.CLEAN: CoverageClass.CLEAN,
    Reason.WITHHELD: CoverageClass.WITHHELD,
    Reason.LATE: CoverageClass.LATE,
    Reason.REVERSED: CoverageClass.REVERSED,
    Reason.REPEATED: CoverageClass.REPEATED,
    Reason.SPRAYED: CoverageClass.SPRAYED,
}
# Each with its label in the status and the cab.
MISSED_CLASSES = {
    CoverageClass.UNSEEN: "unseen",
    CoverageClass.FAULTED: "in a fault",
    CoverageClass.TOO_SLOW: "too slow",
    CoverageClass.WITHHELD: "withheld for the crop",
    CoverageClass.LATE: "too late",
    CoverageClass.LEAD_IN: "before the first frame",
}
INHIBITED_CLASSES = {
    CoverageClass.ZONED: "by zones",
    CoverageClass.SWITCHED_OFF: "switched off",
    CoverageClass.DISARMED: "disarmed",
    CoverageClass.REVERSED: "in reverse",
    CoverageClass.REPEATED: "driven again",
    CoverageClass.OVERLAP: "already dosed",
}


def get_coverage_class(reason: str) -> CoverageClass:
    """`reason` is a Reason's value or a fault's code."""
    return _CLASSES.get(reason, CoverageClass.FAULTED)


@dataclass
class CoverageTotals:
    """The field names are keys in the status, in recordings and in the job's checkpoint."""

    driven_m2: float = 0.0  # the sum of all classes
    covered_m2: float = 0.0  # sprayed, clean or missed
    missed_m2: float = 0.0
    sprayed_m2: float = 0.0
    clean_m2: float = 0.0
    unseen_m2: float = 0.0
    lead_in_m2: float = 0.0
    late_m2: float = 0.0
    withheld_m2: float = 0.0
    too_slow_m2: float = 0.0
    faulted_m2: float = 0.0
    zoned_m2: float = 0.0
    switched_off_m2: float = 0.0
    disarmed_m2: float = 0.0
    reversed_m2: float = 0.0
    repeated_m2: float = 0.0
    unmeasured_s: float = 0.0  # time in which ground may have been missed, with no speed or position to measure it
    litres: float = 0.0  # commanded, and scaled by the flow meter or the pressure sensor if there is one
    pulses: int = 0
    late_sprays: int = 0
    looks: int = 0
    frames_dropped: int = 0
    frames_damaged: int = 0
    lease_lapses: int = 0
    uncertainty_m3: float = 0.0  # the placement's standard deviation, integrated over `covered_m2`
    overlap_m2: float = 0.0
    blanket_m2: float = 0.0  # the part of `sprayed_m2` that had only the dual mode's blanket
    blanket_litres: float = 0.0  # these two are parts of `litres`
    primed_litres: float = 0.0

    @classmethod
    def from_sum(cls, *parts: Mapping[str, float]) -> Self:
        """Add the totals of several sections. A missing key counts as zero."""
        return cls(**{field.name: field.type(sum(part.get(field.name, 0) for part in parts)) for field in fields(cls)})  # type: ignore[operator]

    @property
    def saved_pct(self) -> float | None:
        """Only `clean_m2` counts as saved."""
        return 100 * self.clean_m2 / self.covered_m2 if self.covered_m2 > MIN_AREA_FOR_SAVING_M2 else None

    @property
    def placement_uncertainty_mm(self) -> float | None:
        """One standard deviation, as the mean over the covered ground. None if it was not estimated."""
        return 1000 * self.uncertainty_m3 / self.covered_m2 if self.uncertainty_m3 and self.covered_m2 else None

    def get_area_m2(self, coverage_class: CoverageClass) -> float:
        return float(getattr(self, f"{coverage_class}_m2"))

    def add_area(self, coverage_class: CoverageClass, area_m2: float) -> None:
        setattr(self, f"{coverage_class}_m2", self.get_area_m2(coverage_class) + area_m2)
        self.driven_m2 += area_m2
        if coverage_class not in INHIBITED_CLASSES:
            self.covered_m2 += area_m2
        if coverage_class in MISSED_CLASSES:
            self.missed_m2 += area_m2

    def to_dict(self) -> dict[str, float]:
        return dict(vars(self))
