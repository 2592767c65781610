"""Converts pulse counts to speed samples."""

import math

from sprayerd.config.speed import WheelConfig
from sprayerd.core.events import SpeedSample
from sprayerd.speed.source import Sampler

INTERVAL_S = 0.04  # between samples, at higher pulse rates
MIN_SPEED_MPS = 0.1
MAX_PULSE_TIMEOUT_S = 2.0
# At constant deceleration, no pulse within two intervals implies a stop. The excess allows for uneven magnet spacing.
STOP_TIMEOUT_FACTOR = 2.2
MIN_PULSE_TIMEOUT_S = 0.15
COUNTER_TIMEOUT_S = 0.3  # after this interval without a count, pulses may have been missed


class PulseMeter:
    """Divides a pulse count by the time between its first and last pulse, which avoids quantization error."""

    def __init__(self, config: WheelConfig, priority: int) -> None:
        self._pulse_m = 1 / config.pulses_per_m
        self._is_signed = config.quadrature_pin is not None or config.reverse_pin is not None
        self._sampler = Sampler(config, priority, "pulses", INTERVAL_S)
        self._pulse_timeout_s = min(
            max(self._pulse_m / MIN_SPEED_MPS + INTERVAL_S, MIN_PULSE_TIMEOUT_S), MAX_PULSE_TIMEOUT_S
        )
        self._pulse_count: int | None = None
        self._last_pulse = self._reference_pulse = (
            0,
            -math.inf,
        )  # count and time: of the newest pulse, and of the last one used
        self._speed_mps = 0.0
        self._last_received_s = self._sampled_s = self._standstill_from_s = -math.inf

    def add_count(self, count: int, at_s: float, now_s: float) -> SpeedSample | None:
        """`at_s` is the time of the last pulse or, if `count` is unchanged, of the read."""
        if now_s - self._last_received_s > COUNTER_TIMEOUT_S:
            self._pulse_count, self._reference_pulse, self._speed_mps = count, (count, -math.inf), 0.0
            self._last_pulse, self._standstill_from_s = self._reference_pulse, now_s + self._pulse_timeout_s
        self._last_received_s = now_s
        if count != self._pulse_count:
            self._pulse_count, self._last_pulse = count, (count, at_s)
            if (
                at_s - self._reference_pulse[1] > self._pulse_timeout_s
            ):  # the first pulse after a stop is only a reference
                self._reference_pulse, self._standstill_from_s = self._last_pulse, now_s + self._pulse_timeout_s
        if now_s - self._sampled_s < INTERVAL_S:
            return None
        pulse_count, duration_s = (
            self._last_pulse[0] - self._reference_pulse[0],
            self._last_pulse[1] - self._reference_pulse[1],
        )
        if duration_s > 0:
            self._speed_mps, self._reference_pulse = pulse_count * self._pulse_m / duration_s, self._last_pulse
            return self._create_sample(now_s, self._last_pulse[1] - duration_s / 2, self._speed_mps)
        return self._detect_standstill(at_s, now_s)

    def _detect_standstill(self, read_s: float, now_s: float) -> SpeedSample | None:
        if not self._speed_mps:
            # Emit no sample before the pulse timeout, to avoid a false stop.
            return self._create_sample(now_s, read_s, 0.0) if now_s >= self._standstill_from_s else None
        elapsed_s, interval_s = read_s - self._reference_pulse[1], self._pulse_m / abs(self._speed_mps)
        if elapsed_s > max(min(STOP_TIMEOUT_FACTOR * interval_s, self._pulse_timeout_s), MIN_PULSE_TIMEOUT_S):
            self._speed_mps = self._standstill_from_s = 0.0
            return self._create_sample(now_s, read_s, 0.0)
        return None

    def _create_sample(self, now_s: float, timestamp_s: float, speed_mps: float) -> SpeedSample:
        self._sampled_s = now_s
        # The next sample may be delayed until the next pulse.
        extra_timeout_s = STOP_TIMEOUT_FACTOR * self._pulse_m / abs(speed_mps) if speed_mps else self._pulse_timeout_s
        return self._sampler.create_sample(
            now_s, timestamp_s, speed_mps, signed=self._is_signed, extra_timeout_s=extra_timeout_s
        )
