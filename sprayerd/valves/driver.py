"""The protocol that every valve driver implements."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Protocol

from sprayerd.core.scheduling.plan import Edge

InputName = Literal["master_switch", "pressure_ok", "boom_raised"]


class FiredEdge(NamedTuple):
    edge: Edge  # `at_s` is the driver's best estimate of when the output changed
    planned_s: float


class WheelCount(NamedTuple):
    at_s: float  # time of the last pulse, or of the read if there was no pulse since the last report
    pulse_count: int  # since the driver was opened; never wraps


class LiquidSample(NamedTuple):
    """The fields of `LiquidReading`, from `start_s` on."""

    start_s: float
    end_s: float
    litres: float | None
    litres_per_pulse: float
    pressure_bar: float | None
    working_bar: float


@dataclass
class DriverReport:
    """Changes since the last poll, and the device's current state."""

    fired_edges: list[FiredEdge] = field(default_factory=list)  # includes those of `close_all_valves` or a lost link
    inputs: dict[InputName, bool] = field(default_factory=dict)  # True for each wired input that is active
    wheel_count: WheelCount | None = None
    # Set while the device is unavailable. The driver drops its queue, reconnects, and closes the valves first.
    error_message: str | None = None
    liquid_samples: list[LiquidSample] = field(default_factory=list)


class ValveDriver(Protocol):
    """The constructor closes the valves or raises SprayerError. No method raises, and only `close` may block."""

    @property
    def lead_s(self) -> float:
        """The interval before an edge's `at_s` at which it must be passed to `send`."""

    def send(self, edges: Sequence[Edge]) -> None:
        """Queue edges. Each valve's edges are in time order, alternating on and off."""

    def poll(self, now_s: float) -> DriverReport:
        """Called after `send`, at `get_next_poll_s`, when `fileno` is readable, and at least every 10 ms."""

    def get_next_poll_s(self) -> float:
        """Return the time at which `poll` is next needed, or infinity if nothing is pending."""

    def fileno(self) -> int | None: ...

    def close_all_valves(self) -> None:
        """Cancel every queued edge and close every valve."""

    def set_alarm(self, on: bool) -> None: ...

    def close(self) -> None:
        """Close every valve, wait a bounded time for that to reach the device, and release it."""
