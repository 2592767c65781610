"""The whole controller as one `step(event)`."""

import math

from sprayerd.core import events
from sprayerd.core.arming import ArmingStateMachine
from sprayerd.core.coverage.scouting import ScoutingMeter
from sprayerd.core.coverage.segment import ALL_GROUND
from sprayerd.core.coverage.totals import Reason
from sprayerd.core.coverage.tracker import CoverageTracker
from sprayerd.core.dose_control import DoseControl
from sprayerd.core.faults import FAULT_TABLE, Fault, FaultEffect, FaultRegistry
from sprayerd.core.image_quality_monitor import ImageQualityMonitor
from sprayerd.core.liquid_monitor import LiquidMonitor
from sprayerd.core.mapping.footprint import find_partly_visible_nozzles
from sprayerd.core.mapping.late_spans import count_late_spans
from sprayerd.core.mapping.planner import Planner
from sprayerd.core.novelty_monitor import NoveltyMonitor
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.core.odometry.speed_source_arbiter import SpeedSourceArbiter
from sprayerd.core.overlap.overlap_monitor import OverlapMonitor
from sprayerd.core.rig import Rig
from sprayerd.core.scheduling.plan import Permits, Plan
from sprayerd.core.tank import Tank
from sprayerd.core.tracking_monitor import TrackingMonitor
from sprayerd.errors import SprayerError

# Faults that leave the sprayer disarmed without the operator's intent.
_UNINTENDED_DISARM_FAULTS = (Fault.RESTARTED, Fault.SWITCH_LEFT_ON, Fault.BOOM_LAPSED)
# Faults after which the buffered observations are invalid.
_MAP_INVALIDATING_FAULTS = (Fault.MODEL_HUNG, Fault.MODEL_FAILED, Fault.BOOM_RAISED)
# Faults that close no valve, although an open one may give no liquid.
_UNCERTAIN_DOSE_FAULTS = (Fault.TANK_EMPTY, Fault.FLOW_MISMATCH, Fault.PRESSURE_MISMATCH)


