"""Valves on GPIO lines, through RPi.GPIO or a library with the same API."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

from RPi import GPIO

from sprayerd.config.valves import RpiGpioConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.errors import SprayerError
from sprayerd.valves.direct import DirectDriver
from sprayerd.valves.driver import InputName


@contextmanager
def _convert_to_os_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # each of the three libraries has its own exception classes
        raise OSError(error) from error


class RpiGpioDriver(DirectDriver):
    def __init__(self, config: RpiGpioConfig, valve_count: int) -> None:
        super().__init__(valve_count)
        self._config = config
        try:
            with _convert_to_os_error():
                GPIO.setwarnings(False)  # after an emergency shutoff the pins are already outputs
                GPIO.setmode(GPIO.BCM)
                for pin in config.outputs:
                    GPIO.setup(pin, GPIO.OUT, initial=self._get_level(False))
                for pin in config.inputs.values():
                    GPIO.setup(pin, GPIO.IN, pull_up_down=GPIO.PUD_UP)
        except OSError as error:
            raise SprayerError(f'RPi.GPIO cannot claim the pins: {error}; on a Pi 5, use driver = "gpiod"') from error

    def _get_level(self, on: bool) -> int:
        return int(on != self._config.active_low)

    def write_outputs(self, edges: Sequence[Edge]) -> None:
        with _convert_to_os_error():
            for edge in edges:
                GPIO.output(self._config.pins[edge.valve], self._get_level(edge.on))

    def write_alarm(self, on: bool) -> None:
        if self._config.alarm_pin is not None:
            with _convert_to_os_error():
                GPIO.output(self._config.alarm_pin, self._get_level(on))

    def read_contacts(self) -> dict[InputName, bool]:
        with _convert_to_os_error():
            return {name: not GPIO.input(pin) for name, pin in self._config.inputs.items()}

    def release_device(self) -> None:
        # rpi-lgpio releases its lines only on cleanup, and the next valve process requires them.
        with suppress(OSError), _convert_to_os_error():
            GPIO.cleanup([*self._config.outputs, *self._config.inputs.values()])
