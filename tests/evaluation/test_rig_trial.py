"""`evaluate --rig`, on discs whose wetted areas follow from the nozzles' geometry."""

import cv2
import numpy as np
import pytest

from sprayerd.errors import SprayerError
from sprayerd.simulation import rig_trial
from sprayerd.simulation.field import WEED_BGR, generate_soil_image
from tests import rigs
from tests.detectors.harness import run_cli_json

IMAGE_COUNT = 4


@pytest.fixture
def data_directory(tmp_path):
    """Each 1.28 m by 0.96 m image has weeds 4 cm across, 0.25 m left and 0.55 m right of its centre, and a crop."""
    (directory := tmp_path / "val").mkdir()
    (tmp_path / "classes.txt").write_text("Weed\nSoy\n")
    for index in range(IMAGE_COUNT):
        image, lines = generate_soil_image(480, 640, np.random.default_rng(index)), []
        for class_index, x_px, y_px in ((0, 195, 100), (0, 595, 240), (1, 345, 380)):
            cv2.circle(image, (x_px, y_px), 10, WEED_BGR, cv2.FILLED)
            lines.append(f"{class_index} {x_px / 640} {y_px / 480} {20 / 640} {20 / 480}")
        cv2.imwrite(str(directory / f"{index}.png"), image)
        (directory / f"{index}.txt").write_text("\n".join(lines))
    return directory


def evaluate_rig(data_directory, *options, **tables):
    path = rigs.write_config(data_directory.parent, detector={"model": "soy"}, **tables)
    return run_cli_json("evaluate", "green", data_directory, "--rig", path, "--json", *options)["rig"]


def test_scores_follow_the_nozzles_and_do_not_depend_on_the_pass_length(data_directory, monkeypatch):
    metrics = evaluate_rig(data_directory, nozzles=rigs.build_lanes(8, 0.1))
    assert (metrics["weeds"], metrics["weeds_out_of_reach"], metrics["weeds_hit"]) == (IMAGE_COUNT, IMAGE_COUNT, 1)
    assert metrics["faults"] == []
    assert metrics["crop_wetted"] > 0.95  # `green` sprays every plant
    # Two pulses of 0.1 m by about 0.06 m, less the plants' boxes, in each 0.8 m by 0.96 m.
    assert metrics["bare_wetted"] == pytest.approx(2 * (0.006 - 0.0016) / 0.768, rel=0.25)
    monkeypatch.setattr(rig_trial, "MAX_PASS_PIXELS", 1)
    assert evaluate_rig(data_directory, nozzles=rigs.build_lanes(8, 0.1)) == metrics | {
        key: pytest.approx(metrics[key], rel=0.15) for key in ("crop_wetted", "bare_wetted")
    }


def test_a_wing_camera_is_scored_on_images_side_by_side(data_directory):
    tables = {"camera": [{"right_m": -0.6}, {"right_m": 0.6, "ahead_m": 2.5}], "nozzles": rigs.build_lanes(24, 0.1)}
    metrics = evaluate_rig(data_directory, "--camera", 2, "--mm-per-px", 0.9, "--kmh", 15, **tables)
    assert (metrics["weeds"], metrics["weeds_hit"], metrics["image_width_m"]) == (2 * IMAGE_COUNT, 1, 0.576)


def test_a_camera_with_the_horizon_in_view_is_rejected(data_directory):
    with pytest.raises(SprayerError, match="sees only the ground"):
        evaluate_rig(data_directory, camera={"pitch_deg": 70})
