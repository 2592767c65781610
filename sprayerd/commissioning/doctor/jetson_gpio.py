"""Checks of a Jetson's GPIO header: line offsets, the pinmux and pull-ups."""

import mmap
import os
from collections.abc import Iterator
from typing import NamedTuple

from sprayerd.commissioning.doctor.diagnostic_result import DiagnosticResult
from sprayerd.commissioning.doctor.host import Host
from sprayerd.config.root import Config
from sprayerd.config.speed import WheelConfig
from sprayerd.config.valves import GpiodConfig, RpiGpioConfig

CHIP_LABEL = "tegra234-gpio"
ORIN_NANO_COMPATIBLE = "p3768-0000+p3767"  # an Orin Nano or NX module on the developer kit's carrier
PULL_MASK, PULL_UP, TRISTATE, INPUT_ENABLED = 0b1100, 0b1000, 1 << 4, 1 << 6  # bits of a pad's control register
BOARD_ALTERNATIVE = 'The valve board (driver = "board") needs none of this.'


class Pad(NamedTuple):
    line: int
    register_address: int


# By BCM number, from NVIDIA's Jetson.GPIO 2.1.13.
PADS = {
    4: Pad(144, 0x2448030), 5: Pad(105, 0x2430068), 6: Pad(106, 0x2430070), 7: Pad(137, 0x243D038),
    8: Pad(136, 0x243D008), 9: Pad(134, 0x243D018), 10: Pad(135, 0x243D040), 11: Pad(133, 0x243D028),
    12: Pad(41, 0x2434080), 13: Pad(43, 0x2434040), 16: Pad(113, 0x2430090), 17: Pad(112, 0x2430098),
    18: Pad(50, 0x2434088), 19: Pad(53, 0x24340A0), 20: Pad(52, 0x2434098), 21: Pad(51, 0x2434090),
    22: Pad(85, 0x2440020), 23: Pad(126, 0x243D020), 24: Pad(125, 0x243D010), 25: Pad(123, 0x243D000),
    26: Pad(124, 0x243D048), 27: Pad(122, 0x243D030),
}  # fmt: skip
PADS_BY_LINE = {pad.line: pad for pad in PADS.values()}


class _PinUse(NamedTuple):
    number: int
    is_output: bool
    is_bcm: bool  # else a line offset


def _list_pin_uses(config: Config) -> Iterator[_PinUse]:
    """Omit lines of another chip, such as an I2C expander."""
    for valves in config.valves:
        if isinstance(valves, RpiGpioConfig) or (isinstance(valves, GpiodConfig) and _is_soc_chip(valves.chip)):
            for pin in (*valves.outputs, *valves.inputs.values()):
                yield _PinUse(pin, pin in valves.outputs, isinstance(valves, RpiGpioConfig))
    for speed in config.speed:
        if isinstance(speed, WheelConfig) and _is_soc_chip(speed.chip):
            yield from (_PinUse(pin, is_output=False, is_bcm=False) for pin in speed.pins)


def _is_soc_chip(label: str | None) -> bool:
    return label is None or label.startswith("tegra")


def _read_register(host: Host, address: int) -> int:
    page_address, offset = address - address % mmap.PAGESIZE, address % mmap.PAGESIZE
    descriptor = os.open(host.root / "dev/mem", os.O_RDONLY | os.O_SYNC)
    try:
        with (
            mmap.mmap(descriptor, mmap.PAGESIZE, prot=mmap.PROT_READ, offset=page_address) as page,
            memoryview(page).cast("I") as words,  # a register must be read as one 32-bit word
        ):
            return words[offset // 4]
    finally:
        os.close(descriptor)


def check_jetson_gpio(host: Host, config: Config) -> Iterator[DiagnosticResult]:
    if not (uses := list(_list_pin_uses(config))) or not host.get_l4t_release():
        return
    if inputs := [str(use.number) for use in uses if not use.is_output]:
        text = f"a Jetson ignores the pull-up on pin {', '.join(inputs)}, so an open switch can read as closed"
        yield DiagnosticResult("warning", "GPIO", text, f"Fit a pull-up resistor to 3.3 V. {BOARD_ALTERNATIVE}")
    if ORIN_NANO_COMPATIBLE not in host.read_text("proc/device-tree/compatible"):
        text = "this Jetson's pins were not checked: an output does nothing until its pinmux is set"
        yield DiagnosticResult("warning", "GPIO", text, f"Test each with `sprayerd prime`. {BOARD_ALTERNATIVE}")
        return
    has_memory_access = True
    for use in uses:
        if not (pad := (PADS if use.is_bcm else PADS_BY_LINE).get(use.number)):
            fix = f"Use one of {', '.join(map(str, sorted(PADS if use.is_bcm else PADS_BY_LINE)))}."
            if not use.is_bcm and use.number in PADS:
                fix = f'gpiod takes line offsets: BCM {use.number} is {PADS[use.number].line} on "{CHIP_LABEL}".'
            yield DiagnosticResult("problem", "GPIO", f"pin {use.number} is not on the header", fix)
        elif has_memory_access:
            try:
                yield _check_pinmux(use, pad, _read_register(host, pad.register_address))
            except OSError:
                has_memory_access = False
                yield DiagnosticResult("warning", "GPIO", "only root can check the pinmux", "`sudo sprayerd doctor`")


def _check_pinmux(use: _PinUse, pad: Pad, value: int) -> DiagnosticResult:
    direction = "output" if use.is_output else "input"
    if (not value & TRISTATE) if use.is_output else value & INPUT_ENABLED:
        return DiagnosticResult("ok", "GPIO", f"the pinmux allows pin {use.number} as an {direction}")
    required_value = value & ~(TRISTATE | INPUT_ENABLED)
    if not use.is_output:
        required_value = value & ~PULL_MASK | PULL_UP | TRISTATE | INPUT_ENABLED
    fix = (
        f"`sudo busybox devmem 0x{pad.register_address:X} w 0x{required_value:X}` sets it until the next boot; "
        f"a device-tree overlay keeps it. {BOARD_ALTERNATIVE}"
    )
    return DiagnosticResult("problem", "GPIO", f"the pinmux disables pin {use.number} as an {direction}", fix)
