"""Simulated receivers, cameras and passes for the speed benchmarks and tests. None uses the planner's geometry."""

import math
from functools import reduce
from operator import xor
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np

from sprayerd.config.file import validate_config
from sprayerd.config.rig import build_camera
from sprayerd.core.events import CameraPose
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.replay.video_replay import VideoReplay
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import BoomSwing, Drive, build_triangle_speed_profile
from sprayerd.simulation.field import WEED_BGR, Field, generate_disc_field, generate_soil_image
from sprayerd.simulation.score import compute_score, compute_weed_hits, compute_wet_mask
from sprayerd.speed.factory import open_speed_source
from sprayerd.visual_odometry.tracker import PoseTracker

CAMERA = {"source": "pass.avi", "height_m": 1.0, "ahead_m": 1.2, "hfov_deg": 65.24}
LAGS = {"open_ms": 12, "close_ms": 8, "flight_ms": 30}
KNOT_MPS = 0.514444
# At 45° north, on WGS 84.
NORTH_M_PER_DEG, EAST_M_PER_DEG = 111131.78, 78846.84


def format_sentence(body):
    return f"${body}*{reduce(xor, body.encode()):02X}\r\n"


def format_utc(at_s):
    hundredths = round(100 * at_s) % 8640000
    return f"{hundredths // 360000:02}{hundredths // 6000 % 60:02}{hundredths % 6000 / 100:05.2f}"


def format_position(north_m=0.0, east_m=0.0, decimals=7):
    fields = []
    for degrees, digits in ((45 + north_m / NORTH_M_PER_DEG, 2), (7 + east_m / EAST_M_PER_DEG, 3)):
        integer_degrees, minutes = divmod(round(degrees * 60, decimals), 60)
        fields.append(f"{integer_degrees:0{digits}.0f}{minutes:0{decimals + 3}.{decimals}f}")
    return f"{fields[0]},N,{fields[1]},E"


def format_rmc(at_s, speed_mps, course_deg=0.0, position=None, status="A"):
    course = "" if course_deg is None else f"{course_deg % 360:.2f}"
    return format_sentence(
        f"GNRMC,{format_utc(at_s)},{status},{position or format_position()},"
        f"{speed_mps / KNOT_MPS:.3f},{course},010625,,,A"
    )


def format_gga(at_s, position, quality=4):
    return format_sentence(f"GNGGA,{format_utc(at_s)},{position},{quality},12,0.6,114.6,M,46.4,M,,")


def simulate_nmea(drive, lag_s=0.0, noise_mps=0.0, extra=None, seed=0):
    """10 Hz, with noise on both components of the velocity. `extra` adds "ROT" or "HDT", good to 0.1°/s or 0.1°."""
    rng, lines = np.random.default_rng(seed), []
    for at_s in np.arange(0, drive.duration_s + 0.2, 0.1):
        true_s = max(0.0, at_s - lag_s)
        north_m, east_m = drive.to_field_frame(true_s, [0, 1], 0)
        facing = complex(north_m[1] - north_m[0], east_m[1] - east_m[0])
        velocity = facing * drive.get_speed_mps(true_s) + complex(*rng.normal(0, noise_mps, 2))
        if extra == "HDT":
            lines.append(format_sentence(f"GNHDT,{(np.angle(facing, deg=True) + rng.normal(0, 0.1)) % 360:.2f},T"))
        if extra == "ROT":  # an offset of 0.1°/s, and as much noise again
            turn_dps = math.degrees(drive.get_yaw_rate_rps(true_s)) + rng.normal(0.1, 0.1)
            lines.append(format_sentence(f"HEROT,{60 * turn_dps:.2f},A"))
        lines.append(
            format_rmc(at_s, abs(velocity), np.angle(velocity, deg=True), format_position(north_m[0], east_m[0]))
        )
    return "".join(lines)


def build_rig_config(speed, cameras=(CAMERA,), nozzles=32, spacing_m=0.04, behind_axle_m=0.0, **spray):
    right_m = [round(spacing_m * (i - (nozzles - 1) / 2), 4) for i in range(nozzles)]
    values = {
        "camera": list(cameras),
        "detector": {"model": "green"},
        "nozzles": {"right_m": right_m, "width_m": spacing_m, "behind_axle_m": behind_axle_m, **LAGS},
        "speed": speed,
        "spray": spray,
    }
    return validate_config(values, Path("rig.toml"))


