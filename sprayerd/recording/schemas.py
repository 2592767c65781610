"""The names under which messages are stored. They are part of the format, and never follow a rename in the code.

To add a field, give it a default and add its key here. Any other change needs a new `messages.FORMAT_VERSION`.
"""

from typing import NamedTuple

from sprayerd.core import events
from sprayerd.core.detection_result import DetectionResult
from sprayerd.ipc.service_messages import SectionOutage
from sprayerd.recording import messages


class MessageSchema(NamedTuple):
    name: str
    keys: str  # one for each field of the dataclass, in order. A named tuple is stored as an array, and has none
    topic: str = ""  # empty for a type that is only nested in others


SCHEMAS: dict[type, MessageSchema] = {
    events.SpeedSample: MessageSchema(
        "SpeedSample",
        "at_s measured_s speed_mps good_for_s noise_mps turn_rps source basis signed turn_noise_rps scale_noise "
        "unconfirmed_m unconfirmed_s",
        "/speed_sample",
    ),
    events.Position: MessageSchema(
        "Position", "at_s measured_s latitude_deg longitude_deg course_deg accuracy_m unix_s", "/position"
    ),
    events.Observation: MessageSchema("Look", "at_s camera exposure_s size_px evidence sight fingerprint", "/look"),
    DetectionResult: MessageSchema("Evidence", "target protect judged contacts has_no_rows novelty"),
    events.CameraPose: MessageSchema(
        "CameraPose",
        "at_s camera exposure_s previous_s step_ahead_m step_right_m step_yaw_rad height_m pitch_rad roll_rad "
        "speed_mps lateral_speed_mps yaw_rate_rps pitch_rate_rps roll_rate_rps "
        "accel_mps2 lateral_accel_mps2 yaw_accel_rps2 readout_s scale_noise pitch_noise_rad roll_noise_rad "
        "timestamp_noise_s radial_correction",
        "/camera_pose",
    ),
    events.TrackingFailure: MessageSchema("TrackingFailure", "at_s camera exposure_s cause", "/tracking_failure"),
    events.PlantHeights: MessageSchema("PlantHeights", "at_s camera exposure_s plants", "/plant_heights"),
    events.OcclusionOnset: MessageSchema("OcclusionOnset", "at_s camera since_s box", "/occlusion_onset"),
    events.GroundDisplacement: MessageSchema("GroundSlid", "at_s camera start_s end_s slid_m turn_rad", "/ground_slid"),
    events.FramesDropped: MessageSchema("FramesDropped", "at_s count", "/frames_dropped"),
    events.FrameDamaged: MessageSchema("FrameDamaged", "at_s camera", "/frame_damaged"),
    events.FaultChange: MessageSchema("FaultChange", "at_s fault active subject detail", "/fault_change"),
    events.Inputs: MessageSchema("Inputs", "at_s master_switch pressure_ok boom_raised", "/inputs"),
    events.LiquidReading: MessageSchema(
        "LiquidReading", "at_s start_s end_s litres litres_per_pulse pressure_bar working_bar", "/liquid_reading"
    ),
    events.Sections: MessageSchema("Sections", "at_s nozzles_off", "/sections"),
    events.ValveEdgesFired: MessageSchema("Switched", "at_s edges planned_s", "/switched"),
    events.OperatorCommand: MessageSchema(
        "Command",
        "at_s action mode sensitivity nozzles seconds litres min_weed_mm rate_l_ha blanket_l_ha overlap_shutoff "
        "is_restored",
        "/command",
    ),
    events.GroundCovered: MessageSchema("GroundCovered", "at_s swaths tiles", "/ground_covered"),
    events.JobResumed: MessageSchema("JobResumed", "at_s stopped_s totals was_armed anchor", "/job_resumed"),
    events.RunEnded: MessageSchema("RunEnded", "at_s has_crashed", "/run_ended"),
    messages.RunStartRecord: MessageSchema("Began", "start_s start_unix_s", "/began"),
    messages.BoomJobRecord: MessageSchema("Boom", "at_s job_id", "/boom"),
    messages.DetectorRecord: MessageSchema("Detector", "provider classes", "/detector"),
    messages.PoseRecord: MessageSchema("Pose", "at_s ahead_m right_m heading_rad travel_m", "/pose"),
    messages.StateRecord: MessageSchema("State", "at_s armed mode sensitivity faults min_weed_mm", "/state"),
    messages.TotalsRecord: MessageSchema("Totals", "at_s totals", "/totals"),
    messages.CoverageRecord: MessageSchema("Coverage", "at_s unsprayed sprayed", "/coverage"),
    SectionOutage: MessageSchema(
        "SectionOutage", "at_s section start_s distance_m left_m right_m area_m2", "/section_outage"
    ),
    messages.WeedCoverRecord: MessageSchema("Cover", "exposure_s camera size_px weed_permille", "/cover"),
    messages.GapRecord: MessageSchema("Gap", "from_s at_s only_looks", "/gap"),
}
