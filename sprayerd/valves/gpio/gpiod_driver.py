"""Valves on GPIO lines, through the kernel's character device."""

from collections.abc import Sequence

import gpiod
from gpiod.line import Bias, Direction, Value

from sprayerd.config.valves import GpiodConfig
from sprayerd.core.scheduling.plan import Edge
from sprayerd.errors import SprayerError
from sprayerd.gpio_chips import find_chip
from sprayerd.valves.direct import DirectDriver
from sprayerd.valves.driver import InputName


class GpiodDriver(DirectDriver):
    def __init__(self, config: GpiodConfig, valve_count: int) -> None:
        super().__init__(valve_count)
        self._config = config
        # The line request sets the off level, so that an active-low output never glitches.
        output = gpiod.LineSettings(Direction.OUTPUT, active_low=config.active_low, output_value=Value.INACTIVE)
        contact = gpiod.LineSettings(Direction.INPUT, bias=Bias.PULL_UP)
        try:
            self._lines = gpiod.request_lines(
                find_chip(config.chip),
                config={
                    **dict.fromkeys(config.outputs, output),
                    **dict.fromkeys(config.inputs.values(), contact),
                },
                consumer="sprayerd",
            )
        except (OSError, ValueError) as error:
            raise SprayerError(
                f"cannot claim the GPIO pins: {error}; `gpioinfo` shows the pins and their consumers, "
                "and this user must be in the gpio group"
            ) from error

    def write_outputs(self, edges: Sequence[Edge]) -> None:
        self._lines.set_values({self._config.pins[edge.valve]: Value(edge.on) for edge in edges})

    def write_alarm(self, on: bool) -> None:
        if self._config.alarm_pin is not None:
            self._lines.set_value(self._config.alarm_pin, Value(on))

    def read_contacts(self) -> dict[InputName, bool]:
        return {name: self._lines.get_value(pin) == Value.INACTIVE for name, pin in self._config.inputs.items()}

    def release_device(self) -> None:
        self._lines.release()
