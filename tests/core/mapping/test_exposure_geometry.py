"""The projection of one exposure from a moving boom, and of plants off the tracked surface."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.events import PlantHeight
from sprayerd.core.mapping.camera import Camera, Lens
from sprayerd.core.mapping.plant_heights import relocate_plants

LENS = Lens.from_hfov(65.24)
tilts_rad, fractions = st.floats(-0.08, 0.08), st.floats(0.02, 0.98)


@settings(max_examples=40, derandomize=True)
@given(
    tilts_rad,
    tilts_rad,
    st.floats(-0.15, 0.15),
    st.sampled_from([0, 90, 180]),
    fractions,
    fractions,
    st.floats(-0.1, 0.4),
)
def test_a_pixel_projects_to_the_ground_and_back(pitch_rad, roll_rad, scan_m, rotation_deg, x, y, radial_correction):
    motion = {"boom_pitch_rad": pitch_rad, "boom_roll_rad": roll_rad, "scan_ahead_m": scan_m}
    camera = Camera(LENS, 1.0, 1.2, rotation_deg=rotation_deg, radial_correction=radial_correction, **motion)
    assert np.ravel(camera.to_image(camera.to_ground(np.array([x]), np.array([y])))) == pytest.approx([x, y], abs=0.002)


def test_the_top_row_is_exposed_first():
    still, moving = Camera(LENS, 1.0, 1.2), Camera(LENS, 1.0, 1.2, scan_ahead_m=0.08)
    x, y = np.full(3, 0.5), np.array([0, 0.5, 1])
    assert moving.to_ground(x, y) - still.to_ground(x, y) == pytest.approx([-0.04, 0, 0.04])


@pytest.mark.parametrize("height_fraction", [0.25, -0.3])
def test_a_plant_moves_along_its_ray_even_out_of_the_frame(height_fraction):
    target = np.zeros((120, 160), np.uint8)
    target[56:64, 146:154] = 255
    heights = [PlantHeight(150 / 160, 0.5, height_fraction)]
    detection, padding_px = relocate_plants(DetectionResult(target), Camera(LENS, 1.0, 1.2), heights, 128)
    rows, columns = np.nonzero(detection.target >= 128)
    assert columns.mean() + 0.5 - padding_px - 80 == pytest.approx(70 * (1 - height_fraction), abs=0.6)
    assert rows.mean() + 0.5 - padding_px == pytest.approx(60, abs=0.6)
    assert (padding_px > 0) == (height_fraction < 0)
    assert detection.valid_mask is None or detection.valid_mask[rows, columns].all()
