"""A pty that behaves as a USB serial adapter: it can be unplugged, plugged in again, and made noisy."""

import os
import random
import select
import threading
import time
import tty
from contextlib import suppress


def set_realtime_priority():
    """A real device has a processor of its own, so the thread that emulates it must not wait for a core."""
    with suppress(PermissionError):
        os.sched_setscheduler(0, os.SCHED_FIFO, os.sched_param(80))


# An open slave reserves its pty number. Another worker must not get one that a running daemon has still locked.
MAX_RETAINED_SLAVES = 8
_retained_slave_fds = []


class FakeSerialPort:
    def __init__(self, link, on_bytes=lambda data, at_s: None):
        self.link, self._on_bytes = link, on_bytes
        self.noise_fraction = 0.0  # the fraction of bytes that get a bit flipped
        self._random = random.Random(1)
        self._lock = threading.RLock()
        self._descriptors = ()
        self.plug()

    def plug(self):
        self._descriptors = os.openpty()
        tty.setraw(self._descriptors[1])
        os.set_blocking(self._descriptors[0], False)
        self._is_reading = True
        self._reader_thread = threading.Thread(target=self._read_bytes, args=[self._descriptors[0]], daemon=True)
        self._reader_thread.start()
        self.link.symlink_to(os.ttyname(self._descriptors[1]))

    def unplug(self):
        self._is_reading = False
        self._reader_thread.join()
        with self._lock:
            self.link.unlink(missing_ok=True)
            if self._descriptors:
                master_fd, slave_fd = self._descriptors
                os.close(master_fd)
                _retained_slave_fds.append(slave_fd)
                if len(_retained_slave_fds) > MAX_RETAINED_SLAVES:
                    os.close(_retained_slave_fds.pop(0))
            self._descriptors = ()

    def write(self, data):
        with self._lock, suppress(BlockingIOError):
            if self._descriptors:
                os.write(self._descriptors[0], self._add_noise(data))

    def _add_noise(self, data):
        if not self.noise_fraction:
            return data
        return bytes(byte ^ (self._random.random() < self.noise_fraction) << self._random.randrange(8) for byte in data)

    def _read_bytes(self, master_fd):
        set_realtime_priority()
        while self._is_reading:
            if select.select([master_fd], [], [], 0.005)[0]:
                with suppress(BlockingIOError):
                    self._on_bytes(self._add_noise(os.read(master_fd, 4096)), time.monotonic())


class SerialDevice:
    """Exposes the serial port's faults on a device."""

    serial_port: FakeSerialPort

    def plug(self):
        self.serial_port.plug()

    def unplug(self):
        self.serial_port.unplug()

    def set_noise(self, fraction):
        self.serial_port.noise_fraction = fraction

    def close(self):
        self.serial_port.unplug()