class SpeedPassResult(NamedTuple):
    hits: list
    bare_wetted_pct: float
    margins_mm: list  # along the track, at each valve edge
    pulses: list

    @property
    def hit_pct(self):
        return 100 * float(np.mean(self.hits))


class _MarginRecorder(Observer):
    def __init__(self):
        self.values_mm = []

    def on_step(self, event, controller):
        if hasattr(event, "edges"):
            self.values_mm.append(1000 * controller.planner.margins.along_m)


def simulate_spraying(field, drive, config):
    cameras = [FieldCamera(field, drive, camera) for camera in config.camera]
    speeds = [open_speed_source(speed, priority) for priority, speed in enumerate(config.speed)]
    pulses, margins = [], _MarginRecorder()
    VideoReplay(config, cameras, speeds).run([PulseObserver(pulses.append), margins])
    wet = compute_wet_mask(field, drive, config.nozzles, pulses)
    return SpeedPassResult(
        compute_weed_hits(field, wet), compute_score(field, wet).bare_wetted_pct, margins.values_mm, pulses
    )


def build_disc_field(length_m, seed):
    """Four a metre, 2 to 6 cm across, after 3 m of bare soil."""
    rng, count = np.random.default_rng(seed), round(4 * length_m)
    ahead_m = 3 + (np.arange(count) + rng.random(count)) / 4
    discs = zip(ahead_m, rng.uniform(-0.54, 0.54, count), rng.uniform(0.01, 0.03, count), strict=True)
    return generate_disc_field(length_m + 6, 1.5, list(discs), seed)


def simulate_surge(
    directory, vision, length_m=24, seed=0, swing_m=0.0, camera=CAMERA, nominal_noise_mps=0.05, **margins
):
    """Between 1.5 and 3.5 m/s every 2 s, on a receiver that lags 200 ms and has 0.05 m/s of noise."""
    drive = Drive.from_length(length_m + 3.5, build_triangle_speed_profile(1.5, 3.5, 4, length_m), BoomSwing(swing_m))
    (path := directory / "surge.nmea").write_text(simulate_nmea(drive, 0.2, 0.05, seed=seed))
    speed = [{"source": "nmea", "path": str(path), "lag_ms": 200, "noise_mps": nominal_noise_mps}]
    config = build_rig_config(speed + [{"source": "vision"}] * vision, [camera], **margins)
    return simulate_spraying(build_disc_field(length_m, seed), drive, config)


def simulate_bounce(height_tolerance_mm, length_m=24, seed=0, camera=CAMERA):
    """At 2 m/s, with the lens swinging 10 cm up and down, and not tracked."""
    camera = camera | {"follow_height": False}
    config = build_rig_config({"source": "fixed", "kmh": 7.2}, [camera], height_tolerance_mm=height_tolerance_mm)
    return simulate_spraying(
        build_disc_field(length_m, seed), Drive.from_length(length_m + 3.5, [(0, 2.0)], BoomSwing(0.1)), config
    )


def simulate_turn(directory, heading_from, seconds=6.0, seed=0):
    """A 12 m boom of 5 cm bands, 2 m behind the axle, at 2 m/s round a 20 m radius. Hits alternate left and right."""
    rng, cell_m = np.random.default_rng(seed), 0.005
    drive = Drive([(0, 2.0)], seconds, [(0, math.degrees(2 / 20))], behind_axle_m=2.0)
    image = generate_soil_image(round((2.7 * seconds + 3) / cell_m), round(20 / cell_m), rng)
    field = Field(image, [], np.zeros(image.shape[:2], bool), cell_m)
    for at_s in np.arange(2.2, seconds - 0.3, 0.12):
        for side in (-1, 1):
            column, row = field.to_px(*drive.to_field_frame(at_s, 0, side * rng.uniform(5.2, 5.92))).round().astype(int)
            rows, columns = np.nonzero(np.hypot(*np.mgrid[-6:7, -6:7]) <= rng.uniform(0.01, 0.03) / cell_m)
            field.weeds.append((rows + row - 6, columns + column - 6))
            image[field.weeds[-1]] = WEED_BGR
    (path := directory / "turn.nmea").write_text(simulate_nmea(drive, 0, 0.03, heading_from, seed))
    speed = {"vision": {"source": "vision"}, None: {"source": "fixed", "kmh": 7.2}}
    cameras = [CAMERA | {"right_m": right_m, "size_px": [320, 240]} for right_m in (-5.5, 5.5)]
    config = build_rig_config(speed.get(heading_from, {"source": "nmea", "path": str(path)}), cameras, 240, 0.05, 2.0)
    return simulate_spraying(field, drive, config)


