"""The [valves] table: one class for each driver.

These are plain dataclasses because the valve process, which must start quickly, never imports pydantic.
"""

import os
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, ClassVar, Literal, Self

from annotated_types import Interval, MinLen

if TYPE_CHECKING:
    from sprayerd.valves.driver import InputName

LCUS_BAUD = 9600
LCUS_COMMAND_S = 4 * 10 / LCUS_BAUD
MAX_RELAYS = 32
MODBUS_TURNAROUND_S = 0.003  # a relay board's response time
BOARD_VALVE_COUNTS = {"uno": 12, "nano": 12, "mega": 32}
SENSOR_VALVE_COUNT = 2  # on an Uno or a Nano, the liquid sensors take the last valves' pins
BOARD_EDGE_ERROR_S = 0.0005
HOST_EDGE_ERROR_S = 0.00025  # the valve process's own jitter, at real-time priority
PI_CHIP_LABELS = ("pinctrl-rp1", "pinctrl-bcm")
PI_HEADER_PINS = range(28)
PI_PULLED_HIGH_PINS = range(9)

Nozzle = Annotated[int, Interval(ge=1, le=1024)]
Pin = Annotated[int, Interval(ge=0, le=1023)]
Channel = Annotated[int, Interval(ge=1, le=MAX_RELAYS)]


def _find_duplicates(numbers: Iterable[int]) -> list[int]:
    return [number for number, count in Counter(numbers).items() if count > 1]


def _map_inputs(master_switch: int | None, pressure_ok: int | None, boom_raised: int | None) -> dict[InputName, int]:
    channels: dict[InputName, int | None] = {
        "master_switch": master_switch,
        "pressure_ok": pressure_ok,
        "boom_raised": boom_raised,
    }
    return {name: channel for name, channel in channels.items() if channel is not None}


@dataclass(frozen=True, kw_only=True)
class ValvesConfig:
    """The base of every driver's configuration model."""

    backend: ClassVar[str]
    __pydantic_config__: ClassVar[dict[str, str]] = {"extra": "forbid"}
    meters_dose: ClassVar[bool] = False  # whether its edge timing is accurate enough for PWM

    driver: str
    nozzles: Annotated[tuple[Nozzle, ...], MinLen(1)] | None = None  # in channel order; None is all

    def __post_init__(self) -> None:
        if duplicates := _find_duplicates(self.nozzles or ()):
            raise ValueError(f"nozzles lists nozzle {duplicates[0]} twice; assign one channel to each nozzle")

    @property
    def inputs(self) -> dict[InputName, int]:
        """The pin, channel or bit of each wired input."""
        return {}

    @property
    def has_master_switch(self) -> bool:
        return "master_switch" in self.inputs

    @property
    def has_liquid_sensors(self) -> bool:
        return False

    def resolve_paths(self, directory: Path) -> Self:
        """Return a copy with its paths resolved against `directory`."""
        return self

    def get_lock_names(self) -> list[str]:
        """Return stable lock names for the hardware that the driver uses."""
        return []

    def list_errors(self, valve_count: int) -> list[str]:
        return []

    def get_max_edge_error_s(self, valve_count: int) -> float:
        return HOST_EDGE_ERROR_S


@dataclass(frozen=True, kw_only=True)
class VirtualConfig(ValvesConfig):
    backend: ClassVar[str] = "sprayerd.valves.virtual:VirtualDriver"
    meters_dose: ClassVar[bool] = True

    driver: Literal["virtual"] = "virtual"
    trace: str | None = None  # a file or named pipe that receives one line per edge

    def resolve_paths(self, directory: Path) -> Self:
        return replace(self, trace=str(directory / self.trace)) if self.trace else self


