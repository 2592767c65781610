import json
import signal
import subprocess
import time
from contextlib import suppress

import cv2
import pytest

from hil.bench.fork_server import COMMAND_PREFIX, ForkedProcess, run_sprayerd
from sprayerd.config.file import load_wiring
from sprayerd.daemon.client import ask
from sprayerd.errors import SprayerError
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import disc_field
from sprayerd.simulation.film import FieldCamera
from tests.rigs import config


def film(path, seconds):
    """A pass at 2 m/s over a weed every 20 cm, in turn in each of five lanes."""
    discs = [(1.0 + 0.2 * i, -0.45 + 0.2 * (i % 5), 0.025) for i in range(10 * seconds)]
    camera = FieldCamera(disc_field(2 * seconds + 3, 1.28, discs), Drive([(0, 2)], seconds), config().camera[0])
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"MJPG"), camera.fps, camera.size_px)
    while camera.grab() is not None:
        video.write(camera.decode())
    video.release()
    return str(path)


@pytest.fixture(scope="session")
def short_video(build_once):
    return str(build_once("short-video", lambda directory: film(directory / "short.avi", 3)) / "short.avi")


@pytest.fixture(scope="session")
def long_video(build_once):
    return str(build_once("long-video", lambda directory: film(directory / "long.avi", 30)) / "long.avi")


@pytest.fixture
def sprayerd():
    return run_sprayerd


class Running:
    def __init__(self, path, options, env):
        self.path, self._wiring = path, load_wiring(path)
        command = [*COMMAND_PREFIX, "run", path, "--json", *options]
        self.process = ForkedProcess(command, stdout=subprocess.PIPE, env=env)

    def until(self, condition):
        deadline_s, status = time.monotonic() + 30, None
        while time.monotonic() < deadline_s and self.process.poll() is None:
            with suppress(SprayerError):
                if condition(status := ask(self._wiring, "status")):
                    return status
            time.sleep(0.02)
        pytest.fail(f"the daemon never got there: {status}")

    def stop(self):
        self.process.send_signal(signal.SIGTERM)
        return json.loads(self.process.communicate(timeout=20)[0])


@pytest.fixture
def start():
    started = []

    def begin(path, *options, env=None):
        started.append(Running(path, options, env))
        started[-1].until(bool)
        return started[-1]

    yield begin
    for each in started:
        each.process.kill()
        each.process.communicate()