def build_image_strip(directory, length_m, first=0):
    """Photographs end to end, each 1.28 m wide, with the top forward."""
    paths = sorted(directory.rglob("*.jpg"))
    selected_paths = [paths[(first + 3 * i) % len(paths)] for i in range(math.ceil(length_m / 1.28))]
    image = np.vstack([cv2.resize(cv2.imread(str(path)), (640, 640))[::-1] for path in selected_paths])
    return Field(image, [], np.zeros(image.shape[:2], bool))


def render_shadow(size_px, phase, shadow_type):
    """The fraction of light that reaches each pixel. As `phase` goes from 0 to 1, the shadow crosses the image."""
    rows, columns = np.mgrid[0 : size_px[1], 0 : size_px[0]].astype(np.float32) / size_px[1]
    along = rows + 0.3 * columns - 1.4 * phase
    shade = {
        "edge": along < 0,
        "bars": along % 0.3 < 0.12,
        "leaves": np.sin(31 * along + 3 * np.sin(17 * columns)) * np.sin(23 * columns + 2 * np.sin(13 * along)) > 0.1,
    }[shadow_type]
    return cv2.GaussianBlur(1 - 0.6 * shade.astype(np.float32), (0, 0), size_px[0] / 400)


def measure_vision_speeds(field, drive, camera=CAMERA, degrade=None):
    """Return `vision`'s sample, or None, for each frame. `degrade(frame, time)` alters the image."""
    config = build_rig_config({"source": "vision"}, [camera])
    simulated_camera, source = FieldCamera(field, drive, config.camera[0]), open_speed_source(config.speed[0], 0)
    geometry, samples = build_camera(config.camera[0], simulated_camera.size_px), []
    tracker = PoseTracker(0, geometry)
    for at_s in iter(simulated_camera.grab, None):
        if not tracker.can_skip_frame(at_s, 1 / simulated_camera.fps):
            frame = simulated_camera.decode()
            pose = tracker.process_frame(at_s, degrade(frame, at_s) if degrade else frame, at_s)
            samples.append(source.create_sample(pose, geometry.right_m) if isinstance(pose, CameraPose) else None)
    return samples[1:]


def create_sensor_degrader(speed_mps, exposure_s=0.002, seed=0):
    """Motion blur, sensor noise and JPEG, for a camera that sees 2 mm a pixel."""
    grain = np.random.default_rng(seed).normal(0, 3, (1000, 640, 1)).astype(np.float32)
    blur_px = 2 * round(speed_mps * exposure_s / 0.004) + 1

    def degrade(frame, at_s):
        noisy = cv2.blur(frame, (1, blur_px)) + grain[hash(at_s) % 499 :][: len(frame), : frame.shape[1]]
        jpeg = cv2.imencode(".jpg", np.clip(noisy, 0, 255).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, 80])[1]
        return cv2.imdecode(jpeg, cv2.IMREAD_COLOR)

    return degrade


def create_shadow_degrader(shadow_type, crossing_s, next_degrader=lambda frame, at_s: frame):
    """A `crossing_s` of infinity is the machine's own shadow, which is fixed in the image."""

    def degrade(frame, at_s):
        light = render_shadow(frame.shape[1::-1], (at_s / crossing_s + 0.4) % 1, shadow_type)
        return next_degrader((frame * light[..., None]).astype(np.uint8), at_s)

    return degrade
