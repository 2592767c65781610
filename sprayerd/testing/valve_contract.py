"""The `ValveDriver` contract, checked at the device's outputs."""

import select
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, Protocol

import pytest

from sprayerd.config.root import VALVE_DRIVERS
from sprayerd.core.scheduling.plan import Edge
from sprayerd.valves.driver import DriverReport, FiredEdge, WheelCount
from sprayerd.valves.factory import open_driver

VALVE_COUNT = 4
ALL_VALVES = set(range(VALVE_COUNT))
TIMEOUT_S = 10.0
SCHEDULING_TOLERANCE_S = 0.06


class ValveDevice(Protocol):
    """A device with four valves, or its emulator."""

    table: dict[str, Any]  # the [valves] table that connects to it
    open_valves: set[int]
    changes: Sequence[tuple[float, int, bool]]  # monotonic time, valve index and new state of each output change


def wait_until(condition: Callable[[], object], step: Callable[[], None] = lambda: time.sleep(0.005)) -> None:
    deadline_s = time.monotonic() + TIMEOUT_S
    step()
    while not condition():
        assert time.monotonic() < deadline_s, f"the condition was not met within {TIMEOUT_S:g} s"
        step()


class DriverHarness:
    """Runs one driver as the valve process does, without the daemon."""

    def __init__(self, table: dict[str, Any], valve_count: int) -> None:
        self.config = VALVE_DRIVERS.parse_table(table)
        self.driver = open_driver(self.config, valve_count)
        self.fired_edges: list[FiredEdge] = []
        self.wheel_counts: list[WheelCount] = []
        self.error_messages: list[str] = []
        self.report = DriverReport()
        self._pending_edges: list[Edge] = []
        self._is_closed = False

    def schedule_edges(self, edges: Iterable[Edge]) -> None:
        """Each edge is sent `lead_s` before its time."""
        self._pending_edges = sorted([*self._pending_edges, *edges], key=lambda edge: edge.at_s)[::-1]

    def step(self) -> None:
        driver, edges = self.driver, []
        while self._pending_edges and self._pending_edges[-1].at_s - driver.lead_s <= time.monotonic():
            edges.append(self._pending_edges.pop())
        driver.send(edges)
        self.report = driver.poll(time.monotonic())
        self.fired_edges += self.report.fired_edges
        self.wheel_counts += [self.report.wheel_count] if self.report.wheel_count else []
        self.error_messages += [self.report.error_message] if self.report.error_message else []
        wake_s = min([driver.get_next_poll_s(), *(edge.at_s - driver.lead_s for edge in self._pending_edges[-1:])])
        descriptors = [descriptor for descriptor in [driver.fileno()] if descriptor is not None]
        select.select(descriptors, [], [], max(0.0, min(0.01, wake_s - time.monotonic())))

    def run_until(self, condition: Callable[[], object]) -> None:
        wait_until(condition, self.step)

    def run_for(self, duration_s: float) -> None:
        end_s = time.monotonic() + duration_s
        self.run_until(lambda: time.monotonic() >= end_s)

    def run_until_ready(self) -> None:
        self.run_until(lambda: self.report.error_message is None)
        self.error_messages.clear()

    def open_valves(self, valves: Iterable[int]) -> None:
        self.schedule_edges([Edge(time.monotonic() + self.driver.lead_s, valve, True) for valve in valves])

    def open_all_valves(self, device: ValveDevice) -> None:
        self.open_valves(ALL_VALVES)
        self.run_until(lambda: device.open_valves == ALL_VALVES == self.get_reported_open_valves())

    def get_reported_open_valves(self) -> set[int]:
        states = {fired_edge.edge.valve: fired_edge.edge.on for fired_edge in self.fired_edges}
        return {valve for valve, on in states.items() if on}

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self.driver.close()


class ValveDriverContract:
    """Requires the fixture `device`, a `ValveDevice`."""

    @pytest.fixture
    def harness(self, device: ValveDevice) -> Iterator[DriverHarness]:
        with ExitStack() as stack:
            harness = DriverHarness(device.table, VALVE_COUNT)
            stack.callback(harness.close)
            harness.run_until_ready()
            yield harness

    def abandon_driver(self, device: ValveDevice, harness: DriverHarness) -> None:
        """Override to release an exclusive device as a killed process would, with its valves still open."""

    def can_observe_short_pulses(self, device: ValveDevice) -> bool:
        """Override if `changes` omits a pulse whose two edges are written in one call."""
        return True

    def test_edges_reach_their_valves_on_time_and_are_reported(
        self, device: ValveDevice, harness: DriverHarness
    ) -> None:
        start_s = time.monotonic() + 0.1 + harness.driver.lead_s
        edges = [
            Edge(start_s + 0.04 * valve + 0.2 * (not on), valve, on) for valve in ALL_VALVES for on in (True, False)
        ]
        harness.schedule_edges(edges)
        harness.run_until(lambda: len(harness.fired_edges) == len(device.changes) == len(edges))

        tolerance_s = harness.config.get_max_edge_error_s(VALVE_COUNT) + SCHEDULING_TOLERANCE_S
        changes = sorted(device.changes, key=lambda change: change[1])
        reported = sorted(harness.fired_edges, key=lambda fired_edge: fired_edge.edge.valve)
        for expected, change, fired_edge in zip(edges, changes, reported, strict=True):
            assert change[1:] == fired_edge.edge[1:] == expected[1:]
            assert fired_edge.planned_s == expected.at_s
            assert change[0] == pytest.approx(expected.at_s, abs=tolerance_s)
            assert fired_edge.edge.at_s == pytest.approx(change[0], abs=SCHEDULING_TOLERANCE_S)

    def test_shortest_pulse_opens_and_closes(self, device: ValveDevice, harness: DriverHarness) -> None:
        start_s = time.monotonic() + 0.1
        harness.schedule_edges(
            Edge(start_s + 0.002 * (not on), valve, on) for valve in ALL_VALVES for on in (True, False)
        )
        harness.run_until(lambda: len(harness.fired_edges) == 2 * VALVE_COUNT and not device.open_valves)
        if self.can_observe_short_pulses(device):
            harness.run_until(lambda: len(device.changes) == 2 * VALVE_COUNT)
        assert not harness.get_reported_open_valves()

    def test_close_all_valves_also_cancels_queued_edges(self, device: ValveDevice, harness: DriverHarness) -> None:
        harness.open_valves([0, 1])
        harness.run_until(lambda: device.open_valves == {0, 1})
        harness.driver.send([Edge(time.monotonic() + 0.2, 2, True)])
        harness.step()
        harness.driver.close_all_valves()
        harness.run_until(lambda: not device.open_valves)
        harness.run_for(0.3)
        assert {valve for _, valve, on in device.changes if on} == {0, 1}
        assert not harness.get_reported_open_valves()
        harness.open_all_valves(device)

    def test_close_closes_valves(self, device: ValveDevice, harness: DriverHarness) -> None:
        harness.open_all_valves(device)
        harness.close()
        wait_until(lambda: not device.open_valves)

    def test_opening_closes_abandoned_valves(self, device: ValveDevice, harness: DriverHarness) -> None:
        harness.open_all_valves(device)
        self.abandon_driver(device, harness)
        DriverHarness(device.table, VALVE_COUNT).close()
        wait_until(lambda: not device.open_valves)
