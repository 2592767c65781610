"""gpiod on a Pi 5 whose header is chip 4. The settings' classes are the installed library's own."""

import sys
from contextlib import AbstractContextManager
from importlib.machinery import PathFinder
from pathlib import Path
from types import SimpleNamespace

import header_pins

_other_paths = [directory for directory in sys.path if Path(directory) != Path(__file__).parents[1]]
__path__ = PathFinder.find_spec("gpiod", _other_paths).submodule_search_locations

from gpiod.line import Bias, Direction, Value  # noqa: E402
from gpiod.line_settings import LineSettings  # noqa: E402, F401

LABELS = {"/dev/gpiochip0": "gpio-brcmstb@107d508500", "/dev/gpiochip4": "pinctrl-rp1"}


def is_gpiochip_device(path):
    return path in LABELS


class Chip(AbstractContextManager):
    def __init__(self, path):
        self._label = LABELS[path]

    def get_info(self):
        return SimpleNamespace(label=self._label)

    def __exit__(self, *_):
        pass


class LineRequest:
    def __init__(self, settings):
        self._settings = settings
        self._outputs = [pin for pin, line in settings.items() if line.direction == Direction.OUTPUT]
        self.set_values({pin: settings[pin].output_value for pin in self._outputs})

    def set_values(self, values):
        for pin, value in values.items():
            self.set_value(pin, value)

    def set_value(self, pin, value):
        assert pin in self._outputs
        header_pins.set_level(pin, value.value ^ self._settings[pin].active_low)

    def get_value(self, pin):
        line = self._settings[pin]
        return Value(header_pins.is_high(pin, line.bias == Bias.PULL_UP) != line.active_low)

    def release(self):
        for pin in self._outputs:
            header_pins.set_level(pin, "z")


def request_lines(path, config, consumer=None):
    if LABELS[path] != "pinctrl-rp1":
        raise OSError(16, "Device or resource busy")
    return LineRequest(config)
