"""`vision` over strips of real photographs, filmed by a simulated camera.

python -m benchmarks.speed_vision DIRECTORY...
"""

import math
import sys
import time
from pathlib import Path

import cv2
import numpy as np

from benchmarks.speed_scenes import (
    CAMERA,
    build_image_strip,
    build_rig_config,
    create_sensor_degrader,
    create_shadow_degrader,
    measure_vision_speeds,
)
from sprayerd.config.rig import build_camera
from sprayerd.core.odometry.odometer import Odometry
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.visual_odometry.tracker import PoseTracker


def measure_distance(directory, kmh, first=0, camera=CAMERA, exposure_s=0.002, own_shadow=None):
    speed_mps = kmh / 3.6
    length_m = min(20, 2 + 2 * kmh)
    degrade = create_sensor_degrader(speed_mps, exposure_s)
    degrade = create_shadow_degrader(own_shadow, math.inf, degrade) if own_shadow else degrade
    samples = measure_vision_speeds(
        build_image_strip(directory, length_m + 3, first),
        Drive.from_length(length_m, [(0, speed_mps)]),
        camera,
        degrade,
    )
    valid_samples, odometry = list(filter(None, samples)), Odometry()
    if len(valid_samples) < 2:
        return "no speed"
    for sample in valid_samples:
        odometry.add_sample(sample)
    error = odometry.motion.travel_m / (speed_mps * (valid_samples[-1].measured_s - valid_samples[0].measured_s)) - 1
    worst_mps = max(abs(sample.speed_mps - speed_mps) for sample in valid_samples)
    counts = f"{len(valid_samples)} of {len(samples)} frames read"
    return f"distance {error:+.2%}, worst sample {worst_mps:.3f} m/s off, {counts}"


def measure_standstill(directory, shadow_type):
    samples = []
    for first in range(0, 60, 12):
        degrade = create_shadow_degrader(shadow_type, 1 + first / 12, create_sensor_degrader(0))
        samples += measure_vision_speeds(build_image_strip(directory, 2, first), Drive([(0, 0)], 1.5), degrade=degrade)
    speeds_mps = [abs(sample.speed_mps) for sample in samples if sample]
    counts = f"{speeds_mps.count(0)} of {len(samples)} frames zero, {samples.count(None)} unread"
    return f"{counts}, most {max(speeds_mps, default=0):.3f} m/s"


def measure_frame_ms(directory, size_px):
    table = build_rig_config({"source": "vision"}, [CAMERA | {"size_px": size_px}]).camera[0]
    simulated_camera = FieldCamera(build_image_strip(directory, 8), Drive([(0, 2.0)], 2), table)
    tracker, times_s = PoseTracker(0, build_camera(table)), []
    for at_s in iter(simulated_camera.grab, None):
        frame, start_s = simulated_camera.decode(), time.perf_counter()
        tracker.process_frame(at_s, frame, at_s)
        times_s.append(time.perf_counter() - start_s)
    return 1000 * np.median(times_s)


def main(directories):
    cv2.setNumThreads(1)
    for directory in directories:
        print(directory)
        for kmh in (1, 3, 6, 12, 20):
            print(f"  {kmh} km/h:", measure_distance(directory, kmh, first=kmh), flush=True)
        print("  20 km/h, 20 frames a second:", measure_distance(directory, 20, camera=CAMERA | {"fps": 20}))
        print("  20 km/h, 8 ms exposure:", measure_distance(directory, 20, exposure_s=0.008))
        print(
            "  10 km/h, pitched 25°:",
            measure_distance(directory, 10, camera=CAMERA | {"pitch_deg": 25, "ahead_m": 0.7}),
        )
        for kmh in (1, 10):
            print(f"  {kmh} km/h, under the boom's own shadow:", measure_distance(directory, kmh, own_shadow="bars"))
        for shadow_type in ("edge", "bars", "leaves"):
            print(f"  at rest, moving shadow ({shadow_type}):", measure_standstill(directory, shadow_type), flush=True)
    for size_px in ([640, 480], [1920, 1080]):
        print(f"{size_px[0]}×{size_px[1]}: {measure_frame_ms(directories[0], size_px):.2f} ms a frame")


if __name__ == "__main__":
    main([Path(directory) for directory in sys.argv[1:]])
