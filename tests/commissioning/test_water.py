"""Steps that start a daemon or connect to one, each in a subprocess."""

import itertools
import os
import signal
import threading
import time
from contextlib import contextmanager

import pytest
import tomlkit
from pynmeagps import GET, NMEAMessage

from hil.bench.calibration_scene import Optics, build_mount
from hil.bench.device import wait_until
from sprayerd.errors import SprayerError
from sprayerd.ipc.control_client import is_running, send_command
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import WEED_BGR, generate_disc_field


def answer_prompt(process, prompt, text=""):
    stderr_text = ""
    while not stderr_text.endswith(prompt):
        character = process.stderr.read(1)
        assert character, stderr_text
        stderr_text += character
    process.stdin.write(text + "\n")
    process.stdin.flush()
    return stderr_text


def list_pulsed_channels(harness):
    """Merge consecutive pulses on one channel, because a scheduling stall can split a pulse."""
    return [channel for channel, _ in itertools.groupby(pulse[0] for pulse in harness.pulses)]


@contextmanager
def run_daemon(harness):
    with harness.start_process("run", harness.config_path) as process:
        try:
            while "ready" not in (line := process.stderr.readline()):
                assert line
            yield
        finally:
            process.terminate()


@pytest.mark.parametrize("step", ["nozzles", "timing", "flow"])
def test_no_valve_opens_until_water_is_confirmed(harness, step):
    harness.assert_rejected("give --water", step)
    for stdin_text in ("\n", "maybe\nn\n"):
        with pytest.raises(SprayerError, match="no valve was opened"):
            harness.invoke_cli("calibrate", step, harness.config_path, stdin_text=stdin_text)
    assert harness.pulses == []


def test_wizard_runs_selected_steps(harness):
    (harness.directory / "images").mkdir()
    optics = Optics().replace_mount(height_m=0.8, pitch_deg=10, ahead_m=1.1)
    harness.save_image(optics.render_board(1.25, harness.rng, square_m=0.024), "images/0.png")
    harness.edit_config("/dev/no-such-camera", "images")
    answers = ["a9", "", "192"]  # the printout is scaled to 96%
    answers += ["n", "y", "1.25", "0", "n"]  # no lens; the camera
    answers += ["y", "n", "no", "y", "n", "yes", "", "0,02", "", "-0.24", "", ""]  # the nozzles, on the second attempt
    answers += ["n", "n"]
    with harness.start_process("calibrate", harness.config_path) as process:
        output = "".join(process.communicate("\n".join(answers) + "\n", 60))
    assert process.returncode == 0, output
    assert "Not calibrated: the lens of camera 1; the timing for camera 1; the flow." in output
    config = harness.config
    assert (config.camera[0].height_m, config.camera[0].ahead_m) == pytest.approx((0.8, 1.1), abs=0.004)
    assert (config.nozzles.right_m, config.valves[0].nozzles) == ([-0.24, 0.02, 0.25], (2, 1, 3))
    assert list_pulsed_channels(harness) == [1, 2, 3]
    assert not is_running(config)


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_valve_closes_when_flow_step_is_killed(harness, signal_number):
    with harness.start_process("calibrate", "flow", harness.config_path, "--water", "--seconds", 60) as process:
        answer_prompt(process, "skip it: ")
        wait_until(lambda: harness.pulses, "the valve to open", 60)
        process.send_signal(signal_number)
    wait_until(lambda: harness.pulses[-1][1] is not None, "the valve to close")
    assert list_pulsed_channels(harness) == [1]
    assert harness.pulses[-1][1] < 20


