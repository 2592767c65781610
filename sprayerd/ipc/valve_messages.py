"""The messages between the main process and the valve process, over a private non-blocking socket pair."""

import pickle
import socket
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from sprayerd.config.valves import ValvesConfig
from sprayerd.core.scheduling.nozzle import Nozzle
from sprayerd.core.scheduling.plan import Plan
from sprayerd.valves.driver import FiredEdge, InputName, LiquidSample, WheelCount

MAX_MESSAGE_BYTES = 400_000


class ValveProcessInit(NamedTuple):
    nozzles: tuple[Nozzle, ...]
    drivers: list[ValvesConfig]
    lock_names: list[str]
    unavailable_drivers: tuple[tuple[int, str], ...] = ()  # the index and error of each driver that cannot be opened


class LeaseRenewal(NamedTuple):
    lease_until_s: float
    plan: Plan | None  # None if unchanged
    nozzles: tuple[Nozzle, ...] | None = None  # of a new run, whose travel starts from zero


@dataclass
class ValveProcessStatus:
    """Sent by the valve process at least once a tick. Edges contain nozzle indices."""

    realtime: bool = False
    fired: list[FiredEdge] = field(default_factory=list)
    inputs: dict[InputName, bool] = field(default_factory=dict)
    wheel_counts: list[WheelCount] = field(default_factory=list)
    driver_errors: dict[int, str] = field(default_factory=dict)  # by driver index
    lapse_count: int = 0
    liquid_samples: list[LiquidSample] = field(default_factory=list)


class Channel:
    def __init__(self, endpoint: socket.socket) -> None:
        self.socket = endpoint
        endpoint.setblocking(False)
        endpoint.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, MAX_MESSAGE_BYTES)
        self._buffer = memoryview(bytearray(MAX_MESSAGE_BYTES))

    def send(self, message: object) -> bool:
        """Return whether `message` was sent. Only `receive` reports a closed peer."""
        try:
            self.socket.send(pickle.dumps(message))
        except OSError:
            return False
        return True

    def receive(self) -> Any:
        """Return the next message, or None if there is none. Raise EOFError if the peer has closed."""
        try:
            size_bytes = self.socket.recv_into(self._buffer)
        except BlockingIOError:
            return None
        except ConnectionError as error:
            raise EOFError from error
        return pickle.loads(self._buffer[:size_bytes])
