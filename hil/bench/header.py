"""A Raspberry Pi's header, for the libraries in fakes/. As on a real Pi, a pin keeps its level after a kill."""

import fcntl
from pathlib import Path

from hil.bench.pipes import PipedDevice
from hil.bench.relays import SWITCHES

FAKES_DIRECTORY = Path(__file__).with_name("fakes")
FIRST_VALVE_PIN, ALARM_PIN, SWITCH_PINS = 9, 27, (4, 5, 6)


class FakeGpioHeader(PipedDevice):
    def __init__(self, directory, valve_count, driver, active_low=False, switches=False):
        super().__init__(directory / "levels", valve_count)
        self._directory = directory
        # Daemons refuse to share pin numbers, so parallel benches are serialized.
        self._lock_file = Path(__file__).open()  # noqa: SIM115
        fcntl.flock(self._lock_file, fcntl.LOCK_EX)
        pins = list(range(FIRST_VALVE_PIN, FIRST_VALVE_PIN + valve_count))
        self.table = {"driver": driver, "pins": pins, "alarm_pin": ALARM_PIN, "active_low": active_low}
        if switches:
            self.table |= {f"{name}_pin": pin for name, pin in zip(SWITCHES, SWITCH_PINS, strict=True)}
        self.environment = {"PYTHONPATH": str(FAKES_DIRECTORY), "BENCH_HEADER": str(directory)}
        self._on_level = "0" if active_low else "1"

    def _parse_line(self, line):
        at_s, pin, level = line.split()
        if int(pin) == ALARM_PIN:
            self.alarm = level == self._on_level
        else:
            self._record_change(float(at_s), int(pin) - FIRST_VALVE_PIN, level == self._on_level)

    def set_contacts(self, mask):
        for bit, pin in enumerate(SWITCH_PINS):
            flag_path = self._directory / f"grounded-{pin}"
            flag_path.touch() if mask >> bit & 1 else flag_path.unlink(missing_ok=True)

    def close(self):
        super().close()
        self._lock_file.close()
