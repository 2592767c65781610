import json
import subprocess

import cv2
import numpy as np
import pytest
from typer.testing import CliRunner

from hil.bench.fixtures import device_factory, simulator_directory  # noqa: F401
from hil.bench.fork_server import COMMAND_PREFIX, ForkedProcess
from sprayerd.cli.main import app
from sprayerd.config.file import load_config_file
from sprayerd.core.scheduling.plan import Edge
from sprayerd.errors import SprayerError
from sprayerd.pipeline.pulses import pair_edges

CONFIG_TEXT = """\
# The test rig.
[[camera]]
source = "/dev/no-such-camera"
height_m = 1.0  # by eye
ahead_m = 1.2
hfov_deg = 65.0

# Detector settings.
[detector]
model = "green"

[nozzles]
right_m = [-0.25, 0.0, 0.25]
width_m = 0.26
open_ms = 12
close_ms = 8
flight_ms = 30

[speed]
source = "fixed"
kmh = 0

[cab]
enabled = false

[record]
enabled = false

[valves]
driver = "virtual"
trace = "edges.csv"
"""


class CalibrationHarness:
    """A configuration file, and helpers that run CLI commands on it."""

    def __init__(self, directory):
        self.directory, self.config_path, self.rng = directory, directory / "rig.toml", np.random.default_rng(0)
        self.config_path.write_text(CONFIG_TEXT)

    @property
    def config(self):
        return load_config_file(self.config_path)

    @property
    def pulses(self):
        """(channel, duration_s) of each pulse; the duration is None while the valve is open."""
        trace_path, open_times_s = self.directory / "edges.csv", {}
        rows = [line.split(",") for line in trace_path.read_text().splitlines()] if trace_path.exists() else []
        edges = [Edge(float(at_s), int(channel) - 1, on == "1") for at_s, channel, on, _ in rows]
        durations_s = [(pulse.nozzle, pulse.off_s - pulse.on_s) for pulse in pair_edges(edges, open_times_s)]
        return durations_s + [(valve + 1, None) for valve in open_times_s]

    def edit_config(self, old, new):
        assert old in self.config_path.read_text()
        self.config_path.write_text(self.config_path.read_text().replace(old, new))

    def save_image(self, image, name="image.png"):
        cv2.imwrite(str(self.directory / name), image)
        return self.directory / name

    def record_video(self, camera, name="pass.avi"):
        video = cv2.VideoWriter(str(self.directory / name), cv2.VideoWriter.fourcc(*"MJPG"), camera.fps, camera.size_px)
        while camera.grab() is not None:
            video.write(camera.decode())
        video.release()

    def invoke_cli(self, *arguments, stdin_text=None):
        return CliRunner().invoke(app, list(map(str, arguments)), input=stdin_text, catch_exceptions=False)

    def calibrate(self, step, *options):
        result = self.invoke_cli("calibrate", step, self.config_path, *options, "--json")
        assert result.exit_code == 0, result.output
        return json.loads(result.stdout)

    def assert_rejected(self, message, step, *options):
        original_bytes = self.config_path.read_bytes()
        with pytest.raises(SprayerError, match=message):
            self.calibrate(step, *options)
        assert self.config_path.read_bytes() == original_bytes

    def start_process(self, *arguments):
        pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
        return ForkedProcess([*COMMAND_PREFIX, *map(str, arguments)], text=True, **pipes)

    def run_subprocess(self, step, *options, stdin_text=""):
        """Return the exit code and the combined stdout and stderr."""
        with self.start_process("calibrate", step, self.config_path, *options) as process:
            output = "".join(process.communicate(stdin_text, 60))
        return process.returncode, output


@pytest.fixture
def harness(tmp_path):
    return CalibrationHarness(tmp_path)
