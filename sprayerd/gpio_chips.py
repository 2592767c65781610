"""Finds a GPIO chip by its label, for valves and for wheel pulses."""

import gpiod

from sprayerd.config.valves import PI_CHIP_LABELS
from sprayerd.errors import SprayerError

MAX_CHIPS = 32


def find_chip(label: str | None, table: str = "valves") -> str:
    paths = {}
    for path in filter(gpiod.is_gpiochip_device, (f"/dev/gpiochip{number}" for number in range(MAX_CHIPS))):
        with gpiod.Chip(path) as chip:
            paths[chip.get_info().label] = path
    for chip_label, path in paths.items():
        if chip_label == label or (label is None and chip_label.startswith(PI_CHIP_LABELS)):
            return path
    if not paths and table != "valves":
        raise SprayerError("this computer has no GPIO chip; the valve board can count pulses instead")
    if not paths:
        raise SprayerError('this computer has no GPIO chip; choose another valves.driver ("virtual" needs no hardware)')
    requested = f'chip "{label}"' if label else "Raspberry Pi header"
    raise SprayerError(f"this computer has no {requested}; set {table}.chip to one of: {', '.join(paths)}")
