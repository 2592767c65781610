"""`calibrate cameras` on simulated 12 m booms: each camera's error against its true mount.

python -m benchmarks.calibration_row [--booms N]
"""

import argparse

import numpy as np

from benchmarks.speed_scenes import build_rig_config
from hil.bench.calibration_scene import Optics, build_mount
from sprayerd.commissioning.calibration.sheet_row import sheets
from sprayerd.commissioning.calibration.sheet_row.capture import SheetViewCollector
from sprayerd.commissioning.calibration.sheet_row.result import calibrate_cameras_from_row
from sprayerd.config.rig import build_camera

NOMINAL_MOUNT = {"source": "simulated", "height_m": 1.4, "ahead_m": 1.4, "hfov_deg": 65.0}
MOUNT_SIGMAS = {"height_m": 0.04, "ahead_m": 0.04, "right_m": 0.04, "pitch_deg": 2, "roll_deg": 2, "yaw_deg": 2}
SWAY_SIGMAS = {"height_m": 0.002, "right_m": 0.003, "pitch_deg": 0.1, "roll_deg": 0.05, "yaw_deg": 0.1}


def perturb_mount(optics, sigmas, rng):
    return optics.replace_mount(**{key: rng.normal(getattr(optics.mount, key), sigma) for key, sigma in sigmas.items()})


def simulate_sheet_poses(sheet_indices, tape_ahead_m, rng, print_scale=1.0):
    """By hand: within 2 mm along, 3 mm across and 1°, as standard deviations."""
    centres = [complex(tape_ahead_m + 0.105, (index - 250) / 10) for index in sheet_indices]
    return [
        (
            sheets.render_sheet("a4", index),
            centre + complex(*rng.normal(0, (0.002, 0.003))),
            rng.normal(),
            print_scale / 5000,
        )
        for index, centre in zip(sheet_indices, centres, strict=True)
    ]


def render_drive(optics, pages, travels_m, rng):
    """Yield a frame for each travel. The boom sways once it moves."""
    pages = [page for page in pages if abs(page[1].imag - optics.mount.right_m) < 1.2]
    for travel_m in travels_m:
        moved = perturb_mount(optics, SWAY_SIGMAS, rng) if travel_m else optics
        yield moved.replace_mount(ahead_m=optics.mount.ahead_m + travel_m).render_pages(pages, rng)


def measure_ground_error_mm(camera_config, optics):
    """Return the RMS over the central 80% of the image."""
    x, y = np.mgrid[0.1:0.9:5j, 0.1:0.9:5j].reshape(2, -1)
    true_points = optics.project_to_ground(x * optics.size_px[0] - 0.5, y * optics.size_px[1] - 0.5)
    return 1000 * np.sqrt(np.mean(abs(build_camera(camera_config, optics.size_px).to_ground(x, y) - true_points) ** 2))


def measure_boom(seed):
    """Yield the errors of each camera that is accepted."""
    rng, cameras = np.random.default_rng(seed), [NOMINAL_MOUNT | {"right_m": 1.5 * i - 5.25} for i in range(8)]
    config = build_rig_config({"source": "fixed", "kmh": 1}, cameras, 48, 0.25)
    tape_ahead_m = sheets.propose_tape_ahead_m(config)
    pages = simulate_sheet_poses(sheets.plan_sheet_indices(config), tape_ahead_m, rng)
    true_optics = [perturb_mount(Optics(build_mount(**camera)), MOUNT_SIGMAS, rng) for camera in cameras]
    collectors = [SheetViewCollector() for _ in cameras]
    for optics, collector in zip(true_optics, collectors, strict=True):
        for index, image in enumerate(render_drive(optics, pages, [0, *np.arange(0, 1, 0.08)], rng)):
            collector.add_frame(index / 2, image)
    result = calibrate_cameras_from_row(config, collectors, tape_ahead_m)
    print(f"Boom {seed}: {result.summary}; estimated error {result.error_mm:.1f} mm", *result.notes, flush=True)
    for index, optics in enumerate(true_optics):
        if values := {key[2]: value for key, value in result.changes.items() if key[1] == index}:
            errors = [abs(values[key] - getattr(optics.mount, key)) for key in MOUNT_SIGMAS]
            yield [*errors, measure_ground_error_mm(config.camera[index].model_copy(update=values), optics)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--booms", type=int, default=3)
    parser.add_argument("--first-seed", type=int, default=200)
    arguments = parser.parse_args()
    errors = np.array([row for seed in range(arguments.booms) for row in measure_boom(arguments.first_seed + seed)])
    for name, column in zip([*MOUNT_SIGMAS, "ground_mm"], errors.T, strict=True):
        print(f"{name}: median {np.median(column):.4f}, worst {column.max():.4f}")


if __name__ == "__main__":
    main()
