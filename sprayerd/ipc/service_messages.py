"""The messages between the main process and the service process."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from sprayerd.config.cab import BoomConfig, CabConfig
from sprayerd.core.coverage.updates import CoverageUpdate
from sprayerd.core.events import Event, GroundCovered, OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.core.geofence.zones import Zones
from sprayerd.core.odometry.track import Pose
from sprayerd.core.overlap.swath import Swath
from sprayerd.core.status import Status

Notices = dict[Fault, str]  # the detail text of each fault
# Protocol 5 and later write an array to the socket without a copy, and so without holding the GIL.
PICKLE_PROTOCOL = 5


class StepResult(NamedTuple):
    """A processed event, and the ground that its step classified. A Tick is sent only with coverage or poses."""

    event: Event
    coverage: CoverageUpdate | None = None
    poses: tuple[tuple[float, Pose], ...] = ()  # the trajectory's new poses, with their times
    swaths: tuple[Swath, ...] = ()

    @property
    def at_s(self) -> float:
        return self.event.at_s


class Snapshot(NamedTuple):
    at_s: float
    status: Status


class EventGap(NamedTuple):
    """Events between these times are missing."""

    start_s: float
    at_s: float
    only_observations: bool = False  # motion and valve edges are then complete


class BoomJob(NamedTuple):
    """The job ID shared by all sections of a boom. The latest message applies."""

    at_s: float
    job_id: str


@dataclass(frozen=True)
class SectionOutage:
    """Another section has not responded since `start_s`. A later message for the same outage replaces it."""

    at_s: float
    section: str
    start_s: float
    distance_m: float  # driven while armed during the outage
    left_m: float = 0.0
    right_m: float = 0.0
    area_m2: float | None = None  # None if the section has never responded, so that its width is unknown


class Frame(NamedTuple):
    """Its Observation has the same `camera` and `exposure_s`, and may arrive before or after it."""

    camera: int
    exposure_s: float
    image: NDArray[np.uint8]


StreamItem = StepResult | Snapshot | EventGap | BoomJob | SectionOutage


class RunInfo(NamedTuple):
    start_s: float  # on the monotonic clock
    start_unix_s: float  # the same instant as Unix time
    restart_count: int = 0  # of the service process


class RecorderProtocol(Protocol):
    """Runs on one thread of the service process, and may block. After an exception it is reported and replaced."""

    notices: Notices  # shown to the operator while present

    @property
    def frame_interval_s(self) -> float:
        """The minimum interval between recorded frames of each camera; infinite to record none."""

    def write(self, item: StreamItem) -> None: ...

    def write_frame(self, frame: Frame) -> None: ...

    def flush(self) -> None: ...

    def close(self) -> None: ...


RecorderFactory = Callable[[RunInfo], RecorderProtocol]


class CabMachineInfo(NamedTuple):
    """The part of the configuration that the cab uses."""

    job: str
    right_m: tuple[float, ...]
    left_edge_m: float  # of the outermost bands
    right_edge_m: float
    width_m: float  # that the bands cover
    camera_count: int
    tank_l: float | None
    has_flow_rate: bool
    may_broadcast: bool
    frame_widths_m: tuple[float, ...] = ()  # of the ground that each camera sees, at the centre of its footprint


class JobContext(NamedTuple):
    """The job of a run."""

    job_id: str
    run_index: int
    signature: str  # from `format_job_signature`; empty for the configuration's job
    selection_id: str
    recording_path: Path | None
    zones: Zones | None
    growing: Literal["fallow", "crop", "turf"] | None = None  # these two are the configuration's
    rate_l_ha: float | None = None


def format_job_signature(job_id: str, shapes_revision: str) -> str:
    """A cab job must be loaded again when its signature changes."""
    return f"{job_id}:{shapes_revision}"


class ServiceInit(NamedTuple):
    """The first message, which is repeated among the stream's items when another job is loaded.

    The service process imports every module that it references, which uses memory.
    """

    run: RunInfo
    open_recorder: RecorderFactory | None
    machine: CabMachineInfo
    cab: CabConfig
    boom: BoomConfig | None
    job: JobContext | None = None  # None if the daemon stores no state

    @property
    def at_s(self) -> float:
        return self.run.start_s


class JobRequest(NamedTuple):
    """Load a cab job, or with None the configuration's. A `CommandResponse` follows."""

    request_id: int
    job_id: str | None
    is_selected: bool  # the boom has already selected it, so a failure closes the valves


class CommandRequest(NamedTuple):
    request_id: int
    command: OperatorCommand  # `at_s` is its issue time
    from_boom: bool = False  # received from another section, so not to be relayed
    received_disarm_s: float = -math.inf  # `at_s` of the last relayed Disarm that the service process had received


class SyncMarker(NamedTuple):
    """The service process returns it after `at_s`, after every CommandRequest received before then."""

    at_s: float


class RelayedCommand(NamedTuple):
    """An operator's command to this section, to be relayed to the other sections."""

    command: OperatorCommand


class Lease(NamedTuple):
    """A section of a wide boom may stay armed until `until_s`."""

    until_s: float
    switched_off: str = ""  # a section whose master switch is off


class CommandResponse(NamedTuple):
    request_id: int
    error_message: str  # empty if the command was executed


ServiceMessage = Lease | CommandRequest | JobRequest | SyncMarker | GroundCovered  # from the service process


class Heartbeat(NamedTuple):
    notices: Notices
    frame_interval_s: float
    recorded_s: float = -math.inf  # all items up to this time are flushed
    cab_url: str | None = None
    cab_token: str | None = None
    delivered_disarm_s: float = -math.inf  # `at_s` of the last relayed Disarm that needs no retransmission
