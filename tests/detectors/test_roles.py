"""Default roles, through `sprayerd import`."""

import json
import os
import pty
import subprocess
import sys

import numpy as np
import pytest

from sprayerd.errors import SprayerError
from tests.detectors import graphs
from tests.detectors.harness import run_cli_json


def build_import_arguments(directory, classes):
    path = graphs.write_yolo_file(directory / "y.onnx", np.zeros((1, 4 + len(classes), 84)), names=repr(list(classes)))
    return "import", path, "--out", directory / "model.onnx"


@pytest.mark.parametrize(
    "expected",
    [
        {"soy_plant": "protect", "Grassy-Weed": "spray", "stone": "ignore"},
        {"SugarBeet": "protect", "Ragweed": "spray", "Waterhemp": "spray"},
        {"crop": "protect", "weed": "spray", "thistle": "spray"},
        {"maize": "protect", "Cirsium arvense": "spray", "soil": "ignore"},
        {"wheat": "protect", "wild oats": "spray", "volunteer_potato": "spray"},
        {"no_weed": "ignore", "weed": "spray"},
        {"weed-free": "ignore", "weedy": "spray"},
        {"turf": "ignore", "clover": "spray"},
    ],
    ids=",".join,
)
def test_unambiguous_names_need_no_option(tmp_path, expected):
    assert run_cli_json(*build_import_arguments(tmp_path, expected))["classes"] == expected


@pytest.mark.parametrize(
    ("classes", "ambiguous_names"),
    [
        (["Waterhemp", "Ragweed", "Goosegrass"], "Waterhemp, Goosegrass"),
        (["corn poppy", "chickweed"], "corn poppy"),
        (["wheat", "barley grass", "dock"], "barley grass"),
        (["wheat", "oats", "chickweed"], "wheat, oats"),
        (["maize", "pumpkin", "thistle"], "pumpkin"),
        (["amaranth", "weed"], "amaranth"),
        (["crop", "non-crop", "weed"], "non-crop"),
        (["Ragweed", "seedling", "Pigweed", "Kochia"], "seedling, Kochia"),
        (["wild rice", "weed", "soil", "stone"], "wild rice"),
        (["lettuce", "wild rocket", "weed"], "wild rocket"),
        (["maize", "weed", "non-weed plant"], "non-weed plant"),
        (["no spray", "weed"], "no spray"),
        (["crop and weed", "weed"], "crop and weed"),
    ],
)
def test_ambiguous_names_are_rejected_without_a_terminal(tmp_path, classes, ambiguous_names):
    with pytest.raises(SprayerError, match=rf": {ambiguous_names}\. .*--protect.*--spray"):
        run_cli_json(*build_import_arguments(tmp_path, classes))
    assert not (tmp_path / "model.onnx").exists()


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        (["--spray", "all"], ["spray", "spray", "spray", "ignore"]),
        (["--protect", "Kale"], ["protect", "spray", "spray", "ignore"]),
        (["--spray", "dock"], ["protect", "spray", "ignore", "ignore"]),
        (["--spray", "all", "--protect", "dock"], ["spray", "protect", "spray", "ignore"]),
    ],
)
def test_options_assign_the_roles(tmp_path, options, expected):
    arguments = build_import_arguments(tmp_path, ["kale", "dock", "pigweed", "soil"])
    assert list(run_cli_json(*arguments, *options)["classes"].values()) == expected


def test_a_terminal_is_prompted_for_each_uncertain_role(tmp_path):
    command = [sys.executable, "-m", "sprayerd", *build_import_arguments(tmp_path, ["kale", "pigweed", "eclipta"])]
    controller, terminal = pty.openpty()
    with os.fdopen(controller, "rb"), os.fdopen(terminal, "rb"):
        os.write(controller, b"\nprotect\nspray\n")  # empty input repeats the prompt
        result = subprocess.run(command, stdin=terminal, stderr=terminal, stdout=subprocess.PIPE, timeout=60)
    assert json.loads(result.stdout)["classes"] == {"kale": "protect", "pigweed": "spray", "eclipta": "spray"}


@pytest.mark.parametrize(
    ("method", "roles", "config", "expected"),
    [
        ("stems", {"maize": "protect"}, {}, "no class to spray"),
        ("stems", {"maize": "protect"}, {"stems": {"between": "green"}}, None),
        ("boxes", {"weed": "spray"}, {"protect": ["weed"]}, "no class to spray"),
        ("boxes", {"Waterhemp": "protect", "Ragweed": "spray"}, {}, "may be weeds: Waterhemp"),
        ("boxes", {"clover": "protect", "Ragweed": "spray"}, {"protect": ["clover"]}, None),
        ("boxes", graphs.ROLES, {}, None),
    ],
)
def test_opening_a_model_reports_weeds_that_it_cannot_spray(tmp_path, caplog, method, roles, config, expected):
    graphs.open_model(
        graphs.write_box_model(tmp_path / "m.onnx", method, np.zeros((1, 4 + len(roles))), roles), **config
    )
    assert expected in caplog.text if expected else not caplog.text
