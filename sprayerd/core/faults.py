"""Every fault with its effect and remedy, and the registry of active faults."""

import math
from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple

# How long a transient fault stays active, so that the operator can read it.
TRANSIENT_FAULT_S = 2.0


class ActiveFault(NamedTuple):
    fault: Fault
    subject: int | None
    detail: str

    @property
    def effect(self) -> FaultEffect:
        return FAULT_TABLE[self.fault].effect


class FaultRegistry:
    def __init__(self) -> None:
        self.active: tuple[ActiveFault, ...] = ()
        self._entries: dict[tuple[Fault, int | None], tuple[str, float]] = {}
        self._next_expiry_s = math.inf

    def is_active(self, fault: Fault, subject: int | None = None) -> bool:
        return (fault, subject) in self._entries

    def set_active(self, fault: Fault, active: bool, subject: int | None = None, detail: str = "") -> None:
        if active != self.is_active(fault, subject):
            if active:
                self._entries[fault, subject] = detail, math.inf
            else:
                del self._entries[fault, subject]
            self._rebuild_active()

    def set_subjects(self, fault: Fault, details: Mapping[int, str]) -> None:
        """Make `fault` active for exactly the subjects in `details`."""
        for subject in {*details, *(active.subject for active in self.active if active.fault is fault)}:
            self.set_active(fault, subject in details, subject, details.get(subject or 0, ""))

    def raise_transient(self, fault: Fault, now_s: float) -> None:
        self._entries[fault, None] = "", now_s + TRANSIENT_FAULT_S
        self._rebuild_active()

    def expire_transients(self, now_s: float) -> None:
        if now_s >= self._next_expiry_s:
            self._entries = {key: entry for key, entry in self._entries.items() if entry[1] > now_s}
            self._rebuild_active()

    def _rebuild_active(self) -> None:
        self.active = tuple(ActiveFault(*key, detail) for key, (detail, _) in self._entries.items())
        self._next_expiry_s = min((until_s for _, until_s in self._entries.values()), default=math.inf)


class FaultEffect(StrEnum):
    CLOSE_ALL = "all valves close"
    CLOSE_CAMERA = "that camera's nozzles close"
    CLOSE_DRIVER = "that driver's nozzles close"
    DISARM = "it disarms, unless a wired master switch governs it"
    DISARMED = "its valves stay closed"
    ALARM = "alarm; spraying goes on"
    NOTICE = "shown; spraying goes on"


class FaultDefinition(NamedTuple):
    effect: FaultEffect
    text: str
    remedy: str
    stops_priming: bool = False


class Fault(StrEnum):
    SPEED_LOST = "speed_lost"
    SPEED_ABSURD = "speed_absurd"
    SPEED_SOURCE_DOWN = "speed_source_down"
    SPEED_MISMATCH = "speed_mismatch"
    CAMERA_LOST = "camera_lost"
    CAMERA_FROZEN = "camera_frozen"
    CAMERA_DARK = "camera_dark"
    CAMERA_GLARE = "camera_glare"
    CAMERA_FEATURELESS = "camera_featureless"
    FRAMES_DAMAGED = "frames_damaged"
    HEIGHT_OFF = "height_off"
    TRACKING_LOST = "tracking_lost"
    PLACEMENT_UNCERTAIN = "placement_uncertain"
    MODEL_HUNG = "model_hung"
    MODEL_FAILED = "model_failed"
    VALVE_LINK_LOST = "valve_link_lost"
    VALVE_PROCESS_LOST = "valve_process_lost"
    INPUTS_UNKNOWN = "inputs_unknown"
    LEASE_LAPSED = "lease_lapsed"
    SWITCH_LEFT_ON = "switch_left_on"
    RESTARTED = "restarted"
    PRESSURE_LOW = "pressure_low"
    PRESSURE_MISMATCH = "pressure_mismatch"
    FLOW_MISMATCH = "flow_mismatch"
    NOZZLE_BLOCKED = "nozzle_blocked"
    BOOM_RAISED = "boom_raised"
    POSITION_LOST = "position_lost"
    POSITION_POOR = "position_poor"
    IN_NO_SPRAY_ZONE = "in_no_spray_zone"
    TANK_LOW = "tank_low"
    TANK_EMPTY = "tank_empty"
    TANK_UNKNOWN = "tank_unknown"
    TOO_SLOW = "too_slow"
    REVERSING = "reversing"
    UNDERDOSE = "underdose"
    GROUND_UNSEEN = "ground_unseen"
    LATE_SPRAY = "late_spray"
    NOZZLES_UNCOVERED = "nozzles_uncovered"
    ALL_TARGET = "all_target"
    ROWS_NOT_FOUND = "rows_not_found"
    UNFAMILIAR_FIELD = "unfamiliar_field"
    GPU_FELL_BACK = "gpu_fell_back"
    NO_REALTIME = "no_realtime"
    LOG_BLOCKED = "log_blocked"
    SERVICE_LOST = "service_lost"
    NOT_RECORDING = "not_recording"
    STATE_NOT_SAVED = "state_not_saved"
    JOB_NOT_LOADED = "job_not_loaded"
    DIARY_NOT_SAVED = "diary_not_saved"
    DISK_LOW = "disk_low"
    FRAMES_THINNED = "frames_thinned"
    CAB_UNAVAILABLE = "cab_unavailable"
    BROKER_LOST = "broker_lost"
    BOOM_LAPSED = "boom_lapsed"
    SECTION_LOST = "section_lost"
    SECTION_DISARMED = "section_disarmed"
    SECTIONS_DISAGREE = "sections_disagree"


