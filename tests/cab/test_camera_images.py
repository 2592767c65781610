import io

import numpy as np
import pytest
from PIL import Image

from sprayerd.cab.camera_images import MAX_SIDE_PX, render_overlay
from sprayerd.core.detection_result import DetectionResult, GroundContact

SOIL_BGR = (60, 90, 130)


def sample_colours(size_px, detection, threshold=128):
    """Return the nearest reference colour at the centre of each of four columns, from the left."""
    image = Image.open(
        io.BytesIO(render_overlay(np.full((*size_px[::-1], 3), SOIL_BGR, np.uint8), detection, threshold))
    )
    assert max(image.size) == min(MAX_SIDE_PX, max(size_px))
    assert image.width / image.height == pytest.approx(size_px[0] / size_px[1], rel=0.01)
    reference_colours = {
        "soil": SOIL_BGR[::-1],
        "weed": (225, 45, 145),
        "crop": (65, 145, 160),
        "invalid": (75, 60, 50),
    }
    pixels = [np.array(image.getpixel((image.width * i // 8, image.height // 2))) for i in (1, 3, 5, 7)]
    return [
        min(reference_colours, key=lambda name, pixel=colour: np.abs(pixel - reference_colours[name]).sum())
        for colour in pixels
    ]


@pytest.mark.parametrize("size_px", [(320, 240), (1000, 750), (1080, 1920)])
def test_weed_crop_and_invalid_pixels_have_distinct_tints(size_px):
    target, protect = np.array([[150, 0, 0, 0]], np.uint8), np.array([[0, 255, 0, 0]], np.uint8)
    detection = DetectionResult(target, protect, np.array([[True, True, False, True]]))
    assert sample_colours(size_px, detection) == ["weed", "crop", "invalid", "soil"]
    assert sample_colours(size_px, detection, threshold=170)[0] == "soil"


def test_stems_are_marked():
    contacts = GroundContact(1 / 8, 0.5, True, 0.02), GroundContact(7 / 8, 0.5, False, 0.02)
    assert sample_colours((320, 240), DetectionResult(np.zeros((1, 1), np.uint8), contacts=contacts)) == [
        "weed",
        "soil",
        "soil",
        "crop",
    ]
