import shutil
import subprocess
from dataclasses import replace

import cv2
import numpy as np
import pytest

from benchmarks.calibration_boards import BARREL, OPENCV_IMAGE_DIRECTORY
from hil.bench.calibration_scene import Optics
from sprayerd.commissioning.calibration.chessboard import Chessboard, find_corners
from sprayerd.config.rig import build_camera

BOARD_OPTIONS = ("--board", "9x6", "--square-mm", 40)


def build_image_option(harness, optics, centre=None, name="image.png", **board):
    return "--image", harness.save_image(
        optics.render_board(optics.get_ground_point() if centre is None else centre, harness.rng, **board), name
    )


def assert_pose(camera, expected):
    assert camera.height_m == pytest.approx(expected.height_m, rel=0.005)
    assert (camera.pitch_deg, camera.roll_deg) == pytest.approx((expected.pitch_deg, expected.roll_deg), abs=0.3)


@pytest.fixture(scope="module")
def lens_view_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("views")
    for index, image in enumerate(BARREL.render_lens_views(np.random.default_rng(0))):
        cv2.imwrite(str(directory / f"{index}.png"), image)
    return directory


@pytest.mark.parametrize(
    ("height_m", "pitch_deg", "k1"), [(0.4, 0, -0.2), (0.4, 40, -0.2), (1.5, 0, 0), (1.5, 40, -0.2)]
)
def test_one_image_and_hfov_determine_height_and_angles(harness, height_m, pitch_deg, k1):
    optics = Optics(k1=k1).replace_mount(height_m=height_m, pitch_deg=pitch_deg, roll_deg=2)
    report = harness.calibrate("camera", *build_image_option(harness, optics, turn_deg=7), *BOARD_OPTIONS)
    assert_pose(harness.config.camera[0], optics.mount)
    assert set(report["values"]) == {"camera.height_m", "camera.pitch_deg", "camera.roll_deg"}
    assert 0 <= report["error_mm"] < 30
    assert cv2.imread(report["picture"]) is not None
    assert any("bends lines" in note for note in report["notes"]) == bool(k1)


@pytest.mark.parametrize("overrides", [{"rotation_deg": 180}, {"rotation_deg": 90, "mirrored": True}])
def test_board_positions_determine_position_and_yaw_at_any_image_rotation(harness, overrides):
    harness.edit_config(
        "hfov_deg", "".join(f"{key} = {str(value).lower()}\n" for key, value in overrides.items()) + "hfov_deg"
    )
    optics = Optics().replace_mount(
        height_m=1.1, pitch_deg=12, roll_deg=-3, yaw_deg=4, ahead_m=1.1, right_m=0.08, **overrides
    )
    left, right = (
        build_image_option(harness, optics, 1.3 - 0.1j, "a.png"),
        build_image_option(harness, optics, 1.5 + 0.3j, "b.png"),
    )
    harness.calibrate("camera", *left, "--at", "1.3,-0.1", *right, "--at", "1.5,0.3", *BOARD_OPTIONS)
    camera = harness.config.camera[0]
    assert_pose(camera, optics.mount)
    assert (camera.ahead_m, camera.right_m) == pytest.approx((1.1, 0.08), abs=0.002)
    assert camera.yaw_deg == pytest.approx(4, abs=0.1)
    harness.assert_rejected(
        "positions differ from --at", "camera", *left, "--at", "1.3,-0.1", *right, "--at", "1.55,0.4", *BOARD_OPTIONS
    )


def test_dry_run_applies_board_thickness_for_second_camera(harness):
    harness.edit_config(
        "# Detector", '[[camera]]\nsource = "images"\nheight_m = 1\nahead_m = 1\nhfov_deg = 65\n# Detector'
    )
    (harness.directory / "images").mkdir()
    build_image_option(harness, Optics().replace_mount(height_m=0.8), name="images/0.png")
    original_bytes = harness.config_path.read_bytes()
    options = (*BOARD_OPTIONS, "--camera", 2, "--thickness-mm", 18, "--at", "1.2,0", "--dry-run")
    output = harness.invoke_cli("calibrate", "camera", harness.config_path, *options, stdin_text="\n").stdout
    assert "Would set camera[2].height_m = 0.81" in output
    assert harness.config_path.read_bytes() == original_bytes


