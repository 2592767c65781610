"""Runs the installer and the units of the last commit under real systemd, in a Debian guest in QEMU.

    sudo apt install mmdebstrap qemu-system-arm qemu-system-x86 qemu-user-static
    python -m hil.systemd_guest DIRECTORY arm64|amd64 [STAGE...]    # as root

Each stage is one boot, and continues on the disk that the one before it left in DIRECTORY. The guest's valves are LCUS
relays on an emulated USB adapter, traced from the host. They latch their state, so only the unit can close them
after a kill.
"""

import base64
import io
import json
import shlex
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np

from hil.bench.device import wait_until
from hil.bench.model import write_model
from hil.bench.relays import LcusBoard
from hil.guest.disk import CHECKOUT, MACHINES, build_disk, populate_share
from hil.guest.model_scores import compute_scores
from hil.guest.virtual_machine import TIMEOUT_S, Guest
from sprayerd.commissioning.doctor.service_checks import UNIT_QUERY
from sprayerd.core.detection_result import THRESHOLD_SCORE

INSTALL_COMMAND = (
    "SUDO_USER=grower PIP_NO_INDEX=1 PIP_FIND_LINKS=/mnt/wheels UV_PYTHON_DOWNLOADS_JSON_URL=/mnt/python.json "
    "HF_HUB_OFFLINE=1 /mnt/{}/deploy/install.sh"
)
CONFIG_PATH = "/etc/sprayerd/sprayerd.toml"
CONFIG = """
camera = {source = "/dev/video0", height_m = 1.0, ahead_m = 0.8, hfov_deg = 65, size_px = [320, 180], fps = 10}
detector = {model = "green"}
speed = [{source = "isobus", channel = "vcan0"}, {source = "j1939", channel = "can0", bitrate = 500000}]
valves = {driver = "lcus", port = "/dev/ttyUSB0"}
job = {growing = "fallow", tank_l = 200}
[nozzles]
right_m = [-0.25, 0.0, 0.25]
width_m = 0.26
open_ms = 12
close_ms = 8
flight_ms = 30
flow_lpm = 0.4
"""


def report_pass(description):
    print(f"ok: {description}", flush=True)


class Service:
    def __init__(self, guest, relays):
        self.guest, self.relays = guest, relays

    def get_property(self, name):
        return self.guest.run(f"systemctl show --value -p {name} sprayerd")

    def wait_until(self, command, description):
        """Polls inside the guest, on its own clock."""
        self.guest.run(f"for _ in $(seq 300); do {command} && exit; sleep 0.2; done; echo no {description}; exit 1")

    def run_cli(self, arguments):
        return self.guest.run(f"runuser -u grower -- /usr/local/bin/sprayerd {arguments}")

    def get_status(self):
        return json.loads(self.run_cli("status --json"))

    def wait_ready(self, restart_count):
        self.wait_until(f"(( $(systemctl show --value -p NRestarts sprayerd) >= {restart_count} ))", "restart")
        self.wait_until("systemctl -q is-active sprayerd", "readiness")
        assert self.get_property("NRestarts") == str(restart_count)
        assert not self.get_status()["armed"]

    def send_speed(self, speed_mm_s):
        """Send ISOBUS wheel speed, forward, ten times a second until the next boot."""
        data = speed_mm_s.to_bytes(2, "little").hex() + "000000000001"
        self.guest.run(f"systemd-run cangen vcan0 -e -I 0CFE48F0 -L 8 -D {data} -g 100; sleep 3")

    def open_valves(self):
        self.run_cli("arm")
        self.run_cli("prime --seconds 60")
        wait_until(lambda: len(self.relays.open_valves) == 3, "the valves to open", TIMEOUT_S)

    def assert_valves_close_after(self, command):
        self.open_valves()
        start_s = self.get_uptime_s()
        self.guest.run(command)
        wait_until(lambda: not self.relays.open_valves, "the valves to close", TIMEOUT_S)
        assert self.get_uptime_s() - start_s < 30, "only the end of priming closed them"

    def get_uptime_s(self):
        return float(self.guest.run("cat /proc/uptime").split()[0])


def check_released_version(service, directory):
    guest = service.guest
    guest.run("id grower || useradd grower")
    guest.run(INSTALL_COMMAND.format("released"))
    guest.run(f"runuser -u grower -- sh -c 'cat >{CONFIG_PATH}' <<'END'{CONFIG}END")
    guest.run("ip link set vcan0 up; systemctl start sprayerd")
    service.send_speed(0)
    service.run_cli("refill --litres 123")
    service.assert_valves_close_after("systemctl stop sprayerd")
    guest.run("find /var/lib/sprayerd -name '*.mcap' -exec sha256sum {} + | grep . >/root/records.sha256")
    assert "down" in guest.run("cat /sys/class/net/can0/operstate")
    report_pass("the released version installs, opens valves, and stores a recording and a tank count")


