"""Rules for commands that are delayed or reordered in transit to the core. No I/O and no clock.

In transit, `OperatorCommand.at_s` is the issue time on this computer's monotonic clock, or a lower bound of it.
"""

import math
from typing import TYPE_CHECKING

from sprayerd.core.scheduling.plan import LEASE_S
from sprayerd.errors import SprayerError

if TYPE_CHECKING:  # `valves off` imports this module, and must not load numpy
    from sprayerd.core.events import OperatorCommand

# Every client waits at least this long, so a command cannot take effect after its client has reported a timeout.
COMMAND_TTL_S = 2.0
OPENING_ACTIONS = ("arm", "start", "prime", "pulse")
NON_EXPIRING_ACTIONS = ("disarm", "draw")
# The service process and the valve drivers may have stalled too, and need time to read their own inputs.
SETTLE_FRACTION = 0.1
MAX_SETTLE_S = 0.2
SERVICE_SYNC_TIMEOUT_S = 1.0


class CommandPolicy:
    """Rejects a command that has expired, or that was issued before the last Disarm took effect."""

    def __init__(self) -> None:
        self._disarmed_s = self._armed_s = -math.inf

    def check_command(self, command: OperatorCommand, now_s: float) -> None:
        if command.action in NON_EXPIRING_ACTIONS:
            return
        if not 0 <= now_s - command.at_s < COMMAND_TTL_S:
            raise SprayerError(f"{command.action} expired before it arrived (limit {COMMAND_TTL_S:g} s): try again")
        if command.action in OPENING_ACTIONS and command.at_s <= self._disarmed_s:
            raise SprayerError(f"{command.action} was cancelled by a Disarm")

    def record_execution(self, command: OperatorCommand, now_s: float) -> None:
        if command.action == "disarm":
            self._disarmed_s = now_s
        elif command.action in ("arm", "start"):
            self._armed_s = now_s

    def is_disarmed_since(self, since_s: float) -> bool:
        """Whether a Disarm took effect after `since_s`, with no Arm after it."""
        return self._disarmed_s > max(since_s, self._armed_s)


class StallBarrier:
    """After the valve lease has lapsed, blocks its renewal until every queued Disarm has been read."""

    def __init__(self) -> None:
        self.is_blocking = False
        self.stall_start_s = -math.inf
        self.settled_s = -math.inf  # each command source must be read after this time
        self._lease_start_s = -math.inf

    def detect_stall(self, lease_start_s: float, now_s: float) -> bool:
        """Call before each renewal. Return True, and start blocking, if the previous renewal has expired."""
        previous_s, self._lease_start_s = self._lease_start_s, lease_start_s
        if now_s - previous_s <= LEASE_S:
            return False
        if not self.is_blocking:
            self.is_blocking, self.stall_start_s = True, previous_s
        settle_s = min(SETTLE_FRACTION * (now_s - previous_s), MAX_SETTLE_S) if math.isfinite(previous_s) else 0.0
        self.settled_s = max(self.settled_s, now_s + settle_s)
        return True

    def release_if_drained(self, local_drained_s: float, service_drained_s: float, now_s: float) -> None:
        """Each source has been read up to its `drained_s`. A hung service process must not stop the spray."""
        is_service_done = service_drained_s >= self.settled_s or now_s >= self.settled_s + SERVICE_SYNC_TIMEOUT_S
        if local_drained_s >= self.settled_s and is_service_done:
            self.is_blocking = False