class Controller:
    def __init__(self, rig: Rig) -> None:
        self.rig = rig
        self.now_s = -math.inf
        self.mode = rig.rules.mode
        self.position: events.Position | None = None
        self.faults = FaultRegistry()
        self.arming = ArmingStateMachine(rig.has_master_switch)
        self.odometry = Odometry()
        self.speed_arbiter = SpeedSourceArbiter()
        self.image_quality_monitors = [ImageQualityMonitor(camera, self.faults) for camera in range(len(rig.cameras))]
        self.novelty_monitors = [NoveltyMonitor(camera, self.faults) for camera in range(len(rig.cameras))]
        self.planner = Planner(rig, self.odometry)
        self.coverage = CoverageTracker(rig.nozzles, self.odometry, self.planner.ground_map)
        self._tracking_monitor = TrackingMonitor(rig, self.odometry, self.planner, self.coverage, self.faults)
        self.liquid = LiquidMonitor(rig.nozzles, self.faults)
        self.tank = Tank(rig.tank_l)
        self.dose = DoseControl(rig)
        self.overlap = OverlapMonitor(rig, self.odometry)
        self.scouting = ScoutingMeter(rig.nozzles)
        self.plan = Plan(Permits(), self.odometry.motion, self.planner.spans)
        self._all_nozzles = frozenset(range(len(rig.nozzles)))
        self.operator_off: frozenset[int] = frozenset()
        self._guidance_off: frozenset[int] = frozenset()  # by the section control of a guidance system
        self._closed_reasons: list[str | None] = [Reason.DISARMED] * len(rig.nozzles)
        # A featureless image closes no nozzle, as earlier observations stay valid, but it triggers the broadcast.
        self._broadcast_faults = {Fault.CAMERA_FEATURELESS} if rig.rules.broadcast_when_blind else set()
        self._blind_cameras: set[int] = set()
        self._cameras_without_pose: set[int] = set()  # to be sampled again once there is a speed
        self._plan_inputs: tuple[object, ...] = ()
        self.faults.set_active(Fault.SPEED_LOST, True)
        self._update_footprints()
        self._geofence_monitor = None
        if rig.zones:
            from sprayerd.core.geofence.geofence_monitor import GeofenceMonitor  # only zones need shapely

            self._geofence_monitor = GeofenceMonitor(rig, rig.zones, self.odometry, self.faults)

    def step(self, event: events.Event) -> Plan:
        """Return the plan: the same object until its inputs change. A rejected command raises SprayerError.

        Afterwards `coverage.update` contains the ground that this step classified.
        """
        self.now_s = event.at_s
        self.coverage.update = None
        match event:
            case events.Tick():
                self._handle_tick()
            case events.SpeedSample():
                self._handle_speed_sample(event)
            case events.Observation():
                self._handle_observation(event)
            case events.CameraPose() | events.TrackingFailure() | events.GroundDisplacement():
                is_working = self.arming.armed and not self.faults.is_active(Fault.BOOM_RAISED)
                self._tracking_monitor.handle_event(event, is_working=is_working)
                if isinstance(event, events.CameraPose) and event.camera in self.rig.tracked_cameras:
                    self.speed_arbiter.cross_check.add_camera_pose(event, self.rig.cameras[event.camera].right_m)
            case events.PlantHeights():
                self.planner.add_plant_heights(event)
            case events.OcclusionOnset():
                self.planner.ground_map.exclude_occlusion(event)
                self.planner.update_spans(self.now_s)
            case events.ValveEdgesFired():
                self.coverage.record_edges(event, self.plan)
                self.liquid.record_edges(event)
            case events.LiquidReading():
                self.liquid.add_reading(event)
            case events.Position():
                self.position = event
                if not self.odometry.has_pose_at(self.now_s):
                    self._end_segment()  # record the outage before a fix measures it
                self.coverage.record_position(event)
            case events.FramesDropped():
                self.coverage.totals.frames_dropped += event.count
            case events.FrameDamaged():
                self.coverage.totals.frames_damaged += 1
                self.faults.raise_transient(Fault.FRAMES_DAMAGED, self.now_s)
            case events.FaultChange():
                self._handle_fault_change(event)
            case events.Inputs():
                self._handle_inputs(event)
            case events.Sections():
                self._guidance_off = event.nozzles_off
            case events.OperatorCommand():
                self._execute_command(event)
            case events.JobResumed():
                self.coverage.resume_job(event)
                self.faults.set_active(Fault.RESTARTED, event.was_armed)
            case events.RunEnded():
                self.coverage.finish(self.now_s, self.plan, self._closed_reasons)
        if self._geofence_monitor:
            self._geofence_monitor.step(event)
        if self.arming.armed:
            self.faults.set_active(Fault.RESTARTED, False)
        while self.coverage.alarms:
            self.faults.raise_transient(self.coverage.alarms.pop(), self.now_s)
        self.overlap.check_ground(event, is_broadcast=self.mode == "broadcast")
        self._update_plan()
        is_dose_certain = not any(active.fault in _UNCERTAIN_DOSE_FAULTS for active in self.faults.active)
        self.overlap.record_coverage(event, self.coverage.update, is_dose_certain=is_dose_certain)
        return self.plan

    @property
    def is_stationary(self) -> bool:
        speed_mps = abs(self.odometry.motion.predict_speed_mps(self.now_s))
        return self.speed_arbiter.active_source is not None and speed_mps < self.rig.nozzles[0].standstill_mps

    @property
    def is_expected_to_spray(self) -> bool:
        return self.arming.armed or any(self.faults.is_active(fault) for fault in _UNINTENDED_DISARM_FAULTS)

    @property
    def _section_off(self) -> frozenset[int]:
        return self.operator_off | self._guidance_off

    def _handle_tick(self) -> None:
        self.speed_arbiter.select_source(self.now_s)
        self._check_speed_source()
        self.faults.expire_transients(self.now_s)
        self.planner.check_tracking(self.now_s)
        is_moving = self.odometry.motion.predict_speed_mps(self.now_s) >= self.rig.nozzles[0].standstill_mps
        self._tracking_monitor.update_faults(self.now_s, is_spraying=self.arming.armed and is_moving)
        if self.arming.priming:
            self.arming.expire_priming(self.now_s, is_stationary=self.is_stationary)
        unmapped = self.liquid.process_readings(self.now_s, is_armed=self.arming.armed)
        self.coverage.totals.litres += unmapped.underdosed_l
        self.tank.subtract_litres(unmapped.leaked_l)
        self.coverage.set_flow(self.liquid.flow_scale, self.liquid.dry_nozzles)
        self.coverage.classify_due_segments(self.now_s)
        if self.coverage.is_segment_due(self.now_s):
            self._end_segment()
            self._check_tank_and_dose()
            self.scouting.measure_travel(self.now_s, self.plan, self.planner.spans)

    def _end_segment(self) -> None:
        self.coverage.end_segment(self.now_s, self.plan, self._closed_reasons)

    def _check_speed_source(self) -> None:
        is_lost, is_implausible = self.speed_arbiter.active_source is None, self.speed_arbiter.is_implausible
        if is_lost and self.odometry.has_pose_at(self.now_s):
            self._end_segment()
            self.odometry.reset_history(self.now_s)
            self._drop_observations()
        self.faults.set_active(Fault.SPEED_LOST, is_lost and not is_implausible)
        self.faults.set_active(Fault.SPEED_ABSURD, is_implausible)
        self.faults.set_subjects(Fault.SPEED_MISMATCH, self.speed_arbiter.cross_check.mismatches)

    def _check_tank_and_dose(self) -> None:
        sprayed_l = self.coverage.totals.litres
        self.faults.set_active(Fault.TANK_UNKNOWN, self.tank.is_level_unknown)
        self.faults.set_active(Fault.TANK_LOW, self.tank.is_low(sprayed_l))
        self.faults.set_active(Fault.TANK_EMPTY, self.tank.get_remaining_l(sprayed_l) == 0)
        motion = self.odometry.motion
        speed_mps = motion.predict_speed_mps(self.now_s)
        if self.arming.armed and any(
            speed_mps * (1 - nozzle.right_m * motion.curvature_per_m) > nozzle.underdose_mps
            for nozzle in self.rig.nozzles
        ):
            self.faults.raise_transient(Fault.UNDERDOSE, self.now_s)

    def _handle_speed_sample(self, sample: events.SpeedSample) -> None:
        stuck_sources, active_source = self.speed_arbiter.cross_check.stuck_sources, self.speed_arbiter.active_source
        was_stuck = sample.source in stuck_sources
        accepted_sample = self.speed_arbiter.process_sample(
            sample, self._tracking_monitor.get_direction(sample.measured_s)
        )
        if was_stuck != (sample.source in stuck_sources):
            self.faults.set_active(
                Fault.SPEED_SOURCE_DOWN, not was_stuck, sample.source, "it reads zero while the ground moves"
            )
            if not was_stuck and sample.source == active_source:  # the odometer lacks the travel until now
                self._drop_observations()
                self.coverage.totals.unmeasured_s += stuck_sources[sample.source] * self.arming.armed
        if accepted_sample:
            self.odometry.add_sample(accepted_sample)
            while self._cameras_without_pose:
                self.image_quality_monitors[self._cameras_without_pose.pop()].needs_frame = True
            if self._tracking_monitor.handle_speed_sample(accepted_sample, self.speed_arbiter.active_sample):
                self._update_footprints()
            self.planner.update_spans(self.now_s)
        self._check_speed_source()

    def _handle_observation(self, observation: events.Observation) -> None:
        pose = self.odometry.get_pose_at(observation.exposure_s)
        is_usable = self.image_quality_monitors[observation.camera].check_observation(observation, pose.travel_m)
        if not self.odometry.has_pose_at(observation.exposure_s):
            self._cameras_without_pose.add(observation.camera)
            return
        if not is_usable or self.faults.is_active(Fault.BOOM_RAISED):
            return
        previous_spans, previous_footprint = self.planner.spans, self.planner.footprints[observation.camera]
        self.planner.add_observation(observation)
        if self.planner.footprints[observation.camera] is not previous_footprint:
            self._update_footprints()
        self.coverage.totals.looks += 1
        footprint = self.planner.footprints[observation.camera]
        monitor = self.novelty_monitors[observation.camera]
        is_unfamiliar = monitor.check_novelty(
            observation.detection.novelty, pose.travel_m, footprint.near_m, self.arming.armed
        )
        self.coverage.classifier.unverified_lanes[Fault.UNFAMILIAR_FIELD, observation.camera] = (
            footprint.lanes.tolist() if is_unfamiliar else []
        )
        self.coverage.classifier.end_lead_in(footprint, pose.travel_m)
        if self.arming.armed and self.mode != "broadcast":
            spans = previous_spans, self.planner.spans
            if late_count := count_late_spans(self.rig.nozzles, footprint, observation, spans, self.planner.tracks):
                self.coverage.totals.late_sprays += late_count
                self.faults.raise_transient(Fault.LATE_SPRAY, self.now_s)

    def _update_footprints(self) -> None:
        lanes = {lane for footprint in self.planner.footprints for lane in footprint.lanes.tolist()}
        self.coverage.classifier.set_footprints(self.planner.footprints)
        partly_visible = self.rig.rules.crop_protection == "strict" and find_partly_visible_nozzles(
            self.planner.footprints, self.rig.nozzles
        )
        self.faults.set_active(Fault.NOZZLES_UNCOVERED, bool(self._all_nozzles - lanes or partly_visible))

    def _handle_fault_change(self, change: events.FaultChange) -> None:
        if change.fault is Fault.LEASE_LAPSED:
            self.coverage.totals.lease_lapses += 1
            self.faults.raise_transient(change.fault, self.now_s)
            return
        self.faults.set_active(change.fault, change.active, change.subject, change.detail)
        if change.active and change.fault in _MAP_INVALIDATING_FAULTS:
            self._drop_observations()

    def _drop_observations(self, camera: int | None = None) -> None:
        self._end_segment()
        self.planner.drop_observations(self.now_s, camera)

    def _handle_inputs(self, inputs: events.Inputs) -> None:
        if inputs.master_switch is not None:
            self.arming.update_switch(inputs.master_switch)
            self.faults.set_active(Fault.SWITCH_LEFT_ON, self.arming.switch_left_on)
        if inputs.pressure_ok is not None:
            self.faults.set_active(Fault.PRESSURE_LOW, not inputs.pressure_ok)
        if inputs.boom_raised is not None:
            self._handle_fault_change(events.FaultChange(self.now_s, Fault.BOOM_RAISED, inputs.boom_raised))

    def _execute_command(self, command: events.OperatorCommand) -> None:
        nozzles = self._all_nozzles if command.nozzles is None else frozenset(command.nozzles)
        if not nozzles or not nozzles <= self._all_nozzles:
            raise SprayerError(
                f"nozzles must be from 1 to {len(self._all_nozzles)}, got {sorted(index + 1 for index in nozzles)}"
            )
        match command.action:
            case "arm":
                self.arming.arm()
            case "start":
                self.arming.arm_with_switch()
            case "disarm":
                self.arming.disarm()
                self.faults.set_active(Fault.RESTARTED, False)
            case "prime":
                self.arming.start_priming(nozzles, command.seconds, self.now_s, is_stationary=self.is_stationary)
            case "pulse":
                self.arming.start_test_pulse(nozzles, command.seconds, self.now_s)
            case "refill":
                self.tank.refill(command.litres, self.coverage.totals.litres)
                self._check_tank_and_dose()
            case "draw":
                self.tank.subtract_litres(command.litres or 0.0)
            case "switch_off":
                self.operator_off |= nozzles
            case "switch_on":
                self.operator_off -= nozzles
            case "set":
                if command.mode == "broadcast" and not self.rig.rules.may_broadcast:
                    raise SprayerError("mode broadcast would kill the crop or turf: the product is not selective")
                is_dual = (command.mode or self.mode) == "dual"
                self.dose.change_rates(command.rate_l_ha, command.blanket_l_ha, is_dual=is_dual)
                if command.overlap_shutoff is not None:
                    self.overlap.is_enabled = command.overlap_shutoff
                self._end_segment()
                if command.sensitivity or command.min_weed_mm is not None:
                    self.planner.ground_map.change_settings(command.sensitivity, command.min_weed_mm)
                    self.planner.update_spans(self.now_s)
                self.mode = command.mode or self.mode
        self.faults.set_active(Fault.SWITCH_LEFT_ON, self.arming.switch_left_on)

    def _update_plan(self) -> None:
        arming, motion = self.arming, self.odometry.motion
        zoned = self._geofence_monitor.blocked_nozzles if self._geofence_monitor else frozenset()
        blocked = zoned, self._section_off, self.overlap.blocked_nozzles
        plan_inputs = (self.faults.active, arming.armed, arming.priming, blocked, self.mode, self.dose.status, motion)
        lane_motions = self.planner.tracks.lane_motions
        if (*plan_inputs, self.planner.spans) == self._plan_inputs:
            if lane_motions is not self.plan.lane_motions:
                self.plan = self.plan._replace(lane_motions=lane_motions)
            return
        faulted, blind = self._find_faulted_nozzles()
        spans = self.planner.spans
        self._plan_inputs = (*plan_inputs, spans)
        if self.mode == "broadcast":
            spans = (ALL_GROUND,) * len(spans)
        elif self.rig.rules.broadcast_when_blind:
            spans = tuple(ALL_GROUND if index in blind else lane_spans for index, lane_spans in enumerate(spans))
        else:
            faulted = {index: fault for index, fault in blind.items() if index not in arming.priming} | faulted
        alarm = self.is_expected_to_spray and any(
            active.effect is not FaultEffect.NOTICE for active in self.faults.active
        )
        permits = Permits(
            arming.armed, frozenset(faulted), zoned, self._section_off, arming.priming, arming.priming_until_s, alarm
        )
        if (closed_reasons := self._find_closed_reasons(faulted, zoned)) != self._closed_reasons:
            self._end_segment()
            self._closed_reasons = closed_reasons
        permits = permits._replace(strict=self.planner.is_strict, overlapped=self.overlap.blocked_nozzles)
        self.plan = Plan(permits, motion, spans, lane_motions, self.dose.get_setting(is_dual=self.mode == "dual"))

    def _find_closed_reasons(self, faulted: dict[int, Fault], zoned: frozenset[int]) -> list[str | None]:
        """Return why each nozzle is closed. Switches and zones override faults: their ground is not missed."""
        reasons: dict[int, str] = dict(faulted)
        if not self.arming.armed:
            fault = next(filter(self.faults.is_active, _UNINTENDED_DISARM_FAULTS), None)
            if fault is None or self.arming.switched_off:
                return [Reason.DISARMED] * len(self._all_nozzles)
            reasons = dict.fromkeys(self._all_nozzles, fault)
        reasons |= dict.fromkeys(self.overlap.blocked_nozzles, Reason.OVERLAP)
        if not self.faults.is_active(Fault.POSITION_LOST):
            reasons |= dict.fromkeys(zoned, Reason.NO_SPRAY_ZONE)
        reasons |= dict.fromkeys(self._section_off, Reason.SECTION_OFF)
        return [reasons.get(index) for index in range(len(self._all_nozzles))]

    def _find_faulted_nozzles(self) -> tuple[dict[int, Fault], dict[int, Fault]]:
        """Return two maps of nozzle index to fault: nozzles closed directly, and nozzles with no working camera."""
        closed: dict[int, Fault] = {}
        blind_cameras: dict[int, Fault] = {}
        for active in self.faults.active:
            if active.effect is FaultEffect.CLOSE_ALL:
                exempt = frozenset() if FAULT_TABLE[active.fault].stops_priming else self.arming.priming
                closed = dict.fromkeys(self._all_nozzles - exempt, active.fault) | closed
            elif active.effect is FaultEffect.CLOSE_DRIVER and active.subject is not None:
                closed = dict.fromkeys(self.rig.driver_nozzles[active.subject], active.fault) | closed
            elif active.subject is not None and (
                active.effect is FaultEffect.CLOSE_CAMERA or active.fault in self._broadcast_faults
            ):
                blind_cameras.setdefault(active.subject, active.fault)
        for camera in blind_cameras.keys() - self._blind_cameras:
            self._drop_observations(camera)
        self._blind_cameras = set(blind_cameras)
        if not blind_cameras:
            return closed, {}
        lanes = [footprint.lanes.tolist() for footprint in self.planner.footprints]
        served_lanes = {
            lane for camera, camera_lanes in enumerate(lanes) if camera not in blind_cameras for lane in camera_lanes
        }
        return closed, {
            lane: fault for camera, fault in blind_cameras.items() for lane in lanes[camera] if lane not in served_lanes
        }
