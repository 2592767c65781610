"""Devices whose trace comes as lines of text through a named pipe."""

import os
import threading

from hil.bench.device import Device


class PipedDevice(Device):
    def __init__(self, pipe, valve_count):
        super().__init__(valve_count)
        os.mkfifo(pipe)
        self._pipe = os.open(pipe, os.O_RDWR)
        self._reader_thread = threading.Thread(target=self._read_trace, daemon=True)
        self._reader_thread.start()

    def _read_trace(self):
        with os.fdopen(self._pipe) as lines:
            for line in iter(lines.readline, "end\n"):
                self._parse_line(line)

    def _parse_line(self, line):
        raise NotImplementedError

    def close(self):
        os.write(self._pipe, b"end\n")
        self._reader_thread.join()


class VirtualValves(PipedDevice):
    def __init__(self, directory, valve_count):
        super().__init__(directory / "trace", valve_count)
        self.table = {"driver": "virtual", "trace": str(directory / "trace")}

    def _parse_line(self, line):
        at_s, channel, on, _ = line.split(",")
        self._record_change(float(at_s), int(channel) - 1, on == "1")
