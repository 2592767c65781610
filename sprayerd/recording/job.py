"""The job description message. It is separate from `messages` so that the recorder need not import the rig."""

from dataclasses import dataclass
from typing import Any

from sprayerd.core.geofence.zones import Antenna, Shape, Zones
from sprayerd.core.mapping.camera import Camera, Lens
from sprayerd.core.rig import Rig, SprayRules
from sprayerd.core.scheduling.nozzle import Metering, Nozzle
from sprayerd.recording.schemas import SCHEMAS, MessageSchema


@dataclass(frozen=True)
class JobRecord:
    name: str
    section: str
    release: str
    is_live: bool  # False for a replay, in which no valve moved
    model: str
    model_sha256: str
    config: dict[str, Any]
    rig: Rig
    job_id: str = ""  # the same in every run of a job that was interrupted
    run_index: int = 0
    sections: tuple[str, ...] = ()  # of the whole boom


SCHEMAS |= {
    JobRecord: MessageSchema(
        "Job", "name section release live model model_sha256 config rig job_id run_index sections", "/job"
    ),
    Rig: MessageSchema(
        "Rig",
        "cameras nozzles rules behind_axle_m driver_nozzles has_master_switch tank_l antenna zones gauged_cameras "
        "has_measured_speed",
    ),
    Camera: MessageSchema(
        "Camera",
        "lens height_m ahead_m right_m pitch_deg roll_deg yaw_deg rotation_deg mirrored size_px row_right_m "
        "readout_s boom_pitch_rad boom_roll_rad scan_ahead_m scan_right_m radial_correction",
    ),
    Lens: MessageSchema("Lens", "focal_x focal_y centre_x centre_y distortion"),
    Nozzle: MessageSchema(
        "Nozzle",
        "right_m width_m ahead_m open_s close_s flight_s shortest_pulse_s shortest_gap_s flow_lps "
        "crawl_mps overdose_mps underdose_mps metering target_mps pattern_m edge_error_s",
    ),
    Metering: MessageSchema("Metering", "target_mps pattern_m highest_hz"),
    SprayRules: MessageSchema(
        "Rules",
        "mode sensitivity cell_m margin_along_m margin_across_m height_tolerance_m "
        "crop_protection crop_margin_m broadcast_when_blind may_broadcast min_weed_mm "
        "overlap_shutoff rate_l_ha allowed_l_ha overlap_retention_s",
    ),
    Antenna: MessageSchema("Antenna", "ahead_m right_m is_measured"),
    Zones: MessageSchema("Zones", "boundaries no_spray buffer_m margin_m timeout_s valve_delay_s"),
    Shape: MessageSchema("Shape", "outline holes is_area"),
}