def test_unusable_images_are_rejected_with_reason(harness):
    valid_option = build_image_option(harness, Optics().replace_mount(height_m=0.6, pitch_deg=25))
    harness.assert_rejected(
        "no board with 11x8 inner corners", "camera", *valid_option, "--board", "11x8", "--square-mm", 40
    )
    assert (harness.directory / "calibration/camera1-refused.png").is_file()
    rotated_option = build_image_option(harness, Optics(), name="across.png", turn_deg=90)
    harness.assert_rejected("long side along the boom", "camera", *rotated_option, "--at", "1.2,0", *BOARD_OPTIONS)
    y, x = np.indices((480, 640), np.float32)
    warped = cv2.remap(
        cv2.imread(str(valid_option[1])), x + 3 * np.sin(y / 35), y + 3 * np.sin(x / 45), cv2.INTER_LINEAR
    )
    harness.assert_rejected(
        "lay it flat", "camera", "--image", harness.save_image(warped, "crumpled.png"), *BOARD_OPTIONS
    )
    distant_option = build_image_option(
        harness, Optics(noise=8).replace_mount(height_m=1.5), name="far.png", square_m=0.02
    )
    harness.assert_rejected("too small in the image", "camera", *distant_option, "--square-mm", 20)
    harness.edit_config("hfov_deg = 65.0", "hfov_deg = 78.0")
    harness.assert_rejected("suggests about 65°", "camera", *valid_option, *BOARD_OPTIONS)


@pytest.mark.parametrize(
    ("message", "options"),
    [
        ("inner corners", ("--board", "nine", "--square-mm", 40)),
        ("--square-mm must be", ("--square-mm", 0.04)),
        ("--square-mm must be", ("--square-mm", "nan")),
        ("give --square-mm", ()),
        ("not a readable image", (*BOARD_OPTIONS, "--image", __file__)),
        ("no camera 3", (*BOARD_OPTIONS, "--camera", 3)),
        ("write decimals with a point", (*BOARD_OPTIONS, "--at", "1,2,0,3")),
        ("height above 0", ("--height-m", 0)),
        ("height above 0", ("--ahead-m", "inf")),
        ("not saved", ("--height-m", 95)),
    ],
)
def test_invalid_options_are_rejected(harness, message, options):
    harness.assert_rejected(message, "camera", *options)


def test_tape_measurements_determine_pitch(harness):
    aim_m = Optics().replace_mount(height_m=0.9, pitch_deg=20).get_ground_point().real - 1.2
    harness.calibrate("camera", "--height-m", 0.9, "--ahead-m", 1.1, "--right-m", -0.05, "--aim-m", aim_m)
    camera = harness.config.camera[0]
    assert (camera.height_m, camera.ahead_m, camera.right_m, camera.pitch_deg) == (0.9, 1.1, -0.05, 20)


def test_ground_projection_is_accurate_across_image_after_lens_step(harness, lens_view_directory):
    harness.calibrate("lens", "--image", lens_view_directory)
    optics = BARREL.replace_mount(height_m=0.9, pitch_deg=15, roll_deg=1)
    harness.calibrate("camera", *build_image_option(harness, optics), *BOARD_OPTIONS)
    assert_pose(harness.config.camera[0], optics.mount)
    x, y = np.mgrid[0.05:0.95:5j, 0.05:0.95:5j].reshape(2, -1)
    projected = build_camera(harness.config.camera[0]).to_ground(x, y)
    assert np.abs(projected - optics.project_to_ground(640 * x - 0.5, 480 * y - 0.5)).max() < 0.005


def test_insufficient_lens_views_are_rejected(harness, lens_view_directory):
    def build_view_options(*indices):
        return [f"--image={lens_view_directory}/{index}.png" for index in indices]

    harness.assert_rejected("found in 3 of 3 images, and 5 are needed", "lens", *build_view_options(0, 5, 7))
    harness.assert_rejected("tilt it about 30°", "lens", *build_view_options(0, 1, 2, 3, 4))
    small_optics = replace(BARREL, size_px=(320, 240))
    harness.assert_rejected(
        "not the same size", "lens", *build_view_options(0), *build_image_option(harness, small_optics)
    )


