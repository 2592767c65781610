"""MQTT payloads; field names are wire keys. Nothing is retained or queued: each report has the full state."""

from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator

from sprayerd.cluster.section_status import SectionStatus
from sprayerd.core.events import OperatorCommand
from sprayerd.core.scheduling.plan import Mode
from sprayerd.core.spray_settings import JOB_SETTING_NAMES, MAX_MIN_WEED_MM, Sensitivity

MAX_PAYLOAD_BYTES = 256 * 1024
MAX_CAMERAS = 32
MAX_COMMANDS = 16
COMMAND_FIELDS = ("action", "litres", "nozzles", "seconds", *JOB_SETTING_NAMES)
Identifier = Annotated[str, Field(max_length=64)]


class _Message(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False)


class NodeCommand(_Message):
    number: int  # per-node sequence number
    action: Literal["arm", "disarm", "set", "refill", "prime", "switch_off", "switch_on"]
    mode: Mode | None = None
    sensitivity: Sensitivity | None = None
    litres: float | None = None
    min_weed_mm: float | None = Field(None, ge=0, le=MAX_MIN_WEED_MM)
    rate_l_ha: float | None = None
    blanket_l_ha: float | None = None
    overlap_shutoff: bool | None = None
    nozzles: tuple[int, ...] | None = None
    seconds: float = 0.0
    to: tuple[Identifier, ...] = ()  # IDs of the nodes online when it was issued; a Disarm applies to all nodes

    def to_operator_command(self, now_s: float) -> OperatorCommand:
        return OperatorCommand(now_s, **{name: getattr(self, name) for name in COMMAND_FIELDS})


class NodeReport(_Message):
    version: Literal[1] = 1
    speaker: Identifier  # node ID; regenerated when the service process starts
    stamp_s: float  # on the sender's clock
    echoes: dict[Identifier, float]  # last `stamp_s` received, by node ID
    grants: bool  # whether it renews the leases of the nodes that it armed
    orders: tuple[NodeCommand, ...] = Field(max_length=MAX_COMMANDS)
    job_id: Identifier | None
    watching: bool  # whether its page has a viewer, and so needs the other sections' images
    section: SectionStatus
    # These two let a section that has restarted show the same totals as the others.
    offline_sections: tuple[SectionStatus, ...] = ()
    retired_totals: dict[str, dict[str, float]] = {}
    catalog_digest: Identifier = ""

    @model_validator(mode="after")
    def _check_camera_count(self) -> NodeReport:
        if not 0 <= self.section.cameras <= MAX_CAMERAS:
            raise ValueError(f"section.cameras must be 0 to {MAX_CAMERAS}, got {self.section.cameras}")
        return self
