import grp
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import cv2
import numpy as np
import pytest

from hil.bench.calibration_scene import Optics
from sprayerd.commissioning.doctor.computer import check_raspberry_pi
from sprayerd.commissioning.doctor.devices import find_devices
from sprayerd.commissioning.doctor.host import Host
from sprayerd.commissioning.doctor.image_checks import check_focus, measure_defocus_px


def run_doctor(harness, *options):
    result = harness.invoke_cli("doctor", harness.config_path, "--json", *options)
    report = json.loads(result.stdout)
    assert result.exit_code == bool(report["problems"])
    return [" | ".join(diagnostic.values()) for diagnostic in report["findings"]]


def has_matching_line(lines, *parts):
    return any(all(part in line for part in parts) for line in lines)


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text + "\n")


@pytest.mark.parametrize(
    ("blur_px", "expected_line"), [(0.8, "ok | Camera 1 | in focus"), (4, "warning | Camera 1 | out of")]
)
def test_focus_and_top_speed(harness, blur_px, expected_line):
    (harness.directory / "images").mkdir()
    harness.save_image(Optics(blur_px=blur_px).render_board(1.2, harness.rng), "images/0.png")
    harness.edit_config("/dev/no-such-camera", "images")
    lines = run_doctor(harness)
    assert has_matching_line(lines, expected_line)
    assert has_matching_line(lines, "ok | Detector | green")
    assert has_matching_line(lines, "Providers", "cpu")
    assert has_matching_line(run_doctor(harness, "--kmh", 70), "problem | Top speed", "Drive slower")
    assert harness.pulses == []


def test_missing_devices_and_motion_blur_are_reported_with_fixes(harness):
    harness.edit_config('driver = "virtual"\ntrace = "edges.csv"', 'driver = "lcus"\nport = "unplugged"')
    harness.edit_config('source = "fixed"\nkmh = 0', 'source = "isobus"\nchannel = "nocan7"')
    lines = run_doctor(harness, "--kmh", 18)
    assert has_matching_line(lines, "problem | Valves 1", "Plug it in")
    assert has_matching_line(lines, "problem | Speed 1 | there is no nocan7")
    assert has_matching_line(lines, "problem | Camera 1 | cannot open")
    assert has_matching_line(lines, "warning | Camera 1 | up to 167 mm of blur", "longest_exposure_ms = 1.2")
    harness.edit_config("hfov_deg", "longest_exposure_ms = 1.2\nhfov_deg")
    assert has_matching_line(run_doctor(harness, "--kmh", 18), "ok | Camera 1 | up to 6 mm of blur")


def test_invalid_config_or_missing_model_is_reported(harness):
    harness.edit_config('"green"', '"lost.onnx"')
    assert has_matching_line(run_doctor(harness), "problem | Rig | there is no model")
    harness.edit_config("height_m", "hight_m")
    lines = run_doctor(harness)
    assert has_matching_line(lines, "problem | File", "hight_m")
    assert has_matching_line(lines, "Priority")


def test_devices_are_listed_by_persistent_path(tmp_path):
    cameras = {"video0": ("USB Camera", 0), "video1": ("USB Camera", 1), "video10": ("bcm2835-codec-decode", 0)}
    for node, (name, index) in cameras.items():
        directory = f"sys/class/video4linux/{node}"
        write_files(tmp_path, {f"{directory}/name": name, f"{directory}/index": str(index), f"dev/{node}": ""})
    write_files(tmp_path, {"dev/gpiochip0": "", "sys/class/net/can0/type": "280", "sys/class/net/can0/flags": "0x80"})
    (link := tmp_path / "dev/v4l/by-path/usb-0:1-video-index0").parent.mkdir(parents=True)
    link.symlink_to("../../video0")
    results = find_devices(Host(tmp_path))
    assert [result.text for result in results if result.subject == "Cameras"] == [f"{link}: USB Camera"]
    lines = [" | ".join(result) for result in results]
    assert has_matching_line(lines, "GPIO", "gpiochip0")
    assert has_matching_line(lines, "ok | CAN | can0 is down")


def test_pi_persistent_gpio_and_undervoltage_are_reported(tmp_path):
    write_files(tmp_path, {"sys/module/pinctrl_rp1/parameters/persist_gpio_outputs": "Y"})
    assert check_raspberry_pi(False, tmp_path) == []
    write_files(tmp_path, {"sys/class/hwmon/hwmon1/in0_lcrit_alarm": "1"})
    assert [result[:2] for result in check_raspberry_pi(True, tmp_path)] == [("problem", "GPIO"), ("warning", "Power")]


@pytest.mark.skipif(os.getuid() != 0, reason="only root can become another user")
def test_missing_permissions_are_reported_with_fixes():
    with tempfile.NamedTemporaryFile(dir="/tmp") as port:
        os.chown(port.name, 0, grp.getgrnam("dialout").gr_gid)
        Path(port.name).chmod(0o660)
        script = (
            "import os, pathlib, resource, concurrent.futures.thread\n"
            "from sprayerd.commissioning.doctor import computer, devices\n"
            "resource.setrlimit(resource.RLIMIT_RTPRIO, (0, 0)); os.setgroups([]); os.setuid(65534)\n"
            f"print(devices.get_access_fix(pathlib.Path({port.name!r})), computer.check_priority())"
        )
        output = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "usermod -aG dialout" in output
    assert "no real-time priority" in output


def test_defocus_is_measured_on_field_images_at_any_contrast(shared):
    for path in sorted((shared / "data/soy/train").rglob("*.jpg"))[:4]:
        image = cv2.imread(str(path))
        blurred = cv2.GaussianBlur(image, (0, 0), 3)
        assert [check_focus("", variant, 0.002).level for variant in (image, blurred)] == ["ok", "warning"]
        assert measure_defocus_px(blurred // 2) == pytest.approx(3, abs=0.7)
    assert "black" in check_focus("", np.zeros_like(image), 0.002).text
