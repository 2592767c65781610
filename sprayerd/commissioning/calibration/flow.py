"""The flow step: litres per minute, from the volume collected from each nozzle."""

from collections.abc import Sequence
from dataclasses import replace
from statistics import median

import numpy as np

from sprayerd.commissioning import drawing
from sprayerd.commissioning.calibration.result import CalibrationResult, PoorFitError, collapse_uniform_values
from sprayerd.config.root import Config
from sprayerd.config.valves import BoardConfig
from sprayerd.errors import SprayerError

VOLUME_RESOLUTION_ML = 5.0
MIN_VOLUME_ML, MAX_VOLUME_ML = 100.0, 50_000.0
# Relative deviations from the median flow.
WORN_DEVIATION, BLOCKED_DEVIATION = 0.1, 0.5
MIN_METER_PULSE_COUNT, MAX_METER_RATIO = 50, 2.0


def calibrate_flow(
    config: Config,
    nozzles: Sequence[int],
    volumes_ml: Sequence[float],
    duration_s: float,
    *,
    for_all: bool = False,
) -> CalibrationResult:
    """Untested nozzles keep their configured flow, if any. With `for_all` it is scaled as the tested ones' was."""
    nozzles_config = config.nozzles
    if len(volumes_ml) != len(nozzles):
        raise SprayerError(f"got {len(volumes_ml)} volumes for {len(nozzles)} nozzles; --nozzle names those tested")
    if not all(MIN_VOLUME_ML <= volume_ml <= MAX_VOLUME_ML for volume_ml in volumes_ml):
        raise SprayerError(
            f"volumes must be {MIN_VOLUME_ML:.0f} to {MAX_VOLUME_ML:.0f} millilitres, got {list(volumes_ml)}; "
            "if less was collected, clean the nozzle or raise --seconds"
        )
    indices = list(nozzles)
    flow_durations_s = (
        duration_s
        + np.subtract(
            nozzles_config.expand_per_nozzle(nozzles_config.close_ms),
            nozzles_config.expand_per_nozzle(nozzles_config.open_ms),
        )[indices]
        / 1000
    )
    measured_lpm = 0.06 * np.array(volumes_ml) / flow_durations_s
    median_lpm = float(np.median(measured_lpm))
    nominal_lpm = np.array(nozzles_config.expand_per_nozzle(nozzles_config.flow_lpm or [median_lpm]))
    # Relative to the configured flows, because a boom may have tips of different sizes.
    deviations = measured_lpm / nominal_lpm[indices]
    flow_scale = np.median(deviations)
    deviations = deviations / flow_scale - 1
    numbers = np.array(indices) + 1
    chart = drawing.Chart("nozzle", [0, *numbers], "litres a minute", [0, *measured_lpm])
    for number, flow_lpm, deviation in zip(numbers, measured_lpm, deviations, strict=True):
        chart.plot_line(
            [number, number], [0, flow_lpm], drawing.ORANGE if abs(deviation) > WORN_DEVIATION else drawing.BLUE, 8
        )
    warnings = [
        f"Nozzle {number} gives {100 * abs(deviation):.0f}% {'more' if deviation > 0 else 'less'} than the rest"
        for number, deviation in zip(numbers, deviations, strict=True)
        if abs(deviation) > WORN_DEVIATION
    ]
    if np.abs(deviations).max() > BLOCKED_DEVIATION:
        raise PoorFitError(f"{'. '.join(warnings)}. Clean or replace the tip, and test again", chart.image)
    nominal_lpm *= flow_scale if for_all else 1
    nominal_lpm[indices] = measured_lpm
    return CalibrationResult(
        f"A nozzle gives {median_lpm:.3f} litres a minute (±{100 * VOLUME_RESOLUTION_ML / min(volumes_ml):.1f}%)",
        None,
        {("nozzles", 0, "flow_lpm"): collapse_uniform_values(nominal_lpm.tolist(), 3)},
        chart.image,
        [f"{warning}: clean or replace its tip." for warning in warnings],
    )


def add_sensor_calibration(
    config: Config, result: CalibrationResult, collected_l: float, metered_l: float, pressures_bar: Sequence[float]
) -> CalibrationResult:
    """Add the flow meter's pulses a litre and the working pressure, from their readings during the jug test."""
    changes, notes = dict(result.changes), list(result.notes)
    for index, board in enumerate(config.valves):
        if not isinstance(board, BoardConfig):
            continue
        if board.pressure_sensor_bar and pressures_bar:
            changes["valves", index, "working_bar"] = round(median(pressures_bar), 2)
        if board.flow_pulses_per_l:
            pulse_count = round(metered_l * board.flow_pulses_per_l)
            if pulse_count >= MIN_METER_PULSE_COUNT and 1 / MAX_METER_RATIO < metered_l / collected_l < MAX_METER_RATIO:
                changes["valves", index, "flow_pulses_per_l"] = round(pulse_count / collected_l, 1)
            else:
                notes.append(
                    f"The flow meter gave {pulse_count} pulses for {1000 * collected_l:.0f} mL, so flow_pulses_per_l "
                    "is unchanged. Check that value and the wiring, and that the meter registers one nozzle's flow."
                )
    return replace(result, changes=changes, notes=notes)
