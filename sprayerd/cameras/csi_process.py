"""The child process that owns a CSI camera.

The bindings of libcamera and GStreamer exist only for the system's Python, which runs this file as a script. It must
stay valid for Python 3.10, import nothing from sprayerd, and exchange only built-in types. Each public method of
a server is a request that the parent can send.
"""

import os
import select
import signal
import sys
import threading
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

FRAME_TIMEOUT_S = 2.0
FIRST_FRAME_TIMEOUT_S = 15.0


class Picamera2Server:
    packages = "python3-picamera2"
    remedy = "check its ribbon cable"
    _request: Any = None

    def open_camera(self, index: int) -> tuple[str, int, tuple[int, int]]:
        """Return the sensor's model, its width, and the size of the area that the selected mode reads."""
        from picamera2 import Picamera2

        self._camera = camera = Picamera2(index)
        # By default libcamera picks a cropped sensor mode for a small image, which narrows the field of view.
        self._mode = max(camera.sensor_modes, key=lambda mode: (mode["crop_limits"][2], mode["fps"]))
        _, _, width_px, height_px = self._mode["crop_limits"]
        properties = camera.camera_properties
        return str(properties["Model"]), int(properties["PixelArraySize"][0]), (int(width_px), int(height_px))

    def start_camera(self, size_px: tuple[int, int], controls: dict[str, Any]) -> tuple[int, int]:
        """Return the actual frame size."""
        camera, main = self._camera, {"size": size_px, "format": "RGB888"}  # blue, green, red in memory
        sensor = {"output_size": self._mode["size"], "bit_depth": self._mode["bit_depth"]}
        camera.configure(camera.create_video_configuration(main=main, sensor=sensor, controls=controls))
        camera.start()
        width_px, height_px = camera.camera_configuration()["main"]["size"]
        return int(width_px), int(height_px)

    def grab_frame(self) -> tuple[int, int]:
        """Return the next frame's SensorTimestamp in nanoseconds and ExposureTime in microseconds."""
        if self._request:
            self._request.release()
        self._request = self._camera.capture_request(wait=FRAME_TIMEOUT_S)
        metadata = self._request.get_metadata()
        return int(metadata["SensorTimestamp"]), int(metadata["ExposureTime"])

    def get_pixels(self) -> bytes:
        return bytes(self._request.make_array("main").tobytes())

    def set_controls(self, controls: dict[str, Any]) -> None:
        self._camera.set_controls(controls)


class GstreamerServer:
    packages = "python3-gi gir1.2-gstreamer-1.0 gstreamer1.0-plugins-base"
    remedy = "check its ribbon cable, then run `sudo systemctl restart nvargus-daemon`"

    def open_pipeline(self, description: str) -> None:
        import gi

        gi.require_version("Gst", "1.0")
        from gi.repository import Gst

        Gst.init(None)
        self._pipeline = Gst.parse_launch(f"{description} ! appsink name=sink max-buffers=2 drop=true sync=false")
        self._pipeline.use_clock(Gst.SystemClock.obtain())  # CLOCK_MONOTONIC
        self._sink, self._error_type = self._pipeline.get_by_name("sink"), Gst.MessageType.ERROR
        self._pipeline.set_state(Gst.State.PLAYING)
        self.grab_frame(FIRST_FRAME_TIMEOUT_S)

    def grab_frame(self, timeout_s: float = FRAME_TIMEOUT_S) -> int:
        """Return the monotonic time in nanoseconds at which the source produced the next frame."""
        self._sample = self._sink.emit("try-pull-sample", int(timeout_s * 1e9))
        if self._sample is None:
            message = self._pipeline.get_bus().pop_filtered(self._error_type)
            raise RuntimeError(message.parse_error()[0].message if message else "the stream has stopped")
        return int(self._pipeline.get_base_time() + self._sample.get_buffer().pts)

    def get_pixels(self) -> bytes:
        buffer = self._sample.get_buffer()
        return bytes(buffer.extract_dup(0, buffer.get_size()))


def exit_on_hangup(descriptor: int) -> None:
    """Release the camera when the parent exits, even while the main thread is blocked in a library."""
    try:
        poller = select.poll()
        poller.register(descriptor, select.POLLHUP)
        poller.poll()
    finally:
        os._exit(0)


def serve_requests(descriptor: int) -> None:
    """Reply to each `(server name, method, arguments)` with `(error message, result)`."""
    # picamera2 imports a package named v4l2, which the v4l2.py beside this script would shadow.
    sys.path[:] = [entry for entry in sys.path if Path(entry) != Path(__file__).resolve().parent]
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # systemd signals every process; the daemon must stop first
    threading.Thread(target=exit_on_hangup, args=[descriptor], daemon=True).start()
    connection = Connection(descriptor)
    servers: dict[str, Any] = {"picamera2": Picamera2Server(), "gstreamer": GstreamerServer()}
    while True:
        server_name, method, arguments = connection.recv()
        server = servers[server_name]
        try:
            connection.send((None, getattr(server, method)(*arguments)))
        except ImportError as error:
            connection.send((f"{error}; run `sudo apt install {server.packages}`", None))
        except Exception as error:  # picamera2 raises IndexError, RuntimeError and more
            connection.send((f"{error!r}; {server.remedy}", None))


if __name__ == "__main__":
    with suppress(EOFError, ConnectionError):
        serve_requests(int(sys.argv[1]))
    os._exit(0)
