"""Regression limits for the shipped models, on photographs that they were not trained on."""

from pathlib import Path

import cv2
import numpy as np
import pytest

from sprayerd.config.detector import DetectorConfig
from sprayerd.config.rig import build_rig
from sprayerd.datasets.images import read_image
from sprayerd.detectors.factory import open_detector
from sprayerd.pipeline.frame_processor import FrameProcessor
from tests.rigs import build_config


def compute_median_novelty(model, directory, gain=1):
    rig = build_rig(build_config(camera={"size_px": [640, 480]}))
    processor = FrameProcessor(rig, open_detector(DetectorConfig(model=model), Path()))
    paths = sorted(directory.glob("*.jpg"))
    images = (cv2.resize(read_image(path), (640, 480)) for path in paths[:: len(paths) // 6])
    observations = (processor.process_frame(0, 0, cv2.convertScaleAbs(image, alpha=gain), 0) for image in images)
    return np.median([observation.detection.novelty for observation in observations])


@pytest.mark.parametrize(
    ("model", "directory", "gain", "is_familiar"),
    [
        ("soy", "soy/val", 0.73, True),  # a stop under
        ("soy", "soy/val", 1.37, True),
        ("soy", "beans/val", 1, False),
        ("soy", "cauliflower/images", 1, False),
        ("soy", "lawn/val/images", 1, False),
        ("turf", "lawn/val/images", 1, True),
        ("turf", "beans/val", 1, False),
        ("plants", "beans/val", 1, True),
        ("plants", "stubble", 1, True),
    ],
)
def test_novelty_separates_familiar_from_unfamiliar_fields(shared, model, directory, gain, is_familiar):
    assert (compute_median_novelty(model, shared / "data" / directory, gain) < 1) == is_familiar
