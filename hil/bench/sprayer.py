"""The unmodified `sprayerd run`, connected to fakes of its camera, receiver and valves."""

import os
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import tomlkit

from hil.bench import field
from hil.bench.device import wait_until
from hil.bench.header import FAKES_DIRECTORY
from hil.bench.receiver import FakeReceiver
from sprayerd.config.file import load_wiring
from sprayerd.errors import SprayerError
from sprayerd.ipc import control_client

LAGS_MS = {"open_ms": 12, "close_ms": 8, "flight_ms": 30}


class SprayerHarness:
    """The camera's image is initially all green, so that an armed daemon keeps every valve open."""

    program = ("-m", "sprayerd")
    popen = subprocess.Popen  # starts the default `program`
    preexec_fn = None
    has_service_process = True  # False disables the cab page and the recorder

    def __init__(self, directory, valves, **tables):
        self.directory, self.valves = directory, valves
        self.receiver = FakeReceiver(directory)
        self.config_path = directory / "sprayerd.toml"
        self.process = None
        self._processes = {}
        self.environment = {
            **os.environ,
            **valves.environment,
            "PYTHONPATH": f"{FAKES_DIRECTORY}:{Path(__file__).parents[2]}",
            "BENCH_CAMERA": str(directory / "camera"),
            "STATE_DIRECTORY": str(directory),
        }
        self.set_camera("green")
        defaults = {
            "camera": field.CAMERA,
            "detector": {"model": "green"},
            "nozzles": {"right_m": field.NOZZLES_RIGHT_M, "width_m": 0.26, "flow_lpm": 0.4, **LAGS_MS},
            "job": {"growing": "fallow", "tank_l": 100},
            "speed": self.receiver.table,
            "valves": valves.table,
            "cab": {"port": 0},
        }
        if not self.has_service_process:
            defaults |= {"cab": {"enabled": False}, "record": {"enabled": False}}
        self.config_path.write_text(tomlkit.dumps(defaults | tables))
        # Without the valves' device locks, so that no other daemon on the same pins or port can respond instead.
        self._wiring = load_wiring(self.config_path).model_copy(update={"valves": []})

    def set_camera(self, state):
        self.set_file("camera", state)

    def set_file(self, name, text):
        (self.directory / f"{name}.tmp").write_text(text)
        (self.directory / f"{name}.tmp").replace(self.directory / name)

    def _build_argv(self, arguments, options=()):
        return [sys.executable, *self.program, *arguments, self.config_path, *options]

    def _spawn_process(self, arguments, options=(), **streams):
        popen = self.popen if self.program == SprayerHarness.program else subprocess.Popen
        return popen(self._build_argv(arguments, options), env=self.environment, preexec_fn=self.preexec_fn, **streams)

    def run_cli(self, *arguments):
        with self._spawn_process(arguments, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) as process:
            try:
                stdout, stderr = process.communicate(timeout=60)
            finally:
                process.kill()
        return subprocess.CompletedProcess(process.args, process.returncode, stdout, stderr)

    def start(self, *options, stderr=None):
        with (self.directory / "log").open("a") as log:
            self.process = self._spawn_process(["run"], options, stdout=log, stderr=stderr or log)
        status = wait_until(self._poll_status, "the daemon to start", 60)
        if status["tank_l"] and status["tank_left_l"] is None:
            self.send_command("refill")

    def _poll_status(self):
        assert self.process.poll() is None, (self.directory / "log").read_text()
        with suppress(SprayerError):
            return self.send_command("status")

    def send_command(self, action, **details):
        """Use the control socket directly, which avoids the CLI's start-up time."""
        return control_client.send_command(self._wiring, action, **details)

    def get_fault_codes(self):
        return {fault["code"] for fault in self.send_command("status")["faults"]}

    def find_processes(self):
        """Return the pids of "main" and "valve", and store the processes for `send_signal`."""
        pids = {
            "main": self.process.pid,
            "valve": wait_until(lambda: self.send_command("status")["valve_pid"], "valve_pid"),
        }
        self._processes = {name: psutil.Process(pid) for name, pid in pids.items()}
        return pids

    def list_pids(self):
        wait_until(lambda: self.send_command("status")["service_pid"], "the service process")
        return [pid for key, pid in self.send_command("status").items() if key.endswith("pid")]

    def send_signal(self, signal_number, *names):
        for name in names:
            with suppress(psutil.NoSuchProcess):
                self._processes[name].send_signal(signal_number)

    def stop(self):
        self.process.terminate()
        assert self.process.wait(30) == 0, (self.directory / "log").read_text()

    def __enter__(self):
        return self

    def __exit__(self, _error_type, error, _traceback):
        if self.process:
            if error:
                with suppress(SprayerError):
                    error.add_note(f"the daemon's status: {self.send_command('status')}")
            self.process.kill()
            self.process.wait()
        self.send_signal(signal.SIGKILL, *self._processes)
        self.receiver.close()
