"""The [speed] tables: one class for each source."""

import re
from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal, NamedTuple

from pydantic import BeforeValidator, Field, model_validator

from sprayerd.config.registry import Registry
from sprayerd.config.table import LocalPath, Table
from sprayerd.config.valves import BoardConfig, Pin, ValvesConfig

LOOPBACK = "127.0.0.1"
MAX_SECTIONS = 64


class Address(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def _parse_address(value: object) -> Address:
    if isinstance(value, tuple):
        return Address(*value)
    match = re.fullmatch(r"(?:([\w.-]{1,253}):|\[([\w:.%]{2,60})\]:)?(\d{1,5})", str(value).strip(), re.ASCII)
    if not match or not 0 < int(match[3]) < 65536:
        raise ValueError(f'{value!r:.40} is not an address; give a port on this computer, or "host:port"')
    return Address(match[1] or match[2] or LOOPBACK, int(match[3]))


Endpoint = Annotated[Address, BeforeValidator(_parse_address)]
NoiseMps = Annotated[float, Field(ge=0, le=1)]


class SpeedConfig(Table):
    """The base of every speed source's configuration model."""

    backend: ClassVar[str]
    source: str


class FixedConfig(SpeedConfig):
    backend = "sprayerd.speed.fixed:FixedSpeed"
    source: Literal["fixed"]
    kmh: float = Field(ge=0, le=70)


class MeasuredConfig(SpeedConfig):
    """The keys of every source but `fixed`."""

    scale: float = Field(1, ge=0.5, le=2)  # true speed over reported speed
    lag_ms: float = Field(0, ge=-200, le=2000)
    noise_mps: NoiseMps = 0.02
    timeout_s: float | None = Field(None, ge=0.05, le=5)  # None: derived from the source's sample rate


class RecordableConfig(MeasuredConfig):
    path: LocalPath | None = None
    start_s: float = Field(0, ge=-86400, le=86400)  # the file's start time on the video's clock


class LogConfig(MeasuredConfig):
    backend = "sprayerd.speed.log:SpeedLog"
    source: Literal["log"]
    path: LocalPath
    noise_mps: NoiseMps = 0


class NmeaConfig(RecordableConfig):
    backend = "sprayerd.speed.nmea.receiver:NmeaReceiver"
    source: Literal["nmea"]
    port: LocalPath | None = None
    baud: int = Field(9600, ge=1200, le=3000000)
    tcp: Endpoint | None = None
    udp: Endpoint | None = None
    gpsd: Endpoint | None = None
    noise_mps: NoiseMps = 0.03
    heading_offset_deg: float = Field(0, ge=-360, le=360)
    detect_reverse: bool = True

    @model_validator(mode="after")
    def _check_single_transport(self) -> NmeaConfig:
        if sum(transport is not None for transport in (self.port, self.tcp, self.udp, self.gpsd, self.path)) != 1:
            raise ValueError("give exactly one of port, tcp, udp, gpsd and path")
        return self


class CanConfig(RecordableConfig):
    backend = "sprayerd.speed.can_bus:CanSpeed"
    source: Literal["isobus", "j1939"]
    interface: str = "socketcan"
    channel: str | int = "can0"
    bitrate: int = Field(250000, ge=10000, le=1000000)
    message: Literal["auto", "selected", "ground", "wheel"] = "auto"
    sender: int | None = Field(None, ge=0, le=253)

    @model_validator(mode="after")
    def _check_message(self) -> CanConfig:
        if self.source == "j1939" and self.message not in ("auto", "wheel"):
            raise ValueError(f'J1939 has no {self.message} speed; omit message, or use source = "isobus"')
        return self


class AgOpenGpsConfig(MeasuredConfig):
    backend = "sprayerd.speed.agopengps:AgOpenGpsSource"
    source: Literal["agopengps"]
    udp: Endpoint = Address(LOOPBACK, 8888)
    # Nozzle count of each section, from the left. No default: a wrong value sprays where a section is off.
    sections: Annotated[list[Annotated[int, Field(ge=1, le=1024)]], Field(max_length=MAX_SECTIONS)]
    noise_mps: NoiseMps = 0.03


class WheelConfig(MeasuredConfig):
    backend = "sprayerd.speed.factory:open_wheel"
    source: Literal["wheel", "radar"]
    pulses_per_m: float = Field(ge=1, le=10000)
    pin: Pin | None = None  # None: the valve board counts them
    quadrature_pin: Pin | None = None
    reverse_pin: Pin | None = None
    chip: str | None = None

    @property
    def pins(self) -> list[int]:
        return [pin for pin in (self.pin, self.quadrature_pin, self.reverse_pin) if pin is not None]

    @model_validator(mode="after")
    def _check_pins(self) -> WheelConfig:
        if self.pin is None and (self.pins or self.chip):
            raise ValueError("pin is missing; quadrature_pin, reverse_pin and chip are for pulses on GPIO")
        if len(self.pins) > 2:
            raise ValueError("give quadrature_pin or reverse_pin, not both")
        if len(set(self.pins)) < len(self.pins):
            raise ValueError(f"pin {self.pin} is used twice; assign a distinct pin to each signal")
        return self


class VisionConfig(MeasuredConfig):
    backend = "sprayerd.speed.vision:VisionSpeed"
    source: Literal["vision"]
    camera: int = Field(1, ge=1)
    noise_mps: NoiseMps = 0.005
    timeout_s: float | None = Field(0.3, ge=0.05, le=5)


SPEED_SOURCES = Registry("sprayerd.speed_sources", SpeedConfig, "source")


def list_speed_errors(
    speeds: Sequence[SpeedConfig], camera_count: int, nozzle_count: int, valves: Sequence[ValvesConfig]
) -> list[str]:
    """Return the inconsistencies between the [speed] tables and the rest of the file."""
    errors = []
    encoder_board_count = sum(isinstance(driver, BoardConfig) and driver.wheel_encoder for driver in valves)
    lock_names = {lock_name for driver in valves for lock_name in driver.get_lock_names()}
    for speed in speeds:
        if isinstance(speed, VisionConfig) and speed.camera > camera_count:
            errors.append(f"speed.camera: there is no camera {speed.camera}; the file has {camera_count}")
        if isinstance(speed, AgOpenGpsConfig) and speed.sections and sum(speed.sections) != nozzle_count:
            errors.append(
                f"speed.sections: the counts sum to {sum(speed.sections)} nozzles, "
                f"and nozzles.right_m lists {nozzle_count}"
            )
        if isinstance(speed, WheelConfig):
            if speed.pin is None and encoder_board_count != 1:
                errors.append("speed.pin: missing; give it, or set wheel_encoder = true on exactly one valve board")
            errors += [
                f"speed: pin {pin} is also in [valves]; assign a distinct pin to each signal"
                for pin in speed.pins
                if f"{speed.chip or 'GPIO'} pin {pin}" in lock_names
            ]
    if sum(isinstance(speed, AgOpenGpsConfig) and bool(speed.sections) for speed in speeds) > 1:
        errors.append("speed.sections: more than one [speed] table has sections; set sections = [] in one")
    return errors