@dataclass(frozen=True, kw_only=True)
class _GpioConfig(ValvesConfig):
    pins: Annotated[tuple[Pin, ...], MinLen(1)]
    active_low: bool  # no default: the wrong polarity opens every valve
    alarm_pin: Pin | None = None
    master_switch_pin: Pin | None = None
    pressure_ok_pin: Pin | None = None
    boom_raised_pin: Pin | None = None

    @property
    def inputs(self) -> dict[InputName, int]:
        return _map_inputs(self.master_switch_pin, self.pressure_ok_pin, self.boom_raised_pin)

    @property
    def outputs(self) -> tuple[int, ...]:
        return self.pins if self.alarm_pin is None else (*self.pins, self.alarm_pin)

    @property
    def non_pi_chip(self) -> str | None:
        """The chip's label, unless it is a Raspberry Pi's header."""
        return None

    def get_lock_names(self) -> list[str]:
        pins = sorted({*self.outputs, *self.inputs.values()})
        return [f"{self.non_pi_chip or 'GPIO'} pin {pin}" for pin in pins]

    def list_errors(self, valve_count: int) -> list[str]:
        used_pins = [*self.outputs, *self.inputs.values()]
        errors = [
            f"pin {pin} is used twice; assign a distinct pin to each valve and input"
            for pin in _find_duplicates(used_pins)
        ]
        if len(self.pins) != valve_count:
            errors.append(f"pins lists {len(self.pins)} pins for {valve_count} nozzles; give one for each nozzle")
        if self.non_pi_chip is None:
            errors += [
                f"pin {pin} is not on a Raspberry Pi's header; give GPIO numbers (0 to 27), not physical pin numbers"
                for pin in used_pins
                if pin not in PI_HEADER_PINS
            ]
            errors += [
                f"pin {pin} is high while a Raspberry Pi powers up, which opens its valve; use GPIO 9 to 27"
                for pin in self.pins
                if pin in PI_PULLED_HIGH_PINS and not self.active_low
            ]
        return errors


@dataclass(frozen=True, kw_only=True)
class GpiodConfig(_GpioConfig):
    backend: ClassVar[str] = "sprayerd.valves.gpio.gpiod_driver:GpiodDriver"
    required_library: ClassVar[str] = "gpiod 2.0.2 or later"

    driver: Literal["gpiod"] = "gpiod"
    chip: str | None = None  # a label, as `gpiodetect` shows it; None is a Raspberry Pi's header

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.chip and self.chip.startswith(("/", "gpiochip")):
            raise ValueError("chip numbers change between kernels; give the label that `gpiodetect` shows in brackets")

    @property
    def non_pi_chip(self) -> str | None:
        return None if self.chip is None or self.chip.startswith(PI_CHIP_LABELS) else self.chip


@dataclass(frozen=True, kw_only=True)
class RpiGpioConfig(_GpioConfig):
    backend: ClassVar[str] = "sprayerd.valves.gpio.rpi_driver:RpiGpioDriver"
    required_library: ClassVar[str] = "RPi.GPIO (rpi-lgpio on a Pi 5, Jetson.GPIO on a Jetson)"

    driver: Literal["rpi-gpio"] = "rpi-gpio"


@dataclass(frozen=True, kw_only=True)
class _SerialConfig(ValvesConfig):
    port: Annotated[str, MinLen(1)]

    def resolve_paths(self, directory: Path) -> Self:
        return replace(self, port=str(directory / self.port))

    def get_lock_names(self) -> list[str]:
        return sorted({self.port, os.path.realpath(self.port)})


@dataclass(frozen=True, kw_only=True)
class _RelayConfig(_SerialConfig):
    alarm_channel: Channel | None = None

    def list_errors(self, valve_count: int) -> list[str]:
        if valve_count > MAX_RELAYS:
            return [f"one relay board serves {MAX_RELAYS} nozzles, not {valve_count}; add another [[valves]] table"]
        if self.alarm_channel is not None and self.alarm_channel <= valve_count:
            return [f"alarm_channel {self.alarm_channel} is a valve's relay; use one above {valve_count}"]
        return []


@dataclass(frozen=True, kw_only=True)
class LcusConfig(_RelayConfig):
    backend: ClassVar[str] = "sprayerd.valves.lcus:LcusDriver"

    driver: Literal["lcus"] = "lcus"

    def get_max_edge_error_s(self, valve_count: int) -> float:
        # An off command can queue behind an off and an on for each other relay.
        return HOST_EDGE_ERROR_S + (2 * (valve_count + (self.alarm_channel is not None)) - 1) * LCUS_COMMAND_S


