"""Collects the pulses of a run."""

import threading
from collections.abc import Callable, Iterable
from pathlib import Path
from queue import SimpleQueue
from typing import NamedTuple

from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, ValveEdgesFired
from sprayerd.core.scheduling.plan import Edge
from sprayerd.errors import SprayerError
from sprayerd.pipeline.observer import Observer


class Pulse(NamedTuple):
    nozzle: int  # from 1
    on_s: float
    off_s: float


def pair_edges(edges: Iterable[Edge], open_times_s: dict[int, float], start_s: float = 0.0) -> list[Pulse]:
    """Return the pulses that `edges` complete, timed from `start_s`. `open_times_s` tracks open valves across calls."""
    pulses = []
    for edge in edges:
        at_s = round(edge.at_s - start_s, 6)
        if edge.on:
            open_times_s[edge.valve] = at_s
        elif (on_s := open_times_s.pop(edge.valve, at_s)) < at_s:
            pulses.append(Pulse(edge.valve + 1, on_s, at_s))
    return pulses


class PulseObserver(Observer):
    """Passes each completed pulse to `on_pulse`, timed from the start of the run."""

    def __init__(self, on_pulse: Callable[[Pulse], object]) -> None:
        self._on_pulse = on_pulse
        self._start_s = 0.0
        self._open_times_s: dict[int, float] = {}

    def on_start(self, start_s: float) -> None:
        self._start_s = start_s

    def on_step(self, event: Event, controller: Controller) -> None:
        if isinstance(event, ValveEdgesFired):
            for pulse in pair_edges(event.edges, self._open_times_s, self._start_s):
                self._on_pulse(pulse)


class PulseCsvWriter(PulseObserver):
    """Writes on a separate thread, so a slow or full disk does not block the run. `close` raises any write error."""

    def __init__(self, path: Path) -> None:
        self._file = path.open("w")
        self._queue: SimpleQueue[Pulse | None] = SimpleQueue()
        self._error: Exception | None = None
        super().__init__(self._queue.put)
        self._writer = threading.Thread(target=self._run_writer, name="pulses", daemon=True)
        self._writer.start()

    def close(self) -> None:
        self._queue.put(None)
        self._writer.join()
        if self._error:
            raise SprayerError(f"{self._file.name} is incomplete: {getattr(self._error, 'strerror', self._error)}")

    def _run_writer(self) -> None:
        pulses = iter(self._queue.get, None)
        try:
            with self._file as file:
                file.write("nozzle,on_s,off_s\n")
                file.writelines(f"{pulse.nozzle},{pulse.on_s:.6f},{pulse.off_s:.6f}\n" for pulse in pulses if pulse)
        except Exception as error:
            self._error = error
            for _ in pulses:
                pass
