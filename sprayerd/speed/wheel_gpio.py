"""Pulses from a wheel encoder or a radar on a GPIO pin. The kernel counts and timestamps them."""

import time
from collections.abc import Iterator

import gpiod
from gpiod.edge_event import EdgeEvent
from gpiod.line import Bias, Direction, Edge, Value

from sprayerd.config.speed import WheelConfig
from sprayerd.core.events import SpeedSample
from sprayerd.errors import SprayerError
from sprayerd.gpio_chips import find_chip
from sprayerd.speed.pulse_meter import PulseMeter

READ_INTERVAL_S = 0.01
EDGE_BUFFER_SIZE = 1024  # the kernel's limit


class GpioWheel:
    is_recorded = False

    def __init__(self, config: WheelConfig, priority: int) -> None:
        self._config, self._meter = config, PulseMeter(config, priority)

    def generate_readings(self, start_s: float) -> Iterator[SpeedSample | None]:
        config = self._config
        edges = dict.fromkeys(config.pins, Edge.RISING if config.quadrature_pin is None else Edge.BOTH)
        if config.reverse_pin is not None:
            edges[config.reverse_pin] = Edge.NONE
        try:
            with gpiod.request_lines(
                find_chip(config.chip, "speed"),
                config={pin: gpiod.LineSettings(Direction.INPUT, edge, Bias.PULL_UP) for pin, edge in edges.items()},
                consumer="sprayerd",
                event_buffer_size=EDGE_BUFFER_SIZE,
            ) as lines:
                yield from self._count_pulses(lines)
        except (OSError, ValueError) as error:
            raise SprayerError(f"cannot read GPIO pin {config.pin}: {error}; `gpioinfo` shows its consumer") from error

    def _count_pulses(self, lines: gpiod.LineRequest) -> Iterator[SpeedSample | None]:
        quadrature_pin, reverse_pin = self._config.quadrature_pin, self._config.reverse_pin
        is_quadrature_high = quadrature_pin is not None and lines.get_value(quadrature_pin) == Value.ACTIVE
        count = last_seqno = 0
        while True:
            time.sleep(READ_INTERVAL_S)
            at_s = time.monotonic()
            sign = -1 if reverse_pin is not None and lines.get_value(reverse_pin) == Value.INACTIVE else 1
            for event in lines.read_edge_events(EDGE_BUFFER_SIZE) if lines.wait_edge_events(0) else ():
                is_rising = event.event_type == EdgeEvent.Type.RISING_EDGE
                if event.line_offset == quadrature_pin:
                    is_quadrature_high = is_rising
                elif quadrature_pin is None:  # line_seqno includes edges that overflowed the kernel's buffer
                    count, last_seqno = count + sign * (event.line_seqno - last_seqno), event.line_seqno
                    at_s = event.timestamp_ns / 1e9
                elif not is_quadrature_high:  # count one edge in both directions, so that vibration cancels
                    count, at_s = count + (1 if is_rising else -1), event.timestamp_ns / 1e9
            yield self._meter.add_count(count, at_s, time.monotonic())