@dataclass(frozen=True, kw_only=True)
class ModbusConfig(_RelayConfig):
    backend: ClassVar[str] = "sprayerd.valves.modbus:ModbusDriver"

    driver: Literal["modbus"] = "modbus"
    baud: Literal[9600, 19200, 38400, 57600, 115200] = 9600
    parity: Literal["none", "even", "odd"] = "none"
    address: Annotated[int, Interval(ge=1, le=255)] = 1
    master_switch_input: Channel | None = None
    pressure_ok_input: Channel | None = None
    boom_raised_input: Channel | None = None

    @property
    def inputs(self) -> dict[InputName, int]:
        return _map_inputs(self.master_switch_input, self.pressure_ok_input, self.boom_raised_input)

    def compute_transmission_s(self, character_count: float) -> float:
        return character_count * (10 if self.parity == "none" else 11) / self.baud

    def compute_request_s(self, valve_count: int) -> float:
        """Return the time from the start of a write to relay actuation: the frame and its closing silent interval."""
        return self.compute_transmission_s(9 + (max(valve_count, self.alarm_channel or 0) + 7) // 8 + 3.5)

    def compute_exchange_s(self, valve_count: int) -> float:
        """Return the time between the starts of consecutive writes."""
        polling_s = 2 * max(self.compute_transmission_s(4), 0.001)  # pymodbus polls for the reply every 4 characters
        return self.compute_request_s(valve_count) + MODBUS_TURNAROUND_S + self.compute_transmission_s(8) + polling_s

    def list_errors(self, valve_count: int) -> list[str]:
        errors = [
            f"input {channel} is used twice; give each switch its own"
            for channel in _find_duplicates(self.inputs.values())
        ]
        return super().list_errors(valve_count) + errors

    def get_max_edge_error_s(self, valve_count: int) -> float:
        return HOST_EDGE_ERROR_S + self.compute_exchange_s(valve_count) * (2 if self.inputs else 1)


@dataclass(frozen=True, kw_only=True)
class BoardConfig(_SerialConfig):
    backend: ClassVar[str] = "sprayerd.valves.board:BoardDriver"
    meters_dose: ClassVar[bool] = True

    driver: Literal["board"] = "board"
    board: Literal["uno", "nano", "mega"]
    active_low: bool  # no default: the wrong polarity opens every valve
    # Each input has a fixed pin; these flags select the wired ones.
    master_switch: bool = False
    pressure_ok: bool = False
    boom_raised: bool = False
    wheel_encoder: bool = False
    flow_pulses_per_l: Annotated[float, Interval(ge=1, le=100_000)] | None = None
    pressure_sensor_bar: Annotated[float, Interval(ge=0.5, le=100)] | None = None  # its full scale
    working_bar: Annotated[float, Interval(ge=0.1, le=100)] | None = None  # at which nozzles.flow_lpm holds

    def __post_init__(self) -> None:
        super().__post_init__()
        if (self.pressure_sensor_bar is None) != (self.working_bar is None):
            raise ValueError("a pressure sensor needs both pressure_sensor_bar, its full scale, and working_bar")
        if self.pressure_sensor_bar and self.working_bar and self.working_bar >= self.pressure_sensor_bar:
            raise ValueError(f"working_bar must be below pressure_sensor_bar, got {self.working_bar:g}")

    @property
    def has_liquid_sensors(self) -> bool:
        return bool(self.flow_pulses_per_l or self.pressure_sensor_bar)

    @property
    def inputs(self) -> dict[InputName, int]:
        return _map_inputs(
            0 if self.master_switch else None, 1 if self.pressure_ok else None, 2 if self.boom_raised else None
        )

    def list_errors(self, valve_count: int) -> list[str]:
        shares_pins = self.has_liquid_sensors and self.board != "mega"
        max_count = BOARD_VALVE_COUNTS[self.board] - SENSOR_VALVE_COUNT * shares_pins
        if valve_count <= max_count:
            return []
        return [
            f'board = "{self.board}" drives {max_count} valves{" with sensors" * shares_pins}, not {valve_count}; '
            "use a larger board, or add another [[valves]] table"
        ]

    def get_max_edge_error_s(self, valve_count: int) -> float:
        return BOARD_EDGE_ERROR_S