def check_upgrade(service, directory):
    guest = service.guest
    service.wait_ready(0)
    tank_l = service.get_status()["tank_left_l"]
    assert 122 < tank_l <= 123
    print(guest.run(INSTALL_COMMAND.format("checkout")))
    assert guest.run("/opt/sprayerd/bin/python -V").startswith("Python 3.14")
    assert guest.run("command -v cc gcc", check=False) == ""
    assert guest.run(f"cat {CONFIG_PATH}") == CONFIG.strip()
    assert service.get_status()["tank_left_l"] == tank_l
    guest.run("sha256sum --check /root/records.sha256")
    guest.run("sprayerd export $(head -1 /root/records.sha256 | cut -c67-) --out /tmp/map.geojson")
    report_pass("an upgrade with no compiler keeps the configuration, the tank count and the recording")


def check_spraying(service, directory):
    guest, relays = service.guest, service.relays
    service.wait_ready(0)
    service.wait_until("ip -details link show can0 up | grep -q 'bitrate 500000'", "can0")
    service.wait_until("ip link show vcan0 up | grep -q vcan0", "vcan0")
    assert not relays.list_on_edges()
    report_pass("after a reboot it is disarmed, and both CAN links are up, can0 at the configured bitrate")

    service.send_speed(1000)
    service.run_cli("arm")
    guest.run("sleep 10")
    status = service.get_status()
    service.run_cli("disarm")
    assert abs(status["speed_kmh"] - 3.6) < 0.05, status
    # The green bar of vivid's colour bars spans 0.16 m left of the centre, under the first two nozzles.
    assert {change.valve for change in relays.list_on_edges()} == {0, 1}, status
    report_pass("at the speed read from vcan0, it sprays vivid's green bar, and not the red one")

    guest.run("rmmod kvaser_pci; modprobe kvaser_pci")
    service.wait_until("ip link show can0 up | grep -q can0", "can0")
    report_pass("can0 comes up again after a replug")

    guest.run("ip link set can0 down; ip link set can0 up type can bitrate 125000")
    output = guest.run("cd /tmp; runuser -u grower -- /usr/local/bin/sprayerd doctor --bundle", check=False)
    print(output)
    assert "can0 runs at 125000 bit/s" in output
    guest.run("python3 -m zipfile --test /tmp/sprayerd-report-*.zip")
    report_pass("doctor finds a wrong bitrate, and writes its bundle")

    drop_ins, argus_socket = "/run/systemd/system/sprayerd.service.d", "/proc/$PID/root/tmp/argus_socket"
    find_socket = f"PID=$(systemctl show --value -p MainPID sprayerd); test -e {argus_socket}"
    guest.run(f"touch /tmp/argus_socket; {find_socket} && exit 1; install -Dt {drop_ins} /mnt/checkout/systemd/*.conf")
    guest.run(f"systemctl daemon-reload && systemctl restart sprayerd && {find_socket}")
    properties = guest.run(shlex.join(UNIT_QUERY))
    assert all(part in properties for part in ("cuInit", "PrivateTmp=no", "sprayerd-can.service")), properties
    assert "libcuda.so.1: cannot open" in guest.run("journalctl -b -u sprayerd -o cat")
    report_pass("with the Jetson's drop-ins it sees Argus's socket path, and starts although CUDA is absent")


def check_model_scores(service, directory):
    service.guest.run("systemctl stop sprayerd")
    output = service.guest.run("/opt/sprayerd/bin/python -I /mnt/checkout/hil/guest/model_scores.py /mnt/images.npz")
    guest_scores = np.load(io.BytesIO(base64.b64decode(output.splitlines()[-1])))
    comparisons = {}
    for name, expected in compute_scores(directory / "share/images.npz").items():
        errors = np.abs(guest_scores[name].astype(int) - expected)
        is_target = expected >= THRESHOLD_SCORE
        changed_count = ((guest_scores[name] >= THRESHOLD_SCORE) != is_target).sum()
        print(
            f"{name}: of {errors.size} scores, {np.count_nonzero(errors)} differ, by at most {errors.max()} of 255; "
            f"{is_target.sum()} are targets, and {changed_count} change class"
        )
        comparisons[name] = errors.mean() < 1 and changed_count <= 0.01 * is_target.sum()
    assert all(comparisons.values()), comparisons
    report_pass("the shipped models agree with the host's")


def check_rollback(service, directory):
    guest = service.guest
    service.wait_ready(0)
    tank_l = service.get_status()["tank_left_l"]
    for python_version in ("3.11", "3.14"):
        guest.run("/mnt/checkout/deploy/install.sh --rollback")
        assert guest.run("/opt/sprayerd/bin/python -V").startswith(f"Python {python_version}")
        assert service.get_status()["tank_left_l"] == tank_l
    report_pass("--rollback returns to the released version, and a second one undoes it")

    output = guest.run(f"! {INSTALL_COMMAND.format('broken')}")
    assert "the previous one was restored" in output, output
    assert service.get_status()["tank_left_l"] == tank_l
    guest.run("/opt/sprayerd/bin/pip check")
    report_pass("a version that does not start is rolled back")


