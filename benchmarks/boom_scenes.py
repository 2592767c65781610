"""Simulated passes of a moving boom, and what can occlude the ground. None uses the planner's geometry."""

from dataclasses import replace
from typing import NamedTuple

import cv2
import numpy as np

from benchmarks.speed_scenes import CAMERA, build_rig_config, create_shadow_degrader
from sprayerd.core.coverage.totals import MISSED_CLASSES, get_coverage_class
from sprayerd.pipeline.observer import Observer
from sprayerd.pipeline.pulses import PulseObserver
from sprayerd.replay.video_replay import VideoReplay
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import IdealSpeedSource
from sprayerd.simulation.field import generate_disc_field, generate_soil_image
from sprayerd.simulation.score import compute_score, compute_weed_hits, compute_wet_mask

SMALL_CAMERA = CAMERA | {"size_px": [320, 240]}
LOG_SPEED = {"source": "log", "path": "simulated"}
FIELD_WIDTH_M = 1.9
FIRST_WEED_M = 2.5


def build_boom_config(*cameras, speed=LOG_SPEED, nozzle_count=22):
    return build_rig_config(speed, [SMALL_CAMERA | camera for camera in cameras or [{}]], nozzle_count)


def generate_weeds(length_m, seed=0, half_width_m=0.38, weeds_per_m=4):
    """Discs 2 to 6 cm across, as (ahead_m, right_m, radius_m)."""
    rng, count = np.random.default_rng(seed), round(weeds_per_m * (length_m - FIRST_WEED_M - 0.5))
    ahead_m = FIRST_WEED_M + (np.arange(count) + rng.uniform(0.2, 0.8, count)) / weeds_per_m
    return list(zip(ahead_m, rng.uniform(-1, 1, count) * half_width_m, rng.uniform(0.01, 0.03, count), strict=True))


def find_green_pixels(frame):
    return frame[..., 1:2] > frame[..., 2:].astype(int) + 25


class SceneCamera(FieldCamera):
    """Its weeds stand `weed_height_m` tall, and `degrade(frame, time)` alters each frame."""

    def __init__(self, field, drive, true_config, weed_height_m=0.0, degrade=None):
        self._degrade, self._weed_camera = degrade, None
        if weed_height_m:
            lower_config = true_config.model_copy(update={"height_m": true_config.height_m - weed_height_m})
            self._weed_camera = FieldCamera(field, drive, lower_config)
            field = replace(field, image=generate_soil_image(*field.crop.shape, np.random.default_rng(0)))
        super().__init__(field, drive, true_config)

    def grab(self):
        if self._weed_camera:
            self._weed_camera.grab()
        self._exposure_s = super().grab()
        return self._exposure_s

    def decode(self):
        frame = super().decode()
        if self._weed_camera:
            weeds = self._weed_camera.decode()
            frame = np.where(find_green_pixels(weeds), weeds, frame)
        return self._degrade(frame, self._exposure_s) if self._degrade else frame


def _generate_smooth_noise(frame, at_s, cell_px):
    shape = frame.shape[0] // cell_px + 2, frame.shape[1] // cell_px + 2, 2
    noise = np.random.default_rng(round(1000 * at_s)).standard_normal(shape, np.float32)
    return cv2.resize(noise, frame.shape[1::-1], interpolation=cv2.INTER_CUBIC)


