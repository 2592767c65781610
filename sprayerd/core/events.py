"""The core's inputs. `at_s` is when an event reached the core, and never decreases."""

from dataclasses import dataclass
from typing import Literal, NamedTuple

from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.faults import Fault
from sprayerd.core.overlap.swath import Swath
from sprayerd.core.scheduling.plan import Edge, Mode
from sprayerd.core.spray_settings import Sensitivity

ImageQuality = Literal["clear", "dark", "glare", "featureless"]
# The origin of a speed: a nominal value, pulses, the drive line, satellites or radar, or the spray camera.
SpeedBasis = Literal["stated", "pulses", "drive", "ground", "camera"]

# `SpeedSample.timeout_s` in sample intervals. The odometer derives a source's rate from it until that is measured.
TIMEOUT_INTERVAL_COUNT = 2.5


@dataclass(frozen=True)
class Tick:
    at_s: float


@dataclass(frozen=True)
class SpeedSample:
    at_s: float
    measured_s: float  # measurement time, corrected for the source's lag
    speed_mps: float  # negative in reverse
    timeout_s: float  # the source is lost if no sample follows within this time of `at_s`
    noise_mps: float = 0.0  # one standard deviation
    yaw_rate_rps: float | None = None  # radians a second, positive to the right
    source: int = 0  # index of the speed source in priority order; 0 is the highest
    basis: SpeedBasis = "stated"
    signed: bool = True  # False: the sign is assumed, and a signed source overrides it
    yaw_rate_noise_rps: float = 0.0
    scale_noise: float = 0.0  # one standard deviation of the relative scale error
    # At a start or stop: the unsigned travel over the preceding `unconfirmed_s`, which samples of zero speed omit.
    unconfirmed_m: float = 0.0
    unconfirmed_s: float = 0.0


@dataclass(frozen=True)
class Position:
    """A fix of the GNSS antenna. It never shifts the odometry frame in which spray is planned."""

    at_s: float
    measured_s: float
    latitude_deg: float
    longitude_deg: float
    course_deg: float | None = None
    accuracy_m: float | None = None  # horizontal standard deviation from the receiver; None if it reports none
    unix_s: float | None = None  # GNSS time at `measured_s`; None if the source gives no date


@dataclass(frozen=True)
class Observation:
    at_s: float
    camera: int
    exposure_s: float
    size_px: tuple[int, int]  # width, height
    detection: DetectionResult
    image_quality: ImageQuality = "clear"
    fingerprint: int | None = None  # equal only for identical frames


@dataclass(frozen=True)
class CameraPose:
    """A camera's pose against the surface below it at one exposure. Directions are the boom's: ahead, right, down."""

    at_s: float
    camera: int
    exposure_s: float
    previous_s: float  # the exposure from which the step is measured, in the boom's directions at that time
    step_ahead_m: float
    step_right_m: float
    step_yaw_rad: float
    height_m: float
    pitch_rad: float = 0.0  # positive where the lens looks ahead of its nominal direction
    roll_rad: float = 0.0  # positive where it looks to the right
    speed_mps: float = 0.0
    lateral_speed_mps: float = 0.0
    yaw_rate_rps: float = 0.0
    pitch_rate_rps: float = 0.0
    roll_rate_rps: float = 0.0
    accel_mps2: float = 0.0
    lateral_accel_mps2: float = 0.0
    yaw_accel_rps2: float = 0.0
    readout_s: float = 0.0  # of the rolling shutter: configured, or else estimated
    scale_noise: float = 0.0  # relative standard deviation of the height and the step; 0 if the height is assumed
    pitch_noise_rad: float = 0.0
    roll_noise_rad: float = 0.0
    timestamp_noise_s: float = 0.0
    radial_correction: float = 0.0  # as in `Camera`


@dataclass(frozen=True)
class TrackingFailure:
    at_s: float
    camera: int
    exposure_s: float
    cause: str


class PlantHeight(NamedTuple):
    """A plant's centre in fractions of the frame, and its height above the tracked surface in camera heights."""

    x: float
    y: float
    height_fraction: float


@dataclass(frozen=True)
class PlantHeights:
    """The parallax of the plants in the observation exposed at `exposure_s`."""

    at_s: float
    camera: int
    exposure_s: float
    plants: tuple[PlantHeight, ...]


