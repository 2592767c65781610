"""Builds the core's `Rig`, in SI units, from the configuration."""

import math
from itertools import pairwise

from sprayerd.config.camera import CameraConfig
from sprayerd.config.root import Config
from sprayerd.config.zone_files.reader import load_zones
from sprayerd.core.geofence.zones import Antenna
from sprayerd.core.mapping.camera import Camera, Lens
from sprayerd.core.mapping.footprint import Footprint
from sprayerd.core.mapping.frame_selector import Stride
from sprayerd.core.rig import CropProtection, Rig, SprayRules
from sprayerd.core.scheduling.nozzle import DOSE_HEADROOM, Metering, Nozzle
from sprayerd.errors import SprayerError

NOMINAL_SIZE_PX = (640, 480)  # until the first frame gives the size
MIN_VALVE_TIME_MS = 10.0
M2_PER_HA = 10_000
OVERLAP_RETENTION_S = 4 * 3600.0  # the configuration's job lasts as long as the daemon, which may run for weeks


def build_rig(config: Config) -> Rig:
    """Raises SprayerError for invalid geometry."""
    spray, nozzles = config.spray, _build_nozzles(config)
    cameras = tuple(build_camera(camera) for camera in config.camera)
    for number, camera in enumerate(cameras, 1):
        # If `size_px` is not set, check with the tallest image that the camera may deliver.
        tallest_camera = (
            camera if config.camera[number - 1].size_px else build_camera(config.camera[number - 1], (480, 640))
        )
        if camera.row_right_m is None and not len(Footprint(tallest_camera, nozzles).lanes):
            raise SprayerError(
                f"camera[{number}] sees no ground ahead of any nozzle; check its ahead_m, right_m and pitch_deg"
            )
    rules = SprayRules(
        mode=spray.mode,
        sensitivity=spray.sensitivity,
        min_weed_mm=spray.min_weed_mm,
        cell_m=spray.cell_mm / 1000,
        margin_along_m=spray.margin_along_mm / 1000,
        margin_across_m=spray.margin_across_mm / 1000,
        height_tolerance_m=spray.height_tolerance_mm / 1000,
        crop_protection=_select_crop_protection(config),
        crop_margin_m=spray.crop_margin_mm / 1000,
        broadcast_when_blind=spray.when_blind == "broadcast",
        may_broadcast=not config.endangers_crop,
        overlap_shutoff=spray.overlap_shutoff,
        overlap_retention_s=OVERLAP_RETENTION_S,
        rate_l_ha=(config.job and config.job.target_l_ha) or 0.0,
        allowed_l_ha=(config.job and config.job.allowed_l_ha) or (0.0, 0.0),
    )
    return Rig(
        cameras,
        nozzles,
        rules,
        behind_axle_m=config.nozzles.behind_axle_m,
        driver_nozzles=tuple(tuple(number - 1 for number in driver.nozzles or ()) for driver in config.drivers),
        has_master_switch=any(driver.has_master_switch for driver in config.valves),
        tank_l=config.job.tank_l if config.job else None,
        antenna=Antenna(config.gnss.ahead_m, config.gnss.right_m, config.gnss.is_measured),
        zones=load_zones(config.zones, config.drivers) if config.zones else None,
        has_measured_speed=config.has_measured_speed,
        tracked_cameras=tuple(
            index for index, camera in enumerate(config.camera) if camera.follow_height and camera.row_right_m is None
        ),
    )


def build_camera(config: CameraConfig, size_px: tuple[int, int] | None = None) -> Camera:
    if config.lens:
        (width_px, height_px), (focal_x, focal_y) = config.lens.size_px, config.lens.focal_px
        centre_x, centre_y = config.lens.centre_px
        centre = (centre_x + 0.5) / width_px, (centre_y + 0.5) / height_px
        lens = Lens(focal_x / width_px, focal_y / width_px, *centre, config.lens.distortion or ())
    else:
        lens = Lens.from_hfov(config.hfov_deg or 0)
    return Camera(
        lens,
        size_px=size_px or config.size_px or (config.lens.size_px if config.lens else NOMINAL_SIZE_PX),
        **config.model_dump(include={"height_m", "ahead_m", "right_m", "row_right_m", "mirrored"}),
        **config.model_dump(include={"pitch_deg", "roll_deg", "yaw_deg", "rotation_deg"}),
        readout_s=None if config.readout_ms is None else config.readout_ms / 1000,
    )


