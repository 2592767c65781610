"""The client of a running daemon's control socket."""

import json
import os
import socket
import time
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from sprayerd.config.file import load_wiring
from sprayerd.config.root import Wiring
from sprayerd.core.scheduling.plan import Mode
from sprayerd.core.spray_settings import Sensitivity, parse_sensitivity
from sprayerd.core.status import DaemonStatus
from sprayerd.errors import SprayerError
from sprayerd.ipc import device_locks
from sprayerd.ipc.command_policy import COMMAND_TTL_S

RESPONSE_TIMEOUT_S = COMMAND_TTL_S


class DaemonClient:
    """Controls the daemon that runs `config` on this computer. Each command returns the status after it.

    A command raises SprayerError if no daemon is running, or if the daemon rejects it or does not respond in time.
    """

    def __init__(self, config: str | os.PathLike[str] | Wiring) -> None:
        self._wiring = config if isinstance(config, Wiring) else find_wiring(Path(config))

    def is_running(self) -> bool:
        return is_running(self._wiring)

    def get_status(self) -> DaemonStatus:
        return self.send_command("status")

    def arm(self) -> DaemonStatus:
        return self.send_command("arm")

    def disarm(self) -> DaemonStatus:
        return self.send_command("disarm")

    def change_settings(
        self, *, mode: Mode | None = None, sensitivity: Sensitivity | None = None, min_weed_mm: float | None = None
    ) -> DaemonStatus:
        """None leaves a setting unchanged."""
        sensitivity = None if sensitivity is None else parse_sensitivity(sensitivity)
        return self.send_command("set", mode=mode, sensitivity=sensitivity, min_weed_mm=min_weed_mm)

    def prime_nozzles(self, seconds: float = 10, nozzles: Iterable[int] | None = None) -> DaemonStatus:
        """Open `nozzles` for `seconds` at a standstill, without blocking. Numbers start at 1; None selects all."""
        indices = None if nozzles is None else [int(number) - 1 for number in nozzles]
        return self.send_command("prime", seconds=seconds, nozzles=indices)

    def refill_tank(self, litres: float | None = None) -> DaemonStatus:
        """Set the tank level to `litres`, or to full if it is None."""
        return self.send_command("refill", litres=litres)

    def send_command(self, action: str, **fields: object) -> DaemonStatus:
        """`action` and `fields` are those of an `OperatorCommand`."""
        return parse_status(send_command(self._wiring, action, **fields))


def parse_status(response: dict[str, Any]) -> DaemonStatus:
    try:
        return msgspec.convert(response, DaemonStatus)
    except msgspec.ValidationError as error:
        raise SprayerError(
            f"the daemon accepted the request, but its status is of another release ({error}); restart the daemon"
        ) from error


def find_wiring(path: Path) -> Wiring:
    """Load the wiring. If the file is invalid or missing but its daemon is running, identify that by `path`."""
    try:
        return load_wiring(path)
    except SprayerError:
        path_only_wiring = Wiring.model_validate({"nozzles": {"right_m": []}}, context={"path": path.absolute()})
        with suppress(device_locks.DaemonUnresponsiveError):  # it is running, and can still be disarmed
            if not is_running(path_only_wiring):
                raise
        return path_only_wiring


def is_running(wiring: Wiring) -> bool:
    connection = device_locks.connect_to_holder(wiring.get_lock_names(), RESPONSE_TIMEOUT_S)
    if connection:
        connection.close()
    return connection is not None


def send_command(wiring: Wiring, action: str, **fields: object) -> dict[str, Any]:
    """Send an OperatorCommand's `fields`, or the action "status", and return the resulting status."""
    request = {"action": action, **fields}
    if action not in ("status", "cab"):
        request["at_s"] = time.monotonic()  # the issue time; the daemon reads the same clock
    # The configuration's path first: a replugged port may now have the device name that another daemon has locked.
    lock_names = wiring.get_lock_names()[::-1]
    if action == "disarm":
        lock_names = [*(device_locks.DISARM_SOCKET_PREFIX + name for name in lock_names), *lock_names]
    connection = device_locks.connect_to_holder(lock_names, RESPONSE_TIMEOUT_S)
    if connection is None:
        raise SprayerError(f"no daemon is running for {wiring.path}; start the service, or `sprayerd run`")
    with connection:
        try:
            return send_request(connection, request)
        except (OSError, ValueError) as error:
            outcome = ""
            if isinstance(error, TimeoutError) and "at_s" in request:
                outcome = (
                    ", so the Disarm is queued until it resumes" if action == "disarm" else f", so {action} expired"
                )
            raise SprayerError(
                f"the daemon does not answer{outcome}; `sprayerd valves off` closes the valves"
            ) from error


def send_request(connection: socket.socket, request: dict[str, object]) -> dict[str, Any]:
    connection.sendall(json.dumps(request).encode() + b"\n")
    with connection.makefile("rb") as lines:
        response: dict[str, Any] = json.loads(lines.readline())
    if "error" in response:
        raise SprayerError(response["error"])
    return response
