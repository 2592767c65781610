"""Routes edges between nozzle indices and the channels of a rig's drivers."""

import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from sprayerd.config.valves import ValvesConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.ipc.valve_messages import ValveProcessStatus
from sprayerd.valves.driver import DriverReport, FiredEdge, ValveDriver
from sprayerd.valves.factory import open_driver


class _UnavailableDriver:
    """A placeholder for an unplugged device, so that the other drivers can run."""

    lead_s = 0.0

    def __init__(self, error_message: str) -> None:
        self._error_message = error_message

    def poll(self, now_s: float) -> DriverReport:
        return DriverReport(error_message=self._error_message)

    def get_next_poll_s(self) -> float:
        return math.inf

    def _ignore_call(self, *_: object) -> None:
        return None

    send = fileno = close_all_valves = set_alarm = close = _ignore_call


class ValveBank:
    def __init__(
        self, configs: Sequence[ValvesConfig], unavailable_drivers: Mapping[int, str], stack: ExitStack
    ) -> None:
        """`stack` closes the drivers."""
        self.nozzles_by_driver = [[number - 1 for number in config.nozzles or ()] for config in configs]
        self.drivers: list[ValveDriver] = []
        for index, (config, nozzles) in enumerate(zip(configs, self.nozzles_by_driver, strict=True)):
            self.drivers.append(
                _UnavailableDriver(unavailable_drivers[index])
                if index in unavailable_drivers
                else open_driver(config, len(nozzles))
            )
            stack.callback(self.drivers[-1].close)
        # Every driver begins closing before any is waited for.
        stack.callback(self.close_all_valves)
        self._channel_by_nozzle = {
            nozzle: (driver, channel)
            for driver, nozzles in zip(self.drivers, self.nozzles_by_driver, strict=True)
            for channel, nozzle in enumerate(nozzles)
        }
        self.lead_times_s = [
            self._channel_by_nozzle[nozzle][0].lead_s for nozzle in range(len(self._channel_by_nozzle))
        ]

    def send(self, edges: Sequence[Edge]) -> None:
        batches: dict[ValveDriver, list[Edge]] = {}
        for edge in edges:
            driver, channel = self._channel_by_nozzle[edge.valve]
            batches.setdefault(driver, []).append(Edge(edge.at_s, channel, edge.on))
        for driver, batch in batches.items():
            driver.send(batch)

    def poll(self, now_s: float, status: ValveProcessStatus) -> None:
        reports = [driver.poll(now_s) for driver in self.drivers]
        status.driver_errors = {
            index: report.error_message for index, report in enumerate(reports) if report.error_message
        }
        status.inputs = {name: level for report in reports for name, level in report.inputs.items()}
        for report, nozzles in zip(reports, self.nozzles_by_driver, strict=True):
            for (at_s, channel, on), planned_s in report.fired_edges:
                status.fired.append(FiredEdge(Edge(at_s, nozzles[channel], on), planned_s))
            status.liquid_samples += report.liquid_samples
            if report.wheel_count:
                status.wheel_counts.append(report.wheel_count)

    def get_next_poll_s(self) -> float:
        return min(driver.get_next_poll_s() for driver in self.drivers)

    def get_descriptors(self) -> list[int]:
        return [descriptor for driver in self.drivers if (descriptor := driver.fileno()) is not None]

    def close_all_valves(self) -> None:
        for driver in self.drivers:
            driver.close_all_valves()

    def set_alarm(self, on: bool) -> None:
        for driver in self.drivers:
            driver.set_alarm(on)
