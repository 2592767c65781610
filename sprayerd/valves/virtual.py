"""Valves that exist only in the daemon, for the demo and for testing a configuration."""

import os
import time
from collections.abc import Sequence
from contextlib import suppress

from sprayerd.config.valves import VirtualConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.errors import SprayerError
from sprayerd.valves.direct import DirectDriver


class VirtualDriver(DirectDriver):
    """Its trace has a line `time_s,channel,on,planned_s` for each output set, with channels from 1."""

    def __init__(self, config: VirtualConfig, valve_count: int) -> None:
        super().__init__(valve_count)
        self._trace_descriptor: int | None = None
        if config.trace:
            try:
                # O_RDWR, so that a named pipe opens before its reader does.
                self._trace_descriptor = os.open(
                    config.trace, os.O_RDWR | os.O_CREAT | os.O_APPEND | os.O_NONBLOCK, 0o644
                )
            except OSError as error:
                raise SprayerError(f"valves.trace: cannot write {config.trace}: {error.strerror}") from error
        self.close_all_valves()

    def write_outputs(self, edges: Sequence[Edge]) -> None:
        if self._trace_descriptor is not None:
            now_s = time.monotonic()
            lines = "".join(f"{now_s:.6f},{edge.valve + 1},{edge.on:d},{edge.at_s:.6f}\n" for edge in edges)
            with suppress(OSError):  # a full disk or pipe drops lines and must not interrupt spraying
                os.write(self._trace_descriptor, lines.encode())

    def release_device(self) -> None:
        if self._trace_descriptor is not None:
            os.close(self._trace_descriptor)
            self._trace_descriptor = None
