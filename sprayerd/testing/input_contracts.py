"""The `CameraSource`, `SpeedSource` and `Detector` contracts."""

import time
from contextlib import closing
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import pytest

from sprayerd.cameras.factory import open_camera
from sprayerd.config.camera import CAMERAS
from sprayerd.config.detector import DETECTORS
from sprayerd.config.speed import SPEED_SOURCES
from sprayerd.core.detection_result import THRESHOLD_SCORE
from sprayerd.core.events import SpeedSample
from sprayerd.detectors.detector import CheckedDetector, Image, View
from sprayerd.detectors.factory import open_detector
from sprayerd.speed.factory import open_speed_source

SAMPLE_COUNT = 3
TIMEOUT_S = 10.0


class CameraSourceContract:
    """Requires the fixture `table`: a [[camera]] table whose source has at least three frames."""

    def test_frames_have_declared_size_and_increasing_times(self, table: dict[str, Any]) -> None:
        config = CAMERAS.parse_table(table)
        for _ in range(2):  # the daemon reopens a source after a failure
            with closing(open_camera(config)) as source:
                assert source.is_recorded == config.is_recorded
                assert source.fps > 0
                times_s = []
                for _ in range(SAMPLE_COUNT):
                    exposure_s = source.grab()
                    assert exposure_s is not None
                    age_s = (0.0 if source.is_recorded else time.monotonic()) - exposure_s
                    assert abs(age_s) < TIMEOUT_S + SAMPLE_COUNT / source.fps, "grab uses the wrong clock"
                    times_s.append(exposure_s)
                    image = source.decode()
                    assert image.dtype == np.uint8 and image.shape == (*source.size_px[::-1], 3)
                assert all(earlier < later for earlier, later in pairwise(times_s))


class SpeedSourceContract:
    """Requires the fixtures `table`, a [speed] table, and `expected_mps`, the constant speed that it must report."""

    def test_samples_have_expected_speed_index_and_times(self, table: dict[str, Any], expected_mps: float) -> None:
        source, start_s = open_speed_source(SPEED_SOURCES.parse_table(table), 3), time.monotonic()
        samples: list[SpeedSample] = []
        for reading in source.generate_readings(start_s):
            assert time.monotonic() < start_s + TIMEOUT_S, f"expected {SAMPLE_COUNT} samples, got {len(samples)}"
            if isinstance(reading, SpeedSample):
                assert source.is_recorded or reading.at_s <= time.monotonic()
                samples.append(reading)
            if len(samples) == SAMPLE_COUNT:
                break
        assert len(samples) == SAMPLE_COUNT
        for sample in samples:
            assert sample.speed_mps == pytest.approx(expected_mps, abs=0.03)
            assert sample.source == 3
            assert start_s <= sample.at_s >= sample.measured_s
            assert sample.timeout_s > 0
        assert all(
            earlier.at_s <= later.at_s < earlier.at_s + earlier.timeout_s for earlier, later in pairwise(samples)
        )
        if source.is_recorded:
            assert list(islice(source.generate_readings(start_s), 100)) == list(
                islice(source.generate_readings(start_s), 100)
            )


class DetectorContract:
    """Requires the fixtures `table`, a [detector] table, and `target_image`, a BGR image that contains a target."""

    @pytest.fixture
    def view(self) -> View:
        return View(m_per_px=0.002)

    @pytest.fixture
    def detector(self, table: dict[str, Any]) -> CheckedDetector:
        return CheckedDetector(open_detector(DETECTORS.parse_table(table), Path()), "the detector")

    def test_detection_is_repeatable(self, detector: CheckedDetector, target_image: Image, view: View) -> None:
        image = target_image.copy()
        result = detector.detect(image, view)
        expected_scores = result.target.copy()
        assert detector.can_spray
        assert expected_scores.max() >= THRESHOLD_SCORE or any(contact.is_target for contact in result.contacts)
        assert np.array_equal(image, target_image), "detect modified its input"
        detector.detect(np.zeros_like(image), view)
        assert np.array_equal(result.target, expected_scores), "detect overwrote an earlier result"
        assert np.array_equal(detector.detect(image, view).target, expected_scores)

    @pytest.mark.parametrize("shape", [(16, 16, 3), (481, 639, 3), (640, 480, 3)])
    def test_any_frame_size_is_accepted(self, detector: CheckedDetector, view: View, shape: tuple[int, ...]) -> None:
        assert detector.detect(np.random.default_rng(0).integers(0, 256, shape, np.uint8), view).target.size
