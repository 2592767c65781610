"""The state machine: disarmed, armed, or priming."""

import math

from sprayerd.errors import SprayerError

MAX_PRIME_S = 60.0
MAX_TEST_PULSE_S = 1.0


class ArmingStateMachine:
    def __init__(self, has_master_switch: bool) -> None:
        self.armed = False
        self.priming: frozenset[int] = frozenset()
        self.priming_until_s = -math.inf
        self._needs_standstill = False
        self._switch_on = not has_master_switch
        # A switch left on must not arm the sprayer at power-up.
        self._was_switch_off = self._was_switch_read = False
        self.switch_left_on = False

    @property
    def switched_off(self) -> bool:
        return not self._switch_on

    def update_switch(self, on: bool) -> None:
        self._was_switch_read = True
        turned_on, self._switch_on = on and not self._switch_on, on
        if not on:
            self.disarm()
        elif self._was_switch_off:
            self.armed = True
        elif turned_on:
            self.switch_left_on = True
        self._was_switch_off = not on

    def arm(self) -> None:
        if not self._switch_on:
            raise SprayerError("the master switch is off: turn it on to arm")
        self.armed, self.switch_left_on = True, False

    def arm_with_switch(self) -> None:
        """Arm now, or as soon as the master switch is read as on."""
        self.armed, self._was_switch_off = self._switch_on, not self._switch_on
        self.switch_left_on = False

    def disarm(self) -> None:
        self.armed = self.switch_left_on = False
        self._was_switch_off &= self._was_switch_read
        self.priming = frozenset()

    def start_priming(self, nozzles: frozenset[int], duration_s: float, now_s: float, *, is_stationary: bool) -> None:
        if not is_stationary:
            raise SprayerError("priming needs a standstill, measured by the speed source")
        self._hold_open(nozzles, duration_s, MAX_PRIME_S, now_s)
        self._needs_standstill = True

    def start_test_pulse(self, nozzles: frozenset[int], duration_s: float, now_s: float) -> None:
        self._hold_open(nozzles, duration_s, MAX_TEST_PULSE_S, now_s)
        self._needs_standstill = False

    def expire_priming(self, now_s: float, *, is_stationary: bool) -> None:
        if self.priming and (now_s >= self.priming_until_s or (self._needs_standstill and not is_stationary)):
            self.priming = frozenset()

    def _hold_open(self, nozzles: frozenset[int], duration_s: float, max_duration_s: float, now_s: float) -> None:
        if not self.armed:
            raise SprayerError("the sprayer is disarmed: arm it first")
        if self.priming:
            raise SprayerError("valves are already being held open: wait, or disarm")
        if not 0 < duration_s <= max_duration_s:
            raise SprayerError(f"seconds must be more than 0 and at most {max_duration_s:g}, got {duration_s:g}")
        self.priming, self.priming_until_s = nozzles, now_s + duration_s
