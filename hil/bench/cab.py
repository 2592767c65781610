"""Harnesses for a daemon's HTTP API, a Mosquitto broker and a three-section cluster."""

import http.client
import json
import os
import shutil
import signal
import socket
import subprocess
import time
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from typing import NamedTuple
from urllib.parse import urlsplit

import psutil
import trustme

from hil.bench import device, field
from hil.bench.header import FakeGpioHeader
from hil.bench.pipes import VirtualValves
from hil.bench.sprayer import LAGS_MS, SprayerHarness

MOSQUITTO = shutil.which("mosquitto", path=f"{os.environ['PATH']}:/usr/sbin")
MOSQUITTO_SKIP_REASON = "needs a broker: apt install mosquitto"
SECTIONS = {"left": -2.0, "centre": 0.0, "right": 2.0}
NOZZLE_COUNT = len(field.NOZZLES_RIGHT_M)
USERNAME, PASSWORD = "sprayer", "two wörds"
# A preexec_fn. At normal priority a lease expires under CPU load, and the test fails for that reason alone.
RAISE_PRIORITY = partial(os.setpriority, os.PRIO_PROCESS, 0, -15) if os.getuid() == 0 else None


class HttpResponse(NamedTuple):
    status: int
    headers: http.client.HTTPMessage
    body: bytes

    @property
    def json(self):
        return json.loads(self.body)


def wait_until(condition, description):
    """Polling without a pause would starve the service process, which yields to the daemon's responses."""
    return device.wait_until(lambda: condition() or time.sleep(0.03), description, 2 * device.TIMEOUT_S)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


@contextmanager
def suspend_processes(*pids):
    """Keep the processes stopped with SIGSTOP, and resume them in order on exit."""
    processes = [psutil.Process(pid) for pid in pids]
    try:
        for process in processes:
            process.send_signal(signal.SIGSTOP)
            device.wait_until(lambda current=process: current.status() == psutil.STATUS_STOPPED, "the process to stop")
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGCONT)


class CabHarness(SprayerHarness):
    def __init__(self, directory, valves, **tables):
        super().__init__(directory, valves, **{"speed": {"source": "fixed", "kmh": 3.6 * field.SPEED_MPS}} | tables)
        self.headers, self.preexec_fn = {}, RAISE_PRIORITY

    def wait_for_page(self):
        self.url = wait_until(lambda: self.send_command("status")["cab_url"], "cab_url")
        return self.url

    def request(self, path, body=None, method=None, **headers):
        address = urlsplit(self.url)
        if isinstance(body, dict):
            body, headers = json.dumps(body), {"Content-Type": "application/json"} | headers
        with closing(http.client.HTTPConnection(address.hostname, address.port, timeout=60)) as connection:
            connection.request(method or ("GET" if body is None else "POST"), path, body, self.headers | headers)
            response = connection.getresponse()
            return HttpResponse(response.status, response.headers, response.read())

    def post_command(self, action, **details):
        return self.request("/api/command", {"action": action, **details})

    def begin_http_command(self, action, **details):
        """POST a command without waiting. Return a function that returns the `HttpResponse`."""
        address = urlsplit(self.url)
        connection = http.client.HTTPConnection(address.hostname, address.port, timeout=20)
        body = json.dumps({"action": action, **details})
        connection.request("POST", "/api/command", body, self.headers | {"Content-Type": "application/json"})

        def read_response():
            with closing(connection):
                response = connection.getresponse()
                return HttpResponse(response.status, response.headers, response.read())

        return read_response

    def get_view(self):
        return wait_until(lambda: (response := self.request("/api/state")).status == 200 and response.json, "the state")

    def get_section_states(self):
        return [section["state"] for section in self.get_view()["sections"]]

    def get_displayed_faults(self):
        return {fault["code"]: fault for fault in self.get_view()["faults"]}

    @property
    def armed(self):
        return self.send_command("status")["armed"]


