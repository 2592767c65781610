import pytest
from hypothesis import given
from hypothesis import strategies as st

from sprayerd.config.file import load_config_file, load_wiring
from sprayerd.config.rig import build_rig
from sprayerd.detectors.factory import BUNDLED_MODEL_DIRECTORY
from sprayerd.errors import SprayerError
from sprayerd.pipeline.frame_processor import FrameProcessor
from tests.rigs import build_config, write_config

# Version 1 as it was released. It must load unchanged in every later release.
VERSION_1 = """\
[[camera]]
source = "pass.avi"   # 25° is too steep
height_m = 1.0
ahead_m = 1.2
right_m = 0.0
pitch_deg = 0.0
hfov_deg = 65.24

[detector]
model = "soy"

[nozzles]
right_m = [-0.25, 0.0, 0.25]
width_m = 0.26
open_ms = [12, 14, 312]
close_ms = 8
flight_ms = 30

[speed]
source = "log"
path = "speed.csv"
"""
CROP_JOB = {"growing": "crop", "selective": False}
SOY_DETECTOR = {"model": "soy"}


def load_config_text(tmp_path, text, encoding="utf-8"):
    (tmp_path / "rig.toml").write_bytes(text.encode(encoding))
    return load_config_file(tmp_path / "rig.toml")