def add_wind(frame, at_s):
    """A closed canopy whose leaves each move by about 2 cm from one frame to the next."""
    positions = np.indices(frame.shape[:2], np.float32)[::-1].transpose(1, 2, 0)
    offsets_px = _generate_smooth_noise(frame, at_s, frame.shape[1] // 20) * frame.shape[1] / 80
    canopy = cv2.remap(np.where(find_green_pixels(frame), frame[0, 0], frame), positions + offsets_px, None, 1, None, 1)
    return np.where(find_green_pixels(frame), frame, canopy)


def add_dust(frame, at_s):
    """A swirling cloud that removes 30% of the contrast, and scatters the soil's detail."""
    scattered = np.where(find_green_pixels(frame), frame, cv2.blur(frame, (9, 9)))
    cloud = np.array([130, 150, 170]) + 25 * _generate_smooth_noise(frame, at_s, 4)[..., :1]
    return np.clip(0.7 * scattered + 0.3 * cloud, 0, 255).astype(np.uint8)


def add_blur(frame, at_s):
    """A lens out of focus by 2 cm, with the sensor's noise."""
    blurred = cv2.GaussianBlur(frame, (0, 0), frame.shape[1] / 200)
    return np.clip(blurred + 6 * _generate_smooth_noise(frame, at_s, 1)[..., :1], 0, 255).astype(np.uint8)


def add_water(frame, at_s):
    """Ripples in place of the soil."""
    ripples = np.array([150, 130, 115]) + 25 * _generate_smooth_noise(frame, at_s, 5)[..., :1]
    return np.where(find_green_pixels(frame), frame, np.clip(ripples, 0, 255).astype(np.uint8))


def add_wheel(frame, at_s, left=0.0, right=0.4, roughness=12):
    """A tyre and its rim fill the frame from `left` to `right`, in fractions of its width."""
    region = np.s_[:, round(left * frame.shape[1]) : round(right * frame.shape[1])]
    tyre = 45 + roughness * _generate_smooth_noise(frame, 0, 3) + _generate_smooth_noise(frame, at_s, 1)
    frame[region] = np.clip(tyre[region][..., :1], 0, 255)
    return frame


TRACKING_HAZARDS = {
    "wind": add_wind,
    "dust": add_dust,
    "blur": add_blur,
    "water": add_water,
    "shadow": create_shadow_degrader("bars", np.inf),
    "wheel": add_wheel,
}


def create_lens_degrader(barrel):
    """Radial distortion that the configuration does not state. The horizontal field of view is unchanged."""

    def degrade(frame, at_s):
        centre_px = (np.array(frame.shape[1::-1]) - 1) / 2
        offsets_px = np.indices(frame.shape[:2])[::-1].transpose(1, 2, 0) - centre_px
        half_width = np.tan(np.radians(CAMERA["hfov_deg"] / 2))
        radius_squared = ((offsets_px / centre_px[0] * half_width) ** 2).sum(axis=2, keepdims=True)
        positions = offsets_px * (1 + barrel * radius_squared) / (1 + barrel * half_width**2) + centre_px
        return cv2.remap(frame, positions.astype(np.float32), None, cv2.INTER_LINEAR, borderMode=cv2.BORDER_REFLECT)

    return degrade


def limit_degrader(degrade, start_s, end_s=np.inf):
    return lambda frame, at_s: degrade(frame, at_s) if start_s <= at_s < end_s else frame


class _FaultRecorder(Observer):
    def __init__(self):
        self.missed_areas, self.faults = [], {}

    def on_step(self, event, controller):
        self.faults |= {active.fault.value: active.detail for active in controller.faults.active}
        if update := controller.coverage.update:
            self.missed_areas += [
                area for area in update.unsprayed if get_coverage_class(area.reason) in MISSED_CLASSES
            ]


class BoomPassResult(NamedTuple):
    weed_count: int
    hit_pct: float
    unreported_pct: float  # of the weeds: missed, on ground that the controller did not count as missed
    bare_wetted_pct: float
    faults: dict  # each code that was raised, with its last detail
    pulses: list
    controller: object


def simulate_boom_pass(weeds, drive, config, truth=None, speed=None, width_m=FIELD_WIDTH_M, observers=(), **scene):
    """`drive` must be straight. `truth` is the actual rig, and `scene` has the options of `SceneCamera`."""
    times_s = np.arange(0, drive.duration_s, 0.002)
    furthest_m = np.maximum.accumulate(drive.to_field_frame(times_s, 0, 0)[0])
    field, pulses, recorder = generate_disc_field(furthest_m[-1] + 2.5, width_m, weeds), [], _FaultRecorder()
    cameras = [SceneCamera(field, drive, camera, **scene) for camera in (truth or config).camera]
    replay = VideoReplay(config, cameras, [speed or IdealSpeedSource(drive)])
    controller = replay.run([PulseObserver(pulses.append), recorder, *observers])
    wet_mask = compute_wet_mask(field, drive, config.nozzles, pulses)
    unreported_count = 0
    for (ahead_m, right_m, _), is_hit in zip(weeds, compute_weed_hits(field, wet_mask), strict=True):
        crossed_s = np.interp(ahead_m, furthest_m, times_s)
        unreported_count += not is_hit and not any(
            area.left_m - 0.04 < right_m < area.right_m + 0.04 and area.start_s - 0.03 < crossed_s < area.end_s + 0.03
            for area in recorder.missed_areas
        )
    score = compute_score(field, wet_mask)
    bare_pct = score.bare_wetted_pct * width_m / sum(config.nozzles.widths_m)
    unreported_pct = 100 * unreported_count / len(weeds)
    return BoomPassResult(len(weeds), score.hit_pct, unreported_pct, bare_pct, recorder.faults, pulses, controller)