class Mosquitto:
    """On loopback, with TLS and a password. `table` has the [boom] connection settings."""

    def __init__(self, directory, *, client_certificates=False):
        self.directory, self.port, self.process = directory, find_free_port(), None
        self.authority = trustme.CA()
        self.authority.cert_pem.write_to_path(directory / "ca.pem")
        self.authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(directory / "broker.pem")
        (directory / "password").write_text(PASSWORD + "\r\n", "utf-8-sig")
        subprocess.run(["mosquitto_passwd", "-c", "-b", directory / "passwords", USERNAME, PASSWORD], check=True)
        settings = f"""
            user root
            listener {self.port} 127.0.0.1
            set_tcp_nodelay true
            cafile {directory}/ca.pem
            certfile {directory}/broker.pem
            keyfile {directory}/broker.pem
            require_certificate {str(client_certificates).lower()}
            password_file {directory}/passwords
        """
        (directory / "mosquitto.conf").write_text("".join(line.strip() + "\n" for line in settings.splitlines()))
        self.table = {
            "broker": "127.0.0.1",
            "port": self.port,
            "username": USERNAME,
            "password_file": str(directory / "password"),
            "ca_file": str(directory / "ca.pem"),
        }

    def start(self):
        argv = [MOSQUITTO, "-c", self.directory / "mosquitto.conf"]
        self.process = subprocess.Popen(argv, stderr=subprocess.DEVNULL, preexec_fn=RAISE_PRIORITY)
        wait_until(self._is_listening, "the broker")

    def _is_listening(self):
        assert self.process.poll() is None, "mosquitto did not start"
        with suppress(OSError), socket.create_connection(("127.0.0.1", self.port)):
            return True

    def kill(self):
        self.process.kill()
        self.process.wait()

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()


class ClusterHarness(ExitStack):
    """Three daemons over solid green. The sections named in `wired` have a master switch, which is off."""

    def __init__(self, directory, wired=()):
        super().__init__()
        self._directory, self._wired_sections = directory, wired

    def __enter__(self):
        with ExitStack() as stack:
            self.broker = stack.enter_context(Mosquitto(self._directory))
            self.sections = self.left, self.centre, self.right = [
                self._create_section(name, stack) for name in SECTIONS
            ]
            for section in self.sections:
                section.start()
            self.wait_until_connected()
            self.push(stack.pop_all())
        return self

    def _create_section(self, name, stack):
        directory = self._directory / name
        directory.mkdir()
        if name in self._wired_sections:
            valves = FakeGpioHeader(directory, NOZZLE_COUNT, "gpiod", switches=True)
            del valves.table["pressure_ok_pin"], valves.table["boom_raised_pin"]
        else:
            valves = VirtualValves(directory, NOZZLE_COUNT)
        right_m = [SECTIONS[name] + offset_m for offset_m in field.NOZZLES_RIGHT_M]
        tables = {
            "camera": field.CAMERA | {"right_m": SECTIONS[name]},
            "nozzles": {"right_m": right_m, "width_m": 0.26, "flow_lpm": 0.4, **LAGS_MS},
            "boom": {"sections": list(SECTIONS), "section": name, **self.broker.table},
        }
        return stack.enter_context(CabHarness(directory, stack.enter_context(valves), **tables))

    def wait_until_connected(self):
        """Wait until every section receives every other's reports."""
        for section in self.sections:
            section.wait_for_page()
        for section in self.sections:
            wait_until(lambda current=section: "lost" not in current.get_section_states(), "the sections to connect")
            wait_until(
                lambda current=section: not current.get_fault_codes() & {"broker_lost", "section_lost"},
                "the faults to clear",
            )

    def arm(self, origin):
        wait_until(lambda: origin.post_command("arm").status == 200, "permission to arm")
        for section in self.sections:
            section.valves.wait_open()

    def wait_closed(self):
        for section in self.sections:
            section.valves.wait_closed()
            wait_until(lambda current=section: current.process.poll() is not None or not current.armed, "the disarm")