@pytest.mark.skipif(not OPENCV_IMAGE_DIRECTORY.is_dir(), reason="Debian's opencv-doc is not installed")
def test_lens_fit_matches_opencv_sample_intrinsics(harness):
    reference_intrinsics = cv2.FileStorage(str(OPENCV_IMAGE_DIRECTORY / "left_intrinsics.yml"), cv2.FILE_STORAGE_READ)
    matrix = reference_intrinsics.getNode("camera_matrix").mat()
    harness.calibrate("lens", *(f"--image={path}" for path in OPENCV_IMAGE_DIRECTORY.glob("left[01]?.jpg")))
    lens = harness.config.camera[0].lens
    assert lens.focal_px == pytest.approx(matrix.diagonal()[:2], rel=0.005)
    assert lens.centre_px == pytest.approx(matrix[:2, 2], abs=4)


@pytest.mark.skipif(not shutil.which("pdftoppm"), reason="poppler-utils is not installed")
@pytest.mark.parametrize(("paper", "square_mm"), [("A4", 25), ("a3", 35)])
def test_printed_board_has_correct_scale(harness, paper, square_mm):
    output = harness.invoke_cli("calibrate", "board", "--out", harness.directory / "b.pdf", "--paper", paper).stdout
    assert f"--board 9x6 --square-mm {square_mm}" in output
    subprocess.run(["pdftoppm", "-r", "127", "-png", "b.pdf", "page"], cwd=harness.directory, check=True)
    corners_mm = find_corners(cv2.imread(str(harness.directory / "page-1.png")), Chessboard(9, 6, 1)) / 5
    assert np.ptp(corners_mm, axis=0) == pytest.approx([8 * square_mm, 5 * square_mm], abs=0.3)
    marker = cv2.imread(str(harness.directory / "page-2.png")).astype(int)
    assert (marker[..., 1] - marker[..., 2] > 65).any(axis=0).sum() / 5 == pytest.approx(200, abs=0.7)


def test_lens_step_captures_each_view_from_live_camera(harness, lens_view_directory, monkeypatch):
    views = [cv2.imread(str(lens_view_directory / f"{index}.png")) for index in range(9)]
    images = iter([np.zeros_like(views[0]), *views])

    class FakeSettlingCamera:
        """Its first frames are black, as a real camera's are."""

        is_recorded, frame_count = False, 0

        def __init__(self, camera_config):
            self.image = next(images)

        def grab(self):
            self.frame_count += 1
            return self.frame_count / 30

        def decode(self):
            return self.image * (self.frame_count > 10)

        def close(self):
            pass

    monkeypatch.setattr("sprayerd.commissioning.calibration.image_capture.open_camera", FakeSettlingCamera)
    result = harness.invoke_cli("calibrate", "lens", harness.config_path, stdin_text="\n" * 9 + "s\n")
    assert result.output.count("No board was found") == 1
    assert "8 views fit" in result.stdout
    assert harness.config.camera[0].lens.focal_px[0] == pytest.approx(BARREL.focal_px, rel=0.002)


@pytest.mark.parametrize("pitch_deg", [0.5, 2])
def test_aliased_square_on_board_is_rejected(harness, pitch_deg):
    """Unchecked, both give a pitch near 0 with a small estimated error."""
    optics = Optics().replace_mount(pitch_deg=pitch_deg, hfov_deg=65.24)
    squares = (optics.project_to_ground(*np.indices((480, 640))[::-1]) - optics.get_ground_point() - 0.0007) / 0.04
    is_inside = (abs(squares.imag) < 5) & (abs(squares.real) < 3.5)
    is_black = is_inside & ((np.floor(squares.imag) + np.floor(squares.real + 0.5)) % 2 == 0)
    path = harness.save_image(np.where(is_black, 20, 230).astype(np.uint8))
    harness.assert_rejected("square-on", "camera", "--image", path, "--square-mm", 40)


def test_one_lens_calibration_applies_to_every_camera(harness, lens_view_directory):
    harness.edit_config(
        "[detector]", '[[camera]]\nsource = "/dev/b"\nheight_m = 1\nahead_m = 1\nhfov_deg = 50\n[detector]'
    )
    harness.calibrate("lens", "--all", "--image", lens_view_directory)
    first, second = (camera.lens for camera in harness.config.camera)
    assert second == first.model_copy(update={"centre_px": (319.5, 239.5)})
