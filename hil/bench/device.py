"""The base of every fake valve device: a [valves] table, and a trace of its outputs."""

import time
from typing import NamedTuple

TIMEOUT_S = 20.0
MIN_POLL_INTERVAL_S, MAX_POLL_INTERVAL_S = 0.002, 0.02


class ValveChange(NamedTuple):
    at_s: float
    valve: int
    on: bool


def wait_until(condition, description, timeout_s=TIMEOUT_S):
    start_s = time.monotonic()
    while not (result := condition()):
        elapsed_s = time.monotonic() - start_s
        assert elapsed_s < timeout_s, f"waited {timeout_s} s for {description}"
        time.sleep(min(MIN_POLL_INTERVAL_S + elapsed_s / 20, MAX_POLL_INTERVAL_S))
    return result


class Device:
    table: dict  # the [valves] table that drives it
    environment: dict = {}  # noqa: RUF012 (for the daemon's process)
    has_alarm = True  # whether `alarm` shows the alarm output

    def __init__(self, valve_count):
        self.valve_count = valve_count
        self.changes = []
        self.open_valves = frozenset()
        self.alarm = False

    def _record_change(self, at_s, valve, on):
        if on != (valve in self.open_valves):
            self.changes.append(ValveChange(at_s, valve, on))
            self.open_valves ^= {valve}

    def record_power_loss(self, at_s):
        """Close the valves, once the trace up to `at_s` has been read."""
        time.sleep(0.05)
        for valve in self.open_valves:
            self._record_change(at_s, valve, False)

    def wait_open(self, valves=None):
        expected = set(range(self.valve_count) if valves is None else valves)
        wait_until(lambda: self.open_valves == expected, f"exactly valves {sorted(expected)} to be open")

    def wait_closed(self):
        self.wait_open([])

    def list_on_edges(self, since_s=0.0):
        return [change for change in self.changes if change.on and change.at_s >= since_s]

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    def close(self):
        raise NotImplementedError
