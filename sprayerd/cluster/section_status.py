"""The status of one section. A sprayer with one computer is a boom of one section."""

from dataclasses import dataclass, field

from sprayerd.core.events import OperatorCommand, ValveEdgesFired
from sprayerd.core.scheduling.plan import Mode
from sprayerd.core.spray_settings import Sensitivity
from sprayerd.core.status import ArmingState, BoomPosition, DaemonStatus, DoseStatus, FaultStatus
from sprayerd.ipc.service_messages import ServiceInit, Snapshot

# A pulse lasts tens of milliseconds, less than the page's poll interval.
PULSE_DISPLAY_S = 0.25
# One character per nozzle. Later entries override earlier ones.
CLOSED, SPRAYING = ".", "s"
NOZZLE_SYMBOLS = {
    "overlapped_nozzles": "d",
    "off_nozzles": "o",
    "zoned_nozzles": "z",
    "faulted_nozzles": "f",
    "open_nozzles": SPRAYING,
}


@dataclass(frozen=True)
class SectionStatus:
    """Field names are MQTT payload keys."""

    name: str
    run: float  # Unix start time of its daemon
    job: str
    state: ArmingState
    switched_off: bool
    mode: Mode
    may_broadcast: bool
    sensitivity: Sensitivity
    speed_kmh: float | None
    top_speed_kmh: float | None
    left_m: float  # its outermost nozzles, from the boom's centre
    right_m: float
    nozzles: str
    cameras: int
    faults: tuple[FaultStatus, ...]
    totals: dict[str, float]
    knows_flow: bool
    tank_l: float | None
    tank_left_l: float | None
    job_id: str = ""  # if unchanged after a restart, the totals continue
    left_edge_m: float = 0.0  # of its outermost bands
    right_edge_m: float = 0.0
    width_m: float = 0.0  # covered by its bands
    outages_m2: dict[str, float] = field(default_factory=dict)  # area missed by each offline section
    min_weed_mm: float = 0.0
    boom_height_m: float | None = None
    job_signature: str = ""  # of the loaded cab job
    dose: DoseStatus = field(default_factory=DoseStatus)
    overlap_shutoff: bool = False
    off_nozzles: tuple[int, ...] = ()
    position: BoomPosition | None = None
    scouted_m2: float = 0.0
    scouted_target_m2: float = 0.0
    is_metered: bool = False  # a flow meter measures its litres

    @property
    def cab_job_id(self) -> str:
        """Empty for the configuration's job."""
        return self.job_id if self.job_signature else ""

    @property
    def armed(self) -> bool:
        return self.state != "disarmed"

    def shows_effect_of(self, command: OperatorCommand) -> bool:
        """`command` primes, or switches nozzles."""
        if command.action == "prime":
            return self.state == "priming"
        indices = command.nozzles or range(len(self.nozzles))
        return all((index + 1 in self.off_nozzles) == (command.action == "switch_off") for index in indices)


class SectionStatusBuilder:
    def __init__(self, name: str, init: ServiceInit) -> None:
        self._name, self._run_start_unix_s, self._machine = name, init.run.start_unix_s, init.machine
        self._job_signature = init.job.signature if init.job else ""
        self._last_edge_times_s: dict[int, float] = {}

    def record_edges(self, event: ValveEdgesFired) -> None:
        self._last_edge_times_s.update((edge.valve, event.at_s) for edge in event.edges)

    def build_status(self, snapshot: Snapshot) -> SectionStatus:
        status, machine = snapshot.status, self._machine
        assert isinstance(status, DaemonStatus)
        symbols = [CLOSED] * len(machine.right_m)
        for index, last_edge_s in self._last_edge_times_s.items():
            if status.armed and snapshot.at_s - last_edge_s < PULSE_DISPLAY_S:
                symbols[index] = SPRAYING
        for key, symbol in NOZZLE_SYMBOLS.items():
            for number in getattr(status, key):
                symbols[number - 1] = symbol
        return SectionStatus(
            name=self._name,
            run=self._run_start_unix_s,
            job=machine.job,
            state=status.state,
            switched_off=status.switched_off,
            mode=status.mode,
            may_broadcast=machine.may_broadcast,
            sensitivity=status.sensitivity,
            min_weed_mm=status.min_weed_mm,
            boom_height_m=status.boom_height_m,
            speed_kmh=status.speed_kmh,
            top_speed_kmh=status.top_speed_kmh,
            left_m=machine.right_m[0],
            right_m=machine.right_m[-1],
            nozzles="".join(symbols),
            cameras=machine.camera_count,
            faults=tuple(status.faults),
            totals=status.totals.to_dict(),
            knows_flow=machine.has_flow_rate,
            is_metered=status.metered_l is not None,
            tank_l=machine.tank_l,
            tank_left_l=status.tank_left_l,
            job_id=status.job_id,
            left_edge_m=machine.left_edge_m,
            right_edge_m=machine.right_edge_m,
            width_m=machine.width_m,
            job_signature=self._job_signature,
            dose=status.dose,
            overlap_shutoff=status.overlap_shutoff,
            off_nozzles=tuple(status.off_nozzles),
            position=status.position,
            scouted_m2=status.scouted_m2,
            scouted_target_m2=status.scouted_target_m2,
        )
