"""The only function that decides whether a nozzle may open."""

from enum import StrEnum

from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Permits


class InterlockResult(StrEnum):
    LAPSED = "lease lapsed"
    DISARMED = "disarmed"
    FAULT = "fault"
    NO_SPRAY_ZONE = "no-spray zone"
    SECTION_OFF = "section off"
    OVERLAP = "already dosed"
    STOPPED = "stopped or reversing"
    TOO_SLOW = "too slow for the dose"
    PRIME = "prime"
    SPRAY = "spray"


def evaluate_interlocks(
    permits: Permits, index: int, nozzle: Nozzle, speed_mps: float, *, leased: bool, now_s: float
) -> InterlockResult:
    """SPRAY lets the nozzle follow its spans, PRIME keeps it open, and any other result is why it is closed."""
    if not leased:
        return InterlockResult.LAPSED
    if not permits.armed:
        return InterlockResult.DISARMED
    if index in permits.faulted:
        return InterlockResult.FAULT
    if index in permits.zoned:
        return InterlockResult.NO_SPRAY_ZONE
    if index in permits.section_off:
        return InterlockResult.SECTION_OFF
    if index in permits.priming and now_s < permits.priming_until_s:
        return InterlockResult.PRIME
    if index in permits.overlapped:
        return InterlockResult.OVERLAP
    if speed_mps < nozzle.standstill_mps:
        return InterlockResult.STOPPED
    if speed_mps < nozzle.min_speed_mps:
        return InterlockResult.TOO_SLOW
    return InterlockResult.SPRAY
