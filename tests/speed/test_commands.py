"""The speed sources, run through `replay`, `run` and `speed`."""

import json

import cv2
import pytest

from benchmarks.speed_scenes import simulate_nmea
from hil.bench.fixtures import device_factory, simulator_directory  # noqa: F401
from hil.bench.fork_server import run_sprayerd
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import generate_disc_field
from tests.rigs import CAMERA, build_config, write_config
from tests.speed.senders import FakeAgOpenGps

DRIVE = Drive([(0, 2)], 2.5)


@pytest.fixture(scope="module")
def video_path(tmp_path_factory):
    """Weeds pass under nozzles 2 and 11."""
    path = tmp_path_factory.mktemp("video") / "pass.avi"
    weeds = [(ahead_m, right_m, 0.03) for ahead_m in (2.5, 3, 3.5, 4, 4.5) for right_m in (-0.45, 0.45)]
    simulated_camera = FieldCamera(generate_disc_field(7, 1.4, weeds), DRIVE, build_config().camera[0])
    writer = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), simulated_camera.fps, simulated_camera.size_px)
    while simulated_camera.grab() is not None:
        writer.write(simulated_camera.decode())
    writer.release()
    return str(path)


def run_cli(*arguments):
    result = run_sprayerd(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def run_and_read_pulses(command, directory, *options, **tables):
    status = run_cli(command, write_config(directory, **tables), "--pulses", directory / "out.csv", "--json", *options)
    rows = [line.split(",") for line in (directory / "out.csv").read_text().splitlines()[1:]]
    return [(int(nozzle), float(on_s)) for nozzle, on_s, _ in rows], json.loads(status)


@pytest.mark.parametrize("speed", [{"source": "vision", "camera": 2}, {"source": "nmea", "path": "pass.nmea"}])
def test_replay_does_not_require_speed_log(speed, video_path, tmp_path):
    (tmp_path / "pass.nmea").write_text(simulate_nmea(DRIVE))
    (tmp_path / "blank").mkdir()
    for index in range(75):
        cv2.imwrite(str(tmp_path / f"blank/{index:02}.png"), cv2.UMat(240, 320, cv2.CV_8UC3, (90, 90, 90)))
    pulses, _ = run_and_read_pulses(
        "replay", tmp_path, camera=[{"source": "blank"}, {"source": video_path}], speed=speed
    )
    expected_on_s = [(ahead_m - 0.055) / 2 - 0.042 for ahead_m in (2.5, 3, 3.5, 4, 4.5)]
    assert [on_s for nozzle, on_s in pulses if nozzle == 2] == pytest.approx(expected_on_s, abs=0.012)


def test_run_sprays_by_vision_alone(video_path, tmp_path):
    tables = {"camera": {"source": video_path}, "speed": {"source": "vision", "timeout_s": 2}}
    pulses, status = run_and_read_pulses("run", tmp_path, "--arm", valves={"driver": "virtual"}, **tables)
    assert {nozzle for nozzle, _ in pulses} == {2, 11}
    assert status["speed_kmh"] == pytest.approx(7.2, rel=0.03)


def test_run_applies_agopengps_section_switches(video_path, tmp_path):
    with FakeAgOpenGps() as sender:
        sender.speed_mps, sender.sections = 2.0, 0b011
        tables = {"camera": {"source": video_path}, "speed": sender.table | {"timeout_s": 2}}
        pulses, _ = run_and_read_pulses("run", tmp_path, "--arm", valves={"driver": "virtual"}, **tables)
    assert {nozzle for nozzle, _ in pulses} == {2}


def test_run_counts_the_wheel_through_the_boards_firmware(video_path, tmp_path, device_factory):  # noqa: F811
    board = device_factory("board", 12)
    board.set_wheel_hz(200)
    tables = {
        "camera": {"source": video_path, "fps": 20},
        "speed": {"source": "wheel", "pulses_per_m": 100, "timeout_s": 3},
    }
    _, status = run_and_read_pulses("run", tmp_path, valves=board.table | {"wheel_encoder": True}, **tables)
    assert status["speed_kmh"] == pytest.approx(7.2, rel=0.15)


def test_speed_prints_a_log_that_replay_can_use(video_path, tmp_path):
    speeds = [{"source": "fixed", "kmh": 1}, {"source": "vision"}]
    path = write_config(tmp_path, camera=CAMERA | {"source": video_path}, speed=speeds)
    (tmp_path / "seen.csv").write_text(run_cli("speed", path, "--source", 2, "--seconds", 1))
    lines = run_cli("speed", write_config(tmp_path, speed={"source": "log", "path": "seen.csv"})).splitlines()
    assert [float(line.split(",")[1]) for line in lines[1:]] == pytest.approx([2] * 30, rel=0.01)