def build_stride(config: CameraConfig) -> Stride:
    return Stride(config.every_nth_frame, config.fixed_stride, config.overlap_pct / 100)


def _select_crop_protection(config: Config) -> CropProtection:
    if config.spray.crop_protection != "auto":
        return config.spray.crop_protection
    if config.job is None:
        return "balanced"
    return "strict" if config.job.endangers_crop else "off"


def _build_nozzles(config: Config) -> tuple[Nozzle, ...]:
    table, job = config.nozzles, config.job
    expand, widths_m = table.expand_per_nozzle, table.widths_m
    open_ms, close_ms = expand(table.open_ms), expand(table.close_ms)
    pulse_ms = expand(table.shortest_pulse_ms or [max(MIN_VALVE_TIME_MS, lag_ms) for lag_ms in open_ms])
    gap_ms = expand(table.shortest_gap_ms or [max(MIN_VALVE_TIME_MS, lag_ms) for lag_ms in close_ms])
    ahead_m, flight_ms, flow_lpm = expand(table.ahead_m), expand(table.flight_ms), expand(table.flow_lpm or [0.0])
    spacings_m = [math.inf, *(right_m - left_m for left_m, right_m in pairwise(table.right_m)), math.inf]
    metered_nozzles = {number for driver in config.drivers if driver.meters_dose for number in driver.nozzles or ()}
    edge_errors_s = {
        number: driver.get_max_edge_error_s(len(driver.nozzles or ()))
        for driver in config.drivers
        if not driver.meters_dose
        for number in driver.nozzles or ()
    }
    nozzles = []
    for i, right_m in enumerate(table.right_m):
        overdose_mps, target_mps, underdose_mps, metering = 0.0, 0.0, math.inf, None
        if job and job.target_l_ha and job.allowed_l_ha:
            # Where bands overlap, adjacent nozzles spray together, so the dose depends on the nozzle spacing.
            dosed_width_m = min(widths_m[i], spacings_m[i], spacings_m[i + 1])
            dose_times_speed = flow_lpm[i] / 60 * M2_PER_HA / dosed_width_m
            overdose_mps = DOSE_HEADROOM * dose_times_speed / job.allowed_l_ha[1]
            underdose_mps = dose_times_speed / job.allowed_l_ha[0]
            target_mps = max(dose_times_speed / job.target_l_ha, overdose_mps)
            min_flow_s = (pulse_ms[i] - open_ms[i] + close_ms[i]) / 1000
            if i + 1 in metered_nozzles and min_flow_s * target_mps <= table.pattern_m:
                metering = Metering(target_mps, table.pattern_m, table.pwm_hz)
        nozzles.append(
            Nozzle(
                right_m,
                widths_m[i],
                ahead_m[i],
                open_s=open_ms[i] / 1000,
                close_s=close_ms[i] / 1000,
                flight_s=flight_ms[i] / 1000,
                min_pulse_s=max(pulse_ms[i], 1) / 1000,
                min_gap_s=max(gap_ms[i], 1) / 1000,
                flow_lps=flow_lpm[i] / 60,
                standstill_mps=config.spray.slowest_kmh / 3.6,
                overdose_mps=overdose_mps,
                underdose_mps=underdose_mps,
                metering=metering,
                target_mps=target_mps,
                pattern_m=table.pattern_m,
                edge_error_s=edge_errors_s.get(i + 1, 0.0),
            )
        )
    return tuple(nozzles)
