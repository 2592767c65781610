"""The nozzles, timing and flow steps, with user-supplied measurements."""

import io

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from benchmarks.calibration_rig import MisconfiguredRig
from hil.bench.calibration_scene import Optics
from sprayerd.commissioning import prompts
from sprayerd.commissioning.calibration.nozzles import calibrate_nozzles_from_positions
from sprayerd.commissioning.calibration.timing import TimingPass, calibrate_timing
from sprayerd.config.valves import VirtualConfig
from sprayerd.simulation.demo import build_demo_config


def test_commands_correct_miscalibrated_rig(tmp_path):
    rig = MisconfiguredRig(tmp_path, seed=0)
    assert rig.measure_placement(weeds=12)[0] < 50
    rig.calibrate("marked_boards", "typed_spots", "timing")
    hit_pct, p95_mm = rig.measure_placement(weeds=45)
    assert hit_pct >= 99
    assert p95_mm < 10


@given(st.permutations(range(32)), st.permutations(range(1, 33)))
def test_any_hose_permutation_over_two_drivers_is_corrected(hoses, configured_order):
    valves = [VirtualConfig(nozzles=tuple(configured_order[:20])), VirtualConfig(nozzles=tuple(configured_order[20:]))]
    config = build_demo_config("green").model_copy(update={"valves": valves})
    positions_m = [config.nozzles.right_m[hoses[configured_order.index(number)]] + 0.01 for number in range(1, 33)]
    changes = calibrate_nozzles_from_positions(config, range(32), positions_m).changes
    wiring = [n for i, driver in enumerate(valves) for n in changes.get(("valves", i, "nozzles"), driver.nozzles)]
    assert wiring == [nozzle + 1 for nozzle in hoses]
    assert changes["nozzles", 0, "right_m"] == pytest.approx(np.add(config.nozzles.right_m, 0.01))


def test_order_option_changes_only_wiring(harness):
    harness.calibrate("nozzles", "--nozzle", "2-3", "--order", "3 2")
    assert (harness.config.valves[0].nozzles, harness.config.nozzles.right_m) == ((1, 3, 2), [-0.25, 0, 0.25])


@pytest.mark.parametrize(
    ("aheads_m", "options", "wiring"),
    [((1.1, 1.2, 1.0), (), (3, 1, 2)), ((1.2, 1.2, 1.2), (), None), ((1.2, 1.2, 1.2), ("--order", "2,3,1"), (2, 3, 1))],
)
def test_spray_mark_image_determines_positions_and_wiring(harness, aheads_m, options, wiring):
    marks = np.array(aheads_m) + 1j * np.array([-0.22, 0.04, 0.28])
    image = Optics().render_wet_marks(marks, 0.2, harness.rng)
    image[50:55, 100:105] //= 2  # a drip
    report = harness.calibrate("nozzles", "--image", harness.save_image(image), *options)
    assert harness.config.nozzles.right_m == pytest.approx(marks.imag, abs=0.003)
    assert harness.config.valves[0].nozzles == wiring
    assert any("not checked" in note for note in report["notes"]) == (wiring is None)


@pytest.mark.parametrize(("marks", "mark_count"), [([1.2, 1.2 + 0.18j, 1.2 - 0.3j], 2), ([9.0], 0)])
def test_touching_or_missing_marks_are_rejected(harness, marks, mark_count):
    harness.assert_rejected(
        f"{mark_count} whole wet marks",
        "nozzles",
        "--image",
        harness.save_image(Optics().render_wet_marks(marks, 0.2, harness.rng)),
    )


def build_pass(speed_mps, distance_m, opening_s, closing_s, half_length_m=0.11):
    return TimingPass(
        speed_mps,
        distance_m - half_length_m + opening_s * speed_mps,
        distance_m + half_length_m + closing_s * speed_mps,
    )


@given(st.floats(-0.2, 0.2), st.floats(-0.03, 0.2), st.floats(-0.01, 0.01), st.floats(0.105, 0.14))
def test_two_speeds_separate_distance_from_each_lag(distance_m, opening_s, extra_lag_s, half_length_m):
    config, closing_s = build_demo_config("green"), opening_s + extra_lag_s / 2
    passes = [build_pass(speed_mps, distance_m, opening_s, closing_s, half_length_m) for speed_mps in (1, 3)]
    changes = calibrate_timing(config, 0, passes, 0.2).changes
    flight_ms = changes.get(("nozzles", 0, "flight_ms"), 30)
    assert changes["camera", 0, "ahead_m"] == pytest.approx(1.2 - distance_m, abs=2e-4)
    assert changes["nozzles", 0, "open_ms"] + flight_ms == pytest.approx(42 + 1000 * opening_s, abs=0.6)
    assert changes["nozzles", 0, "close_ms"] + flight_ms == pytest.approx(38 + 1000 * closing_s, abs=0.6)


def test_timing_corrects_only_selected_nozzle(harness):
    harness.calibrate("timing", "--nozzle", 2, "--pass", "3.6,-50,140", "--pass", "10.8,50,180")
    nozzles = harness.config.nozzles
    assert (nozzles.open_ms, nozzles.close_ms, nozzles.ahead_m) == ([12, 62, 12], [8, 28, 8], [0, 0.01, 0])
    assert harness.config.camera[0].ahead_m == 1.2


def test_flow_step_converts_volumes_to_flow_rates(harness):
    harness.calibrate("flow", "--nozzle", 2, "--ml", 400, "--seconds", 60)
    assert harness.config.nozzles.flow_lpm == [0.4]
    report = harness.calibrate("flow", "--ml", "200; 205; 240")
    assert harness.config.nozzles.flow_lpm == [0.4, 0.41, 0.48]
    assert report["notes"] == ["Nozzle 3 gives 17% more than the rest: clean or replace its tip."]


@pytest.mark.parametrize(
    ("message", "arguments"),
    [
        ("2 positions for 3 nozzles", "nozzles --spots-m=0,0.25"),
        ("Give metres", "nozzles --spots-m=-25,0,25"),
        ("nozzles 1 and 2 wet the same spot", "nozzles --spots-m=0.01,0,0.25"),
        ("each pulsed nozzle once", "nozzles --order=1,1,3"),
        ("ranges from 1 to 3", "nozzles --order=1 --nozzle=4"),
        ("decimals with a point", "nozzles --spots-m=0,nan,1"),
        ("2 to 40 passes", "timing --pass=4,-110,110"),
        ("cannot separate distance from delay", "timing --pass=4,-110,110 --pass=5,-110,110"),
        ("must end after it starts", "timing --pass=4,110,110 --pass=12,-110,110"),
        ("do not fit the marker", "timing --pass=4,100,120 --pass=12,100,120"),
        ("disagree by", "timing --pass=4,-110,110 --pass=4,-50,170 --pass=12,-110,110"),
        ("before its command", "timing --pass=3.6,-210,10 --pass=10.8,-410,-190"),
        ("100 to 50000 millilitres", "flow --ml=0.2,0.2,0.2"),
        ("Nozzle 2 gives 75% less", "flow --ml=400,100,400"),
        ("2 volumes for 3 nozzles", "flow --ml=400,400"),
    ],
)
def test_invalid_measurements_are_rejected(harness, message, arguments):
    harness.assert_rejected(message, *arguments.split())


def test_prompt_accepts_unambiguous_decimal_comma(monkeypatch, capsys):
    monkeypatch.setattr("sys.stdin", io.StringIO("1,250\nten\n\n−0,25\n"))
    assert prompts.prompt_number("Metres:") == -0.25
    assert capsys.readouterr().err.count("is not a number") == 2
