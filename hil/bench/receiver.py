"""A GNSS receiver on a pty, sending RMC ten times a second."""

import functools
import operator
import threading
import time

from hil.bench.field import SPEED_MPS
from hil.bench.wire import FakeSerialPort, SerialDevice, set_realtime_priority

KNOT_MPS = 1852 / 3600


class FakeReceiver(SerialDevice):
    def __init__(self, directory):
        self.serial_port = FakeSerialPort(directory / "gnss")
        self.table = {"source": "nmea", "port": str(self.serial_port.link), "baud": 115200}
        self.speed_mps = SPEED_MPS
        self.state = "normal"  # or "silent", "repeating", "no fix"
        self._stop_event = threading.Event()
        self._sender_thread = threading.Thread(target=self._send_sentences, daemon=True)
        self._sender_thread.start()

    def _format_sentence(self):
        minutes, seconds = divmod(round(time.monotonic(), 1) % 3600, 60)
        valid, mode = "VN" if self.state == "no fix" else "AA"
        knots = self.speed_mps / KNOT_MPS
        body = f"GPRMC,12{minutes:02.0f}{seconds:05.2f},{valid},4807.038,N,01131.000,E,{knots:.3f},0.0,020126,,,{mode}"
        return f"${body}*{functools.reduce(operator.xor, body.encode()):02X}\r\n".encode()

    def _send_sentences(self):
        set_realtime_priority()
        while not self._stop_event.wait(0.1):
            if self.state != "repeating":
                sentence = self._format_sentence()
            if self.state != "silent":
                self.serial_port.write(sentence)

    def close(self):
        self._stop_event.set()
        self._sender_thread.join()
        super().close()
