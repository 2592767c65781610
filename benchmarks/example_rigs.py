"""The top speed and dose window of each rig in docs/buying.md, for a range of detector times. Nothing is timed.

python -m benchmarks.example_rigs
"""

from pathlib import Path

from sprayerd.config.file import load_config_file
from sprayerd.config.rig import build_rig
from sprayerd.pipeline.frame_processor import build_footprint
from sprayerd.pipeline.speed_limits import compute_dose_window, compute_max_speeds_mps

EXAMPLES_DIRECTORY = Path(__file__).parents[1] / "deploy/examples"
FRAME_SIZES_PX = {"soy-pi": (640, 360), "soy-jetson": (640, 480), "fallow-6m": (640, 480)}
FRAME_TIMES_MS = (15, 30, 60)
FPS = 30

for name, size_px in FRAME_SIZES_PX.items():
    config = load_config_file(EXAMPLES_DIRECTORY / f"{name}.toml")
    rig, camera_count = build_rig(config), len(config.camera)
    footprints = [build_footprint(rig, camera, size_px) for camera in range(camera_count)]
    for frame_ms in FRAME_TIMES_MS:
        speeds_mps = compute_max_speeds_mps(config, footprints, [FPS] * camera_count, camera_count * frame_ms / 1000)
        print(f"{name}: {3.6 * min(speeds_mps):.1f} km/h at {frame_ms} ms a frame")
    if dose := compute_dose_window(rig.nozzles):
        print(f"{name}: an allowed dose from {3.6 * dose[0]:.1f} to {3.6 * dose[1]:.1f} km/h")