def check_supervision(service, directory):
    guest, relays = service.guest, service.relays
    guest.run(f"""sed -i 's|"green"|"/mnt/bench.onnx"|' {CONFIG_PATH}; systemctl restart sprayerd; sleep 2""")
    service.wait_ready(0)
    service.send_speed(0)
    status = service.get_status()
    assert status["totals"]["looks"], status
    user, policy = guest.run(f"ps -o user=,class= {status['valve_pid']}").split()
    assert (user, policy) == ("sprayerd", "FF")
    report_pass("it captures from vivid, and times valves at real-time priority as an unprivileged user")

    score = guest.run("systemd-analyze security --threshold=30 sprayerd | tail -1")
    assert float(score.split(": ")[1].split()[0]) <= 3.0
    report_pass(score[score.index("Overall") :])

    service.open_valves()
    since_s = time.monotonic()
    guest.run("date -s '+5 hours'; sleep 1; date -s '-10 hours'; sleep 3; date -s '+5 hours'")
    assert not [change for change in relays.changes if change.at_s > since_s]
    assert guest.run("journalctl -b -o cat SPRAYERD_EVENT=armed")
    report_pass("valves stay open through jumps of the wall clock, and the journal has its fields")

    service.run_cli("disarm")
    guest.run("v4l2-ctl -c inject_fatal_streaming_error=1; sleep 5")
    assert guest.run("journalctl -b -o cat SPRAYERD_FAULT=camera_lost")
    service.wait_ready(0)
    report_pass("a failing camera is a fault, and no restart")

    service.assert_valves_close_after("systemctl kill --signal=STOP sprayerd")
    service.wait_ready(1)
    assert "Watchdog timeout" in guest.run("journalctl -b -u sprayerd -o cat")
    report_pass("with both processes hung, the watchdog closes the valves and restarts it disarmed")

    service.assert_valves_close_after("systemctl kill --signal=STOP sprayerd; systemctl kill --signal=KILL sprayerd")
    service.wait_ready(2)
    report_pass("with both processes killed, the valves close and it restarts disarmed")

    guest.run("v4l2-ctl -c osd_text_mode=2,test_pattern=6")  # solid red, which hangs the bench's model
    service.wait_until("journalctl -b -o cat SPRAYERD_FAULT=model_hung | grep -q .", "hang")
    guest.run("v4l2-ctl -c osd_text_mode=0,test_pattern=0")
    service.wait_ready(3)
    report_pass("a hung model makes the watchdog restart it")

    service.assert_valves_close_after("systemctl stop sprayerd")
    assert service.get_property("Result") == "success"
    report_pass("a stop closes the valves")


def check_uninstaller(service, directory):
    guest = service.guest
    guest.run("/mnt/checkout/deploy/uninstall.sh && /mnt/checkout/deploy/uninstall.sh")
    guest.run("test -f /etc/sprayerd/sprayerd.toml && test ! -e /opt/sprayerd && ! systemctl cat sprayerd")
    guest.run("/mnt/checkout/deploy/uninstall.sh --purge && test ! -e /etc/sprayerd && ! id sprayerd")
    report_pass("the uninstaller runs twice, and deletes the configuration only with --purge")


STAGES = {
    "released": check_released_version,
    "upgrade": check_upgrade,
    "spraying": check_spraying,
    "models": check_model_scores,
    "rollback": check_rollback,
    "supervision": check_supervision,
    "uninstall": check_uninstaller,
}


def main(directory, architecture, stage_names):
    """The models are compared on the demo's image, and on any JPEG files in DIRECTORY/images."""
    populate_share(directory, architecture)
    build_disk(directory, architecture)
    write_model(directory / "share/bench.onnx")
    image_paths = [CHECKOUT / "docs/images/demo.jpg", *sorted(directory.glob("images/*.jpg"))]
    np.savez(directory / "share/images.npz", *(cv2.imread(str(path))[:480, :640] for path in image_paths))
    for stage_name in stage_names:
        with (
            tempfile.TemporaryDirectory() as name,
            LcusBoard(Path(name), 3) as relays,
            Guest(directory, architecture, relays.table["port"]) as guest,
        ):
            STAGES[stage_name](Service(guest, relays), directory)


if __name__ == "__main__":
    if len(sys.argv) < 3 or sys.argv[2] not in MACHINES or not set(sys.argv[3:]) <= set(STAGES):
        sys.exit(f"{__doc__}\nThe stages are: {', '.join(STAGES)}")
    main(Path(sys.argv[1]).resolve(), sys.argv[2], sys.argv[3:] or STAGES)
