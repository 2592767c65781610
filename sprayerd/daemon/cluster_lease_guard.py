"""Enforces a wide-boom section's lease. It runs in the main process, so that it outlives the service process."""

import math
import time

from sprayerd.core.controller import Controller
from sprayerd.core.events import Event, FaultChange, OperatorCommand
from sprayerd.core.faults import Fault
from sprayerd.errors import SprayerError
from sprayerd.ipc.service_messages import Lease

NO_LEASE = Lease(-math.inf)


class ClusterLeaseGuard:
    def __init__(self, has_master_switch: bool) -> None:
        self._has_master_switch = has_master_switch
        self._lease = NO_LEASE
        # Each counter has one writer thread. An expiry is counted even if a renewal follows before the next tick.
        self._expiry_count = self._polled_expiry_count = 0
        self._is_acknowledged = False

    def renew_lease(self, lease: Lease) -> None:
        self._lease = lease
        self._expiry_count += lease.until_s < time.monotonic()

    def acknowledge_lapse(self) -> None:
        """Record an operator's disarm, which clears BOOM_LAPSED."""
        self._is_acknowledged = True

    def check_arming(self) -> None:
        lease = self._lease
        if lease.switched_off:
            raise SprayerError(f"the master switch of section {lease.switched_off} is off: turn it on to arm")
        if lease.until_s < time.monotonic() and not self._has_master_switch:
            raise SprayerError("this section has no link to the boom's broker, so it cannot be armed")

    def poll(self, now_s: float, controller: Controller) -> list[Event]:
        expiry_count, polled_expiry_count = self._expiry_count, self._polled_expiry_count
        self._polled_expiry_count = expiry_count
        is_armed = controller.arming.armed
        if (
            is_armed
            and (now_s > self._lease.until_s or expiry_count != polled_expiry_count)
            and not self._has_master_switch
        ):
            self._is_acknowledged = False
            return [OperatorCommand(now_s, "disarm"), FaultChange(now_s, Fault.BOOM_LAPSED, True)]
        should_clear_fault = controller.faults.is_active(Fault.BOOM_LAPSED) and (is_armed or self._is_acknowledged)
        return [FaultChange(now_s, Fault.BOOM_LAPSED, False)] if should_clear_fault else []
