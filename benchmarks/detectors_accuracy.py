"""Weeds hit and crop wetted when the whole pipeline drives over labelled photographs.

    python -m benchmarks.detectors_accuracy DATA/val [MODEL] [curve] [nozzles] [conditions] [planner]

The boom is the demo's, at 7.2 km/h. Frames come at 20 a second and pass through JPEG, as a USB camera's do.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import cv2
import numpy as np

from sprayerd.config.rig import build_rig
from sprayerd.core.detection_result import DetectionResult
from sprayerd.datasets.annotations import list_classes
from sprayerd.datasets.reader import read_split
from sprayerd.detectors.detector import Image, View, convert_to_scores
from sprayerd.detectors.factory import open_detector
from sprayerd.pipeline.frame_processor import FrameProcessor
from sprayerd.pipeline.pulses import Pulse, PulseObserver
from sprayerd.replay.video_replay import VideoReplay
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.demo import build_demo_config
from sprayerd.simulation.drive import Drive, IdealSpeedSource
from sprayerd.simulation.field import M_PER_PX
from sprayerd.simulation.image_field import load_image_field
from sprayerd.simulation.score import compute_score, compute_wet_mask

SPEED_MPS, FPS = 2.0, 20
GAMMA = 2.2
SHADOW_LIGHT = 0.15  # of full sun, from the sky alone
TOUCHED_FRACTION = 0.1


@dataclass(frozen=True)
class Case:
    name: str
    spray: dict[str, Any] = field(default_factory=dict)
    nozzles: dict[str, Any] = field(default_factory=dict)
    camera: dict[str, Any] = field(default_factory=dict)
    degrade: Callable[[Image], Any] = np.asarray
    threshold_fraction: float = 0.5  # moves the threshold: the fraction of the full score that is the new threshold
    true_height_m: float = 1


def scale_light(image: Image, light: float) -> Any:
    return cv2.convertScaleAbs(image, alpha=light ** (1 / GAMMA))


def add_shadow(image: Image) -> Image:
    third = len(image) // 3
    image[third : 2 * third] = scale_light(image[third : 2 * third], SHADOW_LIGHT)
    return image


def add_motion_blur(image: Image) -> Any:
    length_px = 20 / 3.6 * 0.001 / M_PER_PX
    return cv2.filter2D(image, -1, np.array([[(length_px - 1) / 2], [1], [(length_px - 1) / 2]]) / length_px)


def build_nozzle_table(count: int, spacing_m: float) -> dict[str, Any]:
    return {"right_m": [spacing_m * (i - (count - 1) / 2) for i in range(count)], "width_m": [spacing_m + 0.01]}


TABLES = {
    "curve": [
        *(Case(f"Threshold's odds × {odds}", threshold_fraction=odds / (1 + odds)) for odds in (8, 4)),
        *(Case(f"Sensitivity {level}", {"sensitivity": level}) for level in ("low", "medium", "high")),
        *(Case(f"Threshold's odds × {odds}", threshold_fraction=odds / (1 + odds)) for odds in (0.25, 0.125)),
    ],
    "nozzles": [
        Case(f"{spacing_cm} cm nozzles, {level}", {"sensitivity": level}, build_nozzle_table(count, spacing_cm / 100))
        for count, spacing_cm in ((5, 25), (3, 50))
        for level in ("low", "medium", "high")
    ],
    "conditions": [
        Case("As photographed"),
        Case("Blur of 20 km/h for 1 ms", degrade=add_motion_blur),
        Case("Shadow over a third of the frame", degrade=add_shadow),
        Case("A stop over", degrade=lambda image: scale_light(image, 2)),
        Case("A stop under", degrade=lambda image: scale_light(image, 0.5)),
        Case("Pixel values doubled", degrade=lambda image: scale_light(image, 2**GAMMA)),
        Case("Pixel values halved", degrade=lambda image: scale_light(image, 0.5**GAMMA)),
        Case("Camera at 1 m, configured 1.25 m", camera={"height_m": 1.25}),
        Case("Camera at 1.2 m, configured 1 m", true_height_m=1.2),
        Case("Camera at 0.8 m, configured 1 m", true_height_m=0.8),
        Case("Camera at 0.8 m, configured so", camera={"height_m": 0.8}, true_height_m=0.8),
    ],
    "planner": [
        *(Case(f"Crop protection {mode}", {"crop_protection": mode}) for mode in ("off", "strict")),
        Case("Looks overlap by 60%", camera={"overlap_pct": 60}),
    ],
}


class DegradedCamera(FieldCamera):
    degrade: Callable[[Image], Any]

    def decode(self) -> Image:
        return np.asarray(cv2.imdecode(cv2.imencode(".jpg", self.degrade(super().decode()))[1], cv2.IMREAD_COLOR))


class ThresholdShiftedDetector:
    """A detector with its threshold moved."""

    provider, fell_back, spares_crop, can_spray = "cpu", False, True, True

    def __init__(self, model: str, case: Case) -> None:
        self._detector, self._case = open_detector(build_demo_config(model).detector, Path()), case

    def detect(self, image: Image, view: View) -> DetectionResult:
        evidence = self._detector.detect(image, view)
        return DetectionResult(
            convert_to_scores((evidence.target + 0.5) / 256, self._case.threshold_fraction), evidence.protect
        )


def generate_rows(directory: Path, model: str, cases: list[Case]) -> Iterator[str]:
    ground = load_image_field(directory, None, np.inf)
    crop_names = [name for name in list_classes(read_split(directory).images) if "weed" not in name.lower()]
    crop_plants = load_image_field(directory, crop_names, np.inf).weeds
    drive, default_config = Drive.from_length(ground.length_m + 0.5, [(0, SPEED_MPS)]), build_demo_config(model)
    for case in cases:
        camera = default_config.camera[0].model_copy(update={"fps": FPS, **case.camera})
        tables = {
            name: getattr(default_config, name).model_copy(update=getattr(case, name)) for name in ("spray", "nozzles")
        }
        config = default_config.model_copy(update={"camera": [camera], **tables})
        source = DegradedCamera(ground, drive, camera.model_copy(update={"height_m": case.true_height_m}))
        source.degrade = case.degrade
        pulses: list[Pulse] = []
        frame_processor = FrameProcessor(build_rig(config), ThresholdShiftedDetector(model, case))
        VideoReplay(config, [source], [IdealSpeedSource(drive)], frame_processor=frame_processor).run(
            [PulseObserver(pulses.append)]
        )
        wet = compute_wet_mask(ground, drive, config.nozzles, pulses)
        result, fractions = compute_score(ground, wet), np.array([wet[plant].mean() for plant in crop_plants])
        yield (
            f"| {case.name} | {result.hit_pct:.1f}% | {result.crop_wetted_pct:.1f}% | {result.bare_wetted_pct:.2f}% "
            f"| {np.mean(fractions >= 0.5):.1%} | {np.mean(fractions >= TOUCHED_FRACTION):.1%} |"
        )


def main(directory: str, model: str = "soy", *tables: str) -> None:
    cv2.setNumThreads(1)
    print("| | Weeds hit | Crop wetted | Bare ground wetted | Crop plants half wetted | A tenth wetted |")
    print("|---|---|---|---|---|---|")
    for row in generate_rows(Path(directory), model, [case for name in tables or TABLES for case in TABLES[name]]):
        print(row, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
