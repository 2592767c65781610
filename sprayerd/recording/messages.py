"""Recorded messages other than controller events. Nozzle and camera indices start at 0."""

from dataclasses import dataclass
from typing import NamedTuple

from sprayerd.core.coverage.updates import SprayedArea, UnsprayedArea
from sprayerd.core.spray_settings import Sensitivity

FORMAT_VERSION = 2
METADATA_NAME = "sprayerd"
CONTINUED_KEY = "continued"
# An observation made while disarmed is buffered for this long, and written out of order if arming follows.
OBSERVATION_BUFFER_S = 10.0
TILES_PER_SIDE = 4  # of the image


@dataclass(frozen=True)
class RunStartRecord:
    """Maps the daemon's monotonic clock, which all recorded times use, to Unix time."""

    start_s: float
    start_unix_s: float


@dataclass(frozen=True)
class BoomJobRecord:
    at_s: float
    job_id: str


@dataclass(frozen=True)
class DetectorRecord:
    provider: str
    classes: dict[str, str]  # class name to role


@dataclass(frozen=True)
class PoseRecord:
    """The odometry pose of the axle centre, relative to the start of the run."""

    at_s: float
    ahead_m: float
    right_m: float
    heading_rad: float
    travel_m: float


class FaultRecord(NamedTuple):
    code: str
    number: int | None
    detail: str


@dataclass(frozen=True)
class StateRecord:
    at_s: float
    armed: bool
    mode: str
    sensitivity: Sensitivity
    faults: tuple[FaultRecord, ...]
    min_weed_mm: float = 0.0


@dataclass(frozen=True)
class TotalsRecord:
    at_s: float
    totals: dict[str, float]


@dataclass(frozen=True)
class CoverageRecord:
    """The ground that the coverage tracker has classified since the previous `CoverageRecord`."""

    at_s: float
    unsprayed: tuple[UnsprayedArea, ...]
    sprayed: tuple[SprayedArea, ...]


@dataclass(frozen=True)
class WeedCoverRecord:
    """The weed cover of each tile of one observation, in row-major order; -1 if too few of its pixels are valid."""

    exposure_s: float
    camera_index: int
    size_px: tuple[int, int]
    weed_permille: tuple[int, ...]


@dataclass(frozen=True)
class GapRecord:
    from_s: float
    at_s: float
    only_observations: bool = False  # motion and valve edges are then complete
