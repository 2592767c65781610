"""Height and angles from rendered boards, and the lens from OpenCV's chessboard photographs.

python -m benchmarks.calibration_boards
"""

import itertools
import time
from dataclasses import replace
from pathlib import Path

import cv2
import numpy as np

from hil.bench.calibration_scene import Optics
from sprayerd.commissioning.calibration.camera import BoardImage, calibrate_camera_from_boards
from sprayerd.commissioning.calibration.chessboard import Chessboard
from sprayerd.commissioning.calibration.lens import LensViewCollector, calibrate_lens
from sprayerd.config.camera import LensConfig
from sprayerd.errors import SprayerError
from sprayerd.simulation.demo import build_demo_config

OPENCV_IMAGE_DIRECTORY = Path("/usr/share/doc/opencv-doc/examples/data")
BOARD = Chessboard(9, 6, 0.04)
HEIGHTS_M, PITCHES_DEG = (0.4, 0.7, 1.0, 1.25, 1.5), (0, 10, 20, 30, 40)
BARREL = Optics(k1=-0.25, k2=0.07, off_centre_px=(6, -4))


def build_config(**camera):
    config = build_demo_config("green")
    return config.model_copy(update={"camera": [config.camera[0].model_copy(update={"hfov_deg": 65.0} | camera)]})


def fit_lens(images):
    views = LensViewCollector(BOARD)
    for image in images:
        views.add_view("a view", image)
    result = calibrate_lens(build_config(), 0, views)
    return result.summary, LensConfig(**result.changes["camera", 0, "lens"])


def measure_pose_errors(optics, config, rng, positions=((0.5, 0.5),), square_m=0.04):
    """Of the height in percent, and of the worse angle in degrees."""
    truth = optics.mount
    shots = [
        BoardImage("a view", optics.render_board(optics.get_ground_point(*at), rng, square_m, rng.uniform(-5, 5)))
        for at in positions
    ]
    changes = calibrate_camera_from_boards(config, 0, shots, replace(BOARD, square_m=square_m), 0).changes
    height_m, pitch_deg, roll_deg = (changes["camera", 0, key] for key in ("height_m", "pitch_deg", "roll_deg"))
    angle_deg = max(abs(pitch_deg - truth.pitch_deg), abs(roll_deg - truth.roll_deg))
    return 100 * abs(height_m / truth.height_m - 1), angle_deg


def measure_opencv_errors(optics, config, rng):
    """The same, by the standard OpenCV method on the same images, given the same lens."""
    lens, truth = config.camera[0].lens, optics.mount
    grey = optics.render_board(optics.get_ground_point(), rng, turn_deg=rng.uniform(-5, 5))[..., 0].copy()
    is_found, corners = cv2.findChessboardCorners(grey, (BOARD.column_count, BOARD.row_count))
    if not is_found:
        raise SprayerError("no board")
    half_px = int(min(11, np.linalg.norm(np.diff(corners.reshape(6, 9, 2), axis=0), axis=2).min() / 2))
    corners = cv2.cornerSubPix(grey, corners, (half_px, half_px), (-1, -1), (3, 30, 0.001))
    matrix = np.array([[lens.focal_px[0], 0, lens.centre_px[0]], [0, lens.focal_px[1], lens.centre_px[1]], [0, 0, 1]])
    _, rotation, translation = cv2.solvePnP(BOARD.object_points_m, corners, matrix, np.array(lens.distortion))
    down = cv2.Rodrigues(rotation)[0][:, 2]
    down *= np.sign(down[2])
    angles_deg = np.degrees([np.arcsin(down[1]), np.arctan2(-down[0], down[2])])
    height_pct = 100 * abs(down @ translation.ravel() / truth.height_m - 1)
    return height_pct, np.abs(angles_deg - (truth.pitch_deg, truth.roll_deg)).max()


def sweep_poses(title, optics, config, heights_m=HEIGHTS_M, measure_errors=measure_pose_errors, **options):
    rng, errors, rejected_count = np.random.default_rng(1), [], 0
    for height_m, pitch_deg, _ in itertools.product(heights_m, PITCHES_DEG, range(2)):
        mounted = optics.replace_mount(height_m=height_m, pitch_deg=pitch_deg, roll_deg=rng.uniform(-3, 3))
        try:
            errors.append(measure_errors(mounted, config, rng, **options))
        except SprayerError:
            rejected_count += 1
    errors = np.array(errors)
    within = (errors <= (0.5, 0.3)).all(axis=1).sum()
    print(
        f"{title}: {within} of {len(errors) + rejected_count} within 0.5% and 0.3°, {rejected_count} refused; "
        f"height median {np.median(errors[:, 0]):.2f}%, worst {errors[:, 0].max():.2f}%; "
        f"angles median {np.median(errors[:, 1]):.2f}°, worst {errors[:, 1].max():.2f}°",
        flush=True,
    )


def check_real_images():
    published = cv2.FileStorage(str(OPENCV_IMAGE_DIRECTORY / "left_intrinsics.yml"), cv2.FILE_STORAGE_READ)
    matrix, reprojection_error_px = (
        published.getNode("camera_matrix").mat(),
        published.getNode("avg_reprojection_error").real(),
    )
    print(
        f"published, left: focal {matrix[0, 0]:.1f}, centre {matrix[:2, 2].round(1)}, "
        f"error {reprojection_error_px:.2f} pixels"
    )
    for side in ("left", "right"):
        start_s = time.perf_counter()
        summary, lens = fit_lens(
            cv2.imread(str(path)) for path in sorted(OPENCV_IMAGE_DIRECTORY.glob(f"{side}[01]?.jpg"))
        )
        print(f"{side}: {summary}; {lens}; {time.perf_counter() - start_s:.1f} s")


def main():
    if OPENCV_IMAGE_DIRECTORY.is_dir():
        check_real_images()
    summary, lens = fit_lens(BARREL.render_lens_views(np.random.default_rng(0)))
    print(f"rendered, true focal {BARREL.focal_px:.1f}: {summary}; {lens}")
    sweep_poses("barrel, after the lens step", BARREL, build_config(lens=lens))
    sweep_poses(
        "the same, by OpenCV's standard method", BARREL, build_config(lens=lens), measure_errors=measure_opencv_errors
    )
    sweep_poses("barrel, hfov_deg only", replace(BARREL, off_centre_px=(0, 0)), build_config())
    sweep_poses("pinhole, hfov_deg only", Optics(), build_config())
    degraded = replace(BARREL, blur_px=1.5, noise=6)
    sweep_poses("twice the blur and noise", degraded, build_config(lens=lens))
    spread = ((0.25, 0.7), (0.75, 0.7), (0.5, 0.3))
    sweep_poses("the same, three images", degraded, build_config(lens=lens), HEIGHTS_M[2:], positions=spread)
    sweep_poses(
        "A4 sheet, three images", BARREL, build_config(lens=lens), HEIGHTS_M[1:], positions=spread, square_m=0.025
    )


if __name__ == "__main__":
    main()
