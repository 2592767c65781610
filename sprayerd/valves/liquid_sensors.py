"""Converts the valve board's flow pulses and pressure signal to samples."""

import math
from statistics import fmean

from sprayerd.config.valves import BoardConfig
from sprayerd.valves.driver import LiquidSample

SAMPLE_INTERVAL_S = 0.5
ADC_COUNTS = 1024
# A ratiometric sensor gives 0.5 to 4.5 V of 5 V. Outside the wider range, a wire is broken or shorted.
ZERO_FRACTION, SPAN_FRACTION = 0.1, 0.8
MIN_VALID_FRACTION, MAX_VALID_FRACTION = 0.05, 0.97


class LiquidSampler:
    def __init__(self, config: BoardConfig) -> None:
        self._config = config
        self._start: tuple[float, int] | None = None  # the time and the pulse count at which this sample began
        self._adc_values: list[int] = []

    def reset(self) -> None:
        """Call when the board may have restarted, and so counts from zero."""
        self._start, self._adc_values = None, []

    def add_status(self, at_s: float, pulse_count: int, adc_value: int) -> LiquidSample | None:
        self._start = start_s, start_count = self._start or (at_s, pulse_count)
        self._adc_values.append(adc_value)
        if at_s - start_s < SAMPLE_INTERVAL_S:
            return None
        config, fraction = self._config, fmean(self._adc_values) / ADC_COUNTS
        self._start, self._adc_values = (at_s, pulse_count), []
        litres_per_pulse, pressure_bar = 1 / (config.flow_pulses_per_l or math.inf), None
        if config.pressure_sensor_bar:
            pressure_bar = round(max(0.0, fraction - ZERO_FRACTION) / SPAN_FRACTION * config.pressure_sensor_bar, 3)
            pressure_bar = pressure_bar if MIN_VALID_FRACTION < fraction < MAX_VALID_FRACTION else math.nan
        litres = ((pulse_count - start_count) & 0xFFFF) * litres_per_pulse if litres_per_pulse else None
        return LiquidSample(start_s, at_s, litres, litres_per_pulse, pressure_bar, config.working_bar or 0.0)