def test_calibration_uses_running_daemon(harness):
    with run_daemon(harness):
        harness.assert_rejected("run `sprayerd arm`", "flow", "--water")
        harness.assert_rejected("holds the camera; stop it", "nozzles", "--photograph")
        with pytest.raises(SprayerError, match="holds the camera; stop it"):
            harness.invoke_cli("calibrate", "view", harness.config_path)
        assert harness.pulses == []
        send_command(harness.config, "arm")
        with harness.start_process(
            "calibrate", "flow", harness.config_path, "--water", "--seconds", 1.5, "--nozzle", 2
        ) as process:
            stderr_text = "stalled"
            while "stalled" in stderr_text:
                answer_prompt(process, "skip it: ")
                stderr_text = process.stderr.read(len("The computer stalled"))
            output = "".join(process.communicate("120\n", 60))
        assert "The daemon still has the old values" in output
        assert harness.config.nozzles.flow_lpm == pytest.approx([4.8], abs=0.02)
        assert list_pulsed_channels(harness) == [2]
        harness.assert_rejected("restart sprayerd", "nozzles", "--water")


def test_timing_takes_each_pass_speed_from_the_daemon(harness):
    harness.edit_config("/dev/no-such-camera", "pass.avi")
    harness.edit_config('source = "fixed"\nkmh = 0', 'source = "log"\npath = "speed.csv"')
    harness.edit_config('model = "green"', 'model = "a model that knows no marker"')
    field = generate_disc_field(6, 1.4, [])
    field.image[900:1000, 330:370] = WEED_BGR
    with harness.start_process("calibrate", "timing", harness.config_path, "--water") as process:
        for speed_mps, start_mm, end_mm in ((1, -50, 160), (2, -20, 180)):
            harness.record_video(FieldCamera(field, Drive([(0, speed_mps)], 3), build_mount(size_px=(160, 120))))
            (harness.directory / "speed.csv").write_text(
                "time_s,speed_mps\n" + "".join(f"{n / 10},{speed_mps}\n" for n in range(50))
            )
            answer_prompt(process, "then drive: ")
            assert f"Sprayed at {3.6 * speed_mps:.1f} km/h" in answer_prompt(
                process, "drops the pass): ", str(start_mm)
            )
            answer_prompt(process, "to its end: ", str(end_mm))
        output = "".join(process.communicate("n\n", 60))
    assert "30 mm too far on at any speed, started 30 ms late and stopped 20 ms late" in output
    assert list_pulsed_channels(harness) == [2]


def test_speed_step_calibrates_scale_of_live_receiver(harness):
    master_fd, slave_fd = os.openpty()
    harness.edit_config('source = "fixed"\nkmh = 0', f'source = "nmea"\nport = "{os.ttyname(slave_fd)}"\nbaud = 115200')
    speed_mps, sent_samples, stop_event = [0.0], [], threading.Event()

    def send_sentences():
        while not stop_event.wait(0.05):
            sent_samples.append((time.monotonic(), speed_mps[0]))
            os.write(master_fd, NMEAMessage("GP", "VTG", GET, sogk=3.6 * speed_mps[0], posMode="A").serialize())

    thread = threading.Thread(target=send_sentences)
    with harness.start_process("calibrate", "speed", harness.config_path, "--measured-m", 10) as process:
        answer_prompt(process, "first mark, then press Enter: ")
        thread.start()
        for speed_mps[0], duration_s in ((0, 0.7), (2.5, 0.3), (5, 1.5), (2.5, 0.3), (0, 0.7)):
            time.sleep(duration_s)
        output = "".join(process.communicate("\n", 60))
    stop_event.set()
    thread.join()
    os.close(master_fd)
    os.close(slave_fd)
    distance_m = sum((next_sample[0] - at_s) * mps for (at_s, mps), next_sample in itertools.pairwise(sent_samples))
    assert harness.config.speed[0].scale == pytest.approx(10 / distance_m, rel=0.08), output
    assert "The lag was not measured: the camera could not track" in output
    assert harness.pulses == []


@pytest.mark.parametrize("driver", ["board", "lcus", "modbus"])
def test_pulses_reach_each_driver_in_configured_order(harness, device_factory, driver):
    device = device_factory(driver, 3)
    harness.edit_config('driver = "virtual"\ntrace = "edges.csv"\n', tomlkit.dumps(device.table))
    harness.calibrate("nozzles", "--order", "2,3,1")
    exit_code, output = harness.run_subprocess("pulse", "--water")
    assert exit_code == 0, output
    assert [valve for valve, _ in itertools.groupby(change.valve for change in device.list_on_edges())] == [2, 0, 1]
    device.wait_closed()
