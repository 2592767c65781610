"""The status model. Its field names are the keys of `--json` output and of the control socket's responses."""

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Self

import msgspec

from sprayerd.core.coverage.totals import CoverageTotals
from sprayerd.core.faults import FAULT_TABLE, ActiveFault, Fault
from sprayerd.core.scheduling.plan import Mode
from sprayerd.core.spray_settings import Sensitivity

if TYPE_CHECKING:  # the service process and the control client must not import the planner
    from sprayerd.core.controller import Controller
    from sprayerd.core.odometry.camera_odometer import CameraOdometry

ArmingState = Literal["armed", "priming", "disarmed"]


@dataclass(frozen=True)
class FaultStatus:
    """An active fault. `text`, `effect` and `remedy` are for display; compare only `code`."""

    code: Fault
    number: int | None  # of the camera, driver or speed source, from 1
    text: str
    detail: str
    effect: str
    remedy: str

    @classmethod
    def from_active_fault(cls, active: ActiveFault) -> Self:
        definition, number = FAULT_TABLE[active.fault], None if active.subject is None else active.subject + 1
        return cls(active.fault, number, definition.text, active.detail, definition.effect.value, definition.remedy)


@dataclass(frozen=True)
class DoseStatus:
    """A range is None if its refusal gives the reason."""

    rate_l_ha: float | None = None
    rate_range_l_ha: tuple[float, float] | None = None
    rate_refusal: str = ""
    blanket_l_ha: float | None = None
    blanket_range_l_ha: tuple[float, float] | None = None
    dual_refusal: str = ""


@dataclass(frozen=True)
class BoomPosition:
    """The centre of the nozzle line."""

    longitude: float
    latitude: float
    heading_deg: float | None
    accuracy_m: float | None


@dataclass(frozen=True)
class CameraStatus:
    is_tracking: bool
    height_m: float  # above the surface that it tracks; its mean height while it does not
    readout_ms: float  # of its rolling shutter: configured, or else estimated

    @classmethod
    def from_odometer(cls, odometer: CameraOdometry) -> Self:
        newest = odometer.history[-1].event if odometer.history else None
        height_m = newest.height_m if newest and odometer.is_tracking else odometer.camera.height_m
        return cls(
            odometer.is_tracking, height_m, 1000 * (newest.readout_s if newest else odometer.camera.readout_s or 0)
        )


class Status(msgspec.Struct, frozen=True, kw_only=True):
    """A snapshot of the controller. Nozzles and speed sources are numbered from 1."""

    state: ArmingState
    armed: bool
    switched_off: bool  # the wired master switch is off
    alarm: bool
    mode: Mode
    sensitivity: Sensitivity
    min_weed_mm: float
    speed_kmh: float | None
    speed_source: int | None
    margin_along_mm: float
    placement_uncertainty_mm: float  # one standard deviation
    cameras: list[CameraStatus]
    nozzles: int
    open_nozzles: list[int]
    faulted_nozzles: list[int]
    zoned_nozzles: list[int]
    off_nozzles: list[int]
    faults: list[FaultStatus]
    tank_l: float | None
    tank_left_l: float | None
    saved_pct: float | None
    totals: CoverageTotals
    # Each is None without its sensor.
    pressure_bar: float | None = None
    flow_lpm: float | None = None
    metered_l: float | None = None  # since the start of the run
    dose: DoseStatus = DoseStatus()
    overlap_shutoff: bool = False
    overlapped_nozzles: list[int] = []
    position: BoomPosition | None = None
    scouted_m2: float = 0.0  # driven while disarmed in this run
    scouted_target_m2: float = 0.0  # the part of it that would have been sprayed
    provider: str = ""  # the detector's execution provider
    classes: dict[str, str] = {}  # the role of each of the detector's classes

    @classmethod
    def from_controller(cls, controller: Controller, **extra_fields: Any) -> Self:
        """`extra_fields` are the fields that the controller has no data for, from `provider` on."""
        totals, permits, source = (
            controller.coverage.totals,
            controller.plan.permits,
            controller.speed_arbiter.active_source,
        )
        liquid = controller.liquid.reading
        return cls(
            state="priming" if permits.priming else "armed" if permits.armed else "disarmed",
            armed=permits.armed,
            switched_off=controller.arming.switched_off,
            alarm=permits.alarm,
            mode=controller.mode,
            sensitivity=controller.planner.ground_map.sensitivity,
            min_weed_mm=controller.planner.ground_map.min_weed_mm,
            speed_kmh=None if source is None else 3.6 * controller.odometry.motion.predict_speed_mps(controller.now_s),
            speed_source=None if source is None else source + 1,
            margin_along_mm=1000 * controller.planner.margins.along_m,
            placement_uncertainty_mm=1000 * controller.planner.margin_calculator.sigma_m,
            cameras=[CameraStatus.from_odometer(odometer) for odometer in controller.planner.tracks.odometers],
            nozzles=len(controller.rig.nozzles),
            open_nozzles=sorted(index + 1 for index in controller.coverage.open_nozzles),
            faulted_nozzles=sorted(index + 1 for index in permits.faulted),
            zoned_nozzles=sorted(index + 1 for index in permits.zoned),
            off_nozzles=sorted(index + 1 for index in permits.section_off),
            faults=[FaultStatus.from_active_fault(active) for active in controller.faults.active],
            tank_l=controller.rig.tank_l,
            tank_left_l=controller.tank.get_remaining_l(totals.litres),
            saved_pct=totals.saved_pct,
            totals=CoverageTotals(**vars(totals)),  # a copy: the controller updates its totals in place
            pressure_bar=None if liquid is None or math.isnan(liquid.pressure_bar or 0) else liquid.pressure_bar,
            flow_lpm=None
            if liquid is None or liquid.litres is None
            else 60 * liquid.litres / (liquid.end_s - liquid.start_s),
            metered_l=controller.liquid.metered_l,
            dose=controller.dose.status,
            overlap_shutoff=controller.overlap.is_enabled,
            overlapped_nozzles=sorted(index + 1 for index in permits.overlapped),
            position=controller.overlap.locator.get_position(controller.now_s),
            scouted_m2=controller.scouting.scouted_m2,
            scouted_target_m2=controller.scouting.target_m2,
            **extra_fields,
        )

    @property
    def boom_height_m(self) -> float | None:
        """The height of the lowest camera that is tracking."""
        return min((camera.height_m for camera in self.cameras if camera.is_tracking), default=None)

    def has_fault(self, code: Fault) -> bool:
        return any(fault.code == code for fault in self.faults)

    def to_dict(self) -> dict[str, Any]:
        """Return the status as JSON-compatible built-in types."""
        # The hook converts NumPy scalars, which the planner's arithmetic can produce.
        fields: dict[str, Any] = msgspec.to_builtins(self, enc_hook=lambda scalar: scalar.item())
        return fields


class DaemonStatus(Status, frozen=True, kw_only=True):
    """The status of a live daemon. It is logged and recorded, so it must not contain the cab's token."""

    pid: int
    valve_pid: int | None
    rig_digest: int
    job_id: str = ""
    top_speed_kmh: float | None
    service_pid: int | None
    cab_url: str | None
    look_delay_ms: float


class PlaybackStatus(Status, frozen=True, kw_only=True):
    """The status after the replay of a recording."""

    recorded: dict[str, float]  # the totals of the original run; empty if it stored none