def test_version_1_loads_with_paths_relative_to_its_directory(tmp_path):
    config = load_config_text(tmp_path, VERSION_1)
    assert (config.camera[0].source, config.speed[0].path) == (str(tmp_path / "pass.avi"), tmp_path / "speed.csv")
    assert [(nozzle.right_m, nozzle.width_m, nozzle.on_lag_s) for nozzle in build_rig(config).nozzles][
        2
    ] == pytest.approx((0.25, 0.26, 0.342))


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (VERSION_1.replace("\n", "\r\n"), "utf-8-sig"),
        (VERSION_1.replace("\n", "\r\n"), "cp1252"),
        (VERSION_1.replace("\n", "\r"), "utf-8"),
        ("\n\n" + VERSION_1.replace("\n", " \t\n\n").rstrip(), "utf-8"),
        (VERSION_1.replace("[speed]", "[[speed]]").replace("[[camera]]", "[camera]"), "utf-8"),
    ],
)
def test_encoding_and_line_endings_do_not_change_the_config(tmp_path, text, encoding):
    assert load_config_text(tmp_path, text, encoding) == load_config_text(tmp_path, VERSION_1)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("version = 2\n" + VERSION_1, "version 2.*upgrade"),
        (VERSION_1.replace("0.26", "0,26"), "line 14"),
        (VERSION_1 + "[detector]\n", "not TOML"),
        ("a = " + "[" * 5000, "not TOML"),
        ("#" * 300_000, "over 256 kB"),
        ("", "camera: missing"),
    ],
    ids=["newer", "comma", "duplicate", "nested", "large", "empty"],
)
def test_unreadable_file_is_rejected(tmp_path, text, message):
    with pytest.raises(SprayerError, match=message):
        load_config_text(tmp_path, text)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"camera": {"hieght_m": 1}}, "camera.hieght_m: unknown key; did you mean height_m"),
        ({"camera": {"Height_m": 1}}, "did you mean height_m"),
        ({"camera": [{}, {"height_cm": 100}]}, r"camera\[2\].height_cm: unknown key; use height_m, in metres"),
        ({"camera": {"height_m": 100}}, "camera.height_m: 100 is out of range; it must be at most 5, in metres"),
        ({"camera": {"height_m": "1 m"}}, "camera.height_m: '1 m' is not a number; write a plain number, in metres"),
        ({"camera": {"height_m": True}}, "camera: height_m is not a boolean"),
        ({"camera": {"height_m": float("nan")}}, "camera.height_m: nan"),
        ({"camera": {"hfov_deg": 1.1}}, "at least 5, in degrees"),
        ({"camera": {"hfov_deg": None}}, "hfov_deg is missing"),
        ({"camera": {"sensitivity": "high"}}, r"belongs under \[spray\]"),
        ({"camera": {"source": "rtsp://localhost/a"}}, "delay_ms is missing"),
        ({"camera": {"ahead_m": -2}}, r"camera\[1\] sees no ground ahead of any nozzle"),
        ({"camera": {"right_m": 5}}, "check its ahead_m, right_m"),
        ({"nozzles": {"open_ms": 0.012}}, "nozzles.open_ms: 0.012 looks like seconds; give milliseconds, 12"),
        ({"nozzles": {"open_ms": [12, 12]}}, "open_ms has 2 values for 12 nozzles"),
        ({"nozzles": {"open_ms": None}}, "nozzles.open_ms: missing; add it, in milliseconds"),
        ({"nozzles": {"right_m": [0.2, 0.1]}}, "nozzle 2 no further right"),
        ({"nozzles": {"right_m": [0, 250]}}, r"nozzles.right_m\[2\]: 250 is out of range"),
        ({"nozzles": {"fan_deg": 80}}, "either as width_m, or as fan_deg and height_m"),
        ({"speed": {"source": "fixed", "mph": 3}}, "speed.mph: unknown key"),
        ({"speed": {"source": "gps"}}, "speed.source: 'gps' is not known; use one of .*nmea"),
        ({"spray": {"sensitivity": "max"}}, "spray.sensitivity: 'max' should be 'low', 'medium', 'high', 1, .* or 9"),
        ({"spray": {"min_weed_mm": -1}}, "spray.min_weed_mm: -1 is out of range"),
        ({"sprey": {}}, "did you mean spray"),
        ({"valves": {"port": "x"}}, "valves.driver: missing"),
        ({"valves": {"driver": "lcus", "prot": "x"}}, "valves.prot: unknown key; did you mean port"),
        ({"valves": {"driver": "virtual", "nozzles": [1, 2]}}, "nozzle 3 is listed 0 times"),
        ({"valves": [{"driver": "virtual"}, {"driver": "virtual"}]}, "each must list the nozzles"),
        ({"valves": {"driver": "gpiod", "active_low": False, "pins": [*range(9, 20), 4]}}, "pin 4 is high"),
        ({"valves": {"driver": "gpiod", "active_low": False, "pins": [*range(9, 20), 9]}}, "pin 9 is used twice"),
        ({"job": CROP_JOB}, 'detector.model: "green" would spray the crop'),
        ({"job": CROP_JOB, "detector": {"model": "turf"}}, '"turf" would spray the crop'),
        ({"job": {"growing": "turf"}, "detector": SOY_DETECTOR}, '"soy" would spray the turf'),
        ({"job": {"growing": "turf"}}, "would spray the turf"),
        ({"job": CROP_JOB, "detector": SOY_DETECTOR, "spray": {"mode": "broadcast"}}, "spray.mode"),
        ({"job": CROP_JOB, "detector": SOY_DETECTOR, "spray": {"when_blind": "broadcast"}}, "spray.when_blind"),
        ({"job": CROP_JOB, "detector": SOY_DETECTOR, "spray": {"crop_protection": "off"}}, "spray.crop_protection"),
        ({"job": {"growing": "fallow", "target_l_ha": 100}}, "allowed_l_ha"),
        ({"job": {"growing": "fallow", "target_l_ha": 100, "allowed_l_ha": [120, 150]}}, "between them"),
        ({"job": {"growing": "fallow", "tank_l": 100}}, "nozzles.flow_lpm: missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_validation_error_names_key_and_fix(tables, message):
    with pytest.raises(SprayerError, match=message):
        build_rig(build_config(**tables))


KEYS = [
    (table, key)
    for table, config in (
        ("camera", build_config().camera[0]),
        ("nozzles", build_config().nozzles),
        ("spray", build_config().spray),
    )
    for key in type(config).model_fields
]
ARBITRARY_VALUES = st.recursive(
    st.floats() | st.integers() | st.text(max_size=4) | st.booleans(), st.lists, max_leaves=3
)


@given(st.lists(st.tuples(st.sampled_from(KEYS), ARBITRARY_VALUES), min_size=1, max_size=2))
def test_arbitrary_value_builds_rig_or_raises_sprayer_error(changes):
    try:
        rig = build_rig(build_config(**{table: {key: value} for (table, key), value in changes}))
    except SprayerError as error:
        assert any(table in str(error) for (table, _), _ in changes) or "camera" in str(error)
    else:
        assert all(nozzle.width_m > 0 for nozzle in rig.nozzles)


def test_wiring_loads_despite_errors_in_other_tables(tmp_path):
    path = write_config(tmp_path, camera={"junk": 1}, nozzles={"open_ms": "?"}, valves={"driver": "lcus", "port": "a"})
    (driver,) = load_wiring(path).drivers
    assert (driver.port, len(driver.nozzles)) == (str(tmp_path / "a"), 12)


def test_camera_name_redacts_password():
    assert build_config(camera={"source": "rtsp://me:s@cret@cam/a", "delay_ms": 100}).camera[0].name == "rtsp://cam"


def test_model_without_protected_class_is_rejected_for_crop_job():
    config = build_config(job=CROP_JOB, detector={"model": str(BUNDLED_MODEL_DIRECTORY / "turf.onnx")})
    with pytest.raises(SprayerError, match="no class to protect"):
        FrameProcessor.open(config, build_rig(config))