@dataclass(frozen=True)
class OcclusionOnset:
    """A part of the frame has just been found occluded, and may have been since the exposure at `since_s`."""

    at_s: float
    camera: int
    since_s: float
    box: tuple[float, float, float, float]  # left, top, right and bottom, in fractions of the frame


@dataclass(frozen=True)
class GroundDisplacement:
    """The ground's displacement below a camera at its nominal height. Only version 1 recordings contain it."""

    at_s: float
    camera: int
    start_s: float
    end_s: float
    displacement_m: float
    yaw_rad: float  # of the machine, to the right


@dataclass(frozen=True)
class FramesDropped:
    """Frames that were selected but dropped because the detector was busy."""

    at_s: float
    count: int = 1


@dataclass(frozen=True)
class FrameDamaged:
    """A frame was empty, truncated or undecodable, and was skipped."""

    at_s: float
    camera: int


@dataclass(frozen=True)
class FaultChange:
    at_s: float
    fault: Fault
    active: bool
    subject: int | None = None  # camera or driver index
    detail: str = ""


@dataclass(frozen=True)
class Inputs:
    """Wired inputs that changed; None means unchanged."""

    at_s: float
    master_switch: bool | None = None
    pressure_ok: bool | None = None
    boom_raised: bool | None = None


@dataclass(frozen=True)
class LiquidReading:
    """The sensors in the boom's supply line, from `start_s` to `end_s`. None is a sensor that is not fitted."""

    at_s: float
    start_s: float
    end_s: float
    litres: float | None = None
    litres_per_pulse: float = 0.0
    pressure_bar: float | None = None  # the mean; NaN if the signal is out of range
    working_bar: float = 0.0  # the pressure at which each nozzle has its nominal flow


@dataclass(frozen=True)
class Sections:
    at_s: float
    nozzles_off: frozenset[int]


@dataclass(frozen=True)
class ValveEdgesFired:
    """Edges that drivers have fired, with the time that each was planned for."""

    at_s: float
    edges: tuple[Edge, ...]
    planned_s: tuple[float, ...]


@dataclass(frozen=True)
class OperatorCommand:
    """`start` is `run --arm`: with a master switch it arms only once the switch is on."""

    at_s: float
    action: Literal[
        "arm", "start", "disarm", "set", "prime", "pulse", "refill", "draw", "setup", "switch_off", "switch_on"
    ]
    mode: Mode | None = None
    sensitivity: Sensitivity | None = None
    nozzles: tuple[int, ...] | None = None  # from 0; None is all
    seconds: float = 0.0
    litres: float | None = None  # None is a full tank. For "draw", the litres that other sections sprayed
    min_weed_mm: float | None = None
    rate_l_ha: float | None = None
    blanket_l_ha: float | None = None
    overlap_shutoff: bool | None = None
    is_restored: bool = False  # it repeats the state of an earlier run, so the diary leaves it out


@dataclass(frozen=True)
class GroundCovered:
    """Ground of this job that another section, or an earlier run, has covered."""

    at_s: float
    swaths: tuple[Swath, ...] = ()
    tiles: tuple[tuple[int, int, bytes], ...] = ()  # column, row and compressed `to_dosed_tile`


class Anchor(NamedTuple):
    """Locates the end of the classified ground: `offset_m` of travel past a GNSS fix."""

    latitude_deg: float
    longitude_deg: float
    offset_m: float
    fix_age_s: float

    def to_position(self, end_s: float) -> Position:
        """Return the fix, given the time at which the boom crossed the end of the classified ground."""
        return Position(end_s, end_s - self.fix_age_s, self.latitude_deg, self.longitude_deg)


@dataclass(frozen=True)
class JobResumed:
    """An earlier run was interrupted at `stopped_s`, and this run continues its job."""

    at_s: float
    stopped_s: float
    totals: dict[str, float]
    was_armed: bool
    anchor: Anchor | None = None


@dataclass(frozen=True)
class RunEnded:
    """The last event, after the valves have closed. A killed daemon never sends it."""

    at_s: float
    has_crashed: bool = False


Event = (
    Tick
    | SpeedSample
    | Position
    | Observation
    | CameraPose
    | TrackingFailure
    | PlantHeights
    | OcclusionOnset
    | GroundDisplacement
    | FramesDropped
    | FrameDamaged
    | FaultChange
    | Inputs
    | LiquidReading
    | Sections
    | ValveEdgesFired
    | OperatorCommand
    | JobResumed
    | GroundCovered
    | RunEnded
)