FAULT_TABLE = {
    Fault.SPEED_LOST: FaultDefinition(
        FaultEffect.CLOSE_ALL,
        "No ground speed",
        "Check the speed sensor and its cable, or wait for a satellite fix.",
        True,
    ),
    Fault.SPEED_ABSURD: FaultDefinition(
        FaultEffect.CLOSE_ALL, "The ground speed is not believable", "Check the speed sensor and its scale.", True
    ),
    Fault.SPEED_SOURCE_DOWN: FaultDefinition(
        FaultEffect.NOTICE, "A speed source cannot be read", "Check its cable and power."
    ),
    Fault.SPEED_MISMATCH: FaultDefinition(
        FaultEffect.ALARM,
        "A speed source disagrees with another, or with the cameras",
        "Check for wheel slip and swapped wires, then run `sprayerd calibrate speed`.",
    ),
    Fault.CAMERA_LOST: FaultDefinition(
        FaultEffect.CLOSE_CAMERA, "A camera sends no pictures", "Check its cable and power."
    ),
    Fault.CAMERA_FROZEN: FaultDefinition(
        FaultEffect.CLOSE_CAMERA, "A camera's picture is frozen", "Unplug it and plug it in again."
    ),
    Fault.CAMERA_DARK: FaultDefinition(
        FaultEffect.CLOSE_CAMERA, "A camera's picture is black", "Uncover the lens, or add light."
    ),
    Fault.CAMERA_GLARE: FaultDefinition(
        FaultEffect.CLOSE_CAMERA, "A camera's picture is white", "Shade the lens, or shorten its exposure."
    ),
    Fault.CAMERA_FEATURELESS: FaultDefinition(
        FaultEffect.ALARM, "A camera shows no detail, so its ground is unseen", "Clean and focus the lens."
    ),
    Fault.FRAMES_DAMAGED: FaultDefinition(
        FaultEffect.NOTICE, "A camera sends damaged frames, which are skipped", "Check its cable."
    ),
    Fault.HEIGHT_OFF: FaultDefinition(
        FaultEffect.NOTICE,
        "A camera is not at its stated height; spray is placed by the measured one",
        "Set the boom to working height. If it is there, calibrate the camera and the speed.",
    ),
    Fault.TRACKING_LOST: FaultDefinition(
        FaultEffect.NOTICE,
        "A camera cannot follow the ground; spray is placed by the speed source alone",
        "Slow down, or clean the lens. Keep wheels and other parts of the machine out of the camera's view.",
    ),
    Fault.PLACEMENT_UNCERTAIN: FaultDefinition(
        FaultEffect.ALARM,
        "The boom may move more than the margins allow for, so this ground counts as missed",
        "Slow down until the camera follows the ground again. If the boom is rigid, set `follow_height = false`.",
    ),
    Fault.MODEL_HUNG: FaultDefinition(
        FaultEffect.CLOSE_ALL,
        "The weed detector has stopped",
        "The service restarts by itself. Arm it again afterwards.",
    ),
    Fault.MODEL_FAILED: FaultDefinition(
        FaultEffect.CLOSE_ALL,
        "The weed detector gives errors",
        "Try the model with `sprayerd detect`, or choose another.",
    ),
    Fault.VALVE_LINK_LOST: FaultDefinition(
        FaultEffect.CLOSE_DRIVER,
        "A valve driver does not answer",
        "Check its cable. Relays may stay on until it is back: cut the valves' power.",
        True,
    ),
    Fault.VALVE_PROCESS_LOST: FaultDefinition(
        FaultEffect.CLOSE_ALL, "Valve timing has stopped", "It restarts by itself. If this lasts, read the log.", True
    ),
    Fault.INPUTS_UNKNOWN: FaultDefinition(
        FaultEffect.CLOSE_ALL, "The switches cannot be read", "Check the valve driver that they are wired to.", True
    ),
    Fault.LEASE_LAPSED: FaultDefinition(
        FaultEffect.ALARM,
        "The computer stalled and the valves closed for a moment",
        "Stop other programs, and cool it.",
    ),
    Fault.SWITCH_LEFT_ON: FaultDefinition(
        FaultEffect.CLOSE_ALL, "Not spraying: it started with the master switch on", "Turn the switch off and on again."
    ),
    Fault.RESTARTED: FaultDefinition(
        FaultEffect.DISARMED,
        "Not spraying: the controller restarted while armed",
        "Arm to carry on, or disarm to acknowledge it. Ground driven meanwhile is missed.",
    ),
    Fault.PRESSURE_LOW: FaultDefinition(
        FaultEffect.CLOSE_ALL, "Spray pressure is low", "Check the pump, the filters and the tank."
    ),
    Fault.PRESSURE_MISMATCH: FaultDefinition(
        FaultEffect.ALARM, "The pressure is not the working pressure", "Check the pump, the regulator and the sensor."
    ),
    Fault.FLOW_MISMATCH: FaultDefinition(
        FaultEffect.ALARM,
        "The measured flow is not what the open valves should give",
        "If it is low, check the tank, the filters and the valves' power. If it is high, look for a leak.",
    ),
    Fault.NOZZLE_BLOCKED: FaultDefinition(
        FaultEffect.ALARM,
        "A nozzle gives little or no liquid, so its ground counts as missed",
        "Clean its tip, check its valve, then prime it.",
    ),
    Fault.BOOM_RAISED: FaultDefinition(
        FaultEffect.CLOSE_ALL, "The boom is raised", "Lower it to working height.", True
    ),
    Fault.POSITION_LOST: FaultDefinition(
        FaultEffect.CLOSE_ALL,
        "No position, and zones are set",
        "Check the GNSS antenna, or wait for a satellite fix.",
        True,
    ),
    Fault.POSITION_POOR: FaultDefinition(
        FaultEffect.NOTICE,
        "The position is poor, so the margin at zones is wider",
        "Check the GNSS antenna and its corrections.",
    ),
    Fault.IN_NO_SPRAY_ZONE: FaultDefinition(
        FaultEffect.NOTICE,
        "Nozzles are closed at a no-spray zone or outside the boundary",
        "If this is the field to spray, check that its job is loaded, or that [zones] names its files.",
    ),
    Fault.TANK_LOW: FaultDefinition(FaultEffect.NOTICE, "The tank is down to a tenth", "Plan to refill."),
    Fault.TANK_EMPTY: FaultDefinition(
        FaultEffect.ALARM,
        "By the count, the tank is empty",
        "Fill it, then confirm it under Tank on the cab page, or run `sprayerd refill`.",
    ),
    Fault.TANK_UNKNOWN: FaultDefinition(
        FaultEffect.NOTICE,
        "The tank's level is unknown",
        "Fill it, then confirm it under Tank on the cab page, or run `sprayerd refill`.",
    ),
    Fault.TOO_SLOW: FaultDefinition(FaultEffect.ALARM, "Nozzles are closed: too slow for the dose", "Drive faster."),
    Fault.REVERSING: FaultDefinition(
        FaultEffect.ALARM,
        "Nozzles are closed: the machine is reversing",
        "If it is going forward, go back over this ground: the speed source has the wrong direction.",
    ),
    Fault.UNDERDOSE: FaultDefinition(FaultEffect.ALARM, "Too fast for the dose", "Slow down."),
    Fault.GROUND_UNSEEN: FaultDefinition(
        FaultEffect.ALARM, "Ground is passing unseen", "Slow down, unless a camera shows a fault."
    ),
    Fault.LATE_SPRAY: FaultDefinition(
        FaultEffect.ALARM, "Spray is landing late", "Slow down, or mount the camera further ahead."
    ),
    Fault.NOZZLES_UNCOVERED: FaultDefinition(
        FaultEffect.NOTICE,
        "No camera covers some nozzles",
        "`sprayerd check` shows which. Raise, move or add a camera.",
    ),
    Fault.ALL_TARGET: FaultDefinition(
        FaultEffect.ALARM, "Everything a camera sees is being sprayed", "Check that this is the right field and model."
    ),
    Fault.ROWS_NOT_FOUND: FaultDefinition(
        FaultEffect.ALARM,
        "A camera finds no crop rows, so its ground is missed",
        "Drive along the rows, or choose another model.",
    ),
    Fault.UNFAMILIAR_FIELD: FaultDefinition(
        FaultEffect.ALARM,
        "The model was not trained on a field like this, so unsprayed ground counts as missed",
        "It may miss weeds and spray the crop. Stop, and make a model for this field with `sprayerd learn`.",
    ),
    Fault.GPU_FELL_BACK: FaultDefinition(
        FaultEffect.NOTICE, "The detector is on the CPU, not the GPU", "`sprayerd doctor` gives the cause."
    ),
    Fault.NO_REALTIME: FaultDefinition(
        FaultEffect.NOTICE, "Valve timing has no real-time priority", "Run as the service, which is granted it."
    ),
    Fault.LOG_BLOCKED: FaultDefinition(
        FaultEffect.NOTICE, "Log lines are being lost", "Check the disk and the journal."
    ),
    Fault.SERVICE_LOST: FaultDefinition(
        FaultEffect.NOTICE,
        "The cab page and the record have stopped",
        "They restart by themselves. If not, read the log.",
    ),
    Fault.NOT_RECORDING: FaultDefinition(
        FaultEffect.NOTICE, "The job is not being recorded", "Check that the disk has room."
    ),
    Fault.STATE_NOT_SAVED: FaultDefinition(
        FaultEffect.NOTICE,
        "The job's totals and the tank's level would not survive a restart",
        "Check that the disk has room and is writable.",
    ),
    Fault.JOB_NOT_LOADED: FaultDefinition(
        FaultEffect.CLOSE_ALL,
        "The selected job cannot be loaded",
        "Correct the cause and start the job again, or finish it.",
        True,
    ),
    Fault.DIARY_NOT_SAVED: FaultDefinition(
        FaultEffect.NOTICE, "The diary or the live map is not being saved", "Check that the disk has room."
    ),
    Fault.DISK_LOW: FaultDefinition(
        FaultEffect.NOTICE, "The disk is nearly full", "Move old recordings to another computer."
    ),
    Fault.FRAMES_THINNED: FaultDefinition(
        FaultEffect.NOTICE,
        "The space for frames is full, so some are being deleted",
        "Copy the frames that you need, or raise record.frames_gb.",
    ),
    Fault.CAB_UNAVAILABLE: FaultDefinition(
        FaultEffect.NOTICE, "The cab page cannot be served", "If another program has its port, change cab.port."
    ),
    Fault.BROKER_LOST: FaultDefinition(
        FaultEffect.DISARM,
        "No link to the rest of the boom",
        "Check the network cable, and the computer with the broker.",
    ),
    Fault.BOOM_LAPSED: FaultDefinition(
        FaultEffect.DISARMED,
        "Disarmed: it lost touch with the section that armed it",
        "When the link is back, arm again.",
    ),
    Fault.SECTION_LOST: FaultDefinition(
        FaultEffect.ALARM, "A section does not answer", "Check its power and network cable. Its strip may be missed."
    ),
    Fault.SECTION_DISARMED: FaultDefinition(FaultEffect.ALARM, "A section is disarmed", "Arm again to bring it in."),
    Fault.SECTIONS_DISAGREE: FaultDefinition(
        FaultEffect.ALARM,
        "The sections do not agree",
        "Choose the setting again, or correct their configuration files.",
    ),
}
