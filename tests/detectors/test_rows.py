from types import SimpleNamespace

import cv2
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import sprayerd
from hil.bench.row_field import CROP, M_PER_PX, SCORE_SHAPE, SOIL, WEED, WIDTH_M, RowField, render_image, score_rows
from sprayerd.core.detection_result import DetectionResult
from sprayerd.core.faults import Fault
from sprayerd.detectors.rows.classifier import RowClassifier
from sprayerd.detectors.rows.detector import RowsDetector
from sprayerd.detectors.rows.ground_grid import GroundGrid
from sprayerd.detectors.rows.taps import propose_taps
from tests.rigs import write_config

NOZZLES_M = np.arange(-0.5, 0.51, 0.05).round(2).tolist()


@pytest.mark.parametrize(
    "parameters",
    [
        {},
        {"row_spacing_m": 0.75, "plant_spacing_m": 0.18, "plant_radius_m": 0.16},
        {"plant_spacing_m": 0.06, "plant_radius_m": 0.02},
        {"weeds_per_m2": 80},
        {"weak_row_emergence": 0.25},
        {"gap_m": (7, 9)},
        {"curvature_per_m": -1 / 8},
        {"curvature_per_m": 1 / 15, "pitch_deg": 40},
        {"crab_rad": 0.15},
    ],
    ids=str,
)
def test_weeds_between_rows_are_targeted_and_the_crop_is_not(parameters):
    score = score_rows(RowField(length_m=12, seed=11, **parameters), start_m=3)
    assert score.classified_pct > 90
    assert score.weed_targeted_pct > 50
    assert score.crop_targeted_pct < 1


@pytest.mark.parametrize("parameters", [{}, {"weeds_per_m2": 60}, {"weed_radius_m": 0.05}, {"pitch_deg": 40}], ids=str)
def test_scattered_weeds_are_not_rows(parameters):
    assert score_rows(RowField(length_m=12, emergence=0, seed=11, **parameters)).classified_pct == 0


def test_a_path_does_not_switch_to_a_denser_adjacent_row():
    field = RowField(length_m=6, row_spacing_m=0.17, plant_spacing_m=0.03, plant_radius_m=0.03, seed=11)
    score = score_rows(field)
    assert score.classified_pct > 90
    assert score.crop_targeted_pct < 0.5


def test_rows_that_cross_the_track_are_not_targeted():
    assert score_rows(RowField(length_m=12, headland_m=7, seed=11), start_m=5).crop_targeted_pct < 2


def test_a_standstill_does_not_confirm_a_chance_alignment():
    grid, classifier = GroundGrid.from_extent(1.28, 0.96, SCORE_SHAPE), RowClassifier()
    scores = np.zeros(SCORE_SHAPE, np.uint8)
    for y_px in (5, 25, 55, 85, 115):
        cv2.circle(scores, (80, y_px), 3, 255, cv2.FILLED)
    assert all(classifier.classify_plants(scores, grid, 0.0).has_no_rows for _ in range(30))
    assert not [classifier.classify_plants(scores, grid, float(travel_m)) for travel_m in range(5)][-1].has_no_rows


@settings(max_examples=25)
@given(
    shape=st.tuples(st.integers(1, 60), st.integers(1, 60)),
    extent_m=st.tuples(st.floats(0.001, 30), st.floats(0.001, 30)),
    period_px=st.integers(1, 20),
)
def test_any_geometry_gives_maps_of_the_input_shape(shape, extent_m, period_px):
    scores = np.zeros(shape, np.uint8)
    scores[:, ::period_px] = 255
    result = RowClassifier().classify_plants(scores, GroundGrid.from_extent(*extent_m, shape), None)
    assert result.target.shape == result.protect.shape == result.valid_mask.shape == shape
    assert not result.target[~result.valid_mask | (result.protect > 0)].any()


def replay_field(field, directory, **tables):
    """Replay at 1 m/s with zero valve lags, so that a pulse's times are its distances."""
    rng = np.random.default_rng(0)
    for index, (_, labels) in enumerate(field.generate_frames((240, 320))):
        cv2.imwrite(str(directory / f"{index:03}.png"), render_image(labels, rng))
    camera = {"source": ".", "fps": 1 / field.step_m, "follow_height": False}
    nozzles = {"right_m": NOZZLES_M, "width_m": 0.05, "open_ms": 0, "close_ms": 0, "flight_ms": 0}
    path = write_config(
        directory, camera=camera, detector={"model": "rows"}, nozzles=nozzles, speed={"kmh": 3.6}, **tables
    )
    return sprayerd.replay_job(path, record_path=directory / "job.mcap")


def test_a_non_selective_product_lands_between_the_rows(tmp_path):
    field = RowField(length_m=8, step_m=0.5, wander_m=0, weed_radius_m=0.03)
    result = replay_field(field, tmp_path, job={"growing": "crop"})
    labels = field.draw_labels()
    is_wet = np.zeros(labels.shape, bool)
    for pulse in result.pulses:
        left_m = WIDTH_M / 2 + NOZZLES_M[pulse.nozzle - 1] - 0.025
        top, bottom, left, right = (round(m / M_PER_PX) for m in (pulse.on_s, pulse.off_s, left_m, left_m + 0.05))
        is_wet[top:bottom, left:right] = True
    region = np.s_[round(2 / M_PER_PX) : round(7 / M_PER_PX), round(2 / M_PER_PX) : round(3 / M_PER_PX)]
    assert is_wet[region][labels[region] == WEED].mean() > 0.35
    assert is_wet[region][labels[region] == CROP].mean() < 0.01
    assert not result.status.has_fault(Fault.ROWS_NOT_FOUND)


def test_without_rows_nothing_is_sprayed_and_the_ground_is_missed(tmp_path):
    result = replay_field(RowField(length_m=5, step_m=0.5, emergence=0), tmp_path)
    for status in (result.status, sprayerd.replay_job(tmp_path / "job.mcap").status):
        assert (status.totals.pulses, status.totals.clean_m2) == (0, 0)
        assert status.totals.missed_m2 == pytest.approx(status.totals.covered_m2)
        assert status.has_fault(Fault.ROWS_NOT_FOUND)


@pytest.mark.parametrize("emergence", [0, 1])
def test_proposed_taps_have_the_true_class(emergence):
    _, labels = next(RowField(length_m=1, emergence=emergence, weed_radius_m=0.03).generate_frames((480, 640)))
    true_mask = DetectionResult((labels[1::2, 1::2] > SOIL) * np.uint8(255))
    detector = RowsDetector(SimpleNamespace(provider="cpu", fell_back=False, detect=lambda *_: true_mask))
    taps = propose_taps(detector, render_image(labels, np.random.default_rng(0)), 0.002)
    expected_pairs = {("crop", CROP), ("weed", WEED), ("ground", SOIL)} if emergence else set()
    assert {(tap.label, labels[tap.y_px, tap.x_px]) for tap in taps} == expected_pairs
