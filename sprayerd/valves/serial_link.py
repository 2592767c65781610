"""A non-blocking serial port that reconnects automatically."""

import os
import select
import termios
import threading
from contextlib import suppress

import serial

from sprayerd.errors import SprayerError

RETRY_INTERVAL_S = 0.02
READ_SIZE_BYTES = 4096
PORT_HINT = "check the cable, valves.port (see /dev/serial/by-path), and that this user is in the dialout group"


class SerialLink:
    """After an I/O failure, `error_message` is set until `poll_reconnection` returns True."""

    def __init__(self, path: str, baud: int, parity: str = "none") -> None:
        self._path, self._baud, self._parity = path, baud, parity
        self._closing = threading.Event()
        self._reopen_thread: threading.Thread | None = None
        self._reopened_port: serial.Serial | None = None
        self.error_message: str | None = None
        try:
            self._port: serial.Serial | None = self._open_port()
        except (OSError, ValueError, termios.error) as error:
            error_number = getattr(error, "errno", None)
            reason = os.strerror(error_number) if error_number else error
            raise SprayerError(f"cannot open the valves' port {path}: {reason}; {PORT_HINT}") from error

    def _open_port(self) -> serial.Serial:
        port = serial.Serial(self._path, self._baud, parity=self._parity[0].upper(), timeout=0)
        # Without HUPCL, DTR stays asserted after close, so the next open does not reset an Arduino.
        settings = termios.tcgetattr(port.fileno())
        if settings[2] & termios.HUPCL:
            settings[2] &= ~termios.HUPCL
            termios.tcsetattr(port.fileno(), termios.TCSANOW, settings)
        with suppress(ValueError):  # only FTDI adapters support it; without it they buffer responses for 16 ms
            port.set_low_latency_mode(True)
        return port

    def fileno(self) -> int | None:
        return self._port.fileno() if self._port else None

    def write(self, data: bytes) -> None:
        if self._port:
            try:
                if os.write(self._port.fileno(), data) < len(data):
                    self._handle_disconnect("the output buffer is full")
            except OSError as error:
                self._handle_disconnect(error.strerror)

    def read(self) -> bytes:
        if not self._port or not select.select([self._port], [], [], 0)[0]:
            return b""
        try:
            if data := os.read(self._port.fileno(), READ_SIZE_BYTES):
                return data
            self._handle_disconnect("unplugged")
        except BlockingIOError:
            pass
        except OSError as error:
            self._handle_disconnect(error.strerror)
        return b""

    def poll_reconnection(self) -> bool:
        """Return True once after a lost port has been reopened."""
        if self._reopened_port is None:
            return False
        self._port, self._reopened_port, self.error_message = self._reopened_port, None, None
        return True

    def close(self) -> None:
        self._closing.set()
        if self._reopen_thread:
            self._reopen_thread.join(1.0)
        self.poll_reconnection()
        if self._port:
            self._port.close()
            self._port = None

    def _handle_disconnect(self, reason: str | None) -> None:
        self.error_message = f"lost the valves' port {self._path}: {reason}"
        # Closing and opening a USB adapter both block, so a thread does them.
        self._reopen_thread = threading.Thread(target=self._reopen_port, args=[self._port], name="reopen", daemon=True)
        self._port = None
        self._reopen_thread.start()

    def _reopen_port(self, lost_port: serial.Serial) -> None:
        # `error_message` stays set until the port reopens, so these exceptions are reported. None may end the retries.
        with suppress(Exception):
            lost_port.reset_output_buffer()  # stale on commands must never be transmitted
        with suppress(Exception):
            lost_port.close()  # otherwise the reconnected adapter gets a different device name
        while not self._closing.wait(RETRY_INTERVAL_S):
            with suppress(Exception):
                self._reopened_port = self._open_port()
                return
