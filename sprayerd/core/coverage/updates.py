"""The coverage tracker's output. The service process imports this, so it has no heavy dependency."""

from enum import IntEnum
from typing import NamedTuple

from sprayerd.core.events import Anchor


class PulseKind(IntEnum):
    FULL_RATE = 0
    BLANKET = 1
    PRIMING = 2


class UnsprayedArea(NamedTuple):
    """Missed or inhibited ground that one part of the boom crossed in a time interval."""

    reason: str  # a Reason's value, or a fault's code
    left_m: float
    right_m: float
    start_s: float
    end_s: float
    area_m2: float


class SprayedArea(NamedTuple):
    """Ground that one nozzle wetted in a time interval. Nozzles that wet the same ground divide its area equally."""

    nozzle: int
    start_s: float
    end_s: float
    litres: float
    area_m2: float
    kind: int = 0  # a PulseKind


class CoverageUpdate(NamedTuple):
    """Newly classified ground, and the totals that include it. Clean ground is only in the totals."""

    end_s: float  # when the boom crossed the end of the classified ground
    unsprayed: list[UnsprayedArea]
    sprayed: list[SprayedArea]
    totals: dict[str, float]
    anchor: Anchor | None
