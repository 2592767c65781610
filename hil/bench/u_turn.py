"""A job of two passes and a U-turn, on the monotonic clock, so that it continues while the daemon is down.

As a program, this is `sprayerd` with its camera replaced by one that renders the job.
"""

import functools
import operator
import os
import threading
import time
from datetime import UTC, datetime
from pathlib import Path

import cv2
import numpy as np

from hil.bench.simulated_job import to_lon_lat
from hil.bench.wire import FakeSerialPort, SerialDevice, set_realtime_priority
from sprayerd.simulation.camera import FieldCamera
from sprayerd.simulation.drive import Drive
from sprayerd.simulation.field import WEED_BGR, Field, generate_soil_image

SPEED_MPS, DURATION_S, BEARING_DEG = 2.0, 39.0, 37.0
TURN_DPS = ((0, 0), (6, 0), (7, 36), (11, 36), (12, 0))
DRIVE = Drive([(0, 0), (1, SPEED_MPS), (DURATION_S - 1, SPEED_MPS), (DURATION_S, 0)], DURATION_S, TURN_DPS)
CAMERA = {"source": "picamera2", "height_m": 1.6, "ahead_m": 1.2, "hfov_deg": 77.32, "size_px": [320, 240]}
# The last nozzle is out of the camera's view, on the inside of the turn.
NOZZLES_RIGHT_M = [-0.75, -0.5, -0.25, 0.0, 0.25, 0.5, 0.75, 1.6]
BAND_WIDTH_M = 0.3
GNSS_START = datetime(2031, 5, 17, 23, 59, 50, tzinfo=UTC)
FIELD_OFFSET_M = 55.0  # the return pass ends behind the start
WEED_RADIUS_M, M_PER_PX = 0.06, 0.01
# When the boom crosses each weed, and where on the boom. There are more on the left, to detect a mirrored map.
WEEDS = [
    (at_s, (-0.75, -0.375, -0.5, 0.25)[index % 4])
    for index, at_s in enumerate([*np.arange(2, 6, 0.3), *np.arange(13, 23.5, 0.3), *np.arange(34.5, 38, 0.3)])
]
KNOT_MPS = 1852 / 3600


def locate_weeds():
    """Return metres ahead of the start plus 1j times metres right."""
    at_s, right_m = np.transpose(WEEDS)
    ahead_m, right_m = DRIVE.to_field_frame(at_s, 0, right_m)
    return ahead_m + 1j * right_m


def read_job_time_s(directory, at_s):
    """The job time is 0 until the file `start_s` is written."""
    path = directory / "start_s"
    return float(np.clip(at_s - float(path.read_text()), 0, DURATION_S)) if path.exists() else 0.0


class UTurnReceiver(SerialDevice):
    """Sends RMC and GGA ten times a second, with an RTK fix at the middle of the boom."""

    def __init__(self, directory):
        self.serial_port = FakeSerialPort(directory / "rtk")
        self.table = {"source": "nmea", "port": str(self.serial_port.link), "baud": 115200, "lag_ms": 0}
        self.first_fix_s = time.monotonic()
        self._directory, self._stop_event = directory, threading.Event()
        self._sender_thread = threading.Thread(target=self._send_fixes, daemon=True)
        self._sender_thread.start()

    def _send_fixes(self):
        set_realtime_priority()
        index = 0
        while not self._stop_event.wait(self.first_fix_s + index / 10 - time.monotonic()):
            job_s = read_job_time_s(self._directory, self.first_fix_s + index / 10)
            utc = datetime.fromtimestamp(GNSS_START.timestamp() + index / 10, UTC)
            ahead_m, right_m = DRIVE.to_field_frame(job_s, [0, 1], 0)
            longitude, latitude = to_lon_lat(ahead_m[0], right_m[0], bearing_deg=BEARING_DEG)
            course_deg = BEARING_DEG + np.degrees(np.arctan2(right_m[1] - right_m[0], ahead_m[1] - ahead_m[0]))
            time_text = f"{utc:%H%M%S}.{round(utc.microsecond / 1e4):02d}"
            position = f"{_format_angle(-latitude, 2)},S,{_format_angle(longitude, 3)},E"
            knots = DRIVE.get_speed_mps(job_s) / KNOT_MPS
            for body in (
                f"GPRMC,{time_text},A,{position},{knots:.3f},{course_deg % 360:.2f},{utc:%d%m%y},,,R",
                f"GPGGA,{time_text},{position},4,18,0.7,200.0,M,20.0,M,1.0,0001",
            ):
                self.serial_port.write(f"${body}*{functools.reduce(operator.xor, body.encode()):02X}\r\n".encode())
            index += 1

    def close(self):
        self._stop_event.set()
        self._sender_thread.join()
        super().close()


def _format_angle(angle_deg, digit_count):
    degrees, minutes = divmod(60 * float(angle_deg), 60)
    return f"{degrees:0{digit_count}.0f}{minutes:010.7f}"


class _ShiftedDrive(Drive):
    """Returns the pose at `job_s` instead of the frame's time, offset to the rendered field."""

    job_s = 0.0

    def __init__(self):
        super().__init__([(0, 0)], 0)

    def to_field_frame(self, _, ahead_m, right_m):
        ahead_m, right_m = DRIVE.to_field_frame(self.job_s, ahead_m, right_m)
        return ahead_m + FIELD_OFFSET_M, right_m - 3


class UTurnCamera(FieldCamera):
    """It delivers no frame while the file that BENCH_CAMERA names contains "hung"."""

    is_recorded = False

    def __init__(self, config):
        image = np.tile(generate_soil_image(500, 1100, np.random.default_rng(0)), (15, 1, 1))
        field = Field(image, [], np.zeros((0, 0), bool), M_PER_PX)
        for weed in locate_weeds():
            centre_px = field.to_px(weed.real + FIELD_OFFSET_M, weed.imag - 3).round().astype(int).tolist()
            cv2.circle(image, centre_px, round(WEED_RADIUS_M / M_PER_PX), WEED_BGR, cv2.FILLED)
        self._control_path = Path(os.environ["BENCH_CAMERA"])
        super().__init__(field, _ShiftedDrive(), config)

    def grab(self):
        time.sleep(-time.monotonic() % (1 / self.fps))
        while self._control_path.read_text() == "hung":
            time.sleep(0.005)
        exposure_s = time.monotonic()
        self._frame_index += 1
        self._drive.job_s = read_job_time_s(self._control_path.parent, exposure_s)
        return exposure_s


if __name__ == "__main__":
    from sprayerd.cli.main import main
    from sprayerd.daemon import main_loop

    main_loop.open_camera = UTurnCamera
    main()
